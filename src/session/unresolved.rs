//! Statements that the catalog snapshot could not judge when they ran, kept until there is a newer snapshot.

const MAX_STATEMENTS: usize = 1024;
const MAX_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub(super) struct Unresolved {
    texts: Vec<Box<[u8]>>,
    bytes: usize,
    /// One of them may have left state that cannot be reset.
    pub may_be_opaque: bool,
}

impl Unresolved {
    pub fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// Returns false if there is no room for it.
    #[must_use]
    pub fn keep(&mut self, text: &[u8]) -> bool {
        if self.texts.iter().any(|kept| **kept == *text) {
            return true;
        }
        self.bytes += text.len();
        let has_room = self.texts.len() < MAX_STATEMENTS && self.bytes <= MAX_BYTES;
        if has_room {
            self.texts.push(text.into());
        }
        has_room
    }

    pub fn take(&mut self) -> Vec<Box<[u8]>> {
        std::mem::take(self).texts
    }
}
