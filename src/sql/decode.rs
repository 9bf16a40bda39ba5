//! The names and strings that tokens stand for.

use std::borrow::Cow;

use memchr::{memchr, memchr2};

use crate::sql::dialect::Dialect;
use crate::sql::lexer::{MAX_NAME_LEN, Quoting, Token, TokenKind, continuation, tokens};

impl<'a> Token<'a> {
    /// The name that Postgres reads here: folded or unquoted, and cut to 63 bytes. `None` for other tokens.
    pub fn name(&self, dialect: Dialect) -> Option<Cow<'a, [u8]>> {
        let name = match self.kind {
            TokenKind::Word if self.text.iter().any(u8::is_ascii_uppercase) => Cow::Owned(fold(self.text, dialect)),
            TokenKind::Word => Cow::Borrowed(self.text),
            TokenKind::Quoted => unquote(self.text, b'"').0,
            TokenKind::UnicodeQuoted => Cow::Owned(unicode(&self.text[2..], dialect)),
            _ => return None,
        };
        if name.len() <= MAX_NAME_LEN {
            return Some(name);
        }
        let is_inside_character = |at: usize| !dialect.foreign_names && name[at] & 0xc0 == 0x80;
        let len = (0..=MAX_NAME_LEN).rev().find(|&at| !is_inside_character(at)).unwrap_or(0);
        Some(Cow::Owned(name[..len].to_vec()))
    }

    /// The value of a string literal. Characters written as Unicode escapes come out in UTF-8. `None` for other tokens.
    pub fn string(&self, dialect: Dialect) -> Option<Cow<'a, [u8]>> {
        let TokenKind::String(quoting) = self.kind else { return None };
        Some(match quoting {
            Quoting::Standard => unquote(self.text, b'\'').0,
            Quoting::Bits => unquote(&self.text[1..], b'\'').0,
            Quoting::Escaped => Cow::Owned(unescape(&self.text[memchr(b'\'', self.text)? + 1..], dialect)),
            Quoting::Unicode => Cow::Owned(unicode(&self.text[2..], dialect)),
            Quoting::Dollar => {
                let tag_len = memchr(b'$', &self.text[1..])? + 2;
                Cow::Borrowed(self.text.get(tag_len..self.text.len() - tag_len)?)
            }
        })
    }
}

/// Lower-cases the ASCII letters of a name, but not the bytes of other characters that look like them.
pub(super) fn fold(name: &[u8], dialect: Dialect) -> Vec<u8> {
    let (mut folded, mut at) = (name.to_vec(), 0);
    while let Some(byte) = folded.get_mut(at) {
        byte.make_ascii_lowercase();
        at += dialect.multibyte.width(*byte);
    }
    folded
}

/// What stands between the opening quote, where `text` starts, and the closing one; and the text after that.
fn unquote(text: &[u8], quote: u8) -> (Cow<'_, [u8]>, &[u8]) {
    let (mut value, mut at) = (Vec::new(), 1);
    loop {
        let close = memchr(quote, &text[at..]).map_or(text.len(), |offset| at + offset);
        let stretch = &text[at..close];
        if text.get(close + 1) == Some(&quote) {
            value.extend_from_slice(&text[at..=close]);
            at = close + 2;
        } else if let Some(resumed) = continuation(text, close + 1).filter(|_| quote == b'\'') {
            value.extend_from_slice(stretch);
            at = resumed;
        } else {
            let value = if value.is_empty() { Cow::Borrowed(stretch) } else { Cow::Owned([&value, stretch].concat()) };
            return (value, text.get(close + 1..).unwrap_or_default());
        }
    }
}

