//! Why a backend was lost, as far as that decides whether its read may run again.
//!
//! A shutdown and `pg_terminate_backend` end a backend with the same error, and a backend that crashes looks like a
//! link that is cut. A login afterwards tells them apart. A read that an administrator has ended must stay ended, and one
//! that may have crashed the server must not do so twice.

use std::sync::Arc;
use std::time::Instant;

use super::access::{Access, Urgency};
use super::errors::{is_outage, is_unanswered};
use super::identity::Identity;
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
    lost: Identity,
    crashes: u64,
    (how, at): (Interruption, Instant),
) -> bool {
    if how == Interruption::Terminated {
        // The postmaster refuses logins before it signals its backends.
        let witness = log_in_since(&access, Some(&lost), at).await;
        return witness.map_or_else(|error| is_outage(&error), |witness| witness.server != lost.server);
    }
    let any_witness = || async {
        match log_in_since(&access, Some(&lost), at).await {
            Err(error) if is_unanswered(&error) => log_in_since(&access, None, at).await,
            outcome => outcome,
        }
    };
    match access.role.target().through_outage(any_witness).await {
        // Recovery resets the statistics of a standby too.
        Ok(witness) if witness.address == lost.address => witness.stats_reset == lost.stats_reset,
        Ok(_) => access.role.crashes.count() == crashes,
        Err(_) => false,
    }
}

/// A login that began after that time, at the address of a backend or wherever the pool would go. One login serves all
/// the backends that were lost before it.
async fn log_in_since(access: &Access, beside: Option<&Identity>, then: Instant) -> Result<Arc<Identity>, PgError> {
    let which = Spare::Witness(beside.map(|backend| backend.server));
    loop {
        let witness = access.dedicated((which, beside), Urgency::Needed, GRACE / 8).await?;
        if witness.identity.opened_at >= then {
            return Ok(Arc::clone(&witness.identity));
        }
        witness.retire();
    }
}
