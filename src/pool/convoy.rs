//! Convoys: when clients are queueing anyway, several clients' reads go to one backend in one write.
//!
//! No client may be able to tell. Only whole autocommit reads ride, so running one twice does no harm. A rider keeps
//! its request until the first byte of its answer has been forwarded. Until then it can leave the convoy at any moment,
//! to be cancelled or to run elsewhere, and its first answer is dropped when it comes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::keys::{BackendKey, ClientKey};
use super::queue::{Queue, Stage};
use super::request::{Mode, Request};
use super::round_trip::RoundTrip;
use super::sessions::Sessions;
use super::shapes::Shapes;
use crate::session::Ride;

/// With more requests than this at once, a worker spends longer on sending each alone than a convoy would delay it.
pub const CROWD: usize = 24;
const MAX_RIDERS: usize = 32;
const MAX_REQUEST_LEN: u32 = 8 << 10;
/// A convoy takes its even share of the queue. It takes more while all of it costs the server less than this.
const BUDGET: Duration = Duration::from_micros(400);
/// How far down the queue riders are looked for.
const HORIZON: usize = 96;
/// With no answer for this long, beyond the link's round trip, a convoy has stalled.
const STALL: Duration = Duration::from_millis(5);
/// A rider that leaves still runs on the backend that it left. So that a server which has turned slow does not get twice
/// the work, only one in so many riders is sent again at once, and never more in a row than fill a convoy.
const RIDERS_PER_RERUN: usize = 32;
const MAX_CREDIT: usize = MAX_RIDERS * RIDERS_PER_RERUN;
/// The others go as backends fall idle, or after this long with no answer.
const LONG_STALL: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Convoy {
    /// In the order of their answers.
    riders: VecDeque<Rider>,
    /// How many it set out with, and how many of those have been answered.
    size: usize,
    answers: usize,
    /// When the first rider became the first.
    since: Instant,
    /// Some of the first rider's answer has been forwarded.
    is_answering: bool,
}

#[derive(Debug)]
struct Rider {
    /// `None` once it has left.
    client: Option<ClientKey>,
    request: Request,
    ride: Ride,
}

impl Convoy {
    /// The client whose answer comes next.
    #[inline]
    pub fn first(&self) -> Option<ClientKey> {
        self.riders.front()?.client
    }

    /// Whether the first rider can no longer leave unnoticed.
    pub fn is_answering(&self) -> bool {
        self.is_answering && self.first().is_some()
    }

    /// Whether every answer has come.
    pub fn is_over(&self) -> bool {
        self.riders.is_empty()
    }

    /// Those from this position on that still want their answers.
    #[inline]
    pub fn riders(&self, from: usize) -> impl DoubleEndedIterator<Item = (ClientKey, &Request, Ride)> {
        self.riders.iter().skip(from).filter_map(|rider| Some((rider.client?, &rider.request, rider.ride)))
    }

    pub fn drop_rider(&mut self, client: ClientKey) {
        self.riders.iter_mut().for_each(|rider| _ = rider.client.take_if(|it| *it == client));
    }

    /// Some of the first rider's answer has been forwarded. If none had been before, returns the length of its request.
    #[inline]
    pub fn note_answering(&mut self) -> Option<usize> {
        let is_new = !std::mem::replace(&mut self.is_answering, true);
        self.riders.front().filter(|_| is_new).map(|rider| rider.ride.len as usize)
    }
}

/// What becomes of the head of the queue.
pub enum Boarding {
    Alone,
    /// It waits until then for others to join it.
    Later(Instant),
    Together(Convoy),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    CheckAt(Instant),
    /// The riders from this position on go back to the queue.
    Disband(usize),
}

/// What one worker has learnt about one pool's reads, and how many of them are riding.
#[derive(Default)]
pub struct Convoys {
    pub shapes: Shapes,
    pub round_trip: RoundTrip,
    /// How many more backends would be busy if there were no convoys.
    extra_riders: usize,
    reruns: u64,
    /// How many more must ride before the reruns so far are made up for.
    debt: usize,
    /// Lists of riders that are not in use, so that a convoy allocates nothing.
    lists: Vec<VecDeque<Rider>>,
}

impl Convoys {
    /// Whether, with a backend for each rider, some client would have to queue: for a backend, or for the worker.
    #[inline]
    pub fn is_short(&self, queued: usize, free: usize, busy: usize) -> bool {
        queued + self.extra_riders > free.min(CROWD.saturating_sub(busy))
    }

    /// Decides whether the head of the queue shares this backend, which is one of `free`, with others.
    pub fn board(
        &mut self,
        queue: &Queue,
        (backend, free): (BackendKey, usize),
        is_forced: bool,
        sessions: &mut impl Sessions,
        now: Instant,
    ) -> Boarding {
        let mut riders = self.lists.pop().unwrap_or_default();
        let queued = queue.len(Stage::Ready);
        let even_share = queued.div_ceil(free);
        let (mut cost, mut is_full) = (Duration::ZERO, false);
        for waiting in queue.stage(Stage::Ready).take(HORIZON) {
            match self.rider(waiting.client, waiting.request, backend, is_forced, sessions) {
                Some((rider, own_cost)) => {
                    riders.push_back(rider);
                    cost += own_cost;
                }
                None if riders.is_empty() => break,
                None => {}
            }
            is_full = riders.len() == MAX_RIDERS || (riders.len() >= even_share && cost >= BUDGET);
            if is_full {
                break;
            }
        }
        // While another convoy is out, and due back at any moment, this one can wait to fill up.
        let may_wait = self.extra_riders > 0 && self.round_trip.get() < BUDGET && riders.len() == queued && !is_full;
        let boarding = match queue.first_since(Stage::Ready).map(|since| since + BUDGET) {
            Some(due) if may_wait && !is_forced && now < due => Boarding::Later(due),
            _ if riders.len() < if is_forced { 1 } else { 2 } => Boarding::Alone,
            _ => {
                self.extra_riders += riders.len() - 1;
                let size = riders.len();
                return Boarding::Together(Convoy { riders, size, answers: 0, since: now, is_answering: false });
            }
        };
        self.recycle(riders);
        boarding
    }

