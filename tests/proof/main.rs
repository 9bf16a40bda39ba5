//! Evidence for the promises that no single example can show. docs/testing.md says how to run each part for longer.

#[path = "../support/mod.rs"]
pub mod support;

mod chaos;
mod differential;
mod fencing;
mod observer;
mod running;
mod sequences;
mod setback;
mod soak;

use std::env;

use self::support::Pgpin;

/// A number from the environment.
fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

fn audit_findings(pgpin: &Pgpin) -> f64 {
    pgpin.metric("pgpin_audit_findings_total", "")
}

/// pgpin survives a bug in one connection's handling, so clients alone would not always show it.
#[track_caller]
fn assert_clean_record(pgpin: &Pgpin) {
    // The log, unlike the metrics, covers the processes that have been killed or replaced.
    let is_bad = |line: &&str| line.contains("panicked") || line.contains("audit: a free backend holds");
    assert_eq!(pgpin.log().lines().find(is_bad), None);
}
