//! Listeners share one connection, and cannot tell.

#[path = "../support/mod.rs"]
pub mod support;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use crate::support::link::Fault;
use crate::support::message::{extended, query, sync};
use crate::support::{Client, PgBouncer, World, eventually_eq};

const HUB: &str = "application_name = 'pgpin listen'";

/// Reads until a notification with this payload has come, and returns the payloads before it.
fn heard_before(client: &mut Client, last: &str) -> Vec<String> {
    while client.notifications.last().is_none_or(|(_, payload)| payload != last) {
        client.until("A");
    }
    let mut payloads: Vec<_> = client.notifications.drain(..).map(|(_, payload)| payload).collect();
    payloads.pop();
    payloads
}

/// A client that listens, and has given up the only backend.
fn shared(world: &World, sql: &str) -> Client {
    let mut client = world.connect();
    client.sql(sql);
    world.connect().sql("SELECT 1");
    client
}

#[test]
fn two_hundred_listeners_take_one_connection() {
    let world = World::builder(2).top("threads = 2").start();
    let mut listeners: Vec<_> = (0..200).map(|_| world.connect()).collect();
    for (number, listener) in listeners.iter_mut().enumerate() {
        listener.sql(format!("LISTEN jobs; LISTEN \"Worker \"\"{number}\""));
    }
    world.observe("NOTIFY jobs, 'all'; NOTIFY \"Worker \"\"5\", 'five'; NOTIFY jobs, 'end'");
    for (number, listener) in listeners.iter_mut().enumerate() {
        assert_eq!(heard_before(listener, "end"), ["all", "five"][..if number == 5 { 2 } else { 1 }]);
    }
    assert_eq!((world.sessions(HUB), world.crowd("SELECT 1").answer()), (1, "1"));
    drop(listeners);
    eventually_eq("listening connections", 0, || world.sessions(HUB));
}

#[test]
fn nothing_is_lost_doubled_or_reordered_while_a_listener_comes_and_goes() {
    let world = World::builder(1).schema("CREATE TABLE t (id int)").start();
    let (mut listener, is_done) = (shared(&world, "LISTEN a; LISTEN b"), AtomicBool::new(false));
    let count = thread::scope(|scope| {
        let notifier = scope.spawn(|| {
            let mut direct = world.db.connect();
            let numbers = (0..).take_while(|_| !is_done.load(SeqCst));
            let count =
                numbers.map(|number| direct.sql(format!("NOTIFY {}, '{number}'", ["a", "b"][number % 2]))).count();
            direct.sql("NOTIFY a, 'end'");
            count
        });
        let mut rival = world.connect();
        for round in 0..30 {
            let requests: [&[&str]; 4] = [
                &["INSERT INTO t VALUES (1)"],
                &["BEGIN", "SELECT 1", "COMMIT"],
                &["SELECT 1"],
                &["LISTEN other", "UNLISTEN other"],
            ];
            for sql in requests[round % 4] {
                listener.sql(sql);
            }
            rival.sql("SELECT 1");
        }
        is_done.store(true, SeqCst);
        notifier.join().unwrap()
    });
    assert_eq!(heard_before(&mut listener, "end"), (0..count).map(|number| number.to_string()).collect::<Vec<_>>());
}

