//! One pool's upstream on a runtime of its own, with no proxy around it.

use std::collections::BTreeMap;
use std::sync::Arc;

use pgpin::auth::keys::Credential;
use pgpin::config::{Config, PoolConfig};
use pgpin::upstream::{Dialed, Greeting, Profile, Upstream, Upstreams};
use pgpin::wire::{Params, PgError};
use tokio::runtime::{Builder, Runtime};

use crate::support::{Cluster, Database, PASSWORD};

pub struct Dialer {
    pub upstream: Arc<Upstream>,
    pub upstreams: Upstreams,
    pub pool: PoolConfig,
    runtime: Runtime,
}

impl Dialer {
    /// As `app`, with the right password.
    pub fn new(url: &str) -> Self {
        Self::with(url, "")
    }

    /// `toml` follows the URL in the database's table.
    pub fn with(url: &str, toml: &str) -> Self {
        let pool = pool_config(url, toml);
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let upstreams = Upstreams::new(runtime.handle().clone());
        let upstream = upstreams.open(&pool.url, &pool, password(PASSWORD)).unwrap();
        Self { upstream, upstreams, pool, runtime }
    }

    pub fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }

    pub fn dial(&self) -> Result<Dialed, PgError> {
        self.run(self.upstream.dial())
    }

    pub fn greet(&self, startup: &[(&str, &str)]) -> Result<Greeting, PgError> {
        self.run(self.upstream.greet(&startup.iter().copied().collect()))
    }

    /// The profile that a client gets who logs in after a change through pgpin.
    #[track_caller]
    pub fn profile(&self) -> Arc<Profile> {
        self.upstreams.announce_new_defaults();
        self.greet(&[]).unwrap().profile
    }

    /// One value, from the control connection.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.run(self.upstream.query(sql, &[])).unwrap().one().unwrap().text(0).into()
    }

    /// One login. `Ok(true)` if the server asked for the password.
    pub fn verify(&self, credential: Credential) -> Result<bool, PgError> {
        self.run(self.upstreams.verify(&self.pool.url, &self.pool, credential, false))
    }

    #[track_caller]
    pub fn refusal(&self) -> PgError {
        self.dial().err().expect("a refusal")
    }
}

/// An empty database on the shared server, and an upstream for it.
pub fn scene() -> (Database, Dialer) {
    let db = Cluster::shared().database();
    let dialer = Dialer::new(&url(db.port, &db.name));
    (db, dialer)
}

/// Each is what follows `ALTER ROLE app IN DATABASE … SET`.
pub fn set_defaults(db: &Database, settings: &[&str]) {
    let mut admin = db.admin();
    for setting in settings {
        admin.sql(format!("ALTER ROLE app IN DATABASE {} SET {setting}", db.name));
    }
}

pub fn pool_config(url: &str, toml: &str) -> PoolConfig {
    let text = format!("[databases.db]\nurl = \"{url}\"\n{toml}\n[users.app]\npassword = \"{PASSWORD}\"\n");
    Config::from_toml(&text, &|path| std::fs::read_to_string(path)).unwrap().route("db", "app").unwrap().pool
}

pub fn password(text: &str) -> Credential {
    Credential::Password(text.into())
}

/// With no user and no password.
pub fn url(port: u16, database: &str) -> String {
    format!("postgres://127.0.0.1:{port}/{database}")
}

pub fn to_map(params: &Params) -> BTreeMap<String, String> {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    params.iter().map(|(name, value)| (text(name), text(value))).collect()
}

#[track_caller]
pub fn assert_error(error: &PgError, code: &str, words: &str) {
    assert!(error.code().to_string() == code && error.message().contains(words), "{error:?}");
}
