//! After a takeover, clients move to the new process and cannot tell.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use pgpin::config::Config;
use pgpin::server::acceptor::{Lobby, Predecessor};
use pgpin::server::handover::{self, Note};

use crate::rig::{APP, Stop, config, launch, reload, replace, serve, wait_for_sleep};
use crate::support::message::{describe_statement, parse, query, run, sync};
use crate::support::process::Undertaker;
use crate::support::{
    Authority, Certificate, Client, Cluster, Database, Failure, Link, Login, PATIENCE, Pgpin, Process, Scratch,
    eventually, eventually_eq, free_port,
};

/// Replaces a process, and waits until that has exited.
fn upgrade(old: &mut Pgpin, db: &Database, lines: &str) {
    let new = replace(old, db, lines);
    assert!(std::mem::replace(old, new).process.wait().success());
}

struct Tls {
    authority: Authority,
    certificate: Certificate,
}

impl Tls {
    fn new() -> Self {
        let authority = Authority::new();
        Self { certificate: authority.server(), authority }
    }

    fn lines(&self, more: &str) -> String {
        let Certificate { cert_path, key_path, .. } = &self.certificate;
        format!("{APP}\ntls.cert = {cert_path:?}\ntls.key = {key_path:?}\ntls.mode = 'prefer'\n{more}")
    }

    fn login(&self, pgpin: &Pgpin) -> Login {
        pgpin.login("db").tls(self.authority.client_config(None))
    }
}

fn assert_cancels(client: &mut Client, db: &Database) {
    client.send(&[query("SELECT pg_sleep(600)")]);
    wait_for_sleep(db);
    client.cancel();
    assert_eq!(client.reply().outcome(), "57014");
}

fn sessions(db: &Database, admin: &mut Client) -> usize {
    let sql = format!("SELECT count(*) FROM pg_stat_activity WHERE datname = '{}' AND usename = 'app'", db.name);
    admin.sql(sql).parse().unwrap()
}

fn descriptors(pgpin: &Pgpin) -> usize {
    fs::read_dir(format!("/proc/{}/fd", pgpin.process.pid())).unwrap().count()
}

#[test]
fn a_session_gives_the_answers_of_a_direct_connection_after_its_move() {
    let (mut pgpin, db) = serve(APP);
    db.connect().sql("CREATE TABLE t AS SELECT 1 AS n");
    let logins = [pgpin.login("db"), db.login()];
    let mut clients = logins.map(|login| login.param("options", "-c work_mem=5MB").connect());
    for client in &mut clients {
        client.sql("SET DateStyle = 'ISO, MDY'; SET app.tenant = '7'; SET app.gone = '1'; RESET app.gone");
        let statements =
            [parse("date", "SELECT '1/2/2003'::date"), parse("all", "TABLE t"), parse("sum", "SELECT $1 + 1")];
        client.ask(&[statements.concat(), sync()]).ok();
        client.sql("SET DateStyle = 'ISO, DMY'; SET work_mem = '6MB'; SET idle_in_transaction_session_timeout = '1h'");
        client.ask(&[parse("", "SELECT $1::text"), describe_statement(""), sync()]).ok();
    }
    upgrade(&mut pgpin, &db, APP);
    upgrade(&mut pgpin, &db, APP);
    db.connect().sql("ALTER TABLE t ADD m int");

    let steps = [
        [run("", &["unnamed"]), sync()].concat(),
        [run("date", &[]), sync()].concat(),
        [describe_statement("sum"), run("sum", &["41"]), sync()].concat(),
        [run("all", &[]), sync()].concat(),
        [parse("sum", "SELECT 1"), sync()].concat(),
        query("SELECT '1/2/2003'::date, current_setting('app.tenant'), current_setting('app.gone')"),
        query("SHOW idle_in_transaction_session_timeout"),
        query("SHOW work_mem"),
        query("RESET ALL"),
        query("SHOW work_mem"),
    ];
    for step in steps {
        let [moved, direct] = clients.each_mut().map(|client| client.ask(std::slice::from_ref(&step)));
        let seen =
            |reply: &crate::support::Reply| (reply.tags(), reply.rows(), reply.error().map(|it| it.code().to_owned()));
        assert_eq!(seen(&moved), seen(&direct), "{}", step.escape_ascii());
    }
    assert_cancels(&mut clients[0], &db);
}

