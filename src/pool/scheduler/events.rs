//! What the scheduler is told. An event changes state and notes what to look at; it never acts.

use std::sync::Arc;
use std::time::Duration;

use super::shard::{PLACE_NEEDED, Shard};
use super::{Scheduler, is_ample};
use crate::pool::assignments::{BackendState, ClientState, Occupation};
use crate::pool::cleanup::Cleanup;
use crate::pool::growth::Dial;
use crate::pool::keys::{BackendKey, ClientKey, PoolKey};
use crate::pool::member::{Awaited, Blocked, Member};
use crate::pool::queue::{Admission, End, Stage, Waiting};
use crate::pool::quota::{Cap, Quota};
use crate::pool::request::{Claim, Mode, Request};
use crate::pool::rules::{Capacity, Rules};
use crate::pool::sessions::Sessions;
use crate::session::{self, AwaitedLock};

/// Postgres ignores a cancel that overtakes its statement, so none is sent this soon after a backend was handed over.
const HEAD_START: Duration = Duration::from_millis(20);
/// A pool that has left a backend free for this long gives it up to any pool that needs its place under a cap.
const UNNEEDED_AFTER: Duration = Duration::from_millis(100);

/// What is left to do for a client that has asked to cancel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cancellation {
    Nothing,
    /// Answer its request with the error. It is idle now.
    Refuse,
    /// Nothing of its own runs on this backend, so the error is for its next statement, if it has sent one.
    RefuseNext(BackendKey),
}

/// What came of asking for a place under a cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vacancy {
    /// A free backend closes now.
    Now,
    /// The next one that its client is done with closes.
    Soon,
    None,
}

/// Pools.
impl Scheduler {
    pub fn add_pool(&mut self, capacity: Arc<Capacity>) -> PoolKey {
        let pool = self.shards.insert(Shard::new(capacity, self.now));
        self.assignments.add_pool(pool);
        pool
    }

    /// It must have no client, no backend and no dial on this worker.
    pub fn remove_pool(&mut self, pool: PoolKey) {
        if let Some(shard) = self.shards.remove(pool) {
            shard.capacity.for_backends.withdraw(self.worker);
            shard.capacity.for_allowance.withdraw(self.worker);
        }
        self.assignments.remove_pool(pool);
    }

    pub fn configure(&mut self, pool: PoolKey, rules: Rules) {
        self.shards[pool].rules = rules;
        self.shards[pool].growth.forget_failure();
        self.assignments.backends(pool).iter().for_each(|&backend| self.to_review.push(backend));
        self.wake(pool);
    }

    /// Something that the workers share has changed.
    pub fn wake(&mut self, pool: PoolKey) {
        self.to_dispatch.push(pool);
    }

    /// The answer to `Action::MeasureRoom` is in the pool's quota.
    pub fn room_measured(&mut self, pool: PoolKey) {
        self.shards[pool].growth.end_measuring(self.now);
        self.wake(pool);
    }

    /// To be called now and then for each backend.
    pub fn age_holder(&mut self, backend: BackendKey) {
        if let Some(pool) = self.assignments.pool_of(backend) {
            self.members[backend].age_holder(&self.shards[pool].capacity.quota, self.now);
        }
    }

    /// Gives up a place under a cap for another pool: that of a backend which is not needed, or else of a pool that has
    /// more than its fair share.
    pub fn make_room(&mut self, asker: &Quota, cap: Cap) -> Vacancy {
        let is_rival = |quota: &Quota| !std::ptr::eq(quota, asker) && quota.shares(asker, cap);
        let is_fair = |quota: &Quota| asker.usable() == 0 || quota.usable() > asker.usable() + 1;
        let rivals = self.shards.iter().map(|(pool, shard)| (pool, &shard.capacity.quota));
        let rivals: Vec<_> = rivals.filter(|(_, it)| is_rival(it)).map(|(pool, it)| (pool, is_fair(it))).collect();
        let now = self.now;
        let free = rivals.iter().flat_map(|&(pool, is_fair)| {
            let free = self.assignments.free(pool).iter().chain(self.assignments.spare(pool));
            let free = free.map(|&backend| (self.members[backend].last_used(), backend));
            free.filter(move |&(last_used, _)| is_fair || now >= last_used + UNNEEDED_AFTER)
        });
        if let Some((_, backend)) = free.min() {
            self.retire(backend, PLACE_NEEDED);
            return Vacancy::Now;
        }
        // Nothing tells which of the busy backends will be free first.
        let mut vacancy = Vacancy::None;
        for (pool, _) in rivals.into_iter().filter(|&(_, is_fair)| is_fair) {
            if self.assignments.backends(pool).iter().any(|&it| self.members[it].holding_since().is_none()) {
                (self.shards[pool].owes_place, vacancy) = (true, Vacancy::Soon);
                self.wake(pool);
            }
        }
        vacancy
    }

