//! Has a client prove who it is.
//!
//! A user or a database that does not exist goes through the same steps as one that does, and ends in the same error
//! as a wrong password. The true cause goes to the log.

use std::sync::Arc;

use nix::unistd::Uid;

use super::State;
use super::passwords::{Found, wrong_password};
use super::pending::{Failure, PendingClient};
use crate::auth::keys::Credential;
use crate::auth::startup::Replication;
use crate::auth::{Account, AuthRequest, LoginAttempt, Scram};
use crate::config::hba::Rule;
use crate::config::{AuthMethod, CONSOLE_DATABASES, Secret, SslMode};
use crate::net::common_name;
use crate::wire::{Fields, PgError, SqlState};

/// Postgres's own limits. A cleartext password may be a cloud provider's token.
const MAX_SCRAM_LEN: usize = 1024;
const MAX_PASSWORD_LEN: usize = 65_535;

/// Who a client has turned out to be.
pub enum Proven {
    Account(Arc<Account>),
    /// Postgres or an LDAP server has accepted this password.
    Password(Secret),
    /// pgpin's own Unix user, on the console.
    Owner,
}

impl Proven {
    pub fn credential(&self) -> Credential {
        match self {
            Self::Account(account) => account.credential(),
            Self::Password(password) => Credential::Password(password.clone()),
            Self::Owner => Credential::None,
        }
    }
}

/// The last message of the exchange may be left in the client's output.
pub async fn authenticate(client: &mut PendingClient, who: LoginAttempt<'_>, state: &State) -> Result<Proven, Failure> {
    let LoginAttempt { user, database, .. } = who;
    if state.config.tls.mode >= SslMode::Require && who.ip.is_some() && !who.tls {
        return Err(unauthorized("SSL required").hint("Connect with sslmode=require or stronger.").into());
    }
    if who.ip.is_none()
        && [user, database].iter().all(|name| CONSOLE_DATABASES.contains(name))
        && client.stream.peer_uid()? == Uid::effective().as_raw()
    {
        return Ok(Proven::Owner);
    }
    let (method, rule) = state.method(who);
    match method {
        AuthMethod::Reject | AuthMethod::Hba => return Err(rejected(who, rule)),
        AuthMethod::Postgres => return Box::pin(ask_postgres(client, who, state)).await,
        AuthMethod::Ldap => return Box::pin(ask_ldap(client, user, state, rule)).await,
        AuthMethod::Cert | AuthMethod::Peer => Box::pin(check_system_user(client, who, state, method, rule)).await?,
        _ => {}
    }

    let Found { account, exists } = state.sources.find(&state.config, database, user, method).await?;
    let passed = match method {
        AuthMethod::Scram => scram(client, &account, state).await?,
        AuthMethod::Md5 if account.has_verifier() => scram(client, &account, state).await?,
        AuthMethod::Md5 => Box::pin(md5(client, &account, user)).await?,
        AuthMethod::Plain => Box::pin(plain(client, &account, user, state)).await?,
        _ if exists || method == AuthMethod::Any || !state.sources.has_users(&state.config, database) => true,
        _ => return Err(failed(method, user, "no such user")),
    };
    if passed {
        return Ok(Proven::Account(account));
    }
    // The password may have changed since it was looked up.
    state.sources.forget(database, user);
    Err(wrong_password(
        user,
        if exists { "wrong password, or none that this method can check" } else { "no such user" },
    ))
}

async fn scram(client: &mut PendingClient, account: &Account, state: &State) -> Result<bool, Failure> {
    let unbound = Scram::default();
    let scram = state.tls.as_ref().filter(|_| client.stream.is_tls()).map_or(&unbound, |tls| &tls.scram);
    scram.offer(&mut client.output);
    let first = client.ask(MAX_SCRAM_LEN).await?;
    let verifier = account.verifier().await;
    let challenge = scram.challenge(&first, verifier, &mut client.output)?;
    let last = client.ask(MAX_SCRAM_LEN).await?;
    if challenge.verify(&last, &mut client.output)? {
        account.learn_keys(|| challenge.recover_keys(&last, verifier));
        return Ok(true);
    }
    let previous = Box::pin(account.previous_verifier()).await;
    Ok(previous.is_some_and(|previous| challenge.verify_other(&last, previous, &mut client.output)))
}

