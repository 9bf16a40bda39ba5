//! The caps that pgpin's own connections count in, beside the backends.

use std::any::Any;

use crate::config::PoolConfig;
use crate::wire::{PgError, SqlState};

/// One connection's place under the caps. Dropping it gives the place back.
pub type Permit = Box<dyn Any + Send + Sync>;

/// A limit on connections that several pools share: one that is configured, or one of the server's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cap {
    Database,
    User,
    Server,
}

impl Cap {
    /// Whether the connections of both pools count in this configured cap.
    pub(super) fn joins(self, one: &PoolConfig, other: &PoolConfig) -> bool {
        match self {
            Self::Database => one.database == other.database,
            Self::User => one.user == other.user,
            Self::Server => one.url.is_same_server(&other.url),
        }
    }

    /// Whether the connections of both pools count in this limit of the server's.
    pub(super) fn joins_on_the_server(self, one: &PoolConfig, other: &PoolConfig) -> bool {
        one.url.is_same_server(&other.url)
            && match self {
                Self::Database => one.url.dbname == other.url.dbname,
                Self::User => one.user == other.user,
                Self::Server => true,
            }
    }

    /// The server's limit that refused a login. The message may be translated, but the name of the routine is not.
    pub(super) fn of_refusal(error: &PgError) -> Option<Self> {
        (error.code() == SqlState::TOO_MANY_CONNECTIONS).then(|| match error.field(b'R') {
            Some(b"InitializeSessionUserId") => Self::User,
            Some(b"CheckMyDatabase") => Self::Database,
            _ => Self::Server,
        })
    }

    pub(super) fn refusal(self) -> PgError {
        let whose = match self {
            Self::Database => "database",
            Self::User => "user",
            Self::Server => "server",
        };
        PgError::new(SqlState::TOO_MANY_CONNECTIONS, format_args!("the cap on the {whose}'s connections is reached"))
            .detail("pgpin needs a connection of its own for this, and no backend became free to make room.")
            .hint("Raise the cap, or end the sessions that hold its backends.")
    }
}
