//! `pgpin doctor`: looks at the live servers of a configuration. It needs no running proxy, and changes nothing.

mod capacity;
mod code;
mod locks;
mod replicas;
mod report;
mod settings;
mod visit;

use std::collections::HashSet;

use futures_util::{StreamExt, stream};
use tokio::runtime::Handle;

use self::capacity::Capacity;
pub use self::report::Report;
use self::report::{Check, Finding, Server};
use self::visit::Visit;
use super::logins::routes;
use crate::config::{AuthMethod, Config, Database, Url};
use crate::upstream::{Activity, Upstreams};
use crate::wire::PgError;

/// How many roles log in to each database. The rest still count towards capacity.
const MAX_ROLES: usize = 8;
const LOGINS_AT_ONCE: usize = 4;

/// One running Postgres, which several URLs may lead to.
struct Postgres<'a> {
    /// The first that got in.
    visit: &'a Visit,
    urls: Vec<&'a Url>,
    activity: Activity,
    capacity: Capacity,
}

/// `instances` is how many pgpin processes run with this configuration.
pub async fn examine(config: &Config, instances: usize) -> Report {
    let upstreams = Upstreams::new(Handle::current());
    let (mut report, mut visits) = (Report::default(), Vec::new());
    for name in entries(config) {
        let planned = routes(config, name)
            .enumerate()
            .flat_map(|(index, route)| Visit::plan(config, route).map(move |visit| (visit, index < MAX_ROLES)));
        let made = stream::iter(planned).map(|(visit, is_tried)| visit.make(&upstreams, is_tried));
        let made: Vec<_> = made.buffered(LOGINS_AT_ONCE).collect().await;
        report.findings.extend(logins(name, &made));
        for visit in &made {
            report.findings.extend(visit.profile().into_iter().flat_map(|profile| settings::check(visit, profile)));
            report.findings.extend(code::check(visit));
        }
        if let Some(visit) = made.iter().find(|visit| visit.profile().is_some() && !visit.is_session_url) {
            report.findings.extend(replicas::check(&upstreams, visit).await);
        }
        visits.extend(made);
    }
    for server in servers(&upstreams, &visits, &mut report).await {
        let name = server.name();
        let here: Vec<_> =
            visits.iter().filter(|visit| server.urls.iter().any(|url| url.hosts == visit.url.hosts)).collect();
        report.findings.extend(locks::check(&name, &server.activity, &server.visit.route.timeouts));
        let capacity = server.capacity.against(&here, instances);
        report.findings.extend(shortages(&capacity, &name, config));
        report.servers.push(Server::new(name, server.visit.profile(), capacity, &server.activity));
    }
    report.finish()
}

/// `*` names no database to log in to, so it is tried only where no other entry leads to its server.
fn entries(config: &Config) -> impl Iterator<Item = &String> {
    let is_covered =
        |any: &Database| config.databases.iter().any(|(name, entry)| name != "*" && entry.url.hosts == any.url.hosts);
    config.databases.iter().filter(move |(name, entry)| *name != "*" || !is_covered(entry)).map(|(name, _)| name)
}

/// Whether the pools can outgrow the server.
fn shortages(capacity: &Capacity, server: &str, config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    if capacity.demand > capacity.budget {
        let cure = match (capacity.budget / capacity.pools.saturating_mul(capacity.instances)).saturating_sub(1) {
            0 => "Run fewer pools or instances, or raise max_connections.".to_owned(),
            size => {
                format!("Keep pool_size plus its reserve to {size}, run fewer instances, or raise max_connections.")
            }
        };
        let message =
            format!("pgpin may open {} connections, and there is room for {}", capacity.demand, capacity.budget);
        findings.push(Finding::problem(Check::Capacity, server, message, cure));
    }
    let is_open_ended = |(name, entry): (&String, &Database)| {
        let any_user = config.auth.method == AuthMethod::Postgres || config.auth_query(name).is_some();
        name == "*" || any_user && entry.url.user.is_none() && entry.caps.or(config.database_caps).backends.is_none()
    };
    if capacity.pools > 0 && config.databases.iter().any(is_open_ended) {
        let message = "clients can open pools that are not counted here, one for each database and role";
        let cure = "Leave room for them, or cap the backends of each database and of each user.";
        findings.push(Finding::note(Check::Capacity, server, message, cure));
    }
    findings
}

/// A user list may name roles that never use this database, so it is a problem only if no role gets in.
fn logins(database: &str, visits: &[Visit]) -> Vec<Finding> {
    let mut findings = Vec::new();
    if visits.is_empty() {
        let cure = "Run the doctor with a URL that has a user and a password.";
        findings.push(Finding::problem(Check::Login, database, "no user is known to log in with", cure));
    }
    for visit in visits {
        let Some(error) = visit.error() else { continue };
        let another_got_in = visits.iter().any(|other| other.url == visit.url && other.profile().is_some());
        let cure = match another_got_in {
            true => "None is needed if this role never uses this database, or if only its verifier is listed.",
            false => "Check the URL, the password and the server's pg_hba.conf.",
        };
        let message = format!("cannot log in to {}: {error}", visit.url);
        findings.push(Finding::problem(Check::Login, visit.name(), message, cure).only_if(!another_got_in));
    }
    let untried = visits.iter().filter(|visit| !visit.was_tried() && !visit.is_session_url).count();
    if untried > 0 {
        let message = format!("{untried} more roles were not logged in with");
        findings.push(Finding::note(Check::Login, database, message, "To examine one, give its URL."));
    }
    findings
}

/// Each role looks once at each server, because it may see only what its own sessions are doing.
async fn servers<'a>(upstreams: &Upstreams, visits: &'a [Visit], report: &mut Report) -> Vec<Postgres<'a>> {
    let (mut servers, mut seen) = (Vec::<Postgres<'_>>::new(), HashSet::new());
    let admitted = visits.iter().filter(|visit| visit.profile().is_some());
    for visit in admitted.filter(|visit| seen.insert((&visit.url.hosts, &visit.route.pool.user))) {
        match Postgres::read(upstreams, visit).await {
            Ok(new) => match servers.iter_mut().find(|known| known.activity.server == new.activity.server) {
                Some(known) => known.merge(new),
                None => servers.push(new),
            },
            Err(error) => {
                let (message, cure) = (format!("cannot read its locks: {error}"), "Run the doctor again.");
                report.findings.push(Finding::problem(Check::Login, visit.name(), message, cure));
            }
        }
    }
    servers
}

impl<'a> Postgres<'a> {
    async fn read(upstreams: &Upstreams, visit: &'a Visit) -> Result<Self, PgError> {
        let mut connection = upstreams.connect(&visit.url, &visit.route.pool, visit.credential.clone()).await?;
        let (mut activity, capacity) = (connection.activity().await?, Capacity::read(&mut connection).await?);
        activity.sessions.retain(|session| session.pid != connection.identity().pid);
        connection.close().await;
        Ok(Self { visit, urls: vec![&visit.url], activity, capacity })
    }

    fn merge(&mut self, other: Self) {
        self.urls.extend(other.urls);
        for seen in other.activity.sessions.into_iter().filter(|session| session.state.is_some()) {
            let mut hidden = self.activity.sessions.iter_mut().filter(|session| session.state.is_none());
            if let Some(session) = hidden.find(|session| session.pid == seen.pid) {
                *session = seen;
            }
        }
    }

    fn name(&self) -> String {
        super::text::server(&self.visit.url)
    }
}
