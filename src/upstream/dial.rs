//! New backends.

use std::sync::Arc;
use std::time::Duration;

use super::access::Access;
use super::arming::IDLE_IN_TRANSACTION;
use super::caps::Permit;
use super::connect::Purpose;
use super::connection::Connection;
use super::facts::ServerId;
use super::identity::Identity;
use super::keeper::wait_for_catalog;
use super::kind::ArmedBy;
use super::probe::Probe;
use super::profile::Profile;
use super::refresh::{Place, current_probe};
use super::setup;
use super::target::Order;
use super::verify::settle_replaced_password;
use crate::net::Stream;
use crate::wire::{Params, PgError, SqlState};

/// How long the first backend of a database waits for the catalog, without which every statement is suspect.
const CATALOG_WAIT: Duration = Duration::from_millis(500);

/// The `application_name` of the connection that listens for all clients.
const LISTENER_NAME: &[u8] = b"pgpin listen";

/// After a backend that contradicts the probe, the server is probed and dialled again. A login trigger gets one more try,
/// in which it is known to vary.
const TRIES: usize = 3;

/// A backend that is idle, with nothing unread. Unless it is a transaction pooler's, it has [`Profile::base`].
pub struct Dialed {
    /// Parked.
    pub stream: Stream,
    pub identity: Arc<Identity>,
    pub reported: Params,
    pub profile: Arc<Profile>,
    pub epoch: u64,
    /// [`Upstream::crashes`](super::Upstream::crashes), once this backend had been heard.
    pub crashes: u64,
}

/// What a backend is wanted for.
struct Wish {
    /// The server to try first, if backends are spread over several.
    server: Option<ServerId>,
    /// It only listens, and has these startup settings.
    listener: Option<Params>,
}

/// How a new backend differs from what the probe promised.
enum Surprise {
    /// Its role's defaults, postgresql.conf or its server are newer.
    Outdated,
    /// A login trigger has done something else.
    Trigger,
    /// It cannot be used at all.
    Unfit(PgError),
}

/// The caller holds its permit.
pub(super) async fn backend(access: Access, server: Option<ServerId>) -> Result<Dialed, PgError> {
    access.role.note_use();
    let is_cold = !access.database.control.is_open();
    settle_replaced_password(&access.role, Place::Held).await;
    current_probe(&access, Place::Held).await?;
    let catalog = async {
        if is_cold {
            wait_for_catalog(&access, CATALOG_WAIT).await;
        }
        Ok(())
    };
    let wish = Wish { server, listener: None };
    Ok(tokio::try_join!(dial(&access, &wish), catalog)?.0)
}

pub(super) async fn listener(access: Access, client_encoding: Vec<u8>) -> Result<(Dialed, Permit), PgError> {
    access.role.note_use();
    let permit = access.role.target().demand_permit().await?;
    if !current_probe(&access, Place::Held).await?.0.profile.kind.keeps_backend() {
        return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, "cannot listen through a transaction pooler")
            .hint("Set session_url for this database."));
    }
    let startup = [(&b"application_name"[..], LISTENER_NAME), (b"client_encoding", &client_encoding)];
    let wish = Wish { server: None, listener: Some(startup.into_iter().collect()) };
    Ok((dial(&access, &wish).await?, permit))
}

/// A connection with exactly these startup parameters, and nothing run on it. Its identity holds its permit.
pub(super) async fn raw(access: Access, startup: Params) -> Result<(Stream, Arc<Identity>, Params), PgError> {
    let permit = access.role.target().demand_permit().await?;
    let mut attempt = access.attempt(Purpose::Bare);
    attempt.startup = startup;
    let connection = access.role.log_in(&attempt).await?;
    let identity = Identity { _permit: Some(Arc::new(permit)), ..Identity::clone(&connection.identity) };
    let reported = connection.reported().clone();
    Ok((connection.into_stream()?, Arc::new(identity), reported))
}

