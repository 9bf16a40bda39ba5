//! Doing what the relay asks for.

use std::sync::Arc;

use tracing::{error, info};

use super::host::{Live, Server};
use super::message::{Disowned, Message};
use super::{Engine, clients};
use crate::net::Stream;
use crate::pool::{Dial, Permit, PoolKey};
use crate::server::relay::{Fate, Task};
use crate::server::{CancelKey, Pool};
use crate::wire::{Sink, frontend};

impl Engine {
    pub(super) fn perform(&mut self, task: Task<Live>) {
        match task {
            Task::Welcome(client, pid) => clients::welcome(&mut self.relay, client, Some(pid)),
            Task::Detached { client, needs_session_route } => {
                self.relay.client_mut(client).map(clients::update_defaults);
                clients::reroute(&mut self.relay, &mut self.pools, client, needs_session_route);
                if !self.departures.begin(&mut self.relay, client) {
                    clients::end_if_closing(&mut self.relay, client, self.shared.is_draining());
                }
            }
            Task::Parted(client, parting, held) => {
                clients::log_parting(self.pools.config(), &client, &parting, held);
                let stream = client.socket.finish();
                if self.shared.is_replaced() {
                    // A copy of the socket may be on its way to a new process that has stopped reading.
                    stream.close_every_copy();
                }
            }
            Task::Route(client, read) => self.router.route(&mut self.relay, &mut self.pools, client, read),
            Task::Removed(server, fate) => self.dispose(server, *fate),
            Task::Dial(pool, dial) => self.dial(pool, *dial, None),
            Task::Cancel(backend) => {
                let Some(server) = self.relay.server(backend) else { return };
                self.errands.cancel(self.pool(server.pool()), backend, Arc::clone(&server.info.identity));
            }
            Task::MeasureRoom(pool) => self.errands.measure_room(self.pool(pool)),
            Task::MakeRoom(pool, cap) => {
                self.shared.post_to_all(|| Message::MakeRoom(self.errands.worker(), self.pool(pool), cap));
            }
            Task::WakeWorkers(pool) => {
                let others = (0..self.shared.worker_count()).filter(|&worker| worker != self.errands.worker());
                others.for_each(|worker| self.shared.post(worker, Message::Wake(self.pool(pool))));
            }
            Task::Call(worker, client) => self.shared.post(worker, Message::Call(client)),
            Task::Subscribe(client, backend, channels) => {
                let Some(server) = self.relay.server(backend) else { return };
                self.errands.subscribe(&self.pool(server.pool()), server.origin().server, (client, backend), channels);
            }
            Task::FindHolder(backend, lock) => {
                let Some(server) = self.relay.server(backend) else { return };
                let Some((client, _)) = self.relay.client_of(backend) else { return };
                self.errands.find_holder(self.pool(server.pool()), (client, backend), server.origin().pid, lock);
            }
            Task::Identify(client, backend, pid) if pid <= CancelKey::HIGHEST_REAL_PID => {
                self.relay.identify(client, backend, None);
            }
            Task::Identify(client, backend, pid) => {
                let Some(server) = self.relay.server(backend) else { return };
                self.errands.identify(self.pool(server.pool()), (client, backend), pid);
            }
            Task::Signal(backend, signal) => {
                let mut addressees = self.relay.server(backend).into_iter().flat_map(|it| &it.info.addressees);
                let Some(&(_, client)) = addressees.find(|(pid, _)| *pid == signal.pid) else { return };
                self.shared.post_to_all(|| Message::Signal { client, terminate: signal.terminate });
            }
            Task::EmptyDatabase(backend, database) => {
                let Some(server) = self.relay.server(backend) else { return };
                self.errands.empty_database(
                    self.pool(server.pool()),
                    server.origin().server,
                    server.origin().pid,
                    &database,
                );
            }
        }
    }

    fn pool(&self, key: PoolKey) -> Arc<Pool> {
        Arc::clone(&self.relay.context(key).source.pool)
    }

    fn dial(&mut self, pool: PoolKey, dial: Dial, replaced: Option<Stream>) {
        let home = dial.client().and_then(|client| self.relay.client(client)?.home_server());
        let context = self.relay.context_mut(pool);
        context.source.report_activity(true);
        let server = home.filter(|_| context.terms.policy.keeps_server);
        self.errands.dial(self.pool(pool), pool, dial, server, replaced);
    }

    fn dispose(&mut self, mut server: Box<Server>, fate: Fate) {
        let (key, pool) = (server.pool(), self.pool(server.pool()));
        match fate {
            Fate::Transfer(member, worker) => match server.socket.stream.park() {
                Ok(()) => self.shared.post(worker, Message::Adopt(pool, Box::new((member, server)))),
                Err(_) => self.close(*server, "it could not be moved to another worker", member.into_permit()),
            },
            Fate::Close { reason, permit } => self.close(*server, &reason, permit),
            Fate::Replace(dial) => {
                let ending = self.terminate(*server, "it does not fit the client that needs its place");
                self.dial(key, dial, ending);
            }
            Fate::Drop { reason, permit, is_orphan, interrupted } => {
                self.log_removal(&server, &reason);
                if let Some(read) = interrupted {
                    self.errands.inquire(Arc::clone(&pool), &server.info, read);
                }
                if is_orphan {
                    self.errands.end_orphan(pool, Arc::clone(&server.info.identity), permit);
                }
            }
            Fate::Disown(held, permit) => {
                let (config, pid) = (pool.config(), server.origin().pid);
                let message = "audit: a free backend holds session state; disconnecting its possible owners";
                error!(database = config.database, user = config.user, pid, %held, "{message}");
                self.log_removal(&server, "the audit found session state on it");
                let suspects = server.recent_clients().collect();
                let disowned = Arc::new(Disowned { suspects, _backend: (server, permit).into() });
                self.shared.post_to_all(|| Message::Disown(Arc::clone(&disowned)));
            }
        }
    }

    /// Closes a backend that holds nothing.
    fn close(&mut self, server: Server, reason: &str, mut permit: Permit) {
        let pool = self.pool(server.pool());
        if let Some(ending) = self.terminate(server, reason) {
            pool.capacity.quota.start_closing(&mut permit);
            let heir = self.heirs.take(&pool).unwrap_or((self.errands.worker(), pool));
            self.errands.vacate(ending, permit, heir);
        }
    }

    /// Tells a backend to end. Returns its socket if a cap, or a new process, must count the backend until it has.
    fn terminate(&self, mut server: Server, reason: &str) -> Option<Stream> {
        self.log_removal(&server, reason);
        let is_capped = self.relay.scheduler().rules(server.pool()).is_capped || self.shared.is_replaced();
        frontend::put_bare(server.socket.buffer(), frontend::TERMINATE);
        let mut stream = server.socket.finish();
        (is_capped && stream.park().is_ok()).then_some(stream)
    }

    fn log_removal(&self, server: &Server, reason: &str) {
        let config = &self.relay.context(server.pool()).source.config;
        info!(
            database = config.database,
            user = config.user,
            pid = server.origin().pid,
            reason,
            "backend disconnected"
        );
    }
}
