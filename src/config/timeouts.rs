//! Every timeout: its default, which layer's value wins, and which must be smaller than which.
//!
//! A user's value wins over a database's, and that over the global one. A contradiction of [`ORDER`] between values
//! that were written is refused. A default gives way instead.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use self::Timeout::*;
use super::Word;
use super::words::words;

words! {
    #[derive(PartialOrd, Ord)]
    Timeout {
        /// The longest wait for a backend.
        Queue = "queue",
        /// The session's default `lock_timeout`.
        Lock = "lock",
        /// The session's default `statement_timeout`.
        Statement = "statement",
        Transaction = "transaction",
        /// An idle transaction whose table lock keeps plain reads or writes waiting.
        IdleBlocker = "idle_blocker",
        /// The same for row locks.
        IdleRowBlocker = "idle_row_blocker",
        IdleInTransaction = "idle_in_transaction",
        /// A client that sits idle on session locks.
        IdlePinned = "idle_pinned",
        /// A client that holds nothing.
        ClientIdle = "client_idle",
        ServerIdle = "server_idle",
        ServerLifetime = "server_lifetime",
        /// The longest that a lock outlives a lost link or a dead pgpin. It cannot be off.
        Lease = "lease",
        /// The application's own limit on a request, declared so that it can be checked.
        AppDeadline = "app_deadline",
        /// How long the application's own pool keeps a connection, declared so that it can be checked.
        AppPoolLifetime = "app_pool_lifetime",
        /// From a client's connecting to its having logged in.
        Login = "login",
        /// Connecting and logging in to Postgres.
        Connect = "connect",
        /// How long clients wait for a server that is down, counted from its failure.
        Outage = "outage",
    }
}

/// Among the timeouts that are set, the sum on the left must be smaller than the one on the right.
const ORDER: [(&[Timeout], Timeout); 8] = [
    (&[Lock], Statement),
    (&[Statement], Transaction),
    (&[Lock], Transaction),
    (&[Queue, Statement], AppDeadline),
    (&[Outage], Queue),
    (&[IdleBlocker], IdleInTransaction),
    (&[ServerIdle], ServerLifetime),
    (&[AppPoolLifetime], ClientIdle),
];

const MIN_LEASE: Duration = Duration::from_millis(100);
const DEFAULT_LEASE: Duration = Duration::from_secs(30);

/// Those that are not here are off, or the server's.
const DEFAULTS: [(Timeout, Duration); 8] = [
    (Queue, Duration::from_secs(30)),
    (IdleBlocker, Duration::from_secs(30)),
    (ServerIdle, Duration::from_secs(4 * 60)),
    (ServerLifetime, Duration::from_secs(60 * 60)),
    (Lease, DEFAULT_LEASE),
    (Login, Duration::from_secs(15)),
    (Connect, Duration::from_secs(10)),
    (Outage, Duration::from_secs(10)),
];

impl Timeout {
    pub const ALL: [Self; Self::WORDS.len()] = {
        let mut all = [Queue; Self::WORDS.len()];
        let mut index = 0;
        while index < all.len() {
            all[index] = Self::WORDS[index].1;
            index += 1;
        }
        all
    };

    pub fn name(self) -> &'static str {
        self.word()
    }

    /// Whether the server's own setting applies while this one is not written.
    pub fn is_inherited(self) -> bool {
        matches!(self, Lock | Statement | IdleInTransaction)
    }

    /// Refuses a value that this timeout cannot have. Zero is "off".
    pub(super) fn check(self, value: Duration) -> Result<(), &'static str> {
        if self == Lease && value < MIN_LEASE {
            return Err("the lease cannot be off, or shorter than 100ms");
        }
        if (self == Lease || self.is_inherited()) && value.as_millis() > i32::MAX as u128 {
            return Err("Postgres cannot time more than 24 days");
        }
        Ok(())
    }
}

/// A timeout that is set. `Display` gives `30s (the default)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    pub value: Duration,
    /// Such as `the default`, or `[users.app.timeouts] at pgpin.toml:14`.
    pub origin: Arc<str>,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", humantime::format_duration(self.value), self.origin)
    }
}

/// The timeouts of one place in the configuration: global, a database's or a user's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TimeoutLayer(Vec<(Timeout, Entry)>);

impl TimeoutLayer {
    /// Records what the user wrote. `None` is "off".
    pub fn write(&mut self, timeout: Timeout, limit: Option<Limit>) {
        self.put(timeout, Entry { limit, written: true });
    }

