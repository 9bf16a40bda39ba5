//! Calls of the advisory lock functions in a statement's own text: their keys, their results, and probes for them.

use super::message::Message;
use super::owed::{Audience, Note, Purpose, SCRATCH};
use super::run::{Intent, Run};
use super::{Analysis, Backend, Env, Hold, LockKey, Pins, Session};
use crate::sql::{Effects, KeyExpr, LockAction, LockCall, Operand};
use crate::wire::frontend::{self, Argument, Bind, Format, Parse};
use crate::wire::{Fields, Malformed, PgError};

/// What pgpin knows of a lock's key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeySource {
    Key(LockKey),
    /// The call's arguments, which are constants and built-in immutable functions.
    Sql(Box<str>),
}

/// A lock call whose result is awaited.
#[derive(Debug)]
pub(super) struct LockWatch {
    action: LockAction,
    /// The call is the whole statement, so its one row says what it did.
    pub counted: Option<Hold>,
    /// Of an unlock, in case it is refused.
    key: Option<KeySource>,
}

impl<'a> Intent<'a> {
    pub fn lock_call(&self) -> Option<&'a LockCall> {
        self.hints.details.as_ref()?.lock.as_ref()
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
        // A named portal can outlive a failed Bind of the same name, and would then be taken for the wrong statement.
        let is_counted = call.plain && !env.rules.ask_always && intent.bind.is_none_or(|bind| bind.portal.is_empty());
        if is_counted && intent.effects.contains(Effects::LOCK) {
            self.tenancy.holdings.touched |= Pins::LOCK;
        }
        if is_counted || call.action == LockAction::Unlock {
            run.watch().lock = Some(LockWatch {
                action: call.action,
                counted: is_counted.then(|| Hold::new(intent.lock_key(), intent.text, env.now)),
                key: (call.action == LockAction::Unlock).then(|| intent.key_source()).flatten(),
            });
        }
        is_counted
    }

    /// The one row of a counted call has arrived.
    pub(super) fn count_lock(&mut self, watch: &mut LockWatch, row: &[u8], env: &mut Env<'_>) -> Result<(), Malformed> {
        let Some(hold) = watch.counted.take() else { return Ok(()) };
        match (read_verdict(row)?, watch.action) {
            (Some(true), action) => self.tenancy.holdings.count(action, Hold { since: env.now, ..hold }),
            (Some(false), LockAction::Unlock) => self.note_refused_unlock(watch),
            (Some(false), _) => env.log.refused_locks += 1,
            (None, _) => {}
        }
        Ok(())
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
        let shared = if intent.lock_call().is_some_and(|call| call.shared) { "_shared" } else { "" };
        let literal = intent.lock_key().map(|key| key.to_string());
        let Some(arguments) = literal.as_ref().map(String::as_bytes).or(intent.lock_arguments()) else {
            return Ok(false);
        };
        let bind = bind.filter(|_| literal.is_none());

        // The lock is released by the Sync.
        let call = format!("SELECT pg_catalog.pg_try_advisory_xact_lock{shared}(");
        self.open_batch(session, out, env);
        let types = if bind.is_some() { types } else { Parse::NO_TYPES };
        let name = self.put_scratch(out, &[call.as_bytes(), arguments, b"\n)"].concat(), types, Purpose::Private);
        match bind {
            Some(bind) => Bind { portal: SCRATCH, statement: name, ..bind }.put(out, 0),
            None => frontend::put_bind(out, SCRATCH, name, Format::Text, &[]),
        }
        self.owe(frontend::BIND, Audience::Private, Note::None);
        frontend::put_execute(out, SCRATCH);
        self.owe(frontend::EXECUTE, Audience::Private, Note::Probe);
        self.put_sync(out, Audience::Private);
        self.barrier = true;
        Ok(true)
    }
}

/// Whether a lock function succeeded, from its row in either format. `void` is an empty value; a NULL key gives NULL.
pub(super) fn read_verdict(row: &[u8]) -> Result<Option<bool>, Malformed> {
    let mut fields = Fields(row);
    fields.u16()?;
    Ok(fields.value()?.map(|value| !matches!(value, b"f" | [0])))
}
