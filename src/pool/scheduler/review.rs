//! What a backend does next, and what goes with each change of its state.

use std::time::{Duration, Instant};

use super::Scheduler;
use super::shard::{PLACE_NEEDED, Shard};
use crate::pool::action::Action;
use crate::pool::assignments::{BackendState, ClientState, Occupation};
use crate::pool::cleanup::{self, Cleanup};
use crate::pool::convoy::Progress;
use crate::pool::keys::{BackendKey, ClientKey, PoolKey, WaiterKey};
use crate::pool::lines::Ticket;
use crate::pool::member::{Awaited, Blocked, CloseReason};
use crate::pool::queue::{Admission, End, Stage, Waiting};
use crate::pool::quota::{Holder, Place};
use crate::pool::request::Mode;
use crate::pool::sessions::Sessions;
use crate::pool::tenure::{Pressure, Step, Tenure};
use crate::pool::timers::Timer;
use crate::session::Pins;
use crate::sql::Effects;

/// How often a wait for the catalog or for endings is checked at first.
const POLL: Duration = Duration::from_micros(200);
/// How long a statement waits for the catalog.
const CATALOG_LIMIT: Duration = Duration::from_secs(3);

impl Scheduler {
    #[inline]
    pub(super) fn review(&mut self, backend: BackendKey, sessions: &mut impl Sessions) -> Option<Action> {
        let pool = self.assignments.pool_of(backend)?;
        let action = match self.assignments.backend(backend) {
            BackendState::Returned | BackendState::Free | BackendState::Spare => {
                self.review_free(pool, backend, sessions)
            }
            &BackendState::Serving(client, _) => self.review_serving(pool, client, backend, sessions),
            BackendState::Convoy(_) => self.review_convoy(pool, backend, sessions),
            BackendState::Cleaning(_) => self.review_cleaning(backend, sessions),
        };
        action.or_else(|| self.review_ending(pool, backend, sessions))
    }

    /// An ending that was answered early waits for a statement to go with, if one is about to come.
    #[inline]
    fn review_ending(&mut self, pool: PoolKey, backend: BackendKey, sessions: &impl Sessions) -> Option<Action> {
        let due = sessions.backend(backend).ending_due()?;
        let is_wanted = self.shards[pool].queue.demand() > 0 || self.occupation(backend) != Occupation::Free;
        match self.members[backend].blocked() {
            Some(Blocked::CancelSent) => None,
            _ if is_wanted && self.now < due => self.review_at(backend, Some(due)),
            _ => Some(Action::End(backend)),
        }
    }

    /// A backend that holds nothing goes to the pool, unless its time is up.
    #[inline]
    fn review_free(&mut self, pool: PoolKey, backend: BackendKey, sessions: &impl Sessions) -> Option<Action> {
        let is_returned = matches!(self.assignments.backend(backend), BackendState::Returned);
        if is_returned {
            self.set_holder(backend, None);
            self.shards[pool].last_release = self.now;
            if self.shards[pool].owes_place && self.members[backend].has_served() {
                self.shards.values_mut().for_each(|shard| shard.owes_place = false);
                self.members[backend].retire(PLACE_NEEDED);
            }
        }
        let (shard, member, core) = (&self.shards[pool], &mut self.members[backend], sessions.backend(backend));
        let (rules, quota) = (&shard.rules, &shard.capacity.quota);
        let reason = if core.is_spoiled() || core.is_in_transaction() {
            Some(CloseReason::Other("it is unfit for another client"))
        } else if sessions.is_outdated(backend) {
            Some(CloseReason::Other("outdated"))
        } else {
            member.reason_to_close(rules, quota, shard.is_wanted(self.worker), self.now)
        };
        let reason = reason.or_else(|| (!is_returned).then(|| member.reason_to_expire(rules, quota, self.now))?);
        let heir = member.take_earmark().and_then(|client| match self.assignments.client(client)? {
            (own, ClientState::Waiting(waiter)) if own == pool => Some(waiter),
            _ => None,
        });
        let heir = heir.filter(|&waiter| std::mem::take(&mut self.shards[pool].queue.admission(waiter).is_dialled));
        if let Some(reason) = reason {
            return Some(Action::Close(backend, reason));
        }
        if let Some(waiter) = heir {
            return Some(self.attach(pool, waiter, backend));
        }
        let member = &mut self.members[backend];
        if member.take_recheck() {
            self.transition(backend, BackendState::Cleaning(Cleanup::after_recheck(self.now)));
            return Some(Action::Recheck(backend));
        }
        let has_joined = !member.is_in_pool() && self.shards[pool].capacity.quota.join_pool(member.permit());
        if is_returned || has_joined {
            self.assignments.set(backend, if member.is_in_pool() { BackendState::Free } else { BackendState::Spare });
            self.to_dispatch.push(pool);
        }
        None
    }

