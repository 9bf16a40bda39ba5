//! What the rest of pgpin needs to know about a server, a database and a role.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::kind::Kind;
use crate::sql::Isolation;
use crate::wire::Params;

/// The values of settings are bytes in the server's encoding, as `set_config` takes them.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// Rises with each different profile of one pool.
    pub serial: u64,
    /// As in `server_version_num`: 150004.
    pub version: u32,
    pub kind: Kind,
    pub superuser: bool,
    /// A new session starts with a `role` other than `none`.
    pub default_role: bool,
    /// It may start with `default_transaction_deferrable` on.
    pub deferrable: bool,
    pub isolation: Isolation,
    pub search_path: Box<[u8]>,
    /// It starts with `synchronous_commit` off, so a crash can lose its last commits.
    pub async_commit: bool,
    /// The settings that arm the lease, as `SHOW` prints them. Empty behind a transaction pooler.
    pub arming: Params,
    /// What every session must start from and `RESET` would lose: `arming` behind a proxy, and what login triggers and
    /// `connect_query` set.
    pub base: Params,
    /// The part of `base` that login triggers set. In Postgres it wins over the startup packet.
    pub login_settings: Params,
    /// A login trigger leaves something that cannot be carried, so each backend must serve one client and then close.
    /// Nothing that it sets is in `base` then.
    pub login_leaves_state: bool,
    /// What `ALTER ROLE … SET` and `ALTER DATABASE … SET` give a new session, under lower-case names. The names in
    /// `arming` are left out: `inherited` has the timeouts among them.
    pub defaults: Params,
    /// What a session has without such a default, for the names that are or have been in this pool's `defaults`. If one
    /// of two profiles has a default that the other lacks, the later one has its fallback, unless it is a custom name
    /// that would be unset.
    pub fallbacks: Params,
    pub inherited: Inherited,
    /// Lower-case names of the settings that this role may be unable to replay.
    pub unmovable: Arc<Names>,
    /// The configured one, or less to stay inside the server's own idle timeouts.
    pub lease: Duration,
}

pub(super) type Names = HashSet<Box<[u8]>>;

/// The timeouts that a direct connection would start with. `None` is off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Inherited {
    pub idle_session: Option<Duration>,
    pub idle_in_transaction: Option<Duration>,
    pub lock: Option<Duration>,
    pub statement: Option<Duration>,
    pub transaction: Option<Duration>,
}
