//! A name before a parenthesis. Most calls are judged by the name's entry alone, and a few by their arguments.

use crate::sql::catalog::Entry;
use crate::sql::hints::Traits;
use crate::sql::key::{Key, Use};
use crate::sql::lexer::{Token, Tokens};
use crate::sql::scan::context::Context;
use crate::sql::scan::dynamic::{Dynamic, Fragments};
use crate::sql::scan::findings::Findings;
use crate::sql::scan::setting::Caller;
use crate::sql::scan::{lone, reading, reset, setting};
use crate::sql::vocabulary::{QUERIES, Special};

/// Where a call stands.
pub(super) struct Site<'a, 't> {
    pub name: &'a Token<'t>,
    pub key: Key,
    pub entry: Option<&'a Entry>,
    /// From the start of the statement to the end of the text.
    pub statement: Tokens<'t>,
    pub context: Context,
    /// It is not surely a list of columns or of a type's modifiers.
    pub may_be_call: bool,
    /// It is in the client's own text, and runs with the parameters of the client's Bind.
    pub is_own: bool,
}

/// Follows the calls of one text.
#[derive(Default)]
pub(super) struct Calls {
    fragments: Fragments,
    has_called_wrapper: bool,
    /// The first reset was by a call of `set_config` in this very text.
    has_reset: bool,
    /// Where a call of `current_setting` starts that cannot tell a missing setting from an empty one.
    blind_read: Option<usize>,
    /// Where the last statement with a call of `set_config` starts, and if it is nothing but such calls, whether all are
    /// constant.
    setter: Option<(usize, Option<bool>)>,
    /// That statement is not constant, and no other follows it.
    is_last_setter: bool,
}

impl Calls {
    pub fn call(&mut self, found: &mut Findings<'_>, site: &Site<'_, '_>) {
        if site.key == Key::ANY {
            if site.may_be_call {
                call_of_hole(found, site);
            }
            return;
        }
        found.touch_entry(site.key, site.entry, Use::Call);
        match site.entry {
            Some(&Entry { wraps: Some(action), .. }) => {
                if let Some(call) = site.own_call().filter(|_| !std::mem::replace(&mut self.has_called_wrapper, true)) {
                    lone::wrapper_call(found, action, call);
                }
            }
            Some(&Entry { special: Some(special), .. }) => self.special_call(found, site, special),
            Some(Entry { is_callable: true, .. }) => {}
            _ if site.may_be_call && found.names().is_loaded() && !defines_query(site.statement.after(site.name)) => {
                found.reach(found.names().unknown_call(), Use::Call);
            }
            _ => {}
        }
    }

    /// `rest` follows `NULLIF` or `COALESCE`.
    pub fn fallback(&mut self, found: &mut Findings<'_>, rest: Tokens<'_>) {
        self.blind_read = reading::blind_read(found, rest);
    }

    /// `rest` follows PL/pgSQL's `EXECUTE`.
    pub fn execute(&mut self, found: &mut Findings<'_>, context: Context, rest: Tokens<'_>) {
        Dynamic::new(found, &mut self.fragments, context, rest.text).execute(rest);
    }

    /// A string in a body, which may come to be run.
    pub fn see_string(&mut self, text: &[u8]) {
        self.fragments.see_string(text);
    }

    /// Whether the statement that starts there is a `SELECT` of calls of `set_config` with constant arguments.
    #[inline]
    pub fn only_sets(&self, start: usize) -> bool {
        self.setter == Some((start, Some(true)))
    }

