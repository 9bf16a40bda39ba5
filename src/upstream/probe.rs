//! The server probe: what pgpin learns about a server and a role from a new connection.

use std::sync::Arc;
use std::time::Duration;

use super::arming::{Arming, IDLE_IN_TRANSACTION, IDLE_SESSION};
use super::connect::{Attempt, Purpose};
use super::connection::Connection;
use super::defaults::Defaults;
use super::errors::is_full;
use super::facts::Facts;
use super::identity::Identity;
use super::kind::{ArmedBy, Kind};
use super::profile::{Inherited, Profile};
use super::setup::{self, LoginTriggers, Outcome};
use super::shield::shield;
use super::slot::Slot;
use crate::auth::keys::Credential;
use crate::session::{DEFERRABLE, ISOLATION};
use crate::sql::Isolation;
use crate::wire::{Params, PgError};

/// A server's idle timeouts shorten the lease down to this. Below it, an ordinary stall would pass for a lost link.
const SHORTEST_INHERITED_LEASE: Duration = Duration::from_secs(3);

/// How long the second connection to a pooler waits for a place under the caps.
const SECOND_PERMIT_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Probe {
    pub profile: Arc<Profile>,
    pub arming: Arming,
    /// The ParameterStatus values of a login with no settings.
    pub baseline: Params,
    pub facts: Facts,
    pub defaults: Defaults,
    pub triggers: Option<LoginTriggers>,
    /// What the login triggers and `connect_query` did in the rehearsal.
    pub setup: Outcome,
}

/// What a probe starts from.
pub(super) struct Premises<'a> {
    pub credential: &'a Credential,
    pub earlier: Option<&'a Probe>,
    /// The database's control connection.
    pub control: &'a Arc<Slot>,
    /// Login triggers have been seen to make different settings each time.
    pub logins_vary: bool,
}

impl Probe {
    /// Takes a new connection, and gives back one that is fit for pgpin's own queries. Only the test for a pooler has two
    /// open at once.
    pub async fn take(mut connection: Connection, premises: Premises<'_>) -> Result<(Connection, Self), PgError> {
        let (identity, facts) = (connection.identity.clone(), connection.facts.clone());
        let (target, reported) = (&identity.target, connection.reported().clone());
        let kind = tell_kind(&mut connection, &premises).await?;
        shield(&mut connection, kind, Some(target.lease)).await?;
        let earlier = premises.earlier.map(|earlier| &earlier.defaults);
        let (defaults, mut unmovable) = Defaults::read(&mut connection, earlier, premises.control).await?;
        // It cannot be changed once a session has touched a temporary table.
        unmovable.insert(Box::from(*b"temp_buffers"));

        // A transaction pooler's backends logged in long ago, and have served others since.
        let has_triggers = facts.origin.has_login_triggers && kind.keeps_backend();
        let triggers = if has_triggers { LoginTriggers::read(&mut connection).await? } else { None };
        let mut setup = Outcome::default();
        if triggers.is_some() || target.connect_query.is_some() {
            connection.close().await;
            setup = rehearse(&identity, kind, facts.version, triggers.as_ref(), &premises).await?;
            connection = log_in_beside(&identity, premises.credential, Purpose::Own).await?;
            shield(&mut connection, kind, Some(target.lease)).await?;
        }

        let starting = |name: &str| setup.raw(name).or_else(|| defaults.starting(name));
        let inherited = read_timeouts(starting);
        let (lease, arming) = match kind.armed_by() {
            ArmedBy::Nothing => (target.lease, Arming::default()),
            ArmedBy::Options | ArmedBy::Statements => {
                let limits = [inherited.idle_session, inherited.idle_in_transaction].into_iter().flatten();
                let lease = limits.map(|limit| limit.max(SHORTEST_INHERITED_LEASE)).fold(target.lease, Duration::min);
                (lease, Arming::for_server(&mut connection, lease).await?)
            }
        };
        let made = arming.others(&setup.repeatable());
        let profile = Profile {
            serial: premises.earlier.map_or(0, |earlier| earlier.profile.serial),
            version: facts.version,
            kind,
            superuser: facts.origin.superuser,
            default_role: defaults.starting("role") != Some(b"none"),
            deferrable: setup.shown.get(DEFERRABLE).is_some() || defaults.starting(DEFERRABLE) == Some(b"on"),
            isolation: starting(ISOLATION).map(Isolation::named).unwrap_or_default(),
            search_path: defaults.starting("search_path").unwrap_or_default().into(),
            async_commit: starting("synchronous_commit") == Some(b"off"),
            arming: arming.shown.clone(),
            base: if kind.armed_by() == ArmedBy::Statements { made.merged(&arming.shown) } else { made.clone() },
            login_settings: made.filtered(|name| made.get(name) == setup.at_login.get(name)),
            login_leaves_state: setup.leaves_state,
            defaults: arming.others(&defaults.written),
            fallbacks: arming.others(&defaults.fallbacks),
            inherited,
            unmovable: target.common.unmovable.share(unmovable),
            lease,
        };
        let name = setup.at_login.get("application_name").or_else(|| defaults.starting("application_name"));
        let baseline = reported.with(b"application_name", name.unwrap_or_default());
        let profile = match premises.earlier {
            Some(earlier) if *earlier.profile == profile => earlier.profile.clone(),
            _ => Arc::new(Profile { serial: profile.serial + 1, ..profile }),
        };
        Ok((connection, Self { profile, arming, baseline, facts, defaults, triggers, setup }))
    }

