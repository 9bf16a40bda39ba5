//! COPY in both directions, through both protocols, and all the ways in which it ends.

use crate::script::{pin, q, raw};
use crate::stage::Stage;
use crate::support::World;
use crate::support::message::*;

const COPY_IN: &str = "COPY t FROM STDIN";

fn rows(count: &str) -> crate::script::Step {
    q("SELECT count(*) FROM t").gives(count)
}

#[test]
fn copy_in_by_simple_query() {
    let mut stage = Stage::new("");
    let start = || pin(q(COPY_IN).until("G"));
    stage.play(script![
        start(),
        raw(&[copy_data("1\n2"), copy_data(""), copy_data("\n"), copy_done()]).ready(1),
        rows("2")
    ]);
    stage.play(script![start(), raw(&[copy_data("1\n"), flush(), sync(), copy_done()]).ready(1), rows("1")]);
    stage.play(script![
        start(),
        raw(&[copy_data("1\n"), copy_fail("changed my mind")]).ready(1).gives("57014"),
        rows("0")
    ]);
    stage.play(script![raw(&[query(COPY_IN), copy_data("1\n"), copy_done(), query("TABLE t")]).gives("1")]);
    stage.play(script![
        q(format!("SELECT 1; {COPY_IN}; {COPY_IN}; COPY t TO STDOUT")).until("G"),
        raw(&[copy_data("1\n"), copy_done()]).until("G"),
        raw(&[copy_data("2\n"), copy_done()]).ready(1),
    ]);
    stage.play(script!["BEGIN", start(), pin(raw(&[copy_data("1\n"), copy_done()]).ready(1)), "ROLLBACK", rows("0")]);
}

#[test]
fn the_sync_behind_an_extended_copy_is_ignored() {
    let mut stage = Stage::new("");
    let start = || raw(&[extended(COPY_IN, &[]), sync()]);
    stage.play(script![pin(start().until("G")), raw(&[copy_data("1\n"), copy_done(), sync()]), rows("1")]);
    stage.play(script![start().until("G"), raw(&[copy_fail("no"), sync()]).gives("57014"), rows("0")]);
    stage.play(script![
        start().until("G"),
        pin(raw(&[copy_data("1\n"), copy_done(), flush()]).until("C")),
        raw(&[sync()]),
        rows("1")
    ]);
    stage.play(script![
        raw(&[extended(COPY_IN, &[]), sync(), sync(), copy_data("1\n"), sync(), copy_done(), sync()]).ready(1),
        rows("1")
    ]);
    stage.play(script![
        raw(&[extended(COPY_IN, &[]), flush()]).until("G"),
        raw(&[copy_data("1\n"), copy_done(), sync()]),
        rows("1")
    ]);
    stage.play(script![
        raw(&[parse("s", COPY_IN), sync()]),
        "SET work_mem = '9MB'",
        raw(&[run("s", &[]), sync()]).until("G"),
        raw(&[copy_data("1\n"), copy_done(), sync()]),
        rows("1"),
    ]);
}

#[test]
fn a_failed_copy_leaves_the_count_of_replies_right() {
    let mut stage = Stage::new("CREATE VIEW v AS SELECT 1");
    let start = || raw(&[extended(COPY_IN, &[]), sync()]).until("G");
    let rest = || raw(&[copy_data("2\n"), copy_done(), sync()]);
    stage.play(script![start(), raw(&[copy_data("oops\n")]).until("E").gives("22P02"), rest(), rows("0")]);
    stage.play(script![start(), raw(&[copy_data("1\n1\n"), copy_done(), sync()]).gives("23505"), rows("0")]);
    // The copy never starts, so the first Sync counts.
    let missing = extended("COPY missing FROM STDIN", &[]);
    stage.play(script![raw(&[missing, sync(), copy_data("1\n"), copy_done(), sync()]).gives("42P01"), rows("0")]);
    for (copy, code) in [("COPY missing FROM STDIN", "42P01"), ("COPY v FROM STDIN", "42809")] {
        stage.play(script![raw(&[query(copy), copy_data("1\n"), copy_done()]).gives(code), rows("0")]);
    }
}

#[test]
fn data_after_the_copy_failed_takes_no_backend() {
    let world = World::builder(1).schema("CREATE TABLE t (id int)").start();
    let mut client = world.connect();
    client.send(&[query(COPY_IN)]);
    client.until("G");
    assert_eq!(client.ask(&[copy_data("oops\n")]).outcome(), "22P02");
    let crowd = world.crowd("SELECT 1");
    client.send(&[copy_data("1\n".repeat(4 << 20)), copy_done(), copy_fail("late")]);
    drop(crowd);
    assert_eq!(world.crowd("SELECT 1").answer(), "1");
    assert_eq!(client.query("SELECT count(*) FROM t").tags(), "TDCZ");
}

#[test]
fn a_stray_copy_message_is_ignored_anywhere() {
    Stage::new("").play(script![
        raw(&[copy_done(), query("SELECT 1"), copy_data("1\n")]),
        "BEGIN",
        raw(&[copy_fail("stray"), parse("", "SELECT 2"), copy_done(), run("", &[]), sync()]).gives("2"),
        "COMMIT",
    ]);
}

#[test]
fn copy_out_may_fail_halfway() {
    Stage::new("").play(script![
        "COPY (SELECT generate_series(1, 3000)) TO STDOUT",
        raw(&[extended("COPY (SELECT 1, NULL) TO STDOUT (FORMAT binary)", &[]), sync()]),
        q("COPY (SELECT 1 / (2000 - n) FROM generate_series(1, 3000) n) TO STDOUT").gives("22012"),
    ]);
}

#[test]
fn megabytes_come_back_as_they_went_in() {
    let world = World::builder(1).schema("CREATE TABLE t (id int, note text)").start();
    let data: String = (0..20_000).map(|n| format!("{n}\t{}\n", "QSZ".repeat(n % 150))).collect();
    let mut client = world.connect();
    for size in [1 << 10, 70_001, data.len()] {
        client.send(&[query(format!("TRUNCATE t; {COPY_IN}"))]);
        client.until("G");
        data.as_bytes().chunks(size).for_each(|chunk| client.send(&[copy_data(chunk)]));
        assert_eq!(client.ask(&[copy_done()]).commands(), ["COPY 20000"]);
        assert!(client.query("COPY (TABLE t ORDER BY id) TO STDOUT").copied() == data.as_bytes());
    }
}
