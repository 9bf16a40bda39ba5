//! The one connection that listens for all clients of a database that have the same encoding.
//!
//! It lasts while anybody has a [`Subscription`]. It is never opened again after a failure, as notifications would be
//! missing: its subscribers are disconnected instead, as they would be from Postgres.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use bytes::{Buf, Bytes, BytesMut};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tracing::warn;

use crate::session::{Channels, Marker, listen_sql};
use crate::upstream::{CatalogWatch, ServerId, Upstream};
use crate::wire::{HEADER_LEN, PgError, SqlState, backend, frames, frontend};

const READ_LEN: usize = 64 << 10;

/// What a listening connection tells every worker.
#[derive(Clone)]
pub enum News {
    /// Whole NotificationResponse messages, in the order of their commits.
    Notifications(Bytes),
    Lost(PgError),
}

/// The listening connections of a process.
#[derive(Default)]
pub struct Hubs(Mutex<Vec<Weak<Hub>>>);

/// One listening connection.
struct Hub {
    id: u64,
    /// Pools share a catalog exactly when they share a database.
    database: Arc<CatalogWatch>,
    /// If none was asked for, it is known once the connection is open.
    server: Arc<OnceLock<ServerId>>,
    encoding: Box<[u8]>,
    requests: mpsc::UnboundedSender<Request>,
}

enum Request {
    Listen(Channels, oneshot::Sender<()>),
    Unlisten(Channels),
    Notify([Marker; 2]),
}

/// While it lives, its hub listens on its channels.
pub struct Subscription {
    hub: Arc<Hub>,
    channels: Channels,
}

impl Hubs {
    /// Returns once the hub for a backend on `server`, or on any, is sure to get every later notification on these
    /// channels. A new hub logs in through `upstream`, runs on `service`, and gives its id and its news to `tell`.
    pub fn subscribe(
        &self,
        upstream: &Arc<Upstream>,
        server: Option<ServerId>,
        channels: Channels,
        service: &Handle,
        tell: impl Fn(u64, News) + Send + Sync + 'static,
    ) -> impl Future<Output = Option<Subscription>> + 'static {
        let (mut hubs, database) = (self.0.lock(), Arc::clone(&upstream.catalog()));
        hubs.retain(|hub| hub.upgrade().is_some_and(|hub| !hub.requests.is_closed()));
        let is_wanted = |hub: &Arc<Hub>| {
            Arc::ptr_eq(&hub.database, &database)
                && server.is_none_or(|server| hub.server.get() == Some(&server))
                && *hub.encoding == *channels.encoding()
        };
        let hub = hubs.iter().filter_map(Weak::upgrade).find(is_wanted).unwrap_or_else(|| {
            let (id, (requests, mut inbox)) = (rand::random(), mpsc::unbounded_channel());
            let server = Arc::new(server.map_or_else(OnceLock::new, OnceLock::from));
            let hub = Arc::new(Hub {
                id,
                database,
                server: Arc::clone(&server),
                encoding: channels.encoding().into(),
                requests,
            });
            let (upstream, encoding) = (Arc::clone(upstream), hub.encoding.clone());
            service.spawn(async move {
                let ended = serve(id, &upstream, &server, &encoding, &mut inbox, |news| tell(id, news)).await;
                inbox.close();
                if let Err(error) = ended {
                    warn!(database = upstream.database(), reason = %error, "cannot listen for notifications");
                    tell(id, News::Lost(error));
                }
            });
            hubs.push(Arc::downgrade(&hub));
            hub
        });
        let (done, answer) = oneshot::channel();
        let _ = hub.requests.send(Request::Listen(channels.clone(), done));
        let subscription = Subscription { hub, channels };
        async move { answer.await.ok().map(|()| subscription) }
    }
}

impl Subscription {
    pub fn hub(&self) -> u64 {
        self.hub.id
    }

    pub fn channels(&self) -> &Channels {
        &self.channels
    }

    /// Has its hub send these markers in one transaction.
    pub fn notify(&self, markers: [Marker; 2]) {
        let _ = self.hub.requests.send(Request::Notify(markers));
    }

    /// Whether its hub has failed, which the workers may have been told already.
    pub fn is_lost(&self) -> bool {
        self.hub.requests.is_closed()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let _ = self.hub.requests.send(Request::Unlisten(self.channels.clone()));
    }
}

/// What a hub has asked of its backend.
#[derive(Default)]
struct Conversation {
    /// How many subscriptions have each channel.
    channels: HashMap<Box<[u8]>, usize>,
    unsent: Vec<u8>,
    /// For each ReadyForQuery that is owed, who waits for it.
    owed: VecDeque<Option<oneshot::Sender<()>>>,
}

