//! `SHOW HOSTS`: each server's role, connections and last error, and its part of the reads if there are replicas.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::Facts;
use crate::admin::console::table::Table;
use crate::admin::replicas::{self, Health};
use crate::config::{Database, Endpoint};
use crate::net::Address;
use crate::server::{ReplicaView, Snapshot, Stats};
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
    let urls = facts.config.databases.values().flat_map(Database::urls);
    let mut configured = HashMap::<&Endpoint, bool>::from_iter(urls.flat_map(|url| &url.hosts).map(|it| (it, false)));

    let mut hosts = upstreams.hosts();
    hosts.retain(|host| {
        configured.get_mut(&host.endpoint).map(|was_tried| *was_tried = true).is_some() || count(&backends, host) > 0
    });
    hosts.extend(configured.into_iter().filter(|(_, was_tried)| !was_tried).map(|(it, _)| Host::untried(it.clone())));
    let address = |host: &Host| host.address.as_ref().map(crate::admin::text::host);
    let sorted: BTreeMap<_, _> =
        hosts.into_iter().map(|host| ((host.endpoint.to_string(), address(&host)), host)).collect();
    let all_replicas = facts.snapshot.replicas();
    let reads = Reads::by_endpoint(&facts.snapshot, &all_replicas);
    let replicas_at = |host: &Host| reads.get(&host.endpoint).into_iter().flat_map(|reads| &reads.replicas);
    let worst = |host: &Host| replicas_at(host).max_by_key(|replica| Health::of(replica));
    // A URL may list several hosts, of which a standby has answered none of the primary's reads.
    let reads_at = |host: &Host| {
        let is_standby = host.last_answer.is_none_or(|answer| answer.is_standby);
        reads.get(&host.endpoint).map(|reads| (reads, (!is_standby).then_some(&reads.stayed)))
    };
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
        .column("replica_state", |host| worst(host).map(|replica| Health::of(replica).word()))
        .column("lag", |host| replicas_at(host).filter_map(|replica| replica.status.lag).map(|lag| lag.0).max())
        .column("lag_bytes", |host| {
            replicas_at(host).filter_map(|replica| replica.status.lag).map(|lag| lag.1 as i64).max()
        })
        .column("share", |host| {
            let (reads, stayed) = reads_at(host)?;
            let own =
                reads.replicas.iter().map(|replica| replica.reads).chain(stayed.into_iter().flat_map(|it| it.stays));
            Some((1000.0 * own.sum::<u64>() as f64 / reads.all.max(1) as f64).round() / 1000.0)
        })
        .column("reason", |host| replicas::reason(worst(host)?))
        .column("stayed", |host| replicas::stays(reads_at(host)?.1?))
        .done()
}

/// Of the pools that have replicas, and that use one host.
#[derive(Default)]
struct Reads<'a> {
    /// Wherever they ran.
    all: u64,
    /// Of the pools whose `url` has the host.
    stayed: Stats,
    replicas: Vec<&'a ReplicaView>,
}

impl<'a> Reads<'a> {
    fn by_endpoint(snapshot: &Snapshot, replicas: &'a [ReplicaView]) -> HashMap<Endpoint, Self> {
        let by_pool: HashMap<_, _> = replicas.iter().map(|replica| (Arc::as_ptr(&replica.pool), replica)).collect();
        let mut hosts = HashMap::<_, Self>::new();
        for (view, set) in snapshot.pools.iter().filter_map(|view| Some((view, view.pool.replicas()?))) {
            let own: Vec<_> = set.pools.iter().filter_map(|pool| by_pool.get(&Arc::as_ptr(pool)).copied()).collect();
            let all = own.iter().map(|replica| replica.reads).chain(view.stats.stays).sum::<u64>();
            let mut endpoints = HashSet::new();
            for endpoint in &view.pool.config().url.hosts {
                hosts.entry(endpoint.clone()).or_default().stayed.merge(&view.stats);
                endpoints.insert(endpoint.clone());
            }
            for replica in own {
                for endpoint in &replica.pool.config().url.hosts {
                    hosts.entry(endpoint.clone()).or_default().replicas.push(replica);
                    endpoints.insert(endpoint.clone());
                }
            }
            endpoints.into_iter().for_each(|endpoint| hosts.entry(endpoint).or_default().all += all);
        }
        hosts
    }
}

fn tally<'a>(addresses: impl Iterator<Item = &'a Address>) -> HashMap<Address, usize> {
    let mut counts = HashMap::new();
    addresses.for_each(|address| *counts.entry(address.clone()).or_default() += 1);
    counts
}
