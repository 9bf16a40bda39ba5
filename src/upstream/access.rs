//! Which connection does pgpin's own work for a role.
//!
//! 1. The database's control connection, if any role will do or it has logged in as this one.
//! 2. A spare: a short-lived connection as this role. One also stands in while the control connection is slow or silent,
//!    or a backend is on another server.
//! 3. Where neither can be opened, as when a cap is reached, a backend that is borrowed from the pool.
//! 4. For a client that waits, with no backend to borrow, a spare for which others make room.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::at_work;
use super::connect::{Attempt, Purpose};
use super::connection::Connection;
use super::database::Database;
use super::defaults;
use super::errors::{is_full, is_outage};
use super::facts::ServerId;
use super::identity::Identity;
use super::kind::Kind;
use super::role::{GRACE, Role, Spare};
use super::rows::Rows;
use super::shield::shield;
use super::slot::{Lent, Occupant, Turn, Vacancy};
use super::target::Order;
use crate::wire::PgError;

/// How long a query waits for the control connection before it takes a spare.
const BUSY_WAIT: Duration = Duration::from_secs(2);

/// Behind a load balancer it may take several logins to reach one server; after a restart or a failover, none will.
const LOGINS_TO_FIND_A_SERVER: usize = 4;

#[derive(Clone)]
pub(super) struct Access {
    pub role: Arc<Role>,
    pub database: Arc<Database>,
}

/// Whose privileges a query needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum As {
    AnyRole,
    /// A role can neither see what another's backends are doing, nor end them.
    OwnRole,
}

/// Whether others close to make room for a new connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    Optional,
    Needed,
}

impl Access {
    /// Runs one statement that is safe to run twice, after `first` in the same transaction.
    pub async fn query(&self, who: As, first: Option<&str>, sql: &str, params: &[&str]) -> Result<Rows, PgError> {
        let mut connection = self.connection(who).await?;
        match connection.query_after(first, sql, params).await {
            Err(_) if connection.was_closed() => drop(connection),
            rows => return rows,
        }
        self.connection(who).await?.query_after(first, sql, params).await
    }

    /// A connection to whichever server the pool would dial.
    pub async fn connection(&self, who: As) -> Result<Lent, PgError> {
        self.anywhere(who, Urgency::Needed).await
    }

    /// The same for work that no client waits for, so nothing closes to make room.
    pub async fn for_a_chore(&self, who: As) -> Result<Lent, PgError> {
        self.anywhere(who, Urgency::Optional).await
    }

    async fn anywhere(&self, who: As, urgency: Urgency) -> Result<Lent, PgError> {
        let refusal = match self.control(who).await {
            Ok(Some(control)) => return Ok(control),
            Ok(None) => None,
            Err(error) => Some(error),
        };
        let vacancy = match self.role.spare(Spare::Anywhere).turn().await {
            Turn::Open(spare) => return Ok(spare),
            Turn::Vacant(vacancy) => vacancy,
        };
        let opening = self.announce();
        let opened = match refusal {
            Some(error) => Err(error),
            None => self.open(None, Urgency::Optional).await,
        };
        match opened {
            Ok(connection) => Ok(self.keep(vacancy, connection, GRACE)),
            Err(error) => {
                drop(opening);
                self.stand_in(vacancy, None, who, urgency, error).await
            }
        }
    }

    /// The control connection, if it is open on that server and is free within `wait`.
    pub async fn control_on(&self, server: ServerId, who: As, wait: Duration) -> Option<Lent> {
        let suits = |control: &Identity| control.server == server && self.may_use(control, who);
        self.database.control.occupant().filter(|control| suits(&control.identity))?;
        match timeout(wait, self.database.control.turn()).await.ok()? {
            Turn::Open(control) if suits(&control.identity) => Some(control),
            _ => None,
        }
    }

    /// A connection as this role to the server that `other` is on, other than the control connection. After a restart or
    /// a failover it is to whichever server has that address.
    pub async fn beside(&self, other: &Identity, which: Spare) -> Result<Lent, PgError> {
        let (slot, mut logins) = (self.role.spare(which), 0);
        loop {
            let spare = match slot.turn().await {
                Turn::Open(spare) => spare,
                Turn::Vacant(vacancy) => {
                    logins += 1;
                    match self.open(Some(other), Urgency::Optional).await {
                        Ok(connection) if which == Spare::Reaper => self.keep(vacancy, connection, GRACE / 8),
                        Ok(connection) => self.keep(vacancy, connection, GRACE),
                        Err(error) => {
                            return self.stand_in(vacancy, Some(other), As::OwnRole, Urgency::Optional, error).await;
                        }
                    }
                }
            };
            if spare.identity.server == other.server || logins == LOGINS_TO_FIND_A_SERVER {
                return Ok(spare);
            }
            spare.retire();
        }
    }

    /// A connection that no other kind of work shares, and that closes once it has been `idle` for so long.
    pub async fn dedicated(
        &self,
        (which, beside): (Spare, Option<&Identity>),
        urgency: Urgency,
        idle: Duration,
    ) -> Result<Lent, PgError> {
        match self.role.spare(which).turn().await {
            Turn::Open(spare) => Ok(spare),
            Turn::Vacant(vacancy) => {
                let _opening = self.announce();
                Ok(self.keep(vacancy, self.open(beside, urgency).await?, idle))
            }
        }
    }

