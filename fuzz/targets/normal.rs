//! The text under which statements are counted and shown.

use pgpin::sql::{Dialect, TokenKind, normalize, tokens};

/// A `%` in the input stands for this, in a literal that must not be shown.
const SECRET: &str = "hunter2";

pub fn run(text: &[u8]) {
    let normal = normalize(text);
    assert!(!normal.text.contains(char::is_control));

    let parts: Vec<_> = text.split(|&byte| byte == b'%').collect();
    let filled = parts.join(format!("'{SECRET}'").as_bytes());
    let shown = normalize(&filled).text;
    for has_standard_strings in [false, true] {
        let all = tokens(&filled, Dialect::new(b"UTF8", b"UTF8", has_standard_strings));
        let others: Vec<_> = all.filter(|token| !matches!(token.kind, TokenKind::String(_))).collect();
        if !others.iter().any(|token| String::from_utf8_lossy(token.text).contains(SECRET)) {
            assert!(!shown.contains(SECRET), "{shown}");
        }
    }
}
