//! The relay joins the scheduler to the session core: it moves bytes between clients and backends, reports to the
//! scheduler what came of that, and carries out its actions.
//!
//! It reads no socket and no clock. A [`Host`] gives it bytes and the time, and does the [`Task`]s that need the outside
//! world. The host is a worker's engine, or the model test.
//!
//! | file | job |
//! |---|---|
//! | `traffic` | bytes from a client, and from a server |
//! | `actions` | what the scheduler has decided |
//! | `endings` | refusals, cancels, and the loss of a client or a backend |
//! | `rerun`, `routing` | running a request again when its backend fails it; which reads are worth a replica |
//! | `client`, `server`, `context` | one client; one server connection; one pool on this worker |
//! | `table` | all of those, as the scheduler may see them |
//! | `terms` | what the configuration and the kind of server settle |
//! | `listeners`, `mailbox` | the clients that a shared connection listens for; the notifications that wait for one |
//! | `backlog`, `uploads` | bytes that wait, and the limit on long statements among them |
//! | `host`, `task` | what the relay needs of its host |

mod actions;
mod backlog;
mod client;
mod context;
mod endings;
mod host;
mod listeners;
mod mailbox;
mod rerun;
mod routing;
mod server;
mod table;
mod task;
mod terms;
mod traffic;
mod uploads;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::backlog::Backlog;
pub use self::client::{Client, Phase};
pub use self::context::Context;
pub use self::endings::Loss;
pub use self::host::{Host, Socket, Source, View};
use self::listeners::Listeners;
pub use self::rerun::{Attempt, BUFFERED_BELOW};
pub use self::routing::Candidate;
use self::routing::Case;
pub use self::server::{Origin, Server};
pub use self::table::Peer;
use self::table::Table;
pub use self::task::{Fate, Interrupted, Parting, Task};
pub use self::terms::{Policy, Terms};
use self::uploads::UploadBudget;
use super::listen::{News, Subscription};
use super::{Count, Stay, errors};
use crate::pool::{BackendKey, ClientKey, ClientState, Dial, Member, PoolKey, Reach, Scheduler, Worklist};
use crate::session::{Endings, Queries, Want};

pub struct Relay<H: Host> {
    scheduler: Scheduler,
    table: Table<H>,
    uploads: Arc<UploadBudget>,
    listeners: Listeners,
    tasks: VecDeque<Task<H>>,
    /// Clients with no backend whose input has yet to be looked at.
    resumed: Worklist<ClientKey>,
}

/// What the relays of one process share.
#[derive(Clone, Default)]
pub struct Commons {
    uploads: Arc<UploadBudget>,
    endings: Arc<Endings>,
}

impl<H: Host> Relay<H> {
    /// For one of so many workers, with room set aside for so many clients.
    pub fn new(worker: usize, workers: usize, clients: usize, commons: Commons, now: Instant) -> Self {
        let Commons { uploads, endings } = commons;
        Self {
            scheduler: Scheduler::new(worker, workers, clients, now),
            table: Table::new(clients, endings, now),
            uploads,
            listeners: Listeners::default(),
            tasks: VecDeque::new(),
            resumed: Worklist::default(),
        }
    }

    /// Sets the time of the events that follow.
    #[inline]
    pub fn set_time(&mut self, now: Instant) {
        self.table.now = now;
        self.scheduler.set_time(now);
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.table.now
    }

    /// Fires the timers that have run out. If the scheduler's tick is among them, returns how late it is.
    pub fn fire_timers(&mut self) -> Option<Duration> {
        let lateness = self.scheduler.fire_timers()?;
        self.table.endings.resume();
        for backend in self.backends() {
            self.table.servers[backend].core_mut().expire_ending(self.table.now);
            if self.scheduler.is_long_idle(backend, &self.table) {
                self.table.servers[backend].core_mut().doubt_unconfirmed();
            }
        }
        Some(lateness)
    }

    /// Does all that follows from the events so far, up to the next thing that only the host can do.
    #[inline]
    pub fn poll(&mut self, reach: Reach) -> Option<Task<H>> {
        loop {
            self.table.busy_with = None;
            if let Some(task) = self.tasks.pop_front() {
                return Some(task);
            }
            match self.resumed.pop() {
                Some(client) => self.take_input(client, &[]),
                None => {
                    let action = self.scheduler.poll(reach, &mut self.table)?;
                    self.carry_out(action);
                }
            }
        }
    }

    #[inline]
    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// For the events that concern no bytes. Clients, backends and pools come and go through the relay.
    pub fn scheduler_mut(&mut self) -> &mut Scheduler {
        &mut self.scheduler
    }

    #[inline]
    pub fn client(&self, client: ClientKey) -> Option<&Client<H>> {
        self.table.clients.get(client)
    }

    #[inline]
    pub fn client_mut(&mut self, client: ClientKey) -> Option<&mut Client<H>> {
        self.table.clients.get_mut(client)
    }

