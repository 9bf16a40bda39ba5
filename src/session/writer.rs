//! Writes messages of pgpin's own to a backend, and records the replies that they are owed.

use std::sync::LazyLock;

use super::owed::{Audience, Note};
use super::pipeline::{Batch, Blocked, Pipeline, Retention, Unsettled};
use super::statements::OWN_PREFIX;
use crate::wire::frontend::{self, Bind, Format, Parse, Target};
use crate::wire::{PgError, Sink, Tag};

/// The name of pgpin's own portal, and of a statement that it runs once. Being named, they leave the client's unnamed
/// ones alone.
static SCRATCH: LazyLock<String> = LazyLock::new(|| format!("{}once", *OWN_PREFIX));

static INTERNAL_NAMES: LazyLock<[String; Internal::ALL.len()]> =
    LazyLock::new(|| Internal::ALL.map(|internal| format!("{}{}", *OWN_PREFIX, internal.name_and_text().0)));

/// Executing this portal makes a transaction fail on purpose. Its name explains the line in the server's log.
const NO_SUCH_PORTAL: &[u8] = b"pgpin is ending this transaction";

/// A statement of pgpin's own that stays prepared on the backend.
#[derive(Clone, Copy, Debug)]
pub(super) enum Internal {
    Begin,
    Commit,
    Rollback,
    SetConfig,
    SetEmpty,
    ResetRole,
    ResetAuthorization,
    DiscardSequences,
    DiscardPlans,
}

impl Internal {
    const ALL: [Self; 9] = [
        Self::Begin,
        Self::Commit,
        Self::Rollback,
        Self::SetConfig,
        Self::SetEmpty,
        Self::ResetRole,
        Self::ResetAuthorization,
        Self::DiscardSequences,
        Self::DiscardPlans,
    ];

