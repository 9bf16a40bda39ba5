//! Postgres drops, renames or copies a database only when nobody is connected to it, and waits five seconds for that.

use std::sync::Arc;

use tracing::warn;

use super::Engine;
use crate::server::Command;

/// Whether a role that this one can become may do any of those things. Nobody else gets to close others' backends.
const IS_ENTITLED: &str = "SELECT FROM pg_database d, pg_roles r \
    WHERE d.datname = $1 AND pg_has_role(session_user, r.oid, 'MEMBER') \
        AND (r.rolsuper OR r.oid = d.datdba OR r.rolcreatedb AND d.datistemplate) LIMIT 1";

impl Engine {
    /// Closes the free backends and the control connections of a database, as a statement on this backend needs.
    pub(super) fn evict_for(&self, key: usize, database: &[u8]) {
        let mut pools = self.shared.pools();
        let server = self.links[key].identity.server;
        pools.retain(|pool| pool.upstream().database().as_bytes() == database && pool.upstream().may_be_on(server));
        let Some(database) = pools.first().map(|pool| pool.upstream().database()) else { return };
        let (shared, asker) = (Arc::clone(&self.shared), Arc::clone(&self.shards[self.links[key].shard].pool));
        self.shared.service().spawn(async move {
            let rows = asker.upstream().query(IS_ENTITLED, &[&database]).await;
            let rows = rows.inspect_err(|error| warn!(database, %error, "cannot tell who may empty the database"));
            let is_entitled = rows.is_ok_and(|rows| rows.first().is_some());
            // With no backend in it, it may be gone already. Its next client must hear that when it logs in.
            pools.retain(|pool| is_entitled || pool.backend_count() == 0);
            pools.iter().for_each(|pool| pool.upstream().evict());
            shared.tell(Command::Evict { pools: pools.into() });
        });
    }
}
