//! Sending reads to replicas: which one, the wait until it is fresh enough, and the way back if it fails.
//!
//! A read that goes to a replica takes its client to that replica's pool, for that one request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::host::Relay;
use super::pools::Pools;
use super::reading::{Detour, Reading};
use crate::pool::{ClientKey, PoolKey, Stage};
use crate::server::relay::{Attempt, Candidate, Loss};
use crate::server::replicas::Work;
use crate::server::{ReplicaSet, Shared, Stay, errors};
use crate::session::Pins;
use crate::upstream::Verdict;

/// How long a read waits for a replica to catch up, beyond the round trips: this, and a quarter of what it will take itself.
const PATIENCE: Duration = Duration::from_millis(5);
const MAX_PATIENCE: Duration = Duration::from_millis(50);
/// A read that has waited this long for a replica's backend goes to the primary.
const QUEUE_LIMIT: Duration = Duration::from_secs(1);
/// So does one that is this overdue, on a replica that lags by as much.
const STUCK_AFTER: Duration = Duration::from_secs(1);
/// For this long after a failed dial, a replica gets only the reads that it has free backends for.
const DIAL_PAUSE: Duration = Duration::from_secs(1);

pub struct Router {
    shared: Arc<Shared>,
    worker: usize,
    /// The clients whose reads wait for a replica to be fresh enough, and when the first stops waiting.
    waiting: Vec<ClientKey>,
    deadline: Option<Instant>,
    /// Replicas with equal work take turns.
    turn: usize,
}

impl Router {
    pub fn new(shared: Arc<Shared>, worker: usize) -> Self {
        Self { shared, worker, waiting: Vec::new(), deadline: None, turn: 0 }
    }

    /// When [`resume`](Self::resume) must next be called.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Decides on a read that has just joined its pool's queue.
    pub fn route(&mut self, relay: &mut Relay, pools: &mut Pools, key: ClientKey, read: Candidate) {
        if relay.scheduler().waiting(key).is_none() || relay.end_if_objectionable(key) {
            return;
        }
        match self.choose(relay, pools, key, read) {
            Ok(detour) => {
                relay.scheduler_mut().defer(key);
                let Some(client) = relay.client_mut(key) else { return };
                client.info.reading.get_or_insert_default().detour = Some(detour);
                if self.keeps_waiting(relay, pools, key) {
                    self.waiting.push(key);
                }
            }
            Err(why) => relay.stay(key, why),
        }
    }

    /// There is news of the replicas, or a wait has run out.
    pub fn resume(&mut self, relay: &mut Relay, pools: &mut Pools) {
        let mut waiting = std::mem::take(&mut self.waiting);
        self.deadline = None;
        waiting.retain(|&key| self.keeps_waiting(relay, pools, key));
        self.waiting = waiting;
    }

    /// The replica with the least work, among those that are fresh enough or can be expected to be.
    fn choose(
        &mut self,
        relay: &mut Relay,
        pools: &mut Pools,
        key: ClientKey,
        read: Candidate,
    ) -> Result<Detour, Stay> {
        let home = relay.client(key).ok_or(Stay::Unavailable)?.pool();
        let set = relay.context(home).source.pool.replicas().filter(|_| !relay.scheduler().rules(home).paused);
        let set = set.ok_or(Stay::Unavailable)?;
        // The relay's time may be from before the read was sent.
        let now = Instant::now();
        // A busy primary is slow to answer, which is no reason to send it the read.
        let patience = (PATIENCE + read.cost / 4).min(MAX_PATIENCE) + 3 * set.progress.usual_delay();
        let any = self.needed_by_any(relay, key, &set, now);
        let (mut best, mut why) = (None, Stay::Unavailable);
        self.turn = self.turn.wrapping_add(1);
        for index in (0..set.pools.len()).map(|step| (self.turn + step) % set.pools.len()) {
            let pool = pools.key_of(relay, &set.pools[index]);
            let is_full = set.reads(index) >= relay.scheduler().rules(pool).size;
            let cannot_dial = relay.context(pool).source.dial_failed_at.is_some_and(|at| now < at + DIAL_PAUSE);
            if (cannot_dial && !relay.scheduler().has_free(pool)) || relay.context(pool).source.is_handing_over {
                continue;
            } else if is_full && !read.is_heavy {
                why = Stay::Light;
                continue;
            }
            let reading = relay.client(key).and_then(|client| client.info.reading.as_deref());
            let is_last_used = |it: &Reading| {
                any < now
                    && matches!(set.progress.verdict(index, any), Verdict::Go(clearance) if it.stays_with(&clearance))
            };
            let stays = reading.is_some_and(is_last_used);
            let fresh_as_of = reading.filter(|_| !stays).map_or(any, |reading| reading.needs(any));
            let clearance = match set.progress.verdict(index, fresh_as_of) {
                Verdict::Go(clearance) => Some(clearance),
                Verdict::Wait => None,
                Verdict::Behind => {
                    set.progress.refresh(index, patience);
                    why = Stay::Behind;
                    continue;
                }
                Verdict::Unfit => continue,
            };
            // Any other replica would take a look at the primary.
            let rank = (is_full || !stays, set.expected_micros(index));
            if best.is_none_or(|(lowest, _, _, _)| rank < lowest) {
                best = Some((rank, index, fresh_as_of, clearance));
            }
        }
        let (_, index, fresh_as_of, clearance) = best.ok_or(why)?;
        if clearance.is_some_and(|clearance| now >= clearance.fresh_as_of + set.staleness / 2) {
            set.progress.refresh(index, patience);
        }
        Ok(Detour { work: set.assign(index, read.cost), fresh_as_of, patience, until: now + patience, clearance })
    }

