//! What a backend cannot forget, and whether that could change a client's answers.
//!
//! No reset removes the name of a custom setting, a PL/pgSQL function's compiled types, a loaded library, or the size of
//! the temporary buffers. A backend has a **mark** for each of those, and a session remembers which of them a
//! connection of its own would have. A statement that could observe another client's mark runs on another backend. One
//! that could observe a mark of its own that the backend lacks has it made first.

use std::sync::Arc;

use foldhash::HashMap;

use super::compiled::{Compiled, FirstCall};
use super::intent::Intent;
use super::lessons::{Lessons, Opening, Sequel};
use super::own_marks::{MAX_NAMES, Observer, Owner};
use super::path::SEARCH_PATH;
use super::plans::KEEPS_ANYTHING;
use super::quote::text_sql;
use super::rules::Rules;
use super::run::Chore;
use super::settings::{AUTHORIZATION, Settings};
use crate::sql::{Catalog, CompiledEpoch, Effects, FunctionId, Library, Memory, Traits};
use crate::wire::Params;

const PLPGSQL: &[u8] = b"plpgsql";
const TEMP_BUFFERS: &str = "temp_buffers";

/// What a client's next statement asks of a backend.
#[derive(Clone, Debug, Default)]
pub(super) struct Need {
    pub memory: Option<Arc<Memory>>,
    pub traits: Traits,
    sizes_buffers: bool,
    /// Its shape, if it reaches code that may make custom settings under known names.
    setter: Option<u32>,
    outlook: Outlook,
}

/// What may follow a statement on the same backend, and observe its marks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Outlook {
    #[default]
    Nothing,
    /// Statements that observe what the catalog or the pool is known to.
    Likely,
    /// The same, even if the statement may make a setting first.
    Certain,
    /// The same, and calls under a path that cannot be foreseen.
    Retry,
    /// A whole session.
    Anything,
}

impl Need {
    /// `stays` says that the client will be unable to leave the backend after this statement.
    #[inline]
    pub fn of(intent: &Intent<'_>, stays: bool, lessons: &Lessons) -> Self {
        let outlook = if !lessons.has_marks() || intent.only_controls() {
            Outlook::Nothing
        } else if stays {
            match lessons.opening(intent.hints.shape as u32) {
                Opening::Trusted => Outlook::Nothing,
                Opening::Unknown => Outlook::Likely,
                Opening::Distrusted => Outlook::Certain,
                Opening::Refused => Outlook::Retry,
            }
        } else if intent.effects.contains(Effects::UNKNOWN) {
            Outlook::Likely
        } else {
            Outlook::Nothing
        };
        let sizes_buffers = intent.effects.contains(Effects::SIZES_BUFFERS);
        Self { memory: intent.memory(), traits: intent.traits, sizes_buffers, setter: intent.setter(), outlook }
    }

    pub fn for_whole_session(self) -> Self {
        Self { outlook: Outlook::Anything, ..self }
    }

    pub fn is_trivial(&self) -> bool {
        self.memory.is_none()
            && !self.traits.intersects(KEEPS_ANYTHING | Traits::CHANGES_COMPILATION)
            && !self.sizes_buffers
            && self.outlook == Outlook::Nothing
    }

    /// Whether the statement is taken to set this name before anything reads it.
    fn sets_first(&self, name: &[u8]) -> bool {
        self.memory.as_ref().is_some_and(|memory| match self.outlook {
            Outlook::Likely => memory.defines.covers(name),
            _ => memory.surely_defines.covers(name),
        })
    }
}

/// The marks of one backend.
#[derive(Debug, Default)]
pub(super) struct Marks {
    /// The settings that every session has.
    base: Params,
    names: HashMap<Box<[u8]>, Mark>,
    /// Who may have made settings under computed names.
    any_name: Option<Owner>,
    /// By the prefix of their settings, with whether each is surely loaded.
    libraries: Vec<(Box<[u8]>, bool)>,
    types: Compiled,
    /// When it first ran PL/pgSQL, and for whom it has run any.
    compiled_at: Option<(CompiledEpoch, Owner)>,
    buffers: Buffers,
    /// The names that were absent until the present client ran something that may have set them.
    unconfirmed: Vec<Box<[u8]>>,
    /// The shape of the statement since which the present client has been unable to move, and what has followed it.
    opening: Option<(u32, Sequel)>,
    lessons: Option<Arc<Lessons>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mark {
    /// Something ran that may have made it.
    Possible(Owner),
    Sure,
}

#[derive(Debug, Default)]
enum Buffers {
    #[default]
    Unused,
    /// No temporary table has been used, and `temp_buffers` has been set to a value that may not be known.
    Resized,
    /// A temporary table may have been used under this `temp_buffers`, which is empty for the default.
    Used(Box<[u8]>),
    UsedAtUnknownSize,
}

impl Marks {
    pub fn new(rules: &Rules) -> Self {
        let base = rules.base.merged(&rules.defaults);
        let login = [(SEARCH_PATH, &*rules.search_path), (AUTHORIZATION, rules.user.as_bytes())];
        Self { types: Compiled::new(Params::from_iter(login).merged(&base)), base, ..Self::default() }
    }

