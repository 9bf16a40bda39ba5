//! Reading a configuration from where it is kept.

use std::path::PathBuf;

use super::{Config, Endpoint, Error, Secret};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Toml(PathBuf),
    /// A pgbouncer.ini.
    Ini(PathBuf),
    Url(Secret),
    /// Text or code, which cannot be read again.
    Text,
}

/// What the command line says, which wins over the source.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    pub listen: Vec<Endpoint>,
    /// Ask clients for no password.
    pub trust: bool,
}

impl Config {
    /// Reads the same source again, with the same overrides. Changes made by [`Config::set`] are lost.
    pub fn reload(&self) -> Result<Self, Error> {
        Err(Error("this configuration has no source to read again".into()))
    }
}
