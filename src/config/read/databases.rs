//! The entries of `[databases]`, and the passwords that their URLs leave to the environment.

use super::document::{Entry, Section};
use super::libpq::{self, Context, Parsed};
use super::reader::Reader;
use super::{keys, replicas};
use crate::config::{CONSOLE_DATABASES, Config, Database, Error, Limit, LoadBalance, Origin, Secret, Timeout, Url};

/// Notes and origins go to `config`.
pub fn database(reader: &Reader, name: &str, section: &Section, config: &mut Config) -> Result<Database, Error> {
    let refuse = |message: &str| Error::at(&section.place, format_args!("database {name:?}: {message}"));
    if CONSOLE_DATABASES.contains(&name) {
        return Err(refuse("this name is reserved for the console; serve that database under another"));
    }
    let global = Url { tls: reader.server_tls()?, ..Url::default() };
    let written = match url(reader, name, "url", &global, config)? {
        Some(_) if section.get("host").or(section.get("port")).is_some() && reader.is_ini() => {
            return Err(refuse("give a url, or a host and port, not both"));
        }
        None if reader.is_ini() => Some(ini_url(reader, section, global)?),
        url => url,
    };
    let has_url = written.is_some();
    let mut database = Database { url: written.unwrap_or_default(), ..Database::default() };
    database.timeouts = reader.section(keys::DATABASE, &mut database, &format!("databases.{name}."), section)?;
    if !has_url {
        return Err(refuse(r#"it needs a url, such as "postgres://localhost:5432/app""#));
    }

    if let Some(password) = reader.password(section, "password", config)? {
        database.url.password = Some(password);
    }
    if database.url.user.is_none() && database.url.password.take().is_some() && !reader.is_ini() {
        return Err(refuse("it has a password, but its url names no user"));
    }
    database.session_url = url(reader, name, "session_url", &database.url, config)?;
    if let Some(session_url) = database.session_url.as_mut() {
        if session_url.user.is_some() && database.url.user.is_none() {
            return Err(refuse("session_url names a user, so url must name one too"));
        }
        if session_url.user.is_none() || session_url.user == database.url.user {
            session_url.user.clone_from(&database.url.user);
            session_url.password = session_url.password.take().or(database.url.password.clone());
        }
    }
    if let Some(entry) = section.get("replicas") {
        for text in reader.value(entry).with(|value| value.items())? {
            let parsed = parse_url(reader, (name, "replicas"), (text, entry), &database.url, config)?;
            replicas::add(&mut database, parsed).map_err(|message| entry.error(message))?;
        }
    }
    if let Some(value) = database.url.connect_timeout.filter(|_| section.get("timeouts.connect").is_none()) {
        let origin = format!("connect_timeout at {}", section.place).into();
        database.timeouts.write(Timeout::Connect, Some(Limit { value, origin }));
    }
    Ok(database)
}

fn ini_url(reader: &Reader, section: &Section, global: Url) -> Result<Url, Error> {
    let (hosts, ports): (String, String) = (reader.get(section.get("host"))?, reader.get(section.get("port"))?);
    let socket_dir: String = reader.global_or_default("unix_socket_dir")?;
    if hosts.is_empty() && socket_dir.is_empty() {
        return Err(Error::at(&section.place, "a database with no host needs unix_socket_dir"));
    }
    let hosts = libpq::endpoints(&hosts, &ports, &socket_dir).map_err(|message| Error::at(&section.place, message))?;
    Ok(Url { hosts, load_balance: LoadBalance::RoundRobin, ..global })
}

fn url(reader: &Reader, name: &str, key: &str, beside: &Url, config: &mut Config) -> Result<Option<Url>, Error> {
    let Some((text, entry)) = reader.secret(&reader.document.databases[name], key)? else { return Ok(None) };
    Ok(Some(parse_url(reader, (name, key), (text.expose(), entry), beside, config)?.url))
}

fn parse_url(
    reader: &Reader,
    (name, key): (&str, &str),
    (text, entry): (&str, &Entry),
    beside: &Url,
    config: &mut Config,
) -> Result<Parsed, Error> {
    let (dir, environment) = (reader.value(entry).dir, &config.overrides.environment);
    let parsed = libpq::parse(text, Context { dir, environment, files: reader.files, beside });
    let mut parsed = parsed.map_err(|message| entry.error(message))?;
    config.notes.extend(parsed.notes.drain(..).map(|note| format!("{}: {note}", entry.place)));
    let in_url = |origin: Origin| Origin { key: format!("databases.{name}.{key}?{}", origin.key), ..origin };
    config.supplied.extend(parsed.origins.drain(..).map(in_url));
    Ok(parsed)
}

/// Gives the URL that is the whole configuration the password that libpq would find. Its user logs in with that too.
pub fn supply_bare_password(reader: &Reader, config: &mut Config) {
    let document = reader.document;
    let is_bare = |name: &String| document.databases[name].get("url").is_some_and(|url| url.place == document.name);
    let bare = config.databases.iter().filter(|(name, _)| is_bare(name)).map(|(_, database)| &database.url);
    let Some(url) = bare.max_by_key(|url| url.dbname.len()).cloned() else { return };
    // As in libpq, a URL with no database is looked up under its user's name.
    let dbname = if url.dbname.is_empty() { url.user.as_deref().unwrap_or_default() } else { &url.dbname };
    let password = url.password.clone().or_else(|| look_up(reader, &url, dbname, "url".into(), config));
    for (_, database) in config.databases.iter_mut().filter(|(name, _)| is_bare(name)) {
        database.url.password = database.url.password.take().or(password.clone());
    }
}

/// Gives a URL that names a user the password that libpq would find, unless the configuration has one for that role.
/// Who may log in has been settled by now, so this changes only how pgpin logs in to Postgres.
pub fn supply_passwords(reader: &Reader, config: &mut Config) {
    let mut databases = std::mem::take(&mut config.databases);
    for (name, Database { url, session_url, .. }) in &mut databases {
        if !reader.document.databases[name].entries.iter().any(|entry| entry.key.starts_with("url")) {
            continue;
        }
        let mut dbname = name.clone();
        for (key, url) in [("url", Some(url)), ("session_url", session_url.as_mut())] {
            let Some(url) = url else { continue };
            if !url.dbname.is_empty() {
                dbname.clone_from(&url.dbname);
            }
            let listed = url.user.as_ref().and_then(|user| config.auth.passwords.get(user));
            if url.password.is_none() && listed.is_none_or(|password| password.expose().is_empty()) {
                url.password = look_up(reader, url, &dbname, format!("databases.{name}.{key}"), config);
            }
        }
    }
    config.databases = databases;
}

fn look_up(reader: &Reader, url: &Url, dbname: &str, key: String, config: &mut Config) -> Option<Secret> {
    let found = libpq::password(url, dbname, &config.overrides.environment, reader.files);
    let (password, place) = found.map_err(|note| config.notes.push(note)).ok()??;
    config.supplied.push(Origin { key: key + "?password", value: Origin::HIDDEN.into(), place });
    Some(password)
}
