//! Which limit on a client's time has run out, if any.

use std::time::{Duration, Instant};

use super::host::Client;
use crate::config::{Limit, Timeout};
use crate::server::relay::Terms;
use crate::session::{Backend, IdleKind, Pins, WAIT_LIMITS};

/// Heartbeats hide idleness from the server, so pgpin enforces the server's idle timeouts as well as its own.
pub fn expired_idle_limit(
    client: &Client,
    core: Option<&Backend>,
    terms: &Terms,
    now: Instant,
) -> Option<(Timeout, Limit)> {
    // As in Postgres, a client is not idle in the middle of a batch, a `COPY` or a message.
    if core.is_some_and(|core| !core.is_between_batches()) || !client.unread().is_empty() {
        return None;
    }
    let idle = now.saturating_duration_since(client.since());
    let has_run_out = |value: &Duration| !value.is_zero() && idle >= *value;
    let timeouts = client.info.permit.timeouts();
    let configured = |timeout| Some((timeout, timeouts.get(timeout).filter(|it| has_run_out(&it.value))?.clone()));
    let pins = core.map_or(Pins::empty(), |core| core.pins() - Pins::SESSION);
    let (kind, timeout) = match pins.contains(Pins::TRANSACTION) || client.session().is_in_transaction() {
        true => (IdleKind::InTransaction, Timeout::IdleInTransaction),
        false => (IdleKind::Session, Timeout::ClientIdle),
    };
    let setting = |value: Option<Duration>, whose: &str| {
        Some((timeout, Limit { value: value.filter(has_run_out)?, origin: format!("{whose} {}", kind.name()).into() }))
    };
    let inherited = terms.profile.as_ref().and_then(|profile| match kind {
        IdleKind::Session => profile.inherited.idle_session,
        IdleKind::InTransaction => profile.inherited.idle_in_transaction,
    });
    let of_the_server = match client.session().idle_limit(kind, core) {
        own @ Some(_) => setting(own, "the session's"),
        None if kind == IdleKind::InTransaction && timeouts.is_written(timeout) => configured(timeout),
        None => setting(inherited, "the server's"),
    };
    let holds_nothing = || core.is_none_or(|core| (core.possible_pins() - Pins::SESSION - Pins::SETTING).is_empty());
    of_the_server.or_else(|| match kind {
        IdleKind::Session if pins.contains(Pins::LOCK) => configured(Timeout::IdlePinned),
        IdleKind::Session if holds_nothing() && !client.session().is_listening() => configured(Timeout::ClientIdle),
        _ => None,
    })
}

/// The limit that Postgres would have enforced by now, had the client waited this long for a lock there.
/// `of_request` are the values that its request sets, in milliseconds.
pub fn expired_lock_limit(
    client: &Client,
    terms: &Terms,
    of_request: [Option<u32>; 2],
    waited: Duration,
) -> Option<(Timeout, Limit)> {
    let inherited = terms.profile.as_ref().map(|profile| &profile.inherited);
    let limit_of = |timeout, at: usize, inherited: Option<Duration>| {
        let name = WAIT_LIMITS[at];
        let own = of_request[at].map(|millis| Duration::from_millis(millis.into())).or(client.session().duration(name));
        let value = own.or(inherited).filter(|value| !value.is_zero() && waited >= *value)?;
        let configured = client.info.permit.timeouts().get(timeout).filter(|limit| limit.value == value).cloned();
        let whose = if own.is_some() { "the session's" } else { "the server's" };
        Some((timeout, configured.unwrap_or_else(|| Limit { value, origin: format!("{whose} {name}").into() })))
    };
    limit_of(Timeout::Lock, 0, inherited.and_then(|it| it.lock))
        .or_else(|| limit_of(Timeout::Statement, 1, inherited.and_then(|it| it.statement)))
}
