//! What can happen next.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pgpin::config::{Convoys, LoadBalance, PinnedSize, PoolMode};
use pgpin::pool::{self, Capacity, Limits, Occupation, Reach};
use pgpin::server::relay::{Policy, Terms};
use pgpin::session::{IdleLimits, Rules};
use pgpin::upstream::Kind;
use pgpin::wire::{PgError, SqlState, backend, frames};

use super::host::Pool;
use super::invariants::Coverage;
use super::world::{ARMING, World};
use super::{Dice, Program, sql, summarize};

/// What the clients of a crowd send, so that lines and convoys form.
const CROWDS: [&[&str]; 2] =
    [&[sql::AWAIT_LOCK, "SELECT pg_advisory_unlock_shared(7)"], &["SELECT 1", "SELECT generate_series(1, 3)"]];

pub fn simulate(choices: &[u8]) -> Coverage {
    let dice = &mut Dice(choices);
    let has_faults = dice.one_in(3);
    let mut world = new_world(dice);
    for number in 1..=2 + dice.below(2) as u32 {
        world.connect(Program::new(dice, number), dice.below(world.workers.len()));
    }
    let (crowd, size) = (dice.pick(&CROWDS), dice.pick(&[0, 0, 2, 4]));
    for _ in 0..size {
        let program = Program::of_queries(crowd.iter().copied().cycle().take(1 + dice.below(6)));
        world.connect(program, dice.below(world.workers.len()));
    }
    world.is_lock_taken = dice.one_in(3);
    let mut coverage = Coverage::new();
    while !dice.0.is_empty() && !world.is_over() {
        world.step(dice, has_faults);
        let reach = dice.pick(&[Reach::All, Reach::Prompt]);
        world.settle(reach);
        world.check(reach == Reach::All, &mut coverage);
    }
    world.finish(&mut coverage);
    world.check_outcome();
    coverage
}

/// Whether fast reads from so many clients come to share one backend in convoys.
pub fn convoys_form(convoys: Convoys, clients: usize) -> bool {
    let (mut world, mut coverage) = (new_world(&mut Dice(&[])), Coverage::new());
    let (relay, pool) = &mut world.workers[0];
    relay.scheduler_mut().configure(*pool, pool::Rules { size: 1, convoys, ..pool::Rules::default() });
    (0..clients).for_each(|_| world.connect(Program::of_queries(["SELECT 1"; 50].into_iter()), 0));
    for _ in 0..50 * clients {
        world.exchange();
        world.settle(Reach::All);
        world.check(true, &mut coverage);
    }
    world.finish(&mut coverage);
    world.check_outcome();
    coverage.contains("convoy")
}

pub fn new_world(dice: &mut Dice<'_>) -> World {
    let rules = Rules {
        user: "app".into(),
        ask_always: dice.one_in(12),
        arming: ARMING.into_iter().collect(),
        // Behind a session pooler, the lease is armed with `SET`.
        base: ARMING.into_iter().take(if dice.one_in(4) { 2 } else { 0 }).collect(),
        inherited_idle: IdleLimits::new(None, None),
        statements_per_client: 100,
        statements_per_backend: dice.pick(&[100, 1, 2]),
        settings_per_client: 100,
        ..Rules::default()
    };
    let policy = Policy::new(Kind::Direct, PoolMode::Transaction, LoadBalance::Disable);
    let policy = Policy { answers_begin: !dice.one_in(4), ..policy };
    let (size, workers, now) = (1 + dice.below(3), 1 + usize::from(dice.one_in(3)), Instant::now());
    let pinned = dice.pick(&[PinnedSize::Fixed(0), PinnedSize::Fixed(0), PinnedSize::Fixed(2), PinnedSize::Auto]);
    let scheduling = pool::Rules {
        size,
        measures_room: pinned == PinnedSize::Auto,
        convoys: if rules.ask_always { Convoys::Off } else { dice.pick(&[Convoys::Forced, Convoys::On]) },
        ask_always: rules.ask_always,
        ..pool::Rules::default()
    };
    let pool = Pool {
        capacity: Arc::new(Capacity::new(workers, now)),
        known: Default::default(),
        catalog: Arc::new(sql::catalog()).into(),
        epoch: Cell::new(0),
        refreshes: Cell::new(0),
    };
    pool.capacity.quota.set_limits(Limits { size, pinned, ..Limits::default() });
    World::new(pool, Terms { rules, policy, profile: None }, &scheduling, workers, now)
}

/// Tells the story of a failure.
impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.trace.join("\n"));
            for (number, client) in self.clients.iter().enumerate() {
                eprintln!(
                    "client {number}: {}\n  heard   {}",
                    client.program,
                    summarize(&client.heard.borrow()).join(" ")
                );
            }
        }
    }
}

impl World {
    fn is_over(&self) -> bool {
        let mut places = self.processes.iter().filter_map(|process| process.place);
        self.clients.iter().all(|client| client.key.is_none())
            && places
                .all(|(worker, backend)| self.workers[worker].0.scheduler().occupation(backend) == Occupation::Free)
    }

