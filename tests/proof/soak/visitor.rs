//! One client of the soak. Its texts, names and values keep changing, so that any cache without a bound grows.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::running::Running;
use crate::setback::{Setback, attempt};
use crate::support::message::{close_statement, copy_data, copy_done, parse, query, run, sync, terminate};
use crate::support::{Client, Failure, Login};

pub const SCHEMA: &str = "
    CREATE TABLE rows AS SELECT generate_series(0, 99) AS id, 0::bigint AS value;
    CREATE FUNCTION take(key bigint) RETURNS boolean LANGUAGE sql AS 'SELECT pg_try_advisory_lock(key)'";

type Task = fn(&mut Visitor) -> Result<(), Setback>;

const TASKS: [(&str, usize, Task); 10] = [
    ("reads", 400, Visitor::read),
    ("prepared statements", 150, Visitor::prepare),
    ("transactions", 150, Visitor::write),
    ("settings", 100, Visitor::set),
    ("locks", 100, Visitor::lock),
    ("errors", 30, Visitor::fail),
    ("large results", 20, Visitor::download),
    ("copies", 20, Visitor::upload),
    ("other pins", 20, Visitor::pin),
    ("migrations", 1, Visitor::migrate),
];

#[derive(Default)]
pub struct Diary {
    pub done: BTreeMap<&'static str, u64>,
    /// By SQLSTATE.
    pub errors: BTreeMap<String, u64>,
    /// What no fault explains.
    pub complaints: Vec<String>,
}

impl Diary {
    pub fn merge(mut self, other: Self) -> Self {
        other.done.into_iter().for_each(|(task, count)| *self.done.entry(task).or_default() += count);
        other.errors.into_iter().for_each(|(code, count)| *self.errors.entry(code).or_default() += count);
        self.complaints.extend(other.complaints);
        self
    }
}

/// Every tenth visitor stays for as long as it can. The others come and go.
pub fn visit(login: &Login, number: usize, mut random: Rng, running: &Running) -> Diary {
    let tasks: Vec<_> = TASKS.iter().flat_map(|(name, weight, task)| vec![(*name, *task); *weight]).collect();
    let mut diary = Diary::default();
    while running.get() {
        let stay = if number.is_multiple_of(10) { usize::MAX } else { random.usize(1..20) };
        let mut session = || {
            thread::sleep(Duration::from_millis(random.u64(..100)));
            let login = login.clone().param("application_name", &format!("visit {}", random.u32(..)));
            if random.usize(..30) == 0 {
                refused(&login, &mut random)?;
                *diary.done.entry("refused logins").or_default() += 1;
            }
            let login =
                if random.usize(..10) == 0 { login.param("app.visit", &random.u32(..).to_string()) } else { login };
            let mut visitor = Visitor { client: login.try_connect()?, number, random: random.fork() };
            for _ in (0..stay).take_while(|_| running.get()) {
                let (name, task) = random.choice(&tasks).unwrap();
                task(&mut visitor)?;
                *diary.done.entry(name).or_default() += 1;
                thread::sleep(Duration::from_millis(random.u64(..200)));
            }
            *diary.done.entry("sessions").or_default() += 1;
            visitor.leave()
        };
        if let Err(setback) = session() {
            *diary.errors.entry(setback.code().to_owned()).or_default() += 1;
            diary.complaints.extend((!setback.is_due_to_a_fault()).then(|| setback.to_string()));
        }
    }
    diary
}

fn refused(login: &Login, random: &mut Rng) -> Result<(), Setback> {
    let (name, login) = (format!("nobody{}", random.u32(..)), login.clone());
    let logins =
        [(login.clone().user(&name), "28P01"), (login.clone().password(""), "28P01"), (login.database(&name), "3D000")];
    let (login, code) = random.choice(logins).unwrap();
    match login.try_connect() {
        Ok(_) => Err(Setback::WrongAnswer(format!("a login succeeded that should end in {code}"))),
        Err(Failure::Closed(Some(error))) if error.code() == code => Ok(()),
        Err(failure) => Err(failure.into()),
    }
}

struct Visitor {
    client: Client,
    number: usize,
    random: Rng,
}

impl Visitor {
    fn read(&mut self) -> Result<(), Setback> {
        let word = self.word();
        self.expect(&format!("SELECT '{word}' AS {word} FROM rows WHERE id = 0"), &word)
    }

