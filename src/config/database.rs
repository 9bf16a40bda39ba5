//! Databases and users as written, and the pool that a client of one gets.

use std::fmt;
use std::time::Duration;

use super::words::words;
use super::{AuthMethod, CONSOLE_DATABASES, Config, Lookup, TimeoutLayer, Timeouts, Url};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Database {
    pub url: Url,
    /// Where session state goes when `url` is a transaction pooler.
    pub session_url: Option<Url>,
    /// Standbys that may answer reads. Each has one host, and the user of `url`.
    pub replicas: Vec<Url>,
    /// How far a replica's answer may lag behind writes that are made around this process.
    pub replica_staleness: Duration,
    pub pool: PoolSettings,
    pub caps: Caps,
    /// Runs on each new backend.
    pub connect_query: Option<String>,
    pub lookup: Lookup,
    pub timeouts: TimeoutLayer,
}

impl Database {
    /// Every URL that it connects to.
    pub fn urls(&self) -> impl Iterator<Item = &Url> {
        [&self.url].into_iter().chain(&self.session_url).chain(&self.replicas)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct User {
    pub pool: PoolSettings,
    pub caps: Caps,
    pub timeouts: TimeoutLayer,
}

/// One layer of pool settings. The user's wins over the database's, and that over the global one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolSettings {
    pub mode: Option<PoolMode>,
    pub size: Option<usize>,
    pub pinned_size: Option<PinnedSize>,
    pub min_size: Option<usize>,
    pub reserve_size: Option<usize>,
    pub reserve_timeout: Option<Duration>,
}

impl PoolSettings {
    /// These settings, with the gaps filled from `lower`.
    pub fn or(self, lower: Self) -> Self {
        Self {
            mode: self.mode.or(lower.mode),
            size: self.size.or(lower.size),
            pinned_size: self.pinned_size.or(lower.pinned_size),
            min_size: self.min_size.or(lower.min_size),
            reserve_size: self.reserve_size.or(lower.reserve_size),
            reserve_timeout: self.reserve_timeout.or(lower.reserve_timeout),
        }
    }

    pub fn mode(self) -> PoolMode {
        self.mode.unwrap_or_default()
    }

    pub fn size(self) -> usize {
        self.size.unwrap_or(20)
    }

    pub fn pinned_size(self) -> PinnedSize {
        self.pinned_size.unwrap_or_default()
    }

    pub fn min_size(self) -> usize {
        self.min_size.unwrap_or(0)
    }

    pub fn reserve_size(self) -> usize {
        self.reserve_size.unwrap_or(0)
    }

    pub fn reserve_timeout(self) -> Duration {
        self.reserve_timeout.unwrap_or(Duration::from_secs(5))
    }
}

/// How many backends may be pinned outside a pool's size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PinnedSize {
    /// As many as the server has room for.
    #[default]
    Auto,
    /// Zero keeps pinned backends inside the pool.
    Fixed(usize),
}

impl fmt::Display for PinnedSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Fixed(size) => size.fmt(f),
        }
    }
}

/// Caps over all the pools of one database, or of one user. As written, zero lifts a lower layer's cap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caps {
    pub backends: Option<usize>,
    pub clients: Option<usize>,
}

impl Caps {
    /// The caps in effect, given the global ones. None of them is zero.
    pub fn or(self, lower: Self) -> Self {
        let choose = |own: Option<usize>, lower| own.or(lower).filter(|&cap| cap > 0);
        Self { backends: choose(self.backends, lower.backends), clients: choose(self.clients, lower.clients) }
    }
}

words! {
    /// How long a client keeps a backend at least.
    #[derive(Default)]
    PoolMode {
        #[default]
        Transaction = "transaction",
        Session = "session",
        /// As `Transaction`, but transaction blocks are refused.
        Statement = "statement",
    }
}

/// Where one client goes.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub pool: PoolConfig,
    /// Of this database and this client's user.
    pub timeouts: Timeouts,
}

/// The settings in effect for one database and one role.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolConfig {
    /// As clients name it.
    pub database: String,
    /// The role on the server.
    pub user: String,
    /// Its `user` is set only if the configuration forces the role.
    pub url: Url,
    pub session_url: Option<Url>,
    pub replicas: Vec<Url>,
    pub replica_staleness: Duration,
    /// `url` is one of another pool's `replicas`.
    pub is_replica: bool,
    pub mode: PoolMode,
    pub size: usize,
    pub pinned_size: PinnedSize,
    pub min_size: usize,
    /// Extra backends, for clients that have waited for `reserve_timeout`.
    pub reserve_size: usize,
    pub reserve_timeout: Duration,
    /// Over all databases and roles of the server that the pool connects to.
    pub max_server_backends: Option<usize>,
    pub max_database_backends: Option<usize>,
    pub max_user_backends: Option<usize>,
    pub max_database_clients: Option<usize>,
    /// In a [`Route`], this is the cap of the user that the client logged in as.
    pub max_user_clients: Option<usize>,
    pub connect_query: Option<String>,
    /// As [`Config::stateful_libraries`].
    pub stateful_libraries: Vec<String>,
    /// Of the database and the server role. `lease`, `connect`, `server_idle` and `server_lifetime` are read here.
    pub timeouts: Timeouts,
}

