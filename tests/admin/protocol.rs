//! The console as a Postgres server: both protocols, real drivers, rights and limits.

use std::process::Command;

use sqlx::{Connection, PgConnection, Row};

use crate::show;
use crate::support::cluster::program;
use crate::support::message::*;
use crate::support::{PASSWORD, Pgpin, World, eventually_eq, output_of};

fn console_url(world: &World) -> String {
    format!("postgres://app:{PASSWORD}@127.0.0.1:{}/pgpin", world.port())
}

#[test]
fn every_view_in_the_help_answers_alike_in_both_protocols() {
    let world = World::new(2);
    world.connect().sql("SELECT 1");
    let mut console = world.pgpin().console();
    let help = console.query("SHOW HELP").notices().remove(0);
    let views: Vec<_> = help.detail().lines().filter_map(|line| line.strip_prefix("\tSHOW ")).collect();
    let views: Vec<_> = views.iter().flat_map(|line| line.split('|')).collect();
    assert!(views.contains(&"LOCKS") && views.contains(&"POOLS"), "{views:?}");
    for view in views {
        let sql = format!("SHOW {view}");
        let (simple, described) =
            (console.query(&sql), console.ask(&[parse("", &sql), describe_statement(""), sync()]));
        assert_eq!(described.tags(), "1tTZ", "{view}");
        assert_eq!(simple.ok().columns(), described.columns(), "{view}");
        assert!(simple.rows().iter().all(|row| row.len() == simple.columns().len()), "{view}");
    }
}

#[test]
fn a_portal_is_read_in_parts_and_an_error_skips_to_the_sync() {
    let world = World::new(1);
    let mut console = world.pgpin().console();
    let parts = [parse("s", "SHOW STATE"), bind("p", "s", &[]), execute("p", 2), execute("p", 2), sync()];
    assert_eq!(console.ask(&parts).tags(), "12DDsDCZ");
    assert_eq!(console.ask(&[execute("p", 0), sync()]).outcome(), "34000");
    assert_eq!(console.ask(&[parse("s", "SHOW POOLS"), sync()]).outcome(), "42P05");
    assert_eq!(console.ask(&[bind("", "s", &["1"]), sync()]).outcome(), "08P01");
    assert_eq!(console.ask(&[close_statement("s"), bind("", "s", &[]), sync()]).outcome(), "26000");
    assert_eq!(console.ask(&[parse("", "nonsense"), extended("PAUSE", &[]), sync()]).tags(), "EZ");
    assert_eq!(console.ask(&[parse("", "PAUSE"), describe_statement(""), sync()]).tags(), "1tnZ");
    assert_eq!(show(&mut console, "STATE")[0]["value"], "yes", "neither PAUSE ran");
    assert_eq!(console.ask(&[parse("", ""), bind("", "", &[]), execute("", 0), sync()]).tags(), "12IZ");
    assert_eq!(console.query(";").tags(), "IZ");
    assert_eq!(console.query("SHOW VERSION; SHOW timezone").tags(), "TDCTDCZ");

    console.send(&[parse("", "SHOW VERSION"), flush()]);
    assert_eq!(console.until("1").tags(), "1");
}

#[test]
fn binary_numbers_are_what_postgres_reads() {
    let world = World::new(1);
    let mut client = world.connect();
    client.sql("SELECT repeat('x', 123456)");
    let mut console = world.pgpin().console();
    let text = show(&mut console, "STATS_TOTALS").remove(0);
    let bind = bind_formats("", "", &[], &[], &[1]);
    let binary = console.ask(&[parse("", "SHOW STATS_TOTALS"), bind, describe_portal(""), execute("", 0), sync()]);
    assert!(text["bytes_sent"].len() > 5, "{text:?}");
    let mut direct = world.db.connect();
    for ((name, _), value) in binary.columns().iter().zip(binary.tagged(b'D').next().unwrap().values()).skip(1) {
        let echo = [parse("", "SELECT $1::numeric"), bind_formats("", "", &[1], &[value], &[]), execute("", 0), sync()];
        assert_eq!(direct.ask(&echo).value(), text[name], "{name}");
    }
}

#[tokio::test]
async fn drivers_that_use_the_extended_protocol_work() {
    let world = World::new(2);
    let mut holder = world.connect();
    holder.sql("SELECT pg_advisory_lock(7)");

    let (console, connection) = tokio_postgres::connect(&console_url(&world), tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    let lock = console.query_one("SHOW LOCKS", &[]).await.unwrap();
    assert_eq!((lock.get("key"), lock.get("granted")), ("7", true));
    assert!(lock.get::<_, f64>("age_seconds") >= 0.0 && lock.get::<_, i64>("client_id") > 0);
    assert_eq!(lock.get::<_, i32>("pid").to_string(), holder.sql("SELECT pg_backend_pid()"));

    let mut console = PgConnection::connect(&console_url(&world)).await.unwrap();
    let pools = sqlx::query("SHOW POOLS").fetch_all(&mut console).await.unwrap();
    assert_eq!(pools[0].get::<i32, _>("sv_active"), 1);
}

#[test]
fn psql_works() {
    let world = World::new(1);
    let printed = output_of(Command::new(program("psql")).args(["-XAt", "-c", "SHOW VERSION", &console_url(&world)]));
    assert_eq!(printed.trim(), output_of(Pgpin::command().arg("--version")).trim());
}

#[test]
fn a_stats_user_only_looks_and_others_stay_out() {
    let world = World::builder(1).top(r#"stats_users = ["other"]"#).start();
    let mut watcher = world.pgpin().login("pgbouncer").user("other").connect();
    assert!(!show(&mut watcher, "POOLS").is_empty());
    let database = &world.db.name;
    let actions = ["PAUSE", "RESUME", "RELOAD", "RECONNECT", "WAIT_CLOSE", "KILL", "KILL_CLIENT 1", "SHUTDOWN"];
    let actions =
        actions.map(String::from).into_iter().chain(["DISABLE", "ENABLE"].map(|verb| format!("{verb} {database}")));
    for action in actions.chain(["SET admin_users = other".to_owned()]) {
        assert!(watcher.query(&action).error().unwrap().message().contains("admin access needed"), "{action}");
    }
    assert_eq!(world.connect().sql("SELECT 1"), "1");
    assert!(world.pgpin().login("pgpin").user("postgres").try_connect().is_err());
}

#[test]
fn limits_on_clients_bind_stats_users_and_spare_admins() {
    let world = World::builder(1).top("stats_users = [\"other\"]\nlimits.user_clients = 1").start();
    let login = world.pgpin().login("pgpin").user("other");
    let _first = login.connect();
    assert_eq!(login.refusal().code(), "53300");
    let (_one, mut two) = (world.pgpin().console(), world.pgpin().console());
    assert_eq!(show(&mut two, "CLIENTS").len(), 3);
}

#[test]
fn bad_input_ends_only_its_own_connection() {
    let world = World::new(1);
    let mut console = world.pgpin().console();
    for message in [query("x".repeat(20_000)), frame(b'B', b"\0"), frame(b'Q', b"no terminator"), function_call(1, &[])]
    {
        let mut victim = world.pgpin().console();
        victim.send(&[message]);
        assert!(victim.wait_for_close().is_none_or(|error| error.code() == "08P01"));
    }
    eventually_eq("consoles", 1, || show(&mut console, "CLIENTS").len());

    let mut statements: Vec<_> = (0..1_001).map(|number| parse(&format!("s{number}"), "SHOW POOLS")).collect();
    statements.push(sync());
    assert_eq!(console.ask(&statements).outcome(), "54000");
}
