//! What can happen next, and what must be true once nothing can.

use std::time::{Duration, Instant};

use pgpin::session::{Cleanup, IdleLimits, Offer, Rules, Trust};
use pgpin::sql::Effects;
use pgpin::wire::{PgError, SqlState, backend, frames};

use super::engine::{ARMING, Client, Engine, Link, Place, Role, World};
use super::{Dice, Program, sql, summarize};

pub fn simulate(choices: &[u8]) {
    let dice = &mut Dice(choices);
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
    let has_faults = dice.one_in(3);
    let mut engine = Engine {
        clients: (1..=2 + dice.below(2) as u32).map(|number| Client::new(Program::new(dice, number))).collect(),
        links: (0..=dice.below(2)).map(|_| Link::new(&rules)).collect(),
        offer: Offer { early_begin: dice.one_in(2), starved: dice.one_in(2), is_up: !dice.one_in(4) },
        world: World {
            now: Instant::now(),
            rules,
            catalog: sql::catalog(),
            trust: Trust::Fresh,
            gated: Effects::empty(),
            known: Default::default(),
            log: Default::default(),
        },
        archive: Vec::new(),
        trace: Vec::new(),
    };
    while !dice.0.is_empty() && !engine.is_over() {
        engine.step(dice, has_faults);
        engine.check_lease();
    }
    engine.finish();
    engine.check_outcome();
}

/// Tells the story of a failure.
impl Drop for Engine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.trace.join("\n"));
            for (key, client) in self.clients.iter().enumerate() {
                eprintln!("client {key}: {}\n  heard   {}", client.program, summarize(&client.heard).join(" "));
            }
        }
    }
}

impl Engine {
    fn is_over(&self) -> bool {
        self.clients.iter().all(|client| client.place == Place::Gone)
            && self.links.iter().all(|link| link.role == Role::Free)
    }

    fn step(&mut self, dice: &mut Dice<'_>, has_faults: bool) {
        let (action, who) = (dice.below(64), dice.below(6));
        let (client, link) = (who % self.clients.len(), who % self.links.len());
        let mut len = || dice.pick(&[usize::MAX, usize::MAX, usize::MAX, 1, 5, 6, 17, 50, 33_000]);
        match action {
            0..=13 => self.send(client, len()),
            14..=27 => (0..len().min(1000)).take_while(|_| self.links[link].server.step()).for_each(drop),
            28..=41 => self.hear(link, len()),
            42..=49 => self.attach(client, dice.below(2) % self.links.len(), dice.one_in(2)),
            50 | 51 => self.form_convoy(link),
            52..=55 => self.attend(link),
            56 if self.links[link].role != Role::Free || dice.one_in(2) => self.heartbeat(link),
            56 => self.recheck(link),
            57 => self.world.now += Duration::from_millis(dice.pick(&[1, 10, 100])),
            58 => self.offer = Offer { early_begin: dice.one_in(2), starved: dice.one_in(2), is_up: !dice.one_in(4) },
            59 => self.world.gated = dice.pick(&[Effects::empty(), Effects::WAIT | Effects::LISTEN]),
            60 => self.world.trust = dice.pick(&[Trust::Fresh, Trust::Fresh, Trust::Stale, Trust::Blind]),
            61 if dice.one_in(4) => self.world.catalog = sql::catalog(),
            61 => self.drop_riders(link, |_, place| place > 0),
            62 if has_faults && dice.one_in(2) => self.cancel(client, dice.below(4)),
            63 if has_faults && dice.one_in(4) && self.clients[client].place != Place::Gone => {
                self.clients[client].has_vanished = true;
                self.remove_client(client);
            }
            63 => self.cancel_for_cleanup(link, dice.below(4)),
            _ => {}
        }
    }

    /// Lets everything happen that can, with no more faults.
    fn finish(&mut self) {
        self.offer.starved = true;
        for _ in 0..1000 {
            if self.is_over() {
                return;
            }
            self.world.now += Duration::from_millis(100);
            for link in 0..self.links.len() {
                for client in 0..self.clients.len() {
                    self.send(client, usize::MAX);
                    self.attach(client, link, false);
                }
                while self.links[link].server.step() {}
                self.hear(link, usize::MAX);
                self.attend(link);
                self.check_lease();
            }
        }
        panic!("stuck: {:?}", self.clients.iter().map(|client| client.place).collect::<Vec<_>>());
    }

    fn send(&mut self, key: usize, len: usize) {
        let client = &mut self.clients[key];
        let heard = frames(&client.heard).count();
        let mut pauses = client.program.pauses.iter().filter(|_| client.disturbed_at.is_none());
        let end = pauses.find(|(_, wanted)| heard < *wanted).map_or(client.program.bytes.len(), |(at, _)| *at);
        let is_owed = client.disturbed_at.and_then(|_| client.program.readies()).is_some_and(|all| {
            let readies = frames(&client.heard).filter(|(tag, _)| *tag == backend::READY).count();
            all.checked_sub(readies).expect("a ReadyForQuery too many") > 0
        });
        let len = len.min(end.saturating_sub(client.sent + usize::from(is_owed)));
        if len > 0 && client.place != Place::Gone {
            client.unread.extend_from_slice(&client.program.bytes[client.sent..][..len]);
            client.sent += len;
            self.pump(key);
        }
    }

