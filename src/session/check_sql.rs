//! The SQL that asks Postgres what a session holds, and the rows that answer it.

use std::fmt::Write;

use super::changes::{Changes, Span};
use super::pins::Pins;
use super::quote::{decoded_sql, text_sql};
use super::rules::{IdleKind, Rules};
use super::settings::{AS_LOGIN_ROLE, AUTHORIZATION, ROLE};
use crate::sql::settings::is_among;
use crate::wire::backend::read_row;
use crate::wire::{Malformed, Params};

/// To be followed by the pid to look for.
const ADVISORY_LOCKS: &str = "pg_catalog.pg_lock_status() l WHERE l.locktype OPERATOR(pg_catalog.=) 'advisory' \
                              AND l.pid OPERATOR(pg_catalog.=)";

/// For most other pins, the rows that exist while it is held.
const EVIDENCE: [(Pins, &str); 3] = [
    (
        Pins::TEMP,
        "pg_catalog.pg_depend WHERE refclassid OPERATOR(pg_catalog.=) 2615::pg_catalog.oid \
         AND refobjid OPERATOR(pg_catalog.=) pg_catalog.pg_my_temp_schema()",
    ),
    (Pins::CURSOR, "pg_catalog.pg_cursor() c WHERE c.is_holdable"),
    (Pins::PREPARED, "pg_catalog.pg_prepared_statement() p WHERE p.from_sql"),
];

/// Settings that last for one transaction, however they were set.
const TRANSIENT: [&str; 3] = ["transaction_deferrable", "transaction_isolation", "transaction_read_only"];

/// Whom a check is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Subject {
    /// The backend's client.
    #[default]
    Client,
    /// The same, with all of its settings.
    ClientInFull,
    /// A backend that no client has.
    FreeBackend,
    /// The advisory locks of several backends.
    LockScan,
}

/// The rows that have come back so far.
#[derive(Debug, Default)]
pub(super) struct Answers {
    pub subject: Subject,
    pub failed: bool,
    pub held: Pins,
    /// The pids of the backends that hold advisory locks.
    pub holders: Vec<i32>,
    pub channels: Vec<Box<[u8]>>,
    /// How many prepared statements the backend has.
    pub statements: Option<usize>,
    /// Of the custom settings that it may have brought into being, those that exist.
    pub defined: Vec<Vec<u8>>,
    /// Settings that were read by name.
    named: Vec<(Vec<u8>, Vec<u8>)>,
    /// Settings that `pg_settings` says were set in this session.
    scanned: Vec<(Vec<u8>, Vec<u8>)>,
    /// Dotted names that belong to an extension, and that were not.
    untouched: Vec<Vec<u8>>,
}

impl Answers {
    pub fn about(subject: Subject) -> Box<Self> {
        Box::new(Self { subject, ..Self::default() })
    }

    pub fn read(&mut self, body: &[u8]) -> Result<(), Malformed> {
        let number = |text: &[u8]| std::str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or(Malformed);
        let text = |hex: &[u8]| hex::decode(hex).map_err(|_| Malformed);
        match read_row(body)?[..] {
            [Some(b"pin"), Some(bits)] => self.held |= Pins::from_bits_truncate(number(bits)? as u16),
            [Some(b"holder"), Some(pid)] => self.holders.push(number(pid)? as i32),
            [Some(b"statements"), Some(count)] => self.statements = Some(number(count)?),
            [Some(b"channel"), Some(name)] => {
                self.held |= Pins::LISTEN;
                self.channels.push(name.into());
            }
            [Some(b"defined"), Some(name)] => self.defined.push(text(name)?),
            [Some(b"named"), Some(name), Some(value)] => self.named.push((text(name)?, text(value)?)),
            [Some(b"named"), _, None] => {}
            [Some(b"session"), Some(name), Some(value)] => self.scanned.push((text(name)?, text(value)?)),
            [Some(_), Some(name), _] => self.untouched.push(text(name)?),
            _ => return Err(Malformed),
        }
        Ok(())
    }

    /// The settings that were found to have been made, and whether one of the idle timers may be disarmed.
    pub fn settings(&self, changes: &Changes, rules: &Rules) -> (Params, bool) {
        let is_untouched = |name: &[u8]| self.untouched.iter().any(|untouched| untouched.eq_ignore_ascii_case(name));
        // Settings that are read by name have no source, so one that a function has reset shows only by its value.
        let was_reset =
            |name: &[u8], value: &[u8]| changes.lost(name) == Some(Span::Session) && value == rules.reset_value(name);
        let named = self.named.iter().filter(|(name, value)| !is_untouched(name) && !was_reset(name, value));
        let found: Params =
            named.chain(&self.scanned).map(|(name, value)| (name.to_ascii_lowercase(), value)).collect();
        let is_disarmed = |kind: IdleKind| match found.get(kind.name()) {
            Some(value) => rules.arming.get(kind.name()).is_some_and(|armed| armed != value),
            // A timer that is armed by `SET` is lost to a `RESET ALL` inside a function.
            None => self.subject == Subject::ClientInFull && rules.base.get(kind.name()).is_some(),
        };
        let made = found.filtered(|name| IdleKind::named(name).is_none() && !is_among(name, &TRANSIENT));
        (made, IdleKind::ALL.into_iter().any(is_disarmed))
    }
}