    /// Whether backends that were opened under `earlier` are as good as new ones.
    pub fn agrees_with(&self, earlier: &Self, is_balanced: bool) -> bool {
        Arc::ptr_eq(&self.profile, &earlier.profile)
            && (&self.arming, &self.baseline, &self.triggers) == (&earlier.arming, &earlier.baseline, &earlier.triggers)
            && (is_balanced || self.facts.server == earlier.facts.server)
    }
}

fn read_timeouts<'a>(starting: impl Fn(&str) -> Option<&'a [u8]>) -> Inherited {
    let timeout = |name| {
        let millis: u64 = str::from_utf8(starting(name)?).ok()?.parse().ok()?;
        (millis > 0).then(|| Duration::from_millis(millis))
    };
    Inherited {
        idle_session: timeout(IDLE_SESSION),
        idle_in_transaction: timeout(IDLE_IN_TRANSACTION),
        lock: timeout("lock_timeout"),
        statement: timeout("statement_timeout"),
        transaction: timeout("transaction_timeout"),
    }
}

/// With no room for a second connection, a pooler is taken for what it was before, or else for a transaction pooler.
async fn tell_kind(first: &mut Connection, premises: &Premises<'_>) -> Result<Kind, PgError> {
    let identity = first.identity.clone();
    if !identity.is_indirect() {
        return Ok(Kind::Direct);
    }
    let second = async {
        let permit = identity.target.common.permits.demand(&identity.target.pool(), Some(SECOND_PERMIT_WAIT)).await?;
        Ok((log_in_beside(&identity, premises.credential, Purpose::Bare).await?, permit))
    };
    let (mut second, _permit) = match second.await {
        Err(error) if is_full(&error) => {
            let known = premises.earlier.map(|earlier| earlier.profile.kind);
            return Ok(known.filter(|&kind| kind != Kind::Direct).unwrap_or(Kind::Pooled));
        }
        second => second?,
    };
    let kind = Kind::of_pooler(first, &mut second).await?;
    second.close().await;
    Ok(kind)
}

/// Behind a transaction pooler `connect_query` is rolled back, and never run for real.
async fn rehearse(
    beside: &Identity,
    kind: Kind,
    version: u32,
    triggers: Option<&LoginTriggers>,
    premises: &Premises<'_>,
) -> Result<Outcome, PgError> {
    let run = async |connect_query| {
        let mut connection = log_in_beside(beside, premises.credential, Purpose::Bare).await?;
        let outcome = setup::run(&mut connection, version, triggers, connect_query, !kind.keeps_backend()).await;
        connection.close().await;
        outcome
    };
    let mut outcome = run(beside.target.connect_query.as_deref()).await?;
    if triggers.is_some() && !outcome.leaves_state {
        outcome.leaves_state = premises.logins_vary || {
            let again = run(None).await?;
            again.leaves_state || again.at_login != outcome.at_login
        };
    }
    Ok(outcome)
}

async fn log_in_beside(other: &Identity, credential: &Credential, purpose: Purpose) -> Result<Connection, PgError> {
    Attempt::new(&other.target, credential.clone(), purpose).run_beside(other, other.target.connect_limit()).await
}
