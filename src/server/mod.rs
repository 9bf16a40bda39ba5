//! The running proxy: the door that clients come in by, the workers that serve them, and what those share.

mod command;
pub mod door;
mod pools;
mod shared;
mod snapshot;
mod stats;
pub mod watchdog;
mod worker;

pub use command::{Arrival, BackendId, CancelKey, ClientId, Command, Peer};
pub use pools::{ClientPermit, ClientPermit as Seat, Pool};
pub use shared::Shared;
pub use snapshot::{BackendState, BackendView, ClientState, ClientView, PoolView, Scope, Snapshot};
pub use stats::{Count, Histogram, Stats};
pub use worker::Engine;
