//! What the clients were told, and the rules that it must obey.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::scene::{KEYS, LEASE};
use crate::support::Client;

#[derive(Default)]
pub struct History {
    pub tenures: Vec<Tenure>,
    /// Moments at which two connected clients each believed that they had the same lock.
    pub overlaps: Vec<(Instant, [usize; 2])>,
    /// The last moments of faults that no proxy can report in time, and that are left to fencing.
    pub surprises: Vec<(Instant, Reach)>,
    pub tokens: Vec<Token>,
    /// A write's id is its place here.
    pub writes: Vec<Write>,
    pub reads: u64,
    pub notifications: usize,
    /// How often each SQLSTATE ended a client's turn.
    pub errors: BTreeMap<String, u64>,
    /// The longest that a lock was seen to outlive its owner's link.
    pub longest_orphan: Duration,
    /// Violations that were plain as they happened.
    pub complaints: Vec<String>,
}

#[derive(Debug)]
pub struct Tenure {
    pub key: usize,
    pub instance: usize,
    pub asked: Instant,
    /// The backend, once the client has learnt it.
    pub pid: Option<i32>,
    /// Whether its link to the server has been cut.
    pub doomed: bool,
}

#[derive(Clone, Copy)]
pub enum Reach {
    Backend(i32),
    Instance(usize),
    Server,
    /// The machine itself stood still, which freezes pgpin as a signal does.
    Machine,
}

pub struct Token {
    pub key: usize,
    pub value: i64,
    pub asked: Instant,
    pub acknowledged: Instant,
}

#[derive(Debug)]
pub struct Write {
    pub key: usize,
    pub token: i64,
    pub began: Instant,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Acknowledged,
    Stale,
    /// The client was told that it failed, or never asked for the commit.
    Failed,
    Unknown,
}

impl History {
    pub fn violations(&self, database: &mut Client) -> Vec<String> {
        let mut found = self.complaints.clone();
        for (at, pair) in &self.overlaps {
            if !pair.iter().any(|index| self.was_surprised(&self.tenures[*index], *at)) {
                found.push(format!("two live owners at {at:?}: {:?}", pair.map(|index| &self.tenures[index])));
            }
        }
        let mut applied = HashMap::new();
        for key in 0..KEYS {
            self.check_tokens(key, &mut found);
            check_ledger(key, database, &mut applied, &mut found);
        }
        for (id, write) in self.writes.iter().enumerate() {
            let times = applied.get(&id).copied().unwrap_or(0);
            let allowed = match write.outcome {
                Outcome::Acknowledged => 1..=1,
                Outcome::Unknown => 0..=1,
                Outcome::Stale | Outcome::Failed => 0..=0,
            };
            if !allowed.contains(&times) {
                found.push(format!("applied {times} times: {write:?}"));
            }
            let newest = self.tokens[..self.tokens.partition_point(|token| token.acknowledged < write.began)].iter();
            if times > 0 && newest.rev().find(|token| token.key == write.key).is_some_and(|new| new.value > write.token)
            {
                found.push(format!("accepted with a stale token: {write:?}"));
            }
        }
        found
    }

    pub fn summary(&self) -> String {
        let mut writes = BTreeMap::new();
        self.writes.iter().for_each(|write| *writes.entry(write.outcome).or_insert(0) += 1);
        let stalls = self.surprises.iter().filter(|(_, reach)| matches!(reach, Reach::Machine)).count();
        format!(
            "{} locks taken, {} tokens, {} reads, {} notifications, writes {writes:?}\nerrors {:?}\n\
             {} overlaps of owners, longest orphaned lock {:.1?}, {stalls} stalls of the machine",
            self.tenures.len(),
            self.tokens.len(),
            self.reads,
            self.notifications,
            self.errors,
            self.overlaps.len(),
            self.longest_orphan,
        )
    }

    fn was_surprised(&self, tenure: &Tenure, until: Instant) -> bool {
        // A signal takes a moment to arrive, and a thawed instance takes one to catch up.
        let period = tenure.asked - LEASE / 4..until + LEASE / 4;
        self.surprises.iter().filter(|(at, _)| period.contains(at)).any(|(_, reach)| match *reach {
            Reach::Backend(pid) => tenure.pid.is_none_or(|own| own == pid),
            Reach::Instance(instance) => tenure.instance == instance,
            Reach::Server | Reach::Machine => true,
        })
    }

    fn check_tokens(&self, key: usize, found: &mut Vec<String>) {
        let mut tokens: Vec<_> = self.tokens.iter().filter(|token| token.key == key).collect();
        tokens.sort_by_key(|token| token.value);
        for [lower, higher] in tokens.array_windows() {
            if lower.value == higher.value || higher.acknowledged < lower.asked {
                found.push(format!("key {key}: token {} came after {}", lower.value, higher.value));
            }
        }
    }
}

/// The counter must have gone up by one with each write, under tokens that never fall. Counts each write in `applied`.
fn check_ledger(key: usize, database: &mut Client, applied: &mut HashMap<usize, u32>, found: &mut Vec<String>) {
    let rows =
        database.query(format!("SELECT id, token, value FROM ledger WHERE key = {key} ORDER BY value")).ok().rows();
    let (mut last_token, mut last_value) = (0, 0);
    for row in rows {
        let [id, token, value] = [0, 1, 2].map(|column| row[column].parse::<usize>().unwrap());
        if value != last_value + 1 || token < last_token {
            found.push(format!("key {key}: {value} under token {token} follows {last_value} under {last_token}"));
        }
        (last_token, last_value) = (token, value);
        *applied.entry(id).or_default() += 1;
    }
    let counter = database.sql(format!("SELECT value FROM counters WHERE key = {key}"));
    if counter != last_value.to_string() {
        found.push(format!("key {key}: the counter is {counter}, and the ledger ends at {last_value}"));
    }
}
