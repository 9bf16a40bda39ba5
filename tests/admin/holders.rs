//! `SHOW LOCKS`, `SHOW PINS` and `SHOW USAGE`.

use crate::support::message::query;
use crate::support::{Cluster, PgBouncer, Pgpin, World, eventually, eventually_eq, free_port};
use crate::{Record, cells, named, row, show};

fn seconds(row: &Record, column: &str) -> f64 {
    row[column].parse().unwrap()
}

#[test]
fn locks_show_their_key_as_written_and_their_true_holder() {
    let world = World::builder(3).top("threads = 2").timeout("lease", "3s").start();
    let (mut cron, mut console) = (named(&world, "cron"), world.pgpin().console());
    let pid = cron.sql("SELECT pg_advisory_lock(-5000000000), 'hunter2'; SELECT pg_backend_pid()");
    cron.sql("SELECT pg_advisory_lock_shared(-1, 2)");
    cron.sql("SELECT 'later'");

    let one = row(&mut console, "LOCKS", "key", "-5000000000");
    let columns = ["mode", "granted", "database", "user", "application_name", "addr", "pid", "waiters"];
    assert_eq!(cells(&one, columns), ["exclusive", "t", &world.db.name, "app", "cron", "127.0.0.1", &pid, ""]);
    assert!(one["statement"].starts_with("SELECT pg_advisory_lock(-?), ?"), "{one:?}");
    assert_eq!(one["client_id"], row(&mut console, "CLIENTS", "application_name", "cron")["id"]);
    let two = row(&mut console, "LOCKS", "key", "-1, 2");
    assert_eq!(cells(&two, ["mode", "statement"]), ["shared", "SELECT pg_advisory_lock_shared(-?, ?)"]);

    // Several heartbeats pass in this time.
    eventually("a true idle time", || seconds(&row(&mut console, "LOCKS", "key", "-1, 2"), "idle_seconds") > 1.5);
    let two = row(&mut console, "LOCKS", "key", "-1, 2");
    assert!(seconds(&two, "age_seconds") >= seconds(&two, "idle_seconds"), "{two:?}");
    cron.sql("SELECT pg_advisory_unlock_all()");
    assert_eq!(show(&mut console, "LOCKS"), []);
}

#[test]
fn a_holder_outside_pgpin_shows_with_all_who_wait_for_it() {
    let world = World::new(2);
    let (mut outsider, mut console) = (world.db.connect(), world.pgpin().console());
    let pid = outsider.sql("SELECT pg_advisory_lock(9); SELECT pg_backend_pid()");
    let before_any_pool = row(&mut console, "LOCKS", "key", "9");
    assert_eq!(cells(&before_any_pool, ["client_id", "pid", "age_seconds"]), ["NULL", &pid, "NULL"]);

    // One waits in Postgres, which takes the waiters' share of this pool. The other waits in pgpin.
    let mut waiters = [world.connect(), world.connect()];
    waiters.iter_mut().for_each(|waiter| waiter.send(&[query("SELECT pg_advisory_lock(9)")]));
    let mut locks = Vec::new();
    eventually_eq("rows", 3, || {
        locks = show(&mut console, "LOCKS");
        locks.len()
    });
    assert_eq!(locks.iter().map(|lock| lock["granted"].as_str()).collect::<Vec<_>>(), ["t", "f", "f"]);
    assert_eq!(locks.iter().filter(|lock| lock["pid"] == "NULL").count(), 1, "{locks:?}");
    assert_eq!(locks[0]["waiters"], format!("client {}, client {}", locks[1]["client_id"], locks[2]["client_id"]));
}

#[test]
fn locks_of_databases_that_pgpin_does_not_serve_are_left_out() {
    let (world, elsewhere) = (World::new(1), World::new(1));
    let mut stranger = elsewhere.db.connect();
    stranger.sql("SELECT pg_advisory_lock(1)");
    assert_eq!(show(&mut world.pgpin().console(), "LOCKS"), []);
    assert_eq!(show(&mut elsewhere.pgpin().console(), "LOCKS").len(), 1);
}

