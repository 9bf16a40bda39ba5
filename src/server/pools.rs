//! One pool for each database and role, and a client's permit to use it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, ArcSwapOption};

use super::ReplicaSet;
use crate::auth::keys::Credential;
use crate::config::{PinnedSize, PoolConfig, PoolMode, Timeout, Timeouts};
use crate::pool::{Capacity, Caps, Counted, Limits};
use crate::session::{KnownStatements, show_duration};
use crate::sql::settings::TEXT_SEARCH;
use crate::upstream::{Greeting, Upstream, Upstreams};
use crate::wire::{Params, PgError};

/// The timeouts that become a session's defaults, and the settings that carry them.
pub(super) const SESSION_DEFAULTS: [(Timeout, &str); 2] =
    [(Timeout::Lock, "lock_timeout"), (Timeout::Statement, "statement_timeout")];

/// What the workers' parts of one pool have in common.
pub struct Pool {
    pub(super) id: u64,
    config: ArcSwap<PoolConfig>,
    upstream: Arc<Upstream>,
    credential: parking_lot::Mutex<Credential>,
    is_session_route: bool,
    /// The pool that serves `session_url`.
    pub(super) twin: ArcSwapOption<Pool>,
    pub(super) replicas: ArcSwapOption<ReplicaSet>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) known: KnownStatements,
    /// Each worker's pinned backends, while another is short of backends and may have to say why.
    pub(super) holders: parking_lot::Mutex<Vec<Holders>>,
    /// The timeouts of its role, which most of its clients share.
    timeouts: ArcSwap<Timeouts>,
    /// It is no longer in the config, or has made room for another.
    retired: AtomicBool,
    clients: AtomicUsize,
}

#[derive(Clone, Default)]
pub(super) struct Holders {
    /// How many count against `pool_size`.
    pub inside: usize,
    /// A sentence for each of the first few.
    pub named: Vec<String>,
}

/// What a new pool is made from, beside its config.
pub(super) struct Founding<'a> {
    pub id: u64,
    pub workers: usize,
    pub upstreams: &'a Upstreams,
    pub caps: Caps,
    pub credential: Credential,
}

impl Pool {
    pub(super) fn new(config: PoolConfig, is_session_route: bool, founding: Founding<'_>) -> Result<Self, PgError> {
        let capacity = Arc::new(Capacity::new(founding.workers, Instant::now()));
        capacity.quota.set_limits(limits(&config, founding.caps));
        Ok(Self {
            id: founding.id,
            upstream: founding.upstreams.open(&config.url, &config, founding.credential.clone())?,
            credential: founding.credential.into(),
            timeouts: ArcSwap::from_pointee(config.timeouts.clone()),
            config: ArcSwap::from_pointee(config),
            is_session_route,
            twin: ArcSwapOption::empty(),
            replicas: ArcSwapOption::empty(),
            capacity,
            known: KnownStatements::default(),
            holders: vec![Holders::default(); founding.workers].into(),
            retired: AtomicBool::new(false),
            clients: AtomicUsize::new(0),
        })
    }

    pub fn config(&self) -> Arc<PoolConfig> {
        self.config.load_full()
    }

    pub fn upstream(&self) -> &Arc<Upstream> {
        &self.upstream
    }

    /// Whether it is the twin that serves another pool's `session_url`.
    pub fn is_session_route(&self) -> bool {
        self.is_session_route
    }

    pub fn replicas(&self) -> Option<Arc<ReplicaSet>> {
        self.replicas.load_full()
    }

    /// The pools that serve its `session_url` and its replicas.
    pub(super) fn dependants(&self) -> impl Iterator<Item = Arc<Self>> + use<> {
        self.twin.load_full().into_iter().chain(self.replicas().into_iter().flat_map(|set| set.pools.clone()))
    }

    /// Over all workers, those that are logging in included.
    pub fn backend_count(&self) -> usize {
        self.capacity.quota.backends()
    }

    pub(super) fn credential(&self) -> Credential {
        self.credential.lock().clone()
    }

    /// A login that proves no password leaves the last one in place.
    pub(super) fn set_credential(&self, credential: Credential) {
        if matches!(credential, Credential::None) {
            return;
        }
        self.dependants().for_each(|pool| pool.set_credential(credential.clone()));
        self.upstream.set_credential(credential.clone());
        *self.credential.lock() = credential;
    }

