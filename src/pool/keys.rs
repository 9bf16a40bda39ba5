//! The names of a worker's clients, backends and pools. A key that outlives its owner names nothing.

use std::collections::VecDeque;

use slotmap::{Key, SecondaryMap, new_key_type};

new_key_type! {
    pub struct ClientKey;
    pub struct BackendKey;
    pub struct PoolKey;
    pub struct WaiterKey;
}

/// Keys that need attention, in order, and each only once.
#[derive(Default)]
pub struct Worklist<K: Key> {
    order: VecDeque<K>,
    listed: SecondaryMap<K, ()>,
}

impl<K: Key> Worklist<K> {
    #[inline]
    pub fn push(&mut self, key: K) {
        if self.listed.insert(key, ()).is_none() {
            self.order.push_back(key);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<K> {
        self.order.pop_front().inspect(|&key| _ = self.listed.remove(key))
    }

    /// Takes the latest key, if it passes the test.
    #[inline]
    pub fn pop_last_if(&mut self, test: impl FnOnce(K) -> bool) -> Option<K> {
        self.order.pop_back_if(|key| test(*key)).inspect(|&key| _ = self.listed.remove(key))
    }
}
