//! Everything between a TCP connect and a client that has logged in.
//!
//! | file | job |
//! |---|---|
//! | `listeners`, `takeover` | the listening sockets, and their move to a new process |
//! | `successor`, `predecessors` | the clients' move: the old process's end, and the new one's |
//! | `accept`, `limit` | new connections, and the limits on those that have not logged in |
//! | `pending`, `tls`, `certificates`, `proxy_header` | the packets up to the StartupMessage |
//! | `authenticate`, `passwords`, `answers`, `ldap` | the proof of who a client is, and where its password comes from |
//! | `login` | one connection from start to hand-over |
//! | `cancel`, `replication` | the connections that no worker's engine sees |

mod accept;
mod answers;
mod authenticate;
mod cancel;
mod certificates;
mod ldap;
mod limit;
mod listeners;
mod login;
mod passwords;
mod pending;
mod predecessors;
pub mod proxy_header;
mod replication;
mod successor;
mod takeover;
mod tls;

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use bytes::BytesMut;
use tokio::runtime::Handle;
use tokio::sync::watch;

pub use self::accept::AcceptLoop;
use self::limit::LoginLimit;
pub use self::listeners::{Listener, Listeners};
use self::passwords::PasswordSources;
pub use self::predecessors::{Predecessors, Standing, attend};
use self::replication::WalSenders;
pub use self::successor::hand_over;
pub use self::takeover::{CancelRelay, Predecessor, Rendezvous, StopSign, Successor};
pub use self::tls::Tls;
pub use super::handover::{Lobby, LobbyAddress};
use super::{CancelKey, Peer, Shared};
use crate::auth::LoginAttempt;
use crate::auth::keys::Credential;
use crate::config::hba::Rule;
use crate::config::{AuthMethod, CONSOLE_DATABASES, Config, Limit, Timeout};
use crate::net::Stream;
use crate::wire::Params;

pub struct Acceptor {
    shared: Arc<Shared>,
    state: ArcSwap<State>,
    /// One for each worker.
    runtimes: Vec<Handle>,
    assigned: AtomicUsize,
    logins: LoginLimit,
    /// For connections that found no room, while they are told so.
    refusals: LoginLimit,
    /// A socket whose descriptor is this high is refused, so that some are left for backends.
    descriptor_limit: u64,
    /// Logins wait for this.
    is_open: watch::Sender<bool>,
    is_closing: AtomicBool,
    /// New connections are heard only in case they are cancel requests.
    takes_only_cancels: AtomicBool,
    wal_senders: WalSenders,
    console: Box<dyn Console>,
    predecessors: Predecessors,
}

/// Serves the databases in [`CONSOLE_DATABASES`].
pub trait Console: Send + Sync {
    fn admit(&self, login: ConsoleLogin);

    /// Whether the key is that of a console client.
    fn cancel(&self, key: &CancelKey) -> bool;
}

/// An admin or a stats user who has logged in.
pub struct ConsoleLogin {
    /// Parked.
    pub stream: Stream,
    pub unread: BytesMut,
    /// The end of its login, up to AuthenticationOk.
    pub unsent: Vec<u8>,
    pub peer: Peer,
    pub database: String,
    pub is_admin: bool,
    pub startup: Params,
    pub key: CancelKey,
}

impl Acceptor {
    /// `open_files` is the process's limit on file descriptors.
    pub fn new(
        shared: Arc<Shared>,
        tls: Option<Tls>,
        runtimes: Vec<Handle>,
        console: Box<dyn Console>,
        open_files: u64,
    ) -> Arc<Self> {
        Arc::new(Self {
            state: ArcSwap::from_pointee(State::new(&shared, shared.config(), tls, None)),
            shared,
            runtimes,
            assigned: AtomicUsize::new(0),
            logins: LoginLimit::default(),
            refusals: LoginLimit::default(),
            descriptor_limit: open_files - (open_files / 4).min(1024),
            is_open: watch::Sender::new(false),
            is_closing: AtomicBool::new(false),
            takes_only_cancels: AtomicBool::new(false),
            wal_senders: WalSenders::default(),
            console,
            predecessors: Predecessors::default(),
        })
    }

    /// Until this is called, logins wait and no connection to a server is made.
    pub fn open(&self) {
        if !self.is_open.send_replace(true) {
            self.prepare();
        }
    }

    async fn until_open(&self) {
        if !*self.is_open.borrow() {
            let _ = self.is_open.subscribe().wait_for(|is_open| *is_open).await;
        }
    }

    /// Applies a config to the whole server, with `tls` towards clients.
    pub fn reload(&self, config: Arc<Config>, tls: Option<Tls>) {
        self.shared.reload(config.clone());
        self.state.store(Arc::new(State::new(&self.shared, config, tls, Some(&self.state.load()))));
        self.prepare();
    }

