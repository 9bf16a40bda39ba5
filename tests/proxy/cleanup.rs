//! When a client leaves, all that it held is free at once, nothing half-done is committed, and the backend is reused.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::load::{in_parallel, started};
use crate::stage::SESSION;
use crate::support::message::*;
use crate::support::{Client, Cluster, World, eventually, eventually_eq};

const TABLE: &str = "CREATE TABLE t (id int); GRANT ALL ON t TO tenant";

const EVERYTHING: &str = "SELECT pg_advisory_lock(7), pg_advisory_lock_shared(1, 2); CREATE TEMP TABLE x (); LISTEN c;
    PREPARE p AS SELECT 1; DECLARE c CURSOR WITH HOLD FOR SELECT 1; SET work_mem = '9MB'; SET app.tenant = 42;
    SET NAMES 'LATIN1'; SET ROLE tenant";

const EXITS: [fn(Client); 3] = [Client::close, Client::crash, drop];

/// A pool of one, and what its backend looked like before anyone used it.
struct Estate {
    world: World,
    session: String,
}

impl Estate {
    fn new() -> Self {
        let world = World::builder(1).schema(TABLE).start();
        let session = Self::look(&world);
        Self { world, session }
    }

    fn look(world: &World) -> String {
        world.connect().sql(format!("{SESSION} || ' in backend ' || pg_backend_pid()"))
    }

    /// The next client gets the same backend, as good as new.
    #[track_caller]
    fn expect_clean(&self) {
        let session = Self::look(&self.world);
        let news: Vec<_> = session.lines().filter(|line| !self.session.lines().any(|old| old == *line)).collect();
        assert!(news.is_empty(), "the heir found {news:?}");
    }

    fn take_rows(&self) -> String {
        self.world.observe(
            "WITH gone AS (DELETE FROM t RETURNING id) SELECT coalesce(string_agg(id::text, ''), '') FROM gone",
        )
    }
}

#[test]
fn the_heir_inherits_nothing_however_the_client_leaves() {
    let estate = Estate::new();
    for leave in EXITS {
        for last in [
            "SELECT 1",
            "BEGIN; INSERT INTO t VALUES (1)",
            "BEGIN; INSERT INTO t VALUES (1); SAVEPOINT s; SELECT 1 / 0",
        ] {
            let mut client = estate.world.connect();
            client.sql(EVERYTHING);
            client.query(last);
            leave(client);
            // Nobody has asked for the backend yet.
            estate.world.expect_no_locks();
            estate.expect_clean();
            assert_eq!(estate.take_rows(), "");
        }
    }
    let log = estate.world.pgpin().log();
    assert!(!log.contains("ERROR"), "leaving with a lock is normal:\n{log}");
}

#[test]
fn a_lock_that_was_never_confirmed_is_freed_too() {
    let estate = Estate::new();
    for take in [
        "SELECT pg_advisory_lock(7)",
        "SELECT pg_try_advisory_lock(7), 1",
        "DO $$BEGIN PERFORM pg_advisory_lock(7); END$$",
    ] {
        for leave in EXITS {
            let mut client = estate.world.connect();
            client.sql(take);
            leave(client);
            estate.world.expect_no_locks();
            leave(started(&estate.world, take));
            estate.expect_clean();
        }
    }
}

#[test]
fn a_running_statement_is_cancelled_when_its_client_dies() {
    let estate = Estate::new();
    let slow = "INSERT INTO t SELECT 1 FROM pg_advisory_lock(7), pg_sleep(600)";
    for leave in [Client::crash, drop] {
        for messages in [
            vec![query(slow)],
            vec![extended(slow, &[]), sync()],
            vec![extended(slow, &[]), flush()],
            vec![query("BEGIN"), query(slow), query("COMMIT")],
        ] {
            println!("{}", messages.concat().escape_ascii());
            let mut client = estate.world.connect();
            client.send(&messages);
            estate.world.wait_until_blocked();
            leave(client);
            estate.expect_clean();
            assert_eq!(estate.take_rows(), "");
        }
    }
}

/// A cancel would let the next statement run without the first, so pgpin may end the backend instead of reusing it.
#[test]
fn a_dead_clients_pipeline_of_autocommit_statements_commits_nothing() {
    let world = World::builder(1).schema(TABLE).start();
    for next in ["INSERT INTO t VALUES (2)", "SELECT count(*) FROM t"] {
        let mut client = world.connect();
        client.send(&[query("INSERT INTO t SELECT 1 FROM pg_advisory_lock(7), pg_sleep(600)"), query(next)]);
        world.wait_until_blocked();
        client.crash();
        world.expect_no_locks();
        assert_eq!(world.connect().sql("SELECT count(*) FROM t"), "0");
    }
}

