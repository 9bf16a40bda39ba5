//! Where a text comes from, and so how its names are read.

use crate::sql::dialect::{Dialect, Multibyte};
use crate::sql::key::Key;
use crate::sql::lexer::{Quoting, Token, TokenKind};
use crate::sql::vocabulary::Language;

/// Stands in dynamic SQL where a value will be put in. It reads as a name, or as part of one, in every encoding.
pub(super) const HOLE: &[u8] = b"\xff\xff";

#[derive(Clone, Copy)]
pub(super) struct Context {
    pub dialect: Dialect,
    pub language: Language,
    /// Zero for the client's own text.
    pub nesting: u8,
    /// It is the client's own text or a function's own body, and not code that these run.
    pub is_outermost: bool,
    /// It is dynamic SQL with a [`HOLE`].
    pub has_holes: bool,
}

impl Context {
    pub fn of_text(dialect: Dialect) -> Self {
        Self { dialect, language: Language::Sql, nesting: 0, is_outermost: true, has_holes: false }
    }

    pub fn of_function(dialect: Dialect, language: Language) -> Self {
        Self { language, nesting: 1, ..Self::of_text(dialect) }
    }

    /// That of code which this text runs.
    pub fn inner(self, language: Language) -> Self {
        Self { language, nesting: self.nesting + 1, is_outermost: false, ..self }
    }

    #[inline]
    pub fn is_clients(&self) -> bool {
        self.nesting == 0
    }

    /// Whether Postgres may keep plans of this text from one call of a function to the next.
    #[inline]
    pub fn is_function_body(&self) -> bool {
        self.is_outermost && self.nesting > 0
    }

    #[inline]
    pub fn is_plpgsql(&self) -> bool {
        self.language == Language::Plpgsql
    }

    #[inline]
    pub fn key(&self, token: &Token<'_>) -> Key {
        let is_plain = !self.dialect.foreign_names && !self.has_holes;
        match token.kind {
            TokenKind::Word if is_plain => Key::of(token.text),
            TokenKind::Word => self.key_of_name(token.text),
            TokenKind::Quoted if token.text.iter().filter(|&&byte| byte == b'"').count() == 2 => {
                self.key_of_name(&token.text[1..token.text.len() - 1])
            }
            _ => self.key_of_name(&token.name(self.dialect).unwrap_or_default()),
        }
    }

    pub fn key_of_name(&self, name: &[u8]) -> Key {
        if self.has_holes && name.contains(&HOLE[0]) {
            Key::ANY
        } else if self.dialect.foreign_names {
            Key::in_any_encoding(name)
        } else {
            Key::of(name)
        }
    }

    /// The value of a string that holds code, unless escapes have mixed another encoding into it.
    pub fn code(&self, token: &Token<'_>) -> Option<Vec<u8>> {
        let code = token.string(self.dialect)?;
        let has_escapes = matches!(token.kind, TokenKind::String(Quoting::Escaped | Quoting::Unicode));
        (self.dialect.multibyte == Multibyte::Safe || !has_escapes || code.is_ascii()).then(|| code.into_owned())
    }
}
