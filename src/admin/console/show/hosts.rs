//! `SHOW HOSTS`: each server's role, connections and last error.

use std::collections::{BTreeMap, HashMap};

use super::Facts;
use crate::admin::console::table::Table;
use crate::config::Endpoint;
use crate::net::Address;
use crate::upstream::Host;

/// A row for each address of each configured host, and for any other that still has a connection.
pub fn hosts(facts: &Facts<'_>) -> Table {
    let (upstreams, now) = (facts.shared.upstreams(), facts.snapshot.taken);
    let own = upstreams.own_connections();
    let own = tally(own.iter().map(|connection| &connection.address));
    let backends = tally(facts.snapshot.backends.iter().map(|backend| &backend.identity.address));
    let count = |counts: &HashMap<_, usize>, host: &Host| {
        host.address.as_ref().and_then(|address| counts.get(address).copied()).unwrap_or(0)
    };
    let urls = facts.config.databases.values().flat_map(|entry| [Some(&entry.url), entry.session_url.as_ref()]);
    let mut configured =
        HashMap::<&Endpoint, bool>::from_iter(urls.flatten().flat_map(|url| &url.hosts).map(|it| (it, false)));

    let mut hosts = upstreams.hosts();
    hosts.retain(|host| {
        configured.get_mut(&host.endpoint).map(|was_tried| *was_tried = true).is_some() || count(&backends, host) > 0
    });
    hosts.extend(configured.into_iter().filter(|(_, was_tried)| !was_tried).map(|(it, _)| Host::untried(it.clone())));
    let address = |host: &Host| host.address.as_ref().map(crate::admin::text::host);
    let sorted: BTreeMap<_, _> =
        hosts.into_iter().map(|host| ((host.endpoint.to_string(), address(&host)), host)).collect();
    Table::of(&Vec::from_iter(sorted.into_values()))
        .column("host", |host| host.endpoint.host())
        .column("port", |host| i32::from(host.endpoint.port()))
        .column("addr", address)
        .column("state", |host| match (host.last_answer, &host.last_error) {
            (None, None) => "unknown",
            (answer, Some((at, _))) if answer.is_none_or(|answer| answer.at < *at) => "failing",
            _ => "up",
        })
        .column("role", |host| host.last_answer.map(|answer| if answer.is_standby { "standby" } else { "primary" }))
        .column("version", |host| host.last_answer.map(|it| format!("{}.{}", it.version / 10_000, it.version % 10_000)))
        .column("backends", |host| count(&backends, host))
        .column("own_connections", |host| count(&own, host))
        .column("last_answer_seconds", |host| host.last_answer.map(|answer| now - answer.at))
        .column("last_error", |host| host.last_error.as_ref().map(|(_, error)| error.to_string()))
        .column("last_error_seconds", |host| host.last_error.as_ref().map(|(at, _)| now - *at))
        .done()
}

fn tally<'a>(addresses: impl Iterator<Item = &'a Address>) -> HashMap<Address, usize> {
    let mut counts = HashMap::new();
    addresses.for_each(|address| *counts.entry(address.clone()).or_default() += 1);
    counts
}
