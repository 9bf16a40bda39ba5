//! A blocking client that sends exactly the bytes that it is given.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;
use std::{fmt, mem};

use bytes::{Buf, BytesMut};
use rustls::{ClientConnection, Stream};
use socket2::Socket;

use super::login::Login;
use super::message::{cancel_request, extended, query, sync, terminate};
use super::reply::{Message, Reply, SqlError};
use super::wait::PATIENCE;

/// Methods panic on any failure, except those named `try_`. Dropping a client closes its socket with no Terminate.
pub struct Client {
    /// The latest ParameterStatus of each name.
    pub parameters: BTreeMap<String, String>,
    /// The channel and payload of each notification read so far.
    pub notifications: Vec<(String, String)>,
    /// The body of BackendKeyData.
    pub key: Vec<u8>,
    /// All that the server sent during the login.
    pub greeting: Reply,
    /// How long a read or a write may make no progress.
    pub timeout: Duration,
    pub tls: Option<ClientConnection>,
    socket: Socket,
    login: Login,
    received: BytesMut,
    /// Messages of a reply whose reading timed out.
    partial: Reply,
}

/// Why there is no reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The connection ended, after this error if there was one. A refused login is one of these.
    Closed(Option<SqlError>),
    TimedOut,
}

impl Client {
    pub(super) fn new(socket: Socket, login: Login) -> Self {
        Self {
            parameters: BTreeMap::new(),
            notifications: Vec::new(),
            key: Vec::new(),
            greeting: Reply::default(),
            timeout: login.timeout,
            tls: None,
            socket,
            login,
            received: BytesMut::new(),
            partial: Reply::default(),
        }
    }

    /// Runs a simple Query and returns its [`value`](Reply::value). Panics on an error.
    #[track_caller]
    pub fn sql(&mut self, sql: impl AsRef<[u8]>) -> String {
        let reply = self.query(&sql);
        checked_value(&reply, sql.as_ref())
    }

    /// The same through the extended protocol.
    #[track_caller]
    pub fn sql_with(&mut self, sql: impl AsRef<[u8]>, params: &[&str]) -> String {
        let reply = self.ask(&[extended(&sql, params), sync()]);
        checked_value(&reply, sql.as_ref())
    }

    /// Runs a simple Query. An SQL error is part of the reply.
    #[track_caller]
    pub fn query(&mut self, sql: impl AsRef<[u8]>) -> Reply {
        self.ask(&[query(sql)])
    }

    pub fn try_query(&mut self, sql: impl AsRef<[u8]>) -> Result<Reply, Failure> {
        self.try_ask(&[query(sql)])
    }

    /// Sends the messages in one write and reads up to the next ReadyForQuery.
    #[track_caller]
    pub fn ask(&mut self, messages: &[Vec<u8>]) -> Reply {
        self.try_ask(messages).expect("a reply")
    }

    pub fn try_ask(&mut self, messages: &[Vec<u8>]) -> Result<Reply, Failure> {
        // A peer that has closed may have said why, so only the read reports that.
        if self.try_send(messages) == Err(Failure::TimedOut) {
            return Err(Failure::TimedOut);
        }
        self.try_reply()
    }

    /// The error that the messages must get, whether or not it ends the connection.
    #[track_caller]
    pub fn refusal(&mut self, messages: &[Vec<u8>]) -> SqlError {
        match self.try_ask(messages) {
            Ok(reply) => reply.error().expect("an error"),
            Err(failure) => failure.error().clone(),
        }
    }

    /// Sends the messages in one write.
    #[track_caller]
    pub fn send(&mut self, messages: &[Vec<u8>]) {
        self.try_send(messages).expect("the write");
    }

    pub fn try_send(&mut self, messages: &[Vec<u8>]) -> Result<(), Failure> {
        let bytes = messages.concat();
        self.socket.set_write_timeout(Some(self.timeout))?;
        let Some(tls) = &mut self.tls else { return Ok(self.socket.write_all(&bytes)?) };
        self.socket.set_read_timeout(Some(self.timeout))?;
        let mut stream = Stream::new(tls, &mut self.socket);
        stream.write_all(&bytes)?;
        Ok(stream.flush()?)
    }

