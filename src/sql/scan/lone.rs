//! Calls whose result or target pgpin can know when they are the whole statement: those of the advisory lock
//! functions, of functions that only wrap one, and of the functions that signal a backend.

use crate::sql::catalog::{Entry, Names};
use crate::sql::dialect::Dialect;
use crate::sql::hints::{Effects, KeyExpr, LockAction, LockCall, Operand, Signal};
use crate::sql::key::{Key, Use};
use crate::sql::lexer::{Quoting, Token, TokenKind, Tokens, tokens};
use crate::sql::scan::cursor::{Arguments, Fuel, Value};
use crate::sql::scan::findings::Findings;
use crate::sql::vocabulary::{Keyword, Language, QUERIES, Special};

const INTEGERS: [&str; 7] = ["bigint", "int", "int2", "int4", "int8", "integer", "smallint"];

/// The other words of an expression whose value is the same in every session.
const CONSTANT_WORDS: [&str; 12] =
    ["as", "bit", "bytea", "cast", "false", "null", "numeric", "oid", "text", "true", "uuid", "varchar"];

/// A call in the client's own text.
pub(super) struct Call<'a, 't> {
    pub name: &'a Token<'t>,
    pub entry: &'a Entry,
    /// Starts after the opening parenthesis.
    pub rest: Tokens<'t>,
}

impl Call<'_, '_> {
    /// Reads the arguments, if they are constant.
    fn constant_arguments(&mut self, found: &mut Findings<'_>) -> Option<Arguments> {
        let arguments = found.fuel.arguments(&mut self.rest)?;
        is_constant(found.names(), self.rest.within(arguments.inner.clone()), false).then_some(arguments)
    }

    /// Whether the text is `SELECT [pg_catalog.]f(arguments) [[AS] alias]`, once the arguments have been read.
    fn is_alone(&self) -> bool {
        let mut start = self.rest.within(0..self.rest.at);
        start.eat("select") && start.take_call() == Some(*self.name) && self.rest.clone().eat_last_alias()
    }
}

/// A call of a built-in lock function. `call` is `None` if it is not in the client's own text, or does not run now.
pub(super) fn lock_call(found: &mut Findings<'_>, action: LockAction, shared: bool, call: Option<Call<'_, '_>>) {
    found.raise(Special::Lock { action, shared }.effects());
    if found.is_stored() {
        return;
    }
    if action == LockAction::XactLock {
        found.raise(Effects::WAIT);
    }
    if found.details().lock.is_some() {
        return;
    }
    let mut lock = unseen_lock(action, shared);
    if let Some(mut call) = call.filter(|call| !call.entry.is_user_function)
        && let Some(arguments) = call.constant_arguments(found)
    {
        note_nulls(&mut lock, call.rest.within(arguments.inner.clone()));
        lock.plain = call.is_alone() && found.names().has_harmless_casts();
        (lock.key, lock.arguments) = (lock_key(&arguments, &call.rest), Some(arguments.inner));
    }
    found.details().lock = Some(lock);
}

/// Notes a call of a wrapper if it is the whole text.
pub(super) fn wrapper_call(found: &mut Findings<'_>, action: LockAction, mut call: Call<'_, '_>) {
    let mut start = call.rest.within(0..call.rest.at);
    // A keyword before a parenthesis need not be a call.
    if call.entry.keyword != Keyword::None || !start.eat("select") || start.take_qualified() != Some(*call.name) {
        return;
    }
    if let Some(arguments) = call.constant_arguments(found).filter(|_| call.rest.clone().eat_last_alias()) {
        let mut lock = LockCall { plain: true, is_wrapped: true, ..unseen_lock(action, false) };
        note_nulls(&mut lock, call.rest.within(arguments.inner));
        found.details().lock = Some(lock);
    }
}

