//! What the console, the metrics, the page and the doctor say of replicas.

use crate::browser::Browser;
use crate::doctor::{findings, report};
use crate::page::{assert_legible, expect};
use crate::scene::{ROWS, Scene, builder, count, expect_only_primary, primary, standby};
use crate::support::{eventually_eq, free_port};
use crate::{cells, row, show};

#[test]
fn a_replica_is_shown_as_it_serves_falls_behind_and_is_promoted() {
    let scene = Scene::new();
    let (pgpin, mut browser, mut reader) = (scene.world.pgpin(), Browser::start(), scene.reader());
    let (mut console, replica) = (pgpin.console(), format!("127.0.0.1:{}", scene.replicas[0].port));
    let mut host = |port: u16| row(&mut console, "HOSTS", "port", &port.to_string());
    let metric = |name| pgpin.metric(name, &replica);
    eventually_eq("the replica", "standby serving NULL", || {
        count(&mut reader);
        cells(&host(scene.replicas[0].port), ["role", "replica_state", "reason"]).join(" ")
    });
    let shares = [scene.primary.port, scene.replicas[0].port].map(|port| host(port)["share"].parse::<f64>().unwrap());
    assert!(shares[1] > 0.0 && (shares[0] + shares[1] - 1.0).abs() < 0.002, "{shares:?}");
    assert!(metric("pgpin_replica_reads_total") >= 1.0 && metric("pgpin_replica_backends") >= 1.0);
    assert_eq!(pgpin.metric("pgpin_pool_size", ""), 3.0);
    let capacity = show(&mut pgpin.console(), "CAPACITY");
    assert_eq!(Vec::from_iter(capacity.iter().map(|row| &row["replica"])), ["NULL", &replica]);

    scene.pause_replay();
    reader.sql("INSERT INTO t VALUES (0)");
    expect_only_primary(&mut reader, ROWS + 1);
    eventually_eq("the replica", "behind", || {
        count(&mut reader);
        host(scene.replicas[0].port)["replica_state"].clone()
    });
    assert!(host(scene.primary.port)["stayed"].contains("behind ") && host(scene.replicas[0].port)["lag_bytes"] != "0");
    assert!(metric("pgpin_replica_serving") == 0.0 && metric("pgpin_replica_lag_bytes") > 0.0);
    assert!(
        pgpin.metric("pgpin_primary_reads_total", "behind") >= 1.0 && scene.world.counter("primary_reads.behind") >= 1
    );
    expect(
        &mut browser,
        pgpin,
        "#replicas",
        &[&format!("behind {replica}"), "% of reads", "lag", "stayed on the primary"],
    );
    assert_eq!(browser.texts("#pools h3 .badge"), [format!("replica {replica}")]);
    assert_legible(&mut browser);

    scene.replicas[0].promote();
    eventually_eq("the replica", "unfit", || {
        count(&mut reader);
        host(scene.replicas[0].port)["replica_state"].clone()
    });
    expect(&mut browser, pgpin, "#replicas", &["unfit", &host(scene.replicas[0].port)["reason"]]);
    assert_legible(&mut browser);
}

#[test]
fn a_read_that_runs_again_is_one_call_and_no_error() {
    let scene = Scene::new();
    let (mut console, mut reader) = (scene.world.pgpin().console(), scene.reader());
    let mut locker = scene.block_on_replica(&mut reader);
    console.query("RESET QUERIES").ok();
    scene.world.observe("BEGIN; LOCK t; CREATE TABLE flushed_too (); COMMIT");
    scene.world.wait_until_blocked();
    locker.sql("COMMIT");
    assert_eq!(reader.reply().value(), "primary");
    assert_eq!(cells(&row(&mut console, "QUERIES", "user", "app"), ["calls", "errors", "rows"]), ["1", "0", "1"]);
}

#[test]
fn the_doctor_tells_a_fit_replica_from_a_stranger_and_a_dead_one() {
    let (primary, stranger) = (primary(), primary());
    let db = primary.database();
    let (fit, dead) = (standby(&primary, "replica"), free_port());
    let report_on = |ports: &[u16]| report(&builder(ports.iter().copied()).config(&db.name, db.port), &[]);

    let healthy = report_on(&[fit.port]);
    let notes = findings(&healthy, "note", "replica");
    assert!(healthy["healthy"] == true && notes.len() == 2, "{healthy:#}");
    assert!(notes[0].to_string().contains("can serve reads") && notes[1].to_string().contains("hot_standby_feedback"));

    stranger.admin().sql(format!("CREATE DATABASE {}", db.name));
    let sick = report_on(&[fit.port, stranger.port, dead]);
    let problems = findings(&sick, "problem", "replica");
    let subjects = [stranger.port, dead].map(|port| format!("127.0.0.1:{port} for {}", db.name));
    assert_eq!(Vec::from_iter(problems.iter().map(|it| it["subject"].as_str().unwrap())), subjects, "{sick:#}");
    assert!(
        problems[0].to_string().contains("not a standby") && problems[1].to_string().contains("refused"),
        "{sick:#}"
    );
}

#[test]
fn a_dead_replica_is_in_red_and_is_not_an_outage() {
    let world = builder([free_port()]).start();
    let (mut browser, mut client) = (Browser::start(), world.connect());
    eventually_eq("the replica", 0.0, || {
        count(&mut client);
        world.pgpin().metric("pgpin_replica_serving", "")
    });
    expect(&mut browser, world.pgpin(), "#replicas", &["unfit", "refused"]);
    expect(&mut browser, world.pgpin(), "#state .badge", &["serving"]);
}
