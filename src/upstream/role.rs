//! One pool's role on its server: how it logs in, and what has been learnt from its logins.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::backoff::Backoff;
use super::connect::{Attempt, Purpose};
use super::connection::Connection;
use super::crashes::{Crashes, Reading};
use super::errors::{is_full, is_outage, is_refusal, is_transient};
use super::facts::{Facts, ServerId};
use super::identity::Identity;
use super::kind::Kind;
use super::login::accept_welcome;
use super::passwords::Passwords;
use super::profiles::Profiles;
use super::shield::shield;
use super::slot::Slot;
use super::strays::Sweeps;
use super::target::Target;
use crate::auth::keys::Credential;
use crate::config::{TargetSessionAttrs, Url};
use crate::net::{Address, Stream};
use crate::wire::PgError;

/// How long pgpin's own connections outlive the last need for them.
pub(super) const GRACE: Duration = Duration::from_secs(2);

/// Postgres waits five seconds for others to leave a database. After that an evicted pool may come back unasked.
const EVICTION: Duration = Duration::from_secs(6);

/// The pauses after a failed login. A short lease shortens them.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const PAUSE_WHILE_CLIENTS_WAIT: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

const STANDBY_SEARCH_PAUSE: Duration = Duration::from_secs(2);

/// Hands the pool a socket to serve as a client's, and says whether it took it.
pub(super) type Lender = Box<dyn Fn(Stream) -> bool + Send + Sync>;

pub(super) struct Role {
    pub passwords: Passwords,
    pub profiles: Profiles,
    pub crashes: Crashes,
    pub sweeps: Mutex<Sweeps>,
    target: ArcSwap<Target>,
    logins: Mutex<Logins>,
    usage: Mutex<Usage>,
    spares: Mutex<HashMap<Spare, Arc<Slot>>>,
    lender: Lender,
}

/// Which of a role's short-lived connections.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Spare {
    Anywhere,
    On(ServerId),
    /// For ending orphans, which must work when the links of all the others are dead.
    Reaper,
    /// For asking about the position in the WAL, which reads wait for.
    Wal,
    /// For finding out what became of the server after a backend was lost.
    Witness(Option<ServerId>),
}

#[derive(Default)]
struct Logins {
    backoff: Backoff,
    /// Of optional connections, after the server had no room for one. Each refusal is a line in the server's log.
    optional_backoff: Backoff,
    /// Unless a login has succeeded since.
    last_error: Option<(Instant, PgError)>,
    /// Where the latest backend was opened, and when.
    last_backend: Option<(ServerId, Instant)>,
    /// When to look for a standby next, while `prefer-standby` has had to settle for a primary.
    standby_search_at: Option<Instant>,
}

struct Usage {
    has_backends: bool,
    evicted_at: Option<Instant>,
    /// When the server was last needed for more than pgpin's own chores.
    used_at: Option<Instant>,
}

impl Role {
    pub fn new(url: &Url, target: Target, credential: Credential, lender: Lender) -> Self {
        Self {
            passwords: Passwords::new(url, credential),
            profiles: Profiles::default(),
            crashes: Crashes::default(),
            sweeps: Mutex::default(),
            target: ArcSwap::from_pointee(target),
            logins: Mutex::default(),
            usage: Mutex::new(Usage { has_backends: false, evicted_at: None, used_at: None }),
            spares: Mutex::default(),
            lender,
        }
    }

    pub fn target(&self) -> Arc<Target> {
        self.target.load_full()
    }

    /// Whether a connection was opened as this role, under its present configuration.
    pub fn owns(&self, connection: &Identity) -> bool {
        Arc::ptr_eq(&self.target.load(), &connection.target)
    }

    pub fn retarget(&self, target: Target) {
        self.target.store(Arc::new(target));
        self.profiles.void();
        self.close_spares();
    }

    /// The one in effect.
    pub fn lease(&self) -> Duration {
        self.profiles.probe().map_or_else(|| self.target.load().lease, |probe| probe.profile.lease)
    }

    pub fn attempt(&self, purpose: Purpose) -> Attempt {
        Attempt::new(&self.target(), self.passwords.credential(), purpose)
    }

