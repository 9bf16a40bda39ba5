//! `PGPIN_*` variables and `--set`, laid over a [`Document`] as entries like any other.

use std::collections::BTreeMap;

use super::document::{Dialect, Document, Entry, Section};
use super::keys::{self, Key};
use super::pgbouncer;
use crate::config::words::unknown;
use crate::config::{Environment, Error, Overrides, Secret, Timeout};

const PREFIX: &str = "PGPIN_";

/// Adds the variables and then the flags, so that a flag wins over a variable, and both over the document.
pub fn overlay(document: &mut Document, overrides: &Overrides) -> Result<(), Error> {
    let mut unknowns = Vec::new();
    for (variable, text) in overrides.environment.iter() {
        let Some(name) = variable.strip_prefix(PREFIX) else { continue };
        match find(document, name, Spelling::Variable) {
            Some(target) => target.put(document, text, variable),
            None if keys::SERVER_TLS.iter().any(|key| Spelling::Variable.spell(key.ini) == name) => {
                return Err(Error::at(variable, "only a pgbouncer.ini has this; use the URL's sslmode and the like"));
            }
            None => unknowns.push(variable),
        }
    }
    for assignment in &overrides.settings {
        let (name, text) =
            assignment.expose().split_once('=').ok_or_else(|| Error::at("--set", "expected KEY=VALUE"))?;
        // The reader explains a key that nobody knows, as it would in a file.
        let target = find(document, name.trim(), Spelling::Flag);
        target.unwrap_or_else(|| Target::unknown(document, name.trim())).put(document, text, "--set");
    }

    // Kubernetes sets PGPIN_PORT and the like for a service named pgpin, so an unknown variable is no error.
    let sections = document.databases.values().chain(document.users.values());
    let pointers = sections.flat_map(|section| &section.entries).filter(|entry| entry.key.ends_with("_env"));
    let pointed_at: Vec<_> = pointers.flat_map(|entry| entry.raw.texts()).map(|name| name.expose()).collect();
    let known: Vec<_> = global_names(document).iter().map(|(name, _)| Spelling::Variable.spell(name)).collect();
    for variable in unknowns.into_iter().filter(|variable| !pointed_at.contains(variable)) {
        let why = unknown("setting", &variable[PREFIX.len()..], known.iter().map(String::as_str));
        document.notes.push(format!("{variable} has no effect: {why}"));
    }
    Ok(())
}

/// Whether the variables and flags alone name a database to serve.
pub fn has_databases(environment: &Environment, settings: &[Secret]) -> bool {
    let mut variables = environment.iter().filter_map(|(variable, _)| variable.strip_prefix(PREFIX));
    variables.any(|name| name.starts_with("DATABASES_"))
        || settings.iter().any(|it| it.expose().starts_with("databases."))
}

#[derive(Clone, Copy)]
enum Spelling {
    /// `TLS_CERT`.
    Variable,
    /// `tls.cert`.
    Flag,
}

impl Spelling {
    fn spell(self, name: &str) -> String {
        match self {
            Self::Variable => name.to_uppercase().replace(|c: char| !c.is_alphanumeric(), "_"),
            Self::Flag => name.into(),
        }
    }
}

#[derive(Clone, Copy)]
enum Table {
    Databases,
    Users,
}

/// Where in a document a value goes.
struct Target {
    /// `None` for a global key.
    section: Option<(Table, String)>,
    key: String,
    dialect: Dialect,
}

impl Target {
    fn unknown(document: &Document, name: &str) -> Self {
        let in_table = |table, prefix| {
            let (section, key) = name.strip_prefix(prefix)?.split_once('.')?;
            Some((Some((table, section.to_owned())), key))
        };
        let found = in_table(Table::Databases, "databases.").or_else(|| in_table(Table::Users, "users."));
        let (section, key) = found.unwrap_or((None, name));
        Self { section, key: key.into(), dialect: document.dialect }
    }