#[test]
fn with_balanced_hosts_a_client_keeps_its_server() {
    let primary = Cluster::start();
    let db = primary.database();
    let standby = primary.standby();
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", primary.port, standby.port);
    let lines = format!("{APP}\ndatabases.db.url = 'postgres://{hosts}/{}?load_balance_hosts=round-robin'", db.name);
    let mut pgpin = launch(&db, &lines).start();
    let mut clients = [(); 4].map(|()| pgpin.connect("db"));
    let homes = clients.each_mut().map(|client| client.sql("BEGIN; SELECT inet_server_port()"));
    assert!(homes.iter().any(|home| *home != homes[0]), "all backends are on one server");
    clients.iter_mut().for_each(|client| drop(client.sql("COMMIT")));
    upgrade(&mut pgpin, &db, &lines);
    upgrade(&mut pgpin, &db, &lines);
    assert_eq!(clients.each_mut().map(|client| client.sql("SELECT inet_server_port()")), homes);
}

#[test]
fn the_new_configs_timeouts_reach_the_clients_that_move() {
    let (mut pgpin, db) = serve(&format!("{APP}\ntimeouts.statement = '70s'"));
    let mut client = pgpin.connect("db");
    upgrade(&mut pgpin, &db, &format!("{APP}\ntimeouts.statement = '80s'"));
    assert_eq!(client.sql("SHOW statement_timeout"), "80s");
}

#[test]
fn a_password_that_only_a_login_has_shown_moves_with_its_client() {
    let db = Cluster::shared().database();
    let lines = format!("users.app.password = '{}'", Cluster::shared().verifier("app"));
    let mut pgpin = launch(&db, &lines).start();
    let mut client = pgpin.connect("db");
    upgrade(&mut pgpin, &db, &lines);
    assert_eq!(client.sql("SELECT current_user"), "app");
}

#[test]
fn a_session_whose_password_has_changed_moves_and_still_ends_with_the_pools_backends() {
    let cluster = Cluster::start();
    let db = cluster.database();
    let url = format!("postgres://127.0.0.1:{}/{}", db.port, db.name);
    let mut pgpin = Pgpin::url(&url);
    let mut outdated = pgpin.connect(&db.name);
    outdated.sql("SELECT 1");
    db.admin().sql("ALTER ROLE app PASSWORD 'rotated'");
    let mut current = pgpin.login(&db.name).password("rotated").connect();
    for _ in 0..2 {
        assert!(pgpin.upgrade().wait().success());
        assert_eq!(outdated.sql("SELECT 1"), "1");
    }
    db.admin().sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'");
    assert!(outdated.wait_for_close().unwrap().message().contains("no longer valid"));
    assert_eq!(current.sql("SELECT 1"), "1");
}

#[test]
fn a_password_that_changes_while_its_session_is_in_the_old_process_is_outdated_after_the_move() {
    let cluster = Cluster::start();
    let db = cluster.database();
    let mut pgpin = Pgpin::url(&format!("postgres://127.0.0.1:{}/{}", db.port, db.name));
    let mut holder = pgpin.connect(&db.name);
    holder.sql("SELECT pg_advisory_lock(1)");
    let mut old = pgpin.upgrade();
    db.admin().sql("ALTER ROLE app PASSWORD 'rotated'");
    let mut current = pgpin.login(&db.name).password("rotated").connect();
    current.sql("SELECT 1");
    holder.sql("SELECT pg_advisory_unlock(1)");
    assert!(old.wait().success());
    assert_eq!(holder.sql("SELECT 1"), "1");
    db.admin().sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'");
    assert!(holder.wait_for_close().unwrap().message().contains("no longer valid"));
    assert_eq!(current.sql("SELECT 1"), "1");
}