    #[inline]
    fn review_serving(
        &mut self,
        pool: PoolKey,
        client: ClientKey,
        backend: BackendKey,
        sessions: &mut impl Sessions,
    ) -> Option<Action> {
        let is_contended = self.is_contended(pool);
        self.count_holder(pool, backend, is_contended, sessions);
        if let Some(outcome) = self.review_blocked(backend, sessions) {
            return outcome;
        }
        if !sessions.backend(backend).is_drained() && !sessions.has_input(client) {
            return None;
        }
        let shard = &mut self.shards[pool];
        let (is_retired, is_counted) =
            (self.members[backend].is_retired(), self.members[backend].holding_since().is_some());
        let is_needed_for_catalog = is_contended && shard.capacity.own_waiters.get() > 0;
        let pressure = Pressure {
            is_contended,
            is_retired,
            is_counted,
            ask_always: shard.rules.ask_always,
            is_needed_for_catalog,
        };
        let (step, goes_on) =
            self.assignments.tenure(backend)?.next_step((client, backend), pressure, sessions, self.now);
        let due = match step {
            Step::Begin if !goes_on => return Some(Action::Begin(client, backend)),
            Step::Check => {
                shard.scan.exclude(backend);
                return Some(Action::Check(client, backend));
            }
            Step::RefreshCatalog => return Some(Action::RefreshCatalog(backend)),
            Step::Resolve => return Some(Action::Resolve(client, backend)),
            Step::Release { lingered_for_sequences } => {
                let lingered_in_vain = lingered_for_sequences && shard.queue.demand() > 0;
                self.transition(backend, BackendState::Returned);
                return Some(Action::Release { client, backend, lingered_in_vain });
            }
            Step::Scan { .. } if shard.scan.asker().is_some() => None,
            Step::Scan { due, may_be_back } => {
                if self.now >= due || !(may_be_back || self.scan_would_miss_many(pool, sessions)) {
                    return Some(self.start_scan(pool, backend, sessions));
                }
                Some(due)
            }
            Step::AwaitCatalog(since) => Some(self.next_poll(since)),
            Step::Wait(due) => due,
            Step::Keep if !shard.kept.contains(&backend) => {
                shard.kept.push(backend);
                None
            }
            Step::Keep | Step::Submit | Step::Begin => None,
        };
        if goes_on {
            self.assignments.tenure(backend)?.note_offer();
            return Some(Action::Submit(client, backend));
        }
        self.review_at(backend, due)
    }

    #[inline]
    fn review_convoy(&mut self, pool: PoolKey, backend: BackendKey, sessions: &impl Sessions) -> Option<Action> {
        if let Some(outcome) = self.review_blocked(backend, sessions) {
            return outcome;
        }
        let BackendState::Convoy(convoy) = self.assignments.backend(backend) else { return None };
        if convoy.is_over() {
            self.transition(backend, BackendState::Returned);
            return Some(Action::EndConvoy(backend));
        } else if convoy.riders(0).next().is_none() {
            self.transition(backend, BackendState::Cleaning(Cleanup::after_client(false, self.now)));
        } else if convoy.riders(1).next().is_some() {
            let Shard { convoys, capacity, queue, .. } = &mut self.shards[pool];
            let idle =
                || (self.assignments.free(pool).len() + capacity.quota.vacancies()).saturating_sub(queue.demand());
            match convoys.check(convoy, idle, self.now) {
                Progress::CheckAt(due) => return self.review_at(backend, Some(due)),
                Progress::Disband(from) => self.disband(backend, from),
            }
        }
        None
    }

