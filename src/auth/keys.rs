//! What is derived from a password: SCRAM-SHA-256 keys (RFC 5802, RFC 7677) and md5 hashes.

use std::fmt;
use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use lru::LruCache;
use parking_lot::Mutex;
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;
use tokio::sync::OnceCell;

use super::saslprep::saslprep;
use crate::config::Secret;

/// The most iterations that pgpin computes. Postgres's default is 4,096.
pub const MAX_ITERATIONS: u32 = 1_000_000;

pub type Key = [u8; 32];

/// What pgpin logs in to Postgres with.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Credential {
    #[default]
    None,
    Password(Secret),
    /// Good only for a server that asks for md5.
    Md5(Md5Hash),
    /// Recovered from a client's proof. Good only for a server that has the same verifier.
    Scram(ScramKeys),
}

impl Credential {
    /// For another pgpin process, of any version.
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::None => Vec::new(),
            Self::Password(password) => [b"p", password.expose().as_bytes()].concat(),
            Self::Md5(hash) => [&b"m"[..], &hash.0].concat(),
            Self::Scram(ScramKeys { client_key, server_key, salt, iterations }) => {
                [&b"s"[..], client_key, server_key, &iterations.get().to_be_bytes(), salt].concat()
            }
        }
    }

    pub fn read(bytes: &[u8]) -> Option<Self> {
        Some(match bytes {
            [] => Self::None,
            [b'p', password @ ..] => Self::Password(str::from_utf8(password).ok()?.into()),
            [b'm', hash @ ..] => Self::Md5(Md5Hash(hash.try_into().ok()?)),
            [b's', rest @ ..] => {
                let (&client_key, rest) = rest.split_first_chunk()?;
                let (&server_key, rest) = rest.split_first_chunk()?;
                let (&iterations, salt) = rest.split_first_chunk()?;
                let iterations = NonZeroU32::new(u32::from_be_bytes(iterations))?;
                Self::Scram(ScramKeys { client_key, server_key, salt: salt.to_vec(), iterations })
            }
            _ => return None,
        })
    }
}

/// What a server stores: enough to check a proof, but not to make one.
#[derive(Clone, PartialEq, Eq)]
pub struct Verifier {
    pub salt: Vec<u8>,
    pub iterations: NonZeroU32,
    pub stored_key: Key,
    pub server_key: Key,
}

impl Verifier {
    /// Reads `SCRAM-SHA-256$iterations:salt$stored_key:server_key`, as in `pg_authid`.
    pub fn parse(text: &str) -> Option<Self> {
        let (parameters, keys) = text.strip_prefix("SCRAM-SHA-256$")?.split_once('$')?;
        let ((iterations, salt), (stored_key, server_key)) = (parameters.split_once(':')?, keys.split_once(':')?);
        Some(Self {
            salt: BASE64.decode(salt).ok()?,
            iterations: iterations.parse().ok()?,
            stored_key: BASE64.decode(stored_key).ok()?.try_into().ok()?,
            server_key: BASE64.decode(server_key).ok()?.try_into().ok()?,
        })
    }

    /// Blocks for milliseconds.
    pub fn derive(password: &[u8], salt: &[u8], iterations: NonZeroU32) -> Self {
        ScramKeys::derive(password, salt, iterations).verifier()
    }

    /// Checks a client's proof in constant time. A right one gives away the keys that it was made with.
    pub fn check(&self, auth_message: &[u8], proof: &Key) -> Option<ScramKeys> {
        let client_key = xor(proof, &sign(&self.stored_key, auth_message));
        bool::from(sha256(&client_key).ct_eq(&self.stored_key)).then(|| ScramKeys {
            client_key,
            server_key: self.server_key,
            salt: self.salt.clone(),
            iterations: self.iterations,
        })
    }

    pub fn server_signature(&self, auth_message: &[u8]) -> Key {
        sign(&self.server_key, auth_message)
    }
}

/// What a client needs to log in to a server with this salt and this count.
#[derive(Clone, PartialEq, Eq)]
pub struct ScramKeys {
    pub client_key: Key,
    pub server_key: Key,
    pub salt: Vec<u8>,
    pub iterations: NonZeroU32,
}

impl ScramKeys {
    /// Blocks for milliseconds.
    pub fn derive(password: &[u8], salt: &[u8], iterations: NonZeroU32) -> Self {
        let prepared = saslprep(password);
        let password = prepared.as_ref().map_or(password, String::as_bytes);
        let mut salted = Key::default();
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, salt, password, &mut salted);
        let (client_key, server_key) = (sign(&salted, b"Client Key"), sign(&salted, b"Server Key"));
        Self { client_key, server_key, salt: salt.to_vec(), iterations }
    }

    /// [`derive`](Self::derive), on the blocking pool.
    pub async fn derive_aside(password: &[u8], salt: &[u8], iterations: NonZeroU32) -> Self {
        let (password, salt) = (password.to_vec(), salt.to_vec());
        match tokio::task::spawn_blocking(move || Self::derive(&password, &salt, iterations)).await {
            Ok(keys) => keys,
            // The runtime is shutting down, and is about to drop this task.
            Err(_) => std::future::pending().await,
        }
    }

    pub fn verifier(&self) -> Verifier {
        let (salt, stored_key) = (self.salt.clone(), sha256(&self.client_key));
        Verifier { salt, iterations: self.iterations, stored_key, server_key: self.server_key }
    }

    pub fn proof(&self, auth_message: &[u8]) -> Key {
        xor(&self.client_key, &sign(&sha256(&self.client_key), auth_message))
    }
}

