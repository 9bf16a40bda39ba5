//! From a [`Document`] to a [`Config`].

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::document::{Document, Section};
use super::logins::Rules;
use super::reader::Reader;
use super::{Files, ciphers, databases, keys, logins, pgbouncer, validate};
use crate::config::process::DEFAULT_PORT;
use crate::config::{Auth, AuthMethod, CommandOutputs, Config, Endpoint, Error, Overrides, Peer, PoolMode, SslMode};

/// What a configuration takes over from the one that it replaces.
#[derive(Clone, Copy, Default)]
pub struct Carried<'a> {
    pub outputs: Option<&'a CommandOutputs>,
    /// Its HBA rules, ident maps and LDAP options are kept, and their files not read.
    pub rules_of: Option<&'a Auth>,
}

/// Reads `document` and the files that it names, and checks the result.
pub fn assemble(
    document: Arc<Document>,
    overrides: Overrides,
    files: Files,
    carried: Carried,
) -> Result<Config, Error> {
    let secret_files = RefCell::new(BTreeMap::new());
    let read_and_note = |path: &Path| {
        let text = files(path);
        secret_files.borrow_mut().insert(path.to_owned(), text.as_deref().ok().map(Into::into));
        text
    };
    let mut reader = Reader::new(&document, &read_and_note);
    reader.outputs = carried.outputs;
    let mut config = Config { overrides, document: document.clone(), ..reader.globals()? };
    config.notes.extend(document.notes.iter().cloned());
    for (name, section) in &document.databases {
        let database = databases::database(&reader, name, section, &mut config)?;
        config.allows_stale_reads |= !database.replicas.is_empty() && !database.replica_staleness.is_zero();
        config.databases.insert(name.clone(), database);
    }
    for (id, section) in &document.peers {
        config.peers.push(peer(&reader, id, section)?);
    }
    if !config.overrides.listen.is_empty() {
        config.listen.addresses.clone_from(&config.overrides.listen);
    }
    if document.is_bare_url {
        databases::supply_bare_password(&reader, &mut config);
    }
    logins::read(&reader, carried.rules_of.map_or(Rules::Read(files), Rules::Keep), &mut config)?;
    if !document.is_bare_url && config.auth.method != AuthMethod::Postgres {
        databases::supply_passwords(&reader, &mut config);
    }
    config.databases.values_mut().for_each(super::replicas::inherit_password);
    config.secret_files = secret_files.take();
    if let Some(value) = reader.global("tls.curves").filter(|_| config.tls.mode != SslMode::Disable) {
        value.with(|value| ciphers::curves(&mut config.tls.policy, &value.items()?.join(",")))?;
    }
    if reader.is_ini() {
        keep_tracked_parameters(&reader, &mut config)?;
    }
    check_reset_query(&reader, &config)?;
    validate::validate(&mut config).map_err(|message| Error::at(&document.name, message))?;

    let mut said = HashSet::new();
    config.notes.retain(|note| said.insert(note.clone()));
    Ok(config)
}

/// PgBouncer applies the parameters that it tracks, even if `ignore_startup_parameters` lists them.
fn keep_tracked_parameters(reader: &Reader, config: &mut Config) -> Result<(), Error> {
    let extra = reader.global("track_extra_parameters").map(|value| value.with(|value| value.items())).transpose()?;
    let extra = extra.unwrap_or_else(|| vec![pgbouncer::TRACKED_BY_DEFAULT]);
    config.ignore_startup_parameters.retain(|name| {
        let mut tracked = pgbouncer::ALWAYS_TRACKED.iter().chain(&extra);
        !tracked.any(|tracked| tracked.trim_matches(['"', '\'']).eq_ignore_ascii_case(name))
    });
    Ok(())
}

/// PgBouncer runs `server_reset_query` only in session pools, unless `server_reset_query_always` is set.
fn check_reset_query(reader: &Reader, config: &Config) -> Result<(), Error> {
    let Some(query) = reader.global("server_reset_query") else { return Ok(()) };
    let databases = config.databases.values().map(|database| database.pool.or(config.pool).mode());
    let mut modes = databases.chain(config.users.values().filter_map(|user| user.pool.mode));
    let is_run = modes.any(|mode| mode == PoolMode::Session)
        || config.databases.is_empty() && config.pool.mode() == PoolMode::Session
        || reader.global_or_default("server_reset_query_always")?;
    if is_run { query.with(pgbouncer::only_resets) } else { Ok(()) }
}

fn peer(reader: &Reader, id: &str, section: &Section) -> Result<Peer, Error> {
    let refuse = |message| Error::at(&section.place, message);
    let id = id.parse().ok().filter(|&id| id > 0).ok_or_else(|| refuse("a peer's id must be from 1 to 65535"))?;
    reader.section(keys::PEER, &mut (), "peers.", section)?;
    let host: Option<String> = reader.get(section.get("host"))?;
    let port: Option<u16> = reader.get(section.get("port"))?;
    let host = host.ok_or_else(|| refuse("a peer needs a host"))?;
    Ok(Peer { id, address: Endpoint::new(&host, port.unwrap_or(DEFAULT_PORT)) })
}
