//! What pgpin knows of one server connection, and whether it can go to another client.

use std::time::{Duration, Instant};

use super::changes::Overlay;
use super::channels::Channels;
use super::cleanup::{self, Cleanup};
use super::client::Session;
use super::compiled::FirstCall;
use super::detached::Want;
use super::ending::Ending;
use super::env::Env;
use super::listening::Marker;
use super::locks::Hold;
use super::marks::{Marks, Need};
use super::meter::Meter;
use super::occupancy::{Admission, Occupancy, Reason, Stage};
use super::owed::Note;
use super::pins::Pins;
use super::pipeline::{Batch, Blocked, Pipeline, Retention};
use super::plans::Plans;
use super::pooler::Pooler;
use super::prepared::Prepared;
use super::queries::Queries;
use super::replay::{Scope, ServerSettings};
use super::rules::{IdleKind, Rules};
use super::sequences::Sequences;
use super::statements::Sharing;
use super::writer::Writer;
use crate::sql::{Catalog, Effects, Traits};
use crate::wire::backend::Status;
use crate::wire::frontend::{self, Bind};
use crate::wire::{Params, PgError, Sink, frames};

/// Its methods only pass between its parts. Those for a client's messages are in `submit` and `start`, and those for
/// the server's in `receive`.
pub struct Backend {
    pub(super) pipeline: Pipeline,
    pub(super) settings: ServerSettings,
    pub(super) prepared: Prepared,
    pub(super) marks: Marks,
    pub(super) plans: Plans,
    pub(super) sequences: Sequences,
    /// If the server is a transaction pooler.
    pub(super) pooler: Option<Pooler>,
    pub(super) occupancy: Occupancy,
    pub(super) meter: Meter,
    pub(super) ending: Option<Ending>,
    /// The start of its client's latest statement.
    pub(super) statement: Vec<u8>,
    /// Something has made it unfit for any other client.
    pub(super) is_spoiled: bool,
    /// On the server.
    pub(super) pid: i32,
    /// The role's and the database's defaults when it logged in.
    defaults: Params,
}

/// What stands between a backend and its next client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// An exchange is under way.
    Busy,
    Pinned,
    /// The client is likely to be back by then.
    Lingering(Instant),
    /// The catalog must be looked at; then call [`StateCheck::resolve`](super::StateCheck::resolve).
    Unresolved,
    /// Call [`StateCheck::ask`](super::StateCheck::ask).
    Doubtful,
    Free,
}

/// How well a backend would serve a client, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// It has something that it cannot forget, and that could change the client's answers.
    Unfit,
    /// The client's settings must be replayed on it.
    Usable,
    /// It has the client's settings, or a function as the client first called it.
    Suited,
    /// It has the client's sequence values, and the client is known to read them.
    Own,
}

impl Backend {
    /// A connection that has just logged in, and has reported these parameters.
    pub fn new(pid: i32, reported: Params, rules: &Rules) -> Self {
        let (retention, scope, pooler) = match rules.pooled {
            false => (Retention::Session, Scope::All, None),
            true => (Retention::Batch, Scope::Tracked, Some(Pooler::default())),
        };
        Self {
            pipeline: Pipeline::new(retention),
            settings: ServerSettings::new(scope, reported, rules),
            prepared: Prepared::default(),
            marks: Marks::new(rules),
            plans: Plans::default(),
            sequences: Sequences::default(),
            pooler,
            occupancy: Occupancy::default(),
            meter: Meter::default(),
            ending: None,
            statement: Vec::new(),
            is_spoiled: false,
            pid,
            defaults: rules.defaults.clone(),
        }
    }

    // Who may have it.

