//! Follows a client's statements on one backend from their sending to their end, and counts what each cost.
//!
//! Postgres sends the answers to a batch together, so the time of a batch is shared evenly among its statements, but for
//! those that only begin a transaction or make a setting.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;

use super::env::{Env, Report};
use super::intent::Intent;
use super::pins::{Holdings, Pins};
use super::queries::{Label, Queries};
use super::settings::Settings;
use super::tally::Outcome;
use crate::sql::{Effects, Verb};

/// Past this many open portals, the oldest is no longer told from an unknown one.
const MAX_PORTALS: usize = 32;
/// A longer batch is counted in parts.
const MAX_BATCH: usize = 256;

/// The shapes and names of what runs with no text.
const FUNCTION_CALL: (u64, &[u8]) = (1, b"(fast-path function call)");
const SQL_STATEMENT: (u64, &[u8]) = (2, b"(statement from PREPARE)");
const CURSOR: (u64, &[u8]) = (3, b"(rows of a cursor)");

#[derive(Default)]
pub(super) struct Meter {
    /// What has been bound, by a hash of the portal's name.
    portals: Vec<(u64, Call)>,
    /// One for each Query, Execute and fast-path call of the client's that is owed an answer.
    sent: VecDeque<Call>,
    /// Those of the present batch that have ended.
    ended: Vec<Call>,
    /// When the backend began the present batch.
    since: Option<Instant>,
    /// How long the client waited for this backend. Its next statement is charged with that.
    waited: Duration,
    suspects: Vec<Suspect>,
    /// The last call that was counted as an error.
    failed: Option<Arc<Label>>,
    /// The calls that have yet to be counted are to run again elsewhere.
    is_retracted: bool,
}

/// The statement that is most likely to have taken these kinds of state, until they are seen to be held or not.
struct Suspect {
    pins: Pins,
    label: Arc<Label>,
    /// It runs dynamic SQL, and so is suspected of everything.
    is_dynamic: bool,
}

#[derive(Clone)]
pub(super) struct Call {
    label: Arc<Label>,
    outcome: Outcome,
    /// Of the rows of an Execute.
    limit: u32,
    is_instant: bool,
}

impl Meter {
    // Sending.

    pub fn note_wait(&mut self, waited: Duration) {
        self.waited += waited;
    }

    pub fn take_wait(&mut self) -> Duration {
        mem::take(&mut self.waited)
    }

    /// The backend owes the client nothing, and may be sent something now.
    #[inline]
    pub fn restart(&mut self, now: Instant) {
        self.since = Some(now);
    }

    /// A statement has been started.
    #[inline]
    pub fn call(&mut self, intent: &Intent<'_>, holdings: &Holdings, settings: &Settings, env: &mut Env<'_>) -> Call {
        let (shape, text) = match intent.text {
            [] if intent.bind.is_some() && intent.hints.first != Verb::Empty => SQL_STATEMENT,
            text => (intent.hints.shape, text),
        };
        let call = Call::new((shape, text), intent.is_repeatable(), settings, env);
        let effects = intent.lasting_effects();
        let pins = Pins::taken_by(effects);
        if !pins.is_empty() {
            let is_dynamic = effects.contains(Effects::SET_ANY);
            self.suspect(Suspect { pins, label: Arc::clone(&call.label), is_dynamic }, holdings);
            // These pin at once, with no check.
            let sure = Pins::taken_by(effects & (Effects::SET_COMPUTED | Effects::OPAQUE));
            call.label.note_pins(sure & holdings.lasting());
        }
        call
    }

    fn suspect(&mut self, mut new: Suspect, holdings: &Holdings) {
        if new.is_dynamic {
            let plain = self.suspects.iter().filter(|it| !it.is_dynamic).map(|it| it.pins);
            new.pins -= plain.collect::<Pins>() | holdings.held();
        }
        self.suspects.retain_mut(|older| {
            older.pins -= new.pins;
            !older.pins.is_empty()
        });
        self.suspects.push(new);
    }

    #[inline]
    pub fn send(&mut self, mut call: Call) {
        call.outcome.queued = self.take_wait();
        self.sent.push_back(call);
    }

    pub fn send_function_call(&mut self, settings: &Settings, env: &mut Env<'_>) {
        self.send(Call::new(FUNCTION_CALL, false, settings, env));
    }

    #[inline]
    pub fn bind(&mut self, portal: &[u8], call: Call) {
        let portal = portal_key(portal);
        self.portals.retain(|(other, _)| *other != portal);
        if self.portals.len() == MAX_PORTALS {
            self.portals.remove(0);
        }
        self.portals.push((portal, call));
    }

    /// With a `limit` on its rows, the portal may be executed again.
    #[inline]
    pub fn execute(&mut self, portal: &[u8], limit: u32, settings: &Settings, env: &mut Env<'_>) {
        let portal = portal_key(portal);
        let call = match self.portals.iter().rposition(|(other, _)| *other == portal) {
            Some(at) if limit == 0 => self.portals.remove(at).1,
            Some(at) => {
                let call = self.portals[at].1.clone();
                self.portals[at].1.outcome.is_sequel = true;
                call
            }
            None => Call::new(CURSOR, false, settings, env),
        };
        self.send(Call { limit, ..call });
    }

    // Receiving.

    /// The statement that is being answered.
    pub fn current(&self) -> Option<&Arc<Label>> {
        self.sent.front().map(|call| &call.label)
    }

