//! Where a pool connects, and which of the URL's hosts it tries first.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rand::seq::SliceRandom;

use super::Common;
use super::caps::Permit;
use super::errors::timed_out;
use super::facts::{Facts, ServerId};
use crate::config::{Endpoint, Limit, LoadBalance, PoolConfig, TargetSessionAttrs, Timeout, Url};
use crate::net::{self, Address};
use crate::wire::{PgError, SqlState};

/// For this long, an address that failed is tried after the others.
const SHUNNED_FOR: Duration = Duration::from_secs(30);

/// How often a login that waits through an outage is tried again.
const OUTAGE_RETRY: Duration = Duration::from_millis(100);

/// How many servers that no longer match are remembered.
const MAX_UNFIT: usize = 16;

/// All that an open backend depends on. A change to it makes a new target.
pub(super) struct Target {
    /// Without its password and its settings.
    pub url: Url,
    pub user: String,
    pub connect_query: Option<String>,
    /// As configured.
    pub lease: Duration,
    pub common: Arc<Common>,
    /// For the caps and the `connect` timeout, which a reload changes in place.
    pool: ArcSwap<PoolConfig>,
    turn: AtomicUsize,
    failures: Mutex<Vec<(Address, Instant)>>,
    unfit: Mutex<Vec<ServerId>>,
}

/// The order in which addresses are tried.
#[derive(Clone, Default)]
pub(super) enum Order {
    /// As the URL lists them.
    #[default]
    Listed,
    /// As `load_balance_hosts` says.
    Balanced,
    /// This one first, if the URL still leads there.
    Near(Address),
}

impl Target {
    pub fn new(url: &Url, pool: &PoolConfig, common: Arc<Common>) -> Self {
        let user = url.user.as_ref().unwrap_or(&pool.user).clone();
        let url = Url {
            user: None,
            password: None,
            passfile: None,
            settings: Vec::new(),
            connect_timeout: None,
            ..url.clone()
        };
        Self {
            pool: ArcSwap::from_pointee(PoolConfig {
                url: url.clone(),
                session_url: None,
                replicas: Vec::new(),
                ..pool.clone()
            }),
            url,
            user,
            connect_query: pool.connect_query.clone(),
            lease: pool.timeouts.lease(),
            common,
            turn: AtomicUsize::new(0),
            failures: Mutex::default(),
            unfit: Mutex::default(),
        }
    }

    /// Takes over the limits of `other`, if that is all that differs.
    pub fn absorb(&self, other: &Self) -> bool {
        let is_like = (&self.url, &self.user, &self.connect_query, self.lease)
            == (&other.url, &other.user, &other.connect_query, other.lease);
        if is_like {
            self.pool.store(other.pool());
        }
        is_like
    }

    pub fn pool(&self) -> Arc<PoolConfig> {
        self.pool.load_full()
    }

    pub fn connect_limit(&self) -> Option<Limit> {
        self.pool.load().timeouts.get(Timeout::Connect).cloned()
    }

    /// A place under the caps, for which others make room.
    pub async fn demand_permit(&self) -> Result<Permit, PgError> {
        self.common.permits.demand(&self.pool(), self.connect_limit().map(|limit| limit.value)).await
    }

    /// Whether a client should wait rather than hear this error.
    pub fn may_wait(&self, error: &PgError) -> bool {
        self.outage_limit().is_some_and(|limit| self.common.outages.may_wait(&self.url, error, limit, Instant::now()))
    }

    /// Repeats what a client's login needs of the server, for as long as it [may wait](Self::may_wait).
    pub async fn through_outage<T, F: Future<Output = Result<T, PgError>>>(&self, work: impl Fn() -> F) -> F::Output {
        let began = Instant::now();
        loop {
            match work().await {
                Err(error) if self.may_wait(&error) && self.outage_limit() > Some(began.elapsed()) => {}
                outcome => return outcome,
            }
            Box::pin(tokio::time::sleep(OUTAGE_RETRY)).await;
        }
    }

    /// Where there are no pools, as in `pgpin doctor`, there is no client to keep waiting.
    fn outage_limit(&self) -> Option<Duration> {
        self.common.permits.pools().and(self.pool.load().timeouts.get(Timeout::Outage)).map(|limit| limit.value)
    }

    /// How long pgpin waits on a silent link: less than the server does.
    pub fn give_up_after(&self) -> Duration {
        self.lease * 2 / 3
    }