    /// What [`reload`](Self::reload) was given last.
    pub fn current_tls(&self) -> Option<Tls> {
        self.state.load().tls.clone()
    }

    /// Does what need not wait for a login: derives keys, gives the pools their roles' listed passwords, and starts
    /// those that have a role and a minimum size.
    fn prepare(&self) {
        let state = self.state.load_full();
        let config = &state.config;
        let pools = self.shared.pools().into_iter().map(|pool| pool.config());
        let running = pools.filter_map(|pool| config.route(&pool.database, &pool.user));
        let running = running.filter(|route| state.sources.credential_of(&route.pool.user) != Credential::None);
        let named = config.databases.iter().filter(|(name, _)| *name != "*");
        let eager = named.filter_map(|(name, database)| config.route(name, database.url.user.as_ref()?));
        for route in running.chain(eager.filter(|route| route.pool.min_size > 0)) {
            if let Err(error) = self.shared.pool(&route, state.sources.credential_of(&route.pool.user)) {
                tracing::warn!(database = route.pool.database, %error, "cannot start a pool");
            }
        }
        self.shared.service().spawn(async move { state.sources.accounts.prepare().await });
    }

    /// What a listed role can log in to Postgres with, best first.
    pub fn credentials_of(&self, role: &str) -> [Credential; 2] {
        let account = self.state.load().sources.accounts.listed(role).cloned();
        account.map(|account| [account.credential(), account.previous_credential()]).unwrap_or_default()
    }

    /// How many connections there may be before the file descriptors run short.
    pub fn room(&self) -> u64 {
        self.descriptor_limit
    }

    /// Connections that have not logged in yet.
    pub fn login_count(&self) -> usize {
        self.logins.count()
    }

    /// From now on, only the console can be logged in to.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::Relaxed)
    }

    /// Refuses the login of each connection that comes from now on.
    pub fn take_only_cancels(&self) {
        self.takes_only_cancels.store(true, Ordering::Relaxed);
    }

    pub fn predecessors(&self) -> &Predecessors {
        &self.predecessors
    }

    /// Whether a pause of this database, or of all, must still wait for an older process.
    pub fn older_ones_may_use(&self, database: Option<&str>) -> bool {
        let version = self.shared.switches().borrow().version;
        self.predecessors.may_use(database, version)
    }

    fn has_room_for(&self, stream: &Stream) -> bool {
        !stream.fd().is_ok_and(|fd| fd.as_raw_fd() as u64 >= self.descriptor_limit)
    }

    fn next_worker(&self) -> usize {
        self.assigned.fetch_add(1, Ordering::Relaxed) % self.runtimes.len()
    }

    /// What clients' connections are encrypted with now.
    pub fn tls(&self) -> Option<Arc<rustls::ServerConfig>> {
        self.state.load().tls.as_ref().map(|tls| tls.config.clone())
    }

    /// Whether `user` may log in to the console from there, and this is the password. False if there is no password to
    /// compare it with.
    pub async fn check_password(&self, user: &str, password: &[u8], from: SocketAddr, tls: bool) -> bool {
        let state = self.state.load_full();
        let (config, sources, database) = (&*state.config, &state.sources, CONSOLE_DATABASES[0]);
        let ip = Some(from.ip().to_canonical());
        let (method, rule) = state.method(LoginAttempt { user, database, replication: None, ip, tls });
        match method {
            AuthMethod::Ldap => sources.check_in_ldap(config.auth.ldap_of(rule), user, password).await.is_ok(),
            AuthMethod::Postgres => sources.check_on_server(config, database, false, user, password).await.is_ok(),
            AuthMethod::Cert | AuthMethod::Peer | AuthMethod::Reject | AuthMethod::Hba => false,
            method => match sources.find(config, database, user, method).await {
                Ok(found) => sources.check_stored(&found.account, user, password).await,
                Err(_) => false,
            },
        }
    }
}

/// A config, and what logins need of it. A login keeps the one that it began with.
struct State {
    config: Arc<Config>,
    tls: Option<Tls>,
    sources: PasswordSources,
    login_timeout: Option<Limit>,
}

impl State {
    fn new(shared: &Arc<Shared>, config: Arc<Config>, tls: Option<Tls>, previous: Option<&Self>) -> Self {
        let sources = PasswordSources::new(&config, shared.clone(), previous.map(|state| &state.sources));
        Self { login_timeout: config.global_timeouts().get(Timeout::Login).cloned(), config, tls, sources }
    }

    /// Postgres decides only for those who have no password here.
    fn method(&self, who: LoginAttempt<'_>) -> (AuthMethod, Option<&Rule>) {
        let is_listed = || self.config.auth.passwords.get(who.user).is_some_and(|it| !it.expose().is_empty());
        match who.method(&self.config.auth) {
            (AuthMethod::Postgres, rule) if is_listed() => (AuthMethod::Scram, rule),
            chosen => chosen,
        }
    }
}
