//! Fairness between workers: one that is short of backends says so, and the others hand theirs over.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

/// A worker keeps a backend for its own waiter unless another's has waited longer by this much, as a move has a cost.
const MARGIN: Duration = Duration::from_millis(2);

/// What each worker is short of, and since when.
#[derive(Debug)]
pub struct Demands {
    epoch: Instant,
    demands: Box<[Demand]>,
}

#[derive(Debug, Default)]
struct Demand {
    backends: AtomicUsize,
    /// When the oldest waiter came, in microseconds from the epoch.
    since: AtomicU64,
}

impl Demands {
    pub fn new(workers: usize, now: Instant) -> Self {
        Self { epoch: now, demands: (0..workers).map(|_| Demand::default()).collect() }
    }

    pub fn publish(&self, worker: usize, backends: usize, since: Instant) {
        self.demands[worker].since.store(self.micros(since), SeqCst);
        self.demands[worker].backends.store(backends, SeqCst);
    }

    pub fn withdraw(&self, worker: usize) {
        self.demands[worker].backends.store(0, SeqCst);
    }

    #[inline]
    pub fn is_wanted_elsewhere(&self, worker: usize) -> bool {
        self.others(worker).next().is_some()
    }

    /// The worker that should get a free backend, if not this one, whose own oldest waiter came at `own`.
    pub fn recipient(&self, worker: usize, own: Option<Instant>) -> Option<usize> {
        let (recipient, demand) = self.others(worker).min_by_key(|(_, demand)| demand.since.load(SeqCst))?;
        let is_fair = self.goes_first(demand, own);
        (is_fair && demand.backends.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_ok())
            .then_some(recipient)
    }

    /// Whether another worker's waiter came before this one's, which came at `own`.
    pub fn is_behind(&self, worker: usize, own: Option<Instant>) -> bool {
        self.others(worker).any(|(_, demand)| self.goes_first(demand, own))
    }

    fn goes_first(&self, demand: &Demand, own: Option<Instant>) -> bool {
        own.is_none_or(|own| demand.since.load(SeqCst) + (MARGIN.as_micros() as u64) < self.micros(own))
    }

    fn others(&self, worker: usize) -> impl Iterator<Item = (usize, &Demand)> {
        self.demands
            .iter()
            .enumerate()
            .filter(move |(other, demand)| *other != worker && demand.backends.load(SeqCst) > 0)
    }

    fn micros(&self, instant: Instant) -> u64 {
        instant.saturating_duration_since(self.epoch).as_micros() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_wait_is_served_first_and_only_once() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let demands = Demands::new(3, start);
        demands.publish(1, 1, at(20));
        demands.publish(2, 1, at(10));
        assert_eq!(demands.recipient(0, Some(at(11))), None);
        assert_eq!(demands.recipient(0, Some(at(15))), Some(2));
        assert_eq!(demands.recipient(0, Some(at(15))), None);
        assert_eq!((demands.recipient(0, None), demands.recipient(0, None)), (Some(1), None));
    }
}
