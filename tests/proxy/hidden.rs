//! State that a statement reaches without naming it: through functions, triggers, views and the like.

use crate::locks::expect_takes_lock;
use crate::script::{pin, q, raw, x};
use crate::stage::Stage;
use crate::support::message::*;
use crate::support::{World, eventually};

/// `effect()` is the function that each road below leads to. It is called once by each statement.
const ROADS: &str = r#"
    CREATE FUNCTION one() RETURNS boolean LANGUAGE sql AS 'SELECT effect()';
    CREATE FUNCTION two() RETURNS boolean LANGUAGE plpgsql AS $$DECLARE r boolean := one(); BEGIN RETURN r; END$$;
    CREATE FUNCTION other."Three Deep"() RETURNS boolean LANGUAGE sql RETURN two();
    CREATE FUNCTION atomic_body() RETURNS boolean LANGUAGE sql BEGIN ATOMIC SELECT 1; SELECT effect(); END;
    CREATE FUNCTION definer() RETURNS boolean LANGUAGE sql SECURITY DEFINER AS 'SELECT effect()';
    CREATE FUNCTION claims_stable() RETURNS boolean LANGUAGE plpgsql STABLE AS $$BEGIN RETURN effect(); END$$;
    CREATE FUNCTION claims_immutable() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$BEGIN RETURN effect(); END$$;
    CREATE FUNCTION dynamic(name text) RETURNS void LANGUAGE plpgsql AS $$BEGIN EXECUTE 'SELECT ' || name || '()'; END$$;
    CREATE FUNCTION pong(n int) RETURNS boolean LANGUAGE sql AS 'SELECT true';
    CREATE FUNCTION ping(n int) RETURNS boolean LANGUAGE plpgsql AS $$BEGIN RETURN pong(n); END$$;
    CREATE OR REPLACE FUNCTION pong(n int) RETURNS boolean LANGUAGE plpgsql AS
        $$BEGIN IF n = 0 THEN RETURN effect(); END IF; RETURN ping(n - 1); END$$;
    CREATE FUNCTION lower(int) RETURNS boolean LANGUAGE sql AS 'SELECT effect()';
    CREATE FUNCTION by_default(b boolean DEFAULT effect()) RETURNS boolean LANGUAGE sql AS 'SELECT b';
    CREATE PROCEDURE work() LANGUAGE plpgsql AS $$BEGIN PERFORM effect(); COMMIT; END$$;
    CREATE FUNCTION of_int(int) RETURNS boolean LANGUAGE plpgsql AS $$BEGIN RETURN effect(); END$$;
    CREATE FUNCTION of_two(boolean, int) RETURNS boolean LANGUAGE plpgsql AS $$BEGIN RETURN effect(); END$$;
    CREATE OPERATOR ### (FUNCTION = of_int, RIGHTARG = int);
    CREATE OPERATOR + (FUNCTION = of_two, LEFTARG = boolean, RIGHTARG = int);
    CREATE AGGREGATE tally(int) (SFUNC = of_two, STYPE = boolean);
    CREATE TYPE pair AS (a int, b int);
    CREATE FUNCTION to_pair(int) RETURNS pair LANGUAGE sql AS 'SELECT $1, effect()::int';
    CREATE CAST (int AS pair) WITH FUNCTION to_pair(int) AS ASSIGNMENT;
    CREATE TABLE pairs (p pair);
    CREATE DOMAIN checked AS int CHECK (of_int(VALUE));
    CREATE DOMAIN checked_again AS checked;
    CREATE TABLE has_domain (i checked_again);

    CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN PERFORM effect(); RETURN NEW; END$$;
    CREATE TABLE row_trigger (i int);
    CREATE TRIGGER f BEFORE INSERT ON row_trigger FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE TABLE statement_trigger (i int);
    CREATE TRIGGER f AFTER UPDATE OR DELETE OR TRUNCATE ON statement_trigger EXECUTE FUNCTION fire();
    CREATE TABLE deferred (i int);
    CREATE CONSTRAINT TRIGGER f AFTER INSERT ON deferred INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE FUNCTION relay() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN INSERT INTO row_trigger VALUES (1); RETURN NEW; END$$;
    CREATE TABLE chained (i int);
    CREATE TRIGGER f AFTER INSERT ON chained FOR EACH ROW EXECUTE FUNCTION relay();
    CREATE TABLE conditional (i int);
    CREATE TRIGGER f BEFORE INSERT ON conditional FOR EACH ROW WHEN (NOT effect())
        EXECUTE FUNCTION suppress_redundant_updates_trigger();
    CREATE FUNCTION writes() RETURNS void LANGUAGE sql AS 'INSERT INTO row_trigger VALUES (1)';
    CREATE VIEW calls AS SELECT effect();
    CREATE VIEW other."On Top" AS SELECT * FROM calls;
    CREATE VIEW updatable AS SELECT i FROM row_trigger;
    CREATE VIEW instead AS SELECT 1 i;
    CREATE TRIGGER f INSTEAD OF INSERT ON instead FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE TABLE ruled (i int);
    CREATE RULE r AS ON INSERT TO ruled DO ALSO INSERT INTO row_trigger VALUES (1);
    CREATE TABLE defaulted (i int, b boolean DEFAULT effect());
    CREATE TABLE constrained (i int CHECK (of_int(i)));
    CREATE TABLE guarded AS SELECT 1 i;
    ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY p ON guarded USING (effect());
    CREATE TABLE whole (i int) PARTITION BY LIST (i);
    CREATE TABLE middle PARTITION OF whole DEFAULT PARTITION BY LIST (i);
    CREATE TABLE leaf PARTITION OF middle DEFAULT;
    CREATE TRIGGER f AFTER INSERT ON leaf FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE TABLE ancestor (i int);
    CREATE TABLE heir () INHERITS (ancestor);
    INSERT INTO heir VALUES (1);
    CREATE TRIGGER f AFTER UPDATE ON heir FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE TABLE parent (i int PRIMARY KEY);
    CREATE TABLE child (i int REFERENCES parent ON UPDATE CASCADE);
    INSERT INTO parent VALUES (1); INSERT INTO child VALUES (1);
    CREATE TRIGGER f AFTER UPDATE ON child FOR EACH ROW EXECUTE FUNCTION fire();
