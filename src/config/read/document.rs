//! A configuration as it was written: keys and values, each with its place, and no meaning yet.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::config::{Error, Secret};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Document {
    pub(super) dialect: Dialect,
    /// What errors about the whole of it start with.
    pub(super) name: String,
    /// What relative paths start from.
    pub(super) dir: PathBuf,
    pub(super) global: Section,
    pub(super) databases: BTreeMap<String, Section>,
    pub(super) users: BTreeMap<String, Section>,
    pub(super) peers: BTreeMap<String, Section>,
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
}

impl Entry {
    pub fn text(key: &str, text: &str, place: &str, dialect: Dialect) -> Self {
        Self { key: key.into(), raw: Raw::Text(text.into()), place: place.into(), dialect }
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
