//! A backend's replies on their way back: each is matched with what is owed, then forwarded or swallowed.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use foldhash::quality::FixedState;

use super::edits::Edit;
use super::failure::with_own_position;
use super::locks::read_verdict;
use super::message::violation;
use super::owed::{Audience, Mismatch, Note, Owed};
use super::prepare::changed_result_type;
use super::run::Run;
use super::settings::after_reset;
use super::statements::{Shape, Statement};
use super::{Backend, Env, Pins, Session};
use crate::config::Timeouts;
use crate::wire::backend::{self, Status};
use crate::wire::{Fields, HEADER_LEN, Header, Malformed, PgError, Severity, Sink, Tag, frontend, put_frame};

/// How long a backend waits for the Bind of a statement that has just been parsed on it.
const BIND_LINGER: Duration = Duration::from_millis(5);

/// The client that replies are for. There is none once it has left, or when its answer is no longer wanted.
pub struct Listener<'a> {
    pub session: &'a mut Session,
    pub sink: &'a mut dyn Sink,
    pub timeouts: &'a Timeouts,
}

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

/// What becomes of the rows and copy data that arrive now.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rows {
    Forward,
    Drop,
    Inspect,
}

/// What becomes of one message.
pub(super) enum Verdict {
    Forward,
    Swallow,
    Stop(Heard),
}

/// Both peers, for the length of one call.
pub(super) struct Peers<'a, 'b> {
    pub client: Option<Listener<'a>>,
    pub server: &'a mut Vec<u8>,
    pub env: &'a mut Env<'b>,
}

impl Peers<'_, '_> {
    pub fn session(&mut self) -> Option<&mut Session> {
        self.client.as_mut().map(|client| &mut *client.session)
    }

    fn tell(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        if let Some(client) = &mut self.client {
            write(client.sink.buffer());
        }
    }

    fn relay(&mut self, bytes: &[u8]) {
        if let Some(client) = self.client.as_mut().filter(|_| !bytes.is_empty()) {
            client.sink.relay(bytes);
        }
    }
}

