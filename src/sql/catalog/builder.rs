//! Every route by which a statement runs code that it does not name: one method a system catalog.

use crate::sql::catalog::filing;
use crate::sql::catalog::forms::Forms;
use crate::sql::catalog::functions::{Functions, record};
use crate::sql::catalog::graph::{Graph, Node};
use crate::sql::catalog::names::Names;
use crate::sql::catalog::native::Libraries;
use crate::sql::catalog::objects::Objects;
use crate::sql::catalog::reach::{Clues, Reach};
use crate::sql::catalog::rows::{
    Attribute, Expression, FIRST_USER_OID, ForeignKey, Function, Oid, Operator, Relation, Rule, Type, TypeUse,
    Volatility,
};
use crate::sql::catalog::tree;
use crate::sql::catalog::wrappers::Wrappers;
use crate::sql::dialect::Dialect;
use crate::sql::hints::{Effects, Traits};
use crate::sql::key::{Key, Use};
use crate::sql::memory::{CustomNames, Memory};
use crate::sql::scan::examine;
use crate::sql::vocabulary::{Keyword, Language, traits_of_built_in};

/// The operators that SQL applies without spelling them: in `IN`, `BETWEEN`, `CASE`, `LIKE`, joins and the like.
const IMPLIED_OPERATORS: [&str; 12] = ["=", "<>", "<", "<=", ">", ">=", "~", "!~", "~~", "!~~", "~~*", "!~~*"];

/// What the rows do not tell.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Server {
    /// Names and bodies are to be in this, the server's own.
    pub encoding: Vec<u8>,
    /// `server_version_num`
    pub version: u32,
    /// The role may not read `pg_proc`, so only the built-in functions will be added.
    pub hides_functions: bool,
    /// The libraries that the configuration calls stateful.
    pub stateful_libraries: Vec<String>,
}

/// Takes rows in any order. A row may come again, changed or not: what it led to before still counts.
#[derive(Clone)]
pub struct Builder {
    names: Names,
    graph: Graph,
    objects: Objects,
    functions: Functions,
    wrappers: Wrappers,
    libraries: Libraries,
    forms: Forms,
    hides_functions: bool,
    /// The custom settings that some expression reads, in whatever way.
    read: CustomNames,
    observed: CustomNames,
}

/// A builder that is finished.
pub(super) struct Snapshot(Builder);

impl Builder {
    pub fn new(server_encoding: &[u8]) -> Self {
        Self::for_server(&Server { encoding: server_encoding.to_vec(), ..Server::default() })
    }

    pub fn for_server(server: &Server) -> Self {
        let mut graph = Graph::default();
        graph.mark(Node::Name(Key::of(b"pg_settings"), Use::Update), Names::settings_update());
        graph.mark(Node::Name(Key::of(b"money"), Use::Read), Reach::of_clues(Clues::USES_MONEY));
        let dialect = Dialect::new(&server.encoding, &server.encoding, true);
        Self {
            names: Names::built_in().clone(),
            graph,
            objects: Objects::default(),
            functions: Functions::new(dialect, server.version >= 180_000),
            wrappers: Wrappers::default(),
            libraries: Libraries::new(&server.stateful_libraries),
            forms: Forms::default(),
            hides_functions: server.hides_functions,
            read: CustomNames::default(),
            observed: CustomNames::default(),
        }
    }

    /// The catalog cannot be read at all, so any statement may run hidden code.
    pub fn unreadable() -> Self {
        let mut builder = Self::for_server(&Server { hides_functions: true, ..Server::default() });
        builder.graph.link(Node::Name(Key::UNNAMED, Use::Read), Node::Hidden);
        builder
    }

    pub fn keyword(&mut self, word: &[u8]) {
        let entry = self.names.callable(Key::of(word));
        if entry.keyword == Keyword::None {
            entry.keyword = Keyword::Other;
        }
    }

