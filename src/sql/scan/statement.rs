//! What the first words of a statement say about it.

use crate::sql::catalog::Language;
use crate::sql::hints::{CommandKind, Effects, Head, Verb};
use crate::sql::key::{Key, Use};
use crate::sql::lexer::{Token, TokenKind, Tokens};
use crate::sql::scan::walk::{Kind, Walk};
use crate::sql::vocabulary::Keyword;

/// What a temporary table's definition must not lead to, since the snapshot leaves those tables out.
const LASTING: Effects = Effects::LOCK.union(Effects::SET).union(Effects::SET_COMPUTED).union(Effects::LISTEN);

impl<'t> Walk<'_, '_, 't> {
    #[inline]
    pub(super) fn sql_head(&mut self, token: &Token<'t>, keyword: Keyword) {
        let is_query = keyword == Keyword::Select
            || token.is_punct(b'(')
            || ["with", "values", "table"].iter().any(|word| token.is(word));
        let verb = if is_query { Verb::Other } else { self.head(token) };
        if self.context.nesting == 0 {
            if !is_query || !self.found.catalog.is_loaded() {
                self.found.raise(Effects::IMPURE);
            }
            if self.count == 0 {
                self.found.hints.first = verb;
                self.found.hints.head = Head::of(token);
            }
        }
    }

    /// Unless the start `is_certain`, this may be the middle of an expression.
    pub(super) fn plpgsql_head(&mut self, token: &Token<'t>, is_certain: bool) {
        let Some(next) = self.tokens.after(token).next() else { return };
        let is_operand = match next.kind {
            TokenKind::Word => ["end", "else", "when"].iter().any(|word| next.is(word)),
            TokenKind::Operator => next.text != b"*" && next.text != b"<<",
            TokenKind::Punct(byte) => byte != b'(',
            kind => kind == TokenKind::Cast,
        };
        if is_operand || self.in_declarations {
            return;
        }
        if token.is("declare") {
            self.in_declarations = true;
        } else if token.is("execute") {
            self.dynamic_statement(self.tokens.after(token));
        } else if !PLPGSQL_OWN.iter().any(|word| token.is(word)) {
            let kind = self.statement.kind;
            self.head(token);
            if !is_certain && !token.is("create") && matches!(self.statement.kind, Kind::Inert | Kind::Utility) {
                self.statement.kind = kind;
            }
        }
    }

    /// A statement has ended.
    #[inline]
    pub(super) fn finish(&mut self, kind: Kind, set_aside: Effects) {
        if kind == Kind::TemporaryTable {
            if self.found.hints.effects.intersects(LASTING) && !self.context.has_holes {
                self.found.raise(Effects::OPAQUE);
            }
            // Its columns may be serial.
            self.found.raise(Effects::NEXTVAL);
        }
        self.found.raise(set_aside);
        if kind != Kind::Inert {
            self.found.reach(self.found.catalog.unnamed());
            self.found.touch_entry(Key::UNNAMED, None, Use::Read);
        }
    }

    pub(super) fn select_into(&mut self, mut rest: Tokens<'t>) {
        rest.eat_any(&["local", "global"]);
        let is_temporary = rest.eat_any(&["temp", "temporary"]) && !rest.is_done() && !rest.eat_symbol(".");
        self.found.touch(Key::EVENT_TRIGGERS, Use::Read);
        self.found.raise(Effects::TEMP | Effects::IMPURE | if is_temporary { Effects::empty() } else { Effects::DDL });
    }

    /// SQL's own `EXECUTE`.
    pub(super) fn execute(&mut self, mut rest: Tokens<'t>) {
        self.found.raise(Effects::EXECUTE);
        self.statement.command = rest.take_name().map(CommandKind::Execute);
    }

