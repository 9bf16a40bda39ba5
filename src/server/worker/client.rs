//! A client's arrival and departure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BufMut;
use tracing::{Level, info};

use super::badge::Badge;
use super::conn::{Backlog, Conn, Token};
use super::{Engine, errors};
use crate::config::{PoolMode, Timeout, Timeouts};
use crate::server::{Arrival, ClientId, ClientPermit, Count};
use crate::session::{Session, Want, has_terminate};
use crate::wire::backend::{self, Status};
use crate::wire::{PgError, Severity, Sink, put_frame};

/// More than half of what an idle client costs, so what few clients have goes behind a pointer.
pub struct Client {
    pub id: ClientId,
    pub conn: Conn,
    /// What it has sent that has not been dealt with.
    pub unread: Backlog,
    pub session: Session,
    pub seat: ClientPermit,
    pub badge: Badge,
    /// Its seat's shard, or the one that serves `session_url` for it.
    pub shard: u32,
    pub place: Place,
    /// Tells its entry in a queue from those that it has left behind.
    pub ticket: u32,
    pub input: Input,
    pub phase: Phase,
    /// When it began to wait, to run or to be idle.
    pub since: Instant,
    pub running_micros: u64,
    pub idle_micros: u64,
    /// One bit, by id, for each backend that it has used in this period of the audit and in the last.
    pub used: [u32; 2],
    /// Its timeouts before a reload, until its session has followed.
    pub old_timeouts: Option<Arc<Timeouts>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Idle,
    /// It has no request yet if its `BEGIN` was answered early, or if it is logging in to a session of its own.
    Queued(Option<Want>),
    Parked,
    Attached(u32),
    Riding(u32),
}

/// What its socket is read for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// Its next message is awaited.
    Needed,
    /// It has sent enough for now. A little more is read, so that its leaving is noticed.
    Ahead,
    /// Reading has stopped until there is room.
    Paused,
    /// It has said goodbye and gone. What it sent before that still runs.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Its login ends when it has a backend, whose pid it is to be told.
    LoggingIn,
    Idle,
    Running,
}

impl Client {
    pub fn link(&self) -> Option<usize> {
        match self.place {
            Place::Attached(link) | Place::Riding(link) => Some(link as usize),
            _ => None,
        }
    }

    /// Ends its login.
    pub fn welcome(&mut self) {
        let out = self.conn.buffer();
        for (name, value) in self.session.reported().iter() {
            backend::put_parameter_status(out, name, value);
        }
        put_frame(out, backend::KEY_DATA, |body| {
            body.put_i32(self.badge.pid);
            body.put_slice(self.badge.secret());
        });
        backend::put_ready(out, Status::Idle);
        self.phase = Phase::Idle;
        self.conn.flush();
    }

    /// Changes its phase while it has a backend, and returns how long the last one took.
    #[inline]
    pub fn turn(&mut self, phase: Phase, now: Instant) -> Duration {
        let took = now.saturating_duration_since(std::mem::replace(&mut self.since, now));
        match std::mem::replace(&mut self.phase, phase) {
            Phase::Running => self.running_micros += took.as_micros() as u64,
            _ => self.idle_micros += took.as_micros() as u64,
        }
        took
    }
}

