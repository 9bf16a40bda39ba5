//! Everything between pgpin and Postgres: logins, the control connection, timeouts, the lease, poolers and failover.

#[path = "../support/mod.rs"]
pub mod support;

mod audit;
mod blockers;
mod certificates;
mod control;
mod dialer;
mod failover;
mod impostor;
mod lease;
mod login;
pub mod namespace;
mod poolers;
mod scene;
mod stories;
mod timeouts;
mod vanish;
