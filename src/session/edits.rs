//! The few statements whose text or replies must change, because the backend is not the client's own connection.

use std::ops::Range;

use super::guard::IdleKind;
use super::pins::ANYTHING;
use super::run::{Intent, Run};
use super::settings::{AUTHORIZATION, ROLE, restore_sql};
use super::{Backend, Env, Event, Pins, Session};
use crate::sql::{CommandKind, Dialect, Effects};

/// Stands in for the `DEALLOCATE` of a statement that is not on the backend under that name. Like it, this returns no
/// rows and fails only in a failed transaction. It is no longer than any `DEALLOCATE`.
const NO_OP: &str = "UNLISTEN pgp";

/// What to do with the replies to one statement of a text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Edit {
    /// It is pgpin's own.
    Swallow,
    /// Its CommandComplete waits for pgpin's statements behind it, as the last one in a Query follows the commit.
    Defer,
    /// It is the `DEALLOCATE` of this statement's alias, or stands in for one if the statement has none.
    Deallocate {
        name: Box<[u8]>,
        has_alias: bool,
    },
    DiscardAll,
    /// It shows this idle timer.
    Unmask(IdleKind),
}

/// Ranges of a text, in order, with the statements that replace them. An empty range is an insertion.
#[derive(Debug, Default)]
pub(super) struct Splices(Vec<(Range<usize>, Vec<String>)>);

impl Splices {
    /// Adds statements at the start of the text, or at the end of one of its own.
    pub fn insert(&mut self, at: usize, statements: Vec<String>) {
        self.0.push((at..at, statements));
    }

