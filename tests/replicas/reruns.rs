//! What runs again when the primary fails it, and what must not.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::scene::{self, SERVER, blocked_on, configure};
use crate::support::message::{extended, query, sync};
use crate::support::{Client, Cluster, Pgpin, World, eventually, eventually_eq};

const READ: &str = "SELECT count(*) FROM gate";

fn world(cluster: &Cluster, convoys: &str) -> World {
    World::builder(3)
        .schema("CREATE TABLE gate (id int)")
        .top(&format!("convoys = '{convoys}'"))
        .link()
        .start_on(cluster)
}

/// A client whose request waits for a lock, and the holder of that lock.
fn blocked(cluster: &Cluster, world: &World, request: &[Vec<u8>]) -> (Client, Client) {
    let (mut client, mut locker) = (world.connect(), world.db.connect());
    client.sql(READ);
    locker.sql("BEGIN; LOCK gate");
    client.send(request);
    eventually_eq("requests that wait", 1, || blocked_on(cluster));
    (client, locker)
}

fn blocked_pid(world: &World) -> String {
    world.observe("SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock'")
}

#[test]
fn a_read_runs_again_after_a_clean_restart() {
    let mut cluster = Cluster::start();
    for (convoys, request, tags) in
        [("on", vec![query(READ)], "TDCZ"), ("forced", vec![extended(READ, &[]), sync()], "12DCZ")]
    {
        let world = world(&cluster, convoys);
        let (mut client, _locker) = blocked(&cluster, &world, &request);
        cluster.restart();
        let reply = client.reply();
        assert_eq!((reply.tags().replace('T', ""), reply.value()), (tags.replace('T', ""), "0".into()));
    }
}

#[test]
fn the_start_of_an_answer_that_came_with_the_shutdown_is_not_sent_twice() {
    let mut cluster = Cluster::start();
    // The function takes its lock only once the row has been described.
    let function =
        "CREATE FUNCTION late() RETURNS bigint STABLE LANGUAGE plpgsql AS 'BEGIN RETURN count(*) FROM gate; END'";
    for convoys in ["on", "forced"] {
        let builder = World::builder(3).schema("CREATE TABLE gate (id int)").schema(function);
        let world = builder.top(&format!("convoys = '{convoys}'")).start_on(&cluster);
        let (mut client, _locker) = blocked(&cluster, &world, &[query("SELECT late()")]);
        cluster.restart();
        assert_eq!(client.reply().tags(), "TDCZ");
    }
}

#[test]
fn a_read_runs_again_after_a_lost_link_but_only_once() {
    let cluster = Cluster::start();
    for convoys in ["on", "forced"] {
        let world = world(&cluster, convoys);
        for cuts in [1, 2] {
            let (mut client, mut locker) = blocked(&cluster, &world, &[query(READ)]);
            let first = blocked_pid(&world);
            world.link().cut();
            let others = format!("wait_event_type = 'Lock' AND pid <> {first}");
            eventually_eq("reads that run again", 1, || world.sessions(&others));
            if cuts == 2 {
                world.link().cut();
                assert_eq!(client.wait_for_close().unwrap().code(), "08006");
            }
            locker.sql("COMMIT");
            if cuts == 1 {
                assert_eq!(client.reply().value(), "0");
            }
        }
    }
}

#[test]
fn a_read_that_an_administrator_ends_stays_ended() {
    let cluster = Cluster::start();
    for convoys in ["on", "forced"] {
        let world = world(&cluster, convoys);
        let (mut client, _locker) = blocked(&cluster, &world, &[query(READ)]);
        world.observe(&format!("SELECT pg_terminate_backend({})", blocked_pid(&world)));
        assert_eq!(client.wait_for_close().unwrap().code(), "57P01");
    }
}

#[test]
fn a_read_does_not_run_again_after_a_crash() {
    for (convoys, is_the_cause) in [("on", true), ("forced", true), ("on", false)] {
        let mut cluster = Cluster::start();
        let world = world(&cluster, convoys);
        let (mut client, _locker) = blocked(&cluster, &world, &[query(READ)]);
        if is_the_cause {
            kill(Pid::from_raw(blocked_pid(&world).parse().unwrap()), Signal::SIGKILL).unwrap();
        } else {
            cluster.crash();
            cluster.restart();
        }
        assert_eq!(client.wait_for_close().unwrap().code(), "08006");
    }
}

