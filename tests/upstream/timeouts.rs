//! Each timeout ends with its own SQLSTATE, and says its name, its value and where it was set.

use std::thread::sleep;
use std::time::Duration;

use crate::scene::{CONTROL, after, assert_contains, expect_end};
use crate::support::link::Admission;
use crate::support::message::query;
use crate::support::{World, eventually, eventually_eq};

const ORIGIN: &str = "([timeouts] at pgpin.toml:";

#[test]
fn queue() {
    let world = World::builder(1).timeout("queue", "300ms").start();
    let mut holder = after(&world, "BEGIN; SELECT 1");
    let mut waiter = world.connect();
    let error = waiter.query("SELECT 1").error().unwrap();
    assert_eq!(error.code(), "53300");
    assert_contains(error.message(), &["queue = 300ms", ORIGIN]);
    holder.sql("COMMIT");
    assert_eq!(waiter.sql("SELECT 1"), "1");
}

#[test]
fn lock_and_statement_are_defaults_of_each_role() {
    let tables = "[users.other.timeouts]\nlock = \"5s\"\nstatement = \"1h\"";
    let world = World::builder(2).timeout("lock", "200ms").timeout("statement", "1500ms").tables(tables).start();
    let limits = "SELECT current_setting('lock_timeout') || ' ' || current_setting('statement_timeout')";
    assert_eq!(world.login().user("other").connect().sql(limits), "5s 1h");
    assert_eq!(world.login().param("lock_timeout", "1s").connect().sql(limits), "1s 1500ms");

    world.observe("SELECT pg_advisory_lock(7)");
    let mut client = after(&world, "SET statement_timeout = 0; RESET ALL");
    assert_eq!(client.query("SELECT pg_advisory_lock(7)").outcome(), "55P03");
    assert_eq!(client.query("SELECT pg_sleep(60)").outcome(), "57014");
    assert_eq!(client.sql(limits), "200ms 1500ms");
}

#[test]
fn transaction() {
    let world = World::builder(3).timeout("transaction", "1s").schema("CREATE TABLE t ()").start();
    let mut locker = after(&world, "SELECT pg_advisory_lock(7)");
    let mut idle = after(&world, "BEGIN; INSERT INTO t DEFAULT VALUES");
    let mut busy = world.connect();
    busy.send(&[query("INSERT INTO t SELECT FROM pg_sleep(60)")]);
    assert_contains(expect_end(&mut idle, "25P04", "transaction = 1s").message(), &[ORIGIN]);
    expect_end(&mut busy, "25P04", "transaction = 1s");
    eventually("the rollback", || world.sessions("xact_start IS NOT NULL AND query LIKE '%INSERT%'") == 0);
    assert_eq!(locker.sql("SELECT count(*) FROM t"), "0");
}

#[test]
fn idle_in_transaction_per_user() {
    let world = World::builder(2).tables("[users.other.timeouts]\nidle_in_transaction = \"500ms\"").start();
    let mut patient = after(&world, "BEGIN; SELECT 1");
    let mut limited = world.login().user("other").connect();
    limited.sql("BEGIN; SELECT 1");
    expect_end(&mut limited, "25P03", "idle_in_transaction = 500ms ([users.other.timeouts] at pgpin.toml:");
    assert_eq!(patient.query("SELECT 1").status(), 'T');
}

#[test]
fn heartbeats_do_not_defeat_the_idle_timeouts_of_the_role_or_the_client() {
    let defaults = "DO $$BEGIN EXECUTE format('ALTER ROLE app IN DATABASE %I SET idle_in_transaction_session_timeout = 1500', current_database()); END$$";
    let world = World::builder(4).superuser_schema(defaults).start();
    let mut opted_out = after(&world, "SET idle_in_transaction_session_timeout = 0; BEGIN; SELECT 1");
    let mut own = after(&world, "SET idle_session_timeout = '1s'");
    let mut inherited = after(&world, "BEGIN; SELECT 1");
    expect_end(&mut own, "57P05", "the session's idle_session_timeout");
    expect_end(&mut inherited, "25P03", "the server's idle_in_transaction_session_timeout");
    assert_eq!(opted_out.query("SELECT 1").status(), 'T');
}

#[test]
fn idle_pinned_and_client_idle_each_end_their_own_kind() {
    let world = World::builder(4).timeout("client_idle", "1s").timeout("idle_pinned", "2500ms").start();
    let mut listener = after(&world, "LISTEN jobs");
    let mut holder = after(&world, "SELECT pg_advisory_lock(7)");
    let mut idler = after(&world, "SELECT 1");
    expect_end(&mut idler, "57P05", "client_idle = 1s");
    expect_end(&mut holder, "57000", "idle_pinned = 2s 500ms");
    world.expect_no_locks();
    assert_eq!(listener.sql("SELECT pg_listening_channels()"), "jobs");
    assert_eq!(world.pgpin().metric("pgpin_timeouts_total", "idle_pinned"), 1.0);
}

#[test]
fn server_idle_and_lifetime_take_only_free_backends_and_the_database_can_sleep() {
    let world = World::builder(2).timeout("server_idle", "500ms").timeout("server_lifetime", "1s").start();
    let mut holder = after(&world, "SELECT pg_advisory_lock(7)");
    let mut busy = world.connect();
    let first = busy.sql("SELECT pg_backend_pid()");
    eventually("another backend", || busy.sql("SELECT pg_backend_pid()") != first);
    eventually_eq("backends", 1, || world.sessions(&format!("NOT {CONTROL}")));
    sleep(Duration::from_secs(1));
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(7)"), "t");
    eventually_eq("connections", 0, || world.sessions("true"));
    assert_eq!(busy.sql("SELECT 1"), "1");
}

#[test]
fn login() {
    let world = World::builder(1).timeout("login", "300ms").start();
    let mut silent = world.login().try_open().unwrap();
    silent.send(&[world.login().startup()]);
    assert_contains(expect_end(&mut silent, "08004", "login").message(), &["300ms", ORIGIN]);
}

#[test]
fn connect() {
    let world = World::builder(1).link().timeout("connect", "300ms").start();
    world.link().set_admission(Admission::Ignore);
    let error = world.login().refusal();
    assert_eq!(error.code(), "08001");
    assert_contains(error.message(), &["connect = 300ms", ORIGIN]);
}
