//! Host-based authentication rules and user name maps, in the formats of pg_hba.conf and pg_ident.conf.

use ipnet::IpNet;

use super::AuthMethod;
use super::ldap::Ldap;
pub use super::read::hba::{parse_ident, parse_rules};
use super::words::words;

/// One line of an HBA file. The first that matches decides, and a client that matches none is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub transport: Transport,
    pub databases: Vec<Name>,
    pub users: Vec<Name>,
    /// `None` is `all`, or a `local` line.
    pub address: Option<IpNet>,
    /// Never `Hba`, `Any` or `Postgres`.
    pub method: AuthMethod,
    /// For `Cert` and `Peer`: the [`Mapping::map`] that turns the system's name for the client into roles.
    pub map: Option<String>,
    /// Set if `method` is `Ldap`.
    pub ldap: Option<Ldap>,
    /// What the line asks for, if pgpin cannot do that. `method` is then `Reject`.
    pub unsupported: Option<&'static str>,
    /// Such as `hba.conf:3`.
    pub origin: String,
}

words! {
    Transport {
        /// A Unix socket.
        Local = "local",
        /// TCP, with or without TLS.
        Host = "host",
        HostSsl = "hostssl",
        HostNoSsl = "hostnossl",
    }
}

/// A database or user in a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Name {
    /// Any name. As a database, it does not match physical replication.
    All,
    /// The database that is named as the user is.
    SameUser,
    /// Physical replication.
    Replication,
    Exact(String),
}

/// One line of an ident file: under `map`, `system_user` may log in as `role`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub map: String,
    /// A Unix user, or a certificate's common name.
    pub system_user: String,
    /// `All` or `Exact`.
    pub role: Name,
}
