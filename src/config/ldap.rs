//! How a password is checked against an LDAP directory.

use std::path::PathBuf;

use super::words::words;
use super::{Endpoint, Secret};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ldap {
    /// Tried in order until one answers. Never empty.
    pub servers: Vec<Endpoint>,
    pub encryption: Encryption,
    pub trust: Trust,
    pub entry: Entry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encryption {
    Off,
    StartTls,
    Ldaps,
}

/// Which servers are believed, as OpenLDAP's own configuration says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Trust {
    #[default]
    System,
    /// The authorities in these files.
    Files(Vec<PathBuf>),
    /// `TLS_REQCERT` is `never` or `allow`.
    Anyone,
}

/// How the entry that a user binds as is found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// Its name is the user's, between these two.
    Named {
        prefix: String,
        suffix: String,
    },
    Searched(Search),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Search {
    pub base: String,
    pub scope: Scope,
    /// With `$username` where the user's name goes.
    pub filter: String,
    /// Who searches. Empty is anonymous.
    pub bind_dn: String,
    pub bind_password: Secret,
}

words! {
    Scope {
        Base = "base",
        One = "one",
        Subtree = "sub",
    }
}
