//! A database's `replicas`. What the URL of one leaves out comes from the database's `url`.

use super::libpq::Parsed;
use crate::config::{Database, Endpoint, LoadBalance, TargetSessionAttrs, Url};

/// Adds one replica for each host of a URL.
pub fn add(database: &mut Database, Parsed { url, own, .. }: Parsed) -> Result<(), String> {
    let (primary, is_own) = (&database.url, |key: &str| own.iter().any(|own| own == key));
    if primary.hosts.len() > 1 && primary.load_balance != LoadBalance::Disable {
        return Err("url must lead to one primary, so it cannot have load_balance_hosts".into());
    } else if !is_own("host") && !is_own("hostaddr") && !is_own("port") {
        return Err(r#"each needs a host, as in "postgres://standby.internal""#.into());
    } else if is_own("user") && url.user != primary.user {
        return Err("a replica must log in as url does, so leave the user out".into());
    } else if is_own("dbname") && url.dbname != primary.dbname {
        return Err("a replica serves the database that url names, so leave the database out".into());
    } else if url.password.is_some() && primary.user.is_none() {
        return Err("a replica has a password, but url names no user".into());
    }
    let first = &primary.hosts[0];
    for (index, host) in url.hosts.iter().enumerate() {
        let name = if is_own("host") || is_own("hostaddr") { host.host() } else { first.host() };
        let replica = Url {
            hosts: vec![Endpoint::new(&name, if is_own("port") { host.port() } else { first.port() })],
            host_addresses: url.host_addresses.get(index).copied().into_iter().collect(),
            user: primary.user.clone(),
            dbname: primary.dbname.clone(),
            require_peer: url.require_peer.clone().or(primary.require_peer.clone()),
            // It is given the same password, so that is guarded alike, whatever its sslmode.
            require_auth: if is_own("require_auth") { &url } else { primary }.require_auth.clone(),
            channel_binding: if is_own("channel_binding") { &url } else { primary }.channel_binding,
            // What kind of server it is gets checked before each read.
            target_session_attrs: TargetSessionAttrs::Any,
            load_balance: LoadBalance::Disable,
            ..url.clone()
        };
        if database.replicas.iter().any(|other| other.is_same_server(&replica)) {
            return Err(format!("{} is listed twice", replica.hosts[0]));
        }
        database.replicas.push(replica);
    }
    Ok(())
}

/// To be called once `url` has its password, from whichever source.
pub fn inherit_password(database: &mut Database) {
    for replica in &mut database.replicas {
        replica.password = replica.password.take().or(database.url.password.clone());
    }
}
