//! What a function's compiled form and cached plans keep of its first caller.

use std::thread::sleep;
use std::time::Duration;

use crate::oracle::{function, same_as_direct};
use crate::support::message::{extended, parse, query, run, sync};
use crate::support::{World, eventually, eventually_eq};

const SCHEMAS: &str = "CREATE SCHEMA whole; CREATE SCHEMA cents; CREATE SCHEMA twin;
    CREATE TABLE whole.prices AS SELECT 20::numeric(9, 0) AS p; CREATE DOMAIN whole.amount AS numeric(9, 0);
    CREATE TABLE cents.prices AS SELECT 19.99::numeric(9, 2) AS p; CREATE DOMAIN cents.amount AS numeric(9, 2);
    CREATE TABLE twin.prices AS SELECT 5.25::numeric(9, 2) AS p; CREATE DOMAIN twin.amount AS numeric(9, 2);";

const SWAP: &str = "ALTER SCHEMA whole RENAME TO x; ALTER SCHEMA cents RENAME TO whole; ALTER SCHEMA x RENAME TO cents";

fn pricing() -> World {
    let functions = [
        function("by_type()", "numeric", "v prices.p%TYPE;", "SELECT p INTO v FROM prices; RETURN v"),
        function("by_rowtype()", "numeric", "v prices%ROWTYPE;", "SELECT * INTO v FROM prices; RETURN v.p"),
        function("by_row()", "numeric", "v prices;", "SELECT * INTO v FROM prices; RETURN v.p"),
        function("by_domain()", "numeric", "v amount;", "SELECT p INTO v FROM prices; RETURN v"),
    ];
    World::builder(1).schema(SCHEMAS).schema(&format!("SET search_path = whole; {}", functions.concat())).start()
}

#[test]
fn a_functions_types_follow_each_clients_search_path() {
    same_as_direct(&pricing(), |scene| {
        for name in ["by_type", "by_rowtype", "by_row", "by_domain"] {
            let call = &format!("SELECT public.{name}()");
            scene.run(&mut scene.connect_with("search_path", "whole"), &[call]);
            scene.run(&mut scene.connect_with("search_path", "cents"), &[call]);
            scene.visit(&["SET search_path = whole", call]);
            scene.visit(&["BEGIN", "SET LOCAL search_path = cents", call, "COMMIT"]);
            scene.visit(&["BEGIN", "SELECT set_config('search_path', 'whole', true)", "SELECT 1", call, "COMMIT"]);
            scene.visit(&[&format!("SET LOCAL search_path = cents; {call}")]);
        }
    });
}

#[test]
fn a_client_that_changes_its_path_keeps_the_types_of_its_first_call() {
    const CALL: &str = "SELECT public.by_type()";
    let changes: [&[&str]; 3] = [
        &["SET search_path = cents", CALL, CALL],
        &["SET search_path = cents", "BEGIN", "SELECT 1", CALL, "ROLLBACK", CALL],
        &["BEGIN", "SELECT set_config('search_path', 'cents', true)", CALL, "COMMIT", CALL],
    ];
    same_as_direct(&pricing(), |scene| {
        for change in changes {
            let mut client = scene.connect_with("search_path", "whole");
            scene.run(&mut client, &[CALL]);
            scene.visit(&["SELECT 1"]);
            scene.run(&mut client, change);
        }
    });

    // Where the backend of that call is gone, the client hears so once.
    for change in changes {
        let world = pricing();
        let mut client = world.login().param("search_path", "whole").connect();
        assert_eq!(client.sql(CALL), "20");
        assert_eq!(world.login().param("search_path", "cents").connect().sql(CALL), "19.99");
        let mut call = || {
            let statements = change.iter().take_while(|sql| **sql != CALL);
            statements.for_each(|sql| drop(client.sql(sql)));
            let outcome = client.query(CALL).outcome();
            client.sql("ROLLBACK");
            outcome
        };
        assert_eq!([call(), call(), call()], ["40001", "19.99", "19.99"], "{change:?}");
    }
}

#[test]
fn types_that_another_client_may_have_compiled_are_never_taken_unannounced() {
    const CALL: &str = "SELECT public.by_type()";
    for (mode, first, outcomes) in [
        ("transaction", "SELECT public.by_type() WHERE false", ["40001", "19.99", "19.99"]),
        ("transaction", "SELECT public.by_type(), pg_advisory_lock(1)", ["40001", "20", "20"]),
        ("session", "SELECT public.by_type() WHERE false", ["19.99"; 3]),
        ("session", CALL, ["20"; 3]),
    ] {
        let world = pricing();
        let whole = || world.login().param("search_path", "whole");
        whole().connect().sql(CALL);
        let mut client = whole().param("pgpin.pool_mode", mode).connect();
        client.query(first).ok();
        client.sql("SET search_path = cents");
        assert_eq!([(); 3].map(|()| client.query(CALL).outcome()), outcomes, "{mode}: {first}");
    }
}

#[test]
fn a_transaction_that_changes_its_path_late_succeeds_on_its_retry() {
    let world = pricing();
    let whole = || world.login().param("search_path", "whole").connect();
    whole().sql("SELECT public.by_type()");
    let outcomes = [(); 2].map(|()| {
        let mut client = whole();
        ["BEGIN", "SELECT 1", "SET LOCAL search_path = cents"].iter().for_each(|sql| drop(client.sql(sql)));
        client.query("SELECT public.by_type()").outcome()
    });
    assert!(["40001", "19.99"].contains(&&*outcomes[0]) && outcomes[1] == "19.99", "{outcomes:?}");
}

