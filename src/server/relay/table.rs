//! A worker's clients, server connections and pools, and what the scheduler may ask about them.

use std::sync::Arc;
use std::time::Instant;

use slotmap::SecondaryMap;

use super::client::Client;
use super::context::Context;
use super::host::{Host, Socket, Source};
use super::server::Server;
use crate::pool::{BackendKey, Claim, ClientKey, Mode, PINNING, PoolKey, Request, Sessions};
use crate::server::Count;
use crate::session::{AwaitedLock, Backend, Endings, Env, Fit, Log, Report, Session, Want};
use crate::sql::Effects;

/// Either end of a relayed connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Client(ClientKey),
    Server(BackendKey),
}

pub(super) struct Table<H: Host> {
    /// Not boxed: among the reactor's aligned entries on the heap, each would leave a gap.
    pub clients: SecondaryMap<ClientKey, Client<H>>,
    pub servers: SecondaryMap<BackendKey, Box<Server<H>>>,
    pub pools: SecondaryMap<PoolKey, Context<H>>,
    pub endings: Arc<Endings>,
    pub log: Log,
    pub now: Instant,
    /// The connection that is being dealt with, in case that panics.
    pub busy_with: Option<Peer>,
}

impl<H: Host> Table<H> {
    pub fn new(clients: usize, endings: Arc<Endings>, now: Instant) -> Self {
        let clients = SecondaryMap::with_capacity(clients);
        Self {
            clients,
            servers: SecondaryMap::new(),
            pools: SecondaryMap::new(),
            endings,
            log: Log::default(),
            now,
            busy_with: None,
        }
    }

    pub fn insert_server(&mut self, backend: BackendKey, pool: PoolKey, mut server: Box<Server<H>>) -> BackendKey {
        server.move_to(pool);
        self.servers.insert(backend, server);
        backend
    }

