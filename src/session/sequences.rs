//! `lastval()` and `currval()`: a client's own value or an error, never another client's.
//!
//! Sequence state can be neither read without an error nor restored, and pinning on every `INSERT` would share nothing.
//! So a backend lingers with its client after a statement that a read is likely to follow, and state that may be
//! another's is discarded before a read. A discard also loses the values that a sequence with `CACHE` has set aside, so
//! a backend that has some is spared it unless a read is expected.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lessons::Lessons;
use crate::sql::Effects;

/// The linger of a client that has read sequence state, in milliseconds, and the least to which that shrinks if it only
/// ever keeps others waiting.
const READER_LINGER: (u16, u16) = (1000, 50);
/// How long a backend stays once the value has been read, in case it is read again.
pub(super) const AFTER_READ: Duration = Duration::from_millis(10);

/// One client's use of sequences.
#[derive(Debug, Default)]
pub(super) struct SequenceUse {
    /// Names the sequence state that this client made last; zero for none.
    token: u64,
    /// The shape of the statement that made it.
    shape: u32,
    /// Zero unless the client has read sequence state.
    linger_ms: u16,
}

impl SequenceUse {
    pub fn reads(&self) -> bool {
        self.linger_ms != 0
    }

    pub fn note_read(&mut self) {
        self.linger_ms = READER_LINGER.0;
    }

    /// Its linger has run out unused while another client waited.
    pub fn shorten_linger(&mut self) {
        if self.reads() {
            self.linger_ms = (self.linger_ms / 2).max(READER_LINGER.1);
        }
    }

    /// No backend's sequence state is its own any more: it has discarded that, or advanced a sequence elsewhere.
    pub fn disown(&mut self) {
        self.token = 0;
    }

    fn linger(&self, shape: u32, lessons: &Lessons) -> Option<Duration> {
        if self.reads() { Some(Duration::from_millis(self.linger_ms.into())) } else { lessons.linger(shape) }
    }
}

/// The sequence state of one backend.
#[derive(Debug, Default)]
pub(super) struct Sequences {
    owner: Owner,
    has_cached_values: bool,
    /// The linger that begins when the transaction ends.
    pending: Option<Duration>,
    /// The statement behind which a read is awaited for no other reason than that one might come.
    trial: Option<(u32, Arc<Lessons>)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Owner {
    #[default]
    Nobody,
    Client(u64),
    /// Several clients, or one whose statement was not seen to advance a sequence.
    Unknown,
}

impl Sequences {
    /// Whether this is where the client last advanced a sequence.
    pub fn is_of(&self, client: &SequenceUse) -> bool {
        self.owner == Owner::Client(client.token)
    }

    pub fn is_foreign(&self, client: &SequenceUse) -> bool {
        self.owner != Owner::Nobody && !self.is_of(client)
    }

    /// Whether to discard the state before a statement with these effects. If so, it counts as discarded.
    pub fn must_discard(&mut self, client: &SequenceUse, effects: Effects, shape: u32, lessons: &Lessons) -> bool {
        if !self.is_foreign(client) {
            return false;
        }
        let must = effects.contains(Effects::LASTVAL)
            || match self.has_cached_values {
                true => effects.contains(Effects::NEXTVAL) && client.linger(shape, lessons).is_some(),
                false => effects.contains(Effects::NEXTVAL),
            };
        if must {
            self.discard();
        }
        must
    }

    /// A statement is being sent that may have `effects`, of which `expected` are more than mere suspicion.
    pub fn note(
        &mut self,
        client: &mut SequenceUse,
        effects: Effects,
        expected: Effects,
        shape: u32,
        lessons: &Arc<Lessons>,
    ) {
        if expected.contains(Effects::LASTVAL) {
            if client.token != 0 && !expected.contains(Effects::NEXTVAL) {
                lessons.learn_linger(client.shape, true);
            }
            client.note_read();
            (self.pending, self.trial) = (None, None);
        }
        if effects.contains(Effects::NEXTVAL) && !self.is_of(client) {
            client.token = rand::random::<u64>() | 1;
            self.owner = if self.owner == Owner::Nobody { Owner::Client(client.token) } else { Owner::Unknown };
        } else if effects.contains(Effects::IMPURE) && !self.is_of(client) {
            // A default or a trigger that the catalog has yet to see may advance one.
            self.owner = Owner::Unknown;
        }
        if expected.contains(Effects::NEXTVAL) {
            self.end_trial();
            client.shape = shape;
            self.pending = client.linger(shape, lessons);
            self.trial = (self.pending.is_some() && !client.reads()).then(|| (shape, Arc::clone(lessons)));
        }
    }

    pub fn note_cached_values(&mut self) {
        self.has_cached_values = true;
    }

    /// A transaction has ended. Returns until when the backend should stay with its client.
    pub fn end_transaction(&mut self, now: Instant) -> Option<Instant> {
        self.pending.take().map(|linger| now + linger)
    }

    /// No read can follow the client's last statement any more.
    pub fn end_trial(&mut self) {
        self.pending = None;
        if let Some((shape, lessons)) = self.trial.take() {
            lessons.learn_linger(shape, false);
        }
    }

    pub fn discard(&mut self) {
        (self.owner, self.has_cached_values) = (Owner::Nobody, false);
    }

    /// A discard that was sent may not have run.
    pub fn forget(&mut self) {
        self.owner = Owner::Unknown;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INSERT: Effects = Effects::NEXTVAL.union(Effects::IMPURE);

    /// Returns whether the state was discarded first.
    fn run(backend: &mut Sequences, client: &mut SequenceUse, effects: Effects, lessons: &Arc<Lessons>) -> bool {
        let discards = backend.must_discard(client, effects, 1, lessons);
        backend.note(client, effects, effects, 1, lessons);
        discards
    }

    #[test]
    fn a_read_finds_the_clients_own_state_or_none() {
        let (mut backend, lessons) = (Sequences::default(), Arc::default());
        let [mut first, mut second] = <[SequenceUse; 2]>::default();
        assert!(!run(&mut backend, &mut first, INSERT, &lessons));
        assert!(!run(&mut backend, &mut second, Effects::empty(), &lessons));
        assert!(!run(&mut backend, &mut first, Effects::LASTVAL, &lessons));
        assert!(!run(&mut backend, &mut second, Effects::IMPURE, &lessons));
        assert!(run(&mut backend, &mut first, Effects::LASTVAL, &lessons));
    }

    #[test]
    fn cached_values_are_kept_once_no_read_is_expected() {
        let (mut backend, lessons) = (Sequences::default(), Arc::default());
        let mut insert = || {
            let discards = run(&mut backend, &mut SequenceUse::default(), INSERT, &lessons);
            backend.note_cached_values();
            backend.end_trial();
            discards
        };
        assert_eq!([(); 5].map(|()| insert()), [false, true, true, false, false]);
    }
}
