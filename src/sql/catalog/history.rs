//! What DDL has done, from one snapshot to the next, to the types that PL/pgSQL functions declare.

use foldhash::{HashMap, HashSet};

use crate::sql::catalog::rows::Oid;
use crate::sql::key::Key;
use crate::sql::scan::Declared;

#[derive(Clone, Default)]
pub(super) struct History {
    schemas: HashMap<Oid, Key>,
    states: HashMap<Declared, State>,
    /// The names in those declarations.
    declared: HashSet<Key>,
    /// How many snapshots have found a type replaced.
    replacements: u64,
    /// The last of those, by the schema that a caller's search path must have for it to matter.
    replaced: HashMap<Option<Key>, u64>,
}

/// What a backend may have compiled a declaration to.
#[derive(Clone)]
pub(super) struct Meaning {
    /// A hash that changes when a new type of that name could be found in place of an old one.
    pub choice: u64,
    /// By the name of each schema that has such a type, a hash of what a function would keep of it.
    pub types: HashMap<Key, u64>,
    /// Postgres looks such a type up again by itself, unless it is its schema that has changed.
    pub is_row_type: bool,
    /// It is the same for all who call a function by its name.
    pub is_for_all: bool,
}

#[derive(Clone)]
struct State {
    meaning: Meaning,
    /// The schemas that have such a type, or have had one.
    homes: HashSet<Key>,
    was_replaced: bool,
}

impl History {
    /// The history up to a snapshot that has these schemas and declarations.
    pub fn then(&self, schemas: HashMap<Oid, Key>, meanings: Vec<(Declared, Meaning)>) -> Self {
        let names: HashSet<Key> = schemas.values().copied().collect();
        let is_renamed = |(oid, name): &(&Oid, &Key)| self.schemas.get(oid).is_some_and(|old| old != *name);
        let renamed: HashSet<Key> = schemas.iter().filter(is_renamed).map(|(_, name)| *name).collect();
        let declared = meanings.iter().map(|(declared, _)| declared.name).collect();
        let mut next = Self { schemas, declared, states: HashMap::default(), replaced: self.replaced.clone(), ..*self };
        next.replaced.retain(|schema, _| schema.is_none_or(|schema| names.contains(&schema)));
        for (declared, meaning) in meanings {
            let mut state = State { homes: meaning.types.keys().copied().collect(), meaning, was_replaced: false };
            if let Some(old) = self.states.get(&declared) {
                state.was_replaced = old.was_replaced;
                state.homes.extend(old.homes.iter().filter(|home| declared.schema.is_some() || names.contains(home)));
                for (&schema, kept) in &state.meaning.types {
                    let is_new = old.homes.contains(&schema) && old.meaning.types.get(&schema) != Some(kept);
                    if (is_new && !state.meaning.is_row_type) || renamed.contains(&schema) {
                        (state.was_replaced, next.replacements) = (true, self.replacements + 1);
                        next.replaced.insert((!state.meaning.is_for_all).then_some(schema), next.replacements);
                    }
                }
            }
            next.states.insert(declared, state);
        }
        next
    }

    /// Whether a declaration may stand for something else than in `older`.
    pub fn outdates(&self, older: &Self) -> bool {
        let both = |(declared, new): (_, _)| Some((older.states.get(declared)?, new));
        self.replacements != older.replacements
            || self.states.iter().filter_map(both).any(
                |(State { meaning: old, .. }, State { meaning: new, .. }): (_, &State)| {
                    old.choice != new.choice
                        || old.types.iter().any(|(schema, kept)| new.types.get(schema) != Some(kept))
                },
            )
    }

    pub fn is_declared(&self, name: Key) -> bool {
        self.declared.contains(&name)
    }

    /// Whether its name has ever come to stand for another type in one and the same schema.
    pub fn was_replaced(&self, declared: &Declared) -> bool {
        self.states.get(declared).is_some_and(|state| state.was_replaced)
    }

    pub fn replacements(&self) -> u64 {
        self.replacements
    }

    /// Whether there has been one since there were `count`, that matters under a search path with these schemas.
    pub fn has_replaced_since(&self, count: u64, path: impl Iterator<Item = Key>) -> bool {
        path.map(Some).chain([None]).any(|schema| self.replaced.get(&schema).is_some_and(|&last| last > count))
    }
}
