//! Lends a pool's backends to pgpin's own queries, by serving them as a client's.

use std::sync::Weak;
use std::time::Instant;

use crate::auth::keys::Credential;
use crate::config::PoolConfig;
use crate::net::{Address, Stream};
use crate::server::{Arrival, CancelKey, Peer, Shared};
use crate::upstream::{Cap, Permit, Pools, Upstream};
use crate::wire::Params;

pub(super) struct Lender(pub Weak<Shared>);

impl Pools for Lender {
    fn permit(&self, _: &PoolConfig) -> Result<Permit, Cap> {
        Ok(Box::new(()))
    }

    fn demand(&self, _: &PoolConfig, _: Cap) -> Permit {
        Box::new(())
    }

    fn borrow(&self, upstream: &Upstream, stream: Stream) -> bool {
        let admit = || {
            let shared = self.0.upgrade()?;
            let pool = shared.pools().into_iter().find(|pool| std::ptr::eq(&**pool.upstream(), upstream))?;
            let config = Some(pool.config()).filter(|config| !pool.is_session_route() && !self.is_paused(config))?;
            let seat = shared.enter(&config.database, &config.user, Credential::None).ok()?;
            let (user, address) = (config.user.as_str().into(), Address::unix("pgpin".into()));
            let peer = Peer { user, local: address.clone(), address, tls: false, connected_at: Instant::now() };
            let (greeting, key, startup) = (upstream.own_greeting()?, CancelKey::random(4), Params::default());
            let (unread, unsent) = Default::default();
            shared.admit(0, Arrival { stream, unread, unsent, seat, peer, startup, greeting, key });
            Some(())
        };
        admit().is_some()
    }

    fn is_paused(&self, pool: &PoolConfig) -> bool {
        self.0.upgrade().is_some_and(|shared| shared.is_paused(None) || shared.is_paused(Some(&pool.database)))
    }
}
