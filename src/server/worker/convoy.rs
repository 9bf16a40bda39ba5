//! Convoys: when clients are queueing anyway, several clients' reads go to one backend in one write.
//!
//! No client may be able to tell. Only whole autocommit reads ride, so running one twice does no harm. A rider keeps
//! its request until the first byte of its answer has been forwarded. Until then it can leave the convoy at any moment,
//! to be cancelled or to run elsewhere, and its first answer is dropped when it comes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::client::{Phase, Place};
use super::conn::Token;
use super::link::Role;
use super::shard::Waiter;
use super::{Engine, fail_on_request};
use crate::config::{Convoys, PoolMode};
use crate::server::Count;
use crate::session::Ride;

const MAX_RIDERS: usize = 32;
/// A convoy takes its even share of the queue. It takes more while all of it costs the server less than this.
const BUDGET: Duration = Duration::from_micros(400);
/// How far down the queue riders are looked for.
const HORIZON: usize = 96;
/// With no answer for this long, beyond the link's round trip, those behind the first go elsewhere.
const STALL: Duration = Duration::from_millis(5);

/// What becomes of the head of the queue.
pub enum Boarding {
    Alone,
    Later,
    Sent,
}

pub struct Convoy {
    /// In the order of their answers.
    riders: VecDeque<Rider>,
    /// When the first of them became so.
    since: Instant,
    /// Some of the first one's answer has been forwarded.
    is_answering: bool,
    answers: usize,
}

struct Rider {
    /// `None` once it has left.
    client: Option<usize>,
    ride: Ride,
}

impl Convoy {
    /// The client whose answer comes next.
    pub fn first(&self) -> Option<usize> {
        self.riders.front()?.client
    }

    /// Whether this client can no longer leave unnoticed.
    pub fn is_answering(&self, client: usize) -> bool {
        self.is_answering && self.first() == Some(client)
    }
}

impl Engine {
    /// Sends the head of the queue, and others that can share its write, on this backend, if that is worth it.
    pub(super) fn form_convoy(&mut self, key: usize, link_key: usize) -> Boarding {
        let shard = &mut self.shards[key];
        let is_forced = self.config.convoys == Convoys::Forced;
        let is_off =
            self.config.convoys == Convoys::Off || self.config.ask_always || shard.config.mode == PoolMode::Session;
        // With a backend for each rider, some client would have to queue.
        let is_short = shard.queued + shard.extra_riders > shard.free.len() + 1;
        if is_off || !(is_short || is_forced) {
            return Boarding::Alone;
        }
        shard.look_at_catalog(self.now);
        let (riders, is_full) = self.gather_riders(key, link_key);
        let Some(first) = riders.front().and_then(|rider| rider.client) else { return Boarding::Alone };
        let shard = &self.shards[key];
        // While another convoy is out, and due back at any moment, this one can wait to fill up.
        let may_wait = shard.extra_riders > 0 && shard.round_trip < BUDGET && riders.len() == shard.queued;
        let due = self.clients[first].since + BUDGET;
        if may_wait && !is_full && !is_forced && self.now < due {
            self.touch_at(key, due);
            return Boarding::Later;
        }
        if riders.len() == 1 && !is_forced {
            return Boarding::Alone;
        }
        self.send_convoy(key, link_key, riders);
        Boarding::Sent
    }

    /// Those in the queue who can ride on this backend, if its head can; and whether they fill a convoy.
    fn gather_riders(&mut self, key: usize, link_key: usize) -> (VecDeque<Rider>, bool) {
        let shard = &self.shards[key];
        let even_share = shard.queued.div_ceil(shard.free.len() + 1);
        let (mut riders, mut cost) = (VecDeque::new(), Duration::ZERO);
        for at in 0..shard.queue.len().min(HORIZON) {
            let waiter = self.shards[key].queue[at];
            match self.ride_of(waiter, link_key) {
                Some((ride, own_cost)) => {
                    riders.push_back(Rider { client: Some(waiter.client as usize), ride });
                    cost += own_cost;
                }
                None if at == 0 => break,
                None => {}
            }
            if riders.len() == MAX_RIDERS || (riders.len() >= even_share && cost >= BUDGET) {
                return (riders, true);
            }
        }
        (riders, false)
    }

    fn send_convoy(&mut self, key: usize, link_key: usize, riders: VecDeque<Rider>) {
        for client_key in riders.iter().filter_map(|rider| rider.client) {
            self.leave_line(client_key);
            self.note_assignment(client_key, link_key);
            let client = &mut self.clients[client_key];
            (client.place, client.phase) = (Place::Riding(link_key as u32), Phase::Running);
        }
        let (link, shard) = (&mut *self.links[link_key], &mut self.shards[key]);
        shard.stats.add(Count::Riders, riders.len() as u64);
        link.tenancy.extra_riders = riders.len() - 1;
        shard.extra_riders += riders.len() - 1;
        link.tenancy.answer_len = 0;
        // Before anything is submitted, so that a fault in one rider's request finds them all on board.
        link.role = Role::Convoy(Convoy { riders, since: self.now, is_answering: false, answers: 0 });
        let Role::Convoy(convoy) = &link.role else { return };
        link.core.start_convoy();
        for Rider { client, ride } in &convoy.riders {
            let Some(client_key) = *client else { continue };
            self.clock.busy_with = Some(Token::Client(client_key as u32));
            let client = &mut self.clients[client_key];
            let request = &client.unread.bytes()[..ride.len as usize];
            fail_on_request(request, b"pgpin_fail_riding");
            let env = &mut shard.env(&link.terms, self.now, &mut self.log);
            let sent = link.core.submit(&mut client.session, request, &mut link.conn, env);
            assert_eq!(sent.map(|(len, _)| len), Ok(request.len()), "a request that may ride goes at once");
        }
        shard.tally(&mut self.log);
        link.flush(self.now);
        self.check_convoy(link_key);
    }

