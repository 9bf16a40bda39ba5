//! Calls of the advisory lock functions in a statement's own text: their keys, their results, and probes for them.

use super::message::Message;
use super::owed::{Audience, Note, Purpose, SCRATCH};
use super::run::{Intent, Run};
use super::{Analysis, Backend, Env, Event, Hold, LockKey, Pins, Session};
use crate::sql::{self, Dialect, Effects, KeyExpr, LockAction, LockCall, Operand, TokenKind};
use crate::wire::frontend::{self, Argument, Bind, Format, Parse};
use crate::wire::{Fields, Malformed, PgError};

/// What pgpin knows of a lock's key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeySource {
    Key(LockKey),
    /// The call's arguments, which are constants and built-in immutable functions.
    Sql(Box<str>),
}

/// What is needed to make another lock call with the same key.
#[derive(Debug)]
pub(super) struct LockArguments {
    text: Vec<u8>,
    shared: bool,
    /// The types and the values of the parameters in the text.
    bound: Option<(Vec<u8>, Vec<u8>)>,
}

/// A lock call whose result is awaited.
#[derive(Debug)]
pub(super) struct LockWatch {
    action: LockAction,
    is_wrapped: bool,
    /// The call is the whole statement, so its one row says what it did.
    pub counted: Option<Hold>,
    /// Of an unlock, in case it is refused.
    key: Option<KeySource>,
}

impl<'a> Intent<'a> {
    pub fn lock_call(&self) -> Option<&'a LockCall> {
        self.hints.details.as_ref()?.lock.as_ref()
    }

    /// The call for which it may wait, if that is its first.
    pub fn awaited_call(&self) -> Option<&'a LockCall> {
        self.lock_call().filter(|call| matches!(call.action, LockAction::Lock | LockAction::XactLock))
    }

    pub fn lock_key(&self) -> Option<LockKey> {
        match self.lock_call()?.key? {
            KeyExpr::One(key) => self.integer(key).map(LockKey::One),
            KeyExpr::Two(class, key) => Some(LockKey::Two(self.integer(class)?, self.integer(key)?)),
        }
    }

    /// The text of the call's arguments, if they can be evaluated on their own.
    pub fn lock_arguments(&self) -> Option<&'a [u8]> {
        self.text.get(self.lock_call()?.arguments.clone()?)
    }

    /// Whether the text has a NULL, or a parameter that may be one.
    fn has_null(&self) -> bool {
        sql::tokens(self.text, Dialect::default()).any(|token| match token.kind {
            TokenKind::Param => {
                let number = str::from_utf8(&token.text[1..]).ok().and_then(|digits| digits.parse().ok());
                number.and_then(|number| self.argument(number)).is_none_or(|value| value == Argument::Null)
            }
            _ => token.is("null"),
        })
    }

    fn key_source(&self) -> Option<KeySource> {
        self.lock_key().map(KeySource::Key).or_else(|| {
            let arguments = std::str::from_utf8(self.lock_arguments()?).ok()?;
            (!arguments.contains(['$', '\\'])).then(|| KeySource::Sql(arguments.into()))
        })
    }

    fn integer<T: TryFrom<i64>>(&self, operand: Operand<T>) -> Option<T> {
        let value = match operand {
            Operand::Value(value) => return Some(value),
            Operand::Param(number) => match self.argument(number)? {
                Argument::Null => return None,
                Argument::Text(text) => std::str::from_utf8(text).ok()?.trim().parse().ok()?,
                Argument::Binary(bytes) => match *bytes {
                    [a, b] => i16::from_be_bytes([a, b]).into(),
                    [a, b, c, d] => i32::from_be_bytes([a, b, c, d]).into(),
                    _ => i64::from_be_bytes(bytes.try_into().ok()?),
                },
            },
        };
        T::try_from(value).ok()
    }
}

impl Backend {
    /// Arranges to see what a lock call does, and says whether that will be all there is to know of the statement.
    pub(super) fn watch_lock(&mut self, intent: &Intent<'_>, run: &mut Run, env: &Env<'_>) -> bool {
        let Some(call) = intent.lock_call() else { return false };
        // The `void` of a wrapper does not tell that its key was NULL, and that it took nothing.
        let is_unsure = || self.may_run_unseen_code(env) || (call.action == LockAction::Lock && intent.has_null());
        let is_plain = call.plain && !(call.is_wrapped && is_unsure());
        // A named portal can outlive a failed Bind of the same name, and would then be taken for the wrong statement.
        let is_counted = is_plain && !env.rules.ask_always && intent.bind.is_none_or(|bind| bind.portal.is_empty());
        self.tenancy.holdings.is_hearsay |= is_counted && call.is_wrapped;
        if is_counted && intent.effects.contains(Effects::LOCK) {
            self.tenancy.holdings.touched |= Pins::LOCK;
            self.tenancy.holdings.expected |= Pins::LOCK;
        }
        if is_counted || call.action == LockAction::Unlock {
            run.watch().lock = Some(LockWatch {
                action: call.action,
                is_wrapped: call.is_wrapped,
                counted: is_counted.then(|| Hold::new(intent.lock_key(), intent.text, env.now)),
                key: (call.action == LockAction::Unlock).then(|| intent.key_source()).flatten(),
            });
        }
        is_counted
    }

