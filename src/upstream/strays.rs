//! Keeps pgpin's own connections from outliving a lost link on the server.
//!
//! They cannot be armed at startup as backends are, since that hides the role's own idle timeout. So their first query
//! arms them, and one whose first query never arrived is found by its name and ended.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::Connection;
use crate::wire::PgError;

/// The `application_name` of pgpin's own connections.
pub(super) const NAME: &str = "pgpin control";

/// A pooler's backend may bear the name too, but it has run a statement to get it.
const SWEEP: &str = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
    WHERE usename = session_user AND datname = current_database() AND application_name = $1 \
        AND state = 'idle' AND query = '' AND state_change < clock_timestamp() - $2::float8 * interval '1 second'";

/// In milliseconds. Long enough never to fire while pgpin is well.
pub(super) fn idle_limit(lease: Duration) -> u128 {
    (2 * lease).as_millis().clamp(10_000, i32::MAX as u128)
}

/// Statements that arm a new connection. If its backend is a pooler's, they take the name off it instead: PgBouncer
/// would leave that for the next client that has none.
pub(super) fn arm(key_pid: i32, lease: Duration) -> String {
    format!(
        "SELECT set_config('idle_session_timeout', '{}', false) \
         WHERE pg_backend_pid() = {key_pid} AND current_setting('idle_session_timeout', true) IS NOT NULL; \
         SELECT set_config('application_name', NULL, false) WHERE pg_backend_pid() <> {key_pid}; ",
        idle_limit(lease)
    )
}

/// Ends those that have waited for their first query for a whole lease, whichever instance of pgpin opened them.
pub(super) async fn sweep(control: &mut Connection, lease: Duration) -> Result<(), PgError> {
    control.query(SWEEP, &[NAME, &lease.as_secs_f64().to_string()]).await.map(drop)
}

/// A sweep reads every session, so it runs only for a while after a login that may have left a stray: that of a control
/// connection, which may follow another instance's failure, or one that got no answer.
#[derive(Default)]
pub(super) struct Sweeps {
    last_login: Option<Instant>,
    last_sweep: Option<Instant>,
}

impl Sweeps {
    pub fn note_login(&mut self) {
        self.last_login = Some(Instant::now());
    }

    /// Whether a sweep is to begin now. If so, `pace` must be told of its end.
    pub fn begin(&mut self, lease: Duration, pace: &Pace, now: Instant) -> bool {
        let Some(login) = self.last_login else { return false };
        let is_due = self.last_sweep.is_none_or(|sweep| now - sweep > lease / 2 && sweep < login + lease * 3 / 2);
        (is_due && pace.begin(now)).then(|| self.last_sweep = Some(now)).is_some()
    }
}

/// Keeps the sweeps of all pools to a small part of the time. A thousand pools would otherwise each read them all.
#[derive(Default)]
pub(super) struct Pace(Mutex<Option<Instant>>);

impl Pace {
    const LONGEST_PAUSE: Duration = Duration::from_secs(1);

    /// Whether a sweep may begin. If so, no other does until it has [`ended`](Self::ended), or for the longest pause.
    fn begin(&self, now: Instant) -> bool {
        let mut next = self.0.lock();
        next.is_none_or(|next| now >= next).then(|| *next = Some(now + Self::LONGEST_PAUSE)).is_some()
    }

    pub fn ended(&self, began: Instant) {
        *self.0.lock() = Some(began + (began.elapsed() * 50).min(Self::LONGEST_PAUSE));
    }
}
