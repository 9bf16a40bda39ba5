//! Drives a rustls connection over a socket.
//!
//! rustls asks its socket for 4 KiB at a time. Here one large read goes into the caller's buffer instead, and is
//! decrypted back into the same buffer, so a big result costs few system calls and an idle stream keeps nothing big.

use std::io::{self, IoSlice, Read, Write};
use std::task::{Context, Poll, ready};

use rustls::Connection;
use tokio::io::ReadBuf;

use super::socket::Socket;

/// The most that one write encrypts, and so the most that a stream keeps for a peer that has stopped reading.
const WRITE_LIMIT: usize = 256 * 1024;

pub(super) struct Tls {
    pub connection: Connection,
    /// The end of the stream, or its failure, held back behind the bytes that came before it.
    ended: Option<io::Result<()>>,
}

impl Tls {
    /// `received` is what has already been read from the socket.
    pub async fn handshake(mut connection: Connection, socket: &mut Socket, mut received: &[u8]) -> io::Result<Self> {
        connection.set_buffer_limit(Some(WRITE_LIMIT));
        let mut tls = Self { connection, ended: None };
        std::future::poll_fn(|cx| {
            loop {
                ready!(tls.poll_flush(socket, cx))?;
                let read = match received {
                    [] if !tls.connection.is_handshaking() => return Poll::Ready(Ok(())),
                    [] => ready!(pending_if_blocked(tls.connection.read_tls(&mut Polled(socket, cx)))),
                    _ => tls.connection.read_tls(&mut received),
                };
                if read? == 0 {
                    return Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")));
                }
                tls.process(socket, cx)?;
            }
        })
        .await?;
        Ok(tls)
    }

    /// An end with no `close_notify` counts as a plain end: Postgres's messages carry their own lengths.
    pub fn poll_read(&mut self, socket: &mut Socket, cx: &mut Context<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        loop {
            if let len @ 1.. = self.take_plaintext(buf) {
                return Poll::Ready(Ok(len));
            }
            if let Some(ended) = &mut self.ended {
                return Poll::Ready(std::mem::replace(ended, Ok(())).map(|()| 0));
            }
            let mut ciphertext = ReadBuf::new(buf);
            if socket.poll_read(cx, &mut ciphertext)?.is_pending() {
                // An attempt to read is what makes rustls give back the room that a large record took.
                let _ = self.connection.read_tls(&mut Blocked);
                return Poll::Pending;
            }
            let received = ciphertext.filled().len();
            if received == 0 {
                return Poll::Ready(Ok(0));
            }
            if let len @ 1.. = self.decrypt(socket, cx, buf, received) {
                return Poll::Ready(Ok(len));
            }
        }
    }

    /// Replaces `buf[..received]` with its plaintext, and returns that length. Plaintext never overtakes the ciphertext
    /// that is still to be fed; what rustls holds back meanwhile is less than one record, which its limit allows.
    fn decrypt(&mut self, socket: &mut Socket, cx: &mut Context<'_>, buf: &mut [u8], received: usize) -> usize {
        let (mut fed, mut len) = (0, 0);
        while fed < received && self.ended.is_none() {
            match self.connection.read_tls(&mut &buf[fed..received]) {
                Ok(0) => self.ended = Some(Ok(())),
                Ok(taken) => {
                    fed += taken;
                    self.ended = self.process(socket, cx).err().map(Err);
                }
                Err(error) => self.ended = Some(Err(error)),
            }
            len += self.take_plaintext(&mut buf[len..fed]);
        }
        len + self.take_plaintext(&mut buf[len..])
    }

    fn take_plaintext(&mut self, buf: &mut [u8]) -> usize {
        match self.connection.reader().read(buf) {
            Ok(0) if !buf.is_empty() => {
                self.ended.get_or_insert(Ok(()));
                0
            }
            read => read.unwrap_or(0),
        }
    }

    fn process(&mut self, socket: &mut Socket, cx: &mut Context<'_>) -> io::Result<()> {
        self.connection.process_new_packets().map(drop).map_err(|error| {
            // The alert tells the peer why.
            let _ = self.poll_flush(socket, cx);
            io::Error::new(io::ErrorKind::InvalidData, error)
        })
    }

    pub fn poll_write(
        &mut self,
        socket: &mut Socket,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(socket, cx))?;
        let taken = self.connection.writer().write_vectored(bufs)?;
        let _ = self.poll_flush(socket, cx)?;
        Poll::Ready(Ok(taken))
    }

    pub fn poll_flush(&mut self, socket: &mut Socket, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.connection.wants_write() {
            if ready!(pending_if_blocked(self.connection.write_tls(&mut Polled(socket, cx))))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// A socket as rustls wants it: `WouldBlock` in place of `Pending`.
struct Polled<'a, 'b>(&'a mut Socket, &'a mut Context<'b>);

impl Read for Polled<'_, '_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let mut buf = ReadBuf::new(buf);
        blocked_if_pending(self.0.poll_read(self.1, &mut buf)).map(|()| buf.filled().len())
    }
}

impl Write for Polled<'_, '_> {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(buf)])
    }

    fn write_vectored(&mut self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
        blocked_if_pending(self.0.poll_write(self.1, bufs))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Blocked;

impl Read for Blocked {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

fn blocked_if_pending<T>(poll: Poll<io::Result<T>>) -> io::Result<T> {
    match poll {
        Poll::Ready(result) => result,
        Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
    }
}

fn pending_if_blocked<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        result => Poll::Ready(result),
    }
}
