//! Who holds which lock, and who blocks whom.

use std::fmt;

use super::handle::Upstream;
use crate::wire::PgError;

/// A session that holds an advisory lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub pid: i32,
    pub user: String,
    pub application: String,
    /// As the server sees it: pgpin's own, for a holder that came through pgpin. Hidden from other roles.
    pub address: Option<String>,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "backend {} (user {:?}, application {:?}", self.pid, self.user, self.application)?;
        self.address.iter().try_for_each(|address| write!(f, ", from {address}"))?;
        f.write_str(")")
    }
}

impl Upstream {
    /// Who holds an advisory lock in this database. `key` is the lock function's argument list, as SQL that has no
    /// side effects: `7`, `1, 2` or `hashtext('nightly')`.
    pub async fn lock_holder(&self, key: impl fmt::Display) -> Result<Option<Holder>, PgError> {
        let sql = format!(
            "SELECT l.pid, a.usename, a.application_name, host(a.client_addr) \
             FROM (SELECT ARRAY[{key}\n]::int8[]) AS wanted (key), pg_locks l JOIN pg_stat_activity a USING (pid) \
             WHERE l.locktype = 'advisory' AND l.granted AND a.datname = current_database() \
                 AND l.objsubid = cardinality(key) AND l.objid::int8 = key[cardinality(key)] & 4294967295 \
                 AND l.classid::int8 = (key[1] >> 32 * (2 - l.objsubid)) & 4294967295 \
             ORDER BY l.pid LIMIT 1"
        );
        let rows = self.query_after(Some("SELECT set_config('statement_timeout', '1s', true)"), &sql, &[]).await?;
        let Some(row) = rows.first() else { return Ok(None) };
        let (user, application) = (row.text(1).into_owned(), row.text(2).into_owned());
        Ok(Some(Holder { pid: row.parse(0)?, user, application, address: row.get(3).map(String::from) }))
    }
}
