//! Runs a program on direct connections, and records what pgpin must then show.
//!
//! Steps run one at a time, so one that had to wait for another client would wait for ever. The oracle leaves such
//! steps out. It knows from Postgres exactly who holds something, so if pgpin keeps a backend for a client that holds
//! nothing, a later step goes unanswered and the test fails.

use std::collections::{BTreeMap, HashMap};

use super::commons::Commons;
use super::direct::{Direct, Phase};
use super::program::{Action, Program, Request, Sql, Step, Traits};
use crate::support::{Database, Failure, Message};

pub struct Oracle {
    commons: Commons,
    /// Wiped connections, by user and startup parameters.
    spare: HashMap<(&'static str, usize), Vec<Direct>>,
}

/// The steps that ran, as they ran, and what came of each.
pub struct Transcript {
    pub program: Program,
    pub outcomes: Vec<Outcome>,
}

#[derive(Default)]
pub struct Outcome {
    /// The ParameterStatus of the login, if the step began with one.
    pub greeting: Option<BTreeMap<String, String>>,
    pub replies: Vec<Message>,
    /// All the notifications that its client has had by then, and how many of them it had before the step.
    pub notifications: Vec<(String, String)>,
    pub notified_before: usize,
    /// Whether its client could have gone to any backend, for a step that is one statement.
    pub was_free: bool,
    /// The locks and rows that remain, if a client left that may have changed them.
    pub commons: Option<String>,
    /// Whether the clients now leave a backend free.
    pub vacancy: bool,
}

struct Session {
    direct: Direct,
    /// Of all the statements that it has sent.
    said: Traits,
    /// Whether it had a lock or the like when it was last idle.
    keeps: bool,
}

impl Session {
    fn may_hold_a_backend(&self) -> bool {
        let lingers = self.said.contains(Traits::NEXTVAL | Traits::LASTVAL);
        !self.direct.is_idle() || self.keeps || self.said.contains(Traits::STICKS) || lingers
    }

    fn may_take_a_place(&self, program: &Program) -> bool {
        if program.has_allowance { !self.direct.is_idle() } else { self.may_hold_a_backend() }
    }
}

impl Oracle {
    pub fn new(database: Database) -> Self {
        Self { commons: Commons::new(database), spare: HashMap::new() }
    }

    /// Makes the next program run on new connections.
    pub fn reconnect(&mut self) {
        self.spare.clear();
    }

    pub fn run(&mut self, program: &Program) -> Transcript {
        let mut program = program.clone();
        loop {
            let mut sessions: Vec<_> = program.startups.iter().map(|_| None).collect();
            let result = self.attempt(&program, &mut sessions);
            (0..sessions.len()).for_each(|client| self.dismiss(&program, client, sessions[client].take()));
            let login = self.commons.database.login();
            self.commons.restore(program.traits(), &login).expect("the direct connections to leave no lock");
            match result {
                Ok(transcript) => return transcript,
                Err(fatal) => drop(program.steps.remove(fatal)),
            }
        }
    }

