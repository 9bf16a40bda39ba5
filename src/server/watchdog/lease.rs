//! Renews the leases of backends that are at work, and ends those that are on the wrong server.
//!
//! A client that holds a lock or a transaction must learn of a lost link before the server lets go, so its lease is
//! renewed only on evidence. Nobody can take anything from a client that holds nothing. Its running statement outlasts
//! any stall, as on a direct connection, until the server says that the backend is no longer at work. A client that is
//! merely suspected of holding a lock cannot be asked about on its own backend meanwhile, so the server is asked beside it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::site::{Site, scan};
use crate::server::{BackendId, BackendState, BackendView, ClientState, ClientView, Command, Shared};
use crate::session::Pins;
use crate::upstream::{Doing, Evidence, Object};
use crate::wire::{PgError, SqlState};

/// What the lease protects.
const PROTECTED: Pins = Pins::TRANSACTION.union(Pins::LOCK);

/// One site's leases. At most one check is under way.
#[derive(Default)]
pub(super) struct Leases {
    check: Option<JoinHandle<()>>,
    /// When the server last said of a silent backend that it was not at work.
    seen_idle: Arc<Mutex<HashMap<BackendId, Instant>>>,
    suspects: Suspects,
    /// The question about backends that may be stuck.
    search: Option<JoinHandle<()>>,
}

/// The running statements whose clients may have taken a lock before. At most one scan is under way.
#[derive(Default)]
struct Suspects {
    scan: Option<JoinHandle<()>>,
    /// By the backend and the statement's start: whether the server has shown an advisory lock on the backend since.
    findings: Arc<Mutex<HashMap<(BackendId, Instant), bool>>>,
}

impl Suspects {
    /// Asks once about each of them that has run for `patience`.
    fn attend(&mut self, site: &Site, patience: Duration) {
        let running = site.known().filter_map(|(backend, client)| {
            let client = client.filter(|it| it.state == ClientState::Running && !it.pins.intersects(PROTECTED))?;
            (backend.may_have_held_locks && site.now >= client.since + patience).then_some((backend, client.since))
        });
        let (mut findings, mut unknown) = (self.findings.lock(), Vec::new());
        let old = std::mem::take(&mut *findings);
        for (backend, since) in running {
            match old.get_key_value(&(backend.id, since)) {
                Some((&statement, &holds)) => _ = findings.insert(statement, holds),
                None => unknown.push(((backend.id, since), backend.identity.clone())),
            }
        }
        if unknown.is_empty() || self.scan.as_ref().is_some_and(|scan| !scan.is_finished()) {
            return;
        }
        let (pool, findings) = (site.pool.clone(), self.findings.clone());
        self.scan = Some(tokio::spawn(async move {
            let (beside, pids) = (&unknown[0].1, unknown.iter().map(|(_, backend)| backend.pid).collect());
            let Some(activity) = scan(&pool, beside, pids).await.filter(|it| it.server == beside.server) else {
                return;
            };
            let held =
                || activity.locks.iter().filter(|lock| lock.granted && matches!(lock.object, Object::Advisory(_)));
            let holds = |pid| held().any(|lock| lock.pid == pid);
            findings.lock().extend(unknown.iter().map(|(statement, backend)| (*statement, holds(backend.pid))));
        }));
    }

    /// Whether a client may believe that it holds something. What its running statement takes, it has yet to hear of.
    fn may_hold(&self, backend: &BackendView, client: Option<&ClientView>) -> bool {
        match client {
            Some(client) if client.pins.intersects(PROTECTED) => true,
            Some(client) if client.state == ClientState::Running => {
                backend.may_have_held_locks && self.findings.lock().get(&(backend.id, client.since)) != Some(&false)
            }
            _ => backend.may_hold_locks,
        }
    }

    fn stake(&self, backend: &BackendView, client: Option<&ClientView>) -> Stake {
        match client {
            _ if backend.state == BackendState::Free => Stake::Heartbeat,
            Some(client) if client.state == ClientState::Idle => Stake::Heartbeat,
            _ if self.may_hold(backend, client) => Stake::Holdings,
            _ => Stake::Statement,
        }
    }
}

/// What the loss of a silent backend would cost.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stake {
    /// Only a heartbeat is unanswered, which speaks for itself.
    Heartbeat,
    Statement,
    /// A statement, and a lock or a transaction.
    Holdings,
}

