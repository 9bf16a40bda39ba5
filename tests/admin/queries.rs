//! `SHOW QUERIES`, the latency histogram, and the log of slow statements and of pgpin's errors.

use std::thread;

use crate::support::message::{bind, execute, extended, function_call, parse, query, run, sync};
use crate::support::{Client, Pgpin, World, eventually, eventually_eq};
use crate::{Record, cells, named, row, show};

const COUNTS: [&str; 3] = ["calls", "errors", "rows"];

#[track_caller]
fn cost(console: &mut Client, statement: &str) -> Record {
    row(console, "QUERIES", "statement", statement)
}

#[track_caller]
fn counts(console: &mut Client, statement: &str) -> String {
    cells(&cost(console, statement), COUNTS).join(" ")
}

fn number(row: &Record, column: &str) -> f64 {
    row[column].parse().unwrap()
}

/// Of so many lines with these words, some are logged and the others are counted.
#[track_caller]
fn expect_limited(pgpin: &Pgpin, words: &str, lines: usize) {
    let logged = || pgpin.log().lines().filter(|line| line.contains(words)).count();
    let count = |line: &str| line.split_once("left out of the log count=")?.1.split(' ').next()?.parse::<usize>().ok();
    eventually_eq("lines and counts", lines, || logged() + pgpin.log().lines().filter_map(count).sum::<usize>());
    assert!(logged() < lines);
}

#[test]
fn statements_are_grouped_without_literals_in_every_protocol_and_on_every_worker() {
    let world = World::builder(2).top("threads = 2").schema("CREATE TABLE t (id int, note text)").start();
    let mut console = world.pgpin().console();
    for mut client in [(); 4].map(|()| named(&world, "web")) {
        client.sql("INSERT INTO t VALUES (1, 'hunter2'), (2, 'hunter2')");
        client.sql("insert into T values (3, $$hunter2$$), (4, NULL), (5, '') /* hunter2 */;");
        client.sql("SELECT DISTINCT id FROM t WHERE id IN (1, 2, 3)");
        client.sql_with("SELECT DISTINCT id FROM t WHERE id IN ($1)", &["1"]);
        client.ask(&[parse("s", "SELECT DISTINCT id FROM t WHERE id IN ($1, $2)"), sync()]).ok();
        client.ask(&[run("s", &["1", "2"]), run("s", &["8", "9"]), sync()]).ok();
    }
    let rows = show(&mut console, "QUERIES");
    let mut seen: Vec<_> = rows.iter().map(|row| cells(row, COUNTS).join(" ")).collect();
    seen.sort();
    assert_eq!(seen, ["16 0 24", "8 0 20"], "{rows:#?}");
    assert_eq!(counts(&mut console, "SELECT DISTINCT id FROM t WHERE id IN (...)"), "16 0 24");
    assert!(!format!("{rows:?}").contains("hunter"), "{rows:#?}");
    assert_eq!(
        cells(&rows[0], ["database", "user", "application_name", "pins"]),
        [&world.db.name, "app", "web", "NULL"]
    );
}

#[test]
fn an_error_counts_against_the_statement_that_failed_wherever_it_failed() {
    let world = World::builder(1).schema("CREATE TABLE t (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)").start();
    let (mut console, mut client) = (world.pgpin().console(), world.connect());
    let failures = [
        vec![query("SELECT 1 / 0")],
        vec![parse("s", "SELECT missing"), sync()],
        vec![
            extended("SELECT $1::int AS fine", &["1"]),
            extended("SELECT $1::int", &["x"]),
            extended("SELECT $1", &[""]),
            sync(),
        ],
        vec![extended("SELECT 1 / $1::int", &["0"]), sync()],
        vec![extended("INSERT INTO t SELECT $1::int FROM generate_series(1, 2)", &["1"]), sync()],
    ];
    failures.iter().for_each(|messages| assert!(client.ask(messages).error().is_some()));
    client.sql("SELECT 'after' AS next");
    let mut seen: Vec<_> =
        show(&mut console, "QUERIES").iter().map(|it| cells(it, ["statement", "calls", "errors"]).join("|")).collect();
    seen.sort();
    let expected = [
        "INSERT INTO t SELECT $1::int FROM generate_series(?, ?)|1|1",
        "SELECT $1::int AS fine|1|0",
        "SELECT $1::int|1|1",
        "SELECT ? / $1::int|1|1",
        "SELECT ? / ?|1|1",
        "SELECT ? AS next|1|0",
        "SELECT missing|1|1",
    ];
    assert_eq!(seen, expected);
}

