//! One worker's part of a pool.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::Engine;
use super::badge::Origin;
use super::parking::Parking;
use crate::config::{Config, PoolConfig, PoolMode, Timeout};
use crate::pool::Shapes;
use crate::server::{Count, Pool, Stats};
use crate::session::{Env, IdleLimits, Log, Rules, Trust};
use crate::sql::{Catalog, Effects};
use crate::upstream::{Kind, Profile};
use crate::wire::PgError;

pub struct Shard {
    pub pool: Arc<Pool>,
    worker: usize,
    pub config: Arc<PoolConfig>,
    /// For clients with no backend: from the server's latest profile.
    pub terms: Arc<Terms>,
    pub view: View,
    pub paused: bool,
    /// Its clients are disconnected as soon as they hold nothing.
    pub closing: bool,

    pub clients: usize,
    pub last_origin: Option<Arc<Origin>>,
    /// First come, first served. An entry whose ticket is no longer its client's is dead.
    pub queue: VecDeque<Waiter>,
    pub queued: usize,
    pub parking: Parking,
    /// Most recently used last, so that a surplus goes idle and closes.
    pub free: Vec<usize>,
    pub links: Vec<usize>,
    /// How many more backends would be busy if there were no convoys.
    pub extra_riders: usize,
    /// The backends that may need attention when no byte moves.
    pub watched: Vec<usize>,
    /// The backend that is asking about locks for all.
    pub census: Option<usize>,
    pub dialling: usize,
    /// The last dial's error, if it failed, and when to try again.
    pub dial_failure: Option<(PgError, Instant)>,
    pub last_release: Instant,
    /// Until when other workers and pools are not asked for a backend again.
    pub asked_until: Instant,
    pub demands: bool,
    pub has_listed_holders: bool,
    /// What the upstream was last told about the pool's having backends.
    pub active: bool,

    pub dirty: bool,
    pub due: Option<Instant>,
    pub shapes: Shapes,
    /// The quickest answer lately: what the link's round trip costs.
    pub round_trip: Duration,
    pub stats: Stats,
}

#[derive(Clone, Copy)]
pub struct Waiter {
    pub client: u32,
    pub ticket: u32,
}

/// What the config and the server have settled for the sessions on one backend.
#[derive(Default)]
pub struct Terms {
    pub rules: Rules,
    pub profile: Option<Arc<Profile>>,
}

impl Terms {
    pub fn new(config: &Config, pool: &PoolConfig, profile: Option<Arc<Profile>>) -> Self {
        let mut rules = Rules {
            user: pool.user.as_str().into(),
            forbid_transactions: pool.mode == PoolMode::Statement,
            ask_always: config.ask_always,
            statements_per_client: config.limits.statements_per_client,
            statements_per_backend: config.limits.statements_per_backend,
            settings_per_client: config.limits.settings_per_client,
            ..Rules::default()
        };
        if let Some(profile) = &profile {
            let in_transaction = match pool.timeouts.is_written(Timeout::IdleInTransaction) {
                true => pool.timeouts.get(Timeout::IdleInTransaction).map(|limit| limit.value),
                false => profile.inherited.idle_in_transaction,
            };
            rules.inherited_idle = IdleLimits::new(profile.inherited.idle_session, in_transaction);
            rules.default_role = profile.default_role;
            rules.deferrable = profile.deferrable;
            rules.pooled = profile.kind == Kind::Pooled;
            rules.arming = profile.arming.clone();
            rules.base = profile.base.filtered(|_| !rules.pooled);
            rules.unmovable = profile.unmovable.clone();
        }
        Self { rules, profile }
    }
}

/// The catalog, as this worker last saw it.
pub struct View {
    pub catalog: Arc<Catalog>,
    trust: Trust,
    pub changed_at: Instant,
}

impl Shard {
    fn new(pool: Arc<Pool>, worker: usize, now: Instant) -> Self {
        Self {
            config: pool.config(),
            view: View {
                catalog: Arc::clone(&pool.upstream().catalog().current()),
                trust: Trust::Stale,
                changed_at: now,
            },
            pool,
            worker,
            terms: Arc::default(),
            paused: false,
            closing: false,
            clients: 0,
            last_origin: None,
            queue: VecDeque::new(),
            queued: 0,
            parking: Parking::default(),
            free: Vec::new(),
            links: Vec::new(),
            extra_riders: 0,
            watched: Vec::new(),
            census: None,
            dialling: 0,
            dial_failure: None,
            last_release: now,
            asked_until: now,
            demands: false,
            has_listed_holders: false,
            active: false,
            dirty: false,
            due: None,
            shapes: Shapes::default(),
            round_trip: Duration::MAX,
            stats: Stats::default(),
        }
    }

    /// To be called before a client's statement is judged.
    #[inline]
    pub fn look_at_catalog(&mut self, now: Instant) {
        let watch = self.pool.upstream().catalog();
        let is_fresh = watch.is_fresh();
        let catalog = watch.current();
        let awaits_setters = || {
            let ticket = self.pool.setter_ticket.load(SeqCst);
            ticket != 0 && !watch.has_looked(ticket)
        };
        let trust = match is_fresh {
            true => Trust::Fresh,
            false if catalog.generation() == 0 || catalog.has_custom_setters() || awaits_setters() => Trust::Blind,
            false => Trust::Stale,
        };
        if trust != self.view.trust || !Arc::ptr_eq(&catalog, &self.view.catalog) {
            self.view = View { catalog: Arc::clone(&catalog), trust, changed_at: now };
        }
    }

