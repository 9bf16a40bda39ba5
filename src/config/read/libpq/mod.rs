//! From a connection string to a [`Url`], with libpq's rules and its sources of defaults.

mod defaults;
mod libraries;
mod syntax;

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use self::defaults::Supplied;
pub use self::defaults::password;
use self::libraries::Meaning;
pub use self::syntax::{BAD_SCHEME, decode, split_options};
use super::Files;
use crate::config::words::may_hold_password;
use crate::config::words::unknown;
use crate::config::{
    ChannelBinding, Endpoint, Environment, Origin, RequireAuth, RootCert, SslMode, SslNegotiation, TlsPolicy,
    TlsVersion, Url, Word,
};

const SUPPORTED: &str = "host hostaddr port user password passfile service dbname sslmode sslrootcert sslcert sslkey \
    sslpassword sslcrl sslcrldir sslsni sslnegotiation ssl_min_protocol_version ssl_max_protocol_version \
    channel_binding require_auth requirepeer target_session_attrs load_balance_hosts options application_name \
    fallback_application_name client_encoding connect_timeout";

/// An empty value here is a mistake, such as an unset variable in a template, and must not fall back on a weak default.
const NEVER_EMPTY: [&str; 5] =
    ["sslmode", "sslnegotiation", "channel_binding", "target_session_attrs", "load_balance_hosts"];

/// Tuning that pgpin does itself, from the lease.
const IGNORED: &str = "keepalives keepalives_idle keepalives_interval keepalives_count tcp_user_timeout sslcompression";

/// libpq's other parameters, each with the values that pgpin can obey.
const RESTRICTED: [(&str, &[&str]); 8] = [
    ("gssencmode", &["disable", "prefer"]),
    ("gssdelegation", &["0"]),
    ("gsslib", &[]),
    ("krbsrvname", &[]),
    ("max_protocol_version", &["latest", "3.0", "3.2"]),
    ("min_protocol_version", &["3.0"]),
    ("replication", &["0", "false", "off", "no"]),
    ("sslcertmode", &["allow", "disable"]),
];

/// Words of `options` by which Neon's and Supabase's proxies choose a server.
const ROUTING: [&str; 3] = ["endpoint=", "project=", "reference="];

/// What a connection string is read in.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// Where the relative paths that are written in it start.
    pub dir: &'a Path,
    pub environment: &'a Environment,
    pub files: Files<'a>,
    /// A string with no `sslmode` is protected at least as this URL is.
    pub beside: &'a Url,
}

pub struct Parsed {
    pub url: Url,
    /// What in the string has no effect, one sentence each.
    pub notes: Vec<String>,
    /// The parameters that came from elsewhere than the string.
    pub origins: Vec<Origin>,
    /// The names of the parameters that the string or its service gives.
    pub own: Vec<String>,
}

impl Url {
    /// Parses `postgres://user:password@host:port/dbname?name=value` or `host=a user=b`, with no defaults from
    /// variables or files. Relative paths start from `dir`.
    pub fn parse(text: &str, dir: &Path) -> Result<Self, String> {
        let (environment, files) = (&Environment::default(), &|_: &Path| Err(io::ErrorKind::NotFound.into()));
        parse(text, Context { dir, environment, files, beside: &Self::default() }).map(|parsed| parsed.url)
    }

    /// Adds a startup setting, in place of an earlier value.
    pub(in crate::config) fn set(&mut self, name: &str, value: &str) {
        self.settings.retain(|(earlier, _)| earlier != name);
        self.settings.push((name.into(), value.into()));
    }
}

pub fn parse(text: &str, context: Context) -> Result<Parsed, String> {
    let parameters = Parameters::gather(text.trim(), context)?;
    let url = parameters.url(context)?;
    let origins = parameters.values.iter().filter_map(|(key, parameter)| {
        let value = if key.ends_with("password") { Origin::HIDDEN } else { &parameter.value };
        Some(Origin { key: key.clone(), value: value.into(), place: parameter.place.clone()? })
    });
    let own = parameters.values.iter().filter(|(_, parameter)| parameter.is_own).map(|(key, _)| key.clone()).collect();
    Ok(Parsed { url, origins: origins.collect(), own, notes: parameters.notes })
}

