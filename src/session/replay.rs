//! The settings that a backend has, and the one way in which they are brought in line with a session's.

use std::time::Duration;

use super::changes::{Changes, Span};
use super::marks::Marks;
use super::owed::Note;
use super::path::SEARCH_PATH;
use super::pipeline::Batch;
use super::quote::{parse_duration, set_sql, text_sql};
use super::rules::{DEFERRABLE, ISOLATION, IdleKind, Rules};
use super::run::Chore;
use super::settings::{AS_LOGIN_ROLE, AUTHORIZATION, KEPT_BY_POOLERS, ROLE, Settings};
use super::writer::{Internal, Purpose, Writer};
use crate::sql::Memory;
use crate::sql::settings::is_among;
use crate::wire::{Params, backend};

const STATEMENT_TIMEOUT: &[u8] = b"statement_timeout";

/// What a transaction of pgpin's own begins with if a client's defaults may be in force. A deferrable one would wait for
/// every serializable writer, and a standby refuses a serializable one. Neither statement takes a snapshot.
const PLAIN_TRANSACTION: [&str; 2] =
    ["SET transaction_isolation TO 'read committed'", "SET transaction_deferrable TO off"];

const MAX_TRIALS: usize = 64;

pub(super) struct ServerSettings {
    scope: Scope,
    /// What has been set for the session, as far as it is known.
    actual: Params,
    /// The names in here have any value or none, whatever `actual` says.
    unsure: Params,
    unnamed: Unnamed,
    /// The settings of the sessions that need no replay, if those are known.
    serves: Option<Params>,
    /// What the last replay started from, in case it is cancelled.
    before: (Params, Params, Unnamed),
    trials: Vec<Trial>,
    /// The ParameterStatus values.
    reported: Params,
    /// Those of the login.
    first_reported: Params,
    /// Behind a transaction pooler, what the client had been told before its transaction changed any.
    told_before: Option<Params>,
    is_replica: bool,
}

/// Which settings stay on the server once they are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    All,
    /// Those that a transaction pooler keeps.
    Tracked,
}

/// Whose code may have made settings that cannot be listed, and that only `RESET ALL` removes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Unnamed {
    #[default]
    Nobody,
    PresentClient,
    EarlierClient,
}

struct Trial {
    name: Box<[u8]>,
    value: Box<[u8]>,
    verdict: Verdict,
}

/// What a backend made of a value for an extension's setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Accepted,
    /// The library is not loaded, so any value would do, for now.
    Unchecked,
    /// Postgres drops such a value when it loads the library, so a session that has one runs with the default.
    Refused,
}

impl Scope {
    pub fn includes(self, name: &[u8]) -> bool {
        self == Self::All || is_among(name, &KEPT_BY_POOLERS)
    }
}

impl ServerSettings {
    pub fn new(scope: Scope, reported: Params, rules: &Rules) -> Self {
        Self {
            scope,
            actual: rules.base.clone(),
            unsure: Params::default(),
            unnamed: Unnamed::Nobody,
            serves: Some(Params::default()),
            before: Default::default(),
            trials: Vec::new(),
            first_reported: reported.clone(),
            told_before: None,
            is_replica: rules.replica,
            reported,
        }
    }

    pub fn reported(&self) -> &Params {
        &self.reported
    }

    pub fn hear_parameter(&mut self, name: &[u8], value: &[u8]) {
        self.reported = self.reported.with(name, value);
    }

    /// Whether the session is known to find its own settings here.
    #[inline]
    pub fn serves(&self, session: &Settings) -> bool {
        self.serves.as_ref() == Some(session.current())
    }

    pub fn needs_replay(&mut self, session: &Settings, rules: &Rules) -> bool {
        let is_known = self.unsure.is_empty() && self.unnamed != Unnamed::EarlierClient;
        if !self.serves(session) && is_known && self.actual == self.wanted(session, rules) {
            self.serves = Some(session.current().clone());
        }
        !self.serves(session)
    }

    /// The statements that follow a `RESET` of the settings that pass `was_reset`, to give them their startup values.
    pub fn restore_sql(
        &self,
        was_reset: impl Fn(&[u8]) -> bool,
        scope: &str,
        session: &Settings,
        rules: &Rules,
    ) -> Vec<String> {
        let scope_of = |name| if self.scope.includes(name) { scope } else { "LOCAL" };
        let values = reset_values(session, rules).filtered(was_reset);
        in_order(&values).map(|(name, value)| set_sql(scope_of(name), name, value, true)).collect()
    }