    /// A statement of the client's has ended, after a setting was reset inside it or inside an earlier one.
    pub fn check_reset(&self, found: &mut Findings<'_>, context: Context, statement: Tokens<'_>) {
        let names = found.names();
        let resets = |name: &Token<'_>| {
            let reach = names.entry(context.key(name)).map(|entry| names.reach(entry.reaches[Use::Call as usize]));
            !self.has_reset && reach.is_some_and(|reach| reach.traits.contains(Traits::RESETS_INSIDE))
        };
        if !reset::only_resets(statement, resets) {
            found.note(Traits::RESETS_EARLY);
        }
    }

    /// The body has ended.
    pub fn conclude(&self, found: &mut Findings<'_>) {
        self.fragments.conclude(found);
    }

    fn special_call(&mut self, found: &mut Findings<'_>, site: &Site<'_, '_>, special: Special) {
        let rest = site.arguments();
        match special {
            Special::Lock { action, shared } => lone::lock_call(found, action, shared, site.own_call()),
            Special::Signal { terminate } => {
                found.raise(special.effects());
                site.own_call().into_iter().for_each(|call| lone::signal_call(found, terminate, call));
            }
            Special::SetConfig => self.set_config(found, site),
            Special::CurrentSetting => {
                reading::current_setting_call(found, rest, site.is_own, self.blind_read != Some(site.name.start));
            }
            Special::Nextval => reading::nextval_call(found, site.context, rest),
            Special::RunsSql(places) => {
                Dynamic::new(found, &mut self.fragments, site.context, rest.text).call(places, rest)
            }
        }
    }

    fn set_config(&mut self, found: &mut Findings<'_>, site: &Site<'_, '_>) {
        let (start, had_reset) = (site.statement.at, found.traits().contains(Traits::RESETS_INSIDE));
        if self.setter.is_none_or(|(last, _)| last != start) {
            let is_sure = site.context.is_outermost && site.entry.is_some_and(|entry| !entry.is_user_function);
            let list = is_sure.then(|| setting::set_config_list(found, site.context, site.statement.clone()));
            self.setter = Some((start, list.flatten()));
            let mut later = site.statement.clone().skip_while(|token| !token.is_punct(b';'));
            self.is_last_setter = list.flatten() == Some(false) && later.all(|token| token.is_punct(b';'));
        }
        let caller = match site.context.is_clients() {
            true if self.is_last_setter => Caller::ClientAlone,
            true => Caller::Client,
            false => Caller::Code,
        };
        setting::set_config_call(found, site.context, site.arguments(), site.is_own, caller);
        if !had_reset && found.traits().contains(Traits::RESETS_INSIDE) {
            self.has_reset = true;
            if !site.context.is_clients() && !self.only_sets(start) {
                found.note(Traits::RESETS_EARLY);
            }
        }
    }
}

impl<'a, 't> Site<'a, 't> {
    /// The tokens after the parenthesis.
    fn arguments(&self) -> Tokens<'t> {
        let mut rest = self.statement.after(self.name);
        rest.next();
        rest
    }

    fn own_call(&self) -> Option<lone::Call<'a, 't>> {
        self.entry.filter(|_| self.is_own).map(|entry| lone::Call { name: self.name, entry, rest: self.arguments() })
    }
}

/// `x.f`, which calls `f(x)` if `x` has no such field.
pub(super) fn field_call(found: &mut Findings<'_>, key: Key, entry: Option<&Entry>) {
    found.touch_entry(key, entry, Use::Field);
    match entry.and_then(|entry| entry.special) {
        Some(Special::Lock { action, shared }) => lone::lock_call(found, action, shared, None),
        Some(Special::SetConfig) | None => {}
        Some(special) => found.unseen_call(special),
    }
}

/// A call of a function whose name is filled in.
fn call_of_hole(found: &mut Findings<'_>, site: &Site<'_, '_>) {
    found.touch(Key::ANY, Use::Call);
    if found.fuel.arguments(&mut site.arguments()).is_some_and(|arguments| arguments.count == 3) {
        setting::set_config_call(found, site.context, site.arguments(), false, Caller::Code);
    }
}

/// Whether a list, where `rest` starts, is that of a common table expression.
fn defines_query(mut rest: Tokens<'_>) -> bool {
    rest.skip_list();
    let has_as = rest.eat("as");
    rest.eat("not");
    rest.eat("materialized");
    has_as && rest.eat_symbol("(") && (rest.eat_any(&QUERIES) || rest.eat_symbol("("))
}
