//! What must be true after every event, and once nothing more can happen.

use std::collections::BTreeSet;

use pgpin::pool::{ClientState, Occupation, Stage};

use super::summarize;
use super::world::{ARMING, Pending, World};

/// The situations that a run has come to.
pub type Coverage = BTreeSet<&'static str>;

impl World {
    /// `is_settled`: every pool has been dispatched since the last event.
    pub fn check(&mut self, is_settled: bool, coverage: &mut Coverage) {
        self.check_relations();
        self.check_caps();
        if is_settled {
            self.check_queue();
        }
        for number in 0..self.processes.len() {
            self.check_process(number);
        }
        self.note_coverage(coverage);
    }

    /// A client and its backend name each other.
    fn check_relations(&self) {
        for (relay, pool) in &self.workers {
            let scheduler = relay.scheduler();
            let mut waiting = 0;
            for (client, _) in relay.clients() {
                match scheduler.client(client).expect("the scheduler knows each client").1 {
                    ClientState::Attached(backend) => {
                        assert_eq!(scheduler.occupation(backend), Occupation::Serving(client))
                    }
                    ClientState::Riding(backend) => {
                        assert!(matches!(scheduler.occupation(backend), Occupation::Convoy(_)))
                    }
                    ClientState::Waiting(_) => waiting += 1,
                    ClientState::Idle => {}
                }
            }
            for (backend, _) in relay.servers() {
                let client = scheduler.occupation(backend).client();
                assert!(client.is_none_or(|client| scheduler.client(client).unwrap().1.backend() == Some(backend)));
            }
            let counts =
                (scheduler.waiters(*pool).count(), scheduler.client_count(*pool), scheduler.backends(*pool).len());
            assert_eq!(counts, (waiting, relay.clients().count(), relay.servers().count()));
        }
    }

    /// A cap is a cap, and it counts every backend from before it is dialled.
    fn check_caps(&self) {
        let (quota, (relay, pool)) = (&self.pool.capacity.quota, &self.workers[0]);
        let open = self.processes.iter().filter(|process| process.place.is_some()).count();
        let coming = self.pending.iter().filter(|(_, it)| matches!(it, Pending::Dial(_) | Pending::Adopt(..))).count();
        assert_eq!(quota.backends(), open + coming);
        assert!(quota.pooled() <= relay.scheduler().rules(*pool).size, "the pool is over its size");
    }

    /// No client waits beside a free backend, but for a convoy that is about to fill up.
    fn check_queue(&self) {
        for (relay, pool) in &self.workers {
            let scheduler = relay.scheduler();
            let ready = || scheduler.waiters(*pool).filter(|waiting| waiting.stage == Stage::Ready);
            let may_ride = ready().all(|waiting| waiting.request.want.is_some_and(|want| want.ride.is_some()));
            assert!(!scheduler.has_free(*pool) || may_ride, "a client waits beside a free backend");
        }
    }

    fn check_process(&mut self, number: usize) {
        let process = &self.processes[number];
        let Some((worker, backend)) = process.place else { return };
        let (relay, server) = (&self.workers[worker].0, &process.server);
        let core = relay.server(backend).unwrap().core();
        match relay.scheduler().occupation(backend) {
            Occupation::Free => {
                assert!(!core.is_running(), "server {number} is freed with an answer owed");
                self.check_clean(number, core.ending_due().is_some());
            }
            // A server that waits for an idle client has its timers armed.
            Occupation::Serving(_) if !core.statement().is_empty() && core.is_at_rest() && server.is_waiting() => {
                let is_armed = ARMING.iter().all(|(name, armed)| server.setting(name).unwrap() == *armed);
                assert!(is_armed || server.block == Some(true), "idle server {number} is disarmed");
            }
            _ => {}
        }
    }

    fn note_coverage(&self, coverage: &mut Coverage) {
        for (relay, pool) in &self.workers {
            let scheduler = relay.scheduler();
            let has_stage = |stage| scheduler.waiters(*pool).any(|waiting| waiting.stage == stage);
            let seen = [
                ("line", has_stage(Stage::Line)),
                ("allowance", has_stage(Stage::Allowance)),
                ("outside", self.pool.capacity.quota.pinned() > 0),
                ("convoy", relay.servers().any(|(backend, _)| scheduler.rider(backend, 1).is_some())),
                ("rerun", scheduler.reruns(*pool) > 0),
                ("lock scan", !scheduler.scan_subjects(*pool).is_empty()),
                ("cancel", self.pending.iter().any(|(_, pending)| matches!(pending, Pending::Cancel(..)))),
                ("transfer", self.pending.iter().any(|(_, pending)| matches!(pending, Pending::Adopt(..)))),
            ];
            coverage.extend(seen.into_iter().filter_map(|(name, is_seen)| is_seen.then_some(name)));
        }
    }

    pub fn check_outcome(&self) {
        assert!(self.pool.capacity.is_unclaimed(), "a holder or a place in a line has outlived its client");
        let all = self.processes.iter().flat_map(|process| &process.server.committed.writes);
        for (number, client) in self.clients.iter().enumerate() {
            let (mut heard, expected) = (summarize(&client.heard.borrow()), summarize(&client.program.replies));
            heard.truncate(client.disturbed_at.unwrap_or(usize::MAX));
            // A failed transaction refuses an Execute either way, whether or not its old portal is still there.
            let is_same = |heard: &str, expected: &str| heard == expected || (heard, expected) == ("E34000", "E25P02");
            if let Some(at) = (0..heard.len()).find(|&at| !expected.get(at).is_some_and(|it| is_same(&heard[at], it))) {
                panic!("client {number} heard {} in place of {:?}, as message {at}", heard[at], expected.get(at));
            }
            let mut writes: Vec<_> = all.clone().copied().filter(|id| *id as usize / 1000 == number + 1).collect();
            let mut expected = client.program.writes.clone();
            if client.has_vanished {
                expected.truncate(writes.len());
            }
            writes.sort_unstable();
            expected.sort_unstable();
            let is_right = client.disturbed_at.is_some() || writes == expected;
            assert!(is_right, "client {number} wrote {writes:?}, not {expected:?}");
        }
    }
}
