//! Every route by which a statement runs code that it does not name: one method a system catalog.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use crate::sql::catalog::graph::{Graph, Node};
use crate::sql::catalog::wrappers::Wrappers;
use crate::sql::catalog::{Catalog, Reach, ReachId};
use crate::sql::dialect::Dialect;
use crate::sql::hints::Effects;
use crate::sql::key::{Key, Use};
use crate::sql::vocabulary::Keyword;

pub type Oid = u32;

/// Objects below this came with the server.
pub const FIRST_USER_OID: Oid = 16384;

/// The operators that SQL applies without spelling them: in `IN`, `BETWEEN`, `CASE`, `LIKE`, joins and the like.
const IMPLIED_OPERATORS: [&str; 12] = ["=", "<>", "<", "<=", ">", ">=", "~", "!~", "~~", "!~~", "~~*", "!~~*"];

/// Takes rows in any order. Trees are in the text form of `pg_node_tree`, and empty for null; so is the OID 0.
pub struct Builder {
    pub(super) catalog: Catalog,
    pub(super) builtins: Rc<Catalog>,
    pub(super) dialect: Dialect,
    pub(super) graph: Graph,
    pub(super) function_names: HashSet<Key>,
    pub(super) wrappers: Wrappers,
    relation_names: HashMap<Oid, [Key; 2]>,
    parents: HashMap<Oid, Vec<Oid>>,
}

/// A row of `pg_type`. A relation is known by the name of its row type.
#[derive(Clone, Debug)]
pub struct Type<'a> {
    pub oid: Oid,
    pub name: &'a [u8],
    pub relation: Oid,
    /// An array's element type, or a domain's base type.
    pub inner: Oid,
    pub default: &'a [u8],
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

impl Builder {
    /// Names and bodies are to be in the server's own encoding.
    pub fn new(server_encoding: &[u8]) -> Self {
        let mut graph = Graph::default();
        graph.mark(Node::Name(Key::of(b"pg_settings"), Use::Update), Effects::SET_ANY);
        Self {
            catalog: Catalog::default(),
            builtins: Rc::default(),
            dialect: Dialect::new(server_encoding, server_encoding, true),
            graph,
            function_names: HashSet::default(),
            wrappers: Wrappers::default(),
            relation_names: HashMap::default(),
            parents: HashMap::default(),
        }
    }

    pub fn keyword(&mut self, word: &[u8]) {
        let entry = self.catalog.entries.entry(Key::of(word)).or_default();
        if entry.keyword == Keyword::None {
            entry.keyword = Keyword::Other;
        }
    }

    pub fn data_type(&mut self, row: &Type<'_>) {
        let keys = [Key::of(row.name), Key::in_any_encoding(row.name)];
        if row.relation != 0 {
            self.relation_names.insert(row.relation, keys);
        } else if !row.name.starts_with(b"_") || row.inner == 0 {
            // It may be followed by a parenthesis, and is then no unknown function.
            keys.iter().for_each(|&key| _ = self.catalog.entries.entry(key).or_default());
            self.wrappers.rule_out(keys);
        }
        if row.name == b"pg_settings" {
            self.graph.mark(Node::Relation(row.relation, Use::Update), Effects::SET_ANY);
        }
        if row.oid < FIRST_USER_OID {
            return;
        }
        let node = Node::Type(row.oid);
        keys.iter().for_each(|&key| self.graph.link(Node::Name(key, Use::Read), node));
        self.uses_type(node, row.inner);
        if row.relation != 0 {
            self.graph.link(Node::Relation(row.relation, Use::Read), node);
            self.graph.link(node, Node::Columns(row.relation));
        }
        self.tree(&[Node::TypeDefault(row.oid)], row.default);
    }

    pub fn domain_check(&mut self, domain: Oid, tree: &[u8]) {
        self.tree(&[Node::Type(domain)], tree);
    }

    pub fn range(&mut self, range: Oid, subtype: Oid, multirange: Oid, difference: Oid) {
        self.uses_type(Node::Type(range), subtype);
        self.uses_type(Node::Type(multirange), range);
        self.graph.link(Node::Type(range), Node::Function(difference));
    }

