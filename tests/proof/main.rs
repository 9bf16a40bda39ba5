//! Evidence for the promises that no single example can show. docs/testing.md says how to run each part for longer.

#[path = "../support/mod.rs"]
pub mod support;

mod fencing;
