//! Which method a client must log in by, and which roles a system user or a certificate stands for.

use std::net::IpAddr;

use super::startup::Replication;
use crate::config::hba::{Name, Rule, Transport};
use crate::config::{Auth, AuthMethod};

/// What is known of a client before it has proved anything.
#[derive(Clone, Copy, Debug)]
pub struct LoginAttempt<'a> {
    pub user: &'a str,
    pub database: &'a str,
    pub replication: Option<Replication>,
    /// `None` on a Unix socket.
    pub ip: Option<IpAddr>,
    pub tls: bool,
}

impl LoginAttempt<'_> {
    /// The method, and the rule that chose it if rules are in use.
    pub fn method<'a>(&self, auth: &'a Auth) -> (AuthMethod, Option<&'a Rule>) {
        if auth.method != AuthMethod::Hba {
            return (auth.method, None);
        }
        let rule = auth.hba.iter().find(|rule| self.matches(rule));
        (rule.map_or(AuthMethod::Reject, |rule| rule.method), rule)
    }

    /// Whether `system_user`, a Unix user or a certificate's common name, may log in as this user.
    pub fn is_role_of(&self, system_user: &str, auth: &Auth, rule: Option<&Rule>) -> bool {
        let Some(map) = rule.and_then(|rule| rule.map.as_ref()) else { return system_user == self.user };
        auth.ident.iter().any(|line| line.map == *map && line.system_user == system_user && self.is_user(&line.role))
    }

    /// Follows `check_hba` in Postgres's `hba.c`.
    fn matches(&self, rule: &Rule) -> bool {
        let by_transport = match (rule.transport, self.ip) {
            (Transport::Local, ip) => ip.is_none(),
            (_, None) => false,
            (Transport::HostSsl, _) if !self.tls => false,
            (Transport::HostNoSsl, _) if self.tls => false,
            (_, Some(ip)) => rule.address.is_none_or(|network| network.contains(&ip)),
        };
        by_transport
            && rule.databases.iter().any(|name| self.is_database(name))
            && rule.users.iter().any(|name| self.is_user(name))
    }

    fn is_database(&self, name: &Name) -> bool {
        match name {
            _ if self.replication == Some(Replication::Physical) => *name == Name::Replication,
            Name::All => true,
            Name::SameUser => self.database == self.user,
            Name::Replication => false,
            Name::Exact(name) => name == self.database,
        }
    }

    fn is_user(&self, name: &Name) -> bool {
        match name {
            Name::All => true,
            Name::Exact(name) => name == self.user,
            Name::SameUser | Name::Replication => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(transport: Transport, database: Name, network: Option<&str>, method: AuthMethod) -> Rule {
        let address = network.map(|network| network.parse().unwrap());
        let (databases, users) = (vec![database], vec![Name::All]);
        Rule {
            transport,
            databases,
            users,
            address,
            method,
            map: None,
            ldap: None,
            unsupported: None,
            origin: String::new(),
        }
    }

    #[test]
    fn the_first_matching_rule_decides() {
        let hba = vec![
            rule(Transport::Local, Name::SameUser, None, AuthMethod::Peer),
            rule(Transport::HostSsl, Name::All, Some("10.0.0.0/8"), AuthMethod::Cert),
            rule(Transport::HostNoSsl, Name::Exact("d".into()), None, AuthMethod::Md5),
            rule(Transport::Host, Name::Replication, None, AuthMethod::Scram),
        ];
        let auth = Auth { method: AuthMethod::Hba, hba, ..Auth::default() };
        let method = |database, ip: &str, tls, replication| {
            LoginAttempt { user: "u", database, replication, ip: ip.parse().ok(), tls }.method(&auth).0
        };
        assert_eq!(method("u", "", false, None), AuthMethod::Peer);
        assert_eq!(method("d", "", false, None), AuthMethod::Reject);
        assert_eq!(method("d", "10.1.1.1", true, None), AuthMethod::Cert);
        assert_eq!(method("d", "11.1.1.1", true, None), AuthMethod::Reject);
        assert_eq!(method("d", "::1", false, Some(Replication::Logical)), AuthMethod::Md5);
        assert_eq!(method("d", "10.1.1.1", true, Some(Replication::Physical)), AuthMethod::Scram);
        assert_eq!(method("replication", "::1", false, None), AuthMethod::Reject);
    }
}
