//! The end of a transaction that has only read is answered before it is sent. No client can tell.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use crate::script::{q, raw, x};
use crate::stage::Stage;
use crate::support::message::*;
use crate::support::{Client, World, eventually, eventually_eq};

const TABLE: &str = "CREATE TABLE t (id int)";

/// Whether the request is answered while nothing can reach the server.
fn is_early(world: &World, client: &mut Client, statements: &[&str], ending: &[Vec<u8>]) -> bool {
    statements.iter().for_each(|sql| drop(client.sql(sql)));
    world.link().set_stalled(true);
    client.send(ending);
    let early = client.reply_within(Duration::from_millis(100));
    world.link().set_stalled(false);
    let is_early = early.is_some();
    early.unwrap_or_else(|| client.reply()).ok();
    is_early
}

#[test]
fn it_is_answered_early_in_every_form_and_then_sent() {
    let world = World::builder(1).schema(TABLE).link().start();
    let mut client = world.connect();
    client.ask(&[parse("end", "END"), sync()]).ok();
    let endings = [
        vec![query("COMMIT")],
        vec![extended("rollback work", &[]), sync()],
        vec![bind("", "end", &[]), execute("", 1), close_portal(""), sync()],
    ];
    let transactions: [&[&str]; 3] = [
        &["BEGIN", "TABLE t"],
        &["BEGIN ISOLATION LEVEL REPEATABLE READ", "SAVEPOINT s", "TABLE t", "RELEASE s"],
        &["BEGIN", "SELECT set_config('app.tenant', '7', true)", "SET LOCAL work_mem = '9MB'", "TABLE t"],
    ];
    for ending in &endings {
        for statements in transactions {
            eventually("an early answer", || is_early(&world, &mut client, statements, ending));
            eventually_eq("open transactions", 0, || world.sessions("state = 'idle in transaction'"));
        }
    }
}

#[test]
fn it_is_not_where_a_client_could_tell() {
    let writer = "CREATE FUNCTION w() RETURNS int LANGUAGE sql AS 'INSERT INTO t VALUES (1) RETURNING id';
                  CREATE FUNCTION s() RETURNS int STABLE LANGUAGE sql AS 'SELECT w()'";
    let world = World::builder(1).schema(TABLE).schema(writer).link().start();
    let transactions: [&[&str]; 13] = [
        &["BEGIN", "INSERT INTO t VALUES (1)", "TABLE t"],
        &["BEGIN", "SELECT s()"],
        &["BEGIN", "SELECT * FROM t FOR SHARE"],
        &["BEGIN", "SELECT pg_try_advisory_xact_lock(1)"],
        &["BEGIN", "LOCK t"],
        &["BEGIN", "NOTIFY c"],
        &["LISTEN c", "BEGIN", "TABLE t"],
        &["SELECT pg_advisory_lock(1)", "BEGIN", "TABLE t"],
        &["BEGIN ISOLATION LEVEL SERIALIZABLE", "TABLE t"],
        &["BEGIN", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "TABLE t"],
        &["SET default_transaction_isolation = serializable", "BEGIN", "TABLE t"],
        &["BEGIN", "SET work_mem = '9MB'"],
        &["BEGIN", "SET LOCAL TimeZone = 'Asia/Tokyo'", "TABLE t"],
    ];
    for statements in transactions {
        assert!(!is_early(&world, &mut world.connect(), statements, &[query("COMMIT")]), "{statements:?}");
    }
}

#[test]
fn nor_after_a_view_that_has_just_been_made_around_pgpin() {
    let schema = "CREATE TABLE k (id int UNIQUE DEFERRABLE INITIALLY DEFERRED); INSERT INTO k VALUES (1);
                  CREATE FUNCTION w() RETURNS int LANGUAGE sql AS 'INSERT INTO k VALUES (1) RETURNING id'";
    let world = World::builder(1).schema(schema).start();
    let mut client = world.connect();
    for (view, read) in [("a", "SELECT * FROM public.a"), ("b", "SELECT * FROM k JOIN b ON true")] {
        client.sql("BEGIN");
        client.sql("TABLE k");
        world.db.connect().sql(format!("CREATE VIEW {view} AS SELECT w()"));
        client.sql(read);
        assert_eq!(client.query("COMMIT").outcome(), "23505");
    }
}