pub(super) fn lock_scan(pids: &[i32]) -> String {
    let pids = pids.iter().map(i32::to_string).collect::<Vec<_>>().join(",");
    format!("SELECT DISTINCT 'holder', l.pid FROM {ADVISORY_LOCKS} ANY ('{{{pids}}}'::pg_catalog.int4[])")
}

pub(super) fn defined(sql: &mut String, name: &[u8]) {
    let (digits, name) = (hex::encode(name), text_sql(name));
    write!(sql, "SELECT 'defined', '{digits}' WHERE pg_catalog.current_setting({name}, true) IS NOT NULL;")
        .expect("a string takes any write");
}

/// Finds a custom setting that the server's configuration gives a value, so that it is empty only if a client made it so.
/// It must come last, as it changes the setting for the rest of the check.
pub(super) fn configured(sql: &mut String, name: &[u8]) {
    let (digits, name) = (hex::encode(name), text_sql(name));
    write!(
        sql,
        "SELECT 'defined', '{digits}' WHERE CASE WHEN pg_catalog.current_setting({name}, true) OPERATOR(pg_catalog.=) '' \
         THEN pg_catalog.set_config({name}, NULL, true) OPERATOR(pg_catalog.<>) '' END;"
    )
    .expect("a string takes any write");
}

pub(super) fn pins(doubts: Pins) -> String {
    let mut sql = String::new();
    let locks = format!("{ADVISORY_LOCKS} pg_catalog.pg_backend_pid()");
    for (pin, rows) in [(Pins::LOCK, &*locks)].into_iter().chain(EVIDENCE).filter(|(pin, _)| doubts.contains(*pin)) {
        write!(sql, "SELECT 'pin', {} WHERE EXISTS (SELECT FROM {rows});", pin.bits())
            .expect("a string takes any write");
    }
    if doubts.contains(Pins::LISTEN) {
        // These stay in the client's encoding, as its notifications will be.
        sql.push_str("SELECT 'channel', pg_catalog.pg_listening_channels();");
    }
    if doubts.contains(Pins::PREPARED) {
        sql.push_str("SELECT 'statements', pg_catalog.count(*) FROM pg_catalog.pg_prepared_statement();");
    }
    sql
}

/// Custom settings and roles are absent from `pg_settings`, so they are always read by name.
pub(super) fn settings(sql: &mut String, named: &[Box<[u8]>], known: &Params, login: &str, scan: bool) {
    let is_unlisted = |name: &[u8]| name.contains(&b'.');
    let mut names: Vec<_> = named
        .iter()
        .filter(|name| !scan || is_unlisted(name))
        .map(|name| decoded_sql(name, "pg_catalog.pg_client_encoding()"))
        .collect();
    let hex = |text: &str| {
        format!("pg_catalog.encode(pg_catalog.convert_to({text}, pg_catalog.getdatabaseencoding()), 'hex')")
    };
    let columns = format!("{}, {}", hex("s.name"), hex("pg_catalog.current_setting(s.name, true)"));
    if scan {
        // Either of the client's role and the one that logged in may be unable to see what the other has set.
        let (roles, login) = ([ROLE, AUTHORIZATION].map(text_sql).join("), ("), text_sql(login.as_bytes()));
        let all = format!(
            "SELECT s.source, {columns} FROM pg_catalog.pg_show_all_settings() s \
             WHERE (s.source OPERATOR(pg_catalog.=) 'session' OR s.name OPERATOR(pg_catalog.~~) '%.%')"
        );
        write!(
            sql,
            "SELECT 'named', {columns} FROM (VALUES ({roles})) s(name);\
             {all} AND current_user OPERATOR(pg_catalog.<>) {login};{AS_LOGIN_ROLE};{all};"
        )
        .expect("a string takes any write");
        names.extend(known.iter().map(|(name, _)| name).filter(|name| is_unlisted(name)).map(text_sql));
    }
    if !names.is_empty() {
        let rows = names.join("), (");
        write!(sql, "SELECT 'named', {columns} FROM (VALUES ({rows})) s(name);").expect("a string takes any write");
    }
}
