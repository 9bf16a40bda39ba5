//! Where a Postgres server is and how to connect to it.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use super::words::words;
use super::{Endpoint, Secret, ServerTls, Word};

/// What a libpq connection string says. `Display` shows the user, hosts and database, and never the password.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Url {
    /// Never empty.
    pub hosts: Vec<Endpoint>,
    /// libpq's `hostaddr`: empty, or one for each of `hosts`. Read it through [`Url::endpoints`].
    pub host_addresses: Vec<Option<IpAddr>>,
    /// The role for every client. Without it, each client's own.
    pub user: Option<String>,
    pub password: Option<Secret>,
    /// The file in which `password` was looked for, if that is not ~/.pgpass.
    pub passfile: Option<PathBuf>,
    /// Empty means the name that the client asked for. It is never empty in a [`PoolConfig`](super::PoolConfig).
    pub dbname: String,
    pub tls: ServerTls,
    pub channel_binding: ChannelBinding,
    pub require_auth: RequireAuth,
    /// The Unix user that a server on a Unix socket must run as.
    pub require_peer: Option<String>,
    pub target_session_attrs: TargetSessionAttrs,
    pub load_balance: LoadBalance,
    /// Startup settings for every backend, from `options`, `application_name` and the like. Names are lower-case.
    pub settings: Vec<(String, String)>,
    /// Words such as `endpoint=NAME`, by which a provider's proxy finds the server. Every startup packet has them in
    /// its `options`.
    pub routing: Vec<String>,
    /// libpq's `connect_timeout`. It is already part of the database's timeouts, as `connect`.
    pub connect_timeout: Option<std::time::Duration>,
}

impl Default for Url {
    fn default() -> Self {
        Self {
            hosts: vec![Endpoint::new("localhost", 5432)],
            host_addresses: Vec::new(),
            user: None,
            password: None,
            passfile: None,
            dbname: String::new(),
            tls: ServerTls::default(),
            channel_binding: ChannelBinding::default(),
            require_auth: RequireAuth::default(),
            require_peer: None,
            target_session_attrs: TargetSessionAttrs::default(),
            load_balance: LoadBalance::default(),
            settings: Vec::new(),
            routing: Vec::new(),
            connect_timeout: None,
        }
    }
}

impl Url {
    /// Where to connect for each of `hosts`. The host itself is the name that TLS verifies.
    pub fn endpoints(&self) -> impl Iterator<Item = Endpoint> {
        self.hosts.iter().enumerate().map(|(index, host)| match self.host_addresses.get(index) {
            Some(Some(ip)) => Endpoint::new(&ip.to_string(), host.port()),
            _ => host.clone(),
        })
    }

    pub fn is_same_server(&self, other: &Self) -> bool {
        self.endpoints().eq(other.endpoints()) && self.routing == other.routing
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let hosts: Vec<_> = self.hosts.iter().map(Endpoint::to_string).collect();
        write!(f, "postgres://{user}{}/{}", hosts.join(","), self.dbname)
    }
}

/// libpq's `require_auth`: the ways in which a server may authenticate pgpin. The default allows all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct RequireAuth {
    forbidden: Vec<ServerAuth>,
}

impl RequireAuth {
    /// Judges the code of the server's first Authentication message. It must be called before any answer is sent.
    pub fn check(&self, code: i32) -> Result<(), String> {
        let (method, what) = match code {
            0 => (ServerAuth::None, "it asks for no authentication"),
            3 => (ServerAuth::Password, "it asks for a cleartext password"),
            5 => (ServerAuth::Md5, "it asks for md5"),
            10 => (ServerAuth::Scram, "it asks for SCRAM"),
            // pgpin answers no other request.
            _ => return Ok(()),
        };
        if self.forbidden.contains(&method) {
            Err(format!("{what}, which require_auth does not allow"))
        } else {
            Ok(())
        }
    }
}

impl FromStr for RequireAuth {
    type Err = String;

    /// Reads the methods that are allowed, or those that are not, each after a `!`.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_negated = text.starts_with('!');
        let method = |item: &str| match (item.strip_prefix('!'), is_negated) {
            (Some(name), true) => ServerAuth::from_word(name),
            (None, false) => ServerAuth::from_word(item),
            _ => Err("either every method has a ! before it, or none has".into()),
        };
        let listed = text.split(',').map(str::trim).map(method).collect::<Result<Vec<_>, _>>()?;
        let all = ServerAuth::WORDS.iter().map(|(_, method)| *method);
        Ok(Self { forbidden: all.filter(|method| listed.contains(method) == is_negated).collect() })
    }
}

words! {
    ServerAuth {
        None = "none",
        Password = "password",
        Md5 = "md5",
        Scram = "scram-sha-256",
        Gss = "gss",
        Sspi = "sspi",
        Oauth = "oauth",
    }
}

words! {
    #[derive(Default)]
    ChannelBinding {
        Disable = "disable",
        #[default]
        Prefer = "prefer",
        Require = "require",
    }
}

words! {
    #[derive(Default)]
    TargetSessionAttrs {
        #[default]
        Any = "any",
        ReadWrite = "read-write",
        ReadOnly = "read-only",
        Primary = "primary",
        Standby = "standby",
        PreferStandby = "prefer-standby",
    }
}

words! {
    /// The order in which hosts are tried.
    #[derive(Default)]
    LoadBalance {
        /// As written.
        #[default]
        Disable = "disable",
        Random = "random",
        /// Each new backend starts at the next host: PgBouncer's default.
        RoundRobin = "round-robin",
    }
}