    #[inline]
    fn ride_of(&mut self, waiter: Waiter, link: usize) -> Option<(Ride, Duration)> {
        let mut ride = self.want_of(waiter)??.ride?;
        let (client, link) = (&mut self.clients[waiter.client as usize], &mut *self.links[link]);
        let shard = &self.shards[link.shard];
        if client.since <= shard.view.changed_at {
            ride = client
                .session
                .want(client.unread.bytes(), &shard.env(&link.terms, self.now, &mut self.log))
                .ok()?
                .ride?;
        }
        let cost =
            if self.config.convoys == Convoys::Forced { Duration::ZERO } else { shard.shapes.cost(ride.shape)? };
        (!client.conn.is_blocked() && link.core.can_carry(&client.session, client.unread.bytes(), &shard.view.catalog))
            .then_some((ride, cost))
    }

    /// The first rider's answer has gone on, and may have ended.
    pub(super) fn advance_convoy(&mut self, key: usize, has_moved: bool, has_ended: bool) {
        let link = &mut *self.links[key];
        let Role::Convoy(convoy) = &mut link.role else { return };
        let Some(&Rider { client, ride }) = convoy.riders.front().filter(|_| has_moved) else { return };
        if let Some(client) = client.filter(|_| !convoy.is_answering) {
            self.clients[client].unread.consume(ride.len as usize);
        }
        convoy.is_answering = !has_ended;
        if !has_ended {
            return;
        }
        convoy.riders.pop_front();
        let shard = &mut self.shards[link.shard];
        let mut took = self.now - std::mem::replace(&mut convoy.since, self.now);
        if convoy.answers == 0 {
            shard.round_trip = shard.round_trip.min(took);
            took -= shard.round_trip;
        }
        convoy.answers += 1;
        shard.shapes.record(ride.shape, took, std::mem::take(&mut link.tenancy.answer_len));
        let Some(client_key) = client else { return };
        let client = &mut self.clients[client_key];
        client.place = Place::Idle;
        client.conn.flush();
        let took = client.turn(Phase::Idle, self.now);
        for (count, time) in [(Count::Queries, Count::QueryMicros), (Count::Transactions, Count::TransactionMicros)] {
            shard.stats.add(count, 1);
            shard.stats.add_time(time, took);
        }
        self.after_detach(client_key, None, false);
    }

    pub(super) fn end_convoy_if_over(&mut self, key: usize) {
        let link = &mut *self.links[key];
        let Role::Convoy(convoy) = &link.role else { return };
        if convoy.riders.iter().any(|rider| rider.client.is_some()) {
            return;
        }
        if convoy.riders.is_empty() && !link.cancelling {
            link.core.vacate();
            self.end_tenancy(key);
            self.free_link(key);
        } else {
            self.start_cleanup(key, false);
        }
    }

    /// Sends those behind the first rider elsewhere if it has stalled, or arranges to look again.
    pub(super) fn check_convoy(&mut self, key: usize) {
        let link = &*self.links[key];
        let Role::Convoy(convoy) = &link.role else { return };
        if convoy.riders.iter().skip(1).all(|rider| rider.client.is_none()) {
            return;
        }
        let shard_key = link.shard;
        let due = convoy.since + STALL + self.shards[shard_key].round_trip.min(Duration::from_millis(200));
        if self.now < due {
            self.watch(key);
            return self.touch_at(shard_key, due);
        }
        self.disband(key, 1);
        self.end_convoy_if_over(key);
    }

    /// Puts the riders from this position on back at the head of the queue, to run again.
    pub(super) fn disband(&mut self, key: usize, from: usize) {
        let link = &mut *self.links[key];
        let shard_key = link.shard;
        let Role::Convoy(convoy) = &mut link.role else { return };
        let clients: Vec<_> = convoy.riders.iter_mut().skip(from).filter_map(|rider| rider.client.take()).collect();
        for client_key in clients.into_iter().rev() {
            let waiter = self.new_waiter(client_key);
            let (client, shard) = (&mut self.clients[client_key], &mut self.shards[shard_key]);
            let want = client.session.want(client.unread.bytes(), &shard.env(&shard.terms, self.now, &mut self.log));
            (client.place, client.phase) = (Place::Queued(Some(want.unwrap_or_default())), Phase::Idle);
            shard.queue.push_front(waiter);
            shard.queued += 1;
            shard.stats.add(Count::Reruns, 1);
        }
        self.touch(shard_key);
    }

    /// A rider no longer wants its answer.
    pub(super) fn drop_rider(&mut self, key: usize, client: usize) {
        let link = &mut *self.links[key];
        if let Role::Convoy(convoy) = &mut link.role {
            convoy.riders.iter_mut().filter(|rider| rider.client == Some(client)).for_each(|rider| rider.client = None);
        }
        link.resume_reading();
        self.end_convoy_if_over(key);
    }
}
