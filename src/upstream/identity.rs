//! Which server a connection reached, and which of its processes.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::caps::Permit;
use super::facts::ServerId;
use super::target::Target;
use crate::net::Address;

/// All that it takes to find one backend again.
#[derive(Clone)]
pub struct Identity {
    /// From `pg_backend_pid()`. Behind a transaction pooler there is no one backend, and this is the pooler's number.
    pub pid: i32,
    /// The pid and the secret in BackendKeyData.
    pub key_data: (i32, Vec<u8>),
    pub address: Address,
    pub local: Address,
    pub tls: bool,
    /// In microseconds since 1970. A pid may be used again; with this, it names one process.
    pub backend_start: Option<i64>,
    pub server: ServerId,
    /// When the server had last reset its statistics, as it does after a crash.
    pub(super) stats_reset: Option<i64>,
    pub(super) target: Arc<Target>,
    /// The position of its host in the target's URL.
    pub(super) host: usize,
    pub(super) opened_at: Instant,
    /// Only a replication connection keeps its permit here.
    pub(super) _permit: Option<Arc<Permit>>,
}

impl Identity {
    /// Of a connection that has yet to log in.
    pub(super) fn new(target: &Arc<Target>, host: usize, address: &Address) -> Self {
        Self {
            pid: 0,
            key_data: (0, Vec::new()),
            address: address.clone(),
            local: address.clone(),
            tls: false,
            backend_start: None,
            server: ServerId::default(),
            stats_reset: None,
            target: target.clone(),
            host,
            opened_at: Instant::now(),
            _permit: None,
        }
    }

    /// Whether something between pgpin and the backend speaks the protocol, and so made up a key of its own.
    pub(super) fn is_indirect(&self) -> bool {
        self.backend_start.is_none() || self.pid != self.key_data.0
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").field("pid", &self.pid).field("address", &self.address).finish_non_exhaustive()
    }
}
