//! Session advisory locks: their keys, and the ledger of those that a session was seen to take and release.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::intent::Intent;
use crate::sql::{KeyExpr, LockAction, LockCall};
use crate::wire::frontend::Argument;
use crate::wire::{Fields, Malformed};

/// Past this many, locks are no longer counted, and an unlock raises a doubt.
const MAX_HOLDS: usize = 1024;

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

/// What pgpin knows of a lock's key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeySource {
    Key(LockKey),
    /// The call's arguments, which are constants and built-in immutable functions.
    Sql(Box<str>),
}

/// A lock call whose result is awaited.
#[derive(Debug)]
pub(super) struct LockWatch {
    pub action: LockAction,
    pub is_wrapped: bool,
    /// The call is the whole statement, so its one row says what it did.
    pub counted: Option<Hold>,
    /// Of an unlock, in case it is refused.
    pub key: Option<KeySource>,
}

impl LockWatch {
    /// What to watch of a statement's lock call, if anything.
    pub fn new(intent: &Intent<'_>, is_counted: bool, now: Instant) -> Option<Self> {
        let call = intent.lock_call()?;
        let is_unlock = call.action == LockAction::Unlock;
        (is_counted || is_unlock).then(|| Self {
            action: call.action,
            is_wrapped: call.is_wrapped,
            counted: is_counted.then(|| Hold::new(lock_key(intent), intent.text, now)),
            key: is_unlock.then(|| key_source(intent)).flatten(),
        })
    }
}

/// The locks of one session, as far as its statements' results tell.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    holds: Vec<Hold>,
    /// The session may hold locks that `holds` lacks, or lack some that it lists.
    is_inexact: bool,
    basis: Basis,
}

/// What the ledger's entries rest on, from firm to weak.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Basis {
    /// The results of the built-in functions.
    #[default]
    Results,
    /// Some are inferred from what the catalog said of a wrapper.
    Inferred,
    /// Some may be no locks at all. Postgres is asked once the client is idle.
    Unconfirmed,
}

impl Ledger {
    pub fn holds(&self) -> &[Hold] {
        &self.holds
    }

    pub fn lose_count(&mut self) {
        self.is_inexact = true;
    }

    pub fn rest_on(&mut self, basis: Basis) {
        self.basis = self.basis.max(basis);
    }

    /// Remembers a statement that may take a lock, for whoever wonders later where the lock came from.
    pub fn note(&mut self, key: Option<LockKey>, text: &[u8], now: Instant) {
        if self.holds.len() < MAX_HOLDS && self.holds.iter().all(|hold| hold.key != key) {
            self.holds.push(Hold::new(key, text, now));
        }
    }

    /// A lock call has succeeded. Returns whether the session holds a lock now, if the ledger can tell.
    pub fn count(&mut self, action: LockAction, hold: Hold) -> Option<bool> {
        let last_with = |key| self.holds.iter().rposition(|held| held.key == key);
        match action {
            LockAction::Lock | LockAction::TryLock => {
                match self.holds.len() < MAX_HOLDS {
                    true => self.holds.push(hold),
                    false => self.is_inexact = true,
                }
                return Some(true);
            }
            LockAction::Unlock if self.is_inexact => {
                hold.key.and_then(|key| last_with(Some(key))).map(|at| self.holds.remove(at));
            }
            LockAction::Unlock => {
                let same = last_with(hold.key).or_else(|| last_with(None));
                same.or(self.holds.len().checked_sub(1)).map(|at| self.holds.remove(at));
            }
            LockAction::UnlockAll if !self.is_inexact => self.holds.clear(),
            LockAction::UnlockAll | LockAction::XactLock => {}
        }
        (!self.is_inexact).then_some(!self.holds.is_empty())
    }

    /// The catalog may have been wrong about a wrapper.
    pub fn distrust_wrappers(&mut self) {
        if self.basis != Basis::Results {
            (self.is_inexact, self.basis) = (true, Basis::Unconfirmed);
        }
    }

    /// Whether Postgres should be asked about entries that may be no locks. It says so once.
    pub fn take_unconfirmed(&mut self) -> bool {
        let basis = self.basis;
        self.basis = basis.min(Basis::Inferred);
        basis == Basis::Unconfirmed
    }

    /// Postgres has said whether the session holds any lock.
    pub fn settle(&mut self, is_held: bool) {
        let holds = if is_held { std::mem::take(&mut self.holds) } else { Vec::new() };
        *self = Self { holds, is_inexact: is_held, basis: Basis::Results };
    }
}

/// The call for which a statement may wait, if that is its first.
pub(super) fn awaited_call<'a>(intent: &Intent<'a>) -> Option<&'a LockCall> {
    intent.lock_call().filter(|call| matches!(call.action, LockAction::Lock | LockAction::XactLock))
}

pub(super) fn lock_key(intent: &Intent<'_>) -> Option<LockKey> {
    match intent.lock_call()?.key? {
        KeyExpr::One(key) => intent.integer(key).map(LockKey::One),
        KeyExpr::Two(class, key) => Some(LockKey::Two(intent.integer(class)?, intent.integer(key)?)),
    }
}

/// The text of the call's arguments, if they can be evaluated on their own.
fn lock_arguments<'a>(intent: &Intent<'a>) -> Option<&'a [u8]> {
    intent.text.get(intent.lock_call()?.arguments.clone()?)
}

/// Whether one of the call's arguments may be NULL.
pub(super) fn has_null(intent: &Intent<'_>, call: &LockCall) -> bool {
    call.has_null || (1..=call.last_param).any(|number| intent.argument(number).is_none_or(|it| it == Argument::Null))
}

fn key_source(intent: &Intent<'_>) -> Option<KeySource> {
    lock_key(intent).map(KeySource::Key).or_else(|| {
        let arguments = std::str::from_utf8(lock_arguments(intent)?).ok()?;
        (!arguments.contains(['$', '\\'])).then(|| KeySource::Sql(arguments.into()))
    })
}

/// Whether a lock function succeeded, from its row in either format. `void` is an empty value; a NULL key gives NULL.
pub(super) fn read_verdict(row: &[u8]) -> Result<Option<bool>, Malformed> {
    let mut fields = Fields(row);
    fields.u16()?;
    Ok(fields.value()?.map(|value| !matches!(value, b"f" | [0])))
}
