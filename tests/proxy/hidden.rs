//! State that a statement reaches without naming it: through functions, triggers, views and the like.

use crate::locks::expect_takes_lock;
use crate::roads::{ROADS, THROUGH_FUNCTIONS, THROUGH_UTILITIES, through_relations};
use crate::script::{pin, q, raw, undisturbed, x};
use crate::stage::Stage;
use crate::support::message::*;
use crate::support::{World, eventually};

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
    expect_pins(LOCK, &through_relations(), "SELECT pg_advisory_unlock(7)", "t");
}

#[test]
fn a_lock_is_found_behind_utility_statements() {
    expect_pins(LOCK, THROUGH_UTILITIES, "SELECT pg_advisory_unlock(7)", "t");
}

#[test]
fn a_name_is_known_in_any_client_encoding() {
    let mut stage = stage_for(LOCK);
    stage.param("client_encoding", "LATIN1");
    expect_takes_lock(&mut stage, q(b"SELECT \"Caf\xe9\"()"));
    expect_takes_lock(&mut stage, q(b"TABLE \"Th\xe9\""));
}

#[test]
fn a_setting_made_by_a_function_that_is_gone_does_not_leak() {
    let mut stage = Stage::new("");
    let body = "RETURNS text LANGUAGE sql AS $$SELECT set_config('app.tenant', '42', false)$$";
    for name in ["brief()", "pg_temp.brief()"] {
        let steps =
            [format!("CREATE FUNCTION {name} {body}"), format!("SELECT {name}"), format!("DROP FUNCTION {name}")];
        let read = || undisturbed(q("SHOW app.tenant").gives("42"));
        stage.play(script![steps.join(";"), read()]);
        stage.play(&[&steps.map(undisturbed)[..], &[q("SELECT"), read()]].concat());
    }
    // The name is not to be had here, so the value is only kept from others.
    let computed = body.replace("'app.tenant'", "'app.' || 'tenant'");
    stage.play(script![format!("CREATE FUNCTION brief() {computed}; SELECT brief(); DROP FUNCTION brief()"), "SELECT"]);
}

#[test]
fn a_setting_that_is_spliced_into_dynamic_sql_does_not_leak() {
    let mut stage = Stage::new(
        "CREATE FUNCTION search(filter text) RETURNS void LANGUAGE plpgsql
            AS $$BEGIN EXECUTE 'SELECT FROM t WHERE ' || filter; END$$;
        CREATE TABLE filters AS SELECT 'true; SET app.tenant = 42' AS filter",
    );
    for filter in [
        "true; SET app.tenant = 42",
        r#"true; SET SESSION "app"."tenant" TO 42"#,
        "true; SELECT set_config('app.tenant', '42', false)",
    ] {
        for call in [q(format!("SELECT search($${filter}$$)")), x("SELECT search($1)", &[filter])] {
            stage.play(script![call, q("SHOW app.tenant").gives("42")]);
        }
    }
    let prose: String = (0..3000).map(|n| format!("set a.b{n} ")).collect();
    stage.play(script![x("SELECT search('true'), length($1)", &[&prose])]);
    stage.play(script![
        "SET app.other = kept",
        "SELECT search(filter) FROM filters",
        q("SHOW app.other").gives("kept")
    ]);
}

#[test]
fn listen_is_found_on_any_road() {
    let roads =
        ["SELECT two()", "SELECT dynamic('effect')", "CALL work()", "TABLE calls", "INSERT INTO whole VALUES (1)"];
    let mut stage = stage_for("LISTEN c");
    for road in roads {
        stage.play_hopping(script![road, q("UNLISTEN *; SELECT pg_listening_channels()").gives("c")]);
    }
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
    for road in THROUGH_FUNCTIONS.iter().chain(&through_relations()).filter(|road| !road.contains("dynamic")) {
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
fn ddl_counts_for_the_rest_of_its_own_text() {
    let redefine = "CREATE OR REPLACE FUNCTION shy() RETURNS boolean LANGUAGE sql AS 'SELECT effect()'";
    for text in [format!("{redefine}; SELECT shy()"), format!("DO $do$BEGIN {redefine}; PERFORM shy(); END$do$")] {
        let shy = "CREATE FUNCTION shy() RETURNS boolean LANGUAGE sql AS 'SELECT false'";
        let world = World::builder(2).schema(&effect(LOCK)).schema(shy).start();
        let mut client = world.connect();
        client.sql("SELECT shy()");
        client.sql(text);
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

#[test]
fn a_lock_is_found_behind_a_functions_options() {
    let take = "CREATE FUNCTION take() RETURNS bool LANGUAGE plpgsql AS $$#variable_conflict use_column
        DECLARE n int; lock bool := pg_try_advisory_lock(7); BEGIN RETURN lock; END$$";
    let world = World::builder(3).schema(take).start();
    let mut clients = [(); 2].map(|()| world.connect());
    assert_eq!(clients.each_mut().map(|client| client.sql("SELECT take()")), ["t", "f"]);
}

#[test]
fn do_nothing_in_a_function_is_no_block() {
    // The body is never run, so that servers without `MERGE` take it too.
    let merge =
        "SET check_function_bodies = off; CREATE TABLE t (id int); CREATE FUNCTION f() RETURNS int LANGUAGE plpgsql
        AS $$BEGIN MERGE INTO t USING (SELECT 1 AS id) s ON t.id = s.id WHEN MATCHED THEN DO NOTHING; RETURN 1; END$$";
    let world = World::builder(1).top("pinned_pool_size = 0").schema(merge).start();
    let mut client = world.connect();
    client.sql("SELECT f() WHERE false");
    assert_eq!(world.connect().sql("SELECT 1"), "1");
}
