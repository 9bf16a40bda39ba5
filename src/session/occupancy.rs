//! What lasts on a backend while one client has it, and what each of its statements adds to that.

use std::time::{Duration, Instant};

use super::attempts::Attempts;
use super::changes::{Changes, Restore};
use super::client::Session;
use super::ending::Work;
use super::env::Env;
use super::intent::Intent;
use super::listening::Listening;
use super::locks::{KeySource, LockWatch, has_null, lock_key};
use super::mobility::Mobility;
use super::pins::{ANYTHING, Holdings, Pins};
use super::rules::Rules;
use super::run::Portals;
use super::settings::Settings;
use super::timers::Timers;
use super::unresolved::Unresolved;
use crate::sql::{Change, Effects, Head, LockAction, Traits};
use crate::wire::PgError;

/// How long a backend waits for the Bind of a statement that has just been parsed on it.
const BIND_WAIT: Duration = Duration::from_millis(5);
/// So that a script which creates many functions does not cost a new backend for each.
const AFTER_CREATION: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Occupancy {
    pub stage: Stage,
    pub holdings: Holdings,
    pub changes: Changes,
    pub timers: Timers,
    /// A statement has named the idle timers, so what it left to be run later may read them.
    pub may_read_timers: bool,
    pub listening: Listening,
    pub portals: Portals,
    pub unresolved: Unresolved,
    /// DDL that this transaction has run, and that the catalog cannot have seen.
    pub ddl: Option<Change>,
    /// If there are statements from SQL's `PREPARE`, the DDL that they may run in any later transaction.
    prepared_ddl: Option<Box<Change>>,
    pub work: Work,
    pub mobility: Mobility,
    pub attempts: Attempts,
    pub ran_foreign_code: bool,
    /// The client may have had a function compiled with types that only it could see, as Postgres does when it creates
    /// one. The backend serves no other client, and stays with this one until then.
    spent_until: Option<Instant>,
    /// In this transaction, a function may have been compiled behind DDL that could change its types.
    pub ran_under_ddl: bool,
    /// The client has had a statement's result since its last ReadyForQuery.
    pub has_told_results: bool,
    /// Something may have been committed, and its ReadyForQuery is being held back.
    pub has_untold_commit: bool,
    pub admission: Admission,
    /// What the client is told if its statement is cancelled.
    pub cancel_reason: Option<Box<PgError>>,
    /// The client has tried to release this lock, and did not hold it.
    pub refused_unlock: Option<KeySource>,
    /// Whom the signal in the next statement is for, once that has been looked up: the role of a client, if it is one.
    pub addressee: Option<Option<Box<str>>>,
    affinity: Option<Affinity>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// The backend has not been made the client's yet.
    #[default]
    New,
    Ready,
    /// The preamble must be made again before the client hears that the backend is ready.
    Interrupted,
    /// It carries several clients' reads, which have been found to fit it.
    Convoy,
    /// The client's next statement is to run on another backend.
    Leaving,
}

/// What happens to the client's next statement.
#[derive(Debug, Default)]
pub(super) enum Admission {
    /// It may have to stop at the gate.
    #[default]
    Gated,
    Cleared,
    /// It fails with this instead of running.
    Refused(Box<PgError>),
}

/// Why a backend stays with a client that holds nothing, and until when.
#[derive(Clone, Copy, Debug)]
struct Affinity {
    reason: Reason,
    /// `None` until the request that it follows has been answered.
    until: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    /// The client is likely to come back for a sequence's value.
    Sequences,
    /// The client is likely to bind what it has parsed, or to send its first statement.
    NextStatement,
}

/// What a statement may do to the session.
#[derive(Clone, Copy, Debug)]
pub(super) struct Suspicion {
    pub effects: Effects,
    /// Those that are more than a guess about code that the catalog cannot vouch for.
    pub expected: Effects,
}

impl Admission {
    pub fn is_refused(&self) -> bool {
        matches!(self, Self::Refused(_))
    }

    pub fn take_refusal(&mut self) -> Option<PgError> {
        match std::mem::take(self) {
            Self::Refused(error) => return Some(*error),
            other => *self = other,
        }
        None
    }
}

impl Occupancy {
    pub fn is_cleared(&self) -> bool {
        matches!(self.admission, Admission::Cleared)
    }

    /// Whether the answer to a batch may have to be followed by statements of pgpin's.
    pub fn may_need_repairs(&self) -> bool {
        self.timers.are_touched() || self.changes.restore() != Restore::Never
    }

    pub fn affinity(&self) -> Option<(Reason, Instant)> {
        self.affinity.and_then(|affinity| Some((affinity.reason, affinity.until?)))
    }

    /// Until when the client keeps the backend though it holds nothing.
    pub fn stays_until(&self) -> Option<Instant> {
        self.affinity().map(|(_, until)| until).max(self.spent_until)
    }

