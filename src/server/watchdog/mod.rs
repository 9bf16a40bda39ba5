//! Asks the server what the workers cannot see: whether a silent backend is at work, whom an idle transaction blocks,
//! and whether a free backend holds a lock.
//!
//! It reads a snapshot a few times per lease, and uses a connection only when there is something to ask.

mod audit;
mod blockers;
mod idle_locks;
mod idler;
mod lease;
mod site;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinHandle;

use self::audit::Audit;
use self::blockers::Blockers;
use self::idle_locks::IdleLocks;
use self::lease::Leases;
use self::site::{Site, SiteKey, scan};
use super::{Scope, Shared, Snapshot};
use crate::upstream::{Identity, ServerId, WaitGraph};

const SHORTEST_TICK: Duration = Duration::from_millis(20);
const LONGEST_TICK: Duration = Duration::from_secs(1);

/// Runs on the service runtime, and never returns.
pub async fn run(shared: Arc<Shared>) {
    let mut watches = HashMap::<SiteKey, Watch>::new();
    let mut audits = HashMap::<ServerId, Audit>::new();
    loop {
        let snapshot = shared.snapshot(Scope::Active).await;
        let sites = Site::all(&snapshot);
        watches.retain(|key, _| sites.contains_key(key));
        audit::recheck_after_alarms(&shared, &snapshot);
        let mut tick = LONGEST_TICK.min(shared.config().audit_interval);
        let mut servers = HashMap::<ServerId, Vec<&Site>>::new();
        for (key, site) in &sites {
            servers.entry(key.1).or_default().push(site);
            watches.entry(*key).or_default().attend(&shared, &snapshot, site);
            tick = tick.min(site.tick());
        }
        audits.retain(|server, _| servers.contains_key(server));
        for (server, sites) in servers {
            audits.entry(server).or_insert_with(|| Audit::new(&sites)).attend(&shared, &sites, snapshot.taken);
        }
        let tick = snapshot.pools.iter().map(|view| view.pool.upstream().lease() / 12).fold(tick, Duration::min);
        drop(sites);
        drop(snapshot);
        let _ = tokio::time::timeout(tick.max(SHORTEST_TICK), shared.upstreams().alarmed()).await;
    }
}

/// What is remembered about one site. It has at most one check and one scan under way, and neither waits for the other.
#[derive(Default)]
struct Watch {
    leases: Leases,
    scan: Option<JoinHandle<()>>,
    blockers: Arc<Mutex<Blockers>>,
    idle_locks: Arc<Mutex<IdleLocks>>,
}

impl Watch {
    fn attend(&mut self, shared: &Arc<Shared>, snapshot: &Snapshot, site: &Site) {
        lease::retire_misplaced(shared, site);
        self.leases.attend(shared, site);
        if self.scan.as_ref().is_none_or(JoinHandle::is_finished) {
            self.scan = self.scan(shared, snapshot, site).map(tokio::spawn);
        }
    }

    /// One scan of `pg_locks` serves both the idle transactions and the idle locks.
    fn scan(
        &mut self,
        shared: &Arc<Shared>,
        snapshot: &Snapshot,
        site: &Site,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let transactions = self.blockers.lock().due(site);
        let holders = self.idle_locks.lock().due(snapshot, site);
        if transactions.is_empty() && holders.is_empty() {
            return None;
        }
        let idlers = holders.iter().map(|holder| &holder.idler).chain(transactions.iter().map(|it| &it.idler));
        let pids = idlers.map(|idler| idler.pid).collect();
        let beside: Arc<Identity> = site.backends[0].0.identity.clone();
        let (shared, pool) = (shared.clone(), site.pool.clone());
        let (blockers, idle_locks) = (self.blockers.clone(), self.idle_locks.clone());
        Some(async move {
            let Some(activity) = scan(&pool, &beside, pids).await else { return };
            let graph = WaitGraph::new(&activity);
            blockers.lock().judge(&shared, &transactions, &activity, &graph);
            idle_locks.lock().judge(&holders, &activity, &graph);
        })
    }
}
