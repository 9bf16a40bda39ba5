//! What the calls of one statement add up to.

use std::time::Duration;

/// Each doubling of the time has `1 << PRECISION` buckets.
const PRECISION: u32 = 2;
/// Up to 2²⁸ µs, which is over four minutes. The last bucket takes all that is longer.
const BUCKETS: usize = 27 << PRECISION;

/// How one call ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// It is no call of its own: more rows of a portal, or an answer that was dropped because its read ran again.
    pub is_sequel: bool,
    pub has_failed: bool,
    pub rows: u64,
    /// On a backend.
    pub took: Duration,
    /// In pgpin, for a backend or in the line for a lock.
    pub queued: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub calls: u64,
    pub errors: u64,
    pub rows: u64,
    micros: u64,
    max_micros: u64,
    queued_micros: u64,
    /// The time in this period, and in the last.
    recent_micros: [u64; 2],
    times: Buckets,
}

#[derive(Clone, Debug)]
struct Buckets([u64; BUCKETS]);

impl Tally {
    #[inline]
    pub fn add(&mut self, outcome: &Outcome) {
        let micros = outcome.took.as_micros() as u64;
        self.calls += u64::from(!outcome.is_sequel);
        self.errors += u64::from(outcome.has_failed);
        self.rows = self.rows.saturating_add(outcome.rows);
        self.micros += micros;
        self.max_micros = self.max_micros.max(micros);
        self.queued_micros += outcome.queued.as_micros() as u64;
        self.recent_micros[0] += micros;
        self.times.0[bucket(micros)] += 1;
    }

    pub fn merge(&mut self, other: &Self) {
        self.calls += other.calls;
        self.errors += other.errors;
        self.rows = self.rows.saturating_add(other.rows);
        self.micros += other.micros;
        self.max_micros = self.max_micros.max(other.max_micros);
        self.queued_micros += other.queued_micros;
        let parts = other.recent_micros.iter().chain(&other.times.0);
        self.recent_micros.iter_mut().chain(&mut self.times.0).zip(parts).for_each(|(sum, part)| *sum += part);
    }

    pub fn start_period(&mut self) {
        self.recent_micros = [0, self.recent_micros[0]];
    }

    pub fn total(&self) -> Duration {
        Duration::from_micros(self.micros)
    }

    /// The part of the total that ended in this period or the last.
    pub fn recent(&self) -> Duration {
        Duration::from_micros(self.recent_micros.iter().sum())
    }

    pub fn queued(&self) -> Duration {
        Duration::from_micros(self.queued_micros)
    }

    pub fn mean(&self) -> Duration {
        Duration::from_micros(self.micros / self.calls.max(1))
    }

    pub fn max(&self) -> Duration {
        Duration::from_micros(self.max_micros)
    }

    /// Never too low, and below four minutes at most a quarter too high.
    pub fn p99(&self) -> Duration {
        let mut slower = self.times.0.iter().sum::<u64>() / 100;
        let index = self.times.0.iter().rposition(|&count| slower.checked_sub(count).map(|it| slower = it).is_none());
        let bound = index.filter(|&index| index < BUCKETS - 1).map_or(u64::MAX, highest_in);
        Duration::from_micros(bound.min(self.max_micros))
    }
}

impl Default for Buckets {
    fn default() -> Self {
        Self([0; BUCKETS])
    }
}

#[inline]
fn bucket(micros: u64) -> usize {
    let shift = (micros | 1 << PRECISION).ilog2() - PRECISION;
    (((shift as usize) << PRECISION) + (micros >> shift) as usize).min(BUCKETS - 1)
}

fn highest_in(bucket: usize) -> u64 {
    let shift = (bucket >> PRECISION).saturating_sub(1);
    (((bucket - (shift << PRECISION)) as u64 + 1) << shift) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_percentile_is_close_to_the_exact_one() {
        let mut dice = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (top, mut halves) = (1 << dice.u32(0..28), [Tally::default(), Tally::default()]);
            let mut times: Vec<_> = (0..dice.usize(1..500)).map(|_| Duration::from_micros(dice.u64(..top))).collect();
            times.iter().for_each(|&took| halves[dice.usize(..2)].add(&Outcome { took, ..Outcome::default() }));
            let [mut tally, other] = halves;
            tally.merge(&other);
            times.sort();
            let exact = times[(times.len() * 99).div_ceil(100) - 1];
            assert!((exact..=exact * 5 / 4).contains(&tally.p99()), "{exact:?}: {:?}", tally.p99());
            assert_eq!((tally.calls, tally.total()), (times.len() as u64, times.iter().sum()));
        }
    }
}
