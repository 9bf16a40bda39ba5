//! The lock scan: one look at the advisory locks answers for every backend that is waiting to know about its own.
//!
//! Reading `pg_locks` takes time in proportion to all locks on the server, so it is not done once for each backend.

use super::keys::BackendKey;

#[derive(Default)]
pub struct LockScan {
    /// The backend that is asking.
    asker: Option<BackendKey>,
    /// Those that it asks about, and that have run nothing since.
    subjects: Vec<BackendKey>,
}

impl LockScan {
    pub fn asker(&self) -> Option<BackendKey> {
        self.asker
    }

    pub fn subjects(&self) -> &[BackendKey] {
        &self.subjects
    }

    pub fn start(&mut self, asker: BackendKey, subjects: impl Iterator<Item = BackendKey>) {
        self.asker = Some(asker);
        self.subjects.extend(subjects);
    }

    /// The answer will no longer be true of this backend.
    #[inline]
    pub fn exclude(&mut self, backend: BackendKey) {
        self.subjects.retain(|&subject| subject != backend);
    }

    pub fn end(&mut self) {
        self.asker = None;
        self.subjects.clear();
    }
}
