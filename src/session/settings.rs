//! Settings are carried: they are replayed on whichever backend the client gets next.

use std::hash::{BuildHasher, Hash, Hasher};
use std::time::Duration;

use foldhash::quality::FixedState;

use super::backend::Batch;
use super::guard::IdleKind;
use super::owed::{Audience, Internal, Note, Purpose};
use super::pooled::{is_tracked, tracked};
use super::statements::NAME_LEN;
use super::{Backend, Env, Pins, Rules, Session, Unsent};
use crate::sql::Dialect;
use crate::wire::Params;
use crate::wire::backend::{self, Status};

pub(super) const ROLE: &[u8] = b"role";
pub(super) const AUTHORIZATION: &[u8] = b"session_authorization";
const STATEMENT_TIMEOUT: &[u8] = b"statement_timeout";
const DEFERRABLE: &str = "default_transaction_deferrable";

/// The settings that fix the meaning of a literal at Parse, and that the server reports.
pub(super) const REPORTED_CONTEXT: [&str; 5] =
    ["client_encoding", "DateStyle", "IntervalStyle", "TimeZone", "standard_conforming_strings"];

/// Those that it does not report.
pub(super) const UNREPORTED_CONTEXT: [&str; 6] =
    ["array_nulls", "backslash_quote", "lc_monetary", "timezone_abbreviations", "transform_null_equals", "xmloption"];

pub(super) fn is_among(name: &[u8], names: &[&str]) -> bool {
    names.iter().any(|known| known.as_bytes().eq_ignore_ascii_case(name))
}

/// Stands for a value that must be set again, as it equals no session's.
pub(super) const LOST: &[u8] = b"\xff";

/// Stands, in a backend's settings, for those whose names are not known.
pub(super) const TAINT: &[u8] = b"*";

/// What a backend's settings are after `RESET ALL`.
pub(super) fn after_reset(rules: &Rules) -> Params {
    rules.base.iter().map(|(name, _)| (name, LOST)).collect()
}

impl Session {
    /// The value of a setting that is a duration, if the session has set it. Zero means no limit.
    pub fn duration(&self, name: &str) -> Option<Duration> {
        parse_duration(self.settings.get(name)?)
    }

    /// A setting that the config gives every session has changed. The client must have no backend.
    pub fn change_default(&mut self, name: &str, old: Option<&[u8]>, new: Option<&[u8]>) {
        for settings in [&mut self.startup, &mut self.settings] {
            if settings.get(name) != old {
                return;
            }
            let others = settings.filtered(|other| !is_among(other, &[name]));
            *settings = new.map_or(others.clone(), |value| others.with(name.as_bytes(), value));
        }
    }

    pub(super) fn refresh_context(&mut self) {
        let reported = |name: &str| self.reported.get(name).unwrap_or_default();
        self.dialect = Dialect::new(
            reported("client_encoding"),
            reported("server_encoding"),
            reported("standard_conforming_strings") != b"off",
        );
        let mut hasher = FixedState::default().build_hasher();
        REPORTED_CONTEXT.map(reported).hash(&mut hasher);
        UNREPORTED_CONTEXT.map(|name| self.settings.get(name)).hash(&mut hasher);
        self.context = hasher.finish();
    }
}