    /// The statements that give those values to the settings that a function may or may not have reset, in a transaction
    /// that goes on. No check can be made there, as it would take values that are local to it for the session's.
    pub fn restore_if_reset_sql(&self, session: &Settings, changes: &Changes, rules: &Rules) -> Vec<String> {
        let values = reset_values(session, rules).filtered(|name| IdleKind::named(name).is_none());
        let statements = in_order(&values).filter_map(|(name, value)| {
            Some(format!(
                "SELECT pg_catalog.set_config(n, {}, {}) IS NULL FROM {} n WHERE {}",
                text_sql(value),
                changes.lost(name)? == Span::Transaction,
                text_sql(name),
                was_reset_sql(name, rules)
            ))
        });
        statements.collect()
    }

    /// The statements that fail behind one that has reset a startup setting, by computing NULL for its value.
    pub fn null_guards(
        &self,
        memory: &Memory,
        marks: &Marks,
        session: &Settings,
        rules: &Rules,
    ) -> Vec<(Chore, String)> {
        let values = reset_values(session, rules);
        let at_risk =
            values.iter().filter(|(name, value)| memory.may_nullify(name) && self.would_miss(name, value, rules));
        let guards = at_risk.filter_map(|(name, _)| {
            // Reading `pg_settings` takes long, so the value is looked at first where that can tell.
            let shown = match name {
                SEARCH_PATH => Some(&*rules.search_path),
                _ if name == ROLE || (name.contains(&b'.') && !marks.may_check(name)) => Some(rules.reset_value(name)),
                _ => self.at_login(name, rules),
            };
            let has_default = match shown {
                Some(shown) if session.current().get(name) == Some(shown) => return None,
                Some(shown) => {
                    format!("pg_catalog.current_setting(n, true) OPERATOR(pg_catalog.=) {}", text_sql(shown))
                }
                None => "true".into(),
            };
            let sql = format!(
                "SELECT pg_catalog.current_setting('pgpin refuses a reset inside a statement') FROM {} n \
                 WHERE CASE WHEN {has_default} THEN {} END",
                text_sql(name),
                was_reset_sql(name, rules)
            );
            Some((Chore::NotReset(name.into()), sql))
        });
        guards.collect()
    }

    /// Whether code could tell that a `RESET` has left a setting without this startup value.
    pub fn would_miss(&self, name: &[u8], value: &[u8], rules: &Rules) -> bool {
        // `ISO` leaves the order of `ISO, MDY` as it is.
        let is_same = |reset: &[u8]| match is_among(name, &["datestyle"]) && !value.contains(&b',') {
            true => reset.split(|&byte| byte == b',').any(|part| part.trim_ascii().eq_ignore_ascii_case(value)),
            false => reset.eq_ignore_ascii_case(value),
        };
        !is_among(name, &["application_name", "extra_float_digits", "lock_timeout", "statement_timeout"])
            && rules.arming.get(name).is_none()
            && rules.defaults.get(name).or(self.at_login(name, rules)).is_none_or(|reset| !is_same(reset))
    }

    /// The value that the server reported at login, if a `RESET` returns to it.
    fn at_login(&self, name: &[u8], rules: &Rules) -> Option<&[u8]> {
        self.first_reported.get(name).filter(|_| self.scope == Scope::Tracked || rules.base.get(name).is_none())
    }

