//! The loop over tokens: where statements start and end, and how each name is used.

use crate::sql::catalog::Entry;
use crate::sql::hints::{Command, CommandKind, Effects};
use crate::sql::key::{Key, Use, mix};
use crate::sql::lexer::{Quoting, Token, TokenKind, Tokens, tokens};
use crate::sql::scan::dynamic::Fragments;
use crate::sql::scan::parentheses::Parentheses;
use crate::sql::scan::{Context, Findings, bulk};
use crate::sql::vocabulary::{Keyword, QUERIES, Special};

/// No date or time is written with more bytes than this, blanks aside.
const MAX_DATE_LEN: usize = 256;

pub(super) fn walk(findings: &mut Findings<'_>, text: &[u8], context: Context) {
    let mut walk = Walk {
        found: findings,
        context,
        tokens: tokens(text, context.dialect),
        statement: Statement::default(),
        count: 0,
        place: Place::Start,
        in_declarations: false,
        has_called_wrapper: false,
        fragments: Fragments::default(),
    };
    walk.run();
}

pub(super) struct Walk<'w, 'c, 't> {
    pub found: &'w mut Findings<'c>,
    pub context: Context,
    pub tokens: Tokens<'t>,
    pub statement: Statement,
    /// Of the statements that have ended, not counting empty ones.
    pub count: usize,
    place: Place,
    /// Between `DECLARE` and `BEGIN` in PL/pgSQL.
    pub in_declarations: bool,
    pub has_called_wrapper: bool,
    pub fragments: Fragments,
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
pub(super) struct Statement {
    pub kind: Kind,
    pub command: Option<CommandKind>,
    pub start: usize,
    end: usize,
    pub open: Parentheses,
    previous: Keyword,
    lead: Lead,
    follows_dot: bool,
    /// What is done to the relation that is named next.
    pub target: &'static [Use],
    inserted: Option<Key>,
    updated: Option<Key>,
    /// The effects of earlier statements, while those of this one are kept apart.
    pub set_aside: Effects,
}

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
        let (mut next, mut shape) = (self.tokens.next(), 0);
        let is_long = self.context.nesting == 0 && self.tokens.text.len() >= bulk::MIN_TEXT_LEN;
        while let Some(token) = next {
            next = self.tokens.next();
            let word = if token.is_name() { self.name(&token, next.as_ref()) } else { self.symbol(&token) };
            shape = mix(shape, word);
            if is_long && token.is_punct(b',') {
                let resumed = self.skip_literals(token.end());
                if resumed > token.end() {
                    self.tokens.at = resumed;
                    next = self.tokens.next();
                }
            }
        }
        if self.place != Place::Start {
            self.end_statement();
        }
        if self.context.nesting == 0 {
            self.found.hints.shape = shape;
            self.found.hints.lone = self.count <= 1;
        } else {
            self.found.raise(self.fragments.effects());
        }
    }

    /// Returns what the token adds to the shape.
    #[inline]
    fn name(&mut self, token: &Token<'t>, next: Option<&Token<'t>>) -> u64 {
        let key = self.context.key(token);
        let entry = self.found.catalog.entry(key);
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
            return key.0;
        } else {
            let is_called = next_kind == Some(TokenKind::Punct(b'('));
            self.mention(key, entry, follows_dot && !is_called);
            let is_inserted = !self.statement.target.is_empty() && self.take_target(key, entry, keyword);
            if is_called && !is_inserted {
                self.call(token, key, entry);
            }
            if !matches!(keyword, Keyword::None | Keyword::Other) {
                self.keyword(token, keyword);
            }
        }
        self.statement.previous = keyword;
        self.statement.lead = match keyword {
            Keyword::None if self.found.catalog.is_loaded() => Lead::List,
            Keyword::As | Keyword::Defines | Keyword::Execute => Lead::List,
            _ => Lead::Call,
        };
        key.0
    }

    #[inline]
    fn mention(&mut self, key: Key, entry: Option<&Entry>, is_field: bool) {
        self.found.touch_entry(key, entry, Use::Read);
        if is_field {
            self.found.touch_entry(key, entry, Use::Field);
            if let Some(special) = entry.and_then(|entry| entry.special) {
                self.field_call(special);
            }
        }
        match self.statement.kind {
            Kind::Each(how) => self.found.touch_entry(key, entry, how),
            Kind::TemporaryTable => self.found.touch_entry(key, entry, Use::Defaults),
            _ => {}
        }
    }

    /// Returns whether the name is that of a table which gets new rows.
    fn take_target(&mut self, key: Key, entry: Option<&Entry>, keyword: Keyword) -> bool {
        if keyword == Keyword::Only {
            return false;
        }
        let uses = std::mem::take(&mut self.statement.target);
        uses.iter().for_each(|&how| self.found.touch_entry(key, entry, how));
        match uses[0] {
            Use::Insert => self.statement.inserted = Some(key),
            Use::Update => self.statement.updated = Some(self.statement.updated.map_or(key, |_| Key::ANY)),
            _ => {}
        }
        uses[0] == Use::Insert
    }

    fn call(&mut self, token: &Token<'t>, key: Key, entry: Option<&Entry>) {
        let Statement { kind, lead, open, .. } = self.statement;
        let may_be_call =
            lead == Lead::Call && (matches!(kind, Kind::Query | Kind::Prepare) || open.select_depth.is_some());
        let mut rest = self.tokens.after(token);
        if key == Key::ANY {
            return if may_be_call {
                self.call_of_hole(rest)
            };
        }
        self.found.touch_entry(key, entry, Use::Call);
        match entry {
            Some(entry @ &Entry { wraps: Some(action), .. }) => self.wrapper_call(token, entry, action, rest),
            Some(Entry { special: None, .. }) => {}
            Some(&Entry { special: Some(special), .. }) => {
                rest.next();
                match special {
                    Special::Lock { action, shared } => self.lock_call(token, key, action, shared, rest),
                    Special::SetConfig => self.set_config_call(rest),
                    Special::CurrentSetting => self.current_setting_call(token, rest),
                    Special::RunsSql(places) => self.sql_running_call(places, rest),
                }
            }
            None if may_be_call && self.found.catalog.is_loaded() && !defines_query(rest) => {
                self.found.raise(Effects::UNKNOWN | Effects::IMPURE);
            }
            None => {}
        }
    }

    /// A keyword that is not reserved may be a column's name, so each arm must be harmless in that case.
    fn keyword(&mut self, token: &Token<'t>, keyword: Keyword) {
        let statement = &mut self.statement;
        match (statement.previous, keyword) {
            (_, Keyword::Select) => _ = statement.open.select_depth.get_or_insert(statement.open.depth),
            (Keyword::Insert, Keyword::Into) => self.write(Use::INSERT),
            (Keyword::Merge, Keyword::Into) => self.write(Use::MERGE),
            (Keyword::Delete, Keyword::From) => self.write(&[Use::Delete]),
            (Keyword::Do, Keyword::Update) if statement.inserted.is_some() => {
                statement.inserted.into_iter().for_each(|key| self.found.touch(key, Use::Update));
            }
            (_, Keyword::Update) => self.write(&[Use::Update]),
            (Keyword::For | Keyword::Key, Keyword::Share) => self.found.raise(Effects::IMPURE),
            (_, Keyword::Default) => statement.updated.into_iter().for_each(|key| self.found.touch(key, Use::Defaults)),
            (Keyword::As, Keyword::Execute) if statement.kind == Kind::Utility && statement.open.depth == 0 => {
                self.execute(self.tokens.after(token));
            }
            (_, Keyword::As) if statement.kind == Kind::TemporaryTable && statement.open.depth == 0 => {
                statement.kind = Kind::Utility;
            }
            _ => {}
        }
        if self.context.is_plpgsql {
            self.plpgsql_keyword(token, keyword);
        } else if keyword == Keyword::Into && self.statement.open.select_depth.is_some() {
            self.select_into(self.tokens.after(token));
        }
    }

    fn plpgsql_keyword(&mut self, token: &Token<'t>, keyword: Keyword) {
        match (self.statement.previous, keyword) {
            (Keyword::Query | Keyword::In | Keyword::For, Keyword::Execute) => {
                self.dynamic_statement(self.tokens.after(token));
            }
            (_, Keyword::Begin | Keyword::Then | Keyword::Else | Keyword::Loop) if self.statement.open.depth == 0 => {
                self.in_declarations &= keyword != Keyword::Begin;
                self.place = Place::PossibleStart;
            }
            (_, Keyword::Declare) if self.in_declarations => self.place = Place::PossibleStart,
            _ => {}
        }
    }

    fn write(&mut self, uses: &'static [Use]) {
        self.statement.target = uses;
        self.found.raise(Effects::IMPURE);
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
        if previous != Keyword::Only {
            statement.target = &[];
        }
        match token.kind {
            TokenKind::Punct(b'(') => statement.open.push(matches!(previous, Keyword::On | Keyword::Operator)),
            TokenKind::Punct(b')') => statement.lead = if statement.open.pop() { Lead::Call } else { Lead::List },
            TokenKind::Punct(b';') => statement.open.select_depth = None,
            TokenKind::Cast => statement.lead = Lead::List,
            TokenKind::Operator => return self.operator(token),
            TokenKind::String(_) => self.string(token),
            TokenKind::Unterminated if self.context.has_holes => self.found.raise(Effects::ARBITRARY),
            // Postgres will refuse it, unless it reads the text in another dialect.
            TokenKind::Unterminated => self.found.raise(Effects::DYNAMIC),
            _ => {}
        }
        if let TokenKind::Punct(byte) = token.kind { u64::from(byte) } else { 0 }
    }

    fn operator(&mut self, token: &Token<'t>) -> u64 {
        let key = Key::of(token.text);
        self.found.touch(key, Use::Call);
        // The end of a label.
        if self.context.is_plpgsql && token.text == b">>" && self.statement.open.depth == 0 {
            self.place = Place::PossibleStart;
        }
        key.0
    }

    fn string(&mut self, token: &Token<'t>) {
        if self.context.nesting > 0 {
            self.fragments.see_string(token.text);
        } else if is_relative_time(token, self.context) {
            self.found.raise(Effects::NOW_LITERAL);
        }
    }

    fn start_statement(&mut self, token: &Token<'t>, keyword: Keyword, key: Key) {
        let is_certain = std::mem::replace(&mut self.place, Place::Inside) == Place::Start;
        if is_certain {
            self.statement.start = token.start;
        }
        if key == Key::ANY && !self.in_declarations {
            self.found.raise(Effects::ARBITRARY);
        } else if self.context.is_plpgsql {
            self.plpgsql_head(token, is_certain);
        } else {
            self.sql_head(token, keyword);
        }
    }

    fn end_statement(&mut self) {
        let statement = std::mem::take(&mut self.statement);
        self.finish(statement.kind, statement.set_aside);
        if let Some(kind) = statement.command.filter(|_| self.context.nesting == 0) {
            let command = Command { index: self.count, span: statement.start..statement.end, kind };
            self.found.hints.details_mut().commands.push(command);
        }
        self.count += 1;
        self.place = Place::Start;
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

/// Whether a string may be read as a date or a time that depends on the moment.
fn is_relative_time(token: &Token<'_>, context: Context) -> bool {
    // Each of the words has one of these letters.
    let has_letter = || token.text.iter().any(|byte| matches!(byte, b'w' | b'W' | b'y' | b'Y'));
    if token.kind == TokenKind::String(Quoting::Standard) && token.text.len() <= MAX_DATE_LEN && !has_letter() {
        return false;
    }
    let value = token.string(context.dialect).unwrap_or_default();
    let value = value.trim_ascii();
    if value.len() > MAX_DATE_LEN {
        // An array, a range or a row. Searching it would cost more than the caution does.
        return matches!(value[0], b'{' | b'[' | b'(');
    }
    let mut words = value.split(|byte| !byte.is_ascii_alphabetic());
    words
        .any(|word| ["now", "today", "tomorrow", "yesterday"].iter().any(|it| word.eq_ignore_ascii_case(it.as_bytes())))
}
