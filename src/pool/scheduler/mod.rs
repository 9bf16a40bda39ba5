//! One worker's scheduler: its parts, what can be read from it, and the loop that finds the next action.

mod dispatch;
mod events;
mod review;
mod shard;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slotmap::{SecondaryMap, SlotMap};

pub use self::events::{Cancellation, Vacancy};
use self::shard::Shard;
use super::action::Action;
use super::assignments::{Assignments, BackendState, ClientState, Occupation};
use super::convoy::CROWD;
use super::keys::{BackendKey, ClientKey, PoolKey, Worklist};
use super::member::Member;
use super::queue::Waiting;
use super::request::Claim;
use super::rules::Rules;
use super::sessions::Sessions;
use super::timers::{Timer, Timers};

const TICK: Duration = Duration::from_millis(50);

pub struct Scheduler {
    worker: usize,
    workers: usize,
    now: Instant,
    shards: SlotMap<PoolKey, Shard>,
    assignments: Assignments,
    members: SecondaryMap<BackendKey, Member>,
    timers: Timers,
    /// The backends and the pools that may have something to do.
    to_review: Worklist<BackendKey>,
    to_dispatch: Worklist<PoolKey>,
    /// Word for other workers. Unlike other actions, these can wait without going stale.
    outbox: VecDeque<Action>,
}

/// How much a poll looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// More events are at hand. A pool that is short of backends waits for them, so that convoys can form.
    Prompt,
    All,
}

impl Scheduler {
    /// For one of so many workers, with room set aside for so many clients.
    pub fn new(worker: usize, workers: usize, clients: usize, now: Instant) -> Self {
        let mut timers = Timers::default();
        timers.set(Timer::Tick, now);
        Self {
            worker,
            workers,
            now,
            shards: SlotMap::default(),
            assignments: Assignments::with_capacity(clients),
            members: SecondaryMap::new(),
            timers,
            to_review: Worklist::default(),
            to_dispatch: Worklist::default(),
            outbox: VecDeque::new(),
        }
    }

    /// Sets the time of the events that follow.
    #[inline]
    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    /// Fires the timers that have run out. If the tick is among them, returns how late it is.
    pub fn fire_timers(&mut self) -> Option<Duration> {
        let mut lateness = None;
        while let Some((timer, due)) = self.timers.pop(self.now) {
            match timer {
                Timer::Backend(backend) => self.to_review.push(backend),
                Timer::Pool(pool) => self.to_dispatch.push(pool),
                Timer::Tick => {
                    lateness = Some(self.now - due);
                    self.timers.set(Timer::Tick, self.now + TICK);
                    self.members.keys().for_each(|backend| self.to_review.push(backend));
                    for (pool, shard) in &mut self.shards {
                        shard.tick();
                        self.to_dispatch.push(pool);
                    }
                }
            }
        }
        lateness
    }

    /// When [`fire_timers`](Self::fire_timers) must next be called.
    pub fn next_deadline(&self) -> Instant {
        self.timers.next_deadline().expect("the tick is always set")
    }

    /// The next thing to do. Backends come before pools, so that those that can be freed are there to be handed out.
    #[inline]
    pub fn poll(&mut self, reach: Reach, sessions: &mut impl Sessions) -> Option<Action> {
        loop {
            if let Some(action) = self.outbox.pop_front() {
                return Some(action);
            }
            if let Some(backend) = self.to_review.pop() {
                let Some(action) = self.review(backend, sessions) else { continue };
                self.to_review.push(backend);
                return Some(action);
            }
            let pool = match reach {
                Reach::Prompt => self
                    .to_dispatch
                    .pop_last_if(|pool| !self.shards.contains_key(pool) || is_ample(&self.assignments, pool))?,
                Reach::All => self.to_dispatch.pop()?,
            };
            if let Some(action) = self.shards.contains_key(pool).then(|| self.dispatch(pool, sessions)).flatten() {
                self.to_dispatch.push(pool);
                return Some(action);
            }
        }
    }

    /// The pool and the state of a client, unless it is gone.
    #[inline]
    pub fn client(&self, client: ClientKey) -> Option<(PoolKey, ClientState)> {
        self.assignments.client(client)
    }

    pub fn waiting(&self, client: ClientKey) -> Option<&Waiting> {
        let (pool, ClientState::Waiting(waiter)) = self.client(client)? else { return None };
        Some(self.shards[pool].queue.get(waiter))
    }

