//! Why a session is pinned to its backend.
//!
//! The text of a statement only raises suspicion; Postgres is the judge. A session therefore has [`Pins`], which it
//! is known to hold, and doubts, which a question to Postgres settles. Either keeps its backend from other clients.
//! Plain lock calls, whose results pass by, are counted and need no question.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use bitflags::bitflags;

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

/// Each pin that a question can settle, with the effects that take it and that release it.
const CAUSES: [(Pins, Effects, Effects); 5] = [
    (Pins::LOCK, Effects::LOCK, Effects::UNLOCK),
    (Pins::LISTEN, Effects::LISTEN, Effects::UNLISTEN),
    (Pins::TEMP, Effects::TEMP, Effects::DROP),
    (Pins::CURSOR, Effects::CURSOR, Effects::CLOSE),
    (Pins::PREPARED, Effects::PREPARE, Effects::DEALLOCATE),
];

/// Past this many, locks are no longer counted, and an unlock raises a doubt.
const MAX_HOLDS: usize = 1024;
/// Past these, statements are no longer kept for a second analysis, and the session is pinned instead.
const MAX_UNRESOLVED: usize = 1024;
const MAX_UNRESOLVED_BYTES: usize = 16 << 20;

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

/// An advisory lock's key, as the application wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum LockKey {
    One(i64),
    Two(i32, i32),
}

impl fmt::Display for LockKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(key) => write!(f, "{key}"),
            Self::Two(class, key) => write!(f, "{class}, {key}"),
        }
    }
}

/// A statement that took, or may have taken, a session advisory lock.
#[derive(Clone, Debug)]
pub struct Hold {
    /// Known when the statement gave it as a literal or a parameter.
    pub key: Option<LockKey>,
    pub since: Instant,
    /// The start of the statement, literals included: redact it before showing it.
    pub statement: Arc<[u8]>,
}

impl Hold {
    pub(super) fn new(key: Option<LockKey>, text: &[u8], since: Instant) -> Self {
        Self { key, since, statement: excerpt(text).into() }
    }
}

/// As much of a statement as is kept to say what a session ran.
pub(super) fn excerpt(text: &[u8]) -> &[u8] {
    &text[..text.len().min(1024)]
}

/// All that one client holds, or may hold, on its backend.
#[derive(Debug, Default)]
pub(super) struct Holdings {
    /// Held when last known.
    pub pins: Pins,
    /// To be asked about.
    pub doubts: Pins,
    /// Pins for which no question can ever say that they are gone.
    pub lasting: Pins,
    /// May have been taken by a statement that has been sent, whether it has been answered or not.
    pub touched: Pins,
    /// Of locks and `LISTEN`, those that a statement was seen to ask for, and not merely suspected of.
    pub expected: Pins,
    pub holds: Vec<Hold>,
    /// `holds` is not the exact list of the locks.
    uncounted: bool,
    /// Some of `holds` rest on what the catalog said of a wrapper.
    pub is_hearsay: bool,
    /// Some of `holds` may be no locks at all. Postgres is asked once the client is idle.
    pub is_unconfirmed: bool,
    pub may_have_unlocked: bool,
    /// The settings that statements have named.
    pub names: Vec<Box<[u8]>>,
    /// The startup settings that a function or a block may have reset, and that no statement has set since.
    pub lost: Vec<Box<[u8]>>,
    /// Reading `names` is not enough: a setting was reset, or set under no name, or a `SET` may have failed.
    pub scan: bool,
    /// Statements that the catalog could not judge when they ran.
    pub unresolved: Vec<Box<[u8]>>,
    unresolved_bytes: usize,
}

impl Holdings {
    /// What the session holds whatever a question would say.
    pub fn certain(&self) -> Pins {
        (self.pins - self.doubts) | self.lasting
    }

    /// A statement with these effects is being sent.
    pub fn suspect(&mut self, effects: Effects) {
        for (pin, takes, releases) in CAUSES {
            if effects.intersects(takes) {
                self.touched |= pin;
                self.doubts |= pin - self.pins;
            }
            if effects.intersects(releases) {
                self.doubts |= pin & self.touched;
            }
        }
        self.may_have_unlocked |= effects.contains(Effects::UNLOCK);
        self.uncounted |= effects.intersects(Effects::LOCK | Effects::UNLOCK) && self.touched.contains(Pins::LOCK);
        if effects.intersects(Effects::SET | Effects::SET_ANY | Effects::RESET) {
            self.doubts |= Pins::SETTING;
            self.scan |= effects.intersects(Effects::SET_ANY | Effects::RESET);
        }
        if effects.contains(Effects::SET_COMPUTED) {
            self.lasting |= Pins::SETTING;
        }
        if effects.contains(Effects::OPAQUE) {
            self.lasting |= Pins::OPAQUE;
        }
    }

