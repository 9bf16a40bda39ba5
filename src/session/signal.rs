//! `pg_cancel_backend` and `pg_terminate_backend` of the pid that pgpin gave a client at its login.
//!
//! The statement still runs, so that Postgres checks its privileges and describes its result. But its argument becomes
//! a test of the right to signal the client's role, followed by a pid that no process has. pgpin then corrects the
//! answer and delivers the signal itself. A client that signals itself has its backend's pid put in, and the rest is left
//! to Postgres, which interrupts that very statement.

use super::intent::Intent;
use super::quote::text_sql;
use crate::wire::backend::{self, read_row};
use crate::wire::{Malformed, PgError, SqlState, put_frame};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    pub pid: i32,
    pub terminate: bool,
}

impl Signal {
    /// What a statement would send, if that is all that it does.
    #[inline]
    pub(super) fn of(intent: &Intent<'_>) -> Option<Self> {
        let call = intent.hints.details.as_ref()?.signal.as_ref()?;
        Some(Self { pid: intent.integer(call.pid)?, terminate: call.terminate })
    }

    pub(super) fn denied(self) -> PgError {
        let verb = if self.terminate { "terminate process" } else { "cancel query" };
        PgError::verbatim(SqlState::INSUFFICIENT_PRIVILEGE, format_args!("permission denied to {verb}"))
            .detail("That takes the privileges of the session's role or of pg_signal_backend, and a superuser for a superuser's.")
    }
}

/// The text to run in place of a statement that signals a client of `role`. The rules are those of `pg_signal_backend`
/// in Postgres's signalfuncs.c.
pub(super) fn rewrite(intent: &Intent<'_>, role: &str) -> Option<String> {
    with_pid(intent, |pid| {
        format!(
            "(SELECT CASE WHEN ({pid}\n)::pg_catalog.int4 IS NOT NULL AND (me.rolsuper OR NOT it.rolsuper AND \
             (pg_catalog.pg_has_role(it.oid, 'USAGE') OR pg_catalog.pg_has_role('pg_signal_backend', 'USAGE'))) THEN 0 \
             ELSE pg_catalog.length(pg_catalog.current_setting('pgpin denies this signal')) END \
             FROM pg_catalog.pg_roles me LEFT JOIN pg_catalog.pg_roles it ON it.rolname OPERATOR(pg_catalog.=) {} \
             WHERE me.rolname OPERATOR(pg_catalog.=) current_user)",
            text_sql(role.as_bytes())
        )
    })
}

/// The text to run in place of a statement that signals its own client.
pub(super) fn rewrite_own(intent: &Intent<'_>) -> Option<String> {
    with_pid(intent, |pid| {
        format!("CASE WHEN ({pid}\n)::pg_catalog.int4 IS NOT NULL THEN pg_catalog.pg_backend_pid() END")
    })
}

/// Replaces the argument that is the pid. It may be a parameter, which the new text must still use.
fn with_pid(intent: &Intent<'_>, replace: impl FnOnce(&str) -> String) -> Option<String> {
    let span = intent.hints.details.as_ref()?.signal.as_ref()?.span.clone();
    let [before, pid, after] =
        [0..span.start, span.clone(), span.end..intent.text.len()].map(|part| str::from_utf8(&intent.text[part]).ok());
    Some([before?, &replace(pid?), after?].concat())
}

/// Appends the row that says true in the format in which `row` says false.
pub(super) fn put_success(row: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
    let yes: &[u8] = if read_row(row)? == [Some(&b"f"[..])] { b"t" } else { &[1] };
    put_frame(out, backend::DATA_ROW, |body| backend::put_values(body, &[Some(yes)]));
    Ok(())
}
