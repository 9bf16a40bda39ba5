//! A backend and its socket: joining the pool, moving between workers, being lost, and closing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::cleaning::Cleaning;
use super::client::{Phase, Place};
use super::conn::{Backlog, Conn, Token};
use super::convoy::Convoy;
use super::letters::Letter;
use super::shard::Terms;
use super::tenancy::Tenancy;
use super::{Engine, errors};
use crate::pool::{Claim, Permit};
use crate::server::{BackendId, Count};
use crate::session::{Backend, Pins};
use crate::upstream::Identity;
use crate::wire::{PgError, Sink, frontend};

/// How long an orphan counts against the pool's size while it is being ended.
const ORPHAN_GRACE: Duration = Duration::from_secs(1);

/// One backend, and the socket to it.
pub struct Link {
    pub id: BackendId,
    pub conn: Conn,
    /// The start of a message that is needed whole.
    pub unread: Backlog,
    pub core: Backend,
    pub identity: Arc<Identity>,
    pub terms: Arc<Terms>,
    pub shard: usize,
    pub role: Role,
    pub tenancy: Tenancy,
    pub claim: Claim,
    pub permit: Permit,
    /// The upstream's epoch when it was dialled.
    pub epoch: u64,
    pub connected_at: Instant,
    pub last_used: Instant,
    pub last_sent: Instant,
    pub confirmed_at: Instant,
    /// Scales its lifetime and idle limit, so that backends that were opened together do not close together.
    pub jitter: f64,
    /// A cancel is on its way. Until it has arrived nothing is sent, as it could hit that instead.
    pub cancelling: bool,
    pub is_watched: bool,
    pub has_served: bool,
    /// Why it must be closed once it is free.
    pub doom: Option<&'static str>,
    /// It must be asked whether it holds anything before its next client; and what it was found to hold.
    pub needs_recheck: bool,
    pub finding: Pins,
    /// Reading has stopped because its client is behind, so its waker will not ring.
    pub is_held_up: bool,
    /// Reads that it may have all the same.
    pub sips: u8,
}

pub enum Role {
    Free,
    Serving(usize),
    Convoy(Convoy),
    Cleaning(Cleaning),
}

/// Why a backend is lost.
pub enum Loss {
    /// The server has said why, and is closing.
    Fatal(PgError),
    Closed(&'static str),
    /// Its lease has run out.
    Silent,
    /// Its server is no longer the right one.
    Retired(PgError),
    /// pgpin can no longer use it.
    Fault(PgError),
}

impl Link {
    /// The client that its next reply is for.
    #[inline]
    pub fn client(&self) -> Option<usize> {
        match &self.role {
            Role::Serving(client) => Some(*client),
            Role::Convoy(convoy) => convoy.first(),
            Role::Free | Role::Cleaning(_) => None,
        }
    }

    pub fn is_mid_message_to(&self, client: usize) -> bool {
        self.client() == Some(client) && self.core.is_mid_message()
    }

    #[inline]
    pub fn flush(&mut self, now: Instant) {
        if self.conn.unsent_len() > 0 {
            self.last_sent = now;
        }
        self.conn.flush();
    }

    #[inline]
    pub fn resume_reading(&mut self) {
        if std::mem::take(&mut self.is_held_up) {
            self.conn.wake();
        }
    }

    pub fn take_sip(&mut self) -> bool {
        self.sips.checked_sub(1).map(|left| self.sips = left).is_some()
    }

    pub fn audit_bit(&self) -> u32 {
        1 << (self.id.0 % 32)
    }
}

impl Engine {
    /// Takes in a backend that is free: a new one, or another worker's.
    pub(super) fn adopt_link(&mut self, shard: usize, mut link: Box<Link>) {
        let entry = self.links.vacant_entry();
        let key = entry.key();
        link.conn.rewire(self.ready.waker(Token::Link(key as u32)));
        (link.shard, link.is_watched) = (shard, false);
        entry.insert(link);
        self.shards[shard].links.push(key);
        self.free_link(key);
    }

    /// Hands a free backend to another worker.
    pub(super) fn send_link(&mut self, shard_key: usize, worker: usize) {
        let shard = &mut self.shards[shard_key];
        let key = shard.free.remove(0);
        if self.links[key].conn.stream.park().is_err() {
            return self.close_link(key, "it could not be moved to another worker");
        }
        shard.links.retain(|&link| link != key);
        self.shared.post(worker, Letter::Adopt(Arc::clone(&shard.pool), self.links.remove(key)));
    }

