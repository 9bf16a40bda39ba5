//! SASLprep (RFC 4013) as `pg_saslprep` has it. That looks for prohibited characters before it normalises, where the
//! RFC and `stringprep::saslprep` look afterwards, and both sides of a login must derive the same keys.

use stringprep::tables;
use unicode_normalization::UnicodeNormalization;

const PROHIBITED: [fn(char) -> bool; 9] = [
    tables::ascii_control_character,
    tables::non_ascii_control_character,
    tables::private_use,
    tables::non_character_code_point,
    tables::inappropriate_for_plain_text,
    tables::inappropriate_for_canonical_representation,
    tables::change_display_properties_or_deprecated,
    tables::tagging_character,
    tables::unassigned_code_point,
];

/// `None` for a password that is to be used as it is.
pub fn saslprep(password: &[u8]) -> Option<String> {
    let spaced = str::from_utf8(password).ok()?.replace(tables::non_ascii_space_character, " ");
    let mapped = spaced.replace(tables::commonly_mapped_to_nothing, "");
    let mixes_directions = mapped.contains(tables::bidi_r_or_al)
        && (mapped.contains(tables::bidi_l)
            || !mapped.starts_with(tables::bidi_r_or_al)
            || !mapped.ends_with(tables::bidi_r_or_al));
    let is_refused = mapped.is_empty() || mixes_directions || PROHIBITED.iter().any(|table| mapped.contains(table));
    (!is_refused).then(|| mapped.nfkc().collect())
}
