//! A client's prepared statements, by name, and those that its pool has lately seen Postgres accept.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use foldhash::quality::FixedState;
use lru::LruCache;
use parking_lot::Mutex;
use twox_hash::XxHash64;

use super::analysis::Analysis;
use super::intent::Intent;
use super::lessons::Lessons;
use super::quote::NAME_LEN;
use super::settings::Settings;
use crate::sql::{Catalog, Command, CommandKind, Effects, Head, Hints, Traits};
use crate::wire::frontend::Parse;
use crate::wire::{Fields, Malformed, Params, PgError, SqlState, Tag};

/// Begins the name of each statement and portal of pgpin's own. It is random, so that no client's name is the same.
pub(super) static OWN_PREFIX: LazyLock<String> = LazyLock::new(|| format!("pgpin_{:06x}_", rand::random::<u32>() >> 8));

/// An `EXECUTE` of a statement that is an `EXECUTE` is followed this deep.
const MAX_DEPTH: usize = 8;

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
        settings: &Settings,
        settled: bool,
        known: &KnownStatements,
    ) -> Self {
        let mut statement = Self {
            name: short(parse.name).into(),
            definition: body[parse.name.len() + 1..].into(),
            text_len: parse.text.len(),
            analysis,
            context: settings.context(),
            reported: settings.reported().clone(),
            key: 0,
            sharing: Sharing::Never,
            shape: OnceLock::new(),
            portal_columns: OnceLock::new(),
        };
        if parse.name.is_empty() {
            return statement;
        }
        let depends = statement.depends_on_context();
        if statement.analysis.hints.effects.contains(Effects::NOW_LITERAL) || (depends && !settled) {
            return statement.into_private();
        }
        // These are in the key only to save work. Postgres analyses a statement again under another path, and `Plans` sees to roles.
        let lookup = ["search_path", "role", "session_authorization"].map(|name| settings.current().get(name));
        statement.key = FixedState::default().hash_one((&statement.definition, settings.context(), lookup));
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

    /// What its calls are counted under: the lexer's hash of its text, and that text.
    pub fn kind(&self) -> (u64, &[u8]) {
        (self.analysis.hints.shape, self.text())
    }

    /// The parameter types: as Postgres resolved them, once that is known.
    pub fn types(&self) -> &[u8] {
        self.shape.get().map_or(self.given_types(), |shape| &shape.types)
    }

    pub fn given_types(&self) -> &[u8] {
        &self.definition[self.text_len + 1..]
    }

    /// The hash of the columns that its client expects.
    pub fn columns(&self) -> Option<u64> {
        self.shape.get().map_or(self.portal_columns.get().copied(), |shape| shape.columns)
    }

    /// Postgres describes a `FETCH` or an `EXECUTE` as it was at the Parse, and never checks a portal against that.
    pub fn is_described_once(&self) -> bool {
        matches!(self.analysis.hints.head, Head::Execute | Head::Fetch)
    }

    pub fn depends_on_context(&self) -> bool {
        self.analysis.hints.traits.contains(Traits::DEPENDS_ON_CONTEXT)
    }

    pub fn can_stand_for(self: &Arc<Self>, other: &Arc<Self>) -> bool {
        let same_shape = || self.shape.get().is_some() && self.shape.get() == other.shape.get();
        let same_definition =
            || Arc::ptr_eq(&self.definition, &other.definition) || self.definition == other.definition;
        Arc::ptr_eq(self, other) || (same_shape() && same_definition())
    }
}

fn short(name: &[u8]) -> &[u8] {
    &name[..name.len().min(NAME_LEN)]
}

/// A client's statements. Most idle clients have none, and then this takes no memory of its own.
#[derive(Debug, Default)]
pub(super) struct Statements {
    unnamed: Option<Arc<Statement>>,
    named: Option<Box<Named>>,
}

