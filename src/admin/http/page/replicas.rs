//! Each replica's state, lag and share of the reads, those in trouble first.

use std::cmp::Reverse;

use maud::{Markup, html};

use super::choice::{Choice, List};
use crate::admin::replicas::{self, Health};
use crate::admin::text;
use crate::server::{Pool, Snapshot};

/// Nothing, unless some pool has a replica.
pub fn render(snapshot: &Snapshot, choice: &Choice) -> Markup {
    let mut all = snapshot.replicas();
    let has_any = !all.is_empty();
    let host = |pool: &Pool| replicas::host(pool).unwrap_or_default();
    all.retain(|replica| choice.matches(|| format!("{}\n{}", name(&replica.pool), host(&replica.pool))));
    all.sort_by_key(|replica| Reverse(Health::of(replica)));
    let (shown, links) = choice.page(List::Replicas, &all);
    let stays = snapshot.pools.iter().filter_map(|view| Some((name(&view.pool), replicas::stays(&view.stats)?)));
    let stays: Vec<_> = stays.filter(|(pool, _)| shown.iter().any(|replica| name(&replica.pool) == *pool)).collect();
    html! {
        @if has_any {
            h2 { "Replicas" }
            div.card {
                @if shown.is_empty() { p.empty { "None matches." } }
                ul.tree {
                    @for replica in shown {
                        @let (health, pool) = (Health::of(replica).word(), name(&replica.pool));
                        li {
                            div.session {
                                span.badge.(health) { (health) }
                                b { (host(&replica.pool)) }
                                span { "for " (pool) }
                                span.meta {
                                    "· " ((100.0 * replica.share).round()) "% of reads"
                                    @if let Some((time, bytes)) = replica.status.lag {
                                        " · lag " (text::duration(time)) ", " (text::count(bytes as usize, "byte"))
                                    }
                                }
                                @if let Some(reason) = replicas::reason(replica) { strong { (reason) } }
                            }
                        }
                    }
                }
                @for (pool, stays) in &stays { p.meta { "Reads of " (pool) " that stayed on the primary: " (stays) } }
                (links)
            }
        }
    }
}

fn name(pool: &Pool) -> String {
    let config = pool.config();
    format!("{} / {}", config.database, config.user)
}
