//! Asks the server whether backends are at work. Only their own role may see that.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::connection::Connection;
use super::facts::ServerId;
use super::identity::Identity;
use super::rows::array;
use crate::wire::{PgError, SqlState};

/// An idle backend is not at work even while it handles a signal, since its idle timer runs. But a Describe leaves
/// the state as it was, and may wait for a lock. The last row, which has no pid, names the server.
const AT_WORK: &str = "SELECT pid, (extract(epoch FROM backend_start) * 1000000)::int8, \
        CASE WHEN state LIKE 'idle%' AND wait_event_type IS DISTINCT FROM 'Lock' \
            THEN (extract(epoch FROM clock_timestamp() - state_change) * 1000000)::int8 END, \
        wait_event IN ('ClientRead', 'ClientWrite') \
    FROM pg_stat_get_activity(NULL) WHERE pid = ANY ($1::int4[]) \
        AND (state LIKE 'idle%' OR state = 'disabled' OR coalesce(wait_event, '') NOT IN ('ClientRead', 'ClientWrite')) \
    UNION ALL SELECT 0, (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8, NULL, NULL";

/// What a backend is doing, as the server sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doing {
    Work,
    /// Its idle timer has been running for this long.
    Idle(Duration),
    /// It waits for its connection in the middle of a request, or is gone.
    Nothing,
    /// It waits for its connection, and without `track_activities` nothing tells whether it is idle.
    Unseen,
}

/// One answer for each of `backends`, which are all on one server.
pub(super) async fn ask(connection: &mut Connection, backends: &[Arc<Identity>]) -> Result<Vec<Doing>, PgError> {
    let rows = connection.query_often(AT_WORK, &[&array(backends.iter().map(|backend| backend.pid))]).await?;
    let server = ServerId(rows.one()?.parse(1)?);
    if connection.is_borrowed && backends.iter().any(|backend| backend.server != server) {
        return Err(PgError::new(SqlState::INTERNAL_ERROR, "the borrowed backend is on another server"));
    }
    let idle = |micros: i64| Doing::Idle(Duration::from_micros(micros.max(0) as u64));
    let seen = rows.iter().map(|row| {
        let busy = if row.is_true(3) { Doing::Unseen } else { Doing::Work };
        Ok(((row.parse(0)?, row.parse_optional(1)?), row.parse_optional(2)?.map_or(busy, idle)))
    });
    let seen: HashMap<(i32, Option<i64>), Doing> = seen.collect::<Result<_, PgError>>()?;
    Ok(backends.iter().map(|it| seen.get(&(it.pid, it.backend_start)).copied().unwrap_or(Doing::Nothing)).collect())
}

/// Prepares the query, and loads what it needs of the catalog into the backend's caches. It then works even while the
/// catalog is locked.
pub(super) async fn rehearse(connection: &mut Connection) -> Result<(), PgError> {
    if connection.keeps_backend() {
        let own = [connection.identity.clone()];
        ask(connection, &own).await?;
    }
    Ok(())
}
