//! Every setting but the timeouts: its name in TOML, its name in PgBouncer, and the part of the model that it fills.

use std::time::Duration;

use super::value::{Field, Value};
use super::{ciphers, pgbouncer};
use crate::config::{AuthMethod, Config, Database, Endpoint, LogLevel, Peer, RootCert, ServerTls, User};

/// Postgres's own limit on backends, which stands in for PgBouncer's "no limit".
const UNLIMITED_POOL: usize = 262_143;

pub struct Key<T> {
    /// Empty if only a pgbouncer.ini has it.
    pub toml: &'static str,
    /// Empty if PgBouncer does not have it. A pgbouncer.ini may use the TOML name too.
    pub ini: &'static str,
    pub read: fn(&mut T, Value) -> Result<(), String>,
    /// `None` shows the text that was written.
    pub show: Option<fn(&T) -> String>,
    /// False if it takes a restart.
    pub changeable: bool,
}

impl<T> Key<T> {
    const fn new(toml: &'static str, ini: &'static str, read: fn(&mut T, Value) -> Result<(), String>) -> Self {
        Self { toml, ini, read, show: None, changeable: true }
    }

    /// A key that means something only together with others, so `assemble` reads it.
    const fn joint(toml: &'static str, ini: &'static str) -> Self {
        Self::new(toml, ini, |_, _| Ok(()))
    }

    const fn shown(self, show: fn(&T) -> String) -> Self {
        Self { show: Some(show), ..self }
    }

    const fn fixed(self) -> Self {
        Self { changeable: false, ..self }
    }

    /// The name that the console shows.
    pub fn name(&self) -> &'static str {
        if self.ini.is_empty() { self.toml } else { self.ini }
    }

    pub fn answers_to(&self, name: &str) -> bool {
        !name.is_empty() && (name == self.toml || name == self.ini)
    }
}

/// The cap of one database or user. Under PgBouncer's name, zero leaves the global cap in force, as it does there.
fn own_cap(value: Value) -> Result<Option<usize>, String> {
    let is_pgbouncers = value.entry.key.ends_with("_connections");
    Ok(Option::<usize>::read(value)?.filter(|&cap| cap > 0 || !is_pgbouncers))
}

/// A key that fills one field, through the field's own [`Field::read`] unless another reader is given.
macro_rules! key {
    ($type:ty, $toml:literal, $ini:literal, $($field:ident).+) => { key!($type, $toml, $ini, $($field).+, Field::read) };
    ($type:ty, $toml:literal, $ini:literal, $($field:ident).+, $read:expr) => {
        Key::<$type>::new($toml, $ini, |target, value| {
            target.$($field).+ = $read(value)?;
            Ok(())
        })
        .shown(|target| target.$($field).+.show())
    };
}

