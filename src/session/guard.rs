//! The server's two idle timers hold the lease, so a client's own values for them live in pgpin instead.
//!
//! A client's `SET` runs as it is, so that Postgres checks and normalises the value. Before the client hears that the
//! backend is ready, pgpin reads the value and arms the timer again. Inside a transaction it arms with `SET LOCAL`,
//! which leaves the client's `SET` to commit or roll back as it would have, and looks once more at the end.

use std::time::Duration;

use super::owed::{Audience, Note, Purpose};
use super::settings::{parse_duration, show_duration};
use super::{Backend, Rules, Session};
use crate::wire::Params;
use crate::wire::backend::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdleKind {
    Session,
    InTransaction,
}

impl IdleKind {
    const ALL: [Self; 2] = [Self::Session, Self::InTransaction];

    /// The setting's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Session => "idle_session_timeout",
            Self::InTransaction => "idle_in_transaction_session_timeout",
        }
    }

    pub(super) fn named(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name().as_bytes().eq_ignore_ascii_case(name))
    }
}

/// A value, in milliseconds, for each timer that has been set. Zero means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IdleLimits([Option<u32>; 2]);

impl IdleLimits {
    pub fn new(session: Option<Duration>, in_transaction: Option<Duration>) -> Self {
        Self([session, in_transaction].map(|limit| limit.map(|limit| limit.as_millis().min(i32::MAX as u128) as u32)))
    }

    pub fn get(self, kind: IdleKind) -> Option<Duration> {
        self.0[kind as usize].map(|millis| Duration::from_millis(millis.into()))
    }

    pub(super) fn read(settings: &Params) -> Self {
        let [session, in_transaction] = IdleKind::ALL.map(|kind| settings.get(kind.name()).and_then(parse_duration));
        Self::new(session, in_transaction)
    }

    fn set(&mut self, kind: IdleKind, value: &[u8]) {
        self.0[kind as usize] = parse_duration(value).map(|limit| limit.as_millis() as u32);
    }
}

#[derive(Debug, Default)]
pub(super) struct Guard {
    /// A timer may have been set since the last transaction ended.
    pub touched: bool,
    /// A timer may be disarmed now.
    pub due: bool,
    /// The values that the client has set within this transaction.
    local: IdleLimits,
}

impl Session {
    /// The idle limit that the client itself has asked for, at startup or with `SET`.
    pub fn idle_limit(&self, kind: IdleKind, backend: Option<&Backend>) -> Option<Duration> {
        backend.and_then(|backend| backend.tenancy.guard.local.get(kind)).or(self.idle.get(kind))
    }
}

impl Backend {
    /// Whether [`put_guard_check`](Self::put_guard_check) is needed before the client hears that the backend is ready.
    pub(super) fn guard_is_due(&self) -> bool {
        match self.status {
            Status::Idle => self.tenancy.guard.touched,
            Status::InTransaction => self.tenancy.guard.due,
            // The failure has undone whatever was set since the last savepoint, and nothing else can run.
            Status::Failed => false,
        }
    }

    /// Reads both timers and arms them again. Neither `SHOW` nor `SET` takes a snapshot.
    pub(super) fn put_guard_check(&mut self, out: &mut Vec<u8>, rules: &Rules) {
        self.tenancy.guard.due = false;
        if self.status == Status::Idle {
            self.tenancy.guard = Guard::default();
        }
        let scope = if self.status == Status::Idle { "SESSION" } else { "LOCAL" };
        for kind in IdleKind::ALL {
            let Some(armed) = rules.arming.get(kind.name()).and_then(parse_duration) else { continue };
            self.put_once(out, format!("SHOW {}", kind.name()).as_bytes(), Purpose::Vital);
            self.note_execute(Note::Guard(kind));
            let arm = format!("SET {scope} {} TO {}", kind.name(), armed.as_millis());
            self.put_once(out, arm.as_bytes(), Purpose::Vital);
        }
        self.put_sync(out, Audience::Private);
    }

    /// A timer had this value before it was armed again.
    pub(super) fn read_guard(&mut self, session: &mut Session, kind: IdleKind, value: &[u8], rules: &Rules) {
        match self.status {
            _ if rules.arming.get(kind.name()) == Some(value) => {}
            Status::Idle => session.idle.set(kind, value),
            _ => self.tenancy.guard.local.set(kind, value),
        }
    }

    /// The client has reset one timer, or both.
    pub(super) fn reset_guard(&mut self, session: &mut Session, only: Option<IdleKind>) {
        for kind in IdleKind::ALL.into_iter().filter(|&kind| only.is_none_or(|only| only == kind)) {
            session.idle.0[kind as usize] = session.startup_idle.0[kind as usize];
            self.tenancy.guard.local.0[kind as usize] = None;
        }
    }

    /// What the client is shown when the server shows `value` for a timer.
    pub(super) fn unmask(&self, session: &Session, kind: IdleKind, value: &[u8], rules: &Rules) -> Option<String> {
        let own = session.idle_limit(kind, Some(self)).or(rules.inherited_idle.get(kind));
        (rules.arming.get(kind.name()) == Some(value)).then(|| show_duration(own.unwrap_or_default()))
    }
}
