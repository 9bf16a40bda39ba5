//! What a statement's text gives reason to suspect. Postgres has the last word on all of it.

use std::ops::Range;
use std::sync::Arc;

use bitflags::bitflags;

use crate::sql::dialect::Dialect;
use crate::sql::key::Key;
use crate::sql::lexer::{Token, tokens};
pub use crate::sql::memory::Operand;
use crate::sql::memory::{CustomNames, Memory, insert};

/// The result of [`analyze`](super::analyze).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hints {
    pub effects: Effects,
    pub traits: Traits,
    /// A hash of the tokens, with the values of literals left out.
    pub shape: u64,
    /// The kind of the first statement that is not empty.
    pub first: Verb,
    /// The first word of that statement.
    pub head: Head,
    /// Its options, if that statement is a well-formed `BEGIN` or `START TRANSACTION`.
    pub begin: Option<Begin>,
    /// The text holds at most one statement that is not empty.
    pub lone: bool,
    /// `None` if all its lists would be empty.
    pub memory: Option<Arc<Memory>>,
    /// `None` for ordinary statements.
    pub details: Option<Box<Details>>,
}

impl Hints {
    /// Whether it may fail if it shares its transaction with another statement.
    pub fn may_need_own_transaction(&self) -> bool {
        self.lone
            && match self.head {
                Head::Routine => self.traits.intersects(Traits::MAY_END_INSIDE),
                Head::Maintenance => true,
                _ => self.traits.contains(Traits::REFUSES_BLOCK),
            }
    }

