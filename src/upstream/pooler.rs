//! Tells a transaction pooler from a session pooler or a proxy, by what it does.
//!
//! Two connections ask for their backend's pid in turns. Only a transaction pooler can give one of them two backends,
//! or both of them the same one. The questions hold nothing and leave nothing behind.

use std::pin::pin;
use std::time::{Duration, Instant};

use super::connection::Connection;
use crate::wire::PgError;

const ROUNDS: usize = 4;
const SHORTEST_WAIT: Duration = Duration::from_millis(200);

/// `first` has been probed. `second` has only logged in, so it may still be waiting for a backend.
pub(super) async fn shares_backends(first: &mut Connection, second: &mut Connection) -> Result<bool, PgError> {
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
