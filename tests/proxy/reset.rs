//! Settings from the startup packet apply on every backend, and RESET returns to them.

use crate::script::{q, raw, undisturbed, x};
use crate::settings::TENANT;
use crate::stage::Stage;
use crate::support::message::*;
use crate::support::{World, eventually_eq};

const WORK_MEM: &str = "SHOW work_mem";

fn stage_with_startup_values() -> Stage {
    let mut stage =
        Stage::new("CREATE FUNCTION forget() RETURNS void LANGUAGE plpgsql AS $$BEGIN RESET work_mem; END$$");
    stage
        .param("options", "-c work_mem=7MB -c app.tenant=home")
        .param("TimeZone", "Asia/Tokyo")
        .param("application_name", "first");
    stage
}

#[test]
fn startup_settings_apply_in_every_spelling() {
    let mut stage = Stage::new("");
    for (options, read, value) in [
        ("-c work_mem=7MB", WORK_MEM, "7MB"),
        ("-cwork_mem=7168", WORK_MEM, "7MB"),
        ("  --work-mem=6MB   --WORK_MEM=7MB ", WORK_MEM, "7MB"),
        (r"-c app.tenant=a\ b\\c'd=e", TENANT, r"a b\c'd=e"),
        ("-c search_path=other,public", "SELECT current_schema()", "other"),
        ("-c search_path=", "SELECT current_schema()", "NULL"),
        ("-c role=tenant", "SELECT current_user", "tenant"),
        (r"-c default_transaction_isolation=repeatable\ read", "SHOW transaction_isolation", "repeatable read"),
        ("-c default_transaction_read_only=on", "INSERT INTO t VALUES (1)", "25006"),
    ] {
        stage.param("options", options).play_hopping(script![q(read).gives(value), x(read, &[]).gives(value)]);
    }
    stage.param("options", "-c work_mem=6MB").param("work_mem", "7MB").play_hopping(script![q(WORK_MEM).gives("7MB")]);
    stage.param("datestyle", "sql, dmy").param("client_encoding", "latin-1").param("extra_float_digits", "2");
    stage.play_hopping(script![
        q("SELECT date '2001-02-03'").gives("03/02/2001"),
        q(b"SELECT length('\xe9')").gives("1")
    ]);
}

#[test]
fn a_bad_startup_setting_is_refused_as_postgres_refuses_it() {
    let world = World::new(1);
    for (name, value) in
        [("work_mem", "lots"), ("no_such_setting", "1"), ("log_statement", "all"), ("options", "-c role=other")]
    {
        let [direct, proxied] = [world.db.login(), world.login()].map(|login| login.param(name, value).refusal());
        assert_eq!((proxied.severity(), proxied.code()), (direct.severity(), direct.code()), "{proxied}");
    }
    assert_eq!(world.connect().sql(WORK_MEM), "4MB");
}

#[test]
fn every_kind_of_reset_returns_to_the_startup_value() {
    let mut stage = stage_with_startup_values();
    let change = "SET work_mem = '9MB'; SET app.tenant = away; SET TIME ZONE 'UTC'; SET application_name = second";
    let all = "SELECT current_setting('work_mem'), current_setting('app.tenant'), current_setting('timezone')";
    for reset in [
        "RESET work_mem",
        "SET work_mem TO DEFAULT",
        r#"set session "work_mem" = default"#,
        "RESET app.tenant",
        "RESET TIME ZONE",
        "SET TIME ZONE LOCAL",
        "SET TIME ZONE DEFAULT",
        "RESET application_name",
        "RESET ALL",
        "DISCARD ALL",
    ] {
        stage.play(script![change, reset, all]);
        stage.play_hopping(script![change, x(reset, &[]), all]);
    }
}

#[test]
fn a_reset_inside_a_statement_returns_to_the_startup_value() {
    let mut stage = stage_with_startup_values();
    for reset in ["SELECT 1 FROM set_config('work_mem', NULL, false)", "SELECT forget()", "DO $$BEGIN RESET ALL; END$$"]
    {
        let (set, is) = ("SET work_mem = '9MB'", |value| q(WORK_MEM).gives(value));
        stage.play(script![set, undisturbed(reset), is("7MB")]);
        stage.play(script![set, "BEGIN", reset, is("7MB"), q(TENANT).gives("home"), "COMMIT", is("7MB")]);
        stage.play(script![set, "BEGIN", reset, "ROLLBACK", is("9MB")]);
    }
}

