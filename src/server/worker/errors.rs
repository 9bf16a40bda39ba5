//! What the engine tells a client. Each error has a fitting SQLSTATE, the facts in DETAIL and the cure in HINT.

use std::time::Duration;

use humantime::format_duration;

use super::Engine;
use super::client::Place;
use super::link::{Link, Loss};
use crate::config::{Limit, PoolConfig, Timeout};
use crate::server::pools::Holders;
use crate::server::{ClientView, Pool, Scope, Shared};
use crate::session::{KeySource, Pins};
use crate::sql::Effects;
use crate::wire::{Params, PgError, SqlState};

/// How many holders a queue error names.
const NAMED_HOLDERS: usize = 5;

pub fn timed_out(timeout: Timeout, limit: &Limit) -> PgError {
    let (code, what, hint) = match timeout {
        Timeout::Lock => {
            (SqlState::LOCK_NOT_AVAILABLE, "canceling statement due to lock timeout", "SHOW LOCKS names the holder.")
        }
        Timeout::Statement => (
            SqlState::QUERY_CANCELED,
            "canceling statement due to statement timeout",
            "It was waiting for an advisory lock.",
        ),
        Timeout::Transaction => (
            SqlState::TRANSACTION_TIMEOUT,
            "terminating connection due to transaction timeout",
            "Use shorter transactions.",
        ),
        Timeout::IdleInTransaction => (
            SqlState::IDLE_IN_TRANSACTION_TIMEOUT,
            "terminating connection due to idle-in-transaction timeout",
            "Commit or roll back before doing other work.",
        ),
        Timeout::IdlePinned => (
            SqlState::OPERATOR_INTERVENTION,
            "terminating connection that sat idle on advisory locks",
            "Release the locks sooner, or run a query now and then.",
        ),
        _ => (SqlState::IDLE_SESSION_TIMEOUT, "terminating connection due to idle-session timeout", "Connect again."),
    };
    PgError::new(code, format_args!("{what}: {timeout} = {limit}")).hint(hint)
}

/// Postgres's own words, which some drivers look for.
pub fn cancelled() -> PgError {
    PgError::verbatim(SqlState::QUERY_CANCELED, "canceling statement due to user request")
}

pub fn closing(is_shutdown: bool) -> PgError {
    let why = if is_shutdown { "shutting down" } else { "this database or user is no longer configured" };
    PgError::new(SqlState::ADMIN_SHUTDOWN, why).detail("The connection held nothing.").hint("Connect again.")
}

pub fn internal() -> PgError {
    PgError::new(SqlState::INTERNAL_ERROR, "internal error").hint("pgpin's log has the details. Please report it.")
}

pub fn disowned() -> PgError {
    PgError::new(
        SqlState::ADMIN_SHUTDOWN,
        "terminating connection because session state was found on a backend that it used",
    )
    .detail("The state, such as an advisory lock, was taken in a way that pgpin did not see, and is being released.")
    .hint("This can follow DDL that was made around pgpin. If it recurs, set ask_always and report it.")
}

pub fn unreachable_client(lease: Duration) -> PgError {
    let message = format_args!("the client's host has stopped answering: lease = {}", format_duration(lease));
    PgError::new(SqlState::CONNECTION_FAILURE, message)
}

pub fn not_reading(limit: usize) -> PgError {
    PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, format_args!("the client has left {} MiB unread", limit >> 20))
}

pub fn needs_session_url(has_one: bool) -> PgError {
    let (message, hint) = match has_one {
        true => (
            "this statement needs session_url, but its transaction has already begun on a transaction pooler",
            "Run it before BEGIN, or in the same message.",
        ),
        false => (
            "this statement may create session state, which needs session_url because the server is a transaction pooler",
            "Set session_url to a direct or session-mode address of the same database.",
        ),
    };
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).detail("The statement was not run.").hint(hint)
}

/// What the client of a lost backend is told.
pub fn lost(loss: Loss, link: &Link, config: &PoolConfig) -> PgError {
    let is_commit = link.core.effects_in_flight().contains(Effects::COMMITS);
    let error = match loss {
        Loss::Fault(error) => return error,
        // As on a direct connection, unless a commit may have slipped through before it.
        Loss::Fatal(error) if !is_commit => return error,
        Loss::Fatal(error) | Loss::Retired(error) => error,
        Loss::Closed(reason) => {
            PgError::new(SqlState::CONNECTION_FAILURE, format_args!("lost the connection to the server: {reason}"))
                .detail("Its locks and other session state are gone.")
        }
        Loss::Silent => {
            let value = link.terms.profile.as_ref().map_or(config.timeouts.lease(), |profile| profile.lease);
            let configured = config.timeouts.get(Timeout::Lease).filter(|limit| limit.value == value).cloned();
            let lease = configured.unwrap_or_else(|| Limit { value, origin: "the server's idle timeouts".into() });
            PgError::new(
                SqlState::CONNECTION_FAILURE,
                format_args!("the server has stopped answering: lease = {lease}"),
            )
            .detail("Its locks and other session state are about to be released.")
        }
    };
    if !link.core.may_have_committed() {
        return error;
    }
    PgError::new(SqlState::RESOLUTION_UNKNOWN, format_args!("the outcome of the transaction is unknown: {error}"))
        .detail("A commit or a write had been sent, and its answer did not arrive. Nothing was retried.")
        .hint("Find out whether it took effect before you repeat it.")
}