    /// The one row of a counted call has arrived.
    pub(super) fn count_lock(&mut self, watch: &mut LockWatch, row: &[u8], env: &mut Env<'_>) -> Result<(), Malformed> {
        let Some(hold) = watch.counted.take() else { return Ok(()) };
        // A wrapper that returns `void` gives NULL or not according to its language, whatever its key was.
        let is_void = watch.is_wrapped && watch.action == LockAction::Lock;
        let verdict = if is_void { Some(true) } else { read_verdict(row)? };
        self.tenancy.holdings.is_unconfirmed |= is_void;
        if watch.is_wrapped && watch.action == LockAction::Unlock && verdict != Some(true) {
            // So this may be the end of a lock whose key it computed as NULL.
            self.tenancy.holdings.suspect(Effects::UNLOCK);
        }
        match (verdict, watch.action) {
            (Some(true), action) => self.tenancy.holdings.count(action, Hold { since: env.now, ..hold }),
            (Some(false), LockAction::Unlock) => self.note_refused_unlock(watch),
            (Some(false), _) => env.log.refused_locks += 1,
            (None, _) => {}
        }
        Ok(())
    }

    /// The catalog has changed, perhaps before the calls that were counted.
    pub fn distrust_wrappers(&mut self) {
        self.tenancy.holdings.distrust_wrappers();
    }

    /// Has the next question cover the locks that were counted without proof.
    pub fn doubt_unconfirmed(&mut self) {
        if self.is_at_rest() && std::mem::take(&mut self.tenancy.holdings.is_unconfirmed) {
            self.tenancy.holdings.suspect(Effects::UNLOCK);
        }
    }

    pub(super) fn note_refused_unlock(&mut self, watch: &mut LockWatch) {
        if let Some(key) = watch.key.take() {
            self.tenancy.refused_unlock = Some(key);
        }
    }

    /// Finds out whether the lock that the client's next statement would wait for is free, without waiting. The answer
    /// comes as an event, if this returns true.
    pub fn probe(
        &mut self,
        session: &mut Session,
        input: &[u8],
        out: &mut Vec<u8>,
        env: &mut Env<'_>,
    ) -> Result<bool, PgError> {
        let Some(first) = Message::read(input)? else { return Ok(false) };
        let prepared;
        let (text, types, bind) = match first.tag {
            frontend::QUERY => (first.text()?, Parse::NO_TYPES, None),
            frontend::PARSE => {
                let parse = Parse::read(first.body())?;
                (parse.text, parse.types, super::detached::bind_of(parse, &input[first.frame.len()..]))
            }
            frontend::BIND if first.missing == 0 => {
                let bind = Bind::read(first.body())?;
                let Some(statement) = session.statements.get(bind.statement).cloned() else { return Ok(false) };
                prepared = statement;
                (prepared.text(), prepared.types(), Some(bind))
            }
            _ => return Ok(false),
        };
        let analysis = Analysis::new(text, session.dialect, env.catalog);
        let intent = Intent::new(&analysis.hints, text, bind);
        let Some(call) = intent.awaited_call() else { return Ok(false) };
        let literal = intent.lock_key().map(|key| key.to_string().into_bytes());
        let bound = bind.filter(|_| literal.is_none()).map(|bind| (types.into(), bind.arguments.into()));
        let Some(text) = literal.or(intent.lock_arguments().map(Vec::from)) else { return Ok(false) };
        let lock = LockArguments { text, shared: call.shared, bound };

        // If the request does nothing but take the lock, the probe keeps it meanwhile, so the request cannot block.
        // Otherwise the probe's own Sync releases it.
        let keeps = call.plain && call.action == LockAction::Lock && super::detached::ride_len(input).is_some();
        self.open_batch(session, out, env);
        self.put_lock_call(&lock, if keeps { "try_advisory_lock" } else { "try_advisory_xact_lock" }, Note::Probe, out);
        self.tenancy.borrowed = keeps.then(|| Box::new(lock));
        self.barrier = true;
        Ok(true)
    }

    pub(super) fn hear_probe(&mut self, is_free: Option<bool>, env: &mut Env<'_>) {
        self.tenancy.borrowed.take_if(|_| is_free != Some(true));
        env.log.events.push(Event::Probed(is_free));
    }

    /// Calls an advisory lock function in a batch of pgpin's own.
    pub(super) fn put_lock_call(&mut self, lock: &LockArguments, function: &str, note: Note, out: &mut Vec<u8>) {
        let call = format!("SELECT pg_catalog.pg_{function}{}(", if lock.shared { "_shared" } else { "" });
        let why = if matches!(note, Note::Vital) { Purpose::Vital } else { Purpose::Private };
        let types = lock.bound.as_ref().map_or(Parse::NO_TYPES, |(types, _)| types);
        let name = self.put_scratch(out, &[call.as_bytes(), &lock.text, b"\n)"].concat(), types, why);
        match &lock.bound {
            Some((_, arguments)) => Bind { portal: SCRATCH, statement: name, arguments }.put(out, 0),
            None => frontend::put_bind(out, SCRATCH, name, Format::Text, &[]),
        }
        self.owe_for(frontend::BIND, why);
        frontend::put_execute(out, SCRATCH);
        self.owe(frontend::EXECUTE, Audience::Private, note);
        self.put_sync(out, Audience::Private);
    }
}

/// Whether a lock function succeeded, from its row in either format. `void` is an empty value; a NULL key gives NULL.
pub(super) fn read_verdict(row: &[u8]) -> Result<Option<bool>, Malformed> {
    let mut fields = Fields(row);
    fields.u16()?;
    Ok(fields.value()?.map(|value| !matches!(value, b"f" | [0])))
}
