//! Clients, workers and server processes. The workers are pgpin's own relay and scheduler; this does their tasks, at
//! whatever later moment the dice choose.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use pgpin::config::Timeouts;
use pgpin::pool::{self, BackendKey, ClientKey, Dial, Member, Mode, PoolKey, Reach};
use pgpin::server::ClientId;
use pgpin::server::relay::{self, Commons, Fate, Origin, Parting, Relay, Socket, Task, Terms};
use pgpin::session::{Backend, Session};
use pgpin::wire::{Params, frames};

use super::host::{ClientInfo, Model, Pipe, PipeEnd, Pool, Shared};
use super::program::{Program, show};
use super::server::Server;

pub const ARMING: [(&str, &str); 2] =
    [("idle_in_transaction_session_timeout", "29999ms"), ("idle_session_timeout", "29999ms")];

pub struct World {
    pub now: Instant,
    pub pool: Rc<Pool>,
    pub terms: Arc<Terms>,
    pub workers: Vec<(Relay<Model>, PoolKey)>,
    pub clients: Vec<Client>,
    pub processes: Vec<Process>,
    /// What has been begun and has not yet come back, each with the worker that it comes to.
    pub pending: Vec<(usize, Pending)>,
    /// The session that holds the lock from outside pgpin does so still.
    pub is_lock_taken: bool,
    pub trace: Vec<String>,
}

pub struct Client {
    pub program: Program,
    pub worker: usize,
    /// `None` once it has gone.
    pub key: Option<ClientKey>,
    pub sent: usize,
    pub heard: PipeEnd,
    /// How many messages it had heard when it was first refused or cancelled.
    pub disturbed_at: Option<usize>,
    pub has_vanished: bool,
}

impl Client {
    pub fn disturb(&mut self) {
        self.disturbed_at.get_or_insert(frames(&self.heard.borrow()).count());
    }
}

pub struct Process {
    pub server: Server,
    received: PipeEnd,
    /// Where it is, unless it has been closed or is on its way to another worker.
    pub place: Option<(usize, BackendKey)>,
}

pub enum Pending {
    Dial(Dial),
    Cancel(BackendKey, usize),
    Adopt(Member, Box<relay::Server<Model>>),
    Explain(ClientKey, BackendKey),
    Call(ClientKey),
    Room,
    Wake,
}

impl World {
    pub fn new(pool: Pool, terms: Terms, rules: &pool::Rules, workers: usize, now: Instant) -> Self {
        let (pool, terms) = (Rc::new(pool), Arc::new(terms));
        let commons = Commons::default();
        let worker = |number| {
            let mut relay = Relay::new(number, workers, 0, commons.clone(), now);
            let key = relay.add_pool(Shared(Rc::clone(&pool)));
            relay.context_mut(key).terms = Arc::clone(&terms);
            relay.scheduler_mut().configure(key, rules.clone());
            (relay, key)
        };
        let workers = (0..workers).map(worker).collect();
        let (clients, processes, pending, trace) = Default::default();
        Self { now, pool, terms, workers, clients, processes, pending, is_lock_taken: false, trace }
    }

    pub fn connect(&mut self, program: Program, worker: usize) {
        let (number, socket) = (self.clients.len(), Pipe::default());
        let startup: Params = program.startup.iter().copied().collect();
        let session = Session::new(&startup, Server::new(program.startup).reported());
        let (heard, info) = (socket.end(), ClientInfo { number, timeouts: Timeouts::default() });
        let mut client =
            relay::Client::new(ClientId(number as u64), Mode::Transaction, session, socket, info, self.now);
        client.end_login();
        let (relay, pool) = &mut self.workers[worker];
        let key = Some(relay.add_client(*pool, |_| client));
        self.clients.push(Client { program, worker, key, sent: 0, heard, disturbed_at: None, has_vanished: false });
    }

    /// Lets the workers do all that follows from what has happened.
    pub fn settle(&mut self, reach: Reach) {
        for worker in 0..self.workers.len() {
            while let Some(task) = self.workers[worker].0.poll(reach) {
                self.perform(worker, task);
            }
        }
        for (number, process) in self.processes.iter_mut().enumerate() {
            let received = process.received.take();
            self.trace.extend((!received.is_empty()).then(|| format!("to server {number}: {}", show(&received))));
            process.server.input.extend(received);
            process.server.is_lock_taken = self.is_lock_taken;
        }
    }