    /// The statements that a transaction of pgpin's own must begin with. `is_in_doubt` says that the client may have
    /// made settings that have not been read back.
    pub fn opening_statements(&self, is_in_doubt: bool, rules: &Rules) -> &'static [&'static str] {
        let is_set = |name| [&self.actual, &self.unsure, &rules.defaults].iter().any(|layer| layer.get(name).is_some());
        let may_be_restricted = is_in_doubt
            || rules.deferrable
            || self.unnamed != Unnamed::Nobody
            || [DEFERRABLE, ISOLATION].into_iter().any(is_set);
        if may_be_restricted { &PLAIN_TRANSACTION } else { &[] }
    }

    /// Tries the session's values that a library which is loaded here may refuse, though Postgres accepted them where it
    /// was not. Returns whether there were any, in which case the replay must wait for the verdicts.
    pub fn try_out(&self, session: &Settings, marks: &Marks, writer: &mut Writer<'_>) -> bool {
        let mut has_any = false;
        for (name, value) in session.current().iter().filter(|&(name, _)| marks.may_check(name)) {
            if self.verdict(name, value).is_none() && writer.pipeline.batch() == Batch::Closed {
                let sql = format!(
                    "{};{AS_LOGIN_ROLE};{};SELECT FROM \
                     pg_catalog.pg_show_all_settings() s WHERE pg_catalog.lower(s.name) OPERATOR(pg_catalog.=) {}",
                    PLAIN_TRANSACTION.join(";"),
                    set_sql("LOCAL", name, value, false),
                    text_sql(&name.to_ascii_lowercase())
                );
                writer.query(sql.as_bytes(), Note::Trial(name.into(), value.into()));
                has_any = true;
            }
        }
        has_any
    }

    pub fn hear_trial(&mut self, name: &[u8], value: &[u8], verdict: Verdict) {
        self.trials.retain(|trial| (&*trial.name, &*trial.value) != (name, value));
        self.trials.push(Trial { name: name.into(), value: value.into(), verdict });
    }

    /// Sends the difference between the backend's settings and the session's.
    pub fn replay(&mut self, session: &Settings, marks: &Marks, writer: &mut Writer<'_>, rules: &Rules, why: Purpose) {
        let wanted = self.wanted(session, rules);
        let is_refused =
            |name: &[u8]| wanted.get(name).is_some_and(|it| self.verdict(name, it) == Some(Verdict::Refused));
        let wanted = wanted.filtered(|name| !is_refused(name));
        let (mut had, mut unsure) = (self.actual.clone(), self.unsure.clone());
        let may_have = |name: &[u8]| self.actual.get(name).or(self.unsure.get(name)).is_some();

        if writer.pipeline.batch() == Batch::Closed {
            // The last client's timeout must not cancel the replay, so it goes first, where a failure does no harm.
            let timeout = had.get(STATEMENT_TIMEOUT).or(unsure.get(STATEMENT_TIMEOUT)).and_then(parse_duration);
            if timeout.is_some_and(|timeout| !timeout.is_zero() && timeout < Duration::from_secs(1)) {
                writer.query(b"RESET statement_timeout", Note::None);
                unsure = unsure.with(STATEMENT_TIMEOUT, b"");
            }
            self.opening_statements(false, rules).iter().for_each(|sql| writer.once(sql, why));
        }
        // Settings are made as the role that logged in, which is also the one that may take on another. The last
        // client's role may lack the right to call `set_config`.
        if may_have(AUTHORIZATION) {
            writer.internal(Internal::ResetAuthorization, &[], why);
        }
        if may_have(AUTHORIZATION) || may_have(ROLE) {
            writer.internal(Internal::ResetRole, &[], why);
        }
        // A library that was loaded after a setting was made may refuse even to reset it by name.
        let is_stuck = |(name, _): (&[u8], &[u8])| wanted.get(name).is_none() && marks.may_check(name);
        if self.unnamed == Unnamed::EarlierClient || had.iter().chain(unsure.iter()).any(is_stuck) {
            writer.once("RESET ALL", why);
            (had, unsure) = Default::default();
        }

        let differs = |name: &[u8]| unsure.get(name).is_some() || had.get(name) != wanted.get(name);
        let names = had.merged(&unsure).merged(&wanted);
        let is_last =
            |name: &[u8]| [AUTHORIZATION, ROLE, STATEMENT_TIMEOUT].iter().any(|it| it.eq_ignore_ascii_case(name));
        for (name, _) in in_order(&names) {
            if !is_last(name) && differs(name) {
                set_config(name, wanted.get(name), writer, why);
            }
        }
        let mut is_own_role = true;
        for name in [AUTHORIZATION, ROLE, STATEMENT_TIMEOUT] {
            match wanted.get(name) {
                _ if name == STATEMENT_TIMEOUT && !differs(name) => continue,
                None if name != STATEMENT_TIMEOUT => continue,
                value if is_own_role => set_config(name, value, writer, why),
                Some(value) => writer.once(&set_sql("SESSION", name, value, false), why),
                None => writer.once("RESET statement_timeout", why),
            }
            is_own_role = false;
        }

        self.before = (std::mem::replace(&mut self.actual, wanted), std::mem::take(&mut self.unsure), self.unnamed);
        self.unnamed = if self.unnamed == Unnamed::EarlierClient { Unnamed::Nobody } else { self.unnamed };
        self.serves = Some(session.current().clone());
        self.trials.retain(|trial| trial.verdict != Verdict::Unchecked);
        self.trials.drain(..self.trials.len().saturating_sub(MAX_TRIALS));
    }

    /// The last replay may have been cancelled, before or after it was committed.
    pub fn interrupt(&mut self) {
        let (had, unsure, unnamed) = &self.before;
        let is_changed = |name: &[u8]| had.get(name) != self.actual.get(name) || *unnamed == Unnamed::EarlierClient;
        self.unsure = self.actual.merged(had).filtered(is_changed).merged(unsure);
        (self.unnamed, self.serves) = (self.unnamed.max(*unnamed), None);
    }

    /// The client has run code that may have made a setting whose name cannot be told.
    pub fn expect_unnamed(&mut self) {
        self.unnamed = self.unnamed.max(Unnamed::PresentClient);
    }

    /// A transaction has ended. Behind a pooler no check is made, so only a report shows that code has reset a setting.
    pub fn end_transaction(&mut self) {
        let is_lost = |(name, value): &(&[u8], &[u8])| self.reported.get(name).is_some_and(|now| now != *value);
        if self.scope == Scope::Tracked && self.actual.iter().any(|it| is_lost(&it)) {
            (self.unsure, self.serves) = (self.unsure.merged(&self.actual.iter().filter(is_lost).collect()), None);
        }
    }

    pub fn vacate(&mut self) {
        self.told_before = None;
        if self.unnamed != Unnamed::Nobody {
            (self.unnamed, self.serves) = (Unnamed::EarlierClient, None);
        }
    }

    /// Every setting, the roles included, has been reset.
    pub fn clear(&mut self) {
        (self.actual, self.unsure, self.unnamed, self.serves) = Default::default();
    }

    /// A check has found that these settings were made, and if it `is_complete`, no others. They become the session's.
    pub fn adopt(&mut self, found: &Params, is_complete: bool, session: &mut Settings, rules: &Rules) {
        // The timers are armed again by their own check.
        let kept = self.actual.filtered(|name| !is_complete || IdleKind::named(name).is_some());
        let (all, startup) = (kept.merged(found), session.startup());
        self.actual = all.filtered(|name| {
            let is_default = match name {
                ROLE => !rules.default_role && all.get(ROLE) == Some(b"none"),
                AUTHORIZATION => all.get(AUTHORIZATION) == Some(rules.user.as_bytes()),
                _ => false,
            };
            !is_default || startup.get(name).or(rules.base.get(name)).is_some()
        });
        let is_own = |name: &[u8]| rules.base.get(name) != all.get(name) || startup.get(name).is_some();
        let own = self.actual.filtered(is_own);
        session.adopt(&own);
        self.serves = None;
        self.needs_replay(session, rules);
    }

    /// Tells the client of each parameter whose value here is not the one that it last heard. Unless the server `has_all`
    /// of the client's settings just now, only those in scope count.
    #[inline]
    pub fn report(&mut self, session: &mut Settings, has_all: bool, client: &mut Vec<u8>) {
        if (self.reported.unite(session.reported()) && self.told_before.is_none()) || self.is_replica {
            return;
        }
        let current = if has_all {
            if self.scope == Scope::Tracked {
                self.told_before.get_or_insert_with(|| session.reported().clone());
            }
            self.reported.clone()
        } else {
            let before = self.told_before.take().unwrap_or_else(|| session.reported().clone());
            before.merged(&self.reported.filtered(|name| self.scope.includes(name)))
        };
        for (name, value) in current.iter().filter(|&(name, value)| session.reported().get(name) != Some(value)) {
            backend::put_parameter_status(client, name, value);
        }
        session.report(&current);
    }

    fn wanted(&self, session: &Settings, rules: &Rules) -> Params {
        rules.base.merged(session.current()).filtered(|name| self.scope.includes(name))
    }

    fn verdict(&self, name: &[u8], value: &[u8]) -> Option<Verdict> {
        self.trials.iter().find(|trial| (&*trial.name, &*trial.value) == (name, value)).map(|trial| trial.verdict)
    }
}

