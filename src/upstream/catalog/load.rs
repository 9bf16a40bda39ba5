//! Finds out whether the catalog has changed, by the cheapest means that can tell, and loads it if so.
//!
//! 1. If no transaction has ended on the server since the last refresh, nothing has changed.
//! 2. Otherwise a fingerprint of the rows that the snapshot was made from tells, and all is loaded again if it differs.
//! 3. A large catalog is too slow for that. There, a refresh fetches only the rows that newer transactions wrote, and
//!    adds them to the snapshot. What was dropped or replaced stays suspect until the fingerprint is next taken.
//! 4. If even the search for those rows is too slow for every refresh, those in between search only the newest of the
//!    objects that belong to tables. That misses a rename, or a trigger replaced in place, until the next whole search.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use foldhash::fast::FixedState;

use crate::sql::Catalog;
use crate::sql::catalog::{Builder, Oid, Server};
use crate::upstream::catalog::sources::{Columns, DESCRIBED, SOURCES, Source};
use crate::upstream::{Connection, Row, Rows};
use crate::wire::{PgError, SqlState};

/// A catalog is large if it has more rows than this that are not built in. A plain table has three.
const LARGE: usize = 3000;

/// The fingerprint of a large catalog is next due after this many times as long as it took, with any load it caused.
const FINGERPRINT_SPACING: u32 = 50;

/// The next whole search for young rows is due after this many times as long as the last took, or after the interval.
const SEARCH_SPACING: u32 = 10;
const SEARCH_INTERVAL: Duration = Duration::from_secs(5);

/// A standby's snapshot does not list the transactions in progress, so it can stay the same while one commits.
const STATUS: &str = "SELECT CASE WHEN NOT pg_catalog.pg_is_in_recovery() THEN pg_catalog.txid_current_snapshot() END, \
    pg_catalog.date_part('epoch', pg_catalog.pg_postmaster_start_time()), \
    pg_catalog.current_setting('server_version_num'), pg_catalog.current_setting('server_encoding'), \
    pg_catalog.has_table_privilege('pg_catalog.pg_proc', 'SELECT')";

/// With `SQL_ASCII`, the server converts nothing, so no byte in a function's body can make the load fail.
const PREAMBLE: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL search_path = pg_catalog, pg_temp; \
    SET LOCAL client_encoding = SQL_ASCII; SET LOCAL statement_timeout = 0; SET LOCAL jit = off; \
    SET LOCAL max_parallel_workers_per_gather = 0;";

/// The last row of a load. Every transaction before this one had ended when the rows were read.
const HORIZON: &str = "SELECT txid_snapshot_xmin(txid_current_snapshot()) % 4294967296, max(oid) FROM pg_class;";

/// Each other row starts with its place in `SOURCES`, or with this.
const KEYWORD_TAG: usize = SOURCES.len();

#[derive(Default)]
pub(super) struct Loader {
    loaded: Option<Loaded>,
}

/// The newest snapshot, and whether it has new suspects.
pub(super) type Reloaded = (Catalog, bool);

struct Loaded {
    status: Status,
    contents: Contents,
    /// The server's activity when the fingerprint was last found to hold.
    verified: Option<Vec<u8>>,
    /// `None` unless the catalog is large.
    next_fingerprint: Option<Instant>,
    next_search: Instant,
}

struct Status {
    /// Changes when a transaction ends. `None` where that cannot be told.
    activity: Option<Vec<u8>>,
    /// After a restart or a failover, transaction numbers may have been used twice.
    started: Vec<u8>,
    server: Server,
}

/// What a snapshot was made from.
#[derive(Clone, Default)]
struct Contents {
    /// `None` once rows have been added to those of one load, or if there were none to be read.
    fingerprint: Option<i64>,
    /// The relations whose columns were loaded.
    described: Vec<Oid>,
    /// Only this transaction and later ones can have written rows that were not seen.
    horizon: u32,
    /// The OID of the newest relation at that time.
    newest: Oid,
    /// Hashes of the rows that they wrote and that were seen.
    young: HashSet<u64>,
    is_large: bool,
    is_unreadable: bool,
}

