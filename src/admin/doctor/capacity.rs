//! Whether the server has room for every pool of every instance.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::visit::Visit;
use crate::auth::keys::Credential;
use crate::config::{PinnedSize, PoolConfig, PoolMode};
use crate::pool::MAX_AUTO_ALLOWANCE;
use crate::upstream::{Connection, Kind, Limits, PERCENT_FOR_POOLS};
use crate::wire::PgError;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Capacity {
    max_connections: usize,
    reserved: usize,
    /// What pools may take of the others.
    pub budget: usize,
    pub pools: usize,
    pub instances: usize,
    /// The most connections that they can open, with control connections and the allowances that are written as numbers.
    pub demand: usize,
    /// What is left for each instance's pinned backends under `pinned_pool_size = "auto"`, if nobody else connects.
    allowance: usize,
}

impl Capacity {
    pub async fn read(connection: &mut Connection) -> Result<Self, PgError> {
        let Limits { max_connections, reserved, budget, .. } = Limits::read(connection).await?;
        Ok(Self { max_connections, reserved, budget, ..Self::default() })
    }

    pub(super) fn against(&self, visits: &[&Visit], instances: usize) -> Self {
        // A transaction pooler has its own pools, and a role that is refused with its password has none.
        let is_behind_pooler =
            |visit: &Visit| visits.iter().any(|other| other.url == visit.url && other.is_behind_transaction_pooler());
        let is_refused = |visit: &Visit| visit.error().is_some() && visit.credential != Credential::None;
        let counted: Vec<_> = visits.iter().filter(|visit| !is_behind_pooler(visit) && !is_refused(visit)).collect();
        let is_direct = counted.iter().filter_map(|visit| visit.profile()).all(|profile| profile.kind == Kind::Direct);
        let pools: Vec<_> = counted.iter().map(|visit| &visit.route.pool).collect();
        let most = |auto| {
            most_connections(&pools, |pool| match pool.pinned_size {
                _ if pool.mode == PoolMode::Session || !is_direct => 0,
                PinnedSize::Auto => auto,
                PinnedSize::Fixed(size) => size,
            })
        };
        let each = most(0);
        let room = (self.budget / instances.max(1)).saturating_sub(each);
        let allowance = (most(MAX_AUTO_ALLOWANCE) - each).min(MAX_AUTO_ALLOWANCE).min(room);
        Self { pools: pools.len(), instances, demand: each.saturating_mul(instances), allowance, ..self.clone() }
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { max_connections, reserved, budget, pools, instances, demand, allowance } = self;
        write!(
            f,
            "capacity: up to {demand} connections (pools: {pools}, instances: {instances}); room for {budget}, \
             {PERCENT_FOR_POOLS}% of max_connections {max_connections} less {reserved} reserved\n  \
             pinned_pool_size = \"auto\": up to {allowance} more for each instance, less what other clients take"
        )
    }
}

/// The most that one instance can open under its caps. Each database has a control connection, which counts in them all.
fn most_connections(pools: &[&PoolConfig], pinned: impl Fn(&PoolConfig) -> usize) -> usize {
    let mut databases = BTreeSet::new();
    let size = |pool: &&PoolConfig| {
        let control = usize::from(databases.insert(pool.url.dbname.clone()));
        // It asks the primary how far its replicas must have replayed.
        let watcher = usize::from(!pool.replicas.is_empty());
        (pool.size + pool.reserve_size + control + watcher).saturating_add(pinned(pool))
    };
    let sizes: Vec<_> = pools.iter().map(size).collect();
    let capped = |group: fn(&PoolConfig) -> (&str, Option<usize>)| {
        let mut sums: BTreeMap<_, usize> = BTreeMap::new();
        pools.iter().zip(&sizes).for_each(|(pool, size)| *sums.entry(group(pool)).or_default() += size);
        sums.into_iter().map(|((_, cap), sum)| cap.map_or(sum, |cap| cap.min(sum))).sum::<usize>()
    };
    capped(|pool| (&pool.database, pool.max_database_backends))
        .min(capped(|pool| (&pool.user, pool.max_user_backends)))
        .min(capped(|pool| ("", pool.max_server_backends)))
}
