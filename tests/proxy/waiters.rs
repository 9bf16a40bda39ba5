//! Lock waiters stop nobody. Two for each key wait in Postgres; the rest wait in pgpin, as they would in Postgres.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::load::{in_parallel, started};
use crate::support::message::*;
use crate::support::world::WorldBuilder;
use crate::support::{Client, PATIENCE, World, eventually, eventually_eq};

const WAIT: &str = "SELECT pg_advisory_lock(7)";

const ALLOWANCE: &str = "pinned_pool_size = 50";

/// A lock that is held from outside, and as many clients as wait for it in Postgres. The next one waits in pgpin.
fn line_begun(world: WorldBuilder) -> (World, [Client; 2]) {
    let world = world.top(ALLOWANCE).start();
    world.observe(WAIT);
    let waiters = [1, 2].map(|count| {
        let waiter = started(&world, WAIT);
        eventually_eq("waiters in Postgres", count, || world.advisory_locks(false));
        waiter
    });
    (world, waiters)
}

/// Takes the first of `clients` to be answered out of the list.
fn next_answered(clients: &mut Vec<Client>) -> Client {
    let mut index = None;
    eventually("an answer", || {
        let mut replies = clients.iter_mut().map(|client| client.reply_within(Duration::from_millis(1)));
        index = replies.position(|reply| reply.is_some_and(|reply| reply.ok().status() != 'E'));
        index.is_some()
    });
    clients.remove(index.unwrap())
}

#[test]
fn waiters_of_every_spelling_leave_room_and_are_all_served() {
    expect_waiters_leave_room("threads = 1");
}

#[test]
fn waiters_leave_room_across_threads() {
    expect_waiters_leave_room("threads = 4");
}

fn expect_waiters_leave_room(threads: &str) {
    let take = "CREATE FUNCTION take() RETURNS void LANGUAGE plpgsql SET lock_timeout = 0
        AS $$BEGIN PERFORM pg_advisory_lock(7); /* with no lock_timeout */ END$$";
    let world = World::builder(4).top(threads).schema(take).start();
    for wait in [
        query(WAIT),
        [extended("SELECT pg_advisory_lock($1)", &["7"]), sync()].concat(),
        [parse("s", "SELECT pg_advisory_lock($1)"), describe_statement("s"), run("s", &["7"]), sync()].concat(),
        query("SELECT 1 FROM pg_advisory_lock(3 + 4)"),
        query("SELECT take()"),
        query("SELECT pg_advisory_xact_lock(7)"),
        query("BEGIN; SELECT pg_advisory_xact_lock(7)"),
    ] {
        println!("{}", wait.escape_ascii());
        world.observe(WAIT);
        let mut waiters: Vec<_> = (0..8).map(|_| world.connect()).collect();
        waiters.iter_mut().for_each(|waiter| waiter.send(std::slice::from_ref(&wait)));
        eventually("waiters in Postgres", || world.advisory_locks(false) >= 2);
        assert_eq!(waiters[0].reply_within(Duration::from_millis(30)), None);
        assert!(world.advisory_locks(false) <= 3, "waiters in Postgres have taken the last backend");
        assert_eq!(world.crowd_of(1, "SELECT 1").answer(), "1");
        world.observe("SELECT pg_advisory_unlock(7)");
        while !waiters.is_empty() {
            next_answered(&mut waiters).close();
        }
    }
}

#[test]
fn a_migrator_gets_its_second_connection_while_other_instances_wait() {
    for pool_size in [2, 3, 5] {
        let world = World::builder(pool_size).schema("CREATE TABLE t (id int)").start();
        println!("pool of {pool_size}");
        let mut migrator = world.connect();
        migrator.sql(WAIT);
        let mut others: Vec<_> = (0..6).map(|_| started(&world, WAIT)).collect();
        assert_eq!(others[0].reply_within(Duration::from_millis(100)), None);
        world.connect().sql("ALTER TABLE t ADD note text");
        assert_eq!(migrator.sql("SELECT pg_advisory_unlock(7)"), "t");
        while !others.is_empty() {
            let _holder = next_answered(&mut others);
            world.connect().sql("SELECT note FROM t");
        }
    }
}

