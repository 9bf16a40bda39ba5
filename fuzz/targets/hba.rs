//! HBA rules and ident maps.

#![no_main]

use std::path::Path;

use libfuzzer_sys::fuzz_target;
use pgpin::config::hba::{parse_ident, parse_rules};
use pgpin_fuzz::files;

fuzz_target!(|text: &str| {
    let path = Path::new("rules");
    let counts =
        [parse_rules(text, path, &files).map(|rules| rules.len()), parse_ident(text, path).map(|maps| maps.len())];
    for count in counts {
        match count {
            Ok(count) => assert!(count <= text.split(['\n', '\r']).count()),
            Err(error) => assert!(!error.to_string().is_empty()),
        }
    }
});