    pub fn clients(&self) -> impl Iterator<Item = (ClientKey, &Client<H>)> {
        self.table.clients.iter()
    }

    #[inline]
    pub fn server(&self, backend: BackendKey) -> Option<&Server<H>> {
        self.table.servers.get(backend).map(|server| &**server)
    }

    #[inline]
    pub fn server_mut(&mut self, backend: BackendKey) -> Option<&mut Server<H>> {
        self.table.servers.get_mut(backend).map(|server| &mut **server)
    }

    pub fn servers(&self) -> impl Iterator<Item = (BackendKey, &Server<H>)> {
        self.table.servers.iter().map(|(backend, server)| (backend, &**server))
    }

    /// The backends that there are now, for a loop that may remove some.
    pub fn backends(&self) -> Vec<BackendKey> {
        self.table.servers.keys().collect()
    }

    /// The backend that a client is attached to or rides on.
    pub fn server_of(&self, client: ClientKey) -> Option<(BackendKey, &Server<H>)> {
        let backend = self.scheduler.client(client)?.1.backend()?;
        Some((backend, self.server(backend)?))
    }

    /// The client that a backend's next reply is for.
    #[inline]
    pub fn client_of(&self, backend: BackendKey) -> Option<(ClientKey, &Client<H>)> {
        let client = self.scheduler.occupation(backend).client()?;
        Some((client, self.client(client)?))
    }

    pub fn context(&self, pool: PoolKey) -> &Context<H> {
        &self.table.pools[pool]
    }

    pub fn context_mut(&mut self, pool: PoolKey) -> &mut Context<H> {
        &mut self.table.pools[pool]
    }

    pub fn contexts(&self) -> impl Iterator<Item = (PoolKey, &Context<H>)> {
        self.table.pools.iter()
    }

    /// What the statements of all its pools have cost.
    pub fn queries(&mut self) -> &mut Queries {
        &mut self.table.log.statements
    }

    /// Has a backend forget the clients that it served before the audit's last period.
    pub fn start_audit_period(&mut self, backend: BackendKey) {
        let current = self.client_of(backend).map(|(_, client)| client.id());
        self.table.servers[backend].start_audit_period(current.into_iter());
    }

    /// Its rules are then set in the scheduler, and its terms in its context.
    pub fn add_pool(&mut self, source: H::Source) -> PoolKey {
        let pool = self.scheduler.add_pool(Arc::clone(source.capacity()));
        self.table.pools.insert(pool, Context::new(source, Arc::clone(&self.table.endings), self.table.now));
        pool
    }

    /// It must have no client, no backend and no dial.
    pub fn remove_pool(&mut self, pool: PoolKey) {
        self.scheduler.remove_pool(pool);
        self.table.pools.remove(pool);
    }

    /// Takes in a client that is logging in.
    pub fn add_client(&mut self, pool: PoolKey, client: impl FnOnce(ClientKey) -> Client<H>) -> ClientKey {
        let key = self.scheduler.add_client(pool);
        self.table.clients.insert(key, client(key));
        self.table.clients[key].move_to(pool);
        key
    }

    /// The client must be idle.
    pub fn move_client(&mut self, client: ClientKey, pool: PoolKey) {
        self.scheduler.move_client(client, pool);
        self.table.clients[client].move_to(pool);
    }

    /// Stops serving a client that has no backend, as it is moving between processes. What it sends is kept.
    pub fn freeze(&mut self, client: ClientKey) {
        self.scheduler.withdraw(client);
        self.abandon_detour(client);
        self.table.clients[client].set_moving(true);
    }

    /// Serves a client that was frozen, if it is still here.
    pub fn thaw(&mut self, key: ClientKey) {
        if let Some(client) = self.table.clients.get_mut(key) {
            client.set_moving(false);
            // Another process may have answered it last, and passed on its commits.
            let context = &self.table.pools[client.pool()];
            if context.terms.policy.notes_answers {
                H::note_answer(&mut client.info, &context.source, true);
            }
            self.listeners.uncut(key);
            self.resume_client(key);
        }
    }

    /// Takes out a frozen client, with the notifications that this process owes it. Its socket is left as it is.
    pub fn extract(&mut self, key: ClientKey) -> Option<(Client<H>, Vec<u8>)> {
        let client = self.table.clients.remove(key)?;
        self.scheduler.remove_client(key, true);
        Some((client, self.listeners.leave_at_cut(key)))
    }

    pub fn listeners(&mut self) -> &mut Listeners {
        &mut self.listeners
    }

    /// The answer to [`Task::Subscribe`]. With no subscription, the client keeps its backend.
    pub fn subscribed(&mut self, client: ClientKey, backend: BackendKey, subscription: Option<Subscription>) {
        if self.scheduler.client(client).is_some_and(|(_, state)| state == ClientState::Attached(backend)) {
            self.listeners.subscribed((client, backend), subscription, &mut self.table);
            self.scheduler.changed(backend);
        }
    }