    /// Fails with the index of a step that breaks the protocol so badly that Postgres hangs up, or whose
    /// outcome shows that it should not have been admitted.
    fn attempt(&mut self, program: &Program, sessions: &mut [Option<Session>]) -> Result<Transcript, usize> {
        let mut transcript = Transcript { program: Program { steps: Vec::new(), ..program.clone() }, outcomes: vec![] };
        for (index, step) in program.steps.iter().enumerate() {
            let Some(mut step) = admit(step, sessions, program) else { continue };
            if self.commons.major_version() >= 18 && queries_in_a_batch(&step, sessions[step.client].as_ref()) {
                continue;
            }
            let mut outcome = Outcome::default();
            let mut session = sessions[step.client].take().unwrap_or_else(|| {
                let direct = self.connect(program, step.client);
                outcome.greeting = Some(direct.client().parameters.clone());
                Session { direct, said: Traits::empty(), keeps: false }
            });
            let changes_commons =
                session.may_hold_a_backend() || step.action == Action::Quit && !step.requests.is_empty();
            outcome.was_free = !session.may_hold_a_backend() && step.is_lone();
            if !step.requests.is_empty() && !matches!(step.action, Action::Vanish { .. }) {
                outcome.replies = match session.direct.ask(&mut step) {
                    Ok(replies) => replies,
                    Err(Failure::Closed(_)) => return Err(index),
                    Err(Failure::TimedOut) => panic!("step {} hangs on a direct connection:\n{program}", index + 1),
                };
                session.said |= step.traits();
                outcome.notifications.clone_from(&session.direct.client().notifications);
                outcome.notified_before = session.direct.notified_before;
            }
            if matches!(step.action, Action::Quit | Action::Vanish { .. }) {
                self.dismiss(program, step.client, Some(session));
                outcome.commons = changes_commons.then(|| self.commons.read());
            } else {
                if session.direct.is_idle() && session.said.contains(Traits::KEEPS) && !outcome.replies.is_empty() {
                    session.keeps = session.direct.holds_anything();
                }
                sessions[step.client] = Some(session);
            }
            outcome.vacancy =
                sessions.iter().flatten().filter(|one| one.may_take_a_place(program)).count() < program.pool_size;
            transcript.program.steps.push(step);
            transcript.outcomes.push(outcome);
        }
        Ok(transcript)
    }

    fn connect(&mut self, program: &Program, client: usize) -> Direct {
        let spare = self.spare.entry((program.user, program.startups[client])).or_default();
        let spare = if program.traits().contains(Traits::REMEMBERS) { None } else { spare.pop() };
        spare.unwrap_or_else(|| Direct::new(program.login(client, self.commons.database.login()).connect()))
    }

