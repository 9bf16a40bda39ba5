//! Collects what the walk finds in one text and in the code that the text runs.

use std::ops::Range;
use std::sync::Arc;

use crate::sql::catalog::{Clues, Doubt, Entry, Names, Node, Reach, ReachId};
use crate::sql::hints::{Details, Effects, Hints, Operand, Target, Traits};
use crate::sql::key::{Key, Use};
use crate::sql::memory::{CustomNames, Memory, insert};
use crate::sql::scan::context::Context;
use crate::sql::scan::cursor::Fuel;
use crate::sql::scan::declaration::Declared;
use crate::sql::settings::is_among;
use crate::sql::vocabulary::Special;

/// A text that names more settings than this counts as computing their names.
const MAX_NAMES: usize = 1024;

pub(in crate::sql) struct Findings<'c> {
    names: &'c Names,
    doubt: Option<&'c Doubt>,
    hints: Hints,
    /// `None` for a client's text.
    stored: Option<Box<Code>>,
    pub(super) fuel: Fuel,
    /// The custom settings that earlier statements have surely set.
    settled: CustomNames,
    search_path: Assigned,
    role: Assigned,
    statement: Current,
}

/// The value that the client's text gives to a setting.
#[derive(Default)]
enum Assigned {
    #[default]
    Never,
    Once(Operand<Box<[u8]>>),
    Unknown,
}

/// What is kept until the statement ends.
#[derive(Default)]
struct Current {
    /// The code that it runs, which has yet to be walked.
    nested: Vec<(Vec<u8>, Context)>,
    /// The databases that it needs empty.
    emptied: Vec<Box<[u8]>>,
    /// The custom settings that it sets if it runs at all.
    sets: CustomNames,
    evaluates: Evaluates,
}

/// Which of the expressions that a statement reaches can run, and so observe a setting.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Evaluates {
    #[default]
    All,
    /// It calls functions, but does not read its relations through their views and policies.
    Calls,
    Nothing,
}

/// What stored code does by itself, and what it runs.
#[derive(Default)]
pub(in crate::sql) struct Code {
    pub reach: Reach,
    pub links: Vec<Node>,
    /// The part of `links` that runs only after the code has set the custom settings in `settled`.
    pub after_settling: Range<usize>,
    pub settled: CustomNames,
    /// The types that PL/pgSQL declares.
    pub declared: Vec<Declared>,
    /// The names that stand before a dot in what it may keep plans of.
    pub schemas: Vec<Key>,
    /// The custom settings that it reads, whether or not it observes them.
    pub read: CustomNames,
}

impl<'c> Findings<'c> {
    #[inline]
    pub(super) fn of_text(names: &'c Names, doubt: Option<&'c Doubt>, text: &[u8]) -> Self {
        let (hints, settled, search_path, role, statement, mut fuel): (_, _, _, _, _, Fuel) = Default::default();
        fuel.allow_for(text);
        Self { names, doubt, hints, stored: None, fuel, settled, search_path, role, statement }
    }

    pub(super) fn of_stored_code(names: &'c Names) -> Self {
        Self { stored: Some(Box::default()), ..Self::of_text(names, None, b"") }
    }

    #[inline]
    pub(super) fn into_hints(mut self) -> Hints {
        self.conclude();
        if !self.settled.is_empty() {
            self.memory().surely_defines = CustomNames { any: false, ..std::mem::take(&mut self.settled) };
        }
        if self.hints.traits.contains(Traits::ONLY_SETS) {
            if let Assigned::Once(value) = std::mem::take(&mut self.search_path) {
                self.details().search_path = Some(value);
            }
            if let Assigned::Once(value) = std::mem::take(&mut self.role) {
                self.details().role = Some(value);
            }
        }
        self.hints
    }

    pub(super) fn into_code(mut self) -> Code {
        self.conclude();
        self.unsettle();
        let (mut code, hints) = (*self.stored.unwrap_or_default(), self.hints);
        let Details { mut settings, mut resets, targets, .. } = *hints.details.unwrap_or_default();
        settings.sort_unstable();
        resets.sort_unstable();
        let (effects, traits, memory) = (hints.effects, hints.traits - Traits::OF_TEXT, hints.memory);
        code.reach = Reach { effects, traits, clues: code.reach.clues, settings, resets, targets, memory };
        code
    }

    #[inline]
    fn conclude(&mut self) {
        if self.fuel.has_run_out() {
            self.arbitrary();
        }
        if self.hints.effects.contains(Effects::SET_COMPUTED) {
            self.define(None);
        }
    }

