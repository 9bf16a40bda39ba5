//! Why a pool's clients get no backend.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::text;
use crate::server::{BackendState, ClientState, PoolView, Shared, Snapshot};
use crate::wire::PgError;

/// A pool that has backends may not need another for a long time, so its last failure is news only for this long.
const RECENT: Duration = Duration::from_secs(30);

/// When and why the pool's last login to Postgres failed, if that still matters.
pub fn login_failure(view: &PoolView) -> Option<(Instant, PgError)> {
    let has_none = view.pool.backend_count() <= view.dialling;
    view.pool.upstream().last_error().filter(|(at, _)| has_none || at.elapsed() < RECENT)
}

/// What keeps each pool's queue waiting, in one snapshot.
pub struct Obstacles<'a> {
    shared: &'a Shared,
    /// The addresses of the pools that have a queue, and of those that have a free backend.
    queueing: HashSet<usize>,
    idling: HashSet<usize>,
    /// Backends by database, by user and by server.
    counts: [HashMap<String, usize>; 3],
}

impl<'a> Obstacles<'a> {
    pub fn new(shared: &'a Shared, snapshot: &Snapshot) -> Self {
        let queued = snapshot.clients.iter().filter(|client| client.state == ClientState::Queued);
        let mut counts: [HashMap<_, _>; 3] = Default::default();
        for view in &snapshot.pools {
            for (counts, (_, group, _)) in counts.iter_mut().zip(caps(view)) {
                *counts.entry(group).or_default() += view.pool.backend_count();
            }
        }
        let free = snapshot.backends.iter().filter(|backend| backend.state == BackendState::Free);
        let idling = free.map(|backend| Arc::as_ptr(&backend.pool).addr()).collect();
        Self { shared, idling, queueing: queued.map(|client| Arc::as_ptr(&client.pool).addr()).collect(), counts }
    }

    /// `None` if nobody waits for a backend.
    pub fn of(&self, view: &PoolView) -> Option<String> {
        if !self.queueing.contains(&Arc::as_ptr(&view.pool).addr()) {
            return None;
        }
        let config = view.pool.config();
        if self.shared.holds_back(&config.database) {
            return Some("the database is paused".to_owned());
        }
        // Only a statement that would pin waits beside a free backend, so that it never takes the last.
        let spent = || format!("the pinned allowance of {} is spent", view.allowance);
        if self.idling.contains(&Arc::as_ptr(&view.pool).addr()) {
            return Some(spent());
        }
        let own =
            (view.pool.backend_count() >= config.size + view.pinned_outside).then_some(("pool_size", config.size));
        let mut shared = self.counts.iter().zip(caps(view)).filter_map(|(counts, (name, group, cap))| {
            Some((name, cap?)).filter(|(_, cap)| counts.get(&group).is_some_and(|count| count >= cap))
        });
        let reached = own.or_else(|| shared.next()).map(|(name, cap)| format!("{name} = {cap} is reached"));
        let refused = login_failure(view).map(|(_, error)| error.to_string());
        let otherwise = || if view.dialling > 0 { "one is being opened".to_owned() } else { spent() };
        Some(refused.or(reached).unwrap_or_else(otherwise))
    }
}

/// The caps that a pool shares: each one's name, the group that it is for, and its value.
fn caps(view: &PoolView) -> [(&'static str, String, Option<usize>); 3] {
    let config = view.pool.config();
    [
        ("the database's max_backends", config.database.clone(), config.max_database_backends),
        ("the user's max_backends", config.user.clone(), config.max_user_backends),
        ("limits.server_backends", text::server(&config.url), config.max_server_backends),
    ]
}
