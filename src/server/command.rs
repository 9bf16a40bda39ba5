//! What the rest of the process can ask of a worker.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use subtle::ConstantTimeEq;

use super::{ClientPermit, Pool};
use crate::config::Timeout;
use crate::net::{Address, Stream};
use crate::upstream::Greeting;
use crate::wire::{Params, PgError};

/// Never reused within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ClientId(pub u64);

/// Never reused within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BackendId(pub u64);

/// Who a client is.
#[derive(Debug)]
pub struct Peer {
    /// As it logged in; the pool's role on the server may be another.
    pub user: Box<str>,
    pub address: Address,
    pub local: Address,
    pub tls: bool,
    pub connected_at: Instant,
}

/// A client that has proved who it is, and has yet to hear that it may send queries.
pub struct Arrival {
    /// On the worker's own runtime, or parked.
    pub stream: Stream,
    /// What it has sent beyond its login.
    pub unread: Vec<u8>,
    /// The end of its login, up to AuthenticationOk. The worker sends it in one write with the parameters, the cancel
    /// key and ReadyForQuery.
    pub unsent: Vec<u8>,
    pub permit: ClientPermit,
    pub peer: Peer,
    /// The settings from its startup packet, to which `RESET` returns.
    pub startup: Params,
    pub greeting: Greeting,
    /// In session mode the worker replaces its pid with the backend's.
    pub key: CancelKey,
}

/// The contents of BackendKeyData and of a CancelRequest.
#[derive(Clone)]
pub struct CancelKey {
    pub pid: i32,
    pub secret: Box<[u8]>,
}

impl CancelKey {
    /// Linux's. The pids that pgpin makes up are higher, so that none is ever taken for a backend's.
    pub const HIGHEST_REAL_PID: i32 = 1 << 22;

    /// An unguessable key: 4 bytes of secret for protocol 3.0, 32 for 3.2.
    pub fn random(secret_len: usize) -> Self {
        let mut secret = vec![0; secret_len].into_boxed_slice();
        rand::fill(&mut secret[..]);
        Self { pid: rand::random_range(Self::HIGHEST_REAL_PID + 1..=i32::MAX), secret }
    }

    pub fn matches(&self, other: &Self) -> bool {
        self.has_parts(other.pid, &other.secret)
    }

    /// Takes the same time whatever the secret.
    pub(super) fn has_parts(&self, pid: i32, secret: &[u8]) -> bool {
        self.pid == pid && bool::from(self.secret.ct_eq(secret))
    }
}

impl fmt::Debug for CancelKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CancelKey").field("pid", &self.pid).finish_non_exhaustive()
    }
}

/// Sent to every worker by [`Shared::tell`](super::Shared::tell); each acts on what it has.
#[derive(Clone)]
pub enum Command {
    /// Disconnects a client with this error, and cleans its backend.
    EndClient { client: ClientId, error: PgError },
    /// The same for a timeout, unless the client has done something after `idle_since`.
    EndIdleClient { client: ClientId, idle_since: Instant, timeout: Timeout, error: PgError },
    /// Disconnects every client of a database, or of all, and closes their backends.
    EndDatabase { database: Option<String>, error: PgError },
    /// These backends were seen at work by a check that was sent at that instant.
    Renew { backends: Arc<[BackendId]>, at: Instant },
    /// A check that was sent `at` that instant has found that this backend's idle timer has run `since` the other.
    CorrectLease { backend: BackendId, since: Instant, at: Instant },
    /// These backends are idle although their answers have yet to be read, or may be.
    Drain { idle: Arc<[BackendId]>, unseen: Arc<[BackendId]> },
    /// These backends may hold state that no client is known to own. Each is asked once it is free; if it does, its
    /// possible owners are disconnected and it is closed.
    Recheck { backends: Arc<[BackendId]> },
    /// These backends are on a server that is no longer the right one. They are closed, and clients that hold anything
    /// on them are disconnected with this error.
    Retire { backends: Arc<[BackendId]>, error: PgError },
    /// Closes the backends of these pools that nobody needs, because their database is about to be dropped.
    Evict { pools: Arc<[Arc<Pool>]> },
    /// The config, a pause or the drain has changed.
    Refresh,
}
