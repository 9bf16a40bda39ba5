//! The clients of one pool that wait on one worker.
//!
//! A waiter passes through the stages that apply to it, and each stage is served in order. Joining, leaving and changing
//! stage take constant time, however many wait.

use std::time::Instant;

use slotmap::SlotMap;

use super::keys::{ClientKey, WaiterKey};
use super::lines::Ticket;
use super::quota::{Counted, Holder};
use super::request::{Claim, Request};

/// What a client is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// For those in front of it in a lock's line.
    Line,
    /// For room among the holders, as its statement would pin the last backend.
    Allowance,
    /// For the host's word on whether its request runs here.
    Deferred,
    /// For any backend.
    Ready,
    /// For a backend that fits, as the free ones did not. It holds up nobody.
    Unfit,
    /// For a backend past `pool_size`, as another connection of its program has stalled the pool, or as it
    /// cancels or ends another session.
    Relief,
}

/// What others may know of a waiter.
#[derive(Clone, Copy, Debug)]
pub struct Waiting {
    pub client: ClientKey,
    pub since: Instant,
    pub stage: Stage,
    pub request: Request,
    /// It has been held back by a line or by the allowance.
    pub was_held: bool,
}

impl Waiting {
    /// Whether it is held back on its way to an advisory lock, and not for lack of a backend.
    pub fn awaits_lock(&self) -> bool {
        matches!((self.stage, self.request.claim), (Stage::Line | Stage::Allowance, Claim::Waits(_)))
    }
}

/// What a waiter has gained so far, and takes with it to its backend.
#[derive(Debug, Default)]
pub struct Admission {
    pub ticket: Option<Ticket>,
    pub holder: Option<Holder>,
    /// Counts it among pgpin's own waiters, if it is one.
    pub _own: Option<Counted>,
    /// A backend is being opened for it alone.
    pub is_dialled: bool,
}

#[derive(Default)]
pub struct Queue {
    entries: SlotMap<WaiterKey, Entry>,
    stages: [List; Stage::Relief as usize + 1],
}

struct Entry {
    waiting: Waiting,
    admission: Admission,
    /// The ones before and behind it in its stage.
    neighbours: [Option<WaiterKey>; 2],
}

#[derive(Clone, Copy, Default)]
struct List {
    /// The first and the last.
    ends: [Option<WaiterKey>; 2],
    len: usize,
}

/// An end of a list, and the direction towards it.
#[derive(Clone, Copy)]
pub enum End {
    Front,
    Back,
}

impl Queue {
    #[inline]
    pub fn len(&self, stage: Stage) -> usize {
        self.stages[stage as usize].len
    }

    /// How many would take a backend now.
    #[inline]
    pub fn demand(&self) -> usize {
        self.len(Stage::Ready) + self.len(Stage::Unfit) + self.len(Stage::Relief)
    }

    /// Since when the first of those has waited.
    pub fn demand_since(&self) -> Option<Instant> {
        [Stage::Ready, Stage::Unfit, Stage::Relief].into_iter().filter_map(|stage| self.first_since(stage)).min()
    }

    pub fn first_since(&self, stage: Stage) -> Option<Instant> {
        self.first(stage).map(|key| self.get(key).since)
    }

    #[inline]
    pub fn first(&self, stage: Stage) -> Option<WaiterKey> {
        self.stages[stage as usize].ends[End::Front as usize]
    }

    #[inline]
    pub fn behind(&self, key: WaiterKey) -> Option<WaiterKey> {
        self.entries[key].neighbours[End::Back as usize]
    }

    #[inline]
    pub fn stage(&self, stage: Stage) -> impl Iterator<Item = &Waiting> {
        std::iter::successors(self.first(stage), |&key| self.behind(key)).map(|key| self.get(key))
    }

    pub fn all(&self) -> impl Iterator<Item = &Waiting> {
        [Stage::Relief, Stage::Unfit, Stage::Ready, Stage::Deferred, Stage::Allowance, Stage::Line]
            .into_iter()
            .flat_map(|stage| self.stage(stage))
    }

    #[inline]
    pub fn get(&self, key: WaiterKey) -> &Waiting {
        &self.entries[key].waiting
    }

    pub fn admission(&mut self, key: WaiterKey) -> &mut Admission {
        &mut self.entries[key].admission
    }

    pub fn amend(&mut self, key: WaiterKey, request: Request) {
        self.entries[key].waiting.request = request;
    }

    #[inline]
    pub fn push(&mut self, waiting: Waiting, admission: Admission, end: End) -> WaiterKey {
        let key = self.entries.insert(Entry { waiting, admission, neighbours: [None; 2] });
        self.link(key, end);
        key
    }

    /// Puts a waiter at the back of another stage.
    pub fn advance(&mut self, key: WaiterKey, stage: Stage) {
        self.unlink(key);
        self.entries[key].waiting.stage = stage;
        self.link(key, End::Back);
    }

    #[inline]
    pub fn remove(&mut self, key: WaiterKey) -> (Waiting, Admission) {
        self.unlink(key);
        let entry = self.entries.remove(key).expect("it has just been unlinked");
        (entry.waiting, entry.admission)
    }

    #[inline]
    fn link(&mut self, key: WaiterKey, end: End) {
        let (outer, inner) = (end as usize, 1 - end as usize);
        let list = &mut self.stages[self.entries[key].waiting.stage as usize];
        list.len += 1;
        let neighbour = list.ends[outer].replace(key);
        match neighbour {
            Some(neighbour) => self.entries[neighbour].neighbours[outer] = Some(key),
            None => list.ends[inner] = Some(key),
        }
        self.entries[key].neighbours[inner] = neighbour;
    }

    #[inline]
    fn unlink(&mut self, key: WaiterKey) {
        let neighbours = std::mem::take(&mut self.entries[key].neighbours);
        let list = &mut self.stages[self.entries[key].waiting.stage as usize];
        list.len -= 1;
        for (side, other) in [(0, 1), (1, 0)] {
            match neighbours[side] {
                Some(neighbour) => self.entries[neighbour].neighbours[other] = neighbours[other],
                None => list.ends[side] = neighbours[other],
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stage_keeps_its_order_as_waiters_come_and_go() {
        let (mut queue, mut clients) = (Queue::default(), SlotMap::<ClientKey, char>::default());
        let mut push = |name, end| {
            let (client, request) = (clients.insert(name), Request::default());
            queue.push(
                Waiting { client, since: Instant::now(), stage: Stage::Ready, request, was_held: false },
                Admission::default(),
                end,
            )
        };
        let [b, c, d] = ['b', 'c', 'd'].map(|name| push(name, End::Back));
        let a = push('a', End::Front);
        let names = |queue: &Queue, stage| queue.stage(stage).map(|it| clients[it.client]).collect::<String>();
        assert_eq!(names(&queue, Stage::Ready), "abcd");
        queue.remove(c);
        [d, a].into_iter().for_each(|key| queue.advance(key, Stage::Unfit));
        assert_eq!([Stage::Ready, Stage::Unfit].map(|stage| names(&queue, stage)), ["b", "da"]);
        queue.remove(b);
        assert_eq!((queue.first(Stage::Ready), queue.demand()), (None, 2));
    }
}
