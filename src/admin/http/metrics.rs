//! `/metrics`, in Prometheus's text format.
//!
//! A label's value is a fixed word, or the database or role of a pool. Clients can make pools through `*`, so only
//! [`MAX_LABELLED`] of them get labels of their own.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use prometheus::TextEncoder;
use prometheus::proto::{self, Metric, MetricFamily, MetricType};

use crate::admin::Admin;
use crate::admin::counters::COUNTERS;
use crate::admin::history::{PoolKey, Use};
use crate::admin::lock_scan::LockScan;
use crate::admin::replicas::{self, Health};
use crate::config::Timeout;
use crate::server::{ClientState, ClientView, Count, Histogram, Pool, Shared, Snapshot, Stats, Stay};
use crate::session::Pins;

const MAX_LABELLED: usize = 500;
/// The database and user of the sum of all further pools.
const OTHERS: &str = "*";

/// A database and a user.
type Labels = (String, String);

/// The pools that have labels of their own. Each keeps them while it exists, so that its counters only rise.
#[derive(Default)]
pub struct Labelled(HashSet<Labels>);

/// The figures of the pools that share one pair of labels.
#[derive(Default)]
struct Figures {
    stats: Stats,
    size: usize,
    allowance: usize,
    pinned_outside: usize,
    paused: bool,
    clients: usize,
    waiting: usize,
    lock_waiters: usize,
    oldest_wait: Duration,
    /// By [`BACKEND_STATES`].
    backends: [u64; 5],
    /// By [`Pins::NAMES`].
    pinned: [u64; Pins::NAMES.len()],
    oldest_idle_lock: Duration,
    oldest_idle_transaction: Duration,
    blocked: usize,
    /// By host and port.
    replicas: BTreeMap<String, Replica>,
}

/// The worst state and lag, and the sums of the rest, of the pools on one replica.
#[derive(Default)]
struct Replica {
    is_failing: bool,
    lag: Duration,
    lag_bytes: u64,
    reads: u64,
    backends: usize,
    failed_dials: u64,
}

const BACKEND_STATES: [&str; 5] = ["running", "held", "cleaning", "free", "dialling"];

/// Postgres is asked who waits for a lock only if a statement has run for this long.
const BLOCKED_AFTER: Duration = Duration::from_secs(1);

pub fn needs_locks(snapshot: &Snapshot) -> bool {
    snapshot.clients.iter().any(|client| is_slow(client, snapshot))
}

fn is_slow(client: &ClientView, snapshot: &Snapshot) -> bool {
    client.state == ClientState::Running && snapshot.taken - client.since >= BLOCKED_AFTER
}

