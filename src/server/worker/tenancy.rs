//! A backend's time with one client: handing it over, and taking it back as soon as the client holds nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Engine;
use super::census::Counting;
use super::client::{Input, Phase, Place};
use super::link::Role;
use super::parking::{Probe, Wait};
use crate::config::PoolMode;
use crate::pool::{Claim, Request};
use crate::server::Count;
use crate::server::pools::{SESSION_DEFAULTS, session_default};
use crate::session::{Pins, Standing, Want};
use crate::sql::Effects;
use crate::wire::Sink;

/// How long a `BEGIN` that was answered early waits on its backend for the next statement.
const BEGIN_WAIT: Duration = Duration::from_millis(2);
/// How long a client in session mode keeps the backend that it logged in with, before its first statement.
const LOGIN_LINGER: Duration = Duration::from_secs(1);
/// How often a wait for the catalog is checked.
const LOOK_POLL: Duration = Duration::from_millis(1);
/// How long a statement waits for it.
const LOOK_LIMIT: Duration = Duration::from_secs(3);
/// While others wait, a client that keeps its backend busy without a break is made to pause this often.
const SLICE: Duration = Duration::from_millis(20);

/// What the engine knows of a backend's present client, beside what the core does.
#[derive(Default)]
pub struct Tenancy {
    pub since: Option<Instant>,
    /// When the backend last owed nothing.
    pub rested_at: Option<Instant>,
    pub transaction_since: Option<Instant>,
    pub has_answered: bool,
    /// All that it has been seen to hold.
    pub pins: Pins,
    /// The shape of its first request, if that could ride, and how long the answer has been.
    pub shape: Option<u32>,
    pub answer_len: usize,
    /// The catalog's ticket for the statements that it has yet to judge.
    pub look: Option<(u64, Instant)>,
    /// The next statement waits for that look.
    pub awaits_look: bool,
    pub probe: Option<Probe>,
    pub counting: Counting,
    pub extra_riders: usize,
    pub wait: Option<Wait>,
    /// The end of the first linger for which others had to wait.
    pub kept_until: Option<Instant>,
    /// The effects for which a place in the share has been taken, until their statement is sent.
    pub claimed: Option<Effects>,
    /// The next statement is for the pool of `session_url`.
    pub to_session_url: bool,
}

impl Engine {
    /// Gives a free backend to a client that has left the line.
    pub(super) fn attach(&mut self, key: usize, link_key: usize, want: Option<Want>) {
        self.note_assignment(key, link_key);
        let (client, link) = (&mut self.clients[key], &mut *self.links[link_key]);
        client.place = Place::Attached(link_key as u32);
        link.role = Role::Serving(key);
        link.core.foresee(want.unwrap_or_default().effects, &self.shards[link.shard].view.catalog);
        let shape = want.and_then(|want| want.ride).map(|ride| ride.shape);
        (link.tenancy.since, link.tenancy.rested_at, link.tenancy.shape) = (Some(self.now), Some(self.now), shape);
        if client.phase == Phase::LoggingIn {
            client.badge.pid = link.identity.pid;
            client.welcome();
            link.core.reserve(self.now + LOGIN_LINGER);
        }
    }

    pub(super) fn note_assignment(&mut self, key: usize, link_key: usize) {
        let (client, link) = (&mut self.clients[key], &mut *self.links[link_key]);
        let waited = self.now.saturating_duration_since(std::mem::replace(&mut client.since, self.now));
        let stats = &mut self.shards[link.shard].stats;
        stats.add(Count::Assignments, 1);
        stats.add_time(Count::WaitMicros, waited);
        stats.queue_wait.record(waited);
        client.used[0] |= link.audit_bit();
        link.has_served = true;
    }

    /// Gives a client the timeouts of the present config.
    pub(super) fn update_timeouts(&mut self, key: usize) {
        let Some(client) = self.clients.get_mut(key) else { return };
        let Some(route) = self.config.route(&client.seat.pool.config().database, client.badge.user()) else { return };
        let old = std::mem::replace(&mut client.seat.timeouts, client.seat.pool.share_timeouts(route.timeouts));
        client.old_timeouts.get_or_insert(old);
        if client.link().is_none() {
            self.update_defaults(key);
        }
    }

