//! One question about advisory locks answers for every backend that is waiting for one.
//!
//! Reading `pg_locks` takes time in proportion to all locks on the server, so it is not done once for each backend.

use std::time::Duration;

use super::Engine;
use super::link::{Link, Role};
use crate::sql::Effects;
use crate::wire::Sink;

/// A client that may have taken a lock usually has, and is back at once. This is how long it gets to show that,
/// and how long a census waits for others to join it.
const GRACE: Duration = Duration::from_millis(1);

/// A backend's part in a census.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Counting {
    #[default]
    No,
    /// It has run nothing since the question was sent.
    Included,
    /// The question failed, so it asks its own.
    Alone,
}

impl Link {
    pub fn awaits_census(&self) -> bool {
        self.core.doubts_only_locks() && self.tenancy.counting != Counting::Alone
    }
}

impl Engine {
    /// Has a backend whose only doubt is about locks counted in the next census.
    pub(super) fn join_census(&mut self, key: usize, is_urgent: bool) {
        self.watch(key);
        let link = &self.links[key];
        let (shard_key, Role::Serving(client)) = (link.shard, &link.role) else { return };
        let due = self.clients[*client].since + GRACE;
        if self.clients[*client].conn.is_blocked() {
            // This backend is not being read, so nobody else may depend on its answer.
            return self.ask(key);
        }
        if self.shards[shard_key].census.is_some() {
            return;
        }
        let may_be_back = !is_urgent && !link.core.may_have_unlocked();
        if self.now < due && (may_be_back || self.census_would_miss_many(shard_key)) {
            return self.touch_at(shard_key, due);
        }
        let server = link.identity.server;
        let mut pids = Vec::new();
        for &other in &self.shards[shard_key].links {
            let link = &mut self.links[other];
            if matches!(link.role, Role::Serving(_)) && link.awaits_census() && link.identity.server == server {
                link.tenancy.counting = Counting::Included;
                pids.push(link.identity.pid);
            }
        }
        let (link, shard) = (&mut *self.links[key], &mut self.shards[shard_key]);
        link.core.take_census(&pids, link.conn.buffer(), &mut shard.env(&link.terms, self.now, &mut self.log));
        link.flush(self.now);
        shard.tally(&mut self.log);
        shard.census = Some(key);
    }

    /// Whether more than a quarter of those that one census could serve are still running, and so will need another.
    fn census_would_miss_many(&self, shard: usize) -> bool {
        let shard = &self.shards[shard];
        let may_join =
            |&&link: &&usize| self.links[link].core.effects_in_flight().intersects(Effects::LOCK | Effects::UNLOCK);
        shard.links.iter().filter(may_join).nth(shard.watched.len() / 3).is_some()
    }

    /// `holders` are the pids that have a lock, unless the question failed or its backend is gone.
    pub(super) fn end_census(&mut self, shard: usize, holders: Option<&[i32]>) {
        self.shards[shard].census = None;
        let mut included = self.shards[shard].links.clone();
        included.retain(|&key| self.links[key].tenancy.counting == Counting::Included);
        for key in included {
            let link = &mut *self.links[key];
            link.tenancy.counting = if holders.is_some() { Counting::No } else { Counting::Alone };
            if let Some(holders) = holders {
                link.core.settle_locks(holders.contains(&link.identity.pid));
            }
            self.watch(key);
        }
        self.touch(shard);
    }
}
