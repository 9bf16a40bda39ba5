//! The settings that make pgpin's own queries independent of the role's defaults.

use std::time::Duration;

use super::arming::{IDLE_IN_TRANSACTION, IDLE_SESSION};
use super::connection::Connection;
use super::kind::Kind;
use super::strays;
use crate::session::DEFERRABLE;
use crate::wire::PgError;

/// With a `lease`, the server ends the connection some time after its link is lost.
pub(super) async fn shield(connection: &mut Connection, kind: Kind, lease: Option<Duration>) -> Result<(), PgError> {
    connection.patience = lease.map(patience);
    let idle = lease.map_or(0, strays::idle_limit).to_string();
    // Postgres would check bytes that it cannot convert, and refuse those that are not UTF-8.
    let is_raw = matches!(connection.reported().get("server_encoding"), Some(b"SQL_ASCII" | b"MULE_INTERNAL"));
    let (version, has_session) = (connection.facts.version, kind.keeps_backend());
    let settings = [
        ("statement_timeout", "2min", true),
        ("transaction_timeout", "0", version >= 170000),
        ("lock_timeout", "0", true),
        // A borrowed backend is armed already.
        (IDLE_IN_TRANSACTION, &idle, !connection.is_borrowed),
        (IDLE_SESSION, &idle, version >= 140000 && has_session),
        ("application_name", strays::NAME, has_session),
        ("role", "none", true),
        ("search_path", "pg_catalog, pg_temp", true),
        ("client_encoding", if is_raw { "SQL_ASCII" } else { "UTF8" }, true),
        ("client_min_messages", "error", true),
        ("default_transaction_isolation", "read committed", has_session),
        (DEFERRABLE, "off", has_session),
        ("exit_on_error", "off", true),
        ("standard_conforming_strings", "on", true),
        ("quote_all_identifiers", "off", true),
        ("array_nulls", "on", true),
        ("bytea_output", "hex", true),
        ("jit", "off", version >= 110000),
        ("max_parallel_workers_per_gather", "0", true),
    ];
    let settings: Vec<_> = settings
        .into_iter()
        .filter(|&(.., applies)| applies)
        .map(|(name, value, _)| (name, value.to_owned()))
        .collect();
    connection.adopt(&settings, !has_session).await
}

/// How long a connection of pgpin's own may be silent. That must outlast the backends' leases: see `liveness`.
pub(super) fn patience(lease: Duration) -> Duration {
    lease * 3 / 4
}
