//! What the config and the server have settled for every session on a backend.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use foldhash::quality::FixedState;

use super::quote::parse_duration;
use crate::sql::Isolation;
use crate::wire::Params;

pub const ISOLATION: &str = "default_transaction_isolation";

/// The settings that end a wait for a lock.
pub const WAIT_LIMITS: [&str; 2] = ["lock_timeout", "statement_timeout"];
pub const DEFERRABLE: &str = "default_transaction_deferrable";

#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// What its statements are counted under.
    pub pool: Arc<PoolName>,
    /// A statement that takes this long is reported.
    pub slow_statement: Option<Duration>,
    /// The role that backends log in as.
    pub user: Box<str>,
    /// That role starts with a `role` setting of its own, so `SET ROLE NONE` is a change.
    pub default_role: bool,
    /// What it starts with.
    pub search_path: Box<[u8]>,
    /// Its transactions are deferrable unless the session says otherwise.
    pub deferrable: bool,
    /// Its isolation level and its limits on time, unless the session says otherwise.
    pub isolation: Isolation,
    pub statement_timeout: Option<Duration>,
    pub transaction_timeout: Option<Duration>,
    /// Its commits are asynchronous unless the session says otherwise.
    pub async_commit: bool,
    /// The server is a transaction pooler: nothing on a backend outlasts a transaction.
    pub pooled: bool,
    /// The server answers reads in a primary's place, so clients are told none of its parameters.
    pub replica: bool,
    /// Statement pooling.
    pub forbid_transactions: bool,
    pub ask_always: bool,
    /// A login trigger leaves state that cannot be carried, so a backend serves one client.
    pub login_leaves_state: bool,
    /// The values that arm the lease.
    pub arming: Params,
    /// Settings that every backend starts with, and that `RESET` would lose.
    pub base: Params,
    /// What `ALTER ROLE` and `ALTER DATABASE` had set when the backend logged in.
    pub defaults: Params,
    /// The values that those settings would have without such a default.
    pub fallbacks: Params,
    /// The idle limits that a session would have on a direct connection.
    pub inherited_idle: IdleLimits,
    /// Lower-case names of the settings that may fail to replay.
    pub unmovable: Arc<HashSet<Box<[u8]>>>,
    pub statements_per_client: usize,
    pub statements_per_backend: usize,
    pub settings_per_client: usize,
}

impl Rules {
    /// What a setting that `pg_settings` does not list reads as once the backend has reset it.
    pub(super) fn reset_value(&self, name: &[u8]) -> &[u8] {
        self.defaults.get(name).unwrap_or(if name == b"role" { b"none" } else { b"" })
    }
}

#[derive(Debug, Default)]
pub struct PoolName {
    pub database: String,
    pub user: String,
    hash: u64,
}

impl PoolName {
    pub fn new(database: &str, user: &str) -> Self {
        Self { database: database.into(), user: user.into(), hash: FixedState::default().hash_one((database, user)) }
    }

    #[inline]
    pub(super) fn key(&self) -> u64 {
        self.hash
    }
}

/// The server's two idle timers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdleKind {
    Session,
    InTransaction,
}

impl IdleKind {
    pub(super) const ALL: [Self; 2] = [Self::Session, Self::InTransaction];

    /// The setting's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Session => "idle_session_timeout",
            Self::InTransaction => "idle_in_transaction_session_timeout",
        }
    }

    pub(super) fn named(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name().as_bytes().eq_ignore_ascii_case(name))
    }
}

/// A value for each timer that has been set. Zero means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IdleLimits(
    /// Milliseconds plus one, which takes half the room. Every client has two of these.
    [Option<NonZeroU32>; 2],
);

impl IdleLimits {
    pub fn new(session: Option<Duration>, in_transaction: Option<Duration>) -> Self {
        Self::default().with(IdleKind::Session, session).with(IdleKind::InTransaction, in_transaction)
    }

    pub fn get(self, kind: IdleKind) -> Option<Duration> {
        self.0[kind as usize].map(|packed| Duration::from_millis(u64::from(packed.get()) - 1))
    }

    pub(super) fn with(mut self, kind: IdleKind, limit: Option<Duration>) -> Self {
        let pack = |limit: Duration| NonZeroU32::MIN.saturating_add(limit.as_millis().min(i32::MAX as u128) as u32);
        self.0[kind as usize] = limit.map(pack);
        self
    }

    pub(super) fn read(settings: &Params) -> Self {
        let [session, in_transaction] = IdleKind::ALL.map(|kind| settings.get(kind.name()).and_then(parse_duration));
        Self::new(session, in_transaction)
    }
}
