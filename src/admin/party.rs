//! Who holds or awaits a lock or a backend.

use std::time::{Duration, Instant};

use super::text;
use crate::server::{ClientId, ClientView};
use crate::upstream::Session;

/// A session: one of pgpin's clients, someone else's connection to Postgres, or a prepared transaction.
#[derive(Clone, Debug, Default)]
pub struct Party {
    pub standing: Standing,
    /// Negative for a prepared transaction.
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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    Client(ClientId),
    /// One of pgpin's connections that has no client.
    Backend,
    #[default]
    Outside,
    /// With its gid.
    Prepared(String),
}

impl Party {
    pub fn of_client(client: &ClientView, pid: Option<i32>, now: Instant) -> Self {
        Self {
            standing: Standing::Client(client.id),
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

    /// Pid 0 is a prepared transaction that ended before it could be named.
    pub fn of_session(pid: i32, session: Option<&Session>) -> Self {
        let Some(session) = session else {
            let state = if pid == 0 { "prepared transaction" } else { "no client session" };
            return Self { pid: Some(pid), state: state.to_owned(), ..Self::default() };
        };
        Self {
            standing: session.gid.clone().map_or(Standing::Outside, Standing::Prepared),
            pid: Some(pid),
            database: session.database.clone(),
            user: session.user.clone(),
            application: session.application.clone(),
            host: session.client_addr.map(|address| address.to_string()),
            state: session.state.clone().unwrap_or_else(|| "state hidden from this role".to_owned()),
            in_state: session.in_state,
            statement: (!session.query.is_empty()).then(|| text::statement(session.query.as_bytes())),
        }
    }

    pub fn client(&self) -> Option<ClientId> {
        match self.standing {
            Standing::Client(id) => Some(id),
            _ => None,
        }
    }

    pub fn gid(&self) -> Option<&str> {
        match &self.standing {
            Standing::Prepared(gid) => Some(gid),
            _ => None,
        }
    }

    pub fn idle(&self) -> Option<Duration> {
        self.in_state.filter(|_| self.state.starts_with("idle") || self.gid().is_some())
    }

    /// What an operator ends it by.
    pub fn label(&self) -> String {
        match &self.standing {
            Standing::Client(client) => format!("client {}", client.0),
            Standing::Prepared(gid) => format!("gid {}", text::literal(gid)),
            Standing::Backend | Standing::Outside => format!("pid {}", self.pid.unwrap_or(0)),
        }
    }
}