#[test]
fn a_pinned_client_that_has_lost_its_first_call_is_refused_only_once() {
    const CALL: &str = "SELECT public.by_type()";
    let world = pricing();
    world.connect().sql("CREATE SCHEMA dimes; CREATE TABLE dimes.prices AS SELECT 7.5::numeric(9, 1) AS p");
    let mut client = world.login().param("search_path", "whole").connect();
    client.sql(CALL);
    world.login().param("search_path", "dimes").connect().sql(CALL);
    for sql in ["SET search_path = dimes", "SELECT pg_advisory_lock(1)", "SET search_path = cents"] {
        client.sql(sql);
    }
    let outcomes = [(); 3].map(|()| client.query(CALL).outcome());
    assert!(outcomes[0] == "40001" && outcomes[1] != "40001" && outcomes[2] == outcomes[1], "{outcomes:?}");
}

#[test]
fn a_batch_is_not_judged_by_the_settings_of_the_one_in_front() {
    const CALL: &str = "SELECT public.by_type()";
    let batch = |statements: &[&str]| [statements.iter().flat_map(|sql| extended(sql, &[])).collect(), sync()].concat();
    let in_front = [
        (batch(&["SELECT set_config('search_path', 'cents', true)", "TABLE prices"]), 1),
        (batch(&["SET search_path = cents", "SELECT 1 / 0"]), 1),
        (["BEGIN", "SET search_path = cents", "SELECT 1 / 0", "COMMIT"].map(query).concat(), 4),
    ];
    same_as_direct(&pricing(), |scene| {
        for (requests, count) in &in_front {
            let mut client = scene.connect_with("search_path", "whole");
            client.send(&[requests.clone(), batch(&[CALL])]);
            (0..*count).for_each(|_| drop(client.reply()));
            scene.send(&mut client, CALL, &[]);
            client.close();
            scene.run(&mut scene.connect_with("search_path", "cents"), &[CALL]);
        }
    });
}

#[test]
fn types_that_only_one_session_could_see_stay_with_it() {
    let world = pricing();
    let staged = function("staged()", "numeric", "v stage.p%TYPE;", "SELECT p INTO v FROM stage; RETURN v");
    world.connect().sql(format!("SET check_function_bodies = off; {staged}"));
    same_as_direct(&world, |scene| {
        for value in ["20::int", "19.99"] {
            scene.visit(&[&format!("CREATE TEMP TABLE stage AS SELECT {value} AS p"), "SELECT staged()"]);
        }
        let (cents, call) = ("SET search_path = cents", "SELECT public.by_type()");
        scene.visit(&[cents, call]);
        scene.visit(&[cents, "CREATE TEMP TABLE prices AS SELECT 3.125 AS p", call]);
        scene.visit(&[cents, call]);
        scene.visit(&[cents, "BEGIN; ALTER TABLE prices ALTER p TYPE int", call, "ROLLBACK"]);
        scene.visit(&[cents, call]);
    });
}

#[test]
fn a_function_is_compiled_under_its_own_clients_rule_for_conflicts() {
    let schema = function("f()", "int", "p int = 5;", "RETURN (SELECT p FROM (SELECT 20 AS p) t)");
    let world = World::builder(1).schema(&schema).start();
    for (rule, value) in [("use_column", "20"), ("use_variable", "5")] {
        let mut client = world.login().user("postgres").connect();
        client.sql(format!("SET plpgsql.variable_conflict = {rule}"));
        assert_eq!(client.sql("SELECT f()"), value);
    }
}

#[test]
fn a_function_keeps_no_types_of_the_client_that_created_it() {
    let body = "DECLARE v prices.p%TYPE; BEGIN SELECT p INTO v FROM prices; RETURN v; END";
    for option in ["", "#variable_conflict use_column\n"] {
        let world = pricing();
        let create = format!("CREATE FUNCTION public.price() RETURNS numeric LANGUAGE plpgsql AS $${option}{body}$$");
        world.login().param("search_path", "whole").connect().sql(create);
        assert_eq!(world.login().param("search_path", "cents").connect().sql("SELECT public.price()"), "19.99");
        assert_eq!(world.login().param("search_path", "whole").connect().sql("SELECT public.price()"), "20");
    }
}

#[test]
fn a_new_object_hides_an_old_one_from_a_new_client() {
    let schema = "CREATE SCHEMA own; CREATE TABLE public.t AS SELECT 'shared' AS v;";
    let world = World::builder(1).schema(schema).schema(&function("first()", "text", "", "RETURN (TABLE t)")).start();
    let read = |made: &str| {
        let mut client = world.login().param("search_path", "own, public").connect();
        client.ask(&[parse("s", "TABLE t"), sync()]).ok();
        client.sql(made);
        let values = [client.ask(&[run("s", &[]), sync()]).value(), client.sql("SELECT first()")];
        client.close();
        values
    };
    assert_eq!(read("CREATE TEMP TABLE other ()"), ["shared"; 2]);
    assert_eq!(read("CREATE TEMP TABLE t AS SELECT 'temporary' AS v"), ["temporary"; 2]);
    assert_eq!(read("SELECT"), ["shared"; 2]);
    world.connect().sql("CREATE TABLE own.t AS SELECT 'own' AS v");
    assert_eq!(read("SELECT"), ["own"; 2]);
}

