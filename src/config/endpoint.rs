//! A place to listen on or to connect to.

use std::fmt;
use std::path::PathBuf;

/// A host and port, or a Unix socket named as Postgres names them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Endpoint {
    /// `host` is a name or an IP address, with no brackets. To a listener, `*` means every IPv4 and IPv6 address.
    Tcp { host: String, port: u16 },
    /// A `dir` that starts with `@` is in Linux's abstract namespace.
    Unix { dir: PathBuf, port: u16 },
}

impl Endpoint {
    /// As in libpq, a host that starts with `/` or `@` is a socket directory.
    pub fn new(host: &str, port: u16) -> Self {
        if host.starts_with(['/', '@']) {
            Self::Unix { dir: host.into(), port }
        } else {
            Self::Tcp { host: host.into(), port }
        }
    }

    /// The host, or the socket directory.
    pub fn host(&self) -> String {
        match self {
            Self::Tcp { host, .. } => host.clone(),
            Self::Unix { dir, .. } => dir.display().to_string(),
        }
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Tcp { port, .. } | Self::Unix { port, .. } => *port,
        }
    }

    /// `DIR/.s.PGSQL.PORT`, for a Unix socket.
    pub fn socket_path(&self) -> Option<PathBuf> {
        match self {
            Self::Tcp { .. } => None,
            Self::Unix { dir, port } => Some(dir.join(format!(".s.PGSQL.{port}"))),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.socket_path(), self.host()) {
            (Some(path), _) => path.display().fmt(f),
            (None, host) if host.contains(':') => write!(f, "[{host}]:{}", self.port()),
            (None, host) => write!(f, "{host}:{}", self.port()),
        }
    }
}
