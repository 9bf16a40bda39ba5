//! What is known of one standby, and what follows from it: whether it may serve, and how fresh it is. No I/O.

use std::fmt;
use std::time::{Duration, Instant};

use super::history::History;
use super::readings::{Description, Probe};
use crate::upstream::facts::ServerId;
use crate::wire::PgError;

/// A standby whose replay has not moved for this long is not in the middle of a record.
const STILL_AFTER: Duration = Duration::from_millis(50);

/// Why a replica serves no read.
#[derive(Clone, Debug, PartialEq)]
pub enum Unfit {
    /// It has not been asked lately, as its pool has had no reads.
    Unwatched,
    Unreachable(PgError),
    PrimaryUnknown(PgError),
    NotInRecovery,
    OtherCluster,
    OtherTimeline {
        replica: i32,
        primary: i32,
    },
    /// It has replayed WAL that the primary never wrote.
    Diverged,
    Setting {
        name: String,
        replica: String,
        primary: String,
    },
    Serializable,
}

/// Proof that a replica has every commit that was acknowledged before `fresh_as_of`.
#[derive(Clone, Copy, Debug)]
pub struct Clearance {
    pub fresh_as_of: Instant,
    /// Names the connection that gave the proof. Replay never goes back while one connection lives, as it may after a
    /// restart or a crash.
    pub connection: Instant,
    server: ServerId,
    probed_at: Instant,
}

/// What a read, or a trial in a read's place, is waiting for.
#[derive(Clone, Copy)]
pub struct Demand {
    pub fresh_as_of: Instant,
    pub until: Instant,
}

/// What one connection has shown of a standby.
pub struct Standby {
    pub server: Description,
    id: ServerId,
    opened_at: Instant,
    /// The latest probe, while no look at the primary vouches for it, and the latest for which one does.
    pending: Option<Probe>,
    accepted: Option<Probe>,
    /// When its replay was first seen where the accepted probe found it.
    still_since: Instant,
    has_diverged: bool,
    fresh_as_of: Option<Instant>,
}

impl Standby {
    pub fn new(server: Description, id: ServerId, opened_at: Instant) -> Self {
        let (pending, accepted, fresh_as_of) = Default::default();
        Self { server, id, opened_at, pending, accepted, still_since: opened_at, has_diverged: false, fresh_as_of }
    }

    pub fn opened_at(&self) -> Instant {
        self.opened_at
    }

    pub fn add(&mut self, probe: Probe) {
        self.pending = Some(probe);
    }

    /// The primary is watched on another connection from now on, and may be another server.
    pub fn forget_primary(&mut self) {
        (self.pending, self.accepted, self.fresh_as_of, self.has_diverged) = Default::default();
    }

    /// Draws the conclusions from the probes and the looks so far.
    pub fn settle(&mut self, primary: &History) {
        let Some(look) = primary.latest() else { return };
        if let Some(probe) = &self.pending {
            let is_ahead = probe.replayed > look.inserted;
            // A commit that waits for a synchronous standby is not yet visible on the primary, and one of another history never is.
            let shows_more = probe.xmax > look.xmax || look.runs_any(&probe.committed);
            self.has_diverged |= is_ahead && look.asked_at >= probe.answered_at;
            if !is_ahead && !shows_more {
                // A commit shows in the snapshot before its record counts as replayed.
                let state = |probe: &Probe| (probe.replayed, probe.received, probe.xmin, probe.xmax);
                if self.accepted.as_ref().is_none_or(|earlier| state(earlier) != state(probe)) {
                    self.still_since = probe.answered_at;
                }
                self.accepted = self.pending.take();
            }
        }
        let Some(probe) = &self.accepted else { return };
        // The probe must be as recent as the look, since a standby may be promoted at any time.
        let covered = primary.covered_until(probe, self.is_still(probe)).map(|until| until.min(probe.asked_at));
        self.fresh_as_of = self.fresh_as_of.max(covered);
    }

