//! A new connection to a target: which host it goes to, and what is asked of it first.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use super::connection::Connection;
use super::errors::{is_full, is_refusal, is_transient, summary, timed_out};
use super::facts::{Facts, OWN_FACTS};
use super::identity::Identity;
use super::login::Login;
use super::strays;
use super::target::{Order, Target};
use crate::auth::keys::Credential;
use crate::config::{Limit, TargetSessionAttrs};
use crate::net::Address;
use crate::wire::{Params, PgError, SqlState};

/// The role's defaults must not get in the way: `pg_stat_get_activity` hides a session from any other role.
const BEFORE_FACTS: &str = "SET LOCAL statement_timeout = 0; SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL role = none; SET LOCAL search_path = pg_catalog, pg_temp; ";

/// One try at getting a connection.
pub(super) struct Attempt {
    pub target: Arc<Target>,
    pub credential: Credential,
    pub purpose: Purpose,
    pub startup: Params,
    pub order: Order,
    /// Whether one of pgpin's optional connections gives way if the server is full.
    pub makes_room: bool,
    /// Under `prefer-standby`, no primary will do.
    pub needs_standby: bool,
    password_accepted: AtomicBool,
}

/// What a connection is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// For pgpin's own queries.
    Own,
    Backend,
    /// A backend of a transaction pooler, where a query would wait its turn and say nothing about the next one.
    PooledBackend,
    /// Nothing is asked of it, as it may not even take SQL.
    Bare,
    PasswordCheck,
}

impl Attempt {
    pub fn new(target: &Arc<Target>, credential: Credential, purpose: Purpose) -> Self {
        let is_own = matches!(purpose, Purpose::Own | Purpose::PasswordCheck);
        Self {
            target: target.clone(),
            credential,
            purpose,
            startup: is_own.then_some(("application_name", strays::NAME)).into_iter().collect(),
            order: if purpose == Purpose::Own { Order::Listed } else { Order::Balanced },
            makes_room: true,
            needs_standby: false,
            password_accepted: AtomicBool::new(false),
        }
    }

    /// Whether the last server to decide asked for the password and accepted it, even if it then refused the login.
    pub fn was_password_accepted(&self) -> bool {
        self.password_accepted.load(Relaxed)
    }

    /// Logs in to the first host that matches `target_session_attrs`.
    pub async fn run(&self) -> Result<Connection, PgError> {
        let began = Instant::now();
        let outcome = match self.search().await {
            Err(error) if self.make_room(&error).await => self.search().await,
            outcome => outcome,
        };
        // An optional connection that finds the server full keeps no client waiting.
        if self.makes_room || !outcome.as_ref().is_err_and(is_full) {
            self.target.common.outages.note(&self.target.url, outcome.as_ref().err(), began..Instant::now());
        }
        outcome
    }

    /// Logs in at the address of another connection, whatever kind of server is there.
    pub async fn run_beside(&self, other: &Identity, limit: Option<Limit>) -> Result<Connection, PgError> {
        match self.log_in_at(other.host, &other.address, limit.clone()).await {
            Err(error) if self.make_room(&error).await => self.log_in_at(other.host, &other.address, limit).await,
            outcome => outcome,
        }
    }

    async fn make_room(&self, refusal: &PgError) -> bool {
        self.makes_room && self.target.common.permits.make_room(&self.target.pool(), refusal).await
    }

    /// As in libpq, the `connect` timeout applies to each address, and a server's refusal ends the search.
    pub async fn search(&self) -> Result<Connection, PgError> {
        let (target, attrs) = (&self.target, self.target.url.target_session_attrs);
        let (mut errors, mut fallback) = (Vec::new(), None::<(usize, Address)>);
        let mut candidates = target.candidates(&self.order, &mut errors).await.into_iter();
        while let Some((host, address)) = candidates.next() {
            let error = match self.log_in_at(host, &address, target.connect_limit()).await {
                Ok(connection) if target.admit(&connection.facts) => {
                    target.note_outcome(&address, false);
                    let is_last = candidates.len() == 0 && fallback.is_none() && !self.needs_standby;
                    if attrs != TargetSessionAttrs::PreferStandby || connection.facts.is_standby || is_last {
                        return Ok(connection);
                    }
                    // It is not kept meanwhile, as one permit covers one connection.
                    connection.close().await;
                    fallback.get_or_insert((host, address));
                    continue;
                }
                Ok(connection) => {
                    connection.close().await;
                    let message =
                        format_args!("the server at {address} is not {attrs}, as target_session_attrs requires");
                    PgError::new(SqlState::UNABLE_TO_CONNECT, message)
                }
                Err(error) if is_transient(&error) || fallback.is_some() => error,
                Err(error) => return Err(error),
            };
            target.note_outcome(&address, true);
            errors.push(error);
        }
        let (host, address) = fallback.filter(|_| !self.needs_standby).ok_or_else(|| summary(errors))?;
        self.log_in_at(host, &address, target.connect_limit()).await
    }