    #[inline]
    pub(super) fn names(&self) -> &'c Names {
        self.names
    }

    pub(super) fn is_stored(&self) -> bool {
        self.stored.is_some()
    }

    #[inline]
    pub(super) fn effects(&self) -> Effects {
        self.hints.effects
    }

    #[inline]
    pub(super) fn traits(&self) -> Traits {
        self.hints.traits
    }

    #[inline]
    pub fn raise(&mut self, effects: Effects) {
        self.hints.effects |= effects;
    }

    /// Takes back those of `effects` that were raised, and returns them.
    pub(super) fn withdraw(&mut self, effects: Effects) -> Effects {
        let raised = self.hints.effects & effects;
        self.hints.effects -= effects;
        raised
    }

    #[inline]
    pub fn note(&mut self, traits: Traits) {
        self.hints.traits |= traits;
    }

    pub fn clue(&mut self, clues: Clues) {
        if let Some(code) = &mut self.stored {
            code.reach.clues |= clues;
        }
    }

    /// Stored code runs `node`.
    #[inline]
    pub fn link(&mut self, node: Node) {
        if let Some(code) = &mut self.stored {
            code.links.push(node);
        }
    }

    pub(super) fn declare(&mut self, declared: &Declared) {
        if let Some(code) = &mut self.stored {
            insert(&mut code.declared, declared);
        }
    }

    /// Stored code has this name before a dot.
    pub(super) fn qualify(&mut self, key: Key) {
        if let Some(code) = &mut self.stored {
            insert(&mut code.schemas, &key);
        }
    }

    pub(super) fn note_read(&mut self, name: Option<Operand<&[u8]>>) {
        if let Some(code) = &mut self.stored {
            code.read.add(name);
        }
    }

    /// The client's text sets a setting. `value` gives `None` if that is computed, or the default.
    pub(super) fn assign(&mut self, name: &[u8], value: impl FnOnce() -> Option<Operand<Box<[u8]>>>) {
        let assigned = match name {
            _ if is_among(name, &["search_path"]) => &mut self.search_path,
            _ if is_among(name, &["role"]) => &mut self.role,
            _ if is_among(name, &["session_authorization"]) => return self.role = Assigned::Unknown,
            _ => return,
        };
        *assigned = value().filter(|_| matches!(assigned, Assigned::Never)).map_or(Assigned::Unknown, Assigned::Once);
    }

    pub(super) fn details(&mut self) -> &mut Details {
        self.hints.details_mut()
    }

    pub(super) fn target(&mut self, target: Target) {
        target.add_to(&mut self.details().targets);
    }

    pub fn touch(&mut self, key: Key, how: Use) {
        self.touch_entry(key, self.names.entry(key), how);
    }

    #[inline]
    pub(super) fn touch_entry(&mut self, key: Key, entry: Option<&Entry>, how: Use) {
        self.link(Node::Name(key, how));
        if let Some(reach) = self.doubt.and_then(|doubt| doubt.on(Node::Name(key, how))) {
            self.absorb(reach, how);
        }
        if let Some(entry) = entry {
            self.reach(entry.reaches[how as usize], how);
        }
    }

    #[inline]
    pub(super) fn reach(&mut self, id: ReachId, how: Use) {
        if id != 0 {
            self.absorb(self.names.reach(id), how);
        }
    }

    fn absorb(&mut self, reach: &Reach, how: Use) {
        self.raise(reach.effects);
        self.note(reach.traits);
        reach.settings.iter().for_each(|name| self.name_setting(name));
        reach.resets.iter().for_each(|name| self.name_reset(name));
        reach.targets.iter().for_each(|&target| self.target(target));
        let Some(memory) = &reach.memory else { return };
        match (self.statement.evaluates, how) {
            (Evaluates::Nothing, _) | (Evaluates::Calls, Use::Read) if !memory.observes.is_empty() => {
                self.expose(&memory.observes);
                let memory = Memory { observes: CustomNames::default(), ..Memory::clone(memory) };
                Memory::merge(&mut self.hints.memory, &Arc::new(memory))
            }
            _ => Memory::merge(&mut self.hints.memory, &Memory::after_setting(memory, &self.settled)),
        };
    }

    /// A statement that evaluates expressions has ended. It may have run code that has no name in it, such as a cast.
    #[inline]
    pub(super) fn touch_unnamed(&mut self) {
        self.reach(self.names.unnamed(), Use::Read);
        self.touch_entry(Key::UNNAMED, None, Use::Read);
        if let Some(reach) = self.doubt.and_then(Doubt::on_writes).filter(|_| self.effects().contains(Effects::IMPURE))
        {
            self.absorb(reach, Use::Insert);
        }
    }

    /// The statement writes to the relation that has this entry.
    pub(super) fn check_relation(&mut self, entry: Option<&Entry>) {
        if self.names.is_loaded() && !entry.is_some_and(|entry| entry.is_relation) {
            self.note(Traits::UNKNOWN_RELATION);
        }
    }

    /// DDL names some code. Notes whether that may set a custom setting, now or once pending DDL has been seen, and
    /// which ones it observes.
    pub(super) fn define_with(&mut self, key: Key) {
        let (names, doubt) = (self.names, self.doubt);
        let entry = names.entry(key).copied().unwrap_or_default();
        let known = entry.reaches.into_iter().map(|id| names.reach(id));
        for reach in known.chain(Use::ALL.into_iter().filter_map(|how| doubt?.on(Node::Name(key, how)))) {
            if reach.sets_custom() || reach.traits.contains(Traits::AWAITS_CATALOG) {
                self.note(Traits::DEFINES_SETTER);
            }
            if reach.effects.contains(Effects::OPAQUE) || reach.traits.intersects(Traits::TIES_TO_BACKEND) {
                self.note(Traits::DEFINES_SETTER | Traits::DEFINES_OPAQUE);
            }
            reach.memory.iter().for_each(|memory| self.expose(&memory.observes));
        }
        if matches!(entry.special, Some(Special::SetConfig | Special::RunsSql(_))) {
            self.note(Traits::DEFINES_SETTER);
        }
    }

    /// Notes whether code that is being defined would run DDL, if it used a name in one of these ways.
    pub(super) fn define_with_ddl_of(&mut self, key: Key, uses: &[Use]) {
        let (names, doubt) = (self.names, self.doubt);
        let known = uses.iter().filter_map(|&how| Some(names.reach(names.entry(key)?.reaches[how as usize])));
        let mut reaches = known.chain(uses.iter().filter_map(|&how| doubt?.on(Node::Name(key, how))));
        let traits = Traits::MOVES_TYPES | Traits::CASCADES | Traits::AWAITS_DDL;
        if reaches.any(|reach| reach.effects.contains(Effects::DDL) || reach.traits.intersects(traits)) {
            self.note(Traits::DEFINES_DDL);
        }
    }

    /// The statement creates a relation or changes the types of its columns. Stored code does that alike for all callers.
    pub(super) fn reshape(&mut self, key: Key) {
        if !self.is_stored() {
            self.touch(key.copied(), Use::Read);
        }
    }

    pub(super) fn create_temporary(&mut self, key: Key) {
        if key != Key::ANY {
            self.reshape(key);
        }
        self.link(Node::Name(key.temporary(), Use::Read));
        let namesake = self.names.entry(key).copied().unwrap_or_default();
        if namesake.is_relation {
            self.note(Traits::HIDES_NAMESAKE);
        }
        // A type's name counts as callable.
        if (namesake.is_relation || namesake.is_callable) && !self.is_stored() {
            self.touch(key.declared(), Use::Read);
        }
    }

    /// DDL defines code that observes these settings.
    pub(super) fn expose(&mut self, names: &CustomNames) {
        if !names.is_empty() {
            self.details().exposes.extend(names);
        }
    }

    /// Code runs a statement that is known only in part.
    pub fn dynamic(&mut self) {
        self.raise(Effects::DYNAMIC);
        self.touch(Key::NAMED_SETTINGS, Use::Read);
    }

    /// Code runs a `SELECT` of which nothing more is known.
    pub fn unknown_query(&mut self) {
        self.dynamic();
        self.touch(Key::ANY, Use::Read);
    }

    /// Code runs a statement of which nothing is known.
    pub(super) fn arbitrary(&mut self) {
        self.raise(Effects::ARBITRARY);
        self.note(Traits::ARBITRARY);
        self.target(Target::EVERYTHING);
        self.observe(None);
        self.clue(Clues::READS_SESSION);
        Use::ALL.into_iter().for_each(|how| self.touch(Key::ANY, how));
        self.touch(Key::ANY.sequence(), Use::Read);
    }

    /// A call whose arguments cannot be seen.
    pub fn unseen_call(&mut self, special: Special) {
        self.raise(special.effects());
        match special {
            Special::RunsSql(_) => self.arbitrary(),
            Special::Nextval => self.touch(Key::ANY.sequence(), Use::Read),
            Special::SetConfig => self.note(Traits::OF_ANY_SETTING),
            Special::CurrentSetting => {
                self.note(Traits::READS_TIMERS | Traits::READS_SERVER);
                self.clue(Clues::READS_SESSION);
                self.observe(None);
            }
            Special::Lock { .. } | Special::Signal { .. } => {}
        }
    }

    /// Lists a setting that may change for the session.
    pub(super) fn name_setting(&mut self, name: &[u8]) {
        self.list(|details| &mut details.settings, name);
    }

    /// Lists a setting that may be reset where no command shows it.
    pub(super) fn name_reset(&mut self, name: &[u8]) {
        self.raise(Effects::RESET);
        self.list(|details| &mut details.resets, name);
    }

    fn list(&mut self, list: fn(&mut Details) -> &mut Vec<Box<[u8]>>, name: &[u8]) {
        let names = list(self.details());
        if names.len() == MAX_NAMES {
            self.raise(Effects::SET_COMPUTED | Effects::SET_ANY);
        } else if !names.iter().any(|known| **known == *name) {
            names.push(name.into());
        }
    }

    /// Code can tell whether a setting exists. `None` is a computed name.
    pub(super) fn observe(&mut self, name: Option<Operand<&[u8]>>) {
        if !CustomNames::may_take(name) || name.is_some_and(|name| self.settled.lists(name)) {
            return;
        }
        match self.statement.evaluates {
            Evaluates::Nothing => self.details().exposes.add(name),
            Evaluates::All | Evaluates::Calls => self.memory().observes.add(name),
        }
    }

    /// Code may set a setting. `None` is a computed name.
    pub(super) fn define(&mut self, name: Option<Operand<&[u8]>>) {
        if CustomNames::may_take(name) {
            self.memory().defines.add(name);
        }
    }

    /// The statement sets a setting if it runs at all.
    pub(super) fn surely_define(&mut self, name: Operand<&[u8]>) {
        self.statement.sets.add(Some(name));
    }

    /// Code gives a setting a computed value. The empty name is a computed one.
    pub(super) fn may_nullify(&mut self, name: &[u8]) {
        self.memory().add_nullable(name);
    }

    fn memory(&mut self) -> &mut Memory {
        Arc::make_mut(self.hints.memory.get_or_insert_default())
    }

    pub(super) fn limit_evaluation(&mut self, evaluates: Evaluates) {
        self.statement.evaluates = evaluates;
    }

    /// A definition goes on with a query that fills the new relation, unless it is known to evaluate nothing.
    pub(super) fn run_query(&mut self) {
        if self.statement.evaluates == Evaluates::Calls {
            self.statement.evaluates = Evaluates::All;
        }
    }

    /// The statement runs this code.
    pub(super) fn nest(&mut self, text: Vec<u8>, context: Context) {
        self.statement.nested.push((text, context));
    }

    pub(super) fn needs_empty(&mut self, database: Option<Box<[u8]>>) {
        self.statement.emptied.extend(database);
    }

    /// The last token of a statement has been seen. Returns the code that it runs.
    #[inline]
    pub(super) fn take_nested(&mut self) -> Vec<(Vec<u8>, Context)> {
        self.statement.evaluates = Evaluates::All;
        std::mem::take(&mut self.statement.nested)
    }

    /// An outermost statement has ended, which `is_certain` to run before any later one. Returns the databases that it
    /// needs empty.
    #[inline]
    pub(super) fn end_statement(&mut self, is_certain: bool) -> Vec<Box<[u8]>> {
        if !self.statement.sets.is_empty() {
            let sets = std::mem::take(&mut self.statement.sets);
            if is_certain {
                self.settled.extend(&sets);
                if let Some(code) = &mut self.stored {
                    code.after_settling.start = code.links.len();
                }
            }
        }
        std::mem::take(&mut self.statement.emptied)
    }

    /// What follows in stored code may run although its earlier statements have not.
    pub(super) fn unsettle(&mut self) {
        if let Some(code) = self.stored.as_mut().filter(|_| !self.settled.is_empty()) {
            (code.after_settling.end, code.settled) = (code.links.len(), std::mem::take(&mut self.settled));
        }
    }
}
