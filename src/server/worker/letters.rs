//! What other threads, and the worker's own tasks, ask of the engine.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tracing::warn;

use super::client::Place;
use super::link::{Link, Loss, Role};
use super::shard::Terms;
use super::timers::keys;
use super::{Engine, errors};
use crate::pool::{Full, Permit};
use crate::server::{Arrival, BackendId, CancelKey, ClientId, Command, Count, Pool, Scope, Snapshot};
use crate::session::KeySource;
use crate::upstream::Dialed;
use crate::wire::frontend::{FLUSH, SYNC};
use crate::wire::{HEADER_LEN, PgError, Sink, Tag};

/// The longest that a refused unlock's answer waits for the name of the holder.
const HOLDER_WAIT: Duration = Duration::from_secs(1);

pub enum Letter {
    Command(Command),
    Admit(Box<Arrival>),
    Cancel(CancelKey, oneshot::Sender<bool>),
    Snapshot(Scope, oneshot::Sender<Snapshot>),
    /// The pool is new, or has room again, or another worker is short of its backends.
    Attend(Arc<Pool>),
    /// The pool has reached a cap that it shares with others.
    MakeRoom(Arc<Pool>, Full),
    Dialed(Arc<Pool>, Result<Box<(Dialed, Permit)>, PgError>),
    Adopt(Arc<Pool>, Box<Link>),
    Cancelled {
        link: usize,
        id: BackendId,
        has_arrived: bool,
    },
    /// Who holds the lock that a client could not release, if anybody does.
    Explained {
        link: usize,
        client: ClientId,
        warning: Option<PgError>,
    },
    /// Disconnects those who have used a backend lately. It closes when every worker has dropped its letter.
    Disown {
        pool: Arc<Pool>,
        bit: u32,
        _link: Arc<parking_lot::Mutex<Box<Link>>>,
    },
}

impl Engine {
    pub(super) fn read_letter(&mut self, letter: Letter) {
        match letter {
            Letter::Command(command) => self.obey(command),
            Letter::Admit(arrival) => self.admit(*arrival),
            Letter::Cancel(key, reply) => {
                let found = self.clients.iter().find(|(_, client)| client.badge.has_key(&key)).map(|(key, _)| key);
                found.inspect(|&client| self.cancel(client));
                let _ = reply.send(found.is_some());
            }
            Letter::Snapshot(scope, reply) => drop(reply.send(self.snapshot(scope))),
            Letter::Attend(pool) => {
                let shard = self.shard_of(&pool);
                self.touch(shard);
            }
            Letter::MakeRoom(pool, full) => self.make_room(&pool, full),
            Letter::Dialed(pool, Ok(dialed)) => self.add_link(&pool, dialed.0, dialed.1),
            Letter::Dialed(pool, Err(error)) => self.fail_dial(&pool, error),
            Letter::Adopt(pool, link) => {
                let shard = self.shard_of(&pool);
                self.adopt_link(shard, link);
            }
            Letter::Cancelled { link: key, id, has_arrived } => {
                let Some(link) = self.links.get_mut(key).filter(|link| link.id == id) else { return };
                link.cancelling = false;
                link.doom = link.doom.or((!has_arrived).then_some("a cancel for it may still be on its way"));
                self.proceed(key);
            }
            Letter::Explained { link, client, warning } => self.explain(link, client, warning),
            Letter::Disown { pool, bit, .. } => {
                for key in keys(&self.clients) {
                    let has_used = |client: &super::Client| (client.used[0] | client.used[1]) & bit != 0;
                    if self.clients.get(key).is_some_and(|client| has_used(client) && self.is_in(client, &pool)) {
                        self.end_client(key, errors::disowned());
                    }
                }
            }
        }
    }

    pub(super) fn post_to_others(&self, letter: impl Fn() -> Letter) {
        let others = (0..self.shared.worker_count()).filter(|&worker| worker != self.index);
        others.for_each(|worker| self.shared.post(worker, letter()));
    }

