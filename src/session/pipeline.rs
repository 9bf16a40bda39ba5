//! The conversation with one backend: the replies that it still owes, and whether it can take more from its client.
//!
//! When the right way to send a message depends on an answer that is still owed, the pipeline is **blocked**: it takes
//! nothing more from the client until the backend has answered. Nothing is reordered or undone afterwards.

use std::collections::VecDeque;
use std::sync::Arc;

use bitflags::bitflags;

use super::intent::{CHANGES_SETTINGS, Intent};
use super::message::{Message, violation};
use super::owed::{Audience, Note, Owed};
use super::run::Chore;
use super::statements::Statement;
use crate::sql::{Effects, Verb};
use crate::wire::backend::{self, Status};
use crate::wire::{Header, Malformed, PgError, Sink, Tag, frontend};

/// The most that is sent at once to fill up a message that the client left unfinished.
const PADDING_STEP: usize = 256 << 10;

pub(super) struct Pipeline {
    owed: VecDeque<Owed>,
    /// The last message sent makes the server send all that it has.
    is_flushed: bool,
    blocked: Option<Blocked>,
    /// As of the last ReadyForQuery.
    status: Status,
    batch: Batch,
    /// In `COPY FROM STDIN`, and the client has not ended its data.
    is_copying: bool,
    /// Bytes still to come of a client's message whose start has been sent.
    unsent: usize,
    /// Bytes still to come of a server's message whose start has been dealt with, and whether they are forwarded.
    passing: (usize, bool),
    flight: Flight,
    unsettled: Unsettled,
    retention: Retention,
    /// One bit for each statement of pgpin's own that is prepared.
    own_statements: u16,
    pub unnamed: Unnamed,
}

/// Why nothing more is taken from the client. A later reason outlasts an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Blocked {
    /// All that is owed must arrive first.
    Answers,
    /// The client's channels are on their way to the shared listening connection, or back.
    Handover,
    /// The client's ReadyForQuery is held back until pgpin's own statements have been answered.
    Repairs,
    /// It is held back until the caller has looked for a warning to go with it.
    Warning,
}

/// The extended-query messages since the last Sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Batch {
    Closed,
    /// Nothing has been bound, so a Sync from pgpin would commit nothing.
    Inert,
    Open,
}

/// How long the server keeps a prepared statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Retention {
    Session,
    /// It is a transaction pooler, so only the unnamed statement is used, and only within a batch.
    Batch,
}

bitflags! {
    /// What depends on answers that are still owed.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct Unsettled: u8 {
        /// How the next batch must be sent.
        const NEXT_BATCH = 1;
        /// What the names of statements stand for, as of the next batch. Within this one, a failure skips all that
        /// relies on them.
        const NAMES_AFTER_BATCH = 1 << 1;
        const NAMES = 1 << 2;
        /// What the client's unnamed statement is.
        const UNNAMED = 1 << 3;
    }
}

/// What has been sent since the backend was last heard to be ready with nothing owed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Flight {
    pub effects: Effects,
    pub may_commit: bool,
    /// The transaction that was open may have been rolled back.
    pub may_have_ended: bool,
    /// A transaction that had failed may be usable again.
    pub may_recover: bool,
}

/// The server's unnamed statement.
#[derive(Debug, Default)]
pub(super) struct Unnamed {
    /// What the server will have once it has read all that was sent, if that is known.
    pub on_server: Option<Arc<Statement>>,
    /// The client's own from this batch. A Bind can rely on it, as a failed Parse makes Postgres skip the Bind.
    pub in_batch: Option<Arc<Statement>>,
    /// The client's next Describe is of its first portal.
    pub awaits_columns: bool,
}

impl Pipeline {
    pub fn new(retention: Retention) -> Self {
        Self {
            owed: VecDeque::new(),
            is_flushed: true,
            blocked: None,
            status: Status::Idle,
            batch: Batch::Closed,
            is_copying: false,
            unsent: 0,
            passing: (0, false),
            flight: Flight::default(),
            unsettled: Unsettled::empty(),
            retention,
            own_statements: 0,
            unnamed: Unnamed::default(),
        }
    }

