//! What pgpin puts right after a statement, before its client hears that the backend is ready.

use super::attempts::Repair;
use super::backend::Backend;
use super::changes::Restore;
use super::client::{Session, Unsent};
use super::env::Env;
use super::occupancy::Stage;
use super::owed::{Audience, Note};
use super::pins::Pins;
use super::pipeline::Blocked;
use super::preamble;
use super::rules::Rules;
use super::state_check::StateCheck;
use super::writer::{Purpose, Writer};
use crate::wire::PgError;
use crate::wire::backend::Status;

/// Sends what must be put right before the client hears that the backend is ready, and says if there was any.
#[inline]
pub(super) fn put(
    backend: &mut Backend,
    session: &mut Session,
    out: &mut Vec<u8>,
    env: &mut Env<'_>,
) -> Result<bool, PgError> {
    if !backend.occupancy.may_need_repairs() && backend.occupancy.stage != Stage::Interrupted {
        return Ok(false);
    }
    // A `COPY` has failed with a message of its data half sent. The server ignores what fills it up.
    session.drop_bytes(session.carry_over() + backend.pipeline.unsent());
    while backend.pipeline.unsent() > 0 {
        backend.pipeline.pad(out);
    }
    let (status, owed, occupancy) = (backend.pipeline.status(), backend.pipeline.len(), &mut backend.occupancy);
    occupancy.attempts.begin(Repair::Other);
    let mut writer = Writer::new(&mut backend.pipeline, out);
    if occupancy.stage == Stage::Interrupted && status != Status::Idle {
        writer.query(b"ROLLBACK", Note::Vital);
    } else if occupancy.stage == Stage::Interrupted {
        if preamble::put(backend, session, Purpose::Vital, out, env)? {
            Writer::new(&mut backend.pipeline, out).sync(Audience::Private);
        } else if backend.pipeline.len() == owed {
            return put(backend, session, out, env);
        }
    } else if occupancy.timers.are_due(status) {
        put_timer_check(backend, session, out, env.rules);
    } else if occupancy.changes.restore() == Restore::Now && status != Status::Idle {
        occupancy.changes.set_restore(Restore::AfterTransaction);
        let statements = backend.settings.restore_if_reset_sql(&session.settings, &occupancy.changes, env.rules);
        if status == Status::InTransaction {
            statements.iter().for_each(|sql| writer.once(sql, Purpose::Vital));
            writer.sync(Audience::Private);
        }
    } else if occupancy.changes.restore() != Restore::Never && status == Status::Idle {
        if occupancy.holdings.doubts().contains(Pins::SETTING) {
            StateCheck::on(backend).ask(session, out, env);
        } else {
            occupancy.changes.set_restore(Restore::Never);
            occupancy.stage = Stage::Interrupted;
            return put(backend, session, out, env);
        }
    } else {
        return Ok(false);
    }
    let has_any = backend.pipeline.len() > owed;
    if has_any {
        backend.pipeline.block(Blocked::Repairs);
    }
    Ok(has_any)
}

/// Reads the idle timers, and arms them again.
pub(super) fn put_timer_check(backend: &mut Backend, session: &Session, out: &mut Vec<u8>, rules: &Rules) {
    backend.occupancy.attempts.begin(Repair::Timers);
    let mut writer = Writer::new(&mut backend.pipeline, out);
    for (sql, reading) in backend.occupancy.timers.check(writer.pipeline.status(), &session.settings, rules) {
        writer.once(&sql, Purpose::Vital);
        writer.pipeline.note_execute(reading.map_or(Note::Vital, Note::Timer));
    }
    writer.sync(Audience::Private);
    writer.await_answers();
}

/// A cancel that was meant for the client's statement has hit one of pgpin's, which must be made again. Returns
/// whether it has also failed the client's transaction.
pub(super) fn interrupt(backend: &mut Backend, session: &mut Session) -> bool {
    match backend.occupancy.attempts.repair() {
        Repair::Preamble { begins } => {
            backend.settings.interrupt();
            backend.sequences.forget();
            backend.occupancy.stage = Stage::Interrupted;
            session.transaction = if begins { Unsent::Failed } else { Unsent::None };
            return false;
        }
        Repair::Timers => backend.occupancy.timers.disarm(),
        Repair::Other => {}
    }
    backend.is_in_transaction() && backend.occupancy.stage != Stage::Interrupted
}
