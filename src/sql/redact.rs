//! Statement text that is fit for logs and pages.

use crate::sql::dialect::Dialect;
use crate::sql::lexer::{TokenKind, tokens};

/// `text` on one line of at most `max_len` bytes, with `?` for each literal and without comments.
///
/// The session's dialect is not known here, so the result stops at a literal whose end depends on it.
pub fn redact(text: &[u8], max_len: usize) -> String {
    const CUT: &str = "...";
    let (mut line, mut last_end) = (String::new(), 0);
    let mut follows_number = false;
    for token in tokens(text, Dialect::default()) {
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
