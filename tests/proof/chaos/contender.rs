//! One client: it reads, tries for a lock, increments that lock's counter, and starts again whatever happens.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{mem, thread};

use fastrand::Rng;
use socket2::Socket;

use super::history::{Outcome, Tenure, Token, Write};
use super::scene::{KEYS, LEASE, Scene};
use crate::fencing::STALE;
use crate::setback::{Setback, attempt};
use crate::support::{Client, Login};

pub fn contend(scene: &Scene, seat: usize, random: Rng) {
    let mut contender = Contender { scene, seat, random, instance: 0, token: None, last: String::new() };
    while scene.running.get() {
        contender.rest(400);
        let result = contender.session();
        let socket = mem::take(&mut scene.lock().seats[seat]).socket;
        let Err(setback) = result else { continue };
        *scene.lock().history.errors.entry(setback.code().to_owned()).or_default() += 1;
        if !setback.is_due_to_a_fault() {
            let seen = socket.and_then(|socket| console_view(&scene.logins[contender.instance], &socket));
            let complaint =
                format!("{setback}, for {} through instance {}: {seen:?}", contender.last, contender.instance);
            println!("{complaint}");
            scene.lock().history.complaints.push(complaint);
        }
    }
}

/// What pgpin says of the client with this socket, and of its backend.
fn console_view(login: &Login, socket: &Socket) -> Option<Vec<BTreeMap<String, String>>> {
    let port = socket.local_addr().ok()?.as_socket()?.port().to_string();
    let mut console = login.clone().database("pgpin").try_connect().ok()?;
    let client = console.try_query("SHOW CLIENTS").ok()?.records().into_iter().find(|row| row["port"] == port)?;
    let backend =
        console.try_query("SHOW SERVERS").ok()?.records().into_iter().find(|row| row["ptr"] == client["link"]);
    Some([client].into_iter().chain(backend).collect())
}

struct Contender<'a> {
    scene: &'a Scene,
    seat: usize,
    random: Rng,
    instance: usize,
    /// A key and its token. If the connection is lost, the client goes on believing in it.
    token: Option<(usize, i64)>,
    /// What it did last.
    last: String,
}

impl Contender<'_> {
    fn session(&mut self) -> Result<(), Setback> {
        self.instance = self.random.usize(..2);
        let login = self.scene.logins[self.instance].clone().param("lock_timeout", &LEASE.as_millis().to_string());
        self.last = "a login".to_owned();
        let client = &mut login.try_connect()?;
        self.scene.lock().seats[self.seat].socket = Some(client.socket().try_clone().unwrap());
        if let Some((key, token)) = self.token.take() {
            match self.write(client, key, token, true) {
                Err(setback) if setback.code() == STALE => {}
                other => other?,
            }
        }
        while self.scene.running.get() && self.random.usize(..20) > 0 {
            self.read(client)?;
            self.turn(client)?;
            self.rest(2000);
        }
        Ok(())
    }

    fn read(&mut self, client: &mut Client) -> Result<(), Setback> {
        let number = self.random.u32(..).to_string();
        let answer = self.run(client, &format!("SELECT {number} FROM counters WHERE key = 0"))?;
        self.scene.lock().history.reads += 1;
        Setback::unless_equal("a read", &answer, &number)
    }

    fn turn(&mut self, client: &mut Client) -> Result<(), Setback> {
        let (key, asked) = (self.random.usize(..KEYS), Instant::now());
        let function = match self.random.usize(..8) {
            0 => "pg_advisory_lock",
            1..4 => "take",
            _ => "pg_try_advisory_lock",
        };
        if self.run(client, &format!("SELECT {function}({key})"))? == "f" {
            return Ok(());
        }
        let tenure = Tenure { key, instance: self.instance, asked, pid: None, doomed: false };
        let tenure = self.scene.lock().begin_tenure(self.seat, tenure);
        let pid = self.run(client, "SELECT pg_backend_pid()")?;
        self.scene.lock().history.tenures[tenure].pid = pid.parse().ok();

        let asked = Instant::now();
        let value = self.run(client, &format!("SELECT pgpin.fence({key})"))?.parse().unwrap();
        let mut state = self.scene.lock();
        state.history.tokens.push(Token { key, value, asked, acknowledged: Instant::now() });
        drop(state);
        self.token = Some((key, value));
        for _ in 0..self.random.usize(1..3) {
            self.rest(40);
            let atomic = self.random.bool();
            self.write(client, key, value, atomic)?;
        }

        (self.token, self.scene.lock().seats[self.seat].tenure) = (None, None);
        self.last = format!("SELECT pg_advisory_unlock({key})");
        let unlocked = attempt(client, &self.last, self.random.bool())?;
        Setback::unless_equal("the owner's unlock", &unlocked, "t")
    }

    /// Unless `atomic`, only the lock and its token keep two increments from reading the same value.
    fn write(&mut self, client: &mut Client, key: usize, token: i64, atomic: bool) -> Result<(), Setback> {
        let mut state = self.scene.lock();
        let id = state.history.writes.len();
        state.history.writes.push(Write { key, token, began: Instant::now(), outcome: Outcome::Failed });
        drop(state);

        let mut commit = format!("SELECT increment({id}, {key}, {token})");
        if !atomic {
            self.run(client, "BEGIN")?;
            self.run(client, &format!("SELECT pgpin.check_fence({key}, {token})"))?;
            let value = self.run(client, &format!("SELECT value + 1 FROM counters WHERE key = {key}"))?;
            self.rest(20);
            self.run(client, &format!("UPDATE counters SET value = {value} WHERE key = {key}"))?;
            self.run(client, &format!("INSERT INTO ledger VALUES ({id}, {key}, {token}, {value})"))?;
            commit = "COMMIT".to_owned();
        }
        let result = self.run(client, &commit);
        self.scene.lock().history.writes[id].outcome = match &result {
            Ok(_) => Outcome::Acknowledged,
            Err(setback) if setback.code() == STALE => Outcome::Stale,
            Err(setback) if setback.rules_out_a_commit() => Outcome::Failed,
            Err(_) => Outcome::Unknown,
        };
        result.map(drop)
    }

    fn run(&mut self, client: &mut Client, sql: &str) -> Result<String, Setback> {
        let pause = mem::take(&mut self.scene.lock().seats[self.seat].pause);
        thread::sleep(pause);
        sql.clone_into(&mut self.last);
        attempt(client, sql, self.random.bool())
    }

    fn rest(&mut self, at_most_ms: u64) {
        thread::sleep(Duration::from_millis(self.random.u64(..at_most_ms)));
    }
}
