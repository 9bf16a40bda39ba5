//! What a client's login asks of the server: whether the role's defaults still hold, whether Postgres would still let the
//! role in, and what the client's startup settings come to.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::access::{Access, As};
use super::connect::Purpose;
use super::errors::is_outage;
use super::greeting::{Greeting, trial_settings, try_out};
use super::keeper::wait_for_catalog;
use super::refresh::{Place, current_probe, poll};
use crate::wire::{Params, PgError};

/// A session keeps the defaults that it logs in under, so the last poll must be this recent. One poll serves all the
/// logins in that time. On borrowed backends it costs clients more, and is rarer.
const POLL_AGE: Duration = Duration::from_millis(25);
const BORROWED_POLL_AGE: Duration = Duration::from_secs(1);

/// How long after a poll began a login still waits for it: normally, and when a change is likely or the server has to be
/// reached first. The longer one also bounds the wait for the catalog's first load.
const SHORT_WAIT: Duration = Duration::from_millis(250);
const LONG_WAIT: Duration = Duration::from_secs(3);

/// Each custom name that is tried stays in a connection's memory, so that is replaced after this many trials.
const TRIALS_PER_CONNECTION: usize = 10_000;

#[derive(Default)]
pub(super) struct Admission {
    last_poll: Mutex<Option<Poll>>,
    trials: Arc<AtomicUsize>,
}

#[derive(Clone)]
struct Poll {
    began: Instant,
    wait: Duration,
    /// The count of announcements of new defaults when it began.
    announcements: u64,
    /// An error is the server's refusal of the role.
    outcome: watch::Receiver<Option<Result<(), PgError>>>,
}

impl Admission {
    /// Each step that needs the server is boxed, so that the usual login's future is small.
    pub async fn greet(&self, access: &Access, startup: &Params) -> Result<Greeting, PgError> {
        let (role, target) = (&access.role, access.role.target());
        let is_cold = !access.database.control.is_open();
        role.forgive_refusal();
        // A paused pool's server may be down or half-way through maintenance, and its clients are meant to wait.
        let is_paused = || target.common.permits.pools().is_some_and(|pools| pools.is_paused(&target.pool()));
        if role.profiles.known().is_some() && !is_paused() {
            if let Some(poll) = self.pending_poll(access, is_cold, target.common.announcements.load(SeqCst)) {
                Box::pin(poll.finish(access)).await?;
            }
            let was_refused = || !role.has_backends() && role.last_error().is_some_and(|(_, error)| !is_outage(&error));
            if role.profiles.may_be_locked_out() || was_refused() {
                Box::pin(target.common.run(try_login(access.clone()))).await?;
            }
        }
        if let Some(greeting) = role.profiles.greeting(startup) {
            return Ok(greeting);
        }
        let found = find_greeting(access.clone(), startup.clone(), is_cold, self.trials.clone());
        Box::pin(target.common.run(found)).await
    }

    /// Has the next login ask the server.
    pub fn forget(&self) {
        *self.last_poll.lock() = None;
    }

    /// The poll that a login must wait for, which is begun if need be.
    fn pending_poll(&self, access: &Access, is_cold: bool, announcements: u64) -> Option<Poll> {
        let must_borrow = is_cold && access.role.has_backends();
        let mut last = self.last_poll.lock();
        let has_news = last.as_ref().is_none_or(|last| last.announcements < announcements);
        if let Some(last) = last.as_ref().filter(|_| !has_news) {
            let is_recent = last.began.elapsed() < if must_borrow { BORROWED_POLL_AGE } else { POLL_AGE };
            match &*last.outcome.borrow() {
                None => return Some(last.clone()),
                Some(Ok(())) if is_recent => return None,
                Some(_) => {}
            }
        }
        let (sender, outcome) = watch::channel(None);
        // A backend to borrow may be busy for any length of time, so only a known change is worth a long wait for one.
        let is_announced = last.as_ref().map_or(0, |last| last.announcements) < announcements;
        let wait = if is_announced || (!must_borrow && (has_news || is_cold)) { LONG_WAIT } else { SHORT_WAIT };
        let access = access.clone();
        access.role.target().common.service.spawn(async move { sender.send(Some(confirm_probe(&access).await)) });
        Some(last.insert(Poll { began: Instant::now(), wait, announcements, outcome }).clone())
    }
}

impl Poll {
    async fn finish(mut self, access: &Access) -> Result<(), PgError> {
        for wait in [self.wait, LONG_WAIT] {
            if let Ok(Ok(outcome)) = timeout_at(self.began + wait, self.outcome.wait_for(Option::is_some)).await {
                return outcome.clone().unwrap_or(Ok(()));
            }
            if access.role.profiles.current().is_some() {
                break;
            }
        }
        Ok(())
    }
}

/// Polls the role's defaults, and probes again if they have changed. Clients are let in while the server is down.
async fn confirm_probe(access: &Access) -> Result<(), PgError> {
    let Access { role, database } = access;
    role.note_use();
    database.request_poll(role);
    for _ in 0..2 {
        let mut connection = match access.connection(As::AnyRole).await {
            Ok(connection) => connection,
            Err(error) => return if is_outage(&error) { Ok(()) } else { Err(error) },
        };
        let roles = if database.is_control(&connection) { database.take_poll_requests() } else { vec![role.clone()] };
        if roles.is_empty() || poll(&mut connection, &roles, false).await.is_ok() || !connection.was_closed() {
            break;
        }
        roles.iter().for_each(|role| database.request_poll(role));
    }
    let _ = current_probe(access, Place::Wanted).await;
    Ok(())
}

/// The backends that are open must not let in a client that Postgres would now refuse.
async fn try_login(access: Access) -> Result<(), PgError> {
    let _permit = access.role.target().demand_permit().await?;
    let mut attempt = access.attempt(Purpose::Bare);
    // A limit of zero is not cured by closing anything.
    attempt.makes_room = !access.role.profiles.may_be_locked_out();
    access.role.log_in(&attempt).await?.close().await;
    access.role.profiles.note_login_succeeded();
    Ok(())
}

/// Settings that have not been seen before are tried on a connection of the role's own.
async fn find_greeting(
    access: Access,
    startup: Params,
    is_cold: bool,
    trials: Arc<AtomicUsize>,
) -> Result<Greeting, PgError> {
    let (profiles, settings) = (&access.role.profiles, trial_settings(&startup));
    access.role.note_use();
    let mut may_retry = true;
    let greeting = loop {
        let probe = match profiles.probe() {
            Some(probe) => probe,
            None => current_probe(&access, Place::Wanted).await?.0,
        };
        if let Some(greeting) = profiles.greeting(&startup) {
            break greeting;
        }
        let mut connection = access.connection(As::OwnRole).await?;
        if let Some(greeting) = profiles.greeting(&startup) {
            break greeting;
        }
        match try_out(&mut connection, &probe, &settings).await {
            Err(_) if connection.was_closed() && std::mem::take(&mut may_retry) => {}
            reported => profiles.remember_greeting(&probe, settings.clone(), reported?),
        }
        if (trials.fetch_add(1, SeqCst) + 1).is_multiple_of(TRIALS_PER_CONNECTION) {
            connection.retire();
        }
    };
    if is_cold || access.database.catalog.current().generation() == 0 {
        wait_for_catalog(&access, LONG_WAIT).await;
    }
    Ok(greeting)
}
