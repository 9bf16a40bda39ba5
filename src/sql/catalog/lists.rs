//! A map from keys to lists that takes two allocations however many it holds, so that it is cheap to copy.

use std::hash::Hash;

use foldhash::HashMap;

#[derive(Clone)]
pub(super) struct Lists<K, V> {
    /// The place of each key's latest item.
    heads: HashMap<K, u32>,
    /// Each with the place of the one before it, or its own if it is the first.
    items: Vec<(V, u32)>,
}

impl<K, V> Default for Lists<K, V> {
    fn default() -> Self {
        Self { heads: HashMap::default(), items: Vec::new() }
    }
}

impl<K: Copy + Hash + Eq, V: Copy + PartialEq> Lists<K, V> {
    /// Adds an item, unless it is the same as the key's latest.
    pub fn push(&mut self, key: K, item: V) {
        let place = self.items.len() as u32;
        let head = self.heads.entry(key).or_insert(place);
        if self.items.get(*head as usize).is_none_or(|latest| latest.0 != item) {
            self.items.push((item, std::mem::replace(head, place)));
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.heads.keys().copied()
    }

    /// The latest first.
    pub fn get(&self, key: K) -> impl Iterator<Item = V> {
        let before = |&place: &u32| Some(self.items[place as usize].1).filter(|&before| before != place);
        std::iter::successors(self.heads.get(&key).copied(), before).map(|place| self.items[place as usize].0)
    }
}
