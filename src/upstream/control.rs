//! The control connection: one per pool, outside its size, for pgpin's own questions.
//!
//! While it is slow or silent, or a backend is on another server, a spare connection stands in for a moment.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};
use tokio::time::timeout;

use super::arming::{IDLE_IN_TRANSACTION, IDLE_SESSION};
use super::connection::{Connection, Silence};
use super::handle::Upstream;
use super::profile::{Kind, Profile, Survey};
use super::rows::Rows;
use super::server::{Identity, ServerId};
use super::strays;
use super::target::{Purpose, Reached, Request, Target};
use crate::config::{Limit, Timeout};
use crate::wire::{Params, PgError};

/// How long a question waits for the control connection before it takes a spare.
const BUSY_WAIT: Duration = Duration::from_secs(2);

/// The database's owner chooses the default path, and must not choose what `pg_authid` or `now()` means to a superuser.
const DEFAULT_PATH: &str = "SELECT set_config('search_path', \
    concat_ws(', ', 'pg_catalog', nullif(btrim(set_config('search_path', NULL, true)), '')), true)";

type Slot = Arc<tokio::sync::Mutex<Option<Connection>>>;

#[derive(Default)]
pub(super) struct Control {
    main: Slot,
    spares: Mutex<HashMap<ServerId, (Slot, Instant)>>,
    /// For ending orphans, which must work when the links of both others are dead.
    pub reaper: Slot,
    pub evicted: Notify,
}

/// What can be known of the control connection while someone else is using it.
#[derive(Clone)]
pub(super) struct Line {
    pub identity: Arc<Identity>,
    pub silence: Silence,
    /// It must be replaced before its next use.
    pub is_stale: bool,
    pub polled_at: Instant,
    /// False if the role seems to have been locked out since.
    pub may_log_in: bool,
    /// When its backend last read postgresql.conf.
    pub loaded: String,
}

/// An open connection that nobody else can use meanwhile.
pub(super) struct Lent(OwnedMutexGuard<Option<Connection>>);

impl Deref for Lent {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.0.as_ref().expect("only a full slot is lent")
    }
}

impl DerefMut for Lent {
    fn deref_mut(&mut self) -> &mut Connection {
        self.0.as_mut().expect("only a full slot is lent")
    }
}

impl Upstream {
    /// Runs one statement that is safe to run twice, with only `pg_catalog` on the search path.
    pub async fn query(&self, sql: &str, params: &[&str]) -> Result<Rows, PgError> {
        self.query_after(None, sql, params).await
    }

    /// The same with the role's own search path behind it, for a query that the configuration supplies.
    pub async fn query_on_default_path(&self, sql: &str, params: &[&str]) -> Result<Rows, PgError> {
        self.query_after(Some(DEFAULT_PATH), sql, params).await
    }

    pub(super) async fn query_after(
        &self,
        first: Option<&'static str>,
        sql: &str,
        params: &[&str],
    ) -> Result<Rows, PgError> {
        let (sql, params) = (sql.to_owned(), params.iter().map(|&param| param.to_owned()).collect::<Vec<_>>());
        self.hop(|this| async move {
            let params: Vec<_> = params.iter().map(String::as_str).collect();
            this.note_use();
            let mut connection = this.borrow().await?;
            match connection.query_after(first, &sql, &params).await {
                Err(_) if connection.was_closed() => drop(connection),
                rows => return rows,
            }
            this.borrow().await?.query_after(first, &sql, &params).await
        })
        .await
    }

    /// Someone other than the keeper and the watchdog needs the server.
    pub(super) fn note_use(&self) {
        let mut state = self.state.lock();
        (state.used_at, state.evicted_at) = (Instant::now(), None);
    }

