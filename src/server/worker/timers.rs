//! Timeouts and the lease. One coarse tick checks them all, so no message sets a timer.

use std::time::{Duration, Instant};

use super::cleaning::CLEANUP_LIMIT;
use super::client::{Client, Input, Phase, Place};
use super::conn::Token;
use super::link::{Link, Loss, Role};
use super::shard::Terms;
use super::{Engine, errors};
use crate::config::{Limit, PoolMode, Timeout};
use crate::session::{IdleKind, Pins};
use crate::sql::Effects;
use crate::wire::Sink;

/// How often backends and waiters are checked, and how often the clients that have no backend.
const TICK: Duration = Duration::from_millis(50);
const SWEEP: Duration = Duration::from_millis(250);
/// A backend that nobody else wants is still asked about, or taken back, once its client has been idle this long.
const LAZY_LIMIT: Duration = Duration::from_secs(1);
/// How long a login in session mode waits for the backend whose pid it would be told.
const LOGIN_WAIT: Duration = Duration::from_secs(2);
/// How long a pool stays for a name that `*` matched and the server does not know.
const STILLBORN_AFTER: Duration = Duration::from_secs(5);
/// The most that is kept for a client that has stopped reading.
const MAX_BACKLOG: usize = 256 << 20;

pub struct Clock {
    next_tick: Instant,
    next_sweep: Instant,
    next_audit_period: Instant,
    /// The earliest time that a shard has asked for.
    hurry: Option<Instant>,
    pub tickets: u32,
    /// The connection that a dispatch is dealing with, in case that panics.
    pub busy_with: Option<Token>,
}

impl Clock {
    pub fn new(now: Instant) -> Self {
        Self { next_tick: now, next_sweep: now, next_audit_period: now, hurry: None, tickets: 0, busy_with: None }
    }

    pub fn next_due(&self) -> Instant {
        self.hurry.map_or(self.next_tick, |hurry| hurry.min(self.next_tick))
    }

    pub fn hurry(&mut self, at: Instant) {
        self.hurry = Some(self.hurry.map_or(at, |hurry| hurry.min(at)));
    }

    pub fn take_hurry(&mut self, now: Instant) -> bool {
        self.hurry.take_if(|hurry| *hurry <= now).is_some()
    }
}

impl Engine {
    pub(super) fn tick(&mut self) {
        if self.now < self.clock.next_tick {
            return;
        }
        let missed = self.now - self.clock.next_tick;
        self.clock.next_tick = self.now + TICK;
        let sweeps = self.now >= self.clock.next_sweep;
        for key in keys(&self.links) {
            self.clock.busy_with = Some(Token::Link(key as u32));
            if self.links.contains(key) && self.keep_lease(key, missed) {
                self.check_link(key, sweeps);
            }
        }
        self.clock.busy_with = None;
        for key in keys(&self.shards) {
            self.check_shard(key);
        }
        if sweeps {
            self.clock.next_sweep = self.now + SWEEP;
            self.sweep_clients();
        }
    }

    /// Sends heartbeats, and gives up on a silent backend while the server still holds its locks. False if it did.
    fn keep_lease(&mut self, key: usize, missed: Duration) -> bool {
        let link = &mut *self.links[key];
        let Some(lease) = link.terms.profile.as_ref().filter(|_| !link.terms.rules.pooled).map(|it| it.lease) else {
            return true;
        };
        let (interval, limit) = (lease / 6, lease * 2 / 3);
        let is_held_up = link.client().is_some_and(|client| self.clients[client].conn.is_blocked());
        if is_held_up || !(link.core.owes_an_answer() || link.core.is_at_rest()) {
            // The silence is the client's doing, so only the kernel can say that the link is lost.
            let is_lost = link.conn.stream.unanswered_for().is_some_and(|silence| silence + interval >= limit);
            let has_missed_heartbeats = missed >= limit && link.core.is_between_batches();
            if is_lost || has_missed_heartbeats {
                self.lose_link(key, Loss::Silent);
                return false;
            }
            link.confirmed_at = self.now;
        }
        if self.now >= link.confirmed_at + limit {
            self.lose_link(key, Loss::Silent);
            return false;
        }
        if self.now >= link.last_sent + interval && !link.conn.is_blocked() {
            link.core.heartbeat(link.conn.buffer());
            link.flush(self.now);
            link.last_sent = self.now;
            if is_held_up {
                // The server's `tcp_user_timeout` also cuts a window that stays shut, so it is opened now and then.
                link.sips = 2;
                link.conn.wake();
            }
        }
        true
    }

