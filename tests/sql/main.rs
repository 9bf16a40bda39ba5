//! The analysis of statements, with Postgres's own scanner and real sessions as the oracles.

#[path = "../support/mod.rs"]
pub mod support;

mod hints;
mod lexer;
mod ordinary;
mod rig;
mod routes;
mod spellings;
mod watch;
mod wrappers;
