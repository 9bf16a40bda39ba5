//! One client's time on one backend: when its input goes on, and when the backend is taken back.
//!
//! A client that holds nothing loses its backend at once. One that may hold something keeps it until somebody else wants
//! it, and Postgres is asked only then. Between the two lies an [`Affinity`]: the client holds nothing, but is likely to
//! need this very backend in a moment.

use std::time::{Duration, Instant};

use super::keys::{BackendKey, ClientKey};
use super::lines::Ticket;
use super::request::{Claim, Mode, Request};
use super::sessions::Sessions;
use crate::session::{Backend, Pins, Standing, Want};
use crate::sql::Effects;

/// How long a `BEGIN` that was answered early waits on its backend for the next statement.
const BEGIN_WAIT: Duration = Duration::from_millis(2);
/// How long a client in session mode keeps the backend that it logged in with, before its first statement.
const LOGIN_WAIT: Duration = Duration::from_secs(1);
/// A client that may have taken a lock usually has, and is back at once. This is how long it gets to show that, and how
/// long a lock scan waits for others to join it.
const SCAN_WAIT: Duration = Duration::from_millis(1);
/// A backend that nobody else wants is still asked about, or taken back, once its client has been idle this long. So
/// is that of a busy holder which has been in doubt this long, as other pools may need its room among the holders.
const IDLE_LIMIT: Duration = Duration::from_secs(1);
/// How long a backend waits for a catalog that can be read on no other. Its statements are then judged by the old one.
const CATALOG_WAIT: Duration = Duration::from_secs(1);
/// While others wait, a client that keeps its backend busy without a break is made to pause this often.
const SLICE: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Tenure {
    mode: Mode,
    since: Instant,
    /// When the client last sent or heard something, and when the backend last owed nothing.
    active_at: Instant,
    rested_at: Instant,
    progress: Progress,
    /// Something has happened that may let more of the client's input go on.
    may_submit: bool,
    /// The client's next statement runs here only if the client turns out to hold something.
    is_leaving: bool,
    /// The end of the first affinity for which others had to wait.
    kept_until: Option<Instant>,
    /// When the catalog was asked to judge the client's statements again.
    refresh_since: Option<Instant>,
    /// A lock scan has failed, so it asks about its own locks.
    scans_alone: bool,
    /// The shape of the request that is being timed, which could have ridden in a convoy.
    shape: Option<u32>,
    /// The statement that was last let through the gate makes its client a holder.
    has_claim: bool,
    /// It was let in to listen, and its channels may have yet to be handed over.
    is_starting_to_listen: bool,
    /// When it was last certain that the client holds something.
    confirmed_at: Instant,
    ticket: Option<Ticket>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Attached,
    Submitted,
    Answered,
}

