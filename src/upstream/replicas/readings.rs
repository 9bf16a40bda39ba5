//! What a primary and a standby are asked. None of it needs a privilege.

use std::time::Instant;

use crate::upstream::connection::Connection;
use crate::upstream::rows::Row;
use crate::wire::{PgError, SqlState};

/// The snapshot is the statement's, so it is older than the positions: each commit in it lies before them.
const LOOK: &str = "SELECT pg_conf_load_time(), s::text, txid_snapshot_xmax(s), \
        pg_current_wal_insert_lsn() - '0/0', pg_current_wal_flush_lsn() - '0/0' \
    FROM txid_current_snapshot() s";

/// The positions stay readable after a promotion, so recovery is checked last. The parameter is a snapshot of the primary's.
const PROBE: &str = "SELECT pg_conf_load_time(), txid_snapshot_xmin(s), txid_snapshot_xmax(s), \
        pg_last_wal_replay_lsn() - '0/0', pg_last_wal_receive_lsn() - '0/0', pg_is_in_recovery(), \
        (SELECT string_agg(x::text, ' ' ORDER BY x) FROM (SELECT txid_snapshot_xip(given) UNION ALL \
            SELECT generate_series(greatest(txid_snapshot_xmax(given), txid_snapshot_xmax(s) - 1000), txid_snapshot_xmax(s)) \
            WHERE given IS NOT NULL) AS recent (x) \
            WHERE CASE WHEN x < txid_snapshot_xmax(s) THEN txid_status(x) = 'committed' END) \
    FROM txid_current_snapshot() s, CAST(nullif($1::text, '') AS txid_snapshot) AS given";

/// A standby's timeline is the latest that any of three sources names. Its control file follows a switch only at the
/// next restartpoint, and its WAL receiver is visible only to `pg_read_all_stats`.
const DESCRIBE: &str = "SELECT pg_conf_load_time(), pg_is_in_recovery(), (pg_control_system()).system_identifier, \
        CASE WHEN pg_is_in_recovery() \
            THEN greatest((pg_control_checkpoint()).timeline_id, (pg_control_recovery()).min_recovery_end_timeline, \
                (SELECT received_tli FROM pg_stat_wal_receiver)) \
            ELSE ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int4 END, \
        current_setting('wal_block_size'), current_setting('synchronous_standby_names') <> '', name, reset_val, \
        (SELECT string_agg(pid || ':' || relation, ' ') FROM pg_lock_status() \
            WHERE CASE WHEN pg_is_in_recovery() THEN NOT granted ELSE granted AND mode = 'AccessExclusiveLock' END) \
    FROM pg_settings WHERE name = ANY (string_to_array($1, ' ')) ORDER BY name";

/// The settings whose defaults can change what a read returns.
const SETTINGS: &str = "DateStyle IntervalStyle TimeZone array_nulls backslash_quote bytea_output \
    default_text_search_config default_transaction_isolation extra_float_digits gin_fuzzy_search_limit lc_monetary \
    lc_numeric lc_time quote_all_identifiers row_security search_path standard_conforming_strings \
    timezone_abbreviations transform_null_equals xmlbinary xmloption";

/// The length of the header of a WAL segment's first page. Other pages have a shorter one.
const LONGEST_PAGE_HEADER: u64 = 40;

/// What a server is, and what else need be known of it only once a second.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Description {
    pub conf_loaded: String,
    pub is_standby: bool,
    pub cluster: i64,
    pub timeline: i32,
    pub wal_page_len: u64,
    /// Its commits may wait for a standby before they are visible.
    pub is_synchronous: bool,
    pub settings: Vec<(String, String)>,
    /// The pids and relations of the table locks that a standby's backends wait for, or that a primary's hold and that
    /// would stop a read.
    pub locks: Vec<(i32, u32)>,
}

/// One look at the primary. Positions are bytes of WAL.
#[derive(Clone, Debug)]
pub struct Look {
    pub asked_at: Instant,
    /// Equal snapshots show the same commits.
    pub snapshot: String,
    /// One past the highest transaction id that has ended.
    pub xmax: u64,
    /// Every commit lies before it, even an asynchronous one, which is visible before it is flushed.
    pub inserted: u64,
    pub flushed: u64,
}

