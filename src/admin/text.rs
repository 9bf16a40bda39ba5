//! How values are shown to people.

use std::time::Duration;

use crate::config::Url;
use crate::net::Address;
use crate::server::costs::Cost;
use crate::server::{ClientState, ClientView};
use crate::session::Pins;
use crate::sql::redact;
use crate::wire::Params;

const STATEMENT_LEN: usize = 200;

/// A statement on one line, without its literals.
pub fn statement(text: &[u8]) -> String {
    redact(text, STATEMENT_LEN)
}

pub fn costly_statement(cost: &Cost) -> &str {
    match cost.label.as_ref().map(|label| label.statement()) {
        None => "(all that made way for others)",
        Some("") => "(empty query)",
        Some(statement) => statement,
    }
}

pub fn application(reported: &Params) -> String {
    String::from_utf8_lossy(reported.get("application_name").unwrap_or_default()).into_owned()
}

pub fn host(address: &Address) -> String {
    address.ip().map_or_else(|| "unix".to_owned(), |ip| ip.to_string())
}

/// The hosts and ports of a URL.
pub fn server(url: &Url) -> String {
    url.hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

/// As a string in SQL.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// In the words of `pg_stat_activity`, where it has some.
pub fn state(client: &ClientView) -> &'static str {
    match client.state {
        ClientState::Idle if client.pins.contains(Pins::TRANSACTION) => "idle in transaction",
        ClientState::Idle => "idle",
        ClientState::Queued => "waiting for a backend",
        ClientState::AwaitingLock(_) => "waiting for a lock",
        ClientState::Running => "active",
    }
}

/// Without the digits that nobody reads: `250ms`, `42s`, `3m 10s`, `5days 2h`.
pub fn duration(time: Duration) -> String {
    let seconds = time.as_secs();
    let rounded = match seconds {
        0 => Duration::from_millis(time.subsec_millis().into()),
        1..3_600 => Duration::from_secs(seconds),
        3_600..86_400 => Duration::from_mins(seconds / 60),
        _ => Duration::from_hours(seconds / 3_600),
    };
    humantime::format_duration(rounded).to_string()
}

/// The same, with the fractions that matter in the time of a statement: `0.3ms`, `4.2s`.
pub fn latency(time: Duration) -> String {
    match time.as_millis() {
        0..10 => format!("{:.1}ms", time.as_secs_f64() * 1000.0),
        1_000..60_000 => format!("{:.1}s", time.as_secs_f64()),
        _ => duration(time),
    }
}
