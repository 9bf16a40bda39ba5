//! A statement is about to run: what it may do to the session, and what to look for in its replies.

use foldhash::HashMap;

use super::edits::{Edit, Splices};
use super::guard::IdleKind;
use super::locks::LockWatch;
use super::pins::ANYTHING;
use super::pooled::starts_with;
use super::settings::{AUTHORIZATION, ROLE, is_among};
use super::{Backend, Env, Pins, Session, Trust};
use crate::sql::{
    ALL_SETTINGS, BoundSetting, Command, CommandKind, Effects, Hints, NewValue, Operand, Verb, mentioned_settings,
};
use crate::wire::backend::Status;
use crate::wire::frontend::{Argument, Bind};

pub(super) const CHANGES_SETTINGS: Effects =
    Effects::SET.union(Effects::SET_LOCAL).union(Effects::SET_ANY).union(Effects::SET_COMPUTED).union(Effects::RESET);

/// How many names of settings a session remembers from its DDL, the latest first.
const MAX_DEFINED: usize = 64;

/// A statement together with its arguments.
pub(super) struct Intent<'a> {
    pub hints: &'a Hints,
    pub text: &'a [u8],
    pub bind: Option<Bind<'a>>,
    /// The hints' effects, and those that the arguments decide.
    pub effects: Effects,
}

impl<'a> Intent<'a> {
    #[inline]
    pub fn new(hints: &'a Hints, text: &'a [u8], bind: Option<Bind<'a>>) -> Self {
        // The parameters in a `PREPARE` are not the Bind's.
        let bind =
            bind.filter(|_| !hints.effects.contains(Effects::PREPARE) || hints.effects.contains(Effects::SET_ANY));
        let mut intent = Self { hints, text, bind, effects: hints.effects };
        for setting in hints.details.iter().flat_map(|details| &details.bound_settings) {
            let (name, is_local) = intent.resolve(setting);
            intent.effects |= match name {
                _ if is_local => Effects::empty(),
                Some(name) if is_among(name, &["seed"]) => Effects::OPAQUE,
                // It resets `role` too.
                Some(name) if is_among(name, &["session_authorization"]) => Effects::SET | Effects::RESET,
                Some(_) => Effects::SET,
                None => Effects::SET_COMPUTED,
            };
            if let Some(name) = name {
                let value = if let NewValue::Param(number) = setting.value { intent.argument(number) } else { None };
                let value = if let Some(Argument::Text(value) | Argument::Binary(value)) = value { value } else { b"" };
                intent.effects |= Effects::of_setting(name) | Effects::of_limit(name, value);
            }
            if name.is_some_and(|name| IdleKind::named(name).is_some()) {
                intent.effects |= Effects::GUARDED;
            }
            if intent.reset_by(setting).is_some() {
                intent.effects |= Effects::RESET;
            }
        }
        intent
    }

    /// Its effects, less those that are no reason to make it wait in pgpin: the `LISTEN` of dynamic SQL, which is mere
    /// suspicion, and a wait for which the text or a function sets a limit, which only Postgres can enforce.
    pub fn claims(&self) -> Effects {
        let mut claims = self.effects;
        if claims.contains(Effects::SET_ANY) {
            claims -= Effects::LISTEN;
        }
        if claims.contains(Effects::LIMITS_WAIT) {
            claims -= Effects::WAIT;
        }
        claims
    }