    pub fn name_setting(&mut self, name: &[u8], limit: usize) {
        if self.names.iter().any(|known| known.eq_ignore_ascii_case(name)) {
            return;
        }
        match self.names.len() < limit {
            true => self.names.push(name.to_ascii_lowercase().into()),
            false => self.lasting |= Pins::SETTING,
        }
    }

    /// Keeps a statement until the catalog has been looked at again.
    pub fn defer(&mut self, text: &[u8]) {
        if self.lasting.intersects(Pins::SETTING | Pins::SESSION) || self.unresolved.iter().any(|kept| **kept == *text)
        {
            return;
        }
        self.unresolved_bytes += text.len();
        match self.unresolved.len() < MAX_UNRESOLVED && self.unresolved_bytes <= MAX_UNRESOLVED_BYTES {
            true => self.unresolved.push(text.into()),
            false => self.lasting |= Pins::SETTING,
        }
    }

    pub fn take_unresolved(&mut self) -> Vec<Box<[u8]>> {
        self.unresolved_bytes = 0;
        std::mem::take(&mut self.unresolved)
    }

    /// Remembers a statement that may take a lock, for whoever wonders later where the lock came from.
    pub fn note_hold(&mut self, key: Option<LockKey>, text: &[u8], now: Instant) {
        if self.holds.len() < MAX_HOLDS && self.holds.iter().all(|hold| hold.key != key) {
            self.holds.push(Hold::new(key, text, now));
        }
    }

    /// A plain lock call has succeeded.
    pub fn count(&mut self, action: LockAction, hold: Hold) {
        self.may_have_unlocked |= matches!(action, LockAction::Unlock | LockAction::UnlockAll);
        match action {
            LockAction::Lock | LockAction::TryLock => {
                self.pins |= Pins::LOCK;
                match self.holds.len() < MAX_HOLDS {
                    true => self.holds.push(hold),
                    false => self.uncounted = true,
                }
            }
            LockAction::Unlock => {
                let last_with = |key| self.holds.iter().rposition(|held| held.key == key);
                let same = last_with(hold.key).or_else(|| last_with(None));
                if self.uncounted {
                    self.doubts |= Pins::LOCK;
                    same.filter(|&at| self.holds[at].key.is_some()).map(|at| self.holds.remove(at));
                } else if let Some(at) = same.or(self.holds.len().checked_sub(1)) {
                    self.holds.remove(at);
                    self.pins.set(Pins::LOCK, !self.holds.is_empty());
                }
            }
            LockAction::UnlockAll if self.uncounted => self.doubts |= Pins::LOCK,
            LockAction::UnlockAll => {
                self.holds.clear();
                self.pins -= Pins::LOCK;
            }
            LockAction::XactLock => {}
        }
    }

    /// The catalog may have been wrong about a wrapper. It raises no doubt yet, as a question about others may be out.
    pub fn distrust_wrappers(&mut self) {
        self.uncounted |= self.is_hearsay;
        self.is_unconfirmed |= self.is_hearsay;
    }

    /// Postgres has said that of the pins in doubt, these are held.
    pub fn settle(&mut self, held: Pins) {
        let gone = self.doubts - held;
        if self.doubts.contains(Pins::LOCK) {
            (self.is_hearsay, self.is_unconfirmed) = (false, false);
        }
        self.pins = (self.pins | held) - gone;
        self.touched -= gone;
        self.expected -= gone;
        self.doubts = Pins::empty();
        (self.scan, self.may_have_unlocked) = (false, false);
        self.lost.clear();
        if gone.contains(Pins::LOCK) {
            self.holds.clear();
            self.uncounted = false;
        } else if held.contains(Pins::LOCK) {
            self.uncounted = true;
        }
    }

    /// `DISCARD ALL` has run.
    pub fn discard(&mut self) {
        *self = Self { lasting: self.lasting - Pins::SETTING, ..Self::default() };
    }
}
