//! A set of run-time parameters: those of a startup packet, those that a server reports, or a session's settings.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Fields, Malformed, put_str};

/// Names and values, immutable and cheap to clone and compare. Names match in any case, as in Postgres.
#[derive(Clone, Default)]
pub struct Params(
    /// Names and values in turn, each behind its length, sorted by name.
    Arc<[u8]>,
);

impl Params {
    /// Reads names and values up to an empty name, as in a startup packet.
    pub fn read(fields: &mut Fields<'_>) -> Result<Self, Malformed> {
        let mut pair = || match fields.str()? {
            b"" => Ok(None),
            name => Ok(Some((name, fields.str()?))),
        };
        std::iter::from_fn(|| pair().transpose()).collect()
    }

    pub fn put(&self, out: &mut Vec<u8>) {
        for (name, value) in self.iter().filter(|(name, _)| !name.is_empty()) {
            put_str(out, name);
            put_str(out, value);
        }
        out.push(0);
    }

    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<&[u8]> {
        self.iter().find_map(|(found, value)| found.eq_ignore_ascii_case(name.as_ref()).then_some(value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
        let mut rest = &*self.0;
        let mut take = move || {
            let (len, after) = rest.split_first_chunk()?;
            let text;
            (text, rest) = after.split_at_checked(u32::from_ne_bytes(*len) as usize)?;
            Some(text)
        };
        std::iter::from_fn(move || Some((take()?, take()?)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn with(&self, name: &[u8], value: &[u8]) -> Self {
        self.iter().chain([(name, value)]).collect()
    }

    /// These, with `other` on top.
    pub fn merged(&self, other: &Self) -> Self {
        match (self.is_empty(), other.is_empty()) {
            (_, true) => self.clone(),
            (true, _) => other.clone(),
            _ => self.iter().chain(other.iter()).collect(),
        }
    }

    /// Whether the two are equal. If so, they share their bytes from now on, and the next comparison reads none.
    #[inline]
    pub fn unite(&mut self, other: &Self) -> bool {
        if !Arc::ptr_eq(&self.0, &other.0) && self.0 == other.0 {
            *self = other.clone();
        }
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Those whose name passes `keep`.
    pub fn filtered(&self, keep: impl Fn(&[u8]) -> bool) -> Self {
        match self.iter().all(|(name, _)| keep(name)) {
            true => self.clone(),
            false => self.iter().filter(|(name, _)| keep(name)).collect(),
        }
    }
}

/// Of two equal names, the later one wins. A name or a value ends at its first NUL, as it would in Postgres.
impl<N: AsRef<[u8]>, V: AsRef<[u8]>> FromIterator<(N, V)> for Params {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        fn folded(name: &[u8]) -> impl Iterator<Item = u8> {
            name.iter().map(u8::to_ascii_lowercase)
        }
        let mut pairs: Vec<_> = pairs.into_iter().collect();
        pairs.reverse();
        pairs.sort_by(|a, b| folded(a.0.as_ref()).cmp(folded(b.0.as_ref())));
        pairs.dedup_by(|a, b| a.0.as_ref().eq_ignore_ascii_case(b.0.as_ref()));
        let mut bytes = Vec::new();
        for text in pairs.iter().flat_map(|(name, value)| [name.as_ref(), value.as_ref()]) {
            let text = &text[..memchr::memchr(0, text).unwrap_or(text.len())];
            bytes.extend((text.len() as u32).to_ne_bytes());
            bytes.extend(text);
        }
        if bytes.is_empty() { Self::default() } else { Self(bytes.into()) }
    }
}

impl PartialEq for Params {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Eq for Params {}

impl Hash for Params {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

/// Shows the names alone: a custom setting may hold a secret.
impl fmt::Debug for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter().map(|(name, _)| String::from_utf8_lossy(name))).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_does_not_matter_and_the_last_value_wins() {
        let params: Params = [("b", "1"), ("TimeZone", "UTC"), ("a", ""), ("b", "2")].into_iter().collect();
        assert_eq!(params, [("a", ""), ("b", "2"), ("TimeZone", "UTC")].into_iter().collect());
        assert_eq!((params.get("timezone"), params.get("a")), (Some(&b"UTC"[..]), Some(&b""[..])));
        assert_eq!(params.with(b"A", b"x\0y\0z").iter().count(), 3);
    }
}