    fn texts(&self) -> impl Iterator<Item = (&Range<usize>, String)> {
        self.0.iter().map(|(range, statements)| match (range.is_empty(), statements.join(";")) {
            (true, sql) => (range, format!(";{sql};")),
            (false, sql) => (range, sql),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn apply(&self, text: &[u8]) -> Vec<u8> {
        let (mut spliced, mut at) = (Vec::new(), 0);
        for (range, sql) in self.texts() {
            spliced.extend_from_slice(&text[at..range.start]);
            spliced.extend_from_slice(sql.as_bytes());
            at = range.end;
        }
        spliced.extend_from_slice(&text[at..]);
        spliced
    }

    /// For each, the middle of its place in the spliced text, and how far all that follows has moved, in characters.
    /// An error's position never lies within a splice, so the middle tells before from after.
    pub fn shifts(&self, text: &[u8], dialect: Dialect) -> Vec<(isize, isize)> {
        let (mut shift, mut counted, mut start) = (0, 0, 0);
        let shifts = self.texts().map(|(range, sql)| {
            start += dialect.characters(&text[std::mem::replace(&mut counted, range.start)..range.start]);
            let middle = (start + sql.len() / 2) as isize + shift;
            shift += sql.len() as isize - dialect.characters(&text[range.clone()]) as isize;
            (middle, shift)
        });
        shifts.collect()
    }

    /// A portal has one statement, so it either gets a sequel or is bound to the text that is returned.
    pub fn for_portal(mut self, run: &mut Run) -> Option<String> {
        let (range, mut statements) = self.0.pop()?;
        if range.is_empty() {
            run.watch().sequel = statements;
            return None;
        }
        statements.pop()
    }
}

impl Backend {
    /// Plans the edits that a statement needs, and returns the effects that are left for a question to settle.
    pub(super) fn plan_edits(
        &mut self,
        session: &Session,
        intent: &Intent<'_>,
        run: &mut Run,
        splices: &mut Splices,
        out: &mut Vec<u8>,
        env: &mut Env<'_>,
    ) -> Effects {
        let mut effects = intent.effects;
        let (mut inserted, mut resets) = (splices.0.first().map_or(0, |(_, statements)| statements.len()), false);
        let mut gone: Vec<&[u8]> = Vec::new();
        let mut aliased: Vec<&[u8]> = Vec::new();
        let mut all_gone = false;
        for command in intent.commands() {
            let index = command.index + inserted;
            let own = |name: &[u8]| session.statements.get(name).filter(|_| !all_gone && !gone.contains(&name));
            match &command.kind {
                // Outside a transaction it only gives a warning, which company in the same Query would prevent.
                CommandKind::ResetLocal(_) if intent.hints.lone && intent.bind.is_none() && !self.is_enclosed() => {}
                CommandKind::Reset(_) | CommandKind::ResetLocal(_) | CommandKind::ResetAll => {
                    let (only, local) = match &command.kind {
                        CommandKind::Reset(name) => (Some(&**name), false),
                        CommandKind::ResetLocal(name) => (Some(&**name), true),
                        _ => (None, false),
                    };
                    resets |= only != Some(AUTHORIZATION) && !local;
                    // The backend resets to its own defaults, and the client expects those of its startup packet.
                    let was_reset = |name: &[u8]| match only {
                        Some(only) => only.eq_ignore_ascii_case(name) || (only == AUTHORIZATION && name == ROLE),
                        None => name != ROLE && name != AUTHORIZATION,
                    };
                    let startup =
                        if self.pooled { self.settings.clone() } else { env.rules.base.merged(&session.startup) };
                    let scope = if local { "LOCAL" } else { "SESSION" };
                    let mut statements = restore_sql(&startup, was_reset, scope);
                    statements.extend(self.mark_reset_timers(session, intent, was_reset, scope, env.rules));
                    if !statements.is_empty() {
                        run.watch().edits.extend(intent.bind.is_none().then_some((index, Edit::Defer)));
                        run.watch().edits.extend((1..=statements.len()).map(|offset| (index + offset, Edit::Swallow)));
                        inserted += statements.len();
                        splices.insert(command.span.end, statements);
                    }
                }
                CommandKind::DiscardAll | CommandKind::DeallocateAll => {
                    (all_gone, self.flight.named, run.watch().frees_names) = (true, true, true);
                    if command.kind == CommandKind::DiscardAll {
                        run.watch().edits.push((index, Edit::DiscardAll));
                        // The startup settings must be back before this batch's ReadyForQuery.
                        self.flight.ends_in_barrier = true;
                    }
                }
                CommandKind::Deallocate(name) => {
                    if own(name).is_some() {
                        (self.flight.named, run.watch().frees_names) = (true, true);
                        let has_alias = self.has_alias(name);
                        if !has_alias {
                            let no_op = format!("{NO_OP:0$}", command.span.len().min(1024));
                            splices.0.push((command.span.clone(), vec![no_op]));
                        } else if !aliased.contains(&&**name) {
                            // Its Parse may have failed.
                            self.put_empty_alias(name, out);
                        }
                        run.watch().edits.push((index, Edit::Deallocate { name: name.clone(), has_alias }));
                        gone.push(name);
                    } else {
                        self.guard_own_names(name);
                    }
                }
                CommandKind::Prepare(name) => {
                    if own(name).is_some() && !self.pooled && !aliased.contains(&&**name) {
                        self.put_empty_alias(name, out);
                    }
                }
                CommandKind::Execute(name) => {
                    if own(name).is_some() && !self.pooled && !aliased.contains(&&**name) {
                        self.put_alias_of(session, name, out);
                        aliased.push(name);
                    }
                    effects |= ANYTHING;
                }
                CommandKind::Show(name) | CommandKind::ShowCall(name) => {
                    run.watch().edits.extend(IdleKind::named(name).map(|kind| (index, Edit::Unmask(kind))));
                }
                CommandKind::NeedsDatabasesEmpty(names) => {
                    env.log.events.extend(names.iter().cloned().map(Event::NeedsDatabaseEmpty));
                }
            }
        }
        if !aliased.is_empty() && intent.bind.is_none() {
            self.commit_aliases(out);
        }
        // A session that has only its startup settings has them again after the reset and its repair.
        if resets && !session.has_own_settings() && !self.tenancy.holdings.doubts.contains(Pins::SETTING) {
            let does_more =
                effects.intersects(Effects::SET | Effects::SET_ANY) || intent.resets_inside().next().is_some();
            effects.set(Effects::RESET, does_more);
        }
        effects
    }
}
