//! The usual scene of a test: an empty database, pgpin in front of it, and a direct connection that sees the truth.

use std::collections::BTreeSet;
use std::env;
use std::sync::Mutex;
use std::time::Duration;

use super::PASSWORD;
use super::client::Client;
use super::cluster::Cluster;
use super::database::Database;
use super::link::Link;
use super::login::Login;
use super::message::query;
use super::pgpin::Pgpin;
use super::wait::{eventually, eventually_eq};

/// Clients name the database as the server does. pgpin knows `app` (an admin), `other` and `postgres`.
pub struct World {
    pgpin: Option<Pgpin>,
    link: Option<Link>,
    observer: Mutex<Client>,
    pub db: Database,
    pub pool_size: usize,
}

impl World {
    /// A pool of this size, and default settings.
    pub fn new(pool_size: usize) -> Self {
        Self::builder(pool_size).start()
    }

    pub fn builder(pool_size: usize) -> WorldBuilder {
        WorldBuilder { pool_size, ..WorldBuilder::default() }
    }

    pub fn pgpin(&self) -> &Pgpin {
        self.pgpin.as_ref().expect("pgpin, which PGPIN_DIRECT leaves out")
    }

    pub fn pgpin_mut(&mut self) -> &mut Pgpin {
        self.pgpin.as_mut().expect("pgpin, which PGPIN_DIRECT leaves out")
    }

    /// False only under `PGPIN_DIRECT`.
    pub fn is_proxied(&self) -> bool {
        self.pgpin.is_some()
    }

    /// One of pgpin's counters, as `SHOW COUNTERS` names it, summed over the pools.
    pub fn counter(&self, name: &str) -> u64 {
        let rows = self.pgpin().console().query("SHOW COUNTERS").ok().records();
        let values: Vec<u64> =
            rows.iter().filter(|row| row["name"] == name).map(|row| row["value"].parse().unwrap()).collect();
        assert!(!values.is_empty(), "no counter named {name}");
        values.iter().sum()
    }

    /// Waits until exactly `count` clients are queued in pgpin.
    #[track_caller]
    pub fn wait_for_queue(&self, count: usize) {
        let mut console = self.pgpin().console();
        eventually_eq("queued clients", count, || {
            let pools = console.query("SHOW POOLS").ok().records();
            pools.iter().map(|pool| pool["cl_waiting"].parse::<usize>().unwrap()).sum::<usize>()
        });
    }

    /// The link between pgpin and Postgres.
    pub fn link(&self) -> &Link {
        self.link.as_ref().expect("a world built with a link")
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.pgpin.as_ref().map_or(self.db.port, |pgpin| pgpin.port)
    }

    /// The URL that clients connect to.
    pub fn url(&self) -> String {
        self.db.url_at(self.port())
    }

    pub fn login(&self) -> Login {
        Login::new(self.port(), &self.db.name)
    }

    /// A new client of pgpin, as `app`.
    #[track_caller]
    pub fn connect(&self) -> Client {
        self.login().connect()
    }

    /// Runs SQL as the superuser on a direct connection, always the same one.
    #[track_caller]
    pub fn observe(&self, sql: &str) -> String {
        self.observer.lock().unwrap().sql(sql)
    }

    /// How many advisory locks in this database are held (`granted`), or waited for.
    pub fn advisory_locks(&self, granted: bool) -> usize {
        let here = "database = (SELECT oid FROM pg_database WHERE datname = current_database())";
        let sql =
            format!("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND granted = {granted} AND {here}");
        self.observe(&sql).parse().unwrap()
    }

    /// Waits until no advisory lock is held or waited for.
    #[track_caller]
    pub fn expect_no_locks(&self) {
        eventually_eq("advisory locks", 0, || self.advisory_locks(true) + self.advisory_locks(false));
    }

    /// How many other sessions in this database meet a condition on `pg_stat_activity`.
    pub fn sessions(&self, condition: &str) -> usize {
        let others = "datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()";
        self.observe(&format!("SELECT count(*) FROM pg_stat_activity WHERE {others} AND ({condition})"))
            .parse()
            .unwrap()
    }

    /// Waits until a session sleeps in `pg_sleep` or waits for a lock.
    #[track_caller]
    pub fn wait_until_blocked(&self) {
        eventually("a blocked session", || self.sessions("wait_event = 'PgSleep' OR wait_event_type = 'Lock'") > 0);
    }

    /// Other clients take every backend at once, each in a transaction, and run `sql`. So none may be pinned.
    #[track_caller]
    pub fn crowd(&self, sql: &str) -> Crowd {
        self.crowd_of(self.pool_size, sql)
    }

    /// The same with `count` clients, to leave room for pinned backends.
    #[track_caller]
    pub fn crowd_of(&self, count: usize, sql: &str) -> Crowd {
        let mut crowd = Crowd { answers: BTreeSet::new(), members: Vec::new() };
        for _ in 0..count {
            let mut client = self.connect();
            let pid = client.sql("BEGIN; SELECT pg_backend_pid()");
            crowd.answers.insert(client.query(sql).outcome());
            crowd.members.push((pid, client));
        }
        crowd
    }

