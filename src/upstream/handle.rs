//! One pool's way to its server.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, Guard};

use super::access::{Access, As};
use super::activity::{self, Activity, Holder};
use super::admission::Admission;
use super::caps::Permit;
use super::catalog::CatalogWatch;
use super::database::Database;
use super::dial::{self, Dialed};
use super::facts::ServerId;
use super::greeting::Greeting;
use super::identity::Identity;
use super::liveness::{self, Evidence};
use super::loss::{self, Interruption};
use super::passwords::PasswordId;
use super::profile::Profile;
use super::refresh::Place;
use super::role::Role;
use super::room::{self, Room};
use super::rows::Rows;
use super::target::Target;
use super::verify::{settle_replaced_password, try_inherited};
use super::{Common, interrupt, keeper};
use crate::auth::keys::Credential;
use crate::config::{PoolConfig, Url};
use crate::net::{Address, Stream};
use crate::wire::{Params, PgError};

/// A lease that cannot wait a second for the watchdog to hear of it.
const SHORT_LEASE: Duration = Duration::from_secs(12);

/// The database's owner chooses the default path, and must not choose what `pg_authid` or `now()` means to a superuser.
const DEFAULT_PATH: &str = "SELECT set_config('search_path', \
    concat_ws(', ', 'pg_catalog', nullif(btrim(set_config('search_path', NULL, true)), '')), true)";

/// Every async method may be awaited on any runtime. Dropping one's future does not stop its work.
pub struct Upstream {
    common: Arc<Common>,
    role: Arc<Role>,
    database: ArcSwap<Database>,
    /// The database's, for the workers to reach in one step.
    catalog: ArcSwap<CatalogWatch>,
    admission: Admission,
    /// The catalog's count of alarms when this pool last took one.
    alarms: AtomicU64,
}

