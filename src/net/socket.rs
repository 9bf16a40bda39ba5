//! A non-blocking socket that is in one runtime's reactor, or in none.

use std::io::{self, IoSlice};
use std::mem;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

pub(super) enum Socket {
    Tcp(tokio::net::TcpStream),
    Unix(tokio::net::UnixStream),
    ParkedTcp(std::net::TcpStream),
    ParkedUnix(std::os::unix::net::UnixStream),
    /// There is none, as when a reactor has refused it, which closed it.
    Lost,
}

impl Socket {
    pub fn park(&mut self) -> io::Result<()> {
        *self = match mem::replace(self, Self::Lost) {
            Self::Tcp(socket) => Self::ParkedTcp(socket.into_std()?),
            Self::Unix(socket) => Self::ParkedUnix(socket.into_std()?),
            other => other,
        };
        Ok(())
    }

    pub fn resume(&mut self) -> io::Result<()> {
        *self = match mem::replace(self, Self::Lost) {
            Self::ParkedTcp(socket) => Self::Tcp(socket.try_into()?),
            Self::ParkedUnix(socket) => Self::Unix(socket.try_into()?),
            Self::Lost => return Err(io::ErrorKind::NotConnected.into()),
            other => other,
        };
        Ok(())
    }

    pub fn is_tcp(&self) -> bool {
        matches!(self, Self::Tcp(_) | Self::ParkedTcp(_))
    }

    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        match self {
            Self::Tcp(socket) => Ok(socket.as_fd()),
            Self::Unix(socket) => Ok(socket.as_fd()),
            Self::ParkedTcp(socket) => Ok(socket.as_fd()),
            Self::ParkedUnix(socket) => Ok(socket.as_fd()),
            Self::Lost => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    pub fn peer_has_closed(&self) -> bool {
        let ready = match self {
            Self::Tcp(socket) => socket.ready(Interest::READABLE).now_or_never(),
            Self::Unix(socket) => socket.ready(Interest::READABLE).now_or_never(),
            Self::ParkedTcp(_) | Self::ParkedUnix(_) => None,
            Self::Lost => return true,
        };
        ready.is_some_and(|ready| ready.map_or(true, |ready| ready.is_read_closed()))
    }

    #[inline]
    pub fn poll_read(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            match self {
                Self::Tcp(socket) => return Pin::new(socket).poll_read(cx, buf),
                Self::Unix(socket) => return Pin::new(socket).poll_read(cx, buf),
                _ => self.resume()?,
            }
        }
    }

    /// Tries the system call first, so that a new socket need not wait a turn of the reactor to hear that it is
    /// writable.
    #[inline]
    pub fn poll_write(&mut self, cx: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let fd = self.fd()?;
        let sent = match bufs {
            [buf] => SockRef::from(&fd).send(buf),
            _ => SockRef::from(&fd).send_vectored(&bufs[..bufs.len().min(MAX_SLICES)]),
        };
        if !sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            return Poll::Ready(sent);
        }
        loop {
            match self {
                Self::Tcp(socket) => return Pin::new(socket).poll_write_vectored(cx, bufs),
                Self::Unix(socket) => return Pin::new(socket).poll_write_vectored(cx, bufs),
                _ => self.resume()?,
            }
        }
    }
}

/// Loopback is never congested, but BBR, where it is the default, would still pace it with timers. Reno does not, and
/// any user may choose it. For a socket that is yet to listen on `ip` or to connect to it.
pub fn unpace_loopback(socket: SockRef<'_>, ip: IpAddr) {
    #[cfg(target_os = "linux")]
    if ip.to_canonical().is_loopback() {
        let _ = socket.set_tcp_congestion(b"reno");
    }
}

/// `IOV_MAX`.
const MAX_SLICES: usize = 1024;
