//! How a request, a client or a backend comes to an end.

use super::Relay;
use super::client::Phase;
use super::host::{Host, Socket};
use super::rerun::{Attempt, Grounds};
use super::server::Server;
use super::table::Peer;
use super::task::{Fate, Interrupted, Parting, Task};
use crate::config::{Limit, Timeout};
use crate::pool::{BackendKey, Cancellation, ClientKey, Member, Occupation, Scheduler, Sessions, Stage, Waiting};
use crate::server::{Count, Stay, errors};
use crate::session::{Log, Pins, Want, has_terminate};
use crate::sql::Effects;
use crate::upstream::Interruption;
use crate::wire::frontend::{EXECUTE, FLUSH, QUERY, SYNC};
use crate::wire::{HEADER_LEN, PgError, Severity, Sink, SqlState, Tag, frames};

/// Why a backend is lost.
pub enum Loss {
    /// The server has said why, and is closing.
    Fatal(PgError),
    Closed(&'static str),
    /// This lease has run out.
    Silent(Limit),
    /// Its server is no longer the right one.
    Retired(PgError),
    /// pgpin can no longer use it.
    Fault(PgError),
}

/// When the read that a lost backend was running goes back to the queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Retrieval {
    None,
    AtOnce,
    /// Once the host has found out what this was.
    After(Interruption),
}

impl<H: Host> Relay<H> {
    /// Takes a client out of the queue, and answers the request that it was waiting with by an error.
    pub fn refuse(&mut self, key: ClientKey, error: PgError) {
        let Some(client) = self.table.clients.get(key).filter(|_| self.scheduler.waiting(key).is_some()) else {
            return;
        };
        if self.scheduler.home(client.pool()).is_some() {
            return self.stay(key, Stay::Unavailable);
        }
        let has_request = self.has_request(key);
        // A statement that has not been read may begin a transaction, so what follows it must not run.
        let must_end = client.phase() == Phase::LoggingIn || client.is_held_back();
        self.count_vain_wait(key);
        if must_end {
            return self.end_client(key, error);
        }
        self.scheduler.withdraw(key);
        if has_request {
            self.answer_with(key, &error);
        }
    }

    /// A client is about to leave the queue with no backend.
    fn count_vain_wait(&mut self, key: ClientKey) {
        if self.scheduler.waiting(key).is_some_and(|waiting| !waiting.awaits_lock()) {
            let client = &self.table.clients[key];
            self.table.pools[client.pool()].stats.add_wait(self.table.now.saturating_duration_since(client.since()));
        }
    }

    /// Answers the first request of an idle client by an error.
    pub(super) fn answer_with(&mut self, client: ClientKey, error: &PgError) {
        self.abandon_detour(client);
        let refused = self.table.with_client(client, |client, env| client.refuse(error, env));
        self.table.report(self.table.clients[client].pool(), Some(client));
        match refused {
            Ok(()) => self.resumed.push(client),
            Err(error) => self.end_client(client, error),
        }
    }

    /// Cancels what a client is running or waiting for.
    pub fn cancel(&mut self, client: ClientKey) {
        let server = self.server_of(client).map(|(backend, _)| backend);
        if self.has_request(client) {
            self.count_vain_wait(client);
        }
        server.inspect(|&backend| self.table.servers[backend].rerun.note_cancel());
        match self.scheduler.cancel(client, &self.table) {
            Cancellation::Nothing => {}
            Cancellation::Refuse => {
                server.inspect(|&backend| self.table.servers[backend].socket.resume_reading());
                self.answer_with(client, &errors::cancelled());
            }
            Cancellation::RefuseNext(backend) => {
                // A bare Flush or Sync is no request, and would pass the refusal on to a later one.
                if self.table.clients[client].unread().chunks(HEADER_LEN).any(|it| !matches!(Tag(it[0]), FLUSH | SYNC))
                {
                    self.table.servers[backend].core_mut().refuse(errors::cancelled());
                }
            }
        }
    }

    /// Cancels what a client is running because a timeout has run out, and gives it this error if the cancel hits.
    pub fn cancel_for(&mut self, client: ClientKey, timeout: Timeout, error: PgError) {
        let Some((backend, _)) = self.server_of(client).filter(|(_, server)| server.is_cancellable()) else { return };
        let server = &mut self.table.servers[backend];
        self.table.pools[server.pool()].stats.timeouts[timeout as usize] += 1;
        server.core_mut().explain_cancel(error);
        self.cancel(client);
    }