    /// Makes sure that the next statement of `client` runs on another backend than this call finds it on. The pool
    /// must have two backends or more, and none pinned. The others stay taken while the crowd lives.
    #[track_caller]
    pub fn displace(&self, client: &mut Client) -> Crowd {
        let pid = client.sql("SELECT pg_backend_pid()");
        let mut crowd = self.crowd("SELECT 1");
        crowd.vacate_other_than(&pid);
        crowd
    }

    /// Whether every backend stays taken, so that a newcomer's query has no answer after a moment.
    pub fn is_exhausted(&self) -> bool {
        let mut newcomer = self.connect();
        newcomer.send(&[query("SELECT 1")]);
        newcomer.reply_within(Duration::from_millis(200)).is_none()
    }
}

/// Clients that each hold a backend until they are dropped.
pub struct Crowd {
    /// The distinct [outcomes](super::Reply::outcome) of their statement.
    pub answers: BTreeSet<String>,
    /// Each with its backend's pid.
    pub members: Vec<(String, Client)>,
}

impl Crowd {
    /// The one outcome that they all had.
    #[track_caller]
    pub fn answer(&self) -> &str {
        assert_eq!(self.answers.len(), 1, "the crowd's answers differ: {:?}", self.answers);
        self.answers.first().unwrap()
    }

    /// Frees one backend, not the one with this pid, and returns the freed one's pid.
    #[track_caller]
    pub fn vacate_other_than(&mut self, pid: &str) -> String {
        let index = self.members.iter().position(|(other, _)| other != pid).expect("a second backend");
        let (freed, mut client) = self.members.remove(index);
        client.sql("ROLLBACK");
        freed
    }
}

#[derive(Clone, Default)]
pub struct WorldBuilder {
    pool_size: usize,
    schema: Vec<String>,
    superuser_schema: Vec<String>,
    top: String,
    database: String,
    timeouts: String,
    tables: String,
    link: bool,
}

impl WorldBuilder {
    /// SQL that `app` runs directly before pgpin starts.
    pub fn schema(mut self, sql: &str) -> Self {
        self.schema.push(sql.to_owned());
        self
    }

    /// SQL that the superuser runs before that.
    pub fn superuser_schema(mut self, sql: &str) -> Self {
        self.superuser_schema.push(sql.to_owned());
        self
    }

    /// A line for the top of pgpin.toml. `threads` is 1 and `pinned_pool_size` 0 unless a line sets them.
    pub fn top(mut self, line: &str) -> Self {
        self.top += &format!("{line}\n");
        self
    }

    /// A line for the database's table.
    pub fn database(mut self, line: &str) -> Self {
        self.database += &format!("{line}\n");
        self
    }

    pub fn timeout(mut self, name: &str, value: &str) -> Self {
        self.timeouts += &format!("{name} = \"{value}\"\n");
        self
    }

    /// Whole tables for the end of pgpin.toml.
    pub fn tables(mut self, toml: &str) -> Self {
        self.tables += &format!("{toml}\n");
        self
    }

    /// Puts a [`Link`] between pgpin and Postgres.
    pub fn link(self) -> Self {
        Self { link: true, ..self }
    }

    #[track_caller]
    pub fn start(self) -> World {
        self.start_on(Cluster::shared())
    }

    #[track_caller]
    pub fn start_on(self, cluster: &Cluster) -> World {
        let db = cluster.database();
        let mut observer = db.admin();
        self.superuser_schema.iter().for_each(|sql| drop(observer.sql(sql)));
        for sql in &self.schema {
            observer.sql("SET SESSION AUTHORIZATION app");
            observer.sql(sql);
            observer.sql("DISCARD ALL");
        }
        let link = self.link.then(|| Link::to(db.port));
        let config = self.config(&db.name, link.as_ref().map_or(db.port, |link| link.port));
        let pgpin = env::var_os("PGPIN_DIRECT").is_none().then(|| Pgpin::toml(&config));
        World { pgpin, link, observer: Mutex::new(observer), db, pool_size: self.pool_size }
    }

    /// The text of pgpin.toml for this database of the server on `port`.
    pub fn config(&self, name: &str, port: u16) -> String {
        let Self { pool_size, top, database, timeouts, tables, .. } = self;
        let defaults = format!(
            "{}
threads = 1
pinned_pool_size = 0",
            env::var("PGPIN_SETTINGS").unwrap_or_default()
        );
        let mut keys = BTreeSet::new();
        let lines = top.lines().chain(defaults.lines()).filter(|line| keys.insert(line.split([' ', '=']).next()));
        let top = lines.collect::<Vec<_>>().join(
            "
",
        );
        let users =
            ["app", "other", "postgres"].map(|user| format!("[users.{user}]\npassword = \"{PASSWORD}\"\n")).concat();
        format!(
            r#"listen = ["127.0.0.1:{{port}}"]
http_listen = "127.0.0.1:{{http_port}}"
admins = ["app"]
{top}
[databases.{name}]
url = "postgres://127.0.0.1:{port}/{name}"
pool_size = {pool_size}
{database}
{users}
[timeouts]
{timeouts}
{tables}"#
        )
    }
}
