//! Lock waiters and listeners past their share of the pool wait here, with no backend.
//!
//! A parked lock waiter goes on when the share has room, or when a probe shows that its key is free. The probe borrows
//! a backend for one try-lock, and answers for all who wait for the same key. A waiter whose key cannot be told is let
//! past the share on trial, one at a time, unless the same request is known to be blocked.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Engine;
use super::client::Place;
use super::letters::Letter;
use super::shard::Shard;
use crate::pool::{Listed, Request};
use crate::session::{LockKey, Pins, Want};
use crate::sql::Effects;
use crate::wire::{Sink, frames, frontend};

/// The first probe waits this long, as the share often has room again by then. Later ones thin out to the second.
const PROBE_INTERVAL: (Duration, Duration) = (Duration::from_millis(3), Duration::from_millis(200));

const TRIAL_AFTER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Parking {
    /// Oldest first.
    waiters: VecDeque<Parked>,
    /// The effects of all who have waited since it was last empty.
    effects: Effects,
    next_probe: Option<Instant>,
    pub is_probing: bool,
    /// When the oldest lock waiter came, as the other workers were last told.
    published: Option<Instant>,
}

#[derive(Clone, Copy)]
pub struct Parked {
    pub client: usize,
    pub want: Want,
    pub key: Option<LockKey>,
    /// The same for those who wait for the same key.
    group: u64,
    since: Instant,
    can_probe: bool,
    /// When it is next probed for, or considered for a trial. A listener has neither.
    probe_at: Option<Instant>,
}

/// What a parked client gets a backend for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Share,
    Probe,
    Trial,
}

/// A statement that may wait for a lock in Postgres.
pub struct Wait {
    pub _listed: Listed,
    /// When its client asked, if it is a plain call that has also waited in pgpin.
    pub since: Option<Instant>,
}

#[derive(Clone, Copy)]
pub enum Probe {
    Sent,
    Answered(Option<bool>),
}

impl Parked {
    /// Whether nothing would come of running its client's last requests now that the client has gone.
    pub fn is_moot(&self, unread: &[u8]) -> bool {
        let mut requests = frames(unread).filter(|(tag, _)| matches!(*tag, frontend::QUERY | frontend::EXECUTE));
        (self.want.plain || (self.want.lone && self.probe_at.is_none())) && requests.nth(1).is_none()
    }
}

impl Parking {
    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Parked> {
        self.waiters.iter()
    }

    pub fn remove(&mut self, client: usize) {
        if let Some(at) = self.waiters.iter().position(|parked| parked.client == client) {
            self.waiters.remove(at);
        }
        if self.is_empty() {
            (self.effects, self.next_probe) = (Effects::empty(), None);
        }
    }

    pub fn oldest_lock_waiter(&self) -> Option<Instant> {
        self.waiters.iter().find(|parked| parked.probe_at.is_some()).map(|parked| parked.since)
    }

    /// The first for whom the share has room.
    fn first_admitted(&self, gated: Effects) -> Option<&Parked> {
        let kinds = self.effects & (Effects::WAIT | Effects::LISTEN);
        self.waiters.iter().take_while(|_| !gated.contains(kinds)).find(|parked| !parked.want.effects.intersects(gated))
    }

    fn first_to_probe(&mut self, now: Instant) -> Option<&Parked> {
        if self.is_probing || self.next_probe.is_none_or(|at| now < at) {
            return None;
        }
        let earliest =
            self.waiters.iter().filter(|parked| parked.probe_at.is_some()).min_by_key(|parked| parked.probe_at);
        self.next_probe = earliest.and_then(|parked| parked.probe_at);
        earliest.filter(|parked| parked.probe_at.is_some_and(|at| at <= now))
    }

    /// Puts off the next probe of a group, by more the longer it has waited.
    fn put_off(&mut self, group: u64, now: Instant) {
        let mut members =
            self.waiters.iter_mut().filter(|parked| parked.group == group && parked.probe_at.is_some()).peekable();
        let waited = members.peek().map_or(Duration::ZERO, |oldest| now - oldest.since);
        let at = now + (waited / 4).clamp(PROBE_INTERVAL.0, PROBE_INTERVAL.1);
        members.for_each(|parked| parked.probe_at = Some(at));
    }
}

impl Engine {
    #[inline]
    pub(super) fn must_park(&self, shard: usize, client: usize, want: Want) -> bool {
        want.effects.intersects(Effects::WAIT | Effects::LISTEN)
            && want.runs
            && want.effects.intersects(self.shards[shard].gated(Some(self.clients[client].since)))
            && !self.clients[client].session.is_in_transaction()
    }

    pub(super) fn park(&mut self, key: usize, want: Want) {
        self.leave_line(key);
        let client = &mut self.clients[key];
        client.place = Place::Parked;
        let shard = &mut self.shards[client.shard as usize];
        let (lock, group) =
            client.session.awaited_key(client.unread.bytes(), &shard.env(&shard.terms, self.now, &mut self.log));
        let parking = &mut shard.parking;
        let (can_probe, probe_at) = match parking.waiters.iter().find(|parked| parked.group == group) {
            Some(same) => (same.can_probe, same.probe_at),
            None => (true, (!want.effects.contains(Effects::LISTEN)).then(|| self.now + PROBE_INTERVAL.0)),
        };
        let at = parking.waiters.partition_point(|parked| parked.since <= client.since);
        parking
            .waiters
            .insert(at, Parked { client: key, want, key: lock, group, since: client.since, can_probe, probe_at });
        parking.effects |= want.effects;
        parking.next_probe = parking.next_probe.into_iter().chain(probe_at).min();
    }

