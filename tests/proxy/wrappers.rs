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
