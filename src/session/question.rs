//! Asking Postgres what a session holds.
//!
//! The question runs under the client's `search_path`, role and encoding. So every name in it is qualified, and text
//! travels as hexadecimal bytes in the server's encoding.

use std::fmt::Write;

use super::backend::Batch;
use super::guard::IdleKind;
use super::owed::{Audience, Note};
use super::run::Intent;
use super::settings::{AUTHORIZATION, ROLE, after_reset, decoded_sql, is_among, text_sql};
use super::{Analysis, Backend, Env, Event, Pins, Rules, Session};
use crate::wire::backend::read_row;
use crate::wire::{Malformed, Params};

/// To be followed by the pid to look for.
const ADVISORY_LOCKS: &str = "pg_catalog.pg_lock_status() l WHERE l.locktype OPERATOR(pg_catalog.=) 'advisory' \
                              AND l.pid OPERATOR(pg_catalog.=)";

/// For each other pin, the rows that exist while it is held.
const EVIDENCE: [(Pins, &str); 4] = [
    (Pins::LISTEN, "pg_catalog.pg_listening_channels()"),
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

/// A client's own short `statement_timeout` can cancel the question, so it gets a few tries.
const MAX_TRIES: u8 = 3;

/// The rows that have come back so far.
#[derive(Debug, Default)]
pub(super) struct Answers {
    /// It is asked of a backend that no client has.
    recheck: bool,
    /// It is asked for several backends, and these are the pids of those with advisory locks.
    census: Option<Vec<i32>>,
    scan: bool,
    pub failed: bool,
    held: Pins,
    /// How many prepared statements the backend has.
    statements: Option<usize>,
    /// Settings that were read by name.
    named: Vec<(Vec<u8>, Vec<u8>)>,
    /// Settings that `pg_settings` says were set in this session.
    scanned: Vec<(Vec<u8>, Vec<u8>)>,
    /// Dotted names that belong to an extension, and that were not.
    untouched: Vec<Vec<u8>>,
}

impl Answers {
    pub fn read(&mut self, body: &[u8]) -> Result<(), Malformed> {
        let number = |text: &[u8]| std::str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or(Malformed);
        let text = |hex: &[u8]| hex::decode(hex).map_err(|_| Malformed);
        match read_row(body)?[..] {
            [Some(b"pin"), Some(bits)] => self.held |= Pins::from_bits_truncate(number(bits)? as u16),
            [Some(b"holder"), Some(pid)] => self.census.get_or_insert_default().push(number(pid)? as i32),
            [Some(b"statements"), Some(count)] => self.statements = Some(number(count)?),
            [Some(b"named"), Some(name), Some(value)] => self.named.push((text(name)?, text(value)?)),
            [Some(b"named"), _, None] => {}
            [Some(b"session"), Some(name), Some(value)] => self.scanned.push((text(name)?, text(value)?)),
            [Some(_), Some(name), _] => self.untouched.push(text(name)?),
            _ => return Err(Malformed),
        }
        Ok(())
    }
}

impl Backend {
    /// Takes the next step towards knowing what the client holds.
    pub fn ask(&mut self, session: &Session, out: &mut Vec<u8>, env: &mut Env<'_>) {
        if self.batch == Batch::Inert {
            // The client has parsed and described without a Sync. It will not notice this one.
            self.put_sync(out, Audience::Private);
        } else {
            env.log.questions += 1;
            let holdings = &mut self.tenancy.holdings;
            holdings.scan |= holdings.names.iter().any(|name| env.rules.unmovable.contains(name));
            let mut sql = pins_sql(holdings.doubts);
            if holdings.doubts.contains(Pins::SETTING) {
                settings_sql(&mut sql, &holdings.names, &env.rules.base.merged(&session.settings), holdings.scan);
            }
            let answers = Answers { scan: holdings.scan, ..Answers::default() };
            self.put_question(out, &sql, answers, env.rules);
        }
        self.barrier = true;
    }

    /// Whether [`take_census`](Self::take_census), on any backend of the same server, would settle all its doubts.
    pub fn doubts_only_locks(&self) -> bool {
        self.has_doubts() && self.tenancy.holdings.doubts == Pins::LOCK
    }

    /// Whether its doubt is that a lock may have been released, and not only that one may have been taken.
    pub fn may_have_unlocked(&self) -> bool {
        self.tenancy.holdings.may_have_unlocked
    }

    /// Asks which of these backends hold advisory locks. The answer comes as an event.
    pub fn take_census(&mut self, pids: &[i32], out: &mut Vec<u8>, env: &mut Env<'_>) {
        env.log.questions += 1;
        let pids = pids.iter().map(i32::to_string).collect::<Vec<_>>().join(",");
        let sql =
            format!("SELECT DISTINCT 'holder', l.pid FROM {ADVISORY_LOCKS} ANY ('{{{pids}}}'::pg_catalog.int4[])");
        let answers = Answers { census: Some(Vec::new()), ..Answers::default() };
        self.put_question(out, &sql, answers, env.rules);
        self.barrier = true;
    }

    /// Takes the word of a census since which it has run nothing.
    pub fn settle_locks(&mut self, held: bool) {
        self.tenancy.holdings.settle(if held { Pins::LOCK } else { Pins::empty() });
    }

    /// Asks a backend that no client has whether it holds anything. Its settings are reset by the cleanup to follow.
    pub fn recheck(&mut self, out: &mut Vec<u8>, rules: &Rules) {
        self.tenancy.holdings.doubts |= Pins::SETTING;
        self.put_question(out, &pins_sql(Pins::all()), Answers { recheck: true, ..Answers::default() }, rules);
    }

    fn put_question(&mut self, out: &mut Vec<u8>, sql: &str, answers: Answers, rules: &Rules) {
        let sql = [self.undefer_sql(rules), sql].concat();
        self.put_private_query(out, sql.as_bytes(), Note::Question(Box::new(answers)));
    }

    /// Analyses again, with a catalog that is newer than they are, the statements that the old one could not judge.
    pub fn resolve(&mut self, session: &Session, env: &Env<'_>) {
        for text in self.tenancy.holdings.take_unresolved() {
            let hints = Analysis::new(&text, session.dialect, env.catalog).hints;
            self.tenancy.holdings.suspect(hints.effects);
            self.note_settings(session, &Intent::new(&hints, &text, None), env);
        }
        // The code that they ran may have been dropped or replaced by now.
        self.tenancy.tainted = true;
        for (name, _) in session.defined.iter().flat_map(|names| names.iter()) {
            self.tenancy.holdings.name_setting(name, env.rules.settings_per_client);
        }
    }

    pub(super) fn hear_answers(
        &mut self,
        session: Option<&mut Session>,
        answers: Answers,
        out: &mut Vec<u8>,
        env: &mut Env<'_>,
    ) {
        if answers.statements.is_some_and(|count| count < self.copies.len()) {
            // `DEALLOCATE` ran inside a function.
            self.copies.forget();
        }
        if let Some(holders) = answers.census {
            return env.log.events.push(Event::Census((!answers.failed).then_some(holders)));
        }
        if answers.recheck {
            self.spoiled |= answers.failed || !answers.held.is_empty();
            env.log.events.extend((!answers.held.is_empty()).then_some(Event::Found(answers.held)));
            return;
        }
        let Some(session) = session else { return };
        let doubts = self.tenancy.holdings.doubts;
        if answers.failed {
            self.tenancy.failed_questions += 1;
            if self.tenancy.failed_questions >= MAX_TRIES {
                self.tenancy.holdings.settle(doubts);
                self.tenancy.holdings.lasting |= doubts & Pins::SETTING;
            }
            return;
        }
        self.tenancy.failed_questions = 0;
        let mut held = answers.held;
        if doubts.contains(Pins::SETTING) {
            self.adopt_settings(session, answers, env);
            let is_stuck = |(name, value): (&[u8], &[u8])| {
                // Its value names an object, which the role that logged in may be unable to see.
                let needs_role =
                    is_among(name, &["default_text_search_config"]) && session.settings.get(ROLE).is_some();
                session.startup.get(name) != Some(value)
                    && (needs_role || env.rules.unmovable.contains(&*name.to_ascii_lowercase()))
            };
            let too_many = session.settings.iter().count() > env.rules.settings_per_client;
            held.set(Pins::SETTING, too_many || session.settings.iter().any(is_stuck));
        }
        self.tenancy.holdings.settle(held);
        if self.guard_is_due() {
            self.put_guard_check(out, env.rules);
        }
    }

    fn adopt_settings(&mut self, session: &mut Session, answers: Answers, env: &Env<'_>) {
        let mut found = answers.named;
        found.retain(|(name, _)| !answers.untouched.iter().any(|untouched| untouched.eq_ignore_ascii_case(name)));
        // A custom setting that has been reset reads as empty.
        let lost = &self.tenancy.holdings.lost;
        found.retain(|(name, value)| !(value.is_empty() && lost.iter().any(|lost| lost.eq_ignore_ascii_case(name))));
        found.extend(answers.scanned);
        // A timer that is armed by `SET` is lost to a `RESET ALL` inside a function.
        let is_missing = |name: &[u8]| found.iter().all(|(found, _)| found != name);
        self.tenancy.guard.touched |=
            answers.scan && env.rules.base.iter().any(|(name, _)| IdleKind::named(name).is_some() && is_missing(name));
        found.retain(|(name, value)| {
            let is_timer = IdleKind::named(name).is_some();
            self.tenancy.guard.touched |= is_timer && env.rules.arming.get(name).is_some_and(|armed| armed != value);
            !is_timer && !is_among(name, &TRANSIENT)
        });
        let found = found.iter().map(|(name, value)| (name.to_ascii_lowercase(), &value[..]));
        let before = self.settings.iter().filter(|_| !answers.scan);
        let actual: Params = before.map(|(name, value)| (name.to_vec(), value)).chain(found).collect();

        let rules = env.rules;
        self.settings = actual.filtered(|name| {
            let is_default = match name {
                ROLE => !rules.default_role && actual.get(ROLE) == Some(b"none"),
                AUTHORIZATION => actual.get(AUTHORIZATION) == Some(rules.user.as_bytes()),
                _ => rules.base.get(name) == actual.get(name),
            };
            !is_default || session.startup.get(name).is_some()
        });
        // A startup setting that is missing here was reset where pgpin could not see it. The next preamble restores it.
        session.settings = session.startup.merged(&self.settings);
        self.refresh_context(session);
        if answers.scan {
            let lost =
                after_reset(rules).filtered(|name| actual.get(name).is_none() && IdleKind::named(name).is_none());
            self.settings = self.settings.merged(&lost);
        }
    }
}

fn pins_sql(doubts: Pins) -> String {
    let mut sql = String::new();
    let locks = format!("{ADVISORY_LOCKS} pg_catalog.pg_backend_pid()");
    for (pin, rows) in [(Pins::LOCK, &*locks)].into_iter().chain(EVIDENCE).filter(|(pin, _)| doubts.contains(*pin)) {
        write!(sql, "SELECT 'pin', {} WHERE EXISTS (SELECT FROM {rows});", pin.bits())
            .expect("a string takes any write");
    }
    if doubts.contains(Pins::PREPARED) {
        sql.push_str("SELECT 'statements', pg_catalog.count(*) FROM pg_catalog.pg_prepared_statement();");
    }
    sql
}

/// Custom settings and roles are absent from `pg_settings`, so they are always read by name.
fn settings_sql(sql: &mut String, named: &[Box<[u8]>], known: &Params, scan: bool) {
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
        let known = known.iter().map(|(name, _)| name).filter(|name| is_unlisted(name));
        names.extend(known.chain([ROLE, AUTHORIZATION]).map(text_sql));
        let rows = "pg_catalog.pg_show_all_settings() s WHERE s.source OPERATOR(pg_catalog.=) 'session' \
                    OR s.name OPERATOR(pg_catalog.~~) '%.%'";
        write!(sql, "SELECT s.source, {columns} FROM {rows};").expect("a string takes any write");
    }
    if !names.is_empty() {
        let rows = names.join("), (");
        write!(sql, "SELECT 'named', {columns} FROM (VALUES ({rows})) s(name);").expect("a string takes any write");
    }
}
