//! Who blocks whom, and the advisory locks: those with the most waiters first.

use std::cmp::Reverse;

use maud::{Markup, html};

use super::choice::{Choice, List};
use super::session;
use crate::admin::blockers::Blocker;
use crate::admin::lock_scan::{AdvisoryLock, LockScan};
use crate::admin::text;

/// Of the sessions below any one session.
const MAX_BRANCHES: usize = 10;

/// Of one key's holders, and of its waiters, unless the reader has asked for that key or a filter.
const MAX_ALIKE: usize = 3;

enum Row<'a> {
    Lock(&'a AdvisoryLock),
    /// So many more like this one.
    More(usize, &'a AdvisoryLock),
}

pub fn blockers(scan: &LockScan, choice: &Choice) -> Markup {
    let matches = |blocker: &Blocker| {
        choice.matches(|| format!("{}\n{}", session::fields(&blocker.party), blocker.awaited.as_deref().unwrap_or("")))
    };
    let roots: Vec<_> = scan.blockers.iter().filter(|root| root.sessions().any(matches)).collect();
    let (shown, links) = choice.page(List::Blockers, &roots);
    html! {
        @if !shown.is_empty() { ul.tree { @for root in shown { (branch(root, choice, &matches)) } } }
        (links)
        (footnote(scan, choice, shown.is_empty().then_some("Nobody is waiting for a lock.")))
    }
}

fn branch(blocker: &Blocker, choice: &Choice, matches: &impl Fn(&Blocker) -> bool) -> Markup {
    let mut blocked: Vec<_> = blocker.blocked.iter().collect();
    if choice.is_narrowed() {
        blocked.sort_by_cached_key(|branch| !branch.sessions().any(matches));
    }
    html! {
        li {
            div.session {
                @match &blocker.awaited {
                    Some(lock) => span.badge.waits { "waits for " (lock) },
                    None => span.badge.blocks { "blocks " (blocker.blocked_count()) },
                }
                (session::summary(&blocker.party))
            }
            @if !blocked.is_empty() {
                ul.tree {
                    @for next in blocked.iter().take(MAX_BRANCHES) { (branch(next, choice, matches)) }
                    @if blocked.len() > MAX_BRANCHES { li { div.session.meta { "and " (blocked.len() - MAX_BRANCHES) " more" } } }
                }
            }
        }
    }
}

pub fn advisory(scan: &LockScan, choice: &Choice) -> Markup {
    let rows = rows(&scan.locks, choice);
    let (shown, links) = choice.page(List::Locks, &rows);
    html! {
        @if !shown.is_empty() {
            table {
                thead { tr { @for name in ["session", "key", "lock", "who", "age", "idle", "statement"] { th { (name) } } } }
                tbody { @for row in shown { (line(row, choice)) } }
            }
        }
        (links)
        (footnote(scan, choice, shown.is_empty().then_some("None is held.")))
    }
}

fn rows<'a>(locks: &'a [AdvisoryLock], choice: &Choice) -> Vec<Row<'a>> {
    let mut keys: Vec<_> = locks.chunk_by(|a, b| (a.key, &a.database) == (b.key, &b.database)).collect();
    keys.retain(|locks| choice.key.is_empty() || key(&locks[0]) == choice.key);
    keys.sort_by_cached_key(|locks| Reverse(locks.iter().filter(|lock| !lock.granted).count()));
    let matches = |lock: &AdvisoryLock| {
        choice.matches(|| {
            [key(lock), session::fields(&lock.party), lock.statement.clone().unwrap_or_default()].join("\n")
        })
    };
    let mut rows = Vec::new();
    for locks in keys.into_iter().filter(|locks| locks.iter().any(matches)) {
        // A waiter that matches is shown with the holder that it waits for.
        let has_waiter = locks.iter().any(|lock| !lock.granted && matches(lock));
        for alike in locks.chunk_by(|a, b| a.granted == b.granted) {
            let wanted: Vec<_> = alike.iter().filter(|lock| matches(lock) || (lock.granted && has_waiter)).collect();
            let shown = if choice.is_narrowed() || wanted.len() <= MAX_ALIKE + 1 { wanted.len() } else { MAX_ALIKE };
            rows.extend(wanted[..shown].iter().copied().map(Row::Lock));
            rows.extend(wanted.get(shown).map(|next| Row::More(wanted.len() - shown, next)));
        }
    }
    rows
}

fn line(row: &Row<'_>, choice: &Choice) -> Markup {
    html! {
        tr {
            @match row {
                Row::Lock(lock) => {
                    td { (session::handle(&lock.party)) }
                    td.key { (key(lock)) }
                    td {
                        span.badge.holds[lock.granted].waits[!lock.granted] {
                            (if lock.granted { "holds " } else { "wants " }) (lock.mode.unwrap_or_default())
                        }
                    }
                    td { (session::who(&lock.party)) }
                    @for time in [lock.age, lock.party.idle()] { td.time { (time.map(text::duration).unwrap_or_default()) } }
                    td { code { (lock.statement.as_deref().unwrap_or_default()) } }
                }
                Row::More(count, lock) => {
                    td { a href={ (choice.only_key(key(lock)).href()) "#locks" } { (count) " more" } }
                    td.key { (key(lock)) }
                    td.meta colspan="5" { @if lock.granted { "hold it" } @else { "want it" } }
                }
            }
        }
    }
}

fn key(lock: &AdvisoryLock) -> String {
    lock.key.map_or_else(|| "unknown".to_owned(), |key| key.to_string())
}

/// Says what is missing from a list, or else the sentence for an empty one.
fn footnote(scan: &LockScan, choice: &Choice, empty: Option<&str>) -> Markup {
    let silent: Vec<_> = scan.failures.iter().map(|failure| failure.server.as_str()).collect();
    html! {
        @if !silent.is_empty() { p.empty { strong { "Unknown on " (silent.join(", ")) "." } } }
        @else if let Some(sentence) = empty {
            p.empty {
                @if scan.servers == 0 { "Not asked, as pgpin has no backend open." }
                @else if choice.is_narrowed() { "None matches." }
                @else { (sentence) }
            }
        }
    }
}
