//! An idle transaction is ended only for the harm that it does.

use std::thread::sleep;
use std::time::Duration;

use crate::scene::{after, assert_contains, blocked, expect_end, leased};
use crate::support::message::query;
use crate::support::world::WorldBuilder;
use crate::support::{Client, World, eventually};

const LEFT_ALONE: &str = "keeps others waiting, and is left alone";

fn scene() -> WorldBuilder {
    let schema = "CREATE TABLE t (id int, note text); INSERT INTO t VALUES (1); CREATE TABLE u (LIKE t)";
    World::builder(8).timeout("idle_blocker", "1s").schema(schema)
}

#[track_caller]
fn assert_in_transaction(client: &mut Client) {
    assert_eq!(client.query("SELECT 1").status(), 'T');
}

#[test]
fn its_client_and_the_log_learn_what_it_blocked() {
    let world = scene().start();
    let mut blocker = after(&world, "BEGIN; INSERT INTO t VALUES (2)");
    blocker.sql("ALTER TABLE t ALTER note SET DEFAULT 'hush'");
    let web = world.db.login().param("application_name", "web").connect();
    let mut reader = blocked(&world, web, "SELECT count(*) FROM t WHERE note IS DISTINCT FROM 'hush'");

    let error = expect_end(&mut blocker, "55006", "idle_blocker = 1s ([timeouts] at pgpin.toml:");
    assert_eq!(reader.reply().value(), "1");
    let pid = format!("backend {}", reader.key_pid());
    let facts = [&pid, "web", "AccessShareLock on relation public.t", "SELECT count(*) FROM t", "SET DEFAULT ?"];
    assert_contains(error.detail(), &facts);
    assert_contains(&world.pgpin().wait_for_log("It blocked"), &facts);
    assert!(!error.detail().contains("hush") && !world.pgpin().log().contains("hush"));
    assert_eq!(world.pgpin().metric("pgpin_timeouts_total", "\"idle_blocker\""), 1.0);
}

#[test]
fn queued_ddl_alone_is_logged_and_a_read_behind_it_ends_the_idler() {
    let world = scene().start();
    let mut idler = after(&world, "BEGIN; SELECT FROM t");
    let mut migration = blocked(&world, world.db.admin(), "ALTER TABLE t ADD c int");
    assert_contains(&world.pgpin().wait_for_log(LEFT_ALONE), &["AccessExclusiveLock"]);
    assert!(!idler.is_closed());

    let mut writer = blocked(&world, world.db.admin(), "INSERT INTO t VALUES (2)");
    assert_contains(expect_end(&mut idler, "55006", "idle_blocker").detail(), &["RowExclusiveLock"]);
    migration.reply().ok();
    writer.reply().ok();
}

#[test]
fn short_waits_add_up() {
    let world = scene().start();
    let _blocker = after(&world, "BEGIN; LOCK t");
    let mut web = after(&world, "SET lock_timeout = '200ms'");
    eventually("a read to get through", || web.query("SELECT count(*) FROM t").outcome() == "1");
}

#[test]
fn mutexes_and_those_who_opted_out_are_only_logged() {
    let world = scene().start();
    let mutexes = [
        "BEGIN; LOCK t IN SHARE UPDATE EXCLUSIVE MODE",
        "BEGIN; SELECT FROM t FOR UPDATE",
        "BEGIN; SELECT pg_advisory_xact_lock(7)",
    ];
    let mut holders: Vec<_> = mutexes.iter().map(|sql| after(&world, sql)).collect();
    let mut waiters: Vec<_> = mutexes.iter().map(|sql| blocked(&world, world.db.connect(), sql)).collect();
    holders.push(after(&world, "SET idle_in_transaction_session_timeout = 0; BEGIN; LOCK u"));
    waiters.push(blocked(&world, world.db.connect(), "SELECT FROM u"));

    eventually("four warnings", || world.pgpin().log().matches(LEFT_ALONE).count() == 4);
    sleep(Duration::from_secs(1));
    assert_eq!(world.pgpin().log().matches(LEFT_ALONE).count(), 4);
    holders.iter_mut().for_each(assert_in_transaction);
}

#[test]
fn time_at_work_does_not_count() {
    let world = scene().start();
    let mut migration = after(&world, "BEGIN; LOCK t");
    let mut reader = blocked(&world, world.db.connect(), "SELECT count(*) FROM t");
    migration.sql("SELECT pg_sleep(1.5)");
    for _ in 0..8 {
        sleep(Duration::from_millis(150));
        assert_in_transaction(&mut migration);
    }
    migration.sql("COMMIT");
    assert_eq!(reader.reply().value(), "1");
}

#[test]
fn row_locks_count_on_request() {
    let world = scene().timeout("idle_row_blocker", "500ms").start();
    let mut harmless = after(&world, "BEGIN; INSERT INTO u VALUES (1)");
    let mut blocker = after(&world, "BEGIN; UPDATE t SET id = 2");
    let mut writer = blocked(&world, world.connect(), "UPDATE t SET id = id + 10 RETURNING id");
    assert_contains(expect_end(&mut blocker, "40000", "idle_row_blocker = 500ms").detail(), &["on a row"]);
    assert_eq!(writer.reply().value(), "11");
    assert_in_transaction(&mut harmless);
}

#[test]
fn a_lock_held_idle_is_logged_once_others_want_it() {
    const WANTED: &str = "a lock is held idle while others want it";
    let world = leased(4).start();
    let holder = |name, key| {
        let mut client = world.login().param("application_name", name).connect();
        client.sql(format!("SELECT pg_advisory_lock({key})"));
        client
    };
    let _holders = [holder("cron", "1, 2"), holder("leader", "7")];
    let mut waiter = world.db.connect();
    waiter.send(&[query("SELECT pg_advisory_lock(1, 2)")]);
    let line = world.pgpin().wait_for_log(WANTED);
    assert_contains(&line, &["cron", "advisory lock (1, 2)", &format!("backend {}", waiter.key_pid())]);
    assert_eq!(world.pgpin().log().matches(WANTED).count(), 1);

    assert_eq!(world.connect().sql("SELECT pg_try_advisory_lock(7)"), "f");
    assert_contains(&world.pgpin().wait_for_log("Try-locks refused"), &[WANTED, "leader", "advisory lock (7)"]);
}
