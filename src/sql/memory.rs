//! What a statement may leave in a backend that no reset removes, and which of those things could change its answer.

use std::borrow::Cow;
use std::sync::Arc;

/// A value that is written out, or a parameter that stands for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand<T> {
    Value(T),
    /// The number as written: `$1` is `Param(1)`. Never 0.
    Param(u16),
}

impl Operand<Box<[u8]>> {
    pub(super) fn as_deref(&self) -> Operand<&[u8]> {
        match self {
            Self::Value(value) => Operand::Value(value),
            Self::Param(number) => Operand::Param(*number),
        }
    }
}

/// Code that names more settings than this counts as computing their names.
const MAX_NAMES: usize = 256;

/// Every list is sorted and has no duplicates.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Memory {
    /// The custom settings for which it can tell "never set" from the empty string.
    pub observes: CustomNames,
    /// The custom settings that it may bring into being, by setting or resetting them for any length of time.
    pub defines: CustomNames,
    /// Those among them that exist once the whole text has succeeded. Never has the wildcard.
    pub surely_defines: CustomNames,
    /// The PL/pgSQL functions whose compiled types depend on the search path of their first caller. See
    /// [`Catalog::compiled_form`](super::Catalog::compiled_form).
    pub compiles: Vec<FunctionId>,
    /// The libraries that it may load, but for those that are known to have no settings.
    pub loads: Vec<Library>,
    /// The settings that it gives a computed value, which resets them if it is NULL. What a reset gives is decided at the
    /// backend's login. The empty name stands for a computed one.
    pub nullable: Vec<Box<[u8]>>,
}

/// Names of settings that have a dot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct CustomNames {
    /// In lower case.
    pub names: Vec<Box<[u8]>>,
    /// The parameters whose values are names, which need not be custom ones. `$1` is 1.
    pub params: Vec<u16>,
    /// The wildcard: some name is computed.
    pub any: bool,
}

/// Stands for the functions that have the same name and declare the same types. It is the same in every snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FunctionId(pub u64);

/// A library of an extension. One with several prefixes is listed once for each.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Library {
    /// What stands before the dot in the names of its settings.
    pub prefix: Box<[u8]>,
    /// The OID of one of its C functions. `pg_catalog.fmgr_c_validator(oid)` loads the library.
    pub function: u32,
}

impl Memory {
    /// Adds `other` to `target`, and returns whether anything was new. Allocates only if neither includes the other.
    #[inline]
    pub fn merge(target: &mut Option<Arc<Self>>, other: &Arc<Self>) -> bool {
        match target {
            None if **other == Self::default() => return false,
            Some(own) if Arc::ptr_eq(own, other) || own.includes(other) => return false,
            Some(own) if !other.includes(own) => Arc::make_mut(own).extend(other),
            _ => *target = Some(Arc::clone(other)),
        }
        true
    }

    /// `memory`, for code that runs only after the settings in `settled` have been set.
    #[inline]
    pub(super) fn after_setting<'a>(memory: &'a Arc<Self>, settled: &CustomNames) -> Cow<'a, Arc<Self>> {
        let is_settled = |name: &[u8]| settled.lists(Operand::Value(name));
        if settled.is_empty() || !memory.observes.names.iter().any(|name| is_settled(name)) {
            return Cow::Borrowed(memory);
        }
        let mut rest = Self::clone(memory);
        rest.observes.names.retain(|name| !is_settled(name));
        Cow::Owned(Arc::new(rest))
    }

    pub fn may_nullify(&self, name: &[u8]) -> bool {
        self.nullable.iter().any(|nullable| nullable.is_empty() || nullable.eq_ignore_ascii_case(name))
    }

    pub(super) fn add_nullable(&mut self, name: &[u8]) {
        let name = if self.nullable.len() < MAX_NAMES { name } else { b"" };
        insert(&mut self.nullable, &name.into());
    }

    pub(super) fn includes(&self, other: &Self) -> bool {
        self.observes.includes(&other.observes)
            && self.defines.includes(&other.defines)
            && self.surely_defines.includes(&other.surely_defines)
            && includes(&self.compiles, &other.compiles)
            && includes(&self.loads, &other.loads)
            && includes(&self.nullable, &other.nullable)
    }

    fn extend(&mut self, other: &Self) {
        self.observes.extend(&other.observes);
        self.defines.extend(&other.defines);
        self.surely_defines.extend(&other.surely_defines);
        self.surely_defines.any = false;
        extend(&mut self.compiles, &other.compiles);
        extend(&mut self.loads, &other.loads);
        extend(&mut self.nullable, &other.nullable);
    }
}

impl CustomNames {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.params.is_empty() && !self.any
    }

    /// Whether `name`, in lower case, is listed or falls under the wildcard. The parameters are not considered.
    pub fn covers(&self, name: &[u8]) -> bool {
        self.any || self.names.binary_search_by(|known| (**known).cmp(name)).is_ok()
    }

    /// Whether a name, in any case, or a parameter is listed as such.
    pub(super) fn lists(&self, name: Operand<&[u8]>) -> bool {
        match name {
            Operand::Value(name) => self.names.iter().any(|known| known.eq_ignore_ascii_case(name)),
            Operand::Param(number) => self.params.contains(&number),
        }
    }

    /// Whether this may be the name of a custom setting. `None` is a computed name.
    pub(super) fn may_take(name: Option<Operand<&[u8]>>) -> bool {
        !matches!(name, Some(Operand::Value(name)) if name.is_ascii() && !name.contains(&b'.'))
    }

    /// Takes the name of any setting, in any case, and leaves out those that are not custom.
    pub(super) fn add(&mut self, name: Option<Operand<&[u8]>>) {
        match name {
            Some(Operand::Value(name)) => self.insert(name),
            Some(Operand::Param(number)) => insert(&mut self.params, &number),
            None => self.any = true,
        }
    }

    /// The same for a name that is written out.
    pub fn insert(&mut self, name: &[u8]) {
        // A name outside ASCII has no one spelling. A hole of dynamic SQL ends here too.
        if !name.is_ascii() || (name.contains(&b'.') && self.names.len() == MAX_NAMES) {
            self.any = true;
        } else if name.contains(&b'.') {
            insert(&mut self.names, &name.to_ascii_lowercase().into());
        }
    }

    fn includes(&self, other: &Self) -> bool {
        let is_full = self.any && self.names.len() == MAX_NAMES;
        (self.any || !other.any)
            && (is_full || includes(&self.names, &other.names))
            && includes(&self.params, &other.params)
    }

    pub(super) fn extend(&mut self, other: &Self) {
        other.names.iter().for_each(|name| self.insert(name));
        extend(&mut self.params, &other.params);
        self.any |= other.any;
    }
}

pub(super) fn includes<T: Ord>(set: &[T], other: &[T]) -> bool {
    other.len() <= set.len() && other.iter().all(|item| set.binary_search(item).is_ok())
}

fn extend<T: Ord + Clone>(set: &mut Vec<T>, other: &[T]) {
    other.iter().for_each(|item| insert(set, item));
}

/// Adds an item to a sorted list that lacks it.
pub(super) fn insert<T: Ord + Clone>(set: &mut Vec<T>, item: &T) {
    if let Err(at) = set.binary_search(item) {
        set.insert(at, item.clone());
    }
}