#[test]
fn a_reset_inside_a_statement_touches_only_what_it_names() {
    let mut stage = stage_with_startup_values();
    let (empty, is_empty) = ("SELECT set_config('App.Tenant', '', false)", || q(TENANT).gives(""));
    stage.play(script![empty, "SELECT forget()", is_empty()]);
    stage.play(script![format!("{empty}, forget()"), is_empty()]);
    stage.play(script!["BEGIN", "DO $$BEGIN RESET ALL; END$$", empty, "COMMIT", is_empty()]);
    stage.play(script![raw(&[extended("DISCARD ALL", &[]), extended(empty, &[]), sync()]), is_empty()]);
    stage.play(script![empty, "DO $$BEGIN RESET app.tenant; END$$", q(TENANT).gives("home")]);
    stage.play(script!["RESET TIME ZONE; SELECT forget()", q(WORK_MEM).gives("7MB")]);
}

#[test]
fn a_null_that_is_bound_or_computed_resets_too() {
    let mut stage = stage_with_startup_values();
    let all = "SELECT current_setting('work_mem') || current_setting('app.tenant')";
    let with_null = |sql, first: &str| {
        let bind = bind_formats("", "", &[], &[Some(first.as_bytes()), None], &[]);
        raw(&[parse("", sql), bind, execute("", 0), sync()])
    };
    for reset in [
        with_null("SELECT FROM set_config($1, $2, false)", "work_mem"),
        with_null("SELECT FROM set_config($1, $2, false)", "app.tenant"),
        with_null("SELECT $1 FROM set_config('app.tenant', $2, false)", ""),
        x("SELECT FROM set_config($1, NULL, false)", &["app.tenant"]),
        q("SELECT FROM set_config('work_mem', nullif('a', 'a'), false)"),
    ] {
        stage.play(script![reset, q(all).gives("7MBhome")]);
    }
}

#[test]
fn a_startup_setting_with_a_long_name_comes_back() {
    let name = format!("app.{}", "x".repeat(70));
    let read = q(format!("RESET ALL; SELECT current_setting('{name}')"));
    Stage::new("").param(&name, "long").play(script![read.gives("long")]);
}

#[test]
fn a_reset_counts_for_the_rest_of_its_query_or_batch() {
    let mut stage = stage_with_startup_values();
    stage.play(script![q("SET work_mem = '9MB'; RESET work_mem; SHOW work_mem").gives("7MB")]);
    stage.play(script![
        q("SELECT 'é;'; RESET ALL; SHOW app.tenant; SET app.tenant = 1; RESET ALL; SHOW work_mem").gives("7MB")
    ]);
    stage.play(script!["RESET ALL; SET work_mem = '9MB'", q(WORK_MEM).gives("9MB"), q(TENANT).gives("home")]);
    stage.play(script![raw(&[extended("RESET ALL", &[]), extended(WORK_MEM, &[]), sync()]).gives("7MB")]);
    stage.play(script![raw(&[query("DISCARD ALL"), extended(TENANT, &[]), sync()]).gives("home")]);
    stage.play(script![
        raw(&[parse("reset", "RESET ALL"), describe_statement("reset"), sync()]),
        "SET work_mem = '9MB'",
        raw(&[run("reset", &[]), extended(WORK_MEM, &[]), sync()]).gives("7MB"),
    ]);
}

#[test]
fn an_error_after_a_reset_points_at_the_clients_own_text() {
    let mut stage = stage_with_startup_values();
    stage.play(script![q("RESET ALL; SELECT 'é', nothing").gives("42703"), q("RESET work_mem; SELEC").gives("42601")]);
    stage.play(script![q(format!("SELECT '{}'; RESET work_mem; SELEC", "語".repeat(200))).gives("42601")]);
    stage.play(script!["SET standard_conforming_strings = off", r"RESET ALL; SELECT 'a warning: \n'"]);
}