/// Decodes what follows `U&`.
fn unicode(text: &[u8], dialect: Dialect) -> Vec<u8> {
    let (raw, clause) = unquote(text, text[0]);
    let chosen = tokens(clause, dialect).nth(1).and_then(|token| token.string(dialect)?.first().copied());
    let escape = chosen.unwrap_or(b'\\');
    let (mut value, mut rest) = (Decoded::default(), &*raw);
    while let Some(&first) = rest.first() {
        let used = match rest.get(1) {
            Some(&second) if first == escape && second == escape => 1 + value.copy(&rest[1..2]),
            Some(b'+') if first == escape => 2 + value.code_point(&rest[2..], 6),
            _ if first == escape => 1 + value.code_point(&rest[1..], 4),
            _ => value.character(rest, dialect),
        };
        rest = &rest[used..];
    }
    value.0
}

/// Decodes what follows the opening quote of a string in which backslashes escape.
fn unescape(mut rest: &[u8], dialect: Dialect) -> Vec<u8> {
    let mut value = Decoded::default();
    loop {
        let used = match rest {
            [b'\'', b'\'', ..] => 1 + value.copy(b"'"),
            [b'\'', ..] => continuation(rest, 1).unwrap_or(rest.len()),
            [b'\\', b'u', digits @ ..] => 2 + value.code_point(digits, 4),
            [b'\\', b'U', digits @ ..] => 2 + value.code_point(digits, 8),
            [b'\\', b'x', first, ..] if first.is_ascii_hexdigit() => 2 + value.byte(&rest[2..], 16, 2),
            [b'\\', b'0'..=b'7', ..] => 1 + value.byte(&rest[1..], 8, 3),
            [b'\\', b'b', ..] => 1 + value.copy(b"\x08"),
            [b'\\', b'f', ..] => 1 + value.copy(b"\x0c"),
            [b'\\', b'n', ..] => 1 + value.copy(b"\n"),
            [b'\\', b'r', ..] => 1 + value.copy(b"\r"),
            [b'\\', b't', ..] => 1 + value.copy(b"\t"),
            [b'\\', b'v', ..] => 1 + value.copy(b"\x0b"),
            [b'\\', _, ..] => 1 + value.character(&rest[1..], dialect),
            [] | [b'\\'] => return value.0,
            _ if dialect.multibyte.width(0x81) == 1 => {
                value.copy(&rest[..memchr2(b'\'', b'\\', rest).unwrap_or(rest.len())])
            }
            _ => value.character(rest, dialect),
        };
        rest = &rest[used..];
    }
}

/// A value under construction. Each method returns how many bytes of its input it used.
#[derive(Default)]
struct Decoded(Vec<u8>);

impl Decoded {
    fn copy(&mut self, bytes: &[u8]) -> usize {
        self.0.extend_from_slice(bytes);
        bytes.len()
    }

    fn character(&mut self, text: &[u8], dialect: Dialect) -> usize {
        self.copy(&text[..dialect.multibyte.width(text[0]).min(text.len())])
    }

    fn byte(&mut self, text: &[u8], radix: u32, max_digits: usize) -> usize {
        let (number, used) = digits(text, radix, max_digits);
        self.0.push(number as u8);
        used
    }

    fn code_point(&mut self, text: &[u8], len: usize) -> usize {
        let (mut number, used) = digits(text, 16, len);
        // The first half of a surrogate pair waits at the end of the value, in the form that UTF-8 would give it.
        if let (0xdc00..0xe000, &[.., 0xed, high @ 0xa0..0xb0, low]) = (number, self.0.as_slice()) {
            number = 0x10000 + (u32::from(high & 0x0f) << 16 | u32::from(low & 0x3f) << 10 | number & 0x3ff);
            self.0.truncate(self.0.len() - 3);
        }
        match char::from_u32(number) {
            Some(character) => self.copy(character.encode_utf8(&mut [0; 4]).as_bytes()),
            None => self.copy(&[0xed, 0x80 | (number >> 6 & 0x3f) as u8, 0x80 | (number & 0x3f) as u8]),
        };
        used
    }
}

fn digits(text: &[u8], radix: u32, max_digits: usize) -> (u32, usize) {
    let digits = text.iter().take(max_digits).map_while(|&byte| char::from(byte).to_digit(radix));
    digits.fold((0, 0), |(number, used), digit| (number * radix + digit, used + 1))
}
