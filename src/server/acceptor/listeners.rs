//! The listening sockets: bound anew, or inherited from the process that this one replaces.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};

use crate::config::{Config, Endpoint, Listen};
use crate::net::{Address, Stream, unpace_loopback};

pub struct Listeners {
    pub postgres: Vec<Arc<Listener>>,
    pub http: Option<Listener>,
}

impl Listeners {
    /// Takes what it can from `inherited`, binds the rest, and closes what is left over.
    pub fn open(config: &Config, mut inherited: Vec<Socket>) -> io::Result<Self> {
        let mut postgres: Vec<Arc<Listener>> = Vec::new();
        for endpoint in &config.listen.addresses {
            let named = |error| cannot_listen(endpoint, error);
            let (mut absent, mut found) = (None, false);
            for address in addresses_to_bind(endpoint).map_err(named)? {
                if postgres.iter().all(|listener| listener.address != address) {
                    match Listener::open(address, config, &mut inherited) {
                        Ok(listener) => postgres.push(Arc::new(listener)),
                        // `*` and `localhost` stand for IPv6 too, which the machine may not have.
                        Err(error) if is_absent(&error) => {
                            absent = Some(error);
                            continue;
                        }
                        Err(error) => return Err(named(error)),
                    }
                }
                found = true;
            }
            if let (false, Some(error)) = (found, absent) {
                return Err(named(error));
            }
        }
        let http = config.http_listen.map(|address| {
            Listener::open(Address::Tcp(address), config, &mut inherited).map_err(|error| cannot_listen(address, error))
        });
        Ok(Self { postgres, http: http.transpose()? })
    }

    pub fn all(&self) -> impl Iterator<Item = &Listener> {
        self.postgres.iter().map(Arc::as_ref).chain(&self.http)
    }
}

pub struct Listener {
    pub socket: Socket,
    pub address: Address,
    lease: Duration,
}

/// pgpin's end of an accepted connection.
pub(super) struct Local {
    pub address: Address,
    /// What the keepalives that it inherited from the listener add up to.
    pub lease: Duration,
}

impl Listener {
    fn open(address: Address, config: &Config, inherited: &mut Vec<Socket>) -> io::Result<Self> {
        let socket = match inherited.iter().position(|socket| address_of(socket).is_ok_and(|found| found == address)) {
            Some(index) => inherited.swap_remove(index),
            None => bind(&address, &config.listen)?,
        };
        let listener = Self { address: address_of(&socket)?, socket, lease: config.global_timeouts().lease() };
        if let Some(path) = listener.file() {
            restrict(path, &config.listen)?;
        }
        if let Address::Tcp(address) = address {
            unpace_loopback((&listener.socket).into(), address.ip());
            let (idle, interval, probes) = Stream::keepalive(listener.lease);
            let keepalive = TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(probes);
            listener.socket.set_tcp_keepalive(&keepalive)?;
            listener.socket.set_tcp_nodelay(true)?;
            // Each message of a login is answered at once, so its acknowledgement can ride on the answer.
            #[cfg(target_os = "linux")]
            listener.socket.set_tcp_quickack(false)?;
        }
        listener.socket.set_nonblocking(true)?;
        listener.socket.listen(config.listen.backlog.try_into().unwrap_or(i32::MAX))?;
        Ok(listener)
    }

    /// A connection that is already waiting, parked, and the address that it comes from.
    pub(super) fn accept_queued(&self) -> io::Result<(Stream, Address)> {
        let (socket, from) = self.socket.accept()?;
        socket.set_nonblocking(true)?;
        Ok(match from.as_socket() {
            Some(from) => (std::net::TcpStream::from(socket).into(), Address::Tcp(from)),
            None => (std::os::unix::net::UnixStream::from(socket).into(), self.address.clone()),
        })
    }

    /// Only a wildcard listener has to ask the kernel.
    pub(super) fn local(&self, stream: &Stream) -> Local {
        let is_wildcard = self.address.ip().is_some_and(|ip| ip.is_unspecified());
        let address = is_wildcard.then(|| stream.local_address()).flatten().unwrap_or_else(|| self.address.clone());
        Local { address, lease: self.lease }
    }

    /// The socket's file, which outlives the socket unless it is removed.
    pub fn file(&self) -> Option<&Path> {
        match &self.address {
            Address::Unix(path) if !path.as_os_str().as_bytes().starts_with(b"\0") => Some(path),
            _ => None,
        }
    }
}

/// Blocks on DNS, as there is no runtime yet.
pub(super) fn addresses_to_bind(endpoint: &Endpoint) -> io::Result<Vec<Address>> {
    let port = endpoint.port();
    let addresses = match (endpoint.socket_path(), endpoint.host()) {
        (Some(path), _) => return Ok(vec![Address::unix(path)]),
        (None, host) if host == "*" => vec![(Ipv4Addr::UNSPECIFIED, port).into(), (Ipv6Addr::UNSPECIFIED, port).into()],
        (None, host) => (host, port).to_socket_addrs()?.collect::<Vec<SocketAddr>>(),
    };
    Ok(addresses.into_iter().map(Address::Tcp).collect())
}

fn address_of(socket: &Socket) -> io::Result<Address> {
    let address = socket.local_addr()?;
    let path = match (address.as_socket(), address.as_pathname(), address.as_abstract_namespace()) {
        (Some(address), ..) => return Ok(Address::Tcp(address)),
        (_, Some(path), _) => path.to_owned(),
        (_, _, name) => OsStr::from_bytes(&[b"\0", name.unwrap_or_default()].concat()).into(),
    };
    Ok(Address::Unix(path.into()))
}

fn bind(address: &Address, listen: &Listen) -> io::Result<Socket> {
    let address = match address {
        Address::Tcp(address) => *address,
        Address::Unix(path) => return bind_unix(path),
    };
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(listen.reuse_port)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Replaces a socket file that nothing listens on, as a killed process leaves behind.
pub(super) fn bind_unix(path: &Path) -> io::Result<Socket> {
    let (new, address) = (|| Socket::new(Domain::UNIX, Type::STREAM, None), SockAddr::unix(path)?);
    if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
        let probe = new()?;
        probe.set_nonblocking(true)?;
        if probe.connect(&address).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
            fs::remove_file(path)?;
        }
    }
    let socket = new()?;
    socket.bind(&address)?;
    Ok(socket)
}

/// Comes before `listen`, so nobody can connect under a wider mode.
fn restrict(path: &Path, listen: &Listen) -> io::Result<()> {
    if let Some(group) = &listen.socket_group {
        let by_name = || nix::unistd::Group::from_name(group).ok().flatten().map(|found| found.gid.as_raw());
        let id = group.parse().ok().or_else(by_name);
        let id = id.ok_or_else(|| io::Error::other(format!("there is no group \"{group}\"")))?;
        std::os::unix::fs::chown(path, None, Some(id))?;
    }
    fs::set_permissions(path, Permissions::from_mode(listen.socket_mode))
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL))
}

fn cannot_listen(place: impl std::fmt::Display, error: io::Error) -> io::Error {
    let cure = match error.kind() {
        ErrorKind::AddrInUse => ". To replace a running pgpin, add --takeover; to run beside it, choose another port",
        _ => "",
    };
    io::Error::new(error.kind(), format!("cannot listen on {place}: {error}{cure}"))
}
