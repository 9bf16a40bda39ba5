//! The latest probe of one pool, whether it still holds, and the greetings that rest on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::facts::{Facts, Obstacles, Origin};
use super::greeting::{Greeting, Greetings};
use super::probe::Probe;
use crate::wire::Params;

#[derive(Default)]
pub(super) struct Profiles {
    state: Mutex<State>,
    /// Rises when the backends that are open should give way to new ones.
    epoch: AtomicU64,
    /// One more than the limit, or zero for none.
    connection_limit: AtomicUsize,
    /// Held by the one task that may wait for a permit to probe with.
    pub queue: tokio::sync::Mutex<()>,
    /// Held while the server is being probed, and never while waiting for a permit.
    pub turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    probe: Option<Arc<Probe>>,
    validity: Validity,
    greetings: Greetings,
    /// As the server last gave it, on any connection.
    origin: Option<Origin>,
    obstacles: Obstacles,
    /// Those in spite of which a login has succeeded, such as an expired password under `trust`.
    harmless: Obstacles,
    logins_vary: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Validity {
    #[default]
    Current,
    /// It serves until the next probe succeeds.
    Doubtful,
    /// It is of another target. Only the next probe may look at it.
    Void,
}

/// A probe, and the epoch of the backends that are opened under it.
pub(super) type Known = (Arc<Probe>, u64);

impl Profiles {
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    pub fn raise_epoch(&self) {
        self.epoch.fetch_add(1, Ordering::AcqRel);
    }

    #[inline]
    pub fn connection_limit(&self) -> Option<usize> {
        self.connection_limit.load(Ordering::Relaxed).checked_sub(1)
    }

    fn note_limit(&self, facts: &Facts) {
        self.connection_limit.store(facts.connection_limit.map_or(0, |limit| limit + 1), Ordering::Relaxed);
    }

    /// Even if it is in doubt.
    pub fn known(&self) -> Option<Known> {
        self.at_least(Validity::Doubtful)
    }

    pub fn current(&self) -> Option<Known> {
        self.at_least(Validity::Current)
    }

    pub fn probe(&self) -> Option<Arc<Probe>> {
        self.known().map(|(probe, _)| probe)
    }

    /// For the next probe: the last one, and whether logins vary.
    pub fn history(&self) -> (Option<Arc<Probe>>, bool) {
        let state = self.state.lock();
        (state.probe.clone(), state.logins_vary)
    }

    /// Returns whether it differs from the last one. A default that changes in the middle of a login may be in its facts
    /// and not in its settings, so a probe stays in doubt unless its facts were expected.
    pub fn install(&self, probe: Probe, is_balanced: bool) -> bool {
        self.note_limit(&probe.facts);
        let state = &mut *self.state.lock();
        let is_expected = state.origin.replace(probe.facts.origin.clone()).is_none_or(|it| it == probe.facts.origin);
        let is_same = state.probe.as_ref().map(|earlier| probe.agrees_with(earlier, is_balanced));
        if is_same == Some(false) && state.validity != Validity::Void {
            self.raise_epoch();
        }
        if is_same != Some(true) {
            state.greetings = Greetings::default();
        }
        state.logins_vary &= state.probe.as_ref().is_some_and(|earlier| earlier.triggers == probe.triggers);
        (state.obstacles, state.harmless) = (probe.facts.obstacles, probe.facts.obstacles);
        state.validity = if is_expected || is_balanced { Validity::Current } else { Validity::Doubtful };
        state.probe = Some(Arc::new(probe));
        is_same != Some(true)
    }

    pub fn doubt(&self) {
        let validity = &mut self.state.lock().validity;
        *validity = Validity::Doubtful.max(*validity);
    }

    /// The pool has another target.
    pub fn void(&self) {
        let mut state = self.state.lock();
        *state = State { probe: state.probe.take(), validity: Validity::Void, ..State::default() };
        self.raise_epoch();
    }

    /// Takes in what the server says of the role now. Returns whether that puts the probe in doubt.
    pub fn note_facts(&self, facts: &Facts) -> bool {
        self.note_limit(facts);
        let state = &mut *self.state.lock();
        (state.origin, state.obstacles) = (Some(facts.origin.clone()), facts.obstacles);
        let is_outdated = state.probe.as_ref().is_some_and(|probe| facts.outdate(&probe.facts));
        if is_outdated {
            state.validity = Validity::Doubtful.max(state.validity);
        }
        is_outdated
    }

    /// Whether the role's or the database's defaults are known to have changed since the probe.
    pub fn has_new_origin(&self) -> bool {
        let state = self.state.lock();
        state.probe.as_ref().zip(state.origin.as_ref()).is_some_and(|(probe, origin)| probe.facts.origin != *origin)
    }

    /// The role that was probed no longer exists, though another may have its name.
    pub fn note_role_dropped(&self) {
        self.doubt();
        let mut state = self.state.lock();
        (state.origin, state.obstacles) = (None, Obstacles::ALL);
    }

    pub fn note_logins_vary(&self) {
        self.state.lock().logins_vary = true;
    }

    /// Whether Postgres may now refuse the role a login.
    pub fn may_be_locked_out(&self) -> bool {
        let state = self.state.lock();
        state.obstacles != Obstacles::NONE && state.obstacles != state.harmless
    }

    pub fn note_login_succeeded(&self) {
        let state = &mut *self.state.lock();
        state.harmless = state.obstacles;
    }

    pub fn greeting(&self, startup: &Params) -> Option<Greeting> {
        let state = &mut *self.state.lock();
        let probe = state.probe.as_ref().filter(|_| state.validity != Validity::Void)?;
        Some(Greeting::new(probe, state.greetings.get(probe, startup)?))
    }

    /// Keeps the result of a trial, unless it was made under a probe that has since been contradicted.
    pub fn remember_greeting(&self, under: &Probe, settings: Params, reported: Params) {
        let mut state = self.state.lock();
        if state.probe.as_ref().is_some_and(|probe| probe.agrees_with(under, true)) {
            state.greetings.put(settings, reported);
        }
    }

    fn at_least(&self, validity: Validity) -> Option<Known> {
        let state = self.state.lock();
        state.probe.clone().filter(|_| state.validity <= validity).map(|probe| (probe, self.epoch()))
    }
}
