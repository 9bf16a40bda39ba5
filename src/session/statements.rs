//! Prepared statements: a client's, by name, and the copies that each backend keeps under names of pgpin's own.

use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use foldhash::quality::FixedState;
use lru::LruCache;
use parking_lot::Mutex;

use super::owed::Internal;
use super::pooled::starts_with;
use super::{Analysis, Session};
use crate::sql::Effects;
use crate::wire::frontend::Parse;
use crate::wire::{Params, Tag};

/// Postgres compares this much of a statement's name (`NAMEDATALEN` less one).
pub(super) const NAME_LEN: usize = 63;

/// One Parse by one client.
#[derive(Clone, Debug)]
pub(super) struct Statement {
    pub name: Box<[u8]>,
    /// The text, a NUL, and the parameter types that the client gave.
    definition: Arc<[u8]>,
    text_len: usize,
    pub analysis: Analysis,
    /// The session's context and reported parameters at the Parse, which fixed the meaning of its literals.
    pub context: u64,
    pub reported: Params,
    /// Statements with the same key and shape can use the same copy.
    pub key: u64,
    pub sharing: Sharing,
    pub shape: OnceLock<Shape>,
    /// As in a [`Shape`], for an unnamed statement of which only a portal has been described.
    pub portal_columns: OnceLock<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sharing {
    /// No setting can change what its text means.
    Always,
    /// It has literals, so its copies serve only sessions whose context is the one that it was parsed in.
    InContext,
    Never,
}

/// What a Describe of a statement says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub types: Box<[u8]>,
    /// A hash of the columns' names and types, if it returns rows.
    pub columns: Option<u64>,
    /// In place of that, the whole answer if the statement [`is_described_once`](Statement::is_described_once).
    pub kept: Option<(Tag, Box<[u8]>)>,
}

impl Statement {
    /// `parse` was read from `body`. `settled` says that the session's context is known to be the backend's.
    pub fn new(
        body: &[u8],
        parse: Parse<'_>,
        analysis: Analysis,
        session: &Session,
        settled: bool,
        known: &KnownStatements,
    ) -> Self {
        let mut statement = Self {
            name: short(parse.name).into(),
            definition: body[parse.name.len() + 1..].into(),
            text_len: parse.text.len(),
            analysis,
            context: session.context,
            reported: session.reported.clone(),
            key: 0,
            sharing: Sharing::Never,
            shape: OnceLock::new(),
            portal_columns: OnceLock::new(),
        };
        if parse.name.is_empty() {
            return statement;
        }
        let depends = depends_on_context(parse.text);
        if statement.analysis.hints.effects.contains(Effects::NOW_LITERAL) || (depends && !settled) {
            return statement.into_private();
        }
        // Postgres analyses a statement again when these differ, so they are in the key only to save it that work.
        let lookup = ["search_path", "role", "session_authorization"].map(|name| session.settings.get(name));
        statement.key = FixedState::default().hash_one((&statement.definition, session.context, lookup));
        statement.sharing = if depends { Sharing::InContext } else { Sharing::Always };
        known.share_definition(&mut statement);
        statement
    }

    pub fn into_private(self) -> Self {
        Self { key: rand::random(), sharing: Sharing::Never, ..self }
    }

    pub fn text(&self) -> &[u8] {
        &self.definition[..self.text_len]
    }

    /// The parameter types: as Postgres resolved them, once that is known.
    pub fn types(&self) -> &[u8] {
        self.shape.get().map_or(&self.definition[self.text_len + 1..], |shape| &shape.types)
    }

    /// The hash of the columns that its client expects.
    pub fn columns(&self) -> Option<u64> {
        self.shape.get().map_or(self.portal_columns.get().copied(), |shape| shape.columns)
    }

    /// Postgres describes a `FETCH` or an `EXECUTE` as it was at the Parse, and never checks a portal against that.
    pub fn is_described_once(&self) -> bool {
        self.analysis.hints.effects.contains(Effects::EXECUTE)
            && starts_with(self.text(), self.analysis.dialect, &["execute", "fetch"])
    }

    fn can_stand_for(self: &Arc<Self>, other: &Arc<Self>) -> bool {
        let same_shape = || self.shape.get().is_some() && self.shape.get() == other.shape.get();
        let same_definition =
            || Arc::ptr_eq(&self.definition, &other.definition) || self.definition == other.definition;
        Arc::ptr_eq(self, other) || (same_shape() && same_definition())
    }
}

/// Whether a text has a string, a byte outside ASCII, or a `NULL` for `transform_null_equals` to act on.
pub(super) fn depends_on_context(text: &[u8]) -> bool {
    let has_dollar_quote =
        || memchr::memchr_iter(b'$', text).any(|at| !text.get(at + 1).is_some_and(u8::is_ascii_digit));
    let has_null = || text.windows(4).any(|word| word.eq_ignore_ascii_case(b"null"));
    text.contains(&b'\'') || !text.is_ascii() || has_dollar_quote() || has_null()
}

fn short(name: &[u8]) -> &[u8] {
    &name[..name.len().min(NAME_LEN)]
}

/// A client's statements. Most idle clients have none, and then this takes no memory of its own.
#[derive(Debug, Default)]
pub(super) struct Statements {
    unnamed: Option<Arc<Statement>>,
    #[expect(clippy::type_complexity, reason = "an alias would only hide the box")]
    named: Option<Box<HashMap<Box<[u8]>, Arc<Statement>>>>,
}

impl Statements {
    /// How many have a name.
    pub fn len(&self) -> usize {
        self.named.as_ref().map_or(0, |named| named.len())
    }

