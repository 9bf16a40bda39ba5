//! Everything between pgpin and Postgres: logins, the control connection, timeouts, the lease, poolers and failover.

#[path = "../support/mod.rs"]
pub mod support;

mod audit;
mod blockers;
mod certificates;
mod control;
mod crashes;
mod defaults;
mod dialer;
mod failover;
mod impostor;
mod lease;
mod login;
mod login_triggers;
pub mod namespace;
mod outages;
mod own_connections;
mod passwords;
mod poolers;
mod scene;
mod stories;
mod timeouts;
mod vanish;
