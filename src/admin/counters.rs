//! The names under which the console and the metrics give each [`Count`].

use std::collections::BTreeMap;

use super::CONSOLE;
use crate::server::{Count, Snapshot, Stats};

/// Each with its name and its meaning.
pub const COUNTERS: [(Count, &str, &str); 27] = [
    (Count::Logins, "logins", "Clients that logged in."),
    (Count::Transactions, "transactions", "Transactions, implicit ones included."),
    (Count::Queries, "queries", "Simple queries, and batches that end in a Sync."),
    (Count::Assignments, "assignments", "Times that a client was given a backend."),
    (Count::BytesFromClients, "bytes_from_clients", "Bytes received from clients."),
    (Count::BytesToClients, "bytes_to_clients", "Bytes sent to clients."),
    (Count::TransactionMicros, "transaction_micros", "Time spent in transactions."),
    (Count::QueryMicros, "query_micros", "Time spent running queries."),
    (Count::WaitMicros, "wait_micros", "Time that clients spent waiting for a backend."),
    (Count::ClientParses, "client_parses", "Statements that clients prepared."),
    (Count::ServerParses, "server_parses", "Statements that were prepared on backends."),
    (Count::Binds, "binds", "Uses of prepared statements."),
    (Count::StateChecks, "questions", "Times that Postgres was asked what a session holds."),
    (Count::Replays, "replays", "Times that a backend's settings were changed to its next client's."),
    (Count::Riders, "riders", "Statements that shared a write to a backend with another client's."),
    (Count::Reruns, "reruns", "Riders that were sent again because the one in front stalled."),
    (Count::Dials, "dials", "Connections made to Postgres."),
    (Count::FailedDials, "failed_dials", "Connections to Postgres that failed."),
    (Count::Replacements, "replacements", "Backends that were replaced because none fitted a client."),
    (Count::Cleanups, "cleanups", "Backends that were cleaned after a client left."),
    (Count::FailedCleanups, "failed_cleanups", "Backends that were closed because their cleanup failed."),
    (Count::LostLeases, "lost_leases", "Clients that were disconnected because the link to their backend was lost."),
    (Count::AuditFindings, "audit_findings", "Free backends that were found to hold an advisory lock."),
    (Count::ForeignUnlocks, "foreign_unlocks", "Unlocks of a lock that another connection held."),
    (Count::Errors, "statement_errors", "Statements that failed with an error of pgpin's, a timeout included."),
    (Count::SlowStatements, "slow_statements", "Statements that took longer than log.slow_statement."),
    (Count::RefusedLocks, "refused_locks", "Try-locks that were refused."),
];

/// The sums over each database's pools. The console counts as a database, as in PgBouncer.
pub fn by_database(snapshot: &Snapshot, console: Stats) -> BTreeMap<String, Stats> {
    let mut databases = BTreeMap::from([(CONSOLE.to_owned(), console)]);
    for view in &snapshot.pools {
        databases.entry(view.pool.config().database.clone()).or_default().merge(&view.stats);
    }
    databases
}
