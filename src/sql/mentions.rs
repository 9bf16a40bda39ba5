//! What bytes mention, whether as SQL or not.

use super::{Dialect, tokens};

/// A longer word is taken for data.
const MAX_LEN: usize = 256;

/// The dotted names that follow `SET` or `set_config` anywhere in `bytes`, at any depth of quoting, in lower case.
pub fn mentioned_settings(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    // An `E` is the prefix of a string.
    let words =
        words(bytes).filter(|word| !matches!(word, [] | [b'e' | b'E']) && !word.eq_ignore_ascii_case(b"session"));
    let mut is_expected = false;
    words.filter_map(move |word| {
        let last = word.rsplit(|byte| b".$".contains(byte)).next().unwrap_or_default();
        let sets = last.eq_ignore_ascii_case(b"set") || last.eq_ignore_ascii_case(b"set_config");
        std::mem::replace(&mut is_expected, sets).then_some(word).and_then(dotted_name)
    })
}

/// All dotted names in `bytes`, likewise.
pub fn dotted_names(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    words(bytes).filter_map(dotted_name)
}

fn words(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|byte| !byte.is_ascii_alphanumeric() && !b"_.$\"".contains(byte))
}

fn dotted_name(word: &[u8]) -> Option<Vec<u8>> {
    (word.len() <= MAX_LEN && word.contains(&b'.'))
        .then(|| word.iter().filter(|&&byte| byte != b'"').map(u8::to_ascii_lowercase).collect())
}

/// Whether these digits stand anywhere in `bytes` with no others beside them.
pub fn mentions_number(bytes: &[u8], number: i32) -> bool {
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(number).as_bytes();
    bytes.split(|byte| !byte.is_ascii_digit()).any(|run| run == digits)
}

/// Whether a statement's first word is one for which a read-only transaction refuses it before any of it runs.
pub fn starts_with_write(text: &[u8]) -> bool {
    let words = ["insert", "update", "delete", "merge", "truncate", "create", "alter", "drop"];
    tokens(text, Dialect::default()).next().is_some_and(|token| words.iter().any(|word| token.is(word)))
}
