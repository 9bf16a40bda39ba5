//! A client's prepared statements on whichever backend it has.
//!
//! A client's own Parse always reaches Postgres, so it fails when it should and sees the schema as it is. A Bind on
//! another backend uses a copy with the same text, context and shape, or makes one. SQL's `PREPARE` and `EXECUTE` share
//! their names with the protocol's statements, whose copies have names of pgpin's. So a statement that SQL refers to is
//! also parsed under its own name, as an **alias**, until the transaction ends.
//!
//! Names are changed when a message is sent, and changed back if Postgres fails or skips it. That is sound within one
//! batch, where a failure skips all that relies on it. A later batch waits for the answer.

use std::sync::Arc;

use super::copies::{Copies, CopyName};
use super::env::Env;
use super::intent::CHANGES_SETTINGS;
use super::message::{Message, describes_next};
use super::owed::{Audience, Mismatch, Note};
use super::pipeline::{Batch, Pipeline, Retention, Unsettled};
use super::quote::text_sql;
use super::settings::Settings;
use super::statements::{Statement, Statements};
use super::writer::{Purpose, Writer};
use crate::sql::settings::REPORTED_CONTEXT;
use crate::wire::backend::Status;
use crate::wire::frontend::{self, Parse, Target};

#[derive(Default)]
pub(super) struct Prepared {
    copies: Copies,
    /// The client's statements that may be here under their own names.
    aliases: Vec<Box<[u8]>>,
}

impl Prepared {
    /// How many copies there are.
    pub fn len(&self) -> usize {
        self.copies.len()
    }

    /// Closes what is no longer needed. To be called at the start of a batch, where no error can make Postgres skip it.
    #[inline]
    pub fn collect_garbage(&mut self, writer: &mut Writer<'_>) {
        for name in self.copies.garbage().drain(..) {
            writer.close(Target::Statement(&name), Purpose::Private);
        }
    }

    /// Sends a client's Parse. `following` are the messages behind it.
    pub fn parse(
        &mut self,
        statement: Arc<Statement>,
        message: Message<'_>,
        parse: Parse<'_>,
        following: &[u8],
        writer: &mut Writer<'_>,
        env: &Env<'_>,
    ) {
        let name = self.name_copy(&statement, writer.pipeline, env);
        let mut is_described = false;
        if parse.name.is_empty() {
            writer.out.relay(message.frame);
            let describes = describes_next(following).filter(|_| !statement.is_described_once());
            writer.pipeline.unnamed.in_batch = Some(Arc::clone(&statement));
            writer.pipeline.unnamed.awaits_columns = describes == Some(Target::Portal(b""));
            writer.pipeline.unsettle(Unsettled::UNNAMED);
            is_described = describes.is_some();
        } else {
            Parse { name: name.as_bytes(), ..parse }.put(writer.out.buffer());
            writer.pipeline.unsettle(Unsettled::NAMES_AFTER_BATCH);
        }
        let undescribed = (!is_described).then(|| Arc::clone(&statement));
        writer.pipeline.owe(frontend::PARSE, Audience::Client, Note::Parsed(statement));
        if let Some(statement) = undescribed {
            describe(name, statement, Audience::Prefix, Mismatch::Ignore, writer);
        }
    }

    pub fn find_copy(&mut self, statement: &Arc<Statement>, pipeline: &Pipeline) -> Option<CopyName> {
        if is_unnamed_here(statement, pipeline) {
            let is_there = pipeline.unnamed.on_server.as_ref().is_some_and(|there| Arc::ptr_eq(there, statement));
            return is_there.then_some(CopyName::UNNAMED);
        }
        self.copies.find(statement)
    }

    /// The name of a copy of the statement, which is made if need be; `None` if its shape must be checked first.
    /// `on_mismatch` is told whether the statement would be the first of its transaction.
    pub fn ensure_copy(
        &mut self,
        statement: &Arc<Statement>,
        on_mismatch: impl FnOnce(bool) -> Mismatch,
        settings: &Settings,
        writer: &mut Writer<'_>,
        env: &mut Env<'_>,
    ) -> Option<CopyName> {
        if let Some(name) = self.find_copy(statement, writer.pipeline) {
            return Some(name);
        }
        let pipeline = &mut *writer.pipeline;
        let is_alone = pipeline.status() == Status::Idle && pipeline.batch() != Batch::Open && !pipeline.owes_client();
        let mismatch = statement.columns().map_or(Mismatch::Ignore, |_| on_mismatch(is_alone));
        let name = self.name_copy(statement, pipeline, env);
        in_context_of(statement, settings, writer, |writer| {
            Parse { name: name.as_bytes(), text: statement.text(), types: statement.types() }.put(writer.out.buffer());
            writer.pipeline.owe(frontend::PARSE, Audience::Prefix, Note::Copied(Arc::clone(statement)));
            describe(name, Arc::clone(statement), Audience::Prefix, mismatch, writer);
        });
        env.log.server_parses += 1;
        writer.pipeline.unsettle(Unsettled::NAMES_AFTER_BATCH);
        if matches!(mismatch, Mismatch::FailNext | Mismatch::FailDescribe) {
            writer.await_answers();
            return None;
        }
        Some(name)
    }

