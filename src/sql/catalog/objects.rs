//! The relations, types and functions of a database, by OID and by name.
//!
//! The edges between a table, its names, its row type and its parents are not in the graph, but are told from here on
//! demand. That keeps a catalog of many plain tables small.

use std::mem::discriminant;

use foldhash::HashMap;

use crate::sql::catalog::graph::Node;
use crate::sql::catalog::lists::Lists;
use crate::sql::catalog::rows::{FIRST_USER_OID, Oid, Relation, Type};
use crate::sql::hints::Target;
use crate::sql::key::{Key, Use, mix};

#[derive(Clone, Default)]
pub(super) struct Objects {
    relations: HashMap<Oid, RelationInfo>,
    types: HashMap<Oid, TypeInfo>,
    named: Lists<Key, Object>,
    /// The arrays of a user's type, and the domains over it.
    containers: Lists<Oid, Oid>,
    parents: Lists<Oid, Oid>,
    children: Lists<Oid, Oid>,
    namesakes: u64,
}

#[derive(Clone, Copy)]
struct RelationInfo {
    keys: [Key; 2],
    row_type: Oid,
    kind: u8,
}

#[derive(Clone, Copy)]
pub(super) struct TypeInfo {
    keys: [Key; 2],
    pub schema: Oid,
    pub relation: Oid,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Object {
    Relation(Oid),
    Type(Oid),
    Function(Oid),
}

impl Objects {
    pub fn add_relation(&mut self, row: &Relation<'_>) {
        let keys = Key::all_of(row.name);
        self.relations.insert(row.oid, RelationInfo { keys, row_type: row.row_type, kind: row.kind });
        self.add(keys, Object::Relation(row.oid));
    }

    pub fn add_type(&mut self, row: &Type<'_>) {
        let keys = Key::all_of(row.name);
        self.types.insert(row.oid, TypeInfo { keys, schema: row.schema, relation: row.relation });
        if !row.is_array() {
            self.add(keys, Object::Type(row.oid));
        }
        if row.inner >= FIRST_USER_OID {
            self.containers.push(row.inner, row.oid);
        }
    }

    pub fn add_function(&mut self, keys: [Key; 2], oid: Oid, schema: Oid) {
        self.outdate_plans(mix(oid.into(), schema.into()));
        self.add(keys, Object::Function(oid));
    }

    pub fn add_inheritance(&mut self, child: Oid, parent: Oid) {
        self.parents.push(child, parent);
        self.children.push(parent, child);
    }

    /// The user's relations of these kinds, in the letters of `relkind`.
    pub fn relations(&self, kinds: &[u8]) -> impl Iterator<Item = Oid> {
        let relations =
            self.relations.iter().filter(|&(&oid, info)| oid >= FIRST_USER_OID && kinds.contains(&info.kind));
        relations.map(|(&oid, _)| oid)
    }

    /// Adds a fact that plans which were made without it would contradict.
    pub fn outdate_plans(&mut self, fact: u64) {
        self.namesakes = self.namesakes.wrapping_add(fact);
    }

    /// A hash of those facts: the objects that may hide others of the same name, and those that not every role may use.
    pub fn namesakes(&self) -> u64 {
        self.namesakes
    }

    pub fn types_named(&self, key: Key) -> impl Iterator<Item = (Oid, TypeInfo)> {
        self.named.get(key).filter_map(move |object| match object {
            Object::Type(oid) => Some((oid, self.types[&oid])).filter(|(_, info)| info.keys.contains(&key)),
            _ => None,
        })
    }

    pub fn is_view_or_child(&self, relation: Oid) -> bool {
        self.relations.get(&relation).is_some_and(|info| b"vm".contains(&info.kind))
            || self.parents.get(relation).next().is_some()
    }