    #[inline]
    fn rider(
        &self,
        client: ClientKey,
        request: Request,
        backend: BackendKey,
        is_forced: bool,
        sessions: &mut impl Sessions,
    ) -> Option<(Rider, Duration)> {
        request.want?.ride.filter(|_| request.mode == Mode::Transaction)?;
        let want = sessions.want(client, request.want);
        let ride = want.ride.filter(|ride| ride.len <= MAX_REQUEST_LEN)?;
        let cost = if is_forced { Duration::ZERO } else { self.shapes.cost(ride.shape)? };
        let rider = Rider { client: Some(client), request: Request { want: Some(want), ..request }, ride };
        (sessions.is_reading(client) && sessions.can_carry(backend, client)).then_some((rider, cost))
    }

    /// The first rider has been answered with so many bytes, and is gone from the convoy.
    #[inline]
    pub fn advance(&mut self, convoy: &mut Convoy, bytes: usize, now: Instant) {
        let Some(rider) = convoy.riders.pop_front() else { return };
        let took = now.saturating_duration_since(std::mem::replace(&mut convoy.since, now));
        match convoy.answers {
            0 => self.record(rider.ride.shape, took, bytes),
            _ => self.shapes.record(rider.ride.shape, took, bytes),
        }
        convoy.answers += 1;
        self.debt = self.debt.saturating_sub(1);
        convoy.is_answering = false;
    }

    /// A read that had nothing in front of it has been answered.
    #[inline]
    pub fn record(&mut self, shape: u32, took: Duration, bytes: usize) {
        self.shapes.record(shape, self.round_trip.server_time(took), bytes);
    }

    /// What becomes of those behind the first rider. `idle` is how many backends nobody else wants.
    #[inline]
    pub fn check(&mut self, convoy: &Convoy, idle: impl FnOnce() -> usize, now: Instant) -> Progress {
        let expected = convoy.since + self.round_trip.get();
        if now < expected + STALL {
            return Progress::CheckAt(expected + STALL);
        }
        convoy.riders.front().inspect(|first| self.shapes.suspend(first.ride.shape));
        let debt = self.debt + convoy.riders(1).count() * RIDERS_PER_RERUN;
        if debt <= MAX_CREDIT || now >= expected + LONG_STALL {
            self.debt = debt.min(MAX_CREDIT);
            return Progress::Disband(1);
        }
        match convoy.riders.iter().rposition(|rider| rider.client.is_some()) {
            Some(last @ 1..) if idle() > 0 => Progress::Disband(last),
            _ => Progress::CheckAt(now + STALL),
        }
    }

    pub fn note_rerun(&mut self) {
        self.reruns += 1;
    }

    pub fn reruns(&self) -> u64 {
        self.reruns
    }

    #[inline]
    pub fn end(&mut self, convoy: Convoy) {
        self.extra_riders -= convoy.size - 1;
        self.recycle(convoy.riders);
    }

    fn recycle(&mut self, mut riders: VecDeque<Rider>) {
        riders.clear();
        self.lists.push(riders);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full_convoy(since: Instant) -> Convoy {
        let ride = Ride { len: 1, shape: 7 };
        let rider = |_| Rider { client: Some(ClientKey::default()), request: Request::default(), ride };
        Convoy {
            riders: (0..MAX_RIDERS).map(rider).collect(),
            size: MAX_RIDERS,
            answers: 0,
            since,
            is_answering: false,
        }
    }

    #[test]
    fn a_crowd_forms_convoys_however_many_backends_are_free() {
        let convoys = Convoys::default();
        assert!(convoys.is_short(3, 2, 0));
        assert!(!convoys.is_short(2, 200, CROWD - 2));
        assert!(convoys.is_short(3, 200, CROWD - 2));
    }

    #[test]
    fn when_all_convoys_stall_one_is_sent_again_and_no_more_form() {
        let (mut convoys, start) = (Convoys::default(), Instant::now());
        (0..64).for_each(|_| convoys.record(7, Duration::ZERO, 0));
        let (convoy, stalled) = (full_convoy(start), start + STALL);
        assert_eq!(convoys.check(&convoy, || 0, start), Progress::CheckAt(stalled));
        assert!(convoys.shapes.cost(7).is_some());
        assert_eq!(convoys.check(&convoy, || 0, stalled), Progress::Disband(1));
        assert_eq!(convoys.shapes.cost(7), None);

        assert_eq!(convoys.check(&convoy, || 0, stalled), Progress::CheckAt(stalled + STALL));
        assert_eq!(convoys.check(&convoy, || 1, stalled), Progress::Disband(MAX_RIDERS - 1));
        assert_eq!(convoys.check(&convoy, || 0, start + LONG_STALL), Progress::Disband(1));
    }
}
