//! The core. It takes bytes and the time, and gives back bytes and decisions; it has no sockets and no clock.
//!
//! A [`Session`] is what follows a client from backend to backend. A [`Backend`] is what pgpin knows of one server
//! connection, including all that its present client holds there.
//!
//! | file | job |
//! |---|---|
//! | `detached` | a client with no backend: what pgpin answers itself, and what needs one |
//! | `message`, `submit`, `prepare` | a client's messages, on their way to its backend |
//! | `owed`, `receive`, `failure`, `ready` | the replies that a backend still owes, and their way back |
//! | `run`, `edits`, `locks` | what one statement may do, and what to look for in its replies |
//! | `pins`, `question` | why a session is pinned, and how Postgres is asked |
//! | `settings`, `statements`, `sequences` | the state that is carried |
//! | `residue` | what settings leave behind after their reset |
//! | `aliases` | SQL's `PREPARE` and `EXECUTE` with the names of the protocol's statements |
//! | `guard` | the server's idle timers, which hold the lease |
//! | `pooled` | what changes behind a transaction pooler |
//! | `cleanup` | what happens when a client vanishes |

mod aliases;
mod backend;
mod cleanup;
mod detached;
mod edits;
mod failure;
mod guard;
mod locks;
mod message;
mod owed;
mod pins;
mod pooled;
mod prepare;
mod question;
mod ready;
mod receive;
mod residue;
mod run;
mod sequences;
mod settings;
mod statements;
mod submit;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

pub use backend::{Backend, Fit, Standing};
pub use cleanup::Cleanup;
pub use detached::{Offer, Ride, Served, Want};
pub use guard::{IdleKind, IdleLimits};
pub use locks::KeySource;
pub use message::has_terminate;
pub use pins::{Hold, LockKey, Pins, STATEFUL};
pub use receive::{Heard, Listener};
pub use settings::show_duration;
pub use statements::KnownStatements;
pub use submit::Stop;

use self::sequences::Sequences;
use self::statements::Statements;
use crate::config::Timeout;
use crate::sql::{self, Catalog, Dialect, Effects, Hints};
use crate::wire::Params;

/// What follows a client from one backend to the next.
pub struct Session {
    /// The settings to which `RESET` returns.
    startup: Params,
    /// The settings as last read back, `startup` included.
    settings: Params,
    /// The names of the custom settings that its DDL has spelled out, with no values.
    defined: Option<Box<Params>>,
    /// The ParameterStatus values that the client has been told.
    reported: Params,
    dialect: Dialect,
    /// A hash of the settings that decide what a statement's text means.
    context: u64,
    startup_idle: IdleLimits,
    idle: IdleLimits,
    statements: Statements,
    sequences: Sequences,
    has_volatile_writes: bool,
    transaction: Unsent,
    skip: Skip,
    /// Bytes still to come of a message that is being dropped.
    dropping: u32,
    /// The analysis of the first message that has not been consumed, so that it is made once.
    head: Option<Box<Analysis>>,
}

/// A transaction that the client believes in and that no backend has heard of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Unsent {
    None,
    /// Its `BEGIN` was answered early.
    Begun,
    /// Its `BEGIN` or first statement was refused. What was pipelined behind must not autocommit.
    Failed,
}

/// After an error in an extended query, Postgres ignores all but a Sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Skip {
    No,
    AfterError,
    /// pgpin refused the batch; the flag says that a `BEGIN` has been parsed in it.
    AfterRefusal(bool),
}

#[derive(Clone, Debug)]
struct Analysis {
    hints: Hints,
    generation: u64,
    dialect: Dialect,
}

impl Session {
    /// `startup` are the settings that the client logged in with, and `reported` what it was told in return.
    pub fn new(startup: &Params, reported: Params) -> Self {
        let idle = IdleLimits::read(startup);
        // A backend's idle timers hold the lease, so the client's own values are never replayed.
        let mut startup = startup.filtered(|name| IdleKind::named(name).is_none());
        // A `DateStyle` may name just the format or just the order, and would take the rest from the last client.
        if let (Some(_), Some(whole)) = (startup.get("datestyle"), reported.get("DateStyle")) {
            startup = startup.with(b"datestyle", whole);
        }
        let mut session = Self {
            settings: startup.clone(),
            startup,
            defined: None,
            reported,
            dialect: Dialect::default(),
            context: 0,
            startup_idle: idle,
            idle,
            statements: Statements::default(),
            sequences: Sequences::default(),
            has_volatile_writes: false,
            transaction: Unsent::None,
            skip: Skip::No,
            dropping: 0,
            head: None,
        };
        session.refresh_context();
        session
    }

    pub fn reported(&self) -> &Params {
        &self.reported
    }