    pub fn check(&self, primary: &Description) -> Result<(), Unfit> {
        let own = &self.server;
        if own.cluster != primary.cluster {
            Err(Unfit::OtherCluster)
        } else if !own.is_standby {
            Err(Unfit::NotInRecovery)
        } else if own.timeline != primary.timeline {
            Err(Unfit::OtherTimeline { replica: own.timeline, primary: primary.timeline })
        } else if self.has_diverged {
            Err(Unfit::Diverged)
        } else if let Some(((name, replica), (_, primary))) =
            own.settings.iter().zip(&primary.settings).find(|(own, primary)| own != primary)
        {
            Err(Unfit::Setting { name: name.clone(), replica: replica.clone(), primary: primary.clone() })
        } else if own.settings.iter().any(|(name, value)| name.ends_with("_isolation") && value == "serializable") {
            Err(Unfit::Serializable)
        } else {
            Ok(())
        }
    }

    /// Good only while [`check`](Self::check) passes.
    pub fn clearance(&self) -> Option<Clearance> {
        let (fresh_as_of, probed_at) = (self.fresh_as_of?, self.accepted.as_ref()?.asked_at);
        Some(Clearance { fresh_as_of, connection: self.opened_at, server: self.id, probed_at })
    }

    pub fn meets(&self, demand: &Demand) -> bool {
        self.fresh_as_of >= Some(demand.fresh_as_of)
    }

    /// Whether a probe waits for a look to vouch for it.
    pub fn awaits_look(&self) -> bool {
        self.pending.is_some()
    }

    pub fn last_asked(&self) -> Option<Instant> {
        self.pending.as_ref().or(self.accepted.as_ref()).map(|probe| probe.asked_at)
    }

    /// In time and in bytes.
    pub fn lag(&self, primary: &History) -> Option<(Duration, u64)> {
        self.accepted.as_ref().map(|probe| primary.lag(probe, self.is_still(probe)))
    }

    fn is_still(&self, probe: &Probe) -> bool {
        probe.asked_at >= self.still_since + STILL_AFTER
    }
}

impl Clearance {
    /// Whether it holds for a backend on `server` that had logged in by `opened_at`. A later one may have found the
    /// server restarted, and further back in the WAL.
    pub fn covers(&self, server: ServerId, opened_at: Instant) -> bool {
        server == self.server && opened_at <= self.probed_at
    }
}

