//! A client's messages on their way to its backend.

use std::sync::Arc;

use super::backend::Backend;
use super::client::{Session, Skip};
use super::env::Env;
use super::errors::no_such_statement;
use super::gate::{Gate, Halt, Stop};
use super::intent::{CHANGES_SETTINGS, Intent};
use super::message::{Message, ends_with_this_statement};
use super::occupancy::Stage;
use super::owed::{Audience, Mismatch, Note};
use super::pins::Pins;
use super::pipeline::{Batch, Unsettled};
use super::prepared::describe;
use super::run::Run;
use super::statements::{Sharing, Statement, executed_name};
use super::timers::Since;
use super::writer::{Internal, Purpose, Writer};
use crate::sql::{Effects, Hints, Traits, Verb};
use crate::wire::backend::Status;
use crate::wire::frontend::{self, Bind, Parse, Target};
use crate::wire::{Fields, Params, PgError, Sink};

/// `Ok` if the message has been dealt with.
type Step = Result<(), Halt>;

impl Backend {
    /// Sends on as much of `input` as can go now, and says how much that was. An error ends the client.
    pub fn submit(
        &mut self,
        session: &mut Session,
        input: &[u8],
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Result<(usize, Stop), PgError> {
        if !self.pipeline.is_running() {
            self.meter.restart(env.now);
        }
        let mut at = 0;
        loop {
            let is_in_bulk = |backend: &Self| backend.pipeline.unsent() > 0 || backend.pipeline.is_copying();
            if is_in_bulk(self) {
                at += self.pipeline.send_bulk(&input[at..], out)?;
                if is_in_bulk(self) {
                    let leaves = self.pipeline.unsent() == 0 && input.get(at) == Some(&frontend::TERMINATE.0);
                    return Ok((at, if leaves { Stop::Terminate } else { Stop::NeedsInput }));
                }
            }
            if self.pipeline.blocked().is_some() {
                let leaves = session.carry_over() == 0 && input.get(at) == Some(&frontend::TERMINATE.0);
                return Ok((at, if leaves { Stop::Terminate } else { Stop::Stalled }));
            }
            let Some(message) = session.next_message(input, &mut at, env)? else { return Ok((at, Stop::NeedsInput)) };
            let admitted =
                if session.is_listening() { self.admit_listener(session, &input[at..], out, env) } else { Ok(()) };
            match admitted
                .and_then(|()| self.submit_message(session, message, &input[at + message.frame.len()..], out, env))
            {
                Ok(()) => {}
                Err(Halt::Stop(stop)) => return Ok((at, stop)),
                Err(Halt::AwaitAnswers) => {
                    Writer::new(&mut self.pipeline, out).await_answers();
                    return Ok((at, Stop::Stalled));
                }
                Err(Halt::Fail(error)) => {
                    session.count_refusal(message, &error, self.meter.take_wait(), env);
                    self.fail_message(session, message, error, out);
                }
                Err(Halt::Refuse(error)) => self.refuse_message(session, message, error, out, env),
                Err(Halt::Fatal(error)) => return Err(error),
            }
            at += message.frame.len();
        }
    }

    fn submit_message(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        following: &[u8],
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        match message.tag {
            frontend::TERMINATE => return Err(Halt::Stop(Stop::Terminate)),
            frontend::FLUSH => {
                Writer::new(&mut self.pipeline, out).flush();
                return Ok(());
            }
            frontend::SYNC if session.is_skipping() || self.occupancy.stage != Stage::New => self.send_ending(out),
            // Whether a Query is answered depends on whether the messages before it fail.
            _ if message.is_simple() && self.pipeline.batch() != Batch::Closed && self.pipeline.owes_client() => {
                return Err(Halt::AwaitAnswers);
            }
            _ => self.open_batch(session, out, env)?,
        }
        if self.occupancy.may_need_repairs() {
            self.pipeline.unsettle(Unsettled::NEXT_BATCH);
        }
        if let Some(error) = self.occupancy.admission.take_refusal().filter(|_| message.tag != frontend::SYNC) {
            return Err(Halt::Refuse(error));
        }
        match message.tag {
            frontend::QUERY => self.submit_query(session, message, out, env),
            frontend::PARSE => self.submit_parse(session, message, following, out, env),
            frontend::BIND => self.submit_bind(session, message, following, out, env),
            frontend::DESCRIBE => self.submit_describe(session, message, out, env),
            frontend::CLOSE => self.submit_close(session, message, out),
            frontend::EXECUTE => self.submit_execute(session, message, out, env),
            frontend::FUNCTION_CALL => self.submit_call(session, message, out, env),
            _ => {
                session.set_skip(Skip::No);
                Writer::new(&mut self.pipeline, out).sync(Audience::Client);
                Ok(())
            }
        }
    }

    fn submit_query(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        let text = message.text()?;
        let analysis = session.take_analysis(text, &[], env.catalog);
        let intent = Intent::new(&analysis.hints, text, None);
        // Aliases are made otherwise inside a transaction than outside one.
        let may_alias = session.statement_count() > 0
            && (intent.effects.contains(Effects::EXECUTE) || intent.has(Traits::READS_STATEMENTS));
        let is_unsettled = (intent.names_statements() && self.pipeline.is_unsettled(Unsettled::NAMES))
            || (intent.names_statements() && may_alias && self.is_running())
            || (self.may_misread(&intent) && !self.pipeline.owes_nothing());
        let admitted = if is_unsettled {
            Err(Halt::AwaitAnswers)
        } else {
            Gate::new(self, session, &intent, out, env).admit(false)
        };
        if let Err(halt) = admitted {
            session.keep_analysis(analysis);
            return Err(halt);
        }
        let (mut run, splices) = self.start(session, &intent, &[], out, env);
        let call = self.meter.call(&intent, &self.occupancy.holdings, &session.settings, env);
        self.meter.send(call);
        stop_idle_timer(message, out.buffer());
        match splices.is_empty() {
            true => out.relay(message.frame),
            false => {
                frontend::put_query(out.buffer(), &splices.apply(text));
                run.watch().shifts = splices.shifts(text, session.settings.dialect());
            }
        }
        self.pipeline.unnamed.on_server = None;
        self.pipeline.unsettle(Unsettled::UNNAMED);
        if run.needs_answer() {
            self.pipeline.unsettle(Unsettled::NEXT_BATCH);
        }
        self.pipeline.owe_request(message.tag, Note::Run(run));
        Ok(())
    }

    fn submit_call(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        let hints = env.catalog.function_by_oid(Fields(message.body()).i32()? as u32);
        let intent = Intent::new(&hints, b"", None);
        // A fast-path call is not judged until it has a backend, so nothing is kept for it in the pool.
        self.clear();
        Gate::new(self, session, &intent, out, env).admit(false)?;
        self.prepare_to_parse(session, &hints, false, out, env);
        let (run, _) = self.start(session, &intent, &[], out, env);
        self.meter.send_function_call(&session.settings, env);
        out.relay(message.frame);
        self.pipeline.owe_request(message.tag, Note::Run(run));
        Ok(())
    }

    fn submit_parse(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        following: &[u8],
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        let parse = Parse::read(message.body())?;
        let are_names_unsettled = self.pipeline.is_unsettled(Unsettled::NAMES);
        if !parse.name.is_empty() && are_names_unsettled {
            return Err(Halt::AwaitAnswers);
        }
        let analysis = session.take_analysis(parse.text, parse.types, env.catalog);
        if are_names_unsettled && executed_name(&analysis.hints).is_some() {
            return Err(Halt::AwaitAnswers);
        }
        self.prepare_to_parse(session, &analysis.hints, true, out, env);
        env.log.client_parses += 1;
        env.log.server_parses += 1;
        let (is_settled, may_be_from_sql) = (self.context_is_settled(), self.may_be_from_sql(parse.name));
        let writer = &mut Writer::new(&mut self.pipeline, out);
        writer.pipeline.extend_batch(Batch::Inert);
        if let Some(error) = session.statements.objection_to(parse.name, env.rules.statements_per_client) {
            // An error in the text itself comes first.
            writer.scratch(parse.text, parse.types, Purpose::Prefix);
            return Err(Halt::Fail(error));
        }
        if may_be_from_sql {
            // This fails if `PREPARE` has taken the name.
            writer.parse(parse, Purpose::Prefix);
            writer.close(Target::Statement(parse.name), Purpose::Prefix);
        }
        self.occupancy.await_bind(env.now);
        stop_idle_timer(message, writer.out.buffer());
        let mut statement = Statement::new(message.body(), parse, analysis, &session.settings, is_settled, env.known);
        if writer.pipeline.flight().effects.intersects(CHANGES_SETTINGS) {
            // What was last reported may be out of date, so a copy is parsed under the settings of its own moment.
            statement.reported = Params::default();
        }
        let statement = Arc::new(statement);
        if !parse.name.is_empty() {
            session.statements.insert(Arc::clone(&statement));
        }
        self.prepared.parse(statement, message, parse, following, writer, env);
        Ok(())
    }

    fn submit_bind(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        following: &[u8],
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        let bind = Bind::read(message.body())?;
        let Some(statement) = self.look_up(session, bind.statement, env)? else {
            // What goes in front of it depends on whether the transaction has failed.
            if self.pipeline.is_enclosed() && self.pipeline.owes_client() {
                return Err(Halt::AwaitAnswers);
            }
            let effects = Effects::UNKNOWN | Effects::IMPURE;
            let hints = Hints { effects, first: Verb::Other, lone: true, ..Hints::default() };
            let intent = Intent::new(&hints, b"", Some(bind));
            self.prepare_to_parse(session, &hints, false, out, env);
            let (run, _) = self.start(session, &intent, &[], out, env);
            let call = self.meter.call(&intent, &self.occupancy.holdings, &session.settings, env);
            self.meter.bind(bind.portal, call);
            self.send_bind(bind, message, run, out, env);
            self.pipeline.owe(frontend::BIND, Audience::Client, Note::None);
            return Ok(());
        };
        let intent = Intent::new(&statement.analysis.hints, statement.text(), Some(bind));
        if intent.names_statements() && self.pipeline.is_unsettled(Unsettled::NAMES) {
            return Err(Halt::AwaitAnswers);
        }
        let ends_batch = ends_with_this_statement(following);
        Gate::new(self, session, &intent, out, env).admit(!ends_batch)?;
        let on_mismatch = |is_alone| match is_alone && intent.effects.is_empty() && ends_batch {
            true => Mismatch::DropAnswer,
            false => Mismatch::FailNext,
        };
        self.prepare_to_parse(session, intent.hints, false, out, env);
        let writer = &mut Writer::new(&mut self.pipeline, out);
        let copy = self.prepared.ensure_copy(&statement, on_mismatch, &session.settings, writer, env);
        let copy = copy.ok_or(Halt::AwaitAnswers)?;
        let (mut run, splices) = self.start(session, &intent, statement.types(), out, env);
        let call = self.meter.call(&intent, &self.occupancy.holdings, &session.settings, env);
        self.meter.bind(bind.portal, call);
        let name = match splices.for_portal(&mut run) {
            Some(text) => {
                Writer::new(&mut self.pipeline, out).scratch(text.as_bytes(), statement.types(), Purpose::Prefix)
            }
            None if intent.has(Traits::READS_STATEMENTS) && self.prepared.has_alias(&statement.name) => &statement.name,
            None => copy.as_bytes(),
        };
        self.send_bind(Bind { statement: name, ..bind }, message, run, out, env);
        self.pipeline.owe(frontend::BIND, Audience::Client, Note::Bound(statement));
        Ok(())
    }

    fn send_bind(&mut self, bind: Bind<'_>, message: Message<'_>, run: Run, out: &mut dyn Sink, env: &mut Env<'_>) {
        if message.missing > 0 {
            // The rest may take longer than the lease, so the server must show that it has got this far.
            Writer::new(&mut self.pipeline, out)
                .close(Target::Portal(b"pgpin is sending a long message"), Purpose::Prefix);
        }
        stop_idle_timer(message, out.buffer());
        bind.put_names(out.buffer(), message.missing);
        out.relay(bind.arguments);
        self.pipeline.expect_rest(message.missing);
        self.pipeline.extend_batch(Batch::Open);
        self.occupancy.portals.insert(bind.portal, run);
        env.log.binds += 1;
    }

    fn submit_execute(
        &mut self,
        session: &Session,
        message: Message<'_>,
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        let mut fields = Fields(message.body());
        let (portal, limit) = (fields.str()?, fields.i32().unwrap_or(0));
        self.meter.execute(portal, limit.max(0) as u32, &session.settings, env);
        let mut run = self.occupancy.portals.take(portal);
        let (sequel, needs_answer) = (run.take_sequel(), run.needs_answer());
        // Its Bind may have been answered long ago.
        if run.watch.as_ref().is_some_and(|watch| watch.frees_names) {
            self.pipeline.unsettle(Unsettled::NAMES);
            self.pipeline.forget_own_statements();
        }
        let timers = &mut self.occupancy.timers;
        if run.watch.as_ref().is_some_and(|watch| watch.uses_timers) && !timers.are_due(Status::InTransaction) {
            let mut writer = Writer::new(&mut self.pipeline, out);
            timers
                .reveal(writer.pipeline.is_enclosed(), Since::Nothing, &session.settings, env.rules)
                .iter()
                .for_each(|sql| writer.once(sql, Purpose::Prefix));
            writer.pipeline.unsettle(Unsettled::NEXT_BATCH);
        }
        self.occupancy.mobility.note_execute(message.body());
        out.buffer().extend_from_slice(message.frame);
        self.pipeline.owe(frontend::EXECUTE, Audience::Client, Note::Run(run));
        self.pipeline.extend_batch(Batch::Open);
        let mut writer = Writer::new(&mut self.pipeline, out);
        for (chore, sql) in sequel {
            writer.once(&sql, Purpose::Prefix);
            writer.pipeline.note_chore(chore);
        }
        if needs_answer {
            writer.await_answers();
        }
        Ok(())
    }

    fn submit_describe(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) -> Step {
        if let Target::Statement(name) = Target::read(message.body())?
            && let Some(statement) = self.look_up(session, name, env)?
        {
            self.prepare_to_parse(session, &statement.analysis.hints, true, out, env);
            let writer = &mut Writer::new(&mut self.pipeline, out);
            let copy =
                self.prepared.ensure_copy(&statement, |_| Mismatch::FailDescribe, &session.settings, writer, env);
            describe(copy.ok_or(Halt::AwaitAnswers)?, statement, Audience::Client, Mismatch::Ignore, writer);
            return Ok(());
        }
        let awaits_columns = std::mem::take(&mut self.pipeline.unnamed.awaits_columns);
        let note = match self.pipeline.last().map(|owed| &owed.note) {
            Some(Note::Bound(statement)) if awaits_columns => Note::Columns(Arc::clone(statement)),
            _ => Note::None,
        };
        self.send_as_is(message, note, out);
        Ok(())
    }

    fn submit_close(&mut self, session: &mut Session, message: Message<'_>, out: &mut dyn Sink) -> Step {
        let mut note = Note::None;
        match Target::read(message.body())? {
            Target::Portal(name) => {
                self.occupancy.portals.take(name);
                self.occupancy.holdings.suspect(Effects::CLOSE);
            }
            Target::Statement(name) if self.is_unsettled(name) => return Err(Halt::AwaitAnswers),
            Target::Statement(name) => {
                match session.statements.remove(name) {
                    Some(statement) => {
                        self.prepared.forget_alias(&statement.name);
                        note = Note::Closed(statement);
                    }
                    None => self.occupancy.holdings.suspect(Effects::DEALLOCATE),
                }
                if name.is_empty() {
                    self.pipeline.unnamed = Default::default();
                }
                self.pipeline.unsettle(if name.is_empty() { Unsettled::UNNAMED } else { Unsettled::NAMES_AFTER_BATCH });
            }
        }
        // The client's name means nothing to the server, unless SQL has used it, so this is answered and no more.
        self.send_as_is(message, note, out);
        Ok(())
    }

    fn send_as_is(&mut self, message: Message<'_>, note: Note, out: &mut dyn Sink) {
        out.buffer().extend_from_slice(message.frame);
        self.pipeline.owe(message.tag, Audience::Client, note);
        self.pipeline.extend_batch(Batch::Inert);
    }

    /// Sends what must be in place before a statement with these hints is parsed, or if `is_described`, described.
    #[inline]
    fn prepare_to_parse(
        &mut self,
        session: &Session,
        hints: &Hints,
        is_described: bool,
        out: &mut dyn Sink,
        env: &Env<'_>,
    ) {
        let writer = &mut Writer::new(&mut self.pipeline, out);
        if let Some(pooler) = &mut self.pooler {
            let statements = pooler.statements_before(hints, &session.settings, writer.pipeline);
            statements.iter().for_each(|sql| writer.once(sql, Purpose::Prefix));
        } else if let Some(name) = executed_name(hints).filter(|_| is_described) {
            self.prepared.put_alias(name, &session.statements, &session.settings, writer);
        } else if let Some(memory) = hints.memory.as_ref().filter(|_| hints.traits.contains(Traits::SHOWS)) {
            for (chore, sql) in self.marks.own_chores(memory, session.observer(None, env.catalog)) {
                writer.once(&sql, Purpose::Prefix);
                writer.pipeline.note_chore(chore);
            }
        }
    }

    /// The client's statement of that name. `None` if it has parsed none, but SQL's `PREPARE` may have made one.
    fn look_up(&mut self, session: &mut Session, name: &[u8], env: &Env<'_>) -> Result<Option<Arc<Statement>>, Halt> {
        let in_batch = self.pipeline.unnamed.in_batch.as_ref().filter(|_| name.is_empty());
        if let Some(statement) = in_batch.filter(|statement| statement.analysis.is_of(env.catalog)) {
            return Ok(Some(Arc::clone(statement)));
        }
        if self.is_unsettled(name) {
            return Err(Halt::AwaitAnswers);
        }
        let Some(mut statement) = session.statements.current(name, env.catalog).cloned() else {
            return if self.may_be_from_sql(name) { Ok(None) } else { Err(Halt::Fail(no_such_statement(name))) };
        };
        // Postgres may analyse a copy again at any Bind, under the settings of that moment. Others must not get that.
        if statement.sharing == Sharing::InContext
            && (statement.context != session.settings.context() || !self.context_is_settled())
        {
            statement = Arc::new(Statement::clone(&statement).into_private());
            session.statements.insert(Arc::clone(&statement));
        }
        Ok(Some(statement))
    }

    /// Whether what this name stands for depends on an answer that is still owed.
    fn is_unsettled(&self, name: &[u8]) -> bool {
        self.pipeline.is_unsettled(if name.is_empty() {
            Unsettled::NAMES | Unsettled::UNNAMED
        } else {
            Unsettled::NAMES
        })
    }

    fn may_be_from_sql(&self, name: &[u8]) -> bool {
        !name.is_empty() && self.occupancy.holdings.touched().contains(Pins::PREPARED)
    }

    /// Whether the settings that affect parsing are, on the server, what the session thinks they are.
    fn context_is_settled(&self) -> bool {
        let changes = &self.occupancy.changes;
        let is_unread = changes.may_hide_context() && self.occupancy.holdings.doubts().contains(Pins::SETTING);
        !is_unread && !changes.overlay.affects_parsing && !self.pipeline.flight().effects.intersects(CHANGES_SETTINGS)
    }

    /// Fails the transaction on the server, so that it ends just as if the statement had failed there.
    fn refuse_message(
        &mut self,
        session: &mut Session,
        message: Message<'_>,
        error: PgError,
        out: &mut dyn Sink,
        env: &mut Env<'_>,
    ) {
        let may_begin = self.pipeline.status() == Status::Idle && !self.pipeline.is_enclosed();
        let mut opens = |text| session.head_hints(text, &[], env.catalog).effects.contains(Effects::OPENS);
        if message.tag == frontend::QUERY && may_begin && message.text().is_ok_and(&mut opens) {
            Writer::new(&mut self.pipeline, out).internal(Internal::Begin, &[], Purpose::Prefix);
        }
        session.count_refusal(message, &error, self.meter.take_wait(), env);
        session.note_failed(message);
        session.end_move();
        self.fail_message(session, message, error, out);
        if may_begin && !message.is_simple() {
            session.refuse_batch(message, env.catalog);
        }
    }

    /// Drops a message, and gives the client `error` as its answer.
    fn fail_message(&mut self, session: &mut Session, message: Message<'_>, error: PgError, out: &mut dyn Sink) {
        session.drop_message(message);
        self.occupancy.addressee = None;
        let mut writer = Writer::new(&mut self.pipeline, out);
        writer.fail(Some(error));
        writer.pipeline.extend_batch(Batch::Inert);
        match message.is_simple() {
            true => writer.sync(Audience::Client),
            false => session.set_skip(Skip::AfterError),
        }
    }
}

/// The server's idle timer runs until a whole message has arrived, so a long one gets a short one in front.
fn stop_idle_timer(message: Message<'_>, out: &mut Vec<u8>) {
    if message.is_long() {
        frontend::put_bare(out, frontend::FLUSH);
    }
}
