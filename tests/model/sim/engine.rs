//! Calls the core as src/server/worker does, with no sockets, and checks what must hold whenever a backend is free.

use std::collections::VecDeque;
use std::time::Instant;

use pgpin::config::Timeouts;
use pgpin::session::{
    Backend, Cleanup, Env, Event, Heard, KnownStatements, Listener, Log, Offer, Rules, Served, Session, Standing, Stop,
    Trust, Want,
};
use pgpin::sql::{Catalog, Effects};
use pgpin::wire::{Params, PgError, frames};

use super::program::{Program, show};
use super::server::Server;
use super::summarize;

pub const ARMING: [(&str, &str); 2] =
    [("idle_in_transaction_session_timeout", "29999ms"), ("idle_session_timeout", "29999ms")];

pub struct Engine {
    pub clients: Vec<Client>,
    pub links: Vec<Link>,
    pub world: World,
    pub offer: Offer,
    /// The writes that backends committed before they were closed.
    pub archive: Vec<u32>,
    pub trace: Vec<String>,
}

pub struct World {
    pub now: Instant,
    pub rules: Rules,
    pub catalog: Catalog,
    pub trust: Trust,
    pub gated: Effects,
    pub known: KnownStatements,
    pub log: Log,
}

impl World {
    pub fn env(&mut self) -> Env<'_> {
        let Self { now, rules, catalog, trust, gated, known, log } = self;
        Env { now: *now, rules, catalog, trust: *trust, gated: *gated, known, log }
    }
}

pub struct Client {
    pub program: Program,
    pub session: Session,
    pub sent: usize,
    pub unread: Vec<u8>,
    pub heard: Vec<u8>,
    pub place: Place,
    /// How many messages it had heard when it was first refused or cancelled.
    pub disturbed_at: Option<usize>,
    pub has_vanished: bool,
}

impl Client {
    pub fn new(program: Program) -> Self {
        let session =
            Session::new(&program.startup.iter().copied().collect::<Params>(), Server::new(program.startup).reported());
        let (unread, heard) = Default::default();
        Self { program, session, sent: 0, unread, heard, place: Place::Idle, disturbed_at: None, has_vanished: false }
    }

