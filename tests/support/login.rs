//! How a [`Client`] connects and proves who it is: cleartext, md5, or SCRAM with or without channel binding.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ring::{digest, hmac, pbkdf2};
use rustls::{ClientConfig, ClientConnection};
use socket2::{SockAddr, Socket, Type};

use super::PASSWORD;
use super::client::{Client, Failure};
use super::message::{cstr, frame, ssl_request, startup};
use super::reply::SqlError;
use super::wait::PATIENCE;

#[derive(Clone)]
pub struct Login {
    address: SockAddr,
    params: Vec<(String, String)>,
    password: String,
    minor: u16,
    tls: Option<(Arc<ClientConfig>, Negotiation)>,
    channel_binding: bool,
    preamble: Vec<u8>,
    pub(super) timeout: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Negotiation {
    SslRequest,
    Direct,
}

impl Login {
    /// As `app`, on `127.0.0.1`, in the clear, with protocol 3.0.
    pub fn new(port: u16, database: &str) -> Self {
        let login = Self {
            address: SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into(),
            params: Vec::new(),
            password: PASSWORD.to_owned(),
            minor: 0,
            tls: None,
            channel_binding: false,
            preamble: Vec::new(),
            timeout: PATIENCE,
        };
        login.user("app").database(database)
    }

    pub fn superuser(port: u16, database: &str) -> Self {
        Self::new(port, database).user("postgres").timeout(PATIENCE * 3)
    }

    pub fn user(self, user: &str) -> Self {
        self.param("user", user)
    }

    pub fn database(self, database: &str) -> Self {
        self.param("database", database)
    }

    pub fn password(self, password: &str) -> Self {
        Self { password: password.to_owned(), ..self }
    }

