//! The status page. `maud` escapes every value that goes into it. Its one script refreshes the parts of class `live`.

mod chart;
mod choice;
mod locks;
mod pools;
mod replicas;
mod session;
mod statements;

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use ring::digest::{SHA256, digest};

pub use self::choice::Choice;
use self::choice::List;
use crate::admin::blockers::Blocker;
use crate::admin::lock_scan::LockScan;
use crate::admin::{Admin, text, trouble};
use crate::server::costs::Cost;
use crate::server::{ClientState, ClientView, PoolView, Snapshot};

const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = include_str!("refresh.js");

/// For a browser that runs no script.
const RELOAD_SECONDS: u32 = 4;
/// A shorter wait for a backend is ordinary.
const LONG_WAIT: Duration = Duration::from_secs(1);
const MAX_ALERTS: usize = 8;

/// The Content-Security-Policy: nothing but the page's own style and script, which may fetch the page again.
pub fn policy() -> String {
    let [style, script] = [STYLE, SCRIPT].map(|text| BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes())));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    )
}

pub fn render(admin: &Admin, snapshot: &Snapshot, scan: &LockScan, costs: &[Cost], choice: &Choice) -> String {
    let alerts = alerts(snapshot, scan);
    let is_kept_waiting =
        |client: &ClientView| client.state == ClientState::Queued && snapshot.taken - client.since >= LONG_WAIT;
    let state = match (admin.is_ending(), admin.shared.is_paused(None)) {
        (true, _) => "draining",
        (_, true) => "paused",
        _ if !alerts.is_empty() => "failing",
        _ if snapshot.clients.iter().any(is_kept_waiting) => "queueing",
        _ => "serving",
    };
    let time = humantime::format_rfc3339_seconds(snapshot.wall_clock).to_string();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if !choice.is_still { noscript { meta http-equiv="refresh" content=(RELOAD_SECONDS); } }
                title { "pgpin status" }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body {
                header #state .live {
                    h1 { "pgpin" }
                    span.badge.(state) { (state) }
                    span.meta { (env!("CARGO_PKG_VERSION")) " · " time datetime=(time) { (&time[11..19]) " UTC" } }
                    a href=(choice.with_still(!choice.is_still).href()) {
                        @if choice.is_still { "refresh" } @else { "stop refreshing" }
                    }
                }
                main {
                    p #unreachable .failure role="alert" { "pgpin does not answer. This is what it showed last." }
                    div #alerts .live {
                        @for alert in alerts.iter().take(MAX_ALERTS) { p.failure { (alert) } }
                        @if alerts.len() > MAX_ALERTS { p.failure { (alerts.len() - MAX_ALERTS) " more failures" } }
                    }
                    nav #totals .live aria-label="Totals" { (totals(snapshot, scan)) }
                    (filter(choice))
                    section #pools {
                        div.title {
                            h2 { "Pools" }
                            ul.legend { li.running { "running" } li.held { "held idle" } li.free { "free" } li.waiting { "waiting" } }
                        }
                        div #pool-list .live { (pools::render(admin, snapshot, choice)) }
                    }
                    section #replicas .live { (replicas::render(snapshot, choice)) }
                    section #blockers {
                        h2 { "Who blocks whom" }
                        div #blocker-list .live.card { (locks::blockers(scan, choice)) }
                    }
                    section #statements {
                        div.title { h2 { "Costliest statements" } span.meta { "by their time in the last minute or two" } }
                        div #statement-list .live.card { (statements::render(costs, choice)) }
                    }
                    section #locks {
                        h2 { "Advisory locks" }
                        div #lock-list .live.card.wide tabindex="0" role="group" aria-label="Advisory locks" {
                            (locks::advisory(scan, choice))
                        }
                    }
                }
                @if !choice.is_still { script { (PreEscaped(SCRIPT)) } }
            }
        }
    };
    page.into_string()
}

/// A sentence for each server and reason, however many pools it stops.
fn alerts(snapshot: &Snapshot, scan: &LockScan) -> Vec<String> {
    let mut failures = BTreeMap::new();
    // A replica that is down fails no client, and has its own place on the page.
    let pools = snapshot.pools.iter().filter(|view| !view.pool.config().is_replica);
    for (view, (at, error)) in pools.filter_map(|view| Some((view, trouble::login_failure(view)?))) {
        let key = (text::server(&view.pool.config().url), error.to_string());
        let (latest, pools) = failures.entry(key).or_insert((at, 0));
        (*latest, *pools) = (at.max(*latest), *pools + 1);
    }
    let logins = failures.into_iter().map(|((server, error), (at, pools))| {
        let (pools, age) = (text::count(pools, "pool"), text::duration(at.elapsed()));
        format!("Cannot log in to {server} ({pools}, last tried {age} ago): {error}")
    });
    logins
        .chain(scan.failures.iter().map(|it| format!("Cannot read the locks of {}: {}", it.server, it.reason)))
        .collect()
}

fn totals(snapshot: &Snapshot, scan: &LockScan) -> Markup {
    let sum = |read: fn(&PoolView) -> usize| snapshot.pools.iter().map(read).sum::<usize>();
    let totals = [
        ("clients", sum(|view| view.clients), List::Pools, false),
        ("backends", snapshot.backends.len(), List::Pools, false),
        (
            "pinned clients",
            snapshot.clients.iter().filter(|client| !client.pins.is_empty()).count(),
            List::Pools,
            false,
        ),
        ("advisory locks held", scan.locks.iter().filter(|lock| lock.granted).count(), List::Locks, false),
        ("waiting in pgpin", sum(|view| view.waiting), List::Pools, true),
        ("blocked by a lock", scan.blockers.iter().map(Blocker::blocked_count).sum(), List::Blockers, true),
    ];
    html! {
        @for (name, count, list, is_bad) in totals {
            @let is_partial = !scan.failures.is_empty() && !matches!(list, List::Pools);
            a.card.alarm[is_partial || (is_bad && count > 0)] href={ "#" (list.name()) } {
                span.meta { (name) } " "
                b { @if !is_partial { (count) } @else if count == 0 { "unknown" } @else { (count) " or more" } }
            }
        }
    }
}

fn filter(choice: &Choice) -> Markup {
    html! {
        form role="search" {
            @if choice.is_still { input type="hidden" name="still"; }
            input type="search" name="q" value=(choice.filter) aria-label="Filter"
                placeholder="database, application, statement, key or client 12";
            button { "Filter" }
            @if choice.is_narrowed() { a href=(choice.unfiltered().href()) { "show all" } }
        }
    }
}