#[test]
fn an_index_is_built_concurrently_beside_a_pin() {
    let world = World::builder(3).schema("CREATE TABLE t (id int)").start();
    let (mut migrator, mut poller) = (world.connect(), world.connect());
    migrator.sql("SET default_transaction_isolation = 'repeatable read'");
    migrator.sql("SELECT pg_advisory_lock(7), 1");
    assert_eq!(poller.sql("SELECT pg_try_advisory_lock(7), 1"), "f");
    drop(world.crowd_of(2, "SELECT 1"));
    world.connect().sql("CREATE INDEX CONCURRENTLY ON t (id)");
    assert_eq!(migrator.sql("SELECT pg_advisory_unlock(7)"), "t");
}

#[test]
fn a_free_key_is_granted_beside_a_line() {
    let (world, _waiter) = line_begun(World::builder(2));
    let _in_line = started(&world, WAIT);
    for (take, params) in [
        ("SELECT pg_advisory_lock(8)", &[][..]),
        ("SELECT pg_advisory_lock_shared($1, $2)", &["0", "7"]),
        ("SELECT pg_advisory_lock(hashtext($1)) AS taken", &["nightly"]),
        ("SELECT pg_advisory_xact_lock(8)", &[]),
        ("SELECT 1 FROM pg_advisory_lock(8)", &[]),
    ] {
        let mut client = world.connect();
        let [got, wanted] = [&mut world.db.connect(), &mut client].map(|client| {
            let reply =
                client.ask(&[parse("", take), bind("", "", params), describe_portal(""), execute("", 0), sync()]);
            let held =
                client.sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()");
            client.sql("SELECT pg_advisory_unlock_all()");
            (reply, held)
        });
        assert_eq!(got, wanted, "{take}");
    }
}

#[test]
fn a_waiter_for_another_key_gets_it_when_it_is_freed() {
    let (world, _waiter) = line_begun(World::builder(2));
    world.observe("SELECT pg_advisory_lock(8)");
    let mut in_line = started(&world, "SELECT pg_advisory_lock(8)");
    assert_eq!(in_line.reply_within(Duration::from_millis(150)), None);
    world.observe("SELECT pg_advisory_unlock(8)");
    assert_eq!(in_line.reply().tags(), "TDCZ");
    assert_eq!([(); 2].map(|()| in_line.sql("SELECT pg_advisory_unlock(8)")), ["t", "f"]);
}

#[test]
fn try_locks_and_holders_stand_in_no_line() {
    let (world, _waiter) = line_begun(World::builder(2));
    let mut client = world.connect();
    assert_eq!(client.sql("SELECT pg_try_advisory_lock(7)"), "f");
    assert_eq!(client.sql("SELECT pg_try_advisory_lock(8)"), "t");
    client.sql("SELECT pg_advisory_lock(8); LISTEN c");
    client.send(&[query(WAIT)]);
    eventually_eq("waiters in Postgres", 3, || world.advisory_locks(false));
}

#[test]
fn a_waiter_in_line_outlasts_the_queue_timeout() {
    let (world, waiters) = line_begun(World::builder(2).timeout("queue", "300ms"));
    let mut in_line = started(&world, WAIT);
    assert_eq!(in_line.reply_within(Duration::from_millis(900)), None);
    world.observe("SELECT pg_advisory_unlock(7)");
    for mut waiter in waiters {
        waiter.reply().ok();
        waiter.close();
    }
    in_line.reply().ok();
}

#[test]
fn a_waiter_in_line_obeys_its_own_timeouts_and_cancel() {
    let (world, _waiter) = line_begun(World::builder(2));
    for (set, code) in [("SET lock_timeout = '150ms'", "55P03"), ("SET statement_timeout = 400", "57014")] {
        let mut in_line = world.connect();
        in_line.sql(set);
        let reply = in_line.query(WAIT);
        assert_eq!((reply.outcome().as_str(), reply.status()), (code, 'I'));
        assert_eq!(in_line.sql("SELECT 1"), "1");
    }
    assert_eq!(world.login().param("lock_timeout", "150").connect().query(WAIT).outcome(), "55P03");

    let mut in_line = started(&world, WAIT);
    eventually("the cancel", || {
        in_line.cancel();
        in_line.reply_within(Duration::from_millis(500)).is_some_and(|reply| reply.outcome() == "57014")
    });
}