#[test]
fn a_dead_waiter_leaves_the_lock_queue() {
    let estate = Estate::new();
    estate.world.observe("SELECT pg_advisory_lock(7)");
    let waiter = started(&estate.world, "SELECT pg_advisory_lock(7)");
    eventually_eq("waiters", 1, || estate.world.advisory_locks(false));
    waiter.crash();
    eventually_eq("waiters", 0, || estate.world.advisory_locks(false));
    estate.expect_clean();
}

#[test]
fn a_client_that_dies_with_a_result_unread_frees_its_backend() {
    let estate = Estate::new();
    for endless in
        ["SELECT repeat('x', 9999), generate_series(1, 1e9)", "COPY (SELECT generate_series(1, 1e9)) TO STDOUT"]
    {
        let mut client = started(&estate.world, &format!("SELECT pg_advisory_lock(7); {endless}"));
        eventually("a full socket", || estate.world.sessions("wait_event = 'ClientWrite'") == 1);
        client.until("D");
        client.crash();
        estate.expect_clean();
    }
}

/// Cuts the exchange at every byte. Row 1 may be there only if the client had sent all of it.
fn leave_at_every_byte(messages: &[Vec<u8>], leave: fn(Client)) {
    let estate = Estate::new();
    let exchange = messages.concat();
    for cut in 1..exchange.len() {
        println!("cut after {}", exchange[..cut].escape_ascii());
        let mut client = estate.world.connect();
        client.sql("SELECT pg_advisory_lock(7)");
        client.send(&[exchange[..cut].to_vec()]);
        if cut % 2 == 0 {
            client.reply_within(Duration::from_millis(2));
        }
        leave(client);
        estate.expect_clean();
        assert_eq!(estate.take_rows(), "");
    }
    let mut client = estate.world.connect();
    client.send(&[exchange]);
    eventually_eq("the rows of a whole exchange", "1", || estate.take_rows());
}

#[test]
fn leaving_at_any_byte_of_a_transaction_commits_nothing() {
    leave_at_every_byte(
        &[query("BEGIN"), query("SET ROLE tenant"), query("INSERT INTO t VALUES (1)"), query("COMMIT")],
        Client::crash,
    );
}

#[test]
fn leaving_at_any_byte_of_a_batch_commits_nothing() {
    leave_at_every_byte(
        &[parse("s", "INSERT INTO t VALUES ($1)"), run("s", &["1"]), flush(), describe_statement("s"), sync()],
        drop,
    );
}

#[test]
fn leaving_at_any_byte_of_a_copy_commits_nothing() {
    leave_at_every_byte(&[query("COPY t FROM STDIN"), copy_data("1\n"), copy_done()], drop);
    leave_at_every_byte(
        &[extended("COPY t FROM STDIN", &[]), sync(), copy_data("1\n"), copy_done(), sync()],
        Client::crash,
    );
}

#[test]
fn a_terminate_in_place_of_a_sync_commits_nothing() {
    let estate = Estate::new();
    for unfinished in
        [extended("INSERT INTO t VALUES (1)", &[]), [query("COPY t FROM STDIN"), copy_data("1\n")].concat()]
    {
        let mut client = estate.world.connect();
        client.send(&[unfinished, terminate()]);
        client.wait_for_close();
        estate.expect_clean();
        assert_eq!(estate.take_rows(), "");
    }
}

#[test]
fn leaving_inside_a_huge_message_commits_nothing() {
    let world = World::builder(1).schema("CREATE TABLE t (note text)").start();
    let padding = "x".repeat(3 << 20);
    for message in [
        query(format!("INSERT INTO t VALUES ('a'); -- {padding}")),
        extended("INSERT INTO t VALUES ($1)", &[&padding]),
        [query("COPY t FROM STDIN"), copy_data(format!("a\n{padding}"))].concat(),
    ] {
        let mut client = world.connect();
        client.sql("SELECT pg_advisory_lock(7)");
        client.send(&[message[..2 << 20].to_vec()]);
        drop(client);
        world.expect_no_locks();
        assert_eq!(world.connect().sql("SELECT count(*) FROM t"), "0");
    }
}

