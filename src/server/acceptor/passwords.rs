//! Where passwords come from: the user list, an `auth_query`, an LDAP server, or Postgres's own verdict.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::answers::{AnswerCache, DatabaseAndUser};
use super::ldap::{LdapClient, Verdict};
use super::pending::Failure;
use crate::auth::keys::{Credential, KeyCache};
use crate::auth::{Account, Accounts, same_password};
use crate::config::ldap::Ldap;
use crate::config::{AuthMethod, AuthQuery, CONSOLE_DATABASES, Config, Endpoint, Secret};
use crate::server::Shared;
use crate::upstream::Upstream;
use crate::wire::{PgError, SqlState};

/// How many databases may have a connection open for their `auth_query`.
const LOOKUP_CONNECTIONS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// How many cleartext passwords are checked at once, here and on each server. Each check costs a key derivation, and may cost a backend.
const CHECKS: usize = 8;

/// Lasts as long as one configuration, so a reload forgets all that Postgres has said.
pub struct PasswordSources {
    pub accounts: Accounts,
    shared: Arc<Shared>,
    lookup_connections: Mutex<LruCache<DatabaseAndUser, Arc<Upstream>>>,
    looked_up: AnswerCache<Option<Arc<Account>>>,
    /// The password that Postgres accepted last.
    accepted: AnswerCache<Secret>,
    keys: KeyCache,
    checks: Semaphore,
    /// By the hosts of a URL, so that a server which is down holds up no login to another.
    checks_on_servers: Mutex<HashMap<Vec<Endpoint>, Arc<Semaphore>>>,
    ldap: Arc<LdapClient>,
}

pub struct Found {
    /// A mock account, unless the user `exists`.
    pub account: Arc<Account>,
    pub exists: bool,
}

impl PasswordSources {
    pub fn new(config: &Config, shared: Arc<Shared>, previous: Option<&Self>) -> Self {
        Self {
            accounts: Accounts::new(&config.auth, previous.map(|previous| &previous.accounts)),
            shared,
            lookup_connections: Mutex::new(LruCache::new(LOOKUP_CONNECTIONS)),
            looked_up: AnswerCache::default(),
            accepted: AnswerCache::default(),
            keys: KeyCache::default(),
            checks: Semaphore::new(CHECKS),
            checks_on_servers: Mutex::default(),
            ldap: LdapClient::new(),
        }
    }

    /// Whether there is any way to tell a user who exists from one who does not.
    pub fn has_users(&self, config: &Config, database: &str) -> bool {
        config.auth.has_user_list || config.auth_query(database).is_some()
    }

    pub async fn find(
        &self,
        config: &Config,
        database: &str,
        user: &str,
        method: AuthMethod,
    ) -> Result<Found, Failure> {
        if let Some(account) = self.accounts.listed(user).cloned() {
            return Ok(Found { account, exists: true });
        }
        let lookup = async {
            let query = config.auth_query(database).filter(|_| method != AuthMethod::Any);
            let account = match &query {
                // A client learns that its own database is disabled only once it has logged in.
                Some(AuthQuery { pool, .. })
                    if pool.database != database && self.shared.is_disabled(&pool.database) =>
                {
                    let message = format!("authentication database \"{}\" is disabled", pool.database);
                    return Err(PgError::new(SqlState::CANNOT_CONNECT_NOW, message)
                        .hint("Run ENABLE on the console.")
                        .into());
                }
                Some(query) => self.looked_up.get(database, user, |_| true, |_| self.look_up(query, user)).await?,
                None => None,
            };
            let mock = || self.accounts.mock(user, query.is_some() || config.auth.lookup.user.is_some());
            Ok(Found { exists: account.is_some(), account: account.unwrap_or_else(|| Arc::new(mock())) })
        };
        Box::pin(lookup).await
    }

    /// What pgpin can log in to Postgres with as a listed role.
    pub fn credential_of(&self, role: &str) -> Credential {
        self.accounts.listed(role).map_or(Credential::None, |account| account.credential())
    }

    pub fn forget(&self, database: &str, user: &str) {
        self.looked_up.forget(database, user);
    }

    async fn look_up(&self, query: &AuthQuery, user: &str) -> Result<Option<Arc<Account>>, Failure> {
        let pool = &query.pool;
        let open = || self.shared.upstreams().open(&pool.url, pool, Credential::None);
        let connection =
            self.lookup_connections.lock().try_get_or_insert((pool.database.clone(), pool.user.clone()), open)?.clone();
        connection.set_credential(self.credential_of(&pool.user));
        let rows = match connection.query_on_default_path(&query.sql, &[user]).await {
            Ok(rows) => rows,
            Err(error) if error.code() == SqlState::UNKNOWN_DATABASE => {
                tracing::warn!(%error, "the auth_query has no database to run in");
                return Ok(None);
            }
            // Connection exceptions, insufficient resources and operator intervention: the server is out of service.
            Err(error) if matches!(&error.code().0[..2], b"08" | b"53" | b"57") => return Err(error.into()),
            Err(error) => return Err(bad_query(error.to_string())),
        };
        let Some(row) = rows.first() else { return Ok(None) };
        if (rows.len(), row.width()) != (1, 2) {
            return Err(bad_query("it must return at most one row, of a name and a password".into()));
        }
        // With a query that maps names, one role's password would open another's pool.
        if row.bytes(0) != Some(user.as_bytes()) {
            row.get(0)
                .inspect(|name| tracing::warn!(user, %name, "the auth_query returned another user, who is ignored"));
            return Ok(None);
        }
        let password = row.get(1).map(|password| Secret::new(&*password));
        Ok(Some(Arc::new(self.accounts.account(user, password.as_ref()))))
    }