impl Leases {
    /// Asks about the backends that have owed an answer for as long as the pause between two heartbeats.
    pub fn attend(&mut self, shared: &Arc<Shared>, site: &Site) {
        let upstream = site.pool.upstream().clone();
        let pause = upstream.lease() / 6;
        self.suspects.attend(site, pause / 5);
        self.drain_stuck(shared, site);
        let silent: Vec<_> =
            site.known().filter(|(backend, _)| backend.awaited && site.now - backend.confirmed_at >= pause).collect();

        let mut seen_idle = self.seen_idle.lock();
        let was_idle = |backend: &BackendView| seen_idle.get(&backend.id).filter(|&&at| at >= backend.confirmed_at);
        *seen_idle = silent.iter().filter_map(|(backend, _)| Some((backend.id, *was_idle(backend)?))).collect();
        let unproven = silent.iter().filter(|&&(backend, client)| {
            site.now - backend.confirmed_at >= 2 * pause
                && self.suspects.stake(backend, client) == Stake::Statement
                && !seen_idle.contains_key(&backend.id)
        });
        renew(shared, unproven.map(|(backend, _)| backend.id), site.now);

        if silent.is_empty() || self.check.as_ref().is_some_and(|check| !check.is_finished()) {
            return;
        }
        let may_hold_locks =
            silent.iter().any(|&(backend, client)| backend.may_hold_locks || self.suspects.may_hold(backend, client));
        let (identities, asked): (Vec<_>, Vec<_>) = silent
            .iter()
            .map(|&(backend, client)| (backend.identity.clone(), (backend.id, self.suspects.stake(backend, client))))
            .unzip();
        let (shared, seen_idle) = (shared.clone(), self.seen_idle.clone());
        self.check = Some(tokio::spawn(async move {
            match upstream.check_on(identities, may_hold_locks).await {
                Evidence::Seen { at, doing, doubts_links } => {
                    let (busy, idle): (Vec<_>, Vec<_>) =
                        asked.into_iter().zip(doing).partition(|&(_, doing)| doing == Doing::Work);
                    // A holder may have been renewed on trust, while the server could not be asked.
                    let timers = idle.iter().filter_map(|&((id, stake), doing)| match (stake, doing) {
                        (Stake::Holdings, Doing::Idle(time)) => Some((id, Instant::now().checked_sub(time)?)),
                        _ => None,
                    });
                    timers.for_each(|(backend, since)| shared.tell(Command::CorrectLease { backend, since, at }));
                    seen_idle.lock().extend(idle.into_iter().map(|((id, _), _)| (id, at)));
                    let cleared =
                        busy.into_iter().filter(|&((_, stake), _)| !doubts_links || stake == Stake::Statement);
                    renew(&shared, cleared.map(|((id, _), _)| id), at);
                }
                Evidence::Unable { at } => {
                    // The server's timer runs for one that it has reported idle, whether or not it can be asked again.
                    let seen_idle = seen_idle.lock();
                    let running = asked
                        .into_iter()
                        .filter(|(id, stake)| *stake != Stake::Heartbeat && !seen_idle.contains_key(id));
                    renew(&shared, running.map(|(id, _)| id), at);
                }
                Evidence::Silence => {}
            }
        }));
    }

    /// Has those read to the end that Postgres would otherwise end for being idle.
    fn drain_stuck(&mut self, shared: &Arc<Shared>, site: &Site) {
        let backends = site.known().filter(|(backend, _)| backend.may_be_stuck);
        let (identities, ids): (Vec<_>, Vec<_>) = backends.map(|(it, _)| (it.identity.clone(), it.id)).unzip();
        if ids.is_empty() || self.search.as_ref().is_some_and(|search| !search.is_finished()) {
            return;
        }
        let (shared, upstream) = (shared.clone(), site.pool.upstream().clone());
        self.search = Some(tokio::spawn(async move {
            let doing = match upstream.check_on(identities, false).await {
                Evidence::Seen { doing, .. } => doing,
                Evidence::Unable { .. } | Evidence::Silence => vec![Doing::Unseen; ids.len()],
            };
            let those = |is: fn(&Doing) -> bool| ids.iter().zip(&doing).filter(|it| is(it.1)).map(|it| *it.0).collect();
            let (idle, unseen) = (those(|it| matches!(it, Doing::Idle(_))), those(|it| *it == Doing::Unseen));
            shared.tell(Command::Drain { idle, unseen });
        }));
    }
}

fn renew(shared: &Shared, backends: impl Iterator<Item = BackendId>, at: Instant) {
    let backends: Arc<[_]> = backends.collect();
    if !backends.is_empty() {
        shared.tell(Command::Renew { backends, at });
    }
}

pub(super) fn retire_misplaced(shared: &Shared, site: &Site) {
    let upstream = site.pool.upstream();
    let misplaced: Vec<_> =
        site.known().map(|(backend, _)| backend).filter(|backend| upstream.is_misplaced(&backend.identity)).collect();
    let Some(first) = misplaced.first() else { return };
    let (address, config) = (&first.identity.address, site.pool.config());
    tracing::warn!(
        database = config.database,
        user = config.user,
        server = %address,
        backends = misplaced.len(),
        "leaving a server that no longer matches target_session_attrs"
    );
    let error = PgError::new(SqlState::ADMIN_SHUTDOWN, "the database has moved to another server")
        .detail(format_args!(
            "The server at {address} no longer matches target_session_attrs. All that this session held there is gone."
        ))
        .hint("Connect again, and take any locks again.");
    shared.tell(Command::Retire { backends: misplaced.iter().map(|backend| backend.id).collect(), error });
}
