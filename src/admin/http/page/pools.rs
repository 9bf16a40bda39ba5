//! A card for each pool, those in trouble first.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use maud::{Markup, html};

use super::chart::chart;
use super::choice::{Choice, List};
use super::session;
use crate::admin::history::{PoolKey, Use};
use crate::admin::party::Party;
use crate::admin::trouble::{self, Obstacles};
use crate::admin::{Admin, text};
use crate::server::{PoolView, Snapshot};

/// How many of a full pool's clients show at first, and how many when the list is opened.
const FIRST_HOLDERS: usize = 5;
const MOST_HOLDERS: usize = 100;

pub fn render(admin: &Admin, snapshot: &Snapshot, choice: &Choice) -> Markup {
    let (uses, holders) = (Use::of_pools(snapshot), holders(snapshot));
    let holders_of = |view: &PoolView| holders.get(&Arc::as_ptr(&view.pool).addr()).map_or(&[][..], Vec::as_slice);
    let mut pools: Vec<_> = snapshot.pools.iter().map(|view| (PoolKey::of(&view.pool), view)).collect();
    pools.retain(|(key, view)| {
        choice.matches(|| format!("{} / {}\n{}", key.database, key.user, key.replica.as_deref().unwrap_or_default()))
            || holders_of(view).iter().any(|party| choice.matches(|| session::fields(party)))
    });
    // By kinds of trouble and not by figures, so that the cards keep their places from one refresh to the next.
    pools.sort_by_cached_key(|(key, view)| {
        (
            Reverse((trouble::login_failure(view).is_some(), view.waiting > 0, view.pool.backend_count() > 0)),
            key.clone(),
        )
    });
    let (shown, links) = choice.page(List::Pools, &pools);
    let obstacles = Obstacles::new(&admin.shared, snapshot);
    html! {
        @if pools.is_empty() {
            div.card { p.empty { @if snapshot.pools.is_empty() { "No client has connected yet." } @else { "None matches." } } }
        }
        div.pools {
            @for (key, view) in shown {
                @let (config, now) = (view.pool.config(), uses.get(key).copied().unwrap_or_default());
                @let in_use = ((now.backends() - now.free) as usize).saturating_sub(view.pinned_outside);
                article.card {
                    h3 {
                        (key.database) span.meta { " / " (key.user) }
                        @if key.is_session_route { span.badge { "session_url" } }
                        @if let Some(host) = &key.replica { span.badge { "replica " (host) } }
                        @if trouble::login_failure(view).is_some() { span.badge.failing { "cannot log in" } }
                        @if admin.shared.is_paused(Some(&key.database)) { span.badge.paused { "paused" } }
                        @if admin.shared.is_disabled(&key.database) { span.badge.paused { "disabled" } }
                    }
                    p.meta {
                        (in_use) " of " (config.size) " in use · "
                        @if view.pinned_outside > 0 { (view.pinned_outside) " of " (view.allowance) " pinned outside · " }
                        (text::count(view.clients, "client"))
                        @if view.waiting > 0 {
                            " · " strong { (view.waiting) " waiting, up to " (text::duration(view.oldest_wait)) }
                        }
                    }
                    @if let Some(obstacle) = obstacles.of(view) { p { strong { "No backend: " (obstacle) } } }
                    (chart(&admin.history.uses(key), config.size))
                    @if view.waiting > 0 || in_use >= config.size || !choice.filter.is_empty() {
                        (list(key, holders_of(view)))
                    }
                }
            }
        }
        (links)
    }
}

/// The clients that have a backend, by the address of their pool. The longest in its state comes first.
fn holders(snapshot: &Snapshot) -> HashMap<usize, Vec<Party>> {
    let pids: HashMap<_, _> = snapshot.backends.iter().map(|backend| (backend.id, backend.identity.pid)).collect();
    let mut clients: Vec<_> = snapshot.clients.iter().filter_map(|it| Some((it, *pids.get(&it.backend?)?))).collect();
    clients.sort_by_key(|(client, _)| client.since);
    let mut holders = HashMap::<_, Vec<_>>::new();
    for (client, pid) in clients {
        let party = Party { database: String::new(), ..Party::of_client(client, Some(pid), snapshot.taken) };
        holders.entry(Arc::as_ptr(&client.pool).addr()).or_default().push(party);
    }
    holders
}

fn list(pool: &PoolKey, holders: &[Party]) -> Markup {
    let items =
        |parties: &[Party]| html! { ul.holders { @for party in parties { li.session { (session::summary(party)) } } } };
    let (first, rest) = holders.split_at(holders.len().min(FIRST_HOLDERS));
    let id = hex::encode(format!("{pool:?}"));
    html! {
        @if !first.is_empty() { (items(first)) }
        @if !rest.is_empty() {
            details id={ "holders-" (id) } {
                summary { (rest.len()) " more" }
                (items(&rest[..rest.len().min(MOST_HOLDERS)]))
                @if rest.len() > MOST_HOLDERS { p.empty { "The others are in " code { "SHOW ACTIVITY" } "." } }
            }
        }
    }
}
