//! The loop over tokens: where statements start and end, and how each name is used.

use crate::sql::catalog::{Clues, Entry};
use crate::sql::hints::{Begin, Command, CommandKind, Effects, Head, Traits, Verb};
use crate::sql::key::{Key, Use, mix};
use crate::sql::lexer::{Token, TokenKind, Tokens, tokens};
use crate::sql::scan::calls::{self, Calls, Site};
use crate::sql::scan::context::Context;
use crate::sql::scan::findings::{Evaluates, Findings};
use crate::sql::scan::parentheses::Parentheses;
use crate::sql::scan::statement::{self, Kind, Opening};
use crate::sql::scan::writes::Writes;
use crate::sql::scan::{bulk, declaration, foreign, literal, reset};
use crate::sql::vocabulary::{Keyword, Language};

/// Text in text, such as a `DO` block that runs a `DO` block, is followed this deep.
const MAX_NESTING: u8 = 4;

/// What a temporary table's definition must not lead to, since the snapshot leaves those tables out.
const LASTING: Effects = Effects::LOCK.union(Effects::SET).union(Effects::SET_COMPUTED).union(Effects::LISTEN);

/// First words that mean something else in PL/pgSQL than in SQL.
const PLPGSQL_OWN: [&str; 8] = ["begin", "end", "commit", "rollback", "close", "fetch", "move", "start"];

/// The parts of the hints that describe a text as a whole.
#[derive(Default)]
pub(super) struct Outline {
    pub shape: u64,
    pub first: Verb,
    pub head: Head,
    pub begin: Option<Begin>,
    /// Of the statements that have ended, not counting empty ones.
    pub count: usize,
}

pub(super) fn walk(found: &mut Findings<'_>, text: &[u8], context: Context) -> Outline {
    let (statement, outline, past, calls) = Default::default();
    let tokens = tokens(text, context.dialect);
    let mut walk = Walk { found, context, tokens, statement, outline, past, place: Place::Start, calls };
    walk.run();
    walk.outline
}

/// Follows a function's body, a block or dynamic SQL.
pub(super) fn body(found: &mut Findings<'_>, body: &[u8], mut context: Context) {
    if context.nesting > MAX_NESTING {
        return found.arbitrary();
    }
    if !matches!(context.language, Language::Sql | Language::Plpgsql) {
        return foreign::body(found, body, context);
    }
    walk(found, body, context);
    // It is read when it runs, under whatever `standard_conforming_strings` is by then.
    context.dialect.backslashes ^= true;
    if body.contains(&b'\\') && tokens(body, context.dialect).all(|token| token.kind != TokenKind::Unterminated) {
        walk(found, body, Context { is_outermost: false, ..context });
    }
}

struct Walk<'w, 'c, 't> {
    found: &'w mut Findings<'c>,
    context: Context,
    tokens: Tokens<'t>,
    statement: Statement,
    outline: Outline,
    past: Past,
    place: Place,
    calls: Calls,
}

/// What the tokens so far, in any statement, mean for those that follow.
#[derive(Default)]
struct Past {
    /// Between `DECLARE` and `BEGIN` in PL/pgSQL.
    in_declarations: bool,
    /// A statement from here on need not run before those that follow it.
    has_branched: bool,
    has_ended_transaction: bool,
    /// Some statement does more than begin a transaction or set settings.
    does_more_than_set: bool,
    takes_snapshot: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// The next token starts a statement.
    Start,
    /// In PL/pgSQL, after a word such as `THEN`, which an expression may hold as well.
    PossibleStart,
    Inside,
}

#[derive(Default)]
struct Statement {
    kind: Kind,
    command: Option<CommandKind>,
    only_sets: bool,
    is_control: bool,
    /// Its first token. In PL/pgSQL, that may also follow a word such as `THEN`.
    start: usize,
    end: usize,
    open: Parentheses,
    previous: Keyword,
    lead: Lead,
    follows_dot: bool,
    writes: Writes,
    /// The effects of earlier statements, while those of this one are kept apart.
    set_aside: Effects,
}

/// What the token before a name, with its schema, makes of a parenthesis after it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Lead {
    #[default]
    Call,
    /// The columns of an alias or a table, or the modifiers of a type.
    List,
}

