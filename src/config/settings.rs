//! The global settings under PgBouncer's names and units, for the console.

use super::{Config, Error};

/// One row of `SHOW CONFIG`. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub key: &'static str,
    pub value: String,
    pub default: Option<&'static str>,
    /// Whether `SET` or a reload can change it.
    pub changeable: bool,
}

impl Config {
    /// Every global setting, sorted by key.
    pub fn settings(&self) -> Vec<Setting> {
        Vec::new()
    }

    /// This configuration after the console's `SET key = value`.
    pub fn set(&self, key: &str, _value: &str) -> Result<Self, Error> {
        Err(Error::at(key, "cannot be set"))
    }
}
