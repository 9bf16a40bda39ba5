//! Settings follow their client from backend to backend, reach no other client, and pin nothing.

use crate::load::in_parallel;
use crate::script::{pin, q, raw, undisturbed, x};
use crate::stage::Stage;
use crate::support::World;
use crate::support::message::*;

pub const TENANT: &str = "SELECT coalesce(current_setting('app.tenant', true), '')";

fn expect_follows(stage: &mut Stage, cases: &[(&str, &str, &str)]) {
    for (set, read, value) in cases {
        stage.play(script![*set, q(read).gives(value)]);
    }
}

#[test]
fn set_follows_in_every_spelling() {
    expect_follows(
        &mut Stage::new(""),
        &[
            ("SET work_mem = '9MB'", "SHOW work_mem", "9MB"),
            ("set SESSION Work_Mem TO 9216", "SHOW work_mem", "9MB"),
            (r#"/* first */ SET "WORK_MEM" = '9MB';"#, "SHOW work_mem", "9MB"),
            ("SELECT 1; SET work_mem = '9MB'; SELECT 2", "SHOW work_mem", "9MB"),
            ("SET sort_mem = '9MB'", "SHOW work_mem", "9MB"),
            ("SET statement_timeout = '5min'", "SHOW statement_timeout", "5min"),
            ("SET enable_seqscan = no", "SHOW enable_seqscan", "off"),
            ("SET TIME ZONE 'Asia/Tokyo'", "SHOW timezone", "Asia/Tokyo"),
            ("SET TIME ZONE INTERVAL '+05:30' HOUR TO MINUTE", "SELECT to_timestamp(0)", "1970-01-01 05:30:00+05:30"),
            ("SET TIME ZONE -7", "SELECT to_timestamp(0)", "1969-12-31 17:00:00-07"),
            ("SET datestyle = German; SET datestyle = MDY", "SHOW datestyle", "German, MDY"),
            ("SET SCHEMA 'other'", "SELECT current_schema()", "other"),
            ("SET NAMES 'LATIN1'", "SHOW client_encoding", "LATIN1"),
            ("SET XML OPTION DOCUMENT", "SHOW xmloption", "document"),
            ("SET application_name = 'worker 7'", "SHOW application_name", "worker 7"),
            ("UPDATE pg_settings SET setting = '9216' WHERE name = 'work_mem'", "SHOW work_mem", "9MB"),
            ("DO $$BEGIN SET work_mem = '9MB'; END$$", "SHOW work_mem", "9MB"),
        ],
    );
}

#[test]
fn values_are_replayed_exactly() {
    let mut stage = Stage::new("");
    let path = "SHOW search_path";
    expect_follows(
        &mut stage,
        &[
            (r#"SET search_path = "$user", "Odd, ""one""", other"#, path, r#""$user", "Odd, ""one""", other"#),
            ("SET search_path = 'other, public'", path, r#""other, public""#),
            ("SET search_path = ''", path, r#""""#),
            ("SELECT pg_catalog.set_config('search_path', '', false)", "SELECT current_schema()", "NULL"),
            ("SET app.tenant = 'it''s'", TENANT, "it's"),
            (r"SET app.tenant = 'a\''; RESET ALL; --$$'", TENANT, r"a\'; RESET ALL; --$$"),
            ("SET app.tenant = E' two\\nlines\\t'", TENANT, " two\nlines\t"),
            ("SET app.tenant = 'naïve 表'", TENANT, "naïve 表"),
            ("SET app.tenant = 'DEFAULT'", TENANT, "DEFAULT"),
            ("SET App.Tenant = ''", "SELECT current_setting('app.tenant')", ""),
            (r#"SET "app"."a$b".c = 1"#, "SELECT current_setting('app.a$b.c')", "1"),
            (r"SET standard_conforming_strings = off; SET app.tenant = E'a\\b'", "SHOW app.tenant", r"a\b"),
        ],
    );
    stage.play(script![
        x("SELECT length(set_config('app.tenant', $1, false))", &[&"é".repeat(200_000)]),
        "SELECT md5(current_setting('app.tenant'))"
    ]);
}

#[test]
fn a_value_survives_any_client_encoding() {
    let mut stage = Stage::new("");
    let bytes = "SELECT convert_to(current_setting('app.tenant'), 'UTF8')";
    stage.play(script![
        "SET NAMES 'LATIN1'",
        q(b"SET app.tenant = 'caf\xe9'"),
        q(bytes).gives(r"\x636166c3a9"),
        TENANT
    ]);
    stage.play(script!["SET app.tenant = 'café'", "SET NAMES 'LATIN1'", q(bytes).gives(r"\x636166c3a9"), TENANT]);
    stage.play(script![
        "SET NAMES 'SJIS'",
        q(b"SET app.tenant = '\x95\x5c'"),
        "SET NAMES 'UTF8'",
        q(TENANT).gives("表")
    ]);
    // The value has no spelling in the client's encoding, which matters only if the client reads it.
    stage.play(script![
        "SET app.tenant = '表'",
        "SET NAMES 'LATIN1'",
        q(bytes).gives(r"\xe8a1a8"),
        q(TENANT).gives("22P05")
    ]);
}

#[test]
fn set_config_follows_with_any_arguments() {
    let mut stage = Stage::new("");
    let both = "SELECT set_config($1, $2, $3)";
    let binary = |local: &[u8]| {
        let values = [Some(&b"app.tenant"[..]), Some(b"42"), Some(local)];
        raw(&[parse("", both), bind_formats("", "", &[1], &values, &[]), execute("", 0), sync()])
    };
    for (set, value) in [
        (q("SELECT set_config('app.tenant', '42', false)"), "42"),
        (q("SELECT set_config('APP.tenant'::text, 40 + 2 || '', 'f')"), "42"),
        (q("SELECT set_config('app.tenant', '42', NULL)"), "42"),
        (q("SELECT set_config('app.tenant', '42', NOT true)"), "42"),
        (q("SELECT set_config('app.tenant', '42', true AND false)"), "42"),
        (q("SELECT set_config('app.other', '1', true), set_config('app.tenant', '42', false)"), "42"),
        (q("SELECT set_config('app.tenant', '42', false) WHERE false"), ""),
        (x("SELECT set_config('app.tenant', $1, false)", &["42"]), "42"),
        (x("SELECT set_config($2::text, $1, false)", &["42", "App.Tenant"]), "42"),
        (x(both, &["app.tenant", "42", "off"]), "42"),
        (x(both, &["app.tenant", "42", "TRUE"]), ""),
        (binary(&[0]), "42"),
        (binary(&[1]), ""),
    ] {
        stage.play(script![set, q(TENANT).gives(value)]);
    }
    stage.play(script![
        raw(&[parse("set", both), sync()]),
        raw(&[run("set", &["app.tenant", "42", "f"]), run("set", &["work_mem", "9MB", "f"]), sync()]),
        q("SELECT current_setting('app.tenant') || current_setting('work_mem')").gives("429MB"),
    ]);
}

#[test]
fn a_computed_name_keeps_its_value_and_does_not_leak() {
    let mut stage = Stage::new(
        "CREATE FUNCTION enter(name text) RETURNS void LANGUAGE plpgsql AS $$BEGIN EXECUTE format('SET app.%I = 42', name); END$$;
         CREATE FUNCTION put(name text, value text) RETURNS text LANGUAGE sql AS 'SELECT set_config(name, value, false)'",
    );
    for set in [
        "SELECT set_config('app.' || 'tenant', '42', false)",
        "SELECT set_config(name, '42', false) FROM (VALUES ('app.tenant')) v (name)",
        "SELECT enter('tenant')",
        "SELECT put('app.tenant', '42')",
    ] {
        stage.play(script![pin(set), pin(q(TENANT).gives("42")), "DISCARD ALL", q(TENANT).gives("")]);
        stage.play_hopping(script![pin(set)]);
    }
}

#[test]
fn dynamic_sql_that_cannot_set_anything_does_not_pin() {
    let mut stage = Stage::new(
        "CREATE FUNCTION rows_in(name text) RETURNS bigint LANGUAGE plpgsql AS
         $$DECLARE n bigint; BEGIN EXECUTE format('SELECT count(*) FROM %I', name) INTO n; RETURN n; END$$",
    );
    stage.play(script![
        q("SELECT rows_in('t')").gives("0"),
        "DO $$BEGIN EXECUTE 'SET work_mem = ' || 9216; END$$",
        "SHOW work_mem"
    ]);
}

#[test]
fn settings_obey_rollbacks_and_savepoints() {
    let mut stage = Stage::new("");
    let set = |value| format!("SET app.tenant = {value}; SET application_name = {value}");
    let is = |value| q(TENANT).gives(value);
    stage.play(script![set(1), "BEGIN", set(2), "ROLLBACK", is("1")]);
    stage.play(script!["BEGIN", set(2), "COMMIT", is("2")]);
    stage.play(script!["BEGIN", set(1), "SAVEPOINT s", set(2), "ROLLBACK TO s", "COMMIT", is("1")]);
    stage.play(script!["BEGIN", "SAVEPOINT s", set(2), "RELEASE s", "COMMIT", is("2")]);
    stage.play(script![set(1), "BEGIN", set(2), q("SELECT 1 / 0").gives("22012"), "COMMIT", is("1")]);
    stage.play(script![set(1), q(set(2) + "; SELECT 1 / 0").gives("22012"), is("1")]);
    stage.play(script![q(set(2) + "; COMMIT; SELECT 1 / 0").gives("22012"), is("2")]);
    stage.play(script![set(1), "BEGIN", "RESET ALL", "ROLLBACK", is("1")]);
    stage.play(script!["BEGIN", set(1), "SET LOCAL app.tenant = 2", is("2"), "COMMIT", is("1")]);
    stage.play(script!["BEGIN", "SET LOCAL app.tenant = 3", "SET app.tenant FROM CURRENT", "COMMIT", is("3")]);
    stage.play(script!["BEGIN", set(1), "COMMIT AND CHAIN", set(2), "ROLLBACK", is("1")]);
    stage.play(script![
        raw(&[extended("SET app.tenant = 1", &[]), extended("SELEC", &[]), sync()]).gives("42601"),
        is("")
    ]);
    stage.play(script![
        "SET LOCAL work_mem = '9MB'",
        q("SET work_mem = 'lots'").gives("22023"),
        q("SHOW work_mem").gives("4MB")
    ]);
    stage.play(script![
        q("SET no_such_setting = 1").gives("42704"),
        q("SET log_statement = 'all'").gives("42501"),
        "SELECT 1"
    ]);
}

#[test]
fn a_replayed_setting_is_not_undone_by_the_clients_own_rollback() {
    let mut stage = Stage::new("");
    stage.play(script![
        "SET app.tenant = 1; SET TIME ZONE 'Asia/Tokyo'",
        q(format!("BEGIN; ROLLBACK; {TENANT}")).gives("1"),
        undisturbed(q("SELECT 1 / 0").gives("22012")),
        q(TENANT).gives("1"),
        undisturbed(x("SELEC", &[]).gives("42601")),
        q(TENANT).gives("1"),
    ]);
}

#[test]
fn a_replay_leaves_the_next_statement_a_transaction_of_its_own() {
    let mut stage = Stage::new("");
    let insert = "INSERT INTO t VALUES (1)";
    stage.play(script![
        "SET default_transaction_read_only = on",
        x(insert, &[]).gives("25006"),
        q(insert).gives("25006")
    ]);
    stage.play(script![
        "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ ONLY, DEFERRABLE",
        x("SHOW transaction_isolation", &[]).gives("serializable"),
        q("SHOW transaction_deferrable").gives("on"),
        "SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE",
        insert,
    ]);
    stage.play(script![
        "SET work_mem = '9MB'",
        "VACUUM t",
        x("VACUUM t", &[]),
        x("BEGIN ISOLATION LEVEL REPEATABLE READ", &[]),
        "COMMIT",
        "BEGIN",
        "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
        "COMMIT",
        q("SHOW transaction_isolation").gives("read committed"),
    ]);
    stage.play(script!["BEGIN", "SET transaction_read_only = on", "COMMIT", insert]);
}

#[test]
fn settings_that_make_noise_or_trouble_do_not_expose_pgpins_own_statements() {
    let mut stage = Stage::new(
        "CREATE FUNCTION other.set_config(text, text, boolean) RETURNS text LANGUAGE sql AS 'SELECT (1 / 0)::text';
         CREATE FUNCTION other.current_setting(text, boolean) RETURNS text LANGUAGE sql AS 'SELECT (1 / 0)::text';
         CREATE FUNCTION other.pg_backend_pid() RETURNS int LANGUAGE sql AS 'SELECT 0';
         CREATE FUNCTION other.never(int, int) RETURNS boolean LANGUAGE sql AS 'SELECT false';
         CREATE OPERATOR other.= (FUNCTION = other.never, LEFTARG = int, RIGHTARG = int);
         CREATE VIEW other.pg_locks AS SELECT * FROM pg_locks WHERE false",
    );
    for set in [
        "SET search_path = other, pg_catalog",
        "SET client_min_messages = log",
        "SET bytea_output = escape; SET extra_float_digits = -10; SET quote_all_identifiers = on",
        "SET standard_conforming_strings = off; SET backslash_quote = off; SET array_nulls = off",
        "SET default_transaction_isolation = serializable; SET default_transaction_read_only = on",
        "SET ROLE tenant",
    ] {
        stage.play_hopping(script![
            set,
            "SET app.tenant = 42",
            pin("SELECT pg_advisory_lock(7), 1"),
            "SELECT pg_advisory_unlock(7), 1",
            q("SHOW app.tenant").gives("42"),
            pin("SELECT pg_advisory_lock(7), 1"),
        ]);
    }
}

#[test]
fn a_role_follows_its_client() {
    let mut stage = Stage::new("CREATE TABLE private ()");
    let user = |name| q("SELECT current_user").gives(name);
    for set in [
        "SET ROLE tenant",
        "SET SESSION ROLE 'tenant'",
        "SET role = tenant",
        "SELECT set_config('role', 'tenant', false)",
    ] {
        stage.play(script![set, user("tenant"), q("TABLE private").gives("42501")]);
    }
    for reset in ["RESET ROLE", "SET ROLE NONE", "SET role TO DEFAULT", "DISCARD ALL", "RESET SESSION AUTHORIZATION"] {
        stage.play(script!["SET ROLE tenant", reset, user("app")]);
    }
    stage.play(script!["SET ROLE tenant", "RESET ALL", user("tenant")]);
    stage.play(script!["BEGIN", "SET LOCAL ROLE tenant", user("tenant"), "COMMIT", user("app")]);
    stage.play(script![q("SET ROLE other").gives("42501"), user("app")]);
}

#[test]
fn a_superusers_identity_and_settings_follow_in_any_order() {
    let mut stage = Stage::with_user("postgres", |world| world);
    let who = |names| q("SELECT session_user || ' ' || current_user").gives(names);
    stage.play(script!["SET SESSION AUTHORIZATION app", who("app app"), "SET ROLE tenant", who("app tenant")]);
    stage.play(script!["SET ROLE tenant", "SET SESSION AUTHORIZATION other", who("other other")]);
    stage.play(script![
        "SET SESSION AUTHORIZATION app",
        "RESET ALL",
        who("app app"),
        "DISCARD ALL",
        who("postgres postgres")
    ]);
    stage.play(script!["SET SESSION AUTHORIZATION app", "SET SESSION AUTHORIZATION DEFAULT", who("postgres postgres")]);
    // The new role could not make this setting itself.
    for identity in ["SET ROLE tenant", "SET SESSION AUTHORIZATION app"] {
        stage.play(script![
            "SET session_replication_role = replica",
            identity,
            q("SHOW session_replication_role").gives("replica")
        ]);
    }
}

#[test]
fn a_setting_that_its_role_cannot_replay_is_kept() {
    let mut stage = Stage::with(|world| {
        world.superuser_schema(
            "CREATE FUNCTION as_replica() RETURNS text LANGUAGE sql SECURITY DEFINER
             AS $$SELECT set_config('session_replication_role', 'replica', false)$$",
        )
    });
    stage.play(script![pin("SELECT as_replica()"), pin(q("SHOW session_replication_role").gives("replica"))]);
    let search = "SET ROLE app; SET default_text_search_config = 'pg_catalog.german'";
    stage.play(script![pin(search), "RESET ROLE"]);
}

#[test]
fn a_statement_never_runs_after_a_failed_replay() {
    for statement in [query("INSERT INTO t VALUES (1)"), [extended("INSERT INTO t VALUES (1)", &[]), sync()].concat()] {
        let world = World::builder(2).schema("CREATE TABLE t (id int); GRANT ALL ON t TO public").start();
        let role = format!("{}_role", world.db.name);
        world.observe(&format!("CREATE ROLE {role} ROLE app"));
        let mut client = world.connect();
        client.sql(format!("SET ROLE {role}"));
        let _crowd = world.displace(&mut client);
        world.observe(&format!("REVOKE {role} FROM app"));

        let failure = client.try_ask(&[statement.clone(), statement]).unwrap_err();
        assert_eq!(failure.error().severity(), "FATAL");
        assert_eq!(world.connect().sql("SELECT current_user || count(*) FROM t"), "app0");
    }
}

#[test]
fn a_backend_that_already_matches_is_preferred() {
    let world = World::new(2);
    let mut clients = [world.connect(), world.connect()];
    let pids = [0, 1].map(|n| clients[n].sql(format!("BEGIN; SET app.tenant = {n}; SELECT pg_backend_pid()")));
    clients.iter_mut().for_each(|client| drop(client.sql("COMMIT")));
    for n in [0, 1, 1, 0, 0, 1, 0] {
        assert_eq!(clients[n].sql("SELECT pg_backend_pid()"), pids[n]);
    }
}

#[test]
fn a_replay_goes_in_the_same_write_as_the_statement() {
    let world = World::builder(1).link().start();
    let mut client = world.connect();
    client.sql("SET app.tenant = 'replayed'");
    world.connect().sql("SELECT 1");
    world.link().record();
    assert_eq!(client.sql("SHOW app.tenant -- mine"), "replayed");
    let writes: Vec<_> = world.link().recorded().iter().map(|(_, bytes)| bytes.escape_ascii().to_string()).collect();
    let write = writes.iter().find(|write| write.contains("-- mine")).unwrap();
    assert!(write.contains("replayed") || write.contains(&hex::encode("replayed")), "{writes:#?}");
}

#[test]
fn tenants_never_see_each_others_settings_under_load() {
    let world = World::new(3);
    in_parallel(&world, 16, |number, client| {
        for round in 0..30 {
            let (tenant, zone) =
                (format!("{number}.{}", round / 3), format!("Etc/GMT+{}", (number + round / 3) % 12 + 1));
            if round % 3 == 0 {
                client.sql_with("SELECT set_config('app.tenant', $1, false)", &[&tenant]);
                client.sql(format!("SET TIME ZONE '{zone}'"));
            }
            assert_eq!(
                client.sql("SELECT current_setting('app.tenant') || current_setting('timezone')"),
                tenant + &zone
            );
            assert_eq!(client.parameters["TimeZone"], zone);
        }
    });
}

#[test]
fn an_extensions_settings_follow_whether_or_not_its_library_is_loaded() {
    let mut stage = Stage::with(|world| world.superuser_schema("CREATE EXTENSION pg_trgm"));
    for set in ["SET pg_trgm.similarity_threshold = 0.5", "SELECT set_limit(0.5)"] {
        stage.play(script![
            set,
            q("SELECT show_limit()").gives("0.5"),
            "RESET ALL",
            q("SELECT show_limit()").gives("0.3")
        ]);
        stage.play_hopping(script![set]);
        stage.play_hopping(script![q("SELECT show_limit()").gives("0.3"), q("SELECT show_limit()").gives("0.3")]);
    }
}

#[test]
fn a_setting_that_was_named_and_not_made_is_not_replayed() {
    let mut stage = Stage::new("");
    for name in
        ["max_connections", "server_version", "log_connections", "log_statement", "no_such_setting", "not valid.name"]
    {
        stage.play_hopping(script![format!("SELECT set_config('{name}', '1', false) WHERE false"), "SELECT 1"]);
    }
}

#[test]
fn a_deferrable_default_makes_nothing_of_pgpins_wait_for_a_serializable_writer() {
    let reporter = "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ ONLY, DEFERRABLE";
    let world = World::builder(1).schema("CREATE TABLE t (id int)").start();
    let pid = world.connect().sql("SELECT pg_backend_pid()");
    world.observe("BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO t VALUES (1)");
    let expect_a_turn = || assert_eq!(world.connect().sql("SELECT pg_backend_pid()"), pid);

    let mut client = world.connect();
    client.sql(reporter);
    expect_a_turn();
    client.sql("BEGIN READ WRITE; SELECT pg_try_advisory_lock(7) WHERE false; COMMIT");
    expect_a_turn();
    assert_eq!(client.sql("SHOW transaction_deferrable"), "on");
    client.sql("BEGIN READ WRITE; SELECT pg_advisory_lock(7); COMMIT");
    client.crash();
    expect_a_turn();
    world.expect_no_locks();
}
