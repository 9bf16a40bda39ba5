//! The few statements whose text or replies must change, because the backend is not the client's own connection.

use std::ops::Range;

use super::changes::resets;
use super::client::Session;
use super::env::{Env, Event};
use super::intent::Intent;
use super::occupancy::Occupancy;
use super::pins::{ANYTHING, Pins};
use super::pipeline::{Retention, Unsettled};
use super::prepared::Prepared;
use super::replay::ServerSettings;
use super::run::{Chore, Edit, Run, Splices};
use super::settings::AUTHORIZATION;
use super::signal::{self, Signal};
use super::timers::{Since, Timers};
use super::writer::{Internal, Purpose, Writer};
use crate::sql::{self, ALL_SETTINGS, Command, CommandKind, Effects, Head, Hints, Traits, Verb};
use crate::wire::backend::Status;

/// Stands in for the `DEALLOCATE` of a statement that is not on the backend under that name. Like it, this returns no
/// rows and fails only in a failed transaction. It is no longer than any `DEALLOCATE`, and takes no snapshot.
const NO_OP: &str = "UNLISTEN pgp";

/// Plans the changes to one statement, and sends what must go in front of it.
pub(super) struct Editor<'a, 'w> {
    intent: &'a Intent<'a>,
    writer: Writer<'w>,
    run: Run,
    /// By the position of the client's statement that each is for.
    edits: Vec<(usize, Edit)>,
    insertions: Vec<Insertion>,
    replacements: Vec<(Range<usize>, String)>,
    /// What has been sent in front has begun a transaction, which the statement must not share.
    needs_commit: bool,
}

/// Statements of pgpin's that go into the client's text.
struct Insertion {
    /// The place in the text, and how many of the client's statements come before it.
    at: usize,
    behind: usize,
    chores: Vec<(Chore, String)>,
}

impl<'a, 'w> Editor<'a, 'w> {
    #[inline]
    pub fn new(intent: &'a Intent<'a>, writer: Writer<'w>) -> Self {
        let run = Run { copies_in: intent.effects.contains(Effects::COPY_IN), watch: None };
        Self {
            intent,
            writer,
            run,
            edits: Vec::new(),
            insertions: Vec::new(),
            replacements: Vec::new(),
            needs_commit: false,
        }
    }

    /// Puts statements at the start of a Query's text. Since Postgres 18, a Query would not end their transaction if
    /// they were sent in front of it.
    pub fn splice_in_front(&mut self, statements: Vec<String>) {
        self.insert(0, 0, others(statements));
    }

    /// Runs statements behind each one in a Query that ends a transaction.
    pub fn follow_endings(&mut self, sequel: Vec<String>, session: &Session, env: &Env<'_>) {
        for (index, (end, hints)) in statements(self.intent.text, session, env).enumerate() {
            if hints.traits.contains(Traits::ENDS) {
                self.insert(end, index + 1, others(sequel.clone()));
            }
        }
    }

    /// Gives the idle timers the client's values in front of each statement that may read them. Any can, if it
    /// `follows_ddl` that the catalog has not seen.
    pub fn reveal_timers(&mut self, timers: &mut Timers, mut follows_ddl: bool, session: &Session, env: &Env<'_>) {
        let (intent, settings, is_enclosed) = (self.intent, &session.settings, self.writer.pipeline.is_enclosed());
        let may_set = intent.effects.intersects(Effects::GUARDED | Effects::RESET | Effects::SET_COMPUTED);
        if !self.is_script() {
            let statements = timers.reveal(is_enclosed, Since::Nothing, settings, env.rules);
            return self.put_chores(others(statements), true, session, env);
        }
        let (mut at, mut since) = (0, Since::Nothing);
        for (behind, (end, hints)) in statements(intent.text, session, env).enumerate() {
            let runs_new_code = follows_ddl && hints.can_follow_query();
            follows_ddl |= hints.effects.contains(Effects::DDL);
            if Timers::are_read_by(&hints) || hints.effects.contains(Effects::EXECUTE) || runs_new_code {
                self.insert(at, behind, others(timers.reveal(true, since, settings, env.rules)));
            }
            since = match hints.first {
                Verb::Commit | Verb::Rollback => Since::Ending,
                _ if may_set || hints.first == Verb::OtherTransaction => since.max(Since::Change),
                _ => since,
            };
            at = end;
        }
    }

