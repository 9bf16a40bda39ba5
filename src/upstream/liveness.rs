//! Whether a silent backend is at work or cut off. No heartbeat can be sent during a query, so the server is asked.
//!
//! The server cannot see a link that a middlebox has forgotten. The only evidence of that is the silence of the control
//! connection, whose link went the same way. So a silent control connection is not replaced, and no other connection's
//! word counts, until its siblings' leases have run out. One that the server has closed or refused is no such evidence.

use std::sync::Arc;
use std::time::Instant;

use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::handle::Upstream;
use super::profile::Kind;
use super::rows::array;
use super::server::Identity;
use super::target::{is_stalled, is_unanswered};
use crate::wire::{PgError, SqlState};

/// An idle backend is not at work even while it handles a signal, since its idle timer runs.
const AT_WORK: &str = "SELECT pid, (extract(epoch FROM backend_start) * 1000000)::int8 FROM pg_stat_get_activity(NULL) \
    WHERE pid = ANY ($1::int4[]) AND coalesce(state, '') NOT LIKE 'idle%' \
        AND coalesce(wait_event, '') NOT IN ('ClientRead', 'ClientWrite')";

/// Each instant is when the question was sent: the server's own timers started no earlier.
#[derive(Debug)]
pub enum Evidence {
    /// For each backend that was asked about, whether it is at work.
    Seen {
        at: Instant,
        at_work: Vec<bool>,
    },
    /// The server is there, but cannot be asked.
    Reachable {
        at: Instant,
    },
    /// The same, for want of a connection slot or a file descriptor.
    Full {
        at: Instant,
    },
    Silence,
}

impl Upstream {
    /// All `backends` must be on one server, and not behind a transaction pooler. If one `may_hold_locks`, an answer is
    /// worth disturbing other work for.
    pub async fn check_on(&self, backends: Vec<Arc<Identity>>, may_hold_locks: bool) -> Evidence {
        let gathered = self.hop(|this| async move { Ok(this.gather(backends, may_hold_locks).await) });
        gathered.await.unwrap_or(Evidence::Silence)
    }

    /// Whether to close a free backend after [`Evidence::Full`]. Only once, as someone else may take its place.
    pub fn should_make_room(&self) -> bool {
        !std::mem::replace(&mut self.state.lock().has_made_room, true)
    }

    async fn gather(&self, backends: Vec<Arc<Identity>>, may_hold_locks: bool) -> Evidence {
        let Some(first) = backends.first() else { return Evidence::Silence };
        if self.is_evicted() && !may_hold_locks {
            // A connection now would make the statement that caused the eviction fail.
            return Evidence::Reachable { at: Instant::now() };
        }
        match self.ask_control(first, &backends).await {
            Some(evidence) => evidence,
            None => self.ask_spare(first, &backends, may_hold_locks).await,
        }
    }

    async fn ask_control(&self, first: &Identity, backends: &[Arc<Identity>]) -> Option<Evidence> {
        let (wait, backends) = (self.lease() / 12, backends.to_vec());
        let mut control = self.main_on(first.server, wait).await?;
        let asked = self.common.run(async move {
            let at = Instant::now();
            Ok(Evidence::Seen { at, at_work: at_work(&mut control, &backends).await? })
        });
        timeout(wait, asked).await.ok()?.ok()
    }

    /// The control connection is busy, silent, closed or on another server.
    async fn ask_spare(&self, first: &Identity, backends: &[Arc<Identity>], may_hold_locks: bool) -> Evidence {
        let line = self.state.lock().line.clone().filter(|line| line.identity.server == first.server);
        let witness = line.and_then(|line| Some((line.silence.since()?, line)));
        let is_still_silent = || witness.as_ref().is_some_and(|(since, line)| line.silence.since() == Some(*since));
        let control = witness.as_ref().map(|(_, line)| &line.identity);
        let all: Vec<_> = backends.iter().chain(control).cloned().collect();

        let mut at = Instant::now();
        let asked = async {
            let mut spare = self.spare(first).await?;
            at = Instant::now();
            at_work(&mut spare, &all).await
        };
        match asked.await {
            Ok(mut at_work) => {
                let control_is_at_work = witness.as_ref().and_then(|_| at_work.pop()) == Some(true);
                if is_still_silent() && !control_is_at_work {
                    Evidence::Silence
                } else {
                    Evidence::Seen { at, at_work }
                }
            }
            // A lock on a catalog, which the long query itself may hold, stops logins and the control connection alike.
            Err(error) if is_stalled(&error) && !first.is_indirect() => {
                let freed = match control.filter(|_| may_hold_locks && is_still_silent()) {
                    Some(control) => self.ask_past_the_lock(control, backends).await,
                    None => None,
                };
                freed.unwrap_or_else(|| Evidence::Reachable { at: Instant::now() })
            }
            Err(error) if is_unanswered(&error) || is_still_silent() => Evidence::Silence,
            Err(error) if error.code().0.starts_with(b"53") => Evidence::Full { at },
            Err(_) => Evidence::Reachable { at },
        }
    }

    /// A cancel needs no catalog, and neither does the question once it has been [rehearsed](rehearse).
    async fn ask_past_the_lock(&self, control: &Identity, backends: &[Arc<Identity>]) -> Option<Evidence> {
        let cancel = timeout(self.lease() / 12, self.cancel(control));
        tokio::join!(self.ask_control(control, backends), cancel).0
    }

    /// Returns once the control connection has been silent for longer than its siblings' leases, and is not at work.
    pub(super) async fn control_is_lost(&self) -> PgError {
        let lease = self.lease();
        loop {
            sleep(lease / 12).await;
            let Some(line) = self.state.lock().line.clone() else { continue };
            let Some(since) = line.silence.since().filter(|since| since.elapsed() > lease * 3 / 4) else { continue };
            let is_slow = self.profile().is_some_and(|profile| profile.kind != Kind::Pooled)
                && match self.spare(&line.identity).await {
                    Ok(mut spare) => at_work(&mut spare, std::slice::from_ref(&line.identity)).await == Ok(vec![true]),
                    Err(_) => false,
                };
            if !is_slow && line.silence.since() == Some(since) {
                let message = format_args!("no answer from {} for {:.1?}", line.identity.address, since.elapsed());
                return PgError::new(SqlState::CONNECTION_FAILURE, message);
            }
        }
    }
}

/// Prepares the question, and loads what it needs of the catalog into the backend's caches.
pub(super) async fn rehearse(control: &mut Connection) -> Result<(), PgError> {
    let own = [control.identity.clone()];
    at_work(control, &own).await.map(drop)
}

async fn at_work(connection: &mut Connection, backends: &[Arc<Identity>]) -> Result<Vec<bool>, PgError> {
    let rows = connection.query_often(AT_WORK, &[&array(backends.iter().map(|backend| backend.pid))]).await?;
    let busy = rows.iter().map(|row| Ok((row.parse(0)?, row.parse_optional(1)?)));
    let busy: std::collections::HashSet<(i32, Option<i64>)> = busy.collect::<Result<_, PgError>>()?;
    Ok(backends.iter().map(|backend| busy.contains(&(backend.pid, backend.backend_start))).collect())
}
