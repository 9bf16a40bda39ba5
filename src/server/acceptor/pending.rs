//! A connection that has not logged in: its opening packets, and the messages of its authentication.

use std::io;
use std::pin::pin;

use bytes::{Buf, Bytes, BytesMut};
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::limit::Deadline;
use super::tls::{ALPN, Tls};
use super::{State, proxy_header};
use crate::auth::startup::{BadOpening, CancelRequest, Opening, Startup};
use crate::net::{Address, Stream, read_frame};
use crate::server::throttle;
use crate::wire::{PgError, Severity, SqlState, frontend};

/// Enough for a whole login, as a rule.
const BUFFER_LEN: usize = 2048;

pub struct PendingClient {
    pub stream: Stream,
    pub input: BytesMut,
    pub output: Vec<u8>,
    /// As a PROXY header gives it, if there was one.
    pub address: Address,
    /// Whether no part of the way from the client leaves this machine.
    pub is_local: bool,
}

pub enum Purpose {
    Login(Startup),
    Cancel(CancelRequest),
}

/// Why a login ends early.
pub enum Failure {
    /// The client has left, or is none: there is nobody to tell.
    Gone(io::Error),
    /// The second part is for the log alone.
    Refused(PgError, Option<String>),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Gone(error)
    }
}

impl From<PgError> for Failure {
    fn from(error: PgError) -> Self {
        Self::Refused(error, None)
    }
}

/// What the packets before a handshake end in.
enum Step<'a> {
    Done(Purpose),
    Handshake { tls: &'a Tls, is_direct: bool },
}

impl PendingClient {
    pub fn new(stream: Stream, address: Address) -> Self {
        let (input, output) = (BytesMut::with_capacity(BUFFER_LEN), Vec::with_capacity(BUFFER_LEN / 2));
        Self { stream, input, output, is_local: address.is_local(), address }
    }

    /// Reads up to the packet that says what the client wants, with a TLS handshake on the way if it asks for one.
    /// Deals with any failure.
    pub async fn open(mut self, state: &State, deadline: &mut Deadline<'_>) -> Option<(Self, Purpose)> {
        let mut has_asked = false;
        loop {
            let step = deadline.bound(pin!(self.negotiate(state, has_asked))).await;
            let (tls, is_direct) = match step.unwrap_or_else(|error| Err(error.into())) {
                Ok(Step::Done(purpose)) => return Some((self, purpose)),
                Ok(Step::Handshake { tls, is_direct }) => (tls, is_direct),
                Err(failure) => {
                    self.close_with(failure, None);
                    return None;
                }
            };
            let hello = self.input.split();
            let handshake = Box::pin(self.stream.accept_tls(tls.config.clone(), &hello));
            let reason = match deadline.bound(pin!(handshake)).await {
                // Without ALPN, this could be some other protocol's client, misdirected by an attacker.
                Ok(Ok(stream)) if is_direct && stream.alpn() != Some(ALPN) => "direct TLS without ALPN".to_owned(),
                Ok(Ok(stream)) => {
                    (self.stream, has_asked) = (stream, !is_direct);
                    continue;
                }
                Ok(Err(error)) => format!("the TLS handshake failed: {error}"),
                Err(error) => error.to_string(),
            };
            if throttle::admits("closing because", None, format_args!("TLS from {}", host(&self.address))) {
                tracing::info!(client = %self.address, "closing because: {reason}");
            }
            return None;
        }
    }