#[test]
fn a_pause_and_a_disabled_database_outlive_upgrades() {
    let lines = format!("{APP}\nadmins = ['app']");
    let (mut pgpin, db) = serve(&lines);
    db.connect().sql("CREATE TABLE t (n int)");
    let mut client = pgpin.connect("db");
    pgpin.console().sql("PAUSE db; DISABLE db");
    client.send(&[query("INSERT INTO t VALUES (1)")]);
    upgrade(&mut pgpin, &db, &lines);
    upgrade(&mut pgpin, &db, &lines);

    let mut console = pgpin.console();
    let mut waiting = || console.query("SHOW ACTIVITY").records().pop().map(|client| client["wait"].clone());
    eventually_eq("the client's wait", Some("the database is paused".to_owned()), &mut waiting);
    assert!(pgpin.login("db").refusal().message().contains("disabled"));
    assert_eq!(db.connect().sql("SELECT count(*) FROM t"), "0");
    console.sql("RESUME db; ENABLE db");
    client.reply().ok();
    assert_eq!(pgpin.connect("db").sql("SELECT count(*) FROM t"), "1");
}

#[test]
fn a_pause_that_an_upgrade_interrupts_says_so_and_ends_with_the_new_process() {
    let lines = format!("{APP}\nadmins = ['app']");
    let (old, db) = serve(&lines);
    let (mut holder, mut console) = (old.connect("db"), old.console());
    let mut kept = old.connect("db");
    holder.sql("SELECT pg_advisory_lock(1)");
    console.send(&[query("PAUSE db")]);
    console.until("N");
    let renamed = config(&db, &lines).replace("databases.db", "databases.other");
    let mut new =
        Pgpin::launch().file("pgpin.toml", &renamed).arg("pgpin.toml").port(old.port).arg("--takeover").spawn();
    assert!(console.reply().error().unwrap().message().contains("was replaced"));

    old.wait_for_log("no such database");
    new.console().sql("RESUME db");
    assert_eq!(kept.sql("SELECT 1"), "1");
    let mut console = new.console();
    console.send(&[query("PAUSE")]);
    console.until("N");
    new.process.end();
    assert_eq!(kept.sql("SELECT 2"), "2");
}

#[test]
fn a_restart_lifts_a_pause_even_if_the_old_process_is_still_draining() {
    let lines = format!("{APP}\ndrain = '1h'");
    let (old, db) = serve(&lines);
    let mut holder = old.connect("db");
    holder.sql("SELECT pg_advisory_lock(1)");
    old.signal(Signal::SIGUSR1);
    old.wait_for_log("pausing");
    old.signal(Signal::SIGTERM);
    eventually("a refusal", || old.login("db").try_connect().is_err());
    let new = launch(&db, &lines).port(old.port).spawn();
    old.wait_for_log("has taken over");
    assert_eq!(new.connect("db").sql("SELECT 1"), "1");
}

#[test]
fn the_newest_console_pauses_and_kills_in_the_older_processes_too() {
    let lines = format!("{APP}\nadmins = ['app']");
    let (mut old, db) = serve(&lines);
    let ([mut holder, mut writer], mut old_console) = ([(); 2].map(|()| old.connect("db")), old.console());
    holder.sql("SELECT pg_advisory_lock(1)");
    writer.sql("BEGIN; CREATE TABLE t ()");
    let mut newest = replace(&old, &db, &lines);
    upgrade(&mut newest, &db, &lines);
    eventually("the old console's refusal", || {
        old_console.query("ENABLE db").error().is_some_and(|error| error.message().contains("has been replaced"))
    });

    let mut console = newest.console();
    console.send(&[query("PAUSE")]);
    assert!(console.until("NZ").notices()[0].message().contains("older process"));
    assert_eq!(writer.query("COMMIT").commands(), ["COMMIT"]);
    newest.console().sql("KILL db");
    assert_eq!(holder.wait_for_close().unwrap().code(), "57P01");
    console.reply().ok();
    assert!(old.process.wait().success());
}

