//! What the parameters that client libraries add to a URL mean for a connection to Postgres.

use crate::config::{SslMode, Word};

/// They steer the library's own pool, caches or timers.
const NO_EFFECT: [(&str, &str); 8] = [
    (
        "Prisma",
        "pgbouncer connection_limit pool_timeout socket_timeout statement_cache_size max_connection_lifetime \
        max_idle_connection_lifetime",
    ),
    (
        "Rails",
        "pool encoding prepared_statements advisory_locks checkout_timeout idle_timeout reaping_frequency \
        reconnect timeout min_messages statement_limit max_connections min_connections",
    ),
    ("Supabase", "supa workaround"),
    ("Ecto", "pool_size queue_target queue_interval idle_interval"),
    (
        "pgx",
        "pool_max_conns pool_min_conns pool_max_conn_lifetime pool_max_conn_idle_time pool_health_check_period \
        default_query_exec_mode statement_cache_capacity description_cache_capacity binary_parameters",
    ),
    ("a Python library", "prepared_statement_cache_size prepare_threshold async_fallback conn_max_age"),
    ("node-postgres", "query_timeout uselibpqcompat max"),
    (
        "pgjdbc",
        "prepareThreshold preparedStatementCacheQueries preparedStatementCacheSizeMiB preferQueryMode \
        reWriteBatchedInserts stringtype socketTimeout loginTimeout tcpKeepAlive defaultRowFetchSize binaryTransfer \
        assumeMinServerVersion autosave cleanupSavepoints hostRecheckSeconds loggerLevel logServerErrorDetail \
        readOnlyMode escapeSyntaxCallMode cancelSignalTimeout",
    ),
];

/// Settings of Postgres's that pgx, lib/pq and node-postgres take from a URL.
const SETTINGS: [&str; 7] = [
    "search_path",
    "timezone",
    "datestyle",
    "statement_timeout",
    "lock_timeout",
    "idle_in_transaction_session_timeout",
    "default_transaction_read_only",
];

/// pgjdbc's names for libpq's parameters.
const RENAMED: [(&str, &str); 6] = [
    ("ApplicationName", "application_name"),
    ("channelBinding", "channel_binding"),
    ("connectTimeout", "connect_timeout"),
    ("gssEncMode", "gssencmode"),
    ("requireAuth", "require_auth"),
    ("sslNegotiation", "sslnegotiation"),
];

pub const NON_VALIDATING_FACTORY: &str = "org.postgresql.ssl.NonValidatingFactory";

pub enum Meaning {
    /// One of libpq's parameters, or a name that nobody has.
    Parameter(String, String),
    /// A setting for every backend.
    Setting(&'static str, String),
    /// The weakest `sslmode` that will do.
    AtLeast(SslMode),
    /// The `sslmode`, unless that parameter asks for a stronger one.
    Mode(SslMode),
    /// With the library that it belongs to.
    NoEffect(&'static str),
}

pub fn meaning(key: &str, value: &str) -> Result<Meaning, String> {
    let parameter = |key: &str, value: &str| Meaning::Parameter(key.into(), value.into());
    Ok(match (key, value.to_lowercase().as_str()) {
        ("ssl" | "requiressl", "true" | "1") => Meaning::AtLeast(SslMode::Require),
        ("ssl" | "requiressl", "false" | "0") | ("sslaccept", "accept_invalid_certs") => {
            Meaning::AtLeast(SslMode::Disable)
        }
        ("ssl", mode) if let Ok(mode) = SslMode::from_word(mode) => Meaning::Mode(mode),
        ("sslmode", "no-verify") => parameter(key, "require"),
        ("sslaccept", "strict") | ("sslfactory", "org.postgresql.ssl.defaultjavasslfactory") => {
            Meaning::AtLeast(SslMode::VerifyFull)
        }
        ("sslfactory", "org.postgresql.ssl.nonvalidatingfactory" | "org.postgresql.ssl.libpqfactory")
        | ("readOnly", "false") => Meaning::NoEffect("pgjdbc"),
        ("readOnly", "true") => Meaning::Setting("default_transaction_read_only", "on".into()),
        ("targetServerType", "any") => parameter("target_session_attrs", "any"),
        ("targetServerType", "primary" | "master") => parameter("target_session_attrs", "read-write"),
        ("targetServerType", "secondary" | "slave") => parameter("target_session_attrs", "read-only"),
        ("targetServerType", "prefersecondary" | "preferslave") => parameter("target_session_attrs", "prefer-standby"),
        ("loadBalanceHosts", "true") => parameter("load_balance_hosts", "random"),
        ("loadBalanceHosts", "false") => parameter("load_balance_hosts", "disable"),
        (
            "ssl"
            | "requiressl"
            | "sslaccept"
            | "sslfactory"
            | "sslidentity"
            | "sslhostnameverifier"
            | "readOnly"
            | "targetServerType"
            | "loadBalanceHosts",
            _,
        ) => return Err(format!("the URL parameter {key} is not supported with this value")),
        ("schema" | "currentSchema" | "schema_search_path", "") => Meaning::NoEffect("a client library"),
        // Prisma's is one name, as it is spelt. The others are lists in Postgres's syntax.
        ("schema", _) => Meaning::Setting("search_path", format!("\"{}\"", value.replace('"', "\"\""))),
        ("currentSchema" | "schema_search_path", _) => Meaning::Setting("search_path", value.into()),
        _ => {
            let owner = NO_EFFECT.iter().find(|(_, keys)| keys.split(' ').any(|known| known == key));
            let renamed = RENAMED.iter().find(|(name, _)| *name == key).map_or(key, |(_, own)| own);
            match (owner, SETTINGS.iter().find(|name| name.eq_ignore_ascii_case(key))) {
                (Some((library, _)), _) => Meaning::NoEffect(library),
                (_, Some(name)) => Meaning::Setting(name, value.into()),
                _ => parameter(renamed, value),
            }
        }
    })
}