    /// The answer to [`Task::Cancel`].
    pub fn cancel_ended(&mut self, backend: BackendKey, has_arrived: bool) {
        if let Some(server) = self.table.servers.get_mut(backend) {
            server.cancel_ended(self.table.now);
            self.scheduler.cancel_ended(backend, has_arrived);
        }
    }

    /// A client has lost its backend, and held nothing on it.
    #[inline]
    pub(super) fn after_detach(&mut self, key: ClientKey, needs_session_route: bool) {
        self.bring_home(key);
        let client = &mut self.table.clients[key];
        if needs_session_route || client.is_watched() || self.scheduler.rules(client.pool()).closing {
            self.tasks.push_back(Task::Detached { client: key, needs_session_route });
        }
        if client.unread().is_empty() {
            client.expect()
        } else {
            self.resumed.push(key)
        }
        self.deliver(key);
    }

    /// A client's socket has closed. The client stays until its statements have been sent, if a goodbye follows them.
    pub fn lose_client(&mut self, key: ClientKey, reason: &'static str) {
        let client = &self.table.clients[key];
        let on_server = self.server_of(key).map_or(0, |(_, server)| server.core().carry_over());
        let is_moot = self.scheduler.waiting(key).is_some_and(|waiting| is_moot(waiting, client.unread()));
        let says_goodbye = has_terminate(client.unread(), client.session().carry_over() + on_server);
        if is_moot || client.phase() == Phase::LoggingIn || !says_goodbye {
            return self.remove_client(key, Parting::Vanished(reason));
        }
        self.table.clients[key].end_input();
        self.resume_client(key);
    }

    /// Disconnects a client, and cleans its backend.
    pub fn end_client(&mut self, key: ClientKey, error: PgError) {
        let is_mid_message = self.is_mid_message_to(key);
        let Some(client) = self.table.clients.get_mut(key) else { return };
        if !is_mid_message {
            error.put(client.socket.buffer(), Severity::Fatal);
        }
        self.remove_client(key, Parting::Ended(Box::new(error)));
    }

    /// Disconnects a client that must run no more statements, and says whether it did.
    #[inline]
    pub fn end_if_objectionable(&mut self, key: ClientKey) -> bool {
        let Some(client) = self.table.clients.get_mut(key) else { return false };
        let objection = client.objection(&self.table.pools[client.pool()].source);
        objection.map(|error| self.end_client(key, error)).is_some()
    }

    pub fn time_out(&mut self, client: ClientKey, timeout: Timeout, error: PgError) {
        self.table.pools[self.table.clients[client].pool()].stats.timeouts[timeout as usize] += 1;
        self.end_client(client, error);
    }

    fn is_mid_message_to(&self, client: ClientKey) -> bool {
        self.server_of(client).is_some_and(|(backend, server)| {
            self.scheduler.occupation(backend).client() == Some(client) && server.core().is_mid_message()
        })
    }

    pub(super) fn remove_client(&mut self, key: ClientKey, parting: Parting) {
        let mut held = Pins::empty();
        if let Some((backend, server)) = self.server_of(key) {
            held = server.core().pins();
            self.table.servers[backend].socket.resume_reading();
        }
        if self.has_request(key) && !matches!(parting, Parting::Ended(_)) {
            self.count_vain_wait(key);
        }
        self.listeners.unsubscribe(key);
        self.scheduler.remove_client(key, matches!(parting, Parting::Goodbye));
        self.tasks.extend(self.table.clients.remove(key).map(|client| Task::Parted(Box::new(client), parting, held)));
    }

