//! The result of one of pgpin's own queries, in text.

use std::borrow::Cow;
use std::str::FromStr;

use bytes::Bytes;

use crate::wire::{PgError, SqlState, backend};

/// The bodies of well-formed DataRows.
#[derive(Clone, Default)]
pub struct Rows(pub(super) Vec<Bytes>);

impl Rows {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Row<'_>> + ExactSizeIterator {
        self.0.iter().map(|body| Row(backend::read_row(body).unwrap_or_default()))
    }

    pub fn first(&self) -> Option<Row<'_>> {
        self.iter().next()
    }

    /// The last row, of a query that always has one.
    pub fn one(&self) -> Result<Row<'_>, PgError> {
        self.iter().next_back().ok_or_else(|| unexpected("no row"))
    }
}

/// Columns count from zero. One past the end reads as NULL.
pub struct Row<'a>(Vec<Option<&'a [u8]>>);

impl<'a> Row<'a> {
    pub fn width(&self) -> usize {
        self.0.len()
    }

    /// UTF-8, unless the database's encoding is `SQL_ASCII`.
    pub fn bytes(&self, column: usize) -> Option<&'a [u8]> {
        *self.0.get(column)?
    }

    pub fn get(&self, column: usize) -> Option<Cow<'a, str>> {
        self.bytes(column).map(String::from_utf8_lossy)
    }

    /// Empty for NULL.
    pub fn text(&self, column: usize) -> Cow<'a, str> {
        self.get(column).unwrap_or_default()
    }

    pub fn is_true(&self, column: usize) -> bool {
        matches!(self.bytes(column), Some(b"t" | b"on"))
    }

    /// NULL is an error.
    pub fn parse<T: FromStr>(&self, column: usize) -> Result<T, PgError> {
        self.parse_optional(column)?.ok_or_else(|| unexpected(&format!("NULL in column {}", column + 1)))
    }

    pub fn parse_optional<T: FromStr>(&self, column: usize) -> Result<Option<T>, PgError> {
        let value = self.get(column).map(|text| text.parse()).transpose();
        value.map_err(|_| unexpected(&format!("an unreadable value in column {}", column + 1)))
    }
}

fn unexpected(what: &str) -> PgError {
    PgError::new(SqlState::INTERNAL_ERROR, format_args!("the server answered one of pgpin's queries with {what}"))
}

/// The text of an array whose elements need no escaping, such as numbers or hex digits.
pub(super) fn array<T: std::fmt::Display>(elements: impl IntoIterator<Item = T>) -> String {
    format!("{{{}}}", elements.into_iter().map(|element| format!("\"{element}\"")).collect::<Vec<_>>().join(","))
}