#[test]
fn its_channels_obey_transactions_and_functions() {
    let schema = "CREATE FUNCTION overhear() RETURNS void LANGUAGE plpgsql AS $$BEGIN LISTEN inside; END$$";
    let world = World::builder(1).schema(schema).start();
    let (mut listener, mut direct) = (world.connect(), world.db.connect());
    let steps: [&[&str]; 7] = [
        &["LISTEN z", "LISTEN a"],
        &["BEGIN", "UNLISTEN *", "LISTEN dropped", "ROLLBACK"],
        &["BEGIN", "LISTEN kept", "SAVEPOINT s", "UNLISTEN a", "ROLLBACK TO s", "COMMIT"],
        &["SELECT overhear()", "UNLISTEN z"],
        &["DISCARD ALL"],
        &["LISTEN a"],
        &["UNLISTEN *"],
    ];
    for statements in steps {
        for client in [&mut listener, &mut direct] {
            statements.iter().for_each(|sql| drop(client.sql(sql)));
        }
        world.connect().sql("SELECT 1");
        world.observe("SELECT pg_notify(name, name) FROM unnest('{z,a,dropped,kept,inside}'::text[]) name");
        let [proxied, direct] = [&mut listener, &mut direct].map(|client| {
            let channels = client.ask(&[extended("SELECT pg_listening_channels()", &[]), sync()]).ok().rows();
            (channels, std::mem::take(&mut client.notifications))
        });
        assert_eq!(proxied, direct, "after {statements:?}");
    }
    world.connect().sql("SELECT 1");
    eventually_eq("listening connections", 0, || world.sessions(HUB));
}

#[test]
fn notifications_wait_for_the_end_of_a_transaction() {
    let world = World::new(1);
    let mut listener = shared(&world, "LISTEN c");
    listener.sql("BEGIN");
    world.observe("NOTIFY c, 'during'");
    listener.sql("SELECT pg_sleep(0.1)");
    assert_eq!(listener.notifications, []);
    assert_eq!(listener.query("COMMIT").tagged(b'A').count(), 1);
}

#[test]
fn its_own_notification_comes_before_ready_with_its_own_pid() {
    let world = World::new(1);
    let mut listener = shared(&world, "LISTEN c");
    for sql in ["NOTIFY c", "SELECT pg_notify('c', '')"] {
        let reply = listener.query(sql);
        let senders: Vec<_> = reply.tagged(b'A').map(|message| message.body[..4].to_vec()).collect();
        assert_eq!(senders, [listener.key_pid().to_be_bytes()]);
        world.connect().sql("SELECT 1");
    }
}

#[test]
fn each_encoding_and_database_has_its_own() {
    let (world, elsewhere) = (World::new(1), World::new(1));
    let mut latin = world.login().param("client_encoding", "LATIN1").connect();
    latin.sql(b"LISTEN \"caf\xe9\"");
    let mut unicode = shared(&world, "LISTEN \"café\"");
    elsewhere.observe("NOTIFY \"café\", 'elsewhere'");
    world.observe("NOTIFY \"café\", 'é'");
    for (client, wanted) in [(&mut latin, &b"caf\xe9\0\xe9\0"[..]), (&mut unicode, "café\0é\0".as_bytes())] {
        assert_eq!(&client.until("A").messages[0].body[4..], wanted);
    }
    assert_eq!(world.sessions(HUB), 2);
}

#[test]
fn a_listener_that_may_have_missed_something_is_disconnected() {
    let world = World::new(1);
    let mut listener = shared(&world, "LISTEN c");
    world.observe(&format!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {HUB} AND datname = current_database()"
    ));
    assert_eq!(listener.wait_for_close().unwrap().code(), "57P01");
    let mut next = shared(&world, "LISTEN c");
    world.observe("NOTIFY c, 'again'");
    assert!(heard_before(&mut next, "again").is_empty());
}

#[test]
fn so_is_one_whose_backend_fails_while_its_channels_are_handed_over() {
    let world = World::builder(1).link().start();
    let mut listener = world.connect();
    listener.sql("SELECT 1");
    world.link().rewrite("NOTIFY pgpin_marker", "NOTIFZ pgpin_marker");
    listener.sql("LISTEN c");
    world.connect().sql("SELECT 1");
    assert!(listener.wait_for_close().is_some());
}

#[test]
fn a_slow_listener_loses_nothing_and_one_that_never_reads_is_disconnected() {
    let world = World::new(1);
    let (mut slow, mut deaf) = (shared(&world, "LISTEN few"), shared(&world, "LISTEN many"));
    let flood = |channel: &str, count: usize| {
        world.observe(&format!(
            "SELECT count(pg_notify('{channel}', rpad(n::text, 7000))) FROM generate_series(1, {count}) n"
        ));
        world.observe(&format!("NOTIFY {channel}, 'end'"));
    };
    flood("few", 2000);
    flood("many", 12_000);
    world.pgpin().wait_for_log("unread");
    assert_eq!(heard_before(&mut slow, "end").len(), 2000);
    deaf.wait_for_close();
}

