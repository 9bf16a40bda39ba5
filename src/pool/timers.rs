//! All of a scheduler's deadlines.
//!
//! A timer only says that its owner should be looked at again, and the owner then sets the next one. So a timer that
//! fires early does no harm, none is ever cancelled, and a statement that moves a deadline later costs one comparison.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use foldhash::HashMap;

use super::keys::{BackendKey, PoolKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timer {
    /// For everything that need not be punctual.
    Tick,
    Pool(PoolKey),
    Backend(BackendKey),
}

#[derive(Default)]
pub struct Timers {
    armed: HashMap<Timer, Instant>,
    heap: BinaryHeap<Reverse<(Instant, Timer)>>,
}

impl Timers {
    /// Has a timer fire no later than then.
    #[inline]
    pub fn set(&mut self, timer: Timer, at: Instant) {
        if self.armed.get(&timer).is_none_or(|&armed| at < armed) {
            self.armed.insert(timer, at);
            self.heap.push(Reverse((at, timer)));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.heap.peek().map(|Reverse((at, _))| *at)
    }

    /// A timer that has run out, with its deadline.
    pub fn pop(&mut self, now: Instant) -> Option<(Timer, Instant)> {
        while self.next_deadline()? <= now {
            let Reverse((at, timer)) = self.heap.pop()?;
            if self.armed.get(&timer) == Some(&at) {
                self.armed.remove(&timer);
                return Some((timer, at));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_timer_fires_once_at_its_earliest_deadline() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut timers = Timers::default();
        [20, 10, 30].into_iter().for_each(|millis| timers.set(Timer::Tick, at(millis)));
        assert_eq!((timers.next_deadline(), timers.pop(at(9))), (Some(at(10)), None));
        assert_eq!((timers.pop(at(40)), timers.pop(at(40))), (Some((Timer::Tick, at(10))), None));
    }
}
