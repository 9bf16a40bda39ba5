//! What the clients, the saboteur and the watcher share: who owns what right now.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::{Mutex, MutexGuard};
use socket2::Socket;

use super::history::{History, Outcome, Reach, Tenure};
use crate::running::Running;
use crate::support::{Login, PATIENCE, holds_within};

pub const CLIENTS: usize = 120;
pub const KEYS: usize = 8;
pub const POOL_SIZE: usize = 14;
pub const LEASE: Duration = Duration::from_secs(2);

pub struct Scene {
    /// One for each instance.
    pub logins: [Login; 2],
    pub running: Running,
    state: Mutex<State>,
}

pub struct State {
    pub seats: Vec<Seat>,
    pub frozen_instances: [bool; 2],
    pub frozen_backends: Vec<i32>,
    /// Faults since the watcher last looked that may start the server's timers again.
    pub new_leases: Vec<Reach>,
    pub history: History,
}

/// One client.
#[derive(Default)]
pub struct Seat {
    pub socket: Option<Socket>,
    /// How long it is to stop for, before its next statement.
    pub pause: Duration,
    /// Its place in the history's tenures, from when it is told that it has a lock until it starts to give it up.
    pub tenure: Option<usize>,
}

impl Scene {
    pub fn new(logins: [Login; 2]) -> Self {
        let seats = (0..CLIENTS).map(|_| Seat::default()).collect();
        let state = State {
            seats,
            frozen_instances: [false; 2],
            frozen_backends: vec![],
            new_leases: vec![],
            history: History::default(),
        };
        Self { logins, running: Running::new(), state: Mutex::new(state) }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Waits until work gets done.
    pub fn wait_for_a_write(&self) {
        let seen = self.lock().history.writes.len();
        let is_done = || self.lock().history.writes[seen..].iter().any(|write| write.outcome == Outcome::Acknowledged);
        assert!(holds_within(PATIENCE * 2, is_done), "no write succeeds:\n{}", self.lock().history.summary());
    }

    pub fn into_history(self) -> History {
        self.state.into_inner().history
    }
}

impl State {
    /// Notes that a client has been told that it has a lock, and whether another has not been told otherwise.
    pub fn begin_tenure(&mut self, seat: usize, tenure: Tenure) -> usize {
        let (index, rivals) = (self.history.tenures.len(), self.live_owners(tenure.key).collect::<Vec<_>>());
        // The news may be old by now, so this client must be alive after the others were seen to be.
        if self.seats[seat].is_connected() {
            self.history.overlaps.extend(rivals.into_iter().map(|rival| (Instant::now(), [rival, index])));
        }
        self.history.tenures.push(tenure);
        self.seats[seat].tenure = Some(index);
        index
    }

    /// The tenures of the clients that have this lock as far as they can know.
    pub fn live_owners(&self, key: usize) -> impl Iterator<Item = usize> {
        let owns =
            move |seat: &Seat| seat.tenure.filter(|at| self.history.tenures[*at].key == key && seat.is_connected());
        self.seats.iter().filter_map(owns)
    }

    /// Notes that the links of these owners are gone for good.
    pub fn doom(&mut self, is_affected: impl Fn(&Tenure) -> bool) {
        for index in self.seats.iter().filter_map(|seat| seat.tenure) {
            let tenure = &mut self.history.tenures[index];
            tenure.doomed |= is_affected(tenure);
        }
    }
}

impl Seat {
    /// Whether neither end has closed the connection, read or not.
    fn is_connected(&self) -> bool {
        let closed = PollFlags::from_bits_retain(libc::POLLRDHUP);
        self.socket
            .as_ref()
            .is_some_and(|socket| poll(&mut [PollFd::new(socket.as_fd(), closed)], PollTimeout::ZERO) == Ok(0))
    }
}
