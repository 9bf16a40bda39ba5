//! Names the locked tables of other databases. Only a connection to a table's own database can tell its name.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::timeout;

use super::logins::known_login;
use crate::auth::configured_credential;
use crate::config::{PoolConfig, Url};
use crate::server::Shared;
use crate::upstream::{Activity, Lock, Object, Rows, ServerId};

/// How long a scan waits for names. A lookup that takes longer goes on, and serves the next scan.
const WAIT: Duration = Duration::from_secs(1);

/// A table may be renamed.
const LIFETIME: Duration = Duration::from_secs(30);

const NAMES: &str = "SELECT oid, oid::regclass FROM unnest($1::oid[]) AS oid";

#[derive(Default)]
pub struct RelationNames {
    known: Mutex<HashMap<Key, (Instant, String)>>,
    /// Held during a lookup, so that slow ones do not pile up.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// A server, a database and an OID.
type Key = (ServerId, String, u32);

impl RelationNames {
    /// A table that cannot be named in time keeps its OID.
    pub async fn fill_in(self: &Arc<Self>, shared: &Arc<Shared>, url: &Url, activity: &mut Activity) {
        let server = activity.server;
        let key = |lock: &Lock| match lock.object {
            Object::ForeignRelation(oid) => Some((server, lock.database.clone(), oid)),
            _ => None,
        };
        self.known.lock().retain(|_, (at, _)| at.elapsed() < LIFETIME);
        let mut missing = BTreeMap::<_, Vec<_>>::new();
        for (_, database, oid) in activity.locks.iter().filter_map(key).filter(|it| !self.known.lock().contains_key(it))
        {
            missing.entry(database).or_default().push(oid.to_string());
        }
        if !missing.is_empty()
            && let Ok(turn) = self.turn.clone().try_lock_owned()
        {
            let (names, shared, url) = (self.clone(), shared.clone(), url.clone());
            let lookup = tokio::spawn(async move {
                let _turn = turn;
                for (database, oids) in missing {
                    let rows = look_up(&shared, &url, &database, &oids).await.unwrap_or_default();
                    let found = rows.iter().filter_map(|row| {
                        Some((
                            (server, database.clone(), row.parse(0).ok()?),
                            (Instant::now(), row.get(1)?.into_owned()),
                        ))
                    });
                    names.known.lock().extend(found);
                }
            });
            let _ = timeout(WAIT, lookup).await;
        }
        let known = self.known.lock();
        for lock in &mut activity.locks {
            if let Some((_, name)) = key(lock).and_then(|key| known.get(&key)) {
                lock.object = Object::Relation(name.clone());
            }
        }
    }
}

/// Asks a pool of that database, or else logs in to it if the configuration has a password.
async fn look_up(shared: &Shared, server: &Url, database: &String, oids: &[String]) -> Option<Rows> {
    let (config, oids) = (shared.config(), format!("{{{}}}", oids.join(",")));
    let is_it = |pool: &PoolConfig| pool.url.hosts == server.hosts && pool.url.dbname == *database;
    let open = shared.pools().into_iter().filter(|pool| is_it(&pool.config())).max_by_key(|pool| pool.backend_count());
    if let Some(pool) = open {
        return pool.upstream().query(NAMES, &[&oids]).await.ok();
    }
    let pool = config.databases.keys().chain([database]).filter_map(|name| known_login(&config, name)).find(is_it)?;
    let mut connection =
        shared.upstreams().connect(&pool.url, &pool, configured_credential(&config, &pool)).await.ok()?;
    let rows = timeout(LIFETIME, connection.query(NAMES, &[&oids])).await;
    connection.close().await;
    rows.ok()?.ok()
}
