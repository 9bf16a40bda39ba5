//! A worker's engine: one task that owns its sockets, turns what happens on them into events for the relay, and does
//! the tasks that come back.
//!
//! Every socket is polled with a waker that names it, so one wake-up of the task serves all that are ready, with no
//! channel, lock or timer between a client and its backend. Backends are handed out after each such round, which is what
//! lets several clients' statements share one write.
//!
//! | file | job |
//! |---|---|
//! | `conn` | one socket and the bytes that wait on it |
//! | `host`, `identity` | what is kept with each client, server connection and pool |
//! | `pools`, `clients` | this worker's parts of the pools; a client's login, route and departure |
//! | `router`, `reading` | sending reads to replicas; how fresh those must be for one client |
//! | `tasks`, `errands` | what the relay asks for; the part of that which takes time |
//! | `message`, `inbox` | what other threads ask |
//! | `tick`, `timeouts`, `lease` | the limits on time |
//! | `departures`, `tunnel`, `arrivals` | clients that move to a new process, their TLS, and those from an old one |
//! | `stall`, `heirs` | a pool that is blocked behind one of its own idle clients; those that wait for a place under a cap |
//! | `reports` | the log of errors and slow statements |
//! | `views`, `holders` | what others are shown; who is named when the queue times out |

mod arrivals;
mod clients;
mod conn;
mod departures;
mod errands;
mod heirs;
mod holders;
mod host;
mod identity;
mod inbox;
mod lease;
mod message;
mod pools;
mod reading;
mod reports;
mod router;
mod stall;
mod tasks;
mod tick;
mod timeouts;
mod tunnel;
mod views;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Sleep;
use tracing::error;

pub(super) use self::arrivals::Adoption;
use self::arrivals::Arrivals;
use self::conn::{Read, Ready};
use self::departures::Departures;
use self::errands::Errands;
use self::heirs::Heirs;
use self::host::Live;
pub(super) use self::message::{Handover, Message};
use self::pools::Pools;
use self::router::Router;
use super::relay::{Loss, Peer, Relay, Socket};
use super::{CancelKey, Shared};
use crate::pool::{BackendKey, ClientKey, Reach};

/// One read takes this much, which is what makes large results cheap. The worker has one such buffer, not each socket.
const SCRATCH_LEN: usize = 256 << 10;
/// How many reads one socket gets before the others have their turn.
const READS_PER_TURN: usize = 8;
/// Room that is reserved takes no memory until it is used, while a table that grows leaves its old copies on the heap.
const RESERVED_CLIENTS: usize = 16 << 10;

pub struct Engine {
    shared: Arc<Shared>,
    relay: Relay<Live>,
    pools: Pools,
    router: Router,
    errands: Errands,
    heirs: Heirs,
    departures: Departures,
    arrivals: Arrivals,
    /// The cancel requests for clients that are moving. Only the end of a move tells which process must act.
    deferred_cancels: Vec<(CancelKey, oneshot::Sender<bool>)>,
    inbox: mpsc::UnboundedReceiver<Message>,
    ready: Arc<Ready>,
    scratch: Box<[u8]>,
    /// When the round before this one began. What is read now may have been waiting since then.
    last_round: Instant,
    this_round: Instant,
    next_sweep: Instant,
    next_audit_period: Instant,
}

impl Engine {
    pub(super) fn new(shared: Arc<Shared>, worker: usize, inbox: mpsc::UnboundedReceiver<Message>) -> Self {
        let now = Instant::now();
        Self {
            relay: Relay::new(worker, shared.worker_count(), RESERVED_CLIENTS, shared.commons(), now),
            pools: Pools::new(Arc::clone(&shared), worker),
            router: Router::new(Arc::clone(&shared), worker),
            errands: Errands::new(Arc::clone(&shared), worker),
            departures: Departures::new(Arc::clone(&shared)),
            heirs: Heirs::default(),
            arrivals: Arrivals::default(),
            deferred_cancels: Vec::new(),
            shared,
            inbox,
            ready: Arc::default(),
            scratch: vec![0; SCRATCH_LEN].into(),
            last_round: now,
            this_round: now,
            next_sweep: now,
            next_audit_period: now,
        }
    }

    /// Serves until the process ends.
    pub async fn run(mut self) {
        let mut alarm = pin!(tokio::time::sleep_until(self.this_round.into()));
        let mut ready = Vec::new();
        // The engine bounds its own rounds. Tokio's budget would end one after a few dozen sockets.
        tokio::task::unconstrained(std::future::poll_fn(|cx| self.round(cx, alarm.as_mut(), &mut ready))).await
    }

