//! Connection strings, in both of libpq's forms.

#![no_main]

use std::path::Path;

use libfuzzer_sys::fuzz_target;
use pgpin::config::Url;

fuzz_target!(|text: &str| {
    match Url::parse(text, Path::new("/etc")) {
        Ok(url) => assert!(!url.hosts.is_empty() && !url.to_string().is_empty()),
        Err(error) => assert!(!error.is_empty()),
    }
});