    pub fn disturb(&mut self) {
        self.disturbed_at.get_or_insert(frames(&self.heard).count());
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Idle,
    Queued(Option<Want>),
    Attached(usize),
    Riding(usize),
    Gone,
}

pub struct Link {
    pub core: Backend,
    pub server: Server,
    pub unread: Vec<u8>,
    pub role: Role,
    pub has_answered: bool,
    pub is_probing: bool,
    pub awaits_explanation: bool,
}

impl Link {
    pub fn new(rules: &Rules) -> Self {
        let mut server = Server::new(if rules.base.is_empty() { &ARMING } else { &[] });
        if !rules.base.is_empty() {
            server.state.session = ARMING.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
            server.end_transaction(true);
        }
        let (core, unread) = (Backend::new(server.reported(), rules), Vec::new());
        Self {
            core,
            server,
            unread,
            role: Role::Free,
            has_answered: false,
            is_probing: false,
            awaits_explanation: false,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Role {
    Free,
    Serving(usize),
    /// Each rider that still wants its answer, and how much of its request has yet to be consumed.
    Convoy(VecDeque<(Option<usize>, usize)>),
    /// With whether the client said goodbye.
    Cleaning(bool),
}

impl Engine {
    /// Runs a call into the core that may write to a server.
    pub fn with_link<T>(&mut self, key: usize, call: impl FnOnce(&mut Link, &mut [Client], &mut World) -> T) -> T {
        let link = &mut self.links[key];
        let before = link.server.input.len();
        let result = call(link, &mut self.clients, &mut self.world);
        if link.server.input.len() > before {
            self.trace.push(format!("to server {key}, {:?}: {}", link.role, show(&link.server.input[before..])));
        }
        for event in std::mem::take(&mut self.world.log.events) {
            match event {
                Event::UnlockRefused(_) => link.awaits_explanation = true,
                Event::Found(pins) => panic!("a free backend held {pins}"),
                _ => {}
            }
        }
        result
    }

    pub fn pump(&mut self, key: usize) {
        let client = &mut self.clients[key];
        match client.place {
            Place::Attached(link) => self.submit(key, link),
            Place::Idle | Place::Queued(None) => {
                let served = client.session.serve(&client.unread, &mut client.heard, self.offer, &mut self.world.env());
                let (consumed, served) = served.unwrap();
                client.unread.drain(..consumed);
                match served {
                    Served::Terminate => self.remove_client(key),
                    Served::Wants(want) => client.place = Place::Queued(Some(want)),
                    Served::All if client.session.has_begun() => client.place = Place::Queued(None),
                    Served::All => {}
                }
            }
            _ => {}
        }
    }

    fn submit(&mut self, key: usize, link: usize) {
        if self.links[link].is_probing {
            return;
        }
        let stop = self.with_link(link, |link, clients, world| {
            let Client { session, unread, .. } = &mut clients[key];
            let (consumed, stop) = link.core.submit(session, unread, &mut link.server.input, &mut world.env())?;
            unread.drain(..consumed);
            Ok(stop)
        });
        match stop {
            Err(error) => self.end_client(key, error),
            Ok(Stop::Terminate) => self.remove_client(key),
            Ok(Stop::Gate { .. }) => {
                self.links[link].core.stop_lingering();
                self.reclaim(link);
            }
            Ok(Stop::NeedsInput | Stop::Stalled) => self.settle(link),
        }
    }

    pub fn refuse(&mut self, key: usize, error: &PgError) {
        self.trace.push(format!("client {key} is refused"));
        let client = &mut self.clients[key];
        client.disturb();
        let consumed = client.session.refuse(&client.unread, error, &mut client.heard, &self.world.env()).unwrap();
        client.unread.drain(..consumed);
        client.place = Place::Idle;
        self.pump(key);
    }

    fn end_client(&mut self, key: usize, error: PgError) {
        assert!(self.clients[key].disturbed_at.is_some(), "client {key} was ended for no reason: {error}");
        self.remove_client(key);
    }

    pub fn remove_client(&mut self, key: usize) {
        let client = &mut self.clients[key];
        self.trace.push(format!("client {key} leaves after {} bytes", client.sent));
        match std::mem::replace(&mut client.place, Place::Gone) {
            Place::Attached(link) => {
                self.links[link].role = Role::Cleaning(!client.has_vanished);
                self.clean(link);
            }
            Place::Riding(link) => self.drop_riders(link, |rider, _| rider == key),
            _ => {}
        }
    }

    /// Those that are still here go back to the queue.
    pub fn drop_riders(&mut self, link: usize, leaves: impl Fn(usize, usize) -> bool) {
        let Role::Convoy(riders) = &mut self.links[link].role else { return };
        for (place, (rider, _)) in riders.iter_mut().enumerate() {
            if let Some(key) =
                rider.take_if(|key| leaves(*key, place)).filter(|&key| self.clients[key].place != Place::Gone)
            {
                let client = &mut self.clients[key];
                client.place = Place::Queued(client.session.want(&client.unread, &self.world.env()).ok());
            }
        }
        self.proceed(link);
    }

    /// Gives the core the next `len` bytes from a server.
    pub fn hear(&mut self, key: usize, len: usize) {
        let link = &mut self.links[key];
        let fresh: Vec<_> = link.server.output.drain(..len.min(link.server.output.len())).collect();
        link.unread.extend(fresh);
        loop {
            let client = match &self.links[key].role {
                Role::Serving(client) => Some(*client),
                Role::Convoy(riders) => riders.front().and_then(|rider| rider.0),
                _ => None,
            };
            let heard = self.with_link(key, |link, clients, world| {
                let timeouts = &Timeouts::default();
                let listener = client.map(|key| &mut clients[key]).map(|client| Listener {
                    session: &mut client.session,
                    sink: &mut client.heard,
                    timeouts,
                });
                link.core.receive(listener, &link.unread, &mut link.server.input, &mut world.env())
            });
            let (consumed, heard) = match heard {
                Ok(heard) => heard,
                Err(error) => return self.lose_link(key, client, error),
            };
            let link = &mut self.links[key];
            let said = summarize(link.unread.drain(..consumed).as_slice());
            self.trace.extend((!said.is_empty()).then(|| format!("from server {key}: {}", said.join(" "))));
            link.has_answered |= heard == Heard::Ready;
            if consumed > 0 {
                self.advance_convoy(key, heard == Heard::Ready);
            }
            match heard {
                Heard::Ready if !self.links[key].unread.is_empty() => {}
                Heard::Ready | Heard::All => return self.proceed(key),
                Heard::Fatal(error) => panic!("an error that was not owed: {error}"),
            }
        }
    }

    fn advance_convoy(&mut self, key: usize, has_ended: bool) {
        let Role::Convoy(riders) = &mut self.links[key].role else { return };
        let Some((client, len)) = riders.front_mut() else { return };
        let (client, len) = (*client, std::mem::take(len));
        if has_ended {
            riders.pop_front();
        }
        let Some(client) = client else { return };
        self.clients[client].unread.drain(..len);
        if has_ended {
            self.clients[client].place = Place::Idle;
            self.pump(client);
        }
    }

    /// A cancel that hits pgpin's own statement costs the backend.
    fn lose_link(&mut self, key: usize, client: Option<usize>, error: PgError) {
        assert_eq!(error.code().to_string(), "57014", "a backend was lost: {error}");
        self.close_link(key);
        if let Some(client) = client {
            self.clients[client].place = Place::Idle;
            self.end_client(client, error);
        }
    }

    fn close_link(&mut self, key: usize) {
        let old = std::mem::replace(&mut self.links[key], Link::new(&self.world.rules));
        self.archive.extend(old.server.committed.writes);
    }

    pub fn proceed(&mut self, key: usize) {
        let link = &mut self.links[key];
        match link.role {
            Role::Free => {}
            Role::Cleaning(_) => _ = self.clean(key),
            Role::Convoy(ref riders) if riders.is_empty() => {
                link.core.vacate();
                self.free_link(key);
            }
            Role::Convoy(ref riders) if riders.iter().all(|rider| rider.0.is_none()) => {
                link.role = Role::Cleaning(false);
                self.clean(key);
            }
            Role::Convoy(_) => {}
            Role::Serving(client) => {
                if link.core.is_drained() && std::mem::take(&mut link.is_probing) {
                    link.core.clear();
                }
                let has_input = !self.clients[client].unread.is_empty();
                if !(has_input && (!link.has_answered || !link.core.is_between_batches())) {
                    self.settle(key);
                }
                if has_input && self.clients[client].place == Place::Attached(key) {
                    self.pump(client);
                }
            }
        }
    }

    pub fn settle(&mut self, key: usize) {
        if self.offer.starved || self.links[key].core.standing(self.world.now) == Standing::Free {
            self.reclaim(key);
        }
    }

    pub fn reclaim(&mut self, key: usize) {
        let link = &mut self.links[key];
        let Role::Serving(client) = link.role else { return };
        if link.is_probing || self.clients[client].session.has_begun() {
            return;
        }
        match link.core.standing(self.world.now) {
            Standing::Busy | Standing::Pinned | Standing::Lingering(_) => {}
            Standing::Unresolved => {
                link.core.resolve(&self.clients[client].session, &self.world.env());
                self.reclaim(key);
                self.pump(client);
            }
            Standing::Doubtful => self.ask(key, client),
            Standing::Free => {
                let refusal = link.core.vacate();
                self.free_link(key);
                self.clients[client].place = Place::Idle;
                match refusal {
                    Some(error) => self.refuse(client, &error),
                    None => self.pump(client),
                }
            }
        }
    }

    pub fn ask(&mut self, key: usize, client: usize) {
        self.with_link(key, |link, clients, world| {
            link.core.ask(&clients[client].session, &mut link.server.input, &mut world.env());
        });
    }

    pub fn clean(&mut self, key: usize) -> Cleanup {
        loop {
            let was_padding = self.links[key].core.carry_over() > 0;
            let step = self.with_link(key, |link, _, world| link.core.clean(&mut link.server.input, &world.rules));
            match step {
                Cleanup::Waiting if was_padding => continue,
                Cleanup::Waiting | Cleanup::Running => {}
                Cleanup::Done => self.free_link(key),
                Cleanup::Failed => panic!("a cleanup failed"),
            }
            return step;
        }
    }

    /// Nothing is inherited.
    fn free_link(&mut self, key: usize) {
        self.trace.push(format!("server {key} is free"));
        let Link { core, server, role, has_answered, is_probing, awaits_explanation, .. } = &mut self.links[key];
        (*role, *has_answered, *is_probing, *awaits_explanation) = (Role::Free, false, false, false);
        // What is left unread may be a heartbeat, or the end of a `COPY` that has failed.
        while server.step() {}
        assert!(server.is_waiting() && !core.is_running(), "server {key} is freed in mid-exchange");
        assert!(server.block.is_none() && server.portals.is_empty(), "server {key} is freed in a transaction");
        assert_eq!((server.locks, server.state.listens), (0, false), "server {key} is freed with locks or listening");
        assert!(server.statements.values().all(|(_, from_sql)| !from_sql), "server {key} is freed with a PREPARE");
        // A lease that is armed with `SET` is armed again for the next client.
        for (name, armed) in ARMING.into_iter().filter(|_| self.world.rules.base.is_empty()) {
            assert_eq!(server.setting(name).unwrap(), armed, "server {key} is freed disarmed");
        }
    }
}
