//! Who a client is, in as little memory as that takes: a worker may have tens of thousands that sit idle.

use std::sync::Arc;
use std::time::Instant;

use crate::net::Address;
use crate::server::{CancelKey, Peer};

pub struct ClientIdentity {
    provenance: Arc<Provenance>,
    pub address: Address,
    connected_at: Instant,
    /// Of its cancel key.
    pub pid: i32,
    short_secret: [u8; 4],
    long_secret: Option<Box<Box<[u8]>>>,
}

/// What one client after another tends to have in common.
#[derive(PartialEq, Eq)]
pub struct Provenance {
    user: Box<str>,
    local: Address,
    tls: bool,
}

impl ClientIdentity {
    /// Shares `last`, the previous client's provenance, if it can.
    pub fn new(peer: Peer, key: CancelKey, last: &mut Option<Arc<Provenance>>) -> Self {
        let provenance = Provenance { user: peer.user, local: peer.local, tls: peer.tls };
        last.take_if(|last| **last != provenance);
        let short_secret = <[u8; 4]>::try_from(&*key.secret).ok();
        Self {
            provenance: Arc::clone(last.get_or_insert_with(|| Arc::new(provenance))),
            address: peer.address,
            connected_at: peer.connected_at,
            pid: key.pid,
            short_secret: short_secret.unwrap_or_default(),
            long_secret: short_secret.is_none().then(|| Box::new(key.secret)),
        }
    }

    pub fn user(&self) -> &str {
        &self.provenance.user
    }

    pub fn secret(&self) -> &[u8] {
        self.long_secret.as_ref().map_or(&self.short_secret, |secret| secret)
    }

    pub fn has_key(&self, key: &CancelKey) -> bool {
        key.has_parts(self.pid, self.secret())
    }

    pub fn peer(&self) -> Peer {
        let Provenance { user, local, tls } = &*self.provenance;
        Peer {
            user: user.clone(),
            address: self.address.clone(),
            local: local.clone(),
            tls: *tls,
            connected_at: self.connected_at,
        }
    }
}
