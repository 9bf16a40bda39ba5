//! Everything between pgpin and Postgres: logins, the control connection, timeouts, the lease, poolers and failover.

#[path = "../support/mod.rs"]
pub mod support;

mod control;
mod dialer;
mod impostor;
mod login;
