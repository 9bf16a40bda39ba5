//! Whether a silent backend is at work or cut off. No heartbeat can be sent during a query, so the server is asked.
//!
//! The server cannot see a link that a middlebox has forgotten. The only evidence of that is the silence of the control
//! connection, whose link went the same way. So a silent control connection is not replaced, and no other connection's
//! word clears an older link, until the leases have run out. One that the server has closed is no such evidence.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::access::{Access, As};
use super::at_work::{self, Doing};
use super::database::Database;
use super::errors::{is_stalled, is_unanswered};
use super::identity::Identity;
use super::interrupt::cancel;
use super::role::Spare;
use super::shield::patience;
use crate::wire::{PgError, SqlState};

/// Each instant is when the query was sent: the server's own timers started no earlier.
#[derive(Debug)]
pub enum Evidence {
    Seen {
        at: Instant,
        /// For each backend that was asked about.
        doing: Vec<Doing>,
        /// The control connection has fallen silent, so their links may be lost even if they are at work.
        doubts_links: bool,
    },
    /// Nothing says that a link is lost, but the server cannot be asked.
    Unable {
        at: Instant,
    },
    Silence,
}

pub(super) async fn gather(access: Access, backends: Vec<Arc<Identity>>, may_hold_locks: bool) -> Evidence {
    let Some(first) = backends.first() else { return Evidence::Silence };
    if access.role.is_evicted() && !may_hold_locks {
        // A connection now would make the statement that caused the eviction fail.
        return Evidence::Unable { at: Instant::now() };
    }
    match ask_control(&access, first, &backends).await {
        Some(evidence) => evidence,
        None => ask_spare(&access, first, &backends, may_hold_locks).await,
    }
}

async fn ask_control(access: &Access, first: &Identity, backends: &[Arc<Identity>]) -> Option<Evidence> {
    let (wait, backends) = (access.role.lease() / 12, backends.to_vec());
    let mut control = access.control_on(first.server, As::OwnRole, wait).await?;
    let asked = first.target.common.run(async move {
        let at = Instant::now();
        Ok(Evidence::Seen { at, doing: at_work::ask(&mut control, &backends).await?, doubts_links: false })
    });
    timeout(wait, asked).await.ok()?.ok()
}

/// The control connection is another role's, or is busy, silent, closed or on another server.
async fn ask_spare(access: &Access, first: &Identity, backends: &[Arc<Identity>], may_hold_locks: bool) -> Evidence {
    let control = access.database.control.occupant().filter(|control| control.identity.server == first.server);
    let witness = control.and_then(|control| Some((control.silence.since()?, control)));
    let witness = witness.filter(|(since, _)| backends.iter().any(|backend| backend.opened_at < *since));
    let silent_control = || {
        let still = witness.as_ref().filter(|(since, control)| control.silence.since() == Some(*since));
        still.map(|(_, control)| &control.identity)
    };

    let mut at = Instant::now();
    let asked = async {
        let mut spare = access.beside(first, Spare::On(first.server)).await?;
        at = Instant::now();
        // Every backend that could be borrowed may be among those that are asked about.
        let limit = if spare.is_borrowed { access.role.lease() / 12 } else { Duration::MAX };
        timeout(limit, at_work::ask(&mut spare, backends)).await.ok().transpose()
    };
    match asked.await {
        Ok(Some(doing)) => {
            let is_slow = match silent_control() {
                Some(control) => is_at_work(&access.database, control).await,
                None => false,
            };
            Evidence::Seen { at, doing, doubts_links: !is_slow && silent_control().is_some() }
        }
        // A lock on a catalog, which the long query itself may hold, stops logins and the control connection alike.
        Err(error) if is_stalled(&error) && !first.is_indirect() => {
            let freed = match silent_control().filter(|control| may_hold_locks && access.role.owns(control)) {
                Some(control) => ask_past_the_lock(access, control, backends).await,
                None => None,
            };
            freed.unwrap_or_else(|| Evidence::Unable { at: Instant::now() })
        }
        Err(error) if is_unanswered(&error) => Evidence::Silence,
        Ok(None) | Err(_) => match silent_control() {
            Some(_) => Evidence::Silence,
            None => Evidence::Unable { at },
        },
    }
}

/// A cancel needs no catalog, and neither does the query once it has been [rehearsed](at_work::rehearse).
async fn ask_past_the_lock(access: &Access, control: &Identity, backends: &[Arc<Identity>]) -> Option<Evidence> {
    let cancel = timeout(access.role.lease() / 12, cancel(control));
    tokio::join!(ask_control(access, control, backends), cancel).0
}

/// Whether the server says that a silent control connection is merely slow.
async fn is_at_work(database: &Arc<Database>, control: &Arc<Identity>) -> bool {
    let has_known_pid = |role: &Arc<super::role::Role>| {
        role.profiles.probe().map_or(!control.is_indirect(), |probe| probe.profile.kind.keeps_backend())
    };
    let Some(role) = database.owner_of(control).filter(has_known_pid) else { return false };
    match (Access { role, database: database.clone() }).beside(control, Spare::On(control.server)).await {
        Ok(mut spare) => at_work::ask(&mut spare, std::slice::from_ref(control)).await == Ok(vec![Doing::Work]),
        Err(_) => false,
    }
}

/// Returns once the control connection has been silent for longer than the backends' `lease`, and is not at work.
pub(super) async fn control_is_lost(database: &Arc<Database>, lease: Duration) -> PgError {
    loop {
        sleep(lease / 12).await;
        let Some(control) = database.control.occupant() else { continue };
        let Some(since) = control.silence.since().filter(|since| since.elapsed() > patience(lease)) else { continue };
        if !is_at_work(database, &control.identity).await && control.silence.since() == Some(since) {
            let message = format_args!("no answer from {} for {:.1?}", control.identity.address, since.elapsed());
            return PgError::new(SqlState::CONNECTION_FAILURE, message);
        }
    }
}
