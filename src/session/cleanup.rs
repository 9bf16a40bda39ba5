//! What happens when a client vanishes, at any byte of any exchange.
//!
//! 1. What it left half-sent is made to fail: a Sync alone would commit an unfinished implicit transaction.
//! 2. What still runs is cancelled, until the backend owes nothing. If writes are pipelined behind it, the backend is
//!    ended instead.
//! 3. One Query rolls back, releases the locks, and resets whatever else the client touched.
//! 4. The backend is reused only if that succeeds and leaves it idle.

use super::pins::Pins;
use super::pipeline::Blocked;
use super::writer::Writer;
use crate::sql::Effects;
use crate::wire::{frontend, put_frame, put_str};

/// The most that is sent to fill up a message that the client left unfinished. Past it, the backend is closed.
const MAX_PADDING: usize = 128 << 20;

/// The statements that undo each pin, beside `ROLLBACK` and `pg_advisory_unlock_all`.
const RESETS: [(Pins, &str); 5] = [
    // `RESET ALL` leaves the roles alone.
    (Pins::SETTING, "RESET ALL; RESET SESSION AUTHORIZATION; RESET ROLE;"),
    (Pins::CURSOR, "CLOSE ALL;"),
    (Pins::LISTEN, "UNLISTEN *;"),
    (Pins::TEMP, "DISCARD TEMP;"),
    (Pins::PREPARED, "DEALLOCATE ALL;"),
];

/// How far a cleanup has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cleanup {
    /// The client's statement may still be running, and should be cancelled.
    Running,
    /// Call again when the backend has answered, or has taken what it was sent.
    Waiting,
    /// The backend holds nothing, and can go to another client.
    Done,
    /// The backend must be closed.
    Failed,
}

/// The first two steps. Returns `None` once the backend owes nothing.
pub(super) fn end_exchange(writer: &mut Writer<'_>) -> Option<Cleanup> {
    writer.pipeline.release();
    match writer.pipeline.unsent() {
        0 => {}
        MAX_PADDING.. => return Some(Cleanup::Failed),
        _ => {
            // Only a Bind or copy data is ever half-sent. Neither commits anything before the failure that follows.
            writer.pipeline.pad(writer.out.buffer());
            return Some(Cleanup::Waiting);
        }
    }
    if writer.pipeline.is_copying() {
        put_frame(writer.out.buffer(), frontend::COPY_FAIL, |body| put_str(body, b"pgpin: the client has gone"));
        writer.pipeline.set_copying(false);
    }
    // A `COPY` that has yet to start would take the failure for a breach of protocol.
    let pipeline = &*writer.pipeline;
    if pipeline.blocked() != Some(Blocked::Answers) || !pipeline.flight().effects.contains(Effects::COPY_IN) {
        writer.abandon_batch();
    }
    (!writer.pipeline.owes_nothing())
        .then(|| if writer.pipeline.is_running() { Cleanup::Running } else { Cleanup::Waiting })
}

/// The third step, after the rollback. `opening` are the statements that its transaction must begin with.
pub(super) fn reset_sql(pins: Pins, opening: &[&str]) -> String {
    let mut sql: String = opening.iter().flat_map(|statement| [statement, ";"]).collect();
    sql.extend(RESETS.iter().filter(|(pin, _)| pins.contains(*pin)).map(|(_, reset)| *reset));
    sql + "SELECT pg_catalog.pg_advisory_unlock_all()"
}