    /// Runs chores before the statement does anything. With `must_join`, those for a Query of several statements share
    /// its transaction.
    pub fn put_chores(&mut self, chores: Vec<(Chore, String)>, must_join: bool, session: &Session, env: &Env<'_>) {
        let (hints, is_at_boundary) = (self.intent.hints, self.writer.pipeline.is_at_boundary());
        if chores.is_empty() {
            return;
        }
        // They count as done from now on, unless an error shows otherwise.
        self.writer.pipeline.unsettle(Unsettled::NEXT_BATCH);
        if self.is_script() && (must_join || !is_at_boundary) {
            // Transaction control may be all that can run, and `SET TRANSACTION` and `LOCK` must come before any
            // snapshot.
            let only_discards =
                chores.iter().all(|(it, _)| matches!(it, Chore::DiscardPlans | Chore::DiscardSequences));
            let (mut at, mut behind) = (0, 0);
            for (end, hints) in statements(self.intent.text, session, env) {
                let goes_first =
                    hints.traits.contains(Traits::ONLY_SETS) || (only_discards && hints.head == Head::NoSnapshot);
                if hints.first == Verb::Other && !goes_first {
                    break;
                }
                (at, behind) = (end, behind + 1);
            }
            return self.insert(at, behind, chores);
        }
        // A plain statement of the protocol cannot tell that it shares its transaction.
        let is_plain = self.intent.bind.is_some() && hints.first == Verb::Other && hints.head == Head::Other;
        self.needs_commit |= is_at_boundary && (must_join || !is_plain || hints.details.is_some());
        for (chore, sql) in chores {
            match chore {
                Chore::DiscardPlans => self.writer.internal(Internal::DiscardPlans, &[], Purpose::Prefix),
                Chore::DiscardSequences => self.writer.internal(Internal::DiscardSequences, &[], Purpose::Prefix),
                _ => self.writer.once(&sql, Purpose::Prefix),
            }
            self.writer.pipeline.note_chore(chore);
        }
    }

    /// Runs chores behind the statement and in its transaction, if it could not tell.
    pub fn follow_with(&mut self, chores: Vec<(Chore, String)>) {
        let Intent { hints, text, bind, .. } = self.intent;
        let may_end = self.intent.has(Traits::MAY_END_INSIDE);
        let bears_company = match hints.head {
            Head::Routine => !may_end || self.writer.pipeline.is_enclosed(),
            head => matches!(head, Head::Other | Head::Execute),
        };
        if !bears_company
            || !hints.lone
            || hints.effects.intersects(Effects::COPY_IN | Effects::PREPARE)
            || text.is_empty()
        {
            return;
        }
        match bind {
            Some(_) => self.run.watch().sequel.extend(chores),
            None => self.follow_statement(0, text.len(), chores),
        }
    }

    /// Runs guards behind each statement that may give a setting a computed value.
    pub fn follow_nullable(&mut self, guards: Vec<(Chore, String)>, session: &Session, env: &Env<'_>) {
        if !self.is_script() {
            return self.follow_with(guards);
        }
        for (index, (end, hints)) in statements(self.intent.text, session, env).enumerate() {
            let resets = hints.details.is_some_and(|details| !details.resets.is_empty());
            if resets || hints.memory.is_some_and(|memory| !memory.nullable.is_empty()) {
                self.follow_statement(index, end, guards.clone());
            }
        }
    }

    /// Redirects a signal for a login pid: the session's own, or that of a client whose role is `addressee`.
    pub fn redirect_signal(&mut self, session: &Session, addressee: Option<&str>) {
        let Some(signal) = Signal::of(self.intent) else { return };
        let whole = 0..self.intent.text.len();
        if signal.pid == session.pid() {
            self.replacements.extend(signal::rewrite_own(self.intent).map(|text| (whole, text)));
        } else if let Some(text) = addressee.and_then(|role| signal::rewrite(self.intent, role)) {
            self.replacements.push((whole, text));
            self.run.watch().signal = Some(signal);
        }
    }