impl<'t> Walk<'_, '_, 't> {
    fn run(&mut self) {
        // Options such as `#variable_conflict use_column` stand in front of a PL/pgSQL body.
        while self.context.is_plpgsql() && self.tokens.eat_symbol("#") {
            self.tokens.nth(1);
        }
        let (mut next, mut shape) = (self.tokens.next(), 0);
        let is_long = self.context.is_clients() && self.tokens.text.len() >= bulk::MIN_TEXT_LEN;
        while let Some(token) = next {
            next = self.tokens.next();
            let word = if token.is_name() { self.name(&token, next.as_ref()) } else { self.symbol(&token) };
            shape = mix(shape, word);
            if is_long && token.is_punct(b',') && self.skip_literals(token.end()) {
                next = self.tokens.next();
            }
        }
        if self.place != Place::Start {
            self.end_statement();
        }
        self.outline.shape = shape;
        if self.outline.count > 1 && !self.past.takes_snapshot && self.context.is_clients() {
            self.found.note(Traits::NO_SNAPSHOT);
        }
        if !self.context.is_clients() {
            self.calls.conclude(self.found);
        } else if !self.past.does_more_than_set && self.outline.count > 0 {
            // The seed is set at once and for good.
            let is_repeatable = !self.found.effects().contains(Effects::OPAQUE);
            self.found.note(if is_repeatable { Traits::ONLY_SETS } else { Traits::empty() });
        }
    }

    /// Goes past the literals that follow a comma, and returns whether there were any.
    fn skip_literals(&mut self, at: usize) -> bool {
        let signs = self.found.names().entry(Key::of(b"-")).is_none();
        let plain = bulk::Plain { quotes: !self.context.dialect.backslashes, signs };
        let skipped = bulk::skip_literals(self.tokens.text, at, plain);
        if skipped.has_strings {
            // Searching them would cost more than the caution does.
            self.found.raise(Effects::NOW_LITERAL);
            self.note_string(&self.tokens.text[at..skipped.end]);
        }
        if skipped.is_in_row {
            self.statement.open.push(false);
        }
        if skipped.end > at {
            self.found.note(Traits::DEPENDS_ON_CONTEXT);
            self.tokens.at = skipped.end;
        }
        skipped.end > at
    }

    /// Returns what the token adds to the shape.
    #[inline]
    fn name(&mut self, token: &Token<'t>, next: Option<&Token<'t>>) -> u64 {
        let key = self.context.key(token);
        let entry = self.found.names().entry(key);
        let follows_dot = std::mem::take(&mut self.statement.follows_dot);
        let keyword = match entry {
            Some(entry) if token.kind == TokenKind::Word && !follows_dot => entry.keyword,
            _ => Keyword::None,
        };
        if self.place != Place::Inside {
            self.start_statement(token, keyword, key);
        }
        self.statement.end = token.end();
        let next_kind = next.map(|next| next.kind);
        if matches!(self.statement.kind, Kind::Inert | Kind::Routine | Kind::RoutineBody) {
            self.follow_routine(keyword);
        } else if next_kind == Some(TokenKind::Punct(b'.')) {
            // A schema, or a value whose field is taken: `x.f.g` may call both `f` and `g`.
            self.mention(key, entry, follows_dot);
            if self.context.is_function_body() {
                self.found.qualify(key);
            }
            return key.0;
        } else {
            let is_called = next_kind == Some(TokenKind::Punct(b'('));
            self.mention(key, entry, follows_dot && !is_called);
            let is_inserted = self.statement.writes.name(self.found, key, entry, keyword);
            if is_called && !is_inserted {
                self.call(token, key, entry);
            }
            let is_source = self.statement.previous == Keyword::From && keyword == Keyword::None && !is_called;
            if is_source && self.context.is_clients() && !entry.is_some_and(|entry| entry.is_relation) {
                self.found.note(Traits::UNKNOWN_SOURCE);
            }
            if !matches!(keyword, Keyword::None | Keyword::Other) {
                self.keyword(token, keyword);
            }
        }
        self.statement.previous = keyword;
        self.statement.lead = match keyword {
            Keyword::None if self.found.names().is_loaded() => Lead::List,
            Keyword::As | Keyword::Defines | Keyword::Execute => Lead::List,
            _ => Lead::Call,
        };
        key.0
    }