    pub fn commands(&self) -> &'a [Command] {
        self.hints.details.as_ref().map_or(&[], |details| &details.commands)
    }

    /// Whether it refers to prepared statements.
    pub fn names_statements(&self) -> bool {
        use CommandKind::*;
        let names = |kind: &_| matches!(kind, Deallocate(_) | DeallocateAll | DiscardAll | Prepare(_) | Execute(_));
        self.commands().iter().any(|command| names(&command.kind))
    }

    pub fn argument(&self, number: u16) -> Option<Argument<'a>> {
        self.bind?.argument(number).ok()
    }

    /// The name that a call of `set_config` has, if that can be told, and whether the call is known to be local.
    fn resolve(&self, setting: &'a BoundSetting) -> (Option<&'a [u8]>, bool) {
        let name = match setting.name {
            Operand::Value(ref name) => Some(&**name),
            Operand::Param(number) => match self.argument(number) {
                Some(Argument::Text(name) | Argument::Binary(name)) => Some(name),
                // Postgres refuses the call.
                Some(Argument::Null) => return (None, true),
                None => None,
            },
        };
        let is_local = match setting.local {
            Operand::Value(is_local) => is_local,
            Operand::Param(number) => match self.argument(number) {
                Some(Argument::Binary([byte])) => *byte != 0,
                Some(Argument::Text(text)) => is_among(text, &["t", "true", "on", "yes", "y", "1"]),
                _ => false,
            },
        };
        (name, is_local)
    }

    /// The setting that a call of `set_config` may reset for the session.
    fn reset_by(&self, setting: &'a BoundSetting) -> Option<&'a [u8]> {
        let value = match setting.value {
            NewValue::Param(number) => match self.argument(number) {
                Some(Argument::Null) => NewValue::Null,
                Some(_) => NewValue::Text,
                None => NewValue::Computed,
            },
            value => value,
        };
        let (name, is_local) = self.resolve(setting);
        name.filter(|name| !is_local && value.may_reset(name))
    }

    /// The settings that it may reset where no statement can be put behind the reset.
    pub fn resets_inside(&self) -> impl Iterator<Item = &'a [u8]> {
        self.hints.details.iter().flat_map(|details| {
            let bound = details.bound_settings.iter().filter_map(|setting| self.reset_by(setting));
            details.resets.iter().map(|name| &**name).chain(bound)
        })
    }

    /// The names of the settings that it may change for the session.
    pub fn settings(&self) -> impl Iterator<Item = &'a [u8]> {
        self.hints.details.iter().flat_map(|details| {
            let bound = details.bound_settings.iter().map(|setting| self.resolve(setting));
            let bound = bound.filter_map(|(name, is_local)| name.filter(|_| !is_local));
            details.settings.iter().map(|name| &**name).chain(bound)
        })
    }
}

/// What is known of a statement while its replies come in.
#[derive(Debug, Default)]
pub(super) struct Run {
    pub copies_in: bool,
    pub watch: Option<Box<Watch>>,
}

#[derive(Debug, Default)]
pub(super) struct Watch {
    pub lock: Option<LockWatch>,
    /// What to do with the replies to a statement of the text, by its position.
    pub edits: Vec<(usize, Edit)>,
    /// How many statements have completed.
    pub completed: usize,
    /// Statements of pgpin's to run after this portal.
    pub sequel: Vec<String>,
    /// The tag of a CommandComplete that is held back.
    pub deferred: Option<Box<[u8]>>,
    /// It deallocates prepared statements.
    pub frees_names: bool,
    /// From [`Splices::shifts`].
    pub shifts: Vec<(isize, isize)>,
}

impl Watch {
    /// The edit for the statement whose replies are arriving.
    pub fn edit(&self) -> Option<&Edit> {
        let at = self.edits.partition_point(|(index, _)| *index < self.completed);
        self.edits.get(at).filter(|(index, _)| *index == self.completed).map(|(_, edit)| edit)
    }

    pub fn inspects_rows(&self) -> bool {
        self.lock.as_ref().is_some_and(|lock| lock.counted.is_some()) || matches!(self.edit(), Some(Edit::Unmask(_)))
    }
}

impl Run {
    /// Whether what the client sends next depends on how it is answered.
    pub fn needs_answer(&self) -> bool {
        self.copies_in || self.watch.iter().flat_map(|watch| &watch.edits).any(|(_, edit)| *edit == Edit::DiscardAll)
    }

