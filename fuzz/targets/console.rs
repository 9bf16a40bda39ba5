//! The console's commands.

use pgpin::admin::console::parse;

pub fn run(text: &[u8]) {
    match parse(text) {
        Ok(commands) => assert!(commands.len() <= text.split(|&byte| byte == b';').count()),
        Err(error) => assert!(!error.message().is_empty()),
    }
}