    #[inline]
    fn mention(&mut self, key: Key, entry: Option<&Entry>, is_field: bool) {
        self.found.touch_entry(key, entry, Use::Read);
        if is_field {
            calls::field_call(self.found, key, entry);
        }
        match self.statement.kind {
            Kind::Each(how) => self.found.touch_entry(key, entry, how),
            Kind::TemporaryTable => self.found.touch_entry(key, entry, Use::Defaults),
            _ => {}
        }
    }

    fn call(&mut self, name: &Token<'t>, key: Key, entry: Option<&Entry>) {
        let Statement { kind, lead, open, start, .. } = self.statement;
        let is_in_query = matches!(kind, Kind::Query | Kind::Prepare) || open.select_depth.is_some();
        let site = Site {
            name,
            key,
            entry,
            statement: self.tokens.within(start..self.tokens.text.len()),
            context: self.context,
            may_be_call: lead == Lead::Call && is_in_query,
            is_own: self.context.is_clients() && kind != Kind::Prepare,
        };
        self.calls.call(self.found, &site);
    }

    /// A keyword that is not reserved may be a column's name, so each arm must be harmless in that case.
    fn keyword(&mut self, token: &Token<'t>, keyword: Keyword) {
        let statement = &mut self.statement;
        statement.writes.keyword(self.found, statement.previous, keyword);
        match (statement.previous, keyword) {
            (_, Keyword::Select) => _ = statement.open.select_depth.get_or_insert(statement.open.depth),
            (_, Keyword::Null) => self.found.note(Traits::DEPENDS_ON_CONTEXT),
            (_, Keyword::Session) => self.found.clue(Clues::READS_SESSION),
            (_, Keyword::Fallback) => self.calls.fallback(self.found, self.tokens.after(token)),
            (Keyword::For | Keyword::Key, Keyword::Share) => self.found.raise(Effects::IMPURE),
            (Keyword::As, Keyword::Execute) if statement.kind == Kind::Utility && statement.open.depth == 0 => {
                statement.command = statement::execute(self.found, self.tokens.after(token));
            }
            (_, Keyword::As) if statement.kind == Kind::TemporaryTable && statement.open.depth == 0 => {
                statement.kind = Kind::Utility;
            }
            // `CREATE TABLE AS` and `CREATE MATERIALIZED VIEW` run their query.
            (_, Keyword::As) if statement.kind == Kind::Utility && statement.open.depth == 0 => self.found.run_query(),
            _ => {}
        }
        if self.context.is_plpgsql() {
            self.plpgsql_keyword(token, keyword);
        } else if keyword == Keyword::Into && self.statement.open.select_depth.is_some() {
            statement::select_into(self.found, self.context, self.tokens.after(token));
        }
    }

    fn plpgsql_keyword(&mut self, token: &Token<'t>, keyword: Keyword) {
        match (self.statement.previous, keyword) {
            (Keyword::Query | Keyword::In | Keyword::For, Keyword::Execute) => {
                self.calls.execute(self.found, self.context, self.tokens.after(token));
            }
            (_, Keyword::Begin | Keyword::Then | Keyword::Else | Keyword::Loop) if self.statement.open.depth == 0 => {
                self.past.in_declarations &= keyword != Keyword::Begin;
                self.past.has_branched |= keyword != Keyword::Begin;
                self.place = Place::PossibleStart;
            }
            (_, Keyword::Declare) if self.past.in_declarations => self.place = Place::PossibleStart,
            _ => {}
        }
    }

    /// The `END` of a SQL-standard body stands where its next statement would.
    fn follow_routine(&mut self, keyword: Keyword) {
        let statement = &mut self.statement;
        match (statement.kind, statement.previous, keyword) {
            (Kind::Routine, Keyword::Begin, Keyword::Atomic) if statement.open.depth == 0 => {
                statement.kind = Kind::RoutineBody;
                statement.open.select_depth = None;
            }
            (Kind::RoutineBody, _, Keyword::End) if statement.open.select_depth.is_none() => {
                statement.kind = Kind::Inert
            }
            (Kind::RoutineBody, ..) => statement.open.select_depth = Some(0),
            _ => {}
        }
    }