#[test]
fn a_read_on_any_of_several_standbys_stays_ended_by_an_administrator_or_a_crash() {
    let primary = scene::primary();
    primary.admin().sql("CREATE TABLE gate (); GRANT SELECT ON gate TO app");
    let standbys = ["first", "second"].map(|name| scene::standby(&primary, name));
    let hosts =
        format!("127.0.0.1:{},127.0.0.1:{}/postgres?load_balance_hosts=random", standbys[0].port, standbys[1].port);
    let pgpin = Pgpin::toml(&World::builder(2).config("postgres", 1).replace("127.0.0.1:1/postgres", &hosts));
    let mut locker = primary.admin();
    locker.sql("BEGIN; LOCK gate");
    primary.admin().sql("CREATE TABLE flushed ()");
    for standby in &standbys {
        eventually_eq("the lock", "1", || {
            standby.admin().sql("SELECT count(*) FROM pg_locks WHERE mode = 'AccessExclusiveLock'")
        });
    }
    let end_a_read = |signal, code| {
        let mut client = pgpin.connect("postgres");
        client.send(&[query(READ)]);
        eventually_eq("reads that wait", 1, || standbys.iter().map(blocked_on).sum::<usize>());
        let index = usize::from(blocked_on(&standbys[0]) == 0);
        let pid = standbys[index].admin().sql("SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock'");
        kill(Pid::from_raw(pid.parse().unwrap()), signal).unwrap();
        assert_eq!(client.wait_for_close().unwrap().code(), code);
        index
    };
    let mut was_used = [false; 2];
    eventually("a read on each", || {
        was_used[end_a_read(Signal::SIGTERM, "57P01")] = true;
        was_used == [true; 2]
    });
    end_a_read(Signal::SIGKILL, "08006");
}

#[test]
fn a_function_that_a_demoted_primary_stops_half_way_does_not_run_again() {
    let cluster = Cluster::start();
    let function = "CREATE FUNCTION f() RETURNS void LANGUAGE plpgsql AS 'BEGIN INSERT INTO gate VALUES (1); END'";
    let world =
        World::builder(1).schema("CREATE TABLE gate (id int); CREATE SEQUENCE s").schema(function).start_on(&cluster);
    let (name, builder) = (&world.db.name, World::builder(1).timeout("lease", "10min"));
    let url = format!("/{name}?target_session_attrs=read-write\"");
    let pgpin = Pgpin::toml(&builder.config(name, cluster.port).replace(&format!("/{name}\""), &url));
    let mut client = pgpin.connect(name);
    client.sql(READ);
    configure(&cluster, "default_transaction_read_only", "on");
    for sql in ["SELECT f()", "SELECT nextval('s')"] {
        assert_eq!(client.query(sql).outcome(), "25006");
    }
}

#[test]
fn neither_a_write_nor_a_holders_read_runs_again() {
    let mut cluster = Cluster::start();
    for first in ["INSERT INTO gate VALUES (1)", "BEGIN", "SELECT pg_advisory_lock(1)"] {
        let world = world(&cluster, "on");
        let (mut client, _locker) = blocked(&cluster, &world, &[query(first), query(READ)]);
        cluster.restart();
        assert_eq!(client.wait_for_close().unwrap().code(), "57P01", "{first}");
    }
}

#[test]
fn a_write_that_a_demoted_primary_refuses_runs_on_the_new_one() {
    let old = scene::primary();
    old.admin().sql("CREATE TABLE log (server text); GRANT ALL ON log TO app");
    let new = scene::standby(&old, "new");
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}/postgres?target_session_attrs=read-write", old.port, new.port);
    // With so long a lease, no poll finds the demotion first.
    let config = World::builder(2).timeout("lease", "10min").config("postgres", 1);
    let pgpin = Pgpin::toml(&config.replace("127.0.0.1:1/postgres", &hosts));
    let (mut client, write) =
        (pgpin.connect("postgres"), format!("INSERT INTO log VALUES ({SERVER}) RETURNING server"));
    assert_eq!(client.sql(&write), "primary");

    let mut reader = pgpin.login("postgres").param("default_transaction_read_only", "on").connect();
    assert_eq!(reader.query(&write).outcome(), "25006");
    assert_eq!(client.sql(&write), "primary");

    new.promote();
    configure(&old, "default_transaction_read_only", "on");
    assert_eq!(client.sql(&write), "new");
    assert_eq!(client.parameters["default_transaction_read_only"], "off");
    assert_eq!(new.admin().sql("SELECT count(*) FROM log WHERE server = 'new'"), "1");
}
