//! Looks for session state that no client is known to own. The workers check the backends that it names.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use rand::seq::IndexedRandom;
use tokio::task::JoinHandle;

use super::site::{Site, scan};
use crate::server::{BackendId, BackendState, BackendView, Command, Shared, Snapshot};
use crate::upstream::Object;

/// A snapshot of the catalog is trusted for about a second after the refresh that confirmed it. The rest is margin.
const MISJUDGED_FOR: Duration = Duration::from_secs(5);

/// One scan of `pg_locks` audits all pools of a server, as its cost grows with their backends.
pub(super) struct Audit {
    last: Instant,
    /// When the last one that got an answer began.
    answered: Instant,
    scan: Option<JoinHandle<bool>>,
}

impl Audit {
    pub fn new(sites: &[&Site]) -> Self {
        let opened = sites.iter().flat_map(|site| &site.backends).map(|(backend, _)| backend.connected_at);
        let last = opened.min().unwrap_or_else(Instant::now);
        Self { last, answered: last, scan: None }
    }

    /// `sites` are those of one server. A pool that has been idle since the last answer is left out.
    pub fn attend(&mut self, shared: &Arc<Shared>, sites: &[&Site], now: Instant) {
        let is_scanning = self.scan.as_ref().is_some_and(|scan| !scan.is_finished());
        if is_scanning || now.saturating_duration_since(self.last) < shared.config().audit_interval {
            return;
        }
        if let Some(Ok(true)) = self.scan.take().and_then(FutureExt::now_or_never) {
            self.answered = self.last;
        }
        let used = sites.iter().filter(|site| site.known().any(|(backend, _)| was_used_since(backend, self.answered)));
        let backends: Vec<_> = used.flat_map(|site| site.known()).map(|(backend, _)| backend).collect();
        // At random, so that one pool whose control connection fails cannot stop the others' audits.
        let Some(beside) = backends.choose(&mut rand::rng()) else { return };
        self.last = now;
        let innocent = backends.iter().filter(|backend| !backend.may_hold_locks);
        let audited: HashMap<_, _> = innocent.map(|backend| (backend.identity.pid, backend.id)).collect();
        if audited.is_empty() {
            self.answered = now;
            return;
        }
        let (shared, pool, beside) = (shared.clone(), beside.pool.clone(), beside.identity.clone());
        self.scan = Some(tokio::spawn(async move {
            let scanned = scan(&pool, &beside, audited.keys().copied().collect()).await;
            // An evicted pool asks no server.
            let Some(activity) = scanned.filter(|activity| activity.server == beside.server) else { return false };
            // A lock may have been taken honestly since the snapshot, so this only calls for a state check.
            let held = activity.locks.iter().filter(|lock| lock.granted && matches!(lock.object, Object::Advisory(_)));
            let holders: HashSet<_> = held.filter_map(|lock| audited.get(&lock.pid).copied()).collect();
            recheck(&shared, holders.into_iter().collect());
            true
        }));
    }
}

/// DDL from elsewhere has made statements suspect that ran as harmless a moment ago.
pub(super) fn recheck_after_alarms(shared: &Shared, snapshot: &Snapshot) {
    let alarmed = snapshot.pools.iter().filter(|view| view.pool.upstream().take_alarm());
    let alarmed: HashSet<_> = alarmed.map(|view| Arc::as_ptr(&view.pool)).collect();
    let since = snapshot.taken.checked_sub(MISJUDGED_FOR);
    let suspects = snapshot.backends.iter().filter(|backend| {
        alarmed.contains(&Arc::as_ptr(&backend.pool))
            && backend.identity.backend_start.is_some()
            && since.is_none_or(|since| was_used_since(backend, since))
    });
    recheck(shared, suspects.map(|backend| backend.id).collect());
}

fn was_used_since(backend: &BackendView, then: Instant) -> bool {
    backend.state != BackendState::Free || backend.last_used >= then
}

fn recheck(shared: &Shared, backends: Arc<[BackendId]>) {
    if !backends.is_empty() {
        shared.tell(Command::Recheck { backends });
    }
}
