//! What all threads share: the config, the pools, the switches that the console sets, and the way to each worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::warn;

use super::listen::{Hubs, News, Subscription};
use super::pools::Founding;
use super::relay::Commons;
use super::replicas::{Commits, ReplicaSet};
use super::switches::Switches;
use super::tallies::Tallies;
use super::worker::Message;
use super::{Arrival, CancelKey, ClientPermit, Command, Engine, Pool, Scope, Snapshot, errors};
use crate::auth::keys::Credential;
use crate::config::{Config, PoolConfig, Route};
use crate::pool::{Cap, Caps, Counted, Counter};
use crate::session::Channels;
use crate::upstream::{ServerId, Upstreams};
use crate::wire::{PgError, SqlState};

pub struct Shared {
    config: ArcSwap<Config>,
    upstreams: Upstreams,
    service: Handle,
    workers: Vec<mpsc::UnboundedSender<Message>>,
    /// By database and role.
    pools: DashMap<(String, String), Arc<Pool>>,
    /// Held while a pool is made or changed, so that the limit on pools holds and no reload is missed.
    founding: Mutex<()>,
    tallies: Tallies,
    hubs: Hubs,
    commits: Commits,
    commons: Commons,
    clients: Arc<Counter>,
    switches: watch::Sender<Switches>,
    draining: AtomicBool,
    replaced: AtomicBool,
    handing_over: AtomicBool,
    last_id: AtomicU64,
}

impl Shared {
    /// Each engine is to be run on a current-thread runtime of its own.
    pub fn new(config: Arc<Config>, service: Handle) -> (Arc<Self>, Vec<Engine>) {
        let (workers, inboxes): (Vec<_>, Vec<_>) =
            (0..config.threads.max(1)).map(|_| mpsc::unbounded_channel()).unzip();
        let shared = Arc::new(Self {
            config: ArcSwap::new(config),
            upstreams: Upstreams::new(service.clone()),
            service,
            workers,
            pools: DashMap::new(),
            founding: Mutex::new(()),
            tallies: Tallies::default(),
            hubs: Hubs::default(),
            commits: Commits::new(),
            commons: Commons::default(),
            clients: Arc::default(),
            switches: watch::Sender::default(),
            draining: AtomicBool::new(false),
            replaced: AtomicBool::new(false),
            handing_over: AtomicBool::new(false),
            last_id: AtomicU64::new(0),
        });
        shared.upstreams.set_pools(Arc::new(super::own::OwnConnections(Arc::downgrade(&shared))));
        let engines =
            inboxes.into_iter().enumerate().map(|(index, inbox)| Engine::new(Arc::clone(&shared), index, inbox));
        (Arc::clone(&shared), engines.collect())
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.load_full()
    }

    pub fn upstreams(&self) -> &Upstreams {
        &self.upstreams
    }

    pub fn service(&self) -> &Handle {
        &self.service
    }

