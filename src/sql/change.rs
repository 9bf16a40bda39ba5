//! What DDL can have changed, as far as its text tells.

use crate::sql::hints::{Effects, Hints, Target, Traits};

/// The sum of some statements' DDL. Once it is committed, the catalog snapshot cannot vouch for what it touched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Change {
    targets: Vec<Target>,
    traits: Traits,
}

impl Change {
    /// Adds the DDL of a statement, if it has any.
    pub fn add(&mut self, hints: &Hints) {
        if hints.effects.contains(Effects::DDL) {
            self.extend(hints.details.as_ref().map_or(&[], |details| &details.targets), hints.traits);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.extend(&other.targets, other.traits);
    }

    /// Whether it may have put code that sets a custom setting within some statement's reach.
    pub fn defines_setter(&self) -> bool {
        self.traits.contains(Traits::DEFINES_SETTER)
    }

    /// Whether it may have changed what a new session starts with, or whether there can be one.
    pub fn alters_defaults(&self) -> bool {
        self.traits.contains(Traits::ALTERS_DEFAULTS)
    }

    /// Whether no statement can do more than before, as after a `DROP`.
    pub fn is_harmless(&self) -> bool {
        self.targets.is_empty()
    }

    pub(super) fn targets(&self) -> &[Target] {
        &self.targets
    }

    fn extend(&mut self, targets: &[Target], traits: Traits) {
        self.traits |= traits & (Traits::DEFINES_SETTER | Traits::ALTERS_DEFAULTS);
        targets.iter().for_each(|target| target.add_to(&mut self.targets));
    }
}
