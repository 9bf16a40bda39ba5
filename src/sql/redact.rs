//! Statement text that is fit for logs and pages.

use crate::sql::dialect::Dialect;
use crate::sql::lexer::{Quoting, Token, TokenKind, tokens};

/// `text` on one line of at most `max_len` bytes, with `?` for each literal and without comments.
///
/// The session's dialect is not known here, so the result stops at a literal whose end depends on it.
pub fn redact(text: &[u8], max_len: usize) -> String {
    const CUT: &str = "...";
    let (mut line, mut last_end) = (String::new(), 0);
    let mut follows_number = false;
    for token in with_bare_values(text) {
        // The lexer reads `0x1F` as a number and a word.
        let is_digits = follows_number && token.start == last_end && token.kind == TokenKind::Word;
        follows_number = token.kind == TokenKind::Number;
        if token.start > last_end && !line.is_empty() {
            line.push(' ');
        }
        last_end = token.end();
        match token.kind {
            _ if is_digits => {}
            TokenKind::String(_) | TokenKind::Number | TokenKind::Unterminated => line.push('?'),
            _ => {
                let shown = String::from_utf8_lossy(&token.text[..token.text.len().min(max_len.saturating_add(1))]);
                line.extend(shown.chars().map(|character| if character.is_control() { ' ' } else { character }));
            }
        }
        let is_ambiguous = matches!(token.kind, TokenKind::String(_)) && token.text.windows(2).any(|two| two == b"\\'");
        if line.len() > max_len || (is_ambiguous && last_end < text.len()) {
            line.truncate(line.floor_char_boundary(max_len.saturating_sub(CUT.len())));
            line.push_str(&CUT[..CUT.len().min(max_len)]);
            break;
        }
    }
    line
}

/// Where a token stands in `SET name TO value, value`, which may be a statement or a clause of `ALTER` or `CREATE`.
#[derive(Clone, Copy)]
enum Place {
    Start,
    /// In a statement that sets nothing.
    Elsewhere,
    BeforeSet,
    Name,
    Value,
    AfterValue,
    /// Behind `PASSWORD`, where missing quotes, or the wrong kind, are a common slip.
    Password,
}

/// The tokens of `text`. A word or a quoted name that is the value of a setting counts as a string, as it does in Postgres.
pub(super) fn with_bare_values(text: &[u8]) -> impl Iterator<Item = Token<'_>> {
    let (mut place, mut is_of_role, mut follows_verb) = (Place::Start, false, false);
    tokens(text, Dialect::default()).map(move |mut token| {
        if std::mem::replace(&mut follows_verb, matches!(place, Place::Start)) {
            is_of_role = ["role", "user", "group", "server"].iter().any(|kind| token.is(kind));
        }
        place = match place {
            _ if token.is_punct(b';') => Place::Start,
            Place::Start | Place::BeforeSet | Place::AfterValue | Place::Password if token.is("set") => Place::Name,
            Place::BeforeSet if is_of_role && token.is("password") => Place::Password,
            Place::Password if token.is("null") || matches!(token.kind, TokenKind::String(_)) => Place::BeforeSet,
            Place::Password => {
                token.kind = if token.is_name() { TokenKind::String(Quoting::Standard) } else { token.kind };
                Place::Password
            }
            Place::Start if token.is("alter") || token.is("create") => Place::BeforeSet,
            Place::Start | Place::Elsewhere => Place::Elsewhere,
            Place::Name if token.is("to") || token.text == b"=" => Place::Value,
            Place::Name if token.is_name() || token.is_punct(b'.') => Place::Name,
            Place::Value if token.kind == TokenKind::Operator => Place::Value,
            Place::Value => {
                if token.is_name() && !token.is("default") {
                    token.kind = TokenKind::String(Quoting::Standard);
                }
                Place::AfterValue
            }
            Place::AfterValue if token.is_punct(b',') => Place::Value,
            Place::BeforeSet | Place::Name | Place::AfterValue => Place::BeforeSet,
        };
        token
    })
}