    /// The timeouts that are settings can change only while the client has no backend.
    fn update_defaults(&mut self, key: usize) {
        let client = &mut self.clients[key];
        let Some(old_timeouts) = client.old_timeouts.take() else { return };
        for (timeout, name) in SESSION_DEFAULTS {
            let [old, new] = [&old_timeouts, &client.seat.timeouts].map(|timeouts| session_default(timeouts, timeout));
            if old != new {
                client.session.change_default(
                    name,
                    old.as_ref().map(String::as_bytes),
                    new.as_ref().map(String::as_bytes),
                );
            }
        }
    }

    /// Takes the next step after a backend has answered, or has become able to take more.
    pub(super) fn proceed(&mut self, key: usize) {
        let link = &mut *self.links[key];
        let client = match link.role {
            Role::Free => return,
            Role::Cleaning(_) => return self.clean(key),
            Role::Convoy(_) => return self.end_convoy_if_over(key),
            Role::Serving(client) => client,
        };
        if link.core.is_drained() {
            link.tenancy.rested_at = Some(self.now);
            if let Some(Probe::Answered(is_free)) = link.tenancy.probe {
                return self.end_probe(client, key, is_free);
            }
        }
        let has_input = !self.clients[client].unread.is_empty();
        if self.clients[client].phase == Phase::Running && !link.core.is_running() {
            self.clients[client].turn(Phase::Idle, self.now);
        }
        // A request that had to wait for the backend's answer goes on here. A new one takes its turn with the others.
        let is_under_way = !link.tenancy.has_answered || !link.core.is_between_batches();
        if !(has_input && is_under_way) {
            self.settle(key);
        }
        if has_input && self.clients.get(client).is_some_and(|client| client.place == Place::Attached(key as u32)) {
            self.pump(client, &[]);
        }
    }

    /// Frees a backend whose client holds nothing, or starts to find out if anybody else wants it.
    pub(super) fn settle(&mut self, key: usize) {
        self.update_claim(key);
        let link = &*self.links[key];
        let Role::Serving(client) = link.role else { return };
        let shard = &self.shards[link.shard];
        match link.core.standing(self.now) {
            _ if self.clients[client].session.has_begun() => self.watch(key),
            Standing::Busy | Standing::Pinned => {}
            Standing::Free if shard.config.mode != PoolMode::Session => self.reclaim(key),
            _ if shard.is_contended() || link.terms.rules.ask_always || link.tenancy.look.is_some() => {
                self.reclaim(key)
            }
            _ => self.watch(key),
        }
    }

    /// Takes the next step towards getting a backend back from its client.
    pub(super) fn reclaim(&mut self, key: usize) {
        let link = &mut *self.links[key];
        let Role::Serving(client_key) = link.role else { return };
        let client = &mut self.clients[client_key];
        if link.cancelling || link.tenancy.awaits_look || link.tenancy.probe.is_some() || client.session.has_begun() {
            return;
        }
        let shard_key = link.shard;
        let shard = &mut self.shards[shard_key];
        match link.core.standing(self.now) {
            Standing::Busy | Standing::Pinned => {}
            Standing::Lingering(until) => {
                self.watch(key);
                self.touch_at(shard_key, until);
            }
            Standing::Unresolved => {
                if !self.has_looked(key) {
                    return;
                }
                let (link, shard) = (&mut *self.links[key], &mut self.shards[shard_key]);
                shard.look_at_catalog(self.now);
                link.core.resolve(&self.clients[client_key].session, &shard.env(&link.terms, self.now, &mut self.log));
                self.reclaim(key);
                if self.clients.get(client_key).is_some_and(|client| client.place == Place::Attached(key as u32)) {
                    self.pump(client_key, &[]);
                }
            }
            Standing::Doubtful if link.awaits_census() => {
                self.join_census(key, !self.clients[client_key].unread.is_empty())
            }
            Standing::Doubtful => self.ask(key),
            Standing::Free => {
                if link.core.lingers_for_sequences() && shard.queued > 0 {
                    client.session.shorten_linger();
                }
                self.release(client_key, key);
            }
        }
    }

    pub(super) fn ask(&mut self, key: usize) {
        let link = &mut *self.links[key];
        let Role::Serving(client) = link.role else { return };
        let shard = &mut self.shards[link.shard];
        let env = &mut shard.env(&link.terms, self.now, &mut self.log);
        link.core.ask(&self.clients[client].session, link.conn.buffer(), env);
        shard.tally(&mut self.log);
        link.flush(self.now);
    }

