//! From a [`Document`] to a [`Config`].

use std::env;
use std::sync::Arc;
use std::time::Duration;

use super::document::{Dialect, Document, Entry, Section};
use super::keys::{self, Key};
use super::pgbouncer::{self, DEFAULT_PLACE};
use super::value::{Field, Value};
use super::{Files, hba, libpq, parse_userlist, validate, without_bom};
use crate::config::process::DEFAULT_PORT;
use crate::config::words::unknown;
use crate::config::{
    AuthMethod, CONSOLE_DATABASES, Config, Database, Endpoint, Error, Limit, LoadBalance, Overrides, Peer, RootCert,
    Secret, ServerTls, SslMode, Timeout, TimeoutLayer, Url, User, Word,
};

/// Reads `document` and the files that it names, and checks the result.
pub fn assemble(document: Arc<Document>, overrides: Overrides, files: Files) -> Result<Config, Error> {
    let reader = Reader::new(&document, files);
    let mut config = reader.globals()?;
    for (name, section) in &document.databases {
        config.databases.insert(name.clone(), reader.database(name, section)?);
    }
    for (id, section) in &document.peers {
        config.peers.push(reader.peer(id, section)?);
    }
    reader.users(&mut config)?;
    if !overrides.listen.is_empty() {
        config.listen.addresses.clone_from(&overrides.listen);
    }
    if overrides.trust {
        config.auth.method = AuthMethod::Trust;
    } else if reader.global("auth.method").is_none() {
        config.auth.method = reader.infer_method(&mut config)?;
    }
    reader.access_rules(&mut config)?;

    config.overrides = overrides;
    config.document = document.clone();
    validate::validate(&mut config).map_err(|message| Error::at(&document.name, message))?;
    Ok(config)
}

/// The name under which a global key is kept, whichever of its names was written.
pub fn canonical(key: &str) -> &str {
    let renamed = keys::GLOBAL.iter().find(|known| known.answers_to(key)).map(Key::name);
    let timeout = pgbouncer::TIMEOUTS.iter().find(|(_, timeout)| key.strip_prefix("timeouts.") == Some(timeout.name()));
    renamed.or(timeout.map(|(name, _)| *name)).unwrap_or(key)
}

pub struct Reader<'a> {
    document: &'a Document,
    /// The document's global entries over its dialect's defaults, one for each setting.
    globals: Vec<Entry>,
    files: Files<'a>,
}

impl<'a> Reader<'a> {
    pub fn new(document: &'a Document, files: Files<'a>) -> Self {
        let defaults = pgbouncer::defaults().filter(|_| document.dialect == Dialect::Ini);
        let mut globals: Vec<Entry> = Vec::new();
        for entry in defaults.chain(document.global.entries.iter().cloned()) {
            globals.retain(|earlier| canonical(&earlier.key) != canonical(&entry.key));
            globals.push(entry);
        }
        Self { document, globals, files }
    }