    /// A cast, or a function of an operator class: it may run wherever values of these types meet.
    pub fn implied_function(&mut self, types: [Oid; 2], function: Oid) {
        self.implied(types, Node::Function(function));
    }

    /// A member of an operator class, or of an exclusion constraint through one.
    pub fn implied_operator(&mut self, types: [Oid; 2], operator: Oid) {
        self.implied(types, Node::Operator(operator));
    }

    pub fn operator(&mut self, row: &Operator<'_>) {
        let node = Node::Operator(row.oid);
        self.graph.link(node, Node::Function(row.function));
        if row.returns_set {
            // An operator that has an entry is no part of a constant.
            self.catalog.entries.entry(Key::of(row.name)).or_default();
        }
        row.stand_ins.iter().for_each(|&other| self.graph.link(node, Node::Operator(other)));
        if IMPLIED_OPERATORS.iter().any(|name| name.as_bytes() == row.name) {
            self.implied(row.operands, node);
        } else {
            self.graph.link(Node::Name(Key::of(row.name), Use::Call), node);
        }
    }

    pub fn column(&mut self, relation: Oid, data_type: Oid, is_identity: bool) {
        let defaults = Node::Relation(relation, Use::Defaults);
        if is_identity {
            self.graph.mark(defaults, Effects::NEXTVAL | Effects::IMPURE);
        }
        if data_type >= FIRST_USER_OID {
            self.graph.link(Node::Columns(relation), Node::Type(data_type));
            self.graph.link(defaults, Node::TypeDefault(data_type));
        }
    }

    pub fn expression(&mut self, relation: Oid, kind: Expression, tree: &[u8]) {
        let on = |how| Node::Relation(relation, how);
        let stored = Node::Name(Key::STORED_EXPRESSIONS, Use::Read);
        match kind {
            Expression::Default => self.tree(&[on(Use::Defaults)], tree),
            Expression::Check => self.tree(&[stored, on(Use::Defaults), on(Use::Insert), on(Use::Update)], tree),
            Expression::Index => self.tree(&[stored, on(Use::Read)], tree),
            Expression::PartitionKey => self.tree(&[stored, Node::PartitionKey(relation)], tree),
        };
    }

    /// `events` is `tgtype`.
    pub fn trigger(&mut self, relation: Oid, events: u32, function: Oid, condition: &[u8]) {
        for (bit, how) in [(4, Use::Insert), (8, Use::Delete), (16, Use::Update), (32, Use::Truncate)] {
            if events & bit != 0 {
                self.graph.link(Node::Relation(relation, how), Node::Function(function));
                self.tree(&[Node::Relation(relation, how)], condition);
            }
        }
    }

    pub fn event_trigger(&mut self, function: Oid) {
        self.graph.link(Node::Name(Key::EVENT_TRIGGERS, Use::Read), Node::Function(function));
    }

    pub fn rule(&mut self, row: &Rule<'_>) {
        let how = match row.event {
            // Only REFRESH runs the query, and it counts as an update.
            b'1' if row.is_materialized => Use::Update,
            b'1' => Use::Read,
            b'2' => Use::Update,
            b'3' => Use::Insert,
            _ => Use::Delete,
        };
        let named = row.trees.map(|tree| self.tree(&[Node::Relation(row.relation, how)], tree)).concat();
        // A write to a view may go through to any relation in it.
        for base in named.into_iter().filter(|_| how == Use::Read) {
            for &how in Use::MERGE {
                self.graph.link(Node::Relation(row.relation, how), Node::Relation(base, how));
            }
        }
    }

    /// `command` is `polcmd`.
    pub fn policy(&mut self, relation: Oid, command: u8, using: &[u8], check: &[u8]) {
        let on = |how| Node::Relation(relation, how);
        // SELECT ... FOR UPDATE applies the policies for UPDATE as well.
        self.tree(&[on(if command == b'd' { Use::Delete } else { Use::Read })], using);
        self.tree(&[on(Use::Insert), on(Use::Update)], check);
    }

