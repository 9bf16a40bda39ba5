//! Cancel requests. One that is for no client here may be for the process that this one replaced, or for a peer.

use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::Acceptor;
use crate::auth::startup::CancelRequest;
use crate::config::Endpoint;
use crate::net::{Address, Stream, resolve};
use crate::server::CancelKey;

/// Ends the secret of a request that has been forwarded, so that it is not forwarded again.
const FORWARDED: &[u8] = b"pgpin-peer";
const SECRET_LENS: [usize; 2] = [4, 32];
const PATIENCE: Duration = Duration::from_secs(10);

pub fn new_key(is_long: bool) -> CancelKey {
    CancelKey::random(SECRET_LENS[usize::from(is_long)])
}

impl Acceptor {
    /// Returns once the request can have no more effect: the client takes the close as a sign of that.
    pub(super) async fn cancel(&self, mut request: CancelRequest) {
        let was_forwarded = request.secret.ends_with(FORWARDED);
        request.secret.truncate(request.secret.len() - if was_forwarded { FORWARDED.len() } else { 0 });
        if !SECRET_LENS.contains(&request.secret.len()) || self.cancel_here(request.clone()).await || was_forwarded {
            return;
        }
        request.secret.extend_from_slice(FORWARDED);
        let (config, packet) = (self.state.load().config.clone(), request.packet());
        let others = config.peers.iter().filter(|peer| peer.id == 0 || peer.id != config.peer_id);
        join_all(others.map(|peer| forward(&peer.address, &packet))).await;
    }

    /// Whether the request was for a client of this process or of an older one.
    pub(super) async fn cancel_here(&self, request: CancelRequest) -> bool {
        let key = CancelKey { pid: request.pid, secret: request.secret.as_slice().into() };
        if self.shared.cancel(&key).await || self.wal_senders.cancel(&key).await || self.console.cancel(&key) {
            return true;
        }
        match self.predecessors.cancel(&request).await {
            // The client may have moved here meanwhile.
            Some(false) => self.shared.cancel(&key).await,
            answer => answer.is_some(),
        }
    }
}

/// To every instance that the name stands for.
async fn forward(peer: &Endpoint, packet: &[u8]) {
    let send = async |address: Address| {
        let mut stream = Stream::connect(&address).await?;
        stream.write_all(packet).await?;
        stream.read(&mut [0]).await.map(drop)
    };
    let send_to_all = async {
        let addresses = resolve(peer).await?;
        join_all(addresses.into_iter().map(&send)).await.into_iter().collect::<io::Result<()>>()
    };
    if let Err(error) = timeout(PATIENCE, send_to_all).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        tracing::info!(%peer, %error, "could not forward a cancel request");
    }
}
