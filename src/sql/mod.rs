//! Statement text to hints: what it may do to its session, by itself or through the catalog. No I/O.

pub mod catalog;
mod change;
mod decode;
mod dialect;
mod hints;
mod key;
mod lexer;
mod memory;
mod mentions;
mod normal;
mod redact;
mod scan;
pub mod settings;
mod vocabulary;

pub use catalog::{Catalog, CompiledEpoch};
pub use change::Change;
pub use dialect::Dialect;
pub use hints::{
    ALL_SETTINGS, Begin, BoundSetting, Command, CommandKind, Details, Effects, Head, Hints, Isolation, KeyExpr,
    LockAction, LockCall, NewValue, Operand, Signal, Target, Traits, Verb,
};
pub use lexer::{Quoting, Token, TokenKind, Tokens, tokens};
pub use memory::{CustomNames, FunctionId, Library, Memory};
pub use mentions::{dotted_names, mentioned_settings, mentions_number, starts_with_write};
pub use normal::{Normal, normalize};
pub use redact::redact;
pub use scan::{analyze, first_statement_end, reset_tags};
