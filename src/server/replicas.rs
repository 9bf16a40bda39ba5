//! What the workers share about one pool's replicas: a pool on each, how fresh each is, and the work that each has.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;

use super::Pool;
use crate::upstream::Replicas;

/// It is made anew at each reload, and keeps the pools that still apply.
pub struct ReplicaSet {
    pub pools: Vec<Arc<Pool>>,
    pub progress: Replicas,
    pub(super) staleness: Duration,
    loads: Vec<Load>,
}

/// The reads that have been given to one replica and have yet to end.
#[derive(Default)]
struct Load {
    reads: AtomicUsize,
    expected_micros: AtomicU64,
}

/// One such read. It counts until this is dropped.
pub(super) struct Work {
    pub set: Arc<ReplicaSet>,
    pub replica: usize,
    micros: u64,
}

impl ReplicaSet {
    pub(super) fn new(primary: &Pool, pools: Vec<Arc<Pool>>, waker: impl Fn(usize) + Send + Sync + 'static) -> Self {
        let upstreams: Vec<_> = pools.iter().map(|pool| pool.upstream()).collect();
        upstreams.iter().for_each(|replica| replica.share_catalog_of(primary.upstream()));
        Self {
            progress: Replicas::start(primary.upstream(), &upstreams, waker),
            staleness: primary.config().replica_staleness,
            loads: pools.iter().map(|_| Load::default()).collect(),
            pools,
        }
    }

    pub(super) fn reads(&self, replica: usize) -> usize {
        self.loads[replica].reads.load(Relaxed)
    }

    pub(super) fn expected_micros(&self, replica: usize) -> u64 {
        self.loads[replica].expected_micros.load(Relaxed)
    }

    pub(super) fn assign(self: &Arc<Self>, replica: usize, cost: Duration) -> Work {
        let (load, micros) = (&self.loads[replica], (cost.as_micros() as u64).max(1));
        load.reads.fetch_add(1, Relaxed);
        load.expected_micros.fetch_add(micros, Relaxed);
        Work { set: Arc::clone(self), replica, micros }
    }
}

impl Work {
    pub fn cost(&self) -> Duration {
        Duration::from_micros(self.micros)
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        let load = &self.set.loads[self.replica];
        load.reads.fetch_sub(1, Relaxed);
        load.expected_micros.fetch_sub(self.micros, Relaxed);
    }
}

/// When a commit last passed through this process, by the database's name on its server. Any pool may lead there, under
/// any URL. Names may share an entry, which only makes a read wait for more than it must.
pub(super) struct Commits {
    epoch: Instant,
    nanos: Box<[AtomicU64]>,
}

impl Commits {
    pub fn new() -> Self {
        Self { epoch: Instant::now(), nanos: (0..256).map(|_| AtomicU64::new(0)).collect() }
    }

    pub fn note(&self, database: &str, at: Instant) {
        self.entry(database).fetch_max(at.duration_since(self.epoch).as_nanos() as u64, SeqCst);
    }

    pub fn last(&self, database: &str) -> Instant {
        self.epoch + Duration::from_nanos(self.entry(database).load(SeqCst))
    }

    fn entry(&self, database: &str) -> &AtomicU64 {
        &self.nanos[FixedState::default().hash_one(database) as usize % self.nanos.len()]
    }
}
