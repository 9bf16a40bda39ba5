//! Looking ahead. Each method that finds no match leaves the tokens where they were.

use std::ops::Range;

use crate::sql::hints::Operand;
use crate::sql::lexer::{Token, TokenKind, Tokens};

pub(super) const TEXT_TYPES: [&str; 2] = ["text", "varchar"];

impl<'a> Tokens<'a> {
    /// The tokens that follow `token`.
    pub(super) fn after(&self, token: &Token<'_>) -> Self {
        Self { at: token.end(), ..*self }
    }

    pub(super) fn within(&self, span: Range<usize>) -> Self {
        Self { text: &self.text[..span.end], at: span.start, ..*self }
    }

    /// The tokens up to the end of the statement, past the semicolons of a rule.
    pub(super) fn statement(&self) -> Self {
        self.statement_or_routine(false)
    }

    /// The same, and if it `is_routine`, past those of a SQL-standard body. Elsewhere `begin atomic` may be two names.
    pub(super) fn statement_or_routine(&self, is_routine: bool) -> Self {
        let (mut ahead, mut depth, mut in_body) = (self.clone(), 0, false);
        while let Some(token) = ahead.next() {
            depth += i32::from(token.is_punct(b'(')) - i32::from(token.is_punct(b')'));
            if is_routine && depth == 0 && token.is("begin") && ahead.eat("atomic") {
                in_body = !ahead.eat("end");
            } else if depth <= 0 && token.is_punct(b';') {
                if !in_body {
                    return self.within(self.at..token.start);
                }
                in_body = !ahead.eat("end");
            }
        }
        self.clone()
    }

    pub(super) fn peek(&self) -> Option<Token<'a>> {
        self.clone().next()
    }

    pub(super) fn is_done(&self) -> bool {
        self.peek().is_none_or(|token| token.is_punct(b';'))
    }

    pub(super) fn take_if(&mut self, wanted: impl FnOnce(&Token<'a>) -> bool) -> Option<Token<'a>> {
        let token = self.peek().filter(wanted)?;
        self.at = token.end();
        Some(token)
    }

    pub(super) fn eat(&mut self, word: &str) -> bool {
        self.eat_any(&[word])
    }

    pub(super) fn eat_any(&mut self, words: &[&str]) -> bool {
        self.take_if(|token| words.iter().any(|word| token.is(word))).is_some()
    }

    pub(super) fn eat_phrase(&mut self, phrase: &str) -> bool {
        let mut ahead = self.clone();
        let is_there = phrase.split(' ').all(|word| ahead.eat(word));
        if is_there {
            self.at = ahead.at;
        }
        is_there
    }

    /// Punctuation or an operator.
    pub(super) fn eat_symbol(&mut self, symbol: &str) -> bool {
        self.take_if(|token| token.text == symbol.as_bytes()).is_some()
    }

    pub(super) fn take_name(&mut self) -> Option<Box<[u8]>> {
        Some(self.take_if(Token::is_name)?.name(self.dialect)?.into())
    }

    /// The last part of a name that may have a schema.
    pub(super) fn take_qualified(&mut self) -> Option<Token<'a>> {
        let mut last = self.take_if(Token::is_name)?;
        while self.eat_symbol(".") {
            last = self.take_if(Token::is_name)?;
        }
        Some(last)
    }

    /// `[pg_catalog.]name(`
    pub(super) fn take_call(&mut self) -> Option<Token<'a>> {
        let mut ahead = self.clone();
        if ahead.eat("pg_catalog") && !ahead.eat_symbol(".") {
            return None;
        }
        let name = ahead.take_if(Token::is_name).filter(|_| ahead.eat_symbol("("))?;
        self.at = ahead.at;
        Some(name)
    }

    /// Skips a list in parentheses that holds no others.
    pub(super) fn skip_list(&mut self) {
        if self.eat_symbol("(") {
            self.find(|token| matches!(token.kind, TokenKind::Punct(b'(' | b')' | b';')));
        }
    }

    /// Whether nothing but `[[AS] alias]` is left of the text.
    pub(super) fn eat_last_alias(mut self) -> bool {
        let has_as = self.eat("as");
        self.take_if(|alias| alias.is_name() && (has_as || !(alias.is("isnull") || alias.is("notnull"))));
        self.all(|token| token.is_punct(b';'))
    }

    /// The one token that is left, if only parentheses, casts to `types` and one minus stand around it.
    pub(super) fn lone_value(mut self, types: &[&str]) -> Option<Value<'a>> {
        let (mut value, mut is_negative) = (None, false);
        while let Some(token) = self.next() {
            match token.kind {
                TokenKind::Punct(b'(' | b')') => {}
                TokenKind::Word if token.is("cast") => {}
                TokenKind::Cast | TokenKind::Word if token.kind == TokenKind::Cast || token.is("as") => {
                    _ = self.eat("pg_catalog") && self.eat_symbol(".");
                    self.eat_any(types).then_some(())?;
                }
                TokenKind::Operator if token.text == b"-" && value.is_none() && !is_negative => is_negative = true,
                _ if value.is_none() => value = Some(token),
                _ => return None,
            }
        }
        Some(Value { token: value?, is_negative })
    }
}

