//! Resets: the statements with which drivers reset a session, and what may run after a reset inside code.

use crate::sql::dialect::Dialect;
use crate::sql::lexer::{Token, TokenKind, Tokens, tokens};

/// With their command tags.
const PHRASES: [(&str, &str); 9] = [
    ("close all", "CLOSE CURSOR ALL"),
    ("deallocate all", "DEALLOCATE ALL"),
    ("discard all", "DISCARD ALL"),
    ("discard plans", "DISCARD PLANS"),
    ("discard sequences", "DISCARD SEQUENCES"),
    ("discard temp", "DISCARD TEMP"),
    ("reset all", "RESET"),
    ("reset session authorization", "RESET"),
    ("set session authorization default", "SET"),
];

/// The command tags of a text that has [`ONLY_RESETS`](crate::sql::Traits::ONLY_RESETS), in order. `SELECT 1` is that
/// of `SELECT pg_advisory_unlock_all()`, which also returns one row with an empty value of type `void`.
pub fn reset_tags(text: &[u8]) -> impl Iterator<Item = &'static str> {
    let mut rest = tokens(text, Dialect::default());
    std::iter::from_fn(move || take_reset(&mut rest))
}

pub(super) fn is_only_resets(text: &[u8], dialect: Dialect) -> bool {
    let (mut rest, mut count, mut discards_all) = (tokens(text, dialect), 0, false);
    while let Some(tag) = take_reset(&mut rest) {
        count += 1;
        discards_all |= tag == "DISCARD ALL";
    }
    // Postgres refuses a `DISCARD ALL` that has company.
    count > 0 && rest.all(|token| token.is_punct(b';')) && !(discards_all && count > 1)
}

/// Whether a statement that starts with `token` runs nothing that a setting could affect.
pub(super) fn runs_nothing(token: &Token<'_>, mut rest: Tokens<'_>) -> bool {
    if token.is("return") {
        return rest.is_done()
            || (rest.next().is_some_and(|it| !it.text.to_ascii_lowercase().starts_with(b"current_"))
                && rest.is_done());
    }
    // The end of a loop leads back to its start.
    ["set", "reset", "null"].iter().any(|word| token.is(word)) || (token.is("end") && !rest.eat("loop"))
}

/// Whether a client's statement that resets a setting inside runs nothing else that a setting could affect.
///
/// It is a `DO`, or else has only literals, parameters, aliases, calls of `set_config`, and one call for which `resets`
/// holds.
pub(super) fn only_resets(mut rest: Tokens<'_>, resets: impl Fn(&Token<'_>) -> bool) -> bool {
    if !rest.eat_any(&["call", "select"]) {
        return rest.eat_any(&["do", "reset", "set"]);
    }
    let (mut has_call, mut may_be_alias) = (false, false);
    loop {
        let mut ahead = rest.clone();
        if rest.eat("from") {
            may_be_alias = false;
        } else if let Some(name) = ahead.take_qualified().filter(|_| ahead.eat_symbol("(")) {
            if !name.is("set_config") && (!resets(&name) || std::mem::replace(&mut has_call, true)) {
                return false;
            }
            (rest, may_be_alias) = (ahead, false);
        } else if let Some(token) = rest.next() {
            let is_constant = ["true", "false", "null", "is", "not", "as"].iter().any(|word| token.is(word));
            let is_allowed = match token.kind {
                TokenKind::Operator | TokenKind::Unterminated => token.text == b"*" || token.text == b"-",
                _ => !token.is_name() || is_constant || (may_be_alias && !token.is("where")),
            };
            if !is_allowed {
                return false;
            }
            may_be_alias = is_constant || !(token.is_name() || token.is_punct(b',') || token.is_punct(b'('));
        } else {
            return true;
        }
    }
}

fn take_reset(rest: &mut Tokens<'_>) -> Option<&'static str> {
    while rest.eat_symbol(";") {}
    let mut ahead = rest.clone();
    let tag = if ahead.eat("unlisten") {
        ahead.eat_symbol("*").then_some("UNLISTEN")?
    } else if ahead.eat("select") {
        (ahead.take_call()?.is("pg_advisory_unlock_all") && ahead.eat_symbol(")")).then_some("SELECT 1")?
    } else {
        PHRASES.iter().find(|(phrase, _)| ahead.eat_phrase(phrase))?.1
    };
    ahead.is_done().then(|| *rest = ahead)?;
    Some(tag)
}
