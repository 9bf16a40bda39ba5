//! `SHOW CAPACITY`, and PgBouncer's `SHOW POOLS`, `SHOW DATABASES`, `SHOW USERS` and `SHOW LISTS`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Facts;
use crate::admin::console::table::Table;
use crate::admin::history::{PoolKey, Use};
use crate::admin::trouble::Obstacles;
use crate::admin::{CONSOLE, replicas};
use crate::config::{Config, Database, Endpoint, PoolMode, PoolSettings, Timeout, Url, Word};

/// How many connections a database or a user has.
#[derive(Clone, Copy, Default)]
struct Load {
    backends: usize,
    clients: usize,
}

#[derive(Default)]
struct PoolRow {
    mode: PoolMode,
    load_balance: Option<&'static str>,
    clients: usize,
    waiting: usize,
    oldest_wait: Duration,
    serving: usize,
    free: usize,
    cleaning: usize,
    dialling: usize,
}

/// What each pool may have, and has.
pub fn capacity(facts: &Facts<'_>) -> Table {
    let obstacles = Obstacles::new(facts.shared, &facts.snapshot);
    let mut pools: Vec<_> = facts.snapshot.pools.iter().collect();
    pools.sort_by_cached_key(|view| PoolKey::of(&view.pool));
    Table::of(&pools)
        .column("database", |view| view.pool.config().database.clone())
        .column("user", |view| view.pool.config().user.clone())
        .column("session_url", |view| view.pool.is_session_route())
        .column("replica", |view| replicas::host(&view.pool))
        .column("pool_size", |view| view.pool.config().size)
        .column("pool_backends", |view| view.pool.backend_count().saturating_sub(view.pinned_outside))
        .column("pinned_pool_size", |view| view.pool.config().pinned_size.to_string())
        .column("pinned_allowance", |view| view.allowance)
        .column("pinned_backends", |view| view.pinned_outside)
        .column("waiting", |view| view.waiting)
        .column("wait", |view| obstacles.of(view))
        .done()
}

/// Exporters label by database and user, so the pools for `session_url` and for replicas share their main pool's row.
pub fn pools(facts: &Facts<'_>) -> Table {
    let console = PoolRow { mode: PoolMode::Statement, clients: facts.consoles.len(), ..PoolRow::default() };
    let mut rows = BTreeMap::from([((CONSOLE.to_owned(), CONSOLE.to_owned()), console)]);
    let uses = Use::of_pools(&facts.snapshot);
    for view in &facts.snapshot.pools {
        let (config, key) = (view.pool.config(), PoolKey::of(&view.pool));
        let now = uses.get(&key).copied().unwrap_or_default();
        let row = rows.entry((key.database, key.user)).or_default();
        (row.mode, row.load_balance) = (config.mode, row.load_balance.or(load_balance(&config.url)));
        row.clients += view.clients;
        row.waiting += view.waiting;
        row.oldest_wait = row.oldest_wait.max(view.oldest_wait);
        row.serving += (now.running + now.held) as usize;
        row.free += now.free as usize;
        row.cleaning += now.cleaning as usize;
        row.dialling += view.dialling;
    }
    Table::of(&Vec::from_iter(rows))
        .column("database", |((database, _), _)| database.as_str())
        .column("user", |((_, user), _)| user.as_str())
        .column("cl_active", |(_, row)| row.clients.saturating_sub(row.waiting))
        .column("cl_waiting", |(_, row)| row.waiting)
        .zeros(&["cl_active_cancel_req", "cl_waiting_cancel_req"])
        .column("sv_active", |(_, row)| row.serving)
        .zeros(&["sv_active_cancel", "sv_being_canceled"])
        .column("sv_idle", |(_, row)| row.free)
        .zeros(&["sv_used"])
        .column("sv_tested", |(_, row)| row.cleaning)
        .column("sv_login", |(_, row)| row.dialling)
        .column("maxwait", |(_, row)| row.oldest_wait.as_secs() as usize)
        .column("maxwait_us", |(_, row)| row.oldest_wait.subsec_micros() as usize)
        .column("pool_mode", |(_, row)| row.mode.word())
        .column("load_balance_hosts", |(_, row)| row.load_balance)
        .done()
}

