//! Once the process has been replaced: offering each client that holds nothing to the new one, and keeping those that it
//! does not take. [`handover`](crate::server::handover) describes the steps.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use socket2::{Domain, Socket, Type};
use tokio::task::JoinHandle;
use tracing::{debug, warn};

use super::conn::Conn;
use super::host::{Client, Relay};
use super::tunnel;
use crate::net::Stream;
use crate::pool::{ClientKey, ClientState, Counter, Mode, PoolKey};
use crate::server::handover::{Commit, MAX_PART_LEN, MoveId, Note, Outbox, Parcel, Record};
use crate::server::pools::{SESSION_DEFAULTS, session_default};
use crate::server::{CancelKey, Shared};
use crate::upstream::PasswordId;

/// How many offers of one worker may await an answer. Each takes descriptors in both processes.
const WINDOW: usize = 64;
/// The longest that a client goes unserved for a move. The new process may first have to connect to the server.
const PATIENCE: Duration = Duration::from_secs(5);
/// The same for a client that has a request, if an earlier attempt has failed. It grows with the pause between attempts,
/// or a slow process could never take a busy client.
const SHORT_PATIENCE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_millis(500));
/// The pause after a failed attempt doubles, from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(8));

const TOO_SLOW: &str = "it did not answer in time";

pub struct Departures {
    shared: Arc<Shared>,
    /// While there is a process that takes clients.
    outbox: Option<Outbox>,
    /// The clients that are no longer served, and have yet to be offered.
    queue: VecDeque<(ClientKey, Instant)>,
    offers: HashMap<MoveId, Offer>,
    /// The offers that are still in an outbox, each with its socket.
    unsent: Arc<Counter>,
    /// The clients for which an attempt has failed.
    kept: HashMap<ClientKey, Kept>,
    tunnels: Vec<(CancelKey, JoinHandle<()>)>,
    /// The reasons for keeping a client that have been logged.
    logged: HashSet<String>,
}

struct Offer {
    client: ClientKey,
    since: Instant,
    /// The link that it was made on, which stays open for it.
    outbox: Outbox,
    /// This end of the relay for a TLS session.
    tunnel: Option<Stream>,
    is_accepted: bool,
}

struct Kept {
    pause: Duration,
    until: Instant,
}

impl Departures {
    pub fn new(shared: Arc<Shared>) -> Self {
        let (outbox, queue, offers, unsent, kept, tunnels, logged) = Default::default();
        Self { shared, outbox, queue, offers, unsent, kept, tunnels, logged }
    }

