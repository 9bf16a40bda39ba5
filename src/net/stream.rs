//! A connection to a client or to a server.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use nix::unistd::{Uid, User};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpSocket;

use super::socket::{Socket, unpace_loopback};
use super::tls::Tls;
use super::{Address, tcp_info};

/// TCP or Unix, plain or TLS. It is made `From` a tokio socket, or parked from a non-blocking std one.
///
/// Under TLS a write may leave bytes behind: flush until that is ready. A read may too: read until it is pending.
pub struct Stream {
    socket: Socket,
    tls: Option<Box<Tls>>,
}

impl Stream {
    /// With `TCP_NODELAY`.
    pub async fn connect(address: &Address) -> io::Result<Self> {
        match address {
            Address::Tcp(address) => {
                let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                unpace_loopback(SockRef::from(&socket), address.ip());
                let socket = socket.connect(*address).await?;
                socket.set_nodelay(true)?;
                Ok(socket.into())
            }
            Address::Unix(path) => tokio::net::UnixStream::connect(path).await.map(Self::from),
        }
    }

    /// A connected socket of either kind.
    pub fn parked(socket: socket2::Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(match socket.local_addr()?.as_socket() {
            Some(_) => std::net::TcpStream::from(socket).into(),
            None => std::os::unix::net::UnixStream::from(socket).into(),
        })
    }

    /// One on which every read and write fails.
    pub fn absent() -> Self {
        Self { socket: Socket::Lost, tls: None }
    }

    /// The server's side of a handshake. `received` is the start of the ClientHello, if that has been read.
    pub async fn accept_tls(self, config: Arc<ServerConfig>, received: &[u8]) -> io::Result<Self> {
        self.handshake(ServerConnection::new(config).map_err(io::Error::other)?.into(), received).await
    }

    pub async fn connect_tls(self, config: Arc<ClientConfig>, name: ServerName<'static>) -> io::Result<Self> {
        self.handshake(ClientConnection::new(config, name).map_err(io::Error::other)?.into(), &[]).await
    }

    fn handshake(mut self, connection: Connection, received: &[u8]) -> impl Future<Output = io::Result<Self>> {
        // Boxed, so that a plain login's future has no room for it.
        Box::pin(async move {
            if self.is_tls() {
                return Err(io::Error::other("the connection is already encrypted"));
            }
            self.tls = Some(Box::new(Tls::handshake(connection, &mut self.socket, received).await?));
            Ok(self)
        })
    }

    /// The peer sees the connection end, even while another process has its socket open.
    pub fn close_every_copy(self) {
        let _ = self.fd().and_then(|fd| SockRef::from(&fd).shutdown(Shutdown::Write));
    }

    /// Leaves this runtime's reactor.
    pub fn park(&mut self) -> io::Result<()> {
        self.socket.park()
    }

    /// Joins the current runtime's reactor, if parked. A read, or a write that must wait, does so too.
    pub fn resume(&mut self) -> io::Result<()> {
        self.socket.resume()
    }

    pub fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn is_tcp(&self) -> bool {
        self.socket.is_tcp()
    }

    /// Fails only after [`park`](Self::park) or [`resume`](Self::resume) has.
    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        self.socket.fd()
    }

    /// The protocol that the TLS handshake agreed on.
    pub fn alpn(&self) -> Option<&[u8]> {
        self.tls.as_ref()?.connection.alpn_protocol()
    }

    pub fn peer_certificate(&self) -> Option<&CertificateDer<'static>> {
        self.tls.as_ref()?.connection.peer_certificates()?.first()
    }

    /// The user at the other end of a Unix socket.
    pub fn peer_uid(&mut self) -> io::Result<u32> {
        self.resume()?;
        match &self.socket {
            Socket::Unix(socket) => Ok(socket.peer_cred()?.uid()),
            _ => Err(io::Error::new(io::ErrorKind::Unsupported, "not a Unix socket")),
        }
    }

    /// The name of the user at the other end of a Unix socket, if the system has one.
    pub async fn peer_user(&mut self) -> io::Result<Option<String>> {
        let uid = Uid::from_raw(self.peer_uid()?);
        // The user database may be on the network.
        Ok(tokio::task::spawn_blocking(move || User::from_uid(uid).ok().flatten()).await?.map(|user| user.name))
    }

    /// libpq's `requirepeer`, which says nothing about TCP.
    pub async fn require_peer(&mut self, user: Option<&str>) -> io::Result<()> {
        let Some(user) = user.filter(|_| !self.is_tcp()) else { return Ok(()) };
        match self.peer_user().await?.unwrap_or_default() {
            found if found == user => Ok(()),
            found => Err(io::Error::other(format!("requirepeer is \"{user}\", but it runs as \"{found}\""))),
        }
    }

    /// This end's address, under TCP.
    pub fn local_address(&self) -> Option<Address> {
        SockRef::from(&self.fd().ok()?).local_addr().ok()?.as_socket().map(Address::Tcp)
    }

    /// Whether the reactor has seen the peer close or reset its end, even behind unread bytes. No system call.
    pub fn peer_has_closed(&self) -> bool {
        self.socket.peer_has_closed()
    }

    /// Has the kernel end a silent TCP connection whose peer has not answered for about `lease`.
    pub fn set_keepalive(&self, lease: Duration) -> io::Result<()> {
        if !self.is_tcp() {
            return Ok(());
        }
        let (idle, interval, probes) = Self::keepalive(lease);
        let keepalive = TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(probes);
        SockRef::from(&self.fd()?).set_tcp_keepalive(&keepalive)
    }

    /// The idle time, the interval and the count of probes that add up to `lease`, in the kernel's whole seconds.
    pub fn keepalive(lease: Duration) -> (Duration, Duration, u32) {
        let seconds = lease.as_secs().clamp(2, i16::MAX as u64);
        let interval = (seconds / 6).max(1);
        let probes = (seconds * 2 / 3 / interval).min(4);
        (Duration::from_secs(seconds - probes * interval), Duration::from_secs(interval), probes as u32)
    }

    /// For how long retransmissions or probes have had no answer. `None` while the peer answers, even with a shut
    /// window: `TCP_USER_TIMEOUT` would also cut a healthy peer that has merely stopped reading. Linux only.
    pub fn unanswered_for(&self) -> Option<Duration> {
        self.fd().ok().filter(|_| self.is_tcp()).and_then(tcp_info::unanswered_for)
    }
}

