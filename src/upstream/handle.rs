//! One pool's way to its server.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::backoff::Backoff;
use super::control::{Control, Line};
use super::greeting::Greetings;
use super::profile::{Profile, Survey};
use super::strays::Sweeps;
use super::target::{Purpose, Reached, Request, Target, is_passing};
use super::{CatalogWatch, Common, Identity, ServerId, SharedCatalog, keeper};
use crate::auth::keys::{Credential, Md5Hash};
use crate::config::{PoolConfig, Url};
use crate::wire::{Params, PgError};

/// One that cannot wait a second for the watchdog to hear of it.
const SHORT_LEASE: Duration = Duration::from_secs(12);

/// Every async method may be awaited on any runtime. Dropping one's future does not stop its work.
pub struct Upstream {
    this: Weak<Self>,
    pub(super) common: Arc<Common>,
    pub(super) state: Mutex<State>,
    pub(super) control: Control,
    catalog: ArcSwap<CatalogWatch>,
    epoch: AtomicU64,
    /// Wakes the keeper.
    pub(super) nudge: Arc<Notify>,
}

pub(super) struct State {
    pub target: Arc<Target>,
    pub catalog: Arc<SharedCatalog>,
    given: Credential,
    in_url: Option<Credential>,
    pub backoff: Backoff,
    pub survey: Option<Arc<Survey>>,
    pub greetings: Greetings,
    pub sweeps: Sweeps,
    /// The control connection, while it is open.
    pub line: Option<Line>,
    /// The pool has backends.
    pub active: bool,
    pub evicted_at: Option<Instant>,
    /// A backend has been closed to make room for the control connection, which has not opened since.
    pub has_made_room: bool,
    /// When the control connection was last needed for more than its chores.
    pub used_at: Instant,
    /// The count of announcements of new defaults when the last look that was made for one began.
    pub announcements: u64,
    /// The catalog's count of alarms when this pool last took one.
    alarms: u64,
}

