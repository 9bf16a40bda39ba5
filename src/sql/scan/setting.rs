//! `SET`, `RESET` and `set_config`.

use crate::sql::dialect::Dialect;
use crate::sql::hints::{ALL_SETTINGS, BoundSetting, CommandKind, Effects, NewValue, Operand, Traits};
use crate::sql::lexer::{Token, TokenKind, Tokens};
use crate::sql::scan::context::{Context, HOLE};
use crate::sql::scan::cursor::TEXT_TYPES;
use crate::sql::scan::findings::Findings;
use crate::sql::settings::{GUARDED, affects_parsing, is_among};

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

pub(super) const BOOLEAN_TYPES: [&str; 2] = ["bool", "boolean"];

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

impl Traits {
    /// Those of any change to this setting, whatever its scope. For a name that comes as a parameter, the Bind decides.
    pub fn of_setting(name: &[u8]) -> Self {
        match name {
            _ if is_among(name, &["synchronous_commit"]) => Self::SETS_SYNCHRONOUS_COMMIT,
            _ if is_among(name, &["search_path"]) => Self::SETS_SEARCH_PATH | Self::CHANGES_PATH,
            _ if is_among(name, &["role", "session_authorization"]) => Self::SETS_ROLE,
            _ if is_among(name, &["transaction_isolation", "default_transaction_isolation"]) => Self::SETS_ISOLATION,
            _ if is_among(name, &["plpgsql.variable_conflict"]) => Self::CHANGES_COMPILATION,
            _ if !name.is_ascii() && !name.contains(&b'.') => Self::OF_ANY_SETTING,
            _ => Self::empty(),
        }
    }
}

/// Where a call of `set_config` stands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::sql) enum Caller {
    Code,
    /// The client's own text.
    Client,
    /// The same, in its last statement, which does nothing but call it.
    ClientAlone,
}

pub(in crate::sql) fn set_config(found: &mut Findings<'_>, call: SetConfig, caller: Caller) {
    let is_own = caller != Caller::Code;
    found.raise(Effects::IMPURE);
    found.define(call.name.as_ref().map(Operand::as_deref));
    let value = call.value;
    let name = match call.name {
        Some(Operand::Value(name)) if name.ends_with(HOLE) && name.contains(&b'.') => None,
        None => {
            found.note(Traits::OF_ANY_SETTING);
            None
        }
        name => name,
    };
    // A reset for the session is repaired behind its statement, which is soon enough if that does nothing else.
    let is_repaired =
        |name| caller == Caller::ClientAlone && call.local != Some(Operand::Value(true)) && value.may_reset(name);
    match &name {
        _ if value != NewValue::Computed => {}
        Some(Operand::Value(name)) if is_repaired(name) || is_among(name, &TRANSACTIONAL) => {}
        Some(Operand::Value(name)) => found.may_nullify(&canonical(name)),
        _ => found.may_nullify(b""),
    }
    match (name, call.local.unwrap_or(Operand::Value(false))) {
        (Some(Operand::Value(name)), Operand::Value(true)) => {
            change(found, &name, Change::Local, is_own);
            if value == NewValue::Null {
                reset_surely(found, &name);
            } else if matches!(value, NewValue::Param(_)) {
                let (name, local) = (Operand::Value(canonical(&name)), Operand::Value(true));
                found.details().bound_settings.push(BoundSetting { name, value, local });
            }
        }
        (Some(Operand::Value(name)), Operand::Value(false)) => {
            change(found, &name, if value == NewValue::Null { Change::Reset } else { Change::Set }, is_own);
            if value == NewValue::Null {
                reset_surely(found, &name);
            } else if value.may_reset(&name) {
                reset_inside(found, &name);
            } else if matches!(value, NewValue::Param(_)) {
                let (name, local) = (Operand::Value(canonical(&name)), Operand::Value(false));
                found.details().bound_settings.push(BoundSetting { name, value, local });
            }
        }
        (Some(mut name), local) => {
            found.raise(Effects::SET_LOCAL);
            if let Operand::Value(name) = &mut name {
                found.note(Traits::of_setting(name));
                *name = canonical(name);
            }
            found.details().bound_settings.push(BoundSetting { name, value, local });
        }
        (None, Operand::Value(true)) if is_own => found.raise(Effects::SET_LOCAL | Effects::SET_BRIEFLY),
        (None, Operand::Value(true)) => found.raise(Effects::SET_BRIEFLY),
        (None, _) => found.raise(Effects::SET_COMPUTED | Effects::SET_ANY),
    }
}

