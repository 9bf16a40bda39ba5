//! One socket, the bytes that wait on it, and the waker that names it. An idle one owns no buffer.

use std::io::IoSlice;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::Stream;
use crate::wire::Sink;

/// From this length, relayed bytes are written from where they are instead of being copied first.
const DIRECT_FROM: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Client(u32),
    Link(u32),
}

/// The sockets that may have something to do. A token can outlive its socket, so it is only ever a hint.
#[derive(Default)]
pub struct Ready {
    tokens: Mutex<Vec<Token>>,
    engine: AtomicWaker,
}

impl Ready {
    pub fn take(&self, engine: &Waker, into: &mut Vec<Token>) {
        self.engine.register(engine);
        std::mem::swap(&mut *self.tokens.lock(), into);
    }

    pub fn waker(self: &Arc<Self>, token: Token) -> Waker {
        Arc::new(Bell { token, ready: Arc::clone(self) }).into()
    }
}

struct Bell {
    token: Token,
    ready: Arc<Ready>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ready.tokens.lock().push(self.token);
        self.ready.engine.wake();
    }
}

/// Bytes that are taken from the front.
#[derive(Default)]
pub struct Backlog {
    bytes: Vec<u8>,
    start: usize,
}

impl Backlog {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
        if self.start == self.bytes.len() {
            *self = Self::default();
        } else if self.start > self.bytes.len() / 2 {
            *self = self.bytes().to_vec().into();
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Offers what waits and then `fresh` to `take`, and keeps what that leaves. With nothing waiting, `fresh` is not
    /// copied first.
    #[inline]
    pub fn offer<T>(&mut self, fresh: &[u8], take: impl FnOnce(&[u8]) -> (usize, T)) -> (usize, T) {
        if self.is_empty() {
            let (len, result) = take(fresh);
            self.push(&fresh[len..]);
            return (len, result);
        }
        self.push(fresh);
        let (len, result) = take(self.bytes());
        self.consume(len);
        (len, result)
    }
}

impl From<Vec<u8>> for Backlog {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, start: 0 }
    }
}

pub enum Read {
    Bytes(usize),
    Pending,
    /// With the reason.
    Closed(&'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Open,
    /// The socket has not taken all that it was offered. The waker rings when it will.
    Blocked,
    /// A write has failed, or nobody listens. What is written is dropped.
    Broken,
}

pub struct Conn {
    pub stream: Stream,
    waker: Waker,
    unsent: Backlog,
    flow: Flow,
}

impl Conn {
    pub fn new(stream: Stream, waker: Waker) -> Self {
        let mut conn = Self { stream, waker: Waker::noop().clone(), unsent: Backlog::default(), flow: Flow::Open };
        conn.rewire(waker);
        conn
    }

    /// Gives it a place in an engine, which will look at it in the next round.
    pub fn rewire(&mut self, waker: Waker) {
        self.waker = waker;
        self.wake();
    }

    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }

    /// The waker rings only after a read that was pending.
    #[inline]
    pub fn read(&mut self, scratch: &mut [u8]) -> Read {
        let mut buf = ReadBuf::new(scratch);
        match Pin::new(&mut self.stream).poll_read(&mut Context::from_waker(&self.waker), &mut buf) {
            Poll::Pending => Read::Pending,
            Poll::Ready(Ok(())) if buf.filled().is_empty() => Read::Closed("connection closed"),
            Poll::Ready(Ok(())) => Read::Bytes(buf.filled().len()),
            Poll::Ready(Err(error)) => Read::Closed(match error.kind() {
                std::io::ErrorKind::ConnectionReset => "connection reset",
                std::io::ErrorKind::TimedOut => "host unreachable",
                std::io::ErrorKind::UnexpectedEof => "connection closed",
                std::io::ErrorKind::InvalidData => "TLS error",
                _ => "connection failed",
            }),
        }
    }

    /// Whether the peer is behind with its reading, so that no more should be made for it.
    pub fn is_blocked(&self) -> bool {
        self.flow == Flow::Blocked
    }

    pub fn unsent_len(&self) -> usize {
        self.unsent.bytes().len()
    }

    /// From now on, what is written is dropped.
    pub fn mute(&mut self) {
        (self.flow, self.unsent) = (Flow::Broken, Backlog::default());
    }

    /// Sends what the socket will take.
    #[inline]
    pub fn flush(&mut self) {
        if !self.unsent.is_empty() || self.flow == Flow::Blocked {
            self.write(&[]);
        } else {
            self.unsent = Backlog::default();
        }
    }

    /// Sends what waits and then `more`, and keeps what the socket does not take.
    fn write(&mut self, mut more: &[u8]) {
        let cx = &mut Context::from_waker(&self.waker);
        while self.flow != Flow::Broken {
            let stream = Pin::new(&mut self.stream);
            let written = match (self.unsent.bytes(), more) {
                ([], []) => stream.poll_flush(cx).map_ok(|()| None),
                (bytes, []) | ([], bytes) => stream.poll_write(cx, bytes).map_ok(Some),
                (first, second) => stream.poll_write_vectored(cx, &[first, second].map(IoSlice::new)).map_ok(Some),
            };
            match written {
                Poll::Ready(Ok(None)) => return self.flow = Flow::Open,
                Poll::Ready(Ok(Some(len @ 1..))) => {
                    let waiting = len.min(self.unsent.bytes().len());
                    self.unsent.consume(waiting);
                    more = &more[len - waiting..];
                }
                Poll::Pending => {
                    self.unsent.push(more);
                    return self.flow = Flow::Blocked;
                }
                // The next read says why.
                Poll::Ready(_) => {
                    self.flow = Flow::Broken;
                    self.waker.wake_by_ref();
                }
            }
        }
        self.unsent = Backlog::default();
    }

    /// Sends what can go at once, and closes.
    pub fn close(mut self) {
        self.flush();
        if self.stream.is_tls() && self.flow == Flow::Open {
            let _ = Pin::new(&mut self.stream).poll_shutdown(&mut Context::from_waker(Waker::noop()));
        }
    }
}

impl Sink for Conn {
    #[inline]
    fn buffer(&mut self) -> &mut Vec<u8> {
        if self.unsent.bytes.capacity() == 0 {
            self.unsent.bytes.reserve(512);
        }
        &mut self.unsent.bytes
    }

    #[inline]
    fn relay(&mut self, bytes: &[u8]) {
        match bytes.len() {
            0 => {}
            DIRECT_FROM.. if self.flow != Flow::Blocked => self.write(bytes),
            _ => self.buffer().extend_from_slice(bytes),
        }
    }
}