    pub fn status(&self) -> Status {
        self.status
    }

    pub fn batch(&self) -> Batch {
        self.batch
    }

    pub fn blocked(&self) -> Option<Blocked> {
        self.blocked
    }

    pub fn flight(&self) -> Flight {
        self.flight
    }

    pub fn retention(&self) -> Retention {
        self.retention
    }

    pub fn unsent(&self) -> usize {
        self.unsent
    }

    pub fn is_copying(&self) -> bool {
        self.is_copying
    }

    pub fn is_unsettled(&self, what: Unsettled) -> bool {
        self.unsettled.intersects(what)
    }

    pub fn owes_nothing(&self) -> bool {
        self.owed.is_empty()
    }

    /// How many messages have yet to be answered.
    pub fn len(&self) -> usize {
        self.owed.len()
    }

    pub fn owes_client(&self) -> bool {
        self.owed.iter().any(|owed| owed.audience == Audience::Client)
    }

    /// How many of the client's requests have yet to get their ReadyForQuery.
    pub fn requests(&self) -> usize {
        self.owed.iter().filter(|owed| owed.audience == Audience::Client && owed.ends_with_ready()).count()
    }

    /// Whether the client's ReadyForQuery is being held back.
    pub fn is_withholding(&self) -> bool {
        self.blocked >= Some(Blocked::Repairs)
    }

    /// Nothing is owed in either direction.
    pub fn is_drained(&self) -> bool {
        self.owed.is_empty() && self.blocked <= Some(Blocked::Answers) && self.unsent == 0
    }

    /// The client has sent whole batches only.
    pub fn is_between_batches(&self) -> bool {
        self.batch == Batch::Closed && !self.is_copying && !self.flight.effects.contains(Effects::COPY_IN)
    }

    /// Whether the client waits for a reply, as opposed to pgpin alone.
    pub fn is_running(&self) -> bool {
        self.is_withholding() || self.owed.iter().any(|owed| owed.audience != Audience::Private)
    }

    /// Whether the server has a whole message to answer, so that silence is its own once that has been flushed.
    pub fn owes_an_answer(&self) -> bool {
        self.owed.len() > usize::from(self.unsent > 0) && !self.is_copying
    }

    pub fn is_flushed(&self) -> bool {
        self.is_flushed
    }

    /// Whether a transaction block is open, or may be once all that has been sent has run.
    pub fn is_enclosed(&self) -> bool {
        self.status != Status::Idle || self.flight.effects.contains(Effects::OPENS)
    }

    /// Whether one is open, and nothing that has been sent can end it.
    pub fn is_surely_enclosed(&self) -> bool {
        self.status != Status::Idle && !self.flight.may_have_ended && !self.flight.effects.contains(Effects::COMMITS)
    }

    /// Whether the next statement surely is the first of its transaction.
    pub fn is_at_boundary(&self) -> bool {
        !self.is_enclosed() && self.batch != Batch::Open
    }

    /// Whether it depends on an answer that is still owed whether a transaction block is open.
    pub fn may_be_leaving_block(&self) -> bool {
        let may_end = self.flight.may_have_ended || self.flight.effects.contains(Effects::COMMITS);
        self.is_enclosed() && may_end && !self.owed.is_empty()
    }

    /// Whether what has been sent may end a transaction in which settings may have been made.
    pub fn may_end_with_settings(&self) -> bool {
        match self.is_enclosed() {
            true => self.flight.may_have_ended || self.flight.effects.contains(Effects::COMMITS),
            false => self.flight.effects.intersects(CHANGES_SETTINGS | Effects::SET_BRIEFLY | Effects::SET_CONTEXT),
        }
    }

    /// Whether the client has been sent only part of a message.
    pub fn is_mid_message(&self) -> bool {
        matches!(self.passing, (1.., true))
    }

    /// Whether the next bytes from the server begin a message.
    pub fn is_at_message(&self) -> bool {
        self.passing.0 == 0
    }

    pub fn last(&mut self) -> Option<&mut Owed> {
        self.owed.back_mut()
    }