#[test]
fn a_waiter_in_line_that_died_takes_nothing() {
    let (world, waiters) = line_begun(World::builder(2));
    let mut in_line = started(&world, WAIT);
    assert_eq!(in_line.reply_within(Duration::from_millis(50)), None);
    in_line.crash();
    waiters.into_iter().for_each(Client::crash);
    world.observe("SELECT pg_advisory_unlock(7)");
    assert_eq!(world.crowd("SELECT 1").answer(), "1");
    world.expect_no_locks();
}

#[test]
fn a_pool_of_one_still_locks_and_listens() {
    let world = World::new(1);
    world.connect().sql("LISTEN c");
    in_parallel(&world, 4, |_, client| {
        client.sql(WAIT);
        assert_eq!(client.sql("SELECT pg_advisory_unlock(7)"), "t");
    });
}

#[test]
fn a_free_key_is_granted_beside_waiters_inside_transactions() {
    let world = World::new(10);
    world.observe(WAIT);
    let mut waiters: Vec<_> = (0..6).map(|_| world.connect()).collect();
    for waiter in &mut waiters {
        waiter.sql("BEGIN; SELECT 1");
        waiter.send(&[query(WAIT)]);
    }
    eventually_eq("waiters in Postgres", 6, || world.advisory_locks(false));
    let mut client = world.connect();
    client.sql("SELECT pg_advisory_lock(8)");
    assert_eq!(client.sql("SELECT pg_advisory_unlock(8)"), "t");
}

#[test]
fn a_free_key_is_granted_inside_a_function_or_a_do_block() {
    let take =
        "CREATE FUNCTION take(k int) RETURNS void LANGUAGE plpgsql AS $$BEGIN PERFORM pg_advisory_lock(k); END$$";
    for (pool_size, others) in [(2, &["CREATE TEMP TABLE x ()"][..]), (4, &[WAIT, WAIT])] {
        let world = World::builder(pool_size).top(ALLOWANCE).schema(take).start();
        world.observe(WAIT);
        let mut clients: Vec<_> = others.iter().map(|sql| started(&world, sql)).collect();
        match pool_size {
            2 => assert_eq!(clients[0].reply().commands(), ["CREATE TABLE"]),
            _ => eventually_eq("waiters in Postgres", 2, || world.advisory_locks(false)),
        }
        let mut client = world.connect();
        for hidden in ["SELECT take(8)", "DO $$BEGIN PERFORM pg_advisory_lock(8); END$$"] {
            client.sql(hidden);
            assert_eq!(client.sql("SELECT pg_advisory_unlock(8)"), "t");
        }
    }
}

#[test]
fn time_spent_in_line_counts_towards_lock_timeout() {
    let world = World::new(4);
    world.observe(WAIT);
    let mut waiters: Vec<_> = (0..10).map(|_| world.login().param("lock_timeout", "2s").connect()).collect();
    waiters.iter_mut().for_each(|waiter| waiter.send(&[query(WAIT)]));
    eventually_eq("waiters in Postgres", 2, || world.advisory_locks(false));
    // Half way through the wait that a waiter would have if its time began anew when it reached Postgres.
    std::thread::sleep(Duration::from_secs(3));
    world.observe("SELECT pg_advisory_unlock(7)");
    waiters.iter_mut().for_each(|waiter| assert_eq!(waiter.reply().outcome(), "55P03"));
}

#[test]
fn a_timeout_set_by_the_query_or_its_function_holds_when_the_allowance_is_spent() {
    let body = "$$BEGIN SET LOCAL lock_timeout = 100; PERFORM pg_advisory_lock(7); END$$";
    let schema = format!(
        "CREATE FUNCTION by_clause() RETURNS void LANGUAGE sql SET lock_timeout = 100 AS '{WAIT}';
        CREATE FUNCTION by_body() RETURNS void LANGUAGE plpgsql AS {body};
        CREATE FUNCTION indirectly() RETURNS void LANGUAGE sql AS 'SELECT by_clause()'"
    );
    let world = World::builder(2).schema(&schema).start();
    let mut holder = world.connect();
    holder.sql("SELECT pg_advisory_lock(7)");
    for sql in [
        &format!("SET lock_timeout = '100ms'; {WAIT}"),
        &format!("DO {body}"),
        "SELECT set_config('lock_timeout', '100', true), pg_advisory_lock(7)",
        "SELECT by_clause()",
        "SELECT by_body()",
        "SELECT indirectly()",
    ] {
        assert_eq!(world.connect().query(sql).outcome(), "55P03", "{sql}");
    }
    let bound = extended("SELECT set_config($1, $2, true), pg_advisory_lock(7)", &["lock_timeout", "100"]);
    assert_eq!(world.connect().ask(&[bound, sync()]).outcome(), "55P03");
}

