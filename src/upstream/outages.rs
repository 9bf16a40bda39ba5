//! For how long each server has been failing in a way that waiting may cure.
//!
//! The time counts from the first failed login and not from each request, so a long outage fails fast.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::caps::Cap;
use super::errors::{is_incompatible, is_outage};
use crate::config::{Endpoint, TargetSessionAttrs, Url};
use crate::wire::PgError;

/// A server that nobody has tried for this long may have been back meanwhile, so its next failure is a new outage.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(5);
const KEPT_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Outages(Mutex<HashMap<Key, Outage>>);

/// The hosts, the words that route a connection, and what is wanted of a host.
type Key = (Vec<Endpoint>, Vec<String>, TargetSessionAttrs);

struct Outage {
    began: Instant,
    last_failure: Instant,
}

impl Outages {
    /// Takes in the end of a login that has tried every host. A server that refuses a login for good is up.
    pub fn note(&self, url: &Url, error: Option<&PgError>, login: Range<Instant>) {
        let (mut outages, now) = (self.0.lock(), login.end);
        outages.retain(|other, outage| {
            // Another server's next login may still be under way.
            login.start - outage.last_failure < if *other == key(url) { FORGOTTEN_AFTER } else { KEPT_FOR }
        });
        if error.is_some_and(may_be_cured) {
            outages.entry(key(url)).or_insert(Outage { began: now, last_failure: now }).last_failure = now;
        } else if !outages.is_empty() {
            outages.remove(&key(url));
        }
    }

    /// Whether `error` is worth waiting out, as the outage is younger than `limit`.
    pub fn may_wait(&self, url: &Url, error: &PgError, limit: Duration, now: Instant) -> bool {
        // With no outage on record, the server is back or has only just cut a connection.
        may_be_cured(error) && self.0.lock().get(&key(url)).is_none_or(|outage| now - outage.began < limit)
    }
}

/// A server that is down, starting, stopping or full, or no host that matches. Not a wrong password or certificate, a missing database,
/// or a limit that somebody has put on a role or a database.
fn may_be_cured(error: &PgError) -> bool {
    (is_outage(error) && !is_incompatible(error))
        || (Cap::of_refusal(error) == Some(Cap::Server) && !error.message().starts_with("pgpin:"))
}

fn key(url: &Url) -> Key {
    (url.endpoints().collect(), url.routing.clone(), url.target_session_attrs)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::SqlState;

    #[test]
    fn an_outage_counts_from_its_first_failure_until_the_server_answers() {
        let (outages, url, start) = (Outages::default(), Url::default(), Instant::now());
        let (down, wrong) =
            (PgError::new(SqlState::UNABLE_TO_CONNECT, ""), PgError::new(SqlState::INVALID_PASSWORD, ""));
        let fails_at = |seconds, error| {
            let now = start + Duration::from_secs(seconds);
            outages.note(&url, Some(error), now..now);
            outages.may_wait(&url, error, Duration::from_secs(10), now)
        };
        let outage = [0, 4, 8, 10, 14].map(|at| fails_at(at, &down));
        assert_eq!(outage, [true, true, true, false, false]);
        let later = [(15, &wrong), (16, &down), (30, &down)].map(|(at, error)| fails_at(at, error));
        assert_eq!(later, [false, true, true]);
    }
}
