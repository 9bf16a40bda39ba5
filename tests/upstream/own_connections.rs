//! How many connections pgpin keeps for itself, and what it does where there is no room for them.

use std::collections::HashSet;
use std::thread::{self, sleep};

use pgpin::upstream::Room;

use crate::dialer::{Dialer, scene, to_map, url};
use crate::scene::{CONTROL, LEASE, PAST_THE_LEASE, after, blocked, expect_end, leased};
use crate::support::link::Fault;
use crate::support::message::query;
use crate::support::{Cluster, PASSWORD, Pgpin, World, eventually, eventually_eq};

fn control_roles(world: &World) -> String {
    let here = "datname = current_database()";
    world.observe(&format!(
        "SELECT coalesce(string_agg(usename, ' '), '') FROM pg_stat_activity WHERE {here} AND {CONTROL}"
    ))
}

#[test]
fn the_roles_of_a_database_share_one_control_connection() {
    let world = World::builder(2).timeout("server_idle", "4s").start();
    let [mut app, mut other, mut postgres] =
        ["app", "other", "postgres"].map(|user| world.login().user(user).param("DateStyle", "German").connect());
    [&mut app, &mut other, &mut postgres].into_iter().for_each(|client| drop(client.sql("BEGIN; SELECT 1")));
    eventually("one control connection", || control_roles(&world).split_whitespace().count() == 1);

    // Each role's defaults are watched, and its own privileges decide what its clients may set.
    world.observe(&format!("ALTER ROLE other IN DATABASE {} SET TimeZone = 'Asia/Tokyo'", world.db.name));
    eventually_eq("the zone", "Asia/Tokyo", || world.login().user("other").connect().parameters["TimeZone"].clone());
    world.login().user("postgres").param("log_statement", "all").connect();
    assert_eq!(world.login().user("other").param("log_statement", "all").refusal().code(), "42501");

    // It passes to a role that is still in use.
    drop((app, postgres));
    eventually_eq("the control connection's role", "other", || control_roles(&world));
}

#[test]
fn a_role_that_does_not_own_the_control_connection_keeps_its_lease_and_has_its_orphans_ended() {
    let world = leased(3).start();
    let _first = after(&world, "BEGIN; SELECT 1");
    let [mut healthy, mut unlucky] = [1, 2].map(|key| {
        let mut client = world.login().user("other").connect();
        client.sql(format!("SELECT pg_advisory_lock({key})"));
        client
    });
    eventually_eq("the control connection's role", "app", || control_roles(&world));
    let port = unlucky.sql("SELECT inet_client_port()");
    healthy.send(&[query(format!("SELECT 1 FROM pg_sleep({})", (PAST_THE_LEASE + LEASE / 2).as_secs()))]);
    world.link().break_flow(port.parse().unwrap(), Fault::Forget);
    expect_end(&mut unlucky, "08006", "lease");
    assert_eq!(healthy.reply().value(), "1");
    eventually_eq("advisory locks", 1, || world.advisory_locks(true));

    healthy.send(&[query("SELECT pg_sleep(600)")]);
    world.wait_until_blocked();
    world.link().forget();
    assert!(healthy.wait_for_close().is_some());
    world.expect_no_locks();
}

#[test]
fn a_blocker_is_told_only_what_its_own_role_may_see() {
    let world =
        World::builder(2).timeout("idle_blocker", "1s").schema("CREATE TABLE t (); GRANT ALL ON t TO other").start();
    let mut superuser = world.login().user("postgres").connect();
    superuser.sql("SELECT pg_advisory_lock(7)");
    eventually_eq("the control connection's role", "postgres", || control_roles(&world));
    let mut idler = after(&world, "BEGIN; LOCK t");
    idler.send(&[query("SELECT pg_advisory_xact_lock(7)")]);
    world.wait_until_blocked();
    let _own = blocked(&world, world.db.connect(), "SELECT 1 AS familiar FROM t");
    let _foreign = blocked(&world, world.db.login().user("other").connect(), "SELECT 1 AS private FROM t");
    superuser.sql("SELECT pg_advisory_unlock(7)");
    idler.reply().ok();
    let error = expect_end(&mut idler, "55006", "idle_blocker");
    assert!(error.detail().contains("familiar") && !error.detail().contains("private"), "{error:?}");
}

