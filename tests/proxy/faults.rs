//! A fault in pgpin's handling of one connection ends that connection, and its backend, and nothing else.

use crate::load::in_parallel;
use crate::support::message::query;
use crate::support::{World, eventually, eventually_eq};

#[test]
fn a_panic_ends_one_client_and_its_backend() {
    let world = World::new(3);
    let mut bystander = world.connect();
    bystander.sql("SELECT pg_advisory_lock(1)");
    // The first has the word in its request, and the second in its answer.
    for fault in ["SELECT 'pgpin_fail_here'", "SELECT 'pgpin_fail' || '_here'"] {
        let mut victim = world.connect();
        let pid = victim.sql("SELECT pg_backend_pid() WHERE pg_try_advisory_lock(2)");
        victim.send(&[query(fault)]);
        assert_eq!(victim.wait_for_close().expect("an error").code(), "XX000");
        eventually_eq("the victim's backend", 0, || world.sessions(&format!("pid = {pid}")));
        eventually_eq("locks", 1, || world.advisory_locks(true));
    }
    assert_eq!(bystander.sql("SELECT pg_advisory_unlock(1)"), "t");
}

#[test]
fn a_panic_in_a_convoy_ends_one_rider() {
    let world = World::builder(1).top("convoys = 'forced'").start();
    in_parallel(&world, 5, |number, client| {
        if number == 0 {
            // It rides only while the catalog is fresh.
            return eventually("the fault", || client.try_ask(&[query("SELECT 'pgpin_fail_riding'")]).is_err());
        }
        (0..200).for_each(|_| assert_eq!(client.sql(format!("SELECT {number}")), number.to_string()));
    });
    assert_eq!(world.connect().sql("SELECT 1"), "1");
}
