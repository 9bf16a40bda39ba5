//! Finds out whether the catalog has changed, by the cheapest means that can tell, and loads it if so.
//!
//! 1. If no transaction has ended on the server since the last look, nothing has.
//! 2. Otherwise a fingerprint of the rows that the snapshot was made from tells.
//! 3. If that fingerprint takes too long for every look, some looks take a quick one, which covers all functions,
//!    views, rules and policies, but of what belongs to tables only the newest objects. That misses a rename, or a
//!    trigger or column type replaced in place, until the next thorough one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::sql::Catalog;
use crate::sql::catalog::{Builder, FIRST_USER_OID, Oid};
use crate::upstream::catalog::sources::{Columns, SOURCES};
use crate::upstream::{Connection, Rows};
use crate::wire::{PgError, SqlState};

/// The quick fingerprint covers this many relations, indexes included.
const RECENT_RELATIONS: usize = 1000;
/// The next thorough fingerprint is due after this many times as long as the last one took, or after the interval.
const THOROUGH_SPACING: u32 = 14;
const THOROUGH_INTERVAL: Duration = Duration::from_secs(5);

/// A standby's snapshot does not list the transactions in progress, so it can stay the same while one commits.
const ACTIVITY: &str =
    "SELECT CASE WHEN NOT pg_catalog.pg_is_in_recovery() THEN pg_catalog.txid_current_snapshot() END";

/// With `SQL_ASCII`, the server converts nothing, so no byte in a function's body can make the load fail.
const PREAMBLE: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL search_path = pg_catalog, pg_temp; \
    SET LOCAL client_encoding = SQL_ASCII; SET LOCAL statement_timeout = 0; SET LOCAL jit = off; \
    SET LOCAL max_parallel_workers_per_gather = 0;";

/// Each row starts with its place in `SOURCES`, or with one of these.
const KEYWORD_TAG: usize = SOURCES.len();
const FINGERPRINT_TAG: usize = KEYWORD_TAG + 1;

#[derive(Default)]
pub(super) struct Loader {
    loaded: Option<Loaded>,
}

struct Loaded {
    /// The OID from which objects count as recent.
    recent: Oid,
    quick: Fingerprint,
    thorough: Fingerprint,
    next_thorough: Instant,
}

struct Fingerprint {
    value: i64,
    /// The server's activity when this was last found to hold.
    activity: Option<Vec<u8>>,
}

impl Loader {
    /// Returns a new snapshot if `old` is out of date, and whether that has new suspects.
    pub async fn refresh(
        &mut self,
        connection: &mut Connection,
        old: Arc<Catalog>,
        must_be_thorough: bool,
    ) -> Result<Option<(Catalog, bool)>, PgError> {
        let began = Instant::now();
        let activity = connection.query_often(ACTIVITY, &[]).await?.one()?.bytes(0).map(<[u8]>::to_vec);
        if let Some(loaded) = &mut self.loaded
            && loaded.holds(connection, &activity, began.elapsed(), must_be_thorough).await?
        {
            return Ok(None);
        }
        let (survey, rows) = load(connection).await?;
        let build = tokio::task::spawn_blocking(move || {
            let (catalog, thorough) = build(&survey.encoding, &rows)?;
            let fingerprint = |value| Fingerprint { value, activity: activity.clone() };
            let (quick, thorough) = (fingerprint(rows.one()?.parse(1)?), fingerprint(thorough));
            let new_suspects = old.generation() != 0 && catalog.has_suspects_beyond(&old);
            Ok::<_, PgError>((
                Loaded { recent: survey.recent, quick, thorough, next_thorough: Instant::now() },
                catalog,
                new_suspects,
            ))
        });
        let (loaded, catalog, new_suspects) =
            build.await.map_err(|error| PgError::new(SqlState::INTERNAL_ERROR, error))??;
        self.loaded = Some(loaded);
        Ok(Some((catalog, new_suspects)))
    }
}

impl Loaded {
    async fn holds(
        &mut self,
        connection: &mut Connection,
        activity: &Option<Vec<u8>>,
        round_trip: Duration,
        must_be_thorough: bool,
    ) -> Result<bool, PgError> {
        let began = Instant::now();
        let is_thorough = must_be_thorough || self.recent == FIRST_USER_OID || began >= self.next_thorough;
        let (known, floor) =
            if is_thorough { (&mut self.thorough, FIRST_USER_OID) } else { (&mut self.quick, self.recent) };
        if activity.is_none() || known.activity != *activity {
            let rows = connection.batch(&format!("{PREAMBLE}{}", fingerprint(floor))).await?;
            if rows.one()?.parse::<i64>(1)? != known.value {
                return Ok(false);
            }
            known.activity.clone_from(activity);
        }
        if is_thorough {
            self.quick.activity.clone_from(activity);
            let cost = began.elapsed().saturating_sub(round_trip);
            self.next_thorough = began + (cost * THOROUGH_SPACING).min(THOROUGH_INTERVAL);
        }
        Ok(true)
    }
}

struct Survey {
    encoding: Vec<u8>,
    recent: Oid,
}

/// The rows are all as of one moment. The last is the quick fingerprint.
async fn load(connection: &mut Connection) -> Result<(Survey, Rows), PgError> {
    let survey = format!(
        "{PREAMBLE} SELECT current_setting('server_version_num'), current_setting('server_encoding'), \
        greatest({FIRST_USER_OID}, (SELECT oid FROM pg_class ORDER BY oid DESC OFFSET {RECENT_RELATIONS} LIMIT 1))"
    );
    let survey = connection.batch(&survey).await?;
    let survey = survey.one()?;
    let (version, encoding, recent) =
        (survey.parse(0)?, survey.bytes(1).unwrap_or_default().to_vec(), survey.parse(2)?);

    let mut sql = format!("{PREAMBLE} SELECT {KEYWORD_TAG}, word FROM pg_get_keywords();");
    for (tag, source) in SOURCES.iter().enumerate() {
        sql.extend([temporary(FIRST_USER_OID), source.load(tag, version)]);
    }
    sql.push_str(&fingerprint(recent));
    Ok((Survey { encoding, recent }, connection.batch(&sql).await?))
}

/// Returns the snapshot, and the thorough fingerprint of its rows.
fn build(encoding: &[u8], rows: &Rows) -> Result<(Catalog, i64), PgError> {
    let (mut builder, mut fingerprint) = (Builder::new(encoding), 0);
    for row in rows.iter() {
        match row.parse(0)? {
            KEYWORD_TAG => builder.keyword(row.bytes(1).unwrap_or_default()),
            tag @ ..KEYWORD_TAG => {
                fingerprint += row.parse::<i64>(1)?;
                (SOURCES[tag].add)(&mut builder, &Columns(row));
            }
            _ => {}
        }
    }
    Ok((builder.finish(), fingerprint))
}

fn fingerprint(recent: Oid) -> String {
    let parts: Vec<_> = SOURCES.iter().map(|source| source.fingerprint(recent)).collect();
    format!("{} SELECT {FINGERPRINT_TAG}, {};", temporary(recent), parts.join(" + "))
}

/// Temporary tables come and go too often to be followed, unless they have rules or triggers.
fn temporary(floor: Oid) -> String {
    format!(
        "WITH temporary AS (SELECT oid, reltype FROM pg_class \
        WHERE oid >= {floor} AND relpersistence = 't' AND NOT relhasrules AND NOT relhastriggers) "
    )
}
