//! A place to listen on or to connect to.

use std::fmt;
use std::path::PathBuf;

use super::process::DEFAULT_PORT;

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

    /// Reads addresses of pgpin: `HOST:PORT`, `HOST`, `PORT` (on loopback), `DIR` or `DIR/.s.PGSQL.PORT`.
    /// A directory takes the port of the first TCP address.
    pub fn parse_all(texts: &[impl AsRef<str>]) -> Result<Vec<Self>, String> {
        let mut parts = Vec::new();
        for text in texts.iter().map(AsRef::as_ref) {
            let (host, port) = match text {
                _ if text.starts_with(['/', '@']) => text.rsplit_once("/.s.PGSQL.").unwrap_or((text, "")),
                _ if text.contains('/') || text.is_empty() => {
                    return Err(format!("{text:?} is not HOST:PORT, or the absolute path of a directory"));
                }
                _ if text.bytes().all(|byte| byte.is_ascii_digit()) => ("", text),
                _ => Self::split(text)?,
            };
            let port = (!port.is_empty()).then(|| port.parse()).transpose();
            let port: Option<u16> = port.map_err(|_| format!("the port of {text:?} is not a number up to 65535"))?;
            parts.push((if host.is_empty() { "127.0.0.1" } else { host }, port));
        }
        let is_dir = |host: &str| host.starts_with(['/', '@']);
        let shared = parts.iter().find(|(host, _)| !is_dir(host)).and_then(|(_, port)| *port);
        let port = |host, port: Option<u16>| port.or(shared.filter(|_| is_dir(host))).unwrap_or(DEFAULT_PORT);
        Ok(parts.into_iter().map(|(host, own)| Self::new(host, port(host, own))).collect())
    }

    /// Splits `host:port` or `[::1]:port`. Either part may be empty.
    pub(super) fn split(text: &str) -> Result<(&str, &str), &'static str> {
        const IPV6: &str = "write an IPv6 address in brackets, as in [::1]:5432";
        let Some(bracketed) = text.strip_prefix('[') else {
            return Some(text.split_once(':').unwrap_or((text, "")))
                .filter(|(_, port)| !port.contains(':'))
                .ok_or(IPV6);
        };
        match bracketed.split_once(']').filter(|(host, _)| !host.is_empty()).ok_or(IPV6)? {
            (host, "") => Ok((host, "")),
            (host, rest) => Ok((host, rest.strip_prefix(':').ok_or(IPV6)?)),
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
