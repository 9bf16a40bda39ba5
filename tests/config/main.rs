//! Configuration as people write it, and the commands that need no server.

mod access;
mod cli;
mod console;
mod deployed;
mod environment;
mod ini;
mod replicas;
mod timeouts;
mod toml;
mod url;

use std::io;
use std::path::Path;

use pgpin::config::{Config, Error};

/// The least that a TOML file must have. It goes last, since it opens a table.
const DATABASE: &str = "\n[databases.app]\nurl = \"postgres://db/app\"\n";

/// Stands in for the file system.
fn files<'a>(files: &'a [(&str, &str)]) -> impl Fn(&Path) -> io::Result<String> + 'a {
    |path| {
        let found = files.iter().find(|(name, _)| path == Path::new(name));
        found.map(|(_, text)| text.to_string()).ok_or(io::ErrorKind::NotFound.into())
    }
}

fn toml(text: &str) -> Result<Config, Error> {
    Config::from_toml(text, &files(&[]))
}

fn ini(text: &str) -> Result<Config, Error> {
    Config::from_ini(&format!("{text}\n[pgbouncer]"), &files(&[]))
}

/// `text` as an editor on Windows saves it.
fn from_windows(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, impl ToString + std::fmt::Debug>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
    assert!(!message.contains("hunter2"), "a password is in: {message}");
}
