//! Which reads are worth a replica. The host chooses the replica, and sees that it is fresh.

use std::time::Duration;

use crate::config::Convoys;
use crate::pool::{PoolKey, Scheduler};
use crate::server::Stay;
use crate::session::{Read, Rules, Session, Want};

/// A read that takes the server this long is worth a look at the primary's WAL position.
const HEAVY: Duration = Duration::from_millis(1);

/// What the relay and its host tell each other about one pool's replicas.
#[derive(Clone, Copy, Debug, Default)]
pub struct Routing {
    /// What any answer of the primary's takes.
    pub round_trip: Duration,
    /// Some replica is fit.
    pub is_open: bool,
    /// There has been a read since the host last reset this.
    pub has_reads: bool,
}

/// A read that should go to a replica.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// What its shape has taken so far.
    pub cost: Duration,
    /// If not, it goes only because the primary's pool is busy, and only to a replica that is not.
    pub is_heavy: bool,
}

/// Judges the next request of a client that holds nothing. `None` if that is no read.
pub(super) fn judge(
    want: &Want,
    session: &Session,
    (pool, routing, rules): (PoolKey, &mut Routing, &Rules),
    scheduler: &Scheduler,
) -> Option<Result<Candidate, Stay>> {
    let read = want.read?;
    routing.has_reads = true;
    Some(match want.ride {
        _ if session.is_in_transaction() => Err(Stay::Transaction),
        _ if read == Read::OfServer => Err(Stay::ServerState),
        None => Err(Stay::Batch),
        Some(ride) => {
            let cost = scheduler.weight(pool, ride.shape);
            let is_heavy = cost >= HEAVY + routing.round_trip || scheduler.rules(pool).convoys == Convoys::Forced;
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
