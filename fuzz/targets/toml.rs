//! pgpin.toml.

#![no_main]

use libfuzzer_sys::fuzz_target;
use pgpin::config::Config;
use pgpin_fuzz::{exercise, files};

fuzz_target!(|text: &str| {
    match Config::from_toml(text, &files) {
        Ok(config) => exercise(&config),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
});
