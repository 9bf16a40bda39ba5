//! A client with no backend: what pgpin can answer itself, what needs a backend, and how that is refused.

use std::sync::Arc;
use std::time::Duration;

use super::begin::EarlyBegin;
use super::client::{Session, Skip, Unsent};
use super::control;
use super::env::Env;
use super::intent::Intent;
use super::marks::Need;
use super::message::{Message, bind_of, is_plain_text, ride_len};
use super::meter::count_answered;
use super::statements::Statement;
use super::tally::Outcome;
use crate::sql::{Effects, Traits, Verb, reset_tags};
use crate::wire::backend;
use crate::wire::frontend::{self, Bind, Parse, Target};
use crate::wire::{PgError, Severity, SqlState, put_frame};

/// A read with one of these needs something in front of it or behind it, so it cannot ride in a convoy.
const RIDES_ALONE: Traits = Traits::PLANS_KEEP_TIME
    .union(Traits::READS_TIMERS)
    .union(Traits::READS_STATEMENTS)
    .union(Traits::SEES_LOCKS)
    .union(Traits::KEYS_BY_PID)
    .union(Traits::USES_REMOTE)
    .union(Traits::IN_DOUBT);

/// A read with one of these could give another answer on a standby.
const NEEDS_PRIMARY: Traits = Traits::READS_SERVER.union(Traits::RUNS_FOREIGN_CODE);

/// What the pool allows just now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offer {
    /// A backend can be expected soon, so a `BEGIN` may be answered before it has one.
    pub early_begin: bool,
    /// No backend is free, or others are waiting for those that are.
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
    /// It is one call of `pg_cancel_backend` or `pg_terminate_backend`, and nothing else.
    pub signals: bool,
    /// Its first statement is a read that is proven to have no effects.
    pub read: Option<Read>,
    pub ride: Option<Ride>,
}

