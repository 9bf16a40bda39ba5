//! A lock lives exactly as long as its owner can be reached.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::scene::{CONTROL, LEASE, PAST_THE_LEASE, after, blocked, expect_end, leased, sleeping_holder};
use crate::support::link::{Admission, Fault};
use crate::support::message::{
    bind, copy_data, copy_done, describe_statement, execute, extended, flush, parse, query, run, sync,
};
use crate::support::{Client, Cluster, World, eventually, eventually_eq};

const TABLE: &str = "CREATE TABLE t (id int)";
const FOREVER: Duration = Duration::from_secs(600);

/// Waits for the locks to be free, and checks at every look that no more of them are free than owners have been told.
#[track_caller]
fn expect_owners_told_first(world: &World, owners: &mut [Client]) {
    eventually_eq("advisory locks", 0, || {
        let held = world.advisory_locks(true);
        let untold = owners.iter_mut().map(Client::is_closed).filter(|is_closed| !is_closed).count();
        assert!(untold <= held, "{untold} owners believe in {held} locks");
        held
    });
}

#[test]
fn heartbeats_keep_a_link_alive_unseen() {
    let world = leased(3).start();
    world.link().forget_idle_after(LEASE * 2 / 3);
    let mut owner = after(&world, "SELECT pg_advisory_lock(7)");
    owner.ask(&[parse("", "SELECT $1::int + 1"), sync()]).ok();
    let mut reader = after(&world, "BEGIN");
    reader.ask(&[parse("", "SELECT generate_series(1, 3)"), bind("", "", &[]), execute("", 1), sync()]).ok();
    let pid = world.connect().sql("SELECT pg_backend_pid()");
    sleep(PAST_THE_LEASE);

    assert_eq!(owner.ask(&[run("", &["1"]), sync()]).tags(), "2DCZ");
    assert_eq!(reader.ask(&[execute("", 0), sync()]).rows(), [["2"], ["3"]]);
    assert_eq!(world.connect().sql("SELECT pg_backend_pid()"), pid);
    assert_eq!(owner.sql("SELECT pg_advisory_unlock(7)"), "t");
}

#[test]
fn a_lost_link_ends_idle_owners_before_the_server_lets_go() {
    let world = leased(3).start();
    let mut owners =
        [after(&world, "SELECT pg_advisory_lock(1)"), after(&world, "BEGIN; SELECT pg_advisory_xact_lock(2)")];
    let mut bystander = after(&world, "SET work_mem = '7MB'");
    world.crowd_of(1, "SELECT 1").vacate_other_than("none");
    world.link().set_admission(Admission::Ignore);
    world.link().forget();
    expect_owners_told_first(&world, &mut owners);

    world.link().set_admission(Admission::Relay);
    eventually_eq("the bystander's setting", "7MB", || bystander.query("SHOW work_mem").outcome());
    assert!(world.pgpin().metric("pgpin_lost_leases_total", "") >= 2.0);
}

/// The server sees nothing wrong, and new connections work. Only pgpin can end this query.
#[test]
fn a_link_forgotten_in_mid_query_ends_the_owner_and_then_the_orphan() {
    let world = leased(2).start();
    let mut owners = [sleeping_holder(&world, 7, FOREVER)];
    sleep(LEASE / 2);
    world.link().forget();
    expect_owners_told_first(&world, &mut owners);
}

#[test]
fn so_does_one_whose_owner_heard_of_its_lock_before_any_sync() {
    let world = leased(3).start();
    let locks = ["SELECT pg_advisory_xact_lock(1)", "SELECT pg_advisory_lock(n) FROM generate_series(2, 2) n"];
    let mut owners = locks.map(|sql| {
        let mut owner = world.connect();
        owner.send(&[extended(sql, &[]), flush(), extended("SELECT pg_sleep(600)", &[]), sync()]);
        owner.until("C");
        owner
    });
    world.link().forget();
    expect_owners_told_first(&world, &mut owners);
}

/// The server never sees the batch begin, so its idle timer runs on.
#[test]
fn a_pipeline_with_no_sync_does_not_renew_its_own_lease() {
    let world = leased(3).start();
    let mut owners = [1, 2].map(|key| after(&world, &format!("SELECT pg_advisory_lock({key})")));
    owners[1].ask(&[parse("s", "SELECT $1::text"), sync()]).ok();
    world.link().forget();
    let long = run("s", &[&"x".repeat(1 << 20)]);
    owners[1].send(&[long[..long.len() / 2].to_vec()]);
    eventually_eq("advisory locks", 0, || {
        let _ = owners[0].try_send(&[extended("SELECT 1", &[])]);
        let held = world.advisory_locks(true);
        assert!(owners.iter_mut().map(Client::is_closed).filter(|is_closed| !is_closed).count() <= held);
        held
    });
}