    /// A statement is being sent. No snapshot will show the types that it has compiled, if they are a creator's own or
    /// its DDL is undone.
    #[inline]
    pub fn note_compilation(&mut self, intent: &Intent<'_>, env: &Env<'_>) {
        if intent.has(Traits::CREATES_VARIABLES) && intent.effects.contains(Effects::DDL) {
            self.spent_until.get_or_insert(env.now + AFTER_CREATION);
        }
        // A `DROP` in stored code does not count as DDL.
        let drops = intent.has(Traits::MOVES_TYPES | Traits::CASCADES);
        if (self.ddl.is_some() || drops || self.may_run_newer_code(intent, env)) && !intent.only_controls() {
            self.ran_under_ddl |= env.catalog.declares_users_types();
            // Once a type is gone, a function finds its namesake.
            let finds_namesake = drops && intent.hints.memory.as_ref().is_some_and(|it| !it.compiles.is_empty());
            // An exception handler, more DDL or a procedure may undo it with no rollback to be seen.
            if self.ddl.as_ref().is_some_and(|ddl| env.catalog.may_retype(ddl)) {
                self.spent_until.get_or_insert(env.now);
            } else if intent.has(Traits::ENDS_INSIDE | Traits::AWAITS_DDL)
                || (finds_namesake && intent.has(Traits::CATCHES))
            {
                self.note_rollback(env.now);
            }
        }
    }

    /// Whether a statement may write through code that has changed since the snapshot, or since its `PREPARE`.
    fn may_run_newer_code(&self, intent: &Intent<'_>, env: &Env<'_>) -> bool {
        intent.has(Traits::AWAITS_DDL)
            // A call of a function that does not exist is in doubt too, though the snapshot is not.
            || (intent.has(Traits::IN_DOUBT) && intent.effects.contains(Effects::IMPURE) && env.catalog.is_in_doubt())
            || (self.prepared_ddl.is_some() && intent.effects.contains(Effects::EXECUTE))
    }

    /// The transaction, or a part of it, has been rolled back.
    pub fn note_rollback(&mut self, now: Instant) {
        if self.ran_under_ddl {
            self.spent_until.get_or_insert(now);
        }
    }

    /// Whether the backend must be closed if its client gives it up now, and any open transaction is rolled back.
    pub fn is_spent(&self) -> bool {
        self.spent_until.is_some() || self.ran_under_ddl
    }

    pub fn stay(&mut self, reason: Reason, until: Instant) {
        self.affinity = Some(Affinity { reason, until: Some(until) });
    }

    pub fn end_affinity(&mut self) {
        self.affinity = None;
    }

    /// A Parse is being sent.
    pub fn await_bind(&mut self, now: Instant) {
        if self.affinity().is_none_or(|(reason, until)| reason == Reason::Sequences && until < now + BIND_WAIT) {
            self.affinity = Some(Affinity { reason: Reason::NextStatement, until: None });
        }
    }

    /// All that was owed has arrived.
    #[inline]
    pub fn note_drained(&mut self, now: Instant) {
        if let Some(affinity) = &mut self.affinity {
            affinity.until.get_or_insert_with(|| now + BIND_WAIT);
        }
    }

    /// A statement is being sent.
    #[inline]
    pub fn begin_statement(&mut self) {
        self.cancel_reason = None;
        if self.is_cleared() {
            self.admission = Admission::Gated;
        }
        self.affinity.take_if(|affinity| affinity.reason == Reason::NextStatement);
    }

    /// The server has reported an error.
    pub fn hear_error(&mut self) {
        self.mobility.end();
        self.changes.overlay.doubt_path();
        // A `SET` that failed must not be taken for one that was made.
        if self.holdings.doubts().contains(Pins::SETTING) {
            self.changes.widen();
        }
    }

    /// `DISCARD ALL` has run.
    pub fn discard(&mut self) {
        self.holdings.discard();
        if self.listening.has_joined() {
            self.holdings.suspect(Effects::LISTEN);
        }
        if !self.unresolved.may_be_opaque {
            self.unresolved.take();
        }
        self.changes.discard();
        self.end_affinity();
    }

    /// Whether a statement's names may lead to other code than the catalog says.
    pub fn may_run_unseen_code(&self, intent: &Intent<'_>) -> bool {
        intent.has(Traits::IN_DOUBT) || self.ddl.is_some() || self.holdings.touched().contains(Pins::TEMP)
    }

