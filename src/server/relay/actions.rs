//! Carrying out what the scheduler has decided.

use super::client::Phase;
use super::host::{Host, Socket, Source};
use super::rerun::{Attempt, Grounds};
use super::table::Peer;
use super::task::{Fate, Task};
use super::{Relay, fail_on_request};
use crate::pool::{Action, BackendKey, Claim, ClientKey, CloseReason, Mode, PINNING, Request, Sessions};
use crate::server::{Count, Stay};
use crate::session::{Cleanup, Read, StateCheck, ride_len};
use crate::sql::Effects;
use crate::wire::Sink;

impl<H: Host> Relay<H> {
    #[inline]
    pub(super) fn carry_out(&mut self, action: Action) {
        self.table.busy_with = action.backend().map(Peer::Server);
        let now = self.table.now;
        match action {
            Action::Attach { client, backend, request, has_awaited_lock } => {
                self.attach(client, backend, request, has_awaited_lock)
            }
            Action::Board(backend) => self.board(backend),
            Action::Ping(backend) => self.table.servers[backend].heartbeat(now),
            Action::Submit(client, backend) => {
                self.table.clients[client].stop_expecting();
                self.submit(client, backend, &[]);
            }
            Action::Pass(backend) => self.table.servers[backend].core_mut().clear(),
            Action::Begin(client, backend) => {
                let begun = self.table.with_server(backend, |clients, core, out, env| {
                    core.begin(clients[client].session_mut(), out.buffer(), env)
                });
                self.table.servers[backend].note_begin();
                self.table.servers[backend].flush(now);
                if let Err(error) = begun {
                    self.end_client(client, error);
                }
            }
            Action::End(backend) => {
                self.table.with_server(backend, |_, core, out, _| core.send_ending(out));
                self.table.servers[backend].flush(now);
            }
            Action::Check(client, backend) => {
                self.table.with_server(backend, |clients, core, out, env| {
                    StateCheck::on(core).ask(clients[client].session(), out.buffer(), env)
                });
                self.table.servers[backend].flush(now);
            }
            Action::ScanLocks(backend) => {
                let subjects = self.scheduler.scan_subjects(self.table.servers[backend].pool());
                let pids: Vec<_> = subjects.iter().map(|&subject| self.table.servers[subject].origin().pid).collect();
                self.table.with_server(backend, |_, core, out, env| {
                    StateCheck::on(core).scan_locks(&pids, out.buffer(), env)
                });
                self.table.servers[backend].flush(now);
            }
            Action::RefreshCatalog(backend) => {
                let server = &mut self.table.servers[backend];
                server.set_catalog_ticket(self.table.pools[server.pool()].source.refresh_catalog());
            }
            Action::Resolve(client, backend) => {
                self.table.observe_catalog(self.table.servers[backend].pool());
                self.table.with_server(backend, |clients, core, _, env| {
                    StateCheck::on(core).resolve(clients[client].session_mut(), env)
                });
            }
            Action::Release { client, backend, lingered_in_vain } => self.release(client, backend, lingered_in_vain),
            Action::EndConvoy(backend) => {
                let server = &mut self.table.servers[backend];
                server.core_mut().vacate();
                server.socket.resume_reading();
            }
            Action::Clean { backend, is_first } => self.clean(backend, is_first),
            Action::Recheck(backend) => {
                self.table
                    .with_server(backend, |_, core, out, env| StateCheck::on(core).ask_free(out.buffer(), env.rules));
                self.table.servers[backend].flush(now);
            }
            Action::Close(backend, reason) => {
                if let CloseReason::Timeout(timeout) = reason {
                    self.table.pools[self.table.servers[backend].pool()].stats.timeouts[timeout as usize] += 1;
                }
                self.remove_server(backend, |_, member| Fate::Close {
                    reason: reason.to_string(),
                    permit: member.into_permit(),
                });
            }
            Action::Replace(backend, client) => {
                let pool = self.table.servers[backend].pool();
                self.table.pools[pool].stats.add(Count::Replacements, 1);
                self.remove_server(backend, |scheduler, member| Fate::Replace(scheduler.redial(pool, member, client)));
            }
            Action::Abandon(backend, reason) => {
                self.table.pools[self.table.servers[backend].pool()].stats.add(Count::FailedCleanups, 1);
                self.drop_server(backend, reason.into(), true, None);
            }
            Action::Transfer(backend, worker) => {
                self.remove_server(backend, |_, member| Fate::Transfer(member, worker))
            }
            Action::Cancel(backend) => self.tasks.push_back(Task::Cancel(backend)),
            Action::Dial(pool, dial) => self.tasks.push_back(Task::Dial(pool, Box::new(dial))),
            Action::MeasureRoom(pool) => self.tasks.push_back(Task::MeasureRoom(pool)),
            Action::MakeRoom(pool, cap) => self.tasks.push_back(Task::MakeRoom(pool, cap)),
            Action::WakeWorkers(pool) => self.tasks.push_back(Task::WakeWorkers(pool)),
            Action::Call(worker, client) => self.tasks.push_back(Task::Call(worker, client)),
        }
    }

