//! Signals, reloads, and what a service manager expects of the process.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::rig::{APP, config, current_user, launch, reload, serve, wait_for_sleep};
use crate::support::message::query;
use crate::support::process::Undertaker;
use crate::support::{Cluster, PATIENCE, Scratch, eventually, eventually_eq};

const LOCKS: &str = "SELECT count(*) FROM pg_locks JOIN pg_database ON oid = database \
    WHERE locktype = 'advisory' AND datname = current_database()";

#[test]
fn a_reload_applies_users_pools_and_timeouts_and_drops_nothing() {
    let (pgpin, db) = serve(&format!("{APP}\npool_size = 1"));
    let (mut holder, mut idle) = (pgpin.connect("db"), pgpin.connect("db"));
    let pid = holder.sql("SELECT pg_backend_pid(), pg_advisory_lock(1)");

    let changed = "users.other.password = 'secret'\npool_size = 2\ntimeouts.statement = '7s'\nthreads = 2";
    reload(&pgpin, &config(&db, &format!("{APP}\n{changed}")));
    pgpin.wait_for_log("the change to threads needs a new process");
    assert_eq!(pgpin.login("db").user("other").connect().sql("SHOW statement_timeout"), "7s");
    assert_ne!(idle.sql("SELECT pg_backend_pid()"), pid);

    reload(&pgpin, &config(&db, "users.other.password = 'secret'"));
    assert_eq!(pgpin.login("db").refusal().code(), "28P01");
    assert_eq!(holder.sql("SELECT pg_backend_pid() WHERE pg_advisory_unlock(1)"), pid);
}

#[test]
fn a_bad_file_leaves_the_old_config_running() {
    let (pgpin, db) = serve(&format!("{APP}\nadmins = ['app']"));
    let other = "users.other.password = 'secret'";
    for bad in ["pool_sise = 3", "timeouts = { lock = '9s', statement = '1s' }", "log.file = '/no/such/dir/log'"] {
        reload(&pgpin, &config(&db, &format!("{other}\n{bad}")));
        assert_eq!(pgpin.console().query("RELOAD").outcome(), "F0000");
        assert_eq!(current_user(&pgpin.login("db")), "app");
    }
    pgpin.wait_for_log("pool_size");
}

#[test]
fn a_reloaded_password_reaches_new_backends_with_no_new_login() {
    let db = Cluster::shared().database();
    let role = format!("{}_role", db.name);
    db.admin().sql(format!("CREATE ROLE {role} LOGIN PASSWORD 'secret'"));
    let pgpin = launch(&db, &format!("users.{role}.password = 'secret'")).start();
    let mut client = pgpin.login("db").user(&role).connect();
    db.admin().sql(format!("ALTER ROLE {role} PASSWORD 'rotated'"));
    reload(&pgpin, &config(&db, &format!("users.{role}.password = 'rotated'")));
    assert_eq!(client.sql("SELECT current_user"), role);
}

#[test]
fn a_drain_lets_each_client_go_once_it_holds_nothing() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let (mut pgpin, db) = serve(&format!("{APP}\ndrain = '1h'\nthreads = 2"));
        let [mut idle, mut writer, mut holder] = [(); 3].map(|()| pgpin.connect("db"));
        let [mut session, mut session_holder] =
            [(); 2].map(|()| pgpin.login("db").param("pgpin.pool_mode", "session").connect());
        session.sql("SET work_mem = '7MB'");
        session_holder.sql("CREATE TEMP TABLE own ()");
        let _silent = pgpin.login("db").try_open().unwrap();
        writer.sql("BEGIN; CREATE TABLE t ()");
        holder.sql("SELECT pg_advisory_lock(1)");
        pgpin.signal(signal);

        assert_eq!(idle.wait_for_close().unwrap().code(), "57P01");
        assert_eq!(session.wait_for_close().unwrap().code(), "57P01");
        assert_eq!(pgpin.login("db").refusal().code(), "57P03");
        holder.send(&[query("SELECT pg_sleep(600)")]);
        wait_for_sleep(&db);
        holder.cancel();
        assert_eq!(holder.reply().outcome(), "57014");
        assert_eq!(writer.query("COMMIT").commands(), ["COMMIT"]);
        assert_eq!(writer.wait_for_close().unwrap().code(), "57P01");
        assert_eq!(holder.sql("SELECT count(*) FROM t"), "0");
        assert_eq!(pgpin.process.status(), None);
        assert_eq!(session_holder.sql("SELECT count(*) FROM own"), "0");
        session_holder.close();
        assert_eq!(holder.sql("SELECT pg_advisory_unlock(1)"), "t");
        assert!(pgpin.process.wait().success());
    }
}

#[test]
fn a_new_process_can_start_on_the_port_of_one_that_drains() {
    let lines = format!("{APP}\ndrain = '1h'");
    let (mut old, db) = serve(&lines);
    let [mut idle, mut holder] = [(); 2].map(|()| old.connect("db"));
    holder.sql("SELECT pg_advisory_lock(1)");
    old.signal(Signal::SIGTERM);
    idle.wait_for_close();
    let new = launch(&db, &lines).port(old.port).spawn();
    old.wait_for_log("has taken over");
    assert_eq!(new.connect("db").sql("SELECT pg_try_advisory_lock(1)"), "f");
    holder.close();
    assert!(old.process.wait().success());
}

