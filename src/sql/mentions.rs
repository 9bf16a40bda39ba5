//! Custom settings that are named in bytes which cannot be analysed as SQL, but may come to be run as SQL.

/// The dotted names that follow `SET` or `set_config` anywhere in `bytes`, at any depth of quoting, in lower case.
pub fn mentioned_settings(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let words = bytes.split(|byte| !byte.is_ascii_alphanumeric() && !b"_.$\"".contains(byte));
    // An `E` is the prefix of a string.
    let words = words.filter(|word| !matches!(word, [] | [b'e' | b'E']));
    let mut is_expected = false;
    words.filter_map(move |word| {
        let last = word.rsplit(|byte| b".$".contains(byte)).next().unwrap_or_default();
        let sets = ["set", "session", "set_config"].iter().any(|it| last.eq_ignore_ascii_case(it.as_bytes()));
        let is_name = std::mem::replace(&mut is_expected, sets) && word.contains(&b'.');
        is_name.then(|| word.iter().filter(|&&byte| byte != b'"').map(u8::to_ascii_lowercase).collect())
    })
}