#[test]
fn a_plan_of_another_roles_inlines_no_function_that_it_may_not_call() {
    let secret =
        "CREATE FUNCTION secret() RETURNS int LANGUAGE sql AS 'SELECT 7'; REVOKE ALL ON FUNCTION secret FROM PUBLIC;";
    let world = World::builder(1).schema(secret).schema(&function("api()", "int", "", "RETURN secret()")).start();
    same_as_direct(&world, |scene| {
        for call in ["SELECT api()", "SELECT secret()"] {
            for role in ["RESET ROLE", "SET ROLE tenant"] {
                let mut client = scene.connect();
                scene.run(&mut client, &[role]);
                scene.send(&mut client, call, &[parse("s", call), run("s", &[]), sync()]);
                client.close();
            }
        }
    });
}

#[test]
fn a_path_whose_commit_failed_is_not_the_one_that_a_function_was_compiled_under() {
    let world = pricing();
    world.connect().sql("CREATE TABLE public.once (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    same_as_direct(&world, |scene| {
        let fails = ["BEGIN", "SET search_path = cents", "INSERT INTO public.once VALUES (1), (1)", "COMMIT"];
        let mut client = scene.connect_with("search_path", "whole");
        scene.run(&mut client, &fails);
        scene.run(&mut client, &["SELECT public.by_type()"]);
        scene.run(&mut scene.connect_with("search_path", "cents"), &["SELECT public.by_type()"]);
    });
}

#[test]
fn a_client_may_go_between_tenants_that_each_have_the_function() {
    let tenant = |name: &str| {
        format!(
            "CREATE SCHEMA {name}; SET search_path = {name}; CREATE TYPE status AS ENUM ('{name}'); CREATE FUNCTION f()
             RETURNS text LANGUAGE plpgsql AS $$DECLARE s status = '{name}'; BEGIN RETURN s; END$$;"
        )
    };
    same_as_direct(&World::builder(1).schema(&["a", "b"].map(tenant).concat()).start(), |scene| {
        let mut client = scene.connect();
        for set in ["SET search_path = a", "SET search_path = b", "SET search_path = a"] {
            scene.run(&mut client, &[set, "SELECT f()"]);
            scene.visit(&["SET search_path = b", "SELECT f()"]);
        }
    });
}

#[test]
fn a_client_that_moves_between_alike_schemas_and_roles_still_shares() {
    let world = pricing();
    let mut client = world.connect();
    for (path, price) in [("cents", "19.99"), ("twin", "5.25"), ("cents", "19.99")] {
        for sql in ["BEGIN", "SET LOCAL ROLE app", &format!("SET LOCAL search_path = {path}")] {
            client.sql(sql);
        }
        assert_eq!(client.sql("SELECT public.by_type()"), price);
        client.sql("COMMIT");
        let mut other = world.login().param("search_path", "whole").connect();
        assert_eq!(other.sql("SELECT public.by_type()"), "20");
    }
}

#[test]
fn tenants_with_alike_schemas_share_a_backend() {
    let world = pricing();
    let call = |path| {
        world.login().param("search_path", path).connect().sql("SELECT public.by_type() || ' ' || pg_backend_pid()")
    };
    let first = call("cents");
    assert_eq!(call("twin"), first.replace("19.99", "5.25"));
}

#[test]
fn a_literal_now_is_never_another_clients() {
    let world = World::builder(1).schema(&function("stamp()", "timestamptz", "", "RETURN 'now'::timestamptz")).start();
    same_as_direct(&world, |scene| {
        for _ in 0..2 {
            scene.visit(&["SELECT stamp() = now()"]);
            sleep(Duration::from_millis(20));
        }
    });
}

#[test]
fn a_plan_of_another_roles_skips_no_privilege_check() {
    let schema = "CREATE SCHEMA hidden; CREATE TABLE hidden.pay AS SELECT 1; GRANT SELECT ON hidden.pay TO PUBLIC;";
    let pay = function("pay()", "int", "", "RETURN (SELECT * FROM hidden.pay)");
    same_as_direct(&World::builder(1).schema(schema).schema(&pay).start(), |scene| {
        let as_tenant: [&[&str]; 3] = [
            &["SET ROLE tenant", "SELECT pay()"],
            &["BEGIN", "SELECT 1", "SET LOCAL ROLE tenant", "SELECT pay()"],
            &["SELECT set_config('role', 'tenant', true); SELECT pay()"],
        ];
        for statements in as_tenant {
            scene.visit(&["SELECT pay()"]);
            scene.visit(statements);
        }
        scene.visit(&["SELECT pay()"]);
        scene.run(&mut scene.connect_with("options", "-c role=tenant"), &["SELECT pay()"]);
    });
}

#[test]
fn a_wrongly_immutable_function_that_nobody_calls_discards_no_plans() {
    let schema =
        "CREATE FUNCTION tenant() RETURNS text IMMUTABLE LANGUAGE sql AS $$SELECT current_setting('app.tenant')$$";
    let world = World::builder(1).schema(schema).link().start();
    world.link().record();
    let has_discarded =
        || world.link().recorded().iter().any(|(_, bytes)| String::from_utf8_lossy(bytes).contains("DISCARD PLANS"));
    for tenant in ["a", "b"] {
        let mut client = world.connect();
        for sql in ["BEGIN", &format!("SET LOCAL app.tenant = {tenant}"), "SELECT 1", "COMMIT"] {
            client.sql(sql);
        }
    }
    assert!(!has_discarded());
    for tenant in ["a", "b"] {
        assert_eq!(world.login().param("app.tenant", tenant).connect().sql("SELECT tenant()"), tenant);
    }
    assert!(has_discarded());
}

