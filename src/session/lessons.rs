//! What a pool has learnt of its application's habits, by the shapes of its statements.
//!
//! The tables have a fixed size and take no lock. Shapes that collide share a slot, which costs only speed, or one
//! clear error that corrects the slot.

use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI8, AtomicU8, AtomicU64};
use std::time::Duration;

use foldhash::quality::FixedState;

use crate::sql::CustomNames;

const SLOTS: usize = 4096;

/// An opening is trusted once it has been followed by a setting, or this many times by nothing that observes a mark.
const TRUSTED: i8 = 4;
const DISTRUSTED: i8 = -1;
/// After a refusal, this many transactions that begin alike get clean backends, so that the retry is among them.
const CLEAN_STARTS: i8 = 8;

/// A statement no longer makes its backend linger once no read has followed it this many times: at first, and after a
/// read did.
const FIRST_PATIENCE: i8 = 3;
const PATIENCE_AFTER_READ: i8 = i8::MAX;

/// The linger behind a statement that is not known yet, and how often it halves while the pool's reads never come.
const FIRST_LINGER: Duration = Duration::from_millis(50);
const MAX_HALVINGS: u8 = 3;
const MISSES_PER_HALVING: u8 = 16;

#[derive(Debug, Default)]
pub(super) struct Lessons {
    has_marks: AtomicBool,
    /// A Bloom filter of the custom settings that clients' statements have observed.
    observed: [AtomicU64; 16],
    openings: Table,
    /// Counts up from zero as reads fail to follow, and is negative after one did.
    sequence_misses: Table,
    misses_in_a_row: AtomicU8,
}

/// What a transaction's first statement says of the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Opening {
    Unknown,
    /// Transactions that begin so make their settings before they read them, or read none.
    Trusted,
    /// One of them went on to observe a mark.
    Distrusted,
    /// One of them was lately refused. Its retry may change its path again, so no compiled types can be trusted.
    Refused,
}

/// How a transaction went on, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sequel {
    Indifferent,
    Defined,
    Observed,
    Refused,
}

#[derive(Debug, Default)]
struct Table(OnceLock<Box<[AtomicI8]>>);

impl Table {
    fn get(&self, shape: u32) -> i8 {
        self.0.get().map_or(0, |slots| slots[shape as usize % SLOTS].load(Relaxed))
    }

    fn update(&self, shape: u32, change: impl Fn(i8) -> i8) {
        let slot = &self.0.get_or_init(|| (0..SLOTS).map(|_| AtomicI8::new(0)).collect())[shape as usize % SLOTS];
        _ = slot.fetch_update(Relaxed, Relaxed, |old| Some(change(old)).filter(|&new| new != old));
    }
}

impl Lessons {
    /// Whether any backend of the pool has ever had a mark. Until then there is nothing to learn about openings.
    pub fn has_marks(&self) -> bool {
        self.has_marks.load(Relaxed)
    }

    pub fn note_mark(&self) {
        self.has_marks.store(true, Relaxed);
    }

    pub fn note_observed(&self, names: &CustomNames) {
        let wildcard = names.any.then_some(&b""[..]);
        for name in names.names.iter().map(|name| &**name).chain(wildcard).filter(|name| !self.has_bit(name)) {
            let (word, bit) = self.bit(name);
            word.fetch_or(bit, Relaxed);
        }
    }

    pub fn is_observed(&self, name: &[u8]) -> bool {
        self.has_bit(name) || self.has_bit(b"")
    }

    pub fn opening(&self, shape: u32) -> Opening {
        match self.openings.get(shape) {
            ..DISTRUSTED => Opening::Refused,
            DISTRUSTED => Opening::Distrusted,
            TRUSTED => Opening::Trusted,
            _ => Opening::Unknown,
        }
    }

    pub fn learn_opening(&self, shape: u32, sequel: Sequel) {
        self.openings.update(shape, |old| match (old, sequel) {
            (_, Sequel::Refused) => DISTRUSTED - CLEAN_STARTS,
            (..DISTRUSTED, _) => old + 1,
            (DISTRUSTED, _) | (_, Sequel::Observed) => DISTRUSTED,
            (_, Sequel::Defined) => TRUSTED,
            (_, Sequel::Indifferent) => (old + 1).min(TRUSTED),
        });
    }

    /// Whether statements of this shape, which may make this custom setting, have always left it with a value.
    pub fn setter(&self, shape: u32, name: &[u8]) -> Opening {
        self.opening(FixedState::default().hash_one((shape, name)) as u32)
    }

    pub fn learn_setter(&self, shape: u32, name: &[u8], has_value: bool) {
        let sequel = if has_value { Sequel::Defined } else { Sequel::Observed };
        self.learn_opening(FixedState::default().hash_one((shape, name)) as u32, sequel);
    }

    /// How long to wait for a `lastval` or a `currval` after a statement of this shape, if one may come at all.
    pub fn linger(&self, shape: u32) -> Option<Duration> {
        let misses = self.sequence_misses.get(shape);
        let halvings = if misses < 0 { 0 } else { self.misses_in_a_row.load(Relaxed) / MISSES_PER_HALVING };
        (misses < FIRST_PATIENCE).then(|| FIRST_LINGER / (1 << halvings))
    }

    pub fn learn_linger(&self, shape: u32, was_read: bool) {
        self.sequence_misses.update(shape, |old| if was_read { -PATIENCE_AFTER_READ } else { old.saturating_add(1) });
        let misses = if was_read { 0 } else { self.misses_in_a_row.load(Relaxed) + 1 };
        self.misses_in_a_row.store(misses.min(MAX_HALVINGS * MISSES_PER_HALVING), Relaxed);
    }

    fn has_bit(&self, name: &[u8]) -> bool {
        let (word, bit) = self.bit(name);
        word.load(Relaxed) & bit != 0
    }

    fn bit(&self, name: &[u8]) -> (&AtomicU64, u64) {
        let hash = FixedState::default().hash_one(name);
        (&self.observed[(hash >> 6) as usize % self.observed.len()], 1 << (hash % 64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_opening_that_was_once_followed_by_an_observation_is_never_trusted_again() {
        let lessons = Lessons::default();
        lessons.learn_opening(7, Sequel::Defined);
        assert_eq!((lessons.opening(7), lessons.opening(8)), (Opening::Trusted, Opening::Unknown));
        lessons.learn_opening(7, Sequel::Observed);
        lessons.learn_opening(7, Sequel::Defined);
        assert_eq!(lessons.opening(7), Opening::Distrusted);
    }

    #[test]
    fn a_statement_lingers_until_reads_have_failed_to_follow_it_and_again_once_one_has() {
        let lessons = Lessons::default();
        for _ in 0..FIRST_PATIENCE {
            assert_eq!(lessons.linger(1), Some(FIRST_LINGER));
            lessons.learn_linger(1, false);
        }
        assert_eq!((lessons.linger(1), lessons.linger(2)), (None, Some(FIRST_LINGER)));
        lessons.learn_linger(1, true);
        (0..100).for_each(|_| lessons.learn_linger(1, false));
        assert_eq!((lessons.linger(1), lessons.linger(2)), (Some(FIRST_LINGER), Some(FIRST_LINGER / 8)));
    }
}