    /// For a client or a backend.
    pub fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, SeqCst) + 1
    }

    /// Applies a config to the live pools and clients. Clients of a database that is gone leave once they hold nothing.
    pub fn reload(&self, config: Arc<Config>) {
        let _founding = self.founding.lock();
        self.config.store(Arc::clone(&config));
        self.pools.retain(|(database, user), pool| {
            let Some(route) = config.route(database, user).filter(|route| route.pool.user == *user) else {
                pool.retire();
                return false;
            };
            let caps = self.tallies.caps(&route.pool);
            pool.reconfigure(route.pool, caps);
            if let Err(error) = self.update_twin(pool) {
                warn!(database, user, %error, "cannot use session_url");
            }
            self.update_replicas(pool);
            true
        });
        self.tell(Command::Refresh);
    }

    /// Finds a client's pool, and a place for it within the limits.
    pub fn enter(&self, database: &str, user: &str, credential: Credential) -> Result<ClientPermit, PgError> {
        let config = self.config.load();
        let Some(route) = config.route(database, user) else {
            return Err(PgError::new(SqlState::UNKNOWN_DATABASE, format_args!("no such database: {database}"))
                .hint("Add it to the config, or add a database named \"*\"."));
        };
        if self.is_draining() {
            return Err(PgError::new(SqlState::CANNOT_CONNECT_NOW, "shutting down"));
        }
        let take = |counter: &Arc<Counter>, cap: Option<usize>, setting: &str| {
            counter.take(cap).ok_or_else(|| {
                PgError::new(SqlState::TOO_MANY_CONNECTIONS, format_args!("no more connections allowed ({setting})"))
                    .detail(format_args!("The limit is {}.", cap.unwrap_or_default()))
            })
        };
        let in_process = take(&self.clients, Some(config.limits.clients), "max_client_conn")?;
        let by_database = self.tallies.clients(Cap::Database, database);
        let by_database = take(&by_database, route.pool.max_database_clients, "max_db_client_connections")?;
        let by_user = self.tallies.clients(Cap::User, user);
        let by_user = take(&by_user, route.pool.max_user_clients, "max_user_client_connections")?;
        let pool = self.pool(&route, credential)?;
        Ok(ClientPermit::new(pool, route.timeouts, Some([in_process, by_database, by_user])))
    }

    /// The pool of a route, which is made if need be. New backends will log in with `credential`.
    pub fn pool(&self, route: &Route, credential: Credential) -> Result<Arc<Pool>, PgError> {
        let key = (route.pool.database.clone(), route.pool.user.clone());
        let find = || self.pools.get(&key).map(|pool| Arc::clone(&pool));
        let pool = match find() {
            Some(pool) => pool,
            None => {
                let _founding = self.founding.lock();
                find().map_or_else(|| self.found(&key, route, credential.clone()), Ok)?
            }
        };
        pool.set_credential(credential);
        Ok(pool)
    }

    /// Hands a client that has logged in to a worker.
    pub fn admit(&self, worker: usize, arrival: Arrival) {
        self.post(worker, Message::Admit(Box::new(arrival)));
    }

    /// Cancels what the client with this key is running or waiting for. False if there is no such client here.
    pub async fn cancel(&self, key: &CancelKey) -> bool {
        self.ask(|reply| Message::Cancel(key.clone(), reply)).await.contains(&true)
    }

    pub async fn snapshot(&self, scope: Scope) -> Snapshot {
        let parts = self.ask(|reply| Message::Snapshot(scope, reply)).await;
        Snapshot::merge(parts)
    }

    pub fn tell(&self, command: Command) {
        self.post_to_all(|| Message::Command(command.clone()));
    }

    /// Those that serve a `session_url` or are on a replica included.
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        self.pools.iter().flat_map(|pool| [Arc::clone(&pool)].into_iter().chain(pool.dependants())).collect()
    }

    pub fn client_count(&self) -> usize {
        self.clients.get()
    }

    /// While a database is paused, or all are, its clients get no backend and its free backends close.
    pub fn set_paused(&self, database: Option<&str>, paused: bool) {
        self.switch(|switches| switches.set_paused(database, paused));
    }

    /// Whether that very pause is in force: one of all databases does not count as one of each.
    pub fn is_paused(&self, database: Option<&str>) -> bool {
        self.switches.borrow().paused.contains(&database.map(String::from))
    }

    /// Whether any pause applies to a database.
    pub fn holds_back(&self, database: &str) -> bool {
        self.switches.borrow().holds_back(database)
    }

    /// Pauses a database, or all, and disconnects its clients.
    pub fn kill(&self, database: Option<&str>) {
        self.switch(|switches| {
            switches.set_paused(database, true);
            switches.killed.insert(database.map(String::from));
        });
        self.tell(Command::EndDatabase { database: database.map(String::from), error: errors::killed() });
    }

    pub fn set_disabled(&self, database: &str, disabled: bool) {
        self.switch(|switches| switches.set_disabled(database, disabled));
    }

    pub fn is_disabled(&self, database: &str) -> bool {
        self.switches.borrow().disabled.contains(database)
    }

    pub(super) fn switches(&self) -> watch::Receiver<Switches> {
        self.switches.subscribe()
    }

    pub(super) fn switch(&self, change: impl FnOnce(&mut Switches)) {
        self.switches.send_modify(|switches| {
            change(switches);
            switches.version = rand::random();
        });
        self.tell(Command::Refresh);
    }

    /// Takes up the switches of the process that has replaced this one.
    pub(super) fn follow(&self, newer: Switches) {
        let old = self.switches.send_replace(newer.clone());
        self.tell(Command::Refresh);
        for database in newer.killed.difference(&old.killed).cloned() {
            self.tell(Command::EndDatabase { database, error: errors::killed() });
        }
    }

    /// From now on, each client is disconnected as soon as it holds nothing.
    pub fn drain(&self) {
        self.draining.store(true, SeqCst);
        self.tell(Command::Refresh);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(SeqCst)
    }

    /// Another process has the listening sockets, so no pool keeps a minimum size any more.
    pub fn note_replaced(&self) {
        self.replaced.store(true, SeqCst);
    }

    pub fn is_replaced(&self) -> bool {
        self.replaced.load(SeqCst)
    }

    /// While a newer process takes the clients, the places under the caps are that one's.
    pub(super) fn set_handing_over(&self, is_handing_over: bool) {
        self.handing_over.store(is_handing_over, SeqCst);
    }

    pub(super) fn is_handing_over(&self) -> bool {
        self.handing_over.load(SeqCst)
    }

    /// Counts a client that no worker's relay has, and that the process must stay for.
    pub(super) fn count_client(&self) -> Counted {
        self.clients.add()
    }

    /// Drops a pool that has never reached its server and that nobody is using.
    pub(super) fn forget_if_stillborn(&self, pool: &Arc<Pool>) {
        let is_stillborn = || pool.is_unused() && pool.upstream().profile().is_none();
        let config = pool.config();
        if config.min_size > 0 || !is_stillborn() {
            return;
        }
        let _founding = self.founding.lock();
        let key = (config.database.clone(), config.user.clone());
        if self.pools.remove_if(&key, |_, listed| Arc::ptr_eq(listed, pool) && is_stillborn()).is_some() {
            pool.retire();
        }
    }

    /// How many more backends a pool's server has room for, once this process's pools there are full.
    pub(super) async fn room_for(&self, pool: &Pool) -> Result<isize, PgError> {
        let room = pool.upstream().room().await?;
        let mut neighbours = self.pools();
        neighbours.retain(|other| other.capacity.quota.shares(&pool.capacity.quota, Cap::Server));
        let unfilled = |counts: &dyn Fn(&Pool) -> bool| {
            neighbours.iter().filter(|it| counts(it)).map(|it| it.capacity.quota.vacancies() as i64).sum::<i64>()
        };
        let (database, role) = (pool.upstream().database(), &pool.config().user);
        let database = room.database.map(|room| room - unfilled(&|other| other.upstream().database() == database));
        let role = room.role.map(|room| room - unfilled(&|other| other.config().user == *role));
        Ok(database.into_iter().chain(role).fold(room.server - unfilled(&|_| true), i64::min) as isize)
    }

    pub(super) fn caps(&self, pool: &PoolConfig) -> Caps {
        self.tallies.caps(pool)
    }

    pub(super) fn commits(&self) -> &Commits {
        &self.commits
    }

    pub(super) fn tallies(&self) -> &Tallies {
        &self.tallies
    }

    /// Has the shared connection of a pool's database listen on these channels, and tell all workers what it hears.
    pub(super) fn subscribe(
        self: &Arc<Self>,
        pool: &Pool,
        server: Option<ServerId>,
        channels: Channels,
    ) -> impl Future<Output = Option<Subscription>> + 'static {
        let shared = Arc::clone(self);
        let tell = move |hub, news: News| shared.post_to_all(|| Message::Heard(hub, news.clone()));
        self.hubs.subscribe(pool.upstream(), server, channels, &self.service, tell)
    }

    pub(super) fn commons(&self) -> Commons {
        self.commons.clone()
    }

    pub(super) fn worker_count(&self) -> usize {
        self.workers.len()
    }

    pub(super) fn post(&self, worker: usize, message: Message) {
        // A worker stops only with the process.
        let _ = self.workers[worker].send(message);
    }

    pub(super) fn post_to_all(&self, message: impl Fn() -> Message) {
        (0..self.workers.len()).for_each(|worker| self.post(worker, message()));
    }

    pub(super) async fn ask<T>(&self, message: impl Fn(oneshot::Sender<T>) -> Message) -> Vec<T> {
        let ask_one = |worker| {
            let (reply, answer) = oneshot::channel();
            self.post(worker, message(reply));
            answer
        };
        let answers = futures_util::future::join_all((0..self.workers.len()).map(ask_one)).await;
        answers.into_iter().flatten().collect()
    }

    fn found(&self, key: &(String, String), route: &Route, credential: Credential) -> Result<Arc<Pool>, PgError> {
        let config = self.config();
        if self.pools.len() >= config.limits.pools {
            self.pools.retain(|_, pool| {
                let is_unused = pool.is_unused();
                is_unused.then(|| pool.retire());
                !is_unused
            });
        }
        if self.pools.len() >= config.limits.pools {
            return Err(PgError::new(SqlState::CONFIGURATION_LIMIT_EXCEEDED, "too many pools")
                .detail(format_args!("{} pairs of database and user are in use.", config.limits.pools))
                .hint("Raise the limit on pools."));
        }
        // The config may have been reloaded since the client was routed.
        let current = config.route(&key.0, &key.1).map(|route| route.pool).filter(|pool| pool.user == key.1);
        let pool = Arc::new(self.new_pool(current.unwrap_or_else(|| route.pool.clone()), false, credential)?);
        self.update_twin(&pool)?;
        self.update_replicas(&pool);
        self.pools.insert(key.clone(), Arc::clone(&pool));
        self.post(0, Message::Wake(Arc::clone(&pool)));
        Ok(pool)
    }

    fn new_pool(&self, config: PoolConfig, is_session_route: bool, credential: Credential) -> Result<Pool, PgError> {
        let caps = self.tallies.caps(&config);
        let id = rand::random();
        let founding = Founding { id, workers: self.workers.len(), upstreams: &self.upstreams, caps, credential };
        Pool::new(config, is_session_route, founding)
    }

    /// Makes, changes or retires the pools on a pool's replicas.
    fn update_replicas(&self, pool: &Pool) {
        let mut old = pool.replicas().map(|set| set.pools.clone()).unwrap_or_default();
        let mut pools = Vec::new();
        for config in pool.config().of_replicas() {
            if let Some(at) = old.iter().position(|replica| replica.config().url.is_same_server(&config.url)) {
                let caps = self.tallies.caps(&config);
                pools.push_mut(old.swap_remove(at)).reconfigure(config, caps);
                continue;
            }
            let (database, replica) = (config.database.clone(), config.url.to_string());
            match self.new_pool(config, false, pool.credential()) {
                Ok(replica) => pools.push(Arc::new(replica)),
                Err(error) => warn!(database, replica, %error, "cannot use a replica"),
            }
        }
        let workers = self.workers.clone();
        let waker = move |worker: usize| drop(workers[worker].send(Message::Replicas));
        pool.replicas.store((!pools.is_empty()).then(|| Arc::new(ReplicaSet::new(pool, pools, waker))));
        old.iter().for_each(|replica| replica.retire());
    }

    /// Makes, changes or retires the pool that serves a pool's `session_url`.
    fn update_twin(&self, pool: &Pool) -> Result<(), PgError> {
        let config = pool.config();
        let twin_config = |url| PoolConfig {
            url,
            session_url: None,
            replicas: Vec::new(),
            min_size: 0,
            ..PoolConfig::clone(&config)
        };
        match (config.session_url.clone().map(twin_config), pool.twin.load_full()) {
            (Some(config), Some(twin)) => {
                let caps = self.tallies.caps(&config);
                twin.reconfigure(config, caps);
            }
            (Some(config), None) => pool.twin.store(Some(Arc::new(self.new_pool(config, true, pool.credential())?))),
            (None, twin) => {
                pool.twin.store(None);
                twin.inspect(|twin| twin.retire());
            }
        }
        Ok(())
    }
}