    async fn log_in_at(&self, host: usize, address: &Address, limit: Option<Limit>) -> Result<Connection, PgError> {
        let Self { target, credential, startup, password_accepted, .. } = self;
        let answered = &AtomicBool::new(false);
        let keys = (self.purpose != Purpose::PasswordCheck).then_some(&target.common.keys);
        let attempt = async {
            let login = Login { target, host, address, credential, keys, startup, answered, password_accepted };
            let mut connection = self.log_in_or_renew(login).await?;
            self.learn_facts(&mut connection).await?;
            connection.patience = target.connect_limit().map(|limit| limit.value);
            Ok(connection)
        };
        let mut is_silent = false;
        let outcome = match limit {
            None => attempt.await,
            Some(limit) => tokio::time::timeout(limit.value, attempt).await.unwrap_or_else(|_| {
                is_silent = !answered.load(Relaxed);
                let (code, awaited) = match is_silent {
                    false => (SqlState::CANNOT_CONNECT_NOW, " to be ready"),
                    true => (SqlState::UNABLE_TO_CONNECT, ""),
                };
                Err(timed_out(code, format_args!("the server at {address}{awaited}"), &limit))
            }),
        };
        target.common.hosts.note_silence(address, is_silent);
        let is_the_clients_fault = |error| self.purpose == Purpose::PasswordCheck && !is_transient(error);
        if !outcome.as_ref().is_err_and(is_the_clients_fault) {
            target.common.hosts.note(&target.url.hosts[host], address, outcome.as_ref().map(|it| &it.facts));
        }
        outcome
    }

    /// After a refusal, the credential's source is read again, and another that it gives is tried once.
    async fn log_in_or_renew(&self, login: Login<'_>) -> Result<Connection, PgError> {
        let target = &self.target;
        let renewer = target.common.renewer.get().filter(|_| self.purpose != Purpose::PasswordCheck);
        match (login.run().await, renewer) {
            (Err(error), Some(renewer)) if is_refusal(&error) => {
                match renewer.renew(&target.pool().database, &target.user, &target.url, &self.credential).await {
                    Ok(Some(renewed)) => Login { credential: &renewed, ..login }.run().await,
                    Ok(None) => Err(error),
                    Err(fault) => Err(error.detail(format_args!("pgpin has no other password, as {fault}."))),
                }
            }
            (outcome, _) => outcome,
        }
    }

    async fn learn_facts(&self, connection: &mut Connection) -> Result<(), PgError> {
        let takes_sql = self.startup.get("replication").is_none();
        let must_match = takes_sql && self.target.url.target_session_attrs != TargetSessionAttrs::Any;
        let arm = match self.purpose {
            Purpose::Own => strays::arm(connection.identity.pid, self.target.lease),
            Purpose::PasswordCheck if must_match => strays::arm(connection.identity.pid, self.target.lease),
            Purpose::Backend => String::new(),
            Purpose::PooledBackend if must_match => String::new(),
            Purpose::PasswordCheck | Purpose::PooledBackend | Purpose::Bare => return Ok(()),
        };
        let facts = Facts::read(&connection.batch(&format!("{BEFORE_FACTS}{arm}{OWN_FACTS}")).await?.one()?)?;
        let identity = Arc::make_mut(&mut connection.identity);
        (identity.pid, identity.backend_start, identity.server) = (facts.pid, facts.backend_start, facts.server);
        identity.stats_reset = facts.stats_reset;
        connection.facts = facts;
        Ok(())
    }
}
