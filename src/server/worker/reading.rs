//! What is kept with a client whose reads may go to replicas: how fresh those must be, and where its present read is.

use std::time::{Duration, Instant};

use crate::server::replicas::Work;
use crate::upstream::{Clearance, ServerId, Verdict};

#[derive(Default)]
pub struct Reading {
    /// When it last had an answer, and if that was a replica's, the [connection](Clearance::connection) that cleared it.
    /// Kept only under `replica_staleness`.
    last_answer: Option<(Instant, Option<Instant>)>,
    pub detour: Option<Detour>,
}

/// A read on its way to a replica, or there.
pub struct Detour {
    pub work: Work,
    pub fresh_as_of: Instant,
    /// For how long it waits for the replica to be that fresh, and until when.
    pub patience: Duration,
    pub until: Instant,
    pub clearance: Option<Clearance>,
}

impl Reading {
    pub fn note_answer(&mut self, now: Instant) {
        let clearance = self.detour.as_ref().and_then(|detour| detour.clearance);
        self.last_answer = Some((now, clearance.map(|clearance| clearance.connection)));
    }

    /// How fresh a replica must be for the session to lose sight of nothing that it has seen, given what any read needs.
    pub fn needs(&self, any: Instant) -> Instant {
        self.last_answer.map_or(any, |(at, _)| at.max(any))
    }

    /// Whether its last answer came from this replica, which therefore has all that the session has seen.
    pub fn stays_with(&self, clearance: &Clearance) -> bool {
        self.last_answer.is_some_and(|(_, connection)| connection == Some(clearance.connection))
    }
}

impl Detour {
    pub fn verdict(&self) -> Verdict {
        self.work.set.progress.verdict(self.work.replica, self.fresh_as_of)
    }

    /// Whether the read may run on a backend of `server` that had logged in by `opened_at`.
    pub fn is_cleared_for(&self, server: ServerId, opened_at: Instant) -> bool {
        match (self.clearance, self.verdict()) {
            (Some(then), Verdict::Go(now)) => now.connection == then.connection && now.covers(server, opened_at),
            _ => false,
        }
    }
}