#[test]
fn a_write_that_is_held_back_before_a_goodbye_still_runs() {
    let world = World::builder(2).schema("CREATE TABLE t (id int)").start();
    let mut holder = world.connect();
    holder.sql("SELECT pg_advisory_lock(8)");
    let mut in_line = started(&world, "SELECT pg_advisory_xact_lock(8); INSERT INTO t VALUES (1)");
    assert_eq!(in_line.reply_within(Duration::from_millis(50)), None);
    in_line.close();
    std::thread::sleep(Duration::from_millis(50));
    holder.sql("SELECT pg_advisory_unlock(8)");
    eventually_eq("rows", "1", || world.observe("SELECT count(*) FROM t"));
}

#[test]
fn on_a_hot_key_the_clients_of_every_thread_get_turns() {
    let world = World::builder(3).top("threads = 2").start();
    let (served, start) = (AtomicUsize::new(0), Instant::now());
    // Those who have had their turns keep competing until all have.
    in_parallel(&world, 8, |number, client| {
        for turn in (1..).take_while(|_| served.load(SeqCst) < 8) {
            assert!(start.elapsed() < PATIENCE * 3, "client {number} has had {turn} turns, and another too few");
            client.sql(WAIT);
            assert_eq!(client.sql("SELECT pg_advisory_unlock(7)"), "t");
            served.fetch_add(usize::from(turn == 5), SeqCst);
        }
    });
}

#[test]
fn locks_inside_functions_reach_no_other_client_under_contention() {
    let schema = "CREATE FUNCTION take(k int) RETURNS boolean LANGUAGE sql AS 'SELECT pg_try_advisory_lock(k)';
        CREATE FUNCTION give(k int) RETURNS boolean LANGUAGE sql AS 'SELECT pg_advisory_unlock(k)'";
    let world = World::builder(4).schema(schema).start();
    let (is_held, turns) = ([const { AtomicBool::new(false) }; 3], AtomicUsize::new(0));
    let held_here = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()";
    in_parallel(&world, 10, |number, client| {
        for key in (number..number + 25).map(|round| round % 3) {
            if client.sql(format!("SELECT take({key})")) == "t" {
                assert!(!is_held[key].swap(true, SeqCst), "two owners of {key}");
                assert_eq!(client.sql(held_here), "1");
                is_held[key].store(false, SeqCst);
                assert_eq!(client.sql(format!("SELECT give({key})")), "t");
                turns.fetch_add(1, SeqCst);
            }
            assert_eq!(client.sql(held_here), "0");
        }
    });
    assert!(turns.into_inner() >= 3);
    world.expect_no_locks();
}

#[test]
fn a_transaction_that_is_merely_suspect_counts_as_no_holder() {
    let world = World::new(2);
    let mut bystander = world.connect();
    // No snapshot of the catalog can have seen this table, so what follows it may have done anything.
    bystander.sql("BEGIN; CREATE TABLE unseen (); SELECT 1");
    let mut client = world.connect();
    for request in ["LISTEN c", "UNLISTEN c", "SELECT pg_advisory_lock(count(*)) FROM pg_class"] {
        client.sql(request);
    }
    assert_eq!(world.advisory_locks(true), 1);
}

