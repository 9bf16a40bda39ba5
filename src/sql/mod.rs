//! Statement text to hints: what it may do to its session, by itself or through the catalog. No I/O.

mod decode;
mod dialect;
mod hints;
mod lexer;
mod redact;

pub use dialect::Dialect;
pub use hints::{
    BoundSetting, Command, CommandKind, Details, Effects, Hints, KeyExpr, LockAction, LockCall, Operand, Verb,
};
pub use lexer::{Quoting, Token, TokenKind, Tokens, tokens};
pub use redact::redact;

/// What is known of one database's functions and relations.
#[derive(Debug, Default)]
pub struct Catalog {}

impl Catalog {
    pub fn generation(&self) -> u64 {
        0
    }

    pub fn has_custom_setters(&self) -> bool {
        false
    }

    pub fn everywhere(&self) -> Effects {
        Effects::UNKNOWN | Effects::IMPURE
    }

    pub fn function_by_oid(&self, _oid: u32) -> Hints {
        Hints { effects: self.everywhere(), first: Verb::Other, lone: true, ..Hints::default() }
    }
}

/// Suspects every statement.
pub fn analyze(_text: &[u8], _dialect: Dialect, catalog: &Catalog) -> Hints {
    catalog.function_by_oid(0)
}