    /// `tag` is that of a CommandComplete, whose last word may be a count of rows.
    #[inline]
    pub fn hear_complete(&mut self, tag: &[u8]) {
        let digits = tag.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        let more = |rows: u64, digit: &u8| rows.wrapping_mul(10).wrapping_add(u64::from(digit - b'0'));
        if let Some(call) = self.sent.front_mut() {
            call.outcome.rows = call.outcome.rows.saturating_add(tag[tag.len() - digits..].iter().fold(0, more));
        }
    }

    pub fn hear_suspended(&mut self) {
        if let Some(call) = self.sent.front_mut() {
            call.outcome.rows = call.limit.into();
        }
    }

    /// The statement that is being answered has failed.
    pub fn fail(&mut self) {
        if let Some(call) = self.sent.front_mut() {
            call.outcome.has_failed = true;
        }
    }

    /// The commit at the end of the batch has failed.
    pub fn fail_commit(&mut self) {
        if let Some(call) = self.ended.last_mut() {
            call.outcome.has_failed = true;
        }
    }

    /// A statement has failed to be parsed or bound, with no Execute behind it.
    pub fn fail_unsent(&mut self, statement: (u64, &[u8]), settings: &Settings, env: &mut Env<'_>) {
        let mut call = Call::new(statement, false, settings, env);
        (call.outcome.has_failed, call.outcome.queued) = (true, self.take_wait());
        self.ended.push(call);
    }

    /// Of the next `count` statements, the first has failed, and Postgres skips the others.
    pub fn skip(&mut self, count: usize) {
        if count > 0 {
            self.fail();
            self.end();
            self.sent.drain(..self.sent.len().min(count - 1));
        }
    }

    /// The statement that was being answered has ended.
    #[inline]
    pub fn end(&mut self) {
        self.ended.extend(self.sent.pop_front());
    }

    pub fn is_full(&self) -> bool {
        self.ended.len() >= MAX_BATCH
    }

    /// Counts the statements that have ended. If their answers were `dropped`, they are counted where they ran again,
    /// and only their time counts here.
    #[inline]
    pub fn settle(&mut self, are_dropped: bool, env: &mut Env<'_>) {
        if self.ended.is_empty() {
            return;
        }
        let took = self.since.replace(env.now).map_or(Duration::ZERO, |since| env.now.saturating_duration_since(since));
        let are_dropped = are_dropped | mem::take(&mut self.is_retracted);
        let workers = self.ended.iter().filter(|call| !call.is_instant).count();
        let share = match (self.ended.len(), workers) {
            (1, _) | (_, 1) => took,
            (count, 0) | (_, count) => took / count as u32,
        };
        for Call { label, mut outcome, is_instant, .. } in self.ended.drain(..) {
            if are_dropped {
                outcome = Outcome { is_sequel: true, queued: outcome.queued, ..Outcome::default() };
            }
            outcome.took = if is_instant && workers > 0 { Duration::ZERO } else { share };
            env.log.statements.add(&label, &outcome, env.now);
            if outcome.has_failed {
                self.failed = Some(Arc::clone(&label));
            }
            if env.rules.slow_statement.is_some_and(|limit| outcome.took + outcome.queued >= limit) {
                env.log.reports.push(Report::Slow(label, outcome));
            }
        }
    }

    /// The client's only request has failed unseen, and is to run again. Only its time counts here.
    pub fn retract(&mut self, queries: &mut Queries) {
        self.is_retracted = !self.sent.is_empty() || !self.ended.is_empty();
        if let Some(label) = self.failed.take().filter(|_| !self.is_retracted) {
            queries.retract_error(&label);
        }
    }

    /// Puts what the client is now known to hold down to the statements that took it.
    #[inline]
    pub fn attribute_pins(&mut self, holdings: &Holdings) {
        self.suspects.retain_mut(|Suspect { pins, label, .. }| {
            let held = *pins & holdings.certain();
            label.note_pins(held);
            *pins &= holdings.touched() - held;
            !pins.is_empty()
        });
    }

    pub fn end_transaction(&mut self) {
        self.portals.clear();
    }

    /// The backend's client has gone from it.
    #[inline]
    pub fn vacate(&mut self) {
        self.portals.clear();
        self.sent.clear();
        self.ended.clear();
        self.suspects.clear();
        (self.waited, self.failed, self.is_retracted) = (Duration::ZERO, None, false);
    }
}

impl Call {
    #[inline]
    fn new((shape, text): (u64, &[u8]), is_instant: bool, settings: &Settings, env: &mut Env<'_>) -> Self {
        let label = env.log.statements.label(shape, text, settings, &env.rules.pool);
        Self { label, outcome: Outcome::default(), limit: 0, is_instant }
    }
}

/// Counts a statement that pgpin has answered itself.
#[inline]
pub(super) fn count_answered(
    (shape, text): (u64, &[u8]),
    outcome: &Outcome,
    settings: &Settings,
    env: &mut Env<'_>,
) -> Arc<Label> {
    let label = env.log.statements.label(shape, text, settings, &env.rules.pool);
    env.log.statements.add(&label, outcome, env.now);
    label
}

#[inline]
fn portal_key(name: &[u8]) -> u64 {
    if name.is_empty() { 0 } else { FixedState::default().hash_one(name) }
}