#[test]
fn an_upgrade_does_not_hide_a_crash_from_a_client_whose_writes_are_lost() {
    let mut cluster = Cluster::start();
    let db = cluster.database();
    db.connect().sql("CREATE UNLOGGED TABLE t (n int)");
    let mut pgpin = launch(&db, APP).start();
    let [mut writer, mut reader] = [(); 2].map(|()| pgpin.connect("db"));
    writer.sql("INSERT INTO t VALUES (1)");
    upgrade(&mut pgpin, &db, APP);

    cluster.crash();
    let _new = replace(&pgpin, &db, APP);
    cluster.restart();
    assert_eq!(reader.sql("SELECT count(*) FROM t"), "0");
    assert!(matches!(writer.try_query("SELECT count(*) FROM t"), Err(Failure::Closed(_))));
}

#[test]
fn holders_outlast_the_drain_and_later_upgrades_and_then_move_to_the_newest_process() {
    let lines = format!("{APP}\ndrain = '1ms'");
    let (mut first, db) = serve(&lines);
    let [mut holder, mut writer, mut waiter] = [(); 3].map(|()| first.connect("db"));
    holder.sql("SELECT pg_advisory_lock(1)");
    writer.sql("BEGIN; CREATE TABLE t ()");
    waiter.send(&[query("SELECT pg_advisory_lock(1)")]);
    let waiting =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'";
    eventually_eq("waiters in Postgres", "1", || db.admin().sql(waiting));
    let mut newest = replace(&first, &db, &lines);
    upgrade(&mut newest, &db, &lines);
    upgrade(&mut newest, &db, &lines);

    assert_cancels(&mut holder, &db);
    assert_eq!(writer.query("COMMIT").commands(), ["COMMIT"]);
    assert_eq!((first.process.status(), holder.sql("SELECT pg_advisory_unlock(1)")), (None, "t".into()));
    waiter.reply().ok();
    assert_eq!(waiter.sql("SELECT pg_advisory_unlock(1)"), "t");
    assert!(first.process.wait().success());
    for mut client in [holder, writer, waiter] {
        assert_eq!(client.sql("SELECT count(*) FROM t"), "0");
    }
}

#[test]
fn a_tls_session_keeps_only_the_process_that_it_began_with() {
    let tls = Tls::new();
    let (mut first, db) = serve(&tls.lines(""));
    let [mut client, mut leaver] = [(); 2].map(|()| tls.login(&first).connect());
    client.sql("SET work_mem = '7MB'");
    let mut newest = replace(&first, &db, &tls.lines("admins = ['app']"));
    let listed = |pgpin: &Pgpin| pgpin.console().query("SHOW CLIENTS").records();
    eventually_eq("clients that have moved", 2, || listed(&newest).iter().filter(|it| it["database"] == "db").count());
    upgrade(&mut newest, &db, &tls.lines(""));

    assert_eq!(client.sql("SHOW work_mem"), "7MB");
    let long = "x".repeat(3_000_000);
    assert!(client.sql_with("SELECT $1::text || $1", &[&long]) == long.repeat(2));
    assert_cancels(&mut client, &db);
    leaver.sql("SELECT pg_advisory_lock(1)");
    leaver.crash();
    client.sql("SELECT pg_advisory_lock(1)");
    assert_eq!(first.process.status(), None);
    client.close();
    assert!(first.process.wait().success());
}

#[test]
fn a_relay_that_is_stopped_lets_each_tls_client_go_once_it_holds_nothing() {
    let tls = Tls::new();
    let lines = tls.lines("drain = '1h'\nlog.level = 'debug'");
    let (mut old, db) = serve(&lines);
    let [mut idle, mut holder] = [(); 2].map(|()| tls.login(&old).connect());
    let _new = replace(&old, &db, &lines);
    eventually_eq("moves", 2, || old.log().matches("client moved").count());
    holder.sql("SELECT pg_advisory_lock(1)");
    old.signal(Signal::SIGTERM);
    assert_eq!(idle.wait_for_close().unwrap().code(), "57P01");
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(1)"), "t");
    assert!(old.process.wait().success());
}