/// What a read's answer depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    /// Only on what a standby has too.
    OfData,
    OfServer,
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
            if offer.early_begin
                && let Some(len) = self.serve_begin(&input[at..], out, env)
            {
                at += len;
                continue;
            }
            let is_answered = match message.tag {
                frontend::TERMINATE => return Ok((at, Served::Terminate)),
                frontend::FLUSH => true,
                frontend::SYNC => {
                    self.set_skip(Skip::No);
                    self.put_ready(out);
                    true
                }
                frontend::CLOSE => Target::read(message.body()).is_ok_and(|target| {
                    match target {
                        Target::Statement(name) => drop(self.statements.remove(name)),
                        Target::Portal(b"") => self.forget_portal(),
                        Target::Portal(_) => {}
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
            at += self.drop_message(message);
        }
        Ok((at, Served::All))
    }

    /// Answers the first request of `input` with an error after it has `waited`, and says how much of it has been dealt
    /// with.
    pub fn refuse(
        &mut self,
        input: &[u8],
        error: &PgError,
        waited: Duration,
        out: &mut Vec<u8>,
        env: &mut Env<'_>,
    ) -> Result<usize, PgError> {
        let mut at = 0;
        let is_request = |message: &Message<'_>| !matches!(message.tag, frontend::SYNC | frontend::TERMINATE);
        let Some(message) = self.next_message(input, &mut at, env)?.filter(is_request) else { return Ok(at) };
        error.put(out, Severity::Error);
        self.count_refusal(message, error, waited, env);
        self.fail_transaction();
        self.refuse_batch(message, env.catalog);
        self.note_failed(message);
        if message.is_simple() {
            self.set_skip(Skip::No);
            self.put_ready(out);
        }
        at += self.drop_message(message);
        Ok(at)
    }

    /// Looks at the request at the start of `input`, and consumes nothing.
    pub fn want(&mut self, input: &[u8], env: &Env<'_>) -> Result<Want, PgError> {
        let may_ride = self.transaction == Unsent::None;
        let (is_in_transaction, lessons) = (self.is_in_transaction(), env.known.lessons());
        let found = self.with_intent(input, env, |intent, runs| {
            let hints = intent.hints;
            let leaves_marks =
                hints.memory.as_ref().is_some_and(|it| !it.defines.is_empty() || !it.compiles.is_empty());
            let is_read = intent.effects.is_empty()
                && hints.lone
                && hints.first == Verb::Other
                && hints.details.is_none()
                && !intent.has(RIDES_ALONE)
                && !leaves_marks;
            let len = (may_ride && runs && is_read).then(|| ride_len(input)).flatten();
            let want = Want {
                effects: intent.claims(),
                runs,
                lone: hints.lone,
                plain: intent.lock_call().is_some_and(|call| call.plain && !call.is_wrapped),
                signals: hints.details.as_ref().is_some_and(|details| details.signal.is_some()),
                read: (runs && is_read).then(|| if intent.has(NEEDS_PRIMARY) { Read::OfServer } else { Read::OfData }),
                ride: len.map(|len| Ride { len, shape: hints.shape as u32 }),
            };
            let stays = (is_in_transaction || intent.may_stay()) && !intent.is_repeatable();
            (want, if runs { Need::of(intent, stays, lessons) } else { Need::default() })
        })?;
        let (want, need) = found.unwrap_or_default();
        self.set_need(need);
        // So that it is given the backend with its sequence state, which a transaction pooler cannot be asked for.
        if want.effects.contains(Effects::LASTVAL) && !env.rules.pooled {
            self.sequences.note_read();
        }
        Ok(want)
    }

    fn with_intent<T>(
        &mut self,
        input: &[u8],
        env: &Env<'_>,
        look: impl FnOnce(&Intent<'_>, bool) -> T,
    ) -> Result<Option<T>, PgError> {
        let Some(message) = Message::read(input)?.filter(|_| self.carry_over() == 0 && !self.is_skipping()) else {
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
                let statement = self.statements.current(bind.statement, env.catalog);
                return Ok(statement.map(|it| look(&Intent::new(&it.analysis.hints, it.text(), Some(bind)), true)));
            }
            _ => return Ok(None),
        };
        let runs = message.tag == frontend::QUERY || bind.is_some();
        Ok(Some(look(&Intent::new(self.head_hints(text, types, env.catalog), text, bind), runs)))
    }

    fn serve_query(&mut self, text: &[u8], out: &mut Vec<u8>, offer: Offer, env: &mut Env<'_>) -> bool {
        let hints = self.head_hints(text, &[], env.catalog);
        let (first, lone) = (hints.first, hints.lone);
        let (only_resets, shape) = (hints.traits.contains(Traits::ONLY_RESETS), hints.shape);
        match (first, lone, self.transaction) {
            (.., Unsent::Moved) => return false,
            (Verb::Other, _, Unsent::None | Unsent::Begun(_)) if !only_resets => return false,
            // Whether its comments are valid text is for Postgres to say.
            _ if !is_plain_text(text) => return false,
            (Verb::Empty, ..) if offer.is_up => put_frame(out, backend::EMPTY_QUERY, |_| {}),
            (.., Unsent::None) if only_resets && offer.is_up && self.has_nothing_to_reset(env) => self.reset(text, out),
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
        let has_failed = self.transaction == Unsent::Failed && first != Verb::Empty;
        count_answered((shape, text), &Outcome { has_failed, ..Outcome::default() }, &self.settings, env);
        self.statements.remove(b"");
        self.put_ready(out);
        true
    }

    /// Answers a request that only runs a `BEGIN`, and says how long it was.
    fn serve_begin(&mut self, input: &[u8], out: &mut Vec<u8>, env: &mut Env<'_>) -> Option<usize> {
        if self.transaction != Unsent::None || self.is_listening() {
            return None;
        }
        let answered = control::answer(self, input, out, env, |hints| EarlyBegin::of(hints).map(|it| (it, it.tag())))?;
        self.transaction = Unsent::Begun(answered.control.with_portal(answered.has_portal));
        self.put_ready(out);
        env.log.queries += 1;
        Some(answered.len)
    }

    fn forget_portal(&mut self) {
        if let Unsent::Begun(begin) = &mut self.transaction {
            *begin = begin.with_portal(false);
        }
    }

    /// Whether a driver's reset would find nothing but what pgpin itself keeps for the client.
    fn has_nothing_to_reset(&self, env: &Env<'_>) -> bool {
        self.settings.is_as_reset() && !self.is_listening() && !self.is_dedicated() && !env.rules.login_leaves_state
    }

    fn reset(&mut self, text: &[u8], out: &mut Vec<u8>) {
        for tag in reset_tags(text) {
            if matches!(tag, "DISCARD ALL" | "DEALLOCATE ALL") {
                self.statements.clear_named();
            }
            match tag {
                "DISCARD ALL" | "DISCARD SEQUENCES" => self.sequences.disown(),
                "SELECT 1" => backend::put_void_result(out, "pg_advisory_unlock_all"),
                _ => {}
            }
            backend::put_command_complete(out, tag.as_bytes());
        }
    }

    /// A program that drives many connections from one thread, as pgbench does, may block in a Parse on one while its
    /// others hold every backend. So a lone Parse of what Postgres has just accepted does not wait.
    fn serve_parse(&mut self, message: Message<'_>, following: &[u8], out: &mut Vec<u8>, env: &mut Env<'_>) -> bool {
        let Ok(parse) = Parse::read(message.body()) else { return false };
        if parse.name.is_empty()
            || following.first() != Some(&frontend::SYNC.0)
            || self.transaction == Unsent::Failed
            || self.statements.objection_to(parse.name, env.rules.statements_per_client).is_some()
        {
            return false;
        }
        let analysis = self.take_analysis(parse.text, parse.types, env.catalog);
        let statement = Statement::new(message.body(), parse, analysis, &self.settings, true, env.known);
        if !env.known.vouches_for(&statement, env.now) {
            self.keep_analysis(statement.analysis);
            return false;
        }
        env.log.client_parses += 1;
        self.statements.insert(Arc::new(statement));
        put_frame(out, backend::PARSE_COMPLETE, |_| {});
        true
    }

    fn put_ready(&self, out: &mut Vec<u8>) {
        backend::put_ready(out, self.unsent_status());
    }
}
