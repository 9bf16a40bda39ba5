//! Names and values as SQL text, and durations as Postgres reads and prints them.
//!
//! pgpin's statements run under a client's `search_path`, role and encoding. So every name in them is qualified, and
//! text travels as hexadecimal bytes in the server's encoding.

use std::time::Duration;

use crate::sql::settings::is_among;

/// Postgres compares this much of a name (`NAMEDATALEN` less one).
pub(super) const NAME_LEN: usize = 63;

/// A `SET` statement. Unlike `set_config` it takes no snapshot, so `SET TRANSACTION` can still follow it. With
/// `exact`, a list keeps its spelling even if that takes a snapshot.
pub(super) fn set_sql(scope: &str, name: &[u8], value: &[u8], exact: bool) -> String {
    let is_list = is_among(name, &["search_path", "temp_tablespaces"]);
    let items = if is_list { split_names(value) } else { vec![value.into()] };
    let is_plain =
        |item: &Vec<u8>| item.iter().all(|byte| byte.is_ascii_lowercase() || matches!(byte, b'_' | b'0'..=b'9'));
    // `SET` would print such a list in its own way.
    let is_respelled = is_list && (value.is_empty() || items.join(&b", "[..]) != value || !items.iter().all(is_plain));
    // An identifier would be cut.
    if !name.is_ascii() || name.len() > NAME_LEN || (is_respelled && exact) {
        return format!(
            "SELECT pg_catalog.set_config({}, {}, {}) IS NULL",
            text_sql(name),
            text_sql(value),
            scope == "LOCAL"
        );
    }
    let literal =
        |item: &Vec<u8>| format!("E'{}'", item.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>());
    let name = String::from_utf8_lossy(name).replace('"', "\"\"");
    format!("SET {scope} \"{name}\" TO {}", items.iter().map(literal).collect::<Vec<_>>().join(", "))
}

/// A list of identifiers, as Postgres's `SplitIdentifierString` reads it.
fn split_names(list: &[u8]) -> Vec<Vec<u8>> {
    let (mut names, mut name, mut quoted) = (Vec::new(), Vec::new(), false);
    let mut bytes = list.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' if quoted && bytes.next_if_eq(&b'"').is_some() => name.push(byte),
            b'"' => quoted = !quoted,
            _ if quoted => name.push(byte),
            b',' => names.push(std::mem::take(&mut name)),
            _ if byte.is_ascii_whitespace() => {}
            _ => name.push(byte.to_ascii_lowercase()),
        }
    }
    names.push(name);
    names
}

/// SQL for a text value, given as bytes in the server's encoding. Being hexadecimal, it needs no quoting.
pub(super) fn text_sql(bytes: &[u8]) -> String {
    decoded_sql(bytes, "pg_catalog.getdatabaseencoding()")
}

pub(super) fn decoded_sql(bytes: &[u8], encoding: &str) -> String {
    format!("pg_catalog.convert_from(pg_catalog.decode('{}', 'hex'), {encoding})", hex::encode(bytes))
}

const UNITS: [(&str, u64); 6] =
    [("d", 86_400_000_000), ("h", 3_600_000_000), ("min", 60_000_000), ("s", 1_000_000), ("ms", 1000), ("us", 1)];

/// A setting in milliseconds, as Postgres reads one.
pub(super) fn parse_duration(value: &[u8]) -> Option<Duration> {
    let value = std::str::from_utf8(value).ok()?.trim();
    let number = value.trim_end_matches(char::is_alphabetic);
    let micros = match &value[number.len()..] {
        "" => 1000,
        unit => UNITS.iter().find(|(name, _)| *name == unit)?.1,
    };
    let millis = (number.trim().parse::<f64>().ok()? * micros as f64 / 1000.0).round();
    (0.0..=f64::from(i32::MAX)).contains(&millis).then(|| Duration::from_millis(millis as u64))
}

/// A setting in milliseconds, as `SHOW` prints one.
pub fn show_duration(value: Duration) -> String {
    let micros = value.as_micros() as u64;
    match UNITS.iter().find(|(_, size)| micros.is_multiple_of(*size)) {
        Some((unit, size)) if micros > 0 => format!("{}{unit}", micros / size),
        _ => "0".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_and_print_as_in_postgres() {
        for (written, shown) in [("0", "0"), ("5000", "5s"), (" 1.5 min", "90s"), ("120s", "2min"), ("1500us", "2ms")] {
            assert_eq!(show_duration(parse_duration(written.as_bytes()).unwrap()), shown);
        }
        assert_eq!((parse_duration(b"-1"), parse_duration(b"5 years")), (None, None));
    }

    #[test]
    fn a_local_setting_stays_text() {
        assert_eq!(set_sql("LOCAL", b"a\".b", b"'", false), "SET LOCAL \"a\"\".b\" TO E'\\x27'");
        assert_eq!(split_names(b"Foo , \"B,\"\"r\""), [&b"foo"[..], b"B,\"r"]);
    }
}