    pub fn foreign_key(&mut self, row: &ForeignKey) {
        let truncates = (Use::Truncate, b'c');
        for (cause, action) in [(Use::Update, row.on_update), (Use::Delete, row.on_delete), truncates] {
            let results: &[Use] = match action {
                b'c' if cause == Use::Truncate => &[cause],
                b'c' => &[cause, Use::Read],
                b'n' => &[Use::Update, Use::Read],
                b'd' => &[Use::Update, Use::Defaults, Use::Read],
                _ => &[],
            };
            for &result in results {
                self.graph.link(Node::Relation(row.referenced, cause), Node::Relation(row.relation, result));
            }
        }
    }

    pub fn inheritance(&mut self, child: Oid, parent: Oid) {
        self.parents.entry(child).or_default().push(parent);
        self.graph.link(Node::PartitionKey(child), Node::PartitionKey(parent));
    }

    pub fn foreign_table(&mut self, relation: Oid) {
        self.graph.mark(Node::Relation(relation, Use::Read), Effects::IMPURE);
    }

    pub fn finish(self) -> Catalog {
        let Self { mut catalog, mut graph, wrappers, relation_names, parents, .. } = self;
        catalog.has_settings_in_plans = graph.leads(Node::Immutable, Node::Session);
        let implied = |node, runners: &mut Vec<Node>| match node {
            Node::Type(_) => runners.push(Node::AnyType),
            Node::PartitionKey(oid) => runners.push(Node::Relation(oid, Use::Read)),
            Node::Relation(oid, how) => {
                runners.push(Node::Name(Key::ANY, how));
                runners.extend(relation_names.get(&oid).into_iter().flatten().map(|&key| Node::Name(key, how)));
                for &parent in parents.get(&oid).into_iter().flatten() {
                    runners.push(Node::Relation(parent, how));
                    // An update can move a row from one partition to another.
                    if matches!(how, Use::Insert | Use::Delete) {
                        runners.push(Node::Relation(parent, Use::Update));
                    }
                }
            }
            _ => {}
        };
        let mut ids: HashMap<Reach, ReachId> = HashMap::default();
        for (node, reach) in graph.spread(implied) {
            let is_custom =
                reach.effects.contains(Effects::SET_COMPUTED) || reach.settings.iter().any(|name| name.contains(&b'.'));
            let slot = match node {
                Node::Name(key, how) => &mut catalog.entries.entry(key).or_default().reaches[how as usize],
                Node::Function(oid) => catalog.functions.entry(oid).or_default(),
                Node::Type(oid) => catalog.types.entry(oid).or_default(),
                _ => continue,
            };
            *slot = *ids.entry(reach).or_insert_with_key(|reach| {
                catalog.reaches.push(reach.clone());
                catalog.reaches.len() as ReachId - 1
            });
            let is_own = matches!(node, Node::Function(FIRST_USER_OID..) | Node::Name(Key::ANY | Key::UNNAMED, _));
            catalog.has_custom_setters |= is_custom && is_own;
        }
        catalog.unnamed = catalog.entry(Key::UNNAMED).map_or(0, |entry| entry.reaches[Use::Read as usize]);
        wrappers.mark(&mut catalog);
        catalog.generation = rand::random::<u64>() | 1;
        catalog
    }

    pub(super) fn uses_type(&mut self, node: Node, data_type: Oid) {
        if data_type >= FIRST_USER_OID {
            self.graph.link(node, Node::Type(data_type));
        }
    }

    /// A value of a user's type comes only from a name that leads to that type. A built-in type needs no name.
    fn implied(&mut self, types: [Oid; 2], node: Node) {
        match types.into_iter().find(|&oid| oid >= FIRST_USER_OID) {
            Some(oid) => self.graph.link(Node::Type(oid), node),
            None => self.graph.link(Node::Name(Key::UNNAMED, Use::Read), node),
        }
    }
}
