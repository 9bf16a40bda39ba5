//! What a statement's text gives reason to suspect. Postgres has the last word on all of it.

use std::ops::Range;

use bitflags::bitflags;

/// The result of [`analyze`](super::analyze).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hints {
    pub effects: Effects,
    /// A hash of the tokens, with the values of literals left out.
    pub shape: u64,
    /// The kind of the first statement that is not empty.
    pub first: Verb,
    /// The text holds at most one statement that is not empty.
    pub lone: bool,
    /// `None` for ordinary statements.
    pub details: Option<Box<Details>>,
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

bitflags! {
    /// What a text may do, by itself or through the catalog.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Effects: u32 {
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
        /// Sets one of the two idle timeouts that carry the lease. Its name is in [`Details::settings`].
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

impl Effects {
    /// What is assumed of code that is only partly known. It costs a question to Postgres, and never a pin by itself.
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
}

impl Hints {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand<T> {
    Value(T),
    /// The number as written: `$1` is `Param(1)`. Never 0.
    Param(u16),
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
    /// `SHOW x`, for the two guarded settings only.
    Show(Box<[u8]>),
    /// Exactly `SELECT current_setting('x')`, for the two guarded settings only.
    ShowCall(Box<[u8]>),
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
