//! A logged-in connection that sends requests and skips over their replies as cheaply as it can.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, BufRead, ErrorKind, Write};
use std::pin::Pin;
use std::task::{Poll, ready};

use rustls::ClientConnection;
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;

use crate::support::Client;

pub struct Connection {
    stream: TcpStream,
    tls: Option<ClientConnection>,
    scanner: Scanner,
}

impl Connection {
    /// Takes over from a client that is owed no reply.
    pub fn new(mut client: Client) -> io::Result<Self> {
        let socket = client.socket().try_clone()?;
        socket.set_nonblocking(true)?;
        let mut tls = client.tls.take();
        tls.iter_mut().for_each(|tls| tls.set_buffer_limit(None));
        client.crash();
        Ok(Self { stream: TcpStream::from_std(socket.into())?, tls, scanner: Scanner::default() })
    }

    /// Sends `request`, and reads until the server waits for more. All connections of a thread share `buffer`.
    /// Not cancel-safe.
    pub async fn exchange(&mut self, request: &[u8], buffer: &RefCell<Vec<u8>>) -> io::Result<()> {
        self.send(request).await?;
        poll_fn(|context| {
            let mut buffer = buffer.borrow_mut();
            loop {
                let mut received = ReadBuf::new(&mut buffer);
                ready!(Pin::new(&mut self.stream).poll_read(context, &mut received))?;
                if self.receive(received.filled())? {
                    return Poll::Ready(Ok(()));
                }
            }
        })
        .await
    }

    async fn send(&mut self, request: &[u8]) -> io::Result<()> {
        let Some(tls) = &mut self.tls else { return self.stream.write_all(request).await };
        let mut records = Vec::new();
        tls.writer().write_all(request)?;
        while tls.wants_write() {
            tls.write_tls(&mut records)?;
        }
        self.stream.write_all(&records).await
    }

    /// Whether these bytes complete the reply.
    fn receive(&mut self, mut bytes: &[u8]) -> io::Result<bool> {
        if bytes.is_empty() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let Some(tls) = &mut self.tls else { return self.scanner.scan(bytes) };
        let mut complete = false;
        while !bytes.is_empty() {
            tls.read_tls(&mut bytes)?;
            tls.process_new_packets().map_err(io::Error::other)?;
            let mut reader = tls.reader();
            while let Ok(plain @ [_, ..]) = reader.fill_buf() {
                let count = plain.len();
                complete |= self.scanner.scan(plain)?;
                reader.consume(count);
            }
        }
        Ok(complete)
    }
}

/// Follows message boundaries without keeping any body.
#[derive(Default)]
struct Scanner {
    header: Vec<u8>,
    tag: u8,
    body_left: usize,
}

impl Scanner {
    /// Whether a ReadyForQuery, a CopyInResponse or a notification ends in `bytes`.
    fn scan(&mut self, mut bytes: &[u8]) -> io::Result<bool> {
        let mut complete = false;
        while !bytes.is_empty() {
            if self.body_left == 0 {
                self.header.extend_from_slice(take(&mut bytes, 5 - self.header.len()));
                let [tag, a, b, c, d] = self.header[..] else { break };
                self.header.clear();
                (self.tag, self.body_left) = (tag, u32::from_be_bytes([a, b, c, d]) as usize - 4);
            }
            let body = take(&mut bytes, self.body_left);
            if self.tag == b'E' {
                return Err(io::Error::other(String::from_utf8_lossy(body).replace('\0', " ")));
            }
            self.body_left -= body.len();
            complete |= self.body_left == 0 && matches!(self.tag, b'Z' | b'G' | b'A');
        }
        Ok(complete)
    }
}

fn take<'a>(bytes: &mut &'a [u8], at_most: usize) -> &'a [u8] {
    let (taken, rest) = bytes.split_at(at_most.min(bytes.len()));
    *bytes = rest;
    taken
}
