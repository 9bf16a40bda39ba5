//! The chores of one pool's control connection: watching the catalog and the role's defaults, and closing when the
//! pool has no backends, so that a serverless database can go to sleep.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::control::Lent;
use super::handle::{State, Upstream};
use super::profile::{Kind, Poll};
use super::{CatalogWatch, Look, SharedCatalog, strays};
use crate::wire::PgError;

/// Just over the catalog's own interval, so that a look is due each time.
const ROUND: Duration = Duration::from_millis(705);

/// How long the control connection outlives the last need for it.
const GRACE: Duration = Duration::from_secs(2);

/// Postgres waits five seconds for others to leave a database. After that an evicted pool may come back unasked.
const EVICTION: Duration = Duration::from_secs(6);

/// After a failure, and between checks that a slow round has not let the catalog go stale.
const PAUSE: Duration = Duration::from_millis(250);

/// Each failure in a row adds one.
const MOST_PAUSES: u32 = 8;

enum Next {
    Watch(Arc<CatalogWatch>, Duration),
    Sleep(Duration),
    Rest,
}

/// Ends with its upstream.
pub(super) async fn run(upstream: Weak<Upstream>, nudge: Arc<Notify>) {
    let (mut last_error, mut failures) = (None, 0);
    while let Some(upstream) = upstream.upgrade() {
        let next = upstream.round().await;
        let error = next.as_ref().err().cloned();
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            let target = upstream.target();
            tracing::warn!(%error, database = target.url.dbname, user = target.user, "the control connection failed");
        }
        failures = if error.is_some() { (failures + 1).min(MOST_PAUSES) } else { 0 };
        last_error = error;
        let pause = (failures * PAUSE).min(upstream.lease() / 6);
        drop(upstream);
        match next {
            Ok(Next::Watch(catalog, pause)) => tokio::select! {
                () = catalog.wanted() => {}
                _ = timeout(pause, nudge.notified()) => {}
            },
            Ok(Next::Sleep(pause)) => drop(timeout(pause, nudge.notified()).await),
            Ok(Next::Rest) => nudge.notified().await,
            Err(_) => sleep(pause).await,
        }
    }
}

impl State {
    fn is_evicted(&self) -> bool {
        self.evicted_at.is_some_and(|at| at.elapsed() < EVICTION)
    }
}

impl Upstream {
    async fn round(&self) -> Result<Next, PgError> {
        let evicted = self.control.evicted.notified();
        let lease = self.lease();
        let catalog = self.state.lock().catalog.clone();
        if !self.needs_control() {
            let has_spares = self.control.close_spares(Duration::ZERO);
            if self.close_main(|| self.needs_control()).await {
                // Any other pool of this database takes over the watch.
                catalog.watch.invalidate();
            }
            let state = self.state.lock();
            return Ok(if has_spares || state.active || state.line.is_some() {
                Next::Sleep(PAUSE)
            } else {
                Next::Rest
            });
        }
        self.control.close_spares(GRACE.max(lease / 2));
        let doubt = || {
            if catalog.watch.is_fresh() && catalog.watch.is_due() {
                catalog.watch.invalidate();
            }
        };
        let overdue = async {
            loop {
                sleep(PAUSE).await;
                doubt();
            }
        };
        tokio::select! {
            done = self.chores(&catalog, lease) => done.inspect_err(|_| doubt())?,
            () = evicted => return Ok(Next::Sleep(Duration::ZERO)),
            () = overdue => {}
        }
        Ok(Next::Watch(catalog.watch.clone(), ROUND.min(lease / 6)))
    }

    fn needs_control(&self) -> bool {
        let state = self.state.lock();
        !state.is_evicted() && (state.active || (state.line.is_some() && state.used_at.elapsed() < GRACE))
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.state.lock().is_evicted()
    }

    /// The one in effect.
    pub fn lease(&self) -> Duration {
        let state = self.state.lock();
        state.survey.as_ref().map_or(state.target.lease, |survey| survey.profile.lease)
    }

    async fn chores(&self, catalog: &SharedCatalog, lease: Duration) -> Result<(), PgError> {
        let mut control = self.main().await?;
        let now = Instant::now();
        if self.state.lock().sweeps.is_due(lease) && self.common.pace.begin(now) {
            self.state.lock().sweeps.note_sweep();
            let swept = strays::sweep(&mut control, lease).await;
            self.common.pace.ended(now);
            if let Err(error) = swept {
                tracing::debug!(%error, "could not look for stray connections");
                return if control.is_usable() { Ok(()) } else { Err(error) };
            }
        }
        // The poll is also what keeps the link warm. DDL may have been an ALTER ROLE.
        let age = if catalog.watch.is_fresh() { lease / 7 } else { PAUSE / 10 };
        if self.state.lock().line.as_ref().is_some_and(|line| line.polled_at.elapsed() > age) {
            self.poll(control).await?;
        } else {
            drop(control);
        }
        if !catalog.watch.is_due() {
            return Ok(());
        }
        let Ok(_turn) = timeout(ROUND.min(lease / 6), catalog.turn.lock()).await else { return Ok(()) };
        if !catalog.watch.is_due() {
            return Ok(());
        }
        let mut control = self.main().await?;
        if !Arc::ptr_eq(&self.catalog(), &catalog.watch) {
            return Ok(());
        }
        // A big catalog may keep the server silent for longer than any other question would.
        let patience = control.patience.take();
        let looked = tokio::select! {
            looked = catalog.watch.look(&mut control) => looked,
            error = self.control_is_lost() => Err(error),
        };
        control.patience = patience;
        if looked? == (Look::Changed { new_suspects: true }) {
            self.common.alarm.notify_one();
        }
        Ok(())
    }

    /// Looks for changes to what a new backend would start with. After one, the server is surveyed again.
    pub(super) async fn poll(&self, mut control: Lent) -> Result<(), PgError> {
        let poll = Poll::take(&mut control).await?;
        let identity = control.identity.clone();
        let fits = identity.target.admit(identity.server, &poll.facts);
        {
            let state = &mut *self.state.lock();
            let (Some(line), Some(survey)) = (&mut state.line, &state.survey) else { return Ok(()) };
            (line.polled_at, line.may_log_in) = (Instant::now(), poll.may_log_in);
            let keeps_backend = poll.pid == identity.pid || survey.profile.kind == Kind::Pooled;
            // A pooler's backends each read the file at their own moment.
            let is_reloaded = poll.loaded != line.loaded && survey.profile.kind != Kind::Pooled;
            if fits && keeps_backend && !is_reloaded && poll.defaults == survey.defaults {
                return Ok(());
            }
            line.is_stale = true;
        }
        drop(control);
        self.main().await.map(drop)
    }

    /// Returns once the catalog is fresh, a look has failed, or `limit` has passed.
    pub(super) async fn wait_for_catalog(&self, limit: Duration) {
        let catalog = Arc::clone(&self.catalog());
        if catalog.is_fresh() {
            return;
        }
        let (ticket, began) = (catalog.request_look(), Instant::now());
        while !catalog.is_fresh() && !catalog.has_looked(ticket) && began.elapsed() < limit {
            self.state.lock().used_at = Instant::now();
            sleep(Duration::from_millis(1).max(began.elapsed() / 10)).await;
        }
    }
}
