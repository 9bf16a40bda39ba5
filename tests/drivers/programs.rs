//! The drivers of other languages. `scripts/test` installs them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{PATIENCE, Process, Scratch, World};
use crate::{ROUNDS, WORKERS, exercise};

#[test]
fn psycopg() {
    exercise(|world| Program::start(&mut python(), "with_psycopg.py", world).finish());
}

#[test]
fn asyncpg_with_its_pool() {
    exercise(|world| Program::start(&mut python(), "with_asyncpg.py", world).finish());
}

#[test]
fn node_postgres() {
    exercise(|world| Program::start(&mut node(), "with_node_postgres.js", world).finish());
}

#[test]
fn pgjdbc() {
    let jar = env::var_os("PGJDBC_JAR").unwrap_or_else(|| "/usr/share/java/postgresql.jar".into());
    exercise(|world| Program::start(Command::new("java").arg("-cp").arg(jar), "WithPgjdbc.java", world).finish());
}

#[test]
fn active_record_with_racing_migrations() {
    exercise(|world| {
        let ruby = |script| Program::start(&mut Command::new("ruby"), script, world);
        [(); 3].map(|()| ruby("migrate_active_record.rb")).into_iter().for_each(Program::finish);
        assert_eq!(world.observe("SELECT string_agg(version, ',' ORDER BY version) FROM schema_migrations"), "1,2");
        assert_eq!(world.observe("SELECT count(*) FROM widgets"), "1", "runs of the second migration");
        assert_ne!(world.observe("SELECT count(*) FROM items WHERE note = 'refused'"), "0", "there was no race");
        ruby("with_active_record.rb").finish();
    });
}

#[test]
fn procrastinate_with_more_workers_than_backends() {
    run_job_queue(python(), "with_procrastinate.py");
}

#[test]
fn graphile_worker_with_more_workers_than_backends() {
    run_job_queue(node(), "with_graphile_worker.js");
}

/// Each worker has its own connections, listens on one of them, and polls only once an hour. Its jobs, one in each
/// round, record how many connections the server has.
fn run_job_queue(mut interpreter: Command, script: &str) {
    const SCHEMA: &str =
        "CREATE TABLE finished (worker int, round int, connections bigint, PRIMARY KEY (worker, round));
        CREATE PROCEDURE finish(int, int) LANGUAGE sql AS $$ INSERT INTO finished SELECT $1, $2, count(*)
            FROM pg_stat_activity WHERE datname = current_database() AND usename = current_user $$";
    let (workers, rounds, pool_size) = (30, 3, 5);
    let world = World::builder(pool_size).schema(SCHEMA).start();
    assert_eq!(Program::start_with(&mut interpreter, script, &world, [workers, rounds]).output(), "done\n");
    assert_eq!(world.observe("SELECT count(*) FROM finished"), (workers * rounds).to_string());
    // Beside the pool there are the control connection and the one that listens. A backend that is being replaced may
    // show twice for a moment.
    let connections: usize = world.observe("SELECT max(connections) FROM finished").parse().unwrap();
    assert!(connections <= pool_size + 2 + 2, "the server had {connections} connections");
}

struct Program {
    process: Process,
    _dir: Scratch,
}

impl Program {
    fn start(interpreter: &mut Command, script: &str, world: &World) -> Self {
        Self::start_with(interpreter, script, world, [WORKERS, ROUNDS])
    }

    fn start_with(interpreter: &mut Command, script: &str, world: &World, [workers, rounds]: [i32; 2]) -> Self {
        let dir = Scratch::new();
        interpreter.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/drivers").join(script));
        interpreter.args([world.url(), workers.to_string(), rounds.to_string()]);
        Self { process: Process::spawn(interpreter, &dir.join("log"), Signal::SIGKILL), _dir: dir }
    }

    /// A script's last act is to say that it got to its end.
    fn finish(self) {
        let output = self.output();
        assert!(output.ends_with("done\n"), "{output}");
    }

    fn output(mut self) -> String {
        // On a busy machine, a minute can pass before an interpreter has loaded its libraries.
        let status = self.process.wait_within(PATIENCE * 15);
        assert!(status.success(), "{status}");
        self.process.log()
    }
}

pub fn python() -> Command {
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", installed("python")).env_remove("PYTHONOPTIMIZE");
    python
}

pub fn node() -> Command {
    let mut node = Command::new("node");
    node.env("NODE_PATH", installed("node/node_modules"));
    node
}

fn installed(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/drivers").join(name);
    assert!(path.exists(), "{} is missing: run scripts/test, which installs it", path.display());
    path
}
