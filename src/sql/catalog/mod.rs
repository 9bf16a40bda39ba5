//! What each name in one database can reach.
//!
//! A [`Builder`] takes the rows of the system catalogs and makes a graph of what runs what. Effects spread through
//! it from the few functions and statements that touch a session, and are then filed by name, so that analysing a
//! statement takes one lookup a word.

mod builder;
mod function;
mod graph;
mod native;
mod plans;
mod tree;
mod wrappers;

use std::hash::BuildHasher;

use foldhash::{HashMap, HashMapExt};

pub use builder::{Builder, Expression, FIRST_USER_OID, ForeignKey, Oid, Operator, Rule, Type};
pub use function::{Function, Language, Volatility};

use crate::sql::hints::{Effects, Hints, LockAction, Verb};
use crate::sql::key::{Key, KeyMap, Use};
use crate::sql::memory::{CustomNames, FunctionId};
use crate::sql::vocabulary::{self, Keyword, Special};

/// An immutable snapshot. The default one knows only the built-in functions that touch a session: with it, nothing is
/// proven pure and no function counts as unknown.
#[derive(Debug)]
pub struct Catalog {
    generation: u64,
    entries: KeyMap<Entry>,
    functions: HashMap<Oid, ReachId>,
    types: HashMap<Oid, ReachId>,
    /// The first reaches nothing.
    reaches: Vec<Reach>,
    unnamed: ReachId,
    has_custom_setters: bool,
    has_settings_in_plans: bool,
    has_literals_in_plans: bool,
    observed: CustomNames,
    unknown_libraries: Vec<String>,
    disconnect_sql: Option<String>,
}

/// All that is known of one name.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Entry {
    pub keyword: Keyword,
    pub special: Option<Special>,
    /// Some function of this name is not built in.
    pub is_user_function: bool,
    /// Every function of this name is built in, immutable and returns one value, and there is one.
    pub is_constant: bool,
    /// Every function of this name only wraps a lock function with this action.
    pub wraps: Option<LockAction>,
    pub reaches: [ReachId; Use::ALL.len()],
}

pub(super) type ReachId = u32;

/// What some piece of code may do, with all that it runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Reach {
    pub effects: Effects,
    /// Both as in [`Details`](super::Details), and sorted.
    pub settings: Vec<Box<[u8]>>,
    pub resets: Vec<Box<[u8]>>,
}

impl Reach {
    fn add_to(&self, hints: &mut Hints) {
        hints.effects |= self.effects;
        if !self.settings.is_empty() || !self.resets.is_empty() {
            hints.details_mut().settings.extend_from_slice(&self.settings);
            hints.details_mut().resets.extend_from_slice(&self.resets);
        }
    }
}

impl Default for Catalog {
    fn default() -> Self {
        let mut catalog = Self {
            generation: 0,
            entries: KeyMap::default(),
            functions: HashMap::new(),
            types: HashMap::new(),
            reaches: vec![Reach::default()],
            unnamed: 0,
            has_custom_setters: false,
            has_settings_in_plans: false,
            has_literals_in_plans: false,
            observed: CustomNames::default(),
            unknown_libraries: Vec::new(),
            disconnect_sql: None,
        };
        for &(word, keyword) in vocabulary::KEYWORDS {
            catalog.entry_mut(word).keyword = keyword;
        }
        for &(name, special) in vocabulary::SPECIALS {
            catalog.entry_mut(name).special = Some(special);
        }
        for &(name, effects) in vocabulary::FUNCTIONS {
            catalog.assume(name, &[Use::Call, Use::Field], effects);
        }
        catalog.assume("pg_settings", &[Use::Update], Effects::SET_ANY);
        catalog
    }
}

impl Catalog {
    /// Zero for the default. Differs between any two snapshots, whatever their databases.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Whether some function or relation may set a custom setting, or one under a computed name.
    pub fn has_custom_setters(&self) -> bool {
        self.has_custom_setters
    }

    /// Whether a function that is declared immutable leads to a setting or the role, which cached plans then keep.
    pub fn has_settings_in_plans(&self) -> bool {
        self.has_settings_in_plans
    }