    /// The time before which a read must see every commit, whatever its session has seen.
    fn needed_by_any(&self, relay: &Relay, key: ClientKey, set: &ReplicaSet, now: Instant) -> Instant {
        // A notification tells of a commit.
        let client = relay.client(key).filter(|it| it.attempt() == Attempt::First && !it.session().is_listening());
        let Some(client) = client.filter(|_| !set.staleness.is_zero()) else { return now };
        let last_commit = self.shared.commits().last(&relay.context(client.pool()).source.config.url.dbname);
        now.checked_sub(set.staleness).map_or(last_commit, |oldest| oldest.max(last_commit))
    }

    /// Sends a waiting read on, to its replica or to the primary, unless it is to wait longer.
    fn keeps_waiting(&mut self, relay: &mut Relay, pools: &mut Pools, key: ClientKey) -> bool {
        let is_deferred = relay.scheduler().waiting(key).is_some_and(|waiting| waiting.stage == Stage::Deferred);
        let reading = relay.client_mut(key).filter(|_| is_deferred).and_then(|client| client.info.reading.as_mut());
        let Some(detour) = reading.and_then(|reading| reading.detour.as_mut()) else { return false };
        let (set, index) = (&detour.work.set, detour.work.replica);
        let why = match set.progress.wait(index, detour.fresh_as_of, detour.until, self.worker) {
            // What was enough for the replica that the session last used is not for one that has since restarted.
            Verdict::Go(now) if detour.clearance.is_none_or(|then| then.connection == now.connection) => {
                let pool = Arc::clone(&set.pools[index]);
                detour.clearance = Some(now);
                let pool = pools.key_of(relay, &pool);
                relay.divert(key, pool);
                return false;
            }
            Verdict::Wait if Instant::now() < detour.until => {
                self.deadline = Some(self.deadline.map_or(detour.until, |deadline| deadline.min(detour.until)));
                return true;
            }
            Verdict::Wait => {
                set.progress.note_miss(index);
                set.progress.refresh(index, detour.patience);
                Stay::Behind
            }
            Verdict::Behind => Stay::Behind,
            Verdict::Go(_) | Verdict::Unfit => Stay::Unavailable,
        };
        relay.stay(key, why);
        false
    }
}

/// The chores of a pool that has replicas, or is on one.
pub fn tick(relay: &mut Relay, pool: PoolKey) {
    let context = relay.context_mut(pool);
    if context.source.config.is_replica {
        return rescue(relay, pool);
    }
    let Some(set) = context.source.pool.replicas() else { return };
    if context.source.is_handing_over {
        set.progress.rest();
    } else if context.routing.take_reads() {
        set.progress.note_reads();
    }
    let is_fit = |index| !matches!(set.progress.verdict(index, Instant::now()), Verdict::Unfit);
    context.routing.update((0..set.pools.len()).any(is_fit), set.progress.round_trip());
}

/// A replica's pool has failed to open a backend, so its queue goes to the primary.
pub fn fail_dial(relay: &mut Relay, pool: PoolKey) {
    relay.context_mut(pool).source.dial_failed_at = Some(Instant::now());
    let waiters: Vec<_> = relay.scheduler().waiters(pool).map(|waiting| waiting.client).collect();
    waiters.into_iter().for_each(|client| relay.stay(client, Stay::Unavailable));
}

/// Takes reads back from a replica that is down, has no backend for them, or has stopped replaying.
fn rescue(relay: &mut Relay, pool: PoolKey) {
    let is_down = |relay: &Relay, key| work_of(relay, key).is_some_and(|work| work.set.progress.is_down(work.replica));
    for waiting in relay.scheduler().waiters(pool).copied().collect::<Vec<_>>() {
        if relay.now() >= waiting.since + QUEUE_LIMIT || is_down(relay, waiting.client) {
            relay.stay(waiting.client, Stay::Unavailable);
        }
    }
    for backend in relay.scheduler().backends(pool).to_vec() {
        let (Some((client, _)), Some(server)) = (relay.client_of(backend), relay.server(backend)) else { continue };
        if server.can_rerun() && is_down(relay, client) {
            relay.lose_server(backend, Loss::Closed("the replica does not answer"));
        } else if server.can_rerun()
            && server.attached_at().is_some_and(|since| is_stuck(relay, client, server.origin().pid, since))
        {
            relay.lose_server(backend, Loss::Closed("the read is held up by the replica's replay"));
        } else if server.core().is_at_rest() && server.core().pins() != Pins::empty() {
            relay.end_client(client, errors::state_on_replica());
        }
    }
}

/// Whether a read that began then waits for a table lock, or may as its replica lags. The primary may have released the
/// lock: a standby keeps one that was rolled back to a savepoint, and one whose release it has yet to replay.
fn is_stuck(relay: &Relay, key: ClientKey, pid: i32, since: Instant) -> bool {
    let overdue = work_of(relay, key).filter(|work| relay.now() >= since + STUCK_AFTER + 4 * work.cost());
    overdue.is_some_and(|Work { set, replica, .. }| {
        set.progress.is_blocked(*replica, pid)
            || set.progress.status(*replica).lag.is_some_and(|(lag, _)| lag >= STUCK_AFTER)
    })
}

fn work_of(relay: &Relay, key: ClientKey) -> Option<&Work> {
    Some(&relay.client(key)?.info.reading.as_ref()?.detour.as_ref()?.work)
}
