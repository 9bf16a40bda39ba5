//! Heavy traffic over TLS and Unix sockets, which buffer and block differently from plain TCP.

use std::thread::sleep;
use std::time::Duration;

use crate::load::in_parallel;
use crate::support::message::*;
use crate::support::{Authority, Cluster, Login, PASSWORD, Pgpin, World, eventually};

fn exercise(login: &Login, world: &World) {
    let mut client = login.connect();
    let value: String = (0..400_000).map(|n| n.to_string()).collect();
    assert!(client.sql_with("SELECT $1::text", &[&value]) == value);
    assert!(client.sql(format!("SELECT '{value}'")) == value);

    // Requests that end on either side of a TLS record's or a buffer's end.
    for size in [16 << 10, 32 << 10, 64 << 10, 256 << 10].into_iter().flat_map(|size| (size - 60..size + 10).step_by(7))
    {
        assert!(client.sql_with("SELECT $1::text", &[&value[..size]]) == value[..size]);
    }

    client.sql("CREATE TEMP TABLE x (note text)");
    client
        .ask(&[query("COPY x FROM STDIN"), copy_data(format!("{}\n", &value[..999])).repeat(20_000), copy_done()])
        .ok();
    client.send(&[query("TABLE x"), query("SELECT 1").repeat(2000)]);
    eventually("Postgres to be held up", || world.sessions("wait_event = 'ClientWrite'") == 1);
    sleep(Duration::from_millis(50));
    assert_eq!(client.reply().tagged(b'D').count(), 20_000);
    (0..2000).for_each(|_| assert_eq!(client.reply().value(), "1"));

    client.send(&[query("SELECT pg_advisory_lock(7), pg_sleep(600)")]);
    world.wait_until_blocked();
    client.cancel();
    assert_eq!(client.reply().outcome(), "57014");
    client.send(&[query("SELECT pg_sleep(600)")]);
    world.wait_until_blocked();
    drop(client);
    world.expect_no_locks();

    in_parallel(world, 6, |number, _| {
        let mut client = login.connect();
        (0..30).for_each(|_| assert_eq!(client.sql(format!("SELECT {number}")), number.to_string()));
    });
}

#[test]
fn over_tls_on_both_sides_and_two_threads() {
    let authority = Authority::new();
    let certificate = authority.server();
    let cluster = Cluster::builder().tls(&authority, &certificate).start();
    let tls = format!("[tls]\nmode = 'allow'\ncert = {:?}\nkey = {:?}", certificate.cert_path, certificate.key_path);
    let world = World::builder(2).top("threads = 2").tables(&tls).start_on(&cluster);
    assert_eq!(world.connect().sql("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"), "t");
    exercise(&world.login().tls(authority.client_config(None)), &world);
}

#[test]
fn over_unix_sockets_on_both_sides() {
    let (world, cluster) = (World::new(1), Cluster::shared());
    let (name, host, port) = (&world.db.name, cluster.socket_dir().display(), cluster.port);
    let pgpin = Pgpin::toml(&format!(
        "listen = ['127.0.0.1:{{port}}', '{{dir}}']\n[users.app]\npassword = '{PASSWORD}'\n\
         [databases.{name}]\nurl = 'postgres:///{name}?host={host}&port={port}'\npool_size = 2"
    ));
    let socket = || {
        std::fs::read_dir(pgpin.dir.path())
            .unwrap()
            .find_map(|entry| entry.unwrap().file_name().to_str()?.strip_prefix(".s.PGSQL.")?.parse::<u16>().ok())
    };
    eventually("the socket", || socket().is_some());
    let login = pgpin.login(name).unix(pgpin.dir.path(), socket().unwrap());
    assert_eq!(login.connect().sql("SELECT inet_client_addr()"), "NULL");
    exercise(&login, &world);
}
