//! The name of a custom setting stays on a backend for good, and reads as empty there instead of unset.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use crate::oracle::{function, same_as_direct};
use crate::support::message::{bind, execute, extended, parse, sync};
use crate::support::{Cluster, Pgpin, World, eventually_eq};

const FOLDERS: &str = "CREATE TABLE folders (path text); INSERT INTO folders VALUES ('one/a'), ('two/b');
    ALTER TABLE folders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY own ON folders USING (path LIKE current_setting('app.tenant') || '%');";

const COUNT: &str = "SELECT count(*) FROM folders";

fn world(pool_size: usize) -> World {
    let setters = [
        function("enter(tenant text)", "void", "", "PERFORM set_config('app.tenant', tenant, true)"),
        function("maybe(flag bool)", "void", "", "IF flag THEN SET LOCAL app.tenant = one; END IF"),
    ];
    World::builder(pool_size).schema(FOLDERS).schema(&setters.concat()).start()
}

#[test]
fn a_client_with_no_tenant_sees_no_rows_however_the_last_one_set_its_own() {
    let world = world(1);
    let setters: [&[&str]; 8] = [
        &["SET app.tenant = one"],
        &["RESET app.tenant"],
        &["BEGIN", "SET LOCAL app.tenant = one", COUNT, "ROLLBACK"],
        &["SELECT set_config('App.Tenant', 'one', true)"],
        &["SELECT set_config(name, 'one', true) FROM (VALUES ('app.tenant')) names (name)"],
        &["SELECT enter('one')"],
        &["SET app.tenant = one; SELECT 1 / 0"],
        &["DO $$BEGIN SET LOCAL app.tenant = one; END$$"],
    ];
    same_as_direct(&world, |scene| {
        for setter in setters {
            scene.visit(setter);
            scene.visit(&[COUNT]);
        }
        scene.run(&mut scene.connect_with("app.tenant", "two"), &[COUNT]);
        scene.visit(&[COUNT]);
    });
}

#[test]
fn code_that_might_have_set_it_does_not_make_another_clients_name_its_own() {
    let functions = [
        function("stay()", "void", "", "SET app.tenant = one"),
        function("dynamic(name text)", "void", "", "EXECUTE format('ANALYZE %I', name)"),
        function("seldom()", "void", "", "IF false THEN SET app.tenant = one; END IF"),
    ];
    same_as_direct(&World::builder(1).schema(FOLDERS).schema(&functions.concat()).start(), |scene| {
        for sql in ["SELECT dynamic('folders')", "SELECT seldom()", "DO $$BEGIN PERFORM dynamic('folders'); END$$"] {
            scene.visit(&["SELECT stay()"]);
            let mut client = scene.connect();
            scene.run(&mut client, &[sql]);
            scene.visit(&["SELECT stay()"]);
            scene.run(&mut client, &[COUNT]);
        }
    });
}

#[test]
fn a_setting_from_the_servers_configuration_is_empty_only_for_the_client_that_emptied_it() {
    let cluster = Cluster::start();
    let db = cluster.database();
    let read = "SELECT coalesce(current_setting('app.mode', true), '')";
    let mut admin = db.admin();
    for sql in ["SET app.mode = strict", "ALTER SYSTEM SET app.mode = strict", "SELECT pg_reload_conf()"] {
        admin.sql(sql);
    }
    eventually_eq("the setting", "strict", || db.login().connect().sql(read));
    admin.sql(function("empty(flag bool)", "void", "", "IF flag THEN SET app.mode = ''; END IF"));
    let pgpin = Pgpin::toml(&World::builder(1).config(&db.name, cluster.port));
    for marker in ["SELECT set_config(lower('a.b'), 'c', true)", "SET app.mode = other"] {
        pgpin.connect(&db.name).sql(marker);
        let mut client = pgpin.connect(&db.name);
        client.sql("BEGIN; SELECT 1");
        client.sql("SELECT empty(true); COMMIT");
        assert_eq!([pgpin.connect(&db.name).sql(read), client.sql(read)], ["strict", ""], "{marker}");
    }
}

