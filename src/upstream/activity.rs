//! Who holds which lock and who waits for whom, from `pg_locks` and `pg_stat_activity`. Any role may ask; the server
//! hides what other roles' sessions are doing unless it has `pg_read_all_stats`.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use super::access::{Access, As};
use super::connection::Connection;
use super::facts::ServerId;
use super::identity::Identity;
use super::prepared;
use super::role::Spare;
use super::rows::{Row, array};
use crate::session::LockKey;
use crate::wire::PgError;

/// Every lock that is waited for, and the advisory locks of the pids in `$1`, or of all. `waitstart` is new in version
/// 14, so it is read by name.
const LOCKS: &str = "SELECT coalesce(l.pid, 0), d.datname, l.locktype, l.mode, l.granted, \
        CASE WHEN d.datname = current_database() OR l.database = 0 THEN l.relation::regclass::text END, \
        l.classid, l.objid, l.objsubid, \
        CASE WHEN NOT l.granted THEN extract(epoch FROM clock_timestamp() - (to_jsonb(l) ->> 'waitstart')::timestamptz) END, \
        CASE WHEN NOT l.granted THEN array_to_string(pg_blocking_pids(l.pid), ' ') END, \
        l.relation, l.virtualtransaction \
    FROM pg_locks l LEFT JOIN pg_database d ON d.oid = l.database \
    WHERE NOT l.granted OR l.locktype = 'advisory' AND coalesce(l.pid = ANY (nullif($1, '')::int4[]), $1 = '')";

const SESSIONS: &str = "SELECT pid, datname, usename, application_name, host(client_addr), nullif(client_port, -1), \
        state, extract(epoch FROM clock_timestamp() - state_change), extract(epoch FROM clock_timestamp() - xact_start), \
        CASE WHEN state IS NOT NULL THEN query END \
    FROM pg_stat_activity \
    WHERE usename IS NOT NULL AND datname IS NOT NULL AND coalesce(backend_type = 'client backend', true)";

/// How long a scan for the watchdog waits for the control connection.
const CONTROL_WAIT: Duration = Duration::from_secs(1);

/// One server's sessions and locks, in all its databases.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub server: ServerId,
    pub sessions: Vec<Session>,
    /// Advisory locks, and every lock that is waited for.
    pub locks: Vec<Lock>,
}

#[derive(Clone, Debug, Default)]
pub struct Session {
    /// A prepared transaction has a negative number in its place.
    pub pid: i32,
    /// Of a prepared transaction.
    pub gid: Option<String>,
    pub database: String,
    pub user: String,
    pub application: String,
    pub client_addr: Option<IpAddr>,
    pub client_port: Option<u16>,
    /// `None` if it is hidden from this role, as all below then is.
    pub state: Option<String>,
    /// Heartbeats restart this, for pgpin's own backends.
    pub in_state: Option<Duration>,
    pub in_transaction: Option<Duration>,
    /// Literals included: redact it before showing it.
    pub query: String,
    /// From `pg_blocking_pids`: those that hold what it waits for, and those ahead of it in the queue.
    pub blocked_by: Vec<i32>,
}

#[derive(Clone, Debug)]
pub struct Lock {
    /// For a prepared transaction, the number of its [`Session`], or zero if it has none.
    pub pid: i32,
    /// Empty for what belongs to no database, such as a transaction's id.
    pub database: String,
    pub object: Object,
    /// Such as `AccessShareLock`.
    pub mode: String,
    pub granted: bool,
    /// Known from Postgres 14 on.
    pub waited: Option<Duration>,
    /// As in `pg_locks.virtualtransaction`.
    pub transaction: String,
    pub blocked_by: Vec<i32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    Advisory(LockKey),
    Relation(String),
    /// The OID of one in another database, where alone its name can be read.
    ForeignRelation(u32),
    /// A tuple, or the end of the transaction that has locked one.
    Row,
    /// The `locktype`.
    Other(String),
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Advisory(key) => write!(f, "advisory lock ({key})"),
            Self::Relation(name) => write!(f, "relation {name}"),
            Self::ForeignRelation(oid) => write!(f, "the relation with OID {oid}"),
            Self::Row => f.write_str("a row"),
            Self::Other(kind) => write!(f, "a lock of type {kind}"),
        }
    }
}

