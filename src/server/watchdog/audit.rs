//! Looks for session state that no client is known to own. The workers question the backends that it names.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Site;
use crate::server::{BackendId, BackendState, BackendView, Command, Shared, Snapshot};
use crate::upstream::{Activity, Object};

/// A snapshot of the catalog is trusted for about a second after the look that confirmed it. The rest is margin.
const MISJUDGED_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Audit {
    last: Option<Instant>,
}

impl Audit {
    /// The backends, by pid, that should hold no advisory lock. None if the pool has been idle since the last audit.
    pub fn due(&mut self, site: &Site, interval: Duration) -> Vec<(i32, BackendId)> {
        let oldest = || site.backends.iter().map(|(backend, _)| backend.connected_at).fold(site.now, Instant::min);
        let last = *self.last.get_or_insert_with(oldest);
        if site.now - last < interval || !site.known().any(|(backend, _)| was_used_since(backend, last)) {
            return Vec::new();
        }
        self.last = Some(site.now);
        let backends = site.known().map(|(backend, _)| backend);
        let innocent = backends.filter(|backend| !backend.may_hold_locks && backend.state != BackendState::Cleaning);
        innocent.map(|backend| (backend.identity.pid, backend.id)).collect()
    }
}

/// A lock may have been taken honestly since the snapshot, so this only raises a question.
pub(super) fn judge(shared: &Shared, audited: &[(i32, BackendId)], activity: &Activity) {
    let held = activity.locks.iter().filter(|lock| lock.granted && matches!(lock.object, Object::Advisory(_)));
    let holders: HashSet<_> = held.map(|lock| lock.pid).collect();
    recheck(shared, audited.iter().filter(|(pid, _)| holders.contains(pid)).map(|&(_, id)| id).collect());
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
