//! What one worker has under way to get more backends for a pool, and when it may try again.

use std::time::{Duration, Instant};

use super::keys::ClientKey;
use super::quota::{Permit, Place};

/// A burst opens backends this many at a time, as those that are open may well be enough.
const PARALLEL_DIALS: usize = 8;
const REDIAL_DELAY: Duration = Duration::from_millis(100);
/// How long a waiter counts on this worker's own backends before the other workers are asked.
const PATIENCE: Duration = Duration::from_millis(1);
/// How often other pools are asked to make room under a cap that they share.
const ROOM_INTERVAL: Duration = Duration::from_millis(10);
/// For how long a measurement of the server's room is believed.
const ROOM_LIFETIME: Duration = Duration::from_millis(250);

/// A backend that is being opened. It goes back to the scheduler whether that succeeds or fails.
#[derive(Debug)]
pub struct Dial {
    permit: Permit,
    client: Option<ClientKey>,
}

impl Dial {
    /// Whether it is for a backend past `pool_size`, which the pool can do without.
    pub fn is_for_relief(&self) -> bool {
        self.permit.place() == Place::Relief
    }

    /// The client that will get the backend, if no other may.
    pub fn client(&self) -> Option<ClientKey> {
        self.client
    }
}

#[derive(Default)]
pub struct Growth {
    dialling: usize,
    /// When to dial again, if the last dial failed.
    retry_at: Option<Instant>,
    /// Until when other workers and pools are not asked again, while they are being asked.
    asked_until: Option<Instant>,
    room: Room,
}

#[derive(Clone, Copy, Default)]
enum Room {
    #[default]
    Unknown,
    Measuring,
    Measured(Instant),
}

impl Growth {
    #[inline]
    pub fn dialling(&self) -> usize {
        self.dialling
    }

    /// Whether dials have been seen to fail, or to be refused by a cap.
    #[inline]
    pub fn is_thwarted(&self) -> bool {
        self.retry_at.is_some() || self.asked_until.is_some()
    }

    /// Whether another dial may start. If not, the error has the time at which that changes by itself.
    pub fn may_dial(&self, now: Instant) -> Result<(), Option<Instant>> {
        match self.retry_at {
            Some(at) if now < at => Err(Some(at)),
            Some(_) if self.dialling > 0 => Err(None),
            _ if self.dialling >= PARALLEL_DIALS => Err(None),
            _ => Ok(()),
        }
    }

    pub fn start_dial(&mut self, permit: Permit, client: Option<ClientKey>) -> Dial {
        self.dialling += 1;
        Dial { permit, client }
    }

    pub fn end_dial(&mut self, dial: Dial, has_failed: bool, now: Instant) -> Permit {
        self.dialling -= 1;
        self.retry_at = has_failed.then(|| now + REDIAL_DELAY);
        dial.permit
    }

    pub fn forget_failure(&mut self) {
        self.retry_at = None;
    }

    /// When others may next be asked on behalf of a client that has waited since then.
    pub fn next_ask(&self, since: Instant, has_backends: bool) -> Instant {
        let first = if has_backends { since + PATIENCE } else { since };
        self.asked_until.map_or(first, |until| until.max(first))
    }

    /// A long wait is asked about less often.
    pub fn note_ask(&mut self, waited: Duration, is_capped: bool, now: Instant) {
        let interval = if is_capped { ROOM_INTERVAL } else { (waited / 8).clamp(PATIENCE, 20 * PATIENCE) };
        self.asked_until = Some(now + interval);
    }

    /// Says whether others were being asked.
    #[inline]
    pub fn stop_asking(&mut self) -> bool {
        self.asked_until.take().is_some()
    }

    pub fn has_measured(&self) -> bool {
        !matches!(self.room, Room::Unknown)
    }

    pub fn knows_room(&self, now: Instant) -> bool {
        matches!(self.room, Room::Measured(at) if now < at + ROOM_LIFETIME)
    }

    /// Says whether a measurement should start.
    pub fn start_measuring(&mut self, now: Instant) -> bool {
        !self.knows_room(now) && !matches!(std::mem::replace(&mut self.room, Room::Measuring), Room::Measuring)
    }

    pub fn end_measuring(&mut self, now: Instant) {
        self.room = Room::Measured(now);
    }
}