/// Code changes a setting for the session.
pub(in crate::sql) fn set(found: &mut Findings<'_>, name: &[u8]) {
    change(found, name, Change::Set, false);
}

/// A function has a `SET` clause.
pub(in crate::sql) fn set_for_call(found: &mut Findings<'_>, name: &[u8], value: &[u8]) {
    found.raise(Effects::of_limit(name, value) | Effects::of_setting(name) & Effects::SIZES_BUFFERS);
    found.note(Traits::of_setting(name) - Traits::SETS_ROLE - Traits::SETS_SEARCH_PATH);
    found.define(Some(Operand::Value(name)));
}

/// Code resets a setting where no command shows it, and does not merely compute a value that may be NULL.
fn reset_surely(found: &mut Findings<'_>, name: &[u8]) {
    if !is_among(name, &TRANSACTIONAL) {
        found.note(Traits::RESETS_INSIDE);
    }
    reset_inside(found, name);
}

fn reset_inside(found: &mut Findings<'_>, name: &[u8]) {
    if !is_among(name, &TRANSACTIONAL) {
        found.name_reset(&canonical(if name.is_ascii() { name } else { ALL_SETTINGS }));
    }
}

fn change(found: &mut Findings<'_>, name: &[u8], change: Change, is_own: bool) {
    found.raise(Effects::of_setting(name));
    found.note(Traits::of_setting(name));
    found.define(Some(Operand::Value(name)));
    if change == Change::Local {
        found.raise(Effects::SET_BRIEFLY);
    }
    if is_among(name, &GUARDED) {
        found.raise(Effects::GUARDED);
        found.name_setting(&canonical(name));
    }
    match change {
        // It takes effect at once, for good, and cannot be read.
        Change::Set | Change::Local if name.eq_ignore_ascii_case(b"seed") => found.raise(Effects::OPAQUE),
        // Many functions set it, and Postgres analyses a statement again under another path anyway.
        Change::Local if !is_own && name.eq_ignore_ascii_case(b"search_path") => {}
        Change::Local if affects_parsing(name) => found.raise(Effects::SET_LOCAL),
        Change::Local => {}
        _ if is_among(name, &TRANSACTIONAL) => {}
        // A name outside ASCII has no one spelling to be read back by. A hole of dynamic SQL ends here too.
        Change::Set if !name.is_ascii() => found.raise(Effects::SET_COMPUTED | Effects::SET_ANY),
        Change::Set => named(found, name, Effects::SET),
        Change::Reset => named(found, name, Effects::RESET),
    }
}

fn named(found: &mut Findings<'_>, name: &[u8], effects: Effects) {
    found.raise(effects | Effects::IMPURE);
    let name = canonical(name);
    if name.is_ascii() {
        found.name_setting(&name);
    }
    if *name == *b"session_authorization" {
        found.name_setting(b"role");
    }
}

pub(super) fn set_statement(found: &mut Findings<'_>, context: Context, mut rest: Tokens<'_>) -> Option<CommandKind> {
    // LOCAL and SESSION are not reserved: `SET session.user_id = 7` has no scope.
    let (mut is_local, mut setting) = (false, assignment(&mut rest));
    if setting.is_none() && !rest.clone().eat_phrase("session characteristics") {
        is_local = rest.eat("local");
        _ = is_local || rest.eat("session");
        setting = assignment(&mut rest);
    }
    let Some((name, is_default)) = setting else {
        if rest.clone().take(64).take_while(|token| !token.is_punct(b';')).any(|token| token.is("isolation")) {
            found.note(Traits::SETS_ISOLATION);
        }
        if !is_local && rest.eat_phrase("session characteristics") {
            set_characteristics(found, rest);
        } else if context.has_holes && !rest.eat_any(&["transaction", "constraints"]) {
            found.define(None);
            found.note(Traits::OF_ANY_SETTING);
            found.raise(if is_local { Effects::SET_BRIEFLY } else { Effects::SET_COMPUTED | Effects::SET_ANY });
        }
        return None;
    };
    if rest.clone().eat("current") {
        found.observe(Some(Operand::Value(&name)));
    }
    let lasting = if is_default { Change::Reset } else { Change::Set };
    change(found, &name, if is_local { Change::Local } else { lasting }, context.is_clients());
    if context.is_outermost {
        found.surely_define(Operand::Value(&name));
    }
    if context.is_clients() {
        let is_list = is_among(&name, &["search_path"]);
        found.assign(&name, || written_value(rest.clone(), is_list).filter(|_| !is_default).map(Operand::Value));
    }
    if !is_default {
        note_limit(found, context, &name, rest);
        return None;
    }
    if !context.is_clients() {
        reset_surely(found, &name);
    }
    let kind = if is_local { CommandKind::ResetLocal } else { CommandKind::Reset };
    (!is_among(&name, &TRANSACTIONAL)).then(|| kind(canonical(&name)))
}