    pub(super) fn release(&mut self, key: usize, link_key: usize) {
        let (client, link) = (&mut self.clients[key], &mut *self.links[link_key]);
        let (refusal, to_session_url) = (link.core.vacate(), link.tenancy.to_session_url);
        client.place = Place::Idle;
        client.idle_micros += self.now.saturating_duration_since(client.since).as_micros() as u64;
        self.end_tenancy(link_key);
        self.free_link(link_key);
        self.after_detach(key, refusal, to_session_url);
    }

    /// A client has lost its backend, and held nothing on it.
    pub(super) fn after_detach(&mut self, key: usize, refusal: Option<crate::wire::PgError>, to_session_url: bool) {
        self.update_defaults(key);
        let client = &self.clients[key];
        let is_away = self.shards[client.shard as usize].pool.is_session_route();
        if to_session_url {
            self.route_to_session_url(key);
        } else if is_away && !client.session.has_own_settings() && !client.session.has_untracked_settings() {
            self.move_client(key, &Arc::clone(&client.seat.pool));
        }
        match refusal {
            Some(error) => self.refuse(key, error),
            None if self.end_if_closing(key) => {}
            None if !self.clients[key].unread.is_empty() => self.pump(key, &[]),
            None if self.clients[key].input == Input::Ahead => self.clients[key].input = Input::Needed,
            None => {}
        }
    }

    /// Counts the pins of a tenancy that is over.
    pub(super) fn end_tenancy(&mut self, key: usize) {
        let link = &mut *self.links[key];
        let shard = &mut self.shards[link.shard];
        let tenancy = std::mem::take(&mut link.tenancy);
        shard.extra_riders -= tenancy.extra_riders;
        if tenancy.probe.is_some() {
            shard.parking.is_probing = false;
        }
        if let Some(since) = tenancy.since.filter(|_| !tenancy.pins.is_empty()) {
            shard.stats.pin_duration.record(self.now - since);
            tenancy.pins.indices().for_each(|index| shard.stats.pins[index] += 1);
        }
    }

    /// Whether a client that has had its turn on a backend would keep others waiting with a new request.
    #[inline]
    pub(super) fn is_overstaying(&self, link_key: usize) -> bool {
        let link = &*self.links[link_key];
        link.tenancy.has_answered
            && link.core.is_between_batches()
            && link.core.standing(self.now) != Standing::Pinned
            && self.shards[link.shard].is_contended()
    }

    /// Holds back such a request if its client can do without the backend, and says whether it did.
    pub(super) fn give_way(&mut self, key: usize, link_key: usize) -> bool {
        let (client, link) = (&mut self.clients[key], &mut *self.links[link_key]);
        let has_had_slice = |since: Option<Instant>| since.is_some_and(|since| self.now >= since + SLICE);
        match link.core.standing(self.now) {
            Standing::Busy => return has_had_slice(link.tenancy.rested_at) && !link.core.is_in_transaction(),
            Standing::Doubtful if !link.core.may_have_unlocked() && !has_had_slice(link.tenancy.since) => return false,
            Standing::Unresolved | Standing::Doubtful => {}
            Standing::Lingering(until) if link.core.lingers_for_sequences() => {
                // It stays unless the request starts new work, after which `lastval` would be that work's.
                let shard = &self.shards[link.shard];
                let want = client.session.want(client.unread.bytes(), &shard.env(&link.terms, self.now, &mut self.log));
                let Want { effects, lone, .. } = want.unwrap_or_default();
                // Requests that do not show it, such as the later ones of a batch, could renew the linger for ever.
                let was_renewed = self.now >= *link.tenancy.kept_until.get_or_insert(until);
                let is_new_work = (was_renewed || effects.intersects(Effects::NEXTVAL | Effects::OPENS))
                    && !(lone && effects.contains(Effects::LASTVAL));
                if !is_new_work || (client.session.reads_sequences() && !has_had_slice(link.tenancy.since)) {
                    return false;
                }
                link.core.stop_lingering();
            }
            _ => return false,
        }
        self.reclaim(link_key);
        true
    }

    /// Whether the catalog has been looked at since a backend's statements ran. If not, that is seen to.
    pub(super) fn has_looked(&mut self, key: usize) -> bool {
        let link = &mut *self.links[key];
        let shard_key = link.shard;
        let watch = self.shards[shard_key].pool.upstream().catalog();
        let (ticket, since) = *link.tenancy.look.get_or_insert_with(|| (watch.request_look(), self.now));
        // With no look, a statement can be let run, but a backend that may have a custom setting cannot be let go.
        if watch.has_confirmed(ticket) || (link.tenancy.awaits_look && self.now >= since + LOOK_LIMIT) {
            link.tenancy.look = None;
            return true;
        }
        self.watch(key);
        self.touch_at(shard_key, self.now + ((self.now - since) / 8).clamp(LOOK_POLL, LOOK_LIMIT));
        false
    }

