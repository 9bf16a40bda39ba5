//! This worker's part of a snapshot.

use std::sync::Arc;
use std::time::Duration;

use super::host::{Client, Relay, Server};
use crate::pool::{BackendKey, Claim, ClientKey, Occupation, Stage, Waiting};
use crate::server::relay::Phase;
use crate::server::{BackendState, BackendView, ClientState, ClientView, Count, PoolView, Scope, Snapshot};
use crate::session::{IdleKind, Pins};

/// How much is shown of a statement that has yet to be sent or answered.
const EXCERPT_LEN: usize = 1024;

pub fn snapshot(relay: &Relay, scope: Scope) -> Snapshot {
    let (mut snapshot, scheduler) = (Snapshot::new(), relay.scheduler());
    for (pool, context) in relay.contexts() {
        let waiters = || scheduler.waiters(pool).filter_map(|it| Some((it.client, relay.client(it.client)?)));
        if scope == Scope::Active {
            snapshot.clients.extend(waiters().map(|(key, client)| client_view(relay, key, client)));
        }
        let (mut stats, quota) = (context.stats.clone(), &context.source.pool.capacity.quota);
        stats.add(Count::Reruns, scheduler.reruns(pool));
        let waits = waiters().map(|(_, client)| relay.now().saturating_duration_since(client.since()));
        snapshot.pools.push(PoolView {
            pool: Arc::clone(&context.source.pool),
            stats,
            clients: scheduler.client_count(pool),
            waiting: waiters().count(),
            oldest_wait: waits.max().unwrap_or_default(),
            dialling: scheduler.dialling(pool),
            allowance: quota.allowance(),
            pinned_outside: quota.pinned(),
        });
    }
    let view = |(key, client)| client_view(relay, key, client);
    match scope {
        Scope::Active => snapshot.clients.extend(relay.servers().flat_map(|(it, _)| clients_on(relay, it)).map(view)),
        Scope::Everything => snapshot.clients.extend(relay.clients().map(view)),
    }
    snapshot.backends.extend(relay.servers().map(|(key, server)| backend_view(relay, key, server)));
    snapshot
}

/// A backend's own client, or the riders of its convoy.
fn clients_on(relay: &Relay, backend: BackendKey) -> impl Iterator<Item = (ClientKey, &Client)> {
    let mut keys: Vec<_> = (0..).map_while(|at| Some(relay.scheduler().rider(backend, at)?.0)).collect();
    keys.extend(relay.scheduler().occupation(backend).client().filter(|_| keys.is_empty()));
    // A place that its rider has left yields the next one.
    keys.dedup();
    keys.into_iter().filter_map(|key| Some((key, relay.client(key)?)))
}

fn client_view(relay: &Relay, key: ClientKey, client: &Client) -> ClientView {
    let server = relay.server_of(key);
    let own = server.filter(|&(backend, _)| relay.scheduler().occupation(backend) == Occupation::Serving(key));
    // The input of a convoy's first rider is dropped once the backend has begun to answer.
    let first = server.filter(|&(backend, _)| relay.scheduler().occupation(backend) == Occupation::Convoy(Some(key)));
    let answered = first.and_then(|(_, server)| server.core().answered_statement());
    let (server, core) = (server.map(|(_, server)| server), own.map(|(_, server)| server.core()));
    let state = match relay.scheduler().waiting(key) {
        Some(Waiting { stage: Stage::Line | Stage::Allowance, request, .. }) => match request.claim {
            Claim::Waits(wait) => ClientState::AwaitingLock(wait.key),
            _ => ClientState::Queued,
        },
        Some(_) => ClientState::Queued,
        None if client.phase() == Phase::Running || (server.is_some() && own.is_none()) => ClientState::Running,
        None => ClientState::Idle,
    };
    let so_far = |counted| match server.is_some() && state == counted {
        true => relay.now().saturating_duration_since(client.since()),
        false => Duration::ZERO,
    };
    let (session, (running_time, idle_time)) = (client.session(), client.times());
    let next = || session.next_statement(&client.unread()[..client.unread().len().min(EXCERPT_LEN)]);
    let statement = core.map(|core| core.statement()).filter(|text| !text.is_empty()).or(answered).or_else(next);
    let statement = statement.map(|text| &text[..text.len().min(EXCERPT_LEN)]);
    let mut pins = core.map_or(Pins::empty(), |core| core.pins());
    if core.is_some_and(|core| core.runs_in_implicit_transaction()) {
        pins |= Pins::TRANSACTION;
    }
    ClientView {
        id: client.id(),
        pool: Arc::clone(&relay.context(client.pool()).source.pool),
        peer: Arc::new(client.info.identity.peer()),
        timeouts: Arc::clone(client.info.permit.timeouts()),
        reported: session.reported().clone(),
        state,
        since: client.since(),
        backend: server.map(|server| server.info.id),
        line: relay.scheduler().line(key),
        pins,
        attached_at: server.map(|server| server.attached_at().unwrap_or(client.since())),
        holds: core.map(|core| core.holds().to_vec()).unwrap_or_default(),
        statement: statement.unwrap_or_default().to_vec(),
        may_idle: session.idle_limit(IdleKind::InTransaction, core) == Some(Duration::ZERO),
        prepared_statements: session.statement_count(),
        running_time: running_time + so_far(ClientState::Running),
        idle_time: idle_time + so_far(ClientState::Idle),
    }
}

fn backend_view(relay: &Relay, key: BackendKey, server: &Server) -> BackendView {
    let (pool, member, core) =
        (&relay.context(server.pool()).source.pool, relay.scheduler().member(key), server.core());
    let client = relay.client_of(key).map(|(_, client)| client);
    let state = match relay.scheduler().occupation(key) {
        Occupation::Free => BackendState::Free,
        Occupation::Serving(_) | Occupation::Convoy(_) => BackendState::Serving,
        Occupation::Cleaning => BackendState::Cleaning,
    };
    BackendView {
        id: server.info.id,
        pool: Arc::clone(pool),
        identity: Arc::clone(&server.info.identity),
        state,
        client: client.map(Client::id),
        reported: core.reported().clone(),
        connected_at: member.opened_at(),
        last_used: client.map_or(member.last_used(), Client::since),
        confirmed_at: server.info.lease.confirmed_at(),
        awaited: core.owes_an_answer() && !super::lease::is_held_up(relay, key),
        may_be_stuck: super::lease::is_held_up(relay, key) && core.possible_pins().contains(Pins::LISTEN),
        may_hold_locks: core.possible_pins().contains(Pins::LOCK) || state == BackendState::Cleaning,
        may_have_held_locks: server.may_have_held_locks(),
        is_in_pool: member.is_in_pool(),
        outdated: member.is_retired() || server.origin().epoch != pool.upstream().epoch(),
        prepared_statements: core.statement_count(),
    }
}
