//! Hands the listening sockets to a new process, so that the port never closes and no queued connection is reset.
//!
//! A serving process waits at one Unix socket, a *rendezvous*, for each address that it listens on. A successor
//! connects, receives the sockets, starts to accept on them, and says so with one byte; only then does the old process
//! stop. The link stays open, and carries the cancel requests that are for the old process's clients. This much is the
//! same in every version. The clients follow by a [handover](crate::server::handover).

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream as BlockingStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::select_all;
use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::listeners::{Listeners, addresses_to_bind, bind_unix};
use crate::auth::keys::{Key, sign};
use crate::auth::startup::{CancelRequest, Opening};
use crate::config::Config;
use crate::net::{Address, receive_sockets, send_sockets};
use crate::server::handover::Lobby;
use crate::server::throttle;

/// The version of this exchange.
const HELLO: u8 = 1;
/// Answers a cancel request whose client was found. Any other byte says that it may not have been.
const FOUND: u8 = 2;
/// Tells a successor that the old process has stopped waiting for it, and carries on.
const TOO_LATE: u8 = 3;
const PATIENCE: Duration = Duration::from_secs(30);

/// Where successors find this process.
pub struct Rendezvous {
    listeners: Vec<UnixListener>,
    is_claimed: AtomicBool,
}

impl Rendezvous {
    /// Takes its sockets out of `inherited` where it can. A name that is taken, as by another instance on a shared
    /// port, is left out.
    pub fn open(config: &Config, inherited: &mut Vec<Socket>) -> Vec<Socket> {
        let open = |name: PathBuf| {
            let address = socket2::SockAddr::unix(&name).ok()?;
            let found = inherited.iter().position(|socket| socket.local_addr().is_ok_and(|own| own == address));
            let socket = found.map(|index| inherited.swap_remove(index)).or_else(|| bind_unix(&name).ok())?;
            socket.set_nonblocking(true).and_then(|()| socket.listen(8)).ok().map(|()| socket)
        };
        names(config).into_iter().filter_map(open).collect()
    }

    pub fn new(sockets: Vec<Socket>) -> io::Result<Self> {
        let listeners = sockets.into_iter().map(|socket| UnixListener::from_std(socket.into()));
        Ok(Self { listeners: listeners.collect::<Result<_, _>>()?, is_claimed: AtomicBool::new(false) })
    }

    /// Whether another process has the listeners, even if it has yet to say that it is ready.
    pub fn is_claimed(&self) -> bool {
        self.is_claimed.load(Ordering::Relaxed)
    }

