//! Prepared statements, named and unnamed, follow their client from backend to backend.

use crate::load::in_parallel;
use crate::script::{Step, pin, q, raw, x};
use crate::stage::Stage;
use crate::support::message::*;
use crate::support::{Client, World};

pub fn prepare(name: &str, sql: &str) -> Step {
    raw(&[parse(name, sql), sync()])
}

pub fn call(name: &str, params: &[&str]) -> Step {
    raw(&[run(name, params), sync()])
}

fn outcome(client: &mut Client, name: &str) -> String {
    client.ask(&[run(name, &[]), sync()]).outcome()
}

#[test]
fn a_statement_runs_and_describes_on_any_backend() {
    let mut stage = Stage::new("");
    for name in ["", "s", "S_1", "naïve name", "pgpin_1"] {
        stage.play(script![
            raw(&[parse(name, "SELECT $1::int + 1 AS next"), describe_statement(name), sync()]),
            call(name, &["1"]).gives("2"),
            raw(&[describe_statement(name), sync()]),
            raw(&[bind("p", name, &["2"]), describe_portal("p"), execute("p", 0), run(name, &["3"]), sync()])
                .gives("4"),
        ]);
    }
    stage.play(script![prepare("empty", ""), call("empty", &[]), raw(&[describe_statement("empty"), sync()])]);
    stage.play(script![
        prepare("begin", "BEGIN"),
        prepare("end", "COMMIT"),
        call("begin", &[]),
        call("end", &[]),
        call("end", &[])
    ]);
}

#[test]
fn names_are_cut_where_postgres_cuts_them() {
    let mut stage = Stage::new("");
    let [one, two] = ["1", "2"].map(|end| "n".repeat(63) + end);
    stage.play(script![
        prepare(&one, "SELECT 1"),
        call(&two, &[]).gives("1"),
        prepare(&two, "SELECT 2").gives("42P05")
    ]);
}

#[test]
fn parameter_types_tell_statements_apart() {
    let mut stage = Stage::new("");
    let typed = |name, oid| raw(&[parse_typed(name, "SELECT pg_typeof($1)", &[oid]), sync()]);
    stage.play(script![
        typed("a", 23),
        typed("b", 25),
        call("a", &["1"]).gives("integer"),
        call("b", &["1"]).gives("text")
    ]);
}

#[test]
fn misuse_of_a_name_gets_postgress_errors() {
    let mut stage = Stage::new("");
    stage.play(script![
        call("s", &[]).gives("26000"),
        raw(&[describe_statement("s"), sync()]).gives("26000"),
        call("", &[]).gives("26000")
    ]);
    stage.play(script![prepare("s", "SELECT 1"), prepare("s", "SELECT 2").gives("42P05"), call("s", &[]).gives("1")]);
    stage.play(script![
        prepare("s", "SELECT 1"),
        prepare("s", "SELECT 1").gives("42P05"),
        prepare("s", "SELEC").gives("42601")
    ]);
    stage.play(script![
        prepare("s", "SELECT 1"),
        "BEGIN",
        prepare("s", "SELECT 1").gives("42P05"),
        q("SELECT 1").gives("25P02"),
        "END"
    ]);
    stage.play(script![
        raw(&[extended("INSERT INTO t VALUES (1)", &[]), run("missing", &[]), sync()]).gives("26000"),
        q("SELECT count(*) FROM t").gives("0"),
    ]);
    stage.play(script![raw(&[close_statement("s"), close_statement(""), close_portal("p"), sync()])]);
    stage.play(script![prepare("s", "SELECT $1::int"), call("s", &[]).gives("08P01")]);
}

#[test]
fn a_failed_or_skipped_parse_is_not_remembered() {
    let mut stage = Stage::new("");
    let again = [prepare("s", "SELECT 2"), call("s", &[]).gives("2")];
    for failure in [
        prepare("s", "SELEC").gives("42601"),
        prepare("s", "SELECT 1; SELECT 2").gives("42601"),
        raw(&[extended("SELECT 1 / 0", &[]), parse("s", "SELECT 2"), sync()]).gives("22012"),
        raw(&[query("BEGIN; SELECT 1 / 0"), parse("s", "SELECT 2"), sync(), query("ROLLBACK")]).gives("22012"),
    ] {
        stage.play(&[&[failure, call("s", &[]).gives("26000")], &again[..]].concat());
    }
    stage.play(script![
        prepare("s", "SELECT 1"),
        raw(&[extended("SELEC", &[]), close_statement("s"), run("s", &[]), sync()]).gives("42601"),
        call("s", &[]).gives("1"),
    ]);
}