    /// A new connection, unless the pool is backing off.
    pub async fn log_in(&self, attempt: &Attempt) -> Result<Connection, PgError> {
        self.logins.lock().backoff.check(Instant::now())?;
        self.check_room(attempt)?;
        let outcome = attempt.run().await;
        match &outcome {
            Ok(connection) => {
                self.note_login(attempt, connection);
                let mut logins = self.logins.lock();
                (logins.backoff, logins.last_error) = Default::default();
            }
            // Its own parameters may be at fault.
            Err(error) if attempt.purpose == Purpose::Bare && !is_transient(error) => {}
            Err(error) if self.note_no_room(attempt, error) => {}
            Err(error) => {
                if is_refusal(error) && self.passwords.note_refusal(&attempt.credential) {
                    self.profiles.raise_epoch();
                }
                self.note_failure(error);
            }
        }
        outcome
    }

    /// One login at the address of another connection, quick enough for the lease. It ignores the pool's failures.
    pub async fn log_in_beside(&self, attempt: &Attempt, other: &Identity) -> Result<Connection, PgError> {
        self.check_room(attempt)?;
        let value = self.lease() / 6;
        let limit = attempt.target.connect_limit().filter(|limit| limit.value < value);
        let limit = limit.unwrap_or_else(|| crate::config::Limit { value, origin: "a sixth of lease".into() });
        let outcome = attempt.run_beside(other, Some(limit)).await;
        match &outcome {
            Ok(connection) => drop(attempt.target.admit(&connection.facts)),
            Err(error) if is_outage(error) => self.sweeps.lock().note_login(),
            Err(error) => drop(self.note_no_room(attempt, error)),
        }
        outcome
    }

    /// Has the pool back off.
    pub fn note_failure(&self, error: &PgError) {
        let target = self.target();
        let longest = if target.may_wait(error) { PAUSE_WHILE_CLIENTS_WAIT } else { LONGEST_PAUSE };
        let mut logins = self.logins.lock();
        logins.backoff.fail(Instant::now(), error, FIRST_PAUSE..=longest.min(target.lease / 10));
        logins.last_error = Some((Instant::now(), error.clone()));
        if is_outage(error) {
            self.sweeps.lock().note_login();
        }
    }

    pub fn last_error(&self) -> Option<(Instant, PgError)> {
        self.logins.lock().last_error.clone()
    }

    /// A new client may have just created the role or the database, or brought a new password, so it gets an attempt of its own.
    pub fn forgive_refusal(&self) {
        self.logins.lock().backoff.forgive(|error| !is_transient(error));
    }

    /// The pool's own backends may have been what filled the server, and some have closed.
    pub fn forgive_lack_of_room(&self) {
        self.logins.lock().backoff.forgive(is_full);
    }

    pub fn forgive_failures(&self) {
        let mut logins = self.logins.lock();
        (logins.backoff, logins.optional_backoff) = Default::default();
    }

    /// Counts a crash if these facts, which were read on `connection`, show one.
    pub fn watch_for_crash(&self, connection: &Identity, facts: &Facts) {
        let (target, is_direct) = (&connection.target, !connection.is_indirect());
        let reading = Reading::new(&target.url.hosts[connection.host], facts);
        if self.crashes.note(reading, is_direct.then_some(connection.opened_at), target.is_balanced()) {
            let (database, user) = (&target.url.dbname, &self.target().user);
            tracing::warn!(database, user, server = %connection.address, "Postgres has crashed or failed over");
        }
    }

    /// Whether a backend has been opened on another server since this connection was.
    pub fn has_moved_from(&self, connection: &Identity) -> bool {
        self.logins.lock().last_backend.is_some_and(|(on, at)| on != connection.server && at > connection.opened_at)
    }

    /// The pool is using the server that has these facts.
    pub fn note_kind_of_server(&self, facts: &Facts) {
        if !facts.is_standby && self.target.load().url.target_session_attrs == TargetSessionAttrs::PreferStandby {
            self.logins.lock().standby_search_at.get_or_insert_with(|| Instant::now() + STANDBY_SEARCH_PAUSE);
        }
    }