    /// The value of a global key, by either of its names.
    pub fn global(&self, key: &str) -> Option<Value<'_>> {
        self.globals.iter().find(|entry| canonical(&entry.key) == canonical(key)).map(|entry| self.value(entry))
    }

    /// A configuration with the global settings alone.
    pub fn globals(&self) -> Result<Config, Error> {
        let mut config = Config::default();
        let mut timeouts = TimeoutLayer::default();
        for value in self.globals.iter().map(|entry| self.value(entry)) {
            let key = value.entry.key.as_str();
            if let Some(unused) = pgbouncer::UNUSED.iter().find(|unused| value.is_ini() && unused.key == key) {
                value.with(unused.check)?;
                config.notes.push(format!("{}: {key} has no effect: {}", value.entry.place, unused.reason));
            } else if !(self.is_ini() && keys::SERVER_TLS.iter().any(|known| known.ini == key)) {
                self.apply(keys::GLOBAL, &mut config, &mut timeouts, "", value)?;
            }
        }
        config.timeouts = timeouts;
        let names_a_file =
            [&config.tls.cert_file, &config.tls.key_file, &config.tls.ca_file].into_iter().any(Option::is_some);
        if self.global("tls.mode").is_none() && !self.is_ini() && names_a_file {
            config.tls.mode = SslMode::Prefer;
        }
        if self.is_ini() {
            self.server_tls()?;
            if self.global("listen").is_none() {
                config.listen.addresses = self.listeners()?;
            }
        }
        Ok(config)
    }

    fn is_ini(&self) -> bool {
        self.document.dialect == Dialect::Ini
    }

    fn value<'e>(&'e self, entry: &'e Entry) -> Value<'e> {
        Value { entry, dir: &self.document.dir, files: self.files }
    }

    fn get<T: Field + Default>(&self, entry: Option<&Entry>) -> Result<T, Error> {
        entry.map_or(Ok(T::default()), |entry| self.value(entry).get())
    }

    fn global_or_default<T: Field + Default>(&self, key: &str) -> Result<T, Error> {
        self.get(self.global(key).map(|value| value.entry))
    }

    /// Reads one entry of the table whose dotted name, with its last dot, is `table`.
    fn apply<T>(
        &self,
        keys: &[Key<T>],
        target: &mut T,
        timeouts: &mut TimeoutLayer,
        table: &str,
        value: Value,
    ) -> Result<(), Error> {
        let name = value.entry.key.as_str();
        let known = keys.iter().find(|key| key.answers_to(name));
        let renamed = pgbouncer::TIMEOUTS.iter().find(|(known, _)| *known == name).map(|(_, timeout)| *timeout);
        let own = name.strip_prefix("timeouts.").and_then(|name| Timeout::from_word(name).ok());
        let message = match (known, own, renamed) {
            (Some(key), ..) if value.is_ini() || key.toml == name => return value.with(|v| (key.read)(target, v)),
            (_, Some(timeout), _) => return value.with(|value| own_timeout(timeouts, timeout, table, value)),
            (.., Some(timeout)) if value.is_ini() => {
                return value.with(|value| pgbouncer_timeout(timeouts, timeout, table.is_empty(), value));
            }
            (.., Some(timeout)) => {
                format!("{name} is PgBouncer's name; in TOML it is {timeout}, under [{table}timeouts]")
            }
            (Some(key), ..) if !key.toml.is_empty() => {
                format!("{name} is PgBouncer's name; in TOML it is {}", key.toml)
            }
            _ => {
                let timeouts = Timeout::ALL.map(|timeout| format!("timeouts.{timeout}"));
                let mut names: Vec<_> = keys.iter().map(|key| key.toml).collect();
                names.extend(timeouts.iter().map(String::as_str));
                if value.is_ini() {
                    names.extend(keys.iter().map(|key| key.ini).chain(pgbouncer::TIMEOUTS.map(|(name, _)| name)));
                }
                if value.is_ini() && table.is_empty() {
                    names.extend(pgbouncer::UNUSED.iter().map(|unused| unused.key));
                    names.extend(keys::SERVER_TLS.iter().map(|key| key.ini).filter(|_| self.is_ini()));
                }
                unknown("setting", name, names.into_iter().filter(|name| !name.is_empty()))
            }
        };
        Err(Error::at(&value.entry.place, message))
    }

    fn section<T>(
        &self,
        keys: &[Key<T>],
        target: &mut T,
        table: &str,
        section: &Section,
    ) -> Result<TimeoutLayer, Error> {
        let mut timeouts = TimeoutLayer::default();
        for entry in &section.entries {
            self.apply(keys, target, &mut timeouts, table, self.value(entry))?;
        }
        Ok(timeouts)
    }

    /// A value that may be written in place, or kept in the variable `KEY_env` or the file `KEY_file`.
    fn secret<'s>(&self, section: &'s Section, key: &str) -> Result<Option<(Secret, &'s Entry)>, Error> {
        let mut written =
            ["", "_env", "_file"].into_iter().filter_map(|end| Some((end, section.get(&[key, end].concat())?)));
        let Some((end, entry)) = written.next() else { return Ok(None) };
        if let Some((_, other)) = written.next() {
            return Err(other.error(format_args!("{} is set too; keep one", entry.key)));
        }
        let value = self.value(entry);
        let text: String = match end {
            // The errors below repeat the value.
            "_env" | "_file" if value.scalar().is_ok_and(|text| text.contains("://")) => {
                return Err(entry.error(format_args!("this takes a name; the URL itself goes in {key}")));
            }
            "_env" => env::var(value.get::<String>()?).map_err(|error| match error {
                env::VarError::NotPresent => entry.error(value.expected("the name of a variable that is set")),
                env::VarError::NotUnicode(_) => entry.error("the variable is not UTF-8"),
            })?,
            "_file" => {
                let (_, text) = value.file()?.unwrap_or_default();
                without_bom(&text).trim_end_matches(['\r', '\n']).into()
            }
            _ => value.get()?,
        };
        if text.is_empty() || text.contains('\0') {
            return Err(entry.error("it is empty, or holds a zero byte"));
        }
        Ok(Some((text.into(), entry)))
    }

    fn url(&self, section: &Section, key: &str, other: &Url) -> Result<Option<Url>, Error> {
        let Some((text, entry)) = self.secret(section, key)? else { return Ok(None) };
        Url::parse_beside(text.expose(), &self.document.dir, other).map(Some).map_err(|message| entry.error(message))
    }

    fn database(&self, name: &str, section: &Section) -> Result<Database, Error> {
        let refuse = |message: &str| Error::at(&section.place, format_args!("database {name:?}: {message}"));
        if CONSOLE_DATABASES.contains(&name) {
            return Err(refuse("this name is reserved for the console; serve that database under another"));
        }
        let global = Url { tls: self.server_tls()?, ..Url::default() };
        let url = match self.url(section, "url", &global)? {
            Some(_) if section.get("host").or(section.get("port")).is_some() && self.is_ini() => {
                return Err(refuse("give a url, or a host and port, not both"));
            }
            None if self.is_ini() => Some(self.ini_url(section, global)?),
            url => url,
        };
        let has_url = url.is_some();
        let mut database = Database { url: url.unwrap_or_default(), ..Database::default() };
        database.timeouts = self.section(keys::DATABASE, &mut database, &format!("databases.{name}."), section)?;
        if !has_url {
            return Err(refuse(r#"it needs a url, such as "postgres://localhost:5432/app""#));
        }

        if let Some((password, _)) = self.secret(section, "password")? {
            database.url.password = Some(password);
        }
        if database.url.user.is_none() && database.url.password.take().is_some() && !self.is_ini() {
            return Err(refuse("it has a password, but its url names no user"));
        }
        database.session_url = self.url(section, "session_url", &database.url)?;
        if let Some(session_url) = database.session_url.as_mut() {
            if session_url.user.is_some() && database.url.user.is_none() {
                return Err(refuse("session_url names a user, so url must name one too"));
            }
            if session_url.user.is_none() || session_url.user == database.url.user {
                session_url.user.clone_from(&database.url.user);
                session_url.password = session_url.password.take().or(database.url.password.clone());
            }
        }
        if let Some(value) = database.url.connect_timeout.filter(|_| section.get("timeouts.connect").is_none()) {
            let origin = format!("connect_timeout at {}", section.place).into();
            database.timeouts.write(Timeout::Connect, Some(Limit { value, origin }));
        }
        Ok(database)
    }

    fn ini_url(&self, section: &Section, global: Url) -> Result<Url, Error> {
        let (hosts, ports): (String, String) = (self.get(section.get("host"))?, self.get(section.get("port"))?);
        let socket_dir: String = self.global_or_default("unix_socket_dir")?;
        if hosts.is_empty() && socket_dir.is_empty() {
            return Err(Error::at(&section.place, "a database with no host needs unix_socket_dir"));
        }
        let hosts =
            libpq::endpoints(&hosts, &ports, &socket_dir).map_err(|message| Error::at(&section.place, message))?;
        Ok(Url { hosts, load_balance: LoadBalance::RoundRobin, ..global })
    }

    fn server_tls(&self) -> Result<ServerTls, Error> {
        let mut tls = ServerTls::default();
        for key in keys::SERVER_TLS {
            self.global(key.ini).map_or(Ok(()), |value| value.with(|value| (key.read)(&mut tls, value)))?;
        }
        // Unlike libpq, PgBouncer verifies only in the verify modes, and then falls back on the system's roots.
        tls.root_cert = (tls.mode >= SslMode::VerifyCa).then(|| tls.root_cert.take().unwrap_or(RootCert::System));
        // `SET` gives them one at a time.
        (tls.cert_file, tls.key_file) = tls.cert_file.take().zip(tls.key_file.take()).unzip();
        Ok(tls)
    }

    fn listeners(&self) -> Result<Vec<Endpoint>, Error> {
        let port = self.global_or_default("listen_port")?;
        let hosts: Vec<String> = self.global_or_default("listen_addr")?;
        let dir: Option<String> = self.global_or_default("unix_socket_dir")?;
        let tcp = hosts.into_iter().map(|host| Endpoint::Tcp { host, port });
        Ok(tcp.chain(dir.map(|dir| Endpoint::Unix { dir: dir.into(), port })).collect())
    }

    fn peer(&self, id: &str, section: &Section) -> Result<Peer, Error> {
        let refuse = |message| Error::at(&section.place, message);
        let id = id.parse().ok().filter(|&id| id > 0).ok_or_else(|| refuse("a peer's id must be from 1 to 65535"))?;
        self.section(keys::PEER, &mut (), "peers.", section)?;
        let host: Option<String> = self.get(section.get("host"))?;
        let port: Option<u16> = self.get(section.get("port"))?;
        let host = host.ok_or_else(|| refuse("a peer needs a host"))?;
        Ok(Peer { id, address: Endpoint::new(&host, port.unwrap_or(DEFAULT_PORT)) })
    }

    fn global_file(&self, key: &str) -> Result<Option<(std::path::PathBuf, String)>, Error> {
        self.global(key).map_or(Ok(None), Value::file)
    }

    fn users(&self, config: &mut Config) -> Result<(), Error> {
        let list = self.global_file("auth.file")?;
        config.auth.has_user_list = self.is_ini() || list.is_some();
        if let Some((path, text)) = list {
            config.auth.passwords = parse_userlist(&text, &path)?;
        }
        for (name, section) in &self.document.users {
            let mut user = User::default();
            user.timeouts = self.section(keys::USER, &mut user, &format!("users.{name}."), section)?;
            if let Some((password, _)) = self.secret(section, "password")? {
                config.auth.passwords.insert(name.clone(), password);
                config.auth.has_user_list = true;
            }
            config.users.insert(name.clone(), user);
        }
        // Methods that ask for no password need such a user listed. With an auth query, that would hide the real one.
        if config.auth.has_user_list && !self.is_ini() && !config.looks_up_users() {
            for name in config.users.keys() {
                config.auth.passwords.entry(name.clone()).or_insert_with(|| "".into());
            }
        }
        Ok(())
    }

    /// The method of a TOML file or a URL that names none.
    fn infer_method(&self, config: &mut Config) -> Result<AuthMethod, Error> {
        if self.global("auth.hba_file").is_some() {
            return Ok(AuthMethod::Hba);
        }
        if config.auth.has_user_list || config.looks_up_users() {
            return Ok(AuthMethod::Scram);
        }
        let mut logins = config.databases.values().map(|entry| entry.url.user.clone().zip(entry.url.password.clone()));
        let first = logins.next().flatten();
        if logins.any(|login| login != first) {
            let message = "the URLs log in differently, so say who may use them: add [users.NAME] with a password";
            return Err(Error::at(&self.document.name, message));
        }
        let Some((user, password)) = first else { return Ok(AuthMethod::Postgres) };
        config.auth.passwords.insert(user, password);
        config.auth.has_user_list = true;
        Ok(AuthMethod::Scram)
    }

    fn access_rules(&self, config: &mut Config) -> Result<(), Error> {
        let written = self.global("auth.hba_file").filter(|value| value.scalar() != Ok(""));
        match (written, config.auth.method) {
            (None, AuthMethod::Hba) => Err(Error::at(&self.document.name, "the method hba needs an HBA file")),
            (None, _) => Ok(()),
            (Some(value), AuthMethod::Hba) => {
                let (path, text) = value.file()?.unwrap_or_default();
                config.auth.hba = hba::parse_rules(&text, &path, self.files)?;
                if let Some((path, text)) = self.global_file("auth.ident_file")? {
                    config.auth.ident = hba::parse_ident(&text, &path)?;
                }
                Ok(())
            }
            (Some(value), method) if self.is_ini() => {
                config
                    .notes
                    .push(value.entry.error(format_args!("it is not read, as auth_type is {method}")).to_string());
                Ok(())
            }
            (Some(value), method) => {
                Err(value.entry.error(format_args!("the method {method} would ignore these rules")))
            }
        }
    }
}

/// Reads `timeouts.NAME`: a duration, or "off".
fn own_timeout(layer: &mut TimeoutLayer, timeout: Timeout, table: &str, value: Value) -> Result<(), String> {
    let is_off = ["off", "false"].contains(&value.scalar()?.to_lowercase().as_str());
    let duration = if is_off { Duration::ZERO } else { Duration::read(value)? };
    timeout.check(duration)?;
    let Entry { key, place, .. } = value.entry;
    let origin = if value.is_ini() { format!("{key} at {place}") } else { format!("[{table}timeouts] at {place}") };
    layer.write(timeout, (!duration.is_zero()).then(|| Limit { value: duration, origin: origin.into() }));
    Ok(())
}

/// Reads a timeout under PgBouncer's name, with its meanings of zero.
fn pgbouncer_timeout(layer: &mut TimeoutLayer, timeout: Timeout, is_global: bool, value: Value) -> Result<(), String> {
    let Some(duration) = Option::<Duration>::read(value)? else { return Ok(()) };
    timeout.check(duration)?;
    let Entry { key, place, .. } = value.entry;
    let limit = |origin: String| Some(Limit { value: duration, origin: origin.into() });
    match timeout {
        _ if place == DEFAULT_PLACE => layer.presume(timeout, limit(place.clone())),
        _ if !duration.is_zero() => layer.write(timeout, limit(format!("{key} at {place}"))),
        // A backend is used once.
        Timeout::ServerLifetime if is_global => layer.write(timeout, limit(format!("{key} at {place}"))),
        Timeout::Queue => layer.write(timeout, None),
        _ if is_global && !timeout.is_inherited() => layer.write(timeout, None),
        // The global value stands, or the server's.
        _ => {}
    }
    Ok(())
}
