//! Who gets the next backend.
//!
//! 1. Clients whose statements would pin are let into the queue while the holders leave a backend for transactions.
//! 2. A free backend goes to another worker whose client has waited longer, else to the first client that it fits.
//! 3. With none free, backends that clients keep without need are taken back.
//! 4. If clients still wait, pinned backends leave for the allowance, and the pool dials or asks others for a backend.

use std::time::{Duration, Instant};

use super::Scheduler;
use crate::config::Convoys;
use crate::pool::action::Action;
use crate::pool::assignments::{BackendState, ClientState};
use crate::pool::convoy::Boarding;
use crate::pool::keys::{BackendKey, PoolKey, WaiterKey};
use crate::pool::member::CloseReason;
use crate::pool::queue::{Stage, Waiting};
use crate::pool::quota::{Cap, Place};
use crate::pool::sessions::Sessions;
use crate::pool::timers::Timer;
use crate::session::{Fit, Pins};
use crate::sql::Effects;

/// A pin that is younger causes no dial.
const PIN_AGE: Duration = Duration::from_millis(10);
/// How long a client that no free backend fits waits for a busy one, before a free one is replaced.
const FIT_WAIT: Duration = Duration::from_millis(5);
/// How many such clients are considered for each free backend.
const UNFIT_HORIZON: usize = 32;
/// How long a `lastval` or a `currval` waits for the busy backend that has its value. On any other it fails.
const SEQUENCE_WAIT: Duration = Duration::from_millis(250);

impl Scheduler {
    #[inline]
    pub(super) fn dispatch(&mut self, pool: PoolKey, sessions: &mut impl Sessions) -> Option<Action> {
        if let Some(action) = self.admit_holders(pool) {
            return Some(action);
        }
        let shard = &self.shards[pool];
        let is_open = !shard.rules.paused;
        if is_open && shard.is_wanted(self.worker) {
            let action = self.use_spare(pool, sessions).or_else(|| self.hand_out(pool, sessions));
            if action.is_some() {
                return action;
            }
        }
        let shard = &mut self.shards[pool];
        if !shard.kept.is_empty() && shard.is_contended(self.worker) {
            shard.kept.drain(..).for_each(|backend| self.to_review.push(backend));
            self.to_dispatch.push(pool);
            return None;
        }
        is_open.then(|| self.grow(pool, sessions))?
    }

    /// Clients take their turns for the allowance across workers: each worker says how long its first has waited.
    #[inline]
    fn admit_holders(&mut self, pool: PoolKey) -> Option<Action> {
        let shard = &mut self.shards[pool];
        while let Some(waiter) = shard.queue.first(Stage::Allowance) {
            let Some(holder) = shard.try_hold(self.worker, shard.queue.get(waiter).since) else { break };
            shard.queue.admission(waiter).holder = Some(holder);
            shard.queue.advance(waiter, Stage::Ready);
        }
        let first = shard.queue.first_since(Stage::Allowance);
        if self.workers > 1 && std::mem::replace(&mut shard.published, first) != first {
            match first {
                Some(since) => shard.capacity.for_allowance.publish(self.worker, 1, since),
                None => shard.capacity.for_allowance.withdraw(self.worker),
            }
            return Some(Action::WakeWorkers(pool));
        }
        // The first holder has it measured too, so that the allowance is known before it is needed.
        let needs_room = first.is_some() || (!shard.holders_inside.is_empty() && !shard.growth.has_measured());
        let measures = needs_room && shard.rules.measures_room && shard.growth.start_measuring(self.now);
        measures.then_some(Action::MeasureRoom(pool))
    }