#[test]
fn one_forgotten_link_is_noticed_when_its_answer_is_due() {
    let world = leased(3).start();
    let mut healthy = sleeping_holder(&world, 1, PAST_THE_LEASE);
    let mut unlucky = sleeping_holder(&world, 2, LEASE / 3);
    let port = world.observe(
        "SELECT client_port FROM pg_stat_activity WHERE query LIKE 'SELECT 2 %' AND datname = current_database()",
    );
    world.link().break_flow(port.parse().unwrap(), Fault::Forget);
    let error = unlucky.wait_for_close().unwrap();
    assert!(error.code().starts_with("08") && error.message().contains("lease = 3s"), "{error:?}");
    assert_eq!(healthy.reply().value(), "1");
    eventually_eq("advisory locks", 1, || world.advisory_locks(true));
}

#[test]
fn nothing_is_cut_on_a_healthy_link() {
    let world = leased(6).schema(TABLE).start();
    let long = sleeping_holder(&world, 7, PAST_THE_LEASE + LEASE / 3);
    let waiter = blocked(&world, world.connect(), "SELECT pg_advisory_lock(7)");
    let [mut copier, mut unsynced, mut trickler] = [(); 3].map(|()| after(&world, "SELECT pg_advisory_lock_shared(8)"));
    copier.send(&[query("COPY t FROM STDIN")]);
    copier.until("G");
    unsynced.send(&[extended("INSERT INTO t VALUES (1)", &[]), flush()]);
    unsynced.until("C");
    let message = query("SELECT 'slow'");
    trickler.send(&[message[..9].to_vec()]);
    sleep(PAST_THE_LEASE);

    assert_eq!(world.observe("SELECT count(*) FROM t"), "0");
    copier.ask(&[copy_data("2\n"), copy_done()]).ok();
    unsynced.ask(&[sync()]).ok();
    assert_eq!(trickler.ask(&[message[9..].to_vec()]).value(), "slow");
    let [mut long, mut waiter] = [long, waiter];
    assert_eq!(long.reply().value(), "7");
    long.close();
    waiter.reply().ok();
    assert_eq!(world.observe("SELECT count(*) FROM t"), "2");
}

/// With no link in between, so that the server's kernel sees pgpin's shut window.
#[test]
fn a_slow_reader_is_not_cut() {
    let world = World::builder(2).timeout("lease", "3s").start();
    let mut reader = after(&world, "SELECT pg_advisory_lock(7)");
    reader.send(&[query("SELECT repeat('x', 100000) FROM generate_series(1, 800)")]);
    eventually("backpressure", || world.sessions("wait_event = 'ClientWrite'") == 1);
    sleep(2 * LEASE);
    assert_eq!(reader.reply().commands(), ["SELECT 800"]);
    assert_eq!(reader.sql("SELECT pg_advisory_unlock(7)"), "t");
}

#[test]
fn nor_is_one_that_goes_on_sending_or_that_listens() {
    let world = World::builder(3).timeout("lease", "3s").start();
    let mut listener = world.login().param("pgpin.pool_mode", "session").connect();
    listener.sql("LISTEN news");
    world.observe("SELECT count(pg_notify('news', n || repeat('x', 7000))) FROM generate_series(1, 3000) n");
    let mut reader = world.connect();
    reader.send(&[extended("SELECT repeat('x', 100000) FROM generate_series(1, 800)", &[]), flush()]);
    for _ in 0..30 {
        reader.send(&[extended("SELECT 1", &[])]);
        sleep(LEASE / 15);
    }
    assert_eq!(reader.ask(&[sync()]).commands().len(), 31);
    assert_eq!(listener.query("SELECT 1").ok().tagged(b'A').count(), 3000);
}

#[test]
fn nor_is_one_whose_backend_has_finished_and_gets_notifications_behind_the_answer() {
    // Without `track_activities`, nothing shows that it has finished.
    ["on", "off"].into_iter().for_each(assert_slow_listener_keeps_its_lock);
}

