//! Keeps the catalog snapshot of one database current.

mod load;
mod sources;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, Guard};
use tokio::sync::Notify;

use crate::sql::{Catalog, Change};
use crate::upstream::Connection;
use crate::upstream::catalog::load::Loader;
use crate::wire::PgError;

/// With the time that a refresh takes, this keeps DDL from elsewhere from going unnoticed for more than a second.
const REFRESH_INTERVAL: Duration = Duration::from_millis(700);

/// A snapshot expires when the last refresh that succeeded began longer ago than this.
const MAX_AGE: Duration = Duration::from_secs(1);

/// The snapshot of one database on one server, shared by its pools.
///
/// Events are ordered by tickets from one counter. A refresh answers every ticket that was drawn before it began.
#[derive(Default)]
pub struct CatalogWatch {
    /// `state`, as workers read it.
    catalog: ArcSwap<Catalog>,
    state: parking_lot::Mutex<State>,
    tickets: AtomicU64,
    /// The ticket of the last event after which any DDL may have gone unnoticed.
    expired: AtomicU64,
    /// The ticket of the last request for a refresh.
    requested: AtomicU64,
    /// The ticket of the last refresh that succeeded.
    confirmed: AtomicU64,
    /// The ticket of the last refresh that ended, in any way.
    ended: AtomicU64,
    alarms: AtomicU64,
    last_began: parking_lot::Mutex<Option<Instant>>,
    stateful_libraries: parking_lot::Mutex<Vec<String>>,
    requests: Notify,
    loader: tokio::sync::Mutex<Loader>,
}

