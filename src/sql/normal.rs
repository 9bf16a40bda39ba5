//! The text under which alike statements are counted together.

use std::hash::{BuildHasher, Hasher};

use foldhash::quality::FixedState;

use crate::sql::lexer::{Token, TokenKind};
use crate::sql::redact::{redact, with_bare_values};

/// A statement without its literals, whatever the length of its lists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Normal {
    pub text: String,
    /// The same for texts that differ only in case, spacing, or a parameter in place of a literal.
    pub hash: u64,
    /// The text ends inside a list of values.
    pub ends_in_list: bool,
}

/// Redacts `text`, and shortens the lists of values after `IN` and `ARRAY`, and the rows after the first of `VALUES`.
pub fn normalize(text: &[u8]) -> Normal {
    let all: Vec<_> = with_bare_values(text).collect();
    let (mut kept, mut hasher) = (Vec::new(), FixedState::default().build_hasher());
    let (mut at, mut copied, mut ends_in_list) = (0, 0, false);
    while let Some(token) = all.get(at) {
        let is_list = |word, bracket| at > 0 && all[at - 1].is(word) && token.is_punct(bracket);
        let list = (is_list("in", b'(') || is_list("array", b'[')).then(|| values_end(&all, at + 1)).flatten();
        let next_row =
            (token.is_punct(b',') && follows_row(&all[..at])).then(|| rows_end(&all, at)).filter(|&end| end > at);
        if next_row.is_none() {
            hash_token(token, &mut hasher);
        }
        let Some(end) = list.or(next_row) else {
            at += 1;
            continue;
        };
        let skipped = token.start..all[end - 1].end();
        if is_ambiguous(&text[skipped.clone()]) {
            at = end;
            continue;
        }
        kept.extend_from_slice(&text[copied..if list.is_some() { token.end() } else { token.start }]);
        kept.extend_from_slice(if list.is_some() { b"..." } else { b", ..." });
        (at, copied, ends_in_list) = (end, skipped.end, end == all.len() && !all[end - 1].is_punct(b')'));
    }
    kept.extend_from_slice(&text[copied..]);
    let mut text = redact(&kept, usize::MAX);
    text.truncate(text.trim_end_matches([';', ' ']).len());
    Normal { text, hash: hasher.finish(), ends_in_list }
}

fn hash_token(token: &Token<'_>, hasher: &mut impl Hasher) {
    match token.kind {
        TokenKind::Punct(b';') => return,
        TokenKind::String(_) | TokenKind::Number | TokenKind::Param | TokenKind::Unterminated => {}
        TokenKind::Word => hasher.write(&token.text.to_ascii_lowercase()),
        _ => hasher.write(token.text),
    }
    hasher.write_u8(0);
}

/// Whether a string in it may end elsewhere in the session's dialect, so that [`redact`] must see it.
fn is_ambiguous(text: &[u8]) -> bool {
    memchr::memmem::find(text, b"\\'").is_some()
}

/// The bracket that closes a list of plain values which starts at `from`, or the end of a text that stops inside it.
fn values_end(all: &[Token<'_>], from: usize) -> Option<usize> {
    let mut end = from;
    while let Some(token) = all.get(end) {
        let is_value = match token.kind {
            TokenKind::Punct(b')' | b']') => break,
            TokenKind::String(_) | TokenKind::Number | TokenKind::Param | TokenKind::Unterminated => true,
            TokenKind::Cast | TokenKind::Punct(b',') => true,
            TokenKind::Operator => token.text == b"-",
            TokenKind::Word if end + 1 == all.len() || all[end - 1].kind == TokenKind::Cast => true,
            _ => ["null", "true", "false", "default"].iter().any(|word| token.is(word)),
        };
        is_value.then_some(())?;
        end += 1;
    }
    (end > from || end == all.len()).then_some(end)
}

/// Whether these tokens end with the first row of a `VALUES`.
fn follows_row(before: &[Token<'_>]) -> bool {
    let mut depth = 0_usize;
    let is_outside = |token: &&Token<'_>| {
        let was_outside = depth == 0 && !token.is_punct(b')');
        depth = (depth + usize::from(token.is_punct(b')'))).saturating_sub(token.is_punct(b'(').into());
        was_outside
    };
    before.last().is_some_and(|it| it.is_punct(b')'))
        && before.iter().rev().find(is_outside).is_some_and(|it| it.is("values"))
}

/// The end of the further rows, each behind a comma, that start at `at`.
fn rows_end(all: &[Token<'_>], mut at: usize) -> usize {
    while all.get(at).is_some_and(|it| it.is_punct(b',')) && all.get(at + 1).is_none_or(|it| it.is_punct(b'(')) {
        let mut depth = 0;
        let row = all[at + 1..].iter().position(|token| {
            depth += i32::from(token.is_punct(b'(')) - i32::from(token.is_punct(b')'));
            depth == 0
        });
        at = row.map_or(all.len(), |len| at + len + 2);
    }
    at
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normal(text: &str) -> Normal {
        normalize(text.as_bytes())
    }

    #[test]
    fn lists_of_any_length_are_alike() {
        for (text, other, shown) in [
            (
                "SELECT a FROM t WHERE b IN (1, -2, 'x')",
                "select A from t where b in($1);",
                "SELECT a FROM t WHERE b IN (...)",
            ),
            ("SET app.key TO bare", "SET app.key TO 'quoted'", "SET app.key TO ?"),
            ("SELECT ARRAY[$1::int, NULL]", "SELECT ARRAY[7]", "SELECT ARRAY[...]"),
            ("VALUES (1, now()), (2, now()) LIMIT 1", "VALUES ($1, now()) LIMIT $2", "VALUES (?, now()), ... LIMIT ?"),
        ] {
            assert_eq!((&*normal(text).text, normal(text).hash), (shown, normal(other).hash));
            assert!(!normal(text).ends_in_list);
        }
    }

    #[test]
    fn other_statements_stay_apart() {
        let texts =
            ["f(?)", "f(?, ?)", "a IN (b, ?)", "a IN (SELECT ?)", "SELECT (?), (?)", "SELECT (?)", "\"A\"", "a"];
        let hashes = texts.map(|text| {
            let normal = normal(&text.replace('?', "1"));
            assert_eq!(normal.text, text);
            normal.hash
        });
        assert_eq!(std::collections::HashSet::from(hashes).len(), texts.len());
    }

    #[test]
    fn no_cut_shows_a_literal() {
        for text in [
            "INSERT INTO t VALUES ('zz', 77), ('zz', NULL), ($$zz$$, 77) /* zz */ RETURNING a IN ('zz', 77)",
            r"SELECT a IN ('\', ') zz', 1), ARRAY['\') zz']",
            r"VALUES (1), ('\') zz', 1)",
        ] {
            for len in 0..=text.len() {
                let shown = normal(&text[..len]).text;
                assert!(!shown.contains(['z', '7']), "{shown}");
            }
        }
        assert!(normal("INSERT INTO t VALUES (1), (2), (").ends_in_list && normal("a IN (1, NU").ends_in_list);
    }
}