#[test]
fn the_deadline_a_second_signal_and_sigquit_end_holders_too() {
    let endings: [(&str, &[Signal]); 3] =
        [("1s", &[Signal::SIGTERM]), ("1h", &[Signal::SIGTERM, Signal::SIGTERM]), ("1h", &[Signal::SIGQUIT])];
    for (drain, signals) in endings {
        let (mut pgpin, db) = serve(&format!("{APP}\ndrain = '{drain}'"));
        let mut holder = pgpin.connect("db");
        holder.send(&[query("SELECT pg_advisory_lock(1), pg_sleep(600)")]);
        wait_for_sleep(&db);
        for &signal in signals {
            pgpin.signal(signal);
            pgpin.wait_for_log(signal.as_str());
        }
        assert_eq!(holder.wait_for_close().unwrap().severity(), "FATAL");
        assert!(pgpin.process.wait().success());
        eventually_eq("locks", "0", || db.admin().sql(LOCKS));
    }
}

#[test]
fn a_statement_before_a_polite_terminate_outlives_a_drain() {
    let (mut pgpin, db) = serve(APP);
    let mut client = pgpin.connect("db");
    client.send(&[query("CREATE TABLE t AS SELECT 1 FROM pg_sleep(2)")]);
    client.close();
    wait_for_sleep(&db);
    pgpin.signal(Signal::SIGTERM);
    assert!(pgpin.process.wait().success());
    assert_eq!(db.admin().sql("SELECT count(*) FROM t"), "1");
}

#[test]
fn sigusr1_pauses_and_sigusr2_resumes() {
    let (pgpin, _db) = serve(APP);
    let mut client = pgpin.connect("db");
    pgpin.signal(Signal::SIGUSR1);
    pgpin.wait_for_log("pausing");
    pgpin.connect("db");
    client.send(&[query("SELECT 1")]);
    assert!(client.reply_within(Duration::from_millis(300)).is_none());
    pgpin.signal(Signal::SIGUSR2);
    assert_eq!(client.reply().value(), "1");
}

#[test]
fn a_daemon_writes_its_pidfile_and_reopens_its_log() {
    let db = Cluster::shared().database();
    let mut pgpin = launch(&db, &format!("{APP}\npidfile = 'pid'\nlog.file = 'log'")).arg("-d").arg("-q").spawn();
    assert!(pgpin.process.wait().success());
    let read = |name| fs::read_to_string(pgpin.dir.join(name)).unwrap_or_default();
    eventually("the pidfile", || read("pid").ends_with('\n'));
    let pid = Pid::from_raw(read("pid").trim().parse().unwrap());
    let _undertaker = Undertaker::new(r#"[ -s "$1" ] && kill -KILL "$(cat "$1")""#, pgpin.dir.join("pid").as_os_str());
    assert_eq!(current_user(&pgpin.login("db")), "app");

    fs::rename(pgpin.dir.join("log"), pgpin.dir.join("log.1")).unwrap();
    kill(pid, Signal::SIGHUP).unwrap();
    eventually("a new log", || read("log").contains("reloaded"));
    kill(pid, Signal::SIGTERM).unwrap();
    eventually("the pidfile's removal", || !pgpin.dir.join("pid").exists());
    assert!(read("log.1").contains("listening on") && pgpin.log().is_empty());
}

#[test]
fn root_can_become_another_user_and_others_cannot() {
    let db = Cluster::shared().database();
    let is_root = nix::unistd::Uid::effective().is_root();
    let mut pgpin = launch(&db, APP).arg("-u").arg(if is_root { "nobody" } else { "root" }).spawn();
    if !is_root {
        assert!(!pgpin.process.wait().success() && pgpin.log().contains("cannot become"));
        return;
    }
    pgpin.wait_for_log("ready");
    let nobody = nix::unistd::User::from_name("nobody").unwrap().unwrap().uid;
    let status = fs::read_to_string(format!("/proc/{}/status", pgpin.process.pid())).unwrap();
    assert!(status.contains(&format!("Uid:\t{nobody}\t{nobody}\t{nobody}")), "{status}");
    assert_eq!(current_user(&pgpin.login("db")), "app");
}

#[test]
fn systemd_hears_of_each_change_of_state() {
    let (db, scratch) = (Cluster::shared().database(), Scratch::new());
    let manager = UnixDatagram::bind(scratch.join("notify")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = || {
        let mut buffer = [0; 256];
        let len = manager.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..len]).into_owned()
    };
    let pgpin = launch(&db, APP).env("NOTIFY_SOCKET", scratch.join("notify").to_str().unwrap()).spawn();
    assert_eq!(hear(), format!("MAINPID={}\nREADY=1\n", pgpin.process.pid()));
    assert_eq!(current_user(&pgpin.login("db")), "app");
    pgpin.signal(Signal::SIGHUP);
    assert!(hear().starts_with("RELOADING=1\nMONOTONIC_USEC="));
    assert_eq!(hear(), "READY=1\n");
    pgpin.signal(Signal::SIGTERM);
    assert_eq!(hear(), "STOPPING=1\n");
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_client() {
    let (db, dir) = (Cluster::shared().database(), Scratch::new());
    let path = dir.join("log");
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let _unread = std::fs::File::options().read(true).write(true).open(&path).unwrap();
    let mut pgpin = launch(&db, &format!("{APP}\nlog.file = {path:?}\nlog.connections = true")).start();
    // Their lines are several times what a pipe holds.
    for _ in 0..2000 {
        pgpin.connect("db").close();
    }
    assert_eq!(pgpin.connect("db").sql("SELECT 1"), "1");
    pgpin.signal(Signal::SIGINT);
    assert!(pgpin.process.wait().success());
}
