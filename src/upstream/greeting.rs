//! What a client is told when it logs in: the ParameterStatus values that a direct login would get.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;

use super::connection::Connection;
use super::defaults::PER_TRANSACTION;
use super::passwords::PasswordId;
use super::probe::Probe;
use super::profile::Profile;
use super::rows::array;
use crate::wire::{Params, PgError};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(512).unwrap();

const APPLICATION_NAME: &[u8] = b"application_name";

/// Startup values are bytes in the server's encoding, whatever the client's is.
const TRY: &str = "SELECT count(set_config(convert_from(decode(name, 'hex'), getdatabaseencoding()), \
        convert_from(decode(value, 'hex'), getdatabaseencoding()), true)) \
    FROM unnest($1::text[], $2::text[]) AS tried (name, value)";

/// These could end the connection, so each is turned off again as soon as it has been tried.
const DANGEROUS: [&str; 5] = [
    "statement_timeout",
    "transaction_timeout",
    "idle_in_transaction_session_timeout",
    "tcp_user_timeout",
    "exit_on_error",
];

#[derive(Clone, Debug)]
pub struct Greeting {
    pub profile: Arc<Profile>,
    pub reported: Params,
    /// [`PasswordId::UNRELATED`], until the login puts in the result of
    /// [`confirm_password`](super::Upstream::confirm_password).
    pub password: PasswordId,
}

impl Greeting {
    pub(super) fn new(probe: &Probe, reported: Params) -> Self {
        Self { profile: probe.profile.clone(), reported, password: PasswordId::UNRELATED }
    }
}

/// By startup settings.
pub(super) struct Greetings {
    cache: LruCache<Params, Params>,
}

impl Default for Greetings {
    fn default() -> Self {
        let mut cache = LruCache::unbounded();
        cache.resize(CAPACITY);
        Self { cache }
    }
}

impl Greetings {
    pub fn get(&mut self, probe: &Probe, startup: &Params) -> Option<Params> {
        if let Some(reported) = self.cache.get(startup) {
            return Some(reported.clone());
        }
        let rest = trial_settings(startup);
        let needs_no_trial =
            rest.is_empty() && probe.arming.others(&probe.profile.base) == probe.profile.login_settings;
        let reported = if needs_no_trial { probe.baseline.clone() } else { self.cache.get(&rest)?.clone() };
        let name = plain_name(startup).filter(|_| probe.setup.at_login.get(APPLICATION_NAME).is_none());
        let reported = name.map_or(reported.clone(), |name| reported.with(APPLICATION_NAME, name));
        self.cache.put(startup.clone(), reported.clone());
        Some(reported)
    }

    /// Equal results share their memory, which also makes them quick to compare.
    pub fn put(&mut self, startup: Params, reported: Params) {
        let same = self.cache.iter().map(|(_, known)| known).find(|&known| *known == reported).cloned();
        self.cache.put(startup, same.unwrap_or(reported));
    }
}

/// An `application_name` that Postgres would report unchanged.
fn plain_name(startup: &Params) -> Option<&[u8]> {
    startup.get(APPLICATION_NAME).filter(|name| name.len() < 64 && name.iter().all(|byte| (b' '..=b'~').contains(byte)))
}

/// The startup settings whose effect only the server can tell.
pub(super) fn trial_settings(startup: &Params) -> Params {
    let is_plain = plain_name(startup).is_some();
    startup.filtered(|name| !(is_plain && name.eq_ignore_ascii_case(APPLICATION_NAME)))
}

/// Makes the settings in a transaction that is rolled back, and notes what the server reports meanwhile. `control` must
/// have logged in as the pool's role, whose privileges decide what may be set.
pub(super) async fn try_out(control: &mut Connection, probe: &Probe, startup: &Params) -> Result<Params, PgError> {
    let at_login = probe.setup.at_login.filtered(|name| probe.setup.at_login.get(name) == probe.setup.shown.get(name));
    let settings = probe.arming.others(&probe.profile.base).merged(startup).merged(&probe.arming.others(&at_login));
    if settings.is_empty() {
        return Ok(probe.baseline.clone());
    }
    let is = |name: &[u8], other: &str| name.eq_ignore_ascii_case(other.as_bytes());
    // Here they would be refused.
    let is_idle = |name: &[u8]| PER_TRANSACTION.iter().any(|other| is(name, other));
    let mut tried: Vec<_> = settings.iter().filter(|(name, _)| !is_idle(name)).collect();
    // The roles are last, as they take privileges away.
    tried.sort_by_key(|(name, _)| (is(name, "role"), is(name, "session_authorization")));
    let tried = tried.into_iter().flat_map(|(name, value)| {
        let off = DANGEROUS.iter().any(|other| is(name, other)).then_some((name, &b"0"[..]));
        [Some((name, value)), off].into_iter().flatten()
    });
    let (names, values): (Vec<_>, Vec<_>) = tried.map(|(name, value)| (hex::encode(name), hex::encode(value))).unzip();

    control.batch("BEGIN").await?;
    let before = control.reported().clone();
    let outcome = control.query(TRY, &[&array(names), &array(values)]).await;
    let after = control.reported().clone();
    let undone = control.batch("ROLLBACK").await;
    outcome.and(undone)?;
    // The connection's own settings are not the baseline's, so a value that equals one of them is not reported.
    let is_set = |name: &[u8]| settings.get(if is(name, "is_superuser") { b"role" } else { name }).is_some();
    Ok(probe.baseline.merged(&after.filtered(|name| is_set(name) || after.get(name) != before.get(name))))
}