    /// Whether a query can run in front of it, and in its transaction, with no effect on it. A procedure is taken
    /// not to commit.
    pub fn can_follow_query(&self) -> bool {
        self.first == Verb::Other
            && self.head != Head::NoSnapshot
            && !self.traits.contains(Traits::ONLY_RESETS)
            && (self.head == Head::Routine || !self.may_need_own_transaction())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verb {
    /// Only blanks, comments and semicolons.
    #[default]
    Empty,
    /// `BEGIN [WORK | TRANSACTION]`, with no options.
    Begin,
    /// `COMMIT` or `END`, with no chain.
    Commit,
    /// `ROLLBACK` or `ABORT`, with no chain and no savepoint.
    Rollback,
    /// Any other transaction control.
    OtherTransaction,
    Other,
}

/// The first words of a statement that matter outside the analysis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Head {
    #[default]
    Other,
    /// `ALTER`, `CREATE` or `DROP`.
    Definition,
    /// `CALL` or `DO`, which may commit.
    Routine,
    /// `CLUSTER`, `DISCARD`, `REINDEX` or `VACUUM`.
    Maintenance,
    /// `LOCK`, `SET`, `SHOW` and the like, which do not fix a transaction's snapshot.
    NoSnapshot,
    Declare,
    Execute,
    Fetch,
}

impl Head {
    pub(super) fn of(token: &Token<'_>) -> Self {
        let heads: [(Self, &[&str]); 7] = [
            (Self::Definition, &["alter", "create", "drop"]),
            (Self::Routine, &["call", "do"]),
            (Self::Maintenance, &["cluster", "discard", "reindex", "vacuum"]),
            (Self::NoSnapshot, &["checkpoint", "listen", "lock", "notify", "reset", "set", "show", "unlisten"]),
            (Self::Declare, &["declare"]),
            (Self::Execute, &["execute"]),
            (Self::Fetch, &["fetch"]),
        ];
        heads.iter().find(|(_, words)| words.iter().any(|word| token.is(word))).map_or(Self::Other, |(head, _)| *head)
    }
}

/// The options of a `BEGIN`. Each is `None` where the session's default applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Begin {
    /// It is spelled `START TRANSACTION`, which is then its command tag too.
    pub is_start: bool,
    pub isolation: Option<Isolation>,
    pub read_only: Option<bool>,
    pub deferrable: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Isolation {
    ReadUncommitted,
    #[default]
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

impl Isolation {
    pub(super) const ALL: [Self; 4] =
        [Self::ReadUncommitted, Self::ReadCommitted, Self::RepeatableRead, Self::Serializable];

    /// A name that is none of Postgres's is taken for the strictest level.
    pub fn named(name: &[u8]) -> Self {
        let is_named = |level: &Self| level.name().as_bytes().eq_ignore_ascii_case(name);
        Self::ALL.into_iter().find(is_named).unwrap_or(Self::Serializable)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ReadUncommitted => "read uncommitted",
            Self::ReadCommitted => "read committed",
            Self::RepeatableRead => "repeatable read",
            Self::Serializable => "serializable",
        }
    }

    /// Whether all of a transaction's statements use its first snapshot.
    pub fn keeps_snapshot(self) -> bool {
        matches!(self, Self::RepeatableRead | Self::Serializable)
    }
}

impl Begin {
    pub fn keeps_snapshot(self) -> bool {
        self.isolation.is_some_and(Isolation::keeps_snapshot)
    }
}

bitflags! {
    /// What a text may do, by itself or through the catalog.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Effects: u64 {
        /// Take a session advisory lock.
        const LOCK = 1 << 0;
        /// Block on an advisory lock: a session lock anywhere, a transaction lock only if the text itself names it.
        const WAIT = 1 << 1;
        /// Release a session advisory lock.
        const UNLOCK = 1 << 2;
        /// Change, for the session, the settings named in [`Details::settings`].
        const SET = 1 << 3;
        /// Change, for the transaction, a setting that affects how statements are parsed, or one under a bound name.
        const SET_LOCAL = 1 << 4;
        /// Change built-in settings that the text does not name.
        const SET_ANY = 1 << 5;
        /// Set a session setting under a computed name.
        const SET_COMPUTED = 1 << 6;
        /// Reset the settings named in [`Details::settings`], or all of them. Does not imply `SET`.
        const RESET = 1 << 7;
        const LISTEN = 1 << 8;
        const UNLISTEN = 1 << 9;
        /// Create a temporary object.
        const TEMP = 1 << 10;
        /// Drop a temporary object.
        const DROP = 1 << 11;
        /// Declare a cursor `WITH HOLD`.
        const CURSOR = 1 << 12;
        const CLOSE = 1 << 13;
        /// SQL-level `PREPARE`.
        const PREPARE = 1 << 14;
        const DEALLOCATE = 1 << 15;
        /// Run something that was analysed earlier: `EXECUTE`, `FETCH` or `MOVE`.
        const EXECUTE = 1 << 16;
        /// Advance or set a sequence.
        const NEXTVAL = 1 << 17;
        /// Call `lastval` or `currval`.
        const LASTVAL = 1 << 18;
        /// Change what the catalog snapshot says.
        const DDL = 1 << 19;
        /// Leave state that can be neither read nor reset.
        const OPAQUE = 1 << 20;
        /// Call a function that the catalog does not know.
        const UNKNOWN = 1 << 21;
        /// `COPY ... FROM STDIN`.
        const COPY_IN = 1 << 22;
        /// Its last transaction-control statement leaves a transaction open.
        const OPENS = 1 << 23;
        /// `COMMIT`, `END`, `PREPARE TRANSACTION` or `COMMIT PREPARED`.
        const COMMITS = 1 << 24;
        /// Anything but a read that is proven safe to run twice.
        const IMPURE = 1 << 25;
        /// May have a literal such as `'now'` or `'today'`, whose value is fixed when it is parsed.
        const NOW_LITERAL = 1 << 26;
        /// Set one of the two idle timeouts that carry the lease. If it is named, it is in [`Details::settings`].
        const GUARDED = 1 << 27;
        /// Set a limit of its own on a wait for a lock.
        const LIMITS_WAIT = 1 << 28;
        /// Change any setting for the transaction.
        const SET_BRIEFLY = 1 << 29;
        /// Change, for however long, a setting that decides what a literal means.
        const SET_CONTEXT = 1 << 30;
        /// Set `temp_buffers`, which a backend allows only until it has used a temporary table.
        const SIZES_BUFFERS = 1 << 31;
    }
}