    fn check_link(&mut self, key: usize, sweeps: bool) {
        let link = &mut *self.links[key];
        let is_finishing = link.is_finishing();
        match &mut link.role {
            Role::Free => self.close_if_unwanted(key),
            Role::Cleaning(cleaning) if is_finishing => cleaning.since = self.now,
            Role::Cleaning(cleaning) if self.now >= cleaning.since + CLEANUP_LIMIT => {
                self.fail_cleanup(key, "its cleanup took more than 5s");
            }
            Role::Cleaning(_) => {}
            Role::Serving(_) | Role::Convoy(_) => {
                if let Some(client) = link.client() {
                    self.check_tenant(client, key, sweeps);
                }
            }
        }
    }

    fn check_tenant(&mut self, key: usize, link_key: usize, sweeps: bool) {
        let (client, link) = (&self.clients[key], &*self.links[link_key]);
        let lease = client.seat.timeouts.lease();
        if sweeps && client.conn.stream.unanswered_for().is_some_and(|silence| silence >= lease) {
            return self.time_out(key, Timeout::Lease, errors::unreachable_client(lease));
        }
        if client.conn.unsent_len() > MAX_BACKLOG {
            return self.end_client(key, errors::not_reading(MAX_BACKLOG));
        }
        let began =
            if matches!(link.role, Role::Convoy(_)) { Some(client.since) } else { link.tenancy.transaction_since };
        let began = began
            .filter(|_| link.core.is_in_transaction() || link.core.is_running() || !link.core.is_between_batches());
        if let (Some(began), Some(limit)) = (began, client.seat.timeouts.get(Timeout::Transaction))
            && self.now >= began + limit.value
        {
            return self.time_out(key, Timeout::Transaction, errors::timed_out(Timeout::Transaction, limit));
        }
        let asked_at =
            link.tenancy.wait.as_ref().and_then(|wait| wait.since).filter(|_| link.claim.waits && !link.cancelling);
        if let Some((timeout, limit)) =
            asked_at.and_then(|since| expired_lock_limit(client, &link.terms, self.now - since))
        {
            // The server's timer knows nothing of the wait in pgpin.
            self.shards[link.shard].stats.timeouts[timeout as usize] += 1;
            self.links[link_key].core.explain_cancel(errors::timed_out(timeout, &limit));
            return self.cancel_link(link_key);
        }
        if client.phase != Phase::Idle || client.conn.is_blocked() || link.tenancy.probe.is_some() {
            return;
        }
        if let Some((timeout, limit)) = self.expired_idle_limit(client, Some(link), &link.terms) {
            return self.time_out(key, timeout, errors::timed_out(timeout, &limit));
        }
        if self.now >= client.since + LAZY_LIMIT {
            let is_session = self.shards[link.shard].config.mode == PoolMode::Session;
            let link = &mut *self.links[link_key];
            link.core.doubt_unconfirmed();
            if link.core.has_doubts() && !link.cancelling {
                self.ask(link_key);
            } else if !is_session {
                self.reclaim(link_key);
            }
        }
    }

    /// Heartbeats hide idleness from the server, so pgpin enforces the server's idle timeouts as well as its own.
    fn expired_idle_limit(&self, client: &Client, link: Option<&Link>, terms: &Terms) -> Option<(Timeout, Limit)> {
        let core = link.map(|link| &link.core);
        // As in Postgres, a client is not idle in the middle of a batch, a `COPY` or a message.
        if core.is_some_and(|core| !core.is_between_batches()) || !client.unread.is_empty() {
            return None;
        }
        let idle = self.now.saturating_duration_since(client.since);
        let has_run_out = |value: &Duration| !value.is_zero() && idle >= *value;
        let timeouts = &client.seat.timeouts;
        let configured = |timeout| Some((timeout, timeouts.get(timeout).filter(|it| has_run_out(&it.value))?.clone()));
        let pins = core.map_or(Pins::empty(), |core| core.pins() - Pins::SESSION);
        let (kind, timeout) = match pins.contains(Pins::TRANSACTION) || client.session.is_in_transaction() {
            true => (IdleKind::InTransaction, Timeout::IdleInTransaction),
            false => (IdleKind::Session, Timeout::ClientIdle),
        };
        let setting = |value: Option<Duration>, whose: &str| {
            Some((
                timeout,
                Limit { value: value.filter(has_run_out)?, origin: format!("{whose} {}", kind.name()).into() },
            ))
        };
        let inherited = terms.profile.as_ref().and_then(|profile| match kind {
            IdleKind::Session => profile.inherited.idle_session,
            IdleKind::InTransaction => profile.inherited.idle_in_transaction,
        });
        let of_the_server = match client.session.idle_limit(kind, core) {
            own @ Some(_) => setting(own, "the session's"),
            None if kind == IdleKind::InTransaction && timeouts.is_written(timeout) => configured(timeout),
            None => setting(inherited, "the server's"),
        };
        of_the_server.or_else(|| match kind {
            IdleKind::Session if pins.contains(Pins::LOCK) => configured(Timeout::IdlePinned),
            IdleKind::Session
                if core.is_none_or(|core| (core.possible_pins() - Pins::SESSION - Pins::SETTING).is_empty()) =>
            {
                configured(Timeout::ClientIdle)
            }
            _ => None,
        })
    }

