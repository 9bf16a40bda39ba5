//! Statement text to hints: what it may do to its session, by itself or through the catalog. No I/O.

pub mod catalog;
mod decode;
mod dialect;
mod hints;
mod key;
mod lexer;
mod mentions;
mod redact;
mod scan;
mod vocabulary;

pub use catalog::Catalog;
pub use dialect::Dialect;
pub use hints::{
    ALL_SETTINGS, BoundSetting, Command, CommandKind, Details, Effects, Hints, KeyExpr, LockAction, LockCall, NewValue,
    Operand, Verb,
};
pub use lexer::{Quoting, Token, TokenKind, Tokens, tokens};
pub use mentions::mentioned_settings;
pub use redact::redact;
pub use scan::analyze;
