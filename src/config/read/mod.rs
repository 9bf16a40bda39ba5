//! From text to the model. Each format is parsed into one [`Document`], which `assemble` reads through the tables in
//! `keys`, so a setting has one meaning in TOML, in a pgbouncer.ini and in the console's `SET`.

mod assemble;
mod bare_url;
mod ciphers;
mod databases;
mod document;
pub(super) mod hba;
mod ini;
mod keys;
mod ldap;
mod libpq;
mod listing;
mod logins;
mod overlay;
mod pgbouncer;
mod reader;
mod replicas;
mod toml;
mod userlist;
mod validate;
mod value;

use std::io;
use std::path::Path;

pub(super) use self::assemble::{Carried, assemble};
pub(super) use self::bare_url::bare_url;
pub(super) use self::document::Document;
pub(super) use self::keys::canonical;
pub use self::libpq::split_options;
pub(super) use self::listing::{listing, origins, with_setting};
pub(super) use self::overlay::{has_databases, overlay};
pub use self::userlist::parse_userlist;

/// Reads a file that a configuration names. Tests and fuzzers supply their own.
///
/// Bytes that are not UTF-8 become U+FFFD, which each format refuses wherever it is not in a comment.
pub type Files<'a> = &'a dyn Fn(&Path) -> io::Result<String>;

/// The lines of `text` that are not blank, trimmed, each with its number.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    raw_lines(text).map(|(number, line)| (number, line.trim())).filter(|(_, line)| !line.is_empty())
}

fn raw_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(without_bom(text).lines().flat_map(|line| line.split('\r')))
}

fn check_utf8(text: &str) -> Result<(), &'static str> {
    if text.contains(char::REPLACEMENT_CHARACTER) { Err("this is not UTF-8: save the file as UTF-8") } else { Ok(()) }
}

fn without_bom(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

/// Splits `text`, which follows an opening `quote`, at the closing one. A doubled quote stands for itself.
fn unquote(mut text: &str, quote: char) -> Option<(String, &str)> {
    let mut inside = String::new();
    loop {
        let (part, rest) = text.split_once(quote)?;
        inside.push_str(part);
        let Some(rest) = rest.strip_prefix(quote) else { return Some((inside, rest)) };
        inside.push(quote);
        text = rest;
    }
}

fn read(files: Files, path: &Path) -> Result<String, String> {
    files(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}
