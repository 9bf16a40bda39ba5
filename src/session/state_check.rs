//! The state check: asking Postgres what a backend holds, and taking its word. [`check_sql`] has the questions.

use super::analysis::Analysis;
use super::backend::Backend;
use super::channels::Channels;
use super::check_sql::{self, Answers, Subject};
use super::client::Session;
use super::env::{Env, Event};
use super::intent::Intent;
use super::owed::{Audience, Note};
use super::peers::Peers;
use super::pins::Pins;
use super::pipeline::{Batch, Blocked};
use super::rules::Rules;
use super::writer::Writer;
use crate::sql::{CustomNames, Effects, Memory, Traits};

/// One step of a check on one backend.
pub struct StateCheck<'a> {
    backend: &'a mut Backend,
}

impl<'a> StateCheck<'a> {
    pub fn on(backend: &'a mut Backend) -> Self {
        Self { backend }
    }

    /// Takes the next step towards knowing what the client holds.
    pub fn ask(self, session: &Session, out: &mut Vec<u8>, env: &mut Env<'_>) {
        let Backend { pipeline, occupancy, marks, .. } = &mut *self.backend;
        if pipeline.batch() == Batch::Inert {
            // The client has parsed and described without a Sync. It will not notice this one.
            Writer::new(pipeline, out).sync(Audience::Private);
            return pipeline.block(Blocked::Answers);
        }
        env.log.state_checks += 1;
        let (doubts, changes) = (occupancy.holdings.doubts(), &occupancy.changes);
        let (mut sql, needs_scan) = (check_sql::pins(doubts), changes.needs_scan(env.rules));
        if doubts.contains(Pins::SETTING) {
            let known = env.rules.base.merged(session.settings.current());
            check_sql::settings(&mut sql, changes.names(), &known, &env.rules.user, needs_scan);
            marks.unconfirmed().iter().for_each(|name| check_sql::defined(&mut sql, name));
            let observer = session.observer(None, env.catalog);
            let foreign = changes.names().iter().filter(|name| marks.is_foreign(name, observer));
            foreign.for_each(|name| check_sql::configured(&mut sql, name));
        }
        self.send(&sql, if needs_scan { Subject::ClientInFull } else { Subject::Client }, out, env.rules);
    }

    /// Asks which of these backends hold advisory locks. The answer comes as an event.
    pub fn scan_locks(self, pids: &[i32], out: &mut Vec<u8>, env: &mut Env<'_>) {
        env.log.state_checks += 1;
        self.send(&check_sql::lock_scan(pids), Subject::LockScan, out, env.rules);
    }

    /// Takes the word of a lock scan since which the backend has run nothing.
    pub fn settle_locks(self, held: bool) {
        let Backend { occupancy, meter, .. } = self.backend;
        occupancy.holdings.settle(if held { Pins::LOCK } else { Pins::empty() });
        meter.attribute_pins(&occupancy.holdings);
    }

    /// Asks a backend that no client has whether it holds anything. Its settings are reset by the cleanup to follow.
    pub fn ask_free(self, out: &mut Vec<u8>, rules: &Rules) {
        self.backend.occupancy.holdings.suspect(Effects::SET);
        self.send(&check_sql::pins(Pins::all()), Subject::FreeBackend, out, rules);
    }

    /// Analyses again, with a catalog that is newer than they are, the statements that the old one could not judge.
    /// If no refresh could be had, they count as dynamic SQL that may have left any mark.
    pub fn resolve(self, session: &mut Session, env: &Env<'_>) {
        let Backend { occupancy, marks, plans, settings, .. } = self.backend;
        let mut note_marks = |session: &mut Session, memory: &Memory, traits| {
            session.marks().note(memory);
            marks.note(memory, traits, session.observer(None, env.catalog), env.known.lessons());
        };
        for text in occupancy.unresolved.take() {
            let hints = Analysis::new(&text, &[], session.settings.dialect(), env.catalog).hints;
            let intent = Intent::new(&hints, &text, None);
            occupancy.holdings.suspect(intent.lasting_effects());
            occupancy.note_settings(&intent, hints.effects, &session.settings, env.rules);
            if let Some(memory) = intent.memory() {
                note_marks(session, &memory, hints.traits);
            }
            plans.note_unseen(hints.traits);
            if hints.traits.contains(Traits::AWAITS_CATALOG) && env.catalog.is_in_doubt() {
                let any = Memory { defines: CustomNames { any: true, ..CustomNames::default() }, ..Memory::default() };
                note_marks(session, &any, hints.traits);
                plans.forget();
                occupancy.holdings.suspect(Effects::SET_ANY);
                occupancy.changes.widen();
            }
        }
        // The code that they ran may have been dropped or replaced by now.
        settings.expect_unnamed();
        if !session.ddl_names().all(|name| occupancy.changes.name(name, env.rules)) {
            occupancy.holdings.pin(Pins::SETTING);
        }
    }

