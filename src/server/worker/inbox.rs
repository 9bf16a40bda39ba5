//! Acting on what other threads, and the worker's own errands, have sent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tracing::{debug, warn};

use super::conn::Conn;
use super::host::{Client, Server, ServerInfo};
use super::lease::Lease;
use super::message::{Handover, Message};
use super::{Engine, arrivals, clients, router, views};
use crate::auth::configured_credential;
use crate::auth::keys::Credential;
use crate::pool::{BackendKey, Cap, ClientKey, Dial, PoolKey, Reach, Stage, Vacancy};
use crate::server::relay::{Loss, Origin, Peer};
use crate::server::{BackendId, CancelKey, ClientId, Command, Count, Pool, errors, throttle};
use crate::session::Backend;
use crate::upstream::{Dialed, is_refusal};
use crate::wire::{PgError, SqlState};

/// How long waiters are kept from a dial's error if the server may be back, or another backend free, in a moment.
const DIAL_GRACE: Duration = Duration::from_secs(1);
/// A control connection keeps its place under a cap while the queue moves faster than this.
const GIVE_WAY_AFTER: Duration = Duration::from_millis(250);

impl Engine {
    pub(super) fn handle(&mut self, message: Message) {
        match message {
            Message::Command(command) => self.obey(command),
            Message::Admit(arrival) => {
                clients::admit(
                    &mut self.relay,
                    &mut self.pools,
                    &self.ready,
                    ClientId(self.shared.next_id()),
                    *arrival,
                );
            }
            Message::Cancel(key, reply) => self.cancel(key, reply),
            Message::Snapshot(scope, reply) => drop(reply.send(views::snapshot(&self.relay, scope))),
            Message::Queries(reply) => drop(reply.send(self.relay.queries().read(self.this_round))),
            Message::ResetQueries(reply) => {
                *self.relay.queries() = Default::default();
                let _ = reply.send(());
            }
            Message::Wake(pool) => self.wake(&pool),
            Message::Replicas => self.router.resume(&mut self.relay, &mut self.pools),
            Message::Rerun(read, may_run) => self.relay.rerun(read, may_run),
            Message::Call(client) => self.relay.scheduler_mut().call(client),
            Message::MakeRoom(worker, pool, cap) => self.make_room(worker, &pool, cap),
            Message::Vacated(pool, _permit) => self.wake(&pool),
            Message::RoomMeasured(pool) => {
                let pool = self.pools.key_of(&mut self.relay, &pool);
                self.relay.scheduler_mut().room_measured(pool);
            }
            Message::StallChecked(pool, blockers) => {
                let (pool, now) = (self.pools.key_of(&mut self.relay, &pool), self.relay.now());
                self.relay.scheduler_mut().end_stall(pool);
                self.relay.context_mut(pool).source.stall.end_check(blockers, now);
                self.relieve_blockers(pool);
            }
            Message::Dialled(pool, dial, Ok(dialled)) => self.add_server(pool, dial, *dialled),
            Message::Dialled(pool, dial, Err(error)) => self.fail_dial(pool, dial, error),
            Message::Adopt(pool, backend) => {
                let (pool, (member, server)) = (self.pools.key_of(&mut self.relay, &pool), *backend);
                let backend = self.relay.adopt_server(pool, member, server);
                self.watch_server(backend);
            }
            Message::CancelEnded { backend, has_arrived } => self.relay.cancel_ended(backend, has_arrived),
            Message::Explained { client, backend, warning } => self.explain(client, backend, warning),
            Message::FindPid(pid, reply) => {
                let found = self.relay.clients().filter(|(_, client)| client.info.identity.pid == pid);
                let _ = reply.send(found.map(|(_, it)| (it.id(), Arc::clone(it.info.permit.pool()))).collect());
            }
            Message::Identified { client, backend, pid, found } => {
                let Some(server) = self.relay.server_mut(backend) else { return };
                // Those of statements that have ended are done with, whether Postgres allowed their signals or not.
                let is_running = server.core().is_running();
                server.info.addressees.retain(|(other, _)| is_running && *other != pid);
                server.info.addressees.extend(found.as_ref().map(|(addressee, _)| (pid, *addressee)));
                self.relay.identify(client, backend, found.as_ref().map(|(_, role)| role.as_str()));
            }
            Message::Signal { client, terminate: true } => {
                self.end_clients(|it| it.id() == client, &errors::terminated())
            }
            Message::Signal { client, terminate: false } => {
                self.find_clients(|it| it.id() == client).into_iter().for_each(|client| self.relay.cancel(client));
            }
            Message::Subscribed(client, backend, subscription) => self.relay.subscribed(client, backend, subscription),
            Message::Heard(hub, news) => {
                self.relay.hear_hub(hub, &news);
                self.departures.advance(&mut self.relay);
            }
            Message::Handover(step) => self.hand_over(step),
            Message::Disown(disowned) => {
                self.end_clients(|client| disowned.suspects.contains(&client.id()), &errors::disowned());
            }
        }
    }