#[test]
fn no_notification_is_lost_doubled_or_reordered() {
    let tls = Tls::new();
    let lines = tls.lines("threads = 2");
    let (first, db) = serve(&lines);
    let mut listeners = [first.login("db"), first.login("db"), tls.login(&first)].map(|login| login.connect());
    listeners.iter_mut().for_each(|listener| drop(listener.sql("LISTEN news")));
    let is_done = AtomicBool::new(false);
    let (count, _newest) = thread::scope(|scope| {
        let stop = Stop(&is_done);
        let notifier = scope.spawn(|| {
            let mut direct = db.connect();
            let numbers = (0..).take_while(|_| !is_done.load(SeqCst));
            let count =
                numbers.map(|number| direct.sql(format!("NOTIFY news, '{number}'; SELECT pg_sleep(0.001)"))).count();
            direct.sql("NOTIFY news, 'end'");
            count
        });
        let mut newest = replace(&first, &db, &lines);
        for _ in 0..3 {
            listeners[0].sql("BEGIN; NOTIFY other; COMMIT");
            upgrade(&mut newest, &db, &lines);
        }
        drop(stop);
        (notifier.join().unwrap(), newest)
    });
    let sent: Vec<_> = (0..count).map(|number| number.to_string()).chain(["end".into()]).collect();
    for mut listener in listeners {
        while listener.notifications.last().is_none_or(|(_, payload)| payload != "end") {
            listener.until("A");
        }
        assert!(listener.notifications.iter().map(|(_, payload)| payload).eq(&sent));
    }
}

#[test]
fn the_old_process_keeps_a_client_that_the_new_one_cannot_take_until_it_can() {
    let (mut old, db) = serve(APP);
    let [mut client, mut listener] = [(); 2].map(|()| old.connect("db"));
    listener.sql("LISTEN news");
    let renamed = config(&db, APP).replace("databases.db", "databases.other");
    let new = Pgpin::launch().file("pgpin.toml", &renamed).arg("pgpin.toml").port(old.port).arg("--takeover").spawn();
    assert!(old.wait_for_log("no such database").contains("keeps serving it"));
    client.sql("NOTIFY news, 'kept'");
    listener.until("A");
    assert_cancels(&mut client, &db);

    crate::rig::reload(&new, &config(&db, APP));
    assert!(old.process.wait().success());
    client.sql("NOTIFY news, 'moved'");
    listener.until("A");
    assert!(listener.notifications.iter().map(|(_, payload)| payload).eq(["kept", "moved"]));
}

#[test]
fn a_new_process_that_freezes_or_dies_costs_the_old_one_no_client() {
    let (mut old, db) = serve(APP);
    let [mut first, mut second, mut leaver] = [(); 3].map(|()| old.connect("db"));
    leaver.sql("BEGIN");
    first.sql("BEGIN");
    second.sql("BEGIN");
    let mut probe = old.connect("db");
    let mut new = replace(&old, &db, &format!("{APP}\nlog.level = 'debug'"));
    new.wait_for_log("client taken over");
    probe.sql("SELECT 1");

    new.signal(Signal::SIGSTOP);
    first.sql("COMMIT");
    leaver.sql("COMMIT");
    assert_eq!(first.sql("SELECT 1"), "1");
    old.wait_for_log("did not answer in time");
    leaver.send(&[crate::support::message::frame(b'?', b"")]);
    assert_eq!(leaver.wait_for_close().unwrap().code(), "08P01");
    second.sql("COMMIT");
    new.process.end();
    old.wait_for_log("no newer process");
    assert_eq!([&mut first, &mut second].map(|client| client.sql("SELECT 2")), ["2", "2"]);
    drop((first, second));
    assert!(old.process.wait().success());
}

