//! Whether a client's statement may run on its backend just now, and why not.

use super::backend::Backend;
use super::changes::startup_settings_reset_by;
use super::client::Session;
use super::compiled::FirstCall;
use super::env::Env;
use super::errors::{early_reset, foreign_mark, lost_types, unsure_name};
use super::intent::Intent;
use super::marks::Need;
use super::mobility::Step;
use super::occupancy::Stage;
use super::owed::{Audience, Note};
use super::pins::Pins;
use super::pipeline::Batch;
use super::plans::KEEPS_ANYTHING;
use super::signal::Signal;
use super::writer::Writer;
use crate::sql::{Effects, Head, Traits, Verb};
use crate::wire::backend::Status;
use crate::wire::{Malformed, PgError, Sink};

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

pub(super) const MOVE: Halt = Halt::Stop(Stop::Gate { needs_session: false, movable: true });

/// Judges one statement.
pub(super) struct Gate<'a> {
    backend: &'a mut Backend,
    session: &'a mut Session,
    intent: &'a Intent<'a>,
    out: &'a mut dyn Sink,
    env: &'a Env<'a>,
}

impl<'a> Gate<'a> {
    #[inline]
    pub fn new(
        backend: &'a mut Backend,
        session: &'a mut Session,
        intent: &'a Intent<'a>,
        out: &'a mut dyn Sink,
        env: &'a Env<'a>,
    ) -> Self {
        Self { backend, session, intent, out, env }
    }

    /// Stops the statement if it must not run here just now. With `goes_on`, its batch does not end behind it.
    #[inline]
    pub fn admit(mut self, goes_on: bool) -> Result<(), Halt> {
        let (backend, session, intent, env) = (&*self.backend, &*self.session, self.intent, self.env);
        let (effects, is_cleared) = (intent.claims(), backend.occupancy.is_cleared());
        let movable = backend.pipeline.status() == Status::Idle && backend.pipeline.batch() != Batch::Open;
        let gate = |needs_session| match backend.pipeline.owes_nothing() {
            true => Err(Halt::Stop(Stop::Gate { needs_session, movable })),
            false => Err(Halt::AwaitAnswers),
        };
        if let Some(signal) = Signal::of(intent).filter(|_| backend.occupancy.addressee.is_none()) {
            return Err(Halt::Stop(Stop::Signal(signal.pid)));
        }
        if intent.has(Traits::SEES_LOCKS) && backend.occupancy.stage != Stage::Convoy && !env.endings.complete() {
            return Err(if backend.pipeline.owes_nothing() { Halt::Stop(Stop::Endings) } else { Halt::AwaitAnswers });
        }
        let missed_setting = || {
            let mut reset = startup_settings_reset_by(intent, &session.settings, env.rules).into_iter();
            reset.find(|(name, value)| backend.settings.would_miss(name, value, env.rules)).map(|(name, _)| name)
        };
        if let Some(pooler) = &backend.pooler {
            let resets = intent.has(Traits::RESETS_INSIDE) || effects.contains(Effects::RESET);
            let needs_session = (resets && missed_setting().is_some())
                || pooler.needs_session(intent, &session.settings, &session.sequences, &backend.pipeline, movable);
            let is_unsure = effects.contains(Effects::UNKNOWN)
                || (intent.has(Traits::IN_DOUBT) && intent.hints.first == Verb::Other);
            return if needs_session || (is_unsure && !is_cleared) { gate(needs_session) } else { Ok(()) };
        }
        if effects.intersects(env.gated) && movable && !is_cleared && backend.occupancy.holdings.certain().is_empty() {
            return gate(false);
        }
        if let Some(name) = intent.has(Traits::RESETS_EARLY).then(missed_setting).flatten() {
            // If it begins a transaction, the refusal must begin that too, unless one is open.
            let is_unsure = !backend.pipeline.owes_nothing();
            return Err(if is_unsure { Halt::AwaitAnswers } else { Halt::Refuse(early_reset(name)) });
        }
        if backend.occupancy.stage == Stage::Convoy {
            return Ok(());
        }
        // What goes in front of it is sent otherwise inside a transaction than outside one.
        let is_unsettled = match intent.bind {
            Some(_) => intent.hints.head != Head::Other && backend.pipeline.may_be_leaving_block(),
            None => backend.pipeline.is_enclosed() && backend.pipeline.owes_client(),
        };
        if is_unsettled {
            let may_have_chores = intent.hints.memory.is_some()
                || intent.has(KEEPS_ANYTHING | Traits::READS_TIMERS)
                || backend.plans.may_name_others(intent.traits, env.catalog)
                || (!intent.only_controls() && backend.sequences.is_foreign(&session.sequences))
                || backend.occupancy.may_run_unseen_code(intent);
            if may_have_chores {
                return Err(Halt::AwaitAnswers);
            }
        }
        if intent.hints.memory.is_some()
            || intent.has(Traits::CHANGES_COMPILATION)
            || env.known.lessons().has_marks()
            || backend.marks.has_outdated_types(env.catalog)
        {
            return self.admit_to_marks(goes_on);
        }
        Ok(())
    }

