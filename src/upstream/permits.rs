//! Finds pgpin's own connections a place under the caps, and closes them when others need that place.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::Pools;
use super::caps::{Cap, Permit};
use super::slot::Slot;
use crate::config::PoolConfig;
use crate::wire::PgError;

/// For this long after a pool has wanted room, no optional connection takes it.
const RESERVED_FOR: Duration = Duration::from_secs(2);

/// How often a demand for a permit is tried again.
const RETRY: Duration = Duration::from_millis(5);

/// How long a login that the server has refused waits for a connection that gives way and may still be in use.
const CLOSE_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Permits {
    /// Without it there are no caps, as in `pgpin doctor`.
    pools: OnceLock<Arc<dyn Pools>>,
    /// The slots whose connections give way, oldest first.
    optional: Mutex<Vec<Weak<Slot>>>,
    /// The pools for which such a connection is logging in.
    opening: Mutex<Vec<Weak<PoolConfig>>>,
    reserved: Mutex<Vec<Reservation>>,
}

/// A pool has lately wanted a place under this cap.
struct Reservation {
    pool: PoolConfig,
    cap: Cap,
    at: Instant,
}

impl Permits {
    pub fn set_pools(&self, pools: Arc<dyn Pools>) {
        self.pools.get_or_init(|| pools);
    }

    pub fn pools(&self) -> Option<&dyn Pools> {
        self.pools.get().map(|pools| &**pools)
    }

    /// A place that nobody else wants, for a connection that pgpin can do without.
    pub fn spare(&self, pool: &PoolConfig) -> Result<Permit, PgError> {
        let is_in_the_way = |it: &&Reservation| it.at.elapsed() < RESERVED_FOR && it.cap.joins(pool, &it.pool);
        let reserved = self.reserved.lock().iter().find(is_in_the_way).map(|reservation| reservation.cap);
        reserved.map_or_else(|| self.take(pool), Err).map_err(Cap::refusal)
    }

    /// A place for a connection that a client waits for. An optional connection or a free backend makes room.
    pub async fn demand(&self, pool: &PoolConfig, limit: Option<Duration>) -> Result<Permit, PgError> {
        let (began, mut demand) = (Instant::now(), None);
        loop {
            let cap = match self.take(pool) {
                Ok(permit) => return Ok(permit),
                Err(cap) if limit.is_some_and(|limit| began.elapsed() >= limit) => return Err(cap.refusal()),
                Err(cap) => cap,
            };
            if demand.as_ref().is_none_or(|(demanded, _)| *demanded != cap) {
                let closing = self.give_way(pool, cap);
                if let Some(closing) = closing {
                    // A backend is closed only if this does not make room.
                    let _ = timeout(RETRY * 20, closing).await;
                    continue;
                }
                demand = Some((cap, self.pools().map(|pools| pools.demand(pool, cap))));
            }
            sleep(RETRY).await;
        }
    }

    /// While the result lives, a login that finds the server full waits for this pool's new connection to give way.
    pub fn announce(&self, pool: &PoolConfig) -> impl Send + use<> {
        let (mut opening, pool) = (self.opening.lock(), Arc::new(pool.clone()));
        opening.retain(|other| other.strong_count() > 0);
        opening.push(Arc::downgrade(&pool));
        pool
    }

    /// From now on, the connection in `slot` gives way.
    pub fn add_optional(&self, slot: &Arc<Slot>) {
        let (mut optional, slot) = (self.optional.lock(), Arc::downgrade(slot));
        optional.retain(|other| !other.ptr_eq(&slot) && other.upgrade().is_some_and(|other| other.is_open()));
        optional.push(slot);
    }

    /// Every optional connection that is open.
    pub fn optional(&self) -> Vec<Arc<Slot>> {
        self.optional.lock().iter().filter_map(Weak::upgrade).filter(|slot| slot.is_open()).collect()
    }

    /// Closes an optional connection that counts in a configured cap which `pool` has reached.
    pub fn give_way(&self, pool: &PoolConfig, cap: Cap) -> Option<JoinHandle<()>> {
        let closing = self.close_one(|other| cap.joins(pool, other))?;
        self.reserve(pool, cap);
        Some(closing)
    }

    /// The same for the server's own limit that `refusal` names. Returns whether another login may now succeed.
    pub async fn make_room(&self, pool: &PoolConfig, refusal: &PgError) -> bool {
        let Some(cap) = Cap::of_refusal(refusal) else { return false };
        self.reserve(pool, cap);
        let counts = |other: &PoolConfig| cap.joins_on_the_server(pool, other);
        let made = async {
            let mut has_waited = false;
            loop {
                if let Some(closing) = self.close_one(counts) {
                    return closing.await.is_ok();
                }
                if !self.opening.lock().iter().filter_map(Weak::upgrade).any(|other| counts(&other)) {
                    return has_waited;
                }
                has_waited = true;
                sleep(RETRY).await;
            }
        };
        timeout(CLOSE_WAIT, made).await.unwrap_or(false)
    }

    fn reserve(&self, pool: &PoolConfig, cap: Cap) {
        let mut reserved = self.reserved.lock();
        reserved.retain(|old| old.at.elapsed() < RESERVED_FOR && !(old.cap == cap && cap.joins(pool, &old.pool)));
        reserved.push(Reservation { pool: pool.clone(), cap, at: Instant::now() });
    }

    /// The newest goes first, as the oldest is usually a control connection.
    fn close_one(&self, counts: impl Fn(&PoolConfig) -> bool) -> Option<JoinHandle<()>> {
        let is_in_the_way = |slot: &Arc<Slot>| slot.occupant().is_some_and(|it| counts(&it.identity.target.pool()));
        self.optional.lock().iter().rev().filter_map(Weak::upgrade).filter(is_in_the_way).find_map(|slot| slot.close())
    }

    fn take(&self, pool: &PoolConfig) -> Result<Permit, Cap> {
        self.pools().map_or_else(|| Ok(Box::new(()) as Permit), |pools| pools.permit(pool))
    }
}
