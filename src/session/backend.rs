//! What pgpin knows of one server connection, and whether it can go to another client.

use std::time::Instant;

use super::guard::Guard;
use super::locks::LockArguments;
use super::owed::{Audience, Queue};
use super::pins::{Holdings, excerpt};
use super::residue::Residue;
use super::run::{Ddl, Portals};
use super::settings::{LOST, TAINT};
use super::statements::{Copies, Unnamed};
use super::{Hold, KeySource, Pins, Rules, Session, Want};
use crate::sql::{Catalog, Effects};
use crate::wire::backend::Status;
use crate::wire::{Params, PgError, frontend};

pub struct Backend {
    pub(super) owed: Queue,
    /// The last message sent makes the server send all that it has.
    pub(super) flushed: bool,
    /// Nothing more is taken from the client until `owed` is empty.
    pub(super) barrier: bool,
    /// As of the last ReadyForQuery.
    pub(super) status: Status,
    pub(super) batch: Batch,
    /// In `COPY FROM STDIN`, and the client has not ended its data.
    pub(super) copying: bool,
    /// Bytes still to come of a client's message whose start has been sent.
    pub(super) unsent: usize,
    /// Bytes still to come of a server's message whose start has been dealt with, and whether they are forwarded.
    pub(super) passing: (usize, bool),
    pub(super) withheld: Withheld,
    pub(super) flight: Flight,

    pub(super) pooled: bool,
    /// The settings that differ from a new connection's, as far as they are known.
    pub(super) settings: Params,
    pub(super) reported: Params,
    pub(super) copies: Copies,
    pub(super) unnamed: Unnamed,
    /// Names the sequence state that is here; zero for none.
    pub(super) sequences: u64,
    pub(super) residue: Residue,
    /// Something has gone wrong that makes it unfit for another client.
    pub(super) spoiled: bool,

    pub(super) tenancy: Tenancy,
    pub(super) statement: Vec<u8>,
}

/// The extended-query messages since the last Sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Batch {
    Closed,
    /// Nothing has been bound, so a Sync from pgpin would commit nothing.
    Inert,
    Open,
}

/// A ReadyForQuery that the client is owed and does not get yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Withheld {
    No,
    /// Until pgpin's own statements have been answered.
    ForRepairs,
    /// Until [`Backend::explain`] is called.
    ForWarning,
}

/// What has been sent since the backend was last heard to be ready with nothing owed.
#[derive(Debug, Default)]
pub(super) struct Flight {
    pub effects: Effects,
    pub may_commit: bool,
    /// The transaction that was open may have been rolled back.
    pub may_have_ended: bool,
    /// The batch that is being sent must be answered before the next one may go.
    pub ends_in_barrier: bool,
    /// The names of statements were changed in this batch, and in an earlier one.
    pub naming: bool,
    pub named: bool,
}

/// What lasts while one client has the backend.
#[derive(Default)]
pub(super) struct Tenancy {
    pub holdings: Holdings,
    pub portals: Portals,
    pub guard: Guard,
    pub ddl: Option<Ddl>,
    /// The backend has been checked for sequence state that is not this client's.
    pub prepared: bool,
    /// `DISCARD ALL`, or a reset inside a statement, may have taken the startup settings too.
    pub lost_startup: bool,
    /// That may have happened since the last ReadyForQuery.
    pub just_lost_startup: bool,
    /// The client may have left a setting that cannot be named, so the next one starts from `RESET ALL`.
    pub tainted: bool,
    /// The client's statements that may be here under their own names, until the transaction ends.
    pub aliases: Vec<Box<[u8]>>,
    /// A probe has taken this lock for the client's next statement, and gives it back after that.
    pub borrowed: Option<Box<LockArguments>>,
    /// The settings that are applied to each transaction of a pooler upstream have been, to this one.
    pub localized: bool,
    /// Behind a pooler, other clients' sequence state has been discarded in this transaction.
    pub own_sequences: bool,
    /// A setting that affects parsing may have been changed for this transaction alone.
    pub local_context: bool,
    /// A sequence may have been advanced in this transaction.
    pub advanced: bool,
    /// Until when the client is likely to come back for a sequence's value.
    pub linger: Option<Instant>,
    /// A statement has been parsed and not bound; once that is answered, until when the Bind is likely to come.
    pub expects_bind: bool,
    pub bind_linger: Option<Instant>,
    /// The client has tried to release this lock, and did not hold it.
    pub refused_unlock: Option<KeySource>,
    /// The next statement need not stop at the gate.
    pub cleared: bool,
    /// The next statement fails with this instead of running.
    pub refusal: Option<Box<PgError>>,
    /// What the client is told if its statement is cancelled.
    pub cancel_reason: Option<Box<PgError>>,
    /// Questions in a row that have failed.
    pub failed_questions: u8,
}

