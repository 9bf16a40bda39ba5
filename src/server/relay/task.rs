//! What the relay leaves to its host.

use super::client::Client;
use super::host::Host;
use super::routing::Candidate;
use super::server::Server;
use crate::pool::{BackendKey, Cap, ClientKey, Dial, Member, Permit, PoolKey};
use crate::session::{Channels, KeySource, Pins, Signal};
use crate::upstream::Interruption;
use crate::wire::PgError;

/// Each must be done, or begun, before the relay is polled again.
pub enum Task<H: Host> {
    /// End the login of a client that has been given the backend with this pid.
    Welcome(ClientKey, i32),
    /// A client that the host has asked about has lost its backend, and held nothing on it.
    Detached {
        client: ClientKey,
        needs_session_route: bool,
    },
    /// Close the socket of a client that held this. That must come before its backend is cleaned, so that the owner of a
    /// lock is gone before the lock is.
    Parted(Box<Client<H>>, Parting, Pins),
    /// A read that has just joined the queue is worth a replica. It runs here unless it is diverted.
    Route(ClientKey, Candidate),
    /// A backend has left this worker's part of its pool.
    Removed(Box<Server<H>>, Box<Fate>),
    Dial(PoolKey, Box<Dial>),
    Cancel(BackendKey),
    MeasureRoom(PoolKey),
    MakeRoom(PoolKey, Cap),
    WakeWorkers(PoolKey),
    /// Tell this worker that its client has reached the front of a lock's line.
    Call(usize, ClientKey),
    /// Have the shared connection listen on the channels of this backend's client.
    Subscribe(ClientKey, BackendKey, Channels),
    /// Find the holder of a lock that the backend's client could not release.
    FindHolder(BackendKey, KeySource),
    /// Find the client that was given this pid at its login, as this client's next statement signals it.
    Identify(ClientKey, BackendKey, i32),
    /// Postgres has allowed the backend's client to send this signal.
    Signal(BackendKey, Signal),
    /// The backend's statement needs every other connection to this database gone.
    EmptyDatabase(BackendKey, Box<[u8]>),
}

/// A read whose backend was lost. It waits until the host has said whether it may [run again](super::Relay::rerun).
pub struct Interrupted {
    pub client: ClientKey,
    pub how: Interruption,
    /// What the client is told otherwise.
    pub error: PgError,
}

/// Why a client is gone.
pub enum Parting {
    Goodbye,
    Vanished(&'static str),
    Ended(Box<PgError>),
}

/// What becomes of a backend that has been removed.
pub enum Fate {
    /// It holds nothing, and is told to end.
    Close {
        reason: String,
        permit: Permit,
    },
    /// The same, and then another is dialled in its place.
    Replace(Dial),
    /// Its socket is dropped. An orphan might not notice that, so it is ended on the server too.
    Drop {
        reason: String,
        permit: Permit,
        is_orphan: bool,
        interrupted: Option<Interrupted>,
    },
    /// It was found to hold this while it had no client. Whoever may think that it is theirs must go first.
    Disown(Pins, Permit),
    Transfer(Member, usize),
}
