use std::fs;
use std::process::Command;

use pgpin::config::{Config, Endpoint, Overrides, Source};

/// Whether it succeeded, and its standard output and error.
fn pgpin(arguments: &[&str], files: &[(&str, &[u8])]) -> (bool, String, String) {
    let dir = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        fs::write(dir.path().join(name), bytes).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgpin"));
    let output = command
        .args(arguments)
        .current_dir(&dir)
        .env_remove("DATABASE_URL")
        .env("APP_PASSWORD", "hunter2")
        .output()
        .unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!out.contains("hunter2") && !error.contains("hunter2"), "a password is in: {out}{error}");
    (output.status.success(), out, error)
}

#[test]
fn check_prints_each_users_timeouts_smallest_first() {
    let text = b"[databases.app]\nurl = 'postgres://app:hunter2@db/app'\n\
        [users.web]\npassword_env = 'APP_PASSWORD'\ntimeouts = { statement = '5s', lock = '2s' }";
    let (ok, out, error) = pgpin(&["check", "pgpin.toml"], &[("pgpin.toml", text)]);
    assert!(ok, "{error}");
    let (everyone, web) = out.split_once("Timeouts for user \"web\"").unwrap();
    assert!(everyone.contains("the server's: lock, statement, idle_in_transaction"), "{out}");
    let rows: Vec<Vec<_>> = web.lines().skip(1).map(|line| line.split_whitespace().take(3).collect()).collect();
    assert_eq!(rows[..2], [["lock", "2s", "[users.web.timeouts]"], ["statement", "5s", "[users.web.timeouts]"]]);
}

#[test]
fn check_lists_the_knobs_that_do_nothing() {
    let (ok, out, _) = pgpin(&["check", "pgbouncer.ini"], &[("pgbouncer.ini", b"[pgbouncer]\nsbuf_loopcnt = 9")]);
    assert!(ok && out.contains("pgbouncer.ini:2: sbuf_loopcnt has no effect"), "{out}");
}

#[test]
fn a_bad_source_fails_with_its_cause() {
    let files = [
        ("latin1.ini", &b"[databases]\ncaf\xe9 = host=db"[..]),
        ("bad.toml", b"threads = 0"),
        ("flat.pem", b"-----BEGIN PRIVATE KEY-----\\nhunter2\\n-----END PRIVATE KEY-----\\n"),
        ("tls.ini", b"[pgbouncer]\ntls.mode = require\ntls.cert = no.crt\ntls.key = no.key"),
    ];
    for (arguments, part) in [
        (&["check", "missing.toml"][..], "missing.toml: No such file"),
        (&["check", "latin1.ini"], "UTF-8"),
        (&["check", "tls.ini"], "no.crt"),
        (&["check", "postgres://db?sslmode=verify-ca&sslrootcert=no.pem"], "no.pem"),
        (&["check", "postgres://db?sslcert=flat.pem&sslkey=flat.pem"], "flat.pem: it is not in PEM format"),
        (&["bad.toml"], "bad.toml:1: threads"),
        (&["postgre://app:hunter2@db"], "must start with postgres://"),
        (&["postgres://db", "--listen", "a:b"], "--listen"),
        (&[], "Usage"),
    ] {
        let (ok, _, error) = pgpin(arguments, &files);
        assert!(!ok && error.contains(part), "{arguments:?}: {error}");
    }
}

#[test]
fn the_printing_commands_print() {
    assert_eq!(pgpin(&["-V"], &[]).1, format!("pgpin {}\n", env!("CARGO_PKG_VERSION")));
    assert_eq!(pgpin(&["fence-sql"], &[]).1, include_str!("../../src/cli/fence.sql"));
    let page = pgpin(&["man"], &[]).1;
    assert!(page.contains(".TH pgpin 1") && page.contains("pgpin check") && !page.contains("(1)"), "{page}");
    for shell in ["bash", "zsh", "fish"] {
        let (ok, script, _) = pgpin(&["completions", shell], &[]);
        assert!(ok && script.contains("fence-sql") && script.contains("listen"), "{shell}");
    }
}

#[test]
fn a_reload_reads_files_beside_the_config_and_keeps_the_overrides() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("pgpin.toml");
    fs::write(&path, format!("listen = '1'\n[users.app]\npassword_file = 'password'{}", crate::DATABASE)).unwrap();
    fs::write(dir.path().join("password"), "old\n").unwrap();
    let overrides = Overrides { listen: vec![Endpoint::new("::1", 2)], ..Overrides::default() };
    let config = Config::load(Source::Toml(path), overrides.clone()).unwrap().set("pool_size", "1").unwrap();

    fs::write(dir.path().join("password"), "new\n").unwrap();
    let config = config.reload().unwrap();
    assert_eq!((config.auth.passwords["app"].expose(), config.pool.size()), ("new", 20));
    assert_eq!(config.listen.addresses, overrides.listen);
}

#[test]
fn check_says_where_each_value_came_from() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgpin"));
    command.args(["check", "--set", "threads=3"]).env_clear().envs([
        ("DATABASE_URL", "postgres://app@db/shop"),
        ("PGPASSWORD", "hunter2"),
        ("PGSSLMODE", "require"),
        ("PGPIN_POOL_SIZE", "5"),
    ]);
    let out = String::from_utf8(command.output().unwrap().stdout).unwrap();
    let lines: Vec<_> = out.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for line in [
        "threads = 3 --set",
        "pool_size = 5 PGPIN_POOL_SIZE",
        "databases.shop.url = (hidden) DATABASE_URL",
        "url?password = (hidden) PGPASSWORD",
        "databases.shop.url?sslmode = require PGSSLMODE",
    ] {
        assert!(lines.contains(&line.to_owned()), "{line:?} is not in:\n{out}");
    }
    assert!(!out.contains("hunter2"));
}
