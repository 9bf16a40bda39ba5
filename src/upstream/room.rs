//! How many more connections the server has room for.

use super::access::{Access, As};
use super::connection::Connection;
use super::refresh::{Place, current_probe};
use crate::wire::PgError;

/// The rest of each limit is for migrations, monitoring, people, and instances that overlap in a deploy.
pub const PERCENT_FOR_POOLS: usize = 80;

/// Any role may see which database and role a session has. `reserved_connections` is new in Postgres 16.
const USAGE: &str = "SELECT current_setting('max_connections'), current_setting('superuser_reserved_connections')::int \
            + coalesce(current_setting('reserved_connections', true)::int, 0), \
        CASE WHEN NOT r.rolsuper THEN nullif(d.datconnlimit, -1) END, \
        CASE WHEN NOT r.rolsuper THEN nullif(r.rolconnlimit, -1) END, sessions.* \
    FROM pg_roles r, pg_database d, LATERAL ( \
        SELECT count(*), count(*) FILTER (WHERE datid = d.oid), count(*) FILTER (WHERE usesysid = r.oid) \
        FROM pg_stat_get_activity(NULL) WHERE datid IS NOT NULL AND usesysid IS NOT NULL) AS sessions \
    WHERE r.oid = $1::oid AND d.datname = current_database()";

/// For each limit, its share for pools less the sessions that count in it now, whoever opened them. It may be negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub server: i64,
    /// `None` if there is no limit.
    pub database: Option<i64>,
    pub role: Option<i64>,
}

/// The server's limits on connections, for one database and role.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_connections: usize,
    /// For superusers and the like.
    pub reserved: usize,
    /// The share of the others that pools may take.
    pub budget: usize,
    pub room: Room,
}

impl Limits {
    /// For the role that `connection` has logged in as.
    pub async fn read(connection: &mut Connection) -> Result<Self, PgError> {
        Self::read_for(connection, connection.facts.origin.role).await
    }

    async fn read_for(connection: &mut Connection, role: u32) -> Result<Self, PgError> {
        let rows = connection.query_often(USAGE, &[&role.to_string()]).await?;
        let row = rows.one()?;
        let (max_connections, reserved): (usize, usize) = (row.parse(0)?, row.parse(1)?);
        let (open, share) = (max_connections.saturating_sub(reserved), |limit: usize| limit * PERCENT_FOR_POOLS / 100);
        let left = |limit, column| Ok::<_, PgError>(share(limit) as i64 - row.parse::<i64>(column)?);
        let room = Room {
            server: left(open, 4)?,
            database: row.parse_optional(2)?.map(|limit| left(limit, 5)).transpose()?,
            role: row.parse_optional(3)?.map(|limit| left(limit, 6)).transpose()?,
        };
        Ok(Self { max_connections, reserved, budget: share(open), room })
    }
}

pub(super) async fn measure(access: Access) -> Result<Room, PgError> {
    let probe = match access.role.profiles.probe() {
        Some(probe) => probe,
        None => current_probe(&access, Place::Wanted).await?.0,
    };
    let mut connection = access.connection(As::AnyRole).await?;
    Ok(Limits::read_for(&mut connection, probe.facts.origin.role).await?.room)
}