impl Backend {
    /// Makes the backend the client's, in the same write as the client's next message.
    ///
    /// There is no Sync in between, so if any of this fails, Postgres skips the client's statement. The `COMMIT` keeps
    /// the statement out of the replay's transaction, where read-only and isolation defaults would miss it; the `BEGIN`
    /// before it spares the server's log a warning.
    pub(super) fn put_preamble(&mut self, session: &mut Session, out: &mut Vec<u8>, env: &mut Env<'_>) {
        let before = self.owed.len();
        let replay = self.needs_replay(session);
        let replan = self.must_discard_plans(session, env.catalog);
        let discard = !self.tenancy.prepared && !self.pooled && self.has_foreign_sequences(session);
        self.tenancy.prepared = true;
        if replay {
            self.put_replay(session, out, env, Purpose::Preamble);
        }
        if replan {
            self.put_internal(out, Internal::DiscardPlans, &[], Purpose::Preamble);
        }
        if discard {
            self.sequences = 0;
            self.put_internal(out, Internal::DiscardSequences, &[], Purpose::Preamble);
        }
        if replay || replan || discard {
            self.put_internal(out, Internal::Begin, &[], Purpose::Preamble);
            self.put_internal(out, Internal::Commit, &[], Purpose::Preamble);
        }
        let unsent = std::mem::replace(&mut session.transaction, Unsent::None);
        if unsent != Unsent::None {
            self.put_internal(out, Internal::Begin, &[], Purpose::Preamble);
            self.flight.effects |= crate::sql::Effects::OPENS;
            self.batch = Batch::Open;
        }
        if self.owed.len() > before {
            self.flight.ends_in_barrier = true;
            self.batch = self.batch.max(Batch::Inert);
        }
        if unsent == Unsent::Failed {
            self.put_failure(out, None);
            self.put_sync(out, Audience::Private);
        }
    }

    pub(super) fn needs_replay(&self, session: &Session) -> bool {
        match self.pooled {
            true => self.settings != tracked(&session.settings),
            false => self.settings != session.settings,
        }
    }

