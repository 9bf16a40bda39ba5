//! What the primary had committed at each of the latest looks.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::readings::{Description, Look, Probe};

/// When there are so many stages, every other one of the older half is dropped.
const MAX_STAGES: usize = 64;

/// The looks on one connection. Nothing carries over to the next, as a server that has restarted may have lost WAL.
pub struct History {
    pub server: Description,
    /// Oldest first.
    stages: VecDeque<Stage>,
}

/// A run of looks between which no transaction ended.
struct Stage {
    began: Instant,
    /// As of the first of them. The WAL since then holds no commit.
    target: u64,
    latest: Look,
}

impl History {
    pub fn new(server: Description) -> Self {
        Self { server, stages: VecDeque::new() }
    }

    pub fn latest(&self) -> Option<&Look> {
        self.stages.back().map(|stage| &stage.latest)
    }

    pub fn add(&mut self, look: Look) {
        if let Some(stage) = self.stages.back_mut().filter(|stage| stage.latest.snapshot == look.snapshot) {
            return stage.latest = look;
        }
        if self.stages.len() == MAX_STAGES {
            let mut positions = 0..;
            self.stages
                .retain(|_| positions.next().is_some_and(|at: usize| at >= MAX_STAGES / 2 || at.is_multiple_of(2)));
        }
        let target = look.target(self.server.wal_page_len);
        self.stages.push_back(Stage { began: look.asked_at, target, latest: look });
    }

    /// The latest time of which a standby is known to have every commit. `is_still`: its replay has stood for a while.
    pub fn covered_until(&self, probe: &Probe, is_still: bool) -> Option<Instant> {
        self.last_covered(probe, is_still).map(|index| self.stages[index].latest.asked_at)
    }

    /// For how long the standby had lacked a commit when it was asked, at least, and how much WAL it then lacked.
    pub fn lag(&self, probe: &Probe, is_still: bool) -> (Duration, u64) {
        let lacking = self.stages.get(self.last_covered(probe, is_still).map_or(0, |index| index + 1));
        lacking.zip(self.stages.back()).map_or((Duration::ZERO, 0), |(first, last)| {
            (probe.asked_at.saturating_duration_since(first.began), last.target.saturating_sub(probe.replayed))
        })
    }

    fn last_covered(&self, probe: &Probe, is_still: bool) -> Option<usize> {
        self.stages.iter().rposition(|Stage { target, latest, .. }| {
            // Postgres streams only WAL that is flushed, and what an open transaction or a read has added may stay
            // unflushed for seconds. A standby that has all the rest, and has seen every transaction end, lacks no commit.
            // It must not be in the middle of a record, as a commit shows in its snapshots just before its caches are
            // invalidated. So it has replayed all that it has, or else stands still before a record that is incomplete.
            let has_all_commits =
                [probe.xmin, probe.xmax] == [latest.xmax; 2] && probe.received == Some(latest.flushed);
            probe.replayed >= *target || (has_all_commits && (probe.replayed == latest.flushed || is_still))
        })
    }
}
