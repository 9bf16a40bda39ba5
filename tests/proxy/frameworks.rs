//! The traffic that widely used clients send.

use crate::script::{pin, q, raw, undisturbed, x};
use crate::stage::Stage;
use crate::support::World;
use crate::support::message::*;

const RAILS_CONNECT: [&str; 5] = [
    "SET client_min_messages TO 'warning'",
    "SET standard_conforming_strings = on",
    "SET intervalstyle = iso_8601",
    "SET SESSION timezone TO 'UTC'",
    "SET search_path TO \"$user\", public",
];

#[test]
fn a_hundred_clients_with_connect_time_settings_pin_nothing() {
    let world = World::new(5);
    let mut clients: Vec<_> = (0..100).map(|_| world.connect()).collect();
    for set in RAILS_CONNECT {
        clients.iter_mut().for_each(|client| client.send(&[query(set)]));
        clients.iter_mut().for_each(|client| assert_eq!(client.reply().commands(), ["SET"]));
    }
    assert_eq!(world.crowd("SHOW intervalstyle").answer(), "postgres");
    clients.iter_mut().for_each(|client| assert_eq!(client.sql("SELECT interval '1 day'"), "P1D"));
}

#[test]
fn rails() {
    Stage::new("").play(script![
        RAILS_CONNECT.join(";"),
        ";",
        raw(&[parse("a1", "SELECT * FROM t WHERE id = $1"), sync()]),
        pin(q("SELECT pg_try_advisory_lock(7123456789012345678)").gives("t")),
        "BEGIN",
        raw(&[run("a1", &["1"]), sync()]),
        pin("COMMIT"),
        q("SELECT pg_advisory_unlock(7123456789012345678)").gives("t"),
        "DEALLOCATE a1",
        "DISCARD ALL",
        q("SHOW intervalstyle").gives("postgres"),
    ]);
}

#[test]
fn prisma() {
    let find = || raw(&[parse("s0", "SELECT id FROM public.t"), describe_statement("s0"), sync()]);
    Stage::new("").play(script![
        "SET search_path = \"other\"; SET NAMES 'UTF8';",
        find(),
        "BEGIN",
        "DEALLOCATE ALL",
        find(),
        raw(&[run("s0", &[]), sync()]),
        "COMMIT",
        pin("SELECT pg_advisory_lock(72707369)"),
    ]);
}

#[test]
fn flyway_and_ecto() {
    let world = World::builder(2).schema("CREATE TABLE schema_migrations (version int)").start();
    for (hold, release) in [
        ("SELECT pg_try_advisory_lock(77431708279161)", "SELECT pg_advisory_unlock(77431708279161)"),
        ("BEGIN; SELECT pg_try_advisory_xact_lock(77431708279161)", "COMMIT"),
        ("BEGIN; LOCK TABLE schema_migrations IN SHARE UPDATE EXCLUSIVE MODE", "COMMIT"),
    ] {
        let (mut holder, mut migrator) = (world.connect(), world.connect());
        holder.sql(hold);
        migrator.sql("BEGIN; CREATE TABLE made (); DROP TABLE made; INSERT INTO schema_migrations VALUES (1); COMMIT");
        let reply = holder.query(release);
        assert!(reply.notices().is_empty() && reply.value() != "f", "{reply:?}");
    }
}

#[test]
fn sqlx_and_golang_migrate() {
    let mut stage = Stage::new("");
    for [lock, unlock] in [["sqlx_s_1", "sqlx_s_2"], ["", ""]] {
        let prepare = |name, sql| raw(&[parse_typed(name, sql, &[20]), describe_statement(name), sync()]);
        let key = 0x3d32_ad9e_0000_0007_i64.to_be_bytes();
        let call =
            |name| raw(&[bind_formats("", name, &[1], &[Some(&key)], &[1]), execute("", 0), close_portal(""), sync()]);
        stage.play(script![
            prepare(lock, "SELECT pg_advisory_lock($1)"),
            pin(call(lock)),
            pin(raw(&[sync()])),
            pin(prepare(unlock, "SELECT pg_advisory_unlock($1)")),
            call(unlock).gives("\x01"),
            raw(&[sync()]),
        ]);
    }
}

#[test]
fn asyncpg() {
    let reset = "SELECT pg_advisory_unlock_all();\nCLOSE ALL;\nUNLISTEN *;\nRESET ALL;";
    let name = "__asyncpg_stmt_1__";
    Stage::new("").param("client_encoding", "'utf-8'").play(script![
        reset,
        raw(&[parse(name, "SELECT set_config('jit', $1, false)"), describe_statement(name), flush()]).until("T"),
        raw(&[run(name, &["on"]), sync()]),
        q("SHOW jit").gives("on"),
        pin("SELECT pg_advisory_lock(7); LISTEN c"),
        reset,
        q("SHOW jit").gives("off"),
    ]);
}

