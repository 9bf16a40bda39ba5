//! ErrorResponse and NoticeResponse: Postgres's own, kept whole, and those that pgpin makes up.

use std::borrow::Cow;
use std::fmt;

use super::{Fields, backend, put_frame, put_str};

/// A five-character error code from Postgres's `errcodes.txt`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SqlState(pub [u8; 5]);

impl SqlState {
    pub const WARNING: Self = Self(*b"01000");
    pub const UNABLE_TO_CONNECT: Self = Self(*b"08001");
    pub const CONNECTION_REJECTED: Self = Self(*b"08004");
    pub const CONNECTION_FAILURE: Self = Self(*b"08006");
    pub const RESOLUTION_UNKNOWN: Self = Self(*b"08007");
    pub const PROTOCOL_VIOLATION: Self = Self(*b"08P01");
    pub const FEATURE_NOT_SUPPORTED: Self = Self(*b"0A000");
    pub const INVALID_PARAMETER_VALUE: Self = Self(*b"22023");
    pub const READ_ONLY_TRANSACTION: Self = Self(*b"25006");
    pub const IN_FAILED_TRANSACTION: Self = Self(*b"25P02");
    pub const IDLE_IN_TRANSACTION_TIMEOUT: Self = Self(*b"25P03");
    pub const TRANSACTION_TIMEOUT: Self = Self(*b"25P04");
    pub const INVALID_STATEMENT_NAME: Self = Self(*b"26000");
    pub const INVALID_AUTHORIZATION: Self = Self(*b"28000");
    pub const INVALID_PASSWORD: Self = Self(*b"28P01");
    pub const INVALID_CURSOR_NAME: Self = Self(*b"34000");
    pub const UNKNOWN_DATABASE: Self = Self(*b"3D000");
    pub const TRANSACTION_ROLLBACK: Self = Self(*b"40000");
    pub const SERIALIZATION_FAILURE: Self = Self(*b"40001");
    pub const INSUFFICIENT_PRIVILEGE: Self = Self(*b"42501");
    pub const SYNTAX_ERROR: Self = Self(*b"42601");
    pub const UNDEFINED_OBJECT: Self = Self(*b"42704");
    pub const DUPLICATE_STATEMENT: Self = Self(*b"42P05");
    pub const INSUFFICIENT_RESOURCES: Self = Self(*b"53000");
    pub const TOO_MANY_CONNECTIONS: Self = Self(*b"53300");
    pub const CONFIGURATION_LIMIT_EXCEEDED: Self = Self(*b"53400");
    pub const PROGRAM_LIMIT_EXCEEDED: Self = Self(*b"54000");
    pub const OBJECT_IN_USE: Self = Self(*b"55006");
    pub const LOCK_NOT_AVAILABLE: Self = Self(*b"55P03");
    pub const OPERATOR_INTERVENTION: Self = Self(*b"57000");
    pub const QUERY_CANCELED: Self = Self(*b"57014");
    pub const ADMIN_SHUTDOWN: Self = Self(*b"57P01");
    pub const CANNOT_CONNECT_NOW: Self = Self(*b"57P03");
    pub const IDLE_SESSION_TIMEOUT: Self = Self(*b"57P05");
    pub const CONFIG_FILE_ERROR: Self = Self(*b"F0000");
    pub const INTERNAL_ERROR: Self = Self(*b"XX000");
}

impl fmt::Display for SqlState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.escape_ascii())
    }
}

impl fmt::Debug for SqlState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Notice,
    Warning,
    Error,
    Fatal,
}

/// The fields of an error or a notice, as they are on the wire.
#[derive(Clone, PartialEq, Eq)]
pub struct PgError(Vec<u8>);

impl PgError {
    /// One of pgpin's own: the message gets the prefix `pgpin: `. Put the facts in [`detail`](Self::detail) and the
    /// cure in [`hint`](Self::hint).
    pub fn new(code: SqlState, message: impl fmt::Display) -> Self {
        Self::verbatim(code, format_args!("pgpin: {message}"))
    }

