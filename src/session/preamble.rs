//! What makes a backend a client's: the last client's ending, the difference in settings, and a transaction that has
//! been begun for the client or has moved here.

use super::analysis::Analysis;
use super::attempts::Repair;
use super::backend::Backend;
use super::begin::EarlyBegin;
use super::client::{Session, Unsent};
use super::env::Env;
use super::intent::Intent;
use super::occupancy::Stage;
use super::owed::Audience;
use super::pins::Pins;
use super::pipeline::{Batch, Unsettled};
use super::writer::{Purpose, Writer};
use crate::wire::{PgError, Sink};

/// Sends it, and returns whether a batch is left open for the client's next message.
///
/// There is no Sync in front of that message, so if any of this fails, Postgres skips the client's statement.
pub(super) fn put(
    backend: &mut Backend,
    session: &mut Session,
    why: Purpose,
    out: &mut dyn Sink,
    env: &mut Env<'_>,
) -> Result<bool, PgError> {
    session.keep_defaults(env.rules)?;
    let writer = &mut Writer::new(&mut backend.pipeline, out);
    let replays = backend.settings.needs_replay(&session.settings, env.rules);
    if let Some(ending) = backend.ending.as_mut().filter(|_| replays && backend.marks.may_check_any(&session.settings))
    {
        ending.put_alone(writer);
    }
    let ends = backend.ending.as_mut().is_some_and(|ending| ending.put(writer, why));
    if replays && backend.settings.try_out(&session.settings, &backend.marks, writer) {
        writer.await_answers();
        return Ok(false);
    }
    backend.occupancy.stage = Stage::Ready;
    if env.rules.login_leaves_state {
        backend.occupancy.holdings.pin(Pins::OPAQUE);
    }
    if replays {
        env.log.replays += 1;
        backend.settings.replay(&session.settings, &backend.marks, writer, env.rules, why);
        for (name, _) in session.settings.current().iter().filter(|(name, _)| name.contains(&b'.')) {
            backend.marks.confirm(&name.to_ascii_lowercase(), env.known.lessons());
        }
    }
    let unsent = std::mem::replace(&mut session.transaction, Unsent::None);
    if replays {
        writer.commit(why);
    } else if unsent == Unsent::None && !ends {
        return Ok(false);
    }
    backend.occupancy.attempts.begin(Repair::Preamble { begins: unsent != Unsent::None });
    backend.occupancy.mobility.set_opening(unsent != Unsent::None);
    writer.pipeline.unsettle(Unsettled::NEXT_BATCH);
    writer.pipeline.extend_batch(Batch::Inert);
    match unsent {
        Unsent::None => {}
        Unsent::Begun(begin) => {
            begin.put(writer, why);
            backend.occupancy.mobility.begin(begin, backend.marks.has_foreign(session.observer(None, env.catalog)));
        }
        Unsent::Failed => {
            EarlyBegin::default().put(writer, why);
            writer.abandon_batch();
        }
        Unsent::Moved => {
            put_prologue(backend, session, out, env);
            return Ok(false);
        }
    }
    Ok(unsent != Unsent::Failed)
}

/// Runs again what a transaction that has moved here had run.
fn put_prologue(backend: &mut Backend, session: &mut Session, out: &mut dyn Sink, env: &mut Env<'_>) {
    let prologue = session.take_prologue().unwrap_or_default();
    for step in prologue.steps() {
        let hints = Analysis::new(&step.text, &step.types, session.settings.dialect(), env.catalog).hints;
        let intent = Intent::new(&hints, &step.text, step.bind());
        backend.occupancy.changes.overlay.note(&intent);
        backend.occupancy.mobility.note_isolation(&intent);
        if let Some(memory) = intent.memory() {
            for name in backend.note_marks(session, &memory, hints.traits, env) {
                backend.marks.confirm(&name, env.known.lessons());
            }
        }
        backend.note_effects(session, &intent, Some(intent.effects), env);
        step.put(&mut Writer::new(&mut backend.pipeline, out));
    }
    let mut writer = Writer::new(&mut backend.pipeline, out);
    match prologue.has_begin() {
        true => writer.sync(Audience::Private),
        false => writer.pipeline.extend_batch(Batch::Open),
    }
    writer.await_answers();
}
