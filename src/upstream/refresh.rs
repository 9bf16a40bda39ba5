//! Keeps a role's probe true: polls for changes to what a new session would start with, and probes again after one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::access::Access;
use super::connect::Purpose;
use super::errors::{is_full, is_unanswered};
use super::facts::{Facts, POLL};
use super::probe::{Premises, Probe};
use super::profiles::Known;
use super::role::Role;
use super::rows::array;
use super::setup::LoginTriggers;
use super::slot::Lent;
use crate::wire::PgError;

/// How long a probe that finds the server full waits for the outdated backends to close, and how often it tries.
const ROOM_WAIT: Duration = Duration::from_secs(1);
const ROOM_RETRY: Duration = Duration::from_millis(100);

/// Defaults that keep changing under a probe are left to the next poll.
const MOST_PROBES: usize = 3;

/// Whether a caller has a place under the caps that it is not using yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Held,
    Wanted,
}

/// Puts in doubt the probes of those `roles` whose defaults have changed, with one query for all. With
/// `watches_for_crashes`, it reads the server's statistics too.
pub(super) async fn poll(connection: &mut Lent, roles: &[Arc<Role>], watches_for_crashes: bool) -> Result<(), PgError> {
    let probed: Vec<_> = roles.iter().filter_map(|role| Some((role, role.profiles.probe()?))).collect();
    // With the connection's own role, there is always a row.
    let oids = probed.iter().map(|(_, probe)| &probe.facts).chain([&connection.facts]).map(|facts| facts.origin.role);
    let oids = array(oids);
    let rows = connection.query_often(POLL, &[&oids, &watches_for_crashes.to_string()]).await?;
    let mut all = rows.iter().map(|row| Facts::read(&row)).collect::<Result<Vec<_>, _>>()?;
    all.sort_by_key(|facts| facts.origin.role);

    let identity = connection.identity.clone();
    let has_triggers = all.first().is_some_and(|facts| facts.origin.has_login_triggers);
    let triggers = if has_triggers { LoginTriggers::read(connection).await? } else { None };
    let is_elsewhere = |facts: &Facts| connection.keeps_backend() && facts.pid != identity.pid;
    // What was taken for Postgres or a session pooler has given the connection another backend.
    let has_changed_kind = all.first().is_some_and(is_elsewhere);
    let is_fit = all.first().is_some_and(|facts| connection.is_borrowed || identity.target.admit(facts));
    if let Some(facts) = all.first().filter(|_| !connection.is_borrowed) {
        identity.target.common.hosts.note(&identity.target.url.hosts[identity.host], &identity.address, Ok(facts));
    }
    if has_changed_kind || !is_fit {
        connection.retire();
    }

    for (role, probe) in probed {
        let Ok(index) = all.binary_search_by_key(&probe.facts.origin.role, |facts| facts.origin.role) else {
            role.profiles.note_role_dropped();
            continue;
        };
        let facts = &all[index];
        // Of a borrowed backend neither the host nor the settings are known.
        if watches_for_crashes && !connection.is_borrowed {
            role.watch_for_crash(&identity, facts);
        }
        role.note_kind_of_server(facts);
        let fits = role.target().admit(facts);
        let has_new_triggers = probe.profile.kind.keeps_backend() && triggers != probe.triggers;
        if role.profiles.note_facts(facts) || has_new_triggers || has_changed_kind || !fits {
            role.profiles.doubt();
        }
    }
    Ok(())
}

/// The role's probe, which is taken if there is none or it is in doubt. If the server refuses that, the old one serves.
pub(super) async fn current_probe(access: &Access, place: Place) -> Result<Known, PgError> {
    let profiles = &access.role.profiles;
    if let Some(current) = profiles.current() {
        return Ok(current);
    }
    let _queue = if place == Place::Wanted { Some(profiles.queue.lock().await) } else { None };
    let (mut probes, mut full_since) = (0, None::<Instant>);
    loop {
        if let Some(known) = if probes < MOST_PROBES { profiles.current() } else { profiles.known() } {
            return Ok(known);
        }
        match probe(access, place).await {
            Ok(()) => probes += 1,
            // The backends have to be replaced anyway, and closing them makes room.
            Err(error)
                if is_full(&error)
                    && profiles.has_new_origin()
                    && full_since.is_none_or(|since| since.elapsed() < ROOM_WAIT) =>
            {
                full_since.get_or_insert_with(|| {
                    profiles.raise_epoch();
                    Instant::now()
                });
                sleep(ROOM_RETRY).await;
                access.role.forgive_lack_of_room();
            }
            Err(error) => return profiles.known().filter(|_| !is_unanswered(&error)).ok_or(error),
        }
    }
}

async fn probe(access: &Access, place: Place) -> Result<(), PgError> {
    let role = &access.role;
    let permit = if place == Place::Held { None } else { Some(role.target().demand_permit().await?) };
    let _turn = role.profiles.turn.lock().await;
    if role.profiles.current().is_some() {
        return Ok(());
    }
    let attempt = access.attempt(Purpose::Own);
    let (target, credential) = (&attempt.target, &attempt.credential);
    let connection = role.log_in(&attempt).await?;
    let (earlier, logins_vary) = role.profiles.history();
    let premises = Premises { credential, earlier: earlier.as_deref(), control: &access.database.control, logins_vary };
    let (mut connection, probe) =
        Probe::take(connection, premises).await.inspect_err(|error| role.note_failure(error))?;
    // A reload may have come in between.
    if !role.owns(&connection.identity) {
        connection.close().await;
        return Ok(());
    }
    let profile = probe.profile.clone();
    if role.profiles.install(probe, target.is_balanced()) {
        let (database, user) = (&target.url.dbname, &target.user);
        if !profile.kind.keeps_backend() {
            tracing::info!(database, user, "the server is a transaction pooler, so session state needs session_url");
        } else if profile.lease < target.lease {
            tracing::info!(database, user, lease = ?profile.lease, "the server's idle timeouts shorten the lease");
        }
        if profile.login_leaves_state {
            tracing::warn!(database, user, "a login trigger leaves session state, so each backend serves one client");
        }
    }
    connection.permit = permit.or_else(|| target.common.permits.spare(&target.pool()).ok());
    match connection.permit {
        Some(_) => access.adopt(connection).await,
        None => {
            connection.close().await;
            Ok(())
        }
    }
}