#[rustfmt::skip]
pub const GLOBAL: &[Key<Config>] = &[
    Key::<Config>::new("listen", "", listen).shown(|config| join(config.listen.addresses.iter())).fixed(),
    Key::joint("", "listen_addr").shown(listen_addr).fixed(),
    Key::joint("", "listen_port").shown(listen_port).fixed(),
    Key::joint("", "unix_socket_dir").shown(unix_socket_dir).fixed(),
    key!(Config, "unix_socket_mode", "unix_socket_mode", listen.socket_mode, socket_mode).fixed(),
    key!(Config, "unix_socket_group", "unix_socket_group", listen.socket_group).fixed(),
    key!(Config, "listen_backlog", "listen_backlog", listen.backlog).fixed(),
    key!(Config, "reuse_port", "so_reuseport", listen.reuse_port).fixed(),
    key!(Config, "proxy_protocol_from", "", listen.proxy_protocol_from),
    key!(Config, "http_listen", "", http_listen).fixed(),
    key!(Config, "threads", "", threads, |value: Value| value.number(1..=256)).fixed(),
    key!(Config, "pidfile", "pidfile", pidfile).fixed(),
    key!(Config, "run_as", "user", run_as).fixed(),
    key!(Config, "admins", "admin_users", admins),
    key!(Config, "stats_users", "stats_users", stats_users),
    key!(Config, "stats_period", "stats_period", stats_period, stats_period),
    key!(Config, "drain", "", drain),
    key!(Config, "convoys", "", convoys, convoys),
    key!(Config, "ask_always", "", ask_always),
    key!(Config, "stateful_libraries", "", stateful_libraries, libraries),
    key!(Config, "audit_interval", "", audit_interval, Value::period),
    key!(Config, "ignore_startup_parameters", "ignore_startup_parameters", ignore_startup_parameters, lower_case),
    key!(Config, "application_name_add_host", "application_name_add_host", application_name_add_host),
    key!(Config, "login_notice", "login_notify_message", login_notice),
    key!(Config, "", "peer_id", peer_id, |value: Value| value.number(0..=16_383)),
    Key::<Config>::new("peers", "", peers).shown(|config| join(config.peers.iter().map(|peer| &peer.address))),

    key!(Config, "pool_mode", "pool_mode", pool.mode).shown(|config| config.pool.mode().show()),
    key!(Config, "pool_size", "default_pool_size", pool.size, default_pool_size).shown(|config| config.pool.size().show()),
    key!(Config, "pinned_pool_size", "", pool.pinned_size).shown(|config| config.pool.pinned_size().show()),
    key!(Config, "min_pool_size", "min_pool_size", pool.min_size).shown(|config| config.pool.min_size().show()),
    key!(Config, "reserve_pool_size", "reserve_pool_size", pool.reserve_size)
        .shown(|config| config.pool.reserve_size().show()),
    key!(Config, "reserve_pool_timeout", "reserve_pool_timeout", pool.reserve_timeout)
        .shown(|config| config.pool.reserve_timeout().show()),

    key!(Config, "limits.clients", "max_client_conn", limits.clients, Value::positive),
    key!(Config, "limits.logins", "", limits.logins, Value::positive),
    key!(Config, "limits.pools", "", limits.pools, Value::positive),
    key!(Config, "limits.statements_per_client", "", limits.statements_per_client, Value::positive),
    key!(Config, "limits.statements_per_backend", "max_prepared_statements", limits.statements_per_backend, statements),
    key!(Config, "limits.settings_per_client", "", limits.settings_per_client, Value::positive),
    key!(Config, "limits.server_backends", "max_server_connections", server_backends),
    key!(Config, "limits.database_backends", "max_db_connections", database_caps.backends)
        .shown(|config| config.database_caps.backends.unwrap_or(0).show()),
    key!(Config, "limits.database_clients", "max_db_client_connections", database_caps.clients)
        .shown(|config| config.database_caps.clients.unwrap_or(0).show()),
    key!(Config, "limits.user_backends", "max_user_connections", user_caps.backends)
        .shown(|config| config.user_caps.backends.unwrap_or(0).show()),
    key!(Config, "limits.user_clients", "max_user_client_connections", user_caps.clients)
        .shown(|config| config.user_caps.clients.unwrap_or(0).show()),

    key!(Config, "auth.method", "auth_type", auth.method, auth_method),
    Key::joint("auth.file", "auth_file"),
    Key::joint("auth.hba_file", "auth_hba_file"),
    Key::joint("auth.ident_file", "auth_ident_file"),
    Key::joint("auth.ldap_options", "auth_ldap_options"),
    key!(Config, "auth.user", "auth_user", auth.lookup.user),
    key!(Config, "auth.query", "auth_query", auth.lookup.query).shown(|config| config.auth.lookup.sql().into()),
    key!(Config, "auth.database", "auth_dbname", auth.lookup.database),
    key!(Config, "auth.scram_iterations", "scram_iterations", auth.scram_iterations,
        |value: Value| value.number(1..=10_000_000)),

    key!(Config, "tls.mode", "client_tls_sslmode", tls.mode),
    key!(Config, "tls.cert", "client_tls_cert_file", tls.cert_file),
    key!(Config, "tls.key", "client_tls_key_file", tls.key_file),
    key!(Config, "tls.ca", "client_tls_ca_file", tls.ca_file),
    key!(Config, "tls.crl", "client_tls_crl_file", tls.revocations.file),
    Key::joint("tls.curves", "client_tls_ecdhcurve"),
    Key::new("tls.protocols", "client_tls_protocols", |c, v| ciphers::protocols(&mut c.tls.policy, &v.items()?.join(","))),
    Key::new("tls.ciphers", "client_tls_ciphers", |c, v| ciphers::tls12(&mut c.tls.policy, v.text()?)),
    Key::new("tls.tls13_ciphers", "client_tls13_ciphers", |c, v| ciphers::tls13(&mut c.tls.policy, v.text()?)),

    key!(Config, "log.format", "", log.format).fixed(),
    key!(Config, "log.level", "", log.level),
    key!(Config, "log.file", "logfile", log.file),
    key!(Config, "log.connections", "log_connections", log.connections),
    key!(Config, "log.disconnections", "log_disconnections", log.disconnections),
    key!(Config, "log.slow_statement", "", log.slow_statement, duration_or_off)
        .shown(|config| config.log.slow_statement.map_or_else(|| "off".into(), |limit| limit.show())),
    Key::new("", "verbose", verbose),
];