"#;

const THROUGH_FUNCTIONS: &[&str] = &[
    "SELECT effect()",
    "SELECT * FROM public.ONE()",
    r#"SELECT other."Three Deep"()"#,
    "SELECT atomic_body()",
    "SELECT definer()",
    "SELECT claims_stable()",
    "SELECT claims_immutable()",
    "SELECT dynamic('eff' || 'ect')",
    "SELECT ping(3)",
    "SELECT lower(1)",
    "SELECT by_default()",
    "CALL work()",
    "DO $$BEGIN PERFORM two(); END$$",
    "SELECT (1).of_int",
    "SELECT ### 1",
    "SELECT OPERATOR(public.###) 1",
    "SELECT true+1",
    "SELECT tally(1)",
    "SELECT 1::pair",
    "SELECT CAST(1 AS checked_again)",
];

const THROUGH_RELATIONS: &[&str] = &[
    "INSERT INTO row_trigger VALUES (1)",
    "WITH w AS (INSERT INTO row_trigger VALUES (1) RETURNING i) SELECT * FROM w",
    "MERGE INTO row_trigger USING (SELECT 1) s ON false WHEN NOT MATCHED THEN INSERT VALUES (1)",
    "UPDATE ONLY statement_trigger SET i = 1",
    r#"DELETE FROM "public"."statement_trigger""#,
    "TRUNCATE statement_trigger",
    "INSERT INTO deferred VALUES (1)",
    "INSERT INTO chained VALUES (1)",
    "INSERT INTO conditional VALUES (1)",
    "SELECT writes()",
    "TABLE calls",
    r#"SELECT * FROM other."On Top""#,
    "INSERT INTO updatable VALUES (1)",
    "INSERT INTO instead VALUES (1)",
    "INSERT INTO ruled VALUES (1)",
    "INSERT INTO defaulted (i) VALUES (1)",
    "INSERT INTO constrained VALUES (1)",
    "INSERT INTO has_domain VALUES (1)",
    "INSERT INTO pairs VALUES (1)",
    "SELECT * FROM guarded",
    "INSERT INTO whole VALUES (1)",
    "UPDATE ancestor SET i = 1",
    "UPDATE parent SET i = i + 1",
];

const LOCK: &str = "PERFORM pg_advisory_lock(7)";

fn effect(body: &str) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION effect() RETURNS boolean LANGUAGE plpgsql AS $$BEGIN {body}; RETURN true; END$$"
    )
}

fn stage_for(body: &str) -> Stage {
    Stage::with(|world| world.schema(&effect(body)).schema(ROADS))
}

