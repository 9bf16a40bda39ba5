//! What a PL/pgSQL function becomes when it is compiled under one search path or another.
//!
//! A backend looks up the types of a function's variables at its first call, and keeps them whatever the search path
//! is later. That matters only if a name stands for types that behave differently. A *form* is a hash of how a type
//! behaves, so the tables of tenants with the same columns have the same form.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};

use crate::sql::catalog::history::{History, Meaning};
use crate::sql::catalog::objects::{Objects, TypeInfo};
use crate::sql::catalog::rows::{Attribute, FIRST_USER_OID, Oid, TypeUse};
use crate::sql::key::Key;
use crate::sql::memory::{FunctionId, insert};
use crate::sql::scan::Declared;

const PG_CATALOG: &[u8] = b"pg_catalog";

#[derive(Clone, Default)]
pub(super) struct Forms {
    schemas: HashMap<Oid, Schema>,
    domains: HashMap<Oid, Domain>,
    /// Of the relations in [`Forms::relations_to_describe`], by column number.
    columns: HashMap<Oid, Vec<(i32, [Key; 2], TypeUse)>>,
    /// A value passes as one of these only if it has that very type.
    parameter_types: HashSet<Oid>,
    /// Each function's name, and its declarations.
    functions: HashMap<Oid, (Key, Vec<Declared>)>,
    /// The declarations whose forms differ between schemas, and for each the forms by the key of the schema's name.
    candidates: HashMap<Declared, HashMap<Key, Candidate>>,
    ambiguous: HashMap<FunctionId, Vec<Declared>>,
    /// Those of them whose name several functions have, as when each tenant's schema has its own.
    namesakes: HashSet<FunctionId>,
    /// The declarations that can stand for a type of the user's, each with whether that is always a row type.
    users_types: Vec<(Declared, bool)>,
    history: History,
}

/// The types that have a declared name, by that name, and by that name and their schema's.
struct Index(HashMap<(Key, Option<Key>), Vec<Found>>);

type Found = (Schema, Oid, TypeInfo);

#[derive(Clone, Copy)]
struct Schema {
    key: Key,
    /// Every role may use it, so no search path skips it.
    is_open: bool,
}

#[derive(Clone, Default)]
struct Domain {
    base: Option<(TypeUse, bool)>,
    checks: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Candidate {
    form: u64,
    is_open: bool,
}

impl Forms {
    pub fn add_schema(&mut self, oid: Oid, name: &[u8], is_open: bool) {
        self.schemas.insert(oid, Schema { key: Key::of(name), is_open });
    }

    pub fn add_domain(&mut self, oid: Oid, base: TypeUse, is_not_null: bool) {
        self.domains.entry(oid).or_default().base = Some((base, is_not_null));
    }

    pub fn add_domain_check(&mut self, oid: Oid, tree: &[u8]) {
        // The places in the text that made it say nothing of what it does.
        let fields = tree.split(|&byte| byte == b':').map(|field| match field.strip_prefix(b"location ") {
            Some(rest) => &rest[rest.iter().take_while(|&&byte| byte == b'-' || byte.is_ascii_digit()).count()..],
            None => field,
        });
        insert(&mut self.domains.entry(oid).or_default().checks, &hash(fields.collect::<Vec<_>>()));
    }

    pub fn add_parameter_types(&mut self, types: impl Iterator<Item = Oid>) {
        self.parameter_types.extend(types);
    }

    /// Replaces what was known of the function.
    pub fn add_function(&mut self, oid: Oid, name: Key, declared: Vec<Declared>) {
        if declared.is_empty() {
            self.functions.remove(&oid);
        } else {
            self.functions.insert(oid, (name, declared));
        }
    }

    /// The relations whose columns must be added before [`compare`](Self::compare), in order. Forgets all columns.
    pub fn relations_to_describe(&mut self, objects: &Objects) -> Vec<Oid> {
        self.columns.clear();
        let (index, declarations) = (self.index(objects), self.declarations().collect::<HashSet<_>>());
        let is_shared = |declared| index.types_for(declared).nth(1).is_some();
        let wanted = declarations.into_iter().filter(|&declared| declared.column.is_some() || is_shared(declared));
        let relations = wanted.flat_map(|declared| index.types_for(declared)).map(|(_, _, info)| info.relation);
        let mut relations: Vec<Oid> = relations.filter(|&oid| oid != 0).collect();
        relations.sort_unstable();
        relations.dedup();
        relations
    }

    pub fn add_column(&mut self, row: &Attribute<'_>) {
        insert(self.columns.entry(row.relation).or_default(), &(row.number, Key::all_of(row.name), row.data_type));
    }

