//! What a connection of the client's own could not forget. [`marks`](super::marks) compares it with what a backend has.

use crate::sql::{Library, Memory};

/// Past this many custom settings, a backend counts as having any, and a session remembers no more.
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
}

/// Tells one client's marks from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Client(u64),
    Several,
}

impl Default for OwnMarks {
    fn default() -> Self {
        let (names, unsure) = Default::default();
        Self { owner: Owner::Client(rand::random()), names, unsure, computes_names: false, libraries: Vec::new() }
    }
}

impl OwnMarks {
    pub fn doubt(&mut self, name: &[u8]) {
        if !self.is_unsure(name) && self.unsure.len() < MAX_NAMES {
            self.unsure.push(name.into());
        }
    }

    pub fn unsure(&self) -> &[Box<[u8]>] {
        &self.unsure
    }

    pub fn is_unsure(&self, name: &[u8]) -> bool {
        self.unsure.iter().any(|unsure| **unsure == *name)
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

    /// Its names, whether it computes others, and its libraries.
    pub fn parts(&self) -> (&[Box<[u8]>], bool, &[Library]) {
        let Self { owner: _, unsure: _, names, computes_names, libraries } = self;
        (names, *computes_names, libraries)
    }

    pub fn owner(&self) -> Owner {
        self.owner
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

impl Owner {
    pub fn and(self, other: Self) -> Self {
        if self == other { self } else { Self::Several }
    }
}
