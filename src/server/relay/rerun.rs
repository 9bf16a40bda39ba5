//! Running a request again, when its backend fails it before the client has had any of the answer.
//!
//! | request | runs again after |
//! |---|---|
//! | a proven read on a replica | any error but a cancel, or any loss of the backend but by an administrator |
//! | a proven read on the primary | a clean shutdown or a lost link, once the host has ruled out a crash and an administrator |
//! | a lone write in a transaction of its own | being refused, before it has begun, by a primary that has turned read-only |
//!
//! Postgres sends the start of an answer together with the error that ends it. So the start is taken back out of the
//! client's buffer, and held until the answer has ended or has grown long. An answer that comes in one piece is not copied.

use crate::session::Heard;
use crate::wire::backend::{ERROR, NOTICE};
use crate::wire::{PgError, SqlState, Tag, frames};

/// A [`Socket`](super::Socket) sends nothing before it is flushed, unless it is given this much at once.
pub const BUFFERED_BELOW: usize = 16 << 10;
/// How much of an answer is held. On the primary that is no more than Postgres's own buffer.
const HELD_ON_PRIMARY: usize = 8 << 10;
const HELD_ON_REPLICA: usize = 64 << 10;

/// Why a request could run twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grounds {
    Read,
    ReadOnReplica,
    /// A read-only server refuses it before it has begun.
    Write,
}

/// What has become of a client's next request so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attempt {
    #[default]
    First,
    /// It got a replica's backend that was newer than the proof of that replica's freshness.
    Rerouted,
    /// A replica has failed it.
    OnPrimary,
    /// The primary has.
    Last,
}

/// The first request of a backend's client, and what is held of its answer. The buffers stay with the backend.
#[derive(Default)]
pub struct Rerun {
    /// `None` once the request cannot run again.
    grounds: Option<Grounds>,
    request: Vec<u8>,
    /// How much of the request has yet to be sent.
    unsent: usize,
    held: Vec<u8>,
    is_cancelled: bool,
}

impl Rerun {
    #[inline]
    pub fn begin(&mut self, grounds: Grounds, request: &[u8]) {
        self.request.clear();
        self.request.extend_from_slice(request);
        (self.grounds, self.unsent, self.is_cancelled) = (Some(grounds), request.len(), false);
    }

    /// The client has lost the backend.
    #[inline]
    pub fn clear(&mut self) {
        (self.grounds, self.unsent, self.held) = (None, 0, Vec::new());
    }

    #[inline]
    pub fn grounds(&self) -> Option<Grounds> {
        self.grounds
    }

    pub fn unsent(&self) -> usize {
        self.unsent
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }

    pub fn note_cancel(&mut self) {
        self.is_cancelled = true;
    }

    /// So much of the client's input has been sent. Says whether that was all part of the request.
    #[inline]
    pub fn note_sent(&mut self, len: usize) -> bool {
        let is_within = len <= self.unsent;
        self.unsent = self.unsent.saturating_sub(len);
        is_within
    }

    /// The request will not run again. Returns what is held, which the client must be sent.
    #[inline]
    pub fn give_up(&mut self) -> Option<Vec<u8>> {
        self.grounds = None;
        (!self.held.is_empty()).then(|| std::mem::take(&mut self.held))
    }

    /// The request is to run again. Returns the part of it that has left the client's input.
    pub fn take_request(&mut self) -> &[u8] {
        let sent = self.request.len() - self.unsent;
        self.clear();
        &self.request[..sent]
    }

    /// More of the answer is about to be put in the client's buffer. Returns where in that the answer starts.
    #[inline]
    pub fn resume(&mut self, out: &mut Vec<u8>) -> usize {
        let start = out.len();
        out.append(&mut self.held);
        start
    }

    /// `len` bytes from the server have added to the answer at `start`. Takes the answer back out of the buffer, unless the
    /// client is to have it. Says whether it has ended with an error after which the request runs again.
    #[inline]
    pub fn review(
        &mut self,
        (out, start): (&mut Vec<u8>, usize),
        (len, heard): (usize, &Result<Heard, PgError>),
        is_demoted: impl FnOnce() -> bool,
    ) -> bool {
        let (grounds, has_ended) = (self.grounds.take(), matches!(heard, Ok(Heard::Ready)));
        let Some(grounds) = grounds.filter(|&it| !(it == Grounds::Read && has_ended) && len < BUFFERED_BELOW) else {
            return false;
        };
        let answer = &out[start..];
        let error = || first(answer, ERROR);
        let keeps = match grounds {
            Grounds::Read => answer.len() < HELD_ON_PRIMARY,
            Grounds::ReadOnReplica if has_ended => {
                error().is_some_and(|error| error.code() != SqlState::QUERY_CANCELED)
            }
            Grounds::ReadOnReplica => answer.len() < HELD_ON_REPLICA,
            // Its notices may report progress, so they are not held.
            Grounds::Write if answer.is_empty() => !has_ended,
            Grounds::Write => error().is_some_and(is_refusal) && (!has_ended || is_demoted()),
        };
        if keeps && !(has_ended && self.is_cancelled) {
            self.grounds = Some(grounds);
            self.held.extend(out.drain(start..));
        }
        has_ended && self.grounds.is_some()
    }

    /// Whether the server has warned that it is going down without a checkpoint.
    pub fn has_heard_of_crash(&self) -> bool {
        first(&self.held, NOTICE).is_some_and(|notice| notice.code().0.starts_with(b"57P"))
    }
}

/// An error with a context comes from a function, which may have acted outside the transaction before it, as through dblink.
fn is_refusal(error: PgError) -> bool {
    error.code() == SqlState::READ_ONLY_TRANSACTION && error.field(b'W').is_none()
}

fn first(answer: &[u8], wanted: Tag) -> Option<PgError> {
    frames(answer).find(|(tag, _)| *tag == wanted).map(|(_, body)| PgError::read(body))
}
