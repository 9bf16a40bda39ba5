//! What a backend remembers of earlier clients changes no answer. The expected values are a direct connection's.

#[path = "../support/mod.rs"]
pub mod support;

mod oracle;

mod defaults;
mod foreign;
mod listings;
mod names;
mod resets;
mod sequences;
mod types;
