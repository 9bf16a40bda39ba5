//! The caps on connections and clients, over all threads.
//!
//! Every connection to a server counts in three caps that pools share: its database's, its user's and its server's. A
//! backend also has one [`Place`]: within `pool_size`, or in the pinned allowance, which a backend moves to while its
//! client holds or awaits something.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use crate::config::PinnedSize;
pub use crate::upstream::Cap;

/// The most that `pinned_pool_size = "auto"` allows on one server.
pub const MAX_AUTO_ALLOWANCE: usize = 100;
/// The most backends that a full pool opens for clients that may be what ends its wait.
const MAX_RELIEF: usize = 2;

#[derive(Debug, Default)]
pub struct Counter(AtomicUsize);

impl Counter {
    #[inline]
    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// Counts one more, unless that would pass the cap.
    pub fn take(self: &Arc<Self>, cap: Option<usize>) -> Option<Counted> {
        let more = |count| cap.is_none_or(|cap| count < cap).then_some(count + 1);
        self.0.fetch_update(SeqCst, SeqCst, more).ok().map(|_| Counted(Arc::clone(self)))
    }

    pub fn add(self: &Arc<Self>) -> Counted {
        self.0.fetch_add(1, SeqCst);
        Counted(Arc::clone(self))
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

/// What counts against one shared cap.
#[derive(Debug, Default)]
pub struct Usage {
    connections: Arc<Counter>,
    /// Of those: the ones that the server has yet to let go of, pgpin's own, and the ones in an allowance.
    closing: Arc<Counter>,
    own: Arc<Counter>,
    pinned: Arc<Counter>,
    holders: Arc<Counter>,
    /// The sum of the pools' shares of the allowance.
    shares: Arc<Counter>,
    /// Places that backends must leave for pgpin's own connections.
    demands: Arc<Counter>,
}

/// The usage and the limit of each shared cap, in the order of [`Cap`].
#[derive(Clone, Debug, Default)]
pub struct Caps(pub [(Arc<Usage>, Option<usize>); 3]);

impl Caps {
    /// The right to one connection of pgpin's own.
    pub fn own_permit(&self) -> Result<impl Send + Sync + use<>, Cap> {
        let connections = self.take(|usage, limit| usage.connections.take(limit))?;
        Ok((connections, self.add(|usage| &usage.own)))
    }

    /// Keeps backends out of one place under a cap, until it is dropped.
    pub fn demand(&self, cap: Cap) -> Counted {
        self.usage(cap).demands.add()
    }

    fn usage(&self, cap: Cap) -> &Arc<Usage> {
        &self.0[cap as usize].0
    }

    fn take(&self, take: impl Fn(&Usage, Option<usize>) -> Option<Counted>) -> Result<[Counted; 3], Cap> {
        let take = |cap: Cap| take(self.usage(cap), self.0[cap as usize].1).ok_or(cap);
        Ok([take(Cap::Database)?, take(Cap::User)?, take(Cap::Server)?])
    }

    fn add(&self, counter: impl Fn(&Usage) -> &Arc<Counter>) -> [Counted; 3] {
        self.0.each_ref().map(|(usage, _)| counter(usage).add())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Limits {
    pub size: usize,
    pub reserve: usize,
    pub pinned: PinnedSize,
    pub caps: Caps,
}

/// What a backend counts in, beside the shared caps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Pool,
    Allowance,
    /// It was opened for a client that may be what ends a full pool's wait.
    Relief,
    /// It has been told to end, and counts only in the shared caps until it has.
    Closing,
}

/// The right to one backend, from before it is dialled until it has ended.
#[derive(Debug)]
pub struct Permit {
    place: (Place, Vec<Counted>),
    _shared: [Counted; 3],
}

impl Permit {
    #[inline]
    pub fn place(&self) -> Place {
        self.place.0
    }

    pub fn swap_places(&mut self, other: &mut Self) {
        std::mem::swap(&mut self.place, &mut other.place);
    }
}

/// Counts one client that holds or awaits something that outlasts a transaction, or is about to.
#[derive(Debug)]
pub struct Holder {
    _pool: Counted,
    _shared: [Counted; 3],
    lasting: Option<Counted>,
}

/// The backends of one pool, over all workers.
#[derive(Debug, Default)]
pub struct Quota {
    limits: ArcSwap<Limits>,
    pooled: Arc<Counter>,
    pinned: Arc<Counter>,
    relief: Arc<Counter>,
    holders: Arc<Counter>,
    /// Those that have had their backends for long.
    lasting: Arc<Counter>,
    /// Its part of the server's allowance: the places that it uses, and those that its holders have been let in on. Other
    /// pools cannot take these, even while no client queues here and so no backend has moved yet.
    share: Mutex<Vec<Counted>>,
    /// How many backends the allowances of all pools of the server may have, as this pool last measured it.
    auto_limit: AtomicUsize,
    /// The most connections that Postgres allows the pool's role in its database. Zero if that is not limited.
    server_limit: AtomicUsize,
}

impl Quota {
    pub fn set_limits(&self, limits: Limits) {
        self.limits.store(Arc::new(limits));
    }

    /// Takes note of how many more connections the server has room for.
    pub fn set_room(&self, room: isize) {
        let pinned = self.limits.load().caps.usage(Cap::Server).pinned.get();
        self.auto_limit.store(pinned.saturating_add_signed(room).min(MAX_AUTO_ALLOWANCE), SeqCst);
    }

    pub fn set_server_limit(&self, limit: Option<usize>) {
        self.server_limit.store(limit.unwrap_or(0), SeqCst);
    }

    fn server_limit(&self) -> Option<usize> {
        Some(self.server_limit.load(SeqCst)).filter(|&limit| limit > 0)
    }

    pub fn backends(&self) -> usize {
        self.pooled() + self.pinned() + self.relief.get()
    }

    /// The backends within `pool_size`, and the reserve.
    #[inline]
    pub fn pooled(&self) -> usize {
        self.pooled.get()
    }

    /// The backends in the allowance.
    pub fn pinned(&self) -> usize {
        self.pinned.get()
    }

    pub fn holders(&self) -> usize {
        self.holders.get()
    }

    /// The backends that serve transactions, or soon will again.
    pub fn usable(&self) -> usize {
        self.backends().saturating_sub(self.lasting.get())
    }

    pub fn note_lasting(&self, holder: &mut Holder) {
        holder.lasting.get_or_insert_with(|| self.lasting.add());
    }

    /// How many more backends `pool_size` has room for.
    pub fn vacancies(&self) -> usize {
        self.limits.load().size.saturating_sub(self.pooled())
    }

    /// How many backends may be in the allowance now.
    pub fn allowance(&self) -> usize {
        let limits = self.limits.load();
        match limits.pinned {
            PinnedSize::Fixed(size) => size,
            PinnedSize::Auto => {
                let on_server = limits.caps.usage(Cap::Server).pinned.get();
                (self.pinned() + self.auto_limit.load(SeqCst)).saturating_sub(on_server)
            }
        }
    }

    /// The right to dial a backend of the pool. The error is the shared cap that is full, if it is not the pool.
    pub fn permit(&self, with_reserve: bool) -> Result<Permit, Option<Cap>> {
        let limits = self.limits.load();
        let size = limits.size + if with_reserve { limits.reserve } else { 0 };
        self.permit_in(Place::Pool, self.pooled.take(Some(size)))
    }

    pub fn relief_permit(&self) -> Result<Permit, Option<Cap>> {
        let has_room = self.server_limit().is_none_or(|limit| self.backends() < limit);
        self.permit_in(Place::Relief, self.relief.take(Some(MAX_RELIEF)).filter(|_| has_room))
    }

    fn permit_in(&self, place: Place, counted: Option<Counted>) -> Result<Permit, Option<Cap>> {
        let counted = counted.ok_or(None)?;
        let left = |usage: &Usage, limit: Option<usize>| limit.map(|limit| limit.saturating_sub(usage.demands.get()));
        let _shared = self.limits.load().caps.take(|usage, limit| usage.connections.take(left(usage, limit)))?;
        Ok(Permit { place: (place, vec![counted]), _shared })
    }

    /// Moves a backend to the allowance, if that has room.
    pub fn leave_pool(&self, permit: &mut Permit) -> bool {
        let limits = self.limits.load();
        let size = if let PinnedSize::Fixed(size) = limits.pinned { Some(size) } else { None };
        let own = self.pinned.take(size).filter(|_| self.widen_share(&limits, self.pinned()));
        let counted = own.zip(limits.caps.usage(Cap::Server).pinned.take(self.server_allowance(&limits)));
        counted.map(|(own, on_server)| permit.place = (Place::Allowance, vec![own, on_server])).is_some()
    }

    /// Gives back what it no longer needs of the server's allowance.
    pub fn trim_share(&self) {
        let mut share = self.share.lock();
        if !share.is_empty() {
            share.truncate(self.pinned().max(self.excess_holders(&self.limits.load())));
        }
    }

    /// How many holders must be in the allowance for the pool to have a place left.
    fn excess_holders(&self, limits: &Limits) -> usize {
        (self.holders() + 1).saturating_sub(limits.size).min(self.allowance())
    }

    fn widen_share(&self, limits: &Limits, places: usize) -> bool {
        let (mut share, shares) = (self.share.lock(), &limits.caps.usage(Cap::Server).shares);
        let missing = places.saturating_sub(share.len());
        share.extend((0..missing).map_while(|_| shares.take(self.server_allowance(limits))));
        share.len() >= places
    }

    fn server_allowance(&self, limits: &Limits) -> Option<usize> {
        (limits.pinned == PinnedSize::Auto).then(|| self.auto_limit.load(SeqCst))
    }

    /// Moves a backend into the pool, if that has room.
    pub fn join_pool(&self, permit: &mut Permit) -> bool {
        let counted = self.pooled.take(Some(self.limits.load().size));
        counted.map(|counted| permit.place = (Place::Pool, vec![counted])).is_some()
    }

    /// Frees the place of a backend that has been told to end.
    pub fn start_closing(&self, permit: &mut Permit) {
        permit.place = (Place::Closing, self.limits.load().caps.add(|usage| &usage.closing).into());
    }

    /// Counts one more holder, unless that could leave transactions without a backend, whichever cap is reached. The
    /// first is always let in, or a pool of one could never lock.
    pub fn try_hold(&self) -> Option<Holder> {
        let all_but_last = |backends: usize| backends.saturating_sub(1).max(1);
        let limits = self.limits.load();
        let most = all_but_last(self.server_limit().unwrap_or(usize::MAX).min(limits.size + self.allowance()));
        let _pool = self.holders.take(Some(most))?;
        if self.holders() >= limits.size
            && !self.widen_share(&limits, self.excess_holders(&limits))
            && self.holders() > 1
        {
            return None;
        }
        let shared = limits.caps.take(|usage, limit| {
            usage.holders.take(limit.map(|limit| all_but_last(limit.saturating_sub(usage.own.get()))))
        });
        Some(Holder { _pool, _shared: shared.ok()?, lasting: None })
    }

    /// Counts a holder that was found out only afterwards.
    pub fn hold(&self) -> Holder {
        Holder {
            _pool: self.holders.add(),
            _shared: self.limits.load().caps.add(|usage| &usage.holders),
            lasting: None,
        }
    }

    /// Whether a backend must close because a shared cap has been lowered, or pgpin needs a place under it.
    pub fn is_over_cap(&self) -> bool {
        self.limits.load().caps.0.iter().any(|(usage, limit)| {
            limit.is_some_and(|limit| usage.connections.get() + usage.demands.get() > limit + usage.closing.get())
        })
    }

    /// Whether a full pool would leave no place under some cap, or under Postgres's own limit.
    pub fn may_reach_cap(&self) -> bool {
        self.reaches_cap(self.backends(), |usage| &usage.connections, self.vacancies())
    }

    /// Whether the holders leave only one place there.
    pub fn has_only_last_place(&self) -> bool {
        self.reaches_cap(self.holders(), |usage| &usage.holders, 1)
    }

    fn reaches_cap(&self, own: usize, shared: impl Fn(&Usage) -> &Counter, more: usize) -> bool {
        let is_reached = |count: usize, limit: Option<usize>| limit.is_some_and(|limit| count + more >= limit);
        is_reached(own, self.server_limit())
            || self.limits.load().caps.0.iter().any(|(usage, limit)| is_reached(shared(usage).get(), *limit))
    }

    /// Whether both pools count in the same cap of this kind.
    pub fn shares(&self, other: &Self, cap: Cap) -> bool {
        Arc::ptr_eq(self.limits.load().caps.usage(cap), other.limits.load().caps.usage(cap))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quota(size: usize, pinned: PinnedSize, database_cap: Option<usize>) -> (Quota, Caps) {
        let (quota, mut caps) = (Quota::default(), Caps::default());
        caps.0[Cap::Database as usize].1 = database_cap;
        quota.set_limits(Limits { size, reserve: 0, pinned, caps: caps.clone() });
        (quota, caps)
    }

    fn holders_let_in(quota: &Quota) -> usize {
        std::iter::from_fn(|| quota.try_hold()).collect::<Vec<_>>().len()
    }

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

    #[test]
    fn holders_leave_one_backend_whichever_cap_is_reached() {
        assert_eq!(holders_let_in(&quota(1, PinnedSize::Fixed(0), None).0), 1);
        assert_eq!(holders_let_in(&quota(4, PinnedSize::Fixed(0), None).0), 3);
        assert_eq!(holders_let_in(&quota(4, PinnedSize::Fixed(6), None).0), 9);
        let (capped, caps) = quota(4, PinnedSize::Fixed(6), Some(8));
        let _control = caps.own_permit().unwrap();
        assert_eq!(holders_let_in(&capped), 6);
    }

    #[test]
    fn the_automatic_allowance_follows_the_room_up_to_its_limit() {
        let (quota, _) = quota(1, PinnedSize::Auto, None);
        let mut permit = quota.permit(false).unwrap();
        assert!(!quota.leave_pool(&mut permit));
        quota.set_room(5000);
        assert!(quota.leave_pool(&mut permit));
        assert_eq!((quota.allowance(), quota.vacancies()), (MAX_AUTO_ALLOWANCE, 1));
        quota.set_room(-3);
        assert_eq!(quota.allowance(), 0);
    }

    #[test]
    fn two_pools_are_not_promised_the_same_room() {
        let ((first, caps), second) = (quota(4, PinnedSize::Auto, None), Quota::default());
        second.set_limits(Limits { size: 4, reserve: 0, pinned: PinnedSize::Auto, caps });
        [&first, &second].into_iter().for_each(|quota| quota.set_room(10));
        let holders: Vec<_> = (0..3 + 8).map(|_| first.try_hold().unwrap()).collect();
        assert_eq!(holders_let_in(&second), 3 + 2);
        let mut permits = [(); 3].map(|()| second.permit(false).unwrap());
        assert_eq!(permits.each_mut().map(|permit| second.leave_pool(permit)), [true, true, false]);
        drop(holders);
        first.trim_share();
        assert!(second.leave_pool(&mut permits[2]));
    }

    #[test]
    fn a_demand_closes_one_backend_and_keeps_its_place() {
        let (quota, caps) = quota(4, PinnedSize::Fixed(0), Some(2));
        let [mut first, _second] = [(); 2].map(|()| quota.permit(false).unwrap());
        let _demand = caps.demand(Cap::Database);
        assert!(quota.is_over_cap());
        quota.start_closing(&mut first);
        assert!(!quota.is_over_cap() && caps.own_permit().is_err());
        drop(first);
        assert_eq!(quota.permit(false).unwrap_err(), Some(Cap::Database));
        assert!(caps.own_permit().is_ok());
    }
}
