//! This worker's part of a snapshot.

use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use super::client::{Client, Phase, Place};
use super::link::{Link, Role};
use crate::server::{BackendState, BackendView, ClientState, ClientView, PoolView, Scope, Snapshot};
use crate::session::{IdleKind, LockKey, Pins};

impl Engine {
    pub(super) fn snapshot(&self, scope: Scope) -> Snapshot {
        let mut snapshot = Snapshot::new();
        for (_, shard) in &self.shards {
            let queued = shard.queue.iter().filter(|&&waiter| self.want_of(waiter).is_some());
            let queued = queued.map(|waiter| (waiter.client as usize, None));
            let mut oldest_wait = Duration::ZERO;
            for (client, lock) in queued.chain(shard.parking.iter().map(|parked| (parked.client, parked.key))) {
                oldest_wait = oldest_wait.max(self.now.saturating_duration_since(self.clients[client].since));
                snapshot.clients.push(self.client_view(client, lock));
            }
            snapshot.pools.push(PoolView {
                pool: Arc::clone(&shard.pool),
                stats: shard.stats.clone(),
                clients: shard.clients,
                waiting: shard.queued + shard.parking.iter().len(),
                oldest_wait,
                dialling: shard.dialling,
            });
        }
        match scope {
            Scope::Active => {
                let served = self.links.iter().filter_map(|(_, link)| link.client());
                snapshot.clients.extend(served.map(|client| self.client_view(client, None)));
            }
            Scope::Everything => {
                let is_listed = |client: &Client| matches!(client.place, Place::Queued(_) | Place::Parked);
                let others = self.clients.iter().filter(|(_, client)| !is_listed(client));
                snapshot.clients.extend(others.map(|(client, _)| self.client_view(client, None)));
            }
        }
        snapshot.backends.extend(self.links.iter().map(|(_, link)| self.backend_view(link)));
        snapshot
    }

    fn client_view(&self, key: usize, lock: Option<LockKey>) -> ClientView {
        let client = &self.clients[key];
        let link = client.link().map(|link| &*self.links[link]);
        let own = link.filter(|link| matches!(link.role, Role::Serving(_)));
        let core = own.map(|link| &link.core);
        let state = match client.place {
            Place::Queued(_) => ClientState::Queued,
            Place::Parked => ClientState::Parked(lock),
            _ if client.phase == Phase::Running => ClientState::Running,
            _ => ClientState::Idle,
        };
        let so_far = |phase| match link.is_some() && client.phase == phase {
            true => self.now.saturating_duration_since(client.since),
            false => Duration::ZERO,
        };
        ClientView {
            id: client.id,
            pool: Arc::clone(&self.shards[client.shard as usize].pool),
            peer: Arc::new(client.badge.peer()),
            timeouts: Arc::clone(&client.seat.timeouts),
            reported: client.session.reported().clone(),
            state,
            since: client.since,
            backend: link.map(|link| link.id),
            pins: core.map_or(Pins::empty(), |core| core.pins()),
            attached_at: link.map(|link| link.tenancy.since.unwrap_or(client.since)),
            holds: core.map(|core| core.holds().to_vec()).unwrap_or_default(),
            statement: core.map(|core| core.statement().to_vec()).unwrap_or_default(),
            may_idle: client.session.idle_limit(IdleKind::InTransaction, core) == Some(Duration::ZERO),
            prepared_statements: client.session.statement_count(),
            running_time: Duration::from_micros(client.running_micros) + so_far(Phase::Running),
            idle_time: Duration::from_micros(client.idle_micros) + so_far(Phase::Idle),
        }
    }

    fn backend_view(&self, link: &Link) -> BackendView {
        let pool = &self.shards[link.shard].pool;
        let client = link.client().map(|client| &self.clients[client]);
        let state = match link.role {
            Role::Free => BackendState::Free,
            Role::Serving(_) | Role::Convoy(_) => BackendState::Serving,
            Role::Cleaning(_) => BackendState::Cleaning,
        };
        BackendView {
            id: link.id,
            pool: Arc::clone(pool),
            identity: Arc::clone(&link.identity),
            state,
            client: client.map(|client| client.id),
            reported: link.core.reported().clone(),
            connected_at: link.connected_at,
            last_used: client.map_or(link.last_used, |client| client.since),
            confirmed_at: link.confirmed_at,
            awaited: link.core.owes_an_answer() && !client.is_some_and(|client| client.conn.is_blocked()),
            may_hold_locks: link.core.possible_pins().contains(Pins::LOCK) || state == BackendState::Cleaning,
            outdated: link.doom.is_some() || link.epoch != pool.upstream().epoch(),
            prepared_statements: link.core.statement_count(),
        }
    }
}
