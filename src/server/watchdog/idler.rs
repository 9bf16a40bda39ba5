//! A client that sits idle on its backend, as it is named in the log.

use std::time::Instant;

use crate::server::{ClientId, ClientView};

/// How much of a statement is shown.
pub(super) const STATEMENT_LEN: usize = 200;

pub(super) struct Idler {
    pub id: ClientId,
    pub pid: i32,
    pub since: Instant,
    database: String,
    user: Box<str>,
    address: String,
    application: String,
    pub statement: String,
}

impl Idler {
    pub fn new(pid: i32, client: &ClientView) -> Self {
        Self {
            id: client.id,
            pid,
            since: client.since,
            database: client.pool.config().database.clone(),
            user: client.peer.user.clone(),
            address: client.peer.address.to_string(),
            application: String::from_utf8_lossy(client.reported.get("application_name").unwrap_or_default()).into(),
            statement: crate::sql::redact(&client.statement, STATEMENT_LEN),
        }
    }

    /// Names one spell of idleness.
    pub fn spell(&self) -> Spell {
        (self.id, self.since)
    }

    pub fn warn(&self, what: &str, detail: &str) {
        tracing::warn!(
            client = self.id.0,
            database = self.database,
            user = self.user,
            address = self.address,
            application = self.application,
            pid = self.pid,
            idle = %format_args!("{:.1?}", self.since.elapsed()),
            last_statement = self.statement,
            detail,
            "{what}"
        );
    }
}

pub(super) type Spell = (ClientId, Instant);
