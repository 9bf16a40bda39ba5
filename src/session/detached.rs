//! A client with no backend: what pgpin can answer itself, what needs a backend, and how that is refused.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::FixedState;

use super::message::Message;
use super::run::Intent;
use super::statements::{Sharing, Statement};
use super::{Analysis, Backend, Env, LockKey, Session, Skip, Trust, Unsent};
use crate::sql::{Catalog, Effects, Hints, Verb};
use crate::wire::backend::{self, Status};
use crate::wire::frontend::{self, Bind, Parse, Target};
use crate::wire::{PgError, Severity, SqlState, frames, put_frame};

/// The longest request that may ride in a convoy.
const MAX_RIDE: usize = 8 << 10;

/// What the pool allows just now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offer {
    /// A backend can be expected soon, so a `BEGIN` may be answered before it has one.
    pub early_begin: bool,
    /// No backend is free.
    pub starved: bool,
    /// The pool has backends and is not paused, so a ping may be answered without one.
    pub is_up: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Served {
    /// What is left of the input is not yet a message.
    All,
    Wants(Want),
    Terminate,
}

/// What is known of the first request that needs a backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Want {
    /// Of its first statement.
    pub effects: Effects,
    /// That statement is to run, not only to be parsed.
    pub runs: bool,
    /// Its text has no other statement.
    pub lone: bool,
    /// It is one call of a lock function, and nothing else.
    pub plain: bool,
    pub ride: Option<Ride>,
}

/// A whole request that is one read, free of side effects, in a transaction of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ride {
    pub len: u32,
    pub shape: u32,
}

impl Session {
    /// Answers what it can from the start of `input`, and says how much that was. An error ends the client.
    pub fn serve(
        &mut self,
        input: &[u8],
        out: &mut Vec<u8>,
        offer: Offer,
        env: &mut Env<'_>,
    ) -> Result<(usize, Served), PgError> {
        let mut at = 0;
        while let Some(message) = self.next_message(input, &mut at, env)? {
            let following = &input[at + message.frame.len()..];
            let is_answered = match message.tag {
                frontend::TERMINATE => return Ok((at, Served::Terminate)),
                frontend::FLUSH => true,
                frontend::SYNC => {
                    self.skip = Skip::No;
                    self.put_ready(out);
                    true
                }
                frontend::CLOSE => Target::read(message.body()).is_ok_and(|target| {
                    if let Target::Statement(name) = target {
                        self.statements.remove(name);
                    }
                    put_frame(out, backend::CLOSE_COMPLETE, |_| {});
                    true
                }),
                frontend::QUERY => message.text().is_ok_and(|text| self.serve_query(text, out, offer, env)),
                frontend::PARSE if offer.starved => self.serve_parse(message, following, out, env),
                _ => false,
            };
            if !is_answered {
                return Ok((at, Served::Wants(self.want(&input[at..], env)?)));
            }
            env.log.queries += u64::from(matches!(message.tag, frontend::QUERY | frontend::SYNC));
            self.drop_message(message, &mut at);
        }
        Ok((at, Served::All))
    }

    /// Answers the first request of `input` with an error, and says how much of it has been dealt with.
    pub fn refuse(
        &mut self,
        input: &[u8],
        error: &PgError,
        out: &mut Vec<u8>,
        env: &Env<'_>,
    ) -> Result<usize, PgError> {
        let mut at = 0;
        let is_request = |message: &Message<'_>| !matches!(message.tag, frontend::SYNC | frontend::TERMINATE);
        let Some(message) = self.next_message(input, &mut at, env)?.filter(is_request) else { return Ok(at) };
        error.put(out, Severity::Error);
        if self.transaction == Unsent::Begun {
            self.transaction = Unsent::Failed;
        }
        self.skip = Skip::AfterRefusal(false);
        self.note_skipped(message, env);
        self.note_failed(message);
        if message.is_simple() {
            self.skip = Skip::No;
            self.put_ready(out);
        }
        self.drop_message(message, &mut at);
        Ok(at)
    }