fn assert_slow_listener_keeps_its_lock(track_activities: &str) {
    let setting = format!(
        "DO $$BEGIN EXECUTE format('ALTER DATABASE %I SET track_activities = {track_activities}', current_database()); END$$"
    );
    let world = World::builder(3).superuser_schema(&setting).timeout("lease", "3s").start();
    let mut holder = world.connect();
    holder.sql("SELECT pg_advisory_lock(7); LISTEN news");
    holder.send(&[query("SELECT repeat('x', 100000) FROM generate_series(1, 100)")]);
    world.observe("SELECT count(pg_notify('news', n || repeat('x', 7000))) FROM generate_series(1, 4000) n");
    sleep(Duration::from_secs(7));
    assert_eq!(world.advisory_locks(true), 1);
    assert_eq!(holder.reply().ok().rows().len(), 100);
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(7)"), "t");
}

#[test]
fn a_describe_may_wait_for_a_lock() {
    let world = leased(1).schema(TABLE).start();
    let mut client = world.connect();
    client.ask(&[parse("s", "TABLE t"), run("s", &[]), sync()]).ok();
    let mut gate = world.db.admin();
    gate.sql("BEGIN; LOCK t");
    client.send(&[describe_statement("s"), sync()]);
    sleep(PAST_THE_LEASE);
    gate.sql("COMMIT");
    assert_eq!(client.reply().tags(), "tTZ");
}

#[test]
fn a_stall_of_postgres_cuts_only_those_who_hold_something() {
    let cluster = Cluster::start();
    let world = leased(7).schema(TABLE).start_on(&cluster);
    let mut gate = world.db.admin();
    gate.sql("BEGIN; LOCK t");
    let (index, dynamic) = ("CREATE INDEX ON t (id)", "DO $$BEGIN EXECUTE 'TABLE ' || 't'; END$$");
    // A temporary table keeps its client on its backend, and makes each of its statements suspect.
    let suspect =
        |sql| after(&world, &format!("CREATE TEMP TABLE x (); DO $$BEGIN EXECUTE 'SELECT ' || '{sql}'; END$$"));
    let bystanders =
        [(world.connect(), index), (world.connect(), dynamic), (after(&world, "PREPARE p AS SELECT 1"), dynamic)];
    let mut bystanders = Vec::from(bystanders.map(|(client, sql)| blocked(&world, client, sql)));
    bystanders.push(blocked(&world, suspect("1"), dynamic));
    let holders = [after(&world, "SELECT pg_advisory_lock(7)"), after(&world, "BEGIN; SELECT 1")];
    let mut holders = Vec::from(holders.map(|client| blocked(&world, client, "TABLE t")));
    holders.push(blocked(&world, suspect("pg_advisory_' || 'lock(8)"), "TABLE t"));
    // Long enough for the server to be asked about the suspects.
    sleep(LEASE);
    let backends = world.observe("SELECT string_agg(pid::text, ' ') FROM pg_stat_activity WHERE usename = 'app'");
    let signal = |signal| {
        cluster.process().signal(signal);
        // One that was about to exit may be gone.
        backends.split(' ').for_each(|pid| kill(Pid::from_raw(pid.parse().unwrap()), signal).unwrap_or_default());
    };

    signal(Signal::SIGSTOP);
    sleep(PAST_THE_LEASE);
    let errors = holders.iter_mut().map(|holder| holder.within(LEASE * 4, |holder| holder.try_reply().is_err()));
    let errors: Vec<_> = errors.collect();
    signal(Signal::SIGCONT);
    assert_eq!(errors, [true; 3]);
    gate.sql("COMMIT");
    let commands: Vec<_> = bystanders.iter_mut().map(|client| client.reply().commands().concat()).collect();
    assert_eq!(commands, ["CREATE INDEX", "DO", "DO", "DO"]);
    assert!(holders.iter_mut().all(Client::is_closed));
}

#[test]
fn a_client_that_holds_nothing_hears_of_a_lost_link_once_its_answer_is_due() {
    let world = leased(2).schema(TABLE).start();
    let mut gate = world.db.admin();
    gate.sql("BEGIN; LOCK t");
    let mut client = blocked(&world, world.connect(), "INSERT INTO t VALUES (1)");
    world.link().forget();
    sleep(PAST_THE_LEASE);
    assert!(!client.is_closed());
    gate.sql("COMMIT");
    expect_end(&mut client, "08007", "pgpin:");
}

#[test]
fn a_replication_connection_is_not_armed() {
    let world = leased(1).start();
    let mut replica = world.login().user("postgres").param("replication", "database").connect();
    sleep(PAST_THE_LEASE);
    assert_eq!(replica.sql("SHOW idle_in_transaction_session_timeout"), "0");
    assert_eq!(replica.query("IDENTIFY_SYSTEM").rows().len(), 1);
}

