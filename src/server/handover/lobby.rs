//! A pair of datagram sockets that each process inherits with the listening sockets. Only the newest reads from it, and
//! all the older ones can write to it. It has no name, so no other process can reach it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use socket2::{Domain, Socket, Type};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

use crate::net::{receive_sockets, send_sockets};

pub struct Lobby {
    reader: UnixDatagram,
    writer: Socket,
}

/// All that a process keeps of the lobby once it has been replaced.
pub struct LobbyAddress(Socket);

/// One side's ends of the two connections between an old process and the newest.
pub struct Call {
    pub clients: Socket,
    pub cancels: Socket,
}

impl Lobby {
    /// Takes its sockets out of those from a predecessor. Version 0.1 passes none, and hands over no clients.
    pub fn inherit(inherited: &mut Vec<Socket>) -> Option<[Socket; 2]> {
        let pair = inherited.extract_if(.., |socket| socket.r#type().is_ok_and(|kind| kind == Type::DGRAM));
        pair.collect::<Vec<_>>().try_into().ok()
    }

    pub fn new(inherited: Option<[Socket; 2]>) -> io::Result<Self> {
        let [reader, writer] =
            inherited.map_or_else(|| Socket::pair(Domain::UNIX, Type::DGRAM, None).map(Into::into), Ok)?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Self { reader: UnixDatagram::from_std(reader.into())?, writer })
    }

    /// For a successor, in the order in which [`inherit`](Self::inherit) takes them.
    pub fn sockets(&self) -> [BorrowedFd<'_>; 2] {
        [self.reader.as_fd(), self.writer.as_fd()]
    }

    pub fn address(&self) -> io::Result<LobbyAddress> {
        self.writer.try_clone().map(LobbyAddress)
    }

    /// Cancel-safe.
    pub async fn accept(&self) -> io::Result<Call> {
        loop {
            let (_, sockets) =
                self.reader.async_io(Interest::READABLE, || receive_sockets(&self.reader, &mut [0])).await?;
            let mut sockets = sockets.into_iter().flatten();
            if let Some((clients, cancels)) = sockets.next().zip(sockets.next()) {
                return Ok(Call { clients, cancels });
            }
        }
    }
}

impl LobbyAddress {
    /// Fails if no process reads the lobby any more.
    pub fn call(&self) -> io::Result<Call> {
        let pair = || Socket::pair(Domain::UNIX, Type::STREAM, None);
        let ((clients, their_clients), (cancels, their_cancels)) = (pair()?, pair()?);
        send_sockets(&self.0, &[0], &[their_clients.as_fd(), their_cancels.as_fd()])?;
        Ok(Call { clients, cancels })
    }
}
