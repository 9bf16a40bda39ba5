//! The work that takes time. It runs beside the engine, and reports back with a message.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::holders;
use super::host::ServerInfo;
use super::message::Message;
use super::stall::{self, Program};
use crate::net::Stream;
use crate::pool::{BackendKey, Cap, ClientKey, Dial, Permit, PoolKey};
use crate::server::relay::Interrupted;
use crate::server::{Command, Pool, Shared};
use crate::session::{Channels, KeySource};
use crate::upstream::{Identity, ServerId};

/// How long a backend keeps its place while it is being ended.
const ENDING_GRACE: Duration = Duration::from_secs(1);
/// The longest that a refused unlock's answer waits for the name of the holder.
const HOLDER_WAIT: Duration = Duration::from_secs(1);

/// Whether a role that this one can become may drop, rename or copy a database. Nobody else closes others' backends.
const MAY_EMPTY: &str = "SELECT FROM pg_database d, pg_roles r \
    WHERE d.datname = $1 AND pg_has_role(session_user, r.oid, 'MEMBER') \
        AND (r.rolsuper OR r.oid = d.datdba OR r.rolcreatedb AND d.datistemplate) LIMIT 1";

/// Has a row if a backend's statement has run for so many seconds.
const STILL_RUNS: &str = "SELECT 1 FROM pg_stat_get_activity($1::int4) \
    WHERE state = 'active' AND query_start < now() - make_interval(secs => $2::float8)";

pub struct Errands {
    shared: Arc<Shared>,
    worker: usize,
}

impl Errands {
    pub fn new(shared: Arc<Shared>, worker: usize) -> Self {
        Self { shared, worker }
    }

    pub fn worker(&self) -> usize {
        self.worker
    }

    /// Dials on `server` if it is given and can be reached, once the backend that is being replaced has ended.
    pub fn dial(&self, pool: Arc<Pool>, key: PoolKey, dial: Dial, server: Option<ServerId>, replaced: Option<Stream>) {
        self.run(self.worker, async move {
            if let Some(stream) = replaced {
                await_end(stream).await;
            }
            let dialled = match server {
                Some(server) => pool.upstream().dial_on(server).await,
                None => pool.upstream().dial().await,
            };
            Message::Dialled(key, dial, dialled.map(Box::new))
        });
    }

    /// Has the shared connection listen on the channels that a client has on a backend of `server`.
    pub fn subscribe(
        &self,
        pool: &Pool,
        server: ServerId,
        (client, backend): (ClientKey, BackendKey),
        channels: Channels,
    ) {
        let subscription = self.shared.subscribe(pool, Some(server), channels);
        self.run(self.worker, async move { Message::Subscribed(client, backend, subscription.await) });
    }

    /// Keeps a closing backend's place under the caps until the server has let go, and then gives it to `heir`.
    pub fn vacate(&self, stream: Stream, permit: Permit, (worker, heir): (usize, Arc<Pool>)) {
        let closing = self.shared.tallies().closing.add();
        self.run(worker, async move {
            await_end(stream).await;
            drop(closing);
            Message::Vacated(heir, permit)
        });
    }

    /// Ends a backend that may not notice that its socket is closed.
    pub fn end_orphan(&self, pool: Arc<Pool>, backend: Arc<Identity>, permit: Permit) {
        let (shared, worker) = (Arc::clone(&self.shared), self.worker);
        self.shared.service().spawn(async move {
            let upstream = Arc::clone(pool.upstream());
            let mut ending = std::pin::pin!(upstream.terminate(&backend));
            let early = timeout(ENDING_GRACE, &mut ending).await;
            shared.post(worker, Message::Vacated(pool, permit));
            if let Err(error) = if let Ok(ended) = early { ended } else { ending.await } {
                warn!(pid = backend.pid, reason = %error, "cannot end an orphaned backend; its own timers will");
            }
        });
    }

    /// Finds out whether a read may run again, now that its backend is lost.
    pub fn inquire(&self, pool: Arc<Pool>, backend: &ServerInfo, read: Interrupted) {
        let (identity, crashes) = (Arc::clone(&backend.identity), backend.crashes);
        self.run(self.worker, async move {
            let may_run = pool.upstream().may_rerun(&identity, crashes, read.how).await;
            Message::Rerun(read, may_run)
        });
    }

