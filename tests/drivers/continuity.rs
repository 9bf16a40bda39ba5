//! Default pools, a leader and a listener, through the routine operations on pgpin and on Postgres.

use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::programs::{node, python};
use crate::support::{Client, Cluster, Database, Login, PATIENCE, Pgpin, Process, Scratch, eventually, holds_within};

const SCHEMA: &str = "CREATE TABLE one AS SELECT 1 AS n; CREATE TABLE work (name text)";
const WRITERS: [&str; 3] = ["sqlalchemy-transaction", "asyncpg-write", "node-write"];
const HOLDERS: [&str; 2] = ["leader", "listener"];
const READERS: [&str; 2] = ["asyncpg-read", "node-read"];

struct Application {
    programs: [Process; 2],
    _dir: Scratch,
}

impl Application {
    fn start(url: &str) -> Self {
        let dir = Scratch::new();
        let start = |mut interpreter: Command, script| {
            interpreter.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/drivers").join(script)).arg(url);
            Process::spawn(&mut interpreter, &dir.join(script), Signal::SIGKILL)
        };
        let programs = [start(python(), "steady_with_python.py"), start(node(), "steady_with_node_postgres.js")];
        let mut application = Self { programs, _dir: dir };
        application.let_it_work();
        application
    }

    fn output(&self) -> String {
        self.programs.iter().map(Process::log).collect()
    }

    fn count(&self, prefix: &str) -> usize {
        self.output().matches(prefix).count()
    }

    /// Waits until every kind of worker has succeeded a few more times.
    #[track_caller]
    fn let_it_work(&mut self) {
        let names = [&WRITERS[..], &HOLDERS, &READERS].concat();
        let before: Vec<_> = names.iter().map(|name| self.count(&format!("ok {name}"))).collect();
        for (name, before) in names.iter().zip(before) {
            let has_worked = holds_within(PATIENCE * 6, || {
                assert!(self.programs.iter_mut().all(|it| it.status().is_none()), "a program has crashed");
                self.count(&format!("ok {name}")) >= before + 6
            });
            assert!(has_worked, "{name} makes no progress: {:#?}", self.errors());
        }
    }

    /// All that was printed but successes.
    fn errors(&self) -> Vec<String> {
        self.output().lines().filter(|line| !line.starts_with("ok ")).map(str::to_owned).collect()
    }

    /// Each write that was acknowledged is there, and none is there twice.
    fn assert_writes(mut self, direct: &mut Client) {
        self.programs.iter_mut().for_each(Process::end);
        for name in WRITERS {
            let rows: usize = direct.sql(format!("SELECT count(*) FROM work WHERE name = '{name}'")).parse().unwrap();
            let (done, failed) = (self.count(&format!("ok {name}")), self.count(&format!("error {name}")));
            // Up to two workers were killed in the middle of one.
            assert!((done..=done + failed + 2).contains(&rows), "{name}: {rows} rows, {done} done, {failed} failed");
        }
    }
}

/// Clients log in to pgpin with their own password, and pgpin to `hosts` with the one in a file.
fn serve(db: &Database, hosts: &str, options: &str) -> Pgpin {
    let config = format!(
        "listen = ['127.0.0.1:{{port}}']\npool_size = 4\nadmins = ['app']\nusers.app.password = 'secret'\n\
         timeouts = {{ outage = '60s', queue = '90s', login = '120s' }}\n\
         [databases.{0}]\nurl = 'postgres://app@{hosts}/{0}{options}'\npassword_file = '{{dir}}/password'",
        db.name
    );
    Pgpin::launch().file("password", "secret").file("pgpin.toml", &config).arg("pgpin.toml").start()
}

#[test]
fn upgrades_and_a_new_password_cause_no_error_at_all() {
    let cluster = Cluster::start();
    let db = cluster.database();
    db.connect().sql(SCHEMA);
    let mut pgpin = serve(&db, &format!("127.0.0.1:{}", cluster.port), "");
    let mut application = Application::start(&db.url_at(pgpin.port));

    let mut leaders = pgpin.upgrade();
    application.let_it_work();

    db.admin().sql("ALTER ROLE app PASSWORD 'rotated'");
    fs::rename(pgpin.write("password.new", "rotated"), pgpin.dir.join("password")).unwrap();
    pgpin.console().sql("RECONNECT");
    application.let_it_work();

    let mut second = pgpin.upgrade();
    application.let_it_work();
    assert_eq!((application.errors(), leaders.status()), (vec![], None));
    application.assert_writes(&mut db.admin());
    assert!(leaders.wait().success() && second.wait().success());
}

#[test]
fn a_restart_and_a_switchover_fail_only_what_postgres_itself_cut() {
    let mut primary = Cluster::start();
    let db = primary.database();
    db.connect().sql(SCHEMA);
    let standby = primary.standby();
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", primary.port, standby.port);
    let pgpin = serve(&db, &hosts, "?target_session_attrs=read-write");
    let mut application = Application::start(&db.url_at(pgpin.port));

    primary.restart();
    application.let_it_work();

    // A clean shutdown sends a streaming standby all that it has.
    let streaming = "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'";
    eventually("the standby to stream", || primary.admin().sql(streaming) == "1");
    primary.stop();
    standby.promote();
    application.let_it_work();

    let errors = application.errors();
    for error in &errors {
        let is_of = |name: &&str| error.starts_with(&format!("error {name} "));
        // A read in flight is not run again while the catalog is in doubt, as it is once the shutdown has cut the control
        // connection. But no read may fail for want of a server.
        let was_cut = ["administrator command", "closed", "terminated"].iter().any(|words| error.contains(words));
        let is_excused = WRITERS.iter().chain(&HOLDERS).any(is_of) || (READERS.iter().any(is_of) && was_cut);
        assert!(is_excused && !error.contains("AssertionError"), "{errors:#?}");
    }
    // A worker that went on failing while the server was away would have dozens.
    for name in WRITERS.iter().chain(&HOLDERS).chain(&READERS) {
        assert!(application.count(&format!("error {name}")) <= 8, "{errors:#?}");
    }
    application.assert_writes(&mut Login::superuser(standby.port, &db.name).connect());
}
