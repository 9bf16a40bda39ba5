//! Who a client is and what it has, as bytes that another version of pgpin can read.
//!
//! They are a startup packet's list of names and values, and then the [saved session](crate::session::Session::save). A
//! reader refuses a name that it does not know, as it would lose what that stands for.

use std::net::SocketAddr;
use std::str::FromStr;
use std::time::{Duration, Instant};

use crate::auth::keys::Credential;
use crate::config::{PoolMode, Url, Word};
use crate::net::Address;
use crate::server::pools::SESSION_DEFAULTS;
use crate::server::{CancelKey, Peer};
use crate::session::Marker;
use crate::upstream::ServerId;
use crate::wire::{Fields, Malformed, Params};

pub struct Record {
    pub database: String,
    /// That of its pool on the server.
    pub role: String,
    pub peer: Peer,
    pub key: CancelKey,
    /// The one that it asked for, if it did.
    pub mode: Option<PoolMode>,
    /// What its pool logs in with. The new process may have no other way to learn that.
    pub credential: Credential,
    /// That was learnt from a login like its own.
    pub has_own_password: bool,
    /// Its own password has since been changed, so its session ends with the pool's backends.
    pub has_outdated_password: bool,
    /// Its pool's backends have ended, so its session is over if its password has been changed.
    pub is_interrupted: bool,
    /// If a crash could lose its writes: the [times](crate::upstream::Upstream::stats_resets) that a crash would change.
    pub stats_resets: Vec<i64>,
    /// With those: where its pool leads, as [`server_of`](Self::server_of) says it.
    pub server: Option<String>,
    /// DDL has just been committed in its database, perhaps by itself.
    pub follows_ddl: bool,
    pub is_on_session_route: bool,
    /// With `load_balance_hosts`: the server that it keeps to, so that its reads do not go back in time.
    pub home: Option<(ServerId, Address)>,
    pub idle_since: Instant,
    /// What the old config gave its session, in the order of [`SESSION_DEFAULTS`].
    pub defaults: [Option<String>; 2],
    /// For a listener: the notification up to which the old process serves it. The new one sends it.
    pub marker: Option<Marker>,
    pub session: Vec<u8>,
}

impl Record {
    pub fn server_of(url: &Url) -> String {
        url.hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
    }

    pub fn to_bytes(&self, now: Instant) -> Vec<u8> {
        let millis = |since| Some(now.saturating_duration_since(since).as_millis().to_string());
        let flag = |is_set: bool| is_set.then(String::new);
        let Peer { user, address, local, tls, connected_at } = &self.peer;
        let resets: Vec<_> = self.stats_resets.iter().map(i64::to_string).collect();
        let pairs = [
            ("database", Some(self.database.clone())),
            ("role", Some(self.role.clone())),
            ("user", Some(user.to_string())),
            ("address", Some(address.to_string())),
            ("local", Some(local.to_string())),
            ("tls", flag(*tls)),
            ("age", millis(*connected_at)),
            ("idle", millis(self.idle_since)),
            ("pid", Some(self.key.pid.to_string())),
            ("secret", Some(hex::encode(&self.key.secret))),
            ("mode", self.mode.map(|mode| mode.to_string())),
            ("credential", Some(hex::encode(self.credential.to_bytes()))),
            ("own_password", flag(self.has_own_password)),
            ("outdated_password", flag(self.has_outdated_password)),
            ("interrupted", flag(self.is_interrupted)),
            ("stats_resets", (!resets.is_empty()).then(|| resets.join(" "))),
            ("server", self.server.clone()),
            ("follows_ddl", flag(self.follows_ddl)),
            ("session_route", flag(self.is_on_session_route)),
            ("home", self.home.as_ref().map(|(server, _)| server.0.to_string())),
            ("home_address", self.home.as_ref().map(|(_, address)| address.to_string())),
            ("marker_channel", self.marker.as_ref().map(|marker| marker.channel.clone())),
            ("marker", self.marker.as_ref().map(|marker| marker.number.to_string())),
        ];
        let defaults = SESSION_DEFAULTS.map(|(_, name)| name).into_iter().zip(self.defaults.clone());
        let pairs = pairs.into_iter().chain(defaults).filter_map(|(name, value)| Some((name, value?)));
        let mut out = Vec::new();
        pairs.collect::<Params>().put(&mut out);
        out.extend_from_slice(&self.session);
        out
    }

