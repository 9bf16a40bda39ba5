//! One worker's part of a pool.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashSet;

use crate::pool::convoy::Convoys;
use crate::pool::growth::Growth;
use crate::pool::keys::{BackendKey, ClientKey, PoolKey};
use crate::pool::queue::{Queue, Stage};
use crate::pool::quota::Holder;
use crate::pool::request::{Claim, Request};
use crate::pool::rules::{Capacity, Rules};
use crate::pool::scan::LockScan;

pub(super) const PLACE_NEEDED: &str = "another pool needs its place";

pub(super) struct Shard {
    pub capacity: Arc<Capacity>,
    pub rules: Rules,
    pub queue: Queue,
    pub growth: Growth,
    pub convoys: Convoys,
    pub scan: LockScan,
    /// The backends that are not in the allowance while their clients are holders, the earliest first.
    pub holders_inside: Vec<BackendKey>,
    /// The backends that could be taken back from their clients, if somebody wanted them.
    pub kept: Vec<BackendKey>,
    /// The clients of a program that has stalled the pool.
    pub relieved: HashSet<ClientKey>,
    /// Since the last tick, another pool has asked for a place under a cap, and has not been given one.
    pub owes_place: bool,
    /// Since when the first client has waited for the allowance, as the other workers were last told.
    pub published: Option<Instant>,
    pub last_release: Instant,
    /// The pool whose reads it serves, if it is on a replica.
    pub home: Option<PoolKey>,
}

impl Shard {
    pub fn new(capacity: Arc<Capacity>, now: Instant) -> Self {
        Self {
            capacity,
            rules: Rules::default(),
            queue: Queue::default(),
            growth: Growth::default(),
            convoys: Convoys::default(),
            scan: LockScan::default(),
            holders_inside: Vec::new(),
            kept: Vec::new(),
            relieved: HashSet::default(),
            owes_place: false,
            published: None,
            last_release: now,
            home: None,
        }
    }

    /// Whether a client on any worker would take a backend now.
    #[inline]
    pub fn is_wanted(&self, worker: usize) -> bool {
        self.queue.demand() > 0 || self.capacity.for_backends.is_wanted_elsewhere(worker)
    }

    /// Whether it is worth finding out if a client holds anything. One that does not frees room among the holders too.
    #[inline]
    pub fn is_contended(&self, worker: usize) -> bool {
        self.is_wanted(worker)
            || self.owes_place
            || self.rules.paused
            || self.rules.closing
            || self.queue.len(Stage::Allowance) > 0
            || self.capacity.for_allowance.is_wanted_elsewhere(worker)
    }

    /// Does the chores that need not be punctual.
    pub fn tick(&mut self) {
        self.owes_place = false;
        self.capacity.quota.trim_share();
        let mut next = self.queue.first(Stage::Allowance).filter(|_| !self.capacity.may_lack_place_to_listen());
        while let Some(waiter) = next {
            next = self.queue.behind(waiter);
            let request = self.queue.get(waiter).request;
            if request.claim == Claim::Listens {
                self.queue.amend(waiter, Request { claim: Claim::None, ..request });
                self.queue.advance(waiter, Stage::Ready);
            }
        }
    }

    /// Counts a client that has waited since then as a holder, if there is room and no other worker's client is first.
    pub fn try_hold(&self, worker: usize, since: Instant) -> Option<Holder> {
        let is_first = !self.capacity.for_allowance.is_behind(worker, Some(since));
        is_first.then(|| self.capacity.quota.try_hold())?
    }
}
