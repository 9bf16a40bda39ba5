//! What each name in one database can reach.
//!
//! A [`Builder`] takes the rows of the system catalogs and makes a graph of what runs what. Effects spread through
//! it from the few functions and statements that touch a session, and are then filed by name, so that analysing a
//! statement takes one lookup a word. The graph is kept: it tells which names DDL puts in doubt, and more rows can be
//! added to it.

mod builder;
mod doubt;
mod filing;
mod forms;
mod functions;
mod graph;
mod history;
mod lists;
mod names;
mod native;
mod objects;
mod reach;
mod rows;
mod tree;
mod wrappers;

use std::fmt;
use std::sync::Arc;

pub use builder::{Builder, Server};
pub(super) use doubt::Doubt;
pub(super) use graph::Node;
pub(super) use names::{Entry, Names, ReachId};
pub(super) use reach::{Clues, Reach};
pub use rows::{
    Attribute, Expression, FIRST_USER_OID, ForeignKey, Function, Oid, Operator, Relation, Rule, Type, TypeUse,
    Volatility,
};

use crate::sql::catalog::builder::Snapshot;
use crate::sql::change::Change;
use crate::sql::hints::{Effects, Hints, Traits, Verb};
use crate::sql::memory::{CustomNames, FunctionId};
use crate::sql::scan::examine;
pub use crate::sql::vocabulary::Language;
use crate::sql::vocabulary::Special;

/// An immutable snapshot, and what is in doubt about it. The default one knows only the built-in functions that touch
/// a session: with it, nothing is proven pure, no function counts as unknown, and every statement awaits the catalog.
pub struct Catalog {
    generation: u64,
    compiled_epoch: CompiledEpoch,
    namesakes: [Option<u64>; 2],
    snapshot: Arc<Snapshot>,
    doubt: Option<Doubt>,
}

/// Stands for the types that PL/pgSQL would give to the variables of functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CompiledEpoch {
    /// Rises when DDL changes what a declared name stands for, or a type that is copied with `%TYPE`.
    known: u64,
    /// Rises when it replaces a type that a function with [`Traits::RETYPED`] declares.
    replacements: u64,
    /// DDL that the snapshot has not seen names something that is declared.
    pending: Option<u64>,
}

impl CompiledEpoch {
    /// Whether a backend that ran PL/pgSQL in this epoch may hold types that a new session would not get.
    pub fn is_outdated_by(self, now: Self) -> bool {
        self.known < now.known || (now.pending.is_some() && now.pending != self.pending)
    }
}

impl Default for Catalog {
    fn default() -> Self {
        Self {
            generation: 0,
            compiled_epoch: CompiledEpoch::default(),
            namesakes: [None; 2],
            snapshot: Arc::new(Snapshot::empty()),
            doubt: Some(Doubt::total()),
        }
    }
}

impl fmt::Debug for Catalog {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Catalog").field("generation", &self.generation).finish_non_exhaustive()
    }
}

impl Builder {
    pub fn finish(self) -> Catalog {
        self.finish_after(&Catalog::default())
    }

    /// The same for a snapshot that takes the place of `older`.
    pub fn finish_after(self, older: &Catalog) -> Catalog {
        let (old_forms, epoch) = (older.snapshot.forms(), older.compiled_epoch);
        let snapshot = Arc::new(self.into_snapshot(old_forms));
        Catalog {
            generation: new_generation(),
            compiled_epoch: CompiledEpoch {
                known: epoch.known + u64::from(snapshot.forms().outdates(old_forms)),
                replacements: snapshot.forms().history().replacements(),
                pending: None,
            },
            namesakes: [Some(snapshot.graph().1.namesakes()), None],
            snapshot,
            doubt: None,
        }
    }
}

impl Catalog {
    /// Zero for the default. Differs between any two that may give a text different hints, whatever their databases.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The same snapshot after DDL that it has not seen. If it `is_expired`, there may have been any other DDL too.
    pub fn in_doubt(&self, change: &Change, is_expired: bool) -> Self {
        if !self.names().is_loaded() {
            return Self::default();
        }
        let (graph, objects) = self.snapshot.graph();
        let doubt = Some(Doubt::new(change, is_expired, graph, objects));
        Self {
            generation: new_generation(),
            compiled_epoch: CompiledEpoch {
                pending: self.may_retype(change).then(new_generation),
                ..self.compiled_epoch
            },
            namesakes: [self.namesakes[0], (!change.is_harmless()).then(new_generation)],
            snapshot: Arc::clone(&self.snapshot),
            doubt,
        }
    }

    /// Whether this DDL may change the types that a PL/pgSQL function would be compiled with.
    pub fn may_retype(&self, change: &Change) -> bool {
        let history = self.snapshot.forms().history();
        change.changes_compilation()
            || change.targets().iter().any(|it| !it.only_writes && history.is_declared(it.name))
    }