    /// With no free backend, brings a spare one into the pool, in the place of one that is pinned if need be.
    #[inline]
    fn use_spare(&mut self, pool: PoolKey, sessions: &impl Sessions) -> Option<Action> {
        let spares = if self.has_free(pool) { &[] } else { self.assignments.spare(pool) };
        let &spare = spares.iter().max_by_key(|&&spare| self.members[spare].place() == Place::Allowance)?;
        let capacity = &self.shards[pool].capacity;
        if !capacity.quota.join_pool(self.members[spare].permit()) {
            if self.members[spare].place() != Place::Allowance {
                return None;
            }
            let Some(at) = self.first_pinned(pool, sessions) else {
                // Another worker may have a pinned backend in the pool.
                let quota = &capacity.quota;
                let is_useful = self.shards[pool].holders_inside.is_empty()
                    && quota.holders() + self.assignments.spare(pool).len() > quota.pinned();
                let recipient = is_useful.then(|| capacity.for_backends.recipient(self.worker, None))?;
                return recipient.map(|worker| Action::Transfer(spare, worker));
            };
            let pinned = self.shards[pool].holders_inside.remove(at);
            let [pinned, spare] = self.members.get_disjoint_mut([pinned, spare])?;
            pinned.permit().swap_places(spare.permit());
        }
        // The pinned one may have had the place of a relief backend.
        if self.members[spare].is_in_pool() {
            self.assignments.set(spare, BackendState::Free);
        }
        None
    }

    /// The position in `holders_inside` of the first backend that is known to hold something, or waits for a lock, the
    /// listening connection or a lock scan. The more of them can await one scan, the less it costs each.
    fn first_pinned(&self, pool: PoolKey, sessions: &impl Sessions) -> Option<usize> {
        self.shards[pool].holders_inside.iter().map(|&backend| sessions.backend(backend)).position(|core| {
            core.effects_in_flight().contains(Effects::WAIT)
                || !(core.pins() - Pins::TRANSACTION).is_empty()
                || core.awaits_listening_connection()
                || core.doubts_only_locks()
        })
    }

    #[inline]
    fn hand_out(&mut self, pool: PoolKey, sessions: &mut impl Sessions) -> Option<Action> {
        let shard = &self.shards[pool];
        if let Some(&oldest) = self.assignments.free(pool).first()
            && shard.capacity.for_backends.is_wanted_elsewhere(self.worker)
            && let Some(worker) = shard.capacity.for_backends.recipient(self.worker, shard.queue.demand_since())
        {
            return Some(Action::Transfer(oldest, worker));
        }
        for stage in [Stage::Relief, Stage::Unfit] {
            let mut next = self.shards[pool].queue.first(stage);
            for _ in 0..UNFIT_HORIZON {
                let Some(waiter) = next else { break };
                next = self.shards[pool].queue.behind(waiter);
                if let Some(action) = self.serve_apart(pool, waiter, sessions) {
                    return Some(action);
                }
            }
        }
        while self.has_free(pool) {
            let waiter = self.shards[pool].queue.first(Stage::Ready)?;
            match self.best_of(pool, self.assignments.free(pool).iter().copied(), waiter, sessions) {
                Some(backend) => return self.serve(pool, waiter, backend, sessions),
                None => {
                    self.shards[pool].queue.advance(waiter, Stage::Unfit);
                    self.to_dispatch.push(pool);
                }
            }
        }
        None
    }

    /// The backend that fits a waiter best: of equals the latest, unless each needs a replay. Then it is the one that
    /// has been idle longest, as that is the least likely to be missed.
    #[inline]
    fn best_of(
        &self,
        pool: PoolKey,
        backends: impl DoubleEndedIterator<Item = BackendKey>,
        waiter: WaiterKey,
        sessions: &mut impl Sessions,
    ) -> Option<BackendKey> {
        let &Waiting { client, request, .. } = self.shards[pool].queue.get(waiter);
        let want = request.want.map(|want| sessions.want(client, Some(want)));
        let (goal, mut best) = (sessions.best_fit(client), (Fit::Unfit, None));
        for backend in backends.rev() {
            match sessions.fit(backend, client, want.as_ref()) {
                fit if fit >= goal => return Some(backend),
                fit if fit > best.0 || (fit == Fit::Usable && fit == best.0) => best = (fit, Some(backend)),
                _ => {}
            }
        }
        best.1.filter(|_| self.awaits_sequences(pool, waiter, sessions).is_none())
    }

    /// Until when a request that only reads sequence state should wait for the backend that still has its client's.
    #[inline]
    fn awaits_sequences(&self, pool: PoolKey, waiter: WaiterKey, sessions: &impl Sessions) -> Option<Instant> {
        let &Waiting { client, request, since, .. } = self.shards[pool].queue.get(waiter);
        let want =
            request.want.filter(|want| want.effects & (Effects::LASTVAL | Effects::NEXTVAL) == Effects::LASTVAL)?;
        let is_own = |&backend: &BackendKey| sessions.fit(backend, client, Some(&want)) == Fit::Own;
        Some(since + SEQUENCE_WAIT).filter(|&due| self.now < due && self.assignments.backends(pool).iter().any(is_own))
    }

