//! One connection, from its first byte until a worker, the console or a WAL sender has it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::authenticate::{Proven, authenticate};
use super::limit::{Deadline, too_many_logins};
use super::listeners::Local;
use super::pending::{Failure, PendingClient, Purpose};
use super::replication::Dialed;
use super::{Acceptor, ConsoleLogin, State, cancel};
use crate::auth::keys::Credential;
use crate::auth::startup::{Replication, Startup};
use crate::auth::{AuthRequest, LoginAttempt};
use crate::config::{CONSOLE_DATABASES, Config, PoolMode, Word};
use crate::net::{Address, Stream};
use crate::server::{Arrival, ClientPermit, Peer};
use crate::sql::settings::TEXT_SEARCH;
use crate::upstream::{Greeting, PasswordId};
use crate::wire::{Params, PgError, Severity, SqlState};

/// How many connections that found no room may wait to be told so. Any more are told without being heard first.
const REFUSALS: usize = 16;
const REFUSAL_TIME: Duration = Duration::from_secs(2);

/// The startup setting by which one client asks for session pooling. Postgres never sees it.
const POOL_MODE: &str = "pgpin.pool_mode";

/// Where a client goes once it has logged in.
enum Destination {
    Pool(ClientPermit, Greeting),
    Console { is_admin: bool },
    Replication(ClientPermit, Box<Dialed>),
}

impl Acceptor {
    pub(super) async fn receive(self: Arc<Self>, stream: Stream, address: Address, local: Local, worker: usize) {
        let (state, connected_at) = (self.state.load_full(), Instant::now());
        let client = PendingClient::new(stream, address);
        if self.takes_only_cancels.load(Ordering::Relaxed) {
            return Box::pin(self.refuse(client, &state, shutting_down())).await;
        }
        if !self.has_room_for(&client.stream) {
            let error = PgError::new(SqlState::TOO_MANY_CONNECTIONS, "out of file descriptors");
            let error = error.hint("Raise the limit on open files (LimitNOFILE under systemd, or ulimit -n).");
            return Box::pin(self.refuse(client, &state, error)).await;
        }
        let permit @ Some(_) = self.logins.enter(state.config.limits.logins, connected_at) else {
            return Box::pin(self.refuse(client, &state, too_many_logins())).await;
        };
        let limit = state.login_timeout.as_ref();
        let sleep = pin!(limit.map(|limit| tokio::time::sleep_until((connected_at + limit.value).into())));
        let mut deadline = Deadline { permit, timeout: sleep.as_pin_mut().zip(limit) };

        let (mut client, mut startup) = match client.open(&state, &mut deadline).await {
            Some((client, Purpose::Login(startup))) => (client, startup),
            Some((_open_meanwhile, Purpose::Cancel(request))) => {
                return drop(deadline.bound(Box::pin(self.cancel(request)).as_mut()).await);
            }
            None => return,
        };
        let destination = match self.log_in(&mut client, &mut startup, &state, &mut deadline).await {
            Ok(destination) => destination,
            Err(failure) => return client.close_with(failure, Some(&startup)),
        };
        drop(deadline);

        let (address, tls) = (client.address.clone(), client.stream.is_tls());
        let key = cancel::new_key(startup.takes_long_keys());
        let Startup { user, database, settings, .. } = startup;
        match state.config.log.connections {
            true => tracing::info!(client = %address, user, database, tls, "logged in"),
            false => tracing::debug!(client = %address, user, database, tls, "logged in"),
        }
        if let Destination::Pool(permit, _) | Destination::Replication(permit, _) = &destination
            && permit.timeouts().lease() != local.lease
        {
            // It fails only if the client has left, which whoever has it next will notice.
            let _ = client.stream.set_keepalive(permit.timeouts().lease());
        }
        let peer = Peer { user: user.into(), address, local: local.address, tls, connected_at };
        match destination {
            Destination::Pool(permit, greeting) => {
                let (stream, unread, unsent) = (client.stream, client.input.to_vec(), client.output);
                let arrival = Arrival { stream, unread, unsent, permit, peer, startup: settings, greeting, key };
                self.shared.admit(worker, arrival);
            }
            Destination::Console { is_admin } => {
                let (mut stream, unread, unsent) = (client.stream, client.input, client.output);
                if stream.park().is_ok() {
                    let login =
                        ConsoleLogin { stream, unread, unsent, peer, database, is_admin, startup: settings, key };
                    self.console.admit(login);
                }
            }
            Destination::Replication(_permit, dialed) => {
                drop(state);
                let reason = Box::pin(self.wal_senders.relay(client, *dialed, key)).await;
                tracing::info!(client = %peer.address, user = peer.user, database, "closing because: {reason}");
            }
        }
    }