    /// Whether it has any that a statement in the middle of a transaction could have to move away from.
    #[inline]
    pub fn has_any(&self) -> bool {
        !self.names.is_empty()
            || self.any_name.is_some()
            || !self.types.is_empty()
            || matches!(self.buffers, Buffers::Used(_) | Buffers::UsedAtUnknownSize)
    }

    /// Whether any of those is not the client's own.
    #[inline]
    pub fn has_foreign(&self, observer: Observer<'_>) -> bool {
        self.any_name.is_some_and(|owner| !observer.is(owner))
            || matches!(self.buffers, Buffers::Used(_) | Buffers::UsedAtUnknownSize)
            || self.types.has_foreign(observer)
            || self.names.keys().any(|name| self.is_foreign(name, observer))
    }

    /// Whether a library that it may have loaded could refuse a value for this setting.
    pub fn may_check(&self, name: &[u8]) -> bool {
        let prefix = prefix_of(name);
        prefix == Some(PLPGSQL) || self.libraries.iter().any(|(loaded, _)| Some(&**loaded) == prefix)
    }

    pub fn may_check_any(&self, settings: &Settings) -> bool {
        settings.current().iter().any(|(name, _)| self.may_check(name))
    }

    /// Whether the statement, or what may follow it, could observe a mark that is not the client's own.
    #[inline]
    pub fn is_unfit(&self, need: &Need, observer: Observer<'_>) -> bool {
        let own_size = || observer.settings.current().get(TEMP_BUFFERS);
        let refuses_size = match &self.buffers {
            Buffers::Unused | Buffers::Resized => false,
            Buffers::Used(size) => need.sizes_buffers || own_size().is_some_and(|own| *own != **size),
            Buffers::UsedAtUnknownSize => need.sizes_buffers || own_size().is_some(),
        };
        let is_observed = |memory: &Arc<Memory>| {
            !self.foreign_names(memory, observer).is_empty()
                || need.setter.is_some_and(|shape| self.would_hide(memory, shape, observer))
                || self.objection(memory, need.traits, observer).is_some()
                || memory.observes.names.iter().any(|name| self.is_of_foreign_library(name, observer))
        };
        refuses_size
            || self.has_outdated_types(observer.catalog)
            || (self.compiled_at.is_some() && need.traits.contains(Traits::CHANGES_COMPILATION))
            || need.memory.as_ref().is_some_and(is_observed)
            || (need.outlook != Outlook::Nothing && self.may_be_observed_later(need, observer))
    }

    #[inline]
    pub fn has_outdated_types(&self, catalog: &Catalog) -> bool {
        self.compiled_at.is_some_and(|(epoch, _)| epoch.is_outdated_by(catalog.compiled_epoch()))
    }

    /// Whether the statement calls a function that another client may have compiled with a type that has been replaced.
    pub fn has_replaced_types(&self, traits: Traits, observer: Observer<'_>) -> bool {
        let is_old = |(epoch, owner)| !observer.is(owner) && self.types.is_replaced_since(epoch, traits, observer);
        traits.contains(Traits::RETYPED) && self.compiled_at.is_some_and(is_old)
    }

    /// The client has been told of those, and takes them for its own.
    pub fn claim_replaced_types(&mut self, owner: Owner) {
        self.compiled_at = self.compiled_at.map(|(epoch, _)| (epoch, owner));
    }

    /// Whether the client would leave the first marks here. Such a backend is better kept for clients that need it so.
    pub fn would_be_spoiled(&self, need: &Need, observer: Observer<'_>) -> bool {
        let defines = || need.memory.as_ref().is_some_and(|memory| !memory.defines.is_empty());
        !self.has_any() && (defines() || observer.own.is_some_and(|own| !own.names().is_empty()))
    }