#[derive(Clone, Copy)]
struct Affinity {
    until: Instant,
    reason: Reason,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reason {
    /// Its `BEGIN` was answered early, and can share a write with the next statement.
    Begin,
    /// It has been told this backend's pid.
    Login,
    /// It may ask for `lastval()`.
    Sequence,
    /// It has parsed a statement, and will bind it.
    Bind,
}

/// How much others want the backend.
#[derive(Clone, Copy)]
pub struct Pressure {
    pub is_contended: bool,
    pub is_retired: bool,
    /// Its client counts as a holder.
    pub is_counted: bool,
    pub ask_always: bool,
    /// pgpin has no connection of its own, and waits for a backend to read the catalog on.
    pub is_needed_for_catalog: bool,
}

pub enum Step {
    Submit,
    Begin,
    Check,
    /// Join a lock scan. Before `due`, none should start if others are about to join it, or if `may_be_back`.
    Scan {
        due: Instant,
        may_be_back: bool,
    },
    RefreshCatalog,
    /// It has waited for the catalog since then.
    AwaitCatalog(Instant),
    Resolve,
    Release {
        lingered_for_sequences: bool,
    },
    Wait(Option<Instant>),
    /// It could be taken back, but nobody wants it.
    Keep,
}

impl Tenure {
    #[inline]
    pub fn new(request: &Request, ticket: Option<Ticket>, now: Instant) -> Self {
        Self {
            mode: request.mode,
            since: now,
            active_at: now,
            rested_at: now,
            progress: Progress::Attached,
            may_submit: true,
            is_leaving: false,
            kept_until: None,
            refresh_since: None,
            scans_alone: false,
            shape: request.want.and_then(|want| want.ride).map(|ride| ride.shape),
            has_claim: request.claim != Claim::None,
            is_starting_to_listen: request.claim == Claim::Listens,
            confirmed_at: now,
            ticket,
        }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn since(&self) -> Instant {
        self.since
    }

    pub fn is_long_idle(&self, core: &Backend, now: Instant) -> bool {
        now >= self.active_at + IDLE_LIMIT && !core.is_running()
    }

    /// Whether the client must stay a holder for a `LISTEN` that it was let in with.
    #[inline]
    pub fn is_starting_to_listen(&mut self, core: &Backend) -> bool {
        self.is_starting_to_listen =
            self.is_starting_to_listen && (self.has_claim(core) || core.possible_pins().contains(Pins::LISTEN));
        self.is_starting_to_listen
    }

    /// Whether the client has been counted as a holder for a statement that has yet to be sent.
    #[inline]
    pub fn has_claim(&self, core: &Backend) -> bool {
        self.has_claim && core.is_cleared()
    }

    pub fn awaits_scan(&self, core: &Backend) -> bool {
        core.doubts_only_locks() && !self.scans_alone
    }

    #[inline]
    pub fn note_change(&mut self) {
        self.may_submit = true;
    }

    /// Some of the client's input has been sent.
    #[inline]
    pub fn note_submit(&mut self, now: Instant) {
        self.progress = self.progress.max(Progress::Submitted);
        (self.active_at, self.refresh_since, self.scans_alone) = (now, None, false);
    }

    /// The client has had a ReadyForQuery. If that ends a read that could have ridden, returns its shape and its time.
    #[inline]
    pub fn note_answer(&mut self, now: Instant) -> Option<(u32, Duration)> {
        self.progress = Progress::Answered;
        let took = now.saturating_duration_since(std::mem::replace(&mut self.active_at, now));
        self.shape.take().map(|shape| (shape, took))
    }

    pub fn time_read(&mut self, shape: u32) {
        self.shape = Some(shape);
    }

    pub fn note_failed_scan(&mut self) {
        self.scans_alone = true;
    }

    /// The client's next statement has been let through the gate.
    pub fn admit(&mut self, claim: Claim, ticket: Option<Ticket>) {
        (self.has_claim, self.may_submit, self.ticket) = (claim != Claim::None, true, ticket);
        self.is_starting_to_listen |= claim == Claim::Listens;
    }

    pub fn leave(&mut self) {
        self.is_leaving = true;
    }

    pub fn line(&self) -> Option<u64> {
        self.ticket.as_ref().map(Ticket::line)
    }

    /// The client's place in a lock's line.
    #[inline]
    pub fn take_ticket(&mut self) -> Option<Ticket> {
        self.ticket.take()
    }

    /// Whether the statement for which the client has that place has ended, even if no Sync follows it.
    #[inline]
    pub fn has_spent_ticket(&self, core: &Backend) -> bool {
        self.ticket.is_some() && !self.has_claim(core) && !core.is_running()
    }

    /// Whether input that has just arrived can go on with no further thought.
    #[inline]
    pub fn takes_input(&self, core: &Backend, is_contended: bool) -> bool {
        !self.is_leaving && (!is_contended || !self.is_between_requests(core) || core.is_in_transaction())
    }

    /// The next step, and whether the client's input goes on if that step sends nothing.
    #[inline]
    pub fn next_step(
        &mut self,
        (client, backend): (ClientKey, BackendKey),
        pressure: Pressure,
        sessions: &mut impl Sessions,
        now: Instant,
    ) -> (Step, bool) {
        let core = sessions.backend(backend);
        if core.is_drained() {
            self.rested_at = now;
        }
        let (standing, affinity) = self.standing(core, sessions.session(client).has_begun(), now);
        self.is_leaving &= standing != Standing::Pinned;
        let mut goes_on =
            self.may_submit && !self.is_leaving && sessions.has_input(client) && sessions.can_send(backend);
        // A request that had to wait for the backend's answer goes on here. A new one takes its turn with the others.
        if goes_on && !self.is_between_requests(core) {
            return (Step::Submit, true);
        }
        if let Some(Affinity { until, reason: Reason::Begin }) = affinity {
            let step = match core.is_drained() {
                true if now >= until => Step::Begin,
                true => Step::Wait(Some(until)),
                false => Step::Wait(None),
            };
            return (step, goes_on);
        }
        if goes_on && pressure.is_contended {
            goes_on = !self.must_yield((client, backend), standing, affinity, sessions, now);
        }
        let affinity = affinity.filter(|_| !self.is_leaving && !pressure.is_retired);
        (self.reclaim((client, backend), (standing, affinity), pressure, sessions, now), goes_on)
    }

    /// The client's input is being offered to the backend.
    #[inline]
    pub fn note_offer(&mut self) {
        self.may_submit = false;
    }

    #[inline]
    fn is_between_requests(&self, core: &Backend) -> bool {
        self.progress == Progress::Answered && core.is_between_batches()
    }

    /// What stands between the backend and its next client, and what keeps it here besides.
    #[inline]
    fn standing(&self, core: &Backend, has_begun: bool, now: Instant) -> (Standing, Option<Affinity>) {
        let is_new_session = self.mode == Mode::Session && self.progress == Progress::Attached;
        let (standing, until, reason) = match core.standing(now) {
            standing if has_begun => (standing, self.since + BEGIN_WAIT, Reason::Begin),
            Standing::Lingering(until) if core.lingers_for_sequences() => {
                (core.standing(until), until, Reason::Sequence)
            }
            Standing::Lingering(until) => (core.standing(until), until, Reason::Bind),
            standing if is_new_session && now < self.since + LOGIN_WAIT => {
                (standing, self.since + LOGIN_WAIT, Reason::Login)
            }
            standing => return (standing, None),
        };
        (standing, Some(Affinity { until, reason }))
    }

    /// Whether a new request waits until the backend has been taken back or found to be pinned, as others are waiting.
    fn must_yield(
        &mut self,
        (client, backend): (ClientKey, BackendKey),
        standing: Standing,
        affinity: Option<Affinity>,
        sessions: &mut impl Sessions,
        now: Instant,
    ) -> bool {
        let core = sessions.backend(backend);
        let has_had_slice = now >= self.since + SLICE;
        match (affinity, standing) {
            (Some(Affinity { until, reason: Reason::Sequence }), _) => {
                // It stays unless the request starts new work, after which `lastval` would be that work's.
                let Want { effects, lone, .. } = sessions.want(client, None);
                // Requests that do not show it, such as the later ones of a batch, could renew the affinity for ever.
                let was_renewed = now >= *self.kept_until.get_or_insert(until);
                let is_new_work = (was_renewed || effects.intersects(Effects::NEXTVAL | Effects::OPENS))
                    && !(lone && effects.contains(Effects::LASTVAL));
                self.is_leaving = is_new_work && (has_had_slice || !sessions.session(client).reads_sequences());
                self.is_leaving
            }
            (Some(_), _) => false,
            (None, Standing::Busy) => now >= self.rested_at + SLICE && !core.is_in_transaction(),
            (None, Standing::Doubtful) => has_had_slice || core.may_have_unlocked(),
            (None, standing) => standing == Standing::Unresolved,
        }
    }

    /// The next step towards getting the backend back.
    #[inline]
    fn reclaim(
        &mut self,
        (client, backend): (ClientKey, BackendKey),
        (standing, affinity): (Standing, Option<Affinity>),
        pressure: Pressure,
        sessions: &impl Sessions,
        now: Instant,
    ) -> Step {
        let core = sessions.backend(backend);
        if standing == Standing::Pinned && !core.is_in_transaction() {
            self.confirmed_at = now;
        }
        let is_overdue = self.is_long_idle(core, now) || (pressure.is_counted && now >= self.confirmed_at + IDLE_LIMIT);
        let is_overdue = is_overdue && sessions.is_reading(client);
        if is_overdue && core.has_doubts() {
            return Step::Check;
        }
        if matches!(standing, Standing::Busy | Standing::Pinned) || (sessions.is_uploading(client) && !self.is_leaving)
        {
            return Step::Wait(None);
        }
        let is_due = self.mode != Mode::Session && (is_overdue || (standing == Standing::Free && affinity.is_none()));
        let is_wanted = pressure.is_contended || pressure.is_retired || pressure.ask_always;
        if !(is_due || is_wanted || self.is_leaving || self.refresh_since.is_some()) {
            return Step::Keep;
        }
        if let Some(affinity) = affinity {
            return Step::Wait(Some(affinity.until));
        }
        match (standing, self.refresh_since) {
            (Standing::Unresolved, None) => {
                self.refresh_since = Some(now);
                Step::RefreshCatalog
            }
            (Standing::Unresolved, Some(since))
                if sessions.has_refreshed_catalog(backend)
                    || (pressure.is_needed_for_catalog && now >= since + CATALOG_WAIT) =>
            {
                (self.refresh_since, self.may_submit) = (None, true);
                Step::Resolve
            }
            (Standing::Unresolved, Some(since)) => Step::AwaitCatalog(since),
            // A backend whose client is behind is not being read, so nobody else may depend on its answer.
            (Standing::Doubtful, _) if self.awaits_scan(core) && sessions.is_reading(client) => Step::Scan {
                due: self.active_at + SCAN_WAIT,
                may_be_back: !sessions.has_input(client) && !core.may_have_unlocked(),
            },
            (Standing::Doubtful, _) => Step::Check,
            _ => Step::Release { lingered_for_sequences: core.lingers_for_sequences() && !self.is_leaving },
        }
    }
}
