//! Who may log in, and where their passwords come from.

use std::collections::BTreeMap;

use super::ldap::Ldap;
use super::words::words;
use super::{Config, Database, PoolConfig, Secret, hba};

const DEFAULT_AUTH_QUERY: &str = "SELECT rolname, CASE WHEN rolvaliduntil < now() THEN NULL ELSE \
    rolpassword END FROM pg_authid WHERE rolname=$1 AND rolcanlogin";

#[derive(Clone, Debug, PartialEq)]
pub struct Auth {
    pub method: AuthMethod,
    /// By user: plain text, an `md5…` hash or a SCRAM verifier. An empty one lists the user, and matches no password.
    pub passwords: BTreeMap<String, Secret>,
    /// A second password for some of those users, which is good too while it is being replaced.
    pub previous_passwords: BTreeMap<String, Secret>,
    /// Whether the configuration has a user list, even an empty one.
    pub has_user_list: bool,
    /// The user list's file does not exist, which a pgbouncer.ini allows if no login needs it.
    pub lacks_user_file: bool,
    /// For databases that do not say otherwise. Read it through [`Config::auth_query`].
    pub lookup: Lookup,
    /// Used when `method` is `Hba`.
    pub hba: Vec<hba::Rule>,
    pub ident: Vec<hba::Mapping>,
    /// Used when `method` is `Ldap`.
    pub ldap: Option<Ldap>,
    /// For verifiers that pgpin derives from plain-text passwords.
    pub scram_iterations: u32,
}

impl Default for Auth {
    fn default() -> Self {
        Self {
            method: AuthMethod::Scram,
            passwords: BTreeMap::new(),
            previous_passwords: BTreeMap::new(),
            has_user_list: false,
            lacks_user_file: false,
            lookup: Lookup::default(),
            hba: Vec::new(),
            ident: Vec::new(),
            ldap: None,
            scram_iterations: 4096,
        }
    }
}

impl Auth {
    /// The LDAP options of a client whose method `rule` chose, or `method` itself.
    pub fn ldap_of<'a>(&'a self, rule: Option<&'a hba::Rule>) -> Option<&'a Ldap> {
        rule.map_or(&self.ldap, |rule| &rule.ldap).as_ref()
    }
}

words! {
    AuthMethod {
        Scram = "scram-sha-256",
        /// md5, or SCRAM for a user whose stored password is a verifier.
        Md5 = "md5",
        /// A cleartext password, checked against the stored one.
        Plain = "plain" | "password",
        /// No password. With a user list or an auth query, the user must be in it.
        Trust = "trust",
        /// No password and any name. Only databases that name a role to use are served.
        Any = "any",
        Cert = "cert",
        Peer = "peer",
        /// A cleartext password, checked by an LDAP server.
        Ldap = "ldap",
        Reject = "reject",
        /// The rules in [`Auth::hba`] choose.
        Hba = "hba",
        /// Postgres decides: pgpin logs in with the client's password. A database that names a role serves that role alone.
        Postgres = "postgres",
    }
}

/// How to look up users who are not listed, as written for one database or for all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lookup {
    /// The role that runs the query. Without one, nobody is looked up.
    pub user: Option<String>,
    pub query: Option<String>,
    /// The entry of [`Config::databases`] to run it in, if not the client's.
    pub database: Option<String>,
}

impl Lookup {
    /// The query, or PgBouncer's default one.
    pub fn sql(&self) -> &str {
        self.query.as_deref().unwrap_or(DEFAULT_AUTH_QUERY)
    }
}

/// The query that finds the password of a user who is not listed.
#[derive(Clone, Debug, PartialEq)]
pub struct AuthQuery {
    /// Takes the user's name as `$1`, and returns at most one row: a name and a password.
    pub sql: String,
    /// Where and as whom it runs.
    pub pool: PoolConfig,
}

impl Config {
    /// How to look up the clients of `database`, which may be the console. `None`: only listed users may log in.
    pub fn auth_query(&self, database: &str) -> Option<AuthQuery> {
        let own = self.database(database).map(|database| &database.lookup);
        let choose = |field: fn(&Lookup) -> &Option<String>| {
            own.and_then(|own| field(own).as_deref()).or(field(&self.auth.lookup).as_deref())
        };
        let user = choose(|lookup| &lookup.user)?;
        let name = choose(|lookup| &lookup.database).unwrap_or(database);
        let mut entry = Database { connect_query: None, ..self.database(name)?.clone() };
        if entry.url.user.as_deref() != Some(user) {
            entry.url.user = Some(user.into());
            entry.url.password = None;
        }
        let sql = choose(|lookup| &lookup.query).unwrap_or(DEFAULT_AUTH_QUERY).into();
        Some(AuthQuery { sql, pool: self.pool_config(name, &entry, user) })
    }

    /// Whether any database has an auth query.
    pub fn looks_up_users(&self) -> bool {
        self.auth.lookup.user.is_some() || self.databases.values().any(|database| database.lookup.user.is_some())
    }

    /// What the configuration offers for logging in to Postgres as `pool.user`: the URL's password, or the listed one.
    pub fn server_password<'a>(&'a self, pool: &'a PoolConfig) -> Option<&'a Secret> {
        let password = pool.url.password.as_ref().or_else(|| self.auth.passwords.get(&pool.user));
        password.filter(|password| !password.expose().is_empty())
    }
}
