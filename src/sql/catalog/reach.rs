//! What a piece of code may do, with all that it runs.

use std::sync::Arc;

use bitflags::bitflags;

use crate::sql::hints::{Effects, Hints, Target, Traits};
use crate::sql::memory::{Memory, includes, insert};

/// Code that may set more settings than this counts as computing their names.
const MAX_SETTINGS: usize = 256;

/// The fields are as in [`Hints`] and its details. The lists are sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::sql) struct Reach {
    pub effects: Effects,
    pub traits: Traits,
    pub clues: Clues,
    pub settings: Vec<Box<[u8]>>,
    pub resets: Vec<Box<[u8]>>,
    pub targets: Vec<Target>,
    pub memory: Option<Arc<Memory>>,
}

bitflags! {
    /// Facts that matter only together with others. The builder turns them into traits.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub(in crate::sql) struct Clues: u8 {
        /// Reads the role, or a setting that sessions can differ in.
        const READS_SESSION = 1 << 0;
        /// A function reads a setting under a computed name.
        const COMPUTES_NAME = 1 << 1;
        const CALLS_PID = 1 << 2;
        /// Reads a user's table. It is marked only where some view or policy has `CALLS_PID`.
        const READS_TABLE = 1 << 3;
        /// Reads a built-in relation such as `pg_stat_activity`, whose rows are about backends.
        const READS_ACTIVITY = 1 << 4;
        const USES_MONEY = 1 << 5;
        /// Has a string that may be an amount of money.
        const HAS_AMOUNT = 1 << 6;
        /// Runs DDL that may lead to any code in the database.
        const DEFINES_CODE = 1 << 7;
    }
}

impl Reach {
    pub fn of(effects: Effects, traits: Traits) -> Self {
        Self { effects, traits, ..Self::default() }
    }

    pub fn of_clues(clues: Clues) -> Self {
        Self { clues, ..Self::default() }
    }

    pub fn of_memory(memory: Memory) -> Self {
        Self { memory: Some(Arc::new(memory)), ..Self::default() }
    }

    pub fn sets_custom(&self) -> bool {
        self.effects.contains(Effects::SET_COMPUTED) || self.settings.iter().any(|name| name.contains(&b'.'))
    }

    pub fn includes(&self, other: &Self) -> bool {
        let is_computed = self.effects.contains(Effects::SET_COMPUTED);
        let covers = |names: &[_], more| (is_computed && names.len() >= MAX_SETTINGS) || includes(names, more);
        self.effects.contains(other.effects)
            && self.traits.contains(other.traits)
            && self.clues.contains(other.clues)
            && covers(&self.settings, &other.settings)
            && covers(&self.resets, &other.resets)
            && other.targets.iter().all(|target| target.is_in(&self.targets))
            && other
                .memory
                .iter()
                .all(|other| self.memory.iter().any(|own| Arc::ptr_eq(own, other) || own.includes(other)))
    }

    pub fn extend(&mut self, other: &Self) {
        self.effects |= other.effects;
        self.traits |= other.traits;
        self.clues |= other.clues;
        for (names, more) in [(&mut self.settings, &other.settings), (&mut self.resets, &other.resets)] {
            for name in more {
                if names.len() < MAX_SETTINGS {
                    insert(names, name);
                } else if names.binary_search(name).is_err() {
                    self.effects |= Effects::SET_COMPUTED;
                }
            }
        }
        other.targets.iter().for_each(|target| target.add_to(&mut self.targets));
        if let Some(memory) = &other.memory {
            Memory::merge(&mut self.memory, memory);
        }
    }

    pub fn add_to(&self, hints: &mut Hints) {
        hints.effects |= self.effects;
        hints.traits |= self.traits;
        if !self.settings.is_empty() || !self.resets.is_empty() || !self.targets.is_empty() {
            let details = hints.details_mut();
            details.settings.extend_from_slice(&self.settings);
            details.resets.extend_from_slice(&self.resets);
            self.targets.iter().for_each(|target| target.add_to(&mut details.targets));
        }
        if let Some(memory) = &self.memory {
            Memory::merge(&mut hints.memory, memory);
        }
    }
}