#[test]
fn a_role_with_one_connection_is_served_and_its_catalog_watched() {
    let cluster = Cluster::start();
    let db = cluster.database();
    let mut admin = db.admin();
    admin.sql("ALTER ROLE app CONNECTION LIMIT 1");
    let pgpin = Pgpin::url(&url(cluster.port, &db.name));
    let mut first = pgpin.connect(&db.name);
    assert_eq!(first.sql("SELECT 1"), "1");

    // The password is checked again after five seconds, and these settings are new.
    admin.sql("CREATE FUNCTION take() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(7)'");
    admin.sql("CREATE VIEW harmless AS SELECT take()::text; GRANT SELECT ON harmless TO app");
    sleep(2 * LEASE);
    let mut second = pgpin.login(&db.name).param("DateStyle", "German").connect();
    assert_eq!(second.parameters["DateStyle"], "German, DMY");
    second.sql("TABLE harmless");
    first.send(&[query("SELECT pg_advisory_unlock(7)")]);
    assert!(first.reply_within(LEASE / 6).is_none(), "the only backend is pinned");
    assert_eq!(second.sql("SELECT pg_advisory_unlock(7)"), "t");
    assert_eq!(first.reply().value(), "f");

    admin.sql("ALTER ROLE app SET TimeZone = 'Asia/Tokyo'");
    eventually_eq("a new session's zone", "Asia/Tokyo", || pgpin.connect(&db.name).sql("SHOW TimeZone"));
}

#[test]
fn room_is_four_fifths_of_each_limit_less_every_session() {
    let cluster = Cluster::builder().conf("max_connections = 53\nsuperuser_reserved_connections = 3").start();
    let mut admin = cluster.admin();
    let dialer = Dialer::new(&url(cluster.port, "postgres"));
    dialer.upstream.set_active(true);
    let room = || dialer.run(dialer.upstream.room()).unwrap();
    // The administrator and the control connection.
    eventually_eq("the room", Room { server: 38, database: None, role: None }, room);
    admin.sql("ALTER ROLE app CONNECTION LIMIT 5; ALTER DATABASE postgres CONNECTION LIMIT 10");
    let _backends = [(); 4].map(|()| dialer.dial().unwrap());
    eventually_eq("the room", Room { server: 34, database: Some(2), role: Some(-1) }, room);
    assert_eq!(dialer.upstream.connection_limit(), Some(5));
}

#[test]
fn a_listener_is_named_and_takes_the_control_connections_place() {
    let (db, dialer) = scene();
    let mut admin = db.admin();
    let names = "SELECT string_agg(application_name, ',') FROM pg_stat_activity \
        WHERE datname = current_database() AND usename = 'app'";
    dialer.upstream.set_active(true);
    dialer.greet(&[]).unwrap();
    // The first login also probes the server, on connections that must not count.
    eventually_eq("pgpin's connections", "pgpin control", || admin.sql(names));
    admin.sql(format!("ALTER DATABASE {} CONNECTION LIMIT 2", db.name));
    let (listener, _permit) = dialer.run(dialer.upstream.dial_listener(b"LATIN1")).unwrap();
    assert_eq!(to_map(&listener.reported)["client_encoding"], "LATIN1");
    assert_eq!(dialer.refusal().code().to_string(), "53300");
    eventually_eq("pgpin's connections", "pgpin listen", || admin.sql(names));
}

#[test]
fn many_roles_stay_within_one_cap_with_all_of_pgpins_connections() {
    const CAP: usize = 3;
    let cluster = Cluster::start();
    let roles: Vec<_> = (0..8).map(|number| format!("role_{number}")).collect();
    let db = cluster.database();
    let mut admin = db.admin();
    roles.iter().for_each(|role| drop(admin.sql(format!("CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'"))));
    let pgpin = Pgpin::toml(&format!(
        "listen = ['127.0.0.1:{{port}}']\nauth.method = 'postgres'\n[databases.db]\nurl = '{}'\nmax_backends = {CAP}",
        url(cluster.port, &db.name)
    ));
    // A backend that pgpin has closed may take a moment to exit, so only those that last are counted.
    let mut pids = || -> HashSet<_> {
        admin.query("SELECT pid FROM pg_stat_activity WHERE usename LIKE 'role%'").rows().into_iter().collect()
    };
    let mut most = 0;
    thread::scope(|scope| {
        let work = |role| {
            let mut client = pgpin.login("db").user(role).param("DateStyle", "German").connect();
            (0..5).for_each(|_| assert_eq!(client.sql("SELECT current_user FROM pg_sleep(0.2)"), role));
        };
        let clients: Vec<_> = roles.iter().map(|role| scope.spawn(move || work(role))).collect();
        while !clients.iter().all(|client| client.is_finished()) {
            let before = pids();
            sleep(LEASE / 20);
            most = most.max(pids().intersection(&before).count());
        }
    });
    assert!((1..=CAP).contains(&most), "{most} connections");
}

#[test]
fn under_a_full_cap_the_catalog_is_watched_on_borrowed_backends_until_the_pool_goes_idle() {
    let world = World::builder(2).database("max_backends = 2").timeout("server_idle", "5s").start();
    let mut crowd = world.crowd("SELECT 1");
    assert_eq!(control_roles(&world), "");
    crowd.vacate_other_than("none");
    world.observe("CREATE FUNCTION fresh() RETURNS int LANGUAGE sql AS 'SELECT 1'");
    eventually("pgpin's query on a backend", || {
        world.sessions(&format!("NOT {CONTROL} AND query LIKE '%pg_%' AND state = 'idle'")) > 0
    });
    drop(crowd);
    eventually_eq("pgpin's connections", 0, || world.sessions("usename = 'app'"));
}
