//! Where the workers and the watchers meet: what is known of each server, and what reads are waiting for. No I/O.

use std::time::{Duration, Instant};

use super::history::History;
use super::readings::{Description, Look, Probe};
use super::standby::{Clearance, Demand, Standby, Unfit};
use crate::upstream::facts::ServerId;
use crate::wire::PgError;

/// How often a replica that is behind is given another chance, while there are reads for it.
const TRIAL_INTERVAL: Duration = Duration::from_millis(20);

/// An answer that takes longer counts as this, so that one stall does not make reads wait for long.
const LONGEST_DELAY: Duration = Duration::from_millis(50);

pub struct Board {
    /// With when its connection was opened. The error is `None` while it is not watched.
    primary: Result<(History, Instant), Option<PgError>>,
    /// The shortest of the latest looks.
    round_trip: Duration,
    /// The mean of the latest looks and probes, with their waits for a processor.
    usual_delay: Duration,
    replicas: Vec<Replica>,
}

struct Replica {
    standby: Result<Standby, Unfit>,
    /// Why it serves no read, as of the last change.
    objection: Option<Unfit>,
    /// The most that any read needs.
    demand: Option<Demand>,
    /// A read has waited for it in vain, and it has passed no trial since. With the time of the next.
    behind: Option<Instant>,
}

/// What a read is to do about one replica.
#[derive(Clone, Copy, Debug)]
pub enum Verdict {
    Go(Clearance),
    Wait,
    Behind,
    Unfit,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ReplicaState {
    Serving,
    Behind,
    Unfit(Unfit),
}

#[derive(Clone, Debug)]
pub struct ReplicaStatus {
    pub state: ReplicaState,
    /// For how long it has lacked a commit, at least, and how many bytes of WAL it lacks.
    pub lag: Option<(Duration, u64)>,
}

/// Whether a server should be asked.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    None,
    /// The last answer was recent enough, but not what a read is waiting for.
    Again,
    Now,
}

impl Board {
    pub fn new(replicas: usize) -> Self {
        let new = |_| Replica {
            standby: Err(Unfit::Unwatched),
            objection: Some(Unfit::Unwatched),
            demand: None,
            behind: None,
        };
        Self {
            primary: Err(None),
            round_trip: Duration::ZERO,
            usual_delay: Duration::ZERO,
            replicas: (0..replicas).map(new).collect(),
        }
    }

    // For reads.

    pub fn round_trip(&self) -> Duration {
        self.round_trip
    }

    pub fn usual_delay(&self) -> Duration {
        self.usual_delay
    }

    pub fn objection(&self, index: usize) -> Option<&Unfit> {
        self.replicas[index].objection.as_ref()
    }

    pub fn verdict(&self, index: usize, fresh_as_of: Instant) -> Verdict {
        let replica = &self.replicas[index];
        let Some(standby) = replica.fit() else { return Verdict::Unfit };
        match standby.clearance().filter(|clearance| clearance.fresh_as_of >= fresh_as_of) {
            Some(clearance) => Verdict::Go(clearance),
            None if replica.behind.is_some() => Verdict::Behind,
            None => Verdict::Wait,
        }
    }

    /// Has the servers asked until the demand is met or has run out. For a replica that is behind, this is a trial.
    /// Returns whether anything is asked.
    pub fn demand(&mut self, index: usize, mut demand: Demand, now: Instant) -> bool {
        let replica = &mut self.replicas[index];
        if let Some(next_trial) = &mut replica.behind {
            if now < *next_trial {
                return false;
            }
            *next_trial = demand.until.max(now + TRIAL_INTERVAL);
        } else if let Some(earlier) = replica.demand {
            demand = Demand {
                fresh_as_of: demand.fresh_as_of.max(earlier.fresh_as_of),
                until: demand.until.max(earlier.until),
            };
        }
        replica.demand = Some(demand);
        true
    }

    /// A read has waited for a replica in vain.
    pub fn note_miss(&mut self, index: usize, now: Instant) {
        self.replicas[index].behind.get_or_insert(now);
    }

    pub fn status(&self, index: usize) -> ReplicaStatus {
        let replica = &self.replicas[index];
        let state = match (&replica.objection, replica.behind) {
            (Some(objection), _) => ReplicaState::Unfit(objection.clone()),
            (None, Some(_)) => ReplicaState::Behind,
            (None, None) => ReplicaState::Serving,
        };
        ReplicaStatus {
            state,
            lag: replica.fit().zip(self.history()).and_then(|(standby, primary)| standby.lag(primary)),
        }
    }

    /// Whether this backend of a replica was lately seen waiting for a lock that nobody holds on the primary.
    pub fn is_blocked(&self, index: usize, pid: i32) -> bool {
        let (Ok(standby), Some(primary)) = (&self.replicas[index].standby, self.history()) else { return false };
        let is_released = |relation| primary.server.locks.iter().all(|&(_, held)| held != relation);
        standby.server.locks.iter().any(|&(waiter, relation)| waiter == pid && is_released(relation))
    }

