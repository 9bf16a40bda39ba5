//! What is particular to PgBouncer's settings: its defaults, its names for timeouts, and those that pgpin has no use for.

use super::document::{Dialect, Entry};
use super::value::{Field, Value};
use crate::config::Timeout;

/// Where a value comes from when a pgbouncer.ini does not give it.
pub const DEFAULT_PLACE: &str = "PgBouncer's default";

/// PgBouncer's defaults, where they are not pgpin's or are shown as text. One process there is one thread here.
const DEFAULTS: [(&str, &str); 23] = [
    ("auth_type", "md5"),
    ("client_login_timeout", "60"),
    ("client_tls_ciphers", "default"),
    ("client_tls_ecdhcurve", "auto"),
    ("client_tls_protocols", "secure"),
    ("default_pool_size", "20"),
    ("listen_addr", ""),
    ("listen_backlog", "128"),
    ("listen_port", "6432"),
    ("log_connections", "1"),
    ("log_disconnections", "1"),
    ("max_client_conn", "100"),
    ("max_prepared_statements", "200"),
    ("pool_mode", "session"),
    ("query_wait_timeout", "120"),
    ("server_connect_timeout", "15"),
    ("server_idle_timeout", "600"),
    ("server_tls_ciphers", "default"),
    ("server_tls_protocols", "secure"),
    ("server_tls_sslmode", "prefer"),
    ("threads", "1"),
    ("unix_socket_dir", "/tmp"),
    ("verbose", "0"),
];

pub fn defaults() -> impl Iterator<Item = Entry> {
    DEFAULTS.iter().map(|(key, text)| Entry::text(key, text, DEFAULT_PLACE, Dialect::Ini))
}

/// PgBouncer's names for timeouts.
pub const TIMEOUTS: [(&str, Timeout); 9] = [
    ("client_idle_timeout", Timeout::ClientIdle),
    ("client_login_timeout", Timeout::Login),
    ("idle_transaction_timeout", Timeout::IdleInTransaction),
    ("query_timeout", Timeout::Statement),
    ("query_wait_timeout", Timeout::Queue),
    ("server_connect_timeout", Timeout::Connect),
    ("server_idle_timeout", Timeout::ServerIdle),
    ("server_lifetime", Timeout::ServerLifetime),
    ("transaction_timeout", Timeout::Transaction),
];

/// The startup parameters that PgBouncer carries from a client to its backends.
pub const ALWAYS_TRACKED: [&str; 5] =
    ["application_name", "client_encoding", "DateStyle", "standard_conforming_strings", "TimeZone"];
/// The default of `track_extra_parameters`.
pub const TRACKED_BY_DEFAULT: &str = "IntervalStyle";

/// A setting of PgBouncer's that changes nothing in pgpin.
pub struct Unused {
    pub key: &'static str,
    pub default: &'static str,
    /// Why it has no effect.
    pub reason: &'static str,
    /// Refuses a malformed value, and one that asks for protection that pgpin does not give.
    pub check: fn(Value) -> Result<(), String>,
}

const fn unused(
    key: &'static str,
    default: &'static str,
    check: fn(Value) -> Result<(), String>,
    reason: &'static str,
) -> Unused {
    Unused { key, default, reason, check }
}

const BUFFERS: &str = "buffers are sized as needed";
const DNS: &str = "names are resolved by the system, for each new backend";
const KEEPALIVE: &str = "keepalives follow from the lease";
const CHECKS: &str = "heartbeats watch every backend";
const RESET: &str = "pgpin resets whatever a client changed";
const SYSLOG: &str = "logs go to standard error and to logfile";
const POOLS: &str = "an unused pool holds no connection";
const WINDOWS: &str = "it names a Windows service";

