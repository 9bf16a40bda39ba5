//! Who holds which advisory lock and who blocks whom. Postgres knows every lock, also those that bypass pgpin; pgpin
//! knows which client is behind a backend, and how long it has really been idle. This joins the two.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::blockers::{Blocker, Edge, forest};
use super::party::{Party, Standing};
use super::scanner::{Failure, Reach, Reading, Scanner};
use super::text;
use crate::config::Config;
use crate::server::{BackendView, ClientId, ClientState, ClientView, Scope, Shared, Snapshot};
use crate::session::{LockKey, Pins};
use crate::upstream::{Activity, Identity, Lock, Object, Session};

/// How many waiters one lock's row names.
const NAMED: usize = 10;

#[derive(Default)]
pub struct LockScan {
    /// By database and key, holders first.
    pub locks: Vec<AdvisoryLock>,
    pub blockers: Vec<Blocker>,
    /// How many servers answered.
    pub servers: usize,
    pub failures: Vec<Failure>,
}

/// A lock that is held or awaited.
pub struct AdvisoryLock {
    /// As the server names it.
    pub database: String,
    /// Unknown only for a client that waits in pgpin with a computed key, behind nobody who waits in Postgres.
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
    pub async fn take(shared: &Arc<Shared>, scanner: &Scanner, reach: Reach) -> (Snapshot, Self) {
        let (config, before) = (shared.config(), shared.snapshot(Scope::Active).await);
        let readings = scanner.scan(shared, &before, reach).await;
        let snapshot = shared.snapshot(Scope::Active).await;
        let own = shared.upstreams().own_connections();

        let (mut scan, mut seen) = (Self::default(), HashSet::new());
        for reading in readings {
            match reading {
                Ok(reading) if seen.insert(reading.activity.server) => {
                    Join::new(&reading, &before, &snapshot, &own).add_to(&mut scan, &config);
                }
                Ok(_) => {}
                Err(failure) => scan.failures.push(failure),
            }
        }
        scan.servers = seen.len();
        scan.blockers.sort_by_cached_key(|blocker| Reverse(blocker.blocked_count()));
        (snapshot, scan)
    }

    /// For each client that waits for a lock: that lock, and the session at the root of its wait if that is known.
    pub fn waits(&self) -> HashMap<ClientId, (&str, Option<&Party>)> {
        let waits = self.blockers.iter().flat_map(|root| {
            let holder = root.awaited.is_none().then_some(&root.party);
            root.sessions().filter_map(move |it| Some((it.party.client()?, (it.awaited.as_deref()?, holder))))
        });
        waits.collect()
    }
}

/// One server's scan, and a snapshot that was taken after it.
struct Join<'a> {
    activity: &'a Activity,
    sessions: HashMap<i32, &'a Session>,
    backends: HashMap<i32, &'a BackendView>,
    /// The pids of the backends that have closed since the scan began, and of pgpin's own connections.
    closed: HashSet<i32>,
    own: HashSet<i32>,
    clients: HashMap<ClientId, &'a ClientView>,
    /// Those that wait in pgpin for a lock of this server, with their database's name there.
    in_pgpin: Vec<(&'a ClientView, String, Option<LockKey>)>,
    began: Instant,
    now: Instant,
}

