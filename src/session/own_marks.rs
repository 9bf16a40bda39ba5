//! What a connection of the client's own could not forget. [`marks`](super::marks) compares it with what a backend has.

use super::changes::Overlay;
use super::path::Path;
use super::settings::Settings;
use crate::sql::{Catalog, FunctionId, Library, Memory, Traits};

/// Past this many custom settings, a backend counts as having any. A session remembers no more settings or functions.
pub(super) const MAX_NAMES: usize = 1024;

/// The marks that a client would have made on a connection of its own.
#[derive(Debug)]
pub(super) struct OwnMarks {
    owner: Owner,
    /// Sorted.
    names: Vec<Box<[u8]>>,
    /// It has run something that may have made these, on a backend that had them already.
    unsure: Vec<Box<[u8]>>,
    /// It has run something that makes settings under computed names.
    computes_names: bool,
    libraries: Vec<Library>,
    /// The path under which it first called each function whose types depend on that.
    first_calls: Vec<(FunctionId, Path)>,
}

/// A client, as far as marks are concerned.
#[derive(Clone, Copy)]
pub(super) struct Observer<'a> {
    pub own: Option<&'a OwnMarks>,
    pub settings: &'a Settings,
    /// `None` if the client has changes of settings that are not known here.
    pub overlay: Option<&'a Overlay>,
    pub catalog: &'a Catalog,
}

/// Tells one client's marks from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Client(u64),
    Several,
}

impl Default for OwnMarks {
    fn default() -> Self {
        let (names, unsure, computes_names, libraries, first_calls) = Default::default();
        Self { owner: Owner::Client(rand::random()), names, unsure, computes_names, libraries, first_calls }
    }
}

impl OwnMarks {
    pub fn owner(&self) -> Owner {
        self.owner
    }

    pub fn doubt(&mut self, name: &[u8]) {
        if !self.unsure.iter().any(|unsure| **unsure == *name) && self.unsure.len() < MAX_NAMES {
            self.unsure.push(name.into());
        }
    }

    pub fn unsure(&self) -> &[Box<[u8]>] {
        &self.unsure
    }

    /// The client is told that the setting counts as never made.
    pub fn disclaim(&mut self, name: &[u8]) {
        self.unsure.retain(|unsure| **unsure != *name);
    }

    pub fn define(&mut self, name: &[u8]) {
        self.disclaim(name);
        if let (Err(at), ..MAX_NAMES) = (self.find(name), self.names.len()) {
            self.names.insert(at, name.into());
        }
    }

    /// Records the libraries that a statement may load, and whether it computes names.
    pub fn note(&mut self, memory: &Memory) {
        self.computes_names |= memory.defines.any;
        for library in &memory.loads {
            if self.libraries.iter().all(|known| known.prefix != library.prefix) {
                self.libraries.push(library.clone());
            }
        }
    }

    /// It may call this function under this path.
    pub fn note_call(&mut self, function: FunctionId, path: &Path) {
        if self.first_call(function).is_none() && self.first_calls.len() < MAX_NAMES {
            self.first_calls.push((function, path.clone()));
        }
    }

    /// The client is told that these functions count as never called.
    pub fn forget_calls(&mut self, functions: &[FunctionId]) {
        self.first_calls.retain(|(function, _)| !functions.contains(function));
    }

    pub fn first_call(&self, function: FunctionId) -> Option<&Path> {
        self.first_calls.iter().find(|(called, _)| *called == function).map(|(_, path)| path)
    }

    pub fn first_calls(&self) -> &[(FunctionId, Path)] {
        &self.first_calls
    }

    pub fn names(&self) -> &[Box<[u8]>] {
        &self.names
    }

    pub fn computes_names(&self) -> bool {
        self.computes_names
    }

    pub fn libraries(&self) -> &[Library] {
        &self.libraries
    }

    pub fn has(&self, name: &[u8]) -> bool {
        self.find(name).is_ok()
    }

    fn find(&self, name: &[u8]) -> Result<usize, usize> {
        self.names.binary_search_by(|known| (**known).cmp(name))
    }
}

impl Observer<'_> {
    pub fn owner(&self) -> Owner {
        self.own.map_or(Owner::Several, |own| own.owner)
    }

    pub fn is(&self, owner: Owner) -> bool {
        self.own.is_some_and(|own| own.owner == owner)
    }

    pub fn has_library(&self, prefix: &[u8]) -> bool {
        self.own.is_some_and(|own| own.libraries.iter().any(|library| *library.prefix == *prefix))
    }

    /// The path under which a statement with these traits runs, if that can be told.
    pub fn path(&self, traits: Traits) -> Option<Path> {
        let overlay = self.overlay.filter(|_| !traits.intersects(Traits::CHANGES_PATH | Traits::SETS_ROLE))?;
        Path::new(self.settings, overlay.path.as_deref())
    }
}

impl Owner {
    pub fn and(self, other: Self) -> Self {
        if self == other { self } else { Self::Several }
    }
}
