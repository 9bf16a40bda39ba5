//! What one client sends, and what a server of its own answers.

use std::fmt;

use pgpin::wire::frontend::{self, Format, Parse, Target};
use pgpin::wire::{Tag, frames, put_frame};

use super::server::Server;
use super::{Dice, sql, summarize};

/// Statements that go together, so that a program often comes back to the state that it has made.
const THEMES: [&[&str]; 8] = [
    &["SELECT 1", "SELECT generate_series(1, 3)", "SELECT length($1)", "", "COPY (SELECT 1) TO STDOUT"],
    &["BEGIN", "COMMIT", "ROLLBACK", "BEGIN", "INSERT", "SAVEPOINT s", "ROLLBACK TO s", "COMMIT"],
    &["SELECT fail()", "SELEC", "TABLE nowhere", "INSERT", "SELECT take(), fail()", "SELECT 1"],
    &[
        "SELECT pg_try_advisory_lock_shared(7)",
        sql::AWAIT_LOCK,
        "SELECT pg_advisory_unlock_shared(7)",
        "SELECT pg_advisory_unlock_shared(7)",
        "SELECT pg_advisory_unlock_shared(7), 1",
        "SELECT pg_advisory_unlock_all()",
        "SELECT take()",
    ],
    &[
        "SET application_name TO 'set'",
        "SET timezone TO 'GMT'",
        "SET LOCAL timezone TO 'GMT'",
        "SET lock_timeout TO '1h'",
        "SET statement_timeout TO '900ms'",
        "SET role TO tenant",
        "RESET role",
        "RESET lock_timeout",
        "RESET ALL",
        "DISCARD ALL",
        "SELECT enter()",
        "SELECT set_config($1, 'bound', false)",
        "SELECT current_setting('lock_timeout'), current_setting('role'), nullif(current_setting('app.x', true), '')",
        "SELECT current_setting('lock_timeout'), current_setting('role'), nullif(current_setting('app.x', true), '')",
        "SHOW timezone",
    ],
    &[
        "DEALLOCATE a",
        "DEALLOCATE b",
        "DEALLOCATE p",
        "DEALLOCATE ALL",
        "DISCARD ALL",
        "PREPARE p AS SELECT 7",
        "SELECT 2",
    ],
    &["LISTEN c", "UNLISTEN *", "SELECT pg_listening_channels()"],
    &[
        "SET idle_in_transaction_session_timeout TO '1h'",
        "SET LOCAL idle_in_transaction_session_timeout TO '2h'",
        "RESET idle_in_transaction_session_timeout",
        "SHOW idle_in_transaction_session_timeout",
    ],
];

/// Every program ends with a look at its session.
const LAST: &str = "ROLLBACK; SELECT current_setting('lock_timeout'), current_setting('statement_timeout'), \
    current_setting('role'), nullif(current_setting('app.x', true), ''); SELECT pg_advisory_unlock_shared(7)";

const STARTUPS: [&[(&str, &str)]; 4] =
    [&[], &[], &[("application_name", "first")], &[("lock_timeout", "2h"), ("app.x", "startup")]];

/// Past the size from which a message is passed on in pieces.
const LONG: usize = 40_000;

#[derive(Default)]
pub struct Program {
    pub startup: &'static [(&'static str, &'static str)],
    /// It ends with a Terminate.
    pub bytes: Vec<u8>,
    /// Once it has sent this many bytes, the client waits until it has heard this many messages.
    pub pauses: Vec<(usize, usize)>,
    pub replies: Vec<u8>,
    /// What it commits.
    pub writes: Vec<u32>,
    /// Each write has a number of its own. Those of one client are in one thousand.
    serial: u32,
    themes: [usize; 3],
}

