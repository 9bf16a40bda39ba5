//! `pgpin doctor`, with no proxy running.

use serde_json::{Value, json};

use crate::support::message::query;
use crate::support::{Client, Cluster, Database, PASSWORD, PgBouncer, Pgpin, Scratch, World, eventually, free_port};

/// Whether it exited with 0, and what it printed.
fn run(source: &str, flags: &[&str]) -> (bool, String) {
    let dir = Scratch::new();
    let file = dir.write("pgpin.toml", source.replace("{port}", "1").replace("{http_port}", "2"));
    let source = if source.starts_with("postgres://") { source } else { file.to_str().unwrap() };
    let output = Pgpin::command().args(["doctor", source]).args(flags).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(!text.is_empty() && !text.contains(PASSWORD), "{text}{}", output.stderr.escape_ascii());
    (output.status.success(), text)
}

pub fn report(source: &str, flags: &[&str]) -> Value {
    let (success, text) = run(source, &[flags, &["--json"]].concat());
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(report["healthy"], success);
    assert!(report["findings"].as_array().unwrap().iter().all(|finding| finding["cure"] != ""));
    report
}

pub fn findings<'a>(report: &'a Value, level: &str, check: &str) -> Vec<&'a Value> {
    let all = report["findings"].as_array().unwrap().iter();
    all.filter(|finding| finding["level"] == level && finding["check"] == check).collect()
}

fn session(db: &Database, sql: &str) -> (Client, i32) {
    let mut client = db.connect();
    let pid = client.sql("SELECT pg_backend_pid()").parse().unwrap();
    client.send(&[query(sql)]);
    (client, pid)
}

