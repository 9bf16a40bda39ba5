//! A replica that fails costs no read, serves nothing wrong, and is used again once it is fit.

use crate::scene::{self, ROWS, SERVER, Scene, blocked_on, configure, count, expect_only_primary, read_until_on};
use crate::support::message::query;
use crate::support::{Client, Cluster, Link, PASSWORD, Pgpin, World, eventually, eventually_eq};

/// Reads until pgpin has logged this reason, and then some more. The primary must answer them all.
fn expect_unfit(pgpin: &Pgpin, client: &mut Client, reason: &str, rows: usize) {
    eventually(reason, || {
        assert_eq!(count(client), ("primary".into(), rows));
        pgpin.log().contains(reason)
    });
    expect_only_primary(client, rows);
}

fn streaming_from(server: &Cluster) -> String {
    format!("host=127.0.0.1 port={} user=postgres password={PASSWORD}", server.port)
}

/// Ends the wait of a read that must have moved to the primary by then.
fn expect_rerun(scene: &Scene, client: &mut Client, mut locker: Client) {
    eventually_eq("reads that wait on the primary", 1, || blocked_on(&scene.primary));
    locker.sql("COMMIT");
    let reply = client.reply();
    assert_eq!((reply.tags().as_str(), reply.value().as_str()), ("TDCZ", "primary"));
}

#[test]
fn a_read_outlives_its_replica_which_is_used_again() {
    for end in [Cluster::stop, Cluster::crash] {
        let mut scene = Scene::new();
        let mut client = scene.reader();
        let locker = scene.block_on_replica(&mut client);
        end(&mut scene.replicas[0]);
        expect_rerun(&scene, &mut client, locker);
        client.sql("INSERT INTO t VALUES (0)");
        expect_only_primary(&mut client, ROWS + 1);
        scene.replicas[0].restart();
        read_until_on("replica", &mut client, ROWS + 1);
    }
}

#[test]
fn a_pause_lets_a_read_on_a_replica_finish() {
    let scene = Scene::new();
    let mut client = scene.reader();
    let mut locker = scene.block_on_replica(&mut client);
    let mut console = scene.world.pgpin().console();
    console.send(&[query("PAUSE")]);
    assert!(console.until("NZ").notices()[0].message().contains("waiting for 1 client"));
    locker.sql("COMMIT");
    scene.world.observe("CREATE TABLE flushed_too ()");
    assert_eq!(client.reply().value(), "replica");
    console.reply().ok();
}

#[test]
fn a_read_that_conflicts_with_recovery_runs_on_the_primary() {
    let scene = Scene::new();
    let mut client = scene.reader();
    let locker = scene.block_on_replica(&mut client);
    scene.world.observe("BEGIN; LOCK t; CREATE TABLE flushed_too (); COMMIT");
    expect_rerun(&scene, &mut client, locker);
    assert!(scene.replicas[0].log().contains("conflict with recovery"));
    read_until_on("replica", &mut client, ROWS);
}

#[test]
fn a_read_leaves_a_replica_that_has_gone_silent() {
    let primary = scene::primary();
    let replica = scene::standby(&primary, "replica");
    let link = Link::to(replica.port);
    let scene = Scene { world: scene::builder([link.port]).start_on(&primary), replicas: vec![replica], primary };
    let mut client = scene.reader();
    let locker = scene.block_on_replica(&mut client);
    link.set_stalled(true);
    expect_rerun(&scene, &mut client, locker);
    expect_only_primary(&mut client, ROWS);
    link.set_stalled(false);
    read_until_on("replica", &mut client, ROWS);
}

#[test]
fn a_read_does_not_wait_for_a_lock_whose_release_is_not_replayed() {
    let scene = Scene::new();
    let mut client = scene.reader();
    let mut locker = scene.block_on_replica(&mut client);
    scene.pause_replay();
    locker.sql("COMMIT");
    assert_eq!(client.reply().value(), "primary");
}

/// A checkpoint logs the lock again for the whole transaction, so the standby keeps it.
#[test]
fn nor_for_one_that_was_rolled_back_to_a_savepoint() {
    let scene = Scene::new();
    let mut client = scene.reader();
    let mut locker = scene.world.db.connect();
    locker.sql("BEGIN; SAVEPOINT a; LOCK t");
    scene.world.observe("CHECKPOINT");
    locker.sql("ROLLBACK TO a");
    scene.world.observe("CREATE TABLE flushed ()");
    eventually_eq("reads that have waited on the standby", true, || {
        assert_eq!(count(&mut client).1, ROWS);
        scene.world.pgpin().log().contains("held up by the replica")
    });
}

#[test]
fn a_pause_does_not_wait_for_such_a_read_either() {
    let scene = Scene::new();
    let mut client = scene.reader();
    let mut locker = scene.block_on_replica(&mut client);
    let mut console = scene.world.pgpin().console();
    console.send(&[query("PAUSE")]);
    console.until("N");
    scene.pause_replay();
    locker.sql("COMMIT");
    console.reply().ok();
    console.sql("RESUME");
    assert_eq!(client.reply().value(), "primary");
}

#[test]
fn a_read_that_an_administrator_ends_on_a_replica_stays_ended() {
    let scene = Scene::new();
    let mut client = scene.reader();
    let _locker = scene.block_on_replica(&mut client);
    scene.replicas[0]
        .admin()
        .sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event_type = 'Lock'");
    assert_eq!(client.wait_for_close().unwrap().code(), "57P01");
}

