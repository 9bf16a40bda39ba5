//! `idle_blocker` and `idle_row_blocker`: ends an idle transaction that keeps others waiting.
//!
//! The time counts only while the client is idle. It adds up over all waiters, because under a `lock_timeout` no single
//! one waits long, and the table is just as unusable.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::idler::{Idler, STATEMENT_LEN, Spell};
use super::site::Site;
use crate::config::{Limit, Timeout, Timeouts};
use crate::server::{Command, Shared};
use crate::session::Pins;
use crate::sql::redact;
use crate::upstream::{Activity, Lock, WaitGraph};
use crate::wire::{PgError, SqlState};

/// A wait that ends nobody is logged after `idle_blocker`, or after this if that is off.
const LOGGED_AFTER: Duration = Duration::from_secs(30);

/// How many waiters are named.
const NAMED: usize = 3;

#[derive(Default)]
pub(super) struct Blockers {
    tallies: HashMap<Spell, Tally>,
}

/// For how long one idle transaction has kept others waiting.
#[derive(Default)]
struct Tally {
    asked_at: Option<Instant>,
    by_table: Clock,
    by_row: Clock,
    by_anything: Clock,
    is_logged: bool,
}

#[derive(Default)]
struct Clock {
    total: Duration,
    /// The last scan, if it found waiters.
    running_since: Option<Instant>,
}

impl Clock {
    fn read(&mut self, waits: &[&Lock], idle_since: Instant, now: Instant) -> Option<Duration> {
        let before = std::mem::replace(&mut self.running_since, waits.first().map(|_| now));
        let longest = waits.iter().map(|wait| wait.waited.unwrap_or_default()).max()?.min(now - idle_since);
        self.total = longest.max(self.total + before.map_or(Duration::ZERO, |before| now - before));
        Some(self.total)
    }
}

pub(super) struct Transaction {
    pub idler: Idler,
    timeouts: Arc<Timeouts>,
    may_idle: bool,
}

impl Blockers {
    /// The idle transactions of a site, once it is time to ask about any of them.
    pub fn due(&mut self, site: &Site) -> Vec<Transaction> {
        let idle: Vec<_> = site.idlers().filter(|(_, client)| client.pins.contains(Pins::TRANSACTION)).collect();
        let mut old = std::mem::take(&mut self.tallies);
        let mut is_due = false;
        for (_, client) in &idle {
            let tally = old.remove(&(client.id, client.since)).unwrap_or_default();
            let limits = [Timeout::IdleBlocker, Timeout::IdleRowBlocker].map(|timeout| client.timeouts.get(timeout));
            let shortest = limits.into_iter().flatten().map(|limit| limit.value).fold(LOGGED_AFTER, Duration::min);
            is_due |= site.now - tally.asked_at.unwrap_or(client.since) >= shortest / 16;
            self.tallies.insert((client.id, client.since), tally);
        }
        if !is_due {
            return Vec::new();
        }
        self.tallies.values_mut().for_each(|tally| tally.asked_at = Some(site.now));
        let transactions = idle.into_iter().map(|(pid, client)| Transaction {
            idler: Idler::new(pid, client),
            timeouts: client.timeouts.clone(),
            may_idle: client.may_idle,
        });
        transactions.collect()
    }

    pub fn judge(&mut self, shared: &Shared, transactions: &[Transaction], activity: &Activity, graph: &WaitGraph) {
        let now = Instant::now();
        for Transaction { idler, timeouts, may_idle } in transactions {
            let Some(tally) = self.tallies.get_mut(&idler.spell()) else { continue };
            let blocking = graph.blocking(idler.pid);
            let harms = [
                (Timeout::IdleBlocker, &blocking.by_table, tally.by_table.read(&blocking.by_table, idler.since, now)),
                (Timeout::IdleRowBlocker, &blocking.by_row, tally.by_row.read(&blocking.by_row, idler.since, now)),
            ];
            let verdict = harms.into_iter().filter(|_| !may_idle).find_map(|(timeout, waits, waited)| {
                timeouts.get(timeout).filter(|limit| waited >= Some(limit.value)).map(|limit| (timeout, limit, waits))
            });
            if let Some((timeout, limit, waits)) = verdict {
                end(shared, idler, timeout, limit, &describe(waits, activity));
                continue;
            }
            let waited = tally.by_anything.read(&blocking.direct, idler.since, now);
            let patience = timeouts.get(Timeout::IdleBlocker).map_or(LOGGED_AFTER, |limit| limit.value);
            if waited >= Some(patience) && !std::mem::replace(&mut tally.is_logged, true) {
                idler.warn(
                    "an idle transaction keeps others waiting, and is left alone",
                    &describe(&blocking.direct, activity),
                );
            }
        }
    }
}

fn end(shared: &Shared, idler: &Idler, timeout: Timeout, limit: &Limit, blocked: &str) {
    let code = match timeout {
        Timeout::IdleBlocker => SqlState::OBJECT_IN_USE,
        _ => SqlState::TRANSACTION_ROLLBACK,
    };
    let message = format!("terminating connection whose idle transaction kept others waiting: {timeout} = {limit}");
    idler.warn(&message, blocked);
    let error = PgError::new(code, message)
        .detail(format_args!("{blocked} It was rolled back. Its last statement was: {}", idler.statement))
        .hint("Commit or roll back on the connection that began the transaction. A session that must idle while others wait can set idle_in_transaction_session_timeout = 0.");
    shared.tell(Command::EndIdleClient { client: idler.id, idle_since: idler.since, timeout, error });
}

/// A sentence that names the waiters.
pub(super) fn describe(waits: &[&Lock], activity: &Activity) -> String {
    let named = waits.iter().take(NAMED).map(|wait| {
        let mut text = format!("backend {}", wait.pid);
        let session = activity.session(wait.pid);
        if let Some(session) = session {
            text += &format!(" (user \"{}\", application \"{}\")", session.user, session.application);
        }
        text += &format!(", which wants {} on {}", wait.mode, wait.object);
        if let Some(session) = session.filter(|session| !session.query.is_empty()) {
            text += &format!(" for: {}", redact(session.query.as_bytes(), STATEMENT_LEN));
        }
        text
    });
    let more = (waits.len() > NAMED).then(|| format!("and {} more", waits.len() - NAMED));
    format!("It blocked {}.", named.chain(more).collect::<Vec<_>>().join("; "))
}
