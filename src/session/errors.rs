//! The errors that the core makes up, and the changes that the server's own need before a client sees them.

use super::settings::Settings;
use super::statements::{OWN_PREFIX, Statement};
use crate::config::{Timeout, Timeouts};
use crate::wire::{PgError, SqlState};

/// An error about a Bind's parameters names the statement.
pub(super) fn with_own_name(error: PgError, statement: &Statement) -> PgError {
    let message = error.field(b'M').filter(|_| error.code() == SqlState::PROTOCOL_VIOLATION).unwrap_or_default();
    let Some(start) = memchr::memmem::find(message, OWN_PREFIX.as_bytes()) else { return error };
    let len = memchr::memchr(b'"', &message[start..]).unwrap_or_default();
    error.with_message(&[&message[..start], &statement.name, &message[start + len..]].concat())
}

/// The position in an error or a notice is one in the text that the client sent.
pub(super) fn with_own_position(error: PgError, shifts: &[(isize, isize)]) -> PgError {
    let position = error.field(b'P').and_then(|text| std::str::from_utf8(text).ok()?.parse::<isize>().ok());
    match position.and_then(|at| Some(at - shifts.iter().rfind(|(middle, _)| at > *middle)?.1)) {
        Some(own) => error.replacing(b'P', own.to_string().as_bytes()),
        None => error,
    }
}

/// The timeout of the config's that the server has enforced, if the error is one, with a message that also says where
/// it was set.
pub(super) fn as_timeout(error: &PgError, settings: &Settings, timeouts: &Timeouts) -> Option<(Timeout, PgError)> {
    let (timeout, setting, words) = match error.code() {
        SqlState::QUERY_CANCELED => (Timeout::Statement, "statement_timeout", "statement timeout"),
        SqlState::LOCK_NOT_AVAILABLE => (Timeout::Lock, "lock_timeout", "lock timeout"),
        _ => return None,
    };
    let in_force = settings.duration(setting).map(|value| value.as_millis());
    let limit = timeouts.get(timeout).filter(|limit| in_force == Some(limit.value.as_millis()))?;
    let message = format!("{}; pgpin: {timeout} = {limit}", error.message());
    error.message().ends_with(words).then(|| (timeout, error.with_message(message.as_bytes())))
}

pub(super) fn lost_session(cause: &PgError) -> PgError {
    PgError::new(cause.code(), format_args!("could not restore this session on a backend: {}", cause.message()))
        .detail("The statement was not run.")
        .hint("Connect again.")
}

pub(super) fn failed_ending(code: SqlState) -> PgError {
    PgError::new(SqlState::CONNECTION_FAILURE, "the backend could not end its last transaction")
        .detail(format_args!("That transaction was taken to have only read, and failed with SQLSTATE {code}."))
        .hint("Connect again.")
}

pub(super) fn no_such_statement(name: &[u8]) -> PgError {
    let message = match name {
        [] => "unnamed prepared statement does not exist".into(),
        _ => format!("prepared statement \"{}\" does not exist", String::from_utf8_lossy(name)),
    };
    PgError::verbatim(SqlState::INVALID_STATEMENT_NAME, message).with(b'R', "FetchPreparedStatement")
}

/// Postgres's own error, field for field: drivers look at the routine's name before they prepare again.
pub(super) fn changed_result_type() -> PgError {
    PgError::verbatim(SqlState::FEATURE_NOT_SUPPORTED, "cached plan must not change result type")
        .with(b'F', "plancache.c")
        .with(b'L', 0)
        .with(b'R', "RevalidateCachedQuery")
}

/// `what` is something that an earlier client left on a backend which this client cannot leave.
pub(super) fn foreign_mark(what: impl std::fmt::Display) -> PgError {
    PgError::new(SqlState::SERIALIZATION_FAILURE, "this statement would see what another client left on the backend")
        .detail(format_args!("{what}, and Postgres cannot forget that. The statement was not run."))
        .hint("Retry the transaction: it will get another backend. A session that holds a lock must release it first.")
}

pub(super) fn unsure_name(name: &[u8]) -> PgError {
    let name = name.escape_ascii();
    PgError::new(SqlState::SERIALIZATION_FAILURE, format_args!("cannot tell whether \"{name}\" is empty or unset"))
        .detail("An earlier statement may have made the setting and left it empty. It counts as unset from now on.")
        .hint("Retry the transaction.")
}

pub(super) fn lost_types() -> PgError {
    PgError::new(SqlState::SERIALIZATION_FAILURE, "a function's types depend on an earlier search_path")
        .detail(
            "Postgres keeps the types that a function had at its first call, and pgpin cannot be sure of those. \
             The session now stays on this backend, and has the types that the function has here.",
        )
        .hint("Retry the transaction. To avoid this, qualify the types that the function declares.")
}

pub(super) fn early_reset(name: &[u8]) -> PgError {
    let name = name.escape_ascii();
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, format_args!("cannot reset \"{name}\" inside a function or a block"))
        .detail(
            "The code behind the reset would run with the server's value, not the one that this session began with.",
        )
        .hint("Set the value explicitly, give the function a SET clause, or make the default with ALTER ROLE ... SET.")
}