/// One look at a standby.
#[derive(Clone, Debug)]
pub struct Probe {
    pub asked_at: Instant,
    pub answered_at: Instant,
    /// It has seen the end of every transaction with a lower id.
    pub xmin: u64,
    pub xmax: u64,
    pub replayed: u64,
    pub received: Option<u64>,
    /// The transactions that it shows as committed, and that had not ended in the primary's snapshot before. In order.
    pub committed: Vec<u64>,
}

impl Description {
    pub async fn read(connection: &mut Connection) -> Result<Self, PgError> {
        let rows = connection.query_often(DESCRIBE, &[SETTINGS]).await?;
        let row = rows.one()?;
        let lock = |text: &str| text.split_once(':').and_then(|(pid, oid)| pid.parse().ok().zip(oid.parse().ok()));
        Ok(Self {
            conf_loaded: row.text(0).into(),
            is_standby: row.is_true(1),
            cluster: row.parse(2)?,
            timeline: row.parse(3)?,
            wal_page_len: row.parse(4)?,
            is_synchronous: row.is_true(5),
            settings: rows.iter().map(|row| (row.text(6).into(), row.text(7).into())).collect(),
            locks: row.text(8).split_whitespace().filter_map(lock).collect(),
        })
    }

    pub fn update(&mut self, newer: &Self) {
        if self != newer {
            self.clone_from(newer);
        }
    }

    /// Whether the server has read its configuration again since, going by a row that starts with that time.
    fn is_outdated_by(&self, row: &Row<'_>) -> bool {
        row.text(0) != self.conf_loaded
    }
}

impl Look {
    /// `None` if the server no longer fits its description.
    pub async fn take(connection: &mut Connection, server: &Description) -> Result<Option<Self>, PgError> {
        if server.is_standby {
            return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, "url leads to a standby"));
        }
        let asked_at = Instant::now();
        let rows = connection.query_often(LOOK, &[]).await?;
        let row = rows.one()?;
        let (xmax, inserted, flushed) = (row.parse(2)?, row.parse(3)?, row.parse(4)?);
        let look = Self { asked_at, snapshot: row.text(1).into(), xmax, inserted, flushed };
        Ok((!server.is_outdated_by(&row)).then_some(look))
    }

    /// Whether any of these transactions, which are in order, was still running.
    pub fn runs_any(&self, transactions: &[u64]) -> bool {
        let mut running =
            self.snapshot.rsplit(':').take(1).flat_map(|list| list.split(',')).filter_map(|id| id.parse().ok());
        !transactions.is_empty() && running.any(|id| transactions.binary_search(&id).is_ok())
    }

    /// The position that a standby must have replayed.
    ///
    /// After a record that fills its page, the insert position is past the next page's header, where no record ends
    /// (`XLogBytePosToRecPtr`). A record that does end this early in a page is too long to have begun in it, so a
    /// standby that has reached the page has replayed that record too.
    pub fn target(&self, wal_page_len: u64) -> u64 {
        let offset = self.inserted.checked_rem(wal_page_len).unwrap_or(0);
        if offset <= LONGEST_PAGE_HEADER { self.inserted - offset } else { self.inserted }
    }
}

impl Probe {
    /// `None` if the server no longer fits its description, which is that of a standby. `snapshot` is the primary's latest,
    /// if its commits may be replayed before they show there.
    pub async fn take(
        connection: &mut Connection,
        server: &Description,
        snapshot: Option<&str>,
    ) -> Result<Option<Self>, PgError> {
        let asked_at = Instant::now();
        let rows = connection.query_often(PROBE, &[snapshot.unwrap_or_default()]).await?;
        let row = rows.one()?;
        if server.is_outdated_by(&row) || !row.is_true(5) {
            return Ok(None);
        }
        let (xmin, xmax, replayed, received) = (row.parse(1)?, row.parse(2)?, row.parse(3)?, row.parse_optional(4)?);
        Ok(Some(Self {
            asked_at,
            answered_at: Instant::now(),
            xmin,
            xmax,
            replayed,
            received,
            committed: row.text(6).split_whitespace().filter_map(|id| id.parse().ok()).collect(),
        }))
    }
}
