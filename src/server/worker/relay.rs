//! Bytes from a client to its backend, and back, with backpressure both ways.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::census::Counting;
use super::client::{Input, Parting, Phase, Place};
use super::conn::Read;
use super::link::{Loss, Role};
use super::{Engine, errors, fail_on_request};
use crate::config::PoolMode;
use crate::server::Count;
use crate::session::{Event, Heard, Listener, Offer, Served, Stop};
use crate::wire::{PgError, Sink};

/// How many reads one socket gets before the others have their turn.
const READS_PER_TURN: usize = 8;
/// How far ahead of what can be sent a client's socket is read.
const READ_AHEAD: usize = 128 << 10;
/// A pool that has freed a backend this recently is expected to free another soon.
const MOVING: Duration = Duration::from_millis(50);

impl Engine {
    pub(super) fn on_client(&mut self, key: usize) {
        let Some(client) = self.clients.get_mut(key) else { return };
        if client.conn.is_blocked() {
            client.conn.flush();
            match client.link() {
                _ if client.conn.is_blocked() => {}
                Some(link) => self.links[link].resume_reading(),
                None => self.pump(key, &[]),
            }
        }
        let mut scratch = std::mem::take(&mut self.scratch);
        for turn in (0..READS_PER_TURN).rev() {
            let Some(client) = self.clients.get_mut(key).filter(|client| client.input != Input::Ended) else { break };
            let is_far_ahead = client.input != Input::Needed && client.unread.bytes().len() >= READ_AHEAD;
            if is_far_ahead && !client.conn.stream.peer_has_closed() {
                client.input = Input::Paused;
                break;
            }
            match client.conn.read(&mut scratch) {
                Read::Pending => break,
                Read::Closed(reason) => self.lose_client(key, reason),
                Read::Bytes(len) => {
                    if turn == 0 {
                        client.conn.wake();
                    }
                    self.shards[client.shard as usize].stats.add(Count::BytesFromClients, len as u64);
                    self.pump(key, &scratch[..len]);
                    fail_on_request(&scratch[..len], b"pgpin_fail_here");
                }
            }
        }
        self.scratch = scratch;
    }

    /// Deals with as much as it can of what a client has sent, `fresh` being the latest.
    pub(super) fn pump(&mut self, key: usize, fresh: &[u8]) {
        let client = &mut self.clients[key];
        if client.input == Input::Paused {
            client.conn.wake();
        }
        if client.input != Input::Ended {
            client.input = Input::Ahead;
        }
        match client.place {
            Place::Attached(link) => self.submit(key, link as usize, fresh),
            Place::Idle | Place::Queued(None) if client.phase != Phase::LoggingIn && !client.conn.is_blocked() => {
                self.serve(key, fresh);
            }
            _ => client.unread.push(fresh),
        }
    }

    /// For a client with no backend.
    fn serve(&mut self, key: usize, fresh: &[u8]) {
        let client = &mut self.clients[key];
        let shard = &mut self.shards[client.shard as usize];
        shard.look_at_catalog(self.now);
        let is_moving = !shard.free.is_empty() || self.now < shard.last_release + MOVING;
        let is_plain = shard.config.mode == PoolMode::Transaction && !shard.terms.rules.pooled;
        let can_grow = shard.pool.backend_count() < shard.config.size && shard.dial_failure.is_none() && !shard.demands;
        let starved = shard.free.is_empty() && !can_grow;
        let is_up = shard.pool.backend_count() > shard.dialling && !shard.paused;
        let offer = Offer { early_begin: is_moving && is_plain && !shard.paused, starved, is_up };
        let env = &mut shard.env(&shard.terms, self.now, &mut self.log);
        let (consumed, served) =
            client.unread.offer(fresh, |input| counted(client.session.serve(input, client.conn.buffer(), offer, env)));
        client.conn.flush();
        shard.tally(&mut self.log);
        if consumed > 0 && client.place == Place::Idle {
            client.since = self.now;
        }
        match served {
            Err(error) => self.end_client(key, error),
            Ok(Served::Terminate) => self.remove_client(key, Parting::Goodbye),
            Ok(Served::Wants(want)) => self.enqueue(key, Some(want)),
            Ok(Served::All) if client.input == Input::Ended => self.remove_client(key, Parting::Goodbye),
            Ok(Served::All) => {
                client.input = Input::Needed;
                if client.session.has_begun() && consumed > 0 {
                    self.enqueue(key, None);
                }
            }
        }
    }

    /// Answers the request that a client with no backend is waiting on with an error.
    pub(super) fn refuse(&mut self, key: usize, error: PgError) {
        let has_request = self.clients[key].place != Place::Queued(None);
        self.leave_line(key);
        let client = &mut self.clients[key];
        if client.phase == Phase::LoggingIn {
            return self.end_client(key, error);
        }
        if !has_request {
            return;
        }
        client.since = self.now;
        let shard = &self.shards[client.shard as usize];
        let env = shard.env(&shard.terms, self.now, &mut self.log);
        match client.session.refuse(client.unread.bytes(), &error, client.conn.buffer(), &env) {
            Ok(consumed) => client.unread.consume(consumed),
            Err(error) => return self.end_client(key, error),
        }
        self.pump(key, &[]);
    }

