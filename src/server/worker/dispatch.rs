//! Who gets which backend: the queue is served in order, and the pool grows, or asks the other workers, if it is short.

use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use super::client::{Client, Place};
use super::conn::Token;
use super::convoy::Boarding;
use super::letters::Letter;
use super::shard::Waiter;
use crate::pool::Full;
use crate::session::Want;
use crate::sql::Effects;

/// How long a waiter counts on this worker's own backends before the other workers are asked.
const PATIENCE: Duration = Duration::from_millis(1);
/// How often other pools are asked to make room under a cap that they share.
const ROOM_INTERVAL: Duration = Duration::from_millis(10);
/// A burst opens backends this many at a time, as those that are open may well be enough.
const PARALLEL_DIALS: usize = 8;

impl Engine {
    /// Puts a client in the queue, unless it is there already.
    pub(super) fn enqueue(&mut self, key: usize, want: Option<Want>) {
        let client = &mut self.clients[key];
        let shard_key = client.shard as usize;
        if std::mem::replace(&mut client.place, Place::Queued(want)) == Place::Idle {
            client.since = self.now;
            let waiter = self.new_waiter(key);
            self.shards[shard_key].queue.push_back(waiter);
            self.shards[shard_key].queued += 1;
        }
        self.touch(shard_key);
    }

    pub(super) fn new_waiter(&mut self, key: usize) -> Waiter {
        self.clock.tickets = self.clock.tickets.wrapping_add(1);
        self.clients[key].ticket = self.clock.tickets;
        Waiter { client: key as u32, ticket: self.clock.tickets }
    }

    /// Takes a client out of the queue or the parking, if it is in either.
    pub(super) fn leave_line(&mut self, key: usize) {
        let client = &mut self.clients[key];
        let shard = &mut self.shards[client.shard as usize];
        match client.place {
            Place::Queued(_) => shard.queued -= 1,
            Place::Parked => {
                shard.parking.remove(key);
                let shard = client.shard as usize;
                self.touch(shard);
            }
            _ => return,
        }
        self.clients[key].place = Place::Idle;
    }

    /// What a client in the queue wants, unless the entry is dead.
    #[inline]
    pub(super) fn want_of(&self, waiter: Waiter) -> Option<Option<Want>> {
        match self.clients.get(waiter.client as usize).filter(|client| client.ticket == waiter.ticket)?.place {
            Place::Queued(want) => Some(want),
            _ => None,
        }
    }

    pub(super) fn dispatch(&mut self, key: usize) {
        let Some(shard) = self.shards.get_mut(key) else { return };
        shard.dirty = false;
        let mut watched = std::mem::take(&mut shard.watched);
        for link in watched.drain(..) {
            if self.links.get(link).is_some_and(|link| link.shard == key && link.is_watched) {
                self.clock.busy_with = Some(Token::Link(link as u32));
                self.attend(link);
            }
        }
        if self.shards[key].watched.is_empty() {
            self.shards[key].watched = watched;
        }
        if !self.shards[key].paused {
            while self.hand_out(key) {}
            self.clock.busy_with = None;
            self.grow(key);
        }
        self.publish_parked(key);
    }

    /// Finds the next use for a free backend, and says whether there was one.
    fn hand_out(&mut self, key: usize) -> bool {
        let first = self.first_waiter(key);
        let shard = &self.shards[key];
        if shard.free.is_empty() {
            return false;
        }
        if shard.pool.market.is_wanted_elsewhere(self.index) {
            let own =
                first.map(|(client, _)| self.clients[client].since).into_iter().chain(self.parked_need(key)).min();
            if let Some(buyer) = self.shards[key].pool.market.sell(self.index, own) {
                self.send_link(key, buyer);
                return true;
            }
        }
        if !self.shards[key].parking.is_empty() && self.unpark(key) {
            return true;
        }
        let Some((client, want)) = first else { return false };
        self.clock.busy_with = Some(Token::Client(client as u32));
        let Some(link) = self.take_free(key, client) else { return true };
        match self.form_convoy(key, link) {
            Boarding::Sent => {}
            Boarding::Later => {
                self.shards[key].free.push(link);
                return false;
            }
            Boarding::Alone => {
                self.leave_line(client);
                let since = self.clients[client].since;
                self.attach(client, link, want);
                if let Some(want) = want.filter(|want| want.runs && !self.clients[client].session.is_in_transaction()) {
                    self.admit_to_share(client, link, want.effects, since);
                }
                self.pump(client, &[]);
            }
        }
        true
    }

