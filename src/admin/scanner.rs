//! Reads `pg_locks` once for each server. One that does not answer is asked only once at a time, and holds nobody up
//! for long.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, FutureExt, Shared as SharedFuture};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::timeout_at;

use super::logins::known_login;
use super::relation_names::RelationNames;
use super::text;
use crate::auth::configured_credential;
use crate::config::Url;
use crate::server::{Pool, Shared, Snapshot};
use crate::upstream::{Activity, ServerId, Upstream};
use crate::wire::{PgError, SqlState};

const SCANS_AT_ONCE: usize = 16;

/// Which servers are asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Those that pgpin has backends on. A page that is left open does not keep a serverless database awake.
    InUse,
    /// Also the others, where pgpin knows a password.
    Configured,
}

impl Reach {
    /// How long after a scan began it is given up on.
    fn patience(self) -> Duration {
        Duration::from_secs(if self == Self::InUse { 2 } else { 5 })
    }
}

#[derive(Default)]
pub struct Scanner {
    /// The scans that have not ended.
    pending: Arc<Mutex<HashMap<ServerKey, Pending>>>,
    names: Arc<RelationNames>,
}

/// A server's hosts and ports, and its id if pgpin has backends there.
type ServerKey = (String, Option<ServerId>);

#[derive(Clone)]
struct Pending {
    began: Instant,
    outcome: SharedFuture<BoxFuture<'static, Result<Arc<Activity>, PgError>>>,
}

/// What one server said.
pub struct Reading {
    pub activity: Arc<Activity>,
    /// When it was asked.
    pub began: Instant,
}

/// A server that could not be asked.
pub struct Failure {
    pub url: Url,
    /// Its hosts and ports.
    pub server: String,
    pub reason: String,
}

/// One way into a server.
struct Source {
    url: Url,
    upstream: Arc<Upstream>,
    server: Option<ServerId>,
}

impl Scanner {
    pub async fn scan(&self, shared: &Arc<Shared>, snapshot: &Snapshot, reach: Reach) -> Vec<Result<Reading, Failure>> {
        let read = async |source: Source| {
            let Pending { began, outcome } = self.begin(shared, &source);
            let reason = match timeout_at((began + reach.patience()).into(), outcome).await {
                Ok(Ok(activity)) => return Ok(Reading { activity, began }),
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("no answer in {}", text::duration(began.elapsed())),
            };
            Err(Failure { server: text::server(&source.url), url: source.url, reason })
        };
        let reads: Vec<_> = sources(shared, snapshot, reach).into_iter().map(read).collect();
        stream::iter(reads).buffered(SCANS_AT_ONCE).collect().await
    }

    /// The scan of this server that is under way, or a new one.
    fn begin(&self, shared: &Arc<Shared>, source: &Source) -> Pending {
        let key = (text::server(&source.url), source.server);
        let (shared, url, upstream) = (shared.clone(), source.url.clone(), source.upstream.clone());
        let (all, names, own_key) = (self.pending.clone(), self.names.clone(), key.clone());
        let new = || {
            let task = tokio::spawn(async move {
                let mut outcome = upstream.activity().await;
                if let Ok(activity) = &mut outcome {
                    names.fill_in(&shared, &url, activity).await;
                }
                all.lock().remove(&own_key);
                outcome.map(Arc::new)
            });
            let outcome = async { task.await.map_err(|error| PgError::new(SqlState::INTERNAL_ERROR, error))? };
            Pending { began: Instant::now(), outcome: outcome.boxed().shared() }
        };
        self.pending.lock().entry(key).or_insert_with(new).clone()
    }
}

/// One for each server, since `pg_locks` covers all its databases. A superuser sees most, and is preferred.
fn sources(shared: &Shared, snapshot: &Snapshot, reach: Reach) -> Vec<Source> {
    let mut backends: Vec<_> = snapshot.backends.iter().collect();
    backends.sort_by_key(|backend| !backend.pool.upstream().profile().is_some_and(|profile| profile.superuser));
    let mut servers = HashSet::new();
    let source =
        |pool: &Arc<Pool>, server| Source { url: pool.config().url.clone(), upstream: pool.upstream().clone(), server };
    let in_use = backends.iter().filter(|backend| servers.insert(backend.identity.server));
    let mut sources: Vec<_> = in_use.map(|backend| source(&backend.pool, Some(backend.identity.server))).collect();
    if reach == Reach::InUse {
        return sources;
    }

    let config = shared.config();
    let mut hosts: HashSet<_> = sources.iter().map(|source| source.url.hosts.clone()).collect();
    let unused = snapshot.pools.iter().map(|view| source(&view.pool, None));
    sources.extend(unused.filter(|source| hosts.insert(source.url.hosts.clone())));
    // `*` sorts first, and is the worst guess.
    for pool in config.databases.keys().rev().filter_map(|name| known_login(&config, name)) {
        if hosts.insert(pool.url.hosts.clone())
            && let Ok(upstream) = shared.upstreams().open(&pool.url, &pool, configured_credential(&config, &pool))
        {
            sources.push(Source { url: pool.url, upstream, server: None });
        }
    }
    sources
}