    fn put(self, document: &mut Document, text: &str, place: &str) {
        let section = match self.section {
            None => &mut document.global,
            Some((Table::Databases, name)) => document.databases.entry(name).or_insert_with(|| Section::at(place)),
            Some((Table::Users, name)) => document.users.entry(name).or_insert_with(|| Section::at(place)),
        };
        // A password or a URL replaces the same one in any of its forms.
        let stem = |key: &str| match key.rsplit_once('_') {
            Some((stem @ ("password" | "previous_password" | "url" | "session_url"), _)) => stem.to_owned(),
            _ => key.to_owned(),
        };
        section.entries.retain(|entry| stem(&entry.key) != stem(&self.key));
        let text = if self.key.ends_with("password") { text } else { text.trim() };
        section.put(Entry { is_in_file: false, ..Entry::text(&self.key, text, place, self.dialect) });
    }
}

fn find(document: &Document, name: &str, spelling: Spelling) -> Option<Target> {
    let global = global_names(document).into_iter().find(|(key, _)| spelling.spell(key) == name);
    let in_table = |table, prefix: &str, sections, keys| {
        let (section, key, dialect) = split(name.strip_prefix(&spelling.spell(prefix))?, spelling, sections, keys)?;
        Some(Target { section: Some((table, section)), key, dialect })
    };
    (global.map(|(key, dialect)| Target { section: None, key, dialect }))
        .or_else(|| in_table(Table::Databases, "databases.", &document.databases, names(document, keys::DATABASE)))
        .or_else(|| in_table(Table::Users, "users.", &document.users, names(document, keys::USER)))
}

/// Splits `NAME.KEY`, where either part may have the separator in it. A section that exists is preferred to a new
/// one, and then a long key to a short one.
fn split(
    text: &str,
    spelling: Spelling,
    sections: &BTreeMap<String, Section>,
    keys: Vec<(String, Dialect)>,
) -> Option<(String, String, Dialect)> {
    let readings = keys.into_iter().filter_map(|(key, dialect)| {
        let name = text.strip_suffix(&spelling.spell(&format!(".{key}"))).filter(|name| !name.is_empty())?;
        let existing = sections.keys().find(|section| spelling.spell(section) == name);
        let section = match (existing, spelling) {
            (Some(section), _) => section.clone(),
            (None, Spelling::Variable) => name.to_lowercase(),
            (None, Spelling::Flag) => name.trim_matches('"').into(),
        };
        Some((existing.is_some(), section, key, dialect))
    });
    readings.max_by_key(|(exists, _, key, _)| (*exists, key.len())).map(|(_, name, key, dialect)| (name, key, dialect))
}

fn global_names(document: &Document) -> Vec<(String, Dialect)> {
    let mut names = names(document, keys::GLOBAL);
    if document.dialect == Dialect::Ini {
        let own = keys::SERVER_TLS.iter().map(|key| key.ini).chain(pgbouncer::UNUSED.iter().map(|unused| unused.key));
        names.extend(own.map(|name| (name.into(), Dialect::Ini)));
    } else {
        // Whoever sets PGPIN_USER does not mean the Unix user.
        names.retain(|(name, _)| name != "user");
    }
    names
}

/// pgpin's names for the keys of a table and then PgBouncer's, each with the dialect that its value is read in.
fn names<T>(document: &Document, keys: &[Key<T>]) -> Vec<(String, Dialect)> {
    let timeouts = Timeout::ALL.map(|timeout| format!("timeouts.{timeout}"));
    let own = keys.iter().map(|key| key.toml.to_owned()).chain(timeouts).map(|name| (name, document.dialect));
    let is_usable = |key: &&Key<T>| document.dialect == Dialect::Ini || !key.toml.is_empty();
    let theirs = keys.iter().filter(is_usable).filter(|key| key.ini != key.toml).map(|key| key.ini);
    let theirs = theirs.chain(pgbouncer::TIMEOUTS.map(|(name, _)| name)).map(|name| (name.to_owned(), Dialect::Ini));
    own.chain(theirs).filter(|(name, _)| !name.is_empty()).collect()
}
