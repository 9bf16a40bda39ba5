//! Settings whose value is one of a few words, and help for a word that was misspelt.

/// An enum that is written as a word.
pub trait Word: Copy + PartialEq + 'static {
    /// Every spelling. The first one of a value is the one that is shown.
    const WORDS: &'static [(&'static str, Self)];

    fn word(self) -> &'static str {
        Self::WORDS.iter().find(|(_, value)| *value == self).map_or("", |(word, _)| word)
    }

    /// Reads a word, in any case.
    fn from_word(text: &str) -> Result<Self, String> {
        let found = Self::WORDS.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        found.map(|(_, value)| *value).ok_or_else(|| {
            let words: Vec<_> = Self::WORDS.iter().map(|(word, _)| *word).collect();
            format!("{}; the choices are {}", unknown("value", text, words.iter().copied()), words.join(", "))
        })
    }
}

/// Declares an enum with its spellings, as a [`Word`] that displays itself.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $($word:literal)|+,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name { $($(#[$doc])* $variant,)+ }

        impl $crate::config::Word for $name {
            const WORDS: &'static [(&'static str, Self)] = &[$($(($word, Self::$variant),)+)+];
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad($crate::config::Word::word(*self))
            }
        }
    };
}
pub(super) use words;

/// Says that `name` is no known `kind` of thing, and which valid name is nearest, if one is near.
pub(super) fn unknown<'a>(kind: &str, name: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let lower: String = name.to_lowercase().chars().take(64).collect();
    // A few slips of the keyboard, or the right name under the wrong table or with a word missing.
    let is_near = |valid: &&str| {
        let valid = valid.to_lowercase();
        let (short, long) = if valid.len() < lower.len() { (&valid, &lower) } else { (&lower, &valid) };
        let is_part = short.len() > 4 && (long.starts_with(short.as_str()) || long.ends_with(short.as_str()));
        is_part || strsim::damerau_levenshtein(&lower, &valid) <= (short.len() / 4).clamp(1, 3)
    };
    let likeness = |valid: &str| {
        strsim::jaro_winkler(&lower, &valid.to_lowercase()) + strsim::sorensen_dice(&lower, &valid.to_lowercase())
    };
    match valid.into_iter().filter(is_near).max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => format!("unknown {kind} {} (the nearest is {nearest:?})", quoted(name)),
        None => format!("unknown {kind} {}", quoted(name)),
    }
}

/// Whether a text looks like a connection string or a piece of one, which a slip may have put where no secret is expected.
pub(super) fn may_hold_password(text: &str) -> bool {
    text.contains("://") || text.to_ascii_lowercase().contains("password=")
}

/// A text that was written, as an error repeats it.
pub(super) fn quoted(text: &str) -> String {
    if may_hold_password(text) { "(hidden, as it looks like a connection string)".into() } else { format!("{text:?}") }
}