impl Upstream {
    pub(super) fn start(url: &Url, target: Target, credential: Credential) -> Arc<Self> {
        let (common, database) = (target.common.clone(), target.common.database(&target));
        Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            let lender = move |client| {
                this.upgrade()
                    .is_some_and(|this| this.common.permits.pools().is_some_and(|it| it.borrow(&this, client)))
            };
            let role = Arc::new(Role::new(url, target, credential, Box::new(lender)));
            database.add(&role);
            Self {
                common,
                role,
                catalog: ArcSwap::new(database.catalog.clone()),
                alarms: AtomicU64::new(database.catalog.alarms()),
                database: ArcSwap::new(database),
                admission: Admission::default(),
            }
        })
    }

    /// Returns whether open backends must be replaced. If so, the epoch has risen.
    pub fn reconfigure(&self, url: &Url, pool: &PoolConfig) -> bool {
        let target = Target::new(url, pool, self.common.clone());
        let (old, new) = (self.database.load_full(), self.common.database(&target));
        self.role.passwords.set_url(url);
        self.role.forgive_failures();
        if self.role.target().absorb(&target) {
            return false;
        }
        self.close_control_if_own();
        if !Arc::ptr_eq(&old, &new) {
            old.remove(&self.role);
            // Tickets from the old watch must still be answered.
            let last = old.catalog.request_refresh();
            while new.catalog.request_refresh() < last {}
            self.catalog.store(new.catalog.clone());
            self.database.store(new.clone());
        }
        self.role.retarget(target);
        if !Arc::ptr_eq(&old, &new) {
            new.add(&self.role);
        }
        new.nudge.notify_one();
        true
    }

    /// Has every connection replaced, the control connection included.
    pub fn outdate(&self) {
        self.role.forgive_failures();
        self.role.profiles.doubt();
        self.role.profiles.raise_epoch();
        self.role.close_spares();
        self.admission.forget();
        self.close_control_if_own();
    }

    /// While a pool has backends, its database's control connection stays open and watches the catalog.
    pub fn set_active(&self, active: bool) {
        if !self.role.set_has_backends(active) {
            return;
        }
        self.database.load().nudge.notify_one();
        if !active {
            self.role.forgive_lack_of_room();
            self.note_terminated();
        } else if self.lease() < SHORT_LEASE {
            self.common.alarm.notify_one();
        }
    }

    /// The database is about to be dropped, renamed or copied. This pool's own connections close now, and stay closed
    /// until they are next needed.
    pub fn evict(&self) {
        self.role.evict();
        self.admission.forget();
        let database = self.database.load();
        if database.roles_in_use().is_empty() {
            database.evicted.notify_waiters();
        }
        self.close_control_if_own();
    }

    fn close_control_if_own(&self) {
        let database = self.database.load();
        if database.control.occupant().is_some_and(|control| self.role.owns(&control.identity)) {
            database.control.close();
        }
        database.nudge.notify_one();
    }

    /// It is another one after a reload that points the pool at another database.
    pub fn catalog(&self) -> Guard<Arc<CatalogWatch>> {
        self.catalog.load()
    }

    /// Has a replica's statements judged by its primary's catalog. To be called again after each reconfiguration.
    pub fn share_catalog_of(&self, primary: &Self) {
        let catalog = primary.catalog.load_full();
        if !Arc::ptr_eq(&self.catalog.swap(catalog.clone()), &catalog) {
            self.alarms.store(catalog.alarms(), SeqCst);
        }
    }

    /// Returns once the catalog has been loaded, that has failed, or `limit` has passed.
    pub async fn wait_for_catalog(&self, limit: Duration) {
        keeper::wait_for_catalog(&self.used(), limit).await;
    }

    /// Whether the catalog has gained suspects since the last call, so that recent statements may have been misjudged.
    pub fn take_alarm(&self) -> bool {
        let alarms = self.catalog().alarms();
        self.alarms.swap(alarms, SeqCst) != alarms
    }

    /// Its name on the server.
    pub fn database(&self) -> String {
        self.role.target().url.dbname.clone()
    }

    pub fn profile(&self) -> Option<Arc<Profile>> {
        self.role.profiles.probe().map(|probe| probe.profile.clone())
    }

    /// The one in effect.
    pub fn lease(&self) -> Duration {
        self.role.lease()
    }

    /// Rises when the backends that are open should give way to new ones.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.role.profiles.epoch()
    }

    /// How often Postgres has crashed or failed over, as opposed to a clean restart. It rises before the next backend is
    /// handed out; behind a transaction pooler, within a seventh of the lease.
    #[inline]
    pub fn crashes(&self) -> u64 {
        self.role.crashes.count()
    }

    /// When each host's statistics were reset, as last read. Another process that reads a new time has seen a crash.
    pub fn stats_resets(&self) -> Vec<i64> {
        self.role.crashes.stats_resets()
    }

    /// When and why the pool's last login to Postgres failed, unless one has succeeded since.
    pub fn last_error(&self) -> Option<(Instant, PgError)> {
        self.role.last_error()
    }

    /// The lesser of the server's limits on this role and this database, as of the last poll.
    #[inline]
    pub fn connection_limit(&self) -> Option<usize> {
        self.role.profiles.connection_limit()
    }

    /// Whether a client should wait rather than hear this error of a dial: waiting may cure it, and the server has been
    /// failing for less than the `outage` timeout.
    pub fn may_wait(&self, error: &PgError) -> bool {
        self.role.target().may_wait(error)
    }

    /// Whether backends are spread over the URL's hosts.
    pub fn balances_hosts(&self) -> bool {
        self.role.target().is_balanced()
    }

    /// Where [`dial_on`](Self::dial_on) looks for a server first.
    pub fn address_of(&self, server: ServerId) -> Option<Address> {
        self.common.hosts.address_of(server, &self.role.target().url.hosts)
    }

    /// An older process has seen a server at this address.
    pub fn inherit_address(&self, server: ServerId, address: Address) {
        self.common.hosts.inherit(server, address);
    }

    /// False if the control connection is open on another server.
    pub fn may_be_on(&self, server: ServerId) -> bool {
        self.database.load().control.occupant().is_none_or(|control| control.identity.server == server)
    }

    /// Whether a backend is on a server that `target_session_attrs` no longer allows.
    pub fn is_misplaced(&self, backend: &Identity) -> bool {
        let is_superseded = |control: &Identity| {
            self.role.owns(backend)
                && backend.backend_start.is_some()
                && control.server != backend.server
                // Otherwise it may be the control connection that is on the old primary.
                && control.opened_at > backend.opened_at
        };
        let control = || self.database.load().control.occupant();
        backend.target.is_unfit(backend.server)
            || (backend.target.wants_the_primary() && control().is_some_and(|it| is_superseded(&it.identity)))
    }

    /// For logins from now on, unless the URL has a password.
    pub fn set_credential(&self, credential: Credential) {
        if self.role.passwords.set(credential) {
            self.role.forgive_refusal();
        }
    }

    /// For a client whose own password has just become the pool's credential. If that replaced another, Postgres is asked
    /// whether the other is still good.
    pub async fn confirm_password(&self) -> Result<PasswordId, PgError> {
        if self.role.passwords.replaced().is_some() {
            let role = self.role.clone();
            let settled = self.common.run(async move {
                settle_replaced_password(&role, Place::Wanted).await;
                Ok(())
            });
            Box::pin(settled).await?;
        }
        Ok(self.role.passwords.issue())
    }

    /// For a client of an older process, whose pool logs in with `credential`. `None` if Postgres refuses that by now.
    pub async fn inherited_password(&self, credential: &Credential) -> Result<Option<PasswordId>, PgError> {
        self.confirm_password().await?;
        if let Some(known) = self.role.passwords.verdict_on(credential) {
            return Ok(known);
        }
        let (role, credential) = (self.role.clone(), credential.clone());
        self.common.run(async move { try_inherited(&role, credential).await }).await
    }

    /// Whether a backend has been terminated or the last has closed, and none has logged in since.
    pub fn is_interrupted(&self) -> bool {
        self.role.passwords.is_interrupted()
    }

    /// Whether the sessions that logged in with this password must end. The epoch rises with each revocation.
    #[inline]
    pub fn is_revoked(&self, password: PasswordId) -> bool {
        self.role.passwords.is_revoked(password)
    }

    /// Whether they end with the pool's backends, as Postgres no longer accepts that password.
    pub fn is_outdated(&self, password: PasswordId) -> bool {
        self.role.passwords.is_outdated(password)
    }

    /// For a client whose password [was outdated](Self::is_outdated) in the process that it comes from.
    pub fn outdated_password(&self) -> PasswordId {
        self.role.passwords.issue_outdated()
    }

    /// A backend has been ended by an administrator or by a shutdown.
    pub fn note_terminated(&self) {
        if self.role.passwords.note_interruption() {
            self.role.profiles.raise_epoch();
        }
    }

    /// What a direct login with these startup settings would be told, or the error that it would get. If that takes
    /// the server, it waits through an outage.
    pub async fn greet(&self, startup: &Params) -> Result<Greeting, PgError> {
        self.role.target().through_outage(|| async { self.admission.greet(&self.access(), startup).await }).await
    }

    /// For the client that [borrows](super::Pools::borrow) backends.
    pub fn own_greeting(&self) -> Option<Greeting> {
        let probe = self.role.profiles.probe()?;
        Some(
            self.role
                .profiles
                .greeting(&Params::default())
                .unwrap_or_else(|| Greeting::new(&probe, probe.baseline.clone())),
        )
    }

    /// A new backend, armed with the lease unless the server is a transaction pooler. The caller holds its place under the
    /// caps. While the pool backs off after a failure, that failure is returned at once.
    pub async fn dial(&self) -> Result<Dialed, PgError> {
        self.common.run(dial::backend(self.access(), None)).await
    }

    /// The same, but with `load_balance_hosts` the host on which `server` was last seen is tried first.
    pub async fn dial_on(&self, server: ServerId) -> Result<Dialed, PgError> {
        self.common.run(dial::backend(self.access(), Some(server))).await
    }

    /// A connection to `LISTEN` on, named `pgpin listen`. It is armed with the lease, so it needs heartbeats, and
    /// `connect_query` has not run on it. It never gives way: keep the permit until it has closed.
    pub async fn dial_listener(&self, client_encoding: &[u8]) -> Result<(Dialed, Permit), PgError> {
        self.common.run(dial::listener(self.access(), client_encoding.to_vec())).await
    }

    /// A parked connection with exactly these startup parameters, and nothing run on it: for replication. It counts in
    /// the caps for as long as its identity is kept.
    pub async fn dial_raw(&self, startup: &Params) -> Result<(Stream, Arc<Identity>, Params), PgError> {
        self.common.run(dial::raw(self.access(), startup.clone())).await
    }

    /// Counted afresh, on the control connection's server.
    pub async fn room(&self) -> Result<Room, PgError> {
        self.common.run(room::measure(self.used())).await
    }

    /// Runs one statement that is safe to run twice, as the pool's role and with only `pg_catalog` on the search path.
    pub async fn query(&self, sql: &str, params: &[&str]) -> Result<Rows, PgError> {
        self.query_after(None, sql, params).await
    }

    /// The same with the role's own search path behind it, for a login's `auth_query`. It waits through an outage.
    pub async fn query_on_default_path(&self, sql: &str, params: &[&str]) -> Result<Rows, PgError> {
        self.role.target().through_outage(|| self.query_after(Some(DEFAULT_PATH), sql, params)).await
    }

    async fn query_after(&self, first: Option<&'static str>, sql: &str, params: &[&str]) -> Result<Rows, PgError> {
        let (access, sql) = (self.used(), sql.to_owned());
        let params: Vec<_> = params.iter().map(|&param| param.to_owned()).collect();
        let query = async move {
            let params: Vec<_> = params.iter().map(String::as_str).collect();
            access.query(As::OwnRole, first, &sql, &params).await
        };
        self.common.run(query).await
    }

    /// As the pool's role sees it.
    pub async fn activity(&self) -> Result<Activity, PgError> {
        let access = self.used();
        self.common.run(async move { access.connection(As::OwnRole).await?.activity().await }).await
    }

    /// Every wait on the server that `backend` is on, the advisory locks of the pids in `suspects`, and the sessions if
    /// one of those blocks another. Empty while evicted.
    pub async fn waits_beside(&self, backend: &Identity, suspects: Vec<i32>) -> Result<Activity, PgError> {
        self.common.run(activity::waits_beside(self.access(), backend.clone(), suspects)).await
    }

    /// Who holds an advisory lock in this database. `key` is the lock function's argument list, as SQL that has no
    /// side effects: `7`, `1, 2` or `hashtext('nightly')`.
    pub async fn lock_holder(&self, key: impl fmt::Display) -> Result<Option<Holder>, PgError> {
        self.common.run(activity::lock_holder(self.used(), key.to_string())).await
    }

    /// All `backends` must be on one server, and not behind a transaction pooler. If one `may_hold_locks`, an answer is
    /// worth disturbing other work for.
    pub async fn check_on(&self, backends: Vec<Arc<Identity>>, may_hold_locks: bool) -> Evidence {
        let gathered = liveness::gather(self.access(), backends, may_hold_locks);
        self.common.run(async move { Ok(gathered.await) }).await.unwrap_or(Evidence::Silence)
    }

    /// Whether a read that was running on a backend which has just been lost may run again. `crashes` is the count as
    /// of that backend's login. It waits through an outage if only the server can tell.
    pub async fn may_rerun(&self, backend: &Identity, crashes: u64, how: Interruption) -> bool {
        let verdict = loss::may_rerun(self.used(), backend.clone(), crashes, (how, Instant::now()));
        self.common.run(async move { Ok(verdict.await) }).await.unwrap_or(false)
    }

    /// Returns once the server has closed the cancel's socket, which it does after signalling the backend. After an
    /// error the cancel may still arrive, at any time.
    pub async fn cancel(&self, backend: &Identity) -> Result<(), PgError> {
        let backend = backend.clone();
        self.common.run(async move { interrupt::cancel(&backend).await }).await
    }

    /// Ends a backend that may not have noticed that its socket is closed. Behind a pooler this does nothing: the same
    /// process may already be serving someone else.
    pub async fn terminate(&self, backend: &Identity) -> Result<(), PgError> {
        self.common.run(interrupt::terminate(self.access(), backend.clone())).await
    }

    pub(super) fn access(&self) -> Access {
        Access { role: self.role.clone(), database: self.database.load_full() }
    }

    /// For work that keeps the control connection open, and ends an eviction.
    fn used(&self) -> Access {
        self.role.note_use();
        self.access()
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        self.database.load().remove(&self.role);
    }
}
