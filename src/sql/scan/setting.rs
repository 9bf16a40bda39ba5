//! `SET`, `RESET`, `SHOW` and `set_config`.

use crate::sql::hints::{ALL_SETTINGS, BoundSetting, CommandKind, Details, Effects, NewValue, Operand};
use crate::sql::lexer::{Token, TokenKind, Tokens};
use crate::sql::scan::Findings;
use crate::sql::scan::walk::{Kind, Walk};
use crate::sql::settings::{affects_parsing, is_among};

/// The settings that carry the lease.
const GUARDED: [&str; 2] = ["idle_session_timeout", "idle_in_transaction_session_timeout"];

/// The settings that end with the transaction however they are set.
const TRANSACTIONAL: [&str; 3] = ["transaction_deferrable", "transaction_isolation", "transaction_read_only"];

/// The settings that have a syntax of their own.
const PHRASES: [(&str, &str); 7] = [
    ("time zone", "timezone"),
    ("session authorization", "session_authorization"),
    ("transaction isolation level", "transaction_isolation"),
    ("xml option", "xmloption"),
    ("role", "role"),
    ("names", "client_encoding"),
    ("schema", "search_path"),
];

/// A text that names more settings than this counts as computing their names.
const MAX_NAMES: usize = 1024;

/// The arguments of `set_config`, each `None` if it is computed.
pub(in crate::sql) struct SetConfig {
    pub name: Option<Operand<Box<[u8]>>>,
    pub value: NewValue,
    pub local: Option<Operand<bool>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Change {
    Set,
    /// To the default.
    Reset,
    Local,
}

impl Effects {
    /// Those of giving a setting this value, with or without quotes. A value that is not a duration may be any.
    pub fn of_limit(name: &[u8], value: &[u8]) -> Self {
        let value = value.strip_prefix(b"'").unwrap_or(value);
        let is_off = value.starts_with(b"0") && !value.iter().any(|byte| matches!(byte, b'1'..=b'9'));
        if is_among(name, &["lock_timeout"]) && !is_off { Self::LIMITS_WAIT } else { Self::empty() }
    }

    /// Those of any change to this setting, whatever its scope.
    pub fn of_setting(name: &[u8]) -> Self {
        if affects_parsing(name) && !is_among(name, &["search_path", "client_encoding"]) {
            Self::SET_CONTEXT
        } else if is_among(name, &["temp_buffers"]) {
            Self::SIZES_BUFFERS
        } else {
            Self::empty()
        }
    }
}

impl Findings<'_> {
    /// `is_own` if the call is in the client's own text.
    pub(in crate::sql) fn set_config(&mut self, call: SetConfig, is_own: bool) {
        self.raise(Effects::IMPURE);
        let own = |effects| if is_own { effects } else { Effects::empty() };
        let value = call.value;
        match (call.name, call.local.unwrap_or(Operand::Value(false))) {
            (Some(Operand::Value(name)), Operand::Value(true)) => self.change(&name, Change::Local, is_own),
            (Some(Operand::Value(name)), Operand::Value(false)) => {
                self.change(&name, if value == NewValue::Null { Change::Reset } else { Change::Set }, is_own);
                if value.may_reset(&name) {
                    self.reset_inside(&name);
                } else if matches!(value, NewValue::Param(_)) {
                    let (name, local) = (Operand::Value(canonical(&name)), Operand::Value(false));
                    self.hints.details_mut().bound_settings.push(BoundSetting { name, value, local });
                }
            }
            (Some(name), local) => {
                self.raise(Effects::SET_LOCAL);
                let name = if let Operand::Value(name) = name { Operand::Value(canonical(&name)) } else { name };
                self.hints.details_mut().bound_settings.push(BoundSetting { name, value, local });
            }
            (None, Operand::Value(true)) => self.raise(own(Effects::SET_LOCAL) | Effects::SET_BRIEFLY),
            (None, _) => self.raise(Effects::SET_COMPUTED | Effects::SET_ANY),
        }
    }

    pub(in crate::sql) fn set(&mut self, name: &[u8]) {
        self.change(name, Change::Set, false);
    }

    pub(super) fn name_setting(&mut self, name: &[u8]) {
        self.list(|details| &mut details.settings, name);
    }

    pub(super) fn reset_inside(&mut self, name: &[u8]) {
        if !is_among(name, &TRANSACTIONAL) {
            self.raise(Effects::RESET);
            self.list(|details| &mut details.resets, &canonical(if name.is_ascii() { name } else { ALL_SETTINGS }));
        }
    }

    fn list(&mut self, list: fn(&mut Details) -> &mut Vec<Box<[u8]>>, name: &[u8]) {
        let names = list(self.hints.details_mut());
        if names.len() == MAX_NAMES {
            self.raise(Effects::SET_COMPUTED | Effects::SET_ANY);
        } else if !names.iter().any(|known| **known == *name) {
            names.push(name.into());
        }
    }

