//! However a session advisory lock is taken, its owner keeps the backend until the last one is gone, and no longer.

use crate::load::{in_parallel, started};
use crate::script::{Step, pin, q, raw, undisturbed, x};
use crate::stage::Stage;
use crate::support::message::*;
use crate::support::{World, eventually_eq};

/// `take` leaves the client with one exclusive lock on 7.
pub fn expect_takes_lock(stage: &mut Stage, take: impl Into<Step>) {
    stage.play(script![pin(take), q("SELECT pg_advisory_unlock(7)").gives("t")]);
}

#[test]
fn every_lock_function_pins_until_its_unlock() {
    let mut stage = Stage::new("");
    for key in ["7", "1, 2", "-9223372036854775807", "-1, -2147483647", "hashtext('nightly')"] {
        for mode in ["", "_shared"] {
            for function in ["pg_advisory_lock", "pg_try_advisory_lock"] {
                stage.play_hopping(script![
                    pin(format!("SELECT {function}{mode}({key})")),
                    q(format!("SELECT pg_advisory_unlock{mode}({key})")).gives("t"),
                ]);
            }
        }
    }
}

#[test]
fn the_function_may_be_spelled_in_any_way() {
    let mut stage = Stage::new("");
    for take in [
        "select PG_ADVISORY_LOCK(7)",
        "SELECT pg_catalog.pg_advisory_lock(7);",
        r#"SELECT "pg_catalog" . "pg_advisory_lock" ( 7 )"#,
        r#"SELECT U&"pg_advisory\005flock"(7)"#,
        r#"SELECT U&"pg_!0061dvisory_lock" UESCAPE '!' (7)"#,
        "SELECT/* a /* nested */ comment */pg_advisory_lock-- it's here\n(7)",
        "SELECT -- ends at a carriage return\rpg_advisory_lock(7)",
        "SELECT (7::bigint).pg_advisory_lock",
        "SELECT k.pg_try_advisory_lock FROM abs(7::bigint) k",
        "SELECT pg_advisory_lock('7'::bigint) AS taken",
        "SELECT pg_advisory_lock(3 + 4)",
        ";;SELECT pg_advisory_lock(7);;",
    ] {
        expect_takes_lock(&mut stage, take);
    }
}

#[test]
fn the_call_may_stand_anywhere_in_the_statement() {
    let mut stage = Stage::new("");
    for take in [
        "SELECT * FROM pg_advisory_lock(7)",
        "VALUES (pg_try_advisory_lock(7))",
        "SELECT 1 WHERE pg_try_advisory_lock(7)",
        "SELECT 1 FROM generate_series(7, 7) k ORDER BY pg_try_advisory_lock(k)",
        "SELECT 1 LIMIT pg_try_advisory_lock(7)::int",
        "SELECT NOT pg_try_advisory_lock(7)",
        "SELECT pg_try_advisory_lock(7) AND random() > 2",
        "WITH due AS MATERIALIZED (SELECT 7 id) SELECT id FROM due WHERE pg_try_advisory_lock(id) LIMIT 1",
        "INSERT INTO t VALUES (7) RETURNING pg_advisory_lock(id)",
        "INSERT INTO t SELECT 1 WHERE pg_try_advisory_lock(7)",
        "COPY (SELECT pg_advisory_lock(7)) TO STDOUT",
        "SELECT 1; SELECT pg_advisory_lock(7); SELECT 2",
        "BEGIN; DECLARE c CURSOR FOR SELECT pg_advisory_lock(7); MOVE c; COMMIT",
        "DO $$BEGIN PERFORM pg_advisory_lock(7); END$$",
        "DO 'BEGIN PERFORM pg_advisory_lock(''7''::int); END'",
        r"DO E'BEGIN PERFORM pg_advisory\x5flock(7); END'",
        "DO $$BEGIN EXECUTE 'EXPLAIN ANALYZE SELECT pg_advi' || 'sory_lock(7)'; END$$",
        "SELECT query_to_xml('SELECT pg_advisory' || '_lock(7)', false, true, '') IS NULL",
    ] {
        expect_takes_lock(&mut stage, take);
    }
}

#[test]
fn quoting_cannot_hide_the_call() {
    let mut stage = Stage::new("");
    for take in [
        r"SELECT '\', pg_advisory_lock(7) --'",
        r"SELECT E'\'', pg_advisory_lock(7) --'",
        "SELECT E'a'\n'\\'', pg_advisory_lock(7) --'",
        "SELECT $a$ $$ ' $a$, pg_advisory_lock(7) --'",
        "SELECT 1 AS a$$, pg_advisory_lock(7) AS b$$",
        r#"SELECT 1 AS "'", pg_advisory_lock(7) AS "''""#,
        "SELECT '/*', pg_advisory_lock(7), '*/'",
    ] {
        expect_takes_lock(&mut stage, take);
    }
    let unlock = || q("SELECT pg_advisory_unlock(7)").gives("t");
    stage.play(script![
        "SET standard_conforming_strings = off; SET escape_string_warning = off",
        pin(r"SELECT '\'', pg_advisory_lock(7) --'"),
        unlock(),
    ]);
    // In Shift JIS, the second byte of this character is that of a backslash.
    stage.play(script!["SET client_encoding = SJIS", pin(q(b"SELECT E'\x95\x5c', pg_advisory_lock(7) --'")), unlock()]);
}