    /// How well it would serve a client. `want` must be what [`Session::want`] last returned, if there is a request.
    pub fn fit(&self, session: &Session, want: Option<&Want>, catalog: &Catalog) -> Fit {
        let mut need = session.need().filter(|_| want.is_some()).cloned().unwrap_or_default();
        if session.is_dedicated() {
            need = need.for_whole_session();
        }
        let overlay = Overlay::default();
        let observer = session.observer(Some(session.moved_with().unwrap_or(&overlay)), catalog);
        if self.marks.is_unfit(&need, observer) {
            Fit::Unfit
        } else if session.reads_sequences() && self.sequences.is_of(&session.sequences) {
            Fit::Own
        } else {
            let is_suited = match self.marks.first_call(&need, observer) {
                FirstCall::Alike => {
                    self.settings.serves(&session.settings) && !self.marks.would_be_spoiled(&need, observer)
                }
                first_call => first_call == FirstCall::Kept,
            };
            if is_suited { Fit::Suited } else { Fit::Usable }
        }
    }

    /// Whether a request that may ride can go to this backend with nothing in front of it, and will change nothing
    /// in its session until it is answered.
    pub fn can_carry(&mut self, session: &Session, request: &[u8], catalog: &Catalog) -> bool {
        let is_prepared = match frames(request).next() {
            Some((frontend::BIND, body)) => {
                let statement = Bind::read(body).ok().and_then(|bind| session.statements.get(bind.statement));
                statement.is_some_and(|it| {
                    let is_shared = it.sharing != Sharing::InContext || it.context == session.settings.context();
                    !it.name.is_empty() && is_shared && self.prepared.find_copy(it, &self.pipeline).is_some()
                })
            }
            _ => true,
        };
        let overlay = Overlay::default();
        let observer = session.observer(Some(&overlay), catalog);
        let is_met = |need: &Need| {
            !self.plans.are_foreign(need.traits, &session.settings, &overlay)
                && need.memory.as_ref().is_none_or(|memory| self.marks.chores(memory, observer).is_empty())
        };
        is_prepared
            && self.pooler.is_none()
            && !self.plans.may_name_others(Traits::empty(), catalog)
            && self.settings.serves(&session.settings)
            && self.defaults == *session.settings.defaults()
            && !session.has_moved()
            && (session.need().is_none() || !session.has_unwanted())
            && !self.marks.is_unfit(session.need().unwrap_or(&Need::default()), observer)
            && session.need().is_none_or(is_met)
    }

    /// Makes it ready for riders.
    pub fn start_convoy(&mut self, out: &mut dyn Sink) {
        self.send_ending(out);
        self.occupancy.stage = Stage::Convoy;
    }

    pub fn standing(&self, now: Instant) -> Standing {
        let (pipeline, occupancy) = (&self.pipeline, &self.occupancy);
        let affinity = occupancy.stays_until().filter(|&until| now < until && self.pooler.is_none());
        if !pipeline.is_drained() || pipeline.batch() == Batch::Open {
            Standing::Busy
        } else if self.is_in_transaction() || !occupancy.holdings.certain().is_empty() {
            Standing::Pinned
        } else if let Some(until) = affinity {
            Standing::Lingering(until)
        } else if pipeline.batch() == Batch::Inert {
            Standing::Doubtful
        } else if !occupancy.unresolved.is_empty() {
            Standing::Unresolved
        } else if !occupancy.holdings.doubts().is_empty() {
            Standing::Doubtful
        } else {
            Standing::Free
        }
    }

    /// Takes it from a client with which its standing is free. Returns the refusal that the client's next statement
    /// was to get.
    pub fn vacate(&mut self) -> Option<PgError> {
        self.is_spoiled |= self.occupancy.is_spent();
        self.statement.clear();
        self.meter.vacate();
        self.prepared.drop_aliases();
        self.settings.vacate();
        self.marks.vacate();
        self.plans.end_turn();
        self.sequences.end_trial();
        self.pooler = self.pooler.take().map(|_| Pooler::default());
        std::mem::take(&mut self.occupancy).admission.take_refusal()
    }

    /// Keeps it with its client until the client leaves.
    pub fn dedicate(&mut self) {
        if self.pooler.is_none() && self.occupancy.stage != Stage::Leaving {
            self.occupancy.holdings.pin(Pins::SESSION);
        }
    }

    /// Whether it was kept for a `lastval` that has not come, and for nothing else.
    pub fn lingers_for_sequences(&self) -> bool {
        matches!(self.occupancy.affinity(), Some((Reason::Sequences, _)))
    }

