//! Parse, Bind, Describe and Close: a client's statements work on whichever backend it has.
//!
//! A client's own Parse always reaches Postgres, so it fails when it should and sees the schema as it is. A Bind on
//! another backend uses a copy with the same text, context and shape, or makes one.
//!
//! Names are changed when a message is sent, and changed back if Postgres fails or skips it. That is sound within one
//! batch, where a failure skips all that relies on it. A later batch waits for the answer.

use std::sync::Arc;

use super::aliases::executed_name;
use super::backend::Batch;
use super::message::Message;
use super::owed::{Audience, Mismatch, Note, Purpose};
use super::run::{CHANGES_SETTINGS, Intent, Run};
use super::settings::{REPORTED_CONTEXT, UNREPORTED_CONTEXT, is_among, text_sql};
use super::statements::{CopyName, Sharing, Statement, depends_on_context};
use super::submit::{Step, stop_idle_timer};
use super::{Analysis, Backend, Env, Pins, Session, Stop};
use crate::sql::{Effects, Hints, Verb};
use crate::wire::backend::Status;
use crate::wire::frontend::{self, Bind, Parse, Target};
use crate::wire::{Params, PgError, Sink, SqlState, frames};

enum Lookup {
    Found(Arc<Statement>),
    Missing,
    /// An answer that is still owed decides.
    Unsettled,
}

impl Backend {
    pub(super) fn submit_parse(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        following: &[u8],
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        let parse = Parse::read(message.body())?;
        if !parse.name.is_empty() && self.flight.named {
            return Ok(self.stall(out.buffer()));
        }
        let analysis = session.analyze_head(parse.text, parse.types, env.catalog);
        if self.pooled {
            self.put_local_settings(session, &analysis.hints, parse.text, out.buffer());
        } else if let Some(name) = executed_name(&analysis.hints) {
            if self.flight.named {
                return Ok(self.stall(out.buffer()));
            }
            self.put_alias_of(session, name, out.buffer());
        }
        env.log.client_parses += 1;
        env.log.server_parses += 1;
        self.batch = self.batch.max(Batch::Inert);
        if let Some(error) = session.objection_to(parse.name, env) {
            // An error in the text itself comes first.
            self.put_scratch(out.buffer(), parse.text, parse.types, Purpose::Prefix);
            self.fail_message(session, message, error, out.buffer());
            return Ok(None);
        }
        if self.may_be_from_sql(parse.name) {
            // This fails if `PREPARE` has taken the name.
            self.put_parse(out.buffer(), parse, Purpose::Prefix);
            self.put_close(out.buffer(), Target::Statement(parse.name), Purpose::Prefix);
        }
        self.tenancy.expects_bind = true;
        stop_idle_timer(message, out.buffer());
        let settled = self.context_is_settled();
        let mut statement = Statement::new(message.body(), parse, analysis, session, settled, env.known);
        if self.flight.effects.intersects(CHANGES_SETTINGS) {
            // What was last reported may be out of date, so a copy is parsed under the settings of its own moment.
            statement.reported = Params::default();
        }
        let statement = Arc::new(statement);
        if parse.name.is_empty() {
            out.relay(message.frame);
            self.unnamed.on_server = Some(Arc::clone(&statement));
            self.unnamed.in_batch = Some(Arc::clone(&statement));
            self.unnamed.in_flight = true;
            let describes = describes_next(following).filter(|_| !statement.is_described_once());
            self.unnamed.awaits_columns = describes == Some(Target::Portal(b""));
            let undescribed = describes.is_none().then(|| Arc::clone(&statement));
            self.owe(frontend::PARSE, Audience::Client, Note::Parsed(statement));
            if let Some(statement) = undescribed {
                self.put_describe(CopyName::UNNAMED, statement, Audience::Prefix, Mismatch::Ignore, out.buffer());
            }
        } else {
            session.statements.insert(Arc::clone(&statement));
            self.flight.naming = true;
            let name = self.name_copy(&statement, env);
            Parse { name: name.as_bytes(), ..parse }.put(out.buffer());
            self.owe(frontend::PARSE, Audience::Client, Note::Parsed(Arc::clone(&statement)));
            self.put_describe(name, statement, Audience::Prefix, Mismatch::Ignore, out.buffer());
        }
        Ok(None)
    }