impl Activity {
    pub fn session(&self, pid: i32) -> Option<&Session> {
        self.sessions.iter().find(|session| session.pid == pid)
    }

    pub fn waits(&self) -> impl Iterator<Item = &Lock> {
        self.locks.iter().filter(|lock| !lock.granted)
    }
}

impl Connection {
    pub async fn activity(&mut self) -> Result<Activity, PgError> {
        let mut activity = read_locks(self, None).await?;
        let mut prepared = Vec::new();
        if activity.locks.iter().any(|lock| lock.pid == 0 || lock.blocked_by.contains(&0)) {
            prepared = name_prepared(self, &mut activity.locks).await?;
        }
        read_sessions(self, &mut activity).await?;
        activity.sessions.extend(prepared);
        Ok(activity)
    }
}

/// Gives each prepared transaction a number of its own in `locks`, and a session.
async fn name_prepared(connection: &mut Connection, locks: &mut [Lock]) -> Result<Vec<Session>, PgError> {
    let mut sessions = Vec::new();
    for (prepared, number) in prepared::read(connection).await?.into_iter().zip(1..) {
        let pid: i32 = -number;
        for lock in &mut *locks {
            if lock.pid == 0 && lock.transaction == prepared.transaction {
                lock.pid = pid;
            } else if !lock.granted && prepared.blocks.contains(&lock.pid) {
                lock.blocked_by.retain(|&blocker| blocker != 0);
                lock.blocked_by.push(pid);
            }
        }
        let age = Duration::try_from_secs_f64(prepared.age_seconds).ok();
        sessions.push(Session {
            pid,
            gid: Some(prepared.gid),
            database: prepared.database,
            user: prepared.owner,
            state: Some("prepared transaction".to_owned()),
            in_state: age,
            in_transaction: age,
            ..Session::default()
        });
    }
    Ok(sessions)
}

/// With `holders`, only their advisory locks are listed.
async fn read_locks(connection: &mut Connection, holders: Option<&[i32]>) -> Result<Activity, PgError> {
    let rows = connection.query(LOCKS, &[&holders.map(array).unwrap_or_default()]).await?;
    let locks = rows.iter().map(|row| read_lock(&row)).collect::<Result<_, _>>()?;
    Ok(Activity { server: connection.identity.server, sessions: Vec::new(), locks })
}

async fn read_sessions(connection: &mut Connection, activity: &mut Activity) -> Result<(), PgError> {
    let rows = connection.query(SESSIONS, &[]).await?;
    let waits: std::collections::HashMap<_, _> = activity.waits().map(|lock| (lock.pid, lock)).collect();
    let read = |row| {
        let session = read_session(&row)?;
        let blocked_by = waits.get(&session.pid).map(|lock| lock.blocked_by.clone()).unwrap_or_default();
        Ok(Session { blocked_by, ..session })
    };
    activity.sessions = rows.iter().map(read).collect::<Result<_, PgError>>()?;
    Ok(())
}

fn read_lock(row: &Row) -> Result<Lock, PgError> {
    let object = match &*row.text(2) {
        "advisory" => {
            let (high, low): (u32, u32) = (row.parse(6)?, row.parse(7)?);
            Object::Advisory(match row.parse::<u16>(8)? {
                1 => LockKey::One((u64::from(high) << 32 | u64::from(low)).cast_signed()),
                _ => LockKey::Two(high.cast_signed(), low.cast_signed()),
            })
        }
        "relation" => match row.get(5) {
            Some(name) => Object::Relation(name.into_owned()),
            None => Object::ForeignRelation(row.parse(11)?),
        },
        "tuple" | "transactionid" => Object::Row,
        other => Object::Other(other.to_owned()),
    };
    Ok(Lock {
        pid: row.parse(0)?,
        database: row.text(1).into_owned(),
        object,
        mode: row.text(3).into_owned(),
        granted: row.is_true(4),
        waited: read_seconds(row, 9)?,
        transaction: row.text(12).into_owned(),
        blocked_by: row.text(10).split(' ').filter_map(|pid| pid.parse().ok()).collect(),
    })
}