pub fn render(admin: &Admin, snapshot: &Snapshot, scan: &LockScan, labelled: &mut Labelled) -> String {
    let shared = &*admin.shared;
    let mut page = Page { pools: gather(shared, snapshot, scan, labelled), families: Vec::new() };
    let version = [("version", env!("CARGO_PKG_VERSION"))];
    page.single("build_info", "Always 1.", &version, 1);
    page.single("draining", "1 while pgpin is shutting down.", &[], admin.is_ending().into());
    page.single("max_clients", "The limit on clients.", &[], shared.config().limits.clients);

    page.gauge("pool_size", "The most backends for transactions, reserve aside.", |pool| pool.size as f64);
    page.gauge("pinned_allowance", "How many backends may now be pinned outside pool_size.", |pool| {
        pool.allowance as f64
    });
    page.gauge("pinned_backends", "Backends that are pinned outside pool_size.", |pool| pool.pinned_outside as f64);
    page.gauge("paused", "1 while the pool is paused.", |pool| pool.paused.into());
    page.gauge("clients", "Connected clients.", |pool| pool.clients as f64);
    page.gauge("waiting_clients", "Clients that wait in pgpin.", |pool| pool.waiting as f64);
    page.gauge("lock_waiters", "Clients that wait in pgpin for an advisory lock.", |pool| pool.lock_waiters as f64);
    page.gauge("oldest_wait_seconds", "The longest current wait in pgpin.", |pool| pool.oldest_wait.as_secs_f64());
    let help = "The longest that a holder of session advisory locks has now been idle.";
    page.gauge("oldest_idle_lock_seconds", help, |pool| pool.oldest_idle_lock.as_secs_f64());
    let help = "The longest that a client has now been idle in a transaction.";
    page.gauge("oldest_idle_transaction_seconds", help, |pool| pool.oldest_idle_transaction.as_secs_f64());
    let help = "Clients that wait for a lock in Postgres, in a statement that has run for a second or more.";
    page.gauge("blocked_clients", help, |pool| pool.blocked as f64);
    let help = "Backends by state. A held one is kept by a client that is not using it.";
    page.split(MetricType::GAUGE, "backends", help, ("state", &BACKEND_STATES), |pool| &pool.backends);
    let reasons = ("reason", &Pins::NAMES[..]);
    page.split(MetricType::GAUGE, "pinned_clients", "Pinned clients, by each reason.", reasons, |pool| &pool.pinned);

    for (count, name, help) in COUNTERS {
        let (name, per_unit) =
            name.strip_suffix("micros").map_or((name.into(), 1.0), |stem| (format!("{stem}seconds"), 1e6));
        // A replica that is down fails no client, so it must not pass for an outage.
        let aside = |replica: &Replica| if count == Count::FailedDials { replica.failed_dials } else { 0 };
        let read =
            |pool: &Figures| (pool.stats.get(count) - pool.replicas.values().map(aside).sum::<u64>()) as f64 / per_unit;
        page.each(MetricType::COUNTER, &format!("{name}_total"), help, read);
    }
    page.split(MetricType::COUNTER, "pins_total", "Pins that have ended.", reasons, |pool| &pool.stats.pins);
    let timeouts = ("timeout", &Timeout::ALL.map(Timeout::name)[..]);
    page.split(MetricType::COUNTER, "timeouts_total", "Timeouts that fired.", timeouts, |pool| &pool.stats.timeouts);

    let help = "0 while a replica is behind or unfit, and otherwise 1.";
    page.replicas(MetricType::GAUGE, "replica_serving", help, |replica| (!replica.is_failing).into());
    let help = "For how long a replica had lacked a commit, at least, when it was last asked.";
    page.replicas(MetricType::GAUGE, "replica_lag_seconds", help, |replica| replica.lag.as_secs_f64());
    page.replicas(MetricType::GAUGE, "replica_lag_bytes", "The WAL that it then lacked.", |it| it.lag_bytes as f64);
    page.replicas(MetricType::GAUGE, "replica_backends", "Backends on a replica.", |it| it.backends as f64);
    page.replicas(MetricType::COUNTER, "replica_reads_total", "Reads that a replica answered.", |it| it.reads as f64);
    let help = "Reads that stayed on the primary of a pool that has replicas.";
    page.split(MetricType::COUNTER, "primary_reads_total", help, ("reason", &Stay::NAMES), |pool| {
        if pool.replicas.is_empty() { &[] } else { &pool.stats.stays }
    });

    let help = "How long queries took once they had a backend.";
    page.histogram("query_duration_seconds", help, |stats| &stats.query_duration);
    page.histogram("queue_wait_seconds", "How long clients waited for a backend.", |stats| &stats.queue_wait);
    page.histogram("pin_duration_seconds", "How long pins lasted.", |stats| &stats.pin_duration);

    page.families.retain(|family| !family.get_metric().is_empty());
    TextEncoder::new().encode_to_string(&page.families).expect("every family has a name and a metric")
}

fn gather(shared: &Shared, snapshot: &Snapshot, scan: &LockScan, labelled: &mut Labelled) -> BTreeMap<Labels, Figures> {
    let own = |pool: &Pool| {
        let PoolKey { database, user, .. } = PoolKey::of(pool);
        (database, user)
    };
    labelled.update(snapshot.pools.iter().map(|view| own(&view.pool)).collect());
    let mut pools: BTreeMap<_, Figures> = BTreeMap::new();
    let uses = Use::of_pools(snapshot);
    for view in &snapshot.pools {
        let (config, now) = (view.pool.config(), uses.get(&PoolKey::of(&view.pool)).copied().unwrap_or_default());
        let figures = pools.entry(labelled.labels(own(&view.pool))).or_default();
        figures.stats.merge(&view.stats);
        figures.paused |= shared.holds_back(&config.database);
        figures.clients += view.clients;
        figures.waiting += view.waiting;
        figures.oldest_wait = figures.oldest_wait.max(view.oldest_wait);
        if let Some(host) = replicas::host(&view.pool) {
            let replica = figures.replicas.entry(host).or_default();
            replica.backends += view.pool.backend_count();
            replica.failed_dials += view.stats.get(Count::FailedDials);
            continue;
        }
        figures.size += config.size;
        figures.allowance += view.allowance;
        figures.pinned_outside += view.pinned_outside;
        let backends = [now.running, now.held, now.cleaning, now.free, view.dialling as u32];
        figures.backends.iter_mut().zip(backends).for_each(|(sum, count)| *sum += u64::from(count));
    }
    for view in snapshot.replicas() {
        let figures = pools.entry(labelled.labels(own(&view.pool))).or_default();
        let replica = figures.replicas.entry(replicas::host(&view.pool).unwrap_or_default()).or_default();
        let (lag, lag_bytes) = view.status.lag.unwrap_or_default();
        replica.is_failing |= Health::of(&view) >= Health::Behind;
        (replica.lag, replica.lag_bytes) = (replica.lag.max(lag), replica.lag_bytes.max(lag_bytes));
        replica.reads += view.reads;
    }
    let waits = scan.waits();
    for client in snapshot.clients.iter().filter(|client| client.state != ClientState::Queued) {
        let figures = pools.entry(labelled.labels(own(&client.pool))).or_default();
        client.pins.indices().for_each(|reason| figures.pinned[reason] += 1);
        figures.lock_waiters += usize::from(matches!(client.state, ClientState::AwaitingLock(_)));
        figures.blocked += usize::from(is_slow(client, snapshot) && waits.contains_key(&client.id));
        let idle_on = |pin| match client.state == ClientState::Idle && client.pins.contains(pin) {
            true => snapshot.taken - client.since,
            false => Duration::ZERO,
        };
        figures.oldest_idle_lock = figures.oldest_idle_lock.max(idle_on(Pins::LOCK));
        figures.oldest_idle_transaction = figures.oldest_idle_transaction.max(idle_on(Pins::TRANSACTION));
    }
    pools
}