macro_rules! from_socket {
    ($($variant:ident($socket:ty)),*) => {$(
        impl From<$socket> for Stream {
            fn from(socket: $socket) -> Self {
                Self { socket: Socket::$variant(socket), tls: None }
            }
        }
    )*};
}

from_socket!(
    Tcp(tokio::net::TcpStream),
    Unix(tokio::net::UnixStream),
    ParkedTcp(std::net::TcpStream),
    ParkedUnix(std::os::unix::net::UnixStream)
);

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { socket, tls } = self.get_mut();
        let Some(tls) = tls else { return socket.poll_read(cx, buf) };
        let len = ready!(tls.poll_read(socket, cx, buf.initialize_unfilled()))?;
        buf.advance(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match self.get_mut() {
            Self { socket, tls: Some(tls) } => tls.poll_write(socket, cx, bufs),
            Self { socket, tls: None } => socket.poll_write(cx, bufs),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { socket, tls } = self.get_mut();
        tls.as_mut().map_or(Poll::Ready(Ok(())), |tls| tls.poll_flush(socket, cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(tls) = &mut self.tls {
            tls.connection.send_close_notify();
        }
        ready!(self.as_mut().poll_flush(cx))?;
        Poll::Ready(SockRef::from(&self.fd()?).shutdown(Shutdown::Write))
    }
}

#[cfg(test)]
mod tests {
    use rustls::RootCertStore;
    use rustls::pki_types::PrivateKeyDer;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    fn pair() -> (Stream, Stream) {
        let (near, far) = tokio::net::UnixStream::pair().unwrap();
        (near.into(), far.into())
    }

    async fn tls_pair() -> (Stream, Stream) {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        let mut roots = RootCertStore::empty();
        roots.add(made.cert.der().clone()).unwrap();
        let (provider, _) = crate::net::crypto(&Default::default());
        let server = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
        let client = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let server = server.unwrap().with_no_client_auth().with_single_cert(vec![made.cert.into()], key);
        let client = client.unwrap().with_root_certificates(roots).with_no_client_auth();
        let (near, mut far) = pair();
        let accept = async {
            let mut start = [0; 8];
            far.read_exact(&mut start).await?;
            far.accept_tls(Arc::new(server.unwrap()), &start).await
        };
        tokio::try_join!(near.connect_tls(Arc::new(client), "localhost".try_into().unwrap()), accept).unwrap()
    }

    #[tokio::test]
    async fn tls_bytes_survive_any_sizes_of_reads_and_writes() {
        let mut random = fastrand::Rng::with_seed(1);
        let sent: Vec<u8> = (0..3_000_000).map(|_| random.u8(..)).collect();
        let (mut writer, mut reader) = tls_pair().await;
        let mut sizes = random.fork();
        let write = async {
            let mut rest = &sent[..];
            while !rest.is_empty() {
                let size = 1 << sizes.usize(..20);
                rest = &rest[writer.write(&rest[..rest.len().min(size)]).await.unwrap()..];
            }
            writer.shutdown().await.unwrap();
        };
        let read = async {
            let (mut received, mut buf) = (Vec::new(), vec![0; 1 << 18]);
            loop {
                let size = 1 << random.usize(..19);
                match reader.read(&mut buf[..random.usize(1..=size)]).await.unwrap() {
                    0 => return received,
                    len => received.extend_from_slice(&buf[..len]),
                }
            }
        };
        assert!(tokio::join!(write, read).1 == sent);
    }

    #[tokio::test]
    async fn a_close_is_seen_behind_unread_bytes() {
        let (mut near, mut far) = pair();
        far.park().unwrap();
        far.write_all(b"last words").await.unwrap();
        near.read_u8().await.unwrap();
        assert!(!near.peer_has_closed());
        drop(far);
        while !near.peer_has_closed() {
            tokio::task::yield_now().await;
        }
        assert_eq!(near.read_to_end(&mut Vec::new()).await.unwrap(), 9);
    }

    #[test]
    fn keepalive_adds_up_to_the_lease() {
        for seconds in 2..200 {
            let (idle, interval, probes) = Stream::keepalive(Duration::from_secs(seconds));
            assert!(probes > 0 && !idle.is_zero());
            assert_eq!((idle + interval * probes).as_secs(), seconds);
        }
    }
}
