//! What a scheduler is told about a pool, and what it shares with the other workers' schedulers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lines::Lines;
use super::quota::{Counter, Quota};
use super::rebalance::Demands;
use crate::config::Convoys;

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub size: usize,
    pub reserve_size: usize,
    pub reserve_timeout: Duration,
    /// Backends are not closed for idleness below this number.
    pub min_size: usize,
    pub lifetime: Option<Duration>,
    pub idle_limit: Option<Duration>,
    /// Some cap that it shares with other pools has a limit.
    pub is_capped: bool,
    /// Its pinned allowance is what the server has room for.
    pub measures_room: bool,
    pub convoys: Convoys,
    /// Each doubt is settled at once, not only when the backend is wanted.
    pub ask_always: bool,
    /// Its clients get no backend, and its free backends close.
    pub paused: bool,
    /// Its backends close once nobody waits for one.
    pub closing: bool,
}

/// All that the workers' parts of one pool have in common.
#[derive(Debug)]
pub struct Capacity {
    pub quota: Quota,
    pub(super) lines: Lines,
    /// The workers whose clients wait for a backend, and those whose clients wait for room among the holders.
    pub(super) for_backends: Demands,
    pub(super) for_allowance: Demands,
    /// How many of the clients that wait are pgpin itself.
    pub(super) own_waiters: Arc<Counter>,
    /// How many of its clients a listening connection has subscribed for.
    pub listeners: Arc<Counter>,
}

impl Capacity {
    pub fn new(workers: usize, now: Instant) -> Self {
        let [for_backends, for_allowance] = [(); 2].map(|()| Demands::new(workers, now));
        Self {
            quota: Quota::default(),
            lines: Lines::default(),
            for_backends,
            for_allowance,
            own_waiters: Arc::default(),
            listeners: Arc::default(),
        }
    }

    /// Whether a listening connection may have to be opened, and a backend closed for it. If every backend were
    /// listening by then, none could be closed, and all would stay pinned.
    pub fn may_lack_place_to_listen(&self) -> bool {
        self.listeners.get() == 0 && self.quota.may_reach_cap()
    }

    /// Whether a listening connection may have to be opened, and would take the place that is kept for transactions.
    pub fn would_listen_in_last_place(&self) -> bool {
        self.listeners.get() == 0 && self.quota.has_only_last_place()
    }

    /// Whether no client is counted as holding or awaiting anything.
    pub fn is_unclaimed(&self) -> bool {
        self.quota.holders() == 0 && self.lines.is_empty()
    }
}
