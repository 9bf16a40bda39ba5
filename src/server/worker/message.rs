//! What other threads, and a worker's own errands, send to its engine.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tokio::sync::oneshot;

use super::arrivals::Adoption;
use super::host::Server;
use super::stall::Program;
use crate::net::Stream;
use crate::pool::{BackendKey, Cap, ClientKey, Dial, Member, Permit, PoolKey};
use crate::server::handover::{Commit, MoveId, Outbox};
use crate::server::listen::{News, Subscription};
use crate::server::relay::Interrupted;
use crate::server::{Arrival, CancelKey, ClientId, Command, Pool, Scope, Snapshot};
use crate::session::{Entry, Tally};
use crate::upstream::Dialed;
use crate::wire::PgError;

pub enum Message {
    Command(Command),
    Admit(Box<Arrival>),
    Cancel(CancelKey, oneshot::Sender<bool>),
    Snapshot(Scope, oneshot::Sender<Snapshot>),
    Queries(oneshot::Sender<(Vec<Entry>, Tally)>),
    ResetQueries(oneshot::Sender<()>),
    /// The pool is new, or something that the workers share of it has changed.
    Wake(Arc<Pool>),
    /// There is news of a replica that reads are waiting for.
    Replicas,
    /// Whether a read whose backend was lost may run again.
    Rerun(Interrupted, bool),
    /// A client has reached the front of a lock's line.
    Call(ClientKey),
    /// This worker's part of the pool has reached a cap that it shares with other pools.
    MakeRoom(usize, Arc<Pool>, Cap),
    /// A backend has ended, and its place is meant for this pool.
    Vacated(Arc<Pool>, Permit),
    RoomMeasured(Arc<Pool>),
    /// These programs have stalled the pool.
    StallChecked(Arc<Pool>, Vec<Program>),
    Dialled(PoolKey, Dial, Result<Box<Dialed>, PgError>),
    Adopt(Arc<Pool>, Box<(Member, Box<Server>)>),
    CancelEnded {
        backend: BackendKey,
        has_arrived: bool,
    },
    /// Who holds the lock that a client could not release, if anybody does.
    Explained {
        client: ClientKey,
        backend: BackendKey,
        warning: Option<PgError>,
    },
    /// Which client has this pid, and in which pool.
    FindPid(i32, oneshot::Sender<Vec<(ClientId, Arc<Pool>)>>),
    /// The client, if any, that has the pid which this client's statement signals, and its role on the server.
    Identified {
        client: ClientKey,
        backend: BackendKey,
        pid: i32,
        found: Option<(ClientId, String)>,
    },
    Signal {
        client: ClientId,
        terminate: bool,
    },
    Subscribed(ClientKey, BackendKey, Option<Subscription>),
    /// From the listening connection with this number.
    Heard(u64, News),
    Disown(Arc<Disowned>),
    Handover(Handover),
}

/// The steps of clients' moves between processes.
pub enum Handover {
    /// Clients are to go through this link from now on, or to stay.
    Redirect(Option<Outbox>),
    /// The new process has accepted a client, or given its reason not to.
    Verdict(MoveId, Result<(), Arc<str>>),
    Adopt(Box<Adoption>),
    /// The old process has let go of a client, or has kept it.
    Settle(ClientId, Option<Box<(Stream, Commit)>>),
    /// By pid: the clients whose relay is stopping.
    Dismiss(Arc<HashMap<i32, CancelKey>>),
}

/// A backend with session state that is not known to be anybody's. It closes when every worker has disconnected the
/// clients that used it lately, and has dropped its message.
pub struct Disowned {
    pub suspects: HashSet<ClientId>,
    pub _backend: parking_lot::Mutex<(Box<Server>, Permit)>,
}