#[test]
fn a_long_query_outlasts_a_control_connection_that_is_killed_and_then_refused() {
    let world = leased(2).start();
    let mut owner = sleeping_holder(&world, 7, PAST_THE_LEASE + LEASE / 2);
    let kill = format!(
        "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE datname = current_database() AND {CONTROL}"
    );
    assert_eq!(world.observe(&kill), "1");
    sleep(LEASE / 3);
    Cluster::shared().admin().sql(format!("ALTER DATABASE {} CONNECTION LIMIT 0", world.db.name));
    world.observe(&kill);
    assert_eq!(owner.reply().value(), "7");
}

#[test]
fn a_long_query_outlasts_a_look_at_the_catalog_that_hangs() {
    let world = leased(2).start();
    let mut owner = sleeping_holder(&world, 7, PAST_THE_LEASE + LEASE / 2);
    let mut maintenance = world.db.admin();
    maintenance.sql("BEGIN; LOCK pg_policy");
    world.observe("SELECT txid_current()");
    eventually("the look to hang", || world.sessions(&format!("{CONTROL} AND wait_event_type = 'Lock'")) == 1);
    assert_eq!(owner.reply().value(), "7");
}

/// This lock stops the control connection and every new login too.
#[test]
fn a_long_query_that_locks_the_catalog_is_not_cut() {
    let cluster = Cluster::start();
    let world = leased(2).start_on(&cluster);
    let mut maintenance = world.login().user("postgres").connect();
    let seconds = (2 * LEASE).as_secs();
    maintenance.sql(format!("DO $$BEGIN LOCK pg_class, pg_proc; PERFORM txid_current(), pg_sleep({seconds}); END$$"));
}

/// The link of a holder is forgotten, and its query ends. `meanwhile` keeps pgpin from asking in the usual way.
#[track_caller]
fn expect_a_lost_link_noticed(world: &World, meanwhile: impl FnOnce(&World), mut again: impl FnMut()) {
    let mut owner = sleeping_holder(world, 7, FOREVER);
    let sleeper = "FROM pg_stat_activity WHERE query LIKE 'SELECT 7 %' AND datname = current_database()";
    let (pid, port) =
        (world.observe(&format!("SELECT pid {sleeper}")), world.observe(&format!("SELECT client_port {sleeper}")));
    world.link().break_flow(port.parse().unwrap(), Fault::Forget);
    meanwhile(world);
    kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGINT).unwrap();
    eventually("the owner's end", || {
        again();
        owner.is_closed()
    });
}

#[test]
fn a_lost_link_is_noticed_while_the_catalog_is_locked() {
    let cluster = Cluster::start();
    let world = leased(2).start_on(&cluster);
    let (mut maintenance, mut writer) = (world.db.admin(), cluster.admin());
    let lock = |_: &World| {
        maintenance.sql("BEGIN; LOCK pg_class, pg_proc");
        writer.sql("SELECT txid_current()");
    };
    expect_a_lost_link_noticed(&world, lock, || ());
}

#[test]
fn a_lost_link_is_noticed_while_others_try_to_drop_the_database() {
    let port = Cluster::shared().port;
    let world = leased(2).tables(&format!("[databases.postgres]\nurl = 'postgres://127.0.0.1:{port}'")).start();
    let mut stranger = world.login().database("postgres").user("other").connect();
    let drop_it = || assert_eq!(stranger.query(format!("DROP DATABASE {}", world.db.name)).outcome(), "42501");
    expect_a_lost_link_noticed(&world, |_| (), drop_it);
}

#[test]
fn a_lost_link_is_noticed_while_the_server_is_full() {
    let world = leased(2).start();
    world.crowd("SELECT 1").members.into_iter().for_each(|(_, mut client)| drop(client.sql("COMMIT")));
    let fill = |world: &World| {
        // The observer and the two backends.
        Cluster::shared().admin().sql(format!("ALTER DATABASE {} CONNECTION LIMIT 3", world.db.name));
        let control = format!("FROM pg_stat_activity WHERE datname = current_database() AND {CONTROL}");
        assert_eq!(world.observe(&format!("SELECT count(pg_terminate_backend(pid)) {control}")), "1");
        let has_asked = || world.sessions(&format!("NOT {CONTROL} AND query LIKE '%pg_stat_get_activity%'")) > 0;
        eventually("a query on the free backend, while the long one still runs", has_asked);
    };
    expect_a_lost_link_noticed(&world, fill, || ());
}

