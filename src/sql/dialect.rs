//! The settings that change how Postgres splits a text into tokens.

/// How a session's statements are to be read. The default is UTF-8 on both sides, with standard strings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dialect {
    pub(super) multibyte: Multibyte,
    /// Names outside ASCII may be spelled with other bytes here than in the catalog snapshot, or folded by locale.
    pub(super) foreign_names: bool,
    /// `standard_conforming_strings` is off.
    pub(super) backslashes: bool,
}

impl Dialect {
    /// Takes the encodings' names as ParameterStatus reports them.
    pub fn new(client_encoding: &[u8], server_encoding: &[u8], standard_conforming_strings: bool) -> Self {
        let multibyte = match client_encoding {
            b"SJIS" => Multibyte::ShiftJis,
            b"SHIFT_JIS_2004" => Multibyte::ShiftJis2004,
            b"BIG5" | b"GBK" | b"UHC" | b"GB18030" => Multibyte::Pairs,
            _ => Multibyte::Safe,
        };
        let is_utf8 = |name: &[u8]| matches!(name, b"UTF8" | b"UNICODE");
        let foreign_names =
            !(is_utf8(server_encoding) && (is_utf8(client_encoding) || client_encoding == b"SQL_ASCII"));
        Self { multibyte, foreign_names, backslashes: !standard_conforming_strings }
    }

    /// The length of `text` in the characters that a position in an error counts; too high in the EUC encodings.
    pub fn characters(self, text: &[u8]) -> usize {
        if !self.foreign_names {
            return text.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        }
        let next = |&at: &usize| Some(at + self.multibyte.width(*text.get(at)?));
        std::iter::successors(Some(0), next).count() - 1
    }
}

/// Whether the later bytes of a character can look like ASCII. Postgres converts such text before it scans it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Multibyte {
    #[default]
    Safe,
    /// Every byte outside ASCII starts a pair. The four-byte characters of GB18030 read as two pairs.
    Pairs,
    /// The same, except for the one-byte katakana.
    ShiftJis,
    /// The same, and some pairs are converted to ASCII.
    ShiftJis2004,
}

impl Multibyte {
    /// Whether conversion turns a character of `text` into a backslash or a tilde, which the lexer cannot follow.
    pub(super) fn converts_to_ascii(self, text: &[u8]) -> bool {
        self == Self::ShiftJis2004 && text.windows(2).any(|pair| matches!(pair, [0x81, 0x5f | 0xb0]))
    }

    /// The length of the character that starts with `first`, as far as scanning needs to know.
    #[inline]
    pub(super) fn width(self, first: u8) -> usize {
        match (self, first) {
            (Self::Safe, _) | (_, ..0x80) | (Self::ShiftJis | Self::ShiftJis2004, 0xa1..=0xdf) => 1,
            _ => 2,
        }
    }
}
