//! The Helm chart and the sidecar example, run as a kubelet would run them, and the alerts and the dashboard.
//!
//! `scripts/check-release` tries out the package, the tarball and the image.

#[path = "../support/mod.rs"]
pub mod support;

mod chart;
mod manifests;
mod monitoring;
mod pod;
mod prometheus;
mod sidecar;

use std::path::{Path, PathBuf};

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
