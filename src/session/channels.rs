//! The channels that a client listens on.

use std::sync::Arc;

/// The channels of one client, in the order in which it began to listen on them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Channels {
    names: Arc<[Box<[u8]>]>,
    /// The client's, which the names are in.
    encoding: Arc<[u8]>,
}

impl Channels {
    pub(super) fn new(names: Vec<Box<[u8]>>, encoding: &[u8]) -> Self {
        Self { names: names.into(), encoding: encoding.into() }
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.names.iter().map(|name| &**name)
    }

    pub fn encoding(&self) -> &[u8] {
        &self.encoding
    }
}

/// `verb` for each of these channels. No encoding that a client may have uses the byte of `"` within a character.
pub fn listen_sql<'a>(verb: &str, channels: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut sql = Vec::new();
    for name in channels {
        let quoted = name.split(|&byte| byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]);
        sql.extend([verb.as_bytes(), b" \"", &quoted, b"\";"].concat());
    }
    sql
}
