//! Asks an LDAP server whether a password is a user's. Follows `CheckLDAPAuth` in Postgres's auth.c.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ldap3::{
    LdapConnAsync, LdapConnSettings, LdapError, SearchEntry, SearchOptions, StdStream, dn_escape, ldap_escape,
};
use native_tls::{Certificate, TlsConnector};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::config::ldap::{Encryption, Entry, Ldap, Scope, Search, Trust};
use crate::config::{Endpoint, Secret};
use crate::net::load_certificates;

/// How many passwords are checked at once, each on a connection of its own.
const CHECKS: usize = 32;
/// How long one server has for a whole check, before the next is tried.
const PATIENCE: Duration = Duration::from_secs(10);

/// The result codes of a bind that are a verdict on the user, and no fault of the server's: constraintViolation (a
/// locked account), noSuchObject, invalidDNSyntax, inappropriateAuthentication, invalidCredentials and
/// unwillingToPerform.
const REFUSALS: [u32; 6] = [19, 32, 34, 48, 49, 53];

pub enum Verdict {
    Accepted,
    /// With the cause, for the log.
    Refused(String),
    /// No server gave a verdict. With the causes, for the log.
    Unavailable(String),
}

pub struct LdapClient {
    checks: Semaphore,
    connectors: Mutex<HashMap<Trust, TlsConnector>>,
}

impl LdapClient {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { checks: Semaphore::new(CHECKS), connectors: Mutex::default() })
    }

    /// The work is done on `runtime`, so that no worker spends time on handshakes. Dropping the future ends it.
    pub async fn check(self: &Arc<Self>, runtime: &Handle, ldap: &Ldap, user: &str, password: &Secret) -> Verdict {
        // To LDAP, a bind with no password is an anonymous one, which succeeds.
        if password.expose().is_empty() {
            return Verdict::Refused("the password is empty".into());
        }
        let _turn = self.checks.acquire().await;
        let (this, ldap, user, password) = (self.clone(), ldap.clone(), user.to_owned(), password.clone());
        let mut task = JoinSet::new();
        task.spawn_on(async move { this.ask_each(&ldap, &user, &password).await }, runtime);
        task.join_next().await.and_then(Result::ok).unwrap_or_else(|| Verdict::Unavailable("the check failed".into()))
    }

    async fn ask_each(&self, ldap: &Ldap, user: &str, password: &Secret) -> Verdict {
        let mut faults = Vec::new();
        for server in &ldap.servers {
            match timeout(PATIENCE, self.ask(server, ldap, user, password)).await {
                Ok(Ok(verdict)) => return verdict,
                Ok(Err(error)) => faults.push(format!("{server}: {error}")),
                Err(_) => faults.push(format!("{server}: no answer in {} s", PATIENCE.as_secs())),
            }
        }
        Verdict::Unavailable(faults.join("; "))
    }

    async fn ask(&self, server: &Endpoint, ldap: &Ldap, user: &str, password: &Secret) -> Result<Verdict, LdapError> {
        let mut settings = LdapConnSettings::new().set_starttls(ldap.encryption == Encryption::StartTls);
        if ldap.encryption != Encryption::Off {
            settings = settings.set_connector(self.connector(&ldap.trust).await?);
        }
        let scheme = if ldap.encryption == Encryption::Ldaps { "ldaps" } else { "ldap" };
        let socket = TcpStream::connect((server.host(), server.port())).await?.into_std()?;
        let (watched, url) = (TcpStream::from_std(socket.try_clone()?)?, format!("{scheme}://{server}"));
        // The library waits for ever if the server closes the connection in place of answering StartTLS.
        let (connection, mut session) = tokio::select! {
            biased;
            opened = LdapConnAsync::with_settings(settings.set_std_stream(StdStream::Tcp(socket)), &url) => opened?,
            error = closed(watched) => return Err(error.into()),
        };
        let mut driver = JoinSet::new();
        driver.spawn(connection.drive());

        let name = match &ldap.entry {
            // With no `=` before it, the name is Active Directory's DOMAIN\user or user@domain, and no part of a DN.
            Entry::Named { prefix, suffix } if prefix.contains('=') => format!("{prefix}{}{suffix}", dn_escape(user)),
            Entry::Named { prefix, suffix } => format!("{prefix}{user}{suffix}"),
            Entry::Searched(search) => match &find(&mut session, search, user).await?[..] {
                [name] => name.clone(),
                [] => return Ok(Verdict::Refused("the LDAP search found no such user".into())),
                _ => return Ok(Verdict::Refused("the LDAP search found more than one entry".into())),
            },
        };
        let result = session.simple_bind(&name, password.expose()).await?;
        let _ = session.unbind().await;
        match result.rc {
            0 => Ok(Verdict::Accepted),
            code if REFUSALS.contains(&code) => Ok(Verdict::Refused(format!("the LDAP bind as {name:?}: {result}"))),
            _ => Err(result.into()),
        }
    }

    async fn connector(&self, trust: &Trust) -> io::Result<TlsConnector> {
        let mut connectors = self.connectors.lock().await;
        if let Some(connector) = connectors.get(trust) {
            return Ok(connector.clone());
        }
        let own = trust.clone();
        let connector = tokio::task::spawn_blocking(move || build_connector(&own)).await??;
        Ok(connectors.entry(trust.clone()).or_insert(connector).clone())
    }
}

/// Resolves when the peer has closed its end. It reads nothing.
async fn closed(socket: TcpStream) -> io::Error {
    while socket.ready(Interest::READABLE).await.is_ok_and(|ready| !ready.is_read_closed()) {
        let _ = socket.try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    }
    io::Error::other("it closed the connection while TLS was being set up")
}

/// The names of the entries that match.
async fn find(session: &mut ldap3::Ldap, search: &Search, user: &str) -> Result<Vec<String>, LdapError> {
    const SIZE_LIMIT_EXCEEDED: u32 = 4;
    /// Stands for no attribute at all.
    const NAMES_ONLY: [&str; 1] = ["1.1"];
    session.simple_bind(&search.bind_dn, search.bind_password.expose()).await?.success()?;
    let scope = match search.scope {
        Scope::Base => ldap3::Scope::Base,
        Scope::One => ldap3::Scope::OneLevel,
        Scope::Subtree => ldap3::Scope::Subtree,
    };
    let filter = search.filter.replace("$username", &ldap_escape(user));
    let session = session.with_search_options(SearchOptions::new().sizelimit(2));
    let ldap3::SearchResult(entries, result) = session.search(&search.base, scope, &filter, NAMES_ONLY).await?;
    if result.rc != SIZE_LIMIT_EXCEEDED || entries.len() < 2 {
        result.success()?;
    }
    Ok(entries.into_iter().map(|entry| SearchEntry::construct(entry).dn).collect())
}

fn build_connector(trust: &Trust) -> io::Result<TlsConnector> {
    let mut builder = TlsConnector::builder();
    builder.danger_accept_invalid_certs(*trust == Trust::Anyone);
    if let Trust::Files(paths) = trust {
        builder.disable_built_in_roots(true);
        let lists = paths.iter().map(|path| load_certificates(path)).collect::<io::Result<Vec<_>>>()?;
        for certificate in lists.concat() {
            builder.add_root_certificate(Certificate::from_der(&certificate).map_err(io::Error::other)?);
        }
    }
    builder.build().map_err(io::Error::other)
}
