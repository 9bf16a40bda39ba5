//! Bytes from a client to its backend, and back.

use std::time::Duration;

use super::client::{Phase, counted};
use super::endings::Loss;
use super::host::{Host, Socket, Source};
use super::rerun::{Attempt, BUFFERED_BELOW};
use super::table::Peer;
use super::task::{Parting, Task};
use super::{Relay, fail_on_request};
use crate::pool::{Awaited, BackendKey, ClientKey, ClientState, Mode, Occupation, Sessions};
use crate::server::{Count, errors};
use crate::session::{Event, Fit, Heard, Offer, Served, StateCheck, Stop, Want};
use crate::wire::{PgError, Sink};

/// A pool that has freed a backend this recently is expected to free another soon.
const MOVING: Duration = Duration::from_millis(50);

impl<H: Host> Relay<H> {
    /// Whether there is room for more of what a client sends. If not, its socket is told when to read again.
    #[inline]
    pub fn has_room_for(&mut self, key: ClientKey) -> bool {
        let (Some((_, state)), Some(client)) = (self.scheduler.client(key), self.table.clients.get_mut(key)) else {
            return false;
        };
        let has_room = client.has_room(&self.uploads, matches!(state, ClientState::Attached(_)), self.table.now);
        if !has_room && state == ClientState::Idle && client.is_held_back() {
            self.enqueue(key, None);
        }
        has_room
    }

    #[inline]
    pub fn client_sent(&mut self, key: ClientKey, fresh: &[u8]) {
        let client = &mut self.table.clients[key];
        client.note_input(self.table.now);
        self.table.pools[client.pool()].stats.add(Count::BytesFromClients, fresh.len() as u64);
        self.take_input(key, fresh);
        fail_on_request(fresh, b"pgpin_fail_here");
    }

    /// A client that was behind with its reading has caught up, or its login has ended.
    pub fn resume_client(&mut self, client: ClientKey) {
        match self.scheduler.client(client).and_then(|(_, state)| state.backend()) {
            Some(backend) => self.table.servers[backend].socket.resume_reading(),
            None => self.resumed.push(client),
        }
        self.deliver(client);
    }

    /// Puts a client in the queue. With no `want`, it has no request yet.
    #[inline]
    pub fn enqueue(&mut self, client: ClientKey, want: Option<Want>) {
        if self.scheduler.waiting(client).is_none() {
            self.table.clients[client].restart_clock(self.table.now);
        }
        let request = self.table.request(client, want);
        self.scheduler.request(client, request);
    }

    /// Deals with as much as it can of what a client has sent, `fresh` being the latest.
    #[inline]
    pub(super) fn take_input(&mut self, key: ClientKey, fresh: &[u8]) {
        let Some((_, state)) = self.scheduler.client(key) else { return };
        self.table.busy_with = Some(Peer::Client(key));
        let client = &mut self.table.clients[key];
        client.stop_expecting();
        let can_hear = matches!(client.phase(), Phase::Idle | Phase::Running) && !client.socket.is_blocked();
        if let ClientState::Attached(backend) = state
            && self.table.servers[backend].terms.policy.has_replicas
        {
            self.leave_for_replica(key, backend, fresh);
        }
        match state {
            ClientState::Attached(backend) if self.scheduler.input_arrived(backend, &self.table) => {
                self.submit(key, backend, fresh);
            }
            ClientState::Idle if can_hear => self.serve(key, fresh),
            ClientState::Waiting(_) if can_hear && !self.has_request(key) => self.serve(key, fresh),
            _ => self.table.clients[key].keep(fresh),
        }
    }

    /// Queues a client's request, and has the host look for a replica if it is worth one.
    #[inline]
    fn ask_for_backend(&mut self, key: ClientKey, mut want: Want) {
        let client = &self.table.clients[key];
        match client.attempt() {
            Attempt::First | Attempt::Rerouted if self.table.pools[client.pool()].terms.policy.has_replicas => {
                self.seek_replica(key, &want)
            }
            // A convoy might run it yet again.
            Attempt::Last => want.ride = None,
            _ => {}
        }
        self.enqueue(key, Some(want));
    }

