//! One server connection: the core's picture of its backend, its socket, and what its present client has done there.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use super::backlog::Backlog;
use super::host::{Host, Socket};
use super::rerun::Rerun;
use super::terms::Terms;
use crate::pool::PoolKey;
use crate::server::{ClientId, Count, Stats};
use crate::session::{Backend, Heard, Pins, Recipient};
use crate::sql::starts_with_write;
use crate::upstream::ServerId;
use crate::wire::{PgError, Sink};

pub struct Server<H: Host> {
    pub info: H::Server,
    pub socket: H::Socket,
    pub terms: Arc<Terms>,
    origin: Origin,
    pool: PoolKey,
    core: Backend,
    /// The start of a message that is needed whole.
    unread: Backlog,
    last_sent: Instant,
    own_work: OwnWork,
    /// From the last request that the catalog be read again.
    catalog_ticket: u64,
    usage: Usage,
    pub(super) rerun: Rerun,
    /// What it was found to hold while it had no client.
    finding: Option<Pins>,
    /// The clients that it has served in this period of the audit, and in the last.
    recent_clients: [HashSet<ClientId>; 2],
}

/// Where and when a backend was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
    pub pid: i32,
    pub server: ServerId,
    /// The pool's epoch.
    pub epoch: u64,
}

/// Statements that pgpin sends when the client's have ended, and that no cancel may hit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OwnWork {
    None,
    Sent,
    /// A cancel is on its way, so nothing is sent until that has arrived.
    Held,
}

/// When a client asked for a lock, and the limits that its request sets on the wait.
type LockWait = (Instant, [Option<u32>; 2]);

/// What one client has done on the backend, for the statistics and the timeouts.
#[derive(Default)]
struct Usage {
    since: Option<Instant>,
    transaction_since: Option<Instant>,
    lock_wait: Option<LockWait>,
    /// All that it has been seen to hold.
    pins: Pins,
    may_have_held_locks: bool,
    answer_len: usize,
    needs_session_route: bool,
}

impl<H: Host> Server<H> {
    pub fn new(
        core: Backend,
        origin: Origin,
        terms: Arc<Terms>,
        socket: H::Socket,
        info: H::Server,
        now: Instant,
    ) -> Self {
        Self {
            info,
            socket,
            terms,
            origin,
            pool: PoolKey::default(),
            core,
            unread: Backlog::default(),
            last_sent: now,
            own_work: OwnWork::None,
            catalog_ticket: 0,
            usage: Usage::default(),
            rerun: Rerun::default(),
            finding: None,
            recent_clients: Default::default(),
        }
    }

    #[inline]
    pub fn origin(&self) -> Origin {
        self.origin
    }

    #[inline]
    pub fn pool(&self) -> PoolKey {
        self.pool
    }

    #[inline]
    pub fn core(&self) -> &Backend {
        &self.core
    }

    #[inline]
    pub fn core_mut(&mut self) -> &mut Backend {
        &mut self.core
    }

    #[inline]
    pub fn last_sent(&self) -> Instant {
        self.last_sent
    }

    /// When its client got it, unless it has none or carries a convoy.
    pub fn attached_at(&self) -> Option<Instant> {
        self.usage.since
    }

    pub fn transaction_since(&self) -> Option<Instant> {
        self.usage.transaction_since
    }

    /// Its client's wait for a lock, if that began in pgpin, and so before the server's own timers did.
    pub fn lock_wait(&self) -> Option<LockWait> {
        self.usage.lock_wait
    }

    /// Whether the statements whose answers its client has had may have left a lock.
    pub fn may_have_held_locks(&self) -> bool {
        self.usage.may_have_held_locks
    }

    /// Whether its client's request could still run elsewhere unnoticed.
    pub fn can_rerun(&self) -> bool {
        self.rerun.grounds().is_some()
    }

    /// The clients that may have left something on it lately.
    pub fn recent_clients(&self) -> impl Iterator<Item = ClientId> {
        self.recent_clients.iter().flatten().copied()
    }

    /// Forgets the clients of the audit's last period but one. `current` has it now.
    pub(super) fn start_audit_period(&mut self, current: impl Iterator<Item = ClientId>) {
        self.recent_clients.swap(0, 1);
        // Room for as many as the last period had, so that a burst's memory is given back.
        self.recent_clients[0] = HashSet::with_capacity_and_hasher(self.recent_clients[1].len(), Default::default());
        self.recent_clients[0].extend(current);
    }

    /// Restarts the server's idle timers, or at least keeps the link warm.
    pub fn heartbeat(&mut self, now: Instant) {
        self.core.heartbeat(self.socket.buffer());
        self.flush(now);
        self.last_sent = now;
    }

    #[inline]
    pub fn flush(&mut self, now: Instant) {
        if self.own_work == OwnWork::Held {
            return;
        }
        if self.socket.unsent_len() > 0 {
            self.last_sent = now;
        }
        self.socket.flush();
    }

    pub(super) fn move_to(&mut self, pool: PoolKey) {
        self.pool = pool;
    }

    /// What a call into the core needs.
    #[inline]
    pub(super) fn parts(&mut self) -> (&mut Backend, &mut H::Socket, &Terms) {
        (&mut self.core, &mut self.socket, &self.terms)
    }

    #[inline]
    pub(super) fn unread(&mut self) -> &mut Backlog {
        &mut self.unread
    }

