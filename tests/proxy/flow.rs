//! Large messages and slow peers: the same result, in bounded memory.

use std::io::Write;
use std::thread;
use std::time::Duration;

use crate::load::started;
use crate::support::message::*;
use crate::support::{Failure, World, eventually};

const MIB: usize = 1 << 20;

/// Runs `work`, and checks that pgpin's peak memory grew by far less than what passed through it.
fn expect_bounded(world: &World, work: impl FnOnce()) {
    world.connect().sql("SELECT 1");
    let peak = || world.pgpin().process.memory_kib("VmHWM");
    let before = peak();
    work();
    let growth = peak() - before;
    assert!(growth < 24 << 10, "pgpin grew by {growth} KiB");
}

#[test]
fn a_bind_of_100_mb_passes_in_bounded_memory() {
    let world = World::new(2);
    let mut client = world.connect();
    client.ask(&[parse("s", "SELECT octet_length($1::bytea)"), sync()]).ok();
    let _crowd = world.displace(&mut client);
    let bind = bind_formats("", "s", &[1], &[Some(&vec![b'S'; 100 * MIB])], &[]);
    expect_bounded(&world, || assert_eq!(client.ask(&[bind, execute("", 0), sync()]).value(), (100 * MIB).to_string()));
}

#[test]
fn a_row_of_60_mb_passes_in_bounded_memory() {
    let world = World::new(1);
    expect_bounded(&world, || {
        let reply = world.connect().query("SELECT repeat(repeat('Z', 1024), 60 * 1024)");
        assert_eq!(reply.tags(), "TDCZ");
        assert!(reply.messages[1].values() == [Some(&vec![b'Z'; 60 * MIB][..])]);
    });
}

#[test]
fn a_lock_call_at_the_end_of_a_huge_statement_is_seen() {
    let world = World::new(2);
    let sql = format!("SELECT length('{}'), pg_advisory_lock(7)", "x".repeat(5 * MIB));
    let mut owner = world.connect();
    for messages in [vec![query(&sql)], vec![parse("s", &sql), run("s", &[]), sync()], vec![run("s", &[]), sync()]] {
        assert_eq!(owner.ask(&messages).value(), (5 * MIB).to_string());
        crate::hidden::expect_pinned_by_lock(&world, &mut owner);
    }
}

#[test]
fn a_bound_setting_name_behind_a_huge_parameter_is_seen() {
    let world = World::new(2);
    let mut client = world.connect();
    client.sql_with("SELECT length($1), set_config($2, '42', false)", &[&"x".repeat(5 * MIB), "app.tenant"]);
    assert_eq!(world.crowd_of(1, crate::settings::TENANT).answer(), "");
    assert_eq!(client.sql(crate::settings::TENANT), "42");
}

#[test]
fn huge_errors_notices_and_descriptions_pass() {
    let world = World::new(1);
    let mut client = world.connect();
    let reply = client.query("DO $$BEGIN RAISE NOTICE '%', repeat('n', 700000); RAISE '%', repeat('e', 700000); END$$");
    assert_eq!([reply.notices()[0].message().len(), reply.error().unwrap().message().len()], [700_000; 2]);
    let columns: Vec<_> = (1..=1600).map(|n| format!("${n}::int AS {}{n}", "c".repeat(50))).collect();
    let params = vec!["1"; 1600];
    let reply = client.ask(&[
        parse("s", format!("SELECT {}", columns.join(","))),
        describe_statement("s"),
        run("s", &params),
        sync(),
    ]);
    assert_eq!((reply.columns().len(), reply.rows()[0].len()), (1600, 1600));
}

#[test]
fn a_reader_that_stops_holds_up_its_backend_and_nobody_else() {
    let world = World::new(2);
    expect_bounded(&world, || {
        let mut slow = started(&world, "SELECT n, repeat('x', 10000) FROM generate_series(1, 8000) n");
        eventually("Postgres to be held up", || world.sessions("wait_event = 'ClientWrite'") == 1);
        assert_eq!(world.connect().sql("SELECT pg_sleep(0.3); SELECT 1"), "1");
        eventually("Postgres to be held up still", || world.sessions("wait_event = 'ClientWrite'") == 1);
        slow.until("T");
        for n in 1..=8000 {
            assert_eq!(slow.try_read().unwrap().values()[0], Some(n.to_string().as_bytes()));
        }
        assert_eq!(slow.reply().commands(), ["SELECT 8000"]);
    });
}

#[test]
fn a_writer_is_held_up_while_its_backend_is_busy_or_it_has_none() {
    for pool_size in [1, 2] {
        let world = World::new(pool_size);
        expect_bounded(&world, || {
            let _crowd = world.crowd_of(1, "SELECT 1");
            let mut flooder = started(&world, "SELECT pg_sleep(600)");
            flooder.timeout = Duration::from_millis(300);
            let batch = [query(format!("SELECT 1 -- {}", "x".repeat(1000))).repeat(1000)];
            let failure = (0..200).find_map(|_| flooder.try_send(&batch).err());
            assert_eq!(failure, Some(Failure::TimedOut), "pgpin swallowed 200 MB");
        });
    }
}

#[test]
fn a_client_that_pings_and_never_reads_is_held_up() {
    let world = World::new(1);
    expect_bounded(&world, || {
        let mut flooder = world.connect();
        flooder.timeout = Duration::from_millis(500);
        let batch = [query("").repeat(100_000)];
        assert_eq!((0..100).find_map(|_| flooder.try_send(&batch).err()), Some(Failure::TimedOut));
        assert_eq!(world.login().user("other").connect().sql("SELECT 1"), "1");
    });
}

#[test]
fn a_long_pipeline_flows_both_ways_at_once() {
    let world = World::new(1);
    let mut client = world.connect();
    client.ask(&[parse("s", "SELECT $1::text"), sync()]).ok();
    let value = |n: usize| format!("{n}{}", "x".repeat(n % 50 * 100));
    let mut writer = client.socket().try_clone().unwrap();
    thread::scope(|scope| {
        scope.spawn(move || {
            (0..5000).for_each(|n| writer.write_all(&[run("s", &[&value(n)]), sync()].concat()).unwrap())
        });
        thread::sleep(Duration::from_millis(200));
        (0..5000).for_each(|n| assert!(client.reply().value() == value(n), "reply {n}"));
    });
}