    pub fn read(bytes: &[u8], now: Instant) -> Result<Self, Malformed> {
        let mut fields = Fields(bytes);
        let mut values = Values { all: Params::read(&mut fields)?, taken: 0 };
        let mut since = |name| Ok(now.checked_sub(Duration::from_millis(values.get(name)?)).unwrap_or(now));
        let (connected_at, idle_since) = (since("age")?, since("idle")?);
        let mut address = |name| {
            let text: String = values.get(name)?;
            Ok(text.parse::<SocketAddr>().map_or_else(|_| Address::unix(text.into()), Address::Tcp))
        };
        let (address, local, home_address) = (address("address")?, address("local")?, address("home_address").ok());
        let home = home_address.map(|address| Ok((ServerId(values.get("home")?), address))).transpose()?;
        let marker = values.text("marker_channel").map(|channel| Marker::checked(channel, values.get("marker")?));
        let (user, tls) = (values.get::<String>("user")?.into(), values.text("tls").is_some());
        let resets = values.text("stats_resets").unwrap_or_default();
        let record = Self {
            database: values.get("database")?,
            role: values.get("role")?,
            peer: Peer { user, address, local, tls, connected_at },
            key: CancelKey { pid: values.get("pid")?, secret: values.bytes("secret")?.into() },
            mode: values.text("mode").map(|word| PoolMode::from_word(&word).map_err(|_| Malformed)).transpose()?,
            credential: Credential::read(&values.bytes("credential")?).ok_or(Malformed)?,
            has_own_password: values.text("own_password").is_some(),
            has_outdated_password: values.text("outdated_password").is_some(),
            is_interrupted: values.text("interrupted").is_some(),
            stats_resets: resets.split_whitespace().map(str::parse).collect::<Result<_, _>>().map_err(|_| Malformed)?,
            server: values.text("server"),
            follows_ddl: values.text("follows_ddl").is_some(),
            is_on_session_route: values.text("session_route").is_some(),
            home,
            idle_since,
            defaults: SESSION_DEFAULTS.map(|(_, name)| values.text(name)),
            marker: marker.transpose()?,
            session: fields.0.to_vec(),
        };
        (values.taken == values.all.iter().count()).then_some(record).ok_or(Malformed)
    }
}

/// Counts the values that have been understood.
struct Values {
    all: Params,
    taken: usize,
}

impl Values {
    fn text(&mut self, name: &str) -> Option<String> {
        let text = str::from_utf8(self.all.get(name)?).ok()?;
        self.taken += 1;
        Some(text.into())
    }

    fn get<T: FromStr>(&mut self, name: &str) -> Result<T, Malformed> {
        self.text(name).and_then(|text| text.parse().ok()).ok_or(Malformed)
    }

    fn bytes(&mut self, name: &str) -> Result<Vec<u8>, Malformed> {
        hex::decode(self.get::<String>(name)?).map_err(|_| Malformed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first version wrote it. Never change these bytes: add to them.
    const SAMPLE: &str = "address|[::1]:4321|age|900|credential|707077|database|db|\
        home|9|home_address|127.0.0.1:5432|idle|20|interrupted||\
        local|/run/.s.PGSQL.6432|lock_timeout|5s|marker|7|marker_channel|pgpin_marker_000000000000002a|mode|session|\
        outdated_password||own_password||pid|5000000|role|app|secret|01020304|session_route||\
        statement_timeout|0|stats_resets|5 6|tls||user|ann||the session";

    fn read(text: &str, now: Instant) -> Result<Record, Malformed> {
        Record::read(text.replace('|', "\0").as_bytes(), now)
    }

    #[test]
    fn what_the_first_version_wrote_is_read_and_written_again_unchanged() {
        let now = Instant::now();
        let record = read(SAMPLE, now).unwrap();
        assert_eq!((&record.credential, record.peer.address.port()), (&Credential::Password("pw".into()), Some(4321)));
        assert_eq!(String::from_utf8(record.to_bytes(now)).unwrap().replace('\0', "|"), SAMPLE);
    }

    #[test]
    fn an_unknown_name_a_missing_one_and_a_marker_that_is_sql_are_refused() {
        for (good, bad) in [("tls|", "later|"), ("role|app|", ""), ("000000000000002a", "0; DROP TABLE t;")] {
            assert!(read(&SAMPLE.replace(good, bad), Instant::now()).is_err(), "{bad}");
        }
    }
}
