//! The tasks that ask the servers: one for the primary and one for each replica, so that none waits for another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::board::{Board, Need, Verdict};
use super::readings::{Description, Look, Probe};
use super::standby::Unfit;
use crate::upstream::access::{Access, Urgency};
use crate::upstream::handle::Upstream;
use crate::upstream::role::Spare;
use crate::upstream::slot::Lent;
use crate::wire::{PgError, SqlState};

/// How often a server is described, and asked even if no read waits.
const INTERVAL: Duration = Duration::from_secs(1);
/// For how long after a pool's last read its servers are watched.
const WATCHED_FOR: Duration = Duration::from_secs(60);
/// A server that is silent for this long counts as lost.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(250);
/// A server is asked the same thing so many times in a row, and after that only once in each pause.
const EAGER_REPEATS: u32 = 3;
const REPEAT_PAUSE: Duration = Duration::from_millis(1);
/// Two connections may differ in their settings only because a role's defaults changed between their logins. They are
/// replaced this often while they do.
const DISAGREEMENT_LIFETIME: Duration = Duration::from_secs(30);

/// Tells the worker with this number to look at the board again.
pub type Waker = Box<dyn Fn(usize) + Send + Sync>;

/// What the tasks share with each other and with the workers.
pub struct Watch {
    pub state: Mutex<State>,
    /// One for each replica, and then the primary's.
    nudges: Vec<Notify>,
    replicas: Vec<Arc<Upstream>>,
    waker: Waker,
}

pub struct State {
    pub board: Board,
    pub last_read: Option<Instant>,
    pub waiting: Vec<Waiting>,
}

/// A worker that is to be woken once there is a verdict on the earliest of its reads for one replica.
pub struct Waiting {
    pub worker: usize,
    pub replica: usize,
    pub fresh_as_of: Instant,
}

/// The task for one server.
pub struct Watcher {
    watch: Arc<Watch>,
    upstream: Arc<Upstream>,
    /// `None` for the primary.
    replica: Option<usize>,
    /// With when the connection that gave it was opened, and when it did.
    described: Option<(Description, Instant, Instant)>,
    /// What was last logged about a replica.
    logged: Option<Unfit>,
}

impl Watch {
    pub fn new(replicas: &[&Arc<Upstream>], waker: Waker) -> Self {
        let state = State { board: Board::new(replicas.len()), last_read: None, waiting: Vec::new() };
        let nudges = (0..=replicas.len()).map(|_| Notify::new()).collect();
        Self { state: Mutex::new(state), nudges, replicas: replicas.iter().copied().cloned().collect(), waker }
    }

    /// Whether a read may still be running on a replica. Only the watchers can tell that it must be taken back.
    pub fn may_have_reads(&self) -> bool {
        self.replicas.iter().any(|replica| replica.access().role.has_backends())
    }

    /// Wakes the task of a replica, or of the primary.
    pub fn nudge(&self, replica: Option<usize>) {
        self.nudge_of(replica).notify_one();
    }

    pub fn nudge_all(&self) {
        self.nudges.iter().for_each(Notify::notify_one);
    }

    fn nudge_of(&self, replica: Option<usize>) -> &Notify {
        &self.nudges[replica.unwrap_or(self.nudges.len() - 1)]
    }

    fn publish(&self, change: impl FnOnce(&mut Board, Instant)) {
        let decided: Vec<_> = {
            let State { board, waiting, .. } = &mut *self.state.lock();
            change(board, Instant::now());
            waiting.extract_if(.., |it| !matches!(board.verdict(it.replica, it.fresh_as_of), Verdict::Wait)).collect()
        };
        decided.into_iter().for_each(|it| (self.waker)(it.worker));
        self.nudge_all();
    }
}

impl State {
    pub fn is_watching(&self, now: Instant) -> bool {
        self.last_read.is_some_and(|at| now < at + WATCHED_FOR)
    }
}

impl Watcher {
    pub fn new(watch: &Arc<Watch>, upstream: &Arc<Upstream>, replica: Option<usize>) -> Self {
        Self { watch: Arc::clone(watch), upstream: Arc::clone(upstream), replica, described: None, logged: None }
    }

    /// Never returns.
    pub async fn run(mut self) {
        let (watch, mut repeats) = (Arc::clone(&self.watch), 0);
        loop {
            let (nudged, now) = (watch.nudge_of(self.replica).notified(), Instant::now());
            let Some(need) = self.need(now) else {
                if self.described.take().is_some() {
                    self.lose(None);
                }
                nudged.await;
                continue;
            };
            let due = self.described.as_ref().map_or(now, |&(.., at)| at + INTERVAL);
            if need == Need::None && now < due {
                let _ = timeout(due - now, nudged).await;
                continue;
            }
            repeats = if need == Need::Again { repeats + 1 } else { 0 };
            if repeats > EAGER_REPEATS {
                sleep(REPEAT_PAUSE).await;
            }
            if let Err(error) = self.ask_twice().await {
                self.described = None;
                self.lose(Some(error));
                self.log_change();
                sleep(RETRY).await;
            }
            self.log_change();
        }
    }

