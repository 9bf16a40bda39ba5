//! Calls of the advisory lock functions.

use crate::sql::hints::{Effects, KeyExpr, LockAction, LockCall, Operand};
use crate::sql::key::{Key, Use};
use crate::sql::lexer::{Quoting, Token, TokenKind, Tokens};
use crate::sql::scan::Findings;
use crate::sql::scan::cursor::Arguments;
use crate::sql::scan::walk::{Kind, Walk};
use crate::sql::vocabulary::{QUERIES, Special};

const INTEGERS: [&str; 7] = ["bigint", "int", "int2", "int4", "int8", "integer", "smallint"];

/// The other words of an expression whose value is the same in every session.
const CONSTANT_WORDS: [&str; 12] =
    ["as", "bit", "bytea", "cast", "false", "null", "numeric", "oid", "text", "true", "uuid", "varchar"];

impl<'t> Walk<'_, '_, 't> {
    /// `rest` starts after the opening parenthesis.
    pub(super) fn lock_call(&mut self, name: &Token<'t>, key: Key, action: LockAction, shared: bool, rest: Tokens<'t>) {
        if !self.note_lock(action, shared) || self.context.nesting > 0 || self.statement.kind == Kind::Prepare {
            return;
        }
        let mut rest = rest;
        let Some(arguments) = self.found.arguments(&mut rest) else { return };
        let is_shadowed = self.found.catalog.entry(key).is_some_and(|entry| entry.is_user_function);
        if is_shadowed || !self.found.is_constant(rest.within(arguments.inner.clone()), false) {
            return;
        }
        let mut start = rest.within(0..arguments.inner.start);
        let is_alone = start.eat("select") && start.take_call() == Some(*name) && is_only_alias(rest.clone());
        self.found.hints.details_mut().lock = Some(LockCall {
            action,
            shared,
            key: lock_key(&arguments, &rest),
            arguments: Some(arguments.inner),
            plain: is_alone && self.found.catalog.has_harmless_casts(),
            is_wrapped: false,
            has_null: true,
            last_param: 0,
        });
    }

    /// `x.f`, which may call `f(x)`.
    pub(super) fn field_call(&mut self, special: Special) {
        match special {
            Special::Lock { action, shared } => _ = self.note_lock(action, shared),
            Special::RunsSql(_) => self.found.raise(special.effects()),
            Special::SetConfig | Special::CurrentSetting => {}
        }
    }

    /// Returns whether this is the first lock call of a client's text.
    fn note_lock(&mut self, action: LockAction, shared: bool) -> bool {
        self.found.raise(Special::Lock { action, shared }.effects());
        if self.found.links.is_some() {
            return false;
        }
        if action == LockAction::XactLock {
            self.found.raise(Effects::WAIT);
        }
        let lock = &mut self.found.hints.details_mut().lock;
        let is_first = lock.is_none();
        lock.get_or_insert(LockCall {
            action,
            shared,
            arguments: None,
            key: None,
            plain: false,
            is_wrapped: false,
            has_null: true,
            last_param: 0,
        });
        is_first
    }
}

impl Findings<'_> {
    /// Whether an expression has only literals, parameters, casts and built-in immutable calls, and has one value: a set
    /// would repeat the call around it. `in_body`, a name that is not called is one of the function's parameters.
    pub(super) fn is_constant(&self, mut tokens: Tokens<'_>, in_body: bool) -> bool {
        let entry = |token: &Token<'_>| self.catalog.entry(Key::of(token.text));
        while let Some(token) = tokens.next() {
            let is_called = tokens.peek().is_some_and(|next| next.is_punct(b'('));
            let is_parameter = in_body && !is_called && !QUERIES.iter().any(|word| token.is(word));
            let is_constant = match token.kind {
                TokenKind::Word if token.is("pg_catalog") => tokens.eat_symbol("."),
                TokenKind::Word
                    if is_parameter || INTEGERS.iter().chain(&CONSTANT_WORDS).any(|word| token.is(word)) =>
                {
                    entry(&token).is_none_or(|entry| {
                        entry.reaches[Use::Read as usize] == 0 && !(is_called && entry.is_user_function)
                    })
                }
                TokenKind::Word => entry(&token).is_some_and(|entry| entry.is_constant) && tokens.eat_symbol("("),
                TokenKind::Operator => entry(&token).is_none(),
                TokenKind::String(_) | TokenKind::Number | TokenKind::Param | TokenKind::Cast => true,
                kind => matches!(kind, TokenKind::Punct(b'(' | b')' | b',')),
            };
            if !is_constant {
                return false;
            }
        }
        true
    }
}

pub(super) fn is_only_alias(mut rest: Tokens<'_>) -> bool {
    let has_as = rest.eat("as");
    rest.take_if(|alias| alias.is_name() && (has_as || !(alias.is("isnull") || alias.is("notnull"))));
    rest.all(|token| token.is_punct(b';'))
}

fn lock_key(arguments: &Arguments, tokens: &Tokens<'_>) -> Option<KeyExpr> {
    let argument = |place: usize| tokens.within(arguments.spans[place].clone());
    match arguments.count {
        1 => Some(KeyExpr::One(integer(argument(0))?)),
        2 => Some(KeyExpr::Two(integer(argument(0))?, integer(argument(1))?)),
        _ => None,
    }
}

fn integer<T: TryFrom<i128>>(tokens: Tokens<'_>) -> Option<Operand<T>> {
    let dialect = tokens.dialect;
    let value = tokens.lone_value(&INTEGERS)?;
    value.param().or_else(|| {
        let text = match value.token.kind {
            TokenKind::String(Quoting::Bits) => return None,
            TokenKind::Number => value.token.text.into(),
            _ => value.token.string(dialect)?,
        };
        let number: i128 = str::from_utf8(text.trim_ascii()).ok()?.parse().ok()?;
        Some(Operand::Value((if value.is_negative { number.checked_neg()? } else { number }).try_into().ok()?))
    })
}
