//! This worker's parts of the pools: making them, keeping them in step with the configuration, and dropping them.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::host::{PoolSource, Relay};
use crate::config::{Config, Convoys, PinnedSize, Timeout};
use crate::pool::{PoolKey, Rules};
use crate::server::relay::Terms;
use crate::server::{Pool, Shared};
use crate::upstream::Profile;

/// How long a pool stays for a name that `*` matched and the server does not know.
const STILLBORN_AFTER: Duration = Duration::from_secs(5);

pub struct Pools {
    shared: Arc<Shared>,
    worker: usize,
    config: Arc<Config>,
    /// By the pool's id.
    keys: HashMap<u64, PoolKey>,
}

impl Pools {
    pub fn new(shared: Arc<Shared>, worker: usize) -> Self {
        Self { config: shared.config(), shared, worker, keys: HashMap::default() }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn keys(&self) -> Vec<PoolKey> {
        self.keys.values().copied().collect()
    }

    /// This worker's part of a pool, which is made if need be.
    pub fn key_of(&mut self, relay: &mut Relay, pool: &Arc<Pool>) -> PoolKey {
        if let Some(&key) = self.keys.get(&pool.id) {
            return key;
        }
        let key = relay.add_pool(PoolSource::new(Arc::clone(pool), Arc::clone(&self.shared)));
        self.keys.insert(pool.id, key);
        self.configure(relay, key, pool.upstream().profile());
        key
    }

    /// The terms for a server with this profile, which become the pool's.
    pub fn terms_for(&self, relay: &mut Relay, key: PoolKey, profile: &Arc<Profile>) -> Arc<Terms> {
        if !relay.context(key).terms.profile.as_ref().is_some_and(|known| Arc::ptr_eq(known, profile)) {
            self.configure(relay, key, Some(Arc::clone(profile)));
        }
        Arc::clone(&relay.context(key).terms)
    }

    /// Follows a reload, a pause or a drain, and says whether it was a reload.
    pub fn refresh(&mut self, relay: &mut Relay) -> bool {
        let is_reload = !Arc::ptr_eq(&std::mem::replace(&mut self.config, self.shared.config()), &self.config);
        for &key in self.keys.values() {
            let source = &mut relay.context_mut(key).source;
            (source.config, source.dial_error) = (source.pool.config(), None);
            let profile = source.pool.upstream().profile();
            self.configure(relay, key, profile);
        }
        for backend in relay.backends() {
            let Some(server) = relay.server(backend) else { continue };
            let terms =
                Terms::new(&self.config, &relay.context(server.pool()).source.config, server.terms.profile.clone());
            if let Some(server) = relay.server_mut(backend) {
                server.terms = Arc::new(terms);
            }
        }
        is_reload
    }

    /// Does a pool's chores, and says whether the pool is still here.
    pub fn tick(&mut self, relay: &mut Relay, key: PoolKey) -> bool {
        relay.context_mut(key).source.report_activity(false);
        let (scheduler, source) = (relay.scheduler(), &relay.context(key).source);
        source.pool.capacity.quota.set_server_limit(source.pool.upstream().connection_limit());
        let is_forgotten =
            source.pool.backend_count() == 0 && relay.now() >= scheduler.last_release(key) + STILLBORN_AFTER;
        if self.worker == 0
            && is_forgotten
            && !source.config.is_replica
            && !self.config.databases.contains_key(&source.config.database)
        {
            self.shared.forget_if_stillborn(&source.pool);
        }
        let is_empty = scheduler.client_count(key) + scheduler.backends(key).len() + scheduler.dialling(key) == 0;
        if source.pool.is_retired() && is_empty && scheduler.absent_count(key) == 0 {
            self.keys.remove(&source.pool.id);
            relay.remove_pool(key);
            return false;
        }
        let (rules, old) = (self.rules(relay, key), scheduler.rules(key));
        if (rules.closing, rules.min_size) != (old.closing, old.min_size) {
            relay.scheduler_mut().configure(key, rules);
        }
        true
    }

    fn configure(&self, relay: &mut Relay, key: PoolKey, profile: Option<Arc<Profile>>) {
        let context = relay.context_mut(key);
        let pool = &context.source.pool;
        pool.capacity.quota.set_server_limit(pool.upstream().connection_limit());
        context.terms = Arc::new(Terms::new(&self.config, &context.source.config, profile));
        let rules = self.rules(relay, key);
        relay.scheduler_mut().configure(key, rules);
    }

    fn rules(&self, relay: &Relay, key: PoolKey) -> Rules {
        let context = relay.context(key);
        let PoolSource { pool, config, .. } = &context.source;
        let closing = self.shared.is_draining() || pool.is_retired() || context.source.is_handing_over;
        // As in PgBouncer, a pool keeps its minimum only if its role is fixed or it has a client.
        let keeps_minimum = !closing && !self.shared.is_replaced() && (config.url.user.is_some() || pool.has_clients());
        let limit = |timeout| config.timeouts.get(timeout).map(|limit| limit.value);
        let has_convoys = !self.config.ask_always && context.terms.policy.forms_convoys;
        Rules {
            size: config.size,
            reserve_size: config.reserve_size,
            reserve_timeout: config.reserve_timeout,
            min_size: if keeps_minimum { config.min_size } else { 0 },
            lifetime: limit(Timeout::ServerLifetime),
            idle_limit: limit(Timeout::ServerIdle),
            is_capped: config
                .max_database_backends
                .or(config.max_user_backends)
                .or(config.max_server_backends)
                .is_some(),
            measures_room: config.pinned_size == PinnedSize::Auto && context.terms.policy.sees_room,
            convoys: if has_convoys { self.config.convoys } else { Convoys::Off },
            ask_always: self.config.ask_always,
            paused: self.shared.holds_back(&config.database),
            closing,
        }
    }
}