    /// What a transaction of pgpin's own must begin with. One that is deferrable would wait for every serializable writer.
    pub(super) fn undefer_sql(&self, rules: &Rules) -> &'static str {
        let may_be_deferrable = rules.deferrable
            || self.possible_pins().contains(Pins::SETTING)
            || [DEFERRABLE.as_bytes(), TAINT].iter().any(|name| self.settings.get(name).is_some());
        if may_be_deferrable { "SET transaction_deferrable TO off;" } else { "" }
    }

    /// Sends the difference between the backend's settings and the session's.
    pub(super) fn put_replay(&mut self, session: &Session, out: &mut Vec<u8>, env: &mut Env<'_>, why: Purpose) {
        env.log.replays += 1;
        let undefer = self.undefer_sql(env.rules);
        let wanted = if self.pooled { tracked(&session.settings) } else { session.settings.clone() };
        let mut had = std::mem::replace(&mut self.settings, wanted.clone());

        // The last client's timeout must not cancel the replay, so it goes first, where a failure does no harm.
        let timeout = had.get(STATEMENT_TIMEOUT).and_then(parse_duration).unwrap_or_default();
        if !timeout.is_zero() && timeout < Duration::from_secs(1) && self.batch == Batch::Closed {
            self.put_private_query(out, b"RESET statement_timeout", Note::None);
            had = had.with(STATEMENT_TIMEOUT, LOST);
        }

        if !undefer.is_empty() && self.batch == Batch::Closed {
            self.put_once(out, undefer.as_bytes(), why);
        }

        if had.get(TAINT).is_some() {
            self.put_once(out, b"RESET ALL", why);
            had = after_reset(env.rules).merged(&had.filtered(|name| name == ROLE || name == AUTHORIZATION));
        }

        let mut set = |name: &[u8], value: Option<&[u8]>| {
            let value = value.or(env.rules.base.get(name));
            match value {
                Some([]) if name.contains(&b'.') => self.put_internal(out, Internal::SetEmpty, &[Some(name)], why),
                _ => self.put_internal(out, Internal::SetConfig, &[Some(name), value], why),
            }
        };
        // Settings are made as the role that logged in, which is also the one that may take on another.
        if had.get(AUTHORIZATION).is_some() {
            set(AUTHORIZATION, Some(env.rules.user.as_bytes()));
        }
        if had.get(ROLE).is_some() || had.get(AUTHORIZATION).is_some() {
            set(ROLE, None);
        }
        let is_last =
            |name: &[u8]| [AUTHORIZATION, ROLE, STATEMENT_TIMEOUT].iter().any(|n| n.eq_ignore_ascii_case(name));
        for (name, _) in had.iter().filter(|&(name, _)| !is_last(name) && wanted.get(name).is_none()) {
            set(name, None);
        }
        for (name, value) in wanted.iter().filter(|&(name, value)| !is_last(name) && had.get(name) != Some(value)) {
            set(name, Some(value));
        }
        for name in [AUTHORIZATION, ROLE] {
            if let Some(value) = wanted.get(name) {
                set(name, Some(value));
            }
        }
        if had.get(STATEMENT_TIMEOUT) != wanted.get(STATEMENT_TIMEOUT) {
            set(STATEMENT_TIMEOUT, wanted.get(STATEMENT_TIMEOUT));
        }
    }

    /// Restores the startup settings that a function has reset, in a transaction that goes on. No question can be asked
    /// there, as it would take values that are local to the transaction for the session's.
    pub(super) fn put_lost_settings(&mut self, session: &Session, out: &mut Vec<u8>, rules: &Rules) {
        let is_lost = |name: &[u8]| self.tenancy.holdings.lost.iter().any(|lost| lost.eq_ignore_ascii_case(name));
        let lost =
            rules.base.merged(&session.startup).filtered(|name| is_lost(name) && IdleKind::named(name).is_none());
        for (name, value) in role_last(&lost) {
            let sql = format!(
                "SELECT pg_catalog.set_config(n, {}, false) IS NULL FROM {} n WHERE coalesce(\
                 (SELECT s.source OPERATOR(pg_catalog.<>) 'session' FROM pg_catalog.pg_show_all_settings() s \
                 WHERE pg_catalog.lower(s.name) OPERATOR(pg_catalog.=) pg_catalog.lower(n)), \
                 pg_catalog.current_setting(n, true) OPERATOR(pg_catalog.=) '{}')",
                text_sql(value),
                text_sql(name),
                if name == ROLE { "none" } else { "" }
            );
            self.put_once(out, sql.as_bytes(), Purpose::Vital);
        }
        self.put_sync(out, Audience::Private);
    }

    /// Tells the client of each parameter whose value here is not the one that it last heard.
    pub(super) fn reconcile(&mut self, session: &mut Session, client: &mut Vec<u8>) {
        if self.reported.unite(&session.reported) || (self.pooled && self.status != Status::Idle) {
            return;
        }
        let is_news = |&(name, value): &(&[u8], &[u8])| {
            session.reported.get(name) != Some(value) && (!self.pooled || is_tracked(name))
        };
        for (name, value) in self.reported.iter().filter(is_news) {
            backend::put_parameter_status(client, name, value);
        }
        session.reported = self.reported.clone();
        self.refresh_context(session);
    }
}

/// A `SET` statement. Unlike `set_config` it takes no snapshot, so `SET TRANSACTION` can still follow it. With
/// `exact`, a list keeps its spelling even if that takes a snapshot.
pub(super) fn set_sql(scope: &str, name: &[u8], value: &[u8], exact: bool) -> String {
    let is_list = is_among(name, &["search_path", "temp_tablespaces"]);
    let items = if is_list { split_names(value) } else { vec![value.into()] };
    let is_plain =
        |item: &Vec<u8>| item.iter().all(|byte| byte.is_ascii_lowercase() || matches!(byte, b'_' | b'0'..=b'9'));
    // `SET` would print such a list in its own way.
    let is_respelled = is_list && (value.is_empty() || items.join(&b", "[..]) != value || !items.iter().all(is_plain));
    // An identifier would be cut.
    if !name.is_ascii() || name.len() > NAME_LEN || (is_respelled && exact) {
        return format!(
            "SELECT pg_catalog.set_config({}, {}, {}) IS NULL",
            text_sql(name),
            text_sql(value),
            scope == "LOCAL"
        );
    }
    let literal =
        |item: &Vec<u8>| format!("E'{}'", item.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>());
    let name = String::from_utf8_lossy(name).replace('"', "\"\"");
    format!("SET {scope} \"{name}\" TO {}", items.iter().map(literal).collect::<Vec<_>>().join(", "))
}

