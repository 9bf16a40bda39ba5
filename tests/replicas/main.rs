//! Replicas take reads and give the primary's answers, and a request that a server fails in time runs again.

#[path = "../support/mod.rs"]
pub mod support;

mod failures;
mod freshness;
mod history;
mod reruns;
mod routing;
mod scene;
