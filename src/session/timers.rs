//! The server's two idle timers hold the lease, so a client's own values for them live in pgpin instead.
//!
//! The timers do not run during a statement. So one that may read them gets the client's values put in place first, and
//! a `SET` runs as it is, which lets Postgres check and normalise the value. Before the client hears that the backend is
//! ready, pgpin reads the timers and arms them again.
//!
//! Inside a transaction it arms them with `SET LOCAL`, which leaves the client's `SET` to commit or roll back as it would
//! have, and looks once more at the end. It also numbers the client's values in a local setting of its own. Postgres
//! keeps that number through savepoints like any setting, so pgpin need not follow those itself.

use std::time::Duration;

use super::intent::Intent;
use super::quote::parse_duration;
use super::rules::{IdleKind, IdleLimits, Rules};
use super::settings::Settings;
use crate::sql::{Effects, Head, Hints, Traits, Verb};
use crate::wire::backend::Status;

const NUMBER: &str = "pgpin.idle_limits";

#[derive(Debug, Default)]
pub(super) struct Timers {
    state: State,
    /// The client's values at each check in this transaction.
    history: Vec<IdleLimits>,
    /// For each timer, what a value that pgpin has put in place stands for.
    placed: [Option<Placed>; 2],
    /// For each timer, whether the client may have set it.
    may_be_set: [bool; 2],
    /// A function or a block may have reset them.
    may_be_reset: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    #[default]
    Armed,
    /// Until the transaction ends.
    ArmedLocally,
    /// They may have other values now.
    Disarmed,
}

#[derive(Clone, Copy, Debug)]
struct Placed {
    value: Duration,
    limit: Option<Duration>,
}

/// What the statements in front of one, in the same text, may have done to the timers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Since {
    Nothing,
    Change,
    /// They have ended the transaction.
    Ending,
}

/// One of the values that a check reads.
#[derive(Clone, Copy, Debug)]
pub(super) enum Reading {
    Number,
    Timer(IdleKind),
}

impl Timers {
    /// A statement such as `LOCK` may seem to read them only because it names something that DDL has put in doubt.
    #[inline]
    pub fn are_read_by(hints: &Hints) -> bool {
        let is_doubtful =
            || hints.lone && hints.traits.contains(Traits::IN_DOUBT) && !hints.traits.contains(Traits::SHOWS);
        hints.traits.contains(Traits::READS_TIMERS) && (!is_doubtful() || hints.head != Head::NoSnapshot)
    }

    /// Whether a check will be needed when the transaction ends, if not before.
    pub fn are_touched(&self) -> bool {
        self.state != State::Armed
    }

    /// Whether a check is needed before the client hears that the backend is ready.
    pub fn are_due(&self, status: Status) -> bool {
        match status {
            Status::Idle => self.are_touched(),
            Status::InTransaction => self.state == State::Disarmed,
            // The failure has undone whatever was set since the last savepoint, and nothing else can run.
            Status::Failed => false,
        }
    }

    /// The client's values, as of the last check.
    pub fn limits(&self, settings: &Settings) -> IdleLimits {
        self.history.last().copied().unwrap_or(settings.idle())
    }

    pub fn disarm(&mut self) {
        self.state = State::Disarmed;
    }

    /// The statements that put the client's values in place, for the transaction if `is_local`.
    pub fn reveal(&mut self, is_local: bool, since: Since, settings: &Settings, rules: &Rules) -> Vec<String> {
        let limits = if since == Since::Ending { settings.idle() } else { self.limits(settings) };
        let is_known = self.state != State::Disarmed && since == Since::Nothing;
        let statements = armed(rules).map(|(kind, armed)| {
            let limit = limits.get(kind);
            if is_known {
                return self.place(if is_local { "LOCAL" } else { "SESSION" }, kind, limit, rules);
            }
            // A timer that is not armed has the client's value already.
            let (name, value) = (kind.name(), shown(kind, limit, rules));
            self.placed[kind as usize].get_or_insert(Placed { value, limit });
            let value = match since {
                Since::Ending => format!("'{}'", value.as_millis()),
                _ => self.numbered_sql(kind, settings, rules),
            };
            format!(
                "SELECT pg_catalog.set_config('{name}', {value}, {is_local}) WHERE \
                 pg_catalog.current_setting('{name}')::pg_catalog.interval OPERATOR(pg_catalog.=) '{} ms'",
                armed.as_millis()
            )
        });
        let statements: Vec<_> = statements.collect();
        if !statements.is_empty() {
            self.disarm();
        }
        statements
    }

    /// The statements that follow a `RESET` of the timers that pass `was_reset`, which would return them to the lease.
    pub fn follow_reset(
        &mut self,
        intent: &Intent<'_>,
        was_reset: impl Fn(&[u8]) -> bool,
        scope: &str,
        settings: &Settings,
        rules: &Rules,
    ) -> Vec<String> {
        let startup = settings.startup_idle();
        if settings.idle() == startup && !self.are_touched() && !intent.effects.contains(Effects::GUARDED) {
            return Vec::new();
        }
        let kinds = armed(rules).filter(|(kind, _)| was_reset(kind.name().as_bytes()));
        let statements: Vec<_> = kinds.map(|(kind, _)| self.place(scope, kind, startup.get(kind), rules)).collect();
        if !statements.is_empty() {
            self.disarm();
        }
        statements
    }