    // The client's next statement.

    /// Lets it through the gate.
    pub fn clear(&mut self) {
        if matches!(self.occupancy.admission, Admission::Gated) {
            self.occupancy.admission = Admission::Cleared;
        }
    }

    pub fn is_cleared(&self) -> bool {
        self.occupancy.is_cleared()
    }

    /// Answers [`Stop::Signal`](super::Stop::Signal) with the role on the server of the client that has the pid.
    pub fn identify(&mut self, role: Option<&str>) {
        self.occupancy.addressee = Some(role.map(Box::from));
    }

    /// Makes it fail with this error instead of running.
    pub fn refuse(&mut self, error: PgError) {
        self.occupancy.admission = Admission::Refused(Box::new(error));
    }

    /// Gives the client this error in place of the server's, if the cancel that is about to be sent hits.
    pub fn explain_cancel(&mut self, error: PgError) {
        self.occupancy.cancel_reason = Some(Box::new(error));
    }

    // What its client holds.

    pub fn is_in_transaction(&self) -> bool {
        self.pipeline.status() != Status::Idle
    }

    /// The same, or a `BEGIN` has been sent. Its client may have had the answer to that already.
    pub fn is_enclosed(&self) -> bool {
        self.pipeline.is_enclosed()
    }

    /// Whether a statement runs in a batch or a Query of whose earlier statements the client has had results. They
    /// share a transaction that no ReadyForQuery has shown, and the client may rely on the locks that they took.
    pub fn runs_in_implicit_transaction(&self) -> bool {
        self.occupancy.has_told_results && self.is_running()
    }

    /// What its client is known to hold.
    pub fn pins(&self) -> Pins {
        self.occupancy.holdings.held() | if self.is_in_transaction() { Pins::TRANSACTION } else { Pins::empty() }
    }

    /// What its client holds, or may hold.
    pub fn possible_pins(&self) -> Pins {
        let holdings = &self.occupancy.holdings;
        let mut pins = self.pins() | if self.is_drained() { holdings.doubts() } else { holdings.touched() };
        if self.occupancy.listening.is_leaving() {
            pins |= Pins::LISTEN;
        }
        pins
    }

    /// The same, less mere suspicion, which cannot be cleared while a transaction stays open.
    pub fn likely_pins(&self) -> Pins {
        self.pins() | (self.possible_pins() & self.occupancy.holdings.expected())
    }

    pub fn holds(&self) -> &[Hold] {
        self.occupancy.holdings.holds()
    }

    /// The catalog has changed, perhaps before the lock calls that were counted.
    pub fn distrust_wrappers(&mut self) {
        self.occupancy.holdings.distrust_wrappers();
    }

    /// Has the next check cover the locks that were counted without proof.
    pub fn doubt_unconfirmed(&mut self) {
        if self.is_at_rest() {
            self.occupancy.holdings.doubt_unconfirmed();
        }
    }

    // What Postgres must be asked.

    /// Whether a check would add to what is known, and could be made now.
    pub fn has_doubts(&self) -> bool {
        self.is_at_rest()
            && !self.is_in_transaction()
            && !(self.occupancy.holdings.doubts() - Pins::SETTING).is_empty()
            && self.occupancy.unresolved.is_empty()
    }

    /// Whether a lock scan, on any backend of the same server, would settle all its doubts.
    pub fn doubts_only_locks(&self) -> bool {
        self.has_doubts() && self.occupancy.holdings.doubts() == Pins::LOCK
    }

    /// Whether its doubt is that a lock may have been released, and not only that one may have been taken.
    pub fn may_have_unlocked(&self) -> bool {
        self.occupancy.holdings.may_have_unlocked()
    }

    // Notifications.

    /// Answers [`Event::Listens`](super::Event::Listens). With a marker, the shared connection listens on the channels,
    /// and serves the client from that marker on. Without, they stay here and pin the backend.
    pub fn hand_over(&mut self, session: &mut Session, shared: Option<(Channels, Marker)>, out: &mut Vec<u8>) {
        self.pipeline.release();
        self.occupancy.holdings.settle_channels(shared.is_none());
        let Some((channels, marker)) = shared else { return self.occupancy.listening.settle() };
        *session.channels() = Some(channels);
        self.occupancy.listening.leave(marker, &mut Writer::new(&mut self.pipeline, out));
        self.pipeline.block(Blocked::Answers);
    }

