//! The SQL that the model knows: what its clients send, and what pgpin injects. Anything else is a panic.

use std::collections::BTreeMap;
use std::time::Duration;

use pgpin::session::show_duration;
use pgpin::sql::catalog::{Builder, FIRST_USER_OID, Function, Language, Volatility};
use pgpin::sql::{Catalog, Dialect, tokens};

use super::server::Server;

/// What a real server needs to run the same programs.
pub const SCHEMA: &str = "
    CREATE TABLE t (id int);
    GRANT INSERT ON t TO PUBLIC;
    CREATE FUNCTION fail() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RAISE division_by_zero; END';
    CREATE FUNCTION take() RETURNS bool LANGUAGE sql AS 'SELECT pg_try_advisory_lock_shared(7)';
    CREATE FUNCTION enter() RETURNS text LANGUAGE sql AS 'SELECT set_config(''app.x'', ''in'', false)';";

pub const AWAIT_LOCK: &str = "SELECT pg_advisory_lock_shared(7)";

pub const DEFAULTS: [(&str, &str); 8] = [
    ("application_name", ""),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("lock_timeout", "0"),
    ("role", "none"),
    ("session_authorization", "app"),
    ("statement_timeout", "0"),
    ("timezone", "UTC"),
];

/// The snapshot of [`SCHEMA`]. It lacks `pg_listening_channels`, so that some statements are unknown.
pub fn catalog() -> Catalog {
    let mut builder = Builder::new(b"UTF8");
    builder.keyword(b"values");
    builder.keyword(b"copy");
    builder.keyword(b"nullif");
    let functions = [
        ("fail", ""),
        ("generate_series", ""),
        ("length", ""),
        ("take", "SELECT pg_try_advisory_lock_shared(7)"),
        ("enter", "SELECT set_config('app.x', 'in', false)"),
    ];
    for (oid, (name, body)) in (FIRST_USER_OID..).zip(functions) {
        builder.function(&Function {
            oid,
            name: name.as_bytes(),
            language: Language::Sql,
            volatility: Volatility::Stable,
            is_backend_bound: false,
            schema: 2200,
            takes_one: false,
            returns_set: false,
            is_open: true,
            config: b"",
            source: body.as_bytes(),
            library: b"",
            trees: [b"", b""],
            types: Vec::new(),
        });
    }
    builder.finish()
}

/// A SQLSTATE.
pub type Code = &'static str;
pub type Row = Vec<Option<String>>;
pub type Settings = BTreeMap<String, String>;

/// What a rollback undoes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub session: Settings,
    local: Settings,
    pub listens: bool,
    pub writes: Vec<u32>,
}

