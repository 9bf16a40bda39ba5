//! Where a pool connects, and which of the URL's hosts it tries first.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::seq::SliceRandom;

use super::Common;
use super::connection::Connection;
use super::login::{LoggedIn, Login};
use super::server::{Identity, ServerId};
use super::strays;
use crate::auth::keys::Credential;
use crate::config::{Endpoint, Limit, LoadBalance, PoolConfig, TargetSessionAttrs, Timeout, Url};
use crate::net::{self, Address};
use crate::wire::{Params, PgError, SqlState};

/// For this long, an address that failed is tried after the others.
const SHUNNED_FOR: Duration = Duration::from_secs(30);

/// How many servers that no longer match are remembered.
const MAX_UNFIT: usize = 16;

/// The role's defaults must not get in the way: `pg_stat_get_activity` hides a session from any other role.
const BEFORE_PROBE: &str = "SET LOCAL statement_timeout = 0; SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL role = none; SET LOCAL search_path = pg_catalog, pg_temp; ";

const PROBE: &str = "SELECT pid, (extract(epoch FROM backend_start) * 1000000)::int8, \
        (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8, current_setting('server_version_num'), \
        pg_is_in_recovery(), current_setting('default_transaction_read_only'), \
        current_setting('idle_in_transaction_session_timeout') \
    FROM pg_stat_get_activity(pg_backend_pid())";

/// All that an open backend depends on. A change to it makes a new target.
pub(super) struct Target {
    /// Without its password and its settings.
    pub url: Url,
    pub user: String,
    pub connect_query: Option<String>,
    /// As configured.
    pub lease: Duration,
    pub connect: Mutex<Option<Limit>>,
    pub common: Arc<Common>,
    turn: AtomicUsize,
    failures: Mutex<Vec<(Address, Instant)>>,
    unfit: Mutex<Vec<ServerId>>,
}

/// What a connection is wanted for.
pub(super) struct Request<'a> {
    pub credential: &'a Credential,
    pub startup: &'a Params,
    pub purpose: Purpose,
    /// Its address is tried first, if the URL still leads there.
    pub near: Option<&'a Identity>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Control,
    Backend,
    /// A backend of a transaction pooler, where a query would wait its turn and say nothing about the next one.
    PooledBackend,
    /// Nothing is asked of it, as it may not even take SQL.
    Bare,
    PasswordCheck,
}

pub(super) struct Reached {
    pub connection: Connection,
    pub was_checked: bool,
    pub facts: Facts,
}

/// What a server says of itself to a new connection.
#[derive(Default)]
pub(super) struct Facts {
    pub version: u32,
    pub is_standby: bool,
    pub is_read_only: bool,
    /// `idle_in_transaction_session_timeout`, as `SHOW` prints it.
    pub idle_limit: String,
}

impl Target {
    pub fn new(url: &Url, pool: &PoolConfig, common: Arc<Common>) -> Self {
        Self {
            url: Url { user: None, password: None, settings: Vec::new(), connect_timeout: None, ..url.clone() },
            user: url.user.as_ref().unwrap_or(&pool.user).clone(),
            connect_query: pool.connect_query.clone(),
            lease: pool.timeouts.lease(),
            connect: Mutex::new(pool.timeouts.get(Timeout::Connect).cloned()),
            common,
            turn: AtomicUsize::new(0),
            failures: Mutex::default(),
            unfit: Mutex::default(),
        }
    }

    pub fn is_like(&self, other: &Self) -> bool {
        (&self.url, &self.user, &self.connect_query, self.lease)
            == (&other.url, &other.user, &other.connect_query, other.lease)
    }

    /// How long pgpin waits on a silent link: less than the server does.
    pub fn give_up_after(&self) -> Duration {
        self.lease * 2 / 3
    }

    /// Whether only one server at a time can be the right one.
    pub fn wants_the_primary(&self) -> bool {
        matches!(self.url.target_session_attrs, TargetSessionAttrs::Primary | TargetSessionAttrs::ReadWrite)
            && self.url.load_balance == LoadBalance::Disable
    }

    /// Whether this server has been seen not to match `target_session_attrs`.
    pub fn is_unfit(&self, server: ServerId) -> bool {
        self.unfit.lock().contains(&server)
    }

