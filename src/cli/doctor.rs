//! `pgpin doctor`.

use std::num::NonZeroUsize;
use std::process::ExitCode;

use super::{Outcome, print};
use crate::admin::doctor::examine;
use crate::config::Config;

#[derive(clap::Args)]
#[group(skip)]
pub struct Flags {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// How many instances of pgpin share the server
    #[arg(long, value_name = "N", default_value = "1")]
    instances: NonZeroUsize,
}

/// Prints the report, and fails if it found something wrong.
pub fn run(config: &Config, flags: Flags) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let report = runtime.block_on(examine(config, flags.instances.get()));
    print(if flags.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() })?;
    Ok(if report.is_healthy() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
