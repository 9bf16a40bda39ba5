//! Cutting a client's bytes into messages, and dropping those that Postgres would ignore.

use super::{Analysis, Env, Session, Skip, Unsent};
use crate::sql::Effects;
use crate::wire::frontend::{self, Bind, Parse};
use crate::wire::{HEADER_LEN, Header, MAX_BODY_LEN, Malformed, PgError, SqlState, Tag, frames};

/// Postgres's `PQ_SMALL_MESSAGE_LIMIT`, less the length word.
const SMALL_BODY_LEN: usize = 10_000 - 4;

/// A Bind or copy data is passed on in pieces once this much of it has arrived. All else is read whole.
const STREAM_FROM: usize = 32 << 10;

/// A message, or the start of a long one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message<'a> {
    pub tag: Tag,
    pub frame: &'a [u8],
    /// How many of its bytes have yet to arrive.
    pub missing: usize,
}

impl<'a> Message<'a> {
    #[inline]
    pub fn read(input: &'a [u8]) -> Result<Option<Self>, PgError> {
        use frontend::*;
        let Some(header) = Header::peek(input)? else { return Ok(None) };
        let limit = match header.tag {
            QUERY | PARSE | BIND | FUNCTION_CALL | COPY_DATA => MAX_BODY_LEN,
            SYNC | EXECUTE | DESCRIBE | CLOSE | FLUSH | TERMINATE | COPY_DONE | COPY_FAIL => SMALL_BODY_LEN,
            tag => return Err(violation(format_args!("invalid frontend message type {tag:?}"))),
        };
        if header.body_len > limit {
            return Err(violation("invalid message length").detail(format_args!("The limit is {limit} bytes.")));
        }
        let missing = header.frame_len().saturating_sub(input.len());
        let is_usable = missing == 0 || (matches!(header.tag, BIND | COPY_DATA) && input.len() >= STREAM_FROM);
        Ok(is_usable.then(|| Self { tag: header.tag, frame: &input[..header.frame_len() - missing], missing }))
    }

    pub fn body(self) -> &'a [u8] {
        &self.frame[HEADER_LEN..]
    }

    /// The text of a Query.
    pub fn text(self) -> Result<&'a [u8], Malformed> {
        self.body().strip_suffix(&[0]).ok_or(Malformed)
    }

    pub fn is_long(self) -> bool {
        self.frame.len() >= STREAM_FROM
    }

    /// Whether its answer ends with a ReadyForQuery of its own.
    pub fn is_simple(self) -> bool {
        matches!(self.tag, frontend::QUERY | frontend::FUNCTION_CALL)
    }
}

pub(super) fn violation(message: impl std::fmt::Display) -> PgError {
    PgError::new(SqlState::PROTOCOL_VIOLATION, message)
}

impl From<Malformed> for PgError {
    fn from(malformed: Malformed) -> Self {
        violation(malformed)
    }
}

/// Whether these messages, the first of which starts `skip` bytes in, include a goodbye.
pub fn has_terminate(input: &[u8], skip: usize) -> bool {
    frames(input.get(skip..).unwrap_or_default()).any(|(tag, _)| tag == frontend::TERMINATE)
}

impl Session {
    /// The next message that means anything outside a `COPY`. `at` is moved to its start.
    #[inline]
    pub(super) fn next_message<'a>(
        &mut self,
        input: &'a [u8],
        at: &mut usize,
        env: &Env<'_>,
    ) -> Result<Option<Message<'a>>, PgError> {
        loop {
            let dropped = (self.dropping as usize).min(input.len() - *at);
            self.dropping -= dropped as u32;
            *at += dropped;
            let Some(message) = Message::read(&input[*at..])? else { return Ok(None) };
            match message.tag {
                frontend::SYNC | frontend::TERMINATE => return Ok(Some(message)),
                // Copy data that keeps coming after the copy has failed.
                frontend::COPY_DATA | frontend::COPY_DONE | frontend::COPY_FAIL => {}
                _ if self.skip == Skip::No => return Ok(Some(message)),
                _ => self.note_skipped(message, env),
            }
            self.drop_message(message, at);
        }
    }

    pub(super) fn drop_message(&mut self, message: Message<'_>, at: &mut usize) {
        self.head = None;
        self.dropping = message.missing as u32;
        *at += message.frame.len();
    }

    /// A `BEGIN` in a batch that pgpin refused leaves a failed transaction, so that what follows cannot autocommit.
    pub(super) fn note_skipped(&mut self, message: Message<'_>, env: &Env<'_>) {
        let Skip::AfterRefusal(parsed_begin) = self.skip else { return };
        let opens = |analysis: &Analysis| analysis.hints.effects.contains(Effects::OPENS);
        let text_opens = |text| opens(&Analysis::new(text, self.dialect, env.catalog));
        let begins = match message.tag {
            frontend::QUERY => message.text().is_ok_and(text_opens),
            frontend::BIND => {
                let prepared = Bind::read(message.body()).ok().and_then(|bind| self.statements.get(bind.statement));
                parsed_begin || prepared.is_some_and(|statement| opens(&statement.analysis))
            }
            frontend::PARSE => {
                let is_begin = Parse::read(message.body()).is_ok_and(|parse| text_opens(parse.text));
                self.skip = Skip::AfterRefusal(parsed_begin || is_begin);
                false
            }
            _ => false,
        };
        if begins {
            self.transaction = Unsent::Failed;
        }
    }

    /// A Query and an unnamed Parse destroy the unnamed statement even if they fail.
    pub(super) fn note_failed(&mut self, message: Message<'_>) {
        if message.tag == frontend::QUERY || (message.tag == frontend::PARSE && message.body().starts_with(&[0])) {
            self.statements.remove(b"");
        }
    }

    /// How many bytes of the input belong to a message that has been begun.
    pub fn carry_over(&self) -> usize {
        self.dropping as usize
    }
}
