//! The syntax of userlist.txt.

use std::collections::BTreeMap;
use std::path::Path;

use super::{lines, unquote};
use crate::config::{Error, Secret};

/// Reads lines of `"user" "password"`. As in PgBouncer, the rest of a line is ignored and a user's last line counts.
pub fn parse_userlist(text: &str, path: &Path) -> Result<BTreeMap<String, Secret>, Error> {
    lines(text)
        .filter(|(_, line)| !line.starts_with([';', '#']))
        .map(|(number, line)| {
            user(line).ok_or_else(|| {
                let place = format_args!("{}:{number}", path.display());
                Error::at(place, r#"expected "user" "password", each in straight double quotes"#)
            })
        })
        .collect()
}

fn user(line: &str) -> Option<(String, Secret)> {
    let (name, rest) = unquote(line.strip_prefix('"')?, '"')?;
    let (password, _) = unquote(rest.split_once('"')?.1, '"')?;
    Some((name, password.into()))
}