fn set_characteristics(found: &mut Findings<'_>, rest: Tokens<'_>) {
    for mode in rest.clone().take(64).take_while(|token| !token.is_punct(b';')) {
        let names = [("isolation", "isolation"), ("read", "read_only"), ("deferrable", "deferrable")];
        let is_level = mode.is("read") && !rest.after(&mode).eat_any(&["only", "write"]);
        for (_, name) in names.iter().filter(|(word, _)| mode.is(word) && !is_level) {
            set(found, format!("default_transaction_{name}").as_bytes());
        }
    }
}

/// `rest` starts at the setting's value.
fn note_limit(found: &mut Findings<'_>, context: Context, name: &[u8], mut rest: Tokens<'_>) {
    let value = rest.next().map_or(&[][..], |value| value.text);
    // A `statement_timeout` applies only to the client's later statements.
    let bounds_later = is_among(name, &["statement_timeout"]) && context.is_clients() && {
        let rest = rest.text[rest.at..].trim_ascii_end();
        let end = memchr::memchr(b';', rest).unwrap_or(rest.len());
        found.fuel.spend(end) && end + 1 < rest.len()
    };
    found.raise(Effects::of_limit(if bounds_later { b"lock_timeout" } else { name }, value));
}

pub(super) fn reset_statement(found: &mut Findings<'_>, context: Context, mut rest: Tokens<'_>) -> Option<CommandKind> {
    if rest.eat("all") {
        found.raise(Effects::RESET);
        found.note(Traits::SETS_SEARCH_PATH | Traits::CHANGES_PATH);
        if !context.is_clients() {
            found.raise(Effects::SET_ANY);
            reset_surely(found, ALL_SETTINGS);
        }
        return Some(CommandKind::ResetAll);
    }
    let name = lone_name(rest).filter(|name| !is_among(name, &TRANSACTIONAL))?;
    named(found, &name, Effects::RESET);
    found.note(Traits::of_setting(&name));
    found.define(Some(Operand::Value(&name)));
    if context.is_outermost {
        found.surely_define(Operand::Value(&name));
    }
    if !context.is_clients() {
        reset_surely(found, &name);
    }
    Some(CommandKind::Reset(canonical(&name)))
}

/// `rest` starts after the parenthesis. If the call `is_bindable`, its parameters are those of the client's Bind.
pub(super) fn set_config_call(
    found: &mut Findings<'_>,
    context: Context,
    mut rest: Tokens<'_>,
    is_bindable: bool,
    caller: Caller,
) {
    let Some(arguments) = found.fuel.arguments(&mut rest).filter(|arguments| arguments.count == 3) else {
        // Postgres will refuse it, unless a hole stands for several arguments.
        return if context.has_holes { found.arbitrary() } else { found.raise(Effects::IMPURE) };
    };
    let [name, value, local] = arguments.spans.map(|span| rest.within(span));
    let name = setting_name(name, is_bindable);
    let local = local.lone_value(&BOOLEAN_TYPES).and_then(|local| {
        local.param().filter(|_| is_bindable).or(is_true(&local.token, rest.dialect).then_some(Operand::Value(true)))
    });
    if let Some(Operand::Value(name)) = &name {
        note_limit(found, context, name, rest.within(value.at..rest.text.len()));
        if is_bindable {
            found.assign(name, || literal_or_param(value.clone(), true));
        }
    }
    let value = value.lone_value(&TEXT_TYPES).map_or(NewValue::Computed, |value| match value.param::<()>() {
        Some(Operand::Param(number)) if is_bindable => NewValue::Param(number),
        _ if value.token.is("null") => NewValue::Null,
        _ if matches!(value.token.kind, TokenKind::String(_)) => NewValue::Text,
        _ => NewValue::Computed,
    });
    set_config(found, SetConfig { name, value, local }, caller);
}