    /// Arranges to see what a statement's lock call does. If the watch is counted, that is all there is to know of it.
    pub fn watch_lock(&mut self, intent: &Intent<'_>, env: &Env<'_>) -> Option<LockWatch> {
        let call = intent.lock_call()?;
        // The `void` of a wrapper does not tell that its key was NULL, and that it took nothing.
        let is_unsure =
            || self.may_run_unseen_code(intent) || (call.action == LockAction::Lock && has_null(intent, call));
        let is_plain = call.plain && !(call.is_wrapped && is_unsure());
        // A named portal can outlive a failed Bind of the same name, and would then be taken for the wrong statement.
        let is_counted = is_plain && !env.rules.ask_always && intent.bind.is_none_or(|bind| bind.portal.is_empty());
        let watch = LockWatch::new(intent, is_counted, env.now)?;
        if is_counted {
            self.holdings.await_count(&watch);
        }
        Some(watch)
    }

    /// Records a statement's DDL, if it has any and `is_before` the rest of the statement runs.
    pub fn note_ddl(&mut self, session: &mut Session, intent: &Intent<'_>, is_before: bool, rules: &Rules) {
        // All but a lone definition may go on to run what they have just defined.
        let is_only_ddl = intent.hints.lone && intent.hints.head == Head::Definition;
        if intent.effects.contains(Effects::DDL) && is_before != is_only_ddl {
            self.ddl.get_or_insert_default().add(intent.hints);
            if intent.has(Traits::DEFINES_SETTER) {
                session.note_setter(intent.text, rules);
            }
        }
        if is_before && intent.effects.intersects(Effects::PREPARE | Effects::EXECUTE) {
            self.note_prepared_ddl(intent);
        }
    }

    /// The DDL of a `PREPARE` counts again for each `EXECUTE`.
    fn note_prepared_ddl(&mut self, intent: &Intent<'_>) {
        if intent.prepares() {
            self.prepared_ddl.get_or_insert_default().add(intent.hints);
        }
        let prepared = self.prepared_ddl.as_ref().filter(|ddl| !ddl.is_harmless());
        if let Some(prepared) = prepared.filter(|_| intent.effects.contains(Effects::EXECUTE)) {
            self.ddl.get_or_insert_default().merge(prepared);
        }
    }

    /// Records what a statement may leave behind. `expected` are its effects, less those that pgpin has seen to.
    /// `is_misread` says that Postgres may read its text otherwise than the lexer did.
    pub fn suspect(
        &mut self,
        intent: &Intent<'_>,
        mut expected: Effects,
        is_misread: bool,
        settings: &Settings,
        env: &Env<'_>,
    ) -> Suspicion {
        let mut effects = expected;
        if !intent.only_controls() {
            let is_unknown = effects.contains(Effects::UNKNOWN) || is_misread;
            if is_unknown || self.may_run_unseen_code(intent) || env.rules.ask_always {
                effects |= ANYTHING;
            }
            if self.ddl.as_ref().is_some_and(Change::defines_opaque) {
                // The code may be gone again before any catalog has seen it.
                effects |= Effects::OPAQUE;
            }
            let is_in_doubt = intent.has(Traits::IN_DOUBT | Traits::UNKNOWN_RELATION);
            if (is_unknown || is_in_doubt || self.ddl.is_some()) && expected.contains(Effects::IMPURE) {
                expected |= Effects::NEXTVAL;
                effects |= Effects::NEXTVAL;
            }
            if is_unknown || intent.has(Traits::AWAITS_CATALOG) || self.ddl.as_ref().is_some_and(Change::defines_setter)
            {
                self.defer(intent.text);
                self.unresolved.may_be_opaque |= intent.has(Traits::AWAITS_OPAQUE);
            }
        }
        effects |= intent.lasting_effects() & Effects::OPAQUE;
        if !effects.is_empty() || self.timers.are_touched() {
            if effects.contains(Effects::DEALLOCATE) && intent.commands().is_empty() {
                // A function may deallocate pgpin's own statements. The check for `PREPARE` counts them.
                effects |= Effects::PREPARE;
            }
            self.holdings.suspect(effects);
            if expected.contains(Effects::LOCK) {
                self.holdings.expect_lock(lock_key(intent), intent.text, env.now);
            }
            self.note_settings(intent, effects, settings, env.rules);
            self.timers.note(intent, effects, settings, env.rules);
        }
        Suspicion { effects, expected }
    }

    /// Records which settings a statement with these effects may change.
    pub fn note_settings(&mut self, intent: &Intent<'_>, effects: Effects, settings: &Settings, rules: &Rules) {
        if effects.intersects(Effects::SET_ANY | Effects::RESET) {
            self.changes.widen();
        }
        if !self.changes.note(intent, settings, rules) {
            self.holdings.pin(Pins::SETTING);
        }
    }

    /// Keeps a statement until the catalog has been refreshed.
    fn defer(&mut self, text: &[u8]) {
        let is_moot = text.is_empty() || self.holdings.lasting().intersects(Pins::SETTING | Pins::SESSION);
        if !is_moot && !self.unresolved.keep(text) {
            self.holdings.pin(Pins::SETTING);
        }
    }
}
