//! Functions that only wrap an advisory lock function, so that a call's result tells what it did.

use crate::sql::catalog::{Entry, Language};
use crate::sql::dialect::Dialect;
use crate::sql::hints::{LockAction, LockCall};
use crate::sql::key::Key;
use crate::sql::lexer::{Token, TokenKind, Tokens, tokens};
use crate::sql::scan::Findings;
use crate::sql::scan::lock::is_only_alias;
use crate::sql::scan::walk::Walk;
use crate::sql::vocabulary::{Keyword, Special};

impl Findings<'_> {
    /// The action of the one built-in lock call that is all of a body, and whose result the function returns.
    pub fn wrapped_action(&mut self, body: &[u8], language: Language, is_void: bool) -> Option<LockAction> {
        self.allow_for(body);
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
        let entry = self.catalog.entry(Key::of(name.text)).filter(|entry| !entry.is_user_function)?;
        let Some(Special::Lock { action, .. }) = entry.special else { return None };
        let arguments = self.arguments(&mut rest)?;
        let is_constant = self.is_constant(rest.within(arguments.inner), true);
        let is_whole = match language {
            Language::Sql => is_only_alias(rest),
            _ => ends_block(rest),
        };
        let tells = match action {
            LockAction::Lock => is_void,
            LockAction::TryLock | LockAction::Unlock => !is_void,
            LockAction::UnlockAll | LockAction::XactLock => false,
        };
        (is_constant && is_whole && tells).then_some(action)
    }
}

/// `; [RETURN;] END [;]`
fn ends_block(mut rest: Tokens<'_>) -> bool {
    rest.eat_symbol(";")
        && (!rest.eat("return") || rest.eat_symbol(";"))
        && rest.eat("end")
        && rest.all(|token| token.is_punct(b';'))
}

impl<'t> Walk<'_, '_, 't> {
    /// Notes a call of a wrapper if it is the whole text. `rest` starts at its parenthesis.
    pub(super) fn wrapper_call(&mut self, name: &Token<'t>, entry: &Entry, action: LockAction, mut rest: Tokens<'t>) {
        if self.context.nesting > 0 || std::mem::replace(&mut self.has_called_wrapper, true) {
            return;
        }
        let mut start = rest.within(0..rest.at);
        // A keyword before a parenthesis need not be a call.
        if entry.keyword != Keyword::None || !start.eat("select") || start.take_qualified() != Some(*name) {
            return;
        }
        rest.next();
        let Some(arguments) = self.found.arguments(&mut rest) else { return };
        if self.found.is_constant(rest.within(arguments.inner), false) && is_only_alias(rest) {
            let call = LockCall {
                action,
                shared: false,
                arguments: None,
                key: None,
                plain: true,
                is_wrapped: true,
                has_null: true,
                last_param: 0,
            };
            self.found.hints.details_mut().lock = Some(call);
        }
    }
}
