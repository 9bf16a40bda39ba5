//! The listeners while they are in service, and the two ways out of it: closed, or handed to a successor.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use socket2::Socket;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;
use tracing::info;

use crate::admin::Admin;
use crate::net::Address;
use crate::server::acceptor::{AcceptLoop, Acceptor, Listeners, Lobby, LobbyAddress, Rendezvous, Successor, attend};

/// How long a stop waits for a takeover that is under way.
const CLAIM_WAIT: Duration = Duration::from_secs(2);
const CLAIM_POLL: Duration = Duration::from_millis(20);

pub struct Ports {
    accept_loops: Vec<AcceptLoop>,
    http: Option<JoinHandle<()>>,
    rendezvous: Weak<Rendezvous>,
    /// Waits for a successor, and keeps every listener open for it. Meanwhile it answers the older processes.
    succession: JoinSet<(Successor, LobbyAddress)>,
}

impl Ports {
    pub fn serve(
        listeners: Listeners,
        rendezvous: Vec<Socket>,
        lobby: Lobby,
        acceptor: &Arc<Acceptor>,
        admin: Arc<Admin>,
    ) -> io::Result<Self> {
        let mut ports =
            Self { accept_loops: Vec::new(), http: None, rendezvous: Weak::new(), succession: JoinSet::new() };
        for listener in &listeners.postgres {
            ports.accept_loops.push(AcceptLoop::start(acceptor, listener.clone())?);
            info!("listening on {}", listener.address);
        }
        if let Some(listener) = &listeners.http {
            let socket = tokio::net::TcpListener::from_std(listener.socket.try_clone()?.into())?;
            ports.http = Some(tokio::spawn(admin.http(socket, acceptor.clone())));
            info!("status page on http://{}/", listener.address);
        }
        let rendezvous = Arc::new(Rendezvous::new(rendezvous)?);
        ports.rendezvous = Arc::downgrade(&rendezvous);
        let (acceptor, address) = (acceptor.clone(), lobby.address()?);
        ports.succession.spawn(async move {
            tokio::select! {
                successor = rendezvous.successor(&listeners, &lobby) => (successor, address),
                never = attend(&acceptor, &lobby) => match never {},
            }
        });
        Ok(ports)
    }

    /// `None` once there can be none. Cancel-safe.
    pub async fn successor(&mut self) -> Option<(Successor, LobbyAddress)> {
        self.succession.join_next().await?.ok()
    }

    /// A process that has the sockets already. To close them now would remove the files that it listens on.
    pub async fn claimant(&mut self) -> Option<(Successor, LobbyAddress)> {
        timeout(CLAIM_WAIT, self.outcome_of_claim()).await.ok()?
    }

    /// Waits until the process that has the sockets is ready, or has failed. Cancel-safe.
    pub async fn outcome_of_claim(&mut self) -> Option<(Successor, LobbyAddress)> {
        while self.rendezvous.upgrade().is_none_or(|rendezvous| rendezvous.is_claimed()) {
            if let Ok(successor) = timeout(CLAIM_POLL, self.successor()).await {
                return successor;
            }
        }
        None
    }

    /// Leaves every socket to the successor.
    pub async fn hand_over(&mut self) {
        for accept_loop in self.accept_loops.drain(..) {
            accept_loop.stop().await;
        }
        self.http.take().inspect(|http| http.abort());
    }

    /// HTTP stays, to report that the process is not ready.
    pub async fn close(&mut self, chosen: fn(&Address) -> bool) {
        self.succession.shutdown().await;
        let closing: Vec<_> =
            self.accept_loops.extract_if(.., |accept_loop| chosen(&accept_loop.listener.address)).collect();
        for accept_loop in closing {
            accept_loop.close().await;
        }
    }
}
