//! What a worker tells a client. Each error has a fitting SQLSTATE, the facts in DETAIL and the cure in HINT.

use std::time::Duration;

use humantime::format_duration;

use crate::config::{Limit, Timeout};
use crate::wire::{PgError, SqlState};

pub fn timed_out(timeout: Timeout, limit: &Limit) -> PgError {
    let (code, what, hint) = match timeout {
        Timeout::Lock => {
            (SqlState::LOCK_NOT_AVAILABLE, "canceling statement due to lock timeout", "SHOW LOCKS names the holder.")
        }
        Timeout::Statement => (
            SqlState::QUERY_CANCELED,
            "canceling statement due to statement timeout",
            "It was waiting for an advisory lock.",
        ),
        Timeout::Transaction => (
            SqlState::TRANSACTION_TIMEOUT,
            "terminating connection due to transaction timeout",
            "Use shorter transactions.",
        ),
        Timeout::IdleInTransaction => (
            SqlState::IDLE_IN_TRANSACTION_TIMEOUT,
            "terminating connection due to idle-in-transaction timeout",
            "Commit or roll back before doing other work.",
        ),
        Timeout::IdlePinned => (
            SqlState::OPERATOR_INTERVENTION,
            "terminating connection that sat idle on advisory locks",
            "Release the locks sooner, or run a query now and then.",
        ),
        _ => (SqlState::IDLE_SESSION_TIMEOUT, "terminating connection due to idle-session timeout", "Connect again."),
    };
    PgError::new(code, format_args!("{what}: {timeout} = {limit}")).hint(hint)
}

/// Postgres's own words, which some drivers look for.
pub fn cancelled() -> PgError {
    PgError::verbatim(SqlState::QUERY_CANCELED, "canceling statement due to user request")
}

pub fn terminated() -> PgError {
    PgError::verbatim(SqlState::ADMIN_SHUTDOWN, "terminating connection due to administrator command")
}

pub fn closing(is_shutdown: bool) -> PgError {
    let why = if is_shutdown { "shutting down" } else { "this database or user is no longer configured" };
    PgError::new(SqlState::ADMIN_SHUTDOWN, why).detail("The connection held nothing.").hint("Connect again.")
}

pub fn internal() -> PgError {
    PgError::new(SqlState::INTERNAL_ERROR, "internal error").hint("pgpin's log has the details. Please report it.")
}

pub fn disowned() -> PgError {
    PgError::new(
        SqlState::ADMIN_SHUTDOWN,
        "terminating connection because session state was found on a backend that it used",
    )
    .detail("The state, such as an advisory lock, was taken in a way that pgpin did not see, and is being released.")
    .hint("This can follow DDL that was made around pgpin. If it recurs, set ask_always and report it.")
}

pub fn lost_writes() -> PgError {
    PgError::new(SqlState(*b"57P02"), "terminating connection because the server has crashed or failed over")
        .detail("This session wrote unlogged rows or committed asynchronously, and those writes may be lost.")
        .hint("Connect again, and check what was written.")
}

pub fn unreachable_client(lease: Duration) -> PgError {
    let message = format_args!("the client's host has stopped answering: lease = {}", format_duration(lease));
    PgError::new(SqlState::CONNECTION_FAILURE, message)
}

pub fn not_reading(limit: usize) -> PgError {
    PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, format_args!("the client has left {} MiB unread", limit >> 20))
}

/// The connection that listened for a client has ended with this error.
pub fn missed_notifications(cause: &PgError) -> PgError {
    PgError::new(cause.code(), "terminating connection because it may have missed notifications")
        .detail(format_args!("The connection that listened for it was lost: {cause}."))
        .hint("Connect again, LISTEN, and then look for what happened meanwhile.")
}

pub fn needs_session_url(has_one: bool) -> PgError {
    let (message, hint) = match has_one {
        true => (
            "this statement needs session_url, but its transaction has already begun on a transaction pooler",
            "Run it before BEGIN, or in the same message.",
        ),
        false => (
            "this statement may create session state, which needs session_url because the server is a transaction pooler",
            "Set session_url to a direct or session-mode address of the same database.",
        ),
    };
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).detail("The statement was not run.").hint(hint)
}

pub fn server_closed(reason: &str) -> PgError {
    PgError::new(SqlState::CONNECTION_FAILURE, format_args!("lost the connection to the server: {reason}"))
        .detail("Its locks and other session state are gone.")
}

pub fn server_silent(lease: &Limit) -> PgError {
    PgError::new(SqlState::CONNECTION_FAILURE, format_args!("the server has stopped answering: lease = {lease}"))
        .detail("Its locks and other session state are about to be released.")
}

pub fn outcome_unknown(cause: &PgError) -> PgError {
    PgError::new(SqlState::RESOLUTION_UNKNOWN, format_args!("the outcome of the transaction is unknown: {cause}"))
        .detail("A commit or a write had been sent, and its answer did not arrive. Nothing was retried.")
        .hint("Find out whether it took effect before you repeat it.")
}

pub fn state_on_replica() -> PgError {
    PgError::new(SqlState::ADMIN_SHUTDOWN, "terminating connection because a read has left session state on a replica")
        .detail("A function that the statement calls was replaced as the statement ran.")
        .hint("Connect again.")
}

/// What a client is told when an admin ends it on the console.
pub fn killed() -> PgError {
    PgError::new(SqlState::ADMIN_SHUTDOWN, "terminating connection due to administrator command")
        .detail("Its transaction is rolled back and its locks are released.")
}