    // For the watchers.

    /// The primary's latest snapshot, if its commits wait for a standby.
    pub fn synchronous_snapshot(&self) -> Option<String> {
        Some(self.history().filter(|history| history.server.is_synchronous)?.latest()?.snapshot.clone())
    }

    pub fn need_of_primary(&self, now: Instant) -> Need {
        let last_asked = self.history().and_then(History::latest).map(|look| look.asked_at);
        let needs = self.replicas.iter().filter_map(Replica::unmet);
        needs
            .map(|(standby, demand)| Need::of(demand, last_asked, standby.awaits_look(), now))
            .fold(Need::None, Need::max)
    }

    pub fn need_of_replica(&self, index: usize, now: Instant) -> Need {
        let Some((standby, demand)) = self.replicas[index].unmet() else { return Need::None };
        let has_look = self.history().and_then(History::latest).is_some_and(|look| look.asked_at >= demand.fresh_as_of);
        match Need::of(demand, standby.last_asked(), has_look, now) {
            // A newer probe would only push the look that it needs further out.
            _ if standby.awaits_look() => Need::None,
            need => need,
        }
    }

    /// `opened_at` is that of the connection.
    pub fn note_look(&mut self, server: &Description, opened_at: Instant, look: Look, now: Instant) {
        let took = now.saturating_duration_since(look.asked_at);
        self.note_delay(took);
        match &mut self.primary {
            Ok((history, known)) if *known == opened_at => {
                history.server.update(server);
                history.add(look);
                // It rises slowly, so that a primary which has moved away is followed.
                self.round_trip = took.min(self.round_trip + self.round_trip / 256);
            }
            _ => {
                let mut history = History::new(server.clone());
                history.add(look);
                self.replicas.iter_mut().flat_map(|replica| &mut replica.standby).for_each(Standby::forget_primary);
                (self.primary, self.round_trip) = (Ok((history, opened_at)), took);
            }
        }
        (0..self.replicas.len()).for_each(|index| self.settle(index, now));
    }

    pub fn lose_primary(&mut self, error: Option<PgError>, now: Instant) {
        self.primary = Err(error);
        (0..self.replicas.len()).for_each(|index| self.settle(index, now));
    }

    /// There is no probe of a server that is not a standby.
    pub fn note_probe(
        &mut self,
        index: usize,
        server: &Description,
        (id, opened_at): (ServerId, Instant),
        probe: Option<Probe>,
        now: Instant,
    ) {
        probe.as_ref().inspect(|probe| self.note_delay(now.saturating_duration_since(probe.asked_at)));
        let known = &mut self.replicas[index].standby;
        if !known.as_ref().is_ok_and(|standby| standby.opened_at() == opened_at) {
            *known = Ok(Standby::new(server.clone(), id, opened_at));
        }
        if let Ok(standby) = known {
            standby.server.update(server);
            probe.into_iter().for_each(|probe| standby.add(probe));
        }
        self.settle(index, now);
    }

    pub fn lose_replica(&mut self, index: usize, why: Unfit, now: Instant) {
        self.replicas[index].standby = Err(why);
        self.settle(index, now);
    }

    fn note_delay(&mut self, took: Duration) {
        self.usual_delay = (self.usual_delay * 7 + took.min(LONGEST_DELAY)) / 8;
    }

    fn history(&self) -> Option<&History> {
        self.primary.as_ref().ok().map(|(history, _)| history)
    }

    fn settle(&mut self, index: usize, now: Instant) {
        let Replica { standby, objection, demand, behind } = &mut self.replicas[index];
        *objection = match (standby, &self.primary) {
            (Err(why), _) => Some(why.clone()),
            (_, Err(error)) => Some(error.clone().map_or(Unfit::Unwatched, Unfit::PrimaryUnknown)),
            (Ok(standby), Ok((primary, _))) => {
                standby.settle(primary);
                if demand.take_if(|demand| standby.meets(demand)).is_some_and(|met| now <= met.until) {
                    *behind = None;
                }
                standby.check(&primary.server).err()
            }
        };
    }
}

impl Replica {
    fn fit(&self) -> Option<&Standby> {
        self.standby.as_ref().ok().filter(|_| self.objection.is_none())
    }

    fn unmet(&self) -> Option<(&Standby, Demand)> {
        self.fit().zip(self.demand)
    }
}

impl Need {
    fn of(demand: Demand, last_asked: Option<Instant>, would_help: bool, now: Instant) -> Self {
        if last_asked < Some(demand.fresh_as_of) {
            Self::Now
        } else if would_help && now < demand.until {
            Self::Again
        } else {
            Self::None
        }
    }
}
