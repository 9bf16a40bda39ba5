//! Cancel requests: their keys, and their way to the right instance.

use crate::rig::{APP, launch, proxy_header, serve, wait_for_sleep};
use crate::support::message::{cancel_request, query};
use crate::support::{Cluster, Login, free_port};

/// Returns once the request has been dealt with.
fn send(key: &[u8], to: &Login) {
    let mut connection = to.try_open().unwrap();
    connection.send(&[cancel_request(key)]);
    assert!(connection.wait_for_close().is_none());
}

#[test]
fn only_the_whole_key_cancels() {
    let (pgpin, db) = serve(&format!("{APP}\nthreads = 2"));
    for minor in [0, 2] {
        let mut client = pgpin.login("db").protocol(minor).connect();
        client.send(&[query("SELECT pg_sleep(1)")]);
        for at in [0, 4, client.key.len() - 1] {
            let mut key = client.key.clone();
            key[at] ^= 1;
            send(&key, &pgpin.login("db"));
        }
        send(&client.key[..if minor == 0 { 5 } else { 8 }], &pgpin.login("db"));
        client.reply().ok();

        client.send(&[query("SELECT pg_sleep(60)")]);
        wait_for_sleep(&db);
        client.cancel();
        assert_eq!(client.reply().outcome(), "57014");
    }
}

#[test]
fn a_cancel_at_the_wrong_instance_is_forwarded_once() {
    let db = Cluster::shared().database();
    let ports = [free_port(), free_port(), free_port()];
    let peers = ports.map(|port| format!("127.0.0.1:{port}"));
    let lines = format!("{APP}\npeers = {peers:?}\nproxy_protocol_from = ['127.0.0.1/32']");
    // The third peer is down.
    let instances = [ports[0], ports[1]].map(|port| launch(&db, &lines).port(port).start());
    let [right, wrong] = instances.each_ref().map(|pgpin| pgpin.login("db").preamble(&proxy_header("192.0.2.1")));
    for minor in [0, 2] {
        let mut client = right.clone().protocol(minor).connect();
        client.send(&[query("SELECT pg_sleep(60)")]);
        wait_for_sleep(&db);
        client.cancel_at(&wrong);
        assert_eq!(client.reply().outcome(), "57014");
    }
    send(&[7; 8], &wrong);
    let misses = |index: usize| instances[index].log().matches("could not forward").count();
    assert_eq!((misses(0), misses(1)), (0, 3));
}