pub const UNUSED: [Unused; 37] = [
    unused("autodb_idle_timeout", "3600", number, POOLS),
    unused("cancel_wait_timeout", "10", number, "a cancel is bounded by server_connect_timeout"),
    unused("client_tls_dheparams", "auto", anything, "finite-field Diffie-Hellman is never offered"),
    unused("conffile", "", anything, "a reload reads the file that pgpin was started with"),
    unused("disable_pqexec", "0", only_off, "simple queries are always allowed"),
    unused("dns_max_ttl", "15", number, DNS),
    unused("dns_nxdomain_ttl", "15", number, DNS),
    unused("dns_zone_check_period", "0", number, DNS),
    unused("job_name", "pgbouncer", anything, WINDOWS),
    unused("log_pooler_errors", "1", number, "errors are always logged"),
    unused("log_stats", "1", number, "statistics are in the console and in /metrics"),
    unused("max_packet_size", "2147483647", number, "messages of any size pass through in bounded memory"),
    unused("pkt_buf", "4096", number, BUFFERS),
    unused("pool_idle_timeout", "0", number, POOLS),
    unused("query_wait_notify", "5", number, "a queued client is sent no notice"),
    unused("resolv_conf", "", only_empty, DNS),
    unused("sbuf_loopcnt", "5", number, BUFFERS),
    unused("server_check_delay", "30", number, CHECKS),
    unused("server_check_query", "<empty>", anything, CHECKS),
    unused("server_fast_close", "0", number, "a backend is never taken from a live client"),
    unused("server_login_retry", "15", number, "failed logins are retried with backoff"),
    unused("server_reset_query", "DISCARD ALL", anything, RESET),
    unused("server_reset_query_always", "0", number, RESET),
    unused("server_round_robin", "0", number, "a client gets the free backend that matches it best"),
    unused("service_name", "pgbouncer", anything, WINDOWS),
    unused("suspend_timeout", "10", number, "there is no SUSPEND"),
    unused("syslog", "0", number, SYSLOG),
    unused("syslog_facility", "daemon", anything, SYSLOG),
    unused("syslog_ident", "pgbouncer", anything, SYSLOG),
    unused("tcp_defer_accept", "1", number, "client_login_timeout bounds a silent client"),
    unused("tcp_keepalive", "1", number, KEEPALIVE),
    unused("tcp_keepcnt", "0", number, KEEPALIVE),
    unused("tcp_keepidle", "0", number, KEEPALIVE),
    unused("tcp_keepintvl", "0", number, KEEPALIVE),
    unused("tcp_socket_buffer", "0", number, BUFFERS),
    unused("tcp_user_timeout", "0", number, KEEPALIVE),
    unused("track_extra_parameters", TRACKED_BY_DEFAULT, anything, "every setting follows its client"),
];

fn anything(_: Value) -> Result<(), String> {
    Ok(())
}

fn number(value: Value) -> Result<(), String> {
    value.scalar()?.parse::<f64>().map(drop).map_err(|_| value.expected("a number"))
}

fn only_empty(value: Value) -> Result<(), String> {
    refuse_unless(value.scalar()?.is_empty())
}

fn only_off(value: Value) -> Result<(), String> {
    refuse_unless(!bool::read(value)?)
}

/// Any other statement may clear something that pgpin does not know of, which the next client would then inherit.
pub fn only_resets(value: Value) -> Result<(), String> {
    const VERBS: [&str; 7] = ["abort", "close", "deallocate", "discard", "reset", "rollback", "unlisten"];
    const WHOLE: [&str; 4] =
        ["select 1", "set role none", "select pg_advisory_unlock_all()", "set session authorization default"];
    let is_covered =
        |words: Vec<_>| words.first().is_none_or(|verb| VERBS.contains(verb) || WHOLE.contains(&&*words.join(" ")));
    refuse_unless(
        value
            .scalar()?
            .trim_matches(['\'', '"'])
            .to_lowercase()
            .split(';')
            .map(|text| text.split_whitespace().collect())
            .all(is_covered),
    )
}

fn refuse_unless(harmless: bool) -> Result<(), String> {
    if harmless { Ok(()) } else { Err("this value is not supported, and ignoring it would not be safe".into()) }
}
