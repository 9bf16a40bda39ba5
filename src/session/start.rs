//! What pgpin does around a client's statement: making the backend the client's, deciding whether the statement may run
//! there, recording what it may do, and putting right what it has upset.

use super::analysis::Analysis;
use super::backend::Backend;
use super::begin::EarlyBegin;
use super::changes::{Restore, startup_settings_reset_by};
use super::client::{Session, Unsent};
use super::compiled::FirstCall;
use super::control;
use super::edits::Editor;
use super::ending::{self, Ending, Work};
use super::env::Env;
use super::errors::{early_reset, foreign_mark, lost_types, unsure_name};
use super::intent::{CHANGES_SETTINGS, Intent};
use super::listening::pid_warning;
use super::locks::excerpt;
use super::marks::Need;
use super::occupancy::{Admission, Reason, Repair, Stage};
use super::owed::{Audience, Note};
use super::pins::Pins;
use super::pipeline::{Batch, Blocked, Unsettled};
use super::plans::{KEEPS_ANYTHING, KEEPS_IF_UNSEEN};
use super::prologue::Prologue;
use super::rules::Rules;
use super::run::{Chore, Run, Splices};
use super::sequences::AFTER_READ;
use super::signal::Signal;
use super::writer::{Internal, Purpose, Writer};
use crate::sql::{self, Effects, Head, Memory, Traits, Verb};
use crate::wire::backend::Status;
use crate::wire::{Malformed, PgError, Sink, Tag, frontend};

/// Why no more of a client's input was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// What is left is not yet a message.
    NeedsInput,
    /// The backend must answer first.
    Stalled,
    /// The next statement must not run here just now: the pool must agree to it, this backend is unfit for it, or the
    /// server is a transaction pooler and the statement `needs_session` or cannot be judged yet. If it is `movable`,
    /// nothing is under way here.
    Gate {
        needs_session: bool,
        movable: bool,
    },
    /// The next statement signals this pid, which may be a client's. Call [`Backend::identify`], and submit again.
    Signal(i32),
    /// The client's channels must be put on this backend first. Call [`Backend::take_over`].
    Listen,
    /// The next statement could notice transactions that have yet to end. Submit again once they have.
    Endings,
    Terminate,
}

/// Why a message is not sent.
pub(super) enum Halt {
    Stop(Stop),
    /// It must be offered again once the backend has answered.
    AwaitAnswers,
    /// It is dropped, with the error that Postgres would give.
    Fail(PgError),
    /// It is dropped with an error of pgpin's, which the client could not foresee.
    Refuse(PgError),
    /// The session cannot go on.
    Fatal(PgError),
}

impl From<Malformed> for Halt {
    /// Its length was sound, so the stream can go on, as it does in Postgres.
    fn from(malformed: Malformed) -> Self {
        Self::Fail(malformed.into())
    }
}

const MOVE: Halt = Halt::Stop(Stop::Gate { needs_session: false, movable: true });

impl Backend {
    /// Sends a `BEGIN` that was answered early, with nothing behind it. An error ends the client.
    pub fn begin(&mut self, session: &mut Session, out: &mut Vec<u8>, env: &mut Env<'_>) -> Result<(), PgError> {
        if self.pipeline.blocked().is_none() && self.put_preamble(session, Purpose::Vital, out, env)? {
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
            && !matches!(occupancy.admission, Admission::Refused(_))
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
        let is_open = self.put_preamble(session, Purpose::Vital, out, env);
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
            self.put_preamble(session, why, out, env).map_err(Halt::Fatal)?;
        }
        self.pipeline.blocked().map_or(Ok(()), |_| Err(Halt::AwaitAnswers))
    }