    /// Returns the functions that some two search paths would compile differently. `older` is of the snapshot before.
    pub fn compare(&mut self, objects: &Objects, older: &Self) -> Vec<(Oid, FunctionId)> {
        let (index, declarations) = (self.index(objects), self.declarations().collect::<HashSet<_>>());
        let (mut found, mut meanings, mut counts) = (Vec::new(), Vec::new(), HashMap::<Key, usize>::default());
        self.functions.values().for_each(|(name, _)| *counts.entry(*name).or_default() += 1);
        let unique = self.functions.values().filter(|(name, _)| counts[name] == 1);
        let of_unique: HashSet<Declared> = unique.flat_map(|(_, declared)| declared).copied().collect();
        (self.candidates, self.namesakes, self.users_types) = Default::default();
        for declared in declarations {
            let (candidates, types) = (self.candidates_of(declared, &index), self.kept_types(declared, &index));
            let mut forms = Vec::new();
            candidates.values().for_each(|candidate| insert(&mut forms, &candidate.form));
            let choice = match declared.column {
                // No form is recorded for such a call, so any new type counts.
                _ if forms.len() > 1 && !declared.follows_path => types.iter().map(hash).fold(0, u64::wrapping_add),
                Some(_) => hash(&forms),
                None => hash(forms.len() > 1),
            };
            let is_row_type = declared.column.is_none()
                && !declared.is_array
                && index.types_for(declared).all(|(_, _, info)| info.relation != 0);
            if index.types_for(declared).any(|(_, oid, _)| oid >= FIRST_USER_OID) {
                self.users_types.push((declared, is_row_type));
            }
            let is_for_all = !declared.follows_path && of_unique.contains(&declared);
            meanings.push((declared, Meaning { choice, types, is_row_type, is_for_all }));
            if forms.len() > 1 && declared.follows_path {
                self.candidates.insert(declared, candidates);
            }
        }
        self.history = older.history.then(self.schemas.iter().map(|(&oid, it)| (oid, it.key)).collect(), meanings);
        for (&oid, (name, declared)) in &self.functions {
            let declared: Vec<_> = declared.iter().copied().filter(|it| self.candidates.contains_key(it)).collect();
            if !declared.is_empty() {
                let id = FunctionId(hash((name, &declared)));
                self.ambiguous.insert(id, declared);
                self.namesakes.extend((counts[name] > 1).then_some(id));
                found.push((oid, id));
            }
        }
        found
    }

    /// Whether a function that was compiled while `older` held may now be compiled otherwise, and no form would tell.
    pub fn outdates(&self, older: &Self) -> bool {
        // Its creator may have compiled a function that is new.
        self.ambiguous.keys().any(|id| !older.ambiguous.contains_key(id)) || self.history.outdates(&older.history)
    }

    /// Whether a name may stand for one of [`Key::DEPENDENTS`].
    pub fn names_dependent(&self, name: Key, objects: &Objects) -> bool {
        let mut types = objects.types_named(name);
        types.any(|(oid, info)| self.domains.contains_key(&oid) || objects.is_view_or_child(info.relation))
    }

    pub fn is_ambiguous(&self, id: FunctionId) -> bool {
        self.ambiguous.contains_key(&id)
    }

