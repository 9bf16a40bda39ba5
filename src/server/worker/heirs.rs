//! The pools that wait for a place under a cap. The place of a backend that closes goes to the one that asked first.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::pool::Cap;
use crate::server::Pool;

/// A pool that still needs a place asks again much sooner than this.
const LAPSES_AFTER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Heirs(Vec<Heir>);

struct Heir {
    worker: usize,
    pool: Arc<Pool>,
    cap: Cap,
    asked_at: Instant,
}

impl Heirs {
    /// That worker's part of the pool has asked for a place. If it has asked before, it keeps its turn.
    pub fn add(&mut self, worker: usize, pool: &Arc<Pool>, cap: Cap, now: Instant) {
        match self.0.iter_mut().find(|heir| heir.worker == worker && heir.pool.id == pool.id) {
            Some(heir) => (heir.cap, heir.asked_at) = (cap, now),
            None => self.0.push(Heir { worker, pool: Arc::clone(pool), cap, asked_at: now }),
        }
    }

    /// The worker and the pool that get the place of a backend of `closing`.
    pub fn take(&mut self, closing: &Pool) -> Option<(usize, Arc<Pool>)> {
        let can_use = |heir: &Heir| {
            heir.pool.id != closing.id && heir.pool.capacity.quota.shares(&closing.capacity.quota, heir.cap)
        };
        let heir = self.0.remove(self.0.iter().position(can_use)?);
        Some((heir.worker, heir.pool))
    }

    pub fn drop_lapsed(&mut self, now: Instant) {
        self.0.retain(|heir| now < heir.asked_at + LAPSES_AFTER);
    }
}