#[test]
fn the_key_may_be_bound() {
    let mut stage = Stage::new("");
    expect_takes_lock(&mut stage, x("SELECT pg_advisory_lock($1)", &["7"]));
    expect_takes_lock(&mut stage, x("SELECT pg_try_advisory_lock($2::bigint), $1::text", &["8", " +7 "]));
    for (oid, bytes) in [(20, &7_i64.to_be_bytes()[..]), (23, &7_i32.to_be_bytes()), (21, &7_i16.to_be_bytes())] {
        let binary = bind_formats("", "", &[1], &[Some(bytes)], &[1]);
        let prepare = parse_typed("", "SELECT pg_try_advisory_lock($1)", &[oid]);
        expect_takes_lock(&mut stage, raw(&[prepare, binary, execute("", 0), sync()]));
    }
    for name in ["", "s"] {
        stage.play(script![
            raw(&[parse(name, "SELECT pg_try_advisory_lock($1)"), describe_statement(name), sync()]),
            pin(raw(&[run(name, &["7"]), sync()])),
            pin(raw(&[run(name, &["8"]), sync()])),
            pin(x("SELECT pg_advisory_unlock($1)", &["7"]).gives("t")),
            x("SELECT pg_advisory_unlock($1)", &["8"]).gives("t"),
        ]);
    }
}

#[test]
fn a_fast_path_call_locks_and_unlocks() {
    let mut stage = Stage::new("");
    let oid = |name| stage.world.observe(&format!("SELECT '{name}(bigint)'::regprocedure::oid")).parse().unwrap();
    let (lock, unlock) = (oid("pg_advisory_lock"), oid("pg_advisory_unlock"));
    expect_takes_lock(&mut stage, raw(&[function_call(lock, &["7"])]));
    stage.play(script![pin("SELECT pg_advisory_lock(7)"), raw(&[function_call(unlock, &["7"])])]);
}

#[test]
fn locks_stack_and_are_told_apart() {
    let mut stage = Stage::new("");
    let (lock, unlock) = ("SELECT pg_advisory_lock(7)", || q("SELECT pg_advisory_unlock(7)"));
    stage.play(script![pin(lock), pin(lock), pin(unlock().gives("t")), unlock().gives("t"), unlock().gives("f")]);
    stage.play(script![
        pin("SELECT pg_advisory_lock(7) FROM generate_series(1, 2)"),
        pin(unlock()),
        unlock().gives("t")
    ]);
    stage.play(script![pin(lock), pin(q("SELECT pg_advisory_unlock_shared(7)").gives("f")), unlock().gives("t")]);
    stage.play(script![pin(lock), pin(q("SELECT pg_advisory_unlock(0, 7)").gives("f")), unlock().gives("t")]);
    stage.play(script![pin(lock), pin(q("SELECT pg_advisory_unlock(8)").gives("f")), unlock().gives("t")]);
    stage.play(script![
        pin(lock),
        pin("SELECT pg_advisory_lock_shared(7)"),
        pin(unlock().gives("t")),
        q("SELECT pg_advisory_unlock_shared(7)").gives("t"),
    ]);
    stage.play(script![
        pin("SELECT pg_advisory_lock(k) FROM generate_series(1, 300) k"),
        "SELECT pg_advisory_unlock_all()"
    ]);
    stage.play(script![pin(lock), pin("SELECT pg_advisory_unlock_all() WHERE false"), "DISCARD ALL"]);
    stage.play(script![
        pin(lock),
        pin("SELECT pg_advisory_unlock_all(); SELECT pg_advisory_lock(7)"),
        unlock().gives("t")
    ]);
    stage.play(script![pin(lock), "DO $$BEGIN PERFORM pg_advisory_unlock(7); END$$"]);
}

#[test]
fn an_unlock_that_did_not_run_releases_nothing() {
    let mut stage = Stage::new("");
    let unlock_all = "SELECT pg_advisory_unlock_all()";
    for attempt in [
        q(format!("SELECT 1 / 0; {unlock_all}")).gives("22012"),
        raw(&[extended("SELEC", &[]), extended(unlock_all, &[]), sync()]).gives("42601"),
        raw(&[parse("", unlock_all), bind("", "", &[]), describe_portal(""), sync()]),
        raw(&[query("BEGIN; SELECT 1 / 0"), query(unlock_all), query("ROLLBACK")]).gives("22012"),
        raw(&[query("BEGIN"), query("DISCARD ALL"), query("ROLLBACK")]).gives("25001"),
        q("SELECT pg_advisory_unlock(NULL::bigint)").gives("NULL"),
        q("EXPLAIN (COSTS off) SELECT pg_advisory_unlock(7)"),
    ] {
        stage.play(script![
            pin("SELECT pg_advisory_lock(7)"),
            pin(attempt),
            q("SELECT pg_advisory_unlock(7)").gives("t")
        ]);
    }
}

