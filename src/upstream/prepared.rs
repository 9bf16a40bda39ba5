//! Names the prepared transactions that hold locks. Postgres gives them all the pid 0.

use std::collections::HashSet;

use super::connection::Connection;
use crate::wire::PgError;

/// A row for each prepared transaction, and for each session that waits for something which it has locked.
const PREPARED: &str = "WITH locks AS ( \
        SELECT *, (locktype, database, relation, page, tuple, virtualxid, transactionid, classid, objid, objsubid)::text \
            AS object FROM pg_locks WHERE pid IS NULL OR NOT granted) \
    SELECT x.gid, x.owner, x.database, extract(epoch FROM clock_timestamp() - x.prepared), own.virtualtransaction, \
        waiter.pid, waiter.mode, held.mode \
    FROM pg_prepared_xacts x JOIN locks own ON own.pid IS NULL AND own.transactionid = x.transaction \
        LEFT JOIN (locks held JOIN locks waiter ON waiter.object = held.object AND NOT waiter.granted) \
            ON held.pid IS NULL AND held.virtualtransaction = own.virtualtransaction \
    ORDER BY x.prepared, x.gid";

/// Postgres's `LockConflicts`, weakest first: with each mode, a bit for each that it excludes, the weakest on the left.
const CONFLICTS: [(&str, u8); 8] = [
    ("AccessShareLock", 0b0000_0001),
    ("RowShareLock", 0b0000_0011),
    ("RowExclusiveLock", 0b0000_1111),
    ("ShareUpdateExclusiveLock", 0b0001_1111),
    ("ShareLock", 0b0011_0111),
    ("ShareRowExclusiveLock", 0b0011_1111),
    ("ExclusiveLock", 0b0111_1111),
    ("AccessExclusiveLock", 0b1111_1111),
];

pub(super) struct Prepared {
    pub gid: String,
    pub owner: String,
    pub database: String,
    pub age_seconds: f64,
    /// As in `pg_locks.virtualtransaction`.
    pub transaction: String,
    /// The pids of those that wait for it.
    pub blocks: HashSet<i32>,
}

/// Oldest first.
pub(super) async fn read(connection: &mut Connection) -> Result<Vec<Prepared>, PgError> {
    let mut all = Vec::<Prepared>::new();
    for row in connection.query(PREPARED, &[]).await?.iter() {
        let [gid, owner, database, transaction] = [0, 1, 2, 4].map(|column| row.text(column).into_owned());
        if all.last().is_none_or(|last| last.gid != gid) {
            all.push(Prepared {
                gid,
                owner,
                database,
                age_seconds: row.parse(3)?,
                transaction,
                blocks: HashSet::new(),
            });
        }
        if let Some(last) = all.last_mut().filter(|_| excludes(&row.text(7), &row.text(6))) {
            last.blocks.insert(row.parse(5)?);
        }
    }
    Ok(all)
}

fn excludes(held: &str, wanted: &str) -> bool {
    let position = |mode| CONFLICTS.iter().position(|(name, _)| *name == mode);
    position(held).zip(position(wanted)).is_some_and(|(held, wanted)| CONFLICTS[held].1 & 0x80 >> wanted != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conflicts_are_mutual() {
        let modes = CONFLICTS.map(|(mode, _)| mode);
        assert!(modes.iter().all(|one| modes.iter().all(|other| excludes(one, other) == excludes(other, one))));
        assert!(excludes("RowExclusiveLock", "ShareLock") && !excludes("ShareLock", "ShareLock"));
    }
}
