//! State that cannot be moved pins while it lasts, and no longer.

use crate::script::{pin, q, raw, undisturbed, x};
use crate::stage::Stage;
use crate::support::message::*;
use crate::support::{World, eventually_eq};

#[test]
fn channels_follow_their_client() {
    let mut stage = Stage::new("");
    let listed = "SELECT pg_listening_channels()";
    for release in ["UNLISTEN c", "unlisten *", "DISCARD ALL", "DO $$BEGIN UNLISTEN c; END$$"] {
        stage.play(script!["LISTEN c", "NOTIFY c, 'to myself'", release, "NOTIFY c"]);
    }
    stage.play(script![x(r#"LISTEN "C""#, &[]), "LISTEN c", listed, "UNLISTEN c", listed, r#"UNLISTEN "C""#, listed]);
    stage.play(script!["BEGIN", "LISTEN c", "ROLLBACK", q("LISTEN c; SELECT 1 / 0").gives("22012"), listed]);
    stage.play(script!["LISTEN c", "BEGIN", "UNLISTEN c", "ROLLBACK", "SELECT pg_notify('c', 'still')"]);
}

#[test]
fn notifications_reach_an_idle_listener_and_nobody_else() {
    let world = World::new(4);
    let (mut listener, mut former, mut bystander) = (world.connect(), world.connect(), world.connect());
    listener.sql("LISTEN jobs");
    former.sql("LISTEN jobs");
    former.sql("UNLISTEN jobs");
    drop(world.crowd_of(3, "SELECT 1"));
    let payloads: Vec<_> = (0..50).map(|n| format!("{n}{}", "x".repeat(n * 150))).collect();
    for payload in &payloads {
        bystander.sql_with("SELECT pg_notify('jobs', $1)", &[payload]);
    }
    payloads.iter().for_each(|_| drop(listener.until("A")));
    assert_eq!(
        listener.notifications,
        payloads.into_iter().map(|payload| ("jobs".to_owned(), payload)).collect::<Vec<_>>()
    );
    former.sql("SELECT 1");
    assert_eq!([former.notifications, bystander.notifications], [[], []]);
}

#[test]
fn no_notification_is_lost_while_pgpin_asks_its_own_questions() {
    let world = World::builder(2).top("ask_always = true").start();
    let mut listener = world.connect();
    listener.sql("LISTEN jobs");
    let mut notifier = world.db.connect();
    for n in 0..100 {
        notifier.send(&[query(format!("NOTIFY jobs, '{n}'"))]);
        listener.sql("SELECT pg_try_advisory_lock(7), pg_advisory_unlock(7)");
        notifier.reply().ok();
    }
    while listener.notifications.len() < 100 {
        listener.until("A");
    }
    let payloads: Vec<u32> = listener.notifications.iter().map(|(_, payload)| payload.parse().unwrap()).collect();
    assert_eq!(payloads, (0..100).collect::<Vec<_>>());
}

#[test]
fn a_temporary_object_pins_until_it_is_dropped() {
    let mut stage = Stage::new("");
    for (create, read, drop) in [
        ("CREATE TEMP TABLE x AS SELECT 5", "TABLE x", "DROP TABLE x"),
        ("create global temporary table x (i int)", "TABLE x", "DISCARD TEMP"),
        ("CREATE TABLE pg_temp.x (i int)", "TABLE x", "DISCARD ALL"),
        (r#"CREATE TABLE "pg_temp"."x" AS SELECT 5"#, "TABLE x", "DROP TABLE IF EXISTS pg_temp.x"),
        ("SELECT 5 INTO TEMP x", "TABLE x", "DO $$BEGIN DROP TABLE x; END$$"),
        ("SELECT 5 INTO pg_temp.x", "TABLE x", "DROP TABLE x"),
        ("CREATE TEMP TABLE x (i int) ON COMMIT DELETE ROWS", "TABLE x", "DROP TABLE x"),
        ("CREATE OR REPLACE TEMP VIEW x AS SELECT 5", "TABLE x", "DROP VIEW x"),
        ("CREATE TEMP SEQUENCE x", "SELECT last_value FROM x", "DROP SEQUENCE x"),
        ("CREATE TYPE pg_temp.x AS ENUM ('a')", "SELECT 'a'::pg_temp.x::text", "DROP TYPE pg_temp.x"),
        ("CREATE FUNCTION pg_temp.x() RETURNS int RETURN 5", "SELECT pg_temp.x()", "DROP FUNCTION pg_temp.x"),
    ] {
        stage.play_hopping(script![pin(create), pin(read), drop]);
    }
    stage.play(script!["SET search_path = pg_temp", pin("CREATE TABLE x AS SELECT 5"), pin("TABLE x"), "DROP TABLE x"]);
}

#[test]
fn temporary_objects_obey_transactions() {
    let mut stage = Stage::new("");
    let create = "CREATE TEMP TABLE x (i int)";
    stage.play(script!["BEGIN", create, "ROLLBACK", q("TABLE x").gives("42P01")]);
    stage.play(script!["BEGIN", format!("{create} ON COMMIT DROP"), "TABLE x", "COMMIT", q("TABLE x").gives("42P01")]);
    stage.play(script![pin(create), "BEGIN", "DROP TABLE x", pin("ROLLBACK"), pin("TABLE x")]);
    stage.play(script![pin(create), pin("CREATE TEMP TABLE y ()"), pin("DROP TABLE x"), "DROP TABLE y"]);
    stage.play(script![
        pin("CREATE TEMP TABLE t AS SELECT 5 id"),
        pin(q("TABLE t").gives("5")),
        "DROP TABLE t",
        q("TABLE t").gives("")
    ]);
}

#[test]
fn a_held_cursor_pins_until_it_is_closed() {
    let mut stage = Stage::new("");
    let declare = "DECLARE c CURSOR WITH HOLD FOR SELECT generate_series(1, 9)";
    let fetch = |row| pin(q("FETCH c").gives(row));
    for close in ["CLOSE c", "CLOSE ALL", "DISCARD ALL"] {
        stage.play(script![pin(declare), fetch("1"), close, q("FETCH c").gives("34000")]);
    }
    stage.play(script![
        "BEGIN",
        declare,
        fetch("1"),
        pin("COMMIT"),
        "BEGIN",
        fetch("2"),
        pin("COMMIT"),
        fetch("3"),
        "CLOSE c"
    ]);
    stage.play(script![
        pin(x(r#"declare "c" no scroll cursor with /**/ hold for select 1"#, &[])),
        raw(&[close_portal("c"), sync()])
    ]);
    stage.play(script![pin(declare), pin(raw(&[describe_portal("c"), execute("c", 2), sync()])), fetch("3")]);
    stage.play(script!["BEGIN", declare, "ROLLBACK", "BEGIN", "DECLARE c CURSOR WITHOUT HOLD FOR SELECT 1", "COMMIT"]);
}

#[test]
fn sql_prepare_pins_until_it_is_deallocated() {
    let mut stage = Stage::new("");
    let (prepare, execute) = ("PREPARE p (int) AS SELECT $1 + 1", || q("EXECUTE p (1)"));
    for release in ["DEALLOCATE p", "DEALLOCATE PREPARE P", "DEALLOCATE ALL", "DISCARD ALL"] {
        stage.play(script![pin(prepare), pin(execute().gives("2")), release, execute().gives("26000")]);
    }
    stage.play(script!["BEGIN", prepare, pin("ROLLBACK"), pin(execute().gives("2")), pin(q(prepare).gives("42P05"))]);
    stage.play(script![q("PREPARE p AS SELECT nothing").gives("42703")]);
    stage.play(script![pin("DO $$BEGIN EXECUTE 'PREPARE p (int) AS SELECT 2'; END$$"), pin(execute().gives("2"))]);
}

#[test]
fn what_a_prepared_statement_does_counts_when_it_is_executed() {
    let mut stage = Stage::new("");
    stage.play(script![
        pin("PREPARE p AS SELECT pg_advisory_lock(7), set_config('app.tenant', '42', false)"),
        pin("EXECUTE p"),
        pin("DEALLOCATE p"),
        q("SELECT pg_advisory_unlock(7)").gives("t"),
        q("SHOW app.tenant").gives("42"),
    ]);
}

#[test]
fn each_reason_for_a_pin_must_end() {
    let mut stage = Stage::new("");
    let hold = "SELECT pg_advisory_lock(7); CREATE TEMP TABLE x (); PREPARE p AS SELECT 1; DECLARE c CURSOR WITH HOLD FOR SELECT 1";
    let mut releases = ["SELECT pg_advisory_unlock(7)", "DROP TABLE x", "DEALLOCATE p", "CLOSE c"];
    for _ in 0..releases.len() {
        releases.rotate_left(1);
        let [a, b, c, last] = releases;
        stage.play_hopping(script![pin(hold), pin(a), pin(b), pin(c), last]);
    }
    stage.play(script![pin(hold)]);
}

#[test]
fn a_seed_stays_with_its_client() {
    let mut stage = Stage::new("");
    for seed in ["SELECT setseed(0.5)", "SET seed = 0.5"] {
        stage.play_hopping(script![pin(seed), pin("SELECT random()"), pin("SELECT random()")]);
    }
    let world = World::new(1);
    let seeded = world.db.connect().sql("SELECT setseed(0.5); SELECT random()");
    world.connect().sql("SELECT setseed(0.5)");
    assert_ne!(world.connect().sql("SELECT random()"), seeded);
}

#[test]
fn a_dblink_connection_reaches_no_other_client() {
    let world = World::builder(1).superuser_schema("CREATE EXTENSION dblink").start();
    let mut owner = world.connect();
    owner.sql_with("SELECT dblink_connect('mine', $1)", &[&world.db.url()]);
    assert!(world.is_exhausted());
    assert_eq!(owner.sql("SELECT * FROM dblink('mine', 'SELECT 5') r (i int)"), "5");
    drop(owner);
    assert_eq!(world.connect().sql("SELECT dblink_get_connections()"), "NULL");
}

#[test]
fn temp_buffers_which_cannot_be_reset_after_use_reaches_no_other_client() {
    let mut stage = Stage::new("");
    stage.play_hopping(script![
        undisturbed("SET temp_buffers = '16MB'"),
        undisturbed("CREATE TEMP TABLE x AS SELECT 1; DROP TABLE x"),
        undisturbed(q("SHOW temp_buffers").gives("16MB")),
    ]);
}

#[test]
fn a_temporary_replication_slot_ends_with_its_client() {
    let world = World::new(1);
    let mut owner = world.login().user("postgres").connect();
    owner.sql("SELECT pg_create_physical_replication_slot('brief', temporary => true)");
    owner.close();
    eventually_eq("slots", "0", || {
        world.observe("SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'brief'")
    });
}
