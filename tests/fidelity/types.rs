//! What a function's compiled form and cached plans keep of its first caller.

use std::thread::sleep;
use std::time::Duration;

use crate::oracle::{function, same_as_direct};
use crate::support::World;

const SCHEMAS: &str = "CREATE SCHEMA whole; CREATE SCHEMA cents; CREATE SCHEMA twin;
    CREATE TABLE whole.prices AS SELECT 20::numeric(9, 0) AS p; CREATE DOMAIN whole.amount AS numeric(9, 0);
    CREATE TABLE cents.prices AS SELECT 19.99::numeric(9, 2) AS p; CREATE DOMAIN cents.amount AS numeric(9, 2);
    CREATE TABLE twin.prices AS SELECT 5.25::numeric(9, 2) AS p; CREATE DOMAIN twin.amount AS numeric(9, 2);";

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
    let mut client = whole();
    let outcomes = [(); 2].map(|()| {
        ["BEGIN", "SELECT 1", "SET LOCAL search_path = cents"].iter().for_each(|sql| drop(client.sql(sql)));
        let outcome = client.query("SELECT public.by_type()").outcome();
        client.sql("ROLLBACK");
        outcome
    });
    assert!(["40001", "19.99"].contains(&&*outcomes[0]) && outcomes[1] == "19.99", "{outcomes:?}");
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