impl Upstream {
    pub(super) fn start(url: &Url, target: Arc<Target>, credential: Credential) -> Arc<Self> {
        let common = target.common.clone();
        let catalog = common.catalog(&target);
        let announcements = common.announcements.load(Ordering::SeqCst);
        let upstream = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            common,
            catalog: ArcSwap::new(catalog.watch.clone()),
            state: Mutex::new(State {
                alarms: catalog.watch.alarms(),
                announcements,
                target,
                catalog,
                given: credential,
                in_url: credential_in(url),
                backoff: Backoff::default(),
                survey: None,
                greetings: Greetings::default(),
                sweeps: Sweeps::default(),
                line: None,
                active: false,
                evicted_at: None,
                has_made_room: false,
                used_at: Instant::now(),
            }),
            control: Control::default(),
            epoch: AtomicU64::new(0),
            nudge: Arc::default(),
        });
        upstream.common.service.spawn(keeper::run(Arc::downgrade(&upstream), upstream.nudge.clone()));
        upstream
    }

    /// For logins from now on, unless the URL has a password.
    pub fn set_credential(&self, credential: Credential) {
        let mut state = self.state.lock();
        if state.given != credential {
            state.given = credential;
            state.backoff.forgive_refusal();
        }
    }

    /// Returns whether open backends must be replaced. If so, the epoch has risen.
    pub fn reconfigure(&self, url: &Url, pool: &PoolConfig) -> bool {
        let target = Target::new(url, pool, self.common.clone());
        let mut state = self.state.lock();
        (state.in_url, state.backoff) = (credential_in(url), Backoff::default());
        if state.target.is_like(&target) {
            *state.target.connect.lock() = target.connect.into_inner();
            return false;
        }
        let catalog = self.common.catalog(&target);
        if !Arc::ptr_eq(&catalog, &state.catalog) {
            // Tickets from the old watch must still be answered.
            let last = state.catalog.watch.request_look();
            while catalog.watch.request_look() < last {}
            self.catalog.store(catalog.watch.clone());
        }
        (state.target, state.catalog, state.survey) = (Arc::new(target), catalog, None);
        self.renew(&mut state);
        true
    }

    /// It is another one after a reload that points the pool at another database.
    pub fn catalog(&self) -> Guard<Arc<CatalogWatch>> {
        self.catalog.load()
    }

    /// Whether the catalog has gained suspects since the last call, so that recent statements may have been misjudged.
    pub fn take_alarm(&self) -> bool {
        let alarms = self.catalog().alarms();
        std::mem::replace(&mut self.state.lock().alarms, alarms) != alarms
    }

    /// Its name on the server.
    pub fn database(&self) -> String {
        self.target().url.dbname.clone()
    }

    /// False if its control connection is open on another server.
    pub fn may_be_on(&self, server: ServerId) -> bool {
        self.state.lock().line.as_ref().is_none_or(|line| line.identity.server == server)
    }

    pub fn profile(&self) -> Option<Arc<Profile>> {
        self.state.lock().survey.as_ref().map(|survey| survey.profile.clone())
    }

    /// Rises when the backends that are open should give way to new ones.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    /// Has every connection replaced, the control connection included.
    pub fn outdate(&self) {
        let mut state = self.state.lock();
        state.backoff = Backoff::default();
        self.renew(&mut state);
    }

    fn renew(&self, state: &mut State) {
        self.raise_epoch(state);
        self.replace_control(state);
    }

    pub(super) fn raise_epoch(&self, state: &mut State) {
        self.epoch.fetch_add(1, Ordering::AcqRel);
        state.greetings = Greetings::default();
    }

    pub(super) fn replace_control(&self, state: &mut State) {
        if let Some(line) = &mut state.line {
            line.is_stale = true;
            self.nudge.notify_one();
        }
    }

    /// While a pool has backends, its control connection stays open and watches the catalog.
    pub fn set_active(&self, active: bool) {
        let mut state = self.state.lock();
        if state.active != active {
            (state.active, state.used_at) = (active, Instant::now());
            self.nudge.notify_one();
            drop(state);
            if active && self.lease() < SHORT_LEASE {
                self.common.alarm.notify_one();
            }
        }
    }

    /// The database is about to be dropped, renamed or copied. The control connection closes now, and stays closed
    /// until it is next needed.
    pub fn evict(&self) {
        let mut state = self.state.lock();
        (state.evicted_at, state.greetings) = (Some(Instant::now()), Greetings::default());
        self.control.evicted.notify_waiters();
        self.nudge.notify_one();
    }

    /// Whether a backend is on a server that `target_session_attrs` no longer allows.
    pub fn is_misplaced(&self, backend: &Identity) -> bool {
        let state = self.state.lock();
        let is_superseded = |line: &Line| {
            let control = &line.identity;
            Arc::ptr_eq(&control.target, &backend.target)
                && backend.target.wants_the_primary()
                && backend.backend_start.is_some()
                && control.server != backend.server
                // Otherwise it may be the control connection that is on the old primary.
                && control.opened_at > backend.opened_at
        };
        backend.target.is_unfit(backend.server) || state.line.as_ref().is_some_and(is_superseded)
    }

    pub(super) fn target(&self) -> Arc<Target> {
        self.state.lock().target.clone()
    }

    pub(super) fn credential(&self) -> Credential {
        let state = self.state.lock();
        state.in_url.as_ref().unwrap_or(&state.given).clone()
    }

    /// A new connection, unless the pool is backing off.
    pub(super) async fn reach(
        &self,
        target: &Arc<Target>,
        purpose: Purpose,
        startup: &Params,
    ) -> Result<Reached, PgError> {
        let near = {
            let state = self.state.lock();
            state.backoff.check(Instant::now())?;
            state.line.as_ref().map(|line| line.identity.clone())
        };
        let credential = &self.credential();
        let reached = target.reach(&Request { credential, startup, purpose, near: near.as_deref() }).await;
        let mut state = self.state.lock();
        match &reached {
            Ok(_) => state.backoff = Backoff::default(),
            // Its own parameters may be at fault.
            Err(error) if purpose == Purpose::Bare && !is_passing(error) => {}
            Err(error) => {
                state.backoff.fail(Instant::now(), error, target.lease);
                if !is_passing(error) {
                    // New clients should hear of it when they log in.
                    state.greetings = Greetings::default();
                }
            }
        }
        reached
    }

    /// Runs `work` on the service runtime, to its end.
    pub(super) async fn hop<T, F>(&self, work: impl FnOnce(Arc<Self>) -> F) -> Result<T, PgError>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, PgError>> + Send + 'static,
    {
        self.common.run(work(self.this.upgrade().expect("an Upstream is made in an Arc"))).await
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        if self.state.get_mut().line.is_some() {
            self.catalog.load().invalidate();
        }
        self.nudge.notify_one();
    }
}

pub(super) fn credential_in(url: &Url) -> Option<Credential> {
    let password = url.password.as_ref()?;
    Some(Md5Hash::parse(password.expose()).map_or_else(|| Credential::Password(password.clone()), Credential::Md5))
}
