//! One socket, the bytes that wait on it, and the waker that names it. An idle one owns no buffer.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use bytes::{Buf, Bytes};
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::Stream;
use crate::server::relay::{BUFFERED_BELOW, Backlog, Peer, Socket};
use crate::wire::Sink;

/// The sockets that may have something to do. Each is only a hint, as it can outlive its socket.
#[derive(Default)]
pub struct Ready {
    peers: Mutex<Vec<Peer>>,
    engine: AtomicWaker,
}

impl Ready {
    pub fn take(&self, engine: &Waker, into: &mut Vec<Peer>) {
        self.engine.register(engine);
        std::mem::swap(&mut *self.peers.lock(), into);
    }

    pub fn waker(self: &Arc<Self>, peer: Peer) -> Waker {
        Arc::new(SocketWaker { peer, ready: Arc::clone(self) }).into()
    }
}

struct SocketWaker {
    peer: Peer,
    ready: Arc<Ready>,
}

impl Wake for SocketWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ready.peers.lock().push(self.peer);
        self.ready.engine.wake();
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
    /// The socket has not taken all that it was offered. The waker is woken when it will.
    Blocked,
    /// A write has failed, or nobody listens. What is written is dropped.
    Broken,
}

pub struct Conn {
    pub stream: Stream,
    waker: Waker,
    /// Long messages, and what came before them. All of it goes before `unsent`.
    #[expect(clippy::box_collection, reason = "few connections ever have any, and each idle one pays for the field")]
    shared: Option<Box<VecDeque<Bytes>>>,
    unsent: Backlog,
    flow: Flow,
    /// Reading has stopped for lack of room, so the socket will not wake the waker.
    is_paused: bool,
}

impl Conn {
    /// It is of no use until it has a waker.
    pub fn new(stream: Stream) -> Self {
        let waker = Waker::noop().clone();
        Self { stream, waker, shared: None, unsent: Backlog::default(), flow: Flow::Open, is_paused: false }
    }

    /// Gives it a place in an engine, which will look at it in the next round.
    pub fn set_waker(&mut self, waker: Waker) {
        self.waker = waker;
        self.wake();
    }

    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }

    /// Without `has_room` it is read only if the peer has closed, and otherwise pauses. With `is_last`, its turn ends
    /// after this read, and it asks for another.
    #[inline]
    pub fn read(&mut self, scratch: &mut [u8], has_room: bool, is_last: bool) -> Read {
        self.is_paused = !has_room && !self.stream.peer_has_closed();
        if self.is_paused {
            return Read::Pending;
        }
        let mut buf = ReadBuf::new(scratch);
        match Pin::new(&mut self.stream).poll_read(&mut Context::from_waker(&self.waker), &mut buf) {
            Poll::Pending => Read::Pending,
            Poll::Ready(Ok(())) if buf.filled().is_empty() => Read::Closed("connection closed"),
            Poll::Ready(Ok(())) => {
                if is_last {
                    self.wake();
                }
                Read::Bytes(buf.filled().len())
            }
            Poll::Ready(Err(error)) => Read::Closed(match error.kind() {
                std::io::ErrorKind::ConnectionReset => "connection reset",
                std::io::ErrorKind::TimedOut => "host unreachable",
                std::io::ErrorKind::UnexpectedEof => "connection closed",
                std::io::ErrorKind::InvalidData => "TLS error",
                _ => "connection failed",
            }),
        }
    }

    /// A socket that is not being read must be asked whether its peer is still there.
    pub fn check_if_paused(&self) {
        if self.is_paused && self.stream.peer_has_closed() {
            self.wake();
        }
    }

    /// Sends what waits and then `more`, and keeps what the socket does not take.
    fn write(&mut self, mut more: &[u8]) {
        let cx = &mut Context::from_waker(&self.waker);
        while self.flow != Flow::Broken {
            let stream = Pin::new(&mut self.stream);
            let shared = self.shared.as_mut().and_then(|shared| shared.front_mut());
            let written = match (&shared, self.unsent.bytes(), more) {
                (Some(bytes), ..) => stream.poll_write(cx, bytes).map_ok(Some),
                (None, [], []) => stream.poll_flush(cx).map_ok(|()| None),
                (None, bytes, []) | (None, [], bytes) => stream.poll_write(cx, bytes).map_ok(Some),
                (None, first, second) => {
                    stream.poll_write_vectored(cx, &[first, second].map(IoSlice::new)).map_ok(Some)
                }
            };
            match (written, shared) {
                (Poll::Ready(Ok(None)), _) => {
                    (self.flow, self.shared) = (Flow::Open, None);
                    return;
                }
                (Poll::Ready(Ok(Some(len @ 1..))), Some(bytes)) => {
                    bytes.advance(len);
                    self.shared.as_mut().map(|shared| shared.pop_front_if(|bytes| bytes.is_empty()));
                }
                (Poll::Ready(Ok(Some(len @ 1..))), None) => {
                    let waiting = len.min(self.unsent.bytes().len());
                    self.unsent.consume(waiting);
                    more = &more[len - waiting..];
                }
                (Poll::Pending, _) => {
                    self.unsent.push(more);
                    return self.flow = Flow::Blocked;
                }
                // The next read says why.
                (Poll::Ready(_), _) => {
                    self.flow = Flow::Broken;
                    self.waker.wake_by_ref();
                }
            }
        }
        self.mute();
    }

    /// Sends what can go at once, and the end of TLS. The socket closes when it is dropped.
    pub fn finish(mut self) -> Stream {
        self.flush();
        if self.stream.is_tls() && self.flow == Flow::Open {
            let _ = Pin::new(&mut self.stream).poll_shutdown(&mut Context::from_waker(Waker::noop()));
        }
        self.stream
    }
}

impl Sink for Conn {
    #[inline]
    fn buffer(&mut self) -> &mut Vec<u8> {
        let buffer = self.unsent.buffer();
        if buffer.capacity() == 0 {
            buffer.reserve(512);
        }
        buffer
    }

    #[inline]
    fn relay(&mut self, bytes: &[u8]) {
        match bytes.len() {
            0 => {}
            BUFFERED_BELOW.. if self.flow != Flow::Blocked => self.write(bytes),
            _ => self.buffer().extend_from_slice(bytes),
        }
    }
}

impl Socket for Conn {
    #[inline]
    fn flush(&mut self) {
        if !self.unsent.is_empty() || self.flow == Flow::Blocked {
            self.write(&[]);
        } else {
            self.unsent = Backlog::default();
        }
    }

    fn relay_shared(&mut self, bytes: Bytes) {
        let before = Bytes::from_owner(std::mem::take(&mut self.unsent));
        self.shared.get_or_insert_default().extend([before, bytes].into_iter().filter(|bytes| !bytes.is_empty()));
        self.write(&[]);
    }

    #[inline]
    fn unsent_len(&self) -> usize {
        self.unsent.bytes().len() + self.shared.as_ref().map_or(0, |shared| shared.iter().map(Bytes::len).sum())
    }

    #[inline]
    fn is_blocked(&self) -> bool {
        self.flow == Flow::Blocked
    }

    fn mute(&mut self) {
        (self.flow, self.shared, self.unsent) = (Flow::Broken, None, Backlog::default());
    }

    #[inline]
    fn resume_reading(&mut self) {
        if std::mem::take(&mut self.is_paused) {
            self.wake();
        }
    }
}
