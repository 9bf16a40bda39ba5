//! Which objects a `CREATE` or an `ALTER` touches, so that the snapshot stays trusted for all the others.

use crate::sql::catalog::Clues;
use crate::sql::hints::{Operand, Target, Traits};
use crate::sql::key::{Key, Use};
use crate::sql::lexer::{Token, TokenKind, Tokens, is_letter};
use crate::sql::memory::CustomNames;
use crate::sql::mentions::mentioned_settings;
use crate::sql::scan::context::Context;
use crate::sql::scan::findings::Findings;
use crate::sql::scan::setting::dotted_name;
use crate::sql::settings::{GUARDED, is_among};

const MODIFIERS: [&str; 7] = ["constraint", "foreign", "global", "local", "materialized", "recursive", "unique"];

const ROUTINES: [&str; 3] = ["function", "procedure", "routine"];

const TYPES: [&str; 2] = ["domain", "type"];

/// With the routines, the kinds of object that a statement reaches by their own name.
const NAMED: [&str; 6] = ["aggregate", "domain", "sequence", "table", "type", "view"];

/// The kinds of object that lead to no code.
const INERT: [&str; 13] = [
    "collation",
    "database",
    "default",
    "group",
    "large",
    "publication",
    "role",
    "schema",
    "server",
    "subscription",
    "system",
    "tablespace",
    "user",
];

/// `rest` starts after the first word of the statement.
pub(super) fn note_targets(found: &mut Findings<'_>, context: Context, is_create: bool, mut rest: Tokens<'_>) {
    rest.eat_phrase("or replace");
    let is_table = rest.clone().eat("table");
    while rest.eat_any(&MODIFIERS) {}
    note_unlogged(found, &mut rest);
    if rest.eat_any(&["temp", "temporary"]) {
        rest.eat("recursive");
        let mut name = rest.clone();
        name.next();
        note_temporary_relation(found, context, name);
    }
    let Some(kind) = rest.next() else { return };
    let is = |words: &[&str]| words.iter().any(|word| kind.is(word));
    let mut rest = whole_statement(found, rest, is(&ROUTINES));
    let mut ddl = Ddl { found, context };
    ddl.note_temporary(rest.clone());
    if !is_create {
        note_cascade(ddl.found, is(&TYPES), Key::ANY.moved(), rest.clone());
    }
    if !is_create && is(&["database", "role", "user"]) {
        ddl.found.note(Traits::ALTERS_DEFAULTS);
    }
    if is(&ROUTINES) || is(&["database", "role", "system", "user"]) {
        ddl.note_clauses(rest.clone());
    }
    if !is_create && is(&["schema"]) && rest.clone().any(|token| token.is("rename")) {
        ddl.found.touch(Key::ANY.moved(), Use::Read);
    }
    let has_elements = is(&["schema"]) && rest.clone().any(|token| token.is("create"));
    if (is(&INERT) && !has_elements) || (!is_create && is(&["index", "rule", "statistics", "trigger"])) {
        return;
    }
    let whole = rest.clone();
    if is(&NAMED) || is(&ROUTINES) {
        let may_exist = rest.eat_phrase("if not exists");
        rest.eat_phrase("if exists");
        let is_temporary = is_create && rest.peek().is_some_and(|schema| ddl.is_temporary(&schema));
        if is_temporary && is(&["table", "view"]) {
            note_temporary_relation(ddl.found, context, rest.clone());
        }
        let name = take_object(&mut rest);
        if let Some(key) = name.filter(|_| is(&TYPES)).map(|name| context.key(&name)) {
            ddl.found.touch(if is_temporary { key.declared() } else { key.moved() }, Use::Read);
        }
        if is_create && is_table && is_plain_partition(rest.clone()) {
            // It has only its parent's code, so nothing changes for a statement that names the parent.
            let is_unnamed = name.is_some_and(|name| context.key(&name) == Key::ANY);
            ddl.target(name, is_unnamed);
            return ddl.note_code(whole, false);
        }
        if let Some(key) = name.filter(|_| is(&["table", "view"])).map(|name| context.key(&name)) {
            let exists = may_exist && ddl.found.names().entry(key).is_some_and(|entry| entry.is_relation);
            if if is_create { !exists && key != Key::ANY } else { retypes(rest.clone()) } {
                ddl.found.reshape(key);
            }
        }
        let entry = name.filter(|_| is_create).and_then(|name| ddl.found.names().entry(context.key(&name)));
        if entry.is_some_and(|entry| if is(&ROUTINES) { entry.is_callable } else { entry.is_relation }) {
            ddl.found.note(Traits::HIDES_NAMESAKE);
        }
        ddl.target(name, false);
        ddl.note_related(rest);
    } else if is(&["index", "policy", "rule", "statistics", "trigger"]) {
        let word = [("rule", "to"), ("statistics", "from")].iter().find(|(it, _)| kind.is(it)).map_or("on", |it| it.1);
        let mut depth = 0;
        rest.find(|token| {
            depth += i32::from(token.is_punct(b'(')) - i32::from(token.is_punct(b')'));
            depth == 0 && token.is(word)
        });
        ddl.target(take_object(&mut rest), is(&["trigger"]));
    } else {
        ddl.found.target(Target::EVERYTHING);
    }
    if is(&["extension"]) {
        ddl.found.note(Traits::DEFINES_SETTER | Traits::CREATES_VARIABLES);
    }
    ddl.note_code(whole, is(&ROUTINES));
    if context.has_holes && is(&ROUTINES) {
        ddl.found.note(Traits::CREATES_VARIABLES);
    }
    if context.has_holes || ddl.found.is_stored() {
        ddl.note_unseen_setters();
    }
}

