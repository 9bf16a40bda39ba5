//! SQL's `PREPARE` and `EXECUTE` share their names with the protocol's statements, whose copies have names of pgpin's.
//!
//! So a statement that SQL refers to is also parsed under its own name, as an *alias*, until the transaction ends.

use super::backend::Batch;
use super::owed::Purpose;
use super::pooled::starts_with;
use super::run::Intent;
use super::{Backend, Env, Session};
use crate::sql::{Command, CommandKind, Effects, Hints};
use crate::wire::frontend::{Parse, Target};

/// An `EXECUTE` of a statement that is an `EXECUTE` is followed this deep.
const MAX_DEPTH: usize = 8;

impl Session {
    /// A text's hints with those of the protocol's statements that it may execute. Their commands take its place.
    #[inline]
    pub(super) fn through_execute(&mut self, intent: &Intent<'_>, env: &Env<'_>) -> Option<Hints> {
        (intent.effects.contains(Effects::EXECUTE) && intent.names_statements()).then(|| self.merge_hints(intent, env))
    }

    fn merge_hints(&mut self, intent: &Intent<'_>, env: &Env<'_>) -> Hints {
        let mut hints = intent.hints.clone();
        let details = hints.details.get_or_insert_default();
        let (mut gone, mut all_gone) = (Vec::new(), false);
        for outer in std::mem::take(&mut details.commands) {
            // `EXPLAIN` and `CREATE TABLE AS` run no utility statement.
            let runs_commands = starts_with(&intent.text[outer.span.clone()], self.dialect, &["execute"]);
            let mut next = Some(outer.kind);
            for _ in 0..MAX_DEPTH {
                let Some(kind) = next.take() else { break };
                match &kind {
                    CommandKind::Deallocate(name) if self.statements.get(name).is_some() => gone.push(name.clone()),
                    CommandKind::DeallocateAll => all_gone = true,
                    CommandKind::Execute(name) if !all_gone && !gone.contains(name) => {
                        if let Some(inner) = self.current_statement(name, env).map(|it| &it.analysis.hints) {
                            // Its parameters are SQL expressions here, so they are as good as computed.
                            let inner = Intent::new(inner, b"", None);
                            hints.effects |= inner.effects;
                            details.settings.extend(inner.settings().map(Box::from));
                            details.resets.extend(inner.resets_inside().map(Box::from));
                            next = inner.commands().first().filter(|_| runs_commands).map(|it| it.kind.clone());
                        }
                    }
                    _ => {}
                }
                details.commands.push(Command { index: outer.index, span: outer.span.clone(), kind });
            }
        }
        hints
    }
}

impl Backend {
    /// Puts the client's statement of that name, if it has one, on the backend under the same.
    pub(super) fn put_alias_of(&mut self, session: &Session, name: &[u8], out: &mut Vec<u8>) {
        let Some(statement) = session.statements.get(name).filter(|_| !name.is_empty()) else { return };
        self.in_context_of(session, statement, out, |backend, out| {
            let parse = Parse { name: &statement.name, text: statement.text(), types: statement.types() };
            backend.replace_alias(parse, out);
        });
    }

    /// Ends the transaction that making aliases has begun. Since Postgres 18, a Query behind them would leave it open.
    pub(super) fn commit_aliases(&mut self, out: &mut Vec<u8>) {
        if !self.is_enclosed() && self.batch != Batch::Open {
            self.put_once(out, b"BEGIN", Purpose::Prefix);
            self.put_once(out, b"COMMIT", Purpose::Prefix);
        }
    }

    /// Takes the name, and no more. That works in a failed transaction too, and takes no snapshot.
    pub(super) fn put_empty_alias(&mut self, name: &[u8], out: &mut Vec<u8>) {
        self.replace_alias(Parse { name, text: b"", types: Parse::NO_TYPES }, out);
    }

    fn replace_alias(&mut self, parse: Parse<'_>, out: &mut Vec<u8>) {
        self.put_close(out, Target::Statement(parse.name), Purpose::Prefix);
        self.put_parse(out, parse, Purpose::Prefix);
        if !self.has_alias(parse.name) {
            self.tenancy.aliases.push(parse.name.into());
        }
    }

    pub(super) fn has_alias(&self, name: &[u8]) -> bool {
        self.tenancy.aliases.iter().any(|alias| **alias == *name)
    }

    /// The client has no such statement any more, and the name may be that of one of SQL's.
    pub(super) fn forget_alias(&mut self, name: &[u8]) {
        self.tenancy.aliases.retain(|alias| **alias != *name);
    }

    #[inline]
    pub(super) fn drop_aliases(&mut self) {
        self.copies.garbage.append(&mut self.tenancy.aliases);
    }
}

/// The name in an `EXECUTE`, which Postgres also looks up to parse and to describe it.
#[inline]
pub(super) fn executed_name(hints: &Hints) -> Option<&[u8]> {
    match &hints.details.as_ref()?.commands[..] {
        [Command { kind: CommandKind::Execute(name), .. }] => Some(name),
        _ => None,
    }
}
