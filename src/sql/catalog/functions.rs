//! Adds functions and procedures to a snapshot.

use foldhash::HashSet;

use crate::sql::catalog::graph::{Graph, Lens, Node};
use crate::sql::catalog::names::Names;
use crate::sql::catalog::native::{Behaviour, Libraries, behaviour};
use crate::sql::catalog::reach::{Clues, Reach};
use crate::sql::catalog::rows::{FIRST_USER_OID, Function, Volatility};
use crate::sql::catalog::tree;
use crate::sql::dialect::Dialect;
use crate::sql::hints::{Effects, Operand};
use crate::sql::key::{Key, Use};
use crate::sql::memory::{CustomNames, Memory};
use crate::sql::scan::{self, Code, Declared, Findings, examine};
use crate::sql::settings::is_among;
use crate::sql::vocabulary::{self, Language, READERS, VALUE_MAKERS};

#[derive(Clone)]
pub(super) struct Functions {
    dialect: Dialect,
    /// Since Postgres 18, a function in SQL keeps its plans from one query to the next.
    sql_keeps_plans: bool,
    names: HashSet<Key>,
}

impl Functions {
    pub fn new(dialect: Dialect, sql_keeps_plans: bool) -> Self {
        Self { dialect, sql_keeps_plans, names: HashSet::default() }
    }

    /// Returns the types that it declares.
    pub fn add(
        &mut self,
        function: &Function<'_>,
        graph: &mut Graph,
        names: &mut Names,
        libraries: &mut Libraries,
    ) -> Vec<Declared> {
        let node = Node::Function(function.oid);
        let is_built_in = function.oid < FIRST_USER_OID;
        let (mut code, is_special) = if is_built_in { built_in(function) } else { self.user_defined(function) };
        if function.volatility == Volatility::Volatile || (is_built_in && function.is_backend_bound) {
            code.reach.effects |= Effects::IMPURE;
        }
        let mut declared = std::mem::take(&mut code.declared);
        let has_nothing = is_built_in && code.reach == Reach::default() && code.links.is_empty();
        if !has_nothing {
            set_lenses(function, &code, graph);
            record(graph, node, &code);
        }
        if function.language == Language::Internal && !has_nothing {
            // A user's alias runs whichever built-in function has the same symbol.
            let symbol = Node::Symbol(Key::of(function.source));
            if is_built_in { graph.link(symbol, node) } else { graph.link(node, symbol) }
        }
        if let Some(library) = libraries.add(function, graph) {
            graph.link(node, Node::Code(function.oid));
            graph.link(Node::Code(function.oid), library);
        }
        names.add_function(function.oid);
        for key in Key::all_of(function.name) {
            let is_first = self.names.insert(key);
            let entry = names.callable(key);
            let is_constant = is_built_in && function.volatility == Volatility::Immutable && !function.returns_set;
            entry.is_constant = is_constant && (is_first || entry.is_constant);
            entry.is_user_function |= !is_built_in;
            if !is_special && !has_nothing {
                graph.link(Node::Name(key, Use::Call), node);
            }
            if function.takes_one && !has_nothing {
                graph.link(Node::Name(key, Use::Field), node);
            }
        }
        if !is_built_in && !is_special {
            graph.link(Node::Name(Key::ANY, Use::Call), node);
        }
        if function.clauses().any(|(name, _)| is_among(name, &["search_path"])) {
            declared.iter_mut().for_each(|declared| declared.follows_path = false);
        }
        declared
    }