    /// The listening connection with this number has news.
    pub fn hear_hub(&mut self, hub: u64, news: &News) {
        let (cut_off, error) = match news {
            News::Notifications(batch) => (self.listeners.hear(hub, batch, &mut self.table, &mut self.scheduler), None),
            News::Lost(error) => (self.listeners.lose(hub), Some(error)),
        };
        for client in cut_off {
            let error = error.map_or_else(|| errors::not_reading(mailbox::MAX_LEN), errors::missed_notifications);
            self.end_client(client, error);
        }
    }

    #[inline]
    fn deliver(&mut self, client: ClientKey) {
        self.listeners.deliver(client, &mut self.table, &self.scheduler);
    }

    /// Has the host look for a replica, if the request that a client is about to queue with is worth one.
    fn seek_replica(&mut self, key: ClientKey, want: &Want) {
        let client = &self.table.clients[key];
        let (pool, session) = (client.pool(), client.session());
        let Context { routing, terms, .. } = &mut self.table.pools[pool];
        let case = Case { want, session, rules: &terms.rules, scheduler: &self.scheduler, pool };
        match routing.judge_queued(&case, client.mode()) {
            Some(Ok(read)) => self.tasks.push_back(Task::Route(key, read)),
            Some(Err(why)) => self.count_stay(pool, why),
            None => {}
        }
    }

    /// Takes a client's backend away, if the request that begins with `fresh` is worth a replica.
    fn leave_for_replica(&mut self, key: ClientKey, backend: BackendKey, fresh: &[u8]) {
        let is_at_rest = self.table.servers[backend].core().is_at_rest();
        let want = is_at_rest.then(|| self.table.with_client(key, |client, env| client.want_of(fresh, env)));
        let Some(want) = want.flatten() else { return };
        let (client, core) = (&self.table.clients[key], self.table.servers[backend].core());
        if let Some(ride) = want.ride.filter(|_| !core.is_in_transaction()) {
            self.scheduler.time_read(backend, ride.shape);
        }
        let (pool, session) = (client.pool(), client.session());
        let Context { routing, terms, .. } = &mut self.table.pools[pool];
        let case = Case { want: &want, session, rules: &terms.rules, scheduler: &self.scheduler, pool };
        match routing.judge_attached(&case, core, self.table.now) {
            Some(Ok(())) => self.scheduler.move_on(backend),
            Some(Err(why)) => self.count_stay(pool, why),
            None => {}
        }
    }

    /// Has the pool of a replica serve the read that a client waits with. The client comes back by itself.
    pub fn divert(&mut self, client: ClientKey, pool: PoolKey) {
        self.scheduler.divert(client, pool);
        self.table.clients[client].move_to(pool);
    }

    /// Has the read that a client waits with run on the primary after all.
    pub fn stay(&mut self, key: ClientKey, why: Stay) {
        let Some(client) = self.table.clients.get_mut(key) else { return };
        H::end_detour(&mut client.info);
        match self.scheduler.home(client.pool()) {
            Some(home) => self.divert(key, home),
            None => self.scheduler.resume(key),
        }
        self.count_stay(self.table.clients[key].pool(), why);
    }

    fn count_stay(&mut self, pool: PoolKey, why: Stay) {
        self.table.pools[self.scheduler.home(pool).unwrap_or(pool)].stats.stays[why as usize] += 1;
    }

    /// A client has left the queue, where its read may have waited for a replica.
    fn abandon_detour(&mut self, client: ClientKey) {
        H::end_detour(&mut self.table.clients[client].info);
        self.bring_home(client);
    }

    /// Brings an idle client back, if it is in the pool of a replica.
    #[inline]
    fn bring_home(&mut self, key: ClientKey) {
        let client = &mut self.table.clients[key];
        if let Some(home) = self.scheduler.home(client.pool()) {
            H::end_detour(&mut client.info);
            self.move_client(key, home);
        }
    }

    /// Takes in a backend that has been dialled. `jitter` is at most 1, and scales its lifetime.
    pub fn add_server(&mut self, pool: PoolKey, dial: Dial, jitter: f64, server: Box<Server<H>>) -> BackendKey {
        let wanted = dial.client().and_then(|client| self.client(client)?.home_server());
        self.table.pools[pool].note_dial(wanted, server.origin().server);
        self.table.pools[pool].stats.add(Count::Dials, 1);
        let backend = self.scheduler.dialled(pool, dial, jitter);
        self.table.insert_server(backend, pool, server)
    }

    /// Takes in a free backend from another worker.
    pub fn adopt_server(&mut self, pool: PoolKey, member: Member, server: Box<Server<H>>) -> BackendKey {
        let backend = self.scheduler.adopt(pool, member);
        self.table.insert_server(backend, pool, server)
    }
}

/// Lets a test of a debug build see that a panic ends one connection only.
fn fail_on_request(bytes: &[u8], word: &[u8]) {
    debug_assert!(bytes.len() > 128 || memchr::memmem::find(bytes, word).is_none(), "a requested fault");
}
