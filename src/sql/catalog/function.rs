//! Adds functions, procedures and aggregates to a snapshot.

use crate::sql::catalog::Reach;
use crate::sql::catalog::builder::{Builder, FIRST_USER_OID, Oid};
use crate::sql::catalog::graph::Node;
use crate::sql::catalog::native::{Behaviour, behaviour};
use crate::sql::catalog::plans;
use crate::sql::hints::Effects;
use crate::sql::key::{Key, Use};
use crate::sql::scan::{Findings, examine};
use crate::sql::vocabulary::{READERS, Special, VALUE_MAKERS};

/// A row of `pg_proc`. What is null there is empty here.
#[derive(Clone, Debug)]
pub struct Function<'a> {
    pub oid: Oid,
    pub name: &'a [u8],
    pub language: Language,
    pub volatility: Volatility,
    /// `proparallel` is not "safe": among the built-ins, that marks those whose result depends on the backend.
    pub is_backend_bound: bool,
    /// It can be called with exactly one argument.
    pub takes_one: bool,
    pub returns_set: bool,
    /// `proconfig`
    pub config: &'a [u8],
    /// `prosrc`: the body, or the symbol of a compiled function.
    pub source: &'a [u8],
    /// `probin`
    pub library: &'a [u8],
    /// `proargdefaults` and `prosqlbody`.
    pub trees: [&'a [u8]; 2],
    /// Of its result, and then of its arguments.
    pub types: Vec<Oid>,
}

impl Function<'_> {
    /// Its `SET` clauses, as names and values.
    fn clauses(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.config.split(|byte| b"{},\"".contains(byte)).filter_map(|clause| {
            let equals = clause.iter().position(|&byte| byte == b'=')?;
            Some((&clause[..equals], &clause[equals + 1..]))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Internal,
    C,
    Sql,
    Plpgsql,
    Other,
}

impl Language {
    pub fn named(name: &[u8]) -> Self {
        match name {
            b"internal" => Self::Internal,
            b"c" => Self::C,
            b"sql" => Self::Sql,
            b"plpgsql" => Self::Plpgsql,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Volatility {
    Immutable,
    Stable,
    Volatile,
}

impl Builder {
    pub fn function(&mut self, function: &Function<'_>) {
        let node = Node::Function(function.oid);
        let is_built_in = function.oid < FIRST_USER_OID;
        let is_special = if is_built_in { self.built_in(function) } else { self.user_defined(function) };
        if function.volatility == Volatility::Volatile || (is_built_in && function.is_backend_bound) {
            self.graph.mark(node, Effects::IMPURE);
        }
        if function.language == Language::Internal {
            // A user's alias runs whichever built-in function has the same symbol.
            let symbol = Node::Symbol(Key::of(function.source));
            if is_built_in { self.graph.link(symbol, node) } else { self.graph.link(node, symbol) }
        }
        self.catalog.functions.insert(function.oid, 0);
        let keys = [Key::of(function.name), Key::in_any_encoding(function.name)];
        self.wrappers.function(keys, function);
        for key in keys {
            let is_first = self.function_names.insert(key);
            let entry = self.catalog.entries.entry(key).or_default();
            let is_constant = is_built_in && function.volatility == Volatility::Immutable && !function.returns_set;
            entry.is_constant = is_constant && (is_first || entry.is_constant);
            entry.is_user_function |= !is_built_in;
            if !is_special {
                self.graph.link(Node::Name(key, Use::Call), node);
            }
            if function.takes_one {
                self.graph.link(Node::Name(key, Use::Field), node);
            }
        }
    }

    /// Records the functions and the type that an aggregate is made of.
    pub fn aggregate(&mut self, oid: Oid, state_type: Oid, functions: impl Iterator<Item = Oid>) {
        self.uses_type(Node::Function(oid), state_type);
        functions.for_each(|part| self.graph.link(Node::Function(oid), Node::Function(part)));
    }

    pub(super) fn record(&mut self, node: Node, findings: &Findings<'_>) {
        self.graph.mark(node, findings.hints.effects);
        if let Some(details) = &findings.hints.details {
            let (settings, resets) = (details.settings.clone(), details.resets.clone());
            self.graph.mark_settings(node, &Reach { effects: findings.hints.effects, settings, resets });
        }
        for &(key, how) in findings.links.iter().flatten() {
            self.graph.link(node, Node::Name(key, how));
        }
    }

    /// Returns whether the analysis judges each call by its arguments.
    fn built_in(&mut self, function: &Function<'_>) -> bool {
        let node = Node::Function(function.oid);
        if READERS.iter().any(|name| name.as_bytes() == function.name) {
            self.graph.link(node, Node::Name(Key::ANY, Use::Read));
        }
        if VALUE_MAKERS.iter().any(|name| name.as_bytes() == function.name) {
            self.graph.link(node, Node::AnyType);
        }
        let Some(entry) = self.builtins.entry(Key::of(function.name)) else { return false };
        let called = self.builtins.reach(entry.reaches[Use::Call as usize]).effects;
        self.graph.mark(node, entry.special.map_or(called, Special::effects));
        entry.special.is_some()
    }

    /// Returns the same.
    fn user_defined(&mut self, function: &Function<'_>) -> bool {
        let node = Node::Function(function.oid);
        self.graph.link(Node::Name(Key::ANY, Use::Call), node);
        if function.volatility == Volatility::Immutable {
            self.graph.link(Node::Immutable, node);
        }
        if plans::reads_session(function, self.dialect) {
            self.graph.link(node, Node::Session);
        }
        self.catalog.has_literals_in_plans =
            self.catalog.has_literals_in_plans || plans::has_time_literal(function, self.dialect);
        for (name, value) in function.clauses() {
            self.graph.mark(node, Effects::of_limit(name, value) | Effects::of_setting(name) & Effects::SIZES_BUFFERS);
        }
        function.types.iter().for_each(|&oid| self.uses_type(node, oid));
        function.trees.iter().for_each(|tree| drop(self.tree(&[node], tree)));
        let (builtins, dialect) = (self.builtins.clone(), self.dialect);
        let findings = match function.language {
            Language::Internal => return false,
            Language::C => match behaviour(function) {
                Behaviour::Effects(effects) => examine(&builtins, |findings| findings.raise(effects)),
                Behaviour::Sets(name) => examine(&builtins, |findings| findings.set(name.as_bytes())),
                Behaviour::BuildsSql => examine(&builtins, Findings::unknown_query),
                Behaviour::Special => {
                    self.record(node, &examine(&builtins, Findings::unknown_query));
                    return true;
                }
            },
            language => examine(&builtins, |findings| findings.stored_body(function.source, language, dialect)),
        };
        self.record(node, &findings);
        false
    }
}