    /// Replaces a default with another, which still gives way to what is written.
    pub fn presume(&mut self, timeout: Timeout, limit: Option<Limit>) {
        self.put(timeout, Entry { limit, written: false });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn put(&mut self, timeout: Timeout, entry: Entry) {
        self.0.retain(|(other, _)| *other != timeout);
        self.0.push((timeout, entry));
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Entry {
    limit: Option<Limit>,
    written: bool,
}

/// The timeouts in effect for one database and user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timeouts([Entry; Timeout::ALL.len()]);

impl Default for Timeouts {
    fn default() -> Self {
        let origin: Arc<str> = "the default".into();
        let mut timeouts = Self(Default::default());
        for (timeout, value) in DEFAULTS {
            timeouts.0[timeout as usize].limit = Some(Limit { value, origin: origin.clone() });
        }
        timeouts
    }
}

impl Timeouts {
    /// The defaults under `layers`, of which the last wins.
    pub fn layered<'a>(layers: impl IntoIterator<Item = &'a TimeoutLayer>) -> Self {
        let mut timeouts = Self::default();
        for (timeout, entry) in layers.into_iter().flat_map(|layer| &layer.0) {
            timeouts.0[*timeout as usize] = entry.clone();
        }
        for (smaller, larger) in ORDER {
            timeouts.give_way(smaller, larger);
        }
        timeouts
    }

    /// `None`: off, or the server's.
    pub fn get(&self, timeout: Timeout) -> Option<&Limit> {
        self.0[timeout as usize].limit.as_ref()
    }

    /// Whether the user wrote it, even as "off".
    pub fn is_written(&self, timeout: Timeout) -> bool {
        self.0[timeout as usize].written
    }

    /// Changes a value, but not whether it counts as written.
    pub fn set(&mut self, timeout: Timeout, limit: Option<Limit>) {
        self.0[timeout as usize].limit = limit;
    }

    pub fn lease(&self) -> Duration {
        self.get(Lease).map_or(DEFAULT_LEASE, |limit| limit.value)
    }

    /// The timeouts that are set, smallest first.
    pub fn chain(&self) -> Vec<(Timeout, &Limit)> {
        let mut chain: Vec<_> = self.limits(&Timeout::ALL).collect();
        chain.sort_by_key(|(_, limit)| limit.value);
        chain
    }

    /// Every rule of the order that these values break.
    pub fn contradictions(&self) -> impl Iterator<Item = Contradiction> {
        ORDER.into_iter().filter_map(|(smaller, larger)| self.contradiction(smaller, larger))
    }

    fn contradiction(&self, smaller: &[Timeout], larger: Timeout) -> Option<Contradiction> {
        let bound = self.get(larger)?;
        let sum: Duration = self.limits(smaller).map(|(_, limit)| limit.value).sum();
        (!sum.is_zero() && sum >= bound.value).then(|| Contradiction {
            smaller: self.limits(smaller).map(|(timeout, limit)| (timeout, limit.clone())).collect(),
            larger: (larger, bound.clone()),
        })
    }

    /// Restores one rule by moving a default: down to half of the room that is left, or up to twice what it must exceed.
    fn give_way(&mut self, smaller: &[Timeout], larger: Timeout) {
        let Some(Contradiction { smaller, larger: (_, bound) }) = self.contradiction(smaller, larger) else { return };
        let sum: Duration = smaller.iter().map(|(_, limit)| limit.value).sum();
        // Of two defaults the smaller gives way, as the larger may itself have been lowered for another rule.
        if !self.is_written(larger) && smaller.iter().any(|(timeout, _)| self.is_written(*timeout)) {
            let origin = format!("the default, raised to stay above {}", smaller[0].0).into();
            self.set(larger, Some(Limit { value: sum * 2, origin }));
        } else if let Some((timeout, limit)) = smaller.iter().find(|(timeout, _)| !self.is_written(*timeout)) {
            let room = bound.value.saturating_sub(sum - limit.value);
            let origin = format!("the default, lowered to stay below {larger}").into();
            self.set(*timeout, (!room.is_zero()).then(|| Limit { value: room / 2, origin }));
        }
    }

    fn limits<'a>(&'a self, timeouts: &[Timeout]) -> impl Iterator<Item = (Timeout, &'a Limit)> {
        timeouts.iter().filter_map(|&timeout| Some((timeout, self.get(timeout)?)))
    }
}

/// A broken rule of the order. `Display` names both sides and a fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contradiction {
    pub smaller: Vec<(Timeout, Limit)>,
    pub larger: (Timeout, Limit),
}

impl fmt::Display for Contradiction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (larger, bound) = &self.larger;
        let terms: Vec<_> = self.smaller.iter().map(|(timeout, limit)| format!("{timeout} = {limit}")).collect();
        let names: Vec<_> = self.smaller.iter().map(|(timeout, _)| timeout.name()).collect();
        let sum = self.smaller.iter().map(|(_, limit)| limit.value).sum();
        write!(
            f,
            "{} must be smaller than {larger} = {bound}: lower {} below {}, or raise {larger} above {}",
            terms.join(" plus "),
            names.join(" + "),
            humantime::format_duration(bound.value),
            humantime::format_duration(sum),
        )
    }
}
