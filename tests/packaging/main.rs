//! The Helm chart and the sidecar example, rendered and then run with the real binary as a kubelet would run them.
//!
//! `scripts/check-release` tries out the package, the tarball and the image.

#[path = "../support/mod.rs"]
pub mod support;

mod chart;
mod manifests;
mod pod;
mod sidecar;

use std::path::{Path, PathBuf};

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
