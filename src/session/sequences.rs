//! `lastval()` and `currval()`: a client's own value or an error, never another client's.
//!
//! Sequence state can be neither read without an error nor restored, and pinning on every `INSERT` would share nothing.
//! So a backend lingers with its client after a statement that may call `nextval`, and its sequence state is discarded
//! before it serves any other client, or the same client after that has advanced a sequence elsewhere.

use std::time::{Duration, Instant};

use super::{Backend, Session};
use crate::sql::Effects;

/// The linger of a new client, and the least to which it shrinks if it only ever keeps others waiting.
const LINGER: (u16, u16) = (50, 2);
/// The same for a client that has been seen to read sequence state.
const READER_LINGER: (u16, u16) = (1000, 50);
/// How long a backend stays once the value has been read, in case it is read again.
const AFTER_READ: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Sequences {
    /// Names the sequence state that this client made last; zero for none.
    token: u64,
    linger_ms: u16,
    reads: bool,
}

impl Default for Sequences {
    fn default() -> Self {
        Self { token: 0, linger_ms: LINGER.0, reads: false }
    }
}

impl Session {
    /// Its linger has run out unused while another client waited.
    pub fn shorten_linger(&mut self) {
        let floor = if self.sequences.reads { READER_LINGER.1 } else { LINGER.1 };
        self.sequences.linger_ms = (self.sequences.linger_ms / 2).max(floor);
    }

    /// A statement goes to a transaction pooler. If it advances a sequence, what `session_url` remembers is outdated.
    pub(super) fn note_pooled_sequences(&mut self, effects: Effects) {
        if effects.contains(Effects::NEXTVAL) {
            self.sequences.token = 0;
        }
    }

    pub fn reads_sequences(&self) -> bool {
        self.sequences.reads
    }
}

impl Backend {
    /// Whether this is where the client last advanced a sequence.
    pub fn has_sequences_of(&self, session: &Session) -> bool {
        self.sequences != 0 && self.sequences == session.sequences.token
    }

    pub(super) fn has_foreign_sequences(&self, session: &Session) -> bool {
        self.sequences != 0 && self.sequences != session.sequences.token
    }

    /// A statement with these effects is being sent. `expected` are those that are not mere suspicion.
    pub(super) fn note_sequences(&mut self, session: &mut Session, effects: Effects, expected: Effects, now: Instant) {
        if expected.contains(Effects::LASTVAL) {
            session.sequences.reads = true;
            session.sequences.linger_ms = READER_LINGER.0;
            self.tenancy.advanced = false;
            self.tenancy.linger = self.tenancy.linger.map(|_| now + AFTER_READ);
        }
        if effects.contains(Effects::NEXTVAL) && !self.has_sequences_of(session) {
            self.sequences = rand::random::<u64>() | 1;
            session.sequences.token = self.sequences;
        }
        self.tenancy.advanced |= expected.contains(Effects::NEXTVAL);
    }

    /// A transaction has ended.
    pub(super) fn linger_for_sequences(&mut self, session: &Session, now: Instant) {
        if std::mem::take(&mut self.tenancy.advanced) {
            self.tenancy.linger = Some(now + Duration::from_millis(session.sequences.linger_ms.into()));
        }
    }
}
