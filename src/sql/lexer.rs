//! Splits text into tokens where Postgres's scanner (src/backend/parser/scan.l) does, and never fails: what
//! Postgres would refuse, it never runs.

use std::ops::Range;

use memchr::{memchr, memchr2, memmem};

use crate::sql::dialect::{Dialect, Multibyte};

/// The tokens of `text`, without blanks and comments.
pub fn tokens(text: &[u8], dialect: Dialect) -> Tokens<'_> {
    Tokens { text, at: 0, dialect }
}

#[derive(Clone, Debug)]
pub struct Tokens<'a> {
    pub(super) text: &'a [u8],
    pub(super) at: usize,
    pub(super) dialect: Dialect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token<'a> {
    pub kind: TokenKind,
    /// As written, with any prefix and quotes.
    pub text: &'a [u8],
    pub start: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// A keyword, or a name without quotes.
    Word,
    /// `"name"`
    Quoted,
    /// `U&"name"`, with its `UESCAPE` clause.
    UnicodeQuoted,
    String(Quoting),
    Number,
    /// `$1`
    Param,
    Operator,
    /// `::`
    Cast,
    /// One of `( ) [ ] , ; . :`, or a byte that has no place in SQL.
    Punct(u8),
    /// A quote or a comment that the text does not close.
    Unterminated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quoting {
    Standard,
    /// `E'...'`, or any plain string while `standard_conforming_strings` is off.
    Escaped,
    /// `U&'...'`, with its `UESCAPE` clause.
    Unicode,
    /// `B'...'` or `X'...'`
    Bits,
    Dollar,
}

impl Token<'_> {
    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    pub fn span(&self) -> Range<usize> {
        self.start..self.end()
    }

    /// Whether this is the unquoted `word`, in any case.
    #[inline]
    pub fn is(&self, word: &str) -> bool {
        self.kind == TokenKind::Word && self.text.eq_ignore_ascii_case(word.as_bytes())
    }

    #[inline]
    pub fn is_punct(&self, byte: u8) -> bool {
        self.kind == TokenKind::Punct(byte)
    }

    #[inline]
    pub fn is_name(&self) -> bool {
        matches!(self.kind, TokenKind::Word | TokenKind::Quoted | TokenKind::UnicodeQuoted)
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    #[inline]
    fn next(&mut self) -> Option<Token<'a>> {
        loop {
            let start = self.at;
            let first = *self.text.get(start)?;
            let class = CLASSES[usize::from(first)];
            let scanned = if class & SPACE != 0 {
                self.at += 1;
                continue;
            } else if class & LETTER != 0 {
                self.word(start)
            } else if class & DIGIT != 0 {
                Some((TokenKind::Number, self.number(start)))
            } else if class & PUNCT != 0 {
                Some((TokenKind::Punct(first), start + 1))
            } else {
                match (first, self.byte(start + 1)) {
                    (b'-', b'-') => {
                        self.at = line_end(self.text, start);
                        continue;
                    }
                    (b'/', b'*') => match self.comment_end(start) {
                        Some(end) => {
                            self.at = end;
                            continue;
                        }
                        None => None,
                    },
                    _ => self.symbol(start),
                }
            };
            let (kind, end) = scanned.unwrap_or((TokenKind::Unterminated, self.text.len()));
            self.at = end;
            return Some(Token { kind, text: &self.text[start..end], start });
        }
    }
}

/// A token's kind and end, or `None` if it has no end.
type Scanned = Option<(TokenKind, usize)>;