    fn dismiss(&mut self, program: &Program, client: usize, session: Option<Session>) {
        let spare = self.spare.entry((program.user, program.startups[client])).or_default();
        let wiped = session.map(|session| session.direct.wipe());
        spare.extend(wiped.filter(|_| !program.traits().contains(Traits::REMEMBERS)));
    }
}

/// The step as it can run now, with an outcome that no race decides.
fn admit(step: &Step, sessions: &[Option<Session>], program: &Program) -> Option<Step> {
    let (mut step, pool_size) = (step.clone(), program.pool_size);
    let own = sessions[step.client].as_ref();
    let (phase, said) = own.map_or((Phase::Ready, Traits::empty()), |own| (own.direct.phase, own.said));
    let others = sessions.iter().enumerate().filter(|(client, _)| *client != step.client);
    let others: Vec<_> = others.filter_map(|(_, other)| other.as_ref()).collect();

    // Copy data has no reply, so nothing tells when a trigger has taken its locks.
    if others
        .iter()
        .any(|other| matches!(other.direct.phase, Phase::Copying { .. }) && other.said.contains(Traits::KEEPS))
    {
        return None;
    }
    let holders = others.iter().filter(|other| other.may_take_a_place(program)).count();
    let runs_earlier_text = step.traits().contains(Traits::EXECUTES)
        || step.requests.iter().any(|request| matches!(request, Request::Bind { .. } | Request::Execute { .. }));
    let traits = if runs_earlier_text { step.traits() | said } else { step.traits() };
    // With no allowance, a client that holds nothing yet may not pin the last backend.
    let may_pin = traits.intersects(Traits::KEEPS | Traits::WAITS) && !program.has_allowance;
    let is_full = |holders| holders >= pool_size || may_pin && holders >= (pool_size - 1).max(1);
    step.is_displaced &= !is_full(holders + 1);
    let waits = is_full(holders)
        || others.iter().filter(|other| !other.direct.is_idle()).any(|other| {
            (traits | other.said).contains(Traits::DDL) || (traits & other.said).contains(Traits::VACUUMS)
        });
    // Behind an unanswered statement, pgpin cannot know the settings that a literal is read under.
    let mut parses = step
        .requests
        .iter()
        .enumerate()
        .filter(|(at, request)| matches!(request, Request::Parse { .. }) && (*at > 0 || phase != Phase::Ready));
    let mut companies = step.requests.iter().map(Request::statements).filter(|statements| statements.len() > 1);
    let may_differ = companies
        .any(|company| company.iter().any(|sql| sql.text == "EXECUTE s1") || lists_after_ending(company))
        || traits.contains(Traits::EXECUTES | Traits::CONTROLS)
        || runs_earlier_text && traits.contains(Traits::SHADOWS)
        || traits.contains(Traits::KEEPS_FIRST_CALL) && (traits | said).contains(Traits::CHANGES_PATH_OR_ROLE)
        || traits.contains(Traits::RESETS_ALL) && (traits | said).contains(Traits::LOCAL_DEFAULT)
        || parses.any(|(_, parse)| parse.statements()[0].traits.contains(Traits::LITERAL))
        || traits.contains(Traits::LASTVAL) && (traits | said).contains(Traits::NEXTVAL);

    match step.action {
        Action::Cancel => return (own.is_some() && phase == Phase::Ready).then_some(step),
        Action::Quit if waits || phase != Phase::Ready => step.requests.clear(),
        Action::Quit => {}
        Action::Vanish { .. } if matches!(phase, Phase::Copying { .. }) => {
            step.requests = vec![Request::CopyData("8\n8\n")]
        }
        // Only the last request, which never arrives whole, may be one that would commit the open batch.
        Action::Vanish { .. } if phase != Phase::Ready => {
            step.requests.truncate(step.requests.iter().position(Request::ends_batch).map_or(0, |at| at + 1));
        }
        Action::Vanish { .. } => {}
        _ if waits || may_differ || step.requests.is_empty() => return None,
        _ if Direct::may_crash_postgres(own.map(|own| &own.direct), &step) => return None,
        Action::AskAtOnce if phase == Phase::Ready && is_whole_read(&step) => {}
        Action::AskAtOnce => step.action = Action::Ask,
        Action::Ask | Action::AskInTwo(_) => {}
    }
    let is_copy = |request: &Request| matches!(request, Request::CopyData(_) | Request::CopyDone | Request::CopyFail);
    if matches!(phase, Phase::Copying { .. }) && !step.requests.is_empty() && !step.requests.iter().any(is_copy) {
        step.requests.insert(0, Request::CopyDone);
    }
    Some(step)
}

/// Whether a Query lists the prepared statements after it may have ended a failed transaction, in which pgpin could not
/// put them in place.
fn lists_after_ending(script: &[Sql]) -> bool {
    let ends = |sql: &&Sql| ["COMMIT", "ROLLBACK", "END", "ABORT"].iter().any(|word| sql.text.contains(word));
    script.iter().skip_while(|sql| !ends(sql)).any(|sql| sql.text.contains("pg_prepared_statement"))
}

/// Since Postgres 18, a Query behind an Execute with no Sync leaves a direct connection in a transaction, or wedged.
fn queries_in_a_batch(step: &Step, own: Option<&Session>) -> bool {
    let mut is_open = own.is_some_and(|own| own.direct.phase != Phase::Ready);
    step.requests.iter().any(|request| {
        let was_open = std::mem::replace(&mut is_open, !request.ends_batch());
        was_open && matches!(request, Request::Query(_) | Request::Call { .. })
    })
}

fn is_whole_read(step: &Step) -> bool {
    let runs_a_read = match step.requests.first() {
        Some(Request::Bind { statement, .. }) => statement.starts_with('r'),
        first => first.is_some_and(|first| !first.statements().is_empty()),
    };
    runs_a_read && step.requests.last().is_some_and(Request::ends_batch)
}