#[test]
fn a_frozen_proxy_loses_its_locks_whatever_its_clients_have_reset() {
    let preludes = [
        "SELECT 1",
        "RESET ALL",
        "DISCARD ALL",
        "SET idle_session_timeout = 0",
        "SELECT set_config('idle_session_timeout', '1h', false)",
        "BEGIN",
        "SET idle_in_transaction_session_timeout = 0; BEGIN",
        "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '1h'",
    ];
    let world = leased(preludes.len() + 2).start();
    let mut owners: Vec<_> = preludes.iter().map(|prelude| after(&world, prelude)).collect();
    owners.push(world.login().param("options", "-c idle_session_timeout=0").connect());
    owners.iter_mut().for_each(|owner| drop(owner.sql("SELECT pg_try_advisory_lock_shared(7)")));
    assert_eq!(world.advisory_locks(true), owners.len());
    world.pgpin().signal(Signal::SIGSTOP);
    world.expect_no_locks();

    world.pgpin().signal(Signal::SIGCONT);
    for mut owner in owners {
        assert!(owner.try_query("SELECT 'still mine'").is_err());
    }
    eventually_eq("a new client", Ok("1".to_owned()), || world.connect().try_query("SELECT 1").map(|it| it.outcome()));
}

#[test]
fn a_killed_proxy_loses_its_locks_even_in_mid_query() {
    let world = World::new(3);
    let _owners = [after(&world, "SELECT pg_advisory_lock(1)"), sleeping_holder(&world, 2, FOREVER)];
    world.pgpin().signal(Signal::SIGKILL);
    world.expect_no_locks();
}

#[test]
fn a_client_sees_its_own_idle_timeouts_and_not_the_lease() {
    let world = leased(2).start();
    let script = [
        "SHOW idle_session_timeout",
        "SELECT current_setting('idle_in_transaction_session_timeout')",
        "SET idle_session_timeout = '1h'",
        "SHOW idle_session_timeout",
        "BEGIN",
        "SET LOCAL idle_in_transaction_session_timeout = '90s'",
        "SHOW idle_in_transaction_session_timeout",
        "SET idle_session_timeout = '2h'",
        "ROLLBACK",
        "SHOW idle_in_transaction_session_timeout",
        "SHOW idle_session_timeout",
        "RESET ALL",
        "SHOW idle_session_timeout",
    ];
    let play = |mut client: Client| script.map(|sql| client.query(sql).outcome());
    assert_eq!(play(world.connect()), play(world.db.connect()));
}

#[test]
fn a_commit_whose_answer_is_lost_is_unknown_and_not_repeated() {
    let world = leased(2).schema(TABLE).start();
    for (prelude, last, fault, code, value) in [
        ("BEGIN; INSERT INTO t VALUES (1)", "COMMIT", Fault::Cut, "08007", 1),
        ("SELECT 1", "INSERT INTO t VALUES (2)", Fault::Cut, "08007", 2),
        ("BEGIN", "INSERT INTO t VALUES (3)", Fault::Cut, "08006", 3),
        ("BEGIN; INSERT INTO t VALUES (4)", "COMMIT", Fault::Forget, "08007", 4),
    ] {
        let mut client = after(&world, prelude);
        let last = format!("{last} -- in flight");
        world.link().break_after(&last, fault);
        client.send(&[query(&last)]);
        expect_end(&mut client, code, "pgpin:");
        // The lock waits for the outcome. The orphan may be ended before it reads a commit, hence "unknown".
        let rows = world.observe(&format!("LOCK t; SELECT count(*) FROM t r WHERE r::text = '({value})'"));
        assert!(rows == "0" || (rows == "1" && code == "08007"), "{rows} rows after {code}");
    }
}

#[test]
fn a_begin_that_was_answered_early_is_not_lost_with_its_backend() {
    let world = leased(1).schema(TABLE).start();
    let mut client = after(&world, "SELECT 1");
    world.link().break_after("pgpin_", Fault::Cut);
    if client.try_query("BEGIN").is_ok() {
        eventually("the loss", || world.pgpin().log().contains("backend disconnected"));
        let _ = client.try_query("INSERT INTO t VALUES (1)").and_then(|_| client.try_query("ROLLBACK"));
    }
    assert_eq!(world.observe("SELECT count(*) FROM t"), "0");
}

#[test]
fn a_commit_is_not_denied_while_pgpin_puts_things_right_behind_it() {
    let world = leased(1).schema(TABLE).start();
    let mut client = after(&world, "SELECT 1");
    world.link().break_after("SHOW idle_session_timeout", Fault::Cut);
    client.send(&[query("INSERT INTO t VALUES (1); SET idle_session_timeout = '1h'")]);
    expect_end(&mut client, "08007", "pgpin:");
}
