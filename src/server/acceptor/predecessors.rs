//! The new process's end of a [handover](crate::server::handover), for each older process that still runs.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use socket2::Socket;
use tokio::sync::{oneshot, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;
use tracing::warn;

use super::{Acceptor, CancelRelay};
use crate::auth::keys::Credential;
use crate::auth::startup::CancelRequest;
use crate::net::Stream;
use crate::server::handover::{Call, Link, Lobby, MoveId, Note, Outbox, Overhead, Record, Usage};
use crate::server::worker::{Adoption, Handover, Message};
use crate::server::{ClientId, ClientPermit, Shared};
use crate::session::Session;
use crate::sql::Change;
use crate::upstream::{Permit, password_revoked};
use crate::wire::{Malformed, Params, PgError, SqlState};

const CANCEL_PATIENCE: Duration = Duration::from_secs(10);
/// A saved session longer than this is read on a thread of its own.
const READ_ASIDE_FROM: usize = 32 << 10;

#[derive(Default)]
pub struct Predecessors {
    cancels: Mutex<Vec<CancelRelay>>,
    standing: watch::Sender<Standing>,
    /// A restart, unlike an upgrade, lifts the pauses.
    is_upgrade: AtomicBool,
    /// The last report of each that is connected.
    usage: Mutex<Vec<Weak<Mutex<Option<Usage>>>>>,
}

/// What the older processes are told of this one.
#[derive(Clone, Copy, Default)]
pub enum Standing {
    #[default]
    Serving,
    Stopping,
    Replaced,
}

impl Predecessors {
    /// Unknown cancel requests go there too.
    pub fn add(&self, relay: CancelRelay) {
        let mut cancels = self.cancels.lock();
        cancels.retain(CancelRelay::is_open);
        cancels.push(relay);
    }

    /// This process is to inherit the switches of the one that it replaces.
    pub fn note_upgrade(&self) {
        self.is_upgrade.store(true, Relaxed);
    }

    pub fn announce(&self, standing: Standing) {
        self.standing.send_replace(standing);
    }

    /// Whether one of them has a backend in a database, or in any, or has yet to obey this version of the switches.
    pub(super) fn may_use(&self, database: Option<&str>, version: u64) -> bool {
        let is_clear = |usage: &Usage| {
            usage.version == version && !usage.databases.iter().any(|used| database.is_none_or(|it| it == used))
        };
        self.usage.lock().iter().filter_map(Weak::upgrade).any(|usage| !usage.lock().as_ref().is_some_and(is_clear))
    }

    fn follow_usage(&self) -> Arc<Mutex<Option<Usage>>> {
        let (mut all, usage) = (self.usage.lock(), Arc::default());
        all.retain(|usage| usage.strong_count() > 0);
        all.push(Arc::downgrade(&usage));
        usage
    }

    /// Whether one of them had the client. `None` if there are none.
    pub(super) async fn cancel(&self, request: &CancelRequest) -> Option<bool> {
        let relays: Vec<_> = self.cancels.lock().iter().filter(|relay| relay.is_open()).cloned().collect();
        let answers = join_all(relays.iter().map(|relay| timeout(CANCEL_PATIENCE, relay.forward(request)))).await;
        (!answers.is_empty()).then(|| answers.contains(&Ok(true)))
    }
}

/// Answers the older processes' calls, until it is dropped.
pub async fn attend(acceptor: &Arc<Acceptor>, lobby: &Lobby) -> Infallible {
    loop {
        match lobby.accept().await {
            Ok(call) => drop(tokio::spawn(answer(acceptor.clone(), call))),
            Err(error) => {
                warn!(%error, "cannot hear from older processes for now");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn answer(acceptor: Arc<Acceptor>, call: Call) -> io::Result<()> {
    let (mut link, outbox) = Link::open(call.clients)?;
    acceptor.predecessors.add(CancelRelay::start(call.cancels)?);
    let mut standing = acceptor.predecessors.standing.subscribe();
    standing.mark_changed();
    let (mut switches, usage) = (acceptor.shared.switches(), acceptor.predecessors.follow_usage());
    switches.mark_changed();
    let (offers, preparing, places) = Default::default();
    let mut guest = Guest { acceptor, outbox, offers, preparing, places, usage };
    guest.say(Note::Welcome);
    loop {
        // Until then, this process may have yet to inherit the pauses.
        let leads = guest.usage.lock().is_some() && *guest.acceptor.is_open.borrow();
        tokio::select! {
            Ok(()) = switches.changed(), if leads => guest.say(Note::Switches(switches.borrow_and_update().clone())),
            note = link.next() => match note {
                Some(note) => guest.hear(note),
                None => return Ok(()),
            },
            Some(prepared) = guest.preparing.join_next() => match prepared {
                Ok((id, Ok(()))) => guest.say(Note::Accept(id)),
                Ok((id, Err(error))) => guest.say(Note::Refuse(id, error.to_string())),
                Err(_aborted) => {}
            },
            Ok(()) = standing.changed() => match *standing.borrow() {
                Standing::Serving => {}
                Standing::Stopping => guest.say(Note::Stop),
                Standing::Replaced => guest.say(Note::Replaced),
            },
        }
    }
}

/// One older process.
struct Guest {
    acceptor: Arc<Acceptor>,
    outbox: Outbox,
    offers: HashMap<MoveId, Offer>,
    preparing: JoinSet<(MoveId, Result<(), PgError>)>,
    /// The places under this process's caps that its connections take, by database and role.
    places: HashMap<(String, String), Vec<Permit>>,
    usage: Arc<Mutex<Option<Usage>>>,
}

struct Offer {
    client: ClientId,
    worker: usize,
    /// Not to be touched before the commit.
    stream: Stream,
    preparation: AbortHandle,
}

impl Guest {
    fn say(&self, note: Note) {
        // A link that has broken is noticed by its reader.
        let _ = self.outbox.send(note);
    }

    fn hear(&mut self, note: Note) {
        let shared = &self.acceptor.shared;
        match note {
            Note::Offer(id, offer) => self.consider(id, offer.record, offer.socket),
            Note::Commit(id, commit) => {
                let Some(Offer { client, worker, stream, .. }) = self.offers.remove(&id) else { return };
                shared.post(worker, Message::Handover(Handover::Settle(client, Some(Box::new((stream, commit))))));
            }
            Note::Abort(id) => self.offers.remove(&id).into_iter().for_each(|offer| offer.abort(shared)),
            Note::Overhead(pools) => self.count(pools),
            Note::Usage(usage) => *self.usage.lock() = Some(usage),
            Note::Switches(older) if self.acceptor.predecessors.is_upgrade.load(Relaxed) => {
                shared.switch(|switches| switches.inherit(older))
            }
            Note::Released => self.acceptor.open(),
            Note::Dismiss(keys) => {
                let keys = Arc::new(keys.into_iter().map(|key| (key.pid, key)).collect());
                shared.post_to_all(|| Message::Handover(Handover::Dismiss(Arc::clone(&keys))));
            }
            Note::Switches(_) | Note::Welcome | Note::Accept(_) | Note::Refuse(..) | Note::Replaced | Note::Stop => {}
        }
    }

    fn consider(&mut self, id: MoveId, record: Vec<u8>, socket: Option<Socket>) {
        let acceptor = self.acceptor.clone();
        let stream = socket.and_then(|socket| Stream::parked(socket).ok()).filter(|it| acceptor.has_room_for(it));
        let Some(stream) = stream else { return self.say(Note::Refuse(id, "out of file descriptors".into())) };
        let (client, worker) = (ClientId(acceptor.shared.next_id()), acceptor.next_worker());
        let preparation = self.preparing.spawn(async move { (id, prepare(&acceptor, &record, client, worker).await) });
        let replaced = self.offers.insert(id, Offer { client, worker, stream, preparation });
        replaced.into_iter().for_each(|offer| offer.abort(&self.acceptor.shared));
    }

    /// One place under each cap is always left, or this process could serve nobody.
    fn count(&mut self, pools: Vec<Overhead>) {
        let (shared, mut before) = (&self.acceptor.shared, std::mem::take(&mut self.places));
        for Overhead { database, role, count } in pools {
            let Some(route) = shared.config().route(&database, &role) else { continue };
            let (caps, pool) = (shared.caps(&route.pool), (database, role));
            let mut places = before.remove(&pool).unwrap_or_default();
            places.truncate(count);
            while places.len() < count
                && let (Ok(place), Ok(_left)) = (caps.own_permit(), caps.own_permit())
            {
                // A cap is counted only while somebody has it, and no pool may have it yet.
                places.push(Box::new((place, caps.clone())));
            }
            self.places.insert(pool, places);
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.offers.drain().for_each(|(_, offer)| offer.abort(&self.acceptor.shared));
    }
}

impl Offer {
    fn abort(self, shared: &Shared) {
        self.preparation.abort();
        shared.post(self.worker, Message::Handover(Handover::Settle(self.client, None)));
    }
}

/// Does what a login would do once its client has proved who it is, and has a worker keep a place for the client.
async fn prepare(acceptor: &Acceptor, record: &[u8], id: ClientId, worker: usize) -> Result<(), PgError> {
    let mut record = Record::read(record, Instant::now()).map_err(unreadable)?;
    acceptor.until_open().await;
    let permit = enter(acceptor, &record)?;
    let mut greeting = permit.greet(&Params::default()).await?;
    let upstream = permit.pool().upstream();
    if record.has_own_password {
        let current = match record.has_outdated_password {
            true => None,
            false => upstream.inherited_password(&record.credential).await?,
        };
        greeting.password = match current {
            Some(password) => password,
            None if record.is_interrupted => return Err(password_revoked()),
            None => upstream.outdated_password(),
        };
    }
    let resets = upstream.stats_resets();
    let has_lost_writes = !record.stats_resets.is_empty()
        && (resets.is_empty() || resets.iter().any(|at| !record.stats_resets.contains(at)));
    // Only the old process can tell a crash from a reset by hand, once it has run something for the client. But it will
    // never see the server of another URL.
    if has_lost_writes && record.server.as_ref().is_none_or(|it| *it == Record::server_of(&permit.pool().config().url))
    {
        return Err(PgError::new(SqlState::CONNECTION_FAILURE, "the server may have crashed and lost its writes"));
    }
    let pool = permit.pool().twin.load_full().filter(|_| record.is_on_session_route).unwrap_or(permit.pool().clone());
    if record.follows_ddl {
        pool.upstream().catalog().doubt(&Change::unknown());
    }

    let (saved, of_pool) = (std::mem::take(&mut record.session), pool.clone());
    let is_long = saved.len() >= READ_ASIDE_FROM;
    let restore = move || Session::restore(&saved, &of_pool.upstream().catalog().current(), &of_pool.known);
    let restored =
        if is_long { tokio::task::spawn_blocking(restore).await.unwrap_or(Err(Malformed)) } else { restore() };
    let mut session = restored.map_err(unreadable)?;
    session.share(&greeting.reported, &greeting.profile.defaults);

    let cannot_listen = || PgError::new(SqlState::CONNECTION_FAILURE, "cannot listen for its notifications");
    let subscription = match (session.shared_channels().cloned(), &record.marker) {
        (None, None) => None,
        (Some(channels), Some(_)) if pool.is_session_route() == record.is_on_session_route => {
            Some(acceptor.shared.subscribe(&pool, None, channels).await.ok_or_else(cannot_listen)?)
        }
        _ => return Err(cannot_listen()),
    };
    let (placed, is_placed) = oneshot::channel();
    let adoption = Adoption { id, record, session, permit, greeting, subscription, has_lost_writes, placed };
    acceptor.shared.post(worker, Message::Handover(Handover::Adopt(Box::new(adoption))));
    is_placed.await.map_err(|_| cannot_listen())
}

fn enter(acceptor: &Acceptor, record: &Record) -> Result<ClientPermit, PgError> {
    let (shared, Record { database, role, peer, .. }) = (&acceptor.shared, record);
    if shared.config().route(database, &peer.user).is_some_and(|route| route.pool.user != *role) {
        return Err(PgError::new(SqlState::CONFIG_FILE_ERROR, "its user now has another role on the server"));
    }
    let mut permit = shared.enter(database, &peer.user, acceptor.state.load().sources.credential_of(role))?;
    // What the config or a login has given this process is newer.
    if permit.pool().credential() == Credential::None {
        permit.pool().set_credential(record.credential.clone());
    }
    record.mode.into_iter().for_each(|mode| permit.set_mode(mode));
    Ok(permit)
}

fn unreadable(_: Malformed) -> PgError {
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, "it has state that this version does not know")
}
