//! What a snapshot cannot tell: the recent use of each pool, and what the counters were a period ago.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::counters::by_database;
use super::replicas;
use crate::server::{BackendState, ClientState, Pool, Snapshot, Stats};

pub const STEP: Duration = Duration::from_secs(2);
/// Five minutes of steps.
pub const STEPS: usize = 150;

#[derive(Default)]
pub struct History {
    /// Oldest first, for the pools that were in use at some step.
    uses: Mutex<HashMap<PoolKey, VecDeque<Use>>>,
    /// The older and the newer.
    baselines: Mutex<(Baseline, Baseline)>,
}

/// The counters of each database at one instant.
#[derive(Clone)]
pub struct Baseline {
    pub at: Instant,
    pub databases: Arc<BTreeMap<String, Stats>>,
}

/// What one pool's backends and waiting clients are doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Use {
    pub running: u32,
    /// Kept by a client that is not using it.
    pub held: u32,
    pub cleaning: u32,
    pub free: u32,
    /// Clients, not backends.
    pub waiting: u32,
}

/// Tells pools apart, and outlives them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PoolKey {
    pub database: String,
    pub user: String,
    pub is_session_route: bool,
    /// The host and port, if it is on a replica.
    pub replica: Option<String>,
}

impl History {
    /// Between one and two periods old, as in PgBouncer.
    pub fn baseline(&self) -> Baseline {
        self.baselines.lock().0.clone()
    }

    pub fn is_period_over(&self, period: Duration) -> bool {
        self.baselines.lock().1.at.elapsed() >= period
    }

    pub fn begin_period(&self, snapshot: &Snapshot, console: Stats) {
        let now = Baseline { at: snapshot.taken, databases: Arc::new(by_database(snapshot, console)) };
        let (older, newer) = &mut *self.baselines.lock();
        *older = mem::replace(newer, now);
    }

    pub fn uses(&self, pool: &PoolKey) -> Vec<Use> {
        self.uses.lock().get(pool).into_iter().flatten().copied().collect()
    }

    /// Adds a step.
    pub fn record(&self, snapshot: &Snapshot) {
        let (mut all, mut now) = (self.uses.lock(), Use::of_pools(snapshot));
        all.retain(|pool, uses| {
            if uses.len() == STEPS {
                uses.pop_front();
            }
            uses.push_back(now.remove(pool).unwrap_or_default());
            uses.iter().any(|step| *step != Use::default())
        });
        let newly_used = now.into_iter().filter(|(_, step)| *step != Use::default());
        all.extend(newly_used.map(|(pool, step)| (pool, VecDeque::from([step]))));
    }
}

impl Default for Baseline {
    fn default() -> Self {
        Self { at: Instant::now(), databases: Arc::default() }
    }
}

impl Use {
    /// Has an entry for every pool of the snapshot.
    pub fn of_pools(snapshot: &Snapshot) -> HashMap<PoolKey, Self> {
        let states: HashMap<_, _> = snapshot.clients.iter().map(|client| (client.id, client.state)).collect();
        let mut uses: HashMap<_, Self> = HashMap::new();
        for backend in &snapshot.backends {
            let counts = uses.entry(Arc::as_ptr(&backend.pool)).or_default();
            match (backend.state, backend.client.and_then(|client| states.get(&client))) {
                (BackendState::Free, _) => counts.free += 1,
                (BackendState::Cleaning, _) => counts.cleaning += 1,
                (BackendState::Serving, Some(ClientState::Idle)) => counts.held += 1,
                (BackendState::Serving, _) => counts.running += 1,
            }
        }
        let pools = snapshot.pools.iter().map(|view| {
            let backends = uses.get(&Arc::as_ptr(&view.pool)).copied().unwrap_or_default();
            (PoolKey::of(&view.pool), Self { waiting: view.waiting as u32, ..backends })
        });
        pools.collect()
    }

    pub fn backends(self) -> u32 {
        self.running + self.held + self.cleaning + self.free
    }
}

impl PoolKey {
    pub fn of(pool: &Pool) -> Self {
        let config = pool.config();
        Self {
            database: config.database.clone(),
            user: config.user.clone(),
            is_session_route: pool.is_session_route(),
            replica: replicas::host(pool),
        }
    }
}