    /// Logs in to the first host that matches `target_session_attrs`. Names are resolved each time. As in libpq, the
    /// `connect` timeout applies to each address, and a server's refusal ends the search.
    pub async fn reach(self: &Arc<Self>, request: &Request<'_>) -> Result<Reached, PgError> {
        let attrs = self.url.target_session_attrs;
        let (mut errors, mut fallback) = (Vec::new(), None);
        for (host, address) in self.candidates(request, &mut errors).await {
            let limit = self.connect.lock().clone();
            let error = match self.reach_at(host, &address, request, limit).await {
                Ok(reached) if self.admit(reached.connection.identity.server, &reached.facts) => {
                    self.failures.lock().retain(|(failed, _)| *failed != address);
                    if attrs != TargetSessionAttrs::PreferStandby || reached.facts.is_standby {
                        return Ok(reached);
                    }
                    fallback = fallback.or(Some(reached));
                    continue;
                }
                Ok(reached) => {
                    reached.connection.close();
                    let message =
                        format_args!("the server at {address} is not {attrs}, as target_session_attrs requires");
                    PgError::new(SqlState::UNABLE_TO_CONNECT, message)
                }
                Err(error) if is_passing(&error) || fallback.is_some() => error,
                Err(error) => return Err(error),
            };
            let mut failures = self.failures.lock();
            failures.retain(|(failed, at)| *failed != address && at.elapsed() < SHUNNED_FOR);
            failures.push((address, Instant::now()));
            errors.push(error);
        }
        fallback.ok_or_else(|| summary(errors))
    }

    /// Logs in at one address, whatever kind of server is there.
    pub async fn reach_at(
        self: &Arc<Self>,
        host: usize,
        address: &Address,
        request: &Request<'_>,
        limit: Option<Limit>,
    ) -> Result<Reached, PgError> {
        let answered = &AtomicBool::new(false);
        let keys = (request.purpose != Purpose::PasswordCheck).then_some(&self.common.keys);
        let Request { credential, startup, purpose, .. } = *request;
        let startup = &match purpose {
            Purpose::Control | Purpose::PasswordCheck => startup.with(b"application_name", strays::NAME.as_bytes()),
            _ => startup.clone(),
        };
        let attempt = async {
            let login = Login { target: self, host, address, credential, keys, startup, answered };
            let LoggedIn { mut connection, was_checked } = login.run().await?;
            let must_ask = match purpose {
                Purpose::Control | Purpose::Backend => true,
                Purpose::Bare => false,
                _ => self.url.target_session_attrs != TargetSessionAttrs::Any,
            };
            let facts =
                if must_ask { probe(&mut connection, purpose).await? } else { Facts::reported(connection.reported()) };
            Ok(Reached { connection, was_checked, facts })
        };
        let Some(limit) = limit else { return attempt.await };
        tokio::time::timeout(limit.value, attempt).await.unwrap_or_else(|_| {
            Err(match answered.load(Ordering::Relaxed) {
                true => {
                    timed_out(SqlState::CANNOT_CONNECT_NOW, format_args!("the server at {address} to be ready"), &limit)
                }
                false => timed_out(SqlState::UNABLE_TO_CONNECT, format_args!("the server at {address}"), &limit),
            })
        })
    }

    /// Whether a server matches `target_session_attrs`. The answer is remembered.
    pub fn admit(&self, server: ServerId, facts: &Facts) -> bool {
        let is_read_only = facts.is_standby || facts.is_read_only;
        let fits = match self.url.target_session_attrs {
            TargetSessionAttrs::Any | TargetSessionAttrs::PreferStandby => true,
            TargetSessionAttrs::ReadWrite => !is_read_only,
            TargetSessionAttrs::ReadOnly => is_read_only,
            TargetSessionAttrs::Primary => !facts.is_standby,
            TargetSessionAttrs::Standby => facts.is_standby,
        };
        let mut unfit = self.unfit.lock();
        unfit.retain(|&other| other != server);
        if !fits && server != ServerId::default() {
            unfit.truncate(MAX_UNFIT - 1);
            unfit.insert(0, server);
        }
        fits
    }

