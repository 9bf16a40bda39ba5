//! libpq's URL syntax, after `conninfo_uri_parse_options` in Postgres's fe-connect.c.
//!
//! A password with an unescaped `/` or `@` spills into the host, port or database, so errors quote none of those.

use std::path::Path;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use crate::config::words::unknown;
use crate::config::{ChannelBinding, Endpoint, RootCert, ServerTls, SslMode, SslNegotiation, TlsVersion, Url, Word};

const ESCAPE_HINT: &str = "percent-encode any @, / or % in a name or password as %40, %2F or %25";

const SUPPORTED: &str = "host hostaddr port user password dbname sslmode sslrootcert sslcert sslkey sslnegotiation \
    ssl_min_protocol_version ssl_max_protocol_version channel_binding target_session_attrs load_balance_hosts options \
    application_name fallback_application_name client_encoding connect_timeout";

/// An empty value here is a mistake, such as an unset variable in a template, and must not fall back on a weak default.
const NEVER_EMPTY: [&str; 5] =
    ["sslmode", "sslnegotiation", "channel_binding", "target_session_attrs", "load_balance_hosts"];

/// Tuning that pgpin does itself, from the lease.
const IGNORED: &str = "keepalives keepalives_idle keepalives_interval keepalives_count tcp_user_timeout sslcompression";

/// libpq's other parameters, each with the values that ask for nothing.
const UNSUPPORTED: [(&str, &[&str]); 17] = [
    ("gssencmode", &["disable", "prefer"]),
    ("gssdelegation", &["0"]),
    ("gsslib", &[]),
    ("krbsrvname", &[]),
    ("max_protocol_version", &["latest", "3.0", "3.2"]),
    ("min_protocol_version", &["3.0"]),
    ("passfile", &[]),
    ("replication", &["0", "false", "off", "no"]),
    ("require_auth", &[]),
    ("requirepeer", &[]),
    ("requiressl", &["0"]),
    ("service", &[]),
    ("sslcertmode", &["allow"]),
    ("sslcrl", &[]),
    ("sslcrldir", &[]),
    ("sslpassword", &[]),
    ("sslsni", &["1"]),
];

impl Url {
    /// Parses `postgres://user:password@host:port,host:port/dbname?name=value`. Relative paths start from `dir`.
    pub fn parse(text: &str, dir: &Path) -> Result<Self, String> {
        Self::parse_beside(text, dir, &Self::default())
    }

    /// As [`Url::parse`], but a URL with no `sslmode` is protected at least as `other` is.
    pub(super) fn parse_beside(text: &str, dir: &Path, other: &Self) -> Result<Self, String> {
        let parameters = parameters(text.trim())?;
        let get = |key: &str| {
            let last = parameters.iter().rfind(|(name, _)| name == key);
            last.map(|(_, value)| value.as_str()).filter(|value| !value.is_empty())
        };
        let host = match (get("host"), get("hostaddr")) {
            (Some(_), Some(_)) => return Err("hostaddr together with a host is not supported".into()),
            (host, address) => host.or(address).unwrap_or_default(),
        };
        let mut url = Self { hosts: endpoints(host, get("port").unwrap_or_default(), "localhost")?, ..Self::default() };
        if get("sslmode").is_none() && other.tls.mode >= SslMode::Prefer {
            url.tls = ServerTls { negotiation: SslNegotiation::Postgres, ..other.tls.clone() };
            url.channel_binding = other.channel_binding;
        }
        for (key, _) in &parameters {
            if let Some(value) = get(key).or(NEVER_EMPTY.contains(&key.as_str()).then_some("")) {
                url.take(key, value, dir)?;
            }
        }

        if let Some(options) = get("options") {
            url.settings = settings(options)?;
        }
        let name = get("application_name").or(get("fallback_application_name"));
        for (key, value) in [("application_name", name), ("client_encoding", get("client_encoding"))] {
            if let Some(value) = value {
                url.set(key, value);
            }
        }
        if url.tls.root_cert == Some(RootCert::System) && get("sslmode").is_none() {
            url.tls.mode = SslMode::VerifyFull;
        }
        url.settle_tls()?;
        Ok(url)
    }

    /// Adds a startup setting, in place of an earlier value.
    pub(super) fn set(&mut self, name: &str, value: &str) {
        self.settings.retain(|(earlier, _)| earlier != name);
        self.settings.push((name.into(), value.into()));
    }

    fn take(&mut self, key: &str, value: &str, dir: &Path) -> Result<(), String> {
        fn word<T: Word>(key: &str, value: &str) -> Result<T, String> {
            T::from_word(value).map_err(|message| format!("{key}: {message}"))
        }
        match key {
            "user" => self.user = Some(value.into()),
            "password" => self.password = Some(value.into()),
            "dbname" => self.dbname = value.into(),
            "sslmode" => self.tls.mode = word(key, value)?,
            "sslrootcert" if value == "system" => self.tls.root_cert = Some(RootCert::System),
            "sslrootcert" => self.tls.root_cert = Some(RootCert::File(dir.join(value))),
            "sslcert" => self.tls.cert_file = Some(dir.join(value)),
            "sslkey" => self.tls.key_file = Some(dir.join(value)),
            "sslnegotiation" => self.tls.negotiation = word(key, value)?,
            "ssl_min_protocol_version" if ["tlsv1", "tlsv1.1"].contains(&value.to_lowercase().as_str()) => {
                self.tls.policy.min_version = TlsVersion::Tls12;
            }
            "ssl_min_protocol_version" => self.tls.policy.min_version = word(key, value)?,
            "ssl_max_protocol_version" => self.tls.policy.max_version = word(key, value)?,
            "channel_binding" => self.channel_binding = word(key, value)?,
            "target_session_attrs" => self.target_session_attrs = word(key, value)?,
            "load_balance_hosts" => self.load_balance = word(key, value)?,
            "connect_timeout" => {
                let seconds: i32 = value.parse().map_err(|_| "connect_timeout must be a whole number of seconds")?;
                self.connect_timeout = (seconds > 0).then(|| Duration::from_secs(seconds.unsigned_abs().into()));
            }
            _ if SUPPORTED.split(' ').chain(IGNORED.split(' ')).any(|known| known == key) => {}
            _ => match UNSUPPORTED.iter().find(|(name, _)| *name == key) {
                Some((_, harmless)) if harmless.contains(&value) => {}
                Some(_) => return Err(format!("the URL parameter {key} is not supported")),
                None => return Err(unknown("URL parameter", key, SUPPORTED.split(' '))),
            },
        }
        Ok(())
    }

