//! Behind a transaction pooler, where nothing on a backend outlasts a transaction and nothing may be left on one.
//!
//! The few settings that such poolers keep for each client are replayed as usual. All others are applied to each
//! transaction with `SET LOCAL`. A statement that could escape them, or leave state, needs `session_url`.

use super::edits::{Edit, Splices};
use super::owed::Purpose;
use super::pins::STATEFUL;
use super::run::{Intent, Run};
use super::settings::{is_among, set_sql};
use super::{Backend, Session};
use crate::sql::{self, Dialect, Effects, Hints, Token, Verb};
use crate::wire::Params;
use crate::wire::backend::Status;

const TRACKED: [&str; 5] =
    ["application_name", "client_encoding", "DateStyle", "TimeZone", "standard_conforming_strings"];

/// A statement that escapes these gives no wrong result.
const LIMITS: [&str; 2] = ["lock_timeout", "statement_timeout"];

pub(super) fn is_tracked(name: &[u8]) -> bool {
    is_among(name, &TRACKED)
}

pub(super) fn tracked(settings: &Params) -> Params {
    settings.filtered(is_tracked)
}

impl Session {
    /// Whether it has settings that a transaction pooler does not keep, and that decide what its statements do.
    pub fn has_untracked_settings(&self) -> bool {
        self.local_settings().any(|(name, _)| !is_among(name, &LIMITS))
    }

    fn local_settings(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.settings.iter().filter(|&(name, value)| {
            // Since Postgres 12, every positive `extra_float_digits` means what the default does.
            let is_default = is_among(name, &["extra_float_digits"]) && matches!(value, b"1" | b"2" | b"3");
            !is_default && !is_tracked(name)
        })
    }
}

impl Backend {
    /// Whether a statement cannot be sent to a transaction pooler. It is `movable` if nothing is under way.
    pub(super) fn needs_session(&self, session: &Session, intent: &Intent<'_>, movable: bool) -> bool {
        let (effects, text) = (intent.effects, intent.text);
        // Any `CREATE` may make a temporary object through `search_path`, but to be refused for that, it must say so.
        // Strings count too, as they may be the body of a `DO`.
        let says = |words: &[&str]| {
            text.split(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_').any(|word| is_among(word, words))
        };
        let is_lasting =
            effects.contains(Effects::DDL) && says(&["create", "into"]) && !says(&["temp", "temporary", "pg_temp"]);
        let stateful = if is_lasting { STATEFUL - Effects::TEMP } else { STATEFUL };
        // A sequence's value may be another client's unless this transaction has discarded those.
        let reads_sequence =
            effects.contains(Effects::LASTVAL) && !self.tenancy.own_sequences && !self.discards_sequences(intent.hints);
        let will_read = effects.contains(Effects::NEXTVAL) && session.reads_sequences() && movable;
        let escapes_settings = || {
            let may_commit_inside = self.status == Status::Idle && starts_with(text, session.dialect, &["call", "do"]);
            session.local_settings().any(|(name, _)| name.to_ascii_lowercase().starts_with(b"default_transaction_"))
                || effects.contains(Effects::RESET)
                || may_commit_inside
                || (!intent.hints.lone && goes_on_after_ending(text, session.dialect))
        };
        effects.intersects(stateful)
            || reads_sequence
            || will_read
            || (session.has_untracked_settings() && escapes_settings())
    }

    /// Gives the transaction of an extended query its settings.
    pub(super) fn put_local_settings(&mut self, session: &Session, hints: &Hints, text: &[u8], out: &mut Vec<u8>) {
        for statement in self.local_statements(session, hints, text) {
            self.put_once(out, statement.as_bytes(), Purpose::Prefix);
        }
    }

    /// The same for a simple Query. They go in its text: since Postgres 18, it would not end their transaction.
    pub(super) fn splice_local_settings(
        &mut self,
        session: &Session,
        intent: &Intent<'_>,
        run: &mut Run,
        splices: &mut Splices,
    ) {
        let statements = self.local_statements(session, intent.hints, intent.text);
        if !statements.is_empty() {
            run.watch().edits.extend((0..statements.len()).map(|index| (index, Edit::Swallow)));
            splices.insert(0, statements);
        }
    }

    /// Whether a statement gets a `DISCARD SEQUENCES` in front, as it or a later one in its transaction may read one.
    fn discards_sequences(&self, hints: &Hints) -> bool {
        // It takes a snapshot, so without need it does not go in front of a text that may set the isolation level.
        let may_be_read = hints.effects.contains(Effects::LASTVAL) || (self.is_enclosed() && hints.lone);
        hints.effects.contains(Effects::NEXTVAL) && may_be_read && self.status != Status::Failed
    }

    fn local_statements(&mut self, session: &Session, hints: &Hints, text: &[u8]) -> Vec<String> {
        let mut statements = self.set_locals(session, hints, text);
        if !self.tenancy.own_sequences && self.discards_sequences(hints) {
            // The next batch must know whether this one has ended the transaction.
            (self.tenancy.own_sequences, self.flight.ends_in_barrier) = (true, true);
            statements.push("DISCARD SEQUENCES".into());
        }
        statements
    }

    fn set_locals(&mut self, session: &Session, hints: &Hints, text: &[u8]) -> Vec<String> {
        if session.local_settings().next().is_none() {
            return Vec::new();
        }
        // The next batch must know whether this one has ended the transaction.
        self.flight.ends_in_barrier = true;
        let only_controls = hints.lone && hints.first != Verb::Other;
        let needs_to_be_alone = || {
            let kinds = ["alter", "call", "cluster", "create", "discard", "do", "drop", "reindex", "vacuum"];
            !session.has_untracked_settings() && starts_with(text, session.dialect, &kinds)
        };
        if self.tenancy.localized || only_controls || self.status == Status::Failed || needs_to_be_alone() {
            return Vec::new();
        }
        self.tenancy.localized = true;
        session.local_settings().map(|(name, value)| set_sql("LOCAL", name, value, false)).collect()
    }
}

fn is_any(token: &Token<'_>, words: &[&str]) -> bool {
    words.iter().any(|word| token.is(word))
}

pub(super) fn starts_with(text: &[u8], dialect: Dialect, words: &[&str]) -> bool {
    sql::tokens(text, dialect).find(|token| !token.is_punct(b';')).is_some_and(|first| is_any(&first, words))
}

/// Whether a statement follows one that ends a transaction or returns to a savepoint.
fn goes_on_after_ending(text: &[u8], dialect: Dialect) -> bool {
    let mut is_first = true;
    let mut first_words =
        sql::tokens(text, dialect).filter(|token| std::mem::replace(&mut is_first, token.is_punct(b';')) && !is_first);
    first_words.any(|word| is_any(&word, &["abort", "commit", "end", "rollback"])) && first_words.next().is_some()
}
