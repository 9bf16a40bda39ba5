//! Idle sessions that others wait for, and advisory locks that have been held for long.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::report::{Check, Finding};
use crate::admin::party::Party;
use crate::admin::text;
use crate::config::{Timeout, Timeouts};
use crate::upstream::{Activity, Lock, Object, WaitGraph};

/// For when the configuration turns `idle_blocker` and `idle_pinned` off.
const LONG_WAIT: Duration = Duration::from_secs(30);
const LONG_HOLD: Duration = Duration::from_secs(5 * 60);
/// How many of one session's locks are named.
const NAMED: usize = 5;

pub fn check(server: &str, activity: &Activity, timeouts: &Timeouts) -> Vec<Finding> {
    let limit = |timeout, otherwise| timeouts.get(timeout).map_or(otherwise, |limit| limit.value);
    let mut findings = idle_blockers(server, activity, limit(Timeout::IdleBlocker, LONG_WAIT));
    findings.extend(holders(server, activity, limit(Timeout::IdlePinned, LONG_HOLD)));
    let hidden = activity.sessions.iter().filter(|session| session.state.is_none()).count();
    if hidden > 0 {
        let message = format!("the server hides the state and host of {hidden} of its sessions from these roles");
        findings.push(Finding::note(Check::Visibility, server, message, "GRANT pg_read_all_stats to one of them."));
    }
    findings
}

/// One that keeps plain reads or writes waiting is a problem at once. Others may be a mutex, and are noted.
fn idle_blockers(server: &str, activity: &Activity, long_wait: Duration) -> Vec<Finding> {
    let graph = WaitGraph::new(activity);
    let for_table_or_row = activity.waits().filter(|wait| !matches!(wait.object, Object::Advisory(_)));
    let pids: BTreeSet<_> = for_table_or_row.flat_map(|wait| &wait.blocked_by).copied().collect();
    let findings = pids.into_iter().filter_map(|pid| {
        let (session, blocking) = (activity.session(pid), graph.blocking(pid));
        let party = Party::of_session(pid, session);
        let is_hidden = session.is_some_and(|session| session.state.is_none() && session.blocked_by.is_empty());
        let is_idle = party.idle().is_some() || pid == 0;
        let waits =
            [&blocking.by_table, &blocking.by_row, &blocking.direct].into_iter().find(|waits| !waits.is_empty())?;
        let waited = waits.iter().filter_map(|wait| wait.waited).max();
        let message = format!(
            "{} keeps {} waiting for {}{}",
            describe(&party),
            text::count(waits.len(), "session"),
            waits[0].object,
            waited.map(|time| format!(", for up to {}", text::duration(time))).unwrap_or_default(),
        );
        // One whose state is hidden may be at work, so it gets the time that `idle_blocker` would give it.
        let is_problem = !blocking.by_table.is_empty() && (is_idle || waited >= Some(long_wait));
        let finding = Finding::problem(Check::IdleBlocker, server, message, cure(&party))
            .only_if(is_problem)
            .about(vec![pid.max(0)]);
        (is_idle || is_hidden).then_some(finding)
    });
    findings.collect()
}

/// Postgres does not record when a lock was taken. It is at least as old as its holder's idleness, or as a wait for it.
fn holders(server: &str, activity: &Activity, long_hold: Duration) -> Vec<Finding> {
    let mut held: BTreeMap<i32, Vec<&Lock>> = BTreeMap::new();
    for lock in activity.locks.iter().filter(|lock| lock.granted) {
        held.entry(lock.pid).or_default().push(lock);
    }
    let graph = WaitGraph::new(activity);
    let (mut findings, mut others) = (Vec::new(), Vec::new());
    for (pid, locks) in held {
        let party = Party::of_session(pid, activity.session(pid));
        let mut waits = graph.blocking(pid).direct;
        waits.retain(|wait| matches!(wait.object, Object::Advisory(_)));
        let age = waits.iter().filter_map(|wait| wait.waited).chain(party.idle()).max();
        let is_long = age >= Some(long_hold);
        if !is_long && waits.is_empty() {
            others.push(pid.max(0));
            continue;
        }
        let named = locks.iter().take(NAMED).map(|lock| lock.object.to_string());
        let rest = (locks.len() > NAMED).then(|| format!("{} more", locks.len() - NAMED));
        let message = format!(
            "{} holds {}{}, with {}",
            describe(&party),
            named.chain(rest).collect::<Vec<_>>().join(", "),
            age.map(|age| format!(" for at least {}", text::duration(age))).unwrap_or_default(),
            text::count(waits.len(), "waiter"),
        );
        let cure = format!("If it is stuck: {}", cure(&party));
        findings.push(
            Finding::problem(Check::AdvisoryLock, server, message, cure).only_if(is_long).about(vec![pid.max(0)]),
        );
    }
    if !others.is_empty() {
        let message = format!("advisory locks that nobody waits for are held by the pids {others:?}");
        let cure = "None may be needed. Heartbeats hide the age of those behind pgpin: SHOW LOCKS has it.";
        findings.push(Finding::note(Check::AdvisoryLock, server, message, cure).about(others));
    }
    findings
}

fn describe(party: &Party) -> String {
    let Party { database, user, application, state, .. } = party;
    let host = party.host.as_ref().map(|host| format!(", from {host}")).unwrap_or_default();
    let last = party.statement.as_ref().map(|statement| format!(", last ran: {statement}")).unwrap_or_default();
    let label = party.label();
    format!("{label} (database {database:?}, user {user:?}, application {application:?}{host}, {state}{last})")
}

fn cure(party: &Party) -> String {
    match (party.gid().map(text::literal), party.pid.unwrap_or(0)) {
        (Some(gid), _) => format!("In its database, run COMMIT PREPARED {gid}; or ROLLBACK PREPARED {gid};"),
        (None, 0) => "Find it in pg_prepared_xacts, and run COMMIT PREPARED or ROLLBACK PREPARED.".to_owned(),
        (None, pid) => format!(
            "KILL_CLIENT on pgpin's console if SHOW PINS lists this pid, or else SELECT pg_terminate_backend({pid});"
        ),
    }
}