    fn settle_tls(&mut self) -> Result<(), &'static str> {
        let tls = &mut self.tls;
        match (&tls.root_cert, tls.mode) {
            (None, SslMode::VerifyFull) => tls.root_cert = Some(RootCert::System),
            (None, SslMode::VerifyCa) => return Err("sslmode=verify-ca needs sslrootcert=FILE"),
            (Some(RootCert::System), mode) if mode != SslMode::VerifyFull => {
                return Err("sslrootcert=system needs sslmode=verify-full, since anyone can get a public certificate");
            }
            _ => {}
        }
        if tls.negotiation == SslNegotiation::Direct && tls.mode < SslMode::Require {
            return Err("sslnegotiation=direct needs sslmode=require or stronger");
        }
        if tls.cert_file.is_some() != tls.key_file.is_some() {
            return Err("sslcert and sslkey go together");
        }
        if tls.policy.min_version > tls.policy.max_version {
            return Err("ssl_min_protocol_version is above ssl_max_protocol_version");
        }
        if self.channel_binding == ChannelBinding::Require && tls.mode == SslMode::Disable {
            return Err("channel_binding=require needs TLS, but sslmode is disable");
        }
        Ok(())
    }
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
    if ports.len() != 1 && ports.len() != hosts.len() {
        return Err(format!("{} ports do not match {} hosts", ports.len(), hosts.len()));
    }
    let hosts = hosts.into_iter().map(|host| if host.is_empty() { default_host } else { host });
    Ok(hosts.zip(ports.into_iter().cycle()).map(|(host, port)| Endpoint::new(host, port)).collect())
}

/// Every part of a URL as a libpq parameter, decoded. The last value of a name counts.
fn parameters(text: &str) -> Result<Vec<(String, String)>, String> {
    let rest = text.strip_prefix("postgres://").or(text.strip_prefix("postgresql://"));
    let rest = rest.ok_or("a URL must start with postgres:// or postgresql://")?;
    let (credentials, rest) = rest.split_once('@').filter(|(before, _)| !before.contains('/')).unwrap_or(("", rest));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    if rest.contains('@') {
        return Err(format!("the URL has a stray @: {ESCAPE_HINT}"));
    }
    let (authority, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    let pairs: Result<Vec<_>, _> = authority.split(',').map(Endpoint::split).collect();
    let (hosts, ports): (Vec<_>, Vec<_>) = pairs?.into_iter().unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));

    let mut pairs =
        vec![("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", dbname)];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(match pair.split_once('=').ok_or("a URL parameter has no =")? {
            // JDBC's spelling, which libpq takes too.
            ("ssl", "true") => ("sslmode", "require"),
            pair => pair,
        });
    }
    pairs.into_iter().map(|(key, value)| Ok((decode(key)?, decode(value)?))).collect()
}

fn decode(text: &str) -> Result<String, String> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    if !text.split('%').skip(1).all(is_escape) {
        return Err(format!("the URL has a % that starts no escape: {ESCAPE_HINT}"));
    }
    let decoded = percent_decode_str(text).decode_utf8().map_err(|_| "the URL's escapes are not UTF-8")?;
    if decoded.contains('\0') {
        return Err("the URL has a zero byte".into());
    }
    Ok(decoded.into())
}

/// As `pg_split_opts`: blanks part the words of `options`, and a backslash makes the next byte ordinary.
pub fn split_options(options: &[u8]) -> Vec<Vec<u8>> {
    let (mut words, mut word) = (Vec::new(), None::<Vec<u8>>);
    let mut bytes = options.iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            b' ' | b'\t'..=b'\r' => words.extend(word.take()),
            b'\\' => word.get_or_insert_default().extend(bytes.next()),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    words.extend(word);
    words
}

/// The settings in `options`: `-c name=value` or `--name=value`.
fn settings(options: &str) -> Result<Vec<(String, String)>, String> {
    let (mut url, words) = (Url::default(), split_options(options.as_bytes()));
    let mut words = words.iter().map(|word| str::from_utf8(word).expect("only ASCII was taken out"));
    while let Some(word) = words.next() {
        let setting = match word {
            "-c" => words.next(),
            word => word.strip_prefix("--").or(word.strip_prefix("-c")),
        };
        let setting = setting.and_then(|setting| setting.split_once('=')).filter(|(name, _)| !name.is_empty());
        let (name, value) = setting.ok_or("options may hold only `-c name=value` and `--name=value`")?;
        url.set(&name.to_lowercase().replace('-', "_"), value);
    }
    Ok(url.settings)
}