#[derive(Default)]
struct State {
    snapshot: Arc<Catalog>,
    /// The DDL that was committed through pgpin before the latest refresh began, until that succeeds.
    awaited: Change,
    /// The DDL since then.
    later: Change,
    changed_at: Option<Instant>,
    /// When the last refresh that succeeded began.
    confirmed_at: Option<Instant>,
    /// What the published catalog was made from: a snapshot's generation, DDL, and whether it had expired.
    published: (u64, Change, bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refresh {
    Unchanged,
    /// With `new_suspects`, a statement that the old snapshot cleared may have left session state behind.
    Changed {
        new_suspects: bool,
    },
}

impl CatalogWatch {
    /// The snapshot, with what is in doubt about it.
    pub fn current(&self) -> Guard<Arc<Catalog>> {
        self.catalog.load()
    }

    /// Whether the snapshot is loaded and has not expired. What DDL through pgpin has touched may still be in doubt.
    pub fn is_fresh(&self) -> bool {
        self.confirmed.load(SeqCst) > self.expired.load(SeqCst)
    }

    /// Expires the snapshot, and asks for a refresh.
    pub fn invalidate(&self) {
        self.expire();
        self.request_refresh();
    }

    /// DDL was committed through pgpin. Puts in doubt what it can have touched, until a refresh has seen it.
    pub fn doubt(&self, change: &Change) {
        if !change.is_harmless() {
            self.update(|state| {
                state.later.merge(change);
                state.changed_at = Some(Instant::now());
            });
            self.request_refresh();
        }
    }

    /// Whether there has been such DDL so lately that another process's snapshot may lack it, and still pass for fresh.
    pub fn has_changed_lately(&self) -> bool {
        self.state.lock().changed_at.is_some_and(|at| at.elapsed() < 2 * MAX_AGE)
    }

    /// Takes the libraries that the configuration calls stateful. Another list than before makes a refresh due.
    pub fn set_stateful_libraries(&self, libraries: &[String]) {
        let mut known = self.stateful_libraries.lock();
        if *known != libraries {
            *known = libraries.to_vec();
            self.invalidate();
        }
    }

    /// Nobody has been able to refresh the snapshot for a while, so every statement is in doubt.
    pub fn expire(&self) {
        self.update(|_| _ = self.expired.fetch_max(self.draw(), SeqCst));
    }

    /// Expires the snapshot if DDL from elsewhere may have gone unnoticed for longer than is promised.
    pub fn expire_if_late(&self) {
        if self.is_fresh() && self.state.lock().confirmed_at.is_none_or(|at| at.elapsed() > MAX_AGE) {
            self.invalidate();
        }
    }

    /// Returns a ticket for [`has_refreshed`](Self::has_refreshed).
    pub fn request_refresh(&self) -> u64 {
        let ticket = self.draw();
        self.requested.fetch_max(ticket, SeqCst);
        self.requests.notify_waiters();
        ticket
    }

    /// Whether a refresh that began after `ticket` was drawn has ended, even by failing.
    pub fn has_refreshed(&self, ticket: u64) -> bool {
        self.ended.load(SeqCst) > ticket
    }

    /// Whether such a refresh has succeeded.
    pub fn has_confirmed(&self, ticket: u64) -> bool {
        self.confirmed.load(SeqCst) > ticket
    }

    /// How many refreshes have found new suspects. Only one caller of [`refresh`](Self::refresh) is told, and the
    /// others watch this.
    pub fn alarms(&self) -> u64 {
        self.alarms.load(SeqCst)
    }

    /// Returns while a request for a refresh is unanswered. Cancel-safe.
    pub async fn wanted(&self) {
        loop {
            let request = self.requests.notified();
            if self.is_wanted() {
                return;
            }
            request.await;
        }
    }

    pub fn is_due(&self) -> bool {
        self.is_wanted() || self.last_began.lock().is_none_or(|began| began.elapsed() >= REFRESH_INTERVAL)
    }

    /// Brings the snapshot up to date. A caller that had to wait for another's refresh takes its word, unless there has
    /// been news since it began. A refresh that fails or is dropped leaves the snapshot not fresh.
    ///
    /// Cancel-safe for the watch, but not for `connection`.
    pub async fn refresh(&self, connection: &mut Connection) -> Result<Refresh, PgError> {
        let ended_before = self.ended.load(SeqCst);
        let mut loader = self.loader.lock().await;
        if self.ended.load(SeqCst) != ended_before && self.is_fresh() && !self.is_wanted() {
            return Ok(Refresh::Unchanged);
        }
        let began = Some(Instant::now());
        *self.last_began.lock() = began;
        let attempt = Attempt { watch: self, ticket: self.draw() };
        let (old, is_urgent) = {
            let state = &mut *self.state.lock();
            state.awaited.merge(&std::mem::take(&mut state.later));
            (Arc::clone(&state.snapshot), self.is_wanted() || !state.awaited.is_harmless())
        };
        let libraries = self.stateful_libraries.lock().clone();
        let reloaded = loader.refresh(connection, Arc::clone(&old), libraries, is_urgent).await?;
        let outcome =
            reloaded.as_ref().map_or(Refresh::Unchanged, |&(_, new_suspects)| Refresh::Changed { new_suspects });
        self.update(|state| {
            (state.awaited, state.confirmed_at) = (Change::default(), began);
            if let Some((catalog, _)) = reloaded {
                state.snapshot = Arc::new(catalog);
            }
            self.publish(state, self.expired.load(SeqCst) > attempt.ticket);
            self.alarms.fetch_add(u64::from(outcome == Refresh::Changed { new_suspects: true }), SeqCst);
            self.confirmed.store(attempt.ticket, SeqCst);
        });
        Ok(outcome)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let state = &mut *self.state.lock();
        change(state);
        self.publish(state, !self.is_fresh());
    }

    fn publish(&self, state: &mut State, is_expired: bool) {
        let mut change = state.awaited.clone();
        change.merge(&state.later);
        let parts = (state.snapshot.generation(), change, is_expired);
        if parts != state.published {
            let is_trusted = parts.1.is_harmless() && !is_expired;
            let in_doubt = || Arc::new(state.snapshot.in_doubt(&parts.1, is_expired));
            self.catalog.store(if is_trusted { Arc::clone(&state.snapshot) } else { in_doubt() });
            state.published = parts;
        }
    }

    fn is_wanted(&self) -> bool {
        self.requested.load(SeqCst) > self.ended.load(SeqCst)
    }

    fn draw(&self) -> u64 {
        self.tickets.fetch_add(1, SeqCst) + 1
    }
}

/// Records the end of a refresh, however it ends.
struct Attempt<'a> {
    watch: &'a CatalogWatch,
    ticket: u64,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if self.watch.confirmed.load(SeqCst) != self.ticket {
            self.watch.expire();
        }
        self.watch.ended.store(self.ticket, SeqCst);
    }
}