    /// Looks at the request at the start of `input`, and consumes nothing.
    pub fn want(&mut self, input: &[u8], env: &Env<'_>) -> Result<Want, PgError> {
        let may_ride = self.transaction == Unsent::None && env.trust == Trust::Fresh;
        let want = self.with_intent(input, env, |intent, runs| {
            let hints = intent.hints;
            let is_read =
                intent.effects.is_empty() && hints.lone && hints.first == Verb::Other && hints.details.is_none();
            let len = (may_ride && runs && is_read).then(|| ride_len(input)).flatten();
            Want {
                effects: intent.claims(),
                runs,
                lone: hints.lone,
                plain: intent.lock_call().is_some_and(|call| call.plain && !call.is_wrapped),
                ride: len.map(|len| Ride { len, shape: hints.shape as u32 }),
            }
        })?;
        Ok(want.unwrap_or_default())
    }

    /// The key for which the request at the start of `input` would wait, if it is plain to see, and a number that is
    /// the same for requests that wait for the same one.
    pub fn awaited_key(&mut self, input: &[u8], env: &Env<'_>) -> (Option<LockKey>, u64) {
        let found = self.with_intent(input, env, |intent, _| {
            let key = intent.awaited_call().and_then(|_| intent.lock_key());
            let written = key.is_none().then(|| (intent.text, intent.bind.map(|bind| bind.arguments)));
            (key, FixedState::default().hash_one((key, written, intent.lock_call().map(|call| call.shared))))
        });
        found.ok().flatten().unwrap_or_default()
    }

    fn with_intent<T>(
        &mut self,
        input: &[u8],
        env: &Env<'_>,
        look: impl FnOnce(&Intent<'_>, bool) -> T,
    ) -> Result<Option<T>, PgError> {
        let Some(message) = Message::read(input)?.filter(|_| self.dropping == 0 && self.skip == Skip::No) else {
            return Ok(None);
        };
        // A malformed message fails once it has a backend.
        let (text, types, bind) = match message.tag {
            frontend::QUERY => {
                let Ok(text) = message.text() else { return Ok(None) };
                (text, Parse::NO_TYPES, None)
            }
            frontend::PARSE => {
                let Ok(parse) = Parse::read(message.body()) else { return Ok(None) };
                (parse.text, parse.types, bind_of(parse, &input[message.frame.len()..]))
            }
            frontend::BIND => {
                let Ok(bind) = Bind::read(message.body()) else { return Ok(None) };
                let statement = self.current_statement(bind.statement, env);
                return Ok(statement.map(|it| look(&Intent::new(&it.analysis.hints, it.text(), Some(bind)), true)));
            }
            _ => return Ok(None),
        };
        let runs = message.tag == frontend::QUERY || bind.is_some();
        Ok(Some(look(&Intent::new(self.head_hints(text, types, env), text, bind), runs)))
    }

    fn head_hints(&mut self, text: &[u8], types: &[u8], env: &Env<'_>) -> &Hints {
        self.head.take_if(|kept| !kept.is_current(self.dialect, env.catalog));
        &self
            .head
            .get_or_insert_with(|| {
                Box::new(Analysis::new(text, self.dialect, env.catalog).with_types(types, env.catalog))
            })
            .hints
    }

    fn serve_query(&mut self, text: &[u8], out: &mut Vec<u8>, offer: Offer, env: &Env<'_>) -> bool {
        let Hints { first, lone, .. } = *self.head_hints(text, &[], env);
        match (first, lone, self.transaction) {
            (Verb::Other, _, Unsent::None | Unsent::Begun) => return false,
            // Whether its comments are valid text is for Postgres to say.
            _ if !text.is_ascii() || text.contains(&0) => return false,
            (Verb::Empty, ..) if offer.is_up => put_frame(out, backend::EMPTY_QUERY, |_| {}),
            // Only a `BEGIN` with options can fail.
            (Verb::Begin, true, Unsent::None) if offer.early_begin => {
                self.transaction = Unsent::Begun;
                backend::put_command_complete(out, b"BEGIN");
            }
            (Verb::Commit | Verb::Rollback, true, Unsent::Failed) => {
                self.transaction = Unsent::None;
                backend::put_command_complete(out, b"ROLLBACK");
            }
            (Verb::Begin | Verb::Other, _, Unsent::Failed) => {
                let message = "current transaction is aborted, commands ignored until end of transaction block";
                PgError::verbatim(SqlState::IN_FAILED_TRANSACTION, message).put(out, Severity::Error);
            }
            _ => return false,
        }
        self.statements.remove(b"");
        self.put_ready(out);
        true
    }

    /// A program that drives many connections from one thread, as pgbench does, may block in a Parse on one while its
    /// others hold every backend. So a lone Parse of what Postgres has just accepted does not wait.
    fn serve_parse(&mut self, message: Message<'_>, following: &[u8], out: &mut Vec<u8>, env: &mut Env<'_>) -> bool {
        let Ok(parse) = Parse::read(message.body()) else { return false };
        if parse.name.is_empty()
            || following.first() != Some(&frontend::SYNC.0)
            || self.transaction == Unsent::Failed
            || self.objection_to(parse.name, env).is_some()
        {
            return false;
        }
        let analysis = self.analyze_head(parse.text, parse.types, env.catalog);
        let statement = Statement::new(message.body(), parse, analysis, self, true, env.known);
        if !env.known.vouches_for(&statement, env.now) {
            self.head = Some(Box::new(statement.analysis));
            return false;
        }
        env.log.client_parses += 1;
        self.statements.insert(Arc::new(statement));
        put_frame(out, backend::PARSE_COMPLETE, |_| {});
        true
    }

    fn put_ready(&self, out: &mut Vec<u8>) {
        let status = match self.transaction {
            Unsent::None => Status::Idle,
            Unsent::Begun => Status::InTransaction,
            Unsent::Failed => Status::Failed,
        };
        backend::put_ready(out, status);
    }
}

impl Backend {
    /// Whether a request that may ride can go to this backend with nothing in front of it, and will change nothing
    /// in its session until it is answered.
    pub fn can_carry(&mut self, session: &Session, request: &[u8], catalog: &Catalog) -> bool {
        let is_prepared = match frames(request).next() {
            Some((frontend::BIND, body)) => {
                let statement = Bind::read(body).ok().and_then(|bind| session.statements.get(bind.statement));
                statement.is_some_and(|statement| {
                    let is_shared = statement.sharing != Sharing::InContext || statement.context == session.context;
                    !statement.name.is_empty() && is_shared && self.find_copy(statement).is_some()
                })
            }
            _ => true,
        };
        is_prepared && !self.pooled && self.suits(session) && !self.has_foreign_plans(session, catalog)
    }