/// `rest` starts after the word `DROP`. No statement can do more afterwards, but a name may find another type.
pub(super) fn note_drop(found: &mut Findings<'_>, context: Context, mut rest: Tokens<'_>) {
    rest.eat_any(&MODIFIERS);
    let is_type = rest.eat_any(&TYPES);
    let names_types = is_type || rest.eat_any(&["table", "view"]);
    if !names_types && rest.eat_any(&["extension", "owned", "schema"]) {
        return found.touch(Key::ANY.moved(), Use::Read);
    }
    let whole = whole_statement(found, rest, false);
    note_cascade(
        found,
        is_type,
        if names_types && !is_type { Key::DEPENDENTS } else { Key::ANY.moved() },
        whole.clone(),
    );
    for token in whole.filter(|token| names_types && token.is_name()) {
        let key = context.key(&token);
        // Tables with computed names are mostly partitions.
        if is_type || key != Key::ANY {
            found.touch(key.moved(), Use::Read);
        }
    }
}

/// `takes` stands for the types that a `CASCADE` in the statement may take with it.
fn note_cascade(found: &mut Findings<'_>, is_type: bool, takes: Key, mut rest: Tokens<'_>) {
    while let Some(token) = rest.next() {
        if token.is("delete") || token.is("update") {
            // That of a foreign key.
            rest.eat("cascade");
        } else if token.is("cascade") && found.is_stored() && !is_type {
            // A trigger that rotates partitions has it in a branch that seldom runs, and must not outdate backends.
            found.note(Traits::CASCADES);
        } else if token.is("cascade") {
            found.touch(takes, Use::Read);
        }
    }
}

/// `SELECT ... INTO`, where `rest` starts at the new table's name.
pub(super) fn note_new_table(found: &mut Findings<'_>, context: Context, mut rest: Tokens<'_>) {
    note_unlogged(found, &mut rest);
    rest.eat("table");
    let start = rest.at;
    let name = rest.take_qualified();
    let mut ddl = Ddl { found, context };
    ddl.note_temporary(rest.within(start..rest.at));
    ddl.target(name, false);
}

/// `rest` starts at the name of a relation that is created as temporary.
pub(super) fn note_temporary_relation(found: &mut Findings<'_>, context: Context, mut rest: Tokens<'_>) {
    found.note(Traits::NAMES_TEMP);
    rest.eat_phrase("if not exists");
    rest.take_qualified().into_iter().for_each(|name| found.create_temporary(context.key(&name)));
}

fn note_unlogged(found: &mut Findings<'_>, rest: &mut Tokens<'_>) {
    if rest.eat("unlogged") {
        found.note(Traits::WRITES_UNLOGGED);
    }
}

struct Ddl<'a, 'c> {
    found: &'a mut Findings<'c>,
    context: Context,
}

impl Ddl<'_, '_> {
    fn target(&mut self, name: Option<Token<'_>>, only_writes: bool) {
        // A name outside ASCII has another key in a session with another encoding.
        let is_plain = |name: &Token<'_>| name.name(self.context.dialect).is_some_and(|name| name.is_ascii());
        let name = name.filter(is_plain).map_or(Key::ANY, |name| self.context.key(&name));
        self.found.target(Target { name, only_writes });
    }

    fn note_temporary(&mut self, mut rest: Tokens<'_>) {
        if rest.any(|token| self.is_temporary(&token)) {
            self.found.note(Traits::NAMES_TEMP);
        }
    }

    fn is_temporary(&self, schema: &Token<'_>) -> bool {
        schema.name(self.context.dialect).is_some_and(|name| name.starts_with(b"pg_temp"))
    }

    /// Postgres brings a custom setting into being when it checks a `SET` clause for it.
    fn note_clauses(&mut self, mut rest: Tokens<'_>) {
        while rest.any(|token| token.is("set") || token.is("reset")) {
            if let Some(name) = dotted_name(&mut rest) {
                self.found.define(Some(Operand::Value(&name)));
            }
        }
    }