    pub fn cancel(&self, pool: Arc<Pool>, backend: BackendKey, identity: Arc<Identity>) {
        self.run(self.worker, async move {
            let sent = pool.upstream().cancel(&identity).await;
            let sent = sent.inspect_err(|error| warn!(pid = identity.pid, reason = %error, "cancel failed"));
            Message::CancelEnded { backend, has_arrived: sent.is_ok() }
        });
    }

    pub fn measure_room(&self, pool: Arc<Pool>) {
        let shared = Arc::clone(&self.shared);
        self.run(self.worker, async move {
            let room = shared.room_for(&pool).await;
            let room = room.inspect_err(|error| debug!(%error, "cannot tell how much room the server has"));
            pool.capacity.quota.set_room(room.unwrap_or(0));
            Message::RoomMeasured(pool)
        });
    }

    pub fn check_stall(&self, pool: Arc<Pool>, known: Vec<Program>) {
        let shared = Arc::clone(&self.shared);
        self.run(self.worker, async move {
            let blockers = stall::find_blockers(&shared, &pool, &known).await;
            Message::StallChecked(pool, blockers)
        });
    }

    /// Looks for the holder of a lock that the client of the backend with this pid could not release.
    pub fn find_holder(&self, pool: Arc<Pool>, (client, backend): (ClientKey, BackendKey), pid: i32, lock: KeySource) {
        let shared = Arc::clone(&self.shared);
        self.run(self.worker, async move {
            let warning = timeout(HOLDER_WAIT, holders::foreign_unlock(&shared, &pool, lock, pid)).await;
            Message::Explained { client, backend, warning: warning.ok().flatten() }
        });
    }

    /// Looks on all workers for the client that has this pid, among those of `asker`'s server.
    pub fn identify(&self, asker: Arc<Pool>, (client, backend): (ClientKey, BackendKey), pid: i32) {
        let shared = Arc::clone(&self.shared);
        self.run(self.worker, async move {
            let mut found = shared.ask(|reply| Message::FindPid(pid, reply)).await.into_iter().flatten();
            let found = found.find(|(_, pool)| pool.capacity.quota.shares(&asker.capacity.quota, Cap::Server));
            Message::Identified {
                client,
                backend,
                pid,
                found: found.map(|(id, pool)| (id, pool.config().user.clone())),
            }
        });
    }

    /// Closes the free backends and the control connections of a database, for a statement of `asker`'s on that server.
    /// Postgres drops, renames or copies a database only when nobody is connected to it, and waits five seconds for that.
    /// A connection that was being opened just then is missed, so this is repeated while the backend `pid` still waits.
    pub fn empty_database(&self, asker: Arc<Pool>, server: ServerId, pid: i32, database: &[u8]) {
        let mut pools = self.shared.pools();
        pools.retain(|pool| pool.upstream().database().as_bytes() == database && pool.upstream().may_be_on(server));
        let Some(database) = pools.first().map(|pool| pool.upstream().database()) else { return };
        let shared = Arc::clone(&self.shared);
        self.shared.service().spawn(async move {
            let rows = asker.upstream().query(MAY_EMPTY, &[&database]).await;
            let rows = rows.inspect_err(|error| warn!(database, %error, "cannot tell who may empty the database"));
            let is_entitled = rows.is_ok_and(|rows| rows.first().is_some());
            // With no backend in it, it may be gone already. Its next client must hear that when it logs in.
            pools.retain(|pool| is_entitled || pool.backend_count() == 0);
            for seconds in 1..5 {
                pools.iter().for_each(|pool| pool.upstream().evict());
                shared.tell(Command::Evict { pools: pools.clone().into() });
                sleep(Duration::from_secs(1)).await;
                let rows = asker.upstream().query(STILL_RUNS, &[&pid.to_string(), &seconds.to_string()]).await;
                if !is_entitled || !rows.is_ok_and(|rows| rows.first().is_some()) {
                    break;
                }
            }
        });
    }

    fn run(&self, worker: usize, errand: impl Future<Output = Message> + Send + 'static) {
        let shared = Arc::clone(&self.shared);
        self.shared.service().spawn(async move { shared.post(worker, errand.await) });
    }
}

/// Postgres closes its end of the socket only as the process exits, and so once the process counts against no limit.
async fn await_end(mut stream: Stream) {
    let ended = async { while stream.read(&mut [0; 256]).await.is_ok_and(|len| len > 0) {} };
    let _ = timeout(ENDING_GRACE, ended).await;
}
