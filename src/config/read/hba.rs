//! The syntax of HBA and ident files. A line that cannot be obeyed is an error: skipping a `reject` would let people in.

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;

use super::{Files, check_utf8, ldap, lines, raw_lines, read, unquote};
use crate::config::hba::{Mapping, Name, Rule, Transport};
use crate::config::ldap::Ldap;
use crate::config::{AuthMethod, Error, Word};

const MAX_FILE_DEPTH: usize = 10;

/// Postgres's other methods. A line with one of them refuses whoever it matches.
const UNSUPPORTED: [&str; 7] = ["bsd", "gss", "ident", "oauth", "pam", "radius", "sspi"];

/// Reads LDAP options that are written as on a line of an HBA file.
pub fn parse_ldap_options(text: &str) -> Result<Ldap, String> {
    ldap_options(&fields(text)?.0)
}

/// A comma outside quotes parts two options, as PgBouncer allows, or else it is part of a distinguished name.
fn ldap_options(fields: &[Field]) -> Result<Ldap, String> {
    let mut words: Vec<String> = Vec::new();
    for (index, token) in fields.iter().flat_map(|field| field.iter().enumerate()) {
        match words.last_mut().filter(|_| index > 0 && !token.text.starts_with("ldap")) {
            Some(word) => word.extend([",", &token.text]),
            None => words.push(token.text.clone()),
        }
    }
    ldap::options(words.iter().map(String::as_str))
}

/// Parses an HBA file that was read from `path`. `@file` names are relative to it.
pub fn parse_rules(text: &str, path: &Path, files: Files) -> Result<Vec<Rule>, Error> {
    records(text, path, |fields, origin| rule(fields, origin, path, files))
}

/// Parses an ident file that was read from `path`.
pub fn parse_ident(text: &str, path: &Path) -> Result<Vec<Mapping>, Error> {
    records(text, path, |fields, _| {
        let [map, system_user, role] = fields else { return Err("expected: MAP SYSTEM-USER ROLE".into()) };
        let (map, system_user, role) = (single(map)?, single(system_user)?, single(role)?);
        if system_user.text.starts_with('/') {
            return Err("regular expressions are not supported".into());
        }
        Ok(Mapping { map: map.text.clone(), system_user: system_user.text.clone(), role: name(role, Column::User)? })
    })
}

/// A name, which is a keyword only if it had no quotes.
struct Token {
    text: String,
    quoted: bool,
}

/// The comma-separated names in one column.
type Field = Vec<Token>;

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Database,
    User,
}

fn records<T>(text: &str, path: &Path, record: impl Fn(&[Field], &str) -> Result<T, String>) -> Result<Vec<T>, Error> {
    let mut all = Vec::new();
    let mut pending = String::new();
    for (number, line) in raw_lines(text) {
        let origin = format!("{}:{number}", path.display());
        if let Some(start) = line.strip_suffix('\\') {
            pending += start;
            if fields(&pending).is_ok_and(|(_, has_comment)| has_comment) {
                // The line might be a `reject` that PgBouncer obeys, or a `trust` that Postgres does not.
                return Err(Error::at(
                    origin,
                    "this comment ends in \\, so in Postgres it hides the next line: remove one",
                ));
            }
            continue;
        }
        let line = std::mem::take(&mut pending) + line;
        let (fields, _) = fields(&line).map_err(|message| Error::at(&origin, message))?;
        if !fields.is_empty() {
            all.push(record(&fields, &origin).map_err(|message| Error::at(&origin, message))?);
        }
    }
    match pending.trim() {
        "" => Ok(all),
        _ => Err(Error::at(path.display(), "its last line ends in \\")),
    }
}

/// With whether a comment follows them.
fn fields(mut line: &str) -> Result<(Vec<Field>, bool), String> {
    let ends_token = |c: char| c.is_whitespace() || c == ',' || c == '#';
    let mut fields: Vec<Field> = Vec::new();
    let mut after_comma = false;
    loop {
        line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            return Ok((fields, !line.is_empty()));
        }
        if let Some(rest) = line.strip_prefix(',') {
            (line, after_comma) = (rest, true);
            continue;
        }
        let mut token = Token { text: String::new(), quoted: line.starts_with('"') };
        while !line.is_empty() && !line.starts_with(ends_token) {
            let (part, rest) = match line.strip_prefix('"') {
                Some(quoted) => unquote(quoted, '"').ok_or("a quoted name has no closing \"")?,
                None => {
                    let (part, rest) = line.split_at(line.find(|c| ends_token(c) || c == '"').unwrap_or(line.len()));
                    (part.into(), rest)
                }
            };
            token.text += &part;
            line = rest;
        }
        check_utf8(&token.text)?;
        match fields.last_mut().filter(|_| after_comma) {
            Some(field) => field.push(token),
            None => fields.push(vec![token]),
        }
        after_comma = false;
    }
}

