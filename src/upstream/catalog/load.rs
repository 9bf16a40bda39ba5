//! Finds out whether the catalog has changed, by the cheapest means that can tell, and loads it if so.
//!
//! 1. If no transaction has ended on the server since the last refresh, nothing has changed.
//! 2. Otherwise a fingerprint of the rows that the snapshot was made from tells, and all is loaded again if it differs.
//! 3. A large catalog is too slow for that. There, a refresh fetches only the rows that newer transactions wrote, and
//!    adds them to the snapshot. What was dropped or replaced stays suspect until the fingerprint is next taken.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Instant;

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

/// A standby's snapshot does not list the transactions in progress, so it can stay the same while one commits.
const STATUS: &str = "SELECT CASE WHEN NOT pg_catalog.pg_is_in_recovery() THEN pg_catalog.txid_current_snapshot() END, \
    pg_catalog.date_part('epoch', pg_catalog.pg_postmaster_start_time()), \
    pg_catalog.current_setting('server_version_num'), pg_catalog.current_setting('server_encoding'), \
    pg_catalog.has_table_privilege('pg_catalog.pg_proc', 'SELECT')";

/// With `SQL_ASCII`, the server converts nothing, so no byte in a function's body can make the load fail.
const PREAMBLE: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL search_path = pg_catalog, pg_temp; \
    SET LOCAL client_encoding = SQL_ASCII; SET LOCAL statement_timeout = 0; SET LOCAL jit = off; \
    SET LOCAL max_parallel_workers_per_gather = 0;";

/// The first row of a load. Every transaction before this one had ended when the rows were read.
const HORIZON: &str = "SELECT txid_snapshot_xmin(txid_current_snapshot()) % 4294967296;";

/// Each later row starts with its place in `SOURCES`, or with this.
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
    /// Hashes of the rows that they wrote and that were seen.
    young: HashSet<u64>,
    is_large: bool,
    is_unreadable: bool,
}

impl Loader {
    /// Returns a new snapshot if `old` is out of date.
    pub async fn refresh(
        &mut self,
        connection: &mut Connection,
        old: Arc<Catalog>,
        stateful_libraries: Vec<String>,
    ) -> Result<Option<Reloaded>, PgError> {
        let status = Status::take(connection, stateful_libraries).await?;
        let began = Instant::now();
        let next_fingerprint = || Some(Instant::now() + began.elapsed() * FINGERPRINT_SPACING);
        if let Some(loaded) = self.loaded.as_mut().filter(|loaded| loaded.status.server == status.server) {
            let is_quiet = |since: &Option<Vec<u8>>| status.activity.is_some() && *since == status.activity;
            if loaded.next_fingerprint.is_some_and(|due| began < due) && loaded.status.started == status.started {
                let is_quiet = is_quiet(&loaded.status.activity);
                let reloaded = if is_quiet { None } else { loaded.add_young_rows(connection, old).await? };
                loaded.status = status;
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
        self.loaded = Some(Loaded { verified: status.activity.clone(), status, contents, next_fingerprint });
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

    async fn add_young_rows(
        &mut self,
        connection: &mut Connection,
        old: Arc<Catalog>,
    ) -> Result<Option<Reloaded>, PgError> {
        let (server, horizon) = (&self.status.server, self.contents.horizon);
        let selects = SOURCES.iter().enumerate().map(|(tag, source)| source.load_young(tag, server, horizon));
        let rows = connection.batch(&format!("{PREAMBLE}{HORIZON}{}", selects.collect::<String>())).await?;
        let mut contents = Contents { fingerprint: None, ..self.contents.clone() };
        let seen = std::mem::take(&mut contents.young);
        if rows.iter().skip(1).all(|row| seen.contains(&row_hash(&row))) {
            self.contents.horizon = rows.one()?.parse(0)?;
            return Ok(None);
        }
        let base = Arc::clone(&old);
        let (mut contents, mut builder) = off_thread(move || {
            let mut builder = base.reopen();
            contents.add(&mut builder, &rows, &seen)?;
            Ok((contents, builder))
        })
        .await?;
        contents.describe(connection, server, &mut builder).await?;
        let reloaded = finish(builder, old).await?;
        (self.contents, self.verified) = (contents, None);
        Ok(Some(reloaded))
    }
}

impl Contents {
    /// Gives `builder` the rows of a load, but for those that were `seen`. Returns how many are not built in.
    fn add(&mut self, builder: &mut Builder, rows: &Rows, seen: &HashSet<u64>) -> Result<usize, PgError> {
        self.horizon = rows.one()?.parse(0)?;
        let mut count = 0;
        for row in rows.iter().skip(1) {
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
    let mut sql = format!("{PREAMBLE}{HORIZON} SELECT {KEYWORD_TAG}, word FROM pg_get_keywords();");
    sql.extend(SOURCES.iter().enumerate().map(|(tag, source)| source.load(tag, server, &[])));
    let rows = connection.batch(&sql).await?;
    let mut builder = Builder::for_server(server);
    let (mut contents, mut builder) = off_thread(move || {
        let mut contents = Contents { fingerprint: Some(0), ..Contents::default() };
        contents.is_large = contents.add(&mut builder, &rows, &HashSet::default())? > LARGE;
        Ok((contents, builder))
    })
    .await?;
    contents.describe(connection, server, &mut builder).await?;
    Ok((contents, builder))
}

async fn finish(builder: Builder, old: Arc<Catalog>) -> Result<Reloaded, PgError> {
    off_thread(move || {
        let catalog = builder.finish();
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