pub fn databases(facts: &Facts<'_>) -> Table {
    let (config, console) = (&*facts.config, console_entry(&facts.config));
    let entries = database_loads(facts).into_iter().filter_map(|(name, load)| {
        Some((if name == CONSOLE { &console } else { config.database(&name)? }, name, load))
    });
    let hosts = |url: &Url| url.hosts.iter().map(Endpoint::host).collect::<Vec<_>>().join(",");
    let lifetime = |entry: &Database| {
        config.timeouts_of(entry, None).get(Timeout::ServerLifetime).map_or(0, |limit| limit.value.as_secs() as usize)
    };
    Table::of(&entries.collect::<Vec<_>>())
        .column("name", |(_, name, _)| name.as_str())
        .column("host", |(entry, name, _)| (name != CONSOLE).then(|| hosts(&entry.url)))
        .column("port", |(entry, ..)| entry.url.hosts.first().map(|host| i32::from(host.port())))
        .column("database", |(entry, name, _)| {
            if entry.url.dbname.is_empty() { name } else { &entry.url.dbname }.as_str()
        })
        .column("force_user", |(entry, ..)| entry.url.user.as_deref())
        .column("pool_size", |(entry, ..)| entry.pool.or(config.pool).size())
        .column("min_pool_size", |(entry, ..)| entry.pool.or(config.pool).min_size())
        .column("reserve_pool_size", |(entry, ..)| entry.pool.or(config.pool).reserve_size())
        .column("server_lifetime", |(entry, ..)| lifetime(entry))
        .column("pool_mode", |(entry, ..)| entry.pool.mode.map(Word::word))
        .column("load_balance_hosts", |(entry, ..)| load_balance(&entry.url))
        .column("max_connections", |(entry, ..)| entry.caps.or(config.database_caps).backends.unwrap_or(0))
        .column("current_connections", |(.., load)| load.backends)
        .column("max_client_connections", |(entry, ..)| entry.caps.or(config.database_caps).clients.unwrap_or(0))
        .column("current_client_connections", |(.., load)| load.clients)
        .column("paused", |(_, name, _)| i32::from(facts.shared.is_paused(Some(name))))
        .column("disabled", |(_, name, _)| i32::from(facts.shared.is_disabled(name)))
        .done()
}

pub fn users(facts: &Facts<'_>) -> Table {
    let config = &*facts.config;
    let own = |name: &String| config.users.get(name).map(|user| user.pool).unwrap_or_default();
    let optional = |size: Option<usize>| size.map(|size| size.to_string()).unwrap_or_default();
    Table::of(&Vec::from_iter(user_loads(facts)))
        .column("name", |(name, _)| name.as_str())
        .column("pool_size", |(name, _)| optional(own(name).size))
        .column("reserve_pool_size", |(name, _)| optional(own(name).reserve_size))
        .column("pool_mode", |(name, _)| own(name).mode.map(Word::word))
        .column("max_user_connections", |(name, _)| config.caps_of_user(name).backends.unwrap_or(0))
        .column("current_connections", |(_, load)| load.backends)
        .column("max_user_client_connections", |(name, _)| config.caps_of_user(name).clients.unwrap_or(0))
        .column("current_client_connections", |(_, load)| load.clients)
        .done()
}

pub fn lists(facts: &Facts<'_>) -> Table {
    let lists = [
        ("databases", database_loads(facts).len()),
        ("users", user_loads(facts).len()),
        ("peers", facts.config.peers.len()),
        ("pools", pools(facts).len()),
        ("peer_pools", 0),
        ("free_clients", 0),
        ("used_clients", facts.shared.client_count() + facts.consoles.len()),
        ("login_clients", facts.logins),
        ("free_servers", 0),
        ("used_servers", facts.snapshot.backends.len()),
        ("dns_names", 0),
        ("dns_zones", 0),
        ("dns_queries", 0),
        ("dns_pending", 0),
    ];
    Table::of(&lists).column("list", |list| list.0).column("items", |list| list.1).done()
}

/// The configured databases, those that `*` has served, and the console.
fn database_loads(facts: &Facts<'_>) -> BTreeMap<String, Load> {
    let configured = facts.config.databases.keys().filter(|name| *name != "*");
    let mut loads: BTreeMap<_, _> = configured.map(|name| (name.clone(), Load::default())).collect();
    loads.insert(CONSOLE.to_owned(), Load { backends: 0, clients: facts.consoles.len() });
    for view in &facts.snapshot.pools {
        let load = loads.entry(view.pool.config().database.clone()).or_default();
        load.backends += view.pool.backend_count();
        load.clients += view.clients;
    }
    loads
}

/// The configured users, and those who are connected.
fn user_loads(facts: &Facts<'_>) -> BTreeMap<String, Load> {
    let configured = facts.config.users.keys().chain(facts.config.auth.passwords.keys());
    let mut loads: BTreeMap<_, _> = configured.map(|name| (name.clone(), Load::default())).collect();
    for view in &facts.snapshot.pools {
        loads.entry(view.pool.config().user.clone()).or_default().backends += view.pool.backend_count();
    }
    let pooled = facts.snapshot.clients.iter().map(|client| &*client.peer);
    for peer in pooled.chain(facts.consoles.iter().map(|console| &console.peer)) {
        loads.entry(peer.user.to_string()).or_default().clients += 1;
    }
    loads
}

/// The console, described as PgBouncer describes its own.
fn console_entry(config: &Config) -> Database {
    let url = Url { hosts: Vec::from_iter(config.listen.addresses.first().cloned()), ..Url::default() };
    Database {
        url: Url { user: Some(CONSOLE.to_owned()), ..url },
        pool: PoolSettings { mode: Some(PoolMode::Statement), ..PoolSettings::default() },
        ..Database::default()
    }
}

fn load_balance(url: &Url) -> Option<&'static str> {
    (url.hosts.len() > 1).then(|| url.load_balance.word())
}
