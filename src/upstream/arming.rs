//! The settings that make the server let go of a backend whose owner it can no longer hear.

use std::time::Duration;

use super::connection::{Connection, set_statements};
use super::rows::array;
use crate::wire::{Params, PgError, SqlState};

pub(super) const IDLE_SESSION: &str = "idle_session_timeout";
pub(super) const IDLE_IN_TRANSACTION: &str = "idle_in_transaction_session_timeout";
const CHECK_INTERVAL: &str = "client_connection_check_interval";

/// Tries the settings that this version has, for one statement, and gives them back as `SHOW` prints them.
const TRY: &str = "SELECT name, set_config(name, value, true) FROM unnest($1::text[], $2::text[]) AS wanted (name, value) \
    WHERE current_setting(name, true) IS NOT NULL";

#[derive(Clone, Default, PartialEq)]
pub(super) struct Arming {
    values: Vec<(&'static str, String)>,
    /// The same, as `SHOW` prints them.
    pub shown: Params,
}

impl Arming {
    /// As much as this server's version and platform allow.
    pub async fn for_server(control: &mut Connection, lease: Duration) -> Result<Self, PgError> {
        let mut values = wanted(lease);
        let shown = match try_out(control, &values).await {
            Err(error) if error.code() == SqlState::INVALID_PARAMETER_VALUE => {
                // Not every platform can tell that a socket has closed without reading from it.
                values.retain(|(name, _)| *name != CHECK_INTERVAL);
                try_out(control, &values).await?
            }
            shown => shown?,
        };
        values.retain(|(name, _)| shown.get(name).is_some());
        Ok(Self { values, shown })
    }

    /// Those of `settings` that are not the lease's.
    pub fn others(&self, settings: &Params) -> Params {
        settings.filtered(|name| self.shown.get(name).is_none())
    }

    /// For the startup packet, where they outlast a `RESET`.
    pub fn options(&self) -> Params {
        let options: Vec<_> = self.values.iter().map(|(name, value)| format!("-c {name}={value}")).collect();
        [("options", options.join(" "))].into_iter().collect()
    }

    pub fn set_statements(&self) -> String {
        set_statements("SESSION", &self.values)
    }

    pub fn reset_statements(&self) -> String {
        self.values.iter().map(|(name, _)| format!("RESET {name}; ")).collect()
    }
}

/// Each of these lets go between two thirds of the lease, when pgpin gives up, and the lease itself.
fn wanted(lease: Duration) -> Vec<(&'static str, String)> {
    let millis = |time: Duration| time.as_millis().clamp(1, i32::MAX as u128).to_string();
    // No client would choose this value, so reading it back tells pgpin's setting from a client's.
    let idle = millis(lease.saturating_sub(Duration::from_millis(1)));
    let probe_interval = (lease.as_secs() / 10).clamp(1, i16::MAX as u64);
    let unanswered = lease * 9 / 10;
    let probes = unanswered.as_secs().div_ceil(probe_interval).saturating_sub(1).clamp(2, 127);
    vec![
        (IDLE_SESSION, idle.clone()),
        (IDLE_IN_TRANSACTION, idle),
        (CHECK_INTERVAL, millis((lease / 10).min(Duration::from_secs(1)))),
        ("tcp_user_timeout", millis(unanswered)),
        ("tcp_keepalives_idle", probe_interval.to_string()),
        ("tcp_keepalives_interval", probe_interval.to_string()),
        ("tcp_keepalives_count", probes.to_string()),
    ]
}

async fn try_out(control: &mut Connection, values: &[(&str, String)]) -> Result<Params, PgError> {
    let (names, values) = (array(values.iter().map(|(name, _)| name)), array(values.iter().map(|(_, value)| value)));
    let rows = control.query(TRY, &[&names, &values]).await?;
    Ok(rows.iter().filter_map(|row| row.bytes(0).zip(row.bytes(1))).collect())
}
