//! The views that describe a session describe the client's.

use crate::oracle::same_as_direct;
use crate::support::World;
use crate::support::message::{bind, execute, extended, parse, run, sync};

const LIST: &str = "SELECT name, statement, parameter_types, from_sql FROM pg_prepared_statements ORDER BY 1";

#[test]
fn a_client_finds_its_own_prepared_statements_and_no_others() {
    for mode in ["transaction", "session"] {
        same_as_direct(&World::builder(1).database(&format!("pool_mode = '{mode}'")).start(), |scene| {
            let mut other = scene.connect_with("work_mem", "5MB");
            scene.send(&mut other, "a secret", &[parse("mine", "SELECT 'secret'"), run("mine", &[]), sync()]);
            other.close();
            let mut client = scene.connect();
            scene.run(&mut client, &[LIST]);
            scene.send(&mut client, "two", &[parse("a", "SELECT $1::int"), parse("list", LIST), sync()]);
            scene.run(&mut client, &[LIST, "BEGIN", "PREPARE b AS SELECT 2", LIST, "DEALLOCATE a", LIST, "COMMIT"]);
            scene.send(&mut client, "prepared", &[run("list", &[]), run("list", &[]), sync()]);
            scene.run(&mut client, &["DEALLOCATE ALL", LIST]);
        });
    }
}

#[test]
fn their_times_are_in_the_order_in_which_they_were_prepared() {
    let world = World::new(1);
    let mut client = world.connect();
    let names = ["m", "c", "x", "a", "q", "f", "z", "b"];
    for name in names {
        client.ask(&[parse(name, "SELECT 1"), sync()]).ok();
    }
    client.sql("CREATE TABLE outdates_the_catalog ()");
    client.ask(&[run("c", &[]), sync()]).ok();
    // Two of them can be parsed in one microsecond, so the names break a tie in the expected way.
    let list =
        "SELECT string_agg(name, '' ORDER BY prepare_time, strpos('mcxaqfzb', name)) FROM pg_prepared_statements";
    assert_eq!(client.sql(list), names.concat());
}

#[test]
fn a_batch_may_list_them_after_it_has_ended_a_failed_transaction() {
    same_as_direct(&World::new(1), |scene| {
        let mut client = scene.connect();
        scene.run(&mut client, &["BEGIN", "SELECT 1 / 0"]);
        let ending = [parse("", "COMMIT"), bind("", "", &[]), execute("", 0)].concat();
        let list = parse("s", "SELECT name FROM pg_prepared_statements");
        scene.send(&mut client, "a batch", &[ending, list, bind("", "s", &[]), execute("", 0), sync()]);
    });
}

#[test]
fn a_clients_statement_or_cursor_may_have_any_name() {
    same_as_direct(&World::new(1), |scene| {
        for name in ["pgpin", "pgpin_1", "pgpin_begin", "pgpin_set"] {
            let mut client = scene.connect_with("work_mem", "5MB");
            scene.run(&mut client, &[&format!("PREPARE {name} AS SELECT 7"), "BEGIN"]);
            scene.send(&mut client, "a portal", &[parse("s", "SELECT 8"), bind(name, "s", &[]), sync()]);
            scene.run(&mut client, &["SET idle_session_timeout = '1h'", "RESET work_mem", &format!("EXECUTE {name}")]);
            scene.send(&mut client, "its row", &[execute(name, 0), sync()]);
        }
    });
}

#[test]
fn every_way_to_read_an_idle_timeout_gives_the_clients_own() {
    let reads = [
        "SELECT current_setting('idle_in_transaction_session_timeout')::interval = '0'",
        "SELECT name, setting FROM pg_settings WHERE name LIKE 'idle%' ORDER BY 1",
        "SELECT current_setting('idle_' || 'session_timeout')",
        "SELECT 1; SHOW idle_session_timeout",
        "SHOW idle_in_transaction_session_timeout",
    ];
    same_as_direct(&World::new(1), |scene| {
        let mut client = scene.connect_with("idle_session_timeout", "2h");
        let changes = [
            "SELECT 1",
            "DO $$BEGIN IF current_setting('idle_in_transaction_session_timeout') = '0' THEN
                SET idle_in_transaction_session_timeout = '3h'; END IF; END$$",
            "UPDATE pg_settings SET setting = '4h' WHERE name = 'idle_session_timeout'",
            "BEGIN",
            "SET LOCAL idle_session_timeout = '5h'",
            "SET LOCAL idle_in_transaction_session_timeout = '6h'",
            "SAVEPOINT s",
            "RESET ALL",
            "ROLLBACK TO s",
            "COMMIT",
            "RESET ALL",
        ];
        for change in changes {
            scene.run(&mut client, &[change]);
            scene.run(&mut client, &reads);
        }
        let cursor = "DECLARE c CURSOR FOR SELECT current_setting('idle_session_timeout') FROM generate_series(1, 2)";
        let prepare = "PREPARE p AS SELECT current_setting('idle_session_timeout')";
        scene.run(&mut client, &["BEGIN", cursor, "FETCH c", "SELECT 1", "FETCH c", "COMMIT", prepare, "EXECUTE p"]);
        let read = "current_setting('idle_in_transaction_session_timeout')";
        let create = format!("CREATE FUNCTION f() RETURNS text LANGUAGE sql AS $$SELECT {read}$$");
        let (call, script) = ("SELECT f()", format!("{create}; SELECT f(); DROP FUNCTION f"));
        scene.run(&mut client, &["BEGIN", &create, call, "COMMIT", call, "DROP FUNCTION f", &script]);
        let create = format!("CREATE PROCEDURE p(INOUT x text) LANGUAGE plpgsql AS $$BEGIN x := {read}; END$$");
        scene.run(&mut client, &["BEGIN", &create, "CALL p(NULL)", "ROLLBACK"]);
        let batch = "BEGIN;SELECT FROM pg_settings LIMIT 0;CREATE TABLE t ();DROP TABLE t;COMMIT;\
            BEGIN;LOCK pg_am IN ACCESS SHARE MODE;SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;COMMIT;DISCARD ALL";
        let batch: Vec<_> = batch.split(';').map(|sql| extended(sql, &[])).chain([sync()]).collect();
        scene.send(&mut client, "statements that take no snapshot", &batch);
    });
}

#[test]
fn the_lease_is_armed_again_behind_whatever_reads_or_sets_its_timers() {
    let statements = [
        "UPDATE pg_settings SET setting = '0' WHERE name LIKE 'idle%session_timeout'",
        "SELECT setting FROM pg_settings",
        "BEGIN; SHOW idle_in_transaction_session_timeout",
    ];
    let world = World::builder(4).timeout("lease", "2s").start();
    let _holders: Vec<_> = (1..)
        .zip(statements)
        .map(|(key, sql)| {
            let mut holder = world.connect();
            holder.sql(format!("SELECT pg_advisory_lock({key})"));
            holder.sql(sql);
            holder
        })
        .collect();
    world.pgpin().signal(nix::sys::signal::Signal::SIGSTOP);
    world.expect_no_locks();
    world.pgpin().signal(nix::sys::signal::Signal::SIGCONT);
}
