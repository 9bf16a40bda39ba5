//! A statement that is about to run, together with the arguments that decide what it does.

use std::sync::Arc;

use super::message::STREAM_FROM;
use super::rules::{IdleKind, Rules};
use super::settings::Settings;
use crate::sql::settings::is_among;
use crate::sql::{
    BoundSetting, Command, CommandKind, CustomNames, Effects, Hints, LockCall, Memory, NewValue, Operand, Traits, Verb,
};
use crate::wire::frontend::{Argument, Bind};

pub(super) const CHANGES_SETTINGS: Effects =
    Effects::SET.union(Effects::SET_LOCAL).union(Effects::SET_ANY).union(Effects::SET_COMPUTED).union(Effects::RESET);

pub(super) struct Intent<'a> {
    pub hints: &'a Hints,
    pub text: &'a [u8],
    pub bind: Option<Bind<'a>>,
    /// The hints' effects, and those that the arguments decide.
    pub effects: Effects,
    pub traits: Traits,
}

impl<'a> Intent<'a> {
    #[inline]
    pub fn new(hints: &'a Hints, text: &'a [u8], bind: Option<Bind<'a>>) -> Self {
        // The parameters in a `PREPARE` are not the Bind's.
        let bind =
            bind.filter(|_| !hints.effects.contains(Effects::PREPARE) || hints.effects.contains(Effects::SET_ANY));
        let mut intent = Self { hints, text, bind, effects: hints.effects, traits: hints.traits };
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
                let value =
                    if let NewValue::Param(number) = setting.value { intent.text_argument(number) } else { None };
                intent.traits |= Traits::of_setting(name);
                intent.effects |= Effects::of_setting(name) | Effects::of_limit(name, value.unwrap_or_default());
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
        self.commands().iter().any(|command| names(&command.kind)) || self.has(Traits::READS_STATEMENTS)
    }

    /// Whether it runs SQL's `PREPARE`. Dynamic SQL is merely suspected of that.
    pub fn prepares(&self) -> bool {
        self.effects & (Effects::PREPARE | Effects::SET_ANY) == Effects::PREPARE
            || self.commands().iter().any(|command| matches!(command.kind, CommandKind::Prepare(_)))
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

    /// The setting that a call of `set_config` may reset.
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
        name.filter(|name| if is_local { value == NewValue::Null } else { value.may_reset(name) })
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

    pub fn has(&self, traits: Traits) -> bool {
        self.traits.intersects(traits)
    }

    /// Whether it is one statement that only begins or ends a transaction or a savepoint, or none at all.
    pub fn only_controls(&self) -> bool {
        self.hints.lone && self.hints.first != Verb::Other
    }

    /// Whether it does nothing but make settings and begin a transaction, so that running it again does the same.
    pub fn is_repeatable(&self) -> bool {
        let only_begins = self.hints.lone && (self.hints.first == Verb::Begin || self.hints.begin.is_some());
        // A long Bind may not be whole.
        let len = self.text.len() + self.bind.map_or(0, |bind| bind.arguments.len());
        (only_begins || self.has(Traits::ONLY_SETS)) && len < STREAM_FROM / 2
    }

    /// The value that it gives a setting by a call of `set_config` whose name is a parameter, if there is just one.
    pub fn bound_value(&self, name: &[u8]) -> Option<&'a [u8]> {
        let settings = self.hints.details.iter().flat_map(|details| &details.bound_settings);
        let settings = settings.filter(|it| !matches!((&it.name, it.local), (Operand::Value(_), Operand::Value(true))));
        let mut calls =
            settings.filter(|it| self.string(&it.name).is_none_or(|bound| bound.eq_ignore_ascii_case(name)));
        match (calls.next()?.value, calls.next()) {
            (NewValue::Param(number), None) => self.text_argument(number),
            _ => None,
        }
    }

