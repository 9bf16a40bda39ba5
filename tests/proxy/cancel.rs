//! A cancel reaches its own client's statement, wherever that is, and never another's.

use std::thread;
use std::time::Duration;

use crate::load::{beside, started};
use crate::support::message::*;
use crate::support::{Client, World, eventually_eq};

const SLEEP: &str = "SELECT pg_sleep(60)";

#[test]
fn a_running_statement_is_cancelled_and_the_session_goes_on() {
    let world = World::builder(2).schema("CREATE TABLE t ()").start();
    world.observe("SELECT pg_advisory_lock(7)");
    for minor in [0, 2] {
        let mut client = world.login().protocol(minor).connect();
        client.sql("SET app.tenant = 42");
        for statement in [query(SLEEP), [extended(SLEEP, &[]), sync()].concat(), query("SELECT pg_advisory_lock(7)")] {
            client.send(&[statement, query("SHOW app.tenant")]);
            world.wait_until_blocked();
            client.cancel();
            assert_eq!([client.reply().outcome(), client.reply().outcome()], ["57014", "42"]);
        }
        client.send(&[query(format!("BEGIN; {SLEEP}"))]);
        world.wait_until_blocked();
        client.cancel();
        assert_eq!(client.reply().status(), 'E');
        client.sql("ROLLBACK");
        assert_eq!(world.crowd("SELECT 1").answer(), "1");
    }
}

#[test]
fn a_cancel_leaves_the_clients_locks_alone() {
    let world = World::new(2);
    let mut owner = started(&world, "SELECT pg_advisory_lock(7), pg_sleep(60)");
    world.wait_until_blocked();
    owner.cancel();
    assert_eq!(owner.reply().outcome(), "57014");
    crate::hidden::expect_pinned_by_lock(&world, &mut owner);
}

#[test]
fn a_stale_or_wrong_key_cancels_nothing() {
    let world = World::builder(1).schema("CREATE TABLE t ()").start();
    let (mut former, mut departed) = (world.connect(), world.connect());
    former.sql("SELECT 1");
    departed.sql("SELECT 1");
    let departed_key = departed.key.clone();
    departed.close();
    world.observe("BEGIN; LOCK t");
    let mut victim = started(&world, "SELECT count(*) FROM t");
    eventually_eq("waiters", "1", || {
        world.observe("SELECT count(*) FROM pg_locks WHERE relation = 't'::regclass AND NOT granted")
    });

    former.cancel();
    let mut wrong_secret = victim.key.clone();
    *wrong_secret.last_mut().unwrap() ^= 1;
    for key in [departed_key, wrong_secret, victim.key[..4].to_vec(), [&victim.key[..], &[0]].concat()] {
        former.key = key;
        former.cancel();
    }
    assert_eq!(victim.reply_within(Duration::from_millis(100)), None);
    world.observe("COMMIT");
    assert_eq!(victim.reply().outcome(), "0");
}

#[test]
fn a_cancel_while_idle_does_not_wait_for_the_next_statement() {
    let world = World::new(1);
    let mut client = world.connect();
    for opening in ["SELECT 1", "SELECT pg_advisory_lock(7)", "BEGIN"] {
        client.sql(opening);
        client.cancel();
        client.sql("SELECT pg_sleep(0.05)");
    }
}

#[test]
fn a_queued_statement_is_cancelled_and_never_runs() {
    let world = World::builder(1).schema("CREATE TABLE t (id int)").start();
    let mut client = world.connect();
    let insert = "INSERT INTO t VALUES (1)";
    for statement in [query(insert), [parse("s", insert), run("s", &[]), extended(insert, &[]), sync()].concat()] {
        let crowd = world.crowd("SELECT 1");
        client.send(&[statement]);
        world.wait_for_queue(1);
        client.cancel();
        let reply = client.reply();
        assert_eq!((reply.tags().as_str(), reply.outcome().as_str(), reply.status()), ("EZ", "57014", 'I'));
        drop(crowd);
        assert_eq!(client.sql("SELECT count(*) FROM t"), "0");
    }
    assert_eq!(client.ask(&[run("s", &[]), sync()]).outcome(), "26000");
}

#[test]
fn a_backend_is_held_until_a_late_cancel_has_arrived() {
    let world = World::builder(1).link().start();
    let mut first = world.connect();
    first.sql("SELECT 1");
    let mut second = world.connect();
    // The cancel spends longer on the link than the statement has left to run.
    world.link().set_delay(Duration::from_millis(100));
    for lead in [20, 120, 180] {
        first.send(&[query("SELECT 1")]);
        thread::sleep(Duration::from_millis(10));
        second.send(&[query("SELECT pg_sleep(0.3)")]);
        thread::sleep(Duration::from_millis(lead));
        first.cancel();
        first.reply();
        second.reply().ok();
    }
}

#[test]
fn racing_cancels_never_hit_a_bystander() {
    for threads in [1, 2] {
        let world = World::builder(2).top(&format!("threads = {threads}")).start();
        let bystander = |_, client: &mut Client| drop(client.sql("SELECT pg_sleep(0.002)"));
        beside(&world, 3, bystander, || {
            let mut client = world.connect();
            for round in 0..60 {
                client.send(&[query("SELECT pg_sleep(0.002)")]);
                thread::sleep(Duration::from_micros(round * 130));
                client.cancel();
                let outcome = client.reply().outcome();
                assert!(["", "57014"].contains(&outcome.as_str()), "{outcome}");
            }
        });
    }
}

#[test]
fn a_cancel_behind_a_bare_flush_spares_the_next_statement() {
    let world = World::builder(1).link().start();
    let (mut client, mut rival) = (world.connect(), world.connect());
    client.sql("SELECT pg_advisory_lock(7) WHERE true");
    // The Flush waits behind pgpin's question about that lock.
    world.link().set_delay(Duration::from_millis(300));
    rival.send(&[query("SELECT 1")]);
    thread::sleep(Duration::from_millis(100));
    client.send(&[flush()]);
    thread::sleep(Duration::from_millis(50));
    client.cancel();
    world.link().set_delay(Duration::ZERO);
    assert_eq!(client.sql("SELECT 2"), "2");
}

#[test]
fn a_cancel_never_lands_on_pgpins_own_repairs() {
    let world = World::builder(1).link().start();
    let mut client = world.login().param("work_mem", "5MB").connect();
    client.sql("SELECT pg_advisory_lock(7)");
    world.link().set_delay(Duration::from_millis(1));
    // Each of them takes the startup setting or the lease with it, and pgpin puts that back before it answers.
    let resets = ["DO $$BEGIN RESET ALL; END$$", "SET idle_session_timeout = '1h'", "DISCARD ALL"];
    for (round, reset) in (0..150).zip(resets.iter().cycle()) {
        client.send(&[query(reset)]);
        thread::sleep(Duration::from_micros(round * 40));
        client.cancel();
        let outcome = client.reply().outcome();
        assert!(["", "57014"].contains(&outcome.as_str()), "{outcome}");
        assert_eq!(client.sql("SELECT pg_advisory_lock(7); SHOW work_mem"), "5MB");
    }
}
