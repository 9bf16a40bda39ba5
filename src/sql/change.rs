//! What DDL can have changed, as far as its text tells.

use crate::sql::hints::{Effects, Hints, Target, Traits};
use crate::sql::memory::CustomNames;

const RETYPES: Traits = Traits::CHANGES_COMPILATION.union(Traits::MOVES_TYPES);

/// What the statements that reach a target may now do.
const PASSED_ON: Traits = Traits::WRITES_UNLOGGED.union(Traits::READS_TIMERS);

/// The sum of some statements' DDL. Once it is committed, the catalog snapshot cannot vouch for what it touched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Change {
    targets: Vec<Target>,
    traits: Traits,
    /// The custom settings that a statement which reaches a target may now observe.
    observes: CustomNames,
}

impl Change {
    /// DDL of which nothing is known.
    pub fn unknown() -> Self {
        Self { targets: vec![Target::EVERYTHING], traits: Traits::DEFINES_SETTER, ..Self::default() }
    }

    /// Adds the DDL of a statement, if it has any.
    pub fn add(&mut self, hints: &Hints) {
        if hints.effects.contains(Effects::DDL) {
            self.extend(hints.details.as_ref().map_or(&[], |details| &details.targets), hints.traits);
            hints.details.iter().for_each(|details| self.observes.extend(&details.exposes));
            hints.memory.iter().for_each(|memory| self.observes.extend(&memory.observes));
            // The parameters are this statement's, and mean nothing to another.
            self.observes.params.clear();
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.extend(&other.targets, other.traits);
        self.observes.extend(&other.observes);
    }

    /// Whether it may have put code that sets a custom setting within some statement's reach.
    pub fn defines_setter(&self) -> bool {
        self.traits.contains(Traits::DEFINES_SETTER)
    }

    /// The same for code that leaves state which cannot be reset.
    pub fn defines_opaque(&self) -> bool {
        self.traits.contains(Traits::DEFINES_OPAQUE)
    }

    /// Whether it may have changed what a new session starts with, or whether there can be one.
    pub fn alters_defaults(&self) -> bool {
        self.traits.contains(Traits::ALTERS_DEFAULTS)
    }

    /// Whether it may have changed what a function would be compiled to, under a name that is none of its targets.
    pub(super) fn changes_compilation(&self) -> bool {
        self.traits.intersects(RETYPES)
    }

    /// Whether no statement can do more than before, as after a `DROP`.
    pub fn is_harmless(&self) -> bool {
        self.targets.is_empty() && !self.changes_compilation()
    }

    pub(super) fn targets(&self) -> &[Target] {
        &self.targets
    }

    pub(super) fn observes(&self) -> &CustomNames {
        &self.observes
    }

    /// The traits of a statement that reaches a target.
    pub(super) fn traits_in_doubt(&self) -> Traits {
        let mut awaits = if self.defines_setter() { Traits::AWAITS_CATALOG } else { Traits::empty() };
        let is_unknown = self.defines_setter() && self.targets == [Target::EVERYTHING];
        awaits.set(Traits::AWAITS_OPAQUE, self.defines_opaque() || is_unknown);
        awaits.set(Traits::AWAITS_DDL, self.traits.contains(Traits::DEFINES_DDL));
        Traits::IN_DOUBT | awaits | self.traits & PASSED_ON
    }

    fn extend(&mut self, targets: &[Target], traits: Traits) {
        let defines = Traits::DEFINES_SETTER | Traits::DEFINES_OPAQUE | Traits::DEFINES_DDL;
        self.traits |= traits & (defines | Traits::ALTERS_DEFAULTS | RETYPES | PASSED_ON);
        targets.iter().for_each(|target| target.add_to(&mut self.targets));
    }
}