    /// Another connection of this client's program has stalled the pool, so the client may pass `pool_size`.
    pub fn relieve(&mut self, client: ClientKey) {
        let Some((pool, ClientState::Waiting(waiter))) = self.client(client) else { return };
        let shard = &mut self.shards[pool];
        if shard.queue.get(waiter).request.mode != Mode::Internal {
            shard.relieved.insert(client);
        }
        if shard.queue.get(waiter).stage == Stage::Ready {
            shard.queue.advance(waiter, Stage::Relief);
            self.wake(pool);
        }
    }

    pub fn end_stall(&mut self, pool: PoolKey) {
        let Shard { relieved, queue, .. } = &mut self.shards[pool];
        let (relieved, mut next) = (std::mem::take(relieved), queue.first(Stage::Relief));
        while let Some(waiter) = next {
            next = queue.behind(waiter);
            if relieved.contains(&queue.get(waiter).client) {
                queue.advance(waiter, Stage::Ready);
            }
        }
    }
}

/// Clients.
impl Scheduler {
    pub fn add_client(&mut self, pool: PoolKey) -> ClientKey {
        self.assignments.add_client(pool)
    }

    /// The client must be idle.
    pub fn move_client(&mut self, client: ClientKey, pool: PoolKey) {
        self.assignments.move_client(client, pool);
    }

    /// With `is_polite`, what the client has sent runs to its end.
    pub fn remove_client(&mut self, client: ClientKey, is_polite: bool) {
        match self.client(client) {
            Some((_, ClientState::Attached(backend))) => {
                self.transition(backend, BackendState::Cleaning(Cleanup::after_client(is_polite, self.now)));
            }
            Some(_) => self.withdraw(client),
            None => return,
        }
        self.assignments.remove_client(client);
    }

    /// A client needs a backend. One that is waiting already keeps its turn.
    #[inline]
    pub fn request(&mut self, client: ClientKey, request: Request) {
        let Some((pool, state)) = self.client(client) else { return };
        self.to_dispatch.push(pool);
        match state {
            ClientState::Waiting(waiter) if request.claim == Claim::None => {
                return self.shards[pool].queue.amend(waiter, request);
            }
            ClientState::Idle => {}
            _ => self.withdraw(client),
        }
        let shard = &mut self.shards[pool];
        // What pgpin reads for itself is short, and others may be waiting for the answer.
        let (_own, end) = match request.mode {
            Mode::Internal => (Some(shard.capacity.own_waiters.add()), End::Front),
            _ => (None, End::Back),
        };
        let mut admission = Admission { _own, ..Admission::default() };
        let mut stage = match request.claim {
            // The statement that it would end may be what keeps the pool full.
            Claim::None if request.want.is_some_and(|want| want.signals) => Stage::Relief,
            Claim::None if shard.relieved.contains(&client) => Stage::Relief,
            Claim::None => Stage::Ready,
            Claim::Holds | Claim::Listens | Claim::Waits(_) => Stage::Allowance,
        };
        if let Claim::Waits(AwaitedLock { line: Some(line), .. }) = request.claim {
            let (ticket, is_in_front) = shard.capacity.lines.join(line, self.worker, client);
            admission.ticket = Some(ticket);
            stage = if is_in_front { stage } else { Stage::Line };
        }
        if stage == Stage::Allowance && shard.queue.len(Stage::Allowance) == 0 {
            admission.holder = shard.try_hold(self.worker, self.now);
            stage = if admission.holder.is_some() { Stage::Ready } else { stage };
        }
        let was_held = matches!(stage, Stage::Line | Stage::Allowance);
        let waiter = shard.queue.push(Waiting { client, since: self.now, stage, request, was_held }, admission, end);
        self.assignments.start_waiting(client, waiter);
    }

