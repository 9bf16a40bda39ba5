//! A client's login, the pool that serves it, and its departure.

use std::sync::Arc;
use std::time::Instant;

use bytes::BufMut;
use tracing::{Level, info};

use super::conn::{Conn, Ready};
use super::host::{Client, ClientInfo, Relay};
use super::identity::ClientIdentity;
use super::pools::Pools;
use crate::config::{Config, PoolMode, Timeouts};
use crate::pool::{ClientKey, ClientState, Mode, PoolKey};
use crate::server::pools::{SESSION_DEFAULTS, session_default};
use crate::server::relay::{Parting, Peer, Socket};
use crate::server::{Arrival, CancelKey, ClientId, ClientPermit, Count, Pool, errors, throttle};
use crate::session::{Backend, Pins, Session};
use crate::upstream::PasswordId;
use crate::wire::backend::{self, Status};
use crate::wire::{Sink, put_frame};

pub fn admit(relay: &mut Relay, pools: &mut Pools, ready: &Arc<Ready>, id: ClientId, arrival: Arrival) {
    let Arrival { mut stream, unread, unsent, permit, peer, startup, greeting, key } = arrival;
    if let Err(error) = stream.resume() {
        return info!(client = %peer.address, reason = %error, "client disconnected");
    }
    let home = pools.key_of(relay, permit.pool());
    let keeps_backend = pools.terms_for(relay, home, &greeting.profile).policy.keeps_backend;
    let mut settings = permit.settings(&startup);
    if !keeps_backend {
        settings = greeting.profile.base.merged(&settings);
    }
    let session = Session::new(&settings.merged(&greeting.profile.login_settings), greeting.reported);
    let session = session.with_defaults(greeting.profile.defaults.clone()).with_given(&startup);
    let (mode, now) = (mode_of(&permit), relay.now());
    let needs_session_route = !keeps_backend && (mode == Mode::Session || session.has_untracked_settings());
    relay.context_mut(home).stats.add(Count::Logins, u64::from(mode != Mode::Internal));
    let entrant = Entrant { id, permit, peer, key, password: greeting.password };
    let client = add(relay, home, entrant, session, now, |client| {
        let mut conn = Conn::new(stream);
        conn.set_waker(ready.waker(Peer::Client(client)));
        conn.buffer().extend_from_slice(&unsent);
        conn
    });
    if needs_session_route {
        reroute(relay, pools, client, true);
    }

    // A client with a session of its own is told its backend's real pid, if a backend can be had soon.
    let (scheduler, pool) = (relay.scheduler(), relay.client(client).map_or(home, Client::pool));
    let (rules, source) = (scheduler.rules(pool), &relay.context(pool).source);
    let is_session_pool = source.config.mode == PoolMode::Session;
    let is_at_hand = !is_session_pool || scheduler.has_free(pool) || source.pool.capacity.quota.vacancies() > 0;
    if mode == Mode::Session && !rules.paused && unread.is_empty() && is_at_hand {
        return relay.enqueue(client, None);
    }
    welcome(relay, client, None);
    if !unread.is_empty() {
        relay.client_sent(client, &unread);
    }
}

/// Who a new client is, whether it has logged in here or comes from another process.
pub struct Entrant {
    pub id: ClientId,
    pub permit: ClientPermit,
    pub peer: crate::server::Peer,
    pub key: CancelKey,
    pub password: PasswordId,
}

pub fn add(
    relay: &mut Relay,
    home: PoolKey,
    Entrant { id, permit, peer, key, password }: Entrant,
    session: Session,
    since: Instant,
    conn: impl FnOnce(ClientKey) -> Conn,
) -> ClientKey {
    let identity = ClientIdentity::new(peer, key, &mut relay.context_mut(home).source.last_provenance);
    let crashes = |pool: &Pool| pool.upstream().crashes() as u16;
    let crashes = [crashes(permit.pool()), permit.pool().twin.load().as_deref().map_or(0, crashes)];
    let mode = mode_of(&permit);
    let info = ClientInfo { permit, identity, password, crashes, old_timeouts: None, reading: None };
    relay.add_client(home, |client| Client::new(id, mode, session, conn(client), info, since))
}

/// Ends a client's login. `pid` is that of the backend that it keeps, if it has one.
pub fn welcome(relay: &mut Relay, key: ClientKey, pid: Option<i32>) {
    let Some(client) = relay.client_mut(key) else { return };
    let reported = client.session().reported().clone();
    let (identity, out) = (&mut client.info.identity, client.socket.buffer());
    identity.pid = pid.unwrap_or(identity.pid);
    reported.iter().for_each(|(name, value)| backend::put_parameter_status(out, name, value));
    put_frame(out, backend::KEY_DATA, |body| {
        body.put_i32(identity.pid);
        body.put_slice(identity.secret());
    });
    backend::put_ready(out, Status::Idle);
    let pid = client.info.identity.pid;
    client.session_mut().set_pid(pid);
    client.end_login();
    client.socket.flush();
}