    pub(super) fn submit_bind(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        following: &[u8],
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        let bind = Bind::read(message.body())?;
        let statement = match self.look_up(session, bind.statement, env) {
            Lookup::Found(statement) => statement,
            Lookup::Unsettled => return Ok(self.stall(out.buffer())),
            Lookup::Missing => return self.submit_foreign_bind(session, message, bind, out, env),
        };
        let intent = Intent::new(&statement.analysis.hints, statement.text(), Some(bind));
        let stop = match self.flight.named && intent.names_statements() {
            true => self.stall(out.buffer()),
            false => self.gate(session, &intent, out.buffer(), env),
        };
        if stop.is_some() {
            return Ok(stop);
        }
        let on_mismatch = |is_alone| match is_alone && intent.effects.is_empty() && ends_with_this_statement(following)
        {
            true => Mismatch::DropAnswer,
            false => Mismatch::FailNext,
        };
        let Some(name) = self.ensure_copy(session, &statement, on_mismatch, out.buffer(), env) else {
            return Ok(Some(Stop::Stalled));
        };
        let (mut run, splices) = self.start(session, &intent, out.buffer(), env);
        let name = match splices.for_portal(&mut run) {
            Some(text) => self.put_scratch(out.buffer(), text.as_bytes(), statement.types(), Purpose::Prefix),
            None => name.as_bytes(),
        };
        self.send_bind(Bind { statement: name, ..bind }, message, run, out, env);
        self.owe(frontend::BIND, Audience::Client, Note::Bound(statement));
        Ok(None)
    }

    /// A Bind of a name that the client has not parsed. SQL's `PREPARE` may have made it.
    fn submit_foreign_bind(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        bind: Bind<'_>,
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        if !self.may_be_from_sql(bind.statement) {
            self.fail_message(session, message, no_such_statement(bind.statement), out.buffer());
            return Ok(None);
        }
        let hints = Hints { effects: Effects::UNKNOWN | Effects::IMPURE, first: Verb::Other, ..Hints::default() };
        let (run, _) = self.start(session, &Intent::new(&hints, b"", Some(bind)), out.buffer(), env);
        self.send_bind(bind, message, run, out, env);
        self.owe(frontend::BIND, Audience::Client, Note::None);
        Ok(None)
    }

    fn send_bind(&mut self, bind: Bind<'_>, message: Message<'_>, run: Run, out: &mut dyn Sink, env: &mut Env<'_>) {
        stop_idle_timer(message, out.buffer());
        bind.put_names(out.buffer(), message.missing);
        out.relay(bind.arguments);
        self.unsent = message.missing;
        self.batch = Batch::Open;
        self.tenancy.portals.insert(bind.portal, run);
        env.log.binds += 1;
    }

    pub(super) fn submit_describe(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        out: &mut Vec<u8>,
        env: &mut Env<'_>,
    ) -> Step {
        if let Target::Statement(name) = Target::read(message.body())? {
            match self.look_up(session, name, env) {
                Lookup::Unsettled => return Ok(self.stall(out)),
                Lookup::Found(statement) => {
                    if let Some(name) = executed_name(&statement.analysis.hints).filter(|_| !self.pooled) {
                        self.put_alias_of(session, name, out);
                    }
                    let Some(name) = self.ensure_copy(session, &statement, |_| Mismatch::FailDescribe, out, env) else {
                        return Ok(Some(Stop::Stalled));
                    };
                    self.put_describe(name, statement, Audience::Client, Mismatch::Ignore, out);
                    return Ok(None);
                }
                Lookup::Missing if self.may_be_from_sql(name) => {}
                Lookup::Missing => {
                    self.fail_message(session, message, no_such_statement(name), out);
                    return Ok(None);
                }
            }
        }
        let note = match (std::mem::take(&mut self.unnamed.awaits_columns), self.owed.back().map(|owed| &owed.note)) {
            (true, Some(Note::Bound(statement))) => Note::Columns(Arc::clone(statement)),
            _ => Note::None,
        };
        self.send_as_is(message, note, out);
        Ok(None)
    }

