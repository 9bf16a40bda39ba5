//! Takes connections off the listeners, and assigns them to the workers.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinHandle;

use super::Acceptor;
use super::listeners::Listener;
use crate::net::{Address, Stream};

/// After a failure that is the process's and not one connection's, such as a lack of file descriptors.
const PAUSE: Duration = Duration::from_millis(50);

/// Accepts connections from one listener until it is stopped.
pub struct AcceptLoop {
    acceptor: Arc<Acceptor>,
    pub listener: Arc<Listener>,
    task: JoinHandle<()>,
}

impl AcceptLoop {
    /// On the first worker, so that with one worker a connection never changes threads.
    pub fn start(acceptor: &Arc<Acceptor>, listener: Arc<Listener>) -> io::Result<Self> {
        let _context = acceptor.runtimes[0].enter();
        let socket = listener.socket.try_clone()?;
        let watched = match &listener.address {
            Address::Tcp(_) => Watched::Tcp(TcpListener::from_std(socket.into())?),
            Address::Unix(_) => Watched::Unix(UnixListener::from_std(socket.into())?),
        };
        let task = tokio::spawn(accept_forever(acceptor.clone(), watched, listener.clone()));
        Ok(Self { acceptor: acceptor.clone(), listener, task })
    }

    /// Leaves what is queued to whoever else has the socket.
    pub async fn stop(self) -> Arc<Listener> {
        self.task.abort();
        let _ = self.task.await;
        self.listener
    }

    /// Takes what is queued, which closing the socket would reset, and removes the socket's file.
    pub async fn close(self) {
        let (acceptor, listener) = (self.acceptor.clone(), self.stop().await);
        if let Some(file) = listener.file() {
            let _ = std::fs::remove_file(file);
        }
        for _ in 0..acceptor.state.load().config.listen.backlog {
            let Ok((stream, address)) = listener.accept_queued() else { break };
            acceptor.assign(stream, address, &listener);
        }
    }
}

enum Watched {
    Tcp(TcpListener),
    Unix(UnixListener),
}

async fn accept_forever(acceptor: Arc<Acceptor>, watched: Watched, listener: Arc<Listener>) {
    let mut is_failing = false;
    loop {
        let accepted = match &watched {
            Watched::Tcp(socket) => socket.accept().await.map(|(new, from)| (new.into(), Address::Tcp(from))),
            Watched::Unix(socket) => socket.accept().await.map(|(new, _)| (new.into(), listener.address.clone())),
        };
        match accepted {
            Ok((stream, address)) => {
                is_failing = false;
                acceptor.assign(stream, address, &listener);
                tokio::task::coop::consume_budget().await;
            }
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::Interrupted) => {}
            Err(error) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::error!(%error, address = %listener.address, "cannot accept connections for now");
                }
                tokio::time::sleep(PAUSE).await;
            }
        }
    }
}

impl Acceptor {
    fn assign(self: &Arc<Self>, mut stream: Stream, address: Address, listener: &Listener) {
        let worker = self.next_worker();
        let local = listener.local(&stream);
        if worker == 0 || stream.park().is_ok() {
            self.runtimes[worker].spawn(self.clone().receive(stream, address, local, worker));
        }
    }
}