    /// Hears the client out, since drivers show an error only once they have asked to log in. A cancel needs no room.
    async fn refuse(&self, client: PendingClient, state: &State, error: PgError) {
        let permit @ Some(_) = self.refusals.enter(REFUSALS, Instant::now()) else {
            return client.close_with(error.into(), None);
        };
        let mut deadline = Deadline { permit, timeout: None };
        match tokio::time::timeout(REFUSAL_TIME, client.open(state, &mut deadline)).await {
            Ok(Some((client, Purpose::Login(startup)))) => client.close_with(error.into(), Some(&startup)),
            Ok(Some((_open_meanwhile, Purpose::Cancel(request)))) => {
                drop(deadline.bound(pin!(self.cancel(request))).await)
            }
            Ok(None) | Err(_) => {}
        }
    }

    /// On success, the client's output ends the authentication, and `startup` has the settings to apply.
    async fn log_in(
        &self,
        client: &mut PendingClient,
        startup: &mut Startup,
        state: &State,
        deadline: &mut Deadline<'_>,
    ) -> Result<Destination, Failure> {
        self.until_open().await;
        startup.put_negotiation(&mut client.output);
        let Startup { user, database, replication, .. } = &*startup;
        let (ip, tls) = (client.address.ip(), client.stream.is_tls());
        let who = LoginAttempt { user, database, replication: *replication, ip, tls };
        let proven = deadline.bound(pin!(authenticate(client, who, state))).await??;
        deadline.permit = None;
        AuthRequest::Ok.put(&mut client.output, b"");

        let config = &state.config;
        let settings = settings(startup, &client.address, config)?;
        let destination = match CONSOLE_DATABASES.contains(&who.database) {
            true => console(who, &proven, config)?,
            false => {
                deadline.bound(pin!(self.find_pool(who, &proven, &settings, startup.settings.get(POOL_MODE)))).await??
            }
        };
        if let Some(notice) = &config.login_notice {
            PgError::verbatim(SqlState(*b"00000"), notice).put(&mut client.output, Severity::Notice);
        }
        startup.settings = settings;
        Ok(destination)
    }

    async fn find_pool(
        &self,
        who: LoginAttempt<'_>,
        proven: &Proven,
        settings: &Params,
        mode: Option<&[u8]>,
    ) -> Result<Destination, PgError> {
        if self.is_closing() {
            return Err(shutting_down());
        }
        if self.shared.is_disabled(who.database) {
            let message = format_args!("database \"{}\" is disabled", who.database);
            return Err(PgError::new(SqlState::CANNOT_CONNECT_NOW, message).hint("Run ENABLE on the console."));
        }
        let (credential, is_clients_own) = self.credential(who, proven);
        let mut permit = self.shared.enter(who.database, who.user, credential.clone())?;
        if let Some(mode) = mode {
            permit.set_mode(pool_mode(mode, permit.mode())?);
        }
        match who.replication {
            None => {
                let password = match is_clients_own {
                    true => permit.pool().upstream().confirm_password().await?,
                    false => PasswordId::UNRELATED,
                };
                let greeting = Greeting { password, ..permit.greet(settings).await? };
                Ok(Destination::Pool(permit, greeting))
            }
            Some(kind) => Box::pin(self.dial_wal_sender(permit, credential, kind, settings)).await,
        }
    }