    /// Reads up to the next ReadyForQuery.
    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        self.try_reply().expect("a reply")
    }

    pub fn try_reply(&mut self) -> Result<Reply, Failure> {
        self.try_until("Z")
    }

    /// A reply, unless the server falls silent for `limit`. What did arrive is then kept for the next read.
    #[track_caller]
    pub fn reply_within(&mut self, limit: Duration) -> Option<Reply> {
        match self.within(limit, Self::try_reply) {
            Err(Failure::TimedOut) => None,
            reply => Some(reply.expect("a reply or silence")),
        }
    }

    /// Reads up to the first message with one of these tags, or a ReadyForQuery.
    #[track_caller]
    pub fn until(&mut self, tags: &str) -> Reply {
        self.try_until(tags).expect("a reply")
    }

    pub fn try_until(&mut self, tags: &str) -> Result<Reply, Failure> {
        loop {
            let message = match self.try_read() {
                Err(Failure::Closed(_)) => {
                    return Err(Failure::Closed(self.partial.tagged(b'E').next_back().map(SqlError::decode)));
                }
                other => other?,
            };
            let tag = message.tag;
            self.partial.messages.push(message);
            if tag == b'Z' || tags.as_bytes().contains(&tag) {
                return Ok(mem::take(&mut self.partial));
            }
        }
    }

    /// The next message.
    pub fn try_read(&mut self) -> Result<Message, Failure> {
        self.fill(5)?;
        let length = u32::from_be_bytes(self.received[1..5].try_into().unwrap()) as usize;
        assert!((4..1 << 30).contains(&length), "not a message: {}", self.received[..5].escape_ascii());
        self.fill(1 + length)?;
        let message = Message { tag: self.received[0], body: self.received[5..=length].to_vec() };
        self.received.advance(1 + length);
        match message.tag {
            b'K' => self.key.clone_from(&message.body),
            b'A' => self.notifications.push(pair(message.strings(4))),
            b'S' => self.parameters.extend([pair(message.strings(0))]),
            _ => {}
        }
        Ok(message)
    }

    /// One bare byte, such as the answer to an SSLRequest.
    pub fn try_read_byte(&mut self) -> Result<u8, Failure> {
        self.fill(1)?;
        Ok(self.received.get_u8())
    }

    /// Reads until the connection ends, and returns the last error before that.
    #[track_caller]
    pub fn wait_for_close(&mut self) -> Option<SqlError> {
        loop {
            match self.try_until("") {
                Ok(_) => {}
                Err(Failure::Closed(error)) => return error,
                Err(Failure::TimedOut) => panic!("the connection stayed open"),
            }
        }
    }

    /// Whether the connection has ended by now. Discards the replies that have arrived.
    pub fn is_closed(&mut self) -> bool {
        self.within(Duration::from_millis(5), |client| {
            loop {
                if let Err(failure) = client.try_reply() {
                    return failure != Failure::TimedOut;
                }
            }
        })
    }

    /// Runs `action` with another timeout.
    pub fn within<T>(&mut self, limit: Duration, action: impl FnOnce(&mut Self) -> T) -> T {
        let usual = mem::replace(&mut self.timeout, limit);
        let result = action(self);
        self.timeout = usual;
        result
    }

    /// The process id in BackendKeyData.
    pub fn key_pid(&self) -> i32 {
        i32::from_be_bytes(self.key[..4].try_into().unwrap())
    }

    /// Sends a CancelRequest where this client logged in, and waits for that connection to close.
    pub fn cancel(&self) {
        self.cancel_at(&self.login);
    }

    pub fn cancel_at(&self, server: &Login) {
        let mut messenger = server.clone().timeout(PATIENCE).try_open().expect("a connection for the cancel");
        messenger.send(&[cancel_request(&self.key)]);
        messenger.wait_for_close();
    }

    /// For its addresses and options, or to write from a second thread.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Leaves as a driver does.
    pub fn close(mut self) {
        self.send(&[terminate()]);
    }

    /// Leaves as a killed process with unread data does: a TCP reset.
    pub fn crash(self) {
        self.socket.set_linger(Some(Duration::ZERO)).unwrap();
    }

    fn fill(&mut self, wanted: usize) -> Result<(), Failure> {
        if self.received.len() < wanted {
            self.socket.set_read_timeout(Some(self.timeout))?;
        }
        while self.received.len() < wanted {
            let mut chunk = [0; 1 << 15];
            let read = match &mut self.tls {
                Some(tls) => Stream::new(tls, &mut self.socket).read(&mut chunk),
                None => self.socket.read(&mut chunk),
            };
            match read {
                Ok(0) => return Err(Failure::Closed(None)),
                Ok(count) => self.received.extend_from_slice(&chunk[..count]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Client").field("socket", &self.socket).finish_non_exhaustive()
    }
}

impl Failure {
    /// The error that came before the close. Panics if there was none.
    #[track_caller]
    pub fn error(&self) -> &SqlError {
        let Self::Closed(Some(error)) = self else { panic!("expected an error and a close, got {self:?}") };
        error
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Self::TimedOut,
            _ => Self::Closed(None),
        }
    }
}

#[track_caller]
fn checked_value(reply: &Reply, sql: &[u8]) -> String {
    if let Some(error) = reply.error() {
        panic!("{error}\n  from: {}", String::from_utf8_lossy(&sql[..sql.len().min(400)]));
    }
    reply.value()
}

fn pair(strings: Vec<String>) -> (String, String) {
    <[String; 2]>::try_from(strings).expect("two strings").into()
}