#[test]
fn time_goes_to_the_statement_that_took_it_and_the_wait_to_the_one_that_waited() {
    let world = World::new(1);
    let (mut console, mut client, mut waiter) = (world.pgpin().console(), world.connect(), world.connect());
    // As JDBC sends them: Postgres answers both at the Sync.
    client.ask(&[extended("BEGIN", &[]), extended("SELECT pg_sleep(0.3)", &[]), sync()]).ok();
    waiter.send(&[query("SELECT 'hunter2' AS late")]);
    world.wait_for_queue(1);
    assert_eq!(row(&mut console, "ACTIVITY", "state", "waiting for a backend")["statement"], "SELECT ? AS late");
    client.sql("SELECT pg_sleep(0.2)");
    client.sql("COMMIT");
    waiter.reply().ok();

    let sleep = cost(&mut console, "SELECT pg_sleep(?)");
    assert!(number(&sleep, "total_seconds") >= 0.5 && number(&sleep, "p99_ms") >= 300.0, "{sleep:?}");
    assert_eq!(cells(&sleep, ["calls", "p99_ms"]), ["2", &sleep["max_ms"]]);
    assert_eq!(cells(&cost(&mut console, "BEGIN"), ["calls", "total_seconds"]), ["1", "0"]);
    assert!(number(&cost(&mut console, "SELECT ? AS late"), "queued_seconds") >= 0.2);

    let metric = |name, labels| world.pgpin().metric(name, labels);
    let all = metric("pgpin_query_duration_seconds_count", "");
    assert_eq!((all, metric("pgpin_queries_total", "")), (4.0, 4.0));
    assert!(all - metric("pgpin_query_duration_seconds_bucket", "le=\"0.1\"") >= 2.0);
}

#[test]
fn riders_and_statements_that_need_no_backend_are_counted() {
    let world = World::builder(1).top("convoys = 'forced'").start();
    let mut console = world.pgpin().console();
    let mut rounds = 0;
    eventually("riders", || {
        rounds += 1;
        thread::scope(|scope| {
            for mut client in [(); 8].map(|()| world.connect()) {
                scope.spawn(move || (0..20).for_each(|n| drop(client.sql(format!("SELECT {n} AS rider")))));
            }
        });
        world.counter("riders") > 0
    });
    assert_eq!(counts(&mut console, "SELECT ? AS rider"), format!("{0} 0 {0}", rounds * 160));

    let mut client = world.connect();
    let assignments = world.counter("assignments");
    for sql in [";", "DISCARD ALL"] {
        client.query(sql).ok();
    }
    assert_eq!(world.counter("assignments"), assignments);
    client.sql("BEGIN");
    client.sql("ROLLBACK");
    client.ask(&[extended("BEGIN", &[]), sync()]).ok();
    assert_eq!(
        ["(empty query)", "DISCARD ALL", "BEGIN"].map(|it| counts(&mut console, it)),
        ["1 0 0", "1 0 0", "2 0 0"]
    );
}

#[test]
fn activity_lists_every_rider_of_a_convoy_with_its_statement() {
    let world = World::builder(1).top("convoys = 'forced'").schema("CREATE TABLE t ()").start();
    let (mut console, mut locker) = (world.pgpin().console(), world.db.connect());
    let mut readers = [(); 3].map(|()| world.connect());
    // Reads ride once the catalog is known, and leave a convoy that stalls after a moment.
    eventually("three riders", || {
        locker.sql("BEGIN; LOCK t");
        let crowd = world.crowd("SELECT 1");
        readers.iter_mut().for_each(|reader| reader.send(&[query("SELECT 'hunter2' FROM t")]));
        world.wait_for_queue(3);
        drop(crowd);
        world.wait_until_blocked();
        let rows = show(&mut console, "ACTIVITY");
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["statement"])), ["SELECT ? FROM t"; 3]);
        locker.sql("COMMIT");
        readers.iter_mut().for_each(|reader| _ = reader.reply().ok());
        world.counter("riders") >= 3
    });
}

#[test]
fn a_portal_is_one_call_and_a_lost_statement_is_an_error() {
    let world = World::new(2);
    let (mut console, mut client) = (world.pgpin().console(), world.connect());
    client.sql("BEGIN");
    client.ask(&[parse("", "SELECT generate_series(1, 25)"), bind("p", "", &[]), execute("p", 10), sync()]).ok();
    client.ask(&[execute("p", 10), execute("p", 10), sync()]).ok();
    client.sql("COMMIT");
    assert_eq!(counts(&mut console, "SELECT generate_series(?, ?)"), "1 0 25");
    client.ask(&[function_call(world.observe("SELECT 'pi'::regproc::oid").parse().unwrap(), &[])]).ok();
    assert_eq!(counts(&mut console, "(fast-path function call)"), "1 0 0");

    let mut leaver = world.connect();
    [&mut client, &mut leaver].iter_mut().for_each(|it| it.send(&[query("SELECT pg_sleep(600)")]));
    eventually_eq("sleepers", 2, || world.sessions("wait_event = 'PgSleep'"));
    leaver.crash();
    eventually_eq("sleepers", 1, || world.sessions("wait_event = 'PgSleep'"));
    world.observe("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()");
    client.wait_for_close();
    eventually_eq("both", "2 2 0", || counts(&mut console, "SELECT pg_sleep(?)"));
}

