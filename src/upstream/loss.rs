//! Why a backend was lost, as far as that decides whether its read may run again.
//!
//! A shutdown and `pg_terminate_backend` end a backend with the same error, and a backend that crashes looks like a
//! link that is cut. A login afterwards tells them apart. A read that an administrator has ended must stay ended, and one
//! that may have crashed the server must not do so twice.

use std::time::Instant;

use super::access::{Access, Urgency};
use super::errors::is_outage;
use super::facts::ServerId;
use super::role::{GRACE, Spare};
use crate::wire::PgError;

/// How a backend ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    /// With 57P01.
    Terminated,
    /// With no word.
    Cut,
}

pub(super) async fn may_rerun(
    access: Access,
    server: ServerId,
    crashes: u64,
    (how, at): (Interruption, Instant),
) -> bool {
    match how {
        // The postmaster refuses logins before it signals its backends.
        Interruption::Terminated => match server_since(&access, at).await {
            Ok(now) => now != server,
            Err(error) => is_outage(&error),
        },
        Interruption::Cut => {
            let reached = access.role.target().through_outage(|| server_since(&access, at)).await;
            reached.is_ok() && access.role.crashes.count() == crashes
        }
    }
}

/// The server that a login has reached since then. One login serves all the backends that were lost before it.
async fn server_since(access: &Access, then: Instant) -> Result<ServerId, PgError> {
    loop {
        let witness = access.dedicated(Spare::Witness, Urgency::Needed, GRACE / 8).await?;
        if witness.identity.opened_at >= then {
            return Ok(witness.identity.server);
        }
        witness.retire();
    }
}
