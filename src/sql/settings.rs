//! The built-in settings that pgpin treats specially.

pub const TEXT_SEARCH: &[u8] = b"default_text_search_config";

/// The settings that fix the meaning of a literal at Parse, and that the server reports.
pub const REPORTED_CONTEXT: [&str; 5] =
    ["client_encoding", "DateStyle", "IntervalStyle", "TimeZone", "standard_conforming_strings"];

/// The settings that fix the meaning of a literal at Parse, and that the server does not report.
pub const UNREPORTED_CONTEXT: [&str; 6] =
    ["array_nulls", "backslash_quote", "lc_monetary", "timezone_abbreviations", "transform_null_equals", "xmloption"];

/// The settings that carry the lease.
pub const GUARDED: [&str; 2] = ["idle_session_timeout", "idle_in_transaction_session_timeout"];

/// The settings with which a backend notices that its peer is gone.
pub const KEEPALIVES: [&str; 5] = [
    "client_connection_check_interval",
    "tcp_keepalives_count",
    "tcp_keepalives_idle",
    "tcp_keepalives_interval",
    "tcp_user_timeout",
];

/// Whether the same text can become a different prepared statement under another value of this setting.
pub fn affects_parsing(name: &[u8]) -> bool {
    is_among(name, &REPORTED_CONTEXT) || is_among(name, &UNREPORTED_CONTEXT) || is_among(name, &["search_path"])
}

/// Compares as Postgres compares the names of settings: in any case.
pub fn is_among(name: &[u8], names: &[&str]) -> bool {
    names.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
}