    fn change(&mut self, name: &[u8], change: Change, is_own: bool) {
        self.raise(Effects::of_setting(name));
        if change == Change::Local {
            self.raise(Effects::SET_BRIEFLY);
        }
        if is_among(name, &GUARDED) {
            self.raise(Effects::GUARDED);
            self.name_setting(&canonical(name));
        }
        match change {
            // It takes effect at once, for good, and cannot be read.
            Change::Set | Change::Local if name.eq_ignore_ascii_case(b"seed") => self.raise(Effects::OPAQUE),
            // Many functions set it, and Postgres analyses a statement again under another path anyway.
            Change::Local if !is_own && name.eq_ignore_ascii_case(b"search_path") => {}
            Change::Local if affects_parsing(name) => self.raise(Effects::SET_LOCAL),
            Change::Local => {}
            _ if is_among(name, &TRANSACTIONAL) => {}
            // A name outside ASCII has no one spelling to be read back by. A hole of dynamic SQL ends here too.
            Change::Set if !name.is_ascii() => self.raise(Effects::SET_COMPUTED | Effects::SET_ANY),
            Change::Set => self.named(name, Effects::SET),
            Change::Reset => self.named(name, Effects::RESET),
        }
    }

    fn named(&mut self, name: &[u8], effects: Effects) {
        self.raise(effects | Effects::IMPURE);
        let name = canonical(name);
        if name.is_ascii() {
            self.name_setting(&name);
        }
        if *name == *b"session_authorization" {
            self.name_setting(b"role");
        }
    }
}

impl<'t> Walk<'_, '_, 't> {
    pub(super) fn set_statement(&mut self, mut rest: Tokens<'t>) {
        self.statement.kind = Kind::Inert;
        let is_own = self.context.nesting == 0;
        // LOCAL and SESSION are not reserved: `SET session.user_id = 7` has no scope.
        let (mut is_local, mut setting) = (false, assignment(&mut rest));
        if setting.is_none() && !rest.clone().eat_phrase("session characteristics") {
            is_local = rest.eat("local");
            _ = is_local || rest.eat("session");
            setting = assignment(&mut rest);
        }
        if let Some((name, is_default)) = setting {
            let change = [Change::Set, Change::Reset][usize::from(is_default)];
            self.found.change(&name, if is_local { Change::Local } else { change }, is_own);
            if !is_default {
                self.note_limit(&name, rest.clone());
            }
            if is_default && !is_among(&name, &TRANSACTIONAL) {
                let kind = if is_local { CommandKind::ResetLocal } else { CommandKind::Reset };
                self.statement.command = Some(kind(canonical(&name)));
                if !is_own && !is_local {
                    self.found.reset_inside(&name);
                }
            }
        } else if is_local {
        } else if rest.eat_phrase("session characteristics") {
            for mode in rest.take(64).take_while(|token| !token.is_punct(b';')) {
                let names = [("isolation", "isolation"), ("read", "read_only"), ("deferrable", "deferrable")];
                let is_level = mode.is("read") && !self.tokens.after(&mode).eat_any(&["only", "write"]);
                for (_, name) in names.iter().filter(|(word, _)| mode.is(word) && !is_level) {
                    self.found.set(format!("default_transaction_{name}").as_bytes());
                }
            }
        } else if self.context.has_holes && !rest.eat_any(&["transaction", "constraints"]) {
            self.found.raise(Effects::SET_COMPUTED | Effects::SET_ANY);
        }
    }

    /// `rest` starts at the setting's value.
    fn note_limit(&mut self, name: &[u8], mut rest: Tokens<'t>) {
        let value = rest.next().map_or(&[][..], |value| value.text);
        // A `statement_timeout` applies only to the client's later statements.
        let bounds_later = is_among(name, &["statement_timeout"]) && self.context.nesting == 0 && {
            let rest = rest.text[rest.at..].trim_ascii_end();
            let end = memchr::memchr(b';', rest).unwrap_or(rest.len());
            self.found.spend(end) && end + 1 < rest.len()
        };
        self.found.raise(Effects::of_limit(if bounds_later { b"lock_timeout" } else { name }, value));
    }

    pub(super) fn reset_statement(&mut self, mut rest: Tokens<'t>) {
        self.statement.kind = Kind::Inert;
        let is_inside = self.context.nesting > 0;
        if rest.eat("all") {
            self.found.raise(Effects::RESET);
            self.statement.command = Some(CommandKind::ResetAll);
            if is_inside {
                self.found.raise(Effects::SET_ANY);
                self.found.reset_inside(ALL_SETTINGS);
            }
        } else if let Some(name) = lone_name(rest).filter(|name| !is_among(name, &TRANSACTIONAL)) {
            self.found.named(&name, Effects::RESET);
            self.statement.command = Some(CommandKind::Reset(canonical(&name)));
            if is_inside {
                self.found.reset_inside(&name);
            }
        }
    }