    fn submit(&mut self, key: usize, link_key: usize, mut fresh: &[u8]) {
        if self.is_overstaying(link_key) {
            self.clients[key].unread.push(std::mem::take(&mut fresh));
            if self.give_way(key, link_key) {
                return;
            }
        }
        let (client, link) = (&mut self.clients[key], &mut *self.links[link_key]);
        if link.cancelling || link.conn.is_blocked() || link.tenancy.awaits_look || link.tenancy.probe.is_some() {
            return client.unread.push(fresh);
        }
        let shard = &mut self.shards[link.shard];
        shard.look_at_catalog(self.now);
        let env = &mut shard.env(&link.terms, self.now, &mut self.log);
        let (consumed, stop) = client
            .unread
            .offer(fresh, |input| counted(link.core.submit(&mut client.session, input, &mut link.conn, env)));
        shard.tally(&mut self.log);
        if consumed > 0 {
            if shard.config.mode == PoolMode::Session {
                link.core.dedicate();
            }
            (link.tenancy.look, link.tenancy.counting) = (None, Counting::No);
            if !link.core.is_at_rest() {
                link.tenancy.transaction_since.get_or_insert(self.now);
            }
            if client.phase == Phase::Idle {
                client.turn(if link.core.is_running() { Phase::Running } else { Phase::Idle }, self.now);
            }
        }
        if stop == Ok(Stop::NeedsInput) && client.input != Input::Ended {
            client.input = Input::Needed;
        }
        self.take_events(link_key);
        self.links[link_key].flush(self.now);
        match stop {
            Err(error) => self.end_client(key, error),
            Ok(Stop::Terminate) => self.remove_client(key, Parting::Goodbye),
            Ok(Stop::Gate { needs_session, movable }) => self.pass_gate(key, link_key, needs_session, movable),
            Ok(Stop::NeedsInput | Stop::Stalled) => self.settle(link_key),
        }
    }

    fn pass_gate(&mut self, key: usize, link_key: usize, needs_session: bool, movable: bool) {
        let link = &mut self.links[link_key];
        let shard = &self.shards[link.shard];
        if link.terms.rules.pooled && !needs_session {
            // The statement is judged again once the catalog has been looked at.
            link.tenancy.awaits_look = true;
            return self.attend(link_key);
        }
        if !link.terms.rules.pooled {
            let client = &mut self.clients[key];
            let want = client.session.want(client.unread.bytes(), &shard.env(&link.terms, self.now, &mut self.log));
            if self.admit_to_share(key, link_key, want.unwrap_or_default().effects, self.now) {
                return self.pump(key, &[]);
            }
        }
        let link = &mut self.links[link_key];
        let shard = &self.shards[link.shard];
        let has_session_url = shard.pool.twin.load().is_some();
        if needs_session && !(movable && has_session_url) {
            link.core.refuse(errors::needs_session_url(has_session_url));
            return self.pump(key, &[]);
        }
        link.tenancy.to_session_url = needs_session;
        link.core.stop_lingering();
        self.reclaim(link_key);
    }

    pub(super) fn on_link(&mut self, key: usize) {
        let Some(link) = self.links.get_mut(key) else { return };
        if link.conn.is_blocked() {
            let unsent = link.conn.unsent_len();
            link.conn.flush();
            if link.conn.unsent_len() < unsent {
                link.confirmed_at = self.now;
            }
            if !link.conn.is_blocked() {
                self.proceed(key);
            }
        }
        let mut scratch = std::mem::take(&mut self.scratch);
        for turn in (0..READS_PER_TURN).rev() {
            let Some(link) = self.links.get_mut(key) else { break };
            let is_held_up = link.client().is_some_and(|client| self.clients[client].conn.is_blocked());
            if is_held_up && !link.take_sip() && !link.conn.stream.peer_has_closed() {
                link.is_held_up = true;
                break;
            }
            match link.conn.read(&mut scratch) {
                Read::Pending => break,
                Read::Closed(reason) => self.lose_link(key, Loss::Closed(reason)),
                Read::Bytes(len) => {
                    if turn == 0 {
                        link.conn.wake();
                    }
                    fail_on_request(&scratch[..len], b"pgpin_fail_here");
                    self.hear(key, &scratch[..len]);
                }
            }
        }
        self.scratch = scratch;
    }

