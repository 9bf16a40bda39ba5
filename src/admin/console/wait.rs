//! Commands that return only once their effect is complete, and say whom they are waiting for.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::command::refusal;
use crate::admin::{Admin, text};
use crate::server::{BackendId, BackendState, BackendView, ClientId, ClientView, Pool, Scope, Shared, Snapshot};
use crate::wire::{PgError, SqlState};

/// Ordinary transactions end sooner than this, and are not worth a notice.
const QUIET: Duration = Duration::from_secs(1);
/// How many clients a notice names.
const NAMED: usize = 20;

pub struct Wait {
    goal: Goal,
    began: Instant,
    told_at: Instant,
    /// The clients that the last notice was about.
    told: Vec<ClientId>,
    has_told_of_older_processes: bool,
}

pub enum Goal {
    /// The database, or every one, has no backend.
    Paused(Option<String>),
    /// It has no outdated backend.
    Replaced(Option<String>),
    Gone(Gone),
    /// The same for the clients of the database, or of every one, of which the older processes may have more.
    Killed(Option<String>, Gone),
    /// The process has exited.
    Exit,
}

/// These clients are gone, and so is whatever they held on these backends.
pub struct Gone {
    clients: HashSet<ClientId>,
    backends: HashSet<BackendId>,
}

pub enum Progress {
    Done,
    Pending,
    News(PgError),
}

impl Gone {
    pub fn of<'a>(clients: impl IntoIterator<Item = &'a ClientView>) -> Self {
        let (clients, backends): (_, Vec<_>) = clients.into_iter().map(|client| (client.id, client.backend)).unzip();
        Self { clients, backends: backends.into_iter().flatten().collect() }
    }
}

impl Goal {
    fn is_held_up_by(&self, backend: &BackendView) -> bool {
        match self {
            Self::Paused(database) => is_in(&backend.pool, database),
            Self::Replaced(database) => backend.outdated && is_in(&backend.pool, database),
            Self::Gone(gone) | Self::Killed(_, gone) => {
                backend.state == BackendState::Cleaning && gone.backends.contains(&backend.id)
            }
            Self::Exit => false,
        }
    }

    fn is_met(&self, snapshot: &Snapshot) -> bool {
        let is_pending = match self {
            Self::Paused(database) => {
                snapshot.pools.iter().any(|view| view.dialling > 0 && is_in(&view.pool, database))
            }
            Self::Replaced(_) => false,
            Self::Gone(gone) | Self::Killed(_, gone) => {
                snapshot.clients.iter().any(|client| gone.clients.contains(&client.id))
            }
            Self::Exit => true,
        };
        !is_pending && !snapshot.backends.iter().any(|backend| self.is_held_up_by(backend))
    }
}

impl Wait {
    pub fn new(goal: Goal) -> Self {
        let now = Instant::now();
        Self { goal, began: now, told_at: now, told: Vec::new(), has_told_of_older_processes: false }
    }

    pub async fn progress(&mut self, admin: &Admin) -> Result<Progress, PgError> {
        let shared = &*admin.shared;
        let scope =
            if matches!(self.goal, Goal::Gone(_) | Goal::Killed(..)) { Scope::Everything } else { Scope::Active };
        let snapshot = shared.snapshot(scope).await;
        if shared.is_replaced() && matches!(self.goal, Goal::Paused(_) | Goal::Killed(..)) {
            return Err(replaced());
        }
        if matches!(&self.goal, Goal::Paused(database) if !shared.is_paused(database.as_deref())) {
            return Err(refusal("the pause was lifted before every backend had closed"));
        }
        if self.goal.is_met(&snapshot) {
            return Ok(self.progress_of_older_processes(admin));
        }
        let backends = snapshot.backends.iter().filter(|backend| self.goal.is_held_up_by(backend));
        let holders: HashSet<_> = backends.filter_map(|backend| backend.client).collect();
        let mut clients: Vec<_> = snapshot.clients.iter().filter(|client| holders.contains(&client.id)).collect();
        clients.sort_by_key(|client| client.id);
        let ids: Vec<_> = clients.iter().map(|client| client.id).collect();
        if ids.is_empty() || ids == self.told || self.told_at.elapsed() < QUIET {
            return Ok(Progress::Pending);
        }
        (self.told, self.told_at) = (ids, Instant::now());
        Ok(Progress::News(notice(&clients, snapshot.taken)))
    }

    fn progress_of_older_processes(&mut self, admin: &Admin) -> Progress {
        let (Goal::Paused(database) | Goal::Killed(database, _)) = &self.goal else { return Progress::Done };
        let has_backends = admin.acceptor().is_some_and(|acceptor| acceptor.older_ones_may_use(database.as_deref()));
        if !has_backends || !admin.shared.is_paused(database.as_deref()) {
            return Progress::Done;
        }
        if self.told_at.elapsed() < QUIET || std::mem::replace(&mut self.has_told_of_older_processes, true) {
            return Progress::Pending;
        }
        let notice = PgError::new(SqlState(*b"00000"), "waiting for the clients of an older process");
        Progress::News(notice.hint("KILL, from another console, ends them too."))
    }

    /// How long to sleep before the next look: little at first, since most waits are short.
    pub fn pause(&self) -> Duration {
        (self.began.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(200))
    }

    /// Gives up after a cancel. As in PgBouncer, that also lifts a pause.
    pub fn abandon(&self, shared: &Shared) -> PgError {
        let error = PgError::new(SqlState::QUERY_CANCELED, "canceling statement due to user request");
        let Goal::Paused(database) = &self.goal else { return error };
        if shared.is_replaced() {
            return replaced();
        }
        shared.set_paused(database.as_deref(), false);
        error.detail("The pause is lifted.")
    }
}

fn replaced() -> PgError {
    refusal("this process was replaced before every backend had closed")
        .hint("After an upgrade the pause is in force in the new process. Connect again, to reach that.")
}

/// Whether the pool belongs to that database. `None` is every database.
pub fn is_in(pool: &Pool, database: &Option<String>) -> bool {
    database.as_ref().is_none_or(|name| pool.config().database == *name)
}

fn notice(clients: &[&ClientView], now: Instant) -> PgError {
    let line = |client: &&ClientView| {
        let holding = if client.pins.is_empty() { String::new() } else { format!(", pinned by {}", client.pins) };
        format!(
            "client {}: user {:?}, application {:?}, from {}, {} for {}{holding}",
            client.id.0,
            client.peer.user,
            text::application(&client.reported),
            client.peer.address,
            text::state(client),
            text::duration(now - client.since),
        )
    };
    let plural = if clients.len() == 1 { "" } else { "s" };
    PgError::new(SqlState(*b"00000"), format_args!("waiting for {} client{plural}", clients.len()))
        .detail(clients.iter().take(NAMED).map(line).collect::<Vec<_>>().join("\n"))
        .hint("KILL_CLIENT, from another console, ends a client and frees what it holds.")
}
