//! The variables of the process, as they were when it started.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use nix::unistd::{Uid, User};

use super::{Error, Secret};

/// The variable that names the server when the command line does not.
pub const DATABASE_URL: &str = "DATABASE_URL";

/// The default has no variables and no home directory, so a configuration that is read with it depends on neither.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Environment(BTreeMap<String, Secret>);

impl Environment {
    /// Those variables of this process that can affect a configuration.
    pub fn of_process() -> Result<Self, Error> {
        let is_wanted =
            |name: &str| name.starts_with("PG") || name.starts_with("LDAP") || [DATABASE_URL, "HOME"].contains(&name);
        let mut variables = BTreeMap::new();
        for (name, value) in std::env::vars_os() {
            if let Some(name) = name.to_str().filter(|name| is_wanted(name)) {
                let value = value.into_string().map_err(|_| Error::at(name, "the variable is not UTF-8"))?;
                variables.insert(name.to_owned(), value.into());
            }
        }
        if !variables.contains_key("HOME")
            && let Ok(Some(user)) = User::from_uid(Uid::effective())
        {
            variables.extend(user.dir.to_str().map(|dir| ("HOME".into(), dir.into())));
        }
        Ok(Self(variables))
    }

    /// The value of a variable that is set and not empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.get_even_if_empty(name).filter(|value| !value.is_empty())
    }

    pub(super) fn get_even_if_empty(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(Secret::expose)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.expose()))
    }

    pub(super) fn in_home(&self, name: &str) -> Option<PathBuf> {
        self.get("HOME").map(|home| Path::new(home).join(name))
    }
}

impl<'a> FromIterator<(&'a str, &'a str)> for Environment {
    fn from_iter<T: IntoIterator<Item = (&'a str, &'a str)>>(variables: T) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}
