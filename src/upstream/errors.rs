//! What an error says about the server.

use std::fmt::Display;

use crate::config::Limit;
use crate::wire::{PgError, SqlState};

pub(super) fn timed_out(code: SqlState, awaited: impl Display, limit: &Limit) -> PgError {
    PgError::new(code, format_args!("gave up waiting for {awaited}: connect = {limit}"))
}

/// The routine named in an error of pgpin's about a server that answers, but not in a way that pgpin can accept.
pub(super) const NEGOTIATION: &str = "negotiate";

/// Whether the server's certificate, its lack of TLS or its protocol is at fault, which a restart does not change.
pub(super) fn is_incompatible(error: &PgError) -> bool {
    error.field(b'R') == Some(NEGOTIATION.as_bytes())
}

/// Whether nothing came back from a server at all.
pub(super) fn is_unanswered(error: &PgError) -> bool {
    matches!(error.code(), SqlState::UNABLE_TO_CONNECT | SqlState::CONNECTION_FAILURE)
}

/// Whether a server began a login and then did not finish it, as opposed to saying that it is starting or stopping.
pub(super) fn is_stalled(error: &PgError) -> bool {
    error.code() == SqlState::CANNOT_CONNECT_NOW && error.message().starts_with("pgpin:")
}

/// Whether the server is down, out of reach, starting or stopping, so that a backend would do no better.
pub(super) fn is_outage(error: &PgError) -> bool {
    is_unanswered(error) || error.code().0.starts_with(b"57P")
}

/// Whether a login was refused for who it was. Only a plain password gets 28P01: PAM, LDAP and SCRAM keys that the server
/// no longer has all end in 28000.
pub fn is_refusal(error: &PgError) -> bool {
    error.code().0.starts_with(b"28")
}

/// Whether there is no connection slot or file descriptor left.
pub(super) fn is_full(error: &PgError) -> bool {
    error.code().0.starts_with(b"53")
}

/// Whether an error is about one server at one moment, as opposed to the login itself.
pub(super) fn is_transient(error: &PgError) -> bool {
    is_outage(error) || is_full(error)
}

/// The most telling error, with the others in its DETAIL.
pub(super) fn summary(mut errors: Vec<PgError>) -> PgError {
    errors.sort_by_key(is_unanswered);
    let mut errors = errors.into_iter();
    let first = errors.next().unwrap_or_else(|| PgError::new(SqlState::UNABLE_TO_CONNECT, "the server has no address"));
    match errors.map(|error| error.to_string()).collect::<Vec<_>>() {
        others if others.is_empty() || first.field(b'D').is_some() => first,
        others => first.detail(format_args!("Also: {}.", others.join("; "))),
    }
}