    /// `None` while the server is not to be watched.
    fn need(&self, now: Instant) -> Option<Need> {
        let state = self.watch.state.lock();
        state.is_watching(now).then(|| match self.replica {
            Some(index) => state.board.need_of_replica(index, now),
            None => state.board.need_of_primary(now),
        })
    }

    fn lose(&self, error: Option<PgError>) {
        self.watch.publish(|board, now| match self.replica {
            Some(index) => board.lose_replica(index, error.map_or(Unfit::Unwatched, Unfit::Unreachable), now),
            None => board.lose_primary(error, now),
        });
    }

    /// A connection that has merely been closed says nothing about its server.
    async fn ask_twice(&mut self) -> Result<(), PgError> {
        let access = self.upstream.access();
        let mut connection = self.connect(&access).await?;
        match self.ask(&mut connection).await {
            Err(_) if connection.was_closed() => drop(connection),
            outcome => return outcome,
        }
        self.lose(None);
        self.ask(&mut self.connect(&access).await?).await
    }

    async fn connect(&self, access: &Access) -> Result<Lent, PgError> {
        let (role, target) = (&access.role, access.role.target());
        let is_paused = target.common.permits.pools().is_some_and(|pools| pools.is_paused(&target.pool()));
        if role.is_evicted() || (is_paused && !self.watch.may_have_reads()) {
            role.spare(Spare::Wal).close();
            // It is no outage, so the reads that run there may finish.
            return Err(PgError::new(SqlState::OBJECT_IN_USE, "the database is paused, or needed empty"));
        }
        loop {
            let mut connection = access.dedicated((Spare::Wal, None), Urgency::Optional, 3 * INTERVAL).await?;
            let identity = &connection.identity;
            if !connection.keeps_backend() {
                return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, "it is behind a transaction pooler"));
            }
            let has_moved =
                self.replica.is_none() && (role.has_moved_from(identity) || target.is_unfit(identity.server));
            if !has_moved && role.owns(identity) && !self.may_have_old_defaults(identity.opened_at) {
                connection.patience = connection.patience.min(Some(PATIENCE)).or(Some(PATIENCE));
                return Ok(connection);
            }
            connection.retire();
        }
    }

    fn may_have_old_defaults(&self, opened_at: Instant) -> bool {
        let replicas = self.replica.map_or(0..self.watch.nudges.len() - 1, |index| index..index + 1);
        let board = &self.watch.state.lock().board;
        opened_at.elapsed() > DISAGREEMENT_LIFETIME
            && replicas.into_iter().any(|index| matches!(board.objection(index), Some(Unfit::Setting { .. })))
    }

    async fn ask(&mut self, connection: &mut Lent) -> Result<(), PgError> {
        let (id, opened_at) = (connection.identity.server, connection.identity.opened_at);
        loop {
            let server = match self.described.take() {
                Some(known) if known.1 == opened_at && known.2.elapsed() < INTERVAL => known,
                _ => {
                    if self.replica.is_none() {
                        // The catalog is watched on the primary, even while the replicas serve every read.
                        self.upstream.access().role.note_use();
                    }
                    (Description::read(connection).await?, opened_at, Instant::now())
                }
            };
            match self.replica {
                None => {
                    let Some(look) = Look::take(connection, &server.0).await? else { continue };
                    self.watch.publish(|board, now| board.note_look(&server.0, opened_at, look, now));
                }
                Some(index) => {
                    let snapshot = self.watch.state.lock().board.synchronous_snapshot();
                    let probe = match server.0.is_standby {
                        true => Probe::take(connection, &server.0, snapshot.as_deref()).await?,
                        false => None,
                    };
                    if probe.is_none() && server.0.is_standby {
                        continue;
                    }
                    self.watch.publish(|board, now| board.note_probe(index, &server.0, (id, opened_at), probe, now));
                }
            }
            self.described = Some(server);
            return Ok(());
        }
    }

    fn log_change(&mut self) {
        let Some(index) = self.replica else { return };
        let objection = self.watch.state.lock().board.objection(index).cloned();
        if objection == self.logged || objection == Some(Unfit::Unwatched) {
            return;
        }
        let pool = self.upstream.access().role.target().pool();
        let (database, user, replica) = (&pool.database, &pool.user, pool.url.hosts[0].to_string());
        match &objection {
            Some(reason) => warn!(database, user, replica, %reason, "a replica serves no reads"),
            None => info!(database, user, replica, "a replica serves reads again"),
        }
        self.logged = objection;
    }
}
