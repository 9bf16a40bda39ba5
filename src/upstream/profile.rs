//! What pgpin learns about a server and a role each time that it opens a control connection.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::arming::{Arming, IDLE_IN_TRANSACTION, IDLE_SESSION};
use super::connection::Connection;
use super::control::shield;
use super::dial::{Made, run_connect_query};
use super::liveness;
use super::pooler::shares_backends;
use super::server::{Identity, ServerId};
use super::target::{Facts, Purpose, Reached, Request};
use crate::auth::keys::Credential;
use crate::config::LoadBalance;
use crate::wire::{Params, PgError};

/// A server's idle timeouts shorten the lease down to this. Below it, an ordinary stall would pass for a lost link.
const SHORTEST_INHERITED_LEASE: Duration = Duration::from_secs(3);

const DEFERRABLE: &str = "default_transaction_deferrable";

/// `reset_val` is what the session began with, whatever has been set since.
const SETTINGS: &str = "SELECT name, reset_val, context FROM pg_settings \
    WHERE context <> 'user' OR name LIKE '%timeout' OR name = 'default_transaction_deferrable'";

/// Whatever a new backend would start with and an old one has not, and whether there could be a new one.
const POLL: &str = "SELECT pg_backend_pid(), pg_is_in_recovery(), current_setting('default_transaction_read_only'), \
        extract(epoch FROM pg_conf_load_time())::int8, r.rolsuper, \
        ARRAY(SELECT setdatabase || ' ' || setrole || setconfig::text FROM pg_db_role_setting \
            WHERE setrole IN (0, r.oid) AND setdatabase IN (0, d.oid) ORDER BY 1), \
        d.oid, \
        r.rolcanlogin AND coalesce(r.rolvaliduntil > now(), true) AND d.datallowconn \
            AND has_database_privilege(r.oid, d.oid, 'CONNECT') \
    FROM pg_roles r, pg_database d WHERE r.rolname = session_user AND d.datname = current_database()";

/// `role` is not in `pg_settings`. Resetting it shows its default, for the length of this statement.
const DEFAULT_ROLE: &str = "SELECT pg_catalog.set_config('role', NULL, true)";

/// The control connection's own name hides this one.
const DEFAULT_NAME: &str = "SELECT substr(setting, length('application_name=') + 1) \
    FROM pg_db_role_setting, unnest(setconfig) AS setting, pg_roles r, pg_database d \
    WHERE r.rolname = session_user AND setrole IN (0, r.oid) AND d.datname = current_database() \
        AND setdatabase IN (0, d.oid) AND setting LIKE 'application_name=%' ORDER BY setrole DESC, setdatabase DESC";

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// As in `server_version_num`: 150004.
    pub version: u32,
    pub kind: Kind,
    pub superuser: bool,
    /// A new session starts with a `role` other than `none`.
    pub default_role: bool,
    /// It may start with `default_transaction_deferrable` on.
    pub deferrable: bool,
    /// The settings that arm the lease, as `SHOW` prints them. Empty behind a transaction pooler.
    pub arming: Params,
    /// What every session must start from and `RESET` would lose: `arming` behind a proxy, and what `connect_query`
    /// sets.
    pub base: Params,
    pub inherited: Inherited,
    /// Lower-case names of the settings that this role may be unable to replay.
    pub unmovable: Arc<Names>,
    /// The configured one, or less to stay inside the server's own idle timeouts.
    pub lease: Duration,
}

type Names = HashSet<Box<[u8]>>;

/// The sets of names in use. Each would be most of a pool's memory, and few differ.
#[derive(Default)]
pub(super) struct NameSets(Mutex<Vec<Arc<Names>>>);

impl NameSets {
    fn share(&self, names: Names) -> Arc<Names> {
        let mut sets = self.0.lock();
        sets.retain(|set| Arc::strong_count(set) > 1);
        sets.iter().find(|set| ***set == names).cloned().unwrap_or_else(|| Arc::clone(sets.push_mut(Arc::new(names))))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Postgres itself, or a plain TCP proxy.
    Direct,
    /// A session pooler, or another proxy that speaks the protocol and so may drop `options`.
    Proxied,
    /// A transaction pooler.
    Pooled,
}

/// The timeouts that a direct connection would start with. `None` is off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Inherited {
    pub idle_session: Option<Duration>,
    pub idle_in_transaction: Option<Duration>,
    pub lock: Option<Duration>,
    pub statement: Option<Duration>,
    pub transaction: Option<Duration>,
}

/// Backends that were opened under one survey are outdated by a different one.
#[derive(PartialEq)]
pub(super) struct Survey {
    pub profile: Arc<Profile>,
    pub arming: Arming,
    /// The ParameterStatus values of a login with no settings.
    pub baseline: Params,
    /// What `connect_query` sets.
    pub made: Params,
    pub defaults: String,
    /// Unless backends are spread over several.
    server: Option<ServerId>,
}

pub(super) struct Poll {
    pub pid: i32,
    pub facts: Facts,
    pub loaded: String,
    pub defaults: String,
    pub may_log_in: bool,
    superuser: bool,
}

