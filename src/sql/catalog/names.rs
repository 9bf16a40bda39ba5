//! The part of a snapshot that analysing a statement looks at: one entry a name.

use std::sync::LazyLock;

use foldhash::HashMap;

use crate::sql::catalog::reach::Reach;
use crate::sql::catalog::rows::Oid;
use crate::sql::hints::{Effects, LockAction, Traits};
use crate::sql::key::{Key, KeyMap, Use};
use crate::sql::vocabulary::{self, Keyword, Special};

/// A place in a list of distinct reaches, of which the first is empty.
pub(in crate::sql) type ReachId = u32;

#[derive(Clone, Default)]
pub(in crate::sql) struct Names {
    entries: KeyMap<Entry>,
    functions: HashMap<Oid, ReachId>,
    types: HashMap<Oid, ReachId>,
    reaches: Vec<Reach>,
    /// The reach of [`Key::UNNAMED`], which nearly every statement has.
    unnamed: ReachId,
    /// Zero until a catalog is loaded.
    unknown_call: ReachId,
    has_custom_setters: bool,
}

/// All that is known of one name.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::sql) struct Entry {
    pub keyword: Keyword,
    pub special: Option<Special>,
    /// A parenthesis may follow it: it names a function or a type, or is a keyword.
    pub is_callable: bool,
    pub is_relation: bool,
    /// Some function of this name is not built in.
    pub is_user_function: bool,
    /// Every function of this name is built in, immutable and returns one value, and there is one.
    pub is_constant: bool,
    /// Every function of this name only wraps a lock function with this action.
    pub wraps: Option<LockAction>,
    pub reaches: [ReachId; Use::ALL.len()],
}

/// Where a reach is looked up.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    Name(Key, Use),
    Function(Oid),
    Type(Oid),
}

static BUILT_IN: LazyLock<Names> = LazyLock::new(|| {
    let mut names = Names { reaches: vec![Reach::default()], ..Names::default() };
    for &(word, keyword) in vocabulary::KEYWORDS {
        names.callable(Key::of(word.as_bytes())).keyword = keyword;
    }
    for &(name, special) in vocabulary::SPECIALS {
        names.callable(Key::of(name.as_bytes())).special = Some(special);
    }
    for &(name, effects) in vocabulary::FUNCTIONS {
        names.callable(Key::of(name.as_bytes()));
        names.assume(name, &[Use::Call, Use::Field], Reach::of(effects | Effects::IMPURE, Traits::empty()));
    }
    for name in vocabulary::STATE_VIEWS {
        names.assume(name, &[Use::Read], Reach::of(Effects::empty(), vocabulary::traits_of_built_in(name.as_bytes())));
    }
    names.assume("pg_settings", &[Use::Update], Names::settings_update());
    names
});

impl Names {
    /// Only the built-in functions and relations that touch a session.
    pub fn built_in() -> &'static Self {
        &BUILT_IN
    }

    /// The reach of `UPDATE pg_settings`.
    pub(super) fn settings_update() -> Reach {
        Reach::of(Effects::SET_ANY | Effects::GUARDED | Effects::IMPURE, Traits::OF_ANY_SETTING)
    }

    #[inline]
    pub fn is_loaded(&self) -> bool {
        self.unknown_call != 0
    }

    #[inline]
    pub fn entry(&self, key: Key) -> Option<&Entry> {
        self.entries.get(&key)
    }

    #[inline]
    pub fn reach(&self, id: ReachId) -> &Reach {
        &self.reaches[id as usize]
    }

    #[inline]
    pub fn unnamed(&self) -> ReachId {
        self.unnamed
    }

    /// The reach of a function that has no entry.
    pub fn unknown_call(&self) -> ReachId {
        self.unknown_call
    }

    pub(super) fn function(&self, oid: Oid) -> Option<&Reach> {
        self.functions.get(&oid).map(|&id| self.reach(id))
    }

    pub(super) fn data_type(&self, oid: Oid) -> Option<&Reach> {
        self.types.get(&oid).map(|&id| self.reach(id))
    }

    /// Whether nothing that runs with no name in the text touches the session.
    pub fn has_harmless_casts(&self) -> bool {
        Effects::IMPURE.contains(self.reach(self.unnamed).effects)
    }

    pub fn has_custom_setters(&self) -> bool {
        self.has_custom_setters
    }

    /// Whether a statement may leave something behind that `older` gave no reason to expect.
    pub(super) fn has_suspects_beyond(&self, older: &Self) -> bool {
        let exceeds = |new: ReachId, old: ReachId| {
            let (new, old) = (self.reach(new), older.reach(old));
            !(old.effects | Effects::IMPURE).contains(new.effects)
                || new.settings.iter().any(|name| old.settings.binary_search(name).is_err())
        };
        exceeds(self.unnamed, older.unnamed)
            || self.entries.iter().any(|(&key, entry)| {
                let old = older.entry(key).copied().unwrap_or_default();
                // A call may have been counted for what it no longer does.
                let is_miscounted = old.wraps.is_some() && old.wraps != entry.wraps;
                is_miscounted || entry.reaches.into_iter().zip(old.reaches).any(|(new, old)| exceeds(new, old))
            })
    }

    pub(super) fn entry_mut(&mut self, key: Key) -> &mut Entry {
        self.entries.entry(key).or_default()
    }

    pub(super) fn callable(&mut self, key: Key) -> &mut Entry {
        let entry = self.entry_mut(key);
        entry.is_callable = true;
        entry
    }

    pub(super) fn add_function(&mut self, oid: Oid) {
        self.functions.entry(oid).or_default();
    }

    /// Forgets every reach but the built-in ones, so that all can be filed again.
    pub(super) fn clear_reaches(&mut self, has_custom_setters: bool) {
        self.reaches.truncate(BUILT_IN.reaches.len());
        for (key, entry) in &mut self.entries {
            entry.reaches = BUILT_IN.entry(*key).map(|entry| entry.reaches).unwrap_or_default();
        }
        self.functions.values_mut().for_each(|id| *id = 0);
        self.types.clear();
        (self.unnamed, self.has_custom_setters) = (0, has_custom_setters);
    }

    pub(super) fn add_reach(&mut self, reach: Reach) -> ReachId {
        self.reaches.push(reach);
        self.reaches.len() as ReachId - 1
    }

    pub(super) fn file(&mut self, slot: Slot, id: ReachId) {
        match slot {
            Slot::Name(Key::UNNAMED, Use::Read) => self.unnamed = id,
            Slot::Name(key, how) => self.entry_mut(key).reaches[how as usize] = id,
            Slot::Function(oid) => _ = self.functions.insert(oid, id),
            Slot::Type(oid) => _ = self.types.insert(oid, id),
        }
    }

    /// Completes a load.
    pub(super) fn set_unknown_call(&mut self, reach: Reach) {
        self.unknown_call = self.add_reach(reach);
    }

    fn assume(&mut self, name: &str, uses: &[Use], reach: Reach) {
        let id = self.add_reach(reach);
        uses.iter().for_each(|&how| self.file(Slot::Name(Key::of(name.as_bytes()), how), id));
    }
}