    /// The control connection, or a spare if that stays busy.
    pub(super) async fn borrow(&self) -> Result<Lent, PgError> {
        loop {
            let is_stuck = |line: &Line| line.silence.since().is_some_and(|since| since.elapsed() > BUSY_WAIT);
            let line = self.state.lock().line.clone();
            let wait = if line.as_ref().is_some_and(is_stuck) { BUSY_WAIT / 100 } else { BUSY_WAIT };
            if let Ok(slot) = timeout(wait, self.control.main.clone().lock_owned()).await {
                return self.fill_main(slot).await;
            }
            let target = self.target();
            // With no line, the one in front is connecting, and its result is as good as a new attempt's.
            let line = self.state.lock().line.clone().filter(|line| Arc::ptr_eq(&line.identity.target, &target));
            if let Some(line) = line {
                return self.spare(&line.identity).await;
            }
        }
    }

    /// The control connection itself, opened if need be.
    pub(super) async fn main(&self) -> Result<Lent, PgError> {
        self.fill_main(self.control.main.clone().lock_owned().await).await
    }

    /// The control connection, if it is open on that server and is free within `wait`.
    pub(super) async fn main_on(&self, server: ServerId, wait: Duration) -> Option<Lent> {
        self.state.lock().line.as_ref().filter(|line| line.identity.server == server)?;
        let slot = timeout(wait, self.control.main.clone().lock_owned()).await.ok()?;
        slot.as_ref().is_some_and(|open| open.is_usable() && open.identity.server == server).then(|| Lent(slot))
    }

    async fn fill_main(&self, mut slot: OwnedMutexGuard<Option<Connection>>) -> Result<Lent, PgError> {
        let is_current = self.state.lock().line.as_ref().is_some_and(|line| !line.is_stale);
        if is_current && slot.as_ref().is_some_and(Connection::is_usable) {
            return Ok(Lent(slot));
        }
        self.state.lock().line = None;
        slot.take().into_iter().for_each(Connection::close);
        while slot.is_none() {
            let target = self.target();
            let reached = self.reach(&target, Purpose::Control, &Params::default()).await?;
            let taken = Survey::take(reached, &self.credential()).await;
            let (connection, survey, loaded) =
                taken.inspect_err(|error| self.state.lock().backoff.fail(Instant::now(), error, target.lease))?;
            let mut state = self.state.lock();
            if !Arc::ptr_eq(&state.target, &target) {
                // A reload came in between.
                connection.close();
                continue;
            }
            if state.survey.as_deref() != Some(&survey) {
                announce(&target, &survey.profile);
                if state.survey.replace(Arc::new(survey)).is_some() {
                    self.raise_epoch(&mut state);
                }
            }
            let (identity, silence) = (connection.identity.clone(), connection.silence.clone());
            state.line =
                Some(Line { identity, silence, is_stale: false, polled_at: Instant::now(), may_log_in: true, loaded });
            state.sweeps.note_login();
            state.has_made_room = false;
            *slot = Some(connection);
        }
        self.nudge.notify_one();
        Ok(Lent(slot))
    }

    /// Another connection to the server that `beside` is on.
    pub(super) async fn spare(&self, beside: &Identity) -> Result<Lent, PgError> {
        let slot = {
            let mut spares = self.control.spares.lock();
            let (slot, used_at) = spares.entry(beside.server).or_insert_with(|| (Slot::default(), Instant::now()));
            *used_at = Instant::now();
            slot.clone()
        };
        self.fill_beside(&slot, beside).await
    }

    /// The connection in `slot`, opened at the address of `beside` if need be. Behind a load balancer it may take
    /// several logins to reach the same server; after a restart or a failover, none will.
    pub(super) async fn fill_beside(&self, slot: &Slot, beside: &Identity) -> Result<Lent, PgError> {
        const LOGINS: usize = 4;
        let mut slot = slot.clone().lock_owned().await;
        for _ in 0..LOGINS {
            if slot.as_ref().is_some_and(|open| open.is_usable() && open.identity.server == beside.server) {
                break;
            }
            slot.take().into_iter().for_each(Connection::close);
            let mut reached = self.reach_beside(beside).await?;
            beside.target.admit(reached.connection.identity.server, &reached.facts);
            let is_pooled = self.profile().map_or(beside.is_indirect(), |profile| profile.kind == Kind::Pooled);
            shield(&mut reached, Some(&beside.target), is_pooled).await?;
            *slot = Some(reached.connection);
            self.nudge.notify_one();
        }
        Ok(Lent(slot))
    }