    fn admit_to_marks(&mut self, goes_on: bool) -> Result<(), Halt> {
        let (backend, session, intent, env) = (&mut *self.backend, &mut *self.session, self.intent, self.env);
        let (lessons, is_at_boundary) = (env.known.lessons(), backend.pipeline.is_at_boundary());
        let (mobility, step) =
            (&backend.occupancy.mobility, Step::of(intent, &backend.pipeline, &session.settings, env.rules));
        let is_opening = backend.occupancy.holdings.certain().is_empty() && (is_at_boundary || mobility.is_opening());
        let can_move = is_opening && !session.has_moved() && (is_at_boundary || mobility.can_move());
        let stays = (goes_on || !is_at_boundary || intent.may_stay()) && !mobility.survives(step);
        let need = Need::of(intent, can_move && stays, lessons);
        if let Some(memory) = &need.memory {
            session.check_unwanted(memory).map_err(Halt::Fatal)?;
        }
        let observer = session.observer(Some(&backend.occupancy.changes.overlay), env.catalog);
        let first_call = backend.marks.first_call(&need, observer);
        // A pinned client would be refused on every retry, so it is offered the types that are here.
        let is_pinned = !backend.occupancy.holdings.certain().is_empty();
        let takes_types = first_call >= FirstCall::Shared && is_pinned;
        if !takes_types && backend.marks.is_unfit(&need, observer) {
            if !backend.pipeline.owes_nothing() {
                return Err(Halt::AwaitAnswers);
            } else if can_move {
                return Err(self.leave(need));
            } else if let Some(what) =
                need.memory.as_ref().and_then(|it| backend.marks.objection(it, intent.traits, observer))
            {
                backend.marks.note_refusal();
                lessons.note_mark();
                return Err(Halt::Refuse(foreign_mark(what)));
            } else if backend.marks.has_replaced_types(intent.traits, observer) {
                if is_pinned {
                    backend.marks.claim_replaced_types(session.marks().owner());
                }
                return Err(Halt::Refuse(foreign_mark("A function was compiled here before its types were changed")));
            }
        }
        if let Some(name) = need.memory.as_ref().and_then(|memory| backend.marks.unsure_name(memory, observer)) {
            if !backend.pipeline.owes_nothing() {
                return Err(Halt::AwaitAnswers);
            }
            session.marks().disclaim(&name);
            return Err(Halt::Refuse(unsure_name(&name)));
        }
        if first_call != FirstCall::Alike {
            // No other backend can be made to have the types that the client has from now on.
            backend.occupancy.holdings.pin(Pins::OPAQUE);
            if first_call != FirstCall::Kept {
                if !backend.pipeline.owes_nothing() {
                    return Err(Halt::AwaitAnswers);
                }
                let lost = backend.marks.settle_first_calls(&need, observer);
                session.marks().forget_calls(&lost);
                return Err(Halt::Refuse(lost_types()));
            }
        }
        if is_opening && stays && !intent.only_controls() {
            backend.marks.join(lessons);
            backend.occupancy.mobility.open_with(intent.hints.shape as u32);
        }
        Ok(())
    }

    /// Gives the backend up, rolling back a transaction that has only made settings.
    fn leave(&mut self, need: Need) -> Halt {
        let Self { backend, session, out, .. } = self;
        let prologue = backend.occupancy.mobility.take_prologue().filter(|_| !backend.pipeline.is_at_boundary());
        let mut writer = Writer::new(&mut backend.pipeline, *out);
        match &prologue {
            Some(prologue) if prologue.has_begin() => {
                writer.sync(Audience::Private);
                writer.query(b"ROLLBACK", Note::Vital);
            }
            _ => writer.abandon_batch(),
        }
        session.move_on(need, prologue, backend.occupancy.changes.overlay.clone());
        backend.occupancy.stage = Stage::Leaving;
        backend.occupancy.begin_statement();
        backend.occupancy.end_affinity();
        if backend.pipeline.owes_nothing() { MOVE } else { Halt::AwaitAnswers }
    }
}