    /// The other objects that gain a way to the first one, or take its place.
    fn note_related(&mut self, mut rest: Tokens<'_>) {
        loop {
            if rest.eat("references") {
                self.target(rest.take_qualified(), true);
            } else if rest.eat("inherit") {
                // No name follows the `NO INHERIT` of a constraint.
                rest.take_qualified().into_iter().for_each(|name| self.target(Some(name), false));
            } else if ["partition of", "attach partition", "rename to"].iter().any(|it| rest.eat_phrase(it)) {
                self.target(rest.take_qualified(), false);
            } else if rest.eat("inherits") {
                while rest.eat_symbol("(") || rest.eat_symbol(",") {
                    self.target(rest.take_qualified(), false);
                }
            } else if rest.next().is_none() {
                return;
            }
        }
    }

    /// Notes what the code that the statement names does with custom settings, and the same of a routine's body.
    fn note_code(&mut self, mut rest: Tokens<'_>, is_routine: bool) {
        while let Some(token) = rest.next() {
            match token.kind {
                TokenKind::String(_) if is_routine => self.note_body(&token.string(rest.dialect).unwrap_or_default()),
                TokenKind::Operator => self.found.define_with(Key::of(token.text)),
                _ if is_routine && token.is("language") => {
                    let name = rest.peek().and_then(|it| it.name(rest.dialect).or_else(|| it.string(rest.dialect)));
                    if !name.is_some_and(|name| is_among(&name, &["sql", "plpgsql"])) {
                        self.found.note(Traits::DEFINES_SETTER | Traits::DEFINES_OPAQUE);
                    }
                }
                _ if is_routine && token.is("current_setting") => self.note_body(token.text),
                _ if token.is("unlogged") => self.found.note(Traits::WRITES_UNLOGGED),
                _ if token.is_name() => self.note_name(self.context.key(&token), is_routine),
                _ => {}
            }
        }
    }

    fn note_name(&mut self, key: Key, is_routine: bool) {
        if key != Key::ANY {
            self.found.define_with(key);
        }
        if self.found.is_stored() {
            // What the name leads to is not known yet.
            self.found.note(if is_routine { Traits::DEFINES_DDL } else { Traits::empty() });
        } else if key != Key::ANY {
            // A new partition or index does not fire the triggers of the table that it names.
            self.found.define_with_ddl_of(key, if is_routine { &Use::ALL } else { &[Use::Read, Use::Call] });
        }
    }

    /// The body is not analysed, as its language may be told only after it. Any word in it may be a name.
    fn note_body(&mut self, body: &[u8]) {
        if mentioned_settings(body).next().is_some() {
            self.found.note(Traits::DEFINES_SETTER);
        }
        for run in body.chunk_by(|left, right| is_letter(left) == is_letter(right)).map(<[u8]>::trim_ascii) {
            if is_among(run, &["execute"]) {
                self.found.note(Traits::DEFINES_SETTER);
            } else if is_among(run, &["alter", "create", "drop"]) {
                self.found.note(Traits::DEFINES_DDL);
            } else if is_among(run, &["declare"]) {
                self.found.note(Traits::CREATES_VARIABLES);
            } else if is_among(run, &GUARDED) {
                self.found.note(Traits::READS_TIMERS);
            } else if is_among(run, &["current_setting", "show"]) {
                self.found.expose(&CustomNames { any: true, ..CustomNames::default() });
            } else {
                self.note_name(self.context.key_of_name(run), true);
            }
        }
    }

    /// The statement has names that cannot be looked up now, so any setter in the database may be among them.
    fn note_unseen_setters(&mut self) {
        self.found.clue(Clues::DEFINES_CODE);
        if self.found.names().has_custom_setters() {
            self.found.note(Traits::DEFINES_SETTER);
        }
    }
}

/// Whether the rest of an `ALTER TABLE` has `ALTER [COLUMN] name [SET DATA] TYPE`.
fn retypes(mut rest: Tokens<'_>) -> bool {
    while rest.any(|token| token.is("alter")) {
        rest.eat("column");
        rest.next();
        rest.eat_phrase("set data");
        if rest.eat("type") {
            return true;
        }
    }
    false
}

fn take_object<'t>(rest: &mut Tokens<'t>) -> Option<Token<'t>> {
    _ = rest.eat("only") && rest.eat_symbol("(");
    rest.take_qualified()
}

/// Whether what follows a new table's name makes it a partition with no columns, constraints or key of its own.
fn is_plain_partition(mut rest: Tokens<'_>) -> bool {
    rest.eat_phrase("partition of")
        && rest.take_qualified().is_some()
        && rest.eat_any(&["for", "default"])
        && !rest.any(|token| token.is("partition"))
}

fn whole_statement<'t>(found: &mut Findings<'_>, rest: Tokens<'t>, is_routine: bool) -> Tokens<'t> {
    let whole =
        if found.fuel.has_run_out() { rest.within(rest.at..rest.at) } else { rest.statement_or_routine(is_routine) };
    found.fuel.spend(whole.text.len() - whole.at);
    whole
}
