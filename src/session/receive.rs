//! A backend's replies on their way back: each is matched with what is owed, then forwarded or swallowed.

use std::sync::Arc;

use super::backend::Backend;
use super::client::Session;
use super::env::{Env, Event, Report};
use super::errors::{changed_result_type, with_own_position};
use super::failure::Failure;
use super::locks::{Hold, read_verdict};
use super::message::violation;
use super::occupancy::{Reason, Stage};
use super::owed::{Audience, Mismatch, Note, Owed};
use super::peers::{Peers, Recipient};
use super::pins::Pins;
use super::pipeline::Blocked;
use super::pooler::Pooler;
use super::repairs;
use super::replay::Verdict as Trial;
use super::run::{Chore, Edit, Run};
use super::signal::put_success;
use super::state_check::StateCheck;
use super::statements::{Shape, Statement, hash_columns};
use crate::sql::LockAction;
use crate::wire::backend::{self, Status};
use crate::wire::{Fields, HEADER_LEN, Header, Malformed, PgError, Severity, SqlState, Tag, frontend, put_frame};

/// Why [`Backend::receive`] returned.
#[derive(Debug, PartialEq, Eq)]
pub enum Heard {
    /// What is left of the input is not yet a message.
    All,
    /// One answer has ended with its ReadyForQuery. The next may be another client's.
    Ready,
    /// The server is closing the connection. The error has not been forwarded.
    Fatal(PgError),
}

/// What becomes of one message.
enum Verdict {
    Forward,
    Swallow,
    Stop(Heard),
}

