//! The client's side of SCRAM-SHA-256 (RFC 5802), with channel binding.

use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use subtle::ConstantTimeEq;

use crate::auth::keys::{Key, MAX_ITERATIONS, ScramKeys};

pub(super) const PLAIN: &str = "SCRAM-SHA-256";
pub(super) const PLUS: &str = "SCRAM-SHA-256-PLUS";

pub(super) enum Binding {
    /// To the hash of the server's certificate.
    Used(Vec<u8>),
    /// Saying so lets the server notice that someone removed its offer.
    NotOffered,
    NotWanted,
}

/// The client's first message has been made.
pub(super) struct Opened {
    binding: Binding,
    nonce: String,
}

/// The server's first message has been read.
pub(super) struct Challenged {
    pub salt: Vec<u8>,
    pub iterations: NonZeroU32,
    reply: String,
    transcript: String,
}

/// The client's proof has been made. The server has yet to show that it knows the password too.
pub(super) struct Proved(Key);

impl Opened {
    pub fn new(binding: Binding) -> Self {
        Self { binding, nonce: BASE64.encode(rand::random::<[u8; 18]>()) }
    }

    pub fn mechanism(&self) -> &'static str {
        if matches!(self.binding, Binding::Used(_)) { PLUS } else { PLAIN }
    }

    /// Postgres takes the user's name from the startup packet, and ignores the one here.
    pub fn message(&self) -> String {
        format!("{}n=,r={}", self.header(), self.nonce)
    }

    pub fn challenged(self, message: &[u8]) -> Result<Challenged, String> {
        let (message, nonce, salt, iterations) = read_challenge(message).ok_or("its SCRAM challenge is malformed")?;
        if nonce.strip_prefix(&self.nonce).is_none_or(str::is_empty) {
            return Err("its SCRAM nonce does not extend pgpin's".into());
        }
        if iterations.get() > MAX_ITERATIONS {
            return Err(format!("it asks for {iterations} SCRAM iterations, and the limit is {MAX_ITERATIONS}"));
        }
        let mut channel = self.header().as_bytes().to_vec();
        if let Binding::Used(hash) = &self.binding {
            channel.extend(hash);
        }
        let reply = format!("c={},r={nonce}", BASE64.encode(channel));
        let transcript = format!("n=,r={},{message},{reply}", self.nonce);
        Ok(Challenged { salt, iterations, reply, transcript })
    }

    fn header(&self) -> &'static str {
        match self.binding {
            Binding::Used(_) => "p=tls-server-end-point,,",
            Binding::NotOffered => "y,,",
            Binding::NotWanted => "n,,",
        }
    }
}

fn read_challenge(message: &[u8]) -> Option<(&str, &str, Vec<u8>, NonZeroU32)> {
    let message = str::from_utf8(message).ok()?;
    let mut attributes = message.split(',');
    let mut next = |name| attributes.next()?.strip_prefix(name);
    Some((message, next("r=")?, BASE64.decode(next("s=")?).ok()?, next("i=")?.parse().ok()?))
}

impl Challenged {
    /// The client's final message.
    pub fn prove(self, keys: &ScramKeys) -> (String, Proved) {
        let transcript = self.transcript.as_bytes();
        let message = format!("{},p={}", self.reply, BASE64.encode(keys.proof(transcript)));
        (message, Proved(keys.verifier().server_signature(transcript)))
    }
}

impl Proved {
    pub fn is_signed_by(&self, message: &[u8]) -> bool {
        let signature = message.split(|&byte| byte == b',').next().and_then(|first| first.strip_prefix(b"v="));
        signature.and_then(|text| BASE64.decode(text).ok()).is_some_and(|signature| signature.ct_eq(&self.0).into())
    }
}