impl PoolConfig {
    /// The settings of the pool on each of its replicas.
    pub fn of_replicas(&self) -> impl Iterator<Item = Self> {
        self.replicas.iter().map(|replica| Self {
            url: Url { user: self.url.user.clone(), ..replica.clone() },
            session_url: None,
            replicas: Vec::new(),
            is_replica: true,
            pinned_size: PinnedSize::Fixed(0),
            min_size: 0,
            ..self.clone()
        })
    }
}

/// The timeouts of one kind of client.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain<'a> {
    /// `None`: any database without timeouts of its own.
    pub database: Option<&'a str>,
    /// `None`: any user without timeouts of their own.
    pub user: Option<&'a str>,
    pub timeouts: Timeouts,
}

impl Config {
    /// Where a client that logs in to `database` as `user` goes. `None`: there is no such database.
    pub fn route(&self, database: &str, user: &str) -> Option<Route> {
        let entry = self.database(database)?;
        let mut pool = self.pool_config(database, entry, entry.url.user.as_deref().unwrap_or(user));
        match (self.auth.method, &entry.url.user) {
            // An unchecked name must not choose the role, and one role's password must not open another's pool.
            (AuthMethod::Any, None) => return None,
            (AuthMethod::Postgres, Some(role)) if role != user => return None,
            (AuthMethod::Postgres, _) => pool.url.user = None,
            _ => {}
        }
        pool.max_user_clients = self.caps_of_user(user).clients;
        Some(Route { pool, timeouts: self.timeouts_of(entry, self.users.get(user)) })
    }

    /// The entry that serves `name`: its own, or `*`.
    pub fn database(&self, name: &str) -> Option<&Database> {
        if CONSOLE_DATABASES.contains(&name) {
            return None;
        }
        self.databases.get(name).or_else(|| self.databases.get("*"))
    }

    /// The caps in effect for `user`.
    pub fn caps_of_user(&self, user: &str) -> Caps {
        self.users.get(user).map(|user| user.caps).unwrap_or_default().or(self.user_caps)
    }

    /// The timeouts of a client whose database and user are not known yet, and of the console.
    pub fn global_timeouts(&self) -> Timeouts {
        Timeouts::layered([&self.timeouts])
    }

    /// The timeouts in effect for `user` in `database`. `None` is any user without settings of their own.
    pub fn timeouts_of(&self, database: &Database, user: Option<&User>) -> Timeouts {
        Timeouts::layered([&self.timeouts, &database.timeouts].into_iter().chain(user.map(|user| &user.timeouts)))
    }

    /// Every combination of timeouts that a client can get.
    pub fn timeout_chains(&self) -> Vec<Chain<'_>> {
        let (plain, databases): (Vec<_>, Vec<_>) = self.databases.iter().partition(|(_, own)| own.timeouts.is_empty());
        let any_database = (!plain.is_empty() || databases.is_empty()).then_some(None);
        let users: Vec<_> = self.users.iter().filter(|(_, own)| !own.timeouts.is_empty()).map(Some).collect();
        let mut chains = Vec::new();
        for database in any_database.into_iter().chain(databases.into_iter().map(Some)) {
            for user in [None].iter().chain(&users) {
                let own = [database.map(|(_, own)| &own.timeouts), user.map(|(_, own)| &own.timeouts)];
                chains.push(Chain {
                    database: database.map(|(name, _)| name.as_str()),
                    user: user.map(|(name, _)| name.as_str()),
                    timeouts: Timeouts::layered([&self.timeouts].into_iter().chain(own.into_iter().flatten())),
                });
            }
        }
        chains
    }

    pub(super) fn pool_config(&self, name: &str, database: &Database, role: &str) -> PoolConfig {
        let user = self.users.get(role);
        let pool = user.map(|user| user.pool).unwrap_or_default().or(database.pool).or(self.pool);
        let (database_caps, user_caps) = (database.caps.or(self.database_caps), self.caps_of_user(role));
        let named = |url: &Url, fallback: &str| Url {
            dbname: if url.dbname.is_empty() { fallback.into() } else { url.dbname.clone() },
            ..url.clone()
        };
        let url = named(&database.url, name);
        PoolConfig {
            database: name.into(),
            user: role.into(),
            session_url: database.session_url.as_ref().map(|session_url| named(session_url, &url.dbname)),
            replicas: database.replicas.iter().map(|replica| named(replica, &url.dbname)).collect(),
            replica_staleness: database.replica_staleness,
            is_replica: false,
            url,
            mode: pool.mode(),
            size: pool.size(),
            pinned_size: pool.pinned_size(),
            min_size: pool.min_size().min(pool.size()),
            reserve_size: if pool.reserve_timeout().is_zero() { 0 } else { pool.reserve_size() },
            reserve_timeout: pool.reserve_timeout(),
            max_server_backends: Some(self.server_backends).filter(|&cap| cap > 0),
            max_database_backends: database_caps.backends,
            max_user_backends: user_caps.backends,
            max_database_clients: database_caps.clients,
            max_user_clients: user_caps.clients,
            connect_query: database.connect_query.clone(),
            stateful_libraries: self.stateful_libraries.clone(),
            timeouts: self.timeouts_of(database, user),
        }
    }
}
