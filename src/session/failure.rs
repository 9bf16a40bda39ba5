//! An error from the server: what the client is told, what Postgres will now skip, and what that undoes.

use super::backend::Batch;
use super::owed::{Audience, Mismatch, Note, Owed};
use super::receive::{Peers, Verdict};
use super::run::Run;
use super::statements::Statement;
use super::{Backend, Env, Event, Heard, Listener, Pins, Skip};
use crate::config::Timeout;
use crate::sql::Effects;
use crate::wire::{PgError, SqlState, frontend};

impl Backend {
    pub(super) fn hear_error(&mut self, mut error: PgError, peers: &mut Peers<'_, '_>) -> Result<Verdict, PgError> {
        let Some(mut owed) = self.owed.pop_front_if(|_| !error.is_fatal()) else {
            self.spoiled = true;
            return Ok(Verdict::Stop(Heard::Fatal(error)));
        };
        // The error may have come before a `DISCARD SEQUENCES`.
        (self.copying, self.tenancy.own_sequences) = (false, false);
        // A `SET` that failed must not be taken for one that was made.
        self.tenancy.holdings.scan |= self.tenancy.holdings.doubts.contains(Pins::SETTING);
        match &mut owed.note {
            Note::Preamble | Note::Vital | Note::Guard(..) => return Err(lost_session(&error)),
            // A timeout can strike between the lock's grant and its row.
            Note::Probe => self.spoiled |= self.tenancy.borrowed.is_some() && error.code() == SqlState::QUERY_CANCELED,
            Note::Question(answers) => answers.failed = true,
            Note::Failure(own) if error.code() == SqlState::INVALID_CURSOR_NAME => error = PgError::clone(own),
            Note::Bound(statement) => error = with_own_name(error, statement),
            Note::Run(Run { watch: Some(watch), .. }) if watch.inspects_rows() => {
                // A cancel can arrive between a lock's grant and its row.
                self.tenancy.holdings.suspect(Effects::LOCK | Effects::UNLOCK);
            }
            _ => {}
        }
        if let Some(reason) = self.tenancy.cancel_reason.take().filter(|_| error.code() == SqlState::QUERY_CANCELED) {
            error = *reason;
        }
        if let Some(watch) = owed.watch() {
            error = with_own_position(error, &watch.shifts);
        }
        if let Some(client) = peers.client.as_mut().filter(|_| owed.audience != Audience::Private) {
            with_origin(error, client, peers.env).put_as_is(client.sink.buffer());
        }
        if owed.ends_with_ready() {
            self.owed.push_front(owed);
        } else {
            self.skip_to_sync(owed, peers);
        }
        Ok(Verdict::Swallow)
    }

    /// After an error in an extended query, Postgres answers nothing up to the next Sync.
    fn skip_to_sync(&mut self, failed: Owed, peers: &mut Peers<'_, '_>) {
        let count = self.owed.iter().take_while(|owed| owed.message != frontend::SYNC).count();
        let skipped: Vec<_> = self.owed.drain(..count).collect();
        let lost_ready = skipped.iter().any(|owed| owed.ends_with_ready() && owed.audience == Audience::Client);
        if let (Note::Parsed(statement), Some(session)) = (&failed.note, peers.session()) {
            // Postgres drops the old unnamed statement before it parses the new one.
            session.statements.remove(&statement.name);
        }
        for owed in skipped.into_iter().rev().chain([failed]) {
            if let (frontend::QUERY, Audience::Client, Some(session)) = (owed.message, owed.audience, peers.session()) {
                // To the client, it is the Query that has failed.
                session.statements.remove(b"");
            }
            if matches!(owed.message, frontend::PARSE | frontend::QUERY | frontend::CLOSE) {
                self.unnamed.forget();
            }
            self.undo(owed.note, peers);
        }
        self.tenancy.refusal = None;
        match self.owed.front_mut() {
            Some(sync) if lost_ready => sync.audience = Audience::Client,
            Some(_) => {}
            None if lost_ready => self.put_sync(peers.server, Audience::Client),
            None => {
                self.batch = Batch::Inert;
                if let Some(session) = peers.session().filter(|session| session.skip == Skip::No) {
                    session.skip = Skip::AfterError;
                }
            }
        }
    }

    fn undo(&mut self, note: Note, peers: &mut Peers<'_, '_>) {
        match (note, peers.session()) {
            (Note::Parsed(statement), session) if !statement.name.is_empty() => {
                self.copies.remove(&statement);
                self.forget_alias(&statement.name);
                session.map(|session| session.statements.remove(&statement.name));
            }
            (
                Note::Copied(statement)
                | Note::Shape {
                    statement,
                    mismatch: Mismatch::FailNext | Mismatch::FailDescribe | Mismatch::DropAnswer,
                    ..
                },
                _,
            ) => {
                self.copies.remove(&statement);
            }
            (Note::Closed(statement), session) => {
                if !statement.name.is_empty() && !self.pooled && !self.has_alias(&statement.name) {
                    self.tenancy.aliases.push(statement.name.clone());
                }
                if let Some(session) = session {
                    session.statements.insert(statement);
                }
            }
            (Note::Probe, _) => self.hear_probe(None, peers.env),
            _ => {}
        }
    }
}

/// An error about a Bind's parameters names the statement.
fn with_own_name(error: PgError, statement: &Statement) -> PgError {
    let message = error.field(b'M').filter(|_| error.code() == SqlState::PROTOCOL_VIOLATION).unwrap_or_default();
    let Some(start) = memchr::memmem::find(message, b"\"pgpin").map(|quote| quote + 1) else { return error };
    let len = memchr::memchr(b'"', &message[start..]).unwrap_or_default();
    error.with_message(&[&message[..start], &statement.name, &message[start + len..]].concat())
}

/// The position in an error or a notice is one in the text that the client sent.
pub(super) fn with_own_position(error: PgError, shifts: &[(isize, isize)]) -> PgError {
    let position = error.field(b'P').and_then(|text| std::str::from_utf8(text).ok()?.parse::<isize>().ok());
    match position.and_then(|at| Some(at - shifts.iter().rfind(|(middle, _)| at > *middle)?.1)) {
        Some(own) => error.replacing(b'P', own.to_string().as_bytes()),
        None => error,
    }
}

/// If the server has enforced a timeout that the config gave it, the message also says where that was set.
fn with_origin(error: PgError, client: &Listener<'_>, env: &mut Env<'_>) -> PgError {
    let (timeout, setting, words) = match error.code() {
        SqlState::QUERY_CANCELED => (Timeout::Statement, "statement_timeout", "statement timeout"),
        SqlState::LOCK_NOT_AVAILABLE => (Timeout::Lock, "lock_timeout", "lock timeout"),
        _ => return error,
    };
    let in_force = client.session.duration(setting).map(|value| value.as_millis());
    let limit = client.timeouts.get(timeout).filter(|limit| in_force == Some(limit.value.as_millis()));
    let Some(limit) = limit.filter(|_| error.message().ends_with(words)) else { return error };
    env.log.events.push(Event::TimedOut(timeout));
    error.with_message(format!("{}; pgpin: {timeout} = {limit}", error.message()).as_bytes())
}

fn lost_session(cause: &PgError) -> PgError {
    PgError::new(cause.code(), format_args!("could not restore this session on a backend: {}", cause.message()))
        .detail("The statement was not run.")
        .hint("Connect again.")
}
