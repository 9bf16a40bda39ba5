//! `SHOW`, `current_setting` and `nextval`: the statements and calls that name what they read in a string or a word.

use crate::sql::catalog::Clues;
use crate::sql::hints::{Effects, Operand, Traits};
use crate::sql::key::{Key, Use};
use crate::sql::lexer::{Tokens, tokens};
use crate::sql::scan::context::Context;
use crate::sql::scan::cursor::TEXT_TYPES;
use crate::sql::scan::findings::Findings;
use crate::sql::scan::setting::{BOOLEAN_TYPES, is_true, lone_name, setting_name};
use crate::sql::settings::{GUARDED, KEEPALIVES, is_among};

/// Code reads a setting. `name` is `None` if it is computed. Unless it `can_tell`, it makes no difference between a
/// setting that does not exist and an empty one.
pub(in crate::sql) fn read_setting(found: &mut Findings<'_>, name: Option<Operand<&[u8]>>, can_tell: bool) {
    match name {
        Some(Operand::Value(name)) if name.contains(&b'.') => {}
        Some(Operand::Value(name)) if name.is_ascii() => {
            let is_timer = is_among(name, &GUARDED) || is_among(name, &KEEPALIVES) || is_among(name, &["all"]);
            found.note(Traits::READS_SERVER | if is_timer { Traits::READS_TIMERS } else { Traits::empty() });
        }
        _ if found.is_stored() => {
            found.note(Traits::READS_SERVER);
            found.clue(Clues::COMPUTES_NAME);
        }
        _ => found.note(Traits::READS_SERVER | Traits::READS_TIMERS),
    }
    if !matches!(name, Some(Operand::Value(name)) if name.starts_with(b"server_")) {
        found.clue(Clues::READS_SESSION);
    }
    found.note_read(name);
    if can_tell {
        found.observe(name);
    }
}

pub(super) fn show_statement(found: &mut Findings<'_>, rest: Tokens<'_>) {
    if let Some(name) = lone_name(rest) {
        found.note(Traits::SHOWS);
        read_setting(found, Some(Operand::Value(&name)), true);
    }
}

/// `rest` starts after the parenthesis of the call.
pub(super) fn current_setting_call(found: &mut Findings<'_>, mut rest: Tokens<'_>, is_bindable: bool, can_tell: bool) {
    let Some(arguments) = found.fuel.arguments(&mut rest) else { return };
    let name = setting_name(rest.within(arguments.spans[0].clone()), is_bindable);
    read_setting(found, name.as_ref().map(Operand::as_deref), can_tell);
}

/// Where the call starts, if `rest`, which follows `NULLIF` or `COALESCE`, is `(current_setting(name, true), '')`.
pub(super) fn blind_read(found: &mut Findings<'_>, mut rest: Tokens<'_>) -> Option<usize> {
    rest.eat_symbol("(").then_some(())?;
    let call = rest.take_call().filter(|name| name.is("current_setting"))?;
    let arguments = found.fuel.arguments(&mut rest).filter(|arguments| arguments.count == 2)?;
    let missing_ok = rest.within(arguments.spans[1].clone()).lone_value(&BOOLEAN_TYPES)?;
    (!rest.eat_symbol("::") || rest.eat_any(&TEXT_TYPES)).then_some(())?;
    rest.eat_symbol(",").then_some(())?;
    let others = found.fuel.arguments(&mut rest).filter(|others| others.count == 1)?;
    let other = rest.within(others.inner).lone_value(&TEXT_TYPES)?.token.string(rest.dialect)?;
    (is_true(&missing_ok.token, rest.dialect) && other.is_empty()).then_some(call.start)
}

/// `rest` starts after the parenthesis of the call.
pub(super) fn nextval_call(found: &mut Findings<'_>, context: Context, mut rest: Tokens<'_>) {
    found.raise(Effects::NEXTVAL | Effects::IMPURE);
    let arguments = found.fuel.arguments(&mut rest);
    let value = arguments.and_then(|arguments| rest.within(arguments.inner).lone_value(&["regclass", "text"]));
    let text = value.and_then(|value| value.token.string(rest.dialect)).unwrap_or_default();
    let mut name = tokens(&text, rest.dialect);
    let key = name.take_qualified().filter(|_| name.is_done()).map_or(Key::ANY, |name| context.key(&name));
    found.touch(key.sequence(), Use::Read);
}
