//! A stalled pool: its backends are blocked behind one of its own idle clients, whose program may need a second
//! connection before it lets go. A tool that locks a table on one connection and works on another does that.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::net::Address;
use crate::server::{BackendState, ClientState, ClientView, Peer, Pool, Scope, Shared};
use crate::upstream::WaitGraph;
use crate::wire::Params;

/// How long a client must have waited, and a blocker have been idle, for Postgres to be asked.
const SUSPECT_AFTER: Duration = Duration::from_millis(200);
/// A statement that has run this long is not expected to free its backend soon.
const LONG_STATEMENT: Duration = Duration::from_secs(1);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// What the connections of one program have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    user: Box<str>,
    /// `None` on a Unix socket.
    host: Option<IpAddr>,
    application: Box<[u8]>,
}

impl Program {
    pub fn of(peer: &Peer, reported: &Params) -> Self {
        let host = if let Address::Tcp(address) = &peer.address { Some(address.ip()) } else { None };
        Self { user: peer.user.clone(), host, application: reported.get("application_name").unwrap_or_default().into() }
    }
}

/// What one worker knows about a stall of one pool.
#[derive(Default)]
pub struct Stall {
    blockers: Vec<Program>,
    is_checking: bool,
    next_check: Option<Instant>,
}

impl Stall {
    pub fn blockers(&self) -> &[Program] {
        &self.blockers
    }

    /// Says whether a check should start. `waiting_since` is when the first client came for whom the pool has no room.
    pub fn start_check(&mut self, waiting_since: Option<Instant>, now: Instant) -> bool {
        let is_suspect = !self.blockers.is_empty() || waiting_since.is_some_and(|since| now >= since + SUSPECT_AFTER);
        let starts = is_suspect && !self.is_checking && self.next_check.is_none_or(|due| now >= due);
        self.is_checking |= starts;
        starts
    }

    pub fn end_check(&mut self, blockers: Vec<Program>, now: Instant) {
        *self = Self { blockers, is_checking: false, next_check: Some(now + CHECK_INTERVAL) };
    }
}

/// The programs that have stalled a pool and are waiting for it, and those of `known` that still block anybody.
pub async fn find_blockers(shared: &Shared, pool: &Pool, known: &[Program]) -> Vec<Program> {
    let snapshot = shared.snapshot(Scope::Active).await;
    let clients = || snapshot.clients.iter().filter(|client| client.pool.id == pool.id);
    let program = |client: &ClientView| Program::of(&client.peer, &client.reported);
    let waiting: Vec<_> = clients().filter(|client| client.state == ClientState::Queued).map(program).collect();
    let (mut suspects, mut running) = (Vec::new(), Vec::new());
    for backend in snapshot.backends.iter().filter(|it| it.pool.id == pool.id && it.state == BackendState::Serving) {
        let Some(client) = clients().find(|client| Some(client.id) == backend.client) else { continue };
        let is_idle = client.state == ClientState::Idle && snapshot.taken >= client.since + SUSPECT_AFTER;
        if known.contains(&program(client)) || (is_idle && waiting.contains(&program(client))) {
            suspects.push((&backend.identity, program(client)));
        } else if client.state == ClientState::Running && backend.is_in_pool {
            running.push((backend.identity.pid, snapshot.taken >= client.since + LONG_STATEMENT));
        }
    }
    let Some((beside, _)) = suspects.first() else { return Vec::new() };
    let Ok(activity) = pool.upstream().waits_beside(beside, Vec::new()).await else { return Vec::new() };
    let waits = |pid| activity.waits().any(|wait| wait.pid == pid);
    let is_stalled =
        running.iter().any(|&(pid, _)| waits(pid)) && running.iter().all(|&(pid, is_long)| is_long || waits(pid));
    let graph = WaitGraph::new(&activity);
    suspects
        .retain(|(it, program)| (is_stalled || known.contains(program)) && !graph.blocking(it.pid).direct.is_empty());
    suspects.into_iter().map(|(_, program)| program).collect()
}
