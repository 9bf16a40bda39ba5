//! The running proxy: the acceptor that logs clients in, the workers that serve them, and what those share.

pub mod acceptor;
mod command;
pub mod costs;
mod errors;
pub mod handover;
pub mod listen;
mod own;
mod pools;
pub mod relay;
mod replicas;
mod shared;
mod snapshot;
mod stats;
mod switches;
mod tallies;
pub mod throttle;
pub mod watchdog;
mod worker;

pub use command::{Arrival, BackendId, CancelKey, ClientId, Command, Peer};
pub use errors::killed;
pub use pools::{ClientPermit, Pool};
pub use replicas::ReplicaSet;
pub use shared::Shared;
pub use snapshot::{BackendState, BackendView, ClientState, ClientView, PoolView, ReplicaView, Scope, Snapshot};
pub use stats::{Count, Histogram, Stats, Stay};
pub use worker::Engine;