impl<'a> Join<'a> {
    fn new(reading: &'a Reading, before: &Snapshot, snapshot: &'a Snapshot, own: &[Arc<Identity>]) -> Self {
        let (activity, began) = (&*reading.activity, reading.began);
        let is_here = |backend: &&BackendView| {
            let has_pid = backend.pool.upstream().profile().is_none_or(|profile| profile.kind.keeps_backend());
            backend.identity.server == activity.server && has_pid
        };
        let here = snapshot.backends.iter().filter(is_here);
        let open: HashSet<_> = here.clone().map(|backend| backend.id).collect();
        let closed = before.backends.iter().filter(is_here).filter(|backend| !open.contains(&backend.id));
        let pools: HashSet<_> = here.clone().map(|backend| Arc::as_ptr(&backend.pool)).collect();
        // The first of a line wait in Postgres, which has worked out their key.
        let awaited: HashMap<_, _> = activity.waits().map(|lock| (lock.pid, &lock.object)).collect();
        let pids: HashMap<_, _> = here.clone().map(|backend| (backend.id, backend.identity.pid)).collect();
        let line = |client: &ClientView| Some((Arc::as_ptr(&client.pool), client.line?));
        let in_front = snapshot.clients.iter().filter(|client| client.since <= began);
        let keys = in_front.filter_map(|client| match awaited.get(pids.get(&client.backend?)?)? {
            Object::Advisory(key) => Some((line(client)?, *key)),
            _ => None,
        });
        let keys: HashMap<_, _> = keys.collect();
        let in_pgpin = snapshot.clients.iter().filter_map(|client| match client.state {
            ClientState::AwaitingLock(key) if pools.contains(&Arc::as_ptr(&client.pool)) => {
                Some((client, client.pool.upstream().database(), key.or_else(|| keys.get(&line(client)?).copied())))
            }
            _ => None,
        });
        Self {
            activity,
            sessions: activity.sessions.iter().map(|session| (session.pid, session)).collect(),
            backends: here.map(|backend| (backend.identity.pid, backend)).collect(),
            closed: closed.map(|backend| backend.identity.pid).collect(),
            own: own.iter().filter(|it| it.server == activity.server).map(|connection| connection.pid).collect(),
            clients: snapshot.clients.iter().map(|client| (client.id, client)).collect(),
            in_pgpin: in_pgpin.collect(),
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
        let mut edges: Vec<_> = locks.iter().filter(|lock| !lock.granted).filter_map(|lock| self.edge(lock)).collect();
        for (client, database, key) in &self.in_pgpin {
            let (rows, party) = (by_key.entry((database, *key)).or_default(), Party::of_client(client, None, self.now));
            let holders = rows
                .iter()
                .take_while(|row| row.party.pid.is_some())
                .filter(|row| row.granted)
                .filter_map(|row| row.party.pid);
            let awaited = key.map_or_else(|| "an advisory lock".to_owned(), |key| Object::Advisory(key).to_string());
            edges.push(Edge { waiter: party.clone(), awaited, blocked_by: holders.collect() });
            let (age, statement, waiters) = (party.in_state, party.statement.clone(), String::new());
            rows.push(AdvisoryLock {
                database: database.clone(),
                key: *key,
                mode: None,
                granted: false,
                party,
                age,
                statement,
                waiters,
            });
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
        let Some(backend) = self.backends.get(&pid) else { return self.closed.contains(&pid) };
        self.client(pid).map_or(Some(backend.last_used), |client| client.attached_at).is_some_and(|at| at > self.began)
    }

    fn client(&self, pid: i32) -> Option<&'a ClientView> {
        self.clients.get(&self.backends.get(&pid)?.client?).copied()
    }

    fn party(&self, pid: i32) -> Party {
        if let Some(client) = self.client(pid) {
            return Party::of_client(client, Some(pid), self.now);
        }
        let party = Party::of_session(pid, self.sessions.get(&pid).copied());
        let is_own = self.backends.contains_key(&pid) || self.own.contains(&pid);
        if is_own { Party { standing: Standing::Backend, ..party } } else { party }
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
            database: lock.database.clone(),
            key: Some(key),
            mode: Some(if lock.mode == "ShareLock" { "shared" } else { "exclusive" }),
            granted: lock.granted,
            age,
            statement: hold.map(|hold| text::statement(&hold.statement)).or_else(|| party.statement.clone()),
            party,
            waiters: String::new(),
        }
    }

    /// `None` if all that the waiter stood behind is over.
    fn edge(&self, lock: &Lock) -> Option<Edge> {
        let blocked_by: Vec<_> = lock.blocked_by.iter().copied().filter(|&pid| !self.has_changed_hands(pid)).collect();
        let awaited = match lock.object {
            Object::Relation(_) | Object::ForeignRelation(_) if !lock.database.is_empty() => {
                format!("{} in {}", lock.object, lock.database)
            }
            _ => lock.object.to_string(),
        };
        (!blocked_by.is_empty()).then(|| Edge { waiter: self.party(lock.pid), awaited, blocked_by })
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
