//! Postgres's own programs, and the demo.

use std::fs::{self, File};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::load::beside;
use crate::support::cluster::program;
use crate::support::{Client, Pgpin, Process, Scratch, World, output_of};

fn tool(name: &str, world: &World, args: &[&str]) -> Command {
    let mut command = Command::new(program(name));
    command.args(args).arg(world.url());
    command
}

fn bystander(_: usize, client: &mut Client) {
    assert_eq!(
        client.sql("SELECT current_schema() || current_setting('statement_timeout') || pg_sleep(0.005)"),
        "public0"
    );
}

#[test]
fn psql_prints_what_it_prints_on_a_direct_connection() {
    let dir = Scratch::new();
    dir.write("data.csv", "1,one\n2,\"two, too\"\n");
    let script = dir.write(
        "script.sql",
        r"CREATE TABLE t (id int PRIMARY KEY, note text);
        \copy t FROM data.csv CSV
        \d t
        SET TIME ZONE 'Asia/Tokyo';
        \encoding LATIN1
        SELECT to_timestamp(0), pg_try_advisory_lock(7) \gx
        \set FETCH_COUNT 1
        SELECT * FROM t;
        \unset FETCH_COUNT
        \set ON_ERROR_ROLLBACK on
        BEGIN;
        INSERT INTO t VALUES (1);
        \echo :SQLSTATE
        COPY t TO STDOUT;
        COMMIT;
        \set QUIET on
        \lo_import data.csv
        \lo_export :LASTOID copy.csv
        \! cat copy.csv
        LISTEN c;
        SELECT pg_advisory_unlock(7);
        SELECT 1 AS one \gdesc
        DROP TABLE t;
        ",
    );
    let world = World::new(2);
    let run = |url: String| {
        let mut psql = Command::new(program("psql"));
        output_of(psql.args(["--no-psqlrc", &url]).current_dir(dir.path()).stdin(File::open(&script).unwrap()))
    };
    let wanted = run(world.db.url());
    assert!(wanted.contains("23505") && wanted.contains("2,\"two, too\""), "{wanted}");
    assert_eq!(beside(&world, 2, bystander, || run(world.url())), wanted);
}

#[test]
fn pgbench_initialises_and_balances_its_books_in_every_mode() {
    let world = World::new(3);
    output_of(&mut tool("pgbench", &world, &["--initialize", "--quiet"]));
    for mode in ["simple", "extended", "prepared"] {
        for script in ["tpcb-like", "select-only"] {
            let args = ["--no-vacuum", "--client=10", "--transactions=20", "--protocol", mode, "--builtin", script];
            let report = output_of(&mut tool("pgbench", &world, &args));
            assert!(report.contains("processed: 200/200"), "{report}");
        }
    }
    let books =
        "SELECT count(*) || ' ' || (sum(delta) = (SELECT sum(abalance) FROM pgbench_accounts)) FROM pgbench_history";
    assert_eq!(world.observe(books), "600 true");
}

#[test]
fn a_dump_is_restored_whole() {
    let schema = "
        CREATE SCHEMA other; CREATE TYPE other.mood AS ENUM ('ok');
        CREATE TABLE a (id serial PRIMARY KEY, mood other.mood DEFAULT 'ok', at timestamptz, note text);
        INSERT INTO a (at, note) SELECT to_timestamp(n), E'é\\t' || n FROM generate_series(1, 5000) n;
        CREATE TABLE other.b AS SELECT id, id / 7.0::float8 share FROM a; ALTER TABLE other.b ADD FOREIGN KEY (id) REFERENCES a;
        CREATE FUNCTION take() RETURNS boolean LANGUAGE sql AS 'SELECT pg_try_advisory_lock(7)';
        CREATE VIEW v AS SELECT take(); SELECT lo_from_bytea(4242, 'large')";
    let source = World::builder(4).schema(schema).start();
    let contents = |world: &World| {
        let dump = output_of(Command::new(program("pg_dump")).arg(world.db.url()));
        // Newer versions wrap a dump in \restrict and \unrestrict, with a random key.
        dump.lines().filter(|line| !line.contains("restrict ")).collect::<Vec<_>>().join("\n")
    };
    let dir = Scratch::new();
    let [plain, archive] = ["dump.sql", "archive"].map(|name| dir.join(name).to_str().unwrap().to_owned());
    beside(&source, 2, bystander, || {
        output_of(&mut tool("pg_dump", &source, &["--file", &plain]));
        output_of(&mut tool("pg_dump", &source, &["--format=directory", "--jobs=2", "--no-sync", "--file", &archive]));
    });
    for (name, args) in [
        ("psql", &["--no-psqlrc", "--set=ON_ERROR_STOP=1", "--file", &plain][..]),
        ("pg_restore", &["--exit-on-error", "--jobs=2", &archive, "--dbname"]),
    ] {
        let target = World::new(3);
        beside(&target, 2, bystander, || output_of(&mut tool(name, &target, args)));
        assert!(contents(&target) == contents(&source), "the copy made by {name} differs");
    }
}

#[test]
fn the_demo_shows_a_lock_and_serves_until_it_is_stopped() {
    let dir = Scratch::new();
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/demo"));
    command.env("PGPIN_BIN", Pgpin::command().get_program()).env("TMPDIR", dir.path());
    let log = dir.join("log");
    let mut demo = Process::spawn(&mut command, &log, Signal::SIGTERM);
    let printed_url = || {
        fs::read_to_string(&log)
            .unwrap()
            .split_whitespace()
            .find(|word| word.starts_with("postgres://"))
            .map(str::to_owned)
    };
    demo.wait_until_ready(|| printed_url().is_some());
    assert!(demo.log().contains("All are refused") && demo.log().contains("back in the pool"));

    let mut psql = Command::new(program("psql"));
    psql.args(["-XAtc", "SELECT 42", &printed_url().unwrap()]);
    assert_eq!(output_of(&mut psql), "42\n");
    demo.signal(Signal::SIGTERM);
    assert!(demo.wait().success());
    assert!(!psql.output().unwrap().status.success(), "it still serves");
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1, "it left files behind");
}
