//! Who may log in, and how. No I/O: `server::acceptor` holds the conversations.

mod account;
pub mod keys;
mod options;
mod rules;
mod saslprep;
mod scram;
pub mod startup;

pub use self::account::{Account, Accounts, configured_credential, same_password};
pub use self::rules::LoginAttempt;
pub use self::scram::{Challenge, Scram};
use crate::wire::{backend, put_frame};

/// The kinds of Authentication message that pgpin sends.
#[derive(Clone, Copy, Debug)]
pub enum AuthRequest {
    Ok = 0,
    Cleartext = 3,
    Md5 = 5,
    Sasl = 10,
    SaslContinue = 11,
    SaslFinal = 12,
}

impl AuthRequest {
    pub fn put(self, out: &mut Vec<u8>, data: &[u8]) {
        put_frame(out, backend::AUTHENTICATION, |body| {
            body.extend_from_slice(&(self as u32).to_be_bytes());
            body.extend_from_slice(data);
        });
    }
}
