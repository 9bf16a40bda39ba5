//! A configuration as it was written: keys and values, each with its place, and no meaning yet.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::config::{Error, Origin, Secret};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Document {
    pub(super) dialect: Dialect,
    /// What errors about the whole of it start with.
    pub(super) name: String,
    /// What relative paths start from.
    pub(super) dir: PathBuf,
    /// It stands for a URL alone.
    pub(super) is_bare_url: bool,
    /// What was noticed before the meaning was read.
    pub(super) notes: Vec<String>,
    pub(super) global: Section,
    pub(super) databases: BTreeMap<String, Section>,
    pub(super) users: BTreeMap<String, Section>,
    pub(super) peers: BTreeMap<String, Section>,
}

impl Document {
    /// One with no entries yet.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    #[default]
    Toml,
    /// PgBouncer's names as well as pgpin's, and seconds for a duration with no unit.
    Ini,
}

/// The global settings, or those of one database, user or peer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Section {
    pub place: String,
    pub entries: Vec<Entry>,
}

impl Section {
    pub fn at(place: impl Into<String>) -> Self {
        Self { place: place.into(), entries: Vec::new() }
    }

    /// The last entry for `key`, which is the one that counts.
    pub fn get(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().rfind(|entry| entry.key == key)
    }

    /// Adds an entry in place of any earlier one for its key.
    pub fn put(&mut self, entry: Entry) {
        self.entries.retain(|earlier| earlier.key != entry.key);
        self.entries.push(entry);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// Dotted, for a key in a nested table: `timeouts.lease`.
    pub key: String,
    pub raw: Raw,
    /// Such as `pgpin.toml:14`.
    pub place: String,
    pub dialect: Dialect,
    /// False for a variable or a flag, whose relative paths start from the working directory.
    pub is_in_file: bool,
}

impl Entry {
    pub fn text(key: &str, text: &str, place: &str, dialect: Dialect) -> Self {
        Self { key: key.into(), raw: Raw::Text(text.into()), place: place.into(), dialect, is_in_file: true }
    }

    /// Whether the value may hold a password.
    pub fn is_secret(&self) -> bool {
        ["password", "command", "url", "replicas", "ldap_options"].iter().any(|end| self.key.ends_with(end))
    }

    /// `table` is the dotted name of its table, with the last dot.
    pub fn origin(&self, table: &str) -> Origin {
        let texts: Vec<_> = self.raw.texts().iter().map(Secret::expose).collect();
        let value = if self.is_secret() { Origin::HIDDEN.into() } else { texts.join(",") };
        Origin { key: format!("{table}{}", self.key), value, place: self.place.clone() }
    }

    pub fn error(&self, message: impl std::fmt::Display) -> Error {
        Error::at(&self.place, format_args!("{}: {message}", self.key))
    }
}

/// Any value may be a password, so none shows in `Debug`.
#[derive(Clone, Debug, PartialEq)]
pub enum Raw {
    Text(Secret),
    /// A TOML number or boolean.
    Bare(Secret),
    List(Vec<Secret>),
}

impl Raw {
    pub fn texts(&self) -> &[Secret] {
        match self {
            Self::Text(text) | Self::Bare(text) => std::slice::from_ref(text),
            Self::List(items) => items,
        }
    }
}
