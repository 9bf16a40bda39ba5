//! Which reads are worth a replica. The host chooses the replica, and sees that it is fresh.

use std::time::{Duration, Instant};

use crate::config::Convoys;
use crate::pool::{Mode, PoolKey, Scheduler};
use crate::server::Stay;
use crate::session::{Backend, Read, Rules, Session, Standing, Want};

/// A read that takes the server this long is worth a look at the primary's WAL position.
const HEAVY: Duration = Duration::from_millis(1);
const SLOTS: usize = 1024;

/// What one worker knows about one pool's reads and replicas.
#[derive(Debug, Default)]
pub struct Routing {
    /// What any answer of the primary's takes.
    round_trip: Duration,
    /// Some replica is fit.
    is_open: bool,
    has_reads: bool,
    /// Shapes, each with the mean time of its latest answers. A new shape takes the place of an old one.
    weights: Vec<Option<(u32, Duration)>>,
}

/// A read that should go to a replica.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// What its shape has taken so far.
    pub cost: Duration,
    /// If not, it goes only because the primary's pool is busy, and only to a replica that is not.
    pub is_heavy: bool,
}

/// A client's next request, and the pool that would serve it on the primary.
pub(super) struct Case<'a> {
    pub want: &'a Want,
    pub session: &'a Session,
    pub rules: &'a Rules,
    pub scheduler: &'a Scheduler,
    pub pool: PoolKey,
}

impl Routing {
    /// Takes the host's word on whether some replica is fit, and on what any answer of the primary's takes.
    pub fn update(&mut self, is_open: bool, round_trip: Duration) {
        (self.is_open, self.round_trip) = (is_open, round_trip);
    }

    /// Whether there has been a read since the last call.
    pub fn take_reads(&mut self) -> bool {
        std::mem::take(&mut self.has_reads)
    }

    /// A read of this shape has been answered, on the primary or on a replica.
    pub(super) fn weigh(&mut self, shape: u32, took: Duration) {
        let mean = self.weight(shape).map_or(took, |mean| mean - mean / 4 + took / 4);
        self.weights.resize(SLOTS, None);
        self.weights[shape as usize % SLOTS] = Some((shape, mean));
    }

    /// For a client with no backend. `None` if its request is no read of an application's.
    pub(super) fn judge_queued(&mut self, case: &Case<'_>, mode: Mode) -> Option<Result<Candidate, Stay>> {
        let verdict = self.judge(case)?;
        match mode {
            Mode::Transaction => Some(verdict),
            Mode::Session => Some(verdict.and(Err(Stay::Holding))),
            Mode::Internal => None,
        }
    }

    /// Whether a client should give up its idle backend, as it does for a heavy read if it keeps that for no certain
    /// reason. `None` if its request is no read.
    pub(super) fn judge_attached(&mut self, case: &Case<'_>, core: &Backend, now: Instant) -> Option<Result<(), Stay>> {
        let holds = match core.standing(now) {
            Standing::Lingering(_) => core.lingers_for_sequences() || !core.pins().is_empty(),
            standing => standing == Standing::Pinned,
        };
        Some(match self.judge(case)? {
            _ if core.is_in_transaction() => Err(Stay::Transaction),
            Ok(read) if !read.is_heavy => Err(Stay::Light),
            Ok(_) | Err(Stay::Settings) if holds => Err(Stay::Holding),
            Ok(_) if !self.is_open => Err(Stay::Unavailable),
            // Its latest settings are known only once it has left.
            Ok(_) | Err(Stay::Settings) => Ok(()),
            Err(why) => Err(why),
        })
    }

    fn judge(&mut self, &Case { want, session, rules, scheduler, pool }: &Case<'_>) -> Option<Result<Candidate, Stay>> {
        let read = want.read?;
        self.has_reads = true;
        Some(match want.ride {
            _ if session.is_in_transaction() => Err(Stay::Transaction),
            _ if read == Read::OfServer => Err(Stay::ServerState),
            None => Err(Stay::Batch),
            Some(ride) => {
                let cost = self.weight(ride.shape).unwrap_or_default();
                let is_heavy = cost >= HEAVY + self.round_trip || scheduler.rules(pool).convoys == Convoys::Forced;
                if !is_heavy && !scheduler.is_starved(pool) {
                    Err(Stay::Light)
                } else if session.is_serializable(rules) {
                    Err(Stay::Settings)
                } else {
                    Ok(Candidate { cost, is_heavy })
                }
            }
        })
    }

    fn weight(&self, shape: u32) -> Option<Duration> {
        let (known, mean) = (*self.weights.get(shape as usize % SLOTS)?)?;
        (known == shape).then_some(mean)
    }
}
