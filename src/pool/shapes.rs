//! Which shapes of statement have been fast and small so far, and so may ride in a convoy.

use std::time::Duration;

const SLOTS: usize = 1024;

/// An answer within these counts for a shape.
const FAST: Duration = Duration::from_millis(2);
const SMALL: usize = 8 << 10;

/// A shape rides from this score. A slow answer may be the machine's fault, so it costs less than a large one.
const RIDES_FROM: u8 = 8;
const MAX_SCORE: u8 = 64;
const SLOW_PENALTY: u8 = 4;

/// A table of fixed size, in which a new shape takes the place of an old one. It is allocated on first use.
#[derive(Debug, Default)]
pub struct Shapes(Vec<(u32, u8)>);

impl Shapes {
    #[inline]
    pub fn may_ride(&self, shape: u32) -> bool {
        self.0.get(shape as usize % SLOTS).is_some_and(|&(known, score)| known == shape && score >= RIDES_FROM)
    }

    /// `time` is how long the server took, without the link's round trip.
    #[inline]
    pub fn record(&mut self, shape: u32, time: Duration, bytes: usize) {
        self.0.resize(SLOTS, (0, 0));
        let (known, score) = &mut self.0[shape as usize % SLOTS];
        if *known != shape {
            (*known, *score) = (shape, 0);
        }
        *score = if bytes > SMALL || time > 50 * FAST {
            0
        } else if time > FAST {
            score.saturating_sub(SLOW_PENALTY)
        } else {
            MAX_SCORE.min(*score + 1)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_earns_its_ride_and_loses_it() {
        let mut shapes = Shapes::default();
        for _ in 0..RIDES_FROM {
            assert!(!shapes.may_ride(7));
            shapes.record(7, FAST, SMALL);
        }
        assert!(shapes.may_ride(7) && !shapes.may_ride(7 + SLOTS as u32));
        shapes.record(7, Duration::ZERO, SMALL + 1);
        assert!(!shapes.may_ride(7));
    }
}