    /// Puts a backend on its shard's list of those that may need attention when no byte moves.
    pub(super) fn watch(&mut self, key: usize) {
        let link = &mut *self.links[key];
        let shard_key = link.shard;
        if !std::mem::replace(&mut link.is_watched, true) {
            self.shards[shard_key].watched.push(key);
        }
        if let Role::Serving(client) = link.role
            && self.clients[client].session.has_begun()
        {
            let due = link.tenancy.since.unwrap_or(self.now) + BEGIN_WAIT;
            self.touch_at(shard_key, due);
        }
    }

    /// Looks after a backend from that list. It puts itself back if need be.
    pub(super) fn attend(&mut self, key: usize) {
        let link = &mut *self.links[key];
        link.is_watched = false;
        let client_key = match link.role {
            Role::Free => return,
            Role::Cleaning(_) => return self.clean(key),
            Role::Convoy(_) => return self.check_convoy(key),
            Role::Serving(client) => client,
        };
        if link.tenancy.awaits_look {
            if self.has_looked(key) {
                self.links[key].tenancy.awaits_look = false;
                self.links[key].core.clear();
                self.pump(client_key, &[]);
            }
            return;
        }
        let (client, shard) = (&mut self.clients[client_key], &mut self.shards[link.shard]);
        if client.session.has_begun() && link.tenancy.since.is_none_or(|since| self.now >= since + BEGIN_WAIT) {
            link.core.begin(
                &mut client.session,
                link.conn.buffer(),
                &mut shard.env(&link.terms, self.now, &mut self.log),
            );
            shard.tally(&mut self.log);
            link.tenancy.transaction_since = link.tenancy.since;
            link.flush(self.now);
        }
        self.proceed(key);
    }

    /// Lets a client's next statement through the gate, if it needs a place in the share and gets one.
    pub(super) fn admit_to_share(&mut self, key: usize, link_key: usize, effects: Effects, since: Instant) -> bool {
        let (client, link) = (&mut self.clients[key], &*self.links[link_key]);
        let shard = &self.shards[link.shard];
        if !effects.intersects(Effects::WAIT | Effects::LISTEN) || !shard.has_shares() {
            return false;
        }
        let is_overtaking =
            effects.contains(Effects::WAIT) && shard.pool.lock_market.is_behind(self.index, Some(since));
        let env = shard.env(&link.terms, self.now, &mut self.log);
        let (_, group) = client.session.awaited_key(client.unread.bytes(), &env);
        !is_overtaking && self.claim_share(link_key, effects, group)
    }

    pub(super) fn claim_share(&mut self, key: usize, effects: Effects, group: u64) -> bool {
        let link = &mut *self.links[key];
        let shard = &self.shards[link.shard];
        if shard.has_shares() && !shard.pool.share.try_claim(&mut link.claim, effects, shard.config.size) {
            return false;
        }
        link.core.clear();
        link.tenancy.claimed = Some(effects);
        link.tenancy.wait =
            Some(Wait { _listed: shard.pool.share.list(Request { group, is_extra: false }), since: None });
        true
    }

    /// Tells the pool what a backend counts as, for the share that lock waiters and listeners may take.
    #[inline]
    pub(super) fn update_claim(&mut self, key: usize) {
        let link = &mut *self.links[key];
        let pins = link.core.likely_pins() - Pins::TRANSACTION - Pins::SETTING;
        let claimed = link.tenancy.claimed.filter(|_| link.core.is_cleared()).unwrap_or_default();
        let waits = (link.core.effects_in_flight() | claimed).contains(Effects::WAIT);
        let listens = pins.contains(Pins::LISTEN) || claimed.contains(Effects::LISTEN);
        let claim = Claim { waits, listens, holds: waits || listens || !pins.is_empty() };
        if claim != link.claim {
            let shard_key = link.shard;
            self.shards[shard_key].pool.share.update(&mut link.claim, claim);
            if !self.shards[shard_key].parking.is_empty() {
                self.touch(shard_key);
            }
            self.offer_share(shard_key);
        }
    }
}
