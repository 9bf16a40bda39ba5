//! What the first words of a statement say about it.

use crate::sql::hints::{Begin, CommandKind, Effects, Isolation, Target, Traits, Verb};
use crate::sql::key::{Key, Use};
use crate::sql::lexer::{Token, TokenKind, Tokens};
use crate::sql::scan::context::Context;
use crate::sql::scan::findings::{Evaluates, Findings};
use crate::sql::scan::{ddl, reading, setting};
use crate::sql::vocabulary::Language;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Kind {
    /// Runs all that it names.
    #[default]
    Query,
    /// Runs nothing that it names.
    Inert,
    /// Most names before a parenthesis are not calls.
    Utility,
    /// Its parameters are those of a later `EXECUTE`.
    Prepare,
    /// Does the same to every relation that it names.
    Each(Use),
    /// `CREATE TEMP TABLE` with a definition of its own.
    TemporaryTable,
    /// `CREATE FUNCTION` or `CREATE PROCEDURE`.
    Routine,
    /// Between its `BEGIN ATOMIC` and `END`, where semicolons do not end it.
    RoutineBody,
}

const REVOKED_IN_PLANS: [&str; 5] = ["function", "functions", "routine", "routines", "schema"];

/// What the walk needs to know of a statement.
#[derive(Default)]
pub(super) struct Opening {
    /// `None` if its first word is not one that SQL gives a meaning there.
    pub kind: Option<Kind>,
    pub command: Option<CommandKind>,
    /// `None` unless it is transaction control.
    pub verb: Option<Verb>,
    pub begin: Option<Begin>,
    /// It is a `BEGIN` or a `SET` that would do the same on another backend.
    pub only_sets: bool,
    /// It ends a transaction, or returns to a savepoint.
    pub ends: bool,
}

/// Reads the statement that starts with `token` and goes on with `rest`.
pub(super) fn open(found: &mut Findings<'_>, context: Context, token: &Token<'_>, rest: Tokens<'_>) -> Opening {
    let mut reader = Reader { found, context, opening: Opening::default() };
    reader.head(token, rest);
    reader.opening
}

/// `rest` follows the `INTO` of a `SELECT`.
pub(super) fn select_into(found: &mut Findings<'_>, context: Context, mut rest: Tokens<'_>) {
    rest.eat_any(&["local", "global"]);
    let mut name = rest.clone();
    found.touch(Key::EVENT_TRIGGERS, Use::Read);
    found.raise(Effects::TEMP | Effects::IMPURE);
    if name.eat_any(&["temp", "temporary"]) && !name.is_done() && !name.eat_symbol(".") {
        name.eat("table");
        ddl::note_temporary_relation(found, context, name);
    } else {
        found.raise(Effects::DDL);
        ddl::note_new_table(found, context, rest);
    }
}

/// SQL's own `EXECUTE`.
pub(super) fn execute(found: &mut Findings<'_>, mut rest: Tokens<'_>) -> Option<CommandKind> {
    found.raise(Effects::EXECUTE);
    rest.take_name().map(CommandKind::Execute)
}

/// Postgres also refuses `CLUSTER` and `REINDEX` of a partitioned table, which the text does not show.
fn refuses_block(verb: &[u8], mut rest: Tokens<'_>) -> bool {
    let has = |rest: Tokens<'_>, words: &[&str]| rest.statement().any(|token| words.iter().any(|word| token.is(word)));
    match verb {
        b"vacuum" => true,
        b"reindex" => has(rest, &["concurrently", "schema", "database", "system"]),
        b"alter" if rest.eat("database") => has(rest, &["tablespace"]),
        b"alter" => rest.eat_any(&["system", "subscription"]) || has(rest, &["concurrently"]),
        b"create" | b"drop" => {
            rest.eat("unique");
            rest.eat_any(&["database", "tablespace", "subscription"]) || (rest.eat("index") && rest.eat("concurrently"))
        }
        _ => false,
    }
}

struct Reader<'a, 'c> {
    found: &'a mut Findings<'c>,
    context: Context,
    opening: Opening,
}

