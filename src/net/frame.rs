//! Reads whole messages, for the conversations that pgpin holds itself.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::wire::{HEADER_LEN, Header, Tag};

const SMALLEST_READ: usize = 1024;
const LARGEST_READ: usize = 64 * 1024;

/// The next message's tag and body. What arrives behind it stays in `buffer`. A body longer than `limit` is an
/// `InvalidData` error, and the end of the stream is `UnexpectedEof`. Cancel-safe.
pub async fn read_frame(
    stream: &mut (impl AsyncRead + Unpin),
    buffer: &mut BytesMut,
    limit: usize,
) -> io::Result<(Tag, Bytes)> {
    let mut size = SMALLEST_READ;
    loop {
        if let Some(header) = Header::peek(buffer).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))? {
            if header.body_len > limit {
                let message = format!("a message of {} bytes is over the limit of {limit}", header.body_len);
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            }
            if buffer.len() >= header.frame_len() {
                buffer.advance(HEADER_LEN);
                return Ok((header.tag, buffer.split_to(header.body_len).freeze()));
            }
        }
        // Memory follows what has arrived, not what the peer has announced.
        size = size.max(buffer.len()).min(LARGEST_READ);
        buffer.reserve(size);
        if stream.read_buf(&mut (&mut *buffer).limit(LARGEST_READ)).await? == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn messages_are_whole_and_bounded() {
        let (mut input, mut buffer) = (&b"Q\0\0\0\x06hiS\0\0\0\x04D\0\0\0\x07"[..], BytesMut::new());
        assert_eq!(read_frame(&mut input, &mut buffer, 2).await.unwrap(), (Tag(b'Q'), "hi".into()));
        assert_eq!(read_frame(&mut input, &mut buffer, 2).await.unwrap(), (Tag(b'S'), "".into()));
        assert_eq!(read_frame(&mut input, &mut buffer, 2).await.unwrap_err().kind(), io::ErrorKind::InvalidData);
        assert_eq!(read_frame(&mut input, &mut buffer, 3).await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
