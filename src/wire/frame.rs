//! The envelope of every message after startup: a tag, a length and a body.

use std::fmt;

/// The tag and the length word.
pub const HEADER_LEN: usize = 5;

/// The longest body that Postgres takes (`PQ_LARGE_MESSAGE_LIMIT`, less the length word).
pub const MAX_BODY_LEN: usize = 0x3fff_fffe - 4;

/// A message's type byte. Its meaning depends on the direction: see [`frontend`](super::frontend) and
/// [`backend`](super::backend).
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag(pub u8);

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "'{}'", self.0.escape_ascii())
    }
}

/// Bytes that are not the message that they claim to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid message format")]
pub struct Malformed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub tag: Tag,
    pub body_len: usize,
}

impl Header {
    /// The header at the start of `bytes`, once all of it has arrived.
    #[inline]
    pub fn peek(bytes: &[u8]) -> Result<Option<Self>, Malformed> {
        let Some(&[tag, a, b, c, d]) = bytes.first_chunk() else { return Ok(None) };
        match i32::from_be_bytes([a, b, c, d]) {
            len @ 4.. => Ok(Some(Self { tag: Tag(tag), body_len: len as usize - 4 })),
            _ => Err(Malformed),
        }
    }

    #[inline]
    pub fn frame_len(self) -> usize {
        HEADER_LEN + self.body_len
    }
}

/// The tags and bodies of the whole messages at the start of `bytes`.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (Tag, &[u8])> {
    std::iter::from_fn(move || {
        let header = Header::peek(bytes).ok()??;
        let (frame, rest) = bytes.split_at_checked(header.frame_len())?;
        bytes = rest;
        Some((header.tag, &frame[HEADER_LEN..]))
    })
}

/// The same, for bytes that must end with a whole message.
pub fn all_frames(bytes: &[u8]) -> Result<impl Iterator<Item = (Tag, &[u8])>, Malformed> {
    let len: usize = frames(bytes).map(|(_, body)| HEADER_LEN + body.len()).sum();
    (len == bytes.len()).then(|| frames(bytes)).ok_or(Malformed)
}

/// Appends one message, whose body `write` supplies.
#[inline]
pub fn put_frame(out: &mut Vec<u8>, tag: Tag, write: impl FnOnce(&mut Vec<u8>)) {
    let at = out.len() + 1;
    out.extend_from_slice(&[tag.0, 0, 0, 0, 0]);
    write(out);
    let len = (out.len() - at) as u32;
    out[at..at + 4].copy_from_slice(&len.to_be_bytes());
}

/// Appends a NUL-terminated string.
#[inline]
pub fn put_str(out: &mut Vec<u8>, text: &[u8]) {
    out.extend_from_slice(text);
    out.push(0);
}

/// Where the bytes for one peer go.
pub trait Sink {
    /// The bytes that wait to be sent, for messages that pgpin composes.
    fn buffer(&mut self) -> &mut Vec<u8>;

    /// Passes on bytes from the other peer. A socket may send them from where they are, without a copy.
    fn relay(&mut self, bytes: &[u8]) {
        self.buffer().extend_from_slice(bytes);
    }
}

impl Sink for Vec<u8> {
    fn buffer(&mut self) -> &mut Vec<u8> {
        self
    }
}

/// A bounded cursor over a message's body.
#[derive(Clone, Copy, Debug)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(Malformed)
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Result<i32, Malformed> {
        self.array().map(i32::from_be_bytes)
    }

    /// A NUL-terminated string, without the NUL.
    #[inline]
    pub fn str(&mut self) -> Result<&'a [u8], Malformed> {
        // Most names of statements and portals are empty.
        let len = if let [0, ..] = self.0 { 0 } else { memchr::memchr(0, self.0).ok_or(Malformed)? };
        Ok(&self.take(len + 1)?[..len])
    }

    /// A length-prefixed value; `None` is SQL's NULL.
    pub fn value(&mut self) -> Result<Option<&'a [u8]>, Malformed> {
        match self.i32()? {
            -1 => Ok(None),
            len => self.take(usize::try_from(len).map_err(|_| Malformed)?).map(Some),
        }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.take(N)?.try_into().map_err(|_| Malformed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_stop_at_a_partial_message() {
        let mut bytes = Vec::new();
        put_frame(&mut bytes, Tag(b'Q'), |body| put_str(body, b"one"));
        put_frame(&mut bytes, Tag(b'S'), |_| {});
        for cut in 0..=bytes.len() {
            let whole = usize::from(cut >= 9) + usize::from(cut >= 14);
            assert_eq!(frames(&bytes[..cut]).count(), whole, "cut at {cut}");
        }
        assert_eq!(frames(&bytes).next(), Some((Tag(b'Q'), &b"one\0"[..])));
    }

    #[test]
    fn impossible_lengths_are_malformed() {
        assert_eq!(Header::peek(b"Q\0\0\0\x03"), Err(Malformed));
        assert_eq!(Header::peek(b"Q\xff\xff\xff\xff"), Err(Malformed));
        assert_eq!(Fields(b"\xff\xff\xff\xfe").value(), Err(Malformed));
        assert_eq!(Fields(b"no end").str(), Err(Malformed));
    }
}