#[test]
fn a_revoked_right_is_checked_at_once() {
    let secret = "CREATE SCHEMA vault; GRANT USAGE ON SCHEMA vault TO PUBLIC;
        CREATE FUNCTION vault.secret() RETURNS int LANGUAGE sql AS 'SELECT 7';";
    for right in ["EXECUTE ON FUNCTION vault.secret", "USAGE ON SCHEMA vault"] {
        let world =
            World::builder(1).schema(secret).schema(&function("api()", "int", "", "RETURN vault.secret()")).start();
        let (mut owner, mut tenant) = (world.connect(), world.login().param("role", "tenant").connect());
        owner.sql(format!("REVOKE {right} FROM PUBLIC"));
        for _ in 0..3 {
            assert_eq!(owner.sql("SELECT api()"), "7");
            assert_eq!(tenant.query("SELECT api()").outcome(), "42501", "{right}");
        }
    }
}

#[test]
fn a_temporary_table_hides_a_row_type() {
    same_as_direct(&pricing(), |scene| {
        let (whole, call) = ("SET search_path = whole", "SELECT public.by_rowtype()");
        scene.visit(&[whole, call]);
        scene.visit(&[whole, "CREATE TEMP TABLE prices AS SELECT 1.5 AS p", call]);
        scene.visit(&[whole, call]);
    });
}

#[test]
fn ddl_that_changes_no_copied_type_pins_nobody() {
    let world = pricing();
    let mut client = world.login().param("search_path", "whole").connect();
    let enum_once = "DO $$BEGIN CREATE TYPE amount AS ENUM (); EXCEPTION WHEN duplicate_object THEN END$$";
    for sql in ["CREATE TABLE IF NOT EXISTS prices (p int)", "ALTER TABLE prices ADD COLUMN type text", enum_once] {
        client.sql(sql);
        assert_eq!(world.connect().sql("SELECT 1"), "1");
    }
}

#[test]
fn discarding_plans_takes_no_snapshot_in_front_of_a_lock() {
    let world = World::builder(1).schema("CREATE TABLE t AS SELECT 0 AS n").start();
    for (n, script) in [(1, "SET LOCAL lock_timeout = '1h'; LOCK t"), (2, "LOCK t; TABLE t")] {
        let mut client = world.connect();
        client.sql("TABLE t");
        world.connect().sql(function(&format!("f{n}()"), "int", "", "RETURN 1"));
        world.connect().sql(format!("SELECT f{n}()"));
        world.connect().sql(function(&format!("g{n}()"), "int", "", "RETURN 1"));
        let mut writer = world.db.connect();
        writer.sql(format!("BEGIN; UPDATE t SET n = {n}"));
        sleep(Duration::from_millis(200));
        client.sql("BEGIN ISOLATION LEVEL REPEATABLE READ");
        client.send(&[query(script)]);
        world.wait_until_blocked();
        writer.sql("COMMIT");
        client.reply().ok();
        assert_eq!(client.sql("TABLE t"), n.to_string(), "{script}");
    }
}

#[test]
fn a_table_hides_another_within_the_transaction_that_creates_it() {
    let schema = "CREATE SCHEMA own; CREATE TABLE public.t AS SELECT 'shared' AS v;";
    let world = World::builder(1).schema(schema).schema(&function("first()", "text", "", "RETURN (TABLE t)")).start();
    same_as_direct(&world, |scene| {
        let (path, call) = ("SET search_path = own, public", "SELECT first()");
        scene.visit(&[path, call]);
        scene.visit(&[path, "BEGIN", "CREATE TABLE own.t AS SELECT 'own' AS v", call, "ROLLBACK"]);
    });
}

fn one_and_a_half(name: &str, declaration: &str) -> String {
    function(&format!("{name}()"), "text", declaration, "r.c := 1.5; RETURN r.c")
}

#[test]
fn a_call_just_after_ddl_has_the_types_that_it_left() {
    let copies = function("copies()", "text", "v t.c%TYPE;", "v := 1.5; RETURN v");
    let fixed = one_and_a_half("fixed", "r t%ROWTYPE;") + "ALTER FUNCTION fixed SET search_path = public;";
    let schema = format!("CREATE SCHEMA own; CREATE TABLE t (c int); {copies}{fixed}");
    for (ddl, call) in [
        ("DROP TABLE t; CREATE TABLE IF NOT EXISTS public.t (c numeric)", "copies"),
        ("CREATE TABLE IF NOT EXISTS own.t (c numeric)", "copies"),
        ("ALTER TABLE t DROP c, ADD c numeric", "copies"),
        ("DO $$BEGIN EXECUTE format('ALTER TABLE %I ALTER c TYPE numeric', 't'); END$$", "copies"),
        ("DO $$BEGIN EXECUTE 'ALTER TABLE ' || lower('T') || ' ALTER c TYPE numeric'; END$$", "copies"),
        ("CREATE TABLE own.t (c numeric)", "declares"),
        ("CREATE TABLE pg_temp.t (c numeric)", "declares"),
        ("CREATE TEMP TABLE t (c numeric)", "fixed"),
    ] {
        let world = World::builder(1).schema(&schema).schema(&one_and_a_half("declares", "r t%ROWTYPE;")).start();
        let (connect, call) =
            (|| world.login().param("search_path", "own, public").connect(), format!("SELECT {call}()"));
        assert_eq!(connect().sql(&call), "2");
        let mut client = connect();
        client.sql(ddl);
        client.sql("BEGIN; SELECT 1");
        assert_eq!(client.sql(&call), "1.5", "{ddl}");
    }
}

