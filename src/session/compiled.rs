//! The types that a backend's PL/pgSQL functions were compiled with.
//!
//! Postgres looks them up at a session's first call, and keeps them under any later search path. So a client must find
//! a function as its own first call would have left it, or not compiled at all if its path still gives the same types.

use super::own_marks::{Observer, Owner};
use crate::sql::{CompiledEpoch, FunctionId, Traits};
use crate::wire::Params;

#[derive(Debug, Default)]
pub(super) struct Compiled {
    /// The search path and the role of a session that has set neither.
    base: Params,
    functions: Vec<Function>,
}

#[derive(Debug)]
struct Function {
    id: FunctionId,
    form: u64,
    owner: Owner,
}

/// How a call stands to the client's first call of the same function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FirstCall {
    /// There was none, or it found the types that this one would.
    Alike,
    /// It found others, and this backend has those.
    Kept,
    /// It found others if it ever ran. This backend has those, but perhaps only from another client's call.
    Shared,
    /// It found others, and this backend lacks those.
    Lost,
}

impl Compiled {
    pub fn new(base: Params) -> Self {
        Self { base, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    pub fn has_foreign(&self, observer: Observer<'_>) -> bool {
        self.functions.iter().any(|function| !observer.is(function.owner))
    }

    /// Whether another client has left one of the `called` functions with types that this client would not have.
    pub fn differs(&self, called: impl Fn(&FunctionId) -> bool, traits: Traits, observer: Observer<'_>) -> bool {
        let mut foreign = self.functions.iter().filter(|it| called(&it.id) && !observer.is(it.owner));
        foreign.any(|it| self.form(it.id, traits, observer) != Some(it.form))
    }

    pub fn first_call(&self, id: FunctionId, traits: Traits, observer: Observer<'_>) -> FirstCall {
        let (base, catalog) = (&self.base, observer.catalog);
        let Some(first) = observer.own.and_then(|own| own.first_call(id)) else { return FirstCall::Alike };
        if !observer.path(traits).is_some_and(|path| path.surely_differs(first, id, base, catalog)) {
            return FirstCall::Alike;
        }
        match self.functions.iter().find(|it| it.id == id && it.form == first.form(id, base, catalog)) {
            Some(function) if observer.is(function.owner) => FirstCall::Kept,
            Some(_) => FirstCall::Shared,
            None => FirstCall::Lost,
        }
    }

    /// Takes the function, as it is here, for the client's own. Returns false if its first call is lost.
    pub fn claim(&mut self, id: FunctionId, traits: Traits, observer: Observer<'_>) -> bool {
        let first_call = self.first_call(id, traits, observer);
        if first_call >= FirstCall::Shared {
            self.functions.iter_mut().filter(|it| it.id == id).for_each(|it| it.owner = observer.owner());
        }
        first_call != FirstCall::Lost
    }

    /// A statement that may call the function is being sent.
    pub fn note(&mut self, id: FunctionId, traits: Traits, observer: Observer<'_>) {
        if self.first_call(id, traits, observer) == FirstCall::Kept {
            return;
        }
        let (form, owner) = (self.form(id, traits, observer).unwrap_or_else(rand::random), observer.owner());
        match self.functions.iter_mut().find(|it| it.id == id) {
            // The function may have been replaced since, and so be compiled again.
            Some(function) if function.form != form => *function = Function { id, form: rand::random(), owner },
            Some(function) => function.owner = function.owner.and(owner),
            None => self.functions.push(Function { id, form, owner }),
        }
    }

    /// Whether a type that the client's functions may declare has been replaced since that epoch.
    pub fn is_replaced_since(&self, epoch: CompiledEpoch, traits: Traits, observer: Observer<'_>) -> bool {
        // Once all schemas agree, no form shows that a function has kept the old type of another schema.
        let has_lost_form = |it: &Function| !observer.is(it.owner) && !observer.catalog.is_ambiguous(it.id);
        let path = observer.path(traits).filter(|_| !self.functions.iter().any(has_lost_form));
        observer.catalog.has_replaced_types(epoch, path.as_ref().map(|path| path.values(&self.base)))
    }

    /// Under the client's present path, if that can be told.
    fn form(&self, id: FunctionId, traits: Traits, observer: Observer<'_>) -> Option<u64> {
        Some(observer.path(traits)?.form(id, &self.base, observer.catalog))
    }
}
