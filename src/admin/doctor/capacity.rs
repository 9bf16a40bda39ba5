//! Whether the server has room for every pool of every instance.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::Visit;
use super::report::{Check, Finding};
use crate::auth::keys::Credential;
use crate::config::{AuthMethod, Config, Database, PoolConfig};
use crate::upstream::Connection;
use crate::wire::PgError;

/// `reserved_connections` is new in Postgres 16.
const LIMITS: &str = "SELECT current_setting('max_connections'), current_setting('superuser_reserved_connections')::int \
    + coalesce(current_setting('reserved_connections', true)::int, 0)";

/// The rest is for migrations, monitoring, people, and instances that overlap in a deploy.
const PERCENT_FOR_POOLS: usize = 80;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Capacity {
    max_connections: usize,
    reserved: usize,
    /// What pools may take of the others.
    budget: usize,
    pools: usize,
    instances: usize,
    /// The most connections that they can open, control connections included.
    demand: usize,
}

impl Capacity {
    pub async fn read(connection: &mut Connection) -> Result<Self, PgError> {
        let rows = connection.query(LIMITS, &[]).await?;
        let row = rows.one()?;
        let (max_connections, reserved): (usize, usize) = (row.parse(0)?, row.parse(1)?);
        let budget = max_connections.saturating_sub(reserved) * PERCENT_FOR_POOLS / 100;
        Ok(Self { max_connections, reserved, budget, ..Self::default() })
    }

    pub(super) fn against(&self, visits: &[&Visit], instances: usize) -> Self {
        // A transaction pooler has its own pools, and a role that is refused with its password has none.
        let is_behind_pooler = |visit: &Visit| visits.iter().any(|other| other.url == visit.url && other.is_pooled());
        let is_refused = |visit: &Visit| visit.error().is_some() && visit.credential != Credential::None;
        let counted = visits.iter().filter(|visit| !is_behind_pooler(visit) && !is_refused(visit));
        let pools: Vec<_> = counted.map(|visit| &visit.route.pool).collect();
        let by_database = capped(&pools, |pool| (&pool.database, pool.max_database_backends));
        let by_user = capped(&pools, |pool| (&pool.user, pool.max_user_backends));
        let demand = (by_database.min(by_user) + pools.len()).saturating_mul(instances);
        Self { pools: pools.len(), instances, demand, ..self.clone() }
    }

    pub(super) fn check(&self, server: &str, config: &Config) -> Vec<Finding> {
        let mut findings = Vec::new();
        if self.demand > self.budget {
            let cure = match (self.budget / self.pools.saturating_mul(self.instances)).saturating_sub(1) {
                0 => "Run fewer pools or instances, or raise max_connections.".to_owned(),
                size => {
                    format!("Keep pool_size plus its reserve to {size}, run fewer instances, or raise max_connections.")
                }
            };
            let message = format!("pgpin may open {} connections, and there is room for {}", self.demand, self.budget);
            findings.push(Finding::problem(Check::Capacity, server, message, cure));
        }
        let is_open_ended = |(name, entry): (&String, &Database)| {
            let any_user = config.auth.method == AuthMethod::Postgres || config.auth_query(name).is_some();
            name == "*"
                || any_user && entry.url.user.is_none() && entry.caps.or(config.database_caps).backends.is_none()
        };
        if self.pools > 0 && config.databases.iter().any(is_open_ended) {
            let message = "clients can open pools that are not counted here, one for each database and role";
            let cure = "Leave room for them, or cap the backends of each database and of each user.";
            findings.push(Finding::note(Check::Capacity, server, message, cure));
        }
        findings
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { max_connections, reserved, budget, pools, instances, demand } = self;
        write!(
            f,
            "capacity: up to {demand} connections (pools: {pools}, instances: {instances}); room for {budget}, \
             {PERCENT_FOR_POOLS}% of max_connections {max_connections} less {reserved} reserved"
        )
    }
}

/// The most backends that the pools can have, when each group of them has a cap.
fn capped<'a>(pools: &[&'a PoolConfig], group: fn(&'a PoolConfig) -> (&'a String, Option<usize>)) -> usize {
    let mut sums: BTreeMap<_, usize> = BTreeMap::new();
    for pool in pools {
        *sums.entry(group(pool)).or_default() += pool.size + pool.reserve_size;
    }
    sums.into_iter().map(|((_, cap), sum)| cap.map_or(sum, |cap| cap.min(sum))).sum()
}