impl Program {
    pub fn new(dice: &mut Dice<'_>, client: u32) -> Self {
        let themes = [0; 3].map(|_| dice.below(THEMES.len()));
        let mut program = Self { startup: dice.pick(&STARTUPS), serial: 1000 * client, themes, ..Self::default() };
        let mut server = Server::new(program.startup);
        let (count, patience) = (1 + dice.below(12), 1 + dice.below(4));
        for left in (0..=count).rev() {
            let start = program.bytes.len();
            if left == 0 {
                program.conclude(dice)
            } else {
                program.request(dice, &server)
            }
            server.input.extend_from_slice(&program.bytes[start..]);
            while server.step() {}
            if dice.below(4) < patience {
                program.pauses.push((program.bytes.len(), frames(&server.output).count()));
            }
        }
        program.bare(frontend::TERMINATE);
        // Left in the middle of a batch, pgpin may have sent on replies that Postgres would still hold back.
        server.flush();
        (program.replies, program.writes) = (server.output, server.committed.writes);
        program
    }

    /// A few simple queries, each sent when the last has been answered.
    pub fn of_queries(texts: impl Iterator<Item = &'static str>) -> Self {
        let (mut program, mut server) = (Self::default(), Server::new(&[]));
        for text in texts {
            frontend::put_query(&mut program.bytes, text.as_bytes());
            frontend::put_query(&mut server.input, text.as_bytes());
            while server.step() {}
            program.pauses.push((program.bytes.len(), frames(&server.output).count()));
        }
        program.bare(frontend::TERMINATE);
        Self { replies: server.output, ..program }
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.bytes.windows(text.len()).any(|window| window == text.as_bytes())
    }

    /// How many times it hears ReadyForQuery, if no error can change that.
    pub fn readies(&self) -> Option<usize> {
        let (mut count, mut is_in_batch) = (0, false);
        for (tag, body) in frames(&self.bytes) {
            match tag {
                frontend::QUERY if is_in_batch => return None,
                frontend::PARSE if body.starts_with(b"\0COPY t") => return None,
                frontend::QUERY | frontend::SYNC => (count, is_in_batch) = (count + 1, false),
                frontend::COPY_DATA | frontend::COPY_DONE | frontend::COPY_FAIL | frontend::FLUSH => {}
                _ => is_in_batch = true,
            }
        }
        Some(count)
    }

    fn conclude(&mut self, dice: &mut Dice<'_>) {
        if !dice.one_in(4) {
            self.bare(frontend::SYNC);
            frontend::put_query(&mut self.bytes, LAST.as_bytes());
            frontend::put_query(&mut self.bytes, b"SHOW idle_in_transaction_session_timeout");
        }
    }

    fn request(&mut self, dice: &mut Dice<'_>, server: &Server) {
        let (choice, text, portal) = (dice.below(20), self.statement(dice), dice.pick(&["", "", "", "x"]));
        // Mostly a name that can be parsed, or one that can be used.
        let fits = |name: &&str| server.statements.contains_key(*name) == (choice > 12);
        let name = [0; 3].map(|_| dice.pick(&["", "a", "b", "c"])).into_iter().find(fits).unwrap_or("");
        let known = server.statements.get(name).map_or(String::new(), |(text, _)| text.clone());
        match choice {
            0..=5 => return frontend::put_query(&mut self.bytes, text.as_bytes()),
            6 => {
                let others: String = (0..=dice.below(3)).map(|_| format!("; {}", self.statement(dice))).collect();
                let last = if dice.one_in(8) { "; EXECUTE p" } else { "" };
                return frontend::put_query(&mut self.bytes, format!("{text}{others}{last}").as_bytes());
            }
            7..=10 => {
                self.parse(name, &text);
                self.run(dice, portal, name, &text);
            }
            11 | 12 => {
                self.parse(name, &text);
                if dice.one_in(2) {
                    Target::Statement(name.as_bytes()).put(&mut self.bytes, frontend::DESCRIBE);
                }
            }
            13..=15 => {
                let name = if dice.one_in(16) { "p" } else { name };
                self.run(dice, portal, name, &known);
            }
            16 => {
                let target = dice.pick(&[Target::Statement(name.as_bytes()), Target::Portal(portal.as_bytes())]);
                // A failed transaction can describe a statement that it has, but cannot be given a copy.
                let closes = dice.one_in(2) || server.block == Some(true);
                target.put(&mut self.bytes, if closes { frontend::CLOSE } else { frontend::DESCRIBE });
            }
            17 => match dice.one_in(2) {
                true => self.execute(dice, portal),
                false => self.bind(dice, portal, name, &known),
            },
            18 => return self.copy(dice),
            _ => {}
        }
        match dice.below(6) {
            0..=3 => self.bare(frontend::SYNC),
            4 => self.bare(frontend::FLUSH),
            _ => {}
        }
    }