    pub fn get(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.as_ref()?.get(short(name)) }
    }

    pub fn insert(&mut self, statement: Arc<Statement>) {
        match statement.name.is_empty() {
            true => self.unnamed = Some(statement),
            false => drop(self.named.get_or_insert_default().insert(statement.name.clone(), statement)),
        }
    }

    pub fn remove(&mut self, name: &[u8]) -> Option<Arc<Statement>> {
        if name.is_empty() { self.unnamed.take() } else { self.named.as_mut()?.remove(short(name)) }
    }

    pub fn clear_named(&mut self) {
        self.named = None;
    }
}

/// The name of a statement on a backend.
#[derive(Clone, Copy, Debug)]
pub(super) struct CopyName {
    bytes: [u8; 26],
    len: u8,
}

impl CopyName {
    pub const UNNAMED: Self = Self { bytes: [0; 26], len: 0 };

    fn new(serial: u64) -> Self {
        let mut digits = itoa::Buffer::new();
        let name = [b"pgpin_", digits.format(serial).as_bytes()].concat();
        let mut bytes = [0; 26];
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
    serial: u64,
    /// One bit for each [`Internal`] that is prepared.
    internals: u8,
    /// To be closed at the start of a batch, where no error can make Postgres skip the Close.
    pub garbage: Vec<Box<[u8]>>,
}

impl Default for Copies {
    fn default() -> Self {
        Self { by_key: LruCache::unbounded(), serial: 0, internals: 0, garbage: Vec::new() }
    }
}

impl Copies {
    pub fn len(&self) -> usize {
        self.by_key.len() + self.internals.count_ones() as usize
    }

    pub fn find(&mut self, statement: &Arc<Statement>) -> Option<CopyName> {
        let (name, source) = self.by_key.get(&statement.key)?;
        source.can_stand_for(statement).then_some(*name)
    }

    /// Names a new copy, which replaces any with the same key and may push out the least recently used.
    pub fn add(&mut self, statement: &Arc<Statement>, limit: usize) -> CopyName {
        self.serial += 1;
        let name = CopyName::new(self.serial);
        let replaced = self.by_key.put(statement.key, (name, Arc::clone(statement)));
        self.discard(replaced);
        while self.by_key.len() > limit.max(1) {
            let oldest = self.by_key.pop_lru().map(|(_, copy)| copy);
            self.discard(oldest);
        }
        name
    }

    pub fn remove(&mut self, statement: &Statement) {
        let removed = self.by_key.pop(&statement.key);
        self.discard(removed);
    }

    /// Whether it has yet to be prepared.
    pub fn add_internal(&mut self, which: Internal) -> bool {
        let missing = self.internals & (1 << which as u8) == 0;
        self.internals |= 1 << which as u8;
        missing
    }

    /// Some of them may be gone from the server.
    pub fn forget(&mut self) {
        while let Some((_, copy)) = self.by_key.pop_lru() {
            self.discard(Some(copy));
        }
        self.internals = 0;
    }

    /// All of them are gone from the server.
    pub fn clear(&mut self) {
        *self = Self { serial: self.serial, ..Self::default() };
    }

    fn discard(&mut self, copy: Option<(CopyName, Arc<Statement>)>) {
        self.garbage.extend(copy.map(|(name, _)| name.as_bytes().into()));
    }
}

/// A backend's unnamed statement.
#[derive(Debug, Default)]
pub(super) struct Unnamed {
    /// What the server will have once it has read all that was sent, if that is known.
    pub on_server: Option<Arc<Statement>>,
    /// The client's own from this batch. A Bind can rely on it, as a failed Parse makes Postgres skip the Bind.
    pub in_batch: Option<Arc<Statement>>,
    /// A message that replaces or destroys the client's has yet to be answered.
    pub in_flight: bool,
    /// The client's next Describe is of its first portal.
    pub awaits_columns: bool,
}

impl Unnamed {
    pub fn forget(&mut self) {
        self.on_server = None;
    }

    pub fn end_batch(&mut self, pooled: bool) {
        (self.in_batch, self.awaits_columns) = (None, false);
        if pooled {
            self.forget();
        }
    }
}

/// The statements that Postgres has accepted lately for one pool. Clients that prepare the same text share its memory,
/// and a Parse of it can be answered when no backend is to be had.
#[derive(Debug)]
pub struct KnownStatements(Mutex<LruCache<u64, Known>>);

#[derive(Debug)]
struct Known {
    definition: Arc<[u8]>,
    accepted_at: Instant,
}

impl Default for KnownStatements {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }
}

impl KnownStatements {
    const CAPACITY: usize = 8192;
    const MAX_DEFINITION: usize = 4096;
    const GOOD_FOR: Duration = Duration::from_secs(5);

    /// The schema has changed.
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    pub(super) fn accept(&self, statement: &Statement, now: Instant) {
        if statement.sharing == Sharing::Never || statement.definition.len() > Self::MAX_DEFINITION {
            return;
        }
        let mut known = self.0.lock();
        known.put(statement.key, Known { definition: Arc::clone(&statement.definition), accepted_at: now });
        if known.len() > Self::CAPACITY {
            known.pop_lru();
        }
    }

    pub(super) fn vouches_for(&self, statement: &Statement, now: Instant) -> bool {
        self.0.lock().peek(&statement.key).is_some_and(|known| {
            known.definition == statement.definition && now.duration_since(known.accepted_at) < Self::GOOD_FOR
        })
    }

    fn share_definition(&self, statement: &mut Statement) {
        if let Some(known) = self.0.lock().get(&statement.key).filter(|known| known.definition == statement.definition)
        {
            statement.definition = Arc::clone(&known.definition);
        }
    }
}
