//! `lastval()` and `currval()` give the client's own value or an error, never another client's.

use std::time::Duration;

use crate::load::{beside, in_parallel};
use crate::support::message::*;
use crate::support::{World, eventually};

const SCHEMA: &str = "
    CREATE TABLE s (id serial, owner int);
    CREATE TABLE generated (id int GENERATED ALWAYS AS IDENTITY);
    CREATE FUNCTION latest() RETURNS bigint LANGUAGE plpgsql AS $$BEGIN RETURN lastval(); END$$;
    CREATE FUNCTION advance() RETURNS void LANGUAGE sql AS 'INSERT INTO s DEFAULT VALUES';
    CREATE VIEW current AS SELECT currval('s_id_seq')";

const READS: [&str; 4] = ["SELECT lastval()", "SELECT currval('s_id_seq')", "SELECT latest()", "TABLE current"];

#[test]
fn the_value_is_there_right_after_the_statement_that_made_it() {
    let world = World::builder(2).schema(SCHEMA).start();
    drop(world.crowd("SELECT 1"));
    let mut client = world.connect();
    for (advance, value) in [
        ("INSERT INTO s DEFAULT VALUES", "1"),
        ("SELECT nextval('s_id_seq')", "2"),
        ("SELECT advance()", "3"),
        ("BEGIN; INSERT INTO s DEFAULT VALUES; ROLLBACK", "4"),
        ("SELECT setval('s_id_seq', 50)", "50"),
    ] {
        client.sql(advance);
        READS.iter().for_each(|read| assert_eq!(client.sql(read), value, "{read} after {advance}"));
    }
    client.sql_with("INSERT INTO generated DEFAULT VALUES", &[]);
    assert_eq!(client.sql("SELECT lastval() || ' ' || currval('s_id_seq')"), "1 50");
}

#[test]
fn a_client_that_made_no_value_reads_none() {
    let world = World::builder(1).schema(SCHEMA).start();
    let mut writer = world.connect();
    for read in READS {
        writer.sql("INSERT INTO s DEFAULT VALUES");
        assert_eq!(world.connect().query(read).outcome(), "55000", "{read}");
        writer.sql("SELECT advance()");
        assert_eq!(world.connect().ask(&[extended(read, &[]), sync()]).outcome(), "55000", "{read}, extended");
        writer.sql("SELECT nextval('s_id_seq')");
        let mut reader = world.connect();
        reader.sql("BEGIN");
        reader.sql("SELECT 1");
        assert_eq!(reader.query(read).outcome(), "55000", "{read}, later in a transaction");
    }
    writer.sql("INSERT INTO s DEFAULT VALUES");
    writer.crash();
    assert_eq!(world.connect().query("SELECT lastval()").outcome(), "55000");
}

#[test]
fn a_value_of_its_own_does_not_uncover_anothers() {
    let world = World::builder(1).schema(SCHEMA).start();
    let (mut first, mut second) = (world.connect(), world.connect());
    first.sql("INSERT INTO s DEFAULT VALUES");
    second.sql("INSERT INTO generated DEFAULT VALUES");
    assert_eq!(second.query("SELECT currval('s_id_seq')").outcome(), "55000");
}

#[test]
fn a_value_left_on_another_backend_is_never_replaced_by_an_older_or_a_foreign_one() {
    let world = World::builder(2).schema(SCHEMA).start();
    let mut client = world.connect();
    client.sql("INSERT INTO s DEFAULT VALUES");
    let mut crowd = world.displace(&mut client);
    let (second, own) =
        (client.sql("SELECT pg_backend_pid()"), client.sql("INSERT INTO s DEFAULT VALUES RETURNING id"));
    let _taken = world.crowd_of(1, "INSERT INTO s DEFAULT VALUES");
    crowd.vacate_other_than(&second);
    let outcome = client.query("SELECT lastval()").outcome();
    assert!(outcome == own || outcome == "55000", "{outcome}");
}