    /// Whether a client waits with a request that has been read.
    pub(super) fn has_request(&self, client: ClientKey) -> bool {
        self.scheduler.waiting(client).is_some_and(|waiting| waiting.request.want.is_some())
    }

    /// For a client with no backend.
    #[inline]
    fn serve(&mut self, key: ClientKey, fresh: &[u8]) {
        let (scheduler, now, client) = (&self.scheduler, self.table.now, &self.table.clients[key]);
        let pool = client.pool();
        let context = &mut self.table.pools[pool];
        context.observe_catalog(now);
        let (has_free, is_open) = (scheduler.has_free(pool), !scheduler.rules(pool).paused);
        let is_moving = has_free || now < scheduler.last_release(pool) + MOVING;
        let offer = Offer {
            early_begin: is_moving && is_open && context.terms.policy.answers_begin && client.mode() != Mode::Session,
            starved: scheduler.is_starved(pool),
            is_up: is_open && context.source.capacity().quota.backends() > scheduler.dialling(pool),
        };
        let (consumed, served) = self.table.with_client(key, |client, env| client.serve(fresh, offer, env));
        self.table.pools[pool].tally(&mut self.table.log);
        let client = &mut self.table.clients[key];
        if consumed > 0 && self.scheduler.waiting(key).is_none() {
            client.restart_clock(now);
        }
        match served {
            Err(error) => self.end_client(key, error),
            Ok(Served::Terminate) => self.remove_client(key, Parting::Goodbye),
            Ok(Served::Wants(want)) => self.ask_for_backend(key, want),
            Ok(Served::All) if client.has_ended() => self.remove_client(key, Parting::Goodbye),
            Ok(Served::All) => {
                client.expect();
                if client.session().has_begun() && consumed > 0 {
                    self.enqueue(key, None);
                }
                self.deliver(key);
            }
        }
    }

    #[inline]
    pub(super) fn submit(&mut self, key: ClientKey, backend: BackendKey, fresh: &[u8]) {
        let now = self.table.now;
        let is_replica = self.table.servers[backend].terms.policy.is_replica;
        if !is_replica {
            self.table.observe_catalog(self.table.clients[key].pool());
        }
        if self.table.servers[backend].core().is_in_transaction()
            && self.table.with_server(backend, |clients, core, _, env| clients[key].end_early(fresh, core, env))
        {
            self.table.clients[key].socket.flush();
            self.note_answer(key, backend);
            return self.scheduler.changed(backend);
        }
        self.table.servers[backend].prepare_to_submit();
        let (consumed, stop) = if is_replica {
            // Only the one request may go there, as the catalog of that moment judged it.
            let len = self.table.servers[backend].rerun.unsent();
            self.table.clients[key].keep(fresh);
            self.table.with_server(backend, |clients, core, out, env| clients[key].submit_first(len, (core, out), env))
        } else {
            self.table.with_server(backend, |clients, core, out, env| clients[key].submit(fresh, (core, out), env))
        };
        let (client, server) = (&mut self.table.clients[key], &mut self.table.servers[backend]);
        if !server.rerun.note_sent(consumed) {
            server.forgo_rerun(&mut client.socket);
        } else if is_replica && server.rerun.unsent() == 0 {
            self.scheduler.move_on(backend);
        }
        if consumed > 0 {
            if client.mode() == Mode::Session {
                server.core_mut().dedicate();
            }
            server.note_submit(now);
            self.scheduler.submitted(backend);
            if client.phase() == Phase::Idle {
                client.turn(if server.core().is_running() { Phase::Running } else { Phase::Idle }, now);
            }
        }
        if stop == Ok(Stop::NeedsInput) {
            client.expect();
        }
        self.take_events(backend);
        self.table.servers[backend].flush(now);
        match stop {
            Err(error) => self.end_client(key, error),
            Ok(Stop::Terminate) => self.remove_client(key, Parting::Goodbye),
            Ok(Stop::Gate { needs_session, movable }) => self.stop_at_gate(key, backend, needs_session, movable),
            Ok(Stop::Signal(pid)) => {
                self.scheduler.await_lookup(backend);
                self.tasks.push_back(Task::Identify(key, backend, pid));
            }
            Ok(Stop::Endings) => self.scheduler.hold_for(backend, Awaited::Endings),
            Ok(Stop::Listen) => {
                if !self.listeners.put_on_backend((key, backend), &mut self.table) {
                    self.end_client(key, errors::internal());
                }
            }
            Ok(Stop::NeedsInput | Stop::Stalled) => {}
        }
    }