    /// What the pool is to log in with, and whether the client has supplied that.
    ///
    /// It goes by the newest config, or a login that began before a reload would hand the pool an old password.
    fn credential(&self, who: LoginAttempt<'_>, proven: &Proven) -> (Credential, bool) {
        let state = self.state.load();
        let forced = state.config.database(who.database).and_then(|database| database.url.user.as_deref());
        match state.sources.credential_of(forced.unwrap_or(who.user)) {
            Credential::None if forced.is_none_or(|role| role == who.user) => {
                let own = proven.credential();
                let is_some = own != Credential::None;
                (own, is_some)
            }
            listed => (listed, false),
        }
    }

    async fn dial_wal_sender(
        &self,
        permit: ClientPermit,
        credential: Credential,
        kind: Replication,
        settings: &Params,
    ) -> Result<Destination, PgError> {
        let pool = permit.pool().config();
        let url = pool.session_url.as_ref().unwrap_or(&pool.url);
        let dialed = Dialed::new(self.shared.upstreams().open(url, &pool, credential)?, kind, settings).await?;
        Ok(Destination::Replication(permit, Box::new(dialed)))
    }
}

fn shutting_down() -> PgError {
    PgError::new(SqlState::CANNOT_CONNECT_NOW, "shutting down")
}

fn console(who: LoginAttempt<'_>, proven: &Proven, config: &Config) -> Result<Destination, PgError> {
    let is_among = |users: &[String]| users.iter().any(|user| user == who.user);
    let is_admin = matches!(proven, Proven::Owner) || is_among(&config.admins);
    if who.replication.is_some() || !(is_admin || is_among(&config.stats_users)) {
        let message = format!("user \"{}\" is not allowed on the console", who.user);
        let hint = "Add the user to `admins` or `stats_users`, and connect without `replication`.";
        return Err(PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, message).hint(hint));
    }
    Ok(Destination::Console { is_admin })
}

/// A client may keep its backend for longer than its pool's mode says, and never for less.
fn pool_mode(asked: &[u8], of_pool: PoolMode) -> Result<PoolMode, PgError> {
    let mode = PoolMode::from_word(&String::from_utf8_lossy(asked)).ok();
    mode.filter(|&mode| mode == PoolMode::Session || mode == of_pool).ok_or_else(|| {
        let message = format_args!("invalid value for parameter \"{POOL_MODE}\": \"{}\"", asked.escape_ascii());
        PgError::new(SqlState::INVALID_PARAMETER_VALUE, message)
            .detail(format_args!("This pool's own mode is \"{of_pool}\"."))
            .hint("Ask for \"session\", or leave the setting out.")
    })
}

/// The client's startup settings, as the config amends them.
fn settings(startup: &Startup, address: &Address, config: &Config) -> Result<Params, PgError> {
    let is_ignored =
        |name: &[u8]| config.ignore_startup_parameters.iter().any(|it| name.eq_ignore_ascii_case(it.as_bytes()));
    if let Some(error) = startup.bad_option.as_ref().filter(|_| !is_ignored(b"options")) {
        return Err(error.clone());
    }
    let settings =
        startup.settings.filtered(|name| !is_ignored(name) && !name.eq_ignore_ascii_case(POOL_MODE.as_bytes()));
    // An unqualified name is taken to be built in.
    let path = settings.get("search_path").unwrap_or_default().to_ascii_lowercase();
    let is_catalog_late =
        path.split(|&byte| byte == b',').skip(1).any(|it| memchr::memmem::find(it, b"pg_catalog").is_some());
    if is_catalog_late && settings.get(TEXT_SEARCH).is_some_and(|name| !name.contains(&b'.')) {
        let message = "default_text_search_config needs its schema when pg_catalog is not first in search_path";
        return Err(PgError::new(SqlState::INVALID_PARAMETER_VALUE, message));
    }
    if !config.application_name_add_host {
        return Ok(settings);
    }
    let (name, host) = (settings.get("application_name").unwrap_or(b"app"), address.to_string());
    Ok(settings.with(b"application_name", &[name, b" - ", host.as_bytes()].concat()))
}
