//! Taking in the clients of the process that this one has replaced. [`handover`](crate::server::handover) describes the
//! steps.

use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::oneshot;
use tracing::debug;

use super::clients::{self, Entrant};
use super::conn::{Conn, Ready};
use super::host::Relay;
use super::pools::Pools;
use crate::net::Stream;
use crate::pool::{ClientKey, ClientState};
use crate::server::handover::{Commit, Record};
use crate::server::listen::Subscription;
use crate::server::relay::{Peer, Socket};
use crate::server::{CancelKey, ClientId, ClientPermit, errors};
use crate::session::Session;
use crate::upstream::Greeting;
use crate::wire::Sink;

/// A client that this process is ready to take.
pub struct Adoption {
    pub id: ClientId,
    pub record: Record,
    pub session: Session,
    pub permit: ClientPermit,
    pub greeting: Greeting,
    pub subscription: Option<Subscription>,
    /// Its server has been replaced by one that may lack its writes.
    pub has_lost_writes: bool,
    /// Told once the worker has a place for it.
    pub placed: oneshot::Sender<()>,
}

/// The clients that have been accepted, and that the old process has yet to let go of.
#[derive(Default)]
pub struct Arrivals(HashMap<ClientId, ClientKey>);

impl Arrivals {
    /// The client has no socket yet, but its notifications are kept for it.
    pub fn prepare(&mut self, relay: &mut Relay, pools: &mut Pools, adoption: Adoption) {
        let Adoption { id, record, mut session, permit, greeting, subscription, has_lost_writes, placed } = adoption;
        if subscription.as_ref().is_some_and(Subscription::is_lost) || placed.send(()).is_err() {
            return;
        }
        session.set_pid(record.key.pid);
        clients::change_defaults(&mut session, record.defaults, permit.timeouts());
        let entrant = Entrant { id, permit, peer: record.peer, key: record.key, password: greeting.password };
        let home = pools.key_of(relay, entrant.permit.pool());
        pools.terms_for(relay, home, &greeting.profile);
        let client = clients::add(relay, home, entrant, session, record.idle_since, |_| Conn::new(Stream::absent()));
        if record.is_on_session_route {
            clients::reroute(relay, pools, client, true);
        }
        if let Some(((server, address), client)) = record.home.zip(relay.client_mut(client)) {
            client.info.permit.pool().upstream().inherit_address(server, address);
            client.set_home_server(server);
        }
        if let Some(client) = relay.client_mut(client).filter(|_| has_lost_writes) {
            client.info.crashes = client.info.crashes.map(|seen| seen.wrapping_sub(1));
        }
        relay.freeze(client);
        if let Some((subscription, theirs)) = subscription.zip(record.marker) {
            let pool = relay.client(client).map_or(home, |client| client.pool());
            let capacity = Arc::clone(&relay.context(pool).source.pool.capacity);
            relay.listeners().take_over(client, subscription, &capacity, theirs);
        }
        self.0.insert(id, client);
    }

    /// The old process has let go of the client, or with `None` has kept it.
    pub fn settle(&mut self, relay: &mut Relay, ready: &Arc<Ready>, id: ClientId, outcome: Option<(Stream, Commit)>) {
        let Some(key) = self.0.remove(&id) else { return };
        let (Some((stream, commit)), Some(client)) = (outcome, relay.client_mut(key)) else {
            return drop(relay.extract(key));
        };
        debug!(id = id.0, client = %client.info.identity.address, "client taken over from the old process");
        client.socket = Conn::new(stream);
        client.socket.set_waker(ready.waker(Peer::Client(key)));
        client.socket.buffer().extend_from_slice(&commit.unsent);
        client.socket.flush();
        relay.client_sent(key, &commit.unread);
        relay.thaw(key);
    }
}

/// Disconnects those of these clients that hold nothing, since the process that relays them is stopping.
pub fn dismiss(relay: &mut Relay, keys: &HashMap<i32, CancelKey>) {
    let is_idle = |key| matches!(relay.scheduler().client(key), Some((_, ClientState::Idle)));
    let meant = relay.clients().filter(|&(key, client)| {
        let identity = &client.info.identity;
        keys.get(&identity.pid).is_some_and(|it| identity.has_key(it)) && is_idle(key) && client.can_move()
    });
    for key in meant.map(|(key, _)| key).collect::<Vec<_>>() {
        relay.end_client(key, errors::closing(true));
    }
}