    pub(super) fn submit_close(&mut self, session: &mut Session, message: Message<'_>, out: &mut Vec<u8>) -> Step {
        let mut note = Note::None;
        match Target::read(message.body())? {
            Target::Portal(name) => {
                self.tenancy.portals.take(name);
                self.tenancy.holdings.suspect(Effects::CLOSE);
            }
            Target::Statement(name) if self.is_unsettled(name) => {
                return Ok(self.stall(out));
            }
            Target::Statement(name) => {
                match session.statements.remove(name) {
                    Some(statement) => {
                        self.forget_alias(&statement.name);
                        note = Note::Closed(statement);
                    }
                    None => self.tenancy.holdings.suspect(Effects::DEALLOCATE),
                }
                self.flight.naming |= !name.is_empty();
                if name.is_empty() {
                    (self.unnamed.on_server, self.unnamed.in_batch, self.unnamed.in_flight) = (None, None, true);
                }
                self.guard_own_names(name);
            }
        }
        // The client's name means nothing to the server, unless SQL has used it, so this is answered and no more.
        self.send_as_is(message, note, out);
        Ok(None)
    }

    /// A client may find pgpin's statements in `pg_prepared_statements`, and close one.
    pub(super) fn guard_own_names(&mut self, closed: &[u8]) {
        if closed.starts_with(b"pgpin_") {
            self.copies.forget();
        }
    }

    fn send_as_is(&mut self, message: Message<'_>, note: Note, out: &mut Vec<u8>) {
        out.extend_from_slice(message.frame);
        self.owe(message.tag, Audience::Client, note);
        self.batch = self.batch.max(Batch::Inert);
    }

    /// Whether what this name stands for depends on an answer that is still owed.
    fn is_unsettled(&self, name: &[u8]) -> bool {
        self.flight.named || (name.is_empty() && self.unnamed.in_flight)
    }

    fn may_be_from_sql(&self, name: &[u8]) -> bool {
        !name.is_empty() && self.tenancy.holdings.touched.contains(Pins::PREPARED)
    }

    fn look_up(&mut self, session: &mut Session, name: &[u8], env: &Env<'_>) -> Lookup {
        if name.is_empty()
            && let Some(statement) = &self.unnamed.in_batch
            && statement.analysis.generation == env.catalog.generation()
        {
            return Lookup::Found(Arc::clone(statement));
        }
        if self.is_unsettled(name) {
            return Lookup::Unsettled;
        }
        let Some(mut statement) = session.current_statement(name, env).cloned() else { return Lookup::Missing };
        // Postgres may analyse a copy again at any Bind, under the settings of that moment. Others must not get that.
        if statement.sharing == Sharing::InContext
            && (statement.context != session.context || !self.context_is_settled())
        {
            statement = Arc::new(Statement::clone(&statement).into_private());
            session.statements.insert(Arc::clone(&statement));
        }
        Lookup::Found(statement)
    }

    /// Whether the settings that affect parsing are, on the server, what the session thinks they are.
    fn context_is_settled(&self) -> bool {
        let holdings = &self.tenancy.holdings;
        let is_unread = holdings.doubts.contains(Pins::SETTING)
            && (holdings.scan || holdings.names.iter().any(|name| is_among(name, &UNREPORTED_CONTEXT)));
        !is_unread && !self.tenancy.local_context && !self.flight.effects.intersects(CHANGES_SETTINGS)
    }

