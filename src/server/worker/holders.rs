//! Errors and warnings that name the clients who are in the way.

use super::host::Relay;
use crate::config::{Limit, PinnedSize};
use crate::pool::{PoolKey, Stage, Waiting};
use crate::server::pools::Holders;
use crate::server::{ClientId, ClientView, Peer, Pool, Scope, Shared};
use crate::session::{KeySource, Pins};
use crate::wire::{Params, PgError, SqlState};

/// How many holders a queue error names.
const NAMED_HOLDERS: usize = 5;

/// Tells the pool which of this worker's backends are pinned, while anybody may have to name them.
pub fn publish(relay: &Relay, pool: PoolKey, worker: usize) {
    let backends = if relay.scheduler().is_contended(pool) { relay.scheduler().backends(pool) } else { &[] };
    let served =
        backends.iter().filter_map(|&backend| Some((relay.server(backend)?, relay.client_of(backend)?.1, backend)));
    let mut pinned: Vec<_> = served.filter(|(server, ..)| !server.core().pins().is_empty()).collect();
    let is_inside = |backend| relay.scheduler().member(backend).is_in_pool();
    pinned.sort_by_key(|&(it, _, backend)| {
        (!is_inside(backend), it.core().pins() == Pins::TRANSACTION, it.attached_at())
    });
    let named = pinned.iter().take(NAMED_HOLDERS).map(|(server, client, _)| {
        let who = name(client.id(), &client.info.identity.peer(), client.session().reported());
        let held = server.attached_at().map_or(0, |since| (relay.now() - since).as_secs());
        format!(" Backend {} is pinned by {who} for {held}s: {}.", server.origin().pid, server.core().pins())
    });
    let inside = pinned.iter().filter(|(.., backend)| is_inside(*backend)).count();
    relay.context(pool).source.pool.holders.lock()[worker] = Holders { inside, named: named.collect() };
}

/// Says why no backend was free, and names those that hold one.
pub fn queue_error(relay: &Relay, pool: PoolKey, waiting: &Waiting, limit: &Limit) -> PgError {
    let source = &relay.context(pool).source;
    let (size, quota, holders) = (source.config.size, &source.pool.capacity.quota, source.pool.holders.lock());
    let (why, hint) = if relay.scheduler().rules(pool).paused {
        ("the database is paused".into(), "Run RESUME on the console.")
    } else if waiting.stage == Stage::Allowance {
        let hint = "SHOW PINS lists the holders. End them, or raise pinned_pool_size or the cap that is reached.";
        ("the statement would pin the last backend that transactions have".into(), hint)
    } else if holders.iter().map(|holders| holders.inside).sum::<usize>() >= size {
        let hint = "SHOW PINS lists the holders. End them, or raise pool_size or pinned_pool_size.";
        (format!("all {size} backends are pinned"), hint)
    } else if let Some(error) = &source.dial_error {
        (format!("no more can be opened: {error}"), "Run pgpin doctor.")
    } else {
        (format!("all {} are busy", quota.pooled()), "Look for slow statements, or raise pool_size.")
    };
    let mut detail = String::from("The statement was not run.");
    if quota.holders() > 0 {
        let (used, allowance, setting) = (quota.pinned(), quota.allowance(), source.config.pinned_size);
        let auto = if setting == PinnedSize::Auto { format!(", now {allowance}") } else { String::new() };
        detail += &format!(" {used} backends are outside the pool, with pinned_pool_size = {setting}{auto}.");
    }
    detail.extend(holders.iter().flat_map(|holders| &holders.named).take(NAMED_HOLDERS).map(String::as_str));
    let message = format_args!("no backend within queue = {limit}: {why}");
    PgError::new(SqlState::TOO_MANY_CONNECTIONS, message).detail(detail).hint(hint)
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
    let own = |it: &ClientView| format!("{}, on backend {}", name(it.id, &it.peer, &it.reported), holder.pid);
    let holder = client.map_or_else(|| holder.to_string(), own);
    let lock = if key.contains('\'') { "that advisory lock".into() } else { format!("advisory lock {key}") };
    let warning = PgError::new(SqlState::WARNING, format_args!("{lock} is held by another connection: {holder}"));
    Some(warning.hint("Release a lock on the connection that took it, and keep that connection out of the application's pool until then."))
}

fn name(id: ClientId, peer: &Peer, reported: &Params) -> String {
    let application = String::from_utf8_lossy(reported.get("application_name").unwrap_or_default());
    format!("client {} (user {:?}, application {application:?}, from {})", id.0, peer.user, peer.address)
}
