//! The copies of clients' statements that one backend keeps, under names of pgpin's own.

use std::sync::Arc;

use lru::LruCache;

use super::statements::{OWN_PREFIX, Sharing, Statement};

/// The most text that a backend's copies may have. In Postgres they can take forty times as much.
const MAX_TEXT_LEN: usize = 4 << 20;
const MAX_SHARED_LEN: usize = 16 << 10;

/// The name of a statement on a backend.
#[derive(Clone, Copy, Debug)]
pub(super) struct CopyName {
    bytes: [u8; 33],
    len: u8,
}

impl CopyName {
    pub const UNNAMED: Self = Self { bytes: [0; 33], len: 0 };

    fn new(serial: u64) -> Self {
        let mut digits = itoa::Buffer::new();
        let name = [OWN_PREFIX.as_bytes(), digits.format(serial).as_bytes()].concat();
        let mut bytes = [0; 33];
        bytes[..name.len()].copy_from_slice(&name);
        Self { bytes, len: name.len() as u8 }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

/// The named statements on one backend. A name is never used twice, so an old copy can be closed at leisure.
pub(super) struct Copies {
    by_key: LruCache<u64, (CopyName, Arc<Statement>)>,
    text_len: usize,
    serial: u64,
    /// To be closed at the start of a batch, where no error can make Postgres skip the Close.
    garbage: Vec<Box<[u8]>>,
}

impl Default for Copies {
    fn default() -> Self {
        Self { by_key: LruCache::unbounded(), text_len: 0, serial: 0, garbage: Vec::new() }
    }
}

impl Copies {
    pub fn len(&self) -> usize {
        self.by_key.len()
    }

    pub fn find(&mut self, statement: &Arc<Statement>) -> Option<CopyName> {
        let (name, source) = self.by_key.get(&statement.key)?;
        source.can_stand_for(statement).then_some(*name)
    }

    /// Names a new copy, which replaces any with the same key and may push out the least recently used.
    pub fn add(&mut self, statement: &Arc<Statement>, limit: usize) -> CopyName {
        if is_one_off(statement) {
            let is_abandoned = |it: &Arc<Statement>| is_one_off(it) && Arc::strong_count(it) == 1;
            let abandoned = self.by_key.iter().filter(|(_, (_, source))| is_abandoned(source)).map(|(&key, _)| key);
            for key in abandoned.collect::<Vec<_>>() {
                let removed = self.by_key.pop(&key);
                self.discard(removed);
            }
        }
        self.serial += 1;
        let name = CopyName::new(self.serial);
        let replaced = self.by_key.put(statement.key, (name, Arc::clone(statement)));
        self.text_len += statement.text().len();
        self.discard(replaced);
        while self.by_key.len() > 1 && (self.by_key.len() > limit || self.text_len > MAX_TEXT_LEN) {
            let oldest = self.by_key.pop_lru().map(|(_, copy)| copy);
            self.discard(oldest);
        }
        name
    }

    pub fn remove(&mut self, statement: &Statement) {
        let removed = self.by_key.pop(&statement.key);
        self.discard(removed);
    }

    pub fn garbage(&mut self) -> &mut Vec<Box<[u8]>> {
        &mut self.garbage
    }

    /// Some of them may be gone from the server.
    pub fn forget(&mut self) {
        while let Some((_, copy)) = self.by_key.pop_lru() {
            self.discard(Some(copy));
        }
    }

    /// All of them are gone from the server.
    pub fn clear(&mut self) {
        *self = Self { serial: self.serial, ..Self::default() };
    }

    fn discard(&mut self, copy: Option<(CopyName, Arc<Statement>)>) {
        if let Some((name, statement)) = copy {
            self.text_len -= statement.text().len();
            self.garbage.push(name.as_bytes().into());
        }
    }
}

/// Whether no other client is likely to want its copy once its own has closed it, or has left.
fn is_one_off(statement: &Statement) -> bool {
    statement.sharing == Sharing::Never || statement.text().len() > MAX_SHARED_LEN
}

#[cfg(test)]
mod tests {
    use super::super::analysis::Analysis;
    use super::super::settings::Settings;
    use super::super::statements::KnownStatements;
    use super::*;
    use crate::sql::Catalog;
    use crate::wire::Params;
    use crate::wire::frontend::Parse;

    fn statement(text: &str) -> Arc<Statement> {
        let body = format!("s\0{text}\0\0\0").into_bytes();
        let (parse, settings) = (Parse::read(&body).unwrap(), Settings::new(&Params::default(), Params::default()));
        let analysis = Analysis::new(parse.text, parse.types, settings.dialect(), &Catalog::default());
        Arc::new(Statement::new(&body, parse, analysis, &settings, true, &KnownStatements::default()))
    }

    #[test]
    fn the_least_recently_used_copy_makes_room_and_is_closed_later() {
        let (mut copies, [first, second, third]) =
            (Copies::default(), ["SELECT 1", "SELECT 2", "SELECT 3"].map(statement));
        copies.add(&first, 2);
        let pushed_out = copies.add(&second, 2);
        assert!(copies.find(&first).is_some());
        copies.add(&third, 2);
        assert!(copies.find(&second).is_none());
        assert_eq!(*copies.garbage(), [pushed_out.as_bytes().into()]);
    }

    #[test]
    fn a_copy_serves_another_client_only_once_both_are_known_to_have_the_same_columns() {
        let (mut copies, [own, other]) = (Copies::default(), ["SELECT 1"; 2].map(statement));
        copies.add(&own, 2);
        assert!(copies.find(&other).is_none());
        for statement in [&own, &other] {
            statement.shape.get_or_init(|| super::super::statements::Shape {
                types: [].into(),
                columns: Some(1),
                kept: None,
            });
        }
        assert!(copies.find(&other).is_some());
    }
}