#[test]
fn a_built_in_setting_is_never_taken_for_another_clients_empty_name() {
    same_as_direct(&World::new(1), |scene| {
        scene.visit(&["SELECT set_config(lower('a.b'), 'c', true)"]);
        let mut client = scene.connect();
        scene.run(&mut client, &["SELECT set_config('search_path', '', false)"]);
        scene.visit(&["SHOW search_path"]);
        scene.run(&mut client, &["SHOW search_path"]);
    });
}

#[test]
fn a_routine_that_sets_it_may_commit() {
    let body = "$$BEGIN PERFORM set_config('app.tenant', lower('ONE'), false); COMMIT; END$$";
    let procedure = format!("CREATE PROCEDURE enter() LANGUAGE plpgsql AS {body}");
    same_as_direct(&World::builder(1).schema(FOLDERS).schema(&procedure).start(), |scene| {
        for sql in ["CALL enter()", &format!("DO {body}")] {
            scene.visit(&[sql, COUNT]);
            scene.run(&mut scene.connect_with("app.tenant", "two"), &[sql, COUNT]);
        }
    });
}

#[test]
fn every_way_to_read_it_finds_it_unset() {
    let world = world(1);
    let readers: [&[&str]; 8] = [
        &["SELECT current_setting('app.tenant', true)"],
        &["SHOW app.tenant"],
        &["SELECT current_setting('app.' || 'tenant', true)"],
        &["BEGIN", COUNT],
        &[
            "BEGIN READ ONLY",
            "SET LOCAL app.other = x",
            "SELECT set_config('work_mem', '5MB', true)",
            "SHOW work_mem",
            COUNT,
        ],
        &["BEGIN", "SELECT 1", "SELECT 2", COUNT],
        &["BEGIN; SET work_mem = '6MB'", "SELECT current_setting('app.tenant', true)", "COMMIT", "SHOW work_mem"],
        &["SELECT pg_advisory_lock(1)", "SELECT 1", COUNT],
    ];
    same_as_direct(&world, |scene| {
        for reader in readers {
            scene.visit(&["SET app.tenant = one"]);
            scene.visit(reader);
        }
        let named = [extended("SELECT current_setting($1, true)", &["app.tenant"]), sync()];
        let batch = [extended("BEGIN", &[]), extended("SET LOCAL jit = off", &[]), extended(COUNT, &[]), sync()];
        let implicit = [
            extended("SELECT set_config('work_mem', $1, true)", &["7MB"]),
            extended("SELECT current_setting('work_mem'), current_setting('app.tenant', true)", &[]),
            sync(),
        ];
        for messages in [&named[..], &batch, &implicit] {
            scene.visit(&["SET app.tenant = one"]);
            scene.send(&mut scene.connect(), "a batch", messages);
        }
    });
}

#[test]
fn a_begin_that_has_reached_a_marked_backend_moves_with_its_transaction() {
    let world = world(1);
    world.connect().sql("SET app.tenant = one");
    let mut client = world.connect();
    client.sql("BEGIN");
    sleep(Duration::from_millis(50));
    assert_eq!(client.sql("SELECT current_setting('app.tenant', true) IS NULL"), "t");
    assert_eq!(client.query("SAVEPOINT s").ok().status(), 'T');
}

