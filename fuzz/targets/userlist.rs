//! The user list, and the verifiers in it.

#![no_main]

use std::path::Path;

use libfuzzer_sys::fuzz_target;
use pgpin::auth::keys::Verifier;
use pgpin::config::parse_userlist;

fuzz_target!(|text: &str| {
    match parse_userlist(text, Path::new("users.txt")) {
        Ok(users) => users.values().for_each(|secret| _ = Verifier::parse(secret.expose())),
        Err(error) => assert!(error.to_string().contains("users.txt")),
    }
});
