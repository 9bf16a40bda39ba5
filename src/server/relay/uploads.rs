//! The limit on the memory that long statements take, over all workers.
//!
//! A Query or a Parse is read whole, as its text must be judged before it is sent. Before a long one is read, its length
//! is reserved from one of two budgets. A client that finds the budget for waiting clients spent stays unread, and queues
//! for a backend first. It then draws on the budget for attached clients, whose texts wait for no other client. So texts
//! that wait for a backend can never hold up those that have one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::backlog::Backlog;
use super::host::Socket;
use crate::wire::Sink;

/// For waiting clients, and for attached ones. One text that is longer than a budget has it to itself.
const BUDGETS: [usize; 2] = [32 << 20, 64 << 20];
/// If the budget for attached clients has not moved for this long, its users have stalled, and one more is let in.
const STALL: Duration = Duration::from_secs(2);
/// A client keeps a backend for its text only while the text keeps coming.
const PAUSE: Duration = Duration::from_secs(1);
/// Shorter pieces of a long input are copied.
const SHARED_FROM: usize = 64 << 10;

#[derive(Default)]
pub struct UploadBudget(Mutex<[Budget; 2]>);

#[derive(Default)]
struct Budget {
    used: usize,
    changes: u64,
}

struct Reservation {
    budget: Arc<UploadBudget>,
    is_attached: bool,
    len: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let budget = &mut self.budget.0.lock()[usize::from(self.is_attached)];
        budget.used -= self.len;
        budget.changes += 1;
    }
}

/// The long message at the start of a client's input.
pub(super) struct Upload {
    len: usize,
    reservation: Option<Reservation>,
    /// When more of it last came, or else when the budget was last seen to move; and the budget's count of changes then.
    since: Instant,
    changes: Option<u64>,
}

impl Upload {
    pub fn new(len: usize, now: Instant) -> Self {
        Self { len, reservation: None, since: now, changes: None }
    }

    /// Whether more of it may be read.
    pub fn reserve(&mut self, budgets: &Arc<UploadBudget>, is_attached: bool, now: Instant) -> bool {
        if self.reservation.is_none() {
            let budget = &mut budgets.0.lock()[usize::from(is_attached)];
            let seen = is_attached.then_some(budget.changes);
            if std::mem::replace(&mut self.changes, seen) != seen {
                self.since = now;
            }
            let fits = budget.used == 0 || budget.used + self.len <= BUDGETS[usize::from(is_attached)];
            if fits || (is_attached && now >= self.since + STALL) {
                budget.used += self.len;
                budget.changes += 1;
                self.reservation = Some(Reservation { budget: Arc::clone(budgets), is_attached, len: self.len });
                self.since = now;
            }
        }
        self.reservation.is_some()
    }

    pub fn is_held_back(&self) -> bool {
        self.reservation.is_none()
    }

    pub fn note_progress(&mut self, now: Instant) {
        self.since = now;
    }

    /// Whether the rest of it, beyond what has come, can be expected soon.
    pub fn is_coming(&self, received: usize, now: Instant) -> bool {
        received < self.len && (self.is_held_back() || now < self.since + PAUSE)
    }
}

/// A client's input and its reservation, which last until the server has taken the last byte.
struct Text {
    unread: Backlog,
    upload: Box<Upload>,
}

struct SharedText(Arc<Text>);

impl AsRef<[u8]> for SharedText {
    fn as_ref(&self) -> &[u8] {
        self.0.unread.bytes()
    }
}

/// A socket that is lent the long pieces of a text, so that the text is held once.
struct Borrower<'a, S> {
    socket: &'a mut S,
    text: Bytes,
}

impl<S: Socket> Sink for Borrower<'_, S> {
    fn buffer(&mut self) -> &mut Vec<u8> {
        self.socket.buffer()
    }

    fn relay(&mut self, bytes: &[u8]) {
        match bytes.len() >= SHARED_FROM && self.text.as_ptr_range().contains(&bytes.as_ptr()) {
            true => self.socket.relay_shared(self.text.slice_ref(bytes)),
            false => self.socket.relay(bytes),
        }
    }
}

/// Offers `unread`, which starts with an upload, to `take`. Returns the upload if nothing was taken.
pub(super) fn offer<T>(
    unread: &mut Backlog,
    upload: Box<Upload>,
    socket: &mut impl Socket,
    take: impl FnOnce(&[u8], &mut dyn Sink) -> (usize, T),
) -> (usize, T, Option<Box<Upload>>) {
    let text = Arc::new(Text { unread: std::mem::take(unread), upload });
    let bytes = Bytes::from_owner(SharedText(Arc::clone(&text)));
    let (len, result) = take(text.unread.bytes(), &mut Borrower { socket, text: bytes });
    let upload = match Arc::try_unwrap(text) {
        Ok(text) => {
            *unread = text.unread;
            unread.consume(len);
            (len == 0).then_some(text.upload)
        }
        Err(text) => {
            unread.push(&text.unread.bytes()[len..]);
            None
        }
    };
    (len, result, upload)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spent_budget_holds_texts_back_and_stalled_ones_do_not_for_ever() {
        let (budgets, start) = (Arc::default(), Instant::now());
        let [mut first, mut second, mut third, mut fourth] = [(); 4].map(|()| Upload::new(100 << 20, start));
        assert!(first.reserve(&budgets, false, start));
        assert!(!second.reserve(&budgets, false, start + 10 * STALL));
        assert!(second.reserve(&budgets, true, start));
        assert!(!third.reserve(&budgets, true, start) && !fourth.reserve(&budgets, true, start));
        assert!(third.reserve(&budgets, true, start + STALL) && !fourth.reserve(&budgets, true, start + STALL));
        drop((second, third));
        assert!(fourth.reserve(&budgets, true, start + STALL));
    }
}
