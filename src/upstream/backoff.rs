//! Keeps a pool from hammering a server that is down or full.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use crate::wire::PgError;

#[derive(Default)]
pub(super) struct Backoff {
    failures: u32,
    pause: Option<(Instant, PgError)>,
}

impl Backoff {
    /// During a pause, the error that began it.
    pub fn check(&self, now: Instant) -> Result<(), PgError> {
        self.pause.as_ref().filter(|(until, _)| now < *until).map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    /// Each pause is twice the last, within `pauses`. Attempts that fail together count once. The jitter keeps pools and
    /// instances out of step.
    pub fn fail(&mut self, now: Instant, error: &PgError, pauses: RangeInclusive<Duration>) {
        if self.check(now).is_ok() {
            let longest = pauses.start().saturating_mul(1 << self.failures.min(16)).min(*pauses.end());
            self.failures = self.failures.saturating_add(1);
            self.pause = Some((now + longest.mul_f64(rand::random_range(0.5..=1.0)), error.clone()));
        }
    }

    /// Ends the pause if its error is one that may no longer hold.
    pub fn forgive(&mut self, may_be_cured: impl Fn(&PgError) -> bool) {
        self.pause.take_if(|(_, error)| may_be_cured(error));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::errors::is_transient;
    use crate::wire::SqlState;

    const FIRST: Duration = Duration::from_millis(50);
    const LONGEST: Duration = Duration::from_secs(2);

    #[test]
    fn pauses_grow_up_to_a_limit() {
        let (mut backoff, mut now) = (Backoff::default(), Instant::now());
        let error = PgError::new(SqlState::UNABLE_TO_CONNECT, "down");
        for failures in 0..40 {
            backoff.fail(now, &error, FIRST..=LONGEST);
            backoff.fail(now, &error, FIRST..=LONGEST);
            backoff.forgive(|error| !is_transient(error));
            let longest = (FIRST * (1 << failures.min(10))).min(LONGEST);
            assert_eq!(backoff.check(now + longest / 3), Err(error.clone()));
            now += longest;
            assert_eq!(backoff.check(now), Ok(()));
        }
        backoff.fail(now, &PgError::new(SqlState::UNKNOWN_DATABASE, "not yet"), FIRST..=LONGEST);
        backoff.forgive(|error| !is_transient(error));
        assert_eq!(backoff.check(now), Ok(()));
    }
}