    /// Says whether to look for a standby now. No other search starts until the pool is seen on a primary again.
    pub fn start_standby_search(&self) -> bool {
        self.logins.lock().standby_search_at.take_if(|at| *at <= Instant::now()).is_some()
    }

    fn note_login(&self, attempt: &Attempt, connection: &Connection) {
        if connection.facts.are_complete() {
            self.watch_for_crash(&connection.identity, &connection.facts);
        }
        if matches!(attempt.purpose, Purpose::Backend | Purpose::PooledBackend) {
            self.passwords.note_backend(&attempt.credential);
            self.logins.lock().last_backend = Some((connection.identity.server, Instant::now()));
            self.note_kind_of_server(&connection.facts);
        } else if !attempt.makes_room {
            self.logins.lock().optional_backoff = Backoff::default();
        }
    }

    fn check_room(&self, attempt: &Attempt) -> Result<(), PgError> {
        let is_optional = !attempt.makes_room && self.has_backends();
        if is_optional { self.logins.lock().optional_backoff.check(Instant::now()) } else { Ok(()) }
    }

    /// Returns whether an optional connection has found the server full, which is no failure of the pool's.
    fn note_no_room(&self, attempt: &Attempt, error: &PgError) -> bool {
        let has_no_room = !attempt.makes_room && is_full(error);
        if has_no_room {
            let lease = self.lease();
            self.logins.lock().optional_backoff.fail(Instant::now(), error, lease / 30..=lease * 2);
        }
        has_no_room
    }

    /// A connection to the role's own pool, whose backends then do pgpin's work between their clients' transactions.
    /// The pool of a replica lends none, as it runs nothing but reads that have been cleared for it.
    pub async fn borrow(&self) -> Option<Result<Connection, PgError>> {
        let probe = self.profiles.probe().filter(|_| self.has_backends() && !self.target().is_replica())?;
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().ok()?;
        [&ours, &theirs].iter().try_for_each(|end| end.set_nonblocking(true)).ok()?;
        let identity = Identity::new(&self.target(), 0, &Address::unix("a borrowed backend".into()));
        (self.lender)(theirs.into()).then_some(())?;
        let welcome = async {
            let mut connection =
                accept_welcome(ours.into(), Identity { server: probe.facts.server, ..identity }).await?;
            (connection.is_borrowed, connection.facts) = (true, probe.facts.clone());
            shield(&mut connection, Kind::Pooled, Some(self.lease())).await?;
            Ok(connection)
        };
        Some(welcome.await)
    }

    pub fn spare(&self, which: Spare) -> Arc<Slot> {
        let mut spares = self.spares.lock();
        spares.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.occupant().is_some());
        spares.entry(which).or_default().clone()
    }

    pub fn close_spares(&self) {
        self.spares.lock().values().for_each(|slot| drop(slot.close()));
    }

    pub fn has_backends(&self) -> bool {
        self.usage.lock().has_backends
    }

    /// Returns whether that is news.
    pub fn set_has_backends(&self, has_backends: bool) -> bool {
        let mut usage = self.usage.lock();
        let is_news = std::mem::replace(&mut usage.has_backends, has_backends) != has_backends;
        if is_news {
            usage.used_at = Some(Instant::now());
        }
        is_news
    }

    /// Someone other than the keeper and the watchdog needs the server.
    pub fn note_use(&self) {
        let mut usage = self.usage.lock();
        (usage.used_at, usage.evicted_at) = (Some(Instant::now()), None);
    }

    /// Whether the control connection should stay open for this role.
    pub fn is_in_use(&self) -> bool {
        let is_used = |usage: &Usage| usage.has_backends || usage.used_at.is_some_and(|at| at.elapsed() < GRACE);
        !self.is_evicted() && is_used(&self.usage.lock())
    }

    pub fn evict(&self) {
        self.usage.lock().evicted_at = Some(Instant::now());
        self.close_spares();
    }

    pub fn is_evicted(&self) -> bool {
        self.usage.lock().evicted_at.is_some_and(|at| at.elapsed() < EVICTION)
    }
}
