//! Who holds or awaits a lock.

use std::time::{Duration, Instant};

use super::text;
use crate::server::{ClientId, ClientView};
use crate::upstream::Session;

/// A session: one of pgpin's clients, or someone else's connection to Postgres.
#[derive(Clone, Debug, Default)]
pub struct Party {
    pub client: Option<ClientId>,
    pub pid: Option<i32>,
    pub database: String,
    pub user: String,
    pub application: String,
    pub host: Option<String>,
    pub state: String,
    pub in_state: Option<Duration>,
    /// Its latest one, without literals.
    pub statement: Option<String>,
}

impl Party {
    pub fn idle(&self) -> Option<Duration> {
        self.in_state.filter(|_| self.state.starts_with("idle"))
    }

    pub fn of_client(client: &ClientView, pid: Option<i32>, now: Instant) -> Self {
        Self {
            client: Some(client.id),
            pid,
            database: client.pool.config().database.clone(),
            user: client.peer.user.to_string(),
            application: text::application(&client.reported),
            host: Some(text::host(&client.peer.address)),
            state: text::state(client).to_owned(),
            in_state: Some(now - client.since),
            statement: (!client.statement.is_empty()).then(|| text::statement(&client.statement)),
        }
    }

    /// Pid 0 is a prepared transaction, which has no session.
    pub fn of_session(pid: i32, session: Option<&Session>) -> Self {
        let Some(session) = session else {
            let state = if pid == 0 { "prepared transaction" } else { "no client session" };
            return Self { pid: Some(pid), state: state.to_owned(), ..Self::default() };
        };
        Self {
            client: None,
            pid: Some(pid),
            database: session.database.clone(),
            user: session.user.clone(),
            application: session.application.clone(),
            host: session.client_addr.map(|address| address.to_string()),
            state: session.state.clone().unwrap_or_else(|| "state hidden from this role".to_owned()),
            in_state: session.in_state,
            statement: session.state.as_ref().map(|_| text::statement(session.query.as_bytes())),
        }
    }

    pub fn label(&self) -> String {
        self.client.map_or_else(|| format!("pid {}", self.pid.unwrap_or(0)), |client| format!("client {}", client.0))
    }
}