bitflags! {
    /// What else is true of a text, or of the code that it reaches. Unlike an effect, a trait leaves a read pure.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Traits: u64 {
        /// Has cached plans that name a schema, or inline a function, that not every role may use. A plan that was made
        /// under another role skips that check.
        const PLANS = 1 << 0;
        /// Runs a function with a literal whose value depends on `TimeZone`, `DateStyle`, `lc_monetary` and the like.
        const PLANS_KEEP_CONTEXT = 1 << 1;
        /// Runs a function with a literal such as `'now'` or `'today'`.
        const PLANS_KEEP_TIME = 1 << 2;
        /// Reaches a function that is declared immutable and yet reads a setting or the role.
        const PLANS_KEEP_SETTINGS = 1 << 3;
        /// Runs some of its code under another `search_path` than the one that the session had before it.
        const CHANGES_PATH = 1 << 4;
        /// Runs C code that is not known to be stateless, or a language other than SQL and PL/pgSQL.
        const RUNS_FOREIGN_CODE = 1 << 5;
        /// Uses a foreign table. The backend keeps its session on the other server, with any state in it.
        const USES_REMOTE = 1 << 6;
        /// Lists the backend's prepared statements, cursors or memory contexts.
        const READS_STATEMENTS = 1 << 7;
        /// Reads one of the two idle timeouts, or a keepalive setting.
        const READS_TIMERS = 1 << 8;
        /// Reads what differs between a primary and its standbys: statistics, locks, sequences, unlogged tables,
        /// built-in settings or the state of recovery.
        const READS_SERVER = 1 << 9;
        const WRITES_UNLOGGED = 1 << 10;
        /// Advances a sequence whose `CACHE` is above 1.
        const CACHED_NEXTVAL = 1 << 11;
        /// Calls `pg_backend_pid()`, in a database where a policy or a view finds a table's rows by that.
        const KEYS_BY_PID = 1 << 12;
        /// Sets `synchronous_commit` for any length of time.
        const SETS_SYNCHRONOUS_COMMIT = 1 << 13;
        /// Writes to a relation that the snapshot does not know. Most temporary tables are among those.
        const UNKNOWN_RELATION = 1 << 14;

        /// The snapshot cannot vouch for what it reaches, so it may have any effect.
        const IN_DOUBT = 1 << 15;
        /// It may also set custom settings whose names only a newer snapshot can tell. Implies `IN_DOUBT`.
        const AWAITS_CATALOG = 1 << 16;

        /// Its DDL may put code that sets a custom setting within some statement's reach.
        const DEFINES_SETTER = 1 << 17;
        /// Alters a role or a database.
        const ALTERS_DEFAULTS = 1 << 18;
        /// Creates an object that it calls temporary. Any other is so only through `search_path`.
        const NAMES_TEMP = 1 << 19;

        /// The text is nothing but `BEGIN`, `SET` and `SELECT set_config(...)` with literals or parameters, so it can
        /// be run again on another backend.
        const ONLY_SETS = 1 << 20;
        /// The text is nothing but the statements with which drivers reset a session, such as `DISCARD ALL`, `RESET
        /// ALL`, `CLOSE ALL`, `UNLISTEN *` and `SELECT pg_advisory_unlock_all()`. See [`reset_tags`](super::reset_tags).
        const ONLY_RESETS = 1 << 21;
        /// A statement follows one that ends a transaction or returns to a savepoint.
        const GOES_ON_AFTER_ENDING = 1 << 22;
        /// The text has a string, a `NULL` or a byte outside ASCII, so its meaning depends on the settings at Parse.
        const DEPENDS_ON_CONTEXT = 1 << 23;
        /// A string has a backslash, so where it ends depends on `standard_conforming_strings` and the encoding.
        const HAS_BACKSLASH = 1 << 24;

        /// Sets or resets `role` or `session_authorization` for any length of time, other than in a `SET` clause.
        const SETS_ROLE = 1 << 25;
        /// The same for `search_path`.
        const SETS_SEARCH_PATH = 1 << 26;
        /// Begins a repeatable-read or serializable transaction, or sets an isolation level.
        const SETS_ISOLATION = 1 << 27;
        /// Surely resets one of [`Details::resets`] if it gets that far. A value that may be NULL does not count.
        const RESETS_INSIDE = 1 << 28;
        /// More code may run after such a reset, before the text ends.
        const RESETS_EARLY = 1 << 29;
        /// The text has a `SHOW`, whose setting Postgres looks up as early as at Parse.
        const SHOWS = 1 << 30;
        /// Could notice that another transaction, which has only read, is still open: it lists locks or sessions, asks
        /// for a lock that conflicts with a read, or removes dead rows.
        const SEES_LOCKS = 1 << 31;
        /// Selects from a name that is no relation of the snapshot's. Mostly the text defines it, but it may be a new view.
        const UNKNOWN_SOURCE = 1 << 32;
        /// Runs a procedure or a block that commits or rolls back, which it cannot do beside other statements.
        const ENDS_INSIDE = 1 << 33;
        /// Creates a relation or a function that has the name of another, and may hide that.
        const HIDES_NAMESAKE = 1 << 34;
        /// Changes, where no other session can see it, what a PL/pgSQL function would be compiled to: it creates or
        /// alters a relation whose columns' types some function copies, or sets `plpgsql.variable_conflict`.
        const CHANGES_COMPILATION = 1 << 35;
        /// Its DDL, if it has any, may create a function that declares variables.
        const CREATES_VARIABLES = 1 << 36;
        /// Its DDL may put code that leaves state which cannot be reset within some statement's reach. Implies
        /// `DEFINES_SETTER`.
        const DEFINES_OPAQUE = 1 << 37;
        /// It may reach such code, as only a newer snapshot can tell. Implies `AWAITS_CATALOG`.
        const AWAITS_OPAQUE = 1 << 38;
        /// Has a statement that ends a whole transaction, even if it begins another.
        const ENDS = 1 << 39;
        /// The text has several statements, and each controls the transaction or is of [`Head::NoSnapshot`].
        const NO_SNAPSHOT = 1 << 40;
        /// Has a statement that Postgres may refuse in a transaction block, such as `VACUUM` or `CREATE DATABASE`.
        const REFUSES_BLOCK = 1 << 41;
        /// Calls a PL/pgSQL function that declares a type which has been replaced since the first snapshot.
        const RETYPED = 1 << 42;
        /// Its DDL may change what a declared type's name stands for, though it has no target of that name.
        const MOVES_TYPES = 1 << 43;
        /// Reaches stored code that drops something with `CASCADE`, which may take a declared view with it.
        const CASCADES = 1 << 44;
        /// Reaches an exception handler, which rolls back with nothing to be seen of it.
        const CATCHES = 1 << 45;
        /// Its DDL may put code that runs DDL within some statement's reach.
        const DEFINES_DDL = 1 << 46;
        /// It may reach such code, as only a newer snapshot can tell. Implies `IN_DOUBT`.
        const AWAITS_DDL = 1 << 47;
    }
}

