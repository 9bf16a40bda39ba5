//! Lock waiters and listeners past their share of the pool wait here, with no backend.
//!
//! A parked lock waiter goes on when the share has room, or when a probe shows that its key is free. The probe borrows
//! a backend for one try-lock, and answers for all who wait for the same key.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Engine;
use super::client::Place;
use crate::session::{LockKey, Want};
use crate::sql::Effects;
use crate::wire::Sink;

/// The first probe waits this long, as the share often has room again by then. Later ones thin out to the second.
const PROBE_INTERVAL: (Duration, Duration) = (Duration::from_millis(3), Duration::from_millis(200));

#[derive(Default)]
pub struct Parking {
    /// Oldest first.
    waiters: VecDeque<Parked>,
    /// The effects of all who have waited since it was last empty.
    effects: Effects,
    next_probe: Option<Instant>,
    pub is_probing: bool,
}

pub struct Parked {
    pub client: usize,
    pub want: Want,
    pub key: Option<LockKey>,
    /// The same for those who wait for the same key.
    group: u64,
    since: Instant,
    /// `None` if its key cannot be probed.
    probe_at: Option<Instant>,
}

#[derive(Clone, Copy)]
pub enum Probe {
    Sent,
    Answered(Option<bool>),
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
            && want.effects.intersects(self.shards[shard].gated())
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
        let can_probe = !want.effects.contains(Effects::LISTEN);
        let probe_at = match parking.waiters.iter().find(|parked| parked.group == group) {
            Some(same) => same.probe_at,
            None => can_probe.then(|| self.now + PROBE_INTERVAL.0),
        };
        let at = parking.waiters.partition_point(|parked| parked.since <= client.since);
        parking.waiters.insert(at, Parked { client: key, want, key: lock, group, since: client.since, probe_at });
        parking.effects |= want.effects;
        parking.next_probe = parking.next_probe.into_iter().chain(probe_at).min();
    }

    /// Since when the first parked client that could use a backend now has waited.
    pub(super) fn parked_need(&mut self, key: usize) -> Option<Instant> {
        let shard = &mut self.shards[key];
        if shard.parking.is_empty() {
            return None;
        }
        let need = self.next_parked(key).map(|(client, ..)| self.clients[client].since);
        if let Some(at) = self.shards[key].parking.next_probe.filter(|&at| at > self.now) {
            self.touch_at(key, at);
        }
        need
    }

    /// The parked client whose turn it is, its group, and whether the turn is for a probe.
    fn next_parked(&mut self, key: usize) -> Option<(usize, u64, bool)> {
        let shard = &mut self.shards[key];
        if let Some(parked) = shard.parking.first_admitted(shard.gated()) {
            return Some((parked.client, parked.group, false));
        }
        let may_probe = shard.pool.share.admits_probe(shard.config.size);
        let parked = may_probe.then(|| shard.parking.first_to_probe(self.now))??;
        Some((parked.client, parked.group, true))
    }

    /// Gives a free backend to a parked client if it is one's turn, and says whether it was.
    pub(super) fn unpark(&mut self, key: usize) -> bool {
        let Some((client_key, group, is_probe)) = self.next_parked(key) else { return false };
        let Some(link_key) = self.take_free(key, client_key) else { return true };
        let since = self.clients[client_key].since;
        self.leave_line(client_key);
        self.attach(client_key, link_key, None);
        let (client, link, shard) = (&mut self.clients[client_key], &mut *self.links[link_key], &mut self.shards[key]);
        shard.parking.put_off(group, self.now);
        if !is_probe {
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
        match is_free {
            Some(_) => parking.put_off(group, self.now),
            None => parking
                .waiters
                .iter_mut()
                .filter(|parked| parked.group == group)
                .for_each(|parked| parked.probe_at = None),
        }
        if let Some(error) = refusal {
            self.refuse(key, error);
        }
    }
}