    /// Calls the core for a client with no backend.
    #[inline]
    pub fn with_client<T>(&mut self, client: ClientKey, call: impl FnOnce(&mut Client<H>, &mut Env<'_>) -> T) -> T {
        self.busy_with = Some(Peer::Client(client));
        let client = &mut self.clients[client];
        let context = &self.pools[client.pool()];
        call(client, &mut context.env(&context.terms, self.now, &mut self.log))
    }

    /// Calls the core for a backend, and counts what it did. Nothing is flushed.
    #[inline]
    pub fn with_server<T>(
        &mut self,
        backend: BackendKey,
        call: impl FnOnce(&mut SecondaryMap<ClientKey, Client<H>>, &mut Backend, &mut H::Socket, &mut Env<'_>) -> T,
    ) -> T {
        let server = &mut self.servers[backend];
        let context = &mut self.pools[server.pool()];
        let (core, socket, terms) = server.parts();
        let result = call(&mut self.clients, core, socket, &mut context.env(terms, self.now, &mut self.log));
        context.tally(&mut self.log);
        result
    }

    /// Passes on what the core has just reported of a client's statements.
    pub fn report(&mut self, pool: PoolKey, client: Option<ClientKey>) {
        let (context, client) = (&mut self.pools[pool], client.and_then(|client| self.clients.get(client)));
        for report in self.log.reports.drain(..) {
            context
                .stats
                .add(if matches!(report, Report::Slow(..)) { Count::SlowStatements } else { Count::Errors }, 1);
            H::report(report, client.map(|client| (client.id(), &client.info)), &context.source);
        }
    }

    /// What to ask the scheduler for, on behalf of a client whose next request is `want`.
    #[inline]
    pub fn request(&mut self, key: ClientKey, want: Option<Want>) -> Request {
        let client = &mut self.clients[key];
        let (mode, context) = (client.mode(), &self.pools[client.pool()]);
        let runs = want.filter(|want| want.runs && !client.session().is_in_transaction());
        let (effects, (session, input)) = (runs.unwrap_or_default().effects, client.request());
        // Dynamic SQL is merely suspected of everything, and only Postgres can enforce a limit that a function sets.
        let pins = if effects.intersects(Effects::SET_ANY | Effects::LIMITS_WAIT) {
            Effects::empty()
        } else {
            effects & PINNING
        };
        let claim = if !context.terms.policy.limits_holders {
            Claim::None
        } else if let Some(lock) = AwaitedLock::of(session, input, effects, &context.view().catalog) {
            Claim::Waits(lock)
        } else if !(pins - Effects::LISTEN).is_empty() || mode == Mode::Session {
            Claim::Holds
        } else if !pins.is_empty() && context.source.capacity().may_lack_place_to_listen() {
            Claim::Listens
        } else {
            Claim::None
        };
        Request { want, claim, mode }
    }
}

impl<H: Host> Sessions for Table<H> {
    #[inline]
    fn session(&self, client: ClientKey) -> &Session {
        self.clients[client].session()
    }

    #[inline]
    fn has_input(&self, client: ClientKey) -> bool {
        !self.clients[client].unread().is_empty()
    }

    #[inline]
    fn is_uploading(&self, client: ClientKey) -> bool {
        self.clients[client].is_uploading(self.now)
    }

    #[inline]
    fn is_reading(&self, client: ClientKey) -> bool {
        !self.clients[client].socket.is_blocked()
    }

    #[inline]
    fn want(&mut self, key: ClientKey, known: Option<Want>) -> Want {
        let client = &self.clients[key];
        let known = known.filter(|_| client.since() > self.pools[client.pool()].view().changed_at);
        known.unwrap_or_else(|| self.with_client(key, |client, env| client.want(env)))
    }

    #[inline]
    fn backend(&self, backend: BackendKey) -> &Backend {
        self.servers[backend].core()
    }

    #[inline]
    fn can_send(&self, backend: BackendKey) -> bool {
        !self.servers[backend].socket.is_blocked()
    }

    fn is_cancellable(&self, backend: BackendKey) -> bool {
        self.servers[backend].is_cancellable()
    }

    #[inline]
    fn is_outdated(&self, backend: BackendKey) -> bool {
        let server = &self.servers[backend];
        server.origin().epoch != self.pools[server.pool()].source.epoch()
    }

    fn are_on_one_server(&self, backends: [BackendKey; 2]) -> bool {
        let [first, second] = backends.map(|backend| self.servers[backend].origin().server);
        first == second
    }

    fn has_refreshed_catalog(&self, backend: BackendKey) -> bool {
        let server = &self.servers[backend];
        self.pools[server.pool()].source.has_refreshed(server.catalog_ticket())
    }

    fn are_endings_complete(&self) -> bool {
        self.endings.complete()
    }

    #[inline]
    fn observe_catalog(&mut self, pool: PoolKey) {
        self.pools[pool].observe_catalog(self.now);
    }

    #[inline]
    fn fit(&self, backend: BackendKey, client: ClientKey, want: Option<&Want>) -> Fit {
        let (server, client) = (&self.servers[backend], &self.clients[client]);
        let context = &self.pools[server.pool()];
        match context.may_serve(server.origin().server, client.home_server()) {
            true => server.core().fit(client.session(), want, &context.view().catalog),
            false => Fit::Unfit,
        }
    }

    #[inline]
    fn best_fit(&self, client: ClientKey) -> Fit {
        if self.session(client).reads_sequences() { Fit::Own } else { Fit::Suited }
    }

    #[inline]
    fn can_carry(&mut self, backend: BackendKey, client: ClientKey) -> bool {
        let (server, client) = (&mut self.servers[backend], &mut self.clients[client]);
        let context = &self.pools[server.pool()];
        context.may_serve(server.origin().server, client.home_server())
            && client.objection(&context.source).is_none()
            && server.core_mut().can_carry(client.session(), client.unread(), &context.view().catalog)
    }
}
