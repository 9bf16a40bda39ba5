//! The statements that one worker has seen, and what each has cost.
//!
//! A statement is found by the shape that the lexer gave it, its pool and its application, all of them hashes that were
//! made before. Only the first of its kind is copied, and only a reader takes the literals out of that copy.

use std::cmp::Reverse;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::pins::Pins;
use super::rules::PoolName;
use super::settings::Settings;
use super::tally::{Outcome, Tally};
use crate::sql::{Normal, normalize};
use crate::wire::Params;

const CAPACITY: usize = 4096;
/// How many make way at once when the table is full.
const EVICTED: usize = CAPACITY / 8;
/// So many with the most time in all stay, however long ago they ran.
const PROTECTED: usize = CAPACITY / 2;
const MAX_TEXT_LEN: usize = 2048;
/// Time is recent until the end of the period after its own.
const PERIOD: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Queries {
    entries: HashMap<u64, Box<Entry>>,
    evicted: Tally,
    period_end: Option<Instant>,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub label: Arc<Label>,
    pub tally: Tally,
}

/// One kind of statement, from one application of one pool. A call that runs keeps it, so an eviction loses no call.
#[derive(Debug)]
pub struct Label {
    key: u64,
    pool: Arc<PoolName>,
    reported: Params,
    shape: u64,
    /// The start of the first such statement, literals included.
    text: Box<[u8]>,
    is_cut: bool,
    normal: OnceLock<Normal>,
    pins: AtomicU16,
}

impl Queries {
    /// Every entry, and the sum of those that have made way.
    pub fn read(&mut self, now: Instant) -> (Vec<Entry>, Tally) {
        self.keep_period(now);
        (self.entries.values().map(|entry| Entry::clone(entry)).collect(), self.evicted.clone())
    }

    #[inline]
    pub(super) fn label(&mut self, shape: u64, text: &[u8], settings: &Settings, pool: &Arc<PoolName>) -> Arc<Label> {
        let key = shape ^ pool.key() ^ u64::from(settings.application());
        if let Some(entry) = self.entries.get(&key) {
            return Arc::clone(&entry.label);
        }
        let label = Arc::new(Label {
            key,
            pool: Arc::clone(pool),
            reported: settings.reported().clone(),
            shape,
            text: text[..text.len().min(MAX_TEXT_LEN)].into(),
            is_cut: text.len() > MAX_TEXT_LEN,
            normal: OnceLock::new(),
            pins: AtomicU16::new(0),
        });
        self.insert(&label);
        label
    }

    #[inline]
    pub(super) fn add(&mut self, label: &Arc<Label>, outcome: &Outcome, now: Instant) {
        self.keep_period(now);
        match self.entries.get_mut(&label.key) {
            Some(entry) => entry.tally.add(outcome),
            None => self.insert(label).tally.add(outcome),
        }
    }

    /// The call that has just been added as an error is no call after all.
    pub(super) fn retract_error(&mut self, label: &Label) {
        if let Some(Entry { tally, .. }) = self.entries.get_mut(&label.key).map(|entry| &mut **entry) {
            (tally.calls, tally.errors) = (tally.calls.saturating_sub(1), tally.errors.saturating_sub(1));
        }
    }

    #[cold]
    fn insert(&mut self, label: &Arc<Label>) -> &mut Entry {
        if self.entries.len() >= CAPACITY {
            self.evict();
        }
        let entry = || Box::new(Entry { label: Arc::clone(label), tally: Tally::default() });
        self.entries.entry(label.key).or_insert_with(entry)
    }

    fn evict(&mut self) {
        let mut costs: Vec<_> =
            self.entries.iter().map(|(&key, it)| (it.tally.recent(), it.tally.total(), key)).collect();
        let (_, _, rest) = costs.select_nth_unstable_by_key(PROTECTED, |&(_, total, _)| Reverse(total));
        for (.., key) in &*rest.select_nth_unstable(EVICTED).0 {
            self.entries.remove(key).inspect(|entry| self.evicted.merge(&entry.tally));
        }
    }

    #[inline]
    fn keep_period(&mut self, now: Instant) {
        let end = *self.period_end.get_or_insert_with(|| now + PERIOD);
        if now >= end {
            self.start_periods(if now < end + PERIOD { 1 } else { 2 });
            self.period_end = Some(if now < end + PERIOD { end } else { now } + PERIOD);
        }
    }

    #[cold]
    fn start_periods(&mut self, count: usize) {
        for tally in self.entries.values_mut().map(|entry| &mut entry.tally).chain([&mut self.evicted]) {
            (0..count).for_each(|_| tally.start_period());
        }
    }
}

impl Label {
    pub fn pool(&self) -> &PoolName {
        &self.pool
    }

    pub fn application(&self) -> &[u8] {
        self.reported.get("application_name").unwrap_or_default()
    }

    /// Without literals.
    pub fn statement(&self) -> &str {
        &self.normal().text
    }

    /// The same for statements that are to be shown as one.
    pub fn group(&self) -> u64 {
        self.normal().hash
    }

    /// The session state that its calls have been seen to leave.
    pub fn pins(&self) -> Pins {
        Pins::from_bits_truncate(self.pins.load(Relaxed))
    }

    /// The start of the first such statement, literals included.
    pub(super) fn sample(&self) -> &[u8] {
        &self.text
    }

    pub(super) fn note_pins(&self, pins: Pins) {
        if !self.pins().contains(pins) {
            self.pins.fetch_or(pins.bits(), Relaxed);
        }
    }

    fn normal(&self) -> &Normal {
        self.normal.get_or_init(|| {
            let mut normal = normalize(&self.text);
            // Two long statements may differ only in what was not kept.
            if self.is_cut && !normal.ends_in_list {
                normal.hash = self.shape;
            }
            if self.is_cut && !normal.text.ends_with("...") {
                normal.text += "...";
            }
            normal
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(queries: &mut Queries, shape: u64, millis: u64, now: Instant) {
        let settings = Settings::new(&Params::default(), Params::default());
        let label = queries.label(shape, b"", &settings, &Arc::default());
        queries.add(&label, &Outcome { took: Duration::from_millis(millis), ..Outcome::default() }, now);
    }

    #[test]
    fn a_full_table_keeps_the_costliest_and_the_recent_and_loses_no_call() {
        let (mut queries, start) = (Queries::default(), Instant::now());
        (0..CAPACITY as u64).for_each(|shape| run(&mut queries, shape, 1000 + shape, start));
        let (newcomer, later) = (1 << 40, start + 3 * PERIOD);
        run(&mut queries, newcomer, 5, later);
        (1..=3 * CAPACITY as u64).for_each(|shape| run(&mut queries, newcomer + shape, 1, later));

        let (entries, evicted) = queries.read(later + PERIOD);
        let find = |shape| entries.iter().find(|entry| entry.label.shape == shape).map(|entry| entry.tally.recent());
        assert!(entries.len() <= CAPACITY);
        let expected = [None, Some(Duration::ZERO), Some(Duration::from_millis(5))];
        assert_eq!([0, CAPACITY as u64 - 1, newcomer].map(find), expected);
        let calls = entries.iter().map(|entry| entry.tally.calls).sum::<u64>();
        assert_eq!(calls + evicted.calls, 4 * CAPACITY as u64 + 1);
    }
}