    fn hear(&mut self, key: usize, fresh: &[u8]) {
        let mut unread = std::mem::take(&mut self.links[key].unread);
        let (_, loss) = unread.offer(fresh, |input| {
            let mut at = 0;
            loop {
                let (consumed, heard) = self.receive(key, &input[at..]);
                at += consumed;
                match heard {
                    Ok(Heard::Ready) if at < input.len() => {}
                    Ok(Heard::Ready | Heard::All) => return (at, None),
                    Ok(Heard::Fatal(error)) => return (at, Some(Loss::Fatal(error))),
                    Err(error) => return (at, Some(Loss::Fault(error))),
                }
            }
        });
        let link = &mut *self.links[key];
        link.unread = unread;
        // The lease counts from the earliest moment at which the server may have restarted its own timer.
        let sent_since = if link.core.is_at_rest() { link.last_sent.min(self.last_round) } else { self.last_round };
        link.confirmed_at = link.confirmed_at.max(sent_since);
        link.flush(self.now);
        if let Some(client) = link.client() {
            self.clients[client].conn.flush();
        }
        match loss {
            Some(loss) => self.lose_link(key, loss),
            None => self.proceed(key),
        }
    }

    /// Passes on what the server has sent, up to the end of one answer.
    fn receive(&mut self, key: usize, input: &[u8]) -> (usize, Result<Heard, PgError>) {
        let link = &mut *self.links[key];
        let shard = &mut self.shards[link.shard];
        let mut client = link.client().map(|client| &mut self.clients[client]);
        let listener = client.as_deref_mut().map(|client| Listener {
            session: &mut client.session,
            sink: &mut client.conn,
            timeouts: &client.seat.timeouts,
        });
        let env = &mut shard.env(&link.terms, self.now, &mut self.log);
        let (consumed, heard) = counted(link.core.receive(listener, input, link.conn.buffer(), env));
        shard.tally(&mut self.log);
        if client.is_some() {
            shard.stats.add(Count::BytesToClients, consumed as u64);
        }
        link.tenancy.answer_len += consumed;
        // Before the client hears of its commit, so that its next statement finds the catalog in doubt.
        self.take_events(key);
        match self.links[key].role {
            Role::Convoy(_) => self.advance_convoy(
                key,
                consumed > 0 && !matches!(heard, Ok(Heard::Fatal(_))),
                heard == Ok(Heard::Ready),
            ),
            Role::Serving(client) if heard == Ok(Heard::Ready) => self.note_answer(client, key),
            _ => {}
        }
        (consumed, heard)
    }

    /// A client has had a ReadyForQuery from its backend.
    pub(super) fn note_answer(&mut self, key: usize, link_key: usize) {
        let (client, link) = (&mut self.clients[key], &mut *self.links[link_key]);
        let shard = &mut self.shards[link.shard];
        let is_running = link.core.is_running();
        let took = client.turn(if is_running { Phase::Running } else { Phase::Idle }, self.now);
        shard.stats.add(Count::Queries, 1);
        shard.stats.add_time(Count::QueryMicros, took);
        (link.tenancy.has_answered, link.tenancy.wait) = (true, None);
        link.tenancy.pins |= link.core.pins();
        if let Some(shape) = link.tenancy.shape.take().filter(|_| !shard.is_ample()) {
            shard.round_trip = shard.round_trip.min(took);
            shard.shapes.record(shape, took - shard.round_trip, link.tenancy.answer_len);
        }
        if !link.core.is_in_transaction() {
            let began = std::mem::replace(&mut link.tenancy.transaction_since, is_running.then_some(self.now));
            shard.stats.add(Count::Transactions, 1);
            shard.stats.add_time(Count::TransactionMicros, self.now - began.unwrap_or(self.now));
        }
    }

    /// Acts on what the core has reported of a backend.
    #[inline]
    pub(super) fn take_events(&mut self, key: usize) {
        while let Some(event) = self.log.events.pop() {
            let link = &mut self.links[key];
            let shard = &mut self.shards[link.shard];
            match event {
                Event::TimedOut(timeout) => shard.stats.timeouts[timeout as usize] += 1,
                Event::Probed(is_free) => link.tenancy.probe = Some(super::parking::Probe::Answered(is_free)),
                Event::Census(holders) => {
                    let shard = link.shard;
                    self.end_census(shard, holders.as_deref());
                }
                Event::Found(pins) => link.finding = pins,
                Event::UnlockRefused(lock) => self.find_holder(key, lock),
                Event::NeedsDatabaseEmpty(name) => self.evict_for(key, &name),
                Event::CatalogChanged { setters, defaults } => {
                    if defaults {
                        self.shared.upstreams().announce_new_defaults();
                    }
                    let watch = shard.pool.upstream().catalog();
                    shard.pool.known.clear();
                    if setters {
                        let ticket = watch.request_look();
                        for pool in
                            self.shared.pools().iter().filter(|pool| Arc::ptr_eq(&pool.upstream().catalog(), &watch))
                        {
                            pool.setter_ticket.fetch_max(ticket, SeqCst);
                        }
                    }
                    watch.invalidate();
                }
            }
        }
    }
}

/// The core's result, with the count of bytes in front. After an error it no longer matters.
fn counted<T>(result: Result<(usize, T), PgError>) -> (usize, Result<T, PgError>) {
    match result {
        Ok((consumed, value)) => (consumed, Ok(value)),
        Err(error) => (0, Err(error)),
    }
}
