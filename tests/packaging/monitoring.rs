//! deploy/alerts.yml and deploy/dashboard.json, against a real Prometheus that scrapes staged incidents.

use std::fs;

use serde_json::Value;

use crate::in_checkout;
use crate::prometheus::Prometheus;
use crate::support::link::Admission;
use crate::support::message::query;
use crate::support::{Client, Cluster, World, eventually_eq, free_port};

/// A Prometheus that has seen a pool at rest, and a client of that pool.
fn watch(world: &World) -> (Prometheus, Client) {
    let mut client = world.connect();
    client.sql("SELECT 1");
    (Prometheus::scraping(world.pgpin()), client)
}

#[test]
fn every_alert_has_an_incident_here() {
    let rules = fs::read_to_string(in_checkout("deploy/alerts.yml")).unwrap();
    let names: Vec<_> = rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!names.is_empty());
    for name in names {
        assert!(include_str!("monitoring.rs").contains(&format!("expect_alert(\"{name}\")")), "{name}");
    }
}

#[test]
fn ordinary_work_fills_every_panel_and_raises_no_alert() {
    let primary = Cluster::start();
    let standby = primary.standby();
    let world =
        World::builder(2).database(&format!("replicas = ['postgres://127.0.0.1:{}']", standby.port)).start_on(&primary);
    let (prometheus, mut client) = watch(&world);
    let mut waiters = [world.connect(), world.connect()];
    let crowd = world.crowd("SELECT txid_current()");
    waiters.iter_mut().for_each(|waiter| waiter.send(&[query("SELECT 1")]));
    world.wait_for_queue(waiters.len());
    drop(crowd);
    waiters.iter_mut().for_each(|waiter| assert_eq!(waiter.reply().value(), "1"));
    client.sql("SELECT pg_advisory_lock(1)");

    let dashboard: Value = serde_json::from_slice(&fs::read(in_checkout("deploy/dashboard.json")).unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    let targets: Vec<_> = panels.flat_map(|panel| panel["targets"].as_array().unwrap()).collect();
    assert!(targets.len() > 20);
    for target in targets {
        let expression = target["expr"].as_str().unwrap().replace("$__rate_interval", "5m").replace("$instance", ".*");
        let series = prometheus.expect_series(&expression.replace("$database", &world.db.name).replace("$user", "app"));
        for placeholder in target["legendFormat"].as_str().unwrap_or_default().split("{{").skip(1) {
            assert!(series[0][placeholder.split_once("}}").unwrap().0].is_string(), "the legend of {expression}");
        }
    }
    for variable in dashboard["templating"]["list"].as_array().unwrap().iter().filter(|it| it["type"] == "query") {
        let arguments = variable["query"].as_str().unwrap().trim_start_matches("label_values(").trim_end_matches(')');
        let (metric, label) = arguments.split_once(", ").unwrap();
        assert!(prometheus.expect_series(metric)[0][label].is_string(), "{arguments}");
    }
    eventually_eq("alerts", 0, || prometheus.incidents().len());
}

#[test]
fn postgres_and_then_pgpin_go_away() {
    let mut world = World::builder(2).timeout("lease", "6s").link().start();
    let (prometheus, mut holder) = watch(&world);
    let mut other = world.connect();
    holder.sql("SELECT pg_advisory_lock(1)");
    world.link().set_admission(Admission::Close);
    world.link().forget();
    prometheus.expect_alert("PgpinLostLease");
    other.send(&[query("SELECT 1")]);
    prometheus.expect_alert("PgpinCannotReachPostgres");
    world.pgpin_mut().process.end();
    prometheus.expect_alert("PgpinDown");
}

#[test]
fn an_idle_transaction_fills_the_pool_and_clients_pile_up() {
    let world = World::builder(1).timeout("queue", "2s").top("limits.clients = 5").start();
    let (prometheus, mut holder) = watch(&world);
    let mut others = [(); 4].map(|()| world.connect());
    holder.sql("BEGIN; SELECT txid_current()");
    assert_eq!(others[0].query("SELECT 1").outcome(), "53300");
    prometheus.expect_alert("PgpinPoolIsFull");
    prometheus.expect_alert("PgpinPoolIsMostlyHeldIdle");
    prometheus.expect_alert("PgpinNearClientLimit");
}

#[test]
fn a_replica_is_down() {
    let world = World::builder(2).database(&format!("replicas = ['postgres://127.0.0.1:{}']", free_port())).start();
    let (prometheus, mut client) = watch(&world);
    client.sql("SELECT 1");
    prometheus.expect_alert("PgpinReplicaIsNotServing");
    assert_eq!(world.pgpin().metric("pgpin_failed_dials_total", ""), 0.0);
}

#[test]
fn a_client_waits_long_for_a_backend() {
    let world = World::builder(1).timeout("queue", "off").start();
    let (prometheus, mut holder) = watch(&world);
    let mut waiter = world.connect();
    holder.sql("BEGIN; SELECT txid_current()");
    waiter.send(&[query("SELECT 1")]);
    prometheus.expect_series("pgpin_oldest_wait_seconds > 1");
    holder.sql("COMMIT");
    prometheus.expect_alert("PgpinQueueIsSlow");
}

#[test]
fn a_lock_is_awaited_in_postgres_and_unlocked_by_the_wrong_connection() {
    let world = World::new(4);
    let (prometheus, mut holder) = watch(&world);
    holder.sql("SELECT pg_advisory_lock(1)");
    let mut waiter = world.connect();
    waiter.send(&[query("BEGIN; SELECT pg_advisory_xact_lock(1)")]);
    world.wait_until_blocked();
    prometheus.expect_alert("PgpinLockMayBeStuck");
    assert_eq!(world.connect().sql("SELECT pg_advisory_unlock(1)"), "f");
    prometheus.expect_alert("PgpinUnlockFromWrongConnection");
}

#[test]
fn pgpin_ends_a_blocker_and_finds_a_stray_lock() {
    const HARMLESS: &str = "SELECT 'nothing to see ..'";
    let world = World::builder(4).schema("CREATE TABLE t ()").timeout("idle_blocker", "1s");
    let world = world.top("audit_interval = \"200ms\"").link().start();
    let (prometheus, mut blocker) = watch(&world);
    blocker.sql("BEGIN; LOCK t");
    world.connect().sql("SELECT count(*) FROM t");
    prometheus.expect_alert("PgpinEndedIdleBlocker");

    world.link().rewrite(HARMLESS, "SELECT pg_advisory_lock(7)");
    let mut owner = world.connect();
    owner.sql(HARMLESS);
    prometheus.expect_alert("PgpinFoundStrayLock");
}