    /// With no prefix, for where drivers expect the words that Postgres uses.
    pub fn verbatim(code: SqlState, message: impl fmt::Display) -> Self {
        Self(b"SERROR\0VERROR\0".to_vec()).with(b'C', code).with(b'M', message)
    }

    /// From the body of an ErrorResponse or a NoticeResponse.
    pub fn read(body: &[u8]) -> Self {
        Self(body.strip_suffix(&[0]).unwrap_or(body).to_vec())
    }

    pub fn detail(self, detail: impl fmt::Display) -> Self {
        self.with(b'D', detail)
    }

    pub fn hint(self, hint: impl fmt::Display) -> Self {
        self.with(b'H', hint)
    }

    /// Adds a field, by its type byte.
    pub fn with(mut self, kind: u8, value: impl fmt::Display) -> Self {
        self.0.push(kind);
        self.0.extend(value.to_string().bytes().filter(|&byte| byte != 0));
        self.0.push(0);
        self
    }

    /// The same, with another primary message.
    pub fn with_message(&self, message: &[u8]) -> Self {
        self.replacing(b'M', message)
    }

    pub fn replacing(&self, wanted: u8, new: &[u8]) -> Self {
        let mut bytes = Vec::new();
        for (kind, value) in self.fields() {
            bytes.push(kind);
            put_str(&mut bytes, if kind == wanted { new } else { value });
        }
        Self(bytes)
    }

    pub fn code(&self) -> SqlState {
        self.field(b'C').and_then(|code| code.try_into().ok()).map_or(SqlState::INTERNAL_ERROR, SqlState)
    }

    pub fn message(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.field(b'M').unwrap_or_default())
    }

    /// Whether the server closes the connection after it.
    pub fn is_fatal(&self) -> bool {
        matches!(self.field(b'V').or_else(|| self.field(b'S')), Some(b"FATAL" | b"PANIC"))
    }

    pub fn field(&self, kind: u8) -> Option<&[u8]> {
        self.fields().find_map(|(found, value)| (found == kind).then_some(value))
    }

    /// Appends it as an ErrorResponse or a NoticeResponse of that severity.
    pub fn put(&self, out: &mut Vec<u8>, severity: Severity) {
        let (tag, word) = match severity {
            Severity::Notice => (backend::NOTICE, "NOTICE"),
            Severity::Warning => (backend::NOTICE, "WARNING"),
            Severity::Error => (backend::ERROR, "ERROR"),
            Severity::Fatal => (backend::ERROR, "FATAL"),
        };
        put_frame(out, tag, |body| {
            let rest = self.fields().filter(|(kind, _)| !matches!(kind, b'S' | b'V'));
            for (kind, value) in [(b'S', word.as_bytes()), (b'V', word.as_bytes())].into_iter().chain(rest) {
                body.push(kind);
                put_str(body, value);
            }
            body.push(0);
        });
    }

    /// Appends it as an ErrorResponse, byte for byte.
    pub fn put_as_is(&self, out: &mut Vec<u8>) {
        put_frame(out, backend::ERROR, |body| put_str(body, &self.0));
    }

    fn fields(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let mut fields = Fields(&self.0);
        std::iter::from_fn(move || Some((fields.u8().ok()?, fields.str().ok()?)))
    }
}

impl fmt::Display for PgError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = self.message();
        f.write_str(message.strip_prefix("pgpin: ").unwrap_or(&message))
    }
}

impl fmt::Debug for PgError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.code(), self.message())
    }
}

impl std::error::Error for PgError {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::frames;

    #[test]
    fn text_cannot_add_fields() {
        let mut bytes = Vec::new();
        PgError::new(SqlState::SYNTAX_ERROR, "a\0Hb").detail("d").put(&mut bytes, Severity::Fatal);
        let error = PgError::read(frames(&bytes).next().unwrap().1);
        assert!(error.is_fatal());
        assert_eq!((error.code(), &*error.message()), (SqlState::SYNTAX_ERROR, "pgpin: aHb"));
        assert_eq!((error.field(b'D'), error.field(b'H')), (Some(&b"d"[..]), None));
    }
}