    pub fn own_statement_count(&self) -> usize {
        self.own_statements.count_ones() as usize
    }

    // Sending.

    /// A message has been sent.
    #[inline]
    pub fn owe(&mut self, message: Tag, audience: Audience, note: Note) {
        self.is_flushed = matches!(message, frontend::SYNC | frontend::QUERY | frontend::FUNCTION_CALL);
        self.owed.push_back(Owed { message, audience, note });
    }

    /// A Query or a fast-path call of the client's has been sent.
    pub fn owe_request(&mut self, message: Tag, note: Note) {
        // If a prefix fails, Postgres skips all up to a Sync, and that must be pgpin's.
        if self.owed.back().is_some_and(|owed| owed.audience == Audience::Prefix) {
            self.unsettle(Unsettled::NEXT_BATCH);
        }
        self.owe(message, Audience::Client, note);
        self.close_batch();
    }

    /// Puts a note on the Execute that was sent last.
    pub fn note_execute(&mut self, note: Note) {
        if let Some(execute) = self.owed.iter_mut().rfind(|owed| owed.message == frontend::EXECUTE) {
            execute.note = note;
        }
    }

    /// The Execute that was sent last is this chore.
    pub fn note_chore(&mut self, chore: Chore) {
        self.note_execute(Note::Chore(chore));
    }

    /// A statement is being sent. It `writes` if it may have effects that a commit keeps.
    pub fn note_statement(&mut self, intent: &Intent<'_>, writes: bool) {
        let effects = intent.effects;
        self.flight.may_have_ended |= !intent.hints.lone || intent.hints.first == Verb::Rollback;
        let autocommits = !effects.contains(Effects::OPENS) && (!self.is_enclosed() || self.flight.may_have_ended);
        self.flight.may_commit |= effects.contains(Effects::COMMITS) || (writes && autocommits);
        self.flight.may_recover |= !intent.hints.lone || intent.hints.first != Verb::Other;
        self.flight.effects |= effects;
    }

    /// A `BEGIN` is being sent on the client's behalf.
    pub fn note_begin(&mut self) {
        self.flight.effects |= Effects::OPENS;
        self.batch = Batch::Open;
    }

    /// The open transaction counts as ended, as its ending will go in front of whatever is sent next.
    pub fn assume_ended(&mut self) {
        self.status = Status::Idle;
    }

    pub fn extend_batch(&mut self, batch: Batch) {
        self.batch = self.batch.max(batch);
    }

    pub fn close_batch(&mut self) {
        self.batch = Batch::Closed;
        if self.unsettled.contains(Unsettled::NAMES_AFTER_BATCH) {
            self.unsettled = (self.unsettled - Unsettled::NAMES_AFTER_BATCH) | Unsettled::NAMES;
        }
        // A pooler may give its backend away at a ReadyForQuery, even with part of the next batch running there.
        if self.unsettled.contains(Unsettled::NEXT_BATCH) || self.retention == Retention::Batch {
            self.block(Blocked::Answers);
        }
        let on_server = self.unnamed.on_server.take().filter(|_| self.retention == Retention::Session);
        self.unnamed = Unnamed { on_server, ..Unnamed::default() };
    }

    pub fn unsettle(&mut self, what: Unsettled) {
        self.unsettled |= what;
    }

    pub fn block(&mut self, reason: Blocked) {
        self.blocked = self.blocked.max(Some(reason));
    }

    /// Ends any wait but that for answers.
    pub fn release(&mut self) {
        self.blocked.take_if(|reason| *reason != Blocked::Answers);
    }

    /// Whether a Flush is needed for the server to send what it owes. If so, it counts as sent.
    pub fn take_flush(&mut self) -> bool {
        !std::mem::replace(&mut self.is_flushed, true)
    }

    /// Whether the statement of pgpin's with this number has yet to be prepared. If so, it counts as prepared.
    pub fn add_own_statement(&mut self, number: u8) -> bool {
        let is_missing = self.own_statements & (1 << number) == 0;
        self.own_statements |= 1 << number;
        is_missing
    }

