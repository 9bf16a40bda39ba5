//! What pgpin does in front of a client's statement, and its record of all that the statement may do.

use super::backend::Backend;
use super::changes::Restore;
use super::client::{Session, Unsent};
use super::control;
use super::edits::Editor;
use super::ending::{self, Ending, Work};
use super::env::Env;
use super::gate::{Halt, MOVE, Stop};
use super::intent::{CHANGES_SETTINGS, Intent};
use super::listening::pid_warning;
use super::locks::excerpt;
use super::mobility::Step;
use super::occupancy::{Reason, Stage};
use super::owed::Audience;
use super::pipeline::{Batch, Unsettled};
use super::plans::KEEPS_IF_UNSEEN;
use super::pooler;
use super::preamble;
use super::run::{Chore, Run, Splices};
use super::sequences::AFTER_READ;
use super::timers::Timers;
use super::writer::{Internal, Purpose, Writer};
use crate::sql::{self, Effects, Head, Memory, Traits};
use crate::wire::backend::Status;
use crate::wire::{PgError, Sink, Tag, frontend};

impl Backend {
    /// Sends a `BEGIN` that was answered early, with nothing behind it. An error ends the client.
    pub fn begin(&mut self, session: &mut Session, out: &mut Vec<u8>, env: &mut Env<'_>) -> Result<(), PgError> {
        if self.pipeline.blocked().is_none() && preamble::put(self, session, Purpose::Vital, out, env)? {
            Writer::new(&mut self.pipeline, out).sync(Audience::Private);
        }
        Ok(())
    }

    /// Answers the request at the start of `input` if it ends a transaction that has only read, and says how long it
    /// was. Nothing is sent.
    #[inline]
    pub fn end_early(
        &mut self,
        session: &mut Session,
        input: &[u8],
        client: &mut Vec<u8>,
        env: &mut Env<'_>,
    ) -> Option<usize> {
        let occupancy = &self.occupancy;
        let is_plain = occupancy.work != Work::Other
            && self.pipeline.status() == Status::InTransaction
            && self.is_at_rest()
            && self.pooler.is_none()
            && occupancy.stage == Stage::Ready
            && !occupancy.admission.is_refused()
            && !occupancy.may_need_repairs()
            && (occupancy.holdings.touched() | occupancy.holdings.lasting()).is_empty()
            && session.is_between_requests()
            && !env.endings.is_suspended()
            && ending::may_be_late(&session.settings, env.rules);
        let pick = |hints: &_| Ending::statement_for(hints).map(|it| (it, it.text().as_bytes()));
        let answered = is_plain.then(|| control::answer(session, input, client, env, pick))??;
        self.ending = Some(Ending::new(answered.control, env.endings, env.now));
        self.occupancy.begin_statement();
        self.pipeline.assume_ended();
        self.end_transaction(true, env);
        self.put_ready(session, client);
        Some(answered.len)
    }

