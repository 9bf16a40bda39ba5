//! Replication connections: each gets a backend of its own, and its bytes are passed on unread.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use bytes::BufMut;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};

use super::pending::PendingClient;
use crate::auth::startup::Replication;
use crate::net::Stream;
use crate::server::CancelKey;
use crate::upstream::{Identity, Upstream};
use crate::wire::{Params, PgError, backend, put_frame};

const BUFFER_LEN: usize = 128 * 1024;

/// The open ones, by the pid in their cancel key.
#[derive(Default)]
pub struct WalSenders(Mutex<HashMap<i32, Arc<Sender>>>);

/// A WAL sender, and the key that pgpin gave its client.
struct Sender {
    key: CancelKey,
    upstream: Arc<Upstream>,
    identity: Arc<Identity>,
}

pub struct Dialed {
    upstream: Arc<Upstream>,
    stream: Stream,
    identity: Arc<Identity>,
    reported: Params,
}

impl Dialed {
    pub async fn new(upstream: Arc<Upstream>, kind: Replication, settings: &Params) -> Result<Self, PgError> {
        let kind: &[u8] = if kind == Replication::Logical { b"database" } else { b"true" };
        let (stream, identity, reported) = upstream.dial_raw(&settings.with(b"replication", kind)).await?;
        Ok(Self { upstream, stream, identity, reported })
    }
}

impl WalSenders {
    /// Finishes the login and relays until either side leaves. Returns the reason.
    pub async fn relay(&self, mut client: PendingClient, dialed: Dialed, key: CancelKey) -> String {
        let Dialed { upstream, stream: mut server, identity, reported } = dialed;
        reported.iter().for_each(|(name, value)| backend::put_parameter_status(&mut client.output, name, value));
        put_frame(&mut client.output, backend::KEY_DATA, |body| {
            body.put_i32(key.pid);
            body.put_slice(&key.secret);
        });
        backend::put_ready(&mut client.output, backend::Status::Idle);

        let pid = key.pid;
        self.0.lock().insert(pid, Arc::new(Sender { key, upstream, identity }));
        let ((from_client, to_client), (from_server, to_server)) = (split(&mut client.stream), split(&mut server));
        let (side, result) = tokio::select! {
            result = pump(AsyncReadExt::chain(&client.input[..], from_client), to_server) => ("client", result),
            result = pump(AsyncReadExt::chain(&client.output[..], from_server), to_client) => ("server", result),
        };
        self.0.lock().remove(&pid);
        result.map_or_else(|error| error.to_string(), |()| format!("the {side} ended the replication connection"))
    }

    /// Whether the key is that of a replication connection.
    pub async fn cancel(&self, key: &CancelKey) -> bool {
        let Some(sender) = self.0.lock().get(&key.pid).filter(|sender| sender.key.matches(key)).cloned() else {
            return false;
        };
        if let Err(error) = sender.upstream.cancel(&sender.identity).await {
            tracing::warn!(%error, "could not cancel on a replication connection");
        }
        true
    }
}

async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_LEN];
    while let len @ 1.. = from.read(&mut buffer).await? {
        to.write_all(&buffer[..len]).await?;
        to.flush().await?;
    }
    Ok(())
}
