//! From a TCP connect to a logged-in client, and the life of the process.

#[path = "../support/mod.rs"]
pub mod support;

mod cancel;
mod environment;
mod handover;
mod ldap;
mod limits;
mod lookups;
mod passwords;
mod process;
mod release_0_1;
mod replication;
mod rig;
mod rules;
mod secrets;
mod sockets;
mod startup;
mod takeover;
mod tls;
