//! Asks the server what the workers cannot see: whether a silent backend is at work, whom an idle transaction blocks,
//! and whether a free backend holds a lock.
//!
//! It reads a snapshot a few times per lease, and uses a pool's control connection only when there is something to ask.

mod audit;
mod blockers;
mod idle_locks;
mod lease;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinHandle;

use self::audit::Audit;
use self::blockers::Blockers;
use self::idle_locks::IdleLocks;
use super::{BackendView, ClientId, ClientState, ClientView, Pool, Scope, Shared, Snapshot};
use crate::config::Timeout;
use crate::upstream::{Activity, Identity, ServerId, WaitGraph};

const SHORTEST_TICK: Duration = Duration::from_millis(20);
const LONGEST_TICK: Duration = Duration::from_secs(1);

/// How much of a statement is shown.
const STATEMENT_LEN: usize = 200;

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

/// The address of a pool, and a server.
type SiteKey = (usize, ServerId);

/// The backends of one pool on one server, with their clients. Most pools are on a single server.
struct Site<'a> {
    pool: &'a Arc<Pool>,
    backends: Vec<(&'a BackendView, Option<&'a ClientView>)>,
    now: Instant,
}

impl<'a> Site<'a> {
    fn all(snapshot: &'a Snapshot) -> HashMap<SiteKey, Self> {
        let clients: HashMap<ClientId, _> = snapshot.clients.iter().map(|client| (client.id, client)).collect();
        let mut sites = HashMap::new();
        for backend in &snapshot.backends {
            let key = (Arc::as_ptr(&backend.pool).addr(), backend.identity.server);
            let new = || Self { pool: &backend.pool, backends: Vec::new(), now: snapshot.taken };
            let client = backend.client.and_then(|id| clients.get(&id).copied());
            sites.entry(key).or_insert_with(new).backends.push((backend, client));
        }
        sites
    }

    /// Those whose process on the server is known, which behind a transaction pooler it is not.
    fn known(&self) -> impl Iterator<Item = (&'a BackendView, Option<&'a ClientView>)> + Clone {
        self.backends.iter().copied().filter(|(backend, _)| backend.identity.backend_start.is_some())
    }

    /// The clients that sit idle on a backend, with its pid.
    fn idlers(&self) -> impl Iterator<Item = (i32, &'a ClientView)> {
        self.known().filter_map(|(backend, client)| {
            client.filter(|client| client.state == ClientState::Idle).map(|client| (backend.identity.pid, client))
        })
    }

    /// Often enough to end a blocker on time.
    fn tick(&self) -> Duration {
        let clients = self.backends.iter().filter_map(|(_, client)| *client);
        let limits = clients.flat_map(|client| {
            [Timeout::IdleBlocker, Timeout::IdleRowBlocker].map(|timeout| client.timeouts.get(timeout))
        });
        limits.flatten().map(|limit| limit.value / 8).fold(LONGEST_TICK, Duration::min)
    }
}

/// What is remembered about one site. It has at most one check and one scan under way, and neither waits for the other.
#[derive(Default)]
struct Watch {
    check: Option<JoinHandle<()>>,
    scan: Option<JoinHandle<()>>,
    blockers: Arc<Mutex<Blockers>>,
    idle_locks: Arc<Mutex<IdleLocks>>,
}

impl Watch {
    fn attend(&mut self, shared: &Arc<Shared>, snapshot: &Snapshot, site: &Site) {
        lease::retire_misplaced(shared, site);
        if self.check.as_ref().is_none_or(JoinHandle::is_finished) {
            self.check = lease::check(shared, site).map(tokio::spawn);
        }
        if self.scan.as_ref().is_none_or(JoinHandle::is_finished) {
            self.scan = self.scan(shared, snapshot, site).map(tokio::spawn);
        }
    }

    /// One scan of `pg_locks` serves all who have a question. It is the pool's own, as what it shows depends on the role.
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
        let pids = holders.iter().map(|holder| holder.idler.pid).collect();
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

/// The waits on the server that `beside` is on, and the advisory locks of `holders`.
async fn scan(pool: &Pool, beside: &Identity, holders: Vec<i32>) -> Option<Activity> {
    let scanned = pool.upstream().waits_beside(beside, holders).await;
    scanned
        .inspect_err(|error| tracing::debug!(%error, database = pool.config().database, "could not read pg_locks"))
        .ok()
}

/// A client that sits idle on its backend, as it is named in the log.
struct Idler {
    id: ClientId,
    pid: i32,
    since: Instant,
    database: String,
    user: Box<str>,
    address: String,
    application: String,
    statement: String,
}

impl Idler {
    fn new(pid: i32, client: &ClientView) -> Self {
        Self {
            id: client.id,
            pid,
            since: client.since,
            database: client.pool.config().database.clone(),
            user: client.peer.user.clone(),
            address: client.peer.address.to_string(),
            application: String::from_utf8_lossy(client.reported.get("application_name").unwrap_or_default()).into(),
            statement: crate::sql::redact(&client.statement, STATEMENT_LEN),
        }
    }

    /// Names one spell of idleness.
    fn spell(&self) -> Spell {
        (self.id, self.since)
    }

    fn warn(&self, what: &str, detail: &str) {
        tracing::warn!(
            client = self.id.0,
            database = self.database,
            user = self.user,
            address = self.address,
            application = self.application,
            pid = self.pid,
            idle = %format_args!("{:.1?}", self.since.elapsed()),
            last_statement = self.statement,
            detail,
            "{what}"
        );
    }
}

type Spell = (ClientId, Instant);