    /// It `is_open` if every role may use it.
    pub fn schema(&mut self, oid: Oid, name: &[u8], is_open: bool) {
        self.forms.add_schema(oid, name, is_open);
        for key in Key::all_of(name).into_iter().filter(|_| !is_open) {
            self.mark(Node::Name(key.schema(), Use::Read), Effects::empty(), Traits::PLANS);
            if !name.starts_with(b"pg_") {
                self.objects.outdate_plans(oid.into());
            }
        }
    }

    pub fn language(&mut self, name: &[u8], handler: Oid) {
        self.graph.link(Node::Name(Key::of(name).language(), Use::Read), Node::Code(handler));
    }

    pub fn function(&mut self, function: &Function<'_>) {
        let keys = Key::all_of(function.name);
        self.wrappers.function(keys, function);
        let declared = self.functions.add(function, &mut self.graph, &mut self.names, &mut self.libraries);
        if function.oid >= FIRST_USER_OID {
            self.objects.add_function(keys, function.oid, function.schema);
            for declared in &declared {
                let keys = match declared.column {
                    Some(_) => vec![declared.name.copied(), Key::ANY.copied()],
                    None => declared.schema.is_none().then(|| declared.name.declared()).into_iter().collect(),
                };
                for key in keys {
                    self.mark(Node::Name(key, Use::Read), Effects::empty(), Traits::CHANGES_COMPILATION);
                }
            }
            // The planner inlines or folds such a call, and checks the right to make it only then.
            let may_vanish = function.language == Language::Sql || function.volatility == Volatility::Immutable;
            if may_vanish && !function.is_open {
                self.mark(Node::Function(function.oid), Effects::empty(), Traits::PLANS);
                self.objects.outdate_plans(function.oid.into());
            }
            self.forms.add_function(function.oid, keys[0], declared);
            self.forms.add_parameter_types(function.types.iter().skip(1).copied().filter(|&oid| oid >= FIRST_USER_OID));
        }
    }

    /// Records the functions and the type that an aggregate is made of.
    pub fn aggregate(&mut self, oid: Oid, state_type: Oid, functions: impl Iterator<Item = Oid>) {
        self.uses_type(Node::Function(oid), state_type);
        functions.for_each(|part| self.graph.link(Node::Function(oid), Node::Function(part)));
    }

    pub fn relation(&mut self, row: &Relation<'_>) {
        let on = |how| Node::Relation(row.oid, how);
        self.objects.add_relation(row);
        for key in Key::all_of(row.name).into_iter().filter(|_| row.kind != b'S') {
            self.names.entry_mut(key).is_relation = true;
        }
        if row.oid < FIRST_USER_OID {
            let traits = traits_of_built_in(row.name);
            let is_activity = row.name.starts_with(b"pg_stat_") || row.name == b"pg_locks";
            let clues = if is_activity { Clues::READS_ACTIVITY } else { Clues::empty() };
            self.graph.mark(on(Use::Read), Reach { traits, clues, ..Reach::default() });
            if row.name == b"pg_settings" {
                self.graph.mark(on(Use::Update), Names::settings_update());
            }
        } else if row.kind == b'S' {
            self.mark(on(Use::Read), Effects::empty(), Traits::READS_SERVER);
            if row.is_unlogged {
                self.mark(Node::Sequence(row.oid), Effects::empty(), Traits::WRITES_UNLOGGED);
            }
        } else if row.is_unlogged {
            self.mark(on(Use::Read), Effects::empty(), Traits::READS_SERVER);
            for how in [Use::Insert, Use::Update, Use::Delete, Use::Truncate] {
                self.mark(on(how), Effects::empty(), Traits::WRITES_UNLOGGED);
            }
        }
    }