impl Backend {
    /// Deals with what the server has sent, up to the end of one answer, and says how much that was. After an error
    /// the backend must be closed, and its client too.
    pub fn receive<'a>(
        &mut self,
        client: Option<Recipient<'a>>,
        input: &[u8],
        server: &'a mut Vec<u8>,
        env: &'a mut Env<'_>,
    ) -> Result<(usize, Heard), PgError> {
        let peers = &mut Peers { client, server, env };
        let mut at = 0;
        loop {
            let (len, is_forwarded) = self.pipeline.pass_rows(&input[at..])?;
            if is_forwarded {
                peers.relay(&input[at..at + len]);
            }
            at += len;
            let header = Header::peek(&input[at..])?.filter(|_| self.pipeline.is_at_message());
            let Some((header, frame)) = header.and_then(|it| Some((it, input.get(at..at + it.frame_len())?))) else {
                return Ok((at, Heard::All));
            };
            at += frame.len();
            let verdict = self.hear(header.tag, &frame[HEADER_LEN..], peers).inspect_err(|_| self.is_spoiled = true)?;
            let is_drained = self.pipeline.settle();
            if is_drained {
                self.occupancy.note_drained(peers.env.now);
            }
            if is_drained || header.tag == backend::READY || self.meter.is_full() {
                self.meter.settle(peers.client.is_none() && self.occupancy.stage == Stage::Convoy, peers.env);
                self.meter.attribute_pins(&self.occupancy.holdings);
            }
            match verdict {
                Verdict::Forward => peers.relay(frame),
                Verdict::Swallow => {}
                Verdict::Stop(heard) => return Ok((at, heard)),
            }
        }
    }

    /// Ends the wait that followed [`Event::UnlockRefused`], and says whether the client's answer has now ended.
    pub fn explain(&mut self, session: &mut Session, warning: Option<PgError>, client: &mut Vec<u8>) -> bool {
        if let Some(warning) = warning.filter(|_| !self.is_mid_message()) {
            warning.put(client, Severity::Warning);
        }
        let was_withheld = self.pipeline.blocked() == Some(Blocked::Warning);
        if was_withheld {
            self.pipeline.release();
            self.put_ready(session, client);
        }
        was_withheld
    }

    fn hear(&mut self, tag: Tag, body: &[u8], peers: &mut Peers<'_, '_>) -> Result<Verdict, PgError> {
        match tag {
            backend::PARAMETER_STATUS => {
                let mut fields = Fields(body);
                self.settings.hear_parameter(fields.str()?, fields.str()?);
                self.occupancy.work.hear_parameter();
                return Ok(Verdict::Swallow);
            }
            backend::NOTIFICATION => {
                if let Some(Recipient { session, sink, .. }) = &mut peers.client {
                    self.occupancy.listening.hear(body, (self.pid, session.pid()), sink.buffer())?;
                }
                return Ok(Verdict::Swallow);
            }
            backend::NOTICE if self.pipeline.owes_nothing() => return Ok(Verdict::Forward),
            backend::ERROR => {
                self.occupancy.note_rollback(peers.env.now);
                let fatal = Failure::hear(self, PgError::read(body), peers)?;
                return Ok(fatal.map_or(Verdict::Swallow, |error| Verdict::Stop(Heard::Fatal(error))));
            }
            _ => {}
        }
        let Some(mut owed) = self.pipeline.take_next() else { return Err(unexpected(tag)) };
        let mut forward = owed.is_forwarded();
        let completes = match (tag, owed.message) {
            (backend::READY, frontend::SYNC | frontend::QUERY | frontend::FUNCTION_CALL) => {
                return self.hear_ready(Status::read(body)?, owed, peers);
            }
            (backend::PARSE_COMPLETE, frontend::PARSE) => {
                self.hear_parsed(&owed.note, peers);
                true
            }
            (backend::BIND_COMPLETE, frontend::BIND) | (backend::CLOSE_COMPLETE, frontend::CLOSE) => true,
            (backend::PARAMETER_DESCRIPTION, frontend::DESCRIBE) => {
                if let Note::Shape { types, .. } = &mut owed.note {
                    *types = body.into();
                }
                false
            }
            (backend::ROW_DESCRIPTION | backend::NO_DATA, frontend::DESCRIBE) => {
                let columns = || (tag == backend::ROW_DESCRIPTION).then(|| hash_columns(body)).transpose();
                match std::mem::replace(&mut owed.note, Note::None) {
                    Note::Shape { statement, types, .. } if statement.is_described_once() => {
                        let first = || Shape { types, columns: None, kept: Some((tag, body.into())) };
                        let kept = statement.shape.get_or_init(first).kept.as_ref();
                        if let Some((tag, body)) = kept.filter(|_| std::mem::take(&mut forward)) {
                            peers.tell(|out| put_frame(out, *tag, |out| out.extend_from_slice(body)));
                        }
                    }
                    Note::Shape { statement, mismatch, types } => {
                        self.hear_shape(&statement, Shape { types, columns: columns()?, kept: None }, mismatch, peers);
                    }
                    Note::Columns(statement) => _ = columns()?.map(|columns| statement.portal_columns.set(columns)),
                    _ => {}
                }
                true
            }
            (backend::DATA_ROW, frontend::QUERY | frontend::EXECUTE) => {
                if let Some(signal) = owed.watch().filter(|_| forward).and_then(|watch| watch.signal) {
                    peers.env.log.events.push(Event::Signal(signal));
                    peers.client.as_mut().map(|client| put_success(body, client.sink.buffer())).transpose()?;
                    forward = false;
                }
                self.hear_row(&mut owed.note, body, peers)?;
                false
            }
            (backend::COMMAND_COMPLETE, frontend::QUERY | frontend::EXECUTE) => {
                let command = Fields(body).str()?;
                if forward {
                    self.meter.hear_complete(command);
                    self.occupancy.has_told_results = true;
                }
                forward &= self.hear_complete(&mut owed, command, peers);
                owed.message == frontend::EXECUTE
            }
            (backend::EMPTY_QUERY | backend::PORTAL_SUSPENDED, frontend::EXECUTE) => {
                if tag == backend::PORTAL_SUSPENDED && forward {
                    self.meter.hear_suspended();
                    self.occupancy.has_told_results = true;
                }
                // A statement that surely defines a setting has done so by its first row.
                let defines = owed.watch().map(|watch| std::mem::take(&mut watch.defines));
                defines.iter().flatten().for_each(|name| self.define(name, peers));
                true
            }
            (backend::COPY_IN, frontend::QUERY | frontend::EXECUTE) => {
                self.pipeline.set_copying(true);
                false
            }
            // It says that no process has the pid.
            (backend::NOTICE, _) if owed.watch().is_some_and(|watch| watch.signal.is_some()) => {
                forward = false;
                false
            }
            (backend::NOTICE, _) => {
                if let Some(lock) = owed.watch().and_then(|watch| watch.lock.as_mut())
                    && PgError::read(body).field(b'R') == Some(b"LockRelease")
                {
                    self.occupancy.refused_unlock = lock.key.take().or(self.occupancy.refused_unlock.take());
                }
                if let Some(watch) = owed.watch().filter(|watch| forward && !watch.shifts.is_empty()) {
                    peers.tell(|out| put_notice(out, &with_own_position(PgError::read(body), &watch.shifts)));
                    forward = false;
                }
                false
            }
            (backend::ROW_DESCRIPTION | backend::EMPTY_QUERY, frontend::QUERY)
            | (backend::COPY_OUT | backend::COPY_DATA | backend::COPY_DONE, frontend::QUERY | frontend::EXECUTE) => {
                false
            }
            _ => return Err(unexpected(tag)),
        };
        if !completes {
            self.pipeline.put_back(owed);
        } else if owed.is_call() {
            self.meter.end();
        }
        Ok(if forward { Verdict::Forward } else { Verdict::Swallow })
    }

    fn hear_parsed(&mut self, note: &Note, peers: &mut Peers<'_, '_>) {
        let Note::Parsed(statement) = note else { return };
        if statement.name.is_empty() {
            if let Some(session) = peers.session() {
                session.statements.insert(Arc::clone(statement));
            }
        } else if self.occupancy.ddl.is_none() && !self.occupancy.holdings.touched().contains(Pins::TEMP) {
            peers.env.known.accept(statement, peers.env.now);
        }
    }

    fn hear_shape(&mut self, statement: &Statement, shape: Shape, mismatch: Mismatch, peers: &mut Peers<'_, '_>) {
        if statement.columns().is_none_or(|expected| shape.columns == Some(expected)) {
            statement.shape.get_or_init(|| shape);
            return;
        }
        if mismatch == Mismatch::Ignore {
            return;
        }
        self.prepared.remove_copy(statement);
        self.pipeline.unnamed.on_server = None;
        if mismatch == Mismatch::FailDescribe {
            let types = &statement.shape.get().unwrap_or(&shape).types;
            peers.tell(|out| put_frame(out, backend::PARAMETER_DESCRIPTION, |body| body.extend_from_slice(types)));
        }
        if mismatch != Mismatch::DropAnswer {
            return self.refuse(changed_result_type());
        }
        peers.tell(|out| changed_result_type().put(out, Severity::Error));
        peers.env.log.reports.push(Report::Error(changed_result_type(), self.meter.current().cloned()));
        self.meter.fail();
        self.pipeline.silence_batch();
    }

    fn hear_row(&mut self, note: &mut Note, row: &[u8], peers: &mut Peers<'_, '_>) -> Result<(), Malformed> {
        let rules = peers.env.rules;
        match note {
            Note::Check(answers) => answers.read(row)?,
            Note::Timer(reading) => {
                if let (Some(session), [Some(value)]) = (peers.session(), &backend::read_row(row)?[..]) {
                    self.occupancy.timers.read(*reading, value, &mut session.settings, rules);
                }
            }
            Note::Run(Run { watch: Some(watch), .. }) if !watch.is_swallowing() => {
                let Some((lock, hold)) = watch.lock.as_mut().and_then(|lock| lock.counted.take().map(|it| (lock, it)))
                else {
                    return Ok(());
                };
                let hold = Hold { since: peers.env.now, ..hold };
                match (self.occupancy.holdings.count(lock, hold, read_verdict(row)?), lock.action) {
                    (Some(false), LockAction::Unlock) if lock.key.is_some() => {
                        self.occupancy.refused_unlock = lock.key.take()
                    }
                    (Some(false), LockAction::Unlock) => {}
                    (Some(false), _) => peers.env.log.refused_locks += 1,
                    _ => {}
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns whether the CommandComplete may be forwarded as it is.
    fn hear_complete(&mut self, owed: &mut Owed, tag: &[u8], peers: &mut Peers<'_, '_>) -> bool {
        // An ending goes in front of all else.
        self.ending = None;
        if matches!(tag, b"ROLLBACK" | b"PREPARE TRANSACTION") {
            self.occupancy.note_rollback(peers.env.now);
        }
        if matches!(tag, b"DEALLOCATE ALL" | b"DISCARD ALL") {
            self.prepared.clear(&mut self.pipeline);
            if let Some(session) = peers.session() {
                session.statements.clear_named();
            }
        }
        let watch = match &mut owed.note {
            Note::Run(Run { watch: Some(watch), .. }) => watch,
            note => {
                match note {
                    Note::Chore(chore) => self.hear_chore(chore, tag, peers),
                    Note::Trial(name, value) if tag.starts_with(b"SELECT") => {
                        self.settings.hear_trial(
                            name,
                            value,
                            if tag == b"SELECT 0" { Trial::Unchecked } else { Trial::Accepted },
                        );
                    }
                    _ => {}
                }
                return true;
            }
        };
        if let Some(warning) = watch.warning.take() {
            peers.tell(|out| warning.put(out, Severity::Warning));
        }
        let edit = watch.edit().cloned();
        watch.completed += 1;
        if edit == Some(Edit::Defer) {
            watch.deferred = Some(tag.into());
            return false;
        }
        if !watch.is_swallowing()
            && let Some(tag) = watch.deferred.take()
        {
            peers.tell(|out| backend::put_command_complete(out, &tag));
        }
        if owed.message == frontend::EXECUTE {
            watch.defines.drain(..).for_each(|name| self.define(&name, peers));
        }
        match edit {
            Some(Edit::Chore(chore)) => self.hear_chore(&chore, tag, peers),
            Some(Edit::DiscardAll) => {
                self.occupancy.discard();
                self.settings.clear();
                self.sequences.discard();
                if let Some(session) = peers.session() {
                    session.settings.discard();
                }
            }
            Some(Edit::Deallocate { name, has_alias }) => {
                if has_alias {
                    self.prepared.forget_alias(&name);
                }
                peers.session().map(|session| session.statements.remove(&name));
                peers.tell(|out| backend::put_command_complete(out, b"DEALLOCATE"));
                return false;
            }
            _ => {}
        }
        true
    }

    fn hear_chore(&mut self, chore: &Chore, tag: &[u8], peers: &mut Peers<'_, '_>) {
        match chore {
            Chore::Define(name) => self.marks.confirm(name, peers.env.known.lessons()),
            Chore::Probe(name, shape) => {
                peers.env.known.lessons().learn_setter(*shape, name, tag != b"SELECT 0");
                if tag != b"SELECT 0" {
                    self.define(name, peers);
                }
            }
            Chore::Guard(name) if tag != b"SELECT 0" => self.define(name, peers),
            _ => {}
        }
    }

    /// The client is known to have made this custom setting here.
    fn define(&mut self, name: &[u8], peers: &mut Peers<'_, '_>) {
        self.marks.confirm(name, peers.env.known.lessons());
        if let Some(session) = peers.session() {
            session.marks().define(name);
        }
    }

    fn hear_ready(&mut self, status: Status, owed: Owed, peers: &mut Peers<'_, '_>) -> Result<Verdict, PgError> {
        self.occupancy.has_untold_commit |= owed.audience == Audience::Client && self.may_have_committed();
        let is_last = self.pipeline.hear_ready(status, owed.audience);
        if owed.is_call() {
            self.meter.end();
        }
        if status != Status::Idle && peers.env.rules.forbid_transactions && peers.client.is_some() {
            let message = "transaction blocks not allowed in statement pooling mode";
            return Err(PgError::verbatim(SqlState::PROTOCOL_VIOLATION, message));
        }
        if status == Status::Idle {
            self.end_transaction(is_last, peers.env);
        }
        match owed.note {
            Note::Check(answers) => {
                let is_known = StateCheck::on(self).hear(*answers, peers);
                if let Some(client) = peers.client.as_ref().filter(|_| is_known && self.occupancy.timers.are_touched())
                {
                    repairs::put_timer_check(self, client.session, peers.server, peers.env.rules);
                }
            }
            Note::Vital if status != Status::Idle => return Err(unexpected(backend::READY)),
            Note::Run(Run { watch: Some(watch), .. }) => watch.defines.iter().for_each(|name| self.define(name, peers)),
            _ => {}
        }
        let is_repaired = self.pipeline.blocked() == Some(Blocked::Repairs) && self.pipeline.owes_nothing();
        if owed.audience != Audience::Client && !is_repaired {
            return Ok(Verdict::Swallow);
        }
        self.pipeline.release();
        let Some(Recipient { session, sink, .. }) = &mut peers.client else { return Ok(Verdict::Stop(Heard::Ready)) };
        if owed.message == frontend::QUERY && !is_repaired {
            session.statements.remove(b"");
        }
        if is_last && repairs::put(self, session, peers.server, peers.env)? {
            return Ok(Verdict::Swallow);
        }
        if is_last {
            self.occupancy.timers.settle();
            self.occupancy.attempts.note_success();
        }
        if let Some(key) = self.occupancy.refused_unlock.take() {
            peers.env.log.events.push(Event::UnlockRefused(key));
            if is_last {
                self.pipeline.block(Blocked::Warning);
                return Ok(Verdict::Swallow);
            }
        }
        self.put_ready(session, sink.buffer());
        Ok(Verdict::Stop(Heard::Ready))
    }

    /// ParameterStatus messages are never forwarded as they come. The client hears of every change here instead.
    #[inline]
    pub(super) fn put_ready(&mut self, session: &mut Session, client: &mut Vec<u8>) {
        (self.occupancy.has_told_results, self.occupancy.has_untold_commit) = (false, false);
        let is_applied =
            |pooler: &Pooler| self.pipeline.status() == Status::InTransaction && pooler.has_applied(&session.settings);
        let (has_all, before) = (self.pooler.as_ref().is_none_or(is_applied), client.len());
        self.settings.report(&mut session.settings, has_all, client);
        if client.len() > before {
            // The server says nothing of a local value that is the one which it had before the replay.
            self.occupancy.work.hear_parameter();
        }
        backend::put_ready(client, self.pipeline.status());
    }

    /// `is_last` says that nothing of the client's has been sent behind it.
    pub(super) fn end_transaction(&mut self, is_last: bool, env: &mut Env<'_>) {
        let occupancy = &mut self.occupancy;
        if let Some(ddl) = &occupancy.ddl {
            env.log.events.push(Event::CatalogChanged(ddl.clone()));
        }
        if !is_last {
            return;
        }
        occupancy.mobility.end();
        (occupancy.ddl, occupancy.ran_under_ddl, occupancy.portals, occupancy.work) = Default::default();
        self.meter.end_transaction();
        occupancy.changes.overlay.end_transaction(occupancy.holdings.doubts().contains(Pins::SETTING));
        self.prepared.drop_aliases();
        self.settings.end_transaction();
        self.pooler = self.pooler.take().map(|_| Default::default());
        if let Some(until) = self.sequences.end_transaction(env.now) {
            occupancy.stay(Reason::Sequences, until);
        }
        if (occupancy.holdings.touched() - Pins::SETTING).is_empty() {
            self.marks.learn();
        }
    }
}

/// A notice is laid out as an error is, under another tag.
fn put_notice(out: &mut Vec<u8>, notice: &PgError) {
    let at = out.len();
    notice.put_as_is(out);
    out[at] = backend::NOTICE.0;
}

fn unexpected(tag: Tag) -> PgError {
    violation(format_args!("unexpected message {tag:?} from the server"))
}
