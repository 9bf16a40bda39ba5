//! Several clients' reads may go to one backend in one write. No client can tell.

use std::time::Duration;

use crate::load::{in_parallel, started};
use crate::support::message::*;
use crate::support::{Client, World, eventually, eventually_eq};

const SCHEMA: &str = "
    CREATE TABLE numbers AS SELECT n FROM generate_series(0, 99) n; GRANT ALL ON numbers TO tenant;
    CREATE TABLE gate AS SELECT 1 n; CREATE TABLE log (n int); CREATE SEQUENCE counter;
    CREATE FUNCTION sly() RETURNS bigint LANGUAGE plpgsql STABLE AS $$BEGIN RETURN nextval('counter'); END$$;
    CREATE VIEW counting AS SELECT nextval('counter')";

const GATE: &str = "SELECT n FROM gate";

fn forced(pool_size: usize) -> World {
    World::builder(pool_size).schema(SCHEMA).top("convoys = \"forced\"").start()
}

fn lookup(n: usize) -> String {
    format!("SELECT n FROM numbers WHERE n = {n}")
}

/// Queues the statements in this order, each from a client of its own, and then frees one backend for them all. The
/// other backends stay with the crowd.
fn convoy(world: &World, statements: &[String]) -> (Vec<Client>, crate::support::Crowd) {
    let mut crowd = world.crowd("SELECT 1");
    let queue = |(ahead, sql): (usize, &String)| {
        let client = started(world, sql);
        world.wait_for_queue(ahead + 1);
        client
    };
    let clients = statements.iter().enumerate().map(queue).collect();
    crowd.vacate_other_than("");
    (clients, crowd)
}

/// A convoy led by a read that waits for a table lock, with lookups of 1 to 4 behind it.
fn stalled(world: &World) -> (Vec<Client>, crate::support::Crowd, Client) {
    let mut locker = world.db.connect();
    locker.sql("BEGIN; LOCK gate");
    let (clients, crowd) = convoy(world, &[GATE.to_owned(), lookup(1), lookup(2), lookup(3), lookup(4)]);
    world.wait_until_blocked();
    assert!(world.counter("riders") >= 5, "no convoy formed");
    (clients, crowd, locker)
}

#[track_caller]
fn expect_own_answers(riders: &mut [Client], first: usize) {
    for (n, rider) in (first..).zip(riders) {
        let reply = rider.reply();
        assert_eq!([reply.tags(), reply.value()], ["TDCZ".to_owned(), n.to_string()]);
        assert_eq!(rider.sql("SELECT 'and no more'"), "and no more");
    }
}

#[test]
fn riders_get_their_own_answers_in_every_protocol() {
    let world = forced(2);
    in_parallel(&world, 18, |number, client| {
        let sql = "SELECT n, $2::text FROM numbers WHERE n = $1";
        client.ask(&[parse("s", sql), sync()]).ok();
        for round in 0..60 {
            let (n, me) = (round.to_string(), number.to_string());
            let reply = match number % 3 {
                0 => client.query(format!("SELECT n, '{me}' FROM numbers WHERE n = {n}")),
                1 => client.ask(&[extended(sql, &[&n, &me]), sync()]),
                _ => client.ask(&[run("s", &[&n, &me]), sync()]),
            };
            assert_eq!(reply.tags(), ["TDCZ", "12DCZ", "2DCZ"][number % 3]);
            assert_eq!(reply.rows(), [[n, me]]);
        }
    });
    assert!(world.counter("riders") > 0);
}

#[test]
fn an_error_touches_only_its_own_rider() {
    let world = forced(1);
    in_parallel(&world, 12, |number, client| {
        for round in 0..40 {
            let (n, sql) = ((number + round) % 4, "SELECT 12 / n FROM numbers WHERE n = ");
            let statement = match number % 2 {
                0 => query(format!("{sql}{n}")),
                _ => [extended(format!("{sql}$1"), &[&n.to_string()]), sync()].concat(),
            };
            assert_eq!(client.ask(&[statement]).outcome(), ["22012", "12", "6", "4"][n]);
        }
    });
    assert!(world.counter("riders") > 0);
}

