//! One attempt to log in at one address: TLS, the startup packet, and the password.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::{BufMut, Bytes, BytesMut};
use rustls::pki_types::ServerName;
use tokio::io::AsyncReadExt;

use super::connection::{Connection, malformed, send, with_status};
use super::errors::NEGOTIATION;
use super::identity::Identity;
use super::scram::{self, Binding, Opened};
use super::target::Target;
use super::tls::ALPN;
use crate::auth::keys::{Credential, KeyCache, Md5Hash, ScramKeys};
use crate::config::{ChannelBinding, SslMode, SslNegotiation};
use crate::net::{self, Address, Stream, read_frame};
use crate::wire::{Fields, Params, PgError, SqlState, Tag, backend, frontend, put_frame, put_str};

const PROTOCOL_3_0: u32 = 3 << 16;
const SSL_REQUEST: u32 = 80877103;

/// libpq's limit on an error that comes before the login.
const MESSAGE_LIMIT: usize = 30_000;
const MAX_MESSAGES: usize = 1_000;

const NO_FALLBACK: &str = "The server's key must be RSA of 2,048 bits or more, P-256, P-384 or Ed25519. \
    To connect without encryption, set sslmode=disable.";

/// The codes of the Authentication messages.
const OK: i32 = 0;
const CLEARTEXT: i32 = 3;
const MD5: i32 = 5;
const SASL: i32 = 10;
const SASL_CONTINUE: i32 = 11;
const SASL_FINAL: i32 = 12;

pub(super) struct Login<'a> {
    pub target: &'a Arc<Target>,
    pub host: usize,
    pub address: &'a Address,
    pub credential: &'a Credential,
    /// `None` for a password that may be wrong, so that it evicts nothing.
    pub keys: Option<&'a KeyCache>,
    pub startup: &'a Params,
    /// Set once the server has said anything, for whoever gives up on it later. AuthenticationOk would be too late:
    /// `sendAuthRequest` does not flush it.
    pub answered: &'a AtomicBool,
    /// Set once the server has asked for the password and accepted it, as opposed to `trust`, `peer` or `cert`.
    pub password_accepted: &'a AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Encryption {
    Off,
    IfOffered,
    Required,
}

pub(super) enum Fault {
    Network(io::Error),
    Handshake(io::Error),
    /// The server's answer to the startup packet, as when `pg_hba.conf` has no line for this kind of link.
    Rejected(PgError),
    /// A later error of the server's, or pgpin's refusal to go on.
    Refused(PgError),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Network(error)
    }
}

impl Fault {
    pub fn at(self, address: &Address) -> PgError {
        let (doing, error) = match self {
            Self::Rejected(error) | Self::Refused(error) => return error,
            Self::Network(error) => ("connect to", error),
            Self::Handshake(error) => ("set up TLS with", error),
        };
        let code = match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM) => SqlState::INSUFFICIENT_RESOURCES,
            _ => SqlState::UNABLE_TO_CONNECT,
        };
        let refusal = PgError::new(code, format_args!("could not {doing} the server at {address}: {error}"));
        match error.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::Other => refusal.with(b'R', NEGOTIATION),
            _ => refusal,
        }
    }
}