/// The value that counts for each of libpq's parameters.
struct Parameters {
    values: BTreeMap<String, Parameter>,
    /// From the parameters of client libraries.
    settings: Vec<(&'static str, String)>,
    weakest_mode: SslMode,
    notes: Vec<String>,
}

struct Parameter {
    value: String,
    /// `None` if it is written in the string.
    place: Option<String>,
    /// False if the environment supplied it, and so did not choose it for this server.
    is_own: bool,
}

impl Parameters {
    fn gather(text: &str, context: Context) -> Result<Self, String> {
        let (values, settings, notes) = Default::default();
        let mut this = Self { values, settings, weakest_mode: SslMode::Disable, notes };
        let written = syntax::parameters(text)?;
        for (key, value) in &written {
            // These are shown wherever the database is named.
            if ["host", "hostaddr", "user", "dbname"].contains(&&**key) && may_hold_password(value) {
                return Err(format!(
                    "a password seems to have run into {key}: check the separators, and write @ as %40"
                ));
            }
            this.add(key, value, None, true)?;
        }
        // To pgjdbc, `ssl=true` alone means that the server is verified.
        let verifies = !written.iter().any(|(_, value)| value == libraries::NON_VALIDATING_FACTORY);
        if text.starts_with(syntax::JDBC) && this.weakest_mode == SslMode::Require && verifies && !this.has("sslmode") {
            this.weakest_mode = SslMode::VerifyFull;
        }

        let Context { environment, files, .. } = context;
        if let Some(name) = this.get("service") {
            this.fill_gaps(defaults::service(name, environment, files)?, true)?;
            if !this.has("user") && this.values.get("password").is_some_and(|password| password.place.is_some()) {
                this.values.remove("password");
                this.notes.push("the service's password has no effect, as no user is named".into());
            }
        }
        let has_host = this.has("host") || this.has("hostaddr");
        this.fill_gaps(defaults::from_variables(environment, files, this.has("service"), has_host)?, false)?;
        let has_empty_root = written.iter().any(|(key, value)| key == "sslrootcert" && value.is_empty());
        if has_empty_root && !this.has("sslrootcert") && this.get("sslmode") == Some("verify-full") {
            return Err("sslrootcert is empty: name a file, or write `system` to trust every public authority".into());
        }
        Ok(this)
    }

    fn fill_gaps(&mut self, supplied: Vec<Supplied>, is_own: bool) -> Result<(), String> {
        for Supplied { key, value, place } in supplied {
            let is_moot = key == "requiressl" && (value.is_empty() || self.has("sslmode"));
            if !self.has(&key) && !is_moot {
                self.add(&key, &value, Some(&place), is_own).map_err(|message| format!("{place}: {message}"))?;
            }
        }
        Ok(())
    }

    fn add(&mut self, key: &str, value: &str, place: Option<&str>, is_own: bool) -> Result<(), String> {
        match libraries::meaning(key, value)? {
            Meaning::Parameter(key, value) if value.is_empty() && !NEVER_EMPTY.contains(&key.as_str()) => {
                self.values.remove(&key);
            }
            Meaning::Parameter(key, value) => {
                self.values.insert(key, Parameter { value, place: place.map(Into::into), is_own });
            }
            Meaning::Setting(name, value) => self.settings.push((name, value)),
            Meaning::AtLeast(mode) => self.weakest_mode = self.weakest_mode.max(mode),
            Meaning::Mode(mode) => {
                self.weakest_mode = self.weakest_mode.max(mode);
                let parameter = Parameter { value: mode.to_string(), place: place.map(Into::into), is_own };
                self.values.entry("sslmode".into()).or_insert(parameter);
            }
            Meaning::NoEffect(library) => {
                self.notes.push(format!("the URL parameter {key} has no effect: it belongs to {library}"));
            }
        }
        Ok(())
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(|parameter| parameter.value.as_str())
    }

    fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    /// The environment is the lowest layer, the URL beside this one the next, and the string's own values the top.
    fn url(&self, context: Context) -> Result<Url, String> {
        let mut url = Url::default();
        self.apply(&mut url, false, context.dir)?;
        if self.values.get("sslmode").is_none_or(|mode| !mode.is_own) && context.beside.tls.mode >= SslMode::Prefer {
            protect_as(&mut url, context.beside);
        }
        self.apply(&mut url, true, context.dir)?;

        let name = self.get("application_name").or(self.get("fallback_application_name"));
        let named = [("application_name", name), ("client_encoding", self.get("client_encoding"))];
        named.into_iter().filter_map(|(key, value)| Some((key, value?))).for_each(|(key, value)| url.set(key, value));
        self.settings.iter().for_each(|(name, value)| url.set(name, value));

        url.tls.mode = url.tls.mode.max(self.weakest_mode);
        if url.tls.root_cert == Some(RootCert::System) && !self.has("sslmode") {
            url.tls.mode = SslMode::VerifyFull;
        }
        if self.get("sslcertmode") == Some("disable") {
            (url.tls.cert_file, url.tls.key_file) = (None, None);
        }
        let settled = self.place_hosts(&mut url).and_then(|()| Ok(settle_tls(&mut url, context.environment)?));
        let places: Vec<_> = self.values.values().filter_map(|parameter| parameter.place.as_deref()).collect();
        match settled {
            Ok(()) => Ok(url),
            Err(message) if places.is_empty() => Err(message),
            Err(message) => Err(format!("{message} (also in effect: {})", places.join(", "))),
        }
    }

