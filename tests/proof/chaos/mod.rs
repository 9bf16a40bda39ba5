//! Many clients contend for a few locks through two instances while everything around them fails. Then the history is
//! checked.

mod contender;
mod faults;
mod history;
mod listener;
mod scene;
mod watch;

use std::thread;
use std::time::Instant;

use fastrand::Rng;

use self::faults::Saboteur;
use self::scene::{CLIENTS, KEYS, LEASE, POOL_SIZE, Scene};
use crate::support::message::query;
use crate::support::{Client, Cluster, Database, Link, Login, Pgpin, World, eventually, eventually_eq};
use crate::{fencing, setting};

const SCHEMA: &str = "
    CREATE TABLE counters (key int PRIMARY KEY, value bigint NOT NULL DEFAULT 0);
    CREATE TABLE ledger (id bigint, key int, token bigint, value bigint);
    CREATE FUNCTION take(key bigint) RETURNS boolean LANGUAGE sql AS 'SELECT pg_try_advisory_lock(key)';
    CREATE FUNCTION increment(id bigint, k int, token bigint) RETURNS void LANGUAGE sql AS '
        SELECT pgpin.check_fence(k, token);
        WITH counter AS (UPDATE counters SET value = value + 1 WHERE key = k RETURNING value)
        INSERT INTO ledger SELECT id, k, token, value FROM counter'";

#[test]
fn with_default_settings() {
    run("pinned_pool_size = 'auto'");
}

#[test]
fn with_convoys_forced_and_no_allowance() {
    run("convoys = 'forced'");
}

fn run(top: &str) {
    let (seed, faults) = (setting("PGPIN_SEED", 1), setting("PGPIN_FAULTS", 100));
    let listeners = setting("PGPIN_LISTENERS", 6);
    let mut cluster = Cluster::builder().conf("autovacuum = on\nlog_min_messages = fatal").start();
    let database = cluster.database();
    database.connect().sql(format!("{}{SCHEMA};{}", fencing::install_sql(), listener::SCHEMA));
    database.connect().sql(format!("INSERT INTO counters SELECT generate_series(0, {KEYS} - 1)"));
    let links = [(); 2].map(|()| Link::to(cluster.port));
    let mut instances = [0, 1].map(|index| {
        let builder = World::builder(POOL_SIZE).top(top).top(&format!("threads = {}", index + 1));
        let lease = format!("{}ms", LEASE.as_millis());
        let builder = ["lease", "queue", "connect"].iter().fold(builder, |builder, name| builder.timeout(name, &lease));
        Pgpin::toml(&builder.config(&database.name, links[index].port))
    });
    let scene = Scene::new(instances.each_ref().map(|pgpin| pgpin.login(&database.name)));
    let observer = Login::superuser(cluster.port, &database.name);

    let (began, mut random) = (Instant::now(), Rng::with_seed(seed));
    println!("PGPIN_SEED={seed}");
    let (dealt, elders) = thread::scope(|scope| {
        let (scene, _curtain) = (&scene, scene.running.until_dropped());
        for seat in 0..CLIENTS {
            let random = random.fork();
            scope.spawn(move || contender::contend(scene, seat, random));
        }
        for _ in 0..listeners {
            let random = random.fork();
            scope.spawn(move || listener::listen(scene, random));
        }
        scope.spawn(|| watch::for_stuck_locks(scene, &observer));
        let mut saboteur = Saboteur::new(scene, &mut cluster, &links, &mut instances, &observer, random.fork());
        scene.wait_for_a_write();
        let dealt = saboteur.deal(faults);
        scene.wait_for_a_write();
        let heard = scene.lock().history.notifications;
        eventually("a notification", || listeners == 0 || scene.lock().history.notifications > heard);
        (dealt, saboteur.take_elders())
    });

    let history = scene.into_history();
    println!("{faults} faults in {:.0?}: {dealt:?}\n{}", began.elapsed(), history.summary());
    elders.into_iter().for_each(|mut elder| assert!(elder.wait().success()));
    assert_nothing_is_left(&database, &instances);
    let violations = history.violations(&mut database.connect());
    assert!(
        violations.is_empty(),
        "{} violations:\n{}",
        violations.len(),
        violations[..violations.len().min(20)].join("\n")
    );
    instances.iter().for_each(crate::assert_clean_record);
}

/// Both pools can still be filled, and when they are, the server has no backend beside theirs.
fn assert_nothing_is_left(database: &Database, instances: &[Pgpin; 2]) {
    let mut admin = database.admin();
    eventually_eq("advisory locks", "0", || admin.sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"));
    let mut everyone = Vec::new();
    eventually("both pools to be filled", || {
        everyone.clear();
        let logins = instances.iter().flat_map(|pgpin| vec![pgpin.login(&database.name); POOL_SIZE]);
        everyone.extend(logins.map_while(|login| occupy(&login)));
        everyone.len() == 2 * POOL_SIZE
    });
    let others = "SELECT pid, state, query FROM pg_stat_activity WHERE usename = 'app' AND query NOT LIKE '%occupant%'";
    eventually_eq("backends beside the two control connections", None::<Vec<Vec<String>>>, || {
        Some(admin.query(others).rows()).filter(|rows| rows.len() > 2)
    });
}

fn occupy(login: &Login) -> Option<Client> {
    let mut client = login.try_connect().ok()?;
    client.try_query("BEGIN; SELECT 'occupant'").ok()?.error().is_none().then_some(client)
}

/// The statement is the only reply owed, so the error is all that tells the client from one that holds nothing.
#[test]
fn a_backend_killed_in_a_lone_query_ends_its_client() {
    let world = World::new(1);
    let mut client = world.connect();
    client.sql("SELECT 1");
    client.send(&[query("SELECT pg_sleep(600)")]);
    world.wait_until_blocked();
    let sleeper = "wait_event = 'PgSleep' AND datname = current_database()";
    world.observe(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {sleeper}"));
    assert_eq!(client.wait_for_close().expect("an error").code(), "57P01");
}
