//! Checks that span several settings.

use std::collections::BTreeSet;

use super::document::Dialect;
use super::pgbouncer;
use crate::config::{AuthMethod, CONSOLE_DATABASES, Config, Database, SslMode, Timeout};

/// Refuses what cannot work or is not safe, and adds notes on what is merely odd.
pub fn validate(config: &mut Config) -> Result<(), String> {
    if config.listen.addresses.is_empty() {
        return Err("there is no address or socket directory to listen on".into());
    }
    if config.databases.is_empty() && config.document.dialect == Dialect::Toml {
        return Err("there is no database to serve: add [databases.NAME] with a url".into());
    }
    tls(config)?;
    auth(config)?;
    order(config)
}

fn tls(config: &Config) -> Result<(), String> {
    let (tls, is_ini) = (&config.tls, config.document.dialect == Dialect::Ini);
    let [mode, pair, ca] = if is_ini {
        ["client_tls_sslmode", "client_tls_cert_file and client_tls_key_file", "client_tls_ca_file"]
    } else {
        ["tls.mode", "tls.cert and tls.key", "tls.ca"]
    };
    if tls.mode != SslMode::Disable && (tls.cert_file.is_none() || tls.key_file.is_none()) {
        return Err(format!("{mode} is {}, which needs {pair}", tls.mode));
    }
    if tls.mode >= SslMode::VerifyCa && tls.ca_file.is_none() {
        return Err(format!("{mode} is {}, which needs {ca}", tls.mode));
    }
    if !tls.revocations.is_empty() && tls.ca_file.is_none() {
        return Err(format!("a list of revoked certificates needs {ca}"));
    }
    // PgBouncer's files often ask for certificates before TLS is switched on. Nobody can log in that way until it is.
    if config.auth.method == AuthMethod::Cert && !is_ini && (tls.mode == SslMode::Disable || tls.ca_file.is_none()) {
        return Err(format!("the method cert needs {pair}, and {ca}"));
    }
    Ok(())
}

fn auth(config: &mut Config) -> Result<(), String> {
    let lookups = config.databases.values().map(|database| &database.lookup).chain([&config.auth.lookup]);
    let names: BTreeSet<_> = lookups.filter_map(|lookup| lookup.database.clone()).collect();
    for name in names {
        // PgBouncer loads a file in which one database says so, and refuses the logins that need the query.
        let is_tolerated =
            config.document.dialect == Dialect::Ini && config.auth.lookup.database.as_ref() != Some(&name);
        if CONSOLE_DATABASES.contains(&name.as_str()) && !is_tolerated {
            return Err(format!("the auth query cannot run in {name:?}, which is reserved for the console"));
        }
        if config.database(&name).is_none() {
            config.notes.push(format!("the auth query's database {name:?} is not configured, so it finds nobody"));
        }
    }
    if config.auth.lookup.query.is_some() && !config.looks_up_users() {
        config.notes.push("the auth query never runs, since no auth user is set".into());
    }
    let has_password = |(_, database): &(&String, &Database)| database.url.password.is_some();
    if let (AuthMethod::Postgres, Some((name, _))) = (config.auth.method, config.databases.iter().find(has_password)) {
        return Err(format!(
            "with the method postgres each client logs in for itself: remove the password of {name:?}"
        ));
    }
    for rule in &config.auth.hba {
        if let Some(map) = rule.map.as_ref().filter(|map| !config.auth.ident.iter().any(|line| line.map == **map)) {
            return Err(format!("{} uses the map {map:?}, which the ident file does not have", rule.origin));
        }
    }
    Ok(())
}

fn order(config: &mut Config) -> Result<(), String> {
    // PgBouncer has no order, so files that work there must not be refused for one.
    let is_pgbouncers = |timeout: &Timeout| {
        config.document.dialect == Dialect::Ini && pgbouncer::TIMEOUTS.iter().any(|(_, known)| known == timeout)
    };
    let mut notes = BTreeSet::new();
    for contradiction in config.timeout_chains().iter().flat_map(|chain| chain.timeouts.contradictions()) {
        if !contradiction.smaller.iter().chain([&contradiction.larger]).all(|(timeout, _)| is_pgbouncers(timeout)) {
            return Err(contradiction.to_string());
        }
        notes.insert(contradiction.to_string());
    }
    config.notes.extend(notes);
    Ok(())
}