    /// Stops a listener's request, which begins `input`, unless that is a plain read. Anything else could change the
    /// client's channels, list them or notify one, or hold its notifications back.
    pub(super) fn admit_listener(
        &mut self,
        session: &mut Session,
        input: &[u8],
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Result<(), Halt> {
        let is_under_way = self.pipeline.batch() != Batch::Closed || self.occupancy.stage == Stage::Convoy;
        let is_request = match Tag(input[0]) {
            frontend::FLUSH | frontend::TERMINATE => false,
            frontend::SYNC => session.is_in_transaction(),
            _ => {
                self.occupancy.stage != Stage::Leaving
                    || self.occupancy.is_cleared()
                    || !self.occupancy.holdings.certain().is_empty()
            }
        };
        if is_under_way || !is_request || session.want(input, env).map_err(Halt::Fatal)?.ride.is_some() {
            return Ok(());
        } else if !self.pipeline.owes_nothing() {
            return Err(Halt::AwaitAnswers);
        }
        // The channels are in the client's encoding, and must be there before its transaction is.
        let unsent = std::mem::replace(&mut session.transaction, Unsent::None);
        let is_open = preamble::put(self, session, Purpose::Vital, out, env);
        session.transaction = unsent;
        if is_open.map_err(Halt::Fatal)? {
            Writer::new(&mut self.pipeline, out).sync(Audience::Private);
        }
        Err(if self.settings.serves(&session.settings) { Halt::Stop(Stop::Listen) } else { Halt::AwaitAnswers })
    }

    /// To be called before each of the client's messages.
    #[inline]
    pub(super) fn open_batch(
        &mut self,
        session: &mut Session,
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Result<(), Halt> {
        if self.occupancy.stage == Stage::Leaving {
            if self.occupancy.holdings.certain().is_empty() && !self.occupancy.is_cleared() {
                return Err(MOVE);
            }
            self.occupancy.stage = Stage::Ready;
        }
        if self.pipeline.batch() == Batch::Closed {
            self.prepared.collect_garbage(&mut Writer::new(&mut self.pipeline, out));
        }
        let is_prepared = self.occupancy.stage != Stage::New && self.ending_due().is_none();
        if !is_prepared || session.is_in_transaction() || !self.settings.serves(&session.settings) {
            let why = if matches!(session.transaction, Unsent::Moved | Unsent::Failed) {
                Purpose::Vital
            } else {
                Purpose::Preamble
            };
            preamble::put(self, session, why, out, env).map_err(Halt::Fatal)?;
        }
        self.pipeline.blocked().map_or(Ok(()), |_| Err(Halt::AwaitAnswers))
    }

    /// Sends what must go in front of a statement, and records all that the statement may do. The splices are the
    /// changes that its text needs.
    pub(super) fn start(
        &mut self,
        session: &mut Session,
        intent: &Intent<'_>,
        types: &[u8],
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> (Run, Splices) {
        let executed = session.statements.through_execute(intent, env.catalog);
        let widened = executed.as_ref().map(|hints| Intent::new(hints, intent.text, intent.bind));
        let intent = widened.as_ref().unwrap_or(intent);
        self.statement.clear();
        self.statement.extend_from_slice(excerpt(intent.text));
        session.end_move();
        self.occupancy.begin_statement();
        self.occupancy.changes.overlay.note(intent);
        let has_foreign_marks = || self.marks.has_foreign(session.observer(None, env.catalog));
        let step = Step::of(intent, &self.pipeline, &session.settings, env.rules);
        self.occupancy.mobility.note(step, types, has_foreign_marks);

        // Postgres will refuse it, with an error of its own.
        let is_doomed = self.pipeline.status() == Status::Failed
            && (intent.hints.lone || intent.bind.is_some())
            && !intent.only_controls()
            && !self.pipeline.flight().may_recover;
        let memory = intent.memory();
        let null_guards = match &memory {
            Some(memory) if !memory.nullable.is_empty() && !is_doomed => {
                self.settings.null_guards(memory, &self.marks, &session.settings, env.rules)
            }
            _ => Vec::new(),
        };
        let memory = memory.filter(|_| self.pooler.is_none());
        let (chores, spliced) = match &mut self.pooler {
            Some(pooler) if intent.bind.is_none() && !intent.text.is_empty() => {
                (Vec::new(), pooler.statements_before(intent.hints, &session.settings, &self.pipeline))
            }
            None if !is_doomed => (self.chores(session, intent, memory.as_deref(), env), Vec::new()),
            _ => Default::default(),
        };
        let probes = match (&memory, intent.setter()) {
            (Some(memory), Some(shape)) if !is_doomed => self.doubt_names(session, memory, shape, intent, env),
            _ => Vec::new(),
        };
        let defines = memory.map(|memory| self.note_marks(session, &memory, intent.traits, env));
        if let Some(shape) = self.occupancy.mobility.take_opening() {
            self.marks.open(shape, intent.hints.memory.as_ref().is_some_and(|memory| !memory.defines.is_empty()));
        }

        let mut editor = Editor::new(intent, Writer::new(&mut self.pipeline, out));
        editor.splice_in_front(spliced);
        if self.pooler.is_some() && pooler::repeats_settings(intent.hints) {
            editor.follow_endings(pooler::local_sql(&session.settings).collect(), session, env);
        }
        if !chores.is_empty() {
            let must_join = chores.iter().any(|(chore, _)| matches!(chore, Chore::Guard(_)));
            editor.put_chores(chores, must_join, session, env);
        }
        if !probes.is_empty() {
            editor.follow_with(probes);
        }
        if !null_guards.is_empty() {
            editor.follow_nullable(null_guards, session, env);
        }
        // A cursor, a statement from SQL's `PREPARE` or a new function may have been made to read them.
        self.occupancy.may_read_timers |= intent.has(Traits::READS_TIMERS);
        let follows_ddl = self.occupancy.ddl.is_some();
        let reads_timers = Timers::are_read_by(intent.hints)
            || (self.occupancy.may_read_timers
                && (intent.effects.contains(Effects::EXECUTE)
                    || (follows_ddl && (intent.hints.can_follow_query() || !intent.hints.lone))));
        if reads_timers && !is_doomed {
            editor.reveal_timers(&mut self.occupancy.timers, follows_ddl, session, env);
        }
        let (mut expected, mut lock) = (intent.effects, None);
        if intent.hints.details.is_some() {
            lock = self.occupancy.watch_lock(intent, env);
            editor.redirect_signal(session, self.occupancy.addressee.take().flatten().as_deref());
            expected = editor.plan_commands(session, &mut self.occupancy, &mut self.prepared, &self.settings, env);
        }
        let (mut run, splices) = editor.finish(session, &mut self.prepared);

        let is_counted = lock.as_ref().is_some_and(|lock| lock.counted.is_some());
        if intent.bind.is_some() && (reads_timers || intent.effects.contains(Effects::GUARDED)) {
            run.watch().uses_timers = true;
        }
        let names_pid = |pid| sql::mentions_number(intent.text, pid);
        if intent.claims().contains(Effects::LISTEN)
            && !session.is_dedicated()
            && [self.pid, session.pid()].into_iter().any(names_pid)
        {
            run.watch().warning = Some(Box::new(pid_warning()));
        }
        if lock.is_some() {
            run.watch().lock = lock;
        }
        if let Some(defines) = defines.filter(|defines| !defines.is_empty()) {
            run.watch().defines = defines;
        }
        self.note_effects(session, intent, (!is_counted).then_some(expected), env);
        (run, splices)
    }

    /// What must run before a statement, so that it finds nothing of other clients' and all of its own.
    #[inline]
    fn chores(
        &mut self,
        session: &Session,
        intent: &Intent<'_>,
        memory: Option<&Memory>,
        env: &Env<'_>,
    ) -> Vec<(Chore, String)> {
        let (mut chores, occupancy) = (Vec::new(), &mut self.occupancy);
        if intent.only_controls() {
            return chores;
        }
        if occupancy.changes.restore() == Restore::Now && !self.pipeline.is_at_boundary() {
            let statements = self.settings.restore_if_reset_sql(&session.settings, &occupancy.changes, env.rules);
            chores.extend(statements.into_iter().map(|sql| (Chore::Other, sql)));
        }
        let (mut effects, mut traits) = (intent.effects, intent.traits);
        let runs_no_code = intent.has(Traits::ONLY_RESETS | Traits::NO_SNAPSHOT)
            || (intent.hints.lone && intent.hints.head == Head::NoSnapshot);
        if runs_no_code {
            // A discard would take the snapshot that it does not.
        } else if effects.intersects(Effects::UNKNOWN | Effects::EXECUTE) || occupancy.may_run_unseen_code(intent) {
            traits |= KEEPS_IF_UNSEEN;
            effects |= if effects.contains(Effects::UNKNOWN) { Effects::LASTVAL } else { Effects::NEXTVAL };
        } else if intent.has(Traits::UNKNOWN_RELATION) {
            effects |= Effects::NEXTVAL;
        }
        if self.sequences.must_discard(&session.sequences, effects, intent.hints.shape as u32, env.known.lessons()) {
            chores.push((Chore::DiscardSequences, Internal::DiscardSequences.text().into()));
        }
        let names_others = !runs_no_code && self.plans.note_names(traits, env.catalog);
        if self.plans.note(traits, &session.settings, &occupancy.changes.overlay) || names_others {
            chores.push((Chore::DiscardPlans, Internal::DiscardPlans.text().into()));
        }
        if let Some(memory) = memory {
            chores.extend(self.marks.chores(memory, session.observer(Some(&occupancy.changes.overlay), env.catalog)));
        }
        chores
    }

    /// Notes the custom settings that a statement may make unnoticed, and returns the chores that can prove it did.
    fn doubt_names(
        &self,
        session: &mut Session,
        memory: &Memory,
        shape: u32,
        intent: &Intent<'_>,
        env: &Env<'_>,
    ) -> Vec<(Chore, String)> {
        let observer = session.observer(None, env.catalog);
        // A lone `SET` that fails has made nothing.
        let is_hidden = |name: &&[u8]| !intent.hints.lone || !memory.surely_defines.covers(name);
        let hidden: Vec<Box<[u8]>> = self.marks.hidden(memory, observer).filter(is_hidden).map(Box::from).collect();
        let probes = self.marks.probes(memory, shape, observer, env.known.lessons());
        hidden.iter().for_each(|name| session.marks().doubt(name));
        probes
    }

    /// Returns the custom settings that will be new once the statement has succeeded.
    pub(super) fn note_marks(
        &mut self,
        session: &mut Session,
        memory: &Memory,
        traits: Traits,
        env: &Env<'_>,
    ) -> Vec<Box<[u8]>> {
        if !memory.defines.is_empty() || !memory.compiles.is_empty() || !memory.loads.is_empty() {
            session.marks().note(memory);
        }
        let overlay = Some(&self.occupancy.changes.overlay);
        let path = (!memory.compiles.is_empty()).then(|| session.observer(overlay, env.catalog).path(traits));
        if let Some(path) = path.flatten() {
            memory.compiles.iter().for_each(|&function| session.marks().note_call(function, &path));
        }
        let observer = session.observer(overlay, env.catalog);
        let defines = self.marks.note(memory, traits, observer, env.known.lessons());
        if self.marks.unconfirmed().iter().any(|name| memory.defines.covers(name) && !defines.contains(name)) {
            self.occupancy.holdings.suspect(Effects::SET);
        }
        defines
    }

    /// `expected` are the effects that a check must settle, or `None` if the statement's result will tell all.
    pub(super) fn note_effects(
        &mut self,
        session: &mut Session,
        intent: &Intent<'_>,
        expected: Option<Effects>,
        env: &Env<'_>,
    ) {
        let (effects, is_misread) = (intent.effects, self.may_misread(intent));
        self.occupancy.work.note(intent);
        self.occupancy.note_ddl(session, intent, true, env.rules);
        if let Some(expected) = expected.filter(|_| self.pooler.is_none()) {
            let suspicion = self.occupancy.suspect(intent, expected, is_misread, &session.settings, env);
            // A `BEGIN` or a `SET` runs no code that could advance a sequence.
            let only_sets = intent.is_repeatable() && !suspicion.effects.contains(Effects::NEXTVAL);
            let effects_on_sequences = if only_sets { Effects::empty() } else { suspicion.effects };
            if !suspicion.effects.is_empty() {
                let (shape, lessons) = (intent.hints.shape as u32, env.known.lessons());
                self.sequences.note(&mut session.sequences, effects_on_sequences, suspicion.expected, shape, lessons);
                self.marks.note_buffers(suspicion.expected, &session.settings, lessons);
            }
            if suspicion.expected.contains(Effects::LASTVAL) && self.lingers_for_sequences() {
                self.occupancy.stay(Reason::Sequences, env.now + AFTER_READ);
            }
            if effects.contains(Effects::SET_ANY) || intent.has(Traits::IN_DOUBT) {
                self.settings.expect_unnamed();
            }
            if suspicion.effects.contains(Effects::PREPARE) {
                // It may deallocate them.
                self.pipeline.forget_own_statements();
            }
            if intent.has(Traits::CACHED_NEXTVAL) {
                self.sequences.note_cached_values();
            }
        }
        if self.pooler.is_none() {
            self.occupancy.note_compilation(intent, env);
        }
        self.occupancy.note_ddl(session, intent, false, env.rules);
        self.occupancy.ran_foreign_code |= intent.has(Traits::RUNS_FOREIGN_CODE);

        let writes = effects.contains(Effects::IMPURE) && expected.is_some() && !intent.only_controls();
        if writes && !session.has_volatile_writes() && intent.may_be_volatile(&session.settings, env.rules) {
            session.note_volatile_writes();
        }
        self.pipeline.note_statement(intent, writes);
        // The end of this batch may undo settings by which the next one would be judged.
        let may_undo_settings = self.occupancy.changes.overlay.any != 0 && self.pipeline.may_end_with_settings();
        if self.occupancy.may_need_repairs()
            || may_undo_settings
            || (env.rules.forbid_transactions && effects.contains(Effects::OPENS))
        {
            self.pipeline.unsettle(Unsettled::NEXT_BATCH);
        }
        if let Some(pooler) = &mut self.pooler {
            pooler.note(intent.hints);
            if effects.contains(Effects::NEXTVAL) {
                session.sequences.disown();
            }
        }
    }

    /// Whether a statement that has not been answered may have changed where this one's strings end.
    pub(super) fn may_misread(&self, intent: &Intent<'_>) -> bool {
        intent.has(Traits::HAS_BACKSLASH) && self.pipeline.flight().effects.intersects(CHANGES_SETTINGS)
    }
}