    pub fn users_types(&self) -> &[(Declared, bool)] {
        &self.users_types
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// The functions that declare a type which has been replaced.
    pub fn retyped_functions(&self) -> Vec<Oid> {
        let is_retyped = |declared: &[Declared]| declared.iter().any(|it| self.history.was_replaced(it));
        self.functions.iter().filter(|(_, (_, declared))| is_retyped(declared)).map(|(&oid, _)| oid).collect()
    }

    pub fn compiled_form(&self, id: FunctionId, search_path: &[u8], role: &[u8]) -> u64 {
        let Some(declarations) = self.ambiguous.get(&id) else { return hash((search_path, role)) };
        let mut form = 0;
        for candidates in declarations.iter().filter_map(|declared| self.candidates.get(declared)) {
            let mut found = None;
            for candidate in on_path(candidates, search_path, role) {
                if *found.get_or_insert(candidate.form) != candidate.form {
                    // Which of them it gets depends on the schemas that the role may use.
                    found = Some(hash((schemas_in(search_path, role).collect::<Vec<_>>(), role)));
                    break;
                } else if candidate.is_open {
                    break;
                }
            }
            form = hash((form, found));
        }
        // A name outside ASCII has other bytes in a session with another encoding.
        if search_path.is_ascii() && role.is_ascii() { form } else { hash((search_path, role)) }
    }

    /// Each is a search path and a role, which is taken to be allowed to use the schemas on it.
    pub fn compiles_otherwise(&self, id: FunctionId, paths: [(&[u8], &[u8]); 2]) -> bool {
        let declarations = self.ambiguous.get(&id).filter(|_| !self.namesakes.contains(&id));
        declarations.into_iter().flatten().filter_map(|declared| self.candidates.get(declared)).any(|candidates| {
            // A path that finds no such type compiles nothing.
            let [one, other] = paths.map(|(search_path, role)| on_path(candidates, search_path, role).next());
            one.zip(other).is_some_and(|(one, other)| one.form != other.form)
        })
    }

    fn declarations(&self) -> impl Iterator<Item = Declared> {
        self.functions.values().flat_map(|(_, declared)| declared.iter().copied())
    }

    fn index(&self, objects: &Objects) -> Index {
        let mut index = HashMap::<_, Vec<Found>>::default();
        for name in self.declarations().map(|declared| declared.name).collect::<HashSet<_>>() {
            for (oid, info) in objects.types_named(name) {
                let Some(&schema) = self.schemas.get(&info.schema) else { continue };
                for key in [(name, None), (name, Some(schema.key))] {
                    index.entry(key).or_default().push((schema, oid, info));
                }
            }
        }
        Index(index)
    }

    fn candidates_of(&self, declared: Declared, index: &Index) -> HashMap<Key, Candidate> {
        let mut candidates: HashMap<Key, Candidate> = HashMap::default();
        for (schema, oid, info) in index.types_for(declared) {
            let form = self.form_of(declared, oid, info);
            let known = candidates.entry(schema.key).or_insert(Candidate { form, is_open: schema.is_open });
            // Names that differ only in case share a key.
            if known.form != form {
                *known = Candidate { form: hash((known.form, oid)), is_open: false };
            }
        }
        candidates
    }

    /// Postgres follows a change to a type, but keeps its OID whatever has its name later. A column's type is copied.
    fn kept_types(&self, declared: Declared, index: &Index) -> HashMap<Key, u64> {
        let mut kept = HashMap::<Key, u64>::default();
        for (schema, oid, info) in index.types_for(declared) {
            let columns = self.columns.get(&info.relation).into_iter().flatten();
            let copy_of = |column| columns.filter(|(_, keys, _)| keys.contains(&column)).map(|it| it.2).collect();
            let copied: Option<Vec<_>> = declared.column.map(copy_of);
            if copied.as_ref().is_some_and(Vec::is_empty) {
                continue;
            }
            // Names that differ only in case share a key.
            let sum = kept.entry(schema.key).or_default();
            *sum = sum.wrapping_add(copied.map_or(hash(oid), hash));
        }
        kept
    }

    fn form_of(&self, declared: Declared, oid: Oid, info: TypeInfo) -> u64 {
        let columns = self.columns.get(&info.relation).map_or(&[][..], Vec::as_slice);
        let form = |data_type| if declared.is_array { hash(data_type) } else { self.type_form(data_type) };
        match declared.column {
            Some(column) => {
                let columns = columns.iter().filter(|(_, keys, _)| keys.contains(&column));
                hash(columns.map(|&(_, _, data_type)| form(data_type)).collect::<Vec<_>>())
            }
            None if info.relation != 0 && !declared.is_array && !self.parameter_types.contains(&oid) => {
                hash(columns.iter().map(|&(_, keys, data_type)| (keys, form(data_type))).collect::<Vec<_>>())
            }
            None => form(TypeUse { oid, modifier: -1, collation: 0 }),
        }
    }

    /// A domain is what its checks make of its base type. Any other type is itself: no operator takes two enums.
    fn type_form(&self, mut data_type: TypeUse) -> u64 {
        let mut form = 0;
        while let Some(Domain { base: Some((base, is_not_null)), checks }) = self.domains.get(&data_type.oid) {
            form = hash((form, data_type.collation, is_not_null, checks));
            data_type = *base;
        }
        hash((form, data_type))
    }
}

impl Index {
    /// The types that a declaration can stand for, or be copied from.
    fn types_for(&self, declared: Declared) -> impl Iterator<Item = Found> {
        let named = self.0.get(&(declared.name, declared.schema)).into_iter().flatten().copied();
        named.filter(move |(_, _, info)| declared.column.is_none() || info.relation != 0)
    }
}

/// The types of one name, in the order in which a search path finds them.
fn on_path<'a>(
    candidates: &'a HashMap<Key, Candidate>,
    search_path: &'a [u8],
    role: &'a [u8],
) -> impl Iterator<Item = &'a Candidate> {
    let is_explicit = schemas_in(search_path, role).any(|schema| schema == Key::of(PG_CATALOG));
    let first = (!is_explicit).then(|| Key::of(PG_CATALOG));
    first.into_iter().chain(schemas_in(search_path, role)).filter_map(|schema| candidates.get(&schema))
}

/// The keys of the schemas in a value of `search_path`, which Postgres splits in `SplitIdentifierString`.
pub(super) fn schemas_in<'a>(search_path: &'a [u8], role: &'a [u8]) -> impl Iterator<Item = Key> + 'a {
    let mut is_quoted = false;
    let items = search_path.split(move |&byte| {
        is_quoted ^= byte == b'"';
        byte == b',' && !is_quoted
    });
    items.map(move |item| {
        let name = match item.trim_ascii() {
            [b'"', name @ .., b'"'] => name,
            name => name,
        };
        match name {
            b"$user" => Key::of(role),
            _ if name.contains(&b'"') => {
                let runs = name.chunk_by(|left, right| left == right);
                let halved = runs.map(|run| if run[0] == b'"' { &run[..run.len() / 2] } else { run });
                Key::of(&halved.collect::<Vec<_>>().concat())
            }
            _ => Key::of(name),
        }
    })
}

fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}
