//! The state of each client and each backend. Both sides of their relation change here, together, and nowhere else.

use slotmap::{SecondaryMap, SlotMap};

use super::cleanup::Cleanup;
use super::convoy::Convoy;
use super::keys::{BackendKey, ClientKey, PoolKey, WaiterKey};
use super::tenure::Tenure;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientState {
    Idle,
    Waiting(WaiterKey),
    Attached(BackendKey),
    Riding(BackendKey),
}

impl ClientState {
    #[inline]
    pub fn backend(self) -> Option<BackendKey> {
        match self {
            Self::Attached(backend) | Self::Riding(backend) => Some(backend),
            Self::Idle | Self::Waiting(_) => None,
        }
    }
}

#[derive(Debug)]
pub enum BackendState {
    /// It holds nothing. Whether it may serve again is yet to be decided.
    Returned,
    Free,
    /// It is free, but the pool has no place for it.
    Spare,
    Serving(ClientKey, Tenure),
    Convoy(Convoy),
    Cleaning(Cleanup),
}

/// A backend's state, as others may know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupation {
    Free,
    Serving(ClientKey),
    /// With the rider whose answer comes next, unless that has left.
    Convoy(Option<ClientKey>),
    Cleaning,
}

impl Occupation {
    /// The client that the backend's next reply is for.
    #[inline]
    pub fn client(self) -> Option<ClientKey> {
        match self {
            Self::Serving(client) => Some(client),
            Self::Convoy(first) => first,
            Self::Free | Self::Cleaning => None,
        }
    }
}

pub struct Assignments {
    clients: SlotMap<ClientKey, (PoolKey, ClientState)>,
    backends: SlotMap<BackendKey, (PoolKey, BackendState)>,
    pools: SecondaryMap<PoolKey, Roster>,
}

#[derive(Default)]
struct Roster {
    clients: usize,
    backends: Vec<BackendKey>,
    /// The most recently used is last in each, so that a surplus goes idle and closes.
    free: Vec<BackendKey>,
    spare: Vec<BackendKey>,
}

impl Assignments {
    pub fn with_capacity(clients: usize) -> Self {
        Self {
            clients: SlotMap::with_capacity_and_key(clients),
            backends: SlotMap::default(),
            pools: SecondaryMap::new(),
        }
    }

    pub fn add_pool(&mut self, pool: PoolKey) {
        self.pools.insert(pool, Roster::default());
    }

    pub fn remove_pool(&mut self, pool: PoolKey) {
        self.pools.remove(pool);
    }

    #[inline]
    pub fn client_count(&self, pool: PoolKey) -> usize {
        self.pools[pool].clients
    }

    #[inline]
    pub fn backends(&self, pool: PoolKey) -> &[BackendKey] {
        &self.pools[pool].backends
    }

    #[inline]
    pub fn free(&self, pool: PoolKey) -> &[BackendKey] {
        &self.pools[pool].free
    }

    #[inline]
    pub fn spare(&self, pool: PoolKey) -> &[BackendKey] {
        &self.pools[pool].spare
    }

    #[inline]
    pub fn client(&self, key: ClientKey) -> Option<(PoolKey, ClientState)> {
        self.clients.get(key).copied()
    }

    #[inline]
    pub fn pool_of(&self, key: BackendKey) -> Option<PoolKey> {
        self.backends.get(key).map(|(pool, _)| *pool)
    }

    #[inline]
    pub fn backend(&self, key: BackendKey) -> &BackendState {
        &self.backends[key].1
    }

    #[inline]
    pub fn occupation(&self, key: BackendKey) -> Occupation {
        match self.backend(key) {
            BackendState::Returned | BackendState::Free | BackendState::Spare => Occupation::Free,
            BackendState::Serving(client, _) => Occupation::Serving(*client),
            BackendState::Convoy(convoy) => Occupation::Convoy(convoy.first()),
            BackendState::Cleaning(_) => Occupation::Cleaning,
        }
    }

    #[inline]
    pub fn tenure(&mut self, key: BackendKey) -> Option<&mut Tenure> {
        if let BackendState::Serving(_, tenure) = &mut self.backends[key].1 { Some(tenure) } else { None }
    }

