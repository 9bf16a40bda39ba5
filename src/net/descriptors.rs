//! Passes sockets to another process, over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use socket2::Socket;

/// Linux's `SCM_MAX_FD`.
const MAX_SOCKETS: usize = 253;

/// The sockets go with the first byte. Says how many bytes were sent.
pub fn send_sockets(link: impl AsFd, bytes: &[u8], sockets: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !sockets.is_empty() && !control.push(SendAncillaryMessage::ScmRights(sockets)) {
        return Err(io::Error::other("too many sockets to pass at once"));
    }
    Ok(net::sendmsg(link, &[IoSlice::new(bytes)], &mut control, net::SendFlags::empty())?)
}

/// The count of bytes read, and the sockets of at most one send: `None` if this process had no descriptors for them.
pub fn receive_sockets(link: impl AsFd, bytes: &mut [u8]) -> io::Result<(usize, Option<Vec<Socket>>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    // A password_command must not inherit them.
    #[cfg(not(target_vendor = "apple"))]
    let flags = net::RecvFlags::CMSG_CLOEXEC;
    #[cfg(target_vendor = "apple")]
    let flags = net::RecvFlags::empty();
    let received = net::recvmsg(link, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let mut sockets = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            sockets.extend(passed.map(Socket::from));
        }
    }
    #[cfg(target_vendor = "apple")]
    sockets.iter().try_for_each(|socket| socket.set_cloexec(true))?;
    Ok((received.bytes, (!received.flags.contains(net::ReturnFlags::CTRUNC)).then_some(sockets)))
}