impl Loader {
    /// Returns a new snapshot if `old` is out of date. If it `is_urgent`, no change may be left for a later refresh.
    pub async fn refresh(
        &mut self,
        connection: &mut Connection,
        old: Arc<Catalog>,
        stateful_libraries: Vec<String>,
        is_urgent: bool,
    ) -> Result<Option<Reloaded>, PgError> {
        let asked = Instant::now();
        let status = Status::take(connection, stateful_libraries).await?;
        let began = Instant::now();
        let next_fingerprint = || Some(Instant::now() + began.elapsed() * FINGERPRINT_SPACING);
        if let Some(loaded) = self.loaded.as_mut().filter(|loaded| loaded.status.server == status.server) {
            let is_quiet = |since: &Option<Vec<u8>>| status.activity.is_some() && *since == status.activity;
            if loaded.next_fingerprint.is_some_and(|due| began < due) && loaded.status.started == status.started {
                if is_quiet(&loaded.status.activity) {
                    return Ok(None);
                }
                let is_whole = is_urgent || began >= loaded.next_search;
                let rows = loaded.young_rows(connection, is_whole).await?;
                let cost = began.elapsed().saturating_sub(began - asked);
                let reloaded = loaded.add_young_rows(connection, old, rows, is_whole).await?;
                if is_whole {
                    (loaded.status, loaded.next_search) =
                        (status, began + (cost * SEARCH_SPACING).min(SEARCH_INTERVAL));
                }
                return Ok(reloaded);
            }
            if is_quiet(&loaded.verified) || loaded.has_same_fingerprint(connection).await? {
                loaded.next_fingerprint = next_fingerprint().filter(|_| loaded.contents.is_large);
                (loaded.verified, loaded.status) = (status.activity.clone(), status);
                return Ok(None);
            }
        }
        let (contents, builder) = match load_all(connection, &status.server).await {
            Err(error) if error.code() == SqlState::INSUFFICIENT_PRIVILEGE => {
                if let Some(loaded) = self.loaded.as_mut().filter(|loaded| loaded.contents.is_unreadable) {
                    loaded.verified = status.activity;
                    return Ok(None);
                }
                (Contents { is_unreadable: true, ..Contents::default() }, Builder::unreadable())
            }
            loaded => loaded?,
        };
        let reloaded = finish(builder, old).await?;
        let next_fingerprint = next_fingerprint().filter(|_| contents.is_large);
        self.loaded =
            Some(Loaded { verified: status.activity.clone(), status, contents, next_fingerprint, next_search: began });
        Ok(Some(reloaded))
    }
}

impl Status {
    async fn take(connection: &mut Connection, stateful_libraries: Vec<String>) -> Result<Self, PgError> {
        let rows = connection.query_often(STATUS, &[]).await?;
        let row = rows.one()?;
        let bytes = |column| row.bytes(column).map(<[u8]>::to_vec);
        let (version, encoding, hides_functions) = (row.parse(2)?, bytes(3).unwrap_or_default(), !row.is_true(4));
        let server = Server { encoding, version, hides_functions, stateful_libraries };
        Ok(Self { activity: bytes(0), started: bytes(1).unwrap_or_default(), server })
    }
}

impl Loaded {
    async fn has_same_fingerprint(&self, connection: &mut Connection) -> Result<bool, PgError> {
        let Some(known) = self.contents.fingerprint else { return Ok(false) };
        let sql = Source::fingerprint(&self.status.server, &self.contents.described);
        match connection.batch(&format!("{PREAMBLE}{sql}")).await {
            Err(error) if error.code() == SqlState::INSUFFICIENT_PRIVILEGE => Ok(false),
            rows => Ok(rows?.one()?.parse::<i64>(0)? == known),
        }
    }

    async fn young_rows(&self, connection: &mut Connection, is_whole: bool) -> Result<Rows, PgError> {
        let Contents { horizon, newest, .. } = self.contents;
        let (server, recent) = (&self.status.server, (!is_whole).then_some(newest));
        let selects = SOURCES.iter().enumerate().map(|(tag, source)| source.load_young(tag, server, horizon, recent));
        connection.batch(&format!("{PREAMBLE}{}{HORIZON}", selects.collect::<String>())).await
    }

