//! What the relay needs of the world around it.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use crate::config::Timeouts;
use crate::pool::Capacity;
use crate::server::ClientId;
use crate::session::{KnownStatements, Report, Session};
use crate::sql::{Catalog, Change};
use crate::wire::{PgError, Sink};

pub trait Host: Sized {
    type Socket: Socket;
    type Source: Source;
    /// What the host keeps with each client, and with each server connection.
    type Client: AsRef<Timeouts>;
    type Server;

    /// Why a client must be disconnected before it runs another statement. It is asked before each assignment.
    fn objection(client: &mut Self::Client, session: &Session, source: &Self::Source) -> Option<PgError>;

    /// The server has ended one of the pool's backends with this error.
    fn note_fatal(source: &Self::Source, error: &PgError);

    /// A primary has refused a write, as it has turned read-only.
    fn note_demotion(_source: &Self::Source) {}

    /// A client is about to be sent part of an answer, if the pool's policy [asks for that](super::Policy::notes_answers).
    fn note_answer(_client: &mut Self::Client, _source: &Self::Source, _may_have_committed: bool) {}

    /// Whether the read of a client that was [diverted](super::Relay::divert) would be fresh enough on this backend.
    fn is_fresh_for(_client: &Self::Client, _server: &Self::Server) -> bool {
        false
    }

    /// A client's read is no longer on its way to a replica, or there.
    fn end_detour(_client: &mut Self::Client) {}

    /// There is something to log about a statement. Its client may have left.
    fn report(_report: Report, _client: Option<(ClientId, &Self::Client)>, _source: &Self::Source) {}
}

/// The writing side of a connection. What is put in its buffer waits until it is flushed.
pub trait Socket: Sink {
    /// Sends what the peer will take.
    fn flush(&mut self);

    /// Passes on a long message, which a socket may keep without copying it.
    fn relay_shared(&mut self, bytes: Bytes) {
        self.relay(&bytes);
    }

    fn unsent_len(&self) -> usize;

    /// Whether the peer is behind with its reading, so that no more should be made for it.
    fn is_blocked(&self) -> bool;

    /// From now on, what is written is dropped.
    fn mute(&mut self);

    /// There may be room again for what the peer sends.
    fn resume_reading(&mut self);
}

/// One pool, as all workers share it.
pub trait Source {
    fn capacity(&self) -> &Arc<Capacity>;

    fn known_statements(&self) -> &KnownStatements;

    /// Rises when the backends that are open should give way to new ones.
    fn epoch(&self) -> u64;

    /// Whether there is a pool for `session_url`.
    fn has_session_route(&self) -> bool;

    /// The latest catalog, unless it is still `known`.
    fn catalog(&self, known: Option<&Arc<Catalog>>) -> Option<Arc<Catalog>>;

    /// Has the catalog read again, and returns a ticket for [`has_refreshed`](Self::has_refreshed).
    fn refresh_catalog(&self) -> u64;

    fn has_refreshed(&self, ticket: u64) -> bool;

    /// This DDL may have been committed.
    fn doubt_catalog(&self, change: &Change);
}

/// The catalog, as one worker last saw it.
pub struct View {
    pub catalog: Arc<Catalog>,
    pub changed_at: Instant,
}
