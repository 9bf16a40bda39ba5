//! Shares equal values between pools. A list of all settings would be most of a pool's memory, and few lists differ.

use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct Interner<T>(Mutex<Vec<Arc<T>>>);

impl<T: PartialEq> Interner<T> {
    pub fn share(&self, value: T) -> Arc<T> {
        let mut values = self.0.lock();
        values.retain(|value| Arc::strong_count(value) > 1);
        let known = values.iter().find(|known| ***known == value).cloned();
        known.unwrap_or_else(|| Arc::clone(values.push_mut(Arc::new(value))))
    }
}