#[test]
fn offers_to_a_frozen_process_do_not_pile_up() {
    let (old, db) = serve(APP);
    let mut clients: Vec<_> = (0..250).map(|_| old.connect("db")).collect();
    // A few such offers fill the link.
    let long = format!("SELECT '{}'", "x".repeat(20_000));
    clients.iter_mut().for_each(|client| _ = client.ask(&[parse("long", &long), sync()]).ok());
    let before = descriptors(&old);
    let renamed = config(&db, APP).replace("databases.db", "databases.other");
    let new = Pgpin::launch().file("pgpin.toml", &renamed).arg("pgpin.toml").port(old.port).arg("--takeover").spawn();
    old.wait_for_log("no such database");
    new.signal(Signal::SIGSTOP);
    for _ in 0..20 {
        clients.iter_mut().for_each(|client| client.send(&[query("SELECT 1")]));
        clients.iter_mut().for_each(|client| assert_eq!(client.reply().value(), "1"));
        thread::sleep(Duration::from_millis(100));
    }
    // Two windows of offers, the pool's backends and the links.
    let more = descriptors(&old).saturating_sub(before);
    assert!(more < 128 + 40, "{more} more descriptors");
}

#[test]
fn only_the_process_that_was_just_replaced_lets_the_new_one_dial() {
    let (oldest, db) = serve(APP);
    let mut holders = vec![oldest.connect("db")];
    let _idle = oldest.connect("db");
    holders[0].sql("SELECT pg_advisory_lock(1)");
    let old = replace(&oldest, &db, &format!("{APP}\nlog.level = 'debug'"));
    old.wait_for_log("client taken over");
    holders.push_mut(old.connect("db")).sql("SELECT pg_advisory_lock(2)");

    // This test takes the place of the newest process.
    let text = config(&db, APP).replace("{port}", &old.port.to_string());
    let config = Config::from_toml(&text, &|_| Err(std::io::ErrorKind::NotFound.into())).unwrap();
    let (predecessor, mut sockets) = Predecessor::find(&config).unwrap().unwrap();
    let hear_both = async {
        let lobby = Lobby::new(Lobby::inherit(&mut sockets)).unwrap();
        let (_cancels, mut links, mut releases) = (predecessor.confirm_takeover().unwrap(), Vec::new(), 0);
        for _ in 0..2 {
            let (link, outbox) = links.push_mut(handover::Link::open(lobby.accept().await.unwrap().clients).unwrap());
            assert!(outbox.send(Note::Welcome).is_ok());
            let mut reports = 0;
            while reports < 2 {
                let note = link.next().await.unwrap();
                reports += usize::from(matches!(note, Note::Overhead(_)));
                releases += usize::from(matches!(note, Note::Released));
            }
        }
        releases
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    assert_eq!(runtime.block_on(async { tokio::time::timeout(PATIENCE, hear_both).await }), Ok(1));
}

#[test]
fn a_new_process_that_is_slow_to_reach_postgres_gets_every_client_in_the_end() {
    let (mut old, db) = serve(APP);
    let mut clients: Vec<_> = (0..100).map(|_| old.connect("db")).collect();
    let link = Link::to(db.port);
    link.set_stalled(true);
    let lines = format!("{APP}\ndatabases.db.url = 'postgres://127.0.0.1:{}/{}'", link.port, db.name);
    let _new = replace(&old, &db, &lines);
    old.wait_for_log("did not answer in time");
    assert_eq!(clients[0].sql("SELECT 1"), "1");
    link.set_stalled(false);
    assert!(old.process.wait().success());
    clients.iter_mut().for_each(|client| assert_eq!(client.sql("SELECT 1"), "1"));
}

#[test]
fn stopping_the_newest_process_drains_the_older_ones() {
    let lines = format!("{APP}\ndrain = '1h'\nlog.level = 'debug'");
    let (mut old, db) = serve(&lines);
    let [mut holder, _idle] = [(); 2].map(|()| old.connect("db"));
    holder.sql("SELECT pg_advisory_lock(1)");
    let new = replace(&old, &db, &lines);
    new.wait_for_log("client taken over");
    new.signal(Signal::SIGTERM);
    old.wait_for_log("this one drains");
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(1)"), "t");
    assert_eq!(holder.wait_for_close().unwrap().code(), "57P01");
    assert!(old.process.wait().success());
}

#[test]
fn both_processes_together_stay_within_a_cap_but_for_what_the_old_one_holds() {
    // A process that a busy machine holds up for seconds is not waited for, and then each keeps the cap by itself.
    let mut counts = Vec::new();
    let stays_within = |_| (CAP..=CAP + 1).contains(counts.push_mut(most_connections_in_an_upgrade()));
    assert!((0..5).any(stays_within), "{counts:?} connections");
}

const CAP: usize = 4;

fn most_connections_in_an_upgrade() -> usize {
    let lines = format!("{APP}\npool_size = {CAP}\nmin_pool_size = 3\nlimits.database_backends = {CAP}");
    let (old, db) = serve(&lines);
    let mut clients = [(); 8].map(|()| old.connect("db"));
    let mut holder = old.connect("db");
    holder.sql("SELECT pg_advisory_lock(1)");
    let mut admin = Cluster::shared().admin();
    let mut crowd = || {
        clients.iter_mut().for_each(|client| client.send(&[query("SELECT pg_sleep(0.1)")]));
        clients.iter_mut().for_each(|client| _ = client.reply().ok());
    };
    crowd();

    let (is_done, most) = (AtomicBool::new(false), AtomicU64::new(0));
    thread::scope(|scope| {
        let _stop = Stop(&is_done);
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                most.fetch_max(sessions(&db, &mut admin) as u64, SeqCst);
                admin.sql("SELECT pg_sleep(0.001)");
            }
        });
        let new = replace(&old, &db, &lines);
        new.connect("db");
        (0..8).for_each(|_| crowd());
    });
    most.into_inner() as usize
}