/// The condition that this setting, whose name is also in the column `n`, has the backend's own value.
fn was_reset_sql(name: &[u8], rules: &Rules) -> String {
    format!(
        "coalesce((SELECT s.source OPERATOR(pg_catalog.<>) 'session' FROM pg_catalog.pg_show_all_settings() s \
         WHERE pg_catalog.lower(s.name) OPERATOR(pg_catalog.=) pg_catalog.lower(n)), \
         pg_catalog.current_setting(n, true) OPERATOR(pg_catalog.=) {})",
        text_sql(rules.reset_value(name))
    )
}

fn set_config(name: &[u8], value: Option<&[u8]>, writer: &mut Writer<'_>, why: Purpose) {
    match value {
        Some([]) if name.contains(&b'.') => writer.internal(Internal::SetEmpty, &[Some(name)], why),
        _ => writer.internal(Internal::SetConfig, &[Some(name), value], why),
    }
}

/// The values that a `RESET` must be followed by.
fn reset_values(session: &Settings, rules: &Rules) -> Params {
    rules.base.merged(session.startup())
}

/// The path is first, as a value may name an object. The role is last, as it may lack the right to make the others.
pub(super) fn in_order(settings: &Params) -> impl Iterator<Item = (&[u8], &[u8])> {
    let only = |name| settings.get(name).map(|value| (name, value));
    let others = settings.iter().filter(|(name, _)| *name != ROLE && *name != SEARCH_PATH);
    only(SEARCH_PATH).into_iter().chain(others).chain(only(ROLE))
}

