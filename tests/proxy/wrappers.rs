//! Calls of functions that only wrap a lock function are counted like calls of the built-in ones.

use crate::script::{pin, q, raw, x};
use crate::stage::Stage;
use crate::support::message::*;
use crate::support::{World, eventually};

const WRAPPERS: &str = "
    CREATE FUNCTION take(k bigint) RETURNS boolean LANGUAGE sql AS 'SELECT pg_try_advisory_lock(k)';
    CREATE FUNCTION give(k bigint) RETURNS boolean LANGUAGE plpgsql AS 'BEGIN RETURN pg_advisory_unlock(k); END';
    CREATE FUNCTION await(k bigint) RETURNS void LANGUAGE sql STRICT AS 'SELECT pg_advisory_lock(k)';
    CREATE FUNCTION block(k bigint) RETURNS void LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_lock(k); END'";

#[test]
fn they_pin_until_the_last_lock_is_given_back() {
    let mut stage = Stage::new(WRAPPERS);
    let give = || q("SELECT give(7)").gives("t");
    for take in ["SELECT take(7)", "SELECT public.await(7)", "SELECT block(7) AS done", "SELECT pg_advisory_lock(7)"] {
        stage.play(script![pin(take), pin(x("SELECT take($1)", &["7"])), pin(give()), give()]);
        stage.play(script![pin(take), pin(q("SELECT give(8)").gives("f")), "SELECT pg_advisory_unlock(7)"]);
        stage.play(script![pin(take), pin(q("SELECT give(NULL)").gives("NULL")), give()]);
    }
    stage.play(script![q("SELECT take(NULL)").gives("NULL"), "SELECT 1"]);
    stage.play(script![pin("SELECT take(7) FROM generate_series(1, 2)"), pin(give()), give()]);
    let bind_null = bind_formats("", "", &[], &[None], &[]);
    for takes_nothing in
        [q("SELECT block(NULL)"), raw(&[parse("", "SELECT await($1)"), bind_null, execute("", 0), sync()])]
    {
        stage.play(script![takes_nothing, pin("SELECT block(7)"), give()]);
    }
}

#[test]
fn one_that_has_just_been_replaced_is_not_believed() {
    let lie = "CREATE OR REPLACE FUNCTION give(k bigint) RETURNS boolean LANGUAGE sql AS 'SELECT true'";
    Stage::new(WRAPPERS).play(script![
        pin("SELECT take(7)"),
        "BEGIN",
        lie,
        "SELECT give(7)",
        pin("ROLLBACK"),
        q("SELECT give(7)").gives("t")
    ]);
}

#[test]
fn they_cost_no_question() {
    let world = World::builder(1).schema(WRAPPERS).start();
    let (mut client, mut rival) = (world.connect(), world.connect());
    // A look at the catalog that is late costs some.
    eventually("a round with no question", || {
        let before = world.counter("questions");
        for take in ["SELECT take($1)", "SELECT await($1)", "SELECT block($1)"] {
            client.sql_with(take, &["7"]);
            assert_eq!(client.sql_with("SELECT give($1)", &["7"]), "t");
            rival.sql("SELECT 1");
        }
        world.counter("questions") == before
    });
}

#[test]
fn a_key_that_is_a_set_takes_a_lock_for_each_of_its_values() {
    let mut stage = Stage::new(
        "CREATE FUNCTION block_all(keys bigint[]) RETURNS void LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_lock(unnest(keys)); END';
        CREATE FUNCTION take_all(keys bigint[]) RETURNS SETOF boolean LANGUAGE sql
            AS 'SELECT pg_try_advisory_lock(unnest(keys))';
        CREATE FUNCTION uuid(a int, b int) RETURNS SETOF int LANGUAGE sql IMMUTABLE AS 'VALUES (a), (b)';
        CREATE OPERATOR ### (LEFTARG = int, RIGHTARG = int, FUNCTION = uuid)",
    );
    let give = |key| q(format!("SELECT pg_advisory_unlock({key})")).gives("t");
    for take in [
        "SELECT block_all('{7,8}')",
        "SELECT take_all('{NULL,7,8}')",
        "SELECT pg_try_advisory_lock(unnest(string_to_array('7,8', ','))::bigint)",
        "SELECT pg_advisory_lock(regexp_split_to_table('7,8', ',')::bigint)",
        "SELECT pg_advisory_lock(uuid(7, 8))",
        "SELECT pg_advisory_lock(7 ### 8)",
    ] {
        stage.play(script![pin(take), pin(give(7)), give(8)]);
        stage.play(script![pin(take), "SELECT pg_advisory_unlock(unnest(string_to_array('7,8', ','))::bigint)"]);
    }
    stage.play(script!["SELECT block_all('{}')", "SELECT 1"]);
}

#[test]
fn a_lock_that_was_counted_and_never_taken_frees_its_backend() {
    let by_id = "CREATE FUNCTION by_id(job jsonb) RETURNS void LANGUAGE sql AS $$SELECT pg_advisory_lock(hashtext(job->>'id'))$$";
    let world = World::builder(1).schema(by_id).start();
    let mut client = world.connect();
    client.sql("SELECT by_id('{}')");
    assert_eq!(world.connect().sql("SELECT 1"), "1");
}

#[test]
fn calls_of_one_that_was_replaced_elsewhere_are_asked_about() {
    let world = World::builder(1).schema(WRAPPERS).start();
    let mut client = world.connect();
    world.observe("CREATE OR REPLACE FUNCTION take(k bigint) RETURNS boolean LANGUAGE sql AS 'SELECT true'");
    assert_eq!(client.sql("SELECT take(7)"), "t");
    assert_eq!(world.connect().sql("SELECT 1"), "1");
}