#[test]
fn a_transaction_finds_it_unset_whatever_its_isolation_level_and_first_settings() {
    let world = world(1);
    let openings: [&[&str]; 8] = [
        &["BEGIN ISOLATION LEVEL SERIALIZABLE"],
        &["BEGIN ISOLATION LEVEL REPEATABLE READ READ WRITE"],
        &["BEGIN", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"],
        &["BEGIN ISOLATION LEVEL REPEATABLE READ", "SET LOCAL work_mem = '5MB'"],
        &["BEGIN ISOLATION LEVEL SERIALIZABLE", "SELECT set_config('work_mem', '5MB', true)"],
        &["BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT set_config('work_mem', '5MB', true)"],
        &["SET default_transaction_isolation = serializable", "START TRANSACTION READ WRITE"],
        &["BEGIN", "SET LOCAL idle_in_transaction_session_timeout = '1h'"],
    ];
    let read = "SELECT current_setting('app.tenant', true), current_setting('transaction_isolation'), \
        current_setting('work_mem')";
    same_as_direct(&world, |scene| {
        for opening in openings {
            scene.visit(&["SET app.tenant = one"]);
            scene.visit(&[opening, &[read, COUNT]].concat());
        }
    });
}

#[test]
fn a_transaction_that_has_moved_keeps_the_snapshot_of_its_first_select() {
    let world = World::builder(1).schema(FOLDERS).schema("CREATE TABLE later (n int)").start();
    world.connect().sql("SET app.tenant = one");
    let mut client = world.connect();
    client.sql("BEGIN ISOLATION LEVEL SERIALIZABLE");
    client.sql("SELECT set_config('work_mem', '5MB', true)");
    world.observe("INSERT INTO later VALUES (1)");
    assert_eq!(client.sql("SELECT count(*) FROM later WHERE current_setting('app.tenant', true) IS NULL"), "0");
}

#[test]
fn a_client_that_once_set_it_finds_it_empty_on_every_backend() {
    let setters: [(&[&str], &str); 4] = [
        (&["BEGIN", "SET LOCAL app.tenant = one", "COMMIT"], "t"),
        (&["SET app.tenant = one", "DISCARD ALL"], "t"),
        (&["SELECT maybe(true)"], "t"),
        (&["SELECT maybe(false)"], "42704"),
    ];
    for (statements, is_empty) in setters {
        let world = world(2);
        let mut client = world.connect();
        statements.iter().for_each(|sql| drop(client.sql(sql)));
        let _crowd = world.displace(&mut client);
        assert_eq!(client.query("SELECT current_setting('app.tenant') = ''").outcome(), is_empty, "{statements:?}");
    }
}

#[test]
fn that_holds_too_if_a_function_set_it_on_a_backend_that_had_it() {
    let read = "SELECT current_setting('app.tenant', true) -- unset or empty";
    let world = world(1);
    same_as_direct(&world, |scene| {
        let setters: [&[&str]; 6] = [
            &["SELECT enter('one') -- as a tenant"],
            &["BEGIN", "SELECT enter('one');", "COMMIT"],
            &["BEGIN", "DO $$BEGIN PERFORM enter('one'); END$$", "ROLLBACK"],
            &["SELECT maybe(false)"],
            &["SELECT maybe(1 > 0)"],
            &["SELECT enter(lower(''))"],
        ];
        // The second time, the pool knows each of them.
        for setter in setters.iter().chain(&setters) {
            let mut client = scene.connect();
            scene.visit(&["SET app.tenant = one"]);
            scene.run(&mut client, setter);
            scene.visit(&[read]);
            scene.run(&mut client, &[read]);
        }
    });
}

#[test]
fn where_that_cannot_be_told_the_client_hears_so_once() {
    let world = world(1);
    for setter in ["SELECT enter('')", "SET LOCAL app.tenant = one; SELECT 1 / 0"] {
        world.connect().sql("SELECT enter('one')");
        let mut client = world.connect();
        client.query(setter);
        let read = "SELECT current_setting('app.tenant', true) IS NULL";
        assert_eq!([(); 2].map(|()| client.query(read).outcome()), ["40001", "t"], "{setter}");
    }
}

#[test]
fn its_own_name_is_found_in_the_extended_protocol_too() {
    let world = world(2);
    let mut client = world.connect();
    // This is how JDBC's `executeUpdate` sends a statement: the portal is left suspended.
    let set = "SELECT set_config('app.tenant', 'one', true)";
    world.crowd(set).answer();
    client.ask(&[parse("", set), bind("", "", &[]), execute("", 1), sync()]).ok();
    let _crowd = world.displace(&mut client);
    assert_eq!(client.ask(&[extended("SHOW app.tenant", &[]), sync()]).value(), "");
}

#[test]
fn a_computed_name_is_not_inherited_by_a_reader_that_computes_it_too() {
    let world = world(1);
    let read = "SELECT current_setting(lower('app.tenant'), true)";
    same_as_direct(&world, |scene| {
        for reader in [&[read][..], &["BEGIN", "SET LOCAL jit = off", read]] {
            scene.visit(&["SELECT set_config(lower('app.tenant'), 'one', true)"]);
            scene.visit(reader);
        }
    });
}

#[test]
fn short_lived_tenants_share_backends_however_they_enter() {
    let world = world(2);
    let openings: [&[&str]; 5] = [
        &["BEGIN", "SELECT set_config('app.tenant', 'one', true)"],
        &["BEGIN", "SELECT enter('one')"],
        &["BEGIN", "SELECT 'who is it'", "SET LOCAL app.tenant = one"],
        &["SET app.tenant = one", "BEGIN"],
        &["BEGIN", "SELECT set_config(n, v, true) FROM (VALUES ('app.tenant', 'one')) settings (n, v)"],
    ];
    for opening in openings {
        let mut pids = BTreeSet::new();
        for _ in 0..20 {
            let mut client = world.connect();
            opening.iter().for_each(|sql| drop(client.sql(sql)));
            let reply = client.query("SELECT pg_backend_pid() FROM folders");
            assert_eq!(reply.ok().rows().len(), 1);
            pids.insert(reply.value());
            client.sql("COMMIT");
            client.close();
        }
        assert!(pids.len() <= 4, "{opening:?} took {} backends", pids.len());
    }
}

#[test]
fn a_mark_that_is_observed_after_all_gives_an_error_that_a_retry_cures() {
    let world = world(1);
    let transaction = |statements: &[&str]| {
        let mut client = world.connect();
        client.sql("BEGIN");
        client.sql("SELECT 'who is it'");
        statements.iter().map(|sql| client.query(sql)).last().unwrap()
    };
    for _ in 0..3 {
        transaction(&["SET LOCAL app.tenant = one", COUNT, "COMMIT"]).ok();
    }
    let refusal = transaction(&[COUNT]);
    let error = refusal.error().unwrap();
    assert_eq!((error.code(), refusal.status()), ("40001", 'E'));
    assert!(error.detail().contains("app.tenant") && error.hint().contains("Retry"), "{error}");
    for _ in 0..3 {
        assert_eq!(transaction(&[COUNT]).outcome(), "42704");
        transaction(&["SET LOCAL app.tenant = one", COUNT, "COMMIT"]).ok();
    }
}

#[test]
fn a_name_that_nothing_can_observe_costs_no_backend() {
    let world = World::new(1);
    let pid = world.connect().sql("SET app.trace = 1; SELECT pg_backend_pid()");
    for read in ["1", "nullif(current_setting('app.trace', true), '')", "current_setting('app.other', true)"] {
        let mut client = world.connect();
        client.sql("BEGIN");
        client.sql(format!("SELECT {read}"));
        assert_eq!(client.sql("SELECT pg_backend_pid()"), pid);
    }
}

#[test]
fn a_session_of_its_own_starts_with_no_names() {
    let world = World::builder(1).database("pool_mode = 'session'").start();
    same_as_direct(&world, |scene| {
        scene.visit(&["SET app.actor = 7"]);
        scene.visit(&["SELECT 1", "SELECT current_setting('app.actor', true)"]);
    });
}

#[test]
fn a_clause_or_from_current_counts_as_naming_a_setting() {
    let world = World::new(1);
    let is_unset = |name| world.connect().sql(format!("SELECT current_setting('{name}', true) IS NULL"));
    let admin = || world.login().user("postgres").connect();
    admin().sql("CREATE FUNCTION f() RETURNS int LANGUAGE sql SET app.mode = 'x' AS 'SELECT 1'");
    assert_eq!(admin().sql("SELECT current_setting('app.mode', true) IS NULL"), "t");
    world.connect().sql("SET app.other = 'x'");
    assert_eq!(world.connect().query("SET app.other FROM CURRENT").outcome(), "42704");
    assert_eq!(is_unset("app.other"), "t");
}

#[test]
fn a_setting_that_the_clients_role_cannot_read_reaches_no_other_client() {
    let world = World::new(2);
    let admin = || world.login().user("postgres").connect();
    let mut client = admin();
    client.sql("SET dynamic_library_path = '/x'; RESET work_mem; SET ROLE tenant");
    assert_eq!(admin().sql("SHOW dynamic_library_path"), world.observe("SHOW dynamic_library_path"));
    assert_eq!(client.sql("RESET ROLE; SHOW dynamic_library_path"), "/x");
}
