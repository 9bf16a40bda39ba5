//! Where a Postgres server is and how to connect to it.

use std::fmt;

use super::words::words;
use super::{Endpoint, Secret, ServerTls};

/// What a libpq connection string says. `Display` shows the user, hosts and database, and never the password.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Url {
    /// Never empty.
    pub hosts: Vec<Endpoint>,
    /// The role for every client. Without it, each client's own.
    pub user: Option<String>,
    pub password: Option<Secret>,
    /// Empty means the name that the client asked for. It is never empty in a [`PoolConfig`](super::PoolConfig).
    pub dbname: String,
    pub tls: ServerTls,
    pub channel_binding: ChannelBinding,
    pub target_session_attrs: TargetSessionAttrs,
    pub load_balance: LoadBalance,
    /// Startup settings for every backend, from `options`, `application_name` and the like. Names are lower-case.
    pub settings: Vec<(String, String)>,
    /// libpq's `connect_timeout`. It is already part of the database's timeouts, as `connect`.
    pub connect_timeout: Option<std::time::Duration>,
}

impl Default for Url {
    fn default() -> Self {
        Self {
            hosts: vec![Endpoint::new("localhost", 5432)],
            user: None,
            password: None,
            dbname: String::new(),
            tls: ServerTls::default(),
            channel_binding: ChannelBinding::default(),
            target_session_attrs: TargetSessionAttrs::default(),
            load_balance: LoadBalance::default(),
            settings: Vec::new(),
            connect_timeout: None,
        }
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let hosts: Vec<_> = self.hosts.iter().map(Endpoint::to_string).collect();
        write!(f, "postgres://{user}{}/{}", hosts.join(","), self.dbname)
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