    pub(super) fn reconfigure(&self, config: PoolConfig, caps: Caps) {
        self.capacity.quota.set_limits(limits(&config, caps));
        self.upstream.reconfigure(&config.url, &config);
        self.timeouts.store(self.share_timeouts(config.timeouts.clone()));
        self.config.store(Arc::new(config));
    }

    pub(super) fn share_timeouts(&self, timeouts: Timeouts) -> Arc<Timeouts> {
        let common = self.timeouts.load();
        if **common == timeouts { Arc::clone(&common) } else { Arc::new(timeouts) }
    }

    pub(super) fn retire(&self) {
        self.retired.store(true, SeqCst);
        self.dependants().for_each(|pool| pool.retire());
        self.twin.store(None);
        self.replicas.store(None);
    }

    pub(super) fn is_retired(&self) -> bool {
        self.retired.load(SeqCst)
    }

    pub(super) fn has_clients(&self) -> bool {
        self.clients.load(SeqCst) > 0
    }

    pub(super) fn is_unused(&self) -> bool {
        !self.has_clients() && self.backend_count() == 0 && self.dependants().all(|pool| pool.is_unused())
    }
}

fn limits(config: &PoolConfig, caps: Caps) -> Limits {
    // In session mode every backend is pinned, and `pool_size` is there to bound them.
    let pinned = if config.mode == PoolMode::Session { PinnedSize::Fixed(0) } else { config.pinned_size };
    Limits { size: config.size, reserve: config.reserve_size, pinned, caps }
}

/// A client's place within the limits on clients. Dropping it gives the place back.
pub struct ClientPermit {
    pub(super) pool: Arc<Pool>,
    pub(super) timeouts: Arc<Timeouts>,
    /// Where it differs from the pool's.
    mode: Option<PoolMode>,
    /// In the process, the database and the user, unless the client is pgpin itself.
    counted: Option<[Counted; 3]>,
}

impl Drop for ClientPermit {
    fn drop(&mut self) {
        self.pool.clients.fetch_sub(1, SeqCst);
    }
}

impl ClientPermit {
    pub(super) fn new(pool: Arc<Pool>, timeouts: Timeouts, counted: Option<[Counted; 3]>) -> Self {
        pool.clients.fetch_add(1, SeqCst);
        Self { timeouts: pool.share_timeouts(timeouts), pool, mode: None, counted }
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn timeouts(&self) -> &Arc<Timeouts> {
        &self.timeouts
    }

    pub fn mode(&self) -> PoolMode {
        self.mode.unwrap_or_else(|| self.pool.config.load().mode)
    }

    pub(super) fn own_mode(&self) -> Option<PoolMode> {
        self.mode
    }

    pub(super) fn is_internal(&self) -> bool {
        self.counted.is_none()
    }

    /// Gives this client a pooling mode of its own.
    pub fn set_mode(&mut self, mode: PoolMode) {
        self.mode = Some(mode);
    }

    /// What a direct login with these startup settings would be told.
    pub async fn greet(&self, startup: &Params) -> Result<Greeting, PgError> {
        self.pool.upstream.greet(&self.settings(startup)).await
    }

    /// The client's startup settings, over those that the config gives it.
    pub(super) fn settings(&self, startup: &Params) -> Params {
        let config = self.pool.config.load();
        let from_url = config.url.settings.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let defaults =
            SESSION_DEFAULTS.iter().filter_map(|&(it, name)| Some((name, session_default(&self.timeouts, it)?)));
        let settings = from_url.chain(defaults).collect::<Params>().merged(startup);
        // Postgres looks this name up once, under a search path that only the middle of a login has.
        match settings.get(TEXT_SEARCH).filter(|name| !name.contains(&b'.')) {
            Some(name) => settings.with(TEXT_SEARCH, &[b"pg_catalog.", name].concat()),
            None => settings,
        }
    }
}

/// The value of the setting that carries a timeout, as `SHOW` prints it, unless the server's own applies.
pub(super) fn session_default(timeouts: &Timeouts, timeout: Timeout) -> Option<String> {
    let millis = timeouts.get(timeout).map(|limit| limit.value.as_millis().clamp(1, i32::MAX as u128));
    millis
        .or(timeouts.is_written(timeout).then_some(0))
        .map(|millis| show_duration(Duration::from_millis(millis as u64)))
}
