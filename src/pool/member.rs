//! A backend as a member of its pool: its place, its age, what it is blocked on, and when it is closed.

use std::fmt;
use std::time::{Duration, Instant};

use super::keys::ClientKey;
use super::quota::{Holder, Permit, Place, Quota};
use super::rules::Rules;
use crate::config::Timeout;

/// From this age on, a holder's backend no longer counts towards its pool's share of a cap. Pools would take places from
/// each other without end if brief locks moved that share.
const LASTING: Duration = Duration::from_millis(250);

/// How long a free backend stays outside the pool, in case another backend is pinned and can swap places with it.
const SPARE_IDLE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseReason {
    Timeout(Timeout),
    Other(&'static str),
}

impl fmt::Display for CloseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Timeout(timeout) => timeout.name(),
            Self::Other(reason) => reason,
        })
    }
}

/// Why nothing may be sent to a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// A cancel will be sent at that time, if the statement still runs.
    CancelDue(Instant),
    /// A cancel is on its way, and could hit whatever was sent now.
    CancelSent,
    /// Since that time, the next statement has waited for this.
    Awaiting(Awaited, Instant),
    /// The next statement signals a pid, and the client that has it is being looked for.
    Lookup,
}

/// What a statement waits for that no event announces, and that is therefore polled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// A catalog that can judge it, which has been asked for.
    Catalog,
    /// The endings that were answered early.
    Endings,
}

/// It moves between workers with its backend.
#[derive(Debug)]
pub struct Member {
    permit: Permit,
    opened_at: Instant,
    last_used: Instant,
    /// Scales its lifetime and idle limit, so that backends that were opened together do not close together.
    jitter: f64,
    has_served: bool,
    /// The client that it was opened for, until that has had it.
    earmark: Option<ClientKey>,
    /// Why it must be closed once it is free.
    retirement: Option<&'static str>,
    needs_recheck: bool,
    blocked: Option<Blocked>,
    /// Since when its client has counted as a holder.
    holder: Option<(Holder, Instant)>,
}

impl Member {
    pub(super) fn new(permit: Permit, earmark: Option<ClientKey>, jitter: f64, now: Instant) -> Self {
        Self {
            permit,
            opened_at: now,
            last_used: now,
            jitter,
            has_served: false,
            earmark,
            retirement: None,
            needs_recheck: false,
            blocked: None,
            holder: None,
        }
    }

    pub fn opened_at(&self) -> Instant {
        self.opened_at
    }

    pub fn last_used(&self) -> Instant {
        self.last_used
    }

    /// Whether it will be closed once it is free.
    #[inline]
    pub fn is_retired(&self) -> bool {
        self.retirement.is_some()
    }

    #[inline]
    pub fn is_being_cancelled(&self) -> bool {
        matches!(self.blocked, Some(Blocked::CancelDue(_) | Blocked::CancelSent))
    }

    pub fn is_cancel_sent(&self) -> bool {
        self.blocked == Some(Blocked::CancelSent)
    }

    /// Whether it counts against `pool_size`.
    #[inline]
    pub fn is_in_pool(&self) -> bool {
        self.permit.place() == Place::Pool
    }

    pub fn into_permit(self) -> Permit {
        self.permit
    }

    pub(super) fn has_served(&self) -> bool {
        self.has_served
    }

    pub(super) fn place(&self) -> Place {
        self.permit.place()
    }

    pub(super) fn permit(&mut self) -> &mut Permit {
        &mut self.permit
    }

    #[inline]
    pub(super) fn note_use(&mut self, now: Instant) {
        (self.last_used, self.has_served) = (now, true);
    }

    #[inline]
    pub(super) fn take_earmark(&mut self) -> Option<ClientKey> {
        self.earmark.take()
    }

    pub(super) fn retire(&mut self, reason: &'static str) {
        self.retirement.get_or_insert(reason);
    }

    pub(super) fn request_recheck(&mut self) {
        self.needs_recheck = true;
    }

    #[inline]
    pub(super) fn take_recheck(&mut self) -> bool {
        std::mem::take(&mut self.needs_recheck)
    }

    #[inline]
    pub(super) fn blocked(&self) -> Option<Blocked> {
        self.blocked
    }

    #[inline]
    pub(super) fn set_blocked(&mut self, blocked: Option<Blocked>) {
        self.blocked = blocked;
    }

    #[inline]
    pub(super) fn holding_since(&self) -> Option<Instant> {
        self.holder.as_ref().map(|(_, since)| *since)
    }

    pub(super) fn age_holder(&mut self, quota: &Quota, now: Instant) {
        if let Some((holder, _)) = self.holder.as_mut().filter(|(_, since)| now >= *since + LASTING) {
            quota.note_lasting(holder);
        }
    }

    pub(super) fn set_holder(&mut self, holder: Option<Holder>, now: Instant) {
        self.holder = holder.map(|holder| (holder, now));
    }

    /// Why it should not serve another client, now that it holds nothing. `is_wanted`: somebody waits for a backend.
    #[inline]
    pub(super) fn reason_to_close(
        &self,
        rules: &Rules,
        quota: &Quota,
        is_wanted: bool,
        now: Instant,
    ) -> Option<CloseReason> {
        let reason = if let Some(reason) = self.retirement {
            reason
        } else if rules.paused {
            "paused"
        } else if rules.closing && !is_wanted {
            "its pool is closing"
        } else if (self.has_served || !is_wanted) && self.is_past(self.opened_at, rules.lifetime, now) {
            return Some(CloseReason::Timeout(Timeout::ServerLifetime));
        } else if self.is_in_pool() && quota.pooled() > rules.size + rules.reserve_size {
            "the pool is over its size"
        } else if self.place() == Place::Allowance && quota.pinned() > quota.allowance() && quota.vacancies() == 0 {
            "the allowance is over its size"
        } else if rules.is_capped && (self.has_served || !is_wanted) && quota.is_over_cap() {
            "its place under a cap is needed"
        } else {
            return None;
        };
        Some(CloseReason::Other(reason))
    }

    /// Why it has been free for too long.
    pub(super) fn reason_to_expire(&self, rules: &Rules, quota: &Quota, now: Instant) -> Option<CloseReason> {
        let idle = now.saturating_duration_since(self.last_used);
        if !self.is_in_pool() {
            (idle >= SPARE_IDLE).then_some(CloseReason::Other("it is no longer needed outside the pool"))
        } else if quota.pooled() > rules.size && idle >= rules.reserve_timeout.max(SPARE_IDLE) {
            Some(CloseReason::Other("the reserve is no longer needed"))
        } else {
            let is_idle = self.is_past(self.last_used, rules.idle_limit, now) && quota.pooled() > rules.min_size;
            is_idle.then_some(CloseReason::Timeout(Timeout::ServerIdle))
        }
    }

    #[inline]
    fn is_past(&self, since: Instant, limit: Option<Duration>, now: Instant) -> bool {
        let age = now.saturating_duration_since(since);
        // The first test spares most calls the multiplication.
        limit.is_some_and(|limit| age >= limit / 2 && age >= limit.mul_f64(self.jitter))
    }
}