pub enum Outcome {
    Rows(Vec<Row>, &'static str),
    Done(&'static str),
    CopyIn,
    CopyOut,
}

/// The parts of `text` between the separators that are outside parentheses.
pub fn split(text: &str, separator: char) -> Vec<&str> {
    let (mut parts, mut start, mut depth) = (Vec::new(), 0, 0);
    for token in tokens(text.as_bytes(), Dialect::default()) {
        depth += i32::from(token.is_punct(b'(')) - i32::from(token.is_punct(b')'));
        if depth == 0 && token.is_punct(separator as u8) {
            parts.push(&text[std::mem::replace(&mut start, token.end())..token.start]);
        }
    }
    parts.into_iter().chain([&text[start..]]).map(str::trim).filter(|part| !part.is_empty()).collect()
}

pub fn check_syntax(text: &str) -> Result<(), Code> {
    if text == "SELEC" { Err("42601") } else { Ok(()) }
}

pub fn check_names(text: &str) -> Result<(), Code> {
    if text == "TABLE nowhere" { Err("42P01") } else { Ok(()) }
}

pub fn parameters(text: &str) -> usize {
    ["$1", "$2"].iter().filter(|parameter| text.contains(**parameter)).count()
}

pub fn ends_failure(text: &str) -> bool {
    text == "COMMIT" || text.starts_with("ROLLBACK")
}

pub fn commits_at_once(text: &str) -> bool {
    ends_failure(text) || matches!(text, "BEGIN" | "SAVEPOINT s" | "DISCARD ALL")
}

impl Server {
    pub fn setting(&self, name: &str) -> Option<String> {
        let layers = [&self.state.local, &self.state.session, &self.defaults];
        layers.into_iter().find_map(|layer| layer.get(&name.to_lowercase())).cloned()
    }

    pub fn end_transaction(&mut self, commits: bool) {
        if commits {
            self.committed = State { local: Settings::new(), ..self.state.clone() };
        }
        self.state = self.committed.clone();
        (self.block, self.has_company) = (None, false);
        self.savepoints.clear();
        self.portals.clear();
    }

    pub fn columns(&self, text: &str) -> Option<usize> {
        match text.split_once(' ')? {
            ("SELECT", list) => Some(split(list, ',').len()),
            ("SHOW" | "EXECUTE", _) => Some(1),
            _ => None,
        }
    }

    pub fn run(&mut self, text: &str, arguments: &[Option<String>]) -> Result<Outcome, Code> {
        if !commits_at_once(text) && self.cancel.is_some() {
            self.cancel = self.cancel.and_then(|before| before.checked_sub(1));
            self.cancel.ok_or("57014")?;
        }
        let words: Vec<_> = text.split(' ').collect();
        let tag = match words[..] {
            ["SELECT", ..] => return Ok(Outcome::Rows(self.select(&text[7..], arguments)?, "SELECT")),
            ["SHOW", name] => return Ok(Outcome::Rows(vec![vec![self.setting(name)]], "SHOW")),
            ["EXECUTE", name] => return self.run(&self.statements.get(name).ok_or("26000")?.0.clone(), &[]),
            ["COPY", "t", "FROM", "STDIN"] => return Ok(Outcome::CopyIn),
            ["COPY", .., "STDOUT"] => return Ok(Outcome::CopyOut),
            ["INSERT", "INTO", "t", "VALUES", id] => {
                self.state.writes.push(id.trim_matches(['(', ')']).parse().unwrap());
                "INSERT 0 1"
            }
            ["BEGIN" | "COMMIT" | "ROLLBACK" | "SAVEPOINT", ..] => self.control(text)?,
            ["SET", "transaction_deferrable" | "transaction_isolation", ..] => "SET",
            ["SET", .., name, "TO", value] => {
                let decoded = |word: &str| {
                    let token = tokens(word.as_bytes(), Dialect::default()).next()?;
                    String::from_utf8(token.name(Dialect::default()).or(token.string(Dialect::default()))?.into()).ok()
                };
                let value = decoded(value).unwrap_or_else(|| match value.parse() {
                    Ok(millis) if name.ends_with("timeout") => show_duration(Duration::from_millis(millis)),
                    _ => value.to_owned(),
                });
                let name = if name.starts_with('"') { decoded(name).unwrap() } else { name.to_owned() };
                self.set(&name, Some(value), words[1] == "LOCAL");
                "SET"
            }
            ["RESET", "ALL"] => {
                for layer in [&mut self.state.session, &mut self.state.local] {
                    layer.retain(|name, _| name == "role");
                }
                "RESET"
            }
            ["RESET", ..] => {
                self.set(&words[1..].join("_"), None, false);
                "RESET"
            }
            ["LISTEN", "c"] | ["UNLISTEN", "*"] => {
                self.state.listens = words[0] == "LISTEN";
                if self.state.listens { "LISTEN" } else { "UNLISTEN" }
            }
            ["UNLISTEN", _] => "UNLISTEN",
            ["PREPARE", name, "AS", ..] if self.statements.contains_key(name) => return Err("42P05"),
            ["PREPARE", name, "AS", ..] => {
                self.statements.insert(name.into(), (words[3..].join(" "), true));
                "PREPARE"
            }
            ["DEALLOCATE", "ALL"] => {
                self.statements.retain(|name, _| name.is_empty());
                "DEALLOCATE ALL"
            }
            ["DEALLOCATE", name] => self.statements.remove(name).map(|_| "DEALLOCATE").ok_or("26000")?,
            ["DISCARD", "ALL"] if self.block.is_some() || self.has_company => return Err("25001"),
            ["DISCARD", "ALL"] => {
                self.statements.retain(|name, _| name.is_empty());
                self.state = State { writes: self.state.writes.clone(), ..State::default() };
                self.locks = 0;
                self.end_transaction(true);
                "DISCARD ALL"
            }
            ["DISCARD", "SEQUENCES" | "TEMP" | "PLANS"] | ["CLOSE", "ALL"] => "DISCARD",
            _ => panic!("the model does not know {text:?}"),
        };
        Ok(Outcome::Done(tag))
    }

    fn control(&mut self, text: &str) -> Result<&'static str, Code> {
        match (text, self.block) {
            ("BEGIN", None) => self.block = Some(false),
            ("BEGIN", _) => self.warn("25001", "BeginTransactionBlock"),
            ("COMMIT" | "ROLLBACK", block) => {
                if block.is_none() {
                    self.warn("25P01", "EndTransactionBlock");
                }
                let commits = text == "COMMIT" && block != Some(true);
                self.end_transaction(commits);
                return Ok(if commits { "COMMIT" } else { "ROLLBACK" });
            }
            (_, None) => return Err("25P01"),
            ("SAVEPOINT s", _) => {
                self.savepoints.push(self.state.clone());
                return Ok("SAVEPOINT");
            }
            _ => {
                self.state = self.savepoints.last().ok_or("3B001")?.clone();
                self.block = Some(false);
                self.portals.retain(|_, portal| portal.level < self.savepoints.len());
                return Ok("ROLLBACK");
            }
        }
        Ok("BEGIN")
    }

    fn set(&mut self, name: &str, value: Option<String>, is_local: bool) {
        let name = name.to_lowercase();
        self.state.local.remove(&name);
        let layer = if is_local { &mut self.state.local } else { &mut self.state.session };
        match value {
            Some(value) => drop(layer.insert(name, value)),
            None => drop(layer.remove(&name)),
        }
    }

    fn select(&mut self, list: &str, arguments: &[Option<String>]) -> Result<Vec<Row>, Code> {
        let row = |values: &[&str]| values.iter().map(|&value| Some(value.to_owned())).collect::<Row>();
        let setting_row = |server: &Self, source: &str, name: &str| {
            vec![Some(source.to_owned()), Some(hex(name)), server.setting(name).as_deref().map(hex)]
        };
        Ok(if let Some((bits, source)) = list.strip_prefix("'pin', ").and_then(|rest| rest.split_once(' ')) {
            let is_held = (source.contains("pg_lock_status") && self.locks > 0)
                || (source.contains("from_sql") && self.statements.values().any(|(_, from_sql)| *from_sql));
            is_held.then(|| row(&["pin", bits])).into_iter().collect()
        } else if list.starts_with("DISTINCT 'holder'") {
            let holders = self.other_holders.iter().copied().chain((self.locks > 0).then_some(self.pid));
            holders.map(|pid| row(&["holder", &pid.to_string()])).collect()
        } else if let Some(rest) = list.strip_prefix("'defined', '") {
            let digits = rest.split_once('\'').unwrap().0;
            let name: String = digits.as_bytes().chunks(2).map(unhex).collect();
            self.setting(&name).map(|_| row(&["defined", digits])).into_iter().collect()
        } else if list.starts_with("'statements'") {
            vec![row(&["statements", &self.statements.keys().filter(|name| !name.is_empty()).count().to_string()])]
        } else if list.starts_with("s.source") {
            let listed = self.state.session.keys().filter(|name| !name.contains('.') && *name != "role");
            listed.map(|name| setting_row(self, "session", name)).collect()
        } else if let Some((_, values)) = list.split_once("FROM (VALUES ") {
            let names = split(values.rsplit_once(") s(name)").unwrap().0, ',');
            let names =
                names.iter().map(|name| self.evaluate(&name[1..name.len() - 1], &[])).collect::<Result<Row, _>>()?;
            names.iter().flatten().map(|name| setting_row(self, "named", name)).collect()
        } else if let Some((call, condition)) = list.split_once(" WHERE pg_catalog.current_setting('") {
            // An idle timer gets the client's value only if it is armed.
            let words: Vec<_> = condition.split('\'').collect();
            if self.setting(words[0]) == Some(words[2].replace(' ', "")) {
                let millis = call.split('\'').nth(3).unwrap().parse().unwrap();
                self.set(words[0], Some(show_duration(Duration::from_millis(millis))), call.ends_with("true)"));
            }
            Vec::new()
        } else if list == "generate_series(1, 3)" {
            ["1", "2", "3"].map(|number| row(&[number])).into()
        } else if list.starts_with("'channel'") {
            self.committed.listens.then(|| row(&["channel", "c"])).into_iter().collect()
        } else if list == "pg_listening_channels()" {
            self.committed.listens.then(|| row(&["c"])).into_iter().collect()
        } else {
            vec![split(list, ',').iter().map(|value| self.evaluate(value, arguments)).collect::<Result<_, _>>()?]
        })
    }

    fn evaluate(&mut self, text: &str, arguments: &[Option<String>]) -> Result<Option<String>, Code> {
        if let Some(operand) = text.strip_suffix(" IS NULL") {
            return Ok(Some(if self.evaluate(operand, arguments)?.is_none() { "t" } else { "f" }.into()));
        }
        let Some((function, inner)) = text.strip_suffix(')').and_then(|call| call.split_once('(')) else {
            return Ok(match text.strip_prefix('$') {
                Some(number) => arguments[usize::from(number.starts_with('2'))].clone(),
                None => Some(text.trim_matches('\'').to_owned()),
            });
        };
        let values =
            split(inner, ',').iter().map(|value| self.evaluate(value, arguments)).collect::<Result<Row, _>>()?;
        let first = values.first().cloned().flatten();
        let text = first.clone().unwrap_or_default();
        Ok(Some(match function.trim_start_matches("pg_catalog.") {
            "fail" => return Err("22012"),
            "nullif" => return Ok(first.filter(|value| !value.is_empty())),
            "length" => text.len().to_string(),
            "convert_from" | "getdatabaseencoding" | "pg_client_encoding" => return Ok(first),
            "decode" => text.as_bytes().chunks(2).map(unhex).collect(),
            "current_setting" => return Ok(self.setting(&text)),
            "set_config" => {
                self.set(&text, values[1].clone(), values[2].as_deref() == Some("true"));
                return Ok(self.setting(&text));
            }
            "enter" => return self.evaluate("set_config('app.x', 'in', false)", &[]),
            name @ ("take" | "pg_try_advisory_lock_shared" | "pg_advisory_lock_shared") => {
                self.locks += 1;
                if name.starts_with("pg_advisory") { "" } else { "t" }.into()
            }
            "pg_advisory_unlock_shared" if self.locks == 0 => {
                self.warn("01000", "LockRelease");
                "f".into()
            }
            "pg_advisory_unlock_shared" => {
                self.locks -= 1;
                "t".into()
            }
            "pg_advisory_unlock_all" => {
                self.locks = 0;
                String::new()
            }
            other => panic!("the model does not know the function {other}"),
        }))
    }
}

fn hex(text: &str) -> String {
    text.bytes().map(|byte| format!("{byte:02x}")).collect()
}

fn unhex(digits: &[u8]) -> char {
    char::from(u8::from_str_radix(str::from_utf8(digits).unwrap(), 16).unwrap())
}