    /// Clients go through `outbox` from now on, or stay if there is none.
    pub fn redirect(&mut self, relay: &mut Relay, outbox: Option<Outbox>) {
        self.outbox = outbox;
        if self.outbox.is_none() {
            self.offers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.give_up(relay, id, None));
            self.queue.drain(..).for_each(|(client, _)| relay.thaw(client));
        }
        self.kept.clear();
        self.logged.clear();
        self.sweep(relay);
    }

    /// Begins to move every client that can go now, those that wait for a backend first.
    pub fn sweep(&mut self, relay: &mut Relay) {
        self.tunnels.retain(|(_, task)| !task.is_finished());
        self.kept.retain(|&client, _| relay.client(client).is_some());
        if let Some(outbox) = &self.outbox {
            if self.shared.is_draining() && !self.tunnels.is_empty() {
                let _ = outbox.send(Note::Dismiss(self.tunnels.iter().map(|(key, _)| key.clone()).collect()));
            }
            let mut clients: Vec<_> =
                relay.clients().map(|(key, it)| (it.unread().is_empty(), it.since(), key)).collect();
            clients.sort_unstable();
            clients.into_iter().for_each(|(.., client)| _ = self.begin(relay, client));
        }
        self.mark_pools(relay);
    }

    /// Begins to move a client if it can go now, and says whether it is moving.
    pub fn begin(&mut self, relay: &mut Relay, key: ClientKey) -> bool {
        let Some(client) = relay.client(key).filter(|_| self.outbox.is_some()) else { return false };
        if client.is_moving() {
            return true;
        }
        let may_go = relay.scheduler().client(key).is_some_and(|(_, it)| matches!(it, ClientState::Idle | ClientState::Waiting(_)))
            && client.mode() != Mode::Internal
            && client.can_move()
            && !self.is_clogged()
            // A process that is stopping cannot stay on as a relay.
            && !(client.socket.stream.is_tls() && self.shared.is_draining())
            && self.kept.get(&key).is_none_or(|kept| relay.now() >= kept.until);
        if !may_go || relay.end_if_objectionable(key) {
            return false;
        }
        relay.freeze(key);
        self.queue.push_back((key, relay.now()));
        self.make_offers(relay);
        true
    }

    /// The new process has accepted a client, or given its reason not to. The offer may be another worker's.
    pub fn hear(&mut self, relay: &mut Relay, id: MoveId, verdict: Result<(), Arc<str>>) {
        match (self.offers.get_mut(&id), verdict) {
            (None, _) => return,
            (Some(offer), Ok(())) => offer.is_accepted = true,
            (Some(_), Err(reason)) => self.give_up(relay, id, Some(&reason)),
        }
        self.conclude(relay, id);
        self.make_offers(relay);
    }

    /// Ends the moves that can be ended, one way or the other, and makes further offers.
    pub fn advance(&mut self, relay: &mut Relay) {
        self.offers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.conclude(relay, id));
        self.make_offers(relay);
    }

    /// Also serves the clients that have waited too long for their turn, and puts those that have a request first.
    pub fn tick(&mut self, relay: &mut Relay) {
        for (client, since) in std::mem::take(&mut self.queue) {
            match self.is_overdue(relay, client, since) {
                true => self.keep(relay, client, Some(TOO_SLOW)),
                false => self.queue.push_back((client, since)),
            }
        }
        self.queue.make_contiguous().sort_by_key(|&(client, _)| !has_request(relay, client));
        self.advance(relay);
    }

    fn conclude(&mut self, relay: &mut Relay, id: MoveId) {
        let Some(&Offer { client: key, since, is_accepted, .. }) = self.offers.get(&id) else { return };
        let owed = relay.listeners().owed_before_cut(key);
        // What a client sent before its goodbye runs here.
        if relay.client(key).is_none_or(Client::has_ended) || self.offers[&id].outbox.is_closed() {
            self.give_up(relay, id, None);
        } else if is_accepted && owed.is_some_and(|len| len <= MAX_PART_LEN) {
            self.commit(relay, id);
        } else if self.is_overdue(relay, key, since) {
            self.give_up(relay, id, Some(TOO_SLOW));
        }
    }

    fn is_overdue(&self, relay: &Relay, client: ClientKey, since: Instant) -> bool {
        let kept = self.kept.get(&client).filter(|_| has_request(relay, client));
        relay.now() >= since + kept.map_or(PATIENCE, |kept| (kept.pause / 4).clamp(SHORT_PATIENCE.0, SHORT_PATIENCE.1))
    }

    /// Whether offers that have timed out are still waiting to be sent, as the new process has stopped reading.
    fn is_clogged(&self) -> bool {
        self.unsent.get() >= 2 * WINDOW
    }

    fn make_offers(&mut self, relay: &mut Relay) {
        while self.offers.len() < WINDOW
            && !self.is_clogged()
            && let Some((client, since)) = self.queue.pop_front()
            && let Some(outbox) = self.outbox.clone()
        {
            let id = MoveId(self.shared.next_id());
            match describe(relay, client).and_then(|record| Ok((record, sockets(relay, client)?))) {
                Ok((record, (socket, tunnel))) => {
                    let parcel = Parcel { record, socket: Some(socket), _count: Some(self.unsent.add()) };
                    let _ = outbox.send(Note::Offer(id, parcel));
                    self.offers.insert(id, Offer { client, since, outbox, tunnel, is_accepted: false });
                }
                Err(error) => self.keep(relay, client, Some(&error.to_string())),
            }
        }
    }

    fn commit(&mut self, relay: &mut Relay, id: MoveId) {
        let Some(Offer { client, outbox, tunnel, .. }) = self.offers.remove(&id) else { return };
        let Some((client, unsent)) = relay.extract(client) else { return };
        debug!(id = client.id().0, client = %client.info.identity.address, "client moved to the new process");
        let commit = Commit { unread: client.unread().to_vec(), unsent, _count: Some(self.shared.count_client()) };
        let _ = outbox.send(Note::Commit(id, commit));
        if let Some(tunnel) = tunnel {
            let (key, lease, count) =
                (key_of(&client), client.info.permit.timeouts().lease(), self.shared.count_client());
            let relayed = tunnel::run(client.socket, Conn::new(tunnel), lease);
            let task = tokio::spawn(async move {
                relayed.await;
                drop(count);
            });
            self.tunnels.push((key, task));
        }
    }

    fn give_up(&mut self, relay: &mut Relay, id: MoveId, reason: Option<&str>) {
        if let Some(offer) = self.offers.remove(&id) {
            let _ = offer.outbox.send(Note::Abort(id));
            self.keep(relay, offer.client, reason);
        }
    }

    fn keep(&mut self, relay: &mut Relay, key: ClientKey, reason: Option<&str>) {
        let Some(client) = relay.client(key) else { return };
        if let Some(reason) = reason.filter(|&reason| self.logged.insert(reason.into())) {
            let (database, user) = (&client.info.permit.pool().config().database, client.info.identity.user());
            warn!(database, user, reason, "the new process has not taken a client, so this one keeps serving it");
        }
        let pause = self.kept.get(&key).map_or(PAUSES.0, |kept| (kept.pause * 2).min(PAUSES.1));
        self.kept.insert(key, Kept { pause, until: relay.now() + pause });
        relay.thaw(key);
    }

    /// A pool gives up its free backends, unless it has clients that the new process has not taken.
    fn mark_pools(&self, relay: &mut Relay) {
        let serving: HashSet<PoolKey> = self.kept.keys().filter_map(|&it| Some(relay.client(it)?.pool())).collect();
        for pool in relay.contexts().map(|(pool, _)| pool).collect::<Vec<_>>() {
            relay.context_mut(pool).source.is_handing_over = self.outbox.is_some() && !serving.contains(&pool);
        }
    }
}