    /// Whether a function has a literal that depends on settings. Its cached plan keeps the first reading.
    pub fn has_literals_in_plans(&self) -> bool {
        self.has_literals_in_plans
    }

    /// The custom settings that anything in the database observes.
    pub fn observed_names(&self) -> &CustomNames {
        &self.observed
    }

    /// Equal for two sessions only if they would compile a function alike. `search_path` is the setting's value, and
    /// `role` the name of the current user.
    pub fn compiled_form(&self, id: FunctionId, search_path: &[u8], role: &[u8]) -> u64 {
        foldhash::fast::FixedState::default().hash_one((id, search_path, role))
    }

    /// The C libraries of this database that are known neither as stateless nor as stateful, in order.
    pub fn unknown_libraries(&self) -> &[String] {
        &self.unknown_libraries
    }

    /// A statement that closes all the sessions that a backend has on other servers, if there is one.
    pub fn disconnect_sql(&self) -> Option<&str> {
        self.disconnect_sql.as_deref()
    }

    /// What a call may do if nothing tells which function it calls.
    pub fn everywhere(&self) -> Effects {
        if self.has_custom_setters { Effects::DYNAMIC | Effects::SET_COMPUTED } else { Effects::DYNAMIC }
    }

    /// The hints for a fast-path call.
    pub fn function_by_oid(&self, oid: u32) -> Hints {
        let mut hints = Hints { effects: Effects::IMPURE, first: Verb::Other, lone: true, ..Hints::default() };
        match self.functions.get(&oid).map(|&id| self.reach(id)) {
            Some(reach) => reach.add_to(&mut hints),
            None if oid == tree::SET_CONFIG => hints.effects |= Special::SetConfig.effects(),
            None => hints.effects |= self.everywhere() | Effects::UNKNOWN,
        }
        hints
    }

    /// Adds what a parameter of this type may do, such as through a domain's check. No text need name the type.
    pub fn add_parameter_type(&self, oid: u32, hints: &mut Hints) {
        let Some(reach) = self.types.get(&oid).map(|&id| self.reach(id)) else { return };
        reach.add_to(hints);
        if let Some(call) = hints.details.as_mut().and_then(|details| details.lock.as_mut()) {
            call.plain &= reach.effects.is_empty();
        }
    }

    /// Whether a statement may leave something behind that `older` gave no reason to expect.
    pub fn has_suspects_beyond(&self, older: &Self) -> bool {
        let exceeds = |new: ReachId, old: ReachId| {
            let (new, old) = (self.reach(new), older.reach(old));
            !(old.effects | Effects::IMPURE).contains(new.effects)
                || new.settings.iter().any(|name| old.settings.binary_search(name).is_err())
        };
        self.entries.iter().any(|(&key, entry)| {
            let old = older.entry(key).copied().unwrap_or_default();
            // A call may have been counted for what it no longer does.
            let is_miscounted = old.wraps.is_some() && old.wraps != entry.wraps;
            is_miscounted || entry.reaches.into_iter().zip(old.reaches).any(|(new, old)| exceeds(new, old))
        })
    }

    pub(super) fn is_loaded(&self) -> bool {
        self.generation != 0
    }

    #[inline]
    pub(super) fn entry(&self, key: Key) -> Option<&Entry> {
        self.entries.get(&key)
    }

    #[inline]
    pub(super) fn reach(&self, id: ReachId) -> &Reach {
        &self.reaches[id as usize]
    }

    /// The reach of [`Key::UNNAMED`], which nearly every statement has.
    pub(super) fn unnamed(&self) -> ReachId {
        self.unnamed
    }

    /// Whether nothing that runs with no name in the text touches the session.
    pub(super) fn has_harmless_casts(&self) -> bool {
        Effects::IMPURE.contains(self.reach(self.unnamed).effects)
    }

    fn entry_mut(&mut self, name: &str) -> &mut Entry {
        self.entries.entry(Key::of(name.as_bytes())).or_default()
    }

    fn assume(&mut self, name: &str, uses: &[Use], effects: Effects) {
        let id = self.reaches.len() as ReachId;
        self.reaches.push(Reach { effects: effects | Effects::IMPURE, ..Reach::default() });
        for &how in uses {
            self.entry_mut(name).reaches[how as usize] = id;
        }
    }
}