impl Labelled {
    fn update(&mut self, pools: HashSet<Labels>) {
        self.0.retain(|labels| pools.contains(labels));
        for labels in pools {
            if self.0.len() < MAX_LABELLED {
                self.0.insert(labels);
            }
        }
    }

    fn labels(&self, own: Labels) -> Labels {
        if self.0.contains(&own) { own } else { (OTHERS.into(), OTHERS.into()) }
    }
}

struct Page {
    pools: BTreeMap<Labels, Figures>,
    families: Vec<MetricFamily>,
}

impl Page {
    fn single(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: usize) {
        self.add(MetricType::GAUGE, name, help, vec![number(labels, value as f64)]);
    }

    fn gauge(&mut self, name: &str, help: &str, read: fn(&Figures) -> f64) {
        self.each(MetricType::GAUGE, name, help, read);
    }

    fn each(&mut self, kind: MetricType, name: &str, help: &str, read: impl Fn(&Figures) -> f64) {
        let metrics = self.pools.iter().map(|(labels, pool)| number(&pairs(labels), read(pool)));
        self.add(kind, name, help, metrics.collect());
    }

    /// One series for each pool and each value of a third label.
    fn split(&mut self, kind: MetricType, name: &str, help: &str, by: (&str, &[&str]), read: fn(&Figures) -> &[u64]) {
        let metrics = self.pools.iter().flat_map(|(labels, pool)| {
            let [database, user] = pairs(labels);
            by.1.iter().zip(read(pool)).map(move |(word, count)| number(&[database, user, (by.0, word)], *count as f64))
        });
        self.add(kind, name, help, metrics.collect());
    }

    /// One series for each replica of each pool.
    fn replicas(&mut self, kind: MetricType, name: &str, help: &str, read: fn(&Replica) -> f64) {
        let metrics = self.pools.iter().flat_map(|(labels, pool)| {
            let [database, user] = pairs(labels);
            pool.replicas.iter().map(move |(host, replica)| number(&[database, user, ("replica", host)], read(replica)))
        });
        self.add(kind, name, help, metrics.collect());
    }

    fn histogram(&mut self, name: &str, help: &str, read: fn(&Stats) -> &Histogram) {
        let metrics = self.pools.iter().map(|(labels, pool)| {
            let mut metric = number(&pairs(labels), 0.0);
            metric.set_histogram(cumulative(read(&pool.stats)));
            metric
        });
        self.add(MetricType::HISTOGRAM, name, help, metrics.collect());
    }

    fn add(&mut self, kind: MetricType, name: &str, help: &str, metrics: Vec<Metric>) {
        let mut family = MetricFamily::default();
        family.set_name(format!("pgpin_{name}"));
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        family.set_metric(metrics);
        self.families.push(family);
    }
}

fn pairs((database, user): &Labels) -> [(&str, &str); 2] {
    [("database", database), ("user", user)]
}

/// A series that reads as `value`, whether its family is of gauges or of counters.
fn number(labels: &[(&str, &str)], value: f64) -> Metric {
    let labels = labels.iter().map(|&(name, value)| {
        let mut pair = proto::LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value.to_owned());
        pair
    });
    let mut metric = Metric::from_label(labels.collect());
    let (mut gauge, mut counter) = (proto::Gauge::default(), proto::Counter::default());
    gauge.set_value(value);
    counter.set_value(value);
    metric.set_gauge(gauge);
    metric.set_counter(counter);
    metric
}

fn cumulative(histogram: &Histogram) -> proto::Histogram {
    let buckets = Histogram::BOUNDS.iter().enumerate().map(|(index, bound)| {
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound.as_secs_f64());
        bucket.set_cumulative_count(histogram.buckets[..=index].iter().sum());
        bucket
    });
    let mut result = proto::Histogram::default();
    result.set_bucket(buckets.collect());
    result.set_sample_count(histogram.buckets.iter().sum());
    result.set_sample_sum(histogram.sum.as_secs_f64());
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_bounded_and_stay_with_their_pool() {
        let pool = |number: usize| (format!("db{number}"), "app".to_owned());
        let mut labelled = Labelled::default();
        labelled.update((0..10).map(pool).collect());
        labelled.update((5..2_000).map(pool).collect());
        assert!((5..10).all(|number| labelled.labels(pool(number)) == pool(number)));
        let distinct: HashSet<_> = (5..2_000).map(|number| labelled.labels(pool(number))).collect();
        assert_eq!(distinct.len(), MAX_LABELLED + 1);
    }
}