    /// The client's next statement must not run on this backend just now.
    fn stop_at_gate(&mut self, client: ClientKey, backend: BackendKey, needs_session: bool, movable: bool) {
        let server = &mut self.table.servers[backend];
        let source = &self.table.pools[server.pool()].source;
        if needs_session && movable && source.has_session_route() {
            server.route_to_session_url();
            self.scheduler.move_on(backend);
        } else if needs_session {
            server.core_mut().refuse(errors::needs_session_url(source.has_session_route()));
            self.scheduler.changed(backend);
        } else if !server.terms.policy.keeps_backend {
            // Nothing could be put right afterwards, so the statement is judged again by a newer catalog.
            server.set_catalog_ticket(source.refresh_catalog());
            self.scheduler.hold_for(backend, Awaited::Catalog);
        } else {
            let want = self.table.want(client, None);
            if self.table.backend(backend).is_cleared() || self.table.fit(backend, client, Some(&want)) == Fit::Unfit {
                self.scheduler.move_on(backend);
            } else if self.scheduler.admit(client, self.table.request(client, Some(want)).claim) {
                self.table.servers[backend].core_mut().clear();
            }
        }
    }

    /// A server that was behind with its reading has caught up.
    pub fn resume_server(&mut self, backend: BackendKey) {
        self.scheduler.changed(backend);
    }

    #[inline]
    pub fn server_sent(&mut self, backend: BackendKey, fresh: &[u8]) {
        self.table.busy_with = Some(Peer::Server(backend));
        fail_on_request(fresh, b"pgpin_fail_here");
        self.scheduler.heard(backend);
        let mut unread = std::mem::take(self.table.servers[backend].unread());
        let (_, loss) = unread.offer(fresh, |input| {
            let mut at = 0;
            loop {
                let (consumed, heard) = self.receive(backend, &input[at..]);
                at += consumed;
                match heard {
                    Ok(Heard::Ready) if at < input.len() => {}
                    Ok(Heard::Ready | Heard::All) => return (at, None),
                    Ok(Heard::Fatal(error)) => return (at, Some(Loss::Fatal(error))),
                    Err(error) => return (at, Some(Loss::Fault(error))),
                }
            }
        });
        let server = &mut self.table.servers[backend];
        *server.unread() = unread;
        server.flush(self.table.now);
        if let Some(client) = self.scheduler.occupation(backend).client() {
            let client = &mut self.table.clients[client];
            client.socket.flush();
            if client.phase() == Phase::Running && !server.core().is_running() {
                client.turn(Phase::Idle, self.table.now);
            }
        }
        let finding = server.take_finding();
        if let Some(client) = self.scheduler.occupation(backend).client().filter(|_| loss.is_none()) {
            self.deliver(client);
        }
        match (loss, finding) {
            (_, Some(held)) => self.disown(backend, held),
            (Some(loss), None) => self.lose_server(backend, loss),
            (None, None) => self.scheduler.changed(backend),
        }
    }

