//! An error from the server: whose it is, what the client is told, and what no longer holds.

use super::backend::Backend;
use super::client::Skip;
use super::env::{Event, Report};
use super::errors::{
    as_timeout, early_reset, failed_ending, foreign_mark, lost_session, with_own_name, with_own_position,
};
use super::owed::{Audience, Mismatch, Note, Owed};
use super::peers::Peers;
use super::pipeline::Blocked;
use super::pooler::Pooler;
use super::repairs;
use super::replay::Verdict as Trial;
use super::run::{Chore, Run, Watch};
use super::signal::Signal;
use super::writer::Writer;
use crate::sql::Effects;
use crate::wire::{PgError, SqlState, frontend};

pub(super) struct Failure {
    error: PgError,
    /// The message that it answers.
    owed: Owed,
    is_cancel: bool,
    /// The client is to hear of it.
    is_told: bool,
    /// pgpin has put an error of its own in place of the server's.
    is_own: bool,
}

impl Failure {
    /// Deals with an error, and returns it if the server is closing the connection.
    pub fn hear(backend: &mut Backend, error: PgError, peers: &mut Peers<'_, '_>) -> Result<Option<PgError>, PgError> {
        let Some(owed) = (!error.is_fatal()).then(|| backend.pipeline.take_next()).flatten() else {
            backend.is_spoiled = true;
            return Ok(Some(error));
        };
        backend.pipeline.set_copying(false);
        backend.pooler.iter_mut().for_each(Pooler::hear_error);
        backend.occupancy.hear_error();
        let (is_cancel, is_told) = (error.code() == SqlState::QUERY_CANCELED, owed.audience != Audience::Private);
        // Until it is complete, the error is the ending's, and so another client's.
        if backend.ending.take().is_some() && !is_cancel {
            return Err(failed_ending(error.code()));
        }
        let mut failure = Self { error, owed, is_cancel, is_told, is_own: false }.explain_guard(backend);
        failure.follow_note(backend, peers)?;
        if let Some(reason) = backend.occupancy.cancel_reason.take().filter(|_| is_cancel) {
            failure = failure.replaced(*reason);
        }
        let owed = failure.tell(backend, peers);
        unwind(backend, owed, peers);
        Ok(None)
    }

    fn replaced(self, error: PgError) -> Self {
        Self { error, is_own: true, ..self }
    }

    /// A guard fails by reading a setting that does not exist.
    fn explain_guard(self, backend: &mut Backend) -> Self {
        let chore = match &self.owed.note {
            Note::Chore(chore) => Some(chore),
            Note::Run(Run { watch: Some(watch), .. }) if watch.is_swallowing() => watch.chores().next(),
            _ => None,
        };
        let error = match chore.filter(|_| self.error.code() == SqlState::UNDEFINED_OBJECT) {
            Some(Chore::Guard(name)) => {
                backend.marks.note_refusal();
                foreign_mark(format_args!("The setting \"{}\" was made here", name.escape_ascii()))
            }
            Some(Chore::NotReset(name)) => early_reset(name),
            _ => return self,
        };
        self.replaced(error)
    }

    /// Does what was noted for the message, should it fail.
    fn follow_note(&mut self, backend: &mut Backend, peers: &mut Peers<'_, '_>) -> Result<(), PgError> {
        let Self { error, owed, is_told, .. } = self;
        let (is_cancel, code) = (self.is_cancel, error.code());
        match &mut owed.note {
            Note::Preamble | Note::Vital | Note::Timer(_) => {
                let is_awaited = *is_told || backend.pipeline.blocked() == Some(Blocked::Repairs);
                let session =
                    peers.session().filter(|_| is_cancel && is_awaited && backend.occupancy.attempts.may_retry());
                *is_told |= repairs::interrupt(backend, session.ok_or_else(|| lost_session(error))?);
            }
            Note::Check(answers) => answers.failed = true,
            Note::Trial(name, value) if !is_cancel => backend.settings.hear_trial(name, value, Trial::Refused),
            Note::Trial(..) if !backend.occupancy.attempts.may_retry() => return Err(lost_session(error)),
            Note::Failure(own) if code == SqlState::INVALID_CURSOR_NAME => *error = PgError::clone(own),
            Note::Bound(statement) => *error = with_own_name(error.clone(), statement),
            Note::Run(Run { watch: Some(watch), .. }) if watch.signal.is_some() => {
                if let Some(signal) = watch.signal.filter(|_| code == SqlState::UNDEFINED_OBJECT) {
                    *error = Signal::denied(signal);
                }
            }
            // A cancel can arrive between a lock's grant and its row.
            Note::Run(Run { watch: Some(watch), .. }) if watch.inspects_rows() => {
                backend.occupancy.holdings.suspect(Effects::LOCK | Effects::UNLOCK);
            }
            _ => {}
        }
        Ok(())
    }

