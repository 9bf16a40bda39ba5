//! Who holds which advisory lock and who blocks whom. Postgres knows every lock, also those that bypass pgpin; pgpin
//! knows which client is behind a backend, and how long it has really been idle. This joins the two.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::blockers::{Blocker, Edge, forest};
use super::logins::routes;
use super::party::Party;
use super::text;
use crate::auth::configured_credential;
use crate::config::{Config, Url};
use crate::server::{BackendView, ClientId, ClientState, ClientView, Pool, Scope, Shared, Snapshot};
use crate::session::{LockKey, Pins};
use crate::upstream::{Activity, Lock, Object, Session, Upstream};

const PATIENCE: Duration = Duration::from_secs(5);
const SCANS_AT_ONCE: usize = 16;
/// How many waiters one lock's row names.
const NAMED: usize = 10;

#[derive(Default)]
pub struct LockScan {
    /// By database and key, holders first.
    pub locks: Vec<AdvisoryLock>,
    pub blockers: Vec<Blocker>,
    /// How many servers answered.
    pub servers: usize,
    /// A sentence for each server that could not be asked.
    pub failures: Vec<String>,
}

/// Which servers are asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Those that pgpin has backends on. A page that is left open does not keep a serverless database awake.
    InUse,
    /// Also the others, where pgpin knows a password.
    Configured,
}

/// A lock that is held or awaited.
pub struct AdvisoryLock {
    /// Unknown only for a client that waits in pgpin with a computed key.
    pub key: Option<LockKey>,
    /// Unknown for a client that waits in pgpin.
    pub mode: Option<&'static str>,
    pub granted: bool,
    pub party: Party,
    /// Postgres does not record when a lock was taken, so this is unknown for a holder outside pgpin.
    pub age: Option<Duration>,
    pub statement: Option<String>,
    pub waiters: String,
}

impl LockScan {
    /// With the snapshot that it was joined with.
    pub async fn take(shared: &Shared, reach: Reach) -> (Snapshot, Self) {
        let config = shared.config();
        let sources = sources(shared, &shared.snapshot(Scope::Active).await, reach);
        let began = Instant::now();
        let scans: Vec<_> = stream::iter(sources).map(read).buffered(SCANS_AT_ONCE).collect().await;
        let snapshot = shared.snapshot(Scope::Active).await;

        let (mut scan, mut seen) = (Self::default(), HashSet::new());
        for outcome in scans {
            match outcome {
                Ok(activity) if seen.insert(activity.server) => {
                    Join::new(&activity, &snapshot, began).add_to(&mut scan, &config);
                }
                Ok(_) => {}
                Err(failure) => scan.failures.push(failure),
            }
        }
        scan.servers = seen.len();
        scan.blockers.sort_by_key(|blocker| Reverse(blocker.blocked_count()));
        (snapshot, scan)
    }
}

/// One way into each server, since `pg_locks` covers all its databases. A superuser sees most, and is preferred.
fn sources(shared: &Shared, snapshot: &Snapshot, reach: Reach) -> Vec<(Url, Arc<Upstream>)> {
    let mut backends: Vec<_> = snapshot.backends.iter().collect();
    backends.sort_by_key(|backend| !backend.pool.upstream().profile().is_some_and(|profile| profile.superuser));
    let mut servers = HashSet::new();
    let in_use = backends.iter().filter(|backend| servers.insert(backend.identity.server)).map(|backend| &backend.pool);
    let source = |pool: &Arc<Pool>| (pool.config().url.clone(), pool.upstream().clone());
    let mut sources: Vec<_> = in_use.map(source).collect();
    if reach == Reach::InUse {
        return sources;
    }

    let config = shared.config();
    let mut hosts: HashSet<_> = sources.iter().map(|(url, _)| url.hosts.clone()).collect();
    let unused = snapshot.pools.iter().map(|view| source(&view.pool));
    sources.extend(unused.filter(|(url, _)| hosts.insert(url.hosts.clone())));
    // `*` sorts first, and is the worst guess.
    for name in config.databases.keys().rev() {
        let mut pools = routes(&config, name).map(|route| route.pool);
        let Some(pool) = pools.find(|pool| config.server_password(pool).is_some()) else { continue };
        if hosts.insert(pool.url.hosts.clone())
            && let Ok(upstream) = shared.upstreams().open(&pool.url, &pool, configured_credential(&config, &pool))
        {
            sources.push((pool.url, upstream));
        }
    }
    sources
}

async fn read((url, upstream): (Url, Arc<Upstream>)) -> Result<Activity, String> {
    match timeout(PATIENCE, upstream.activity()).await {
        Ok(scanned) => scanned.map_err(|error| format!("the locks of {url} are missing: {error}")),
        Err(_) => Err(format!("the locks of {url} are missing: no answer in {}", text::duration(PATIENCE))),
    }
}

/// One server's scan, and a snapshot that was taken after it.
struct Join<'a> {
    activity: &'a Activity,
    sessions: HashMap<i32, &'a Session>,
    backends: HashMap<i32, &'a BackendView>,
    clients: HashMap<ClientId, &'a ClientView>,
    /// Those that wait in pgpin for a lock of this server, with their database's name there.
    parked: Vec<(&'a ClientView, String, Option<LockKey>)>,
    began: Instant,
    now: Instant,
}

