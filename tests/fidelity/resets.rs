//! A backend resets a setting to the server's default, and a client expects the value of its startup packet.

use std::thread;

use crate::oracle::{function, same_as_direct};
use crate::support::message::{bind_formats, execute, extended, parse, query, sync};
use crate::support::{Cluster, PATIENCE, World, holds_within};

#[test]
fn a_reset_at_the_end_of_a_block_returns_to_the_startup_role() {
    let schema = function("f()", "void", "", "SET ROLE app; PERFORM 1; RESET ROLE");
    same_as_direct(&World::builder(1).schema(&schema).start(), |scene| {
        for reset in ["DO $$BEGIN RESET ROLE; END$$", "SELECT f()"] {
            let mut client = scene.connect_with("options", "-c role=tenant");
            scene.run(&mut client, &[reset, "SELECT current_user"]);
            scene.visit(&["SELECT current_user"]);
            scene.run(&mut client, &["SELECT current_user", "BEGIN", reset, "SELECT current_user", "COMMIT"]);
            scene.send(&mut client, "a batch", &[extended(reset, &[]), extended("SELECT current_user", &[]), sync()]);
            scene.visit(&["SELECT current_user"]);
            scene.run(&mut client, &["SELECT current_user"]);
        }
    });
}

#[test]
fn code_behind_a_reset_never_runs_with_the_servers_value() {
    let tables = "CREATE SCHEMA own; CREATE TABLE own.t (id int); CREATE TABLE public.t (id int);";
    let write = function("write()", "void", "", "RESET search_path; INSERT INTO t VALUES (1)");
    let world = World::builder(1).schema(tables).schema(&write).start();
    let mut client = world.login().param("options", "-c search_path=own").connect();
    for sql in ["SELECT public.write()", "DO $$BEGIN RESET ALL; END$$; INSERT INTO t VALUES (1)"] {
        let error = client.refusal(&[query(sql)]);
        assert!(error.code() == "0A000" && error.message().contains("search_path"), "{error}");
    }
    assert_eq!(world.observe("SELECT count(*) FROM public.t"), "0");
    world.login().param("application_name", "web").connect().sql("DO $$BEGIN RESET ALL; PERFORM write(); END$$");
    assert_eq!(world.observe("SELECT count(*) FROM public.t"), "1");
}

#[test]
fn the_last_clients_role_need_not_be_able_to_make_settings() {
    let revoke = "REVOKE EXECUTE ON FUNCTION set_config FROM PUBLIC; GRANT EXECUTE ON FUNCTION set_config TO app";
    same_as_direct(&World::builder(1).superuser_schema(revoke).start(), |scene| {
        let (mut first, mut second) = (scene.connect(), scene.connect_with("work_mem", "5MB"));
        scene.run(&mut first, &["SET statement_timeout = '1h'", "SET ROLE tenant"]);
        for _ in 0..2 {
            for client in [&mut second, &mut first] {
                scene.run(client, &["SELECT current_user", "SHOW work_mem", "SHOW statement_timeout"]);
            }
        }
    });
}

#[test]
fn on_a_standby_the_last_clients_isolation_level_stops_nobody() {
    let primary = Cluster::start();
    let db = primary.database();
    let standby = primary.standby();
    let pgpin = crate::support::Pgpin::toml(&World::builder(1).config(&db.name, standby.port));
    let mut strict = pgpin.connect(&db.name);
    strict.sql("SET default_transaction_isolation = serializable");
    for _ in 0..2 {
        assert_eq!(pgpin.login(&db.name).param("work_mem", "5MB").connect().sql("SELECT 1"), "1");
        assert_eq!(strict.query("SELECT 1").outcome(), "0A000");
    }
}

#[test]
fn a_cancel_that_hits_pgpins_own_statements_disconnects_nobody() {
    let world = World::new(1);
    let settings =
        |tenant: &str| (0..40).fold(world.login(), |login, n| login.param(&format!("app.n{n}"), tenant)).connect();
    let mut clients = ["a", "b"].map(|tenant| (tenant, settings(tenant)));
    let pid = clients[0].1.sql("SELECT pg_backend_pid()");
    let mut cancelled = 0;
    let storm =
        format!("DO $$BEGIN FOR i IN 1..500 LOOP PERFORM pg_cancel_backend({pid}), pg_sleep(0.001); END LOOP; END$$");
    // On a busy machine the backend is seldom at work while the canceller is.
    let have_hit = holds_within(PATIENCE * 6, || {
        thread::scope(|scope| {
            let canceller = scope.spawn(|| world.observe(&storm));
            while !canceller.is_finished() {
                for (tenant, client) in &mut clients {
                    let reply = client.ask(&[
                        extended("SELECT current_setting('app.n0') || current_setting('app.n39')", &[]),
                        sync(),
                    ]);
                    match reply.outcome() {
                        code if code == "57014" => cancelled += 1,
                        value => assert_eq!(value, tenant.repeat(2)),
                    }
                    assert_eq!(reply.status(), 'I');
                }
            }
        });
        cancelled >= 10
    });
    assert!(have_hit, "only {cancelled} cancels hit");
}

