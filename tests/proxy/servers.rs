//! What a client is spared, and what it is told, when its backends are not all on one run of one server.

use crate::support::{Client, Cluster, PASSWORD, Pgpin, World};

#[test]
fn a_crash_disconnects_exactly_the_clients_whose_writes_it_may_have_lost() {
    let mut cluster = Cluster::start();
    let world = World::builder(2).schema("CREATE UNLOGGED TABLE scratch (); CREATE TABLE t ()").start_on(&cluster);
    let after = |sql: &str| {
        let mut client = world.connect();
        client.sql(sql);
        client
    };
    let unlogged = "INSERT INTO scratch DEFAULT VALUES";
    let mut before_restart = after(unlogged);
    cluster.stop();
    cluster.restart();
    assert_eq!(before_restart.sql("SELECT count(*) FROM scratch"), "1");

    let asynchronous = "SET LOCAL synchronous_commit = off; INSERT INTO t DEFAULT VALUES";
    let (mut asking, mut idle) = (after(unlogged), after(asynchronous));
    let mut spared = ["INSERT INTO t DEFAULT VALUES", "SELECT FROM scratch"].map(after);
    cluster.crash();
    cluster.restart();
    assert_eq!(asking.try_query("SELECT count(*) FROM scratch").unwrap_err().error().code(), "57P02");
    assert_eq!(idle.wait_for_close().expect("a reason").code(), "57P02");
    for client in &mut spared {
        client.sql(unlogged);
        client.sql("SELECT 1");
    }
}

#[test]
fn with_balanced_hosts_a_client_stays_with_one_server_while_that_lives() {
    let primary = Cluster::start();
    let db = primary.database();
    let mut standby = primary.standby();
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", primary.port, standby.port);
    let pgpin = Pgpin::toml(&format!(
        "listen = ['127.0.0.1:{{port}}']\nthreads = 2\n[users.app]\npassword = '{PASSWORD}'\n[databases.both]
        url = 'postgres://{hosts}/{}?load_balance_hosts=round-robin'\npool_size = 4",
        db.name
    ));
    let server = |client: &mut Client| client.sql("SELECT inet_server_port()");
    let mut clients: Vec<_> = (0..12).map(|_| pgpin.connect("both")).collect();
    let mut homes: Vec<_> = clients[..4].iter_mut().map(|it| it.sql("BEGIN; SELECT inet_server_port()")).collect();
    clients[..4].iter_mut().for_each(|client| drop(client.sql("COMMIT")));
    assert!(homes.iter().any(|home| *home != homes[0]), "all backends are on one server");
    homes.extend(clients[4..].iter_mut().map(server));
    std::thread::scope(|scope| {
        for (client, home) in clients.iter_mut().zip(&homes) {
            scope.spawn(move || (0..50).for_each(|_| assert_eq!(server(client), *home)));
        }
    });
    standby.stop();
    clients.iter_mut().for_each(|client| assert_eq!(server(client), primary.port.to_string()));
}