    pub(super) fn find_copy(&mut self, statement: &Arc<Statement>) -> Option<CopyName> {
        if self.pooled || statement.name.is_empty() {
            let is_there = self.unnamed.on_server.as_ref().is_some_and(|there| Arc::ptr_eq(there, statement));
            return is_there.then_some(CopyName::UNNAMED);
        }
        self.copies.find(statement)
    }

    /// Behind a transaction pooler every copy is the unnamed statement, which leaves nothing behind.
    fn name_copy(&mut self, statement: &Arc<Statement>, env: &Env<'_>) -> CopyName {
        if self.pooled || statement.name.is_empty() {
            self.unnamed.on_server = Some(Arc::clone(statement));
            return CopyName::UNNAMED;
        }
        self.copies.add(statement, env.rules.statements_per_backend)
    }

    /// The name of a copy of the statement, which is made if need be; `None` if its shape must be checked first.
    /// `on_mismatch` is told whether the statement would be the first of its transaction.
    fn ensure_copy(
        &mut self,
        session: &Session,
        statement: &Arc<Statement>,
        on_mismatch: impl FnOnce(bool) -> Mismatch,
        out: &mut Vec<u8>,
        env: &mut Env<'_>,
    ) -> Option<CopyName> {
        if self.pooled {
            self.put_local_settings(session, &statement.analysis.hints, statement.text(), out);
        }
        if let Some(name) = self.find_copy(statement) {
            return Some(name);
        }
        let is_alone = self.status == Status::Idle
            && self.batch != Batch::Open
            && self.owed.iter().all(|owed| owed.audience != Audience::Client);
        let mismatch = statement.columns().map_or(Mismatch::Ignore, |_| on_mismatch(is_alone));
        let name = self.name_copy(statement, env);
        self.in_context_of(session, statement, out, |backend, out| {
            Parse { name: name.as_bytes(), text: statement.text(), types: statement.types() }.put(out);
            backend.owe(frontend::PARSE, Audience::Prefix, Note::Copied(Arc::clone(statement)));
            backend.put_describe(name, Arc::clone(statement), Audience::Prefix, mismatch, out);
        });
        env.log.server_parses += 1;
        self.flight.naming = true;
        if matches!(mismatch, Mismatch::FailNext | Mismatch::FailDescribe) {
            self.raise_barrier(out);
            return None;
        }
        Some(name)
    }

    /// Lets `parse` send a statement's text again, to be read as it was the first time.
    pub(super) fn in_context_of(
        &mut self,
        session: &Session,
        statement: &Statement,
        out: &mut Vec<u8>,
        parse: impl FnOnce(&mut Self, &mut Vec<u8>),
    ) {
        let Some((there, back)) = self.context_detour(session, statement) else { return parse(self, out) };
        self.put_once(out, there.as_bytes(), Purpose::Prefix);
        parse(self, out);
        self.put_once(out, back.as_bytes(), Purpose::Prefix);
    }

    /// If the session's settings have changed since the Parse, the statements that put the old ones in force for a
    /// moment, and that take them back, so that the copy's literals mean what they meant.
    fn context_detour(&self, session: &Session, statement: &Statement) -> Option<(String, String)> {
        let is_unsure = self.flight.effects.intersects(CHANGES_SETTINGS);
        if self.pooled || (statement.context == session.context && !is_unsure) || !depends_on_context(statement.text())
        {
            return None;
        }
        let (mut there, mut back) = (Vec::new(), Vec::new());
        for name in REPORTED_CONTEXT {
            let Some(old) = statement.reported.get(name) else { continue };
            if is_unsure || session.reported.get(name) != Some(old) {
                let set = |name: &str, value: &str| format!("pg_catalog.set_config('{name}', {value}, true)");
                let get = |name: &str| format!("pg_catalog.current_setting('{name}')");
                let saved = format!("pgpin.saved_{name}");
                there.extend([set(&saved, &get(name)), set(name, &text_sql(old))]);
                back.push(set(name, &get(&saved)));
            }
        }
        (!back.is_empty()).then(|| (format!("SELECT {}", there.join(", ")), format!("SELECT {}", back.join(", "))))
    }