    fn cancel(&mut self, key: CancelKey, reply: oneshot::Sender<bool>) {
        let found = self.find_clients(|client| client.info.identity.has_key(&key));
        if found.iter().any(|&client| self.relay.client(client).is_some_and(Client::is_moving)) {
            return self.deferred_cancels.push((key, reply));
        }
        found.iter().for_each(|&client| self.relay.cancel(client));
        let _ = reply.send(!found.is_empty());
    }

    pub(super) fn retry_cancels(&mut self) {
        for (key, reply) in std::mem::take(&mut self.deferred_cancels) {
            // A request that waited for the move must be in the queue or on a backend first.
            self.settle(Reach::Prompt);
            self.cancel(key, reply);
        }
    }

    fn hand_over(&mut self, step: Handover) {
        let relay = &mut self.relay;
        match step {
            Handover::Redirect(outbox) => {
                self.departures.redirect(relay, outbox);
                self.obey(Command::Refresh);
            }
            Handover::Verdict(id, verdict) => self.departures.hear(relay, id, verdict),
            Handover::Adopt(adoption) => self.arrivals.prepare(relay, &mut self.pools, *adoption),
            Handover::Settle(id, outcome) => self.arrivals.settle(relay, &self.ready, id, outcome.map(|it| *it)),
            Handover::Dismiss(keys) => arrivals::dismiss(relay, &keys),
        }
        self.retry_cancels();
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::EndClient { client, error } => self.end_clients(|it| it.id() == client, &error),
            Command::EndIdleClient { client, idle_since, timeout, error } => {
                if let Some(client) = self
                    .find_clients(|it| it.id() == client && it.since() <= idle_since && it.unread().is_empty())
                    .pop()
                {
                    self.relay.time_out(client, timeout, error);
                }
            }
            Command::EndDatabase { database, error } => {
                let is_meant = |pool: &Pool| database.as_ref().is_none_or(|it| *it == pool.config().database);
                self.retire_pools(is_meant, "its clients were disconnected");
                self.end_clients(|client| is_meant(client.info.permit.pool()), &error);
            }
            Command::Renew { backends, at } => {
                for backend in self.find_backends(&backends) {
                    self.relay.server_mut(backend).into_iter().for_each(|server| server.info.lease.confirm(at));
                }
            }
            Command::CorrectLease { backend, since, at } => {
                for backend in self.find_backends(&[backend]) {
                    self.relay.server_mut(backend).into_iter().for_each(|server| server.info.lease.correct(since, at));
                }
            }
            Command::Drain { idle, unseen } => {
                for backend in self.find_backends(&unseen) {
                    self.relay.server_mut(backend).into_iter().for_each(|server| server.info.lease.suspect_idle());
                }
                for backend in self.find_backends(&idle) {
                    let Some(server) = self.relay.server_mut(backend) else { continue };
                    server.info.lease.grant_drain();
                    server.socket.wake();
                }
            }
            Command::Recheck { backends } => {
                for backend in self.find_backends(&backends) {
                    let Some(server) = self.relay.server_mut(backend) else { continue };
                    server.core_mut().distrust_wrappers();
                    if server.terms.policy.keeps_backend {
                        self.relay.scheduler_mut().recheck(backend);
                    }
                }
            }
            Command::Retire { backends, error } => {
                for backend in self.find_backends(&backends) {
                    self.relay.lose_server(backend, Loss::Retired(error.clone()));
                }
            }
            Command::Evict { pools } => {
                self.retire_pools(|pool| pools.iter().any(|it| it.id == pool.id), "its database is needed empty");
            }
            Command::Refresh => {
                let is_reload = self.pools.refresh(&mut self.relay);
                for client in self.find_clients(|_| is_reload) {
                    clients::reconfigure(&mut self.relay, self.pools.config(), client);
                }
                self.sweep_clients();
            }
        }
    }

    fn wake(&mut self, pool: &Arc<Pool>) {
        let pool = self.pools.key_of(&mut self.relay, pool);
        self.relay.scheduler_mut().wake(pool);
    }

    /// Frees a place under a cap for that worker's part of another pool.
    fn make_room(&mut self, worker: usize, pool: &Arc<Pool>, cap: Cap) {
        let vacancy = self.relay.scheduler_mut().make_room(&pool.capacity.quota, cap);
        if vacancy != Vacancy::None {
            self.heirs.add(worker, pool, cap, self.relay.now());
        }
        let key = self.pools.key_of(&mut self.relay, pool);
        let (quota, first) = (&pool.capacity.quota, self.relay.scheduler().waiting_since(key));
        let is_starved =
            quota.backends() <= quota.holders() || first.is_some_and(|it| self.relay.now() >= it + GIVE_WAY_AFTER);
        if is_starved && worker == self.errands.worker() && vacancy != Vacancy::Now {
            self.shared.upstreams().give_way(&pool.config(), cap);
        }
        self.relay.scheduler_mut().wake(key);
    }

    fn add_server(&mut self, pool: PoolKey, dial: Dial, dialled: Dialed) {
        let Dialed { stream, identity, reported, profile, epoch, crashes } = dialled;
        let (terms, now) = (self.pools.terms_for(&mut self.relay, pool, &profile), self.relay.now());
        let source = &mut self.relay.context_mut(pool).source;
        source.dial_error = None;
        debug!(database = source.config.database, user = source.config.user, pid = identity.pid, "backend connected");
        let origin = Origin { pid: identity.pid, server: identity.server, epoch };
        let info = ServerInfo {
            id: BackendId(self.shared.next_id()),
            identity,
            lease: Lease::new(now),
            logged_in_at: Instant::now(),
            crashes,
            addressees: Vec::new(),
        };
        let server =
            Server::new(Backend::new(origin.pid, reported, &terms.rules), origin, terms, Conn::new(stream), info, now);
        let backend = self.relay.add_server(pool, dial, rand::random_range(0.9..=1.0), Box::new(server));
        self.watch_server(backend);
    }

    fn watch_server(&mut self, backend: BackendKey) {
        if let Some(server) = self.relay.server_mut(backend) {
            server.socket.set_waker(self.ready.waker(Peer::Server(backend)));
        }
    }

    /// A failed login to Postgres reaches those who wait for it, with the real reason, unless the outage is still young.
    fn fail_dial(&mut self, pool: PoolKey, dial: Dial, error: PgError) {
        let (earmarked, is_for_relief) = (dial.client(), dial.is_for_relief());
        self.relay.scheduler_mut().dial_failed(pool, dial);
        if is_for_relief && error.code() == SqlState::TOO_MANY_CONNECTIONS {
            return;
        }
        let context = self.relay.context_mut(pool);
        context.stats.add(Count::FailedDials, 1);
        let source = &mut context.source;
        if source.dial_error.replace(error.clone()).is_none_or(|last| last != error) {
            warn!(database = source.config.database, user = source.config.user, reason = %error, "cannot connect to the server");
        }
        if source.config.is_replica {
            return router::fail_dial(&mut self.relay, pool);
        }
        let (scheduler, quota) = (self.relay.scheduler(), &self.relay.context(pool).source.pool.capacity.quota);
        let has_others = quota.backends() > quota.holders() + scheduler.dialling(pool);
        let may_pass = matches!(&error.code().0[..2], b"08" | b"53" | b"57");
        let grace = if has_others || may_pass { DIAL_GRACE } else { Duration::ZERO };
        // A server that is merely full serves the queue through the backends that the pool has.
        let is_served = has_others && error.code() == SqlState::TOO_MANY_CONNECTIONS;
        let may_wait = self.relay.context(pool).source.pool.upstream().may_wait(&error);
        let refused = scheduler.waiters(pool).filter(|_| !may_wait).filter(|waiting| {
            let needs_dial = !is_served && !matches!(waiting.stage, Stage::Line | Stage::Allowance | Stage::Deferred);
            (needs_dial || earmarked == Some(waiting.client)) && self.relay.now() >= waiting.since + grace
        });
        let refused: Vec<_> = refused.map(|waiting| waiting.client).collect();
        for client in scheduler.waiters(pool).map(|waiting| waiting.client).collect::<Vec<_>>() {
            self.relay.end_if_objectionable(client);
        }
        // Only a new login can replace a credential that logins supply, and a client that stayed would never make one.
        let source = &self.relay.context(pool).source;
        let needs_login = is_refusal(&error)
            && configured_credential(self.pools.config(), &source.config) == Credential::None
            && source.pool.credential() != Credential::None;
        for client in refused {
            match needs_login {
                true => self.relay.end_client(client, error.clone()),
                false => self.relay.refuse(client, error.clone()),
            }
        }
    }

    fn explain(&mut self, key: ClientKey, backend: BackendKey, warning: Option<PgError>) {
        if let Some((warning, client)) = warning.as_ref().zip(self.relay.client(key)) {
            let (identity, pool) = (&client.info.identity, client.pool());
            let config = &self.relay.context(pool).source.config;
            if throttle::admits("held by another connection", Some(config), warning.code()) {
                warn!(database = config.database, user = identity.user(), client = %identity.address, "{warning}");
            }
            self.relay.context_mut(pool).stats.add(Count::ForeignUnlocks, 1);
        }
        self.relay.explain(key, backend, warning);
    }

    fn retire_pools(&mut self, is_meant: impl Fn(&Pool) -> bool, reason: &'static str) {
        let meant = self.relay.servers().filter(|(_, server)| is_meant(&self.relay.context(server.pool()).source.pool));
        for backend in meant.map(|(backend, _)| backend).collect::<Vec<_>>() {
            self.relay.scheduler_mut().retire(backend, reason);
        }
    }

    fn end_clients(&mut self, is_meant: impl Fn(&Client) -> bool, error: &PgError) {
        self.find_clients(is_meant).into_iter().for_each(|client| self.relay.end_client(client, error.clone()));
    }

    pub(super) fn find_clients(&self, is_meant: impl Fn(&Client) -> bool) -> Vec<ClientKey> {
        self.relay.clients().filter(|(_, client)| is_meant(client)).map(|(key, _)| key).collect()
    }

    fn find_backends(&self, ids: &[BackendId]) -> Vec<BackendKey> {
        self.relay.servers().filter(|(_, server)| ids.contains(&server.info.id)).map(|(key, _)| key).collect()
    }
}
