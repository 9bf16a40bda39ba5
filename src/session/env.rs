//! What the core is given for one call, and what it reports back.

use std::sync::Arc;
use std::time::Instant;

use super::channels::Channels;
use super::ending::Endings;
use super::locks::KeySource;
use super::pins::Pins;
use super::queries::{Label, Queries};
use super::rules::Rules;
use super::signal::Signal;
use super::statements::KnownStatements;
use super::tally::Outcome;
use crate::config::Timeout;
use crate::sql::{Catalog, Change, Effects};
use crate::wire::PgError;

/// The world around one call into the core.
pub struct Env<'a> {
    pub now: Instant,
    pub rules: &'a Rules,
    pub catalog: &'a Catalog,
    /// The effects that need a place in the pool's share: a client that holds nothing stops at the gate with them.
    pub gated: Effects,
    pub known: &'a KnownStatements,
    pub endings: &'a Arc<Endings>,
    pub log: &'a mut Log,
}

/// What the core has done and seen, for its caller to take.
#[derive(Debug, Default)]
pub struct Log {
    pub events: Vec<Event>,
    pub reports: Vec<Report>,
    /// What each statement has cost. It stays here, and grows up to a bound.
    pub statements: Queries,
    /// Queries that pgpin answered itself.
    pub queries: u64,
    pub client_parses: u64,
    pub server_parses: u64,
    pub binds: u64,
    pub state_checks: u64,
    pub replays: u64,
    pub refused_locks: u64,
}

/// What an operator should hear of a client's statement.
#[derive(Debug)]
pub enum Report {
    /// The client has been given this error of pgpin's.
    Error(PgError, Option<Arc<Label>>),
    Slow(Arc<Label>, Outcome),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// This DDL may have been committed.
    CatalogChanged(Change),
    /// A statement needs every other connection to this database gone.
    NeedsDatabaseEmpty(Box<[u8]>),
    /// The client tried to release a lock that it does not hold. Its ReadyForQuery may be held back until
    /// `Backend::explain` is called.
    UnlockRefused(KeySource),
    /// The client has the right to send this signal to another, and has been told that it was sent.
    Signal(Signal),
    /// The client listens on these channels. Nothing goes on until `Backend::hand_over` is called.
    Listens(Channels),
    /// It no longer listens on any.
    StoppedListening,
    /// The server has enforced this timeout of the config's.
    TimedOut(Timeout),
    /// The answer to `StateCheck::scan_locks`: the pids that hold locks, if that could be found out.
    LockScan(Option<Vec<i32>>),
    /// `StateCheck::ask_free` found this on a backend that no client had.
    Found(Pins),
}