    /// Since when the first parked client that could use a backend now has waited.
    pub(super) fn parked_need(&mut self, key: usize) -> Option<Instant> {
        if self.shards[key].parking.is_empty() {
            return None;
        }
        let need = self.next_parked(key).map(|(parked, _)| parked.since);
        if let Some(at) = self.shards[key].parking.next_probe.filter(|&at| at > self.now) {
            self.touch_at(key, at);
        }
        need
    }

    /// Lock waiters take their turns across workers: each worker says how long its oldest has waited.
    pub(super) fn publish_parked(&mut self, key: usize) {
        let shard = &mut self.shards[key];
        let oldest = shard.parking.oldest_lock_waiter();
        if self.shared.worker_count() == 1 || std::mem::replace(&mut shard.parking.published, oldest) == oldest {
            return;
        }
        match oldest {
            Some(since) => shard.pool.lock_market.demand(self.index, 1, since),
            None => shard.pool.lock_market.withdraw(self.index),
        }
        self.offer_share(key);
    }

    /// Wakes the other workers if the share has room and they have lock waiters.
    pub(super) fn offer_share(&self, key: usize) {
        let Shard { pool, config, .. } = &self.shards[key];
        if pool.lock_market.is_wanted_elsewhere(self.index) && !pool.share.gated(config.size).contains(Effects::WAIT) {
            self.post_to_others(|| Letter::Attend(Arc::clone(pool)));
        }
    }

    fn next_parked(&mut self, key: usize) -> Option<(Parked, Turn)> {
        let shard = &self.shards[key];
        if let Some(parked) = shard.parking.first_admitted(shard.gated(shard.parking.oldest_lock_waiter())) {
            return Some((*parked, Turn::Share));
        }
        loop {
            let parked = *self.shards[key].parking.first_to_probe(self.now)?;
            if self.may_go_past_share(key, &parked) {
                return Some((parked, if parked.can_probe { Turn::Probe } else { Turn::Trial }));
            }
            self.shards[key].parking.put_off(parked.group, self.now);
        }
    }

    fn may_go_past_share(&self, key: usize, parked: &Parked) -> bool {
        let shard = &self.shards[key];
        let links = || shard.links.iter().map(|&link| &*self.links[link]);
        let share = &shard.pool.share;
        let extras = share.count(|request| request.is_extra);
        if parked.can_probe {
            // The probe keeps the lock for a plain call. Any other can still lose the race for it, and block.
            return parked.want.plain || extras < 2;
        }
        // A holder may need the last backend before it lets go.
        let is_harmless = || share.waiting() == 0 && links().all(|link| !link.core.likely_pins().contains(Pins::LOCK));
        let has_room = share.holding() + 1 < shard.config.size || is_harmless();
        extras == 0
            && has_room
            && share.count(|request| request.group == parked.group) == 0
            && self.now >= parked.since + TRIAL_AFTER
    }

    /// Gives a free backend to a parked client if it is one's turn, and says whether it was.
    pub(super) fn unpark(&mut self, key: usize) -> bool {
        let Some((Parked { client: client_key, group, since, want, .. }, turn)) = self.next_parked(key) else {
            return false;
        };
        let Some(link_key) = self.take_free(key, client_key) else { return true };
        if turn == Turn::Share && !self.claim_share(link_key, want.effects, group) {
            // Another worker was quicker.
            self.shards[key].free.push(link_key);
            return false;
        }
        self.leave_line(client_key);
        self.attach(client_key, link_key, None);
        let (client, link, shard) = (&mut self.clients[client_key], &mut *self.links[link_key], &mut self.shards[key]);
        shard.parking.put_off(group, self.now);
        let _listed = shard.pool.share.list(Request { group, is_extra: turn != Turn::Share });
        link.tenancy.wait = Some(Wait { _listed, since: want.plain.then_some(since) });
        if turn != Turn::Probe {
            link.core.clear();
            self.pump(client_key, &[]);
            return true;
        }
        client.since = since;
        let env = &mut shard.env(&link.terms, self.now, &mut self.log);
        let is_sent = link.core.probe(&mut client.session, client.unread.bytes(), link.conn.buffer(), env) == Ok(true);
        link.flush(self.now);
        link.tenancy.probe = Some(Probe::Sent);
        shard.parking.is_probing = true;
        if !is_sent {
            self.end_probe(client_key, link_key, None);
        }
        true
    }

    pub(super) fn end_probe(&mut self, key: usize, link_key: usize, is_free: Option<bool>) {
        let (client, link) = (&mut self.clients[key], &mut *self.links[link_key]);
        let shard_key = link.shard;
        let shard = &mut self.shards[shard_key];
        (link.tenancy.probe, shard.parking.is_probing) = (None, false);
        if is_free == Some(true) {
            client.since = self.now;
            link.core.clear();
            self.touch(shard_key);
            return self.pump(key, &[]);
        }
        let env = shard.env(&link.terms, self.now, &mut self.log);
        let want = client.session.want(client.unread.bytes(), &env).unwrap_or_default();
        let (_, group) = client.session.awaited_key(client.unread.bytes(), &env);
        let refusal = link.core.vacate();
        client.place = Place::Idle;
        self.end_tenancy(link_key);
        self.free_link(link_key);
        self.park(key, want);
        let parking = &mut self.shards[shard_key].parking;
        parking.put_off(group, self.now);
        if is_free.is_none() {
            parking
                .waiters
                .iter_mut()
                .filter(|parked| parked.group == group)
                .for_each(|parked| parked.can_probe = false);
        }
        if let Some(error) = refusal {
            self.refuse(key, error);
        }
    }
}