    /// Plans the edits for the commands in the text, and returns the effects that are left for a check to settle.
    pub fn plan_commands(
        &mut self,
        session: &Session,
        occupancy: &mut Occupancy,
        prepared: &mut Prepared,
        server: &ServerSettings,
        env: &mut Env<'_>,
    ) -> Effects {
        let intent = self.intent;
        let keeps_names = self.writer.pipeline.retention() == Retention::Session;
        let is_alone = intent.hints.lone && self.writer.pipeline.is_at_boundary();
        let (mut effects, mut has_reset, mut all_gone) = (intent.effects, false, false);
        let (mut gone, mut aliased) = (Vec::<&[u8]>::new(), Vec::<&[u8]>::new());
        for command in intent.commands() {
            let is_own = |name: &[u8]| session.statements.get(name).is_some() && !all_gone && !gone.contains(&name);
            match &command.kind {
                // Outside a transaction it only gives a warning, which company in the same Query would prevent.
                CommandKind::ResetLocal(_) if is_alone && intent.bind.is_none() => {}
                CommandKind::Reset(_) | CommandKind::ResetLocal(_) | CommandKind::ResetAll => {
                    let (reset, scope) = match &command.kind {
                        CommandKind::Reset(name) => (&**name, "SESSION"),
                        CommandKind::ResetLocal(name) => (&**name, "LOCAL"),
                        _ => (ALL_SETTINGS, "SESSION"),
                    };
                    has_reset |= reset != AUTHORIZATION && scope == "SESSION";
                    // The backend resets to its own defaults, and the client expects those of its startup packet.
                    let (was_reset, settings) = (|name: &[u8]| resets(reset, name), &session.settings);
                    let mut statements = server.restore_sql(was_reset, scope, settings, env.rules);
                    statements.extend(occupancy.timers.follow_reset(intent, was_reset, scope, settings, env.rules));
                    self.follow(command, statements);
                }
                CommandKind::DiscardAll | CommandKind::DeallocateAll => {
                    all_gone = true;
                    self.free_names();
                    if command.kind == CommandKind::DiscardAll {
                        self.edits.push((command.index, Edit::DiscardAll));
                        // The startup settings must be back before this batch's ReadyForQuery.
                        self.writer.pipeline.unsettle(Unsettled::NEXT_BATCH);
                    }
                }
                CommandKind::Deallocate(name) if is_own(name) => {
                    self.free_names();
                    // Where a later statement could tell, the real thing runs, and takes the snapshot that it would.
                    let has_alias = prepared.has_alias(name) || (keeps_names && !is_alone);
                    if !has_alias {
                        self.replacements
                            .push((command.span.clone(), format!("{NO_OP:0$}", command.span.len().min(1024))));
                    } else if !aliased.contains(&&**name) {
                        // Its Parse may have failed.
                        prepared.put_empty_alias(name, &mut self.writer);
                    }
                    self.edits.push((command.index, Edit::Deallocate { name: name.clone(), has_alias }));
                    gone.push(name);
                }
                CommandKind::Prepare(name) if is_own(name) && keeps_names && !aliased.contains(&&**name) => {
                    prepared.put_empty_alias(name, &mut self.writer);
                }
                CommandKind::Execute(name) => {
                    if is_own(name) && keeps_names && !aliased.contains(&&**name) {
                        prepared.put_alias(name, &session.statements, &session.settings, &mut self.writer);
                        self.needs_commit |= intent.bind.is_none() && self.writer.pipeline.is_at_boundary();
                        aliased.push(name);
                    }
                    effects |= ANYTHING;
                }
                CommandKind::NeedsDatabasesEmpty(names) => {
                    env.log.events.extend(names.iter().cloned().map(Event::NeedsDatabaseEmpty));
                }
                _ => {}
            }
        }
        // A session that has only its startup settings has them again after the reset and its repair.
        if has_reset && !session.has_own_settings() && !occupancy.holdings.doubts().contains(Pins::SETTING) {
            let does_more =
                effects.intersects(Effects::SET | Effects::SET_ANY) || intent.resets_inside().next().is_some();
            effects.set(Effects::RESET, does_more);
        }
        effects
    }

