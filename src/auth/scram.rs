//! The server's side of a SCRAM-SHA-256 exchange, as Postgres frames it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use pgwire::api::auth::sasl::scram::{ScramSecret, ScramServerAuth, ScramServerAuthWaitingForClientFinal};
use pgwire::error::PgWireError;

use super::AuthRequest;
use super::keys::{ScramKeys, Verifier};
use crate::wire::{Fields, PgError, SqlState};

const PLAIN: &[u8] = b"SCRAM-SHA-256";
const BOUND: &[u8] = b"SCRAM-SHA-256-PLUS";

/// The mechanisms on offer over one kind of connection. The default has no channel binding.
#[derive(Clone, Default)]
pub struct Scram(ScramServerAuth);

impl Scram {
    /// For TLS connections on which pgpin shows this certificate, in DER.
    pub fn bound_to(certificate: &[u8]) -> Result<Self, PgWireError> {
        let pem = format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64.encode(certificate));
        let mut server = ScramServerAuth::new();
        server.configure_certificate(pem.as_bytes())?;
        Ok(Self(server))
    }

    pub fn offer(&self, out: &mut Vec<u8>) {
        let mechanisms: &[u8] = match self.0.supports_channel_binding() {
            true => b"SCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0",
            false => b"SCRAM-SHA-256\0\0",
        };
        AuthRequest::Sasl.put(out, mechanisms);
    }

    /// Answers the body of a SASLInitialResponse.
    pub fn challenge(&self, body: &[u8], verifier: &Verifier, out: &mut Vec<u8>) -> Result<Challenge, PgError> {
        let mut fields = Fields(body);
        let (Ok(mechanism), Ok(Some(first)), []) = (fields.str(), fields.value(), fields.0) else {
            return Err(malformed("The SASLInitialResponse does not hold one mechanism and one message."));
        };
        if mechanism != if first.starts_with(b"p") { BOUND } else { PLAIN } {
            return Err(malformed("The mechanism does not go with the message's channel binding flag."));
        }
        let secret = ScramSecret::Verifier {
            salt: verifier.salt.clone(),
            iterations: verifier.iterations.get() as usize,
            stored_key: verifier.stored_key.into(),
            server_key: verifier.server_key.into(),
        };
        let (challenge, server) = self.0.on_client_first_message_with_secret(first, secret).map_err(malformed)?;
        AuthRequest::SaslContinue.put(out, challenge.as_bytes());
        let bare = first.splitn(3, |&byte| byte == b',').last().unwrap_or_default();
        Ok(Challenge { server: Box::new(server), transcript: [bare, challenge.as_bytes(), b""].join(&b',') })
    }
}

/// An exchange that waits for the client's proof.
pub struct Challenge {
    server: Box<ScramServerAuthWaitingForClientFinal>,
    /// RFC 5802's AuthMessage, as far as it goes.
    transcript: Vec<u8>,
}

impl Challenge {
    /// Whether the body of a SASLResponse proves the password. If so, appends the server's own proof.
    ///
    /// What pgwire compares with the stored key is a hash of a value masked by that same key. A client can neither
    /// choose nor know it, so the time that the comparison takes tells it nothing.
    pub fn verify(&self, body: &[u8], out: &mut Vec<u8>) -> Result<bool, PgError> {
        match self.server.on_client_final_message(body) {
            Ok(signature) => AuthRequest::SaslFinal.put(out, signature.as_bytes()),
            Err(PgWireError::InvalidPassword(_)) => return Ok(false),
            Err(error) => return Err(malformed(error)),
        }
        Ok(true)
    }

    /// As [`verify`](Self::verify), for a second verifier with the same salt. Call it only once that has returned false:
    /// the nonce and the channel binding have then been checked.
    pub fn verify_other(&self, body: &[u8], verifier: &Verifier, out: &mut Vec<u8>) -> bool {
        let Some((message, _)) = self.check(body, verifier) else { return false };
        AuthRequest::SaslFinal.put(out, format!("v={}", BASE64.encode(verifier.server_signature(&message))).as_bytes());
        true
    }

    /// The keys behind a right proof, with which pgpin can log in to a server that has the same verifier.
    pub fn recover_keys(self, body: &[u8], verifier: &Verifier) -> Option<ScramKeys> {
        self.check(body, verifier).map(|(_, keys)| keys)
    }

    /// The whole AuthMessage and the client's keys, if the proof is right.
    fn check(&self, body: &[u8], verifier: &Verifier) -> Option<(Vec<u8>, ScramKeys)> {
        let (start, proof) = str::from_utf8(body).ok()?.rsplit_once(",p=")?;
        let message = [&self.transcript, start.as_bytes()].concat();
        let keys = verifier.check(&message, &BASE64.decode(proof).ok()?.try_into().ok()?)?;
        Some((message, keys))
    }
}

/// The detail may repeat the client's message, so it is for the client and not for the log.
fn malformed(detail: impl std::fmt::Display) -> PgError {
    PgError::new(SqlState::PROTOCOL_VIOLATION, "malformed SCRAM message").detail(detail)
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::*;

    fn initial(mechanism: &[u8], first: &str) -> Vec<u8> {
        [mechanism, b"\0", &(first.len() as i32).to_be_bytes(), first.as_bytes()].concat()
    }

    fn keys(password: &str) -> ScramKeys {
        ScramKeys::derive(password.as_bytes(), b"salt", NonZeroU32::MIN)
    }

    /// The verdict on a client that knows `password`, and the keys that its proof gives away.
    fn exchange(password: &str, binding: &str) -> (Result<bool, SqlState>, Option<ScramKeys>) {
        let (verifier, mut out) = (keys("right").verifier(), Vec::new());
        let challenge = Scram::default().challenge(&initial(PLAIN, "n,,n=,r=abc"), &verifier, &mut out).unwrap();
        let sent = str::from_utf8(&out[9..]).unwrap();
        let start = format!("c={binding},{}", sent.split(',').next().unwrap());
        let proof = keys(password).proof(format!("n=,r=abc,{sent},{start}").as_bytes());
        let body = format!("{start},p={}", BASE64.encode(proof)).into_bytes();
        (challenge.verify(&body, &mut out).map_err(|error| error.code()), challenge.recover_keys(&body, &verifier))
    }

    #[test]
    fn only_the_right_password_passes_and_yields_its_keys() {
        assert_eq!(exchange("right", "biws"), (Ok(true), Some(keys("right"))));
        assert_eq!(exchange("wrong", "biws"), (Ok(false), None));
        assert_eq!(exchange("right", "eSws").0, Err(SqlState::PROTOCOL_VIOLATION));
    }

    #[test]
    fn channel_binding_cannot_be_stripped_or_faked() {
        let certificate = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap().cert;
        let (plain, bound) = (Scram::default(), Scram::bound_to(certificate.der()).unwrap());
        let starts = |scram: &Scram, mechanism, flag| {
            scram.challenge(&initial(mechanism, &format!("{flag},,n=,r=a")), &keys("x").verifier(), &mut vec![]).is_ok()
        };
        assert!(starts(&plain, PLAIN, "y") && starts(&bound, PLAIN, "n"));
        assert!(starts(&bound, BOUND, "p=tls-server-end-point"));
        assert!(!starts(&plain, BOUND, "p=tls-server-end-point") && !starts(&bound, PLAIN, "p=tls-server-end-point"));
        assert!(!starts(&bound, PLAIN, "y") && !starts(&bound, BOUND, "n") && !starts(&bound, BOUND, "p=tls-unique"));
    }
}