impl Login<'_> {
    /// `allow` and `prefer` try the other way when `pg_hba.conf` rejects the first. libpq also does so after a failed
    /// handshake or password, but rustls refuses certificates that OpenSSL takes, and that must not cost the encryption.
    pub async fn run(&self) -> Result<Connection, PgError> {
        let (first, second) = match (self.address, self.target.url.tls.mode) {
            (Address::Unix(_), _) | (_, SslMode::Disable) => (Encryption::Off, None),
            (_, SslMode::Allow) => (Encryption::Off, Some(Encryption::Required)),
            (_, SslMode::Prefer) => (Encryption::IfOffered, Some(Encryption::Off)),
            _ => (Encryption::Required, None),
        };
        let mut was_tls = false;
        let error = match self.attempt(first, &mut was_tls).await {
            Ok(connection) => return Ok(connection),
            Err(Fault::Rejected(error)) => error,
            Err(fault @ Fault::Handshake(_)) if first == Encryption::IfOffered => {
                return Err(fault.at(self.address).hint(NO_FALLBACK));
            }
            Err(fault) => return Err(fault.at(self.address)),
        };
        let may_differ = matches!(error.code(), SqlState::INVALID_AUTHORIZATION | SqlState::PROTOCOL_VIOLATION)
            && (was_tls || first == Encryption::Off);
        let Some(second) = second.filter(|_| may_differ) else { return Err(error) };
        self.attempt(second, &mut was_tls).await.map_err(|fault| match fault {
            Fault::Rejected(again) | Fault::Refused(again) if again.code() != SqlState::INVALID_AUTHORIZATION => again,
            _ => error,
        })
    }

    async fn attempt(&self, encryption: Encryption, was_tls: &mut bool) -> Result<Connection, Fault> {
        let stream = open(self.target, self.host, self.address, encryption).await?;
        *was_tls = stream.is_tls();
        self.answered.fetch_or(encryption != Encryption::Off, Ordering::Relaxed);
        let mut talk = Talk { stream, buffer: BytesMut::new(), received: 0 };
        send(&mut talk.stream, &self.startup_packet()).await?;
        self.password_accepted.store(self.authenticate(&mut talk).await?, Ordering::Relaxed);
        talk.finish(Identity::new(self.target, self.host, self.address)).await
    }

    fn startup_packet(&self) -> Vec<u8> {
        let names: Params = [("user", &self.target.user), ("database", &self.target.url.dbname)].into_iter().collect();
        let mut body = Vec::new();
        for (name, value) in routed(self.startup, &self.target.url.routing).merged(&names).iter() {
            put_str(&mut body, name);
            put_str(&mut body, value);
        }
        body.push(0);
        packet(PROTOCOL_3_0, &body)
    }

    /// Up to AuthenticationOk. Returns whether the password was asked for.
    async fn authenticate(&self, talk: &mut Talk) -> Result<bool, Fault> {
        let (request, data) = talk.request().await.map_err(|fault| match fault {
            Fault::Refused(error) => Fault::Rejected(error),
            fault => fault,
        })?;
        self.answered.store(true, Ordering::Relaxed);
        self.target.url.require_auth.check(request).map_err(|why| self.refuse(why))?;
        if request != SASL && self.target.url.channel_binding == ChannelBinding::Require {
            return Err(self.without_binding("it did not ask for SCRAM"));
        }
        match (request, self.credential) {
            (OK, _) => return Ok(false),
            (SASL, Credential::Password(_) | Credential::Scram(_)) => self.scram(talk, &data).await?,
            (CLEARTEXT, Credential::Password(password)) => talk.answer(&[password.expose().as_bytes(), &[0]]).await?,
            (MD5, Credential::Password(password)) => {
                talk.answer_md5(&Md5Hash::new(password.expose().as_bytes(), self.target.user.as_bytes()), &data)
                    .await?;
            }
            (MD5, Credential::Md5(hash)) => talk.answer_md5(hash, &data).await?,
            (CLEARTEXT | MD5 | SASL, Credential::None) => return Err(self.lacking("it asks for a password")),
            (CLEARTEXT, _) => return Err(self.lacking("it asks for the password itself, and pgpin has only a hash")),
            (MD5, _) => return Err(self.lacking("it asks for md5, and pgpin has only SCRAM keys")),
            (SASL, _) => return Err(self.lacking("it asks for SCRAM, and pgpin has only an md5 hash")),
            _ => {
                return Err(self.refuse(format_args!("its authentication method ({request}) is not supported")).into());
            }
        }
        talk.expect(OK).await?;
        Ok(true)
    }

    async fn scram(&self, talk: &mut Talk, mechanisms: &[u8]) -> Result<(), Fault> {
        let opened = Opened::new(self.binding(&talk.stream, mechanisms)?);
        let first = opened.message();
        let len = (first.len() as u32).to_be_bytes();
        talk.answer(&[opened.mechanism().as_bytes(), &[0], &len, first.as_bytes()]).await?;

        let challenge = opened.challenged(&talk.expect(SASL_CONTINUE).await?).map_err(|why| self.refuse(why))?;
        let (salt, iterations) = (&challenge.salt, challenge.iterations);
        let keys = match (self.credential, self.keys) {
            (Credential::Password(password), Some(cache)) => {
                cache.keys(password.expose().as_bytes(), salt, iterations).await
            }
            (Credential::Password(password), None) => {
                ScramKeys::derive_aside(password.expose().as_bytes(), salt, iterations).await
            }
            (Credential::Scram(keys), _) if (&keys.salt, keys.iterations) == (salt, iterations) => keys.clone(),
            _ => return Err(self.lacking("its SCRAM verifier is not the one that pgpin has")),
        };
        let (message, proved) = challenge.prove(&keys);
        talk.answer(&[message.as_bytes()]).await?;
        match proved.is_signed_by(&talk.expect(SASL_FINAL).await?) {
            true => Ok(()),
            false => Err(self.refuse("it did not prove that it knows the password").into()),
        }
    }

    fn binding(&self, stream: &Stream, mechanisms: &[u8]) -> Result<Binding, Fault> {
        let offers = |name: &str| mechanisms.split(|&byte| byte == 0).any(|offer| offer == name.as_bytes());
        let wish = self.target.url.channel_binding;
        let (binding, why_not) = match stream.peer_certificate() {
            // Postgres never does, so something on the way has taken the encryption off.
            None if offers(scram::PLUS) => {
                return Err(self.refuse("it offers channel binding on a connection that is not encrypted").into());
            }
            _ if wish == ChannelBinding::Disable => (Binding::NotWanted, ""),
            None => (Binding::NotWanted, "the connection is not encrypted"),
            Some(_) if !offers(scram::PLUS) => (Binding::NotOffered, "it does not offer it"),
            Some(certificate) => match net::end_point_hash(certificate) {
                Some(hash) => return Ok(Binding::Used(hash)),
                None => (Binding::NotWanted, "its certificate's signature has no hash that pgpin can bind to"),
            },
        };
        match wish {
            ChannelBinding::Require => Err(self.without_binding(why_not)),
            _ if offers(scram::PLAIN) => Ok(binding),
            _ => Err(self.refuse("it offers no SASL mechanism that pgpin supports").into()),
        }
    }

    fn without_binding(&self, why: &str) -> Fault {
        self.refuse(format_args!("channel_binding=require, but {why}")).into()
    }

    fn lacking(&self, why: &str) -> Fault {
        self.refuse(why).hint("Give the role's password in the database's URL, or in its entry among the users.").into()
    }

    fn refuse(&self, why: impl Display) -> PgError {
        let (address, user) = (self.address, &self.target.user);
        let message = format_args!("could not log in to the server at {address} as \"{user}\": {why}");
        PgError::new(SqlState::INVALID_AUTHORIZATION, message)
    }
}

