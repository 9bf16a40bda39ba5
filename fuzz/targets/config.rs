//! Every form of configuration.

use std::io;
use std::path::Path;

use pgpin::auth::keys::Verifier;
use pgpin::config::hba::{parse_ident, parse_rules};
use pgpin::config::{Config, Error, Overrides, Source, Url, parse_userlist};

pub fn toml(text: &str) {
    exercise(Config::from_toml(text, &files));
}

pub fn ini(text: &str) {
    exercise(Config::from_ini(text, &files));
}

/// Lines of variables and of `--set`. After a blank line comes the text of the service file and of the password file.
pub fn overrides(text: &str) {
    let (lines, file) = text.split_once("\n\n").unwrap_or((text, ""));
    let settings = lines.lines().filter_map(|line| line.strip_prefix("--set ")).map(Into::into).collect();
    let variables = lines.lines().filter(|line| !line.starts_with("--set ")).filter_map(|line| line.split_once('='));
    let overrides = Overrides { settings, environment: variables.collect(), ..Overrides::default() };
    let files = |path: &Path| match path.file_name().and_then(|name| name.to_str()) {
        Some(".pg_service.conf" | ".pgpass") => Ok(file.to_owned()),
        _ => files(path),
    };
    let sources = [Source::Toml("pgpin.toml".into()), Source::Ini("pgbouncer.ini".into())];
    for source in sources.into_iter().chain(Source::implied(&overrides)) {
        exercise(Config::load_from(source, overrides.clone(), &files));
    }
}

pub fn hba(text: &str) {
    let path = Path::new("rules");
    let counts =
        [parse_rules(text, path, &files).map(|rules| rules.len()), parse_ident(text, path).map(|maps| maps.len())];
    for count in counts {
        match count {
            Ok(count) => assert!(count <= text.split(['\n', '\r']).count()),
            Err(error) => assert!(!error.to_string().is_empty()),
        }
    }
}

pub fn url(text: &str) {
    match Url::parse(text, Path::new("/etc")) {
        Ok(url) => assert!(!url.hosts.is_empty() && !url.to_string().is_empty()),
        Err(error) => assert!(!error.is_empty()),
    }
}

pub fn userlist(text: &str) {
    match parse_userlist(text, Path::new("users.txt")) {
        Ok(users) => users.values().for_each(|secret| _ = Verifier::parse(secret.expose())),
        Err(error) => assert!(error.to_string().contains("users.txt")),
    }
}

/// Stands in for the disk. Its files are short and include no others.
fn files(path: &Path) -> io::Result<String> {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("txt") => Ok("\"app\" \"secret\"\n".into()),
        Some("conf") => Ok("host all all 0.0.0.0/0 scram-sha-256\n".into()),
        Some("ini") => Ok("[databases]\nother = host=db\n".into()),
        Some("toml") => Ok("[databases.app]\nurl = 'postgres://db/app'\n".into()),
        _ => Err(io::ErrorKind::NotFound.into()),
    }
}

/// Whatever is accepted must hold up under all that the server asks of it.
fn exercise(read: Result<Config, Error>) {
    let config = match read {
        Ok(config) => config,
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    assert!(config.threads > 0);
    assert!(config.settings().is_sorted_by(|left, right| left.key <= right.key));
    config.origins();
    config.timeout_chains();
    for database in ["app", "other", ""] {
        if let Some(route) = config.route(database, "app") {
            assert!(route.pool.size > 0 && !route.pool.url.hosts.is_empty());
            assert!(!route.timeouts.lease().is_zero());
        }
    }
}
