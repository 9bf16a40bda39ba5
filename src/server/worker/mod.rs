//! A worker's engine: one task that owns its clients and backends, and moves bytes between them.
//!
//! Every socket is polled with a waker that names it, so one wake-up of the task serves all that are ready, with no
//! channel, lock or timer between a client and its backend. Backends are handed out after each such round, which is what
//! lets several clients' statements share one write.
//!
//! | file | job |
//! |---|---|
//! | `conn` | one socket and the bytes that wait on it |
//! | `client`, `badge`, `relay` | a client's arrival and departure; who it is; its bytes, and its backend's |
//! | `shard`, `dispatch` | this worker's part of a pool, and who gets which backend |
//! | `parking`, `convoy` | lock waiters past their share; several clients on one backend |
//! | `tenancy`, `census` | taking a backend back; asking about locks for several at once |
//! | `dialling`, `link`, `cleaning` | a backend's life outside any one client's |
//! | `eviction` | leaving a database that is to be dropped, renamed or copied |
//! | `timers` | timeouts and the lease |
//! | `letters`, `views`, `errors` | what other threads ask, what they are shown, and what clients are told |

mod badge;
mod census;
mod cleaning;
mod client;
mod conn;
mod convoy;
mod dialling;
mod dispatch;
mod errors;
mod eviction;
mod letters;
mod link;
mod parking;
mod relay;
mod shard;
mod tenancy;
mod timers;
mod views;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use foldhash::HashMap;
use slab::Slab;
use tokio::sync::mpsc;
use tokio::time::Sleep;
use tracing::error;

pub(super) use self::letters::Letter;

use self::client::Client;
use self::conn::{Ready, Token};
use self::link::Link;
use self::shard::Shard;
use super::Shared;
use crate::config::Config;
use crate::session::Log;

/// One read takes this much, which is what makes large results cheap. The worker has one such buffer, not each socket.
const SCRATCH_LEN: usize = 256 << 10;

/// Room that is reserved takes no memory until it is used, while a table that grows leaves its old copies on the heap.
const RESERVED_CLIENTS: usize = 16 << 10;

pub struct Engine {
    shared: Arc<Shared>,
    config: Arc<Config>,
    index: usize,
    inbox: mpsc::UnboundedReceiver<Letter>,
    /// Not boxed: among the reactor's aligned entries on the heap, each would leave a gap.
    clients: Slab<Client>,
    links: Slab<Box<Link>>,
    shards: Slab<Shard>,
    /// By the pool's id.
    shard_keys: HashMap<u64, usize>,
    /// The shards that may have a backend to hand out, and those that have something to do at a given time.
    dirty: Vec<usize>,
    timed: Vec<usize>,
    ready: Arc<Ready>,
    scratch: Vec<u8>,
    log: Log,
    now: Instant,
    /// When the round before this one began. What is read now may have been waiting since then.
    last_round: Instant,
    this_round: Instant,
    clock: timers::Clock,
}

impl Engine {
    pub(super) fn new(shared: Arc<Shared>, index: usize, inbox: mpsc::UnboundedReceiver<Letter>) -> Self {
        let now = Instant::now();
        Self {
            config: shared.config(),
            shared,
            index,
            inbox,
            clients: Slab::with_capacity(RESERVED_CLIENTS),
            links: Slab::new(),
            shards: Slab::new(),
            shard_keys: HashMap::default(),
            dirty: Vec::new(),
            timed: Vec::new(),
            ready: Arc::default(),
            scratch: vec![0; SCRATCH_LEN],
            log: Log::default(),
            now,
            last_round: now,
            this_round: now,
            clock: timers::Clock::new(now),
        }
    }

    /// Serves until the process ends.
    pub async fn run(mut self) {
        let mut alarm = pin!(tokio::time::sleep_until(self.now.into()));
        let mut tokens = Vec::new();
        // The engine bounds its own rounds. Tokio's budget would end one after a few dozen sockets.
        tokio::task::unconstrained(std::future::poll_fn(|cx| self.round(cx, alarm.as_mut(), &mut tokens))).await
    }

    fn round(&mut self, cx: &mut Context<'_>, mut alarm: Pin<&mut Sleep>, tokens: &mut Vec<Token>) -> Poll<()> {
        self.now = Instant::now();
        self.last_round = std::mem::replace(&mut self.this_round, self.now);
        // First, so that after a freeze no byte moves on a link whose lease has run out.
        self.guarded(None, Self::tick);
        while let Poll::Ready(Some(letter)) = self.inbox.poll_recv(cx) {
            self.guarded(None, |engine| engine.read_letter(letter));
        }
        self.ready.take(cx.waker(), tokens);
        for token in tokens.drain(..) {
            self.now = Instant::now();
            self.guarded(Some(token), |engine| match token {
                Token::Client(key) => engine.on_client(key as usize),
                Token::Link(key) => engine.on_link(key as usize),
            });
            // Only a pool that is short of backends gains from seeing the whole round.
            if let Some(shard) = self.dirty.pop_if(|shard| self.shards[*shard].is_ample()) {
                self.guarded(None, |engine| engine.dispatch(shard));
            }
        }
        self.wake_timed();
        while let Some(shard) = self.dirty.pop() {
            self.guarded(None, |engine| engine.dispatch(shard));
        }

        // An alarm that is set too early costs one empty round, which is less than setting it in every round would.
        let due = self.clock.next_due().into();
        if alarm.is_elapsed() || due < alarm.deadline() {
            alarm.as_mut().reset(due);
        }
        if alarm.poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// A fault in the handling of one connection ends that connection and its partner, and no other.
    fn guarded(&mut self, token: Option<Token>, work: impl FnOnce(&mut Self)) {
        if catch_unwind(AssertUnwindSafe(|| work(self))).is_ok() {
            return;
        }
        error!("internal error; please report it with the panic message above");
        self.scratch.resize(SCRATCH_LEN, 0);
        self.log = Log::default();
        let (client, link) = match token.or(self.clock.busy_with.take()) {
            Some(Token::Client(key)) => {
                (Some(key as usize), self.clients.get(key as usize).and_then(|client| client.link()))
            }
            Some(Token::Link(key)) => (None, Some(key as usize)),
            None => (None, None),
        };
        if let Some(link) = link.filter(|&link| self.links.contains(link)) {
            self.lose_link(link, link::Loss::Fault(errors::internal()));
        }
        if let Some(client) = client.filter(|&client| self.clients.contains(client)) {
            self.end_client(client, errors::internal());
        }
    }
}

/// Lets a test of a debug build see that a panic ends one connection only.
fn fail_on_request(bytes: &[u8], word: &[u8]) {
    debug_assert!(bytes.len() > 128 || memchr::memmem::find(bytes, word).is_none(), "a requested fault");
}