impl From<PgError> for Fault {
    fn from(error: PgError) -> Self {
        Self::Refused(error)
    }
}

/// A connection whose other end needs no login, and begins with the parameters.
pub(super) async fn accept_welcome(stream: Stream, identity: Identity) -> Result<Connection, PgError> {
    let (address, talk) = (identity.address.clone(), Talk { stream, buffer: BytesMut::new(), received: 0 });
    talk.finish(identity).await.map_err(|fault| fault.at(&address))
}

/// A connection on which nothing has been said but what TLS needs.
pub(super) async fn open(
    target: &Target,
    host: usize,
    address: &Address,
    encryption: Encryption,
) -> Result<Stream, Fault> {
    let mut stream = Stream::connect(address).await?;
    stream.set_keepalive(target.give_up_after())?;
    stream.require_peer(target.url.require_peer.as_deref()).await?;
    if encryption == Encryption::Off {
        return Ok(stream);
    }
    let is_direct = target.url.tls.negotiation == SslNegotiation::Direct;
    if !is_direct {
        send(&mut stream, &packet(SSL_REQUEST, &[])).await?;
        // One byte and no more: whatever follows it unencrypted must break the handshake, not pass for an answer.
        // For the same reason the text of an error is not believed.
        match stream.read_u8().await? {
            b'S' => {}
            b'N' if encryption == Encryption::IfOffered => return Ok(stream),
            b'N' => return Err(Fault::Handshake(io::Error::other("it does not support TLS, which sslmode requires"))),
            _ => return Err(io::Error::other("it did not answer the request for TLS as Postgres does").into()),
        }
    }
    let unusable = |error| PgError::new(SqlState::CONFIG_FILE_ERROR, error);
    let config = target.common.tls.get(&target.url.tls).map_err(unusable)?;
    let name = match (ServerName::try_from(target.url.hosts[host].host()), address.ip()) {
        (Ok(name), _) => name,
        (Err(_), Some(ip)) if target.url.tls.mode < SslMode::VerifyFull => ip.into(),
        (Err(error), _) => return Err(Fault::Handshake(io::Error::other(error))),
    };
    let stream = stream.connect_tls(config, name).await.map_err(Fault::Handshake)?;
    if is_direct && stream.alpn() != Some(ALPN) {
        return Err(Fault::Handshake(io::Error::other("it did not name the postgresql protocol in its handshake")));
    }
    Ok(stream)
}