    pub fn forget_own_statements(&mut self) {
        self.own_statements = 0;
    }

    /// The start of a message has been sent, and this many of its bytes are to come.
    pub fn expect_rest(&mut self, missing: usize) {
        self.unsent = missing;
    }

    /// Passes on the rest of a long message, and copy data, without looking inside. Returns how much that was.
    pub fn send_bulk(&mut self, input: &[u8], out: &mut dyn Sink) -> Result<usize, PgError> {
        let mut at = self.unsent.min(input.len());
        self.unsent -= at;
        let mut sent = 0;
        while self.is_copying && self.unsent == 0 {
            let Some(message) = Message::read(&input[at..])? else { break };
            match message.tag {
                frontend::COPY_DATA => self.unsent = message.missing,
                frontend::COPY_DONE | frontend::COPY_FAIL => {
                    self.is_copying = false;
                    // A simple Query goes on with its next statement, which may be another `COPY`.
                    self.is_flushed = self.batch == Batch::Closed;
                    self.blocked = self.is_flushed.then_some(Blocked::Answers);
                }
                // Postgres ignores these in a `COPY`. Were they sent, and the copy failed before it read them, there
                // would be no knowing whether they will be answered.
                frontend::SYNC | frontend::FLUSH => {
                    out.relay(&input[sent..at]);
                    sent = at + message.frame.len();
                }
                frontend::TERMINATE => break,
                tag => return Err(violation(format_args!("unexpected message type {tag:?} during COPY from stdin"))),
            }
            at += message.frame.len();
        }
        out.relay(&input[sent..at]);
        Ok(at)
    }

    /// Fills up some of a message that the client will not finish.
    pub fn pad(&mut self, out: &mut Vec<u8>) {
        let padding = self.unsent.min(PADDING_STEP);
        out.resize(out.len() + padding, 0);
        self.unsent -= padding;
    }

    // Receiving.

    /// Skips over the rows and copy data at the start of `input`, whole or not. Returns how many bytes they take, and
    /// whether those are for the client.
    #[inline]
    pub fn pass_rows(&mut self, input: &[u8]) -> Result<(usize, bool), Malformed> {
        let is_bulk = |tag| matches!(tag, backend::DATA_ROW | backend::COPY_DATA | backend::FUNCTION_RESULT);
        let (mut end, mut is_forwarded) = self.passing;
        if end == 0 {
            let owed = input.first().filter(|&&tag| is_bulk(Tag(tag))).and(self.owed.front());
            let Some(owed) = owed.filter(|owed| !owed.inspects_rows()) else { return Ok((0, false)) };
            is_forwarded = owed.is_forwarded();
        }
        while let Some(header) = Header::peek(input.get(end..).unwrap_or_default())?.filter(|it| is_bulk(it.tag)) {
            end += header.frame_len();
        }
        let taken = end.min(input.len());
        self.passing = (end - taken, is_forwarded);
        Ok((taken, is_forwarded))
    }

    /// Takes the message that the next reply is to. It must be put back if the reply does not complete it.
    pub fn take_next(&mut self) -> Option<Owed> {
        self.owed.pop_front()
    }

    pub fn put_back(&mut self, owed: Owed) {
        self.owed.push_front(owed);
    }

    /// The server waits for copy data, or no longer does.
    pub fn set_copying(&mut self, is_copying: bool) {
        if is_copying {
            self.blocked.take_if(|reason| *reason == Blocked::Answers);
        }
        self.is_copying = is_copying;
    }

    /// After an error in an extended query, Postgres answers nothing up to the next Sync. Returns what it skips.
    pub fn skip_to_sync(&mut self) -> Vec<Owed> {
        let count = self.owed.iter().take_while(|owed| owed.message != frontend::SYNC).count();
        self.owed.drain(..count).collect()
    }

    /// A batch that has no Sync yet has failed, so a Sync will commit nothing.
    pub fn fail_batch(&mut self) {
        self.batch = Batch::Inert;
    }

    /// The client gets no more replies up to the next Sync.
    pub fn silence_batch(&mut self) {
        for owed in self.owed.iter_mut().take_while(|owed| owed.message != frontend::SYNC) {
            owed.audience = Audience::Private;
        }
    }

