//! Drives the core's cleanup of a backend: its cancels, its deadline, and what follows if the audit finds something.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{error, warn};

use super::Engine;
use super::letters::Letter;
use super::link::{Link, Role};
use crate::server::Count;
use crate::session::Cleanup;
use crate::wire::Sink;

/// A cleanup that takes longer ends the backend.
pub const CLEANUP_LIMIT: Duration = Duration::from_secs(5);
/// A statement whose client has left gets the first of these to end by itself. A cancel can miss, so it is repeated.
const CANCEL_DELAYS: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(50));
/// How long a pipeline that must not be cancelled gets to end by itself.
const PIPELINE_GRACE: Duration = Duration::from_millis(250);
/// A cancel waits until this long after the backend was handed over, so that it cannot hit the replay of settings.
const PREAMBLE_TIME: Duration = Duration::from_millis(20);

pub struct Cleaning {
    pub since: Instant,
    /// The client said goodbye, so what it sent before that runs to its end.
    is_polite: bool,
    cancel_at: Instant,
}

impl Link {
    /// Whether a cleanup is letting a polite client's last statement finish.
    pub fn is_finishing(&self) -> bool {
        matches!(self.role, Role::Cleaning(Cleaning { is_polite: true, .. })) && self.core.may_have_committed()
    }
}

impl Engine {
    pub(super) fn recheck(&mut self, key: usize) {
        let link = &mut *self.links[key];
        link.needs_recheck = false;
        link.core.recheck(link.conn.buffer(), &link.terms.rules);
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
}
