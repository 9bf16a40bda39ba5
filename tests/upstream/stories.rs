//! Five outages, each shown first without pgpin and then with it, under default settings but for shorter durations.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::scene::{CONTROL, LEASE, PAST_THE_LEASE, after, assert_contains, expect_end, leased};
use crate::support::link::Admission;
use crate::support::message::query;
use crate::support::{Client, Link, Login, Pgpin, World, eventually, eventually_eq, output_of};

const MOMENT: Duration = Duration::from_millis(500);

#[test]
fn a_cron_job_behind_a_proxy_that_drops_idle_links() {
    let world = leased(2).start();
    let cloud = Link::to(world.db.port);
    [&cloud, world.link()].iter().for_each(|link| link.forget_idle_after(LEASE * 2 / 3));
    let mut direct = Login::new(cloud.port, &world.db.name).connect();
    direct.sql("SELECT pg_advisory_lock(1)");
    let mut job = after(&world, "SELECT pg_advisory_lock(2)");
    sleep(PAST_THE_LEASE);

    direct.send(&[query("SELECT pg_advisory_unlock(1)")]);
    assert_eq!(direct.reply_within(MOMENT), None);
    direct.crash();
    assert_eq!(job.sql("SELECT pg_advisory_unlock(2)"), "t");

    job.sql("SELECT pg_advisory_lock(2)");
    world.link().set_admission(Admission::Ignore);
    world.link().forget();
    eventually_eq("the next run's try-lock", "t", || world.observe("SELECT pg_try_advisory_lock(2)"));
    expect_end(&mut job, "08006", "lease = 3s");
    assert_eq!(world.observe("SELECT pg_try_advisory_lock(1)"), "f", "the direct job's lock is still stuck");
}

#[test]
fn an_unlock_through_another_connection_of_the_jobs_pool() {
    let world = World::new(3);
    let warnings = |login: Login, key: &str| {
        let mut holder = login.clone().param("application_name", "nightly").connect();
        holder.sql(format!("SELECT pg_advisory_lock({key})"));
        let reply = login.connect().query(format!("SELECT pg_advisory_unlock({key})"));
        assert_eq!(reply.value(), "f");
        reply.notices().iter().map(|notice| notice.message().to_owned()).collect::<Vec<_>>()
    };
    let direct = warnings(world.db.login(), "1");
    assert_eq!(direct, ["you don't own a lock of type ExclusiveLock"]);
    for key in ["2", "hashtext('report')"] {
        let behind = warnings(world.login(), key);
        assert_eq!((behind.len(), &behind[0]), (2, &direct[0]), "{behind:?}");
        assert_contains(&behind[1], &["held by another connection", "nightly", "127.0.0.1"]);
    }
    assert_contains(&world.pgpin().wait_for_log("held by another connection"), &["nightly"]);
    assert_eq!(world.pgpin().metric("pgpin_foreign_unlocks_total", ""), 2.0);
}

#[test]
fn a_worker_abandons_a_transaction_that_created_a_partition() {
    let schema = "CREATE TABLE events (day int) PARTITION BY LIST (day); CREATE TABLE jobs AS SELECT 1 AS id; \
        GRANT SELECT ON events TO other";
    let roles = "[users.other.timeouts]\nstatement = \"15s\"\n[users.postgres.timeouts]\nlock = \"5s\"";
    let world = World::builder(3).schema(schema).timeout("idle_blocker", "1s").tables(roles).start();
    let abandon = |login: Login| -> [Client; 2] {
        let mut worker = login.connect();
        worker.sql("BEGIN; CREATE TABLE events_1 PARTITION OF events FOR VALUES IN (1)");
        login.connect().sql("ROLLBACK");
        let mut web = login.user("other").connect();
        web.send(&[query("SELECT count(*) FROM events")]);
        [worker, web]
    };
    let mut job = after(&world, "BEGIN; SELECT FROM jobs FOR UPDATE SKIP LOCKED");

    let [worker, mut web] = abandon(world.db.login());
    assert_eq!(web.reply_within(Duration::from_secs(2)), None, "the site is down");
    worker.close();
    web.reply().ok();

    let [mut worker, mut web] = abandon(world.login());
    assert_eq!(web.reply().value(), "0");
    assert_contains(expect_end(&mut worker, "55006", "idle_blocker").detail(), &["PARTITION OF events", "\"other\""]);
    assert_eq!(job.query("SELECT 1").status(), 'T');
    let limits = "SELECT current_setting('lock_timeout') || ' ' || current_setting('statement_timeout')";
    let of = |user| world.login().user(user).connect().sql(limits);
    assert_eq!([of("app"), of("other"), of("postgres")], ["0 0", "0 15s", "5s 0"]);
}

#[test]
fn a_burst_of_serverless_instances_is_frozen_or_killed() {
    const WORK: &str = "SET app.tenant = 7; BEGIN; INSERT INTO orders VALUES (1); SELECT pg_advisory_lock_shared(7)";
    let world = World::builder(4).schema("CREATE TABLE orders (id int)").start();
    let backends = || world.sessions(&format!("usename = 'app' AND NOT {CONTROL}"));
    let burst = |login: Login, count| {
        let login = login.param("application_name", "lambda");
        let start = |_| {
            let mut instance = login.connect();
            instance.send(&[query(WORK)]);
            instance
        };
        (0..count).map(start).collect::<Vec<_>>()
    };
    let direct = burst(world.db.login(), 20);
    assert_eq!(backends(), 20, "one backend for each instance");
    drop(direct);
    eventually_eq("backends", 0, backends);

    let instances = burst(world.login(), 200);
    eventually("a holder", || world.advisory_locks(true) > 0);
    assert!(backends() <= 4);
    let pins = world.pgpin().console().query("SHOW PINS").rows().concat().join(" ");
    assert_contains(&pins, &["app", "lambda", "127.0.0.1", "transaction"]);

    instances.into_iter().for_each(Client::crash);
    world.expect_no_locks();
    let state = "SELECT concat(count(*), nullif(current_setting('app.tenant', true), '')) FROM orders";
    assert_eq!(world.crowd(state).answer(), "0");
    assert!(backends() <= 4);
}

#[test]
fn a_paused_leader_writes_beside_its_successor() {
    let fence = output_of(Pgpin::command().arg("fence-sql"));
    let world = leased(2).schema(&fence).schema("CREATE TABLE ledger (writer text)").start();
    let mut old = after(&world, "SELECT pg_advisory_lock(7)");
    let old_token = old.sql("SELECT pgpin.fence(7)");
    world.pgpin().signal(Signal::SIGSTOP);
    let mut new = world.db.connect();
    new.sql("SELECT pg_advisory_lock(7)");
    let new_token = new.sql("SELECT pgpin.fence(7)");
    world.pgpin().signal(Signal::SIGCONT);
    old.wait_for_close();

    // The old leader has not looked at its lock's connection, and writes through another.
    let unfenced = world.db.connect().query("INSERT INTO ledger VALUES ('old')");
    assert_eq!(unfenced.commands(), ["INSERT 0 1"]);
    let write = |token: &str| {
        world.connect().query(format!("INSERT INTO ledger SELECT 'fenced' WHERE pgpin.check_fence(7, {token})"))
    };
    assert_eq!(write(&old_token).outcome(), "PF002");
    assert_eq!(write(&new_token).commands(), ["INSERT 0 1"]);
}