#[test]
fn standbys_on_one_key_take_two_backends_and_get_it_in_order() {
    let take = "CREATE FUNCTION take(k int) RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(k)'";
    let world = World::builder(2).top(ALLOWANCE).top("threads = 3").schema(take).start();
    let limitless = ["SET LOCAL statement_timeout = 0", "SET LOCAL lock_timeout = 0"].map(|sql| extended(sql, &[]));
    for wait in [
        query(WAIT),
        [extended("SELECT pg_advisory_lock($1)", &["7"]), sync()].concat(),
        [extended("SELECT take($1)", &["7"]), sync()].concat(),
        [limitless.concat(), extended("SELECT pg_catalog.pg_advisory_lock($1)", &["7"]), sync()].concat(),
    ] {
        println!("{}", wait.escape_ascii());
        world.observe(WAIT);
        let arrive = |count: usize| {
            let mut standby = world.connect();
            standby.send(std::slice::from_ref(&wait));
            eventually_eq("waiters in Postgres", count.min(2), || world.advisory_locks(false));
            world.wait_for_queue(count.saturating_sub(2));
            standby
        };
        let standbys: Vec<_> = (1..=12).map(arrive).collect();
        assert_eq!(world.advisory_locks(false), 2);
        world.observe("SELECT pg_advisory_unlock(7)");
        for (mut standby, behind) in standbys.into_iter().zip((0..12).rev()) {
            standby.reply().ok();
            eventually_eq("waiters in Postgres", behind.min(2), || world.advisory_locks(false));
            standby.close();
        }
        world.expect_no_locks();
    }
}

#[test]
fn the_limit_that_a_batch_sets_replaces_the_sessions_in_line() {
    let (world, _waiters) = line_begun(World::builder(2));
    let ask = |limit: &str| {
        let mut client = world.login().param("lock_timeout", "100").connect();
        client.send(&[extended(format!("SET LOCAL lock_timeout = {limit}"), &[]), extended(WAIT, &[]), sync()]);
        client
    };
    let (mut patient, mut hasty) = (ask("0"), ask("'400ms'"));
    let reply = hasty.reply();
    assert!(reply.outcome() == "55P03" && reply.error().unwrap().message().contains("400ms"), "{reply:?}");
    assert_eq!(patient.reply_within(Duration::from_millis(1)), None);
    assert_eq!(world.advisory_locks(false), 2);
}

#[test]
fn a_call_that_may_not_run_or_may_mean_another_key_stands_in_no_line() {
    let schema = "CREATE FUNCTION mine() RETURNS void LANGUAGE sql
        AS $$SELECT pg_advisory_lock(current_setting('app.key')::int)$$";
    let (world, _waiters) = line_begun(World::builder(2).schema(schema));
    assert_eq!(world.connect().query(format!("{WAIT} WHERE false")).ok().rows().len(), 0);
    let with_key = |key| {
        let mut client = world.login().param("app.key", key).connect();
        client.send(&[query("SELECT mine()")]);
        client
    };
    let _standbys = ["7"; 3].map(with_key);
    eventually_eq("waiters in Postgres", 5, || world.advisory_locks(false));
    with_key("8").reply().ok();
}

#[test]
fn work_that_follows_a_lock_call_in_an_open_batch_holds_up_no_shared_holder() {
    let world = World::builder(6).top(ALLOWANCE).start();
    world.observe("SELECT pg_advisory_lock(8)");
    let mut clients = [(); 4].map(|()| world.connect());
    for (count, client) in (1..).zip(&mut clients) {
        client.send(&[extended("SELECT pg_advisory_xact_lock_shared(7)", &[])]);
        eventually_eq("holders", count + 1, || world.advisory_locks(true));
        client.send(&[extended("SELECT pg_advisory_xact_lock_shared(8)", &[]), sync()]);
    }
    world.observe("SELECT pg_advisory_unlock(8)");
    clients.iter_mut().for_each(|client| _ = client.reply().ok());
}

#[test]
fn a_lock_call_that_lacks_only_a_backend_obeys_the_queue_timeout() {
    let world = World::builder(2).top(ALLOWANCE).timeout("queue", "2s").start();
    let mut client = world.login().param("lock_timeout", "50ms").connect();
    let _crowd = world.crowd("SELECT 1");
    assert_eq!(client.query(WAIT).outcome(), "53300");

    let world = World::builder(1).database("pool_mode = 'session'").timeout("queue", "2s").start();
    let _crowd = world.crowd("SELECT 1");
    assert_eq!(world.connect().query(WAIT).outcome(), "53300");
}