    /// The head of the queue. Those in front of it for whom the pool has no share left are parked.
    fn first_waiter(&mut self, key: usize) -> Option<(usize, Option<Want>)> {
        loop {
            let waiter = *self.shards[key].queue.front()?;
            match self.want_of(waiter) {
                Some(Some(want)) if self.must_park(key, waiter.client as usize, want) => {
                    self.park(waiter.client as usize, want)
                }
                Some(want) => return Some((waiter.client as usize, want)),
                None => {}
            }
            self.shards[key].queue.pop_front();
        }
    }

    /// Takes the free backend that suits a client best. `None` if that one had to be closed instead.
    pub(super) fn take_free(&mut self, key: usize, client: usize) -> Option<usize> {
        let (shard, session) = (&mut self.shards[key], &self.clients[client].session);
        let core = |link: &usize| &self.links[*link].core;
        let own =
            session.reads_sequences().then(|| shard.free.iter().rposition(|link| core(link).has_sequences_of(session)));
        let suited = || shard.free.iter().rposition(|link| core(link).suits(session));
        // With none that suits, the one that has been idle longest is the least likely to be missed.
        let link = shard.free.remove(own.flatten().or_else(suited).unwrap_or(0));
        if self.links[link].epoch != shard.pool.upstream().epoch() {
            self.close_link(link, "outdated");
            return None;
        }
        let Client { session, place, .. } = &self.clients[client];
        let effects = if let Place::Queued(Some(want)) = place { want.effects } else { Effects::empty() };
        if self.links[link].core.refuses_buffers(session, effects) {
            self.close_link(link, "its next client sets temp_buffers");
            return None;
        }
        Some(link)
    }

    /// Gets more backends for the clients that are still waiting.
    fn grow(&mut self, key: usize) {
        let oldest = self.first_waiter(key).map(|(client, _)| self.clients[client].since);
        let parked = self.parked_need(key);
        let shard = &mut self.shards[key];
        let pool = &shard.pool;
        let waiting = shard.queued + usize::from(parked.is_some());
        let Some(since) = oldest.or(parked).filter(|_| waiting > shard.dialling && shard.free.is_empty()) else {
            if std::mem::take(&mut shard.demands) {
                pool.market.withdraw(self.index);
            }
            return;
        };
        let with_reserve = shard.config.reserve_size > 0 && self.now >= since + shard.config.reserve_timeout;
        let mut full = None;
        if pool.backend_count() < shard.config.size || with_reserve {
            let most = if shard.dial_failure.is_some() { 1 } else { PARALLEL_DIALS };
            for _ in shard.dialling..waiting.min(most) {
                full = self.dial(key, with_reserve).err();
                if full.is_some() {
                    break;
                }
            }
        }

        let shard = &mut self.shards[key];
        let is_capped = matches!(full, Some(Full::Database | Full::User));
        if waiting <= shard.dialling || (self.shared.worker_count() == 1 && !is_capped) {
            return;
        }
        let from = shard.asked_until.max(if shard.links.is_empty() { since } else { since + PATIENCE });
        if self.now < from {
            return self.touch_at(key, from);
        }
        // A long wait is asked about less often.
        let interval = if is_capped { ROOM_INTERVAL } else { ((self.now - since) / 8).clamp(PATIENCE, 20 * PATIENCE) };
        shard.asked_until = self.now + interval;
        shard.demands = true;
        shard.pool.market.demand(self.index, (waiting - shard.dialling).min(1 + shard.config.size / 4), since);
        let pool = Arc::clone(&shard.pool);
        match full.filter(|_| is_capped) {
            Some(full) => self.shared.post_to_all(|| Letter::MakeRoom(Arc::clone(&pool), full)),
            None => self.post_to_others(|| Letter::Attend(Arc::clone(&pool))),
        }
        self.touch_at(key, self.now + interval);
    }
}