async fn dial(access: &Access, wish: &Wish) -> Result<Dialed, PgError> {
    let (role, mut tries) = (&access.role, 0);
    loop {
        tries += 1;
        let (probe, epoch) = current_probe(access, Place::Held).await?;
        let mut connection = log_in(access, &probe, wish).await?;
        let is_outdated = follow(access, &probe, &connection);
        let surprise = match is_outdated && tries == 1 {
            true => Some(Surprise::Outdated),
            false => prepare(&mut connection, &probe, wish).await?,
        };
        let Some(surprise) = surprise else {
            let (identity, reported) = (connection.identity.clone(), connection.reported().clone());
            let (stream, profile) = (connection.into_stream()?, probe.profile.clone());
            // The kernel must give up on a dead link before the server does, whose lease may be shorter than configured.
            let _ = stream.set_keepalive(profile.lease * 2 / 3);
            return Ok(Dialed { stream, identity, reported, profile, epoch, crashes: role.crashes.count() });
        };
        connection.close().await;
        role.profiles.doubt();
        match surprise {
            Surprise::Unfit(error) if tries > 1 => return Err(error),
            Surprise::Trigger if tries == TRIES => return Err(erratic("a login trigger")),
            Surprise::Trigger if tries > 1 => role.profiles.note_logins_vary(),
            _ => {}
        }
    }
}

async fn log_in(access: &Access, probe: &Probe, wish: &Wish) -> Result<Connection, PgError> {
    let kind = probe.profile.kind;
    let mut attempt = access.attempt(if kind.keeps_backend() { Purpose::Backend } else { Purpose::PooledBackend });
    attempt.startup = wish.listener.clone().unwrap_or_default();
    if kind.armed_by() == ArmedBy::Options {
        attempt.startup = attempt.startup.merged(&probe.arming.options());
    }
    let target = &attempt.target;
    let server = wish.server.filter(|_| target.is_balanced());
    if let Some(address) = server.and_then(|server| target.common.hosts.address_of(server, &target.url.hosts)) {
        attempt.order = Order::Near(address);
    }
    access.role.log_in(&attempt).await
}

/// A backend that ended up elsewhere than the control connection means that the server may have moved. Returns whether
/// the probe is out of date.
fn follow(access: &Access, probe: &Probe, backend: &Connection) -> bool {
    let (identity, target) = (&backend.identity, &backend.identity.target);
    if target.is_balanced() {
        return false;
    }
    let is_known = backend.facts.are_complete() && probe.profile.kind.keeps_backend();
    let has_left = |server| is_known && target.wants_the_primary() && server != identity.server;
    let control = access.database.control.occupant().map(|control| control.identity);
    if control.is_some_and(|control| control.address != identity.address || has_left(control.server)) {
        access.database.control.close();
        access.database.nudge.notify_one();
    }
    is_known && (access.role.profiles.note_facts(&backend.facts) || has_left(probe.facts.server))
}

/// Runs the setup, arms the lease, and checks both.
async fn prepare(connection: &mut Connection, probe: &Probe, wish: &Wish) -> Result<Option<Surprise>, PgError> {
    let (Probe { profile, arming, setup: expected, .. }, target) = (probe, connection.identity.target.clone());
    let armed_by = profile.kind.armed_by();
    let is_armed = profile.arming.get(IDLE_IN_TRANSACTION) == Some(connection.facts.idle_limit.as_bytes());
    // A login trigger may have set it since.
    let was_armed = is_armed || probe.triggers.is_some();
    if armed_by == ArmedBy::Options && (!was_armed || connection.identity.is_indirect()) {
        return Ok(Some(Surprise::Unfit(unarmed())));
    }
    if armed_by == ArmedBy::Nothing {
        Arc::make_mut(&mut connection.identity).backend_start = None;
        return Ok(None);
    }
    let connect_query = target.connect_query.as_deref().filter(|_| wish.listener.is_none());
    let made = setup::run(connection, probe.facts.version, probe.triggers.as_ref(), connect_query, false).await?;
    if wish.listener.is_none() && !expected.leaves_state {
        if made.leaves_state || arming.others(&made.at_login) != arming.others(&expected.at_login) {
            return Ok(Some(Surprise::Trigger));
        }
        let (made, expected) = (arming.others(&made.shown), arming.others(&expected.shown));
        if !made.iter().map(|(name, _)| name).eq(expected.iter().map(|(name, _)| name)) {
            return Ok(Some(Surprise::Unfit(erratic("connect_query"))));
        }
    }
    if armed_by == ArmedBy::Statements {
        connection.batch(&arming.set_statements()).await?;
    } else if arming.others(&made.shown) != made.shown {
        connection.batch(&arming.reset_statements()).await?;
    }
    Ok(None)
}

fn unarmed() -> PgError {
    PgError::new(SqlState::CONNECTION_REJECTED, "the settings that hold the lease did not reach the server")
        .detail("Something between pgpin and Postgres drops the options of the startup packet.")
        .hint("Point the database's URL at Postgres itself.")
}

fn erratic(what: &str) -> PgError {
    PgError::new(
        SqlState::CONNECTION_REJECTED,
        format_args!("{what} did not make the same settings on each connection"),
    )
}
