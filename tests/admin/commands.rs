//! The console's commands that change something.

use std::time::Duration;

use crate::support::message::query;
use crate::support::{World, eventually};
use crate::{named, row, show};

const MOMENT: Duration = Duration::from_millis(200);

#[test]
fn pause_waits_for_a_lock_holder_and_names_it() {
    let world = World::new(2);
    let (mut holder, mut bystander) = (named(&world, "nightly"), world.connect());
    holder.sql("SELECT pg_advisory_lock(1)");
    let mut console = world.pgpin().console();
    console.send(&[query("PAUSE")]);
    let notice = console.until("N").notices().remove(0);
    assert!(notice.detail().contains("nightly") && notice.detail().contains("advisory_lock"), "{notice}");

    bystander.send(&[query("SELECT 1")]);
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(1)"), "t");
    assert_eq!(console.reply().ok().commands(), ["PAUSE"]);
    assert!(show(&mut console, "SERVERS").is_empty());
    assert_eq!(row(&mut console, "STATE", "key", "paused")["value"], "yes");
    assert!(console.query("PAUSE").error().is_some());
    assert!(bystander.reply_within(MOMENT).is_none());

    console.sql("RESUME");
    assert_eq!(bystander.reply().value(), "1");
    assert!(console.query("RESUME").error().is_some());
}

#[test]
fn a_waiting_pause_ends_with_a_cancel_or_a_resume() {
    let world = World::new(2);
    let mut holder = world.connect();
    holder.sql("SELECT pg_advisory_lock(1)");
    let (mut console, name) = (world.pgpin().console(), &world.db.name);

    console.send(&[query(format!("PAUSE {name}"))]);
    console.until("N");
    assert_eq!(row(&mut world.pgpin().console(), "DATABASES", "name", name)["paused"], "1");
    console.cancel();
    assert_eq!(console.reply().outcome(), "57014");
    assert_eq!(world.connect().sql("SELECT 1"), "1");

    console.send(&[query("PAUSE")]);
    console.until("N");
    world.pgpin().console().sql("RESUME");
    assert!(console.reply().error().unwrap().message().contains("lifted"));
    assert_eq!(world.advisory_locks(true), 1);
}

#[test]
fn kill_client_has_freed_the_lock_when_it_returns() {
    let world = World::new(2);
    let mut console = world.pgpin().console();
    for sql in ["SELECT 1", "BEGIN; SELECT 1", "SELECT pg_sleep(600)"] {
        let mut holder = world.connect();
        holder.sql("SELECT pg_advisory_lock(42)");
        holder.send(&[query(sql)]);
        let id = row(&mut console, "LOCKS", "key", "42")["client_id"].clone();
        console.sql(format!("KILL_CLIENT {id}"));
        assert_eq!(world.advisory_locks(true), 0, "{sql}");
        assert_eq!(holder.wait_for_close().unwrap().code(), "57P01");
        assert!(console.query(format!("KILL_CLIENT {id}")).error().unwrap().message().contains("client not found"));
    }
    world.pgpin().wait_for_log("KILL_CLIENT command issued");

    let mut other = world.pgpin().login("pgpin").param("application_name", "other").connect();
    let id = row(&mut console, "CLIENTS", "application_name", "other")["id"].clone();
    console.sql(format!("KILL_CLIENT {id}"));
    assert_eq!(other.wait_for_close().unwrap().code(), "57P01");
}

#[test]
fn kill_ends_every_client_and_pauses() {
    let world = World::new(2);
    let (mut holder, mut idle, mut console) = (world.connect(), world.connect(), world.pgpin().console());
    holder.sql("SELECT pg_advisory_lock(1)");
    assert!(console.query("KILL nowhere").error().unwrap().message().contains("no such database: nowhere"));
    assert!(console.query("KILL pgbouncer").error().is_some());
    console.sql(format!("KILL {}", world.db.name));
    assert_eq!(show(&mut console, "CLIENTS").len(), 1);
    assert_eq!(
        [holder.wait_for_close(), idle.wait_for_close()].map(|error| error.unwrap().code() == "57P01"),
        [true; 2]
    );
    world.expect_no_locks();

    let mut newcomer = world.connect();
    newcomer.send(&[query("SELECT 1")]);
    assert!(newcomer.reply_within(MOMENT).is_none());
    console.sql(format!("RESUME {}", world.db.name));
    assert_eq!(newcomer.reply().value(), "1");
}

