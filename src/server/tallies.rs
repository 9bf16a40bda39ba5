//! The counts behind the caps that go by a name: a database's, a user's or a server's.

use std::sync::{Arc, Weak};

use dashmap::DashMap;

use crate::config::PoolConfig;
use crate::pool::{Cap, Caps, Counter, Usage};

#[derive(Default)]
pub(super) struct Tallies {
    clients: Named<Counter>,
    connections: Named<Usage>,
}

/// Each count lasts while somebody has it.
#[derive(Default)]
struct Named<T>(DashMap<(usize, String), Weak<T>>);

impl Tallies {
    pub fn clients(&self, cap: Cap, name: &str) -> Arc<Counter> {
        self.clients.get(cap, name.into())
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
        let key = (cap as usize, name);
        if !self.0.contains_key(&key) && self.0.len().is_multiple_of(1024) {
            self.0.retain(|_, count| count.strong_count() > 0);
        }
        let mut entry = self.0.entry(key).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let count = Arc::default();
            *entry = Arc::downgrade(&count);
            count
        })
    }
}