impl Tokens<'_> {
    #[inline]
    fn byte(&self, at: usize) -> u8 {
        self.text.get(at).copied().unwrap_or(0)
    }

    #[inline]
    fn skip(&self, mut at: usize, classes: u8) -> usize {
        while at < self.text.len() && CLASSES[usize::from(self.text[at])] & classes != 0 {
            at += 1;
        }
        at
    }

    #[inline]
    fn skip_letters(&self, mut at: usize, classes: u8) -> usize {
        if self.dialect.multibyte == Multibyte::Safe {
            return self.skip(at, classes);
        }
        while CLASSES[usize::from(self.byte(at))] & classes != 0 {
            at += self.dialect.multibyte.width(self.text[at]);
        }
        at.min(self.text.len())
    }

    #[inline]
    fn word(&self, start: usize) -> Scanned {
        let end = self.skip_letters(start, LETTER | DIGIT | DOLLAR);
        if end == start + 1 { self.prefixed(start) } else { Some((TokenKind::Word, end)) }
    }

    /// A word of one letter, which may be the prefix of a quote.
    fn prefixed(&self, start: usize) -> Scanned {
        match (self.text[start].to_ascii_lowercase(), self.byte(start + 1), self.byte(start + 2)) {
            (b'e', b'\'', _) => self.string(start + 1, Quoting::Escaped),
            (b'b' | b'x', b'\'', _) => self.string(start + 1, Quoting::Bits),
            (b'u', b'&', b'\'') => {
                self.string(start + 2, Quoting::Unicode).map(|(kind, end)| (kind, self.uescape(end)))
            }
            (b'u', b'&', b'"') => self.quoted_end(start + 2).map(|end| (TokenKind::UnicodeQuoted, self.uescape(end))),
            _ => Some((TokenKind::Word, start + 1)),
        }
    }

    /// The end of the `UESCAPE 'x'` that follows `end`, or `end`.
    fn uescape(&self, end: usize) -> usize {
        let keyword = self.skip_blanks(end);
        let after = self.skip_letters(keyword, LETTER | DIGIT | DOLLAR);
        if !self.text[keyword..after].eq_ignore_ascii_case(b"uescape") {
            return end;
        }
        let at = self.skip_blanks(after);
        let scanned = match (self.byte(at), self.byte(at + 1)) {
            (b'\'' | b'$', _) => self.symbol(at),
            (b'e' | b'E', b'\'') => self.string(at + 1, Quoting::Escaped),
            _ => None,
        };
        match scanned {
            Some((TokenKind::String(_), end)) => end,
            _ => end,
        }
    }

    fn skip_blanks(&self, mut at: usize) -> usize {
        loop {
            at = self.skip(at, SPACE);
            at = match (self.byte(at), self.byte(at + 1)) {
                (b'-', b'-') => line_end(self.text, at),
                (b'/', b'*') => self.comment_end(at).unwrap_or(self.text.len()),
                _ => return at,
            };
        }
    }

    /// Letters that follow a number are a token of their own up to Postgres 14 and an error since, so it is safe to
    /// read them as a word. That splits `0x1F` in two, of which the second half names nothing.
    #[inline]
    fn number(&self, start: usize) -> usize {
        let mut at = self.digits(start);
        if self.byte(at) == b'.' && self.byte(at + 1) != b'.' {
            at = self.digits(at + 1);
        }
        if self.byte(at) | 0x20 == b'e' {
            let digits = at + 1 + usize::from(matches!(self.byte(at + 1), b'+' | b'-'));
            if self.byte(digits).is_ascii_digit() {
                return self.digits(digits);
            }
        }
        at
    }

    /// With the underscores of Postgres 16, unless older versions would read a longer word from the first of them.
    #[inline]
    fn digits(&self, start: usize) -> usize {
        let plain = self.skip(start, DIGIT);
        let mut at = plain;
        while at > start && self.byte(at) == b'_' && self.byte(at + 1).is_ascii_digit() {
            at = self.skip(at + 1, DIGIT);
        }
        if CLASSES[usize::from(self.byte(at))] & (LETTER | DOLLAR) == 0 { at } else { plain }
    }

    fn symbol(&self, start: usize) -> Scanned {
        let (first, second) = (self.text[start], self.byte(start + 1));
        match first {
            b'\'' => self.string(start, if self.dialect.backslashes { Quoting::Escaped } else { Quoting::Standard }),
            b'"' => self.quoted_end(start).map(|end| (TokenKind::Quoted, end)),
            b'$' if second.is_ascii_digit() => Some((TokenKind::Param, self.skip(start + 1, DIGIT))),
            b'$' => self.dollar(start),
            b'.' if second.is_ascii_digit() => Some((TokenKind::Number, self.number(start))),
            b'.' if second == b'.' => Some((TokenKind::Operator, start + 2)),
            b':' if second == b':' => Some((TokenKind::Cast, start + 2)),
            b':' if second == b'=' => Some((TokenKind::Operator, start + 2)),
            _ if CLASSES[usize::from(first)] & SYMBOL != 0 => Some((TokenKind::Operator, self.operator(start))),
            _ => Some((TokenKind::Punct(first), start + 1)),
        }
    }

    fn operator(&self, start: usize) -> usize {
        let (mut at, mut end, mut is_standard) = (start, start + 1, true);
        // No operator has a name this long, and the bound keeps a run of signs from being scanned over and over.
        while at - start <= MAX_NAME_LEN && CLASSES[usize::from(self.byte(at))] & SYMBOL != 0 {
            let byte = self.text[at];
            if matches!((byte, self.byte(at + 1)), (b'-', b'-') | (b'/', b'*')) {
                break;
            }
            is_standard &= b"+-*/<>=".contains(&byte);
            at += 1;
            // An operator made of SQL's own symbols does not end in a sign: `a=-1` is `a = -1`.
            if !is_standard || !matches!(byte, b'+' | b'-') {
                end = at;
            }
        }
        end
    }

    fn string(&self, quote: usize, quoting: Quoting) -> Scanned {
        let mut at = quote + 1;
        loop {
            at = self.quote_end(at, quoting)?;
            match continuation(self.text, at) {
                Some(resumed) => at = resumed,
                None => return Some((TokenKind::String(quoting), at)),
            }
        }
    }

    /// The place after the quote that closes the stretch of a string that begins at `at`.
    fn quote_end(&self, mut at: usize, quoting: Quoting) -> Option<usize> {
        loop {
            let rest = self.text.get(at..)?;
            at += match (quoting, self.dialect.multibyte) {
                // No encoding hides a quote inside a character, but several hide a backslash.
                (Quoting::Escaped, Multibyte::Safe) => memchr2(b'\'', b'\\', rest)?,
                (Quoting::Escaped, _) => rest.iter().position(|&byte| matches!(byte, b'\'' | b'\\' | 0x80..))?,
                _ => memchr(b'\'', rest)?,
            };
            at += match self.text[at] {
                b'\'' if quoting == Quoting::Bits || self.byte(at + 1) != b'\'' => return Some(at + 1),
                b'\'' => 2,
                b'\\' => 1 + self.dialect.multibyte.width(self.byte(at + 1)),
                first => self.dialect.multibyte.width(first),
            };
        }
    }

    fn quoted_end(&self, quote: usize) -> Option<usize> {
        let mut at = quote + 1;
        loop {
            at += memchr(b'"', &self.text[at..])? + 1;
            if self.byte(at) != b'"' {
                return Some(at);
            }
            at += 1;
        }
    }

    fn dollar(&self, start: usize) -> Scanned {
        let close = self.skip_letters(start + 1, LETTER | DIGIT);
        if self.byte(close) != b'$' {
            return Some((TokenKind::Punct(b'$'), start + 1));
        }
        let (tag, body) = self.text[start..].split_at(close + 1 - start);
        Some((TokenKind::String(Quoting::Dollar), close + 1 + memmem::find(body, tag)? + tag.len()))
    }

    fn comment_end(&self, start: usize) -> Option<usize> {
        let (mut at, mut depth) = (start + 2, 1_usize);
        while depth > 0 {
            at += memchr2(b'*', b'/', &self.text[at..])?;
            match (self.text[at], self.byte(at + 1)) {
                (b'*', b'/') => (at, depth) = (at + 2, depth - 1),
                (b'/', b'*') => (at, depth) = (at + 2, depth + 1),
                _ => at += 1,
            }
        }
        Some(at)
    }
}

