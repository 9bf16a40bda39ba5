//! The settings that decide where a name is looked up: `search_path`, and the role that `$user` stands for.

use super::settings::{AUTHORIZATION, ROLE, Settings};
use crate::sql::{Catalog, FunctionId};
use crate::wire::Params;

pub(super) const SEARCH_PATH: &[u8] = b"search_path";

/// The values that a client has for them. Those that it lacks are the backend's own.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Path(pub Params);

/// The changes to them that have not been read back. Each layer is `None` if its values cannot be told.
#[derive(Clone, Debug)]
pub(super) struct PathChanges {
    /// When the transaction began.
    before: Option<Params>,
    now: Option<Params>,
    /// Once it has committed.
    after: Option<Params>,
}

impl Path {
    pub fn new(settings: &Settings, changes: Option<&PathChanges>) -> Option<Self> {
        let is_part = |name: &[u8]| [SEARCH_PATH, ROLE, AUTHORIZATION].iter().any(|it| it.eq_ignore_ascii_case(name));
        let own = settings.defaults().filtered(is_part).merged(&settings.current().filtered(is_part));
        Some(Self(match changes {
            Some(changes) => own.merged(changes.now.as_ref()?),
            None => own,
        }))
    }

    /// Stands for the types that a function is compiled with under it. `base` has the backend's own values.
    pub fn form(&self, function: FunctionId, base: &Params, catalog: &Catalog) -> u64 {
        let (search_path, role) = self.values(base);
        catalog.compiled_form(function, search_path, role)
    }

    pub fn surely_differs(&self, other: &Self, function: FunctionId, base: &Params, catalog: &Catalog) -> bool {
        self != other && catalog.compiles_otherwise(function, [self.values(base), other.values(base)])
    }

    /// The search path and the role.
    pub fn values<'a>(&'a self, base: &'a Params) -> (&'a [u8], &'a [u8]) {
        let value = |name: &[u8]| self.0.get(name).or(base.get(name));
        let role = value(ROLE).filter(|&role| role != b"none").or(value(AUTHORIZATION));
        (value(SEARCH_PATH).unwrap_or_default(), role.unwrap_or_default())
    }
}

impl Default for PathChanges {
    fn default() -> Self {
        let none = Some(Params::default());
        Self { before: none.clone(), now: none.clone(), after: none }
    }
}

impl PathChanges {
    /// `value` is `None` if it is computed.
    pub fn set(&mut self, name: &[u8], value: Option<&[u8]>, is_local: bool) {
        let set = |layer: &mut Option<Params>| *layer = layer.take().zip(value).map(|(it, value)| it.with(name, value));
        set(&mut self.now);
        if !is_local {
            set(&mut self.after);
        }
    }

    /// Any of this transaction's changes may have been undone.
    pub fn doubt(&mut self) {
        for layer in [&mut self.now, &mut self.after] {
            layer.take_if(|values| Some(&*values) != self.before.as_ref());
        }
    }

    /// A `COMMIT` is being sent, which may yet fail.
    pub fn commit(&mut self) {
        self.now = self.after.clone();
    }

    pub fn end_transaction(&mut self) {
        (self.before, self.now) = (self.after.clone(), self.after.clone());
    }
}
