//! Opening a backend, and telling those who wait if that fails.

use std::sync::Arc;
use std::time::Duration;

use tracing::{debug, warn};

use super::Engine;
use super::conn::{Backlog, Conn};
use super::letters::Letter;
use super::link::{Link, Role};
use super::tenancy::Tenancy;
use crate::pool::{Claim, Full, Permit};
use crate::server::{BackendId, Count, Pool};
use crate::session::{Backend, Pins};
use crate::upstream::Dialed;
use crate::wire::{PgError, SqlState};

const REDIAL_DELAY: Duration = Duration::from_millis(100);
/// How long waiters are kept from a dial's error if the server may be back, or another backend free, in a moment.
const DIAL_GRACE: Duration = Duration::from_secs(1);

impl Engine {
    pub(super) fn dial(&mut self, key: usize, with_reserve: bool) -> Result<(), Full> {
        let shard = &mut self.shards[key];
        if let Some((_, retry_at)) = shard.dial_failure.as_ref().filter(|(_, retry_at)| self.now < *retry_at) {
            let retry_at = *retry_at;
            self.touch_at(key, retry_at);
            return Err(Full::Pool);
        }
        let permit = shard.pool.quota.permit(&shard.config, with_reserve)?;
        shard.dialling += 1;
        shard.active = true;
        shard.pool.upstream().set_active(true);
        let (shared, worker, pool) = (Arc::clone(&self.shared), self.index, Arc::clone(&shard.pool));
        self.shared.service().spawn(async move {
            let dialed = pool.upstream().dial().await.map(|dialed| Box::new((dialed, permit)));
            shared.post(worker, Letter::Dialed(pool, dialed));
        });
        Ok(())
    }

    pub(super) fn add_link(&mut self, pool: &Arc<Pool>, dialed: Dialed, permit: Permit) {
        let key = self.shard_of(pool);
        let terms = self.terms_for(key, &dialed.profile);
        let shard = &mut self.shards[key];
        shard.dialling -= 1;
        shard.dial_failure = None;
        shard.stats.add(Count::Dials, 1);
        debug!(
            database = shard.config.database,
            user = shard.config.user,
            pid = dialed.identity.pid,
            "backend connected"
        );
        let link = Link {
            id: BackendId(self.shared.next_id()),
            conn: Conn::new(dialed.stream, std::task::Waker::noop().clone()),
            unread: Backlog::default(),
            core: Backend::new(dialed.reported, &terms.rules),
            identity: dialed.identity,
            terms,
            shard: key,
            role: Role::Free,
            tenancy: Tenancy::default(),
            claim: Claim::default(),
            permit,
            epoch: dialed.epoch,
            connected_at: self.now,
            last_used: self.now,
            last_sent: self.now,
            confirmed_at: self.now,
            jitter: rand::random_range(0.9..=1.0),
            cancelling: false,
            is_watched: false,
            has_served: false,
            doom: None,
            needs_recheck: false,
            finding: Pins::empty(),
            is_held_up: false,
            sips: 0,
        };
        self.adopt_link(key, Box::new(link));
    }

    /// A failed login to Postgres reaches those who wait for it, with the real reason.
    pub(super) fn fail_dial(&mut self, pool: &Arc<Pool>, error: PgError) {
        let key = self.shard_of(pool);
        let shard = &mut self.shards[key];
        shard.dialling -= 1;
        shard.stats.add(Count::FailedDials, 1);
        if shard.dial_failure.as_ref().is_none_or(|(last, _)| *last != error) {
            warn!(database = shard.config.database, user = shard.config.user, reason = %error, "cannot connect to the server");
        }
        shard.dial_failure = Some((error.clone(), self.now + REDIAL_DELAY));
        let has_others = pool.backend_count() > pool.share.holding() + shard.dialling;
        let may_pass = matches!(&error.code().0[..2], b"08" | b"53" | b"57");
        let grace = if has_others || may_pass { DIAL_GRACE } else { Duration::ZERO };
        // A server that is merely full serves the queue through the backends that the pool has.
        if !(has_others && error.code() == SqlState::TOO_MANY_CONNECTIONS) {
            for client in self.waiters(key) {
                if self.clients.get(client).is_some_and(|client| self.now >= client.since + grace) {
                    self.refuse(client, error.clone());
                }
            }
        }
        self.touch(key);
    }
}