/// Each road ends in state that pins until `release`, which gives `proof` only if the state was there.
fn expect_pins(body: &str, roads: &[&str], release: &str, proof: &str) {
    let mut stage = stage_for(body);
    for road in roads {
        stage.play_hopping(script![pin(*road), q(release).gives(proof)]);
    }
}

#[test]
fn a_lock_is_found_behind_functions_operators_and_types() {
    expect_pins(LOCK, THROUGH_FUNCTIONS, "SELECT pg_advisory_unlock(7)", "t");
}

#[test]
fn a_lock_is_found_behind_relations() {
    expect_pins(LOCK, THROUGH_RELATIONS, "SELECT pg_advisory_unlock(7)", "t");
}

#[test]
fn listen_is_found_on_any_road() {
    let roads =
        ["SELECT two()", "SELECT dynamic('effect')", "CALL work()", "TABLE calls", "INSERT INTO whole VALUES (1)"];
    expect_pins("LISTEN c", &roads, "UNLISTEN *; SELECT pg_listening_channels()", "c");
}

#[test]
fn a_temporary_table_is_found_on_any_road() {
    let roads = ["SELECT two()", "SELECT dynamic('effect')", "SELECT ### 1", "INSERT INTO chained VALUES (1)"];
    expect_pins("CREATE TEMP TABLE x AS SELECT 5", &roads, "TABLE x; DROP TABLE x", "5");
}

#[test]
fn a_setting_is_found_on_any_road() {
    let mut stage =
        stage_for("PERFORM set_config('app.tenant', '42', false); PERFORM set_config('work_mem', '9MB', false)");
    let read = "SELECT current_setting('app.tenant') || current_setting('work_mem')";
    // Dynamic SQL may pin, as it could set a name that cannot be listed.
    for road in THROUGH_FUNCTIONS.iter().chain(THROUGH_RELATIONS).filter(|road| !road.contains("dynamic")) {
        stage.play_hopping(script![*road, q(read).gives("429MB")]);
    }
}

#[test]
fn a_road_may_be_taken_by_any_message() {
    let mut stage = stage_for(LOCK);
    let unlock = || q("SELECT pg_advisory_unlock(7)").gives("t");
    stage.play(script!["BEGIN", "INSERT INTO deferred VALUES (1)", pin("COMMIT"), unlock()]);
    stage.play(script![
        raw(&[parse("s", "INSERT INTO ruled VALUES ($1)"), sync()]),
        pin(raw(&[run("s", &["1"]), sync()])),
        unlock()
    ]);
    expect_takes_lock(&mut stage, raw(&[query("COPY row_trigger FROM STDIN"), copy_data("1\n"), copy_done()]));
    let oid = |sql| stage.world.observe(sql).parse().unwrap();
    let (function, domain) = (oid("SELECT 'two'::regproc::oid"), oid("SELECT 'checked'::regtype::oid"));
    expect_takes_lock(&mut stage, raw(&[function_call(function, &[])]));
    // Bind alone runs a domain's check, and plans, which calls immutable functions.
    expect_takes_lock(&mut stage, raw(&[parse_typed("", "SELECT $1", &[domain]), run("", &["1"]), sync()]));
    expect_takes_lock(&mut stage, raw(&[parse("", "SELECT claims_immutable()"), bind("", "", &[]), sync()]));
}

#[test]
fn a_lock_function_under_another_name_is_found() {
    let alias = "CREATE FUNCTION grab(bigint) RETURNS void LANGUAGE internal AS 'pg_advisory_lock_int8'";
    let operator = "CREATE OPERATOR @@@@ (FUNCTION = pg_try_advisory_lock, RIGHTARG = bigint)";
    let mut stage = Stage::with(|world| world.superuser_schema(alias).schema(operator));
    expect_takes_lock(&mut stage, "SELECT grab(7)");
    expect_takes_lock(&mut stage, "SELECT @@@@ 7");
}

#[test]
fn an_event_trigger_is_found() {
    let mut stage = Stage::with(|world| {
        world.superuser_schema(
            "CREATE FUNCTION on_ddl() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN PERFORM pg_advisory_lock(7); END$$;
             CREATE EVENT TRIGGER e ON ddl_command_end WHEN TAG IN ('COMMENT') EXECUTE FUNCTION on_ddl()",
        )
    });
    expect_takes_lock(&mut stage, "COMMENT ON TABLE t IS 'noted'");
}

