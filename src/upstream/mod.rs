//! Everything towards Postgres but the relayed traffic: logging in, arming the lease, and the control connection.
//!
//! | file | job |
//! |---|---|
//! | `handle` | [`Upstream`], one per pool |
//! | `target`, `backoff` | which host is tried, and when |
//! | `login`, `scram`, `tls` | one login |
//! | `connection`, `rows` | pgpin's own queries |
//! | `control`, `keeper`, `strays` | the control connection, and its chores |
//! | `profile`, `pooler`, `greeting` | what is learnt about a server, and what a client is told at login |
//! | `dial`, `arming` | new backends, and the settings that hold their lease |
//! | `liveness`, `interrupt` | whether a silent backend is at work; cancelling and ending one |
//! | `activity`, `blocking` | who holds which lock, and who blocks whom |
//! | `catalog` | which functions and relations can reach session state |

mod activity;
mod arming;
mod backoff;
mod blocking;
mod catalog;
mod connection;
mod control;
mod dial;
mod greeting;
mod handle;
mod interrupt;
mod keeper;
mod liveness;
mod login;
mod pooler;
mod profile;
mod rows;
mod scram;
mod server;
mod strays;
mod target;
mod tls;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

pub use self::activity::{Activity, Holder, Lock, Object, Session};
pub use self::blocking::{Blocking, WaitGraph};
pub use self::catalog::{CatalogWatch, Look, Refresh};
pub use self::connection::Connection;
pub use self::dial::Dialed;
pub use self::greeting::Greeting;
pub use self::handle::Upstream;
pub use self::liveness::Evidence;
pub use self::profile::{Inherited, Kind, Profile};
pub use self::rows::{Row, Rows};
pub use self::server::{Identity, ServerId};
use self::target::{Purpose, Request, Target};
use self::tls::TlsConfigs;
use crate::auth::keys::{Credential, KeyCache};
use crate::config::{Endpoint, PoolConfig, SslMode, Url};
use crate::wire::{Params, PgError, SqlState};

/// What all pools share.
#[derive(Clone)]
pub struct Upstreams(Arc<Common>);

struct Common {
    service: Handle,
    keys: KeyCache,
    tls: TlsConfigs,
    alarm: Notify,
    pace: strays::Pace,
    names: profile::NameSets,
    /// How often a client may have changed the defaults of a role or a database.
    announcements: AtomicU64,
    catalogs: Mutex<HashMap<CatalogKey, Weak<SharedCatalog>>>,
}

/// The hosts, the database, and the part of the user's name by which hosted poolers choose a server.
type CatalogKey = (Vec<Endpoint>, String, String);

#[derive(Default)]
struct SharedCatalog {
    watch: Arc<CatalogWatch>,
    /// Taken before a pool's control connection is, so that no pool's connection is tied up by another's look.
    turn: tokio::sync::Mutex<()>,
}

impl Upstreams {
    /// All network work happens on `service`.
    pub fn new(service: Handle) -> Self {
        let (keys, tls, alarm, pace, names, announcements, catalogs) = Default::default();
        Self(Arc::new(Common { service, keys, tls, alarm, pace, names, announcements, catalogs }))
    }

    /// Uses no network. A user or a password in `url` wins over the pool's user and `credential`.
    pub fn open(&self, url: &Url, pool: &PoolConfig, credential: Credential) -> Result<Arc<Upstream>, PgError> {
        self.check(url)?;
        Ok(Upstream::start(url, self.target(url, pool), credential))
    }

    /// Whether the certificates and keys that `url` names can be used.
    pub fn check(&self, url: &Url) -> Result<(), PgError> {
        if url.tls.mode != SslMode::Disable {
            self.0.tls.get(&url.tls).map_err(|error| PgError::new(SqlState::CONFIG_FILE_ERROR, error))?;
        }
        Ok(())
    }

    /// A connection like a pool's control connection, on the caller's runtime and for the caller alone.
    pub async fn connect(&self, url: &Url, pool: &PoolConfig, credential: Credential) -> Result<Connection, PgError> {
        let credential = &handle::credential_in(url).unwrap_or(credential);
        let request = Request { credential, startup: &Params::default(), purpose: Purpose::Control, near: None };
        let mut reached = self.target(url, pool).reach(&request).await?;
        let is_indirect = reached.connection.identity.is_indirect();
        control::shield(&mut reached, None, is_indirect).await?;
        Ok(reached.connection)
    }

    /// Logs in once with exactly this credential, and leaves. `Ok(false)`: the server let pgpin in without asking for
    /// a password, as under `trust`, `peer` or `cert`.
    pub async fn verify(&self, url: &Url, pool: &PoolConfig, credential: Credential) -> Result<bool, PgError> {
        let target = self.target(url, pool);
        let login = async move {
            let (credential, startup) = (&credential, &Params::default());
            let reached =
                target.reach(&Request { credential, startup, purpose: Purpose::PasswordCheck, near: None }).await?;
            reached.connection.close();
            Ok(reached.was_checked)
        };
        self.0.run(login).await
    }

    /// Makes each pool look at its role's defaults before it lets another client in.
    pub fn announce_new_defaults(&self) {
        self.0.announcements.fetch_add(1, SeqCst);
    }

    /// Returns once a catalog has gained suspects, or a pool with a short lease its first backend. For one caller.
    /// Cancel-safe.
    pub async fn alarmed(&self) {
        self.0.alarm.notified().await;
    }

    fn target(&self, url: &Url, pool: &PoolConfig) -> Arc<Target> {
        Arc::new(Target::new(url, pool, self.0.clone()))
    }
}

impl Common {
    /// Runs `work` on the service runtime. It goes on to its end even if the caller loses interest.
    async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, PgError>> + Send + 'static,
    ) -> Result<T, PgError> {
        self.service.spawn(work).await.map_err(|error| PgError::new(SqlState::INTERNAL_ERROR, error))?
    }

    fn catalog(&self, target: &Target) -> Arc<SharedCatalog> {
        let tenant = target.user.find(['.', '@']).map_or("", |at| &target.user[at..]);
        let key = (target.url.hosts.clone(), target.url.dbname.clone(), tenant.to_owned());
        let mut catalogs = self.catalogs.lock();
        catalogs.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            if catalogs.len() == catalogs.capacity() {
                catalogs.retain(|_, catalog| catalog.strong_count() > 0);
            }
            let catalog = Arc::default();
            catalogs.insert(key, Arc::downgrade(&catalog));
            catalog
        })
    }
}