    /// Sends the last of what goes in front. If the statement lists the backend's prepared statements, it will find the
    /// client's, and no others.
    #[inline]
    pub fn finish(mut self, session: &Session, prepared: &mut Prepared) -> (Run, Splices) {
        let pipeline = &*self.writer.pipeline;
        let lists = self.intent.has(Traits::READS_STATEMENTS) && pipeline.retention() == Retention::Session;
        // An earlier statement of the batch may have ended a failed transaction.
        let may_run =
            pipeline.status() != Status::Failed || (self.intent.bind.is_some() && pipeline.flight().may_recover);
        if lists && may_run {
            self.needs_commit |= session.statements.len() > 0 && pipeline.is_at_boundary();
            for statement in session.statements.named() {
                prepared.put_alias(&statement.name, &session.statements, &session.settings, &mut self.writer);
            }
        }
        if self.needs_commit {
            self.writer.commit(Purpose::Prefix);
        }
        if self.run.watch.as_ref().is_some_and(|watch| watch.frees_names) {
            self.writer.pipeline.forget_own_statements();
        }
        if lists {
            prepared.hide_copies(&mut self.writer);
        }
        self.into_parts()
    }

    /// Whether it is a Query of several statements, which run in one transaction unless they say otherwise.
    fn is_script(&self) -> bool {
        self.intent.bind.is_none() && !self.intent.hints.lone && !self.intent.text.is_empty()
    }

    fn insert(&mut self, at: usize, behind: usize, chores: Vec<(Chore, String)>) {
        if !chores.is_empty() {
            self.insertions.push(Insertion { at, behind, chores });
        }
    }

    /// Puts chores behind the statement of a Query that ends there.
    fn follow_statement(&mut self, index: usize, end: usize, chores: Vec<(Chore, String)>) {
        if self.edits.last() != Some(&(index, Edit::Defer)) {
            self.edits.push((index, Edit::Defer));
        }
        // The text may end in a comment.
        self.insert(end, index + 1, chores.into_iter().map(|(chore, sql)| (chore, format!("\n;{sql}"))).collect());
    }

    /// Puts statements behind a command.
    fn follow(&mut self, command: &Command, statements: Vec<String>) {
        if !statements.is_empty() && self.intent.bind.is_none() {
            self.edits.push((command.index, Edit::Defer));
        }
        // In front of whatever has been put there for the next statement.
        let later = self.insertions.split_off(
            self.insertions.iter().position(|it| it.at >= command.span.end).unwrap_or(self.insertions.len()),
        );
        self.insert(command.span.end, command.index + 1, others(statements));
        self.insertions.extend(later);
    }

    /// Numbers the statements of the text as it will be sent.
    #[inline]
    fn into_parts(mut self) -> (Run, Splices) {
        if self.edits.is_empty() && self.insertions.is_empty() && self.replacements.is_empty() {
            return (self.run, Splices::default());
        }
        self.edits.sort_by_key(|(index, _)| *index);
        self.insertions.sort_by_key(|insertion| insertion.behind);
        let mut splices: Vec<_> = self.replacements.into_iter().map(|(span, sql)| (span, vec![sql])).collect();
        let (numbered, mut edits, mut added) = (&mut self.run.watch().edits, self.edits.into_iter().peekable(), 0);
        for Insertion { at, behind, chores } in self.insertions {
            numbered.extend(
                std::iter::from_fn(|| edits.next_if(|(index, _)| *index < behind))
                    .map(|(index, edit)| (index + added, edit)),
            );
            let (chores, statements): (Vec<_>, Vec<_>) = chores.into_iter().unzip();
            numbered.extend((behind + added..).zip(chores.into_iter().map(Edit::Chore)));
            added += statements.len();
            splices.push((at..at, statements));
        }
        numbered.extend(edits.map(|(index, edit)| (index + added, edit)));
        (self.run, Splices::new(splices))
    }

    fn free_names(&mut self) {
        self.writer.pipeline.unsettle(Unsettled::NAMES);
        self.run.watch().frees_names = true;
    }
}

/// Where each statement of a text ends, and its own hints.
fn statements<'a>(text: &'a [u8], session: &Session, env: &Env<'a>) -> impl Iterator<Item = (usize, Hints)> + use<'a> {
    let (dialect, catalog, mut at) = (session.settings.dialect(), env.catalog, 0);
    std::iter::from_fn(move || {
        let start = at;
        at += sql::first_statement_end(&text[start..], dialect);
        (at > start).then(|| (at, sql::analyze(&text[start..at], dialect, catalog)))
    })
}

fn others(statements: Vec<String>) -> Vec<(Chore, String)> {
    statements.into_iter().map(|sql| (Chore::Other, sql)).collect()
}