    /// Passes on what the server has sent, up to the end of one answer.
    #[inline]
    fn receive(&mut self, backend: BackendKey, input: &[u8]) -> (usize, Result<Heard, PgError>) {
        let occupation = self.scheduler.occupation(backend);
        let server = &mut self.table.servers[backend];
        let unsent = server.socket.unsent_len();
        let answer_start = occupation.client().map_or(0, |client| {
            let client = &mut self.table.clients[client];
            if server.terms.policy.notes_answers {
                H::note_answer(
                    &mut client.info,
                    &self.table.pools[server.pool()].source,
                    server.core().may_have_committed(),
                );
            }
            server.rerun.resume(client.socket.buffer())
        });
        let (consumed, heard) = self.table.with_server(backend, |clients, core, out, env| {
            let recipient = occupation.client().map(|client| clients[client].recipient());
            counted(core.receive(recipient, input, out.buffer(), env))
        });
        let server = &mut self.table.servers[backend];
        let has_written = server.socket.unsent_len() > unsent;
        server.note_reply(consumed, has_written, has_written && self.scheduler.member(backend).is_cancel_sent());
        if occupation.client().is_some() {
            self.table.pools[server.pool()].stats.add(Count::BytesToClients, consumed as u64);
        }
        // Before the client hears of its commit, so that its next statement finds the catalog in doubt.
        self.take_events(backend);
        match occupation {
            Occupation::Convoy(_) if matches!(heard, Ok(Heard::Fatal(_))) && consumed < BUFFERED_BELOW => {
                let rider = self.scheduler.unanswered_rider(backend);
                rider.inspect(|&rider| self.table.clients[rider].socket.buffer().truncate(answer_start));
            }
            Occupation::Convoy(rider) => {
                // The answers to a ping and to an ending that went in front are not the rider's.
                let has_grown = |rider| self.table.clients[rider].socket.buffer().len() > answer_start;
                if heard == Ok(Heard::Ready) || consumed >= BUFFERED_BELOW || rider.is_some_and(has_grown) {
                    self.advance_convoy(backend, rider, heard == Ok(Heard::Ready));
                }
            }
            Occupation::Serving(client) => {
                let (server, recipient) = (&mut self.table.servers[backend], self.table.clients[client].recipient());
                let runs_again = server.review_answer(recipient, answer_start, (consumed, &heard));
                if heard == Ok(Heard::Ready) {
                    let is_replicas = server.terms.policy.is_replica && !runs_again;
                    self.table.pools[server.pool()].stats.replica_reads += u64::from(is_replicas);
                    self.note_answer(client, backend);
                }
                if runs_again {
                    self.take_back(client, backend);
                    self.scheduler.move_on(backend);
                }
            }
            _ => {}
        }
        (consumed, heard)
    }

    /// The first rider's answer has gone on, and may have ended.
    #[inline]
    fn advance_convoy(&mut self, backend: BackendKey, rider: Option<ClientKey>, has_ended: bool) {
        if let Some((len, rider)) = self.scheduler.rider_answering(backend).zip(rider) {
            self.table.clients[rider].consume(len);
        }
        if !has_ended {
            return;
        }
        self.scheduler.answered(backend, self.table.servers[backend].take_answer_len());
        let Some(key) = rider else { return };
        let client = &mut self.table.clients[key];
        client.socket.flush();
        let (took, stats) = (client.alight(self.table.now), &mut self.table.pools[client.pool()].stats);
        stats.add_query(took);
        stats.add(Count::Transactions, 1);
        stats.add_time(Count::TransactionMicros, took);
        self.after_detach(key, false);
    }