    #[inline]
    pub fn convoy(&mut self, key: BackendKey) -> Option<&mut Convoy> {
        if let BackendState::Convoy(convoy) = &mut self.backends[key].1 { Some(convoy) } else { None }
    }

    pub fn cleanup(&mut self, key: BackendKey) -> Option<&mut Cleanup> {
        if let BackendState::Cleaning(cleanup) = &mut self.backends[key].1 { Some(cleanup) } else { None }
    }

    pub fn add_client(&mut self, pool: PoolKey) -> ClientKey {
        self.pools[pool].clients += 1;
        self.clients.insert((pool, ClientState::Idle))
    }

    /// The client must be idle.
    pub fn move_client(&mut self, key: ClientKey, pool: PoolKey) {
        assert_eq!(self.clients[key].1, ClientState::Idle);
        self.pools[std::mem::replace(&mut self.clients[key].0, pool)].clients -= 1;
        self.pools[pool].clients += 1;
    }

    /// The client must be idle.
    pub fn remove_client(&mut self, key: ClientKey) {
        assert_eq!(self.clients[key].1, ClientState::Idle);
        self.pools[self.clients[key].0].clients -= 1;
        self.clients.remove(key);
    }

    #[inline]
    pub fn start_waiting(&mut self, key: ClientKey, waiter: WaiterKey) {
        self.occupy(key, ClientState::Waiting(waiter));
    }

    /// Makes a client idle that waits or rides. A client that is attached leaves only as its backend changes state.
    #[inline]
    pub fn make_idle(&mut self, key: ClientKey) {
        match std::mem::replace(&mut self.clients[key].1, ClientState::Idle) {
            ClientState::Riding(backend) => self.convoy(backend).expect("a rider has a convoy").drop_rider(key),
            ClientState::Attached(_) => unreachable!("its backend is still serving it"),
            ClientState::Idle | ClientState::Waiting(_) => {}
        }
    }

    pub fn add_backend(&mut self, pool: PoolKey) -> BackendKey {
        let key = self.backends.insert((pool, BackendState::Returned));
        self.pools[pool].backends.push(key);
        key
    }

    /// The backend must have been returned.
    pub fn remove_backend(&mut self, key: BackendKey) {
        assert!(matches!(self.backend(key), BackendState::Returned));
        unlist(&mut self.pools[self.backends[key].0].backends, key);
        self.backends.remove(key);
    }

    /// Changes a backend's state, and returns the old one. Its old clients become idle; its new ones must be so.
    #[inline]
    pub fn set(&mut self, key: BackendKey, state: BackendState) -> BackendState {
        let pool = self.backends[key].0;
        let old = std::mem::replace(&mut self.backends[key].1, BackendState::Returned);
        match &old {
            BackendState::Free => unlist(&mut self.pools[pool].free, key),
            BackendState::Spare => unlist(&mut self.pools[pool].spare, key),
            BackendState::Serving(client, _) => self.clients[*client].1 = ClientState::Idle,
            BackendState::Convoy(convoy) => {
                convoy.riders(0).for_each(|(client, ..)| self.clients[client].1 = ClientState::Idle);
            }
            BackendState::Returned | BackendState::Cleaning(_) => {}
        }
        match &state {
            BackendState::Free => self.pools[pool].free.push(key),
            BackendState::Spare => self.pools[pool].spare.push(key),
            BackendState::Serving(client, _) => self.occupy(*client, ClientState::Attached(key)),
            BackendState::Convoy(convoy) => {
                convoy.riders(0).for_each(|(client, ..)| self.occupy(client, ClientState::Riding(key)));
            }
            BackendState::Returned | BackendState::Cleaning(_) => {}
        }
        self.backends[key].1 = state;
        old
    }

    #[inline]
    fn occupy(&mut self, key: ClientKey, state: ClientState) {
        assert_eq!(std::mem::replace(&mut self.clients[key].1, state), ClientState::Idle);
    }
}

#[inline]
fn unlist(list: &mut Vec<BackendKey>, key: BackendKey) {
    list.remove(list.iter().rposition(|&listed| listed == key).expect("the list follows the state"));
}
