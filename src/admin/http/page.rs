//! The status page. It has no script: the browser reloads it. `maud` escapes every value that goes into it.

use std::cmp::Reverse;

use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use ring::digest::{SHA256, digest};

use super::chart::chart;
use crate::admin::blockers::Blocker;
use crate::admin::history::{History, PoolKey, Use};
use crate::admin::lock_scan::{AdvisoryLock, LockScan};
use crate::admin::party::Party;
use crate::admin::{Admin, text};
use crate::server::{PoolView, Shared, Snapshot};

/// The query string that stops the reloading.
pub const STILL: &str = "still";

const STYLE: &str = include_str!("page.css");
const RELOAD_SECONDS: u32 = 4;
const MAX_POOLS: usize = 24;
const MAX_LOCKS: usize = 100;
/// Of the sessions at the tree's root, and of those below any one session.
const MAX_BRANCHES: usize = 20;

/// The Content-Security-Policy: nothing but the page's own style.
pub fn policy() -> String {
    let style = BASE64_STANDARD.encode(digest(&SHA256, STYLE.as_bytes()));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; img-src data:; base-uri 'none'; form-action 'none'; \
         frame-ancestors 'none'"
    )
}

pub fn render(admin: &Admin, snapshot: &Snapshot, scan: &LockScan, is_live: bool) -> String {
    let state = match (admin.is_ending(), admin.shared.is_paused(None)) {
        (true, _) => "draining",
        (_, true) => "paused",
        _ => "serving",
    };
    let time = humantime::format_rfc3339_seconds(snapshot.wall_clock).to_string();
    let nothing = |sentence| {
        let unasked = if scan.failures.is_empty() { "Not asked, as pgpin has no backend open." } else { "Unknown." };
        html! { p.empty { (if scan.servers == 0 { unasked } else { sentence }) } }
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if is_live { meta http-equiv="refresh" content=(RELOAD_SECONDS); }
                title { "pgpin status" }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    h1 { "pgpin" }
                    span.badge.(state) { (state) }
                    span.meta { (env!("CARGO_PKG_VERSION")) " · " time datetime=(time) { (&time[11..19]) " UTC" } " · " }
                    @if is_live { a href={ "?" (STILL) } { "stop refreshing" } } @else { a href="." { "refresh" } }
                }
                main {
                    @for failure in &scan.failures { p.failure role="alert" { (failure) } }
                    (totals(snapshot, scan))
                    section #pools { (pools(&admin.shared, snapshot, &admin.history)) }
                    section #blockers {
                        h2 { "Who blocks whom" }
                        div.card {
                            @if scan.blockers.is_empty() { (nothing("Nobody is waiting for a lock.")) }
                            @else { (tree(&scan.blockers)) }
                        }
                    }
                    section #locks {
                        h2 { "Advisory locks" }
                        div.card {
                            @if scan.locks.is_empty() { (nothing("None is held.")) } @else { (locks(&scan.locks)) }
                        }
                    }
                }
            }
        }
    };
    page.into_string()
}

fn totals(snapshot: &Snapshot, scan: &LockScan) -> Markup {
    let sum = |read: fn(&PoolView) -> usize| snapshot.pools.iter().map(read).sum::<usize>();
    let totals = [
        ("clients", sum(|view| view.clients), false),
        ("backends", snapshot.backends.len(), false),
        ("pinned clients", snapshot.clients.iter().filter(|client| !client.pins.is_empty()).count(), false),
        ("advisory locks held", scan.locks.iter().filter(|lock| lock.granted).count(), false),
        ("waiting in pgpin", sum(|view| view.waiting), true),
        ("blocked by a lock", scan.blockers.iter().map(Blocker::blocked_count).sum(), true),
    ];
    html! {
        dl.totals {
            @for (name, count, is_bad) in totals {
                div.card.alarm[is_bad && count > 0] { dt { (name) } dd { (count) } }
            }
        }
    }
}