    /// One login at the address of `beside`, quick enough for its lease.
    async fn reach_beside(&self, beside: &Identity) -> Result<Reached, PgError> {
        self.state.lock().sweeps.note_login();
        let target = &beside.target;
        let origin = format!("a sixth of {}", Timeout::Lease).into();
        let limit = target.connect.lock().clone().filter(|limit| limit.value < self.lease() / 6);
        let limit = limit.unwrap_or(Limit { value: self.lease() / 6, origin });
        let request = Request {
            credential: &self.credential(),
            startup: &Params::default(),
            purpose: Purpose::Control,
            near: None,
        };
        target.reach_at(beside.host, &beside.address, &request, Some(limit)).await
    }

    /// Returns whether it was open.
    pub(super) async fn close_main(&self, is_wanted: impl Fn() -> bool) -> bool {
        let mut slot = self.control.main.lock().await;
        if is_wanted() {
            return false;
        }
        self.state.lock().line = None;
        slot.take().map(Connection::close).is_some()
    }
}

impl Control {
    /// Closes the reaper, and the spares that have not been used for `idle`. Returns whether any is left.
    pub fn close_spares(&self, idle: Duration) -> bool {
        let close = |slot: &Slot| slot.try_lock().map(|mut slot| slot.take().map(Connection::close)).is_ok();
        let mut spares = self.spares.lock();
        spares.retain(|_, (slot, used_at)| used_at.elapsed() < idle || !close(slot));
        !close(&self.reaper) || !spares.is_empty()
    }
}

/// Logs what an operator might not expect.
fn announce(target: &Target, profile: &Profile) {
    let (database, user) = (&target.url.dbname, &target.user);
    if profile.kind == Kind::Pooled {
        tracing::info!(database, user, "the server is a transaction pooler, so session state needs session_url");
    } else if profile.lease < target.lease {
        tracing::info!(database, user, lease = ?profile.lease, "the server's idle timeouts shorten the lease");
    }
}

/// Makes a connection independent of the role's defaults. With a `target`, it is held to that one's lease.
pub(super) async fn shield(
    reached: &mut Reached,
    target: Option<&Target>,
    each_transaction: bool,
) -> Result<(), PgError> {
    let connection = &mut reached.connection;
    // A link's silence must outlast its siblings' leases: see `liveness`.
    connection.patience = target.map(|target| target.give_up_after() + target.lease / 12);
    let idle = target.map_or(0, |target| strays::idle_limit(target.lease)).to_string();
    // Postgres would check bytes that it cannot convert, and refuse those that are not UTF-8.
    let is_raw = matches!(connection.reported().get("server_encoding"), Some(b"SQL_ASCII" | b"MULE_INTERNAL"));
    let version = reached.facts.version;
    let settings = [
        ("statement_timeout", "2min", true),
        ("transaction_timeout", "0", version >= 170000),
        ("lock_timeout", "0", true),
        (IDLE_IN_TRANSACTION, &idle, true),
        (IDLE_SESSION, &idle, version >= 140000 && !each_transaction),
        ("application_name", strays::NAME, !each_transaction),
        ("role", "none", true),
        ("search_path", "pg_catalog, pg_temp", true),
        ("client_encoding", if is_raw { "SQL_ASCII" } else { "UTF8" }, true),
        ("client_min_messages", "error", true),
        ("default_transaction_isolation", "read committed", !each_transaction),
        ("default_transaction_deferrable", "off", !each_transaction),
        ("exit_on_error", "off", true),
        ("standard_conforming_strings", "on", true),
        ("quote_all_identifiers", "off", true),
        ("array_nulls", "on", true),
        ("bytea_output", "hex", true),
        ("jit", "off", version >= 110000),
        ("max_parallel_workers_per_gather", "0", true),
    ];
    let settings: Vec<_> = settings
        .into_iter()
        .filter(|&(.., applies)| applies)
        .map(|(name, value, _)| (name, value.to_owned()))
        .collect();
    connection.adopt(&settings, each_transaction).await
}
