//! What an application sees through pgpin. Expected values are those of a direct connection, except where pgpin
//! promises more.

#[path = "../support/mod.rs"]
pub mod support;

mod rig;
