//! Brings a pool with `target_session_attrs=prefer-standby` back from the primary once a standby answers again.

use super::access::Access;
use super::connect::{Attempt, Purpose};
use super::facts::Facts;
use super::target::Order;

/// Looks for a standby. If there is one, each backend gives way to a new one as soon as its client holds nothing.
pub(super) async fn return_to_standby(Access { role, database }: Access) {
    let mut attempt = role.attempt(Purpose::Own);
    (attempt.order, attempt.makes_room, attempt.needs_standby) = (Order::Listed, false, true);
    if find(&attempt).await.is_none() {
        return role.note_kind_of_server(&Facts::default());
    }
    tracing::info!(database = attempt.target.url.dbname, user = attempt.target.user, "returning to a standby");
    role.profiles.doubt();
    role.profiles.raise_epoch();
    role.close_spares();
    database.control.close();
    database.nudge.notify_one();
}

async fn find(attempt: &Attempt) -> Option<()> {
    // The only address is the one in use.
    attempt.target.candidates(&attempt.order, &mut Vec::new()).await.get(1)?;
    // A pool that is always at its cap must get back too.
    let _permit = attempt.target.demand_permit().await.ok()?;
    attempt.search().await.ok()?.close().await;
    Some(())
}
