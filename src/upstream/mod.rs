//! Everything towards Postgres but the relayed traffic: logging in, arming the lease, and pgpin's own connections.
//!
//! Each file imports only those below it.
//!
//! | file | job |
//! |---|---|
//! | `replicas` | how far each standby has replayed what the primary has committed |
//! | `handle` | [`Upstream`], one for each pool |
//! | `dial`, `admission`, `verify` | new backends; what a client's login asks of the server; checking a password |
//! | `keeper` | the chores of a database's control connection |
//! | `liveness`, `interrupt`, `loss` | whether a silent backend is at work; cancelling and ending one; why one was lost |
//! | `preference` | returning to a standby under `prefer-standby` |
//! | `blocking`, `activity`, `prepared`, `room` | who blocks whom; who holds which lock; how full the server is |
//! | `refresh` | polling for new defaults, and probing again |
//! | `access` | which connection does a piece of pgpin's own work |
//! | `database`, `role` | what the pools of one database share; what one pool has to itself |
//! | `profiles`, `greeting`, `passwords`, `crashes`, `backoff` | the parts of a role |
//! | `probe`, `defaults`, `setup`, `arming`, `profile` | what is learnt about a server, and the settings of the lease |
//! | `permits`, `slot`, `shield`, `strays`, `at_work`, `kind` | pgpin's own connections |
//! | `connect`, `login`, `scram`, `tls` | one login |
//! | `catalog` | which functions and relations can reach session state |
//! | `connection`, `identity`, `rows` | pgpin's own queries |
//! | `target`, `hosts`, `outages`, `facts`, `caps`, `errors`, `interner` | where a pool connects, and what servers have said |

mod access;
mod activity;
mod admission;
mod arming;
mod at_work;
mod backoff;
mod blocking;
mod caps;
mod catalog;
mod connect;
mod connection;
mod crashes;
mod database;
mod defaults;
mod dial;
mod errors;
mod facts;
mod greeting;
mod handle;
mod hosts;
mod identity;
mod interner;
mod interrupt;
mod keeper;
mod kind;
mod liveness;
mod login;
mod loss;
mod outages;
mod passwords;
mod permits;
mod preference;
mod prepared;
mod probe;
mod profile;
mod profiles;
mod refresh;
mod replicas;
mod role;
mod room;
mod rows;
mod scram;
mod setup;
mod shield;
mod slot;
mod strays;
mod target;
mod tls;
mod verify;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

pub use self::activity::{Activity, Holder, Lock, Object, Session};
pub use self::at_work::Doing;
pub use self::blocking::{Blocking, WaitGraph};
pub use self::caps::{Cap, Permit};
pub use self::catalog::{CatalogWatch, Refresh};
use self::connect::{Attempt, Purpose};
pub use self::connection::Connection;
use self::database::{Database, DatabaseKey};
pub use self::dial::Dialed;
pub use self::errors::is_refusal;
pub use self::facts::ServerId;
pub use self::greeting::Greeting;
pub use self::handle::Upstream;
pub use self::hosts::Host;
pub use self::identity::Identity;
use self::interner::Interner;
pub use self::kind::Kind;
pub use self::liveness::Evidence;
pub use self::loss::Interruption;
pub use self::passwords::{PasswordId, Renewer, credential_in, password_revoked};
pub use self::profile::{Inherited, Profile};
pub use self::replicas::{Clearance, ReplicaState, ReplicaStatus, Replicas, Unfit, Verdict};
pub use self::room::{Limits, PERCENT_FOR_POOLS, Room};
pub use self::rows::{Row, Rows};
use self::target::Target;
use crate::auth::keys::{Credential, KeyCache};
use crate::config::{PoolConfig, SslMode, Url};
use crate::net::Stream;
use crate::wire::{Params, PgError, SqlState};

/// What pgpin's own connections need from the pools. There may be no pool for a config: an `auth_query`, a password check
/// and a replication connection have none.
pub trait Pools: Send + Sync {
    /// A place in every cap but `pool_size` and `pinned_pool_size`, or the cap that is reached. It ignores demands.
    fn permit(&self, pool: &PoolConfig) -> Result<Permit, Cap>;

    /// While the result lives, backends see this cap as one lower: one closes as soon as it is free, and none is dialled.
    fn demand(&self, pool: &PoolConfig, cap: Cap) -> Permit;

    /// Serves this parked socket as a client of the pool that has this upstream, outside the limits on clients and in
    /// transaction mode. False if there is no such pool, or it is paused or closing.
    fn borrow(&self, upstream: &Upstream, client: Stream) -> bool;

    /// Whether the console has paused this pool's database.
    fn is_paused(&self, pool: &PoolConfig) -> bool;
}

/// What all pools share.
#[derive(Clone)]
pub struct Upstreams(Arc<Common>);

struct Common {
    service: Handle,
    keys: KeyCache,
    tls: tls::TlsConfigs,
    renewer: OnceLock<Box<dyn Renewer>>,
    permits: permits::Permits,
    hosts: hosts::Hosts,
    outages: outages::Outages,
    pace: strays::Pace,
    unmovable: Interner<profile::Names>,
    starting_values: Interner<Params>,
    /// Wakes the watchdog.
    alarm: Notify,
    /// How often a client may have changed the defaults of a role or a database.
    announcements: AtomicU64,
    databases: Mutex<HashMap<DatabaseKey, Weak<Database>>>,
}