    /// Its effects, with those of the traits that tie a session to its backend for good.
    pub fn lasting_effects(&self) -> Effects {
        self.effects | if self.has(Traits::TIES_TO_BACKEND) { Effects::OPAQUE } else { Effects::empty() }
    }

    /// Whether the client may be unable to leave its backend after it.
    pub fn may_stay(&self) -> bool {
        let holds =
            Effects::LOCK | Effects::LISTEN | Effects::TEMP | Effects::CURSOR | Effects::PREPARE | Effects::OPAQUE;
        self.lasting_effects().intersects(holds | Effects::OPENS)
    }

    /// Whether a crash of the server could lose what it writes, though the client has heard of the commit.
    pub fn may_be_volatile(&self, settings: &Settings, rules: &Rules) -> bool {
        let unseen = Traits::IN_DOUBT | Traits::UNKNOWN_RELATION;
        let is_synchronous = |value| is_among(value, &["on", "local", "remote_write", "remote_apply"]);
        self.has(Traits::WRITES_UNLOGGED | Traits::SETS_SYNCHRONOUS_COMMIT | unseen)
            || self.effects.intersects(Effects::DDL | Effects::UNKNOWN)
            || settings.value(b"synchronous_commit", &rules.base).map_or(rules.async_commit, |it| !is_synchronous(it))
    }

    /// Its shape, if it may make custom settings under known names. Dynamic SQL is merely suspected of every name.
    #[inline]
    pub fn setter(&self) -> Option<u32> {
        let defines = self.hints.memory.as_ref().is_some_and(|memory| !memory.defines.is_empty());
        (defines && !self.effects.contains(Effects::SET_ANY) && !self.has(Traits::IN_DOUBT))
            .then_some(self.hints.shape as u32)
    }

    pub fn lock_call(&self) -> Option<&'a LockCall> {
        self.hints.details.as_ref()?.lock.as_ref()
    }

    /// The value of an integer that is a literal or a parameter.
    pub fn integer<T: TryFrom<i64>>(&self, operand: Operand<T>) -> Option<T> {
        let value = match operand {
            Operand::Value(value) => return Some(value),
            Operand::Param(number) => match self.argument(number)? {
                Argument::Null => return None,
                Argument::Text(text) => std::str::from_utf8(text).ok()?.trim().parse().ok()?,
                Argument::Binary(bytes) => match *bytes {
                    [a, b] => i16::from_be_bytes([a, b]).into(),
                    [a, b, c, d] => i32::from_be_bytes([a, b, c, d]).into(),
                    _ => i64::from_be_bytes(bytes.try_into().ok()?),
                },
            },
        };
        T::try_from(value).ok()
    }

    /// The value of a string that is a literal or a parameter.
    pub fn string(&self, operand: &'a Operand<Box<[u8]>>) -> Option<&'a [u8]> {
        match operand {
            Operand::Value(value) => Some(value),
            Operand::Param(number) => self.text_argument(*number),
        }
    }

    fn text_argument(&self, number: u16) -> Option<&'a [u8]> {
        match self.argument(number)? {
            Argument::Text(value) | Argument::Binary(value) => Some(value),
            Argument::Null => None,
        }
    }

    /// What it may leave in a backend and observe there, with the names that its arguments supply filled in.
    #[inline]
    pub fn memory(&self) -> Option<Arc<Memory>> {
        let mut memory = Arc::clone(self.hints.memory.as_ref()?);
        if !memory.observes.params.is_empty() || !memory.defines.params.is_empty() {
            let Memory { observes, defines, surely_defines, .. } = Arc::make_mut(&mut memory);
            [observes, defines, &mut *surely_defines].into_iter().for_each(|names| self.fill_in(names));
            surely_defines.any = false;
        }
        Some(memory)
    }

    fn fill_in(&self, names: &mut CustomNames) {
        for number in std::mem::take(&mut names.params) {
            match self.argument(number) {
                Some(Argument::Text(name) | Argument::Binary(name)) => names.insert(name),
                Some(Argument::Null) => {}
                None => names.any = true,
            }
        }
    }
}
