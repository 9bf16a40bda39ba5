//! Reads the entries of a [`Document`] through the tables in `keys`.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::document::{Dialect, Document, Entry, Section};
use super::keys::{self, Key, canonical};
use super::pgbouncer::{self, DEFAULT_PLACE};
use super::value::{Field, Value};
use super::{Files, check_utf8, without_bom};
use crate::config::words::unknown;
use crate::config::{
    CommandOutputs, Config, Endpoint, Error, Limit, PasswordCommand, RootCert, Secret, ServerTls, SslMode, Timeout,
    TimeoutLayer, Word,
};

pub struct Reader<'a> {
    pub document: &'a Document,
    /// The document's global entries over its dialect's defaults, one for each setting.
    globals: Vec<Entry>,
    pub files: Files<'a>,
    /// What is known of the output of commands.
    pub outputs: Option<&'a CommandOutputs>,
}

impl<'a> Reader<'a> {
    pub fn new(document: &'a Document, files: Files<'a>) -> Self {
        let defaults = pgbouncer::defaults().filter(|_| document.dialect == Dialect::Ini);
        let mut globals: Vec<Entry> = Vec::new();
        for entry in defaults.chain(document.global.entries.iter().cloned()) {
            globals.retain(|earlier| canonical(&earlier.key) != canonical(&entry.key));
            globals.push(entry);
        }
        Self { document, globals, files, outputs: None }
    }

    /// The global entries that count, defaults included.
    pub fn global_entries(&self) -> &[Entry] {
        &self.globals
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

    pub fn is_ini(&self) -> bool {
        self.document.dialect == Dialect::Ini
    }

    pub fn value<'e>(&'e self, entry: &'e Entry) -> Value<'e> {
        Value { entry, dir: if entry.is_in_file { &self.document.dir } else { Path::new("") }, files: self.files }
    }

    pub fn get<T: Field + Default>(&self, entry: Option<&Entry>) -> Result<T, Error> {
        entry.map_or(Ok(T::default()), |entry| self.value(entry).get())
    }

    pub fn global_or_default<T: Field + Default>(&self, key: &str) -> Result<T, Error> {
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

    pub fn section<T>(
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

    /// A [secret](Self::secret), or the output of `KEY_command`, which is added to `config.commands`.
    pub fn password(&self, section: &Section, key: &str, config: &mut Config) -> Result<Option<Secret>, Error> {
        match (self.secret(section, key)?, section.get(&format!("{key}_command"))) {
            (Some((_, other)), Some(entry)) => Err(entry.error(format_args!("{} is set too; keep one", other.key))),
            (None, Some(entry)) => {
                let command: PasswordCommand = self.value(entry).with(Value::command)?;
                let output = self.outputs.and_then(|outputs| outputs.get(&command)).map_or("".into(), Secret::clone);
                config.commands.insert(command, output.clone());
                Ok(Some(output))
            }
            (written, None) => Ok(written.map(|(password, _)| password)),
        }
    }

    /// A value that may be written in place, or kept in the variable `KEY_env` or the file `KEY_file`.
    pub fn secret<'s>(&self, section: &'s Section, key: &str) -> Result<Option<(Secret, &'s Entry)>, Error> {
        let mut written =
            ["", "_env", "_file"].into_iter().filter_map(|end| Some((end, section.get(&[key, end].concat())?)));
        let Some((end, entry)) = written.next() else { return Ok(None) };
        if let Some((_, other)) = written.next() {
            return Err(other.error(format_args!("{} is set too; keep one", entry.key)));
        }
        let value = self.value(entry);
        let text: String = match end {
            // The errors below repeat the value.
            "_env" | "_file" if value.scalar().is_ok_and(crate::config::words::may_hold_password) => {
                return Err(entry.error(format_args!("this takes a name; the URL itself goes in {key}")));
            }
            "_env" => env::var(value.get::<String>()?).map_err(|error| match error {
                env::VarError::NotPresent => entry.error(value.expected("the name of a variable that is set")),
                env::VarError::NotUnicode(_) => entry.error("the variable is not UTF-8"),
            })?,
            "_file" => {
                let (_, text) = value.file()?.unwrap_or_default();
                check_utf8(&text).map_err(|message| entry.error(message))?;
                without_bom(&text).trim_end_matches(['\r', '\n']).into()
            }
            _ => value.get()?,
        };
        if text.is_empty() || text.contains('\0') {
            return Err(entry.error("it is empty, or holds a zero byte"));
        }
        Ok(Some((text.into(), entry)))
    }

    pub fn server_tls(&self) -> Result<ServerTls, Error> {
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

    pub fn global_file(&self, key: &str) -> Result<Option<(PathBuf, String)>, Error> {
        self.global(key).map_or(Ok(None), Value::file)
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
