//! SQL that code builds at run time.
//!
//! The expression that builds it is turned into a template, with a hole wherever a value goes, and the template is
//! analysed like any text. A hole is taken to be a name or a fragment of the statement that surrounds it. Where it
//! could be a statement of its own, or a setting's name, nothing is assumed.

use std::ops::Range;

use memchr::memmem;

use crate::sql::catalog::Clues;
use crate::sql::hints::Effects;
use crate::sql::lexer::{Token, TokenKind, Tokens, tokens};
use crate::sql::scan::context::{Context, HOLE};
use crate::sql::scan::cursor::TEXT_TYPES;
use crate::sql::scan::findings::Findings;
use crate::sql::vocabulary::{Language, QUERIES, Special};

/// Calls and parentheses in the expression are followed this deep.
const MAX_DEPTH: u8 = 8;

#[derive(Default)]
struct Template {
    text: Vec<u8>,
    /// Some hole may be more than a literal.
    is_open: bool,
}

impl Template {
    fn hole(&mut self) {
        self.text.extend_from_slice(HOLE);
        self.is_open = true;
    }

    fn literal_hole(&mut self) {
        self.text.extend([b"'", HOLE, b"'"].concat());
    }

    /// Appends what `format` makes of `pattern`.
    fn format(&mut self, pattern: &Self) {
        self.is_open |= pattern.is_open;
        let mut bytes = pattern.text.iter();
        while let Some(&byte) = bytes.next() {
            if byte != b'%' {
                self.text.push(byte);
                continue;
            }
            match bytes.find(|byte| !matches!(byte, b'0'..=b'9' | b'$' | b'-' | b'*')) {
                Some(b'%') => self.text.push(b'%'),
                Some(b'L') => self.literal_hole(),
                _ => self.hole(),
            }
        }
    }

    /// Whether it is `SELECT` and a hole, with no `FROM`: a way to evaluate whatever the caller likes.
    fn is_evaluator(&self, context: Context) -> bool {
        let mut words = tokens(&self.text, context.dialect);
        words.eat("select")
            && words.next().is_some_and(|token| token.text == HOLE)
            && !(words.eat_symbol(".") || words.eat_symbol("("))
            && !words.any(|token| token.is("from"))
    }
}

/// The calls that matter even in a string that is not seen to be run.
const WATCHED_CALLS: [&str; 4] = ["set_config", "current_setting", "current_user", "current_role"];

/// Notices one of the [`WATCHED_CALLS`] that sits in some string of a body, and may reach a hole from there.
#[derive(Default)]
pub(super) struct Fragments {
    /// How many more of each were seen in strings than in templates.
    unplaced: [isize; WATCHED_CALLS.len()],
    has_holes: bool,
}

impl Fragments {
    pub fn see_string(&mut self, text: &[u8]) {
        self.count(text, 1);
    }

    /// The body has ended.
    pub fn conclude(&self, found: &mut Findings<'_>) {
        let [sets, reads, user, role] = self.unplaced.map(|count| self.has_holes && count > 0);
        if sets {
            found.raise(Effects::SET_COMPUTED);
        }
        if reads {
            found.unseen_call(Special::CurrentSetting);
        }
        if user || role {
            found.clue(Clues::READS_SESSION);
        }
    }

    fn count(&mut self, text: &[u8], sign: isize) {
        let text = text.to_ascii_lowercase();
        for (unplaced, call) in self.unplaced.iter_mut().zip(WATCHED_CALLS) {
            *unplaced += sign * memmem::find_iter(&text, call).count() as isize;
        }
    }
}

/// Follows the expressions that build SQL in one text.
pub(super) struct Dynamic<'a, 'c, 't> {
    found: &'a mut Findings<'c>,
    fragments: &'a mut Fragments,
    context: Context,
    tokens: Tokens<'t>,
}

impl<'a, 'c, 't> Dynamic<'a, 'c, 't> {
    pub fn new(found: &'a mut Findings<'c>, fragments: &'a mut Fragments, context: Context, text: &'t [u8]) -> Self {
        Self { found, fragments, context, tokens: tokens(text, context.dialect) }
    }

    /// PL/pgSQL's `EXECUTE`.
    pub fn execute(&mut self, mut rest: Tokens<'t>) {
        let is_stop = |token: &Token<'_>| token.is("into") || token.is("using") || token.is("loop");
        let Some((span, _)) = self.found.fuel.expression(&mut rest, is_stop) else { return };
        let mut expression = rest.within(span.clone());
        let variable = expression.next().filter(|token| token.kind == TokenKind::Word && expression.is_done());
        match variable.and_then(|variable| self.assigned_queries(&variable)) {
            Some(templates) => templates.into_iter().for_each(|template| self.run_template(template)),
            None => self.run_expression(span),
        }
    }