#[test]
fn a_server_that_cannot_be_asked_is_a_warning() {
    let port = free_port();
    let world = World::builder(1).tables(&format!("[databases.gone]\nurl = \"postgres://127.0.0.1:{port}/x\"")).start();
    let mut holder = world.connect();
    holder.sql("SELECT pg_advisory_lock(1)");
    let reply = world.pgpin().console().query("SHOW LOCKS");
    assert_eq!(reply.ok().rows().len(), 1);
    assert!(reply.notices()[0].message().contains(&format!(":{port}/x are missing")), "{:?}", reply.notices());
}

#[test]
fn behind_a_transaction_pooler_a_lock_shows_once_with_its_client() {
    let db = Cluster::shared().database();
    let pooler = PgBouncer::start(db.port, "transaction", 3, "");
    let session_url = format!("session_url = \"postgres://127.0.0.1:{}\"", db.port);
    let pgpin = Pgpin::toml(&World::builder(2).database(&session_url).config(&db.name, pooler.port));
    let (mut holder, mut console) = (pgpin.connect(&db.name), pgpin.console());
    holder.sql("SELECT 1");
    holder.sql("SELECT pg_advisory_lock(5)");
    assert_eq!(row(&mut console, "POOLS", "database", &db.name)["cl_active"], "1");
    let id = row(&mut console, "LOCKS", "key", "5")["client_id"].clone();
    console.sql(format!("KILL_CLIENT {id}"));
    assert_eq!(show(&mut console, "LOCKS"), []);
}

#[test]
fn pins_give_their_reasons() {
    let world = World::new(6);
    let mut console = world.pgpin().console();
    let cases = [
        ("advisory_lock", "SELECT pg_advisory_lock(1)"),
        ("transaction", "BEGIN; SELECT 'hunter2'"),
        ("held_cursor", "DECLARE c CURSOR WITH HOLD FOR SELECT 1"),
        ("temporary_object", "CREATE TEMP TABLE scratch ()"),
    ];
    let clients = cases.map(|(reason, sql)| {
        let mut client = named(&world, reason);
        client.sql(sql);
        client
    });
    named(&world, "free").sql("SET search_path = elsewhere");
    let reasons = |pins: Vec<Record>| {
        pins.iter().map(|pin| cells(pin, ["application_name", "reasons"]).join("=")).collect::<Vec<_>>()
    };
    eventually_eq("pins", cases.map(|(reason, _)| format!("{reason}={reason}")), || {
        reasons(show(&mut console, "PINS"))
    });
    let transaction = row(&mut console, "PINS", "reasons", "transaction");
    assert_eq!(cells(&transaction, ["state", "statement"]), ["idle in transaction", "BEGIN; SELECT ?"]);
    drop(clients);
    eventually_eq("pins", 0, || show(&mut console, "PINS").len());
}

#[test]
fn usage_is_by_user_application_and_host() {
    let world = World::builder(2).top("threads = 2").start();
    let mut console = world.pgpin().console();
    let (mut web, mut jobs) = ([(); 3].map(|()| named(&world, "web")), named(&world, "jobs"));
    jobs.sql("BEGIN; SELECT 1");
    web[0].send(&[query("SELECT pg_sleep(600)")]);
    world.wait_until_blocked();
    web[1].send(&[query("BEGIN; SELECT 1")]);

    let columns = ["user", "addr", "clients", "waiting", "running_backends", "idle_backends"];
    let mut usage = |application| row(&mut console, "USAGE", "application_name", application);
    eventually_eq("web's usage", "app 127.0.0.1 3 1 1 0", || cells(&usage("web"), columns).join(" "));
    assert_eq!(cells(&usage("jobs"), columns).join(" "), "app 127.0.0.1 1 0 0 1");
    eventually("time that is still running", || {
        seconds(&usage("web"), "running_seconds") > 0.1 && seconds(&usage("jobs"), "idle_seconds") > 0.1
    });
}