    fn perform(&mut self, worker: usize, task: Task<Model>) {
        let relay = &self.workers[worker].0;
        match task {
            Task::Parted(mut gone, parting, _) => {
                gone.socket.flush();
                let (number, client) = (gone.info.number, &mut self.clients[gone.info.number]);
                self.trace.push(format!("client {number} leaves after {} bytes", client.sent));
                if let Parting::Ended(error) = parting {
                    assert!(client.disturbed_at.is_some(), "client {number} was ended for no reason: {error}");
                }
                client.key = None;
            }
            Task::Removed(server, fate) => {
                self.processes[server.info].place = None;
                match *fate {
                    Fate::Transfer(member, to) => self.pending.push((to, Pending::Adopt(member, server))),
                    Fate::Replace(dial) => self.pending.push((worker, Pending::Dial(dial))),
                    Fate::Close { .. } => self.check_clean(server.info, server.core().ending_due().is_some()),
                    // A cancel that hits pgpin's own statement costs the backend, as do writes behind a stuck statement.
                    Fate::Drop { reason, .. } => {
                        let is_expected = reason.contains("could not restore") || reason.contains("left writes");
                        assert!(is_expected, "server {} was lost: {reason}", server.info);
                    }
                    Fate::Disown(held, _) => panic!("a free backend held {held}"),
                }
            }
            Task::Dial(_, dial) => self.pending.push((worker, Pending::Dial(*dial))),
            Task::Cancel(backend) => {
                self.pending.push((worker, Pending::Cancel(backend, relay.server(backend).unwrap().info)));
            }
            Task::FindHolder(backend, _) => {
                self.pending
                    .extend(relay.client_of(backend).map(|(client, _)| (worker, Pending::Explain(client, backend))));
            }
            Task::MeasureRoom(_) => self.pending.push((worker, Pending::Room)),
            Task::WakeWorkers(_) => {
                let others = (0..self.workers.len()).filter(|&other| other != worker);
                self.pending.extend(others.map(|other| (other, Pending::Wake)));
            }
            Task::Call(to, client) => self.pending.push((to, Pending::Call(client))),
            // There is no shared connection, so a listener keeps its backend.
            Task::Subscribe(client, backend, _) => self.workers[worker].0.subscribed(client, backend, None),
            Task::MakeRoom(..) => {}
            Task::Welcome(..)
            | Task::Route(..)
            | Task::Identify(..)
            | Task::Signal(..)
            | Task::Detached { .. }
            | Task::EmptyDatabase(..) => {
                unreachable!("no client asks for it")
            }
        }
    }

    /// Ends what is pending at this position. `luck` decides which statement a cancel hits, or how much room there is.
    pub fn complete(&mut self, position: usize, luck: usize) {
        let (worker, pending) = self.pending.remove(position);
        let (relay, pool) = &mut self.workers[worker];
        match pending {
            Pending::Dial(dial) => {
                let (number, socket, server) = (self.processes.len(), Pipe::default(), new_server(&self.terms));
                let (core, received) =
                    (Backend::new(server_pid(number), server.reported(), &self.terms.rules), socket.end());
                let origin = Origin { pid: server_pid(number), epoch: self.pool.epoch.get(), ..Origin::default() };
                let connection = relay::Server::new(core, origin, Arc::clone(&self.terms), socket, number, self.now);
                let place = Some((worker, relay.add_server(*pool, dial, 1.0, Box::new(connection))));
                self.processes.push(Process { server, received, place });
            }
            Pending::Adopt(member, server) => {
                let number = server.info;
                self.processes[number].place = Some((worker, relay.adopt_server(*pool, member, server)));
            }
            Pending::Cancel(backend, number) => {
                self.trace.push(format!("server {number} is cancelled"));
                // It hits a statement among those that have been sent, or none.
                self.processes[number].server.cancel = Some(luck);
                self.run_server(number, usize::MAX);
                self.processes[number].server.cancel = None;
                self.workers[worker].0.cancel_ended(backend, true);
            }
            Pending::Explain(client, backend) => relay.explain(client, backend, None),
            Pending::Call(client) => relay.scheduler_mut().call(client),
            Pending::Room => {
                self.pool.capacity.quota.set_room(luck as isize - 1);
                relay.scheduler_mut().room_measured(*pool);
            }
            Pending::Wake => relay.scheduler_mut().wake(*pool),
        }
    }

    /// Lets a server process deal with up to so many messages.
    pub fn run_server(&mut self, number: usize, messages: usize) {
        let open = self.processes.iter().enumerate().filter(|(_, process)| process.place.is_some());
        let holders = open.filter(|(other, it)| *other != number && it.server.locks > 0).map(|(it, _)| server_pid(it));
        self.processes[number].server.other_holders = holders.collect();
        let process = &mut self.processes[number];
        process.server.pid = server_pid(number);
        if process.place.is_some() {
            (0..messages).take_while(|_| process.server.step()).for_each(drop);
        }
    }

    /// Nothing is inherited. If it `owes_ending`, that goes in front of whatever the backend is sent next.
    pub fn check_clean(&mut self, number: usize, owes_ending: bool) {
        let Process { server, received, .. } = &mut self.processes[number];
        // What is left unread may be a heartbeat, or the end of a `COPY` that has failed.
        server.input.extend(received.take());
        while server.step() {}
        assert!(server.is_waiting(), "server {number} is freed in mid-exchange");
        let is_ended = server.block.is_none() && server.portals.is_empty();
        assert!(is_ended || (owes_ending && server.block == Some(false)), "server {number} is freed in a transaction");
        assert_eq!(
            (server.locks, server.state.listens),
            (0, false),
            "server {number} is freed with locks or listening"
        );
        assert!(server.statements.values().all(|(_, from_sql)| !from_sql), "server {number} is freed with a PREPARE");
        // A lease that is armed with `SET` is armed again for the next client.
        for (name, armed) in ARMING.into_iter().filter(|_| self.terms.rules.base.is_empty()) {
            assert_eq!(server.setting(name).unwrap(), armed, "server {number} is freed disarmed");
        }
    }
}

fn server_pid(number: usize) -> i32 {
    100 + number as i32
}

fn new_server(terms: &Terms) -> Server {
    let mut server = Server::new(if terms.rules.base.is_empty() { &ARMING } else { &[] });
    if !terms.rules.base.is_empty() {
        server.state.session = ARMING.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        server.end_transaction(true);
    }
    server
}