#[test]
fn a_null_parameter_resets_a_local_setting_to_its_startup_value() {
    same_as_direct(&World::new(1), |scene| {
        for (name, value) in [("search_path", "elsewhere"), ("app.tenant", "7"), ("work_mem", "5MB")] {
            for sql in [
                format!("SELECT 1 WHERE set_config('{name}', $2, true) = $1"),
                "SELECT 1 WHERE set_config($1, $2, true) = $1".into(),
            ] {
                let (mut client, show) = (scene.connect_with(name, value), format!("SHOW {name}"));
                let bind = bind_formats("", "", &[], &[Some(name.as_bytes()), None], &[]);
                scene.run(&mut client, &[&format!("SET {name} = '9MB'"), "BEGIN"]);
                scene.send(&mut client, &sql, &[parse("", &sql), bind, execute("", 0), sync()]);
                scene.run(&mut client, &[&show, "COMMIT", &show]);
            }
        }
    });
}

#[test]
fn a_computed_null_never_gives_a_startup_setting_the_servers_value() {
    let settings = [
        ("search_path", "own, public", "public"),
        ("TimeZone", "Asia/Tokyo", "Africa/Cairo"),
        ("work_mem", "5MB", "6MB"),
        ("role", "tenant", "app"),
        ("app.tenant", "7", "8"),
    ];
    let cases = || settings.into_iter().flat_map(|it| [(it, true), (it, false)]).enumerate();
    let body = |name: &str, is_local: bool| {
        format!("PERFORM set_config('{name}', v, {is_local}); INSERT INTO log SELECT current_setting('{name}')")
    };
    let functions: String = cases()
        .map(|(n, ((name, ..), is_local))| function(&format!("f{n}(v text)"), "void", "", &body(name, is_local)))
        .collect();
    let world = World::builder(1)
        .schema("CREATE TABLE log (value text); GRANT ALL ON log TO tenant")
        .schema(&functions)
        .start();
    for (n, ((name, startup, other), is_local)) in cases() {
        let body = body(name, is_local);
        let requests = |value: &str| {
            let call = format!("SELECT f{n}({value})");
            [
                vec![query(format!("{call} -- alone"))],
                vec![query(format!("SELECT 1; {call}; SELECT 2"))],
                vec![query(format!("DO $$DECLARE v text = {value}; BEGIN {body}; END$$"))],
                vec![extended(&call, &[]), sync()],
                vec![query(format!(
                    "SELECT set_config('{name}', ltrim({value}), {is_local}); INSERT INTO log SELECT current_setting('{name}')"
                ))],
            ]
        };
        for (null, value) in requests("NULL").iter().zip(&requests(&format!("'{other}'"))) {
            let mut client = world.login().param(name, startup).connect();
            assert_eq!(client.refusal(null).code(), "0A000", "{name}");
            assert_eq!(client.sql(format!("SHOW {name}")), startup);
            client.ask(value).ok();
            assert_eq!(client.sql("DELETE FROM log RETURNING value"), other);
        }
        // The server's value is the right one for a client that brought none.
        world.connect().sql(format!("SELECT f{n}(NULL); DELETE FROM log"));
    }
}

#[test]
fn an_idle_timeout_follows_a_return_to_a_savepoint_in_the_same_query() {
    let set = |value: &str| format!("SET idle_in_transaction_session_timeout = '{value}'");
    let back = |to: &str| format!("ROLLBACK TO {to}; SHOW idle_in_transaction_session_timeout");
    same_as_direct(&World::new(1), |scene| {
        let (first, second, third) = (set("90min"), set("2h"), set("3h"));
        let steps = ["BEGIN", "SAVEPOINT a", &first, "SAVEPOINT b", &second, "SAVEPOINT c", &third];
        let mut client = scene.connect();
        scene.run(&mut client, &steps);
        scene.run(
            &mut client,
            &[&back("c"), &back("b"), &back("a"), "COMMIT", "SHOW idle_in_transaction_session_timeout"],
        );
    });
}

#[test]
fn an_idle_timeout_follows_an_ending_in_the_same_batch() {
    same_as_direct(&World::builder(1).start(), |scene| {
        for set in ["SET", "SET LOCAL"] {
            for (last, ending) in [("SELECT 1", "COMMIT"), ("SELECT 1", "ROLLBACK"), ("SELECT 1 / 0", "ROLLBACK")] {
                let (mut client, show) = (scene.connect(), "SHOW idle_in_transaction_session_timeout");
                scene.run(&mut client, &["BEGIN", &format!("{set} idle_in_transaction_session_timeout = '1h'"), last]);
                scene.send(&mut client, ending, &[extended(ending, &[]), extended(show, &[]), sync()]);
                scene.run(&mut client, &[show]);
            }
        }
    });
}

#[test]
fn a_refused_begin_in_a_pipeline_leaves_a_failed_transaction() {
    let world = World::builder(1).schema("CREATE TABLE t (n int)").start();
    for (answered, owed) in [("BEGIN; SELECT 1", "SELECT 1; COMMIT"), ("SELECT 1", "BEGIN ISOLATION LEVEL bogus")] {
        let mut client = world.login().param("work_mem", "7MB").connect();
        client.sql(answered);
        let refused = "BEGIN; DO $$BEGIN RESET work_mem; PERFORM 1; END$$";
        client.send(&[owed, refused, "INSERT INTO t VALUES (1)", "ROLLBACK"].map(query));
        let outcomes = [(); 4].map(|()| client.reply().outcome());
        assert_eq!(outcomes[1..3], ["0A000", "25P02"], "{owed}");
        assert_eq!(client.sql("SELECT count(*) FROM t"), "0");
    }
}
