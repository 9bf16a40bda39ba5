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

/// With the time that a look takes, this keeps DDL from elsewhere from going unnoticed for more than a second.
const LOOK_INTERVAL: Duration = Duration::from_millis(700);

/// The snapshot of one database on one server, shared by its pools.
///
/// Events are ordered by tickets from one counter. A look answers every ticket that was drawn before it began.
#[derive(Default)]
pub struct CatalogWatch {
    catalog: ArcSwap<Catalog>,
    tickets: AtomicU64,
    /// The ticket of the last event that made the snapshot doubtful.
    doubted: AtomicU64,
    /// The ticket of the last request for a look.
    requested: AtomicU64,
    /// The ticket of the last look that succeeded.
    confirmed: AtomicU64,
    /// The ticket of the last look that ended, in any way.
    ended: AtomicU64,
    alarms: AtomicU64,
    last_began: parking_lot::Mutex<Option<Instant>>,
    stateful_libraries: parking_lot::Mutex<Vec<String>>,
    requests: Notify,
    loader: tokio::sync::Mutex<Loader>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    Unchanged,
    /// With `new_suspects`, a statement that the old snapshot cleared may have left session state behind.
    Changed {
        new_suspects: bool,
    },
}

impl CatalogWatch {
    pub fn current(&self) -> Guard<Arc<Catalog>> {
        self.catalog.load()
    }

    /// Whether the snapshot can be trusted. Ask this first, then take [`current`](Self::current).
    pub fn is_fresh(&self) -> bool {
        self.confirmed.load(SeqCst) > self.doubted.load(SeqCst)
    }

    /// DDL was committed through pgpin.
    pub fn invalidate(&self) {
        self.expire();
        self.request_look();
    }

    /// DDL was committed through pgpin. Puts in doubt what it can have touched, until a refresh has seen it.
    pub fn doubt(&self, _change: &Change) {
        self.invalidate();
    }

    /// Takes the libraries that the configuration calls stateful. Another list than before makes a refresh due.
    pub fn set_stateful_libraries(&self, libraries: &[String]) {
        let mut known = self.stateful_libraries.lock();
        if *known != libraries {
            *known = libraries.to_vec();
            self.invalidate();
        }
    }

    /// Nobody has been able to look for a while.
    pub fn expire(&self) {
        self.doubted.fetch_max(self.draw(), SeqCst);
    }

    /// Returns a ticket for [`has_looked`](Self::has_looked).
    pub fn request_look(&self) -> u64 {
        let ticket = self.draw();
        self.requested.fetch_max(ticket, SeqCst);
        self.requests.notify_waiters();
        ticket
    }

    /// Whether a look that began after `ticket` was drawn has ended, even by failing.
    pub fn has_looked(&self, ticket: u64) -> bool {
        self.ended.load(SeqCst) > ticket
    }

    /// Whether such a look has succeeded.
    pub fn has_confirmed(&self, ticket: u64) -> bool {
        self.confirmed.load(SeqCst) > ticket
    }

    /// How many looks have found new suspects. Only one caller of [`look`](Self::look) is told; others watch this.
    pub fn alarms(&self) -> u64 {
        self.alarms.load(SeqCst)
    }

    /// Returns while a request for a look is unanswered. Cancel-safe.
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
        self.is_wanted() || self.last_began.lock().is_none_or(|began| began.elapsed() >= LOOK_INTERVAL)
    }

    /// Brings the snapshot up to date. A caller that had to wait for another's look takes its word, unless there has
    /// been news since it began. A look that fails or is dropped leaves the snapshot not fresh.
    ///
    /// Cancel-safe for the watch, but not for `connection`.
    pub async fn look(&self, connection: &mut Connection) -> Result<Look, PgError> {
        let ended_before = self.ended.load(SeqCst);
        let mut loader = self.loader.lock().await;
        if self.ended.load(SeqCst) != ended_before && self.is_fresh() && !self.is_wanted() {
            return Ok(Look::Unchanged);
        }
        *self.last_began.lock() = Some(Instant::now());
        let attempt = Attempt { watch: self, ticket: self.draw() };
        let look = match loader.refresh(connection, self.catalog.load_full(), !self.is_fresh()).await? {
            None => Look::Unchanged,
            Some((catalog, new_suspects)) => {
                self.catalog.store(Arc::new(catalog));
                self.alarms.fetch_add(u64::from(new_suspects), SeqCst);
                Look::Changed { new_suspects }
            }
        };
        self.confirmed.store(attempt.ticket, SeqCst);
        Ok(look)
    }

    fn is_wanted(&self) -> bool {
        self.requested.load(SeqCst) > self.ended.load(SeqCst)
    }

    fn draw(&self) -> u64 {
        self.tickets.fetch_add(1, SeqCst) + 1
    }
}

/// Records the end of a look, however it ends.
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