    fn step(&mut self, dice: &mut Dice<'_>, has_faults: bool) {
        let (action, who) = (dice.below(64), dice.below(84));
        let client = who % self.clients.len();
        let open: Vec<_> = (0..self.processes.len()).filter(|&it| self.processes[it].place.is_some()).collect();
        let process = open.get(who % open.len().max(1)).copied();
        let mut len = || dice.pick(&[usize::MAX, usize::MAX, usize::MAX, 1, 5, 6, 17, 50, 33_000]);
        match (action, process) {
            (0..=15, _) => self.send(client, len()),
            (16..=29, Some(process)) => self.run_server(process, len()),
            (30..=43, Some(process)) => self.hear(process, len()),
            (16..=50, _) if !self.pending.is_empty() => self.complete(who % self.pending.len(), dice.below(4)),
            (51..=54, _) => self.pass_time(dice.pick(&[1, 1, 1, 3, 10, 30])),
            (55, _) => self.pool.refreshes.update(|count| count + 1),
            (56, Some(process)) => self.heartbeat(process, dice.one_in(4)),
            (57, _) if dice.one_in(4) => self.is_lock_taken = !self.is_lock_taken,
            (58, _) if dice.one_in(2) => *self.pool.catalog.borrow_mut() = Arc::new(sql::catalog()),
            (58, _) => *self.pool.catalog.borrow_mut() = Arc::new(sql::catalog().in_doubt(&Default::default(), true)),
            (60, _) if dice.one_in(8) => self.pool.epoch.update(|epoch| epoch + 1),
            (61, _) if dice.one_in(8) => self.pass_time(1000),
            (62, _) if has_faults && dice.one_in(2) => self.disturb(client, dice.one_in(4)),
            (63, _) if has_faults && dice.one_in(4) => self.vanish(client),
            _ => {}
        }
    }

    /// Lets everything happen that can, with no more faults.
    fn finish(&mut self, coverage: &mut Coverage) {
        self.is_lock_taken = false;
        for _ in 0..1000 {
            self.exchange();
            self.pool.refreshes.update(|count| count + 1);
            self.pass_time(10);
            self.settle(Reach::All);
            self.check(true, coverage);
            if self.is_over() {
                return;
            }
        }
        let states = self.clients.iter().map(|it| self.workers[it.worker].0.scheduler().client(it.key?));
        panic!("stuck: {:?}", states.collect::<Vec<_>>());
    }

    /// Every client sends what it can, every server answers, and all that is pending ends. It takes no time.
    fn exchange(&mut self) {
        (0..self.clients.len()).for_each(|client| self.send(client, usize::MAX));
        self.settle(Reach::All);
        for process in 0..self.processes.len() {
            self.run_server(process, usize::MAX);
            self.hear(process, usize::MAX);
            self.settle(Reach::All);
        }
        while !self.pending.is_empty() {
            self.complete(0, usize::from(u8::MAX));
        }
    }

    fn pass_time(&mut self, millis: u64) {
        // A server that is let lag too long would have its cleanup given up.
        let is_cleaning = |(worker, backend): (usize, _)| {
            self.workers[worker].0.scheduler().occupation(backend) == Occupation::Cleaning
        };
        let is_hurried = self.processes.iter().filter_map(|process| process.place).any(is_cleaning);
        self.now += Duration::from_millis(if is_hurried { millis.min(1) } else { millis });
        for (relay, _) in &mut self.workers {
            relay.set_time(self.now);
            relay.fire_timers();
        }
    }

    fn send(&mut self, number: usize, len: usize) {
        let client = &mut self.clients[number];
        let replies = client.heard.borrow().clone();
        let heard = frames(&replies).count();
        let mut pauses = client.program.pauses.iter().filter(|_| client.disturbed_at.is_none());
        let end = pauses.find(|(_, wanted)| heard < *wanted).map_or(client.program.bytes.len(), |(at, _)| *at);
        let is_owed = client.disturbed_at.and_then(|_| client.program.readies()).is_some_and(|all| {
            let readies = frames(&replies).filter(|(tag, _)| *tag == backend::READY).count();
            all.checked_sub(readies).expect("a ReadyForQuery too many") > 0
        });
        let len = len.min(end.saturating_sub(client.sent + usize::from(is_owed)));
        if let Some(key) = client.key.filter(|_| len > 0) {
            self.workers[client.worker].0.client_sent(key, &client.program.bytes[client.sent..][..len]);
            client.sent += len;
            self.settle(Reach::Prompt);
        }
    }

    /// Gives a worker the next `len` bytes from a server.
    fn hear(&mut self, number: usize, len: usize) {
        let process = &mut self.processes[number];
        let Some((worker, backend)) = process.place.filter(|_| !process.server.output.is_empty()) else { return };
        let fresh: Vec<_> = process.server.output.drain(..len.min(process.server.output.len())).collect();
        let tags: String = frames(&fresh).map(|(tag, _)| char::from(tag.0)).collect();
        self.trace.push(format!("from server {number}, {} bytes: {tags}", fresh.len()));
        self.workers[worker].0.server_sent(backend, &fresh);
    }

    /// With `rechecks`, as when the catalog has turned out to have new suspects.
    fn heartbeat(&mut self, number: usize, rechecks: bool) {
        let Some((worker, backend)) = self.processes[number].place else { return };
        let relay = &mut self.workers[worker].0;
        match rechecks {
            true => relay.scheduler_mut().recheck(backend),
            false => relay.server_mut(backend).unwrap().heartbeat(self.now),
        }
    }

    /// Cancels a client's request, or times it out of the queue.
    fn disturb(&mut self, number: usize, times_out: bool) {
        let client = &mut self.clients[number];
        let (relay, Some(key)) = (&mut self.workers[client.worker].0, client.key) else { return };
        self.trace.push(format!("client {number} is disturbed when {:?}", relay.scheduler().client(key).unwrap().1));
        client.disturb();
        match times_out {
            true => relay.refuse(key, PgError::new(SqlState::TOO_MANY_CONNECTIONS, "no backend")),
            false => relay.cancel(key),
        }
    }

    fn vanish(&mut self, number: usize) {
        let client = &mut self.clients[number];
        if let Some(key) = client.key {
            client.has_vanished = true;
            self.workers[client.worker].0.lose_client(key, "connection reset");
        }
    }
}