    /// Adds the runners of `node` that the graph leaves out.
    pub fn implied(&self, node: Node, runners: &mut Vec<Node>) {
        let names = |oid| self.relations.get(&oid).into_iter().flat_map(|info| distinct(info.keys)).chain([Key::ANY]);
        match node {
            Node::Type(oid) => {
                runners.push(Node::AnyType);
                runners.extend(self.containers.get(oid).map(Node::Type));
                if let Some(info) = self.types.get(&oid) {
                    runners.extend(distinct(info.keys).map(|key| Node::Name(key, Use::Read)));
                    runners.extend((info.relation != 0).then_some(Node::Relation(info.relation, Use::Read)));
                }
            }
            Node::Columns(oid) => runners.extend(self.relations.get(&oid).map(|info| Node::Type(info.row_type))),
            Node::Sequence(oid) => runners.extend(names(oid).map(|key| Node::Name(key.sequence(), Use::Read))),
            Node::PartitionKey(oid) => {
                runners.push(Node::Relation(oid, Use::Read));
                runners.extend(self.children.get(oid).map(Node::PartitionKey));
            }
            Node::Identity(oid) => {
                runners.push(Node::Relation(oid, Use::Defaults));
                runners.extend(self.children.get(oid).map(Node::Identity));
            }
            Node::Relation(oid, how) => {
                // Dynamic SQL is not taken to name a built-in relation that it does not spell out.
                let names = names(oid).filter(|&key| key != Key::ANY || oid >= FIRST_USER_OID);
                runners.extend(names.map(|key| Node::Name(key, how)));
                for parent in self.parents.get(oid) {
                    runners.push(Node::Relation(parent, how));
                    // An update can move a row from one partition to another.
                    if matches!(how, Use::Insert | Use::Delete) {
                        runners.push(Node::Relation(parent, Use::Update));
                    }
                }
            }
            _ => {}
        }
    }

    /// The nodes that DDL on a target can change by itself. DDL on a table goes on to its descendants.
    pub fn nodes_of(&self, target: Target) -> impl Iterator<Item = Node> {
        let uses: &[Use] = if target.only_writes { Use::WRITES } else { &Use::ALL };
        let mut nodes: Vec<Node> = [target.name, Key::ANY]
            .into_iter()
            .flat_map(|key| uses.iter().map(move |&how| Node::Name(key, how)))
            .collect();
        let mut relations = Vec::new();
        for object in self.named.get(target.name) {
            match object {
                Object::Relation(oid) => relations.push(oid),
                _ if target.only_writes => {}
                Object::Type(oid) => nodes.extend([Node::Type(oid), Node::TypeDefault(oid)]),
                Object::Function(oid) => nodes.push(Node::Function(oid)),
            }
        }
        let descendants = std::iter::from_fn(move || {
            let oid = relations.pop()?;
            relations.extend(self.children.get(oid));
            Some(oid)
        });
        nodes.into_iter().chain(descendants.flat_map(move |oid| {
            let whole = [Node::Columns(oid), Node::Sequence(oid)].into_iter().filter(move |_| !target.only_writes);
            uses.iter().map(move |&how| Node::Relation(oid, how)).chain(whole)
        }))
    }

    fn add(&mut self, keys: [Key; 2], object: Object) {
        // A function may also hide one that is built in.
        let is_rival = |other: Object| other != object && discriminant(&other) == discriminant(&object);
        if matches!(object, Object::Function(_)) || self.named.get(keys[0]).any(is_rival) {
            let first = self.named.get(keys[0]).find(|&other| is_rival(other));
            for object in [object].into_iter().chain(first.filter(|it| matches!(it, Object::Type(_)))) {
                let (Object::Relation(oid) | Object::Type(oid) | Object::Function(oid)) = object;
                // A relation is in the schema of its row type.
                let schema = self.types.get(&oid).filter(|_| object == Object::Type(oid)).map_or(0, |it| it.schema);
                self.outdate_plans(mix(mix(keys[0].0, oid.into()), schema.into()));
            }
        }
        distinct(keys).for_each(|key| self.named.push(key, object));
    }
}

fn distinct([first, second]: [Key; 2]) -> impl Iterator<Item = Key> {
    std::iter::once(first).chain((second != first).then_some(second))
}
