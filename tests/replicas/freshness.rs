//! A read on a replica sees every commit that it must.

use crate::scene::{self, ROWS, Scene, configure, count, expect_only_primary, read_until_on};
use crate::support::message::query;
use crate::support::{Pgpin, eventually, eventually_eq};

const INSERT: &str = "INSERT INTO t VALUES (0)";

fn stale_for_an_hour(names: &[&str]) -> Scene {
    Scene::with(names, |builder| builder.database("replica_staleness = '1h'"))
}

#[test]
fn a_replica_that_lacks_a_commit_is_passed_over_until_it_has_it() {
    let scene = Scene::new();
    let mut client = scene.reader();
    let mut asynchronous = scene.world.db.connect();
    asynchronous.sql("SET synchronous_commit = off");
    for (earlier, writer) in
        [&mut scene.world.connect(), &mut scene.world.db.connect(), &mut asynchronous].into_iter().enumerate()
    {
        scene.pause_replay();
        writer.sql(INSERT);
        expect_only_primary(&mut client, ROWS + earlier + 1);
        scene.resume_replay();
        read_until_on("replica", &mut client, ROWS + earlier + 1);
    }
}

#[test]
fn a_commit_that_is_not_flushed_yet_is_seen() {
    let scene = Scene::new();
    configure(&scene.primary, "wal_writer_delay", "10s");
    let mut client = scene.reader();
    client.sql("SET synchronous_commit = off");
    for added in 1..=30 {
        client.sql(INSERT);
        assert_eq!(count(&mut client).1, ROWS + added);
    }
}

#[test]
fn wal_that_holds_no_commit_is_not_waited_for() {
    let scene = Scene::new();
    let (mut client, mut writer) = (scene.reader(), scene.world.db.connect());
    // The insert position is then just past the header of a new segment.
    scene.world.observe(&format!("{INSERT}; COMMIT; SELECT pg_switch_wal()"));
    read_until_on("replica", &mut client, ROWS + 1);
    scene.pause_replay();
    writer.sql(format!("BEGIN; {INSERT}"));
    read_until_on("replica", &mut client, ROWS + 1);
    writer.sql("COMMIT");
    expect_only_primary(&mut client, ROWS + 2);
}

#[test]
fn a_commit_that_awaits_a_synchronous_standby_is_not_shown() {
    let scene = Scene::new();
    let (mut client, mut writer) = (scene.reader(), scene.world.db.connect());
    configure(&scene.primary, "synchronous_standby_names", "absent");
    read_until_on("replica", &mut client, ROWS);
    writer.send(&[query(INSERT)]);
    let mut direct = scene.world.db.login().address(([127, 0, 0, 1], scene.replicas[0].port).into()).connect();
    eventually_eq("rows on the standby", ROWS + 1, || count(&mut direct).1);
    // A later transaction ends, so the commit is no longer the newest.
    scene.world.observe("BEGIN; SELECT txid_current(); ROLLBACK");
    (0..10).for_each(|_| expect_only_primary(&mut client, ROWS));
    configure(&scene.primary, "synchronous_standby_names", "");
    writer.reply().ok();
    read_until_on("replica", &mut client, ROWS + 1);
}

#[test]
fn staleness_covers_writes_made_elsewhere_and_none_made_here() {
    let scene = stale_for_an_hour(&["replica"]);
    let mut client = scene.reader();
    scene.pause_replay();
    scene.world.observe(INSERT);
    assert_eq!(count(&mut client), ("replica".into(), ROWS));
    // Through another pool.
    scene.world.login().user("postgres").connect().sql(INSERT);
    expect_only_primary(&mut client, ROWS + 2);
    expect_only_primary(&mut scene.world.connect(), ROWS + 2);
    scene.resume_replay();
    read_until_on("replica", &mut client, ROWS + 2);
}

#[test]
fn staleness_has_its_limit() {
    let scene = Scene::with(&["replica"], |builder| builder.database("replica_staleness = '300ms'"));
    let mut client = scene.reader();
    scene.pause_replay();
    scene.world.observe(INSERT);
    std::thread::sleep(std::time::Duration::from_millis(300));
    expect_only_primary(&mut client, ROWS + 1);
}

#[test]
fn under_staleness_a_session_never_loses_sight_of_a_commit() {
    let scene = stale_for_an_hour(&["replica", "second"]);
    let on = |server: &str| {
        let mut found = None;
        eventually("a client of that replica", || {
            let mut client = scene.world.connect();
            found = (count(&mut client).0 == server).then_some(client);
            found.is_some()
        });
        found.unwrap()
    };
    let (mut through_primary, mut through_second) = (on("replica"), on("second"));
    scene.pause_replay();
    scene.world.observe(INSERT);
    assert_eq!(through_primary.sql("SELECT count(*) FROM t WHERE pg_backend_pid() > 0"), (ROWS + 1).to_string());
    eventually_eq("rows", ROWS + 1, || count(&mut through_second).1);
    let Scene { mut replicas, world: _world, primary: _primary } = scene;
    replicas[1].crash();
    expect_only_primary(&mut through_second, ROWS + 1);
    expect_only_primary(&mut through_primary, ROWS + 1);
}

#[test]
fn under_staleness_a_write_through_the_process_before_a_takeover_is_seen() {
    let scene = stale_for_an_hour(&["replica"]);
    let (mut client, name) = (scene.reader(), &scene.world.db.name);
    // Its transaction keeps it in the old process while the new one clears the replica.
    client.sql("BEGIN; SELECT");
    let builder = scene::builder([scene.replicas[0].port]).database("replica_staleness = '1h'");
    let launch = Pgpin::launch().file("pgpin.toml", &builder.config(name, scene.primary.port)).arg("pgpin.toml");
    let new = launch.port(scene.world.port()).arg("--takeover").spawn();
    new.wait_for_log("ready");
    read_until_on("replica", &mut new.connect(name), ROWS);
    scene.pause_replay();
    client.sql(format!("{INSERT}; COMMIT"));
    eventually_eq("clients of the new process", 1, || {
        new.console().query("SHOW CLIENTS").ok().records().iter().filter(|it| it["database"] == *name).count()
    });
    expect_only_primary(&mut client, ROWS + 1);
}