    fn is_in(&self, client: &super::Client, pool: &Arc<Pool>) -> bool {
        let home = &client.seat.pool;
        Arc::ptr_eq(home, pool) || home.twin.load().as_ref().is_some_and(|twin| Arc::ptr_eq(twin, pool))
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::EndClient { client, error } => {
                if let Some(key) = self.find_client(client) {
                    self.end_client(key, error);
                }
            }
            Command::EndIdleClient { client, idle_since, timeout, error } => {
                if let Some(key) = self.find_client(client).filter(|&key| self.clients[key].since <= idle_since) {
                    self.time_out(key, timeout, error);
                }
            }
            Command::EndDatabase { database, error } => {
                let is_meant = |engine: &Self, shard: usize| {
                    database.as_ref().is_none_or(|it| *it == engine.shards[shard].config.database)
                };
                self.doom_links(|engine, link| is_meant(engine, link.shard), "its clients were disconnected");
                for key in keys(&self.clients) {
                    if self.clients.get(key).is_some_and(|client| is_meant(self, client.shard as usize)) {
                        self.end_client(key, error.clone());
                    }
                }
            }
            Command::Renew { backends, at } => {
                for key in self.find_links(&backends) {
                    self.links[key].confirmed_at = at.max(self.links[key].confirmed_at);
                }
            }
            Command::Recheck { backends } => {
                for key in self.find_links(&backends) {
                    self.links[key].core.distrust_wrappers();
                    self.links[key].needs_recheck = !self.links[key].terms.rules.pooled;
                    if self.links[key].needs_recheck && matches!(self.links[key].role, Role::Free) {
                        self.recheck(key);
                    }
                }
            }
            Command::Retire { backends, error } => {
                for key in self.find_links(&backends) {
                    self.lose_link(key, Loss::Retired(error.clone()));
                }
            }
            Command::Evict { pools } => {
                let is_meant = |engine: &Self, link: &Link| {
                    pools.iter().any(|it| Arc::ptr_eq(it, &engine.shards[link.shard].pool))
                };
                self.doom_links(is_meant, "its database is needed empty");
            }
            Command::Release { backend } => {
                self.doom_links(|_, link| link.id == backend, "the control connection needs its place");
            }
            Command::Refresh => self.refresh(),
        }
    }

    /// Closes these backends: at once if they are free, else as soon as their clients hold nothing.
    fn doom_links(&mut self, is_meant: impl Fn(&Self, &Link) -> bool, reason: &'static str) {
        for key in keys(&self.links) {
            if !self.links.get(key).is_some_and(|link| is_meant(self, link)) {
                continue;
            }
            let link = &mut self.links[key];
            link.doom = Some(reason);
            link.core.stop_lingering();
            match link.role {
                Role::Free => self.close_link(key, reason),
                _ => self.reclaim(key),
            }
        }
    }

    fn refresh(&mut self) {
        let config = self.shared.config();
        let is_reload = !Arc::ptr_eq(&std::mem::replace(&mut self.config, config), &self.config);
        for key in keys(&self.shards) {
            self.refresh_shard(key);
        }
        for key in keys(&self.links) {
            let link = &mut self.links[key];
            link.terms =
                Arc::new(Terms::new(&self.config, &self.shards[link.shard].config, link.terms.profile.clone()));
            if matches!(link.role, Role::Free) {
                self.close_if_unwanted(key);
            }
        }
        for key in keys(&self.clients).into_iter().filter(|_| is_reload) {
            self.update_timeouts(key);
        }
        self.sweep_clients();
    }

    /// Frees one place under a cap that another pool shares.
    fn make_room(&mut self, pool: &Arc<Pool>, full: Full) {
        let rivals =
            self.links.iter().filter(|(_, link)| self.shards[link.shard].pool.quota.competes_with(&pool.quota, full));
        // A free one, or else one that will be soon.
        let choice = rivals
            .min_by_key(|(_, link)| (!matches!(link.role, Role::Free), !link.core.pins().is_empty(), link.last_used));
        if let Some(id) = choice.map(|(_, link)| link.id) {
            self.doom_links(|_, link| link.id == id, "another pool needs its place");
        }
        let shard = self.shard_of(pool);
        self.touch(shard);
    }

    /// A cancel reaches only its own client's request, wherever that is.
    fn cancel(&mut self, key: usize) {
        let client = &mut self.clients[key];
        match client.place {
            Place::Idle | Place::Queued(None) => {}
            Place::Queued(Some(_)) | Place::Parked => self.refuse(key, errors::cancelled()),
            Place::Attached(link) => {
                let Link { core, tenancy, .. } = &mut *self.links[link as usize];
                if core.is_running() && tenancy.probe.is_none() {
                    self.cancel_link(link as usize);
                } else if client.unread.bytes().chunks(HEADER_LEN).any(|it| !matches!(Tag(it[0]), FLUSH | SYNC)) {
                    // A bare Flush or Sync is no request, and would pass the refusal on to a later one.
                    core.refuse(errors::cancelled());
                }
            }
            Place::Riding(link) => {
                let link = link as usize;
                if matches!(&self.links[link].role, Role::Convoy(convoy) if convoy.is_answering(key)) {
                    self.disband(link, 1);
                    return self.cancel_link(link);
                }
                (client.place, client.phase) = (Place::Idle, super::client::Phase::Idle);
                self.drop_rider(link, key);
                self.refuse(key, errors::cancelled());
            }
        }
    }

    /// Looks for the holder of a lock that a client could not release.
    pub(super) fn find_holder(&mut self, key: usize, lock: KeySource) {
        let link = &self.links[key];
        let Some(client) = link.client().map(|client| self.clients[client].id) else { return };
        let (shared, worker, own_pid) = (Arc::clone(&self.shared), self.index, link.identity.pid);
        let pool = Arc::clone(&self.shards[link.shard].pool);
        self.shared.service().spawn(async move {
            let warning =
                tokio::time::timeout(HOLDER_WAIT, errors::foreign_unlock(&shared, &pool, lock, own_pid)).await;
            shared.post(worker, Letter::Explained { link: key, client, warning: warning.ok().flatten() });
        });
    }

    fn explain(&mut self, link_key: usize, id: ClientId, warning: Option<PgError>) {
        let Some(key) = self.find_client(id) else { return };
        let client = &mut self.clients[key];
        if let Some(warning) = &warning {
            let shard = &mut self.shards[client.shard as usize];
            shard.stats.add(Count::ForeignUnlocks, 1);
            warn!(database = shard.config.database, user = client.badge.user(), client = %client.badge.address, "{warning}");
        }
        if client.place != Place::Attached(link_key as u32) {
            return;
        }
        let has_ended = self.links[link_key].core.explain(&mut client.session, warning, client.conn.buffer());
        client.conn.flush();
        if has_ended {
            self.note_answer(key, link_key);
            self.proceed(link_key);
        }
    }

    fn find_client(&self, id: ClientId) -> Option<usize> {
        self.clients.iter().find(|(_, client)| client.id == id).map(|(key, _)| key)
    }

    fn find_links(&self, ids: &[BackendId]) -> Vec<usize> {
        self.links.iter().filter(|(_, link)| ids.contains(&link.id)).map(|(key, _)| key).collect()
    }
}