    fn round(&mut self, cx: &mut Context<'_>, mut alarm: Pin<&mut Sleep>, ready: &mut Vec<Peer>) -> Poll<()> {
        self.last_round = std::mem::replace(&mut self.this_round, Instant::now());
        self.relay.set_time(self.this_round);
        // First, so that after a freeze no byte moves on a connection whose lease has run out.
        if let Some(lateness) = self.relay.fire_timers() {
            self.tick(lateness);
        }
        while let Poll::Ready(Some(message)) = self.inbox.poll_recv(cx) {
            self.guarded(None, |engine| engine.handle(message));
            self.settle(Reach::Prompt);
        }
        self.ready.take(cx.waker(), ready);
        for (position, peer) in ready.drain(..).enumerate() {
            if position > 0 {
                self.relay.set_time(Instant::now());
            }
            self.serve(peer);
        }
        if self.router.deadline().is_some_and(|due| self.relay.now() >= due) {
            self.guarded(None, |engine| engine.router.resume(&mut engine.relay, &mut engine.pools));
        }
        self.settle(Reach::All);

        // An alarm that is set too early costs one empty round, which is less than setting it in every round would.
        let due = self.router.deadline().into_iter().fold(self.relay.scheduler().next_deadline(), Instant::min).into();
        if alarm.is_elapsed() || due < alarm.deadline() {
            alarm.as_mut().reset(due);
        }
        if alarm.poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Gives a socket its turn.
    #[inline]
    fn serve(&mut self, peer: Peer) {
        for turn in 0..READS_PER_TURN {
            let has_read = self.guarded(Some(peer), |engine| match peer {
                Peer::Client(client) => engine.read_client(client, turn),
                Peer::Server(backend) => engine.read_server(backend, turn),
            });
            // What else has happened in its turn can wait for the end of the round.
            if has_read != Some(false) {
                self.settle(Reach::Prompt);
            }
            if has_read != Some(true) {
                return;
            }
        }
    }

    /// Does all that follows from the events so far.
    #[inline]
    fn settle(&mut self, reach: Reach) {
        let drain = |engine: &mut Self| {
            while let Some(task) = engine.relay.poll(reach) {
                engine.perform(task);
            }
        };
        while self.guarded(None, drain).is_none() {}
    }

    /// Says whether there may be more to read.
    #[inline]
    fn read_client(&mut self, key: ClientKey, turn: usize) -> bool {
        let Some(client) = self.relay.client_mut(key).filter(|client| !client.has_ended()) else { return false };
        if turn == 0 && client.socket.is_blocked() {
            client.socket.flush();
            if !client.socket.is_blocked() {
                self.relay.resume_client(key);
            }
        }
        let has_room = self.relay.has_room_for(key);
        let Some(client) = self.relay.client_mut(key) else { return false };
        match client.socket.read(&mut self.scratch, has_room, turn + 1 == READS_PER_TURN) {
            Read::Pending => return false,
            Read::Closed(reason) => self.relay.lose_client(key, reason),
            Read::Bytes(len) => self.relay.client_sent(key, &self.scratch[..len]),
        }
        true
    }

    /// Says whether there may be more to read.
    #[inline]
    fn read_server(&mut self, key: BackendKey, turn: usize) -> bool {
        let now = self.relay.now();
        let Some(server) = self.relay.server_mut(key) else { return false };
        if turn == 0 && server.socket.is_blocked() {
            let unsent = server.socket.unsent_len();
            server.socket.flush();
            if server.socket.unsent_len() < unsent {
                server.info.lease.confirm(now);
            }
            if !server.socket.is_blocked() {
                self.relay.resume_server(key);
            }
        }
        let is_held_up = lease::is_held_up(&self.relay, key);
        let Some(server) = self.relay.server_mut(key) else { return false };
        let has_room = !is_held_up || server.info.lease.take_read_credit();
        match server.socket.read(&mut self.scratch, has_room, turn + 1 == READS_PER_TURN) {
            Read::Pending => return false,
            Read::Closed(reason) => self.relay.lose_server(key, Loss::Closed(reason)),
            Read::Bytes(len) => self.relay.server_sent(key, &self.scratch[..len]),
        }
        let Some(server) = self.relay.server_mut(key) else { return false };
        let mut lease = server.info.lease;
        let value = || server.terms.profile.as_ref().map(|profile| profile.lease).unwrap_or_default();
        lease.hear(server.core(), server.last_sent(), self.last_round, value);
        server.info.lease = lease;
        true
    }

    /// A fault in the handling of one connection ends that connection and its partner, and no other.
    #[inline]
    fn guarded<T>(&mut self, suspect: Option<Peer>, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let result = catch_unwind(AssertUnwindSafe(|| work(self))).ok();
        if result.is_none() {
            error!("internal error; please report it with the panic message above");
            self.relay.recover(suspect);
        }
        result
    }
}