    fn review_cleaning(&mut self, backend: BackendKey, sessions: &impl Sessions) -> Option<Action> {
        let can_send = self.members[backend].blocked().is_none() && sessions.can_send(backend);
        match self.assignments.cleanup(backend)?.next_step(sessions.backend(backend), can_send, self.now) {
            cleanup::Step::Clean { is_first } => Some(Action::Clean { backend, is_first }),
            cleanup::Step::Cancel => {
                self.members[backend].set_blocked(Some(Blocked::CancelSent));
                Some(Action::Cancel(backend))
            }
            cleanup::Step::Done => {
                self.transition(backend, BackendState::Returned);
                None
            }
            cleanup::Step::Fail(reason) => Some(Action::Abandon(backend, reason)),
            cleanup::Step::Wait(due) => self.review_at(backend, due),
        }
    }

    /// What comes of the review, if the backend is blocked.
    #[inline]
    fn review_blocked(&mut self, backend: BackendKey, sessions: &impl Sessions) -> Option<Option<Action>> {
        let (blocked, action) = match self.members[backend].blocked()? {
            Blocked::CancelSent | Blocked::Lookup => return Some(None),
            Blocked::CancelDue(_) if !sessions.is_cancellable(backend) => (None, None),
            Blocked::CancelDue(due) if self.now < due => return Some(self.review_at(backend, Some(due))),
            Blocked::CancelDue(_) => (Some(Blocked::CancelSent), Some(Action::Cancel(backend))),
            Blocked::Awaiting(awaited, since) => {
                let is_over = match awaited {
                    Awaited::Catalog => self.now >= since + CATALOG_LIMIT || sessions.has_refreshed_catalog(backend),
                    Awaited::Endings => sessions.are_endings_complete(),
                };
                if !is_over {
                    return Some(self.review_at(backend, Some(self.next_poll(since))));
                }
                self.assignments.tenure(backend)?.note_change();
                (None, (awaited == Awaited::Catalog).then_some(Action::Pass(backend)))
            }
        };
        self.members[backend].set_blocked(blocked);
        action.map(Some)
    }

    #[inline]
    fn review_at(&mut self, backend: BackendKey, due: Option<Instant>) -> Option<Action> {
        self.timers.set(Timer::Backend(backend), due?);
        None
    }

    fn next_poll(&self, since: Instant) -> Instant {
        self.now + (self.now.saturating_duration_since(since) / 8).max(POLL)
    }

    fn awaits_scan(&self, backend: BackendKey, sessions: &impl Sessions) -> bool {
        let state = self.assignments.backend(backend);
        matches!(state, BackendState::Serving(_, tenure) if tenure.awaits_scan(sessions.backend(backend)))
    }

    /// Whether more than a quarter of those that one scan could serve are still running, and so will need another.
    fn scan_would_miss_many(&self, pool: PoolKey, sessions: &impl Sessions) -> bool {
        let backends = || self.assignments.backends(pool).iter().copied();
        let may_join = |&it: &_| sessions.backend(it).effects_in_flight().intersects(Effects::LOCK | Effects::UNLOCK);
        backends().filter(may_join).count() > backends().filter(|&it| self.awaits_scan(it, sessions)).count() / 3
    }

    fn start_scan(&mut self, pool: PoolKey, asker: BackendKey, sessions: &impl Sessions) -> Action {
        let mut scan = std::mem::take(&mut self.shards[pool].scan);
        let backends = self.assignments.backends(pool).iter().copied();
        scan.start(
            asker,
            backends.filter(|&it| self.awaits_scan(it, sessions) && sessions.are_on_one_server([asker, it])),
        );
        self.shards[pool].scan = scan;
        Action::ScanLocks(asker)
    }

    /// Keeps the count of holders, and a client's place in a lock's line, in step with what its backend is doing.
    #[inline]
    fn count_holder(&mut self, pool: PoolKey, backend: BackendKey, is_contended: bool, sessions: &impl Sessions) {
        let (core, Some(tenure)) = (sessions.backend(backend), self.assignments.tenure(backend)) else { return };
        let holds = tenure.has_claim(core)
            || core.effects_in_flight().contains(Effects::WAIT)
            || !(core.likely_pins() - Pins::TRANSACTION).is_empty()
            || core.awaits_listening_connection()
            || tenure.is_starting_to_listen(core);
        if tenure.has_spent_ticket(core) {
            let ticket = tenure.take_ticket();
            self.leave_line(pool, ticket);
        }
        if holds != self.members[backend].holding_since().is_some() {
            self.set_holder(backend, holds.then(|| self.shards[pool].capacity.quota.hold()));
        }
        if holds && is_contended && self.members[backend].is_in_pool() {
            // It may be able to leave the pool now.
            self.to_dispatch.push(pool);
        }
    }