    /// A sequence whose `CACHE` is above 1. `owner` is the table whose identity column it fills.
    pub fn cached_sequence(&mut self, oid: Oid, owner: Oid) {
        self.mark(Node::Sequence(oid), Effects::empty(), Traits::CACHED_NEXTVAL);
        if owner != 0 {
            self.graph.link(Node::Identity(owner), Node::Sequence(oid));
        }
    }

    pub fn data_type(&mut self, row: &Type<'_>) {
        self.objects.add_type(row);
        if row.relation == 0 && !row.is_array() {
            // It may be followed by a parenthesis, and is then no unknown function.
            Key::all_of(row.name).into_iter().for_each(|key| _ = self.names.callable(key));
            self.wrappers.rule_out(Key::all_of(row.name));
        }
        if row.input >= FIRST_USER_OID {
            self.graph.link(Node::Type(row.oid), Node::Code(row.input));
        }
        self.tree(&[Node::TypeDefault(row.oid)], row.default);
    }

    pub fn domain(&mut self, oid: Oid, base: TypeUse, is_not_null: bool) {
        self.forms.add_domain(oid, base, is_not_null);
        self.uses_type(Node::Type(oid), base.oid);
    }

    pub fn domain_check(&mut self, domain: Oid, tree: &[u8]) {
        self.forms.add_domain_check(domain, tree);
        self.tree(&[Node::Type(domain)], tree);
    }

    pub fn range(&mut self, range: Oid, subtype: Oid, multirange: Oid, difference: Oid) {
        self.uses_type(Node::Type(range), subtype);
        self.uses_type(Node::Type(multirange), range);
        self.graph.link(Node::Type(range), Node::Function(difference));
    }

    pub fn cast(&mut self, types: [Oid; 2], function: Oid) {
        self.implied(types, Node::Function(function));
    }

    /// A member of an operator family. If the family `sorts`, being a B-tree's or a hash's, it is used with no index too.
    pub fn family_operator(&mut self, family: Oid, sorts: bool, types: [Oid; 2], operator: Oid) {
        self.graph.link(Node::Family(family), Node::Operator(operator));
        if sorts || types.iter().any(|&oid| oid >= FIRST_USER_OID) {
            self.implied(types, Node::Operator(operator));
        }
    }

    pub fn family_function(&mut self, family: Oid, types: [Oid; 2], function: Oid, is_compiled: bool) {
        // The compiled support functions of an index are often declared volatile only because that is the default.
        if is_compiled {
            self.graph.link(Node::Family(family), Node::Code(function));
        } else {
            self.implied(types, Node::Function(function));
        }
    }

    /// An index of `relation` has an operator class of this family.
    pub fn index_family(&mut self, relation: Oid, family: Oid) {
        self.graph.link(Node::Relation(relation, Use::Read), Node::Family(family));
    }

