//! One copy of the database, and what all its clients can see: advisory locks and rows.

use std::thread;
use std::time::{Duration, Instant};

use super::program::Traits;
use crate::support::message::{parse, query, run, sync};
use crate::support::{Client, Database, Login, PATIENCE};

const UNDO_DDL: &str = "ALTER TABLE shape ALTER a TYPE int; \
    CREATE OR REPLACE FUNCTION turncoat() RETURNS boolean LANGUAGE sql AS 'SELECT false'";

pub struct Commons {
    observer: Client,
    pub database: Database,
    pub patience: Duration,
    restored: usize,
}

impl Commons {
    pub fn new(database: Database) -> Self {
        database.connect().sql(include_str!("schema.sql"));
        let mut observer = database.admin();
        let statements = [
            parse("read", "SELECT commons::text FROM commons"),
            parse("locks", "SELECT ARRAY(SELECT advisory::text FROM advisory)"),
            parse("restore", "WITH emptied AS (DELETE FROM t) SELECT setval('s', 1)"),
            sync(),
        ];
        observer.ask(&statements).ok();
        Self { observer, database, patience: PATIENCE, restored: 0 }
    }

    pub fn major_version(&self) -> u32 {
        let version = &self.observer.parameters["server_version"];
        version.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
    }

    pub fn read(&mut self) -> String {
        self.run("read")
    }

    /// Waits until `read` gives `wanted`, or fails with what it gave last.
    pub fn settle(&mut self, wanted: &str) -> Result<(), String> {
        self.poll("read", wanted)
    }

    /// A round trip to the server, in which a pooler has time to read what it was sent.
    pub fn pause(&mut self) {
        self.observer.ask(&[sync()]);
    }

    /// Undoes a program whose clients have left, or fails with the locks that stay. DDL is undone through `login`.
    pub fn restore(&mut self, program: Traits, login: &Login) -> Result<(), String> {
        let unlocked = self.poll("locks", "{}");
        if program.contains(Traits::DDL) {
            login.connect().sql(UNDO_DDL);
        }
        self.run("restore");
        self.restored += 1;
        if self.restored.is_multiple_of(500) {
            let tables = "t, pg_class, pg_attribute, pg_type, pg_depend, pg_shdepend, pg_proc, pg_rewrite";
            self.observer.ask(&[query(format!("VACUUM (TRUNCATE false) {tables}"))]).ok();
        }
        unlocked
    }

    fn poll(&mut self, statement: &str, wanted: &str) -> Result<(), String> {
        let began = Instant::now();
        loop {
            let found = self.run(statement);
            if found == wanted {
                return Ok(());
            }
            if began.elapsed() > self.patience {
                return Err(found);
            }
            thread::sleep((began.elapsed() / 2).min(Duration::from_millis(20)));
        }
    }

    fn run(&mut self, statement: &str) -> String {
        self.observer.ask(&[run(statement, &[]), sync()]).value()
    }
}
