//! What to look for in the replies to one statement, and the changes that its text needs.

use std::ops::Range;

use foldhash::HashMap;

use super::locks::LockWatch;
use super::signal::Signal;
use crate::sql::Dialect;
use crate::wire::PgError;

/// What is known of a statement while its replies come in.
#[derive(Debug, Default)]
pub(super) struct Run {
    pub copies_in: bool,
    pub watch: Option<Box<Watch>>,
}

#[derive(Debug, Default)]
pub(super) struct Watch {
    pub lock: Option<LockWatch>,
    /// It signals a client, so its row must be corrected.
    pub signal: Option<Signal>,
    /// What to do with the replies to a statement of the text, by its position.
    pub edits: Vec<(usize, Edit)>,
    /// How many statements have completed.
    pub completed: usize,
    /// Statements of pgpin's to run after this portal.
    pub sequel: Vec<(Chore, String)>,
    /// The tag of a CommandComplete that is held back.
    pub deferred: Option<Box<[u8]>>,
    /// It deallocates prepared statements.
    pub frees_names: bool,
    /// For the client, before the first CommandComplete.
    pub warning: Option<Box<PgError>>,
    /// It reads or sets the idle timers.
    pub uses_timers: bool,
    /// From [`Splices::shifts`].
    pub shifts: Vec<(isize, isize)>,
    /// The custom settings that exist once it has succeeded, and were not known to.
    pub defines: Vec<Box<[u8]>>,
}

impl Watch {
    /// The edit for the statement whose replies are arriving.
    pub fn edit(&self) -> Option<&Edit> {
        let at = self.edits.partition_point(|(index, _)| *index < self.completed);
        self.edits.get(at).filter(|(index, _)| *index == self.completed).map(|(_, edit)| edit)
    }

    /// Whether the replies that are arriving are to a statement of pgpin's.
    pub fn is_swallowing(&self) -> bool {
        matches!(self.edit(), Some(Edit::Chore(_)))
    }

    pub fn inspects_rows(&self) -> bool {
        self.signal.is_some() || self.lock.as_ref().is_some_and(|lock| lock.counted.is_some())
    }

    /// The chores in its text that have yet to complete.
    pub fn chores(&self) -> impl Iterator<Item = &Chore> {
        self.edits.iter().filter(|(index, _)| *index >= self.completed).filter_map(|(_, edit)| match edit {
            Edit::Chore(chore) => Some(chore),
            _ => None,
        })
    }
}

impl Run {
    /// Whether what the client sends next depends on how it is answered.
    pub fn needs_answer(&self) -> bool {
        self.copies_in || self.watch.iter().flat_map(|watch| &watch.edits).any(|(_, edit)| *edit == Edit::DiscardAll)
    }

    pub fn take_sequel(&mut self) -> Vec<(Chore, String)> {
        self.watch.as_mut().map(|watch| std::mem::take(&mut watch.sequel)).unwrap_or_default()
    }

    pub fn watch(&mut self) -> &mut Watch {
        self.watch.get_or_insert_default()
    }
}

/// The runs of the portals that have been bound and not executed. Most have nothing to watch, and are not kept.
#[derive(Debug, Default)]
pub(super) struct Portals {
    unnamed: Run,
    named: Option<HashMap<Box<[u8]>, Run>>,
}

impl Portals {
    pub fn insert(&mut self, name: &[u8], run: Run) {
        if name.is_empty() {
            self.unnamed = run;
        } else if run.copies_in || run.watch.is_some() {
            self.named.get_or_insert_default().insert(name.into(), run);
        } else {
            self.take(name);
        }
    }

    pub fn take(&mut self, name: &[u8]) -> Run {
        match name {
            [] => std::mem::take(&mut self.unnamed),
            _ => self.named.as_mut().and_then(|named| named.remove(name)).unwrap_or_default(),
        }
    }
}

/// What to do with the replies to one statement of a text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Edit {
    /// It is pgpin's own.
    Chore(Chore),
    /// Its CommandComplete waits for pgpin's statements behind it, as the last one in a Query follows the commit.
    Defer,
    /// It is the `DEALLOCATE` of this statement's alias, or stands in for one if the statement has none.
    Deallocate {
        name: Box<[u8]>,
        has_alias: bool,
    },
    DiscardAll,
}

/// A statement of pgpin's that runs beside a client's, and what depends on its outcome.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Chore {
    Other,
    DiscardPlans,
    DiscardSequences,
    /// It brings this custom setting, or with a trailing dot this library, into being.
    Define(Box<[u8]>),
    /// It fails if this custom setting is empty, and returns a row if it has a value.
    Guard(Box<[u8]>),
    /// It returns a row if this custom setting has a value, behind a statement of this shape that may have set it.
    Probe(Box<[u8]>, u32),
    /// It fails if the statement before it has reset this startup setting.
    NotReset(Box<[u8]>),
}

/// Ranges of a text, in order, with the statements that replace them. An empty range is an insertion.
#[derive(Debug, Default)]
pub(super) struct Splices(Vec<(Range<usize>, Vec<String>)>);

impl Splices {
    pub fn new(mut splices: Vec<(Range<usize>, Vec<String>)>) -> Self {
        splices.sort_by_key(|(range, _)| (range.start, range.end));
        Self(splices)
    }

    fn texts(&self) -> impl Iterator<Item = (&Range<usize>, String)> {
        self.0.iter().map(|(range, statements)| match (range.is_empty(), statements.join(";")) {
            (true, sql) => (range, format!(";{sql};")),
            (false, sql) => (range, sql),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn apply(&self, text: &[u8]) -> Vec<u8> {
        let (mut spliced, mut at) = (Vec::new(), 0);
        for (range, sql) in self.texts() {
            spliced.extend_from_slice(&text[at..range.start]);
            spliced.extend_from_slice(sql.as_bytes());
            at = range.end;
        }
        spliced.extend_from_slice(&text[at..]);
        spliced
    }

    /// For each, the middle of its place in the spliced text, and how far all that follows has moved, in characters.
    /// An error's position never lies within a splice, so the middle tells before from after.
    pub fn shifts(&self, text: &[u8], dialect: Dialect) -> Vec<(isize, isize)> {
        let (mut shift, mut counted, mut start) = (0, 0, 0);
        let shifts = self.texts().map(|(range, sql)| {
            start += dialect.characters(&text[std::mem::replace(&mut counted, range.start)..range.start]);
            let middle = (start + sql.len() / 2) as isize + shift;
            shift += sql.len() as isize - dialect.characters(&text[range.clone()]) as isize;
            (middle, shift)
        });
        shifts.collect()
    }

    /// A portal has one statement, so it either gets a sequel or is bound to the text that is returned.
    pub fn for_portal(mut self, run: &mut Run) -> Option<String> {
        let (range, mut statements) = self.0.pop()?;
        if range.is_empty() {
            run.watch().sequel.extend(statements.into_iter().map(|sql| (Chore::Other, sql)));
            return None;
        }
        statements.pop()
    }
}
