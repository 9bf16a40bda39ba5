//! Skips the lists of literals that long statements are mostly made of, without making tokens of them.

use memchr::memchr;

use crate::sql::hints::Effects;
use crate::sql::key::Key;
use crate::sql::scan::walk::Walk;

/// Shorter texts are read token by token, which tells more about their strings and their shape.
pub(super) const MIN_TEXT_LEN: usize = 32 << 10;

/// They are reserved, so that only a dot before one could make it a name.
const CONSTANTS: [&[u8]; 3] = [b"null", b"true", b"false"];

impl Walk<'_, '_, '_> {
    /// From just after a comma, goes past numbers, plain strings, parameters, parentheses and [`CONSTANTS`]. It stops
    /// after the last comma among them, where the walk is in the same state but for the depth, and returns that place.
    pub(super) fn skip_literals(&mut self, mut at: usize) -> usize {
        let text = self.tokens.text;
        let (mut after_comma, mut open, mut has_strings) = (at, self.statement.open, false);
        let is_digit = |at: usize| text.get(at).is_some_and(u8::is_ascii_digit);
        while let Some(&byte) = text.get(at) {
            at += 1;
            match byte {
                b'0'..=b'9' | b' ' | b'\n' | b'\t' | b'.' => {}
                b',' => (after_comma, self.statement.open) = (at, open),
                b'(' => open.push(false),
                b')' => _ = open.pop(),
                b'\'' if !self.context.dialect.backslashes => {
                    let Some(len) = memchr(b'\'', &text[at..]) else { break };
                    (at, has_strings) = (at + len + 1, true);
                }
                b'$' if is_digit(at) => {}
                b'-' if is_digit(at) && self.found.catalog.entry(Key::of(b"-")).is_none() => {}
                _ => match constant_len(text, at - 1) {
                    Some(len) => at += len - 1,
                    None => break,
                },
            }
        }
        if has_strings {
            // Searching them would cost more than the caution does.
            self.found.raise(Effects::NOW_LITERAL);
        }
        after_comma
    }
}

/// The length of the constant at `start`, if it is a whole item of a list.
#[inline]
fn constant_len(text: &[u8], start: usize) -> Option<usize> {
    let (before, rest) = text.split_at(start);
    let word = CONSTANTS.iter().find(|word| rest.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word)))?;
    let is_item = matches!(before.trim_ascii_end().last(), Some(b',' | b'('))
        && matches!(rest.get(word.len()), Some(b',' | b')'));
    is_item.then_some(word.len())
}
