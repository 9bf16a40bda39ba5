//! Why a session is pinned to its backend.
//!
//! The text of a statement only raises suspicion; Postgres is the judge. Each kind of state is therefore absent, held,
//! or in doubt until a state check settles it. Whatever is held or in doubt keeps the backend from other clients.
//! Plain lock calls, whose results pass by, are counted and need no check.

use std::fmt;
use std::time::Instant;

use bitflags::bitflags;

use super::locks::{Basis, Hold, Ledger, LockKey, LockWatch};
use crate::sql::{Effects, LockAction};

/// The effects that leave something behind on a backend.
pub const STATEFUL: Effects = Effects::LOCK
    .union(Effects::SET)
    .union(Effects::SET_ANY)
    .union(Effects::SET_COMPUTED)
    .union(Effects::LISTEN)
    .union(Effects::TEMP)
    .union(Effects::CURSOR)
    .union(Effects::PREPARE)
    .union(Effects::OPAQUE);

/// What is assumed of code that the catalog cannot vouch for.
pub(super) const ANYTHING: Effects = STATEFUL
    .difference(Effects::SET.union(Effects::SET_COMPUTED).union(Effects::OPAQUE))
    .union(Effects::UNLOCK)
    .union(Effects::UNLISTEN)
    .union(Effects::NEXTVAL)
    .union(Effects::IMPURE);

/// Each kind of state that a check can settle, with the effects that take it and those that release it.
const KINDS: [(Pins, Effects, Effects); 6] = [
    (Pins::LOCK, Effects::LOCK, Effects::UNLOCK),
    (Pins::LISTEN, Effects::LISTEN, Effects::UNLISTEN),
    (Pins::TEMP, Effects::TEMP, Effects::DROP),
    (Pins::CURSOR, Effects::CURSOR, Effects::CLOSE),
    (Pins::PREPARED, Effects::PREPARE, Effects::DEALLOCATE),
    (Pins::SETTING, CHANGES_SESSION_SETTINGS, CHANGES_SESSION_SETTINGS),
];
const LOCK: usize = 0;
const LISTEN: usize = 1;

/// Any change of a setting can make it one that can be carried, or one that cannot.
const CHANGES_SESSION_SETTINGS: Effects = Effects::SET.union(Effects::SET_ANY).union(Effects::RESET);

bitflags! {
    /// What a session holds that cannot move to another backend.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Pins: u16 {
        const TRANSACTION = 1;
        const LOCK = 1 << 1;
        const LISTEN = 1 << 2;
        const TEMP = 1 << 3;
        /// A cursor `WITH HOLD`.
        const CURSOR = 1 << 4;
        /// A statement from SQL's `PREPARE`.
        const PREPARED = 1 << 5;
        /// A setting that cannot be read back or replayed.
        const SETTING = 1 << 6;
        /// State that can be neither seen nor reset, such as a loaded library.
        const OPAQUE = 1 << 7;
        /// Session pooling was asked for.
        const SESSION = 1 << 8;
    }
}

impl Pins {
    /// The reasons' names, as the console, the logs and the metrics give them.
    pub const NAMES: [&'static str; 9] = [
        "transaction",
        "advisory_lock",
        "listen",
        "temporary_object",
        "held_cursor",
        "sql_prepare",
        "setting",
        "opaque",
        "session_mode",
    ];

    /// The kinds of state that a statement with these effects may leave.
    #[inline]
    pub(super) fn taken_by(effects: Effects) -> Self {
        if !effects.intersects(STATEFUL) {
            return Self::empty();
        }
        let others = [(Self::SETTING, Effects::SET_COMPUTED), (Self::OPAQUE, Effects::OPAQUE)];
        let kinds = KINDS.into_iter().map(|(pin, takes, _)| (pin, takes)).chain(others);
        kinds.filter(|&(_, takes)| effects.intersects(takes)).map(|(pin, _)| pin).collect()
    }

    /// The positions of these reasons in [`NAMES`](Self::NAMES).
    pub fn indices(self) -> impl Iterator<Item = usize> {
        self.iter().map(|pin| pin.bits().trailing_zeros() as usize)
    }
}

impl fmt::Display for Pins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.indices().map(|index| Self::NAMES[index]).collect::<Vec<_>>().join(", "))
    }
}

/// What is known of one kind of state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Absent,
    /// Statements have asked for it, and the results that have come show none.
    Counted,
    /// A statement may have made it.
    Suspected,
    /// A statement plainly asked for it, and may have got it.
    Expected,
    Held,
    /// It was held, and may have been released.
    Doubted,
}

impl State {
    fn may_take(self) -> Self {
        match self {
            Self::Absent => Self::Suspected,
            Self::Counted => Self::Expected,
            other => other,
        }
    }

    fn may_release(self) -> Self {
        match self {
            Self::Counted => Self::Expected,
            Self::Held => Self::Doubted,
            other => other,
        }
    }