    /// Whether it has changed a setting since it logged in.
    pub fn has_own_settings(&self) -> bool {
        self.settings != self.startup
    }

    /// Whether its `BEGIN` has been answered and is yet to be sent.
    pub fn has_begun(&self) -> bool {
        self.transaction == Unsent::Begun
    }

    /// Whether it believes itself in a transaction that no backend has heard of.
    pub fn is_in_transaction(&self) -> bool {
        self.transaction != Unsent::None
    }

    /// Whether it may have written something that a crash of the server loses: unlogged rows, or an asynchronous commit.
    pub fn has_volatile_writes(&self) -> bool {
        self.has_volatile_writes
    }

    pub fn statement_count(&self) -> usize {
        self.statements.len()
    }

    /// The analysis of `text`, which is in the first message that has not been consumed.
    fn analyze_head(&mut self, text: &[u8], types: &[u8], catalog: &Catalog) -> Analysis {
        let kept = self.head.take().map(|kept| *kept);
        kept.filter(|kept| kept.is_current(self.dialect, catalog))
            .unwrap_or_else(|| Analysis::new(text, self.dialect, catalog).with_types(types, catalog))
    }
}

impl Analysis {
    fn is_current(&self, dialect: Dialect, catalog: &Catalog) -> bool {
        self.generation == catalog.generation() && self.dialect == dialect
    }

    fn new(text: &[u8], dialect: Dialect, catalog: &Catalog) -> Self {
        Self { hints: sql::analyze(text, dialect, catalog), generation: catalog.generation(), dialect }
    }

    /// `types` are laid out as in a Parse.
    fn with_types(mut self, types: &[u8], catalog: &Catalog) -> Self {
        for oid in types.get(2..).unwrap_or_default().as_chunks().0 {
            catalog.add_parameter_type(u32::from_be_bytes(*oid), &mut self.hints);
        }
        self
    }
}

/// What holds for every session of a pool.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// The role that backends log in as.
    pub user: Box<str>,
    /// That role starts with a `role` setting of its own, so `SET ROLE NONE` is a change.
    pub default_role: bool,
    /// Its transactions are deferrable unless the session says otherwise.
    pub deferrable: bool,
    /// The server is a transaction pooler: nothing on a backend outlasts a transaction.
    pub pooled: bool,
    /// Statement pooling.
    pub forbid_transactions: bool,
    pub ask_always: bool,
    /// The values that arm the lease.
    pub arming: Params,
    /// Settings that every backend starts with, and that `RESET` would lose.
    pub base: Params,
    /// The idle limits that a session would have on a direct connection.
    pub inherited_idle: IdleLimits,
    /// Lower-case names of the settings that may fail to replay.
    pub unmovable: Arc<HashSet<Box<[u8]>>>,
    pub statements_per_client: usize,
    pub statements_per_backend: usize,
    pub settings_per_client: usize,
}

/// The world around one call into the core.
pub struct Env<'a> {
    pub now: Instant,
    pub rules: &'a Rules,
    pub catalog: &'a Catalog,
    pub trust: Trust,
    /// The effects that need a place in the pool's share: a client that holds nothing stops at the gate with them.
    pub gated: Effects,
    pub known: &'a KnownStatements,
    pub log: &'a mut Log,
}

/// How far the catalog can be believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    Fresh,
    /// Any statement may leave state, which a question will find.
    Stale,
    /// It may also set a custom setting, whose name only a fresh catalog can give.
    Blind,
}

/// What the core has done and seen, for its caller to take.
#[derive(Debug, Default)]
pub struct Log {
    pub events: Vec<Event>,
    /// Queries that pgpin answered itself.
    pub queries: u64,
    pub client_parses: u64,
    pub server_parses: u64,
    pub binds: u64,
    pub questions: u64,
    pub replays: u64,
    pub refused_locks: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// DDL may have been committed. With `setters`, it may have defined code that changes settings; with
    /// `defaults`, it may have altered a role or a database.
    CatalogChanged { setters: bool, defaults: bool },
    /// A statement needs every other connection to this database gone.
    NeedsDatabaseEmpty(Box<[u8]>),
    /// The client tried to release a lock that it does not hold. Its ReadyForQuery may be held back until
    /// [`Backend::explain`] is called.
    UnlockRefused(KeySource),
    /// The answer to [`Backend::probe`]: whether the key was free, if that could be found out.
    Probed(Option<bool>),
    /// The server has enforced this timeout of the config's.
    TimedOut(Timeout),
    /// The answer to [`Backend::take_census`]: the pids that hold locks, if that could be found out.
    Census(Option<Vec<i32>>),
    /// [`Backend::recheck`] found this on a backend that no client had.
    Found(Pins),
}