    /// A ReadyForQuery has arrived. Returns whether it is the last that the client is concerned with.
    pub fn hear_ready(&mut self, status: Status, audience: Audience) -> bool {
        self.status = status;
        // Heartbeats may be behind it, but nothing of the client's. Behind an exchange of pgpin's, its other statements
        // may be making the client's transaction again.
        let is_idle = |owed: &Owed| {
            owed.audience == Audience::Private && (audience != Audience::Private || owed.message == frontend::SYNC)
        };
        let is_last = self.batch == Batch::Closed && self.owed.iter().all(is_idle);
        if is_last {
            (self.flight, self.unsettled) = (Flight::default(), self.unsettled & Unsettled::UNNAMED);
        }
        is_last
    }

    /// To be called after each reply. Returns whether it was the last that was owed.
    #[inline]
    pub fn settle(&mut self) -> bool {
        if self.owed.is_empty() {
            self.blocked.take_if(|reason| *reason == Blocked::Answers);
            self.unsettled &= Unsettled::NEXT_BATCH;
        }
        self.owed.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sync(pipeline: &mut Pipeline) {
        pipeline.owe(frontend::SYNC, Audience::Client, Note::None);
        pipeline.close_batch();
    }

    fn answer(pipeline: &mut Pipeline) -> bool {
        let is_last =
            pipeline.take_next().unwrap().ends_with_ready() && pipeline.hear_ready(Status::Idle, Audience::Client);
        pipeline.settle();
        is_last
    }

    #[test]
    fn a_batch_that_the_next_depends_on_blocks_only_once_it_is_closed() {
        let mut pipeline = Pipeline::new(Retention::Session);
        pipeline.owe(frontend::PARSE, Audience::Client, Note::None);
        pipeline.unsettle(Unsettled::NEXT_BATCH | Unsettled::NAMES_AFTER_BATCH);
        assert!(pipeline.blocked().is_none() && !pipeline.is_unsettled(Unsettled::NAMES));
        sync(&mut pipeline);
        assert!(pipeline.blocked() == Some(Blocked::Answers) && pipeline.is_unsettled(Unsettled::NAMES));
        assert_eq!([answer(&mut pipeline), answer(&mut pipeline)], [false, true]);
        assert!(pipeline.blocked().is_none() && !pipeline.is_unsettled(Unsettled::all()));
    }

    #[test]
    fn an_exchange_of_pgpins_does_not_end_the_transaction_that_is_being_made_behind_it() {
        let mut pipeline = Pipeline::new(Retention::Session);
        pipeline.owe(frontend::SYNC, Audience::Private, Note::None);
        assert!(pipeline.hear_ready(Status::Idle, Audience::Private));
        pipeline.owe(frontend::QUERY, Audience::Private, Note::Preamble);
        assert!(!pipeline.hear_ready(Status::Idle, Audience::Private));
    }

    #[test]
    fn a_withheld_answer_outlasts_the_replies() {
        let mut pipeline = Pipeline::new(Retention::Session);
        sync(&mut pipeline);
        pipeline.block(Blocked::Warning);
        pipeline.block(Blocked::Answers);
        answer(&mut pipeline);
        assert!(pipeline.is_running() && !pipeline.is_drained());
        pipeline.release();
        assert!(pipeline.is_drained() && pipeline.blocked().is_none());
    }

    #[test]
    fn rows_are_passed_on_in_pieces_cut_at_any_byte() {
        let rows = b"D\0\0\0\x07\0\0\0D\0\0\0\x06\0\0C";
        for cut in 5..rows.len() {
            let mut pipeline = Pipeline::new(Retention::Session);
            pipeline.owe(frontend::QUERY, Audience::Client, Note::None);
            let (first, is_forwarded) = pipeline.pass_rows(&rows[..cut]).unwrap();
            let (rest, _) = pipeline.pass_rows(&rows[first..]).unwrap();
            assert_eq!((first + rest, is_forwarded), (rows.len() - 1, true), "cut at {cut}");
        }
    }
}
