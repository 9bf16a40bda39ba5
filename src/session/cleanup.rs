//! What happens when a client vanishes, at any byte of any exchange.
//!
//! 1. What it left half-sent is made to fail: a Sync alone would commit an unfinished implicit transaction.
//! 2. What still runs is cancelled, until the backend owes nothing. If writes are pipelined behind it, the backend is
//!    ended instead.
//! 3. One Query rolls back, releases the locks, and resets whatever else the client touched.
//! 4. The backend is reused only if that succeeds and leaves it idle.

use super::backend::{Batch, Withheld};
use super::owed::{Audience, Note};
use super::settings::{TAINT, after_reset};
use super::{Backend, Pins, Rules};
use crate::sql::Effects;
use crate::wire::backend::Status;
use crate::wire::{frontend, put_frame, put_str};

/// The most that is sent to fill up a message that the client left unfinished. Past it, the backend is closed.
const MAX_PADDING: usize = 128 << 20;

/// The statements that undo each pin, beside `ROLLBACK` and `pg_advisory_unlock_all`.
const RESETS: [(Pins, &str); 5] = [
    // `RESET ALL` leaves the roles alone.
    (Pins::SETTING, "RESET ALL; RESET SESSION AUTHORIZATION; RESET ROLE;"),
    (Pins::CURSOR, "CLOSE ALL;"),
    (Pins::LISTEN, "UNLISTEN *;"),
    (Pins::TEMP, "DISCARD TEMP;"),
    (Pins::PREPARED, "DEALLOCATE ALL;"),
];

/// How far a cleanup has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cleanup {
    /// The client's statement may still be running, and should be cancelled.
    Running,
    /// Call again when the backend has answered, or has taken what it was sent.
    Waiting,
    /// The backend holds nothing, and can go to another client.
    Done,
    /// The backend must be closed.
    Failed,
}

impl Backend {
    /// Takes the next step in cleaning up after a client that has left. Call it only when `out` is empty and no
    /// cancel is on its way, as one could hit the cleanup itself.
    pub fn clean(&mut self, out: &mut Vec<u8>, rules: &Rules) -> Cleanup {
        self.withheld = Withheld::No;
        if self.spoiled || self.unsent > MAX_PADDING || self.tenancy.holdings.lasting.contains(Pins::OPAQUE) {
            return Cleanup::Failed;
        }
        if self.unsent > 0 {
            // Only a Bind or copy data is ever half-sent. Neither commits anything before the failure that follows.
            let padding = self.unsent.min(256 << 10);
            out.resize(out.len() + padding, 0);
            self.unsent -= padding;
            return Cleanup::Waiting;
        }
        if std::mem::take(&mut self.copying) {
            put_frame(out, frontend::COPY_FAIL, |body| put_str(body, b"pgpin: the client has gone"));
            self.barrier = false;
        }
        // A `COPY` that has yet to start would take the failure for a breach of protocol.
        let may_copy = self.barrier && self.flight.effects.contains(Effects::COPY_IN);
        if self.batch != Batch::Closed && !may_copy {
            if self.batch == Batch::Open {
                self.put_failure(out, None);
            }
            self.put_sync(out, Audience::Private);
        }
        if !self.owed.is_empty() {
            return if self.is_running() { Cleanup::Running } else { Cleanup::Waiting };
        }

        let mut pins = self.possible_pins() - Pins::SESSION;
        if self.tenancy.guard.touched {
            pins |= Pins::SETTING;
        }
        let undefer = self.undefer_sql(rules);
        self.vacate();
        if pins.is_empty() {
            return Cleanup::Done;
        }
        self.put_reset(pins, undefer, out, rules);
        Cleanup::Waiting
    }

    /// Whether a cancel would let a later request commit without the one before it, such as a write without its lock.
    pub fn has_pipelined_writes(&self) -> bool {
        let mut ends = self.owed.iter().filter(|owed| owed.audience == Audience::Client && owed.ends_with_ready());
        self.flight.may_commit && ends.nth(1).is_some()
    }

    fn put_reset(&mut self, pins: Pins, undefer: &str, out: &mut Vec<u8>, rules: &Rules) {
        let mut sql = String::from(if self.status == Status::Idle { "" } else { "ROLLBACK;" });
        if !self.pooled {
            sql.push_str(undefer);
            sql.extend(RESETS.iter().filter(|(pin, _)| pins.contains(*pin)).map(|(_, reset)| *reset));
            sql.push_str("SELECT pg_catalog.pg_advisory_unlock_all()");
            if pins.contains(Pins::SETTING) {
                self.settings = after_reset(rules).merged(&self.settings.filtered(|name| name == TAINT));
            }
        }
        self.put_private_query(out, sql.as_bytes(), Note::Vital);
    }
}
