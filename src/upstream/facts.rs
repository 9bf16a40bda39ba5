//! What a server says of itself and of a role, to each new connection and whenever pgpin polls it.

use super::rows::Row;
use crate::wire::{Params, PgError};

/// One run of one Postgres server, known by when its postmaster started. Several may stand behind one address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ServerId(pub i64);

/// The columns that [`Facts::read`] takes, for the roles that pass `$roles`.
macro_rules! select_facts {
    (roles: $roles:literal, idle_limit: $idle_limit:literal, stats_reset: $wanted:literal) => {
        concat!(
            "SELECT pg_backend_pid(), \
                (SELECT (extract(epoch FROM backend_start) * 1000000)::int8 FROM pg_stat_get_activity(pg_backend_pid())), \
                (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8, \
                current_setting('server_version_num'), \
                pg_is_in_recovery(), current_setting('default_transaction_read_only'), ", $idle_limit, ", \
                (extract(epoch FROM now()) * 1000000)::int8, (extract(epoch FROM pg_conf_load_time()) * 1000000)::int8, \
                CASE WHEN ", $wanted, " THEN (extract(epoch FROM (pg_stat_get_archiver()).stats_reset) * 1000000)::int8 END, \
                r.oid, r.rolsuper, d.oid, (to_jsonb(d) ->> 'dathasloginevt')::bool, \
                ARRAY(SELECT concat_ws(' ', setdatabase, setrole, xmin) FROM pg_db_role_setting \
                    WHERE setrole IN (0, r.oid) AND setdatabase IN (0, d.oid) ORDER BY 1), \
                CASE WHEN NOT r.rolsuper THEN least(nullif(r.rolconnlimit, -1), nullif(d.datconnlimit, -1)) END, \
                CASE WHEN ", $wanted, " THEN (SELECT min(pid) FROM pg_stat_get_activity(NULL) WHERE datid IS NULL) END, \
                NOT r.rolcanlogin, r.rolvaliduntil <= now(), NOT d.datallowconn, \
                NOT has_database_privilege(r.oid, d.oid, 'CONNECT'), \
                NOT r.rolsuper AND 0 IN (r.rolconnlimit, d.datconnlimit) \
            FROM pg_roles r, pg_database d WHERE d.datname = current_database() AND ", $roles
        )
    };
}

/// For the role that has logged in.
pub(super) const OWN_FACTS: &str = select_facts!(roles: "r.rolname = session_user", idle_limit: "current_setting('idle_in_transaction_session_timeout')", stats_reset: "true");

/// For the roles in `$1`. Up to Postgres 14 the statistics are slow to read, so `$2` says whether they are wanted.
pub(super) const POLL: &str =
    select_facts!(roles: "r.oid = ANY ($1::oid[])", idle_limit: "NULL", stats_reset: "$2::bool");

/// Times are the server's, in microseconds since 1970.
#[derive(Clone, Default)]
pub(super) struct Facts {
    pub pid: i32,
    pub backend_start: Option<i64>,
    pub server: ServerId,
    /// As in `server_version_num`.
    pub version: u32,
    pub is_standby: bool,
    pub is_read_only: bool,
    /// `idle_in_transaction_session_timeout`, as `SHOW` prints it. A poll does not read it.
    pub idle_limit: String,
    pub now: i64,
    /// When this backend last read postgresql.conf.
    pub conf_loaded: i64,
    /// When the server's statistics were last reset, which recovery from a crash does.
    pub stats_reset: Option<i64>,
    /// That of one of the server's own processes, such as the checkpointer. None of them outlives a crash.
    pub auxiliary_pid: Option<i32>,
    pub origin: Origin,
    /// The lesser of the role's and the database's.
    pub connection_limit: Option<usize>,
    pub obstacles: Obstacles,
}

/// What a new session's settings come from, postgresql.conf aside.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Origin {
    pub role: u32,
    pub superuser: bool,
    database: u32,
    pub has_login_triggers: bool,
    /// Names the versions of the rows of `pg_db_role_setting` that apply.
    pub default_rows: String,
}

/// One bit for each reason why Postgres would refuse the role a login.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Obstacles(u8);

impl Obstacles {
    pub const NONE: Self = Self(0);
    /// The role has been dropped.
    pub const ALL: Self = Self(u8::MAX);
}

impl Facts {
    pub fn read(row: &Row) -> Result<Self, PgError> {
        Ok(Self {
            pid: row.parse(0)?,
            backend_start: row.parse_optional(1)?,
            server: ServerId(row.parse(2)?),
            version: row.parse(3)?,
            is_standby: row.is_true(4),
            is_read_only: row.is_true(5),
            idle_limit: row.text(6).into_owned(),
            now: row.parse(7)?,
            conf_loaded: row.parse(8)?,
            stats_reset: row.parse_optional(9)?,
            origin: Origin {
                role: row.parse(10)?,
                superuser: row.is_true(11),
                database: row.parse(12)?,
                has_login_triggers: row.is_true(13),
                default_rows: row.text(14).into_owned(),
            },
            connection_limit: row.parse_optional(15)?,
            auxiliary_pid: row.parse_optional(16)?,
            obstacles: Obstacles((17..row.width()).fold(0, |bits, column| bits << 1 | u8::from(row.is_true(column)))),
        })
    }

    /// The little that is known without a query. Postgres reports these two from version 14 on.
    pub fn reported(reported: &Params) -> Self {
        let is_on = |name| reported.get(name) == Some(b"on");
        Self {
            is_standby: is_on("in_hot_standby"),
            is_read_only: is_on("default_transaction_read_only"),
            ..Self::default()
        }
    }

    /// Whether they come from a query.
    pub fn are_complete(&self) -> bool {
        self.version != 0
    }

    /// Whether a new session may start with other settings than it did when `earlier` were read.
    pub fn outdate(&self, earlier: &Self) -> bool {
        self.origin != earlier.origin || self.conf_loaded > earlier.now
    }
}
