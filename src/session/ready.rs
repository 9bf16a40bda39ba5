//! A ReadyForQuery from the server: what ends with it, and what must be put right before the client hears it.

use super::backend::{Batch, Flight, Withheld};
use super::owed::{Audience, Note, Owed, Purpose};
use super::receive::{Peers, Verdict, unexpected};
use super::run::Portals;
use super::{Backend, Env, Event, Heard, Listener, Pins, Session};
use crate::wire::backend::{self, Status};
use crate::wire::{PgError, Severity, SqlState, frontend};

impl Backend {
    /// Ends the wait that followed [`Event::UnlockRefused`], and says whether the client's answer has now ended.
    pub fn explain(&mut self, session: &mut Session, warning: Option<PgError>, client: &mut Vec<u8>) -> bool {
        if let Some(warning) = warning.filter(|_| !self.is_mid_message()) {
            warning.put(client, Severity::Warning);
        }
        let was_withheld = self.withheld == Withheld::ForWarning;
        if was_withheld {
            self.withheld = Withheld::No;
            self.reconcile(session, client);
            backend::put_ready(client, self.status);
        }
        was_withheld
    }

    pub(super) fn hear_ready(
        &mut self,
        status: Status,
        owed: Owed,
        peers: &mut Peers<'_, '_>,
    ) -> Result<Verdict, PgError> {
        self.status = status;
        if status != Status::Idle && peers.env.rules.forbid_transactions && peers.client.is_some() {
            return Err(PgError::verbatim(
                SqlState::PROTOCOL_VIOLATION,
                "transaction blocks not allowed in statement pooling mode",
            ));
        }
        // Heartbeats may be behind it, but nothing of the client's.
        let is_last = self.batch == Batch::Closed && !self.owed.iter().any(|owed| owed.audience != Audience::Private);
        if is_last {
            self.flight = Flight::default();
        }
        if status == Status::Idle {
            self.end_transaction(is_last, peers);
        }
        match owed.note {
            Note::Question(answers) => {
                let session = peers.client.as_mut().map(|client| &mut *client.session);
                self.hear_answers(session, *answers, peers.server, peers.env);
            }
            Note::Vital if status != Status::Idle => return Err(unexpected(backend::READY)),
            _ => {}
        }
        let repaired = self.withheld == Withheld::ForRepairs && self.owed.is_empty();
        if owed.audience != Audience::Client && !repaired {
            return Ok(Verdict::Swallow);
        }
        self.withheld = Withheld::No;
        let Some(Listener { session, sink, .. }) = &mut peers.client else { return Ok(Verdict::Stop(Heard::Ready)) };
        if owed.message == frontend::QUERY && !repaired {
            session.statements.remove(b"");
        }
        if is_last && self.put_repairs(session, peers.server, peers.env) {
            self.withheld = Withheld::ForRepairs;
            return Ok(Verdict::Swallow);
        }
        if let Some(key) = self.tenancy.refused_unlock.take() {
            peers.env.log.events.push(Event::UnlockRefused(key));
            if is_last {
                self.withheld = Withheld::ForWarning;
                return Ok(Verdict::Swallow);
            }
        }
        self.reconcile(session, sink.buffer());
        backend::put_ready(sink.buffer(), status);
        Ok(Verdict::Stop(Heard::Ready))
    }

    fn end_transaction(&mut self, is_last: bool, peers: &mut Peers<'_, '_>) {
        let ddl = if is_last { self.tenancy.ddl.take() } else { self.tenancy.ddl };
        peers
            .env
            .log
            .events
            .extend(ddl.map(|ddl| Event::CatalogChanged { setters: ddl.setters, defaults: ddl.defaults }));
        if is_last {
            self.tenancy.portals = Portals::default();
            self.drop_aliases();
            (self.tenancy.local_context, self.tenancy.localized, self.tenancy.own_sequences) = (false, false, false);
            if let Some(client) = &peers.client {
                self.linger_for_sequences(client.session, peers.env.now);
            }
        }
    }

    /// Sends what must be put right before the client hears that the backend is ready, and says if there was any.
    fn put_repairs(&mut self, session: &mut Session, out: &mut Vec<u8>, env: &mut Env<'_>) -> bool {
        if self.unsent > 0 && (self.guard_is_due() || self.tenancy.lost_startup) {
            // A `COPY` has failed with a message of its data half sent. The server ignores what fills it up.
            out.resize(out.len() + self.unsent, 0);
            session.dropping = std::mem::take(&mut self.unsent) as u32;
        }
        if self.guard_is_due() {
            self.put_guard_check(out, env.rules);
        } else if let Some(lock) = self.tenancy.borrowed.take() {
            self.put_lock_call(&lock, "advisory_unlock", Note::Vital, out);
        } else if std::mem::take(&mut self.tenancy.just_lost_startup) && self.status == Status::InTransaction {
            self.put_lost_settings(session, out, env.rules);
        } else if self.status == Status::Idle && self.tenancy.lost_startup {
            if self.tenancy.holdings.doubts.contains(Pins::SETTING) {
                self.ask(session, out, env);
                return true;
            }
            self.tenancy.lost_startup = false;
            if !self.needs_replay(session) {
                return false;
            }
            self.put_replay(session, out, env, Purpose::Vital);
            self.put_sync(out, Audience::Private);
        } else {
            return false;
        }
        true
    }
}