#[test]
fn only_the_statements_that_left_state_are_said_to_pin() {
    let world = World::new(3);
    let (mut console, mut holder, mut other) = (world.pgpin().console(), world.connect(), world.connect());
    holder.sql("SELECT pg_advisory_lock(1)");
    holder.sql("SELECT 1 AS innocent");
    assert_eq!(other.sql("SELECT pg_try_advisory_lock(1)"), "f");
    other.sql("SET work_mem = '5MB'");
    other.sql("CREATE TEMP TABLE scratch ()");
    other.sql("SELECT 2 AS innocent");
    world.connect().sql("SELECT set_config('app.' || 'computed', 'x', false)");
    let expected = [
        "CREATE TEMP TABLE scratch (): temporary_object",
        "SELECT pg_advisory_lock(?): advisory_lock",
        "SELECT set_config(? || ?, ?, false): setting",
    ];
    eventually_eq("the pins", expected, || {
        let pinning = show(&mut console, "QUERIES").into_iter().filter(|row| row["pins"] != "NULL");
        let mut pinning: Vec<_> = pinning.map(|row| cells(&row, ["statement", "pins"]).join(": ")).collect();
        pinning.sort();
        pinning
    });
}

#[test]
fn sums_by_application_and_by_statement_and_a_reset() {
    let world = World::builder(2).top("stats_users = ['other']").start();
    let (mut console, mut web, mut report) = (world.pgpin().console(), named(&world, "web"), named(&world, "starting"));
    report.sql("SET application_name = 'report'");
    for (client, seconds) in [(&mut web, 0.0), (&mut report, 0.1)] {
        client.sql(format!("SELECT pg_sleep({seconds})"));
        client.sql("SELECT 1");
    }
    report.sql("SELECT 2");
    let mut calls = |view, column, value| row(&mut console, view, column, value)["calls"].clone();
    assert_eq!(["web", "report"].map(|it| calls("QUERIES BY APPLICATION", "application_name", it)), ["2", "3"]);
    assert_eq!(calls("queries by statement", "statement", "SELECT ?"), "3");
    assert_eq!(row(&mut console, "QUERIES BY STATEMENT", "statement", "SELECT ?")["applications"], "2");

    assert_eq!(world.pgpin().login("pgpin").user("other").connect().query("RESET QUERIES").outcome(), "08P01");
    assert!(world.pgpin().wait_for_log("console command failed").contains("admin access needed"));
    assert_eq!(show(&mut console, "QUERIES").len(), 5);
    console.query("RESET QUERIES").ok();
    assert_eq!(show(&mut console, "QUERIES").len(), 0);
    web.sql("SELECT 3");
    assert_eq!(counts(&mut console, "SELECT ?"), "1 0 1");
}

#[test]
fn an_application_is_shown_with_the_statement_whose_spellings_cost_the_most_together() {
    let world = World::new(1);
    let (mut console, mut client) = (world.pgpin().console(), world.connect());
    client.sql("SELECT pg_sleep(0.1)");
    let mut length = 0;
    eventually("lists that have cost more", || {
        length += 1;
        client.sql(format!("SELECT 1 IN ({}1), pg_sleep(0.03)", "1, ".repeat(length)));
        show(&mut console, "QUERIES")[0]["statement"].contains("IN")
    });
    assert_eq!(show(&mut console, "QUERIES BY APPLICATION")[0]["statement"], "SELECT ? IN (...), pg_sleep(?)");
}

#[test]
fn endless_kinds_of_statement_fill_a_bounded_table_and_long_ones_stay_apart() {
    let world = World::new(1);
    let (mut console, mut client) = (world.pgpin().console(), world.connect());
    let columns = "version(), ".repeat(300);
    for (last, rows) in [("now()", 2000), ("pi()", 3000)] {
        client.sql(format!("SELECT {columns} {last}"));
        client.sql(format!("VALUES {} ('')", "('hunter2'), ".repeat(rows)));
    }
    assert_eq!(counts(&mut console, "VALUES (?), ..."), "2 0 5002");
    assert_eq!(show(&mut console, "QUERIES").len(), 3);

    for batch in 0..50 {
        let statements = (0..100).map(|n| extended(format!("SELECT 1 AS a{batch}_{n}"), &[]));
        client.ask(&statements.chain([sync()]).collect::<Vec<_>>()).ok();
    }
    let rows = show(&mut console, "QUERIES");
    assert!(rows.len() <= 4097 && rows.iter().any(|row| row["statement"] == "(all that made way for others)"));
    assert_eq!(rows.iter().map(|row| number(row, "calls")).sum::<f64>(), 5004.0);
}