    #[inline]
    pub fn env<'a>(&'a self, terms: &'a Terms, now: Instant, log: &'a mut Log) -> Env<'a> {
        let View { catalog, trust, .. } = &self.view;
        let gated = if self.has_shares() { Effects::WAIT | Effects::LISTEN } else { Effects::empty() };
        Env { now, rules: &terms.rules, catalog, trust: *trust, gated, known: &self.pool.known, log }
    }

    /// Whether lock waiters and listeners are kept to a share of its backends.
    #[inline]
    pub fn has_shares(&self) -> bool {
        self.config.size >= 2 && self.config.mode != PoolMode::Session && !self.terms.rules.pooled
    }

    /// The effects whose share has no place for a client that has waited since then.
    pub fn gated(&self, since: Option<Instant>) -> Effects {
        if !self.has_shares() {
            return Effects::empty();
        }
        let is_behind = since.is_some() && self.pool.lock_market.is_behind(self.worker, since);
        self.pool.share.gated(self.config.size) | if is_behind { Effects::WAIT } else { Effects::empty() }
    }

    /// As in PgBouncer, a pool keeps its minimum only if its role is fixed or it has a client.
    pub fn min_size(&self) -> usize {
        let is_wanted = self.config.url.user.is_some() || self.pool.has_clients();
        if is_wanted && !self.closing { self.config.min_size } else { 0 }
    }

    /// Whether it has a backend for each client, so that nobody queues and no convoy forms.
    #[inline]
    pub fn is_ample(&self) -> bool {
        self.clients <= self.links.len()
    }

    /// Whether somebody is waiting for one of its backends to be free.
    #[inline]
    pub fn is_contended(&self) -> bool {
        self.queued > 0
            || self.paused
            || self.closing
            || !self.parking.is_empty()
            || self.pool.market.is_wanted_elsewhere(self.worker)
    }

    /// Adds what the core has counted to the statistics.
    #[inline]
    pub fn tally(&mut self, log: &mut Log) {
        for (count, amount) in [
            (Count::Queries, &mut log.queries),
            (Count::ClientParses, &mut log.client_parses),
            (Count::ServerParses, &mut log.server_parses),
            (Count::Binds, &mut log.binds),
            (Count::Questions, &mut log.questions),
            (Count::Replays, &mut log.replays),
            (Count::RefusedLocks, &mut log.refused_locks),
        ] {
            self.stats.add(count, std::mem::take(amount));
        }
    }
}

impl Engine {
    /// This worker's part of a pool, which is made if need be.
    pub(super) fn shard_of(&mut self, pool: &Arc<Pool>) -> usize {
        if let Some(&key) = self.shard_keys.get(&pool.id) {
            return key;
        }
        let key = self.shards.insert(Shard::new(Arc::clone(pool), self.index, self.now));
        self.shard_keys.insert(pool.id, key);
        self.refresh_shard(key);
        key
    }

    pub(super) fn refresh_shard(&mut self, key: usize) {
        let shard = &mut self.shards[key];
        shard.config = shard.pool.config();
        shard.terms = Arc::new(Terms::new(&self.config, &shard.config, shard.pool.upstream().profile()));
        shard.paused = self.shared.is_paused(None) || self.shared.is_paused(Some(&shard.config.database));
        shard.closing = self.shared.is_draining() || shard.pool.is_retired();
        shard.dial_failure = None;
        self.touch(key);
    }

    /// The terms for a server with this profile, which become the shard's.
    pub(super) fn terms_for(&mut self, key: usize, profile: &Arc<Profile>) -> Arc<Terms> {
        let shard = &mut self.shards[key];
        if !shard.terms.profile.as_ref().is_some_and(|known| Arc::ptr_eq(known, profile)) {
            shard.terms = Arc::new(Terms::new(&self.config, &shard.config, Some(Arc::clone(profile))));
        }
        Arc::clone(&shard.terms)
    }

    /// Has the shard dispatch at the end of this round.
    #[inline]
    pub(super) fn touch(&mut self, key: usize) {
        if !std::mem::replace(&mut self.shards[key].dirty, true) {
            self.dirty.push(key);
        }
    }

    /// Has the shard dispatch no later than then.
    pub(super) fn touch_at(&mut self, key: usize, at: Instant) {
        let due = &mut self.shards[key].due;
        if due.is_none() {
            self.timed.push(key);
        }
        *due = Some(due.map_or(at, |due| due.min(at)));
        self.clock.hurry(at);
    }

    pub(super) fn wake_timed(&mut self) {
        if !self.clock.take_hurry(self.now) {
            return;
        }
        for key in std::mem::take(&mut self.timed) {
            match self.shards.get_mut(key).and_then(|shard| shard.due.take()) {
                Some(due) if due <= self.now => self.touch(key),
                Some(due) => self.touch_at(key, due),
                None => {}
            }
        }
    }
}
