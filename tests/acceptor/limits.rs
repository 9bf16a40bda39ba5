//! Past a limit the refusal is clear, other clients are unharmed, and pgpin recovers.

use std::process::Command;

use nix::sys::signal::Signal;

use crate::rig::{APP, config, current_user, launch, serve};
use crate::support::message::{parse, query, run, sync};
use crate::support::{Client, Cluster, Database, Login, Pgpin, Process, Scratch, World, eventually, free_port};

/// A pgpin that runs under `ulimit`.
fn confined(db: &Database, ulimit: &str, lines: &str) -> (Process, Login, Scratch) {
    let (port, dir) = (free_port(), Scratch::new());
    let file = dir.write("pgpin.toml", config(db, lines).replace("{port}", &port.to_string()));
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!(r#"ulimit {ulimit} && exec "$0" "$1""#)]).arg(Pgpin::command().get_program()).arg(file);
    let mut process = Process::spawn(&mut shell, &dir.join("log"), Signal::SIGKILL);
    process.wait_for_port(port);
    (process, Login::new(port, "db"), dir)
}

/// A connection that has been asked for its password, and sends none.
fn stalled(login: &Login) -> Client {
    let mut client = login.try_open().unwrap();
    client.send(&[login.startup()]);
    client.until("RE");
    client
}

#[test]
fn a_slow_login_times_out() {
    let (pgpin, _db) = serve(&format!("{APP}\ntimeouts.login = '2s'"));
    // On a busy machine, the first login to Postgres can itself take that long.
    let mut client = (0..10).find_map(|_| pgpin.login("db").try_connect().ok()).expect("a login in time");
    for mut slow in [pgpin.login("db").try_open().unwrap(), stalled(&pgpin.login("db"))] {
        let error = slow.wait_for_close().unwrap();
        assert!(error.code() == "08004" && error.message().contains("2s") && error.message().contains("pgpin.toml:"));
    }
    assert_eq!(client.sql("SELECT 1"), "1");
}

#[test]
fn stalled_logins_cannot_lock_clients_out() {
    let (pgpin, _db) = serve(&format!("{APP}\nlimits.logins = 4\ntimeouts.login = 'off'"));
    let login = pgpin.login("db");
    let mut client = login.connect();
    let mut crowd: Vec<_> = (0..4).map(|_| stalled(&login)).collect();
    eventually("a place", || {
        login.try_connect().inspect_err(|failure| assert_eq!(failure.error().code(), "53300")).is_ok()
    });
    assert_eq!(crowd[0].wait_for_close().unwrap().code(), "53300");
    assert!(!crowd[3].is_closed());
    assert_eq!(client.sql("SELECT 1"), "1");
}

#[test]
fn clients_and_pools_are_bounded() {
    let db = Cluster::shared().database();
    let any = format!("databases.'*'.url = 'postgres://127.0.0.1:{}/{}'", db.port, db.name);
    let pgpin = launch(&db, &format!("{APP}\n{any}\nlimits.clients = 3\nlimits.pools = 2")).start();
    let mut clients = vec![pgpin.connect("one"), pgpin.connect("two")];
    assert_eq!(pgpin.login("three").refusal().code(), "53400");
    clients.push(pgpin.connect("one"));
    assert_eq!(pgpin.login("one").refusal().code(), "53300");
    clients.remove(1).close();
    eventually("a place and a pool", || pgpin.login("three").try_connect().is_ok());
    assert!(clients.iter_mut().all(|client| client.sql("SELECT 1") == "1"));
}

#[test]
fn a_clients_prepared_statements_are_bounded() {
    let world = World::builder(1).top("limits.statements_per_client = 3").start();
    let (mut client, mut other) = (world.connect(), world.connect());
    let prepare = |client: &mut Client, name| client.ask(&[parse(name, "SELECT 7"), sync()]).error();
    assert!(["a", "b", "c"].iter().all(|name| prepare(&mut client, name).is_none()));
    let error = prepare(&mut client, "d").unwrap();
    assert!(error.code() == "53400" && error.hint().contains("statements_per_client"), "{error:?}");
    assert!(prepare(&mut other, "d").is_none());
    assert_eq!(client.ask(&[run("c", &[]), sync()]).value(), "7");
    client.sql("DEALLOCATE a");
    assert!(prepare(&mut client, "d").is_none());
}

#[test]
fn a_client_with_too_many_settings_keeps_them_by_keeping_its_backend() {
    let world = World::builder(2).top("limits.settings_per_client = 3").start();
    let mut client = world.connect();
    (0..6).for_each(|index| drop(client.sql(format!("SET app.s{index} = {index}"))));
    let pid = client.sql("SELECT pg_backend_pid()");
    let pins = || world.pgpin().console().query("SHOW PINS").records();
    eventually("the pin", || pins().iter().any(|pin| pin["pid"] == pid && pin["reasons"].contains("setting")));
    let all = "SELECT string_agg(current_setting('app.s' || i, true), '') FROM generate_series(0, 5) i";
    assert_eq!(client.sql(all), "012345");
    client.close();
    assert_eq!(world.crowd(&format!("SELECT coalesce(({all}), '')")).answer(), "");
}

#[test]
fn the_largest_logins_fit_in_a_memory_cap() {
    let db = Cluster::shared().database();
    let (mut process, login, _dir) =
        confined(&db, "-d 131072", &format!("{APP}\nauth.method = 'plain'\nlimits.logins = 100"));
    let mut client = login.connect();
    let big = login.clone().param("application_name", &"x".repeat(9_900));
    let mut kept = std::collections::VecDeque::new();
    for round in 0..800 {
        let announced: u32 = if round % 2 == 0 { 65_000 } else { 1 << 30 };
        let mut flood = big.try_open().unwrap();
        let _ = flood.try_send(&[big.startup(), b"p".to_vec(), announced.to_be_bytes().to_vec(), vec![b'x'; 64_000]]);
        kept.push_back(flood);
        kept.drain(..kept.len().saturating_sub(400));
    }
    assert_eq!(client.sql("SELECT 1"), "1");
    eventually("a login", || login.try_connect().is_ok());
    assert_eq!(process.status(), None);
}

#[test]
fn running_out_of_descriptors_degrades_and_recovers() {
    let db = Cluster::shared().database();
    let (_process, login, _dir) = confined(&db, "-n 128", APP);
    let mut clients: Vec<_> = std::iter::from_fn(|| login.try_connect().ok()).take(128).collect();
    let error = login.refusal();
    assert!(error.code() == "53300" && error.hint().contains("open files"), "{error:?}");
    assert!(clients.len() > 50);

    // There is still room for new backends, and for cancels.
    clients[..4].iter_mut().for_each(|client| assert_eq!(client.sql("BEGIN; SELECT 1"), "1"));
    clients[0].send(&[query("SELECT pg_sleep(60)")]);
    crate::rig::wait_for_sleep(&db);
    clients[0].cancel();
    assert_eq!(clients[0].reply().outcome(), "57014");

    let silent: Vec<_> = (0..200).map(|_| login.try_open().unwrap()).collect();
    assert_eq!(clients[1].sql("SELECT 2"), "2");
    drop((clients, silent));
    eventually("a login", || login.try_connect().is_ok());
    assert_eq!(current_user(&login), "app");
}

#[test]
fn the_soft_limit_on_descriptors_is_raised() {
    let db = Cluster::shared().database();
    let (_process, login, _dir) = confined(&db, "-S -n 32", APP);
    let mut clients: Vec<_> = (0..100).map(|_| login.connect()).collect();
    assert_eq!(clients[99].sql("SELECT 1"), "1");
}

#[test]
fn postgres_running_out_of_connections_degrades_and_recovers() {
    let cluster = Cluster::builder().conf("max_connections = 8\nsuperuser_reserved_connections = 0").start();
    let db = cluster.database();
    let pgpin = launch(&db, &format!("{APP}\nusers.other.password = 'secret'\ntimeouts.queue = '1s'")).start();
    let (mut first, mut second) = (pgpin.connect("db"), pgpin.connect("db"));
    first.sql("BEGIN; SELECT 1");
    let hogs: Vec<_> = std::iter::from_fn(|| db.login().try_connect().ok()).collect();
    // This one takes the control connection's place.
    let mut third = pgpin.connect("db");
    third.query("BEGIN; SELECT 1");

    assert_eq!(pgpin.login("db").user("other").refusal().code(), "53300");
    assert_eq!(second.query("SELECT 1").outcome(), "53300");
    first.sql("COMMIT");
    assert_eq!(second.sql("SELECT 1"), "1");
    assert_eq!(current_user(&pgpin.login("db")), "app");

    drop(hogs);
    eventually("a new pool", || pgpin.login("db").user("other").try_connect().is_ok());
    first.sql("BEGIN; SELECT 1");
    eventually("a second backend", || second.query("SELECT 1").error().is_none());
}
