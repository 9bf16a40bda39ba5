//! What each shape of read has cost so far. One that is fast and small may ride in a convoy.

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
pub struct Shapes(Vec<Record>);

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    shape: u32,
    score: u8,
    /// What it costs the server. It falls faster than it rises, as a slow answer may have been read late.
    micros: u16,
}

impl Shapes {
    /// What a statement of this shape costs the server, if it may ride.
    #[inline]
    pub fn cost(&self, shape: u32) -> Option<Duration> {
        let record = self.0.get(shape as usize % SLOTS).filter(|it| it.shape == shape && it.score >= RIDES_FROM)?;
        Some(Duration::from_micros(record.micros.into()))
    }

    /// A statement of this shape is overdue. None rides until another has been fast.
    pub fn suspend(&mut self, shape: u32) {
        if let Some(record) = self.0.get_mut(shape as usize % SLOTS).filter(|record| record.shape == shape) {
            record.score = record.score.min(RIDES_FROM - 1);
        }
    }

    /// `time` is how long the server took, without the link's round trip.
    #[inline]
    pub fn record(&mut self, shape: u32, time: Duration, bytes: usize) {
        let micros = time.min(FAST).as_micros() as u16;
        self.0.resize(SLOTS, Record::default());
        let record = &mut self.0[shape as usize % SLOTS];
        if record.shape != shape {
            *record = Record { shape, micros, score: 0 };
        }
        record.micros = match micros.checked_sub(record.micros) {
            Some(more) => record.micros + more.div_ceil(32),
            None => record.micros - (record.micros - micros) / 4,
        };
        record.score = if bytes > SMALL || time > 50 * FAST {
            0
        } else if time > FAST {
            record.score.saturating_sub(SLOW_PENALTY)
        } else {
            MAX_SCORE.min(record.score + 1)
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
            assert_eq!(shapes.cost(7), None);
            shapes.record(7, FAST, SMALL);
        }
        assert_eq!((shapes.cost(7), shapes.cost(7 + SLOTS as u32)), (Some(FAST), None));
        shapes.record(7, Duration::ZERO, SMALL + 1);
        assert_eq!(shapes.cost(7), None);
    }
}
