//! Asks Postgres whether a password is right, by logging in with it.

use super::caps::Cap;
use super::connect::{Attempt, Purpose};
use super::errors::is_refusal;
use super::passwords::PasswordId;
use super::refresh::Place;
use super::role::Role;
use super::target::Order;
use crate::auth::keys::Credential;
use crate::wire::PgError;

/// Whether the server asked for the password, as opposed to `trust`, `peer` or `cert`. The caller holds a permit.
///
/// Postgres checks its limits for a role and a database after the password. If the role `has_backends`, they may be what
/// fills those limits, and they can serve the client.
pub(super) async fn verify(mut attempt: Attempt, has_backends: bool) -> Result<bool, PgError> {
    let target = &attempt.target;
    attempt.makes_room = !has_backends;
    if let Some(control) = target.common.find_database(target).and_then(|database| database.control.occupant()) {
        attempt.order = Order::Near(control.identity.address.clone());
    }
    match attempt.run().await {
        Ok(connection) => connection.close().await,
        Err(error) if has_backends && attempt.was_password_accepted() && Cap::of_refusal(&error).is_some() => {}
        Err(error) => return Err(error),
    }
    Ok(attempt.was_password_accepted())
}

/// If a client has replaced the role's credential, finds out whether Postgres still accepts the old one. Short-lived
/// tokens differ at each login and stay valid; a password that was changed does not. In doubt, it counts as changed.
pub(super) async fn settle_replaced_password(role: &Role, place: Place) {
    if role.passwords.replaced().is_none() {
        return;
    }
    let target = role.target();
    // The permit comes first, as a dial that holds the last one may be waiting for its turn.
    let permit = match place {
        Place::Wanted => target.demand_permit().await.map(Some),
        Place::Held => Ok(None),
    };
    let _turn = role.passwords.turn.lock().await;
    let Some(old) = role.passwords.replaced() else { return };
    let is_valid = permit.is_ok() && verify(Attempt::new(&target, old, Purpose::PasswordCheck), true).await.is_ok();
    if role.passwords.settle(is_valid) {
        role.profiles.raise_epoch();
    }
}

/// The id for the clients of an older process whose pool logs in with another credential than this one's, unless Postgres
/// refuses that. Their password may have been changed while they were there.
pub(super) async fn try_inherited(role: &Role, credential: Credential) -> Result<Option<PasswordId>, PgError> {
    let target = role.target();
    let _permit = target.demand_permit().await?;
    let _turn = role.passwords.turn.lock().await;
    if let Some(known) = role.passwords.verdict_on(&credential) {
        return Ok(known);
    }
    let current = role.passwords.issue();
    let id = match verify(Attempt::new(&target, credential.clone(), Purpose::PasswordCheck), true).await {
        Ok(_) => Some(current),
        Err(error) if is_refusal(&error) => None,
        Err(error) => return Err(error),
    };
    role.passwords.note_verdict(credential, id);
    Ok(id)
}
