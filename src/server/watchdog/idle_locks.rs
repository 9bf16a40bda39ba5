//! Logs a session lock that is held idle for long while others want it. That may be a leader, or a leak.

use std::collections::HashMap;
use std::time::Instant;

use super::blockers::describe;
use super::idler::{Idler, Spell};
use super::site::Site;
use crate::server::{ClientState, Count, Snapshot};
use crate::session::{LockKey, Pins};
use crate::upstream::{Activity, Object, WaitGraph};

/// In leases: two minutes by default.
const LONG: u32 = 4;

#[derive(Default)]
pub(super) struct IdleLocks {
    spells: HashMap<Spell, Record>,
}

struct Record {
    next_at: Instant,
    /// The database's count of refused try-locks when the holder was first seen idle, or last logged.
    refusals: u64,
}

pub(super) struct Holder {
    pub idler: Idler,
    /// Try-locks that pgpin has seen refused in its database, on any key.
    refused: u64,
    /// The keys that clients wait for inside pgpin.
    queued: Vec<LockKey>,
}

impl IdleLocks {
    pub fn due(&mut self, snapshot: &Snapshot, site: &Site) -> Vec<Holder> {
        let mut old = std::mem::take(&mut self.spells);
        let (lease, mut due) = (site.pool.upstream().lease(), Vec::new());
        let is_here = |pool: &crate::server::Pool| pool.config().database == site.pool.config().database;
        let refusals = std::cell::LazyCell::new(|| {
            let pools = snapshot.pools.iter().filter(|view| is_here(&view.pool));
            pools.map(|view| view.stats.get(Count::RefusedLocks)).sum::<u64>()
        });
        for (pid, client) in site.idlers().filter(|(_, client)| client.pins.contains(Pins::LOCK)) {
            let spell = (client.id, client.since);
            let new = || Record { next_at: client.since + LONG * lease, refusals: *refusals };
            let mut record = old.remove(&spell).unwrap_or_else(new);
            if site.now >= record.next_at {
                let queued = snapshot.clients.iter().filter_map(|other| match other.state {
                    ClientState::AwaitingLock(key) if is_here(&other.pool) => key,
                    _ => None,
                });
                let refused = refusals.saturating_sub(std::mem::replace(&mut record.refusals, *refusals));
                due.push(Holder { idler: Idler::new(pid, client), refused, queued: queued.collect() });
                record.next_at = site.now + lease;
            }
            self.spells.insert(spell, record);
        }
        due
    }

    pub fn judge(&mut self, holders: &[Holder], activity: &Activity, graph: &WaitGraph) {
        for Holder { idler, refused, queued } in holders {
            let held = activity.locks.iter().filter(|lock| lock.granted && lock.pid == idler.pid);
            let keys: Vec<_> = held
                .filter_map(|lock| match lock.object {
                    Object::Advisory(key) => Some(key),
                    _ => None,
                })
                .collect();
            let mut waits = graph.blocking(idler.pid).direct;
            waits.retain(|wait| matches!(wait.object, Object::Advisory(_)));
            let queued = queued.iter().filter(|key| keys.contains(key)).count();
            let Some(key) = keys.first().filter(|_| *refused > 0 || queued > 0 || !waits.is_empty()) else { continue };

            let facts = [
                Some(format!("It holds advisory lock ({key}).")),
                (keys.len() > 1).then(|| format!("It holds {} more.", keys.len() - 1)),
                (!waits.is_empty()).then(|| describe(&waits, activity)),
                (queued > 0).then(|| format!("Clients queued for it in pgpin: {queued}.")),
                (*refused > 0).then(|| format!("Try-locks refused in this database meanwhile: {refused}.")),
            ];
            idler.warn(
                "a lock is held idle while others want it",
                &facts.into_iter().flatten().collect::<Vec<_>>().join(" "),
            );
            // Ever more rarely: a leader may hold its lock for months.
            if let Some(record) = self.spells.get_mut(&idler.spell()) {
                record.next_at = Instant::now() + idler.since.elapsed();
            }
        }
    }
}
