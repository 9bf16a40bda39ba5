//! What operators see and do: the console, the metrics, the status page and the doctor.
//!
//! All of it runs on the service runtime and reads a [`Snapshot`](crate::server::Snapshot), so that the workers only
//! copy a few numbers.

mod blockers;
pub mod console;
mod counters;
pub mod doctor;
mod history;
mod http;
mod logins;
mod survey;
mod text;

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use self::console::Roster;
use self::history::History;
use crate::server::Shared;
use crate::server::door::Door;

pub struct Admin {
    shared: Arc<Shared>,
    /// Weak, because the door holds the console.
    door: OnceLock<Weak<Door>>,
    requests: mpsc::Sender<Request>,
    roster: Mutex<Roster>,
    history: Mutex<History>,
}

/// What the console asks of the process.
pub enum Request {
    Reload(Reply),
    Set { name: String, value: String, reply: Reply },
    Shutdown(Shutdown),
}

/// Sent once the change is in effect, or with the reason why it is not.
pub type Reply = oneshot::Sender<Result<(), String>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    Now,
    /// Once no client holds a backend.
    WaitForServers,
    /// Once every client has left.
    WaitForClients,
}

impl Admin {
    /// Starts to keep the recent history of the pools, on the service runtime.
    pub fn new(shared: Arc<Shared>) -> (Arc<Self>, mpsc::Receiver<Request>) {
        let (requests, receiver) = mpsc::channel(1);
        let (door, roster, history) = Default::default();
        let admin = Arc::new(Self { shared, door, requests, roster, history });
        admin.shared.service().spawn(admin.clone().keep_history());
        (admin, receiver)
    }

    /// The door is made later, since it needs the console.
    pub fn attend(&self, door: &Arc<Door>) {
        self.door.get_or_init(|| Arc::downgrade(door));
    }

    fn door(&self) -> Option<Arc<Door>> {
        self.door.get()?.upgrade()
    }

    /// Whether the process is on its way out, and takes no new clients.
    fn is_ending(&self) -> bool {
        self.shared.is_draining() || self.door().is_some_and(|door| door.is_closing())
    }
}
