//! Waiting for a backend: in turn, for no longer than `queue`, and never past `pool_size`.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::load::{beside, in_parallel, started};
use crate::support::message::*;
use crate::support::{Client, World};

const TABLE: &str = "CREATE TABLE t (id int, turn serial)";

#[test]
fn waiters_are_served_in_order_of_arrival() {
    let world = World::builder(1).schema(TABLE).start();
    let crowd = world.crowd("SELECT 1");
    let arrive = |number| {
        let client = started(&world, &format!("INSERT INTO t VALUES ({number})"));
        world.wait_for_queue(number);
        client
    };
    let mut waiters: Vec<_> = (1..=8).map(arrive).collect();
    drop(crowd);
    waiters.iter_mut().for_each(|waiter| drop(waiter.reply()));
    assert_eq!(world.observe("SELECT string_agg(id::text, '' ORDER BY turn) FROM t"), "12345678");
}

#[test]
fn busy_clients_do_not_starve_a_newcomer() {
    let world = World::builder(1).schema(TABLE).start();
    for busy in [
        "SELECT 1",
        "SET work_mem = '9MB'",
        "INSERT INTO t VALUES (1); SELECT lastval()",
        "SELECT pg_try_advisory_lock(7), pg_advisory_unlock(7)",
    ] {
        println!("beside {busy}");
        let round = |_, client: &mut Client| drop(client.sql(busy));
        beside(&world, 1, round, || {
            (0..3).for_each(|_| assert_eq!(world.connect().sql("SELECT pg_sleep(0.02); SELECT 2"), "2"))
        });
    }
}

#[test]
fn a_client_that_always_has_a_statement_in_flight_does_not_starve_a_newcomer() {
    let world = World::new(1);
    let mut hog = started(&world, "SELECT pg_sleep(0.01)");
    let mut newcomer = started(&world, "SELECT 2");
    let mut late = world.connect();
    for round in 0..300 {
        hog.send(&[query("SELECT pg_sleep(0.01)")]);
        hog.reply().ok();
        if round == 3 {
            late.send(&[query("SELECT 3")]);
        }
        if round > 3 && late.reply_within(Duration::from_micros(100)).is_some() {
            return assert_eq!(newcomer.reply().value(), "2");
        }
    }
    panic!("300 transactions of one client ran ahead of a waiting one");
}

#[test]
fn the_queue_timeout_is_an_error_after_which_the_connection_works() {
    let world = World::builder(1).schema(TABLE).timeout("queue", "400ms").start();
    let mut client = world.connect();
    client.sql("SET app.tenant = 42");
    let insert = "INSERT INTO t VALUES (1)";
    let big = format!("{insert} -- {}", "x".repeat(1 << 20));
    let mut crowd = world.crowd("SELECT 1");
    for messages in [
        vec![query(insert)],
        vec![parse("s", insert), run("s", &[]), query(insert), sync()],
        vec![query("COPY t (id) FROM STDIN"), copy_data("1\n"), copy_done()],
        vec![extended("INSERT INTO t VALUES (length($1))", &[&big]), sync()],
        vec![function_call(2026, &[])],
    ] {
        let start = Instant::now();
        let reply = client.ask(&messages);
        assert!(start.elapsed() >= Duration::from_millis(400));
        assert_eq!((reply.tags().as_str(), reply.status()), ("EZ", 'I'));
        let error = reply.error().unwrap();
        assert_eq!((error.severity(), error.code()), ("ERROR", "53300"));
        assert!(error.message().starts_with("pgpin:") && error.to_string().contains("queue"), "{error}");
    }
    assert!(world.counter("wait_micros") >= 5 * 400_000, "the waits that timed out are not counted");
    world.pgpin().wait_for_log("no backend within queue");
    crowd.vacate_other_than("");
    assert_eq!(client.sql("SELECT count(*) || current_setting('app.tenant') FROM t"), "042");
    client.ask(&[parse("s", "SELECT 1"), sync()]).ok();
}

#[test]
fn a_refused_batch_is_skipped_up_to_its_sync() {
    let world = World::builder(1).schema(TABLE).timeout("queue", "400ms").start();
    let mut client = world.connect();
    let mut crowd = world.crowd("SELECT 1");
    client.send(&[extended("INSERT INTO t VALUES (1)", &[]), flush()]);
    assert_eq!(client.until("E").outcome(), "53300");
    crowd.vacate_other_than("");
    assert_eq!(client.ask(&[extended("INSERT INTO t VALUES (2)", &[]), sync()]).tags(), "Z");
    assert_eq!(client.sql("SELECT count(*) FROM t"), "0");
}

#[test]
fn when_pins_fill_the_pool_the_error_names_the_holders() {
    let world = World::builder(2).top("threads = 2").timeout("queue", "400ms").start();
    let _holders = [("nightly-cron", "SELECT pg_try_advisory_lock(7)"), ("report-builder", "CREATE TEMP TABLE x ()")]
        .map(|(name, hold)| {
            let mut holder = world.login().param("application_name", name).connect();
            holder.sql(hold);
            holder
        });
    let error = world.connect().query("SELECT 1").error().expect("an error").to_string();
    assert!(["53300", "pin", "nightly-cron", "report-builder"].iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn pool_size_is_a_hard_cap_across_threads() {
    for (threads, pool_size) in [(2, 1), (2, 3), (4, 2)] {
        let world = World::builder(pool_size).top(&format!("threads = {threads}")).start();
        let pids = Mutex::new(BTreeSet::new());
        in_parallel(&world, 16, |number, client| {
            client.sql(format!("SET app.tenant = {number}"));
            client.ask(&[parse("s", "SELECT pg_backend_pid(), current_setting('app.tenant')"), sync()]).ok();
            for round in 0..15 {
                client.sql(if round % 2 == 0 {
                    "BEGIN".to_owned()
                } else {
                    format!("SELECT pg_try_advisory_lock({number})")
                });
                let row = client.ask(&[run("s", &[]), sync()]).ok().rows().remove(0);
                assert_eq!(row[1], number.to_string());
                pids.lock().unwrap().insert(row[0].clone());
                client.sql(if round % 2 == 0 { "COMMIT" } else { "SELECT pg_advisory_unlock_all()" });
            }
        });
        assert!(pids.lock().unwrap().len() <= pool_size, "{pids:?} on {threads} threads");
        assert!(world.sessions("usename = 'app'") <= pool_size + 1, "more than the pool and its control connection");
    }
}

#[test]
fn any_thread_can_use_every_backend() {
    let world = World::builder(4).top("threads = 3").start();
    let mut clients: Vec<_> = (0..12).map(|_| world.connect()).collect();
    for start in 0..3 {
        clients.iter_mut().skip(start).step_by(3).for_each(|client| drop(client.sql("BEGIN; SELECT 1")));
        assert!(world.is_exhausted());
        // Each backend is left with a question still to ask.
        clients.iter_mut().skip(start).step_by(3).for_each(|client| drop(client.sql("SET work_mem = '9MB'; COMMIT")));
    }
}

#[test]
fn a_failed_login_to_postgres_reaches_a_waiter_at_once_with_its_reason() {
    let world = World::builder(2).timeout("queue", "10min").start();
    let mut client = world.connect();
    let _crowd = world.crowd_of(1, "SELECT 1");
    world.observe(&format!("REVOKE CONNECT ON DATABASE {} FROM public, app", world.db.name));
    let error = client.refusal(&[query("SELECT 1")]);
    assert!(error.code() == "42501" && error.message().contains("permission denied"), "{error}");
}