    /// Tells a backend's client, if it held anything there, and ends the backend on the server too.
    pub fn lose_server(&mut self, backend: BackendKey, loss: Loss) {
        if let Loss::Fatal(error) = &loss {
            H::note_fatal(&self.table.pools[self.table.servers[backend].pool()].source, error);
        }
        let retrieval = self.retrieval(backend, &loss);
        // The server's own error is for the statement that it was running.
        self.scheduler.evacuate(backend, matches!(loss, Loss::Fatal(_) | Loss::Closed(_) | Loss::Silent(_)));
        let (server, occupation) = (&self.table.servers[backend], self.scheduler.occupation(backend));
        let (core, stats) = (server.core(), &mut self.table.pools[server.pool()].stats);
        let may_hold =
            !core.possible_pins().is_empty() || core.is_enclosed() || core.is_running() || !core.is_between_batches();
        let is_orphan = match loss {
            Loss::Fatal(_) => false,
            Loss::Closed(_) => may_hold,
            Loss::Silent(_) | Loss::Retired(_) | Loss::Fault(_) => true,
        };
        if matches!(loss, Loss::Silent(_)) {
            stats.add(Count::LostLeases, 1);
            stats.timeouts[Timeout::Lease as usize] += 1;
        }
        stats.add(Count::FailedCleanups, u64::from(occupation == Occupation::Cleaning));
        let error = explain(loss, server);
        let reason = error.to_string();
        let Some(client) = occupation.client() else { return self.drop_server(backend, reason, is_orphan, None) };
        let (is_mid_message, is_cancelled) = (core.is_mid_message(), server.rerun.is_cancelled());
        match retrieval {
            Retrieval::None => {
                self.table.servers[backend].forgo_rerun(&mut self.table.clients[client].socket);
                if is_mid_message {
                    self.table.clients[client].socket.mute();
                }
                if may_hold {
                    self.end_client(client, error);
                    return self.drop_server(backend, reason, is_orphan, None);
                }
                self.drop_server(backend, reason, is_orphan, None);
            }
            Retrieval::AtOnce => {
                self.take_back(client, backend);
                self.drop_server(backend, reason, is_orphan, None);
            }
            Retrieval::After(how) => {
                self.take_back(client, backend);
                self.drop_server(backend, reason, is_orphan, Some(Interrupted { client, how, error }));
                self.table.clients[client].detach(self.table.now);
                self.bring_home(client);
                let want = self.table.want(client, None);
                self.enqueue(client, Some(Want { ride: None, ..want }));
                return self.scheduler.defer(client);
            }
        }
        self.table.clients[client].detach(self.table.now);
        self.after_detach(client, false);
        if is_cancelled && retrieval == Retrieval::AtOnce {
            self.answer_with(client, &errors::cancelled());
        }
    }

    /// Whether the request that a lost backend was running can be saved.
    fn retrieval(&self, backend: BackendKey, loss: &Loss) -> Retrieval {
        let server = &self.table.servers[backend];
        let (core, rerun) = (server.core(), &server.rerun);
        let is_terminated = matches!(loss, Loss::Fatal(error) if error.code() == SqlState::ADMIN_SHUTDOWN);
        match rerun.grounds() {
            Some(Grounds::ReadOnReplica) if is_terminated && !rerun.is_cancelled() => {}
            Some(Grounds::ReadOnReplica) => return Retrieval::AtOnce,
            // A newer catalog may have judged it otherwise when it was sent.
            Some(Grounds::Read)
                if core.effects_in_flight().contains(Effects::IMPURE) || !core.possible_pins().is_empty() =>
            {
                return Retrieval::None;
            }
            Some(Grounds::Read) if core.is_running() && !rerun.is_cancelled() && !rerun.has_heard_of_crash() => {}
            _ if self.scheduler.unanswered_rider(backend).is_some() => {}
            _ => return Retrieval::None,
        }
        match loss {
            _ if is_terminated => Retrieval::After(Interruption::Terminated),
            Loss::Closed(_) | Loss::Silent(_) => Retrieval::After(Interruption::Cut),
            Loss::Retired(_) => Retrieval::AtOnce,
            Loss::Fatal(_) | Loss::Fault(_) => Retrieval::None,
        }
    }

    /// Gives a client back the request that its backend has failed, and drops what was held of the answer.
    pub(super) fn take_back(&mut self, key: ClientKey, backend: BackendKey) {
        let (client, server) = (&mut self.table.clients[key], &mut self.table.servers[backend]);
        let (grounds, pool) = (server.rerun.grounds(), server.pool());
        let attempt = if grounds == Some(Grounds::ReadOnReplica) { Attempt::OnPrimary } else { Attempt::Last };
        server.core_mut().retract_call(&mut self.table.log.statements);
        // A rider's request has not left its input.
        client.rewind(if grounds.is_some() { server.rerun.take_request() } else { &[] }, attempt);
        match grounds {
            Some(Grounds::ReadOnReplica) => self.count_stay(pool, Stay::Failed),
            Some(Grounds::Write) => {
                H::note_demotion(&self.table.pools[pool].source);
                self.table.pools[pool].stats.add(Count::Reruns, 1);
            }
            Some(Grounds::Read) | None => {}
        }
    }