fn single(field: &Field) -> Result<&Token, String> {
    match field.as_slice() {
        [token] => Ok(token),
        _ => Err("only databases and users may be lists".into()),
    }
}

fn rule(fields: &[Field], origin: &str, path: &Path, files: Files) -> Result<Rule, String> {
    const SHAPE: &str = "expected: TYPE DATABASE USER [ADDRESS] METHOD [map=NAME]";
    let [transport, databases, users, rest @ ..] = fields else { return Err(SHAPE.into()) };
    let transport = Transport::from_word(&single(transport)?.text)?;
    let mut rest = rest.iter();
    let mut next = || single(rest.next().ok_or(SHAPE)?).map(|token| token.text.as_str());
    let address = match transport {
        Transport::Local => None,
        _ => address(next()?, &mut next)?,
    };
    let written = next()?;
    let (method, ldap, unsupported) = match UNSUPPORTED.into_iter().find(|known| *known == written) {
        None if written == AuthMethod::Ldap.word() => match ldap_options(rest.as_slice()) {
            Err(message) if message.starts_with(ldap::TLS_TWICE) => (AuthMethod::Reject, None, Some(ldap::TLS_TWICE)),
            options => (AuthMethod::Ldap, Some(options?), None),
        },
        None => (method(written, transport)?, None, None),
        unsupported => (AuthMethod::Reject, None, unsupported),
    };
    let mut map = None;
    for option in rest.filter(|_| unsupported.is_none() && ldap.is_none()) {
        let option = single(option)?.text.as_str();
        match option.split_once('=').unwrap_or((option, "")) {
            ("map", name) if matches!(method, AuthMethod::Cert | AuthMethod::Peer) => map = Some(name.into()),
            ("map", _) => return Err("map= applies only to cert and peer".into()),
            (option, _) => return Err(format!("the option {option:?} is not supported")),
        }
    }
    Ok(Rule {
        transport,
        databases: names(databases, Column::Database, path, files, 0)?,
        users: names(users, Column::User, path, files, 0)?,
        address,
        method,
        map,
        ldap,
        unsupported,
        origin: origin.into(),
    })
}

fn address<'a>(text: &str, mask: impl FnOnce() -> Result<&'a str, String>) -> Result<Option<IpNet>, String> {
    if text == "all" {
        return Ok(None);
    }
    let network = match text.parse::<IpAddr>() {
        Ok(ip) => {
            let mask = mask()?.parse().ok().filter(|mask: &IpAddr| mask.is_ipv4() == ip.is_ipv4());
            let network = mask.and_then(|mask| IpNet::with_netmask(ip, mask).ok());
            network.ok_or_else(|| format!("{ip} needs a /prefix, or a netmask after it"))?
        }
        Err(_) => text.parse().map_err(|_| {
            format!("{text:?} is not `all` or an IP network; host names, samehost and samenet are not supported")
        })?,
    };
    Ok(Some(network.trunc()))
}

fn method(text: &str, transport: Transport) -> Result<AuthMethod, String> {
    use AuthMethod::*;
    match AuthMethod::from_word(text) {
        Ok(Peer) if transport != Transport::Local => Err("peer applies only to `local` lines".into()),
        Ok(method @ (Scram | Md5 | Plain | Trust | Cert | Peer | Reject)) => Ok(method),
        _ => Err(format!(
            "the method {text:?} is not supported; the choices are scram-sha-256, md5, password, cert, peer, ldap, trust, reject"
        )),
    }
}

fn names(field: &Field, column: Column, path: &Path, files: Files, depth: usize) -> Result<Vec<Name>, String> {
    let mut all = Vec::new();
    for token in field {
        let Some(file) = token.text.strip_prefix('@').filter(|_| !token.quoted) else {
            all.push(name(token, column)?);
            continue;
        };
        if depth == MAX_FILE_DEPTH {
            return Err(format!("@{file} is nested more than {MAX_FILE_DEPTH} deep"));
        }
        let path = path.parent().unwrap_or(path).join(file);
        for (_, line) in lines(&read(files, &path)?) {
            for field in fields(line)?.0 {
                all.extend(names(&field, column, &path, files, depth + 1)?);
            }
        }
    }
    Ok(all)
}

fn name(token: &Token, column: Column) -> Result<Name, String> {
    Ok(match (token.text.as_str(), column) {
        // Quotes do not turn a regular expression off.
        (text, _) if text.starts_with('/') => {
            return Err(format!("{text:?} is not supported, as it is a regular expression: list the names"));
        }
        (text, _) if token.quoted => Name::Exact(text.into()),
        ("all", _) => Name::All,
        ("sameuser", Column::Database) => Name::SameUser,
        ("replication", Column::Database) => Name::Replication,
        (text @ ("samerole" | "samegroup"), Column::Database) => return Err(format!("{text} is not supported")),
        (text, _) if text.starts_with(['+', '@']) => {
            return Err(format!("{text:?} is not supported: list the names, and quote one that starts so"));
        }
        (text, _) => Name::Exact(text.into()),
    })
}