    /// A backend that holds nothing goes back to the pool, unless its time is up.
    pub(super) fn free_link(&mut self, key: usize) {
        self.update_claim(key);
        let link = &mut *self.links[key];
        let shard_key = link.shard;
        link.role = Role::Free;
        link.resume_reading();
        link.last_used = self.now;
        self.shards[shard_key].last_release = self.now;
        self.touch(shard_key);
        if let Some(reason) = self.reason_to_close(key) {
            return self.close_link(key, reason);
        }
        if self.links[key].needs_recheck {
            return self.recheck(key);
        }
        self.shards[shard_key].free.push(key);
    }

    /// Tells a backend's client, if it held anything there, and ends the backend on the server too.
    pub(super) fn lose_link(&mut self, key: usize, loss: Loss) {
        let link = &*self.links[key];
        let is_answering =
            matches!(&link.role, Role::Convoy(convoy) if link.client().is_some_and(|it| convoy.is_answering(it)));
        // The server's own error is for the statement that it was running.
        self.disband(key, usize::from(is_answering || matches!(loss, Loss::Fatal(_))));
        let link = &*self.links[key];
        let shard = &mut self.shards[link.shard];
        let is_under_way = link.core.is_running() || !link.core.is_between_batches();
        let may_hold = !link.core.possible_pins().is_empty() || is_under_way;
        let is_orphan = match loss {
            Loss::Fatal(_) => false,
            Loss::Closed(_) => may_hold,
            Loss::Silent | Loss::Retired(_) | Loss::Fault(_) => true,
        };
        if matches!(loss, Loss::Silent) {
            shard.stats.add(Count::LostLeases, 1);
            shard.stats.timeouts[crate::config::Timeout::Lease as usize] += 1;
        }
        if matches!(link.role, Role::Cleaning(_)) {
            shard.stats.add(Count::FailedCleanups, 1);
        }
        let error = errors::lost(loss, link, &shard.config);
        let reason = error.to_string();
        let client = link.client();
        let survivor = client.filter(|_| !may_hold);
        if let Some(client) = client {
            if link.is_mid_message_to(client) {
                self.clients[client].conn.mute();
            }
            (self.clients[client].place, self.clients[client].phase) = (Place::Idle, Phase::Idle);
            if may_hold {
                self.end_client(client, error);
            }
        }
        self.discard_link(key, &reason, is_orphan);
        if let Some(client) = survivor {
            self.after_detach(client, None, false);
        }
    }

    /// Closes a backend that holds nothing.
    pub(super) fn close_link(&mut self, key: usize, reason: &str) {
        let mut link = self.remove_link(key, reason);
        frontend::put_bare(link.conn.buffer(), frontend::TERMINATE);
        link.conn.close();
    }

    /// Drops a backend's socket. An orphan might not notice that, so it is ended on the server too.
    pub(super) fn discard_link(&mut self, key: usize, reason: &str, is_orphan: bool) {
        let pool = Arc::clone(&self.shards[self.links[key].shard].pool);
        let Link { identity, permit, terms, .. } = *self.remove_link(key, reason);
        if !is_orphan || terms.rules.pooled {
            return;
        }
        let (shared, worker) = (Arc::clone(&self.shared), self.index);
        self.shared.service().spawn(async move {
            let upstream = Arc::clone(pool.upstream());
            let mut ending = std::pin::pin!(upstream.terminate(&identity));
            let early = tokio::time::timeout(ORPHAN_GRACE, &mut ending).await;
            drop(permit);
            shared.post(worker, Letter::Attend(pool));
            if let Err(error) = if let Ok(ended) = early { ended } else { ending.await } {
                warn!(pid = identity.pid, reason = %error, "cannot end an orphaned backend; its own timers will");
            }
        });
    }

    pub(super) fn remove_link(&mut self, key: usize, reason: &str) -> Box<Link> {
        self.end_tenancy(key);
        let mut link = self.links.remove(key);
        let shard = &mut self.shards[link.shard];
        shard.pool.share.update(&mut link.claim, Claim::default());
        shard.free.retain(|&free| free != key);
        shard.links.retain(|&link| link != key);
        info!(
            database = shard.config.database,
            user = shard.config.user,
            pid = link.identity.pid,
            reason,
            "backend disconnected"
        );
        if shard.census == Some(key) {
            self.end_census(link.shard, None);
        }
        self.touch(link.shard);
        link
    }
}