    fn put_describe(
        &mut self,
        name: CopyName,
        statement: Arc<Statement>,
        audience: Audience,
        mismatch: Mismatch,
        out: &mut Vec<u8>,
    ) {
        Target::Statement(name.as_bytes()).put(out, frontend::DESCRIBE);
        self.owe(frontend::DESCRIBE, audience, Note::Shape { statement, mismatch, types: Box::default() });
        self.batch = self.batch.max(Batch::Inert);
    }
}

impl Session {
    /// The statement of that name, with hints from the present catalog.
    pub(super) fn current_statement(&mut self, name: &[u8], env: &Env<'_>) -> Option<&Arc<Statement>> {
        let statement = self.statements.get(name)?;
        if statement.analysis.generation != env.catalog.generation() {
            let analysis = Analysis::new(statement.text(), statement.analysis.dialect, env.catalog);
            let mut statement = Statement::clone(statement);
            statement.analysis = analysis.with_types(statement.types(), env.catalog);
            self.statements.insert(Arc::new(statement));
        }
        self.statements.get(name)
    }

    /// Why a statement cannot be given this name.
    pub(super) fn objection_to(&self, name: &[u8], env: &Env<'_>) -> Option<PgError> {
        let limit = env.rules.statements_per_client;
        if name.is_empty() {
            None
        } else if self.statements.get(name).is_some() {
            let message = format_args!("prepared statement \"{}\" already exists", String::from_utf8_lossy(name));
            Some(PgError::verbatim(SqlState::DUPLICATE_STATEMENT, message))
        } else if self.statements.len() >= limit {
            let error = PgError::new(SqlState::CONFIGURATION_LIMIT_EXCEEDED, "too many prepared statements")
                .detail(format_args!("This connection has {limit}."))
                .hint("Close those that are no longer needed, or raise statements_per_client.");
            Some(error)
        } else {
            None
        }
    }
}

/// Whether the messages after a Bind just run it and end the batch.
fn ends_with_this_statement(following: &[u8]) -> bool {
    let mut tags = frames(following).map(|(tag, _)| tag).skip_while(|&tag| tag == frontend::DESCRIBE);
    (tags.next(), tags.next()) == (Some(frontend::EXECUTE), Some(frontend::SYNC))
}

/// The Describe, among the messages after an unnamed Parse, by which the client asks for its columns, as drivers do.
fn describes_next(following: &[u8]) -> Option<Target<'static>> {
    let mut messages = frames(following);
    let (mut next, mut is_bound) = (messages.next()?, false);
    if let (frontend::BIND, [0, 0, ..]) = next {
        (next, is_bound) = (messages.next()?, true);
    }
    match next {
        (frontend::DESCRIBE, b"S\0") => Some(Target::Statement(b"")),
        (frontend::DESCRIBE, b"P\0") if is_bound => Some(Target::Portal(b"")),
        _ => None,
    }
}

fn no_such_statement(name: &[u8]) -> PgError {
    let message = match name {
        [] => "unnamed prepared statement does not exist".into(),
        _ => format!("prepared statement \"{}\" does not exist", String::from_utf8_lossy(name)),
    };
    PgError::verbatim(SqlState::INVALID_STATEMENT_NAME, message).with(b'R', "FetchPreparedStatement")
}

/// Postgres's own error, field for field: drivers look at the routine's name before they prepare again.
pub(super) fn changed_result_type() -> PgError {
    PgError::verbatim(SqlState::FEATURE_NOT_SUPPORTED, "cached plan must not change result type")
        .with(b'F', "plancache.c")
        .with(b'L', 0)
        .with(b'R', "RevalidateCachedQuery")
}