impl Backend {
    /// Deals with what the server has sent, up to the end of one answer, and says how much that was. After an error
    /// the backend must be closed, and its client too.
    pub fn receive<'a>(
        &mut self,
        client: Option<Listener<'a>>,
        input: &[u8],
        server: &'a mut Vec<u8>,
        env: &'a mut Env<'_>,
    ) -> Result<(usize, Heard), PgError> {
        let peers = &mut Peers { client, server, env };
        let mut at = 0;
        loop {
            at += self.pass_rows(&input[at..], peers)?;
            let header = Header::peek(&input[at..])?.filter(|_| self.passing.0 == 0);
            let Some((header, frame)) = header.and_then(|it| Some((it, input.get(at..at + it.frame_len())?))) else {
                return Ok((at, Heard::All));
            };
            at += frame.len();
            let verdict = self.hear(header.tag, &frame[HEADER_LEN..], peers).inspect_err(|_| self.spoiled = true)?;
            if self.owed.is_empty() {
                self.note_drained(peers.env);
            }
            match verdict {
                Verdict::Forward => peers.relay(frame),
                Verdict::Swallow => {}
                Verdict::Stop(heard) => return Ok((at, heard)),
            }
        }
    }

    /// Skips over rows and copy data, whole or not, and passes them on in one piece.
    #[inline]
    fn pass_rows(&mut self, input: &[u8], peers: &mut Peers<'_, '_>) -> Result<usize, Malformed> {
        let is_bulk = |tag| matches!(tag, backend::DATA_ROW | backend::COPY_DATA | backend::FUNCTION_RESULT);
        let (mut end, mut forward) = self.passing;
        if end == 0 {
            match input.first().filter(|&&tag| is_bulk(Tag(tag))).map(|_| self.rows()) {
                None | Some(Rows::Inspect) => return Ok(0),
                Some(rows) => forward = rows == Rows::Forward,
            }
        }
        while let Some(header) = Header::peek(input.get(end..).unwrap_or_default())?.filter(|it| is_bulk(it.tag)) {
            end += header.frame_len();
        }
        let taken = end.min(input.len());
        self.passing = (end - taken, forward);
        if forward {
            peers.relay(&input[..taken]);
        }
        Ok(taken)
    }

    fn rows(&self) -> Rows {
        let Some(owed) = self.owed.front() else { return Rows::Inspect };
        match &owed.note {
            Note::Question(_) | Note::Guard(..) | Note::Probe => Rows::Inspect,
            Note::Run(Run { watch: Some(watch), .. }) if watch.inspects_rows() => Rows::Inspect,
            _ if owed.is_forwarded() => Rows::Forward,
            _ => Rows::Drop,
        }
    }

    fn hear(&mut self, tag: Tag, body: &[u8], peers: &mut Peers<'_, '_>) -> Result<Verdict, PgError> {
        match tag {
            backend::PARAMETER_STATUS => {
                let mut fields = Fields(body);
                self.reported = self.reported.with(fields.str()?, fields.str()?);
                return Ok(Verdict::Swallow);
            }
            backend::NOTIFICATION => return Ok(Verdict::Forward),
            backend::NOTICE if self.owed.is_empty() => return Ok(Verdict::Forward),
            backend::ERROR => return self.hear_error(PgError::read(body), peers),
            _ => {}
        }
        let Some(mut owed) = self.owed.pop_front() else { return Err(unexpected(tag)) };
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
                forward &= self.hear_row(&mut owed.note, body, peers)?;
                false
            }
            (backend::COMMAND_COMPLETE, frontend::QUERY | frontend::EXECUTE) => {
                forward &= self.hear_complete(&mut owed, Fields(body).str()?, peers);
                owed.message == frontend::EXECUTE
            }
            (backend::EMPTY_QUERY | backend::PORTAL_SUSPENDED, frontend::EXECUTE) => true,
            (backend::COPY_IN, frontend::QUERY | frontend::EXECUTE) => {
                (self.copying, self.barrier) = (true, false);
                false
            }
            (backend::NOTICE, _) => {
                if let Some(lock) = owed.watch().and_then(|watch| watch.lock.as_mut())
                    && PgError::read(body).field(b'R') == Some(b"LockRelease")
                {
                    self.note_refused_unlock(lock);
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
            self.owed.push_front(owed);
        }
        Ok(if forward { Verdict::Forward } else { Verdict::Swallow })
    }

    fn hear_parsed(&mut self, note: &Note, peers: &mut Peers<'_, '_>) {
        let Note::Parsed(statement) = note else { return };
        if statement.name.is_empty() {
            if let Some(session) = peers.session() {
                session.statements.insert(Arc::clone(statement));
            }
        } else if self.tenancy.ddl.is_none() && !self.tenancy.holdings.touched.contains(Pins::TEMP) {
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
        self.copies.remove(statement);
        self.unnamed.forget();
        if mismatch == Mismatch::FailDescribe {
            let types = &statement.shape.get().unwrap_or(&shape).types;
            peers.tell(|out| put_frame(out, backend::PARAMETER_DESCRIPTION, |body| body.extend_from_slice(types)));
        }
        if mismatch != Mismatch::DropAnswer {
            return self.refuse(changed_result_type());
        }
        peers.tell(|out| changed_result_type().put(out, Severity::Error));
        for owed in self.owed.iter_mut().take_while(|owed| owed.message != frontend::SYNC) {
            owed.audience = Audience::Private;
        }
    }

    /// Returns whether the row may be forwarded as it is.
    fn hear_row(&mut self, note: &mut Note, row: &[u8], peers: &mut Peers<'_, '_>) -> Result<bool, Malformed> {
        let first_value = || Ok::<_, Malformed>(backend::read_row(row)?.first().copied().flatten().unwrap_or_default());
        let rules = peers.env.rules;
        match note {
            Note::Question(answers) => answers.read(row)?,
            Note::Probe => self.hear_probe(Some(read_verdict(row)? != Some(false)), peers.env),
            Note::Guard(kind, mark) => {
                if let Some(session) = peers.session() {
                    self.read_guard(session, *kind, *mark, first_value()?, rules);
                }
            }
            Note::Run(Run { watch: Some(watch), .. }) => {
                if let Some(lock) = &mut watch.lock {
                    self.count_lock(lock, row, peers.env)?;
                }
                if let (Some(&Edit::Unmask(kind)), Some(session)) = (watch.edit(), peers.session())
                    && let Some(value) = self.unmask(session, kind, first_value()?, rules)
                {
                    let values = [Some(value.as_bytes())];
                    peers.tell(|out| put_frame(out, backend::DATA_ROW, |body| backend::put_values(body, &values)));
                    return Ok(false);
                }
            }
            _ => {}
        }
        Ok(true)
    }

    /// Returns whether the CommandComplete may be forwarded as it is.
    fn hear_complete(&mut self, owed: &mut Owed, tag: &[u8], peers: &mut Peers<'_, '_>) -> bool {
        if matches!(tag, b"DEALLOCATE ALL" | b"DISCARD ALL") {
            self.copies.clear();
            self.tenancy.aliases.clear();
            if let Some(session) = peers.session() {
                session.statements.clear_named();
            }
        }
        let Some(watch) = owed.watch() else { return true };
        let edit = watch.edit().cloned();
        watch.completed += 1;
        if edit == Some(Edit::Defer) {
            watch.deferred = Some(tag.into());
            return false;
        }
        if watch.edit() != Some(&Edit::Swallow)
            && let Some(tag) = watch.deferred.take()
        {
            peers.tell(|out| backend::put_command_complete(out, &tag));
        }
        if edit == Some(Edit::DiscardAll) {
            self.tenancy.holdings.discard();
            self.stop_lingering();
            self.tenancy.lost_startup = true;
            (self.settings, self.sequences) = (after_reset(peers.env.rules), 0);
        }
        let Some(session) = peers.session() else { return true };
        match edit {
            Some(Edit::DiscardAll) => {
                session.idle = session.startup_idle;
                session.settings = session.startup.clone();
                session.refresh_context();
            }
            Some(Edit::Deallocate { name, has_alias }) => {
                if has_alias {
                    self.forget_alias(&name);
                }
                session.statements.remove(&name);
                peers.tell(|out| backend::put_command_complete(out, b"DEALLOCATE"));
                return false;
            }
            _ => {}
        }
        true
    }

    fn note_drained(&mut self, env: &Env<'_>) {
        (self.barrier, self.flight.named, self.flight.naming, self.unnamed.in_flight) = (false, false, false, false);
        if std::mem::take(&mut self.tenancy.expects_bind) && !self.pooled {
            self.tenancy.bind_linger.get_or_insert(env.now + BIND_LINGER);
        }
    }
}

/// What Postgres compares to decide that a result's type has changed: each column's name, type and modifier.
fn hash_columns(description: &[u8]) -> Result<u64, Malformed> {
    let mut hasher = FixedState::default().build_hasher();
    let mut fields = Fields(description);
    for _ in 0..fields.u16()? {
        fields.str()?.hash(&mut hasher);
        fields.take(18)?[6..16].hash(&mut hasher);
    }
    Ok(hasher.finish())
}

/// A notice is laid out as an error is, under another tag.
fn put_notice(out: &mut Vec<u8>, notice: &PgError) {
    let at = out.len();
    notice.put_as_is(out);
    out[at] = backend::NOTICE.0;
}

pub(super) fn unexpected(tag: Tag) -> PgError {
    violation(format_args!("unexpected message {tag:?} from the server"))
}