    /// Whether it serves another pool's reads, which that pool's catalog judges.
    pub fn is_replica(&self) -> bool {
        self.pool.load().is_replica
    }

    /// Whether backends are spread over the hosts.
    pub fn is_balanced(&self) -> bool {
        self.url.load_balance != LoadBalance::Disable
    }

    /// Whether only one server at a time can be the right one.
    pub fn wants_the_primary(&self) -> bool {
        matches!(self.url.target_session_attrs, TargetSessionAttrs::Primary | TargetSessionAttrs::ReadWrite)
            && !self.is_balanced()
    }

    /// Whether this server has been seen not to match `target_session_attrs`.
    pub fn is_unfit(&self, server: ServerId) -> bool {
        self.unfit.lock().contains(&server)
    }

    /// Whether a server matches `target_session_attrs`. The answer is remembered.
    pub fn admit(&self, facts: &Facts) -> bool {
        let is_read_only = facts.is_standby || facts.is_read_only;
        let fits = match self.url.target_session_attrs {
            TargetSessionAttrs::Any | TargetSessionAttrs::PreferStandby => true,
            TargetSessionAttrs::ReadWrite => !is_read_only,
            TargetSessionAttrs::ReadOnly => is_read_only,
            TargetSessionAttrs::Primary => !facts.is_standby,
            TargetSessionAttrs::Standby => facts.is_standby,
        };
        let mut unfit = self.unfit.lock();
        unfit.retain(|&other| other != facts.server);
        if !fits && facts.are_complete() {
            unfit.truncate(MAX_UNFIT - 1);
            unfit.insert(0, facts.server);
        }
        fits
    }

    /// An address that has failed goes last for a while.
    pub fn note_outcome(&self, address: &Address, has_failed: bool) {
        let mut failures = self.failures.lock();
        failures.retain(|(failed, at)| failed != address && at.elapsed() < SHUNNED_FOR);
        failures.extend(has_failed.then(|| (address.clone(), Instant::now())));
    }

    /// Every address of every host, best first, each with its host's position. Names are resolved each time.
    pub async fn candidates(&self, order: &Order, errors: &mut Vec<PgError>) -> Vec<(usize, Address)> {
        let limit = self.connect_limit();
        let lookups = self.url.endpoints().map(|host| resolve(host, limit.as_ref()));
        let mut candidates = Vec::new();
        for (host, addresses) in futures_util::future::join_all(lookups).await.into_iter().enumerate() {
            match addresses {
                Ok(addresses) => candidates.extend(addresses.into_iter().map(|address| (host, address))),
                Err(error) => self.common.hosts.note_unresolved(&self.url.hosts[host], errors.push_mut(error)),
            }
        }
        match (order, self.url.load_balance) {
            (Order::Balanced, LoadBalance::Random) => candidates.shuffle(&mut rand::rng()),
            (Order::Balanced, LoadBalance::RoundRobin) => {
                let first = self.turn.fetch_add(1, Ordering::Relaxed) % self.url.hosts.len();
                candidates.sort_by_key(|(host, _)| *host < first);
            }
            (Order::Near(near), _) => candidates.sort_by_key(|(_, address)| address != near),
            _ => {}
        }
        let failures = self.failures.lock();
        let failed_at = |address: &Address| failures.iter().find(|(failed, _)| failed == address).map(|(_, at)| *at);
        let is_recent = |at: &Instant| at.elapsed() < SHUNNED_FOR;
        // Silence costs every pool a timeout. Where only one server can be right, nothing is gained by trying again.
        let silent_at = |address: &Address| {
            self.common.hosts.silent_at(address).filter(|at| self.wants_the_primary() || is_recent(at))
        };
        candidates.sort_by_key(|(_, address)| (silent_at(address), failed_at(address).filter(is_recent)));
        candidates
    }
}

async fn resolve(endpoint: Endpoint, limit: Option<&Limit>) -> Result<Vec<Address>, PgError> {
    let (host, lookup) = (endpoint.host(), net::resolve(&endpoint));
    let found = match limit {
        None => lookup.await,
        Some(limit) => tokio::time::timeout(limit.value, lookup)
            .await
            .map_err(|_| timed_out(SqlState::UNABLE_TO_CONNECT, format_args!("the address of \"{host}\""), limit))?,
    };
    let unknown =
        |error| PgError::new(SqlState::UNABLE_TO_CONNECT, format_args!("could not resolve \"{host}\": {error}"));
    found.map_err(unknown)
}
