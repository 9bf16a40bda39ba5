//! A lone BEGIN may be answered before it is sent. No client can tell, and a refused one lets nothing autocommit.

use std::thread::sleep;
use std::time::Duration;

use crate::script::{q, raw, x};
use crate::stage::Stage;
use crate::support::message::*;
use crate::support::{Client, Cluster, Failure, Login, World, eventually_eq};

const TABLE: &str = "CREATE TABLE t (id int)";
const INSERT: &str = "INSERT INTO t VALUES (1)";

#[test]
fn whatever_follows_a_begin_is_inside_the_transaction() {
    let mut stage = Stage::new("");
    for next in [
        q(INSERT),
        x(INSERT, &[]),
        q(""),
        raw(&[sync()]),
        q("BEGIN"),
        q("SAVEPOINT s"),
        q("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"),
        q("SELEC").gives("42601"),
        q("VACUUM t").gives("25001"),
        raw(&[run("missing", &[]), sync()]).gives("26000"),
        raw(&[function_call(1, &[])]).gives("42883"),
        raw(&[query("COPY t FROM STDIN"), copy_data("1\n"), copy_done()]),
    ] {
        stage.play(script!["SET work_mem = '9MB'", "BEGIN", next, "ROLLBACK", q("TABLE t").gives("")]);
    }
}

#[test]
fn every_spelling_of_begin_gets_postgress_answer() {
    let mut stage = Stage::new("");
    for begin in [
        "begin work;",
        "/* c */ BEGIN TRANSACTION",
        "START TRANSACTION",
        "BEGIN READ ONLY",
        "BEGIN READ ONLY, READ WRITE",
        "START TRANSACTION ISOLATION LEVEL READ UNCOMMITTED, READ ONLY, DEFERRABLE",
        "BEGIN ISOLATION LEVEL REPEATABLE READ",
    ] {
        stage.play(script![
            begin,
            "COMMIT",
            x(begin, &[]),
            "SHOW transaction_read_only; SHOW transaction_isolation; SHOW transaction_deferrable",
            "ROLLBACK"
        ]);
    }
    stage.play(script![
        q("BEGIN WORK WORK").gives("42601"),
        q("BEGIN /* open").gives("42601"),
        q(b"BEGIN -- \xff").gives("22021")
    ]);
}

#[test]
fn a_begin_that_postgres_would_refuse_is_refused() {
    let primary = Cluster::start();
    let db = primary.database();
    let standby = primary.standby();
    let pgpin = crate::support::Pgpin::url(&db.url_at(standby.port));
    let [got, wanted] = [pgpin.port, standby.port].map(|port| {
        let mut client = Login::new(port, &db.name).connect();
        ["BEGIN READ WRITE", "ROLLBACK", "BEGIN", "SELECT 1", "COMMIT"].map(|sql| client.query(sql))
    });
    assert_eq!(wanted[0].outcome(), "0A000");
    assert_eq!(got, wanted);
}

#[test]
fn a_transaction_starts_when_its_begin_is_sent() {
    let world = World::new(1);
    let mut client = world.connect();
    client.sql("BEGIN");
    eventually_eq("open transactions", 1, || world.sessions("state = 'idle in transaction'"));
    let later = world.observe("SELECT clock_timestamp()");
    assert_eq!(client.sql(format!("SELECT now() < '{later}'")), "t");
}

#[test]
fn a_begin_travels_with_the_statement_that_follows_at_once() {
    let world = World::builder(1).link().start();
    let mut client = world.connect();
    client.sql("SELECT 1");
    world.link().record();
    client.ask(&[parse("b", "BEGIN"), sync()]).ok();
    for begin in [
        query("BEGIN"),
        query("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"),
        [extended("BEGIN", &[]), sync()].concat(),
        [run("b", &[]), sync()].concat(),
    ] {
        let seen = world.link().recorded().len();
        crate::support::eventually("one write with both", || {
            client.ask(std::slice::from_ref(&begin)).ok();
            ["SELECT 'next'", "COMMIT"].iter().for_each(|sql| drop(client.sql(sql)));
            world.connect().sql("BEGIN; SELECT 1; COMMIT");
            let writes = world.link().recorded().into_iter().skip(seen);
            let mut writes = writes.map(|(_, bytes)| bytes.escape_ascii().to_string().to_lowercase());
            writes.any(|write| write.contains("begin") && write.contains("next"))
        });
    }
}

