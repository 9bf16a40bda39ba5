//! One end of a connection.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use crate::config::Endpoint;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp(SocketAddr),
    /// The listening socket's file. The other end has no name of its own, so it goes by the same one.
    Unix(Arc<Path>),
}

/// Every address that a name stands for now.
pub async fn resolve(endpoint: &Endpoint) -> io::Result<Vec<Address>> {
    match endpoint.socket_path() {
        Some(path) => Ok(vec![Address::unix(path)]),
        None => Ok(tokio::net::lookup_host((endpoint.host(), endpoint.port())).await?.map(Address::Tcp).collect()),
    }
}

impl Address {
    /// A path that starts with `@` is in the abstract namespace, which the system spells with a NUL.
    pub fn unix(path: PathBuf) -> Self {
        let name = path.to_str().and_then(|path| path.strip_prefix('@')).map(|name| format!("\0{name}").into());
        Self::Unix(name.unwrap_or(path).into())
    }

    /// An IPv4 peer of an IPv6 socket is given as IPv4.
    pub fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Tcp(address) => Some(address.ip().to_canonical()),
            Self::Unix(_) => None,
        }
    }

    pub fn port(&self) -> Option<u16> {
        match self {
            Self::Tcp(address) => Some(address.port()),
            Self::Unix(_) => None,
        }
    }

    /// Whether the traffic stays on this machine.
    pub fn is_local(&self) -> bool {
        self.ip().is_none_or(|ip| ip.is_loopback())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.to_string_lossy().replace('\0', "@").fmt(f),
        }
    }
}
