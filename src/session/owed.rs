//! One message whose answer is owed: who gets the replies, and what pgpin does with them.

use std::sync::Arc;

use super::check_sql::Answers;
use super::run::{Chore, Run, Watch};
use super::statements::Statement;
use super::timers::Reading;
use crate::wire::{PgError, Tag, frontend};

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
    Chore(Chore),
    Check(Box<Answers>),
    /// It shows an idle timer, which is then armed again.
    Timer(Reading),
    /// It tries whether the backend takes this value for this setting.
    Trial(Box<[u8]>, Box<[u8]>),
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

impl Owed {
    pub fn ends_with_ready(&self) -> bool {
        matches!(self.message, frontend::SYNC | frontend::QUERY | frontend::FUNCTION_CALL)
    }

    /// Whether it runs a statement of the client's.
    pub fn is_call(&self) -> bool {
        matches!(self.note, Note::Run(_))
    }

    /// The client's statement that it parses or binds.
    pub fn statement(&self) -> Option<&Statement> {
        match &self.note {
            Note::Parsed(statement) | Note::Copied(statement) | Note::Bound(statement) => Some(statement),
            _ => None,
        }
    }

    pub fn is_forwarded(&self) -> bool {
        let is_own = matches!(&self.note, Note::Run(Run { watch: Some(watch), .. }) if watch.is_swallowing());
        self.audience == Audience::Client && !is_own
    }

    /// Whether pgpin must read the rows of its answer, rather than pass them on or drop them.
    pub fn inspects_rows(&self) -> bool {
        match &self.note {
            Note::Check(_) | Note::Timer(_) => true,
            Note::Run(Run { watch: Some(watch), .. }) => watch.inspects_rows(),
            _ => false,
        }
    }

    pub fn watch(&mut self) -> Option<&mut Watch> {
        match &mut self.note {
            Note::Run(run) => run.watch.as_deref_mut(),
            _ => None,
        }
    }
}