    /// Answers [`Stop::Listen`](super::Stop::Listen). Nothing goes on until [`catch_up`](Self::catch_up) is called.
    pub fn take_over(&mut self, session: &mut Session, marker: Marker, out: &mut Vec<u8>) {
        let Some(channels) = session.channels().take() else { return };
        self.occupancy.holdings.suspect(Effects::LISTEN);
        self.occupancy.listening.join(&channels, marker, &mut Writer::new(&mut self.pipeline, out));
        self.pipeline.block(Blocked::Handover);
    }

    /// Whether nothing goes on here until the shared connection has subscribed, or has reached a marker.
    #[inline]
    pub fn awaits_listening_connection(&self) -> bool {
        self.pipeline.blocked() == Some(Blocked::Handover)
    }

    /// The shared connection has reached that marker, and `client` has all that came before it.
    pub fn catch_up(&mut self, client: &mut Vec<u8>) {
        self.occupancy.listening.catch_up(client);
        self.pipeline.release();
    }

    // After its client has left.

    /// Takes the next step in cleaning up. Call it only when `out` is empty and no cancel is on its way, as one could
    /// hit the cleanup itself.
    pub fn clean(&mut self, out: &mut Vec<u8>, rules: &Rules) -> Cleanup {
        let lasting = self.occupancy.holdings.lasting();
        let is_beyond_reset = self.occupancy.unresolved.may_be_opaque
            || lasting.contains(Pins::OPAQUE)
            || self.occupancy.is_spent()
            || (lasting.contains(Pins::SESSION) && self.occupancy.ran_foreign_code);
        // A polite client's last write runs to its end all the same.
        if self.is_spoiled || (is_beyond_reset && !self.may_have_committed()) {
            return Cleanup::Failed;
        }
        self.send_ending(out);
        if let Some(step) = cleanup::end_exchange(&mut Writer::new(&mut self.pipeline, out)) {
            return step;
        }
        if is_beyond_reset {
            return Cleanup::Failed;
        }
        let mut pins = self.possible_pins() - Pins::SESSION;
        pins.set(Pins::SETTING, pins.contains(Pins::SETTING) || self.occupancy.timers.are_touched());
        let opening = self.settings.opening_statements(pins.contains(Pins::SETTING), rules);
        self.vacate();
        if pins.is_empty() {
            return Cleanup::Done;
        }
        let mut sql = String::from(if self.is_in_transaction() { "ROLLBACK;" } else { "" });
        if self.pooler.is_none() {
            sql += &cleanup::reset_sql(pins, opening);
            if pins.contains(Pins::SETTING) {
                self.settings.clear();
            }
        }
        Writer::new(&mut self.pipeline, out).query(sql.as_bytes(), Note::Vital);
        Cleanup::Waiting
    }

    /// Whether a cancel would let a later request commit without the one before it, such as a write without its lock.
    pub fn has_pipelined_writes(&self) -> bool {
        self.may_have_committed() && self.pipeline.requests() > 1
    }

    // What its statements cost.

    /// Its next statement has waited this long in pgpin.
    #[inline]
    pub fn note_wait(&mut self, waited: Duration) {
        self.meter.note_wait(waited);
    }

    /// The request that it has failed is to run again, and will be counted there.
    pub fn retract_call(&mut self, queries: &mut Queries) {
        self.meter.retract(queries);
    }

    /// The connection is lost, and with it the statement that it was running.
    pub fn count_loss(&mut self, env: &mut Env<'_>) {
        self.meter.skip(1);
        self.meter.settle(self.occupancy.stage == Stage::Convoy, env);
    }

    // The state of the exchange.

    /// Restarts the server's idle timers, or at least keeps the connection warm.
    pub fn heartbeat(&mut self, out: &mut Vec<u8>) {
        self.send_ending(out);
        Writer::new(&mut self.pipeline, out).heartbeat();
    }