    pub(super) fn show_statement(&mut self, rest: Tokens<'t>) {
        self.statement.kind = Kind::Inert;
        let name = lone_name(rest).filter(|name| is_among(name, &GUARDED));
        self.statement.command = name.map(|name| CommandKind::Show(canonical(&name)));
    }

    pub(super) fn current_setting_call(&mut self, token: &Token<'t>, mut rest: Tokens<'t>) {
        let name = rest.next().and_then(|name| name.string(rest.dialect));
        let Some(name) = name.filter(|name| is_among(name, &GUARDED)) else { return };
        let mut start = self.tokens.within(self.statement.start..rest.at);
        if rest.eat_symbol(")") && rest.is_done() && start.eat("select") && start.take_call() == Some(*token) {
            self.statement.command = Some(CommandKind::ShowCall(canonical(&name)));
        }
    }

    pub(super) fn set_config_call(&mut self, mut rest: Tokens<'t>) {
        let Some(arguments) = self.found.arguments(&mut rest).filter(|arguments| arguments.count == 3) else {
            // Postgres will refuse it, unless a hole stands for several arguments.
            return self.found.raise(if self.context.has_holes { Effects::ARBITRARY } else { Effects::IMPURE });
        };
        let [name, value, local] = arguments.spans.map(|span| rest.within(span));
        let is_bindable = self.context.nesting == 0 && self.statement.kind != Kind::Prepare;
        let name = name.lone_value(&["text", "varchar"]).and_then(|name| match name.token.string(rest.dialect) {
            Some(name) => Some(Operand::Value(Box::<[u8]>::from(name))),
            None => name.param().filter(|_| is_bindable),
        });
        let local = local.lone_value(&["bool", "boolean"]).and_then(|local| {
            let text = local.token.string(rest.dialect);
            let is_true = text.map_or(local.token.is("true"), |text| is_among(&text, &["t", "true", "on", "yes", "1"]));
            local.param().filter(|_| is_bindable).or(is_true.then_some(Operand::Value(true)))
        });
        if let Some(Operand::Value(name)) = &name {
            self.note_limit(name, self.tokens.within(value.at..self.tokens.text.len()));
        }
        let value =
            value.lone_value(&["text", "varchar"]).map_or(NewValue::Computed, |value| match value.param::<()>() {
                Some(Operand::Param(number)) if is_bindable => NewValue::Param(number),
                _ if value.token.is("null") => NewValue::Null,
                _ if matches!(value.token.kind, TokenKind::String(_)) => NewValue::Text,
                _ => NewValue::Computed,
            });
        self.found.set_config(SetConfig { name, value, local }, self.context.nesting == 0);
    }
}

/// What follows `SET` and its scope: the setting's name, and whether it gets its default.
fn assignment(rest: &mut Tokens<'_>) -> Option<(Vec<u8>, bool)> {
    let mut generic = rest.clone();
    if let Some(name) = dotted_name(&mut generic)
        && (generic.eat_any(&["to", "from"]) || generic.eat_symbol("="))
    {
        *rest = generic;
        return Some((name, rest.eat("default")));
    }
    let (_, name) = PHRASES.iter().find(|(phrase, _)| rest.eat_phrase(phrase))?;
    let is_default = rest.is_done() || rest.eat("default") || (*name == "timezone" && rest.eat("local"));
    Some((name.as_bytes().to_vec(), is_default))
}

/// The name after `RESET` or `SHOW`.
fn lone_name(mut rest: Tokens<'_>) -> Option<Vec<u8>> {
    match PHRASES.iter().find(|(phrase, _)| phrase.contains(' ') && rest.eat_phrase(phrase)) {
        Some((_, name)) => Some(name.as_bytes().to_vec()),
        None => dotted_name(&mut rest).filter(|_| rest.is_done()),
    }
}

fn dotted_name(rest: &mut Tokens<'_>) -> Option<Vec<u8>> {
    let mut name = rest.take_name()?.into_vec();
    while rest.eat_symbol(".") {
        name.push(b'.');
        name.extend(rest.take_name()?);
    }
    Some(name)
}

/// In lower case, and under today's name if Postgres still accepts an older one.
fn canonical(name: &[u8]) -> Box<[u8]> {
    match &*name.to_ascii_lowercase() {
        b"sort_mem" => b"work_mem"[..].into(),
        b"vacuum_mem" => b"maintenance_work_mem"[..].into(),
        name => name.into(),
    }
}
