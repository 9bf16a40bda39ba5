//! Timeouts and the lease. One coarse tick checks them all, so no statement sets a timer for them.

use std::sync::Arc;
use std::time::Duration;

use super::lease::{Observation, Verdict, is_held_up};
use super::stall::Program;
use super::timeouts::{expired_idle_limit, expired_lock_limit};
use super::{Engine, clients, holders, router};
use crate::config::{Limit, Timeout};
use crate::pool::{BackendKey, Claim, ClientKey, ClientState, Mode, Occupation, PoolKey, Reach, Waiting};
use crate::server::relay::{Loss, Peer, Phase, Socket};
use crate::server::{errors, throttle};
use crate::sql::Effects;

/// How often the clients that have no backend are checked.
const SWEEP: Duration = Duration::from_millis(250);
/// How much longer than the audit's interval a backend remembers its clients, as a finding takes time to confirm.
const AUDIT_MARGIN: Duration = Duration::from_secs(2);
/// How long a login in session mode waits for the backend whose pid it would be told.
const LOGIN_WAIT: Duration = Duration::from_secs(2);
/// How long pgpin's own work waits for a backend of the pool before it gets one past `pool_size`. That work may be what
/// frees the pool, as when it measures the room for the allowance.
const OWN_WAIT: Duration = Duration::from_millis(200);
/// The most that is kept for a client that has stopped reading.
const MAX_BACKLOG: usize = 256 << 20;

impl Engine {
    pub(super) fn tick(&mut self, lateness: Duration) {
        let now = self.relay.now();
        let (sweeps, starts_period) = (now >= self.next_sweep, now >= self.next_audit_period);
        if starts_period {
            self.next_audit_period = now + self.pools.config().audit_interval + AUDIT_MARGIN;
        }
        for backend in self.relay.backends() {
            self.guarded(Some(Peer::Server(backend)), |engine| {
                if starts_period {
                    engine.relay.start_audit_period(backend);
                }
                engine.relay.scheduler_mut().age_holder(backend);
                if engine.keep_lease(backend, lateness) {
                    engine.check_served(backend, sweeps);
                }
            });
        }
        self.heirs.drop_lapsed(now);
        // No task may be left that names a pool which is about to go.
        self.settle(Reach::Prompt);
        for pool in self.pools.keys() {
            self.guarded(None, |engine| engine.check_pool(pool));
        }
        self.guarded(None, |engine| {
            engine.departures.tick(&mut engine.relay);
            engine.retry_cancels();
        });
        if sweeps {
            self.next_sweep = now + SWEEP;
            throttle::tick(now);
            self.guarded(None, Self::sweep_clients);
        }
        self.settle(Reach::Prompt);
    }

    /// Says whether the backend is still here.
    fn keep_lease(&mut self, backend: BackendKey, lateness: Duration) -> bool {
        let is_held_up = is_held_up(&self.relay, backend);
        let now = self.relay.now();
        let Some(server) = self.relay.server_mut(backend) else { return false };
        let profile = server.terms.profile.as_ref().filter(|_| server.terms.policy.keeps_backend);
        let Some(value) = profile.map(|profile| profile.lease) else { return true };
        let mut lease = server.info.lease;
        let seen = Observation { core: server.core(), last_sent: server.last_sent(), is_held_up, lateness };
        let verdict = lease.check(value, &seen, || server.socket.stream.unanswered_for(), now);
        server.info.lease = lease;
        if is_held_up && server.info.lease.grant_read_credit(value, now) {
            server.socket.wake();
        }
        if verdict == Verdict::NeedsHeartbeat && !server.socket.is_blocked() {
            server.heartbeat(now);
        } else if verdict == Verdict::Lost {
            let pool = server.pool();
            let configured = self.relay.context(pool).source.config.timeouts.get(Timeout::Lease);
            let limit = configured.filter(|limit| limit.value == value).cloned();
            let limit = limit.unwrap_or_else(|| Limit { value, origin: "the server's idle timeouts".into() });
            self.relay.lose_server(backend, Loss::Silent(limit));
        }
        verdict != Verdict::Lost
    }

    /// Checks the client that a backend is serving.
    fn check_served(&mut self, backend: BackendKey, sweeps: bool) {
        let (Some((key, client)), Some(server)) = (self.relay.client_of(backend), self.relay.server(backend)) else {
            return;
        };
        let (core, timeouts, now) = (server.core(), client.info.permit.timeouts(), self.relay.now());
        let lease = timeouts.lease();
        if sweeps && client.socket.stream.unanswered_for().is_some_and(|silence| silence >= lease) {
            return self.relay.time_out(key, Timeout::Lease, errors::unreachable_client(lease));
        }
        if client.socket.unsent_len() > MAX_BACKLOG {
            return self.relay.end_client(key, errors::not_reading(MAX_BACKLOG));
        }
        let is_riding = matches!(self.relay.scheduler().occupation(backend), Occupation::Convoy(_));
        let began = if is_riding { Some(client.since()) } else { server.transaction_since() };
        let began = began.filter(|_| core.is_in_transaction() || core.is_running() || !core.is_between_batches());
        let overrun =
            timeouts.get(Timeout::Transaction).filter(|limit| began.is_some_and(|it| now >= it + limit.value));
        let is_idle = client.phase() == Phase::Idle && !is_riding && !client.socket.is_blocked();
        let expired = overrun.map(|limit| (Timeout::Transaction, limit.clone()));
        let expired =
            expired.or_else(|| is_idle.then(|| expired_idle_limit(client, Some(core), &server.terms, now))?);
        if let Some((timeout, limit)) = expired {
            return self.relay.time_out(key, timeout, errors::timed_out(timeout, &limit));
        }
        // The server's timer knows nothing of the wait in pgpin.
        let wait = server.lock_wait().filter(|_| core.effects_in_flight().contains(Effects::WAIT));
        let wait = wait.filter(|_| !self.relay.scheduler().member(backend).is_being_cancelled());
        let expired = wait.and_then(|(since, limits)| expired_lock_limit(client, &server.terms, limits, now - since));
        if let Some((timeout, limit)) = expired {
            self.relay.cancel_for(key, timeout, errors::timed_out(timeout, &limit));
        }
        self.retry_upload(key);
    }

