//! The protocol as Postgres speaks it (src/backend/tcop/postgres.c), with its buffering of replies.

use std::collections::{BTreeMap, VecDeque};

use pgpin::wire::backend::{self, Status};
use pgpin::wire::frontend::{self, Bind, Parse, Target};
use pgpin::wire::{Fields, Params, PgError, Severity, SqlState, Tag, frames, put_frame};

use super::sql::{self, Code, Outcome, Row, Settings, State};

const REPORTED: [&str; 2] = ["application_name", "TimeZone"];

#[derive(Default)]
pub struct Server {
    pub input: Vec<u8>,
    /// What has been flushed.
    pub output: Vec<u8>,
    buffered: Vec<u8>,
    /// What `RESET` returns to.
    pub defaults: Settings,
    reported: Settings,

    /// As of the last commit, at each savepoint, and now.
    pub committed: State,
    pub savepoints: Vec<State>,
    pub state: State,
    /// `None` outside a transaction block, or whether it has failed.
    pub block: Option<bool>,
    /// Something has run in this transaction, or will.
    pub has_company: bool,
    pub locks: u32,
    pub pid: i32,
    /// The other processes that hold the lock, and whether a session holds it in a way that makes a request wait.
    pub other_holders: Vec<i32>,
    pub is_lock_taken: bool,

    /// Each text, and whether `PREPARE` made it.
    pub statements: BTreeMap<String, (String, bool)>,
    pub portals: BTreeMap<String, Portal>,
    is_skipping: bool,
    /// The rest of a simple Query.
    query: Option<VecDeque<String>>,
    /// The lines so far of a `COPY FROM STDIN`.
    copied: Option<usize>,
    /// How many more statements run before one is cancelled.
    pub cancel: Option<usize>,
}

#[derive(Clone, Default)]
pub struct Portal {
    text: String,
    arguments: Row,
    /// How many savepoints there were when it was bound.
    pub level: usize,
    has_run: bool,
    is_aborted: bool,
    rows: Option<(VecDeque<Row>, &'static str)>,
}

impl Server {
    pub fn new(startup: &[(&str, &str)]) -> Self {
        let pairs = sql::DEFAULTS.iter().chain(startup);
        let defaults = pairs.map(|(name, value)| (name.to_lowercase(), (*value).to_owned())).collect();
        let mut server = Self { defaults, ..Self::default() };
        server.report();
        server.buffered.clear();
        server
    }

    pub fn reported(&self) -> Params {
        self.reported.iter().collect()
    }

    /// Whether it waits for a new request, with all that it had to say sent.
    pub fn is_waiting(&self) -> bool {
        self.input.is_empty() && self.buffered.is_empty() && self.is_reading_requests()
    }

    /// Whether its next message is a Query that waits for the lock.
    pub fn is_blocked(&self) -> bool {
        let is_wait = frames(&self.input).next().is_some_and(|(tag, body)| {
            tag == frontend::QUERY && body.strip_suffix(b"\0") == Some(sql::AWAIT_LOCK.as_bytes())
        });
        is_wait && self.is_lock_taken && self.locks == 0 && self.block != Some(true) && self.is_reading_requests()
    }

    fn is_reading_requests(&self) -> bool {
        !self.is_skipping && self.copied.is_none()
    }

    /// Deals with one message, if a whole one has arrived.
    pub fn step(&mut self) -> bool {
        let Some((tag, body)) = frames(&self.input).next().map(|(tag, body)| (tag, body.to_vec())) else {
            return false;
        };
        if self.cancel.is_none() && self.is_blocked() {
            return false;
        }
        self.input.drain(..5 + body.len());
        let result = match tag {
            _ if self.copied.is_some() => self.copy(tag, &body),
            frontend::SYNC => {
                self.ready();
                Ok(())
            }
            _ if self.is_skipping => Ok(()),
            frontend::FLUSH => {
                self.flush();
                Ok(())
            }
            frontend::QUERY => self.start_query(&name(&body[..body.len() - 1])),
            frontend::PARSE => self.parse(Parse::read(&body).unwrap()),
            frontend::BIND => self.bind(Bind::read(&body).unwrap()),
            frontend::DESCRIBE => self.describe(Target::read(&body).unwrap()),
            frontend::EXECUTE => self.execute(Fields(&body)),
            frontend::CLOSE => {
                self.close(Target::read(&body).unwrap());
                Ok(())
            }
            _ => Ok(()),
        };
        if let Err(code) = result {
            self.fail(code);
        }
        true
    }

    pub fn warn(&mut self, code: Code, routine: &str) {
        PgError::verbatim(state(code), "a warning").with(b'R', routine).put(&mut self.buffered, Severity::Warning);
        self.flush();
    }

