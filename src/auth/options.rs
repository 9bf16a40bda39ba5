//! The `options` of a StartupMessage: a backend's command line, whose switches stand for settings.

use crate::config::split_options;
use crate::wire::{PgError, SqlState};

type Setting = (Vec<u8>, Vec<u8>);

/// A setting or an error for each switch. Follows `process_postgres_switches` in Postgres's `postgres.c`, but for its
/// debugging switches.
pub fn read(options: &[u8]) -> impl Iterator<Item = Result<Setting, PgError>> {
    let mut words = split_options(options);
    words.pop_if(|last| last == b"--");
    let mut words = words.into_iter();
    std::iter::from_fn(move || Some(switch(&words.next()?, &mut words)))
}

fn switch(word: &[u8], rest: &mut impl Iterator<Item = Vec<u8>>) -> Result<Setting, PgError> {
    let mut argument = |attached: &[u8]| match attached {
        [] => rest.next().ok_or_else(|| invalid(word)),
        _ => Ok(attached.to_vec()),
    };
    match word {
        [b'-', b'c', attached @ ..] => assignment(&argument(attached)?),
        [b'-', b'-', text @ ..] => assignment(text),
        [b'-', b'S', attached @ ..] => Ok((b"work_mem".to_vec(), argument(attached)?)),
        [b'-', b'f', attached @ ..] => {
            Ok((plan_type(&argument(attached)?).ok_or_else(|| invalid(word))?, b"off".to_vec()))
        }
        b"-e" => Ok((b"datestyle".to_vec(), b"euro".to_vec())),
        _ => Err(invalid(word)),
    }
}

fn assignment(text: &[u8]) -> Result<Setting, PgError> {
    let Some(at @ 1..) = memchr::memchr(b'=', text) else {
        let message = format!("\"{}\" in the startup parameter \"options\" requires a value", text.escape_ascii());
        return Err(PgError::new(SqlState::SYNTAX_ERROR, message));
    };
    let name = text[..at].iter().map(|&byte| if byte == b'-' { b'_' } else { byte });
    Ok((name.collect(), text[at + 1..].to_vec()))
}

fn plan_type(letter: &[u8]) -> Option<Vec<u8>> {
    let name = match letter.first()? {
        b's' => "enable_seqscan",
        b'i' => "enable_indexscan",
        b'o' => "enable_indexonlyscan",
        b'b' => "enable_bitmapscan",
        b't' => "enable_tidscan",
        b'n' => "enable_nestloop",
        b'm' => "enable_mergejoin",
        b'h' => "enable_hashjoin",
        _ => return None,
    };
    Some(name.into())
}

fn invalid(word: &[u8]) -> PgError {
    let message = format!("unsupported options startup parameter: {}", word.escape_ascii());
    PgError::new(SqlState::SYNTAX_ERROR, message).hint("Write a setting as -c name=value, with \\ before each space.")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(options: &str) -> Result<Vec<String>, SqlState> {
        let show = |(name, value): Setting| format!("{}:{}", name.escape_ascii(), String::from_utf8(value).unwrap());
        read(options.as_bytes()).map(|setting| setting.map(show).map_err(|error| error.code())).collect()
    }

    #[test]
    fn every_spelling_gives_a_setting() {
        let options = "  -c\ta=1=2 -cb= --work-mem=x-y -c c\\=German,\\ \\\\YMD -S 64 -fs -e --";
        let expected =
            ["a:1=2", "b:", "work_mem:x-y", "c:German, \\YMD", "work_mem:64", "enable_seqscan:off", "datestyle:euro"];
        assert_eq!(settings(options).unwrap(), expected);
    }

    #[test]
    fn anything_else_is_a_syntax_error() {
        for options in ["-c", "-c timezone", "-c =1", "-d 5", "word", "-fz", "-c a=1 b"] {
            assert_eq!(settings(options), Err(SqlState::SYNTAX_ERROR), "{options}");
        }
    }
}