    /// When the ending that was answered early must be sent, unless there is none or it has been.
    #[inline]
    pub fn ending_due(&self) -> Option<Instant> {
        self.ending.as_ref()?.due()
    }

    /// Sends that ending alone.
    #[inline]
    pub fn send_ending(&mut self, out: &mut dyn Sink) {
        if let Some(ending) = &mut self.ending {
            ending.put_alone(&mut Writer::new(&mut self.pipeline, out));
        }
    }

    /// Stops counting on an answer to an ending that was sent long ago.
    pub fn expire_ending(&mut self, now: Instant) {
        self.ending.take_if(|ending| ending.has_expired(now));
    }

    /// Nothing is owed in either direction.
    pub fn is_drained(&self) -> bool {
        self.pipeline.is_drained()
    }

    /// Nothing is owed, and no batch has been begun.
    pub fn is_at_rest(&self) -> bool {
        self.is_drained() && self.pipeline.batch() == Batch::Closed
    }

    /// The client has sent whole batches only.
    pub fn is_between_batches(&self) -> bool {
        self.pipeline.is_between_batches()
    }

    /// Whether the client waits for a reply, as opposed to pgpin alone.
    pub fn is_running(&self) -> bool {
        self.pipeline.is_running()
    }

    /// Whether the client's statement has ended, and it waits only for what pgpin does after that.
    pub fn is_repairing(&self) -> bool {
        self.pipeline.is_withholding()
    }

    /// Whether the server has a whole message to answer, so that silence is its own once that has been flushed.
    pub fn owes_an_answer(&self) -> bool {
        self.pipeline.owes_an_answer()
    }

    /// Whether the server may be keeping its answers back until it gets a Flush or a Sync.
    pub fn needs_flush(&self) -> bool {
        self.owes_an_answer() && !self.pipeline.is_flushed()
    }

    /// How many answers are owed, if they are all to pgpin's own exchanges, such as heartbeats.
    #[inline]
    pub fn owed_heartbeats(&self) -> Option<usize> {
        (self.is_between_batches() && !self.is_running()).then(|| self.pipeline.len())
    }

    /// The effects of the statements that have yet to be answered.
    pub fn effects_in_flight(&self) -> Effects {
        self.pipeline.flight().effects
    }

    /// Whether something may be committed for which the client has no answer yet.
    pub fn may_have_committed(&self) -> bool {
        self.pipeline.flight().may_commit
    }

    /// Whether something may have been committed whose ReadyForQuery pgpin is holding back.
    pub fn has_untold_commit(&self) -> bool {
        self.occupancy.has_untold_commit
    }

    /// Whether the client has been sent only part of a message, so that nothing else can be said to it.
    pub fn is_mid_message(&self) -> bool {
        self.pipeline.is_mid_message()
    }

    /// How many bytes of the client's input belong to a message that has been begun.
    pub fn carry_over(&self) -> usize {
        self.pipeline.unsent()
    }

    pub fn is_spoiled(&self) -> bool {
        self.is_spoiled
    }

    /// The start of its client's latest statement.
    pub fn statement(&self) -> &[u8] {
        &self.statement
    }

    /// The start of a statement that differs only in its literals from the one that is being answered.
    pub fn answered_statement(&self) -> Option<&[u8]> {
        self.meter.current().map(|label| label.sample())
    }

    pub fn reported(&self) -> &Params {
        self.settings.reported()
    }

    pub fn statement_count(&self) -> usize {
        self.prepared.len() + self.pipeline.own_statement_count()
    }

    /// The idle limit that its client has asked for, at startup or with `SET`.
    pub fn idle_limit(&self, session: &Session, kind: IdleKind) -> Option<Duration> {
        self.occupancy.timers.limits(&session.settings).get(kind)
    }
}

impl Session {
    /// The idle limit that the client itself has asked for, at startup or with `SET`.
    pub fn idle_limit(&self, kind: IdleKind, backend: Option<&Backend>) -> Option<Duration> {
        backend.map_or(self.settings.idle().get(kind), |backend| backend.idle_limit(self, kind))
    }
}
