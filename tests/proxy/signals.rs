//! `pg_cancel_backend` and `pg_terminate_backend` of the pid in BackendKeyData reach that client, if Postgres would let them.

use std::time::Duration;

use crate::load::started;
use crate::support::message::*;
use crate::support::{Client, Cluster, World};

const SLEEP: &str = "SELECT pg_sleep(60)";

#[test]
fn a_cancel_reaches_its_client_on_any_thread_even_when_the_pool_is_full() {
    let world = World::builder(1).top("threads = 3").start();
    let mut victim = world.connect();
    let pid = victim.key_pid().to_string();
    for request in [
        query(format!("SELECT pg_cancel_backend({pid})")),
        query(format!("select pg_catalog.pg_cancel_backend({pid}) AS done;")),
        [extended("SELECT pg_cancel_backend($1)", &[&pid]), sync()].concat(),
        [parse("s", "SELECT pg_cancel_backend($1)"), run("s", &[&pid]), sync()].concat(),
    ] {
        victim.send(&[query(SLEEP)]);
        world.wait_until_blocked();
        assert_eq!(world.connect().ask(&[request]).value(), "t");
        assert_eq!(victim.reply().outcome(), "57014");
    }
}

#[test]
fn a_terminated_client_hears_why_and_its_locks_and_queued_work_are_gone() {
    let world = World::builder(1).schema("CREATE TABLE t ()").start();
    let mut holder = world.connect();
    holder.sql("SELECT pg_advisory_lock(7)");
    let queued = started(&world, "INSERT INTO t DEFAULT VALUES");
    world.wait_for_queue(1);
    for mut victim in [queued, holder] {
        assert_eq!(world.connect().sql(format!("SELECT pg_terminate_backend({})", victim.key_pid())), "t");
        assert_eq!(victim.wait_for_close().expect("a reason").code(), "57P01");
    }
    world.expect_no_locks();
    assert_eq!(world.connect().sql("SELECT count(*) FROM t"), "0");
}

#[test]
fn a_client_that_signals_itself_has_that_statement_interrupted() {
    let world = World::new(1);
    let literal = |function: &str, pid: &str| query(format!("SELECT {function}({pid})"));
    let bound = |function: &str, pid: &str| [extended(format!("SELECT {function}($1)"), &[pid]), sync()].concat();
    for login in [world.db.login(), world.login()] {
        for request in [literal, bound] {
            let mut client = login.clone().connect();
            let pid = client.key_pid().to_string();
            assert_eq!(client.ask(&[request("pg_cancel_backend", &pid)]).outcome(), "57014");
            client.sql("SELECT pg_advisory_lock(7)");
            client.send(&[request("pg_terminate_backend", &pid)]);
            assert_eq!(client.wait_for_close().expect("a reason").code(), "57P01");
            world.expect_no_locks();
        }
    }
    assert_eq!(world.connect().sql("SELECT 1"), "1");
}

#[test]
fn who_may_signal_whom_is_as_on_direct_connections() {
    let cluster = Cluster::start();
    let world = World::builder(3).start_on(&cluster);
    let outcome = |connect: &dyn Fn(&str) -> Client, sender, target| {
        let mut victim = connect(target);
        let outcome = connect(sender).query(format!("SELECT pg_terminate_backend({})", victim.key_pid())).outcome();
        if outcome == "t" {
            victim.wait_for_close();
        } else {
            assert_eq!(victim.reply_within(Duration::from_millis(20)), None);
            assert_eq!(victim.sql("SELECT 1"), "1");
        }
        outcome
    };
    for grant in ["SELECT 1", "GRANT pg_signal_backend TO other"] {
        world.observe(grant);
        for (sender, target) in [("app", "app"), ("other", "app"), ("other", "postgres"), ("postgres", "other")] {
            let direct = outcome(&|user| world.db.login().user(user).connect(), sender, target);
            assert_eq!(
                outcome(&|user| world.login().user(user).connect(), sender, target),
                direct,
                "{sender} to {target}"
            );
        }
    }
}

#[test]
fn a_pid_that_no_client_has_is_left_to_postgres() {
    let world = World::new(1);
    let (mut client, mut direct) = (world.connect(), world.db.connect());
    assert_eq!(client.sql("SELECT pg_cancel_backend(2000000000)"), "f");
    assert_eq!(client.sql(format!("SELECT pg_terminate_backend({})", direct.key_pid())), "t");
    assert_eq!(direct.wait_for_close().expect("a reason").code(), "57P01");
}