    fn check_pool(&mut self, pool: PoolKey) {
        if !self.pools.tick(&mut self.relay, pool) {
            return;
        }
        router::tick(&mut self.relay, pool);
        holders::publish(&self.relay, pool, self.errands.worker());
        for waiting in self.relay.scheduler().waiters(pool).copied().collect::<Vec<_>>() {
            if waiting.request.mode == Mode::Internal && self.relay.now() >= waiting.since + OWN_WAIT {
                self.relay.scheduler_mut().relieve(waiting.client);
            }
            self.check_waiter(pool, &waiting);
            self.retry_upload(waiting.client);
        }
        let first = self.relay.scheduler().waiting_since(pool);
        let (now, context) = (self.relay.now(), self.relay.context_mut(pool));
        let source = &mut context.source;
        let is_full = context.terms.policy.limits_holders && source.pool.capacity.quota.vacancies() == 0;
        if source.stall.start_check(first.filter(|_| is_full), now) {
            self.errands.check_stall(Arc::clone(&source.pool), source.stall.blockers().to_vec());
        }
        self.relieve_blockers(pool);
    }

    /// Lets the waiting clients of a program that has stalled the pool pass its size.
    pub(super) fn relieve_blockers(&mut self, pool: PoolKey) {
        let blockers = self.relay.context(pool).source.stall.blockers();
        let waiters = self.relay.scheduler().waiters(pool).take_while(|_| !blockers.is_empty());
        let is_blocker = |key: &ClientKey| {
            let client = self.relay.client(*key);
            client.is_some_and(|it| blockers.contains(&Program::of(&it.info.identity.peer(), it.session().reported())))
        };
        for client in waiters.map(|waiting| waiting.client).filter(is_blocker).collect::<Vec<_>>() {
            self.relay.scheduler_mut().relieve(client);
        }
    }

    fn check_waiter(&mut self, pool: PoolKey, waiting: &Waiting) {
        let Some(client) = self.relay.client(waiting.client) else { return };
        let waited = self.relay.now().saturating_duration_since(client.since());
        if client.phase() == Phase::LoggingIn && waited >= LOGIN_WAIT && self.relay.scheduler().dialling(pool) == 0 {
            self.relay.scheduler_mut().withdraw(waiting.client);
            clients::welcome(&mut self.relay, waiting.client, None);
            return self.relay.resume_client(waiting.client);
        }
        let expired = match waiting.request.claim {
            Claim::Waits(lock) if waiting.was_held => {
                expired_lock_limit(client, &self.relay.context(pool).terms, lock.limits, waited)
            }
            // A lock call that has stood in no line lacks only a backend, and its lock may well be free.
            _ => {
                let limit = client.info.permit.timeouts().get(Timeout::Queue).filter(|limit| waited >= limit.value);
                limit.map(|limit| (Timeout::Queue, limit.clone()))
            }
        };
        let Some((timeout, limit)) = expired else { return };
        let error = match timeout {
            Timeout::Queue => holders::queue_error(&self.relay, pool, waiting, &limit),
            _ => errors::timed_out(timeout, &limit),
        };
        let is_told = waiting.request.want.is_some() || client.is_held_back();
        self.relay.context_mut(pool).stats.timeouts[timeout as usize] += u64::from(is_told);
        self.relay.refuse(waiting.client, error);
    }

    /// There may be memory by now for a long statement that was held back.
    fn retry_upload(&mut self, client: ClientKey) {
        if let Some(client) = self.relay.client_mut(client).filter(|client| client.is_held_back()) {
            client.socket.resume_reading();
        }
    }

    pub(super) fn sweep_clients(&mut self) {
        let is_draining = self.shared.is_draining();
        if self.shared.is_replaced() {
            self.departures.sweep(&mut self.relay);
        }
        for key in self.find_clients(|client| !client.is_moving()) {
            self.relay.client(key).inspect(|client| client.socket.check_if_paused());
            clients::end_if_closing(&mut self.relay, key, is_draining);
            let Some((pool, ClientState::Idle)) = self.relay.scheduler().client(key) else { continue };
            if self.relay.end_if_objectionable(key) {
                continue;
            }
            let (terms, now) = (&self.relay.context(pool).terms, self.relay.now());
            if let Some((timeout, limit)) =
                self.relay.client(key).and_then(|it| expired_idle_limit(it, None, terms, now))
            {
                self.relay.time_out(key, timeout, errors::timed_out(timeout, &limit));
            }
        }
    }
}
