//! A client that holds nothing holds no backend.

use std::collections::BTreeSet;

use crate::load::in_parallel;
use crate::script::{q, raw, x};
use crate::stage::Stage;
use crate::support::World;
use crate::support::message::*;

#[test]
fn a_transaction_level_lock_pins_nothing() {
    let mut stage = Stage::new("");
    for function in ["pg_advisory_xact_lock", "pg_try_advisory_xact_lock", "pg_advisory_xact_lock_shared"] {
        stage.play(script![format!("SELECT {function}(7)"), "BEGIN", format!("SELECT {function}(1, 2)"), "COMMIT"]);
    }
}

#[test]
fn a_lock_call_that_takes_nothing_pins_nothing() {
    let mut stage = Stage::new("");
    stage.play(script![
        "SELECT pg_advisory_lock(7) WHERE false",
        "SELECT pg_advisory_lock(id) FROM t",
        "SELECT pg_advisory_lock(NULL)",
        "SELECT pg_try_advisory_lock(1, NULL)",
        raw(&[
            parse("", "SELECT pg_advisory_lock($1)"),
            bind_formats("", "", &[], &[None], &[]),
            execute("", 0),
            sync()
        ]),
        x("SELECT pg_advisory_lock($1)", &["seven"]).gives("22P02"),
        q("SELECT pg_advisory_lock(1 / 0)").gives("22012"),
        q("SELECT pg_advisory_lock(1, 2, 3)").gives("42883"),
        "EXPLAIN (COSTS off) SELECT pg_advisory_lock(7)",
        "SELECT pg_advisory_lock(7), pg_advisory_unlock(7)",
        "SELECT pg_advisory_lock(7); SELECT pg_advisory_unlock_all()",
        "SELECT 'pg_advisory_lock(7)', $$LISTEN c$$ /* SET ROLE tenant */ -- pg_advisory_lock(7)",
    ]);
}

#[test]
fn a_function_that_only_shares_a_lock_functions_name_pins_nothing() {
    let mut stage =
        Stage::new("CREATE FUNCTION pg_try_advisory_lock(int) RETURNS boolean LANGUAGE sql AS 'SELECT true'");
    stage.play(script![q("SELECT pg_try_advisory_lock(7)").gives("t"), q("SELECT pg_advisory_unlock(7)").gives("f")]);
}

#[test]
fn every_end_of_a_transaction_frees_the_backend() {
    let mut stage = Stage::new("");
    for end in ["COMMIT", "END", "ROLLBACK", "ABORT WORK", "commit and no chain;"] {
        stage.play(script!["START TRANSACTION", "INSERT INTO t VALUES (1)", end, "SELECT count(*) FROM t"]);
    }
    stage.play(script!["BEGIN", q("SELEC").gives("42601"), q("SELECT 1").gives("25P02"), "COMMIT"]);
    stage.play(script![
        "BEGIN",
        "INSERT INTO t VALUES (1)",
        "COMMIT AND CHAIN",
        "DELETE FROM t",
        "ROLLBACK",
        "TABLE t"
    ]);
    stage.play(script!["BEGIN; SELECT 1; COMMIT; BEGIN; INSERT INTO t VALUES (1)", "ROLLBACK", "TABLE t"]);
    stage.play(script![x("BEGIN", &[]), x("INSERT INTO t VALUES ($1)", &["1"]), x("COMMIT", &[]), "TABLE t"]);
    stage.play(script!["COMMIT", "ROLLBACK", q("SAVEPOINT s").gives("25P01")]);
    stage.play(script![
        "BEGIN",
        "INSERT INTO t VALUES (1)",
        "PREPARE TRANSACTION 'sharing'",
        "COMMIT PREPARED 'sharing'",
        q("TABLE t").gives("1"),
    ]);
}

#[test]
fn those_who_lose_a_try_lock_are_not_pinned() {
    let world = World::new(1);
    world.observe("SELECT pg_advisory_lock(7), pg_advisory_lock(1, 2)");
    let mut losers: Vec<_> = (0..20).map(|_| world.connect()).collect();
    for (poll, params) in [
        ("SELECT pg_try_advisory_lock($1)", &["7"][..]),
        ("SELECT pg_try_advisory_lock_shared($1, $2) AS got", &["1", "2"]),
        ("SELECT coalesce((SELECT true WHERE pg_try_advisory_lock($1)), false)", &["7"]),
    ] {
        losers.iter_mut().for_each(|loser| assert_eq!(loser.sql_with(poll, params), "f"));
    }
}

#[test]
fn a_waiter_that_gave_up_is_not_pinned() {
    let world = World::new(1);
    world.observe("SELECT pg_advisory_lock(7)");
    let mut waiter = world.connect();
    waiter.sql("SET lock_timeout = '20ms'");
    assert_eq!(waiter.query("SELECT pg_advisory_lock(7)").outcome(), "55P03");
    assert_eq!(world.crowd("SHOW lock_timeout").answer(), "0");
}

#[test]
fn many_clients_share_a_few_backends() {
    let world = World::new(3);
    let pids = std::sync::Mutex::new(BTreeSet::new());
    in_parallel(&world, 40, |number, client| {
        for round in 0..10 {
            let pid = client.sql(format!("BEGIN; SET LOCAL app.tenant = '{number}'; SELECT pg_backend_pid()"));
            let echo = client
                .sql_with("SELECT current_setting('app.tenant') || $1 || pg_backend_pid()", &[&round.to_string()]);
            assert_eq!(echo, format!("{number}{round}{pid}"));
            client.sql("COMMIT");
            pids.lock().unwrap().insert(pid);
        }
    });
    assert!(pids.lock().unwrap().len() <= 3, "{pids:?}");
}

#[test]
fn a_login_needs_no_backend() {
    let world = World::new(1);
    let _crowd = world.crowd("SELECT 1");
    let login = world.login().param("application_name", "late").param("TimeZone", "asia/tokyo");
    assert_eq!(login.connect().parameters["TimeZone"], "Asia/Tokyo");
}

#[test]
fn roles_and_databases_never_share_a_backend() {
    let world = World::new(1);
    let who = "SELECT session_user || ' ' || pg_backend_pid()";
    let mut app = world.connect();
    let apps = app.sql(format!("BEGIN; {who}"));
    let others = world.login().user("other").connect().sql(who);
    assert!(apps.starts_with("app ") && others.starts_with("other "), "{apps}, {others}");
    app.sql("COMMIT");
    assert_eq!(world.login().user("other").connect().sql(who), others);
    assert_eq!(app.sql(who), apps);
}