    /// Sets a parameter of the startup packet.
    pub fn param(mut self, name: &str, value: &str) -> Self {
        self.params.retain(|(other, _)| other != name);
        self.params.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Asks for protocol 3.`minor`.
    pub fn protocol(self, minor: u16) -> Self {
        Self { minor, ..self }
    }

    pub fn address(self, address: SocketAddr) -> Self {
        Self { address: address.into(), ..self }
    }

    /// Connects to the Unix socket for `port` in `directory`.
    pub fn unix(self, directory: &Path, port: u16) -> Self {
        Self { address: SockAddr::unix(directory.join(format!(".s.PGSQL.{port}"))).unwrap(), ..self }
    }

    /// TLS after an SSLRequest. The server's certificate must be for `localhost`.
    pub fn tls(self, config: ClientConfig) -> Self {
        Self { tls: Some((Arc::new(config), Negotiation::SslRequest)), ..self }
    }

    /// TLS from the first byte.
    pub fn direct_tls(self, mut config: ClientConfig) -> Self {
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Self { tls: Some((Arc::new(config), Negotiation::Direct)), ..self }
    }

    /// Insists on SCRAM-SHA-256-PLUS.
    pub fn channel_binding(self) -> Self {
        Self { channel_binding: true, ..self }
    }

    /// Bytes to send before all else, such as a PROXY header.
    pub fn preamble(self, bytes: &[u8]) -> Self {
        Self { preamble: bytes.to_vec(), ..self }
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    #[track_caller]
    pub fn connect(&self) -> Client {
        self.try_connect().expect("the login")
    }

    /// The error that the login must end in.
    #[track_caller]
    pub fn refusal(&self) -> SqlError {
        self.try_connect().expect_err("a refused login").error().clone()
    }

    pub fn try_connect(&self) -> Result<Client, Failure> {
        let mut client = self.try_open()?;
        client.try_send(&[self.startup()])?;
        self.try_authenticate(&mut client)?;
        Ok(client)
    }

    /// A connection, with TLS if that was asked for, on which no StartupMessage has been sent.
    pub fn try_open(&self) -> Result<Client, Failure> {
        let socket = Socket::new(self.address.domain(), Type::STREAM, None).unwrap();
        socket.connect(&self.address)?;
        if !self.address.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        let mut client = Client::new(socket, self.clone());
        client.try_send(std::slice::from_ref(&self.preamble))?;
        let Some((config, negotiation)) = &self.tls else { return Ok(client) };
        if *negotiation == Negotiation::SslRequest {
            client.try_send(&[ssl_request()])?;
            assert_eq!(client.try_read_byte()?, b'S', "the server declined TLS");
        }
        client.tls = Some(ClientConnection::new(config.clone(), "localhost".try_into().unwrap()).unwrap());
        Ok(client)
    }

    /// The StartupMessage.
    pub fn startup(&self) -> Vec<u8> {
        startup(self.minor, &self.params)
    }

    /// The rest of a login whose StartupMessage has been sent, up to ReadyForQuery.
    pub fn try_authenticate(&self, client: &mut Client) -> Result<(), Failure> {
        loop {
            let (kind, data) = next_request(client)?;
            match kind {
                0 => break,
                3 => client.try_send(&[frame(b'p', &cstr(&self.password))])?,
                5 => client.try_send(&[frame(b'p', &cstr(self.md5(&data)))])?,
                10 => self.scram(client)?,
                _ => panic!("unexpected authentication request {kind}"),
            }
        }
        let rest = client.try_reply()?;
        client.greeting.messages.extend(rest.messages);
        Ok(())
    }

    fn md5(&self, salt: &[u8]) -> String {
        let (_, user) = self.params.iter().find(|(name, _)| name == "user").unwrap();
        let stored = format!("{:x}", md5::compute(format!("{}{user}", self.password)));
        format!("md5{:x}", md5::compute([stored.as_bytes(), salt].concat()))
    }

    fn scram(&self, client: &mut Client) -> Result<(), Failure> {
        let (mechanism, header, binding) = if self.channel_binding {
            let certificate = &client.tls.as_ref().expect("TLS").peer_certificates().unwrap()[0];
            let hash = digest::digest(&digest::SHA256, certificate).as_ref().to_vec();
            ("SCRAM-SHA-256-PLUS", "p=tls-server-end-point,,", hash)
        } else {
            ("SCRAM-SHA-256", "n,,", Vec::new())
        };
        let first = format!("n=,r={:032x}", fastrand::u128(..));
        let length = ((header.len() + first.len()) as u32).to_be_bytes();
        client
            .try_send(&[frame(b'p', &[&cstr(mechanism), &length[..], header.as_bytes(), first.as_bytes()].concat())])?;

        let challenge = String::from_utf8(next_request(client)?.1).unwrap();
        let attribute = |prefix| challenge.split(',').find_map(|part| part.strip_prefix(prefix)).unwrap();
        let salted = salted_password(&self.password, attribute("s="), attribute("i=").parse().unwrap());
        let last = format!("c={},r={}", BASE64.encode([header.as_bytes(), &binding].concat()), attribute("r="));
        let exchange = format!("{first},{challenge},{last}");
        let key = mac(&salted, "Client Key");
        let signature = mac(digest::digest(&digest::SHA256, &key).as_ref(), &exchange);
        let proof: Vec<_> = key.iter().zip(signature).map(|(key, signature)| key ^ signature).collect();
        client.try_send(&[frame(b'p', format!("{last},p={}", BASE64.encode(proof)).as_bytes())])?;

        let expected = format!("v={}", BASE64.encode(mac(&mac(&salted, "Server Key"), &exchange)));
        assert_eq!(next_request(client)?, (12, expected.into_bytes()), "the server's SCRAM signature");
        Ok(())
    }
}

/// The kind and data of the next Authentication message.
fn next_request(client: &mut Client) -> Result<(u32, Vec<u8>), Failure> {
    let reply = client.try_until("RE")?;
    if let Some(error) = reply.error() {
        return Err(Failure::Closed(Some(error)));
    }
    let (kind, data) = reply.messages.last().unwrap().body.split_first_chunk().unwrap();
    let request = (u32::from_be_bytes(*kind), data.to_vec());
    client.greeting.messages.extend(reply.messages);
    Ok(request)
}

fn salted_password(password: &str, salt: &str, iterations: u32) -> [u8; 32] {
    static CACHE: LazyLock<Mutex<HashMap<String, [u8; 32]>>> = LazyLock::new(Mutex::default);
    *CACHE.lock().unwrap().entry(format!("{iterations},{salt},{password}")).or_insert_with(|| {
        let (mut salted, salt) = ([0; 32], BASE64.decode(salt).unwrap());
        let iterations = iterations.try_into().unwrap();
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, &salt, password.as_bytes(), &mut salted);
        salted
    })
}

fn mac(key: &[u8], text: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes()).as_ref().to_vec()
}