/// What stands between a backend and its next client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// An exchange is under way.
    Busy,
    Pinned,
    /// The client is likely to be back by then.
    Lingering(Instant),
    /// The catalog must be looked at; then call [`Backend::resolve`].
    Unresolved,
    /// Call [`Backend::ask`].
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
    /// It has the client's settings.
    Suited,
    /// It has the client's sequence values, and the client is known to read them.
    Own,
}

impl Backend {
    /// How well it would serve a client whose next request is `want`.
    pub fn fit(&self, session: &Session, want: Option<&Want>, _catalog: &Catalog) -> Fit {
        if self.refuses_buffers(session, want.map_or(Effects::empty(), |want| want.effects)) {
            Fit::Unfit
        } else if session.reads_sequences() && self.has_sequences_of(session) {
            Fit::Own
        } else if self.suits(session) {
            Fit::Suited
        } else {
            Fit::Usable
        }
    }

    /// A connection that has just logged in, and has reported these parameters.
    pub fn new(reported: Params, rules: &Rules) -> Self {
        Self {
            owed: Queue::new(),
            flushed: true,
            barrier: false,
            status: Status::Idle,
            batch: Batch::Closed,
            copying: false,
            unsent: 0,
            passing: (0, false),
            withheld: Withheld::No,
            flight: Flight::default(),
            pooled: rules.pooled,
            settings: Params::default(),
            reported,
            copies: Copies::default(),
            unnamed: Unnamed::default(),
            sequences: 0,
            residue: Residue::default(),
            spoiled: false,
            tenancy: Tenancy::default(),
            statement: Vec::new(),
        }
    }

    pub fn standing(&self, now: Instant) -> Standing {
        let holdings = &self.tenancy.holdings;
        if !self.is_drained() || self.batch == Batch::Open || self.tenancy.borrowed.is_some() {
            Standing::Busy
        } else if self.status != Status::Idle || !holdings.certain().is_empty() {
            Standing::Pinned
        } else if let Some(until) = self.tenancy.linger.max(self.tenancy.bind_linger).filter(|&until| now < until) {
            Standing::Lingering(until)
        } else if self.batch == Batch::Inert {
            Standing::Doubtful
        } else if !holdings.unresolved.is_empty() {
            Standing::Unresolved
        } else if !holdings.doubts.is_empty() {
            Standing::Doubtful
        } else {
            Standing::Free
        }
    }

    /// Ends a tenancy whose standing is free. Returns the refusal that the client's next statement was to get.
    pub fn vacate(&mut self) -> Option<PgError> {
        self.statement.clear();
        self.drop_aliases();
        if self.tenancy.tainted {
            self.settings = self.settings.with(TAINT, LOST);
        }
        std::mem::take(&mut self.tenancy).refusal.map(|error| *error)
    }

    /// Keeps it until then for a client that has yet to send anything.
    pub fn reserve(&mut self, until: Instant) {
        self.tenancy.bind_linger = Some(until);
    }

    pub fn is_in_transaction(&self) -> bool {
        self.status != Status::Idle
    }

    /// Keeps it with its client until the client leaves.
    pub fn dedicate(&mut self) {
        self.tenancy.holdings.lasting.set(Pins::SESSION, !self.pooled);
    }

    /// Whether a client would find its own settings here.
    pub fn suits(&self, session: &Session) -> bool {
        self.settings == session.settings
    }

    /// Whether it was kept for a `lastval` that has not come, and for nothing else.
    pub fn lingers_for_sequences(&self) -> bool {
        self.tenancy.linger.is_some() && self.tenancy.bind_linger.is_none()
    }

    pub fn stop_lingering(&mut self) {
        (self.tenancy.linger, self.tenancy.bind_linger) = (None, None);
    }

    /// Lets the client's next statement through the gate.
    pub fn clear(&mut self) {
        self.tenancy.cleared = true;
    }

    /// Gives the client this error in place of the server's, if the cancel that is about to be sent hits.
    pub fn explain_cancel(&mut self, error: PgError) {
        self.tenancy.cancel_reason = Some(Box::new(error));
    }

    pub fn is_cleared(&self) -> bool {
        self.tenancy.cleared
    }

    /// Makes the client's next statement fail with this error instead of running.
    pub fn refuse(&mut self, error: PgError) {
        self.tenancy.refusal = Some(Box::new(error));
    }