    pub fn text(self) -> &'static str {
        self.name_and_text().1
    }

    fn name_and_text(self) -> (&'static str, &'static str) {
        match self {
            Self::Begin => ("begin", "BEGIN"),
            Self::Commit => ("commit", "COMMIT"),
            Self::Rollback => ("rollback", "ROLLBACK"),
            // Names and values are bytes in the server's encoding, whatever the client's is just then. The value is not
            // returned, as that encoding may be unable to hold it.
            Self::SetConfig => (
                "set",
                "SELECT pg_catalog.set_config(pg_catalog.convert_from($1, pg_catalog.getdatabaseencoding()), \
                  pg_catalog.convert_from($2, pg_catalog.getdatabaseencoding()), false) IS NULL",
            ),
            // An extension's setting reads as empty after a reset on a backend that has not loaded the extension. So a
            // dotted name is reset, and then emptied only if that is a value which it can have.
            Self::SetEmpty => (
                "empty",
                "SELECT CASE WHEN pg_catalog.set_config(n, NULL, false) OPERATOR(pg_catalog.=) '' THEN true \
                  WHEN EXISTS (SELECT FROM pg_catalog.pg_show_all_settings() s WHERE s.vartype OPERATOR(pg_catalog.<>) \
                  'string' AND pg_catalog.lower(s.name) OPERATOR(pg_catalog.=) pg_catalog.lower(n)) THEN true \
                  ELSE pg_catalog.set_config(n, '', false) IS NULL END \
                  FROM pg_catalog.convert_from($1, pg_catalog.getdatabaseencoding()) n",
            ),
            Self::ResetRole => ("role", "RESET ROLE"),
            Self::ResetAuthorization => ("authorization", "RESET SESSION AUTHORIZATION"),
            Self::DiscardSequences => ("sequences", "DISCARD SEQUENCES"),
            Self::DiscardPlans => ("plans", "DISCARD PLANS"),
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

pub(super) struct Writer<'a> {
    pub pipeline: &'a mut Pipeline,
    pub out: &'a mut dyn Sink,
}

impl<'a> Writer<'a> {
    pub fn new(pipeline: &'a mut Pipeline, out: &'a mut dyn Sink) -> Self {
        Self { pipeline, out }
    }

    pub fn internal(&mut self, which: Internal, values: &[Option<&[u8]>], why: Purpose) {
        let name = self.prepare(which, why);
        frontend::put_bind(self.out.buffer(), SCRATCH.as_bytes(), name, Format::Binary, values);
        self.execute(SCRATCH.as_bytes(), why);
    }

    /// Makes sure that the backend has the statement, and returns its name.
    pub fn prepare(&mut self, which: Internal, why: Purpose) -> &'static [u8] {
        let (name, text) = (INTERNAL_NAMES[which as usize].as_bytes(), which.text().as_bytes());
        if self.pipeline.retention() == Retention::Batch {
            return self.scratch(text, Parse::NO_TYPES, why);
        } else if self.pipeline.add_own_statement(which as u8) {
            // An error earlier in the batch would make Postgres skip this.
            if why == Purpose::Prefix {
                self.pipeline.unsettle(Unsettled::NEXT_BATCH);
            }
            self.close(Target::Statement(name), why);
            self.parse(Parse { name, text, types: Parse::NO_TYPES }, why);
        }
        name
    }

    /// Runs a statement that has no parameters: in pgpin's own portal, or with `is_unnamed`, in the client's.
    pub fn run(&mut self, statement: &[u8], is_unnamed: bool, why: Purpose) {
        let portal = if is_unnamed { b"" } else { SCRATCH.as_bytes() };
        frontend::put_bind(self.out.buffer(), portal, statement, Format::Binary, &[]);
        self.execute(portal, why);
    }

    /// Runs a statement once, with no Sync.
    pub fn once(&mut self, text: &str, why: Purpose) {
        // No formats, no values, and no formats for the result.
        self.once_with(text.as_bytes(), Parse::NO_TYPES, &[0; 6], why);
    }

    /// The same with parameters. `arguments` are laid out as in a Bind.
    pub fn once_with(&mut self, text: &[u8], types: &[u8], arguments: &[u8], why: Purpose) {
        let statement = self.scratch(text, types, why);
        Bind { portal: SCRATCH.as_bytes(), statement, arguments }.put(self.out.buffer(), 0);
        self.execute(SCRATCH.as_bytes(), why);
    }

    /// Parses a statement for one use, and returns its name.
    pub fn scratch(&mut self, text: &[u8], types: &[u8], why: Purpose) -> &'static [u8] {
        let name = match self.pipeline.retention() {
            Retention::Batch => {
                self.pipeline.unnamed.on_server = None;
                b""
            }
            Retention::Session => {
                self.close(Target::Statement(SCRATCH.as_bytes()), why);
                SCRATCH.as_bytes()
            }
        };
        self.parse(Parse { name, text, types }, why);
        name
    }

    /// Ends the implicit transaction of what pgpin has put in front of a client's statement. That statement would share
    /// it otherwise, so read-only and isolation defaults would miss it and `VACUUM` would fail. Since Postgres 18, a
    /// Query would also leave it open. The `BEGIN` spares the server's log a warning.
    pub fn commit(&mut self, why: Purpose) {
        self.internal(Internal::Begin, &[], why);
        self.internal(Internal::Commit, &[], why);
    }

    /// Closes all of pgpin's own statements.
    pub fn close_own_statements(&mut self, why: Purpose) {
        for name in INTERNAL_NAMES.iter().chain([&*SCRATCH]) {
            self.close(Target::Statement(name.as_bytes()), why);
        }
        self.pipeline.forget_own_statements();
    }

    pub fn parse(&mut self, parse: Parse<'_>, why: Purpose) {
        parse.put(self.out.buffer());
        self.owe(frontend::PARSE, why);
    }

    pub fn close(&mut self, target: Target<'_>, why: Purpose) {
        target.put(self.out.buffer(), frontend::CLOSE);
        self.owe(frontend::CLOSE, why);
    }

    /// Makes the present transaction fail, so that nothing in it can commit. A client hears `error` for it.
    pub fn fail(&mut self, error: Option<PgError>) {
        frontend::put_execute(self.out.buffer(), NO_SUCH_PORTAL);
        match error {
            Some(error) => self.pipeline.owe(frontend::EXECUTE, Audience::Prefix, Note::Failure(Box::new(error))),
            None => self.pipeline.owe(frontend::EXECUTE, Audience::Private, Note::None),
        }
    }

    /// Ends the batch that is being sent so that nothing in it commits: a Sync alone would.
    pub fn abandon_batch(&mut self) {
        if self.pipeline.batch() == Batch::Open {
            self.fail(None);
        }
        if self.pipeline.batch() != Batch::Closed {
            self.sync(Audience::Private);
        }
    }

    /// A simple Query of pgpin's own. It destroys the unnamed statement and portal.
    pub fn query(&mut self, text: &[u8], note: Note) {
        frontend::put_query(self.out.buffer(), text);
        self.pipeline.unnamed.on_server = None;
        self.pipeline.owe(frontend::QUERY, Audience::Private, note);
    }

    pub fn sync(&mut self, audience: Audience) {
        frontend::put_bare(self.out.buffer(), frontend::SYNC);
        self.pipeline.owe(frontend::SYNC, audience, Note::None);
        self.pipeline.close_batch();
    }

    pub fn flush(&mut self) {
        if !self.pipeline.owes_nothing() && self.pipeline.take_flush() {
            frontend::put_bare(self.out.buffer(), frontend::FLUSH);
        }
    }

    /// Takes no more from the client until all that is owed has arrived.
    pub fn await_answers(&mut self) {
        if !self.pipeline.owes_nothing() {
            self.pipeline.block(Blocked::Answers);
            self.flush();
        }
    }

    /// Restarts the server's idle timers, or at least keeps the connection warm.
    ///
    /// A Sync would commit an open batch and go unanswered in a `COPY`. The timers do not run in either, so a Flush,
    /// which has no answer, is enough there.
    pub fn heartbeat(&mut self) {
        if self.pipeline.unsent() > 0 {
            return;
        }
        if self.pipeline.is_between_batches() {
            self.sync(Audience::Private);
        } else if self.pipeline.batch() != Batch::Closed || self.pipeline.is_copying() {
            frontend::put_bare(self.out.buffer(), frontend::FLUSH);
            self.pipeline.take_flush();
        }
    }

    /// Follows the Bind of a portal, and closes it if it is pgpin's own.
    fn execute(&mut self, portal: &[u8], why: Purpose) {
        self.owe(frontend::BIND, why);
        frontend::put_execute(self.out.buffer(), portal);
        self.owe(frontend::EXECUTE, why);
        if !portal.is_empty() {
            self.close(Target::Portal(portal), why);
        }
    }

    fn owe(&mut self, message: Tag, why: Purpose) {
        match why {
            Purpose::Preamble => self.pipeline.owe(message, Audience::Prefix, Note::Preamble),
            Purpose::Prefix => self.pipeline.owe(message, Audience::Prefix, Note::None),
            Purpose::Vital => self.pipeline.owe(message, Audience::Private, Note::Vital),
            Purpose::Private => self.pipeline.owe(message, Audience::Private, Note::None),
        }
    }
}