/// The warning for a client that could not release a lock, if another connection holds it.
pub async fn foreign_unlock(shared: &Shared, pool: &Pool, lock: KeySource, own_pid: i32) -> Option<PgError> {
    let key = match lock {
        KeySource::Key(key) => key.to_string(),
        KeySource::Sql(arguments) => arguments.into(),
    };
    let holder = pool.upstream().lock_holder(&key).await.ok()?.filter(|holder| holder.pid != own_pid)?;
    let snapshot = shared.snapshot(Scope::Active).await;
    let is_same_server = |other: &Pool| other.config().url.hosts == pool.config().url.hosts;
    let backend = snapshot.backends.iter().find(|it| it.identity.pid == holder.pid && is_same_server(&it.pool));
    let client = snapshot.clients.iter().find(|client| Some(client.id) == backend.and_then(|it| it.client));
    // Postgres hides another role's address, and so does pgpin.
    let client = client.filter(|it| it.pool.config().user == pool.config().user);
    let own = |it: &ClientView| format!("{}, on backend {}", name(it.id.0, &it.peer, &it.reported), holder.pid);
    let holder = client.map_or_else(|| holder.to_string(), own);
    let lock = if key.contains('\'') { "that advisory lock".into() } else { format!("advisory lock {key}") };
    let warning = PgError::new(SqlState::WARNING, format_args!("{lock} is held by another connection: {holder}"));
    Some(warning.hint("Release a lock on the connection that took it, and keep that connection out of the application's pool until then."))
}

fn name(id: u64, peer: &crate::server::Peer, reported: &Params) -> String {
    let application = String::from_utf8_lossy(reported.get("application_name").unwrap_or_default());
    format!("client {id} (user {:?}, application {application:?}, from {})", peer.user, peer.address)
}

impl Engine {
    /// Tells the pool which of this worker's backends are pinned, if anybody may have to name them.
    pub(super) fn list_holders(&mut self, key: usize) {
        let shard = &self.shards[key];
        let is_wanted = shard.is_contended() || !shard.gated(None).is_empty();
        if !is_wanted && !shard.has_listed_holders {
            return;
        }
        let links = shard.links.iter().map(|&link| &self.links[link]);
        let mut pinned: Vec<_> = links.filter(|link| is_wanted && !link.core.pins().is_empty()).collect();
        pinned.sort_by_key(|link| (link.core.pins() == Pins::TRANSACTION, link.tenancy.since));
        let named = pinned.iter().take(NAMED_HOLDERS).filter_map(|link| {
            let client = &self.clients[link.client()?];
            let who = name(client.id.0, &client.badge.peer(), client.session.reported());
            let held = link.tenancy.since.map_or(0, |since| (self.now - since).as_secs());
            Some(format!(" Backend {} is pinned by {who} for {held}s: {}.", link.identity.pid, link.core.pins()))
        });
        shard.pool.holders.lock()[self.index] = Holders { count: pinned.len(), named: named.collect() };
        self.shards[key].has_listed_holders = is_wanted;
    }

    /// Says why no backend was free, and names those that hold one.
    pub(super) fn queue_error(&self, key: usize, limit: &Limit) -> PgError {
        let shard = &self.shards[self.clients[key].shard as usize];
        let (size, holders) = (shard.config.size, shard.pool.holders.lock());
        let pinned = shard.pool.share.holding().max(holders.iter().map(|holders| holders.count).sum());
        let (why, hint) = if shard.paused {
            ("the database is paused".into(), "Run RESUME on the console.")
        } else if self.clients[key].place == Place::Parked {
            ("listeners and locks already have their share of the pool".into(), "Raise pool_size.")
        } else if pinned >= size {
            (format!("all {size} backends are pinned"), "SHOW PINS lists the holders. End them, or raise pool_size.")
        } else if let Some((error, _)) = &shard.dial_failure {
            (format!("no more can be opened: {error}"), "Run pgpin doctor.")
        } else {
            (format!("all {} are busy", shard.pool.backend_count()), "Look for slow statements, or raise pool_size.")
        };
        let error =
            PgError::new(SqlState::TOO_MANY_CONNECTIONS, format_args!("no backend within queue = {limit}: {why}"));
        let mut detail = String::from("The statement was not run.");
        detail.extend(holders.iter().flat_map(|holders| &holders.named).take(NAMED_HOLDERS).map(String::as_str));
        error.detail(detail).hint(hint)
    }
}