#[test]
fn a_reset_with_nothing_to_undo_needs_no_backend() {
    let resets = [
        "DISCARD ALL",
        "DEALLOCATE ALL; DISCARD PLANS; DISCARD TEMP",
        "SELECT pg_advisory_unlock_all();\nCLOSE ALL;\nUNLISTEN *;\nRESET ALL;",
        "SET SESSION AUTHORIZATION DEFAULT; RESET SESSION AUTHORIZATION; DISCARD SEQUENCES",
    ];
    let mut stage = Stage::new("CREATE SEQUENCE ids");
    for reset in resets {
        let again = raw(&[run("s", &[]), sync()]).gives(if reset.starts_with('D') { "26000" } else { "1" });
        stage.play(script![raw(&[parse("s", "SELECT 1"), sync()]), reset, again]);
        stage.play(script!["SET work_mem = '7MB'", reset, "SHOW work_mem"]);
    }
    stage.play(script!["SELECT nextval('ids') > 0", "DISCARD ALL", q("SELECT lastval()").gives("55000")]);

    let world = World::new(1);
    let (mut client, mut holder) = (world.connect(), world.connect());
    holder.sql("BEGIN; SELECT 1");
    for reset in resets {
        assert_eq!(client.query(reset).ok().status(), 'I');
    }
}

#[test]
fn npgsql() {
    let command = |sql| [parse("", sql), bind("", "", &[]), describe_portal(""), execute("", 0), sync()].concat();
    Stage::new("").param("search_path", "other").play(script![
        undisturbed(raw(&[command("SELECT pg_advisory_lock(7), set_config('search_path', 'public', false)")])),
        raw(&[query("DISCARD ALL"), command("SELECT current_schema()")]).gives("other"),
        raw(&[query("DISCARD ALL"), query("BEGIN"), command("SELECT 1")]),
        "COMMIT",
        raw(&[
            query("CLOSE ALL;SET SESSION AUTHORIZATION DEFAULT;RESET ALL;UNLISTEN *;SELECT pg_advisory_unlock_all();DISCARD SEQUENCES;DISCARD TEMP"),
            command("SELECT current_schema()"),
        ])
        .gives("other"),
    ]);
}

#[test]
fn pgjdbc() {
    Stage::new("").param("DateStyle", "ISO").param("TimeZone", "Europe/Berlin").param("extra_float_digits", "2").play(
        script![
            x("SET extra_float_digits = 3", &[]),
            x("SET application_name = 'PostgreSQL JDBC Driver'", &[]),
            x("SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ", &[]),
            "",
            x("", &[]),
            raw(&[extended("BEGIN", &[]), extended("SHOW TRANSACTION ISOLATION LEVEL", &[]), sync()])
                .gives("repeatable read"),
            raw(&[parse("S_1", "COMMIT"), run("S_1", &[]), sync()]),
        ],
    );
}

#[test]
fn que() {
    Stage::new("").play(script![
        pin("CREATE FUNCTION pg_temp.lock_and_update(k int) RETURNS boolean LANGUAGE sql AS 'SELECT pg_try_advisory_lock(k)'"),
        pin(x("SELECT pg_temp.lock_and_update($1)", &["7"]).gives("t")),
        pin("DROP FUNCTION pg_temp.lock_and_update"),
        q("SELECT pg_advisory_unlock(7)").gives("t"),
    ]);
}

#[test]
fn good_job() {
    let key = "('x' || substr(md5('good_jobs-' || id::text), 1, 16))::bit(64)::bigint";
    let claim = || {
        x(
            format!(
                "WITH rows AS MATERIALIZED (TABLE t) SELECT id FROM rows WHERE pg_try_advisory_lock({key}) LIMIT $1"
            ),
            &["1"],
        )
    };
    let release = || q(format!("SELECT pg_advisory_unlock({key}) FROM t WHERE id = 1")).gives("t");
    Stage::new("").play(script![
        claim(),
        "INSERT INTO t VALUES (1), (2)",
        pin(claim()),
        pin(claim()),
        pin(release()),
        release()
    ]);
}

#[test]
fn with_advisory_lock() {
    let world = World::new(1);
    let mut client = world.connect();
    for n in 0..520 {
        let alias = format!("t{:032x}", fastrand::Rng::with_seed(n).u128(..));
        for function in ["pg_try_advisory_lock", "pg_advisory_unlock"] {
            assert_eq!(client.sql_with(format!("SELECT {function}({n},0) AS {alias} /* my lock */"), &[]), "t");
        }
    }
    let kept: usize = world.crowd("SELECT count(*) FROM pg_prepared_statements").answer().parse().unwrap();
    assert!(kept <= 1010, "{kept} statements on the backend");
}

#[test]
fn postgrest() {
    let enter = "SELECT set_config('search_path', $1, true), set_config('role', $2, true), set_config($3, $4, true)";
    Stage::new("").play(script![
        "BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY",
        raw(&[parse("0", enter), run("0", &["other", "tenant", "app.tenant", "{}"]), sync()]),
        q("SELECT current_user || current_setting('app.tenant')").gives("tenant{}"),
        "COMMIT",
        q("SELECT current_user").gives("app"),
    ]);
}

#[test]
fn php_pdo() {
    let world = World::builder(1).schema("CREATE TABLE s (id serial, note text)").start();
    for id in ["1", "2"] {
        let mut client = world.connect();
        client.ask(&[parse("pdo_stmt_00000001", "INSERT INTO s (note) VALUES ($1)"), sync()]).ok();
        client.ask(&[run("pdo_stmt_00000001", &["a"]), sync()]).ok();
        assert_eq!(client.query("DEALLOCATE pdo_stmt_00000001").commands(), ["DEALLOCATE"]);
        assert_eq!(client.sql("SELECT LASTVAL()"), id);
    }
}
