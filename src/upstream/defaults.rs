//! The settings that a new session starts with, and what it would have without `ALTER ROLE` and `ALTER DATABASE`.
//!
//! Postgres shows an ordinary role only the value that has won. What a default hides is therefore remembered from the
//! probe before it appeared. No session can need the hidden value of a default that pgpin has never seen absent.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::connection::Connection;
use super::profile::Names;
use super::rows::{Rows, array};
use super::slot::{Slot, Turn};
use crate::wire::{Params, PgError};

/// Under `SQL_ASCII` the server converts nothing, so the values come in its own encoding.
const RAW: &str = "SET LOCAL client_encoding = SQL_ASCII; ";

/// `reset_val` is what the session began with, whatever has been set since. `role` is not in `pg_settings`, but
/// resetting it shows the same, for the length of the transaction.
const STARTING_VALUES: &str = "SELECT name, reset_val, context FROM pg_settings; \
    SELECT 'session_authorization', session_user, 'user'; \
    SELECT 'role', pg_catalog.set_config('role', NULL, true), 'user'";

/// The one that wins comes last: the role's in this database, then the role's, then the database's.
const WRITTEN: &str = "SELECT split_part(setting, '=', 1), substr(setting, strpos(setting, '=') + 1) \
    FROM pg_db_role_setting, unnest(setconfig) AS setting, pg_roles r, pg_database d \
    WHERE r.rolname = session_user AND setrole IN (0, r.oid) AND d.datname = current_database() \
        AND setdatabase IN (0, d.oid) ORDER BY setrole, setdatabase";

/// How long a probe waits for the control connection's word on postgresql.conf.
const CONTROL_WAIT: Duration = Duration::from_secs(1);

/// These are accepted at login and then lost.
pub(super) const PER_TRANSACTION: [&str; 3] =
    ["transaction_isolation", "transaction_read_only", "transaction_deferrable"];

/// What one probe has found.
pub(super) struct Defaults {
    /// Those from `pg_db_role_setting`.
    pub written: Params,
    pub fallbacks: Params,
    /// The starting value of every setting that a session may change, with a default or without.
    starting: Arc<Params>,
}

impl Defaults {
    /// `connection` must be new. `earlier` is what the last probe found. Also returns the names that the role may be
    /// unable to set.
    pub async fn read(
        connection: &mut Connection,
        earlier: Option<&Self>,
        control: &Arc<Slot>,
    ) -> Result<(Self, Names), PgError> {
        let listed = written(connection).await?;
        let rows = connection.batch(&format!("{RAW}{STARTING_VALUES}")).await?;
        let superuser = connection.facts.origin.superuser;
        let (mut starting, mut restricted) = (Vec::new(), Names::new());
        for row in rows.iter() {
            let (name, context) = (row.bytes(0).unwrap_or_default().to_ascii_lowercase(), row.text(2));
            if context != "user" && (context != "superuser" || !superuser) {
                restricted.insert(name.clone().into());
            }
            if matches!(&*context, "user" | "superuser") {
                starting.push((name, row.bytes(1).unwrap_or_default()));
            }
        }
        // The connection's own name hides this one.
        let name = listed.get("application_name").unwrap_or_default();
        let starting = Params::from_iter(starting).with(b"application_name", name);
        // Postgres skips a default that it cannot apply, with a warning, so the starting value is the truth.
        let written: Params = listed.iter().map(|(name, value)| (name, starting.get(name).unwrap_or(value))).collect();

        let none = Params::default();
        let (old_written, old_fallbacks) = earlier.map_or((&none, &none), |it| (&it.written, &it.fallbacks));
        let names = old_fallbacks.merged(old_written).merged(&written);
        let is_hidden = |name: &[u8]| written.get(name).is_some();
        let freed = names.filtered(|name| !is_hidden(name) && starting.get(name).is_none());
        let current = starting.merged(&custom_values(connection, &freed).await?);
        let new = written.filtered(|name| earlier.is_some() && old_written.get(name).or(starting.get(name)).is_none());
        let configured = configured_values(control, new).await.unwrap_or_default();
        let fallbacks = names.iter().filter_map(|(name, _)| {
            let before = || earlier.filter(|_| old_written.get(name).is_none())?.starting.get(name);
            let value = match is_hidden(name) {
                true => before().or_else(|| configured.get(name)).or_else(|| old_fallbacks.get(name)),
                false => current.get(name),
            };
            Some((name, value?))
        });
        let fallbacks = fallbacks.collect();
        let starting = connection.identity.target.common.starting_values.share(starting);
        Ok((Self { written, fallbacks, starting }, restricted))
    }

    /// What a session starts with, in the setting's own unit.
    pub fn starting(&self, name: &str) -> Option<&[u8]> {
        self.starting.get(name)
    }
}

/// What postgresql.conf gives custom names that have just gained a default. They are not in `pg_settings`, but a control
/// connection that logged in without that default still has the value.
async fn configured_values(control: &Arc<Slot>, names: Params) -> Option<Params> {
    if names.is_empty() {
        return None;
    }
    let Turn::Open(mut control) = timeout(CONTROL_WAIT, control.turn()).await.ok()? else { return None };
    let own = control.defaults.clone()?;
    custom_values(&mut control, &names.filtered(|name| own.get(name).is_none())).await.ok()
}

/// What this session has for the custom names among `names`.
async fn custom_values(connection: &mut Connection, names: &Params) -> Result<Params, PgError> {
    let names: Vec<_> =
        names.iter().filter(|(name, _)| name.contains(&b'.')).map(|(name, _)| hex::encode(name)).collect();
    if names.is_empty() {
        return Ok(Params::default());
    }
    let sql = format!(
        "{RAW}SELECT name, nullif(current_setting(name, true), '') FROM unnest('{}'::text[]) AS digits, \
         convert_from(decode(digits, 'hex'), getdatabaseencoding()) AS name",
        array(names)
    );
    Ok(pairs(&connection.batch(&sql).await?))
}

/// The role's and the database's defaults, as they were written.
pub(super) async fn written(connection: &mut Connection) -> Result<Params, PgError> {
    let listed = pairs(&connection.batch(&format!("{RAW}{WRITTEN}")).await?);
    Ok(listed.filtered(|name| !PER_TRANSACTION.iter().any(|lost| lost.as_bytes() == name)))
}

fn pairs(rows: &Rows) -> Params {
    rows.iter().filter_map(|row| Some((row.bytes(0)?.to_ascii_lowercase(), row.bytes(1)?))).collect()
}