impl<'t> Reader<'_, '_> {
    fn head(&mut self, token: &Token<'_>, mut rest: Tokens<'t>) {
        let mut buffer = [0; 10];
        let Some(word) = buffer.get_mut(..token.text.len()).filter(|_| token.kind == TokenKind::Word) else {
            return;
        };
        word.copy_from_slice(token.text);
        word.make_ascii_lowercase();
        if matches!(&*word, b"lock" | b"truncate" | b"vacuum" | b"cluster") {
            self.found.note(Traits::SEES_LOCKS);
        }
        if refuses_block(word, rest.clone()) {
            self.found.note(Traits::REFUSES_BLOCK);
        }
        match &*word {
            b"begin" | b"start" | b"commit" | b"end" | b"rollback" | b"abort" | b"savepoint" | b"release" => {
                self.transaction(word, rest);
            }
            b"prepare" if rest.clone().eat("transaction") && rest.clone().nth(1).is_some_and(is_string) => {
                self.transaction(word, rest);
            }
            b"prepare" => {
                self.is(Kind::Prepare, Effects::PREPARE);
                self.opening.command = rest.take_name().map(CommandKind::Prepare);
            }
            b"execute" => self.opening.command = execute(self.found, rest),
            b"deallocate" => self.deallocate(rest),
            b"set" => self.set(rest),
            b"reset" => {
                self.opening.kind = Some(Kind::Inert);
                self.opening.command = setting::reset_statement(self.found, self.context, rest);
            }
            b"show" => {
                self.opening.kind = Some(Kind::Inert);
                reading::show_statement(self.found, rest);
            }
            b"discard" => self.discard(rest),
            b"listen" => self.is(Kind::Inert, Effects::LISTEN),
            b"unlisten" => self.is(Kind::Inert, Effects::UNLISTEN),
            b"notify" | b"lock" | b"checkpoint" => self.is(Kind::Inert, Effects::empty()),
            b"load" if rest.peek().is_some_and(is_string) => self.is(Kind::Inert, Effects::OPAQUE),
            b"declare" => self.declare(rest),
            b"close" => self.is(Kind::Inert, Effects::CLOSE),
            b"fetch" | b"move" => self.is(Kind::Inert, Effects::EXECUTE),
            // In PL/pgSQL a statement may follow `THEN`, but so does the `DO NOTHING` of a `MERGE`.
            b"do" if !rest.clone().eat("nothing") => self.block(rest),
            b"copy" => self.copy(rest),
            b"explain" => self.explain(rest),
            b"truncate" => self.is(Kind::Each(Use::Truncate), Effects::empty()),
            b"create" => self.create(rest),
            b"alter" => self.alter(rest),
            b"drop" => {
                ddl::note_drop(self.found, self.context, rest.clone());
                self.drop(rest);
            }
            b"import" => {
                self.define(Kind::Inert, Effects::DDL | Effects::TEMP);
                self.found.target(Target::EVERYTHING);
            }
            // Cached plans may have skipped the check of such a right.
            b"revoke" if rest.statement().any(|token| REVOKED_IN_PLANS.iter().any(|word| token.is(word))) => {
                self.define(Kind::Inert, Effects::DDL);
                self.found.target(Target::EVERYTHING);
            }
            b"grant" | b"revoke" | b"comment" | b"security" | b"reassign" => self.define(Kind::Inert, Effects::empty()),
            // `CONCURRENTLY` works through temporary tables.
            b"refresh" => self.define(Kind::Each(Use::Update), Effects::TEMP),
            b"reindex" => self.define(Kind::Utility, Effects::empty()),
            b"vacuum" | b"analyze" | b"analyse" | b"cluster" => {
                self.is(Kind::Inert, Effects::empty());
                self.found.touch(Key::STORED_EXPRESSIONS, Use::Read);
            }
            _ => {}
        }
    }

    fn is(&mut self, kind: Kind, effects: Effects) {
        self.opening.kind = Some(kind);
        self.found.raise(effects);
    }

    /// The same for a statement that fires event triggers.
    fn define(&mut self, kind: Kind, effects: Effects) {
        self.is(kind, effects | Effects::IMPURE);
        self.found.touch(Key::EVENT_TRIGGERS, Use::Read);
        if kind != Kind::TemporaryTable {
            self.found.note(Traits::SEES_LOCKS);
        }
        if kind == Kind::Utility {
            self.found.limit_evaluation(Evaluates::Calls);
            self.found.touch(Key::STORED_EXPRESSIONS, Use::Read);
        }
    }

    fn set(&mut self, rest: Tokens<'t>) {
        self.opening.kind = Some(Kind::Inert);
        let mut ahead = rest.clone();
        self.opening.only_sets = !ahead.eat("constraints") && !ahead.eat_phrase("transaction snapshot");
        self.opening.command = setting::set_statement(self.found, self.context, rest);
    }

    fn transaction(&mut self, word: &[u8], mut rest: Tokens<'t>) {
        self.opening.kind = Some(Kind::Inert);
        let says_transaction = rest.eat("transaction");
        _ = says_transaction || rest.eat("work");
        if word == b"begin" || (word == b"start" && says_transaction) {
            self.opening.begin = transaction_modes(word == b"start", rest.clone());
            self.opening.only_sets = self.opening.begin.is_some();
            if self.opening.begin.is_some_and(Begin::keeps_snapshot) {
                self.found.note(Traits::SETS_ISOLATION);
            }
        }
        self.opening.ends = matches!(word, b"abort" | b"commit" | b"end" | b"prepare" | b"rollback");
        let is_chained = rest.eat_phrase("and chain");
        rest.eat_phrase("and no chain");
        let is_bare = rest.is_done();
        let (verb, is_open, commits) = match word {
            b"begin" if is_bare => (Verb::Begin, Some(true), false),
            b"begin" | b"start" => (Verb::OtherTransaction, Some(true), false),
            b"commit" | b"end" if is_bare => (Verb::Commit, Some(is_chained), true),
            b"rollback" | b"abort" if is_bare => (Verb::Rollback, Some(is_chained), false),
            b"prepare" => (Verb::OtherTransaction, Some(false), true),
            // Savepoints and prepared transactions leave the session's transaction as it is.
            _ => (Verb::OtherTransaction, None, word == b"commit"),
        };
        if self.context.is_clients() {
            match is_open {
                Some(true) => self.found.raise(Effects::OPENS),
                Some(false) => _ = self.found.withdraw(Effects::OPENS),
                None => {}
            }
            if self.opening.ends && is_open.is_some() {
                self.found.note(Traits::ENDS);
            }
            self.found.raise(if commits { Effects::COMMITS } else { Effects::empty() });
        }
        self.opening.verb = Some(if is_chained { Verb::OtherTransaction } else { verb });
    }

    fn deallocate(&mut self, mut rest: Tokens<'t>) {
        self.is(Kind::Inert, Effects::DEALLOCATE);
        let mut past_keyword = rest.clone();
        if past_keyword.eat("prepare") && !past_keyword.is_done() {
            rest = past_keyword;
        }
        let name = if rest.eat("all") { None } else { rest.take_name() };
        self.opening.command = Some(name.map_or(CommandKind::DeallocateAll, CommandKind::Deallocate));
    }

    fn discard(&mut self, mut rest: Tokens<'t>) {
        self.is(Kind::Inert, Effects::empty());
        if rest.eat("all") {
            self.found.raise(Effects::RELEASES);
            self.found.note(Traits::SETS_ROLE | Traits::SETS_SEARCH_PATH);
            self.opening.command = Some(CommandKind::DiscardAll);
        } else if rest.eat_any(&["temp", "temporary"]) {
            self.found.raise(Effects::DROP);
        }
    }

    fn declare(&mut self, mut rest: Tokens<'t>) {
        rest.next();
        while rest.eat_any(&["binary", "asensitive", "insensitive", "no", "scroll", "cursor"]) {}
        if !rest.eat("for") && !rest.eat("without") {
            self.found.raise(Effects::CURSOR);
        }
    }

    fn block(&mut self, mut rest: Tokens<'t>) {
        self.opening.kind = Some(Kind::Inert);
        let (mut body, mut language) = (None, b"plpgsql"[..].into());
        for _ in 0..2 {
            if rest.eat("language") {
                let name = rest.next().and_then(|name| name.name(rest.dialect).or_else(|| name.string(rest.dialect)));
                language = name.unwrap_or_default();
            } else if let Some(token) = rest.take_if(|token| is_string(*token)) {
                body = self.context.code(&token);
            }
        }
        self.found.touch(Key::of(&language).language(), Use::Read);
        match body {
            Some(body) => self.found.nest(body, self.context.inner(Language::named(&language))),
            None => self.found.arbitrary(),
        }
    }

    fn copy(&mut self, mut rest: Tokens<'t>) {
        rest.eat("binary");
        let Some(table) = rest.take_qualified() else { return };
        rest.skip_list();
        self.opening.kind = Some(Kind::Utility);
        if rest.eat("from") {
            let key = self.context.key(&table);
            Use::INSERT.iter().for_each(|&how| self.found.touch(key, how));
            self.found.check_relation(self.found.names().entry(key));
            // The grammar takes either word for the client.
            if rest.eat_any(&["stdin", "stdout"]) && self.context.is_clients() {
                self.found.raise(Effects::COPY_IN);
            }
        }
    }

    /// Whatever is explained counts as run: planning alone can call functions.
    fn explain(&mut self, mut rest: Tokens<'t>) {
        while rest.eat_any(&["analyze", "analyse", "verbose"]) {}
        rest.skip_list();
        if let Some(token) =
            rest.take_if(|token| ["execute", "create", "declare", "refresh"].iter().any(|it| token.is(it)))
        {
            self.head(&token, rest);
        }
    }

    fn create(&mut self, mut rest: Tokens<'t>) {
        let whole = rest.clone();
        rest.eat_phrase("or replace");
        rest.eat_any(&["local", "global"]);
        if rest.eat_phrase("temp table") || rest.eat_phrase("temporary table") {
            self.define(Kind::TemporaryTable, Effects::TEMP);
            ddl::note_temporary_relation(self.found, self.context, rest);
        } else if rest.eat("database") {
            self.is(Kind::Inert, Effects::empty());
            let template = option(rest, "template").unwrap_or_else(|| b"template1"[..].into());
            self.found.needs_empty(Some(template));
        } else {
            ddl::note_targets(self.found, self.context, true, whole);
            self.create_lasting(rest);
        }
    }

    fn create_lasting(&mut self, mut rest: Tokens<'t>) {
        if rest.eat("extension") {
            return self.define(Kind::Inert, Effects::DDL | Effects::DYNAMIC);
        }
        // Anything is temporary if `pg_temp` is its schema, or comes first in the search path.
        let kind = if rest.eat_any(&["function", "procedure"]) { Kind::Routine } else { Kind::Utility };
        self.define(kind, Effects::DDL | Effects::TEMP);
        while rest.eat_any(&["constraint", "recursive", "temp", "temporary"]) {}
        if rest.eat_any(&["policy", "rule", "trigger", "view"]) {
            self.found.limit_evaluation(Evaluates::Nothing);
        }
    }

    fn alter(&mut self, mut rest: Tokens<'t>) {
        ddl::note_targets(self.found, self.context, false, rest.clone());
        if rest.eat("database") {
            let name = rest.take_name();
            let moves = rest.eat("rename") || rest.eat_phrase("set tablespace") || {
                rest.eat("with");
                rest.eat("tablespace")
            };
            self.is(Kind::Inert, if moves { Effects::empty() } else { Effects::DDL });
            self.found.needs_empty(name.filter(|_| moves));
        } else if rest.eat("extension") {
            self.define(Kind::Inert, Effects::DDL | Effects::DYNAMIC);
        } else if rest.eat_any(&["function", "procedure", "routine", "aggregate", "view", "role", "user", "system"]) {
            self.define(Kind::Inert, Effects::DDL);
        } else {
            // A new serial or identity column is filled from its sequence.
            self.define(Kind::Utility, Effects::DDL | Effects::NEXTVAL);
            if rest.eat("policy") {
                self.found.limit_evaluation(Evaluates::Nothing);
            }
        }
    }

    fn drop(&mut self, mut rest: Tokens<'t>) {
        if rest.eat("database") {
            self.is(Kind::Inert, Effects::empty());
            rest.eat_phrase("if exists");
            self.found.needs_empty(rest.take_name());
        } else if self.found.is_stored() {
            // It adds no suspects, and a function that drops its scratch table must not keep the snapshot in doubt.
            self.define(Kind::Inert, Effects::DROP);
        } else {
            self.define(Kind::Inert, Effects::DDL | Effects::DROP);
        }
    }
}