    pub async fn check_stored(&self, account: &Account, user: &str, password: &[u8]) -> bool {
        let _turn = self.checks.acquire().await;
        account.check_password(user, password, &self.keys).await
    }

    /// As in Postgres, the LDAP server is asked at every login.
    pub async fn check_in_ldap(&self, ldap: Option<&Ldap>, user: &str, password: &[u8]) -> Result<Secret, Failure> {
        let password = as_text(user, password)?;
        let verdict = match ldap {
            Some(ldap) => self.ldap.check(self.shared.service(), ldap, user, &password).await,
            None => Verdict::Unavailable("auth_ldap_options is not set".into()),
        };
        let failed = format!("LDAP authentication failed for user \"{user}\"");
        match verdict {
            Verdict::Accepted => Ok(password),
            Verdict::Refused(cause) => {
                Err(Failure::Refused(PgError::verbatim(SqlState::INVALID_AUTHORIZATION, failed), Some(cause)))
            }
            Verdict::Unavailable(cause) => {
                let error = PgError::new(SqlState::CONNECTION_REJECTED, format_args!("{failed}: no server answered"));
                Err(Failure::Refused(error.hint("pgpin's log has the cause."), Some(cause)))
            }
        }
    }

    /// Logs in to Postgres with a client's password, unless that has just been done. With `is_physical` it asks for
    /// physical replication, which needs no database on the server and has its own lines in pg_hba.conf.
    pub async fn check_on_server(
        &self,
        config: &Config,
        database: &str,
        is_physical: bool,
        user: &str,
        password: &[u8],
    ) -> Result<Secret, Failure> {
        let database = if CONSOLE_DATABASES.contains(&database) { database_for_console(config) } else { database };
        let password = as_text(user, password)?;
        let log_in = async |is_renewal: bool| {
            let mut pool = config.route(database, user).ok_or_else(|| wrong_password(user, "no such database"))?.pool;
            if let Some(url) = pool.session_url.take_if(|_| is_physical) {
                pool.url = url;
            }
            (pool.user, pool.url.user, pool.url.password) = (user.into(), None, None);
            let new = || Arc::new(Semaphore::new(CHECKS));
            let checks = self.checks_on_servers.lock().entry(pool.url.hosts.clone()).or_insert_with(new).clone();
            let _turn = if is_renewal { None } else { Some(checks.acquire().await) };
            match self
                .shared
                .upstreams()
                .verify(&pool.url, &pool, Credential::Password(password.clone()), is_physical)
                .await
            {
                Ok(true) => Ok(password.clone()),
                Ok(false) => Err(unchecked().into()),
                Err(error) if error.code() == SqlState::INVALID_PASSWORD => {
                    Err(wrong_password(user, "Postgres refused it"))
                }
                Err(error) => Err(error.into()),
            }
        };
        // Its answer says nothing about the database.
        if is_physical {
            return log_in(false).await;
        }
        let is_same = |known: &Secret| same_password(known.expose().as_bytes(), password.expose().as_bytes());
        self.accepted.get(database, user, is_same, &log_in).await
    }
}

/// In Postgres's own words, which drivers and people search for.
pub fn wrong_password(user: &str, cause: &str) -> Failure {
    let message = format_args!("password authentication failed for user \"{user}\"");
    Failure::Refused(PgError::verbatim(SqlState::INVALID_PASSWORD, message), Some(cause.into()))
}

fn as_text(user: &str, password: &[u8]) -> Result<Secret, Failure> {
    match str::from_utf8(password) {
        Ok("") | Err(_) => Err(wrong_password(user, "the password is empty, or not in UTF-8")),
        Ok(password) => Ok(Secret::new(password)),
    }
}

fn database_for_console(config: &Config) -> &str {
    let named = || config.databases.keys().find(|name| *name != "*");
    config.auth.lookup.database.as_ref().or_else(named).map_or("postgres", String::as_str)
}

/// The cause names roles and tables, and the client has not logged in.
fn bad_query(cause: String) -> Failure {
    let error = PgError::new(SqlState::CONFIG_FILE_ERROR, "bouncer config error: the auth_query failed");
    Failure::Refused(error.hint("pgpin's log has the cause."), Some(cause))
}

fn unchecked() -> PgError {
    PgError::new(SqlState::INVALID_AUTHORIZATION, "Postgres lets pgpin in without checking the password")
        .detail("Its pg_hba.conf uses trust, peer or cert for pgpin, so anyone could log in as anyone.")
        .hint("Use scram-sha-256 there, list the users in pgpin's configuration, or start pgpin with --trust.")
}