    async fn add_young_rows(
        &mut self,
        connection: &mut Connection,
        old: Arc<Catalog>,
        rows: Rows,
        is_whole: bool,
    ) -> Result<Option<Reloaded>, PgError> {
        let (mut contents, seen) = (self.contents.clone(), self.contents.young.clone());
        if is_whole {
            contents.advance(&rows)?;
        }
        if but_last(&rows).all(|row| seen.contains(&row_hash(&row))) {
            self.contents = Contents { young: seen, ..contents };
            return Ok(None);
        }
        contents.fingerprint = None;
        let base = Arc::clone(&old);
        let (mut contents, mut builder) = off_thread(move || {
            let mut builder = base.reopen();
            contents.add(&mut builder, &rows, &seen)?;
            Ok((contents, builder))
        })
        .await?;
        contents.describe(connection, &self.status.server, &mut builder).await?;
        let reloaded = finish(builder, old).await?;
        (self.contents, self.verified) = (contents, None);
        Ok(Some(reloaded))
    }
}

impl Contents {
    /// `rows` leave out nothing that has changed.
    fn advance(&mut self, rows: &Rows) -> Result<(), PgError> {
        let last = rows.one()?;
        (self.horizon, self.newest, self.young) = (last.parse(0)?, last.parse(1)?, HashSet::default());
        Ok(())
    }

    /// Gives `builder` the rows of a load, but for those that were `seen`. Returns how many are not built in.
    fn add(&mut self, builder: &mut Builder, rows: &Rows, seen: &HashSet<u64>) -> Result<usize, PgError> {
        let mut count = 0;
        for row in but_last(rows) {
            let Some(source) = SOURCES.get(row.parse::<usize>(0)?) else {
                builder.keyword(row.bytes(1).unwrap_or_default());
                continue;
            };
            let stamp: i64 = row.parse(1)?;
            self.fingerprint = self.fingerprint.map(|sum| sum + stamp);
            count += usize::from(stamp != 0);
            if row.parse::<u32>(2)?.wrapping_sub(self.horizon).cast_signed() >= 0 {
                self.young.insert(row_hash(&row));
            }
            if seen.is_empty() || !seen.contains(&row_hash(&row)) {
                (source.add)(builder, &Columns(row));
            }
        }
        Ok(count)
    }

    /// Gives `builder` the columns that it asks for.
    async fn describe(
        &mut self,
        connection: &mut Connection,
        server: &Server,
        builder: &mut Builder,
    ) -> Result<(), PgError> {
        self.described = builder.relations_to_describe();
        if !self.described.is_empty() {
            let sql = format!("{PREAMBLE}{}", DESCRIBED.load(0, server, &self.described));
            for row in connection.batch(&sql).await?.iter() {
                let stamp: i64 = row.parse(1)?;
                self.fingerprint = self.fingerprint.map(|sum| sum + stamp);
                (DESCRIBED.add)(builder, &Columns(row));
            }
        }
        Ok(())
    }
}

async fn load_all(connection: &mut Connection, server: &Server) -> Result<(Contents, Builder), PgError> {
    let mut sql = format!("{PREAMBLE} SELECT {KEYWORD_TAG}, word FROM pg_get_keywords();");
    sql.extend(SOURCES.iter().enumerate().map(|(tag, source)| source.load(tag, server, &[])));
    sql.push_str(HORIZON);
    let rows = connection.batch(&sql).await?;
    let mut builder = Builder::for_server(server);
    let (mut contents, mut builder) = off_thread(move || {
        let mut contents = Contents { fingerprint: Some(0), ..Contents::default() };
        contents.advance(&rows)?;
        contents.is_large = contents.add(&mut builder, &rows, &HashSet::default())? > LARGE;
        Ok((contents, builder))
    })
    .await?;
    contents.describe(connection, server, &mut builder).await?;
    Ok((contents, builder))
}

async fn finish(builder: Builder, old: Arc<Catalog>) -> Result<Reloaded, PgError> {
    off_thread(move || {
        let catalog = builder.finish_after(&old);
        let new_suspects = old.generation() != 0 && catalog.has_suspects_beyond(&old);
        Ok((catalog, new_suspects))
    })
    .await
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, PgError> + Send + 'static,
) -> Result<T, PgError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| PgError::new(SqlState::INTERNAL_ERROR, error))?
}

fn row_hash(row: &Row<'_>) -> u64 {
    (0..row.width()).fold(0, |hash, column| FixedState::with_seed(hash).hash_one(row.bytes(column)))
}

fn but_last(rows: &Rows) -> impl Iterator<Item = Row<'_>> {
    rows.iter().take(rows.len().saturating_sub(1))
}
