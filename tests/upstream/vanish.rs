//! Hosts that vanish: their packets are dropped, in a network namespace that exists only for the test.

use std::thread;
use std::time::{Duration, Instant};

use crate::namespace::{drop_packets, in_a_namespace};
use crate::scene::{LEASE, after, sleeping_holder};
use crate::support::message::query;
use crate::support::{Client, Cluster, World, eventually_eq};

fn world() -> World {
    World::builder(6).timeout("lease", &format!("{}s", LEASE.as_secs())).start()
}

#[test]
fn a_client_whose_host_vanishes_loses_all_that_it_held() {
    in_a_namespace(|| {
        let world = world();
        let mut survivor = after(&world, "SELECT pg_advisory_lock(9)");
        let vanishing = [
            after(&world, "LISTEN news; SELECT pg_advisory_lock(1)"),
            after(&world, "SELECT pg_advisory_lock(2)"),
            after(&world, "BEGIN; SELECT pg_advisory_xact_lock(3)"),
            sleeping_holder(&world, 4, Duration::from_secs(600)),
        ];
        for client in &vanishing {
            drop_packets(client.socket().local_addr().unwrap().as_socket().unwrap().port());
        }
        let began = Instant::now();
        // Unacknowledged data turns keepalive off.
        world.observe("NOTIFY news");
        eventually_eq("advisory locks", 1, || world.advisory_locks(true));
        println!("freed after {:.1?}", began.elapsed());
        assert_eq!(survivor.sql("SELECT pg_advisory_unlock(9)"), "t");
    });
}

#[test]
fn a_partition_ends_the_owners_and_then_the_server_lets_go_in_every_state() {
    in_a_namespace(|| {
        let world = world();
        world.observe("CREATE TABLE t (id int); GRANT ALL ON t TO app");
        let mut owners = [1, 2, 3]
            .map(|key| after(&world, &format!("SELECT pg_advisory_lock({key})")))
            .into_iter()
            .collect::<Vec<_>>();
        owners[0].send(&[query("COPY t FROM STDIN")]);
        owners[0].until("G");
        owners[1].send(&[query("DO $$BEGIN LOOP RAISE NOTICE 'progress'; PERFORM pg_sleep(0.1); END LOOP; END$$")]);
        owners.push(sleeping_holder(&world, 4, Duration::from_secs(600)));
        let cluster = Cluster::shared();
        let mut observer = world.db.login().unix(cluster.socket_dir(), cluster.port).connect();
        thread::sleep(LEASE / 2);

        drop_packets(world.db.port);
        let began = Instant::now();
        eventually_eq("advisory locks", 0, || {
            let held: usize =
                observer.sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'").parse().unwrap();
            let untold = owners.iter_mut().map(Client::is_closed).filter(|is_closed| !is_closed).count();
            assert!(untold <= held, "{untold} owners believe in {held} locks after {:.1?}", began.elapsed());
            held
        });
        println!("freed after {:.1?}", began.elapsed());
    });
}

/// The control connection still sees the holder's backend at work, and pgpin's heartbeats turn its keepalive off.
#[test]
fn a_flow_that_is_dropped_in_mid_query_ends_its_client() {
    in_a_namespace(|| {
        let world = world();
        let mut owner = sleeping_holder(&world, 1, Duration::from_secs(600));
        let mut bystander = world.connect();
        bystander.send(&[query("SELECT 2 FROM pg_sleep(600)")]);
        eventually_eq("queries", 2, || world.sessions("wait_event = 'PgSleep'"));
        let ports = world
            .observe("SELECT string_agg(client_port::text, ' ') FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
        ports.split(' ').for_each(|port| drop_packets(port.parse().unwrap()));
        eventually_eq("advisory locks", 0, || {
            let held = world.advisory_locks(true);
            assert!(held == 1 || owner.is_closed(), "the owner believes in a lock that is free");
            held
        });
        assert!(bystander.wait_for_close().unwrap().code().starts_with("08"));
    });
}
