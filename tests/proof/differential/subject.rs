//! Runs a transcript's steps through a pooler, and stops at the first difference.

use std::collections::HashMap;
use std::time::Duration;
use std::{fmt, mem};

use super::bystanders::Bystanders;
use super::commons::Commons;
use super::ear::{self, Circumstances, Ear};
use super::oracle::{Outcome, Transcript};
use super::program::{Action, Program, Request, Step, Traits};
use crate::support::message::terminate;
use crate::support::{Client, Database, Failure, Login, Message, SqlError};

/// The kind of difference that ends a program early and is no fault.
pub const KNOWN_REFUSAL: &str = "a known refusal";

pub struct Subject {
    commons: Commons,
    /// How to reach the pool of each size, from one up.
    pools: Vec<Login>,
    /// By user and pool size.
    bystanders: HashMap<(&'static str, usize), Bystanders>,
    /// How often a client named its backend once more, and how often that was another.
    pub sightings: (usize, usize),
}

pub struct Difference {
    /// Counted from one; none if it showed once all had left.
    pub step: Option<usize>,
    /// Tells one kind of difference from another, so that shrinking stays with the one that it began with.
    pub kind: String,
    pub detail: String,
}

impl Subject {
    pub fn new(database: Database, pools: Vec<Login>) -> Self {
        Self { commons: Commons::new(database), pools, bystanders: HashMap::new(), sightings: (0, 0) }
    }

    /// How long a reply may take before it counts as missing.
    pub fn set_patience(&mut self, patience: Duration) {
        self.commons.patience = patience;
    }

    pub fn compare(&mut self, transcript: &Transcript) -> Result<(), Difference> {
        let program = &transcript.program;
        let (key, pool) = ((program.user, program.pool_size), &self.pools[program.pool_size - 1]);
        let login = pool.clone().timeout(self.commons.patience);
        let mut bystanders = self.bystanders.remove(&key).unwrap_or_else(|| Bystanders::new(pool, program.user));
        bystanders.patience = self.commons.patience;
        let clients = program.startups.iter().map(|_| None).collect();
        let run = Run {
            transcript,
            login,
            clients,
            unheard: vec![],
            commons: &mut self.commons,
            bystanders: &mut bystanders,
            sightings: &mut self.sightings,
        };
        let compared = run.all_steps().and_then(|()| bystanders.collect().map_err(|detail| bystander(None, detail)));
        if compared.is_ok() {
            self.bystanders.insert(key, bystanders);
        }
        let restored = self.commons.restore(program.traits(), pool);
        compared.and(restored.map_err(|locks| Difference::new(None, "locks stay", locks)))
    }
}

struct Run<'a> {
    transcript: &'a Transcript,
    login: Login,
    clients: Vec<Option<Ear>>,
    /// Steps that have been sent and whose replies have not been read.
    unheard: Vec<usize>,
    commons: &'a mut Commons,
    bystanders: &'a mut Bystanders,
    sightings: &'a mut (usize, usize),
}