#[test]
fn slow_statements_are_logged_without_literals_once_that_is_set() {
    let world = World::new(1);
    let (mut console, mut client) = (world.pgpin().console(), named(&world, "report"));
    client.sql("SELECT pg_sleep(0.06) AS unseen");
    console.query("SET log.slow_statement = '50ms'").ok();
    eventually("a slow statement", || {
        client.sql_with("SELECT pg_sleep(0.06), 'hunter2', $1 /* hunter3 */", &["hunter4"]);
        world.counter("slow_statements") > 0
    });
    let line = world.pgpin().wait_for_log("slow statement");
    for part in ["application=\"report\"", "client=127.0.0.1", "rows=1", "statement=\"SELECT pg_sleep(?), ?, $1\""] {
        assert!(line.contains(part), "{part}: {line}");
    }
    console.query("SET log.slow_statement = 'off'").ok();
    assert!(!world.pgpin().log().contains("hunter") && !world.pgpin().log().contains("unseen"));
}

#[test]
fn errors_of_pgpin_are_logged_with_their_statement_and_a_flood_is_counted() {
    let world = World::builder(1).timeout("queue", "300ms").timeout("statement", "2s").start();
    let (pgpin, mut hog, mut client) = (world.pgpin(), world.connect(), named(&world, "web"));
    assert_eq!(client.query("SELECT 'hunter2'::int").outcome(), "22P02");
    assert_eq!(client.query("SELECT pg_sleep(600)").outcome(), "57014");
    assert!(pgpin.wait_for_log("code=57014").contains("SELECT pg_sleep(?)"));

    hog.sql("BEGIN; SELECT 1");
    assert_eq!(client.query("SELECT 'hunter2' AS refused").outcome(), "53300");
    let line = pgpin.wait_for_log("code=53300");
    for part in ["statement failed", "application=\"web\"", "no backend within queue", "is pinned by", "? AS refused"] {
        assert!(line.contains(part), "{part}: {line}");
    }
    let refused = cost(&mut pgpin.console(), "SELECT ? AS refused");
    assert!(cells(&refused, COUNTS) == ["1", "1", "0"] && number(&refused, "queued_seconds") >= 0.3, "{refused:?}");
    hog.sql("COMMIT");

    (0..200).for_each(|_| assert_eq!(client.ask(&[run("missing", &[]), sync()]).outcome(), "26000"));
    assert_eq!(world.counter("statement_errors"), 202);
    expect_limited(pgpin, "code=26000", 200);
    assert!(!pgpin.log().contains("hunter"), "{}", pgpin.log());
}

#[test]
fn a_flood_of_refused_logins_is_counted() {
    let world = World::new(1);
    (0..200).for_each(|_| assert_eq!(world.login().user("").refusal().code(), "28000"));
    expect_limited(world.pgpin(), "code=28000", 200);
}

#[test]
fn each_statement_of_a_short_transaction_counts_once_whoever_answers_it() {
    let world = World::builder(1).schema("CREATE TABLE t AS SELECT 1 AS id").start();
    let (mut console, mut client) = (world.pgpin().console(), world.connect());
    let statements = ["BEGIN", "SELECT id FROM t", "ROLLBACK", "BEGIN", "SELECT id FROM t", "COMMIT"];
    for sql in statements.repeat(50) {
        client.query(sql).ok();
    }
    for sql in statements.repeat(50) {
        client.ask(&[extended(sql, &[]), sync()]).ok();
    }
    let seen = ["BEGIN", "SELECT id FROM t", "ROLLBACK", "COMMIT"].map(|sql| counts(&mut console, sql));
    assert_eq!(seen, ["200 0 0", "200 0 200", "100 0 0", "100 0 0"]);
    assert_eq!(world.pgpin().metric("pgpin_query_duration_seconds_count", ""), 600.0);
}

#[test]
#[cfg(debug_assertions)]
fn an_internal_error_on_one_connection_erases_no_figures() {
    let world = World::new(2);
    world.connect().sql("SET app.key TO hunter2");
    let mut victim = world.connect();
    victim.send(&[query("SELECT 'pgpin_fail_here'")]);
    assert_eq!(victim.wait_for_close().unwrap().code(), "XX000");
    assert_eq!(counts(&mut world.pgpin().console(), "SET app.key TO ?"), "1 0 0");
}