    /// Whether some PL/pgSQL function declares a type of the user's, or copies a column's.
    pub fn declares_users_types(&self) -> bool {
        !self.snapshot.forms().users_types().is_empty()
    }

    /// Whether it awaits a refresh.
    pub fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    /// A builder that has all the rows of this snapshot, to take those that have changed since.
    pub fn reopen(&self) -> Builder {
        self.snapshot.reopen()
    }

    /// The custom settings that anything in the database observes.
    pub fn observed_names(&self) -> &CustomNames {
        self.snapshot.observed()
    }

    /// Equal for two sessions only if they would compile a function alike. `search_path` is the setting's value, and
    /// `role` the name of the current user.
    pub fn compiled_form(&self, id: FunctionId, search_path: &[u8], role: &[u8]) -> u64 {
        self.snapshot.forms().compiled_form(id, search_path, role)
    }

    /// Whether the function's types still depend on the search path.
    pub fn is_ambiguous(&self, id: FunctionId) -> bool {
        self.snapshot.forms().is_ambiguous(id)
    }

    /// Whether one and the same function gets other types under the second path and role than under the first.
    pub fn compiles_otherwise(&self, id: FunctionId, paths: [(&[u8], &[u8]); 2]) -> bool {
        self.snapshot.forms().compiles_otherwise(id, paths)
    }

    /// Whether a type has been replaced since that epoch, in a schema that matters under this search path and role. They
    /// are `None` if they cannot be told.
    pub fn has_replaced_types(&self, since: CompiledEpoch, path: Option<(&[u8], &[u8])>) -> bool {
        let history = self.snapshot.forms().history();
        path.map_or(since.replacements < history.replacements(), |(search_path, role)| {
            history.has_replaced_since(since.replacements, forms::schemas_in(search_path, role))
        })
    }

    pub fn compiled_epoch(&self) -> CompiledEpoch {
        self.compiled_epoch
    }

    /// Two numbers that change when an object may have come to hide another of the same name: one for the snapshot, if
    /// it is loaded, and one for the DDL that it has not seen, if there is any.
    #[inline]
    pub fn namesakes(&self) -> [Option<u64>; 2] {
        self.namesakes
    }

    /// The C libraries of this database that are known neither as stateless nor as stateful, in order.
    pub fn unknown_libraries(&self) -> &[String] {
        self.snapshot.unknown_libraries()
    }

    /// Whether the role may not read `pg_proc`, so that every function of the user's is taken for dynamic SQL.
    pub fn hides_functions(&self) -> bool {
        self.snapshot.hides_functions()
    }

    /// What a call may do if nothing tells which function it calls.
    fn everywhere(&self) -> Effects {
        if self.names().has_custom_setters() { Effects::DYNAMIC | Effects::SET_COMPUTED } else { Effects::DYNAMIC }
    }

    /// The hints for a fast-path call.
    pub fn function_by_oid(&self, oid: u32) -> Hints {
        let mut hints = Hints { effects: Effects::IMPURE, first: Verb::Other, lone: true, ..Hints::default() };
        match self.names().function(oid) {
            Some(reach) => reach.add_to(&mut hints),
            None if oid == tree::SET_CONFIG => {
                examine(|found| found.unseen_call(Special::SetConfig)).reach.add_to(&mut hints);
            }
            None => Reach::of(self.everywhere() | Effects::UNKNOWN, Traits::IN_DOUBT).add_to(&mut hints),
        }
        if let Some(reach) = self.doubt().and_then(|doubt| doubt.on_call(Node::Function(oid))) {
            reach.add_to(&mut hints);
        }
        hints
    }

    /// Adds what a parameter of this type may do, such as through a domain's check. No text need name the type.
    pub fn add_parameter_type(&self, oid: u32, hints: &mut Hints) {
        if let Some(reach) = self.doubt().and_then(|doubt| doubt.on(Node::Type(oid))) {
            reach.add_to(hints);
        }
        let Some(reach) = self.names().data_type(oid) else { return };
        reach.add_to(hints);
        if let Some(call) = hints.details.as_mut().and_then(|details| details.lock.as_mut()) {
            call.plain &= reach.effects.is_empty();
        }
    }

    /// Whether a statement may leave something behind that `older` gave no reason to expect.
    pub fn has_suspects_beyond(&self, older: &Self) -> bool {
        self.names().has_suspects_beyond(older.names())
    }

    #[inline]
    pub(super) fn names(&self) -> &Names {
        self.snapshot.names()
    }

    #[inline]
    pub(super) fn doubt(&self) -> Option<&Doubt> {
        self.doubt.as_ref()
    }
}

fn new_generation() -> u64 {
    rand::random::<u64>() | 1
}