    /// Why a backend that holds nothing should not serve another client.
    pub(super) fn reason_to_close(&self, key: usize) -> Option<&'static str> {
        let link = &*self.links[key];
        let shard = &self.shards[link.shard];
        let config = &shard.config;
        let lifetime = config.timeouts.get(Timeout::ServerLifetime);
        let size = config.size + if shard.queued > 0 || !shard.parking.is_empty() { config.reserve_size } else { 0 };
        if link.doom.is_some() {
            link.doom
        } else if link.core.is_spoiled() || link.core.is_in_transaction() {
            Some("it is unfit for another client")
        } else if shard.paused {
            Some("paused")
        } else if shard.closing
            && shard.queued == 0
            && shard.parking.is_empty()
            && !shard.pool.market.is_wanted_elsewhere(self.index)
        {
            Some("its pool is closing")
        } else if link.epoch != shard.pool.upstream().epoch() {
            Some("outdated")
        } else if (link.has_served || shard.queued == 0)
            && lifetime.is_some_and(|limit| is_past(link.connected_at, limit, link, self.now))
        {
            Some("server_lifetime")
        } else {
            (shard.pool.backend_count() > size).then_some("the pool is over its size")
        }
    }

    pub(super) fn close_if_unwanted(&mut self, key: usize) {
        let link = &*self.links[key];
        let shard = &self.shards[link.shard];
        let idle_limit = shard.config.timeouts.get(Timeout::ServerIdle);
        let is_idle = idle_limit.is_some_and(|limit| is_past(link.last_used, limit, link, self.now))
            && shard.pool.backend_count() > shard.min_size();
        if let Some(reason) = self.reason_to_close(key).or(is_idle.then_some("server_idle")) {
            let timeout = [Timeout::ServerIdle, Timeout::ServerLifetime].into_iter().find(|it| it.name() == reason);
            if let Some(timeout) = timeout {
                let shard = link.shard;
                self.shards[shard].stats.timeouts[timeout as usize] += 1;
            }
            self.close_link(key, reason);
        }
    }

    fn check_shard(&mut self, key: usize) {
        let shard = &mut self.shards[key];
        let count = shard.pool.backend_count();
        if shard.active != (count > 0) {
            shard.active = count > 0;
            shard.pool.upstream().set_active(shard.active);
        }
        let is_wildcard = || !self.config.databases.contains_key(&shard.config.database);
        if self.index == 0 && count == 0 && self.now >= shard.last_release + STILLBORN_AFTER && is_wildcard() {
            self.shared.forget_if_stillborn(&shard.pool);
        }
        shard.closing |= shard.pool.is_retired();
        if shard.pool.is_retired() && shard.clients + shard.links.len() + shard.dialling == 0 && !shard.dirty {
            self.shard_keys.remove(&self.shards.remove(key).pool.id);
            return;
        }
        // The round trip is the least of recent answers, so it is let rise again.
        shard.round_trip = shard.round_trip.saturating_add(shard.round_trip / 16);
        if self.index == 0 && count < shard.min_size() && !shard.paused && shard.dialling == 0 {
            // A cap or a failure is simply tried again at the next tick.
            let _ = self.dial(key, false);
        }
        self.list_holders(key);
        if self.shards[key].queued > 0 || !self.shards[key].parking.is_empty() {
            for client in self.waiters(key) {
                self.check_waiter(client);
            }
            self.touch(key);
        }
    }

    /// The clients in a shard's queue and parking.
    pub(super) fn waiters(&mut self, key: usize) -> Vec<usize> {
        let mut queue = std::mem::take(&mut self.shards[key].queue);
        queue.retain(|&waiter| self.want_of(waiter).is_some());
        let parked = self.shards[key].parking.iter().map(|parked| parked.client);
        let waiters = queue.iter().map(|waiter| waiter.client as usize).chain(parked).collect();
        self.shards[key].queue = queue;
        waiters
    }

    fn check_waiter(&mut self, key: usize) {
        let Some(client) = self.clients.get_mut(key) else { return };
        let shard_key = client.shard as usize;
        let shard = &self.shards[shard_key];
        let waited = self.now.saturating_duration_since(client.since);
        let want = match client.place {
            Place::Queued(want) => want.unwrap_or_default(),
            Place::Parked => client
                .session
                .want(client.unread.bytes(), &shard.env(&shard.terms, self.now, &mut self.log))
                .unwrap_or_default(),
            _ => return,
        };
        if client.phase == Phase::LoggingIn && waited >= LOGIN_WAIT && shard.dialling == 0 {
            client.welcome();
            self.leave_line(key);
            return self.pump(key, &[]);
        }
        let expired = match want.runs && want.effects.contains(Effects::WAIT) && !client.session.is_in_transaction() {
            true => expired_lock_limit(client, &shard.terms, waited),
            false => {
                let limit = client.seat.timeouts.get(Timeout::Queue).filter(|limit| waited >= limit.value);
                limit.map(|limit| (Timeout::Queue, limit.clone()))
            }
        };
        let Some((timeout, limit)) = expired else { return };
        let error = match timeout {
            Timeout::Queue => self.queue_error(key, &limit),
            _ => errors::timed_out(timeout, &limit),
        };
        if self.clients[key].place != Place::Queued(None) {
            self.shards[shard_key].stats.timeouts[timeout as usize] += 1;
        }
        self.refuse(key, error);
    }

    pub(super) fn sweep_clients(&mut self) {
        let starts_period = self.now >= self.clock.next_audit_period;
        if starts_period {
            self.clock.next_audit_period = self.now + self.config.audit_interval + LAZY_LIMIT * 2;
        }
        for key in keys(&self.clients) {
            let Some(client) = self.clients.get_mut(key) else { continue };
            if starts_period {
                client.used = [client.link().map_or(0, |link| self.links[link].audit_bit()), client.used[0]];
            }
            let client = &self.clients[key];
            if client.input == Input::Paused && client.conn.stream.peer_has_closed() {
                client.conn.wake();
            }
            if client.place != Place::Idle || self.end_if_closing(key) {
                continue;
            }
            let client = &self.clients[key];
            if let Some((timeout, limit)) =
                self.expired_idle_limit(client, None, &self.shards[client.shard as usize].terms)
            {
                self.time_out(key, timeout, errors::timed_out(timeout, &limit));
            }
        }
    }
}