impl Upstreams {
    /// All network work happens on `service`.
    pub fn new(service: Handle) -> Self {
        let (keys, tls, permits, hosts, pace, unmovable, starting_values, alarm, announcements, databases) =
            Default::default();
        Self(Arc::new(Common {
            service,
            keys,
            tls,
            outages: outages::Outages::default(),
            renewer: OnceLock::new(),
            permits,
            hosts,
            pace,
            unmovable,
            starting_values,
            alarm,
            announcements,
            databases,
        }))
    }

    /// Until this is called, there are no caps and no backend can be borrowed.
    pub fn set_pools(&self, pools: Arc<dyn Pools>) {
        self.0.permits.set_pools(pools);
    }

    /// Until this is called, a refused credential is not read again.
    pub fn set_renewer(&self, renewer: Box<dyn Renewer>) {
        let _ = self.0.renewer.set(renewer);
    }

    /// Uses no network. A user or a password in `url` wins over the pool's user and `credential`.
    pub fn open(&self, url: &Url, pool: &PoolConfig, credential: Credential) -> Result<Arc<Upstream>, PgError> {
        self.check(url)?;
        Ok(Upstream::start(url, Target::new(url, pool, self.0.clone()), credential))
    }

    /// Whether the certificates and keys that `url` names can be used.
    pub fn check(&self, url: &Url) -> Result<(), PgError> {
        if url.tls.mode != SslMode::Disable {
            self.0.tls.get(&url.tls).map_err(|error| PgError::new(SqlState::CONFIG_FILE_ERROR, error))?;
        }
        Ok(())
    }

    /// A connection like a control connection, on the caller's runtime and for the caller alone.
    pub async fn connect(&self, url: &Url, pool: &PoolConfig, credential: Credential) -> Result<Connection, PgError> {
        let target = Arc::new(Target::new(url, pool, self.0.clone()));
        let permit = target.demand_permit().await?;
        let credential = credential_in(url).unwrap_or(credential);
        let mut connection = Attempt::new(&target, credential, Purpose::Own).run().await?;
        connection.permit = Some(permit);
        let kind = Kind::presumed(&connection);
        shield::shield(&mut connection, kind, None).await?;
        Ok(connection)
    }

    /// Logs in once with exactly this credential, and leaves. `Ok(false)`: the server let pgpin in without asking for
    /// a password, as under `trust`, `peer` or `cert`.
    pub async fn verify(
        &self,
        url: &Url,
        pool: &PoolConfig,
        credential: Credential,
        is_physical: bool,
    ) -> Result<bool, PgError> {
        let target = Arc::new(Target::new(url, pool, self.0.clone()));
        let database = self.0.find_database(&target);
        let has_backends = database
            .iter()
            .flat_map(|database| database.roles())
            .any(|role| role.has_backends() && role.target().user == target.user && !role.profiles.may_be_locked_out());
        let login = async move {
            let once = || async {
                let _permit = target.demand_permit().await?;
                let mut attempt = Attempt::new(&target, credential.clone(), Purpose::PasswordCheck);
                if is_physical {
                    attempt.startup = attempt.startup.with(b"replication", b"true");
                }
                verify::verify(attempt, has_backends).await
            };
            target.through_outage(once).await
        };
        self.0.run(login).await
    }

    /// A client of `pool` waits for a backend because `cap` is reached. Returns whether one of pgpin's own connections
    /// closes to make room.
    pub fn give_way(&self, pool: &PoolConfig, cap: Cap) -> bool {
        self.0.permits.give_way(pool, cap).is_some()
    }

    /// pgpin's control connections and their short-lived helpers.
    pub fn own_connections(&self) -> Vec<Arc<Identity>> {
        self.0.permits.optional().iter().filter_map(|slot| Some(slot.occupant()?.identity)).collect()
    }

    /// Every address that has been tried.
    pub fn hosts(&self) -> Vec<Host> {
        self.0.hosts.list()
    }

    /// Makes each pool poll its role's defaults before it lets another client in.
    pub fn announce_new_defaults(&self) {
        self.0.announcements.fetch_add(1, SeqCst);
    }

    /// Returns once a catalog has gained suspects, or a pool with a short lease its first backend. For one caller.
    /// Cancel-safe.
    pub async fn alarmed(&self) {
        self.0.alarm.notified().await;
    }
}

impl Common {
    fn find_database(&self, target: &Target) -> Option<Arc<Database>> {
        self.databases.lock().get(&DatabaseKey::of(target)).and_then(Weak::upgrade)
    }

    /// Runs `work` on the service runtime. It goes on to its end even if the caller loses interest.
    fn run<T: Send + 'static, F: Future<Output = Result<T, PgError>> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T, PgError>> + use<T, F> {
        let task = self.service.spawn(work);
        async { task.await.map_err(|error| PgError::new(SqlState::INTERNAL_ERROR, error))? }
    }

    /// The database that a target leads to. A new one gets a keeper.
    fn database(&self, target: &Target) -> Arc<Database> {
        let (mut databases, key) = (self.databases.lock(), DatabaseKey::of(target));
        let database = databases.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            if databases.len() == databases.capacity() {
                databases.retain(|_, database| database.strong_count() > 0);
            }
            let database = Arc::default();
            self.service.spawn(keeper::run(Arc::downgrade(&database)));
            databases.insert(key, Arc::downgrade(&database));
            database
        });
        database.catalog.set_stateful_libraries(&target.pool().stateful_libraries);
        database
    }
}
