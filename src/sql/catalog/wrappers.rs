//! Finds the names that stand for nothing but wrappers of one kind of lock call.

use foldhash::{HashMap, HashSet};

use crate::sql::catalog::names::Names;
use crate::sql::catalog::rows::{FIRST_USER_OID, Function, Oid, Volatility};
use crate::sql::key::Key;
use crate::sql::scan::wrapped_action;
use crate::sql::vocabulary::Language;

/// A longer body is not kept to be judged.
const MAX_BODY_LEN: usize = 1024;

const BOOLEAN: Oid = 16;
const VOID: Oid = 2278;

#[derive(Clone, Default)]
pub(super) struct Wrappers {
    /// Their bodies can be judged only once all names are known.
    candidates: Vec<Candidate>,
    others: HashSet<Key>,
}

#[derive(Clone)]
struct Candidate {
    keys: [Key; 2],
    body: Box<[u8]>,
    language: Language,
    is_void: bool,
}

impl Wrappers {
    pub fn function(&mut self, keys: [Key; 2], function: &Function<'_>) {
        // The planner may call any other kind once, and keep its result. A default or a user's type may run more code.
        let is_candidate = function.oid >= FIRST_USER_OID
            && function.volatility == Volatility::Volatile
            && !function.returns_set
            && matches!(function.types[..], [BOOLEAN | VOID, ..])
            && function.types.iter().all(|&oid| oid < FIRST_USER_OID)
            && function.source.len() <= MAX_BODY_LEN
            && function.trees.iter().all(|tree| tree.is_empty());
        if !is_candidate {
            return self.rule_out(keys);
        }
        let (body, language) = (function.source.into(), function.language);
        self.candidates.push(Candidate { keys, body, language, is_void: function.types[0] == VOID });
    }

    /// Something else has this name, and can be called.
    pub fn rule_out(&mut self, keys: [Key; 2]) {
        self.others.extend(keys);
    }

    pub fn mark(&self, names: &mut Names) {
        let mut actions = HashMap::default();
        for Candidate { keys, body, language, is_void } in &self.candidates {
            let action = wrapped_action(names, body, *language, *is_void);
            for key in keys {
                let action = action.filter(|_| !self.others.contains(key));
                actions.entry(*key).or_insert(action).take_if(|known| Some(*known) != action);
            }
        }
        let has_harmless_casts = names.has_harmless_casts();
        for (key, action) in actions {
            let entry = names.entry_mut(key);
            entry.wraps = action.filter(|_| has_harmless_casts && entry.special.is_none());
        }
    }
}
