//! `pgpin doctor`: looks at the live servers of a configuration. It needs no running proxy, and changes nothing.

mod capacity;
mod locks;
mod report;
mod settings;

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::runtime::Handle;

use self::capacity::Capacity;
pub use self::report::Report;
use self::report::{Check, Finding, Server};
use super::logins::routes;
use crate::auth::configured_credential;
use crate::auth::keys::Credential;
use crate::config::{Config, Database, Route, Url};
use crate::upstream::{Activity, Kind, Profile, Upstreams};
use crate::wire::{Params, PgError};

/// How many roles log in to each database. The rest still count towards capacity.
const MAX_ROLES: usize = 8;
const LOGINS_AT_ONCE: usize = 4;

/// One pool that the configuration would open.
struct Visit {
    route: Route,
    /// The route's `url`, or its `session_url`.
    url: Url,
    is_session_url: bool,
    credential: Credential,
    /// `None` if no login was tried.
    profile: Option<Result<Arc<Profile>, PgError>>,
}

/// One running Postgres, which several URLs may lead to.
struct Patient<'a> {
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
        }
        visits.extend(made);
    }
    for patient in patients(&upstreams, &visits, &mut report).await {
        let name = patient.name();
        let here: Vec<_> =
            visits.iter().filter(|visit| patient.urls.iter().any(|url| url.hosts == visit.url.hosts)).collect();
        report.findings.extend(locks::check(&name, &patient.activity, &patient.visit.route.timeouts));
        let capacity = patient.capacity.against(&here, instances);
        report.findings.extend(capacity.check(&name, config));
        report.servers.push(Server::new(name, patient.visit.profile(), capacity, &patient.activity));
    }
    report.finish()
}

/// `*` names no database to log in to, so it is tried only where no other entry leads to its server.
fn entries(config: &Config) -> impl Iterator<Item = &String> {
    let is_covered =
        |any: &Database| config.databases.iter().any(|(name, entry)| name != "*" && entry.url.hosts == any.url.hosts);
    config.databases.iter().filter(move |(name, entry)| *name != "*" || !is_covered(entry)).map(|(name, _)| name)
}

impl Visit {
    fn plan(config: &Config, route: Route) -> impl Iterator<Item = Self> + use<> {
        let credential = configured_credential(config, &route.pool);
        let urls = [Some(route.pool.url.clone()), route.pool.session_url.clone()];
        urls.into_iter().flatten().enumerate().map(move |(index, url)| Self {
            route: route.clone(),
            url,
            is_session_url: index == 1,
            credential: credential.clone(),
            profile: None,
        })
    }

    async fn make(mut self, upstreams: &Upstreams, is_tried: bool) -> Self {
        if is_tried {
            self.profile = Some(self.greet(upstreams).await);
        }
        self
    }

    async fn greet(&self, upstreams: &Upstreams) -> Result<Arc<Profile>, PgError> {
        let upstream = upstreams.open(&self.url, &self.route.pool, self.credential.clone())?;
        Ok(upstream.greet(&Params::default()).await?.profile)
    }

    fn profile(&self) -> Option<&Profile> {
        self.profile.as_ref()?.as_deref().ok()
    }

    fn error(&self) -> Option<&PgError> {
        self.profile.as_ref()?.as_ref().err()
    }

    fn is_pooled(&self) -> bool {
        self.profile().is_some_and(|profile| profile.kind == Kind::Pooled)
    }

    fn name(&self) -> String {
        let suffix = if self.is_session_url { " (session_url)" } else { "" };
        format!("{} as {}{suffix}", self.route.pool.database, self.route.pool.user)
    }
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
    let untried = visits.iter().filter(|visit| visit.profile.is_none() && !visit.is_session_url).count();
    if untried > 0 {
        let message = format!("{untried} more roles were not logged in with");
        findings.push(Finding::note(Check::Login, database, message, "To examine one, give its URL."));
    }
    findings
}

/// Each role looks once at each server, because it may see only what its own sessions are doing.
async fn patients<'a>(upstreams: &Upstreams, visits: &'a [Visit], report: &mut Report) -> Vec<Patient<'a>> {
    let (mut patients, mut seen) = (Vec::<Patient<'_>>::new(), HashSet::new());
    let admitted = visits.iter().filter(|visit| visit.profile().is_some());
    for visit in admitted.filter(|visit| seen.insert((&visit.url.hosts, &visit.route.pool.user))) {
        match Patient::see(upstreams, visit).await {
            Ok(new) => match patients.iter_mut().find(|known| known.activity.server == new.activity.server) {
                Some(known) => known.merge(new),
                None => patients.push(new),
            },
            Err(error) => {
                let (message, cure) = (format!("cannot read its locks: {error}"), "Run the doctor again.");
                report.findings.push(Finding::problem(Check::Login, visit.name(), message, cure));
            }
        }
    }
    patients
}

impl<'a> Patient<'a> {
    async fn see(upstreams: &Upstreams, visit: &'a Visit) -> Result<Self, PgError> {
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
        self.visit.url.hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
    }
}