    /// `has_asked` after the handshake that followed an SSLRequest.
    async fn negotiate<'a>(&mut self, state: &'a State, has_asked: bool) -> Result<Step<'a>, Failure> {
        let is_encrypted = self.stream.is_tls();
        let balancers = &state.config.listen.proxy_protocol_from;
        if !is_encrypted && self.address.ip().is_some_and(|ip| balancers.iter().any(|network| network.contains(&ip))) {
            return match self.read_proxy_header().await? {
                Some(cancel) => Ok(Step::Done(Purpose::Cancel(cancel))),
                None => self.read_requests(state, has_asked).await,
            };
        }
        self.read_requests(state, has_asked).await
    }

    async fn read_requests<'a>(&mut self, state: &'a State, has_asked: bool) -> Result<Step<'a>, Failure> {
        let (mut asked_tls, mut asked_gss) = (has_asked, has_asked);
        loop {
            let tls = state.tls.as_ref().filter(|_| self.stream.is_tcp() && !self.stream.is_tls());
            let tls = match self.read_opening().await? {
                Opening::Startup(startup) => return Ok(Step::Done(Purpose::Login(startup))),
                Opening::Cancel(request) => return Ok(Step::Done(Purpose::Cancel(request))),
                Opening::DirectTls => match tls.filter(|_| !asked_tls && !asked_gss) {
                    Some(tls) => return Ok(Step::Handshake { tls, is_direct: true }),
                    None => return Err(junk("a TLS handshake that was not on offer")),
                },
                Opening::SslRequest if !std::mem::replace(&mut asked_tls, true) => tls,
                Opening::GssRequest if !std::mem::replace(&mut asked_gss, true) => None,
                _ => return Err(PgError::new(SqlState::PROTOCOL_VIOLATION, "encryption was requested twice").into()),
            };
            // These bytes would pass for part of the encrypted session (CVE-2021-23214).
            if tls.is_some() && !self.input.is_empty() {
                let message = "received unencrypted data after SSL request";
                return Err(PgError::new(SqlState::PROTOCOL_VIOLATION, message).into());
            }
            self.output.push(if tls.is_some() { b'S' } else { b'N' });
            self.send().await?;
            if let Some(tls) = tls {
                return Ok(Step::Handshake { tls, is_direct: false });
            }
        }
    }

    /// Only a cancel may come without a header: peers send those, and its address decides nothing.
    async fn read_proxy_header(&mut self) -> Result<Option<CancelRequest>, Failure> {
        let (source, len) = loop {
            match proxy_header::read(&self.input) {
                Ok(Some(header)) => break header,
                Ok(None) => self.read_more().await?,
                Err(_) => {
                    if let Ok(Opening::Cancel(request)) = self.read_opening().await {
                        return Ok(Some(request));
                    }
                    let message = "a connection from this address must start with a valid PROXY header";
                    let hint = "Turn the PROXY protocol on in the load balancer, or change proxy_protocol_from.";
                    return Err(PgError::new(SqlState::PROTOCOL_VIOLATION, message).hint(hint).into());
                }
            }
        };
        self.input.advance(len);
        if let Some(source) = source {
            self.address = Address::Tcp(source);
            self.is_local &= self.address.is_local();
        }
        Ok(None)
    }

    async fn read_opening(&mut self) -> Result<Opening, Failure> {
        loop {
            match Opening::read(&self.input) {
                Ok(Some((opening, len))) => {
                    self.input.advance(len);
                    return Ok(opening);
                }
                Ok(None) => self.read_more().await?,
                Err(BadOpening::Junk) => return Err(junk("not the PostgreSQL protocol")),
                Err(BadOpening::Refused(error)) => return Err(error.into()),
            }
        }
    }

    async fn read_more(&mut self) -> io::Result<()> {
        self.input.reserve(BUFFER_LEN / 2);
        match self.stream.read_buf(&mut self.input).await? {
            0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
            _ => Ok(()),
        }
    }

    /// Sends the output, and returns the body of the password message that answers it.
    pub async fn ask(&mut self, limit: usize) -> Result<Bytes, Failure> {
        self.send().await?;
        let violation = |message| Err(PgError::new(SqlState::PROTOCOL_VIOLATION, message).into());
        match read_frame(&mut self.stream, &mut self.input, limit).await {
            Ok((frontend::PASSWORD, body)) => Ok(body),
            Ok((frontend::TERMINATE, _)) => Err(junk("the client gave up")),
            Ok((tag, _)) => violation(format!("expected a password message, got message type {tag:?}")),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => violation(error.to_string()),
            Err(error) => Err(error.into()),
        }
    }

    pub async fn send(&mut self) -> io::Result<()> {
        self.stream.write_all(&self.output).await?;
        self.output.clear();
        self.stream.flush().await
    }

    /// Logs the reason and closes the connection. Never waits: a client that does not read loses the message.
    pub fn close_with(mut self, failure: Failure, startup: Option<&Startup>) {
        let (user, database) = startup.map(|startup| (&*startup.user, &*startup.database)).unzip();
        let client = &self.address;
        let (error, cause) = match failure {
            Failure::Gone(error) => return tracing::debug!(%client, user, database, "closing because: {error}"),
            Failure::Refused(error, cause) => (error, cause),
        };
        if throttle::admits("closing because", None, format_args!("{} from {}", error.code(), host(&self.address))) {
            tracing::warn!(%client, user, database, code = %error.code(), cause, "closing because: {error}");
        }
        error.put(&mut self.output, Severity::Fatal);
        if let Some(Ok(())) = self.send().now_or_never() {
            let _ = self.stream.shutdown().now_or_never();
        }
    }
}

fn host(address: &Address) -> String {
    address.ip().map_or_else(|| "unix".into(), |ip| ip.to_string())
}

fn junk(what: &'static str) -> Failure {
    Failure::Gone(io::Error::other(what))
}