    /// A client that waits or rides no longer wants a backend or its answer.
    pub fn withdraw(&mut self, client: ClientKey) {
        match self.client(client) {
            Some((pool, ClientState::Waiting(waiter))) => {
                let (_, Admission { ticket, holder, .. }) = self.dequeue(pool, waiter);
                self.leave_line(pool, ticket);
                if holder.is_some() {
                    drop(holder);
                    self.offer_allowance(pool);
                }
                self.wake(pool);
            }
            Some((_, ClientState::Riding(backend))) => {
                self.assignments.make_idle(client);
                self.to_review.push(backend);
            }
            _ => {}
        }
    }

    /// A client that has just asked for a backend gets none until it is [resumed](Self::resume) or [diverted](Self::divert).
    pub fn defer(&mut self, client: ClientKey) {
        if let Some((pool, ClientState::Waiting(waiter))) = self.client(client) {
            self.shards[pool].queue.advance(waiter, Stage::Deferred);
        }
    }

    pub fn resume(&mut self, client: ClientKey) {
        let Some((pool, ClientState::Waiting(waiter))) = self.client(client) else { return };
        let shard = &mut self.shards[pool];
        if shard.queue.get(waiter).stage == Stage::Deferred {
            shard.queue.advance(waiter, if shard.relieved.contains(&client) { Stage::Relief } else { Stage::Ready });
            self.wake(pool);
        }
    }

    /// Moves a waiting client from its own pool to that of a replica, or back.
    pub fn divert(&mut self, client: ClientKey, pool: PoolKey) {
        let (Some((from, _)), Some(&Waiting { request, .. })) = (self.client(client), self.waiting(client)) else {
            return;
        };
        if self.home(from).is_none() {
            self.shards[pool].home = Some(from);
        }
        self.withdraw(client);
        self.move_client(client, pool);
        self.request(client, request);
    }

    /// The answer to `Action::Call`.
    pub fn call(&mut self, client: ClientKey) {
        let Some((pool, ClientState::Waiting(waiter))) = self.client(client) else { return };
        let Shard { queue, capacity, .. } = &mut self.shards[pool];
        let is_in_front = queue.admission(waiter).ticket.as_ref().is_some_and(|it| capacity.lines.is_in_front(it));
        if is_in_front && queue.get(waiter).stage == Stage::Line {
            queue.advance(waiter, Stage::Allowance);
            self.wake(pool);
        }
    }

    /// A cancel reaches only its own client's request, wherever that is.
    pub fn cancel(&mut self, client: ClientKey, sessions: &impl Sessions) -> Cancellation {
        let Some((_, state)) = self.client(client) else { return Cancellation::Nothing };
        let (backend, due) = match (state, state.backend().map(|backend| self.assignments.backend(backend))) {
            (ClientState::Attached(backend), Some(BackendState::Serving(_, tenure))) => {
                if !sessions.is_cancellable(backend) {
                    return Cancellation::RefuseNext(backend);
                }
                (backend, tenure.since() + HEAD_START)
            }
            (ClientState::Riding(backend), Some(BackendState::Convoy(convoy)))
                if convoy.is_answering() && convoy.first() == Some(client) =>
            {
                self.disband(backend, 1);
                (backend, self.now)
            }
            (ClientState::Idle, _) => return Cancellation::Nothing,
            _ if self.waiting(client).is_some_and(|it| it.request.want.is_none()) => return Cancellation::Nothing,
            _ => {
                self.withdraw(client);
                return Cancellation::Refuse;
            }
        };
        if !self.members[backend].is_being_cancelled() {
            self.members[backend].set_blocked(Some(Blocked::CancelDue(due)));
        }
        self.to_review.push(backend);
        Cancellation::Nothing
    }
}

/// A backend and its clients.
impl Scheduler {
    /// The backend's client has sent more. Says whether that may be passed on now; if not, it must be kept.
    #[inline]
    pub fn input_arrived(&mut self, backend: BackendKey, sessions: &impl Sessions) -> bool {
        let is_contended = self.assignments.pool_of(backend).is_some_and(|pool| self.is_contended(pool));
        let is_open = self.members[backend].blocked().is_none() && sessions.can_send(backend);
        self.to_review.push(backend);
        let Some(tenure) = self.assignments.tenure(backend) else { return false };
        let goes_on = is_open && tenure.takes_input(sessions.backend(backend), is_contended);
        if goes_on {
            tenure.note_offer()
        } else {
            tenure.note_change()
        }
        goes_on
    }

    /// The next request of the backend's client is a read of this shape.
    pub fn time_read(&mut self, backend: BackendKey, shape: u32) {
        if let Some(tenure) = self.assignments.tenure(backend) {
            tenure.time_read(shape);
        }
    }

