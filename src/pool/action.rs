//! What the scheduler wants done. Each action must be carried out before the next is asked for.

use super::growth::Dial;
use super::keys::{BackendKey, ClientKey, PoolKey};
use super::member::CloseReason;
use super::quota::Cap;
use super::request::Request;

#[derive(Debug)]
pub enum Action {
    /// The client has been given the backend. With `has_awaited_lock`, part of its wait for a lock was spent in pgpin.
    Attach {
        client: ClientKey,
        backend: BackendKey,
        request: Request,
        has_awaited_lock: bool,
    },
    /// Send the requests of the backend's riders in one write.
    Board(BackendKey),
    /// Send a bare Sync, to measure the link's round trip.
    Ping(BackendKey),
    /// Pass on the client's input.
    Submit(ClientKey, BackendKey),
    /// Let the statement that waited for the catalog through the gate.
    Pass(BackendKey),
    /// Send the `BEGIN` that was answered early, with nothing behind it.
    Begin(ClientKey, BackendKey),
    /// Send the `COMMIT` or `ROLLBACK` that was answered early, with nothing behind it.
    End(BackendKey),
    /// Ask Postgres what the client holds.
    Check(ClientKey, BackendKey),
    /// Ask on this backend which of the backends in the pool's lock scan hold advisory locks.
    ScanLocks(BackendKey),
    /// Have the catalog read again, as it could not judge a statement that the backend ran.
    RefreshCatalog(BackendKey),
    /// Judge those statements now.
    Resolve(ClientKey, BackendKey),
    /// The client holds nothing, and has lost the backend. With `lingered_in_vain`, others waited while it was kept.
    Release {
        client: ClientKey,
        backend: BackendKey,
        lingered_in_vain: bool,
    },
    /// The backend's riders have all been answered.
    EndConvoy(BackendKey),
    /// Take the next step of a cleanup, and report how far it has come.
    Clean {
        backend: BackendKey,
        is_first: bool,
    },
    /// Ask a free backend whether it holds anything.
    Recheck(BackendKey),
    /// Cancel what the backend is running, and report when the cancel has arrived.
    Cancel(BackendKey),
    /// Remove a backend that holds nothing, and close it.
    Close(BackendKey, CloseReason),
    /// Remove a free backend that is unfit for the client, close it, and dial another in its place.
    Replace(BackendKey, ClientKey),
    /// Remove a backend whose cleanup has failed for this reason, and end it on the server.
    Abandon(BackendKey, &'static str),
    /// Remove a free backend, and hand it to this worker.
    Transfer(BackendKey, usize),
    Dial(PoolKey, Dial),
    /// Find out how many more connections the server has room for.
    MeasureRoom(PoolKey),
    /// Have another pool give up a place under this cap.
    MakeRoom(PoolKey, Cap),
    /// Have the other workers look at their parts of the pool.
    WakeWorkers(PoolKey),
    /// Tell this worker that its client has reached the front of a lock's line.
    Call(usize, ClientKey),
}

impl Action {
    /// The backend that it concerns.
    #[inline]
    pub fn backend(&self) -> Option<BackendKey> {
        use Action::*;
        match *self {
            Attach { backend, .. } | Release { backend, .. } | Clean { backend, .. } => Some(backend),
            Submit(_, backend) | Begin(_, backend) | Check(_, backend) | Resolve(_, backend) => Some(backend),
            Board(backend) | Pass(backend) | ScanLocks(backend) | RefreshCatalog(backend) => Some(backend),
            End(backend) | Ping(backend) | EndConvoy(backend) | Recheck(backend) | Cancel(backend) => Some(backend),
            Close(backend, _) | Replace(backend, _) | Abandon(backend, _) | Transfer(backend, _) => Some(backend),
            Dial(..) | MeasureRoom(_) | MakeRoom(..) | WakeWorkers(_) | Call(..) => None,
        }
    }
}