#[test]
fn riders_keep_their_own_role_settings_and_unnamed_statement() {
    let world = forced(1);
    in_parallel(&world, 12, |number, client| {
        let (role, zone) = (["app", "tenant"][number % 2], ["+00", "+09"][number / 2 % 2]);
        client.sql(format!("SET ROLE {role}; SET TIME ZONE {zone}"));
        client.ask(&[parse("", format!("SELECT {number}, current_user, to_timestamp(0)")), sync()]).ok();
        for _ in 0..40 {
            let row = client.ask(&[run("", &[]), sync()]).ok().rows().remove(0);
            assert!(row[0] == number.to_string() && row[1] == role && row[2].ends_with(zone), "{row:?} for {number}");
        }
    });
}

#[test]
fn each_rider_has_a_transaction_of_its_own_and_sees_its_own_writes() {
    let world = forced(2);
    in_parallel(&world, 10, |number, client| {
        for round in 1..=25 {
            client.sql(format!("INSERT INTO log VALUES ({number})"));
            let read = format!("SELECT count(*), now() = statement_timestamp() FROM log WHERE n = {number}");
            assert_eq!(client.query(read).ok().rows(), [[round.to_string(), "t".to_owned()]]);
        }
    });
}

#[test]
fn those_behind_a_stalled_read_go_to_another_backend() {
    let world = forced(2);
    let (mut clients, crowd, mut locker) = stalled(&world);
    drop(crowd);
    expect_own_answers(&mut clients[1..], 1);
    locker.sql("COMMIT");
    assert_eq!(clients[0].reply().value(), "1");
    for client in &mut clients {
        assert_eq!(client.query("SELECT 'next'").rows(), [["next"]]);
    }
}

#[test]
fn those_behind_a_client_that_stops_reading_go_to_another_backend() {
    let world = forced(2);
    let flood = "SELECT repeat('x', 400000) FROM numbers".to_owned();
    let (mut clients, crowd) = convoy(&world, &[flood, lookup(1), lookup(2)]);
    drop(crowd);
    expect_own_answers(&mut clients[1..], 1);
    assert_eq!(clients[0].reply().commands(), ["SELECT 100"]);
}

#[test]
fn a_cancel_touches_only_its_own_rider() {
    for cancelled in [0, 2] {
        let world = forced(1);
        let (mut clients, _crowd, mut locker) = stalled(&world);
        clients[cancelled].cancel();
        let reply = clients[cancelled].reply();
        assert_eq!((reply.outcome().as_str(), reply.status()), ("57014", 'I'));
        locker.sql("COMMIT");
        for (n, client) in clients.iter_mut().enumerate() {
            if n != cancelled {
                assert_eq!(client.reply().value(), n.max(1).to_string());
            }
            assert_eq!(client.query("SELECT 'next'").rows(), [["next"]]);
        }
    }
}

#[test]
fn a_cancelled_or_dead_leader_does_not_keep_the_backend_waiting() {
    for is_cancelled in [true, false] {
        let world = forced(1);
        let (mut clients, _crowd, _locker) = stalled(&world);
        let leader = clients.remove(0);
        if is_cancelled {
            leader.cancel()
        } else {
            leader.crash()
        }
        expect_own_answers(&mut clients, 1);
        eventually_eq("blocked sessions", 0, || world.sessions("wait_event_type = 'Lock'"));
    }
}

#[test]
fn a_disconnect_touches_only_its_own_rider() {
    let world = forced(1);
    let (mut clients, _crowd, mut locker) = stalled(&world);
    clients.remove(1).crash();
    assert_eq!(clients[0].reply_within(Duration::from_millis(50)), None);
    locker.sql("COMMIT");
    assert_eq!(clients[0].reply().value(), "1");
    expect_own_answers(&mut clients[1..], 2);
}

