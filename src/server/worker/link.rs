//! A backend's life outside any one client's: dialling, cleaning, moving between workers, and closing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{debug, error, info, warn};

use super::client::{Phase, Place};
use super::conn::{Backlog, Conn, Token};
use super::convoy::Convoy;
use super::letters::Letter;
use super::shard::Terms;
use super::tenancy::Tenancy;
use super::{Engine, errors};
use crate::pool::{Claim, Full, Permit};
use crate::server::{BackendId, Count, Pool};
use crate::session::{Backend, Cleanup, Pins};
use crate::upstream::{Dialed, Identity};
use crate::wire::{PgError, Sink, SqlState, frontend};

/// A cleanup that takes longer ends the backend.
pub const CLEANUP_LIMIT: Duration = Duration::from_secs(5);
/// A statement whose client has left gets the first of these to end by itself. A cancel can miss, so it is repeated.
const CANCEL_DELAYS: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(50));
/// How long a pipeline that must not be cancelled gets to end by itself.
const PIPELINE_GRACE: Duration = Duration::from_millis(250);
/// A cancel waits until this long after the backend was handed over, so that it cannot hit the replay of settings.
const PREAMBLE_TIME: Duration = Duration::from_millis(20);
const REDIAL_DELAY: Duration = Duration::from_millis(100);
/// How long waiters are kept from a dial's error if the server may be back, or another backend free, in a moment.
const DIAL_GRACE: Duration = Duration::from_secs(1);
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
    permit: Permit,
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

pub struct Cleaning {
    pub since: Instant,
    /// The client said goodbye, so what it sent before that runs to its end.
    is_polite: bool,
    cancel_at: Instant,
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

    /// Whether a cleanup is letting a polite client's last statement finish.
    pub fn is_finishing(&self) -> bool {
        matches!(self.role, Role::Cleaning(Cleaning { is_polite: true, .. })) && self.core.may_have_committed()
    }
}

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

    pub(super) fn recheck(&mut self, key: usize) {
        let link = &mut *self.links[key];
        link.needs_recheck = false;
        link.core.recheck(link.conn.buffer());
        link.flush(self.now);
        self.shards[link.shard].free.retain(|&free| free != key);
        link.role = Role::Cleaning(Cleaning { since: self.now, is_polite: false, cancel_at: self.now });
    }

    /// Its client has left.
    pub(super) fn start_cleanup(&mut self, key: usize, is_polite: bool) {
        let link = &mut *self.links[key];
        link.role = Role::Cleaning(Cleaning { since: self.now, is_polite, cancel_at: self.now + CANCEL_DELAYS.0 });
        link.tenancy.pins |= link.core.pins();
        if !link.core.possible_pins().is_empty() || !link.core.is_at_rest() {
            self.shards[link.shard].stats.add(Count::Cleanups, 1);
        }
        link.resume_reading();
        self.end_tenancy(key);
        self.clean(key);
    }

    pub(super) fn clean(&mut self, key: usize) {
        let link = &mut *self.links[key];
        if !link.finding.is_empty() {
            return self.disown(key);
        }
        while !link.cancelling && !link.conn.is_blocked() {
            let was_padding = link.core.carry_over() > 0;
            let step = link.core.clean(link.conn.buffer(), &link.terms.rules);
            link.flush(self.now);
            let (is_finishing, shard) = (link.is_finishing(), link.shard);
            let Role::Cleaning(cleaning) = &mut link.role else { return };
            match step {
                Cleanup::Waiting if was_padding => continue,
                Cleanup::Waiting => {}
                Cleanup::Done => self.free_link(key),
                Cleanup::Failed => self.fail_cleanup(key, "its client left it in a state that cannot be undone"),
                Cleanup::Running if is_finishing => {}
                Cleanup::Running if self.now < cleaning.cancel_at => {
                    let due = cleaning.cancel_at;
                    self.watch(key);
                    self.touch_at(shard, due);
                }
                Cleanup::Running if link.core.has_pipelined_writes() => {
                    let due = cleaning.since + PIPELINE_GRACE;
                    if self.now >= due {
                        return self.fail_cleanup(key, "its client left writes behind a statement that still runs");
                    }
                    self.watch(key);
                    self.touch_at(shard, due);
                }
                Cleanup::Running => {
                    cleaning.cancel_at = self.now + CANCEL_DELAYS.1;
                    self.cancel_link(key);
                }
            }
            return;
        }
    }

    pub(super) fn fail_cleanup(&mut self, key: usize, reason: &'static str) {
        self.shards[self.links[key].shard].stats.add(Count::FailedCleanups, 1);
        self.discard_link(key, reason, true);
    }

    /// Cancels what a backend is running.
    pub(super) fn cancel_link(&mut self, key: usize) {
        let link = &mut *self.links[key];
        if std::mem::replace(&mut link.cancelling, true) {
            return;
        }
        let from = link.tenancy.since.map_or(self.now, |since| since + PREAMBLE_TIME);
        let upstream = Arc::clone(self.shards[link.shard].pool.upstream());
        let (shared, worker, id, identity) =
            (Arc::clone(&self.shared), self.index, link.id, Arc::clone(&link.identity));
        self.shared.service().spawn(async move {
            tokio::time::sleep_until(from.into()).await;
            let sent = upstream.cancel(&identity).await;
            let has_arrived =
                sent.inspect_err(|error| warn!(pid = identity.pid, reason = %error, "cancel failed")).is_ok();
            shared.post(worker, Letter::Cancelled { link: key, id, has_arrived });
        });
    }

    /// A backend that no client had holds something. Whoever may think that it is theirs goes first, then the backend.
    fn disown(&mut self, key: usize) {
        let link = &self.links[key];
        let shard = &mut self.shards[link.shard];
        shard.stats.add(Count::AuditFindings, 1);
        error!(
            database = shard.config.database,
            user = shard.config.user,
            pid = link.identity.pid,
            held = %link.finding,
            "audit: a free backend holds session state; disconnecting its possible owners"
        );
        let (pool, bit, reason) = (Arc::clone(&shard.pool), link.audit_bit(), "the audit found session state on it");
        // The last worker to be done with its clients drops the socket.
        let link = Arc::new(parking_lot::Mutex::new(self.remove_link(key, reason)));
        self.shared.post_to_all(|| Letter::Disown { pool: Arc::clone(&pool), bit, _link: Arc::clone(&link) });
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
    fn discard_link(&mut self, key: usize, reason: &str, is_orphan: bool) {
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

    fn remove_link(&mut self, key: usize, reason: &str) -> Box<Link> {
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