#[test]
fn a_read_waits_for_the_busy_backend_that_has_its_value() {
    let world = World::builder(2).schema(SCHEMA).start();
    // It waits for a moment only, which a loaded machine may overstay.
    eventually("a read that finds its value", || {
        let mut client = world.connect();
        let own = client.sql("SELECT nextval('s_id_seq') || ' ' || pg_backend_pid()");
        let (value, pid) = own.split_once(' ').unwrap();
        let mut readers = ["SELECT 1", "SELECT 2"].map(|read| {
            let mut reader = world.connect();
            reader.sql("BEGIN");
            reader.sql(read);
            (world.sessions(&format!("pid = {pid} AND query = '{read}'")) == 1, reader)
        });
        readers.sort_by_key(|(has_value, _)| *has_value);
        readers[0].1.sql("COMMIT");
        client.send(&[query("SELECT lastval()")]);
        let early = client.reply_within(Duration::from_millis(20));
        readers[1].1.sql("COMMIT");
        early.is_none() && client.reply().outcome() == value
    });
}

#[test]
fn an_insert_does_not_pin_for_long() {
    let world = World::builder(1).schema(SCHEMA).start();
    let mut client = world.connect();
    client.sql("INSERT INTO s DEFAULT VALUES");
    client.sql("SELECT lastval()");
    client.sql("INSERT INTO s DEFAULT VALUES");
    assert_eq!(world.crowd("SELECT 1").answer(), "1");
}

#[test]
fn insert_then_lastval_works_under_load() {
    let world = World::builder(2).schema(SCHEMA).start();
    let others = |_, client: &mut crate::support::Client| drop(client.sql("INSERT INTO s DEFAULT VALUES"));
    beside(&world, 2, others, || {
        in_parallel(&world, 6, |number, client| {
            // pgpin waits only a moment for a client that has never asked, and a loaded machine can take longer.
            client.sql("INSERT INTO s DEFAULT VALUES; SELECT lastval()");
            for round in 0..25 {
                let id = client.sql_with("INSERT INTO s (owner) VALUES ($1) RETURNING id", &[&number.to_string()]);
                std::thread::sleep(Duration::from_millis(round % 3 * 5));
                assert_eq!(client.sql("SELECT lastval()"), id);
            }
        });
    });
}

#[test]
fn a_first_lastval_under_load_is_right_or_an_error() {
    let world = World::builder(2).schema(SCHEMA).start();
    let right = std::sync::atomic::AtomicUsize::new(0);
    in_parallel(&world, 6, |_, _| {
        for _ in 0..20 {
            let mut client = world.connect();
            let id = client.sql("INSERT INTO s DEFAULT VALUES RETURNING id");
            match client.query("SELECT lastval()").outcome() {
                value if value == id => drop(right.fetch_add(1, std::sync::atomic::Ordering::Relaxed)),
                outcome => assert_eq!(outcome, "55000"),
            }
        }
    });
    assert!(right.into_inner() > 60, "most clients that ask at once get their value");
}

#[test]
fn a_client_that_keeps_renewing_its_linger_gives_way() {
    let world = World::builder(1).schema("CREATE TABLE counted (id serial)").start();
    let hidden_insert =
        [extended("SELECT 1", &[]), extended("INSERT INTO counted DEFAULT VALUES", &[]), sync()].concat();
    for request in [query("CREATE TEMP TABLE x AS SELECT 1; DROP TABLE x"), hidden_insert] {
        let (mut busy, mut other) = (world.connect(), world.connect());
        busy.ask(std::slice::from_ref(&request)).ok();
        std::thread::scope(|scope| {
            let turn = scope.spawn(|| other.sql("SELECT 1"));
            while !turn.is_finished() {
                busy.ask(std::slice::from_ref(&request)).ok();
            }
            assert_eq!(turn.join().unwrap(), "1");
        });
    }
}
