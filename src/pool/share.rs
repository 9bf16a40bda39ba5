//! Pins never starve the pool: lock waiters and listeners each get half of it at most, and never its last backend.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use crate::sql::Effects;

/// What one backend counts as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// It runs a statement that may block on an advisory lock.
    pub waits: bool,
    pub listens: bool,
    /// It does either, or has other state that outlasts a transaction.
    pub holds: bool,
}

#[derive(Debug, Default)]
pub struct Share {
    waiting: AtomicUsize,
    listening: AtomicUsize,
    holding: AtomicUsize,
    requests: Arc<Mutex<Vec<Request>>>,
}

/// A request that was let through to wait for a lock in Postgres.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The same for those that wait for the same key.
    pub group: u64,
    /// It went past the share.
    pub is_extra: bool,
}

/// Keeps a request on its pool's list until it is dropped.
#[derive(Debug)]
pub struct Listed(Request, Arc<Mutex<Vec<Request>>>);

impl Drop for Listed {
    fn drop(&mut self) {
        let mut requests = self.1.lock();
        if let Some(at) = requests.iter().position(|request| *request == self.0) {
            requests.swap_remove(at);
        }
    }
}

impl Share {
    #[inline]
    pub fn update(&self, claim: &mut Claim, new: Claim) {
        let old = std::mem::replace(claim, new);
        for (count, was, is) in [
            (&self.waiting, old.waits, new.waits),
            (&self.listening, old.listens, new.listens),
            (&self.holding, old.holds, new.holds),
        ] {
            match (was, is) {
                (false, true) => count.fetch_add(1, SeqCst),
                (true, false) => count.fetch_sub(1, SeqCst),
                _ => continue,
            };
        }
    }

    /// Counts a backend as waiting or listening before its statement is sent, unless the share is full. Each count is
    /// raised before it is checked, so that two workers cannot both take the last place.
    pub fn try_claim(&self, claim: &mut Claim, effects: Effects, size: usize) -> bool {
        let old = *claim;
        let (waits, listens) = (effects.contains(Effects::WAIT), effects.contains(Effects::LISTEN));
        self.update(claim, Claim { waits: old.waits || waits, listens: old.listens || listens, holds: true });
        let is_over = |is_claimed: bool, count: &AtomicUsize| is_claimed && count.load(SeqCst) > size / 2;
        let fits =
            size < 2 || !(self.holding() >= size || is_over(waits, &self.waiting) || is_over(listens, &self.listening));
        if !fits {
            self.update(claim, old);
        }
        fits
    }

    /// The effects for which a pool of this size has no room.
    #[inline]
    pub fn gated(&self, size: usize) -> Effects {
        let is_full = |count: &AtomicUsize| size >= 2 && (self.holding() >= size - 1 || count.load(SeqCst) >= size / 2);
        let mut gated = Effects::empty();
        gated.set(Effects::WAIT, is_full(&self.waiting));
        gated.set(Effects::LISTEN, is_full(&self.listening));
        gated
    }

    pub fn list(&self, request: Request) -> Listed {
        self.requests.lock().push(request);
        Listed(request, Arc::clone(&self.requests))
    }

    /// How many listed requests pass this test.
    pub fn count(&self, test: impl Fn(&Request) -> bool) -> usize {
        self.requests.lock().iter().filter(|request| test(request)).count()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(SeqCst)
    }

    pub fn holding(&self) -> usize {
        self.holding.load(SeqCst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gated(size: usize, claims: &[Claim]) -> Effects {
        let share = Share::default();
        claims.iter().for_each(|&claim| share.update(&mut Claim::default(), claim));
        share.gated(size)
    }

    #[test]
    fn the_last_backend_and_half_the_pool_stay_open() {
        let holder = Claim { holds: true, ..Claim::default() };
        let waiter = Claim { waits: true, ..holder };
        assert_eq!(gated(1, &[waiter]), Effects::empty());
        assert_eq!(gated(2, &[]), Effects::empty());
        assert_eq!(gated(2, &[holder]), Effects::WAIT | Effects::LISTEN);
        assert_eq!(gated(4, &[holder, waiter]), Effects::empty());
        assert_eq!(gated(4, &[waiter, waiter]), Effects::WAIT);
    }
}