/// The options of a `BEGIN`, unless anything else follows.
fn transaction_modes(is_start: bool, mut rest: Tokens<'_>) -> Option<Begin> {
    let mut begin = Begin { is_start, ..Begin::default() };
    let mut is_expected = !rest.is_done();
    while is_expected {
        if rest.eat_phrase("isolation level") {
            begin.isolation = Some(Isolation::ALL.into_iter().find(|level| rest.eat_phrase(level.name()))?);
        } else if rest.eat("read") {
            begin.read_only = Some(rest.take_if(|token| token.is("only") || token.is("write"))?.is("only"));
        } else {
            begin.deferrable = Some(!rest.eat("not"));
            rest.eat("deferrable").then_some(())?;
        }
        is_expected = rest.eat_symbol(",") || !rest.is_done();
    }
    Some(begin)
}

fn is_string(token: Token<'_>) -> bool {
    matches!(token.kind, TokenKind::String(_))
}

/// The value of an option of `CREATE DATABASE`, unless it is the default. `rest` starts at the database's name.
fn option(rest: Tokens<'_>, name: &str) -> Option<Box<[u8]>> {
    let dialect = rest.dialect;
    let words = rest.skip(1).take(64).take_while(|token| !token.is_punct(b';'));
    let mut words = words.skip_while(|token| token.name(dialect).as_deref() != Some(name.as_bytes())).skip(1);
    let value = words.find(|token| token.text != b"=").filter(|token| !token.is("default"))?;
    Some(value.name(dialect).or_else(|| value.string(dialect))?.into())
}
