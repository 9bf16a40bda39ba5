//! `SHOW COUNTERS`, and PgBouncer's `SHOW STATS` in its four layouts.

use std::time::Duration;

use super::Facts;
use crate::admin::console::table::{Builder, Table};
use crate::admin::counters::{COUNTERS, by_database};
use crate::config::Timeout;
use crate::server::{Count, PoolView, Snapshot, Stats, Stay};
use crate::session::Pins;

/// One of PgBouncer's figures, which has another name in each layout.
struct Figure {
    count: Count,
    /// What its average is taken over, if not over seconds.
    per: Option<Count>,
    total: &'static str,
    average: &'static str,
    in_stats_totals: &'static str,
    in_stats_averages: &'static str,
    in_totals: &'static str,
}

const FIGURES: [Figure; 12] = [
    Figure::new(Count::Assignments, None, "server_assignment_count"),
    Figure::new(Count::Transactions, None, "xact_count"),
    Figure::new(Count::Queries, None, "query_count"),
    Figure {
        total: "received",
        average: "recv",
        in_totals: "client_bytes",
        ..Figure::new(Count::BytesFromClients, None, "bytes_received")
    },
    Figure {
        total: "sent",
        average: "sent",
        in_totals: "server_bytes",
        ..Figure::new(Count::BytesToClients, None, "bytes_sent")
    },
    Figure::new(Count::TransactionMicros, Some(Count::Transactions), "xact_time"),
    Figure::new(Count::QueryMicros, Some(Count::Queries), "query_time"),
    Figure::new(Count::WaitMicros, Some(Count::Assignments), "wait_time"),
    Figure {
        in_stats_averages: "avg_client_parse_count",
        in_totals: "ps_client_parse_count",
        ..Figure::new(Count::ClientParses, None, "client_parse_count")
    },
    Figure {
        in_stats_averages: "avg_server_parse_count",
        in_totals: "ps_server_parse_count",
        ..Figure::new(Count::ServerParses, None, "server_parse_count")
    },
    Figure {
        in_stats_averages: "avg_bind_count",
        in_totals: "ps_bind_count",
        ..Figure::new(Count::Binds, None, "bind_count")
    },
    Figure { in_stats_averages: "avg_client_login_count", ..Figure::new(Count::Logins, None, "client_login_count") },
];

impl Figure {
    const fn new(count: Count, per: Option<Count>, name: &'static str) -> Self {
        Self { count, per, total: name, average: name, in_stats_totals: name, in_stats_averages: name, in_totals: name }
    }
}

/// A database's counters, now and `period` ago.
#[derive(Default)]
struct Row {
    database: String,
    now: Stats,
    before: Stats,
    period: Duration,
}

impl Row {
    fn all(facts: &Facts<'_>) -> Vec<Self> {
        let rows = by_database(&facts.snapshot, facts.console_stats.clone()).into_iter().map(|(database, now)| Self {
            before: facts.baseline.databases.get(&database).cloned().unwrap_or_default(),
            period: facts.snapshot.taken - facts.baseline.at,
            database,
            now,
        });
        rows.collect()
    }

    fn total(&self, figure: &Figure) -> u64 {
        self.now.get(figure.count)
    }

    fn average(&self, figure: &Figure) -> u64 {
        // A pool that closed took its counts with it.
        let rise = |count| u128::from(self.now.get(count).saturating_sub(self.before.get(count)));
        let average = match figure.per {
            Some(per) => rise(figure.count).checked_div(rise(per)),
            None => (rise(figure.count) * 1_000_000).checked_div(self.period.as_micros()),
        };
        average.unwrap_or(0) as u64
    }
}

pub fn stats(facts: &Facts<'_>) -> Table {
    let rows = Row::all(facts);
    let table = figures(named(&rows), |figure| format!("total_{}", figure.total), Row::total);
    figures(table, |figure| format!("avg_{}", figure.average), Row::average).done()
}

pub fn stats_totals(facts: &Facts<'_>) -> Table {
    figures(named(&Row::all(facts)), |figure| figure.in_stats_totals.to_owned(), Row::total).done()
}

pub fn stats_averages(facts: &Facts<'_>) -> Table {
    figures(named(&Row::all(facts)), |figure| figure.in_stats_averages.to_owned(), Row::average).done()
}

pub fn totals(facts: &Facts<'_>) -> Table {
    let mut sum = Row::default();
    for row in Row::all(facts) {
        sum.now.merge(&row.now);
        sum.before.merge(&row.before);
        sum.period = row.period;
    }
    let totals = FIGURES.iter().map(|figure| (format!("total_{}", figure.in_totals), sum.total(figure)));
    let averages = FIGURES.iter().map(|figure| (format!("avg_{}", figure.in_totals), sum.average(figure)));
    let rows: Vec<_> = totals.chain(averages).collect();
    Table::of(&rows).column("name", |row| row.0.as_str()).column("value", |row| row.1).done()
}

pub fn counters(snapshot: &Snapshot) -> Table {
    let mut rows = Vec::new();
    let name = |view: &PoolView| (view.pool.config().database.clone(), view.pool.config().user.clone());
    for views in snapshot.pools.chunk_by(|a, b| name(a) == name(b)) {
        let (config, mut stats) = (views[0].pool.config(), Stats::default());
        views.iter().for_each(|view| stats.merge(&view.stats));
        let counts = COUNTERS.map(|(count, name, _)| (name.to_owned(), stats.get(count)));
        let timeouts = Timeout::ALL.map(|timeout| (format!("timeouts.{timeout}"), stats.timeouts[timeout as usize]));
        let pins = Pins::NAMES.iter().zip(stats.pins).map(|(reason, count)| (format!("pins.{reason}"), count));
        let stays =
            Stay::NAMES.iter().zip(stats.stays).map(|(reason, count)| (format!("primary_reads.{reason}"), count));
        let has_replicas = views.iter().any(|view| view.pool.replicas().is_some());
        let reads = stays.chain([("replica_reads".to_owned(), stats.replica_reads)]).filter(|_| has_replicas);
        rows.extend(
            counts
                .into_iter()
                .chain(timeouts)
                .chain(pins)
                .chain(reads)
                .map(|(name, value)| (config.clone(), name, value)),
        );
    }
    Table::of(&rows)
        .column("database", |row| row.0.database.as_str())
        .column("user", |row| row.0.user.as_str())
        .column("name", |row| row.1.as_str())
        .column("value", |row| row.2 as i64)
        .done()
}

fn named(rows: &[Row]) -> Builder<'_, Row> {
    Table::of(rows).column("database", |row| row.database.as_str())
}

fn figures(table: Builder<'_, Row>, name: fn(&Figure) -> String, read: fn(&Row, &Figure) -> u64) -> Builder<'_, Row> {
    FIGURES.iter().fold(table, |table, figure| table.column(name(figure), |row| read(row, figure)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_averaged_over_time_and_times_over_counts() {
        let mut row = Row { period: Duration::from_secs(10), ..Row::default() };
        row.before.add(Count::Queries, 50);
        row.before.add(Count::Binds, 7);
        row.now.add(Count::Queries, 250);
        row.now.add(Count::QueryMicros, 1_000);
        let average = |count| row.average(FIGURES.iter().find(|figure| figure.count == count).unwrap());
        assert_eq!([Count::Queries, Count::QueryMicros, Count::WaitMicros, Count::Binds].map(average), [20, 5, 0, 0]);
    }
}
