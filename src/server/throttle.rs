//! The limit on the lines that clients can cause in the log. What is left out is counted, and the count is logged.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::mem;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::warn;

use crate::config::PoolConfig;

const PERIOD: Duration = Duration::from_secs(10);
/// In each period.
const LINES_OF_A_KIND: u64 = 20;
/// Past this many kinds in a period, the lines of all further ones count as one kind for each message.
const MAX_KINDS: usize = 200;

/// There is one log, so there is one limit for all threads.
static THROTTLE: Mutex<Throttle> = Mutex::new(Throttle::new());

struct Throttle {
    counts: BTreeMap<Kind, u64>,
    since: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    message: &'static str,
    /// A database and a user.
    pool: Option<(String, String)>,
    subject: Option<String>,
}

/// Whether a line may be logged. Lines are of one kind if they have the same message, pool and subject.
pub fn admits(message: &'static str, pool: Option<&PoolConfig>, subject: impl Display) -> bool {
    let pool = pool.map(|pool| (pool.database.clone(), pool.user.clone()));
    THROTTLE.lock().admits(Kind { message, pool, subject: Some(subject.to_string()) })
}

/// At the end of a period, says how many lines were left out.
pub fn tick(now: Instant) {
    let left_out = THROTTLE.lock().end_period(now);
    for (Kind { message, pool, subject }, count) in left_out {
        let (database, user) = pool.unzip();
        warn!(count, like = message, database, user, subject, "lines left out of the log");
    }
}

impl Throttle {
    const fn new() -> Self {
        Self { counts: BTreeMap::new(), since: None }
    }

    fn admits(&mut self, mut kind: Kind) -> bool {
        if self.counts.len() >= MAX_KINDS && !self.counts.contains_key(&kind) {
            (kind.pool, kind.subject) = (None, None);
        }
        let count = self.counts.entry(kind).or_default();
        *count += 1;
        *count <= LINES_OF_A_KIND
    }

    fn end_period(&mut self, now: Instant) -> Vec<(Kind, u64)> {
        if self.counts.is_empty() || now < *self.since.get_or_insert(now) + PERIOD {
            return Vec::new();
        }
        self.since = None;
        let excess = mem::take(&mut self.counts).into_iter().filter(|(_, count)| *count > LINES_OF_A_KIND);
        excess.map(|(kind, count)| (kind, count - LINES_OF_A_KIND)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_is_logged_or_counted_and_a_flood_hides_no_other_kind() {
        let (mut throttle, start) = (Throttle::new(), Instant::now());
        let kind = |subject: usize| Kind { message: "error", pool: None, subject: Some(subject.to_string()) };
        assert_eq!((0..100).filter(|_| throttle.admits(kind(0))).count(), 20);
        assert_eq!((1..1000).filter(|&subject| throttle.admits(kind(subject))).count(), MAX_KINDS - 1 + 20);
        assert!(throttle.end_period(start).is_empty());
        assert_eq!(throttle.end_period(start + PERIOD), [(Kind { subject: None, ..kind(0) }, 780), (kind(0), 80)]);
        assert!(throttle.admits(kind(0)));
    }
}
