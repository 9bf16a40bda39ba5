//! Behind a transaction pooler, where nothing on a backend outlasts a transaction and nothing may be left on one.
//!
//! The few settings that such poolers keep for each client are replayed as usual. All others are applied to each
//! transaction with `SET LOCAL`. A statement that could escape them, or leave state, needs `session_url`.

use super::intent::Intent;
use super::pins::STATEFUL;
use super::pipeline::Pipeline;
use super::quote::set_sql;
use super::replay::{Scope, in_order};
use super::sequences::SequenceUse;
use super::settings::Settings;
use crate::sql::settings::is_among;
use crate::sql::{Effects, Head, Hints, Traits, Verb};
use crate::wire::backend::Status;

/// A statement that escapes these gives no wrong result.
const LIMITS: [&str; 2] = ["lock_timeout", "statement_timeout"];

/// What has been done for the present transaction.
#[derive(Debug, Default)]
pub(super) struct Pooler {
    /// The client's settings have been applied.
    is_localized: bool,
    /// Other clients' sequence state has been discarded.
    has_own_sequences: bool,
}

impl Pooler {
    /// Whether a statement cannot be sent to the pooler. It is `movable` if nothing is under way.
    pub fn needs_session(
        &self,
        intent: &Intent<'_>,
        settings: &Settings,
        sequences: &SequenceUse,
        pipeline: &Pipeline,
        movable: bool,
    ) -> bool {
        let effects = intent.effects;
        // Any `CREATE` may make a temporary object through `search_path`, but to be refused for that, it must say so.
        let is_lasting = effects.contains(Effects::DDL) && !intent.has(Traits::NAMES_TEMP);
        let stateful = if is_lasting { STATEFUL - Effects::TEMP } else { STATEFUL };
        // A sequence's value may be another client's unless this transaction has discarded those.
        let reads_sequence = effects.contains(Effects::LASTVAL)
            && !self.has_own_sequences
            && !discards_sequences(intent.hints, pipeline);
        let will_read = effects.contains(Effects::NEXTVAL) && sequences.reads() && movable;
        let escapes_settings = || {
            let may_commit_inside = intent.hints.head == Head::Routine || intent.has(Traits::REFUSES_BLOCK);
            local_settings(settings).any(|(name, _)| name.to_ascii_lowercase().starts_with(b"default_transaction_"))
                || effects.contains(Effects::RESET)
                || (may_commit_inside && !pipeline.is_surely_enclosed())
        };
        effects.intersects(stateful)
            || intent.has(Traits::KEYS_BY_PID)
            || reads_sequence
            || will_read
            || (has_untracked_settings(settings) && escapes_settings())
    }

    /// The statements that must run in front of one with these hints, in the same transaction.
    pub fn statements_before(&mut self, hints: &Hints, settings: &Settings, pipeline: &Pipeline) -> Vec<String> {
        let mut statements = Vec::new();
        if local_settings(settings).next().is_some() {
            // They must come before the first savepoint, so that no return to one undoes them.
            let is_savepoint = pipeline.is_enclosed()
                && hints.first == Verb::OtherTransaction
                && hints.begin.is_none()
                && !hints.traits.contains(Traits::ENDS);
            let only_controls = hints.lone && hints.first != Verb::Other && !is_savepoint;
            let must_be_alone =
                hints.may_need_own_transaction() && !pipeline.is_surely_enclosed() && !has_untracked_settings(settings);
            // A failed transaction can go on only from a savepoint, which has them.
            self.is_localized |= pipeline.status() == Status::Failed && !pipeline.flight().may_recover;
            if !self.is_localized && !only_controls && !must_be_alone {
                self.is_localized = true;
                statements.extend(local_sql(settings));
            }
        }
        if !self.has_own_sequences && discards_sequences(hints, pipeline) {
            self.has_own_sequences = true;
            statements.push("DISCARD SEQUENCES".into());
        }
        statements
    }

    /// A statement has been sent.
    pub fn note(&mut self, hints: &Hints) {
        if hints.traits.contains(Traits::ENDS) {
            self.is_localized = repeats_settings(hints);
        }
    }

    /// Whether the open transaction has all of the client's settings.
    pub fn has_applied(&self, settings: &Settings) -> bool {
        self.is_localized || local_settings(settings).next().is_none()
    }

    /// The error may have come before a `DISCARD SEQUENCES`.
    pub fn hear_error(&mut self) {
        self.has_own_sequences = false;
    }
}

/// Whether a session has settings that a transaction pooler does not keep, and that decide what its statements do.
pub(super) fn has_untracked_settings(settings: &Settings) -> bool {
    local_settings(settings).any(|(name, _)| !is_among(name, &LIMITS))
}

/// Whether a text needs [`local_sql`] again behind each statement that ends a transaction.
pub(super) fn repeats_settings(hints: &Hints) -> bool {
    hints.traits.contains(Traits::ENDS | Traits::GOES_ON_AFTER_ENDING)
}

/// The statements that give a transaction the client's settings.
pub(super) fn local_sql(settings: &Settings) -> impl Iterator<Item = String> {
    local_settings(settings).map(|(name, value)| set_sql("LOCAL", name, value, false))
}

fn local_settings(settings: &Settings) -> impl Iterator<Item = (&[u8], &[u8])> {
    in_order(settings.current()).filter(|&(name, value)| {
        // Since Postgres 12, every positive `extra_float_digits` means what the default does.
        let is_default = is_among(name, &["extra_float_digits"]) && matches!(value, b"1" | b"2" | b"3");
        !is_default && !Scope::Tracked.includes(name)
    })
}

/// Whether a statement gets a `DISCARD SEQUENCES` in front, as it or a later one in its transaction may read one.
fn discards_sequences(hints: &Hints, pipeline: &Pipeline) -> bool {
    // It takes a snapshot, so without need it does not go in front of a text that may set the isolation level.
    let may_be_read = hints.effects.contains(Effects::LASTVAL) || (pipeline.is_enclosed() && hints.lone);
    hints.effects.contains(Effects::NEXTVAL) && may_be_read && pipeline.status() != Status::Failed
}