/// Postgres cuts longer names to this many bytes.
pub(super) const MAX_NAME_LEN: usize = 63;

/// Where a string that was closed just before `at` goes on: quotes with only blanks and a line break between them
/// make one string.
pub(super) fn continuation(text: &[u8], mut at: usize) -> Option<usize> {
    let mut has_break = false;
    loop {
        match *text.get(at)? {
            b'\'' if has_break => return Some(at + 1),
            b'-' if text.get(at + 1) == Some(&b'-') => at = line_end(text, at),
            byte if CLASSES[usize::from(byte)] & SPACE != 0 => {
                has_break |= matches!(byte, b'\n' | b'\r');
                at += 1;
            }
            _ => return None,
        }
    }
}

/// Whether a byte can be part of a word, in code of any language.
pub(super) fn is_letter(byte: &u8) -> bool {
    CLASSES[usize::from(*byte)] & (LETTER | DIGIT) != 0
}

fn line_end(text: &[u8], at: usize) -> usize {
    memchr2(b'\n', b'\r', &text[at..]).map_or(text.len(), |offset| at + offset)
}

const SPACE: u8 = 1;
const LETTER: u8 = 2;
const DIGIT: u8 = 4;
const DOLLAR: u8 = 8;
const SYMBOL: u8 = 16;
const PUNCT: u8 = 32;

const CLASSES: [u8; 256] = {
    let mut classes = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        classes[byte] = match byte as u8 {
            b' ' | b'\t' | b'\n' | b'\r' | 0x0b | 0x0c => SPACE,
            b'a'..=b'z' | b'A'..=b'Z' | b'_' | 0x80.. => LETTER,
            b'0'..=b'9' => DIGIT,
            b'$' => DOLLAR,
            b'~' | b'!' | b'@' | b'#' | b'^' | b'&' | b'|' | b'`' | b'?' => SYMBOL,
            b'+' | b'-' | b'*' | b'/' | b'%' | b'<' | b'>' | b'=' => SYMBOL,
            b'(' | b')' | b'[' | b']' | b',' | b';' => PUNCT,
            _ => 0,
        };
        byte += 1;
    }
    classes
};