    /// Some of the client's input has been sent.
    #[inline]
    pub fn submitted(&mut self, backend: BackendKey) {
        let Some(pool) = self.assignments.pool_of(backend) else { return };
        self.shards[pool].scan.exclude(backend);
        if let Some(tenure) = self.assignments.tenure(backend) {
            tenure.note_submit(self.now);
        }
    }

    /// The client's next statement has stopped at the gate. Says whether it may run here; if not, the client moves.
    pub fn admit(&mut self, client: ClientKey, claim: Claim) -> bool {
        let Some((pool, ClientState::Attached(backend))) = self.client(client) else { return false };
        let earlier = self.assignments.tenure(backend).and_then(|tenure| tenure.take_ticket());
        self.leave_line(pool, earlier);
        let shard = &self.shards[pool];
        let (ticket, is_in_front) = match claim {
            Claim::Waits(AwaitedLock { line: Some(line), .. }) => {
                Some(shard.capacity.lines.join(line, self.worker, client)).unzip()
            }
            _ => (None, None),
        };
        let needs_room = claim != Claim::None && self.members[backend].holding_since().is_none();
        let is_next = needs_room && is_in_front != Some(false) && shard.queue.len(Stage::Allowance) == 0;
        let holder = is_next.then(|| shard.try_hold(self.worker, self.now)).flatten();
        if is_in_front == Some(false) || (needs_room && holder.is_none()) {
            self.leave_line(pool, ticket);
            self.move_on(backend);
            return false;
        }
        if holder.is_some() {
            self.set_holder(backend, holder);
        }
        if let Some(tenure) = self.assignments.tenure(backend) {
            tenure.admit(claim, ticket);
        }
        self.to_review.push(backend);
        true
    }

    /// The client's next statement must not run on this backend, unless the client turns out to hold something there.
    pub fn move_on(&mut self, backend: BackendKey) {
        if let Some(tenure) = self.assignments.tenure(backend) {
            tenure.leave();
        }
        self.to_review.push(backend);
    }

    /// The client's next statement must wait for this.
    pub fn hold_for(&mut self, backend: BackendKey, awaited: Awaited) {
        self.members[backend].set_blocked(Some(Blocked::Awaiting(awaited, self.now)));
        self.to_review.push(backend);
    }

    /// The client's next statement must wait until the client that it signals has been looked for.
    pub fn await_lookup(&mut self, backend: BackendKey) {
        self.members[backend].set_blocked(Some(Blocked::Lookup));
    }

    /// Says whether the client's statement was still waiting for that.
    pub fn lookup_ended(&mut self, client: ClientKey, backend: BackendKey) -> bool {
        let is_attached = self.client(client).is_some_and(|(_, state)| state == ClientState::Attached(backend));
        let was_waiting = is_attached && self.members[backend].blocked() == Some(Blocked::Lookup);
        if was_waiting {
            self.members[backend].set_blocked(None);
            self.changed(backend);
        }
        was_waiting
    }

    /// The backend has said something.
    #[inline]
    pub fn heard(&mut self, backend: BackendKey) {
        if let Some(pool) = self.assignments.pool_of(backend) {
            self.shards[pool].convoys.round_trip.note_reply(backend, self.now);
        }
    }

    /// The backend may have something new to do.
    #[inline]
    pub fn changed(&mut self, backend: BackendKey) {
        if let Some(tenure) = self.assignments.tenure(backend) {
            tenure.note_change();
        } else if let Some(cleanup) = self.assignments.cleanup(backend) {
            cleanup.set_progress(None);
        }
        self.to_review.push(backend);
    }

    /// Some of the first rider's answer has come. If none had before, returns the length of the rider's request.
    #[inline]
    pub fn rider_answering(&mut self, backend: BackendKey) -> Option<usize> {
        self.assignments.convoy(backend)?.note_answering()
    }

    /// An answer of so many bytes has ended with a ReadyForQuery. If it was a rider's, that client is idle now. If it was
    /// that of a read which ran alone, returns its shape and its time.
    #[inline]
    pub fn answered(&mut self, backend: BackendKey, bytes: usize) -> Option<(u32, Duration)> {
        let pool = self.assignments.pool_of(backend)?;
        if let Occupation::Convoy(Some(first)) = self.occupation(backend) {
            self.assignments.make_idle(first);
        }
        if let Some(convoy) = self.assignments.convoy(backend) {
            self.shards[pool].convoys.advance(convoy, bytes, self.now);
            return None;
        }
        let tenure = self.assignments.tenure(backend)?;
        let (read, ticket) = (tenure.note_answer(self.now), tenure.take_ticket());
        if let Some((shape, took)) = read.filter(|_| !is_ample(&self.assignments, pool)) {
            self.shards[pool].convoys.record(shape, took, bytes);
        }
        self.leave_line(pool, ticket);
        read
    }

