//! The old process's end of a [handover](crate::server::handover): it calls whichever process is the newest, and passes
//! that one's answers to the workers.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Acceptor, Successor};
use crate::server::handover::{Link, LobbyAddress, Note, Outbox, Overhead, Usage};
use crate::server::worker::{Handover, Message};
use crate::server::{ClientState, ClientView, Scope, Shared, Snapshot};

/// How long the free backends get to end before the new process is let open its own.
const RELEASE_WAIT: Duration = Duration::from_secs(1);
const RELEASE_POLL: Duration = Duration::from_millis(2);
/// The pause between reports doubles, from the first of these to the second.
const REPORT_PAUSES: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(250));
/// The pause after a call that has failed doubles, from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(5));

/// Hands over clients for as long as the process lives. `stop` is notified if the newest process is told to stop.
pub async fn hand_over(acceptor: Arc<Acceptor>, successor: Successor, lobby: LobbyAddress, stop: Arc<Notify>) {
    let shared = acceptor.shared.clone();
    let mut caller =
        Caller { cancels: serve_cancels(&acceptor, successor), acceptor, lobby, stop, is_first_call: true };
    let (mut pause, mut has_warned) = (PAUSES.0, false);
    loop {
        let Err(error) = caller.call().await else {
            (pause, has_warned) = (PAUSES.0, false);
            continue;
        };
        redirect(&shared, None);
        if pause > PAUSES.0 && !shared.is_draining() && !std::mem::replace(&mut has_warned, true) {
            warn!(%error, "no newer process takes clients, so this one serves its own until they leave or it is stopped");
            // No console is left that could lift a pause.
            shared.follow(Default::default());
        }
        sleep(pause).await;
        pause = (pause * 2).min(PAUSES.1);
    }
}

struct Caller {
    acceptor: Arc<Acceptor>,
    lobby: LobbyAddress,
    stop: Arc<Notify>,
    /// The process that answers first waits for this one to close its backends.
    is_first_call: bool,
    /// Serves the cancel requests from the last process that has answered.
    cancels: JoinHandle<io::Result<()>>,
}

impl Caller {
    /// Returns `Ok` when the process that has answered is replaced in turn.
    async fn call(&mut self) -> io::Result<()> {
        let (shared, call) = (self.acceptor.shared.clone(), self.lobby.call()?);
        let (mut link, outbox) = Link::open(call.clients)?;
        let Some(Note::Welcome) = link.next().await else { return Err(io::ErrorKind::ConnectionRefused.into()) };
        std::mem::replace(&mut self.cancels, serve_cancels(&self.acceptor, Successor::new(call.cancels)?)).abort();
        redirect(&shared, Some(&outbox));
        if self.is_first_call {
            let _ = outbox.send(Note::Switches(shared.switches().borrow().clone()));
        }
        let mut reports = std::pin::pin!(report(&shared, outbox, std::mem::take(&mut self.is_first_call)));
        loop {
            let note = tokio::select! {
                note = next_news(&shared, &mut link) => note,
                () = &mut reports => None,
            };
            match note.ok_or(io::ErrorKind::ConnectionAborted)? {
                Note::Stop => self.stop.notify_one(),
                Note::Switches(switches) => shared.follow(switches),
                Note::Replaced => break,
                _ => {}
            }
        }
        info!("the new process has been replaced in turn: calling its successor");
        // The offers that it has are still answered.
        let shared = shared.clone();
        tokio::spawn(async move { while next_news(&shared, &mut link).await.is_some() {} });
        Ok(())
    }
}

fn serve_cancels(acceptor: &Arc<Acceptor>, successor: Successor) -> JoinHandle<io::Result<()>> {
    let acceptor = acceptor.clone();
    tokio::spawn(async move { successor.serve(|request| acceptor.cancel_here(request)).await })
}

fn redirect(shared: &Shared, outbox: Option<&Outbox>) {
    shared.set_handing_over(outbox.is_some());
    shared.post_to_all(|| Message::Handover(Handover::Redirect(outbox.cloned())));
}

/// Passes on the answers to offers, up to a note of another kind. Cancel-safe.
async fn next_news(shared: &Shared, link: &mut Link) -> Option<Note> {
    loop {
        let (id, verdict) = match link.next().await? {
            Note::Accept(id) => (id, Ok(())),
            Note::Refuse(id, reason) => (id, Err(Arc::from(reason))),
            other => return Some(other),
        };
        shared.post_to_all(|| Message::Handover(Handover::Verdict(id, verdict.clone())));
    }
}

/// Keeps the new process told of the connections here that no client holds, so that it counts them in its caps,
/// and of the databases in which a pause must wait for this process.
async fn report(shared: &Shared, outbox: Outbox, mut is_awaited: bool) {
    let released = async {
        while !unpinned(&shared.snapshot(Scope::Active).await, Running::Excluded).is_empty()
            || shared.tallies().closing.get() > 0
        {
            sleep(RELEASE_POLL).await;
        }
    };
    let _ = timeout(RELEASE_WAIT, released).await;
    shared.pools().iter().filter(|pool| pool.backend_count() == 0).for_each(|pool| pool.upstream().evict());
    let mut pause = REPORT_PAUSES.0;
    loop {
        // First, so that the workers have heard of these switches by the time that they answer.
        let version = shared.switches().borrow().version;
        let snapshot = shared.snapshot(Scope::Active).await;
        let in_use = snapshot.pools.iter().filter(|view| view.pool.backend_count() > 0);
        let databases = in_use.map(|view| view.pool.config().database.clone()).collect();
        let _ = outbox.send(Note::Usage(Usage { version, databases }));

        let mut counts = unpinned(&snapshot, Running::Included);
        for (pool, count) in shared.tallies().own_connections() {
            *counts.entry(pool).or_default() += count;
        }
        // A pool that has backends may open a control connection at any time.
        for config in shared.pools().iter().filter(|pool| pool.backend_count() > 0).map(|pool| pool.config()) {
            let count = counts.entry((config.database.clone(), config.user.clone())).or_default();
            *count = (*count).max(1);
        }
        let pools = counts.into_iter().map(|((database, role), count)| Overhead { database, role, count });
        if outbox.send(Note::Overhead(pools.collect())).is_err() {
            return;
        }
        if std::mem::take(&mut is_awaited) {
            let _ = outbox.send(Note::Released);
        }
        sleep(pause).await;
        pause = (pause * 2).min(REPORT_PAUSES.1);
    }
}

#[derive(PartialEq)]
enum Running {
    Included,
    Excluded,
}

/// The backends on which no client is known to hold anything, by database and role.
fn unpinned(snapshot: &Snapshot, running: Running) -> BTreeMap<(String, String), usize> {
    let mut counts = BTreeMap::new();
    let is_left_out = |client: &&ClientView| {
        !client.pins.is_empty() || (running == Running::Excluded && client.state == ClientState::Running)
    };
    let left_out: HashSet<_> =
        snapshot.clients.iter().filter(is_left_out).filter_map(|client| client.backend).collect();
    for backend in snapshot.backends.iter().filter(|backend| !left_out.contains(&backend.id)) {
        let config = backend.pool.config();
        *counts.entry((config.database.clone(), config.user.clone())).or_default() += 1;
    }
    counts
}