    #[inline]
    fn attach(&mut self, key: ClientKey, backend: BackendKey, request: Request, has_awaited_lock: bool) {
        if self.end_if_objectionable(key) {
            return;
        }
        if !self.table.servers[backend].terms.policy.is_replica {
            self.keep_request(key, backend, &request);
        } else if !self.admit_to_replica(key, backend, &request) {
            return self.scheduler.move_on(backend);
        }
        let asked_at = self.table.clients[key].since();
        if has_awaited_lock && matches!(request.claim, Claim::Waits(_)) {
            // That time was spent on the lock, and says nothing about the queue.
            let waited = self.table.clients[key].restart_clock(self.table.now);
            self.table.servers[backend].core_mut().note_wait(waited);
        }
        self.note_assignment(key, backend);
        let (client, server) = (&mut self.table.clients[key], &mut self.table.servers[backend]);
        let want = request.want.unwrap_or_default();
        let lock_wait = match request.claim {
            Claim::Waits(lock) if has_awaited_lock && lock.is_all => Some((asked_at, lock.limits)),
            _ => None,
        };
        server.start_usage(lock_wait, self.table.now);
        // The scheduler has admitted this request already.
        let would_stop = want.runs && want.effects.intersects(PINNING) && !client.session().is_in_transaction();
        if request.claim != Claim::None || (would_stop && server.terms.policy.limits_holders) {
            server.core_mut().clear();
        }
        if client.phase() == Phase::LoggingIn {
            self.tasks.push_back(Task::Welcome(key, server.origin().pid));
        }
    }

    /// Keeps a request that could run again if the primary fails it.
    #[inline]
    fn keep_request(&mut self, key: ClientKey, backend: BackendKey, request: &Request) {
        let (client, server) = (&self.table.clients[key], &mut self.table.servers[backend]);
        let may_run_twice = request.mode == Mode::Transaction && client.attempt() != Attempt::Last;
        let Some(want) = request.want.filter(|_| may_run_twice && server.terms.policy.keeps_backend) else { return };
        let is_plain_write = || {
            let effects = Effects::IMPURE | Effects::NEXTVAL | Effects::DDL | Effects::NOW_LITERAL;
            want.lone && want.runs && effects.contains(want.effects) && !client.session().is_in_transaction()
        };
        let kept = match want.ride {
            Some(ride) => Some((Grounds::Read, ride.len)),
            None if server.terms.policy.needs_primary && is_plain_write() => {
                ride_len(client.unread()).map(|len| (Grounds::Write, len))
            }
            None => None,
        };
        if let Some((grounds, len)) = kept {
            server.rerun.begin(grounds, &client.unread()[..len as usize]);
        }
    }