    fn prepare(&mut self) -> Result<(), Setback> {
        let word = self.word();
        self.ask(&[parse(&word, format!("SELECT '{word}' || $1")), sync()])?;
        let answer = self.ask(&[run(&word, &["!"]), close_statement(&word), sync()])?;
        Setback::unless_equal("a prepared statement", &answer, &format!("{word}!"))
    }

    fn write(&mut self) -> Result<(), Setback> {
        let (number, value) = (self.number, self.random.u32(..).to_string());
        self.expect("BEGIN", "")?;
        self.expect(&format!("UPDATE rows SET value = {value} WHERE id = {number}"), "")?;
        self.expect("COMMIT", "")?;
        self.expect(&format!("SELECT value FROM rows WHERE id = {number}"), &value)
    }

    fn set(&mut self) -> Result<(), Setback> {
        let (name, word) = (self.random.choice(["app.tenant", "application_name"]).unwrap(), self.word());
        self.expect(&format!("SET {name} = {word}"), "")?;
        self.expect(&format!("SHOW {name}"), &word)
    }

    fn lock(&mut self) -> Result<(), Setback> {
        let key = self.random.i64(0..);
        let (function, answer) =
            self.random.choice([("pg_advisory_lock", ""), ("pg_try_advisory_lock", "t"), ("take", "t")]).unwrap();
        self.expect(&format!("SELECT {function}({key})"), answer)?;
        thread::sleep(Duration::from_millis(self.random.u64(..50)));
        self.expect(&format!("SELECT pg_advisory_unlock({key})"), "t")
    }

    fn fail(&mut self) -> Result<(), Setback> {
        let word = self.word();
        match self.expect(&format!("SELECT {word}()"), "an error") {
            Err(setback) if setback.code() == "42883" => Ok(()),
            other => other,
        }
    }

    fn download(&mut self) -> Result<(), Setback> {
        let size = self.random.usize(..500_000);
        let answer = self.ask(&[query(format!("SELECT repeat('x', {size})"))])?;
        Setback::unless_equal("a large result's length", &answer.len().to_string(), &size.to_string())
    }

    fn upload(&mut self) -> Result<(), Setback> {
        let data = copy_data("1\t1\n".repeat(self.random.usize(..5000)));
        self.ask(&[query("COPY rows FROM STDIN WHERE false"), data, copy_done()]).map(drop)
    }

    fn pin(&mut self) -> Result<(), Setback> {
        let word = self.word();
        let kinds = [
            (format!("LISTEN {word}"), "UNLISTEN *"),
            (format!("CREATE TEMP TABLE {word} ()"), "DISCARD TEMP"),
            (format!("DECLARE {word} CURSOR WITH HOLD FOR SELECT 1"), "CLOSE ALL"),
            (format!("PREPARE {word} AS SELECT 1"), "DISCARD ALL"),
        ];
        let (begin, end) = self.random.choice(kinds).unwrap();
        self.expect(&begin, "")?;
        self.read()?;
        self.expect(end, "")
    }

    fn migrate(&mut self) -> Result<(), Setback> {
        let name = format!("public.{}()", self.word());
        self.expect(&format!("CREATE FUNCTION {name} RETURNS int LANGUAGE sql AS 'SELECT 1'"), "")?;
        self.expect(&format!("SELECT {name}"), "1")?;
        self.expect(&format!("DROP FUNCTION {name}"), "")
    }

    fn leave(mut self) -> Result<(), Setback> {
        let key = self.random.i64(0..);
        match self.random.usize(..40) {
            0 => self.client.try_send(&[query("SELECT pg_sleep(60)")])?,
            1 => self.client.cancel(),
            2..12 => drop(self.ask(&[query(format!("BEGIN; SELECT pg_advisory_lock({key})"))])?),
            _ => return Ok(self.client.try_send(&[terminate()])?),
        }
        self.client.crash();
        Ok(())
    }

    fn expect(&mut self, sql: &str, wanted: &str) -> Result<(), Setback> {
        Setback::unless_equal(sql, &attempt(&mut self.client, sql, self.random.bool())?, wanted)
    }

    fn ask(&mut self, messages: &[Vec<u8>]) -> Result<String, Setback> {
        Ok(Setback::check(self.client.try_ask(messages))?.value())
    }

    fn word(&mut self) -> String {
        format!("w{}", self.random.u64(..))
    }
}
