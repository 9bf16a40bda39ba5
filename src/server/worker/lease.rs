//! pgpin's side of the lease: heartbeats, and giving up on a silent backend while the server still holds its locks.

use std::time::{Duration, Instant};

use crate::session::Backend;

#[derive(Clone, Copy)]
pub struct Lease {
    /// When the connection was last known to work.
    confirmed_at: Instant,
    /// Reads that the connection may have although its client is behind.
    read_credit: u8,
}

/// What is known of a connection at a tick.
pub struct Observation<'a> {
    pub core: &'a Backend,
    pub last_sent: Instant,
    /// Its client is behind with its reading, so it is not being read.
    pub is_held_up: bool,
    /// How late the tick is.
    pub lateness: Duration,
}

#[derive(PartialEq, Eq)]
pub enum Verdict {
    Kept,
    NeedsHeartbeat,
    Lost,
}

impl Lease {
    pub fn new(now: Instant) -> Self {
        Self { confirmed_at: now, read_credit: 0 }
    }

    pub fn confirmed_at(&self) -> Instant {
        self.confirmed_at
    }

    #[inline]
    pub fn confirm(&mut self, at: Instant) {
        self.confirmed_at = self.confirmed_at.max(at);
    }

    /// The server's `tcp_user_timeout` also cuts a window that stays shut, so the window is opened now and then.
    pub fn grant_read_credit(&mut self) {
        self.read_credit = 2;
    }

    pub fn take_read_credit(&mut self) -> bool {
        self.read_credit.checked_sub(1).map(|left| self.read_credit = left).is_some()
    }

    /// `unanswered_for` asks the kernel for how long the server's host has not acknowledged what it was sent.
    pub fn check(
        &mut self,
        lease: Duration,
        seen: &Observation<'_>,
        unanswered_for: impl FnOnce() -> Option<Duration>,
        now: Instant,
    ) -> Verdict {
        let (interval, limit) = (lease / 6, lease * 2 / 3);
        if seen.is_held_up || !(seen.core.owes_an_answer() || seen.core.is_at_rest()) {
            // The silence is the client's doing, so only the kernel can say that the connection is lost.
            let is_lost = unanswered_for().is_some_and(|silence| silence + interval >= limit);
            let has_missed_heartbeats = seen.lateness >= limit && seen.core.is_between_batches();
            if is_lost || has_missed_heartbeats {
                return Verdict::Lost;
            }
            self.confirm(now);
        }
        if now >= self.confirmed_at + limit {
            Verdict::Lost
        } else if now >= seen.last_sent + interval {
            Verdict::NeedsHeartbeat
        } else {
            Verdict::Kept
        }
    }
}