/// A pgbouncer.ini's TLS towards Postgres, which TOML keeps in each URL.
pub const SERVER_TLS: &[Key<ServerTls>] = &[
    Key::new("", "server_tls_sslmode", |tls, value| Field::read(value).map(|mode| tls.mode = mode)),
    Key::new("", "server_tls_ca_file", |tls, v| Option::read(v).map(|ca| tls.root_cert = ca.map(RootCert::File))),
    Key::new("", "server_tls_cert_file", |tls, value| Field::read(value).map(|path| tls.cert_file = path)),
    Key::new("", "server_tls_key_file", |tls, value| Field::read(value).map(|path| tls.key_file = path)),
    Key::new("", "server_tls_protocols", |tls, value| ciphers::protocols(&mut tls.policy, value.text()?)),
    Key::new("", "server_tls_ciphers", |tls, value| ciphers::tls12(&mut tls.policy, value.text()?)),
    Key::new("", "server_tls13_ciphers", |tls, value| ciphers::tls13(&mut tls.policy, value.text()?)),
];

pub const DATABASE: &[Key<Database>] = &[
    Key::joint("url", ""),
    Key::joint("url_env", ""),
    Key::joint("url_file", ""),
    Key::joint("session_url", ""),
    Key::joint("session_url_env", ""),
    Key::joint("session_url_file", ""),
    Key::joint("replicas", ""),
    key!(Database, "replica_staleness", "", replica_staleness),
    Key::joint("password", "password"),
    Key::joint("password_env", ""),
    Key::joint("password_file", ""),
    Key::joint("password_command", ""),
    Key::joint("", "host"),
    Key::joint("", "port"),
    key!(Database, "", "dbname", url.dbname),
    key!(Database, "", "user", url.user),
    key!(Database, "", "load_balance_hosts", url.load_balance),
    Key::new("", "application_name", startup_setting),
    Key::new("", "client_encoding", startup_setting),
    Key::new("", "datestyle", startup_setting),
    Key::new("", "timezone", startup_setting),
    key!(Database, "pool_mode", "pool_mode", pool.mode),
    key!(Database, "pool_size", "pool_size", pool.size, pool_size),
    key!(Database, "pinned_pool_size", "", pool.pinned_size),
    key!(Database, "min_pool_size", "min_pool_size", pool.min_size),
    key!(Database, "reserve_pool_size", "reserve_pool", pool.reserve_size),
    key!(Database, "max_backends", "max_db_connections", caps.backends, own_cap),
    key!(Database, "max_clients", "max_db_client_connections", caps.clients, own_cap),
    key!(Database, "connect_query", "connect_query", connect_query),
    key!(Database, "auth.user", "auth_user", lookup.user),
    key!(Database, "auth.query", "auth_query", lookup.query),
    key!(Database, "auth.database", "auth_dbname", lookup.database),
];

pub const USER: &[Key<User>] = &[
    Key::joint("password", ""),
    Key::joint("password_env", ""),
    Key::joint("password_file", ""),
    Key::joint("password_command", ""),
    Key::joint("previous_password", ""),
    Key::joint("previous_password_env", ""),
    Key::joint("previous_password_file", ""),
    Key::joint("previous_password_command", ""),
    key!(User, "pool_mode", "pool_mode", pool.mode),
    key!(User, "pool_size", "pool_size", pool.size, pool_size),
    key!(User, "pinned_pool_size", "", pool.pinned_size),
    key!(User, "reserve_pool_size", "reserve_pool_size", pool.reserve_size),
    key!(User, "max_backends", "max_user_connections", caps.backends, own_cap),
    key!(User, "max_clients", "max_user_client_connections", caps.clients, own_cap),
];

/// A peer's `pool_size` is accepted and unused: each cancel has a connection of its own.
pub const PEER: &[Key<()>] = &[Key::joint("", "host"), Key::joint("", "port"), Key::joint("", "pool_size")];

fn listen(config: &mut Config, value: Value) -> Result<(), String> {
    config.listen.addresses = Endpoint::parse_all(&value.items()?)?;
    Ok(())
}

fn peers(config: &mut Config, value: Value) -> Result<(), String> {
    config.peers = Endpoint::parse_all(&value.items()?)?.into_iter().map(|address| Peer { id: 0, address }).collect();
    Ok(())
}

fn listen_addr(config: &Config) -> String {
    join(config.listen.addresses.iter().filter(|address| address.socket_path().is_none()).map(Endpoint::host))
}

