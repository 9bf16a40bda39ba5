//! Cutting a client's bytes into messages, and recognising the usual runs of them.

use crate::wire::frontend::{self, Bind, Parse, Target};
use crate::wire::{HEADER_LEN, Header, MAX_BODY_LEN, Malformed, PgError, SqlState, Tag, frames};

/// Postgres's `PQ_SMALL_MESSAGE_LIMIT`, less the length word.
const SMALL_BODY_LEN: usize = 10_000 - 4;

/// A Bind or copy data is passed on in pieces once this much of it has arrived. All else is read whole.
pub(super) const STREAM_FROM: usize = 32 << 10;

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

/// The Bind of a statement that has just been parsed, if it is next, or next but for a Describe.
pub(super) fn bind_of<'a>(parse: Parse<'_>, following: &'a [u8]) -> Option<Bind<'a>> {
    let (tag, body) = frames(following).find(|&(tag, _)| tag != frontend::DESCRIBE)?;
    Bind::read(body).ok().filter(|bind| tag == frontend::BIND && bind.statement == parse.name)
}

/// The length of the first request, if it is a Query, or one run of the unnamed portal and a Sync, and is not long.
pub fn ride_len(input: &[u8]) -> Option<u32> {
    let mut len = 0;
    let mut last = None;
    for (tag, body) in frames(input) {
        len += 5 + body.len();
        match (last, tag, body) {
            _ if len >= STREAM_FROM => return None,
            (None, frontend::QUERY, _) | (Some(frontend::EXECUTE | frontend::CLOSE), frontend::SYNC, _) => {
                return Some(len as u32);
            }
            (None, frontend::PARSE, [0, ..])
            | (None | Some(frontend::PARSE), frontend::BIND, [0, ..])
            | (Some(frontend::BIND), frontend::DESCRIBE, b"P\0")
            | (Some(frontend::EXECUTE), frontend::CLOSE, b"P\0")
            | (Some(frontend::BIND | frontend::DESCRIBE), frontend::EXECUTE, [0, _, _, _, _]) => last = Some(tag),
            _ => return None,
        }
    }
    None
}

/// Whether the messages after a Bind just run it and end the batch.
pub(super) fn ends_with_this_statement(following: &[u8]) -> bool {
    let mut tags = frames(following).map(|(tag, _)| tag).skip_while(|&tag| tag == frontend::DESCRIBE);
    (tags.next(), tags.next()) == (Some(frontend::EXECUTE), Some(frontend::SYNC))
}

/// The Describe, among the messages after an unnamed Parse, by which the client asks for its columns, as drivers do.
pub(super) fn describes_next(following: &[u8]) -> Option<Target<'static>> {
    let mut messages = frames(following);
    let (mut next, mut is_bound) = (messages.next()?, false);
    if let (frontend::BIND, [0, 0, ..]) = next {
        (next, is_bound) = (messages.next()?, true);
    }
    match next {
        (frontend::DESCRIBE, b"S\0") => Some(Target::Statement(b"")),
        (frontend::DESCRIBE, b"P\0") if is_bound => Some(Target::Portal(b"")),
        _ => None,
    }
}

/// Whether a text is valid in every encoding.
pub(super) fn is_plain_text(text: &[u8]) -> bool {
    text.is_ascii() && !text.contains(&0)
}
