//! The rig itself: a test that relies on a fault is worth nothing if the fault does not happen.

use std::time::{Duration, Instant};

use crate::support::link::Fault;
use crate::support::message::query;
use crate::support::{Authority, Cluster, Failure, Link, Login, PgBouncer, eventually_eq};

#[test]
fn a_link_delays_forgets_and_cuts() {
    let db = Cluster::shared().database();
    let link = Link::to(db.port);
    let connect = || Login::new(link.port, &db.name).connect();

    let mut forgotten = connect();
    link.set_delay(Duration::from_millis(20));
    let start = Instant::now();
    forgotten.sql("SELECT pg_advisory_lock(1)");
    assert!(start.elapsed() >= Duration::from_millis(40));
    link.set_delay(Duration::ZERO);

    link.forget();
    forgotten.send(&[query("SELECT 1")]);
    assert_eq!(forgotten.reply_within(Duration::from_millis(100)), None);
    drop(forgotten);
    assert_eq!(connect().sql("SELECT pg_try_advisory_lock(1)"), "f");

    link.break_after("CREATE", Fault::Cut);
    assert_eq!(connect().try_query("CREATE TABLE t ()"), Err(Failure::Closed(None)));
    let mut direct = db.connect();
    eventually_eq("the table", "t", || direct.sql("SELECT to_regclass('t')"));
}

#[test]
fn a_cluster_serves_tls_survives_a_crash_and_feeds_a_standby() {
    let authority = Authority::new();
    let mut primary = Cluster::builder().tls(&authority, &authority.server()).start();
    let db = primary.database();
    let mut client = db.login().tls(authority.client_config(None)).channel_binding().connect();
    client.sql("CREATE TABLE t AS SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()");
    primary.crash();
    primary.restart();
    let standby = primary.standby();
    standby.promote();
    assert_eq!(Login::new(standby.port, &db.name).connect().sql("DELETE FROM t RETURNING ssl"), "t");
}

#[test]
fn pgbouncer_hands_one_clients_lock_to_the_next() {
    let db = Cluster::shared().database();
    let pgbouncer = PgBouncer::start(db.port, "transaction", 1, "");
    let (mut first, mut second) = (pgbouncer.connect(&db.name), pgbouncer.connect(&db.name));
    assert_eq!(first.sql("SELECT pg_try_advisory_lock(1)"), "t");
    assert_eq!(second.sql("SELECT pg_try_advisory_lock(1)"), "t");
}
