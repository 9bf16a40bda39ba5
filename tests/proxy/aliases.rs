//! SQL's `PREPARE`, `EXECUTE` and `DEALLOCATE` with the names of the protocol's statements.

use crate::prepared::{call, prepare};
use crate::script::{pin, q, raw, x};
use crate::stage::Stage;
use crate::support::message::*;

#[test]
fn sql_and_the_protocol_share_one_set_of_names() {
    let mut stage = Stage::new("");
    stage.play(script![
        prepare("s", "SELECT $1::int + 1"),
        q("EXECUTE s (1)").gives("2"),
        x("EXECUTE s (2)", &[]).gives("3")
    ]);
    stage.play(script![prepare("s", "SELECT 1"), q("PREPARE s AS SELECT 2").gives("42P05"), call("s", &[]).gives("1")]);
    stage.play(script![
        pin("PREPARE s AS SELECT 2"),
        pin(call("s", &[]).gives("2")),
        pin(prepare("s", "SELECT 1").gives("42P05")),
        raw(&[close_statement("s"), sync()]),
        q("EXECUTE s").gives("26000"),
    ]);
    stage.play(script![
        prepare("s", "SELECT pg_advisory_lock(7)"),
        pin("EXECUTE s"),
        q("SELECT pg_advisory_unlock(7)").gives("t")
    ]);
}

#[test]
fn a_name_that_was_executed_can_be_freed_and_given_to_sql() {
    let mut stage = Stage::new("");
    let (old, new) = (|| prepare("s", "SELECT 1"), "PREPARE s AS SELECT 2");
    let is_new = || pin(q("EXECUTE s").gives("2"));
    stage.play(script![old(), pin(format!("EXECUTE s; DEALLOCATE s; {new}")), is_new()]);
    for free in [q("DEALLOCATE s"), q("DEALLOCATE ALL"), raw(&[close_statement("s"), sync()])] {
        stage.play(script![old(), "BEGIN", "EXECUTE s", free, new, pin("COMMIT"), is_new()]);
    }
    let taken = raw(&[parse("s", "EXECUTE s"), bind("", "s", &[]), sync()]).gives("42P05");
    stage.play(script![pin(new), pin(taken), is_new()]);
    // Neither a skipped Close nor a client that vanishes leaves the name on the backend.
    let skipped = raw(&[parse("", "SELEC"), close_statement("s"), sync()]).gives("42601");
    stage.play(script![
        old(),
        "BEGIN",
        "EXECUTE s",
        skipped,
        "ROLLBACK",
        "DEALLOCATE s",
        q("EXECUTE s").gives("26000")
    ]);
    stage.play(script![old(), "BEGIN", "EXECUTE s"]);
    stage.play(script![q("EXECUTE s").gives("26000"), q("EXECUTE s").gives("26000")]);
}

#[test]
fn execute_does_all_that_its_statement_does() {
    let mut stage = Stage::new("");
    stage.param("work_mem", "7MB");
    let after = |sql, then| [q("SET work_mem = '9MB'"), prepare("s", sql), q("EXECUTE s"), then];
    stage.play(&after("DEALLOCATE s", pin("PREPARE s AS SELECT 8")));
    stage.play(&after("RESET work_mem", q("SHOW work_mem").gives("7MB")));
    stage.play(&after("SET app.tenant = 42", q("SHOW app.tenant").gives("42")));
    stage.play(&after("SELECT current_setting('idle_in_transaction_session_timeout')", x("EXECUTE s", &[]).gives("0")));
    stage.play(script![prepare("a", "SELECT 1"), prepare("s", "DEALLOCATE a"), "EXPLAIN EXECUTE s", call("a", &[])]);
    stage.play(script![prepare("a", "SELECT 1"), prepare("s", "DEALLOCATE a"), "EXECUTE s", prepare("a", "SELECT 2")]);
    let epoch = || prepare("s", "SELECT extract(epoch FROM timestamptz '2001-02-03 04:05')::int");
    let (travel, is_as_parsed) = ("SET TIME ZONE 'Asia/Tokyo'", || q("EXECUTE s").gives("981173100"));
    stage.play(script![epoch(), travel, is_as_parsed()]);
    stage.play(script![epoch(), travel, "BEGIN", is_as_parsed(), "COMMIT", is_as_parsed()]);
    stage.play(script![epoch(), "BEGIN", "INSERT INTO t VALUES (1)", is_as_parsed(), "ROLLBACK", "TABLE t"]);
    stage.play(script![epoch(), "BEGIN ISOLATION LEVEL SERIALIZABLE; EXECUTE s; COMMIT"]);
}

#[test]
fn an_execute_is_described_and_its_portal_outlasts_the_batch() {
    Stage::new("").play(script![
        prepare("s", "SELECT 1 AS one"),
        prepare("e", "EXECUTE s"),
        raw(&[describe_statement("e"), sync()]),
        "BEGIN",
        raw(&[bind("p", "e", &[]), sync()]),
        raw(&[execute("p", 0), sync()]).gives("1"),
        "COMMIT",
    ]);
}

#[test]
fn in_a_failed_transaction_they_still_destroy_the_unnamed_statement() {
    let mut stage = Stage::new("");
    for sql in ["PREPARE s AS SELECT 8", "EXECUTE s"] {
        stage.play(script![
            prepare("s", "SELECT 1"),
            "BEGIN",
            raw(&[parse("", "SELECT 2"), execute("none", 0), sync()]).gives("34000"),
            q(sql).gives("25P02"),
            raw(&[describe_statement(""), sync()]).gives("26000"),
            "ROLLBACK",
        ]);
    }
}
