//! Whether a session's locks do harm, or only serve as a mutex.

use std::collections::{HashMap, HashSet};

use super::activity::{Activity, Lock, Object};
use crate::session::LockKey;

/// The modes that `SELECT`, `SELECT FOR UPDATE` and the plain writes take on a table.
const PLAIN_MODES: [&str; 3] = ["AccessShareLock", "RowShareLock", "RowExclusiveLock"];

/// The first key of the advisory locks that stand for rows of `pgpin.fences`.
const FENCE_ROW: i32 = 1_885_827_177;

/// The waits that go back to one session.
#[derive(Debug, Default)]
pub struct Blocking<'a> {
    /// Plain reads and writes behind one of its table locks, directly or behind others, such as queued DDL.
    pub by_table: Vec<&'a Lock>,
    /// Those that wait for a row that it has locked, and those behind them.
    pub by_row: Vec<&'a Lock>,
    /// All that wait for it directly, whatever for.
    pub direct: Vec<&'a Lock>,
}

/// Who waits for whom.
pub struct WaitGraph<'a>(HashMap<i32, Vec<&'a Lock>>);

impl<'a> WaitGraph<'a> {
    pub fn new(activity: &'a Activity) -> Self {
        let mut waiters = HashMap::<_, Vec<_>>::new();
        for wait in activity.waits() {
            // A parallel query is listed once for each of its workers.
            for &blocker in wait.blocked_by.iter().collect::<HashSet<_>>() {
                waiters.entry(blocker).or_default().push(wait);
            }
        }
        Self(waiters)
    }

    pub fn blocking(&self, pid: i32) -> Blocking<'a> {
        let is_table = |wait: &Lock| matches!(wait.object, Object::Relation(_) | Object::ForeignRelation(_));
        let mut by_table = self.behind(pid, is_table);
        by_table.retain(|wait| is_table(wait) && PLAIN_MODES.contains(&wait.mode.as_str()));
        let by_row =
            self.behind(pid, |wait| matches!(wait.object, Object::Row | Object::Advisory(LockKey::Two(FENCE_ROW, _))));
        Blocking { by_table, by_row, direct: self.waiters(pid).collect() }
    }

    /// Those that wait for `pid` in the `chosen` way, and all who wait for them in any way.
    fn behind(&self, pid: i32, chosen: impl Fn(&Lock) -> bool) -> Vec<&'a Lock> {
        let mut found: Vec<_> = self.waiters(pid).filter(|wait| chosen(wait)).collect();
        let mut seen: HashSet<_> = found.iter().map(|wait| wait.pid).chain([pid]).collect();
        let mut next = 0;
        while let Some(wait) = found.get(next) {
            found.extend(self.waiters(wait.pid).filter(|wait| seen.insert(wait.pid)));
            next += 1;
        }
        found
    }

    fn waiters(&self, pid: i32) -> impl Iterator<Item = &'a Lock> {
        self.0.get(&pid).into_iter().flatten().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(pid: i32, object: &Object, mode: &str, blocked_by: &[i32]) -> Lock {
        let (object, mode, blocked_by) = (object.clone(), format!("{mode}Lock"), blocked_by.to_vec());
        Lock {
            pid,
            database: String::new(),
            object,
            mode,
            granted: false,
            waited: None,
            transaction: String::new(),
            blocked_by,
        }
    }

    /// The pids behind session 1's table locks and behind its row locks.
    fn judge(locks: Vec<Lock>) -> [Vec<i32>; 2] {
        let activity = Activity { locks, ..Activity::default() };
        let blocking = WaitGraph::new(&activity).blocking(1);
        [blocking.by_table, blocking.by_row].map(|waits| waits.iter().map(|wait| wait.pid).collect())
    }

    #[test]
    fn only_plain_statements_behind_a_table_lock_count() {
        let (table, advisory) = (&Object::Relation("t".into()), &Object::Advisory(LockKey::One(7)));
        let ddl = || wait(2, table, "AccessExclusive", &[1]);
        let read = || wait(3, table, "AccessShare", &[2]);
        assert_eq!(judge(vec![wait(2, table, "RowExclusive", &[1, 1])]), [vec![2], vec![]]);
        assert_eq!(judge(vec![ddl()]), [Vec::<i32>::new(), vec![]]);
        assert_eq!(judge(vec![ddl(), read()]), [vec![3], vec![]]);
        assert_eq!(judge(vec![wait(2, advisory, "Exclusive", &[1]), read()]), [Vec::<i32>::new(), vec![]]);
        assert_eq!(judge(vec![wait(2, &Object::Row, "Share", &[1]), read()]), [vec![], vec![2, 3]]);
        assert_eq!(judge(vec![wait(2, table, "AccessExclusive", &[1, 3]), read()]), [vec![3], vec![]]);
    }
}
