//! How the state of a replica, and the reasons why reads stayed on the primary, are shown.

use std::cmp::Reverse;

use crate::server::{Pool, ReplicaView, Stats, Stay};
use crate::upstream::{ReplicaState, Unfit};

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// It is not asked, as its pool has had no reads lately.
    Idle,
    Serving,
    Behind,
    Unfit,
}

impl Health {
    pub fn of(replica: &ReplicaView) -> Self {
        match replica.status.state {
            ReplicaState::Unfit(Unfit::Unwatched) => Self::Idle,
            ReplicaState::Serving => Self::Serving,
            ReplicaState::Behind => Self::Behind,
            ReplicaState::Unfit(_) => Self::Unfit,
        }
    }

    pub fn word(self) -> &'static str {
        ["idle", "serving", "behind", "unfit"][self as usize]
    }
}

/// Why it is unfit, if it is.
pub fn reason(replica: &ReplicaView) -> Option<String> {
    match &replica.status.state {
        ReplicaState::Unfit(why) if Health::of(replica) == Health::Unfit => Some(why.to_string()),
        _ => None,
    }
}

/// The host and port of the replica that a pool is on, if it is on one.
pub fn host(pool: &Pool) -> Option<String> {
    let config = pool.config();
    config.is_replica.then(|| super::text::server(&config.url))
}

/// Such as `light 120, behind 3`, the most frequent first.
pub fn stays(stats: &Stats) -> Option<String> {
    let mut stays: Vec<_> = Stay::NAMES.iter().zip(stats.stays).filter(|&(_, count)| count > 0).collect();
    stays.sort_by_key(|&(_, count)| Reverse(count));
    let words: Vec<_> = stays.iter().map(|(name, count)| format!("{name} {count}")).collect();
    (!words.is_empty()).then(|| words.join(", "))
}
