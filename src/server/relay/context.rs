//! What the sessions of one pool have in common on one worker.

use std::sync::Arc;
use std::time::Instant;

use super::host::{Host, Source, View};
use super::routing::Routing;
use super::terms::Terms;
use crate::pool::PINNING;
use crate::server::{Count, Stats};
use crate::session::{Endings, Env, Log};
use crate::sql::Effects;
use crate::upstream::ServerId;

pub struct Context<H: Host> {
    pub source: H::Source,
    /// For clients with no backend: from the server's latest profile.
    pub terms: Arc<Terms>,
    pub stats: Stats,
    pub routing: Routing,
    view: View,
    endings: Arc<Endings>,
    /// The servers that a dial was meant for and did not reach. Their clients may go to any other.
    unreachable: Vec<ServerId>,
}

impl<H: Host> Context<H> {
    pub(super) fn new(source: H::Source, endings: Arc<Endings>, now: Instant) -> Self {
        let catalog = source.catalog(None).expect("any catalog differs from none");
        let view = View { catalog, changed_at: now };
        Self {
            source,
            terms: Arc::default(),
            stats: Stats::default(),
            routing: Routing::default(),
            view,
            endings,
            unreachable: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn view(&self) -> &View {
        &self.view
    }

    /// To be called before a client's statement is judged.
    #[inline]
    pub(super) fn observe_catalog(&mut self, now: Instant) {
        if let Some(catalog) = self.source.catalog(Some(&self.view.catalog)) {
            self.view = View { catalog, changed_at: now };
        }
    }

    #[inline]
    pub(super) fn env<'a>(&'a self, terms: &'a Terms, now: Instant, log: &'a mut Log) -> Env<'a> {
        let catalog = &self.view.catalog;
        let gated = if terms.policy.limits_holders { PINNING } else { Effects::empty() };
        Env {
            now,
            rules: &terms.rules,
            catalog,
            gated,
            known: self.source.known_statements(),
            endings: &self.endings,
            log,
        }
    }

    /// Adds what the core has counted to the statistics.
    #[inline]
    pub(super) fn tally(&mut self, log: &mut Log) {
        self.stats.query_duration.buckets[0] += log.queries;
        for (count, amount) in [
            (Count::Queries, &mut log.queries),
            (Count::ClientParses, &mut log.client_parses),
            (Count::ServerParses, &mut log.server_parses),
            (Count::Binds, &mut log.binds),
            (Count::StateChecks, &mut log.state_checks),
            (Count::Replays, &mut log.replays),
            (Count::RefusedLocks, &mut log.refused_locks),
        ] {
            self.stats.add(count, std::mem::take(amount));
        }
    }

    pub(super) fn note_dial(&mut self, wanted: Option<ServerId>, reached: ServerId) {
        self.unreachable.retain(|&server| server != reached && Some(server) != wanted);
        self.unreachable.extend(wanted.filter(|&wanted| wanted != reached && self.terms.policy.keeps_server));
    }

    /// Whether a client that has used the server `home` may be served by `server`.
    #[inline]
    pub(super) fn may_serve(&self, server: ServerId, home: Option<ServerId>) -> bool {
        !self.terms.policy.keeps_server || home.is_none_or(|home| home == server || self.unreachable.contains(&home))
    }
}
