//! The chores of one database's control connection: watching the catalog and the roles' defaults, and closing when no
//! pool has backends, so that a serverless database can go to sleep.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::access::{Access, As};
use super::catalog::Refresh;
use super::database::Database;
use super::liveness::control_is_lost;
use super::refresh::{Place, current_probe, poll};
use super::role::Role;
use super::shield::patience;
use super::slot::Lent;
use super::{preference, strays};
use crate::wire::PgError;

/// Just over the catalog's own interval, so that a refresh is due each time.
const ROUND: Duration = Duration::from_millis(705);

/// After a failure, and between checks that a slow round has not let the catalog go stale.
const PAUSE: Duration = Duration::from_millis(250);

/// Each failure in a row adds one.
const MOST_PAUSES: u32 = 8;

#[derive(Default)]
struct Keeper {
    /// The catalog is being kept fresh.
    is_watching: bool,
    /// When the last poll was, and when the control connection of that time had opened.
    polled: Option<(Instant, Option<Instant>)>,
    /// Says which role is tried next for the control connection.
    turn: usize,
    failures: u32,
    last_error: Option<PgError>,
}

enum Next {
    /// Until the catalog is wanted, or for this long.
    Watch(Duration),
    Sleep(Duration),
    BackOff(Duration),
    Rest,
}

/// The roles that are in use, with the shortest and the longest of their leases.
struct Users {
    roles: Vec<Arc<Role>>,
    shortest_lease: Duration,
    longest_lease: Duration,
}

/// Ends with its database.
pub(super) async fn run(database: Weak<Database>) {
    let mut keeper = Keeper::default();
    while let Some(database) = database.upgrade() {
        let next = keeper.round(&database).await;
        let (nudge, catalog) = (database.nudge.clone(), database.catalog.clone());
        drop(database);
        match next {
            Next::Watch(pause) => tokio::select! {
                () = catalog.wanted() => {}
                _ = timeout(pause, nudge.notified()) => {}
            },
            Next::Sleep(pause) => drop(timeout(pause, nudge.notified()).await),
            Next::BackOff(pause) => sleep(pause).await,
            Next::Rest => nudge.notified().await,
        }
    }
}

/// Returns once the catalog is fresh, a refresh has failed, nobody is left to make one, or `limit` has passed.
pub(super) async fn wait_for_catalog(access: &Access, limit: Duration) {
    let Access { role, database } = access;
    let catalog = &database.catalog;
    if catalog.is_fresh() || role.target().is_replica() {
        return;
    }
    let (ticket, began) = (catalog.request_refresh(), Instant::now());
    let is_pending = || !catalog.is_fresh() && !catalog.has_refreshed(ticket);
    while is_pending() && (database.control.is_open() || role.has_backends()) && began.elapsed() < limit {
        role.note_use();
        sleep(Duration::from_millis(1).max(began.elapsed() / 10)).await;
    }
}

impl Keeper {
    async fn round(&mut self, database: &Arc<Database>) -> Next {
        let evicted = database.evicted.notified();
        let (catalog, roles) = (&database.catalog, database.roles_in_use());
        let control = database.control.occupant();
        // A role that has gone quiet keeps no connection for the others.
        if control.is_some_and(|control| !roles.iter().any(|role| role.owns(&control.identity))) {
            database.control.close();
        }
        let Some(users) = Users::of(roles, database.control.is_open()) else {
            if std::mem::take(&mut self.is_watching) {
                catalog.invalidate();
            }
            // An eviction ends by itself.
            return if database.roles().iter().any(|role| role.has_backends()) {
                Next::Sleep(PAUSE)
            } else {
                Next::Rest
            };
        };
        self.is_watching = true;
        let overdue = async {
            loop {
                sleep(PAUSE).await;
                catalog.expire_if_late();
            }
        };
        let access = Access { role: self.choose_role(database, &users), database: database.clone() };
        let done = tokio::select! {
            done = self.chores(&access, &users) => done,
            () = evicted => return Next::Sleep(Duration::ZERO),
            () = overdue => Ok(()),
        };
        let longest_pause = users.shortest_lease / 6;
        let Err(error) = done else {
            (self.failures, self.last_error) = (0, None);
            let next = if access.role.target().is_replica() { Next::Sleep } else { Next::Watch };
            return next(ROUND.min(longest_pause));
        };
        // The next round may come too late.
        if catalog.is_fresh() && catalog.is_due() {
            catalog.invalidate();
        }
        if self.last_error.as_ref() != Some(&error) {
            let target = access.role.target();
            tracing::warn!(%error, database = target.url.dbname, user = target.user, "the control connection failed");
        }
        (self.failures, self.last_error) = ((self.failures + 1).min(MOST_PAUSES), Some(error));
        Next::BackOff((self.failures * PAUSE).min(longest_pause))
    }