#[test]
fn a_migration_that_creates_a_function_and_then_retypes_its_column_leaves_no_old_type() {
    let world = World::new(1);
    let copies = function("copies()", "text", "v t.c%TYPE;", "v := 1.5; RETURN v");
    let mut migration = world.connect();
    for sql in ["BEGIN", "CREATE TABLE t (c int)", &copies, "ALTER TABLE t ALTER c TYPE numeric", "COMMIT"] {
        migration.sql(sql);
    }
    let mut holder = world.connect();
    holder.sql("SELECT pg_advisory_lock(1)");
    assert_eq!(holder.sql("SELECT copies()"), "1.5");
}

#[test]
fn an_object_that_is_moved_to_another_schema_hides_an_old_one() {
    let schema = "CREATE SCHEMA own; CREATE SCHEMA staging;
        CREATE TABLE staging.t AS SELECT 'new' AS v; CREATE TABLE public.t AS SELECT 'old' AS v;
        CREATE FUNCTION public.f() RETURNS text RETURN 'old'; CREATE FUNCTION staging.f() RETURNS text RETURN 'new';";
    let both = function("both_of()", "text", "", "RETURN (TABLE t) || f()");
    let world = World::builder(1).schema(schema).schema(&both).start();
    let read = || world.login().param("search_path", "own, public").connect().sql("SELECT both_of()");
    assert_eq!(read(), "oldold");
    for (moved, expected) in [("TABLE staging.t", "newold"), ("FUNCTION staging.f", "newnew")] {
        world.observe(&format!("ALTER {moved} SET SCHEMA own"));
        eventually_eq(moved, expected, read);
    }
}

#[test]
fn a_type_that_is_replaced_under_its_name_is_looked_up_again() {
    let schema = "CREATE TYPE mood AS ENUM ('a'); CREATE DOMAIN amount AS int;";
    for declarations in ["m mood := 'a'; v amount := 1.5;", "m public.mood := 'a'; v public.amount := 1.5;"] {
        let both = function("both_of()", "text", declarations, "RETURN m::text || v");
        let world = World::builder(1).schema(schema).schema(&both).start();
        let read = || world.connect().query("SELECT both_of()").outcome();
        assert_eq!(read(), "a2");
        world.observe(
            "DROP TYPE mood; CREATE TYPE mood AS ENUM ('a', 'b'); DROP DOMAIN amount; CREATE DOMAIN amount numeric",
        );
        eventually_eq(declarations, "a1.5", read);
    }
}

#[test]
fn a_client_that_cannot_move_is_told_of_types_that_were_replaced_meanwhile() {
    let copies = function("copies()", "text", "v t.c%TYPE;", "v := 1.5; RETURN v");
    let schema = format!("CREATE TABLE t (c int); {copies}{}", function("other()", "int", "v int;", "RETURN 1"));
    for (stay, is_pinned) in [("BEGIN; SELECT 1", false), ("SELECT pg_advisory_lock(1)", true)] {
        let world = World::builder(2).schema(&schema).start();
        assert_eq!(world.connect().sql("SELECT copies()"), "2");
        let mut client = world.connect();
        client.sql(stay);
        let mut migration = world.connect();
        migration.sql("ALTER TABLE t ALTER c TYPE numeric");
        migration.close();
        sleep(Duration::from_millis(1500));
        assert_eq!(client.sql("SELECT other()"), "1");
        assert_eq!(client.query("SELECT copies()").outcome(), "40001", "{stay}");
        client.sql("ROLLBACK");
        assert_eq!(client.sql("SELECT copies()"), if is_pinned { "2" } else { "1.5" });
    }
}

#[test]
fn a_type_that_a_client_has_rolled_back_stays_with_it() {
    let drops = "CREATE PROCEDURE public.drop_amount() LANGUAGE plpgsql AS 'BEGIN DROP DOMAIN whole.amount; END'";
    let swap_domains = "ALTER DOMAIN whole.amount RENAME TO old; ALTER DOMAIN cents.amount SET SCHEMA whole";
    for (declaration, ddl) in [
        ("v whole.amount;", "DROP DOMAIN whole.amount; CREATE DOMAIN whole.amount AS numeric(9, 2)"),
        ("v whole.amount;", swap_domains),
        ("v whole.amount;", SWAP),
        ("v amount;", "DROP DOMAIN whole.amount"),
        ("v prices.p%TYPE;", "DROP TABLE whole.prices"),
        ("v amount;", "DROP SCHEMA whole CASCADE"),
        ("v amount;", "CALL drop_amount()"),
        ("v prices.p%TYPE;", "CREATE SCHEMA early CREATE TABLE prices (p numeric(9, 2))"),
        ("v prices.p%TYPE;", "CREATE SCHEMA early; SELECT p INTO early.prices FROM cents.prices"),
        ("v amount;", "DO $$BEGIN EXECUTE format('ALTER DOMAIN whole.%I RENAME TO x', lower('AMOUNT')); END$$"),
        ("v whole.prices.p%TYPE;", "ALTER TABLE whole.prices DROP p, ADD p numeric(9, 2)"),
    ] {
        let rounds = function("rounds()", "text", declaration, "v := 1.5; RETURN v");
        let world =
            World::builder(1).schema(SCHEMAS).schema(&format!("SET search_path = whole; {rounds}{drops}")).start();
        let connect = || world.login().param("search_path", "early, whole, cents, public").connect();
        let mut client = connect();
        client.sql(format!("BEGIN; {ddl}; CREATE FUNCTION public.through() RETURNS text RETURN rounds()"));
        assert_eq!(client.sql("SELECT through()"), "1.50", "{ddl}");
        client.sql("ROLLBACK");
        assert_eq!(connect().sql("SELECT rounds()"), "2", "{ddl}");
    }
}