    /// Gives a free backend to the head of the queue, and to others that can share its write if that is worth it.
    #[inline]
    fn serve(
        &mut self,
        pool: PoolKey,
        waiter: WaiterKey,
        backend: BackendKey,
        sessions: &mut impl Sessions,
    ) -> Option<Action> {
        if sessions.is_outdated(backend) {
            return Some(Action::Close(backend, CloseReason::Other("outdated")));
        }
        let (shard, free) = (&mut self.shards[pool], self.assignments.free(pool).len());
        let is_forced = shard.rules.convoys == Convoys::Forced;
        let may_ride = shard.queue.get(waiter).stage == Stage::Ready && shard.rules.convoys != Convoys::Off;
        let taken = self.assignments.backends(pool).len() - free - self.assignments.spare(pool).len();
        let busy = taken.saturating_sub(shard.capacity.quota.holders());
        if !may_ride || !(is_forced || shard.convoys.is_short(shard.queue.len(Stage::Ready), free, busy)) {
            return Some(self.attach(pool, waiter, backend));
        }
        let could_ride = shard.queue.get(waiter).request.want.is_some_and(|want| want.ride.is_some());
        if could_ride
            && sessions.backend(backend).is_at_rest()
            && shard.convoys.round_trip.start_ping(backend, self.now)
        {
            return Some(Action::Ping(backend));
        }
        sessions.observe_catalog(pool);
        match shard.convoys.board(&shard.queue, (backend, free), is_forced, sessions, self.now) {
            Boarding::Alone => Some(self.attach(pool, waiter, backend)),
            Boarding::Later(due) => self.dispatch_at(pool, Some(due)),
            Boarding::Together(convoy) => {
                for (client, ..) in convoy.riders(0) {
                    if let Some((_, ClientState::Waiting(waiter))) = self.client(client) {
                        self.dequeue(pool, waiter);
                    }
                }
                self.transition(backend, BackendState::Convoy(convoy));
                Some(Action::Board(backend))
            }
        }
    }

    /// Serves a client that waits outside the main queue, with a backend that is opened for it alone if need be.
    fn serve_apart(&mut self, pool: PoolKey, waiter: WaiterKey, sessions: &mut impl Sessions) -> Option<Action> {
        let &Waiting { client, since, stage, .. } = self.shards[pool].queue.get(waiter);
        let free = self.assignments.free(pool);
        let is_for_relief = |spare: &_| stage == Stage::Relief && self.members[*spare].place() == Place::Relief;
        let usable = self.assignments.spare(pool).iter().copied().filter(is_for_relief).chain(free.iter().copied());
        let oldest = usable.clone().next();
        if let Some(backend) = oldest.and_then(|_| self.best_of(pool, usable, waiter, sessions)) {
            return self.serve(pool, waiter, backend, sessions);
        }
        if let Some(due) = self.awaits_sequences(pool, waiter, sessions) {
            return self.dispatch_at(pool, Some(due));
        }
        let shard = &mut self.shards[pool];
        if shard.queue.admission(waiter).is_dialled {
            return None;
        }
        if let Err(due) = shard.growth.may_dial(self.now) {
            return self.dispatch_at(pool, due);
        }
        let quota = &shard.capacity.quota;
        let permit =
            quota.permit(false).ok().or_else(|| (stage == Stage::Relief).then(|| quota.relief_permit().ok())?);
        let action = match (permit, oldest) {
            (Some(permit), _) => Action::Dial(pool, shard.growth.start_dial(permit, Some(client))),
            (None, Some(_)) if self.now < since + FIT_WAIT && free.len() < quota.pooled() => {
                return self.dispatch_at(pool, Some(since + FIT_WAIT));
            }
            (None, Some(oldest)) => Action::Replace(oldest, client),
            (None, None) => return None,
        };
        shard.queue.admission(waiter).is_dialled = true;
        Some(action)
    }

