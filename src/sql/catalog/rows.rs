//! The rows of the system catalogs, as the builder takes them.
//!
//! Trees are in the text form of `pg_node_tree`. What is null in the catalog is empty here, or the OID 0.

use crate::sql::vocabulary::Language;

pub type Oid = u32;

/// Objects below this came with the server.
pub const FIRST_USER_OID: Oid = 16384;

/// A row of `pg_proc`.
#[derive(Clone, Debug)]
pub struct Function<'a> {
    pub oid: Oid,
    pub schema: Oid,
    pub name: &'a [u8],
    pub language: Language,
    pub volatility: Volatility,
    /// `proparallel` is not "safe": among the built-ins, that marks those whose result depends on the backend.
    pub is_backend_bound: bool,
    /// It can be called with exactly one argument.
    pub takes_one: bool,
    pub returns_set: bool,
    /// Every role may call it.
    pub is_open: bool,
    /// `proconfig`
    pub config: &'a [u8],
    /// `prosrc`: the body, or the symbol of a compiled function.
    pub source: &'a [u8],
    /// `probin`, or that of its language's handler.
    pub library: &'a [u8],
    /// `proargdefaults` and `prosqlbody`.
    pub trees: [&'a [u8]; 2],
    /// Of its result, and then of its arguments.
    pub types: Vec<Oid>,
}

impl Function<'_> {
    /// Its `SET` clauses, as names and values.
    pub(super) fn clauses(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.config.split(|byte| b"{},\"".contains(byte)).filter_map(|clause| {
            let equals = clause.iter().position(|&byte| byte == b'=')?;
            Some((&clause[..equals], &clause[equals + 1..]))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Volatility {
    Immutable,
    Stable,
    Volatile,
}

/// A row of `pg_class`.
#[derive(Clone, Debug)]
pub struct Relation<'a> {
    pub oid: Oid,
    pub name: &'a [u8],
    pub row_type: Oid,
    /// `relkind`
    pub kind: u8,
    pub is_unlogged: bool,
}

/// A row of `pg_type`.
#[derive(Clone, Debug)]
pub struct Type<'a> {
    pub oid: Oid,
    pub name: &'a [u8],
    pub schema: Oid,
    pub relation: Oid,
    /// An array's element type, or a domain's base type.
    pub inner: Oid,
    /// A base type's input function.
    pub input: Oid,
    pub default: &'a [u8],
}

impl Type<'_> {
    pub(super) fn is_array(&self) -> bool {
        self.name.starts_with(b"_") && self.inner != 0
    }
}

/// A type as a column or a domain has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TypeUse {
    pub oid: Oid,
    pub modifier: i32,
    pub collation: Oid,
}

/// A row of `pg_attribute`.
#[derive(Clone, Debug)]
pub struct Attribute<'a> {
    pub relation: Oid,
    pub number: i32,
    pub name: &'a [u8],
    pub data_type: TypeUse,
}

/// A row of `pg_rewrite`.
#[derive(Clone, Debug)]
pub struct Rule<'a> {
    pub relation: Oid,
    /// `ev_type`
    pub event: u8,
    pub is_materialized: bool,
    pub trees: [&'a [u8]; 2],
}

/// With the letters of `pg_constraint` for its actions.
#[derive(Clone, Debug)]
pub struct ForeignKey {
    pub relation: Oid,
    pub referenced: Oid,
    pub on_update: u8,
    pub on_delete: u8,
}

#[derive(Clone, Debug)]
pub struct Operator<'a> {
    pub oid: Oid,
    pub name: &'a [u8],
    pub function: Oid,
    pub returns_set: bool,
    pub operands: [Oid; 2],
    /// Its commutator and its negator, which the planner may put in its place.
    pub stand_ins: [Oid; 2],
}

/// The kinds of expression that are stored with a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expression {
    Default,
    /// A check constraint or a generated column.
    Check,
    /// Of an index or of statistics. The planner evaluates parts of these for reads too.
    Index,
    PartitionKey,
}
