//! The one picture of a running proxy that the console, the metrics, the status page and the watchdog read.
//! Workers only copy numbers and reference counts into it; all formatting happens on the reader's thread.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::{BackendId, ClientId, Peer, Pool, Stats};
use crate::config::Timeouts;
use crate::session::{Hold, Pins};
use crate::upstream::Identity;
use crate::wire::Params;

/// How much a snapshot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Pools, backends, and only the clients that have a backend or wait for one.
    Active,
    Everything,
}

pub struct Snapshot {
    pub taken: Instant,
    pub wall_clock: SystemTime,
    /// Sorted by database and user.
    pub pools: Vec<PoolView>,
    pub clients: Vec<ClientView>,
    pub backends: Vec<BackendView>,
}

pub struct PoolView {
    pub pool: Arc<Pool>,
    pub stats: Stats,
    /// Those that wait included.
    pub clients: usize,
    pub waiting: usize,
    pub oldest_wait: Duration,
    /// Backends that are still logging in.
    pub dialling: usize,
}

pub struct ClientView {
    pub id: ClientId,
    pub pool: Arc<Pool>,
    pub peer: Arc<Peer>,
    pub timeouts: Arc<Timeouts>,
    /// Its ParameterStatus values, `application_name` among them.
    pub reported: Params,
    pub state: ClientState,
    /// When it entered that state. For an idle client this is its true idle time, whatever heartbeats hide.
    pub since: Instant,
    pub backend: Option<BackendId>,
    pub pins: Pins,
    /// When it got the backend that it has now.
    pub attached_at: Option<Instant>,
    /// Oldest first. Locks taken inside functions or per row have a hold with no key.
    pub holds: Vec<Hold>,
    /// The start of its latest statement on this backend, literals included: redact it before showing it.
    pub statement: Vec<u8>,
    /// It set `idle_in_transaction_session_timeout = 0`, and so opted out of `idle_blocker`.
    pub may_idle: bool,
    pub prepared_statements: usize,
    /// For how long, in all, backends ran its statements.
    pub running_time: Duration,
    /// For how long, in all, it kept a backend idle.
    pub idle_time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientState {
    Idle,
    /// In the pool's queue.
    Queued,
    /// Waits for an advisory lock in pgpin, past the share of the pool that lock waiters may take.
    Parked(Option<crate::session::LockKey>),
    Running,
}

pub struct BackendView {
    pub id: BackendId,
    pub pool: Arc<Pool>,
    pub identity: Arc<Identity>,
    pub state: BackendState,
    pub client: Option<ClientId>,
    pub reported: Params,
    pub connected_at: Instant,
    pub last_used: Instant,
    /// When its link was last known to work.
    pub confirmed_at: Instant,
    /// pgpin is waiting to hear from it, so its lease runs out unless it answers or is renewed.
    pub awaited: bool,
    /// Its client holds a session advisory lock, or may, so the audit has no reason to look at it.
    pub may_hold_locks: bool,
    /// It will be closed once it is free.
    pub outdated: bool,
    pub prepared_statements: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendState {
    Free,
    /// With a client, whether it is running a statement or not.
    Serving,
    /// Its client has left.
    Cleaning,
}