#[test]
fn nor_where_the_database_makes_transactions_serializable() {
    let default = "DO $$BEGIN EXECUTE format('ALTER DATABASE %I SET default_transaction_isolation = serializable', \
                   current_database()); END$$";
    let world = World::builder(1).superuser_schema(default).link().start();
    assert!(!is_early(&world, &mut world.connect(), &["BEGIN", "SELECT 1"], &[query("COMMIT")]));
}

#[test]
fn whatever_follows_is_outside_the_transaction() {
    let mut stage = Stage::new("");
    for next in [
        q("INSERT INTO t VALUES (1)"),
        x("INSERT INTO t VALUES (1)", &[]),
        q("VACUUM t"),
        x("VACUUM t", &[]),
        q("COMMIT"),
        q("SAVEPOINT s").gives("25P01"),
        raw(&[sync()]),
        raw(&[execute("p", 0), sync()]).gives("34000"),
        raw(&[describe_portal(""), sync()]).gives("34000"),
        q("SHOW transaction_read_only; SHOW work_mem"),
    ] {
        for ending in [q("COMMIT"), raw(&[extended("ROLLBACK", &[]), close_portal(""), sync()])] {
            let portal = raw(&[parse("", "VALUES (1), (2)"), bind("p", "", &[]), execute("p", 1), sync()]);
            stage.play(script![
                "BEGIN READ ONLY",
                "SET LOCAL work_mem = '9MB'",
                portal,
                ending,
                next.clone(),
                "TABLE t"
            ]);
        }
    }
}

#[test]
fn its_locks_are_gone_before_anybody_can_ask_for_them() {
    let locker = "CREATE FUNCTION seize() RETURNS void LANGUAGE plpgsql AS 'BEGIN LOCK t NOWAIT; END'";
    let world = World::builder(3).top("threads = 2").schema(TABLE).schema(locker).start();
    let is_done = AtomicBool::new(false);
    let outcomes: Vec<_> = thread::scope(|scope| {
        // They keep the queue full, so that endings wait for a statement to go with.
        for _ in 0..6 {
            scope.spawn(|| {
                let mut client = world.connect();
                while !is_done.load(SeqCst) {
                    client.sql("BEGIN");
                    client.sql("COMMIT");
                }
            });
        }
        let (mut reader, mut locker) = (world.connect(), world.connect());
        let probes = ["SELECT seize()", "SELECT FROM pg_locks WHERE relation = 't'::regclass", "LOCK t NOWAIT"];
        let outcomes = probes.iter().cycle().take(60).map(|probe| {
            // Long enough for endings to be answered early again.
            thread::sleep(Duration::from_millis(50));
            locker.sql("BEGIN; SELECT 1");
            ["BEGIN", "TABLE t", "COMMIT"].iter().for_each(|sql| drop(reader.query(sql)));
            let reply = locker.query(probe);
            locker.sql("ROLLBACK");
            (reply.error().is_none(), probe.contains("pg_locks") && !reply.rows().is_empty())
        });
        let outcomes = outcomes.collect();
        is_done.store(true, SeqCst);
        outcomes
    });
    assert_eq!(outcomes, [(true, false); 60]);
}

#[test]
fn a_client_hears_of_the_end_of_a_local_value_that_its_backend_had_before() {
    let world = World::new(1);
    let zone = world.connect().sql("SHOW TimeZone");
    let told = |login: crate::support::Login| {
        let mut client = login.param("TimeZone", "Asia/Tokyo").connect();
        let statements = ["BEGIN", &format!("SET LOCAL TimeZone = '{zone}'"), "SELECT 1", "COMMIT"];
        statements.map(|sql| client.query(sql).tagged(b'S').map(|status| status.strings(0)).collect::<Vec<_>>())
    };
    for _ in 0..5 {
        world.connect().sql("SELECT 1");
        assert_eq!(told(world.login()), told(world.db.login()));
    }
}
