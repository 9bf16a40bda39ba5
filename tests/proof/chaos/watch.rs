//! Watches the server for locks that outlive their owner's link by more than the lease.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use super::history::Reach;
use super::scene::{LEASE, Scene, State};
use crate::observer::Observer;
use crate::support::Login;

const INTERVAL: Duration = Duration::from_millis(100);
/// For the sampling, and for a busy server to act on its timer.
const SLACK: Duration = Duration::from_millis(700);

/// A backend that waits for a lock runs no idle timer, and cannot tell that its link is gone.
const HOLDERS: &str = "SELECT pid, objid, wait_event_type IS NOT DISTINCT FROM 'Lock', state, query \
    FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND granted";

pub fn for_stuck_locks(scene: &Scene, login: &Login) {
    let (mut observer, mut orphaned) = (Observer::new(login), HashMap::new());
    let (mut last_look, mut tenures_seen) = (Instant::now(), 0);
    while scene.running.get() {
        thread::sleep(INTERVAL);
        let (now, rows) = (Instant::now(), observer.rows(HOLDERS));
        let mut state = scene.lock();
        if last_look.elapsed() > LEASE / 4 {
            state.history.surprises.push((now, Reach::Machine));
            orphaned.clear();
        }
        for reach in state.new_leases.drain(..) {
            orphaned.retain(|(pid, _), _| matches!(reach, Reach::Backend(other) if other != *pid));
        }
        // The same backend may have let go and taken the lock again since the last look.
        for tenure in &state.history.tenures[tenures_seen..] {
            orphaned.retain(|(_, key), _| *key != tenure.key);
        }
        (last_look, tenures_seen) = (now, state.history.tenures.len());

        let mut still_orphaned = HashMap::new();
        for row in rows {
            let (pid, key) = (row[0].parse().unwrap(), row[1].parse().unwrap());
            if row[2] == "t" || state.frozen_backends.contains(&pid) || has_reachable_owner(&state, pid, key) {
                continue;
            }
            let age = now - *still_orphaned.entry((pid, key)).or_insert(*orphaned.get(&(pid, key)).unwrap_or(&now));
            state.history.longest_orphan = state.history.longest_orphan.max(age);
            if age > LEASE + SLACK {
                state.history.complaints.push(format!("a lock has had no owner for {age:.1?}: {row:?}"));
                still_orphaned.remove(&(pid, key));
            }
        }
        orphaned = still_orphaned;
    }
}

fn has_reachable_owner(state: &State, pid: i32, key: usize) -> bool {
    let mut owners = state.live_owners(key).map(|index| &state.history.tenures[index]);
    owners
        .any(|owner| owner.pid.is_none_or(|own| own == pid) && !owner.doomed && !state.frozen_instances[owner.instance])
}