    /// Also returns whether the analysis judges each call by its arguments.
    fn user_defined(&self, function: &Function<'_>) -> (Code, bool) {
        let behaviour = (function.language == Language::C).then(|| behaviour(function));
        let mut code = examine(|found| {
            function.clauses().for_each(|(name, value)| scan::set_for_call(found, name, value));
            function.types.iter().for_each(|&oid| tree::use_type(found, oid));
            function.trees.iter().for_each(|tree| drop(tree::read(found, tree)));
            match behaviour {
                Some(Behaviour::Effects(effects)) => found.raise(effects),
                Some(Behaviour::Sets(name)) => scan::set(found, name.as_bytes()),
                Some(Behaviour::BuildsSql | Behaviour::Special) => found.unknown_query(),
                None if function.language == Language::Internal => {}
                None => scan::stored_body(found, function.source, function.language, self.dialect),
            }
        });
        if function.language == Language::Sql && !self.sql_keeps_plans {
            code.schemas.clear();
        }
        (code, matches!(behaviour, Some(Behaviour::Special)))
    }
}

/// Records that `runner` runs `code`.
pub(super) fn record(graph: &mut Graph, runner: Node, code: &Code) {
    let clues = code.reach.clues - Clues::HAS_AMOUNT;
    graph.mark(runner, Reach { clues, ..code.reach.clone() });
    if !code.reach.settings.is_empty() {
        let effects = code.reach.effects & (Effects::SET | Effects::GUARDED);
        let mut named = Reach { effects, settings: code.reach.settings.clone(), ..Reach::default() };
        named.extend(&defining(&code.reach.settings));
        graph.mark(Node::Name(Key::NAMED_SETTINGS, Use::Read), named);
    }
    for (place, &run) in code.links.iter().enumerate() {
        match runner {
            Node::Function(oid) if code.after_settling.contains(&place) => graph.link(Node::Tail(oid), run),
            _ => graph.link(runner, run),
        }
    }
    code.schemas.iter().for_each(|schema| graph.link(runner, Node::Name(schema.schema(), Use::Read)));
}

/// The reach of bringing these settings into being.
pub(super) fn defining(names: &[Box<[u8]>]) -> Reach {
    let mut defines = CustomNames::default();
    names.iter().for_each(|name| defines.add(Some(Operand::Value(name))));
    if defines.is_empty() { Reach::default() } else { Reach::of_memory(Memory { defines, ..Memory::default() }) }
}

fn set_lenses(function: &Function<'_>, code: &Code, graph: &mut Graph) {
    let mut lens = Lens {
        is_immutable: function.volatility == Volatility::Immutable && function.oid >= FIRST_USER_OID,
        has_amount: code.reach.clues.contains(Clues::HAS_AMOUNT),
        settled: CustomNames::default(),
    };
    function.clauses().for_each(|(name, _)| lens.settled.add(Some(Operand::Value(name))));
    graph.set_lens(Node::Function(function.oid), lens);
    graph.set_lens(Node::Tail(function.oid), Lens { settled: code.settled.clone(), ..Lens::default() });
    if !code.after_settling.is_empty() {
        graph.link(Node::Function(function.oid), Node::Tail(function.oid));
    }
}

/// Also returns whether the analysis judges each call by its arguments.
fn built_in(function: &Function<'_>) -> (Code, bool) {
    let entry = Names::built_in().entry(Key::of(function.name)).copied().unwrap_or_default();
    let is_named = |names: &[&str]| names.iter().any(|name| name.as_bytes() == function.name);
    let code = examine(|found: &mut Findings<'_>| {
        found.raise(Names::built_in().reach(entry.reaches[Use::Call as usize]).effects);
        found.note(vocabulary::traits_of_built_in(function.name));
        entry.special.into_iter().for_each(|special| found.unseen_call(special));
        if is_named(READERS) {
            found.link(Node::Name(Key::ANY, Use::Read));
        } else if is_named(VALUE_MAKERS) {
            found.link(Node::AnyType);
        } else if is_named(&["pg_backend_pid"]) {
            found.clue(Clues::CALLS_PID);
        } else if vocabulary::reads_session(function.name) {
            found.clue(Clues::READS_SESSION);
        }
        if function.name.starts_with(b"pg_stat_get_") || function.name == b"pg_lock_status" {
            found.clue(Clues::READS_ACTIVITY);
        }
    });
    (code, entry.special.is_some())
}