impl Conversation {
    fn take(&mut self, request: Request) {
        match request {
            Request::Listen(channels, done) => {
                let is_new = |name: &&[u8]| {
                    let count = self.channels.entry((*name).into()).or_default();
                    *count += 1;
                    *count == 1
                };
                match listen_sql("LISTEN", channels.iter().filter(is_new)) {
                    sql if sql.is_empty() && self.owed.is_empty() => _ = done.send(()),
                    sql => self.send(&sql, Some(done)),
                }
            }
            Request::Notify(markers) => self.send(markers.map(|it| it.notify_sql()).join(";").as_bytes(), None),
            Request::Unlisten(channels) => {
                let is_last = |name: &&[u8]| {
                    self.channels.entry((*name).into()).and_modify(|count| *count -= 1);
                    self.channels.get(*name) == Some(&0) && self.channels.remove(*name).is_some()
                };
                let sql = listen_sql("UNLISTEN", channels.iter().filter(is_last));
                if !sql.is_empty() {
                    self.send(&sql, None);
                }
            }
        }
    }

    fn send(&mut self, sql: &[u8], done: Option<oneshot::Sender<()>>) {
        frontend::put_query(&mut self.unsent, sql);
        self.owed.push_back(done);
    }

    /// Takes the whole messages out of `input`, and returns the notifications among them.
    fn hear(&mut self, input: &mut BytesMut) -> Result<Option<Bytes>, PgError> {
        let (mut notifications, mut at) = (Vec::new(), 0);
        for (tag, body) in frames(input) {
            let frame = &input[at..at + HEADER_LEN + body.len()];
            at += frame.len();
            match tag {
                backend::NOTIFICATION => notifications.extend_from_slice(frame),
                backend::READY => _ = self.owed.pop_front().flatten().map(|done| done.send(())),
                // The notifications in front of it go out first.
                backend::ERROR if notifications.is_empty() => return Err(PgError::read(body)),
                backend::ERROR => {
                    at -= frame.len();
                    break;
                }
                _ => {}
            }
        }
        input.advance(at);
        Ok((!notifications.is_empty()).then(|| notifications.into()))
    }
}

/// Returns `Ok` when the last subscription has gone.
async fn serve(
    id: u64,
    upstream: &Upstream,
    server: &OnceLock<ServerId>,
    encoding: &[u8],
    inbox: &mut mpsc::UnboundedReceiver<Request>,
    tell: impl Fn(News),
) -> Result<(), PgError> {
    let failure = |reason: &dyn std::fmt::Display| PgError::new(SqlState::CONNECTION_FAILURE, reason);
    let (mut dialed, _permit) = upstream.dial_listener(encoding).await?;
    if dialed.identity.server != *server.get_or_init(|| dialed.identity.server) {
        return Err(failure(&"the listening connection reached another server"));
    }
    dialed.stream.resume().map_err(|error| failure(&error))?;
    let (mut reader, mut writer) = tokio::io::split(dialed.stream);
    let (mut conversation, mut input) = (Conversation::default(), BytesMut::new());
    conversation.send(&listen_sql("LISTEN", [Marker::channel_of(id).as_bytes()].into_iter()), None);
    let (lease, mut heard_at, mut is_flushed) = (dialed.profile.lease, Instant::now(), true);
    let mut heartbeats = tokio::time::interval(lease / 6);
    heartbeats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        input.reserve(READ_LEN);
        // The server may be unable to read until it has written, so neither direction waits for the other.
        tokio::select! {
            biased;
            written = write_some(&mut writer, &conversation.unsent), if !conversation.unsent.is_empty() || !is_flushed => {
                let written = written.map_err(|error| failure(&error))?;
                conversation.unsent.drain(..written);
                is_flushed = written == 0;
            }
            request = inbox.recv() => match request {
                Some(request) => conversation.take(request),
                None => break,
            },
            _ = heartbeats.tick() => {
                if upstream.is_misplaced(&dialed.identity) {
                    return Err(PgError::new(SqlState::ADMIN_SHUTDOWN, "the server is no longer the right one"));
                } else if conversation.owed.is_empty() {
                    conversation.send(b"", None);
                    heard_at = Instant::now();
                } else if heard_at.elapsed() > lease / 2 {
                    return Err(failure(&"the server has fallen silent"));
                }
            }
            read = reader.read_buf(&mut input) => {
                if read.map_err(|error| failure(&error))? == 0 {
                    return Err(failure(&"the server closed the connection"));
                }
                heard_at = Instant::now();
                while let Some(notifications) = conversation.hear(&mut input)? {
                    tell(News::Notifications(notifications));
                }
            }
        }
    }
    frontend::put_bare(&mut conversation.unsent, frontend::TERMINATE);
    // Its place in the caps is kept until the backend has gone.
    let farewell = async {
        writer.write_all(&conversation.unsent).await?;
        writer.flush().await?;
        tokio::io::copy(&mut reader, &mut tokio::io::sink()).await
    };
    let _ = tokio::time::timeout(lease / 6, farewell).await;
    Ok(())
}

/// Says how much it wrote. With nothing to write, it sends what TLS has kept back. Cancel-safe.
async fn write_some(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> std::io::Result<usize> {
    if bytes.is_empty() { writer.flush().await.map(|()| 0) } else { writer.write(bytes).await }
}