    /// What its client is known to hold.
    pub fn pins(&self) -> Pins {
        let holdings = &self.tenancy.holdings;
        let transaction = if self.status == Status::Idle { Pins::empty() } else { Pins::TRANSACTION };
        holdings.pins | holdings.lasting | transaction
    }

    /// What its client holds, or may hold.
    pub fn possible_pins(&self) -> Pins {
        let holdings = &self.tenancy.holdings;
        let in_flight = if self.is_drained() { Pins::empty() } else { holdings.touched };
        let borrowed = if self.tenancy.borrowed.is_some() { Pins::LOCK } else { Pins::empty() };
        self.pins() | holdings.doubts | in_flight | borrowed
    }

    /// The same, less mere suspicion, which cannot be cleared while a transaction stays open.
    pub fn likely_pins(&self) -> Pins {
        let borrowed = if self.tenancy.borrowed.is_some() { Pins::LOCK } else { Pins::empty() };
        self.pins() | (self.possible_pins() & self.tenancy.holdings.expected) | borrowed
    }

    /// Whether a question would add to what is known, and could be asked now.
    pub fn has_doubts(&self) -> bool {
        let holdings = &self.tenancy.holdings;
        self.is_at_rest()
            && self.status == Status::Idle
            && !(holdings.doubts - Pins::SETTING).is_empty()
            && holdings.unresolved.is_empty()
    }

    pub fn holds(&self) -> &[Hold] {
        &self.tenancy.holdings.holds
    }

    /// The start of its client's latest statement.
    pub fn statement(&self) -> &[u8] {
        &self.statement
    }

    pub fn reported(&self) -> &Params {
        &self.reported
    }

    pub fn statement_count(&self) -> usize {
        self.copies.len()
    }

    pub fn is_spoiled(&self) -> bool {
        self.spoiled
    }

    /// Nothing is owed in either direction.
    pub fn is_drained(&self) -> bool {
        self.owed.is_empty() && self.withheld == Withheld::No && self.unsent == 0
    }

    /// Nothing is owed, and no batch has been begun.
    pub fn is_at_rest(&self) -> bool {
        self.is_drained() && self.batch == Batch::Closed
    }

    /// The client has sent whole batches only.
    pub fn is_between_batches(&self) -> bool {
        self.batch == Batch::Closed && !self.copying && !self.flight.effects.contains(Effects::COPY_IN)
    }

    /// Whether the client waits for a reply, as opposed to pgpin alone.
    pub fn is_running(&self) -> bool {
        self.withheld != Withheld::No || self.owed.iter().any(|owed| owed.audience != Audience::Private)
    }

    /// Whether the server has been given all that it needs to answer, so that silence is its own.
    pub fn owes_an_answer(&self) -> bool {
        !self.owed.is_empty() && self.flushed && !self.copying && self.unsent == 0
    }

    /// The effects of the statements that have yet to be answered.
    pub fn effects_in_flight(&self) -> Effects {
        self.flight.effects
    }

    /// Whether something may be committed for which the client has no answer yet.
    pub fn may_have_committed(&self) -> bool {
        self.flight.may_commit
    }

    /// Whether the client has been sent only part of a message, so that nothing else can be said to it.
    pub fn is_mid_message(&self) -> bool {
        matches!(self.passing, (1.., true))
    }

    /// Restarts the server's idle timers, or at least keeps the link warm.
    ///
    /// A Sync would commit an open batch and go unanswered in a `COPY`. The timers do not run in either, so a Flush,
    /// which has no answer, is enough there.
    pub fn heartbeat(&mut self, out: &mut Vec<u8>) {
        if self.unsent > 0 {
            return;
        }
        if self.is_between_batches() {
            self.put_sync(out, Audience::Private);
        } else if self.batch != Batch::Closed || self.copying {
            frontend::put_bare(out, frontend::FLUSH);
            self.flushed = true;
        }
    }

    pub(super) fn close_batch(&mut self) {
        self.batch = Batch::Closed;
        self.flight.named |= std::mem::take(&mut self.flight.naming);
        self.barrier |= self.flight.ends_in_barrier
            || self.tenancy.guard.touched
            || self.tenancy.lost_startup
            || (self.tenancy.own_sequences && (self.flight.may_have_ended || self.flight.may_commit))
            || self.tenancy.borrowed.is_some();
        self.unnamed.end_batch(self.pooled);
    }

    pub(super) fn record_statement(&mut self, text: &[u8]) {
        self.statement.clear();
        self.statement.extend_from_slice(excerpt(text));
    }
}
