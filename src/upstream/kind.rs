//! The kinds of upstream, what each can be relied on for, and how they are told apart.

use std::pin::pin;
use std::time::{Duration, Instant};

use super::connection::Connection;
use crate::wire::PgError;

const ROUNDS: usize = 4;
const SHORTEST_WAIT: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Postgres itself, or a plain TCP proxy.
    Direct,
    /// A session pooler, or another proxy that speaks the protocol and so may drop `options`.
    Proxied,
    /// A transaction pooler.
    Pooled,
}

/// How the settings that hold the lease reach a backend.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ArmedBy {
    /// In the startup packet, where they outlast a `RESET`.
    Options,
    /// With `SET`, again after each `RESET`.
    Statements,
    Nothing,
}

impl Kind {
    /// Whether a connection stays on one backend. Only then can it have session state, a known pid and a lease.
    pub fn keeps_backend(self) -> bool {
        self != Self::Pooled
    }

    pub(super) fn armed_by(self) -> ArmedBy {
        match self {
            Self::Direct => ArmedBy::Options,
            Self::Proxied => ArmedBy::Statements,
            Self::Pooled => ArmedBy::Nothing,
        }
    }

    /// The safe guess for a connection whose server has not been probed.
    pub(super) fn presumed(connection: &Connection) -> Self {
        if connection.identity.is_indirect() { Self::Pooled } else { Self::Direct }
    }

    /// Tells a transaction pooler from a session pooler or a proxy, by what it does.
    ///
    /// Two connections ask for their backend's pid in turns. Only a transaction pooler can give one of them two
    /// backends, or both of them the same one. The queries hold nothing and leave nothing behind.
    pub(super) async fn of_pooler(first: &mut Connection, second: &mut Connection) -> Result<Self, PgError> {
        Ok(if shares_backends(first, second).await? { Self::Pooled } else { Self::Proxied })
    }
}

/// `first` has run a query. `second` has only logged in, so it may still be waiting for a backend.
async fn shares_backends(first: &mut Connection, second: &mut Connection) -> Result<bool, PgError> {
    let (own, mut other) = (first.identity.pid, None);
    for _ in 0..ROUNDS {
        let began = Instant::now();
        if pid(first).await? != own {
            return Ok(true);
        }
        let wait = SHORTEST_WAIT.max(4 * began.elapsed());
        // Twice, or a pool of two that takes turns would give each connection a backend of its own.
        for _ in 0..2 {
            let mut asked = pin!(pid(second));
            let answer = match tokio::time::timeout(wait, &mut asked).await {
                Ok(answer) => answer?,
                Err(_) => {
                    // A full session pooler keeps a newcomer waiting for good. A transaction pooler serves it before
                    // those who ask later.
                    for _ in 0..ROUNDS {
                        if pid(first).await? != own {
                            return Ok(true);
                        }
                    }
                    let Ok(answer) = tokio::time::timeout(wait, asked).await else { return Ok(false) };
                    answer?
                }
            };
            if answer == own || answer != *other.get_or_insert(answer) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

async fn pid(connection: &mut Connection) -> Result<i32, PgError> {
    connection.batch("SELECT pg_catalog.pg_backend_pid()").await?.one()?.parse(0)
}