    /// Returns what the token adds to the shape.
    #[inline]
    fn symbol(&mut self, token: &Token<'t>) -> u64 {
        if token.is_punct(b';') && self.statement.open.depth == 0 && self.statement.kind != Kind::RoutineBody {
            if self.place != Place::Start {
                self.end_statement();
            }
            return u64::from(b';');
        }
        if self.place != Place::Inside {
            self.start_statement(token, Keyword::None, Key::UNNAMED);
        }
        let statement = &mut self.statement;
        statement.end = token.end();
        statement.follows_dot = token.is_punct(b'.');
        if statement.follows_dot {
            return u64::from(b'.');
        }
        let previous = std::mem::take(&mut statement.previous);
        statement.lead = Lead::Call;
        statement.writes.symbol(previous);
        match token.kind {
            TokenKind::Punct(b'(') => statement.open.push(matches!(previous, Keyword::On | Keyword::Operator)),
            TokenKind::Punct(b')') => statement.lead = if statement.open.pop() { Lead::Call } else { Lead::List },
            TokenKind::Punct(b';') => statement.open.select_depth = None,
            TokenKind::Cast => statement.lead = Lead::List,
            TokenKind::Operator => return self.operator(token),
            TokenKind::String(_) => self.string(token),
            TokenKind::Unterminated if self.context.has_holes => self.found.arbitrary(),
            // Postgres will refuse it, unless it reads the text in another dialect.
            TokenKind::Unterminated => {
                self.found.raise(Effects::DYNAMIC);
                self.note_string(token.text);
            }
            _ => {}
        }
        if let TokenKind::Punct(byte) = token.kind { u64::from(byte) } else { 0 }
    }

    fn operator(&mut self, token: &Token<'t>) -> u64 {
        let key = Key::of(token.text);
        self.found.touch(key, Use::Call);
        // The end of a label.
        if self.context.is_plpgsql() && token.text == b">>" && self.statement.open.depth == 0 {
            self.place = Place::PossibleStart;
        }
        key.0
    }

    fn string(&mut self, token: &Token<'t>) {
        if self.context.is_clients() {
            self.note_string(token.text);
            if literal::is_relative_time(token, self.context.dialect) {
                self.found.raise(Effects::NOW_LITERAL);
            }
            return;
        }
        self.calls.see_string(token.text);
        if self.context.is_function_body() {
            let (traits, clues) = literal::kept_in_plans(token, self.context.dialect);
            self.found.note(traits);
            self.found.clue(clues);
        }
    }

    fn note_string(&mut self, text: &[u8]) {
        let backslash = if text.contains(&b'\\') { Traits::HAS_BACKSLASH } else { Traits::empty() };
        self.found.note(Traits::DEPENDS_ON_CONTEXT | backslash);
    }

    fn start_statement(&mut self, token: &Token<'t>, keyword: Keyword, key: Key) {
        let is_certain = std::mem::replace(&mut self.place, Place::Inside) == Place::Start;
        self.statement.start = token.start;
        if self.found.traits().contains(Traits::RESETS_INSIDE) && !reset::runs_nothing(token, self.tokens.after(token))
        {
            self.found.note(Traits::RESETS_EARLY);
        }
        if key == Key::ANY && !self.past.in_declarations {
            self.found.arbitrary();
        } else if self.context.is_plpgsql() {
            self.plpgsql_head(token, is_certain);
        } else {
            self.sql_head(token, keyword);
        }
    }

    #[inline]
    fn sql_head(&mut self, token: &Token<'t>, keyword: Keyword) {
        let is_query = keyword == Keyword::Select
            || token.is_punct(b'(')
            || ["with", "values", "table"].iter().any(|word| token.is(word));
        let is_first = self.outline.count == 0;
        if self.context.is_clients() {
            if !is_query || !self.found.names().is_loaded() {
                self.found.raise(Effects::IMPURE);
            }
            if self.past.has_ended_transaction {
                self.found.note(Traits::GOES_ON_AFTER_ENDING);
            }
        }
        if is_first {
            self.outline.first = Verb::Other;
        }
        if !is_query {
            let Opening { verb, begin, ends, .. } = self.open(token);
            self.past.has_ended_transaction |= ends;
            if is_first {
                let outline = &mut self.outline;
                (outline.first, outline.head, outline.begin) = (verb.unwrap_or(Verb::Other), Head::of(token), begin);
            }
        }
    }