    /// The line in which a client waits for a lock, whether in pgpin or in Postgres.
    pub fn line(&self, client: ClientKey) -> Option<u64> {
        if let Some(Claim::Waits(wait)) = self.waiting(client).map(|waiting| waiting.request.claim) {
            return wait.line;
        }
        match self.assignments.backend(self.client(client)?.1.backend()?) {
            BackendState::Serving(_, tenure) => tenure.line(),
            _ => None,
        }
    }

    #[inline]
    pub fn occupation(&self, backend: BackendKey) -> Occupation {
        self.assignments.occupation(backend)
    }

    #[inline]
    pub fn member(&self, backend: BackendKey) -> &Member {
        &self.members[backend]
    }

    /// The rider at this position in a convoy that has just set out, with the length of its request.
    #[inline]
    pub fn rider(&self, backend: BackendKey, position: usize) -> Option<(ClientKey, usize)> {
        let BackendState::Convoy(convoy) = self.assignments.backend(backend) else { return None };
        convoy.riders(position).next().map(|(client, _, ride)| (client, ride.len as usize))
    }

    /// Whether a backend's client has been idle for so long that whatever it may hold is about to be checked.
    pub fn is_long_idle(&self, backend: BackendKey, sessions: &impl Sessions) -> bool {
        let state = self.assignments.backend(backend);
        matches!(state, BackendState::Serving(_, tenure) if tenure.is_long_idle(sessions.backend(backend), self.now))
    }

    #[inline]
    pub fn rules(&self, pool: PoolKey) -> &Rules {
        &self.shards[pool].rules
    }

    pub fn client_count(&self, pool: PoolKey) -> usize {
        self.assignments.client_count(pool)
    }

    pub fn backends(&self, pool: PoolKey) -> &[BackendKey] {
        self.assignments.backends(pool)
    }

    pub fn waiters(&self, pool: PoolKey) -> impl Iterator<Item = &Waiting> {
        self.shards[pool].queue.all()
    }

    /// Since when the first client has waited that would take a backend now.
    pub fn waiting_since(&self, pool: PoolKey) -> Option<Instant> {
        self.shards[pool].queue.demand_since()
    }

    #[inline]
    pub fn dialling(&self, pool: PoolKey) -> usize {
        self.shards[pool].growth.dialling()
    }

    /// The pool that the clients of a replica's pool have come from.
    #[inline]
    pub fn home(&self, pool: PoolKey) -> Option<PoolKey> {
        self.shards[pool].home
    }

    /// The pool's clients that are in its replicas' pools.
    pub fn absent_count(&self, pool: PoolKey) -> usize {
        self.shards.iter().filter(|(_, shard)| shard.home == Some(pool)).map(|(it, _)| self.client_count(it)).sum()
    }

    /// The first rider of a convoy, if it has had none of its answer.
    pub fn unanswered_rider(&self, backend: BackendKey) -> Option<ClientKey> {
        let BackendState::Convoy(convoy) = self.assignments.backend(backend) else { return None };
        convoy.first().filter(|_| !convoy.is_answering())
    }

    /// How many riders have been sent again.
    pub fn reruns(&self, pool: PoolKey) -> u64 {
        self.shards[pool].convoys.reruns()
    }

    /// When one of the pool's backends on this worker last became free.
    #[inline]
    pub fn last_release(&self, pool: PoolKey) -> Instant {
        self.shards[pool].last_release
    }

    /// Whether somebody, on any worker, is waiting for one of the pool's backends to be free.
    #[inline]
    pub fn is_contended(&self, pool: PoolKey) -> bool {
        self.shards[pool].is_contended(self.worker)
    }

    #[inline]
    pub fn has_free(&self, pool: PoolKey) -> bool {
        !self.assignments.free(pool).is_empty()
    }

    /// Whether a client that asks now may have to wait until another gives a backend up.
    #[inline]
    pub fn is_starved(&self, pool: PoolKey) -> bool {
        let shard = &self.shards[pool];
        let can_grow = shard.capacity.quota.pooled() < shard.rules.size && !shard.growth.is_thwarted();
        shard.queue.demand() > 0 || !(self.has_free(pool) || can_grow)
    }

    /// The backends that the pool's lock scan asks about, and that have run nothing since it began.
    pub fn scan_subjects(&self, pool: PoolKey) -> &[BackendKey] {
        self.shards[pool].scan.subjects()
    }
}

/// Whether a pool has few clients on this worker and a backend for each, so that nobody queues and no convoy forms.
#[inline]
fn is_ample(assignments: &Assignments, pool: PoolKey) -> bool {
    assignments.client_count(pool) <= assignments.backends(pool).len().min(CROWD)
}
