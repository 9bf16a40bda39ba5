//! The queue of replies that a backend still owes, and the messages that pgpin injects into it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Backend;
use super::edits::Edit;
use super::guard::IdleKind;
use super::question::Answers;
use super::run::{Run, Watch};
use super::statements::Statement;
use crate::wire::frontend::{self, Format, Parse, Target};
use crate::wire::{PgError, Tag};

/// The name of pgpin's own portal, and of a statement that it runs once. Being named, they leave the client's unnamed
/// ones alone.
pub(super) const SCRATCH: &[u8] = b"pgpin";

/// Executing this portal makes a transaction fail on purpose. Its name explains the line in the server's log.
const NO_SUCH_PORTAL: &[u8] = b"pgpin is ending this transaction";

pub(super) type Queue = VecDeque<Owed>;

/// One message that has been sent and not yet fully answered.
pub(super) struct Owed {
    pub message: Tag,
    pub audience: Audience,
    pub note: Note,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Audience {
    /// The replies are forwarded.
    Client,
    /// Injected into the client's batch: only an error is forwarded.
    Prefix,
    /// Part of an exchange of pgpin's own: nothing is forwarded.
    Private,
}

/// What to do when the reply comes, or fails to.
pub(super) enum Note {
    None,
    /// The client's Parse of this statement.
    Parsed(Arc<Statement>),
    /// A Parse that gives this backend a copy of it.
    Copied(Arc<Statement>),
    /// The client's Close of it.
    Closed(Arc<Statement>),
    /// A Describe whose answer is recorded as the statement's shape, or checked against it.
    Shape {
        statement: Arc<Statement>,
        mismatch: Mismatch,
        types: Box<[u8]>,
    },
    Bound(Arc<Statement>),
    /// The client's Describe of the first portal of this unnamed statement.
    Columns(Arc<Statement>),
    Run(Run),
    /// It makes the backend the client's. If it fails, the session cannot go on.
    Preamble,
    /// It is meant to fail, and the client gets this error in place of the server's.
    Failure(Box<PgError>),
    Question(Box<Answers>),
    /// It shows an idle timer, which is then armed again with this mark.
    Guard(IdleKind, u8),
    Probe,
    /// If it fails, the backend cannot be used again.
    Vital,
}

/// What happens if a statement's copy describes other columns than the client expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mismatch {
    /// The client expects nothing yet.
    Ignore,
    /// The Bind is waiting for the answer, and is made to fail.
    FailNext,
    /// The same for a Describe, which gets its parameter types before the error.
    FailDescribe,
    /// The statement, a read in a transaction of its own, has been sent. Its answer is dropped.
    DropAnswer,
}

/// A statement of pgpin's own that stays prepared on the backend.
#[derive(Clone, Copy, Debug)]
pub(super) enum Internal {
    Begin,
    Commit,
    SetConfig,
    SetEmpty,
    DiscardSequences,
    DiscardPlans,
}

impl Internal {
    fn name_and_text(self) -> (&'static [u8], &'static [u8]) {
        match self {
            Self::Begin => (b"pgpin_begin", b"BEGIN"),
            Self::Commit => (b"pgpin_commit", b"COMMIT"),
            // Names and values are bytes in the server's encoding, whatever the client's is just then. The value is not
            // returned, as that encoding may be unable to hold it.
            Self::SetConfig => (
                b"pgpin_set",
                b"SELECT pg_catalog.set_config(pg_catalog.convert_from($1, pg_catalog.getdatabaseencoding()), \
                  pg_catalog.convert_from($2, pg_catalog.getdatabaseencoding()), false) IS NULL",
            ),
            // An extension's setting reads as empty after a reset on a backend that has not loaded the extension. So a
            // dotted name is reset, and then emptied only if that is a value which it can have.
            Self::SetEmpty => (
                b"pgpin_empty",
                b"SELECT CASE WHEN pg_catalog.set_config(n, NULL, false) OPERATOR(pg_catalog.=) '' THEN true \
                  WHEN EXISTS (SELECT FROM pg_catalog.pg_show_all_settings() s WHERE s.vartype OPERATOR(pg_catalog.<>) \
                  'string' AND pg_catalog.lower(s.name) OPERATOR(pg_catalog.=) pg_catalog.lower(n)) THEN true \
                  ELSE pg_catalog.set_config(n, '', false) IS NULL END \
                  FROM pg_catalog.convert_from($1, pg_catalog.getdatabaseencoding()) n",
            ),
            Self::DiscardSequences => (b"pgpin_sequences", b"DISCARD SEQUENCES"),
            Self::DiscardPlans => (b"pgpin_plans", b"DISCARD PLANS"),
        }
    }
}

/// Whose the replies to a group of injected messages are, and what their failure means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Preamble,
    Prefix,
    Vital,
    Private,
}

impl Backend {
    #[inline]
    pub(super) fn owe(&mut self, message: Tag, audience: Audience, note: Note) {
        self.flushed = matches!(message, frontend::SYNC | frontend::QUERY | frontend::FUNCTION_CALL);
        self.owed.push_back(Owed { message, audience, note });
    }

