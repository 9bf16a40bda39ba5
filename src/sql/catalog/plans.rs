//! What a function may leave of one session's settings in a cached plan.

use crate::sql::catalog::{Function, Language, tree};
use crate::sql::dialect::Dialect;
use crate::sql::lexer::{TokenKind, tokens};

const SESSION_WORDS: [&str; 4] = ["current_user", "current_role", "session_user", "current_schema"];

/// With its quotes.
const MAX_TIME_LEN: usize = 64;

/// Whether it reads the role, or a setting that sessions can differ in.
pub(super) fn reads_session(function: &Function<'_>, dialect: Dialect) -> bool {
    let mut rest = tokens(function.source, dialect);
    while let Some(token) = rest.next() {
        let is_fixed = || rest.clone().nth(1).is_some_and(|name| name.text.starts_with(b"'server_"));
        // Also in dynamic SQL, and in another language's strings.
        let reads_setting = memchr::memmem::find(&token.text.to_ascii_lowercase(), b"current_setting").is_some();
        if SESSION_WORDS.iter().any(|word| token.is(word)) || (reads_setting && !is_fixed()) {
            return true;
        }
    }
    function.trees.into_iter().any(tree::reads_session)
}

/// Whether its body has a string that may be a date or a time.
pub(super) fn has_time_literal(function: &Function<'_>, dialect: Dialect) -> bool {
    let mut strings = tokens(function.source, dialect).filter(|token| matches!(token.kind, TokenKind::String(_)));
    matches!(function.language, Language::Sql | Language::Plpgsql)
        && strings.any(|string| string.text.len() <= MAX_TIME_LEN && may_be_time(string.text))
}

fn may_be_time(text: &[u8]) -> bool {
    let numbers = text.split(|byte| !byte.is_ascii_digit()).map(<[u8]>::len).filter(|&len| len > 0);
    match numbers.collect::<Vec<_>>()[..] {
        [8] | [4, _] | [_, 4] | [_, _, _, ..] => true,
        [_, _] => text.contains(&b':'),
        _ => false,
    }
}
