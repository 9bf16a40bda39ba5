//! The statements that have cost the most time lately.

use std::cmp::Reverse;
use std::time::Duration;

use maud::{Markup, html};

use super::choice::{Choice, List};
use crate::admin::text;
use crate::server::costs::Cost;

/// Of a statement, in characters. A longer one loses its middle, as its tables and conditions come last.
const MAX_SHOWN: usize = 240;

pub fn render(costs: &[Cost], choice: &Choice) -> Markup {
    let mut matching: Vec<_> = costs.iter().filter(|cost| choice.matches(|| fields(cost))).collect();
    matching.sort_by_key(|cost| Reverse(cost.tally.recent()));
    let (shown, links) = choice.page(List::Statements, &matching);
    let all: Duration = costs.iter().map(|cost| cost.tally.recent()).sum();
    html! {
        @if shown.is_empty() { p.empty { @if costs.is_empty() { "None has ended yet." } @else { "None matches." } } }
        @else { ol.costs { @for cost in shown { (item(cost, all)) } } }
        (links)
    }
}

/// `all` is the recent time of every statement.
fn item(cost: &Cost, all: Duration) -> Markup {
    let Cost { label, tally, pins, applications } = cost;
    let share = 100.0 * tally.recent().div_duration_f64(all.max(Duration::from_micros(1)));
    html! {
        li {
            div.share {
                b { (text::latency(tally.recent())) } " " span.meta { (share.round()) "%" }
                svg viewBox="0 0 100 1" preserveAspectRatio="none" aria-hidden="true" {
                    rect.running width=(format!("{share:.1}")) height="1" {}
                }
            }
            div {
                code { (shorten(text::costly_statement(cost))) }
                p.meta {
                    @if let Some(name) = applications.first().filter(|name| !name.is_empty()) {
                        b { (name) } " " @if applications.len() > 1 { "and " (applications.len() - 1) " more " }
                    }
                    @if let Some(label) = label { "in " (label.pool().database) " / " (label.pool().user) " · " }
                    (text::count(tally.calls as usize, "call")) " and " (text::latency(tally.total())) " in all · p99 "
                    (text::latency(tally.p99()))
                    @if tally.queued() >= Duration::from_millis(1) { " · " (text::latency(tally.queued())) " queued" }
                    @if tally.errors > 0 { " · " strong { (text::count(tally.errors as usize, "error")) } }
                    @if !pins.is_empty() { " " span.badge.holds { "pins: " (pins) } }
                }
            }
        }
    }
}

/// All that a filter can match.
fn fields(cost: &Cost) -> String {
    let pool = cost.label.as_ref().map(|label| format!("{} / {}", label.pool().database, label.pool().user));
    let names = cost.applications.iter().map(String::as_str);
    names.chain(pool.as_deref()).chain([text::costly_statement(cost)]).collect::<Vec<_>>().join("\n")
}

fn shorten(statement: &str) -> String {
    let characters: Vec<_> = statement.chars().collect();
    match characters.len() > MAX_SHOWN {
        true => characters[..MAX_SHOWN / 2]
            .iter()
            .chain(&[' ', '…', ' '])
            .chain(&characters[characters.len() - MAX_SHOWN / 2..])
            .collect(),
        false => statement.into(),
    }
}
