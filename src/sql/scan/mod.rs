//! The single pass over a text.
//!
//! [`walk`] sees every token. From the few that matter, the other files look ahead, and report to [`findings`].

mod bulk;
mod calls;
mod context;
mod cursor;
mod ddl;
mod declaration;
mod dynamic;
mod findings;
mod foreign;
mod literal;
mod lone;
mod parentheses;
mod reading;
mod reset;
mod setting;
mod statement;
mod walk;
mod writes;

pub(super) use declaration::Declared;
pub(super) use findings::{Code, Findings};
pub(super) use lone::wrapped_action;
pub(super) use reading::read_setting;
pub use reset::reset_tags;
pub(super) use setting::{Caller, SetConfig, partial_name, set, set_config, set_for_call};

use crate::sql::catalog::{Catalog, Names};
use crate::sql::dialect::Dialect;
use crate::sql::hints::{Effects, Hints, Traits};
use crate::sql::lexer::tokens;
use crate::sql::scan::context::Context;
use crate::sql::vocabulary::Language;

/// What `text` may do. It may hold several statements. Allocates nothing for ordinary ones.
pub fn analyze(text: &[u8], dialect: Dialect, catalog: &Catalog) -> Hints {
    let mut found = Findings::of_text(catalog.names(), catalog.doubt(), text);
    let outline = walk::walk(&mut found, text, Context::of_text(dialect));
    if !text.is_ascii() {
        found.note(Traits::DEPENDS_ON_CONTEXT);
        if dialect.multibyte.converts_to_ascii(text) {
            found.arbitrary();
        }
    }
    if found.effects().intersects(Effects::RELEASES) && reset::is_only_resets(text, dialect) {
        found.note(Traits::ONLY_RESETS);
    }
    let walk::Outline { shape, first, head, begin, count } = outline;
    Hints { shape, first, head, begin, lone: count <= 1, ..found.into_hints() }
}

/// Where the last token of the first statement that is not empty ends, or 0 if there is none.
pub fn first_statement_end(text: &[u8], dialect: Dialect) -> usize {
    let mut rest = tokens(text, dialect);
    while rest.eat_symbol(";") {}
    let mut head = rest.clone();
    let is_routine =
        (head.eat_phrase("create or replace") || head.eat("create")) && head.eat_any(&["function", "procedure"]);
    rest.statement_or_routine(is_routine).last().map_or(0, |token| token.end())
}

/// Analyses code that is stored in the catalog, whose names cannot be looked up yet.
pub(super) fn examine(code: impl FnOnce(&mut Findings<'_>)) -> Code {
    let mut found = Findings::of_stored_code(Names::built_in());
    code(&mut found);
    found.into_code()
}

/// Follows the body of a function.
pub(super) fn stored_body(found: &mut Findings<'_>, body: &[u8], language: Language, dialect: Dialect) {
    found.fuel.allow_for(body);
    walk::body(found, body, Context::of_function(dialect, language));
}