#[test]
fn a_whole_statement_before_a_goodbye_still_runs() {
    let estate = Estate::new();
    let slow = "INSERT INTO t SELECT 1 FROM pg_advisory_lock(7), pg_sleep(0.1)";
    for is_queued in [false, true] {
        for messages in
            [vec![query(slow)], vec![extended(slow, &[]), sync()], vec![query("BEGIN"), query(slow), query("COMMIT")]]
        {
            let crowd = estate.world.crowd_of(is_queued.into(), "SELECT 1");
            let mut client = estate.world.connect();
            client.send(&[messages.concat(), terminate()]);
            drop(client);
            std::thread::sleep(Duration::from_millis(20));
            drop(crowd);
            eventually_eq("the row", "1", || estate.take_rows());
            estate.expect_clean();
        }
    }
}

#[test]
fn a_client_that_dies_in_the_queue_runs_nothing() {
    let estate = Estate::new();
    let crowd = estate.world.crowd("SELECT 1");
    let client = started(&estate.world, "INSERT INTO t VALUES (1)");
    estate.world.wait_for_queue(1);
    client.crash();
    estate.world.wait_for_queue(0);
    drop(crowd);
    estate.expect_clean();
    assert_eq!(estate.take_rows(), "");
}

#[test]
fn a_statement_that_ignores_cancels_has_its_backend_ended() {
    let world = World::new(1);
    let stubborn = "DO $$BEGIN PERFORM pg_advisory_lock(7);
        LOOP BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN NULL; END; END LOOP; END$$";
    let client = started(&world, stubborn);
    world.wait_until_blocked();
    client.crash();
    world.expect_no_locks();
    assert_eq!(world.connect().sql("SELECT 1"), "1");
    eventually_eq("sleepers", 0, || world.sessions("wait_event = 'PgSleep'"));
}

#[test]
fn churn_of_killed_clients_leaks_nothing_and_dials_nothing() {
    let world = World::builder(3).schema(TABLE).start();
    let pids = |world: &World| world.crowd("SELECT pg_backend_pid()").answers;
    let before = pids(&world);
    in_parallel(&world, 8, |number, _| {
        for round in 0..25 {
            let mut client = world.connect();
            let sql = format!("BEGIN; INSERT INTO t VALUES (1); SELECT pg_try_advisory_lock({})", number * 100 + round);
            assert_eq!(client.sql(sql), "t");
            EXITS[round % 3](client);
        }
    });
    world.expect_no_locks();
    assert_eq!(world.observe("SELECT count(*) FROM t"), "0");
    assert_eq!(pids(&world), before);
}

#[test]
fn the_owner_of_a_dead_backend_gets_a_fatal_error_and_never_a_fresh_backend() {
    let world = World::new(2);
    for hold in
        ["SELECT pg_advisory_lock(7)", "SELECT pg_try_advisory_lock(7), 1", "BEGIN; SELECT 1", "CREATE TEMP TABLE x ()"]
    {
        let mut owner = world.connect();
        let pid = owner.sql(format!("{hold}; SELECT pg_backend_pid()"));
        world.observe(&format!("SELECT pg_terminate_backend({pid})"));
        let error = owner.wait_for_close().expect("a reason");
        assert_eq!((error.severity(), error.code()), ("FATAL", "57P01"), "{hold}");
    }
}

#[test]
fn the_death_of_a_free_backend_goes_unnoticed() {
    let world = World::new(1);
    let mut client = world.connect();
    client.ask(&[parse("s", "SELECT current_setting('app.tenant')"), sync()]).ok();
    client.sql("SET app.tenant = 42");
    let pid = world.connect().sql("SELECT pg_backend_pid()");
    world.observe(&format!("SELECT pg_terminate_backend({pid}, 10000)"));
    assert_eq!(client.ask(&[run("s", &[]), sync()]).value(), "42");
}

#[test]
fn a_crash_of_postgres_ends_owners_and_spares_the_rest() {
    let cluster = Cluster::start();
    let world = World::builder(3).start_on(&cluster);
    let (mut owner, mut bystander) = (world.connect(), world.connect());
    let pid = owner.sql("SELECT pg_backend_pid() FROM pg_advisory_lock(7)");
    bystander.sql("SET app.tenant = 42");
    drop(world.crowd_of(2, "SELECT 1"));
    kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL).unwrap();
    assert_eq!(owner.wait_for_close().expect("a reason").severity(), "FATAL");
    eventually("recovery", || cluster.log().matches("ready to accept connections").count() == 2);
    assert_eq!(bystander.sql("SHOW app.tenant"), "42");
}