    fn is_in_doubt(self) -> bool {
        matches!(self, Self::Suspected | Self::Expected | Self::Doubted)
    }
}

/// All that one client holds, or may hold, on its backend.
#[derive(Debug, Default)]
pub(super) struct Holdings {
    states: [State; KINDS.len()],
    /// Pins of which no check can ever say that they are gone.
    lasting: Pins,
    locks: Ledger,
    may_have_unlocked: bool,
    /// Its channels stayed on the backend while something else pinned it.
    has_kept_channels: bool,
}

impl Holdings {
    /// What the session held when that was last known.
    pub fn held(&self) -> Pins {
        self.select(|state| matches!(state, State::Held | State::Doubted)) | self.lasting
    }

    /// What it holds whatever a check would say.
    pub fn certain(&self) -> Pins {
        self.select(|state| state == State::Held) | self.lasting
    }

    /// What a check must ask about.
    pub fn doubts(&self) -> Pins {
        self.select(State::is_in_doubt)
    }

    /// What a statement that has been sent may have taken, whether it has been answered or not.
    pub fn touched(&self) -> Pins {
        self.select(|state| state != State::Absent)
    }

    /// What statements plainly asked for, as opposed to what they are merely suspected of.
    pub fn expected(&self) -> Pins {
        self.select(|state| matches!(state, State::Counted | State::Expected))
    }

    pub fn lasting(&self) -> Pins {
        self.lasting
    }

    pub fn holds(&self) -> &[Hold] {
        self.locks.holds()
    }

    /// Whether a lock may have been released since the last check, and not only taken.
    pub fn may_have_unlocked(&self) -> bool {
        self.may_have_unlocked
    }

    /// Pins the session until it leaves, or for a setting, until `DISCARD ALL`.
    pub fn pin(&mut self, pins: Pins) {
        self.lasting |= pins;
    }

    /// A statement that may have these effects is being sent.
    pub fn suspect(&mut self, effects: Effects) {
        for (state, (_, takes, releases)) in self.states.iter_mut().zip(KINDS) {
            if effects.intersects(takes) {
                *state = state.may_take();
            }
            if effects.intersects(releases) {
                *state = state.may_release();
            }
        }
        self.may_have_unlocked |= effects.contains(Effects::UNLOCK);
        if effects.intersects(Effects::LOCK | Effects::UNLOCK) && self.states[LOCK] != State::Absent {
            self.locks.lose_count();
        }
        if effects.contains(Effects::SET_COMPUTED) {
            self.pin(Pins::SETTING);
        }
        if effects.contains(Effects::OPAQUE) {
            self.pin(Pins::OPAQUE);
        }
    }

    /// A statement plainly asks for these.
    fn expect(&mut self, pins: Pins) {
        for (state, _) in self.states.iter_mut().zip(KINDS).filter(|(_, (pin, ..))| pins.contains(*pin)) {
            *state = match *state {
                State::Absent => State::Counted,
                State::Suspected => State::Expected,
                other => other,
            };
        }
    }

    /// A statement plainly asks for a lock, and its result will not tell whether it got one.
    pub fn expect_lock(&mut self, key: Option<LockKey>, text: &[u8], now: Instant) {
        self.expect(Pins::LOCK);
        self.locks.note(key, text, now);
    }

    /// A lock call whose result will be counted is being sent.
    pub fn await_count(&mut self, watch: &LockWatch) {
        if watch.is_wrapped {
            self.locks.rest_on(Basis::Inferred);
        }
        if matches!(watch.action, LockAction::Lock | LockAction::TryLock) {
            self.expect(Pins::LOCK);
        }
    }

    /// The one row of a counted call has arrived. Returns whether the call succeeded, unless its key was NULL.
    pub fn count(&mut self, watch: &LockWatch, hold: Hold, mut verdict: Option<bool>) -> Option<bool> {
        match watch.action {
            // A wrapper that returns `void` gives NULL or not according to its language, whatever its key was.
            LockAction::Lock if watch.is_wrapped => {
                verdict = Some(true);
                self.locks.rest_on(Basis::Unconfirmed);
            }
            // So this may be the end of a lock whose key the wrapper computed as NULL.
            LockAction::Unlock if watch.is_wrapped && verdict != Some(true) => self.suspect(Effects::UNLOCK),
            _ => {}
        }
        if verdict == Some(true) && watch.action != LockAction::XactLock {
            self.may_have_unlocked |= matches!(watch.action, LockAction::Unlock | LockAction::UnlockAll);
            let state = &mut self.states[LOCK];
            *state = match (self.locks.count(watch.action, hold), *state) {
                (None, state) => state.may_take().may_release(),
                (Some(true), state) if state.is_in_doubt() => State::Doubted,
                (Some(true), _) => State::Held,
                (Some(false), State::Held) => State::Counted,
                (Some(false), State::Doubted) => State::Expected,
                (Some(false), state) => state,
            };
            self.reconsider_channels();
        }
        verdict
    }

