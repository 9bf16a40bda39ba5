//! Where libpq finds what a connection string leaves out: service files, variables and the password file.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::config::read::{Files, check_utf8, lines, raw_lines};
use crate::config::{Endpoint, Environment, Secret, Url};

/// The parameters that the environment may supply. A user or a database is never among them, as a URL that has none
/// leaves the choice to each client.
const VARIABLES: [(&str, &str); 18] = [
    ("PGSSLMODE", "sslmode"),
    ("PGREQUIRESSL", "requiressl"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLCERTMODE", "sslcertmode"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGSSLSNI", "sslsni"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLMINPROTOCOLVERSION", "ssl_min_protocol_version"),
    ("PGSSLMAXPROTOCOLVERSION", "ssl_max_protocol_version"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGPASSFILE", "passfile"),
    ("PGOPTIONS", "options"),
];

/// These count only for a URL with no host. Beside one that has a host, they may well point clients at pgpin itself.
const ADDRESS_VARIABLES: [(&str, &str); 3] = [("PGHOST", "host"), ("PGHOSTADDR", "hostaddr"), ("PGPORT", "port")];

/// Where distributions keep the system's pg_service.conf.
const SYSTEM_DIRS: [&str; 3] = ["/etc/postgresql-common", "/etc/sysconfig/pgsql", "/etc"];

/// A parameter that is not written in the connection string itself.
pub struct Supplied {
    pub key: String,
    pub value: String,
    /// A variable, or a file and line.
    pub place: String,
}

/// What `PGSERVICE` and the other variables supply. Of two for one parameter, the first counts.
pub fn from_variables(
    environment: &Environment,
    files: Files,
    has_service: bool,
    has_host: bool,
) -> Result<Vec<Supplied>, String> {
    let variables = || VARIABLES.iter().chain(ADDRESS_VARIABLES.iter().filter(|_| !has_host));
    let mut supplied = match environment.get("PGSERVICE").filter(|_| !has_service) {
        Some(name) => service(name, environment, files).map_err(|message| format!("PGSERVICE: {message}"))?,
        None => Vec::new(),
    };
    supplied.retain(|it| variables().any(|(_, key)| *key == it.key));
    supplied.extend(variables().filter_map(|&(name, key)| {
        Some(Supplied { key: key.into(), value: environment.get_even_if_empty(name)?.into(), place: name.into() })
    }));
    Ok(supplied)
}

/// The parameters of a service, from the user's file or else the system's. Follows `parseServiceInfo` in fe-connect.c.
pub fn service(name: &str, environment: &Environment, files: Files) -> Result<Vec<Supplied>, String> {
    let named = environment.get("PGSERVICEFILE").map(PathBuf::from);
    let own = named.clone().or_else(|| environment.in_home(".pg_service.conf"));
    let dirs = environment.get("PGSYSCONFDIR").map_or(SYSTEM_DIRS.to_vec(), |dir| vec![dir]);
    for path in own.into_iter().chain(dirs.iter().map(|dir| Path::new(dir).join("pg_service.conf"))) {
        let text = match files(&path) {
            Ok(text) => text,
            Err(error) if error.kind() == io::ErrorKind::NotFound && Some(&path) != named.as_ref() => continue,
            Err(error) => return Err(format!("cannot read {}: {error}", path.display())),
        };
        let heading = format!("[{name}]");
        let mut lines = lines(&text).filter(|(_, line)| !line.starts_with('#'));
        if !lines.any(|(_, line)| line.starts_with(&heading)) {
            continue;
        }
        let parameter = |(number, line): (usize, &str)| {
            let place = format!("{}:{number}", path.display());
            check_utf8(line).map_err(|message| format!("{place}: {message}"))?;
            match line.split_once('=').map(|(key, value)| (key.trim_end(), value)) {
                Some(("service", _)) => Err(format!("{place}: a service cannot name another")),
                Some((key, value)) => Ok(Supplied { key: key.into(), value: value.trim_start().into(), place }),
                None => Err(format!("{place}: expected name=value")),
            }
        };
        return lines.take_while(|(_, line)| !line.starts_with('[')).map(parameter).collect();
    }
    Err(format!("no service file has the service {name:?}"))
}

/// The password of the user that `url` names, and where it was found: `PGPASSWORD`, or else `passfile` or ~/.pgpass.
/// An error says why the file was passed over, which stops nothing in libpq either.
pub fn password(
    url: &Url,
    dbname: &str,
    environment: &Environment,
    files: Files,
) -> Result<Option<(Secret, String)>, String> {
    let Some(user) = &url.user else { return Ok(None) };
    if let Some(password) = environment.get("PGPASSWORD") {
        return Ok(Some((password.into(), "PGPASSWORD".into())));
    }
    let Some(path) = url.passfile.clone().or_else(|| environment.in_home(".pgpass")) else { return Ok(None) };
    let passed_over = |why: &dyn std::fmt::Display| format!("{} is not used: {why}", path.display());
    let text = match files(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && url.passfile.is_none() => return Ok(None),
        text => text.map_err(|error| passed_over(&error))?,
    };
    if path.metadata().is_ok_and(|file| file.permissions().mode() & 0o077 != 0) {
        return Err(passed_over(&"others may open it, and its permissions must be 0600 or less"));
    }
    let mut found = url.hosts.iter().map(|host| look_up(&text, host, dbname, user));
    let first = found.next().flatten();
    if found.any(|other| other.map(|(_, password)| password).as_ref() != first.as_ref().map(|(_, password)| password)) {
        return Err(passed_over(&"it does not give every host of the URL the same password"));
    }
    let Some((number, password)) = first.filter(|(_, password)| !password.is_empty()) else { return Ok(None) };
    check_utf8(&password).map_err(|message| passed_over(&format_args!("line {number}: {message}")))?;
    Ok(Some((password.into(), format!("{}:{number}", path.display()))))
}

/// The first line of `host:port:database:user:password` that matches. Follows `passwordFromFile` in fe-connect.c.
fn look_up(text: &str, host: &Endpoint, dbname: &str, user: &str) -> Option<(usize, String)> {
    let (name, port) = (host.host(), host.port().to_string());
    let is_default_socket = ["/tmp", "/run/postgresql", "/var/run/postgresql"].contains(&name.as_str());
    raw_lines(text).filter(|(_, line)| !line.starts_with('#')).find_map(|(number, mut line)| {
        let mut matches = |wanted: &[&str]| {
            let is_any = line.starts_with("*:");
            let (field, rest) = field(line);
            line = rest.unwrap_or_default();
            rest.is_some() && (is_any || wanted.contains(&field.as_str()))
        };
        let hosts = [name.as_str(), if is_default_socket { "localhost" } else { &name }];
        let is_match = matches(&hosts) && matches(&[&port]) && matches(&[dbname]) && matches(&[user]);
        is_match.then(|| (number, field(line).0))
    })
}

/// The text up to the next colon that has no backslash before it, and what follows that colon.
fn field(line: &str) -> (String, Option<&str>) {
    let (mut field, mut chars) = (String::new(), line.chars());
    while let Some(next) = chars.next() {
        match next {
            ':' => return (field, Some(chars.as_str())),
            '\\' => field.push(chars.next().unwrap_or('\\')),
            _ => field.push(next),
        }
    }
    (field, None)
}