pub(super) struct Value<'a> {
    pub token: Token<'a>,
    pub is_negative: bool,
}

impl Value<'_> {
    pub fn param<T>(&self) -> Option<Operand<T>> {
        let digits = self.token.text.strip_prefix(b"$").filter(|_| self.token.kind == TokenKind::Param)?;
        let number = str::from_utf8(digits).ok()?.parse().ok()?;
        (number > 0 && !self.is_negative).then_some(Operand::Param(number))
    }
}

/// The arguments of a call. Only the places of the first few are kept.
pub(super) struct Arguments {
    pub spans: [Range<usize>; 3],
    pub count: usize,
    /// All that stands between the parentheses.
    pub inner: Range<usize>,
}

/// How many more bytes may be read ahead. It keeps the work linear however calls are nested.
#[derive(Default)]
pub(super) struct Fuel(usize);

impl Fuel {
    #[inline]
    pub fn allow_for(&mut self, text: &[u8]) {
        self.0 = text.len().saturating_mul(8).saturating_add(4096);
    }

    /// Takes `len` bytes from the allowance, and returns whether any is left.
    pub fn spend(&mut self, len: usize) -> bool {
        self.0 = self.0.saturating_sub(len);
        self.0 > 0
    }

    /// If so, something may have been missed, and the worst must be assumed.
    #[inline]
    pub fn has_run_out(&self) -> bool {
        self.0 == 0
    }

    /// Reads from just after an opening parenthesis to just after its match.
    pub(super) fn arguments(&mut self, tokens: &mut Tokens<'_>) -> Option<Arguments> {
        let start = tokens.at;
        let mut arguments = Arguments { spans: [0..0, 0..0, 0..0], count: 0, inner: start..start };
        let mut from = start;
        loop {
            let (span, stop) = self.expression(tokens, |token| token.is_punct(b','))?;
            if let Some(place) = arguments.spans.get_mut(arguments.count) {
                *place = from..span.end;
            }
            from = tokens.at;
            arguments.count += usize::from(!span.is_empty());
            arguments.inner.end = stop?.start;
            if !stop?.is_punct(b',') {
                return stop?.is_punct(b')').then_some(arguments);
            }
        }
    }

    /// Reads past the first `;`, unmatched `)` or `is_stop` outside parentheses. Returns what came before it, and it.
    pub(super) fn expression<'a>(
        &mut self,
        tokens: &mut Tokens<'a>,
        is_stop: impl Fn(&Token<'a>) -> bool,
    ) -> Option<(Range<usize>, Option<Token<'a>>)> {
        let (mut span, mut depth) = (tokens.at..tokens.at, 0_usize);
        if !self.spend(1) {
            return None;
        }
        let stop = tokens.find(|token| {
            match token.kind {
                TokenKind::Punct(b';') => return true,
                TokenKind::Punct(b')' | b']') if depth == 0 => return true,
                _ if depth == 0 && is_stop(token) => return true,
                TokenKind::Punct(b'(' | b'[') => depth += 1,
                TokenKind::Punct(b')' | b']') => depth -= 1,
                _ => {}
            }
            span.end = token.end();
            false
        });
        self.spend(tokens.at - span.start).then_some((span, stop))
    }
}