    /// A call of a function that runs the SQL in some of its arguments.
    pub fn call(&mut self, places: u8, mut rest: Tokens<'t>) {
        self.found.raise(Effects::IMPURE);
        let Some(arguments) = self.found.fuel.arguments(&mut rest) else { return };
        // With three arguments, `ts_rewrite` takes no query.
        if places == 0b10 && arguments.count == 3 {
            return;
        }
        for (place, span) in arguments.spans.into_iter().enumerate().take(arguments.count) {
            let is_number = rest.within(span.clone()).all(|token| token.kind == TokenKind::Number);
            if places >> place & 1 == 1 && !is_number {
                self.run_expression(span);
            }
        }
    }

    fn run_expression(&mut self, span: Range<usize>) {
        let mut template = Template::default();
        self.concatenate(&mut template, self.tokens.within(span), "||", 0);
        self.run_template(template);
    }

    fn run_template(&mut self, template: Template) {
        self.fragments.count(&template.text, -1);
        if template.is_open {
            self.fragments.has_holes = true;
            self.found.dynamic();
        }
        if template.is_evaluator(self.context) {
            self.found.raise(Effects::SET_COMPUTED);
            self.found.unseen_call(Special::CurrentSetting);
        }
        if self.found.fuel.spend(template.text.len()) {
            let has_holes = self.context.has_holes || memmem::find(&template.text, HOLE).is_some();
            self.found.nest(template.text, Context { has_holes, ..self.context.inner(Language::Sql) });
        }
    }

    fn concatenate(&mut self, template: &mut Template, mut operands: Tokens<'t>, separator: &str, depth: u8) {
        while let Some((span, stop)) =
            self.found.fuel.expression(&mut operands, |token| token.text == separator.as_bytes())
        {
            let operand = operands.within(span);
            match separator {
                _ if depth == MAX_DEPTH => template.hole(),
                "||" => self.operand(template, operand, depth + 1),
                _ => self.concatenate(template, operand, "||", depth + 1),
            }
            if stop.is_none() {
                return;
            }
        }
    }

    fn operand(&mut self, template: &mut Template, mut operand: Tokens<'t>, depth: u8) {
        let value = operand.clone().lone_value(&TEXT_TYPES);
        if let Some(code) = value.and_then(|value| self.context.code(&value.token)) {
            return template.text.extend(code);
        }
        let function = operand.take_call();
        let arguments =
            (function.is_some() || operand.eat_symbol("(")).then(|| self.found.fuel.arguments(&mut operand));
        let Some(arguments) = arguments.flatten().filter(|_| operand.is_done()) else { return template.hole() };
        let inner = operand.within(arguments.inner);
        match function {
            None => self.concatenate(template, inner, "||", depth),
            Some(name) if name.is("concat") => self.concatenate(template, inner, ",", depth),
            Some(name) if name.is("quote_literal") || name.is("quote_nullable") => template.literal_hole(),
            Some(name) if name.is("format") => {
                let mut pattern = Template::default();
                self.concatenate(&mut pattern, operand.within(arguments.spans[0].clone()), "||", depth);
                template.format(&pattern);
            }
            Some(_) => template.hole(),
        }
    }

    /// All that a variable may hold, if it is a local one that is only ever given a query or made longer.
    fn assigned_queries(&mut self, variable: &Token<'t>) -> Option<Vec<Template>> {
        let mut body = self.tokens.within(0..self.tokens.text.len());
        self.found.fuel.spend(body.text.len()).then_some(())?;
        let name = variable.name(body.dialect)?;
        let is_variable = |token: &Token<'_>| token.name(self.context.dialect).is_some_and(|it| it == name);
        let mut assignments = Vec::new();
        let (mut previous, mut is_declared, mut has_begun) = (*variable, false, false);
        while let Some(token) = body.next() {
            has_begun |= token.is("begin");
            let starts = previous.is_punct(b';') || STARTERS.iter().any(|word| previous.is(word));
            let only_reads = (starts && token.is("raise")) || (previous.is("execute") && is_variable(&token));
            previous = token;
            if only_reads && token.is("raise") {
                previous = body.find(|token| token.is_punct(b';'))?;
            } else if !only_reads && is_variable(&token) {
                is_declared |= !has_begun && body.eat_any(&TEXT_TYPES);
                let is_assigned = body.eat_symbol(":=") || body.eat_symbol("=") || body.eat("default");
                (starts && is_declared && (is_assigned || body.is_done())).then_some(())?;
                let mut extension = body.clone();
                let extends = extension.take_if(is_variable).is_some() && extension.eat_symbol("||");
                let start = if extends { extension.at } else { body.at };
                previous = body.find(|token| token.is_punct(b';'))?;
                assignments.extend(is_assigned.then_some((extends, start..previous.start)));
            }
        }
        let mut templates: Vec<Template> = Vec::new();
        for (extends, span) in assignments {
            templates.extend((!extends).then(Template::default));
            let template = templates.last_mut()?;
            self.concatenate(template, self.tokens.within(span), "||", 0);
            // Which of the extensions run, and how often, is not known.
            template.is_open |= extends;
            tokens(&template.text, body.dialect).eat_any(&QUERIES).then_some(())?;
        }
        (!templates.is_empty()).then_some(templates)
    }
}

/// The words of PL/pgSQL that a statement or a declaration follows.
const STARTERS: [&str; 5] = ["begin", "declare", "else", "loop", "then"];