/// The limit that Postgres would have enforced by now, had the client waited this long for a lock there.
fn expired_lock_limit(client: &Client, terms: &Terms, waited: Duration) -> Option<(Timeout, Limit)> {
    let inherited = terms.profile.as_ref().map(|profile| &profile.inherited);
    let limit_of = |timeout, name, inherited: Option<Duration>| {
        let own = client.session.duration(name);
        let value = own.or(inherited).filter(|value| !value.is_zero() && waited >= *value)?;
        let configured = client.seat.timeouts.get(timeout).filter(|limit| limit.value == value).cloned();
        let whose = if own.is_some() { "the session's" } else { "the server's" };
        Some((timeout, configured.unwrap_or_else(|| Limit { value, origin: format!("{whose} {name}").into() })))
    };
    limit_of(Timeout::Lock, "lock_timeout", inherited.and_then(|it| it.lock))
        .or_else(|| limit_of(Timeout::Statement, "statement_timeout", inherited.and_then(|it| it.statement)))
}

#[inline]
fn is_past(since: Instant, limit: &Limit, link: &Link, now: Instant) -> bool {
    let age = now.saturating_duration_since(since);
    age >= limit.value / 2 && age >= limit.value.mul_f64(link.jitter)
}

/// The keys that a slab has now, for a loop that may remove some.
pub fn keys<T>(slab: &slab::Slab<T>) -> Vec<usize> {
    slab.iter().map(|(key, _)| key).collect()
}
