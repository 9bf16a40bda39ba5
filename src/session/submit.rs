//! A client's messages on their way to its backend.

use super::backend::{Batch, Withheld};
use super::message::{Message, violation};
use super::owed::{Audience, Internal, Note, Purpose};
use super::run::Intent;
use super::{Backend, Env, Session, Skip, Trust};
use crate::sql::{Effects, Verb};
use crate::wire::backend::Status;
use crate::wire::frontend::{self, Target};
use crate::wire::{Fields, Malformed, PgError, Sink};

/// Why no more of a client's input was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// What is left is not yet a message.
    NeedsInput,
    /// The backend must answer first.
    Stalled,
    /// The next statement must not run here just now: the pool has no share left for it, or the server is a transaction
    /// pooler and the statement `needs_session` or cannot be judged yet. If it is `movable`, nothing is under way here.
    Gate {
        needs_session: bool,
        movable: bool,
    },
    Terminate,
}

/// Whether a message was dealt with, or must be offered again later.
pub(super) type Step = Result<Option<Stop>, Malformed>;

impl Backend {
    /// Sends on as much of `input` as can go now, and says how much that was. An error ends the client.
    pub fn submit(
        &mut self,
        session: &mut Session,
        input: &[u8],
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Result<(usize, Stop), PgError> {
        let mut at = 0;
        loop {
            if self.unsent > 0 || self.copying {
                at += self.submit_bulk(&input[at..], out)?;
                if self.unsent > 0 || self.copying {
                    let leaves = self.unsent == 0 && input.get(at) == Some(&frontend::TERMINATE.0);
                    return Ok((at, if leaves { Stop::Terminate } else { Stop::NeedsInput }));
                }
            }
            if self.barrier || self.withheld != Withheld::No {
                let leaves = session.dropping == 0 && input.get(at) == Some(&frontend::TERMINATE.0);
                return Ok((at, if leaves { Stop::Terminate } else { Stop::Stalled }));
            }
            let Some(message) = session.next_message(input, &mut at, env)? else { return Ok((at, Stop::NeedsInput)) };
            match self.submit_message(session, message, &input[at + message.frame.len()..], out, env) {
                Ok(Some(stop)) => return Ok((at, stop)),
                Ok(None) => {}
                // Its length was sound, so the stream can go on, as it does in Postgres.
                Err(malformed) => self.fail_message(session, message, malformed.into(), out.buffer()),
            }
            at += message.frame.len();
        }
    }

    /// Sends a `BEGIN` that was answered early, with nothing behind it.
    pub fn begin(&mut self, session: &mut Session, out: &mut Vec<u8>, env: &mut Env<'_>) {
        self.put_preamble(session, out, env);
        self.put_sync(out, Audience::Private);
    }

    /// How many bytes of the input belong to a message that has been begun.
    pub fn carry_over(&self) -> usize {
        self.unsent
    }

    /// Passes on the rest of a long message, and copy data, without looking inside.
    fn submit_bulk(&mut self, input: &[u8], out: &mut dyn Sink) -> Result<usize, PgError> {
        let mut at = self.unsent.min(input.len());
        self.unsent -= at;
        let mut sent = 0;
        while self.copying && self.unsent == 0 {
            let Some(message) = Message::read(&input[at..])? else { break };
            match message.tag {
                frontend::COPY_DATA => self.unsent = message.missing,
                frontend::COPY_DONE | frontend::COPY_FAIL => {
                    self.copying = false;
                    // A simple Query goes on with its next statement, which may be another `COPY`.
                    self.barrier = self.batch == Batch::Closed;
                    self.flushed = self.barrier;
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

    fn submit_message(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        following: &[u8],
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        match message.tag {
            frontend::TERMINATE => return Ok(Some(Stop::Terminate)),
            frontend::FLUSH => {
                if !self.owed.is_empty() {
                    self.put_flush(out.buffer());
                }
                return Ok(None);
            }
            frontend::SYNC if session.skip != Skip::No || self.tenancy.prepared => {}
            // Whether a Query is answered depends on whether the messages before it fail.
            _ if message.is_simple() && self.has_unanswered_batch() => return Ok(self.stall(out.buffer())),
            _ => {
                self.open_batch(session, out.buffer(), env);
                if self.barrier {
                    return Ok(Some(Stop::Stalled));
                }
            }
        }
        if let Some(error) = self.tenancy.refusal.take().filter(|_| message.tag != frontend::SYNC) {
            return self.submit_refusal(session, message, *error, out.buffer(), env);
        }
        match message.tag {
            frontend::QUERY => self.submit_query(session, message, out, env),
            frontend::PARSE => self.submit_parse(session, message, following, out, env),
            frontend::BIND => self.submit_bind(session, message, following, out, env),
            frontend::DESCRIBE => self.submit_describe(session, message, out.buffer(), env),
            frontend::CLOSE => self.submit_close(session, message, out.buffer()),
            frontend::EXECUTE => self.submit_execute(message, out.buffer()),
            frontend::FUNCTION_CALL => self.submit_call(session, message, out, env),
            _ => {
                session.skip = Skip::No;
                self.put_sync(out.buffer(), Audience::Client);
                Ok(None)
            }
        }
    }

    pub(super) fn open_batch(&mut self, session: &mut Session, out: &mut Vec<u8>, env: &mut Env<'_>) {
        if self.batch == Batch::Closed {
            for name in std::mem::take(&mut self.copies.garbage) {
                self.put_close(out, Target::Statement(&name), Purpose::Private);
            }
        }
        self.put_preamble(session, out, env);
    }

    fn has_unanswered_batch(&self) -> bool {
        self.batch != Batch::Closed && self.owed.iter().any(|owed| owed.audience == Audience::Client)
    }

    pub(super) fn stall(&mut self, out: &mut Vec<u8>) -> Option<Stop> {
        self.raise_barrier(out);
        Some(Stop::Stalled)
    }

    /// Stops a statement that must not run here just now.
    pub(super) fn gate(
        &mut self,
        session: &Session,
        intent: &Intent<'_>,
        out: &mut Vec<u8>,
        env: &Env<'_>,
    ) -> Option<Stop> {
        let effects = intent.claims();
        let movable = self.status == Status::Idle && self.batch != Batch::Open;
        let needs_session = self.pooled && self.needs_session(session, intent, movable);
        let stops = if self.pooled {
            let is_unsure =
                effects.contains(Effects::UNKNOWN) || (env.trust != Trust::Fresh && intent.hints.first == Verb::Other);
            needs_session || (is_unsure && !self.tenancy.cleared)
        } else {
            (effects.intersects(env.gated)
                || (effects.contains(Effects::SIZES_BUFFERS) && self.refuses_buffers(session, effects)))
                && movable
                && !self.tenancy.cleared
                && self.tenancy.holdings.certain().is_empty()
        };
        match stops {
            false => None,
            true if self.owed.is_empty() => Some(Stop::Gate { needs_session, movable }),
            true => self.stall(out),
        }
    }

    fn submit_query(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        let text = message.text()?;
        let analysis = session.analyze_head(text, &[], env.catalog);
        let intent = Intent::new(&analysis.hints, text, None);
        // Aliases are made otherwise inside a transaction than outside one.
        let may_alias = intent.effects.contains(Effects::EXECUTE) && session.statement_count() > 0;
        let is_unsettled = (intent.names_statements() && (self.flight.named || (may_alias && self.is_running())))
            || (self.may_misread(text) && !self.owed.is_empty());
        let stop = match is_unsettled {
            true => self.stall(out.buffer()),
            false => self.gate(session, &intent, out.buffer(), env),
        };
        if stop.is_some() {
            session.head = Some(Box::new(analysis));
            return Ok(stop);
        }
        let (mut run, splices) = self.start(session, &intent, out.buffer(), env);
        stop_idle_timer(message, out.buffer());
        match splices.is_empty() {
            true => out.relay(message.frame),
            false => {
                frontend::put_query(out.buffer(), &splices.apply(text));
                run.watch().shifts = splices.shifts(text, session.dialect);
            }
        }
        self.unnamed.forget();
        self.unnamed.in_flight = true;
        self.flight.ends_in_barrier |= run.needs_answer();
        self.owe_simple(message, Note::Run(run));
        Ok(None)
    }

    fn submit_call(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        let hints = env.catalog.function_by_oid(Fields(message.body()).i32()? as u32);
        let intent = Intent::new(&hints, b"", None);
        // No share is kept for a fast-path call: it is not judged until it has a backend.
        self.tenancy.cleared = true;
        if let Some(stop) = self.gate(session, &intent, out.buffer(), env) {
            return Ok(Some(stop));
        }
        let (run, _) = self.start(session, &intent, out.buffer(), env);
        out.relay(message.frame);
        self.owe_simple(message, Note::Run(run));
        Ok(None)
    }

    fn owe_simple(&mut self, message: Message<'_>, note: Note) {
        // If a prefix fails, Postgres skips all up to a Sync, and that must be pgpin's.
        self.flight.ends_in_barrier |= self.owed.back().is_some_and(|owed| owed.audience == Audience::Prefix);
        self.owe(message.tag, Audience::Client, note);
        self.close_batch();
    }

    fn submit_execute(&mut self, message: Message<'_>, out: &mut Vec<u8>) -> Step {
        let mut run = self.tenancy.portals.take(Fields(message.body()).str()?);
        let (sequel, needs_answer) = (run.take_sequel(), run.needs_answer());
        // Its Bind may have been answered long ago.
        self.flight.named |= run.watch.as_ref().is_some_and(|watch| watch.frees_names);
        out.extend_from_slice(message.frame);
        self.owe(frontend::EXECUTE, Audience::Client, Note::Run(run));
        self.batch = Batch::Open;
        for sql in sequel {
            self.put_once(out, sql.as_bytes(), Purpose::Prefix);
        }
        if needs_answer {
            self.raise_barrier(out);
        }
        Ok(None)
    }

    /// Fails the transaction on the server, so that it ends just as if the statement had failed there.
    fn submit_refusal(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        error: PgError,
        out: &mut Vec<u8>,
        env: &Env<'_>,
    ) -> Step {
        let may_begin = self.status == Status::Idle && !self.flight.effects.contains(Effects::OPENS);
        if message.tag == frontend::QUERY
            && may_begin
            && session.analyze_head(message.text()?, &[], env.catalog).hints.effects.contains(Effects::OPENS)
        {
            self.put_internal(out, Internal::Begin, &[], Purpose::Preamble);
        }
        session.note_failed(message);
        self.fail_message(session, message, error, out);
        if may_begin && !message.is_simple() {
            session.skip = Skip::AfterRefusal(false);
            session.note_skipped(message, env);
        }
        Ok(None)
    }

    /// Drops a message, and gives the client `error` as its answer.
    pub(super) fn fail_message(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        error: PgError,
        out: &mut Vec<u8>,
    ) {
        session.drop_message(message, &mut 0);
        self.put_failure(out, Some(error));
        self.batch = self.batch.max(Batch::Inert);
        match message.is_simple() {
            true => self.put_sync(out, Audience::Client),
            false => session.skip = Skip::AfterError,
        }
    }
}

/// The server's idle timer runs until a whole message has arrived, so a long one gets a short one in front.
pub(super) fn stop_idle_timer(message: Message<'_>, out: &mut Vec<u8>) {
    if message.is_long() {
        frontend::put_bare(out, frontend::FLUSH);
    }
}
