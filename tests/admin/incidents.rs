//! `SHOW HOSTS`, `SHOW ACTIVITY` and the gauges, during staged incidents.

use crate::support::message::query;
use crate::support::{Cluster, Pgpin, World, eventually, eventually_eq, free_port};
use crate::{cells, named, row, show};

#[test]
fn hosts_show_their_role_connections_and_last_error() {
    let mut primary = Cluster::start();
    let db = primary.database();
    let (standby, untried) = (primary.standby(), free_port());
    let tables = format!(
        "[databases.reports]\nurl = 'postgres://127.0.0.1:{}/{}'\n[databases.unused]\nurl = 'postgres://127.0.0.1:{untried}'",
        standby.port, db.name
    );
    let pgpin = Pgpin::toml(&World::builder(2).tables(&tables).config(&db.name, db.port));
    let mut clients = [&db.name, &db.name, "reports"].map(|database| pgpin.connect(database));
    clients.iter_mut().for_each(|client| drop(client.sql("BEGIN; SELECT 1")));
    let mut console = pgpin.console();
    let mut host = |port: u16| row(&mut console, "HOSTS", "port", &port.to_string());
    let mut summary = |port| cells(&host(port), ["addr", "state", "role", "backends", "own_connections"]).join(" ");
    eventually_eq("the primary", "127.0.0.1 up primary 2 1", || summary(db.port));
    eventually_eq("the standby", "127.0.0.1 up standby 1 1", || summary(standby.port));
    assert_eq!(summary(untried), "NULL unknown NULL 0 0");

    primary.stop();
    standby.promote();
    eventually_eq("the promoted standby", "127.0.0.1 up primary 1 1", || summary(standby.port));
    eventually_eq("the old primary", "127.0.0.1 failing primary 0 0", || {
        drop(pgpin.login(&db.name).try_connect());
        summary(db.port)
    });
    assert!(host(db.port)["last_error"].contains("refused"), "{:?}", host(db.port));
}

#[test]
fn activity_says_what_each_client_runs_and_waits_for() {
    let world = World::builder(2).schema("CREATE TABLE t ()").start();
    let mut console = world.pgpin().console();
    let [mut idler, mut reader, mut late, _bystander] =
        ["idler", "reader", "late", "bystander"].map(|it| named(&world, it));
    idler.sql("BEGIN; LOCK t");
    reader.send(&[query("SELECT 'hunter2' FROM t")]);
    world.wait_until_blocked();
    late.send(&[query("BEGIN; SELECT 1")]);
    world.wait_for_queue(1);

    let id = row(&mut console, "ACTIVITY", "application_name", "idler")["client_id"].clone();
    let expected = [
        "idler|idle in transaction|NULL|NULL".to_owned(),
        format!("reader|active|relation public.t in {}|client {id}", world.db.name),
        "late|waiting for a backend|pool_size = 2 is reached|NULL".to_owned(),
    ];
    eventually_eq("the activity", expected, || {
        let rows = show(&mut console, "ACTIVITY");
        rows.iter()
            .map(|row| cells(row, ["application_name", "state", "wait", "blocked_by"]).join("|"))
            .collect::<Vec<_>>()
    });
    assert_eq!(row(&mut console, "ACTIVITY", "application_name", "reader")["statement"], "SELECT ? FROM t");

    let metric = |name| world.pgpin().metric(name, "");
    eventually_eq("blocked clients", 1.0, || metric("pgpin_blocked_clients"));
    assert!(metric("pgpin_oldest_idle_transaction_seconds") >= 1.0);
    idler.sql("COMMIT");
    reader.reply().ok();
    late.reply().ok();
    late.sql("COMMIT");
    eventually("calm", || metric("pgpin_blocked_clients") + metric("pgpin_oldest_idle_transaction_seconds") == 0.0);
}

#[test]
fn the_pinned_allowance_shows_in_the_console_the_metrics_and_the_page() {
    let world = World::builder(2).top("pinned_pool_size = 2").start();
    let mut console = world.pgpin().console();
    let mut holders = [(); 4].map(|()| world.connect());
    for (key, holder) in holders.iter_mut().enumerate() {
        holder.send(&[query(format!("SELECT pg_try_advisory_lock({key})"))]);
        if key < 3 {
            holder.reply().ok();
        }
    }
    let mut capacity = |columns| cells(&row(&mut console, "CAPACITY", "user", "app"), columns).join("|");
    eventually_eq("the queue", "2|2|1", || capacity(["pinned_pool_size", "pinned_allowance", "waiting"]));
    let mut transactions = world.crowd_of(1, "SELECT 1");
    eventually_eq("the backends", "2|2|2", || capacity(["pool_size", "pool_backends", "pinned_backends"]));
    assert_eq!(["pgpin_pinned_allowance", "pgpin_pinned_backends"].map(|it| world.pgpin().metric(it, "")), [2.0; 2]);
    assert!(world.pgpin().http_get("/").1.contains("2 of 2 in use · 2 of 2 pinned outside"));
    transactions.vacate_other_than("none");
    eventually_eq("the wait", "app|1|the pinned allowance of 2 is spent", || capacity(["user", "waiting", "wait"]));
}

#[test]
fn the_waits_of_clients_that_give_up_are_in_the_histogram() {
    let world = World::new(1);
    let metric = |name| world.pgpin().metric(name, "");
    let _crowd = world.crowd("SELECT 1");
    let [mut canceller, mut leaver] = [(); 2].map(|()| world.connect());
    let before = ["pgpin_queue_wait_seconds_count", "pgpin_wait_seconds_total"].map(metric);
    canceller.send(&[query("SELECT 1")]);
    leaver.send(&[query("SELECT 1")]);
    world.wait_for_queue(2);
    eventually("a wait", || metric("pgpin_oldest_wait_seconds") >= 0.2);
    canceller.cancel();
    assert_eq!(canceller.reply().outcome(), "57014");
    leaver.crash();
    eventually_eq("the waits", before[0] + 2.0, || metric("pgpin_queue_wait_seconds_count"));
    assert!(metric("pgpin_wait_seconds_total") >= before[1] + 0.2);
}
