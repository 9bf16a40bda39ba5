//! Strings whose value as a date, a time or an amount depends on when and where they are parsed.

use crate::sql::catalog::Clues;
use crate::sql::dialect::Dialect;
use crate::sql::hints::Traits;
use crate::sql::lexer::{Quoting, Token, TokenKind};
use crate::sql::settings::is_among;

/// No date or time is written with more bytes than this, blanks aside.
const MAX_DATE_LEN: usize = 256;

/// A longer string in a function's body, with its quotes, is taken for a message.
const MAX_STORED_LEN: usize = 64;

const RELATIVE_TIMES: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];

/// Whether a string may be read as a date or a time that depends on the moment.
pub(super) fn is_relative_time(token: &Token<'_>, dialect: Dialect) -> bool {
    // Each of the words has one of these letters.
    let has_letter = || token.text.iter().any(|byte| matches!(byte, b'w' | b'W' | b'y' | b'Y'));
    if token.kind == TokenKind::String(Quoting::Standard) && token.text.len() <= MAX_DATE_LEN && !has_letter() {
        return false;
    }
    let value = token.string(dialect).unwrap_or_default();
    let value = value.trim_ascii();
    if value.len() > MAX_DATE_LEN {
        // An array, a range or a row. Searching it would cost more than the caution does.
        return matches!(value[0], b'{' | b'[' | b'(');
    }
    words(value).any(|word| is_among(word, &RELATIVE_TIMES))
}

/// What a cached plan may keep of a string in a function's body.
pub(super) fn kept_in_plans(token: &Token<'_>, dialect: Dialect) -> (Traits, Clues) {
    let (mut traits, mut clues) = Default::default();
    if token.text.len() > MAX_STORED_LEN {
        return (traits, clues);
    }
    let value = token.string(dialect).unwrap_or_default();
    // Such as 'today 9:00 pm UTC' or '[now,infinity)', and not a message that has one of the words.
    let is_date_word = |word: &[u8]| word.len() <= 4 || is_among(word, &["infinity", "allballs"]);
    let (relative, others): (Vec<_>, Vec<_>) = words(&value).partition(|word| is_among(word, &RELATIVE_TIMES));
    let is_date = others.len() <= 2 && others.iter().all(|word| is_date_word(word));
    traits.set(Traits::PLANS_KEEP_TIME, !relative.is_empty() && (is_date || value.contains(&b'/')));

    let numbers: Vec<_> = value.split(|byte| !byte.is_ascii_digit()).map(<[u8]>::len).filter(|&len| len > 0).collect();
    let may_be_time = match numbers[..] {
        [8] | [8, _] | [4, _] | [_, 4] | [_, _, _, ..] => true,
        [_, _] => value.contains(&b':'),
        _ => false,
    };
    traits.set(Traits::PLANS_KEEP_CONTEXT, may_be_time);
    clues.set(Clues::HAS_AMOUNT, !numbers.is_empty() && others.len() <= 1);
    (traits, clues)
}

fn words(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value.split(|byte| !byte.is_ascii_alphabetic()).filter(|word| !word.is_empty())
}