    fn attach(&mut self, key: usize, link_key: usize, probes: bool) {
        let (client, link) = (&mut self.clients[key], &mut self.links[link_key]);
        let (Place::Queued(want), Role::Free) = (client.place, &link.role) else { return };
        (client.place, link.role) = (Place::Attached(link_key), Role::Serving(key));
        let effects = want.filter(|want| want.runs).map_or(Effects::empty(), |want| want.effects);
        if probes && effects.contains(Effects::WAIT) && !client.session.is_in_transaction() {
            self.with_link(link_key, |link, clients, world| {
                let Client { session, unread, .. } = &mut clients[key];
                link.is_probing = link.core.probe(session, unread, &mut link.server.input, &mut world.env()).unwrap();
            });
        } else if effects.intersects(self.world.gated) {
            link.core.clear();
        }
        self.pump(key);
    }

    fn form_convoy(&mut self, key: usize) {
        if self.links[key].role != Role::Free || self.world.rules.ask_always {
            return;
        }
        self.with_link(key, |link, clients, world| {
            let rides = clients.iter_mut().enumerate().filter_map(|(key, client)| {
                let Place::Queued(Some(_)) = client.place else { return None };
                let ride = client.session.want(&client.unread, &world.env()).unwrap().ride?;
                link.core
                    .can_carry(&client.session, &client.unread, world.env().catalog)
                    .then_some((Some(key), ride.len as usize))
            });
            let riders: Vec<_> = rides.collect();
            for &(rider, len) in &riders {
                let client = &mut clients[rider.unwrap()];
                client.place = Place::Riding(key);
                link.core.start_convoy();
                let sent = link.core.submit(
                    &mut client.session,
                    &client.unread[..len],
                    &mut link.server.input,
                    &mut world.env(),
                );
                assert_eq!(sent.unwrap().0, len, "a request that may ride goes at once");
                link.role = Role::Convoy(riders.iter().copied().collect());
            }
        });
    }

    /// What the engine's timers and letters do for a backend.
    fn attend(&mut self, key: usize) {
        let link = &mut self.links[key];
        let Role::Serving(client) = link.role else { return };
        let Client { session, heard, .. } = &mut self.clients[client];
        if std::mem::take(&mut link.awaits_explanation) {
            if link.core.explain(session, None, heard) {
                link.has_answered = true;
                self.proceed(key);
            }
        } else if link.is_probing {
        } else if session.has_begun() {
            self.with_link(key, |link, clients, world| {
                link.core.begin(&mut clients[client].session, &mut link.server.input, &mut world.env());
            });
        } else if link.core.has_doubts() {
            self.ask(key, client);
        } else {
            self.reclaim(key);
        }
    }

    fn heartbeat(&mut self, key: usize) {
        self.with_link(key, |link, _, _| link.core.heartbeat(&mut link.server.input));
    }

    /// As when the catalog has turned out to have new suspects.
    fn recheck(&mut self, key: usize) {
        self.with_link(key, |link, _, world| {
            link.core.recheck(&mut link.server.input, &world.rules);
            link.role = Role::Cleaning(false);
        });
    }

    fn cancel(&mut self, key: usize, after: usize) {
        let error = PgError::new(SqlState::QUERY_CANCELED, "cancelled");
        let client = &mut self.clients[key];
        match client.place {
            Place::Queued(Some(_)) => self.refuse(key, &error),
            Place::Attached(link) if self.links[link].core.is_running() => {
                client.disturb();
                self.interrupt(link, after);
            }
            Place::Attached(link) if !client.unread.is_empty() => {
                self.trace.push(format!("client {key} is refused on its backend"));
                client.disturb();
                self.links[link].core.refuse(error);
            }
            _ => {}
        }
    }

    fn cancel_for_cleanup(&mut self, key: usize, after: usize) {
        let Role::Cleaning(is_polite) = self.links[key].role else { return };
        if self.clean(key) == Cleanup::Running && !(is_polite && self.links[key].core.may_have_committed()) {
            self.interrupt(key, after);
        }
    }

    /// The cancel hits a statement among those that have been sent, or none.
    fn interrupt(&mut self, key: usize, after: usize) {
        self.trace.push(format!("server {key} is cancelled"));
        let server = &mut self.links[key].server;
        server.cancel = Some(after);
        while server.step() {}
        server.cancel = None;
    }

    /// A server that waits for an idle client has its timers armed.
    fn check_lease(&self) {
        for Link { core, server, has_answered, role, .. } in &self.links {
            if matches!(role, Role::Serving(_)) && *has_answered && core.is_at_rest() && server.is_waiting() {
                // pgpin tells its own values apart by their last few milliseconds.
                let is_armed = ARMING.iter().all(|(name, _)| server.setting(name).unwrap().starts_with("299"));
                assert!(is_armed || server.block == Some(true), "an idle backend is disarmed");
            }
        }
    }

    fn check_outcome(&self) {
        let all = self.archive.iter().chain(self.links.iter().flat_map(|link| &link.server.committed.writes));
        for (key, client) in self.clients.iter().enumerate() {
            let (mut heard, expected) = (summarize(&client.heard), summarize(&client.program.replies));
            heard.truncate(client.disturbed_at.unwrap_or(usize::MAX));
            if let Some(at) = (0..heard.len()).find(|&at| Some(&heard[at]) != expected.get(at)) {
                panic!("client {key} heard {} in place of {:?}, as message {at}", heard[at], expected.get(at));
            }
            let mut writes: Vec<_> = all.clone().copied().filter(|id| *id as usize / 1000 == key + 1).collect();
            let mut expected = client.program.writes.clone();
            if client.has_vanished {
                expected.truncate(writes.len());
            }
            writes.sort_unstable();
            expected.sort_unstable();
            assert!(
                client.disturbed_at.is_some() || writes == expected,
                "client {key} wrote {writes:?}, not {expected:?}"
            );
        }
    }
}
