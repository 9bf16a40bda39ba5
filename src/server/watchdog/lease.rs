//! Renews the leases of backends that are at work, and ends those that are on the wrong server.

use std::sync::Arc;

use super::Site;
use crate::server::{BackendState, ClientState, Command, Shared};
use crate::session::Pins;
use crate::upstream::Evidence;
use crate::wire::{PgError, SqlState};

/// Asks about the backends that have owed an answer for as long as the pause between two heartbeats.
pub(super) fn check(shared: &Arc<Shared>, site: &Site) -> Option<impl Future<Output = ()> + use<>> {
    let upstream = site.pool.upstream().clone();
    let pause = upstream.lease() / 6;
    let silent = site.known().filter(|(backend, _)| backend.awaited && site.now - backend.confirmed_at >= pause);
    let may_hold_locks = silent.clone().any(|(backend, client)| {
        backend.may_hold_locks || client.is_some_and(|client| client.pins.contains(Pins::TRANSACTION))
    });
    let (identities, asked): (Vec<_>, Vec<_>) = silent
        .map(|(backend, client)| {
            // An unanswered heartbeat speaks for itself.
            let has_work =
                backend.state != BackendState::Free && client.is_none_or(|client| client.state != ClientState::Idle);
            (backend.identity.clone(), (backend.id, has_work))
        })
        .unzip();
    let free = site.known().find(|(backend, _)| may_hold_locks && backend.state == BackendState::Free);
    let (shared, free) = (shared.clone(), free.map(|(backend, _)| backend.id));
    (!asked.is_empty()).then_some(async move {
        let evidence = upstream.check_on(identities, may_hold_locks).await;
        if let (Evidence::Full { .. }, Some(backend)) = (&evidence, free)
            && upstream.should_make_room()
        {
            shared.tell(Command::Release { backend });
        }
        let (at, renewed) = match evidence {
            Evidence::Seen { at, at_work } => (at, at_work),
            Evidence::Reachable { at } | Evidence::Full { at } => {
                (at, asked.iter().map(|&(_, has_work)| has_work).collect())
            }
            Evidence::Silence => return,
        };
        let backends: Arc<[_]> =
            asked.iter().zip(renewed).filter_map(|(&(id, _), renewed)| renewed.then_some(id)).collect();
        if !backends.is_empty() {
            shared.tell(Command::Renew { backends, at });
        }
    })
}

pub(super) fn retire_misplaced(shared: &Shared, site: &Site) {
    let upstream = site.pool.upstream();
    let misplaced: Vec<_> =
        site.known().map(|(backend, _)| backend).filter(|backend| upstream.is_misplaced(&backend.identity)).collect();
    let Some(first) = misplaced.first() else { return };
    let (address, config) = (&first.identity.address, site.pool.config());
    tracing::warn!(
        database = config.database,
        user = config.user,
        server = %address,
        backends = misplaced.len(),
        "leaving a server that no longer matches target_session_attrs"
    );
    let error = PgError::new(SqlState::ADMIN_SHUTDOWN, "the database has moved to another server")
        .detail(format_args!(
            "The server at {address} no longer matches target_session_attrs. All that this session held there is gone."
        ))
        .hint("Connect again, and take any locks again.");
    shared.tell(Command::Retire { backends: misplaced.iter().map(|backend| backend.id).collect(), error });
}