    /// Makes the backend the client's, and gives it the client's unsent transaction. Returns whether a batch is left
    /// open for the client's next message.
    ///
    /// There is no Sync in front of that message, so if any of this fails, Postgres skips the client's statement.
    fn put_preamble(
        &mut self,
        session: &mut Session,
        why: Purpose,
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Result<bool, PgError> {
        session.keep_defaults(env.rules)?;
        let writer = &mut Writer::new(&mut self.pipeline, out);
        let replays = self.settings.needs_replay(&session.settings, env.rules);
        if let Some(ending) = self.ending.as_mut().filter(|_| replays && self.marks.may_check_any(&session.settings)) {
            ending.put_alone(writer);
        }
        let ends = self.ending.as_mut().is_some_and(|ending| ending.put(writer, why));
        if replays && self.settings.try_out(&session.settings, &self.marks, writer) {
            writer.await_answers();
            return Ok(false);
        }
        self.occupancy.stage = Stage::Ready;
        if env.rules.login_leaves_state {
            self.occupancy.holdings.pin(Pins::OPAQUE);
        }
        if replays {
            env.log.replays += 1;
            self.settings.replay(&session.settings, &self.marks, writer, env.rules, why);
            for (name, _) in session.settings.current().iter().filter(|(name, _)| name.contains(&b'.')) {
                self.marks.confirm(&name.to_ascii_lowercase(), env.known.lessons());
            }
        }
        let unsent = std::mem::replace(&mut session.transaction, Unsent::None);
        if replays {
            writer.commit(why);
        } else if unsent == Unsent::None && !ends {
            return Ok(false);
        }
        self.occupancy.repair = Repair::Preamble { begins: unsent != Unsent::None };
        self.occupancy.is_opening = unsent != Unsent::None;
        writer.pipeline.unsettle(Unsettled::NEXT_BATCH);
        writer.pipeline.extend_batch(Batch::Inert);
        match unsent {
            Unsent::None => {}
            Unsent::Begun(begin) => {
                begin.put(writer, why);
                self.occupancy.sets_isolation = begin.keeps_snapshot();
                self.occupancy.prologue = self.new_prologue(session, env).map(|it| it.with_begin(begin));
            }
            Unsent::Failed => {
                EarlyBegin::default().put(writer, why);
                writer.abandon_batch();
            }
            Unsent::Moved => {
                self.put_prologue(session, out, env);
                return Ok(false);
            }
        }
        Ok(unsent != Unsent::Failed)
    }

    /// Runs again what a transaction that has moved here had run.
    fn put_prologue(&mut self, session: &mut Session, out: &mut dyn Sink, env: &mut Env<'_>) {
        let prologue = session.take_prologue().unwrap_or_default();
        for step in prologue.steps() {
            let hints = Analysis::new(&step.text, &step.types, session.settings.dialect(), env.catalog).hints;
            let intent = Intent::new(&hints, &step.text, step.bind());
            self.occupancy.changes.overlay.note(&intent);
            self.occupancy.sets_isolation |= intent.has(Traits::SETS_ISOLATION);
            if let Some(memory) = intent.memory() {
                for name in self.note_marks(session, &memory, hints.traits, env) {
                    self.marks.confirm(&name, env.known.lessons());
                }
            }
            self.note_effects(session, &intent, Some(intent.effects), env);
            step.put(&mut Writer::new(&mut self.pipeline, out));
        }
        let mut writer = Writer::new(&mut self.pipeline, out);
        match prologue.has_begin() {
            true => writer.sync(Audience::Private),
            false => writer.pipeline.extend_batch(Batch::Open),
        }
        writer.await_answers();
    }

    /// A record for a transaction that begins now, if the backend has marks that it may have to move away from.
    fn new_prologue(&self, session: &Session, env: &Env<'_>) -> Option<Prologue> {
        (self.marks.has_any() && self.marks.has_foreign(session.observer(None, env.catalog))).then(Prologue::default)
    }

    /// Whether a transaction that can move before this statement still can after it.
    #[inline]
    fn extends_prologue(&self, session: &Session, intent: &Intent<'_>, env: &Env<'_>) -> bool {
        Prologue::can_take(intent, || {
            (self.occupancy.sets_isolation && !self.pipeline.is_at_boundary())
                || intent.has(Traits::SETS_ISOLATION)
                || session.settings.isolation(env.rules).keeps_snapshot()
        })
    }

    /// Stops a statement that must not run here just now. With `goes_on`, its batch does not end behind it.
    #[inline]
    pub(super) fn admit(
        &mut self,
        session: &mut Session,
        intent: &Intent<'_>,
        goes_on: bool,
        out: &mut dyn Sink,
        env: &Env<'_>,
    ) -> Result<(), Halt> {
        let (effects, is_cleared) = (intent.claims(), self.occupancy.is_cleared());
        let movable = self.pipeline.status() == Status::Idle && self.pipeline.batch() != Batch::Open;
        let gate = |needs_session| match self.pipeline.owes_nothing() {
            true => Err(Halt::Stop(Stop::Gate { needs_session, movable })),
            false => Err(Halt::AwaitAnswers),
        };
        if let Some(signal) = Signal::of(intent).filter(|_| self.occupancy.addressee.is_none()) {
            return Err(Halt::Stop(Stop::Signal(signal.pid)));
        }
        if intent.has(Traits::SEES_LOCKS) && self.occupancy.stage != Stage::Convoy && !env.endings.complete() {
            return Err(if self.pipeline.owes_nothing() { Halt::Stop(Stop::Endings) } else { Halt::AwaitAnswers });
        }
        if let Some(pooler) = &self.pooler {
            let needs_session =
                pooler.needs_session(intent, &session.settings, &session.sequences, &self.pipeline, movable);
            let is_unsure = effects.contains(Effects::UNKNOWN)
                || (intent.has(Traits::IN_DOUBT) && intent.hints.first == Verb::Other);
            return if needs_session || (is_unsure && !is_cleared) { gate(needs_session) } else { Ok(()) };
        }
        if effects.intersects(env.gated) && movable && !is_cleared && self.occupancy.holdings.certain().is_empty() {
            return gate(false);
        }
        if intent.has(Traits::RESETS_EARLY) {
            let reset = startup_settings_reset_by(intent, &session.settings, env.rules);
            if let Some((name, _)) = reset.iter().find(|(name, value)| self.settings.would_miss(name, value, env.rules))
            {
                return Err(Halt::Refuse(early_reset(name)));
            }
        }
        if self.occupancy.stage == Stage::Convoy {
            return Ok(());
        }
        // What goes in front of it is sent otherwise inside a transaction than outside one.
        let is_unsettled = match intent.bind {
            Some(_) => intent.hints.head != Head::Other && self.pipeline.may_be_leaving_block(),
            None => self.pipeline.is_enclosed() && self.pipeline.owes_client(),
        };
        if is_unsettled {
            let may_have_chores = intent.hints.memory.is_some()
                || intent.has(KEEPS_ANYTHING | Traits::READS_TIMERS)
                || (!intent.only_controls() && self.sequences.is_foreign(&session.sequences))
                || self.occupancy.may_run_unseen_code(intent);
            if may_have_chores {
                return Err(Halt::AwaitAnswers);
            }
        }
        if intent.hints.memory.is_some() || env.known.lessons().has_marks() {
            return self.admit_to_marks(session, intent, goes_on, out, env);
        }
        Ok(())
    }

    fn admit_to_marks(
        &mut self,
        session: &mut Session,
        intent: &Intent<'_>,
        goes_on: bool,
        out: &mut dyn Sink,
        env: &Env<'_>,
    ) -> Result<(), Halt> {
        let (lessons, is_at_boundary) = (env.known.lessons(), self.pipeline.is_at_boundary());
        let is_opening = self.occupancy.holdings.certain().is_empty() && (is_at_boundary || self.occupancy.is_opening);
        let can_move = is_opening
            && !session.has_moved()
            && (is_at_boundary || self.occupancy.prologue.as_ref().is_some_and(Prologue::is_complete));
        let stays = (goes_on || !is_at_boundary || intent.may_stay()) && !self.extends_prologue(session, intent, env);
        let need = Need::of(intent, can_move && stays, lessons);
        if let Some(memory) = &need.memory {
            session.check_unwanted(memory).map_err(Halt::Fatal)?;
        }
        let observer = session.observer(Some(&self.occupancy.changes.overlay), env.catalog);
        if self.marks.is_unfit(&need, observer) {
            if !self.pipeline.owes_nothing() {
                return Err(Halt::AwaitAnswers);
            } else if can_move {
                return Err(self.leave(session, need, out));
            } else if let Some(what) =
                need.memory.as_ref().and_then(|it| self.marks.objection(it, intent.traits, observer))
            {
                self.marks.note_refusal();
                return Err(Halt::Refuse(foreign_mark(what)));
            }
        }
        let first_call = self.marks.first_call(&need, observer);
        if let Some(name) = need.memory.as_ref().and_then(|memory| self.marks.unsure_name(memory, observer)) {
            if !self.pipeline.owes_nothing() {
                return Err(Halt::AwaitAnswers);
            }
            session.marks().disclaim(&name);
            return Err(Halt::Refuse(unsure_name(&name)));
        }
        if first_call != FirstCall::Alike {
            // No other backend can be made to have the types that the client has from now on.
            self.occupancy.holdings.pin(Pins::OPAQUE);
            if let Some(memory) = need.memory.filter(|_| first_call == FirstCall::Lost) {
                if !self.pipeline.owes_nothing() {
                    return Err(Halt::AwaitAnswers);
                }
                session.marks().forget_calls(&memory.compiles);
                return Err(Halt::Refuse(lost_types()));
            }
        }
        if is_opening && stays && !intent.only_controls() {
            self.marks.join(lessons);
            self.occupancy.opens_with = Some(intent.hints.shape as u32);
        }
        Ok(())
    }

    /// Gives the backend up, rolling back a transaction that has only made settings.
    fn leave(&mut self, session: &mut Session, need: Need, out: &mut dyn Sink) -> Halt {
        let prologue = self.occupancy.prologue.take().filter(|_| !self.pipeline.is_at_boundary());
        let mut writer = Writer::new(&mut self.pipeline, out);
        match &prologue {
            Some(prologue) if prologue.has_begin() => {
                writer.sync(Audience::Private);
                writer.query(b"ROLLBACK", Note::Vital);
            }
            _ => writer.abandon_batch(),
        }
        session.move_on(need, prologue);
        self.occupancy.stage = Stage::Leaving;
        self.occupancy.begin_statement();
        self.occupancy.end_affinity();
        if self.pipeline.owes_nothing() { MOVE } else { Halt::AwaitAnswers }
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
        self.track_opening(session, intent, types, env);

        let memory = intent.memory().filter(|_| self.pooler.is_none());
        // Postgres will refuse it, with an error of its own.
        let is_doomed = self.pipeline.status() == Status::Failed
            && (intent.hints.lone || intent.bind.is_some())
            && !intent.only_controls()
            && !self.pipeline.flight().may_recover;
        let (chores, spliced) = match &mut self.pooler {
            Some(pooler) if intent.bind.is_none() && !intent.text.is_empty() => {
                (Vec::new(), pooler.statements_before(intent.hints, &session.settings, &mut self.pipeline))
            }
            None if !is_doomed => (self.chores(session, intent, memory.as_deref(), env), Vec::new()),
            _ => Default::default(),
        };
        let probes = match (&memory, intent.setter()) {
            (Some(memory), Some(shape)) if !is_doomed => self.doubt_names(session, memory, shape, intent, env),
            _ => Vec::new(),
        };
        let null_guards = match &memory {
            Some(memory) if !memory.nullable.is_empty() && !is_doomed => {
                self.settings.null_guards(memory, &self.marks, &session.settings, env.rules)
            }
            _ => Vec::new(),
        };
        let defines = memory.map(|memory| self.note_marks(session, &memory, intent.traits, env));
        if let Some(shape) = self.occupancy.opens_with.take() {
            self.marks.open(shape, intent.hints.memory.as_ref().is_some_and(|memory| !memory.defines.is_empty()));
        }

        let mut editor = Editor::new(intent, Writer::new(&mut self.pipeline, out));
        editor.splice_in_front(spliced);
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
        // A cursor, or a statement from SQL's `PREPARE`, may have been made to read them.
        self.occupancy.may_read_timers |= intent.has(Traits::READS_TIMERS);
        let reads_timers = intent.has(Traits::READS_TIMERS)
            || (self.occupancy.may_read_timers && intent.effects.contains(Effects::EXECUTE));
        if reads_timers && !is_doomed {
            editor.reveal_timers(&mut self.occupancy.timers, session, env);
        }
        let (mut expected, mut lock) = (intent.effects, None);
        if intent.hints.details.is_some() {
            lock = self.occupancy.watch_lock(intent, env);
            if let Some(role) = self.occupancy.addressee.take().flatten() {
                editor.redirect_signal(&role);
            }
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

    /// Keeps track of whether the transaction has only made settings so far.
    #[inline]
    fn track_opening(&mut self, session: &Session, intent: &Intent<'_>, types: &[u8], env: &Env<'_>) {
        let is_first = self.pipeline.is_at_boundary();
        self.occupancy.is_opening =
            (is_first || self.occupancy.is_opening) && self.extends_prologue(session, intent, env);
        self.occupancy.sets_isolation =
            (self.occupancy.sets_isolation && !is_first) || intent.has(Traits::SETS_ISOLATION);
        let prologue = match self.occupancy.prologue.take() {
            _ if !self.occupancy.is_opening => None,
            _ if is_first => self.new_prologue(session, env),
            prologue => prologue,
        };
        self.occupancy.prologue = prologue.and_then(|prologue| prologue.with(intent, types));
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
        if intent.has(Traits::ONLY_RESETS) || (intent.hints.lone && intent.hints.head == Head::NoSnapshot) {
            // It runs no code, and a discard would take the snapshot that it does not.
        } else if effects.intersects(Effects::UNKNOWN | Effects::EXECUTE) || occupancy.may_run_unseen_code(intent) {
            traits |= KEEPS_IF_UNSEEN;
            effects |= if effects.contains(Effects::UNKNOWN) { Effects::LASTVAL } else { Effects::NEXTVAL };
        } else if intent.has(Traits::UNKNOWN_RELATION) {
            effects |= Effects::NEXTVAL;
        }
        if self.sequences.must_discard(&session.sequences, effects, intent.hints.shape as u32, env.known.lessons()) {
            chores.push((Chore::DiscardSequences, Internal::DiscardSequences.text().into()));
        }
        if self.plans.note(traits, &session.settings, &occupancy.changes.overlay) {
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
    fn note_marks(&mut self, session: &mut Session, memory: &Memory, traits: Traits, env: &Env<'_>) -> Vec<Box<[u8]>> {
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
    fn note_effects(&mut self, session: &mut Session, intent: &Intent<'_>, expected: Option<Effects>, env: &Env<'_>) {
        let (effects, is_misread) = (intent.effects, self.may_misread(intent));
        self.occupancy.work.note(intent);
        self.occupancy.note_ddl(session, intent, true, env.rules);
        if let Some(expected) = expected.filter(|_| self.pooler.is_none()) {
            let suspicion = self.occupancy.suspect(intent, expected, is_misread, &session.settings, env);
            if !suspicion.effects.is_empty() {
                let (shape, lessons) = (intent.hints.shape as u32, env.known.lessons());
                self.sequences.note(&mut session.sequences, suspicion.effects, suspicion.expected, shape, lessons);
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
        self.occupancy.note_ddl(session, intent, false, env.rules);
        self.occupancy.ran_foreign_code |= intent.has(Traits::RUNS_FOREIGN_CODE);

        let writes = effects.contains(Effects::IMPURE) && expected.is_some() && !intent.only_controls();
        if writes && !session.has_volatile_writes() && intent.may_be_volatile(&session.settings, env.rules) {
            session.note_volatile_writes();
        }
        self.pipeline.note_statement(intent, writes);
        if self.occupancy.may_need_repairs() || (env.rules.forbid_transactions && effects.contains(Effects::OPENS)) {
            self.pipeline.unsettle(Unsettled::NEXT_BATCH);
        }
        if let Some(pooler) = &mut self.pooler {
            pooler.note(intent.hints, &mut self.pipeline);
            if effects.contains(Effects::NEXTVAL) {
                session.sequences.disown();
            }
        }
    }

    /// Whether a statement that has not been answered may have changed where this one's strings end.
    pub(super) fn may_misread(&self, intent: &Intent<'_>) -> bool {
        intent.has(Traits::HAS_BACKSLASH) && self.pipeline.flight().effects.intersects(CHANGES_SETTINGS)
    }

    /// Sends what must be put right before the client hears that the backend is ready, and says if there was any.
    #[inline]
    pub(super) fn put_repairs(
        &mut self,
        session: &mut Session,
        out: &mut Vec<u8>,
        env: &mut Env<'_>,
    ) -> Result<bool, PgError> {
        if !self.occupancy.may_need_repairs() && self.occupancy.stage != Stage::Interrupted {
            return Ok(false);
        }
        // A `COPY` has failed with a message of its data half sent. The server ignores what fills it up.
        session.drop_bytes(session.carry_over() + self.pipeline.unsent());
        while self.pipeline.unsent() > 0 {
            self.pipeline.pad(out);
        }
        let (status, owed, occupancy) = (self.pipeline.status(), self.pipeline.len(), &mut self.occupancy);
        occupancy.repair = Repair::Other;
        let mut writer = Writer::new(&mut self.pipeline, out);
        if occupancy.stage == Stage::Interrupted && status != Status::Idle {
            writer.query(b"ROLLBACK", Note::Vital);
        } else if occupancy.stage == Stage::Interrupted {
            if self.put_preamble(session, Purpose::Vital, out, env)? {
                Writer::new(&mut self.pipeline, out).sync(Audience::Private);
            } else if self.pipeline.len() == owed {
                return self.put_repairs(session, out, env);
            }
        } else if occupancy.timers.are_due(status) {
            self.put_timer_check(session, out, env.rules);
        } else if occupancy.changes.restore() == Restore::Now && status != Status::Idle {
            occupancy.changes.set_restore(Restore::AfterTransaction);
            let statements = self.settings.restore_if_reset_sql(&session.settings, &occupancy.changes, env.rules);
            if status == Status::InTransaction {
                statements.iter().for_each(|sql| writer.once(sql, Purpose::Vital));
                writer.sync(Audience::Private);
            }
        } else if occupancy.changes.restore() != Restore::Never && status == Status::Idle {
            if occupancy.holdings.doubts().contains(Pins::SETTING) {
                self.check_state(session, out, env);
            } else {
                occupancy.changes.set_restore(Restore::Never);
                occupancy.stage = Stage::Interrupted;
                return self.put_repairs(session, out, env);
            }
        } else {
            return Ok(false);
        }
        let has_any = self.pipeline.len() > owed;
        if has_any {
            self.pipeline.block(Blocked::Repairs);
        }
        Ok(has_any)
    }

    /// Reads the idle timers, and arms them again.
    pub(super) fn put_timer_check(&mut self, session: &Session, out: &mut Vec<u8>, rules: &Rules) {
        self.occupancy.repair = Repair::Timers;
        let mut writer = Writer::new(&mut self.pipeline, out);
        for (sql, reading) in self.occupancy.timers.check(writer.pipeline.status(), &session.settings, rules) {
            writer.once(&sql, Purpose::Vital);
            writer.pipeline.note_execute(reading.map_or(Note::Vital, Note::Timer));
        }
        writer.sync(Audience::Private);
        writer.await_answers();
    }
}
