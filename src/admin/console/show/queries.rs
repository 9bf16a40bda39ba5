//! `SHOW QUERIES`: what statements have cost, the most time first.

use std::time::Duration;

use crate::admin::console::table::Table;
use crate::admin::text;
use crate::server::costs::{Cost, Grouping};

pub fn queries(costs: &[Cost], grouping: Grouping) -> Table {
    let millis = |time: Duration| time.as_micros() as f64 / 1000.0;
    let mut table = Table::of(costs)
        .column("database", |cost| Some(&*cost.label.as_ref()?.pool().database))
        .column("user", |cost| Some(&*cost.label.as_ref()?.pool().user))
        .column("application_name", |cost| cost.applications.first().map(String::as_str));
    if grouping == Grouping::Statement {
        table = table.column("applications", |cost| cost.applications.len());
    }
    table
        .column("calls", |cost| cost.tally.calls as i64)
        .column("errors", |cost| cost.tally.errors as i64)
        .column("rows", |cost| cost.tally.rows as i64)
        .column("total_seconds", |cost| cost.tally.total())
        .column("recent_seconds", |cost| cost.tally.recent())
        .column("mean_ms", |cost| millis(cost.tally.mean()))
        .column("p99_ms", |cost| millis(cost.tally.p99()))
        .column("max_ms", |cost| millis(cost.tally.max()))
        .column("queued_seconds", |cost| cost.tally.queued())
        .column("pins", |cost| (!cost.pins.is_empty()).then(|| cost.pins.to_string()))
        .column("statement", text::costly_statement)
        .done()
}
