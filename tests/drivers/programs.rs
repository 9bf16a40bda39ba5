//! The drivers of other languages. `scripts/test` installs them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Process, Scratch, World};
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
    let mut node = Command::new("node");
    node.env("NODE_PATH", installed("node/node_modules"));
    exercise(|world| Program::start(&mut node, "with_node_postgres.js", world).finish());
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

struct Program {
    process: Process,
    _dir: Scratch,
}

impl Program {
    fn start(interpreter: &mut Command, script: &str, world: &World) -> Self {
        let dir = Scratch::new();
        interpreter.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/drivers").join(script));
        interpreter.args([world.url(), WORKERS.to_string(), ROUNDS.to_string()]);
        Self { process: Process::spawn(interpreter, &dir.join("log"), Signal::SIGKILL), _dir: dir }
    }

    /// A script's last act is to say that it got to its end.
    fn finish(mut self) {
        let status = self.process.wait();
        assert!(status.success() && self.process.log().ends_with("done\n"), "{status}");
    }
}

fn python() -> Command {
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", installed("python")).env_remove("PYTHONOPTIMIZE");
    python
}

fn installed(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/drivers").join(name);
    assert!(path.exists(), "{} is missing: run scripts/test, which installs it", path.display());
    path
}