    #[inline]
    pub(super) fn is_cancellable(&self) -> bool {
        self.core.is_running() && self.own_work == OwnWork::None
    }

    pub(super) fn cancel_ended(&mut self, now: Instant) {
        if self.own_work == OwnWork::Held {
            self.own_work = OwnWork::Sent;
            self.flush(now);
        }
    }

    pub(super) fn catalog_ticket(&self) -> u64 {
        self.catalog_ticket
    }

    pub(super) fn set_catalog_ticket(&mut self, ticket: u64) {
        self.catalog_ticket = ticket;
    }

    #[inline]
    pub(super) fn note_client(&mut self, client: ClientId) {
        self.recent_clients[0].insert(client);
    }

    #[inline]
    pub(super) fn start_usage(&mut self, lock_wait: Option<LockWait>, now: Instant) {
        self.usage = Usage { since: Some(now), lock_wait, ..Usage::default() };
    }

    #[inline]
    pub(super) fn prepare_to_submit(&mut self) {
        if !self.core.is_running() {
            self.note_locks();
        }
    }

    /// Its client may have had the answers to all that has been sent so far.
    #[inline]
    fn note_locks(&mut self) {
        self.usage.may_have_held_locks = self.core.possible_pins().contains(Pins::LOCK);
    }

    /// Some of its client's input has been sent.
    #[inline]
    pub(super) fn note_submit(&mut self, now: Instant) {
        self.own_work = OwnWork::None;
        if !self.core.is_at_rest() {
            self.usage.transaction_since.get_or_insert(now);
        }
    }

    #[inline]
    pub(super) fn note_boarding(&mut self) {
        self.own_work = OwnWork::None;
    }

    pub(super) fn note_finding(&mut self, held: Pins) {
        self.finding = Some(held);
    }

    #[inline]
    pub(super) fn take_finding(&mut self) -> Option<Pins> {
        self.finding.take()
    }

    /// A `BEGIN` that was answered early has been sent.
    pub(super) fn note_begin(&mut self) {
        self.usage.transaction_since = self.usage.since;
    }

    /// So many bytes have come from the server. `has_written`: the core has sent something in return.
    #[inline]
    pub(super) fn note_reply(&mut self, len: usize, has_written: bool, is_being_cancelled: bool) {
        self.usage.answer_len += len;
        if has_written && self.own_work != OwnWork::Held {
            self.own_work = if is_being_cancelled { OwnWork::Held } else { OwnWork::Sent };
        }
    }

    #[inline]
    pub(super) fn take_answer_len(&mut self) -> usize {
        std::mem::take(&mut self.usage.answer_len)
    }

    /// Its client has had a ReadyForQuery. If that ends a transaction, returns how long the transaction took.
    #[inline]
    pub(super) fn note_answer(&mut self, now: Instant) -> Option<Duration> {
        if self.own_work == OwnWork::Sent {
            self.own_work = OwnWork::None;
        }
        self.usage.lock_wait = None;
        self.usage.pins |= self.core.pins();
        let next = self.core.is_running().then_some(now);
        if next.is_some() {
            self.note_locks();
        }
        let began =
            (!self.core.is_in_transaction()).then(|| std::mem::replace(&mut self.usage.transaction_since, next))?;
        Some(now - began.unwrap_or(now))
    }

    /// Sends its client what was held of an answer, as the request will not run again.
    #[inline]
    pub(super) fn forgo_rerun(&mut self, client: &mut H::Socket) {
        if let Some(held) = self.rerun.give_up() {
            client.relay(&held);
            client.flush();
        }
    }

    /// Takes back what the core has just added to its client's buffer from `start` on, as far as that keeps a rerun
    /// possible. Says whether the request is to run again now.
    #[inline]
    pub(super) fn review_answer(
        &mut self,
        Recipient { session, sink, .. }: Recipient<'_>,
        start: usize,
        received: (usize, &Result<Heard, PgError>),
    ) -> bool {
        let is_on = |name: &str| self.core.reported().get(name) == Some(b"on");
        let is_demoted = || {
            let is_read_only = is_on("default_transaction_read_only") && !session.sets_read_only(&self.terms.rules);
            (is_read_only || is_on("in_hot_standby"))
                && self.core.possible_pins().is_empty()
                && starts_with_write(self.core.statement())
        };
        self.rerun.review((sink.buffer(), start), received, is_demoted)
    }

    pub(super) fn route_to_session_url(&mut self) {
        self.usage.needs_session_route = true;
    }

    /// Counts the pins of a client that has had it, and says whether that client needs `session_url` next.
    #[inline]
    pub(super) fn end_usage(&mut self, stats: &mut Stats, now: Instant) -> bool {
        self.rerun.clear();
        let usage = std::mem::take(&mut self.usage);
        let pins = usage.pins | self.core.pins();
        if let Some(since) = usage.since.filter(|_| !pins.is_empty()) {
            stats.pin_duration.record(now - since);
            pins.indices().for_each(|index| stats.pins[index] += 1);
        }
        usage.needs_session_route
    }

    /// Its client has left.
    pub(super) fn start_cleanup(&mut self, stats: &mut Stats, now: Instant) {
        self.end_usage(stats, now);
        stats.add(Count::Cleanups, u64::from(!self.core.possible_pins().is_empty() || !self.core.is_at_rest()));
    }
}