/// A list of identifiers, as Postgres's `SplitIdentifierString` reads it.
fn split_names(list: &[u8]) -> Vec<Vec<u8>> {
    let (mut names, mut name, mut quoted) = (Vec::new(), Vec::new(), false);
    let mut bytes = list.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' if quoted && bytes.next_if_eq(&b'"').is_some() => name.push(byte),
            b'"' => quoted = !quoted,
            _ if quoted => name.push(byte),
            b',' => names.push(std::mem::take(&mut name)),
            _ if byte.is_ascii_whitespace() => {}
            _ => name.push(byte.to_ascii_lowercase()),
        }
    }
    names.push(name);
    names
}

/// SQL for a text value, given as bytes in the server's encoding. Being hexadecimal, it needs no quoting.
pub(super) fn text_sql(bytes: &[u8]) -> String {
    decoded_sql(bytes, "pg_catalog.getdatabaseencoding()")
}

pub(super) fn decoded_sql(bytes: &[u8], encoding: &str) -> String {
    format!("pg_catalog.convert_from(pg_catalog.decode('{}', 'hex'), {encoding})", hex::encode(bytes))
}

/// The statements that follow a `RESET` of the settings that pass `was_reset`, to give them their startup values.
pub(super) fn restore_sql(startup: &Params, was_reset: impl Fn(&[u8]) -> bool, scope: &str) -> Vec<String> {
    let reset = role_last(startup).filter(|(name, _)| was_reset(name));
    reset.map(|(name, value)| set_sql(scope, name, value, true)).collect()
}

/// The role may lack the right to make the other settings.
fn role_last(settings: &Params) -> impl Iterator<Item = (&[u8], &[u8])> {
    settings.iter().filter(|(name, _)| *name != ROLE).chain(settings.get(ROLE).map(|role| (ROLE, role)))
}

const UNITS: [(&str, u64); 6] =
    [("d", 86_400_000_000), ("h", 3_600_000_000), ("min", 60_000_000), ("s", 1_000_000), ("ms", 1000), ("us", 1)];

/// A setting in milliseconds, as Postgres reads one.
pub(super) fn parse_duration(value: &[u8]) -> Option<Duration> {
    let value = std::str::from_utf8(value).ok()?.trim();
    let number = value.trim_end_matches(char::is_alphabetic);
    let micros = match &value[number.len()..] {
        "" => 1000,
        unit => UNITS.iter().find(|(name, _)| *name == unit)?.1,
    };
    let millis = (number.trim().parse::<f64>().ok()? * micros as f64 / 1000.0).round();
    (0.0..=f64::from(i32::MAX)).contains(&millis).then(|| Duration::from_millis(millis as u64))
}

/// A setting in milliseconds, as `SHOW` prints one.
pub fn show_duration(value: Duration) -> String {
    let micros = value.as_micros() as u64;
    match UNITS.iter().find(|(_, size)| micros.is_multiple_of(*size)) {
        Some((unit, size)) if micros > 0 => format!("{}{unit}", micros / size),
        _ => "0".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_and_print_as_in_postgres() {
        for (written, shown) in [("0", "0"), ("5000", "5s"), (" 1.5 min", "90s"), ("120s", "2min"), ("1500us", "2ms")] {
            assert_eq!(show_duration(parse_duration(written.as_bytes()).unwrap()), shown);
        }
        assert_eq!((parse_duration(b"-1"), parse_duration(b"5 years")), (None, None));
    }

    #[test]
    fn a_local_setting_stays_text() {
        assert_eq!(set_sql("LOCAL", b"a\".b", b"'", false), "SET LOCAL \"a\"\".b\" TO E'\\x27'");
        assert_eq!(split_names(b"Foo , \"B,\"\"r\""), [&b"foo"[..], b"B,\"r"]);
    }
}