    /// The pool's lock scan has been answered and its subjects have been told, or it has failed.
    pub fn scan_ended(&mut self, pool: PoolKey, has_failed: bool) {
        let scan = &mut self.shards[pool].scan;
        for &subject in scan.subjects() {
            match self.assignments.tenure(subject) {
                Some(tenure) if has_failed => tenure.note_failed_scan(),
                Some(tenure) => tenure.note_change(),
                None => {}
            }
        }
        scan.end();
        // Others may have come to wait for the next one.
        self.assignments.backends(pool).iter().for_each(|&backend| self.to_review.push(backend));
    }

    /// The answer to `Action::Clean`.
    pub fn cleaned(&mut self, backend: BackendKey, progress: session::Cleanup) {
        if let Some(cleanup) = self.assignments.cleanup(backend) {
            cleanup.set_progress(Some(progress));
        }
    }

    /// The answer to `Action::Cancel`.
    pub fn cancel_ended(&mut self, backend: BackendKey, has_arrived: bool) {
        self.members[backend].set_blocked(None);
        if !has_arrived {
            self.members[backend].retire("a cancel for it may still be on its way");
        }
        self.changed(backend);
    }
}

/// A backend's arrival and departure.
impl Scheduler {
    /// The answer to `Action::Dial`. `jitter` is at most 1, and scales the backend's lifetime.
    pub fn dialled(&mut self, pool: PoolKey, dial: Dial, jitter: f64) -> BackendKey {
        let earmark = dial.client();
        let permit = self.shards[pool].growth.end_dial(dial, false, self.now);
        self.adopt(pool, Member::new(permit, earmark, jitter, self.now))
    }

    pub fn dial_failed(&mut self, pool: PoolKey, dial: Dial) {
        if let Some((pool, ClientState::Waiting(waiter))) = dial.client().and_then(|client| self.client(client)) {
            self.shards[pool].queue.admission(waiter).is_dialled = false;
        }
        drop(self.shards[pool].growth.end_dial(dial, true, self.now));
        self.wake(pool);
    }

    /// Uses the place of a backend that `Action::Replace` has had removed.
    pub fn redial(&mut self, pool: PoolKey, member: Member, client: ClientKey) -> Dial {
        self.shards[pool].growth.start_dial(member.into_permit(), Some(client))
    }

    /// Takes in a free backend from another worker.
    pub fn adopt(&mut self, pool: PoolKey, member: Member) -> BackendKey {
        let backend = self.assignments.add_backend(pool);
        self.members.insert(backend, member);
        self.to_review.push(backend);
        self.wake(pool);
        backend
    }

    /// Closes a backend: at once if it is free, else as soon as its client holds nothing.
    pub fn retire(&mut self, backend: BackendKey, reason: &'static str) {
        self.members[backend].retire(reason);
        self.to_review.push(backend);
    }

    /// Has a backend asked, once it is free, whether it holds anything.
    pub fn recheck(&mut self, backend: BackendKey) {
        self.members[backend].request_recheck();
        self.to_review.push(backend);
    }

    /// Sends the riders of a backend that is lost elsewhere. The first stays if it has had part of its answer, or if
    /// the loss may be of its making, and so `is_its_answer`.
    pub fn evacuate(&mut self, backend: BackendKey, is_its_answer: bool) {
        if let BackendState::Convoy(convoy) = self.assignments.backend(backend) {
            self.disband(backend, usize::from(is_its_answer || convoy.is_answering()));
        }
    }

    /// Its client, if it has one, becomes idle.
    pub fn remove_backend(&mut self, backend: BackendKey) -> Member {
        let pool = self.assignments.pool_of(backend).expect("a backend is removed once");
        self.transition(backend, BackendState::Returned);
        self.set_holder(backend, None);
        if self.shards[pool].scan.asker() == Some(backend) {
            self.scan_ended(pool, true);
        }
        self.shards[pool].kept.retain(|&kept| kept != backend);
        self.assignments.remove_backend(backend);
        self.wake(pool);
        self.members.remove(backend).expect("each backend is a member")
    }
}