/// Why a client is gone.
pub enum Parting<'a> {
    Goodbye,
    Vanished(&'static str),
    Ended(&'a PgError),
}

impl Engine {
    pub(super) fn admit(&mut self, arrival: Arrival) {
        let Arrival { mut stream, unread, unsent, seat, peer, startup, greeting, key } = arrival;
        if let Err(error) = stream.resume() {
            return info!(client = %peer.address, reason = %error, "client disconnected");
        }
        let home = self.shard_of(seat.pool());
        self.terms_for(home, &greeting.profile);
        let mut settings = seat.settings(&startup);
        if self.shards[home].terms.rules.pooled {
            // No backend there keeps what `connect_query` has set, so each session carries it.
            settings = greeting.profile.base.merged(&settings);
        }
        let entry = self.clients.vacant_entry();
        let slot = entry.key();
        let mut conn = Conn::new(stream, self.ready.waker(Token::Client(slot as u32)));
        conn.buffer().extend_from_slice(&unsent);
        entry.insert(Client {
            id: ClientId(self.shared.next_id()),
            conn,
            unread: Backlog::default(),
            session: Session::new(&settings, greeting.reported),
            seat,
            badge: Badge::new(peer, key, &mut self.shards[home].last_origin),
            shard: home as u32,
            place: Place::Idle,
            ticket: 0,
            input: Input::Needed,
            phase: Phase::LoggingIn,
            since: self.now,
            running_micros: 0,
            idle_micros: 0,
            used: [0; 2],
            old_timeouts: None,
        });
        self.shards[home].clients += 1;
        self.shards[home].stats.add(Count::Logins, 1);

        let is_session = self.shards[home].config.mode == PoolMode::Session;
        if self.shards[home].terms.rules.pooled && (is_session || self.clients[slot].session.has_untracked_settings()) {
            self.route_to_session_url(slot);
        }
        if is_session {
            let shard = &self.shards[self.clients[slot].shard as usize];
            if !shard.paused
                && unread.is_empty()
                && (!shard.free.is_empty() || shard.pool.backend_count() < shard.config.size)
            {
                return self.enqueue(slot, None);
            }
        }
        self.clients[slot].welcome();
        if !unread.is_empty() {
            self.pump(slot, &unread);
        }
    }

    /// Moves a client with no backend to the pool that serves `session_url`, if there is one.
    pub(super) fn route_to_session_url(&mut self, key: usize) -> bool {
        let Some(twin) = self.shards[self.clients[key].shard as usize].pool.twin.load_full() else { return false };
        self.move_client(key, &twin);
        true
    }

    pub(super) fn move_client(&mut self, key: usize, pool: &Arc<crate::server::Pool>) {
        let to = self.shard_of(pool);
        let from = std::mem::replace(&mut self.clients[key].shard, to as u32);
        self.shards[from as usize].clients -= 1;
        self.shards[to].clients += 1;
    }

    /// Its socket has closed. It stays until its statements have been sent if a goodbye follows them.
    pub(super) fn lose_client(&mut self, key: usize, reason: &'static str) {
        let client = &mut self.clients[key];
        let (link, unread) = (client.link().map(|link| &self.links[link]), client.unread.bytes());
        let carry_over = client.session.carry_over() + link.map_or(0, |link| link.core.carry_over());
        let parking = &self.shards[client.shard as usize].parking;
        let is_moot = client.place == Place::Parked
            && parking.iter().any(|parked| parked.client == key && parked.is_moot(unread));
        if is_moot || client.phase == Phase::LoggingIn || !has_terminate(unread, carry_over) {
            return self.remove_client(key, Parting::Vanished(reason));
        }
        client.input = Input::Ended;
        client.conn.mute();
        match client.link() {
            Some(link) => self.links[link].resume_reading(),
            None => self.pump(key, &[]),
        }
    }

    /// Disconnects a client, and cleans its backend.
    pub(super) fn end_client(&mut self, key: usize, error: PgError) {
        let client = &mut self.clients[key];
        let is_mid_message =
            client.link().and_then(|link| self.links.get(link)).is_some_and(|link| link.is_mid_message_to(key));
        if !is_mid_message {
            error.put(client.conn.buffer(), Severity::Fatal);
        }
        self.remove_client(key, Parting::Ended(&error));
    }

    pub(super) fn time_out(&mut self, key: usize, timeout: Timeout, error: PgError) {
        self.shards[self.clients[key].shard as usize].stats.timeouts[timeout as usize] += 1;
        self.end_client(key, error);
    }

    /// Disconnects a client that holds nothing and wants nothing, if its pool is closing.
    pub(super) fn end_if_closing(&mut self, key: usize) -> bool {
        let client = &self.clients[key];
        let is_done = client.place == Place::Idle && client.input != Input::Ended && !client.conn.is_blocked();
        if !is_done || !self.shards[client.shard as usize].closing {
            return false;
        }
        self.end_client(key, errors::closing(self.shared.is_draining()));
        true
    }

    /// The socket closes before the backend is cleaned, so the owner of a lock is gone before the lock is.
    pub(super) fn remove_client(&mut self, key: usize, parting: Parting<'_>) {
        self.leave_line(key);
        self.log_parting(&self.clients[key], &parting);
        let client = self.clients.remove(key);
        self.shards[client.shard as usize].clients -= 1;
        let place = client.place;
        client.conn.close();
        match place {
            Place::Attached(link) => self.start_cleanup(link as usize, matches!(parting, Parting::Goodbye)),
            Place::Riding(link) => self.drop_rider(link as usize, key),
            _ => {}
        }
    }

    fn log_parting(&self, client: &Client, parting: &Parting<'_>) {
        let is_news = self.config.log.disconnections || matches!(parting, Parting::Ended(_));
        if !is_news && !tracing::enabled!(Level::DEBUG) {
            return;
        }
        let (reason, detail) = match parting {
            Parting::Goodbye => ("client said goodbye".into(), None),
            Parting::Vanished(reason) => (String::from(*reason), None),
            Parting::Ended(error) => (error.to_string(), error.field(b'D').map(String::from_utf8_lossy)),
        };
        let held = client.link().map(|link| self.links[link].core.pins()).filter(|pins| !pins.is_empty());
        info!(
            id = client.id.0,
            database = self.shards[client.shard as usize].config.database,
            user = client.badge.user(),
            client = %client.badge.address,
            held = held.map(tracing::field::display),
            reason,
            detail = detail.as_deref(),
            "client disconnected"
        );
    }
}