    /// Unless the start `is_certain`, this may be the middle of an expression.
    fn plpgsql_head(&mut self, token: &Token<'t>, is_certain: bool) {
        let rest = self.tokens.after(token);
        let Some(next) = rest.peek() else { return };
        if self.past.in_declarations {
            if self.context.is_function_body() && !token.is("begin") && !token.is("declare") {
                declaration::types(self.context, rest).iter().for_each(|declared| self.found.declare(declared));
            }
            return;
        }
        self.past.has_branched |= token.is("exit");
        if token.is("commit") || token.is("rollback") {
            self.found.note(Traits::ENDS_INSIDE);
        }
        if token.is("exception") && next.is("when") {
            self.found.note(Traits::CATCHES);
            if self.context.is_outermost {
                self.found.unsettle();
            }
        }
        let is_operand = match next.kind {
            TokenKind::Word => ["end", "else", "when"].iter().any(|word| next.is(word)),
            TokenKind::Operator => next.text != b"*" && next.text != b"<<",
            TokenKind::Punct(byte) => byte != b'(',
            kind => kind == TokenKind::Cast,
        };
        if is_operand {
            return;
        }
        if token.is("declare") {
            self.past.in_declarations = true;
        } else if token.is("execute") {
            self.calls.execute(self.found, self.context, rest);
        } else if !PLPGSQL_OWN.iter().any(|word| token.is(word)) {
            let kind = self.statement.kind;
            self.open(token);
            if !is_certain && !token.is("create") && matches!(self.statement.kind, Kind::Inert | Kind::Utility) {
                self.statement.kind = kind;
                self.found.limit_evaluation(Evaluates::All);
            }
        }
    }

    /// Reads the first words of a statement. Returns what they say, less what is kept in `self.statement`.
    fn open(&mut self, token: &Token<'t>) -> Opening {
        let mut opening = statement::open(self.found, self.context, token, self.tokens.after(token));
        let statement = &mut self.statement;
        statement.kind = opening.kind.unwrap_or(statement.kind);
        (statement.command, statement.only_sets) = (opening.command.take(), opening.only_sets);
        statement.is_control = opening.verb.is_some();
        if opening.kind == Some(Kind::TemporaryTable) {
            statement.set_aside |= self.found.withdraw(Effects::all());
        }
        opening
    }

    fn end_statement(&mut self) {
        let Statement { kind, mut command, only_sets, is_control, start, end, set_aside, .. } =
            std::mem::take(&mut self.statement);
        for (text, context) in self.found.take_nested() {
            body(self.found, &text, context);
        }
        if kind == Kind::TemporaryTable {
            if self.found.effects().intersects(LASTING) && !self.context.has_holes {
                self.found.raise(Effects::OPAQUE);
            }
            // Its columns may be serial.
            self.found.raise(Effects::NEXTVAL);
        }
        self.found.raise(set_aside);
        if kind != Kind::Inert {
            self.found.touch_unnamed();
        }
        if self.context.is_outermost {
            let emptied = self.found.end_statement(!self.past.has_branched);
            if !emptied.is_empty() {
                command = Some(CommandKind::NeedsDatabasesEmpty(emptied));
            }
        }
        if let Some(kind) = command.filter(|_| self.context.is_clients()) {
            self.found.details().commands.push(Command { index: self.outline.count, span: start..end, kind });
        }
        if self.context.is_clients() && self.found.traits().contains(Traits::RESETS_INSIDE) {
            self.calls.check_reset(self.found, self.context, self.tokens.within(start..end));
        }
        self.past.does_more_than_set |= !only_sets && !self.calls.only_sets(start);
        let needs_none = || self.tokens.within(start..end).next().is_some_and(|it| Head::of(&it) == Head::NoSnapshot);
        self.past.takes_snapshot |= !is_control && (kind != Kind::Inert || !needs_none());
        self.outline.count += 1;
        self.place = Place::Start;
    }
}
