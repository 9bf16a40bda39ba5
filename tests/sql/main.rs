//! The analysis of statements, with Postgres's own scanner and real sessions as the oracles.

#[path = "../support/mod.rs"]
pub mod support;

mod doubt;
mod hints;
mod lexer;
mod memory;
mod ordinary;
mod rig;
mod routes;
mod spellings;
mod traits;
mod watch;
mod wrappers;
