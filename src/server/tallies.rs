//! The counts behind the caps that go by a name: a database's, a user's or a server's.

use std::hash::Hash;
use std::sync::{Arc, Weak};

use dashmap::DashMap;

use crate::config::PoolConfig;
use crate::pool::{Cap, Caps, Counted, Counter, Usage};

#[derive(Default)]
pub(super) struct Tallies {
    clients: Named<Counter>,
    connections: Named<Usage>,
    /// pgpin's own connections, by database and role.
    own: DashMap<(String, String), Weak<Counter>>,
    /// The backends that have been told to end, and are awaited.
    pub closing: Arc<Counter>,
}

/// Each count lasts while somebody has it.
#[derive(Default)]
struct Named<T>(DashMap<(usize, String), Weak<T>>);

impl Tallies {
    pub fn clients(&self, cap: Cap, name: &str) -> Arc<Counter> {
        self.clients.get(cap, name.into())
    }

    /// Counts one connection of pgpin's own.
    pub fn count_own(&self, pool: &PoolConfig) -> Counted {
        find(&self.own, (pool.database.clone(), pool.user.clone())).add()
    }

    pub fn own_connections(&self) -> Vec<((String, String), usize)> {
        self.own.iter().filter_map(|entry| Some((entry.key().clone(), entry.upgrade()?.get()))).collect()
    }

    /// The caps that the connections of a pool count in.
    pub fn caps(&self, pool: &PoolConfig) -> Caps {
        Caps([
            (self.connections.get(Cap::Database, pool.database.clone()), pool.max_database_backends),
            (self.connections.get(Cap::User, pool.user.clone()), pool.max_user_backends),
            (
                self.connections
                    .get(Cap::Server, format!("{:?}", (pool.url.endpoints().collect::<Vec<_>>(), &pool.url.routing))),
                pool.max_server_backends,
            ),
        ])
    }
}

impl<T: Default> Named<T> {
    fn get(&self, cap: Cap, name: String) -> Arc<T> {
        find(&self.0, (cap as usize, name))
    }
}

fn find<K: Eq + Hash, T: Default>(counts: &DashMap<K, Weak<T>>, key: K) -> Arc<T> {
    if !counts.contains_key(&key) && counts.len().is_multiple_of(1024) {
        counts.retain(|_, count| count.strong_count() > 0);
    }
    let mut entry = counts.entry(key).or_default();
    entry.upgrade().unwrap_or_else(|| {
        let count = Arc::default();
        *entry = Arc::downgrade(&count);
        count
    })
}
