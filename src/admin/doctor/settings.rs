//! What one pool finds at its server: a transaction pooler, or timeouts that contradict the configuration.

use super::report::{Check, Finding};
use super::visit::Visit;
use crate::admin::text;
use crate::config::{Limit, Timeout, Timeouts};
use crate::upstream::{Inherited, Profile};

/// The first release with `idle_session_timeout`.
const FULL_LEASE_VERSION: u32 = 140_000;

pub(super) fn check(visit: &Visit, profile: &Profile) -> Vec<Finding> {
    let (subject, timeouts) = (visit.name(), &visit.route.timeouts);
    let cure = "Change the configuration, or the server's value with ALTER ROLE or ALTER DATABASE ... SET.";
    let contradictions = contradictions(timeouts, &profile.inherited).into_iter();
    let mut findings: Vec<_> =
        contradictions.map(|text| Finding::problem(Check::Timeouts, &subject, text, cure)).collect();

    if profile.lease < timeouts.lease() {
        let message = format!("the lease is cut to {} by the server's idle timeouts", text::duration(profile.lease));
        findings.push(Finding::note(Check::Timeouts, &subject, message, "Raise them, or lower `lease` to match."));
    }
    if profile.version < FULL_LEASE_VERSION && profile.kind.keeps_backend() {
        let message = "this server has no idle_session_timeout, so a lock can outlive a frozen pgpin";
        findings.push(Finding::note(Check::Timeouts, &subject, message, "Upgrade to PostgreSQL 14 or later."));
    }
    if !profile.kind.keeps_backend() && (visit.is_session_url || visit.route.pool.session_url.is_none()) {
        let message =
            format!("{} is a transaction pooler, so session locks and other session state are refused", visit.url);
        let cure = "Set session_url to a URL of Postgres itself, or of a pooler in session mode.";
        findings.push(Finding::problem(Check::Pooler, &subject, message, cure));
    } else if !profile.kind.keeps_backend() {
        let message = format!("{} is a transaction pooler; session state goes to session_url", visit.url);
        findings.push(Finding::note(Check::Pooler, &subject, message, "None is needed."));
    }
    findings
}

/// Between a value that the user wrote and one of the server's. pgpin's defaults give way, and contradict nothing.
fn contradictions(timeouts: &Timeouts, server: &Inherited) -> Vec<String> {
    let servers = |name: &str, value: Option<_>| {
        value.map(|value| Limit { value, origin: format!("the server's {name}").into() })
    };
    let mut effective = timeouts.clone();
    let fallbacks = [
        (Timeout::Lock, servers("lock_timeout", server.lock)),
        (Timeout::Statement, servers("statement_timeout", server.statement)),
        (Timeout::Transaction, servers("transaction_timeout", server.transaction)),
        (Timeout::IdleInTransaction, servers("idle_in_transaction_session_timeout", server.idle_in_transaction)),
    ];
    let inherited: Vec<_> =
        fallbacks.iter().map(|(timeout, _)| *timeout).filter(|&it| !timeouts.is_written(it)).collect();
    for (timeout, limit) in fallbacks.into_iter().filter(|(timeout, _)| inherited.contains(timeout)) {
        effective.set(timeout, limit);
    }
    let out_of_order = effective.contradictions().filter(|found| {
        let mut terms = found.smaller.iter().chain([&found.larger]).map(|(timeout, _)| *timeout);
        terms.clone().any(|term| timeouts.is_written(term)) && terms.any(|term| inherited.contains(&term))
    });

    // These of the server's apply whatever the configuration says.
    let idle_session = servers("idle_session_timeout", server.idle_session);
    let ceilings = [
        (Timeout::Transaction, servers("transaction_timeout", server.transaction)),
        (Timeout::AppPoolLifetime, idle_session.clone().filter(|_| !timeouts.is_written(Timeout::ClientIdle))),
        (Timeout::ClientIdle, idle_session.clone()),
        (Timeout::IdlePinned, idle_session),
    ];
    let cut_short = ceilings.into_iter().filter_map(|(timeout, ceiling)| {
        let (own, ceiling) = (timeouts.get(timeout).filter(|_| timeouts.is_written(timeout))?, ceiling?);
        (ceiling.value < own.value).then(|| format!("{timeout} = {own} is cut short at {ceiling}"))
    });
    out_of_order.map(|found| found.to_string()).chain(cut_short).collect()
}