impl Traits {
    /// Those that describe one text as it is written, and do not pass to a statement that runs it.
    pub const OF_TEXT: Self = Self::ONLY_SETS
        .union(Self::ONLY_RESETS)
        .union(Self::GOES_ON_AFTER_ENDING)
        .union(Self::ENDS)
        .union(Self::NO_SNAPSHOT)
        .union(Self::REFUSES_BLOCK)
        .union(Self::DEPENDS_ON_CONTEXT)
        .union(Self::HAS_BACKSLASH)
        .union(Self::SHOWS);

    /// A procedure or a block with one of these may commit or roll back.
    pub const MAY_END_INSIDE: Self = Self::ENDS_INSIDE.union(Self::RUNS_FOREIGN_CODE).union(Self::AWAITS_CATALOG);

    /// Those that tie a session to its backend for good. Rows that are found by the backend's pid belong to whoever has
    /// the backend, and so do its compiled functions and a session that it has on another server.
    pub const TIES_TO_BACKEND: Self = Self::KEYS_BY_PID.union(Self::USES_REMOTE).union(Self::CHANGES_COMPILATION);

    /// Those of setting a built-in setting whose name is not known.
    pub(super) const OF_ANY_SETTING: Self = Self::SETS_SYNCHRONOUS_COMMIT
        .union(Self::CHANGES_PATH)
        .union(Self::SETS_ROLE)
        .union(Self::SETS_SEARCH_PATH)
        .union(Self::SETS_ISOLATION);

