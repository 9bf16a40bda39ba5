//! The syntax of userlist.txt.

use std::collections::BTreeMap;
use std::path::Path;

use super::{check_utf8, lines, unquote};
use crate::config::{Error, Secret};

/// Reads lines of `"user" "password"`. As in PgBouncer, the rest of a line is ignored and a user's last line counts.
pub fn parse_userlist(text: &str, path: &Path) -> Result<BTreeMap<String, Secret>, Error> {
    lines(text)
        .filter(|(_, line)| !line.starts_with([';', '#']))
        .map(|(number, line)| {
            let refuse = |message| Error::at(format_args!("{}:{number}", path.display()), message);
            let Some((name, password)) = user(line) else {
                check_utf8(line).map_err(refuse)?;
                return Err(refuse(r#"expected "user" "password", each in straight double quotes"#));
            };
            check_utf8(&name).and(check_utf8(password.expose())).map_err(refuse)?;
            Ok((name, password))
        })
        .collect()
}

fn user(line: &str) -> Option<(String, Secret)> {
    let (name, rest) = unquote(line.strip_prefix('"')?, '"')?;
    let (password, _) = unquote(rest.split_once('"')?.1, '"')?;
    Some((name, password.into()))
}