/// Notes a call of `pg_cancel_backend` or `pg_terminate_backend` if it is the whole text.
pub(super) fn signal_call(found: &mut Findings<'_>, terminate: bool, mut call: Call<'_, '_>) {
    let Some(arguments) = call.constant_arguments(found) else { return };
    let is_well_formed = (1..=1 + usize::from(terminate)).contains(&arguments.count);
    let [span, ..] = arguments.spans;
    if let Some(pid) = integer(call.rest.within(span.clone()))
        && is_well_formed
        && !call.entry.is_user_function
        && call.is_alone()
    {
        found.details().signal = Some(Signal { terminate, pid, span });
    }
}

/// The action of the one built-in lock call that is all of a body, and whose result the function returns.
pub(in crate::sql) fn wrapped_action(
    names: &Names,
    body: &[u8],
    language: Language,
    is_void: bool,
) -> Option<LockAction> {
    let mut fuel = Fuel::default();
    fuel.allow_for(body);
    // Without a backslash, its strings end in the same places under any settings.
    let mut rest = tokens(Some(body).filter(|body| !body.contains(&b'\\'))?, Dialect::default());
    let opening = match language {
        Language::Sql => "select",
        Language::Plpgsql if is_void => "begin perform",
        Language::Plpgsql => "begin return",
        _ => return None,
    };
    rest.eat_phrase(opening).then_some(())?;
    let name = rest.take_call().filter(|name| name.kind == TokenKind::Word)?;
    let entry = names.entry(Key::of(name.text)).filter(|entry| !entry.is_user_function)?;
    let Some(Special::Lock { action, .. }) = entry.special else { return None };
    let arguments = fuel.arguments(&mut rest)?;
    let is_constant = is_constant(names, rest.within(arguments.inner), true);
    let is_whole = match language {
        Language::Sql => rest.eat_last_alias(),
        _ => ends_block(rest),
    };
    let tells = match action {
        LockAction::Lock => is_void,
        LockAction::TryLock | LockAction::Unlock => !is_void,
        LockAction::UnlockAll | LockAction::XactLock => false,
    };
    (is_constant && is_whole && tells).then_some(action)
}

/// `; [RETURN;] END [;]`
fn ends_block(mut rest: Tokens<'_>) -> bool {
    rest.eat_symbol(";")
        && (!rest.eat("return") || rest.eat_symbol(";"))
        && rest.eat("end")
        && rest.all(|token| token.is_punct(b';'))
}

/// Whether an expression has only literals, parameters, casts and built-in immutable calls, and has one value: a set
/// would repeat the call around it. `in_body`, a name that is not called is one of the function's parameters.
fn is_constant(names: &Names, mut tokens: Tokens<'_>, in_body: bool) -> bool {
    let entry = |token: &Token<'_>| names.entry(Key::of(token.text));
    while let Some(token) = tokens.next() {
        let is_called = tokens.peek().is_some_and(|next| next.is_punct(b'('));
        let is_parameter = in_body && !is_called && !QUERIES.iter().any(|word| token.is(word));
        let is_constant = match token.kind {
            TokenKind::Word if token.is("pg_catalog") => tokens.eat_symbol("."),
            TokenKind::Word if is_parameter || INTEGERS.iter().chain(&CONSTANT_WORDS).any(|word| token.is(word)) => {
                entry(&token).is_none_or(|entry| {
                    names.reach(entry.reaches[Use::Read as usize]).effects.is_empty()
                        && !(is_called && entry.is_user_function)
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

fn unseen_lock(action: LockAction, shared: bool) -> LockCall {
    LockCall {
        action,
        shared,
        arguments: None,
        key: None,
        plain: false,
        is_wrapped: false,
        has_null: true,
        last_param: 0,
    }
}

fn note_nulls(lock: &mut LockCall, arguments: Tokens<'_>) {
    lock.has_null = false;
    for token in arguments {
        match (Value { token, is_negative: false }).param::<()>() {
            Some(Operand::Param(number)) => lock.last_param = lock.last_param.max(number),
            _ => lock.has_null |= token.is("null"),
        }
    }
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