    /// An attempt that goes to the control connection's host first, unless backends are spread over the hosts.
    pub fn attempt(&self, purpose: Purpose) -> Attempt {
        let mut attempt = self.role.attempt(purpose);
        let follows = purpose == Purpose::Own || !attempt.target.is_balanced();
        if let Some(control) = self.database.control.occupant().filter(|_| follows) {
            attempt.order = Order::Near(control.identity.address.clone());
        }
        attempt
    }

    /// Keeps a shielded connection that has a permit: as the control connection if there is none, or else as a spare.
    pub async fn adopt(&self, mut connection: Connection) -> Result<(), PgError> {
        if let Some(vacancy) = self.database.control.vacancy() {
            prepare_control(&mut connection).await?;
            self.database.install(vacancy, connection);
        } else if let Some(vacancy) = self.role.spare(Spare::Anywhere).vacancy() {
            self.keep(vacancy, connection, GRACE / 8);
        } else {
            connection.close().await;
        }
        Ok(())
    }

    fn announce(&self) -> impl Send + use<> {
        let target = self.role.target();
        target.common.permits.announce(&target.pool())
    }

    fn may_use(&self, connection: &Identity, who: As) -> bool {
        who == As::AnyRole || self.role.owns(connection)
    }

    /// The control connection, which is opened as this role if need be. `None` if it is another role's, or stays busy.
    async fn control(&self, who: As) -> Result<Option<Lent>, PgError> {
        let slot = &self.database.control;
        let is_stuck = |control: &Occupant| control.silence.since().is_some_and(|since| since.elapsed() > BUSY_WAIT);
        loop {
            let wait = match slot.occupant() {
                Some(control) if slot.is_open() && !self.may_use(&control.identity, who) => return Ok(None),
                Some(control) if is_stuck(&control) => BUSY_WAIT / 100,
                _ => BUSY_WAIT,
            };
            match timeout(wait, slot.turn()).await {
                Ok(Turn::Open(control)) => return Ok(self.may_use(&control.identity, who).then_some(control)),
                Ok(Turn::Vacant(vacancy)) => {
                    let _opening = self.announce();
                    let mut connection = self.open(None, Urgency::Optional).await?;
                    prepare_control(&mut connection).await?;
                    return Ok(Some(self.database.install(vacancy, connection)));
                }
                // The one in front is logging in, and its result is as good as a new attempt's.
                Err(_) if slot.occupant().is_none() => {}
                Err(_) => return Ok(None),
            }
        }
    }

    /// What does the work of a connection that could not be opened.
    async fn stand_in(
        &self,
        vacancy: Vacancy,
        beside: Option<&Identity>,
        who: As,
        urgency: Urgency,
        error: PgError,
    ) -> Result<Lent, PgError> {
        if is_outage(&error) {
            return Err(error);
        }
        let mut lenders = vec![self.role.clone()];
        if who == As::AnyRole {
            lenders.extend(self.database.roles_in_use());
        }
        for role in lenders {
            if let Some(borrowed) = role.borrow().await {
                return borrowed.map(Lent::once);
            }
        }
        if !is_full(&error) || urgency == Urgency::Optional {
            return Err(error);
        }
        Ok(self.keep(vacancy, self.open(beside, Urgency::Needed).await?, GRACE))
    }

    async fn open(&self, beside: Option<&Identity>, urgency: Urgency) -> Result<Connection, PgError> {
        let mut attempt = match beside {
            // A reload may have pointed the pool elsewhere since.
            Some(other) => Attempt::new(&other.target, self.role.passwords.credential(), Purpose::Own),
            None => self.attempt(Purpose::Own),
        };
        attempt.makes_room = urgency == Urgency::Needed;
        let target = &attempt.target;
        let permit = match urgency {
            Urgency::Optional => target.common.permits.spare(&target.pool())?,
            Urgency::Needed => target.demand_permit().await?,
        };
        let mut connection = match beside {
            Some(other) => self.role.log_in_beside(&attempt, other).await?,
            None => self.role.log_in(&attempt).await?,
        };
        connection.permit = Some(permit);
        let kind = match (Kind::presumed(&connection), self.role.profiles.probe()) {
            (Kind::Pooled, Some(probe)) if probe.profile.kind == Kind::Proxied => Kind::Proxied,
            (presumed, _) => presumed,
        };
        shield(&mut connection, kind, Some(target.lease)).await?;
        Ok(connection)
    }

    fn keep(&self, vacancy: Vacancy, connection: Connection, idle: Duration) -> Lent {
        let slot = vacancy.slot().clone();
        let spare = vacancy.fill(connection);
        spare.identity.target.common.permits.add_optional(&slot);
        spare.close_when_idle_for(idle);
        spare
    }
}

async fn prepare_control(connection: &mut Connection) -> Result<(), PgError> {
    if connection.keeps_backend() && !connection.facts.origin.has_login_triggers {
        connection.defaults = Some(defaults::written(connection).await?);
    }
    at_work::rehearse(connection).await
}