#[test]
fn a_statement_outlives_the_transaction_that_prepared_it() {
    let mut stage = Stage::new("");
    stage.play(script!["BEGIN", prepare("s", "SELECT 1"), "ROLLBACK", call("s", &[]).gives("1")]);
    stage.play(script![
        raw(&[parse("s", "SELECT 1"), extended("SELEC", &[]), sync()]).gives("42601"),
        call("s", &[]).gives("1")
    ]);
    stage.play(script![
        prepare("s", "SELECT 1"),
        prepare("undo", "ROLLBACK"),
        q("BEGIN; SELECT 1 / 0").gives("22012"),
        call("s", &[]).gives("25P02"),
        call("undo", &[]),
        call("s", &[]).gives("1"),
    ]);
}

#[test]
fn every_way_to_drop_a_statement_frees_its_name() {
    let mut stage = Stage::new("");
    for drop in [
        raw(&[close_statement("a1"), sync()]),
        q("DEALLOCATE a1"),
        q("deallocate prepare A1;"),
        q(r#"DEALLOCATE "a1""#),
        q("SELECT 1; DEALLOCATE a1; SELECT 2"),
        x("DEALLOCATE a1", &[]),
        q("DEALLOCATE ALL"),
        q("DISCARD ALL"),
        x("DISCARD ALL", &[]),
        q("BEGIN; DEALLOCATE a1; ROLLBACK"),
    ] {
        stage.play(script![
            prepare("a1", "SELECT 1"),
            drop,
            call("a1", &[]).gives("26000"),
            prepare("a1", "SELECT 2"),
            call("a1", &[]).gives("2"),
        ]);
    }
}

#[test]
fn a_deallocate_that_does_not_run_drops_nothing() {
    let mut stage = Stage::new("");
    for attempt in [
        q("SELECT 1 / 0; DEALLOCATE a1").gives("22012"),
        q("DEALLOCATE a2; DEALLOCATE ALL").gives("26000"),
        q(r#"DEALLOCATE "A1""#).gives("26000"),
        prepare("", "DEALLOCATE a1"),
        q("DISCARD PLANS"),
        q("SELECT 1; DISCARD ALL").gives("25001"),
    ] {
        stage.play(script![prepare("a1", "SELECT 1"), attempt, call("a1", &[]).gives("1")]);
    }
    stage.play(script![
        prepare("a1", "SELECT 1"),
        q("DEALLOCATE a1; DEALLOCATE a1").gives("26000"),
        call("a1", &[]).gives("26000")
    ]);
    stage.play(script![
        prepare("a1", "SELECT 1"),
        prepare("a2", "SELECT 1"),
        q("DEALLOCATE a1; SELECT nothing").gives("42703"),
        call("a2", &[]).gives("1"),
    ]);
}

#[test]
fn the_unnamed_statement_lasts_as_long_as_on_a_direct_connection() {
    let mut stage = Stage::new("");
    let unnamed = || prepare("", "SELECT 1");
    for destroyer in
        [q("SELECT 2"), q(""), q("BEGIN"), prepare("", "SELEC").gives("42601"), raw(&[close_statement(""), sync()])]
    {
        stage.play(script![unnamed(), destroyer, call("", &[]).gives("26000")]);
    }
    stage.play(script![unnamed(), prepare("s", "SET work_mem = '9MB'"), call("s", &[]), call("", &[]).gives("1")]);
    stage.play(script![unnamed(), prepare("s", "DISCARD ALL"), call("s", &[]), call("", &[]).gives("1")]);
    stage.play(script![
        prepare("", "SELECT pg_advisory_lock(7), 1"),
        pin(call("", &[])),
        pin(call("", &[])),
        "DISCARD ALL"
    ]);
}

#[test]
fn the_unnamed_statement_keeps_its_columns_however_it_was_described() {
    let mut stage = Stage::new("CREATE TABLE other.t AS SELECT 'x' AS a, 'y' AS b");
    let bound = |describe| vec![bind("", "", &[]), describe, execute("", 0)];
    for rest in [vec![], bound(vec![]), bound(describe_portal("")), bound(describe_statement(""))] {
        stage.play(script![
            raw(&[parse("", "TABLE t"), rest.concat(), sync()]),
            raw(&[run("", &[]), sync()]),
            raw(&[parse("s", "SET search_path = other"), run("s", &[]), sync()]),
            raw(&[run("", &[]), sync()]).gives("0A000"),
            raw(&[describe_statement(""), sync()]).gives("0A000"),
        ]);
    }
}

#[test]
fn a_fetch_is_described_as_at_its_parse_and_runs_on_any_cursor() {
    let mut stage = Stage::new("");
    let declare = |columns| {
        raw(&[
            parse("d", format!("DECLARE c CURSOR FOR SELECT {columns}")),
            run("d", &[]),
            close_statement("d"),
            sync(),
        ])
    };
    let describe = |name| raw(&[describe_statement(name), sync()]);
    stage.play(script![
        prepare("", "FETCH c"),
        raw(&[parse("b", "BEGIN"), run("b", &[]), sync()]),
        declare("1"),
        describe(""),
        "COMMIT"
    ]);
    stage.play(script![
        "BEGIN",
        declare("1"),
        prepare("s", "FETCH c"),
        "COMMIT",
        "BEGIN",
        declare("'two'"),
        call("s", &[]).gives("two"),
        "COMMIT",
    ]);
}

#[test]
fn a_setting_that_a_function_changes_in_a_batch_fixes_no_other_clients_literal() {
    let travel = "CREATE FUNCTION travel() RETURNS text RETURN set_config('TimeZone', 'Asia/Tokyo', true)";
    let world = World::builder(1).schema(travel).start();
    let statement = parse("s", "SELECT extract(epoch FROM timestamptz '2001-02-03 04:05')::int");
    let (mut first, mut second) = (world.connect(), world.connect());
    second.ask(&[statement.clone(), sync()]).ok();
    first.ask(&[extended("SELECT travel()", &[]), statement, sync()]).ok();
    assert_eq!([outcome(&mut first, "s"), outcome(&mut second, "s")], ["981140700", "981173100"]);
}

#[test]
fn clients_never_run_each_others_statements() {
    let world = World::new(1);
    let [mut first, mut second, mut third] = [(); 3].map(|()| world.connect());
    for name in ["", "s"] {
        first.ask(&[parse(name, "SELECT 'one'"), sync()]).ok();
        second.ask(&[parse(name, "SELECT 'two'"), sync()]).ok();
        assert_eq!([&mut first, &mut second, &mut third].map(|client| outcome(client, name)), ["one", "two", "26000"]);
    }
    third.ask(&[parse("same", "SELECT 'one'"), close_statement("same"), sync()]).ok();
    assert_eq!(outcome(&mut first, "s"), "one");
    for wipe in ["DEALLOCATE ALL", "DISCARD ALL", "DO $$BEGIN EXECUTE 'DEALLOCATE ALL'; END$$"] {
        third.sql(wipe);
        assert_eq!(outcome(&mut first, "s"), "one", "after another client's {wipe}");
    }
}

#[test]
fn a_name_that_pgpin_uses_is_not_a_way_to_anothers_statement() {
    let world = World::new(1);
    let (mut owner, mut other) = (world.connect(), world.connect());
    owner.ask(&[parse("s", "SELECT 'mine'"), run("s", &[]), sync()]).ok();
    for row in other.query("SELECT name FROM pg_prepared_statements").rows() {
        assert_eq!(outcome(&mut other, &row[0]), "26000");
        other.ask(&[close_statement(&row[0]), sync()]).ok();
        other.query(format!(r#"DEALLOCATE "{0}"; PREPARE "{0}" AS SELECT 'planted'"#, row[0]));
    }
    drop(other);
    assert_eq!(outcome(&mut owner, "s"), "mine");
}

#[test]
fn one_text_under_two_search_paths_gives_each_client_its_own_result() {
    let schema =
        "CREATE SCHEMA a; CREATE TABLE a.t AS SELECT 'in a' v; CREATE SCHEMA b; CREATE TABLE b.t AS SELECT 2 v, 3 w";
    let world = World::builder(1).schema(schema).start();
    let (mut a, mut b) = (world.login().param("search_path", "a").connect(), world.connect());
    b.sql("SET search_path = b");
    for client in [&mut a, &mut b] {
        client.ask(&[parse("s", "SELECT * FROM t"), sync()]).ok();
    }
    for _ in 0..3 {
        assert_eq!([outcome(&mut a, "s"), outcome(&mut b, "s")], ["in a", "2"]);
    }
}

#[test]
fn literals_keep_the_meaning_that_they_had_at_parse() {
    let mut stage = Stage::new("");
    for (sql, before, after) in [
        (
            "SELECT extract(epoch FROM timestamptz '2001-02-03 04:05')",
            "SET TIME ZONE 'Asia/Tokyo'",
            "SET TIME ZONE 'UTC'",
        ),
        ("SELECT extract(month FROM date '01/02/2003')", "SET datestyle = 'ISO, DMY'", "SET datestyle = 'ISO, MDY'"),
        ("SELECT extract(epoch FROM interval '-1 2:03:04')", "SET intervalstyle = sql_standard", "RESET intervalstyle"),
        (
            r"SELECT length('a\nb')",
            "SET escape_string_warning = off; SET standard_conforming_strings = off",
            "RESET ALL",
        ),
        ("SELECT length('é')", "SET NAMES 'LATIN1'", "SET NAMES 'UTF8'"),
    ] {
        stage.play(script![
            before,
            prepare("a", sql),
            after,
            prepare("b", sql),
            call("a", &[]),
            call("b", &[]),
            call("a", &[])
        ]);
    }
    let sql = "SELECT extract(epoch FROM timestamptz '2002-02-03 04:05')";
    stage.play(script![
        "BEGIN",
        "SET LOCAL TIME ZONE 'Asia/Tokyo'",
        prepare("a", sql),
        "COMMIT",
        prepare("b", sql),
        call("b", &[]),
        call("a", &[])
    ]);
}

#[test]
fn a_now_literal_is_never_shared() {
    let world = World::new(1);
    let statement = [parse("s", "SELECT timestamptz 'now' = now()"), run("s", &[]), sync()];
    assert_eq!(world.connect().ask(&statement).value(), "t");
    assert_eq!(world.connect().ask(&statement).value(), "t");
}

#[test]
fn after_a_migration_new_clients_work_and_old_ones_get_postgress_error() {
    for is_moved in [false, true] {
        let world = World::builder(2).schema("CREATE TABLE t AS SELECT 1 id").start();
        let statement = [parse("s", "SELECT * FROM t"), describe_statement("s"), run("s", &[]), sync()];
        let (mut old, mut direct) = (world.connect(), world.db.connect());
        old.ask(&statement).ok();
        direct.ask(&statement).ok();
        let _crowd = if is_moved { world.displace(&mut old) } else { world.crowd_of(0, "") };
        world.observe("ALTER TABLE t ADD note text DEFAULT 'n'");

        assert_eq!(world.connect().ask(&statement).ok().rows(), [["1", "n"]]);
        let [got, wanted] = [&mut old, &mut direct].map(|client| client.ask(&[run("s", &[]), sync()]));
        assert_eq!(got.tags(), wanted.tags(), "moved: {is_moved}");
        // Drivers know this error by its routine and its text.
        for field in ['S', 'C', 'M', 'R'] {
            assert_eq!(got.error().unwrap().field(field), wanted.error().unwrap().field(field));
        }
        old.ask(&[close_statement("s"), sync()]).ok();
        assert_eq!(old.ask(&statement).ok().rows(), [["1", "n"]]);
    }
}

#[test]
fn a_parameter_keeps_its_type_when_its_column_is_widened() {
    let world = World::builder(2).schema("CREATE TABLE t (id int)").start();
    for name in ["s", ""] {
        world.observe("ALTER TABLE t ALTER id TYPE int");
        let mut client = world.connect();
        let pid = client.sql("SELECT pg_backend_pid()");
        let mut crowd = world.crowd("SELECT 1");
        let first = crowd.vacate_other_than(&pid);
        client.ask(&[parse(name, "INSERT INTO t VALUES ($1)"), describe_statement(name), sync()]).ok();
        let _taken = world.crowd_of(1, "SELECT 1");
        crowd.vacate_other_than(&first);
        world.observe("ALTER TABLE t ALTER id TYPE bigint");
        let four_bytes = bind_formats("", name, &[1], &[Some(&7_i32.to_be_bytes())], &[]);
        assert_eq!(client.ask(&[four_bytes, execute("", 0), sync()]).ok().commands(), ["INSERT 0 1"]);
    }
}

#[test]
fn a_statement_whose_table_is_gone_fails_and_recovers() {
    let world = World::builder(2).schema("CREATE TABLE t AS SELECT 1 id").start();
    let mut client = world.connect();
    client.ask(&[parse("s", "SELECT id FROM t"), run("s", &[]), sync()]).ok();
    world.observe("ALTER TABLE t RENAME TO u");
    assert_eq!(world.connect().ask(&[parse("s", "SELECT id FROM t"), sync()]).outcome(), "42P01");
    let _crowd = world.displace(&mut client);
    let reply = client.ask(&[run("s", &[]), sync()]);
    assert_eq!([reply.tags(), reply.outcome()], ["EZ", "42P01"]);
    world.observe("ALTER TABLE u RENAME TO t");
    assert_eq!(outcome(&mut client, "s"), "1");
}

#[test]
fn a_backend_keeps_a_bounded_number_of_statements() {
    let world = World::new(1);
    let mut client = world.connect();
    client.ask(&[parse("first", "SELECT 'first'"), sync()]).ok();
    client.sql("BEGIN");
    client.ask(&[bind("open", "first", &[]), sync()]).ok();
    for batch in 0..15 {
        let names = (batch * 100..batch * 100 + 100).map(|n| (format!("s{n}"), format!("SELECT {n}")));
        let messages = names.flat_map(|(name, sql)| [parse(&name, sql), run(&name, &[])]).chain([sync()]);
        assert_eq!(client.ask(&messages.collect::<Vec<_>>()).tags(), "12DC".repeat(100) + "Z");
    }
    assert_eq!(client.ask(&[execute("open", 0), sync()]).value(), "first");
    client.sql("COMMIT");
    for n in (0..1500).step_by(37) {
        assert_eq!(outcome(&mut client, &format!("s{n}")), n.to_string());
    }
    let kept: usize =
        world.pgpin().console().query("SHOW SERVERS").records()[0]["prepared_statements"].parse().unwrap();
    assert!((1000..=1010).contains(&kept), "{kept} statements on the backend");
}

#[test]
fn statements_stay_right_under_load() {
    let world = World::new(3);
    in_parallel(&world, 12, |number, client| {
        for round in 0..40 {
            let (name, base) = (format!("s{}", round % 4), (number + round / 8) % 5 * 100 + round % 4);
            if round % 8 < 4 {
                client.ask(&[close_statement(&name), parse(&name, format!("SELECT {base} + $1")), sync()]).ok();
            }
            assert_eq!(client.ask(&[run(&name, &[&round.to_string()]), sync()]).value(), (base + round).to_string());
        }
    });
}

#[test]
fn long_statements_leave_the_backend_when_they_are_closed_or_too_many() {
    let world = World::new(1);
    let text = |n: usize, len: usize| format!("SELECT {n} /* {} */", "x".repeat(len));
    let mut client = world.connect();
    let kept = || {
        let mut client = world.connect();
        client.sql("SELECT 1");
        let servers = world.pgpin().console().query("SHOW SERVERS").ok().records();
        servers.iter().map(|server| server["prepared_statements"].parse::<usize>().unwrap_or(0)).sum::<usize>()
    };
    let before = kept();
    for n in 0..20 {
        client.ask(&[parse("s", text(n, 20_000)), run("s", &[]), close_statement("s"), sync()]).ok();
    }
    assert!(kept() <= before + 5);
    for n in 0..20 {
        client.ask(&[parse(&format!("s{n}"), text(n, 1_000_000)), run(&format!("s{n}"), &[]), sync()]).ok();
    }
    assert!(kept() <= before + 10);
    assert_eq!(client.ask(&[run("s0", &[]), sync()]).value(), "0");
}