#[test]
fn riders_survive_the_death_of_their_backend() {
    let world = forced(1);
    let (mut clients, _crowd, _locker) = stalled(&world);
    let here = "datname = current_database() AND wait_event_type = 'Lock'";
    world.observe(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {here}"));
    let leader = clients.remove(0);
    leader.crash();
    expect_own_answers(&mut clients, 1);
}

#[test]
fn nothing_with_a_side_effect_rides_or_runs_twice() {
    let world = forced(2);
    let mut locker = world.db.connect();
    locker.sql("BEGIN; LOCK gate");
    let statements = [
        GATE,
        "SELECT nextval('counter')",
        "SELECT sly()",
        "TABLE counting",
        "WITH w AS (INSERT INTO log VALUES (nextval('counter')) RETURNING n) SELECT n FROM w",
        "SELECT 1; SELECT nextval('counter')",
        "SELECT n FROM numbers FOR UPDATE",
        "SELECT pg_notify('c', '')",
    ];
    let (mut clients, crowd) = convoy(&world, &statements.map(str::to_owned));
    world.wait_until_blocked();
    drop(crowd);
    clients[1..].iter_mut().for_each(|client| drop(client.reply().value()));
    locker.sql("COMMIT");
    clients[0].reply().ok();
    assert_eq!(world.crowd("SELECT last_value FROM counter").answer(), "5");
    assert_eq!([world.counter("riders"), world.counter("reruns")], [1, 0], "only the first may ride");
}

#[test]
fn a_read_stops_riding_once_a_migration_gives_it_a_side_effect() {
    let world = forced(1);
    let mut client = world.connect();
    client.sql("CREATE VIEW v AS SELECT 0::bigint n");
    client.ask(&[parse("s", "TABLE v"), sync()]).ok();
    let mut migrator = world.connect();
    eventually("a ride", || {
        migrator.sql("SHOW work_mem");
        let riders = world.counter("riders");
        client.ask(&[run("s", &[]), sync()]).value() == "0" && world.counter("riders") > riders
    });
    migrator.sql("CREATE OR REPLACE VIEW v AS SELECT nextval('counter') n");
    let riders = world.counter("riders");
    for n in 1..50 {
        assert_eq!(client.ask(&[run("s", &[]), sync()]).value(), n.to_string());
        migrator.sql("SELECT random()");
    }
    assert_eq!(world.counter("riders"), riders);
}

#[test]
fn what_a_rider_has_pipelined_runs_in_order_after_its_ride() {
    let world = forced(1);
    in_parallel(&world, 8, |number, client| {
        let count = format!("SELECT count(*) FROM log WHERE n = {number}");
        for round in 0..15 {
            let insert = query(format!("INSERT INTO log VALUES ({number})"));
            client.send(&[
                extended(&count, &[]),
                sync(),
                run("", &[]),
                sync(),
                insert,
                query(&count),
                run("", &[]),
                sync(),
            ]);
            let (before, after) = (round.to_string(), (round + 1).to_string());
            assert_eq!([(); 5].map(|()| client.reply().outcome()), [&before, &before, "", &after, "26000"]);
        }
    });
    assert!(world.counter("riders") > 0);
}

/// Whether they do form under pressure depends on the server's speed, so tests/model checks that on a virtual clock.
#[test]
fn convoys_do_not_form_without_pressure_and_can_be_turned_off() {
    let world = World::builder(1).schema(SCHEMA).top("convoys = \"on\"").start();
    let mut alone = world.connect();
    (0..100).for_each(|n| drop(alone.sql(lookup(n))));
    assert_eq!(world.counter("riders"), 0);

    let world = World::builder(1).schema(SCHEMA).top("convoys = \"off\"").start();
    in_parallel(&world, 12, |n, client| (0..50).for_each(|_| drop(client.sql(lookup(n)))));
    assert_eq!(world.counter("riders"), 0);
}

#[test]
fn reads_that_are_all_slow_do_not_pass_for_fast_ones_on_a_slow_link() {
    let world = World::builder(1).top("convoys = \"on\"").start();
    in_parallel(&world, 6, |_, client| {
        (0..4).for_each(|_| drop(client.sql("SELECT count(*) FROM generate_series(1, 400000)")))
    });
    assert_eq!(world.counter("riders"), 0);
}