/// Notes the names that a statement surely sets, if it is nothing but a `SELECT` of calls of `set_config`. Returns
/// whether it is, and has them in its select list with only literals and parameters for arguments.
pub(super) fn set_config_list(found: &mut Findings<'_>, context: Context, mut rest: Tokens<'_>) -> Option<bool> {
    rest.eat_any(&["select", "perform"]).then_some(())?;
    let is_source = if rest.eat_symbol("*") { rest.eat("from").then_some(true)? } else { rest.eat("from") };
    let (mut names, mut is_constant) = (Vec::new(), !is_source);
    loop {
        rest.take_call().filter(|name| name.is("set_config"))?;
        let arguments = found.fuel.arguments(&mut rest).filter(|arguments| arguments.count == 3)?;
        names.extend(setting_name(rest.within(arguments.spans[0].clone()), context.is_clients()));
        is_constant &= arguments.spans.into_iter().zip([TEXT_TYPES, TEXT_TYPES, BOOLEAN_TYPES]).all(|(span, types)| {
            rest.within(span).lone_value(&types).is_some_and(|value| {
                matches!(value.token.kind, TokenKind::String(_) | TokenKind::Param)
                    || ["true", "false", "null"].iter().any(|word| value.token.is(word))
            })
        });
        rest.eat("as");
        rest.take_if(Token::is_name);
        if rest.is_done() {
            names.iter().for_each(|name| found.surely_define(name.as_deref()));
            return Some(is_constant);
        }
        rest.eat_symbol(",").then_some(())?;
    }
}

/// The name in the first argument of `set_config` or `current_setting`, or `None` if nothing is known of it.
pub(super) fn setting_name(mut argument: Tokens<'_>, is_bindable: bool) -> Option<Operand<Box<[u8]>>> {
    literal_or_param(argument.clone(), is_bindable).or_else(|| {
        let start = argument.next()?.string(argument.dialect).filter(|_| argument.eat_symbol("||"))?;
        partial_name(&start).map(Operand::Value)
    })
}

/// Of `'app.' || x` it is known that the name is a custom one. Such a name has a [`HOLE`] at its end.
pub(in crate::sql) fn partial_name(start: &[u8]) -> Option<Box<[u8]>> {
    start.contains(&b'.').then(|| [start, HOLE].concat().into())
}

fn literal_or_param(argument: Tokens<'_>, is_bindable: bool) -> Option<Operand<Box<[u8]>>> {
    let dialect = argument.dialect;
    let value = argument.lone_value(&TEXT_TYPES)?;
    let text = value.token.string(dialect).map(|text| Operand::Value(text.into()));
    text.or_else(|| value.param().filter(|_| is_bindable))
}

/// The value that `SET` makes of a word or a string, or of a list such as `a, "B", 'c'`, whose names get quotes.
fn written_value(mut rest: Tokens<'_>, is_list: bool) -> Option<Box<[u8]>> {
    let mut list = Vec::new();
    loop {
        let token = rest.next().filter(|token| !token.is("current"))?;
        let name = token.name(rest.dialect).or_else(|| token.string(rest.dialect)).filter(|it| !it.contains(&b'"'))?;
        list.push(if is_list { [b"\"", &*name, b"\""].concat() } else { name.into_owned() });
        if !rest.eat_symbol(",") {
            return rest.is_done().then(|| list.join(&b", "[..]).into());
        }
    }
}

pub(super) fn is_true(token: &Token<'_>, dialect: Dialect) -> bool {
    token.string(dialect).map_or(token.is("true"), |text| is_among(&text, &["t", "true", "on", "yes", "1"]))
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
pub(super) fn lone_name(mut rest: Tokens<'_>) -> Option<Vec<u8>> {
    match PHRASES.iter().find(|(phrase, _)| phrase.contains(' ') && rest.eat_phrase(phrase)) {
        Some((_, name)) => Some(name.as_bytes().to_vec()),
        None => dotted_name(&mut rest).filter(|_| rest.is_done()),
    }
}

pub(super) fn dotted_name(rest: &mut Tokens<'_>) -> Option<Vec<u8>> {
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