#[test]
fn reconnect_spares_a_holder_and_wait_close_waits_for_it() {
    let world = World::new(1);
    let (mut holder, mut console) = (world.connect(), world.pgpin().console());
    let old = holder.sql("SELECT pg_advisory_lock(1); SELECT pg_backend_pid()");
    console.sql("WAIT_CLOSE; RECONNECT");
    assert_eq!(row(&mut console, "SERVERS", "remote_pid", &old)["close_needed"], "1");
    console.send(&[query("WAIT_CLOSE")]);
    assert_eq!(console.until("N").notices().len(), 1);
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(1)"), "t");
    assert_eq!(console.reply().ok().commands(), ["WAIT_CLOSE"]);
    assert_ne!(holder.sql("SELECT pg_backend_pid()"), old);
}

#[test]
fn disable_refuses_only_new_clients() {
    let world = World::new(1);
    let (mut client, mut console) = (world.connect(), world.pgpin().console());
    console.sql(format!("DISABLE {}", world.db.name));
    assert!(world.login().refusal().message().contains("disabled"));
    assert_eq!(client.sql("SELECT 1"), "1");
    console.sql(format!("ENABLE {}", world.db.name));
    assert_eq!(world.connect().sql("SELECT 1"), "1");
}

#[test]
fn set_lasts_until_a_reload_and_a_bad_file_changes_nothing() {
    let world = World::new(1);
    let mut console = world.pgpin().console();
    let mut after = |command: &str| {
        let outcome = console.query(command).error();
        (outcome, row(&mut console, "CONFIG", "key", "max_client_conn")["value"].clone())
    };
    let (_, original) = after(";");
    assert_eq!(after("SET max_client_conn = 1"), (None, "1".into()));
    let _only = world.connect();
    assert_eq!(world.login().refusal().code(), "53300");
    assert!(after("SET max_client_conn = many").0.is_some() && after("SET no_such_key = 1").0.is_some());
    assert_eq!(after("RELOAD"), (None, original.clone()));

    world.pgpin().write("pgpin.toml", "lisen = 1");
    let (error, value) = after("RELOAD");
    assert_eq!((error.as_ref().unwrap().code(), value), ("F0000", original));
    assert!(error.unwrap().detail().contains("lisen"));
    assert_eq!(world.connect().sql("SELECT 1"), "1");
}

#[test]
fn shutdown_can_wait_for_holders() {
    let mut world = World::new(1);
    let mut holder = world.connect();
    holder.sql("SELECT pg_advisory_lock(1)");
    world.pgpin().console().sql("SHUTDOWN WAIT_FOR_SERVERS");
    eventually("/readyz to fail", || world.pgpin().http_get("/readyz").0 == 503);
    assert_eq!(world.pgpin().http_get("/healthz").0, 200);
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(1)"), "t");
    assert!(world.pgpin_mut().process.wait().success());
}

#[test]
fn shutdown_can_wait_for_every_client() {
    let mut world = World::new(1);
    let mut client = world.connect();
    world.pgpin().console().sql("SHUTDOWN WAIT_FOR_CLIENTS");
    eventually("/readyz to fail", || world.pgpin().http_get("/readyz").0 == 503);
    assert_eq!((world.pgpin().metric("pgpin_draining", ""), client.sql("SELECT 1")), (1.0, "1".into()));
    client.close();
    assert!(world.pgpin_mut().process.wait().success());
}

#[test]
fn shutdown_alone_waits_for_nobody() {
    let mut world = World::builder(1).top(r#"drain = "10m""#).start();
    let mut holder = world.connect();
    holder.sql("SELECT pg_advisory_lock(1)");
    assert!(world.pgpin().console().try_query("SHUTDOWN").is_err());
    assert!(world.pgpin_mut().process.wait().success());
    world.expect_no_locks();
}
