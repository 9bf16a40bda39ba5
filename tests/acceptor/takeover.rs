//! A new process takes over the sockets while the old one keeps its holders.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::{fs, thread};

use nix::sys::signal::Signal;

use crate::rig::{APP, Stop, current_user, launch, replace, serve, wait_for_sleep};
use crate::support::message::query;
use crate::support::{Client, Cluster, Login, Scratch, eventually, free_port};

#[test]
fn a_holder_stays_with_the_old_process_and_can_still_cancel() {
    let (db, dir, http_port) = (Cluster::shared().database(), Scratch::new(), free_port());
    let (path, pidfile) = (dir.path(), dir.join("pid"));
    let lines = format!(
        "{APP}\ndrain = '1h'\nlisten = [{path:?}, '127.0.0.1:{{port}}']\npidfile = {pidfile:?}\n\
         http_listen = '127.0.0.1:{http_port}'"
    );
    let mut old = launch(&db, &lines).arg("--takeover").start();
    let (mut holder, mut idle) = (old.connect("db"), old.connect("db"));
    holder.sql("SELECT pg_advisory_lock(1)");
    let mut new = replace(&old, &db, &lines);
    // A deployment script may well signal the old process too.
    old.signal(Signal::SIGTERM);
    assert_eq!(idle.sql("SELECT pg_try_advisory_lock(1)"), "f");

    holder.send(&[query("SELECT pg_sleep(60)")]);
    wait_for_sleep(&db);
    holder.cancel();
    assert_eq!(holder.reply().outcome(), "57014");
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(1)"), "t");
    assert!(old.process.wait().success());

    assert_eq!([holder, idle].map(|mut client| client.sql("SELECT 1")), ["1", "1"]);
    new.http_port = http_port;
    assert_eq!(new.http_get("/readyz").0, 200);
    assert_eq!(current_user(&new.login("db").unix(path, new.port)), "app");
    assert_eq!(fs::read_to_string(pidfile).unwrap().trim(), new.process.pid().to_string());
}

#[test]
fn a_new_process_that_fails_to_start_changes_nothing() {
    let (old, db) = serve(APP);
    let mut client = old.connect("db");
    let unavailable = format!("{APP}\nlisten = ['127.0.0.1:{{port}}', '/no/such/dir']");
    let mut new = launch(&db, &unavailable).port(old.port).arg("--takeover").spawn();
    assert!(!new.process.wait().success());
    old.wait_for_log("a takeover failed");
    assert_eq!((client.sql("SELECT 1"), current_user(&old.login("db"))), ("1".into(), "app".into()));
    assert_eq!(current_user(&replace(&old, &db, APP).login("db")), "app");
}

/// Adds one to a counter in a way that loses updates unless the lock holds.
fn increment(client: &mut Client, key: u64) {
    client.sql(format!("SELECT pg_advisory_lock({key})"));
    let count: u64 = client.sql(format!("SELECT n FROM counters WHERE key = {key}")).parse().unwrap();
    client.sql(format!("UPDATE counters SET n = {} WHERE key = {key}", count + 1));
    assert_eq!(client.sql(format!("SELECT pg_advisory_unlock({key})")), "t");
}

#[test]
fn a_rolling_restart_under_load_fails_no_statement_and_loses_no_lock_or_write() {
    let (db, dir) = (Cluster::shared().database(), Scratch::new());
    db.connect().sql("CREATE TABLE counters AS SELECT key, 0 AS n FROM generate_series(0, 2) key");
    let lines = format!("{APP}\nthreads = 2\npool_size = 6\nlisten = [{:?}, '127.0.0.1:{{port}}']", dir.path());
    let mut current = launch(&db, &lines).start();
    let logins = [current.login("db"), current.login("db").unix(dir.path(), current.port)];
    let (acknowledged, done) = (AtomicU64::new(0), AtomicBool::new(false));
    let work = |login: &Login, key, increments_per_login| {
        while !done.load(SeqCst) {
            let mut client = login.connect();
            for _ in (0..increments_per_login).take_while(|_| !done.load(SeqCst)) {
                increment(&mut client, key);
                acknowledged.fetch_add(1, SeqCst);
            }
        }
    };
    let let_work_happen = || {
        let before = acknowledged.load(SeqCst);
        eventually("progress", || acknowledged.load(SeqCst) > before + 30);
    };
    let _last = thread::scope(|scope| {
        let _stop = Stop(&done);
        for index in 0..8 {
            let (work, login) = (&work, &logins[index as usize % 2]);
            scope.spawn(move || work(login, index % 3, if index < 4 { 1 } else { u64::MAX }));
        }
        for _ in 0..3 {
            let_work_happen();
            let new = replace(&current, &db, &lines);
            assert!(std::mem::replace(&mut current, new).process.wait().success());
        }
        let_work_happen();
        current
    });
    assert_eq!(db.connect().sql("SELECT sum(n) FROM counters"), acknowledged.into_inner().to_string());
}