    fn head(&mut self, token: &Token<'t>) -> Verb {
        let mut buffer = [0; 10];
        let Some(word) = buffer.get_mut(..token.text.len()).filter(|_| token.kind == TokenKind::Word) else {
            return Verb::Other;
        };
        word.copy_from_slice(token.text);
        word.make_ascii_lowercase();
        let mut rest = self.tokens.after(token);
        match &*word {
            b"begin" | b"start" | b"commit" | b"end" | b"rollback" | b"abort" | b"savepoint" | b"release" => {
                return self.transaction(word, rest);
            }
            b"prepare" if rest.clone().eat("transaction") && rest.clone().nth(1).is_some_and(is_string) => {
                return self.transaction(word, rest);
            }
            b"prepare" => {
                self.is(Kind::Prepare, Effects::PREPARE);
                self.statement.command = rest.take_name().map(CommandKind::Prepare);
            }
            b"execute" => self.execute(rest),
            b"deallocate" => self.deallocate(rest),
            b"set" => self.set_statement(rest),
            b"reset" => self.reset_statement(rest),
            b"show" => self.show_statement(rest),
            b"discard" => self.discard(rest),
            b"listen" => self.is(Kind::Inert, Effects::LISTEN),
            b"unlisten" => self.is(Kind::Inert, Effects::UNLISTEN),
            b"notify" | b"lock" | b"checkpoint" => self.is(Kind::Inert, Effects::empty()),
            b"load" if rest.peek().is_some_and(is_string) => self.is(Kind::Inert, Effects::OPAQUE),
            b"declare" => self.declare(rest),
            b"close" => self.is(Kind::Inert, Effects::CLOSE),
            b"fetch" | b"move" => self.is(Kind::Inert, Effects::EXECUTE),
            b"do" => self.block(rest),
            b"copy" => self.copy(rest),
            b"explain" => self.explain(rest),
            b"truncate" => self.is(Kind::Each(Use::Truncate), Effects::empty()),
            b"create" => self.create(rest),
            b"alter" => self.alter(rest),
            b"drop" => self.drop(rest),
            b"import" => self.define(Kind::Inert, Effects::DDL | Effects::TEMP),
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
        Verb::Other
    }

    fn is(&mut self, kind: Kind, effects: Effects) {
        self.statement.kind = kind;
        self.found.raise(effects);
    }

    /// The same for a statement that fires event triggers.
    fn define(&mut self, kind: Kind, effects: Effects) {
        self.is(kind, effects | Effects::IMPURE);
        self.found.touch(Key::EVENT_TRIGGERS, Use::Read);
        if kind == Kind::Utility {
            self.found.touch(Key::STORED_EXPRESSIONS, Use::Read);
        }
    }

    fn transaction(&mut self, word: &[u8], mut rest: Tokens<'t>) -> Verb {
        self.statement.kind = Kind::Inert;
        rest.eat_any(&["work", "transaction"]);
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
        if self.context.nesting == 0 {
            is_open.into_iter().for_each(|is_open| self.found.hints.effects.set(Effects::OPENS, is_open));
            self.found.raise(if commits { Effects::COMMITS } else { Effects::empty() });
        }
        if is_chained { Verb::OtherTransaction } else { verb }
    }

    fn deallocate(&mut self, mut rest: Tokens<'t>) {
        self.is(Kind::Inert, Effects::DEALLOCATE);
        let mut past_keyword = rest.clone();
        if past_keyword.eat("prepare") && !past_keyword.is_done() {
            rest = past_keyword;
        }
        let name = if rest.eat("all") { None } else { rest.take_name() };
        self.statement.command = Some(name.map_or(CommandKind::DeallocateAll, CommandKind::Deallocate));
    }

    fn discard(&mut self, mut rest: Tokens<'t>) {
        self.is(Kind::Inert, Effects::empty());
        if rest.eat("all") {
            let releases = Effects::UNLOCK | Effects::UNLISTEN | Effects::DROP | Effects::CLOSE | Effects::DEALLOCATE;
            self.found.raise(releases | Effects::RESET);
            self.statement.command = Some(CommandKind::DiscardAll);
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
        self.statement.kind = Kind::Inert;
        let (mut body, mut language) = (None, Language::Plpgsql);
        for _ in 0..2 {
            if rest.eat("language") {
                let name = rest.next().and_then(|name| name.name(rest.dialect).or_else(|| name.string(rest.dialect)));
                language = Language::named(&name.unwrap_or_default());
            } else if let Some(token) = rest.take_if(|token| is_string(*token)) {
                body = self.context.code(&token);
            }
        }
        match body {
            Some(body) => self.found.body(&body, language, self.context),
            None => self.found.raise(Effects::ARBITRARY),
        }
        self.needs_empty(None);
    }

    /// Inside a block, the name waits for the client's own statement that runs the block.
    fn needs_empty(&mut self, database: Option<Box<[u8]>>) {
        self.found.emptied.extend(database);
        if self.context.nesting == 0 && !self.found.emptied.is_empty() {
            self.statement.command = Some(CommandKind::NeedsDatabasesEmpty(std::mem::take(&mut self.found.emptied)));
        }
    }

    fn copy(&mut self, mut rest: Tokens<'t>) {
        rest.eat("binary");
        let Some(table) = rest.take_qualified() else { return };
        rest.skip_list();
        self.statement.kind = Kind::Utility;
        if rest.eat("from") {
            Use::INSERT.iter().for_each(|&how| self.found.touch(self.context.key(&table), how));
            // The grammar takes either word for the client.
            if rest.eat_any(&["stdin", "stdout"]) && self.context.nesting == 0 {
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
            self.head(&token);
        }
    }

    fn create(&mut self, mut rest: Tokens<'t>) {
        rest.eat_phrase("or replace");
        rest.eat_any(&["local", "global"]);
        if rest.eat_phrase("temp table") || rest.eat_phrase("temporary table") {
            self.define(Kind::TemporaryTable, Effects::TEMP);
            self.statement.set_aside |= std::mem::take(&mut self.found.hints.effects);
        } else if rest.eat("database") {
            self.is(Kind::Inert, Effects::empty());
            let template = option(rest, "template").unwrap_or_else(|| b"template1"[..].into());
            self.needs_empty(Some(template));
        } else if rest.eat("extension") {
            self.define(Kind::Inert, Effects::DDL | Effects::DYNAMIC);
        } else {
            // Anything is temporary if `pg_temp` is its schema, or comes first in the search path.
            let kind = if rest.eat_any(&["function", "procedure"]) { Kind::Routine } else { Kind::Utility };
            self.define(kind, Effects::DDL | Effects::TEMP);
        }
    }

    fn alter(&mut self, mut rest: Tokens<'t>) {
        if rest.eat("database") {
            let name = rest.take_name();
            let moves = rest.eat("rename") || rest.eat_phrase("set tablespace") || {
                rest.eat("with");
                rest.eat("tablespace")
            };
            self.is(Kind::Inert, if moves { Effects::empty() } else { Effects::DDL });
            self.needs_empty(name.filter(|_| moves));
        } else if rest.eat("extension") {
            self.define(Kind::Inert, Effects::DDL | Effects::DYNAMIC);
        } else if rest.eat_any(&["function", "procedure", "routine", "aggregate", "view", "role", "user", "system"]) {
            self.define(Kind::Inert, Effects::DDL);
        } else {
            // A new serial or identity column is filled from its sequence.
            self.define(Kind::Utility, Effects::DDL | Effects::NEXTVAL);
        }
    }

    fn drop(&mut self, mut rest: Tokens<'t>) {
        if rest.eat("database") {
            self.is(Kind::Inert, Effects::empty());
            rest.eat_phrase("if exists");
            self.needs_empty(rest.take_name());
        } else if self.found.links.is_some() {
            // It adds no suspects, and a function that drops its scratch table must not keep the snapshot in doubt.
            self.define(Kind::Inert, Effects::DROP);
        } else {
            self.define(Kind::Inert, Effects::DDL | Effects::DROP);
        }
    }
}

/// First words that mean something else in PL/pgSQL than in SQL.
const PLPGSQL_OWN: [&str; 8] = ["begin", "end", "commit", "rollback", "close", "fetch", "move", "start"];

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