    /// Gets more backends for the clients that are still waiting.
    #[inline]
    fn grow(&mut self, pool: PoolKey, sessions: &impl Sessions) -> Option<Action> {
        let is_exhausted = !self.has_free(pool);
        let shard = &mut self.shards[pool];
        let demand = if is_exhausted { shard.queue.demand() } else { 0 };
        let short = demand.saturating_sub(shard.growth.dialling());
        if demand == 0 && shard.growth.stop_asking() {
            shard.capacity.for_backends.withdraw(self.worker);
        }
        if is_exhausted && !shard.holders_inside.is_empty() {
            let wanted = short + usize::from(shard.capacity.for_backends.is_wanted_elsewhere(self.worker));
            if let Some(action) = self.move_pins_out(pool, wanted, sessions) {
                return Some(action);
            }
        }
        let shard = &mut self.shards[pool];
        let (rules, quota) = (&shard.rules, &shard.capacity.quota);
        let Some(since) = (demand > 0).then(|| shard.queue.demand_since()).flatten() else {
            let is_low = self.worker == 0 && quota.pooled() < rules.min_size && shard.growth.dialling() == 0;
            let permit = (is_low && shard.growth.may_dial(self.now).is_ok()).then(|| quota.permit(false).ok())??;
            return Some(Action::Dial(pool, shard.growth.start_dial(permit, None)));
        };
        if short == 0 {
            // The dials may hang while another worker has a backend free.
            return self.ask_others(pool, demand, since, None);
        }
        let with_reserve = rules.reserve_size > 0 && self.now >= since + rules.reserve_timeout;
        let mut cap = None;
        if quota.pooled() < rules.size || with_reserve {
            match shard.growth.may_dial(self.now).map(|()| quota.permit(with_reserve)) {
                Ok(Ok(permit)) => return Some(Action::Dial(pool, shard.growth.start_dial(permit, None))),
                Ok(Err(full)) => cap = full,
                Err(due) => _ = self.dispatch_at(pool, due),
            }
        }
        let shard = &self.shards[pool];
        if cap.is_none() && shard.queue.len(Stage::Relief) > 0 {
            cap = shard.capacity.quota.relief_permit().err().flatten();
        }
        self.ask_others(pool, short, since, cap)
    }

    /// Moves pinned backends to the allowance, until the pool has so many vacancies.
    fn move_pins_out(&mut self, pool: PoolKey, wanted: usize, sessions: &impl Sessions) -> Option<Action> {
        while self.shards[pool].capacity.quota.vacancies() < wanted {
            let at = self.first_pinned(pool, sessions)?;
            let shard = &mut self.shards[pool];
            let member = &mut self.members[shard.holders_inside[at]];
            let mut since = member.holding_since()?;
            if sessions.backend(shard.holders_inside[at]).doubts_only_locks() {
                // Such pins are brief, so what counts is how long they have kept others waiting.
                since = shard.queue.demand_since().map_or(since, |waiting| since.min(waiting));
            }
            let due = since + PIN_AGE;
            if self.now < due {
                return self.dispatch_at(pool, Some(due));
            }
            if shard.rules.measures_room && !shard.growth.knows_room(self.now) {
                return shard.growth.start_measuring(self.now).then_some(Action::MeasureRoom(pool));
            }
            if !shard.capacity.quota.leave_pool(member.permit()) {
                break;
            }
            shard.holders_inside.remove(at);
            if shard.capacity.for_backends.is_wanted_elsewhere(self.worker) {
                self.outbox.push_back(Action::WakeWorkers(pool));
            }
        }
        None
    }

    /// Asks the other workers for backends, and the other pools for a place under the cap that is full.
    #[inline]
    fn ask_others(&mut self, pool: PoolKey, short: usize, since: Instant, cap: Option<Cap>) -> Option<Action> {
        if self.workers == 1 && cap.is_none() {
            return None;
        }
        let shard = &mut self.shards[pool];
        let due = shard.growth.next_ask(since, !self.assignments.backends(pool).is_empty());
        if self.now < due {
            return self.dispatch_at(pool, Some(due));
        }
        shard.growth.note_ask(self.now - since, cap.is_some(), self.now);
        shard.capacity.for_backends.publish(self.worker, short.min(1 + shard.rules.size / 4), since);
        Some(cap.map_or(Action::WakeWorkers(pool), |cap| Action::MakeRoom(pool, cap)))
    }

    #[inline]
    fn dispatch_at(&mut self, pool: PoolKey, due: Option<Instant>) -> Option<Action> {
        self.timers.set(Timer::Pool(pool), due?);
        None
    }
}