#[test]
fn a_lock_survives_errors_and_rollbacks() {
    let mut stage = Stage::new("");
    let (lock, unlock) = ("SELECT pg_advisory_lock(7)", || q("SELECT pg_advisory_unlock(7)").gives("t"));
    stage.play(script!["BEGIN", lock, pin("ROLLBACK"), unlock()]);
    stage.play(script!["BEGIN", "SAVEPOINT s", lock, "ROLLBACK TO s", pin("COMMIT"), unlock()]);
    stage.play(script!["BEGIN", lock, q("SELECT 1 / 0").gives("22012"), pin("COMMIT"), unlock()]);
    stage.play(script![pin(lock), "BEGIN", unlock(), "ROLLBACK"]);
    expect_takes_lock(&mut stage, q("SELECT pg_advisory_lock(7), 1 / (random() * 0)::int").gives("22012"));
    expect_takes_lock(&mut stage, q(format!("{lock}; SELECT 1 / 0")).gives("22012"));
    expect_takes_lock(&mut stage, raw(&[extended(lock, &[]), extended("SELEC", &[]), sync()]).gives("42601"));
    stage
        .play(script!["BEGIN", "DECLARE c CURSOR FOR SELECT pg_advisory_lock(7)", "FETCH c", pin("COMMIT"), unlock(),]);
}

#[test]
fn a_portal_counts_for_the_times_that_it_runs() {
    let mut stage = Stage::new("");
    let unlock = |key| q(format!("SELECT pg_advisory_unlock({key})")).gives("t");
    let plain = || parse("s", "SELECT pg_try_advisory_lock($1)");
    stage.play(script![raw(&[plain(), bind("p", "s", &["7"]), sync()])]);
    stage.play(script![
        pin(raw(&[plain(), bind("p", "s", &["7"]), bind("q", "s", &["8"]), execute("p", 0), execute("p", 0), sync()])),
        unlock(7),
    ]);
    stage.play(script![pin(raw(&[plain(), bind("p", "s", &["7"]), execute("p", 1), sync()])), unlock(7)]);
    stage.play(script!["BEGIN", raw(&[plain(), bind("p", "s", &["7"]), sync()]), "FETCH p", pin("COMMIT"), unlock(7),]);
    stage.play(script![
        undisturbed(raw(&[
            parse("", "SELECT pg_advisory_lock(k) FROM generate_series(7, 9) k"),
            bind("", "", &[]),
            execute("", 2),
            sync()
        ])),
        pin(unlock(7)),
        unlock(8),
    ]);
}

#[test]
fn a_lock_that_was_waited_for_pins() {
    let world = World::new(2);
    world.observe("SELECT pg_advisory_lock(7)");
    let mut waiter = started(&world, "SELECT pg_advisory_lock(7)");
    eventually_eq("waiters", 1, || world.advisory_locks(false));
    world.observe("SELECT pg_advisory_unlock(7)");
    waiter.reply().ok();
    let crowd = world.crowd_of(1, "SELECT pg_try_advisory_xact_lock(7)");
    assert_eq!(crowd.answer(), "f");
    assert!(world.is_exhausted());
    assert_eq!(waiter.sql("SELECT pg_advisory_unlock(7)"), "t");
}

#[test]
fn an_unlock_through_another_connection_is_refused() {
    let world = World::new(2);
    let (mut owner, mut other) = (world.connect(), world.connect());
    owner.sql("SELECT pg_advisory_lock(7)");
    assert_eq!(other.sql("SELECT pg_advisory_unlock(7)"), "f");
    other.sql("SELECT pg_advisory_unlock_all()");
    other.sql("DISCARD ALL");
    assert_eq!(owner.sql("SELECT pg_advisory_unlock(7)"), "t");
}

#[test]
fn a_lock_excludes_under_contention() {
    let world = World::builder(4).schema("CREATE TABLE counter AS SELECT 0 n").start();
    in_parallel(&world, 12, |number, client| {
        for _ in 0..20 {
            match number % 3 {
                0 => drop(client.sql("SELECT pg_advisory_lock(7)")),
                1 => drop(client.sql_with("SELECT pg_advisory_lock($1)", &["7"])),
                _ => {
                    while client.sql("SELECT pg_try_advisory_lock(7)") == "f" {
                        std::thread::sleep(std::time::Duration::from_millis(5))
                    }
                }
            }
            let seen: u32 = client.sql("SELECT n FROM counter").parse().unwrap();
            client.sql(format!("UPDATE counter SET n = {}", seen + 1));
            assert_eq!(client.sql("SELECT pg_advisory_unlock(7)"), "t");
        }
    });
    assert_eq!(world.observe("SELECT n FROM counter"), "240");
}