async fn md5(client: &mut PendingClient, account: &Account, user: &str) -> Result<bool, Failure> {
    let salt: [u8; 4] = rand::random();
    Ok(account.check_md5(user, salt, &ask_for(client, AuthRequest::Md5, &salt).await?))
}

async fn plain(client: &mut PendingClient, account: &Account, user: &str, state: &State) -> Result<bool, Failure> {
    let password = ask_for(client, AuthRequest::Cleartext, b"").await?;
    Ok(state.sources.check_stored(account, user, &password).await)
}

async fn ask_postgres(client: &mut PendingClient, who: LoginAttempt<'_>, state: &State) -> Result<Proven, Failure> {
    if !who.tls && !client.is_local {
        let hint = "Connect over TLS, loopback or a Unix socket, or list the user in pgpin's configuration.";
        return Err(unauthorized("refusing to ask for a cleartext password over an open network").hint(hint).into());
    }
    let password = ask_for(client, AuthRequest::Cleartext, b"").await?;
    let is_physical = who.replication == Some(Replication::Physical);
    state
        .sources
        .check_on_server(&state.config, who.database, is_physical, who.user, &password)
        .await
        .map(Proven::Password)
}

async fn ask_ldap(
    client: &mut PendingClient,
    user: &str,
    state: &State,
    rule: Option<&Rule>,
) -> Result<Proven, Failure> {
    let password = ask_for(client, AuthRequest::Cleartext, b"").await?;
    state.sources.check_in_ldap(state.config.auth.ldap_of(rule), user, &password).await.map(Proven::Password)
}

async fn ask_for(client: &mut PendingClient, request: AuthRequest, data: &[u8]) -> Result<Vec<u8>, Failure> {
    request.put(&mut client.output, data);
    let body = client.ask(MAX_PASSWORD_LEN).await?;
    let mut fields = Fields(&body);
    match (fields.str(), fields.0) {
        (Ok(password), []) => Ok(password.to_vec()),
        _ => Err(PgError::new(SqlState::PROTOCOL_VIOLATION, "invalid password packet size").into()),
    }
}

async fn check_system_user(
    client: &mut PendingClient,
    who: LoginAttempt<'_>,
    state: &State,
    method: AuthMethod,
    rule: Option<&Rule>,
) -> Result<(), Failure> {
    let name = match method {
        AuthMethod::Cert => {
            let certificate = client.stream.peer_certificate().ok_or("the client showed no certificate");
            certificate.and_then(|certificate| common_name(certificate).ok_or("the certificate has no common name"))
        }
        _ if who.ip.is_some() => Err("not a Unix socket"),
        _ => client.stream.peer_user().await?.ok_or("the client's uid has no name"),
    };
    match name.map_err(|cause| failed(method, who.user, cause))? {
        name if who.is_role_of(&name, &state.config.auth, rule) => Ok(()),
        name => Err(failed(method, who.user, &format!("\"{name}\" may not log in as this user"))),
    }
}

fn failed(method: AuthMethod, user: &str, cause: &str) -> Failure {
    Failure::Refused(
        unauthorized(&format!("\"{method}\" authentication failed for user \"{user}\"")),
        Some(cause.into()),
    )
}

fn rejected(who: LoginAttempt<'_>, rule: Option<&Rule>) -> Failure {
    let host = who.ip.map_or_else(|| "[local]".into(), |ip| ip.to_string());
    let link = if who.tls { "SSL encryption" } else { "no encryption" };
    let facts = format!("host \"{host}\", user \"{}\", database \"{}\", {link}", who.user, who.database);
    let cause = match rule {
        None => "no rule matches".into(),
        Some(Rule { unsupported: Some(method), origin, .. }) => format!("the rule at {origin} asks for {method}"),
        Some(Rule { origin, .. }) => format!("the rule at {origin}"),
    };
    Failure::Refused(unauthorized(&format!("login rejected for {facts}")), Some(cause))
}

fn unauthorized(message: &str) -> PgError {
    PgError::new(SqlState::INVALID_AUTHORIZATION, message)
}
