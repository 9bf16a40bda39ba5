//! What all threads share: the config, the pools, the switches that the console sets, and the way to each worker.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tracing::warn;

use super::pools::Founding;
use super::worker::Letter;
use super::{Arrival, CancelKey, ClientPermit, Command, Engine, Pool, Scope, Snapshot};
use crate::auth::keys::Credential;
use crate::config::{Config, PoolConfig, Route};
use crate::pool::{Counter, Quota};
use crate::upstream::Upstreams;
use crate::wire::{PgError, SqlState};

pub struct Shared {
    config: ArcSwap<Config>,
    upstreams: Upstreams,
    service: Handle,
    workers: Vec<mpsc::UnboundedSender<Letter>>,
    /// By database and role.
    pools: DashMap<(String, String), Arc<Pool>>,
    /// Held while a pool is made or changed, so that the limit on pools holds and no reload is missed.
    founding: Mutex<()>,
    counters: DashMap<(Tally, String), Weak<Counter>>,
    clients: Arc<Counter>,
    /// `None` stands for all databases.
    paused: RwLock<HashSet<Option<String>>>,
    disabled: RwLock<HashSet<String>>,
    draining: AtomicBool,
    last_id: AtomicU64,
}

/// What is counted by name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Tally {
    DatabaseBackends,
    UserBackends,
    DatabaseClients,
    UserClients,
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
            counters: DashMap::new(),
            clients: Arc::default(),
            paused: RwLock::default(),
            disabled: RwLock::default(),
            draining: AtomicBool::new(false),
            last_id: AtomicU64::new(0),
        });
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
            pool.reconfigure(route.pool);
            if let Err(error) = self.update_twin(pool) {
                warn!(database, user, %error, "cannot use session_url");
            }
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
        if self.is_disabled(database) {
            return Err(PgError::new(
                SqlState::CANNOT_CONNECT_NOW,
                format_args!("database \"{database}\" is disabled"),
            )
            .hint("Run ENABLE on the console."));
        }
        let take = |counter: &Arc<Counter>, cap: Option<usize>, setting: &str| {
            counter.take(cap).ok_or_else(|| {
                PgError::new(SqlState::TOO_MANY_CONNECTIONS, format_args!("no more connections allowed ({setting})"))
                    .detail(format_args!("The limit is {}.", cap.unwrap_or_default()))
            })
        };
        let in_process = take(&self.clients, Some(config.limits.clients), "max_client_conn")?;
        let by_database = self.counter(Tally::DatabaseClients, database);
        let by_database = take(&by_database, route.pool.max_database_clients, "max_db_client_connections")?;
        let by_user = self.counter(Tally::UserClients, user);
        let by_user = take(&by_user, route.pool.max_user_clients, "max_user_client_connections")?;
        let pool = self.pool(&route, credential)?;
        Ok(ClientPermit::new(pool, route.timeouts, [in_process, by_database, by_user]))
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
        self.post(worker, Letter::Admit(Box::new(arrival)));
    }

    /// Cancels what the client with this key is running or waiting for. False if there is no such client here.
    pub async fn cancel(&self, key: &CancelKey) -> bool {
        self.ask(|reply| Letter::Cancel(key.clone(), reply)).await.contains(&true)
    }

    pub async fn snapshot(&self, scope: Scope) -> Snapshot {
        let parts = self.ask(|reply| Letter::Snapshot(scope, reply)).await;
        Snapshot::merge(parts)
    }

    pub fn tell(&self, command: Command) {
        self.post_to_all(|| Letter::Command(command.clone()));
    }

    /// Those that serve a `session_url` included.
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        self.pools.iter().flat_map(|pool| [Some(Arc::clone(&pool)), pool.twin.load_full()]).flatten().collect()
    }

    pub fn client_count(&self) -> usize {
        self.clients.get()
    }

    /// While a database is paused, or all are, its clients get no backend and its free backends close.
    pub fn set_paused(&self, database: Option<&str>, paused: bool) {
        switch(&self.paused, database.map(String::from), paused);
        self.tell(Command::Refresh);
    }

    /// Whether that very pause is in force: one of all databases does not count as one of each.
    pub fn is_paused(&self, database: Option<&str>) -> bool {
        self.paused.read().contains(&database.map(String::from))
    }

    pub fn set_disabled(&self, database: &str, disabled: bool) {
        switch(&self.disabled, database.into(), disabled);
    }

    pub fn is_disabled(&self, database: &str) -> bool {
        self.disabled.read().contains(database)
    }

    /// From now on, each client is disconnected as soon as it holds nothing.
    pub fn drain(&self) {
        self.draining.store(true, SeqCst);
        self.tell(Command::Refresh);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(SeqCst)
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

    pub(super) fn worker_count(&self) -> usize {
        self.workers.len()
    }

    pub(super) fn post(&self, worker: usize, letter: Letter) {
        // A worker stops only with the process.
        let _ = self.workers[worker].send(letter);
    }

    pub(super) fn post_to_all(&self, letter: impl Fn() -> Letter) {
        (0..self.workers.len()).for_each(|worker| self.post(worker, letter()));
    }

    async fn ask<T>(&self, letter: impl Fn(oneshot::Sender<T>) -> Letter) -> Vec<T> {
        let ask_one = |worker| {
            let (reply, answer) = oneshot::channel();
            self.post(worker, letter(reply));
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
        self.pools.insert(key.clone(), Arc::clone(&pool));
        self.post(0, Letter::Attend(Arc::clone(&pool)));
        Ok(pool)
    }

    fn new_pool(&self, config: PoolConfig, is_session_route: bool, credential: Credential) -> Result<Pool, PgError> {
        let quota = Quota {
            pool: Arc::default(),
            database: self.counter(Tally::DatabaseBackends, &config.database),
            user: self.counter(Tally::UserBackends, &config.user),
        };
        let id = rand::random();
        let founding = Founding { id, workers: self.workers.len(), upstreams: &self.upstreams, quota, credential };
        Pool::new(config, is_session_route, founding)
    }

    /// Makes, changes or retires the pool that serves a pool's `session_url`.
    fn update_twin(&self, pool: &Pool) -> Result<(), PgError> {
        let config = pool.config();
        let twin_config = |url| PoolConfig { url, session_url: None, min_size: 0, ..PoolConfig::clone(&config) };
        match (config.session_url.clone().map(twin_config), pool.twin.load_full()) {
            (Some(config), Some(twin)) => twin.reconfigure(config),
            (Some(config), None) => pool.twin.store(Some(Arc::new(self.new_pool(config, true, pool.credential())?))),
            (None, twin) => {
                pool.twin.store(None);
                twin.inspect(|twin| twin.retire());
            }
        }
        Ok(())
    }

    fn counter(&self, tally: Tally, name: &str) -> Arc<Counter> {
        let key = (tally, name.to_owned());
        if !self.counters.contains_key(&key) && self.counters.len().is_multiple_of(1024) {
            self.counters.retain(|_, counter| counter.strong_count() > 0);
        }
        let mut entry = self.counters.entry(key).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let counter = Arc::default();
            *entry = Arc::downgrade(&counter);
            counter
        })
    }
}

fn switch<T: Eq + std::hash::Hash>(set: &RwLock<HashSet<T>>, key: T, on: bool) {
    if on {
        set.write().insert(key)
    } else {
        set.write().remove(&key)
    };
}
