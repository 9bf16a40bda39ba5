//! The single pass over a text. [`walk`] sees every token; the other files look ahead from the few that matter.

mod bulk;
mod cursor;
mod dynamic;
mod foreign;
mod lock;
mod parentheses;
mod setting;
mod statement;
mod walk;
mod wrapper;

pub(super) use setting::SetConfig;

use crate::sql::catalog::{Catalog, Entry, Language, ReachId};
use crate::sql::dialect::{Dialect, Multibyte};
use crate::sql::hints::{Effects, Hints};
use crate::sql::key::{Key, Use};
use crate::sql::lexer::{Quoting, Token, TokenKind, tokens};

/// Text in text, such as a `DO` block that runs a `DO` block, is followed this deep.
const MAX_NESTING: u8 = 4;

/// What `text` may do. It may hold several statements. Allocates nothing for ordinary ones.
pub fn analyze(text: &[u8], dialect: Dialect, catalog: &Catalog) -> Hints {
    let mut findings = Findings::new(catalog, Hints { lone: true, ..Hints::default() }, None);
    findings.allow_for(text);
    walk::walk(&mut findings, text, Context { dialect, is_plpgsql: false, nesting: 0, has_holes: false });
    if dialect.multibyte.converts_to_ascii(text) {
        findings.raise(Effects::ARBITRARY);
    }
    findings.hints
}

/// Analyses code that is stored in the catalog, whose names cannot be looked up yet.
pub(super) fn examine<'c>(builtins: &'c Catalog, code: impl FnOnce(&mut Findings<'c>)) -> Findings<'c> {
    let mut findings = Findings::new(builtins, Hints::default(), Some(Vec::new()));
    code(&mut findings);
    findings
}

pub(super) struct Findings<'c> {
    catalog: &'c Catalog,
    pub hints: Hints,
    /// The names that stored code uses. `None` for a client's text.
    pub links: Option<Vec<(Key, Use)>>,
    /// The databases that the statement needs empty.
    emptied: Vec<Box<[u8]>>,
    /// How many more bytes may be read ahead. It keeps the work linear however calls are nested.
    fuel: usize,
}

/// Where a text comes from.
#[derive(Clone, Copy)]
struct Context {
    dialect: Dialect,
    is_plpgsql: bool,
    /// Zero for the client's own text.
    nesting: u8,
    /// It is dynamic SQL, with [`dynamic::HOLE`] wherever a value will be put in.
    has_holes: bool,
}

impl<'c> Findings<'c> {
    fn new(catalog: &'c Catalog, hints: Hints, links: Option<Vec<(Key, Use)>>) -> Self {
        Self { catalog, hints, links, emptied: Vec::new(), fuel: 0 }
    }

    #[inline]
    pub fn raise(&mut self, effects: Effects) {
        self.hints.effects |= effects;
    }

    pub fn stored_body(&mut self, body: &[u8], language: Language, dialect: Dialect) {
        self.allow_for(body);
        self.body(body, language, Context { dialect, is_plpgsql: false, nesting: 0, has_holes: false });
    }

    /// Code runs a statement that is known only in part.
    pub fn dynamic(&mut self) {
        self.raise(Effects::DYNAMIC);
        self.touch(Key::NAMED_SETTINGS, Use::Read);
    }

    /// Code runs a `SELECT` of which nothing more is known.
    pub fn unknown_query(&mut self) {
        self.dynamic();
        self.touch(Key::ANY, Use::Read);
    }

    fn allow_for(&mut self, text: &[u8]) {
        self.fuel = text.len().saturating_mul(8).saturating_add(4096);
    }

    /// Takes `len` bytes from the allowance. Without them, the worst is assumed.
    fn spend(&mut self, len: usize) -> bool {
        self.fuel = self.fuel.saturating_sub(len);
        if self.fuel == 0 {
            self.raise(Effects::ARBITRARY);
        }
        self.fuel > 0
    }

    /// Follows code that the text of `outer` runs.
    fn body(&mut self, body: &[u8], language: Language, outer: Context) {
        if outer.nesting == MAX_NESTING {
            return self.raise(Effects::ARBITRARY);
        }
        let mut context = Context { is_plpgsql: language == Language::Plpgsql, nesting: outer.nesting + 1, ..outer };
        if !matches!(language, Language::Sql | Language::Plpgsql) {
            return self.foreign_body(body, context.dialect);
        }
        walk::walk(self, body, context);
        // It is read when it runs, under whatever `standard_conforming_strings` is by then.
        context.dialect.backslashes ^= true;
        if body.contains(&b'\\') && tokens(body, context.dialect).all(|token| token.kind != TokenKind::Unterminated) {
            walk::walk(self, body, context);
        }
    }

    fn touch(&mut self, key: Key, how: Use) {
        self.touch_entry(key, self.catalog.entry(key), how);
    }

    #[inline]
    fn touch_entry(&mut self, key: Key, entry: Option<&Entry>, how: Use) {
        if let Some(links) = &mut self.links {
            links.push((key, how));
        }
        if let Some(entry) = entry {
            self.reach(entry.reaches[how as usize]);
        }
    }

    #[inline]
    fn reach(&mut self, id: ReachId) {
        if id != 0 {
            let reach = self.catalog.reach(id);
            self.raise(reach.effects);
            reach.settings.iter().for_each(|name| self.name_setting(name));
            reach.resets.iter().for_each(|name| self.reset_inside(name));
        }
    }
}

impl Context {
    #[inline]
    fn key(&self, token: &Token<'_>) -> Key {
        let is_plain = !self.dialect.foreign_names && !self.has_holes;
        match token.kind {
            TokenKind::Word if is_plain => Key::of(token.text),
            TokenKind::Word => self.key_of_name(token.text),
            TokenKind::Quoted if token.text.iter().filter(|&&byte| byte == b'"').count() == 2 => {
                self.key_of_name(&token.text[1..token.text.len() - 1])
            }
            _ => self.key_of_name(&token.name(self.dialect).unwrap_or_default()),
        }
    }

    fn key_of_name(&self, name: &[u8]) -> Key {
        if self.has_holes && name.contains(&dynamic::HOLE[0]) {
            Key::ANY
        } else if self.dialect.foreign_names {
            Key::in_any_encoding(name)
        } else {
            Key::of(name)
        }
    }

    /// The value of a string that holds code, unless escapes have mixed another encoding into it.
    fn code(&self, token: &Token<'_>) -> Option<Vec<u8>> {
        let code = token.string(self.dialect)?;
        let has_escapes = matches!(token.kind, TokenKind::String(Quoting::Escaped | Quoting::Unicode));
        (self.dialect.multibyte == Multibyte::Safe || !has_escapes || code.is_ascii()).then(|| code.into_owned())
    }
}