    pub fn take_sequel(&mut self) -> Vec<String> {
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

/// DDL that this session has run and that the catalog cannot have seen.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ddl {
    /// It may have defined code that changes settings.
    pub setters: bool,
    /// It may have changed what a new session starts with, or whether there can be one.
    pub defaults: bool,
}

impl Backend {
    /// Records all that a statement may do. The splices are the changes that its text needs.
    pub(super) fn start(
        &mut self,
        session: &mut Session,
        intent: &Intent<'_>,
        out: &mut Vec<u8>,
        env: &mut Env<'_>,
    ) -> (Run, Splices) {
        let executed = session.through_execute(intent, env);
        let widened = executed.as_ref().map(|hints| Intent::new(hints, intent.text, intent.bind));
        let intent = widened.as_ref().unwrap_or(intent);
        self.record_statement(intent.text);
        let tenancy = &mut self.tenancy;
        tenancy.cancel_reason = None;
        (tenancy.cleared, tenancy.expects_bind, tenancy.bind_linger) = (false, false, None);

        let mut run = Run { copies_in: intent.effects.contains(Effects::COPY_IN), watch: None };
        let mut splices = Splices::default();
        let mut expected = intent.effects;
        let mut is_counted = false;
        if self.pooled && intent.bind.is_none() && !intent.text.is_empty() {
            self.splice_local_settings(session, intent, &mut run, &mut splices);
        }
        if intent.hints.details.is_some() {
            is_counted = self.watch_lock(intent, &mut run, env);
            expected = self.plan_edits(session, intent, &mut run, &mut splices, out, env);
        }
        let is_only_ddl =
            || intent.hints.lone && starts_with(intent.text, session.dialect, &["alter", "create", "drop"]);
        if intent.effects.contains(Effects::DDL) && !is_only_ddl() {
            // It may go on to run what it has just defined.
            self.note_ddl(session, intent.text, env);
        }
        if self.pooled {
            session.note_pooled_sequences(expected);
        } else if !is_counted {
            self.suspect(session, intent, expected, env);
        }

        let effects = intent.effects;
        let ends_transaction = !intent.hints.lone || intent.hints.first == Verb::Rollback;
        let only_controls = intent.hints.lone && intent.hints.first != Verb::Other;
        let writes = effects.contains(Effects::IMPURE) && !is_counted && !only_controls;
        self.flight.may_have_ended |= ends_transaction;
        let autocommits = !effects.contains(Effects::OPENS) && (!self.is_enclosed() || self.flight.may_have_ended);
        self.flight.may_commit |= effects.contains(Effects::COMMITS) || (writes && autocommits);
        self.flight.effects |= effects;
        self.tenancy.local_context |= effects.contains(Effects::SET_LOCAL);
        self.tenancy.localized &= intent.hints.lone && intent.hints.first == Verb::Other;
        self.flight.ends_in_barrier |= env.rules.forbid_transactions && effects.contains(Effects::OPENS);
        if effects.contains(Effects::DDL) {
            self.note_ddl(session, intent.text, env);
        }
        (run, splices)
    }

    fn note_ddl(&mut self, session: &mut Session, text: &[u8], env: &Env<'_>) {
        let ddl = self.tenancy.ddl.get_or_insert_default();
        // Rough tests, whose false alarms each cost one question on a control connection.
        let folded = text.to_ascii_lowercase();
        let has = |word: &str| memchr::memmem::find(&folded, word.as_bytes()).is_some();
        let mut altered = memchr::memmem::find_iter(&folded, "alter").map(|at| folded[at + 5..].trim_ascii_start());
        ddl.defaults |=
            altered.any(|rest| ["database", "role", "user"].iter().any(|kind| rest.starts_with(kind.as_bytes())));
        if has("set_config")
            || has("extension")
            || ((has("function") || has("procedure")) && (has("set") || has("execute")))
        {
            ddl.setters = true;
            let older = session.defined.iter().flat_map(|names| names.iter()).map(|(name, _)| name.to_vec());
            let names = mentioned_settings(text).chain(older);
            let limit = MAX_DEFINED.min(env.rules.settings_per_client / 2);
            session.defined = Some(Box::new(names.take(limit).map(|name| (name, "")).collect()));
        }
    }

    /// Whether a transaction is open, or may be once all that has been sent has run.
    pub(super) fn is_enclosed(&self) -> bool {
        self.status != Status::Idle || self.flight.effects.contains(Effects::OPENS)
    }

    /// Whether a name may lead to other code than the catalog says.
    pub(super) fn may_run_unseen_code(&self, env: &Env<'_>) -> bool {
        env.trust != Trust::Fresh || self.tenancy.ddl.is_some() || self.tenancy.holdings.touched.contains(Pins::TEMP)
    }