    /// Returns whether what the client holds is now known.
    pub(super) fn hear(mut self, answers: Answers, peers: &mut Peers<'_, '_>) -> bool {
        let backend = &mut *self.backend;
        if answers.statements.is_some_and(|count| count < backend.statement_count()) {
            // `DEALLOCATE` ran inside a function.
            backend.prepared.forget(&mut backend.pipeline);
        }
        let (env, doubts) = (&mut *peers.env, backend.occupancy.holdings.doubts());
        match (answers.subject, &mut peers.client) {
            (Subject::LockScan, _) => {
                env.log.events.push(Event::LockScan((!answers.failed).then_some(answers.holders)))
            }
            (Subject::FreeBackend, _) => {
                backend.is_spoiled |= answers.failed || !answers.held.is_empty();
                env.log.events.extend((!answers.held.is_empty()).then_some(Event::Found(answers.held)));
            }
            (_, None) => {}
            _ if answers.failed => {
                if !backend.occupancy.attempts.may_retry() {
                    backend.occupancy.holdings.settle(doubts);
                    backend.occupancy.holdings.pin(doubts & Pins::SETTING);
                }
            }
            (Subject::Client | Subject::ClientInFull, Some(client)) => {
                let mut held = answers.held;
                if doubts.contains(Pins::SETTING) {
                    self.adopt_settings(&answers, client.session, env);
                    held.set(Pins::SETTING, !client.session.settings.can_be_carried(env.rules));
                }
                self.backend.occupancy.holdings.settle(held);
                if doubts.contains(Pins::LISTEN) {
                    self.adopt_channels(answers.channels, env);
                }
                self.backend.occupancy.attempts.note_success();
                return true;
            }
        }
        false
    }

    fn send(self, sql: &str, subject: Subject, out: &mut Vec<u8>, rules: &Rules) {
        let backend = self.backend;
        backend.send_ending(out);
        let opening = backend.settings.opening_statements(backend.possible_pins().contains(Pins::SETTING), rules);
        let sql = [opening, &[sql]].concat().join(";");
        Writer::new(&mut backend.pipeline, out).query(sql.as_bytes(), Note::Check(Answers::about(subject)));
        backend.pipeline.block(Blocked::Answers);
    }

    fn adopt_settings(&mut self, answers: &Answers, session: &mut Session, env: &Env<'_>) {
        let Backend { occupancy, marks, settings, .. } = &mut *self.backend;
        let (found, is_disarmed) = answers.settings(&occupancy.changes, env.rules);
        for name in &answers.defined {
            marks.confirm(name, env.known.lessons());
            session.marks().define(name);
        }
        // An empty one may be another client's mark.
        let observer = session.observer(None, env.catalog);
        let found = found.filtered(|name| found.get(name) != Some(b"") || !marks.is_foreign(name, observer));
        for name in found.iter().map(|(name, _)| name).filter(|name| name.contains(&b'.')) {
            marks.confirm(name, env.known.lessons());
            session.marks().define(name);
        }
        marks.deny_unconfirmed();
        settings.adopt(&found, answers.subject == Subject::ClientInFull, &mut session.settings, env.rules);
        occupancy.changes.names().iter().for_each(|name| session.settings.note_given(name));
        occupancy.changes.settle();
        if is_disarmed {
            occupancy.timers.disarm();
        }
    }

    /// The client has been found to listen on these.
    fn adopt_channels(&mut self, names: Vec<Box<[u8]>>, env: &mut Env<'_>) {
        let Backend { occupancy, pipeline, settings, .. } = &mut *self.backend;
        if names.is_empty() {
            env.log.events.extend(occupancy.listening.has_joined().then_some(Event::StoppedListening));
            occupancy.listening.settle();
        } else if !occupancy.holdings.lasting().contains(Pins::SESSION) {
            // They pin nothing, but keep the backend from others until they have been handed over.
            occupancy.holdings.settle_channels(false);
            occupancy.holdings.suspect(Effects::LISTEN);
            if !pipeline.is_withholding() {
                let encoding = settings.reported().get("client_encoding").unwrap_or_default();
                env.log.events.push(Event::Listens(Channels::new(names, encoding)));
                pipeline.block(Blocked::Handover);
            }
        }
    }
}