fn has_request(relay: &Relay, client: ClientKey) -> bool {
    relay.client(client).is_some_and(|client| !client.unread().is_empty())
}

fn key_of(client: &Client) -> CancelKey {
    CancelKey { pid: client.info.identity.pid, secret: client.info.identity.secret().into() }
}

fn describe(relay: &mut Relay, key: ClientKey) -> io::Result<Vec<u8>> {
    let marker = relay.listeners().cut(key);
    let client = relay.client(key).ok_or(io::ErrorKind::NotConnected)?;
    let (permit, config) = (&client.info.permit, client.info.permit.pool().config());
    let timeouts = client.info.old_timeouts.as_ref().unwrap_or(permit.timeouts());
    let upstream = permit.pool().upstream();
    let context = relay.context(client.pool());
    let home = client.home_server().filter(|_| context.terms.policy.keeps_server);
    let record = Record {
        database: config.database.clone(),
        role: config.user.clone(),
        peer: client.info.identity.peer(),
        key: key_of(client),
        mode: permit.own_mode(),
        credential: permit.pool().credential(),
        has_own_password: client.info.password != PasswordId::UNRELATED,
        has_outdated_password: upstream.is_outdated(client.info.password),
        is_interrupted: upstream.is_interrupted(),
        stats_resets: if client.session().has_volatile_writes() { upstream.stats_resets() } else { Vec::new() },
        server: client.session().has_volatile_writes().then(|| Record::server_of(&config.url)),
        follows_ddl: context.source.pool.upstream().catalog().has_changed_lately(),
        is_on_session_route: context.source.pool.is_session_route(),
        home: home.and_then(|server| Some((server, context.source.pool.upstream().address_of(server)?))),
        idle_since: client.since(),
        defaults: SESSION_DEFAULTS.map(|(timeout, _)| session_default(timeouts, timeout)),
        marker,
        session: client.session().save(),
    };
    let bytes = Some(record.to_bytes(relay.now())).filter(|bytes| bytes.len() <= MAX_PART_LEN);
    bytes.ok_or_else(|| io::Error::other("its prepared statements and settings are too large to move"))
}

/// The socket for the new process, and under TLS the other end of that.
fn sockets(relay: &Relay, key: ClientKey) -> io::Result<(Socket, Option<Stream>)> {
    let stream = &relay.client(key).ok_or(io::ErrorKind::NotConnected)?.socket.stream;
    if !stream.is_tls() {
        return Ok((stream.fd()?.try_clone_to_owned()?.into(), None));
    }
    let (theirs, ours) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
    Ok((theirs, Some(Stream::parked(ours)?)))
}