    fn apply(&self, url: &mut Url, own: bool, dir: &Path) -> Result<(), String> {
        for (key, Parameter { value, place, .. }) in self.values.iter().filter(|(_, it)| it.is_own == own) {
            match place {
                None => take(url, key, value, dir)?,
                Some(place) => take(url, key, value, Path::new("")).map_err(|message| format!("{place}: {message}"))?,
            }
        }
        Ok(())
    }

    fn place_hosts(&self, url: &mut Url) -> Result<(), String> {
        let list = |key| self.get(key).map_or_else(Vec::new, |list| list.split(',').map(str::trim).collect());
        let (mut names, addresses) = (list("host"), list("hostaddr"));
        if names.is_empty() {
            names.clone_from(&addresses);
        } else if !addresses.is_empty() {
            if addresses.len() != names.len() {
                return Err(format!("{} values of hostaddr do not match {} hosts", addresses.len(), names.len()));
            }
            for (name, address) in names.iter_mut().zip(addresses) {
                let ip = (!address.is_empty()).then(|| address.parse::<IpAddr>()).transpose();
                url.host_addresses.push(ip.map_err(|_| "hostaddr must be an IP address")?);
                if !address.is_empty() && (name.is_empty() || name.starts_with(['/', '@'])) {
                    *name = address;
                }
            }
        }
        url.hosts = endpoints(&names.join(","), self.get("port").unwrap_or_default(), "localhost")?;
        Ok(())
    }
}

/// Lays over `url` whatever protection `other` has beyond the defaults.
fn protect_as(url: &mut Url, other: &Url) {
    let (tls, theirs) = (&mut url.tls, other.tls.clone());
    if theirs.mode > SslMode::Prefer {
        tls.mode = tls.mode.max(theirs.mode);
    }
    tls.root_cert = theirs.root_cert.or(tls.root_cert.take());
    if theirs.cert_file.is_some() {
        (tls.cert_file, tls.key_file, tls.key_password) = (theirs.cert_file, theirs.key_file, theirs.key_password);
    }
    if !theirs.revocations.is_empty() {
        tls.revocations = theirs.revocations;
    }
    if theirs.policy != TlsPolicy::default() {
        tls.policy = theirs.policy;
    }
    if other.channel_binding != ChannelBinding::default() {
        url.channel_binding = other.channel_binding;
    }
    if other.require_auth != RequireAuth::default() {
        url.require_auth = other.require_auth.clone();
    }
}

fn take(url: &mut Url, key: &str, value: &str, dir: &Path) -> Result<(), String> {
    fn word<T: Word>(key: &str, value: &str) -> Result<T, String> {
        T::from_word(value).map_err(|message| format!("{key}: {message}"))
    }
    let (tls, path) = (&mut url.tls, || Some(dir.join(value)));
    match key {
        "user" => url.user = Some(value.into()),
        "password" => url.password = Some(value.into()),
        "passfile" => url.passfile = path(),
        "dbname" => url.dbname = value.into(),
        "sslmode" => tls.mode = word(key, value)?,
        "sslrootcert" if value == "system" => tls.root_cert = Some(RootCert::System),
        "sslrootcert" => tls.root_cert = path().map(RootCert::File),
        "sslcert" => tls.cert_file = path(),
        "sslkey" => tls.key_file = path(),
        "sslpassword" => tls.key_password = Some(value.into()),
        "sslcrl" => tls.revocations.file = path(),
        "sslcrldir" => tls.revocations.dir = path(),
        "sslsni" => tls.hides_name = !value.starts_with('1'),
        "sslnegotiation" => tls.negotiation = word(key, value)?,
        "ssl_min_protocol_version" if ["tlsv1", "tlsv1.1"].contains(&value.to_lowercase().as_str()) => {
            tls.policy.min_version = TlsVersion::Tls12;
        }
        "ssl_min_protocol_version" => tls.policy.min_version = word(key, value)?,
        "ssl_max_protocol_version" => tls.policy.max_version = word(key, value)?,
        "channel_binding" => url.channel_binding = word(key, value)?,
        "require_auth" => url.require_auth = value.parse().map_err(|message| format!("{key}: {message}"))?,
        "requirepeer" => url.require_peer = Some(value.into()),
        "target_session_attrs" => url.target_session_attrs = word(key, value)?,
        "load_balance_hosts" => url.load_balance = word(key, value)?,
        "options" => take_options(url, value)?,
        "connect_timeout" => {
            let seconds: i32 = value.parse().map_err(|_| "connect_timeout must be a whole number of seconds")?;
            url.connect_timeout = (seconds > 0).then(|| Duration::from_secs(seconds.unsigned_abs().into()));
        }
        _ if SUPPORTED.split(' ').chain(IGNORED.split(' ')).any(|known| known == key) => {}
        _ => match RESTRICTED.iter().find(|(name, _)| *name == key) {
            Some((_, obeyed)) if obeyed.contains(&value) => {}
            Some(_) => return Err(format!("the URL parameter {key} is not supported")),
            None => return Err(unknown("URL parameter", key, SUPPORTED.split(' '))),
        },
    }
    Ok(())
}

/// Reads `-c name=value`, `--name=value`, and the words in [`ROUTING`].
fn take_options(url: &mut Url, options: &str) -> Result<(), String> {
    let words = split_options(options.as_bytes());
    let mut words = words.iter().map(|word| str::from_utf8(word).expect("only ASCII was taken out"));
    while let Some(word) = words.next() {
        let setting = match word {
            "-c" => words.next(),
            _ if ROUTING.iter().any(|start| word.starts_with(start)) && !word.contains([' ', '\\']) => {
                url.routing.push(word.into());
                continue;
            }
            word => word.strip_prefix("--").or(word.strip_prefix("-c")),
        };
        let setting = setting.and_then(|setting| setting.split_once('=')).filter(|(name, _)| !name.is_empty());
        let (name, value) = setting.ok_or("options may hold only `-c name=value` and `--name=value`")?;
        url.set(&name.to_lowercase().replace('-', "_"), value);
    }
    Ok(())
}

fn settle_tls(url: &mut Url, environment: &Environment) -> Result<(), &'static str> {
    let tls = &mut url.tls;
    let in_home = |name| environment.in_home(name).filter(|path| path.exists());
    if tls.root_cert.is_none() && tls.mode >= SslMode::Require {
        tls.root_cert = in_home(".postgresql/root.crt").map(RootCert::File);
    }
    if matches!(tls.root_cert, Some(RootCert::File(_))) && tls.revocations.is_empty() {
        tls.revocations.file = in_home(".postgresql/root.crl");
    }
    match (&tls.root_cert, tls.mode) {
        (None, SslMode::VerifyFull) => tls.root_cert = Some(RootCert::System),
        (None, SslMode::VerifyCa) => return Err("sslmode=verify-ca needs sslrootcert=FILE"),
        (Some(RootCert::System), mode) if mode != SslMode::VerifyFull => {
            return Err("sslrootcert=system needs sslmode=verify-full, since anyone can get a public certificate");
        }
        _ => {}
    }
    if tls.root_cert.is_none() && !tls.revocations.is_empty() && tls.mode != SslMode::Disable {
        return Err("sslcrl and sslcrldir need sslrootcert, or the server is not verified at all");
    }
    if tls.negotiation == SslNegotiation::Direct && tls.mode < SslMode::Require {
        return Err("sslnegotiation=direct needs sslmode=require or stronger");
    }
    if tls.cert_file.is_some() != tls.key_file.is_some() {
        return Err("sslcert and sslkey go together; the server's authority goes in sslrootcert");
    }
    if tls.policy.min_version > tls.policy.max_version {
        return Err("ssl_min_protocol_version is above ssl_max_protocol_version");
    }
    if url.channel_binding == ChannelBinding::Require && tls.mode == SslMode::Disable {
        return Err("channel_binding=require needs TLS, but sslmode is disable");
    }
    Ok(())
}

/// Pairs comma-separated hosts with one port each, or with one for all.
pub fn endpoints(hosts: &str, ports: &str, default_host: &str) -> Result<Vec<Endpoint>, String> {
    let port = |text: &str| match text.trim() {
        "" => Some(5432),
        text => text.parse().ok().filter(|&port| port > 0),
    };
    let ports: Option<Vec<u16>> = ports.split(',').map(port).collect();
    let ports = ports.ok_or("a port must be a number from 1 to 65535")?;
    let hosts: Vec<_> = hosts.split(',').map(str::trim).collect();
    if hosts.iter().any(|host| !host.starts_with(['/', '@']) && host.contains([' ', '\t', '#', '"', '\''])) {
        return Err("a host name cannot hold a space, a quote or a comment".into());
    }
    if ports.len() != 1 && ports.len() != hosts.len() {
        return Err(format!("{} ports do not match {} hosts", ports.len(), hosts.len()));
    }
    let hosts = hosts.into_iter().map(|host| if host.is_empty() { default_host } else { host });
    Ok(hosts.zip(ports.into_iter().cycle()).map(|(host, port)| Endpoint::new(host, port)).collect())
}