impl fmt::Display for Unfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unwatched => f.write_str("no read has needed it lately"),
            Self::Unreachable(error) => write!(f, "it cannot be asked: {error}"),
            Self::PrimaryUnknown(error) => write!(f, "the primary cannot be asked: {error}"),
            Self::NotInRecovery => f.write_str("it is not a standby"),
            Self::OtherCluster => f.write_str("it belongs to another cluster"),
            Self::OtherTimeline { replica, primary } => {
                write!(f, "it is on timeline {replica}, and the primary on {primary}")
            }
            Self::Diverged => f.write_str("it has replayed WAL that the primary never wrote"),
            Self::Setting { name, replica, primary } => {
                write!(f, "its {name} is {replica:?}, and the primary's {primary:?}")
            }
            Self::Serializable => f.write_str("transactions are serializable by default, which a standby refuses"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::readings::Look;
    use super::*;

    /// A primary and a standby on a clock that each reading moves on by 100 ms.
    struct Pair {
        primary: History,
        standby: Standby,
        now: Instant,
    }

    impl Pair {
        fn new(is_synchronous: bool) -> Self {
            let (server, now) = (Description { wal_page_len: 8192, ..Description::default() }, Instant::now());
            let standby = Standby::new(Description { is_standby: true, ..server.clone() }, ServerId::default(), now);
            Self { primary: History::new(Description { is_synchronous, ..server }), standby, now }
        }

        /// Returns what a read that was sent just before would need.
        fn look(&mut self, xmax: u64, flushed: u64, inserted: u64) -> Demand {
            self.now += 2 * STILL_AFTER;
            self.primary.add(Look { asked_at: self.now, snapshot: xmax.to_string(), xmax, inserted, flushed });
            self.standby.settle(&self.primary);
            Demand { fresh_as_of: self.now, until: self.now }
        }

        fn probe(&mut self, xmax: u64, replayed: u64) -> &Standby {
            self.probe_with(xmax, replayed, replayed)
        }

        fn probe_with(&mut self, xmax: u64, replayed: u64, received: u64) -> &Standby {
            self.now += 2 * STILL_AFTER;
            let (asked_at, received) = (self.now, Some(received));
            self.standby.add(Probe {
                asked_at,
                answered_at: asked_at,
                xmin: xmax,
                xmax,
                replayed,
                received,
                committed: Vec::new(),
            });
            self.standby.settle(&self.primary);
            &self.standby
        }
    }

    #[test]
    fn an_asynchronous_commit_is_awaited_though_it_is_not_flushed() {
        let mut pair = Pair::new(false);
        let read = pair.look(11, 1000, 1200);
        assert!((0..3).all(|_| !pair.probe(10, 1000).meets(&read)));
        assert!(pair.probe(11, 1200).meets(&read));
    }

    #[test]
    fn unflushed_wal_without_a_commit_is_not_awaited() {
        let mut pair = Pair::new(false);
        pair.look(10, 1000, 1000);
        let read = pair.look(10, 1000, 1200);
        assert!(pair.probe(10, 1000).meets(&read));

        let read = pair.look(11, 2000, 2200);
        assert!(pair.probe(11, 2000).meets(&read));
    }

    #[test]
    fn a_standby_that_may_be_replaying_a_commit_is_awaited_until_it_stands_still() {
        let mut pair = Pair::new(false);
        let read = pair.look(11, 2000, 2200);
        assert!(!pair.probe_with(11, 1900, 2000).meets(&read));
        assert!(pair.probe_with(11, 1900, 2000).meets(&read));
    }

    #[test]
    fn a_position_just_past_a_page_header_is_reached_at_the_page() {
        for (offset, is_reached) in [(24, true), (40, true), (48, false)] {
            let mut pair = Pair::new(false);
            let read = pair.look(10, 8192, 8192 + offset);
            assert!(!pair.probe(9, 8184).meets(&read));
            assert_eq!(pair.probe(9, 8192).meets(&read), is_reached);
        }
    }

    #[test]
    fn a_standby_that_is_ahead_serves_only_once_the_primary_is_seen_as_far() {
        for (later, verdict) in [(3000, Ok(())), (1000, Err(Unfit::Diverged))] {
            let mut pair = Pair::new(false);
            let read = pair.look(10, 1000, 1000);
            assert!(!pair.probe(12, 2000).meets(&read));
            pair.look(12, later, later);
            assert_eq!(
                (pair.standby.meets(&read), pair.standby.check(&pair.primary.server)),
                (verdict.is_ok(), verdict)
            );
        }
    }

    #[test]
    fn a_commit_that_awaits_a_synchronous_standby_keeps_reads_on_the_primary() {
        let mut pair = Pair::new(true);
        let read = pair.look(10, 2000, 2000);
        assert!(!pair.probe(11, 2000).meets(&read));
        pair.look(11, 2000, 2000);
        assert!(pair.standby.meets(&read));
    }

    #[test]
    fn lag_counts_from_the_first_commit_that_is_lacking_however_many_follow() {
        let mut pair = Pair::new(false);
        (1..=500).for_each(|commits| _ = pair.look(10 + commits, 8192 * commits, 8192 * commits));
        pair.probe(10, 0);
        assert_eq!(pair.standby.lag(&pair.primary), Some((1000 * STILL_AFTER, 8192 * 500)));
    }
}