    /// Its copy was not made, or must not be used.
    pub fn remove_copy(&mut self, statement: &Statement) {
        self.copies.remove(statement);
    }

    /// Some of the copies may be gone from the server.
    pub fn forget(&mut self, pipeline: &mut Pipeline) {
        self.copies.forget();
        pipeline.forget_own_statements();
    }

    /// Every named statement is gone from the server.
    pub fn clear(&mut self, pipeline: &mut Pipeline) {
        self.copies.clear();
        self.aliases.clear();
        pipeline.forget_own_statements();
    }

    /// Closes every statement that is not an alias, so that a list of the backend's statements shows only those.
    pub fn hide_copies(&mut self, writer: &mut Writer<'_>) {
        self.copies.forget();
        // They stay garbage, as Postgres may skip this.
        for name in self.copies.garbage().iter() {
            writer.close(Target::Statement(name), Purpose::Prefix);
        }
        writer.close_own_statements(Purpose::Prefix);
    }

    /// Puts the client's statement of that name, if it has one, on the backend under the same.
    pub fn put_alias(&mut self, name: &[u8], statements: &Statements, settings: &Settings, writer: &mut Writer<'_>) {
        let Some(statement) = statements.get(name).filter(|it| !is_unnamed_here(it, writer.pipeline)) else { return };
        let parse = Parse { name: &statement.name, text: statement.text(), types: statement.types() };
        in_context_of(statement, settings, writer, |writer| self.replace_alias(parse, writer));
    }

    /// Takes the name, and no more. That works in a failed transaction too, and takes no snapshot.
    pub fn put_empty_alias(&mut self, name: &[u8], writer: &mut Writer<'_>) {
        self.replace_alias(Parse { name, text: b"", types: Parse::NO_TYPES }, writer);
    }

    pub fn has_alias(&self, name: &[u8]) -> bool {
        self.aliases.iter().any(|alias| **alias == *name)
    }

    /// The backend may have a statement under this name of the client's.
    pub fn add_alias(&mut self, name: &[u8]) {
        if !self.has_alias(name) {
            self.aliases.push(name.into());
        }
    }

    /// The client has no such statement any more, and the name may be that of one of SQL's.
    pub fn forget_alias(&mut self, name: &[u8]) {
        self.aliases.retain(|alias| **alias != *name);
    }

    #[inline]
    pub fn drop_aliases(&mut self) {
        self.copies.garbage().append(&mut self.aliases);
    }

    fn replace_alias(&mut self, parse: Parse<'_>, writer: &mut Writer<'_>) {
        writer.close(Target::Statement(parse.name), Purpose::Prefix);
        writer.parse(parse, Purpose::Prefix);
        self.add_alias(parse.name);
    }

    fn name_copy(&mut self, statement: &Arc<Statement>, pipeline: &mut Pipeline, env: &Env<'_>) -> CopyName {
        if is_unnamed_here(statement, pipeline) {
            pipeline.unnamed.on_server = Some(Arc::clone(statement));
            return CopyName::UNNAMED;
        }
        self.copies.add(statement, env.rules.statements_per_backend)
    }
}

pub(super) fn describe(
    name: CopyName,
    statement: Arc<Statement>,
    audience: Audience,
    mismatch: Mismatch,
    writer: &mut Writer<'_>,
) {
    Target::Statement(name.as_bytes()).put(writer.out.buffer(), frontend::DESCRIBE);
    writer.pipeline.owe(frontend::DESCRIBE, audience, Note::Shape { statement, mismatch, types: Box::default() });
    writer.pipeline.extend_batch(Batch::Inert);
}

/// Behind a transaction pooler every copy is the unnamed statement, which leaves nothing behind.
fn is_unnamed_here(statement: &Statement, pipeline: &Pipeline) -> bool {
    statement.name.is_empty() || pipeline.retention() == Retention::Batch
}

/// Lets `parse` send a statement's text again, to be read as it was the first time. If the session's settings have
/// changed since then, the old ones are put in force for a moment, so that its literals mean what they meant.
fn in_context_of(
    statement: &Statement,
    settings: &Settings,
    writer: &mut Writer<'_>,
    parse: impl FnOnce(&mut Writer<'_>),
) {
    let is_unsure = writer.pipeline.flight().effects.intersects(CHANGES_SETTINGS);
    let may_differ = statement.depends_on_context() && (is_unsure || statement.context != settings.context());
    let (mut there, mut back) = (Vec::new(), Vec::new());
    for name in REPORTED_CONTEXT.into_iter().filter(|_| may_differ && writer.pipeline.retention() == Retention::Session)
    {
        let Some(old) = statement.reported.get(name) else { continue };
        if is_unsure || settings.reported().get(name) != Some(old) {
            let set = |name: &str, value: &str| format!("pg_catalog.set_config('{name}', {value}, true)");
            let get = |name: &str| format!("pg_catalog.current_setting('{name}')");
            let saved = format!("pgpin.saved_{name}");
            there.extend([set(&saved, &get(name)), set(name, &text_sql(old))]);
            back.push(set(name, &get(&saved)));
        }
    }
    if back.is_empty() {
        return parse(writer);
    }
    writer.once(&format!("SELECT {}", there.join(", ")), Purpose::Prefix);
    parse(writer);
    writer.once(&format!("SELECT {}", back.join(", ")), Purpose::Prefix);
}