    /// Gives the client the error, if it is the client's. Returns the message that has failed.
    fn tell(self, backend: &Backend, peers: &mut Peers<'_, '_>) -> Owed {
        let Self { mut error, mut owed, mut is_own, is_told, .. } = self;
        if let Some(watch) = owed.watch() {
            error = with_own_position(error, &watch.shifts);
        }
        if let Some(client) = peers.client.as_mut().filter(|_| is_told) {
            if let Some((timeout, explained)) = as_timeout(&error, &client.session.settings, client.timeouts) {
                peers.env.log.events.push(Event::TimedOut(timeout));
                (error, is_own) = (explained, true);
            }
            error.put_as_is(client.sink.buffer());
            if is_own {
                peers.env.log.reports.push(Report::Error(error, backend.meter.current().cloned()));
            }
        }
        owed
    }
}

/// Takes back what was assumed of the message that has failed, and of those that Postgres now skips.
fn unwind(backend: &mut Backend, mut owed: Owed, peers: &mut Peers<'_, '_>) {
    if owed.ends_with_ready() {
        match owed.message {
            frontend::SYNC => backend.meter.fail_commit(),
            _ if owed.is_call() => backend.meter.fail(),
            _ => {}
        }
        if let Some(watch) = owed.watch() {
            undo_run(backend, watch);
        }
        backend.pipeline.put_back(owed);
    } else {
        skip_to_sync(backend, owed, peers);
    }
}

/// After an error in an extended query, Postgres answers nothing up to the next Sync.
fn skip_to_sync(backend: &mut Backend, failed: Owed, peers: &mut Peers<'_, '_>) {
    let skipped = backend.pipeline.skip_to_sync();
    let calls = skipped.iter().chain([&failed]).filter(|owed| owed.is_call()).count();
    backend.meter.skip(calls);
    if let (0, Some(statement), Some(client)) = (calls, failed.statement(), &peers.client) {
        backend.meter.fail_unsent(statement.kind(), &client.session.settings, peers.env);
    }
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
            backend.pipeline.unnamed.on_server = None;
        }
        if owed.message == frontend::PARSE && matches!(owed.note, Note::None | Note::Preamble | Note::Vital) {
            backend.pipeline.forget_own_statements();
        }
        undo(backend, owed.note, peers);
    }
    backend.occupancy.admission.take_refusal();
    match backend.pipeline.take_next() {
        Some(sync) => {
            backend.pipeline.put_back(if lost_ready { Owed { audience: Audience::Client, ..sync } } else { sync })
        }
        None if lost_ready => Writer::new(&mut backend.pipeline, peers.server).sync(Audience::Client),
        None => {
            backend.pipeline.fail_batch();
            if let Some(session) = peers.session().filter(|session| !session.is_skipping()) {
                session.set_skip(Skip::AfterError);
            }
        }
    }
}

/// A message has failed or been skipped, so what was assumed when it was sent does not hold.
fn undo(backend: &mut Backend, note: Note, peers: &mut Peers<'_, '_>) {
    match (note, peers.session()) {
        (Note::Parsed(statement), session) if !statement.name.is_empty() => {
            backend.prepared.remove_copy(&statement);
            backend.prepared.forget_alias(&statement.name);
            session.map(|session| session.statements.remove(&statement.name));
        }
        (Note::Copied(statement), _) => backend.prepared.remove_copy(&statement),
        (Note::Shape { statement, mismatch, .. }, _) if mismatch != Mismatch::Ignore => {
            backend.prepared.remove_copy(&statement)
        }
        (Note::Closed(statement), session) => {
            if !statement.name.is_empty() && backend.pooler.is_none() {
                backend.prepared.add_alias(&statement.name);
            }
            if let Some(session) = session {
                session.statements.insert(statement);
            }
        }
        (Note::Chore(chore), _) => undo_chore(backend, &chore),
        (Note::Run(Run { watch: Some(mut watch), .. }), _) => undo_run(backend, &mut watch),
        _ => {}
    }
}

fn undo_run(backend: &mut Backend, watch: &mut Watch) {
    watch.chores().for_each(|chore| undo_chore(backend, chore));
    // It may have made them before it failed.
    if !std::mem::take(&mut watch.defines).is_empty() && !backend.marks.unconfirmed().is_empty() {
        backend.occupancy.holdings.suspect(Effects::SET);
    }
}

fn undo_chore(backend: &mut Backend, chore: &Chore) {
    match chore {
        Chore::DiscardPlans => backend.plans.forget(),
        Chore::DiscardSequences => backend.sequences.forget(),
        _ => {}
    }
}