    /// Resolves once another process accepts connections on all that it wants of `listeners`.
    pub async fn successor(&self, listeners: &Listeners, lobby: &Lobby) -> Successor {
        if self.listeners.is_empty() {
            tracing::info!("--takeover cannot replace this process: another one answers for its addresses");
            return std::future::pending().await;
        }
        let ours = listeners.all().map(|listener| listener.socket.as_fd());
        let sockets: Vec<_> = ours.chain(self.listeners.iter().map(AsFd::as_fd)).chain(lobby.sockets()).collect();
        loop {
            let (accepted, ..) = select_all(self.listeners.iter().map(|listener| Box::pin(listener.accept()))).await;
            let link = match accepted.and_then(|(link, _)| check_owner(link.peer_cred()?.uid()).map(|()| link)) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    if throttle::admits("a takeover was refused", None, &error) {
                        tracing::warn!(%error, "a takeover was refused");
                    }
                    continue;
                }
                link => link,
            };
            let offered = async { offer(link?, &sockets, PATIENCE).await };
            self.is_claimed.store(true, Ordering::Relaxed);
            match offered.await {
                Ok(link) => return Successor(link),
                Err(error) => tracing::warn!(%error, "a takeover failed, and this process carries on"),
            }
            self.is_claimed.store(false, Ordering::Relaxed);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

async fn offer(mut link: UnixStream, sockets: &[BorrowedFd<'_>], patience: Duration) -> io::Result<UnixStream> {
    link.async_io(Interest::WRITABLE, || send_sockets(&link, &[HELLO], sockets)).await?;
    match timeout(patience, link.read_u8()).await {
        Ok(Ok(_)) => return Ok(link),
        Ok(Err(_)) => return Err(io::Error::other("the new process ended before it was ready")),
        Err(_) => {}
    }
    // From here on its confirmation fails, unless that has just come. It then reads that it must not serve.
    let socket = socket2::SockRef::from(&link);
    socket.shutdown(Shutdown::Read)?;
    if (&*socket).read(&mut [0]).is_ok_and(|len| len == 1) {
        return Ok(link);
    }
    link.write_u8(TOO_LATE).await?;
    Err(io::Error::other("the new process did not get ready in time"))
}

/// The process that has replaced this one.
pub struct Successor(UnixStream);

impl Successor {
    pub(super) fn new(link: Socket) -> io::Result<Self> {
        register(link).map(Self)
    }

    /// Carries out the cancel requests that it passes on.
    pub(super) async fn serve<F: Future<Output = bool>>(
        mut self,
        cancel: impl Fn(CancelRequest) -> F,
    ) -> io::Result<()> {
        let mut input = Vec::new();
        loop {
            match Opening::read(&input) {
                Ok(Some((Opening::Cancel(request), len))) => {
                    input.drain(..len);
                    let is_found = cancel(request).await;
                    self.0.write_u8(if is_found { FOUND } else { HELLO }).await?;
                }
                Ok(None) if self.0.read_buf(&mut input).await? > 0 => {}
                _ => return Ok(()),
            }
        }
    }
}

/// The process that this one replaces. It carries on as before until [the takeover is confirmed](Self::confirm_takeover).
pub struct Predecessor(BlockingStream);

impl Predecessor {
    /// The pgpin that listens on one of these addresses, if there is one, and its sockets. Blocks.
    pub fn find(config: &Config) -> io::Result<Option<(Self, Vec<Socket>)>> {
        let Some(link) = names(config).iter().find_map(|name| connect(name)) else { return Ok(None) };
        check_owner(owner(&link)?)?;
        let mut hello = [0];
        let sockets =
            receive_sockets(&link, &mut hello)?.1.ok_or_else(|| io::Error::other("out of file descriptors"))?;
        if hello != [HELLO] || sockets.is_empty() {
            return Err(io::Error::other("the running pgpin did not hand over its sockets; its log says why"));
        }
        Ok(Some((Self(link), sockets)))
    }

    /// Whether the pgpin on one of these addresses keeps it only for the cancel requests of its last clients. Blocks.
    pub fn is_stopping(config: &Config) -> bool {
        let mut signs = names(config).into_iter().filter_map(|name| connect(&stop_sign(&name)));
        signs.any(|sign| owner(&sign).and_then(check_owner).is_ok())
    }

    /// Tells it that this process is accepting connections. `None` if it has ended. After an error it carries on, so this
    /// process must not.
    pub fn confirm_takeover(mut self) -> io::Result<Option<CancelRelay>> {
        if self.0.write_all(&[HELLO]).is_ok() {
            return Ok(CancelRelay::start(self.0.into()).ok());
        }
        match self.0.read(&mut [0]) {
            Ok(1) => Err(io::Error::other("the old process has stopped waiting for this one, and carries on")),
            _ => Ok(None),
        }
    }
}

/// The way to a predecessor that may still have clients.
#[derive(Clone)]
pub struct CancelRelay(mpsc::Sender<(Vec<u8>, oneshot::Sender<bool>)>);

impl CancelRelay {
    pub(super) fn start(link: Socket) -> io::Result<Self> {
        let mut link = register(link)?;
        let (relay, mut requests) = mpsc::channel::<(Vec<u8>, oneshot::Sender<bool>)>(1);
        tokio::spawn(async move {
            loop {
                // The predecessor speaks only when asked, so this read ends only as the link does.
                let (packet, done) = tokio::select! {
                    request = requests.recv() => request?,
                    _ = link.read_u8() => return None::<()>,
                };
                link.write_all(&packet).await.ok()?;
                let _ = done.send(link.read_u8().await.ok()? == FOUND);
            }
        });
        Ok(Self(relay))
    }

    pub(super) fn is_open(&self) -> bool {
        !self.0.is_closed()
    }

    /// Returns once the request has been carried out, and says whether its client is known to have been there.
    pub(super) async fn forward(&self, request: &CancelRequest) -> bool {
        let (done, answer) = oneshot::channel();
        self.0.send((request.packet(), done)).await.is_ok() && answer.await == Ok(true)
    }
}

/// While it lives, a new process on the same addresses replaces this one even without `--takeover`.
pub struct StopSign {
    _sockets: Vec<Socket>,
}

impl StopSign {
    /// Blocks.
    pub fn raise(config: &Config) -> Self {
        let open = |name: PathBuf| bind_unix(&stop_sign(&name)).ok().filter(|socket| socket.listen(128).is_ok());
        Self { _sockets: names(config).into_iter().filter_map(open).collect() }
    }
}

fn stop_sign(name: &Path) -> PathBuf {
    name.with_extension("stopping")
}

fn connect(name: &Path) -> Option<BlockingStream> {
    let socket = Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None).ok()?;
    socket.set_read_timeout(Some(PATIENCE)).and_then(|()| socket.set_write_timeout(Some(PATIENCE))).ok()?;
    socket.connect(&socket2::SockAddr::unix(name).ok()?).ok().map(|()| BlockingStream::from(socket))
}

fn register(link: Socket) -> io::Result<UnixStream> {
    link.set_nonblocking(true)?;
    UnixStream::from_std(link.into())
}

/// Unix sockets come first: they tell apart instances that share a port.
fn names(config: &Config) -> Vec<PathBuf> {
    let mut addresses: Vec<_> = config.listen.addresses.iter().flat_map(addresses_to_bind).flatten().collect();
    addresses.sort_by_key(Address::port);
    let name = |address: &Address| {
        let name = format!("pgpin-{}", hex::encode(&sign(&Key::default(), address.to_string().as_bytes())[..12]));
        // An abstract name needs no directory, and belongs to a network namespace just as a port does.
        if cfg!(target_os = "linux") { format!("\0{name}").into() } else { std::env::temp_dir().join(name) }
    };
    addresses.iter().map(name).collect()
}

/// Anyone can bind or connect to an abstract name, so both sides check.
fn check_owner(uid: u32) -> io::Result<()> {
    if uid == 0 || uid == nix::unistd::geteuid().as_raw() {
        return Ok(());
    }
    Err(io::Error::new(ErrorKind::PermissionDenied, format!("the other process belongs to another user (uid {uid})")))
}

fn owner(link: &BlockingStream) -> io::Result<u32> {
    #[cfg(target_os = "linux")]
    return Ok(rustix::net::sockopt::socket_peercred(link)?.uid.as_raw());
    #[cfg(not(target_os = "linux"))]
    return Ok(nix::unistd::getpeereid(link)?.0.as_raw());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_successor_that_confirms_too_late_must_not_serve() {
        let (old, new) = Socket::pair(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
        assert!(offer(register(old).unwrap(), &[], Duration::ZERO).await.is_err());
        receive_sockets(&new, &mut [0]).unwrap();
        assert!(Predecessor(new.into()).confirm_takeover().is_err());
    }
}
