//! The console's commands.

#![no_main]

use libfuzzer_sys::fuzz_target;
use pgpin::admin::console::parse;

fuzz_target!(|text: &[u8]| {
    match parse(text) {
        Ok(commands) => assert!(commands.len() <= text.split(|&byte| byte == b';').count()),
        Err(error) => assert!(!error.message().is_empty()),
    }
});