#[test]
fn ten_upgrades_leak_no_descriptor_and_no_backend() {
    let lines = format!("{APP}\npool_size = 1\nthreads = 2");
    let (mut pgpin, db) = serve(&lines);
    let mut clients: Vec<_> = (0..150).map(|_| pgpin.connect("db")).collect();
    clients[0].sql("LISTEN news");
    let mut admin = Cluster::shared().admin();
    let mut use_all = || clients.iter_mut().for_each(|client| assert_eq!(client.sql("SELECT 1"), "1"));
    use_all();
    let before = (descriptors(&pgpin), sessions(&db, &mut admin));
    for _ in 0..10 {
        upgrade(&mut pgpin, &db, &lines);
        use_all();
    }
    eventually("no more than before", || descriptors(&pgpin) <= before.0 && sessions(&db, &mut admin) <= before.1);
}

#[test]
fn a_reload_starts_a_changed_program_in_the_same_unit() {
    let (db, dir, port) = (Cluster::shared().database(), Scratch::new(), free_port());
    let manager = UnixDatagram::bind(dir.join("notify")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    // A sender blocks once a few of its messages are unread.
    let (sender, heard) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = [0; 256];
        while let Ok(len) = manager.recv(&mut buffer) {
            let _ = sender.send(String::from_utf8_lossy(&buffer[..len]).into_owned());
        }
    });
    let hear = |prefix: &str| loop {
        if let Some(rest) = heard.recv_timeout(PATIENCE).unwrap().strip_prefix(prefix) {
            break rest.lines().next().unwrap().to_owned();
        }
    };
    // Each version is a script that runs the one binary under the name that the unit knows.
    let (program, binary) = (dir.join("pgpin"), Pgpin::command().get_program().to_owned());
    let install = |first: &str| {
        let script = format!("#!/bin/bash\n{first}\nexec -a \"$0\" '{}' \"$@\"\n", Path::new(&binary).display());
        let sh = r#"printf %s "$1" > "$0.new" && chmod +x "$0.new" && mv "$0.new" "$0""#;
        crate::support::output_of(std::process::Command::new("sh").args(["-c", sh]).arg(&program).arg(script));
    };
    install("");
    let file =
        dir.write("pgpin.toml", config(&db, &format!("{APP}\npidfile = 'pid'")).replace("{port}", &port.to_string()));
    let mut command = std::process::Command::new(&program);
    command.current_dir(dir.path()).env_clear().env("NOTIFY_SOCKET", dir.join("notify")).env("WATCHDOG_USEC", "300000");
    let mut first = Process::spawn(command.arg("--upgrade-on-reload").arg(file), &dir.join("log"), Signal::SIGKILL);
    let _undertaker = Undertaker::new(r#"[ -s "$1" ] && kill -KILL "$(cat "$1")""#, dir.join("pid").as_os_str());
    assert_eq!(hear("MAINPID="), first.pid().to_string());
    let mut client = Login::new(port, "db").connect();

    first.signal(Signal::SIGHUP);
    eventually("a plain reload", || first.log().contains("reloaded the configuration"));
    install("exit 1");
    first.signal(Signal::SIGHUP);
    eventually("a failed upgrade", || first.log().contains("did not start"));
    // This one fails only once it is in the background.
    install("set -- \"$@\" --set users.late.password_command=false");
    first.signal(Signal::SIGHUP);
    eventually("another", || first.log().contains("carries on: it ended before it was ready"));

    let mut main = Pid::from_raw(first.pid());
    for round in 1..=2 {
        install("");
        kill(main, Signal::SIGHUP).unwrap();
        main = Pid::from_raw(hear("MAINPID=").parse().unwrap());
        eventually_eq("processes that have stopped", round, || first.log().matches(" stopped").count());
        assert_eq!(client.sql("SELECT 1"), "1");
        heard.try_iter().for_each(drop);
        hear("WATCHDOG=");
    }
    assert!(first.wait().success());
    kill(main, Signal::SIGTERM).unwrap();
    hear("STOPPING=");
    eventually("the last process's exit", || !dir.join("pid").exists());
}

