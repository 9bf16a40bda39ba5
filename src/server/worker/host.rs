//! What a worker keeps with each of the relay's clients, server connections and pools.

use std::sync::Arc;
use std::time::Instant;

use super::conn::Conn;
use super::identity::{ClientIdentity, Provenance};
use super::lease::Lease;
use super::reading::Reading;
use super::reports;
use super::stall::Stall;
use crate::config::{PoolConfig, Timeouts};
use crate::pool::Capacity;
use crate::server::relay::{self, Host, Source};
use crate::server::{BackendId, ClientId, ClientPermit, Pool, Shared, errors};
use crate::session::{KnownStatements, Report, Session};
use crate::sql::{Catalog, Change};
use crate::upstream::{Identity, PasswordId, password_revoked};
use crate::wire::{PgError, SqlState};

/// The host with real sockets and real servers.
pub struct Live;

pub type Relay = relay::Relay<Live>;
pub type Client = relay::Client<Live>;
pub type Server = relay::Server<Live>;

impl Host for Live {
    type Socket = Conn;
    type Source = PoolSource;
    type Client = ClientInfo;
    type Server = ServerInfo;

    #[inline]
    fn objection(client: &mut ClientInfo, session: &Session, source: &PoolSource) -> Option<PgError> {
        if source.config.is_replica {
            return None;
        }
        let crashes = source.pool.upstream().crashes() as u16;
        let seen = &mut client.crashes[usize::from(source.pool.is_session_route())];
        if *seen != crashes && session.has_volatile_writes() {
            return Some(errors::lost_writes());
        }
        *seen = crashes;
        client.permit.pool().upstream().is_revoked(client.password).then(password_revoked)
    }

    fn note_fatal(source: &PoolSource, error: &PgError) {
        if error.code() == SqlState::ADMIN_SHUTDOWN {
            source.pool.upstream().note_terminated();
        }
    }

    fn note_demotion(source: &PoolSource) {
        source.pool.upstream().outdate();
    }

    fn note_answer(client: &mut ClientInfo, source: &PoolSource, may_have_committed: bool) {
        // The relay's time may be from before the commit.
        let now = Instant::now();
        if may_have_committed {
            source.shared.commits().note(&source.config.url.dbname, now);
        }
        if !source.config.replica_staleness.is_zero() {
            client.reading.get_or_insert_default().note_answer(now);
        }
    }

    fn is_fresh_for(client: &ClientInfo, server: &ServerInfo) -> bool {
        let detour = client.reading.as_ref().and_then(|reading| reading.detour.as_ref());
        detour.is_some_and(|detour| detour.is_cleared_for(server.identity.server, server.logged_in_at))
    }

    fn end_detour(client: &mut ClientInfo) {
        client.reading.iter_mut().for_each(|reading| reading.detour = None);
    }

    fn report(report: Report, client: Option<(ClientId, &ClientInfo)>, source: &PoolSource) {
        reports::log(&report, client.map(|(id, info)| (id, &info.identity)), &source.config);
    }
}

pub struct ClientInfo {
    pub permit: ClientPermit,
    pub identity: ClientIdentity,
    pub password: PasswordId,
    /// How often the server had crashed when it last had a backend: as its pool counts, and as that of `session_url` does.
    pub crashes: [u16; 2],
    /// Its timeouts before a reload, until its session has followed.
    pub old_timeouts: Option<Arc<Timeouts>>,
    pub reading: Option<Box<Reading>>,
}

impl AsRef<Timeouts> for ClientInfo {
    #[inline]
    fn as_ref(&self) -> &Timeouts {
        self.permit.timeouts()
    }
}

pub struct ServerInfo {
    pub id: BackendId,
    pub identity: Arc<Identity>,
    pub lease: Lease,
    pub logged_in_at: Instant,
    /// How often its server had crashed by then.
    pub crashes: u64,
    /// The clients that its statements are about to signal, each with its pid.
    pub addressees: Vec<(i32, ClientId)>,
}

pub struct PoolSource {
    pub pool: Arc<Pool>,
    pub config: Arc<PoolConfig>,
    /// Why the last dial failed, if it did.
    pub dial_error: Option<PgError>,
    /// When a dial last failed, if the pool is on a replica.
    pub dial_failed_at: Option<Instant>,
    /// Of the last client to log in.
    pub last_provenance: Option<Arc<Provenance>>,
    pub stall: Stall,
    /// Its clients are moving to a new process.
    pub is_handing_over: bool,
    /// What the upstream was last told about the pool's having backends.
    is_active: bool,
    shared: Arc<Shared>,
}

impl PoolSource {
    pub fn new(pool: Arc<Pool>, shared: Arc<Shared>) -> Self {
        Self {
            config: pool.config(),
            pool,
            dial_error: None,
            dial_failed_at: None,
            last_provenance: None,
            stall: Stall::default(),
            is_handing_over: false,
            is_active: false,
            shared,
        }
    }

    /// Tells the upstream whether the pool has backends. Another worker may have told it otherwise since.
    pub fn report_activity(&mut self, is_dialling: bool) {
        let is_active = self.pool.backend_count() > 0;
        if std::mem::replace(&mut self.is_active, is_active) != is_active || is_dialling {
            self.pool.upstream().set_active(is_active);
        }
    }
}

impl Source for PoolSource {
    #[inline]
    fn capacity(&self) -> &Arc<Capacity> {
        &self.pool.capacity
    }

    #[inline]
    fn known_statements(&self) -> &KnownStatements {
        &self.pool.known
    }

    #[inline]
    fn epoch(&self) -> u64 {
        self.pool.upstream().epoch()
    }

    fn has_session_route(&self) -> bool {
        self.pool.twin.load().is_some()
    }

    #[inline]
    fn catalog(&self, known: Option<&Arc<Catalog>>) -> Option<Arc<Catalog>> {
        let catalog = self.pool.upstream().catalog().current();
        known.is_none_or(|known| !Arc::ptr_eq(known, &catalog)).then(|| Arc::clone(&catalog))
    }

    fn refresh_catalog(&self) -> u64 {
        self.pool.upstream().catalog().request_refresh()
    }

    fn has_refreshed(&self, ticket: u64) -> bool {
        self.pool.upstream().catalog().has_confirmed(ticket)
    }

    fn doubt_catalog(&self, change: &Change) {
        if change.alters_defaults() {
            self.shared.upstreams().announce_new_defaults();
        }
        self.pool.known.clear();
        self.pool.upstream().catalog().doubt(change);
    }
}