#[test]
fn an_extended_begin_leaves_its_statement_and_its_portal() {
    let mut stage = Stage::new("");
    for next in [
        raw(&[execute("", 0), sync()]).gives("55000"),
        raw(&[describe_portal(""), describe_statement(""), sync()]),
        raw(&[run("", &[]), sync()]),
        raw(&[close_portal(""), execute("", 0), sync()]).gives("34000"),
    ] {
        stage.play(script![x("BEGIN", &[]), next, "ROLLBACK"]);
    }
    stage.play(script![x("BEGIN", &[]), "", raw(&[describe_portal(""), sync()]), "ROLLBACK"]);
    stage.play(script![x("BEGIN", &["1"]).gives("08P01"), x("BEGIN", &[]), "ROLLBACK"]);
}

/// Sends a transaction whose BEGIN is refused through `refuse`, and frees the pool before the rest of it.
fn expect_nothing_autocommits(world: &World, refuse: impl Fn(&Client)) {
    let batch = |sql| [extended(sql, &[]), sync()].concat();
    for (opening, replies) in [
        (vec![query("BEGIN"), query(INSERT)], 2),
        (vec![query("BEGIN; SELECT 1")], 1),
        (vec![query("START TRANSACTION ISOLATION LEVEL SERIALIZABLE")], 1),
        (vec![batch("BEGIN"), batch(INSERT)], 2),
        (vec![extended("SELECT 1", &[]), batch("BEGIN")], 1),
    ] {
        println!("{}", opening.concat().escape_ascii());
        let mut crowd = world.crowd("SELECT 1");
        let mut client = world.connect();
        client.send(&opening);
        refuse(&client);
        let rest = (|| {
            let mut errors = (0..replies).map(|_| client.try_reply().map(|reply| reply.error()));
            errors.find(|error| *error != Ok(None)).expect("a refusal")?;
            crowd.vacate_other_than("");
            for error in errors {
                assert!(error?.is_some(), "a statement ran behind the refused BEGIN");
            }
            for statement in [query(INSERT), batch(INSERT)] {
                let reply = client.try_ask(&[statement])?;
                assert_eq!((reply.outcome().as_str(), reply.status()), ("25P02", 'E'));
            }
            let reply = client.try_query("COMMIT")?;
            assert_eq!((reply.commands(), reply.status()), (vec!["ROLLBACK".to_owned()], 'I'));
            client.try_query("SELECT count(*) FROM t")
        })();
        match rest {
            Ok(reply) => assert_eq!(reply.value(), "0"),
            Err(failure) => assert!(matches!(failure, Failure::Closed(Some(_))), "{failure:?}"),
        }
        assert_eq!(world.observe("SELECT count(*) FROM t"), "0");
    }
}

#[test]
fn a_begin_refused_by_the_queue_timeout_fails_its_transaction() {
    expect_nothing_autocommits(&World::builder(1).schema(TABLE).timeout("queue", "400ms").start(), |_| {});
}

#[test]
fn a_begin_cancelled_in_the_queue_fails_its_transaction() {
    let world = World::builder(1).schema(TABLE).start();
    expect_nothing_autocommits(&world, |client| {
        world.wait_for_queue(1);
        client.cancel();
    });
}

#[test]
fn a_begin_that_waited_in_vain_lets_no_later_statement_autocommit() {
    let world = World::builder(1).schema(TABLE).timeout("queue", "400ms").start();
    let mut crowd = world.crowd("SELECT 1");
    let mut client = world.connect();
    client.query("BEGIN");
    sleep(Duration::from_millis(600));
    crowd.vacate_other_than("");
    let was_refused = client.try_query(INSERT).map_or(true, |reply| reply.error().is_some());
    let _ = client.try_query("ROLLBACK");
    assert_eq!(world.observe("SELECT count(*) FROM t"), "0", "refused: {was_refused}");
}
