//! Whether a client's transaction can still move to another backend, as it can while it has only made settings.

use super::begin::EarlyBegin;
use super::intent::Intent;
use super::pipeline::Pipeline;
use super::prologue::Prologue;
use super::rules::Rules;
use super::settings::Settings;
use crate::sql::Traits;

#[derive(Default)]
pub(super) struct Mobility {
    /// The transaction has only made settings so far.
    is_opening: bool,
    /// It may have been given an isolation level that keeps its first snapshot.
    sets_isolation: bool,
    /// All that it has run, if the backend has marks that it may have to move away from.
    prologue: Option<Prologue>,
    /// The shape of the statement that is about to be sent, if the client cannot move after it.
    opens_with: Option<u32>,
}

/// A statement, in its place in a session.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    intent: &'a Intent<'a>,
    /// It begins its transaction.
    is_first: bool,
    settings: &'a Settings,
    rules: &'a Rules,
}

impl<'a> Step<'a> {
    #[inline]
    pub fn of(intent: &'a Intent<'a>, pipeline: &Pipeline, settings: &'a Settings, rules: &'a Rules) -> Self {
        Self { intent, is_first: pipeline.is_at_boundary(), settings, rules }
    }
}

impl Mobility {
    pub fn is_opening(&self) -> bool {
        self.is_opening
    }

    pub fn set_opening(&mut self, is_opening: bool) {
        self.is_opening = is_opening;
    }

    /// Whether all that the transaction has run can be run again elsewhere.
    pub fn can_move(&self) -> bool {
        self.prologue.as_ref().is_some_and(Prologue::is_complete)
    }

    /// Whether a transaction that can move before this statement still can after it.
    #[inline]
    pub fn survives(&self, Step { intent, is_first, settings, rules }: Step<'_>) -> bool {
        Prologue::can_take(intent, || {
            (self.sets_isolation && !is_first)
                || intent.has(Traits::SETS_ISOLATION)
                || settings.isolation(rules).keeps_snapshot()
        })
    }

    /// A `BEGIN` that pgpin had answered is being sent.
    pub fn begin(&mut self, begin: EarlyBegin, has_foreign_marks: bool) {
        self.sets_isolation = begin.keeps_snapshot();
        self.prologue = has_foreign_marks.then(|| Prologue::default().with_begin(begin));
    }

    /// A statement is being sent, with these types for its parameters.
    #[inline]
    pub fn note(&mut self, step: Step<'_>, types: &[u8], has_foreign_marks: impl FnOnce() -> bool) {
        self.is_opening = (step.is_first || self.is_opening) && self.survives(step);
        self.sets_isolation &= !step.is_first;
        self.note_isolation(step.intent);
        let prologue = match self.prologue.take() {
            _ if !self.is_opening => None,
            _ if step.is_first => has_foreign_marks().then(Prologue::default),
            prologue => prologue,
        };
        self.prologue = prologue.and_then(|prologue| prologue.with(step.intent, types));
    }

    #[inline]
    pub fn note_isolation(&mut self, intent: &Intent<'_>) {
        self.sets_isolation |= intent.has(Traits::SETS_ISOLATION);
    }

    /// An Execute with this body is being sent.
    #[inline]
    pub fn note_execute(&mut self, body: &[u8]) {
        self.prologue = self.prologue.take().and_then(|prologue| prologue.executed(body));
    }

    /// The client will be unable to move after its next statement, which has this shape.
    pub fn open_with(&mut self, shape: u32) {
        self.opens_with = Some(shape);
    }

    pub fn take_opening(&mut self) -> Option<u32> {
        self.opens_with.take()
    }

    pub fn take_prologue(&mut self) -> Option<Prologue> {
        self.prologue.take()
    }

    /// The transaction has failed or ended.
    pub fn end(&mut self) {
        (self.prologue, self.is_opening) = (None, false);
    }
}
