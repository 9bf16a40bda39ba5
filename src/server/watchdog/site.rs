//! The backends of one pool on one server, as one snapshot shows them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::Timeout;
use crate::server::{BackendView, ClientId, ClientState, ClientView, Pool, Snapshot};
use crate::upstream::{Activity, Identity, ServerId};

/// The address of a pool, and a server.
pub(super) type SiteKey = (usize, ServerId);

/// The backends of one pool on one server, with their clients. Most pools are on a single server.
pub(super) struct Site<'a> {
    pub pool: &'a Arc<Pool>,
    pub backends: Vec<(&'a BackendView, Option<&'a ClientView>)>,
    pub now: Instant,
}

impl<'a> Site<'a> {
    pub fn all(snapshot: &'a Snapshot) -> HashMap<SiteKey, Self> {
        let clients: HashMap<ClientId, _> = snapshot.clients.iter().map(|client| (client.id, client)).collect();
        let mut sites = HashMap::new();
        for backend in &snapshot.backends {
            let key = (Arc::as_ptr(&backend.pool).addr(), backend.identity.server);
            let new = || Self { pool: &backend.pool, backends: Vec::new(), now: snapshot.taken };
            let client = backend.client.and_then(|id| clients.get(&id).copied());
            sites.entry(key).or_insert_with(new).backends.push((backend, client));
        }
        sites
    }

    /// Those whose process on the server is known, which behind a transaction pooler it is not.
    pub fn known(&self) -> impl Iterator<Item = (&'a BackendView, Option<&'a ClientView>)> + Clone {
        self.backends.iter().copied().filter(|(backend, _)| backend.identity.backend_start.is_some())
    }

    /// The clients that sit idle on a backend, with its pid.
    pub fn idlers(&self) -> impl Iterator<Item = (i32, &'a ClientView)> {
        self.known().filter_map(|(backend, client)| {
            client.filter(|client| client.state == ClientState::Idle).map(|client| (backend.identity.pid, client))
        })
    }

    /// Often enough to end a blocker on time.
    pub fn tick(&self) -> Duration {
        let clients = self.backends.iter().filter_map(|(_, client)| *client);
        let limits = clients.flat_map(|client| {
            [Timeout::IdleBlocker, Timeout::IdleRowBlocker].map(|timeout| client.timeouts.get(timeout))
        });
        limits.flatten().map(|limit| limit.value / 8).fold(Duration::MAX, Duration::min)
    }
}

/// The waits on the server that `beside` is on, and the advisory locks of `suspects`.
pub(super) async fn scan(pool: &Pool, beside: &Identity, suspects: Vec<i32>) -> Option<Activity> {
    let scanned = pool.upstream().waits_beside(beside, suspects).await;
    scanned
        .inspect_err(|error| tracing::debug!(%error, database = pool.config().database, "could not read pg_locks"))
        .ok()
}
