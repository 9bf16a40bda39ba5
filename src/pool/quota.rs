//! Hard caps on backends and clients, over all threads.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::config::PoolConfig;

#[derive(Debug, Default)]
pub struct Counter(AtomicUsize);

impl Counter {
    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// Counts one more, unless that would pass the cap.
    pub fn take(self: &Arc<Self>, cap: Option<usize>) -> Option<Counted> {
        let more = |count| cap.is_none_or(|cap| count < cap).then_some(count + 1);
        self.0.fetch_update(SeqCst, SeqCst, more).ok().map(|_| Counted(Arc::clone(self)))
    }
}

/// One unit of a [`Counter`], given back on drop.
#[derive(Debug)]
pub struct Counted(Arc<Counter>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, SeqCst);
    }
}

/// The backends of one pool, of all pools of its database, and of all pools of its user.
#[derive(Debug, Default)]
pub struct Quota {
    pub pool: Arc<Counter>,
    pub database: Arc<Counter>,
    pub user: Arc<Counter>,
}

/// The right to one backend, from before it is dialled until it is closed.
#[derive(Debug)]
pub struct Permit {
    _counted: [Counted; 3],
}

/// Which cap has been reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    Pool,
    Database,
    User,
}

impl Quota {
    pub fn permit(&self, config: &PoolConfig, with_reserve: bool) -> Result<Permit, Full> {
        let size = config.size + if with_reserve { config.reserve_size } else { 0 };
        Ok(Permit {
            _counted: [
                self.pool.take(Some(size)).ok_or(Full::Pool)?,
                self.database.take(config.max_database_backends).ok_or(Full::Database)?,
                self.user.take(config.max_user_backends).ok_or(Full::User)?,
            ],
        })
    }

    /// Whether closing a backend of this pool would make room in the other, which has reached that cap.
    pub fn competes_with(&self, other: &Self, full: Full) -> bool {
        let is_other_pool = !Arc::ptr_eq(&self.pool, &other.pool);
        match full {
            Full::Pool => false,
            Full::Database => is_other_pool && Arc::ptr_eq(&self.database, &other.database),
            Full::User => is_other_pool && Arc::ptr_eq(&self.user, &other.user),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_holds_across_threads() {
        let counter = Arc::new(Counter::default());
        let take_all = || (0..1000).filter_map(|_| counter.take(Some(700))).collect::<Vec<_>>();
        let taken =
            std::thread::scope(|scope| [scope.spawn(take_all), scope.spawn(take_all)].map(|it| it.join().unwrap()));
        assert_eq!((taken[0].len() + taken[1].len(), counter.get()), (700, 700));
        drop(taken);
        assert_eq!(counter.get(), 0);
    }
}