    pub(super) fn owe_for(&mut self, message: Tag, purpose: Purpose) {
        match purpose {
            Purpose::Preamble => self.owe(message, Audience::Prefix, Note::Preamble),
            Purpose::Prefix => self.owe(message, Audience::Prefix, Note::None),
            Purpose::Vital => self.owe(message, Audience::Private, Note::Vital),
            Purpose::Private => self.owe(message, Audience::Private, Note::None),
        }
    }

    pub(super) fn put_internal(&mut self, out: &mut Vec<u8>, which: Internal, values: &[Option<&[u8]>], why: Purpose) {
        let (mut name, text) = which.name_and_text();
        if self.pooled {
            name = self.put_scratch(out, text, Parse::NO_TYPES, why);
        } else if self.copies.add_internal(which) {
            self.put_close(out, Target::Statement(name), why);
            self.put_parse(out, Parse { name, text, types: Parse::NO_TYPES }, why);
        }
        self.put_bind(out, name, values, why);
        self.put_execute(out, why);
    }

    /// Runs a statement once, with no Sync.
    pub(super) fn put_once(&mut self, out: &mut Vec<u8>, text: &[u8], why: Purpose) {
        let name = self.put_scratch(out, text, Parse::NO_TYPES, why);
        self.put_bind(out, name, &[], why);
        self.put_execute(out, why);
    }

    /// Parses a statement for one use, and returns its name.
    pub(super) fn put_scratch(&mut self, out: &mut Vec<u8>, text: &[u8], types: &[u8], why: Purpose) -> &'static [u8] {
        let name = if self.pooled { b"" } else { SCRATCH };
        match self.pooled {
            true => self.unnamed.forget(),
            false => self.put_close(out, Target::Statement(name), why),
        }
        self.put_parse(out, Parse { name, text, types }, why);
        name
    }

    pub(super) fn put_parse(&mut self, out: &mut Vec<u8>, parse: Parse<'_>, why: Purpose) {
        parse.put(out);
        self.owe_for(frontend::PARSE, why);
    }

    fn put_bind(&mut self, out: &mut Vec<u8>, statement: &[u8], values: &[Option<&[u8]>], why: Purpose) {
        frontend::put_bind(out, SCRATCH, statement, Format::Binary, values);
        self.owe_for(frontend::BIND, why);
    }

    fn put_execute(&mut self, out: &mut Vec<u8>, why: Purpose) {
        frontend::put_execute(out, SCRATCH);
        self.owe_for(frontend::EXECUTE, why);
        self.put_close(out, Target::Portal(SCRATCH), why);
    }

    /// Puts a note on the Execute that was injected last.
    pub(super) fn note_execute(&mut self, note: Note) {
        if let Some(execute) = self.owed.iter_mut().rfind(|owed| owed.message == frontend::EXECUTE) {
            execute.note = note;
        }
    }

    pub(super) fn put_close(&mut self, out: &mut Vec<u8>, target: Target<'_>, why: Purpose) {
        target.put(out, frontend::CLOSE);
        self.owe_for(frontend::CLOSE, why);
    }

    /// Makes the present transaction fail, so that nothing in it can commit. A client hears `error` for it.
    pub(super) fn put_failure(&mut self, out: &mut Vec<u8>, error: Option<PgError>) {
        frontend::put_execute(out, NO_SUCH_PORTAL);
        match error {
            Some(error) => self.owe(frontend::EXECUTE, Audience::Prefix, Note::Failure(Box::new(error))),
            None => self.owe(frontend::EXECUTE, Audience::Private, Note::None),
        }
    }

    /// A simple Query of pgpin's own. It destroys the unnamed statement and portal.
    pub(super) fn put_private_query(&mut self, out: &mut Vec<u8>, text: &[u8], note: Note) {
        frontend::put_query(out, text);
        self.unnamed.forget();
        self.owe(frontend::QUERY, Audience::Private, note);
    }

    pub(super) fn put_sync(&mut self, out: &mut Vec<u8>, audience: Audience) {
        frontend::put_bare(out, frontend::SYNC);
        self.owe(frontend::SYNC, audience, Note::None);
        self.close_batch();
    }

    /// Takes no more from the client until all that is owed has arrived.
    pub(super) fn raise_barrier(&mut self, out: &mut Vec<u8>) {
        self.barrier = !self.owed.is_empty();
        if self.barrier {
            self.put_flush(out);
        }
    }

    pub(super) fn put_flush(&mut self, out: &mut Vec<u8>) {
        if !std::mem::replace(&mut self.flushed, true) {
            frontend::put_bare(out, frontend::FLUSH);
        }
    }
}

impl Owed {
    pub fn ends_with_ready(&self) -> bool {
        matches!(self.message, frontend::SYNC | frontend::QUERY | frontend::FUNCTION_CALL)
    }

    pub fn is_forwarded(&self) -> bool {
        let is_own =
            matches!(&self.note, Note::Run(Run { watch: Some(watch), .. }) if watch.edit() == Some(&Edit::Swallow));
        self.audience == Audience::Client && !is_own
    }

    pub fn watch(&mut self) -> Option<&mut Watch> {
        match &mut self.note {
            Note::Run(run) => run.watch.as_deref_mut(),
            _ => None,
        }
    }
}