    /// What is assumed of a statement of which nothing is known, besides the traits of all that it could name.
    pub(super) const ARBITRARY: Self = Self::OF_ANY_SETTING
        .union(Self::READS_STATEMENTS)
        .union(Self::READS_TIMERS)
        .union(Self::READS_SERVER)
        .union(Self::SEES_LOCKS)
        .union(Self::DEFINES_SETTER)
        .union(Self::NAMES_TEMP);
}

impl Effects {
    /// What is assumed of code that is only partly known. It costs a state check, and never a pin by itself.
    pub(super) const DYNAMIC: Self = Self::LOCK
        .union(Self::UNLOCK)
        .union(Self::SET_ANY)
        .union(Self::LISTEN)
        .union(Self::UNLISTEN)
        .union(Self::TEMP)
        .union(Self::DROP)
        .union(Self::CURSOR)
        .union(Self::CLOSE)
        .union(Self::PREPARE)
        .union(Self::NEXTVAL)
        .union(Self::IMPURE);

    /// What is assumed of a statement of which nothing is known.
    pub(super) const ARBITRARY: Self = Self::DYNAMIC.union(Self::SET_COMPUTED).union(Self::DDL);

    /// Those of `DISCARD ALL`.
    pub(super) const RELEASES: Self = Self::UNLOCK
        .union(Self::UNLISTEN)
        .union(Self::DROP)
        .union(Self::CLOSE)
        .union(Self::DEALLOCATE)
        .union(Self::RESET);
}

impl Hints {
    /// Adds the traits, the memory and the DDL of a prepared statement that this text runs with `EXECUTE`.
    pub fn include(&mut self, inner: &Self) {
        self.traits |= inner.traits - Traits::OF_TEXT;
        if let Some(inner) = &inner.memory {
            let mut memory = Memory { surely_defines: Default::default(), ..Memory::clone(inner) };
            // Its parameters are SQL expressions here.
            for names in [&mut memory.observes, &mut memory.defines] {
                names.any |= !std::mem::take(&mut names.params).is_empty();
            }
            Memory::merge(&mut self.memory, &Arc::new(memory));
        }
        if let Some(inner) = inner.details.as_ref().filter(|inner| !inner.targets.is_empty()) {
            let details = self.details_mut();
            inner.targets.iter().for_each(|target| target.add_to(&mut details.targets));
            details.exposes.extend(&inner.exposes);
        }
    }

    pub(super) fn details_mut(&mut self) -> &mut Details {
        self.details.get_or_insert_default()
    }
}

/// Stands for every setting in [`Details::resets`].
pub const ALL_SETTINGS: &[u8] = b"all";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Details {
    /// Names in lower case.
    pub settings: Vec<Box<[u8]>>,
    /// Those that a function or a block may reset, where no [`Command`] shows it. May hold [`ALL_SETTINGS`].
    pub resets: Vec<Box<[u8]>>,
    pub bound_settings: Vec<BoundSetting>,
    pub commands: Vec<Command>,
    pub lock: Option<LockCall>,
    pub signal: Option<Signal>,
    /// What a text with [`Traits::ONLY_SETS`] sets `search_path` to, if it names that setting once.
    pub search_path: Option<Operand<Box<[u8]>>>,
    /// The same for `role`.
    pub role: Option<Operand<Box<[u8]>>>,
    /// What its DDL may change. [`Change`](super::Change) adds these up.
    pub targets: Vec<Target>,
    /// The custom settings that the code which its DDL defines or names will observe when it runs.
    pub exposes: CustomNames,
}

/// The whole text is `SELECT pg_cancel_backend(pid)` or `SELECT pg_terminate_backend(pid[, timeout])`, with any alias.
#[derive(Clone, Debug, PartialEq)]
pub struct Signal {
    pub terminate: bool,
    pub pid: Operand<i32>,
    /// The first argument, with its casts.
    pub span: Range<usize>,
}