    /// A statement with these effects is being sent.
    pub fn note(&mut self, intent: &Intent<'_>, effects: Effects, settings: &Settings, rules: &Rules) {
        if rules.arming.is_empty() {
            return;
        }
        if effects.intersects(Effects::GUARDED | Effects::SET_COMPUTED) {
            self.disarm();
            let named: Vec<_> = intent.settings().filter_map(IdleKind::named).collect();
            let is_only_reset = !effects.intersects(Effects::SET | Effects::SET_ANY | Effects::SET_BRIEFLY);
            for kind in IdleKind::ALL.into_iter().filter(|kind| named.is_empty() || named.contains(kind)) {
                self.may_be_set[kind as usize] = !is_only_reset;
            }
        }
        let may_matter = self.are_touched() || settings.idle() != settings.startup_idle();
        if may_matter && intent.resets_inside().any(|name| name == b"all" || IdleKind::named(name).is_some()) {
            (self.state, self.may_be_reset) = (State::Disarmed, true);
        }
        // An ending or a `ROLLBACK TO` can undo the arming, or the client's own `SET`.
        let may_undo = matches!(intent.hints.first, Verb::Commit | Verb::Rollback | Verb::OtherTransaction);
        if self.are_touched() && (!intent.hints.lone || may_undo) {
            self.disarm();
        }
    }

    /// The statements of a check, each with what its row says. None of them takes a snapshot.
    pub fn check(&mut self, status: Status, settings: &Settings, rules: &Rules) -> Vec<(String, Option<Reading>)> {
        let mut statements = Vec::new();
        let scope = if status == Status::Idle {
            self.history.clear();
            self.state = State::Armed;
            "SESSION"
        } else {
            if !self.history.is_empty() {
                statements.push((format!("SHOW {NUMBER}"), Some(Reading::Number)));
            }
            statements.push((format!("SET LOCAL {NUMBER} TO {}", self.history.len()), None));
            self.history.push(settings.idle());
            self.state = State::ArmedLocally;
            "LOCAL"
        };
        for (kind, armed) in armed(rules) {
            statements.push((format!("SHOW {}", kind.name()), Some(Reading::Timer(kind))));
            statements.push((format!("SET {scope} {} TO {}", kind.name(), armed.as_millis()), None));
        }
        statements
    }

    /// A row of the check has arrived.
    pub fn read(&mut self, reading: Reading, value: &[u8], settings: &mut Settings, rules: &Rules) {
        let limits = match reading {
            Reading::Number => {
                let number = str::from_utf8(value).ok().and_then(|digits| digits.parse::<usize>().ok());
                number.and_then(|number| self.history.get(number).copied()).unwrap_or(settings.idle())
            }
            Reading::Timer(kind) => {
                let (limits, value) = (self.limits(settings), parse_duration(value));
                let placed = self.placed[kind as usize]
                    .filter(|placed| Some(placed.value) == value && !self.may_be_set[kind as usize]);
                let limit = match placed {
                    Some(placed) => placed.limit,
                    None if armed(rules).all(|armed| value.is_none_or(|value| armed != (kind, value))) => value,
                    None if self.may_be_reset => settings.startup_idle().get(kind),
                    None => limits.get(kind),
                };
                limits.with(kind, limit)
            }
        };
        match self.history.last_mut() {
            Some(latest) => *latest = limits,
            None => settings.set_idle(limits),
        }
    }

    /// All that pgpin had to put right has been.
    pub fn settle(&mut self) {
        if self.state == State::Armed {
            (self.placed, self.may_be_set, self.may_be_reset) = Default::default();
        }
    }

    /// The client's value, after any return to a savepoint that has yet to be checked.
    fn numbered_sql(&self, kind: IdleKind, settings: &Settings, rules: &Rules) -> String {
        let millis = |limits: IdleLimits| shown(kind, limits.get(kind), rules).as_millis();
        let values = std::iter::once(settings.idle()).chain(self.history.iter().copied());
        let values: Vec<_> = values.map(|limits| format!("'{}'", millis(limits))).collect();
        if values.iter().all(|value| *value == values[0]) {
            return values[0].clone();
        }
        // The number is empty before the first check, and its first value stands for the array's second.
        format!(
            "(ARRAY[{}])[CASE WHEN pg_catalog.current_setting('{NUMBER}', true) OPERATOR(pg_catalog.<>) '' \
             THEN pg_catalog.current_setting('{NUMBER}')::pg_catalog.int4 OPERATOR(pg_catalog.+) 2 ELSE 1 END]",
            values.join(", ")
        )
    }

    fn place(&mut self, scope: &str, kind: IdleKind, limit: Option<Duration>, rules: &Rules) -> String {
        let value = shown(kind, limit, rules);
        self.placed[kind as usize] = Some(Placed { value, limit });
        format!("SET {scope} {} TO {}", kind.name(), value.as_millis())
    }
}

/// The timers that this server has, with the values that arm them.
fn armed(rules: &Rules) -> impl Iterator<Item = (IdleKind, Duration)> {
    IdleKind::ALL.into_iter().filter_map(|kind| Some((kind, parse_duration(rules.arming.get(kind.name())?)?)))
}

/// The value that a direct connection would show.
fn shown(kind: IdleKind, limit: Option<Duration>, rules: &Rules) -> Duration {
    limit.or(rules.inherited_idle.get(kind)).unwrap_or_default()
}