    /// What the statement could observe here that no chore can guard against, if anything.
    pub fn objection(&self, memory: &Memory, traits: Traits, observer: Observer<'_>) -> Option<&'static str> {
        // Clients that all compute the names which they set, and those which they read, must still share backends.
        let computes_names = memory.defines.any || observer.own.is_some_and(|own| own.computes_names());
        if self.types.differs(|id| memory.compiles.contains(id), traits, observer) {
            Some("A function was compiled here with the types of another schema")
        } else if memory.observes.any && !computes_names && self.any_name.is_some() {
            Some("Settings were made here under computed names")
        } else {
            None
        }
    }

    /// The worst of how the statement's calls stand to the client's first ones.
    pub fn first_call(&self, need: &Need, observer: Observer<'_>) -> FirstCall {
        let called = need.memory.iter().flat_map(|memory| &memory.compiles);
        called.map(|&id| self.types.first_call(id, need.traits, observer)).max().unwrap_or(FirstCall::Alike)
    }

    /// The client is told that its functions keep the types that they have here. Returns those that it has lost.
    pub fn settle_first_calls(&mut self, need: &Need, observer: Observer<'_>) -> Vec<FunctionId> {
        let called = need.memory.iter().flat_map(|memory| &memory.compiles).copied();
        called.filter(|&id| !self.types.claim(id, need.traits, observer)).collect()
    }

    /// The statements that must run before one that observes custom settings: they make the client's own marks where
    /// those are missing, and make sure that a setting which may be another's is not.
    pub fn chores(&self, memory: &Memory, observer: Observer<'_>) -> Vec<(Chore, String)> {
        let mut chores = self.own_chores(memory, observer);
        for name in self.foreign_names(memory, observer) {
            // Every reset leaves the empty string, so any other value is this client's. The name that does not exist
            // explains the line in the server's log.
            let sql = format!(
                "SELECT CASE WHEN v OPERATOR(pg_catalog.=) '' \
                 THEN pg_catalog.current_setting('pgpin hides a setting that another client made') END \
                 FROM pg_catalog.current_setting({}, true) v WHERE v IS NOT NULL",
                text_sql(name)
            );
            chores.push((Chore::Guard(name.into()), sql));
        }
        chores
    }

    /// The first of those two kinds.
    pub fn own_chores(&self, memory: &Memory, observer: Observer<'_>) -> Vec<(Chore, String)> {
        let mut chores = Vec::new();
        if let Some(own) = observer.own.filter(|_| !memory.observes.is_empty()) {
            let is_missing = |name: &[u8]| memory.observes.covers(name) && self.names.get(name) != Some(&Mark::Sure);
            for name in own.names().iter().filter(|name| is_missing(name)) {
                let sql = format!(
                    "SELECT pg_catalog.set_config(n, NULL, true) IS NULL FROM {} n \
                     WHERE pg_catalog.current_setting(n, true) IS NULL",
                    text_sql(name)
                );
                // A library that is loaded here refuses names under its prefix that it does not know.
                chores.extend((!self.may_check(name)).then(|| (Chore::Define(name.clone()), sql)));
            }
            for Library { prefix, function } in own.libraries() {
                let is_observed = memory.observes.names.iter().any(|name| prefix_of(name) == Some(prefix));
                if is_observed && !self.libraries.contains(&(prefix.clone(), true)) {
                    let sql = format!(
                        "SELECT pg_catalog.fmgr_c_validator(oid) FROM pg_catalog.pg_proc \
                         WHERE oid OPERATOR(pg_catalog.=) {function}::pg_catalog.oid \
                         AND pg_catalog.has_function_privilege(oid, 'EXECUTE')"
                    );
                    chores.push((Chore::Define([&**prefix, b"."].concat().into()), sql));
                }
            }
        }
        chores
    }

    /// The custom settings that a statement may make, and of which nothing could tell afterwards whether it did.
    pub fn hidden<'a>(&'a self, memory: &'a Memory, observer: Observer<'a>) -> impl Iterator<Item = &'a [u8]> {
        memory.defines.names.iter().map(|name| &**name).filter(move |name| self.is_foreign(name, observer))
    }

    /// The statements that find, behind one of this shape, which of the settings that it may make have a value.
    pub fn probes(
        &self,
        memory: &Memory,
        shape: u32,
        observer: Observer<'_>,
        lessons: &Lessons,
    ) -> Vec<(Chore, String)> {
        let is_needed = |name: &[u8]| {
            let is_untried = || !self.is_own(name, observer) && lessons.setter(shape, name) == Opening::Unknown;
            !memory.surely_defines.covers(name) && (self.is_foreign(name, observer) || is_untried())
        };
        let probes = memory.defines.names.iter().filter(|name| is_needed(name)).map(|name| {
            let value = format!("pg_catalog.current_setting({}, true)", text_sql(name));
            (Chore::Probe(name.clone(), shape), format!("SELECT WHERE {value} OPERATOR(pg_catalog.<>) ''"))
        });
        probes.collect()
    }