impl<'a> Join<'a> {
    fn new(activity: &'a Activity, snapshot: &'a Snapshot, began: Instant) -> Self {
        let here = snapshot.backends.iter().filter(|backend| {
            let is_pooled = backend.pool.upstream().profile().is_some_and(|profile| !profile.kind.keeps_backend());
            backend.identity.server == activity.server && !is_pooled
        });
        let pools: HashSet<_> = here.clone().map(|backend| Arc::as_ptr(&backend.pool)).collect();
        let parked = snapshot.clients.iter().filter_map(|client| match client.state {
            ClientState::Parked(key) if pools.contains(&Arc::as_ptr(&client.pool)) => {
                Some((client, client.pool.upstream().database(), key))
            }
            _ => None,
        });
        Self {
            activity,
            sessions: activity.sessions.iter().map(|session| (session.pid, session)).collect(),
            backends: here.map(|backend| (backend.identity.pid, backend)).collect(),
            clients: snapshot.clients.iter().map(|client| (client.id, client)).collect(),
            parked: parked.collect(),
            began,
            now: snapshot.taken,
        }
    }

    fn add_to(&self, scan: &mut LockScan, config: &Config) {
        let is_shown = |lock: &&Lock| {
            let database = self.sessions.get(&lock.pid).map_or(&lock.database, |session| &session.database);
            is_served(config, database) && !self.has_changed_hands(lock.pid)
        };
        let locks: Vec<_> = self.activity.locks.iter().filter(is_shown).collect();

        let mut by_key: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for lock in &locks {
            if let Object::Advisory(key) = lock.object {
                by_key.entry((&lock.database, Some(key))).or_default().push(self.row(lock, key));
            }
        }
        let mut edges: Vec<_> = locks.iter().filter(|lock| !lock.granted).map(|lock| self.edge(lock)).collect();
        for (client, database, key) in &self.parked {
            let (rows, party) = (by_key.entry((database, *key)).or_default(), Party::of_client(client, None, self.now));
            let holders = rows
                .iter()
                .take_while(|row| row.party.pid.is_some())
                .filter(|row| row.granted)
                .filter_map(|row| row.party.pid);
            let awaited = key.map_or_else(|| "an advisory lock".to_owned(), |key| Object::Advisory(key).to_string());
            edges.push(Edge { waiter: party.clone(), awaited, blocked_by: holders.collect() });
            let (age, statement, waiters) = (party.in_state, party.statement.clone(), String::new());
            rows.push(AdvisoryLock { key: *key, mode: None, granted: false, party, age, statement, waiters });
        }

        for mut rows in by_key.into_values() {
            rows.sort_by_key(|row| (!row.granted, Reverse(row.age)));
            let holders = rows.partition_point(|row| row.granted);
            let waiters = list(&rows[holders..]);
            rows[..holders].iter_mut().for_each(|row| row.waiters.clone_from(&waiters));
            scan.locks.extend(rows);
        }
        scan.blockers.extend(forest(edges, |pid| self.party(pid)));
    }

    /// Whether the backend left or joined a client after the scan began. What the scan saw there is then over, and
    /// must not be put down to whoever has the backend now.
    fn has_changed_hands(&self, pid: i32) -> bool {
        let Some(backend) = self.backends.get(&pid) else { return false };
        self.client(pid).map_or(Some(backend.last_used), |client| client.attached_at).is_some_and(|at| at > self.began)
    }

    fn client(&self, pid: i32) -> Option<&'a ClientView> {
        self.clients.get(&self.backends.get(&pid)?.client?).copied()
    }

    fn party(&self, pid: i32) -> Party {
        match self.client(pid).filter(|_| !self.has_changed_hands(pid)) {
            Some(client) => Party::of_client(client, Some(pid), self.now),
            None => Party::of_session(pid, self.sessions.get(&pid).copied()),
        }
    }

    fn row(&self, lock: &Lock, key: LockKey) -> AdvisoryLock {
        let mut party = self.party(lock.pid);
        if party.database.is_empty() {
            party.database.clone_from(&lock.database);
        }
        let client = self.client(lock.pid).filter(|_| lock.granted);
        let hold = client.and_then(|client| {
            let with = |key| client.holds.iter().find(|hold| hold.key == key);
            with(Some(key)).or_else(|| with(None))
        });
        let age = match (hold, client) {
            (Some(hold), _) => Some(self.now - hold.since),
            // It is a transaction's lock, and no older than that.
            (None, Some(client)) if !client.pins.contains(Pins::LOCK) => {
                self.sessions.get(&lock.pid).and_then(|session| session.in_transaction)
            }
            _ => lock.waited,
        };
        AdvisoryLock {
            key: Some(key),
            mode: Some(if lock.mode == "ShareLock" { "shared" } else { "exclusive" }),
            granted: lock.granted,
            age,
            statement: hold.map(|hold| text::statement(&hold.statement)).or_else(|| party.statement.clone()),
            party,
            waiters: String::new(),
        }
    }

    fn edge(&self, lock: &Lock) -> Edge {
        Edge { waiter: self.party(lock.pid), awaited: lock.object.to_string(), blocked_by: lock.blocked_by.clone() }
    }
}

/// Whether clients can reach a database that has this name on its server.
fn is_served(config: &Config, database: &str) -> bool {
    config.databases.iter().any(|(name, entry)| match &*entry.url.dbname {
        "" => name == "*" || name == database,
        dbname => dbname == database,
    })
}

fn list(waiters: &[AdvisoryLock]) -> String {
    let named = waiters.iter().take(NAMED).map(|waiter| waiter.party.label());
    let rest = (waiters.len() > NAMED).then(|| format!("{} more", waiters.len() - NAMED));
    named.chain(rest).collect::<Vec<_>>().join(", ")
}