fn pools(shared: &Shared, snapshot: &Snapshot, history: &History) -> Markup {
    let uses = Use::of_pools(snapshot);
    let mut pools: Vec<_> = snapshot.pools.iter().map(|view| (PoolKey::of(&view.pool), view)).collect();
    // Only when some must be left out: otherwise the cards keep their places from one reload to the next.
    if pools.len() > MAX_POOLS {
        pools.sort_by_key(|(_, view)| Reverse((view.waiting, view.pool.backend_count())));
    }
    html! {
        div.title {
            h2 { "Pools" }
            ul.legend { li.running { "running" } li.held { "held idle" } li.free { "free" } li.waiting { "waiting" } }
        }
        @if pools.is_empty() { div.card { p.empty { "No client has connected yet." } } }
        div.pools {
            @for (key, view) in pools.iter().take(MAX_POOLS) {
                @let (config, now) = (view.pool.config(), uses.get(key).copied().unwrap_or_default());
                article.card {
                    h3 {
                        (key.database) span.meta { " / " (key.user) }
                        @if key.is_session_route { span.badge { "session_url" } }
                        @if shared.is_paused(Some(&key.database)) { span.badge.paused { "paused" } }
                        @if shared.is_disabled(&key.database) { span.badge.paused { "disabled" } }
                    }
                    p.meta {
                        (now.backends() - now.free) " of " (config.size) " in use · " (view.clients) " clients"
                        @if view.waiting > 0 {
                            " · " strong { (view.waiting) " waiting, up to " (text::duration(view.oldest_wait)) }
                        }
                    }
                    (chart(&history.uses(key), config.size))
                }
            }
        }
        (more(pools.len(), MAX_POOLS, "SHOW POOLS"))
    }
}

fn tree(blockers: &[Blocker]) -> Markup {
    html! {
        ul.tree {
            @for blocker in blockers.iter().take(MAX_BRANCHES) {
                @let party = &blocker.party;
                li {
                    div.session {
                        @match &blocker.awaited {
                            Some(lock) => span.badge.waits { "waits for " (lock) },
                            None => span.badge.blocks { "blocks " (blocker.blocked_count()) },
                        }
                        span { (who(party)) }
                        span.meta { "· " (party.state) @if let Some(time) = party.in_state { " for " (text::duration(time)) } }
                        @if let Some(statement) = &party.statement { code { (statement) } }
                    }
                    @if !blocker.blocked.is_empty() { (tree(&blocker.blocked)) }
                }
            }
            @if blockers.len() > MAX_BRANCHES { li.meta { "and " (blockers.len() - MAX_BRANCHES) " more" } }
        }
    }
}

fn locks(locks: &[AdvisoryLock]) -> Markup {
    html! {
        table {
            thead { tr { @for name in ["key", "", "database", "session", "age", "idle", "statement"] { th { (name) } } } }
            tbody {
                @for lock in locks.iter().take(MAX_LOCKS) {
                    tr {
                        td.key { @match lock.key { Some(key) => (key), None => "unknown" } }
                        td {
                            span.badge.holds[lock.granted].waits[!lock.granted] {
                                (if lock.granted { "holds " } else { "wants " }) (lock.mode.unwrap_or_default())
                            }
                        }
                        td { (lock.party.database) }
                        td { (who(&lock.party)) }
                        @for time in [lock.age, lock.party.idle()] { td.time { (time.map(text::duration).unwrap_or_default()) } }
                        td { code { (lock.statement.as_deref().unwrap_or_default()) } }
                    }
                }
            }
        }
        (more(locks.len(), MAX_LOCKS, "SHOW LOCKS"))
    }
}

fn who(party: &Party) -> Markup {
    html! {
        @if !party.application.is_empty() { b { (party.application) } " " }
        (party.user) @if let Some(host) = &party.host { "@" (host) }
        span.meta {
            @match party.client { Some(client) => { " · client " (client.0) }, None => " · outside pgpin" }
            @if let Some(pid) = party.pid { " · pid " (pid) }
        }
    }
}

fn more(count: usize, shown: usize, command: &str) -> Markup {
    html! { @if count > shown { p.empty { (count - shown) " more are in " code { (command) } "." } } }
}