    fn statement(&mut self, dice: &mut Dice<'_>) -> String {
        let theme = if dice.one_in(8) { dice.below(THEMES.len()) } else { dice.pick(&self.themes) };
        match dice.pick(THEMES[theme]) {
            "INSERT" => format!("INSERT INTO t VALUES ({})", self.next_serial()),
            text => text.into(),
        }
    }

    fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    fn bare(&mut self, tag: Tag) {
        frontend::put_bare(&mut self.bytes, tag);
    }

    fn parse(&mut self, name: &str, text: &str) {
        Parse { name: name.as_bytes(), text: text.as_bytes(), types: Parse::NO_TYPES }.put(&mut self.bytes);
    }

    fn run(&mut self, dice: &mut Dice<'_>, portal: &str, name: &str, text: &str) {
        self.bind(dice, portal, name, text);
        if dice.one_in(2) {
            Target::Portal(portal.as_bytes()).put(&mut self.bytes, frontend::DESCRIBE);
        }
        self.execute(dice, portal);
    }

    fn bind(&mut self, dice: &mut Dice<'_>, portal: &str, name: &str, text: &str) {
        let value = if text.contains("length") && dice.one_in(4) { "v".repeat(LONG) } else { "app.x".into() };
        let values = vec![Some(value.as_bytes()); sql::parameters(text)];
        frontend::put_bind(&mut self.bytes, portal.as_bytes(), name.as_bytes(), Format::Text, &values);
    }

    fn execute(&mut self, dice: &mut Dice<'_>, portal: &str) {
        let limit: u32 = dice.pick(&[0, 0, 0, 0, 1, 2]);
        let body = [portal.as_bytes(), b"\0", &limit.to_be_bytes()].concat();
        put_frame(&mut self.bytes, frontend::EXECUTE, |out| out.extend(body));
    }

    /// Its data is sent whether or not the `COPY` starts.
    fn copy(&mut self, dice: &mut Dice<'_>) {
        let is_extended = dice.one_in(2);
        if is_extended {
            self.parse("", "COPY t FROM STDIN");
            self.run(dice, "", "", "");
            if dice.one_in(2) {
                self.bare(frontend::SYNC);
            }
        } else {
            let text = format!("COPY t FROM STDIN; {}", if dice.one_in(3) { self.statement(dice) } else { "".into() });
            frontend::put_query(&mut self.bytes, text.as_bytes());
        }
        for _ in 0..dice.below(3) {
            let data = match dice.below(12) {
                0 | 1 => "x\n".into(),
                2 => format!("{}\n{}", self.next_serial(), "000000001\n".repeat(LONG / 10)),
                _ => format!("{}\n", self.next_serial()),
            };
            put_frame(&mut self.bytes, frontend::COPY_DATA, |out| out.extend(data.bytes()));
        }
        match dice.one_in(5) {
            true => put_frame(&mut self.bytes, frontend::COPY_FAIL, |out| out.push(0)),
            false => self.bare(frontend::COPY_DONE),
        }
        if is_extended {
            // No later Bind may start a `COPY` that no data follows.
            self.bare(frontend::SYNC);
            frontend::put_query(&mut self.bytes, b"");
        }
    }
}

/// Messages from a client, on one line.
pub fn show(bytes: &[u8]) -> String {
    let shown = frames(bytes).map(|(tag, body)| {
        let words: Vec<_> = body[..body.len().min(200)]
            .split(|&byte| !(b' '..=b'~').contains(&byte))
            .filter(|word| !word.is_empty())
            .collect();
        let limit = body.last().filter(|&&limit| tag == frontend::EXECUTE && limit > 0);
        let limit = limit.map_or(String::new(), |limit| format!(" max {limit}"));
        format!("{}({}{limit}) ", char::from(tag.0), String::from_utf8_lossy(&words.join(&b' '))).replace("()", "")
    });
    shown.collect()
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}\n  expects {}", self.startup, show(&self.bytes), summarize(&self.replies).join(" "))
    }
}
