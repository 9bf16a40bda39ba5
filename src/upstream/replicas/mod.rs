//! How far each of a pool's replicas has replayed what its primary has committed.
//!
//! A read needs a replica that is fresh as of some time, by default the time at which the read arrived. The primary is
//! then asked where its WAL ends, and the replica how far it has replayed. One answer serves every read that arrived
//! before it was asked for.
//!
//! | file | job |
//! |---|---|
//! | `watch` | the tasks that ask the servers |
//! | `board` | what is known, and what reads are waiting for |
//! | `standby`, `history` | what follows from the answers of a replica, and of the primary |
//! | `readings` | the queries |

mod board;
mod history;
mod readings;
mod standby;
mod watch;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::AbortHandle;

use self::board::Board;
pub use self::board::{ReplicaState, ReplicaStatus, Verdict};
use self::readings::{Description, Look, Probe};
use self::standby::Demand;
pub use self::standby::{Clearance, Unfit};
use self::watch::{Waiting, Watch, Watcher};
use super::connection::Connection;
use super::errors::is_outage;
use super::handle::Upstream;
use crate::wire::PgError;

/// Replicas are named by their position in the list that this was started with.
pub struct Replicas {
    watch: Arc<Watch>,
    tasks: Vec<AbortHandle>,
}

impl Replicas {
    /// Uses no network until [`note_reads`](Self::note_reads) is called. `waker` is given the number of a worker that
    /// has been told to [wait](Self::wait), once there is news.
    pub fn start(
        primary: &Arc<Upstream>,
        replicas: &[&Arc<Upstream>],
        waker: impl Fn(usize) + Send + Sync + 'static,
    ) -> Self {
        let (watch, service) =
            (Arc::new(Watch::new(replicas, Box::new(waker))), primary.access().role.target().common.service.clone());
        let servers =
            replicas.iter().enumerate().map(|(index, &replica)| (replica, Some(index))).chain([(primary, None)]);
        let tasks =
            servers.map(|(server, index)| service.spawn(Watcher::new(&watch, server, index).run()).abort_handle());
        Self { tasks: tasks.collect(), watch }
    }

    /// The pool has reads, so its servers are watched for a while.
    pub fn note_reads(&self) {
        let (mut state, now) = (self.watch.state.lock(), Instant::now());
        if !state.is_watching(now) {
            self.watch.nudge_all();
        }
        state.last_read = Some(now);
    }

    /// No more reads are expected, so the connections close once the last has ended.
    pub fn rest(&self) {
        if !self.watch.may_have_reads() {
            self.watch.state.lock().last_read = None;
        }
    }

    /// What a look at the primary takes when nothing delays it.
    pub fn round_trip(&self) -> Duration {
        self.watch.state.lock().board.round_trip()
    }

    /// What a question to any of the servers has lately taken.
    pub fn usual_delay(&self) -> Duration {
        self.watch.state.lock().board.usual_delay()
    }

    pub fn verdict(&self, index: usize, fresh_as_of: Instant) -> Verdict {
        self.watch.state.lock().board.verdict(index, fresh_as_of)
    }

    /// The same. After [`Verdict::Wait`] the servers are asked until that time, and `worker` is woken at the verdict.
    pub fn wait(&self, index: usize, fresh_as_of: Instant, until: Instant, worker: usize) -> Verdict {
        let mut state = self.watch.state.lock();
        let verdict = state.board.verdict(index, fresh_as_of);
        if matches!(verdict, Verdict::Wait) {
            match state.waiting.iter_mut().find(|it| (it.worker, it.replica) == (worker, index)) {
                Some(waiting) => waiting.fresh_as_of = waiting.fresh_as_of.min(fresh_as_of),
                None => state.waiting.push(Waiting { worker, replica: index, fresh_as_of }),
            }
            self.demand(&mut state.board, index, Demand { fresh_as_of, until });
        }
        verdict
    }

    /// Has the servers asked with no read waiting. A replica that is behind is no longer so if it catches up in time.
    pub fn refresh(&self, index: usize, within: Duration) {
        let now = Instant::now();
        self.demand(&mut self.watch.state.lock().board, index, Demand { fresh_as_of: now, until: now + within });
    }

    /// A read has waited for a replica in vain. No other does until the replica has caught up.
    pub fn note_miss(&self, index: usize) {
        self.watch.state.lock().board.note_miss(index, Instant::now());
    }

    /// Whether a replica is down or out of reach, so that what runs there should not be waited for.
    pub fn is_down(&self, index: usize) -> bool {
        matches!(self.watch.state.lock().board.objection(index), Some(Unfit::Unreachable(error)) if is_outage(error))
    }

    pub fn is_blocked(&self, index: usize, pid: i32) -> bool {
        self.watch.state.lock().board.is_blocked(index, pid)
    }

    pub fn status(&self, index: usize) -> ReplicaStatus {
        self.watch.state.lock().board.status(index)
    }

    /// Examines a replica once, on the caller's connections. Its lag in time is only what passes meanwhile.
    pub async fn examine(primary: &mut Connection, replica: &mut Connection) -> Result<ReplicaStatus, PgError> {
        let (mut board, opened_at) = (Board::new(1), Instant::now());
        let (source, standby) = (Description::read(primary).await?, Description::read(replica).await?);
        // The second look tells a replica that has diverged from one that has merely replayed on.
        for is_first in [true, false] {
            if let Some(look) = Look::take(primary, &source).await? {
                board.note_look(&source, opened_at, look, Instant::now());
            }
            let probe = if is_first && standby.is_standby { Probe::take(replica, &standby, None).await? } else { None };
            board.note_probe(0, &standby, (replica.identity.server, opened_at), probe, Instant::now());
        }
        Ok(board.status(0))
    }

    fn demand(&self, board: &mut Board, index: usize, demand: Demand) {
        if board.demand(index, demand, Instant::now()) {
            [None, Some(index)].into_iter().for_each(|server| self.watch.nudge(server));
        }
    }
}

impl Drop for Replicas {
    fn drop(&mut self) {
        self.tasks.iter().for_each(AbortHandle::abort);
    }
}
