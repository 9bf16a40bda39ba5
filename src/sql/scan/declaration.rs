//! The types of PL/pgSQL's variables, which a backend looks up once, under the search path of the first caller.

use crate::sql::key::Key;
use crate::sql::lexer::{Token, TokenKind, Tokens};
use crate::sql::scan::context::Context;

/// A cursor's parameters are looked for in this many tokens.
const MAX_CURSOR_TOKENS: usize = 1024;

/// A type that is named, or that is copied from a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(in crate::sql) struct Declared {
    /// Of a type, or of a relation.
    pub name: Key,
    pub schema: Option<Key>,
    /// In `name.column%TYPE`.
    pub column: Option<Key>,
    pub is_array: bool,
    /// The caller's search path decides in which schema `name` is.
    pub follows_path: bool,
}

/// The types in one declaration. `rest` starts after the name of the variable.
pub(super) fn types(context: Context, mut rest: Tokens<'_>) -> Vec<Declared> {
    while rest.eat_any(&["constant", "no", "scroll"]) {}
    if !rest.eat("cursor") {
        return data_type(context, rest).unwrap_or_default();
    }
    let is_in_list = |token: &Token<'_>| !token.is("for") && !token.is("is") && !token.is_punct(b';');
    let marks = rest.clone().take(MAX_CURSOR_TOKENS).take_while(is_in_list);
    let marks = marks.filter(|token| matches!(token.kind, TokenKind::Punct(b'(' | b',')));
    let parameter = |mark: Token<'_>| {
        let mut rest = rest.after(&mark);
        rest.take_name().and_then(|_| data_type(context, rest))
    };
    marks.filter_map(parameter).flatten().collect()
}

/// What a type's name may stand for.
fn data_type(context: Context, mut rest: Tokens<'_>) -> Option<Vec<Declared>> {
    let mut parts = vec![rest.take_if(Token::is_name)?];
    while rest.eat_symbol(".") {
        parts.push(rest.take_if(Token::is_name)?);
    }
    let is_plain = !rest.eat_symbol("%");
    let is_copied = !is_plain && !rest.eat("rowtype") && rest.eat("type");
    let is_array = rest.eat_symbol("[") || rest.eat("array");
    let column = if is_copied { parts.pop().map(|it| context.key(&it)) } else { None };
    // `variable%TYPE` has no other part.
    let (name, schema) = (parts.pop()?, parts.pop().map(|it| context.key(&it)));
    let declared = Declared { name: context.key(&name), schema, column, is_array, follows_path: schema.is_none() };
    // The array of `name` is called `_name`.
    let text = name.name(context.dialect).filter(|_| is_plain).unwrap_or_default();
    let array =
        text.strip_prefix(b"_").map(|it| Declared { name: context.key_of_name(it), is_array: true, ..declared });
    Some([declared].into_iter().chain(array).collect())
}
