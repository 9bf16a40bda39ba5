//! The logins to Postgres that a configuration names by itself, before any client has come.

use crate::config::{Config, PoolConfig, Route};

/// Stands in for the databases behind `*`: nearly every server has it.
const ANY_DATABASE: &str = "postgres";

/// A route for each role that the entry `name` is known to be used with. Users with settings of their own come first.
pub fn routes<'a>(config: &'a Config, name: &'a str) -> impl Iterator<Item = Route> + 'a {
    let forced = config.databases.get(name).and_then(|entry| entry.url.user.as_ref());
    let name = if name == "*" { ANY_DATABASE } else { name };
    let listed = config.auth.passwords.keys().filter(|user| !config.users.contains_key(*user));
    let users = forced.into_iter().chain(config.users.keys().chain(listed).filter(move |_| forced.is_none()));
    let lookup = config.auth_query(name).filter(|lookup| {
        let user = &lookup.pool.user;
        forced.is_none() && !config.users.contains_key(user) && !config.auth.passwords.contains_key(user)
    });
    let users = users.cloned().chain(lookup.map(|lookup| lookup.pool.user));
    let routes = users.filter_map(move |user| config.route(name, &user));
    // Those who only look must not run `connect_query`, which might change something.
    routes.map(|route| Route { pool: PoolConfig { connect_query: None, ..route.pool }, ..route })
}

/// A pool of this database for which the configuration has a password.
pub fn known_login(config: &Config, database: &str) -> Option<PoolConfig> {
    routes(config, database).map(|route| route.pool).find(|pool| config.server_password(pool).is_some())
}
