//! What a client is told when it logs in: the ParameterStatus values that a direct login would get.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use lru::LruCache;

use super::connection::Connection;
use super::handle::Upstream;
use super::profile::{Profile, Survey};
use super::rows::array;
use super::target::Purpose;
use crate::wire::{Params, PgError};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(512).unwrap();

/// Each custom name that is tried stays in the control connection's memory, so that is replaced after this many trials.
const TRIALS_PER_CONNECTION: usize = 10_000;

/// How old the last look at the role's defaults may be, normally and just after DDL.
const DEFAULTS_AGE: Duration = Duration::from_secs(1);
const DEFAULTS_AGE_AFTER_DDL: Duration = Duration::from_millis(20);

/// How long a login waits for that look; and for the catalog's first load, or a look that is likely to find a change.
const POLL_WAIT: Duration = Duration::from_millis(250);
const CATALOG_WAIT: Duration = Duration::from_secs(3);

const APPLICATION_NAME: &[u8] = b"application_name";

/// Startup values are bytes in the server's encoding, whatever the client's is.
const TRY: &str = "SELECT count(set_config(convert_from(decode(name, 'hex'), getdatabaseencoding()), \
        convert_from(decode(value, 'hex'), getdatabaseencoding()), true)) \
    FROM unnest($1::text[], $2::text[]) AS tried (name, value)";

/// These could end the control connection, so each is turned off again as soon as it has been tried.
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
}

/// By startup settings.
pub(super) struct Greetings {
    cache: LruCache<Params, Params>,
    trials: usize,
}

impl Default for Greetings {
    fn default() -> Self {
        let mut cache = LruCache::unbounded();
        cache.resize(CAPACITY);
        Self { cache, trials: 0 }
    }
}

impl Greetings {
    fn get(&mut self, startup: &Params) -> Option<Params> {
        if let Some(reported) = self.cache.get(startup) {
            return Some(reported.clone());
        }
        let (name, rest) = split_name(startup)?;
        let reported = self.cache.get(&rest)?.with(APPLICATION_NAME, name);
        self.cache.put(startup.clone(), reported.clone());
        Some(reported)
    }

    /// Equal results share their memory, which also makes them quick to compare.
    fn put(&mut self, startup: Params, reported: Params) {
        let same = self.cache.iter().map(|(_, known)| known).find(|&known| *known == reported).cloned();
        self.cache.put(startup, same.unwrap_or(reported));
    }
}

/// An `application_name` that Postgres would report unchanged, and the other settings.
fn split_name(startup: &Params) -> Option<(&[u8], Params)> {
    let is_plain = |name: &&[u8]| name.len() < 64 && name.iter().all(|byte| (b' '..=b'~').contains(byte));
    let name = startup.get(APPLICATION_NAME).filter(is_plain)?;
    Some((name, startup.filtered(|other| !other.eq_ignore_ascii_case(APPLICATION_NAME))))
}

impl Upstream {
    /// What a direct login with these startup settings would be told, or the error that it would get. It takes no
    /// backend: settings that have not been seen before are tried on the control connection.
    pub async fn greet(&self, startup: &Params) -> Result<Greeting, PgError> {
        let announcements = self.common.announcements.load(SeqCst);
        let has_news = self.state.lock().announcements < announcements;
        if has_news || self.defaults_are_due() {
            let poll = self.hop(|this| async move { this.poll(this.main().await?).await });
            // Boxed, like the miss below, so that the usual login's future is small.
            let _ = Box::pin(tokio::time::timeout(if has_news { CATALOG_WAIT } else { POLL_WAIT }, poll)).await;
            let seen = &mut self.state.lock().announcements;
            *seen = announcements.max(*seen);
        }
        if self.state.lock().line.as_ref().is_some_and(|line| !line.may_log_in) {
            Box::pin(self.hop(|this| async move { this.try_login().await })).await?;
        }
        if let Some(greeting) = self.known_greeting(startup) {
            return Ok(greeting);
        }
        let startup = startup.clone();
        Box::pin(self.hop(|this| async move { this.find_greeting(&startup).await })).await
    }

    /// The backends that are open must not let in a client that Postgres would now refuse.
    async fn try_login(&self) -> Result<(), PgError> {
        self.reach(&self.target(), Purpose::Bare, &Params::default()).await?.connection.close();
        if let Some(line) = &mut self.state.lock().line {
            line.may_log_in = true;
        }
        Ok(())
    }

    fn defaults_are_due(&self) -> bool {
        let age = if self.catalog().is_fresh() { DEFAULTS_AGE } else { DEFAULTS_AGE_AFTER_DDL };
        let mut state = self.state.lock();
        let line = state.line.as_mut().filter(|line| line.polled_at.elapsed() > age);
        line.map(|line| line.polled_at = Instant::now()).is_some()
    }

    fn known_greeting(&self, startup: &Params) -> Option<Greeting> {
        let mut state = self.state.lock();
        state.backoff.forgive_refusal();
        Some(Greeting { reported: state.greetings.get(startup)?, profile: state.survey.as_ref()?.profile.clone() })
    }

    async fn find_greeting(&self, startup: &Params) -> Result<Greeting, PgError> {
        self.note_use();
        let is_first = self.state.lock().line.is_none();
        let key = split_name(startup).map_or_else(|| startup.clone(), |(_, rest)| rest);
        let mut may_retry = true;
        let greeting = loop {
            let mut control = self.borrow().await?;
            if let Some(greeting) = self.known_greeting(startup) {
                break greeting;
            }
            let Some(survey) = self.state.lock().survey.clone() else { continue };
            let reported = match try_out(&mut control, &survey, &key).await {
                Err(_) if control.was_closed() && std::mem::take(&mut may_retry) => continue,
                reported => reported?,
            };
            let mut state = self.state.lock();
            state.greetings.trials += 1;
            if state.greetings.trials.is_multiple_of(TRIALS_PER_CONNECTION) {
                self.replace_control(&mut state);
            }
            if state.survey.as_ref().is_some_and(|current| Arc::ptr_eq(current, &survey)) {
                state.greetings.put(key.clone(), reported);
                if let Some(reported) = state.greetings.get(startup) {
                    break Greeting { profile: survey.profile.clone(), reported };
                }
            }
        };
        if is_first {
            self.wait_for_catalog(CATALOG_WAIT).await;
        }
        Ok(greeting)
    }
}

/// Makes the settings in a transaction that is rolled back, and notes what the server reports meanwhile.
async fn try_out(control: &mut Connection, survey: &Survey, startup: &Params) -> Result<Params, PgError> {
    let settings = survey.made.merged(startup);
    if settings.is_empty() {
        return Ok(survey.baseline.clone());
    }
    let is = |name: &[u8], other: &str| name.eq_ignore_ascii_case(other.as_bytes());
    // At startup these three are accepted and lost, but here they would be refused.
    let is_idle = |name: &[u8]| {
        ["transaction_isolation", "transaction_read_only", "transaction_deferrable"].iter().any(|other| is(name, other))
    };
    let mut tried: Vec<_> = settings.iter().filter(|(name, _)| !is_idle(name)).collect();
    // Last, as they take privileges away.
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
    // The control connection's own settings are not the baseline's, so a value that equals one of them is not reported.
    let is_set = |name: &[u8]| settings.get(if is(name, "is_superuser") { b"role" } else { name }).is_some();
    Ok(survey.baseline.merged(&after.filtered(|name| is_set(name) || after.get(name) != before.get(name))))
}