#[test]
fn every_way_to_undo_a_drop_leaves_the_old_types_to_later_clients() {
    let schema = "CREATE TABLE whole.base (p int); CREATE VIEW whole.item AS TABLE whole.base;
        CREATE VIEW cents.item AS TABLE cents.prices; SET search_path = whole;
        CREATE PROCEDURE public.drop_base() LANGUAGE plpgsql AS 'BEGIN DROP TABLE whole.base CASCADE; END';";
    let rounds = function("rounds()", "text", "v item.p%TYPE;", "v := 1.5; RETURN v");
    let hides = function("hide()", "void", "", "CREATE TEMP TABLE item (p numeric) ON COMMIT DROP");
    let (drop, call) = ("DROP TABLE whole.base CASCADE", "SELECT rounds()");
    for script in [
        &["BEGIN", drop, call][..],
        &["BEGIN", drop, "CREATE TABLE x AS SELECT rounds()", "ROLLBACK"],
        &["BEGIN", "CALL drop_base()", call, "ROLLBACK"],
        &["DO $$BEGIN DROP TABLE whole.base CASCADE; PERFORM rounds(); ROLLBACK; END$$"],
        &["BEGIN", "SELECT hide()", call, "COMMIT"],
    ] {
        let world = World::builder(1).schema(SCHEMAS).schema(&format!("{schema}{rounds}{hides}")).start();
        let connect = || world.login().param("search_path", "whole, cents, public").connect();
        let mut client = connect();
        script.iter().for_each(|sql| _ = client.sql(sql));
        client.close();
        assert_eq!(connect().sql(call), "2", "{script:?}");
    }
}

/// `work()` and an insert into `log` run `body`.
/// `rounds()` gives 2 while the view `whole.item` is there, and 1.50 without it.
fn world_with_work(body: &str) -> World {
    let schema = "CREATE TABLE whole.base (p int PRIMARY KEY); CREATE SEQUENCE whole.ids;
        CREATE FUNCTION whole.one() RETURNS int RETURN 1;
        CREATE VIEW whole.item AS SELECT p, whole.one(), last_value FROM whole.base, whole.ids;
        CREATE VIEW cents.item AS TABLE cents.prices; SET search_path = whole;";
    let rounds = function("rounds()", "text", "v item.p%TYPE;", "v := 1.5; RETURN v");
    let work = function("work()", "void", "", body);
    let undo =
        function("undo()", "void", "", "PERFORM work(); PERFORM rounds(); RAISE 'no'; EXCEPTION WHEN OTHERS THEN NULL");
    let fire = function("fire()", "trigger", "", "PERFORM work(); RETURN NULL");
    let log =
        "CREATE TABLE public.log (n int); CREATE TRIGGER t AFTER INSERT ON public.log EXECUTE FUNCTION public.fire()";
    World::builder(1).schema(SCHEMAS).schema(&format!("{schema}{rounds}{work}{undo}{fire}{log}")).start()
}

/// What `rounds()` gives to the client after the one that has run `script`.
fn rounds_after(body: &str, script: &[&str]) -> String {
    let world = world_with_work(body);
    let connect = || world.login().param("search_path", "whole, cents, public").connect();
    let mut client = connect();
    script.iter().for_each(|sql| _ = client.sql(sql));
    client.close();
    connect().sql("SELECT rounds()")
}

#[test]
fn a_functions_cascade_leaves_no_stale_types_whatever_it_drops() {
    for object in ["TABLE whole.base", "SEQUENCE whole.ids", "FUNCTION whole.one()"] {
        let drop = format!("DROP {object} CASCADE");
        assert_eq!(rounds_after(&drop, &["BEGIN", "SELECT work()", "SELECT rounds()", "ROLLBACK"]), "2", "{object}");
        assert_eq!(rounds_after(&drop, &["SELECT undo()"]), "2", "{object}");
    }
}

#[test]
fn a_clients_cascade_gives_the_next_client_the_new_types() {
    for ddl in [
        "DROP TABLE whole.base CASCADE",
        "DROP FUNCTION whole.one() CASCADE",
        "ALTER TABLE whole.base DROP p CASCADE",
        "DO 'BEGIN DROP SEQUENCE whole.ids CASCADE; END'",
    ] {
        assert_eq!(rounds_after("NULL", &["SELECT rounds()", ddl]), "1.50", "{ddl}");
    }
}

#[test]
fn a_cascade_that_takes_a_domain_gives_the_next_client_its_namesake() {
    let schema =
        "CREATE TABLE whole.base (id serial); CREATE DOMAIN whole.id AS int DEFAULT nextval('whole.base_id_seq');
        CREATE DOMAIN cents.id AS numeric(9, 2); SET search_path = whole;";
    let rounds = function("rounds()", "text", "v id;", "v := 1.5; RETURN v");
    for ddl in ["DROP SEQUENCE base_id_seq CASCADE", "DROP TABLE base CASCADE"] {
        let world = World::builder(1).schema(SCHEMAS).schema(&format!("{schema}{rounds}")).start();
        let connect = || world.login().param("search_path", "whole, cents, public").connect();
        assert_eq!(connect().sql("SELECT rounds()"), "2");
        connect().sql(ddl);
        assert_eq!(connect().sql("SELECT rounds()"), "1.50", "{ddl}");
    }
}