#[derive(Debug, Default)]
struct Named {
    /// Each with its place in the order in which the client prepared them.
    by_name: HashMap<Box<[u8]>, (u64, Arc<Statement>)>,
    last_place: u64,
}

impl Named {
    /// A statement that replaces another takes its place.
    fn insert(&mut self, statement: Arc<Statement>) {
        self.last_place += 1;
        let place = self.by_name.get(&statement.name).map_or(self.last_place, |(place, _)| *place);
        self.by_name.insert(statement.name.clone(), (place, statement));
    }
}

impl Statements {
    /// How many have a name.
    pub fn len(&self) -> usize {
        self.named.as_ref().map_or(0, |named| named.by_name.len())
    }

    pub fn get(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        if name.is_empty() {
            self.unnamed.as_ref()
        } else {
            self.named.as_ref()?.by_name.get(short(name)).map(|(_, it)| it)
        }
    }

    pub fn insert(&mut self, statement: Arc<Statement>) {
        match statement.name.is_empty() {
            true => self.unnamed = Some(statement),
            false => self.named.get_or_insert_default().insert(statement),
        }
    }

    pub fn remove(&mut self, name: &[u8]) -> Option<Arc<Statement>> {
        if name.is_empty() {
            self.unnamed.take()
        } else {
            self.named.as_mut()?.by_name.remove(short(name)).map(|(_, it)| it)
        }
    }

    pub fn clear_named(&mut self) {
        self.named = None;
    }

    /// In the order in which they were prepared.
    pub fn named(&self) -> impl Iterator<Item = &Arc<Statement>> {
        let mut named: Vec<_> = self.named.iter().flat_map(|named| named.by_name.values()).collect();
        named.sort_unstable_by_key(|(place, _)| place);
        named.into_iter().map(|(_, statement)| statement)
    }

    /// The statement of that name, with hints from the present catalog.
    pub fn current(&mut self, name: &[u8], catalog: &Catalog) -> Option<&Arc<Statement>> {
        let statement = self.get(name)?;
        if !statement.analysis.is_of(catalog) {
            let analysis = Analysis::new(statement.text(), statement.types(), statement.analysis.dialect(), catalog);
            self.insert(Arc::new(Statement { analysis, ..Statement::clone(statement) }));
        }
        self.get(name)
    }

    /// Why a statement cannot be given this name.
    pub fn objection_to(&self, name: &[u8], limit: usize) -> Option<PgError> {
        if name.is_empty() {
            None
        } else if self.get(name).is_some() {
            let message = format_args!("prepared statement \"{}\" already exists", String::from_utf8_lossy(name));
            Some(PgError::verbatim(SqlState::DUPLICATE_STATEMENT, message))
        } else if self.len() >= limit {
            let error = PgError::new(SqlState::CONFIGURATION_LIMIT_EXCEEDED, "too many prepared statements")
                .detail(format_args!("This connection has {limit}."))
                .hint("Close those that are no longer needed, or raise statements_per_client.");
            Some(error)
        } else {
            None
        }
    }

    /// A text's hints with those of the protocol's statements that it may execute. Their commands take its place.
    #[inline]
    pub fn through_execute(&mut self, intent: &Intent<'_>, catalog: &Catalog) -> Option<Hints> {
        (intent.effects.contains(Effects::EXECUTE) && intent.names_statements())
            .then(|| self.merge_hints(intent, catalog))
    }

