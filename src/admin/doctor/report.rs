//! What the doctor found: `Display` for people, `Serialize` for scripts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde::Serialize;

use super::capacity::Capacity;
use crate::upstream::{Activity, Profile};

#[derive(Debug, Default, Serialize)]
pub struct Report {
    healthy: bool,
    pub(super) servers: Vec<Server>,
    pub(super) findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub(super) struct Server {
    address: String,
    /// As in `server_version_num`.
    version: u32,
    capacity: Capacity,
    /// The largest group first.
    connections: Vec<Connections>,
}

#[derive(Debug, Default, Serialize)]
struct Connections {
    user: String,
    /// An address, `local`, or `hidden` where the doctor's roles may not see it.
    host: String,
    total: usize,
    active: usize,
    idle_in_transaction: usize,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    level: Level,
    check: Check,
    /// A server, a database or a pool.
    subject: String,
    message: String,
    cure: String,
    pids: Vec<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Problem,
    Note,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Check {
    Login,
    IdleBlocker,
    AdvisoryLock,
    Timeouts,
    Pooler,
    Capacity,
    Visibility,
    Code,
    Replica,
}

impl Report {
    /// Notes do not count against it.
    pub fn is_healthy(&self) -> bool {
        self.healthy
    }

    pub(super) fn finish(mut self) -> Self {
        // The roles of one database find the same things in it.
        let mut seen = HashSet::new();
        self.findings.retain(|finding| seen.insert((finding.subject.clone(), finding.message.clone())));
        self.findings.sort_by_key(|finding| finding.level);
        self.healthy = self.problems() == 0;
        self
    }

    fn problems(&self) -> usize {
        self.findings.iter().filter(|finding| finding.level == Level::Problem).count()
    }
}

impl Finding {
    pub fn problem(check: Check, subject: impl ToString, message: impl ToString, cure: impl ToString) -> Self {
        let (subject, message, cure) = (subject.to_string(), message.to_string(), cure.to_string());
        Self { level: Level::Problem, check, subject, message, cure, pids: Vec::new() }
    }

    pub fn note(check: Check, subject: impl ToString, message: impl ToString, cure: impl ToString) -> Self {
        Self::problem(check, subject, message, cure).only_if(false)
    }

    /// Makes it a note unless `is_problem`.
    pub fn only_if(self, is_problem: bool) -> Self {
        Self { level: if is_problem { self.level } else { Level::Note }, ..self }
    }

    pub fn about(self, pids: Vec<i32>) -> Self {
        Self { pids, ..self }
    }
}

impl Server {
    pub fn new(address: String, profile: Option<&Profile>, capacity: Capacity, activity: &Activity) -> Self {
        let mut groups = BTreeMap::new();
        for session in activity.sessions.iter().filter(|session| session.gid.is_none()) {
            let unnamed = if session.state.is_some() { "local" } else { "hidden" };
            let host = session.client_addr.map_or_else(|| unnamed.to_owned(), |address| address.to_string());
            let empty = Connections { user: session.user.clone(), host: host.clone(), ..Connections::default() };
            let (group, state) = (groups.entry((&session.user, host)).or_insert(empty), session.state.as_deref());
            group.total += 1;
            group.active += usize::from(state == Some("active"));
            group.idle_in_transaction += usize::from(state.is_some_and(|state| state.starts_with("idle in")));
        }
        let mut connections: Vec<_> = groups.into_values().collect();
        connections.sort_by_key(|group| Reverse(group.total));
        Self { address, version: profile.map_or(0, |profile| profile.version), capacity, connections }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.servers.iter().try_for_each(|server| writeln!(f, "{server}"))?;
        for Finding { level, subject, message, cure, .. } in &self.findings {
            let level = if *level == Level::Problem { "PROBLEM" } else { "note" };
            writeln!(
                f,
                "{level:<8}{}: {}\n{:<8}Cure: {}\n",
                Printable(subject),
                Printable(message),
                "",
                Printable(cure)
            )?;
        }
        match self.problems() {
            0 => writeln!(f, "No problem found."),
            1 => writeln!(f, "1 problem found."),
            count => writeln!(f, "{count} problems found."),
        }
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: PostgreSQL {}.{}", self.address, self.version / 10_000, self.version % 10_000)?;
        writeln!(f, "  {}", self.capacity)?;
        if !self.connections.is_empty() {
            writeln!(f, "  connections  active  idle in transaction  user and host")?;
        }
        self.connections.iter().try_for_each(|Connections { user, host, total, active, idle_in_transaction }| {
            writeln!(f, "  {total:>11}  {active:>6}  {idle_in_transaction:>19}  {} from {host}", Printable(user))
        })
    }
}

/// Names come from the server's users, and must not drive the reader's terminal.
struct Printable<'a>(&'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.replace(char::is_control, " "))
    }
}