#[test]
fn a_drop_in_code_that_has_just_changed_leaves_no_stale_types() {
    let replace = "CREATE OR REPLACE FUNCTION public.work() RETURNS void LANGUAGE plpgsql
        AS 'BEGIN DROP VIEW whole.item; END'";
    // A keyword may name a function.
    let create = replace.replace("work", "refresh");
    for script in [
        &[replace, "BEGIN", "SELECT work()"][..],
        &[&create, "BEGIN", "SELECT refresh()"],
        &["PREPARE x AS SELECT work()", replace, "SELECT pg_sleep(0.5)", "BEGIN", "EXECUTE x"],
    ] {
        assert_eq!(rounds_after("NULL", &[script, &["SELECT rounds()", "ROLLBACK"]].concat()), "2", "{script:?}");
    }
    let makes = "CREATE FUNCTION public.made() RETURNS void LANGUAGE plpgsql AS 'BEGIN DROP VIEW whole.item; END'";
    assert_eq!(rounds_after(makes, &["SELECT work()", "BEGIN", "SELECT made()", "SELECT rounds()", "ROLLBACK"]), "2");
    let view = "CREATE VIEW public.worker AS SELECT work()::text";
    assert_eq!(
        rounds_after("DROP VIEW whole.item", &[view, "BEGIN", "TABLE worker", "SELECT rounds()", "ROLLBACK"]),
        "2"
    );
    let procedure = "CREATE PROCEDURE public.attempt() LANGUAGE plpgsql
        AS 'BEGIN DROP VIEW whole.item; PERFORM rounds(); ROLLBACK; END'";
    assert_eq!(rounds_after("NULL", &[procedure, "CALL attempt()"]), "2");
}

#[test]
fn new_code_that_fires_a_trigger_with_a_drop_leaves_no_stale_types() {
    let routine = |head: &str, rest: &str| {
        format!("CREATE {head} LANGUAGE plpgsql AS 'BEGIN INSERT INTO log VALUES (1); {rest} END'")
    };
    let refresh = routine("FUNCTION public.refresh() RETURNS void", "");
    assert_eq!(rounds_after("DROP VIEW whole.item", &[&refresh, "BEGIN", "SELECT refresh()", "SELECT rounds()"]), "2");
    let makes = routine("FUNCTION public.reset() RETURNS void", "");
    let body = format!("IF current_query() = 'SELECT work()' THEN {makes}; ELSE DROP VIEW whole.item; END IF");
    assert_eq!(rounds_after(&body, &["SELECT work()", "BEGIN", "SELECT reset()", "SELECT rounds()"]), "2");
    let attempt = routine("PROCEDURE public.attempt()", "PERFORM rounds(); ROLLBACK;");
    assert_eq!(rounds_after("DROP VIEW whole.item", &[&attempt, "CALL attempt()"]), "2");
}

#[test]
fn an_array_type_is_followed_under_its_own_name() {
    let rounds = function("rounds()", "text", "v _amount;", "v := ARRAY[1.5]; RETURN v");
    let world = World::builder(1).schema(SCHEMAS).schema(&format!("SET search_path = whole; {rounds}")).start();
    let connect = |path| world.login().param("search_path", path).connect();
    assert_eq!(["cents", "whole"].map(|path| connect(path).sql("SELECT public.rounds()")), ["{1.50}", "{2}"]);
    connect("whole").sql("DROP DOMAIN amount; CREATE DOMAIN amount AS numeric(9, 1)");
    assert_eq!(connect("whole").sql("SELECT public.rounds()"), "{1.5}");
}

#[test]
fn a_table_whose_name_looks_like_an_array_is_none() {
    let copies = function("copies()", "int", "v _prices%ROWTYPE;", "RETURN 1");
    let world = World::builder(1).schema(SCHEMAS).schema(&format!("CREATE TABLE _prices (p int); {copies}")).start();
    same_as_direct(&world, |scene| {
        let mut client = scene.connect_with("search_path", "whole, public");
        scene.run(&mut client, &["SELECT copies()"]);
        scene.visit(&["SET search_path = whole, public", "SELECT copies()"]);
        scene.run(&mut client, &["SET search_path = cents, public", "SELECT copies()"]);
    });
}

#[test]
fn a_table_that_is_like_one_with_ddl_in_its_trigger_costs_no_backend() {
    let world = world_with_work("DROP VIEW whole.item");
    let mut pids = (0..8).map(|n| {
        let mut client = world.connect();
        client.sql(format!("CREATE TABLE s{n} (LIKE log)"));
        client.sql(format!("SELECT pg_backend_pid(), count(*) FROM s{n}"))
    });
    let first = pids.next();
    assert!(pids.all(|pid| Some(pid) == first));
}

#[test]
fn a_call_of_a_missing_function_costs_no_backend() {
    let world = pricing();
    let pid = || {
        let mut client = world.connect();
        assert_eq!(client.query("SELECT missing()").outcome(), "42883");
        client.sql("SELECT pg_backend_pid()")
    };
    eventually("one backend for both", || {
        let first = pid();
        sleep(Duration::from_millis(50));
        first == pid()
    });
}

#[test]
fn ddl_counts_when_a_statement_from_sqls_prepare_is_executed() {
    let prepare = "PREPARE x AS SELECT work()";
    for body in ["DROP VIEW whole.item", "DROP TABLE whole.base CASCADE", "ALTER TABLE whole.base DROP p CASCADE"] {
        assert_eq!(rounds_after(body, &[prepare, "BEGIN", "EXECUTE x", "SELECT rounds()", "ROLLBACK"]), "2", "{body}");
        assert_eq!(rounds_after(body, &[prepare, "BEGIN; EXECUTE x; SELECT rounds(); ROLLBACK"]), "2", "{body}");
    }
    let retype = "ALTER VIEW whole.item RENAME TO old";
    let script = [prepare, "SELECT pg_sleep(0.5)", "SELECT rounds()", "EXECUTE x"];
    assert_eq!(rounds_after(retype, &script), "1.50");
}

