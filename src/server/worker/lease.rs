//! pgpin's side of the lease: heartbeats, and giving up on a silent backend while the server still holds its locks.

use std::time::{Duration, Instant};

use super::host::Relay;
use crate::pool::BackendKey;
use crate::server::relay::Socket;
use crate::session::{Backend, Pins};

#[derive(Clone, Copy)]
pub struct Lease {
    /// When the connection was last known, or assumed, to work.
    confirmed_at: Instant,
    /// When bytes last came from the server.
    heard_at: Instant,
    /// Reads that the connection may have although its client is behind.
    read_credit: u8,
    credited_at: Instant,
    /// It may be writing notifications with its idle timer running.
    may_be_idle: bool,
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
        Self { confirmed_at: now, heard_at: now, read_credit: 0, credited_at: now, may_be_idle: false }
    }

    pub fn confirmed_at(&self) -> Instant {
        self.confirmed_at
    }

    #[inline]
    pub fn confirm(&mut self, at: Instant) {
        self.confirmed_at = self.confirmed_at.max(at);
    }

    /// Bytes have come that were not there at `before`. The lease counts from the earliest moment at which the server
    /// may have restarted its own timer: an answer that has ended may have been on its way for long.
    #[inline]
    pub fn hear(&mut self, core: &Backend, last_sent: Instant, before: Instant, lease: impl FnOnce() -> Duration) {
        self.heard_at = before;
        if (self.read_credit > 0 || self.may_be_idle) && !core.is_running() {
            (self.read_credit, self.may_be_idle) = (0, false);
        }
        let sent_at = match core.owed_heartbeats() {
            None => Some(before),
            Some(0) => Some(last_sent),
            Some(later) => last_sent.checked_sub(heartbeat_interval(lease()) * later as u32),
        };
        sent_at.into_iter().for_each(|at| self.confirm(at.min(before)));
    }

    /// The server has said at `at` that its idle timer has been running since `since`, whatever was assumed meanwhile.
    pub fn correct(&mut self, since: Instant, at: Instant) {
        if self.heard_at < at {
            self.confirmed_at = self.confirmed_at.min(since);
        }
    }

    /// The server's `tcp_user_timeout` also cuts a window that stays shut, so the window is opened now and then. Says
    /// whether that is due.
    pub fn grant_read_credit(&mut self, lease: Duration, now: Instant) -> bool {
        let is_due = now >= self.credited_at + heartbeat_interval(lease);
        if is_due {
            (self.read_credit, self.credited_at) = (self.read_credit.max(if self.may_be_idle { 16 } else { 2 }), now);
        }
        is_due
    }

    /// The backend has finished, so all that is left to read is on its way.
    pub fn grant_drain(&mut self) {
        self.read_credit = u8::MAX;
    }

    /// It may have, so both kernels' buffers must be emptied within half a lease.
    pub fn suspect_idle(&mut self) {
        self.may_be_idle = true;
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
        let (core, interval, limit) = (seen.core, heartbeat_interval(lease), lease * 2 / 3);
        // If the silence is the client's doing, only the kernel can say that the connection is lost.
        let is_excused = seen.is_held_up || !(core.owes_an_answer() || core.is_at_rest());
        if is_excused || (core.owes_an_answer() && now >= self.heard_at + interval) {
            let may_hold = is_excused
                || core.runs_in_implicit_transaction()
                || core.possible_pins().intersects(Pins::TRANSACTION | Pins::LOCK);
            if unanswered_for().is_some_and(|silence| silence >= if may_hold { limit - interval } else { lease }) {
                return Verdict::Lost;
            }
        }
        if is_excused {
            if seen.lateness >= limit && core.is_between_batches() {
                return Verdict::Lost;
            }
            self.confirm(now);
        }
        if now >= self.confirmed_at + limit {
            Verdict::Lost
        } else if now >= seen.last_sent + interval || (core.needs_flush() && now >= self.confirmed_at + interval) {
            Verdict::NeedsHeartbeat
        } else {
            Verdict::Kept
        }
    }
}

/// Whether a backend is not being read, as its client is behind with an answer. One that owes nothing is always read:
/// Postgres writes notifications with its idle timer running, and would never get to the heartbeats.
#[inline]
pub fn is_held_up(relay: &Relay, backend: BackendKey) -> bool {
    relay.client_of(backend).is_some_and(|(_, client)| client.socket.is_blocked())
        && relay.server(backend).is_some_and(|server| server.core().is_running())
}

fn heartbeat_interval(lease: Duration) -> Duration {
    lease / 6
}