/// The objects of one name, which DDL creates or alters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Target {
    pub(super) name: Key,
    /// What a read of them does stays as it was.
    pub(super) only_writes: bool,
}

impl Target {
    pub(super) const EVERYTHING: Self = Self { name: Key::ANY, only_writes: false };

    /// DDL that names more objects than this counts as changing everything.
    const MAX_LISTED: usize = 256;

    /// Adds it to a sorted list.
    pub(super) fn add_to(self, targets: &mut Vec<Self>) {
        if targets.len() == Self::MAX_LISTED || self == Self::EVERYTHING {
            *targets = vec![Self::EVERYTHING];
        } else if !self.is_in(targets) {
            insert(targets, &self);
        }
    }

    pub(super) fn is_in(self, targets: &[Self]) -> bool {
        targets == [Self::EVERYTHING] || targets.binary_search(&self).is_ok()
    }
}

/// A call of `set_config` that has a parameter for an argument, so that its effect is decided at Bind.
#[derive(Clone, Debug, PartialEq)]
pub struct BoundSetting {
    pub name: Operand<Box<[u8]>>,
    pub value: NewValue,
    pub local: Operand<bool>,
}

/// The second argument of `set_config`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewValue {
    Text,
    Null,
    Param(u16),
    Computed,
}

impl NewValue {
    /// Whether to reckon with a NULL, which resets the setting. Postgres can say afterwards whether a built-in setting
    /// was reset. A custom one just reads as empty, and is taken to have been set so.
    pub fn may_reset(self, name: &[u8]) -> bool {
        self == Self::Null || (self == Self::Computed && !name.contains(&b'.'))
    }
}

/// A top-level statement that pgpin has a part in.
#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    /// Its place among the statements that are not empty, from 0: its CommandComplete has the same place.
    pub index: usize,
    /// From its first token to its last, without the semicolon.
    pub span: Range<usize>,
    pub kind: CommandKind,
}

impl Command {
    /// Its first word, given the text that it was found in. That of an `EXECUTE` under `EXPLAIN` is not `Execute`.
    pub fn head(&self, text: &[u8]) -> Head {
        tokens(&text[self.span.clone()], Dialect::default()).next().map_or(Head::Other, |token| Head::of(&token))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum CommandKind {
    /// Also `SET x TO DEFAULT` and `SET TIME ZONE LOCAL`.
    Reset(Box<[u8]>),
    /// `SET LOCAL x TO DEFAULT`.
    ResetLocal(Box<[u8]>),
    ResetAll,
    DiscardAll,
    Deallocate(Box<[u8]>),
    DeallocateAll,
    Prepare(Box<[u8]>),
    /// Also under `EXPLAIN` and `CREATE TABLE AS`.
    Execute(Box<[u8]>),
    /// Fails while anyone is connected to a database of these names. A `DO` block may have several.
    NeedsDatabasesEmpty(Vec<Box<[u8]>>),
}

/// The first call of an advisory lock function in a text, transaction-level try-locks aside.
#[derive(Clone, Debug, PartialEq)]
pub struct LockCall {
    pub action: LockAction,
    pub shared: bool,
    /// The text between its parentheses, if that holds only literals, parameters, casts and built-in immutable calls.
    pub arguments: Option<Range<usize>>,
    pub key: Option<KeyExpr>,
    /// The whole text is `SELECT f(arguments) [[AS] alias]`, and `f` is the built-in: one row, one column, one call.
    pub plain: bool,
    /// `f` is instead a function of the database's that makes one such call and returns its result.
    pub is_wrapped: bool,
    /// Its arguments have a `NULL`, or are not constant.
    pub has_null: bool,
    /// The highest number of a parameter in its arguments, or 0. Any up to that may be bound to NULL.
    pub last_param: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockAction {
    Lock,
    TryLock,
    Unlock,
    UnlockAll,
    XactLock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyExpr {
    One(Operand<i64>),
    Two(Operand<i32>, Operand<i32>),
}
