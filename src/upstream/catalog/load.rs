//! Finds out whether the catalog has changed, by the cheapest means that can tell, and loads it if so.
//!
//! 1. If no transaction has ended on the server since the last look, nothing has.
//! 2. Otherwise a fingerprint of the rows that the snapshot was made from tells.
//! 3. In a large catalog that fingerprint takes too long for every look. Most looks then take a quick one, which
//!    covers all functions, views, rules and policies, but of what belongs to tables only the newest objects. That
//!    misses a rename, or a trigger or column type replaced in place, until the next thorough one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::sql::Catalog;
use crate::sql::catalog::{Builder, FIRST_USER_OID, Oid};
use crate::upstream::catalog::sources::{Columns, SOURCES};
use crate::upstream::{Connection, Rows};
use crate::wire::{PgError, SqlState};

/// A catalog is large if it has more relations than this, indexes included.
const RECENT_RELATIONS: usize = 1000;
const THOROUGH_INTERVAL: Duration = Duration::from_secs(5);

/// A standby's snapshot does not list the transactions in progress, so it can stay the same while one commits.
const ACTIVITY: &str =
    "SELECT CASE WHEN NOT pg_catalog.pg_is_in_recovery() THEN pg_catalog.txid_current_snapshot() END";

/// With `SQL_ASCII`, the server converts nothing, so no byte in a function's body can make the load fail.
const PREAMBLE: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL search_path = pg_catalog, pg_temp; \
    SET LOCAL client_encoding = SQL_ASCII; SET LOCAL statement_timeout = 0; SET LOCAL jit = off; \
    SET LOCAL max_parallel_workers_per_gather = 0;";

const KEYWORD_TAG: usize = SOURCES.len();

#[derive(Default)]
pub(super) struct Loader {
    loaded: Option<Loaded>,
}

struct Loaded {
    /// The OID from which objects count as recent.
    recent: Oid,
    quick: Fingerprint,
    thorough: Fingerprint,
    last_thorough: Instant,
}

struct Fingerprint {
    value: Vec<u8>,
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
        let activity = connection.query_often(ACTIVITY, &[]).await?.one()?.bytes(0).map(<[u8]>::to_vec);
        if let Some(loaded) = &mut self.loaded
            && loaded.holds(connection, &activity, must_be_thorough).await?
        {
            return Ok(None);
        }
        let (loaded, encoding, rows) = load(connection, activity).await?;
        let build = tokio::task::spawn_blocking(move || {
            let catalog = build(&encoding, &rows);
            let new_suspects = old.generation() != 0 && catalog.has_suspects_beyond(&old);
            (catalog, new_suspects)
        });
        let failed =
            |error| PgError::new(SqlState::INTERNAL_ERROR, format_args!("could not read the catalog: {error}"));
        let news = build.await.map_err(failed)?;
        self.loaded = Some(loaded);
        Ok(Some(news))
    }
}

impl Loaded {
    async fn holds(
        &mut self,
        connection: &mut Connection,
        activity: &Option<Vec<u8>>,
        must_be_thorough: bool,
    ) -> Result<bool, PgError> {
        let is_thorough =
            must_be_thorough || self.recent == FIRST_USER_OID || self.last_thorough.elapsed() >= THOROUGH_INTERVAL;
        let (known, floor) =
            if is_thorough { (&mut self.thorough, FIRST_USER_OID) } else { (&mut self.quick, self.recent) };
        if activity.is_none() || known.activity != *activity {
            let rows = connection.batch(&format!("{PREAMBLE}{}", fingerprint(floor))).await?;
            if rows.one()?.bytes(0) != Some(&known.value) {
                return Ok(false);
            }
            known.activity.clone_from(activity);
        }
        if is_thorough {
            self.quick.activity.clone_from(activity);
            self.last_thorough = Instant::now();
        }
        Ok(true)
    }
}

/// Returns the fingerprints, the server's encoding and the rows, all as of one moment.
async fn load(connection: &mut Connection, activity: Option<Vec<u8>>) -> Result<(Loaded, Vec<u8>, Rows), PgError> {
    let survey = format!(
        "{PREAMBLE} SELECT current_setting('server_version_num'), current_setting('server_encoding'), \
        greatest({FIRST_USER_OID}, (SELECT oid FROM pg_class ORDER BY oid DESC OFFSET {RECENT_RELATIONS} LIMIT 1))"
    );
    let survey = connection.batch(&survey).await?;
    let survey = survey.one()?;
    let (version, recent) = (survey.parse(0)?, survey.parse(2)?);

    let mut sql = format!("{PREAMBLE} SELECT {KEYWORD_TAG}, word FROM pg_get_keywords();");
    for (tag, source) in SOURCES.iter().enumerate() {
        sql.extend([temporary(FIRST_USER_OID), source.load(tag, version)]);
    }
    sql.extend([fingerprint(recent), fingerprint(FIRST_USER_OID)]);
    let rows = connection.batch(&sql).await?;
    let fingerprint = |from_end| Fingerprint {
        value: rows.iter().nth_back(from_end).and_then(|row| row.bytes(0)).unwrap_or_default().to_vec(),
        activity: activity.clone(),
    };
    let loaded = Loaded { recent, quick: fingerprint(1), thorough: fingerprint(0), last_thorough: Instant::now() };
    Ok((loaded, survey.bytes(1).unwrap_or_default().to_vec(), rows))
}

fn build(encoding: &[u8], rows: &Rows) -> Catalog {
    let mut builder = Builder::new(encoding);
    for row in rows.iter() {
        match row.parse::<usize>(0) {
            Ok(KEYWORD_TAG) => builder.keyword(row.bytes(1).unwrap_or_default()),
            Ok(tag @ ..KEYWORD_TAG) => (SOURCES[tag].add)(&mut builder, &Columns(row)),
            // A fingerprint.
            _ => {}
        }
    }
    builder.finish()
}

fn fingerprint(recent: Oid) -> String {
    let parts: Vec<_> = SOURCES.iter().map(|source| source.fingerprint(recent)).collect();
    format!("{} SELECT ROW({});", temporary(recent), parts.join(", "))
}

/// Temporary tables come and go too often to be followed, unless they have rules or triggers.
fn temporary(floor: Oid) -> String {
    format!(
        "WITH temporary AS (SELECT oid, reltype FROM pg_class \
        WHERE oid >= {floor} AND relpersistence = 't' AND NOT relhasrules AND NOT relhastriggers) "
    )
}
