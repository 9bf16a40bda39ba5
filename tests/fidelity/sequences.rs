//! A backend's sequence state is discarded where it could be read, and nowhere else.

use crate::oracle::same_as_direct;
use crate::support::World;

#[test]
fn a_discard_leaves_a_script_free_to_set_its_isolation_level() {
    let world = World::builder(1).schema("CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY (CACHE 9))").start();
    same_as_direct(&world, |scene| {
        for script in [
            "COMMIT; BEGIN ISOLATION LEVEL SERIALIZABLE",
            "COMMIT; BEGIN; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT lastval()",
        ] {
            scene.visit(&["INSERT INTO t DEFAULT VALUES"]);
            scene.visit(&["BEGIN", "SELECT 1", script]);
        }
    });
}

#[test]
fn a_cached_sequence_is_used_up_no_faster_than_on_direct_connections() {
    let world = World::builder(3).schema("CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY (CACHE 100))").start();
    let mut clients = [(); 10].map(|()| world.connect());
    for round in 0..30 {
        for client in &mut clients {
            let statements = ["BEGIN", "INSERT INTO t DEFAULT VALUES", "COMMIT"];
            statements[if round % 2 == 0 { 1..2 } else { 0..3 }].iter().for_each(|sql| drop(client.sql(sql)));
        }
    }
    assert_eq!(world.observe("SELECT max(id) <= 1000 FROM t"), "t");
    // The first read comes unforeseen, and may fail. It is never another client's.
    for (attempt, client) in clients.iter_mut().enumerate() {
        let id = client.sql("INSERT INTO t DEFAULT VALUES RETURNING id");
        let read = client.query("SELECT lastval()").outcome();
        assert!(read == id || (attempt == 0 && read == "55000"), "{read} after inserting {id}");
    }
}

#[test]
fn lastval_is_never_anothers_on_a_table_or_a_default_that_was_just_made_elsewhere() {
    let world = World::builder(1).schema("CREATE TABLE old (id int); CREATE SEQUENCE s").start();
    let changes =
        [("fresh", "CREATE TABLE fresh (id serial)"), ("old", "ALTER TABLE old ALTER id SET DEFAULT nextval('s')")];
    for (table, change) in changes {
        let (mut first, mut second) = (world.connect(), world.connect());
        first.sql("SELECT 1");
        world.db.connect().sql(change);
        let insert = format!("INSERT INTO {table} DEFAULT VALUES RETURNING id");
        let (own, _) = (first.sql(&insert), second.sql(&insert));
        let read = first.query("SELECT lastval()").outcome();
        assert!(read == own || read == "55000", "{read} after inserting {own}");
    }
}

#[test]
fn a_new_connections_lastval_works_after_many_inserts_that_had_none() {
    let world = World::builder(2).schema("CREATE TABLE t (id serial)").start();
    let insert = "INSERT INTO t DEFAULT VALUES RETURNING id";
    (0..20).for_each(|_| drop(world.connect().sql(insert)));
    for _ in 0..5 {
        let mut client = world.connect();
        let id = client.sql(insert);
        assert_eq!(client.sql("SELECT lastval()"), id);
    }
}