    /// Every address of every host, best first.
    async fn candidates(&self, request: &Request<'_>, errors: &mut Vec<PgError>) -> Vec<(usize, Address)> {
        let limit = self.connect.lock().clone();
        let lookups = self.url.hosts.iter().map(|host| resolve(host, limit.as_ref()));
        let mut candidates = Vec::new();
        for (host, addresses) in futures_util::future::join_all(lookups).await.into_iter().enumerate() {
            match addresses {
                Ok(addresses) => candidates.extend(addresses.into_iter().map(|address| (host, address))),
                Err(error) => errors.push(error),
            }
        }
        match self.url.load_balance {
            LoadBalance::Random if request.purpose != Purpose::Control => candidates.shuffle(&mut rand::rng()),
            LoadBalance::RoundRobin if request.purpose != Purpose::Control => {
                let first = self.turn.fetch_add(1, Ordering::Relaxed) % self.url.hosts.len();
                candidates.sort_by_key(|(host, _)| *host < first);
            }
            _ => candidates.sort_by_key(|(_, address)| request.near.is_none_or(|near| near.address != *address)),
        }
        let failures = self.failures.lock();
        let failed_at = |address: &Address| failures.iter().find(|(failed, _)| failed == address).map(|(_, at)| *at);
        candidates.sort_by_key(|(_, address)| failed_at(address).filter(|at| at.elapsed() < SHUNNED_FOR));
        candidates
    }
}

impl Facts {
    /// Postgres reports these two from version 14 on.
    fn reported(reported: &Params) -> Self {
        let is_on = |name| reported.get(name) == Some(b"on");
        Self {
            is_standby: is_on("in_hot_standby"),
            is_read_only: is_on("default_transaction_read_only"),
            ..Self::default()
        }
    }
}

async fn probe(connection: &mut Connection, purpose: Purpose) -> Result<Facts, PgError> {
    let arm = match purpose {
        Purpose::Control | Purpose::PasswordCheck => {
            strays::arm(connection.identity.pid, connection.identity.target.lease)
        }
        _ => String::new(),
    };
    let rows = connection.batch(&format!("{BEFORE_PROBE}{arm}{PROBE}")).await?;
    let row = rows.one()?;
    let identity = Arc::make_mut(&mut connection.identity);
    (identity.pid, identity.backend_start) = (row.parse(0)?, row.parse_optional(1)?);
    identity.server = ServerId(row.parse(2)?);
    let idle_limit = row.text(6).into_owned();
    Ok(Facts { version: row.parse(3)?, is_standby: row.is_true(4), is_read_only: row.is_true(5), idle_limit })
}

async fn resolve(endpoint: &Endpoint, limit: Option<&Limit>) -> Result<Vec<Address>, PgError> {
    let (host, lookup) = (endpoint.host(), net::resolve(endpoint));
    let found = match limit {
        None => lookup.await,
        Some(limit) => tokio::time::timeout(limit.value, lookup)
            .await
            .map_err(|_| timed_out(SqlState::UNABLE_TO_CONNECT, format_args!("the address of \"{host}\""), limit))?,
    };
    let unknown =
        |error| PgError::new(SqlState::UNABLE_TO_CONNECT, format_args!("could not resolve \"{host}\": {error}"));
    found.map_err(unknown)
}

pub(super) fn timed_out(code: SqlState, awaited: impl std::fmt::Display, limit: &Limit) -> PgError {
    PgError::new(code, format_args!("gave up waiting for {awaited}: connect = {limit}"))
}

/// Whether nothing came back from a server at all.
pub(super) fn is_unanswered(error: &PgError) -> bool {
    matches!(error.code(), SqlState::UNABLE_TO_CONNECT | SqlState::CONNECTION_FAILURE)
}

/// Whether a server began a login and then did not finish it, as opposed to saying that it is starting or stopping.
pub(super) fn is_stalled(error: &PgError) -> bool {
    error.code() == SqlState::CANNOT_CONNECT_NOW && error.message().starts_with("pgpin:")
}

/// Whether an error is about one server at one moment, as opposed to the login itself.
pub(super) fn is_passing(error: &PgError) -> bool {
    is_unanswered(error) || matches!(&error.code().0, [b'5', b'3', ..] | [b'5', b'7', b'P', ..])
}

/// The most telling error, with the others in its DETAIL.
fn summary(mut errors: Vec<PgError>) -> PgError {
    errors.sort_by_key(is_unanswered);
    let mut errors = errors.into_iter();
    let first = errors.next().unwrap_or_else(|| PgError::new(SqlState::UNABLE_TO_CONNECT, "the server has no address"));
    match errors.map(|error| error.to_string()).collect::<Vec<_>>() {
        others if others.is_empty() || first.field(b'D').is_some() => first,
        others => first.detail(format_args!("Also: {}.", others.join("; "))),
    }
}
