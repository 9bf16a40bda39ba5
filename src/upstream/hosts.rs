//! What pgpin last heard from each address that it has tried.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::time::Instant;

use lru::LruCache;
use parking_lot::Mutex;

use super::facts::{Facts, ServerId};
use crate::config::Endpoint;
use crate::net::Address;
use crate::wire::PgError;

/// Names may resolve to new addresses for ever.
const CAPACITY: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// One address of one host.
#[derive(Clone)]
pub struct Host {
    /// As a URL names it.
    pub endpoint: Endpoint,
    /// `None` until its name has been resolved.
    pub address: Option<Address>,
    pub last_answer: Option<Answer>,
    /// Of a login. A password that a client supplied and Postgres refused does not count.
    pub last_error: Option<(Instant, PgError)>,
}

#[derive(Clone, Copy)]
pub struct Answer {
    pub at: Instant,
    pub server: ServerId,
    /// As in `server_version_num`.
    pub version: u32,
    pub is_standby: bool,
}

impl Host {
    pub fn untried(endpoint: Endpoint) -> Self {
        Self { endpoint, address: None, last_answer: None, last_error: None }
    }
}

pub(super) struct Hosts {
    tried: Mutex<LruCache<(Endpoint, Option<Address>), Host>>,
    /// Where older processes have seen the servers that their clients keep to.
    inherited: Mutex<HashMap<ServerId, Address>>,
    /// The addresses whose last login got no answer, and when that was.
    silent: Mutex<Vec<(Address, Instant)>>,
}

impl Default for Hosts {
    fn default() -> Self {
        let mut hosts = LruCache::unbounded();
        hosts.resize(CAPACITY);
        Self { tried: Mutex::new(hosts), inherited: Mutex::default(), silent: Mutex::default() }
    }
}

impl Hosts {
    pub fn note(&self, endpoint: &Endpoint, address: &Address, outcome: Result<&Facts, &PgError>) {
        let (mut hosts, at) = (self.tried.lock(), Instant::now());
        hosts.pop(&(endpoint.clone(), None));
        let new = || Host { address: Some(address.clone()), ..Host::untried(endpoint.clone()) };
        let host = hosts.get_or_insert_mut((endpoint.clone(), Some(address.clone())), new);
        match outcome {
            Ok(facts @ &Facts { server, version, is_standby, .. }) if facts.are_complete() => {
                host.last_answer = Some(Answer { at, server, version, is_standby });
            }
            Ok(_) => {}
            Err(error) => host.last_error = Some((at, error.clone())),
        }
    }

    pub fn note_silence(&self, address: &Address, is_silent: bool) {
        let mut silent = self.silent.lock();
        silent.retain(|(other, _)| other != address);
        if is_silent {
            silent.truncate(CAPACITY.get() - 1);
            silent.insert(0, (address.clone(), Instant::now()));
        }
    }

    pub fn silent_at(&self, address: &Address) -> Option<Instant> {
        self.silent.lock().iter().find(|(other, _)| other == address).map(|(_, at)| *at)
    }

    pub fn note_unresolved(&self, endpoint: &Endpoint, error: &PgError) {
        let host = Host { last_error: Some((Instant::now(), error.clone())), ..Host::untried(endpoint.clone()) };
        self.tried.lock().put((endpoint.clone(), None), host);
    }

    /// Where a server was last seen, among these hosts.
    pub fn address_of(&self, server: ServerId, among: &[Endpoint]) -> Option<Address> {
        let is_it = |host: &&Host| {
            host.last_answer.is_some_and(|answer| answer.server == server) && among.contains(&host.endpoint)
        };
        let seen = self.tried.lock().iter().map(|(_, host)| host).find(is_it).and_then(|host| host.address.clone());
        seen.or_else(|| self.inherited.lock().get(&server).cloned())
    }

    pub fn inherit(&self, server: ServerId, address: Address) {
        self.inherited.lock().insert(server, address);
    }

    pub fn list(&self) -> Vec<Host> {
        self.tried.lock().iter().map(|(_, host)| host.clone()).collect()
    }
}