    fn fail(&mut self, code: Code) {
        PgError::verbatim(state(code), "an error").put(&mut self.buffered, Severity::Error);
        self.flush();
        self.copied = None;
        if self.block.is_some() {
            self.block = Some(true);
            self.state = self.savepoints.last().unwrap_or(&self.committed).clone();
            let level = self.savepoints.len();
            self.portals.values_mut().for_each(|portal| portal.is_aborted |= portal.level >= level);
        } else {
            self.end_transaction(false);
        }
        self.is_skipping = true;
        if self.query.is_some() {
            self.ready();
        }
    }

    fn ready(&mut self) {
        (self.is_skipping, self.query) = (false, None);
        let status = match self.block {
            None => Status::Idle,
            Some(false) => Status::InTransaction,
            Some(true) => Status::Failed,
        };
        if status == Status::Idle {
            self.end_transaction(true);
        }
        self.report();
        backend::put_ready(&mut self.buffered, status);
        self.flush();
    }

    fn report(&mut self) {
        for name in REPORTED {
            let value = self.setting(name).unwrap();
            if self.reported.insert(name.into(), value.clone()).as_ref() != Some(&value) {
                backend::put_parameter_status(&mut self.buffered, name.as_bytes(), value.as_bytes());
            }
        }
    }

    pub fn flush(&mut self) {
        self.output.append(&mut self.buffered);
    }

    fn put(&mut self, tag: Tag, body: &[u8]) {
        put_frame(&mut self.buffered, tag, |out| out.extend_from_slice(body));
    }

    fn complete(&mut self, tag: &str) {
        backend::put_command_complete(&mut self.buffered, tag.as_bytes());
    }

    fn start_query(&mut self, text: &str) -> Result<(), Code> {
        self.statements.remove("");
        let statements = sql::split(text, ';');
        self.query = Some(statements.iter().map(|&text| text.to_owned()).collect());
        statements.iter().try_for_each(|text| sql::check_syntax(text))?;
        if statements.is_empty() {
            self.put(backend::EMPTY_QUERY, b"");
        }
        self.go_on(statements.len() > 1)
    }

    fn go_on(&mut self, is_one_of_many: bool) -> Result<(), Code> {
        while let Some(text) = self.query.as_mut().and_then(VecDeque::pop_front) {
            self.has_company |= is_one_of_many;
            self.check_alive(&text)?;
            sql::check_names(&text)?;
            let columns = self.columns(&text);
            if text.contains("$1") {
                return Err("42P02");
            }
            let portal = Portal { text: text.clone(), level: self.savepoints.len(), ..Portal::default() };
            self.portals.insert(String::new(), portal);
            // A query is described before it runs, and a utility statement after.
            let is_query = text.starts_with("SELECT");
            columns.filter(|_| is_query).into_iter().for_each(|count| self.put_columns(Some(count)));
            match self.run(&text, &[])? {
                Outcome::Rows(rows, tag) => {
                    columns.filter(|_| !is_query).into_iter().for_each(|count| self.put_columns(Some(count)));
                    self.put_rows(&mut rows.into(), tag, 0);
                }
                outcome => self.put_outcome(outcome),
            }
            if self.copied.is_some() {
                return Ok(());
            }
            self.portals.remove("");
        }
        self.ready();
        Ok(())
    }

    fn check_alive(&self, text: &str) -> Result<(), Code> {
        if self.block == Some(true) && !sql::ends_failure(text) { Err("25P02") } else { Ok(()) }
    }

    fn parse(&mut self, parse: Parse<'_>) -> Result<(), Code> {
        let (name, text) = (name(parse.name), name(parse.text));
        if name.is_empty() {
            self.statements.remove("");
        }
        let text = match sql::split(&text, ';')[..] {
            [] => "",
            [text] => sql::check_syntax(text).and(self.check_alive(text)).and(sql::check_names(text)).map(|()| text)?,
            _ => return Err("42601"),
        };
        if self.statements.contains_key(&name) {
            return Err("42P05");
        }
        self.statements.insert(name, (text.into(), false));
        self.put(backend::PARSE_COMPLETE, b"");
        Ok(())
    }

    fn bind(&mut self, bind: Bind<'_>) -> Result<(), Code> {
        let text = self.statements.get(&name(bind.statement)).ok_or("26000")?.0.clone();
        let mut fields = Fields(bind.arguments);
        let formats = usize::from(fields.u16().unwrap());
        fields.take(2 * formats).unwrap();
        let arguments: Row = (0..fields.u16().unwrap()).map(|_| fields.value().unwrap().map(name)).collect();
        if arguments.len() != sql::parameters(&text) {
            return Err("08P01");
        }
        self.check_alive(&text)?;
        if !bind.portal.is_empty() && self.portals.contains_key(&name(bind.portal)) {
            return Err("42P03");
        }
        let portal = Portal { text, arguments, level: self.savepoints.len(), ..Portal::default() };
        self.portals.insert(name(bind.portal), portal);
        self.put(backend::BIND_COMPLETE, b"");
        Ok(())
    }

