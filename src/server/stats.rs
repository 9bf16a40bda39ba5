//! What a pool has done since it was made. Each worker counts on its own; a snapshot adds them up.

use std::time::Duration;

use crate::config::Timeout;
use crate::session::Pins;

/// Something that is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Logins,
    Transactions,
    /// Simple queries, and batches that end in a Sync.
    Queries,
    /// Times that a client was given a backend.
    Assignments,
    BytesFromClients,
    BytesToClients,
    TransactionMicros,
    QueryMicros,
    WaitMicros,
    ClientParses,
    ServerParses,
    Binds,
    /// Times that Postgres was asked what a session holds.
    StateChecks,
    /// Times that a backend's settings were changed to its next client's.
    Replays,
    /// Statements that shared a write to a backend with another client's.
    Riders,
    /// Requests that were sent again: riders behind one that stalled, and those that a primary failed as it went away.
    Reruns,
    Dials,
    FailedDials,
    /// Free backends that were closed and dialled anew, because none fitted a client.
    Replacements,
    /// Backends that were cleaned after a client left.
    Cleanups,
    FailedCleanups,
    LostLeases,
    AuditFindings,
    /// Unlocks by a connection that did not hold the lock, while another did.
    ForeignUnlocks,
    /// Errors of pgpin's own with which statements were answered.
    Errors,
    SlowStatements,
    /// Try-locks that were refused.
    RefusedLocks,
}

/// Why a read ran on the primary of a pool that has replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stay {
    /// It is quick, and the primary's pool had room or the replicas' had none.
    Light,
    Transaction,
    /// Its client holds something on a backend, or is likely to need that backend again.
    Holding,
    /// It shares its batch with other messages, or is very long.
    Batch,
    /// It reads what differs between a primary and its standbys.
    ServerState,
    /// Its session is serializable, or has other defaults than the replica's backend.
    Settings,
    /// No replica caught up in time.
    Behind,
    /// No replica is fit, or had a backend for it.
    Unavailable,
    /// A replica failed it.
    Failed,
}

impl Stay {
    /// In the order of the variants.
    pub const NAMES: [&str; 9] =
        ["light", "transaction", "holding", "batch", "server_state", "settings", "behind", "unavailable", "failed"];
}

#[derive(Clone, Debug, Default)]
pub struct Stats {
    counts: [u64; Count::RefusedLocks as usize + 1],
    /// By `Timeout as usize`.
    pub timeouts: [u64; Timeout::ALL.len()],
    /// Pins that have ended, by their position in [`Pins::NAMES`].
    pub pins: [u64; Pins::NAMES.len()],
    /// By `Stay as usize`.
    pub stays: [u64; Stay::NAMES.len()],
    /// The reads that it has answered, if it is on a replica.
    pub replica_reads: u64,
    pub queue_wait: Histogram,
    pub query_duration: Histogram,
    /// How long a backend stayed with one client that had pinned it.
    pub pin_duration: Histogram,
}

impl Stats {
    pub fn get(&self, count: Count) -> u64 {
        self.counts[count as usize]
    }

    #[inline]
    pub fn add(&mut self, count: Count, amount: u64) {
        self.counts[count as usize] += amount;
    }

    #[inline]
    pub fn add_time(&mut self, count: Count, time: Duration) {
        self.add(count, time.as_micros() as u64);
    }

    /// A backend has answered a simple query or a batch.
    #[inline]
    pub fn add_query(&mut self, took: Duration) {
        self.add(Count::Queries, 1);
        self.add_time(Count::QueryMicros, took);
        self.query_duration.record(took);
    }

    /// A client's wait for a backend has ended, with one or without.
    #[inline]
    pub fn add_wait(&mut self, waited: Duration) {
        self.add_time(Count::WaitMicros, waited);
        self.queue_wait.record(waited);
    }

    pub fn merge(&mut self, other: &Self) {
        add_each(&mut self.counts, &other.counts);
        add_each(&mut self.timeouts, &other.timeouts);
        add_each(&mut self.pins, &other.pins);
        add_each(&mut self.stays, &other.stays);
        self.replica_reads += other.replica_reads;
        self.queue_wait.merge(&other.queue_wait);
        self.query_duration.merge(&other.query_duration);
        self.pin_duration.merge(&other.pin_duration);
    }
}

#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// Not cumulative: one count for each of [`BOUNDS`](Self::BOUNDS), then one for all that is longer.
    pub buckets: [u64; Self::BOUNDS.len() + 1],
    pub sum: Duration,
}

impl Histogram {
    /// The buckets' inclusive upper bounds.
    pub const BOUNDS: [Duration; 10] = [
        Duration::from_micros(100),
        Duration::from_millis(1),
        Duration::from_millis(5),
        Duration::from_millis(25),
        Duration::from_millis(100),
        Duration::from_millis(500),
        Duration::from_secs(2),
        Duration::from_secs(10),
        Duration::from_secs(60),
        Duration::from_secs(600),
    ];

    #[inline]
    pub fn record(&mut self, time: Duration) {
        self.buckets[Self::BOUNDS.iter().take_while(|&&bound| bound < time).count()] += 1;
        self.sum += time;
    }

    fn merge(&mut self, other: &Self) {
        add_each(&mut self.buckets, &other.buckets);
        self.sum += other.sum;
    }
}

fn add_each(totals: &mut [u64], parts: &[u64]) {
    totals.iter_mut().zip(parts).for_each(|(total, part)| *total += part);
}