#[test]
fn a_replica_that_is_down_at_the_start_is_used_once_it_is_up() {
    let primary = scene::primary();
    let mut replica = scene::standby(&primary, "replica");
    replica.stop();
    let world = scene::builder([replica.port]).start_on(&primary);
    let mut client = world.connect();
    expect_unfit(world.pgpin(), &mut client, "it cannot be asked", ROWS);
    replica.restart();
    read_until_on("replica", &mut client, ROWS);
}

#[test]
fn a_replica_that_refuses_backends_costs_no_read() {
    let refuses = "connect_query = 'SELECT 1 / (NOT pg_is_in_recovery())::int'";
    let scene = Scene::with(&["replica"], |builder| builder.database(refuses));
    expect_unfit(scene.world.pgpin(), &mut scene.world.connect(), "cannot connect to the server", ROWS);
}

#[test]
fn neither_a_promoted_replica_nor_its_follower_serves() {
    let primary = scene::primary();
    let replica = scene::standby(&primary, "replica");
    let follower = scene::standby(&replica, "follower");
    let world = scene::builder([replica.port, follower.port]).start_on(&primary);
    let mut client = world.connect();
    ["replica", "follower"].into_iter().for_each(|server| read_until_on(server, &mut client, ROWS));
    replica.promote();
    let on = |server: &Cluster| world.db.login().address(([127, 0, 0, 1], server.port).into()).connect();
    on(&replica).sql("DELETE FROM t WHERE id < 100");
    eventually_eq("rows on the follower", ROWS - 99, || count(&mut on(&follower)).1);
    expect_unfit(world.pgpin(), &mut client, "it is not a standby", ROWS);
    // The primary's WAL now passes the follower's.
    for added in 1..=20 {
        world.observe("INSERT INTO t VALUES (0); UPDATE t SET id = id WHERE id < 20");
        assert_eq!(count(&mut client), ("primary".into(), ROWS + added));
    }
}

#[test]
fn a_standby_on_the_old_timeline_serves_only_once_it_follows_the_new_primary() {
    let mut old = scene::primary();
    let (new, replica) = (scene::standby(&old, "primary"), scene::standby(&old, "replica"));
    let builder = scene::builder([replica.port]).superuser_schema("GRANT pg_read_all_stats TO app");
    let world = builder.clone().start_on(&old);
    read_until_on("replica", &mut world.connect(), ROWS);
    let name = world.db.name.clone();
    old.crash();
    // The replica must have nothing that the new primary lacks, or it could not follow.
    configure(&new, "primary_conninfo", &streaming_from(&replica));
    let has_all =
        format!("SELECT pg_last_wal_replay_lsn() >= '{}'", replica.admin().sql("SELECT pg_last_wal_replay_lsn()"));
    eventually_eq("the new primary's replay", "t", || new.admin().sql(&has_all));
    new.promote();
    let pgpin = Pgpin::toml(&builder.config(&name, new.port));
    let mut client = pgpin.connect(&name);
    expect_unfit(&pgpin, &mut client, "it is on timeline 1, and the primary on 2", ROWS);
    configure(&replica, "primary_conninfo", &streaming_from(&new));
    read_until_on("replica", &mut client, ROWS);
}

#[test]
fn a_standby_of_another_cluster_never_serves() {
    let (primary, stranger) = (scene::primary(), Cluster::builder().conf("test.server = 'stranger'").start_unrelated());
    let replica = scene::standby(&stranger, "replica");
    let world = scene::builder([replica.port]).start_on(&primary);
    stranger.admin().sql(format!("CREATE DATABASE {}", world.db.name));
    expect_unfit(world.pgpin(), &mut world.connect(), "it belongs to another cluster", ROWS);
}

#[test]
fn a_replica_whose_settings_would_change_an_answer_serves_only_once_they_agree() {
    let scene = Scene::new();
    let mut client = scene.reader();
    configure(&scene.replicas[0], "extra_float_digits", "-3");
    eventually("the reason", || scene.world.pgpin().log().contains("its extra_float_digits is"));
    expect_only_primary(&mut client, ROWS);
    configure(&scene.primary, "extra_float_digits", "-3");
    read_until_on("replica", &mut client, ROWS);
}

#[test]
fn a_pool_that_prefers_a_standby_returns_to_it() {
    let primary = scene::primary();
    let mut replica = scene::standby(&primary, "replica");
    let hosts =
        format!("127.0.0.1:{},127.0.0.1:{}/postgres?target_session_attrs=prefer-standby", primary.port, replica.port);
    let pgpin = Pgpin::toml(&World::builder(2).config("postgres", 1).replace("127.0.0.1:1/postgres", &hosts));
    let (mut client, read) = (pgpin.connect("postgres"), format!("SELECT {SERVER}"));
    assert_eq!(client.sql(&read), "replica");
    replica.stop();
    assert_eq!(client.sql(&read), "primary");
    let mut holder = pgpin.connect("postgres");
    holder.sql("SELECT pg_advisory_lock(1)");
    replica.restart();
    eventually_eq("the server that answers", "replica", || client.sql(&read));
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(1)"), "t");
}
