//! What an application sees through pgpin. Expected values are those of a direct connection, except where pgpin
//! promises more.

#[path = "../support/mod.rs"]
pub mod support;

#[macro_use]
mod script;
mod load;
mod roads;
mod stage;

mod aliases;
mod audit;
mod begin;
mod cancel;
mod cleanup;
mod convoys;
mod copy;
mod databases;
#[cfg(debug_assertions)]
mod faults;
mod flow;
mod frameworks;
mod hidden;
mod locks;
mod modes;
mod pins;
mod prepared;
mod protocol;
mod questions;
mod queue;
mod reset;
mod residue;
mod rig;
mod sequences;
mod settings;
mod sharing;
mod tools;
mod transports;
mod waiters;
mod wrappers;
