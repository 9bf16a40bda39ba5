//! Session and statement pooling, replication connections, and the end of the process.

use std::time::Instant;

use nix::sys::signal::Signal;

use crate::load::{in_parallel, started};
use crate::stage::SESSION;
use crate::support::message::*;
use crate::support::{Cluster, PATIENCE, World, eventually};

fn pool(size: usize, mode: &str) -> World {
    World::builder(size).schema("CREATE TABLE t (id serial)").database(&format!("pool_mode = \"{mode}\"")).start()
}

#[test]
fn in_session_mode_a_client_keeps_its_backend_and_knows_its_pid() {
    let world = pool(2, "session");
    let mut clients = [world.connect(), world.connect()];
    for _ in 0..3 {
        for client in &mut clients {
            assert_eq!(client.sql("SELECT pg_backend_pid()"), client.key_pid().to_string());
        }
    }
    let [mut first, _second] = clients;
    let pid = first.key_pid();
    first.send(&[query("SELECT pg_sleep(60)")]);
    world.wait_until_blocked();
    first.cancel();
    assert_eq!(first.reply().outcome(), "57014");

    std::thread::scope(|scope| {
        let third = scope.spawn(|| world.connect().sql("SELECT pg_backend_pid()"));
        world.wait_for_queue(1);
        first.close();
        assert_eq!(third.join().unwrap(), pid.to_string());
    });
}

#[test]
fn in_session_mode_the_next_client_inherits_nothing() {
    let world = pool(1, "session");
    let clean = world.connect().sql(SESSION);
    let mut client = world.login().param("TimeZone", "Asia/Tokyo").connect();
    client.sql(
        "SELECT set_config('app.' || 'tenant', '42', false), pg_advisory_lock(7); LISTEN c; CREATE TEMP TABLE x ()",
    );
    client.ask(&[parse("s", "INSERT INTO t DEFAULT VALUES"), run("s", &[]), sync()]).ok();
    assert_eq!(client.sql("SET TIME ZONE 'UTC'; RESET TIME ZONE; SHOW timezone"), "Asia/Tokyo");
    client.sql("SET ROLE tenant; BEGIN");
    client.crash();

    let mut heir = world.connect();
    assert_eq!(heir.sql(SESSION), clean);
    assert_eq!(heir.query("SELECT lastval()").outcome(), "55000");
    assert_eq!(heir.ask(&[parse("s", "SELECT 2"), run("s", &[]), sync()]).value(), "2");
}

#[test]
fn in_statement_mode_a_transaction_may_not_stay_open() {
    let world = pool(1, "statement");
    assert_eq!(world.connect().sql("BEGIN; INSERT INTO t VALUES (1); COMMIT; SELECT count(*) FROM t"), "1");
    for opening in ["BEGIN", "BEGIN; INSERT INTO t VALUES (2)"] {
        let mut client = started(&world, opening);
        let _ = client.try_send(&[query("INSERT INTO t VALUES (3)"), query("COMMIT")]);
        let error = client.wait_for_close().expect("a reason");
        assert!(error.severity() == "FATAL" && error.to_string().contains("statement"), "{error}");
    }
    assert_eq!(world.connect().sql("SELECT count(*) FROM t"), "1");
}

#[test]
fn in_statement_mode_locks_are_still_safe() {
    let world = pool(3, "statement");
    let mut owner = world.connect();
    owner.sql("SELECT pg_advisory_lock(7)");
    in_parallel(&world, 4, |_, client| assert_eq!(client.sql("SELECT pg_try_advisory_lock(7)"), "f"));
    assert_eq!(owner.sql("SELECT pg_advisory_unlock(7)"), "t");
}

#[test]
fn a_replication_connection_passes_through_unpooled() {
    let cluster = Cluster::builder().conf("wal_level = logical").start();
    let world =
        World::builder(1).schema("CREATE TABLE t (note text); CREATE PUBLICATION p FOR TABLE t").start_on(&cluster);
    let mut ordinary = world.login().user("postgres").connect();
    ordinary.sql("SELECT pg_advisory_lock(7)");

    let mut replica = world.login().user("postgres").param("replication", "database").connect();
    assert_eq!(replica.query("IDENTIFY_SYSTEM").ok().records()[0]["dbname"], world.db.name);
    assert_eq!(replica.sql("SHOW idle_session_timeout"), "0");
    replica.sql("CREATE_REPLICATION_SLOT s TEMPORARY LOGICAL pgoutput");
    replica.send(&[query("START_REPLICATION SLOT s LOGICAL 0/0 (proto_version '1', publication_names 'p')")]);
    replica.until("W").ok();
    ordinary.sql("INSERT INTO t VALUES ('streamed')");
    while !replica.try_read().unwrap().body.ends_with(b"streamed") {}
    assert_eq!(replica.ask(&[copy_done()]).ok().status(), 'I');
    replica.crash();
    eventually("the slot to go", || world.observe("SELECT count(*) FROM pg_replication_slots") == "0");
}

#[test]
fn on_sigterm_looping_clients_leave_between_transactions() {
    let mut world = pool(2, "transaction");
    let committed = std::sync::atomic::AtomicUsize::new(0);
    in_parallel(&world, 6, |number, client| {
        let start = Instant::now();
        for round in 0.. {
            assert!(start.elapsed() < PATIENCE, "client {number} was never let go");
            if (number, round) == (0, 10) {
                world.pgpin().signal(Signal::SIGTERM);
            }
            if client.try_query("BEGIN").is_err() {
                return;
            }
            client.sql("INSERT INTO t DEFAULT VALUES");
            client.sql("COMMIT");
            committed.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        }
    });
    assert!(world.pgpin_mut().process.wait().success());
    assert_eq!(world.observe("SELECT count(*) FROM t"), committed.into_inner().to_string());
}
