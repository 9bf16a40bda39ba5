//! Where a backend's replies go.

use super::client::Session;
use super::env::Env;
use crate::config::Timeouts;
use crate::wire::Sink;

/// The client that replies are for. There is none once it has left, or when its answer is no longer wanted.
pub struct Recipient<'a> {
    pub session: &'a mut Session,
    pub sink: &'a mut dyn Sink,
    pub timeouts: &'a Timeouts,
}

/// Both peers, for the length of one call.
pub(super) struct Peers<'a, 'b> {
    pub client: Option<Recipient<'a>>,
    pub server: &'a mut Vec<u8>,
    pub env: &'a mut Env<'b>,
}

impl Peers<'_, '_> {
    #[inline]
    pub fn session(&mut self) -> Option<&mut Session> {
        self.client.as_mut().map(|client| &mut *client.session)
    }

    #[inline]
    pub fn tell(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        if let Some(client) = &mut self.client {
            write(client.sink.buffer());
        }
    }

    #[inline]
    pub fn relay(&mut self, bytes: &[u8]) {
        if let Some(client) = self.client.as_mut().filter(|_| !bytes.is_empty()) {
            client.sink.relay(bytes);
        }
    }
}