#[test]
fn a_reset_in_a_string_is_left_alone_behind_a_change_in_how_strings_end() {
    let text = r"SELECT 'a\'; RESET ALL; --'";
    let read = q(text).gives("a'; RESET ALL; --");
    stage_with_startup_values().play(script!["SELECT", "SET standard_conforming_strings = off", read]);
}

#[test]
fn a_reset_obeys_its_transaction() {
    let mut stage = stage_with_startup_values();
    let (set, is) = ("SET work_mem = '9MB'", |value| q(WORK_MEM).gives(value));
    stage.play(script![set, "BEGIN", "RESET work_mem", is("7MB"), "ROLLBACK", is("9MB")]);
    stage.play(script![set, "BEGIN", "RESET ALL", "SAVEPOINT s", set, "ROLLBACK TO s", is("7MB"), "COMMIT", is("7MB")]);
    stage.play(script![set, "BEGIN", "SET LOCAL work_mem TO DEFAULT", is("7MB"), "COMMIT", is("9MB")]);
    stage.play(script![set, "BEGIN", q("SELEC").gives("42601"), q("RESET ALL").gives("25P02"), "ROLLBACK", is("9MB")]);
    stage.play(script![set, q("SELECT 1 / 0; RESET ALL").gives("22012"), is("9MB")]);
    stage.play(script![set, q("SELECT 1; DISCARD ALL").gives("25001"), is("9MB")]);
    stage.play(script!["BEGIN", "RESET ALL", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "COMMIT"]);
}

#[test]
fn a_startup_role_comes_back_after_a_reset() {
    let mut stage = Stage::new("");
    stage.param("options", "-c role=tenant");
    for reset in ["RESET ROLE", "DISCARD ALL", "RESET ALL"] {
        stage.play(script!["SET ROLE app", reset, "SELECT current_user"]);
    }
}

#[test]
fn without_a_startup_value_reset_returns_to_the_databases_default() {
    let alter = "DO $$BEGIN EXECUTE format('ALTER DATABASE %I SET work_mem = 5120', current_database()); END$$";
    let mut stage = Stage::new(alter);
    for reset in ["RESET work_mem", "RESET ALL", "DISCARD ALL"] {
        stage.play(script!["SET work_mem = '4MB'", q(WORK_MEM).gives("4MB"), reset, q(WORK_MEM).gives("5MB")]);
    }
}

#[test]
fn a_changed_default_reaches_new_clients() {
    let world = World::new(2);
    let zone = || {
        let mut client = world.connect();
        [client.parameters["TimeZone"].clone(), client.sql("SHOW timezone")]
    };
    let name = &world.db.name;
    for (alter, expected) in [
        (format!("ALTER DATABASE {name} SET TIME ZONE 'Asia/Tokyo'"), "Asia/Tokyo"),
        (format!("DO $$BEGIN EXECUTE 'alter database {name} SET timezone = $z$Asia/Baku$z$'; END$$"), "Asia/Baku"),
        (format!("ALTER ROLE app IN DATABASE {name} SET TIME ZONE 'Asia/Dubai'"), "Asia/Dubai"),
    ] {
        drop(world.crowd("SELECT 1"));
        world.connect().sql(alter);
        assert_eq!(zone(), [expected; 2]);
    }
    world.observe(&format!("ALTER ROLE app IN DATABASE {name} SET TIME ZONE 'Asia/Seoul'"));
    eventually_eq("the time zone that was set around pgpin", ["Asia/Seoul"; 2], zone);
}

#[test]
fn no_parameter_status_arrives_when_nothing_changed() {
    let world = World::new(1);
    let mut clients = ["UTC", "Asia/Tokyo"]
        .map(|zone| world.login().param("TimeZone", zone).param("application_name", zone).connect());
    for _ in 0..3 {
        for client in &mut clients {
            let reply = client.query("SHOW timezone");
            assert_eq!(reply.tagged(b'S').count(), 0, "{reply:?}");
            assert_eq!(reply.value(), client.parameters["TimeZone"]);
        }
    }
}