    fn merge_hints(&mut self, intent: &Intent<'_>, catalog: &Catalog) -> Hints {
        let mut hints = intent.hints.clone();
        let (mut gone, mut all_gone) = (Vec::new(), false);
        for outer in std::mem::take(&mut hints.details.get_or_insert_default().commands) {
            // `EXPLAIN` and `CREATE TABLE AS` run no utility statement.
            let runs_commands = outer.head(intent.text) == Head::Execute;
            let mut next = Some(outer.kind);
            for _ in 0..MAX_DEPTH {
                let Some(kind) = next.take() else { break };
                match &kind {
                    CommandKind::Deallocate(name) if self.get(name).is_some() => gone.push(name.clone()),
                    CommandKind::DeallocateAll => all_gone = true,
                    CommandKind::Execute(name) if !all_gone && !gone.contains(name) => {
                        if let Some(inner) = self.current(name, catalog).map(|it| &it.analysis.hints) {
                            // Its parameters are SQL expressions here, so they are as good as computed.
                            hints.include(inner);
                            let (inner, details) =
                                (Intent::new(inner, b"", None), hints.details.get_or_insert_default());
                            hints.effects |= inner.effects;
                            details.settings.extend(inner.settings().map(Box::from));
                            details.resets.extend(inner.resets_inside().map(Box::from));
                            next = inner.commands().first().filter(|_| runs_commands).map(|it| it.kind.clone());
                        }
                    }
                    _ => {}
                }
                hints.details.get_or_insert_default().commands.push(Command {
                    index: outer.index,
                    span: outer.span.clone(),
                    kind,
                });
            }
        }
        hints
    }
}

/// The statements that Postgres has accepted lately for one pool. Clients that prepare the same text share its memory,
/// and a Parse of it can be answered when no backend is to be had.
#[derive(Debug)]
pub struct KnownStatements {
    accepted: Mutex<LruCache<u64, Known>>,
    lessons: Arc<Lessons>,
}

#[derive(Debug)]
struct Known {
    definition: Arc<[u8]>,
    accepted_at: Instant,
}

impl Default for KnownStatements {
    fn default() -> Self {
        Self { accepted: Mutex::new(LruCache::unbounded()), lessons: Arc::default() }
    }
}

impl KnownStatements {
    const CAPACITY: usize = 8192;
    const MAX_DEFINITION: usize = 4096;
    const GOOD_FOR: Duration = Duration::from_secs(5);

    /// The schema has changed.
    pub fn clear(&self) {
        self.accepted.lock().clear();
    }

    pub(super) fn lessons(&self) -> &Arc<Lessons> {
        &self.lessons
    }

    pub(super) fn accept(&self, statement: &Statement, now: Instant) {
        if statement.sharing == Sharing::Never || statement.definition.len() > Self::MAX_DEFINITION {
            return;
        }
        let mut known = self.accepted.lock();
        known.put(statement.key, Known { definition: Arc::clone(&statement.definition), accepted_at: now });
        if known.len() > Self::CAPACITY {
            known.pop_lru();
        }
    }

    pub(super) fn vouches_for(&self, statement: &Statement, now: Instant) -> bool {
        self.accepted.lock().peek(&statement.key).is_some_and(|known| {
            known.definition == statement.definition && now.duration_since(known.accepted_at) < Self::GOOD_FOR
        })
    }

    fn share_definition(&self, statement: &mut Statement) {
        if let Some(known) =
            self.accepted.lock().get(&statement.key).filter(|known| known.definition == statement.definition)
        {
            statement.definition = Arc::clone(&known.definition);
        }
    }
}

/// The name in an `EXECUTE`, which Postgres also looks up to parse and to describe it.
#[inline]
pub(super) fn executed_name(hints: &Hints) -> Option<&[u8]> {
    match &hints.details.as_ref()?.commands[..] {
        [Command { kind: CommandKind::Execute(name), .. }] => Some(name),
        _ => None,
    }
}

/// What Postgres compares to decide that a result's type has changed: each column's name, type and modifier.
///
/// The hash moves to a newer process with its statement, so its algorithm is one that never changes.
pub(super) fn hash_columns(description: &[u8]) -> Result<u64, Malformed> {
    let (mut hash, mut fields) = (0, Fields(description));
    for _ in 0..fields.u16()? {
        hash = XxHash64::oneshot(hash, fields.str()?);
        hash = XxHash64::oneshot(hash, &fields.take(18)?[6..16]);
    }
    Ok(hash)
}