/// Gives a client the mode and the timeouts of the present config.
pub fn reconfigure(relay: &mut Relay, config: &Config, key: ClientKey) {
    let has_backend = relay.server_of(key).is_some();
    let Some(client) = relay.client_mut(key) else { return };
    client.set_mode(mode_of(&client.info.permit));
    let ClientInfo { permit, identity, old_timeouts, .. } = &mut client.info;
    let Some(route) = config.route(&permit.pool.config().database, identity.user()) else { return };
    let old = std::mem::replace(&mut permit.timeouts, permit.pool.share_timeouts(route.timeouts));
    old_timeouts.get_or_insert(old);
    if has_backend { client.watch(true) } else { update_defaults(client) }
}

/// The timeouts that are settings can change only while the client has no backend.
pub fn update_defaults(client: &mut Client) {
    let Some(old_timeouts) = client.info.old_timeouts.take() else { return };
    let old = SESSION_DEFAULTS.map(|(timeout, _)| session_default(&old_timeouts, timeout));
    let timeouts = Arc::clone(client.info.permit.timeouts());
    change_defaults(client.session_mut(), old, &timeouts);
}

pub fn change_defaults(session: &mut Session, old: [Option<String>; 2], timeouts: &Timeouts) {
    for ((timeout, name), old) in SESSION_DEFAULTS.into_iter().zip(old) {
        let new = session_default(timeouts, timeout);
        if old != new {
            let [old, new] = [&old, &new].map(|value| value.as_ref().map(String::as_bytes));
            session.change_default(name, old, new);
        }
    }
}

/// Moves an idle client to the pool that serves `session_url`, or back once it has no more need of that.
pub fn reroute(relay: &mut Relay, pools: &mut Pools, key: ClientKey, needs_session_route: bool) {
    let Some(client) = relay.client(key) else { return };
    let (current, session) = (&relay.context(client.pool()).source.pool, client.session());
    let can_return = current.is_session_route()
        && !session.is_listening()
        && !session.has_own_settings()
        && !session.has_untracked_settings();
    let next = match needs_session_route {
        true => current.twin.load_full(),
        false => can_return.then(|| Arc::clone(client.info.permit.pool())),
    };
    let is_away = next.as_ref().unwrap_or(current).is_session_route();
    if let Some(next) = next {
        let pool = pools.key_of(relay, &next);
        relay.move_client(key, pool);
    }
    if let Some(client) = relay.client_mut(key) {
        client.watch(is_away);
    }
}

/// Disconnects a client that holds nothing and wants nothing, if its pool is closing.
pub fn end_if_closing(relay: &mut Relay, key: ClientKey, is_shutdown: bool) {
    let (Some((pool, state)), Some(client)) = (relay.scheduler().client(key), relay.client(key)) else { return };
    // In session mode a client keeps its backend whether it has anything there or not.
    let is_unused =
        |core: &Backend| core.is_at_rest() && (core.possible_pins() - Pins::SESSION - Pins::SETTING).is_empty();
    let has_idle_session = client.mode() == Mode::Session
        && client.unread().is_empty()
        && relay.server_of(key).is_some_and(|(_, server)| is_unused(server.core()));
    if state != ClientState::Idle && !(is_shutdown && has_idle_session) {
        return;
    }
    let is_closing = is_shutdown || relay.context(pool).source.pool.is_retired();
    let ends = is_closing && !client.is_moving() && !client.has_ended() && !client.socket.is_blocked();
    if ends {
        relay.end_client(key, errors::closing(is_shutdown));
    }
}

pub fn log_parting(config: &Config, client: &Client, parting: &Parting, held: Pins) {
    let is_news = config.log.disconnections || matches!(parting, Parting::Ended(_));
    if client.mode() == Mode::Internal || (!is_news && !tracing::enabled!(Level::DEBUG)) {
        return;
    }
    let pool = client.info.permit.pool().config();
    // Who has lost a lock or a transaction is always told.
    if let (Parting::Ended(error), true) = (parting, held.is_empty() && !config.log.disconnections)
        && !throttle::admits("client disconnected", Some(&pool), error.code())
    {
        return;
    }
    let (reason, detail) = match parting {
        Parting::Goodbye => ("client said goodbye".into(), None),
        Parting::Vanished(reason) => (String::from(*reason), None),
        Parting::Ended(error) => (error.to_string(), error.field(b'D').map(String::from_utf8_lossy)),
    };
    info!(
        id = client.id().0,
        database = pool.database,
        user = client.info.identity.user(),
        client = %client.info.identity.address,
        held = (!held.is_empty()).then(|| tracing::field::display(held)),
        reason,
        detail = detail.as_deref(),
        "client disconnected"
    );
}

fn mode_of(permit: &ClientPermit) -> Mode {
    match permit.mode() {
        _ if permit.is_internal() => Mode::Internal,
        PoolMode::Session => Mode::Session,
        PoolMode::Transaction | PoolMode::Statement => Mode::Transaction,
    }
}