#[test]
fn a_hidden_unlock_frees_the_backend() {
    let mut stage = stage_for("PERFORM pg_advisory_unlock(7)");
    for road in ["SELECT two()", "SELECT dynamic('effect')", "TABLE calls", "INSERT INTO chained VALUES (1)"] {
        stage.play_hopping(script![pin("SELECT pg_advisory_lock(7)"), road]);
    }
}

#[test]
fn a_suspect_that_left_nothing_pins_nothing() {
    let mut stage = stage_for("PERFORM pg_advisory_lock(7); PERFORM pg_advisory_unlock(7)");
    stage.play(script!["SELECT two()", "CALL work()", "TABLE calls", x("INSERT INTO whole VALUES ($1)", &["1"])]);
}

#[test]
fn a_function_is_suspect_in_the_transaction_that_creates_it() {
    let mut stage = Stage::new(&effect("NULL"));
    let unlock = || q("SELECT pg_advisory_unlock(7)").gives("t");
    stage.play(script!["SELECT effect()", "BEGIN", effect(LOCK), "SELECT effect()", pin("ROLLBACK"), unlock()]);
    stage.play(script![
        "BEGIN",
        "CREATE VIEW fresh AS SELECT pg_try_advisory_lock(7)",
        "TABLE fresh",
        pin("ROLLBACK"),
        unlock(),
    ]);
}

#[test]
fn ddl_through_pgpin_counts_at_once_for_other_clients() {
    let world = World::builder(2).schema(&effect("NULL")).schema("CREATE TABLE t (b boolean)").start();
    let (mut migrator, mut client) = (world.connect(), world.connect());
    client.ask(&[parse("call", "SELECT effect()"), parse("insert", "INSERT INTO t DEFAULT VALUES"), sync()]).ok();
    for (migration, statement) in
        [(effect(LOCK), "call"), ("ALTER TABLE t ALTER b SET DEFAULT effect()".into(), "insert")]
    {
        client.ask(&[run(statement, &[]), sync()]).ok();
        migrator.sql(migration);
        client.ask(&[run(statement, &[]), sync()]).ok();
        expect_pinned_by_lock(&world, &mut client);
    }
}

#[test]
fn a_function_created_elsewhere_is_suspect_at_once() {
    let world = World::new(2);
    let mut client = world.connect();
    client.sql("SELECT 1");
    world.observe(&effect(LOCK));
    client.sql("SELECT effect()");
    expect_pinned_by_lock(&world, &mut client);
}

#[test]
fn a_lock_behind_ddl_from_elsewhere_is_never_left_without_an_owner() {
    let world = World::builder(2).schema(&effect("NULL")).top("audit_interval = \"1h\"").start();
    let mut client = world.connect();
    client.sql("SELECT effect()");
    world.observe(&effect(LOCK));
    client.sql("SELECT effect()");
    drop(client);
    world.expect_no_locks();

    let mut client = world.connect();
    client.sql("SELECT effect()");
    expect_pinned_by_lock(&world, &mut client);
}

#[test]
fn a_large_catalog_hides_nothing() {
    let bulk = "DO $$BEGIN FOR n IN 1..400 LOOP
        EXECUTE format('CREATE FUNCTION f%s() RETURNS boolean LANGUAGE plpgsql AS %L', n, format('BEGIN RETURN f%s(); END', n - 1));
        EXECUTE format('CREATE VIEW v%s AS SELECT f%s()', n, n);
    END LOOP; END$$";
    let root = "CREATE FUNCTION f0() RETURNS boolean LANGUAGE sql AS 'SELECT pg_try_advisory_lock(7)'";
    let world = World::builder(2).schema(root).schema(bulk).start();
    let mut client = world.connect();
    client.sql("TABLE v300");
    expect_pinned_by_lock(&world, &mut client);
}

/// On a pool of two, `owner` has the lock on 7 and a backend to itself, and can release both.
#[track_caller]
pub fn expect_pinned_by_lock(world: &World, owner: &mut crate::support::Client) {
    let crowd = world.crowd_of(1, "SELECT pg_try_advisory_xact_lock(7)");
    assert_eq!(crowd.answer(), "f");
    assert!(world.is_exhausted(), "the owner's backend was given away");
    assert_eq!(owner.sql("SELECT pg_advisory_unlock(7)"), "t");
    drop(crowd);
    eventually("the lock to be free", || world.advisory_locks(true) == 0);
}