#[test]
fn a_client_that_moves_just_after_its_ddl_keeps_what_that_takes() {
    let lines = format!("{APP}\npool_size = 1");
    let (mut old, db) = serve(&lines);
    db.connect().sql(
        "CREATE TABLE t (n int); CREATE FUNCTION take() RETURNS trigger LANGUAGE plpgsql
         AS $$BEGIN PERFORM pg_advisory_lock(7); RETURN NULL; END$$",
    );
    let mut migrator = old.connect("db");
    migrator.sql("BEGIN; CREATE TRIGGER take AFTER INSERT ON t EXECUTE FUNCTION take()");
    let new = replace(&old, &db, &lines);
    let mut rival = new.connect("db");
    rival.sql("SELECT 1");
    migrator.sql("COMMIT");
    assert!(old.process.wait().success());
    migrator.sql("INSERT INTO t VALUES (1)");
    assert_eq!(rival.sql("SELECT pg_try_advisory_lock(7)"), "f");
}

#[test]
fn an_upgrade_to_another_server_leaves_no_client_on_the_old_one() {
    let (mut pgpin, db) = serve(APP);
    db.connect().sql("CREATE UNLOGGED TABLE t (n int)");
    let mut writer = pgpin.connect("db");
    writer.sql("INSERT INTO t VALUES (1)");
    let other = Cluster::builder().start_unrelated();
    upgrade(&mut pgpin, &other.database(), APP);
    assert!(matches!(writer.try_query("SELECT 1"), Err(Failure::Closed(_))));
}

#[test]
fn a_clients_own_timeout_outlasts_a_new_default_though_it_equals_the_old() {
    let lines = |limit| format!("{APP}\ntimeouts.statement = '{limit}'");
    let (mut pgpin, db) = serve(&lines("off"));
    let mut clients =
        [pgpin.connect("db"), pgpin.connect("db"), pgpin.login("db").param("statement_timeout", "0").connect()];
    clients[1].sql("SET statement_timeout = 0");
    upgrade(&mut pgpin, &db, &lines("7s"));
    assert_eq!(clients.each_mut().map(|client| client.sql("SHOW statement_timeout")), ["7s", "0", "0"]);
    reload(&pgpin, &config(&db, &lines("off")));
    reload(&pgpin, &config(&db, &lines("9s")));
    eventually_eq("the new default", "9s", || clients[0].sql("SHOW statement_timeout"));
    assert_eq!([1, 2].map(|at| clients[at].sql("SHOW statement_timeout")), ["0"; 2]);
}