/// The keys most recently derived, so that a login costs no derivation.
pub struct KeyCache(Mutex<LruCache<Key, Arc<OnceCell<ScramKeys>>>>);

impl KeyCache {
    const CAPACITY: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

    /// Concurrent callers share one derivation. Cancel-safe.
    pub async fn keys(&self, password: &[u8], salt: &[u8], iterations: NonZeroU32) -> ScramKeys {
        let name = sign(&sha256(salt), &[&iterations.get().to_be_bytes(), password].concat());
        let slot = self.0.lock().get_or_insert(name, Arc::default).clone();
        slot.get_or_init(|| ScramKeys::derive_aside(password, salt, iterations)).await.clone()
    }
}

impl Default for KeyCache {
    fn default() -> Self {
        let mut cache = LruCache::unbounded();
        cache.resize(Self::CAPACITY);
        Self(Mutex::new(cache))
    }
}

/// The md5 of a password and a user's name. Compared in constant time.
#[derive(Clone, Copy)]
pub struct Md5Hash([u8; 16]);

impl Md5Hash {
    pub fn new(password: &[u8], user: &[u8]) -> Self {
        Self(md5::compute([password, user].concat()).0)
    }

    /// Reads `md5` and 32 hex digits, as in `pg_authid`.
    pub fn parse(text: &str) -> Option<Self> {
        hex::decode(text.strip_prefix("md5")?).ok()?.try_into().ok().map(Self)
    }

    /// The password message that answers AuthenticationMD5Password, without its NUL.
    pub fn response(&self, salt: [u8; 4]) -> String {
        format!("md5{:x}", md5::compute([hex::encode(self.0).as_bytes(), &salt].concat()))
    }
}

impl PartialEq for Md5Hash {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

macro_rules! hide_from_debug {
    ($($secret:ident),*) => {$(
        impl fmt::Debug for $secret {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($secret)).finish_non_exhaustive()
            }
        }
    )*};
}

hide_from_debug!(Verifier, ScramKeys, Md5Hash);

/// HMAC-SHA-256.
pub fn sign(key: &Key, message: &[u8]) -> Key {
    to_key(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message).as_ref())
}

fn sha256(bytes: &[u8]) -> Key {
    to_key(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn to_key(digest: &[u8]) -> Key {
    digest.try_into().expect("SHA-256 gives 32 bytes")
}

fn xor(left: &Key, right: &Key) -> Key {
    std::array::from_fn(|at| left[at] ^ right[at])
}

#[cfg(test)]
mod tests {
    use super::*;

    const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();

    #[tokio::test]
    async fn the_exchange_in_rfc_7677() {
        let nonce = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
        let salt = "W22ZaJ0SNY7soEsUEjb6gQ==";
        let message = format!("n=user,r=rOprNGfwEbeRWgbNEkqO,r={nonce},s={salt},i=4096,c=biws,r={nonce}").into_bytes();
        let keys = KeyCache::default().keys(b"pencil", &BASE64.decode(salt).unwrap(), ITERATIONS).await;
        let (proof, verifier) = (keys.proof(&message), keys.verifier());
        assert_eq!(BASE64.encode(proof), "dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        assert_eq!(BASE64.encode(verifier.server_signature(&message)), "6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(verifier.check(&message, &proof), Some(keys));
        assert_eq!(verifier.check(b"another message", &proof), None);

        let (stored, server) = (BASE64.encode(verifier.stored_key), BASE64.encode(verifier.server_key));
        assert_eq!(Verifier::parse(&format!("SCRAM-SHA-256$4096:{salt}${stored}:{server}")), Some(verifier));
        assert_eq!(Verifier::parse(&format!("SCRAM-SHA-256$0:{salt}${stored}:{server}")), None);
    }

    #[test]
    fn passwords_are_normalised() {
        let derive = |password: &str| Verifier::derive(password.as_bytes(), b"salt", NonZeroU32::MIN);
        assert_eq!(derive("I\u{ad}X"), derive("\u{2168}"));
        assert_ne!(derive("\u{ad}"), derive(""));
    }

    #[test]
    fn an_md5_hash_is_that_of_the_password_and_the_user() {
        assert_eq!(Md5Hash::parse("md5900150983cd24fb0d6963f7d28e17f72"), Some(Md5Hash::new(b"ab", b"c")));
        assert_eq!(Md5Hash::parse("md5900150"), None);
    }
}
