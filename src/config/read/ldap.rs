//! The `ldap…` options of pg_hba.conf and of `auth_ldap_options`, and what OpenLDAP's own files say about TLS.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::libpq::decode;
use super::{Files, lines, read};
use crate::config::ldap::{Encryption, Entry, Ldap, Scope, Search, Trust};
use crate::config::words::unknown;
use crate::config::{Endpoint, Environment, Word};

const OPTIONS: [&str; 12] = [
    "ldapserver",
    "ldapport",
    "ldapscheme",
    "ldaptls",
    "ldapprefix",
    "ldapsuffix",
    "ldapbasedn",
    "ldapbinddn",
    "ldapbindpasswd",
    "ldapsearchattribute",
    "ldapsearchfilter",
    "ldapurl",
];

/// Postgres and PgBouncer load a file that has this mistake, and fail the logins that meet it.
pub const TLS_TWICE: &str = "ldaptls=1 together with ldaps";

/// Of `ldapurl`, which alone can give a scope.
const SCOPE: &str = "scope";

type Options = BTreeMap<&'static str, String>;

/// Reads words of the form `name=value`. Follows `parse_hba_line` in Postgres's hba.c.
pub fn options<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<Ldap, String> {
    let mut options = Options::new();
    for word in words {
        // A word with no name may be the rest of a password.
        let (name, value) = word.split_once('=').ok_or("expected name=value; put a value with spaces in \"quotes\"")?;
        match OPTIONS.into_iter().find(|known| *known == name).ok_or_else(|| unknown("LDAP option", name, OPTIONS))? {
            "ldapurl" => url(value, &mut options)?,
            name => drop(options.insert(name, value.into())),
        }
    }
    let get = |name| options.get(name).map(String::as_str);
    let encryption = match (get("ldapscheme").unwrap_or("ldap"), get("ldaptls").unwrap_or("0")) {
        ("ldap", "0") => Encryption::Off,
        ("ldap", "1") => Encryption::StartTls,
        ("ldaps", "0") => Encryption::Ldaps,
        ("ldaps", "1") => return Err(format!("{TLS_TWICE} is not supported")),
        _ => return Err("the LDAP scheme must be ldap or ldaps, and ldaptls 0 or 1".into()),
    };
    let port = get("ldapport").unwrap_or(if encryption == Encryption::Ldaps { "636" } else { "389" });
    let server = |text: &str| {
        let (host, own) = if text.parse::<std::net::IpAddr>().is_ok() { (text, "") } else { Endpoint::split(text)? };
        let port = if own.is_empty() { port } else { own }.parse().ok().filter(|&port| port > 0);
        Ok(Endpoint::Tcp { host: host.into(), port: port.ok_or("an LDAP port must be a number from 1 to 65535")? })
    };
    let servers = get("ldapserver").unwrap_or_default().split_whitespace().map(server);
    let servers = servers.collect::<Result<Vec<_>, &str>>()?;
    if servers.is_empty() {
        return Err("ldap needs ldapserver or ldapurl: servers are not looked up in DNS".into());
    }
    Ok(Ldap { servers, encryption, trust: Trust::default(), entry: entry(&options)? })
}

fn entry(options: &Options) -> Result<Entry, String> {
    let text = |name| options.get(name).cloned().unwrap_or_default();
    let has_any = |names: &[&str]| names.iter().any(|name| options.contains_key(name));
    if has_any(&["ldapprefix", "ldapsuffix"]) {
        if has_any(&["ldapbasedn", "ldapbinddn", "ldapbindpasswd", "ldapsearchattribute", "ldapsearchfilter"]) {
            return Err("ldapprefix and ldapsuffix cannot be mixed with the options of a search".into());
        }
        return Ok(Entry::Named { prefix: text("ldapprefix"), suffix: text("ldapsuffix") });
    }
    let filter = match (options.get("ldapsearchattribute"), options.get("ldapsearchfilter")) {
        (Some(_), Some(_)) => return Err("ldapsearchattribute and ldapsearchfilter cannot both be set".into()),
        (None, Some(filter)) if filter.starts_with('(') => filter.clone(),
        (None, Some(filter)) => format!("({filter})"),
        (attribute, None) => format!("({}=$username)", attribute.map_or("uid", String::as_str)),
    };
    ldap3::parse_filter(&filter).map_err(|()| format!("{filter} is not an LDAP filter"))?;
    Ok(Entry::Searched(Search {
        base: options.get("ldapbasedn").ok_or("ldap needs ldapbasedn, ldapprefix or ldapsuffix")?.clone(),
        scope: options.get(SCOPE).map_or(Ok(Scope::Subtree), |scope| Scope::from_word(scope))?,
        filter,
        bind_dn: text("ldapbinddn"),
        bind_password: text("ldapbindpasswd").into(),
    }))
}

/// Reads `ldap[s]://host[:port]/basedn[?attribute[?scope[?filter]]]`.
fn url(text: &str, options: &mut Options) -> Result<(), String> {
    let (scheme, rest) = text.split_once("://").ok_or("ldapurl must start with ldap:// or ldaps://")?;
    let (server, rest) = rest.split_once('/').unwrap_or((rest, ""));
    options.extend([("ldapscheme", scheme.into()), ("ldapserver", server.into()), (SCOPE, "base".into())]);
    for (name, part) in
        ["ldapbasedn", "ldapsearchattribute", SCOPE, "ldapsearchfilter"].into_iter().zip(rest.split('?'))
    {
        let part = if name == "ldapsearchattribute" { part.split(',').next().unwrap_or_default() } else { part };
        if !part.is_empty() {
            options.insert(name, decode(part)?);
        }
    }
    Ok(())
}

/// What ldap.conf(5) says about TLS, from the places that it gives for a server process. The last value counts.
pub fn trust(environment: &Environment, files: Files) -> Result<Trust, String> {
    let of_system = ["/etc/openldap/ldap.conf", "/etc/ldap/ldap.conf"].map(|path| files(Path::new(path)).ok());
    let named = environment.get("LDAPCONF").map(|path| read(files, Path::new(path))).transpose()?;
    let texts: Vec<_> = of_system.into_iter().chain([named]).flatten().collect();
    let get = |name: &str| {
        let pairs = texts.iter().flat_map(|text| lines(text)).filter_map(|(_, it)| it.split_once(char::is_whitespace));
        let written = pairs.filter(|(key, _)| key.eq_ignore_ascii_case(name)).last();
        environment.get(&format!("LDAP{name}")).or(written.map(|(_, value)| value.trim()))
    };
    if matches!(get("TLS_REQCERT").map(str::to_lowercase).as_deref(), Some("never" | "allow")) {
        return Ok(Trust::Anyone);
    }
    let mut authorities = Vec::new();
    if let Some(path) = get("TLS_CACERT").map(Path::new) {
        read(files, path)?;
        authorities.push(path.to_owned());
    }
    if let Some(dir) = get("TLS_CACERTDIR") {
        let entries = fs::read_dir(dir).map_err(|error| format!("cannot read {dir}: {error}"))?;
        let is_certificate = |path: &PathBuf| files(path).is_ok_and(|text| text.contains("BEGIN CERTIFICATE"));
        authorities.extend(entries.flatten().map(|entry| entry.path()).filter(is_certificate));
    }
    Ok(if get("TLS_CACERT").or(get("TLS_CACERTDIR")).is_some() { Trust::Files(authorities) } else { Trust::System })
}
