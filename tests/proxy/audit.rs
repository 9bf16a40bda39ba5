//! The last lines of defence, for a lock that pgpin had no way to suspect. The link turns a harmless statement into
//! one that locks.

use crate::hidden::expect_pinned_by_lock;
use crate::support::{World, eventually};

const HARMLESS: &str = "SELECT 'nothing to see ..'";

fn deceived(setting: &str) -> World {
    let world = World::builder(2).link().top(setting).start();
    world.link().rewrite(HARMLESS, "SELECT pg_advisory_lock(7)");
    world
}

#[test]
fn the_audit_disconnects_the_possible_owner_and_then_frees_the_lock() {
    let world = deceived("audit_interval = \"200ms\"");
    let (mut holder, mut idler, mut owner) = (world.connect(), world.connect(), world.connect());
    holder.sql("SELECT pg_advisory_lock(8)");
    owner.sql(HARMLESS);
    eventually("the stray lock to go", || world.advisory_locks(true) == 1);
    assert!(owner.is_closed(), "the lock went before its owner did");
    assert_eq!(world.counter("audit_findings"), 1);
    world.pgpin().wait_for_log("audit");
    assert_eq!(idler.sql("SELECT 1"), "1");
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(8)"), "t");
}

#[test]
fn the_audit_finds_nothing_under_honest_lock_traffic() {
    let world = World::builder(4).top("audit_interval = \"10ms\"").start();
    crate::load::in_parallel(&world, 6, |number, client| {
        for round in 0..100 {
            let suffix = if round % 2 == 0 { "" } else { ", 1" };
            client.sql(format!("SELECT pg_advisory_xact_lock({number})"));
            assert_eq!(client.sql(format!("SELECT pg_try_advisory_lock({number}){suffix}")), "t");
            assert_eq!(client.sql(format!("SELECT pg_advisory_unlock({number}){suffix}")), "t");
        }
    });
    assert_eq!(world.counter("audit_findings"), 0);
}

#[test]
fn ask_always_pins_even_such_a_lock() {
    let world = deceived("ask_always = true");
    let mut owner = world.connect();
    owner.sql(HARMLESS);
    expect_pinned_by_lock(&world, &mut owner);
}

#[test]
fn the_audit_spares_a_client_that_never_used_the_backend() {
    let world = World::builder(41).link().top("audit_interval = \"1s\"").start();
    world.link().rewrite(HARMLESS, "SELECT pg_advisory_lock(7)");
    // So many that no small hash of a backend's number could tell them all apart.
    let mut holders: Vec<_> = (0..40).map(|_| world.connect()).collect();
    for (key, holder) in (100..).zip(&mut holders) {
        holder.sql(format!("SELECT pg_advisory_lock({key})"));
    }
    let mut owner = world.connect();
    owner.sql(HARMLESS);
    owner.wait_for_close();
    for (key, holder) in (100..).zip(&mut holders) {
        assert_eq!(holder.sql(format!("SELECT pg_advisory_unlock({key})")), "t");
    }
}
