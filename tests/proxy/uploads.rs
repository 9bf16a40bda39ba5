//! Long statements share a budget of memory, and none is lost or stuck for that.

use std::thread;

use crate::support::message::*;
use crate::support::{Client, World};

fn long(megabytes: usize) -> String {
    format!("SELECT length('{}')", "x".repeat(megabytes << 20))
}

#[test]
fn those_that_queue_are_not_all_read_and_all_run() {
    let world = World::new(2);
    let (text, crowd) = (long(12), world.crowd("SELECT 1"));
    let requests = [query(&text), [extended(&text, &[]), sync()].concat()];
    thread::scope(|scope| {
        for request in requests.iter().cycle().take(10) {
            let mut client = world.connect();
            scope.spawn(move || assert_eq!(client.ask(std::slice::from_ref(request)).value(), (12 << 20).to_string()));
        }
        world.wait_for_queue(10);
        assert!(world.counter("bytes_from_clients") < 40 << 20, "more was read than the budget allows");
        drop(crowd);
    });
}

#[test]
fn a_sender_that_stops_half_way_keeps_no_backend_and_stalls_nobody() {
    let world = World::new(1);
    let request = query(long(70));
    let stop_half_way = |()| {
        let mut client = world.connect();
        client.send(&[request[..1 << 20].to_vec()]);
        client
    };
    // One for each budget.
    let _stalled: [Client; 2] = [(); 2].map(stop_half_way);
    assert_eq!(world.connect().sql(long(1)), (1 << 20).to_string());
    assert_eq!(world.crowd("SELECT 1").answer(), "1");
}

#[test]
fn one_that_times_out_unread_ends_its_client_so_that_nothing_behind_it_runs() {
    let world = World::builder(1).schema("CREATE TABLE t ()").timeout("queue", "500ms").start();
    let crowd = world.crowd("SELECT 1");
    let mut first = world.connect();
    first.send(&[query(long(40))[..20 << 20].to_vec()]);
    let mut second = world.connect();
    let _ = second.try_send(&[query(format!("BEGIN; {}", long(1))), query("INSERT INTO t DEFAULT VALUES")]);
    second.wait_for_close();
    world.pgpin().wait_for_log("no backend within queue");
    drop(crowd);
    assert_eq!(world.connect().sql("SELECT count(*) FROM t"), "0");
}