    /// A setting that the statement can observe, and that would read as unset here though the client may have made it.
    pub fn unsure_name(&self, memory: &Memory, observer: Observer<'_>) -> Option<Box<[u8]>> {
        let is_missed = |name: &[u8]| !self.is_foreign(name, observer) && !self.is_own(name, observer);
        observer.own?.unsure().iter().find(|name| memory.observes.covers(name) && is_missed(name)).cloned()
    }

    /// The client cannot move after the statement of this shape, until [`learn`](Self::learn) is called.
    pub fn open(&mut self, shape: u32, defines: bool) {
        self.learn();
        self.opening = Some((shape, if defines { Sequel::Defined } else { Sequel::Indifferent }));
    }

    pub fn learn(&mut self) {
        if let (Some((shape, sequel)), Some(lessons)) = (self.opening.take(), &self.lessons) {
            lessons.learn_opening(shape, sequel);
        }
    }

    /// A statement was refused, as it would have observed a mark.
    pub fn note_refusal(&mut self) {
        if let Some((_, sequel)) = &mut self.opening {
            *sequel = Sequel::Refused;
        }
        self.learn();
    }

    /// A statement is being sent. Returns the names that will be news to [`confirm`](Self::confirm) if it succeeds.
    pub fn note(
        &mut self,
        memory: &Memory,
        traits: Traits,
        observer: Observer<'_>,
        lessons: &Arc<Lessons>,
    ) -> Vec<Box<[u8]>> {
        let owner = observer.owner();
        lessons.note_observed(&memory.observes);
        let is_exposed = memory.observes.any || memory.observes.names.iter().any(|name| !self.is_own(name, observer));
        if let Some((_, sequel)) = &mut self.opening {
            if !memory.compiles.is_empty() || (is_exposed && *sequel != Sequel::Defined) {
                *sequel = Sequel::Observed;
            } else if !memory.defines.is_empty() {
                *sequel = Sequel::Defined.max(*sequel);
            }
        }
        if memory.defines.any || self.names.len() >= MAX_NAMES {
            self.any_name = Some(self.any_name.map_or(owner, |earlier| earlier.and(owner)));
        }
        let mut news = Vec::new();
        for name in &memory.defines.names {
            let (mark, is_own) = (self.names.get(name).copied(), self.is_own(name, observer));
            let is_sure = memory.surely_defines.covers(name);
            if is_sure && (mark != Some(Mark::Sure) || observer.own.is_none_or(|own| !own.has(name))) {
                news.push(name.clone());
            }
            match mark {
                Some(Mark::Sure) => {}
                Some(Mark::Possible(earlier)) => {
                    _ = self.names.insert(name.clone(), Mark::Possible(earlier.and(owner)))
                }
                None if self.names.len() >= MAX_NAMES => {}
                None => {
                    self.names.insert(name.clone(), Mark::Possible(owner));
                    if !is_own && self.any_name.is_none() && (is_sure || is_observed(name, observer.catalog, lessons)) {
                        self.unconfirmed.push(name.clone());
                    }
                }
            }
        }
        for Library { prefix, .. } in &memory.loads {
            if self.libraries.iter().all(|(loaded, _)| loaded != prefix) {
                self.libraries.push((prefix.clone(), false));
            }
            if **prefix == *PLPGSQL {
                let (epoch, earlier) = self.compiled_at.unwrap_or((observer.catalog.compiled_epoch(), owner));
                self.compiled_at = Some((epoch, earlier.and(owner)));
            }
        }
        memory.compiles.iter().for_each(|&id| self.types.note(id, traits, observer));
        self.join(lessons);
        news
    }

    /// A statement with these effects is being sent.
    pub fn note_buffers(&mut self, effects: Effects, settings: &Settings, lessons: &Arc<Lessons>) {
        if effects.contains(Effects::SIZES_BUFFERS) && matches!(self.buffers, Buffers::Unused) {
            self.buffers = Buffers::Resized;
        }
        if effects.contains(Effects::TEMP) {
            let own = settings.current().get(TEMP_BUFFERS).unwrap_or_default();
            self.buffers = match &self.buffers {
                Buffers::Unused => Buffers::Used(own.into()),
                Buffers::Used(size) if **size == *own && !effects.contains(Effects::SIZES_BUFFERS) => return,
                _ => Buffers::UsedAtUnknownSize,
            };
            self.join(lessons);
        }
    }

