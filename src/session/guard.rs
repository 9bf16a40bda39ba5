//! The server's two idle timers hold the lease, so a client's own values for them live in pgpin instead.
//!
//! A client's `SET` runs as it is, so that Postgres checks and normalises the value. Before the client hears that the
//! backend is ready, pgpin reads the value and arms the timer again. Inside a transaction it arms with `SET LOCAL`,
//! which leaves the client's `SET` to commit or roll back as it would have, and looks once more at the end.
//!
//! The armed value, less a few milliseconds, serves as a *mark* that stands for one of the client's values. Postgres
//! keeps marks through savepoints and rollbacks like any setting, so pgpin need not follow those itself.

use std::num::NonZeroU32;
use std::time::Duration;

use super::owed::{Audience, Note, Purpose};
use super::run::Intent;
use super::settings::{parse_duration, show_duration};
use super::{Backend, Rules, Session};
use crate::sql::Effects;
use crate::wire::Params;
use crate::wire::backend::Status;

/// The marks for the session's value and for its startup value.
const UNCHANGED: u8 = 0;
const RESET: u8 = 1;
/// The marks for values within a transaction come after those, and are used in turn.
const FIRST_LOCAL: u8 = 2;
const LOCAL_MARKS: u8 = 16;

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
pub struct IdleLimits(
    /// Milliseconds plus one, which takes half the room. Every client has two of these.
    [Option<NonZeroU32>; 2],
);

impl IdleLimits {
    pub fn new(session: Option<Duration>, in_transaction: Option<Duration>) -> Self {
        let pack = |limit: Duration| NonZeroU32::MIN.saturating_add(limit.as_millis().min(i32::MAX as u128) as u32);
        Self([session, in_transaction].map(|limit| limit.map(pack)))
    }

    pub fn get(self, kind: IdleKind) -> Option<Duration> {
        self.0[kind as usize].map(|packed| Duration::from_millis(u64::from(packed.get()) - 1))
    }

    pub(super) fn read(settings: &Params) -> Self {
        let [session, in_transaction] = IdleKind::ALL.map(|kind| settings.get(kind.name()).and_then(parse_duration));
        Self::new(session, in_transaction)
    }
}

#[derive(Debug, Default)]
pub(super) struct Guard {
    /// A timer may have been set since the last transaction ended.
    pub touched: bool,
    /// A timer may be disarmed now.
    pub due: bool,
    /// What each local mark stands for.
    marks: Vec<IdleLimits>,
    /// The place in `marks` of the latest, which holds the values in force in this transaction.
    latest: Option<u8>,
}

impl Session {
    /// The idle limit that the client itself has asked for, at startup or with `SET`.
    pub fn idle_limit(&self, kind: IdleKind, backend: Option<&Backend>) -> Option<Duration> {
        let guard = backend.map(|backend| &backend.tenancy.guard);
        guard.and_then(|guard| guard.marks.get(usize::from(guard.latest?))).unwrap_or(&self.idle).get(kind)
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
        let guard = &mut self.tenancy.guard;
        guard.due = false;
        let (scope, mark) = if self.status == Status::Idle {
            *guard = Guard::default();
            ("SESSION", UNCHANGED)
        } else {
            ("LOCAL", FIRST_LOCAL + guard.latest.map_or(0, |latest| (latest + 1) % LOCAL_MARKS))
        };
        for kind in IdleKind::ALL {
            let Some(arm) = arm_sql(scope, kind, mark, rules) else { continue };
            self.put_once(out, format!("SHOW {}", kind.name()).as_bytes(), Purpose::Vital);
            self.note_execute(Note::Guard(kind, mark));
            self.put_once(out, arm.as_bytes(), Purpose::Vital);
        }
        self.put_sync(out, Audience::Private);
    }

    /// A timer had this value before it was armed again with `mark`.
    pub(super) fn read_guard(&mut self, session: &mut Session, kind: IdleKind, mark: u8, value: &[u8], rules: &Rules) {
        let limits = self.marked(session, kind, value, rules);
        let limit =
            limits.unwrap_or_else(|| IdleLimits::new(parse_duration(value), parse_duration(value))).0[kind as usize];
        let guard = &mut self.tenancy.guard;
        guard.latest = mark.checked_sub(FIRST_LOCAL);
        match guard.latest.map(usize::from) {
            None => session.idle.0[kind as usize] = limit,
            Some(place) => {
                guard.marks.resize(guard.marks.len().max(place + 1), session.idle);
                guard.marks[place].0[kind as usize] = limit;
            }
        }
    }

    /// The statements that follow a `RESET` of the timers that pass `was_reset`, if that changes the client's values.
    pub(super) fn mark_reset_timers(
        &mut self,
        session: &Session,
        intent: &Intent<'_>,
        was_reset: impl Fn(&[u8]) -> bool,
        scope: &str,
        rules: &Rules,
    ) -> Vec<String> {
        let guard = &mut self.tenancy.guard;
        if session.idle == session.startup_idle && !guard.touched && !intent.effects.contains(Effects::GUARDED) {
            return Vec::new();
        }
        let kinds = IdleKind::ALL.into_iter().filter(|kind| was_reset(kind.name().as_bytes()));
        let statements: Vec<_> = kinds.filter_map(|kind| arm_sql(scope, kind, RESET, rules)).collect();
        guard.touched |= !statements.is_empty();
        guard.due |= !statements.is_empty();
        statements
    }

    /// What the client is shown when the server shows `value` for a timer.
    pub(super) fn unmask(&self, session: &Session, kind: IdleKind, value: &[u8], rules: &Rules) -> Option<String> {
        let own = self.marked(session, kind, value, rules)?.get(kind).or(rules.inherited_idle.get(kind));
        Some(show_duration(own.unwrap_or_default()))
    }

    /// The client's values for which the server's `value` stands, if it is a mark.
    fn marked(&self, session: &Session, kind: IdleKind, value: &[u8], rules: &Rules) -> Option<IdleLimits> {
        match u8::try_from(armed(kind, rules)?.checked_sub(parse_duration(value)?)?.as_millis()).ok()? {
            UNCHANGED => Some(session.idle),
            RESET => Some(session.startup_idle),
            local => self.tenancy.guard.marks.get(usize::from(local - FIRST_LOCAL)).copied(),
        }
    }
}

fn armed(kind: IdleKind, rules: &Rules) -> Option<Duration> {
    parse_duration(rules.arming.get(kind.name())?)
}

fn arm_sql(scope: &str, kind: IdleKind, mark: u8, rules: &Rules) -> Option<String> {
    let millis = armed(kind, rules)?.as_millis().saturating_sub(mark.into()).max(1);
    Some(format!("SET {scope} {} TO {millis}", kind.name()))
}