#[test]
fn listeners_hold_up_neither_a_pause_nor_a_drain_and_are_not_idle() {
    let mut world = World::builder(1).timeout("client_idle", "1s").start();
    let mut listener = world.connect();
    listener.sql("LISTEN c");
    world.pgpin().console().sql("PAUSE");
    assert_eq!(world.connect().wait_for_close().unwrap().code(), "57P05");
    world.observe("NOTIFY c, 'paused'");
    assert!(heard_before(&mut listener, "paused").is_empty());
    world.pgpin().signal(nix::sys::signal::Signal::SIGINT);
    assert!(world.pgpin_mut().process.wait().success());
}

#[test]
fn with_no_room_for_the_shared_connection_a_listener_keeps_its_backend() {
    let world = World::new(1);
    let mut listener = world.connect();
    listener.sql("SELECT 1");
    world.db.admin().sql(format!("ALTER DATABASE {} CONNECTION LIMIT 1", world.db.name));
    listener.sql("LISTEN c");
    world.pgpin().wait_for_log("cannot listen");
    world.observe("NOTIFY c, 'still'");
    assert!(heard_before(&mut listener, "still").is_empty());
}

#[test]
fn those_who_wait_for_the_shared_connection_stop_nobody() {
    let world = World::builder(1).top("pinned_pool_size = 2").timeout("lease", "10min").link().start();
    let (mut listener, mut console) = (world.connect(), world.pgpin().console());
    listener.sql("LISTEN c");
    // A pause is complete only once the channels have been handed over.
    ["PAUSE", "RESUME"].iter().for_each(|command| drop(console.sql(command)));
    let hub = format!("SELECT client_port FROM pg_stat_activity WHERE {HUB} AND datname = current_database()");
    world.link().break_flow(world.observe(&hub).parse().unwrap(), Fault::Forget);
    listener.send(&[query("NOTIFY c")]);
    eventually_eq("waiting backends", 1, || world.sessions("query LIKE 'UNLISTEN pgpin_marker%'"));
    assert_eq!(world.connect().sql("SELECT 1"), "1");
}

#[test]
fn it_works_through_session_url_before_and_after_an_upgrade() {
    let db = crate::support::Cluster::shared().database();
    let pooler = PgBouncer::start(db.port, "transaction", 2, "");
    let session_url = format!("session_url = 'postgres://127.0.0.1:{}/{}'", db.port, db.name);
    let mut pgpin =
        crate::support::Pgpin::toml(&World::builder(1).database(&session_url).config(&db.name, pooler.port));
    let mut listeners = [(); 5].map(|()| pgpin.connect(&db.name));
    listeners.iter_mut().for_each(|listener| drop(listener.sql("LISTEN c")));
    for _ in 0..2 {
        listeners[0].sql("NOTIFY c, 'end'");
        listeners.iter_mut().for_each(|listener| assert!(heard_before(listener, "end").is_empty()));
        assert_eq!(listeners[1].sql("SELECT pg_listening_channels()"), "c");
        assert!(pgpin.upgrade().wait().success());
    }
}

#[test]
fn a_channel_that_is_named_after_the_pid_gets_a_warning() {
    let world = World::new(1);
    let mut client = world.connect();
    for pid in [client.key_pid().to_string(), client.sql("SELECT pg_backend_pid()")] {
        let notices = client.ask(&[query(format!("LISTEN que_listener_{pid}"))]).notices();
        assert!(notices.len() == 1 && notices[0].hint().contains("pgpin.pool_mode"), "{notices:?}");
    }
    assert!(client.query("LISTEN jobs_1").notices().is_empty());
    drop(client);
    let mut own = world.login().param("pgpin.pool_mode", "session").connect();
    assert!(own.query(format!("LISTEN que_listener_{}", own.key_pid())).notices().is_empty());
}
