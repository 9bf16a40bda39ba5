//! The start of a transaction that has only made settings so far. Such a transaction can be rolled back on one backend
//! and made again on another, so its backend need not be chosen until its first real statement.

use super::begin::EarlyBegin;
use super::intent::Intent;
use super::owed::Note;
use super::writer::{Purpose, Writer};
use crate::sql::Effects;
use crate::wire::frontend::Bind;

const MAX_STEPS: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Prologue {
    steps: Vec<Step>,
    /// The last step has been bound and not executed.
    is_unfinished: bool,
    has_begin: bool,
}

#[derive(Debug)]
pub(super) struct Step {
    pub text: Box<[u8]>,
    /// Both are empty if it was a Query.
    pub types: Box<[u8]>,
    arguments: Box<[u8]>,
}

impl Prologue {
    /// Whether a statement can be a step. `keeps_snapshot` tells if the transaction may be stricter than read committed,
    /// in which case it must stay where it took its first snapshot.
    #[inline]
    pub fn can_take(intent: &Intent<'_>, keeps_snapshot: impl FnOnce() -> bool) -> bool {
        // `BEGIN` and `SET` take no snapshot. A `SELECT` of `set_config` does.
        let may_select = || intent.text.windows(6).any(|word| word.eq_ignore_ascii_case(b"select"));
        intent.is_repeatable()
            && intent.commands().is_empty()
            && !intent.effects.intersects(Effects::GUARDED | Effects::OPAQUE)
            && intent.bind.is_none_or(|bind| bind.portal.is_empty())
            && !(keeps_snapshot() && may_select())
    }

    /// A `BEGIN` that pgpin had answered is being sent.
    pub fn with_begin(mut self, begin: EarlyBegin) -> Self {
        self.steps.push(Step { text: begin.text().as_bytes().into(), types: [].into(), arguments: [].into() });
        Self { has_begin: true, ..self }
    }

    /// Adds a statement that it [can take](Self::can_take), unless the transaction cannot move after it all the same.
    pub fn with(mut self, intent: &Intent<'_>, types: &[u8]) -> Option<Self> {
        if self.is_unfinished || self.steps.len() == MAX_STEPS {
            return None;
        }
        self.is_unfinished = intent.bind.is_some();
        self.has_begin |= intent.effects.contains(Effects::OPENS);
        let arguments = intent.bind.map(|bind| bind.arguments).unwrap_or_default();
        self.steps.push(Step { text: intent.text.into(), types: types.into(), arguments: arguments.into() });
        Some(self)
    }

    /// An Execute with this body is being sent. It must be that of the last step.
    pub fn executed(self, body: &[u8]) -> Option<Self> {
        (self.is_unfinished && body.starts_with(&[0])).then_some(Self { is_unfinished: false, ..self })
    }

    pub fn is_complete(&self) -> bool {
        !self.is_unfinished
    }

    /// Whether the transaction is a block, and not just a batch.
    pub fn has_begin(&self) -> bool {
        self.has_begin
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }
}

impl Step {
    pub fn bind(&self) -> Option<Bind<'_>> {
        (!self.arguments.is_empty()).then_some(Bind { portal: b"", statement: b"", arguments: &self.arguments })
    }

    /// Runs it again, unseen by the client.
    pub fn put(&self, writer: &mut Writer<'_>) {
        match self.bind() {
            Some(bind) => writer.once_with(&self.text, &self.types, bind.arguments, Purpose::Vital),
            None => writer.query(&self.text, Note::Preamble),
        }
    }
}
