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
mod capacity;
mod cleanup;
mod convoys;
mod copy;
mod databases;
#[cfg(debug_assertions)]
mod endings;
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
mod servers;
mod settings;
mod sharing;
mod signals;
mod tools;
mod transports;
mod uploads;
mod waiters;
mod wrappers;