    #[inline]
    pub(super) fn set_holder(&mut self, backend: BackendKey, holder: Option<Holder>) {
        let member = &mut self.members[backend];
        let (did_hold, holds) = (member.holding_since().is_some(), holder.is_some());
        let Some(pool) = self.assignments.pool_of(backend).filter(|_| did_hold || holds) else { return };
        member.set_holder(holder, self.now);
        let inside = &mut self.shards[pool].holders_inside;
        inside.retain(|&other| other != backend);
        inside.extend((holds && member.place() != Place::Allowance).then_some(backend));
        if !holds {
            self.offer_allowance(pool);
        }
    }

    /// There is one holder fewer.
    pub(super) fn offer_allowance(&mut self, pool: PoolKey) {
        let shard = &self.shards[pool];
        if shard.queue.len(Stage::Allowance) > 0 {
            self.to_dispatch.push(pool);
        }
        if shard.capacity.for_allowance.is_wanted_elsewhere(self.worker) {
            self.outbox.push_back(Action::WakeWorkers(pool));
        }
    }

    #[inline]
    pub(super) fn leave_line(&mut self, pool: PoolKey, ticket: Option<Ticket>) {
        match ticket.and_then(|ticket| self.shards[pool].capacity.lines.leave(ticket)) {
            Some((worker, client)) if worker == self.worker => self.call(client),
            Some((worker, client)) => self.outbox.push_back(Action::Call(worker, client)),
            None => {}
        }
    }

    #[inline]
    pub(super) fn dequeue(&mut self, pool: PoolKey, waiter: WaiterKey) -> (Waiting, Admission) {
        let (waiting, admission) = self.shards[pool].queue.remove(waiter);
        self.assignments.make_idle(waiting.client);
        (waiting, admission)
    }

    /// Gives a free backend to a waiter.
    #[inline]
    pub(super) fn attach(&mut self, pool: PoolKey, waiter: WaiterKey, backend: BackendKey) -> Action {
        let (Waiting { client, request, was_held, .. }, admission) = self.dequeue(pool, waiter);
        self.transition(backend, BackendState::Serving(client, Tenure::new(&request, admission.ticket, self.now)));
        self.set_holder(backend, admission.holder);
        Action::Attach { client, backend, request, has_awaited_lock: was_held }
    }

    /// Puts the riders from this position on back at the head of the queue, to run again.
    pub(super) fn disband(&mut self, backend: BackendKey, from: usize) {
        let Some(pool) = self.assignments.pool_of(backend) else { return };
        while let Some((client, &request, _)) =
            self.assignments.convoy(backend).and_then(|it| it.riders(from).next_back())
        {
            self.assignments.make_idle(client);
            let shard = &mut self.shards[pool];
            let since = shard.queue.first_since(Stage::Ready).unwrap_or(self.now);
            let waiting = Waiting { client, since, stage: Stage::Ready, request, was_held: false };
            self.assignments.start_waiting(client, shard.queue.push(waiting, Admission::default(), End::Front));
            shard.convoys.note_rerun();
        }
        self.to_review.push(backend);
        self.to_dispatch.push(pool);
    }

    /// Changes a backend's state, and winds up the old one.
    #[inline]
    pub(super) fn transition(&mut self, backend: BackendKey, state: BackendState) {
        let Some(pool) = self.assignments.pool_of(backend) else { return };
        self.to_review.push(backend);
        let member = &mut self.members[backend];
        if member.blocked().is_some_and(|blocked| blocked != Blocked::CancelSent) {
            member.set_blocked(None);
        }
        match self.assignments.set(backend, state) {
            BackendState::Serving(_, mut tenure) => {
                if tenure.mode() != Mode::Internal {
                    member.note_use(self.now);
                }
                self.shards[pool].scan.exclude(backend);
                self.leave_line(pool, tenure.take_ticket());
            }
            BackendState::Convoy(convoy) => {
                member.note_use(self.now);
                self.shards[pool].convoys.end(convoy);
            }
            _ => {}
        }
    }
}