    /// The catalog may have been wrong about a wrapper. That raises no doubt yet, as a check may be under way.
    pub fn distrust_wrappers(&mut self) {
        self.locks.distrust_wrappers();
    }

    /// Has the next check cover the locks that were counted without proof.
    pub fn doubt_unconfirmed(&mut self) {
        if self.locks.take_unconfirmed() {
            self.suspect(Effects::UNLOCK);
        }
    }

    /// Postgres has said that of the pins in doubt, these are held.
    pub fn settle(&mut self, held: Pins) {
        if self.states[LOCK].is_in_doubt() {
            self.locks.settle(held.contains(Pins::LOCK));
        }
        for (state, (pin, ..)) in self.states.iter_mut().zip(KINDS).filter(|(state, _)| state.is_in_doubt()) {
            *state = if held.contains(pin) { State::Held } else { State::Absent };
        }
        self.may_have_unlocked = false;
        self.reconsider_channels();
    }

    /// The backend is to listen on nothing, or with `is_kept`, goes on listening.
    pub fn settle_channels(&mut self, is_kept: bool) {
        self.states[LISTEN] = if is_kept { State::Held } else { State::Absent };
        self.has_kept_channels = is_kept && self.held() != Pins::LISTEN;
    }

    /// Has the next check hand over the channels that were kept, once nothing else pins the backend.
    fn reconsider_channels(&mut self) {
        if self.has_kept_channels && self.held() == Pins::LISTEN {
            self.has_kept_channels = false;
            self.suspect(Effects::UNLISTEN);
        }
    }

    /// `DISCARD ALL` has run.
    pub fn discard(&mut self) {
        *self = Self { lasting: self.lasting - Pins::SETTING, ..Self::default() };
    }

    /// The kinds in a state that passes the test, which an absent one does not.
    #[inline]
    fn select(&self, is_chosen: impl Fn(State) -> bool) -> Pins {
        if self.states.map(|state| state as u8) == [State::Absent as u8; KINDS.len()] {
            return Pins::empty();
        }
        let kinds = self.states.iter().zip(&KINDS);
        kinds.fold(Pins::empty(), |pins, (&state, &(pin, ..))| if is_chosen(state) { pins | pin } else { pins })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(holdings: &mut Holdings, action: LockAction, key: i64, verdict: bool) {
        let watch = LockWatch { action, is_wrapped: false, counted: None, key: None };
        holdings.await_count(&watch);
        holdings.count(&watch, Hold::new(Some(LockKey::One(key)), b"", Instant::now()), Some(verdict));
    }

    #[test]
    fn counted_locks_pin_until_the_last_is_released_and_raise_no_doubt() {
        let mut holdings = Holdings::default();
        call(&mut holdings, LockAction::TryLock, 1, false);
        assert_eq!((holdings.held(), holdings.doubts()), (Pins::empty(), Pins::empty()));
        for key in [1, 1, 2] {
            call(&mut holdings, LockAction::Lock, key, true);
        }
        for key in [2, 1, 1] {
            assert_eq!(holdings.certain(), Pins::LOCK);
            call(&mut holdings, LockAction::Unlock, key, true);
        }
        assert_eq!((holdings.held(), holdings.doubts()), (Pins::empty(), Pins::empty()));
    }

    #[test]
    fn once_a_lock_may_have_gone_uncounted_only_a_check_ends_the_pin() {
        let mut holdings = Holdings::default();
        call(&mut holdings, LockAction::Lock, 1, true);
        holdings.suspect(Effects::LOCK);
        assert_eq!((holdings.certain(), holdings.doubts()), (Pins::LOCK, Pins::empty()));
        call(&mut holdings, LockAction::Unlock, 1, true);
        assert_eq!((holdings.held(), holdings.certain(), holdings.doubts()), (Pins::LOCK, Pins::empty(), Pins::LOCK));
        holdings.settle(Pins::empty());
        assert_eq!(holdings.touched(), Pins::empty());
    }

    #[test]
    fn a_release_of_what_was_never_taken_raises_no_doubt() {
        let mut holdings = Holdings::default();
        holdings.suspect(Effects::UNLOCK | Effects::UNLISTEN | Effects::DROP | Effects::CLOSE | Effects::DEALLOCATE);
        assert_eq!(holdings.doubts(), Pins::empty());
    }

    #[test]
    fn discard_all_ends_every_pin_but_those_that_nothing_ends() {
        let mut holdings = Holdings::default();
        holdings.suspect(STATEFUL);
        holdings.discard();
        assert_eq!((holdings.held(), holdings.doubts()), (Pins::OPAQUE, Pins::empty()));
    }
}