#[test]
fn a_healthy_server_passes_and_is_left_as_it_was() {
    let cluster = Cluster::builder().conf("max_connections = 53\nsuperuser_reserved_connections = 3").start();
    let db = cluster.database();
    let mut clients = [db.connect(), db.connect()];
    clients[0].sql("CREATE TABLE visits ()");
    clients[0].sql("BEGIN");
    let mut config = World::builder(5).database(r#"connect_query = "INSERT INTO visits DEFAULT VALUES""#);
    config = config.top("reserve_pool_size = 1").top("pinned_pool_size = 'auto'");
    let config = config.config(&db.name, db.port);

    let one = report(&config, &[]);
    assert_eq!(one["healthy"], true, "{one:#}");
    let server = &one["servers"][0];
    let capacity = json!({"max_connections": 53, "reserved": 3, "budget": 40, "pools": 3, "instances": 1, "demand": 19, "allowance": 21});
    assert_eq!(server["capacity"], capacity);
    let app = server["connections"].as_array().unwrap().iter().find(|group| group["user"] == "app").unwrap();
    assert_eq!((&app["host"], &app["idle_in_transaction"]), (&json!("127.0.0.1"), &json!(1)));
    assert!(app["total"].as_u64() >= Some(2));
    assert_eq!(clients[1].sql("SELECT count(*) FROM visits"), "0");

    let capacity = |pinned: &str| {
        let report = report(&config.replace("'auto'", pinned), &[]);
        ["demand", "allowance"].map(|name| report["servers"][0]["capacity"][name].as_u64().unwrap())
    };
    assert_eq!(capacity("2"), [25, 0]);
    assert_eq!(capacity("'auto'\nlimits.server_backends = 10"), [10, 0]);
    assert_eq!(capacity("'auto'\nlimits.server_backends = 30"), [19, 11]);

    let three = report(&config, &["--instances", "3"]);
    assert!(findings(&three, "problem", "capacity")[0]["message"].as_str().unwrap().contains("57"), "{three:#}");
    let (success, text) = run(&db.url(), &[]);
    assert!(success && text.contains("up to 21 connections") && text.ends_with("No problem found.\n"), "{text}");
}

#[test]
fn idle_blockers_are_named_and_a_row_mutex_is_only_noted() {
    let cluster = Cluster::start();
    let db = cluster.database();
    db.connect().sql("CREATE TABLE orders (); CREATE TABLE jobs AS SELECT 1 AS id");
    let waiting = |count: usize| {
        let sql = "SELECT count(*) FROM pg_locks WHERE NOT granted";
        eventually("waiters", || db.admin().sql(sql) == count.to_string());
    };
    let (mut worker, worker_pid) = session(&db, "BEGIN; SELECT * FROM jobs FOR UPDATE");
    worker.reply();
    let _rival = session(&db, "SELECT * FROM jobs FOR UPDATE");
    waiting(1);
    let mutex = report(&db.url(), &[]);
    assert_eq!(
        (&mutex["healthy"], &findings(&mutex, "note", "idle_blocker")[0]["pids"]),
        (&json!(true), &json!([worker_pid]))
    );

    let (mut idler, idler_pid) = session(&db, "BEGIN; SELECT 'hunter2' FROM orders");
    idler.reply();
    let _migration = session(&db, "ALTER TABLE orders ADD note text");
    waiting(2);
    let _reader = session(&db, "SELECT * FROM orders");
    waiting(3);
    let blocked = report(&db.url(), &[]);
    assert_eq!(findings(&blocked, "problem", "idle_blocker")[0]["pids"], json!([idler_pid]), "{blocked:#}");
    let (success, text) = run(&db.url(), &[]);
    assert!(!success && text.contains(&format!("pg_terminate_backend({idler_pid})")), "{text}");
    assert!(text.contains("orders") && !text.contains("hunter2"), "{text}");
}

#[test]
fn a_lock_that_is_held_idle_past_idle_pinned_is_a_problem() {
    let cluster = Cluster::start();
    let db = cluster.database();
    let (mut holder, pid) = session(&db, "SELECT pg_advisory_lock(3, 4)");
    holder.reply();
    assert_eq!(findings(&report(&db.url(), &[]), "note", "advisory_lock")[0]["pids"], json!([pid]));
    let config = World::builder(1).timeout("idle_pinned", "100ms").config(&db.name, db.port);
    eventually("a long hold", || {
        let report = report(&config, &[]);
        findings(&report, "problem", "advisory_lock")
            .iter()
            .any(|found| found["message"].to_string().contains("(3, 4)"))
    });
}

#[test]
fn the_servers_timeouts_are_checked_against_written_ones() {
    let db = Cluster::shared().database();
    let alter = |setting| db.admin().sql(format!("ALTER ROLE other IN DATABASE {} SET {setting}", db.name));
    alter("statement_timeout = '2s'");
    alter("idle_in_transaction_session_timeout = '10s'");
    let defaults = report(&World::builder(1).config(&db.name, db.port), &[]);
    assert!(findings(&defaults, "problem", "timeouts").is_empty(), "{defaults:#}");
    assert!(findings(&defaults, "note", "timeouts")[0]["message"].to_string().contains("lease is cut"));

    let written = report(&World::builder(1).timeout("lock", "5s").config(&db.name, db.port), &[]);
    let [problem] = findings(&written, "problem", "timeouts")[..] else { panic!("{written:#}") };
    assert_eq!(problem["subject"], format!("{} as other", db.name));
    assert!(problem["message"].to_string().contains("the server's statement_timeout"), "{problem}");
}

#[test]
fn a_transaction_pooler_needs_a_session_url() {
    let db = Cluster::shared().database();
    let (shared, private) =
        (PgBouncer::start(db.port, "transaction", 5, ""), PgBouncer::start(db.port, "session", 5, ""));
    let alone = report(&db.url_at(shared.port), &[]);
    assert!(findings(&alone, "problem", "pooler")[0]["cure"].to_string().contains("session_url"), "{alone:#}");
    assert!(findings(&report(&db.url_at(private.port), &[]), "problem", "pooler").is_empty());

    let session_url = format!("session_url = \"postgres://127.0.0.1:{}\"", db.port);
    let both = report(&World::builder(1).database(&session_url).config(&db.name, shared.port), &[]);
    assert!(findings(&both, "problem", "pooler").is_empty(), "{both:#}");
    assert_eq!((both["servers"].as_array().unwrap().len(), &both["servers"][0]["capacity"]["pools"]), (1, &json!(3)));
}

#[test]
fn unknown_c_libraries_are_named_once_until_they_are_listed() {
    let cluster = Cluster::start();
    let db = cluster.database();
    // A copy of a known library, under a name of its own.
    let mut admin = db.admin();
    let known = admin.sql("SELECT setting FROM pg_config WHERE name = 'PKGLIBDIR'");
    let copy = cluster.data_dir().join("homemade.so");
    std::fs::copy(format!("{known}/tsm_system_rows.so"), &copy).unwrap();
    admin.sql(format!(
        "CREATE FUNCTION homemade(internal) RETURNS tsm_handler LANGUAGE c AS '{}', 'tsm_system_rows_handler'",
        copy.display()
    ));
    let config = World::builder(1).config(&db.name, db.port);
    let unknown = report(&config, &[]);
    let [note] = findings(&unknown, "note", "code")[..] else { panic!("{unknown:#}") };
    assert!(note["message"].to_string().contains("homemade"), "{note}");
    assert!(findings(&report(&format!("stateful_libraries = ['homemade']\n{config}"), &[]), "note", "code").is_empty());

    admin.sql("REVOKE SELECT ON pg_proc FROM PUBLIC");
    let hidden = report(&db.url(), &[]);
    assert!(findings(&hidden, "note", "code")[0]["cure"].to_string().contains("GRANT SELECT ON pg_proc"), "{hidden:#}");
}

#[test]
fn a_server_that_cannot_be_entered_is_a_problem() {
    let db = Cluster::shared().database();
    for (url, reason) in [(db.url_at(free_port()), "refused"), (db.url().replace(PASSWORD, "wrong"), "password")] {
        let report = report(&url, &[]);
        assert!(findings(&report, "problem", "login")[0]["message"].to_string().contains(reason), "{report:#}");
    }
}