    /// The last word on whether a request may run on a replica's backend. If not, nothing of the client's is sent there.
    fn admit_to_replica(&mut self, key: ClientKey, backend: BackendKey, request: &Request) -> bool {
        let pool = self.table.servers[backend].pool();
        assert!(self.scheduler.home(pool).is_some(), "a client comes to a replica from a pool that it can go back to");
        self.table.observe_catalog(pool);
        let want = self.table.want(key, request.want);
        let (client, server) = (&mut self.table.clients[key], &mut self.table.servers[backend]);
        let (rules, is_fresh) = (&server.terms.rules, H::is_fresh_for(&client.info, &server.info));
        let why = match want.ride.filter(|_| want.read == Some(Read::OfData)) {
            None => Stay::ServerState,
            Some(_) if !client.session().has_defaults_of(rules) || rules.login_leaves_state => Stay::Settings,
            Some(ride) if is_fresh => {
                server.rerun.begin(Grounds::ReadOnReplica, &client.unread()[..ride.len as usize]);
                return true;
            }
            Some(_) if client.attempt() == Attempt::First => {
                client.set_attempt(Attempt::Rerouted);
                return false;
            }
            Some(_) => Stay::Unavailable,
        };
        client.set_attempt(Attempt::OnPrimary);
        self.count_stay(pool, why);
        false
    }

    #[inline]
    fn note_assignment(&mut self, client: ClientKey, backend: BackendKey) {
        let (client, server) = (&mut self.table.clients[client], &mut self.table.servers[backend]);
        let waited = client.assign(server.origin().server, self.table.now);
        server.note_client(client.id());
        server.core_mut().note_wait(waited);
        let stats = &mut self.table.pools[server.pool()].stats;
        stats.add(Count::Assignments, 1);
        stats.add_wait(waited);
    }

    #[inline]
    fn board(&mut self, backend: BackendKey) {
        self.table.servers[backend].take_answer_len();
        self.table.with_server(backend, |_, core, out, _| core.start_convoy(out));
        let mut riders = 0;
        while let Some((client, len)) = self.scheduler.rider(backend, riders) {
            riders += 1;
            self.note_assignment(client, backend);
            self.table.busy_with = Some(Peer::Client(client));
            self.table.with_server(backend, |clients, core, out, env| {
                let (session, input) = clients[client].request();
                fail_on_request(&input[..len], b"pgpin_fail_riding");
                let sent = core.submit(session, &input[..len], out, env);
                assert_eq!(sent.map(|(len, _)| len), Ok(len), "a request that may ride goes at once");
            });
        }
        let server = &mut self.table.servers[backend];
        self.table.pools[server.pool()].stats.add(Count::Riders, riders as u64);
        server.note_boarding();
        server.flush(self.table.now);
    }

    #[inline]
    fn release(&mut self, key: ClientKey, backend: BackendKey, lingered_in_vain: bool) {
        let (client, server, now) = (&mut self.table.clients[key], &mut self.table.servers[backend], self.table.now);
        server.forgo_rerun(&mut client.socket);
        if lingered_in_vain {
            client.session_mut().shorten_linger();
        }
        let needs_session_route = server.end_usage(&mut self.table.pools[client.pool()].stats, now);
        let refusal = server.core_mut().vacate();
        server.socket.resume_reading();
        client.detach(now);
        self.after_detach(key, needs_session_route);
        if let Some(error) = refusal {
            self.answer_with(key, &error);
        }
    }

    fn clean(&mut self, backend: BackendKey, is_first: bool) {
        let server = &mut self.table.servers[backend];
        if is_first {
            server.start_cleanup(&mut self.table.pools[server.pool()].stats, self.table.now);
        }
        let was_padding = server.core().carry_over() > 0;
        let (core, out, terms) = server.parts();
        let progress = core.clean(out.buffer(), &terms.rules);
        server.flush(self.table.now);
        // Padding has no answer, so the next step follows as soon as the server has taken it.
        if !(was_padding && progress == Cleanup::Waiting) {
            self.scheduler.cleaned(backend, progress);
        }
    }
}