impl Run<'_> {
    fn all_steps(mut self) -> Result<(), Difference> {
        let Transcript { program, outcomes } = self.transcript;
        for (index, (step, outcome)) in program.steps.iter().zip(outcomes).enumerate() {
            let at = Some(index + 1);
            self.log_in(program, step.client, outcome).map_err(|detail| Difference::new(at, "login", detail))?;
            if let Some(ear) = self.clients[step.client].as_mut().filter(|_| self.unheard.is_empty()) {
                let arrived = ear.await_notifications(outcome.notified_before);
                arrived.map_err(|detail| Difference::new(at, "notifications", detail))?;
            }
            if step.is_displaced {
                self.bystanders.squat("BEGIN; SELECT").map_err(|detail| bystander(at, detail))?;
            }
            self.bystanders.send(step.bystanders);
            self.send(index, step);
            if step.action == Action::AskAtOnce
                && program.steps.get(index + 1).is_some_and(|next| next.action == step.action)
            {
                continue;
            }
            mem::take(&mut self.unheard).into_iter().try_for_each(|index| self.hear(index))?;
            if step.is_displaced {
                self.bystanders.squat("ROLLBACK").map_err(|detail| bystander(at, detail))?;
            }
            if let Some(wanted) = &outcome.commons {
                let differs =
                    |found| Difference::new(at, "locks and rows", format!("direct: {wanted}\npooled: {found}"));
                self.commons.settle(wanted).map_err(differs)?;
            }
            if outcome.vacancy {
                self.bystanders.collect().map_err(|detail| bystander(at, detail))?;
            }
        }
        Ok(())
    }

    fn log_in(&mut self, program: &Program, client: usize, outcome: &Outcome) -> Result<(), String> {
        let Some(wanted) = &outcome.greeting else { return Ok(()) };
        let new = program.login(client, self.login.clone()).try_connect().map_err(|failure| format!("{failure:?}"))?;
        if new.parameters != *wanted {
            return Err(format!("direct: {wanted:?}\npooled: {:?}", new.parameters));
        }
        self.clients[client] = Some(Ear::new(new));
        Ok(())
    }

    /// A write that fails shows as a reply that is missing.
    fn send(&mut self, index: usize, step: &Step) {
        let (mut bytes, seat) = (step.bytes(), &mut self.clients[step.client]);
        let client = &mut seat.as_mut().expect("a client that has logged in").client;
        match step.action {
            Action::Cancel => client.cancel(),
            Action::Quit => {
                let _ = client.try_send(&[bytes, terminate()]);
                *seat = None;
            }
            Action::Vanish { after, reset } => {
                bytes.truncate(bytes.len() * after / 1000);
                let _ = client.try_send(&[bytes]);
                if after % 2 == 0 {
                    self.commons.pause();
                }
                seat.take().into_iter().filter(|_| reset).for_each(|ear| ear.client.crash());
            }
            Action::AskInTwo(after) => {
                let rest = bytes.split_off(bytes.len() * after / 1000);
                let _ = client.try_send(&[bytes]);
                self.commons.pause();
                let _ = client.try_send(&[rest]);
                self.unheard.push(index);
            }
            Action::Ask | Action::AskAtOnce => {
                let _ = client.try_send(&[bytes]);
                self.unheard.push(index);
            }
        }
    }

    fn hear(&mut self, index: usize) -> Result<(), Difference> {
        let ear = self.clients[self.transcript.program.steps[index].client].as_mut().expect("a connected client");
        let replies = &self.transcript.outcomes[index].replies;
        for (count, wanted) in replies.iter().enumerate() {
            let found = ear.next();
            if found.as_ref() != Ok(wanted) {
                let circumstances = circumstances(self.transcript, index);
                let is_known = found.as_ref().is_ok_and(|found| ear::is_known_refusal(wanted, found, &circumstances));
                // What was pipelined behind must not commit during the next program.
                while ear.client.within(Duration::from_millis(100), Client::try_read).is_ok() {}
                if is_known {
                    return Err(Difference::new(Some(index + 1), KNOWN_REFUSAL, String::new()));
                }
                let agreed: String = replies[..count].iter().map(|reply| char::from(reply.tag)).collect();
                let kind = format!("{} for {}", found.as_ref().map_or_else(absence, kind_of), kind_of(wanted));
                let found = found.map_or_else(|failure| absence(&failure), |message| format!("{message:?}"));
                let detail = format!("after the replies {agreed:?}\ndirect: {wanted:?}\npooled: {found}");
                return Err(Difference::new(Some(index + 1), &kind, detail.replace("\\x00", "|")));
            }
        }
        let (seen, moved) = mem::take(&mut ear.sightings);
        *self.sightings = (self.sightings.0 + seen, self.sightings.1 + moved);
        // A client's own notifications come before its ReadyForQuery. Those of others may take a moment longer.
        let wanted = &self.transcript.outcomes[index].notifications;
        let differs = |detail| Difference::new(Some(index + 1), "notifications", detail);
        if self.transcript.program.has_notified_by_other(index) {
            ear.await_notifications(wanted.len()).map_err(differs)?;
        }
        if !replies.is_empty() && ear.client.notifications != *wanted {
            return Err(differs(format!("direct: {wanted:?}\npooled: {:?}", ear.client.notifications)));
        }
        Ok(())
    }
}

fn circumstances(Transcript { program, outcomes }: &Transcript, index: usize) -> Circumstances {
    let step = &program.steps[index];
    let own = program.steps[..=index].iter().filter(|other| other.client == step.client);
    let said: Traits = own.map(Step::traits).collect();
    Circumstances {
        has_reset: program.resets_startup_setting(index),
        describes: step.requests.iter().any(|request| matches!(request, Request::DescribeStatement(_))),
        resets_inside: said.contains(Traits::RESETS_UNSEEN) && program.startups[step.client] != 0,
        may_meet_mark: said.contains(Traits::REMEMBERS) && !outcomes[index].was_free,
    }
}

impl Difference {
    fn new(step: Option<usize>, kind: &str, detail: String) -> Self {
        Self { step, kind: kind.to_owned(), detail }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let place = self.step.map_or("at the end".to_owned(), |step| format!("in step {step}"));
        write!(f, "{place}, {}: {}", self.kind, self.detail)
    }
}

fn bystander(step: Option<usize>, detail: String) -> Difference {
    Difference::new(step, "a bystander's read", detail)
}

fn kind_of(message: &Message) -> String {
    let code = b"EN".contains(&message.tag).then(|| SqlError::decode(message).code().to_owned());
    format!("{}{}", char::from(message.tag), code.map_or_else(String::new, |code| format!(" {code}")))
}

fn absence(failure: &Failure) -> String {
    if *failure == Failure::TimedOut { "silence" } else { "a disconnect" }.to_owned()
}