    /// This custom setting, or with a trailing dot this library, exists here.
    pub fn confirm(&mut self, name: &[u8], lessons: &Arc<Lessons>) {
        if let Some(prefix) = name.strip_suffix(b".") {
            self.libraries.retain(|(loaded, _)| **loaded != *prefix);
            return self.libraries.push((prefix.into(), true));
        }
        self.unconfirmed.retain(|other| **other != *name);
        let has_room = self.names.len() < MAX_NAMES;
        match self.names.get_mut(name) {
            Some(mark) => *mark = Mark::Sure,
            None if has_room => _ = self.names.insert(name.into(), Mark::Sure),
            None => self.any_name = Some(Owner::Several),
        }
        self.join(lessons);
    }

    /// The names that only Postgres can tell whether the present client has set.
    pub fn unconfirmed(&self) -> &[Box<[u8]>] {
        &self.unconfirmed
    }

    /// Postgres has said that those which have not been confirmed by now do not exist.
    pub fn deny_unconfirmed(&mut self) {
        for name in self.unconfirmed.drain(..) {
            self.names.remove(&name);
        }
    }

    /// The present client is done with the backend.
    pub fn vacate(&mut self) {
        self.unconfirmed.clear();
        self.learn();
    }

    /// Has the pool learn about openings from now on, if this backend has marks.
    pub fn join(&mut self, lessons: &Arc<Lessons>) {
        if self.lessons.is_none() && (self.has_any() || lessons.has_marks()) {
            lessons.note_mark();
            self.lessons = Some(Arc::clone(lessons));
        }
    }

    /// Whether a statement of this shape may make a setting that matters, and leave no value to prove it by.
    fn would_hide(&self, memory: &Memory, shape: u32, observer: Observer<'_>) -> bool {
        let Some(lessons) = &self.lessons else { return false };
        self.hidden(memory, observer).any(|name| {
            !memory.surely_defines.covers(name)
                && is_observed(name, observer.catalog, lessons)
                && lessons.setter(shape, name) != Opening::Trusted
        })
    }

    /// Whether the setting would exist on a connection of the client's own.
    fn is_own(&self, name: &[u8], observer: Observer<'_>) -> bool {
        observer.own.is_some_and(|own| own.has(name)) || observer.settings.value(name, &self.base).is_some()
    }

    /// Whether a custom setting may exist here, and would not on a connection of the client's own.
    pub fn is_foreign(&self, name: &[u8], observer: Observer<'_>) -> bool {
        let is_of_others = match self.names.get(name) {
            Some(Mark::Sure) => true,
            Some(&Mark::Possible(owner)) if !observer.is(owner) => true,
            _ => self.any_name.is_some_and(|owner| !observer.is(owner)) && name.contains(&b'.'),
        };
        is_of_others && !self.is_own(name, observer)
    }

    fn foreign_names<'a>(&'a self, memory: &'a Memory, observer: Observer<'_>) -> Vec<&'a [u8]> {
        let others = memory.observes.any.then(|| self.names.keys()).into_iter().flatten();
        let names = memory.observes.names.iter().chain(others);
        names.map(|name| &**name).filter(|name| self.is_foreign(name, observer)).collect()
    }

    fn is_of_foreign_library(&self, name: &[u8], observer: Observer<'_>) -> bool {
        let mut loaded = self.libraries.iter().filter(|(prefix, _)| prefix_of(name) == Some(prefix));
        loaded.any(|(prefix, _)| !observer.has_library(prefix)) && !self.is_own(name, observer)
    }

    fn may_be_observed_later(&self, need: &Need, observer: Observer<'_>) -> bool {
        let Some(lessons) = &self.lessons else { return false };
        let is_at_risk = |name: &[u8]| self.is_foreign(name, observer) && !need.sets_first(name);
        let may_be_read =
            |name: &[u8]| need.outlook == Outlook::Anything || is_observed(name, observer.catalog, lessons);
        let has_any_name = self.any_name.is_some_and(|owner| !observer.is(owner));
        self.names.keys().any(|name| may_be_read(name) && is_at_risk(name))
            || (has_any_name && need.outlook > Outlook::Likely)
            || (has_any_name && observer.catalog.observed_names().names.iter().any(|name| is_at_risk(name)))
            || (need.outlook >= Outlook::Retry && self.types.has_foreign(observer))
            || self.types.differs(|_| true, need.traits, observer)
    }
}

fn is_observed(name: &[u8], catalog: &Catalog, lessons: &Lessons) -> bool {
    catalog.observed_names().covers(name) || lessons.is_observed(name)
}

fn prefix_of(name: &[u8]) -> Option<&[u8]> {
    memchr::memchr(b'.', name).map(|dot| &name[..dot])
}