#[test]
fn a_drop_that_a_function_could_make_costs_no_backend() {
    for body in ["IF false THEN DROP SCHEMA twin CASCADE; END IF", "DROP TABLE IF EXISTS x CASCADE; CREATE TABLE x ()"]
    {
        let world = pricing();
        world.observe(&function("work()", "void", "", body));
        let pid = || world.connect().sql("SELECT pg_backend_pid() FROM work()");
        eventually(body, || pid() == pid());
    }
}

#[test]
fn a_cascade_that_takes_no_declared_type_costs_no_backend() {
    let copies = function("copies()", "text", "v whole.prices.p%TYPE;", "RETURN v");
    let of_tables = World::builder(1).schema(SCHEMAS).schema(&copies).start();
    let rotation = "IF false THEN DROP TABLE x CASCADE; END IF; PERFORM rounds()";
    for (world, sql) in [
        (world_with_work("NULL"), "ALTER TABLE base ADD FOREIGN KEY (p) REFERENCES base ON DELETE CASCADE; SELECT 1"),
        (world_with_work(rotation), "SELECT work()"),
        (of_tables, "DROP TABLE IF EXISTS stage CASCADE; CREATE TABLE stage (); SELECT copies()"),
    ] {
        let pid = || {
            let mut client = world.login().param("search_path", "whole, public").connect();
            client.sql(sql);
            client.sql("SELECT pg_backend_pid()")
        };
        eventually(sql, || pid() == pid());
    }
}

#[test]
fn a_functions_temporary_table_hides_a_domain_from_no_later_client() {
    let world = pricing();
    let connect = || world.login().param("search_path", "whole, public").connect();
    connect().sql(function("scratch()", "void", "", "CREATE TEMP TABLE amount (a int, b int) ON COMMIT DROP"));
    assert!(connect().query("SELECT scratch(); SELECT by_domain()").error().is_some());
    assert_eq!(connect().sql("SELECT by_domain()"), "20");
}

#[test]
fn a_temporary_domain_hides_a_declared_one() {
    same_as_direct(&pricing(), |scene| {
        let (path, call) = ("SET search_path = cents", "SELECT public.by_domain()");
        scene.visit(&[path, call]);
        scene.visit(&[path, "CREATE DOMAIN pg_temp.amount AS int", call]);
        scene.visit(&[path, "CREATE TEMP TABLE amount (a int, b int)", call]);
        scene.visit(&[path, call]);
    });
}

#[test]
fn a_call_just_after_schemas_have_swapped_names_has_the_new_types() {
    for declaration in ["v whole.prices.p%TYPE;", "v whole.amount;"] {
        let rounds = function("rounds()", "numeric", declaration, "v := 1.5; RETURN v");
        same_as_direct(&World::builder(1).schema(SCHEMAS).schema(&rounds).start(), |scene| {
            for _ in 0..2 {
                scene.visit(&["SELECT rounds()"]);
                scene.visit(&[SWAP]);
            }
        });
    }
}

#[test]
fn a_migration_refuses_only_the_transactions_of_the_tenant_whose_types_it_replaces() {
    let provision = ["CREATE SCHEMA new; CREATE TABLE new.prices ()", "ALTER TABLE new.prices ADD p int"];
    for (migration, call, expected) in [
        (&["ALTER TABLE twin.prices ALTER p TYPE int"][..], "by_type", "20"),
        (&provision, "by_type", "20"),
        (&["ALTER TABLE whole.prices ALTER p TYPE int"], "by_type", "40001"),
        (&[SWAP], "by_rowtype", "40001"),
    ] {
        let (world, call) = (pricing(), format!("SELECT public.{call}()"));
        let connect = || world.login().param("search_path", "whole").connect();
        connect().sql(&call);
        let mut client = connect();
        client.sql("BEGIN; SELECT 1");
        for sql in migration {
            world.observe(sql);
            sleep(Duration::from_millis(1500));
        }
        assert_eq!(client.query(&call).outcome(), expected, "{migration:?}");
    }
}

#[test]
fn a_function_that_was_cloned_keeps_no_types_of_its_cloner() {
    for text in [
        "replace(pg_get_functiondef('public.by_type'::regproc), 'by_type', 'cloned')",
        "format('CREATE FUNCTION public.cloned() RETURNS numeric LANGUAGE plpgsql AS %L', \
            (SELECT prosrc FROM pg_proc WHERE proname = 'by_type'))",
    ] {
        let world = pricing();
        world.login().param("search_path", "whole").connect().sql(format!("DO $$BEGIN EXECUTE {text}; END$$"));
        assert_eq!(world.login().param("search_path", "cents").connect().sql("SELECT public.cloned()"), "19.99");
    }
}

#[test]
fn a_script_that_keeps_creating_functions_lets_others_have_their_turn() {
    let world = World::new(1);
    let (mut script, mut other) = (world.connect(), world.connect());
    let create = function("f()", "int", "v int;", "RETURN 1").replace("CREATE", "CREATE OR REPLACE");
    script.sql(&create);
    other.send(&[query("SELECT 1")]);
    eventually("the other client's answer", || {
        script.sql(&create);
        other.reply_within(Duration::from_millis(1)).is_some()
    });
}