/// `startup`, with the words that a provider's proxy looks for at the start of its `options`.
fn routed(startup: &Params, routing: &[String]) -> Params {
    if routing.is_empty() {
        return startup.clone();
    }
    let words: Vec<_> = routing.iter().map(String::as_bytes).chain(startup.get("options")).collect();
    startup.with(b"options", &words.join(&b' '))
}

/// A connection's first message, which has no tag.
pub(super) fn packet(code: u32, body: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    packet.put_u32(8 + body.len() as u32);
    packet.put_u32(code);
    packet.put_slice(body);
    packet
}

struct Talk {
    stream: Stream,
    buffer: BytesMut,
    received: usize,
}

impl Talk {
    /// Reads what follows AuthenticationOk.
    async fn finish(mut self, mut identity: Identity) -> Result<Connection, Fault> {
        let mut reported = Params::default();
        loop {
            match self.receive().await? {
                (backend::PARAMETER_STATUS, body) => reported = with_status(&reported, &body)?,
                (backend::KEY_DATA, body) => {
                    let mut fields = Fields(&body);
                    identity.key_data = (fields.i32().map_err(malformed)?, fields.0.to_vec());
                }
                (backend::READY, _) => break,
                (tag, _) => return Err(unexpected(tag)),
            }
        }
        (identity.pid, identity.tls) = (identity.key_data.0, self.stream.is_tls());
        identity.local = self.stream.local_address().unwrap_or(identity.local);
        Ok(Connection::new(self.stream, self.buffer, identity, reported))
    }

    async fn receive(&mut self) -> Result<(Tag, Bytes), Fault> {
        while self.received < MAX_MESSAGES {
            self.received += 1;
            match read_frame(&mut self.stream, &mut self.buffer, MESSAGE_LIMIT).await? {
                (backend::ERROR, body) => return Err(PgError::read(&body).into()),
                (backend::NOTICE | backend::NEGOTIATE_VERSION, _) => {}
                message => return Ok(message),
            }
        }
        Err(io::Error::other("it sent too many messages during the login").into())
    }

    /// The code and the data of an Authentication message.
    async fn request(&mut self) -> Result<(i32, Bytes), Fault> {
        match self.receive().await? {
            (backend::AUTHENTICATION, body) => Ok((Fields(&body).i32().map_err(malformed)?, body.slice(4..))),
            (tag, _) => Err(unexpected(tag)),
        }
    }

    async fn expect(&mut self, code: i32) -> Result<Bytes, Fault> {
        match self.request().await? {
            (found, data) if found == code => Ok(data),
            _ => Err(io::Error::other("it did not follow the authentication exchange to its end").into()),
        }
    }

    async fn answer(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        let mut out = Vec::new();
        put_frame(&mut out, frontend::PASSWORD, |body| body.extend(parts.concat()));
        send(&mut self.stream, &out).await
    }

    async fn answer_md5(&mut self, hash: &Md5Hash, salt: &[u8]) -> io::Result<()> {
        let salt = Fields(salt).i32().map_err(malformed)?.to_be_bytes();
        self.answer(&[hash.response(salt).as_bytes(), &[0]]).await
    }
}

fn unexpected(tag: Tag) -> Fault {
    io::Error::other(format!("it sent an unexpected message of type {tag:?} during the login")).into()
}