    /// Whether a statement that has not been answered may have changed where this text's strings end.
    pub(super) fn may_misread(&self, text: &[u8]) -> bool {
        self.flight.effects.intersects(CHANGES_SETTINGS) && text.contains(&b'\\')
    }

    fn suspect(&mut self, session: &mut Session, intent: &Intent<'_>, mut expected: Effects, env: &Env<'_>) {
        let (hints, is_misread, is_unseen) =
            (intent.hints, self.may_misread(intent.text), self.may_run_unseen_code(env));
        let holdings = &mut self.tenancy.holdings;
        let mut effects = expected;
        if !hints.lone || hints.first == Verb::Other {
            let ddl = self.tenancy.ddl;
            let is_unknown = effects.contains(Effects::UNKNOWN) || is_misread;
            if is_unknown || is_unseen || env.rules.ask_always {
                effects |= ANYTHING;
            }
            if (is_unknown || env.trust != Trust::Fresh || ddl.is_some()) && expected.contains(Effects::IMPURE) {
                expected |= Effects::NEXTVAL;
            }
            let has_unseen_setters = ddl.is_some_and(|ddl| ddl.setters || env.catalog.has_custom_setters());
            if (is_unknown || env.trust == Trust::Blind || has_unseen_setters) && !intent.text.is_empty() {
                holdings.defer(intent.text);
            }
        }
        if effects.is_empty() && !self.tenancy.guard.touched {
            return;
        }
        if effects.contains(Effects::DEALLOCATE) && !intent.names_statements() {
            // A function may deallocate pgpin's own statements. The question about `PREPARE` counts them.
            effects |= Effects::PREPARE;
        }
        holdings.suspect(effects);
        if expected.contains(Effects::LOCK) {
            holdings.expected |= Pins::LOCK;
            holdings.note_hold(intent.lock_key(), intent.text, env.now);
        }
        if expected.contains(Effects::LISTEN) && intent.claims().contains(Effects::LISTEN) {
            holdings.expected |= Pins::LISTEN;
        }
        self.note_settings(session, intent, env);
        self.note_residue(session, expected, env.catalog);
        if !env.rules.arming.is_empty() {
            let guard = &mut self.tenancy.guard;
            let disarms = effects.intersects(Effects::GUARDED | Effects::SET_COMPUTED);
            guard.touched |= disarms;
            // `ROLLBACK TO` can undo the arming and leave the client's own `SET`.
            guard.due |= disarms || (guard.touched && (!hints.lone || hints.first == Verb::OtherTransaction));
        }
        self.note_sequences(session, effects, expected, env.now);
    }

    /// Records which settings a statement may change.
    pub(super) fn note_settings(&mut self, session: &Session, intent: &Intent<'_>, env: &Env<'_>) {
        let (tenancy, limit) = (&mut self.tenancy, env.rules.settings_per_client);
        let is_dynamic = intent.effects.contains(Effects::SET_ANY);
        for name in intent.settings() {
            tenancy.holdings.name_setting(name, limit);
            tenancy.holdings.lost.retain(|lost| is_dynamic || !lost.eq_ignore_ascii_case(name));
        }
        if is_dynamic {
            // What the client passes in may be spliced into dynamic SQL. It may be mere data too, so it must not pin.
            let room = (limit / 2).saturating_sub(tenancy.holdings.names.len());
            let arguments = intent.bind.map(|bind| bind.arguments).unwrap_or_default();
            for name in [intent.text, arguments].into_iter().flat_map(mentioned_settings).take(room) {
                tenancy.holdings.name_setting(&name, limit);
            }
        }
        tenancy.tainted |= is_dynamic;
        for reset in intent.resets_inside() {
            let is_reset = |name: &[u8]| {
                reset == ALL_SETTINGS || reset.eq_ignore_ascii_case(name) || (reset == AUTHORIZATION && name == ROLE)
            };
            for (name, _) in session.startup.iter().chain(env.rules.base.iter()).filter(|(name, _)| is_reset(name)) {
                (tenancy.lost_startup, tenancy.just_lost_startup) = (true, true);
                tenancy.holdings.lost.retain(|lost| **lost != *name);
                tenancy.holdings.lost.push(name.into());
            }
        }
    }
}
