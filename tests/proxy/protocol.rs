//! The protocol as a whole: pipelines, Flush, portals, notices, fast-path calls, encodings and fragments.

use std::time::Duration;

use crate::script::{Step, pin, q, raw, undisturbed, x};
use crate::stage::Stage;
use crate::support::message::*;
use crate::support::{Failure, World};

const INSERT: &str = "INSERT INTO t VALUES ($1)";

#[test]
fn simple_queries_of_every_shape() {
    Stage::new("").play(script![
        "",
        ";",
        " -- nothing",
        "SELECT",
        "SELECT NULL, '', 1; ; SELECT 2 WHERE false; INSERT INTO t VALUES (1)",
        q("INSERT INTO t VALUES (2); INSERT INTO t VALUES (1); SELECT 3").gives("23505"),
        q("SELECT 10 / (3 - n) FROM generate_series(1, 5) n").gives("22012"),
        "DO $$BEGIN RAISE NOTICE 'one' USING HINT = 'h'; RAISE WARNING 'two'; END$$",
        q("DO $$BEGIN RAISE 'mine' USING ERRCODE = '57P01', DETAIL = 'd', COLUMN = 'c'; END$$").gives("57P01"),
        q("SELECT 'unterminated").gives("42601"),
        q("SELECT $a$ /* unterminated").gives("42601"),
        "TABLE t",
    ]);
}

#[test]
fn an_error_skips_to_the_next_sync_and_no_further() {
    let mut stage = Stage::new("");
    let insert = |id| extended(INSERT, &[id]);
    stage.play(script![
        raw(&[insert("1"), insert("1"), insert("2"), sync(), insert("3"), sync()]).gives("23505"),
        q("TABLE t").gives("3")
    ]);
    stage.play(script![
        raw(&[insert("x"), flush(), describe_portal(""), close_portal(""), sync(), sync(), sync()]).gives("22P02")
    ]);
    // While Postgres skips, even a simple Query goes unanswered.
    stage.play(script![
        raw(&[extended("SELEC", &[]), query("INSERT INTO t VALUES (1)"), query("BEGIN"), query(""), sync()])
            .ready(1)
            .gives("42601"),
        q("SELECT count(*) FROM t").gives("0"),
    ]);
    stage.play(script![
        raw(&[extended("SELEC", &[]), flush()]).until("E").gives("42601"),
        raw(&[query("SELECT pg_advisory_lock(7)"), sync()]).ready(1),
    ]);
}