    /// The control connection's role. While there is none, the roles that have backends take turns to try.
    fn choose_role(&mut self, database: &Database, users: &Users) -> Arc<Role> {
        let control = database.control.occupant().filter(|_| self.failures == 0);
        let owner = control.and_then(|control| users.roles.iter().find(|role| role.owns(&control.identity)));
        let role = owner.unwrap_or_else(|| {
            self.turn = self.turn.wrapping_add(1);
            let busy: Vec<_> = users.roles.iter().filter(|role| role.has_backends()).collect();
            busy.get(self.turn % busy.len().max(1)).copied().unwrap_or(&users.roles[0])
        });
        role.clone()
    }

    async fn chores(&mut self, access: &Access, users: &Users) -> Result<(), PgError> {
        let (database, catalog) = (&access.database, &access.database.catalog);
        let connection = async || {
            let mut connection = access.for_a_chore(As::AnyRole).await?;
            connection.patience = Some(patience(users.longest_lease));
            Ok::<_, PgError>(connection)
        };
        // The poll is also what keeps the link warm.
        let age = users.shortest_lease / 7;
        let opened_at = || database.control.occupant().map(|control| control.identity.opened_at);
        if self.polled.is_none_or(|(at, on)| at.elapsed() > age || on != opened_at()) {
            poll(&mut connection().await?, &users.roles, true).await?;
            self.polled = Some((Instant::now(), opened_at()));
        }
        for role in &users.roles {
            attend_to(Access { role: role.clone(), database: database.clone() });
        }
        if catalog.is_due() && !access.role.target().is_replica() {
            refresh_catalog(connection().await?, database, users.longest_lease).await?;
        }
        Ok(())
    }
}

impl Users {
    /// `None` if nothing needs watching.
    fn of(roles: Vec<Arc<Role>>, is_control_open: bool) -> Option<Self> {
        let leases = || roles.iter().map(|role| role.lease());
        let (shortest_lease, longest_lease) = (leases().min()?, leases().max()?);
        let is_needed = is_control_open || roles.iter().any(|role| role.has_backends());
        is_needed.then_some(Self { roles, shortest_lease, longest_lease })
    }
}

/// Starts what must be done as one role, without waiting for it.
fn attend_to(access: Access) {
    let (role, now) = (&access.role, Instant::now());
    let (lease, common) = (role.lease(), role.target().common.clone());
    let is_in_doubt = role.profiles.known().is_some() && role.profiles.current().is_none();
    if is_in_doubt && role.has_backends() && role.profiles.queue.try_lock().is_ok() {
        let access = access.clone();
        tokio::spawn(async move { drop(current_probe(&access, Place::Wanted).await) });
    }
    if role.has_backends() && role.start_standby_search() {
        tokio::spawn(preference::return_to_standby(access.clone()));
    }
    if role.sweeps.lock().begin(lease, &common.pace, now) {
        tokio::spawn(async move {
            let swept = async { strays::sweep(&mut *access.for_a_chore(As::OwnRole).await?, lease).await };
            if let Err(error) = swept.await {
                tracing::debug!(%error, "could not look for stray connections");
            }
            common.pace.ended(now);
        });
    }
}

async fn refresh_catalog(mut connection: Lent, database: &Arc<Database>, lease: Duration) -> Result<(), PgError> {
    let common = connection.identity.target.common.clone();
    let is_control = database.is_control(&connection);
    // A big catalog may keep the server silent for longer than any other query would.
    let patience = connection.patience.take_if(|_| is_control);
    let refreshed = tokio::select! {
        refreshed = database.catalog.refresh(&mut connection) => refreshed,
        error = control_is_lost(database, lease), if is_control => Err(error),
    };
    connection.patience = connection.patience.or(patience);
    if refreshed? == (Refresh::Changed { new_suspects: true }) {
        common.alarm.notify_one();
    }
    Ok(())
}
