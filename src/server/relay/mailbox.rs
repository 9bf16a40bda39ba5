//! The notifications that wait for one client. Clients that wait for the same notification share its bytes.

use std::collections::VecDeque;

use bytes::Bytes;

use super::host::Socket;

/// The most that may wait.
pub const MAX_LEN: usize = 64 << 20;
/// How much is given to a socket before it is asked whether it takes more.
const WRITE_LEN: usize = 64 << 10;

#[derive(Default)]
pub struct Mailbox {
    frames: VecDeque<Bytes>,
    /// The memory that they take.
    len: usize,
}

impl Mailbox {
    pub fn count(&self) -> usize {
        self.frames.len()
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn is_overfull(&self) -> bool {
        self.len > MAX_LEN
    }

    pub fn push(&mut self, frame: &Bytes) {
        self.len += cost(frame);
        self.frames.push_back(frame.clone());
    }

    pub fn first(&self, count: usize) -> impl Iterator<Item = &[u8]> {
        self.frames.iter().take(count).map(|frame| &**frame)
    }

    /// Sends as much as the socket takes, or with `all`, everything.
    pub fn deliver(&mut self, socket: &mut impl Socket, all: bool) {
        while (all || !socket.is_blocked())
            && let Some(frame) = self.frames.pop_front()
        {
            self.len -= cost(&frame);
            socket.buffer().extend_from_slice(&frame);
            if self.is_empty() || socket.unsent_len() >= WRITE_LEN {
                socket.flush();
            }
        }
        if self.is_empty() {
            self.frames.shrink_to(4);
        }
    }
}

fn cost(frame: &Bytes) -> usize {
    frame.len() + size_of::<Bytes>()
}