    /// Makes it ready for riders. As they read no sequences, whatever sequence state it has can stay.
    pub fn start_convoy(&mut self) {
        self.tenancy.prepared = true;
        self.keep_plans();
    }
}

/// The Bind of a statement that has just been parsed, if it is next, or next but for a Describe.
pub(super) fn bind_of<'a>(parse: Parse<'_>, following: &'a [u8]) -> Option<Bind<'a>> {
    let (tag, body) = frames(following).find(|&(tag, _)| tag != frontend::DESCRIBE)?;
    Bind::read(body).ok().filter(|bind| tag == frontend::BIND && bind.statement == parse.name)
}

/// The length of the first request, if it is a Query, or one run of the unnamed portal to its end and a Sync.
pub(super) fn ride_len(input: &[u8]) -> Option<u32> {
    const RUN_TO_END: &[u8] = &[0; 5];
    let mut len = 0;
    let mut last = None;
    for (tag, body) in frames(input) {
        len += 5 + body.len();
        match (last, tag, body) {
            _ if len > MAX_RIDE => return None,
            (None, frontend::QUERY, _) | (Some(frontend::EXECUTE), frontend::SYNC, _) => return Some(len as u32),
            (None, frontend::PARSE, [0, ..])
            | (None | Some(frontend::PARSE), frontend::BIND, [0, ..])
            | (Some(frontend::BIND), frontend::DESCRIBE, b"P\0")
            | (Some(frontend::BIND | frontend::DESCRIBE), frontend::EXECUTE, RUN_TO_END) => last = Some(tag),
            _ => return None,
        }
    }
    None
}
