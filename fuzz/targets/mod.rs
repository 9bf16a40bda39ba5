//! The fuzz targets. Each takes any bytes, and panics if something that must hold for every input does not.

mod analyze;
mod catalog;
mod config;
mod console;
mod frames;
mod handover;
mod normal;
mod peer;
mod startup;

use crate::sim;

pub type Target = fn(&[u8]);

/// Each is named like its directory in `fuzz/seeds`.
pub const TARGETS: &[(&str, Target)] = &[
    ("analyze", analyze::run),
    ("catalog", catalog::run),
    ("certificate", peer::certificate),
    ("client", sim::serve_any_bytes),
    ("console", console::run),
    ("frames", frames::run),
    ("handover", handover::records),
    ("hba", |bytes| config::hba(&String::from_utf8_lossy(bytes))),
    ("ini", |bytes| config::ini(&String::from_utf8_lossy(bytes))),
    ("normal", normal::run),
    ("overrides", |bytes| config::overrides(&String::from_utf8_lossy(bytes))),
    ("proxy_header", peer::proxy_header),
    ("saved", handover::session),
    ("session", |choices| drop(sim::simulate(choices))),
    ("startup", startup::run),
    ("toml", |bytes| config::toml(&String::from_utf8_lossy(bytes))),
    ("url", |bytes| config::url(&String::from_utf8_lossy(bytes))),
    ("userlist", |bytes| config::userlist(&String::from_utf8_lossy(bytes))),
];
