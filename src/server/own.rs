//! What pgpin's own connections get from the pools: places under the caps, and backends to borrow.

use std::sync::Weak;
use std::time::Instant;

use super::command::{Arrival, CancelKey, Peer};
use super::pools::ClientPermit;
use super::shared::Shared;
use crate::config::PoolConfig;
use crate::net::{Address, Stream};
use crate::upstream::{Cap, Permit, Pools, Upstream};
use crate::wire::Params;

pub(super) struct OwnConnections(pub Weak<Shared>);

impl Pools for OwnConnections {
    fn permit(&self, pool: &PoolConfig) -> Result<Permit, Cap> {
        let Some(shared) = self.0.upgrade() else { return Ok(Box::new(())) };
        Ok(Box::new((shared.caps(pool).own_permit()?, shared.tallies().count_own(pool))))
    }

    fn demand(&self, pool: &PoolConfig, cap: Cap) -> Permit {
        Box::new(self.0.upgrade().map(|shared| shared.caps(pool).demand(cap)))
    }

    fn borrow(&self, upstream: &Upstream, stream: Stream) -> bool {
        let admit = || {
            let shared = self.0.upgrade().filter(|shared| !shared.is_draining() && !shared.is_handing_over())?;
            let pool = shared.pools().into_iter().find(|pool| std::ptr::eq(&**pool.upstream(), upstream))?;
            let config = Some(pool.config()).filter(|config| !self.is_paused(config))?;
            let permit = ClientPermit::new(pool, config.timeouts.clone(), None);
            let (user, address) = (config.user.as_str().into(), Address::unix("pgpin".into()));
            let peer = Peer { user, local: address.clone(), address, tls: false, connected_at: Instant::now() };
            let (greeting, key, startup) = (upstream.own_greeting()?, CancelKey::random(4), Params::default());
            let (unread, unsent) = Default::default();
            shared.admit(0, Arrival { stream, unread, unsent, permit, peer, startup, greeting, key });
            Some(())
        };
        admit().is_some()
    }

    fn is_paused(&self, pool: &PoolConfig) -> bool {
        self.0.upgrade().is_some_and(|shared| shared.holds_back(&pool.database))
    }
}