#[cfg(test)]
mod tests {
    use super::super::pipeline::{Pipeline, Retention};
    use super::*;
    use crate::wire::frames;
    use crate::wire::frontend::{self, Argument, Bind};

    fn session(pairs: &[(&str, &str)]) -> Settings {
        Settings::new(&pairs.iter().copied().collect(), Params::default())
    }

    /// The statements that a replay binds, with their arguments.
    fn replay(server: &mut ServerSettings, session: &Settings, rules: &Rules) -> Vec<String> {
        let (mut pipeline, mut out) = (Pipeline::new(Retention::Session), Vec::new());
        assert!(server.needs_replay(session, rules));
        server.replay(session, &Marks::default(), &mut Writer::new(&mut pipeline, &mut out), rules, Purpose::Preamble);
        assert!(!server.needs_replay(session, rules));
        let binds = frames(&out).filter(|(tag, _)| *tag == frontend::BIND).map(|(_, body)| Bind::read(body).unwrap());
        let show = |bind: Bind<'_>| {
            let values = [1, 2].into_iter().filter_map(|number| match bind.argument(number) {
                Ok(Argument::Binary(value)) => Some(value),
                _ => None,
            });
            let words: Vec<_> = bind.statement.rsplit(|&byte| byte == b'_').take(1).chain(values).collect();
            String::from_utf8(words.join(&b' ')).unwrap()
        };
        binds.map(show).collect()
    }

    #[test]
    fn only_the_difference_is_sent_and_as_the_role_that_logged_in() {
        let rules = Rules { base: [("jit", "off")].into_iter().collect(), ..Rules::default() };
        let mut server = ServerSettings::new(Scope::All, Params::default(), &rules);
        let first = session(&[("role", "tenant"), ("jit", "on"), ("work_mem", "1MB"), ("a.b", "1")]);
        assert_eq!(
            replay(&mut server, &first, &rules),
            ["set a.b 1", "set jit on", "set work_mem 1MB", "set role tenant"]
        );
        let second = session(&[("work_mem", "1MB")]);
        assert_eq!(replay(&mut server, &second, &rules), ["role", "set a.b", "set jit off"]);
    }

    #[test]
    fn a_replay_that_was_cancelled_is_made_again_for_whoever_comes_next() {
        let rules = Rules::default();
        let mut server = ServerSettings::new(Scope::All, Params::default(), &rules);
        replay(&mut server, &session(&[("a.b", "1"), ("jit", "on")]), &rules);
        replay(&mut server, &session(&[("c.d", "2"), ("jit", "on")]), &rules);
        server.interrupt();
        assert_eq!(replay(&mut server, &session(&[("jit", "on")]), &rules), ["set a.b", "set c.d"]);
    }
}
