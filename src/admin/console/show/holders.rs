//! Who holds what: `SHOW ACTIVITY`, `SHOW LOCKS`, `SHOW PINS` and `SHOW USAGE`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::Facts;
use crate::admin::console::table::Table;
use crate::admin::lock_scan::LockScan;
use crate::admin::party::Party;
use crate::admin::text;
use crate::admin::trouble::Obstacles;
use crate::server::{ClientState, ClientView, Snapshot};
use crate::sql::redact;

/// Every client that has or awaits a backend, the longest in its state first.
pub fn activity(facts: &Facts<'_>) -> Table {
    let (snapshot, waits) = (&facts.snapshot, facts.scan.waits());
    let pids: HashMap<_, _> = snapshot.backends.iter().map(|backend| (backend.id, backend.identity.pid)).collect();
    let obstacles = Obstacles::new(facts.shared, snapshot);
    let obstacles: HashMap<_, _> =
        snapshot.pools.iter().filter_map(|view| Some((Arc::as_ptr(&view.pool), obstacles.of(view)?))).collect();
    let party = |client: &ClientView| {
        Party::of_client(client, client.backend.and_then(|id| pids.get(&id).copied()), snapshot.taken)
    };
    let mut rows: Vec<_> = snapshot.clients.iter().map(|client| (client, party(client))).collect();
    rows.sort_by_key(|(client, _)| client.since);
    Table::of(&rows)
        .column("client_id", |(client, _)| client.id.0 as i64)
        .column("database", |(_, party)| party.database.as_str())
        .column("user", |(_, party)| party.user.as_str())
        .column("application_name", |(_, party)| party.application.as_str())
        .column("addr", |(_, party)| party.host.as_deref())
        .column("pid", |(_, party)| party.pid)
        .column("state", |(_, party)| party.state.as_str())
        .column("state_seconds", |(_, party)| party.in_state)
        .column("wait", |(client, _)| match client.state {
            ClientState::Queued => obstacles.get(&Arc::as_ptr(&client.pool)).map(String::as_str),
            _ => waits.get(&client.id).map(|(lock, _)| *lock),
        })
        .column("blocked_by", |(client, _)| waits.get(&client.id).and_then(|(_, root)| root.map(Party::label)))
        .column("statement", |(client, _)| {
            (!client.statement.is_empty()).then(|| redact(&client.statement, usize::MAX))
        })
        .done()
}

pub fn locks(scan: &LockScan) -> Table {
    Table::of(&scan.locks)
        .column("key", |lock| lock.key.map(|key| key.to_string()))
        .column("mode", |lock| lock.mode)
        .column("granted", |lock| lock.granted)
        .column("database", |lock| lock.party.database.as_str())
        .column("user", |lock| lock.party.user.as_str())
        .column("application_name", |lock| lock.party.application.as_str())
        .column("addr", |lock| lock.party.host.as_deref())
        .column("client_id", |lock| lock.party.client().map(|client| client.0 as i64))
        .column("pid", |lock| lock.party.pid.map(|pid| pid.max(0)))
        .column("age_seconds", |lock| lock.age)
        .column("idle_seconds", |lock| lock.party.idle())
        .column("statement", |lock| lock.statement.as_deref())
        .column("waiters", |lock| lock.waiters.as_str())
        .column("gid", |lock| lock.party.gid())
        .done()
}

/// Oldest first.
pub fn pins(snapshot: &Snapshot) -> Table {
    let pids: HashMap<_, _> = snapshot.backends.iter().map(|backend| (backend.id, backend.identity.pid)).collect();
    let mut pinned: Vec<_> = snapshot.clients.iter().filter(|client| !client.pins.is_empty()).collect();
    pinned.retain(|client| client.backend.is_some());
    pinned.sort_by_key(|client| client.attached_at);
    Table::of(&pinned)
        .column("client_id", |client| client.id.0 as i64)
        .column("database", |client| client.pool.config().database.clone())
        .column("user", |client| &*client.peer.user)
        .column("application_name", |client| text::application(&client.reported))
        .column("addr", |client| text::host(&client.peer.address))
        .column("port", |client| client.peer.address.port().map(i32::from))
        .column("pid", |client| pids.get(&client.backend?).copied())
        .column("reasons", |client| client.pins.to_string())
        .column("state", |client| text::state(client))
        .column("pinned_seconds", |client| client.attached_at.map(|at| snapshot.taken - at))
        .column("idle_seconds", |client| (client.state == ClientState::Idle).then(|| snapshot.taken - client.since))
        .column("statement", |client| text::statement(&client.statement))
        .done()
}

#[derive(Default)]
struct Usage {
    clients: usize,
    waiting: usize,
    running: usize,
    holding: usize,
    running_time: Duration,
    idle_time: Duration,
}

/// Those with the most backends first.
pub fn usage(snapshot: &Snapshot) -> Table {
    let mut groups: BTreeMap<_, Usage> = BTreeMap::new();
    for client in &snapshot.clients {
        let (database, user) = (client.pool.config().database.clone(), client.peer.user.to_string());
        let group = [database, user, text::application(&client.reported), text::host(&client.peer.address)];
        let usage = groups.entry(group).or_default();
        usage.clients += 1;
        usage.running_time += client.running_time;
        usage.idle_time += client.idle_time;
        match client.state {
            ClientState::Queued | ClientState::AwaitingLock(_) => usage.waiting += 1,
            ClientState::Running => usage.running += 1,
            ClientState::Idle => usage.holding += usize::from(client.backend.is_some()),
        }
    }
    let mut rows = Vec::from_iter(groups);
    rows.sort_by_key(|(_, usage)| Reverse((usage.running + usage.holding, usage.running_time + usage.idle_time)));
    Table::of(&rows)
        .column("database", |(group, _)| group[0].as_str())
        .column("user", |(group, _)| group[1].as_str())
        .column("application_name", |(group, _)| group[2].as_str())
        .column("addr", |(group, _)| group[3].as_str())
        .column("clients", |(_, usage)| usage.clients)
        .column("waiting", |(_, usage)| usage.waiting)
        .column("running_backends", |(_, usage)| usage.running)
        .column("idle_backends", |(_, usage)| usage.holding)
        .column("running_seconds", |(_, usage)| usage.running_time)
        .column("idle_seconds", |(_, usage)| usage.idle_time)
        .done()
}