impl Poll {
    pub async fn take(control: &mut Connection) -> Result<Self, PgError> {
        let rows = control.query_often(POLL, &[]).await?;
        let row = rows.one()?;
        Ok(Self {
            pid: row.parse(0)?,
            facts: Facts { is_standby: row.is_true(1), is_read_only: row.is_true(2), ..Facts::default() },
            loaded: row.text(3).into_owned(),
            defaults: [1, 4, 5, 6].map(|column| row.text(column)).join(" "),
            may_log_in: row.is_true(7),
            superuser: row.is_true(4),
        })
    }
}

impl Survey {
    /// Turns a new connection into a control connection. Also returns [`Poll::loaded`].
    pub async fn take(mut reached: Reached, credential: &Credential) -> Result<(Connection, Self, String), PgError> {
        let identity = reached.connection.identity.clone();
        let (target, baseline) = (&identity.target, reached.connection.reported().clone());
        reached.connection.patience = target.connect.lock().as_ref().map(|limit| limit.value);
        let kind = if identity.is_indirect() { tell_kind(&mut reached, credential).await? } else { Kind::Direct };
        shield(&mut reached, Some(target), kind == Kind::Pooled).await?;
        let mut control = reached.connection;

        let poll = Poll::take(&mut control).await?;
        let default_role = control.query(DEFAULT_ROLE, &[]).await?.one()?.text(0) != "none";
        let names = control.query(DEFAULT_NAME, &[]).await?;
        let baseline =
            baseline.with(b"application_name", names.first().and_then(|row| row.bytes(0)).unwrap_or_default());
        let made = match &target.connect_query {
            Some(sql) => rehearse(sql, &identity, kind, credential).await?,
            None => Made::default(),
        };
        let settings = control.query(SETTINGS, &[]).await?;
        let timeout = |name: &str| {
            let own = || settings.iter().find(|row| row.text(0) == name)?.parse(1).ok();
            made.number(name).or_else(own).filter(|&millis| millis > 0).map(Duration::from_millis)
        };
        let inherited = Inherited {
            idle_session: timeout(IDLE_SESSION),
            idle_in_transaction: timeout(IDLE_IN_TRANSACTION),
            lock: timeout("lock_timeout"),
            statement: timeout("statement_timeout"),
            transaction: timeout("transaction_timeout"),
        };
        let deferrable = made.shown.get(DEFERRABLE).is_some()
            || settings.iter().any(|row| row.text(0) == DEFERRABLE && row.text(1) == "on");
        let restricted = settings.iter().filter(|row| match &*row.text(2) {
            "user" => false,
            "superuser" => !poll.superuser,
            _ => true,
        });
        let restricted = restricted.map(|row| row.text(0).to_ascii_lowercase().into_bytes().into());
        // It cannot be changed once a session has touched a temporary table.
        let unmovable = target.common.names.share(restricted.chain([Box::from(*b"temp_buffers")]).collect());

        let (lease, arming) = match kind {
            Kind::Pooled => (target.lease, Arming::default()),
            _ => {
                let limits = [inherited.idle_session, inherited.idle_in_transaction].into_iter().flatten();
                let lease = limits.map(|limit| limit.max(SHORTEST_INHERITED_LEASE)).fold(target.lease, Duration::min);
                liveness::rehearse(&mut control).await?;
                (lease, Arming::for_server(&mut control, lease).await?)
            }
        };
        let made = made.shown.filtered(|name| arming.shown.get(name).is_none());
        let profile = Profile {
            version: reached.facts.version,
            kind,
            superuser: poll.superuser,
            default_role,
            deferrable,
            arming: arming.shown.clone(),
            base: if kind == Kind::Proxied { made.merged(&arming.shown) } else { made.clone() },
            inherited,
            unmovable,
            lease,
        };
        let server = (target.url.load_balance == LoadBalance::Disable).then_some(identity.server);
        let survey = Self { profile: Arc::new(profile), arming, baseline, made, defaults: poll.defaults, server };
        Ok((control, survey, poll.loaded))
    }
}

async fn tell_kind(reached: &mut Reached, credential: &Credential) -> Result<Kind, PgError> {
    let mut second = log_in_beside(&reached.connection.identity, credential).await?;
    let shares = shares_backends(&mut reached.connection, &mut second).await?;
    second.close();
    Ok(if shares { Kind::Pooled } else { Kind::Proxied })
}

/// Finds out what `connect_query` sets. Behind a transaction pooler it is rolled back, and never run for real.
async fn rehearse(sql: &str, control: &Identity, kind: Kind, credential: &Credential) -> Result<Made, PgError> {
    let mut connection = log_in_beside(control, credential).await?;
    let made = run_connect_query(&mut connection, sql, kind == Kind::Pooled).await?;
    connection.close();
    Ok(made)
}

async fn log_in_beside(control: &Identity, credential: &Credential) -> Result<Connection, PgError> {
    let request = Request { credential, startup: &Params::default(), purpose: Purpose::Bare, near: None };
    let limit = control.target.connect.lock().clone();
    let mut connection =
        control.target.reach_at(control.host, &control.address, &request, limit.clone()).await?.connection;
    connection.patience = limit.map(|limit| limit.value);
    Ok(connection)
}
