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
mod lock_scan;
mod logins;
mod party;
mod relation_names;
mod replicas;
mod scanner;
mod text;
mod trouble;

use std::sync::{Arc, OnceLock, Weak};

use tokio::sync::{mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval};

use self::console::Roster;
use self::history::History;
use self::lock_scan::LockScan;
use self::scanner::{Reach, Scanner};
use crate::server::acceptor::Acceptor;
use crate::server::{CancelKey, Scope, Shared, Snapshot};

/// What the console is called in its own views, under either name: PgBouncer's dashboards filter on it.
const CONSOLE: &str = "pgbouncer";

pub struct Admin {
    shared: Arc<Shared>,
    /// Weak, because the acceptor holds the console.
    acceptor: OnceLock<Weak<Acceptor>>,
    requests: mpsc::Sender<ProcessCommand>,
    roster: Roster,
    history: History,
    scanner: Scanner,
}

/// What the console asks of the process.
pub enum ProcessCommand {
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
    pub fn new(shared: Arc<Shared>) -> (Arc<Self>, mpsc::Receiver<ProcessCommand>) {
        let (requests, receiver) = mpsc::channel(1);
        let (acceptor, roster, history, scanner) = Default::default();
        let admin = Arc::new(Self { shared, acceptor, requests, roster, history, scanner });
        admin.shared.service().spawn(admin.clone().keep_history());
        (admin, receiver)
    }

    /// The acceptor is made later, since it needs the console.
    pub fn attend(&self, acceptor: &Arc<Acceptor>) {
        self.acceptor.get_or_init(|| Arc::downgrade(acceptor));
    }

    /// Cancels a console's command that is waiting. False if the key is no console's.
    pub fn cancel(&self, key: &CancelKey) -> bool {
        self.roster.cancel(key)
    }

    async fn scan_locks(&self, reach: Reach) -> (Snapshot, LockScan) {
        LockScan::take(&self.shared, &self.scanner, reach).await
    }

    async fn keep_history(self: Arc<Self>) {
        let mut steps = interval(history::STEP);
        steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            steps.tick().await;
            let config = self.shared.config();
            let (has_page, is_due) = (config.http_listen.is_some(), self.history.is_period_over(config.stats_period));
            if !is_due && !has_page {
                continue;
            }
            let snapshot = self.shared.snapshot(Scope::Active).await;
            if has_page {
                self.history.record(&snapshot);
            }
            if is_due {
                self.history.begin_period(&snapshot, self.roster.stats());
            }
        }
    }

    fn acceptor(&self) -> Option<Arc<Acceptor>> {
        self.acceptor.get()?.upgrade()
    }

    /// Whether the process is on its way out, and takes no new clients.
    fn is_ending(&self) -> bool {
        self.shared.is_draining() || self.acceptor().is_some_and(|acceptor| acceptor.is_closing())
    }
}