    fn describe(&mut self, target: Target<'_>) -> Result<(), Code> {
        let text = match target {
            Target::Statement(statement) => self.statements.get(&name(statement)).ok_or("26000")?.0.clone(),
            Target::Portal(portal) => self.portals.get(&name(portal)).ok_or("34000")?.text.clone(),
        };
        let columns = self.columns(&text);
        if columns.is_some() {
            self.check_alive(&text)?;
        }
        if matches!(target, Target::Statement(_)) {
            let count = sql::parameters(&text);
            let types = [&(count as u16).to_be_bytes()[..], &25_u32.to_be_bytes().repeat(count)].concat();
            self.put(backend::PARAMETER_DESCRIPTION, &types);
        }
        self.put_columns(columns);
        Ok(())
    }

    fn execute(&mut self, mut fields: Fields<'_>) -> Result<(), Code> {
        let (name, limit) = (name(fields.str().unwrap()), fields.i32().unwrap() as usize);
        let portal = self.portals.get_mut(&name).ok_or("34000")?;
        let Portal { text, arguments, has_run, is_aborted, mut rows, .. } = portal.clone();
        if text.is_empty() {
            self.put(backend::EMPTY_QUERY, b"");
            return Ok(());
        }
        self.check_alive(if is_aborted { "" } else { &text })?;
        self.portals.entry(name.clone()).and_modify(|portal| portal.has_run = true);
        if !has_run {
            match self.run(&text, &arguments)? {
                Outcome::Rows(all, tag) => rows = Some((all.into(), tag)),
                outcome => self.put_outcome(outcome),
            }
        } else if rows.is_none() {
            return Err("55000");
        }
        if let Some((rows, tag)) = &mut rows {
            self.put_rows(rows, tag, limit);
        }
        self.has_company |= !sql::commits_at_once(&text);
        self.portals.entry(name).and_modify(|portal| portal.rows = rows);
        Ok(())
    }

    fn close(&mut self, target: Target<'_>) {
        match target {
            Target::Statement(statement) => drop(self.statements.remove(&name(statement))),
            Target::Portal(portal) => drop(self.portals.remove(&name(portal))),
        }
        self.put(backend::CLOSE_COMPLETE, b"");
    }

    fn copy(&mut self, tag: Tag, body: &[u8]) -> Result<(), Code> {
        match tag {
            frontend::COPY_DATA => {
                let text = name(body);
                let lines: Vec<u32> = text.lines().map(str::parse).collect::<Result<_, _>>().map_err(|_| "22P02")?;
                self.state.writes.extend(lines.first());
                self.copied = self.copied.map(|before| before + lines.len());
            }
            frontend::COPY_DONE => {
                let count = self.copied.take().unwrap_or_default();
                self.complete(&format!("COPY {count}"));
                if self.query.is_some() {
                    self.portals.remove("");
                    return self.go_on(true);
                }
            }
            frontend::COPY_FAIL => return Err("57014"),
            frontend::SYNC | frontend::FLUSH => {}
            _ => panic!("Postgres would close the connection: {tag:?} during a COPY"),
        }
        Ok(())
    }

    fn put_columns(&mut self, count: Option<usize>) {
        let Some(count) = count else { return self.put(backend::NO_DATA, b"") };
        let column = [&b"c\0"[..], &[0; 18]].concat();
        self.put(backend::ROW_DESCRIPTION, &[&(count as u16).to_be_bytes()[..], &column.repeat(count)].concat());
    }

    fn put_rows(&mut self, rows: &mut VecDeque<Row>, tag: &str, limit: usize) {
        let count = if limit == 0 { rows.len() } else { rows.len().min(limit) };
        for row in rows.drain(..count) {
            let values: Vec<_> = row.iter().map(|value| value.as_deref().map(str::as_bytes)).collect();
            put_frame(&mut self.buffered, backend::DATA_ROW, |body| backend::put_values(body, &values));
        }
        match tag {
            _ if limit > 0 && count == limit => self.put(backend::PORTAL_SUSPENDED, b""),
            "SELECT" => self.complete(&format!("SELECT {count}")),
            _ => self.complete(tag),
        }
    }

    fn put_outcome(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Rows(..) => unreachable!("rows go through a portal"),
            Outcome::Done(tag) => self.complete(tag),
            Outcome::CopyIn => {
                self.put(backend::COPY_IN, &[0, 0, 1, 0, 0]);
                self.flush();
                self.copied = Some(0);
            }
            Outcome::CopyOut => {
                self.put(backend::COPY_OUT, &[0, 0, 1, 0, 0]);
                self.put(backend::COPY_DATA, b"1\n");
                self.put(backend::COPY_DONE, b"");
                self.complete("COPY 1");
            }
        }
    }
}

fn name(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn state(code: Code) -> SqlState {
    SqlState(code.as_bytes().try_into().unwrap())
}