    /// A client has had a ReadyForQuery from its backend.
    #[inline]
    fn note_answer(&mut self, client: ClientKey, backend: BackendKey) {
        let (client, server, now) = (&mut self.table.clients[client], &mut self.table.servers[backend], self.table.now);
        let stats = &mut self.table.pools[server.pool()].stats;
        let phase = if server.core().is_running() { Phase::Running } else { Phase::Idle };
        stats.add_query(client.turn(phase, now));
        if let Some(took) = server.note_answer(now) {
            stats.add(Count::Transactions, 1);
            stats.add_time(Count::TransactionMicros, took);
        }
        let read = self.scheduler.answered(backend, server.take_answer_len());
        let (pool, policy) = (server.pool(), &server.terms.policy);
        if let Some((shape, took)) = read.filter(|_| policy.has_replicas || policy.is_replica) {
            self.table.pools[self.scheduler.home(pool).unwrap_or(pool)].routing.weigh(shape, took);
        }
    }

    /// The answer to [`Task::FindHolder`], for a client that may have been kept waiting for it.
    pub fn explain(&mut self, key: ClientKey, backend: BackendKey, warning: Option<PgError>) {
        if self.scheduler.client(key).is_none_or(|(_, state)| state != ClientState::Attached(backend)) {
            return;
        }
        let client = &mut self.table.clients[key];
        let recipient = client.recipient();
        let has_ended =
            self.table.servers[backend].core_mut().explain(recipient.session, warning, recipient.sink.buffer());
        client.socket.flush();
        if has_ended {
            self.note_answer(key, backend);
            self.scheduler.changed(backend);
        }
    }

    /// The answer to [`Task::Identify`]: the role on the server of the client that has the pid, if one has.
    pub fn identify(&mut self, client: ClientKey, backend: BackendKey, role: Option<&str>) {
        if self.scheduler.lookup_ended(client, backend) {
            self.table.servers[backend].core_mut().identify(role);
        }
    }

    /// Acts on what the core has reported of a backend.
    #[inline]
    fn take_events(&mut self, backend: BackendKey) {
        if !self.table.log.reports.is_empty() {
            self.table.report(self.table.servers[backend].pool(), self.scheduler.occupation(backend).client());
        }
        while let Some(event) = self.table.log.events.pop() {
            let pool = self.table.servers[backend].pool();
            let context = &mut self.table.pools[pool];
            match event {
                Event::TimedOut(timeout) => context.stats.timeouts[timeout as usize] += 1,
                Event::Signal(signal) => self.tasks.push_back(Task::Signal(backend, signal)),
                Event::LockScan(holders) => {
                    for &subject in self.scheduler.scan_subjects(pool) {
                        let server = &mut self.table.servers[subject];
                        let holds = holders.as_ref().map(|holders| holders.contains(&server.origin().pid));
                        holds.inspect(|&holds| StateCheck::on(server.core_mut()).settle_locks(holds));
                    }
                    self.scheduler.scan_ended(pool, holders.is_none());
                }
                Event::Listens(channels) => {
                    let Some(client) = self.scheduler.occupation(backend).client() else { continue };
                    // Only a client that holds nothing else gives up its own place for the listening connection's.
                    let keeps_channels = !self.table.servers[backend].core().pins().is_empty()
                        && context.source.capacity().would_listen_in_last_place();
                    if self.listeners.is_subscribed(client, &channels) {
                        self.listeners.hand_over((client, backend), Some(channels), &mut self.table);
                    } else if keeps_channels {
                        self.listeners.hand_over((client, backend), None, &mut self.table);
                    } else {
                        self.tasks.push_back(Task::Subscribe(client, backend, channels));
                    }
                }
                Event::StoppedListening => self
                    .scheduler
                    .occupation(backend)
                    .client()
                    .into_iter()
                    .for_each(|it| self.listeners.unsubscribe(it)),
                Event::Found(held) => self.table.servers[backend].note_finding(held),
                Event::UnlockRefused(lock) => self.tasks.push_back(Task::FindHolder(backend, lock)),
                Event::NeedsDatabaseEmpty(name) => self.tasks.push_back(Task::EmptyDatabase(backend, name)),
                Event::CatalogChanged(change) => context.source.doubt_catalog(&change),
            }
        }
    }
}