#[test]
fn an_error_at_the_commit_of_a_sync_is_relayed() {
    let mut stage = Stage::new("CREATE TABLE late (i int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    stage.play(script![x("INSERT INTO late VALUES (1), (1)", &[]).gives("23505"), "SELECT 1"]);
}

#[test]
fn a_query_may_end_a_batch_in_place_of_a_sync() {
    let mut stage = Stage::new("");
    stage.play(script![raw(&[extended(INSERT, &["1"]), query("SELECT 2")]), q("TABLE t").gives("1")]);
    stage.play(script![raw(&[extended(INSERT, &["1"]), query("")]), q("TABLE t").gives("1")]);
    stage.play(script![raw(&[extended(INSERT, &["1"]), query("BEGIN")]), "ROLLBACK", q("TABLE t").gives("")]);
}

#[test]
fn several_batches_in_one_write_keep_the_backend_until_idle() {
    let mut stage = Stage::new("");
    let batch = |sql| [extended(sql, &[]), sync()].concat();
    stage.play(script![
        pin(raw(&[batch("SELECT 1"), batch("BEGIN"), batch("INSERT INTO t VALUES (1)")])),
        pin(raw(&[batch("COMMIT"), query("BEGIN"), query("DELETE FROM t")])),
        raw(&[query("ROLLBACK"), batch("TABLE t")]).gives("1"),
    ]);
    stage.play(script![
        pin(raw(&[batch("SELECT 1"), extended(INSERT, &["1"]), flush()]).ready(1)),
        pin(raw(&[]).until("C")),
        raw(&[extended("SELECT 1 / 0", &[]), sync()]).gives("22012"),
        q("TABLE t").gives(""),
    ]);
}

#[test]
fn flush_gives_each_reply_without_a_sync() {
    let mut stage = Stage::new("");
    for name in ["", "s"] {
        stage.play(script![
            "SET work_mem = '9MB'",
            raw(&[parse(name, "SELECT $1::int"), flush()]).until("1"),
            raw(&[describe_statement(name), flush()]).until("T"),
            raw(&[bind("", name, &["5"]), flush()]).until("2"),
            pin(raw(&[execute("", 0), flush()]).until("C").gives("5")),
            raw(&[close_statement(name), flush()]).until("3"),
            raw(&[sync()]),
        ]);
    }
}

#[test]
fn a_lone_sync_or_flush_holds_no_backend() {
    let world = World::new(1);
    let mut client = world.connect();
    assert_eq!(client.ask(&[sync()]).tags(), "Z");
    client.send(&[flush()]);
    assert_eq!(world.crowd("SELECT 1").answer(), "1");
    client.send(&[query("SELECT 1"), flush()]);
    assert_eq!(client.reply().tags(), "TDCZ");
    assert_eq!(world.crowd("SELECT 1").answer(), "1");
}

#[test]
fn an_empty_ping_needs_no_backend() {
    let world = World::new(1);
    let mut client = world.connect();
    let _crowd = world.crowd("SELECT 1");
    for ping in ["", ";", "-- ping", "/* ping */ ;"] {
        assert_eq!(client.query(ping).tags(), "IZ");
    }
    assert_eq!(client.ask(&[sync()]).tags(), "Z");
}

#[test]
fn portals_are_suspended_and_resumed() {
    let mut stage = Stage::new("");
    let open = |portal| [parse("", "SELECT generate_series(1, 5)"), bind(portal, "", &[])].concat();
    stage.play(script![
        "BEGIN",
        raw(&[open("a"), open("b"), execute("a", 2), execute("b", 1), sync()]),
        raw(&[execute("a", 3), execute("a", 1), close_portal("b"), sync()]),
        raw(&[execute("b", 1), sync()]).gives("34000"),
        "ROLLBACK",
    ]);
    stage.play(script![raw(&[open("a"), execute("a", 2), sync()]), raw(&[execute("a", 2), sync()]).gives("34000")]);
    stage.play(script![
        "BEGIN",
        raw(&[open(""), execute("", 2), sync()]),
        raw(&[parse("s", "SET work_mem = '9MB'"), bind("p", "s", &[]), execute("p", 0), sync()]),
        raw(&[execute("", 1), sync()]).gives("3"),
        "COMMIT",
    ]);
    stage.play(script![
        pin(raw(&[open(""), execute("", 2), flush()]).until("s")),
        raw(&[execute("", 0), sync()]).gives("5")
    ]);
}

#[test]
fn large_objects_work_through_the_fast_path() {
    let mut stage = Stage::new("SELECT lo_from_bytea(4242, 'contents')");
    let oid = |name| stage.world.observe(&format!("SELECT '{name}'::regproc::oid")).parse().unwrap();
    let (open, read, close) = (oid("lo_open"), oid("loread"), oid("lo_close"));
    let call = |oid, arguments: &[&str]| raw(&[function_call(oid, arguments)]);
    stage.play(script![
        "BEGIN",
        call(open, &["4242", "262144"]),
        call(read, &["0", "4"]),
        call(close, &["0"]),
        "COMMIT"
    ]);
    stage.play(script![
        "SET work_mem = '9MB'",
        call(open, &["1", "262144"]).gives("42704"),
        call(1, &[]).gives("42883")
    ]);
}

#[test]
fn bytes_in_any_encoding_pass_unchanged() {
    let mut stage = Stage::new("");
    for (encoding, text) in
        [("LATIN1", &b"caf\xe9"[..]), ("SJIS", b"\x95\x5c"), ("GBK", b"\xb1\xed"), ("WIN1251", b"\xff\xfe")]
    {
        let select = [b"SELECT '", text, b"' AS \"", text, b"\""].concat();
        stage.param("client_encoding", encoding).play(script![
            q(&select),
            raw(&[parse("s", &select), describe_statement("s"), sync()]),
            raw(&[
                run("s", &[]),
                parse("", "SELECT $1::text"),
                bind_formats("", "", &[], &[Some(text)], &[]),
                execute("", 0),
                sync()
            ]),
            q([b"SELECT \"", text, b"\""].concat()).gives("42703"),
        ]);
    }
    stage
        .param("client_encoding", "UTF8")
        .play(script![q(b"SELECT '\xff'").gives("22021"), q(b"-- \xff").gives("22021")]);
}

#[test]
fn a_message_may_be_split_at_any_byte() {
    let mut stage = Stage::new("");
    let exchange: &[Step] = script![
        "SET app.tenant = 42",
        raw(&[parse("s", "SELECT pg_try_advisory_lock($1)"), describe_statement("s"), sync()]),
        undisturbed(raw(&[run("s", &["7"]), close_statement("s"), sync()])),
        x("SELECT pg_advisory_unlock($1), set_config($2, $3, false)", &["7", "work_mem", "9MB"]).gives("t"),
        raw(&[query("COPY t FROM STDIN"), copy_data("1\n2"), copy_data("\n"), copy_done()]),
        raw(&[query("BEGIN"), query("TABLE t; SHOW work_mem"), query("COMMIT")]).gives("9MB"),
    ];
    stage.play_split(exchange);
}

#[test]
fn half_a_message_holds_no_backend() {
    let world = World::new(1);
    let mut client = world.connect();
    let message = query("SELECT 'whole'");
    for cut in [1, 5, message.len() - 1] {
        client.send(&[query("SELECT 1"), message[..cut].to_vec()]);
        client.reply().ok();
        assert_eq!(world.crowd("SELECT 2").answer(), "2");
        assert_eq!(client.ask(&[message[cut..].to_vec()]).value(), "whole");
    }
}

#[test]
fn a_malformed_message_fails_and_the_session_goes_on() {
    let mut stage = Stage::new("");
    let batched = [
        (b'P', &b"s"[..]),
        (b'P', b"s\0SELECT 1\0"),
        (b'B', b"\0"),
        (b'D', b""),
        (b'D', b"X\0"),
        (b'E', b"\0"),
        (b'C', b"X\0"),
    ];
    let simple =
        [frame(b'Q', b"SELECT 1"), frame(b'Q', b"\0junk\0"), frame(b'Q', b"BEGIN --\0junk\0"), frame(b'F', b"\0")];
    for message in batched.map(|(tag, body)| [frame(tag, body), sync()].concat()).into_iter().chain(simple) {
        let fails = || raw(std::slice::from_ref(&message)).gives("08P01");
        stage.play(script![fails(), "BEGIN", "INSERT INTO t VALUES (1)", fails(), "COMMIT", "TABLE t"]);
    }
}

#[test]
fn a_broken_stream_ends_only_its_own_connection() {
    let world = World::builder(1).schema("CREATE TABLE t (id int)").start();
    for junk in [
        &b"?\0\0\0\x04"[..],
        b"Q\0\0\0\x03",
        b"Q\xff\xff\xff\xff",
        b"S\x10\0\0\0",
        b"p\0\0\0\x05\0",
        b"GET / HTTP/1.1\r\n",
    ] {
        for opening in ["SELECT 1", "BEGIN; INSERT INTO t VALUES (1); SELECT pg_advisory_lock(7)"] {
            let mut client = world.connect();
            client.sql(opening);
            let failure = client.try_ask(&[junk.to_vec()]).unwrap_err();
            assert!(matches!(failure, Failure::Closed(_)), "{}: {failure:?}", junk.escape_ascii());
            assert_eq!(world.connect().sql("SELECT count(*) FROM t"), "0");
            world.expect_no_locks();
        }
    }
}

#[test]
fn a_notice_arrives_while_its_statement_still_runs() {
    let world = World::new(1);
    world.observe("SELECT pg_advisory_lock(7)");
    let mut client = world.connect();
    client.send(&[query("DO $$BEGIN RAISE NOTICE 'early'; PERFORM pg_advisory_xact_lock(7); END$$")]);
    assert_eq!(client.until("N").notices()[0].message(), "early");
    assert_eq!(client.reply_within(Duration::from_millis(20)), None);
    world.observe("SELECT pg_advisory_unlock(7)");
    assert_eq!(client.reply().commands(), ["DO"]);
}