fn read_session(row: &Row) -> Result<Session, PgError> {
    Ok(Session {
        pid: row.parse(0)?,
        gid: None,
        database: row.text(1).into_owned(),
        user: row.text(2).into_owned(),
        application: row.text(3).into_owned(),
        client_addr: row.parse_optional(4)?,
        client_port: row.parse_optional(5)?,
        state: row.get(6).map(String::from),
        in_state: read_seconds(row, 7)?,
        in_transaction: read_seconds(row, 8)?,
        query: row.text(9).into_owned(),
        blocked_by: Vec::new(),
    })
}

/// The server's clock may have been set back.
fn read_seconds(row: &Row, column: usize) -> Result<Option<Duration>, PgError> {
    Ok(row.parse_optional(column)?.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default()))
}

/// A session that holds an advisory lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub pid: i32,
    pub user: String,
    pub application: String,
    /// As the server sees it: pgpin's own, for a holder that came through pgpin. Hidden from other roles.
    pub address: Option<String>,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "backend {} (user {:?}, application {:?}", self.pid, self.user, self.application)?;
        self.address.iter().try_for_each(|address| write!(f, ", from {address}"))?;
        f.write_str(")")
    }
}

/// Any role can read the locks. The sessions are read as the pool's own, as its clients may be told of them, and only if
/// one of `suspects` blocks another.
pub(super) async fn waits_beside(access: Access, backend: Identity, suspects: Vec<i32>) -> Result<Activity, PgError> {
    if access.role.is_evicted() {
        return Ok(Activity::default());
    }
    let connection = async |who| match access.control_on(backend.server, who, CONTROL_WAIT).await {
        Some(control) => Ok(control),
        None => access.beside(&backend, Spare::On(backend.server)).await,
    };
    let mut activity = read_locks(&mut *connection(As::AnyRole).await?, Some(&suspects)).await?;
    if activity.waits().any(|wait| wait.blocked_by.iter().any(|pid| suspects.contains(pid))) {
        // Without them the waiters are named by their pids alone. That must not hold up the verdict.
        let sessions = async { read_sessions(&mut *connection(As::OwnRole).await?, &mut activity).await };
        let _ = tokio::time::timeout(2 * CONTROL_WAIT, sessions).await;
    }
    Ok(activity)
}

pub(super) async fn lock_holder(access: Access, key: String) -> Result<Option<Holder>, PgError> {
    let sql = format!(
        "SELECT l.pid, a.usename, a.application_name, host(a.client_addr) \
         FROM (SELECT ARRAY[{key}\n]::int8[]) AS wanted (key), pg_locks l JOIN pg_stat_activity a USING (pid) \
         WHERE l.locktype = 'advisory' AND l.granted AND a.datname = current_database() \
             AND l.objsubid = cardinality(key) AND l.objid::int8 = key[cardinality(key)] & 4294967295 \
             AND l.classid::int8 = (key[1] >> 32 * (2 - l.objsubid)) & 4294967295 \
         ORDER BY l.pid LIMIT 1"
    );
    let rows = access.query(As::OwnRole, Some("SELECT set_config('statement_timeout', '1s', true)"), &sql, &[]).await?;
    let Some(row) = rows.first() else { return Ok(None) };
    let (user, application) = (row.text(1).into_owned(), row.text(2).into_owned());
    Ok(Some(Holder { pid: row.parse(0)?, user, application, address: row.get(3).map(String::from) }))
}