fn listen_port(config: &Config) -> String {
    config.listen.addresses.first().map(Endpoint::port).show()
}

fn unix_socket_dir(config: &Config) -> String {
    join(config.listen.addresses.iter().filter(|address| address.socket_path().is_some()).map(Endpoint::host))
}

fn join(items: impl Iterator<Item = impl ToString>) -> String {
    items.map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

fn socket_mode(value: Value) -> Result<u32, String> {
    let text = value.scalar()?;
    let mode = match text.strip_prefix("0o").or(text.starts_with('0').then_some(text)) {
        Some(octal) => u32::from_str_radix(octal, 8).ok(),
        // PgBouncer reads a number with no leading zero as decimal, and shows it so. 777 and 660 can only be octal.
        None if value.is_ini() => text.parse().ok().filter(|&mode| mode <= 0o777).or(u32::from_str_radix(text, 8).ok()),
        None => None,
    };
    let example = if value.is_ini() { "octal permissions such as 0770" } else { "octal permissions such as 0o770" };
    mode.filter(|&mode| mode <= 0o777).ok_or_else(|| value.expected(example))
}

/// PgBouncer takes zero, which pgpin reads as its default.
fn stats_period(value: Value) -> Result<Duration, String> {
    if value.is_ini() && Duration::read(value)?.is_zero() { Ok(Config::default().stats_period) } else { value.period() }
}

fn convoys(value: Value) -> Result<crate::config::Convoys, String> {
    use crate::config::Convoys::{Off, On};
    bool::read(value).map(|on| if on { On } else { Off }).or_else(|_| Field::read(value))
}

fn lower_case(value: Value) -> Result<Vec<String>, String> {
    Ok(value.items()?.into_iter().map(str::to_lowercase).collect())
}

/// Takes a library as `pg_proc.probin` or `LOAD` may spell it, such as `$libdir/orafce.so`.
fn libraries(value: Value) -> Result<Vec<String>, String> {
    let name = |written: &String| {
        let file = written.rsplit('/').next().unwrap_or_default();
        let name = file.strip_suffix(".so").unwrap_or(file);
        if name.is_empty() { Err(format!("{written:?} is not the name of a library")) } else { Ok(name.into()) }
    };
    Vec::<String>::read(value)?.iter().map(name).collect()
}

fn pool_size(value: Value) -> Result<Option<usize>, String> {
    match value.scalar()? {
        "0" if value.is_ini() => Ok(Some(UNLIMITED_POOL)),
        "-1" if value.is_ini() => Ok(None),
        _ => value.number(1..=UNLIMITED_POOL as u64).map(Some),
    }
}

/// Under pgpin's own name, zero does not lift the cap.
fn default_pool_size(value: Value) -> Result<Option<usize>, String> {
    if value.entry.key == "pool_size" { value.number(1..=UNLIMITED_POOL as u64).map(Some) } else { pool_size(value) }
}

/// In PgBouncer zero turns the tracking of prepared statements off. pgpin always tracks them.
fn statements(value: Value) -> Result<usize, String> {
    match value.scalar()? {
        "0" if value.is_ini() => Ok(crate::config::Limits::default().statements_per_backend),
        _ => value.positive(),
    }
}

fn auth_method(value: Value) -> Result<AuthMethod, String> {
    match value.scalar()? {
        "pam" => Err("pam is not supported".into()),
        _ => Field::read(value),
    }
}

/// Zero means off, as it does for a timeout.
fn duration_or_off(value: Value) -> Result<Option<Duration>, String> {
    let is_off = ["off", "false"].contains(&value.scalar()?.to_lowercase().as_str());
    Ok(if is_off { None } else { Some(Duration::read(value)?).filter(|limit| !limit.is_zero()) })
}

fn verbose(config: &mut Config, value: Value) -> Result<(), String> {
    match usize::read(value)? {
        0 => {}
        1 => config.log.level = LogLevel::Debug,
        _ => config.log.level = LogLevel::Trace,
    }
    Ok(())
}

fn startup_setting(database: &mut Database, value: Value) -> Result<(), String> {
    database.url.set(&value.entry.key, value.text()?);
    Ok(())
}

/// The name under which a global key is kept, whichever of its names was written.
pub fn canonical(key: &str) -> &str {
    let renamed = GLOBAL.iter().find(|known| known.answers_to(key)).map(Key::name);
    let timeout = pgbouncer::TIMEOUTS.iter().find(|(_, timeout)| key.strip_prefix("timeouts.") == Some(timeout.name()));
    renamed.or(timeout.map(|(name, _)| *name)).unwrap_or(key)
}
