//! One validated model, filled from TOML, from a pgbouncer.ini or from a URL.

mod auth;
mod command;
mod database;
mod endpoint;
mod environment;
mod error;
pub mod hba;
pub mod ldap;
mod load;
mod process;
mod read;
mod secret;
mod timeouts;
mod tls;
mod url;
mod words;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use self::auth::{Auth, AuthMethod, AuthQuery, Lookup};
pub use self::command::{CommandOutputs, PasswordCommand};
pub use self::database::{Caps, Chain, Database, PinnedSize, PoolConfig, PoolMode, PoolSettings, Route, User};
pub use self::endpoint::Endpoint;
pub use self::environment::{DATABASE_URL, Environment};
pub use self::error::Error;
pub use self::load::{Origin, Overrides, Setting, Source};
pub use self::process::{Convoys, Limits, Listen, Log, LogFormat, LogLevel, Peer};
pub use self::read::{Files, parse_userlist, split_options};
pub use self::secret::Secret;
pub use self::timeouts::{Contradiction, Limit, Timeout, TimeoutLayer, Timeouts};
pub use self::tls::{ClientTls, Revocations, RootCert, ServerTls, SslMode, SslNegotiation, TlsPolicy, TlsVersion};
pub use self::url::{ChannelBinding, LoadBalance, RequireAuth, TargetSessionAttrs, Url};
pub use self::words::Word;

/// The names of the console. No entry of [`Config::databases`] answers to them.
pub const CONSOLE_DATABASES: [&str; 2] = ["pgpin", "pgbouncer"];

/// Everything that pgpin can be told.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// Where this came from, for [`Config::reload`].
    pub source: Source,
    /// What was written there, for [`Config::set`].
    #[doc(hidden)]
    pub document: Arc<read::Document>,
    /// What the command line and the environment laid over the source.
    pub overrides: Overrides,
    /// The parts of URLs that came from libpq's variables and files, for [`Config::origins`].
    pub supplied: Vec<Origin>,
    /// The files that [`Config::refresh`] reads again: passwords, URLs and the user list. Each has the text that is in
    /// effect, if it could be read.
    pub secret_files: BTreeMap<PathBuf, Option<Secret>>,
    /// Every `password_command`, with the output that is in effect.
    pub commands: CommandOutputs,
    /// What was accepted but deserves a word, one sentence each. They are logged at start and printed by `check`.
    pub notes: Vec<String>,

    pub threads: usize,
    pub listen: Listen,
    pub http_listen: Option<SocketAddr>,
    pub tls: ClientTls,
    pub auth: Auth,
    /// Users who may run any console command.
    pub admins: Vec<String>,
    /// Users who may run the console's `SHOW` commands.
    pub stats_users: Vec<String>,

    /// By the name that clients ask for. `*` matches any other name.
    pub databases: BTreeMap<String, Database>,
    /// Users with settings of their own. Passwords are in [`Auth::passwords`].
    pub users: BTreeMap<String, User>,
    /// For every pool, unless its database or its user says otherwise.
    pub pool: PoolSettings,
    /// For every database that has no caps of its own.
    pub database_caps: Caps,
    /// For every user who has no caps of their own.
    pub user_caps: Caps,
    /// The most connections to any one server, over all its databases and roles. Zero is no cap.
    pub server_backends: usize,
    /// The lowest layer of timeouts. Read effective ones from [`Config::route`] or [`Config::global_timeouts`].
    pub timeouts: TimeoutLayer,
    pub limits: Limits,

    pub convoys: Convoys,
    /// Some database has replicas and a `replica_staleness`.
    pub allows_stale_reads: bool,
    /// Ask Postgres what the session holds after every transaction, whatever its text.
    pub ask_always: bool,
    /// Libraries whose functions keep state in a backend, beyond those that pgpin knows. No directory, and no `.so`.
    pub stateful_libraries: Vec<String>,
    /// How often free backends are searched for advisory locks.
    pub audit_interval: Duration,
    /// How long lock holders may stay after SIGTERM.
    pub drain: Duration,
    /// Lower-case names of startup parameters to drop. `options` drops whatever in `options` is not a setting.
    pub ignore_startup_parameters: Vec<String>,
    /// Append the client's address to its `application_name`.
    pub application_name_add_host: bool,
    /// Sent to each client as a notice when it logs in.
    pub login_notice: Option<String>,

    /// This instance's number among [`Config::peers`], or 0.
    pub peer_id: u16,
    /// Instances that a cancel may belong to. One whose id is [`Config::peer_id`] is this instance.
    pub peers: Vec<Peer>,

    pub log: Log,
    /// The period of the averages in `SHOW STATS`.
    pub stats_period: Duration,
    pub pidfile: Option<PathBuf>,
    /// The Unix user to become after starting as root.
    pub run_as: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            source: Source::Text,
            document: Arc::default(),
            overrides: Overrides::default(),
            supplied: Vec::new(),
            secret_files: BTreeMap::new(),
            commands: CommandOutputs::new(),
            notes: Vec::new(),
            threads: std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 4)),
            listen: Listen::default(),
            http_listen: None,
            tls: ClientTls::default(),
            auth: Auth::default(),
            admins: Vec::new(),
            stats_users: Vec::new(),
            databases: BTreeMap::new(),
            users: BTreeMap::new(),
            pool: PoolSettings::default(),
            database_caps: Caps::default(),
            user_caps: Caps::default(),
            server_backends: 0,
            timeouts: TimeoutLayer::default(),
            limits: Limits::default(),
            convoys: Convoys::On,
            allows_stale_reads: false,
            ask_always: false,
            stateful_libraries: Vec::new(),
            audit_interval: Duration::from_secs(10),
            drain: Duration::from_secs(30),
            ignore_startup_parameters: Vec::new(),
            application_name_add_host: false,
            login_notice: None,
            peer_id: 0,
            peers: Vec::new(),
            log: Log::default(),
            stats_period: Duration::from_secs(60),
            pidfile: None,
            run_as: None,
        }
    }
}
