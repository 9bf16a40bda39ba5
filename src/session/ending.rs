//! The `COMMIT` or `ROLLBACK` of a transaction that has only read. pgpin answers it at once, and sends it in front of
//! the backend's next statement, or alone a moment later.
//!
//! Such an ending cannot fail, and releases nothing but table locks and a snapshot. A statement that could notice those
//! waits until the endings of the whole process are complete.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use super::intent::Intent;
use super::owed::Audience;
use super::rules::Rules;
use super::settings::Settings;
use super::writer::{Internal, Purpose, Writer};
use crate::sql::{Effects, Hints, Isolation, Traits, Verb};

/// How long an ending waits for a statement to share its write.
const SEND_WITHIN: Duration = Duration::from_micros(500);
/// Its answer comes with that statement's, which may be slow. After this long it is taken to have run.
const SHARED_LIMIT: Duration = Duration::from_millis(200);
/// The same for one that was sent alone, so that a frozen server does not hold up the clients of others.
const ALONE_LIMIT: Duration = Duration::from_secs(2);
/// A shorter `statement_timeout` could cancel an ending.
const SAFE_TIMEOUT: Duration = Duration::from_secs(1);

/// The effects that end with the transaction, whichever way it ends.
const TRANSIENT: Effects = Effects::OPENS
    .union(Effects::SET_LOCAL)
    .union(Effects::SET_BRIEFLY)
    .union(Effects::SET_CONTEXT)
    .union(Effects::NOW_LITERAL)
    .union(Effects::LIMITS_WAIT);

/// The endings of one process that have been answered and may not have run.
#[derive(Debug, Default)]
pub struct Endings {
    incomplete: AtomicUsize,
    is_suspended: AtomicBool,
}

impl Endings {
    /// Whether all have run. No more are answered early until [`resume`](Self::resume) is called.
    pub fn complete(&self) -> bool {
        self.is_suspended.store(true, SeqCst);
        self.incomplete.load(SeqCst) == 0
    }

    /// Has no effect until all have run, or new ones could keep a statement waiting for ever.
    pub fn resume(&self) {
        if self.incomplete.load(SeqCst) == 0 {
            self.is_suspended.store(false, SeqCst);
        }
    }

    #[inline]
    pub(super) fn is_suspended(&self) -> bool {
        self.is_suspended.load(SeqCst)
    }
}

/// One backend's latest ending, until it has run.
#[derive(Debug)]
pub(super) struct Ending {
    /// `None` once it has been sent.
    unsent: Option<Internal>,
    since: Instant,
    limit: Duration,
    all: Arc<Endings>,
}

impl Ending {
    /// The statement that pgpin would send for a text, if that is a lone `COMMIT` or `ROLLBACK`.
    pub fn statement_for(hints: &Hints) -> Option<Internal> {
        match hints.first {
            Verb::Commit if hints.lone => Some(Internal::Commit),
            Verb::Rollback if hints.lone => Some(Internal::Rollback),
            _ => None,
        }
    }

    pub fn new(statement: Internal, all: &Arc<Endings>, now: Instant) -> Self {
        all.incomplete.fetch_add(1, SeqCst);
        Self { unsent: Some(statement), since: now, limit: SHARED_LIMIT, all: Arc::clone(all) }
    }

    /// When it must be sent, unless it has been.
    #[inline]
    pub fn due(&self) -> Option<Instant> {
        self.unsent.map(|_| self.since + SEND_WITHIN)
    }

    pub fn has_expired(&self, now: Instant) -> bool {
        self.unsent.is_none() && now >= self.since + self.limit
    }

    /// Sends it with no Sync, unless it has been sent. Says whether it did.
    pub fn put(&mut self, writer: &mut Writer<'_>, why: Purpose) -> bool {
        let Some(statement) = self.unsent.take() else { return false };
        // The transaction's own portals end with it, so none is worth keeping and none needs closing.
        let name = writer.prepare(statement, why);
        writer.run(name, true, why);
        true
    }

    /// The same as an exchange of its own.
    pub fn put_alone(&mut self, writer: &mut Writer<'_>) {
        if self.put(writer, Purpose::Vital) {
            writer.sync(Audience::Private);
            self.limit = ALONE_LIMIT;
        }
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.all.incomplete.fetch_sub(1, SeqCst);
    }
}

/// What a transaction has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Work {
    #[default]
    Reads,
    /// It has also made settings that end with it.
    LocalSettings,
    /// Somebody could tell if it ended late.
    Other,
}

impl Work {
    /// A statement is being sent.
    #[inline]
    pub fn note(&mut self, intent: &Intent<'_>) {
        if *self != Self::Other {
            *self = Self::of(intent).max(*self);
        }
    }

    /// The server has reported a parameter. If that was set locally, the client must hear of its return too.
    pub fn hear_parameter(&mut self) {
        if *self == Self::LocalSettings {
            *self = Self::Other;
        }
    }

    fn of(intent: &Intent<'_>) -> Self {
        let (lasting, begin) = (intent.lasting_effects() - TRANSIENT, intent.hints.begin.filter(|_| intent.hints.lone));
        let is_serializable = match begin {
            Some(begin) => begin.isolation == Some(Isolation::Serializable),
            None => intent.has(Traits::SETS_ISOLATION),
        };
        let sets_timeout = || {
            let arguments = intent.bind.map(|bind| bind.arguments).unwrap_or_default();
            [intent.text, arguments].iter().any(|it| it.windows(7).any(|it| it.eq_ignore_ascii_case(b"timeout")))
        };
        if is_serializable
            || intent.has(Traits::IN_DOUBT | Traits::UNKNOWN_SOURCE)
            || !(lasting - Effects::IMPURE).is_empty()
        {
            Self::Other
        } else if lasting.is_empty() || intent.only_controls() {
            Self::Reads
        } else if intent.is_repeatable() && !sets_timeout() {
            Self::LocalSettings
        } else {
            Self::Other
        }
    }
}

/// Whether a session's transactions may end late at all. A serializable one could make others fail meanwhile.
#[inline]
pub(super) fn may_be_late(settings: &Settings, rules: &Rules) -> bool {
    let limit = |name, inherited: Option<Duration>| settings.duration(name).or(inherited).filter(|it| !it.is_zero());
    settings.isolation(rules) != Isolation::Serializable
        && limit("statement_timeout", rules.statement_timeout).is_none_or(|limit| limit >= SAFE_TIMEOUT)
        && limit("transaction_timeout", rules.transaction_timeout).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn none_is_answered_early_while_a_statement_waits_for_the_others() {
        let all = Arc::new(Endings::default());
        let ending = Ending::new(Internal::Commit, &all, Instant::now());
        assert!(!all.complete());
        all.resume();
        assert!(all.is_suspended());
        drop(ending);
        all.resume();
        assert!(!all.is_suspended());
    }
}