    pub fn operator(&mut self, row: &Operator<'_>) {
        let node = Node::Operator(row.oid);
        self.graph.link(node, Node::Function(row.function));
        if row.returns_set {
            // An operator that has an entry is no part of a constant.
            self.names.entry_mut(Key::of(row.name));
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
            self.mark(defaults, Effects::NEXTVAL | Effects::IMPURE, Traits::empty());
        }
        self.uses_type(Node::Columns(relation), data_type);
        if data_type >= FIRST_USER_OID {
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
        self.tree(&[Node::Policies(relation), on(if command == b'd' { Use::Delete } else { Use::Read })], using);
        self.tree(&[Node::Policies(relation), on(Use::Insert), on(Use::Update)], check);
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
        self.objects.add_inheritance(child, parent);
    }

    /// `handler` is that of its foreign-data wrapper.
    pub fn foreign_table(&mut self, relation: Oid, handler: Oid, handler_name: &[u8]) {
        let node = Node::Relation(relation, Use::Read);
        let is_remote = !handler_name.ends_with(b"file_fdw_handler");
        self.mark(node, Effects::IMPURE, if is_remote { Traits::USES_REMOTE } else { Traits::empty() });
        self.graph.link(node, Node::Code(handler));
    }

    /// The relations whose every column is wanted, in order. Call this after all other rows, and then
    /// [`attribute`](Self::attribute) for each column.
    pub fn relations_to_describe(&mut self) -> Vec<Oid> {
        self.forms.relations_to_describe(&self.objects)
    }

    pub fn attribute(&mut self, row: &Attribute<'_>) {
        self.forms.add_column(row);
    }

    /// `older` is of the snapshot whose place it takes.
    pub(super) fn into_snapshot(mut self, older: &Forms) -> Snapshot {
        for (oid, id) in self.forms.compare(&self.objects, older) {
            self.graph.mark(Node::Function(oid), Reach::of_memory(Memory { compiles: vec![id], ..Memory::default() }));
        }
        for oid in self.forms.retyped_functions() {
            self.mark(Node::Function(oid), Effects::empty(), Traits::RETYPED);
        }
        for (declared, is_row_type) in self.forms.users_types().to_vec() {
            let dependents = self.forms.names_dependent(declared.name, &self.objects).then_some(Key::DEPENDENTS);
            for key in [declared.name.moved(), Key::ANY.moved()].into_iter().chain(dependents) {
                self.mark(Node::Name(key, Use::Read), Effects::empty(), Traits::MOVES_TYPES);
            }
            // Postgres looks a row type up again when the temporary table that hid it is gone, but no other.
            if !is_row_type && declared.schema.is_none() {
                self.mark(
                    Node::Name(declared.name.temporary(), Use::Read),
                    Effects::empty(),
                    Traits::CHANGES_COMPILATION,
                );
            }
        }
        let is_relation = |key| self.names.entry(key).is_some_and(|entry| entry.is_relation);
        let hiding =
            self.graph.run_nodes().filter(|node| matches!(node, Node::Name(key, _) if is_relation(key.temporary())));
        for node in hiding.collect::<Vec<_>>() {
            self.mark(node, Effects::empty(), Traits::HIDES_NAMESAKE);
        }
        if self.hides_functions {
            filing::suspect_hidden_functions(&mut self.graph, &self.read);
        }
        self.observed = filing::file(&mut self.graph, &self.objects, &mut self.names);
        self.wrappers.mark(&mut self.names);
        Snapshot(self)
    }

    fn mark(&mut self, node: Node, effects: Effects, traits: Traits) {
        self.graph.mark(node, Reach::of(effects, traits));
    }

    /// Records that each of `runners` evaluates `tree`. Returns the relations that the tree names.
    fn tree(&mut self, runners: &[Node], tree: &[u8]) -> Vec<Oid> {
        let mut relations = Vec::new();
        if !tree.is_empty() {
            let code = examine(|found| relations = tree::read(found, tree));
            runners.iter().for_each(|&runner| record(&mut self.graph, runner, &code));
            self.read.extend(&code.read);
        }
        relations
    }

    fn uses_type(&mut self, node: Node, data_type: Oid) {
        if data_type == tree::MONEY || data_type >= FIRST_USER_OID {
            record(&mut self.graph, node, &examine(|found| tree::use_type(found, data_type)));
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

impl Snapshot {
    #[inline]
    pub fn names(&self) -> &Names {
        &self.0.names
    }

    pub fn graph(&self) -> (&Graph, &Objects) {
        (&self.0.graph, &self.0.objects)
    }

    pub fn forms(&self) -> &Forms {
        &self.0.forms
    }

    pub fn observed(&self) -> &CustomNames {
        &self.0.observed
    }

    pub fn unknown_libraries(&self) -> &[String] {
        self.0.libraries.unknown()
    }

    pub fn hides_functions(&self) -> bool {
        self.0.hides_functions
    }

    pub fn reopen(&self) -> Builder {
        self.0.clone()
    }

    /// Has no rows, and is not loaded.
    pub fn empty() -> Self {
        Self(Builder::new(b"UTF8"))
    }
}