    /// The host's word on a read that was [interrupted](Interrupted).
    pub fn rerun(&mut self, Interrupted { client, error, .. }: Interrupted, may_run: bool) {
        let is_deferred = self.scheduler.waiting(client).is_some_and(|waiting| waiting.stage == Stage::Deferred);
        match self.table.clients.get(client).filter(|it| is_deferred && it.attempt() >= Attempt::OnPrimary) {
            Some(waiting) if may_run => {
                self.table.pools[waiting.pool()].stats.add(Count::Reruns, 1);
                self.scheduler.resume(client);
            }
            Some(_) => self.end_client(client, error),
            None => {}
        }
    }

    /// A backend that no client had was found to hold something.
    pub(super) fn disown(&mut self, backend: BackendKey, held: Pins) {
        self.table.pools[self.table.servers[backend].pool()].stats.add(Count::AuditFindings, 1);
        self.remove_server(backend, |_, member| Fate::Disown(held, member.into_permit()));
    }

    pub(super) fn drop_server(
        &mut self,
        backend: BackendKey,
        reason: String,
        is_orphan: bool,
        interrupted: Option<Interrupted>,
    ) {
        self.table.with_server(backend, |_, core, _, env| core.count_loss(env));
        self.table.report(self.table.servers[backend].pool(), None);
        let is_orphan = is_orphan && self.table.servers[backend].terms.policy.keeps_backend;
        self.remove_server(backend, |_, member| Fate::Drop {
            reason,
            permit: member.into_permit(),
            is_orphan,
            interrupted,
        });
    }

    pub(super) fn remove_server(&mut self, backend: BackendKey, fate: impl FnOnce(&mut Scheduler, Member) -> Fate) {
        let member = self.scheduler.remove_backend(backend);
        let mut server = self.table.servers.remove(backend).expect("each backend has a connection");
        server.end_usage(&mut self.table.pools[server.pool()].stats, self.table.now);
        self.tasks.push_back(Task::Removed(server, Box::new(fate(&mut self.scheduler, member))));
    }

    /// After a panic, ends the connection that was being dealt with and its partner, and no other.
    pub fn recover(&mut self, suspect: Option<Peer>) {
        self.table.log = Log { statements: std::mem::take(&mut self.table.log.statements), ..Log::default() };
        let (client, backend) = match self.table.busy_with.take().or(suspect) {
            Some(Peer::Client(client)) => (Some(client), self.server_of(client).map(|(backend, _)| backend)),
            Some(Peer::Server(backend)) => (None, self.server(backend).map(|_| backend)),
            None => (None, None),
        };
        if let Some(backend) = backend {
            self.lose_server(backend, Loss::Fault(errors::internal()));
        }
        if let Some(client) = client {
            self.end_client(client, errors::internal());
        }
    }
}

/// Whether nothing would come of running the last requests of a client that is held back, now that it has gone.
fn is_moot(waiting: &Waiting, unread: &[u8]) -> bool {
    let want = waiting.request.want.unwrap_or_default();
    let mut requests = frames(unread).filter(|(tag, _)| matches!(*tag, QUERY | EXECUTE));
    matches!(waiting.stage, Stage::Line | Stage::Allowance) && want.plain && requests.nth(1).is_none()
}

/// What the client of a lost backend is told.
fn explain<H: Host>(loss: Loss, server: &Server<H>) -> PgError {
    let core = server.core();
    let error = match loss {
        Loss::Fault(error) => return error,
        // As on a direct connection, unless a commit may have slipped through before it, or the error is that of a
        // pooler which has lost its own connection.
        Loss::Fatal(error)
            if !core.effects_in_flight().contains(Effects::COMMITS)
                && !core.has_untold_commit()
                && !error.code().0.starts_with(b"08") =>
        {
            return error;
        }
        Loss::Fatal(error) | Loss::Retired(error) => error,
        Loss::Closed(reason) => errors::server_closed(reason),
        Loss::Silent(lease) => errors::server_silent(&lease),
    };
    if core.may_have_committed() || core.has_untold_commit() { errors::outcome_unknown(&error) } else { error }
}
