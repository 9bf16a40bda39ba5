//! The one picture of a running proxy that the console, the metrics, the status page and the watchdog read.
//! Workers only copy numbers and reference counts into it; all formatting happens on the reader's thread.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::{BackendId, ClientId, Peer, Pool, Stats};
use crate::config::Timeouts;
use crate::session::{Hold, Pins};
use crate::upstream::{Identity, ReplicaStatus};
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

impl Snapshot {
    pub(super) fn new() -> Self {
        let (taken, wall_clock) = (Instant::now(), SystemTime::now());
        Self { taken, wall_clock, pools: Vec::new(), clients: Vec::new(), backends: Vec::new() }
    }

    /// One picture from those of the workers.
    pub(super) fn merge(parts: Vec<Self>) -> Self {
        let mut whole = Self::new();
        for part in parts {
            whole.pools.extend(part.pools);
            whole.clients.extend(part.clients);
            whole.backends.extend(part.backends);
        }
        whole.pools.sort_by_cached_key(|view| {
            let config = view.pool.config();
            (config.database.clone(), config.user.clone(), view.pool.is_session_route(), view.pool.id)
        });
        whole.pools.dedup_by(|part, sum| {
            let is_same = Arc::ptr_eq(&part.pool, &sum.pool);
            if is_same {
                sum.stats.merge(&part.stats);
                sum.clients += part.clients;
                sum.waiting += part.waiting;
                sum.dialling += part.dialling;
                sum.oldest_wait = sum.oldest_wait.max(part.oldest_wait);
            }
            is_same
        });
        whole.clients.sort_unstable_by_key(|client| client.id);
        whole.backends.sort_unstable_by_key(|backend| backend.id);
        whole
    }

    /// Each replica of each pool that has any.
    pub fn replicas(&self) -> Vec<ReplicaView> {
        let reads: HashMap<_, _> = self.pools.iter().map(|view| (view.pool.id, view.stats.replica_reads)).collect();
        let reads_of = |pool: &Arc<Pool>| reads.get(&pool.id).copied().unwrap_or(0);
        let mut replicas = Vec::new();
        for (view, set) in self.pools.iter().filter_map(|view| Some((view, view.pool.replicas()?))) {
            let all = view.stats.stays.iter().copied().chain(set.pools.iter().map(reads_of)).sum::<u64>();
            replicas.extend(set.pools.iter().enumerate().map(|(index, pool)| ReplicaView {
                pool: Arc::clone(pool),
                status: set.progress.status(index),
                reads: reads_of(pool),
                share: reads_of(pool) as f64 / all.max(1) as f64,
            }));
        }
        replicas
    }
}

pub struct ReplicaView {
    /// It has the database and the user of the pool whose reads it serves, and a `url` with one host.
    pub pool: Arc<Pool>,
    pub status: ReplicaStatus,
    /// The reads that it has answered, and their part of all that pool's reads, from 0 to 1.
    pub reads: u64,
    pub share: f64,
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
    /// How many backends may be pinned outside `pool_size` now, and how many are outside it.
    pub allowance: usize,
    pub pinned_outside: usize,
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
    /// The same for the clients of one pool that are known to wait for one lock, in pgpin or in Postgres.
    pub line: Option<u64>,
    pub pins: Pins,
    /// When it got the backend that it has now.
    pub attached_at: Option<Instant>,
    /// Oldest first. Locks taken inside functions or per row have a hold with no key.
    pub holds: Vec<Hold>,
    /// The start of its latest statement on this backend, or of the one that it waits with, literals included: redact it before showing it.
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
    /// Waits for an advisory lock in pgpin, with no backend.
    AwaitingLock(Option<crate::session::LockKey>),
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
    /// It listens, and is not being read as its client is behind. It may have finished, and be stuck writing notifications
    /// with its idle timer running.
    pub may_be_stuck: bool,
    /// Its client holds a session advisory lock, or may, so the audit has no reason to look at it.
    pub may_hold_locks: bool,
    /// The same before the statements that it has yet to answer, so its client may believe in the lock.
    pub may_have_held_locks: bool,
    /// It counts against `pool_size`.
    pub is_in_pool: bool,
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
