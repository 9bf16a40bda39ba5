//! The audit, when Postgres does not answer it.

use crate::support::{World, eventually};

#[test]
fn a_failed_audit_is_repeated_though_the_pool_has_been_idle_since() {
    const HARMLESS: &str = "SELECT 'nothing to see ..'";
    let world = World::builder(2).link().top("audit_interval = '100ms'").top("log.level = 'debug'");
    let world = world.superuser_schema("REVOKE SELECT ON pg_locks FROM PUBLIC").start();
    world.link().rewrite(HARMLESS, "SELECT pg_advisory_lock(7)");
    let mut owner = world.connect();
    owner.sql(HARMLESS);
    let failures = || world.pgpin().log().matches("could not read pg_locks").count();
    let before = failures();
    eventually("more audits", || failures() >= before + 4);
    assert_eq!(world.advisory_locks(true), 1);
    world.observe("GRANT SELECT ON pg_locks TO PUBLIC");
    world.expect_no_locks();
    assert!(owner.is_closed());
}
