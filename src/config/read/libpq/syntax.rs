//! The two forms of a connection string, after `conninfo_uri_parse_options` and `conninfo_parse` in Postgres's
//! fe-connect.c.
//!
//! A password with an unescaped `/` or `@` spills into the host, port or database, so errors quote none of those.

use percent_encoding::percent_decode_str;

use crate::config::Endpoint;

const ESCAPE_HINT: &str = "percent-encode any @, / or % in a name or password as %40, %2F or %25";
pub const BAD_SCHEME: &str = "a URL must start with postgres:// or postgresql://";

/// Each may be followed by `+driver`.
const SCHEMES: [&str; 6] = ["postgres", "postgresql", "postgis", "pgsql", "psql", "ecto"];
pub const JDBC: &str = "jdbc:postgresql:";

/// Every part of a connection string as a name and a value, decoded, in the order written.
pub fn parameters(text: &str) -> Result<Vec<(String, String)>, String> {
    if text.contains('\0') {
        return Err("the connection string has a zero byte".into());
    }
    if text.starts_with(['"', '\'']) {
        return Err("the connection string starts with a quote, which was kept as part of it".into());
    }
    if let Some(rest) = text.strip_prefix(JDBC) {
        // pgjdbc also takes a database with no host, and reads its parameters as those of an HTML form.
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let place = place.strip_prefix("//").map_or_else(|| format!("/{}", place.trim_start_matches('/')), Into::into);
        let mut parameters = url(&place)?;
        let query: Vec<_> = query.split('&').map(|pair| if pair == "ssl" { "ssl=true" } else { pair }).collect();
        parameters.extend(url(&format!("/?{}", query.join("&").replace('+', "%20")))?.into_iter().skip(URL_PARTS));
        return Ok(parameters);
    }
    let is_keyword = |word: &str| word.trim_end().chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if text.split_once('=').is_some_and(|(first, _)| is_keyword(first)) {
        return Ok(keywords(text)?);
    }
    let (scheme, rest) = text.split_once("://").ok_or(BAD_SCHEME)?;
    match scheme.split('+').next() {
        Some(scheme) if SCHEMES.contains(&scheme) => url(rest),
        _ => Err(BAD_SCHEME.into()),
    }
}

/// How many parameters come from the part of a URL that is before its query.
const URL_PARTS: usize = 5;

/// Reads what follows `://`.
fn url(rest: &str) -> Result<Vec<(String, String)>, String> {
    let (credentials, rest) = rest.split_once('@').filter(|(before, _)| !before.contains('/')).unwrap_or(("", rest));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    if rest.contains('@') {
        return Err(format!("the URL has a stray @: {ESCAPE_HINT}"));
    }
    let (authority, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    let pairs: Result<Vec<_>, _> = authority.split(',').map(Endpoint::split).collect();
    let (hosts, ports): (Vec<_>, Vec<_>) = pairs?.into_iter().unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));

    let parts: [_; URL_PARTS] =
        [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", dbname)];
    let mut pairs = parts.to_vec();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(pair.split_once('=').ok_or("a URL parameter has no =")?);
    }
    pairs.into_iter().map(|(key, value)| Ok((decode(key)?, decode(value)?))).collect()
}

/// Reads `host=a password='it\'s'`.
fn keywords(text: &str) -> Result<Vec<(String, String)>, &'static str> {
    let (mut parameters, mut rest) = (Vec::new(), text);
    while !rest.is_empty() {
        let pair = rest.split_once('=').filter(|(key, _)| !key.trim_end().contains(char::is_whitespace));
        let (key, after) = pair.ok_or("expected name=value pairs; put a value with spaces in 'quotes'")?;
        let quoted = after.trim_start().strip_prefix('\'');
        let (mut value, mut chars) = (String::new(), quoted.unwrap_or(after.trim_start()).chars());
        loop {
            match (chars.next(), quoted.is_some()) {
                (None, true) => return Err("a quoted value has no closing '"),
                (None, false) | (Some('\''), true) => break,
                (Some(blank), false) if blank.is_ascii_whitespace() => break,
                (Some('\\'), _) => value.extend(chars.next()),
                (Some(other), _) => value.push(other),
            }
        }
        parameters.push((key.trim_end().into(), value));
        rest = chars.as_str().trim_start();
    }
    Ok(parameters)
}

pub fn decode(text: &str) -> Result<String, String> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    if !text.split('%').skip(1).all(is_escape) {
        return Err(format!("the URL has a % that starts no escape: {ESCAPE_HINT}"));
    }
    let decoded = percent_decode_str(text).decode_utf8().map_err(|_| "the URL's escapes are not UTF-8")?;
    if decoded.contains('\0') {
        return Err("the URL has a zero byte".into());
    }
    Ok(decoded.into())
}

/// As `pg_split_opts`: blanks part the words of `options`, and a backslash makes the next byte ordinary.
pub fn split_options(options: &[u8]) -> Vec<Vec<u8>> {
    let (mut words, mut word) = (Vec::new(), None::<Vec<u8>>);
    let mut bytes = options.iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            b' ' | b'\t'..=b'\r' => words.extend(word.take()),
            b'\\' => word.get_or_insert_default().extend(bytes.next()),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    words.extend(word);
    words
}
