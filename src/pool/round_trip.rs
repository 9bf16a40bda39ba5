//! What the link to the server costs, so that it is not taken for the server's own time, nor the other way round.
//!
//! A bare Sync of pgpin's measures it. Clients' statements only ever lower the estimate, as all of them may be slow.
//! While the processors are busy, even a Sync waits for one. What it usually takes is not a statement's own time either.

use std::time::{Duration, Instant};

use super::keys::BackendKey;

const PING_INTERVAL: Duration = Duration::from_millis(100);
/// The most of an answer's time that is put down to the wait for a processor.
const MAX_DELAY: Duration = Duration::from_millis(8);

#[derive(Default)]
pub struct RoundTrip {
    estimate: Duration,
    /// The mean of the samples.
    usual: Duration,
    /// The latest measurements, newest first. The least counts, as any may have waited for a processor.
    samples: [Option<Duration>; 8],
    /// When the last ping was sent, and on which backend if it has yet to be answered.
    ping: Option<(Instant, Option<BackendKey>)>,
}

impl RoundTrip {
    /// Zero until it has been measured.
    #[inline]
    pub fn get(&self) -> Duration {
        self.estimate
    }

    /// Says whether to ping now, on this backend, which owes nothing.
    #[inline]
    pub fn start_ping(&mut self, backend: BackendKey, now: Instant) -> bool {
        // One that is out is given longer, as the link may be slower than the interval.
        let wait = |out: Option<BackendKey>| if out.is_some() { 10 * PING_INTERVAL } else { PING_INTERVAL };
        let is_due = self.ping.is_none_or(|(sent, out)| now >= sent + wait(out));
        if is_due {
            self.ping = Some((now, Some(backend)));
        }
        is_due
    }

    /// Something has come from a backend.
    #[inline]
    pub fn note_reply(&mut self, backend: BackendKey, now: Instant) {
        if let Some((sent, out)) = &mut self.ping
            && out.take_if(|out| *out == backend).is_some()
        {
            self.samples.rotate_right(1);
            self.samples[0] = Some(now.saturating_duration_since(*sent));
            let samples = self.samples.into_iter().flatten();
            self.estimate = samples.clone().min().unwrap_or_default();
            let bounded = samples.clone().map(|sample| sample.min(self.estimate + MAX_DELAY));
            self.usual = bounded.sum::<Duration>() / samples.count() as u32;
        }
    }

    /// How much of the time that an answer took was the statement's own.
    #[inline]
    pub fn server_time(&mut self, took: Duration) -> Duration {
        self.estimate = self.estimate.min(took);
        took.saturating_sub(self.usual.min(self.estimate + MAX_DELAY))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steadily_slow_answers_are_not_taken_for_a_slow_link() {
        let (mut link, backend, start) = (RoundTrip::default(), BackendKey::default(), Instant::now());
        let millis = Duration::from_millis;
        assert_eq!(link.server_time(millis(20)), millis(20));
        assert!(link.start_ping(backend, start) && !link.start_ping(backend, start));
        [1, 20].into_iter().for_each(|after| link.note_reply(backend, start + millis(after)));
        assert!((0..100).all(|_| link.server_time(millis(20)) == millis(19)));
    }

    #[test]
    fn the_wait_for_a_processor_is_not_taken_for_a_slow_statement() {
        let (mut link, backend, start) = (RoundTrip::default(), BackendKey::default(), Instant::now());
        let millis = Duration::from_millis;
        for (round, took) in (0..).zip([1, 3, 3, 1000]) {
            let sent = start + round * PING_INTERVAL;
            assert!(link.start_ping(backend, sent));
            link.note_reply(backend, sent + millis(took));
        }
        assert_eq!([4, 20].map(|took| link.server_time(millis(took))), [0, 16].map(millis));
        assert_eq!(link.get(), millis(1));
    }
}
